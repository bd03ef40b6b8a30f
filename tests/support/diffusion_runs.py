"""Tiny models and data for whole runs of the diffusion scripts."""

import itertools
import json
import random
import string

import tiny


def _reversals(words):
    return [{"prompt": word, "completion": word[::-1]} for word in words]


def make_home(folder):
    """Fill a folder with tiny models, strings with their reversals, plain text and a chat.

    No test string is a training string.
    """
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(50)]
    # A model learns to reverse three of twelve letters within a few dozen steps.
    short = ["".join(letters) for letters in itertools.product("acdeilnoprst", repeat=3)]
    rng.shuffle(short)
    texts = [{"text": " ".join(words[i : i + 2 + i % 5])} for i in range(40)]
    turns = [
        {"role": role, "content": word}
        for role, word in zip(["user", "assistant"] * 3, words, strict=False)
    ]
    files = {
        "train": _reversals(short[100:]),
        "test": _reversals(short[:100]),
        "few": _reversals(words[:21]),
        "text": texts,
        "chat": [{"messages": turns}],
    }
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(record) + "\n" for record in records)
        )
    for family in ("roberta", "llama", "gpt2"):
        tiny.save(folder / family, family, max_position_embeddings=66)
    tiny.save(folder / "dropout", "roberta", hidden_dropout_prob=0.1)
    return folder


def words(home, output, flags, model="roberta", data="few"):
    """The command line of a run of three steps."""
    paths = f"--model {home / model} --data {home / data}.jsonl --cache_dir {home / 'cache'}"
    sizes = "--max_seq_length 48 --max_steps 3 --global_batch_size 3 --learning_rate 1e-3"
    return f"{paths} --output_dir {output} --template none {sizes} {flags}".split()


def reversing(family):
    """Flags under which a new model learns the reversals soon, whatever the seed."""
    sizes = "hidden_size=64,intermediate_size=128"
    if family == "roberta":  # it knows absolute positions, and so needs only one layer
        sizes += ",num_hidden_layers=1,initializer_range=0.1"
    else:
        sizes += ",head_dim=16,rope_theta=10"
    flags = f"--from_scratch --config_overrides {sizes} --adam_beta2 0.95"
    flags += " --lr_scheduler_type linear --logging_steps 20"
    return f"{flags} --max_target_length 5 --max_seq_length 32 --global_batch_size 8"


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
