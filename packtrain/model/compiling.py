"""torch.compile for work whose lengths change at every call, with eager code to fall back on.

The private names of torch and transformers that the fast paths use are all here, each with a stand-in.
"""

import contextlib
import functools
import gc
import pkgutil
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packtrain import console

_T = TypeVar("_T")

# ---------------------------------------------------------------- private names


def _private(path: str, stand_in: _T) -> _T:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        console.notice(
            f"this version lacks {path.replace(':', '.')}. The run goes on without it, and may be slower."
        )
        return stand_in


def _ignore(*args: object) -> None:
    return None


def _multiply_each(tensors: list[Tensor], factor: float) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


multiply_all = _private("torch:_foreach_mul_", _multiply_each)
dynamic_int = _private("torch.fx.experimental.sym_node:DynamicInt", int)
_backward_fills_grad: Callable[[], bool] | None = _private(
    "torch.autograd:_is_checkpoint_valid", None
)
TELLS_BACKWARDS_APART = _backward_fills_grad is not None
_mark_dynamic = _private("torch._dynamo:maybe_mark_dynamic", _ignore)
# Where transformers gathers outputs such as router logits.
collector = _private(
    "transformers.utils.output_capturing:_active_collector",
    SimpleNamespace(get=dict, set=_ignore, reset=_ignore),
)


def is_plain_backward() -> bool:
    """In a backward pass: whether it is known to be .backward(), which fills .grad, and not torch.autograd.grad()."""
    return _backward_fills_grad is not None and _backward_fills_grad()


@functools.cache
def onednn_operators() -> tuple[Callable[..., Tensor], Callable[..., Tensor]] | None:
    """The operator that lays out a linear layer's weight for oneDNN, and the one that then multiplies by it."""
    pack: Callable[..., Tensor] | None = _private(
        "torch:ops.mkldnn._reorder_linear_weight.default", None
    )
    linear: Callable[..., Tensor] | None = _private(
        "torch:ops.mkldnn._linear_pointwise.default", None
    )
    return (pack, linear) if pack and linear else None


_SETTINGS = {
    # Or sizes that happen to match at first would be taken to always.
    "torch.fx.experimental._config:use_duck_shape": False,
    # All layers share their graphs: one for each kind of layer, shared or not, in training and in evaluation.
    "torch._dynamo.config:recompile_limit": 64,
    # Or a layer with a window could run the graph of one without.
    "torch._dynamo.config:skip_fsdp_guards": False,
    # Scales and rates are constants of the model.
    "torch._dynamo.config:specialize_float": True,
    # The backward graph is compiled with the forward one, while there is still a way back.
    "torch._functorch.config:force_non_lazy_backward_lowering": True,
}


def grouped_experts(
    name: str, wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]
) -> bool:
    """Offer wrap(transformers' grouped product) as the experts' implementation of that name, if there is one."""
    stock: Callable[..., Tensor] | None = _private(
        "transformers.integrations.moe:grouped_mm_experts_forward", None
    )
    register: Callable[..., None] | None = _private(
        "transformers.integrations.moe:ALL_EXPERTS_FUNCTIONS.register", None
    )
    if stock and register:
        register(name, wrap(stock))
    return bool(stock and register)


# ---------------------------------------------------------------- compiling


def map_leaves(function: Callable[[object], object], tree: _T) -> _T:
    """The same tuples, lists and dicts, with function applied to all else that they hold."""
    kind: type = type(tree)
    if isinstance(tree, dict) and kind is dict:
        return cast(_T, {name: map_leaves(function, x) for name, x in tree.items()})
    if isinstance(tree, tuple | list) and kind in (tuple, list):
        return cast(_T, kind(map_leaves(function, x) for x in tree))
    return cast(_T, function(tree))


def mix_in(module: nn.Module, mixin: type) -> None:
    """Override its methods. By a class and not on the instance, so that compiled layers still share their graphs."""
    stock: type = type(module)
    if mixin not in stock.__mro__:
        module.__class__ = _mixed(mixin, stock)


@functools.cache
def _mixed(mixin: type, stock: type) -> type:
    return type(stock.__name__, (mixin, stock), {"__module__": stock.__module__})


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = "out of memory|can't allocate memory|_ALLOC_FAILED"  # the last is cuBLAS's and cuDNN's
    return isinstance(error, RuntimeError) and bool(re.search(signs, str(error)))


def mark_dynamic(dim: int, *tensors: Tensor | None) -> None:
    """Say that this dimension varies, so that the first graph serves every size."""
    for tensor in tensors:
        if tensor is not None:
            _mark_dynamic(tensor, dim)


class Compiler:
    """Runs parts of a step compiled, if it is enabled. A part that fails to compile runs eagerly from then on."""

    def __init__(self) -> None:
        self.enabled = False
        self.failed: set[str] = set()
        self._begun: set[tuple[str, bool]] = set()
        self._compile = functools.cache(lambda function: torch.compile(function))

    def enable(self) -> None:
        self.enabled = True
        for path, value in _SETTINGS.items():
            if _private(path, None) is not None:
                module, name = path.split(":")
                setattr(pkgutil.resolve_name(module), name, value)

    def compiles(self, part: str) -> bool:
        return self.enabled and part not in self.failed

    def run(
        self, part: str, function: Callable[..., _T], *args: object, recompute: bool = False
    ) -> _T:
        """function(*args). With `recompute`, it keeps no activations and runs again in the backward pass."""

        def call(chosen: Callable[..., _T]) -> _T:
            # Chosen outside the checkpoint, so that the second run is the same code whatever fails in between.
            return checkpoint(chosen, *args, use_reentrant=False) if recompute else chosen(*args)

        if not self.compiles(part):
            return call(function)
        first = (kind := (part, torch.is_grad_enabled())) not in self._begun
        self._begun.add(kind)
        try:
            with console.working(f"Compiling {part}") if first else contextlib.nullcontext():
                return call(self._compile(function))
        except Exception as error:  # a compiler can fail in any way
            if is_out_of_memory(error):
                raise
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        # On torch 2.11, a checkpoint that raised keeps its hooks until it is collected.
        gc.collect()
        result = call(function)  # an error that is not the compiler's comes again here
        self.failed.add(part)
        console.notice(
            f"compiling {part} failed, so the run goes on without, more slowly. {reason}"
        )
        return result
