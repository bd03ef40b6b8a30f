"""torch.compile for work whose lengths change at every call, with eager code to fall back on."""

import contextlib
import functools
import gc
import re
from collections.abc import Callable
from typing import TypeVar

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from torch.utils.checkpoint import checkpoint

import cli

__all__: list[str] = []

_T = TypeVar("_T")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    signs = "out of memory|can't allocate memory|_ALLOC_FAILED"  # the last is cuBLAS's and cuDNN's
    return isinstance(error, RuntimeError) and bool(re.search(signs, str(error)))


def mark_dynamic(dim: int, *tensors: Tensor | None) -> None:
    """Say that this dimension varies, so that the first graph serves every size."""
    for tensor in tensors:
        if tensor is not None:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


class Compiler:
    """Runs parts of a step compiled, if it is enabled. A part that fails to compile runs eagerly from then on."""

    def __init__(self) -> None:
        self.enabled = False
        self.failed: set[str] = set()
        self._begun: set[tuple[str, bool]] = set()
        self._compile = functools.cache(lambda function: torch.compile(function))

    def enable(self) -> None:
        self.enabled = True
        shape_config.use_duck_shape = False  # or sizes that happen to match at first would be taken to always
        dynamo = torch._dynamo.config
        # All layers share their graphs: one for each kind of layer, shared or not, in training and in evaluation.
        dynamo.recompile_limit = max(dynamo.recompile_limit, 64)
        dynamo.skip_fsdp_guards = False  # or a layer with a window could run the graph of one without
        dynamo.specialize_float = True  # scales and rates are constants of the model
        # The backward graph is compiled with the forward one, while there is still a way back.
        torch._functorch.config.force_non_lazy_backward_lowering = True

    def compiles(self, part: str) -> bool:
        return self.enabled and part not in self.failed

    def run(self, part: str, function: Callable[..., _T], *args: object, recompute: bool = False) -> _T:
        """function(*args). With `recompute`, it keeps no activations and runs again in the backward pass."""

        def call(chosen: Callable[..., _T]) -> _T:
            # Chosen outside the checkpoint, so that the second run is the same code whatever fails in between.
            return checkpoint(chosen, *args, use_reentrant=False) if recompute else chosen(*args)

        if not self.compiles(part):
            return call(function)
        first = (kind := (part, torch.is_grad_enabled())) not in self._begun
        self._begun.add(kind)
        try:
            with cli.working(f"Compiling {part}") if first else contextlib.nullcontext():
                return call(self._compile(function))
        except Exception as error:  # a compiler can fail in any way
            if is_out_of_memory(error):
                raise
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        gc.collect()  # on torch 2.11, a checkpoint that raised keeps its hooks until it is collected
        result = call(function)  # an error that is not the compiler's comes again here
        self.failed.add(part)
        cli.notice(f"compiling {part} failed, so the run goes on without, more slowly. {reason}")
        return result
