"""Dropout on a CPU, with draws that take a tenth of torch's time.

torch draws a random number for each element. Here 64 random bits serve four elements. They are
seeded from torch's generator, so a seed, and a checkpoint's recomputation, give the same again.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packtrain import patches
from packtrain.model.compiling import mix_in

_LEVELS = 2**16  # a rate is rounded to one of this many, and the scale follows the rounded rate


def install(layers: nn.ModuleList) -> None:
    """Have all dropout inside these layers drawn here, that of attention too."""
    for layer in layers:
        mix_in(layer, _Layer)


class _Layer(nn.Module):
    """A mixin for a transformer layer. On a GPU and in compiled code it changes nothing."""

    def forward(self, *args: object, **kwargs: object) -> object:
        hidden = args[0] if args else kwargs.get("hidden_states")
        is_on_cpu = isinstance(hidden, Tensor) and hidden.is_cpu
        if torch.compiler.is_compiling() or not (self.training and is_on_cpu):
            return super().forward(*args, **kwargs)
        with _OwnDraws():
            return super().forward(*args, **kwargs)


class _OwnDraws(torch.overrides.TorchFunctionMode):
    """Replaces the two functions through which models draw their dropout."""

    def __torch_function__(
        self, func: Callable, _: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func is F.dropout:
            func = dropout
        elif func is F.scaled_dot_product_attention:
            func = attention
        return func(*args, **(kwargs or {}))


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """What F.dropout does. The backward pass keeps one byte for each element."""
    dropped_levels = round(p * _LEVELS)
    if not (training and 0 < dropped_levels < _LEVELS) or inplace:
        return F.dropout(x, p, training, inplace)
    seed = int(torch.randint(2**62, ()))
    words = np.random.SFC64(seed).random_raw(x.numel() // 4 + 1)
    is_kept = words.view(np.uint16)[: x.numel()] >= dropped_levels
    mask = torch.from_numpy(is_kept.view(np.uint8)).view(x.shape)
    return _Masked.apply(x, mask, _LEVELS / (_LEVELS - dropped_levels))


class _MaskedContext(torch.autograd.function.FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    scale: float


class _Masked(torch.autograd.Function):
    """x * mask * scale, where the mask is bytes of 0 or 1."""

    @staticmethod
    def forward(ctx: _MaskedContext, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        return mask.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: _MaskedContext, gradient: Tensor) -> tuple[Tensor, None, None]:
        (mask,) = ctx.saved_tensors
        return mask.to(gradient.dtype).mul_(gradient).mul_(ctx.scale), None, None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What SDPA does. With dropout it has no fused kernel on a CPU, so little is lost here."""
    if not dropout_p or attn_mask is not None or is_causal or enable_gqa:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    # (B, heads, queries, keys)
    scores = patches.attention_scores(query, key, scale or query.shape[-1] ** -0.5)
    return dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value
