"""The keys of a record, at any depth. Every read goes through Fields, so what was never read can be named."""

import contextlib
import functools
import json
import math
from collections.abc import Iterator
from typing import cast

from records import MAX_RECORD, BadRecord, Json, column_key, parse_json

_EMPTY: tuple[Json, ...] = ("", [], {})  # as merged tables fill the spellings that a record does not use
plain_key = functools.lru_cache(4096)(column_key)


class Fields:
    """One object's values under their plain names, and the objects that were opened inside it."""

    def __init__(self, value: Json, what: str = "a record", path: str = "", outer: "Fields | None" = None) -> None:
        if not isinstance(value, dict):
            raise BadRecord(f"{what} must be an object with named fields, not {brief(value)}")
        self.raw, self.path, self.outer = value, path, outer
        self.values: dict[str, Json] = {plain_key(name): item for name, item in value.items()}
        if len(self.values) < len(value):
            raise BadRecord(f"two of the names {', '.join(map(str, value))} differ only in case or spacing")
        self.read: dict[str, None] = {}  # a set that keeps its order
        self.asked: set[str] = set()
        self.carried: set[str] = set()  # columns that go to the script as they are, and mean nothing to a reader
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

    def open(self, name: str, value: Json, what: str) -> "Fields":
        """An object that was found under this name. With no name, its keys are named as this object's own are."""
        value = as_object(value, what)
        if id(value) not in self.opened:
            self.opened[id(value)] = Fields(value, what, f"{self.path}{name}." if name else self.path, self)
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

    def column(self, path: str) -> tuple[str, list[str]]:
        """The column that a dotted path starts at, and the steps inside it."""
        name, *steps = [plain_key(path)] if plain_key(path) in self.values else plain_key(path).split(".")
        return name, steps

    def need(self, path: str) -> Json:
        """A column, or with dots something inside one: answers.text."""
        name, steps = self.column(path)
        owner = self.holder(name)
        owner.get(name)
        value = owner.values.get(name)
        for step in steps:
            items = value if isinstance(value, list) else [value]
            found = [owner.open(name, item, repr(name)).get(step) for item in items if item is not None]
            value = found if isinstance(value, list) else next(iter(found), None)
            name = f"{name}.{step}"
        if value is None:
            raise BadRecord(f"{path!r} is missing or null; its columns are {', '.join(self.values)}")
        return value

    def unread(self) -> Iterator[str]:
        """The dotted path of each key that was never read. No value under a name that was looked for loses nothing."""
        for spelled, (name, value) in zip(self.raw, self.values.items(), strict=True):
            if name not in self.read and not (name in self.asked and (is_null(value) or value in _EMPTY)):
                yield f"{self.path}{spelled}"
        for inner in self.opened.values():
            yield from inner.unread()


def is_null(value: Json) -> bool:
    """pandas writes an empty cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Json, name: str) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):  # a document in sentences
        value = " ".join(map(str, value))
    if isinstance(value, str):
        if len(value) > MAX_RECORD:
            raise BadRecord(f"{name!r} is over the limit of {MAX_RECORD:,} characters")
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    raise BadRecord(f"{name!r} must be text, not {brief(value)}")


def as_number(value: Json, name: str) -> float:
    """From a number, true or false, or a CSV cell. It must be finite in float32, as a batch holds it."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if abs(number := float(cast(str, value))) < 3e38:
            return number
    raise BadRecord(f"{name!r} must be a finite number, not {brief(value)}")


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
        return parse_json(value) if isinstance(value, str) else value
    except BadRecord as bad:
        raise BadRecord(f"{what}: {bad}") from None


def brief(value: Json) -> str:
    return "null" if value is None else repr(value)[:60]
