"""Records as plain JSON values: parsing them, converting their values, and reading their fields.

No types are inferred, so no value is altered. Every read of a field goes through `Fields`, so that
the keys that were never read can be reported.
"""

import ast
import collections
import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, TypeAlias, cast

Json: TypeAlias = dict[str, "Json"] | list["Json"] | str | int | float | bool | None

MAX_RECORD = 16 << 20  # characters
MAX_DEPTH = 64
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
TOO_MANY_DIGITS = "a number has too many digits"
# Keys under which an object lists records.
WRAPPERS = ("data", "records", "rows", "examples", "items")
# What merged tables put in the columns that a record does not use.
_EMPTY: tuple[object, ...] = ("", [], {})

# numpy leaves out the commas between items, and wraps an inner list in array(..., dtype=object).
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY_SYNTAX = re.compile(
    rf"(?P<end>(?:{_QUOTED}|[]}})])(?=\s+['\"[{{a]))"  # the end of an item that another follows
    rf"|(?P<text>{_QUOTED})"  # any other string, so that nothing inside it is matched
    r"|array(?=\()|,\s*dtype=[^)]+"  # the wrapping
)


class BadRecord(Exception):
    """One record can't be used. Readers yield this in its place, so that the caller may skip it."""


class Block(dict[str, Any]):
    """A record that holds part of a text file, which may be too large to tokenize at once."""

    first = True  # it starts the document
    last = True  # it ends the document


class Record(dict[str, Json]):
    """A record's fields, together with what else its file says about it."""

    def __init__(
        self, fields: dict[str, Json], as_stored: Json = None, wrapper: Json = None
    ) -> None:
        super().__init__(fields)
        # The record as the file has it, if its names were normalized or its nulls removed.
        self.as_stored = as_stored
        # The other keys of {"version": 2, "data": [...]}, to be read or else reported.
        self.wrapper = wrapper


class Cell(str):
    """A CSV cell that starts with [ or {, and so may be the text of a list or an object."""


Located = tuple[str, Json | BadRecord]  # a place such as "file, line 3", and what is there


def as_record(value: Json | BadRecord) -> Json | BadRecord:
    """Make an object of a bare list, which is a conversation, or of a string, which is a document.

    A string that holds a JSON object is a record that was encoded twice.
    """
    if isinstance(value, str):
        is_encoded_twice = re.match(r'\{\s*"[^"]*"\s*:', value)
        return parse_json(value) if is_encoded_twice else {"text": value}
    if isinstance(value, list):
        return {"messages": value}
    return value


@functools.lru_cache(4096)
def column_key(name: object) -> str:
    """Normalize a column's name, so that 'Prompt Text ' and 'prompt_text' are the same column."""
    return "_".join(str(name).lower().replace("-", " ").split())


# Parsing.


class _SpelledFloat(float):
    """A float that keeps its spelling, since 1.50 may be wanted as text."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def _object_with_unique_keys(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(repeated, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise repeated_key_error(repeated)
    return members


def repeated_key_error(key: str) -> BadRecord:
    """The error for an object that has this key twice, so that one of its values would be lost."""
    return BadRecord(f"the key {key!r} appears twice")


_DECODER = json.JSONDecoder(
    parse_float=_SpelledFloat, object_pairs_hook=_object_with_unique_keys, strict=False
)


def parse_json(text: str) -> Json:
    """Parse JSON, and raise BadRecord if it is invalid, repeats a key or is nested too deeply."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise BadRecord(f"not valid JSON ({cause} at column {error.colno})") from None
    except ValueError:
        raise BadRecord(TOO_MANY_DIGITS) from None
    # Counting the brackets spares most records the walk.
    if text.count("{") + text.count("[") > MAX_DEPTH and _is_too_deep(value):
        raise BadRecord(TOO_DEEP)
    return value


def _is_too_deep(value: Json) -> bool:
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children: list[Json] = []
        for container in containers:
            children += container.values() if isinstance(container, dict) else container
        containers = [child for child in children if isinstance(child, dict | list)]
    return bool(containers)


def parse_cell(cell: str) -> Json:
    """Parse a cell as JSON, or as a list or object that pandas or numpy printed. No code is run."""
    try:
        return parse_json(cell)
    except BadRecord:
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            literal = _NUMPY_SYNTAX.sub(_as_python_syntax, cell)
            return parse_json(json.dumps(ast.literal_eval(literal)))
        raise


def _as_python_syntax(match: re.Match[str]) -> str:
    """Replace a match of _NUMPY_SYNTAX: add the comma, keep the string, or drop the wrapping."""
    if match["end"]:
        return match["end"] + ","
    return match["text"] or ""


def without_nulls(value: Json, inside: bool = False) -> Json:
    """Remove the nulls of nested objects, since Arrow gives each every key that any other has.

    The value's own nulls are removed too if it is `inside` a record.
    """
    if isinstance(value, dict):
        return {
            key: without_nulls(item, inside=True)
            for key, item in value.items()
            if item is not None or not inside
        }
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [without_nulls(item, inside=True) for item in value]
    return value


# The fields of a record.


class Fields:
    """An object's values under their normalized names, and an account of which have been read.

    Methods that take several `names` take them as spellings of one field, the likeliest first.
    """

    def __init__(
        self, value: dict[str, Json], path: str = "", outer: "Fields | None" = None
    ) -> None:
        self.raw = value
        self.path = path  # such as "messages.", or "" for the record itself
        self.outer = outer
        self.values: dict[str, Json] = {column_key(name): item for name, item in value.items()}
        if len(self.values) < len(value):
            names = ", ".join(map(str, value))
            raise BadRecord(f"two of the names {names} differ only in case or spacing")
        self.read: dict[str, None] = {}  # a set that keeps its order
        self.asked: set[str] = set()  # the names that were looked for
        # Columns that go to the script as they are, and mean nothing to a reader.
        self.carried: set[str] = set()
        self.opened: dict[int, Fields] = {}  # the nested objects that were opened, by their id()
        self.notes: set[str] = outer.notes if outer else set()
        # The record is read as version 0.1.0 read it, for a run that began then.
        self.old_reading: bool = outer.old_reading if outer else False

    def first(self, *names: str) -> str | None:
        """The first name that has a value, or else an empty value. This does not mark it read."""
        self.asked.update(names)
        first_empty = None
        for name in names:
            if name in self.values and not is_null(self.values[name]):
                if self.values[name] not in _EMPTY:
                    return name
                first_empty = first_empty or name
        return first_empty

    def get(self, *names: str) -> Json:
        """Read a field. A missing one is None."""
        name = self.first(*names)
        if not name:
            return None
        self.read[name] = None
        return self.values[name]

    def text(self, *names: str) -> str:
        """Read a field as text. A missing one is empty."""
        value = self.get(*names)
        return "" if value is None else as_text(value, names[0])

    def number(self, name: str) -> float:
        """Read a number, a boolean or a CSV cell as a float."""
        value = self.need(name)
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(cast(str, value))
            if abs(number) < 3e38:  # it must be finite in float32, as a batch holds it
                return number
        raise BadRecord(f"{name!r} must be a finite number, not {brief(value)}")

    def open(self, name: str, value: Json, what: str) -> "Fields":
        """The fields of an object that was found under `name`, and that errors call `what`.

        With an empty name, its keys are reported as this object's own are.
        """
        value = as_object(value, what)
        if id(value) not in self.opened:
            path = f"{self.path}{name}." if name else self.path
            self.opened[id(value)] = Fields(value, path, outer=self)
        return self.opened[id(value)]

    def inside(self, *names: str) -> "Fields":
        """The object under one of these names; or this one, for formats that don't nest it."""
        name = self.first(*names)
        return self.open(name, self.get(name), repr(name)) if name else self

    def each(self, *names: str) -> list["Fields"]:
        """The objects that are listed under one of these names."""
        name = self.first(*names) or ""
        items = as_list(self.get(name) or [], repr(name))
        return [self.open(name, item, f"an item of {name!r}") for item in items]

    def holder(self, *names: str) -> "Fields":
        """The nearest object with one of these names, from this one outwards; or else this one.

        A wrapper may hold what its records share.
        """
        fields: Fields | None = self
        while fields and not fields.first(*names):
            fields = fields.outer
        return fields or self

    @contextlib.contextmanager
    def optional(self, lenient: bool) -> Iterator[None]:
        """If `lenient`, swallow a BadRecord from the block, and forget what the block read.

        This leaves columns unread that turn out not to be what their names suggest.
        """
        if not lenient:
            yield
            return
        read_before = dict(self.read)
        opened_before = dict(self.opened)
        try:
            yield
        except BadRecord:
            self.read = read_before
            self.opened = opened_before

    def steps(self, path: str) -> list[str]:
        """Split a dotted path into a column and the keys inside it, unless it names a column."""
        key = column_key(path)
        return [key] if key in self.values else key.split(".")

    def need(self, path: str) -> Json:
        """Read a column that must be there, or with dots, a value inside one: answers.text.

        A key inside a list of objects gives the list of their values.
        """
        name, *keys = self.steps(path)
        owner = self.holder(name)
        owner.get(name)  # marks it as read
        value = owner.values.get(name)
        for key in keys:
            if isinstance(value, list):
                items = [item for item in value if item is not None]
                value = [owner.open(name, item, repr(name)).get(key) for item in items]
            elif value is not None:
                value = owner.open(name, value, repr(name)).get(key)
            name = f"{name}.{key}"
        if value is None:
            columns = ", ".join(self.values)
            raise BadRecord(f"{path!r} is missing or null; its columns are {columns}")
        return value

    def unread(self) -> Iterator[str]:
        """Yield the dotted path of each key that was never read, here or in an opened object."""
        for spelling, (name, value) in zip(self.raw, self.values.items(), strict=True):
            if name in self.read:
                continue
            # Nothing is lost if a name that was looked for has no value.
            if name in self.asked and (is_null(value) or value in _EMPTY):
                continue
            yield f"{self.path}{spelling}"
        for inner in self.opened.values():
            yield from inner.unread()


# Converting values. `name` and `what` say in an error which value it was.


def is_null(value: Json) -> bool:
    """Whether a value is null or NaN, which is how pandas writes an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Json, name: str) -> str:
    """Text, from a string, a number, a boolean, or a document's list of sentences."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " ".join(map(str, value))
    if isinstance(value, str):
        if len(value) > MAX_RECORD:
            raise BadRecord(f"{name!r} is over the limit of {MAX_RECORD:,} characters")
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    raise BadRecord(f"{name!r} must be text, not {brief(value)}")


def as_json(value: Json, name: str) -> str:
    """The value written as JSON text."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:  # Arrow has bytes and dates
        raise BadRecord(f"{name!r} can't be written as JSON ({error})") from None


def as_list(value: Json, what: str) -> list[Json]:
    """A list, from a list, one object, or the text of either, as a CSV cell has to hold it."""
    value = _parse_if_text(value, what)
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        return [value]
    raise BadRecord(f"{what} must be a list, not {brief(value)}")


def as_object(value: Json, what: str) -> dict[str, Json]:
    """An object, from an object or its text."""
    value = _parse_if_text(value, what)
    if not isinstance(value, dict):
        raise BadRecord(f"{what} must be an object, not {brief(value)}")
    return value


def _parse_if_text(value: Json, what: str) -> Json:
    if not isinstance(value, str):
        return value
    try:
        return parse_cell(value) if isinstance(value, Cell) else parse_json(value)
    except BadRecord as error:
        raise BadRecord(f"{what}: {error}") from None


def brief(value: Json) -> str:
    """The start of a value, to quote in an error."""
    return "null" if value is None else repr(value)[:60]
