"""The first screen of a run: everything that was derived or chosen, a line for each."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from packtrain import console
from packtrain.data import batches
from packtrain.distributed import DTYPES, World
from packtrain.model import products
from packtrain.training import costs, image_runs, speedups
from packtrain.training.runs import Run

_FEW_STEPS = 20
_OPTIMIZATION_WORDS = {
    "gradient_checkpointing": "checkpointed",
    "tiled_mlp": "MLPs tiled",
    "activation_offloading": "inputs in host memory",
}
_OF_TRAINING = ("a step", "batching", "steps")


def print_plan(
    run: Run, why_eager: str | None, share_prefixes: bool, own_lines: Mapping[str, str]
) -> None:
    """A script's own lines are added, or replace those of the same name."""
    args = run.args
    lines = {
        "model": f"{args.model or args.model_type}: {run.memory.model_size}",
        "device": _describe_device(run.world),
        "precision": _describe_precision(run.world),
        "template": run.data.template_name,
        "images": image_runs.describe(run.net, run.data),
        "attention": run.net.attention.kernel,
        "layers": _describe_layers(run, why_eager),
        "prefixes": _describe_sharing(run, share_prefixes),
        "memory": _describe_memory(run),
    }
    if not args.eval_only:
        lines |= _describe_steps(run)
    for name, line in own_lines.items():
        if not (args.eval_only and name in _OF_TRAINING):
            lines[name] = line
    if args.dry_run:
        lines["example"] = _describe_example(run)
    console.say("\n".join(f"{name:<11}{line}" for name, line in lines.items() if line))

    if run.steps < _FEW_STEPS and not (args.eval_only or args.max_steps):
        console.notice(
            f"the data makes only {console.counted(run.steps, 'step')}, which may be too few to "
            "learn from. Raise --num_train_epochs."
        )


def _describe_device(world: World) -> str:
    degrees = {"pipeline stages": world.pipeline, "tensor-parallel": world.tensor}
    if world.mesh:
        degrees["replicas"] = world.mesh["replica"].size()
        degrees["shards"] = world.mesh["shard"].size()
    parts = [f"{count} {name}" for name, count in degrees.items() if count > 1]
    layout = " × ".join(parts) or "one process"
    if world.context > 1:
        layout += f"; {world.context} split each row"
    if world.device.type == "cuda":
        return f"{torch.cuda.get_device_name(world.device)}, {layout}"
    return f"{world.device.type}, {layout}"


def _describe_precision(world: World) -> str:
    name = next(name for name, dtype in DTYPES.items() if dtype == world.dtype)
    if name == "fp32" and world.device.type == "cpu" and products.has_fast_bf16():
        return "fp32; on this CPU, --precision bf16 is less exact and much faster"
    return name


def _describe_layers(run: Run, why_eager: str | None) -> str:
    net = run.net
    line = f"eager ({why_eager})" if why_eager else "compiled"
    if net.compiler.enabled and getattr(net.bare, "attention_breaks_graphs", False):
        line += " in pieces around flash-attn 4, which can't be traced"
    if net.compiler.failed:
        line += f", but for {' and '.join(sorted(net.compiler.failed))}"
    for flag, words in _OPTIMIZATION_WORDS.items():
        if speedups.saves_memory(net, flag):
            was_asked_for = getattr(run.args.execution, flag)
            line += f", {words}" if was_asked_for else f", {words} to fit the memory"
    return line


def _describe_sharing(run: Run, share_prefixes: bool) -> str:
    if run.batcher.collator.share_prefixes:
        return "shared"
    reason = speedups.why_not_shared(run.net)
    if reason is None:
        reason = "the frozen model can't" if share_prefixes else "--share_prefixes is false"
    return f"not shared: {reason}"


def _describe_memory(run: Run) -> str:
    """The estimate is shown on a GPU, and in a dry run."""
    free = costs.free_memory(run.world.device)
    if not (free or run.args.dry_run):
        return ""
    tokens = run.batcher.size * run.memory.row_length
    line = run.memory.estimate().describe(tokens, run.net.layer_options.checkpointing)
    return f"{line}; {free / 1e9:.1f} are free" if free else line


def _describe_steps(run: Run) -> dict[str, str]:
    batcher, rows = run.batcher, run.rows_of(1)
    noun = "example" if run.data.splits["train"].supervised else "prompt"
    examples = console.counted(sum(len(row["seq_lengths"]) for row in rows), noun)
    contents = f"{examples} and {batches.count_tokens(rows):,} tokens"

    if batcher.cuts_short(rows):
        batching = f"gradient accumulation over micro-batches of about {batcher.enough:,} tokens"
    elif run.net.why_not_packed:
        batching = ""  # the line on attention has said it
    else:
        rank_rows = math.ceil(len(rows) / run.world.dp_size)
        count = console.counted(math.ceil(rank_rows / batcher.size), "micro-batch", "micro-batches")
        size = console.counted(min(batcher.size, rank_rows), "row")
        batching = f"gradient accumulation over {count} of up to {size}"

    epochs = run.steps / run.steps_per_epoch
    return {
        "a step": f"{console.counted(len(rows), 'row')}; the first has {contents}",
        "batching": batching,
        "steps": f"{run.steps:,} ({epochs:.2f} epochs of {run.steps_per_epoch:,})",
    }


def _describe_example(run: Run) -> str:
    first_split = next(iter(run.data.splits.values()))
    example = batches.split_row(first_split[0])[0]
    if run.data.labels:
        no_targets = np.full_like(example["labels"], -100)
        return f"a text to score\n{run.data.format_example(example['input_ids'], no_targets)}"
    text = run.data.format_example(example["input_ids"], example["labels"])
    if not first_split.supervised:
        return f"a prompt, to which the model writes the reply\n{text}"
    return f"the supervised part is between ⟦ and ⟧\n{text}"
