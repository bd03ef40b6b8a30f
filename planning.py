"""How a step is computed: compiled or not, in passes of what size, with checkpointing or without.

None of it changes a result, so it is chosen here from the device and the run. Flags override.
"""

import contextlib
import copy
import dataclasses
import functools
import gc
import io
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

import batches
import cli
import measure
import models
import optimization
import speedups
import vocabulary
from arguments import RunArguments
from batches import Step
from compiling import is_out_of_memory
from nets import Net, as_net
from packing import Row
from parallel import DTYPES, World
from sources import Data

if TYPE_CHECKING:
    from runs import Run

__all__ = [
    "compile_if_it_pays",
    "fit_pass_to_memory",
    "print_plan",
    "refuse_what_cannot_fit",
    "shrinking_on_out_of_memory",
]

_T = TypeVar("_T")
_ForwardBackward = Callable[["Run", Step[_T], int], Tensor]  # a script's, given the step and its number

# From an H100. Doubling a pass of 16,384 tokens gained 2%, for 20 GB.
_MOST_TOKENS = 16_384
# A cold compile takes about a minute, and saves about 40% of a step.
_SECONDS_TO_REPAY = 150
# Eager, small models are bound by launching kernels, and large ones reach about 30% of the card's peak.
_EAGER_TOKENS_PER_SECOND, _EAGER_SHARE_OF_PEAK = 45_000, 0.3
_USABLE = 0.9  # of the free memory; the rest is for fragmentation


class _Batcher(Protocol[_T]):
    size: int  # rows a pass

    def __call__(self, rows: list[Row], /) -> Step[_T]: ...


# ---------------------------------------------------------------- compiling


def compile_if_it_pays(run: "Run") -> None:
    """Compile the layers and the loss if --compile says so; without that flag, on CUDA if the run is long enough."""
    reason = _why_not_compiled(run)
    if not any(run.world.gather(reason)):
        run.net.compiler.enable()
    run.notes["layers"] = "compiled" if run.net.compiler.enabled else f"eager ({reason or 'as on another process'})"
    speedups.wrap_layers(run.net, run.args, run.world)


def _why_not_compiled(run: "Run") -> str | None:
    args = run.args
    if args.compile is not None:
        return None if args.compile else "--compile is false"
    if not _compiles_by_default(run.world.device):
        return "--compile is the default on CUDA only"
    if run.net.unpackable:  # a loop over tokens, as in some recurrent layers, would be unrolled for each length
        return "on stock code"
    if args.use_liger_kernel:
        return "with Liger's kernels"
    if run.world.tensor > 1:  # torch fails to trace the backward pass of its tensor-parallel maps
        return "with --tensor_parallel"
    if _eager_seconds(run) < _SECONDS_TO_REPAY:
        return "the run is too short to repay --compile"
    return None


def _compiles_by_default(device: torch.device) -> bool:
    return device.type == "cuda"


def _eager_seconds(run: "Run") -> float:
    """Roughly how long training would take uncompiled. A resumed run counts all its steps, and so decides alike."""
    if not run.steps:
        return 0.0
    world, rows = run.world, run.data.splits["train"]
    tokens = rows.tokens * run.steps / math.ceil(len(rows) / run.args.global_batch_size)
    flops = tokens * (4 * run.size.weights + 2 * run.size.trained) / world.size
    peak = measure.peak_flops(world) or 100e12
    return max(tokens / world.data_size / _EAGER_TOKENS_PER_SECOND, flops / (_EAGER_SHARE_OF_PEAK * peak))


# ---------------------------------------------------------------- memory


def refuse_what_cannot_fit(
    args: RunArguments, world: World, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, **opening: Any
) -> None:
    """Before any weight is read: stop if the weights, gradients and optimizer state alone exceed the card.

    Activations are only estimated, so they refuse nothing. `opening` is as for models.load_model().
    """
    if (capacity := measure.free_memory(world.device)) is None:
        return
    capacity = min(world.gather(capacity))

    def memory_with(changes: dict[str, object]) -> measure.Memory:
        vars(trial := copy.copy(args)).update(changes, dry_run=True)  # so the model is built without its weights
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            net = Net(models.load_model(trial, copy.deepcopy(config), tokenizer, **opening))
        net.compiler.enabled = _compiles_by_default(world.device) if args.compile is None else args.compile
        size = measure.Size.of(net)
        size = dataclasses.replace(size, trained=0, trained_embeddings=0) if args.eval_only else size
        return measure.Memory.of(net, size, world, vars(trial).get("optim", "adamw"), trial.cpu_offload)

    memory = memory_with({})
    if (certain := memory.weights + memory.optimizer) <= capacity:
        return
    ways: list[dict[str, object]] = [{"optim": "adamw_8bit"}] if vars(args).get("optim") == "adamw" else []
    if not (args.from_scratch or args.freeze_model or args.trainable_modules):
        lora = {} if args.use_lora or args.eval_only else {"use_lora": True}
        ways += [{**lora}, {**lora, "load_in_4bit": True}]
    ways = [changes for changes in ways if changes] + [{"cpu_offload": True}]
    row, fitting = vars(args).get("max_seq_length") or vocabulary.sequence_limit(config, None), []
    for changes in ways:
        with contextlib.suppress(cli.UserError):  # this model can't take those flags
            if (total := memory_with(changes).total(row, checkpointing=True)) <= _USABLE * capacity:
                flags = " ".join(f"--{name} {value}".removesuffix(" True") for name, value in changes.items())
                fitting.append(f"{flags} (about {total / 1e9:.3g} GB)")
    shards = "more processes" if args.sharding == "full" else "--sharding full over enough processes"
    problem = (
        f"{args.model or args.model_type} can't fit: its weights, gradients and optimizer state take "
        f"{certain / 1e9:.3g} GB on each device, and {capacity / 1e9:.3g} are free.\n"
        f"It should fit with {', or with '.join([*fitting, shards])}."
    )
    if not args.dry_run:
        raise cli.UserError(problem)
    cli.notice(problem)


def fit_pass_to_memory(run: "Run", batcher: _Batcher[_T], forward_backward: _ForwardBackward[_T]) -> None:
    """Set batcher.size, and switch on checkpointing if the smallest pass needs it."""
    args, world, net, length = run.args, run.world, run.net, run.data.max_seq_length
    memory, capacity = _memory(run), measure.free_memory(world.device)
    if isinstance(batcher, batches.Batcher):
        batcher.row_length, batcher.shared_cost = length, memory.shared_cost
    if capacity is None:
        batcher.size = batches.rows_per_pass(args, world, length)
        return

    budget = _USABLE * min(world.gather(capacity))
    most = 1 if net.unpackable else batches.rows_per_pass(args, world, length, _MOST_TOKENS)
    least = most if args.micro_batch_size else 1
    if _may_checkpoint(run) and memory.total(least * length, checkpointing=False) > budget:
        net.checkpointing = True
    if world.mesh is None or args.dry_run or args.eval_only or args.micro_batch_size:
        fitting = (n for n in range(least, most + 1) if memory.total(n * length, net.checkpointing) <= budget)
        size = max(fitting, default=least)
    else:
        size = _size_by_trial(run, batcher, forward_backward, budget - memory.optimizer, most)

    # The same number of passes, evenly filled, takes less memory.
    each = math.ceil(args.global_batch_size / world.data_size)
    batcher.size = size if args.micro_batch_size else math.ceil(each / math.ceil(each / size))


def _memory(run: "Run") -> measure.Memory:
    optim = vars(run.args).get("optim", "adamw")  # a fork may have no such flag
    return measure.Memory.of(run.net, run.size, run.world, optim, run.args.cpu_offload)


def _may_checkpoint(run: "Run") -> bool:
    return run.args.gradient_checkpointing is None and not (run.net.checkpointing or run.args.eval_only)


def _size_by_trial(
    run: "Run", batcher: _Batcher[_T], forward_backward: _ForwardBackward[_T], budget: float, most: int
) -> int:
    """The largest size at which every process ran the worst pass within the budget.

    A process that ran out of memory would leave the others waiting in a collective. So this starts at one row,
    and at most doubles it, as far as the last measurement shows to be safe.
    """
    world, net, length = run.world, run.net, run.data.max_seq_length
    proven, proven_peak, batcher.size = 1, 0, 1
    while True:
        # Enough passes to meet the gradients of an earlier one, and to fill a pipeline.
        step = batcher(_worst_rows(run, batcher.size * world.data_size * (world.pipeline + 1)))
        resting, peak = measure.memory_during(world.device, functools.partial(forward_backward, run, step, 0))
        net.zero_grad()
        # One more row takes no more than the mean of these did; nor than twice its estimate, or what the last took.
        last = (peak - proven_peak) / (batcher.size - proven) if batcher.size > proven else 0
        estimate = _memory(run).activations(length, net.checkpointing)
        row = min((peak - resting) / batcher.size, max(2 * estimate, last))
        spare = min(world.gather(math.floor((budget - peak) / max(row, 1))))
        if spare < 0 and batcher.size == 1 and _may_checkpoint(run):
            net.checkpointing = True
        elif spare < 0:
            return proven
        elif spare == 0 or batcher.size == most:
            return batcher.size
        else:
            proven, proven_peak = batcher.size, peak
            batcher.size = min(most, proven + spare, 2 * proven)


def _worst_rows(run: "Run", count: int) -> list[Row]:
    """Full rows of one example each, with nothing to share and every token a target."""
    length, real = run.data.max_seq_length, batches.split_row(run.data.splits["train"][0])[0]
    tokens = np.random.RandomState(0).randint(len(run.data.tokenizer), size=(count, length))
    return [
        real | {"input_ids": ids, "labels": np.r_[-100, ids[1:]], "seq_lengths": np.array([length])} for ids in tokens
    ]


def shrinking_on_out_of_memory(
    forward_backward: _ForwardBackward[_T], run: "Run", step: Step[_T], number: int, batcher: _Batcher[_T]
) -> Tensor:
    """forward_backward(run, step, number). A lone process that runs out of memory does it again in smaller passes."""
    while True:
        if step.recut and step.size != batcher.size:  # it was cut before the size fell
            vars(step).update(vars(step.recut()))
        try:
            return forward_backward(run, step, number)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error) or run.world.mesh is not None:
                raise
            if batcher.size > 1 and not (run.args.micro_batch_size or run.net.unpackable):
                batcher.size = math.ceil(batcher.size / 2)
                remedy = f"in passes of {batcher.size} row(s)"
            elif _may_checkpoint(run):
                run.net.checkpointing, remedy = True, "with gradient checkpointing"
            else:
                raise
        # Only now that the error is gone does its traceback let go of the activations.
        optimization.clear_gradients(run.net, run.world)
        gc.collect()
        torch.cuda.empty_cache()
        cli.notice(f"out of memory in step {number}. It is done again, and the run goes on, {remedy}.")


# ---------------------------------------------------------------- the first screen


def print_plan(run: "Run", batcher: _Batcher[_T], **more: str) -> None:
    """Everything that was derived or chosen. `more` adds lines."""
    args, net = run.args, run.net
    lines = {"model": _describe_model(args, run.size), "attention": net.attention, **more, **run.notes}
    if isinstance(batcher, batches.Batcher):
        unshared = speedups.why_not_shared(net) or "--share_prefixes is false"
        lines["prefixes"] = "shared" if batcher.collator.share_prefixes else f"not shared: {unshared}"
    if net.compiler.failed:
        lines["layers"] += f", but for {' and '.join(sorted(net.compiler.failed))}"
    if net.checkpointing:
        lines["layers"] += ", checkpointed" + ("" if args.gradient_checkpointing else " to fit the memory")
    capacity = measure.free_memory(run.world.device)
    if capacity or args.dry_run:
        lines["memory"] = _memory(run).describe(batcher.size * run.data.max_seq_length, net.checkpointing)
        lines["memory"] += f"; {capacity / 1e9:.1f} are free" if capacity else ""
    announce(args, run.world, net, run.data, run.steps, batcher.size, **lines)


def _describe_model(args: RunArguments, size: measure.Size) -> str:
    counts = f"{size.weights / 1e6:,.1f}M weights, {size.trained / 1e6:,.1f}M trained"
    quantized = f", {size.in_4_bits / 1e6:,.1f}M in 4 bits" if size.in_4_bits else ""
    return f"{args.model or args.model_type}: {counts}{quantized}"


def _describe_device(world: World) -> str:
    ways = {"pipeline stages": world.pipeline, "tensor-parallel": world.tensor}
    if world.mesh:
        ways |= {"replicas": world.mesh["replica"].size(), "shards": world.mesh["shard"].size()}
    layout = " × ".join(f"{count} {name}" for name, count in ways.items() if count > 1) or "one process"
    name = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else world.device.type
    return f"{name}, {layout}"


def announce(args: RunArguments, world: World, net: nn.Module, data: Data, steps: int, size: int, **more: str) -> None:
    """Print a plan of `steps` steps, with `size` rows in a pass."""
    net = as_net(net)
    lines = {
        "model": _describe_model(args, measure.Size.of(net.model)),
        "device": _describe_device(world),
        "precision": {dtype: name for name, dtype in DTYPES.items()}[world.dtype],
        **more,
    }
    if not args.eval_only:
        rows = len(data.splits["train"])
        in_step, per_epoch = min(rows, args.global_batch_size), math.ceil(rows / args.global_batch_size)
        examples, tokens = (count["train"] * in_step / rows for count in (data.examples, data.tokens))
        lines["a step"] = f"{in_step} rows, about {examples:,.0f} examples and {tokens:,.0f} tokens"
        if not net.unpackable:
            passes = math.ceil(in_step / (size * world.data_size))
            lines["a pass"] = f"{size} row(s), so up to {passes} accumulation step(s)"
        lines["steps"] = f"{steps:,} ({steps / per_epoch:.2f} epochs of {per_epoch:,})"
    if args.dry_run:
        if "memory" not in lines:
            lines["memory"] = measure.estimate_memory(net.model, args, world, size * data.max_seq_length)
        example = batches.split_row(next(iter(data.splits.values()))[0])[0]
        text = data.format_example(example["input_ids"], example["labels"])
        lines["example"] = f"the supervised part is between ⟦ and ⟧\n{text}"
    cli.say("\n".join(f"{name:<11}{value}" for name, value in lines.items()))
    if steps < 20 and not (args.eval_only or args.max_steps):
        cli.notice(
            f"packing leaves only {steps} step(s), which may be too few to learn from. "
            "Lower --global_batch_size or --max_seq_length, or raise --num_train_epochs."
        )
