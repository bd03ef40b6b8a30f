"""Leaner RMSNorm, SwiGLU and rotary embedding for float32 on a CPU, where torch.compile needs a C++ compiler.

The arithmetic is the stock modules'. They keep fewer tensors for the backward pass, and work in place.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AttentionInterface

from families import has_llama_forward

__all__ = ["fuse"]


def fuse(model: Any) -> None:
    """Replace the forward of the modules that have a leaner twin here."""
    for name, module in model.named_modules():
        if has_llama_forward(module, "RMSNorm") and not name.endswith(("q_norm", "k_norm")):
            module.forward = functools.partial(_norm, module)
        elif has_llama_forward(module, "MLP") and module.config.hidden_act == "silu":
            module.forward = functools.partial(_mlp, module)
        elif has_llama_forward(module, "Attention"):
            module.forward = functools.partial(_attention, module)


def _norm(module: Any, x: Tensor) -> Tensor:
    return _RMSNorm.apply(x, module.weight, module.variance_epsilon)


def _mlp(module: Any, x: Tensor) -> Tensor:
    down = module.down_proj  # it may have an adapter, or be split over processes
    if type(down) is not nn.Linear or down.bias is not None or isinstance(down.weight, DTensor):
        return type(module).forward(module, x)
    return _GatedDown.apply(module.gate_proj(x), module.up_proj(x), down.weight)


def _attention(module: Any, hidden_states: Tensor, position_embeddings: Any, **kwargs: Any) -> Any:
    if module.config._attn_implementation != "packed":  # generating, with a cache
        return type(module).forward(module, hidden_states, position_embeddings, **kwargs)
    q, k, v = (getattr(module, f"{x}_proj")(hidden_states).unflatten(-1, (-1, module.head_dim)) for x in "qkv")
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    q, k = (_Rotary.apply(x, *position_embeddings) for x in (q, k))
    kwargs |= {"scaling": module.scaling, "dropout": module.attention_dropout if module.training else 0.0}
    output, _ = AttentionInterface()["packed"](module, *(x.transpose(1, 2) for x in (q, k, v)), **kwargs)
    return module.o_proj(output.flatten(2)), None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """x (B, T, heads, dim) with each pair (i, i + dim / 2) turned by ± its angle; cos and sin are (B, T, dim)."""
    rotated, sin = x * cos[:, :, None], sin[:, :, None].chunk(2, -1)[0]
    (first, second), (new_first, new_second) = x.chunk(2, -1), rotated.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-sign)
    new_second.addcmul_(first, sin, value=sign)
    return rotated


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(gradient, cos, sin, -1), None, None


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        product = (gradient * x).flatten(0, -2)  # (T, d); both reductions are of this
        d_weight = scale.flatten() @ product
        along = (product @ weight).view_as(scale) * scale.square() / x.shape[-1]
        d_x = torch.mul(gradient, weight, out=product.view_as(x)).addcmul_(x, along, value=-1).mul_(scale)
        return d_x, d_weight, None


class _GatedDown(torch.autograd.Function):
    """down(silu(gate) * up), keeping two of the four (T, intermediate) tensors that autograd would."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return F.linear(F.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        active = F.silu(gate)
        d_weight = gradient.flatten(0, -2).T @ (active * up).flatten(0, -2) if ctx.needs_input_grad[2] else None
        d_product = gradient @ weight
        d_up = active.mul_(d_product)
        d_gate = torch.ops.aten.silu_backward.grad_input(d_product.mul_(up), gate, grad_input=d_product)
        return d_gate, d_up, d_weight
