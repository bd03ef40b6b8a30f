"""DPO's speed beside TRL's DPOTrainer: same weights, pairs and precision.

python bench.py dpo                        # prompts about as long as replies
python bench.py dpo --prompt_length 256    # four times as long

Every step is one AdamW update on the same pairs, so the first gradient norm and the last loss should agree.
The speed is that of one epoch: a step, and the reference's pass over its pairs.
"""

from dataclasses import dataclass, field
from typing import Literal

import cli

_Name = Literal["ours", "trl_single", "trl_batched", "trl_default"]


@dataclass
class Args(cli.Arguments):
    """Preference tuning benchmark."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a Hub name or a folder
    contestants: list[_Name] = field(default_factory=list)  # (default: all)
    pairs: int = 8  # in a step
    prompt_length: int = 64  # the median, in tokens
    reply_length: int = 64  # likewise
    steps: int = 2  # timed steps, after one that warms up
    batch_size: int = 8  # pairs in a padded batch of trl_batched
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # for all contestants

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "pairs", "prompt_length", "reply_length", "steps", "batch_size")


import contextlib
import json
import math
import statistics
import tempfile
import time
import typing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers

import measure
import parallel
import preference
import runs
import train_dpo
import vocabulary
from arguments import ModelArguments

__all__ = ["Args", "main"]

_Pair = dict[str, str]
_Result = tuple[list[float], list[float], float, float]  # seconds for the reference, and each step; norm; loss
_RATE = 1e-6
_WORDS = "sea ship wind rope sail wave rock gull tide mast deck crew port storm star map salt fish oar net"


@contextlib.contextmanager
def _timed(owner: type, name: str) -> Iterator[list[float]]:
    """The seconds of each call of a method."""
    seconds, method = [], getattr(owner, name)

    def timing(*args: object, **kwargs: object) -> object:
        started, result = time.perf_counter(), method(*args, **kwargs)  # both methods end by waiting for the device
        seconds.append(time.perf_counter() - started)
        return result

    with mock.patch.object(owner, name, timing):
        yield seconds


def _ours(args: Args, pairs: list[_Pair], folder: Path) -> _Result:
    """train_dpo.py itself, less its final checkpoint."""
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    flags = ["--model", args.model, "--data", folder / "pairs.jsonl", "--output_dir", folder / "run"]
    flags += ["--global_batch_size", len(pairs), "--max_steps", args.steps + 1, "--overlong", "error"]
    flags += ["--learning_rate", _RATE, "--lr_scheduler_type", "constant", "--precision", args.precision]
    with (
        mock.patch.object(runs.Run, "save_if_due"),
        mock.patch.object(runs.Run, "finish"),
        _timed(preference.Reference, "_compute") as reference,
    ):
        train_dpo.main(cli.parse(train_dpo.Args, [*map(str, flags)]))
    log = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    return reference, [line["tokens"] / line["tokens_per_second"] for line in log], log[0]["grad_norm"], log[-1]["loss"]


def _trl(args: Args, pairs: list[_Pair], folder: Path, size: int, **options: object) -> _Result:
    trl, datasets = cli.require("trl", "bench"), cli.require("datasets", "bench")
    device, seconds = parallel.pick_device(), list[float]()

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_: object, **__: object) -> None:
            if device.type != "cpu":
                torch.accelerator.synchronize()
            seconds[-1] += time.perf_counter()

    options |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": math.ceil(len(pairs) / size)}
    options |= {"max_steps": args.steps + 1, "learning_rate": _RATE, "lr_scheduler_type": "constant"}
    options |= {"bf16": parallel.pick_dtype(args.precision, device) == torch.bfloat16, "use_cpu": device.type == "cpu"}
    options |= {"max_length": None, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    config = trl.DPOConfig(str(folder / "trl"), model_init_kwargs={"dtype": torch.float32}, **options)
    with _timed(trl.DPOTrainer, "_precompute_ref_logps") as reference:
        data = datasets.Dataset.from_list(pairs)
        trainer = trl.DPOTrainer(args.model, args=config, train_dataset=data, callbacks=[Timer()])
        trainer.train()
    log = [line for line in trainer.state.log_history if "grad_norm" in line]
    return reference, seconds, log[0]["grad_norm"], log[-1]["loss"]


def _turn(name: str, args: Args, pairs: list[_Pair]) -> tuple[_Result, float | None]:
    """In a process of its own, so that the peak memory is this contestant's."""
    lean = {"precompute_ref_log_probs": True, "gradient_checkpointing": False}
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "output.txt").open("w") as log:
        folder = Path(scratch)
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            result = {
                "ours": lambda: _ours(args, pairs, folder),
                "trl_single": lambda: _trl(args, pairs, folder, 1, **lean),
                "trl_batched": lambda: _trl(args, pairs, folder, args.batch_size, **lean),
                "trl_default": lambda: _trl(args, pairs, folder, 8),
            }[name]()
    return result, measure.peak_memory_gb(parallel.pick_device())


def _pairs(args: Args, tokenizer: transformers.PreTrainedTokenizerBase) -> list[_Pair]:
    """Random words, at lengths as uneven as those of chats. Only the two sides of a pair have a prefix to share."""
    random, words = np.random.default_rng(0), _WORDS.split()
    quantiles = [statistics.NormalDist(sigma=0.5).inv_cdf((i + 0.5) / args.pairs) for i in range(args.pairs)]

    def texts(median: int) -> Iterator[str]:
        for length in np.ceil(median * np.exp(random.permutation(quantiles))).astype(int):
            ids = tokenizer.encode(" " + " ".join(random.choice(words, length)), add_special_tokens=False)
            yield tokenizer.decode(ids[:length]).rstrip() or " a"

    columns = zip(texts(args.prompt_length), texts(args.reply_length), texts(args.reply_length), strict=True)
    return [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in columns]


def main(args: Args) -> None:
    tokenizer, device = vocabulary.load_tokenizer(ModelArguments(model=args.model)), parallel.pick_device()
    pairs, results = _pairs(args, tokenizer), {}
    for name in args.contestants or typing.get_args(_Name):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results[name] = process.submit(_turn, name, args, pairs).result()

    sizes = (f"{name} {statistics.mean(len(tokenizer.encode(p[name])) for p in pairs):.0f}" for name in pairs[0])
    machine = torch.cuda.get_device_name() if device.type == "cuda" else f"{device}, {torch.get_num_threads()} threads"
    cli.say(f"{machine}. {len(pairs)} pairs; mean tokens: {', '.join(sizes)}.\n")
    cli.say("| | pairs/s | reference, s | step, s | peak GB | first norm | last loss |\n" + "| --- " * 7 + "|")
    for name, ((reference, steps, norm, loss), memory) in results.items():
        step = statistics.median(steps[1:])
        cli.say(
            f"| {name} | {len(pairs) / (sum(reference) + step):.3f} | {sum(reference):.2f} | {step:.2f} "
            f"| {memory or math.nan:.2f} | {norm:.4f} | {loss:.5f} |"
        )
