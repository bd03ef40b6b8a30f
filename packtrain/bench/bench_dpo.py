"""DPO's speed beside TRL's DPOTrainer: same weights, pairs and precision.

python bench.py dpo                        # prompts about as long as replies
python bench.py dpo --prompt_length 256    # four times as long

Every step is one AdamW update on the same pairs, so the first gradient norm and the last loss should agree.
The speed is that of one epoch: a step, and the reference's pass over its pairs.
"""

import math
import statistics
import tempfile
import typing
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from unittest import mock

import numpy as np
import torch
import transformers

from packtrain import cli, console, train_dpo
from packtrain.bench import harness
from packtrain.bench.harness import Steps, clock
from packtrain.flags.specs import ModelSource
from packtrain.methods import reference_cache
from packtrain.model import tokenization

_Pair = dict[str, str]
_RATE = 1e-6
_Name = Literal["ours", "trl_single", "trl_batched", "trl_default"]


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """Preference tuning benchmark."""

    # a Hub name or a folder
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # (default: all)
    contestants: list[_Name] = field(default_factory=list)
    # in a step
    pairs: int = 8
    # the median, in tokens
    prompt_length: int = 64
    # likewise
    reply_length: int = 64
    # timed steps, after one that warms up
    steps: int = 2
    # pairs in a padded batch of trl_batched
    batch_size: int = 8
    # for all contestants
    precision: Literal["auto", "fp32", "bf16"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "pairs", "prompt_length", "reply_length", "steps", "batch_size")


def _ours(args: Args, contest: harness.Contest) -> Steps:
    flags = [
        "--model",
        args.model,
        "--global_batch_size",
        args.pairs,
        "--precision",
        args.precision,
    ]
    return contest.ours(train_dpo, [*flags, "--overlong", "error", "--template", "none"])


def _trl(args: Args, contest: harness.Contest, name: str) -> Steps:
    size = {"trl_single": 1, "trl_batched": args.batch_size, "trl_default": 8}[name]
    options: dict[str, object] = {"max_length": None, "model_init_kwargs": {"dtype": torch.float32}}
    options |= {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": math.ceil(args.pairs / size),
    }
    if name != "trl_default":
        options |= {"precompute_ref_log_probs": True, "gradient_checkpointing": False}
    return contest.trl("trl.DPO", {"model": args.model}, options)


def _turn(name: str, args: Args, pairs: list[_Pair]) -> tuple[Steps, float]:
    """The steps, and the seconds that the reference took before them."""
    owner, method = (
        (reference_cache.Reference, "_compute")
        if name == "ours"
        else (console.require("trl", "bench").DPOTrainer, "_precompute_ref_logps")
    )
    untimed, seconds = getattr(owner, method), [0.0]

    def timed(*given: object, **named: object) -> object:
        started, result = clock(), untimed(*given, **named)
        seconds.append(clock() - started)
        return result

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(owner, method, timed):
        contest = harness.Contest(
            pairs, Path(folder), harness.world_of(args.precision), args.steps, _RATE
        )
        steps = _ours(args, contest) if name == "ours" else _trl(args, contest, name)
    return steps, sum(seconds)


def _pairs(args: Args, tokenizer: transformers.PreTrainedTokenizerBase) -> list[_Pair]:
    """Random numbers, at lengths as uneven as those of chats. Only the two sides of a pair have a prefix to share."""
    random, words = np.random.default_rng(0), list(map(str, range(10, 99)))
    quantiles = [
        statistics.NormalDist(sigma=0.5).inv_cdf((i + 0.5) / args.pairs) for i in range(args.pairs)
    ]

    def texts(median: int) -> Iterator[str]:
        for length in np.ceil(median * np.exp(random.permutation(quantiles))).astype(int):
            ids = tokenizer.encode(
                " " + " ".join(random.choice(words, length)), add_special_tokens=False
            )
            yield " " + (tokenizer.decode(ids[:length]).strip() or "7")

    columns = zip(
        texts(args.prompt_length), texts(args.reply_length), texts(args.reply_length), strict=True
    )
    return [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in columns]


def main(args: Args) -> None:
    tokenizer = tokenization.load_tokenizer(ModelSource(name=args.model))
    pairs, rows = _pairs(args, tokenizer), []
    for name in args.contestants or typing.get_args(_Name):
        (steps, reference), memory = harness.apart(_turn, name, args, pairs)
        row = [
            name,
            f"{len(pairs) / (reference + steps.median):.3f}",
            f"{reference:.2f}",
            f"{steps.median:.2f}",
        ]
        rows.append([*row, f"{memory:.2f}", f"{steps.norms[0]:.4f}", f"{steps.losses[-1]:.5f}"])
    sizes = (
        f"{name} {statistics.mean(len(tokenizer.encode(p[name])) for p in pairs):.0f}"
        for name in pairs[0]
    )
    machine = harness.machine(harness.world_of(args.precision))
    console.say(f"{machine}. {len(pairs)} pairs; mean tokens: {', '.join(sizes)}.")
    harness.table(
        ["", "pairs/s", "reference, s", "step, s", "peak GB", "first norm", "last loss"], rows
    )
