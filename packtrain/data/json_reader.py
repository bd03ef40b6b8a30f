"""Read records from JSON: lines, an array, objects one after another, or one object around them.

The content decides which of these a file is, and not its name.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterator

from packtrain.console import UserError
from packtrain.data.file_streams import TextFile
from packtrain.data.json_stream import Event, JsonStream
from packtrain.data.records import WRAPPERS, BadRecord, Json, Located, Record, as_record, parse_json


def read_json(
    file: TextFile, start: str, columns: Collection[str], is_record: Callable[[Json], bool]
) -> Iterator[Located]:
    """The records of a JSON file whose text begins with `start`.

    `columns` and `is_record` are as in readers.read_file.
    """
    first_line, _, rest = start.partition("\n")
    second_line = rest.lstrip("\n").partition("\n")[0]
    by_lines = not start or _is_json_lines(first_line, second_line)
    has_several_records = by_lines and second_line.strip()
    if first_line.startswith("{") and not has_several_records:
        records = _read_inside_object(file, columns, is_record)
        if first_record := next(records, None):
            return itertools.chain([first_record], records)
    return _read_json_lines(file) if by_lines else _read_values(file)


def _is_json_lines(first_line: str, second_line: str) -> bool:
    """Whether a file that starts with these lines has one record on each line."""
    first_line = first_line.rstrip()
    if first_line.startswith("["):
        # Either each line is a list of messages, or the file is one array.
        starts_with_message = bool(re.match(r'\[\s*\{\s*"(role|from)"', first_line))
        return first_line.endswith("]") and (starts_with_message or second_line.startswith("["))
    if first_line.endswith("}"):
        return True
    # A damaged first line must not hide that the others are fine.
    return second_line.startswith("{") and not first_line.endswith("[")


def _read_json_lines(file: TextFile) -> Iterator[Located]:
    for line_number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        try:
            value = file.decoding_error(line) or parse_json(line)
        except BadRecord as error:
            value = error
        yield f"{file.path}, line {line_number}", value


def _read_values(file: TextFile) -> Iterator[Located]:
    """Yield the file's top-level values, and in place of an array its items."""
    stream = JsonStream(file)

    def first_events() -> Iterator[Event]:
        for event in stream.events:
            if event[0] == "start_array":
                yield from stream.entries()
            else:
                yield event

    with stream.naming_errors():
        yield from stream.records(first_events())


# A file that is one object.


@dataclasses.dataclass
class _Outline:
    """A file's one object, without the list of records inside it, which may be of any size."""

    members: dict[str, Json] = dataclasses.field(default_factory=dict)
    list_key: str | None = None


def _read_inside_object(
    file: TextFile, columns: Collection[str], is_record: Callable[[Json], bool]
) -> Iterator[Located]:
    """Yield the records inside a file that is one object, which lists them or holds their columns.

    Yield nothing if that object is itself a record, or the first of several.
    """
    list_keys = set(WRAPPERS) - {name.partition(".")[0] for name in columns}
    outline = _outline(file, list_keys)
    if outline is None:
        return
    if outline.list_key is None:
        if re.search(r"\.(jsonl|ndjson)", file.path.name.lower()):
            return
        rows = _transpose(outline.members)
        if any(map(is_record, rows[:8])):
            for row_number, row in enumerate(rows, 1):
                yield f"{file.path}, row {row_number}", row
    elif not is_record(outline.members):
        for where, item in _read_list(file, outline.list_key):
            yield where, _with_wrapper(item, outline.members)


def _outline(file: TextFile, list_keys: set[str]) -> _Outline | None:
    """Read through the file once before its records are used, since a key may follow their list.

    Return None if a member is a bad record, or if the object is not all of the file.
    """
    outline = _Outline()
    stream = JsonStream(file)
    with stream.naming_errors():
        for key, event in stream.members():
            if key in outline.members or key == outline.list_key:
                raise UserError(f"{file.path}: the key {key!r} appears twice.")
            if outline.list_key is None and key in list_keys and event[0] == "start_array":
                outline.list_key = key
                stream.suffix = f" of {key!r}"
                stream.skip_records()
                continue
            value = stream.value(*event)
            if isinstance(value, BadRecord):
                return None
            outline.members[key] = value
        return None if next(stream.events, None) else outline


def _read_list(file: TextFile, list_key: str) -> Iterator[Located]:
    """Yield the records that a file's one object lists under this key."""
    stream = JsonStream(file)
    stream.suffix = f" of {list_key!r}"
    with stream.naming_errors():
        for key, event in stream.members():
            if key == list_key:
                yield from stream.records(stream.entries())
                return
            stream.value(*event)


def _with_wrapper(item: Json | BadRecord, wrapper: dict[str, Json]) -> Json | BadRecord:
    """A listed item as a record that knows the other keys of the object around the list."""
    try:
        record = as_record(item)
    except BadRecord:
        return item  # parse_record raises it again
    return Record(record, wrapper=wrapper) if isinstance(record, dict) else item


def _transpose(table: dict[str, Json]) -> list[Json]:
    """The rows of an object of equally long columns, or none if it is not such an object.

    A column is a list, or as pandas writes it, an object keyed by row number.
    """
    columns: dict[str, dict[str, Json]] = {}
    for name, column in table.items():
        if isinstance(column, dict) and all(map(str.isdigit, column)):
            columns[name] = column
        # A list of objects is a conversation's messages, and not a column.
        elif isinstance(column, list) and not any(isinstance(cell, dict) for cell in column):
            columns[name] = {str(index): cell for index, cell in enumerate(column)}
        else:
            return []
    row_keys = next(iter(columns.values()), {}).keys()
    if any(column.keys() != row_keys for column in columns.values()):
        return []
    return [{name: column[key] for name, column in columns.items()} for key in row_keys]
