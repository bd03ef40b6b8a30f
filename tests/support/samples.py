"""Small data files, and plain ways to look at the rows made from them."""

import functools
import itertools
import json

import numpy as np
import tiny

from packtrain import cli
from packtrain.data.sources import open_data
from packtrain.flags.data import DataArguments

tokenizer = functools.cache(tiny.tokenizer)


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(*texts, system=None):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(itertools.cycle(["user", "assistant"]), texts)
    ]
    return [{"role": "system", "content": system}, *turns] if system else turns


def pairs(count, name="q"):
    return [{"question": f"{name}{i}", "answer": "a" * (1 + i % 7)} for i in range(count)]


def load(folder, *words, using=None, vocab_size=None):
    """open_data with these flags. The first words are --data."""
    using = using or tokenizer()
    args = cli.parse(DataArguments, ["--data", *words])
    return open_data(
        args, using, args.max_seq_length or 256, vocab_size or len(using), cache=folder / ".cache"
    )


def examples(rows):
    """(input_ids, labels) as lists, in the order of the data."""
    found = []
    for row in rows:
        cuts = np.cumsum(row["seq_lengths"])[:-1]
        found += zip(
            row["example_ids"],
            np.split(row["input_ids"], cuts),
            np.split(row["labels"], cuts),
            strict=True,
        )
    return [
        (ids.tolist(), labels.tolist())
        for _, ids, labels in sorted(found, key=lambda example: example[0])
    ]


def shown(data, split="train"):
    """Each example as text, with its supervised parts between ⟦ and ⟧."""
    texts = []
    for ids, labels in examples(data.splits[split]):
        runs = itertools.groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != -100)
        parts = [
            (supervised, data.tokenizer.decode([token for token, _ in run]))
            for supervised, run in runs
        ]
        texts.append("".join(f"⟦{text}⟧" if supervised else text for supervised, text in parts))
    return texts


def render(folder, records, *flags, using=None):
    return shown(load(folder, write(folder / "data.jsonl", records), *flags, using=using))
