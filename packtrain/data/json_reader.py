"""Read records from JSON: lines, an array, objects one after another, or one object around them.

The content decides which of these a file is, and not its name.
"""

import dataclasses
import itertools
import json
import re
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from packtrain.console import UserError
from packtrain.data.file_streams import decoding_error, open_text, read_lines, too_long_error
from packtrain.data.records import (
    MAX_RECORD,
    TOO_DEEP,
    WRAPPERS,
    BadRecord,
    Json,
    Located,
    Record,
    as_record,
    parse_json,
)

_READ_SIZE = 1 << 16  # the fewest characters that a stream reads at a time


def read_json(
    path: Path,
    encoding: str | None,
    start: str,
    columns: Collection[str],
    is_record: Callable[[Json], bool],
) -> Iterator[Located]:
    """The records of a JSON file whose text begins with `start`.

    `columns` and `is_record` are as in readers.read_file.
    """
    first_line, _, rest = start.partition("\n")
    second_line = rest.lstrip("\n").partition("\n")[0]
    by_lines = _is_json_lines(first_line, second_line)
    has_several_records = by_lines and second_line.strip()
    if first_line.startswith("{") and not has_several_records:
        records = _read_inside_object(path, encoding, columns, is_record)
        if first_record := next(records, None):
            return itertools.chain([first_record], records)
    if by_lines:
        return _read_json_lines(path, encoding)
    values = _JsonStream(path, encoding).values()
    return ((f"{path}, line {line_number}", value) for line_number, value in values)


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


def _read_json_lines(path: Path, encoding: str | None) -> Iterator[Located]:
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield f"{path}, line {line_number}", _parse_or_error(line)


def _parse_or_error(text: str) -> Json | BadRecord:
    try:
        return decoding_error(text) or parse_json(text)
    except BadRecord as error:
        return error


# A file that is one object.


@dataclasses.dataclass
class _Outline:
    """A file's one object, without the list of records inside it, which may be of any size."""

    members: dict[str, Json] = dataclasses.field(default_factory=dict)
    list_key: str | None = None
    list_offset: int = 0  # in characters


def _read_inside_object(
    path: Path, encoding: str | None, columns: Collection[str], is_record: Callable[[Json], bool]
) -> Iterator[Located]:
    """Yield the records inside a file that is one object, which lists them or holds their columns.

    Yield nothing if that object is itself a record, or the first of several.
    """
    list_keys = set(WRAPPERS) - {name.partition(".")[0] for name in columns}
    outline = _outline(path, encoding, list_keys)
    if outline is None:
        return
    if outline.list_key is None:
        if re.search(r"\.(jsonl|ndjson)", path.name.lower()):
            return
        rows = _transpose(outline.members)
        if any(map(is_record, rows[:8])):
            for row_number, row in enumerate(rows, 1):
                yield f"{path}, row {row_number}", row
    elif not is_record(outline.members):
        items = _JsonStream(path, encoding, outline.list_offset).items()
        for record_number, (_, item) in enumerate(items, 1):
            where = f"{path}, record {record_number} of {outline.list_key!r}"
            yield where, _with_wrapper(item, outline.members)


def _outline(path: Path, encoding: str | None, list_keys: set[str]) -> _Outline | None:
    """Read through the file once before its records are used, since a key may follow their list.

    Return None if a member is a bad record, or if the object is not all of the file.
    """
    outline = _Outline()
    stream = _JsonStream(path, encoding)
    for key in stream.member_names():
        if key in outline.members or key == outline.list_key:
            raise UserError(f"{path}, line {stream.line}: the key {key!r} appears twice.")
        if outline.list_key is None and key in list_keys and stream.peek() == "[":
            outline.list_key = key
            outline.list_offset = stream.consumed
            for _ in stream.items():
                pass
            continue
        value = stream.value()
        if isinstance(value, BadRecord):
            return None
        outline.members[key] = value
        if outline.list_key is None and stream.consumed > MAX_RECORD:
            raise too_long_error(path, 1)
    return None if stream.peek() else outline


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


class _JsonStream:
    """Reads one JSON value at a time, so that a file is never held in memory."""

    _NEXT_TOKEN = re.compile(r"[^\s,\ufeff]|\Z")
    # Lenient, since it only finds where a value ends, even one that is a bad record.
    _SKIPPER = json.JSONDecoder(parse_int=str, strict=False)

    def __init__(self, path: Path, encoding: str | None, offset: int = 0) -> None:
        self.path = path
        self.file = open_text(path, encoding)
        weakref.finalize(self, self.file.close)
        self.buffer = ""
        self.position = 0  # in the buffer
        self.line = 1
        self.consumed = len(self.file.read(offset))  # characters of the file

    def peek(self) -> str:
        """Skip spaces and commas, and return the next character, or "" at the end of the file."""
        while True:
            token = next(self._NEXT_TOKEN.finditer(self.buffer, self.position))
            self._advance(token.start())
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def values(self) -> Iterator[tuple[int, Json | BadRecord]]:
        """Yield the top-level values, or the items of a top-level array, with their lines."""
        while character := self.peek():
            if character == "[":
                yield from self.items()
            else:
                yield self.line, self.value()

    def items(self) -> Iterator[tuple[int, Json | BadRecord]]:
        """Yield the items of the array that comes next, with their lines."""
        for _ in self._entries("]", "array"):
            yield self.line, self.value()

    def member_names(self) -> Iterator[str]:
        """Yield the keys of the object that comes next. The caller reads the value of each."""
        for _ in self._entries("}", "object"):
            key = self.value()
            if not isinstance(key, str) or self.peek() != ":":
                raise self._error(self.line, "not valid JSON (expecting a key and a colon)")
            self._advance(self.position + 1)
            yield key

    def value(self) -> Json | BadRecord:
        """Read the value that comes next."""
        self.peek()
        while True:
            try:
                _, end = self._SKIPPER.raw_decode(self.buffer, self.position)
                # A number at the end of the buffer may go on in the file.
                if end < len(self.buffer) - 2 or not self._read_more():
                    return _parse_or_error(self._advance(end))
            except json.JSONDecodeError as error:
                may_go_on = error.pos >= len(self.buffer) - 16 or "Unterminated" in error.msg
                if not (may_go_on and self._read_more()):
                    line = self.line + self.buffer.count("\n", self.position, error.pos)
                    cause = error.msg.removesuffix(" at")
                    raise self._error(line, f"not valid JSON ({cause})") from None
            except RecursionError:
                raise self._error(self.line, TOO_DEEP) from None

    def _entries(self, closing: str, what: str) -> Iterator[None]:
        """Enter an array or an object, pause before each entry, and leave it after `closing`."""
        self.peek()
        self._advance(self.position + 1)
        while (character := self.peek()) != closing:
            if not character:
                raise self._error(self.line, f"the {what} is never closed, so the file is cut off")
            yield
        self._advance(self.position + 1)

    def _advance(self, position: int) -> str:
        """Move forward to this position in the buffer, and return the text on the way."""
        passed = self.buffer[self.position : position]
        self.position = position
        self.line += passed.count("\n")
        self.consumed += len(passed)
        return passed

    def _read_more(self) -> bool:
        """Extend the buffer, and return whether the file had more."""
        unread = len(self.buffer) - self.position
        if unread > MAX_RECORD:
            raise too_long_error(self.path, self.line)
        # The buffer doubles, so that parsing a long value again after each read takes linear time.
        more = self.file.read(min(max(_READ_SIZE, unread), MAX_RECORD + 1 - unread))
        if more:
            self.buffer = self.buffer[self.position :] + more
            self.position = 0
        return bool(more)

    def _error(self, line: int, cause: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {cause}.")
