"""Tensor, pipeline and context parallelism. With none, the functions here do nothing but call the model."""

import copy
import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import PreTrainedModel

import cli
import families
import parallel
import patches
from nets import Batch, Net
from parallel import World


def split(net: Net, world: World) -> None:
    """Divide the model as --tensor_parallel, --pipeline_parallel and --context_parallel say, if they do."""
    if world.pipeline > 1:
        vars(net)["unsplit"] = _without_weights(net.model)  # not a submodule, which would be sharded and filled
    split_tensors(net, world)
    split_layers(net, world)
    _split_rows(net, world)


# ---------------------------------------------------------------- tensor parallel


def split_tensors(net: Net, world: World) -> None:
    """Share out each block's linear layers between the ranks of a tensor-parallel group."""
    if world.mesh is None or world.tensor == 1:
        return
    _require_known_family(net, "--tensor_parallel")
    config, plans, sizes = net.model.config, [], []
    for block in (block for layer in parallel.layers(net.model) for block in layer.children()):
        linears = {name: child for name, child in block.named_children() if isinstance(_plain(child), nn.Linear)}
        norms = {name: child for name, child in block.named_children() if "norm" in name}
        # Fused layers interleave their parts, and Cohere's norms have weights for each head. There, gather outputs.
        paired = linears.keys() <= families.INTO_BLOCK | families.OUT_OF_BLOCK
        paired = paired and all(p.dim() == 1 for n in norms.values() for p in n.parameters())
        plan: dict[str, ParallelStyle] = {}
        for name, child in linears.items():
            by_input = paired and name in families.OUT_OF_BLOCK
            sizes.append(_plain(child).get_parameter("weight").shape[by_input])  # (outputs, inputs)
            for part in _parts(name, child, by_input):
                colwise = ColwiseParallel(output_layouts=None if paired else Replicate())
                plan[part] = RowwiseParallel() if by_input else colwise
        if paired and "k_proj" in linears:
            sizes.append(config.num_key_value_heads)
            # A query or key norm sees only this rank's heads, so its gradient is a part of a sum.
            plan |= {name: SequenceParallel(sequence_dim=1, use_local_output=True) for name in norms}
        plans.append((block, plan))
    fits = [n for n in range(1, min(sizes, default=1) + 1) if math.gcd(*sizes) % n == 0]
    if world.tensor not in fits:
        raise cli.UserError(
            f"--tensor_parallel {world.tensor} does not divide this model's key-value heads and linear layers. "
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
    net.hidden_dtype = embeddings.weight.dtype
    for name, child in list(model.base_model.named_children()):
        if child is embeddings or isinstance(child, nn.Embedding):
            if world.stage > 0:
                setattr(model.base_model, name, _Elsewhere(no_embedding))
        elif "Norm" in type(child).__name__ and world.stage < world.pipeline - 1:
            setattr(model.base_model, name, nn.Identity())
    if world.stage < world.pipeline - 1:
        model.set_output_embeddings(None)  # so the net returns its hidden states


def _without_weights(model: PreTrainedModel) -> PreTrainedModel:
    """A copy of a model that is on the meta device. What it only carries for the result may be large, so is shared."""
    return copy.deepcopy(model, {id(x.carried): x.carried for x in model.modules() if hasattr(x, "carried")})


@torch.no_grad()
def all_stages(net: Net, world: World) -> PreTrainedModel:
    """One model with every stage's current weights, to generate with. Each process gets a copy."""
    model = _without_weights(net.unsplit).eval()
    own = net.weights | dict(net.model.named_buffers(remove_duplicate=False))
    weights, held = dict(model.named_parameters()), world.gather({name: (x.shape, x.dtype) for name, x in own.items()})
    sources = {name: (rank, *kind) for rank, kinds in enumerate(held) for name, kind in kinds.items()}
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
    patches.use_attention(model, net.stock_attention)
    return model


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
    return torch.empty(*batch.inputs["input_ids"].shape, net.model.config.hidden_size, device="meta")


def _run_stage(net: Net, batch: object, world: World, received: Tensor | None) -> Tensor:
    if received is not None:
        net.received = received.requires_grad_(torch.is_grad_enabled()).to(net.hidden_dtype)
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


# ---------------------------------------------------------------- context parallel

_groups: dict[int, dist.ProcessGroup] = {}  # by their size: an operator can't take one as an argument


def _split_rows(net: Net, world: World) -> None:
    """Each process computes a run of a micro-batch's tokens. Only attention needs the others, as in Ulysses."""
    if world.context == 1:
        return
    apart = next((type(module).__name__ for module in net.modules() if hasattr(module, "takes_boundaries")), None)
    reason = net.unpackable or (apart and f"its {apart} needs whole examples")
    if families.is_encoder(net.model.config):
        reason = "it counts positions over whole examples"
    if reason:
        raise cli.UserError(f"--context_parallel can't split this model's rows: {reason}. Sharding alone works.")
    _groups[world.context] = dist.new_subgroups(world.context)[0]
    net.context = _Rows(world.context, world.rank % world.context)
    for module in net.modules():
        if hasattr(module, "packed_kernel"):
            vars(module)["split_rows"] = net.context


@dataclass
class _Rows:
    """Of P processes, this one has t = T / P tokens, and in attention H / P heads."""

    size: int
    rank: int

    def inputs(self, whole: patches.Inputs) -> tuple[patches.Inputs, int]:
        """The boundaries stay whole. A last example, which predicts nothing, fills T up to a multiple of P."""
        tokens, inputs = whole["input_ids"].shape[1], dict(whole)
        filler = torch.arange(-tokens % self.size, device=whole["input_ids"].device)
        if count := len(filler):
            lengths = whole["host_lengths"]
            inputs["host_lengths"] = patches._Lengths([*lengths.queries, count], [*lengths.keys, count])
            for side in "qk":
                inputs[f"cu_seq_lens_{side}"] = torch.cat([edges := whole[f"cu_seq_lens_{side}"], edges[-1:] + count])
                inputs[f"max_length_{side}"] = max(whole[f"max_length_{side}"], count)
            if "key_index" in whole:
                inputs["key_index"] = torch.cat([whole["key_index"], tokens + filler])
        for name in ("input_ids", "position_ids"):
            inputs[name] = torch.cat([whole[name], filler[None]], 1).chunk(self.size, 1)[self.rank].clone()
        return inputs, self.rank * inputs["input_ids"].shape[1]

    def joined(self, part: Tensor, places: Tensor, size: int) -> Tensor:
        own = part.new_zeros(size, *part.shape[1:]).index_copy(0, places, part)
        dist.all_reduce(total := own.detach().clone(), group=_groups[self.size])
        return own + (total - own.detach())  # all go on alike from here, so each needs only its own part's gradient

    def by_heads(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor | None, ...]:
        """(t, H, dim) to (T, H / P, dim). Keys' heads are repeated, and all filled with zeros, until P divides them."""
        spare = -q.shape[1] % self.size
        repeats = (q.shape[1] if spare else math.lcm(k.shape[1], self.size)) // k.shape[1]
        filled = (F.pad(x, (0, 0, 0, spare)) for x in (q, *(x.repeat_interleave(repeats, 1) for x in (k, v))))
        traded = (_trade(x.unflatten(1, (self.size, -1)).transpose(0, 1).contiguous()).flatten(0, 1) for x in filled)
        return *traded, None if sinks is None else F.pad(sinks, (0, spare)).chunk(self.size)[self.rank]

    def by_tokens(self, output: Tensor, heads: int) -> Tensor:
        return _trade(output.unflatten(0, (self.size, -1)).contiguous()).transpose(0, 1).flatten(1, 2)[:, :heads]


@torch.library.custom_op("packtrain::all_to_all", mutates_args=())
def _trade(parts: Tensor) -> Tensor:
    """Send parts[i] to process i, and receive its part in that place. Done again, it takes the gradient back."""
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=_groups[len(parts)])
    return received


_trade.register_fake(lambda parts: parts.new_empty(parts.shape))
_trade.register_autograd(lambda ctx, gradient: _trade(gradient))
