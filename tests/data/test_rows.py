"""Assigning examples to rows and to splits, and mixing sources."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.data.rows import Rows, assign_splits, mix, plan_rows


@given(st.lists(st.integers(1, 40), min_size=1, max_size=200))
def test_no_row_overflows_and_none_is_left_with_room_for_a_later_example(lengths):
    lengths = np.array(lengths)
    rows = plan_rows(lengths, 40)
    sizes = np.bincount(rows, lengths)
    assert 0 < sizes.min() <= sizes.max() <= 40
    assert all(40 - size < lengths[rows > row].min() for row, size in enumerate(sizes[:-1]))


@pytest.mark.parametrize(("shortest", "typical", "spread"), [(20, 150, 0.9), (90, 120, 0.45)])
def test_instructions_fill_their_rows(shortest, typical, spread):
    drawn = np.random.default_rng(0).lognormal(np.log(typical), spread, 20_000)
    lengths = (shortest + drawn).astype(int).clip(1, 2048)
    row_count = plan_rows(lengths, 2048).max() + 1
    assert lengths.sum() / row_count / 2048 > 0.99


@given(st.lists(st.integers(0, 30), min_size=1, max_size=100), st.integers(0, 2**40))
def test_splits_keep_groups_whole_whatever_the_order(groups, seed):
    groups = np.array(groups, dtype=np.uint64)
    splits = assign_splits(groups, [0.8, 0.1, 0.1], seed)
    assert len(set(zip(groups, splits, strict=True))) == len(set(groups))
    assert (assign_splits(groups[::-1], [0.8, 0.1, 0.1], seed) == splits[::-1]).all()
    assert len(set(groups)) < 3 or set(splits) == {0, 1, 2}
    assert 1 not in assign_splits(groups, [0.5, 0, 0.5], seed)


def test_splits_have_their_shares_and_follow_the_seed():
    first, second = (assign_splits(np.arange(1000), [0.9, 0.07, 0.03], seed) for seed in (1, 2))
    assert np.bincount(first).tolist() == np.bincount(second).tolist() == [900, 70, 30]
    assert (first != second).sum() > 100


def numbered_rows(source, count):
    """Rows that each read as (source, index)."""
    return Rows(count, lambda index: (source, index), count, count, count, digest="")


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 9)), min_size=2, max_size=4))
def test_a_mixture_meets_its_weights_and_leaves_no_row_out(sources):
    parts = [numbered_rows(source, count) for source, (count, _) in enumerate(sources)]
    weights = [weight for _, weight in sources]
    mixed, _ = mix(parts, weights)
    seen = list(mixed)
    for part, weight in zip(parts, weights, strict=True):
        times = [seen.count(row) for row in part]
        assert 1 <= min(times) >= max(times) - 1
        assert abs(sum(times) - len(seen) * weight / sum(weights)) <= 2
