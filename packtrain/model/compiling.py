"""torch.compile for work whose lengths change at every call, with eager code to fall back on.

The private names of torch and transformers that the fast paths use are also looked up here. Each
has a fallback, so that a version which renames one makes a run slower and does not stop it.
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
_Operator = Callable[..., Tensor]

# ---------------------------------------------------------------- private names


def _private(path: str, fallback: _T) -> _T:
    """Look up "module:name". If this version lacks it, say so and return `fallback`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        name = path.replace(":", ".")
        console.notice(f"this version lacks {name}. The run goes on without it, and may be slower.")
        return fallback


def _private_operator(path: str) -> _Operator | None:
    return _private(path, None)


def _do_nothing(*args: object) -> None:
    return None


def _multiply_each(tensors: list[Tensor], factor: float) -> None:
    for tensor in tensors:
        tensor.mul_(factor)


# Multiplies a list of tensors in place, in few kernels.
multiply_all = _private("torch:_foreach_mul_", _multiply_each)
# Wraps an int that the compiler should treat as a variable, and not as a constant.
dynamic_int = _private("torch.fx.experimental.sym_node:DynamicInt", int)
_backward_fills_grad: Callable[[], bool] | None = _private(
    "torch.autograd:_is_checkpoint_valid", None
)
# Whether is_plain_backward() can tell .backward() from torch.autograd.grad() in this version.
CAN_DETECT_PLAIN_BACKWARD = _backward_fills_grad is not None
_mark_dynamic = _private("torch._dynamo:maybe_mark_dynamic", _do_nothing)
# The context variable in which transformers gathers outputs such as router logits.
collector = _private(
    "transformers.utils.output_capturing:_active_collector",
    SimpleNamespace(get=dict, set=_do_nothing, reset=_do_nothing),
)


def is_plain_backward() -> bool:
    """Whether the running backward pass is known to come from .backward(), which fills .grad.

    The alternative is torch.autograd.grad(), which must leave .grad alone.
    """
    return _backward_fills_grad is not None and _backward_fills_grad()


@functools.cache
def onednn_operators() -> tuple[_Operator, _Operator] | None:
    """The operators that lay out a linear layer's weight for oneDNN, and that multiply by it."""
    pack = _private_operator("torch:ops.mkldnn._reorder_linear_weight.default")
    linear = _private_operator("torch:ops.mkldnn._linear_pointwise.default")
    if pack is None or linear is None:
        return None
    return pack, linear


def register_grouped_experts(name: str, wrap: Callable[[_Operator], _Operator]) -> bool:
    """Register wrap(transformers' grouped product) as the experts' implementation called `name`.

    Returns whether this version of transformers has what that takes.
    """
    stock = _private_operator("transformers.integrations.moe:grouped_mm_experts_forward")
    register: Callable[[str, _Operator], None] | None = _private(
        "transformers.integrations.moe:ALL_EXPERTS_FUNCTIONS.register", None
    )
    if stock is None or register is None:
        return False
    register(name, wrap(stock))
    return True


# ---------------------------------------------------------------- helpers for compiled code


def map_leaves(function: Callable[[object], object], tree: _T) -> _T:
    """Rebuild nested tuples, lists and dicts with `function` applied to everything else in them.

    Their subclasses, such as named tuples, count as leaves.
    """
    kind: type = type(tree)
    if isinstance(tree, dict) and kind is dict:
        return cast(_T, {name: map_leaves(function, value) for name, value in tree.items()})
    if isinstance(tree, tuple | list) and kind in (tuple, list):
        return cast(_T, kind(map_leaves(function, item) for item in tree))
    return cast(_T, function(tree))


def mix_in(module: nn.Module, mixin: type) -> None:
    """Override a module's methods with those of `mixin`, whose super() is then the stock class.

    This changes the module's class, and sets nothing on the instance, so that compiled layers still
    share their graphs.
    """
    stock: type = type(module)
    if mixin not in stock.__mro__:
        module.__class__ = _mixed_class(mixin, stock)


@functools.cache
def _mixed_class(mixin: type, stock: type) -> type:
    return type(stock.__name__, (mixin, stock), {"__module__": stock.__module__})


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this error says that the host or the device ran out of memory."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = "out of memory|can't allocate memory|_ALLOC_FAILED"  # the last is cuBLAS's and cuDNN's
    return isinstance(error, RuntimeError) and bool(re.search(signs, str(error)))


def mark_dynamic(dim: int, *tensors: Tensor | None) -> None:
    """Tell the compiler that this dimension varies, so that the first graph serves every size."""
    for tensor in tensors:
        if tensor is not None:
            _mark_dynamic(tensor, dim)


# ---------------------------------------------------------------- compiling

_COMPILER_SETTINGS = {
    # Otherwise two sizes that happen to match at first are taken to match always.
    "torch.fx.experimental._config:use_duck_shape": False,
    # All layers share their graphs: one for each kind of layer, with and without shared prefixes,
    # in training and in evaluation.
    "torch._dynamo.config:recompile_limit": 64,
    # Otherwise a layer with a sliding window could run the graph of a layer without one.
    "torch._dynamo.config:skip_fsdp_guards": False,
    # Scales and rates are constants of the model.
    "torch._dynamo.config:specialize_float": True,
    # Compile the backward graph with the forward one, while eager code can still take over.
    "torch._functorch.config:force_non_lazy_backward_lowering": True,
}


class Compiler:
    """Runs named parts of a step, such as "the layers", compiled once it is enabled.

    A part that fails to compile runs eagerly from then on.
    """

    def __init__(self) -> None:
        self.enabled = False
        self.failed: set[str] = set()  # the parts that did not compile
        self._announced: set[tuple[str, bool]] = set()  # (part, whether it had gradients)
        self._compile = functools.cache(lambda function: torch.compile(function))

    def enable(self) -> None:
        """Compile from now on. This changes settings of torch for the whole process."""
        self.enabled = True
        for path, value in _COMPILER_SETTINGS.items():
            if _private(path, None) is not None:
                module, name = path.split(":")
                setattr(pkgutil.resolve_name(module), name, value)

    def compiles(self, part: str) -> bool:
        """Whether run() would compile this part."""
        return self.enabled and part not in self.failed

    def run(
        self, part: str, function: Callable[..., _T], *args: object, recompute: bool = False
    ) -> _T:
        """Return function(*args), from compiled code if possible.

        With `recompute`, the function keeps no activations, and runs again in the backward pass.
        """

        # Compiled or eager is chosen outside the checkpoint, so that the recomputation runs the
        # same code, whatever fails in between.
        def call(chosen: Callable[..., _T]) -> _T:
            if recompute:
                return checkpoint(chosen, *args, use_reentrant=False)
            return chosen(*args)

        if not self.compiles(part):
            return call(function)
        try:
            with self._announce_once(part):
                return call(self._compile(function))
        except Exception as error:  # a compiler can fail in any way
            if is_out_of_memory(error):
                raise
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]

        # On torch 2.11, a checkpoint that raised keeps its hooks until it is collected.
        gc.collect()
        result = call(function)  # an error that is not the compiler's is raised again here
        self.failed.add(part)
        console.notice(
            f"compiling {part} failed, so the run goes on without, more slowly. {reason}"
        )
        return result

    def _announce_once(self, part: str) -> contextlib.AbstractContextManager[object]:
        """Show "Compiling ..." during a part's first call with gradients, and its first without."""
        graph = (part, torch.is_grad_enabled())
        if graph in self._announced:
            return contextlib.nullcontext()
        self._announced.add(graph)
        return console.working(f"Compiling {part}")
