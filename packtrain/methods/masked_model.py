"""What train_masked.py builds on: a model that attends both ways, and micro-batches whose examples are masked."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console
from packtrain.data import batches
from packtrain.data.batches import Batch
from packtrain.data.rows import Row, Rows
from packtrain.data.sources import Data
from packtrain.flags.data import DataArguments
from packtrain.flags.diffusion import MaskedSettings
from packtrain.methods import diffusion_objectives, simplex_model
from packtrain.methods.simplex_noise import derive_seed
from packtrain.model import (
    configs,
    families,
    losses,
    model_files,
    packed_layers,
    packing_check,
    tokenization,
)

# From an example's count of targets, to which of them are masked and the weight of their loss.
_Mask = Callable[[int, np.random.Generator], tuple[np.ndarray, float]]
_WEIGHT = "masked/weight"  # a column, under a name that no --extra_columns is likely to have


def configure(
    args: DataArguments, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> MaskedSettings:
    """Put the settings in the config, a mask token in the tokenizer, and the reply's fill in the flags."""
    if families.kind(config) == "simplex":
        raise console.UserError(
            f"{args.model} is a simplex diffusion model. Train it further with train_diffusion.py."
        )
    stored = MaskedSettings.read(config)
    if not stored and args.model and model_files.adapter_base(args.source):
        raise console.UserError(
            f"{args.model} is a causal adapter. Merge it first: export.py --merge_lora"
        )
    shifted = stored.shifted if stored else not families.is_masked_lm(config)
    # A decoder's, if it has one, was never trained.
    if tokenizer.mask_token is None or (shifted and not stored):
        tokenizer.mask_token = tokenizer.mask_token or "<|mask|>"
        tokenization.add_control_tokens(tokenizer, [tokenizer.mask_token])
    if stored and stored.mask_token_id != tokenizer.mask_token_id:
        raise console.UserError(
            f"{args.model} was trained with another mask token than this tokenizer's. Use its own."
        )

    row = configs.sequence_limit(config, args.max_seq_length)
    diffusion_objectives.fill_replies(
        args, tokenizer, row, stored.max_target_length if stored else None
    )
    settings = MaskedSettings(
        tokenizer.mask_token_id, shifted, args.max_target_length or min(128, row // 2)
    )
    settings.store(config)
    return settings


def fill_with_end_tokens(data: Data) -> None:
    """Rows are stored with the tokenizer's padding after a reply. Masked diffusion learns end tokens there."""
    specials = simplex_model.special_tokens(data.tokenizer, data.stop_token_ids)

    def read(rows: Rows, index: int) -> Row:
        row = rows[index]
        examples = np.split(row["input_ids"], np.cumsum(row["seq_lengths"])[:-1])
        fill = np.concatenate(
            [diffusion_objectives.is_fill(tokens, specials) for tokens in examples]
        ) & (row["labels"] != -100)
        return row | {
            name: np.where(fill, specials.end, row[name]) for name in ("input_ids", "labels")
        }

    for split, rows in data.splits.items():
        data.splits[split] = dataclasses.replace(rows, read=functools.partial(read, rows))


class MaskedLoss(losses.CausalLoss):
    """The same weighted sum over a batch's targets, on a model in which they are masked and see both ways."""

    two_way = True

    def __init__(
        self, model: PreTrainedModel, token_loss: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        super().__init__(model, token_loss)
        # Packed attention is two-way for certain. So if a twin's stock code agrees with it, that is too.
        how = packing_check.try_tiny_copy(self.bare)
        if families.has_mixers(self.bare) or (
            isinstance(how, packed_layers.Packing) and how.attention_apart
        ):
            how = "some of its layers read only from left to right"
        if isinstance(how, str):
            raise console.UserError(
                f"Masked diffusion needs packed two-way attention, and {how}. See docs/models.md."
            )


def _everything(n: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    return np.ones(n, dtype=bool), 1.0


@dataclass(kw_only=True)
class MaskedBatcher(batches.Batcher):
    """Masks a step's rows, and turns them into this rank's micro-batches. Only the masked tokens are targets."""

    settings: MaskedSettings
    mask: _Mask = _everything  # and so a trial of the worst micro-batch is that
    seed: str = ""

    def __call__(
        self, rows: list[Row], mask: _Mask | None = None, seed: str | None = None
    ) -> batches.Step[Batch]:
        """Every rank masks every row, and so knows the step's counts without asking."""
        step = super().__call__(
            [self._masked(row, mask or self.mask, seed or self.seed) for row in rows]
        )
        maskable = sum(int(batches.supervised(row, separate=True).sum()) for row in rows)
        return dataclasses.replace(
            step, targets=maskable, recut=functools.partial(self, rows, mask, seed)
        )

    def _masked(self, row: Row, mask: _Mask, seed: str) -> Row:
        ids, labels, weights = row["input_ids"].copy(), np.full(len(row["input_ids"]), -100), []
        cuts = np.cumsum(row["seq_lengths"])[:-1]
        # Views.
        parts = (np.split(x, cuts) for x in (ids, labels, batches.supervised(row, separate=True)))
        for tokens, truth, maskable, number, source in zip(
            *parts, row["example_ids"], row["source_ids"], strict=True
        ):
            # The pieces of a long text share their number, so the tokens join the key.
            rng = np.random.default_rng(
                derive_seed(seed, source, number, zlib.crc32(tokens.astype("<i8").tobytes()))
            )
            places = np.flatnonzero(maskable)
            chosen, weight = mask(len(places), rng)
            truth[places[chosen]] = tokens[places[chosen]]
            tokens[places[chosen]] = self.settings.mask_token_id
            weights.append(weight)
        return row | {"input_ids": ids, "labels": labels, _WEIGHT: np.array(weights)}

    def collate(self, rows: list[Row]) -> Batch:
        batch = super().collate(rows)
        batch.at = batch.at + (not self.settings.shifted)
        batch.weights = batch.columns.pop(_WEIGHT)[batch.examples]
        return batch
