"""Make each split's rows from the parts that the sources gave, and print their sizes."""

import collections

from packtrain import console
from packtrain.console import UserError
from packtrain.data import held_out
from packtrain.data.cache import Part
from packtrain.data.labels import PAIRS, Labels
from packtrain.data.opened_data import Data
from packtrain.data.rows import Rows, mix
from packtrain.flags.data import (
    PREFERENCE,
    SPLITS,
    DataArguments,
)


def without_copies(packings: list[list[Part]], args: DataArguments) -> list[Part]:
    """All parts, the held-out ones without what any other packing has for training."""
    may_stay = args.old_reading or args.only_evaluates
    parts = []
    for own in packings:
        others = [part for packing in packings if packing is not own for part in packing]
        training = [part.rows for part in others if part.split == "train"]
        for part in own:
            if training and part.split != "train" and not may_stay:
                all_training, _ = mix(training)
                part = part._replace(
                    rows=held_out.without_copies(part.rows, all_training, part.split)
                )
            parts.append(part)
    return parts


def mix_splits(
    data: Data, parts: list[Part], train_sources: list[int], usual_length: int, args: DataArguments
) -> None:
    """Give `data` each split's rows, mixed from its parts, and print their sizes."""
    if args.data_weights and len(args.data_weights) != len(train_sources):
        raise UserError(
            f"--data_weights has {len(args.data_weights)} weights for {len(train_sources)} sources."
        )
    for split in SPLITS:
        own = sorted((part for part in parts if part.split == split), key=lambda part: part.source)
        weights = args.data_weights if split == "train" else None
        empty_sources = set(train_sources) - {part.source for part in own}
        if weights and empty_sources:
            name = data.source_names[min(empty_sources)]
            raise UserError(f"{name} has a weight, but no training examples.")
        if not any(part.rows.supervised for part in own):
            _refuse_if_asked_for(split, args, has_images=bool(data.processor))
            continue

        rows, repeats = mix([part.rows for part in own], weights)
        data.splits[split] = rows
        if data.labels:
            console.say(f"{split}: {_describe_records(rows, data.labels)}")
        else:
            console.say(f"{split}: {_describe_rows(rows, data, usual_length, args)}")
        if weights:
            for part, repeat in zip(own, repeats, strict=True):
                share = len(part.rows) * repeat / len(rows)
                console.say(
                    f"  {data.source_names[part.source]}: {share:.1%} of the rows, "
                    f"each seen {repeat:.3g} times an epoch"
                )
    if not data.splits:
        raise UserError("The data has no supervised token.")


def _refuse_if_asked_for(split: str, args: DataArguments, has_images: bool) -> None:
    """A split with nothing supervised is left out, unless the flags ask for it."""
    has_share = args.shares()[SPLITS.index(split)] and args.data
    if split == "train":
        asked_for = has_share and not args.only_evaluates
    else:
        asked_for = has_share or args.names(split)
    if asked_for:
        units = "images that no record links" if has_images else "distinct prompts or documents"
        hint = f" It has too few {units} for --split." if args.split else ""
        missing = "example" if args.schema == "labelled" else "supervised token"
        raise UserError(f"The {split} split has no {missing}.{hint}")


def _describe_records(rows: Rows, labels: Labels) -> str:
    records = console.counted(len(rows), "pair" if labels.problem_type == PAIRS else "example")
    return f"{records}, {rows.tokens:,} tokens"


def _describe_rows(rows: Rows, data: Data, usual_length: int, args: DataArguments) -> str:
    row_length = data.max_seq_length
    if args.reads_preferences:
        examples = _count_preferences(rows)
    else:
        examples = console.counted(rows.examples, "example")
    contents = f"{examples}, {rows.tokens:,} tokens ({rows.supervised:,} supervised)"
    count = console.counted(len(rows), "row")
    if data.processor:
        return f"{contents}, in {count} of up to {row_length:,} once images are shared"
    if row_length > usual_length:
        return f"{contents}, in {count} of up to {row_length:,}"
    full = rows.tokens / len(rows) / row_length
    return f"{contents}, in {count} of {row_length:,}, {full:.2%} full"


def _count_preferences(rows: Rows) -> str:
    """Say how many records have both a chosen and a rejected side, and how many have one."""
    records_by_sides = collections.Counter[int]()
    for row in rows:
        sides = set(zip(row["source_ids"], row["example_ids"], row[PREFERENCE], strict=True))
        sides_by_record = collections.Counter((source, example) for source, example, _ in sides)
        records_by_sides.update(sides_by_record.values())
    counts = []
    if records_by_sides[2]:
        counts.append(console.counted(records_by_sides[2], "pair"))
    if records_by_sides[1]:
        counts.append(console.counted(records_by_sides[1], "labelled reply", "labelled replies"))
    return " and ".join(counts)
