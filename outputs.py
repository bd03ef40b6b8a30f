"""The output file of generate.py, and the scores that go beside it."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import cli
import disk
from cli import UserError

__all__ = ["Record", "Scores", "check_output", "read_records", "save_scores", "table", "write_records"]

Record = dict[str, Any]  # a line of the output file
Scores = dict[int | None, dict[str, float]]  # by the number of diffusion steps; None for a causal model
_KEYS = {"prompt", "completion", "references", "diffusion_steps", "reasoning"}
_TRAINING_KEYS = {"prompt", "completion"}


def check_output(path: Path, inputs: list[str] | cli.Arguments, overwrite: bool) -> None:
    """Find out now, and not after an hour of generating, that the file can't be written.

    `inputs` is the command's flags, or only its --data.
    """
    flags: dict[str, object] = {"data": inputs} if isinstance(inputs, list) else vars(inputs)
    disk.check_unread([path, _scores_file(path)], flags)
    if path.exists() and not _holds_completions(path):
        raise UserError(
            f"--output_file {path} exists, and generate.py did not write it. Choose another name, or move it."
        )
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Pass --overwrite_output_file, or leave out --data to score it again.")
    _read_scores(path)
    try:
        with disk.aside(path):
            pass
    except disk.WriteError as error:
        raise UserError(f"--output_file can't be written. {error}") from error


def _holds_completions(path: Path) -> bool:
    """The file is its own record: each line has only keys that generate.py writes, and more than training data."""
    try:
        lines = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        return all(_TRAINING_KEYS < line.keys() <= _KEYS for line in lines)
    except (OSError, ValueError, AttributeError):
        return False


def write_records(path: Path, records: list[Record]) -> None:
    records = [record | {"references": record.get("references", [])} for record in records]
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    # Text stays legible, except for what some readers would take for the end of a line.
    text = re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
    replaced = [path.name] if path.exists() else []
    with disk.aside(path) as draft:
        draft.write_bytes(text.encode())
        if _read_scores(path) is not None:  # those were another file's scores
            replaced.append(_scores_file(path).name)
            _scores_file(path).unlink()
        disk.publish(draft, path)
    note = f", in place of the old {' and '.join(replaced)}" if replaced else ""
    cli.say(f"Wrote {len(records):,} completion(s) to {path}{note}")


def read_records(path: Path) -> list[Record]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise UserError(
            f"--output_file {path} can't be scored ({error.strerror}). To write it, give --data."
        ) from error
    records = []
    for number, line in enumerate(lines, 1):
        try:
            match record := {"prompt": "", "references": [], "diffusion_steps": None} | json.loads(line):
                case {"prompt": str(), "completion": str(), "references": list(texts), "diffusion_steps": int() | None}:
                    if all(isinstance(text, str) for text in texts):
                        records.append(record)
                        continue
        except (ValueError, TypeError):
            if not line.strip():
                continue
        raise UserError(
            f'{path}, line {number}: expected {{"prompt": TEXT, "completion": TEXT, "references": [TEXT]}}.'
        )
    if not records:
        raise UserError(f"--output_file {path} holds nothing to score.")
    return records


def table(scores: Scores) -> str:
    """A row for each number of diffusion steps, and a column for each score."""
    rows = [
        ({"diffusion_steps": str(steps)} if steps else {}) | {key: f"{value:.4f}" for key, value in row.items()}
        for steps, row in scores.items()
    ]
    columns = [[key, *(row.get(key, "") for row in rows)] for key in rows[0]]
    columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(cells) for cells in zip(*columns, strict=True))


def save_scores(path: Path, scores: Scores) -> None:
    """One key per score, beside those already there. With several step counts, each holds a value per count."""
    file, first = _scores_file(path), next(iter(scores.values()))
    by_steps = {key: {steps: row[key] for steps, row in scores.items()} for key in first}
    values = first if len(scores) == 1 else by_steps
    kept = _read_scores(path) or {}
    if kept and file.stat().st_mtime < path.stat().st_mtime:
        cli.notice(f"{path} was edited after it was scored, so the earlier scores are dropped.")
        kept = {}
    disk.write(file, disk.to_json(kept | values) + "\n")


def _read_scores(path: Path) -> dict[str, object] | None:
    """The scores beside an output file, if there are any. A file of that name that holds anything else is refused."""
    file = _scores_file(path)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        scores = json.loads(file.read_bytes())
        by_steps = [value if isinstance(value, dict) else {"": value} for value in scores.values()]
        if all(isinstance(score, int | float | None) for row in by_steps for score in row.values()):
            return scores
    disk.check_free(file.parent, [file.name], [])
    return None


def _scores_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.metrics.json")
