"""Divide the files of a folder or a glob into splits, by the words in their names."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from packtrain import console
from packtrain.console import UserError
from packtrain.flags.data import SPLITS

# Takes a folder, files below it, and the glob that matched them there, which is empty if none did.
Divide = Callable[[Path, list[Path], str], dict[str, list[Path]]]

# What a data set, or --dataset_split, may call a split.
_ALIASES = {
    "training": "train",
    "testing": "test",
    "val": "validation",
    "valid": "validation",
    "dev": "validation",
    "eval": "validation",
}
# The words that name a split in a path.
_WORDS = {split: split for split in SPLITS} | _ALIASES
_WORDS |= dict.fromkeys(("evaluation", "evals", "heldout", "holdout"), "validation")
_WORDS |= dict.fromkeys(("tests", "devtest", "newstest"), "test")
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # TestSet and my_TEST2 have the word test
_ENDING = re.compile("(set|data|dataset|split)s?$")  # as in testset
_MNLI = re.compile("(validation|test)_(mis)?matched")

_notice_once = functools.cache(console.notice)


def usual_name(split: str) -> str:
    """The name that a run knows a split by, such as validation for dev."""
    return _ALIASES.get(split, str(split))


def first_few(paths: Sequence[Path]) -> str:
    """List the first few paths, and count the rest."""
    more = f" and {len(paths) - 8:,} more" if len(paths) > 8 else ""
    return ", ".join(map(str, paths[:8])) + more


def keep_together(folder: Path, files: list[Path], pattern: str) -> dict[str, list[Path]]:
    """Take all the files as one split, whatever they are called."""
    return {"train": files}


def divide(folder: Path, files: list[Path], pattern: str) -> dict[str, list[Path]]:
    """Hold out the files that are named for validation or testing, and train on the others.

    Only a file's path below the folder counts. A glob that spells a split's name, as test-*.jsonl
    does, asks for those files, and so that name holds nothing out.
    """
    asked_for = set(_splits_in(pattern))
    splits: dict[str, list[Path]] = {}
    for file in files:
        name = str(file.relative_to(folder))
        named = [split for split in _splits_in(name) if split not in asked_for]
        held_out = [split for split in named if split != "train"]
        if held_out and "train" in named:
            raise UserError(
                f"{file} is named both for training and for {held_out[-1]}. Rename it, name each "
                "split's files yourself, or give --dataset_split all to hold none out."
            )
        # The last word is the most particular, as in eval/test.jsonl.
        splits.setdefault(held_out[-1] if held_out else "train", []).append(file)

    for split, paths in splits.items():
        if split != "train":
            names = first_few([path.relative_to(folder) for path in paths])
            _notice_once(
                f"{folder / pattern}: held out by name as its {split} split: {names}. "
                "--dataset_split all holds none out."
            )
    return splits


def _splits_in(name: str) -> list[str]:
    """The splits that the words of a path name, in order."""
    mnli = _MNLI.search(name.lower())
    if mnli:
        return [mnli[0]]
    words = [_ENDING.sub("", word.lower()) for word in _WORD.findall(name)]
    return [_WORDS[word] for word in words if word in _WORDS]


def divide_as_before(folder: Path, files: list[Path], pattern: str) -> dict[str, list[Path]]:
    """Divide as version 0.1.0 did, for its runs: only a folder, and only if a name has "train"."""
    named = []
    for file in files:
        name = str(file.relative_to(folder)).lower()
        mnli = _MNLI.search(name)
        words = {usual_name(word) for word in re.findall("[a-z]+", name)}
        named.append(mnli[0] if mnli else next((split for split in SPLITS if split in words), None))
    if pattern or "train" not in named:
        return {"train": files}
    splits: dict[str, list[Path]] = {}
    for file, split in zip(files, named, strict=True):
        splits.setdefault(split or "train", []).append(file)
    return splits
