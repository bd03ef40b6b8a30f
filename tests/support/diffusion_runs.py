"""Tiny models and data for whole runs of the diffusion scripts."""

import json
import random
import string

import tiny


def make_home(folder):
    """Fill a folder with tiny models, strings with their reversals, plain text and a chat.

    No test string is a training string.
    """
    rng = random.Random(0)
    words = list(
        dict.fromkeys("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(4200))
    )
    pairs = [{"prompt": word, "completion": word[::-1]} for word in words]
    texts = [{"text": " ".join(words[i : i + 2 + i % 5])} for i in range(40)]
    turns = [
        {"role": role, "content": word}
        for role, word in zip(["user", "assistant"] * 3, words, strict=False)
    ]
    files = {
        "train": pairs[200:],
        "test": pairs[:200],
        "few": pairs[:21],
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
    return f"{paths} --output_dir {output} {sizes} {flags}".split()


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
