"""Objectives: which tokens of an example are targets to generate, and which are given as context."""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from packtrain.data import batches, packed_folder
from packtrain.data.rows import Row
from packtrain.flags.data import DataArguments
from packtrain.flags.diffusion import ObjectiveArguments
from packtrain.methods.simplex_noise import derive_seed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_MIXTURES = {
    "ul2": ["prefix_lm", "short_spans", "long_spans"],
    "ul2_with_unconditional": ["prefix_lm", "short_spans", "long_spans", "unconditional"],
    "prefix_with_unconditional": ["prefix_lm", "unconditional"],
    "ul2_variable": ["prefix_lm", "variable_spans"],
}


class Specials(NamedTuple):
    """The tokens that diffusion gives a role. A tokenizer without one lends another."""

    start: int
    end: int
    pad: int
    mask: int
    stops: Sequence[int]  # any of these ends a reply


class DiffusionExample(NamedTuple):
    """One sequence to denoise. All its randomness comes from its seed."""

    tokens: np.ndarray
    is_target: np.ndarray
    is_scored: np.ndarray  # the targets that count in the loss
    is_padding: np.ndarray
    seed: int
    source: int = 0

    @classmethod
    def of(cls, tokens: np.ndarray, is_target: np.ndarray, seed: int) -> "DiffusionExample":
        return cls(tokens, is_target, is_target, np.zeros_like(is_target), seed)


@dataclass
class ObjectiveBatcher:
    """Turns a step's rows into this rank's micro-batches, each a list of examples."""

    args: ObjectiveArguments
    specials: Specials
    shifted: bool  # a decoder, which can't predict an example's first token
    ranks: int = 1
    rank: int = 0
    size: int = 1  # rows in a micro-batch

    def __call__(
        self, rows: list[Row], seed: int = 0, training: bool = True
    ) -> batches.Step[list[DiffusionExample]]:
        """Every rank masks every row, and so knows the step's count of targets without asking."""
        size = self.size
        dealt = [
            [self.mask(group, seed, training) for group in own]
            for own in batches.split_across_ranks(rows, self.ranks, size)
        ]
        real = [
            example for own in dealt for group in own for example in group if example.source >= 0
        ]
        return batches.Step(
            dealt[self.rank],
            targets=sum(int(example.is_scored.sum()) for example in real),
            tokens=sum(len(example.tokens) for example in real),
            size=size,
            recut=functools.partial(self, rows, seed, training),
        )

    def mask(self, rows: list[Row], seed: int, training: bool) -> list[DiffusionExample]:
        """The rows' examples, each with an objective drawn from `seed` and the example alone."""
        examples = []
        for row in rows:
            parts = (
                np.split(row[name], np.cumsum(row["seq_lengths"])[:-1])
                for name in ("input_ids", "labels")
            )
            for tokens, labels, number, source in zip(
                *parts, row["example_ids"], row["source_ids"], strict=True
            ):
                if (labels == -100).all():  # the filler of a rank that is short of rows
                    examples.append(
                        DiffusionExample.of(tokens, labels != -100, 0)._replace(source=-1)
                    )
                else:  # the pieces of a long text share their number, so the tokens join the key
                    own_seed = derive_seed(
                        seed, source, number, zlib.crc32(tokens.astype("<i8").tobytes())
                    )
                    examples.append(
                        self._example(tokens, labels != -100, own_seed, training)._replace(
                            source=source
                        )
                    )
        return examples

    def _example(
        self, tokens: np.ndarray, is_reply: np.ndarray, seed: int, training: bool
    ) -> DiffusionExample:
        args, specials, rng = self.args, self.specials, np.random.default_rng(seed)
        mode: str = args.conditional_generation or ("ul2" if is_reply.all() else "seq2seq")
        if mode == "seq2seq":
            is_target, is_padding = is_reply, is_fill(tokens, specials)
        else:
            if training:
                mode = str(rng.choice(_MIXTURES.get(mode, [mode])))
            elif mode != "span_infilling" and (
                mode != "unconditional" or args.eval_context_size is not None
            ):
                mode = "evaluation"
            if mode == "unconditional" and self.shifted and tokens[0] != specials.start:
                tokens = np.insert(tokens, 0, specials.start)  # as in sampling
            is_padding = np.zeros(len(tokens), dtype=bool)
            if training and len(tokens) > 2:
                places = rng.integers(
                    1, len(tokens), int(args.extra_padding_ratio * (len(tokens) - 2))
                )
                tokens, is_padding = (
                    np.insert(tokens, places, specials.pad),
                    np.insert(is_padding, places, True),
                )
            is_target = _text_mask(mode, len(tokens), args, rng)
        is_target[0] &= not self.shifted
        is_scored = is_target & ~is_padding if args.mask_padding_in_loss else is_target
        keep = slice(max(len(tokens) - args.truncation_length, 1))
        return DiffusionExample(
            tokens[keep], is_target[keep], is_scored[keep], is_padding[keep], seed
        )


def room_for_text(args: ObjectiveArguments, length: int, shifted: bool) -> int:
    """How long an example may be, so that it still fits in `length` with the tokens that its objective adds."""
    starts = shifted and "unconditional" in (args.conditional_generation or "")
    return int((length - starts) / (1 + args.extra_padding_ratio))


def span_mask(length: int, ratio: float, mean_span: int, rng: np.random.Generator) -> np.ndarray:
    """Runs of context and of targets in turn, context first, with `ratio` of the tokens as targets."""
    if length < 2:
        return np.zeros(length, dtype=bool)
    targets = min(max(int(ratio * length), 1), length - 1)
    # Each span needs a token of context before it.
    spans = min(max(1, targets // mean_span), length - targets)

    def runs(total: int) -> np.ndarray:
        return np.diff(
            np.sort(rng.choice(total - 1, spans - 1, replace=False) + 1), prepend=0, append=total
        )

    return np.repeat(
        np.tile([False, True], spans), np.stack([runs(length - targets), runs(targets)], 1).ravel()
    )


def _text_mask(
    mode: str, length: int, args: ObjectiveArguments, rng: np.random.Generator
) -> np.ndarray:
    match mode:
        case "span_infilling":
            return span_mask(length, args.mask_ratio, args.mean_mask_span_length, rng)
        case "short_spans":
            return span_mask(length, 0.15, rng.choice([3, 8]), rng)
        case "long_spans":
            return span_mask(length, 0.5, rng.choice([3, 8, 48]), rng)
        case "variable_spans":
            ratio = rng.uniform(min(1 / length, args.ul2_max_mask_ratio), args.ul2_max_mask_ratio)
            return span_mask(length, ratio, int(rng.uniform(1, max(ratio * length, 1))), rng)
        case "prefix_lm":
            context = int(rng.integers(2, max((length - 1) // 2, 2), endpoint=True))
        case "evaluation":
            context = (
                1 + (length - 1) // 2 if args.eval_context_size is None else args.eval_context_size
            )
        case _:
            context = 0
    return np.arange(length) >= context


def is_fill(tokens: np.ndarray, specials: Specials) -> np.ndarray:
    """The pads after a reply's end. Where the pad is also the end token, the first of them is that end."""
    fill = np.logical_and.accumulate(tokens[::-1] == specials.pad)[::-1]
    first = len(tokens) - int(fill.sum())
    if (
        first < len(tokens)
        and specials.pad in specials.stops
        and tokens[first - 1] not in specials.stops
    ):
        fill[first] = False
    return fill


def fill_replies(
    args: DataArguments, tokenizer: "PreTrainedTokenizerBase", row: int, trained: int | None
) -> None:
    """Have the data give every reply one length, so that its room never gives away where it ends."""
    if args.train_on != "all":
        packed = (
            packed_folder.read_manifest(args.data[0], tokenizer).get("options", {})
            if args.data
            else {}
        )
        known = packed.get("max_target_length") or trained
        args.max_target_length = args.max_target_length or known or min(128, row // 2)
        args.pad_to_max_target_length = True
