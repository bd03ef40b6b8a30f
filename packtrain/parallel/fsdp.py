"""Sharding a net's weights over processes with FSDP2, and loading each process's part of them.

Each layer is an FSDP unit, and the net itself is the root unit, which has all other weights. A
unit's weights are all-gathered over the mesh's "shard" dimension before it runs, and its gradients
are reduce-scattered over that dimension after its backward pass. If there are replicas (HSDP),
they all-reduce their shards of the gradients once a step.
"""

import functools
from collections.abc import Callable, Collection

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
from packtrain.model import families, quantization
from packtrain.model.nets import OWN, Net

SHARDS_INTEGERS = torch.__version__ >= "2.13"  # such as the codes of 4-bit weights
_SMALL_WEIGHT = 2**20  # the most elements that a norm, a gate or a router is taken to have


def shard(
    net: Net,
    world: World,
    initial: Callable[[str], Tensor],
    split: Callable[[Net, World], None] | None = None,
    cpu_offload: bool = False,
    unsharded: Collection[str] = (),
) -> None:
    """Put this process's part of the weights on its device, under FSDP if the world has a mesh.

    The parameters are swapped for ones on the meta device, which split() may divide in other ways,
    and FSDP then shards. Their values are read a shard at a time, from the old parameters, which
    map the model's files. For an old parameter on the meta device, initial(name) gives the value.
    `unsharded` names frozen weights that every process is to hold whole, on its device.
    """
    quantized = quantization.convert(net, world.dtype)
    if quantized and world.tensor > 1:
        raise console.UserError(
            "--tensor_parallel can't split the blocks of --load_in_4bit. Shard, or use a pipeline."
        )
    originals = net.named_weights()
    for name, original in originals.items():
        if name.startswith(OWN) and original not in quantized:
            _check_own_weight(name, original, world)
    first_names = _first_names(net)

    head = nn.ModuleList(families.classifier_head(net.model).values())
    kept_as_they_are = {*quantized, *head.parameters()}  # even a frozen head stays in float32

    def on_meta(parameter: Tensor) -> Tensor:
        is_kept = parameter in kept_as_they_are
        dtype = parameter.dtype if is_kept else _stored_dtype(parameter, world)
        return torch.empty_like(parameter, device="meta", dtype=dtype)

    def whole_value(name: str) -> Tensor:
        original = originals[name]
        if original in quantized:
            return quantized[original](world.device)
        return initial(name) if original.is_meta else original.detach()

    _replace(net, on_meta)
    if split is not None:
        split(net, world)
    with torch.no_grad(), console.working("Loading the weights"):
        # Some of torch's tensor-parallel styles unfreeze weights.
        for name, parameter in net.named_weights().items():
            parameter.requires_grad_(originals[first_names[name]].requires_grad)
        _allocate(net, world, cpu_offload, unsharded)
        net.weights = {first_names[name]: weight for name, weight in net.named_weights().items()}
        for name, parameter in net.weights.items():
            local(parameter).copy_(own_part(whole_value(name), parameter))
        world.gather(None)  # loading may take longer than a GPU collective will wait


def sync_gradients(net: nn.Module, last: bool) -> None:
    """Say whether the next backward pass is the step's last, after which replicas all-reduce.

    Gradients are reduce-scattered after every micro-batch, so that each rank keeps only its shard.
    """
    if isinstance(net, FSDPModule):
        net.set_requires_all_reduce(last)


def _check_own_weight(name: str, parameter: nn.Parameter, world: World) -> None:
    """Refuse a weight that the net adds to its model, if it can't be placed in this layout."""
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


def _first_names(net: Net) -> dict[str, str]:
    """Map every name of each weight to its first name. Tied weights have several."""
    first_name_of = {weight: name for name, weight in net.named_weights().items()}
    under_all_names = net.named_weights(remove_duplicate=False)
    return {name: first_name_of[weight] for name, weight in under_all_names.items()}


def _stored_dtype(parameter: Tensor, world: World) -> torch.dtype:
    if not parameter.is_floating_point():
        return parameter.dtype
    if world.dtype == torch.bfloat16 and not parameter.requires_grad:
        return torch.bfloat16
    return torch.float32  # or a trained weight's small updates would round away


def _replace(net: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Swap every parameter for make(parameter), keeping ties."""
    replacements = {old: nn.Parameter(make(old), old.requires_grad) for old in net.parameters()}
    for module in net.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, replacements[old])


def _allocate(net: Net, world: World, offload: bool, unsharded: Collection[str]) -> None:
    """Give this process's part of each parameter empty storage. Buffers move with their values."""
    buffers = dict(net.named_buffers(remove_duplicate=False))
    if world.mesh is None:
        _replace(net, lambda parameter: torch.empty_like(parameter, device=world.device))
    else:
        _fully_shard(net, world, world.mesh, offload, _kept_whole(net, unsharded))
        net.to_empty(device="cpu" if offload else world.device)
        for whole in _kept_whole(net, unsharded):  # FSDP will not fetch these from the host
            whole.data = torch.empty_like(whole, device=world.device)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(net.get_submodule(owner), attribute, buffer.to(world.device, copy=True))


# ---------------------------------------------------------------- FSDP's units


def _fully_shard(
    net: Net, world: World, mesh: DeviceMesh, offload: bool, kept_whole: set[nn.Parameter]
) -> None:
    """Make an FSDP unit of each layer, and then of the net.

    The layers' matrices are gathered in world.dtype. All else stays in float32, as in one process.
    """
    has_whole_codes = any(not weight.is_floating_point() for weight in kept_whole)
    if has_whole_codes and (offload or mesh["shard"].size() > 1):
        console.notice(
            "torch before 2.13 can't shard or offload 4-bit weights, "
            "so each process holds all of them."
        )
    offload_policy = OffloadPolicy()
    if offload:
        offload_policy = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    make_unit = functools.partial(_make_unit, mesh=mesh, offload_policy=offload_policy)

    layers = _layers_with_weights(net)
    layer_dtype = None
    unrounded = []
    if world.dtype != torch.float32:
        layer_dtype = world.dtype
        unrounded = [weight for layer in layers for weight in _unrounded_weights(layer)]
    for layer in layers:
        make_unit(layer, param_dtype=layer_dtype, ignored=kept_whole | set(unrounded))

    # The root keeps the embeddings and the head together, since they may be tied. It also takes
    # the layers' unrounded weights, which FSDP finds only in a module that is not sharded yet.
    net.unrounded = nn.ParameterList(unrounded)
    make_unit(net, param_dtype=None, ignored=kept_whole)
    del net.unrounded
    register_fsdp_forward_method(net, "call")


def _make_unit(
    module: nn.Module,
    *,
    param_dtype: torch.dtype | None,
    ignored: set[nn.Parameter],
    mesh: DeviceMesh,
    offload_policy: OffloadPolicy,
) -> None:
    """Shard the module's weights. They are gathered in `param_dtype`; if None, as they are."""
    has_replicas = mesh["replica"].size() > 1
    unit = fully_shard(
        module,
        mesh=mesh["replica", "shard"] if has_replicas else mesh["shard"],
        mp_policy=MixedPrecisionPolicy(
            param_dtype=param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        ),
        offload_policy=offload_policy,
        ignored_params=ignored,
    )
    # The loss is already divided by the whole step's count, so gradients are summed, not averaged.
    unit.set_force_sum_reduction_for_comms(True)
    unit.set_gradient_divide_factor(1.0)


def _kept_whole(net: Net, unsharded: Collection[str]) -> set[nn.Parameter]:
    """The parameters that `unsharded` names, and those that this version of torch can't shard."""
    kept = set()
    for name, weight in net.named_weights().items():
        if name in unsharded or not (SHARDS_INTEGERS or weight.is_floating_point()):
            kept.add(weight)
    return kept


def _layers_with_weights(net: Net) -> list[nn.Module]:
    """The layers of the net's model and of any teacher, each once, less other pipeline stages'."""
    models = [net.model]
    models += [child for child in net.children() if isinstance(child, PreTrainedModel)]
    layers = dict.fromkeys(layer for model in models for layer in families.layers(model))
    return [layer for layer in layers if list(layer.parameters())]


def _unrounded_weights(layer: nn.Module) -> list[nn.Parameter]:
    """The small float32 weights that autocast would not round: norms, gates, sinks and routers."""
    weights = []
    for module in layer.modules():
        if isinstance(module, nn.Linear | Conv1D):
            continue
        for weight in module.parameters(recurse=False):
            if weight.dtype == torch.float32 and weight.numel() <= _SMALL_WEIGHT:
                weights.append(weight)
    return weights
