"""From packed rows to the micro-batches of one step on one rank.

A step's rows follow from the seed and the step number alone. So there is no loader, and no loader
state to save.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from packtrain import patches
from packtrain.data import images
from packtrain.data.rows import Row, first_image, join, split_row
from packtrain.distributed import World

_T = TypeVar("_T")
_Item = TypeVar("_Item", covariant=True)
# Splits rows into the smallest parts that may go to different micro-batches.
Units = Callable[[list[Row]], list[Row]]

# FSDP makes every micro-batch a collective. So a rank that is short of rows runs this one, which
# supervises nothing.
_DUMMY_ROW = {
    "input_ids": [0, 0],
    "labels": [-100, -100],
    "seq_lengths": [2],
    "example_ids": [0],
    "source_ids": [0],
}


class _Indexable(Protocol[_Item]):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> _Item: ...


@dataclass(eq=False)
class ImageTokens:
    """The ids of a micro-batch that has images, on the host. A model gets it as `images`."""

    ids: np.ndarray  # (T,)
    sequences: list[np.ndarray]  # whole, with any shared prefix
    lengths: patches.Lengths
    # What each model's Vision has derived from these.
    prepared: dict[object, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Ids stand for an image only while it is held.
        self.held = [images.find(first_id) for first_id in images.first_ids(self.ids)]


@dataclass(eq=False)
class Batch:
    """One micro-batch of a causal model: T tokens, which predict N targets in E examples."""

    inputs: patches.Inputs  # the model's: model(**batch.inputs)

    # For each target, (N,).
    targets: Tensor  # its token
    at: Tensor  # which of the T hidden states predicts it
    weights: Tensor  # how much its loss counts: 1, unless a script changes it
    examples: Tensor  # its example, from 0 to E - 1
    positions: Tensor  # its place in that example
    sequences: (
        Tensor  # its sequence in attention: its example, or without --block_diag_attn its row
    )

    # For each example, (E,).
    example_ids: Tensor  # its number in the data
    source_ids: Tensor  # the entry of --data that it came from
    columns: dict[str, Tensor] = field(default_factory=dict)  # its --extra_columns

    # Targets inside a shared prefix repeat, and are computed once.
    # targets[distinct][copies] equals targets.
    distinct: Tensor | None = None
    copies: Tensor | None = None

    # Numbers that a script gave each token, (N,).
    per_target: dict[str, Tensor] = field(default_factory=dict)

    # Which text of a pair each token is from, (1, T), if the rows say so as BERT's do.
    token_types: Tensor | None = None

    def sum_by_example(self, values: Tensor) -> Tensor:
        """Add up one value for each target (N,) to one sum for each example (E,)."""
        return values.new_zeros(len(self.example_ids)).index_add(0, self.examples, values)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("targets", "at"):  # new ones need not repeat where the old ones did
            self.distinct = None
            self.copies = None
        super().__setattr__(name, value)


@dataclass
class Step(Generic[_T]):
    """The data of one optimizer step."""

    batches: list[_T]  # this rank's micro-batches
    targets: int  # supervised tokens, on all ranks
    tokens: int  # on all ranks, with shared prefixes counted in full
    size: int = 0  # the rows to a micro-batch that it was cut for
    remake: Callable[[], "Step[_T]"] | None = None  # makes it again, at the batcher's present size

    @property
    def shared(self) -> int:
        """The tokens that this rank did not have to compute."""
        count = 0
        for batch in self.batches:
            if isinstance(batch, Batch) and "key_index" in batch.inputs:
                count += len(batch.inputs["key_index"]) - batch.inputs["input_ids"].numel()
        return count

    def freeze(self) -> None:
        """Never cut it again, since its micro-batches now hold values that would be lost."""
        self.remake = None

    def recut(self, size: int) -> None:
        """Cut the step again, in place, if the size of a micro-batch has changed since."""
        if self.remake is None or self.size == size:
            return
        fresh = self.remake()
        for item in dataclasses.fields(self):
            if item.name != "remake":
                setattr(self, item.name, getattr(fresh, item.name))


# ---------------------------------------------------------------- rows


def step_rows(rows: int, step: int, batch_size: int, seed: int) -> list[int]:
    """The row numbers of a step, which counts from 1. An epoch's last step may be short."""
    steps_per_epoch = math.ceil(rows / batch_size)
    epoch, index = divmod(step - 1, steps_per_epoch)
    order = _shuffled(rows, seed, epoch)
    return order[index * batch_size : (index + 1) * batch_size].tolist()


def rows_of_step(items: _Indexable[_T], step: int, batch_size: int, seed: int) -> list[_T]:
    """The rows that step_rows() numbers. The items may also be prompts."""
    return [items[index] for index in step_rows(len(items), step, batch_size, seed)]


@functools.lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen, so a run resumes in the same order under any later numpy.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(rows)


def example(
    input_ids: Sequence[int] | np.ndarray,
    labels: Sequence[int] | np.ndarray,
    **numbers: float | Sequence[float],
) -> Row:
    """Make a row of one example.

    A single number goes to batch.columns, and a number for each token to batch.per_target.
    """
    length = len(input_ids)
    row = {
        "input_ids": np.array(input_ids),
        "labels": np.array(labels),
        "seq_lengths": np.array([length]),
    }
    row |= {name: np.atleast_1d(values) for name, values in numbers.items()}
    for name, values in row.items():
        is_single_number = len(values) == 1 and name != "labels"
        if len(values) != length and not is_single_number:
            raise ValueError(f"An example has {length} tokens and {len(values)} {name}.")
    return row


def pack(examples: Iterable[Row], row_length: int) -> list[Row]:
    """Lay examples into rows, in their order. A row of several, such as a pair, stays together."""
    groups: list[list[Row]] = []
    used = 0
    for part in examples:
        length = len(part["input_ids"])
        if not groups or used + length > row_length:
            groups.append([])
            used = 0
        groups[-1].append(part)
        used += length
    return [join(group) for group in groups]


def shortened(row: Row, start: int, end: int) -> Row:
    """Keep the row's first four groups, and of each example its first and its last tokens.

    An image is never cut, so the first tokens reach past the example's last image.
    """
    examples = split_row(_with_ids(row))
    group_ids = list(dict.fromkeys(part["example_ids"][0] for part in examples))[:4]
    kept = []
    for part in examples:
        if part["example_ids"][0] not in group_ids:
            continue
        length = len(part["input_ids"])
        last_image = np.flatnonzero(images.is_image(part["input_ids"])).max(initial=-2)
        head = min(max(start, last_image + 2), length)
        places = np.r_[:head, max(head, length - end) : length]
        per_token = [name for name in part if np.shape(part[name])[:1] == (length,)]
        cut = {name: part[name][places] for name in per_token}
        kept.append(part | cut | {"seq_lengths": np.array([len(places)])})
    return join(kept)


def supervised(row: Row, separate: bool) -> np.ndarray:
    """Mark the row's targets. With `separate`, its examples do not see each other."""
    mask = _is_target(row["labels"])
    starts = np.cumsum(row["seq_lengths"]) - row["seq_lengths"] if separate else 0
    mask[starts] = False  # nothing comes before these to predict them
    return mask


def _is_target(labels: np.ndarray) -> np.ndarray:
    """Which labels are tokens to predict. An image's never are."""
    return (labels != -100) & ~images.is_image(labels)


def count_tokens(rows: Iterable[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)


def _with_ids(row: Row) -> Row:
    """Give example_ids and source_ids to a row that a script made without them."""
    zeros = np.zeros(len(row["seq_lengths"]), np.int64)
    return row | {name: zeros for name in ("example_ids", "source_ids") if name not in row}


def _has_shape_of(row: Row, name: str, like: str) -> bool:
    """Whether row[name] is numbers in the shape of row[like]. A fork's rows may hold anything."""
    if name in ("input_ids", "labels"):
        return False
    values = np.asarray(row.get(name))
    return values.dtype.kind in "biuf" and values.shape == np.shape(row[like])


def _joined_numbers(rows: list[Row], like: str) -> Row:
    """Concatenate each key that has the shape of `like`, "seq_lengths" or "input_ids", in all."""
    names = [name for name in rows[0] if all(_has_shape_of(row, name, like) for row in rows)]
    return {name: np.concatenate([row[name] for row in rows]) for name in names}


# ---------------------------------------------------------------- micro-batches


def default_tokens(world: World) -> int:
    """The tokens in a micro-batch where nothing is known of the device's memory."""
    return 2048 if world.device.type == "cpu" else 8192


def split_across_ranks(rows: list[Row], ranks: int, size: int) -> list[list[list[Row]]]:
    """Give each rank equally many micro-batches of up to `size` rows, with about equal tokens."""
    by_rank = []
    for share in rank_shares(rows, ranks):
        by_rank.append([share[start : start + size] for start in range(0, len(share), size)])
    return _with_dummy_batches(by_rank, rows)


def rank_shares(rows: list[Row], ranks: int) -> list[list[Row]]:
    """Hand out the rows, longest first, there and back, so that no rank always leads."""
    shares: list[list[Row]] = [[] for _ in range(ranks)]
    longest_first = sorted(rows, key=lambda row: -len(row["input_ids"]))
    for index, row in enumerate(longest_first):
        turn, rank = divmod(index, ranks)
        if turn % 2:
            rank = ranks - 1 - rank
        shares[rank].append(row)
    return shares


def _with_dummy_batches(by_rank: list[list[list[Row]]], rows: list[Row]) -> list[list[list[Row]]]:
    """Fill each rank's micro-batches up to the same count. A dummy has the keys of `rows`."""
    dummy = {}
    if rows:
        for name in rows[0]:
            is_per_example = _has_shape_of(rows[0], name, "seq_lengths")
            dummy[name] = np.array([0] if is_per_example else [0, 0])
    dummy |= {name: np.array(values) for name, values in _DUMMY_ROW.items()}
    count = max(map(len, by_rank))
    return [own + [[dummy]] * (count - len(own)) for own in by_rank]


@dataclass
class Batcher:
    """Cuts a step's rows into this rank's micro-batches. The memory plan sets its sizes."""

    world: World
    collator: patches.PackingCollator
    size: int  # rows in a micro-batch
    grow: bool = False  # take more rows than that, when shared prefixes leave room for them
    one_by_one: bool = False  # one example a micro-batch, for stock attention
    row_length: int | None = None  # a micro-batch then has the room of `size` full rows
    shared_cost: float = 1 / 16  # the room that a shared token takes: it keeps a key and a value
    enough: int | None = None  # tokens after which to cut, where little is shared
    # The models' work on the host for a micro-batch with images, which else waits for its pass.
    prepare_images: Callable[[ImageTokens], None] | None = None

    def __call__(
        self,
        rows: list[Row],
        collate: Callable[[list[Row]], Batch] | None = None,
        units: Units | None = None,
    ) -> Step[Batch]:
        """Make a step of these rows, with this rank's micro-batches on its device.

        A method may give its own `collate`, in place of self.collate, and its own `units` if some
        examples must stay in one micro-batch.
        """
        size = self.size  # read once: this runs in a thread, and the size may fall meanwhile
        make_batch = collate or self.collate
        groups = self.cut(rows, size, units)[self.world.dp_rank]
        separate = self.collator.block_diag_attn
        return Step(
            batches=[to_device(make_batch(group), self.world.device) for group in groups],
            targets=sum(int(supervised(row, separate).sum()) for row in rows),
            tokens=count_tokens(rows),
            size=size,
            remake=functools.partial(self, rows, collate, units),
        )

    def cut(self, rows: list[Row], size: int, units: Units | None = None) -> list[list[list[Row]]]:
        """The rows of each micro-batch of each rank.

        It goes by the rows alone, so all ranks reach the same count without talking.
        """
        ranks = self.world.dp_size
        units = units or self._sequences
        if self.one_by_one:
            return split_across_ranks(units(rows), ranks, 1)

        by_rows = split_across_ranks(rows, ranks, size)
        # A row that is longer than row_length only says which examples go to one rank.
        has_long_row = any(len(row["input_ids"]) > (self.row_length or math.inf) for row in rows)
        must_cut_rows = has_long_row or self.cuts_short(rows)
        may_save_batches = self.grow and len(by_rows[0]) > 1
        if not (must_cut_rows or may_save_batches):
            return by_rows

        budget = size * self.row_length if self.row_length else default_tokens(self.world)
        shares = rank_shares(rows, ranks)
        grouped = [self._group_by_prefix(units(share), budget) for share in shares]
        by_prefix = _with_dummy_batches(grouped, rows)
        if must_cut_rows or len(by_prefix[0]) <= len(by_rows[0]):
            return by_prefix
        return by_rows

    def cuts_short(self, rows: list[Row]) -> bool:
        """Whether a micro-batch of whole rows would have more than `enough` tokens."""
        return count_tokens(rows[: self.size]) > (self.enough or math.inf)

    def _group_by_prefix(self, units: list[Row], budget: int) -> list[list[Row]]:
        """Put units that start alike together, as many to a micro-batch as the budget allows.

        Those on one image are parted only if they alone are over the budget.
        """
        enough = self.enough or math.inf
        groups: list[list[Row]] = []
        used = math.inf
        for bundle in self._bundles(units):
            wanted = used + sum(self._room(unit, shared) for unit, shared in bundle)
            _, shared_with_last = bundle[0]
            is_cheap_to_cut = shared_with_last <= enough / 12  # a cut computes that prefix again
            if wanted > budget or (wanted > enough and is_cheap_to_cut):
                used = math.inf
            for unit, shared in bundle:
                used += self._room(unit, shared)
                if used > budget:
                    groups.append([])
                    used = len(unit["input_ids"])
                groups[-1].append(unit)
        return groups

    def _bundles(self, units: list[Row]) -> list[list[tuple[Row, int]]]:
        """Each unit of text alone, and those on one image together, with their shared tokens."""
        by_image: dict[int | None, list[Row]] = {}
        for unit in units:
            by_image.setdefault(first_image(unit), []).append(unit)
        texts = self._by_prefix(by_image.pop(None, []))
        return [[text] for text in texts] + [self._by_prefix(same) for same in by_image.values()]

    def _by_prefix(self, units: list[Row]) -> list[tuple[Row, int]]:
        """The units in sorted order, each with the tokens that it shares with the one before."""
        order, prefixes = patches.sort_by_prefix([unit["input_ids"] for unit in units])
        if not self.collator.share_prefixes:
            prefixes = [0] * len(order)
        return [(units[index], shared) for index, shared in zip(order, prefixes, strict=False)]

    def _room(self, unit: Row, shared: int) -> float:
        return len(unit["input_ids"]) - shared + shared * self.shared_cost

    def _sequences(self, rows: list[Row]) -> list[Row]:
        """What attention keeps apart: the examples, or without block_diag_attn the rows."""
        if not self.collator.block_diag_attn:
            return rows
        return [part for row in rows for part in split_row(row)]

    def collate(self, rows: list[Row]) -> Batch:
        """Make one micro-batch of these rows, on the host."""
        sequences = self._sequences([_with_ids(row) for row in rows])
        if self.collator.share_prefixes:
            # Take the collator's order, so that each example can be followed through it.
            order, _ = patches.sort_by_prefix([sequence["input_ids"] for sequence in sequences])
            sequences = [sequences[index] for index in order]
        inputs = self.collator(sequences)
        ids = inputs["input_ids"][0].numpy()
        if images.is_image(ids).any():
            whole = [np.asarray(sequence["input_ids"], np.int64) for sequence in sequences]
            inputs["images"] = ImageTokens(ids, whole, inputs["host_lengths"])
            if self.prepare_images:
                self.prepare_images(inputs["images"])
        per_example = _joined_numbers(sequences, like="seq_lengths")
        per_token = _joined_numbers(sequences, like="input_ids")
        token_types = per_token.get("token_type_ids")
        if token_types is not None and "key_index" in inputs:
            token_types = _of_computed_tokens(token_types, inputs["key_index"].numpy())
            if token_types is None:
                unshared = dataclasses.replace(self.collator, share_prefixes=False)
                return dataclasses.replace(self, collator=unshared).collate(rows)
        per_token = {name: values for name, values in per_token.items() if name not in per_example}

        # Places are counted over the examples' tokens, with any shared prefix written out.
        labels = inputs.pop("labels")[0].numpy()
        places = np.flatnonzero(_is_target(labels))  # (N,)
        lengths = per_example.pop("seq_lengths")  # (E,)
        ends = np.cumsum(lengths)
        examples = np.searchsorted(ends, places, side="right")
        arrays = {
            "targets": labels[places],
            "at": places - 1,
            "weights": np.ones(len(places), np.float32),
            "examples": examples,
            "positions": places - (ends - lengths)[examples],
            "sequences": np.searchsorted(inputs["cu_seq_lens_k"].numpy(), places, side="right") - 1,
            "example_ids": per_example.pop("example_ids"),
            "source_ids": per_example.pop("source_ids"),
        }
        if token_types is not None:
            arrays["token_types"] = token_types.astype(np.int64)[None]
        if "key_index" in inputs:  # some prefix is shared
            arrays["at"] = inputs["key_index"].numpy()[arrays["at"]]
            state_and_target = arrays["at"] * 2**32 + arrays["targets"]
            _, distinct, copies = np.unique(
                state_and_target, return_index=True, return_inverse=True
            )
            arrays |= {"distinct": distinct, "copies": copies}

        return Batch(
            inputs,
            columns={name: _as_floats(values) for name, values in per_example.items()},
            per_target={name: _as_floats(values[places]) for name, values in per_token.items()},
            **{name: torch.tensor(values) for name, values in arrays.items()},
        )


def _of_computed_tokens(values: np.ndarray, key_index: np.ndarray) -> np.ndarray | None:
    """From a value for each of K tokens to one for each of T. None if a shared token's differ."""
    computed = np.empty(key_index.max() + 1, values.dtype)
    computed[key_index] = values
    return computed if np.array_equal(computed[key_index], values) else None


def _as_floats(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def to_device(batch: _T, device: torch.device) -> _T:
    """Move a Batch, a dict or a tensor. A GPU gets it from pinned memory, without a wait."""
    moved: object = batch
    if isinstance(batch, Batch):
        names = [item.name for item in dataclasses.fields(batch)]
        moved = Batch(**{name: to_device(getattr(batch, name), device) for name in names})
    elif isinstance(batch, Mapping):
        moved = {name: to_device(value, device) for name, value in batch.items()}
    elif isinstance(batch, Tensor) and batch.is_cpu and device.type == "cuda":
        with torch.cuda.device(device):  # a new thread starts on device 0
            moved = batch.pin_memory().to(device, non_blocking=True)
    elif isinstance(batch, Tensor):
        moved = batch.to(device)
    return cast(_T, moved)


def prefetch(make: Callable[[int], _T], steps: Sequence[int]) -> Iterator[tuple[int, _T]]:
    """Yield (step, make(step)) for each step, while a thread makes the next."""
    if torch.backends.mps.is_available():  # two threads at once can crash it
        for step in steps:
            yield step, make(step)
        return

    with ThreadPoolExecutor(1) as thread:
        pending: list[Future[_T]] = [thread.submit(make, step) for step in steps[:1]]
        for index, step in enumerate(steps):
            if index + 1 < len(steps):
                pending.append(thread.submit(make, steps[index + 1]))
            yield step, pending.pop(0).result()
