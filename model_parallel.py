"""Tensor and pipeline parallelism. With neither, the functions here do nothing but call the model."""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import cli
import families
import parallel
from nets import Batch, Net
from parallel import World

__all__ = ["forward", "pipeline_step", "split", "split_layers", "split_tensors"]


def split(net: Net, world: World) -> None:
    """Divide the model as --tensor_parallel and --pipeline_parallel say, if they do."""
    split_tensors(net, world)
    split_layers(net, world)


# ---------------------------------------------------------------- tensor parallel


def split_tensors(net: Net, world: World) -> None:
    """Share out each layer's linear maps between the ranks of a tensor-parallel group."""
    if world.mesh is None or world.tensor == 1:
        return
    _require_known_family(net, "--tensor_parallel")
    config, plans, sizes = net.model.config, [], []
    for block in (block for layer in parallel.layers(net.model) for block in layer.children()):
        maps = {name: child for name, child in block.named_children() if isinstance(_plain(child), nn.Linear)}
        norms = {name: child for name, child in block.named_children() if "norm" in name}
        # Fused maps interleave their parts, and Cohere's norms have weights for each head. There, gather the outputs.
        paired = maps.keys() <= families.INTO_BLOCK | families.OUT_OF_BLOCK
        paired = paired and all(p.dim() == 1 for n in norms.values() for p in n.parameters())
        plan: dict[str, ParallelStyle] = {}
        for name, child in maps.items():
            by_input = paired and name in families.OUT_OF_BLOCK
            sizes.append(_plain(child).get_parameter("weight").shape[by_input])  # (outputs, inputs)
            for part in _parts(name, child, by_input):
                colwise = ColwiseParallel(output_layouts=None if paired else Replicate())
                plan[part] = RowwiseParallel() if by_input else colwise
        if paired and "k_proj" in maps:
            sizes.append(config.num_key_value_heads)
            # A query or key norm sees only this rank's heads, so its gradient is a part of a sum.
            plan |= {name: SequenceParallel(sequence_dim=1, use_local_output=True) for name in norms}
        plans.append((block, plan))
    fits = [n for n in range(1, min(sizes, default=1) + 1) if math.gcd(*sizes) % n == 0]
    if world.tensor not in fits:
        raise cli.UserError(
            f"--tensor_parallel {world.tensor} does not divide this model's key-value heads and linear maps. "
            f"It can be {', '.join(map(str, fits[:8]))}; --pipeline_parallel and sharding have no such limit."
        )
    for block, plan in plans:
        if plan:
            parallelize_module(block, world.mesh["tensor"], plan)


def _plain(module: nn.Module) -> nn.Module:
    return getattr(module, "base_layer", module)


def _parts(name: str, module: nn.Module, by_input: bool) -> list[str]:
    """Of a LoRA pair, only the half that touches the split dimension is split."""
    if module is _plain(module):
        return [name]
    if getattr(module, "lora_variant", None):
        raise cli.UserError("--tensor_parallel takes plain LoRA adapters, and this one is a variant such as DoRA.")
    return [f"{name}.base_layer", f"{name}.{'lora_A' if by_input else 'lora_B'}.default"]


def _require_known_family(net: Net, flag: str) -> None:
    if reason := net.unpackable or families.why_not_split(net.model.config, flag):
        raise cli.UserError(f"{flag} can't be trusted with this model: {reason}. Sharding alone works.")


# ---------------------------------------------------------------- pipeline parallel


class _Elsewhere(nn.Module):
    """Stands in for a module that another stage has, so that layers keep their names and numbers."""

    def __init__(self, function: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> object:
        return self.function(x)


def split_layers(net: Net, world: World) -> None:
    """Keep only this stage's layers; the first stage also has the embeddings, and the last the head."""
    if world.pipeline == 1:
        return
    _require_known_family(net, "--pipeline_parallel")
    model, stack = net.bare, parallel.layers(net.model)
    if world.pipeline > len(stack):
        raise cli.UserError(f"--pipeline_parallel can be 1 to {len(stack)} for this model: one layer a stage or more.")
    if getattr(model.config, "output_router_logits", False):
        raise cli.UserError("--pipeline_parallel would split the layers that the router loss pools. Use sharding.")
    in_head = set(model.get_output_embeddings().parameters())
    in_both = {p for p in model.get_input_embeddings().parameters() if p in in_head and p.requires_grad}
    ends = world.stage in (0, world.pipeline - 1)
    net.tied = [name for name, p in net.model.named_parameters() if p in in_both and ends]
    stage_size = world.size // world.pipeline
    pairs = [[rank, rank + world.size - stage_size] for rank in range(stage_size)]
    net.ends_group = dist.new_subgroups_by_enumeration(pairs)[0]

    start, stop = (len(stack) * stage // world.pipeline for stage in (world.stage, world.stage + 1))
    as_layer = functools.partial(families.as_layer_output, model.config)
    for index in range(len(stack)):
        if index == start - 1:
            stack[index] = _Elsewhere(lambda _: as_layer(net.received))
        elif not start <= index < stop:
            stack[index] = _Elsewhere(as_layer)

    def no_embedding(ids: Tensor) -> Tensor:
        return net.received.new_zeros(*ids.shape, model.config.hidden_size)

    embeddings = model.get_input_embeddings()
    for name, child in list(model.base_model.named_children()):
        if child is embeddings or isinstance(child, nn.Embedding):
            if world.stage > 0:
                setattr(model.base_model, name, _Elsewhere(no_embedding))
        elif "Norm" in type(child).__name__ and world.stage < world.pipeline - 1:
            setattr(model.base_model, name, nn.Identity())
    if world.stage < world.pipeline - 1:
        model.set_output_embeddings(None)  # so the net returns its hidden states


def _exchange(world: World, direction: int, send: Tensor | None = None, like: Tensor | None = None) -> Tensor | None:
    """Send to and receive from the next (1) or previous (-1) stage, as one operation so that neither blocks."""
    if not 0 <= world.stage + direction < world.pipeline:
        return None
    peer = world.rank + direction * (world.size // world.pipeline)
    received = None if like is None else torch.empty(like.shape, device=world.device)
    operations = [] if send is None else [dist.P2POp(dist.isend, send.detach().float().contiguous(), peer)]
    operations += [] if received is None else [dist.P2POp(dist.irecv, received, peer)]
    for work in dist.batch_isend_irecv(operations) if operations else []:
        work.wait()
    return received


def _hidden_like(net: Net, batch: Batch) -> Tensor:
    # Every stage collates the same rows, so each knows the shape that is coming.
    return torch.empty(*batch["input_ids"].shape, net.model.config.hidden_size, device="meta")


def _run_stage(net: Net, batch: object, world: World, received: Tensor | None) -> Tensor:
    if received is not None:
        net.received = received.requires_grad_(torch.is_grad_enabled()).to(world.dtype)
    with world.autocast():
        return net(batch)


def forward(net: Net, batch: object, world: World) -> Tensor | None:
    """net(batch) without a backward pass. Only the last stage has a result."""
    received = _exchange(world, -1, like=_hidden_like(net, cast(Batch, batch))) if world.stage else None
    output = _run_stage(net, batch, world, received)
    _exchange(world, 1, send=output)
    return output if world.stage == world.pipeline - 1 else None


def pipeline_step(net: Net, batches: Sequence[Batch], world: World, factor: float) -> Tensor:
    """Accumulate the gradient of factor × the summed loss, on the one-forward-one-backward schedule.

    torch.distributed.pipelining fixes its buffers' shapes at the first batch, and packed batches all differ.
    """
    last_stage = world.stage == world.pipeline - 1
    ahead = min(world.pipeline - 1 - world.stage, len(batches))  # forward passes before the first backward
    in_flight: deque[tuple[Tensor | None, Tensor]] = deque()
    total, input_gradient = torch.zeros((), device=world.device), None
    for turn in range(len(batches) + ahead):
        batch = batches[turn] if turn < len(batches) else None
        received = _exchange(world, -1, input_gradient, None if batch is None else _hidden_like(net, batch))
        output = None if batch is None else _run_stage(net, batch, world, received)
        if output is not None:
            in_flight.append((received, output))
        output_gradient = _exchange(world, 1, output, in_flight[0][1] if turn >= ahead else None)
        if turn >= ahead:
            received, output = in_flight.popleft()
            parallel.sync_gradients(net, last=turn == len(batches) + ahead - 1)
            if last_stage:
                total += output.detach()
                (output * factor).backward()
            elif output.requires_grad and output_gradient is not None:  # all of the first stage may be frozen
                output.backward(output_gradient.to(output.dtype))
            input_gradient = None if received is None else received.grad
    _exchange(world, -1, send=input_gradient)
    for name in net.tied:  # the two ends each hold a copy, with a part of its gradient
        if (gradient := net.weights[name].grad) is not None:
            dist.all_reduce(parallel.local(gradient), group=net.ends_group)
    return total
