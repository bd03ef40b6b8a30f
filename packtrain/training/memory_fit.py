"""The memory plan: how many rows go in a micro-batch, and which memory optimizations are on.

Neither changes a result, so both are chosen here, unless a flag fixes them:

1. costs.Memory estimates the bytes that a micro-batch takes.
2. While even the smallest micro-batch does not fit, the next optimization is switched on:
   gradient checkpointing, then tiled MLPs, then offloading the layers' inputs.
3. The size is the largest that fits. A lone process trusts the estimate, since it can recover by
   shrink() if that was too low. Under FSDP, which several processes and --cpu_offload use, a step
   can't be tried again, so real micro-batches are measured first.

What training then leaves free may hold the sampler's graphs and cache from step to step.
memory_check.py refuses beforehand a run that no plan could fit.
"""

import dataclasses
import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from packtrain import console
from packtrain.data import batches
from packtrain.data.batches import Batcher
from packtrain.distributed import World
from packtrain.flags.specs import ExecutionSpec
from packtrain.flags.training import TrainingArguments
from packtrain.inference.sampler.workspace import Workspace
from packtrain.model import families, products
from packtrain.model.nets import Net
from packtrain.training import costs, optimization, speedups

USABLE_SHARE = 0.9  # of the free memory; the rest is for fragmentation
_MARGIN = 1.25  # the sampler keeps only what this many times a step's memory leaves free
# On an H100, doubling a micro-batch of this many tokens gained 2%, for 20 GB.
_MOST_TOKENS = 16_384

# trial(count) returns a function that runs the forward and backward pass of `count` worst rows.
Trial = Callable[[int], Callable[[], object]]


def rows_per_micro_batch(
    args: TrainingArguments, world: World, row_length: int, tokens: int | None = None
) -> int:
    """--micro_batch_size, or else as many of a rank's rows as fill `tokens`."""
    rank_rows = math.ceil(args.rows_per_step / world.dp_size)
    if args.micro_batch_size:
        return min(rank_rows, args.micro_batch_size)
    size = min(rank_rows, (tokens or batches.default_tokens(world)) // row_length)
    if world.pipeline > 1:  # it needs two micro-batches a stage to stay busy
        size = min(size, rank_rows // (2 * world.pipeline))
    return max(1, size)


def unused_optimizations(execution: ExecutionSpec, eval_only: bool, net: Net) -> list[str]:
    """The flags of the optimizations that are off, are allowed, and would help, cheapest first."""
    may_checkpoint = not eval_only and execution.gradient_checkpointing is not False
    has_mlps = bool(families.mlps(families.layers(net.bare)))
    is_possible = {
        "gradient_checkpointing": may_checkpoint,
        "tiled_mlp": has_mlps and execution.tiled_mlp is not False,
        "activation_offloading": may_checkpoint and execution.activation_offloading is not False,
    }
    return [
        flag for flag in is_possible if is_possible[flag] and not speedups.saves_memory(net, flag)
    ]


def host_shortage(memory: costs.Memory, tokens: int, world: World) -> str | None:
    """Say what offloading that many tokens' activations would lack in host memory, if anything.

    This is asked beforehand, since the system kills a process that takes too much, in silence.
    """
    needed = memory.on_host(tokens)
    free = min(world.gather(costs.free_host_memory()))
    if needed <= USABLE_SHARE * free:
        return None
    return f"needs {needed / 1e9:.3g} GB of host memory, and {free / 1e9:.3g} are free"


@dataclass(kw_only=True)
class MemoryPlan:
    """Sets batcher.size and the net's memory optimizations. All ranks call each method."""

    args: TrainingArguments
    world: World
    net: Net
    batcher: Batcher
    row_length: int
    model_size: costs.Size  # counted before the model was split
    frozen_bytes: float = 0.0  # what frozen models take on the device
    workspace: Workspace = field(default_factory=Workspace)  # the sampler's
    _measured_peak: int = 0  # of the latest trial

    def estimate(self) -> costs.Memory:
        """The estimate for the optimizations that are on now."""
        args = self.args
        memory = costs.Memory.of(
            self.net, self.model_size, self.world, args.optim, args.cpu_offload
        )
        return dataclasses.replace(memory, weights=memory.weights + self.frozen_bytes)

    @property
    def _can_retry(self) -> bool:
        """A step that fails under FSDP leaves it halfway, and other ranks in a collective."""
        return self.world.mesh is None

    def _bytes_for(self, rows: int) -> float:
        return self.estimate().total(rows * self.row_length, self.net.layer_options.checkpointing)

    def fit(self, trial: Trial) -> None:
        """Choose the size of a micro-batch, and switch on the optimizations that it needs."""
        args, world, batcher = self.args, self.world, self.batcher
        batcher.row_length = self.row_length
        batcher.shared_cost = self.estimate().shared_cost
        free = costs.free_memory(world.device)
        if free is not None:
            budget = USABLE_SHARE * min(world.gather(free))
            self._fit_to_budget(budget, trial)
            self.workspace.max_bytes = max(0.0, budget - _MARGIN * self._bytes_of_step())
            return
        # Off CUDA, nothing is known of the memory.
        batcher.size = rows_per_micro_batch(args, world, self.row_length)
        if world.device.type == "cpu" and world.mesh is None and not args.micro_batch_size:
            batcher.enough = products.enough_tokens(families.layers(self.net.model))

    def _bytes_of_step(self) -> float:
        """The most that training takes, by the estimate or by any trial."""
        measured = self._measured_peak + self.estimate().optimizer
        return max(self._bytes_for(self.batcher.size), measured)

    def _fit_to_budget(self, budget: float, trial: Trial) -> None:
        args, world = self.args, self.world
        largest = rows_per_micro_batch(args, world, self.row_length, _MOST_TOKENS)
        if self.net.why_not_packed:
            largest = 1
        smallest = largest if args.micro_batch_size else 1

        while self._bytes_for(smallest) > budget:
            if not self._add_optimization(smallest):
                break

        if args.micro_batch_size:
            size = largest
        elif self._can_retry or args.dry_run or args.eval_only:
            size = self._evenly_filled(self._size_by_estimate(budget, largest))
        else:  # the optimizer's state does not exist yet, so a trial can't measure it
            budget -= self.estimate().optimizer
            size = self._evenly_filled(self._size_by_trial(trial, budget, largest))
        self.batcher.size = size

        if self.net.layer_options.activation_offloading:
            self._fit_to_host(smallest)

    def _size_by_estimate(self, budget: float, largest: int) -> int:
        memory = self.estimate()
        checkpointing = self.net.layer_options.checkpointing
        for size in range(largest, 1, -1):
            if memory.total(size * self.row_length, checkpointing) <= budget:
                return size
        return 1

    def _size_by_trial(self, trial: Trial, budget: float, largest: int) -> int:
        """The largest size at which every process ran the worst micro-batch within the budget.

        A process that ran out of memory would leave the others waiting in a collective. So this
        starts at one row, and at most doubles that, as far as the last trial shows to be safe.
        """
        size = 1
        proven_size, proven_peak = 1, 0
        while True:
            resting, peak = self._measure(trial, size)

            # One more row takes no more than the mean of these did. Nor does it take more than
            # twice its estimate, or else what each of the rows that were added last took.
            checkpointing = self.net.layer_options.checkpointing
            estimated = self.estimate().activations(self.row_length, checkpointing)
            last_added = (peak - proven_peak) / (size - proven_size) if size > proven_size else 0
            row_bytes = min((peak - resting) / size, max(2 * estimated, last_added))
            spare_rows = min(self.world.gather(math.floor((budget - peak) / max(row_bytes, 1))))

            if spare_rows < 0:
                if size == 1 and self._add_optimization(1):
                    continue
                return proven_size
            if spare_rows == 0 or size == largest:
                return size
            proven_size, proven_peak = size, peak
            size = min(largest, size + spare_rows, 2 * size)

    def _measure(self, trial: Trial, size: int) -> tuple[int, int]:
        """Run worst micro-batches of this size. Returns the bytes in use after, and the peak."""
        world = self.world
        self.batcher.size = size
        # Enough of them to meet the gradients of an earlier one, and to fill a pipeline.
        micro_batches = world.dp_size * (world.pipeline + 1)
        resting, peak = costs.memory_during(world.device, trial(size * micro_batches))
        self.net.zero_grad()
        self._measured_peak = peak
        return resting, peak

    def _evenly_filled(self, size: int) -> int:
        """The smallest size that needs no more micro-batches than this one."""
        rank_rows = math.ceil(self.args.rows_per_step / self.world.dp_size)
        micro_batches = math.ceil(rank_rows / size)
        return math.ceil(rank_rows / micro_batches)

    def _fit_to_host(self, smallest: int) -> None:
        """Lower the size until the host has room for the offloaded activations."""
        while shortage := self._host_shortage(self.batcher.size):
            if self.batcher.size <= smallest:
                raise console.UserError(
                    f"--activation_offloading {shortage}. "
                    "Lower --max_seq_length, or add --context_parallel."
                )
            self.batcher.size -= 1

    def _host_shortage(self, rows: int) -> str | None:
        return host_shortage(self.estimate(), rows * self.row_length, self.world)

    def _add_optimization(self, rows: int) -> str | None:
        """Switch on the next memory optimization, if one is left. Returns its flag."""
        unused = unused_optimizations(self.args.execution, self.args.eval_only, self.net)
        if not unused:
            return None
        flag = unused[0]
        if flag == "activation_offloading" and (shortage := self._host_shortage(rows)):
            console.notice(f"--activation_offloading might make room, but it {shortage}.")
            return None
        speedups.save_memory(self.net, flag)
        return flag

    # ------------------------------------------------------------ after running out of memory

    def shrink(self) -> str | None:
        """Make room in the next cheapest way. Says how, or returns None if none is left."""
        if not self._can_retry:
            return None
        self.workspace.max_bytes = 0
        if self.workspace.bytes:
            self.workspace.release()
            return "without keeping the sampler's cache between steps"
        batcher = self.batcher
        is_size_fixed = self.args.micro_batch_size or self.net.why_not_packed
        if batcher.size > 1 and not is_size_fixed:
            batcher.size = math.ceil(batcher.size / 2)
            return f"in micro-batches of {console.counted(batcher.size, 'row')}"
        flag = self._add_optimization(batcher.size)
        return f"with --{flag}" if flag else None

    def release(self) -> None:
        """Free what a failed step left behind."""
        optimization.clear_gradients(self.net, self.world)
        gc.collect()
        torch.cuda.empty_cache()
