"""Objectives: which tokens of an example are targets to generate, and which are its context."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packtrain.data.batches import Batcher, Step
from packtrain.data.rows import Row
from packtrain.data.sources import Data
from packtrain.flags.diffusion import ObjectiveArguments
from packtrain.methods.simplex_noise import derive_seed

# In training, each example draws one objective of its mixture.
_MIXTURES = {
    "ul2": ["prefix_lm", "short_spans", "long_spans"],
    "ul2_with_unconditional": ["prefix_lm", "short_spans", "long_spans", "unconditional"],
    "prefix_with_unconditional": ["prefix_lm", "unconditional"],
    "ul2_variable": ["prefix_lm", "variable_spans"],
}
_DUMMY_SOURCE = -1


class Specials(NamedTuple):
    """The tokens that diffusion gives a role. Where a tokenizer lacks one, another stands in."""

    start: int
    end: int
    pad: int
    mask: int
    stops: Sequence[int]  # any of these ends a reply


class DiffusionExample(NamedTuple):
    """One sequence to denoise. Each array is (length,). All its randomness comes from its seed."""

    tokens: np.ndarray
    is_target: np.ndarray
    is_scored: np.ndarray  # the targets that count in the loss
    is_padding: np.ndarray
    seed: int
    source: int = 0

    @classmethod
    def of(cls, tokens: np.ndarray, is_target: np.ndarray, seed: int) -> "DiffusionExample":
        """An example without padding, all of whose targets are scored."""
        return cls(tokens, is_target, is_target, np.zeros_like(is_target), seed)


def example_seed(seed: int | str, row: Row, index: int, tokens: np.ndarray) -> int:
    """The seed of a row's example, which is the same in any layout and after any resume."""
    # The pieces of a long text share their id, so the tokens join the key.
    checksum = zlib.crc32(tokens.astype("<i8").tobytes())
    return derive_seed(seed, row["source_ids"][index], row["example_ids"][index], checksum)


@dataclass(frozen=True)
class Objectives:
    """Turns rows into examples to denoise, each with an objective that its own seed draws."""

    args: ObjectiveArguments
    specials: Specials
    shifted: bool  # the model is a decoder, which can't predict an example's first token

    def make_step(
        self, batcher: Batcher, rows: list[Row], seed: int, training: bool
    ) -> Step[list[DiffusionExample]]:
        """Make a step whose micro-batches are lists of examples.

        Every rank masks every row, and so knows the step's count of targets without asking.
        """
        size = batcher.size
        by_rank = []
        real = []
        for groups in batcher.cut(rows, size, units=list):  # a row is not parted
            micro_batches = [self.examples(group, seed, training) for group in groups]
            by_rank.append(micro_batches)
            for examples in micro_batches:
                real += [example for example in examples if example.source != _DUMMY_SOURCE]
        return Step(
            batches=by_rank[batcher.world.dp_rank],
            targets=sum(int(example.is_scored.sum()) for example in real),
            tokens=sum(len(example.tokens) for example in real),
            size=size,
        )

    def examples(self, rows: list[Row], seed: int, training: bool) -> list[DiffusionExample]:
        examples = []
        for row in rows:
            cuts = np.cumsum(row["seq_lengths"])[:-1]
            replies = np.split(row["labels"] != -100, cuts)
            for index, tokens in enumerate(np.split(row["input_ids"], cuts)):
                is_reply = replies[index]
                if is_reply.any():
                    own_seed = example_seed(seed, row, index, tokens)
                    example = self._example(tokens, is_reply, own_seed, training)
                    source = row["source_ids"][index]
                else:  # the dummy of a rank that is short of rows
                    example = DiffusionExample.of(tokens, is_reply, 0)
                    source = _DUMMY_SOURCE
                examples.append(example._replace(source=source))
        return examples

    def _example(
        self, tokens: np.ndarray, is_reply: np.ndarray, seed: int, training: bool
    ) -> DiffusionExample:
        args = self.args
        objective = args.conditional_generation or ("ul2" if is_reply.all() else "seq2seq")
        if objective == "seq2seq":
            is_target = is_reply
            is_padding = padding_mask(tokens, self.specials)
        else:
            rng = np.random.default_rng(seed)
            tokens, is_target, is_padding = self._mask_text(tokens, objective, rng, training)

        if self.shifted:
            is_target[0] = False
        is_scored = is_target & ~is_padding if args.mask_padding_in_loss else is_target
        kept = slice(max(len(tokens) - args.truncation_length, 1))
        return DiffusionExample(
            tokens[kept], is_target[kept], is_scored[kept], is_padding[kept], seed
        )

    def _mask_text(
        self, tokens: np.ndarray, objective: str, rng: np.random.Generator, training: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Choose the targets in plain text. Returns its tokens, is_target and is_padding."""
        args, specials = self.args, self.specials
        has_context = objective != "unconditional" or args.eval_context_size is not None
        if training:
            objective = str(rng.choice(_MIXTURES.get(objective, [objective])))
        elif has_context and objective != "span_infilling":
            objective = "evaluation"
        if objective == "unconditional" and self.shifted and tokens[0] != specials.start:
            tokens = np.insert(tokens, 0, specials.start)  # as in sampling

        is_padding = np.zeros(len(tokens), dtype=bool)
        if training and len(tokens) > 2:
            count = int(args.extra_padding_ratio * (len(tokens) - 2))
            places = rng.integers(1, len(tokens), count)
            tokens = np.insert(tokens, places, specials.pad)
            is_padding = np.insert(is_padding, places, True)
        return tokens, _target_mask(objective, len(tokens), args, rng), is_padding


def _target_mask(
    objective: str, length: int, args: ObjectiveArguments, rng: np.random.Generator
) -> np.ndarray:
    match objective:
        case "span_infilling":
            return span_mask(length, args.mask_ratio, args.mean_mask_span_length, rng)
        case "short_spans":
            return span_mask(length, 0.15, rng.choice([3, 8]), rng)
        case "long_spans":
            return span_mask(length, 0.5, rng.choice([3, 8, 48]), rng)
        case "variable_spans":
            ratio = rng.uniform(min(1 / length, args.ul2_max_mask_ratio), args.ul2_max_mask_ratio)
            mean_span = int(rng.uniform(1, max(ratio * length, 1)))
            return span_mask(length, ratio, mean_span, rng)
        case "prefix_lm":
            context = int(rng.integers(2, max((length - 1) // 2, 2), endpoint=True))
        case "evaluation" if args.eval_context_size is not None:
            context = args.eval_context_size
        case "evaluation":
            context = 1 + (length - 1) // 2
        case _:  # unconditional
            context = 0
    return np.arange(length) >= context


def span_mask(length: int, ratio: float, mean_span: int, rng: np.random.Generator) -> np.ndarray:
    """Lay spans of context and of targets in turn, context first, with `ratio` as targets."""
    if length < 2:
        return np.zeros(length, dtype=bool)
    targets = min(max(int(ratio * length), 1), length - 1)
    context = length - targets
    spans = min(max(1, targets // mean_span), context)  # each needs a token of context before it

    def span_lengths(total: int) -> np.ndarray:
        cuts = np.sort(rng.choice(total - 1, spans - 1, replace=False) + 1)
        return np.diff(cuts, prepend=0, append=total)

    lengths = np.stack([span_lengths(context), span_lengths(targets)], axis=1)  # (spans, 2)
    return np.repeat(np.tile([False, True], spans), lengths.ravel())


def has_plain_text(data: Data) -> bool:
    """Whether any example has no prompt."""
    for rows in data.splits.values():
        for row in rows:
            starts = np.cumsum(row["seq_lengths"]) - row["seq_lengths"]
            if np.logical_and.reduceat(row["labels"] != -100, starts).any():
                return True
    return False


def room_for_text(args: ObjectiveArguments, length: int, shifted: bool) -> int:
    """How long an example may be, to fit in `length` with the tokens that its objective adds."""
    if shifted and "unconditional" in (args.conditional_generation or ""):
        length -= 1  # for a start token
    return int(length / (1 + args.extra_padding_ratio))


def padding_mask(tokens: np.ndarray, specials: Specials) -> np.ndarray:
    """Mark the pads after a reply's end. If the pad is also an end token, the first is that end."""
    is_padding = np.logical_and.accumulate(tokens[::-1] == specials.pad)[::-1]
    first = len(tokens) - int(is_padding.sum())
    pad_can_end = specials.pad in specials.stops
    if first < len(tokens) and pad_can_end and tokens[first - 1] not in specials.stops:
        is_padding[first] = False
    return is_padding
