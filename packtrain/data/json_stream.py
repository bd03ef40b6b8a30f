"""Stream a JSON file of any size through ijson, into the values that parse_json would give.

ijson's own objects will not do: they hide a repeated key, and pass over a value of another shape.
"""

import contextlib
import decimal
import re
import sys
from collections.abc import Iterator
from typing import cast

import ijson

from packtrain.console import UserError
from packtrain.data.file_streams import TextFile, too_long_error
from packtrain.data.records import (
    MAX_DEPTH,
    MAX_RECORD,
    TOO_DEEP,
    TOO_MANY_DIGITS,
    BadRecord,
    Json,
    parse_json,
    repeated_key_error,
)

Event = tuple[str, Json | decimal.Decimal]  # such as ("map_key", "text") or ("start_array", None)

_READ_SIZE = 1 << 16  # the fewest characters that are read at a time
_OPENING = ("start_map", "start_array")
_CLOSING = ("end_map", "end_array")
_DEPTH_CHANGE = dict.fromkeys(_OPENING, 1) | dict.fromkeys(_CLOSING, -1)

# ijson refuses NaN, which pandas writes for an empty cell, and it respells an exponent. Such a
# member passes through it as text, in an object with this one key.
_SPELLED = "packtrain: number"
_ODD_NUMBER = re.compile(
    r'":(?<=[^\s\\\[{,:]":)\s*'  # the end of a key: no other quote follows such a character
    r"(NaN|-?(?:Infinity|(?:0|[1-9]\d*+)(?:\.\d++)?[eE][-+]?\d+|0\.0{6}\d+))",
    re.ASCII,
)
# ijson turns half of a surrogate pair into "?". Only such a half is matched as the group.
_HALF_PAIR = re.compile(
    r"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
_UNDECODED = re.compile("[\udc80-\udcff]+")
# An integer that is too long for Python crashes ijson's C code.
_LONGEST_INTEGER = sys.get_int_max_str_digits() or MAX_RECORD
_LONG_INTEGER = re.compile(rf"[:,\[]\s*-?(\d{{{_LONGEST_INTEGER + 1},}})(?=\s*(?:[,\]}}]|\Z))")


class JsonStream:
    """One pass over a file's JSON events, from which the caller reads a value at a time."""

    def __init__(self, file: TextFile) -> None:
        self.file = file
        self.events: Iterator[Event] = ijson.basic_parse(
            ijson.from_iter(self._chunks()), multiple_values=True
        )
        self.suffix = ""  # follows a record's number in its place, such as " of 'data'"
        self.count = 0  # of the records that are read
        self.unfinished = 0  # characters that were read since the last record ended
        self.fault: BadRecord | None = None  # of the value that is being read

    @property
    def where(self) -> str:
        """The place of the record that comes next."""
        return f"{self.file.path}, record {self.count + 1}{self.suffix}"

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turn a syntax error into a UserError that names its record."""
        try:
            yield
        except RecursionError:
            raise UserError(f"{self.where}: {TOO_DEEP}.") from None
        except decimal.InvalidOperation:
            raise UserError(f"{self.where}: {TOO_MANY_DIGITS}.") from None
        except ijson.JSONError as error:
            raise UserError(f"{self.where}: {self.fault or _describe(error)}.") from None

    def records(self, events: Iterator[Event]) -> Iterator[tuple[str, Json | BadRecord]]:
        """Yield the values that start with these events, each with its place."""
        for kind, scalar in events:
            yield self.where, self.value(kind, scalar)
            self.count += 1
            self.unfinished = 0

    def entries(self) -> Iterator[Event]:
        """Yield the first event of each entry of the array or object that has just opened.

        The caller reads the rest of each entry.
        """
        for event in self.events:
            if event[0] in _CLOSING:
                return
            yield event

    def members(self) -> Iterator[tuple[str, Event]]:
        """Yield each key of the object that comes next, and the first event of its value."""
        next(self.events)
        for _, key in self.entries():
            yield cast(str, key), next(self.events)

    def skip_records(self) -> None:
        """Pass over the array that has just opened, without building its items."""
        depth = 0
        for kind, _ in self.events:
            depth += _DEPTH_CHANGE.get(kind, 0)
            if depth < 0:
                break
            if depth == 0:
                self.count += 1
                self.unfinished = 0
                self.fault = None

    def value(self, kind: str, scalar: Json | decimal.Decimal) -> Json | BadRecord:
        """Read the value that starts with this event."""
        value = self._build(kind, scalar, depth=1)
        fault, self.fault = self.fault, None
        return fault or value

    def _build(self, kind: str, scalar: Json | decimal.Decimal, depth: int) -> Json:
        if kind not in _OPENING:
            return parse_json(str(scalar)) if isinstance(scalar, decimal.Decimal) else scalar
        if depth > MAX_DEPTH:
            self.fault = BadRecord(TOO_DEEP)
        return self._build_object(depth) if kind == "start_map" else self._build_array(depth)

    # These two take the commonest scalars as they are, since a call for each would double the time.

    def _build_object(self, depth: int) -> Json:
        members: dict[str, Json] = {}
        for kind, key in self.events:
            if kind == "end_map":
                break
            assert isinstance(key, str)
            if key in members:
                self.fault = repeated_key_error(key)
            kind, value = next(self.events)
            members[key] = value if type(value) is str else self._build(kind, value, depth + 1)
        return parse_json(cast(str, members[_SPELLED])) if _SPELLED in members else members

    def _build_array(self, depth: int) -> Json:
        items: list[Json] = []
        for kind, item in self.events:
            if type(item) is int:
                items.append(item)
            elif kind == "end_array":
                break
            else:
                items.append(self._build(kind, item, depth + 1))
        return items

    def _chunks(self) -> Iterator[bytes]:
        """Yield the text in UTF-8, with a digit in place of whatever ijson can't be given.

        ijson asks for more only when all its events are used. So a fault that is set between two
        chunks is that of the value in which it lies.
        """
        for text in self._texts():
            text = _ODD_NUMBER.sub(rf'": {{"{_SPELLED}": "\1"}}', text)
            position = 0
            for start, end, fault in sorted(self._faults(text), key=lambda found: found[0]):
                if start > position:
                    yield text[position:start].encode()
                self.fault = fault
                yield b"1"
                position = end
            if position < len(text):
                yield text[position:].encode()

    def _texts(self) -> Iterator[str]:
        """Yield the text in pieces that are cut before a comma or a brace, so inside no pattern."""
        rest = ""
        with self.file.open() as text:
            # The pieces grow, since ijson scans an unfinished string again with each.
            while more := text.read(max(_READ_SIZE, self.unfinished // 4)):
                if self.unfinished > MAX_RECORD:
                    raise too_long_error(self.where)
                self.unfinished += len(more)
                piece = (rest + more).replace("\n\ufeff", "\n")  # files joined with cat
                cut = max(piece.rfind(","), piece.rfind("}"), 0)
                rest = piece[cut:]
                yield piece[:cut]
        yield rest

    def _faults(self, text: str) -> Iterator[tuple[int, int, BadRecord]]:
        """Yield the start and end of each stretch that makes its record a bad one, and why."""
        if self.file.decoding_error(text):
            for match in _UNDECODED.finditer(text):
                yield *match.span(), cast(BadRecord, self.file.decoding_error(match[0]))
        if "\\ud" in text or "\\uD" in text:
            for match in _HALF_PAIR.finditer(text):
                if match[1]:
                    cause = f"{match[0]} is half of a surrogate pair, and not text. Remove it"
                    yield (
                        *match.span(),
                        BadRecord(cause),
                    )
        # So long a number fills all of a row of samples, which spares most pieces the search.
        if re.search(r"\d{16}", text[:: _LONGEST_INTEGER // 16]):
            for match in _LONG_INTEGER.finditer(text):
                yield *match.span(1), BadRecord(TOO_MANY_DIGITS)


def _describe(error: Exception) -> str:
    """The cause of one of ijson's errors, whose text has the cause and then a line of the file."""
    text = error.args[0]
    if isinstance(text, bytes):  # the line was cut inside a character
        text = text.decode(errors="ignore")
    cause, _, rest = str(text).partition("\n")
    if "premature EOF" in cause:
        return "the JSON is never closed, so the file is cut off"
    cause = cause.rpartition("error: ")[2].rstrip(".")
    near = rest.partition("\n")[0].strip()
    remedy = ""
    if "invalid character inside string" in cause:
        remedy = ". In a string, write a newline as \\n and a tab as \\t"
    elif "NaN" in near or "Infinity" in near:
        remedy = ". Write null for NaN and Infinity"
    elif re.search("unallowed token|invalid object key|I expect", cause):
        remedy = ". Look for a comma that is stray or missing"
    return f"not valid JSON ({cause}), near {near!r}{remedy}"
