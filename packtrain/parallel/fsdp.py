"""Sharding a net's weights over processes with FSDP, and loading each process's part."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from transformers import Conv1D, PreTrainedModel

from packtrain import console
from packtrain.distributed import World, local, own_part
from packtrain.model import quantization
from packtrain.model.families import layers
from packtrain.model.nets import OWN, Net

SHARDS_INTEGERS = torch.__version__ >= "2.13"  # such as the codes of 4-bit weights


def shard(
    net: Net,
    world: World,
    initial: Callable[[str], Tensor],
    split: Callable[[Net, World], None] = lambda net, world: None,
    cpu_offload: bool = False,
) -> None:
    """Shard `net` with FSDP if there are several processes, and put this one's part of the weights on its device.

    Their values are read a shard at a time: from the tensors they had, which map the model's files, or else from
    initial(name). split() may first divide the model in other ways, while its parameters are on the meta device.
    """
    quantized = quantization.convert(net, world.dtype)
    if quantized and world.tensor > 1:
        raise console.UserError(
            "--tensor_parallel can't split the blocks of --load_in_4bit. Shard, or use a pipeline."
        )
    values = net.named_weights()
    _check_own_weights({name: p for name, p in values.items() if p not in quantized}, world)
    # Tied weights have several.
    first_names = {parameter: name for name, parameter in values.items()}
    names = {name: first_names[p] for name, p in net.named_weights(remove_duplicate=False).items()}

    def on_meta(parameter: Tensor) -> Tensor:
        # Trained weights stay float32, or small updates would round away.
        half = world.dtype == torch.bfloat16 and not parameter.requires_grad
        dtype = (
            (torch.bfloat16 if half else torch.float32) if parameter.is_floating_point() else None
        )
        return torch.empty_like(
            parameter, device="meta", dtype=None if parameter in quantized else dtype
        )

    _replace(net, on_meta)
    split(net, world)
    with torch.no_grad(), console.working("Loading the weights"):
        # Some of torch's tensor-parallel styles unfreeze weights.
        for name, parameter in net.named_weights().items():
            parameter.requires_grad_(values[names[name]].requires_grad)
        _allocate(net, world, cpu_offload)
        net.weights = {names[name]: parameter for name, parameter in net.named_weights().items()}
        for name, parameter in net.weights.items():
            if values[name] in quantized:
                value = quantized[values[name]](world.device)
            else:
                value = initial(name) if values[name].is_meta else values[name].detach()
            local(parameter).copy_(own_part(value, parameter))
        world.gather(None)  # loading may take longer than a GPU collective will wait


def _check_own_weights(weights: dict[str, nn.Parameter], world: World) -> None:
    for name, parameter in weights.items():
        if not name.startswith(OWN):
            continue
        if parameter.is_meta:
            raise console.UserError(
                f"{name} is on the meta device, so it has no values. Make it on the CPU."
            )
        if parameter.dim() == 0 and world.mesh is not None:
            raise console.UserError(
                f"{name} has no dimension for FSDP to shard. Give it the shape (1,)."
            )
        if world.context > 1:
            raise console.UserError(
                f"--context_parallel can't tell which tokens use {name}, which is outside the model."
            )
        if world.pipeline > 1:
            raise console.UserError(
                f"--pipeline_parallel has no stage for {name}, which is outside the model."
            )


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
    new = {
        parameter: nn.Parameter(make(parameter), parameter.requires_grad)
        for parameter in net.parameters()
    }
    for module in net.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new[parameter])


def _fully_shard(net: Net, world: World, mesh: DeviceMesh, offload: bool) -> None:
    """The layers' matrices are gathered in the products' dtype. All else stays in float32, as in one process."""
    kept_whole = _kept_whole(net)
    if kept_whole and (offload or mesh["shard"].size() > 1):
        console.notice(
            "torch before 2.13 can't shard or offload 4-bit weights, so each process holds all of them."
        )
    on_host = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")

    def shard_module(
        module: nn.Module, dtype: torch.dtype | None, ignored: set[nn.Parameter]
    ) -> None:
        sharded = fully_shard(
            module,
            mesh=mesh["replica", "shard"] if mesh["replica"].size() > 1 else mesh["shard"],
            mp_policy=MixedPrecisionPolicy(
                param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
            offload_policy=on_host if offload else OffloadPolicy(),
            ignored_params=ignored,
        )
        # The loss is already divided by the whole step's count, so gradients add up.
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_gradient_divide_factor(1.0)

    half = None if world.dtype == torch.float32 else world.dtype
    # A teacher too.
    models = [net.model, *(child for child in net.children() if isinstance(child, PreTrainedModel))]
    stack = dict.fromkeys(
        layer for model in models for layer in layers(model) if list(layer.parameters())
    )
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
    return [
        weight for weight in weights if weight.dtype == torch.float32 and weight.numel() <= 2**20
    ]


def sync_gradients(net: nn.Module, last: bool) -> None:
    """Replicas exchange gradients after a step's last micro-batch. Shards do after each, to stay small."""
    if isinstance(net, FSDPModule):
        net.set_requires_all_reduce(last)
