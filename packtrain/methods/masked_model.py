"""What train_masked.py builds on: a model that attends both ways, and masked micro-batches."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console
from packtrain.data import batches
from packtrain.data.batches import Batch, Batcher, Step
from packtrain.data.rows import Row, Rows
from packtrain.data.sources import Data
from packtrain.flags.data import DataArguments
from packtrain.flags.diffusion import MaskedSettings
from packtrain.methods import diffusion_objectives, simplex_model
from packtrain.model import (
    families,
    losses,
    model_files,
    packed_layers,
    packing_check,
    tokenization,
)

# From an example's count of targets, to which of them are masked and the weight of their loss.
Mask = Callable[[int, np.random.Generator], tuple[np.ndarray, float]]
_WEIGHT = "masked/weight"  # a column, under a name that no --extra_columns is likely to have


def configure(
    args: DataArguments, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> MaskedSettings:
    """Put the settings in the config, which makes its attention two-way, and find a mask token.

    The length of replies is 0 until the data has decided it.
    """
    if families.kind(config) == "simplex":
        raise console.UserError(
            f"{args.model} is a simplex diffusion model. Train it further with train_diffusion.py."
        )
    stored = MaskedSettings.read(config)
    if not stored and args.model and model_files.adapter_base(args.source):
        raise console.UserError(
            f"{args.model} is a causal adapter. Merge it first: export.py --merge_lora"
        )
    is_decoder = stored.shifted if stored else not families.is_masked_lm(config)
    # If a new decoder has a mask token at all, that was never trained.
    if tokenizer.mask_token is None or (is_decoder and not stored):
        tokenizer.mask_token = tokenizer.mask_token or "<|mask|>"
        tokenization.add_control_tokens(tokenizer, [tokenizer.mask_token])
    if stored and stored.mask_token_id != tokenizer.mask_token_id:
        raise console.UserError(
            f"{args.model} was trained with another mask token than this tokenizer's. Use its own."
        )

    settings = MaskedSettings(tokenizer.mask_token_id, is_decoder, max_target_length=0)
    settings.store(config)
    return settings


def fill_with_end_tokens(data: Data) -> None:
    """Rows are stored with padding after a reply. Masked diffusion learns end tokens there."""
    specials = simplex_model.special_tokens(data.tokenizer, data.stop_token_ids)

    def read(rows: Rows, index: int) -> Row:
        row = rows[index]
        examples = np.split(row["input_ids"], np.cumsum(row["seq_lengths"])[:-1])
        by_example = [diffusion_objectives.padding_mask(tokens, specials) for tokens in examples]
        is_padding = np.concatenate(by_example) & (row["labels"] != -100)
        return row | {
            "input_ids": np.where(is_padding, specials.end, row["input_ids"]),
            "labels": np.where(is_padding, specials.end, row["labels"]),
        }

    for split, rows in data.splits.items():
        data.splits[split] = dataclasses.replace(rows, read=functools.partial(read, rows))


class MaskedLoss(losses.CausalLoss):
    """The weighted sum over a batch's targets, which here are masked and see both ways."""

    two_way = True

    def __init__(
        self,
        model: PreTrainedModel,
        token_loss: Callable[[Tensor, Tensor], Tensor] = losses.cross_entropy,
    ) -> None:
        super().__init__(model, token_loss)
        # Packed attention is two-way for certain. If a tiny copy's stock code agrees, so is that.
        packing = packing_check.try_tiny_copy(self.bare)
        is_apart = isinstance(packing, packed_layers.Packing) and packing.attention_apart
        problem = packing if isinstance(packing, str) else None
        if is_apart or families.has_mixers(self.bare):
            problem = "some of its layers read only from left to right"
        if problem:
            raise console.UserError(
                f"Masked diffusion needs packed two-way attention, and {problem}. "
                "See docs/models.md."
            )


def mask_everything(count: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """The mask that takes the most memory, for a trial step."""
    return np.ones(count, dtype=bool), 1.0


def masked_step(
    batcher: Batcher, rows: list[Row], settings: MaskedSettings, mask: Mask, seed: str
) -> Step[Batch]:
    """Mask the rows, and cut them into micro-batches whose targets are the masked tokens.

    Every rank masks every row, and so knows the step's counts without asking. step.targets counts
    the tokens that could have been masked.
    """

    def collate(group: list[Row]) -> Batch:
        batch = batcher.collate(group)
        if not settings.shifted:  # an encoder predicts a token at its own place
            batch.at = batch.at + 1
        batch.weights = batch.columns.pop(_WEIGHT)[batch.examples]
        return batch

    masked_rows = [_masked_row(row, settings.mask_token_id, mask, seed) for row in rows]
    step = batcher(masked_rows, collate)
    step.targets = sum(int(batches.supervised(row, separate=True).sum()) for row in rows)
    return step


def _masked_row(row: Row, mask_token_id: int, mask: Mask, seed: str) -> Row:
    """Replace the masked tokens, make them the only labels, and give each example its weight."""
    input_ids = row["input_ids"].copy()
    labels = np.full(len(input_ids), -100)
    is_maskable = batches.supervised(row, separate=True)
    weights = []
    start = 0
    for index, length in enumerate(row["seq_lengths"]):
        span = slice(start, start + length)
        own_seed = diffusion_objectives.example_seed(seed, row, index, row["input_ids"][span])
        maskable = start + np.flatnonzero(is_maskable[span])
        is_masked, weight = mask(len(maskable), np.random.default_rng(own_seed))
        places = maskable[is_masked]
        labels[places] = input_ids[places]
        input_ids[places] = mask_token_id
        weights.append(weight)
        start += length
    return row | {"input_ids": input_ids, "labels": labels, _WEIGHT: np.array(weights)}
