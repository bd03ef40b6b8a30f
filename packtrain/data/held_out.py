"""Keep held-out examples out of training: by whole documents, and without copies on both sides.

split_off() and find_copies() work on the cache's table of examples. without_copies() is for rows
that were packed apart from each other.
"""

import hashlib

import numpy as np

from packtrain import console
from packtrain.data.rows import Row, Rows, assign_splits, regroup, split_groups
from packtrain.flags.data import SPLITS

_TRAIN = SPLITS.index("train")
_LEAST_OF_A_SHARE = np.array([2 / 3, 1 / 4, 1 / 4])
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
        table["split"][own] = assign_splits(table["group"][own], shares, seed)
        if not _is_near(table[own], shares):
            _cut_books(table, own, shares)
    # A prompt or document that is in several sources goes where the first one put it.
    _, first, group = np.unique(table["group"][pool], return_index=True, return_inverse=True)
    table["split"][pool] = table["split"][pool[first[group]]]


def _is_near(entries: np.ndarray, shares: list[float]) -> bool:
    """Whether training has two thirds of the tokens asked for, and each other split a quarter."""
    tokens = np.bincount(entries["split"], entries["length"], minlength=len(SPLITS))
    return bool((tokens / tokens.sum() >= np.array(shares) * _LEAST_OF_A_SHARE).all())


def _cut_books(table: np.ndarray, own: np.ndarray, shares: list[float]) -> None:
    """Cut each document of a source that is larger than a whole split into contiguous ranges."""
    pieces = own[table["is_text"][own]]
    documents, counts = np.unique(table["group"][pieces], return_counts=True)
    smallest_split = len(own) * min(share for share in shares if share)
    is_book = (counts > smallest_split) & (counts >= np.count_nonzero(shares))
    for document in documents[is_book]:
        book = pieces[table["group"][pieces] == document]
        # As many pieces go to each split as usual, but in the book's order.
        splits = np.sort(assign_splits(np.arange(len(book)), shares, seed=0))
        table["split"][book] = splits
        table["group"][book] += splits  # each range is a group now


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
