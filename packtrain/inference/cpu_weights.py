"""A model's linear layers for sampling on a CPU, where a step has few rows and mostly waits for the weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeGuard, cast

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Conv1D

from packtrain.model import fused, products
from packtrain.model.compiling import onednn_operators
from packtrain.model.projections import Joined, Projection, is_plain, joined_bias, project

_STEPS_TO_COPY = 12  # copying the weights takes about as long as it saves in this many steps
_SMALLEST = 2**16  # weights in a layer. A smaller one stays in the cache, and gains nothing


@contextlib.contextmanager
def for_few_rows(model: nn.Module, rows: int, steps: int) -> Iterator[None]:
    """Speed up about `steps` steps of up to `rows` tokens. Afterwards the model is as it was."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(_restore, module, type(module), vars(module).get("projection"))
        fused.fuse(model)
        copies = steps >= _STEPS_TO_COPY and _has_room(model)
        taken: set[nn.Module] = set()
        for module in model.modules():
            if copies and isinstance(module, Joined) and all(map(_is_large, module.input_layers())):
                module.projection = _fastest(module.input_layers(), rows, copies)
                taken.update(module.input_layers())
            elif module not in taken and _is_large(module):
                project(module, _fastest([module], rows, copies))
        yield


def _restore(module: nn.Module, kind: type[nn.Module], projection: object) -> None:
    module.__class__ = kind
    vars(module).pop("projection", None)
    if projection is not None:
        vars(module)["projection"] = projection


def _is_large(layer: nn.Module) -> TypeGuard[nn.Linear]:
    is_linear = is_plain(layer) or is_plain(layer, Conv1D)
    return is_linear and cast(nn.Linear, layer).weight.numel() >= _SMALLEST


def _joined_weight(layers: Sequence[nn.Linear]) -> Tensor:
    """(all outputs, inputs). GPT-2's Conv1D holds its weight the other way round."""
    weights = [layer.weight.T if isinstance(layer, Conv1D) else layer.weight for layer in layers]
    return torch.cat(weights) if len(weights) > 1 else weights[0]


def _has_room(model: nn.Module) -> bool:
    """For a second copy of the weights, beside the keys and values."""
    size = sum(module.weight.nbytes for module in model.modules() if _is_large(module))
    return size < psutil.virtual_memory().available / 3


def _fastest(layers: Sequence[nn.Linear], rows: int, copies: bool) -> Projection:
    weight = _joined_weight(layers)
    bias = joined_bias(layers)
    if not _onednn_takes(weight.dtype):
        return _Transposed(weight, bias)
    if rows > 2 or weight.dtype != torch.float32:
        return _OneDnn(weight, bias, packed_for=rows) if copies else _Transposed(weight, bias)
    # For one row or two, MKL reads a weight as fast as the memory gives it. On an AMD, that takes short, aligned rows.
    suits_mkl = weight.is_contiguous() and weight.shape[1] < 2048 and weight.data_ptr() % 8 == 0
    return (
        _Transposed(weight, bias) if suits_mkl or not products.is_amd() else _OneDnn(weight, bias)
    )


def _onednn_takes(dtype: torch.dtype) -> bool:
    has_kernels = dtype == torch.float32 or (dtype == torch.bfloat16 and products.has_fast_bf16())
    return has_kernels and products.cpu_has("avx2") and onednn_operators() is not None


class _OneDnn:
    """With `packed_for`, the weight is laid out once in the order in which the kernel for so many rows reads it."""

    def __init__(self, weight: Tensor, bias: Tensor | None, packed_for: int | None = None) -> None:
        operators = onednn_operators()
        assert operators
        pack, self.linear = operators
        self.dtype = weight.dtype
        self.weight = pack(weight, max(packed_for, 4)) if packed_for else weight
        self.bias = None if bias is None else bias.to(self.dtype)

    def takes(self, x: Tensor) -> bool:
        return products.product_dtype(x) == self.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x.to(self.dtype), self.weight, self.bias, "none", [], "")


class _Transposed:
    """For a few rows, W xᵀ is faster than x Wᵀ: by a fifth at 64, and three times as fast at 2."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias
        # Or it gets one thread.
        self.doubles_a_lone_row = products.is_amd() and self.weight.dtype == torch.float32

    def takes(self, x: Tensor) -> bool:
        return self.weight.is_contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        count = x.numel() // x.shape[-1]
        rows = x.reshape(count, -1)
        if count == 1 and self.doubles_a_lone_row:
            output = F.linear(self.weight, torch.cat([rows, rows]))[:, 0].contiguous()
        elif count == 1 or count > 128:
            output = F.linear(rows, self.weight)
        elif count == 2:
            output = F.linear(self.weight, rows).T.contiguous()
        else:
            if count > 6:  # the kernel is slow on a remainder
                rows = F.pad(rows, (0, 0, 0, -count % 8))
            output = x.new_empty(count, len(self.weight), dtype=products.product_dtype(self.weight))
            for part, weight in zip(output.split(2048, 1), self.weight.split(2048), strict=True):
                part.copy_(F.linear(weight, rows).T[:count])  # turned while it is in the cache
        if self.bias is not None:
            output += self.bias
        return output.view(*x.shape[:-1], -1)
