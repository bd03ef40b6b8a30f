"""The file of completions, the scores that go beside it, and the progress of a job that may be stopped."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packtrain import cli, console, disk
from packtrain.console import UserError
from packtrain.inference.metrics import Score

Record = dict[str, Any]  # a line of the output file
# By the number of diffusion steps; None for a causal model.
Scores = dict[int | None, dict[str, float]]
_ABOUT = ("model", "data", "count")  # in the scores' file, what is no score
# Before lines kept any columns.
_FIRST_KEYS = {"prompt", "completion", "references", "diffusion_steps", "reasoning"}
_KEYS = _FIRST_KEYS | {"prompt_index", "messages", "tools", "finish_reason", "scores", "reward"}


def check_output(path: Path, inputs: list[str] | cli.Arguments, overwrite: bool) -> None:
    """Find out now, and not after an hour of generating, that the file can't be written.

    `inputs` is the command's flags, or only its --data.
    """
    flags: dict[str, object] = {"data": inputs} if isinstance(inputs, list) else vars(inputs)
    disk.check_unread([path, _scores_file(path)], flags)
    # Reading a FIFO would hang.
    if path.exists() and not (path.is_file() and _holds_completions(path)):
        raise UserError(
            f"--output_file {path} exists, and generate.py did not write it. Choose another name."
        )
    if path.exists() and not overwrite:
        raise UserError(
            f"{path} exists. Pass --overwrite_output_file, or leave out --data to score it again."
        )
    _read_scores(path)
    try:
        with disk.temporary_path(path):
            pass
    except disk.WriteError as error:
        raise UserError(f"--output_file can't be written. {error}") from error


def _holds_completions(path: Path) -> bool:
    """The file is its own record: each line has a key that generate.py adds to what training data has."""
    try:
        lines = [json.loads(line).keys() for line in path.read_bytes().splitlines() if line.strip()]
    except (OSError, ValueError, AttributeError):
        return False
    return all(
        x & {"references", "diffusion_steps"} and ("prompt_index" in x or x <= _FIRST_KEYS)
        for x in lines
    )


def with_columns(record: Record, columns: Mapping[str, object]) -> Record:
    """A column that has the name of a key of ours, and another value, is kept as data_NAME."""
    others = {
        name: value
        for name, value in columns.items()
        if name not in record or value != record[name]
    }
    return record | {
        f"data_{name}" if name in _KEYS else name: value for name, value in others.items()
    }


def write_records(path: Path, records: list[Record]) -> None:
    replaced = [path.name] if path.exists() else []
    with disk.temporary_path(path) as draft:
        draft.write_bytes(
            _encoded([record | {"references": record.get("references", [])} for record in records])
        )
        if _read_scores(path) is not None:  # those were another file's scores
            replaced.append(_scores_file(path).name)
            _scores_file(path).unlink()
        disk.publish(draft, path)
    note = f", in place of the old {' and '.join(replaced)}" if replaced else ""
    console.say(f"Wrote {console.counted(len(records), 'completion')} to {path}{note}")


def _encoded(records: list[Record]) -> bytes:
    """Text stays legible, except for what some readers would take for the end of a line."""
    text = "".join(json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    return re.sub(
        "[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text
    ).encode()


def read_records(path: Path) -> list[Record]:
    if not path.is_file():
        raise UserError(
            f"--output_file {path} can't be scored: it is not a file. To write it, give --data."
        )
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            match {"diffusion_steps": None} | (
                record := {"prompt": "", "references": []} | json.loads(line)
            ):
                case {
                    "prompt": str(),
                    "completion": str(),
                    "references": list(texts),
                    "diffusion_steps": int() | None,
                }:
                    if all(isinstance(text, str) for text in texts):
                        records.append(record)
                        continue
        except (ValueError, TypeError):
            if not line.strip():
                continue
        raise UserError(
            f'{path}, line {number}: expected {{"completion": TEXT, "references": [TEXT]}}.'
        )
    if not records:
        raise UserError(f"--output_file {path} holds nothing to score.")
    return records


def table(scores: Scores) -> str:
    """A line for each score and number of diffusion steps, with its standard error and the count that it is over."""
    lines = []
    for steps, found in scores.items():
        for key, value in found.items():
            name = f"{key}/{steps}" if steps and len(scores) > 1 else key
            error = (
                f" ± {value.stderr:.4f}"
                if isinstance(value, Score) and (value.stderr or 0) > 0
                else ""
            )
            count = f" of {value.count:,}" if isinstance(value, Score) else ""
            lines.append(f"{name:24} {value:9.4f}{error:10}{count}")
    return "\n".join(map(str.rstrip, lines))


def _flattened(scores: dict[str, float]) -> dict[str, float]:
    parts = {
        f"{key}_{part}": getattr(x, part, None)
        for key, x in scores.items()
        for part in ("stderr", "count")
    }
    return scores | {key: value for key, value in parts.items() if value is not None}


def save_scores(
    path: Path, scores: Scores, about: Record | None = None, lines: list[Record] | None = None
) -> None:
    """One key per score, beside those already there. With several step counts, each holds a value per count.

    `lines` are the file's own, with the new scores in them.
    """
    file, scores = _scores_file(path), {steps: _flattened(found) for steps, found in scores.items()}
    first = next(iter(scores.values()))
    values = (
        first
        if len(scores) == 1
        else {key: {n: found.get(key) for n, found in scores.items()} for key in first}
    )
    kept = _read_scores(path) or {}
    if kept and file.stat().st_mtime < path.stat().st_mtime:
        console.notice(f"{path} was edited after it was scored, so the earlier scores are dropped.")
        kept = {key: kept[key] for key in _ABOUT if key in kept}
    if lines and all("prompt_index" in line for line in lines):  # any other file is someone else's
        disk.write(path, _encoded(lines))
    disk.write(file, disk.to_json({**kept, **(about or {}), **values}) + "\n")


def _read_scores(path: Path) -> dict[str, object] | None:
    """The scores beside an output file, if there are any. A file of that name that holds anything else is refused."""
    file = _scores_file(path)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        scores = json.loads(file.read_bytes() if file.is_file() else "")
        by_steps = [
            x if isinstance(x, dict) else {"": x} for key, x in scores.items() if key not in _ABOUT
        ]
        if all(isinstance(score, int | float | None) for row in by_steps for score in row.values()):
            return scores
    disk.check_free(file.parent, [file.name], [])
    return None


def _scores_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.metrics.json")


class ProgressFile:
    """Completions as they end, in a file beside the output. `job` is a digest of all that decides their text."""

    def __init__(self, output: Path, job: str) -> None:
        self.path, self.job = output.with_name(f"{output.name}.progress"), job

    def read(self, overwrite: bool) -> list[Record]:
        saved = self.path.read_bytes().strip() if self.path.is_file() else b"?"
        if not b'{"job": "'.startswith(saved[:9]):
            disk.check_free(self.path.parent, [self.path.name], [])
        entries = []
        for line in saved.splitlines():
            with contextlib.suppress(ValueError):  # a kill may have cut it short
                entries.append(json.loads(line))
        if all(entry["job"] == self.job for entry in entries):
            return entries
        if not overwrite:
            raise UserError(
                f"{self.path} holds {len(entries):,} completions of a stopped job with another model, other prompts or "
                "other flags. Repeat that command to finish it, or pass --overwrite_output_file to start anew."
            )
        self.path.unlink()
        return []

    def add(self, entry: Record) -> None:
        # One write, so that processes can share the file.
        with disk.writing(self.path), self.path.open("ab") as file:
            file.write(b"\n" + json.dumps({"job": self.job} | entry).encode())
