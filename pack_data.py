"""Turn records into packed rows of tokens, in a folder that the training scripts and datasets.load_from_disk open.

    python pack_data.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --show 2
    python pack_data.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --split 98,2 --output_dir packed
    python pack_data.py --model gpt2 --data table.csv --prompt_column title --response_column body --output_dir packed
    python pack_data.py --model gpt2 --data "corpus/*.txt" code.jsonl.gz --data_weights 3 1 --output_dir packed

The training scripts take the same flags and pack raw data themselves; this is for looking at it, or for packing ahead.
"""

import itertools
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from packtrain import cli, console
from packtrain.flags.data import PREFERENCE, DataArguments, Schema


@dataclass(kw_only=True)
class Args(DataArguments):
    """Packing.

    The other flags about records are in data_arguments.py, and the tokenizer's in arguments.py.
    """

    # a Hub name or a folder; only its tokenizer and config are read
    model: str = ""
    # files, folders, globs or Hub data sets; each is one source
    data: list[str] = field(default_factory=list)
    # the packed folder; it appears whole or not at all
    output_dir: str = ""
    # replace the packed folder that is there
    overwrite_output_dir: bool = False
    # print the first N training examples, with the supervised parts between ⟦ and ⟧
    show: int = 0
    # read chosen and rejected replies, for train_dpo.py
    preference: bool = False

    # tokens in a row (default: 2,048, or the model's limit if lower)
    max_seq_length: int | None = None
    # train, validation and test proportions, such as 98,1,1
    split: str | None = None
    # auto, chat (the model's own), alpaca, chatml, tulu, none, a .jinja file, or a model
    template: str = "auto"
    # what is supervised: replies, the last one, or all tokens
    train_on: Literal["replies", "last", "all"] = "replies"
    # the column of plain text
    text_column: str | None = None
    # the prompt's column; several are joined; a.b looks inside
    prompt_column: list[str] = field(default_factory=list)
    # the reply's column
    response_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "show")
        if not self.data:
            raise console.UserError("Give --data: files, folders, globs or a Hub data set.")
        if self.changed("load_in_4bit"):
            raise console.UserError(
                "--load_in_4bit is for training and generating. Packing reads no weights."
            )
        if not (self.output_dir or self.show):
            raise console.UserError(
                "Give --output_dir to keep the rows, or --show N to look at them."
            )

    @property
    def schema(self) -> Schema:
        return "ranked" if self.preference else "examples"


if __name__ == "__main__":
    cli.start(Args)

import numpy as np

from packtrain.data.packed_folder import drafting, write_packed
from packtrain.data.sources import Data, open_data
from packtrain.model.configs import load_config, sequence_limit
from packtrain.model.tokenization import load_tokenizer


def _show(data: Data, count: int) -> None:
    """Packing reorders examples, so look for the lowest ids: in a huge corpus, among its first rows."""
    found = {}
    rows = next(iter(data.splits.values()))
    for index, row in enumerate(itertools.islice(rows, 20_000)):
        for key in zip(row["source_ids"].tolist(), row["example_ids"].tolist(), strict=True):
            found[key] = index
    for (source, number), index in sorted(found.items())[:count]:
        row = rows[index]
        # A pair has two.
        for place in np.flatnonzero((row["source_ids"] == source) & (row["example_ids"] == number)):
            start, end = np.cumsum([0, *row["seq_lengths"]])[place : place + 2]
            ids, labels = row["input_ids"][start:end], row["labels"][start:end]
            side = (
                ""
                if PREFERENCE not in row
                else ", chosen"
                if row[PREFERENCE][place] > 0
                else ", rejected"
            )
            sizes = f"{len(ids):,} tokens, {(labels != -100).sum():,} supervised"
            console.say(f"\n--- example {number} of {data.source_names[source]}{side}: {sizes}")
            console.say(data.format_example(ids, labels))


def main(args: Args) -> None:
    if os.environ.get("RANK", "0") != "0":  # under torchrun, one process is enough
        return
    tokenizer = load_tokenizer(args.source)
    config = load_config(args.source) if args.model else None
    length = sequence_limit(config, args.max_seq_length) if config else args.max_seq_length or 2048
    vocab_size = max(len(tokenizer), config.get_text_config().vocab_size if config else 0)
    folder = Path(args.output_dir)
    room = (
        drafting(folder, args.overwrite_output_dir, args)
        if args.output_dir
        else tempfile.TemporaryDirectory()
    )
    with room as scratch:
        data = open_data(args, tokenizer, length, vocab_size, cache=Path(scratch))
        if args.show:
            _show(data, args.show)
        if args.output_dir:
            write_packed(Path(scratch, "packed"), data.splits, tokenizer, data.about(args))
    if args.output_dir:
        console.say(f"Wrote {folder}")


if __name__ == "__main__":
    cli.run(main, Args)
