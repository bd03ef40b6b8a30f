"""How fast data is prepared, beside TRL and the bare tokenizer, and how that scales.

python bench.py data
python bench.py data --parts speed --chats 5000
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from packtrain import cli, console
from packtrain.flags.data import DataArguments
from packtrain.flags.run import ModelArguments


@dataclass(kw_only=True)
class Args(ModelArguments):
    """Data benchmark."""

    # only its tokenizer and chat template are used
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # (default: all)
    parts: list[Literal["speed", "scale", "turns", "plan", "start"]] = field(default_factory=list)
    # made-up chats of about 200 tokens; scale also runs ten times as many
    chats: int = 20_000
    # of each speed timing; the best counts
    repeats: int = 2
    # the large token file of start; sparse, so it takes no disk
    gigabytes: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "chats", "repeats")
        self.at_least(0.001, "gigabytes")


if __name__ == "__main__":
    cli.parse(Args)

import numpy as np

from packtrain.bench.harness import apart, table, timed
from packtrain.data.examples import TokenizationConfig, tokenize_records
from packtrain.data.packed_folder import write_packed
from packtrain.data.records import Json
from packtrain.data.rows import plan_rows
from packtrain.data.sources import open_data
from packtrain.data.span_encoder import Tokenizer
from packtrain.model.tokenization import load_tokenizer

_ROW = 2048


def _write_chats(path: Path, count: int, tokenizer: Tokenizer, seed: int) -> None:
    """Words of the vocabulary at Zipf's frequencies; uneven lengths; a quarter of the chats have two exchanges."""
    random = np.random.default_rng(seed)
    words = [
        text
        for text in tokenizer.batch_decode([[i] for i in range(len(tokenizer))])
        if text[1:].isalpha()
    ]
    if not words:
        raise console.UserError(
            "The tokenizer of --model has no words to make chats of. Give one with a real vocabulary."
        )
    shares = np.cumsum(1 / np.arange(10, len(words) + 10))

    def message(role: str, typical: int) -> dict[str, str]:
        length = int(random.lognormal(np.log(typical), 0.6)) + 1
        picks = np.searchsorted(shares, random.random(length) * shares[-1])
        return {"role": role, "content": "".join(words[pick] for pick in picks).strip() + "."}

    with path.open("w") as file:
        for _ in range(count):
            turns = [("user", 30), ("assistant", 78)] * (2 if random.random() < 0.25 else 1)
            file.write(json.dumps({"messages": [message(*turn) for turn in turns]}) + "\n")


def _best(work: Callable[[Path], int], repeats: int = 1) -> tuple[int, float]:
    """The count that `work` returns, and its best seconds. Each time it gets an empty folder, for any cache."""
    with tempfile.TemporaryDirectory() as scratch:
        return min(timed(work, Path(tempfile.mkdtemp(dir=scratch))) for _ in range(repeats))


def _with_packtrain(path: Path, tokenizer: Tokenizer, scratch: Path) -> int:
    """All that pack_data.py does once it has its tokenizer."""
    args = DataArguments(data=[str(path)])
    data = open_data(args, tokenizer, _ROW, len(tokenizer), cache=scratch)
    write_packed(scratch / "packed", data.splits, tokenizer, data.about(args))
    return data.tokens["train"]


def _with_trl(path: Path, tokenizer: Tokenizer, workers: int | None, scratch: Path) -> int:
    """Loading the file, and building an SFTTrainer, which tokenizes and packs it. The model is of no size."""
    import datasets
    import pyarrow.compute
    import transformers

    trl = console.require("trl", "bench")
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    )
    chats = datasets.load_dataset(
        "json", data_files=str(path), split="train", cache_dir=str(scratch)
    )
    options = {
        "packing": True,
        "max_length": _ROW,
        "dataset_num_proc": workers,
        "use_cpu": True,
        "bf16": False,
    }
    config = trl.SFTConfig(str(scratch), report_to=[], **options)
    packed = trl.SFTTrainer(
        model, config, train_dataset=chats, processing_class=tokenizer
    ).train_dataset
    return pyarrow.compute.list_value_length(packed.data["input_ids"]).to_numpy().sum()


def _speed(args: Args, tokenizer: Tokenizer, folder: Path) -> None:
    path = folder / "chats.jsonl"
    _write_chats(path, args.chats, tokenizer, args.seed)
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    assert console.require("trl", "bench").SFTTrainer  # imported before the clock starts
    ways: dict[str, Callable[[Path], int]] = {
        "bare tokenizer": lambda _: sum(
            map(len, tokenizer(texts, add_special_tokens=False)["input_ids"])
        ),
        "TRL": partial(_with_trl, path, tokenizer, None),
        "TRL, 2 processes": partial(_with_trl, path, tokenizer, 2),
        "packtrain": partial(_with_packtrain, path, tokenizer),
    }
    best = {name: _best(way, args.repeats) for name, way in ways.items()}
    ours = best["packtrain"][1]
    rows = [
        (name, f"{n:,}", f"{n / time / 1000:,.0f}", f"{time / ours:.2f}×")
        for name, (n, time) in best.items()
    ]
    table(["", "tokens", "thousand tokens/s", "packtrain's lead"], rows)


def _scale(args: Args, tokenizer: Tokenizer, folder: Path) -> None:
    """The memory is that of the main process, its imports included."""
    for count in (args.chats, 10 * args.chats):
        _write_chats(path := folder / "chats.jsonl", count, tokenizer, args.seed)
        (_, time), peak = apart(_best, partial(_with_packtrain, path, tokenizer))
        console.say(f"{count:,} chats: {time:.1f} s, {peak:.2f} GB at the peak")


def _turns(args: Args, tokenizer: Tokenizer, folder: Path) -> None:
    """One long chat, in a row that holds it all; and cut into windows, of which most are too long for a row."""

    def tokenize(turns: int, recipe: TokenizationConfig, _: Path) -> int:
        roles = enumerate(["user", "assistant"] * (turns // 2))
        chat: Json = [
            {"role": role, "content": f"This is turn {i}, of a dozen tokens."} for i, role in roles
        ]
        return sum(
            len(example.tokens)
            for example in tokenize_records([("chat", chat)], recipe)[0].examples
        )

    for exchanges, lengths in {
        "all": (100, 1000),
        "multiturn": (400, 4000),
        "sliding_window": (150,),
    }.items():
        row = 1 << 20 if exchanges == "all" else _ROW
        recipe = TokenizationConfig(
            cli.parse(DataArguments, ["--exchanges", exchanges]), tokenizer, row, len(tokenizer)
        )
        for turns in lengths:
            tokens, time = _best(partial(tokenize, turns, recipe), args.repeats)
            console.say(
                f"--exchanges {exchanges}, a chat of {turns:,} turns: {tokens:,} tokens in {time:.3f} s"
            )


def _plan(args: Args, tokenizer: Tokenizer, folder: Path) -> None:
    lengths = (
        np.random.default_rng(args.seed)
        .lognormal(5.1, 0.7, 1_000_000)
        .clip(16, _ROW)
        .astype(np.int32)
    )
    rows, time = timed(lambda: plan_rows(lengths, _ROW).max() + 1)
    console.say(
        f"planning {len(lengths):,} examples: {time:.1f} s, {lengths.sum() / rows / _ROW:.2%} full"
    )


def _start(args: Args, tokenizer: Tokenizer, folder: Path) -> None:
    """The wall time of a whole train.py run of one step, on a tiny model."""
    tokenizer.save_pretrained(folder / "tokenizer")
    sizes = "hidden_size=16,intermediate_size=16,num_hidden_layers=1,num_attention_heads=1,num_key_value_heads=1"
    command = [
        sys.executable,
        "-m",
        "packtrain",
        "train",
        "--model_type",
        "llama",
        "--max_steps",
        "1",
    ]
    command += [
        "--tokenizer_name",
        str(folder / "tokenizer"),
        "--config_overrides",
        sizes,
        "--global_batch_size",
        "1",
    ]
    for size in (1e6, 1e6, args.gigabytes * 1e9):  # the first run also warms the page cache
        with (path := folder / "train.bin").open("wb") as file:
            np.random.default_rng(args.seed).integers(
                0, min(len(tokenizer), 2**16), 500_000, np.uint16
            ).tofile(file)
            file.truncate(int(size) // 2 * 2)
        flags = ["--data", str(path), "--output_dir", str(folder / "run"), "--overwrite_output_dir"]
        _, time = timed(
            partial(subprocess.run, command + flags, check=True, stdout=subprocess.DEVNULL)
        )
        console.say(f"one step on a token file of {size / 1e9:g} GB: {time:.1f} s")


def main(args: Args) -> None:
    tokenizer = load_tokenizer(args.source)
    for name, part in {
        "speed": _speed,
        "scale": _scale,
        "turns": _turns,
        "plan": _plan,
        "start": _start,
    }.items():
        if name in args.parts or not args.parts:
            with tempfile.TemporaryDirectory() as folder:
                part(args, tokenizer, Path(folder))


if __name__ == "__main__":
    cli.run(main, Args)
