"""Packed rows: assigning examples to rows and to splits, and mixing the rows of several sources."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Container, Iterator

import numpy as np

from packtrain.console import UserError
from packtrain.data.images import is_image

# 1-D int64: input_ids and labels by token; seq_lengths, example_ids and source_ids by example.
# Any other key is one of --extra_columns, with a float for each example.
Row = dict[str, np.ndarray]

_Split = Callable[[Row], list[Row]]

_SHORTEST_TEXT = 128  # tokens, below which dividing rows cuts no text, to leave it some context
_PAIR_CANDIDATES = 64  # lengths that are tried when looking for two examples that fill a row


@dataclasses.dataclass
class Rows:
    """A split's rows, which are read one at a time from wherever they are stored."""

    count: int
    read: Callable[[int], Row]  # from a row's index
    examples: int
    tokens: int
    supervised: int  # tokens
    digest: str  # of the content

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Row:
        return self.read(range(self.count)[index])  # range checks the bounds, and takes negatives

    def __iter__(self) -> Iterator[Row]:
        return map(self.read, range(self.count))


def join(examples: list[Row]) -> Row:
    """Concatenate examples to one row."""
    return {
        name: np.concatenate([np.atleast_1d(part[name]) for part in examples])
        for name in examples[0]
    }


def split_row(row: Row) -> list[Row]:
    """Make a row of each example. A key that is neither per token nor per example goes to all."""
    token_count = len(row["input_ids"])
    example_count = len(row["seq_lengths"])
    per_token = [name for name in row if np.shape(row[name])[:1] == (token_count,)]
    per_example = [name for name in row if np.shape(row[name])[:1] == (example_count,)]

    examples = []
    start = 0
    for index, length in enumerate(row["seq_lengths"]):
        part = dict(row)
        part |= {name: row[name][index : index + 1] for name in per_example}
        part |= {name: row[name][start : start + length] for name in per_token}
        examples.append(part)
        start += length
    return examples


def split_groups(row: Row) -> list[Row]:
    """Make a row of each group that is never parted, such as a pair: neighbours with one id."""

    def record(example: Row) -> tuple[int, int]:
        return example["source_ids"][0], example["example_ids"][0]

    groups = itertools.groupby(split_row(row), record)
    return [join(list(examples)) for _, examples in groups]


def first_image(row: Row) -> int | None:
    """The first id of the row's first image, if it has any."""
    ids = np.asarray(row["input_ids"])
    of_images = ids[is_image(ids)]
    return int(of_images[0]) if len(of_images) else None


def split_between_images(row: Row) -> list[Row]:
    """As split_groups(), but neighbours that open with the same image stay together."""
    parts = []
    for image, neighbours in itertools.groupby(split_groups(row), first_image):
        groups = list(neighbours)
        parts += [join(groups)] if image else groups
    return parts


def split_text(row: Row, length: int) -> list[Row]:
    """Make a row of each piece of plain text, with those over `length` tokens cut evenly."""
    pieces = []
    for example in split_row(row):
        places = np.arange(len(example["input_ids"]))
        for part in np.array_split(places, math.ceil(len(places) / length)):
            tokens = {name: example[name][part] for name in ("input_ids", "labels")}
            pieces.append(example | tokens | {"seq_lengths": np.array([len(part)])})
    return pieces


def regroup(rows: Rows, plan: list[list[tuple[int, int]]], split: _Split = split_groups) -> Rows:
    """Make other rows of the same groups. `plan` lists a new row's as (old row, place in it)."""

    @functools.lru_cache(maxsize=64)
    def groups_of(index: int) -> list[Row]:
        return split(rows[index])

    def read(index: int) -> Row:
        return join([groups_of(old)[place] for old, place in plan[index]])

    digest = hashlib.sha256(repr([rows.digest, plan]).encode()).hexdigest()
    regrouped = Rows(len(plan), read, examples=0, tokens=0, supervised=0, digest=digest)
    for row in regrouped:
        regrouped.examples += len(row["seq_lengths"])
        regrouped.tokens += len(row["input_ids"])
        regrouped.supervised += int((row["labels"] != -100).sum())
    return regrouped


def divide(rows: Rows, capacity: int, cuts_text: bool = False) -> Rows:
    """Divide each row into rows of about `capacity` tokens: between its groups, or in its text."""
    split: _Split = split_between_images
    if cuts_text:
        split = functools.partial(split_text, length=max(capacity, _SHORTEST_TEXT))
    plan = []
    for index, row in enumerate(rows):
        lengths = np.array([len(group["input_ids"]) for group in split(row)])
        count = math.ceil(lengths.sum() / capacity)
        # With the groups laid end to end, each goes to the part that holds its middle.
        middles = np.cumsum(lengths) - lengths / 2
        parts = (middles / lengths.sum() * count).astype(int)
        for part in np.unique(parts):
            plan.append([(index, place) for place in np.flatnonzero(parts == part).tolist()])
    return regroup(rows, plan, split)


def plan_rows(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Each example's row, by best fit: a row takes the longest example that fits, until none does.

    That alone leaves gaps smaller than the shortest example, 1.4% of GSM8K's rows. So near its end,
    a row looks for two examples that fill it exactly.
    """
    order = np.argsort(lengths, kind="stable")
    distinct, starts, counts = np.unique(lengths[order], return_index=True, return_counts=True)
    # The lengths that still have examples, ascending; and where in `order` those examples are.
    sizes = distinct.tolist()
    next_place = dict(zip(sizes, starts.tolist(), strict=True))
    end_place = dict(zip(sizes, (starts + counts).tolist(), strict=True))
    if sizes and sizes[-1] > capacity:
        raise ValueError(f"an example of {sizes[-1]} tokens can't fit a row of {capacity}")

    row_of_example = np.empty(len(lengths), dtype=np.int64)
    row = 0
    while sizes:
        free = capacity
        while fitting := bisect.bisect_right(sizes, free):
            size = sizes[fitting - 1]
            is_near_end = size < free <= 2 * size and free < capacity
            if is_near_end:
                size = _longer_of_exact_pair(sizes, fitting, free, next_place) or size
            place = next_place[size]
            row_of_example[order[place]] = row
            free -= size
            if place + 1 < end_place[size]:
                next_place[size] = place + 1
            else:
                del next_place[size]
                del sizes[bisect.bisect_left(sizes, size)]
        row += 1
    return row_of_example


def _longer_of_exact_pair(
    sizes: list[int], fitting: int, free: int, available: Container[int]
) -> int | None:
    """One of the first `fitting` sizes that adds up to `free` with a shorter, available one."""
    first = bisect.bisect_right(sizes, free // 2)
    for size in sizes[first : min(fitting, first + _PAIR_CANDIDATES)]:
        if free - size in available:
            return size
    return None


def assign_splits(groups: np.ndarray, shares: list[float], seed: int) -> np.ndarray:
    """Each example's split, 0, 1 or 2, keeping each group whole. Their order plays no part."""
    distinct, group_of_example, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.argsort(_split_mix(distinct, seed), kind="stable")

    # With the shuffled groups laid end to end on [0, 1], each goes to the split at its middle.
    middles = (np.cumsum(sizes[order]) - sizes[order] / 2) / max(len(groups), 1)
    boundaries = np.cumsum(shares)[:2]
    groups_per_split = np.bincount(np.searchsorted(boundaries, middles), minlength=3)
    # A small share still gets a group, if another split can spare one.
    for split in np.flatnonzero(shares):
        if groups_per_split[split] == 0 and groups_per_split.max() > 1:
            groups_per_split[groups_per_split.argmax()] -= 1
            groups_per_split[split] = 1

    split_of_group = np.empty(len(distinct), dtype=np.uint8)
    split_of_group[order] = np.repeat([0, 1, 2], groups_per_split)
    return split_of_group[group_of_example]


def _split_mix(values: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64 hashes, to shuffle by. A random generator's stream may change between versions."""
    keys = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def mix(parts: list[Rows], weights: list[float] | None = None) -> tuple[Rows, list[float]]:
    """Lay the parts end to end, and return them with how often each is repeated.

    Weights are shares of the rows. They are met by repeating rows evenly, so that every row is
    still seen.
    """
    counts = [len(part) for part in parts]
    if weights:
        counts = _weighted_counts(counts, weights)
    repeats = [count / len(part) for count, part in zip(counts, parts, strict=True)]
    if len(parts) == 1:
        return parts[0], repeats
    starts = [0, *itertools.accumulate(counts)]

    def read(index: int) -> Row:
        i = bisect.bisect_right(starts, index) - 1
        return parts[i].read((index - starts[i]) * len(parts[i]) // counts[i])

    def total(amounts: list[int]) -> int:
        return round(sum(amount * repeat for amount, repeat in zip(amounts, repeats, strict=True)))

    content = repr([counts, [part.digest for part in parts]])
    mixed = Rows(
        count=starts[-1],
        read=read,
        examples=total([part.examples for part in parts]),
        tokens=total([part.tokens for part in parts]),
        supervised=total([part.supervised for part in parts]),
        digest=hashlib.sha256(content.encode()).hexdigest(),
    )
    return mixed, repeats


def _weighted_counts(counts: list[int], weights: list[float]) -> list[int]:
    """The fewest rows of each part that meet the weights and leave no row out."""
    pairs = list(zip(counts, weights, strict=True))
    scale = max(count / weight for count, weight in pairs)
    total = scale * sum(weights)
    if not math.isfinite(total) or total > 2**31:
        raise UserError("--data_weights are so uneven that an epoch would have billions of rows.")
    return [max(count, round(scale * weight)) for count, weight in pairs]
