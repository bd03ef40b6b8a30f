"""One file to plain records, each with the place it came from, and a record to its fields.

No schema is inferred, so no value is altered. Every read goes through Fields, so what was never read can be named.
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

MAX_RECORD = 16 << 20  # characters
_MAX_DEPTH = 64
# Keys under which an object lists records.
WRAPPERS = ("data", "records", "rows", "examples", "items")
# As merged tables fill the spellings that a record does not use.
_EMPTY: tuple[object, ...] = ("", [], {})
# numpy leaves out the commas between items, and wraps an inner list in array(..., dtype=object).
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY = re.compile(
    rf"(?P<end>(?:{_QUOTED}|[]}})])(?=\s+['\"[{{a]))|(?P<text>{_QUOTED})|array(?=\()|,\s*dtype=[^)]+"
)

Json: TypeAlias = dict[str, "Json"] | list["Json"] | str | int | float | bool | None


class BadRecord(Exception):
    """One record can't be used. Readers yield it in the record's place, so that the caller may skip it."""


class Block(dict[str, Any]):
    """A record that holds part of a text file, which may be too large to tokenize at once."""

    first = last = True


class Record(dict[str, Json]):
    """A record, with what else its file says of it."""

    def __init__(
        self, fields: dict[str, Json], as_stored: Json = None, wrapper: Json = None
    ) -> None:
        super().__init__(fields)
        self.as_stored = as_stored  # if its names or nulls were tidied for the readers
        # The other keys of {"version": 2, "data": [...]}, to be read or named.
        self.wrapper = wrapper


class Cell(str):
    """A table's cell that starts as a list or an object would. It has no other way to hold one."""


Located = tuple[str, Json | BadRecord]  # "file, line 3", and what is there


def as_record(value: Json | BadRecord) -> Json | BadRecord:
    """A bare list is a conversation, and a bare string a document, unless it is a record encoded twice."""
    if isinstance(value, str):
        return parse_json(value) if re.match(r'\{\s*"[^"]*"\s*:', value) else {"text": value}
    return {"messages": value} if isinstance(value, list) else value


@functools.lru_cache(4096)
def column_key(name: object) -> str:
    """'Prompt Text ' and 'prompt_text' name the same column."""
    return "_".join(str(name).lower().replace("-", " ").split())


class _Number(float):
    """Keeps its spelling, since 1.50 may be wanted as text."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def _unique(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    if len(record := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise BadRecord(f"the key {key!r} appears twice")
    return record


_DECODER = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_unique, strict=False)
TOO_DEEP = f"it is nested more than {_MAX_DEPTH} levels deep"


def parse_json(text: str) -> Json:
    try:
        level = [value := _DECODER.decode(text)]
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRecord(
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        ) from None
    except ValueError:
        raise BadRecord("a number has too many digits") from None
    if text.count("{") + text.count("[") > _MAX_DEPTH and isinstance(value, dict | list):
        for _ in range(_MAX_DEPTH):
            children = (node.values() if isinstance(node, dict) else node for node in level)
            level = [
                child for nodes in children for child in nodes if isinstance(child, dict | list)
            ]
        if level:
            raise BadRecord(TOO_DEEP)
    return value


def without_nulls(value: Json, inside: bool = False) -> Json:
    """Arrow gives each object every key that any other has, as a null."""
    if isinstance(value, dict):
        return {
            key: without_nulls(item, True)
            for key, item in value.items()
            if item is not None or not inside
        }
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [without_nulls(item, True) for item in value]
    return value


# The fields of a record.


class Fields:
    """One object's values under their plain names, and the objects that were opened inside it."""

    def __init__(
        self, value: dict[str, Json], path: str = "", outer: "Fields | None" = None
    ) -> None:
        self.raw, self.path, self.outer = value, path, outer
        self.values: dict[str, Json] = {column_key(name): item for name, item in value.items()}
        if len(self.values) < len(value):
            raise BadRecord(
                f"two of the names {', '.join(map(str, value))} differ only in case or spacing"
            )
        self.read: dict[str, None] = {}  # a set that keeps its order
        self.asked: set[str] = set()
        # Columns that go to the script as they are, and mean nothing to a reader.
        self.carried: set[str] = set()
        self.opened: dict[int, Fields] = {}
        self.notes: set[str] = outer.notes if outer else set()

    def first(self, *names: str) -> str | None:
        """The first of these spellings that has a value, or else an empty one. Looking is not reading."""
        self.asked.update(names)
        empty = None
        for name in names:
            if name in self.values and not is_null(value := self.values[name]):
                if value not in _EMPTY:
                    return name
                empty = empty or name
        return empty

    def get(self, *names: str) -> Json:
        if name := self.first(*names):
            self.read[name] = None
            return self.values[name]
        return None

    def text(self, *names: str) -> str:
        value = self.get(*names)
        return "" if value is None else as_text(value, names[0])

    def number(self, name: str) -> float:
        """From a number, true or false, or a CSV cell. It must be finite in float32, as a batch holds it."""
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if abs(number := float(cast(str, self.need(name)))) < 3e38:
                return number
        raise BadRecord(f"{name!r} must be a finite number, not {brief(self.need(name))}")

    def open(self, name: str, value: Json, what: str) -> "Fields":
        """An object that was found under this name. With no name, its keys are named as this object's own are."""
        value = as_object(value, what)
        if id(value) not in self.opened:
            self.opened[id(value)] = Fields(
                value, f"{self.path}{name}." if name else self.path, self
            )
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
        """The nearest object with one of these names, since a wrapper may hold what its records share."""
        found: Fields | None = self
        while found and not found.first(*names):
            found = found.outer
        return found or self

    @contextlib.contextmanager
    def optional(self, lenient: bool) -> Iterator[None]:
        """If `lenient`, columns that the block finds not to be what their names suggest stay unread."""
        before = (dict(self.read), dict(self.opened)) if lenient else None
        try:
            yield
        except BadRecord:
            if before is None:
                raise
            self.read, self.opened = before

    def steps(self, path: str) -> list[str]:
        """The column that a dotted path starts at, and the keys inside it."""
        return (
            [column_key(path)] if column_key(path) in self.values else column_key(path).split(".")
        )

    def need(self, path: str) -> Json:
        """A column, or with dots something inside one: answers.text."""
        name, *steps = self.steps(path)
        owner = self.holder(name)
        owner.get(name)
        value = owner.values.get(name)
        for step in steps:
            items = value if isinstance(value, list) else [value]
            found = [
                owner.open(name, item, repr(name)).get(step) for item in items if item is not None
            ]
            value = found if isinstance(value, list) else next(iter(found), None)
            name = f"{name}.{step}"
        if value is None:
            raise BadRecord(
                f"{path!r} is missing or null; its columns are {', '.join(self.values)}"
            )
        return value

    def unread(self) -> Iterator[str]:
        """The dotted path of each key that was never read. No value under a name that was looked for loses nothing."""
        for spelled, (name, value) in zip(self.raw, self.values.items(), strict=True):
            if name not in self.read and not (
                name in self.asked and (is_null(value) or value in _EMPTY)
            ):
                yield f"{self.path}{spelled}"
        for inner in self.opened.values():
            yield from inner.unread()


def is_null(value: Json) -> bool:
    """pandas writes an empty cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Json, name: str) -> str:
    # A document in sentences.
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " ".join(map(str, value))
    if isinstance(value, str):
        if len(value) > MAX_RECORD:
            raise BadRecord(f"{name!r} is over the limit of {MAX_RECORD:,} characters")
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    raise BadRecord(f"{name!r} must be text, not {brief(value)}")


def as_json(value: Json, name: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:  # Arrow has bytes and dates
        raise BadRecord(f"{name!r} can't be written as JSON ({error})") from None


def as_list(value: Json, what: str) -> list[Json]:
    """A list, from a list, one object, or the JSON of either, as a CSV cell has to hold it."""
    value = _from_json(value, what)
    if not isinstance(value, list | dict):
        raise BadRecord(f"{what} must be a list, not {brief(value)}")
    return value if isinstance(value, list) else [value]


def as_object(value: Json, what: str) -> dict[str, Json]:
    value = _from_json(value, what)
    if not isinstance(value, dict):
        raise BadRecord(f"{what} must be an object, not {brief(value)}")
    return value


def _from_json(value: Json, what: str) -> Json:
    try:
        return (
            parse_cell(value)
            if isinstance(value, Cell)
            else parse_json(value)
            if isinstance(value, str)
            else value
        )
    except BadRecord as bad:
        raise BadRecord(f"{what}: {bad}") from None


def parse_cell(cell: str) -> Json:
    """JSON; or a list or object as pandas and numpy print it. Nothing in it is run."""
    try:
        return parse_json(cell)
    except BadRecord:
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            literal = _NUMPY.sub(lambda m: m["end"] + "," if m["end"] else m["text"] or "", cell)
            return parse_json(json.dumps(ast.literal_eval(literal)))
        raise


def brief(value: Json) -> str:
    return "null" if value is None else repr(value)[:60]
