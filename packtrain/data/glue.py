"""--split_glue: GLUE hides its test labels, so TESS carves a labelled test split from the rest."""

import functools
import random
import re
from collections.abc import Callable, Iterator

from packtrain.console import UserError
from packtrain.data.records import Located
from packtrain.flags.data import RecordArguments

Reader = Callable[[], Iterator[Located]]  # reads a split's records, from the start at each call

_TASKS = ("cola", "wnli", "rte", "mrpc", "stsb", "qnli", "qqp", "sst2", "mnli")
_LARGE_TASKS = ("qnli", "qqp", "sst2")
_HELD_OUT = 1000  # training rows that a large task validates on


def glue_splits(name: str, splits: dict[str, Reader], args: RecordArguments) -> dict[str, Reader]:
    """Labelled train, validation and test splits, from the task's own splits."""
    task = _find_task(args.dataset_config_name or name)

    def need(split: str) -> Reader:
        if split not in splits:
            raise UserError(
                f"--split_glue needs a {split} split, and {name} has {', '.join(splits)}."
            )
        return splits[split]

    train = need("train")
    if task == "mnli":
        validation = need("validation_mismatched")
        return {"train": train, "validation": validation, "test": need("validation_matched")}

    validation = need("validation")
    if task in _LARGE_TASKS:
        picked, rest = _divide(train, task, args.glue_split_seed)
        return {"train": rest, "validation": picked, "test": validation}
    picked, rest = _divide(validation, task, args.glue_split_seed)
    return {"train": train, "validation": picked, "test": rest}


def _find_task(name: str) -> str:
    """The last word of a config's name or a path that is a GLUE task."""
    words = re.findall("[a-z0-9]+", name.lower().replace("-", ""))
    for word in reversed(words):
        if word in _TASKS:
            return word
    raise UserError(
        f"--split_glue needs the task as --dataset_config_name: one of {', '.join(_TASKS)}."
    )


def _divide(split: Reader, task: str, seed: int) -> tuple[Reader, Reader]:
    """A random sample of the split, and the rest: 1,000 records in a large task, or else half."""

    def read(picked: bool) -> Iterator[Located]:
        records = list(split())
        if task in _LARGE_TASKS and len(records) <= _HELD_OUT:
            raise UserError(
                f"--split_glue validates {task} on {_HELD_OUT:,} training rows, "
                f"and there are {len(records)}."
            )
        count = _HELD_OUT if task in _LARGE_TASKS else len(records) // 2
        picks = set(random.Random(seed).sample(range(len(records)), count))
        return (record for i, record in enumerate(records) if (i in picks) == picked)

    return functools.partial(read, True), functools.partial(read, False)
