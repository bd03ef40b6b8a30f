"""Scoring many examples with a trained classifier or reward model, packed.

An example's scores are those of stock code on it alone. In a causal model, what examples start with
is computed once.
"""

import functools
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from packtrain import console, distributed, patches, stopping
from packtrain.data import batches
from packtrain.data.labelled_records import SAVED_COLUMNS, Columns
from packtrain.data.labelled_texts import Encoded
from packtrain.data.labels import MULTI_LABEL, SINGLE_LABEL
from packtrain.data.prompt_format import PromptFormat
from packtrain.data.rows import Row
from packtrain.flags.specs import ModelSource
from packtrain.model import configs, families, heads, model_files, products, tokenization
from packtrain.model.compiling import is_out_of_memory


def has_head(source: ModelSource) -> bool:
    """Whether the source is a classifier or a reward model. It reads no weights."""
    return heads.stored_labels(source, configs.load_config(source)) is not None


class TrainedHead:
    """A model with a trained head, which one process holds whole. Its weights are read by load().

    `precision` is as in --precision. `batch_size` limits the examples in a micro-batch.
    """

    def __init__(
        self, source: ModelSource, precision: str = "auto", batch_size: int | None = None
    ) -> None:
        self.source = source
        self.config = configs.load_config(source)
        self.labels = heads.trained_labels(source, self.config)
        self.tokenizer = tokenization.load_tokenizer(source)
        # If it was trained here: how its records were read, and from which columns.
        self.saved_format = PromptFormat.from_saved(self.tokenizer.init_kwargs.get("packtrain"))
        options = self.saved_format.options if self.saved_format else {}
        self.saved_columns = cast(Columns, options.get(SAVED_COLUMNS, {}))

        device = distributed.pick_device()
        self.world = distributed.World(device, distributed.pick_dtype(precision, device))
        self.batch_size = batch_size
        self._net: heads.Classifier | None = None
        self._most_tokens: int | None = None  # in a micro-batch, once the memory has run out

    @functools.cached_property
    def identity(self) -> str:
        """A hash of its config and weights."""
        return model_files.model_identity(self.source)

    def load(self) -> heads.Classifier:
        """Read the weights, unless that is done."""
        if self._net is None:
            with torch.random.fork_rng([]), self._own_precision():  # its checks draw numbers
                self._net = heads.open_trained(self.source, self.world.device, self.world.dtype)
        return self._net

    def logits(self, examples: Sequence[Encoded]) -> np.ndarray:
        """The float32 logits of the examples, (E, outputs), in their order.

        Equal examples are computed once. So they tie exactly, whatever the rounding.
        """
        numbers: dict[tuple[bytes, bytes], int] = {}
        rows: list[Row] = []
        copies = []
        for example in examples:
            number = numbers.setdefault(key_of(example), len(rows))
            if number == len(rows):
                rows.append(example.row | {"example_ids": np.array([number])})
            copies.append(number)
        if not rows:
            return np.empty((0, self.labels.outputs), np.float32)

        logits = self._within_memory(rows)
        if not np.isfinite(logits).all():
            raise console.UserError(
                f"{self.source.name} gave a score that is not finite. Try --precision bf16 or "
                "fp32. If that is no cure, its weights are damaged."
            )
        return logits[copies]

    @property
    def is_squashed(self) -> bool:
        """Whether `pipeline` puts each output through a sigmoid."""
        is_unstated = self.labels.outputs == 1 and self.config.problem_type != "regression"
        return is_unstated or self.labels.problem_type == MULTI_LABEL

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """What transformers' `pipeline` makes of logits: probabilities, or the number as it is."""
        if self.labels.problem_type == SINGLE_LABEL:
            return torch.tensor(logits).softmax(1).numpy()
        return torch.tensor(logits).sigmoid().numpy() if self.is_squashed else logits

    def _own_precision(self) -> torch.autocast:
        """Leave any autocast of the caller's, which is for another model."""
        return torch.autocast(self.world.device.type, enabled=False)

    def _within_memory(self, rows: list[Row]) -> np.ndarray:
        """Compute the rows, with micro-batches half as long each time that the memory runs out."""
        longest = max(len(row["input_ids"]) for row in rows)
        while True:
            # A long prompt gets room for several replies, or it would be computed for each.
            tokens = self._most_tokens or max(batches.default_tokens(self.world), 2 * longest)
            try:
                return self._computed(rows, tokens)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            if tokens <= longest:
                raise console.UserError(
                    f"Out of memory while {self.source.name} scored a text of {longest:,} tokens. "
                    "Try --precision bf16, or a smaller model."
                )
            self._most_tokens = tokens // 2

    @torch.no_grad()
    def _computed(self, rows: list[Row], tokens: int) -> np.ndarray:
        net, device = self.load(), self.world.device
        batcher = batches.Batcher(
            self.world,
            patches.PackingCollator(share_prefixes=net.shares_prefixes),
            size=1,
            grow=True,
            one_by_one=bool(net.why_not_packed),
            row_length=tokens,
            enough=products.enough_tokens(families.layers(net.bare))
            if device.type == "cpu"
            else None,
        )
        [groups] = batcher.cut(rows, size=1)
        size = self.batch_size or len(rows)
        numbers, parts = [], []
        with products.at_full_rate(device), self._own_precision():
            for group in groups:
                for start in range(0, len(group), size):
                    stopping.check()
                    batch = batcher.collate(group[start : start + size])
                    numbers.append(batch.example_ids)
                    parts.append(net(batches.to_device(batch, device)))
        # This is the only wait for the device.
        return torch.cat(parts).cpu()[torch.cat(numbers).argsort()].numpy()


def key_of(example: Encoded) -> tuple[bytes, bytes]:
    """What an example shares only with those that the model can't tell from it."""
    token_types = b"" if example.token_types is None else example.token_types.tobytes()
    return example.ids.tobytes(), token_types
