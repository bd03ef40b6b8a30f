"""Pipeline parallelism: each stage holds a run of the model's layers.

Every stage collates the same micro-batches, and runs the model's own forward pass, with stand-ins
for the modules of other stages. Hidden states, (1, T, d), go to the next stage by point-to-point
sends, in float32, and their gradients come back in the same way.

torch.distributed.pipelining is not used. It fixes its buffers' shapes at the first batch, and
packed batches all differ.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from packtrain import console, distributed, patches
from packtrain.data.batches import Batch
from packtrain.distributed import World
from packtrain.model import families
from packtrain.model.nets import Net, PipelineStage
from packtrain.parallel import fsdp

_PREVIOUS = -1
_NEXT = 1


def _is_last_stage(world: World) -> bool:
    return world.stage == world.pipeline - 1


def _ranks_per_stage(world: World) -> int:
    return world.size // world.pipeline


# ---------------------------------------------------------------- splitting the model


class _StandIn(nn.Module):
    """Replaces a module of another stage, so that the layers keep their names and numbers."""

    def __init__(self, function: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, first_input: Tensor, *args: object, **kwargs: object) -> object:
        return self.function(first_input)


def split_layers(net: Net, world: World, unsplit: PreTrainedModel) -> None:
    """Keep only this stage's layers. The first also keeps the embeddings, and the last the head."""
    _check_can_split(net, world)
    stage = PipelineStage(
        tied=_tied_weights(net, world),
        ends_group=_new_ends_group(world),
        unsplit=unsplit,
        hidden_dtype=net.bare.get_input_embeddings().weight.dtype,
    )
    net.stage = stage
    _drop_other_layers(net, world, stage)
    _drop_embeddings_and_head(net.bare, world, stage)


def _check_can_split(net: Net, world: World) -> None:
    families.require_known_family(net, "--pipeline_parallel")
    layer_count = len(families.layers(net.model))
    if world.pipeline > layer_count:
        raise console.UserError(
            f"--pipeline_parallel can be 1 to {layer_count} for this model: "
            "one layer a stage or more."
        )
    if getattr(net.bare.config, "output_router_logits", False):
        raise console.UserError(
            "--pipeline_parallel would split the layers that the router loss pools. Use sharding."
        )


def _tied_weights(net: Net, world: World) -> list[str]:
    """The names of the trained weights that the embeddings and the head share, on those stages."""
    if world.stage > 0 and not _is_last_stage(world):
        return []
    in_embeddings = set(net.bare.get_input_embeddings().parameters())
    in_head = set(net.bare.get_output_embeddings().parameters())
    tied = {weight for weight in in_embeddings & in_head if weight.requires_grad}
    return [name for name, weight in net.model.named_parameters() if weight in tied]


def _new_ends_group(world: World) -> dist.ProcessGroup:
    """Pair each rank of the first stage with its counterpart in the last. All ranks call this."""
    stage_size = _ranks_per_stage(world)
    last_stage_start = world.size - stage_size
    pairs = [[rank, last_stage_start + rank] for rank in range(stage_size)]
    own_group, _ = dist.new_subgroups_by_enumeration(pairs)
    return own_group


def _drop_other_layers(net: Net, world: World, stage: PipelineStage) -> None:
    """Other stages' layers pass their input on, but the one before ours gives what was received."""
    layers = families.layers(net.model)
    start = len(layers) * world.stage // world.pipeline
    stop = len(layers) * (world.stage + 1) // world.pipeline
    as_layer_output = functools.partial(families.as_layer_output, net.bare.config)
    for index in range(len(layers)):
        if index == start - 1:
            layers[index] = _StandIn(lambda _: as_layer_output(stage.received))
        elif not start <= index < stop:
            layers[index] = _StandIn(as_layer_output)


def _drop_embeddings_and_head(model: PreTrainedModel, world: World, stage: PipelineStage) -> None:
    """Only the first stage keeps the embeddings, and only the last the final norm and the head."""

    def zero_embeddings(ids: Tensor) -> Tensor:
        return stage.received.new_zeros(*ids.shape, model.config.hidden_size)

    embeddings = model.get_input_embeddings()
    for name, child in list(model.base_model.named_children()):
        if child is embeddings or isinstance(child, nn.Embedding):
            if world.stage > 0:
                setattr(model.base_model, name, _StandIn(zero_embeddings))
        elif "Norm" in type(child).__name__ and not _is_last_stage(world):
            setattr(model.base_model, name, nn.Identity())
    if not _is_last_stage(world):
        model.set_output_embeddings(None)


# ---------------------------------------------------------------- running micro-batches


def pipeline_step(net: Net, batches: Sequence[Batch], world: World, factor: float) -> Tensor:
    """Accumulate the gradient of `factor` times the summed loss, on the 1F1B schedule.

    A stage first runs one forward pass for each stage after it. Then each turn has a forward pass
    and the backward pass of the oldest micro-batch, until only backward passes are left. Returns
    the summed loss on the last stage, and 0 on the others.
    """
    warmup_turns = min(world.pipeline - 1 - world.stage, len(batches))
    turns = warmup_turns + len(batches)
    # This stage's input and output, for each micro-batch that awaits its backward pass.
    in_flight: deque[tuple[Tensor | None, Tensor]] = deque()
    total_loss = torch.zeros((), device=world.device)
    input_gradient = None  # of the last backward pass; it is sent in the next turn

    for turn in range(turns):
        output = None
        if turn < len(batches):
            shape = _hidden_shape(net, batches[turn])
            received = _exchange(world, _PREVIOUS, send=input_gradient, receive=shape)
            output = _run_stage(net, batches[turn], world, received, loss=net)
            in_flight.append((received, output))
        else:
            _exchange(world, _PREVIOUS, send=input_gradient)
        if turn < warmup_turns:
            _exchange(world, _NEXT, send=output)
            continue

        oldest_input, oldest_output = in_flight.popleft()
        output_gradient = _exchange(world, _NEXT, send=output, receive=oldest_output.shape)
        fsdp.sync_gradients(net, last=turn == turns - 1)
        if _is_last_stage(world):
            total_loss += oldest_output.detach()
            (oldest_output * factor).backward()
        elif oldest_output.requires_grad:  # all of the first stage may be frozen
            assert output_gradient is not None
            oldest_output.backward(output_gradient.to(oldest_output.dtype))
        input_gradient = None if oldest_input is None else oldest_input.grad
        del oldest_input, oldest_output  # or they would take memory through the next forward pass

    _exchange(world, _PREVIOUS, send=input_gradient)
    _sum_tied_gradients(net)
    return total_loss


def eval_losses(net: Net, batch: object, world: World) -> Tensor | None:
    """net.eval_losses(batch), through a pipeline if there is one. Only its last stage gets them."""
    received = None
    if world.stage > 0:
        received = _exchange(world, _PREVIOUS, receive=_hidden_shape(net, cast(Batch, batch)))
    output = _run_stage(net, batch, world, received, loss=net.eval_losses)
    _exchange(world, _NEXT, send=output)
    return output if _is_last_stage(world) else None


def _run_stage(
    net: Net, batch: object, world: World, received: Tensor | None, loss: Callable[[object], Tensor]
) -> Tensor:
    """This stage's forward pass: loss(batch) on the last, and else hidden states for the next."""
    if received is not None:
        assert net.stage is not None
        received.requires_grad_(torch.is_grad_enabled())
        net.stage.received = received.to(net.stage.hidden_dtype)
    with world.autocast():
        if _is_last_stage(world):
            return loss(batch)
        return net.stage_output(cast(Batch, batch).inputs)


def _hidden_shape(net: Net, batch: Batch) -> tuple[int, ...]:
    """(1, T, d). Every stage collates the same rows, so each knows the shape that is coming."""
    return (*batch.inputs["input_ids"].shape, net.model.config.hidden_size)


def _exchange(
    world: World, direction: int, send: Tensor | None = None, receive: Sequence[int] | None = None
) -> Tensor | None:
    """Send a tensor to the _NEXT or _PREVIOUS stage, and get from it one of the shape `receive`.

    The two are one batched operation, so that neither blocks the other. Either may be left out,
    and nothing happens if there is no such stage.
    """
    if not 0 <= world.stage + direction < world.pipeline:
        return None
    neighbour = world.rank + direction * _ranks_per_stage(world)
    operations = []
    received = None
    if send is not None:
        operations.append(dist.P2POp(dist.isend, send.detach().float().contiguous(), neighbour))
    if receive is not None:
        received = torch.empty(receive, device=world.device)
        operations.append(dist.P2POp(dist.irecv, received, neighbour))
    if operations:
        for request in dist.batch_isend_irecv(operations):
            request.wait()
    return received


def _sum_tied_gradients(net: Net) -> None:
    """All-reduce between the first and last stage, whose copies each have a part of the sum."""
    assert net.stage is not None
    for name in net.stage.tied:
        gradient = net.weights[name].grad
        if gradient is not None:
            dist.all_reduce(distributed.local(gradient), group=net.stage.ends_group)


# ---------------------------------------------------------------- joining the stages again


@torch.no_grad()
def all_stages(net: Net, world: World) -> PreTrainedModel:
    """One model with every stage's current weights, to generate with. Each process gets a copy."""
    assert net.stage is not None
    model = copy.deepcopy(net.stage.unsplit).eval()
    meta_weights = dict(model.named_parameters())
    own_tensors = net.weights | dict(net.model.named_buffers(remove_duplicate=False))

    # The stage that has a tensor all-gathers its shards, and one of its ranks broadcasts it.
    for name, (source_rank, shape, dtype) in _locate_tensors(own_tensors, world).items():
        if name in meta_weights and dtype.is_floating_point:
            dtype = world.dtype
        whole = torch.empty(shape, dtype=dtype, device=world.device)
        if name in own_tensors:
            own = own_tensors[name].to(whole.device, dtype)
            whole.copy_(own.full_tensor() if isinstance(own, DTensor) else own)
        dist.broadcast(whole, source_rank)

        if name in meta_weights:
            torch.utils.swap_tensors(meta_weights[name], nn.Parameter(whole, requires_grad=False))
        else:  # a buffer, such as the scales of a 4-bit weight, which only its own stage has
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner).register_buffer(attribute, whole, persistent=False)
    patches.use_attention(model, net.attention.stock)
    return model


def _locate_tensors(
    own_tensors: Mapping[str, Tensor], world: World
) -> dict[str, tuple[int, torch.Size, torch.dtype]]:
    """For each tensor of any stage: the last rank that has it, its whole shape, and its dtype."""
    own_kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in own_tensors.items()}
    located = {}
    for rank, kinds in enumerate(world.gather(own_kinds)):
        for name, (shape, dtype) in kinds.items():
            located[name] = (rank, shape, dtype)
    return located
