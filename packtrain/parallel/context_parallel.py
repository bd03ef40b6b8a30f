"""Context parallelism, as in DeepSpeed Ulysses: P processes split a micro-batch's T tokens.

Each process runs the model on t = T / P consecutive tokens. Only attention needs the others'. So
an all-to-all before it trades tokens for heads, and one after it trades them back:

    (t, H, dim)  ->  (T, H / P, dim)  ->  attention  ->  (T, H / P, dim)  ->  (t, H, dim)

patches.py calls by_heads() and by_tokens(), and the loss calls inputs() and joined().
"""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from packtrain import console, patches
from packtrain.distributed import World
from packtrain.model import families
from packtrain.model.nets import Net

# This process's group, by its size, since a custom operator can't take a group as an argument.
_groups: dict[int, dist.ProcessGroup] = {}


def split_rows(net: Net, world: World) -> None:
    """Have the net compute only this process's share of each micro-batch's tokens."""
    if world.context == 1:
        return
    reason = _why_not_split(net)
    if reason:
        raise console.UserError(
            f"--context_parallel can't split this model's rows: {reason}. Sharding alone works."
        )
    own_group, _ = dist.new_subgroups(world.context)
    _groups[world.context] = own_group
    net.context = _TokenSplit(size=world.context, rank=world.rank % world.context)
    for module in net.modules():
        if hasattr(module, "packed_kernel"):  # an attention module
            module.split_rows = net.context  # type: ignore[assignment]


def _why_not_split(net: Net) -> str | None:
    """Say what needs all of an example's tokens in this model, besides attention."""
    if families.is_roberta(net.model.config):
        return "it counts positions over whole examples"
    if net.why_not_packed:
        return net.why_not_packed
    for module in net.modules():
        if hasattr(module, "takes_boundaries"):
            return f"its {type(module).__name__} needs whole examples"
    return None


@dataclass
class _TokenSplit:
    """One process's side of the split: t of the tokens, and in attention H / P of the heads."""

    size: int  # P
    rank: int  # within the group

    def inputs(self, whole: patches.Inputs) -> tuple[patches.Inputs, int]:
        """The model's inputs for this process's tokens, and the index of the first of them.

        A dummy example, which predicts nothing, pads T to a multiple of P. The examples'
        boundaries are not split, since attention sees all T tokens.
        """
        token_count = whole["input_ids"].shape[1]
        # These are both the dummy example's ids and its positions.
        padding = torch.arange(-token_count % self.size, device=whole["input_ids"].device)
        inputs = dict(whole)
        if len(padding):
            inputs.update(_boundaries_with_padding(whole, padding))
        for name in ("input_ids", "position_ids"):
            padded = torch.cat([whole[name], padding[None]], dim=1)  # (1, T)
            inputs[name] = padded.chunk(self.size, dim=1)[self.rank].clone()  # (1, t)
        return inputs, self.rank * inputs["input_ids"].shape[1]

    def joined(self, part: Tensor, places: Tensor, size: int) -> Tensor:
        """On every process, a tensor of `size` rows with each process's part at its places."""
        own = part.new_zeros(size, *part.shape[1:]).index_copy(0, places, part)
        total = own.detach().clone()
        dist.all_reduce(total, group=_groups[self.size])  # each has zeros at the others' places
        # All processes compute alike from here, so each needs only its own part's gradient.
        return own + (total - own.detach())

    def by_heads(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Turn q, k and v from (t, H, dim) to (T, H / P, dim), and sinks from (H,) to (H / P,).

        Key-value heads are repeated until P divides them. If P does not divide the query heads,
        each of those gets a key-value head of its own, and heads of zeros are added to all three.
        """
        heads = q.shape[1]
        kv_heads = k.shape[1]
        zero_heads = -heads % self.size
        repeated_heads = heads if zero_heads else math.lcm(kv_heads, self.size)
        k = k.repeat_interleave(repeated_heads // kv_heads, dim=1)
        v = v.repeat_interleave(repeated_heads // kv_heads, dim=1)

        q = self._trade_tokens_for_heads(q, zero_heads)
        k = self._trade_tokens_for_heads(k, zero_heads)
        v = self._trade_tokens_for_heads(v, zero_heads)
        if sinks is not None:
            sinks = F.pad(sinks, (0, zero_heads)).chunk(self.size)[self.rank]
        return q, k, v, sinks

    def _trade_tokens_for_heads(self, states: Tensor, zero_heads: int) -> Tensor:
        padded = F.pad(states, (0, 0, 0, zero_heads))  # (t, H, dim)
        outgoing = padded.unflatten(1, (self.size, -1)).transpose(0, 1)  # (P, t, H / P, dim)
        incoming = _all_to_all(outgoing.contiguous())  # [i] is process i's tokens, for our heads
        return incoming.flatten(0, 1)  # (T, H / P, dim)

    def by_tokens(self, output: Tensor, heads: int) -> Tensor:
        """Turn attention's output from (T, H / P, dim) to (t, H, dim), less any heads of zeros."""
        outgoing = output.unflatten(0, (self.size, -1))  # (P, t, H / P, dim)
        incoming = _all_to_all(outgoing.contiguous())  # [i] is process i's heads, for our tokens
        return incoming.transpose(0, 1).flatten(1, 2)[:, :heads]


def _boundaries_with_padding(whole: patches.Inputs, padding: Tensor) -> patches.Inputs:
    """The inputs that tell attention where examples end, with the padding as one more example."""
    count = len(padding)
    lengths = whole["host_lengths"]
    boundaries: patches.Inputs = {
        "host_lengths": patches.Lengths([*lengths.queries, count], [*lengths.keys, count])
    }
    for side in ("q", "k"):
        cu_seqlens = whole[f"cu_seq_lens_{side}"]
        boundaries[f"cu_seq_lens_{side}"] = torch.cat([cu_seqlens, cu_seqlens[-1:] + count])
        boundaries[f"max_length_{side}"] = max(whole[f"max_length_{side}"], count)
    if "key_index" in whole:
        token_count = whole["input_ids"].shape[1]
        boundaries["key_index"] = torch.cat([whole["key_index"], token_count + padding])
    return boundaries


@torch.library.custom_op("packtrain::all_to_all", mutates_args=())
def _all_to_all(parts: Tensor) -> Tensor:
    """Send parts[i] to process i, and receive that process's part in its place. Both: (P, ...)."""
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=_groups[len(parts)])
    return received


_all_to_all.register_fake(lambda parts: parts.new_empty(parts.shape))
# The exchange is its own inverse, so it also takes each gradient back to where its part came from.
_all_to_all.register_autograd(lambda ctx, gradient: _all_to_all(gradient))
