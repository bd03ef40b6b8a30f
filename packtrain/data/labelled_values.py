"""A label as its record states it, and what it means to a head with given labels.

Every label is first brought to one spelling as text, so that a table's cell and JSON agree.
"""

import contextlib
import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple, cast

from packtrain.console import nearest
from packtrain.data.class_ids import ClassId
from packtrain.data.labels import MULTI_LABEL, Labels
from packtrain.data.records import BadRecord, Cell, Json, brief, is_null, parse_cell

# The first of these that a record has is its label. SetFit's data sets name the class beside it.
LABEL_COLUMNS = ("label_text", "label_name", "label", "labels")
# Without those, a record must have just one of these.
OTHER_LABEL_COLUMNS = (
    *("class", "category", "sentiment", "intent", "topic", "emotion", "target", "gold_label"),
    *("tags", "categories", "score", "rating", "stars", "similarity", "is_duplicate"),
)
FOR_CLASSIFIER = "train_classifier.py learns labels"
HIDDEN = "-1"  # what the Hub's data sets have in place of a label
BOOLEANS = ("false", "true")
SEPARATOR = re.compile("[,;|]")  # between the labels in one cell
# A code such as 007 is a name.
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_NULL_CELLS = ("nan", "null", "#n/a")
_MAX_NAME = 1000  # characters
_MAX_NUMBER = 3e38  # it must be finite in float32, as a batch holds it


class Stated(NamedTuple):
    """A record's label: one text, or a list of them."""

    value: str | tuple[str, ...]
    declared: tuple[str, ...] = ()  # all the names that its column may have, if it says so

    def __str__(self) -> str:
        return brief(self.value if isinstance(self.value, str) else list(self.value))


def read_label(columns: Mapping[str, Json]) -> Stated:
    """The label in one column, or in several that each say yes or no."""
    if len(columns) > 1:
        return _read_switches(columns)
    [(column, value)] = columns.items()
    if isinstance(value, Cell):
        value = _parse_list(value)
    if isinstance(value, dict):
        return _read_switches(value)
    items = value if isinstance(value, list) else [value]
    declared = items[0].names if items and isinstance(items[0], ClassId) else ()
    texts = tuple(_spelling(item, column) for item in items)
    return Stated(texts if isinstance(value, list) else texts[0], declared)


def _parse_list(cell: Cell) -> Json:
    """A cell that prints a list or an object, as that. Any other is a name, such as [OTHER]."""
    words = cell.strip("[] ").split()
    if words and all(is_number(word) or word.lower() in BOOLEANS for word in words):
        return list(words)  # as numpy prints them
    with contextlib.suppress(BadRecord):
        return parse_cell(cell)
    if re.match(r"""[\[{]\s*['"\d]""", cell):
        raise BadRecord(f"its list of labels is cut off or damaged: {brief(cell)}")
    return cell


def _read_switches(columns: Mapping[str, Json]) -> Stated:
    names = []
    for name, value in columns.items():
        switch = as_switch(_spelling(value, name))
        if switch is None:
            raise BadRecord(f"{name!r} must be 0 or 1, or true or false, not {brief(value)}")
        if switch:
            names.append(name)
    return Stated(tuple(names), tuple(columns))


def _spelling(value: Json, column: str) -> str:
    """One label as text. 1, 1.0 and "1" are spelled alike, and so are true and "TRUE"."""
    if isinstance(value, ClassId) and str(value) != HIDDEN:
        if not 0 <= value < len(value.names):
            raise BadRecord(f"{column!r} is {value}, and it has {len(value.names)} classes")
        return value.names[value]
    text = unicodedata.normalize("NFC", str(value)).strip()
    if is_null(value) or text.lower() in _NULL_CELLS:
        raise BadRecord(f"{column!r} is missing or null")
    if not isinstance(value, str | int | float) or len(text) > _MAX_NAME:
        raise BadRecord(f"{column!r} must be a short name or a number, not {brief(value)}")
    if text.lower() in BOOLEANS:
        return text.lower()
    if isinstance(value, float) or is_number(text):
        if not abs(float(text)) < _MAX_NUMBER:
            raise BadRecord(f"{column!r} must be a finite number, not {brief(value)}")
        if re.fullmatch(r"[+-]?[0-9]+", text):  # a float would round a long one
            return str(int(text))
        if float(text).is_integer():
            return str(int(float(text)))
    return text


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def is_whole(text: str) -> bool:
    return is_number(text) and text.lstrip("-").isdecimal()


def as_switch(text: str) -> bool | None:
    """Whether a spelling says yes or no. None if it says neither."""
    return {"0": False, "false": False, "1": True, "true": True}.get(text)


def is_vector(stated: Stated) -> bool:
    """Whether it could have a 0 or a 1 for each label."""
    if stated.declared or isinstance(stated.value, str) or len(stated.value) < 2:
        return False
    return all(as_switch(item) is not None for item in stated.value)


def listed_labels(stated: Stated, vector: bool) -> tuple[str, ...]:
    """The labels in a list, in a `vector` of 0 and 1, or between the separators of a text."""
    if vector:
        return tuple(str(place) for place, item in enumerate(stated.value) if as_switch(item))
    if not isinstance(stated.value, str):
        return stated.value
    if stated.declared:
        return (stated.value,)
    parts = SEPARATOR.split(stated.value)
    return tuple(_spelling(part, "a label") for part in parts if part.strip())


def folded(name: str) -> str:
    """What two spellings of one name have in common."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return " ".join(plain.replace("_", " ").removesuffix(".").split())


class Targets:
    """Turns stated labels into what a head with these labels is to give. It raises BadRecord."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        names = labels.names
        self._index = {name: index for index, name in enumerate(names)}
        self._folded_index = {folded(name): index for index, name in enumerate(names)}
        self._has_numerals = any(map(is_number, names))
        self._is_unnamed = all(name in (str(i), f"LABEL_{i}") for i, name in enumerate(names))
        self.by_place: dict[str, str] = {}  # the numbers that were taken for a name, so far

    def of(self, stated: Stated, vector: bool | None = None) -> float | int | tuple[int, ...]:
        """A number, a class's index, or the sorted indices of several labels.

        `vector` says whether lists have a 0 or a 1 for each label. By default, its length tells.
        """
        if not self.labels.has_classes:
            return _as_number(stated)
        count = len(self.labels.names)
        if vector is None:
            vector = is_vector(stated) and len(stated.value) == count
        if vector:
            if len(stated.value) != count:
                raise BadRecord(f"its label {stated} is not a 0 or a 1 for each of {count} labels")
            indices = set(map(int, listed_labels(stated, vector)))
        elif self._is_one_name(stated):
            indices = {self._index_of(cast(str, stated.value), stated.declared)}
        else:
            names = listed_labels(stated, vector)
            indices = {self._index_of(name, stated.declared) for name in names}

        if self.labels.problem_type == MULTI_LABEL:
            return tuple(sorted(indices))
        if len(indices) != 1:
            raise BadRecord(f"it must have one label, and has {stated}")
        return indices.pop()

    def _is_one_name(self, stated: Stated) -> bool:
        takes_one = self.labels.problem_type != MULTI_LABEL
        return isinstance(stated.value, str) and (takes_one or stated.value in self._index)

    def _index_of(self, name: str, declared: tuple[str, ...]) -> int:
        names = self.labels.names
        index = self._index.get(name, self._folded_index.get(folded(name)))
        if index is not None:
            return index
        if name == HIDDEN:
            raise BadRecord(
                "its label is -1, which marks a hidden one. If it is a class, give it a name"
            )
        if not name:
            raise BadRecord("its label is blank")

        place = self._place_of(name, declared)
        if place is None or not 0 <= place < len(names):
            known = ", ".join(names)[:300]
            hint = nearest(name, names).rstrip("?")
            raise BadRecord(f"its label {brief(name)} is not among {known}{hint and '.' + hint}")
        if not self._is_unnamed:
            self.by_place[name] = names[place]
        return place

    def _place_of(self, name: str, declared: tuple[str, ...]) -> int | None:
        """The place that a label stands for, where only one side has names."""
        if declared:
            fits = self._is_unnamed and len(declared) == len(self.labels.names)
            return declared.index(name) if fits else None
        if self._has_numerals and not self._is_unnamed:
            return None
        if name in BOOLEANS and len(self.labels.names) == 2:
            return BOOLEANS.index(name)
        return int(name) if is_whole(name) else None


def _as_number(stated: Stated) -> float:
    """A score. A class that is not named by a number counts by its place."""
    text = stated.value
    if isinstance(text, str):
        if stated.declared and text not in stated.declared:
            raise BadRecord("its label is -1, which marks a hidden one")
        if not all(map(is_number, stated.declared)):
            return float(stated.declared.index(text))
        if text in BOOLEANS:
            return float(BOOLEANS.index(text))
        if is_number(text):
            return float(text)
    raise BadRecord(f"its label must be one number, such as 4.5, not {stated}")
