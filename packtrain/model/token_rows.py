"""Training a few tokens' rows of the embeddings and the head, beside an adapter.

peft's own layer for that copies the whole table in every forward pass. It also sends the rows' ids
from the host, which then waits for the device. The layer here gives the same results with neither.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packtrain.model.compiling import mix_in


class TokenRows(nn.Module):
    """A mixin for peft's TrainableTokensLayer: a frozen table in which a few rows are replaced."""

    # peft's attributes.
    base_layer: nn.Embedding | nn.Linear
    trainable_tokens_delta: nn.ParameterDict
    disable_adapters: bool
    merged: bool

    # install() sets these.
    tokens: Tensor  # (rows,): each trained row's token
    row_of: Tensor  # (vocabulary,): each token's trained row, or -1
    padding_row: int | None  # the padding token's row, which a lookup gives no gradient

    @property
    def rows(self) -> Tensor | None:
        """The trained rows, (rows, width), or None while the adapter is disabled or merged."""
        if self.disable_adapters or self.merged:
            return None
        return self.trainable_tokens_delta["default"]

    def forward(self, x: Tensor) -> Tensor:
        rows = self.rows
        if rows is None:
            return super().forward(x)
        if isinstance(self.base_layer, nn.Linear):
            return self._logits(self.base_layer, x, rows)
        return self._embeddings(x, rows)

    def _logits(self, head: nn.Linear, hidden: Tensor, rows: Tensor) -> Tensor:
        """Run the frozen head, and replace the logits of the trained tokens."""
        frozen = head(hidden)
        bias = None if head.bias is None else head.bias[self.tokens]
        trained = F.linear(hidden, rows.to(head.weight.dtype), bias)
        return frozen.index_copy(-1, self.tokens, trained)

    def _embeddings(self, ids: Tensor, rows: Tensor) -> Tensor:
        """Look up each token in the trained rows if it has one, and else in the frozen table."""
        frozen = self.base_layer(ids)
        row = self.row_of[ids]
        trained = F.embedding(row.clamp(min=0), rows, self.padding_row).to(frozen.dtype)
        # The Gemma family scales its embeddings.
        scale: Tensor | float | None = getattr(self.base_layer, "embed_scale", None)
        if isinstance(scale, Tensor):
            scale = scale.to(frozen.dtype)
        if scale is not None:
            trained = trained * scale
        return torch.where(row[..., None] >= 0, trained, frozen)


def install(model: nn.Module) -> None:
    """Turn peft's layers of trainable tokens into TokenRows, once peft has wrapped the model."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for layer in model.modules():
        if not isinstance(layer, TrainableTokensLayer):
            continue
        ids = list(layer.token_indices["default"])
        tokens = torch.tensor(ids, dtype=torch.long, device="cpu")
        row_of = torch.full((len(layer.base_layer.weight),), -1, device="cpu")
        row_of[tokens] = torch.arange(len(ids), device="cpu")
        padding_id = getattr(layer.base_layer, "padding_idx", None)

        mix_in(layer, TokenRows)
        layer.register_buffer("tokens", tokens, persistent=False)
        layer.register_buffer("row_of", row_of, persistent=False)
        layer.padding_row = ids.index(padding_id) if padding_id in ids else None
