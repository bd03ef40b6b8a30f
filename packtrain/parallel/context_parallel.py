"""Context parallelism: each process computes a run of a micro-batch's tokens."""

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

# ---------------------------------------------------------------- context parallel

# By their size: an operator can't take one as an argument.
_groups: dict[int, dist.ProcessGroup] = {}


def split_rows(net: Net, world: World) -> None:
    """Each process computes a run of a micro-batch's tokens. Only attention needs the others, as in Ulysses."""
    if world.context == 1:
        return
    apart = next(
        (type(module).__name__ for module in net.modules() if hasattr(module, "takes_boundaries")),
        None,
    )
    reason = net.why_not_packed or (apart and f"its {apart} needs whole examples")
    if families.is_encoder(net.model.config):
        reason = "it counts positions over whole examples"
    if reason:
        raise console.UserError(
            f"--context_parallel can't split this model's rows: {reason}. Sharding alone works."
        )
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
            inputs["host_lengths"] = patches.Lengths(
                [*lengths.queries, count], [*lengths.keys, count]
            )
            for side in "qk":
                inputs[f"cu_seq_lens_{side}"] = torch.cat(
                    [edges := whole[f"cu_seq_lens_{side}"], edges[-1:] + count]
                )
                inputs[f"max_length_{side}"] = max(whole[f"max_length_{side}"], count)
            if "key_index" in whole:
                inputs["key_index"] = torch.cat([whole["key_index"], tokens + filler])
        for name in ("input_ids", "position_ids"):
            inputs[name] = (
                torch.cat([whole[name], filler[None]], 1).chunk(self.size, 1)[self.rank].clone()
            )
        return inputs, self.rank * inputs["input_ids"].shape[1]

    def joined(self, part: Tensor, places: Tensor, size: int) -> Tensor:
        own = part.new_zeros(size, *part.shape[1:]).index_copy(0, places, part)
        dist.all_reduce(total := own.detach().clone(), group=_groups[self.size])
        # All go on alike from here, so each needs only its own part's gradient.
        return own + (total - own.detach())

    def by_heads(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """(t, H, dim) to (T, H / P, dim). Keys' heads are repeated, and all filled with zeros, until P divides them."""
        spare = -q.shape[1] % self.size
        repeats = (q.shape[1] if spare else math.lcm(k.shape[1], self.size)) // k.shape[1]
        filled = (
            F.pad(x, (0, 0, 0, spare))
            for x in (q, *(x.repeat_interleave(repeats, 1) for x in (k, v)))
        )
        traded = (
            _trade(x.unflatten(1, (self.size, -1)).transpose(0, 1).contiguous()).flatten(0, 1)
            for x in filled
        )
        return *traded, None if sinks is None else F.pad(sinks, (0, spare)).chunk(self.size)[
            self.rank
        ]

    def by_tokens(self, output: Tensor, heads: int) -> Tensor:
        return (
            _trade(output.unflatten(0, (self.size, -1)).contiguous())
            .transpose(0, 1)
            .flatten(1, 2)[:, :heads]
        )


@torch.library.custom_op("packtrain::all_to_all", mutates_args=())
def _trade(parts: Tensor) -> Tensor:
    """Send parts[i] to process i, and receive its part in that place. Done again, it takes the gradient back."""
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(received, parts.contiguous(), group=_groups[len(parts)])
    return received


_trade.register_fake(lambda parts: parts.new_empty(parts.shape))
_trade.register_autograd(lambda ctx, gradient: _trade(gradient))
