"""generate.py's files: the completions, the scores beside them, and a stopped job's progress.

For an --output_file of out.jsonl, they are out.jsonl, out.jsonl.metrics.json and
out.jsonl.progress. None of them ever replaces a file that holds something else.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packtrain import cli, console, disk
from packtrain.console import UserError
from packtrain.inference.metrics import Score

Record = dict[str, Any]  # a line of the output file, or of the progress file
# The scores by their names, for each number of diffusion steps. A causal model's number is None.
Scores = dict[int | None, dict[str, float]]

_METADATA_KEYS = ("model", "data", "count")  # the keys of the scores' file that are not scores
# The keys of a line in older files, which kept none of the data's columns.
_OLD_KEYS = {"prompt", "completion", "references", "diffusion_steps", "reasoning"}
_KEYS = _OLD_KEYS | {"prompt_index", "messages", "tools", "finish_reason", "scores", "reward"}
# What some readers take for the end of a line, and lone surrogates, which UTF-8 can't hold.
_NEEDS_ESCAPE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")

# ---------------------------------------------------------------- the completions


def check_output(path: Path, args: cli.Arguments, overwrite: bool) -> None:
    """Find out now, and not after an hour of generating, if the file can't be written."""
    disk.check_unread([path, _scores_file(path)], vars(args))
    if path.exists():
        if not (path.is_file() and _holds_completions(path)):  # reading a FIFO would hang
            raise UserError(
                f"--output_file {path} exists, and generate.py did not write it. "
                "Choose another name."
            )
        if not overwrite:
            raise UserError(
                f"{path} exists. Pass --overwrite_output_file, "
                "or leave out --data to score it again."
            )
    _read_scores(path)  # refuses another file in the place of the scores
    try:
        with disk.temporary_path(path):
            pass
    except disk.WriteError as error:
        raise UserError(f"--output_file can't be written. {error}") from error


def _holds_completions(path: Path) -> bool:
    """Whether generate.py wrote this file: each line has keys that training data lacks."""
    try:
        lines = [line for line in path.read_bytes().splitlines() if line.strip()]
        keys_by_line = [json.loads(line).keys() for line in lines]
    except (OSError, ValueError, AttributeError):
        return False
    for keys in keys_by_line:
        if not keys & {"references", "diffusion_steps"}:
            return False
        if "prompt_index" not in keys and not keys <= _OLD_KEYS:
            return False
    return True


def with_columns(record: Record, columns: Mapping[str, object]) -> Record:
    """The record with the data's own columns added.

    A column that has the name of one of our keys, and another value, is kept as data_NAME.
    """
    extended = dict(record)
    for name, value in columns.items():
        if name in record and value == record[name]:
            continue
        extended[f"data_{name}" if name in _KEYS else name] = value
    return extended


def write_records(path: Path, records: list[Record]) -> None:
    """Write the file whole or not at all, and delete the scores of the one that it replaces."""
    replaced = [path.name] if path.exists() else []
    # This key is what marks the file as ours.
    records = [record | {"references": record.get("references", [])} for record in records]
    with disk.temporary_path(path) as temporary:
        temporary.write_bytes(_json_lines(records))
        if _read_scores(path) is not None:
            replaced.append(_scores_file(path).name)
            _scores_file(path).unlink()
        disk.publish(temporary, path)
    note = f", in place of the old {' and '.join(replaced)}" if replaced else ""
    console.say(f"Wrote {console.counted(len(records), 'completion')} to {path}{note}")


def _json_lines(records: list[Record]) -> bytes:
    """The records as JSON lines, in which text in any script stays legible."""
    text = "".join(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    return _NEEDS_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode()


def read_records(path: Path) -> list[Record]:
    """The lines of a file that is to be scored. Another program may have written it."""
    if not path.is_file():
        raise UserError(
            f"--output_file {path} can't be scored: it is not a file. To write it, give --data."
        )
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        record = _parse_record(line)
        if record is None:
            raise UserError(
                f'{path}, line {number}: expected {{"completion": TEXT, "references": [TEXT]}}.'
            )
        records.append(record)
    if not records:
        raise UserError(f"--output_file {path} holds nothing to score.")
    return records


def _parse_record(line: bytes) -> Record | None:
    """The line with defaults for what it may leave out, or None if it can't be scored."""
    try:
        record = {"prompt": "", "references": []} | json.loads(line)
    except (ValueError, TypeError):
        return None
    if not isinstance(record["references"], list):
        return None
    texts = [record["prompt"], record.get("completion"), *record["references"]]
    if not all(isinstance(text, str) for text in texts):
        return None
    return record if isinstance(record.get("diffusion_steps"), int | None) else None


# ---------------------------------------------------------------- the scores


def table(scores: Scores) -> str:
    """A line for each score and number of diffusion steps, with its standard error and count."""
    lines = []
    for steps, by_name in scores.items():
        for name, value in by_name.items():
            label = f"{name}/{steps}" if steps and len(scores) > 1 else name
            error = count = ""
            if isinstance(value, Score):
                count = f" of {value.count:,}"
                if value.stderr is not None and value.stderr > 0:
                    error = f" ± {value.stderr:.4f}"
            lines.append(f"{label:24} {value:9.4f}{error:10}{count}".rstrip())
    return "\n".join(lines)


def save_scores(
    path: Path, scores: Scores, metadata: Record, rescored: list[Record] | None = None
) -> None:
    """Add scores to those beside the output file at `path`.

    `rescored` are that file's own lines with the new scores in them, to be written back.
    """
    file = _scores_file(path)
    earlier = _read_scores(path) or {}
    if earlier and file.stat().st_mtime < path.stat().st_mtime:
        console.notice(f"{path} was edited after it was scored, so the earlier scores are dropped.")
        earlier = {key: earlier[key] for key in _METADATA_KEYS if key in earlier}
    # A file without this key is someone else's, and stays as it is.
    if rescored and all("prompt_index" in record for record in rescored):
        disk.write(path, _json_lines(rescored))
    disk.write(file, disk.to_json({**earlier, **metadata, **_as_stored(scores)}) + "\n")


def _as_stored(scores: Scores) -> Mapping[str, object]:
    """One key for each score. With several numbers of steps, it holds a value for each."""
    by_steps = {steps: _with_errors_and_counts(by_name) for steps, by_name in scores.items()}
    first = next(iter(by_steps.values()))
    if len(by_steps) == 1:
        return first
    return {key: {steps: row.get(key) for steps, row in by_steps.items()} for key in first}


def _with_errors_and_counts(scores: dict[str, float]) -> dict[str, float]:
    """The scores, followed by NAME_stderr and NAME_count for those that have them."""
    flat = dict(scores)
    for name, value in scores.items():
        if isinstance(value, Score):
            if value.stderr is not None:
                flat[f"{name}_stderr"] = value.stderr
            flat[f"{name}_count"] = value.count
    return flat


def _read_scores(path: Path) -> dict[str, object] | None:
    """The scores beside an output file, or None. Any other file of that name is refused."""
    file = _scores_file(path)
    if file.is_file():
        with contextlib.suppress(OSError, ValueError):
            stored = json.loads(file.read_bytes())
            if isinstance(stored, dict) and _holds_scores(stored):
                return stored
    disk.check_free(file.parent, [file.name], [])
    return None


def _holds_scores(stored: dict[str, object]) -> bool:
    """Whether all but the metadata are numbers, or dicts with a number for each count of steps."""
    for key, value in stored.items():
        if key in _METADATA_KEYS:
            continue
        numbers = list(value.values()) if isinstance(value, dict) else [value]
        if not all(isinstance(number, int | float | None) for number in numbers):
            return False
    return True


def _scores_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.metrics.json")


# ---------------------------------------------------------------- a job's progress


class ProgressFile:
    """Completions as they end, in a file beside the output, so that a stopped job can go on.

    Each line has the job's `digest`, a hash of all that decides the completions' text.
    """

    def __init__(self, output: Path, digest: str) -> None:
        self.path = output.with_name(f"{output.name}.progress")
        self.digest = digest

    def read(self, overwrite: bool) -> list[Record]:
        """What this job has finished. Another job's file is refused, or deleted if `overwrite`."""
        entries = self._entries()
        if all(entry["job"] == self.digest for entry in entries):
            return entries
        if not overwrite:
            raise UserError(
                f"{self.path} holds {len(entries):,} completions of a stopped job with another "
                "model, other prompts or other flags. Repeat that command to finish it, "
                "or pass --overwrite_output_file to start anew."
            )
        self.path.unlink()
        return []

    def _entries(self) -> list[Record]:
        """The file's whole lines. Anything at its path that is no progress file is refused."""
        saved = self.path.read_bytes().strip() if self.path.is_file() else None
        # A kill may have cut any line short, even the first.
        line_start = b'{"job": "'
        if saved is None or not line_start.startswith(saved[: len(line_start)]):
            disk.check_free(self.path.parent, [self.path.name], [])
            return []
        entries = []
        for line in saved.splitlines():
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
        return entries

    def add(self, entry: Record) -> None:
        """Append a completion, in one write, so that processes can share the file."""
        line = json.dumps({"job": self.digest} | entry)
        with disk.writing(self.path), self.path.open("ab") as file:
            file.write(b"\n" + line.encode())
