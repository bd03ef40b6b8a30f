"""Keep held-out examples out of training: by whole documents, and without copies on both sides.

The first two functions work on the cache's table of examples. The last is for rows that were packed
apart from each other.
"""

import hashlib

import numpy as np

from packtrain import console
from packtrain.data.rows import Row, Rows, assign_splits, regroup, split_groups
from packtrain.flags.data import SPLITS

_TRAIN = SPLITS.index("train")
# Ready rows are searched at every start, so their number is bounded. This takes some seconds.
_MOST_TOKENS_SEARCHED = 1 << 27


def split_off(table: np.ndarray, shares: list[float], seed: int) -> None:
    """Apply --split to the training examples, source by source, in place."""
    pool = np.flatnonzero(table["split"] == _TRAIN)
    if not len(pool):
        return
    sources = table["source"][pool]
    for source in np.unique(sources):
        own = pool[sources == source]
        groups = table["group"][own]
        has_too_few = len(np.unique(groups)) < np.count_nonzero(shares)
        if has_too_few and table["is_text"][own].all():
            table["split"][own] = _contiguous_splits(len(own), shares)
            table["group"][own] = groups + table["split"][own]  # each range is a group now
        else:
            table["split"][own] = assign_splits(groups, shares, seed)
    # A prompt or document that is in several sources goes where the first one put it.
    _, first, group = np.unique(table["group"][pool], return_index=True, return_inverse=True)
    table["split"][pool] = table["split"][pool[first[group]]]


def _contiguous_splits(count: int, shares: list[float]) -> np.ndarray:
    """The splits of a lone book's pieces: as many to each as usual, but in the book's order."""
    return np.sort(assign_splits(np.arange(count), shares, seed=0))


def find_copies(table: np.ndarray) -> np.ndarray:
    """Mark the training examples whose tokens are those of a held-out example."""
    is_training = table["split"] == _TRAIN
    return is_training & np.isin(table["digest"], table["digest"][~is_training])


def without_copies(held_out: Rows, training: Rows, split: str) -> Rows:
    """The held-out rows less the examples that are in the training rows.

    Rows that are ready are trained on as they are, so here the held-out side gives way.
    """
    if max(held_out.tokens, training.tokens) > _MOST_TOKENS_SEARCHED:
        console.notice(
            f"the {split} rows were packed apart from the training rows, which are too many to "
            "search for copies of them. Pack both in one command to have any copies dropped."
        )
        return held_out
    digests = [[_digest(group) for group in split_groups(row)] for row in held_out]
    wanted = {digest for of_row in digests for digest in of_row}
    copies: set[bytes] = set()
    for row in training:
        copies |= wanted.intersection(map(_digest, split_groups(row)))
    if not copies:
        return held_out

    plan = []
    for index, of_row in enumerate(digests):
        kept = [(index, place) for place, digest in enumerate(of_row) if digest not in copies]
        if kept:
            plan.append(kept)
    count = sum(map(len, digests)) - sum(map(len, plan))
    if not plan:
        raise console.UserError(
            f"Every {split} example is in the training data too. Give other data, or use --split."
        )
    console.say(f"  {count:,} × dropped from {split}: a copy of a training example")
    return regroup(held_out, plan)


def _digest(group: Row) -> bytes:
    return hashlib.blake2b(group["input_ids"].tobytes(), digest_size=16).digest()
