"""A model that is its own reference, and the ratio of an episode that has several branches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from packtrain import distributed
from packtrain.data.batches import Batch, Step
from packtrain.model import losses
from packtrain.training import costs
from packtrain.training.runs import Run


class Policy(losses.WithoutDropout):
    """It keeps the weights that it started with in host memory, and swaps them in when asked.

    So a KL penalty needs no second model on the device. `banned_ids` are tokens that the sampler
    never draws, and that therefore have no probability here.
    """

    banned_ids: Tensor

    def __init__(self, model: PreTrainedModel, banned_ids: Sequence[int] = ()) -> None:
        super().__init__(model)
        banned = torch.tensor(banned_ids, dtype=torch.long)
        self.register_buffer("banned_ids", banned, persistent=False)
        self._trained: list[Tensor] = []
        self._start: list[Tensor] = []  # this rank's part of each of those, as the run started

    def token_log_probs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Each target's log-probability under the sampler's distribution, (N,)."""
        banned_ids = self.banned_ids
        if not len(banned_ids):
            return super().token_log_probs(batch, temperature)

        def loss_under_ban(logits: Tensor, targets: Tensor) -> Tensor:
            allowed = (logits / temperature).index_fill(-1, banned_ids, -torch.inf)
            return losses.cross_entropy(allowed, targets)

        return -self._token_losses(batch, loss_under_ban)

    def remember_start(self) -> None:
        self._trained = [weight for weight in self.weights.values() if weight.requires_grad]
        shards = [distributed.local(weight).detach() for weight in self._trained]
        # Pinned, a copy goes back to a GPU without holding up the host. It may take twice its size.
        can_pin = 2 * sum(shard.nbytes for shard in shards) < costs.free_host_memory()
        self._start = [
            torch.empty(shard.shape, pin_memory=shard.is_cuda and can_pin).copy_(shard)
            for shard in shards
        ]

    @contextlib.contextmanager
    def as_reference(self, device: torch.device) -> Iterator[None]:
        """Have the starting weights for the block, without gradients.

        The present weights wait on the device meanwhile, in the room that gradients take later.
        """
        with torch.no_grad():
            present = [distributed.local(weight).clone() for weight in self._trained]
            try:
                self._set_weights(self._start, device)
                yield
            finally:
                self._set_weights(present, device)

    def _set_weights(self, values: list[Tensor], device: torch.device) -> None:
        distributed.reshard(self)
        shards = [distributed.local(weight) for weight in self._trained]
        if any(shard.device.type != device.type for shard in shards):
            torch.accelerator.synchronize()  # with --cpu_offload, the GPU may be fetching them
        for shard, value in zip(shards, values, strict=True):
            shard.copy_(value, non_blocking=True)


@torch.no_grad()
def sum_other_branches(run: Run, step: Step[Batch], log_probs: Callable[[Batch], Tensor]) -> None:
    """Give each example, as "other_branches", the summed log-ratios of the rest of its episode.

    An episode's branches may lie in several micro-batches, so this takes a forward pass. None is
    needed in a step's first update, where all ratios are 1, or if no episode forked.
    """
    if "old" not in step.batches[-1].per_target:
        return
    tokens_elsewhere = 0.0
    for batch in step.batches:
        own_tokens = batch.sum_by_example(torch.ones_like(batch.per_target["old"]))
        tokens_elsewhere += float((batch.columns["length"] - own_tokens).sum())
    if not run.world.sum(tokens_elsewhere):
        return

    totals = torch.zeros(run.args.rows_per_step, device=run.world.device)  # for each episode
    own_sums = []
    for batch in step.batches:
        own_sums.append(batch.sum_by_example(log_probs(batch) - batch.per_target["old"]))
        totals.index_add_(0, batch.example_ids, own_sums[-1])
    distributed.reshard(run.net)
    totals = run.world.sum(totals).to(totals)
    for batch, own in zip(step.batches, own_sums, strict=True):
        batch.columns["other_branches"] = totals[batch.example_ids] - own
