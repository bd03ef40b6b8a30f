"""Whether a run compiles its layers and its loss, and the check that compiled code is right."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packtrain.data import batches
from packtrain.data.batches import Step
from packtrain.data.rows import Row
from packtrain.training import costs, speedups
from packtrain.training.runs import Run

# A script's function: (its run, its step, the step's number) to this rank's part of the loss.
# Each method has its own kind of run and of step, hence the Any.
ForwardBackward = Callable[[Any, Any, int], Tensor]

# A cold compile takes about a minute, and saves about 40% of a step.
_SECONDS_TO_REPAY = 150
# Eager, a small model is bound by launching kernels, and a large one by the GPU's arithmetic.
_EAGER_TOKENS_PER_SECOND = 45_000
_EAGER_SHARE_OF_PEAK = 0.3
_PEAK_OF_AN_UNKNOWN_GPU = 100e12


def compiles_by_default(device: torch.device) -> bool:
    return device.type == "cuda"


def why_not_compiled(run: Run) -> str | None:
    """None if --compile says so; or without that flag, on CUDA if the run is long enough."""
    args = run.args
    if args.compile is not None:
        return None if args.compile else "--compile is false"
    if not compiles_by_default(run.world.device):
        return "--compile is the default on CUDA only"
    # A loop over tokens, as in some recurrent layers, would be unrolled for each length.
    if run.net.why_not_packed:
        return "on stock code"
    if args.use_liger_kernel:
        return "with Liger's kernels"
    # torch fails to trace the backward pass of its tensor-parallel layers.
    if run.world.tensor > 1:
        return "with --tensor_parallel"
    if _eager_seconds(run) < _SECONDS_TO_REPAY:
        return "the run is too short to repay --compile"
    return None


def _eager_seconds(run: Run) -> float:
    """Estimate the time of training uncompiled. A resumed run counts all steps, to decide alike."""
    if not run.steps:
        return 0.0
    world, size = run.world, run.memory.model_size
    tokens = run.data.splits["train"].tokens * run.steps / run.steps_per_epoch
    launching = tokens / world.dp_size / _EAGER_TOKENS_PER_SECOND
    flops = tokens * (4 * size.weights + 2 * size.trained) / world.size
    peak_flops = costs.peak_flops(world) or _PEAK_OF_AN_UNKNOWN_GPU
    return max(launching, flops / (_EAGER_SHARE_OF_PEAK * peak_flops))


def compiled_difference(run: Run, forward_backward: ForwardBackward, rows: list[Row]) -> str | None:
    """Compile on these rows, and say what then differs from eager code, if anything.

    The rows should be real, since kernels are tuned to the first sizes that they see. To save time
    and memory, the comparison takes only the ends of their examples.
    """
    net = run.net
    # The trials must leave no trace in the net's own buffers.
    state = net.own_state().values()
    buffers = [(kept, kept.clone()) for kept in state if not isinstance(kept, torch.nn.Parameter)]
    loss_scale = run.loss_scale.value
    run.loss_scale.value = min(loss_scale, 2**8)  # fp16 starts at a scale that may overflow

    whole: Step[object] = run.make_step(run.batcher, rows, 0)
    run.retry_on_out_of_memory(forward_backward, whole, 0)

    # With a shared prefix the layers have another graph, so the short examples keep one.
    is_shared = any(run.world.gather(whole.shared))
    short_rows = [batches.shortened(row, start=16 if is_shared else 0, end=32) for row in rows]
    short = run.make_step(run.batcher, short_rows, 0)
    trial = functools.partial(forward_backward, run, short, 0)
    difference = speedups.compare_with_eager(net, run.world, trial)

    run.loss_scale.value = loss_scale
    for buffer, value in buffers:
        buffer.copy_(value)
    return difference
