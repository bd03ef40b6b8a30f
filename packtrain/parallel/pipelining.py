"""Tensor, pipeline and context parallelism. With none, the functions here do nothing but call the model."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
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
from packtrain.model.families import require_known_family
from packtrain.model.nets import Net, PipelineStage
from packtrain.parallel import fsdp

# ---------------------------------------------------------------- pipeline parallel


class _Elsewhere(nn.Module):
    """Stands in for a module that another stage has, so that layers keep their names and numbers."""

    def __init__(self, function: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> object:
        return self.function(x)


def split_layers(net: Net, world: World, unsplit: PreTrainedModel) -> None:
    """Keep only this stage's layers; the first stage also has the embeddings, and the last the head."""
    require_known_family(net, "--pipeline_parallel")
    model, stack = net.bare, families.layers(net.model)
    if world.pipeline > len(stack):
        raise console.UserError(
            f"--pipeline_parallel can be 1 to {len(stack)} for this model: one layer a stage or more."
        )
    if getattr(model.config, "output_router_logits", False):
        raise console.UserError(
            "--pipeline_parallel would split the layers that the router loss pools. Use sharding."
        )
    in_head = set(model.get_output_embeddings().parameters())
    in_both = {
        p for p in model.get_input_embeddings().parameters() if p in in_head and p.requires_grad
    }
    ends = world.stage in (0, world.pipeline - 1)
    tied = [name for name, p in net.model.named_parameters() if p in in_both and ends]
    stage_size = world.size // world.pipeline
    pairs = [[rank, rank + world.size - stage_size] for rank in range(stage_size)]
    embeddings = model.get_input_embeddings()
    net.stage = own = PipelineStage(
        tied=tied,
        ends_group=dist.new_subgroups_by_enumeration(pairs)[0],
        unsplit=unsplit,
        hidden_dtype=embeddings.weight.dtype,
    )

    start, stop = (len(stack) * stage // world.pipeline for stage in (world.stage, world.stage + 1))
    as_layer = functools.partial(families.as_layer_output, model.config)
    for index in range(len(stack)):
        if index == start - 1:
            stack[index] = _Elsewhere(lambda _: as_layer(own.received))
        elif not start <= index < stop:
            stack[index] = _Elsewhere(as_layer)

    def no_embedding(ids: Tensor) -> Tensor:
        return own.received.new_zeros(*ids.shape, model.config.hidden_size)

    for name, child in list(model.base_model.named_children()):
        if child is embeddings or isinstance(child, nn.Embedding):
            if world.stage > 0:
                setattr(model.base_model, name, _Elsewhere(no_embedding))
        elif "Norm" in type(child).__name__ and world.stage < world.pipeline - 1:
            setattr(model.base_model, name, nn.Identity())
    if world.stage < world.pipeline - 1:
        model.set_output_embeddings(None)


@torch.no_grad()
def all_stages(net: Net, world: World) -> PreTrainedModel:
    """One model with every stage's current weights, to generate with. Each process gets a copy."""
    assert net.stage is not None
    model = copy.deepcopy(net.stage.unsplit).eval()
    own = net.weights | dict(net.model.named_buffers(remove_duplicate=False))
    weights, held = (
        dict(model.named_parameters()),
        world.gather({name: (x.shape, x.dtype) for name, x in own.items()}),
    )
    sources = {
        name: (rank, *kind) for rank, kinds in enumerate(held) for name, kind in kinds.items()
    }
    for name, (rank, shape, dtype) in sources.items():
        dtype = world.dtype if name in weights and dtype.is_floating_point else dtype
        value = torch.empty(shape, dtype=dtype, device=world.device)
        if name in own:
            part = own[name].to(value.device, dtype)
            value.copy_(part.full_tensor() if isinstance(part, DTensor) else part)
        dist.broadcast(value, rank)
        if name in weights:
            torch.utils.swap_tensors(weights[name], nn.Parameter(value, requires_grad=False))
        else:  # such as the scales of a 4-bit weight, which only its own stage has
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner).register_buffer(attribute, value, persistent=False)
    patches.use_attention(model, net.attention.stock)
    return model


def _exchange(
    world: World, direction: int, send: Tensor | None = None, like: Tensor | None = None
) -> Tensor | None:
    """Send to and receive from the next (1) or previous (-1) stage, as one operation so that neither blocks."""
    if not 0 <= world.stage + direction < world.pipeline:
        return None
    peer = world.rank + direction * (world.size // world.pipeline)
    received = None if like is None else torch.empty(like.shape, device=world.device)
    operations = (
        [] if send is None else [dist.P2POp(dist.isend, send.detach().float().contiguous(), peer)]
    )
    operations += [] if received is None else [dist.P2POp(dist.irecv, received, peer)]
    for work in dist.batch_isend_irecv(operations) if operations else []:
        work.wait()
    return received


def _hidden_like(net: Net, batch: Batch) -> Tensor:
    # Every stage collates the same rows, so each knows the shape that is coming.
    return torch.empty(
        *batch.inputs["input_ids"].shape, net.model.config.hidden_size, device="meta"
    )


def _run_stage(
    net: Net, batch: object, world: World, received: Tensor | None, loss: Callable[[object], Tensor]
) -> Tensor:
    """loss(batch) on the last stage, and on an earlier one the hidden states for the next."""
    if received is not None:
        assert net.stage is not None
        received.requires_grad_(torch.is_grad_enabled())
        net.stage.received = received.to(net.stage.hidden_dtype)
    with world.autocast():
        if world.stage < world.pipeline - 1:
            return net.stage_output(cast(Batch, batch).inputs)
        return loss(batch)


def eval_losses(net: Net, batch: object, world: World) -> Tensor | None:
    """net.eval_losses(batch), through any pipeline. Only the last stage has a result."""
    received = (
        _exchange(world, -1, like=_hidden_like(net, cast(Batch, batch))) if world.stage else None
    )
    output = _run_stage(net, batch, world, received, net.eval_losses)
    _exchange(world, 1, send=output)
    return output if world.stage == world.pipeline - 1 else None


def pipeline_step(net: Net, batches: Sequence[Batch], world: World, factor: float) -> Tensor:
    """Accumulate the gradient of factor × the summed loss, on the one-forward-one-backward schedule.

    torch.distributed.pipelining fixes its buffers' shapes at the first batch, and packed batches all differ.
    """
    assert net.stage is not None
    last_stage = world.stage == world.pipeline - 1
    # Forward passes before the first backward.
    ahead = min(world.pipeline - 1 - world.stage, len(batches))
    in_flight: deque[tuple[Tensor | None, Tensor]] = deque()
    total, input_gradient = torch.zeros((), device=world.device), None
    for turn in range(len(batches) + ahead):
        batch = batches[turn] if turn < len(batches) else None
        received = _exchange(
            world, -1, input_gradient, None if batch is None else _hidden_like(net, batch)
        )
        output = None if batch is None else _run_stage(net, batch, world, received, net)
        if output is not None:
            in_flight.append((received, output))
        output_gradient = _exchange(world, 1, output, in_flight[0][1] if turn >= ahead else None)
        if turn >= ahead:
            received, output = in_flight.popleft()
            fsdp.sync_gradients(net, last=turn == len(batches) + ahead - 1)
            if last_stage:
                total += output.detach()
                (output * factor).backward()
            # All of the first stage may be frozen.
            elif output.requires_grad and output_gradient is not None:
                output.backward(output_gradient.to(output.dtype))
            input_gradient = None if received is None else received.grad
    _exchange(world, -1, send=input_gradient)
    for name in net.stage.tied:  # the two ends each hold a copy, with a part of its gradient
        if (gradient := net.weights[name].grad) is not None:
            dist.all_reduce(distributed.local(gradient), group=net.stage.ends_group)
    return total
