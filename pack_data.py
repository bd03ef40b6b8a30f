"""Turn records into packed rows of tokens, to look at them or to pack them ahead of training.

Show two examples, with their supervised parts marked:
    python pack_data.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --show 2

Write a folder that the training scripts and datasets.load_from_disk open:
    python pack_data.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl \\
        --split 98,2 --output_dir packed

Name a table's columns:
    python pack_data.py --model gpt2 --data table.csv --prompt_column title \\
        --response_column body --output_dir packed

Pack records with images, which are copied into the folder:
    python pack_data.py --model HuggingFaceTB/SmolVLM-256M-Instruct --data photos.jsonl \\
        --max_pixels 262144 --output_dir packed

Mix two sources, three to one:
    python pack_data.py --model gpt2 --data "corpus/*.txt" code.jsonl.gz --data_weights 3 1 \\
        --output_dir packed

The training scripts take the same flags, and pack raw data themselves.
"""

import contextlib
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

    The other flags about records are in packtrain/flags/data.py, and the tokenizer's in run.py.
    """

    # a Hub name or a folder; only its tokenizer, processor and config are read
    model: str = ""
    # the data to read: files, folders, globs or Hub data sets; each is one source
    data: list[str] = field(default_factory=list)
    # the folder to write the packed rows to; it appears whole or not at all
    output_dir: str = ""
    # replace the packed folder that is in --output_dir
    overwrite_output_dir: bool = False
    # print the first N training examples, with the trained tokens between ⟦ and ⟧
    show: int = 0
    # read chosen and rejected replies, for train_dpo.py
    preference: bool = False

    # tokens in a packed row (default: 2,048, or more for a longer example, up to the model's limit)
    max_seq_length: int | None = None
    # train, validation and test proportions, such as 98,1,1
    split: str | None = None
    # the chat template: auto, chat (the model's own), alpaca, chatml, tulu, none, a .jinja file, or
    # a model to borrow it from
    template: str = "auto"
    # which tokens get a loss: every reply, the last reply, or all tokens
    train_on: Literal["replies", "last", "all"] = "replies"
    # the column of plain text
    text_column: str | None = None
    # the prompt's column; several are concatenated; a.b is the key b of the column a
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
        """Packing accepts lone labelled replies too, since they may be meant for KTO."""
        return "ranked" if self.preference else "examples"


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before transformers loads

import numpy as np

from packtrain import sources
from packtrain.data import packed_folder
from packtrain.data.rows import Row
from packtrain.model import configs, tokenization

ROWS_SEARCHED = 20_000  # for --show, so that it need not read a huge corpus


def show_examples(data: sources.Data, count: int) -> None:
    """Print the first examples of the data. Packing reorders them, so they are found by id."""
    rows = next(iter(data.splits.values()))
    row_of = {}
    for index, row in enumerate(itertools.islice(rows, ROWS_SEARCHED)):
        for key in zip(row["source_ids"].tolist(), row["example_ids"].tolist(), strict=True):
            row_of[key] = index

    for source, example_id in sorted(row_of)[:count]:
        row = rows[row_of[source, example_id]]
        matches = (row["source_ids"] == source) & (row["example_ids"] == example_id)
        for position in np.flatnonzero(matches).tolist():  # the two sides of a pair share an id
            show_example(data, row, position, f"{example_id} of {data.source_names[source]}")


def show_example(data: sources.Data, row: Row, position: int, title: str) -> None:
    """Print the example at this position in its row."""
    start = row["seq_lengths"][:position].sum()
    end = start + row["seq_lengths"][position]
    ids = row["input_ids"][start:end]
    labels = row["labels"][start:end]
    if PREFERENCE in row:
        title += ", chosen" if row[PREFERENCE][position] > 0 else ", rejected"
    supervised = (labels != -100).sum()
    console.say(f"\n--- example {title}: {len(ids):,} tokens, {supervised:,} supervised")
    console.say(data.format_example(ids, labels))


def main(args: Args) -> None:
    """Pack the data, and show it or write it as the flags ask."""
    if os.environ.get("RANK", "0") != "0":  # under torchrun, one process is enough
        return
    tokenizer = tokenization.load_tokenizer(args.source)
    row_length = args.max_seq_length or 2048
    longest_example = None
    vocab_size = len(tokenizer)
    if args.model:
        config = configs.load_config(args.source)
        row_length = configs.sequence_limit(config, args.max_seq_length)
        longest_example = configs.longest_example(config)
        vocab_size = max(vocab_size, config.get_text_config().vocab_size)

    # The tokens are cached in a temporary folder, so that only the packed folder is left behind.
    output_dir = Path(args.output_dir)
    temporary: contextlib.AbstractContextManager[str | Path]
    if args.output_dir:
        temporary = packed_folder.publishing(output_dir, args.overwrite_output_dir, args)
    else:
        temporary = tempfile.TemporaryDirectory()
    with temporary as folder:
        data = sources.open_data(
            args,
            tokenizer,
            row_length,
            vocab_size,
            cache=Path(folder),
            longest_example=longest_example,
        )
        if args.show:
            show_examples(data, args.show)
        if args.output_dir:
            packed = Path(folder, "packed")  # this becomes --output_dir when the block ends
            packed_folder.write_packed(packed, data.splits, tokenizer, data.about(args))
    if args.output_dir:
        console.say(f"Wrote {output_dir}")


if __name__ == "__main__":
    cli.run(main, Args)
