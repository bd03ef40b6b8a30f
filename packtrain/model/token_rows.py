"""The rows of the embeddings and the head that an adapter trains, without peft's copy of the whole table.

peft makes that copy in every forward pass, and sends the rows' ids from the host, which waits for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packtrain.model.compiling import mix_in


class TokenRows(nn.Module):
    """peft's TrainableTokensLayer: the frozen table, with a few rows replaced."""

    base_layer: nn.Embedding | nn.Linear
    trainable_tokens_delta: nn.ParameterDict
    disable_adapters: bool
    merged: bool

    tokens: Tensor  # (rows,): each trained row's token
    row_of: Tensor  # (vocabulary,): each token's trained row, or -1
    padding_row: int | None

    @property
    def rows(self) -> Tensor | None:
        """(rows, d), or None while the frozen table is to be used as it is."""
        return (
            None if self.disable_adapters or self.merged else self.trainable_tokens_delta["default"]
        )

    def forward(self, x: Tensor) -> Tensor:
        rows, base = self.rows, self.base_layer
        if rows is None:
            return super().forward(x)
        frozen = base(x)
        if isinstance(base, nn.Linear):
            bias = None if base.bias is None else base.bias[self.tokens]
            return frozen.index_copy(-1, self.tokens, F.linear(x, rows.to(base.weight.dtype), bias))
        row = self.row_of[x]
        trained = F.embedding(row.clamp(min=0), rows, self.padding_row).to(frozen.dtype)
        scale: Tensor | float | None = getattr(base, "embed_scale", None)  # as in the Gemma family
        if scale is not None:
            trained = trained * (scale.to(frozen.dtype) if isinstance(scale, Tensor) else scale)
        return torch.where(row[..., None] >= 0, trained, frozen)


def install(model: nn.Module) -> None:
    """Call once peft has wrapped the model."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for layer in model.modules():
        if not isinstance(layer, TrainableTokensLayer):
            continue
        ids = list(layer.token_indices["default"])
        tokens = torch.tensor(ids, dtype=torch.long, device="cpu")
        row_of = torch.full((len(layer.base_layer.weight),), -1, device="cpu")
        row_of[tokens] = torch.arange(len(ids), device="cpu")
        padding = getattr(layer.base_layer, "padding_idx", None)
        mix_in(layer, TokenRows)
        layer.register_buffer("tokens", tokens, persistent=False)
        layer.register_buffer("row_of", row_of, persistent=False)
        layer.padding_row = ids.index(padding) if padding in ids else None
