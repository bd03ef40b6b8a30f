"""Small data files, and plain ways to look at the rows made from them."""

import functools
import itertools
import json

import numpy as np
import tiny

from packtrain import cli
from packtrain.data.sources import open_data
from packtrain.flags.data import DataArguments
from packtrain.flags.run import Start

tokenizer = functools.cache(tiny.tokenizer)
OLD_RUN = Start(old_reading=True)


def write(path, records):
    """Write the records as JSON lines, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def chat(*texts, system=None):
    """A conversation in which the user and the assistant take turns to say these texts."""
    messages = [{"role": "system", "content": system}] if system else []
    for role, text in zip(itertools.cycle(["user", "assistant"]), texts):
        messages.append({"role": role, "content": text})
    return messages


def pairs(count, name="q"):
    """Records of a question and an answer. The answers have lengths from 1 to 7."""
    return [{"question": f"{name}{i}", "answer": "a" * (1 + i % 7)} for i in range(count)]


def load(folder, *words, using=None, vocab_size=None, **options):
    """open_data with these flags and keyword options. The first words are --data."""
    using = using or tokenizer()
    args = cli.parse(DataArguments, ["--data", *words])
    row_length = args.max_seq_length or 256
    return open_data(
        args, using, row_length, vocab_size or len(using), cache=folder / ".cache", **options
    )


def examples(rows):
    """(input_ids, labels) as lists, in the order of the data."""
    found = []
    for row in rows:
        cuts = np.cumsum(row["seq_lengths"])[:-1]
        ids = np.split(row["input_ids"], cuts)
        labels = np.split(row["labels"], cuts)
        found += zip(row["example_ids"], ids, labels, strict=True)
    found.sort(key=lambda example: example[0])
    return [(ids.tolist(), labels.tolist()) for _, ids, labels in found]


def shown(data, split="train"):
    """Each example as text, with its supervised parts between ⟦ and ⟧."""
    texts = []
    for ids, labels in examples(data.splits[split]):
        runs = itertools.groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != -100)
        text = ""
        for supervised, run in runs:
            part = data.tokenizer.decode([token for token, _ in run])
            text += f"⟦{part}⟧" if supervised else part
        texts.append(text)
    return texts


def render(folder, records, *flags, **options):
    """The training examples that these records make, as text."""
    return shown(load(folder, write(folder / "data.jsonl", records), *flags, **options))
