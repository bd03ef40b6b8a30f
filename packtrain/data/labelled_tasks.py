"""Decide the task and its labels from all the labels that the data states."""

import collections
import dataclasses
import re
from collections.abc import Collection

from packtrain.console import UserError
from packtrain.data.labelled_values import (
    BOOLEANS,
    HIDDEN,
    SEPARATOR,
    Stated,
    folded,
    is_number,
    is_vector,
    is_whole,
    listed_labels,
)
from packtrain.data.labels import MULTI_LABEL, PAIRS, REGRESSION, SINGLE_LABEL, Labels
from packtrain.data.records import BadRecord
from packtrain.flags.labels import ProblemType

_DECIMAL_COMMA = re.compile(r"-?\d+(,\d+)+")
_ENOUGH_TO_TELL = 20  # different names, from which most being unique shows free text


@dataclasses.dataclass
class Sighting:
    """Where a label was first found, and how often in all."""

    where: str
    count: int = 0


Seen = dict[Stated, Sighting]


def labels_of_pairs(known: Labels | None) -> Labels:
    if known and known.has_classes:
        raise _other_head(known, "The data is pairs, which need a head with one output")
    return Labels(PAIRS)


def decide_labels(seen: Seen, asked: ProblemType | None, known: Labels | None) -> Labels:
    """The labels of a head for this data. A head that is `known` keeps its own."""
    if known:
        problem_type = asked or (known.problem_type if known.has_classes else REGRESSION)
        labels = Labels(problem_type, known.names if known.has_classes else ())
        if labels.has_classes != known.has_classes:
            raise _other_head(known, f"--problem_type {asked} needs another head")
        return labels

    if all(label.value in ("", (), HIDDEN) for label in seen):
        raise UserError(
            f"{_first(seen)}: every label is blank, or is -1, which marks a hidden one. "
            "Name the column that has them with --label_column, or give another split."
        )
    stated = {label: sighting for label, sighting in seen.items() if label.value != ""}
    problem_type = asked or _guess_task(stated)
    if problem_type == REGRESSION:
        return Labels(REGRESSION)
    names = _declared_names(stated) or _found_names(stated, problem_type)
    if len(names) < 2:
        raise UserError(
            f"{_first(stated)}: the data has only one class, {', '.join(names)}. "
            "A classifier needs two. Is --label_column right, and is the data sorted by class?"
        )
    return Labels(problem_type, names)


def are_vectors(seen: Collection[Stated]) -> bool:
    """Whether the lists of labels all have a 0 or a 1 in the same number of places."""
    lists = [label for label in seen if isinstance(label.value, tuple) and not label.declared]
    return len({len(label.value) for label in lists}) == 1 and all(map(is_vector, lists))


def _other_head(known: Labels, problem: str) -> UserError:
    head = f"the labels {', '.join(known.names)[:200]}" if known.has_classes else "one output"
    return UserError(f"{problem}, and --model has one with {head}. Start from its base model.")


def _first(seen: Seen) -> str:
    return next(iter(seen.values())).where


def _ask(
    seen: Seen, label: Stated, doubt: str, *choices: ProblemType, remedy: str = "Give"
) -> UserError:
    return UserError(
        f"{seen[label].where}: its label is {label}, and {doubt}. "
        f"{remedy} --problem_type {' or '.join(choices)}."
    )


# The task.


def _guess_task(seen: Seen) -> ProblemType:
    lists = [label for label in seen if isinstance(label.value, tuple)]
    if not lists:
        return _task_of_values(seen)
    if len(lists) < len(seen):
        raise _ask(seen, lists[0], "other labels are no lists", MULTI_LABEL)

    vectors = are_vectors(lists)
    sizes = {len(listed_labels(label, vectors and is_vector(label))) for label in lists}
    if sizes == {1}:
        raise _ask(seen, lists[0], "every record has just one", SINGLE_LABEL, MULTI_LABEL)
    are_numbers = all(is_number(item) for label in lists for item in label.value)
    if are_numbers and len(sizes) == 1 and not (vectors or lists[0].declared):
        _refuse_fractions(seen)
        remedy = "If they are classes, give"
        raise _ask(seen, lists[0], "those may be scores", MULTI_LABEL, remedy=remedy)
    return MULTI_LABEL


def _task_of_values(seen: Seen) -> ProblemType:
    """The task of labels that are no lists."""
    if any(label.declared for label in seen):
        return SINGLE_LABEL
    by_text = {str(label.value): label for label in seen}
    numbers = [text for text in by_text if is_number(text)]
    names = [text for text in by_text if not is_number(text)]

    if names and all(map(_DECIMAL_COMMA.fullmatch, names)):
        doubt = "a number needs a point for its comma"
        remedy = "Replace it; or if it lists classes, give"
        raise _ask(seen, by_text[names[0]], doubt, MULTI_LABEL, remedy=remedy)
    if names and set(numbers) - {HIDDEN}:
        rarer = min(names, numbers, key=lambda texts: sum(seen[by_text[t]].count for t in texts))
        doubt = "the labels mix names and numbers"
        remedy = "Mend it; or if all are classes, give"
        raise _ask(seen, by_text[rarer[0]], doubt, SINGLE_LABEL, remedy=remedy)
    if not all(map(is_whole, numbers)):
        return REGRESSION
    if len(set(numbers) - {HIDDEN}) > 2:
        doubt = "whole numbers may be classes or scores"
        raise _ask(seen, by_text[numbers[0]], doubt, SINGLE_LABEL, REGRESSION)

    for name in names:
        parts = [part.strip() for part in SEPARATOR.split(name)]
        if len(parts) > 1 and any(part in by_text for part in parts):
            raise _ask(seen, by_text[name], "that may be several", SINGLE_LABEL, MULTI_LABEL)
    examples = sum(sighting.count for sighting in seen.values())
    if len(names) >= max(_ENOUGH_TO_TELL, 0.8 * examples):
        doubt = "nearly every record has its own"
        remedy = "For text, use train.py; if they are classes, give"
        raise _ask(seen, by_text[names[0]], doubt, SINGLE_LABEL, remedy=remedy)
    return SINGLE_LABEL


def _refuse_fractions(seen: Seen) -> None:
    for label, sighting in seen.items():
        items = label.value if isinstance(label.value, tuple) and not label.declared else ()
        if any(is_number(item) and not is_whole(item) for item in items):
            raise UserError(
                f"{sighting.where}: its label {label} is several scores, and a head learns one. "
                "Give one number, or a 0 or a 1 for each label."
            )


# The names.


def _declared_names(seen: Seen) -> tuple[str, ...]:
    """The longest list of names that a column declares. The others must agree with it by name."""
    orders = list(dict.fromkeys(label.declared for label in seen if label.declared))
    names = max(orders, key=len, default=())
    if all(order == names[: len(order)] for order in orders):
        return names
    for label, sighting in seen.items():
        items = [label.value] if isinstance(label.value, str) else label.value
        if not label.declared and any(is_whole(item) and item not in names for item in items):
            raise UserError(
                f"{sighting.where}: its label {label} has no name, and the other sources number "
                "their classes differently. Give it by name."
            )
    return names


def _found_names(seen: Seen, problem_type: ProblemType) -> tuple[str, ...]:
    """The sorted labels of all splits."""
    _refuse_fractions(seen)
    if are_vectors(seen):
        count = next(len(label.value) for label in seen if is_vector(label))
        return tuple(map(str, range(count)))

    places: dict[str, str] = {}
    for label, sighting in seen.items():
        if isinstance(label.value, str) and problem_type == SINGLE_LABEL:
            places.setdefault(label.value, sighting.where)
            continue
        try:
            for name in listed_labels(label, vector=False):
                places.setdefault(name, sighting.where)
        except BadRecord:
            continue  # it is reported when it is given its target
    places.pop("", None)
    if _has_hidden(places):
        del places[HIDDEN]
    _refuse_near_copies(places)
    return tuple(sorted(places, key=float if all(map(is_number, places)) else None))


def _has_hidden(names: Collection[str]) -> bool:
    """Whether -1 is there and is no class, as it is beside 1 alone, or on a scale from -2."""
    negative = [name for name in names if is_number(name) and float(name) < 0]
    return negative == [HIDDEN] and set(names) != {HIDDEN, "1"}


def _refuse_near_copies(places: dict[str, str]) -> None:
    """Refuse two spellings that are likely one class. `places` says where each name was found."""
    spellings = collections.defaultdict(list)
    for name in places:
        spellings[str(BOOLEANS.index(name)) if name in BOOLEANS else folded(name)].append(name)
    for first, *others in spellings.values():
        if others:
            raise UserError(
                f"{places[others[0]]}: its label is {others[0]!r}, and {places[first]} has "
                f"{first!r}. Spell them alike, or if they are two classes, further apart."
            )
