"""Rows: how examples are planned into them, and how several sources' rows are mixed."""

import bisect
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from packtrain.console import UserError

# 1-D int64: input_ids and labels by token; seq_lengths, example_ids and source_ids by example.
# Any other key is one of --extra_columns, with a float for each example.
Row = dict[str, np.ndarray]


@dataclasses.dataclass
class Rows:
    """A split's rows, read one at a time from wherever they are mapped."""

    count: int
    read: Callable[[int], Row]
    examples: int
    tokens: int
    supervised: int
    digest: str  # of the content

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Row:
        return self.read(range(self.count)[index])

    def __iter__(self) -> Iterator[Row]:
        return map(self.read, range(self.count))


def plan_rows(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Each example's row, by best fit: a row takes the longest example that fits, until none does.

    That alone leaves gaps smaller than the shortest example, 1.4% of GSM8K's rows. So near its end, a row looks for
    two examples that fill it exactly.
    """
    order = np.argsort(lengths, kind="stable")
    sizes, firsts, counts = (
        a.tolist() for a in np.unique(lengths[order], return_index=True, return_counts=True)
    )
    waiting = {
        size: [first, first + count]
        for size, first, count in zip(sizes, firsts, counts, strict=True)
    }
    if sizes and sizes[-1] > capacity:
        raise ValueError(f"an example of {sizes[-1]} tokens can't fit a row of {capacity}")
    rows, row = np.empty(len(lengths), dtype=np.int64), 0
    while sizes:
        room = capacity
        while fits := bisect.bisect_right(sizes, room):
            size = sizes[fits - 1]
            if size < room <= min(2 * size, capacity - 1):
                half = bisect.bisect_right(sizes, room // 2)
                size = next(
                    (a for a in sizes[half : min(fits, half + 64)] if room - a in waiting), size
                )
            span = waiting[size]  # the examples of this size that are left, as places in `order`
            rows[order[span[0]]], room = row, room - size
            span[0] += 1
            if span[0] == span[1]:
                del waiting[size], sizes[bisect.bisect_left(sizes, size)]
        row += 1
    return rows


def assign_splits(groups: np.ndarray, shares: list[float], seed: int) -> np.ndarray:
    """0, 1 or 2 for each example, with each group whole. The order of the examples plays no part."""
    distinct, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # A seeded shuffle of the groups that needs no random generator, whose streams may change: SplitMix64.
    keys = distinct.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    order = np.argsort(keys, kind="stable")
    middles = (np.cumsum(sizes[order]) - sizes[order] / 2) / max(len(groups), 1)
    counts = np.bincount(np.searchsorted(np.cumsum(shares)[:2], middles), minlength=3)
    # A small share still gets a group, if another can spare one.
    for split in np.flatnonzero(shares):
        if counts[split] == 0 and counts.max() > 1:
            counts[counts.argmax()] -= 1
            counts[split] = 1
    splits = np.empty(len(distinct), dtype=np.uint8)
    splits[order] = np.repeat([0, 1, 2], counts)
    return splits[group_of]


def mix(parts: list[Rows], weights: list[float] | None = None) -> tuple[Rows, list[float]]:
    """The parts end to end, and how often each is repeated.

    Weights are shares of the rows. They are met by repeating rows, evenly, so that every row is still seen.
    """
    counts = [len(part) for part in parts]
    if weights:
        scale = max(count / weight for count, weight in zip(counts, weights, strict=True))
        if not math.isfinite(scale * sum(weights)) or scale * sum(weights) > 2**31:
            raise UserError(
                "--data_weights are so uneven that an epoch would have billions of rows."
            )
        counts = [
            max(count, round(scale * weight)) for count, weight in zip(counts, weights, strict=True)
        ]
    repeats = [count / len(part) for count, part in zip(counts, parts, strict=True)]
    if len(parts) == 1:
        return parts[0], repeats
    starts = [0, *itertools.accumulate(counts)]

    def read(index: int) -> Row:
        at = bisect.bisect_right(starts, index) - 1
        return parts[at].read((index - starts[at]) * len(parts[at]) // counts[at])

    def total(name: str) -> int:
        return round(
            sum(getattr(part, name) * repeat for part, repeat in zip(parts, repeats, strict=True))
        )

    digest = hashlib.sha256(repr([counts, [part.digest for part in parts]]).encode()).hexdigest()
    return Rows(
        starts[-1], read, total("examples"), total("tokens"), total("supervised"), digest
    ), repeats
