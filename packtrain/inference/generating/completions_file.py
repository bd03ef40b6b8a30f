"""The lines of generate.py's output: their keys, and how they are written and read back."""

import json
import math
import re
from collections.abc import Mapping, Set
from pathlib import Path
from types import UnionType
from typing import Any

from packtrain.console import UserError
from packtrain.data.generated_lines import EPISODE_VERSION, is_episode
from packtrain.data.prompts import Prompt
from packtrain.data.records import Json

Record = dict[str, Any]  # a line of the output file, or of the progress file

# The keys of a line in older files, which kept none of the data's columns.
_OLD_KEYS = {"prompt", "completion", "references", "diffusion_steps", "reasoning"}
_KEYS = _OLD_KEYS | {"prompt_index", "messages", "tools", "raw_completion", "finish_reason"}
_KEYS |= {"prompted_with", "scores", "reward"}
# What a line that is to be scored may hold under the keys that are read.
_TYPES: dict[str, type | UnionType] = {
    "prompt": str,
    "completion": str,
    "references": list,
    "prompt_index": int | None,
    "diffusion_steps": int | None,
    "reasoning": str | None,
    "raw_completion": str | None,
    "messages": list | None,
    "reward": int | float | None,
    "scores": dict | None,
}
_EPISODE_TYPES: dict[str, type | UnionType] = {
    "outcome": str,
    "turns": int,
    "calls": int,
    "failed_calls": int,
    "reward": int | float | None,
    "error": str | None,
    "chats": list,
    "earlier": list,
}
_TO_GENERATE = "To generate, give --model and --data."
# What some readers take for the end of a line, and lone surrogates, which UTF-8 can't hold.
_NEEDS_ESCAPE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")

# ---------------------------------------------------------------- the data's own columns


def with_columns(record: Record, columns: Mapping[str, Json]) -> Record:
    """The record with the data's own columns added.

    A column that has the name of one of our keys is kept as data_NAME. `prompt` and `references`
    are not repeated.
    """
    extended = dict(record)
    has_episode = is_episode(record) or is_episode(columns)
    for name, value in columns.items():
        if name in ("prompt", "references") and value == record[name]:
            continue
        extended[f"data_{name}" if _is_reserved(name, has_episode) else name] = value
    return extended


def _is_reserved(name: str, has_episode: bool) -> bool:
    """Whether this is one of our keys, or what with_columns() makes of one."""
    key = re.sub("^(data_)+", "", name)
    return key in _KEYS or (has_episode and key == "episode")


def prompt_of(record: Record, where: str) -> Prompt:
    """The prompt that a line answers, with the columns that its record had. It has no ids."""
    columns = {}
    for name, value in record.items():
        if not _is_reserved(name, is_episode(record)):
            columns[name] = value
        elif name.startswith("data_"):
            columns[name.removeprefix("data_")] = value
    return Prompt(
        record["prompt"],
        [],
        record["references"],
        messages=record.get("messages") or [],
        tools=record.get("tools") or [],
        columns=columns,
        where=where,
    )


# ---------------------------------------------------------------- writing


def json_lines(records: list[Record]) -> bytes:
    """The records as JSON lines, in which text in any script stays legible."""
    text = "".join(json.dumps(_as_json(record), ensure_ascii=False) + "\n" for record in records)
    return _NEEDS_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode()


def _as_json(value: object) -> Json:
    """A value as strict JSON holds it. NaN is null, and what JSON has no type for is text."""
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and scalars
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Set):
        return [_as_json(item) for item in value]
    return str(value)


# ---------------------------------------------------------------- reading


def holds_completions(path: Path) -> bool:
    """Whether the file has generate.py's form: each line has keys that training data lacks."""
    try:
        lines = [line for line in path.read_bytes().splitlines() if line.strip()]
        keys_by_line = [json.loads(line).keys() for line in lines]
    except (OSError, ValueError, AttributeError):
        return False
    for keys in keys_by_line:
        if keys & {"predicted_score", "predicted_scores"}:  # a classifier labelled it
            continue
        if not keys & {"references", "diffusion_steps"}:
            return False
        if "prompt_index" not in keys and not keys <= _OLD_KEYS:
            return False
    return True


def read_records(path: Path) -> dict[str, Record]:
    """The lines of a file to score, by their places. Another program may have written it."""
    if not path.is_file():
        raise UserError(f"{path} can't be scored: it is not a file. {_TO_GENERATE}")
    records = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        record = _parse_record(line)
        if record is None:
            raise UserError(
                f'{where}: expected {{"completion": TEXT, "references": [TEXT]}}. {_TO_GENERATE}'
            )
        if is_episode(record):
            _check_episode(record["episode"], where)
        records[where] = record
    return records


def _check_episode(episode: Record, where: str) -> None:
    if episode["format_version"] != EPISODE_VERSION:
        raise UserError(f"{where}: its episode is in a newer format. Upgrade packtrain.")
    for key, kind in _EPISODE_TYPES.items():
        if not isinstance(episode.get(key), kind):
            raise UserError(f"{where}: its episode's {key!r} is not as generate.py wrote it.")


def _parse_record(line: bytes) -> Record | None:
    """The line with defaults for what it may leave out, or None if it can't be scored."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    record.setdefault("prompt", "")
    record.setdefault("references", [])
    for key, kind in _TYPES.items():
        if not isinstance(record.get(key), kind):
            return None
    return record if all(isinstance(text, str) for text in record["references"]) else None
