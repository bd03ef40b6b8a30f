"""Training speed and memory beside TRL and a plain transformers loop: same weights, examples and precision.

python bench.py train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
python bench.py train --tokens 131072 --steps 10    # random weights and lengths, so it needs no network
python bench.py train --shape all                   # on a GPU: one table of real shapes, beside a tuned TRL

Every step is one AdamW update on the same examples, so the first loss and gradient norm should agree.
"""

from dataclasses import dataclass, field
from typing import Literal

import cli
from data_arguments import DataArguments

_Name = Literal[
    "ours", "ours_eager", "ours_checkpointing", "trl_tuned", "trl_default", "trl_packing", "trl_single", "plain"
]
_Shape = Literal["all", "llama-1b", "llama-1b-text", "llama-1b-tools", "qwen3-0.6b", "smollm2-135m", "llama-8b-lora"]


@dataclass
class Args(DataArguments):
    """Training benchmark."""

    contestants: list[_Name] = field(default_factory=list)  # (default: with --shape, ours, ours_eager and trl_tuned)
    tokens: int | None = None  # a step's worth of packed rows (default: 4,096, or that of the --shape)
    rounds: int = 2  # turns for each contestant, each in a new process
    steps: int = 3  # timed steps a turn, after one that warms up
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # for all contestants
    plain_batch_size: int = 8  # examples in a padded batch of the plain loop
    train_flags: str = ""  # more flags for train.py, as in --train_flags="--compile"
    shape: list[_Shape] = field(default_factory=list)  # random weights of these shapes, each with its kind of work
    memory_cap_gb: float | None = None  # on CUDA, let each contestant use no more than this

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "tokens", "rounds", "steps", "plain_batch_size")
        if self.data and not self.model:
            raise cli.UserError("--data needs --model, for its tokenizer.")
        if self.shape and self.model:
            raise cli.UserError("Give either --shape or --model.")


import contextlib
import copy
import importlib.util
import json
import math
import shlex
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

import batches
import bench_shapes
import measure
import models
import parallel
import patches
import runs
import sources
import train
import vocabulary
from bench_shapes import Example, Shape

__all__ = ["Args", "main"]

_Step = tuple[float, float, float]  # seconds, loss, gradient norm
_RATE = 2e-5


@dataclass
class _Job:
    args: Args
    folder: Path
    examples: list[Example]
    length: int
    world: parallel.World
    shape: Shape


class _Done(Exception):
    pass


# ---------------------------------------------------------------- the contestants


def _ours(job: _Job, *more: str) -> list[_Step]:
    """train.py itself, set up for a long run and stopped after the timed steps."""

    def stop_when_done(run: runs.Run) -> None:
        if run.step > job.args.steps:
            raise _Done

    flags = ["--model", job.args.model, "--data", job.folder / "examples.jsonl", "--max_seq_length", job.length]
    flags += ["--cache_dir", job.args.cache_dir] if job.args.cache_dir else []
    flags += ["--output_dir", job.folder / "run", "--overwrite_output_dir", "--use_lora", job.shape.lora]
    flags += ["--global_batch_size", len(job.examples), "--max_steps", 10**6, "--learning_rate", _RATE]
    flags += ["--lr_scheduler_type", "constant", "--precision", job.args.precision]
    with mock.patch.object(runs.Run, "save_if_due", stop_when_done), contextlib.suppress(_Done):
        train.main(cli.parse(train.Args, [*map(str, flags), *more, *shlex.split(job.args.train_flags)]))
    log = map(json.loads, (job.folder / "run/metrics.jsonl").read_text().splitlines())
    return [(line["tokens"] / line["tokens_per_second"], line["loss"], line["grad_norm"]) for line in log]


def _stock_model(job: _Job) -> transformers.PreTrainedModel:
    """Trained weights are float32, as ours are."""
    options = vocabulary.hub_options(job.args, job.args.model)
    dtype = job.world.dtype if job.shape.lora else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.args.model, dtype=dtype, use_safetensors=True, **options
    )
    if job.shape.lora:
        import peft

        adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, adapter)
    return model.to(job.world.device).train()


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def _plain(job: _Job) -> list[_Step]:
    """Padded batches, transformers' own loss, fused AdamW."""
    model, device, size = _stock_model(job), job.world.device, job.args.plain_batch_size
    optimizer = torch.optim.AdamW(model.parameters(), lr=_RATE, weight_decay=0, fused=True)
    targets = sum(label != -100 for example in job.examples for label in example["labels"][1:])

    def padded(rows: list[list[int]], value: int) -> torch.Tensor:
        return torch.tensor([row + [value] * (max(map(len, rows)) - len(row)) for row in rows], device=device)

    steps = []
    for _ in range(job.args.steps + 1):
        started, loss = _clock(device), torch.zeros((), device=device)
        for start in range(0, len(job.examples), size):
            ids, labels = (
                [row[name] for row in job.examples[start : start + size]] for name in ("input_ids", "labels")
            )
            with job.world.autocast():  # padding on the right needs no mask, which leaves SDPA its causal kernel
                part = model(
                    padded(ids, 0), labels=padded(labels, -100), num_items_in_batch=targets, use_cache=False
                ).loss
            part.backward()
            loss += part.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.append((_clock(device) - started, float(loss), float(norm)))
    return steps


def _trl(job: _Job, model: transformers.PreTrainedModel, **options: object) -> list[_Step]:
    trl, datasets = cli.require("trl", "bench"), cli.require("datasets", "bench")
    seconds = []

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            seconds.append(-_clock(job.world.device))

        def on_step_end(self, *_: object, **__: object) -> None:
            seconds[-1] += _clock(job.world.device)

    options |= {"max_steps": job.args.steps + 1, "learning_rate": _RATE, "lr_scheduler_type": "constant"}
    options |= {"bf16": job.world.dtype == torch.bfloat16, "use_cpu": job.world.device.type == "cpu"}
    options |= {"max_length": job.length, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(str(job.folder / "trl"), gradient_accumulation_steps=len(job.examples), **options),
        train_dataset=datasets.Dataset.from_list(job.examples),
        processing_class=vocabulary.load_tokenizer(job.args),
        callbacks=[Timer()],
    )
    trainer.train()
    log = [line for line in trainer.state.log_history if "grad_norm" in line]
    return [(time, line["loss"], line["grad_norm"]) for time, line in zip(seconds, log, strict=True)]


def _trl_tuned(job: _Job) -> list[_Step]:
    """Packed, padding-free, in large passes, with no checkpointing; and on CUDA with Liger.

    Padding-free needs flash-attn. Our attention override stands in, with the boundaries found once a pass.
    """

    def with_boundaries(module: torch.nn.Module, args: tuple, inputs: patches.Inputs) -> tuple[tuple, patches.Inputs]:
        _, bounds, longest = patches.get_unpad_data((inputs["position_ids"] == 0).cumsum(1))
        found = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
        return args, inputs | found

    model, on_cuda = _stock_model(job), job.world.device.type == "cuda"
    patches.enable_packing(model, max_length=job.length, dtype=job.world.dtype)
    bare = model.get_base_model() if job.shape.lora else model
    bare.base_model.register_forward_pre_hook(with_boundaries, with_kwargs=True)
    if on_cuda:
        cli.require("liger_kernel", "liger")
    rows = max(1, job.shape.peer_tokens // job.length)
    return _trl(
        job, model, packing=True, padding_free=True, use_liger_kernel=on_cuda, gradient_checkpointing=False,
        per_device_train_batch_size=rows,
    )  # fmt: skip


def _turn(name: str, job: _Job) -> tuple[list[_Step], float | None]:
    """In a process of its own, so that the peak memory is this contestant's."""
    lean = {"per_device_train_batch_size": 1, "gradient_checkpointing": False}
    if job.args.memory_cap_gb:
        total = torch.cuda.mem_get_info(job.world.device)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, job.args.memory_cap_gb * 1e9 / total), job.world.device)
    with (job.folder / "output.txt").open("w") as log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        steps = {
            "ours": lambda: _ours(job),
            "ours_eager": lambda: _ours(job, "--compile", "false"),
            "ours_checkpointing": lambda: _ours(job, "--gradient_checkpointing"),
            "trl_tuned": lambda: _trl_tuned(job),
            "trl_default": lambda: _trl(job, _stock_model(job)),
            "trl_packing": lambda: _trl(job, _stock_model(job), packing=True, **lean),
            "trl_single": lambda: _trl(job, _stock_model(job), **lean),
            "plain": lambda: _plain(job),
        }[name]()
    return steps, measure.peak_memory_gb(job.world.device)


# ---------------------------------------------------------------- the work, and the machine's limit


def _examples(args: Args, shape: Shape, vocab_size: int, length: int) -> list[Example]:
    tokens = args.tokens or shape.tokens
    if not args.data:
        return bench_shapes.examples(shape.work, tokens, length, vocab_size, args.seed)
    rows = sources.open_data(args, vocabulary.load_tokenizer(args), length, vocab_size).splits["train"]
    chosen = batches.step_rows(len(rows), 1, math.ceil(tokens / length), args.seed)
    examples = (example for number in chosen for example in batches.split_row(rows[number]))
    return [{name: example[name].tolist() for name in ("input_ids", "labels")} for example in examples]


def _arithmetic(job: _Job, config: transformers.PreTrainedConfig, shared: bool) -> int:
    """The FLOPs of a step with no padding and no unsupervised logits; if shared, with each prefix counted once."""
    args = train.Args(model=job.args.model, dry_run=True, use_lora=job.shape.lora)
    model = models.load_model(args, config, vocabulary.load_tokenizer(job.args))
    lists = [row | {"seq_lengths": [len(row["labels"])], "source_ids": [0]} for row in job.examples]
    rows = [{name: np.array(values) for name, values in row.items()} for row in lists]
    batcher = batches.Batcher(job.world, patches.PackingCollator(share_prefixes=shared), size=1)
    return measure.Flops.of(model)(batcher.collate(rows))


def _matrix_rate(world: parallel.World) -> float:
    size, times = 2048 if world.device.type == "cpu" else 8192, []
    a, b, product = torch.randn(3, size, size, device=world.device, dtype=world.dtype)
    for _ in range(21):
        started = _clock(world.device)
        torch.mm(a, b, out=product)
        times.append(_clock(world.device) - started)
    return 2 * size**3 / statistics.median(times)


def _contest(args: Args, shape: Shape, world: parallel.World, names: list[_Name]) -> dict[_Name, float]:
    """Print one table for one model and its work. Returns each contestant's tokens a second."""
    turns: dict[_Name, list[tuple[list[_Step], float | None]]] = {name: [] for name in names}
    rates, args = [], copy.copy(args)
    with tempfile.TemporaryDirectory() as folder:
        args.model = args.model or bench_shapes.save_random_model(shape.config, Path(folder, "model"), world.device)
        config = vocabulary.load_config(args)
        length = vocabulary.sequence_limit(config, args.max_seq_length)
        job = _Job(args, Path(folder), _examples(args, shape, config.vocab_size, length), length, world, shape)
        (job.folder / "examples.jsonl").write_text("\n".join(map(json.dumps, job.examples)))
        tokens = sum(len(example["input_ids"]) for example in job.examples)
        flops = {shared: _arithmetic(job, config, shared) for shared in (False, True)}
        for name in names * args.rounds:
            rates.append(_matrix_rate(world))
            torch.cuda.empty_cache()
            try:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    turns[name].append(process.submit(_turn, name, job).result())
            except torch.OutOfMemoryError:
                cli.say(f"{name}: out of memory")
                continue
            cli.say(f"{name}: {', '.join(f'{tokens / step[0]:,.0f}' for step in turns[name][-1][0][1:])} tokens/s")

    rate, peak, device = statistics.median(rates), measure.peak_flops(world), world.device
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{device}, {torch.get_num_threads()} threads"
    work = f"{len(job.examples)} examples, {tokens:,} tokens"
    cli.say(f"\n{machine}, {world.dtype}, {rate / 1e9:,.0f} GFLOP/s. {work}.\n")
    cli.say("| | tokens/s | range | share of matrix rate | peak GB | first loss | first norm | last loss |")
    cli.say("| --- " * 8 + "|")
    medians = {}
    for name, results in turns.items():
        if not results:
            continue
        speeds = [tokens / step[0] for steps, _ in results for step in steps[1:]]
        medians[name], (first, *_, last) = statistics.median(speeds), results[0][0]
        done = flops[name.startswith("ours")] * medians[name] / tokens
        share = f"{done / rate:.0%}" + (f" (MFU {done / peak:.0%})" if peak else "")
        memory = statistics.median(gigabytes or math.nan for _, gigabytes in results)
        cli.say(
            f"| {name} | {medians[name]:,.0f} | {min(speeds):,.0f}-{max(speeds):,.0f} | {share} | {memory:.2f} "
            f"| {first[1]:.5f} | {first[2]:.4f} | {last[1]:.5f} |"
        )
    return medians


def main(args: Args) -> None:
    device = parallel.pick_device()
    world = parallel.World(device, parallel.pick_dtype(args.precision, device))
    if args.memory_cap_gb and device.type != "cuda":
        raise cli.UserError("--memory_cap_gb needs CUDA.")
    if not args.shape:
        peers: list[_Name] = ["trl_single", "trl_packing", "trl_default"] if importlib.util.find_spec("trl") else []
        config = bench_shapes.SMOLLM2 if device.type == "cpu" else bench_shapes.TINYLLAMA
        _contest(args, Shape(config, "short", tokens=4096), world, args.contestants or ["ours", *peers, "plain"])
        return

    names, results = args.contestants or ["ours", "ours_eager", "trl_tuned"], {}
    for shape in bench_shapes.SHAPES if "all" in args.shape else args.shape:
        cli.say(f"\n{shape}")
        results[shape] = _contest(args, bench_shapes.SHAPES[shape], world, names)
    cli.say(f"\n| tokens/s | {' | '.join(names)} | {names[0]} over {names[-1]} |\n{'| --- ' * (len(names) + 2)}|")
    for shape, medians in results.items():
        speeds = [medians.get(name, math.nan) for name in names]
        cli.say(f"| {shape} | {' | '.join(f'{speed:,.0f}' for speed in speeds)} | {speeds[0] / speeds[-1]:.2f}× |")
