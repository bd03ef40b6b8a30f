"""Training speed and memory beside TRL and a plain transformers loop: same weights, examples and precision.

python bench.py train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
python bench.py train --tokens 131072 --steps 10    # random weights and lengths, so it needs no network
python bench.py train --shape all                   # on a GPU: one table of real shapes, beside a tuned TRL
python bench.py train --teacher random              # distillation into four layers, beside TRL's two trainers for it

Every step is one AdamW update on the same examples, so the first loss and gradient norm should agree.
"""

import copy
import importlib.util
import math
import shlex
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
import transformers

from packtrain import console, distributed, patches, train, train_distill
from packtrain.bench import harness
from packtrain.bench.harness import Example, Shape, Steps, clock
from packtrain.data import batches, sources
from packtrain.flags.data import DataArguments
from packtrain.flags.specs import ModelSource, TuningSpec
from packtrain.model import configs, loading, model_files, products, tokenization
from packtrain.training import costs

_RATE = 2e-5
_Name = Literal[
    "ours", "ours_eager", "ours_checkpointing", "trl_tuned", "trl_default", "trl_packing", "trl_single", "plain",
    "trl_distill", "trl_gkd",
]  # fmt: skip
_DISTILLERS: list[_Name] = ["trl_distill", "trl_gkd"]
_Shape = Literal[
    "all",
    "llama-1b",
    "llama-1b-text",
    "llama-1b-tools",
    "qwen3-0.6b",
    "smollm2-135m",
    "llama-8b-lora",
]


@dataclass(kw_only=True)
class Args(DataArguments):
    """Training benchmark."""

    # (default: with --shape, ours, ours_eager and trl_tuned)
    contestants: list[_Name] = field(default_factory=list)
    # a step's worth of packed rows (default: 4,096, or that of the --shape)
    tokens: int | None = None
    # turns for each contestant, each in a new process
    rounds: int = 2
    # timed steps a turn, after one that warms up
    steps: int = 3
    # for all contestants
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    # examples in a padded batch of the plain loop
    plain_batch_size: int = 8
    # more flags for train.py, as in --train_flags="--compile"
    train_flags: str = ""
    # random weights of these shapes, each with its kind of work
    shape: list[_Shape] = field(default_factory=list)
    # on CUDA, let each contestant use no more than this
    memory_cap_gb: float | None = None
    # time distillation from this model; with no --model: random
    teacher: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "tokens", "rounds", "steps", "plain_batch_size")
        if self.data and not self.model:
            raise console.UserError("--data needs --model, for its tokenizer.")
        if self.shape and self.model:
            raise console.UserError("Give either --shape or --model.")
        if self.teacher and (self.shape or (self.teacher == "random") == bool(self.model)):
            raise console.UserError(
                "Give --teacher with --model, or else --teacher random. Neither takes --shape."
            )
        for name in self.contestants:
            if not name.startswith("ours") and (name in _DISTILLERS) != bool(self.teacher):
                raise console.UserError(
                    f"{name} can't be a contestant {'with' if self.teacher else 'without'} --teacher."
                )


@dataclass
class _Job(harness.Contest):
    examples: list[Example]
    args: Args
    length: int
    shape: Shape


# ---------------------------------------------------------------- the contestants


def _ours(job: _Job, *more: str) -> Steps:
    args = job.args
    flags = ["--model", args.model, "--max_seq_length", job.length]
    flags += [
        "--use_lora",
        job.shape.lora,
        "--global_batch_size",
        len(job.examples),
        "--precision",
        args.precision,
    ]
    flags += ["--cache_dir", args.cache_dir] if args.cache_dir else []
    flags += [
        *more,
        *shlex.split(args.train_flags),
        *(["--teacher", args.teacher] if args.teacher else []),
    ]
    return job.ours(train_distill if args.teacher else train, flags)


def _stock_model(job: _Job, frozen: str = "") -> transformers.PreTrainedModel:
    """--model, or the frozen one of that name. Trained weights are float32, as ours are."""
    name, dtype = (
        frozen or job.args.model,
        job.world.dtype if frozen or job.shape.lora else torch.float32,
    )
    options = model_files.hub_options(job.args.source, name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, use_safetensors=True, **options
    )
    if job.shape.lora:
        import peft

        adapter = peft.LoraConfig(
            task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, adapter)
    return model.to(job.world.device).train()


def _plain(job: _Job) -> Steps:
    """Padded batches, transformers' own loss, fused AdamW."""
    model, device, size = _stock_model(job), job.world.device, job.args.plain_batch_size
    optimizer = torch.optim.AdamW(model.parameters(), lr=_RATE, weight_decay=0, fused=True)
    targets = sum(label != -100 for example in job.examples for label in example["labels"][1:])

    def padded(examples: list[Example], name: str, value: int) -> torch.Tensor:
        rows = [example[name] for example in examples]
        return torch.tensor(
            [row + [value] * (max(map(len, rows)) - len(row)) for row in rows], device=device
        )

    steps = Steps([], [], [], 0.0)
    for _ in range(job.args.steps + 1):
        started, loss = clock(), torch.zeros((), device=device)
        for start in range(0, len(job.examples), size):
            examples = job.examples[start : start + size]
            ids, labels = padded(examples, "input_ids", 0), padded(examples, "labels", -100)
            # Padding on the right needs no mask, which leaves SDPA its causal kernel.
            with job.world.autocast():
                part = model(ids, labels=labels, num_items_in_batch=targets, use_cache=False).loss
            part.backward()
            loss += part.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.seconds.append(clock() - started)
        steps.losses.append(float(loss))
        steps.norms.append(float(norm))
        steps.start_up = steps.start_up or clock() - job.began
    return steps


def _trl(job: _Job, model: transformers.PreTrainedModel, **options: object) -> Steps:
    options |= {"max_length": job.length, "gradient_accumulation_steps": len(job.examples)}
    return job.trl(
        "trl.SFT",
        {"model": model, "processing_class": tokenization.load_tokenizer(job.args.source)},
        options,
    )


def _trl_tuned(job: _Job) -> Steps:
    """Packed, padding-free, in large micro-batches, with no checkpointing; and on CUDA with Liger.

    Padding-free needs flash-attn. Our attention override stands in, with the boundaries found once for all layers.
    """

    def with_boundaries(
        module: torch.nn.Module, args: tuple, inputs: patches.Inputs
    ) -> tuple[tuple, patches.Inputs]:
        _, bounds, longest = patches.get_unpad_data((inputs["position_ids"] == 0).cumsum(1))
        found = {
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
            "max_length_q": longest,
            "max_length_k": longest,
        }
        return args, inputs | found

    model, on_cuda = _stock_model(job), job.world.device.type == "cuda"
    patches.enable_packing(model, max_length=job.length, dtype=job.world.dtype)
    bare = model.get_base_model() if job.shape.lora else model
    bare.base_model.register_forward_pre_hook(with_boundaries, with_kwargs=True)
    if on_cuda:
        console.require("liger_kernel", "liger")
    rows = max(1, job.shape.peer_tokens // job.length)
    return _trl(
        job, model, packing=True, padding_free=True, use_liger_kernel=on_cuda, gradient_checkpointing=False,
        per_device_train_batch_size=rows,
    )  # fmt: skip


def _trl_distilling(job: _Job, gkd: bool) -> Steps:
    """Forward KL, one example at a time and so with no padding. GKD holds whole logits; the other trainer, tiles."""
    examples = job.examples
    contest = harness.Contest(
        [{"prompt": str(n)} for n in range(len(examples))], job.folder, job.world, job.steps, _RATE
    )
    given = {"model": _stock_model(job), "teacher_model": _stock_model(job, job.args.teacher)}
    given["processing_class"] = tokenization.load_tokenizer(job.args.source)
    options = {"beta": 0.0, "temperature": 1.0, "gradient_checkpointing": False}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(examples)}

    def collate(records: list[dict[str, str]]) -> dict[str, torch.Tensor]:
        batch = {
            name: torch.tensor([values])
            for name, values in examples[int(records[0]["prompt"])].items()
        }
        return batch | {"attention_mask": torch.ones_like(batch["labels"])}

    def replay(records: list[str]) -> tuple[list[list[int]], None, dict[str, object]]:
        """That trainer only learns on what it samples. It is handed the examples' replies, which takes no time."""
        chosen = [examples[int(number)] for number in records]
        starts = [
            next(at for at, label in enumerate(x["labels"]) if at and label != -100) for x in chosen
        ]
        replies[:] = [x["input_ids"][start:] for x, start in zip(chosen, starts, strict=True)]
        return [x["input_ids"][:start] for x, start in zip(chosen, starts, strict=True)], None, {}

    if gkd:
        return contest.trl(
            "trl.experimental.gkd.GKD", given | {"data_collator": collate}, options | {"lmbda": 0.0}
        )
    replies: list[list[int]] = []
    return contest.trl(
        "trl.Distillation",
        given,
        options,
        _tokenize_prompts=replay,
        _generate_single_turn=lambda *_: replies,
    )


def _turn(name: str, job: _Job) -> Steps:
    job.began = clock()
    lean = {"per_device_train_batch_size": 1, "gradient_checkpointing": False}
    if job.args.memory_cap_gb:
        total = torch.cuda.mem_get_info(job.world.device)[1]
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, job.args.memory_cap_gb * 1e9 / total), job.world.device
        )
    return {
        "ours": lambda: _ours(job),
        "ours_eager": lambda: _ours(job, "--compile", "false"),
        "ours_checkpointing": lambda: _ours(job, "--gradient_checkpointing"),
        "trl_tuned": lambda: _trl_tuned(job),
        "trl_default": lambda: _trl(job, _stock_model(job)),
        "trl_packing": lambda: _trl(job, _stock_model(job), packing=True, **lean),
        "trl_single": lambda: _trl(job, _stock_model(job), **lean),
        "plain": lambda: _plain(job),
        "trl_distill": lambda: _trl_distilling(job, gkd=False),
        "trl_gkd": lambda: _trl_distilling(job, gkd=True),
    }[name]()


# ---------------------------------------------------------------- the work, and the machine's limit


def _examples(args: Args, shape: Shape, vocab_size: int, length: int) -> list[Example]:
    tokens = args.tokens or shape.tokens
    if not args.data:
        return harness.examples(shape.work, tokens, length, vocab_size, args.seed)
    rows = sources.open_data(
        args, tokenization.load_tokenizer(args.source), length, vocab_size
    ).splits["train"]
    chosen = batches.step_rows(len(rows), 1, math.ceil(tokens / length), args.seed)
    examples = (example for number in chosen for example in batches.split_row(rows[number]))
    return [
        {name: example[name].tolist() for name in ("input_ids", "labels")} for example in examples
    ]


def _arithmetic(job: _Job, shared: bool) -> int:
    """The FLOPs of a step with no padding and no unsupervised logits; if shared, with each prefix counted once."""
    rows = [batches.example(**example) for example in job.examples]
    batch = batches.Batcher(
        job.world, patches.PackingCollator(share_prefixes=shared), size=1
    ).collate(rows)

    def of(name: str) -> int:
        source, tuning = ModelSource(name=name), TuningSpec(use_lora=job.shape.lora)
        config, tokenizer = (
            configs.load_config(source),
            tokenization.load_tokenizer(job.args.source),
        )
        model = loading.load_model(source, tuning, config, tokenizer, with_weights=False)
        return costs.Flops.of(model)(batch)

    # It has no backward pass.
    return of(job.args.model) + (of(job.args.teacher) // 3 if job.args.teacher else 0)


def _matrix_rate(world: distributed.World) -> float:
    """FLOP/s of a large product, on the device's fastest library."""
    size = 2048 if world.device.type == "cpu" else 8192
    a, b, product = torch.randn(3, size, size, device=world.device, dtype=world.dtype)
    with products.at_full_rate(world.device):
        seconds = [harness.timed(lambda: torch.mm(a, b, out=product))[1] for _ in range(21)]
    return 2 * size**3 / statistics.median(seconds)


def _job(args: Args, shape: Shape, world: distributed.World, folder: Path) -> _Job:
    args = copy.copy(args)
    if args.teacher == "random":
        args.teacher = harness.save_random_model(shape.config, folder / "teacher", world.device)
    sizes = shape.config | ({"num_hidden_layers": 4} if args.teacher else {})
    args.model = args.model or harness.save_random_model(sizes, folder / "model", world.device)
    config = configs.load_config(args.source)
    length = configs.sequence_limit(config, args.max_seq_length)
    examples = _examples(args, shape, config.vocab_size, length)
    return _Job(examples, folder, world, args.steps, _RATE, args, length, shape)


def _contest(
    args: Args, shape: Shape, world: distributed.World, names: list[_Name]
) -> dict[_Name, float]:
    """Print one table for one model and its work. Returns each contestant's tokens a second."""
    turns: dict[_Name, list[tuple[Steps, float]]] = {}
    rates, rows, medians = [], [], {}
    with tempfile.TemporaryDirectory() as folder:
        job = _job(args, shape, world, Path(folder))
        tokens = sum(len(example["input_ids"]) for example in job.examples)
        flops = {shared: _arithmetic(job, shared) for shared in (False, True)}
        for name in names * args.rounds:
            rates.append(_matrix_rate(world))
            torch.cuda.empty_cache()
            try:
                turn = harness.apart(_turn, name, job)
            except torch.OutOfMemoryError:
                console.say(f"{name}: out of memory")
                continue
            turns.setdefault(name, []).append(turn)
            console.say(
                f"{name}: {', '.join(f'{tokens / time:,.0f}' for time in turn[0].seconds[1:])} tokens/s"
            )

    rate, peak = statistics.median(rates), costs.peak_flops(world)
    for name, results in turns.items():
        speeds, first = (
            [tokens / time for steps, _ in results for time in steps.seconds[1:]],
            results[0][0],
        )
        medians[name] = statistics.median(speeds)
        done = flops[name.startswith("ours")] * medians[name] / tokens
        share = f"{done / rate:.0%}" + (f" (MFU {done / peak:.0%})" if peak else "")
        row = [name, f"{medians[name]:,.0f}", f"{min(speeds):,.0f}-{max(speeds):,.0f}", share]
        row += [
            f"{statistics.median(gigabytes for _, gigabytes in results):.2f}",
            f"{first.start_up:.0f}",
        ]
        rows.append(
            [*row, f"{first.losses[0]:.5f}", f"{first.norms[0]:.4f}", f"{first.losses[-1]:.5f}"]
        )
    work = f"{len(job.examples)} examples, {tokens:,} tokens"
    console.say(f"\n{harness.machine(world)}, {rate / 1e9:,.0f} GFLOP/s. {work}.")
    header = ["", "tokens/s", "range", "share of matrix rate", "peak GB", "seconds to step 1"]
    harness.table([*header, "first loss", "first norm", "last loss"], rows)
    return medians


def main(args: Args) -> None:
    world = harness.world_of(args.precision)
    if args.memory_cap_gb and world.device.type != "cuda":
        raise console.UserError("--memory_cap_gb needs CUDA.")
    if not args.shape:
        peers: list[_Name] = (
            _DISTILLERS if args.teacher else ["trl_single", "trl_packing", "trl_default", "plain"]
        )
        peers = [name for name in peers if name == "plain" or importlib.util.find_spec("trl")]
        config = harness.SMOLLM2 if world.device.type == "cpu" else harness.TINYLLAMA
        _contest(
            args, Shape(config, "short", tokens=4096), world, args.contestants or ["ours", *peers]
        )
        return

    names, rows = args.contestants or ["ours", "ours_eager", "trl_tuned"], []
    for shape in harness.SHAPES if "all" in args.shape else args.shape:
        console.say(f"\n{shape}")
        medians = _contest(args, harness.SHAPES[shape], world, names)
        speeds = [medians.get(name, math.nan) for name in names]
        rows.append(
            [shape, *(f"{speed:,.0f}" for speed in speeds), f"{speeds[0] / speeds[-1]:.2f}×"]
        )
    harness.table(["tokens/s", *names, f"{names[0]} over {names[-1]}"], rows)
