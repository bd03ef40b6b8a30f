"""The speed of the sampler, and of a whole step of GRPO, beside transformers, TRL and vLLM where it is installed.

python bench.py generate --data gsm8k_test.jsonl --prompts 4 --samples 8
python bench.py generate --data gsm8k_test.jsonl --prompts 64 --samples 1 --batch_sizes 32 64
python bench.py generate --model M --prompt_tokens 200 --prompts 32 --samples 8 --batch_sizes 128 256
python bench.py grpo
python bench.py grpo --shape llama-1b --prompts 16 --max_completion_length 256 --batch_size 16
"""

import importlib.util
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import transformers

from packtrain import cli, console, train_grpo
from packtrain.bench import harness
from packtrain.bench.harness import Steps
from packtrain.data import prompts
from packtrain.flags.data import RecordArguments
from packtrain.flags.specs import ModelSource
from packtrain.inference import rewarding, sampling
from packtrain.model import loading, tokenization

_PEERS = ["generate", "generate_batch", *["vllm"] * bool(importlib.util.find_spec("vllm"))]


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """Sampling at temperature 1. Loading and a short warm-up are not timed."""

    # a Hub name or a folder
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # its first prompts are answered, each up to an end token
    data: str = "examples/pirate.jsonl"
    # in place of --data: random prompts of this length, and replies that never end
    prompt_tokens: int | None = None
    # how many
    prompts: int = 4
    # of each
    samples: int = 8
    # the longest reply
    max_new_tokens: int = 256
    # (default: all that are installed)
    peers: list[Literal["generate", "generate_batch", "vllm"]] | None = None
    # of generate; the best one counts
    batch_sizes: list[int] = field(default_factory=lambda: [16, 32])
    # the sampler's layers, on CUDA
    compile: bool | None = None


def main(args: Args) -> None:
    source, reading = ModelSource(name=args.model), RecordArguments(data=[args.data])
    world = harness.world_of("auto")
    model = loading.load_for_inference(source, device := world.device, world.dtype)
    tokenizer, on_cpu = tokenization.load_tokenizer(source), device.type == "cpu"
    if args.prompt_tokens:
        asked, ends = torch.randint(len(tokenizer), (args.prompts, args.prompt_tokens)).tolist(), []
    else:
        asked = [
            prompt.input_ids for prompt in prompts.load_prompts(reading, tokenizer)[: args.prompts]
        ]
        ends = prompts.stop_token_ids(reading, tokenizer)
    work = [ids for ids in asked for _ in range(args.samples)]
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.eos_token
    settings = {
        "do_sample": True,
        "top_k": 0,
        "eos_token_id": ends or -1,
        "pad_token_id": tokenizer.pad_token_id,
    }
    model.generation_config = transformers.GenerationConfig()

    # Each takes prompts and a limit, and returns the count of the replies' tokens.
    def ours(work: list[list[int]], limit: int) -> int:
        options = sampling.Options(ends, temperature=1.0, compile=args.compile)
        return sum(
            len(x.ids)
            for x in sampling.sample(model, work, limit, [[n] for n in range(len(work))], options)
        )

    def generate(size: int, work: list[list[int]], limit: int) -> int:
        replies, work = [], sorted(work, key=len)  # so that there is little padding
        for start in range(0, len(work), size):
            batch = tokenizer.pad(
                {"input_ids": work[start : start + size]}, return_tensors="pt"
            ).to(device)
            replies += model.generate(**batch, **settings, max_new_tokens=limit)[
                :, batch.input_ids.shape[1] :
            ].tolist()
        return sum(
            next((n for n, token in enumerate(ids, 1) if token in ends), len(ids))
            for ids in replies
        )

    def generate_batch(work: list[list[int]], limit: int) -> int:
        config = transformers.GenerationConfig(
            **settings, max_new_tokens=limit, num_return_sequences=args.samples
        )
        # Or it would first fill most of the memory.
        pages = sum((len(ids) + limit) // 256 + 2 for ids in work)
        room = transformers.ContinuousBatchingConfig(
            num_blocks=pages, max_batch_tokens=512 if on_cpu else None
        )
        results = model.generate_batch(work[:: args.samples], config, room, progress_bar=False)
        return sum(len(result.generated_tokens) for result in results.values())

    def speed(name: str, run: Callable[[list[list[int]], int], int]) -> float:
        run(*((work[:1], 2) if on_cpu else (work, args.max_new_tokens)))
        torch.manual_seed(0)
        tokens, seconds = harness.timed(run, work, args.max_new_tokens)
        print(
            f"{name:28} {tokens:8,} tokens {seconds:8.1f} s {tokens / seconds:10,.1f} tokens/s",
            flush=True,
        )
        return tokens / seconds

    peers, own, found = args.peers or _PEERS, speed("packtrain", ours), {}
    if "generate" in peers:
        found["generate"] = max(
            speed(f"generate, {n} at a time", partial(generate, n)) for n in args.batch_sizes
        )
    if "generate_batch" in peers:
        found["generate_batch"] = speed("generate_batch", generate_batch)
    if "vllm" in peers:
        vllm = importlib.import_module("vllm")
        engine = vllm.LLM(args.model, gpu_memory_utilization=0.6)

        def in_vllm(work: list[list[int]], limit: int) -> int:
            options = vllm.SamplingParams(
                max_tokens=limit, stop_token_ids=ends, ignore_eos=not ends
            )
            engine.reset_prefix_cache()  # of the warm-up
            results = engine.generate(
                [{"prompt_token_ids": ids} for ids in work], options, use_tqdm=False
            )
            return sum(len(result.outputs[0].token_ids) for result in results)

        found["vllm"] = speed("vLLM", in_vllm)
    print(
        "packtrain is " + ", ".join(f"{own / theirs:.2f}× {name}" for name, theirs in found.items())
    )


@dataclass(kw_only=True)
class GrpoArgs(cli.Arguments):
    """Whole steps of GRPO on random weights, so all completions are as long. No group has equal rewards to skip."""

    # of the model
    shape: Literal["smollm2-135m", "qwen3-0.6b", "llama-1b"] = "smollm2-135m"
    # in a step, each with 8 completions
    prompts: int = 4
    # a prompt has four times as many tokens
    max_completion_length: int = 16
    # timed steps, after one that warms up
    steps: int = 1
    # completions in a micro-batch of TRL's
    batch_size: int = 8
    # TRL's samplers (default: all installed)
    peers: list[Literal["generate", "generate_batch", "vllm"]] | None = None


def _grpo_turn(name: str, args: GrpoArgs, folder: Path) -> Steps:
    model, reward, length = (
        str(folder / "model"),
        str(folder / "reward.py"),
        args.max_completion_length,
    )
    # One token each.
    asked = np.random.default_rng(0).integers(3, 10, (args.prompts * (args.steps + 1), 4 * length))
    examples = [{"prompt": " ".join(map(str, ids))} for ids in asked]
    contest = harness.Contest(examples, folder, harness.world_of("auto"), args.steps, 1e-6)
    if name == "ours":
        flags = ["--model", model, "--template", "none", "--reward_funcs", f"{reward}:reward"]
        flags += ["--global_batch_size", str(args.prompts), "--max_completion_length", str(length)]
        return contest.ours(train_grpo, flags)
    options: dict[str, object] = {
        "max_completion_length": length,
        "model_init_kwargs": {"dtype": torch.float32},
    }
    options |= {"per_device_train_batch_size": args.batch_size, "gradient_checkpointing": False}
    options |= {
        "gradient_accumulation_steps": 8 * args.prompts // args.batch_size,
        "use_vllm": name == "vllm",
    }
    options["use_transformers_continuous_batching"] = name == "generate_batch"
    # Or it pads to 128 tokens, and fills half the memory with its cache.
    if contest.world.device.type == "cpu":
        room = {"num_blocks": 8 * args.prompts * (5 * length // 256 + 2), "max_batch_tokens": 512}
        options |= {"pad_to_multiple_of": None, "transformers_continuous_batching_config": room}
    return contest.trl(
        "trl.GRPO", {"model": model, "reward_funcs": rewarding.import_file(reward).reward}, options
    )


def _grpo_files(args: GrpoArgs, folder: Path) -> None:
    harness.save_random_model(
        harness.SHAPES[args.shape].config, folder / "model", harness.world_of("auto").device
    )
    (folder / "reward.py").write_text(
        "def reward(completion_ids, **_): return [sum(x) % 97 for x in completion_ids]"
    )


def main_grpo(args: GrpoArgs) -> None:
    if args.batch_size < 1 or 8 * args.prompts % args.batch_size:
        raise console.UserError(
            f"--batch_size must divide the {8 * args.prompts} completions of a step."
        )
    with tempfile.TemporaryDirectory() as folder:
        _grpo_files(args, Path(folder))
        names = ["ours", *(args.peers or _PEERS)]
        turns = [harness.apart(_grpo_turn, name, args, Path(folder)) for name in names]
    console.say(harness.machine(harness.world_of("auto")))
    rows = [
        [f"{x.median:.2f}", f"{x.median / turns[0][0].median:.2f}×", f"{memory:.1f}"]
        for x, memory in turns
    ]
    labels = ["packtrain", *(f"TRL with {name}" for name in names[1:])]
    harness.table(
        ["", "step, s", "of ours", "peak GB"],
        ([x, *row] for x, row in zip(labels, rows, strict=True)),
    )
