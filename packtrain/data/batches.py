"""From packed rows to the micro-batches of step n on rank r. There is no loader, and so no loader state."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from packtrain import console, patches
from packtrain.data.rows import Row
from packtrain.distributed import World
from packtrain.flags.run import RunArguments


@dataclass(eq=False)
class Batch:
    """One micro-batch of a causal model: T tokens to compute, which predict N targets in E examples."""

    inputs: patches.Inputs  # the model's: model(**batch.inputs)

    # For each target, (N,).
    targets: Tensor  # its token
    at: Tensor  # which of the T hidden states predicts it
    weights: Tensor  # how much its loss counts: 1, unless a script changes it
    examples: Tensor  # its example, from 0 to E - 1
    positions: Tensor  # its place in that example
    # Its sequence in attention: its example, or without --block_diag_attn its row.
    sequences: Tensor

    # For each example, (E,).
    example_ids: Tensor  # its number in the data
    source_ids: Tensor  # the entry of --data that it came from
    columns: dict[str, Tensor] = field(default_factory=dict)  # its --extra_columns

    # Targets inside a shared prefix repeat, and are computed once: targets[distinct][copies] equals targets.
    distinct: Tensor | None = None
    copies: Tensor | None = None

    # (N,): numbers that a script gave each token
    per_target: dict[str, Tensor] = field(default_factory=dict)

    def sum_by_example(self, values: Tensor) -> Tensor:
        """From one value for each target (N,) to one sum for each example (E,)."""
        return values.new_zeros(len(self.example_ids)).index_add(0, self.examples, values)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("targets", "at"):  # new ones need not repeat where the old ones did
            vars(self).update(distinct=None, copies=None)
        super().__setattr__(name, value)


_T = TypeVar("_T")
_PER_TOKEN = ("input_ids", "labels")

# FSDP makes every micro-batch a collective, so a rank that is short of rows runs this one, which supervises nothing.
_FILLER = {
    "input_ids": [0, 0],
    "labels": [-100, -100],
    "seq_lengths": [2],
    "example_ids": [0],
    "source_ids": [0],
}


def count_steps(rows: int, args: RunArguments) -> int:
    return args.max_steps or math.ceil(
        (args.num_train_epochs or 1) * math.ceil(rows / args.global_batch_size)
    )


def step_rows(rows: int, step: int, batch_size: int, seed: int) -> list[int]:
    """The row numbers of a step, counted from 1. An epoch's last step may be short."""
    epoch, index = divmod(step - 1, math.ceil(rows / batch_size))
    return _shuffled(rows, seed, epoch)[index * batch_size : (index + 1) * batch_size].tolist()


@functools.lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState, because its stream is frozen: a run must resume in the same order under any later numpy.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(rows)


def rows_per_micro_batch(
    args: RunArguments, world: World, row_length: int, tokens: int | None = None
) -> int:
    """--micro_batch_size, or as many rows as fill `tokens` while leaving a pipeline two micro-batches a stage."""
    each = math.ceil(args.rows_per_step / world.dp_size)
    most = each if world.pipeline == 1 else each // (2 * world.pipeline)
    return min(
        each,
        args.micro_batch_size or max(1, min(most, (tokens or _usual_tokens(world)) // row_length)),
    )


def _usual_tokens(world: World) -> int:
    """Where nothing is known of the device's memory."""
    return 2048 if world.device.type == "cpu" else 8192


def example(
    input_ids: Sequence[int], labels: Sequence[int], **numbers: float | Sequence[float]
) -> Row:
    """A row of one example. A number goes to batch.columns, and one for each token to batch.per_target."""
    row = {
        "input_ids": np.array(input_ids),
        "labels": np.array(labels),
        "seq_lengths": np.array([len(input_ids)]),
    }
    row |= {name: np.atleast_1d(values) for name, values in numbers.items()}
    if wrong := [
        name
        for name, x in row.items()
        if len(x) != len(input_ids) and (len(x) != 1 or name == "labels")
    ]:
        raise ValueError(
            f"An example has {len(input_ids)} tokens and {len(row[wrong[0]])} {wrong[0]}."
        )
    return row


def pack(examples: Iterable[Row], row_length: int) -> list[Row]:
    """Rows of these examples, in their order. A row of several, such as a pair, stays together."""
    rows: list[list[Row]] = []
    used = math.inf
    for part in examples:
        used += len(part["input_ids"])
        if used > row_length:
            rows.append([])
            used = len(part["input_ids"])
        rows[-1].append(part)
    return list(map(join, rows))


def join(examples: list[Row]) -> Row:
    return {
        name: np.concatenate([np.atleast_1d(one[name]) for one in examples]) for name in examples[0]
    }


def shortened(row: Row, start: int, end: int) -> Row:
    """The row's first four groups of examples, each example cut to the tokens at its two ends."""
    examples = split_row(_numbered(row))
    groups, kept = [*dict.fromkeys(one["example_ids"][0] for one in examples)][:4], []
    for one in (one for one in examples if one["example_ids"][0] in groups):
        length = len(one["input_ids"])
        places = np.r_[: min(start, length), max(min(start, length), length - end) : length]
        cut = {name: x[places] for name, x in one.items() if np.shape(x)[:1] == (length,)}
        kept.append(one | cut | {"seq_lengths": np.array([len(places)])})
    return join(kept)


def split_across_ranks(rows: list[Row], ranks: int, size: int) -> list[list[list[Row]]]:
    """For each rank, as many micro-batches of up to `size` rows as the others get, and about as many tokens."""
    shares = _rank_shares(rows, ranks)
    return _equalized(
        [[share[i : i + size] for i in range(0, len(share), size)] for share in shares], rows
    )


def _rank_shares(rows: list[Row], ranks: int) -> list[list[Row]]:
    shares: list[list[Row]] = [[] for _ in range(ranks)]
    for index, row in enumerate(sorted(rows, key=lambda row: -len(row["input_ids"]))):
        turn, rank = divmod(index, ranks)
        # There and back, so that no rank always leads.
        shares[ranks - 1 - rank if turn % 2 else rank].append(row)
    return shares


def _equalized(groups: list[list[list[Row]]], rows: list[Row]) -> list[list[list[Row]]]:
    """Each rank's micro-batches, filled up to the same count."""
    columns = (
        {name: [0] if _is_like(rows[0], name, "seq_lengths") else [0, 0] for name in rows[0]}
        if rows
        else {}
    )
    filler = {name: np.array(values) for name, values in (columns | _FILLER).items()}
    count = max(map(len, groups))
    return [own + [[filler]] * (count - len(own)) for own in groups]


@dataclass
class Step(Generic[_T]):
    batches: list[_T]  # this rank's
    targets: int  # supervised tokens, on all ranks
    tokens: int  # on all ranks, with shared prefixes counted in full
    size: int = 0  # the rows a micro-batch that it was cut to
    recut: Callable[[], "Step[_T]"] | None = None  # the same step at the size that holds now

    @property
    def shared(self) -> int:
        """The tokens that this rank did not have to compute."""
        inputs = (batch.inputs for batch in self.batches if isinstance(batch, Batch))
        return sum(len(x["key_index"]) - x["input_ids"].numel() for x in inputs if "key_index" in x)


@dataclass
class Batcher:
    """Turns a step's rows into this rank's micro-batches for a causal model."""

    world: World
    collator: patches.PackingCollator
    size: int  # rows in a micro-batch
    grow: bool = False  # take more rows than that, when shared prefixes leave room for them
    one_by_one: bool = False  # one example a micro-batch, for stock attention
    row_length: int | None = None  # a micro-batch then has the room of `size` full rows
    # The room that a shared token takes: it keeps only a key and a value.
    shared_cost: float = 1 / 16
    # Tokens after which to cut, where little is shared.
    enough: int | None = field(default=None, kw_only=True)

    def __call__(self, rows: list[Row]) -> Step[Batch]:
        size, separate = self.size, self.collator.block_diag_attn
        groups = self._micro_batches(rows, size)[self.world.dp_rank]
        return Step(
            [to_device(self.collate(group), self.world.device) for group in groups],
            targets=sum(int(supervised(row, separate).sum()) for row in rows),
            tokens=sum(len(row["input_ids"]) for row in rows),
            size=size,
            recut=functools.partial(self, rows),
        )

    def _micro_batches(self, rows: list[Row], size: int) -> list[list[list[Row]]]:
        """Every rank's, from lengths alone. So all ranks reach the same count without talking."""
        ranks = self.world.dp_size
        if self.one_by_one:
            return split_across_ranks(self._units(rows), ranks, 1)
        by_rows = split_across_ranks(rows, ranks, size)
        # A row that is longer than row_length only says which examples go to one rank.
        must_cut = self.cuts_short(rows) or any(
            len(row["input_ids"]) > (self.row_length or math.inf) for row in rows
        )
        if not must_cut and (not self.grow or len(by_rows[0]) == 1):
            return by_rows
        room = size * self.row_length if self.row_length else _usual_tokens(self.world)
        by_prefix = _equalized(
            [self._by_prefix(share, room) for share in _rank_shares(rows, ranks)], rows
        )
        return by_prefix if must_cut else min(by_prefix, by_rows, key=lambda groups: len(groups[0]))

    def cuts_short(self, rows: list[Row]) -> bool:
        return sum(len(row["input_ids"]) for row in rows[: self.size]) > (self.enough or math.inf)

    def describe(self, rows: list[Row]) -> str:
        """What a step of these rows holds, for the plan."""
        examples, tokens = (
            sum(len(row[name]) for row in rows) for name in ("seq_lengths", "input_ids")
        )
        return f"{console.counted(examples, 'example')} and {tokens:,} tokens"

    def _by_prefix(self, rows: list[Row], room: int) -> list[list[Row]]:
        """Sequences that start alike go together, as many to a micro-batch as there is room for."""
        sequences = self._units(rows)
        order, prefixes = patches.sort_by_prefix([sequence["input_ids"] for sequence in sequences])
        prefixes = prefixes if self.collator.share_prefixes else [0] * len(order)
        groups: list[list[Row]] = []
        used, enough = math.inf, self.enough or math.inf
        for index, shared in zip(order, prefixes, strict=False):
            length = len(sequences[index]["input_ids"])
            used += length - shared + shared * self.shared_cost
            # The first of a micro-batch shares nothing.
            if used > room or (used > enough and shared <= enough / 12):
                groups.append([])
                used = length
            groups[-1].append(sequences[index])
        return groups

    def _units(self, rows: list[Row]) -> list[Row]:
        """The smallest parts that may go to different micro-batches."""
        return self._sequences(rows)

    def _sequences(self, rows: list[Row]) -> list[Row]:
        """What attention keeps apart."""
        return (
            [example for row in rows for example in split_row(row)]
            if self.collator.block_diag_attn
            else rows
        )

    def collate(self, rows: list[Row]) -> Batch:
        sequences = self._sequences([_numbered(row) for row in rows])
        # The collator's order, so that each example can be followed.
        if self.collator.share_prefixes:
            sequences = [
                sequences[i]
                for i in patches.sort_by_prefix([row["input_ids"] for row in sequences])[0]
            ]
        inputs = self.collator(sequences)
        columns = _numbers_like(sequences, "seq_lengths")
        per_token = {
            name: x
            for name, x in _numbers_like(sequences, "input_ids").items()
            if name not in columns
        }

        # Places are counted over the examples' tokens, with any shared prefix written out.
        labels, lengths = inputs.pop("labels")[0].numpy(), columns.pop("seq_lengths")
        places, ends = np.flatnonzero(labels != -100), np.cumsum(lengths)
        examples, at = np.searchsorted(ends, places, side="right"), places - 1
        arrays = {
            "targets": labels[places],
            "weights": np.ones(len(places), np.float32),
            "examples": examples,
            "positions": places - (ends - lengths)[examples],
            "sequences": np.searchsorted(inputs["cu_seq_lens_k"].numpy(), places, side="right") - 1,
            "example_ids": columns.pop("example_ids"),
            "source_ids": columns.pop("source_ids"),
        }
        if "key_index" in inputs:
            at = inputs["key_index"].numpy()[at]
            pairs = at * 2**32 + labels[places]
            _, arrays["distinct"], arrays["copies"] = np.unique(
                pairs, return_index=True, return_inverse=True
            )
        tensors = {name: torch.tensor(values) for name, values in (arrays | {"at": at}).items()}
        extra = {
            name: torch.tensor(values, dtype=torch.float32) for name, values in columns.items()
        }
        each = {name: torch.tensor(values[places]).float() for name, values in per_token.items()}
        return Batch(inputs, columns=extra, per_target=each, **tensors)


def _numbered(row: Row) -> Row:
    """A row that was made by hand may have no numbers for its examples."""
    count = len(row["seq_lengths"])
    return row | {
        name: np.zeros(count, np.int64) for name in ("example_ids", "source_ids") if name not in row
    }


def _numbers_like(rows: list[Row], like: str) -> Row:
    """Joined over the rows: those for each example if `like` is seq_lengths, or for each token if it is input_ids."""
    names = [name for name in rows[0] if all(_is_like(row, name, like) for row in rows)]
    return {name: np.concatenate([row[name] for row in rows]) for name in names}


def _is_like(row: Row, name: str, like: str) -> bool:
    """Numbers, in the same shape. A fork's rows may hold anything else for its own collator."""
    values = np.asarray(row.get(name))
    return (
        name not in _PER_TOKEN
        and values.dtype.kind in "biuf"
        and values.shape == np.shape(row[like])
    )


def split_row(row: Row) -> list[Row]:
    """A row for each example."""
    sizes = {name: np.shape(values)[:1] for name, values in row.items()}
    examples, start = [], 0
    for number, length in enumerate(row["seq_lengths"]):
        parts = {
            sizes["seq_lengths"]: slice(number, number + 1),
            sizes["input_ids"]: slice(start, start + length),
        }
        examples.append(
            {name: x[parts[sizes[name]]] if sizes[name] in parts else x for name, x in row.items()}
        )
        start += length
    return examples


def supervised(row: Row, separate: bool) -> np.ndarray:
    mask = row["labels"] != -100
    starts = np.cumsum(row["seq_lengths"]) - row["seq_lengths"] if separate else 0
    mask[starts] = False  # nothing comes before these to predict them
    return mask


def to_device(batch: _T, device: torch.device) -> _T:
    """A Batch, a dict or a tensor. From pinned memory, so that the copy does not hold up the host."""
    moved: object = batch
    if isinstance(batch, Batch):
        moved = Batch(
            **{
                field.name: to_device(vars(batch)[field.name], device)
                for field in dataclasses.fields(batch)
            }
        )
    elif isinstance(batch, Mapping):
        moved = {name: to_device(value, device) for name, value in batch.items()}
    elif isinstance(batch, torch.Tensor) and batch.is_cpu and device.type == "cuda":
        with torch.cuda.device(device):  # a new thread starts on device 0
            moved = batch.pin_memory().to(device, non_blocking=True)
    elif isinstance(batch, torch.Tensor):
        moved = batch.to(device)
    return cast(_T, moved)


def prefetch(prepare: Callable[[int], _T], numbers: Iterable[int]) -> Iterator[tuple[int, _T]]:
    """(n, prepare(n)) for each number, with the next one prepared in a thread meanwhile."""
    if torch.backends.mps.is_available():  # two threads at once can crash it
        yield from ((number, prepare(number)) for number in numbers)
        return
    with ThreadPoolExecutor(1) as thread:
        waiting = None
        for number in numbers:
            ready, waiting = waiting, (number, thread.submit(prepare, number))
            if ready:
                yield ready[0], ready[1].result()
        if waiting:
            yield waiting[0], waiting[1].result()
