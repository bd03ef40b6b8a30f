"""A model's linear layers for sampling on a CPU, where a step has few rows and mostly waits for the weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeGuard, cast

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Conv1D

import fused
import products
from compiling import onednn_operators
from projections import Joined, is_plain, joined_bias, project

__all__: list[str] = []

_STEPS_TO_PACK = 12  # packing takes about as long as it saves in this many steps
_SMALLEST = 2**16  # weights in a layer. A smaller one stays in the cache, and gains nothing


@contextlib.contextmanager
def for_few_rows(model: nn.Module, rows: int, steps: int) -> Iterator[None]:
    """Speed up about `steps` steps of up to `rows` tokens. Afterwards the model is as it was."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(_restore, module, type(module), vars(module).get("projection"))
        fused.fuse(model)
        packs = steps >= _STEPS_TO_PACK and _can_pack(model)
        taken: set[nn.Module] = set()
        for module in model.modules():
            if packs and isinstance(module, Joined) and all(map(_is_large, module.input_layers())):
                module.projection = _Packed(module.input_layers(), rows)
                taken.update(module.input_layers())
            elif module not in taken and _is_large(module):
                project(module, _Packed([module], rows) if packs else _Transposed(module))
        yield


def _restore(module: nn.Module, kind: type[nn.Module], projection: object) -> None:
    module.__class__ = kind
    vars(module).pop("projection", None)
    if projection is not None:
        vars(module)["projection"] = projection


def _is_large(layer: nn.Module) -> TypeGuard[nn.Linear]:
    is_linear = is_plain(layer) or is_plain(layer, Conv1D)
    return is_linear and cast(nn.Linear, layer).weight.numel() >= _SMALLEST


def _weight(layer: nn.Linear) -> Tensor:
    """(outputs, inputs). GPT-2's Conv1D holds it the other way round."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _can_pack(model: nn.Module) -> bool:
    """Whether oneDNN has kernels for these weights, and there is room for a second copy of them."""
    weights = [module.weight for module in model.modules() if _is_large(module)]
    dtypes = {torch.float32, torch.bfloat16} if products.has_fast_bf16() else {torch.float32}
    if not (products.cpu_has("avx2") and {weight.dtype for weight in weights} <= dtypes and onednn_operators()):
        return False
    return sum(weight.nbytes for weight in weights) < psutil.virtual_memory().available / 3


class _Packed:
    """The layers' weights, joined, and laid out once in the order in which oneDNN's kernel reads them."""

    def __init__(self, layers: Sequence[nn.Linear], rows: int) -> None:
        joined = torch.cat([_weight(layer) for layer in layers]) if len(layers) > 1 else _weight(layers[0])
        self.dtype = joined.dtype
        operators = onednn_operators()
        assert operators
        pack, self.linear = operators
        self.weight = pack(joined, max(rows, 4))
        bias = joined_bias(layers)
        self.bias = None if bias is None else bias.to(self.dtype)

    def takes(self, x: Tensor) -> bool:
        return products.product_dtype(x) == self.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x.to(self.dtype), self.weight, self.bias, "none", [], "")


class _Transposed:
    """With the weight where it is. For a few rows, W xᵀ is faster than x Wᵀ: by a fifth at 64, and twice at 4."""

    def __init__(self, layer: nn.Linear) -> None:
        self.weight = _weight(layer)
        self.bias = layer.bias

    def takes(self, x: Tensor) -> bool:
        fewest = 1 if products.is_amd() else 2  # on an AMD, MKL gives a lone row only one thread
        return fewest <= x.shape[:-1].numel() <= 128 and self.weight.is_contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        count = len(rows)
        if count == 1:
            rows = torch.cat([rows, rows])
        elif count > 6 and count % 8:  # the kernel is slow on a remainder
            rows = F.pad(rows, (0, 0, 0, -count % 8))
        if count == 1:
            output = (self.weight @ rows.T)[:, 0].contiguous()
        else:
            parts = [(weight @ rows.T).T[:count] for weight in self.weight.split(2048)]
            output = torch.cat(parts, 1).contiguous()
        if self.bias is not None:
            output += self.bias
        return output.view(*x.shape[:-1], -1)
