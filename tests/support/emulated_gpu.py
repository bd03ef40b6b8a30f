"""An H100 on the CPU: the CUDA branches run on real numbers, and the host's waits are counted.

    with emulated_gpu.h100() as gpu:
        jobs.run(...)
    assert len(gpu.waits) == 1

A tensor on this GPU is a CPU tensor whose storage is marked, and whose .device says cuda:0. Mixing
devices raises, as it would there. A CUDA graph is a list of operators that runs again on the very
same tensors. The kernels that only CUDA has are fake_gpu.py's.

It can't show speed, memory, NCCL, flex_attention or compiled code, and autocast follows the CPU's
list of operators. fake_gpu.pretending() traces the compiled graphs.
"""

import contextlib
import functools
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fake_gpu
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from packtrain import distributed, patches
from packtrain.data import batches
from packtrain.model import products
from packtrain.parallel import fsdp, process_groups
from packtrain.training import compile_choice

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_ROOT = Path(patches.__file__).parent
# Operators whose result, or its size, the host must read.
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "bincount"}
_READS |= {"_unique2", "unique_consecutive"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MOVES = {"to", "cpu", "cuda", "tensor", "as_tensor", "new_tensor"}


@functools.cache
def _our_module(filename):
    """The last name of the project's module in that file, or None for another's file."""
    path = Path(filename)
    is_ours = path.parent == _ROOT or path.is_relative_to(_ROOT / "packtrain")
    return path.stem if is_ours else None


@dataclass
class Wait:
    reason: str
    # The project's functions that led to it, innermost first, such as engine._collect.
    stack: list[str]

    def __repr__(self):
        return f"{self.reason} in {' < '.join(self.stack[:3])}"


@dataclass
class Gpu:
    waits: list[Wait] = field(default_factory=list)
    bytes_moved: int = 0  # between the host and the device, by copy_()
    # (name, operands' shapes) of each that ran, while `records`
    operators: list[tuple] = field(default_factory=list)
    records: bool = False
    captures: int = 0
    replays: int = 0

    forbids_waits: bool = False  # torch.cuda.set_sync_debug_mode("error")
    capturing: "Graph | None" = None
    call: str = ""  # the torch function under way
    call_wants_gpu: bool = True  # for its results

    def wait(self, reason):
        stack = []
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if module := _our_module(frame.f_code.co_filename):
                stack.append(f"{module}.{frame.f_code.co_name}")
        self.waits.append(Wait(reason, stack))
        if self.forbids_waits or self.capturing:
            raise RuntimeError(f"called a synchronizing CUDA operation: {self.waits[-1]}")


def _tensors(*trees):
    """The tensors in nested lists, tuples and dicts. torch's tree_leaves is five times slower."""
    found = []
    for tree in trees:
        if isinstance(tree, Tensor):
            found.append(tree)
        elif isinstance(tree, (tuple, list)):
            found += _tensors(*tree)
        elif isinstance(tree, dict):
            found += _tensors(*tree.values())
    return found


def _has_mark(tensor, mark):
    tensor = torch.func.debug_unwrap(tensor)  # transformers builds some masks under vmap
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), mark, False)


def _mark(tensor, mark):
    setattr(tensor.untyped_storage(), mark, True)


def _on_gpu(tensor):
    return _has_mark(tensor, "on_gpu")


class _Operators(TorchDispatchMode):
    """Below autograd: devices must agree, results inherit the mark, and a capture is recorded."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard against it costs every operator

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, graph = kwargs or {}, self.gpu.capturing
        runs_on_gpu = self._runs_on_gpu(operator, args, kwargs)
        if graph and operator._schema.is_mutable:
            graph.remember(_tensors(kwargs.get("out", args[0])))
        with torch._C.DisableTorchFunction():  # in a backward pass, _Devices is still on here
            result = operator._op(*args, **kwargs)
        if not runs_on_gpu:
            return result
        for tensor in _tensors(result):
            _mark(tensor, "on_gpu")
        if graph and not operator.is_view:
            graph.operators.append((operator, args, kwargs, result))
        if self.gpu.records and not operator.is_view:
            self.gpu.operators.append(
                (operator._opname, [tuple(x.shape) for x in _tensors(args, result)])
            )
        return result

    def _runs_on_gpu(self, operator, args, kwargs):
        gpu, name, operands = self.gpu, operator._opname, _tensors(args, kwargs)
        is_factory = "new_" in name or "_like" in name
        is_move = name in ("_to_copy", "lift_fresh") and gpu.call in _MOVES
        if is_move or not operands or (is_factory and gpu.call):
            return gpu.call_wants_gpu
        if not any(map(_on_gpu, operands)):
            return False
        if name == "copy_":
            self._copy(*args)
            return _on_gpu(args[0])
        if (
            name in _INDEXING
            and _on_gpu(args[0])
            and all(_on_gpu(x) or not x.dim() for x in args[2:3])
        ):
            if any(not _on_gpu(index) or index.dtype == torch.bool for index in _tensors(args[1])):
                gpu.wait("an index that is a mask, or on the host")
        elif any(not _on_gpu(x) and x.dim() and x.numel() and not x.is_meta for x in operands):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
        is_repeat = operator is torch.ops.aten.repeat_interleave.Tensor
        is_sized_by_data = is_repeat and not kwargs.get("output_size")
        if name in _READS or is_sized_by_data:
            gpu.wait(name)
        return True

    def _copy(self, target, source, non_blocking=False):
        if _on_gpu(target) == _on_gpu(source):
            return
        self.gpu.bytes_moved += target.nbytes
        if not (non_blocking and _has_mark(source if _on_gpu(target) else target, "pinned")):
            self.gpu.wait("a copy between devices")


class _Devices(TorchFunctionMode):
    """Above autograd: answer .device, and serve each request for CUDA with a marked CPU tensor."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            attribute = getattr(function.__self__, "__name__", "")
            return (
                answers[attribute] if attribute in answers and _on_gpu(args[0]) else function(*args)
            )
        if function is torch.device or name in ("__set__", "_parse_to"):
            return function(*args, **kwargs)
        if name == "pin_memory" or kwargs.pop("pin_memory", False):
            pinned = self.__torch_function__(
                Tensor.clone if name == "pin_memory" else function, types, args, kwargs
            )
            _mark(pinned, "pinned")
            return pinned
        if name == "numpy" and _on_gpu(args[0]):
            raise TypeError("can't convert a cuda:0 tensor to numpy")
        if name == "tolist" and _on_gpu(args[0]):
            self.gpu.wait(name)
        return self._on_its_device(function, name, args, kwargs)

    def _on_its_device(self, function, name, args, kwargs):
        gpu, device = self.gpu, kwargs.get("device")
        from_gpu = any(map(_on_gpu, _tensors(args, kwargs)))
        if name in ("to", "cpu", "cuda"):
            named = [GPU if _on_gpu(x) else CPU for x in _tensors(args[1:])]
            named += [x for x in args[1:] if isinstance(x, str | torch.device)]
            device = {"cpu": CPU, "cuda": GPU}.get(name) or device or next(iter(named), None)
            args = (args[0], *(CPU if x in (GPU, "cuda") else x for x in args[1:]))
            from_gpu = _on_gpu(args[0])
        to_gpu = from_gpu if device is None else torch.device(device).type == "cuda"
        if to_gpu and kwargs.get("device") is not None:
            kwargs["device"] = CPU
        if name in _MOVES and to_gpu != (from_gpu and name != "new_tensor"):
            if not kwargs.get("non_blocking"):
                gpu.wait("a copy to the GPU" if to_gpu else "a copy to the host")
            # Or the result would share the storage.
            if isinstance(args[0], Tensor) and name != "new_tensor":
                function, kwargs = Tensor.to, kwargs | {"copy": True}
        outer = gpu.call, gpu.call_wants_gpu
        gpu.call, gpu.call_wants_gpu = name, to_gpu
        try:
            return function(*args, **kwargs)
        finally:
            gpu.call, gpu.call_wants_gpu = outer


@contextlib.contextmanager
def _unwatched():
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


class Graph:
    """A CUDA graph. It keeps the tensors and numbers that it saw; its capture computes nothing."""

    def __init__(self, gpu):
        self.gpu, self.operators, self.before = gpu, [], {}

    def remember(self, tensors):
        for tensor in tensors:
            self.before.setdefault(id(tensor), (tensor, tensor.clone()))

    @contextlib.contextmanager
    def capture(self, **options):
        self.gpu.captures += 1
        self.gpu.capturing = self
        try:
            yield
        finally:
            self.gpu.capturing = None
            with _unwatched():
                for tensor, value in reversed(self.before.values()):
                    tensor.copy_(value)

    def pool(self):
        return None

    def replay(self):
        self.gpu.replays += 1
        with _unwatched():
            for operator, args, kwargs, recorded in self.operators:
                result = operator(*args, **kwargs)
                for kept, new in zip(_tensors(recorded), _tensors(result), strict=True):
                    kept.copy_(new)


class _Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


def _for_the_cpu(stock):
    """Autocast for CUDA is the CPU's."""

    def renamed(*args, **kwargs):
        args = ["cpu" if x == "cuda" else x for x in args]
        return stock(*args, **{name: "cpu" if x == "cuda" else x for name, x in kwargs.items()})

    return renamed


def _replacements(gpu, capability):
    """(owner, name, value) for all of torch that a CPU build lacks or does otherwise."""
    run_backward = torch.autograd._engine_run_backward
    histc = torch.histc
    fork_rng = torch.random.fork_rng

    def backward(*args, **kwargs):
        call, gpu.call = gpu.call, ""
        try:
            with _Devices(gpu):  # a mode is off inside its own handler
                return run_backward(*args, **kwargs)
        finally:
            gpu.call = call

    answers = {
        "get_device_capability": capability,
        "get_device_name": "H100",
        "mem_get_info": (8e10, 8e10),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "get_per_process_memory_fraction": 1,
        "empty_cache": None,
        "is_bf16_supported": capability >= (8, 0),
        "get_sync_debug_mode": 0,
        "get_device_properties": SimpleNamespace(memory_clock_rate=2619e3, memory_bus_width=5120),
    }
    return [
        *(
            (torch.cuda, name, lambda *_, answer=answer, **__: answer)
            for name, answer in answers.items()
        ),
        (
            torch.cuda,
            "set_sync_debug_mode",
            lambda mode: setattr(gpu, "forbids_waits", mode == "error"),
        ),
        (torch.cuda, "synchronize", lambda *_: gpu.wait("synchronize")),
        (torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing is not None),
        (torch.cuda, "CUDAGraph", lambda: Graph(gpu)),
        (torch.cuda, "graph", Graph.capture),
        (torch.cuda, "device", contextlib.nullcontext),
        (torch.accelerator, "synchronize", lambda *_: gpu.wait("synchronize")),
        (torch.accelerator, "max_memory_allocated", lambda *_: 0),
        (torch, "is_autocast_enabled", _for_the_cpu(torch.is_autocast_enabled)),
        (torch, "get_autocast_dtype", _for_the_cpu(torch.get_autocast_dtype)),
        (torch.autocast, "__init__", _for_the_cpu(torch.autocast.__init__)),
        (torch.autograd, "_engine_run_backward", backward),
        # CUDA's takes integers
        (torch, "histc", lambda x, **options: histc(x.float(), **options).to(x.dtype)),
        (torch, "Generator", _Generator),
        (torch.random, "fork_rng", lambda *_, enabled=True, **__: fork_rng([], enabled)),
        # A recomputation outside the modes would seem to be on another device.
        (
            torch.utils.checkpoint,
            "_allowed_determinism_checks_to_fns",
            {"default": lambda x: {"shape": x.shape}},
        ),
    ]


@contextlib.contextmanager
def h100(capability=(9, 0)):
    """Emulate an H100, or with (7, 5) a T4: no bf16, flash attention or product that widens."""
    gpu, runs_on = Gpu(), patches._runs_on
    ours = [
        (distributed, "pick_device", lambda *_, **__: GPU),
        (process_groups, "pick_device", lambda *_, **__: GPU),
        # A mode is for one thread.
        (batches, "prefetch", lambda prepare, numbers: ((n, prepare(n)) for n in numbers)),
        (patches, "_runs_on", lambda name, *where: name != "flex" and runs_on(name, *where)),
        (compile_choice, "compiles_by_default", lambda device: False),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in _replacements(gpu, capability) + ours:
            stack.enter_context(mock.patch.object(owner, name, value))
        for remembered in (patches._choose_kernel, products._widens_products):
            remembered.cache_clear()
            stack.callback(remembered.cache_clear)
        stack.enter_context(fake_gpu.cuda_kernels())
        stack.enter_context(fake_gpu.without_onednn())
        with _Devices(gpu), _Operators(gpu):
            yield gpu


def moved(model):
    """model.cuda(). That sets each weight's .data, and here it must be a new tensor."""
    fsdp._replace(model, lambda weight: weight.to(GPU))
    return model._apply(lambda tensor: tensor.to(GPU))
