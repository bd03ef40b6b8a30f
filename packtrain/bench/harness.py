"""What the benchmarks share: models, data, timing and tables."""

import contextlib
import io
import json
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType
from typing import TypeVar
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers

from packtrain import cli, console, distributed
from packtrain.training import costs, runs

_T = TypeVar("_T")
Example = dict[str, list[int]]  # input_ids and labels

# ---------------------------------------------------------------- timing


def world_of(precision: str) -> distributed.World:
    device = distributed.pick_device()
    return distributed.World(device, distributed.pick_dtype(precision, device))


def machine(world: distributed.World) -> str:
    on_cuda = world.device.type == "cuda"
    name = (
        torch.cuda.get_device_name()
        if on_cuda
        else f"{world.device}, {torch.get_num_threads()} threads"
    )
    return f"{name}, {world.dtype}"


def clock() -> float:
    if torch.accelerator.current_accelerator(check_available=True):
        torch.accelerator.synchronize()
    return time.perf_counter()


def timed(function: Callable[..., _T], *args: object) -> tuple[_T, float]:
    """function(*args), and the seconds that it took."""
    started = clock()
    return function(*args), clock() - started


def apart(function: Callable[..., _T], *args: object) -> tuple[_T, float]:
    """function(*args), silently and in a new process. Also returns that process's peak memory in GB."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_silently, function, *args).result()


def _silently(function: Callable[..., _T], *args: object) -> tuple[_T, float]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return function(*args), costs.peak_memory_gb(distributed.pick_device()) or math.nan


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    console.say(
        "\n"
        + "\n".join(
            f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows]
        )
    )


@dataclass
class Steps:
    """A contestant's first steps. The very first warms up."""

    seconds: list[float]
    losses: list[float]
    norms: list[float]
    start_up: float  # the seconds until the first had ended, loading the model included

    @property
    def median(self) -> float:
        return statistics.median(self.seconds[1:])


class _Done(Exception):
    pass


@dataclass
class Contest:
    """What all contestants get alike."""

    examples: Sequence[Mapping[str, object]]
    folder: Path
    world: distributed.World
    steps: int  # to time, after the first
    rate: float
    began: float = field(default_factory=clock, init=False)  # when the contestant's turn did

    def ours(self, script: ModuleType, flags: Sequence[object]) -> Steps:
        """A training script itself, set up for a long run and stopped after the timed steps."""
        # Once, so that later turns find it in the cache.
        if not (data := self.folder / "examples.jsonl").exists():
            data.write_text("\n".join(map(json.dumps, self.examples)))
        ends, times = [], []

        def stop_when_done(run: runs.Run) -> None:
            ends.append(clock())
            times.append(run.seconds)
            if run.step > self.steps:
                raise _Done

        common = [
            "--data",
            data,
            "--output_dir",
            self.folder / "run",
            "--overwrite_output_dir",
            "--max_steps",
            10**6,
        ]
        common += ["--learning_rate", self.rate, "--lr_scheduler_type", "constant"]
        with mock.patch.object(runs.Run, "save_if_due", stop_when_done), contextlib.suppress(_Done):
            script.main(cli.parse(script.Args, [*map(str, [*common, *flags])]))
        log = [
            json.loads(line)
            for line in (self.folder / "run/metrics.jsonl").read_text().splitlines()
        ]
        return Steps(
            times,
            [line["loss"] for line in log],
            [line["grad_norm"] for line in log],
            ends[0] - self.began,
        )

    def trl(
        self,
        method: str,
        given: Mapping[str, object],
        options: Mapping[str, object],
        **methods: object,
    ) -> Steps:
        """The trainer of a method such as trl.SFT. `options` are its config's, and `methods` replace its own."""
        module, _, name = method.rpartition(".")
        trl, data = (
            console.require(module, "bench"),
            console.require("datasets", "bench").Dataset.from_list(self.examples),
        )
        torch.backends.cuda.enable_cudnn_sdp(True)  # torch's default, which pick_device() changes
        begins, ends = list[float](), list[float]()

        class Timer(transformers.TrainerCallback):
            def on_step_begin(self, *_: object, **__: object) -> None:
                begins.append(clock())

            def on_step_end(self, *_: object, **__: object) -> None:
                ends.append(clock())

        common = {
            "max_steps": self.steps + 1,
            "learning_rate": self.rate,
            "lr_scheduler_type": "constant",
        }
        common |= {
            "bf16": self.world.dtype == torch.bfloat16,
            "fp16": self.world.dtype == torch.float16,
        }
        common |= {
            "use_cpu": self.world.device.type == "cpu",
            "save_strategy": "no",
            "report_to": "none",
        }
        config = getattr(trl, f"{name}Config")(
            str(self.folder / "trl"), logging_steps=1, **common, **options
        )
        trainer = getattr(trl, f"{name}Trainer")(
            args=config, train_dataset=data, callbacks=[Timer()], **given
        )
        vars(trainer).update(methods)
        trainer.train()
        log = [line for line in trainer.state.log_history if "grad_norm" in line]
        times = [end - begin for begin, end in zip(begins, ends, strict=True)]
        return Steps(
            times,
            [line["loss"] for line in log],
            [line["grad_norm"] for line in log],
            ends[0] - self.began,
        )


# ---------------------------------------------------------------- models and work


def _config(
    kind: str,
    width: int,
    inner: int,
    depth: int,
    heads: tuple[int, int],
    vocabulary: int,
    **more: int,
) -> dict:
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": depth,
        "vocab_size": vocabulary,
    }
    sizes |= {
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "max_position_embeddings": 8192,
    }
    return {"model_type": kind, **sizes, **more}


SMOLLM2 = _config("llama", 576, 1536, 30, (9, 3), 49152, tie_word_embeddings=True)
TINYLLAMA = _config("llama", 2048, 5632, 22, (32, 4), 32000)
_LLAMA_1B = _config("llama", 2048, 8192, 16, (32, 8), 128256, tie_word_embeddings=True)
_LLAMA_8B = _config("llama", 4096, 14336, 32, (32, 8), 128256)
_QWEN3 = _config("qwen3", 1024, 3072, 28, (16, 8), 151936, head_dim=128, tie_word_embeddings=True)


@dataclass
class Shape:
    config: dict
    work: str = "chats"  # see examples()
    tokens: int = 65536  # in a step
    lora: bool = False
    peer_tokens: int = 16384  # in a micro-batch of the tuned TRL


SHAPES = {
    "llama-1b": Shape(_LLAMA_1B),
    "llama-1b-text": Shape(_LLAMA_1B, "text"),
    "llama-1b-tools": Shape(_LLAMA_1B, "tools"),
    "qwen3-0.6b": Shape(_QWEN3),
    "smollm2-135m": Shape(SMOLLM2),
    "llama-8b-lora": Shape(_LLAMA_8B, tokens=32768, lora=True, peer_tokens=8192),
}


def save_random_model(sizes: dict, folder: Path, device: torch.device) -> str:
    """In bf16, as published models are, with a tokenizer of as many words."""
    config = transformers.AutoConfig.for_model(**sizes)
    with device:  # a CPU would take minutes over 8B weights
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
            folder
        )
    torch.cuda.empty_cache()
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    ).save_pretrained(folder)
    return str(folder)


def examples(work: str, tokens: int, row_length: int, vocabulary: int, seed: int) -> list[Example]:
    """Random tokens in the lengths of some real work, `tokens` of them in all."""
    random, made = np.random.default_rng(seed), list[Example]()
    prefix = (
        random.integers(3, vocabulary, row_length * 5 // 16).tolist() if work == "tools" else []
    )
    while tokens > len(prefix) + 1:
        length, supervised = {
            "short": (2 + random.lognormal(5.3, 0.6), 0.5),
            "chats": (8 + random.lognormal(6, 0.8), 0.6),  # about 520 tokens
            "text": (row_length, 1.0),
            # 85% is one system prompt with schemas
            "tools": (len(prefix) * random.uniform(1.1, 1.25) + 2, 0.08),
        }[work]
        length = min(int(length), tokens, row_length)
        ids = prefix + random.integers(3, vocabulary, length - len(prefix)).tolist()
        prompt = int(length * (1 - supervised))
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
        tokens -= length
    return made
