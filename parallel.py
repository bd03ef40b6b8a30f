"""Processes and devices: who is who, and FSDP."""

import contextlib
import ctypes
import datetime
import logging
import os
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from transformers import Conv1D, PreTrainedModel

import cli
import quantization
from arguments import RunArguments
from nets import OWN, Net

_T = TypeVar("_T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SHARDS_INTEGERS = torch.__version__ >= "2.13"  # such as the codes of 4-bit weights


@dataclass
class World:
    """This process's place in the job. The defaults are one process on the CPU."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    dtype: torch.dtype = torch.float32  # of the arithmetic
    rank: int = 0
    size: int = 1
    pipeline: int = 1
    tensor: int = 1
    mesh: DeviceMesh | None = None  # (pipeline, replica, shard, tensor)
    host_group: dist.ProcessGroup | None = None  # gloo: decisions don't wait for the GPU, and may wait long for a disk
    context: int = 1  # neighbouring ranks that split each row's tokens. FSDP shards over them too

    @property
    def data_size(self) -> int:
        """How many processes get different rows."""
        return self.size // (self.pipeline * self.tensor * self.context)

    @property
    def data_rank(self) -> int:
        return self.rank // (self.tensor * self.context) % self.data_size

    @property
    def stage(self) -> int:
        return self.rank // (self.size // self.pipeline)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def sum(self, value: Tensor | float) -> Tensor:
        """The sum over the step's rows of something that ranks with the same rows all have alike."""
        total = torch.as_tensor(value).detach().cpu().double() / (self.tensor * self.context)
        if self.size > 1:
            dist.all_reduce(total, group=self.host_group)
        return total

    def on_first(self, work: Callable[[], _T]) -> _T:
        """Run on rank 0 alone. All ranks get the result, or the error."""
        result: Any = None
        if self.rank == 0:
            try:
                result = work()
            except (cli.UserError, OSError) as error:
                result = error
        result = self.gather(result)[0]
        if isinstance(result, Exception):
            raise result
        return result


@contextlib.contextmanager
def launch(
    args: RunArguments, tensor: int = 1, pipeline: int = 1, float64: bool = False, context: int = 1
) -> Iterator[World]:
    """Join the job that torchrun started, or be the whole of it."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if context > 1 and (size % context or tensor * pipeline > 1):
        raise cli.UserError(
            f"--context_parallel {context} needs a multiple of {context} processes, by torchrun --nproc_per_node, and "
            f"no tensor or pipeline parallelism. This job has {size}."
        )
    if size % (tensor * pipeline):
        processes = cli.counted(size, "process", "processes")
        fits = ", ".join(str(n) for n in range(1, size + 1) if size % n == 0)
        raise cli.UserError(
            f"--tensor_parallel {tensor} times --pipeline_parallel {pipeline} does not divide the {processes}. "
            f"Their product can be {fits}; or start a multiple of {tensor * pipeline} with torchrun --nproc_per_node."
        )
    device = pick_device(float64)
    world = World(device, pick_dtype(args.precision, device), rank, size, pipeline, tensor, context=context)
    logging.getLogger("packtrain").disabled = rank > 0
    tune_process(device, sharded=size > 1)
    if args.cpu_offload:
        _prepare_offload(device)
    if size == 1 and not args.cpu_offload:
        yield world
        return

    owned = not dist.is_initialized()
    if owned:
        store = _join_attempt(rank, size) if size > 1 else dist.HashStore()
        backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
        backend = backend if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    world.host_group = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=1))
    shards = _shard_count(args.sharding, world)
    shape = (pipeline, world.data_size * context // shards, shards, tensor)
    world.mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pipeline", "replica", "shard", "tensor"))
    yield world  # after an error there is no clean-up, which would wait for ranks that may never come
    world.gather(None)
    if owned:
        dist.destroy_process_group()


def _join_attempt(rank: int, size: int) -> dist.Store:
    """A part of the job's store that no earlier attempt has used.

    torchrun keeps its store across restarts, and with it the addresses of the processes that died. Its nodes count
    restarts separately, so rank 0 names the attempt. The others ask by a new ticket, and can't get an old answer.
    """
    store = next(dist.rendezvous("env://"))[0]
    if rank > 0:
        attempt = store.get(f"answer/{store.add('tickets', 1)}").decode()
        store.add(f"{attempt}/joined", 1)
        return dist.PrefixStore(attempt, store)
    attempt, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"{attempt}/joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise cli.UserError(f"Not all {size} processes joined within {store.timeout}. See the other nodes' logs.")
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"answer/{answered}", attempt)
        time.sleep(0.01)
    return dist.PrefixStore(attempt, store)


def pick_device(float64: bool = False) -> torch.device:
    """The accelerator that torch reports, else the CPU. `float64` says that the work needs that type."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    index = int(os.environ.get("LOCAL_RANK", 0))
    if accelerator is None:
        return torch.device("cpu")
    if accelerator.type == "mps" and (float64 or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        cli.notice(f"MPS has no {'float64' if float64 else 'collectives'}, so this runs on the CPU.")
        return torch.device("cpu")
    if index >= (count := torch.accelerator.device_count()):
        raise cli.UserError(f"This machine has {cli.counted(count, 'GPU')}. Lower --nproc_per_node.")
    if accelerator.type != "mps":
        torch.accelerator.set_device_index(index)
    if accelerator.type == "cuda":  # cuDNN's SDPA plans anew for each length, and here no two are alike
        torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device(accelerator.type, index)


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.float32 if device.type in ("cpu", "mps") else torch.bfloat16


def tune_process(device: torch.device, sharded: bool = False) -> None:
    if device.type == "cpu":
        # oneDNN keeps a kernel for each shape, and lengths seldom come again. Its usual 1,024 would fragment the heap.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "128")  # torch's own cache of them
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        libc.prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: a killed torchrun must leave no worker holding the run
    if device.type != "cpu" or not hasattr(libc, "mallopt"):
        return
    if sharded:  # FSDP's buffers come and go between the activations; on the heap, their holes would undo the saving
        libc.mallopt(-3, 2**20)  # M_MMAP_THRESHOLD
    else:  # glibc hands big blocks back to the kernel, so every micro-batch would fault in its activations anew
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD


def _prepare_offload(device: torch.device) -> None:
    if device.type == "mps":
        raise cli.UserError("--cpu_offload does not work on MPS, whose memory is the host's already.")
    if device.type == "cpu":
        cli.notice("--cpu_offload saves nothing here: the device is the CPU.")
    elif torch.get_num_threads() == 1:  # torchrun's default, but now the optimizer runs on the host
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _shard_count(sharding: str, world: World) -> int:
    holders = world.data_size * world.context
    if sharding != "node":
        return holders if sharding == "full" else 1
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    shards = min(holders, per_node // world.tensor)
    if len(set(world.gather(per_node))) > 1 or per_node % world.tensor or holders % shards:
        raise cli.UserError(
            "--sharding node needs nodes of one size that hold whole tensor-parallel groups, and pipeline stages "
            "that don't end inside a node. --sharding full and --sharding none fit any layout."
        )
    return shards


def text_model(module: nn.Module) -> nn.Module:
    """The language model inside a multimodal wrapper. Any other model is its own."""
    models = [child for child in module.modules() if isinstance(child, PreTrainedModel)]
    return next((model for model in models if model.config is models[0].config.get_text_config()), module)


def layers(module: nn.Module) -> nn.ModuleList:
    """The stack of transformer layers: the text model's list of modules that holds the most weights."""
    lists = [child for child in text_model(module).modules() if isinstance(child, nn.ModuleList)]
    return max(lists, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList())


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard(
    net: Net,
    world: World,
    args: RunArguments,
    initial: Callable[[str], Tensor],
    split: Callable[[Net, World], None] = lambda net, world: None,
) -> None:
    """Shard `net` with FSDP if there are several processes, and put this one's part of the weights on its device.

    Their values are read a shard at a time: from the tensors they had, which map the model's files, or else from
    initial(name). split() may first divide the model in other ways, while its parameters are on the meta device.
    """
    quantized = quantization.convert(net, world.dtype)
    if quantized and world.tensor > 1:
        raise cli.UserError("--tensor_parallel can't split the blocks of --load_in_4bit. Shard, or use a pipeline.")
    values = net.named_weights()
    _check_own_weights({name: p for name, p in values.items() if p not in quantized}, world)
    first_names = {parameter: name for name, parameter in values.items()}  # tied weights have several
    names = {name: first_names[p] for name, p in net.named_weights(remove_duplicate=False).items()}

    def on_meta(parameter: Tensor) -> Tensor:
        # Trained weights stay float32, or small updates would round away.
        half = world.dtype == torch.bfloat16 and not parameter.requires_grad
        dtype = (torch.bfloat16 if half else torch.float32) if parameter.is_floating_point() else None
        return torch.empty_like(parameter, device="meta", dtype=None if parameter in quantized else dtype)

    _replace(net, on_meta)
    split(net, world)
    with torch.no_grad(), cli.working("Loading the weights"):
        for name, parameter in net.named_weights().items():  # some of torch's tensor-parallel styles unfreeze weights
            parameter.requires_grad_(values[names[name]].requires_grad)
        _allocate(net, world, args.cpu_offload)
        net.weights = {names[name]: parameter for name, parameter in net.named_weights().items()}
        for name, parameter in net.weights.items():
            if values[name] in quantized:
                value = quantized[values[name]](world.device)
            else:
                value = initial(name) if values[name].is_meta else values[name].detach()
            local(parameter).copy_(own_part(value, parameter))
        world.gather(None)  # loading may take longer than a GPU collective will wait


def own_part(whole: Tensor, parameter: Tensor) -> Tensor:
    """A view, so that only this rank's part of a mapped file is read. distribute_tensor would move it all."""
    if not isinstance(parameter, DTensor):
        return whole
    (part,) = parameter.__create_chunk_list__()
    return whole[tuple(slice(start, start + size) for start, size in zip(part.offsets, part.sizes, strict=True))]


def _check_own_weights(weights: dict[str, nn.Parameter], world: World) -> None:
    for name, parameter in weights.items():
        if not name.startswith(OWN):
            continue
        if parameter.is_meta:
            raise cli.UserError(f"{name} is on the meta device, so it has no values. Make it on the CPU.")
        if parameter.dim() == 0 and world.mesh is not None:
            raise cli.UserError(f"{name} has no dimension for FSDP to shard. Give it the shape (1,).")
        if world.context > 1:
            raise cli.UserError(f"--context_parallel can't tell which tokens use {name}, which is outside the model.")
        if world.pipeline > 1:
            raise cli.UserError(f"--pipeline_parallel has no stage for {name}, which is outside the model.")


def _allocate(net: Net, world: World, offload: bool) -> None:
    """Room for this process's part of the parameters. The buffers move with their values."""
    buffers = dict(net.named_buffers(remove_duplicate=False))
    if world.mesh is None:
        _replace(net, lambda p: torch.empty_like(p, device=world.device))
    else:
        _fully_shard(net, world, world.mesh, offload)
        net.to_empty(device="cpu" if offload else world.device)
        for codes in _kept_whole(net):  # FSDP will not fetch these from the host
            codes.data = torch.empty_like(codes, device=world.device)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(net.get_submodule(owner), attribute, buffer.to(world.device, copy=True))


def _kept_whole(net: Net) -> set[nn.Parameter]:
    return set() if SHARDS_INTEGERS else {p for p in net.parameters() if not p.is_floating_point()}


def _replace(net: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Swap every parameter for a new one, keeping ties."""
    new = {parameter: nn.Parameter(make(parameter), parameter.requires_grad) for parameter in net.parameters()}
    for module in net.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new[parameter])


def _fully_shard(net: Net, world: World, mesh: DeviceMesh, offload: bool) -> None:
    """The layers' matrices are gathered in the products' dtype. All else stays in float32, as in one process."""
    kept_whole = _kept_whole(net)
    if kept_whole and (offload or mesh["shard"].size() > 1):
        cli.notice("torch before 2.13 can't shard or offload 4-bit weights, so each process holds all of them.")
    on_host = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")

    def shard_module(module: nn.Module, dtype: torch.dtype | None, ignored: set[nn.Parameter]) -> None:
        sharded = fully_shard(
            module,
            mesh=mesh["replica", "shard"] if mesh["replica"].size() > 1 else mesh["shard"],
            mp_policy=MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=on_host if offload else OffloadPolicy(),
            ignored_params=ignored,
        )
        # The loss is already divided by the whole step's count, so gradients add up.
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_gradient_divide_factor(1.0)

    half = None if world.dtype == torch.float32 else world.dtype
    models = [net.model, *(child for child in net.children() if isinstance(child, PreTrainedModel))]  # a teacher too
    stack = dict.fromkeys(layer for model in models for layer in layers(model) if list(layer.parameters()))
    unrounded = [weight for layer in stack for weight in _outside_products(layer)] if half else []
    for layer in stack:
        shard_module(layer, half, kept_whole | set(unrounded))
    # The root keeps the embeddings and the head together, since they may be tied. It takes the layers' norms too,
    # which FSDP finds only in a module that is not sharded yet.
    net.unrounded = nn.ParameterList(unrounded)
    shard_module(net, None, kept_whole)
    del net.unrounded
    register_fsdp_forward_method(net, "call")


def _outside_products(layer: nn.Module) -> list[nn.Parameter]:
    """Its small float32 weights that autocast would not round: norms, gates, sinks and routers."""
    others = [module for module in layer.modules() if not isinstance(module, nn.Linear | Conv1D)]
    weights = [weight for module in others for weight in module.parameters(recurse=False)]
    return [weight for weight in weights if weight.dtype == torch.float32 and weight.numel() <= 2**20]


def reshard(net: nn.Module) -> None:
    """After a forward pass with no backward, FSDP keeps the root's weights whole, and would not see them change."""
    if isinstance(net, FSDPModule):
        net.reshard()


def sync_gradients(net: nn.Module, last: bool) -> None:
    """Replicas exchange gradients after a step's last micro-batch. Shards do after each, to stay small."""
    if isinstance(net, FSDPModule):
        net.set_requires_all_reduce(last)
