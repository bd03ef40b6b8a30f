"""Divide the files of a folder or a glob into splits, by the words in their names."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from packtrain import console
from packtrain.console import UserError
from packtrain.data.readers import file_kind
from packtrain.flags.data import SPLITS

# Takes a folder, files below it, and the glob that matched them there, which is empty if none did.
Divide = Callable[[Path, list[Path], str], dict[str, list[Path]]]
_Family = tuple[str, ...]  # the folders above a name, and then its frame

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
_SUFFIXES = re.compile(r"(?i)(\.(txt|text|md))?(\.(gz|zst|zstd|bz2|xz))?$")
_MNLI = re.compile("(validation|test)_(mis)?matched")
# Prose that a project keeps beside its data.
_PROJECT_FILE = re.compile(
    r"(?i)(requirements.*|changelog|changes|contributing|citation|notice|authors|sources|copying)"
)

_notice_once = functools.cache(console.notice)


def usual_name(split: str) -> str:
    """The name that a run knows a split by, such as validation for dev."""
    return _ALIASES.get(split, str(split))


def split_called(name: str) -> str:
    """The split that a whole name stands for, such as "Dev" or "test_set_2"; or else ""."""
    named = _splits_in(name)
    return named[0] if len(named) == 1 and named[0] in SPLITS and not _frame(name) else ""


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
    if not pattern:
        files = _without_loose_prose(folder, files)
    paths = [file.relative_to(folder) for file in files]
    families = _families(paths)
    splits: dict[str, list[Path]] = {}
    for file, path in zip(files, paths, strict=True):
        named = [split for split in _splits_of(path, families) if split not in asked_for]
        held_out = [split for split in named if split != "train"]
        if held_out and "train" in named:
            raise UserError(
                f"{file} is named both for training and for {held_out[-1]}. Rename it, name each "
                "split's files yourself, or give --dataset_split all to hold none out."
            )
        # The last word is the most particular, as in eval/test.jsonl.
        splits.setdefault(held_out[-1] if held_out else "train", []).append(file)

    for split, members in splits.items():
        if split != "train":
            names = first_few([file.relative_to(folder) for file in members])
            _notice_once(
                f"{folder / pattern}: held out by name as its {split} split: {names}. "
                "--dataset_split all holds none out."
            )
    return splits


def refuse_held_out_among(files: list[Path]) -> None:
    """Refuse a list of files to train on, such as a shell makes of a glob, that mixes splits."""
    names = [Path(file.name) for file in files]
    families = _families(names)
    held_out = [
        file
        for file, name in zip(files, names, strict=True)
        if set(_splits_of(name, families)) - {"train"}
    ]
    if held_out and len(held_out) < len(files):
        raise UserError(
            f"--data lists files that are named for validation or testing: {first_few(held_out)}. "
            "Give them as --validation_file or --test_file, or put a glob in quotes. To train on "
            "them too, give --dataset_split all."
        )


def _without_loose_prose(folder: Path, files: list[Path]) -> list[Path]:
    """A folder's files without a project's own prose, if the data is records.

    Other prose beside records may be data or notes, so it is refused unless it names a split.
    """
    prose = [file for file in files if file_kind(file) == "text"]
    if len(prose) == len(files):
        return files
    skipped = {file for file in prose if _PROJECT_FILE.fullmatch(file.stem)}
    loose = [file.relative_to(folder) for file in prose if file not in skipped]
    loose = [path for path in loose if not any(map(split_called, _parts(path)))]
    if loose:
        pattern = folder / "*.jsonl"
        raise UserError(
            f"{folder} holds files of records, and also prose: {first_few(loose)}. Name the data "
            f'with a glob, such as "{pattern}", and any prose beside that.'
        )
    if skipped:
        names = first_few(sorted(file.relative_to(folder) for file in skipped))
        _notice_once(f"{folder}: not reading {names}.")
    return [file for file in files if file not in skipped]


def _parts(path: Path) -> list[str]:
    """The names of a file's folders, and its own without the suffixes of prose."""
    return [*path.parent.parts, _SUFFIXES.sub("", path.name)]


def _frame(name: str) -> str:
    """The words of a name, but for those that name a split or only go with one."""
    words = [_ENDING.sub("", word.lower()) for word in _WORD.findall(name)]
    return " ".join(word for word in words if word not in _WORDS and word not in ("", "of"))


def _places(path: Path) -> list[tuple[_Family, str]]:
    """Each part of a path, with the family that it shares with names that differ in their split."""
    parts = _parts(path)
    return [((*parts[:depth], _frame(part)), part) for depth, part in enumerate(parts)]


def _families(paths: list[Path]) -> set[_Family]:
    """The families whose members name different splits, as wiki.train and wiki.valid do."""
    variants: dict[_Family, set[tuple[str, ...]]] = {}
    for path in paths:
        for family, part in _places(path):
            named = tuple(_splits_in(part))
            if named or family[-1]:  # a name of no words, such as 001, is no split's sibling
                variants.setdefault(family, set()).add(named)
    return {family for family, named in variants.items() if len(named) > 1}


def _splits_of(path: Path, families: set[_Family]) -> list[str]:
    """The splits that a file's path names, from the outside in.

    Prose is often named by its title, as the-turing-test.txt is. So there a word counts only in a
    family, or as the whole name of the file or of its top folder.
    """
    is_prose = file_kind(path) == "text"
    places = _places(path)
    by_part = []
    for depth, (family, part) in enumerate(places):
        stands_alone = depth in (0, len(places) - 1) and not family[-1]
        if not is_prose or stands_alone or family in families:
            by_part.append(_splits_in(part))
    # A folder such as train_test_split leaves the choice to the names inside it.
    inner = [named for named in by_part if "train" not in named or len(set(named)) == 1]
    is_decided = any(inner) and inner[-1] is by_part[-1]
    return list(itertools.chain(*(inner if is_decided else by_part)))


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
