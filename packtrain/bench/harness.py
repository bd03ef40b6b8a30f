"""What the benchmarks share: timing, tables, random models and made-up examples.

A benchmark compares contestants, such as packtrain and TRL. A turn is one run of one contestant.
"""

import contextlib
import importlib.util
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
Config = dict[str, str | int | list[int]]  # the keywords of transformers.AutoConfig.for_model

# ---------------------------------------------------------------- timing and reporting


def world_of(precision: str) -> distributed.World:
    """The World of one process on the best device, at that --precision."""
    device = distributed.pick_device()
    return distributed.World(device, distributed.pick_dtype(precision, device))


def machine(world: distributed.World) -> str:
    """Describe the device and the dtype, for a report."""
    if world.device.type == "cuda":
        return f"{torch.cuda.get_device_name()}, {world.dtype}"
    return f"{world.device}, {torch.get_num_threads()} threads, {world.dtype}"


def clock() -> float:
    """The time in seconds, once any accelerator has finished its queued work."""
    if torch.accelerator.current_accelerator(check_available=True):
        torch.accelerator.synchronize()
    return time.perf_counter()


def timed(function: Callable[..., _T], *args: object) -> tuple[_T, float]:
    """Return function(*args), and the seconds that it took."""
    started = clock()
    result = function(*args)
    return result, clock() - started


def in_new_process(function: Callable[..., _T], *args: object) -> tuple[_T, float]:
    """Run function(*args) silently in a new process. Returns its result, and the peak GB there."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_run_silently, function, *args).result()


def _run_silently(function: Callable[..., _T], *args: object) -> tuple[_T, float]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        result = function(*args)
        peak_gb = costs.peak_memory_gb(distributed.pick_device())
    return result, peak_gb or math.nan


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, after an empty line."""
    rule = ["---"] * len(header)
    lines = [table_line(row) for row in [header, rule, *rows]]
    console.say("\n" + "\n".join(lines))


def table_line(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def as_flags(values: Mapping[str, object]) -> list[str]:
    """Write {"name": value} as the command line ["--name", "value"]."""
    flags = []
    for name, value in values.items():
        flags += [f"--{name}", str(value)]
    return flags


# ---------------------------------------------------------------- running trainers


@dataclass
class Steps:
    """The optimizer steps of one turn. The first is a warm-up."""

    seconds: list[float]
    losses: list[float]
    norms: list[float]  # of the gradients
    start_up: float  # the seconds until the first had ended, loading the model included

    @property
    def median(self) -> float:
        """The seconds of a step after the warm-up."""
        return statistics.median(self.seconds[1:])


class _Done(Exception):
    """Ends a training script after its timed steps."""


def _step_timer(begins: list[float], ends: list[float]) -> "transformers.TrainerCallback":
    """A Trainer's callback that notes in these lists when each step begins and ends."""

    # Defined here, so that only TRL's turns pay for importing the base class.
    class StepTimer(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            begins.append(clock())

        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(clock())

    return StepTimer()


@dataclass
class Contest:
    """The work that all contestants get alike, and how to time packtrain and TRL on it."""

    examples: Sequence[Mapping[str, object]]
    folder: Path
    world: distributed.World
    steps: int  # to time, after the warm-up
    learning_rate: float
    began: float = field(default_factory=clock, init=False)  # the start of the present turn

    def ours(self, script: ModuleType, flags: Sequence[str]) -> Steps:
        """Time a training script itself, set up for a long run and stopped after these steps."""
        data_file = self.folder / "examples.jsonl"
        if not data_file.exists():  # written once, so that later turns find it in the cache
            data_file.write_text("\n".join(map(json.dumps, self.examples)))
        run_folder = self.folder / "run"
        common = {
            "data": data_file,
            "output_dir": run_folder,
            "overwrite_output_dir": True,
            "max_steps": 10**6,
            "learning_rate": self.learning_rate,
            "lr_scheduler_type": "constant",
        }
        ends = []
        seconds = []

        def note_step(run: runs.Run) -> None:
            ends.append(clock())
            seconds.append(run.seconds)
            if run.step > self.steps:
                raise _Done

        # Every script calls save_if_due() after each step.
        with mock.patch.object(runs.Run, "save_if_due", note_step), contextlib.suppress(_Done):
            script.main(cli.parse(script.Args, [*as_flags(common), *flags]))
        lines = (run_folder / "metrics.jsonl").read_text().splitlines()
        return self._steps_of([json.loads(line) for line in lines], seconds, ends[0])

    def trl(
        self,
        method: str,
        trainer_options: Mapping[str, object],
        config_options: Mapping[str, object],
        **overrides: object,
    ) -> Steps:
        """Time one of TRL's trainers: "trl.SFT" is SFTTrainer with an SFTConfig.

        `overrides` replace the trainer's methods of those names.
        """
        module_name, _, prefix = method.rpartition(".")
        module = console.require(module_name, "bench")
        trainer_class = getattr(module, f"{prefix}Trainer")
        config_class = getattr(module, f"{prefix}Config")
        return self.trainer(
            trainer_class, config_class, trainer_options, config_options, **overrides
        )

    def trainer(
        self,
        trainer_class: "type[transformers.Trainer]",
        config_class: "type[transformers.TrainingArguments]",
        trainer_options: Mapping[str, object],
        config_options: Mapping[str, object],
        **overrides: object,
    ) -> Steps:
        """Time transformers' Trainer, or a subclass of it."""
        dataset = console.require("datasets", "bench").Dataset.from_list(self.examples)
        torch.backends.cuda.enable_cudnn_sdp(True)  # torch's default, which pick_device() changes

        config = config_class(
            str(self.folder / "trl"),
            max_steps=self.steps + 1,
            learning_rate=self.learning_rate,
            lr_scheduler_type="constant",
            bf16=self.world.dtype == torch.bfloat16,
            fp16=self.world.dtype == torch.float16,
            use_cpu=self.world.device.type == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            **config_options,
        )
        begins: list[float] = []
        ends: list[float] = []
        timer = _step_timer(begins, ends)
        trainer = trainer_class(
            args=config, train_dataset=dataset, callbacks=[timer], **trainer_options
        )
        for name, override in overrides.items():
            setattr(trainer, name, override)
        trainer.train()

        log = [line for line in trainer.state.log_history if "grad_norm" in line]
        seconds = [end - begin for begin, end in zip(begins, ends, strict=True)]
        return self._steps_of(log, seconds, ends[0])

    def _steps_of(
        self, log: list[dict[str, float]], seconds: list[float], first_ended: float
    ) -> Steps:
        return Steps(
            seconds=seconds,
            losses=[line["loss"] for line in log],
            norms=[line["grad_norm"] for line in log],
            start_up=first_ended - self.began,
        )


# ---------------------------------------------------------------- models


def _config(
    model_type: str, *, width: int, mlp: int, layers: int, heads: int, kv_heads: int, vocab: int
) -> Config:
    return {
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
    }


SMOLLM2 = _config("llama", width=576, mlp=1536, layers=30, heads=9, kv_heads=3, vocab=49152)
SMOLLM2 |= {"tie_word_embeddings": True}
TINYLLAMA = _config("llama", width=2048, mlp=5632, layers=22, heads=32, kv_heads=4, vocab=32000)
_LLAMA_1B = _config("llama", width=2048, mlp=8192, layers=16, heads=32, kv_heads=8, vocab=128256)
_LLAMA_1B |= {"tie_word_embeddings": True}
_LLAMA_8B = _config("llama", width=4096, mlp=14336, layers=32, heads=32, kv_heads=8, vocab=128256)
_QWEN3 = _config("qwen3", width=1024, mlp=3072, layers=28, heads=16, kv_heads=8, vocab=151936)
_QWEN3 |= {"head_dim": 128, "tie_word_embeddings": True}
# Three of every four layers of Qwen3.5 are gated delta rules, and ten of LFM2's are convolutions.
_QWEN3_5 = _config(
    "qwen3_5_text", width=1024, mlp=3584, layers=24, heads=8, kv_heads=2, vocab=248320
)
_QWEN3_5 |= {"head_dim": 256, "linear_num_value_heads": 16, "tie_word_embeddings": True}
_LFM2 = _config("lfm2", width=1024, mlp=6656, layers=16, heads=16, kv_heads=8, vocab=65536)
_LFM2 |= {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}
HYBRIDS = {"qwen3.5-0.8b": _QWEN3_5, "lfm2-350m": _LFM2}


@dataclass
class Shape:
    """What --shape names: the sizes of a published model, and the work that it is timed on."""

    config: Config
    work: str = "chats"  # see examples()
    tokens: int = 65536  # in a step
    lora: bool = False
    trl_tokens: int = 16384  # in a micro-batch of the tuned TRL


SHAPES = {
    "llama-1b": Shape(_LLAMA_1B),
    "llama-1b-text": Shape(_LLAMA_1B, "text"),
    "llama-1b-tools": Shape(_LLAMA_1B, "tools"),
    "qwen3-0.6b": Shape(_QWEN3),
    "smollm2-135m": Shape(SMOLLM2),
    "llama-8b-lora": Shape(_LLAMA_8B, tokens=32768, lora=True, trl_tokens=8192),
}


def random_model(
    sizes: Config, device: torch.device, seed: int = 0
) -> "transformers.PreTrainedModel":
    """A model whose weights follow from the seed. They are in bf16, as published ones are."""
    config = transformers.AutoConfig.for_model(**sizes)
    torch.manual_seed(seed)
    with device:  # a CPU would take minutes over 8B weights
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def save_random_model(sizes: Config, folder: Path, device: torch.device, seed: int = 0) -> str:
    """Save a random model and a tokenizer. Returns the folder."""
    model = random_model(sizes, device, seed)
    model.save_pretrained(folder)
    _number_tokenizer(model.config.vocab_size).save_pretrained(folder)
    del model  # so that its memory can be given back
    torch.cuda.empty_cache()
    return str(folder)


def _number_tokenizer(vocab_size: int) -> "transformers.PreTrainedTokenizerFast":
    """A tokenizer whose words are their own ids: "5 17" is [5, 17]."""
    vocabulary = {str(token): token for token in range(vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="0", eos_token="2"
    )


# ---------------------------------------------------------------- examples


def examples(work: str, tokens: int, row_length: int, vocabulary: int, seed: int) -> list[Example]:
    """Examples of random tokens, `tokens` in all, with the lengths of one kind of real work."""
    random = np.random.default_rng(seed)
    prefix = []  # that all examples share
    if work == "tools":
        prefix = random.integers(3, vocabulary, row_length * 5 // 16).tolist()

    made = []
    tokens_left = tokens
    while tokens_left > len(prefix) + 1:
        # Each kind's length, and the share of it that is supervised.
        kinds = {
            "short": (2 + random.lognormal(5.3, 0.6), 0.5),
            "chats": (8 + random.lognormal(6, 0.8), 0.6),  # about 520 tokens
            "text": (row_length, 1.0),
            # 85% of it is one system prompt, with the tools' schemas.
            "tools": (len(prefix) * random.uniform(1.1, 1.25) + 2, 0.08),
        }
        drawn_length, supervised_share = kinds[work]
        length = min(int(drawn_length), tokens_left, row_length)
        ids = prefix + random.integers(3, vocabulary, length - len(prefix)).tolist()
        prompt_length = int(length * (1 - supervised_share))
        made.append({"input_ids": ids, "labels": [-100] * prompt_length + ids[prompt_length:]})
        tokens_left -= length
    return made


# ---------------------------------------------------------------- other samplers

PAGE = 256  # tokens in a block of transformers' paged cache
CPU_BATCH_TOKENS = 512  # for transformers' continuous batching
SMALL_PAGE = 16  # for prompts that begin alike, since only whole blocks are shared


def small_pages(requests: int, tokens: int) -> int:
    """Enough blocks for that many requests. Without a count, a cache takes most of the memory."""
    return requests * (2 * tokens // SMALL_PAGE)  # it admits none to a cache that is near full


def installed_samplers() -> list[str]:
    names = ["generate", "generate_batch"]
    if importlib.util.find_spec("vllm"):
        names.append("vllm")
    return names
