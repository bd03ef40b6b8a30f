"""The speed of sampling, and of a whole GRPO step, beside transformers, TRL and any installed vLLM.

packtrain bench generate --data gsm8k_test.jsonl --prompts 4 --samples 8
packtrain bench generate --data gsm8k_test.jsonl --prompts 64 --samples 1 --batch_sizes 32 64
packtrain bench generate --model M --prompt_tokens 200 --prompts 32 --batch_sizes 128 256
packtrain bench grpo
packtrain bench grpo --shape llama-1b --prompts 16 --max_completion_length 256 --batch_size 16
"""

import importlib.util
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from packtrain import cli, console

_OtherSampler = Literal["generate", "generate_batch", "vllm"]


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """Sampling at temperature 1. Loading and a short warm-up are not timed."""

    # a Hub name or a folder
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # its first prompts are answered, each up to an end token
    data: str = "examples/pirate.jsonl"
    # in place of --data: random prompts of this length, and replies that never end
    prompt_tokens: int | None = None
    # how many prompts are answered
    prompts: int = 4
    # replies to each prompt
    samples: int = 8
    # the longest reply
    max_new_tokens: int = 256
    # the other samplers to time (default: all that are installed)
    peers: list[_OtherSampler] | None = None
    # batch sizes to try for generate; the best one counts
    batch_sizes: list[int] = field(default_factory=lambda: [16, 32])
    # compile the sampler's layers, on CUDA
    compile: bool | None = None


@dataclass(kw_only=True)
class GrpoArgs(cli.Arguments):
    """Whole steps of GRPO on random weights, so all completions have one length.

    No group has equal rewards, so none can be skipped.
    """

    # the sizes of the model
    shape: Literal["smollm2-135m", "qwen3-0.6b", "llama-1b"] = "smollm2-135m"
    # prompts in a step, each with 8 completions
    prompts: int = 4
    # a prompt has four times as many tokens
    max_completion_length: int = 16
    # timed steps, after one that warms up
    steps: int = 1
    # completions in a micro-batch of TRL's
    batch_size: int = 8
    # TRL's samplers (default: all installed)
    peers: list[_OtherSampler] | None = None


if __name__ == "__main__":
    cli.parse(Args)  # so that --help and typos answer before torch loads

import numpy as np
import torch
import transformers

from packtrain import train_grpo
from packtrain.bench import harness
from packtrain.bench.harness import Steps
from packtrain.data import prompts
from packtrain.flags.data import RecordArguments
from packtrain.flags.specs import ModelSource
from packtrain.inference import rewarding, sampling
from packtrain.model import loading, tokenization

_GROUP_SIZE = 8  # completions of a prompt in GRPO, which is both trainers' default
_PAGE = 256  # tokens in a block of transformers' paged cache
_CPU_BATCH_TOKENS = 512  # for transformers' continuous batching


def _installed_samplers() -> list[_OtherSampler]:
    names: list[_OtherSampler] = ["generate", "generate_batch"]
    if importlib.util.find_spec("vllm"):
        names.append("vllm")
    return names


# ---------------------------------------------------------------- sampling

# Answers each request, which is a prompt's ids, with at most that many new tokens. Returns the
# count of the replies' tokens.
_Sampler = Callable[[list[list[int]], int], int]


class _SamplingContest:
    """The model and the requests that all samplers get. Its methods are the samplers."""

    def __init__(self, args: Args) -> None:
        self.args = args
        source = ModelSource(name=args.model)
        world = harness.world_of("auto")
        self.device = world.device
        self.model = loading.load_for_inference(source, world.device, world.dtype)
        self.tokenizer = tokenization.load_tokenizer(source)
        prompt_ids, self.eos_ids = _prompts_and_eos_ids(args, self.tokenizer)
        self.requests = [ids for ids in prompt_ids for _ in range(args.samples)]

        # These are for transformers' samplers, which must not use the model's own defaults.
        self.tokenizer.padding_side = "left"
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model.generation_config = transformers.GenerationConfig()
        self.generate_options = {
            "do_sample": True,
            "top_k": 0,
            "eos_token_id": self.eos_ids or -1,
            "pad_token_id": self.tokenizer.pad_token_id,
        }

    def speed(self, name: str, sampler: _Sampler) -> float:
        """Warm a sampler up and time it. Prints and returns its tokens a second."""
        if self.device.type == "cpu":
            sampler(self.requests[:1], 2)
        else:
            sampler(self.requests, self.args.max_new_tokens)
        torch.manual_seed(0)
        tokens, seconds = harness.timed(sampler, self.requests, self.args.max_new_tokens)
        speed = tokens / seconds
        print(f"{name:28} {tokens:8,} tokens {seconds:8.1f} s {speed:10,.1f} tokens/s", flush=True)
        return speed

    def ours(self, requests: list[list[int]], max_new_tokens: int) -> int:
        """packtrain's sampler."""
        options = sampling.Options(self.eos_ids, temperature=1.0, compile=self.args.compile)
        seeds = [[index] for index in range(len(requests))]
        replies = sampling.sample(self.model, requests, max_new_tokens, seeds, options)
        return sum(len(reply.ids) for reply in replies)

    def generate(self, batch_size: int, requests: list[list[int]], max_new_tokens: int) -> int:
        """transformers' generate(), on padded batches."""
        requests = sorted(requests, key=len)  # so that there is little padding
        replies = []
        for start in range(0, len(requests), batch_size):
            unpadded = {"input_ids": requests[start : start + batch_size]}
            batch = self.tokenizer.pad(unpadded, return_tensors="pt").to(self.device)
            output = self.model.generate(
                **batch, **self.generate_options, max_new_tokens=max_new_tokens
            )
            replies += output[:, batch.input_ids.shape[1] :].tolist()
        return sum(self._length_before_padding(reply) for reply in replies)

    def _length_before_padding(self, reply: list[int]) -> int:
        for length, token in enumerate(reply, 1):
            if token in self.eos_ids:
                return length
        return len(reply)

    def generate_batch(self, requests: list[list[int]], max_new_tokens: int) -> int:
        """transformers' continuous batching, which is given each prompt once."""
        samples = self.args.samples
        config = transformers.GenerationConfig(
            **self.generate_options, max_new_tokens=max_new_tokens, num_return_sequences=samples
        )
        # Without a count of pages, it would first fill most of the memory with its cache.
        pages = sum((len(ids) + max_new_tokens) // _PAGE + 2 for ids in requests)
        batch_tokens = _CPU_BATCH_TOKENS if self.device.type == "cpu" else None
        limits = transformers.ContinuousBatchingConfig(
            num_blocks=pages, max_batch_tokens=batch_tokens
        )
        results = self.model.generate_batch(requests[::samples], config, limits, progress_bar=False)
        return sum(len(result.generated_tokens) for result in results.values())

    def start_vllm(self) -> _Sampler:
        """Load the model in vLLM, and return its sampler."""
        vllm = importlib.import_module("vllm")
        engine = vllm.LLM(self.args.model, gpu_memory_utilization=0.6)

        def sampler(requests: list[list[int]], max_new_tokens: int) -> int:
            options = vllm.SamplingParams(
                max_tokens=max_new_tokens, stop_token_ids=self.eos_ids, ignore_eos=not self.eos_ids
            )
            engine.reset_prefix_cache()  # the warm-up had the same prompts
            inputs = [{"prompt_token_ids": ids} for ids in requests]
            results = engine.generate(inputs, options, use_tqdm=False)
            return sum(len(result.outputs[0].token_ids) for result in results)

        return sampler


def _prompts_and_eos_ids(
    args: Args, tokenizer: transformers.PreTrainedTokenizerBase
) -> tuple[list[list[int]], list[int]]:
    if args.prompt_tokens:
        return torch.randint(len(tokenizer), (args.prompts, args.prompt_tokens)).tolist(), []
    record_args = RecordArguments(data=[args.data])
    first_prompts = prompts.load_prompts(record_args, tokenizer)[: args.prompts]
    prompt_ids = [prompt.input_ids for prompt in first_prompts]
    return prompt_ids, prompts.stop_token_ids(record_args, tokenizer)


def main(args: Args) -> None:
    """Time each sampler in this process, and say how many times as fast packtrain's is."""
    contest = _SamplingContest(args)
    our_speed = contest.speed("packtrain", contest.ours)

    others = args.peers or _installed_samplers()
    speeds = {}
    if "generate" in others:
        speeds["generate"] = max(
            contest.speed(f"generate, {size} at a time", partial(contest.generate, size))
            for size in args.batch_sizes
        )
    if "generate_batch" in others:
        speeds["generate_batch"] = contest.speed("generate_batch", contest.generate_batch)
    if "vllm" in others:
        speeds["vllm"] = contest.speed("vLLM", contest.start_vllm())
    ratios = [f"{our_speed / speed:.2f}× {name}" for name, speed in speeds.items()]
    print("packtrain is " + ", ".join(ratios))


# ---------------------------------------------------------------- GRPO


def _grpo_files(args: GrpoArgs, folder: Path) -> None:
    """Write the random model and the reward function that every turn uses."""
    device = harness.world_of("auto").device
    harness.save_random_model(harness.SHAPES[args.shape].config, folder / "model", device)
    reward_code = "def reward(completion_ids, **_): return [sum(x) % 97 for x in completion_ids]"
    (folder / "reward.py").write_text(reward_code)


def _grpo_turn(name: str, args: GrpoArgs, folder: Path) -> Steps:
    """Time train_grpo.py if `name` is "ours", and else TRL with the sampler of that name."""
    model = str(folder / "model")
    reward_file = str(folder / "reward.py")
    prompt_count = args.prompts * (args.steps + 1)
    prompt_length = 4 * args.max_completion_length
    prompt_ids = np.random.default_rng(0).integers(3, 10, (prompt_count, prompt_length))
    records = [{"prompt": " ".join(map(str, ids))} for ids in prompt_ids]  # a digit is a token
    world = harness.world_of("auto")
    contest = harness.Contest(records, folder, world, args.steps, learning_rate=1e-6)

    if name == "ours":
        flags = {
            "model": model,
            "template": "none",
            "reward_funcs": f"{reward_file}:reward",
            "global_batch_size": args.prompts,
            "max_completion_length": args.max_completion_length,
        }
        return contest.ours(train_grpo, harness.as_flags(flags))
    trainer_options = {"model": model, "reward_funcs": rewarding.import_file(reward_file).reward}
    return contest.trl("trl.GRPO", trainer_options, _trl_grpo_options(name, args, world.device))


def _trl_grpo_options(sampler: str, args: GrpoArgs, device: torch.device) -> dict[str, object]:
    completions = _GROUP_SIZE * args.prompts
    options: dict[str, object] = {
        "max_completion_length": args.max_completion_length,
        "model_init_kwargs": {"dtype": torch.float32},
        "per_device_train_batch_size": args.batch_size,
        "gradient_accumulation_steps": completions // args.batch_size,
        "gradient_checkpointing": False,
        "use_vllm": sampler == "vllm",
        "use_transformers_continuous_batching": sampler == "generate_batch",
    }
    if device.type == "cpu":
        # Without these it pads to 128 tokens, and fills half the memory with its cache.
        tokens_each = 5 * args.max_completion_length  # the prompt and its completion
        options["pad_to_multiple_of"] = None
        options["transformers_continuous_batching_config"] = {
            "num_blocks": completions * (tokens_each // _PAGE + 2),
            "max_batch_tokens": _CPU_BATCH_TOKENS,
        }
    return options


def main_grpo(args: GrpoArgs) -> None:
    """Time GRPO's steps, each contestant in a process of its own, and print one table."""
    completions = _GROUP_SIZE * args.prompts
    if args.batch_size < 1 or completions % args.batch_size:
        raise console.UserError(
            f"--batch_size must divide the {completions} completions of a step."
        )
    names = ["ours", *(args.peers or _installed_samplers())]
    with tempfile.TemporaryDirectory() as folder:
        _grpo_files(args, Path(folder))
        turns = [harness.in_new_process(_grpo_turn, name, args, Path(folder)) for name in names]

    our_steps, _ = turns[0]
    rows = []
    for name, (steps, peak_gb) in zip(names, turns, strict=True):
        label = "packtrain" if name == "ours" else f"TRL with {name}"
        ratio = steps.median / our_steps.median
        rows.append([label, f"{steps.median:.2f}", f"{ratio:.2f}×", f"{peak_gb:.1f}"])
    console.say(harness.machine(harness.world_of("auto")))
    harness.table(["", "step, s", "of ours", "peak GB"], rows)


if __name__ == "__main__":
    cli.run(main, Args)
