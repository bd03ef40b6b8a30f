"""Keep the examples on one image together: in one row, and in one split.

Examples that open with the same image share its tokens, so a row counts those once. Written out,
it may then hold more tokens than its length.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from packtrain.data.images import is_image


class _Group(NamedTuple):
    """Records on one image, which go into one row."""

    turn: int  # how many groups of that image come before it
    image: int
    records: list[int]
    length: int  # with shared prefixes counted once


def computed_length(examples: Iterable[np.ndarray]) -> int:
    """How many tokens these examples have, if each prefix that they share is counted once."""
    # In any lexical order, an example shares most with a neighbour.
    ordered = sorted(examples, key=np.ndarray.tobytes)
    length = sum(map(len, ordered))
    for previous, ids in itertools.pairwise(ordered):
        limit = min(len(previous), len(ids) - 1)  # the last token is always computed
        differences = np.flatnonzero(previous[:limit] != ids[:limit])
        length -= int(differences[0]) if len(differences) else limit
    return length


def plan_image_rows(
    first_images: np.ndarray,
    examples_of: Callable[[int], list[np.ndarray]],
    row_length: int,
    longest_row: int,
    max_group: int,
) -> tuple[list[list[int]], int]:
    """The records of each row, and the computed length of the longest row.

    `first_images` has a hash of each record's first image. `examples_of` gives a record's ids.

    Rows are filled in the order of those hashes. Best fit would sort them by length, which in data
    with one size of image and one question is to sort them by their answers.
    """
    order = np.argsort(first_images, kind="stable")
    _, starts = np.unique(first_images[order], return_index=True)
    groups = []
    for image, records in enumerate(np.split(order, starts)[1:]):
        parts = _divide(records.tolist(), examples_of, row_length, longest_row, max_group)
        groups += [_Group(turn, image, *part) for turn, part in enumerate(parts)]

    rows: list[list[int]] = []
    in_row: set[int] = set()
    used = 0
    longest = 0
    for group in sorted(groups):
        if not rows or used + group.length > row_length or group.image in in_row:
            rows.append([])
            in_row = set()
            used = 0
        rows[-1] += group.records
        in_row.add(group.image)
        used += group.length
        longest = max(longest, used)
    return rows, longest


def _divide(
    records: list[int],
    examples_of: Callable[[int], list[np.ndarray]],
    row_length: int,
    longest_row: int,
    max_group: int,
) -> list[tuple[list[int], int]]:
    """Divide one image's records into groups that fit a row, each with its computed length."""
    groups: list[tuple[list[int], int]] = []
    examples: list[np.ndarray] = []  # of the last group
    for record in records:
        own = examples_of(record)
        # Where rows may grow, an image that fills most of one gets half a row for its questions.
        image_tokens = int(is_image(own[0]).sum())
        room = min(max(row_length, image_tokens + row_length // 2), longest_row)
        members = groups[-1][0] if groups else []
        length = computed_length(examples + own)
        if 0 < len(members) < max_group and length <= room:
            groups[-1] = ([*members, record], length)
            examples += own
        else:
            groups.append(([record], computed_length(own)))
            examples = own
    return groups


class Relatives:
    """Images that appear in one record, directly or through others. --split keeps them together."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def join(self, images: Sequence[int]) -> None:
        """Note that the images with these hashes are in one record."""
        least, *others = sorted({self._root(image) for image in images})
        self._parents.update(dict.fromkeys(others, least))

    def groups(self, images: np.ndarray) -> np.ndarray:
        """For each image, the least hash among its relatives, whatever the order of the data."""
        return np.array([self._root(image) for image in images.tolist()], dtype=images.dtype)

    def _root(self, image: int) -> int:
        passed = []
        while image in self._parents:
            passed.append(image)
            image = self._parents[image]
        self._parents.update(dict.fromkeys(passed, image))  # so that the next search is short
        return image
