"""What --data names, to streams of records by split: files, globs, folders and Hub data sets."""

import dataclasses
import functools
import glob
import hashlib
import json
import os
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from packtrain import console
from packtrain.console import UserError
from packtrain.data.readers import file_kind, read_aligned, read_file, table_rows, unpacked_name
from packtrain.data.records import Located
from packtrain.data.schemas import PreferenceRules, is_record, known_columns
from packtrain.data.token_files import is_token_file
from packtrain.flags.data import SPLITS, DataArguments, DatasetName, RecordArguments

_Reader = Callable[[], Iterator[Located]]
_Split = TypeVar("_Split")
_Args = TypeVar("_Args", bound=RecordArguments)
_ALIASES = {"training": "train", "testing": "test"} | dict.fromkeys(
    ["val", "valid", "dev", "eval"], "validation"
)
_NOT_DATA = re.compile(
    r"(?i)(readme|license|licence)(\..*)?|(dataset_infos?|dataset_dict|state|packtrain)\.json"
)
_GLUE = ("cola", "wnli", "rte", "mrpc", "stsb", "qnli", "qqp", "sst2", "mnli")


@dataclasses.dataclass
class Source:
    name: str
    splits: dict[str, _Reader]
    identity: Callable[[], object]  # changes when the data does; for the cache's key


def open_sources(
    names: list[str], args: RecordArguments, preference: PreferenceRules | None = None
) -> list[Source]:
    if not names:
        raise UserError("Give --data: files, folders, globs or a Hub data set.")
    if flags := args.changed("line_by_line", "by_paragraph"):
        files = (
            file
            for name in {*args.data, *names}
            for files in find_files(name).values()
            for file in files
        )
        if not any(file_kind(file) in ("text", None) for file in files):
            raise UserError(
                f"{flags[0]} is for text files. Each record of {names[0]} is a document already."
            )
    paths = [Path(name) for name in names]
    if args.source_lang and all(
        path.is_file() and file_kind(path) in ("text", None) for path in paths
    ):
        if len(paths) % 2:
            raise UserError(
                "Line-aligned text files come in pairs: the source's file, then the target's."
            )
        return [_aligned(list(pair), args) for pair in zip(paths[::2], paths[1::2], strict=True)]
    return [_open(name, args, preference) for name in names]


def find_files(name: str) -> dict[str, list[Path]]:
    """The files that a name stands for, by split; nothing if it is not on this machine."""
    if isinstance(name, DatasetName):
        return {}
    path = Path(name).expanduser()
    if path.is_file():
        return {"train": [path]}
    if (path / "dataset_dict.json").is_file():
        splits = read_json(path / "dataset_dict.json", "splits")["splits"]
        return {_ALIASES.get(split, split): _saved_files(path / split) for split in splits}
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return {"train": _saved_files(path)}
    if path.is_dir():
        return _folder(path)
    if path.exists():
        raise UserError(
            f"{name} is a pipe or a device, and data is read more than once. Save it to a file."
        )
    if Path(f"{path}.bin").is_file():  # Megatron's prefix
        return {"train": [Path(f"{path}.bin")]}
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    wanted = [match for match in matches if match.exists() and not _NOT_DATA.fullmatch(match.name)]
    files = [match for match in wanted if match.is_file()]
    if not files:  # it matches folders
        inside = [
            (split, paths) for match in wanted for split, paths in find_files(str(match)).items()
        ]
        files = [file for split, paths in inside if split == "train" for file in paths]
        matches += [file for _, paths in inside for file in paths]
    read = {*files, *(folder for file in files for folder in file.parents)}
    _note(f"{name}: not reading", [match for match in matches if match not in read])
    return {"train": files} if files else {}


def is_local(name: str) -> bool:
    return isinstance(name, DatasetName) or bool(find_files(name))


def for_role(args: _Args, names: list[str], role: str) -> _Args:
    """The flags for reading a split's files. Those that describe --data don't hold for the held-out ones."""
    if role == "train":
        return args
    local = (
        {"dataset_config_name": None, "dataset_revision": None} if all(map(is_local, names)) else {}
    )
    return args.with_values(dataset_split=None, split_glue=False, **local)


def choose_split(splits: dict[str, _Split], name: str, wanted: str) -> _Split:
    for spelling in (wanted, _ALIASES.get(wanted, wanted)):
        if spelling in splits:
            return splits[spelling]
    raise UserError(
        f"{name} has no {wanted} split, only {', '.join(splits)}. Choose one with --dataset_split."
    )


def used_splits(
    splits: dict[str, _Split], name: str, role: str, args: DataArguments
) -> dict[str, _Split]:
    """Those of a source's own splits that are used, under the names that they are used by."""
    if role != "train":
        return {role: choose_split(splits, name, role if role in splits else "train")}
    if args.dataset_split:
        return {"train": choose_split(splits, name, args.dataset_split)}
    if "train" not in splits and not args.only_evaluates:
        choose_split(splits, name, "train")
    unused = [split for split in splits if split not in SPLITS]
    for split, share in zip(SPLITS[1:], args.shares()[1:], strict=True):
        endless = args.streaming and not args.max_samples(split)
        if split in splits and (share or args.names(split) or endless):
            unused.append(split)
    if unused:
        console.notice(f"{name}: not using its own {' or '.join(unused)} split.")
    return {split: splits[split] for split in SPLITS if split in splits and split not in unused}


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    """A small file that describes a folder, with these keys in it."""
    try:
        content = json.loads(path.read_bytes())
        return content | {key: content[key] for key in keys}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is missing or damaged ({error}). Make that folder again."
        ) from error


def _saved_files(folder: Path) -> list[Path]:
    files = [
        folder / entry["filename"]
        for entry in read_json(folder / "state.json", "_data_files")["_data_files"]
    ]
    if missing := [file for file in files if not file.is_file()]:
        raise UserError(
            f"{missing[0]} is missing, so {folder} is incomplete. Copy or make it again."
        )
    return files


def _split_name(name: str) -> str | None:
    if mnli := re.search("(validation|test)_(mis)?matched", name):
        return mnli[0]
    words = {_ALIASES.get(word, word) for word in re.findall("[a-z]+", name)}
    return next((split for split in SPLITS if split in words), None)


def _folder(folder: Path) -> dict[str, list[Path]]:
    """Files named train, validation, test and the like become those splits, if there is a train among them."""
    present, skipped = _walk(folder)
    names = [name for name in present if not _NOT_DATA.fullmatch(name.name)]
    tokens = [name for name in names if name.suffix == ".bin"]
    # NanoGPT leaves its input.txt beside the tokens.
    if not (data := tokens or [*filter(file_kind, names)]):
        raise UserError(
            f"{folder} holds no data files: .json, .jsonl, .csv, .tsv, .txt, .parquet, .arrow or .bin."
        )
    indexes = {name.with_suffix(".idx") for name in tokens}
    _note(f"{folder}: not reading", [*sorted(set(present) - set(data) - indexes), *skipped])
    found = [_split_name(str(name).lower()) for name in data]
    splits: dict[str, list[Path]] = {}
    for name, split in zip(data, found, strict=True):
        splits.setdefault(split if split and "train" in found else "train", []).append(
            folder / name
        )
    for split, files in splits.items():
        held = [file.relative_to(folder) for file in files if split != "train"]
        _note(
            f"{folder}: held out by name as its {split} split:",
            held,
            " A glob takes all for training.",
        )
    return splits


def _walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files below a folder, through links too; and what is hidden, broken, unreadable or linked twice."""
    files: list[Path] = []
    skipped: list[Path] = []
    seen = set()
    for root, folders, names in os.walk(
        folder, onerror=lambda e: skipped.append(Path(e.filename)), followlinks=True
    ):
        here = Path(root).relative_to(folder)
        if Path(root).resolve() in seen or here.name.startswith("."):
            skipped.append(here)
            folders.clear()
            continue
        seen.add(Path(root).resolve())
        folders.sort()
        for name in names:
            (files if Path(root, name).is_file() and name[0] != "." else skipped).append(
                here / name
            )
    return sorted(files), sorted(skipped)


def _note(lead: str, paths: list[Path], advice: str = "") -> None:
    if paths:
        more = f" and {len(paths) - 8:,} more" if len(paths) > 8 else ""
        notice_once(f"{lead} {', '.join(map(str, paths[:8]))}{more}.{advice}")


notice_once = functools.cache(console.notice)


def _open(name: str, args: RecordArguments, preference: PreferenceRules | None) -> Source:
    path, config = Path(name), args.dataset_config_name
    is_clone = (path / "README.md").is_file() and re.search(
        rb"(?m)^configs:", (path / "README.md").read_bytes()
    )
    subset = str(path / config) if config and (path / config).is_dir() else None
    files = {} if is_clone else find_files(subset or name)
    is_path = file_kind(path) or is_token_file(path) or ("/" in name and path.parent.is_dir())
    if files or isinstance(name, DatasetName):
        unused = args.changed(
            "dataset_revision", *([] if subset or args.split_glue else ["dataset_config_name"])
        )
        if unused and all(map(is_local, args.data)):
            state = "on this machine" if files else "loaded already"
            raise UserError(f"{unused[0]} is for Hub data sets, and {name} is {state}.")
        source = (
            _from_dataset(name)
            if isinstance(name, DatasetName)
            else _from_files(name, files, args, preference)
        )
    elif is_clone or (re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not is_path):
        source = _from_hub(name, args)
    else:
        raise UserError(
            f"{name}: no such file or folder.{console.nearest(name, map(str, path.parent.glob('*')))}"
        )
    return (
        dataclasses.replace(source, splits=_glue_splits(source, args))
        if args.split_glue
        else source
    )


def _from_dataset(name: DatasetName) -> Source:
    splits: dict[str, _Reader] = {}
    for split, part in name.parts.items():
        # Plain values, not tensors; a transform is kept.
        if part.format["type"] not in (None, "custom"):
            part = part.with_format(None)
        splits[_ALIASES.get(split, str(split))] = functools.partial(
            table_rows, f"{name}, {split}", part
        )
    return Source(name, splits, lambda: [part._fingerprint for part in name.parts.values()])


def _from_files(
    name: str,
    files: dict[str, list[Path]],
    args: RecordArguments,
    preference: PreferenceRules | None,
) -> Source:
    def read(paths: list[Path]) -> Iterator[Located]:
        for path in paths:
            yield from read_file(
                path,
                args,
                known_columns(args, preference),
                lambda value: is_record(value, args, preference),
            )

    readers: dict[str, _Reader] = {
        split: functools.partial(read, paths) for split, paths in files.items()
    }
    return Source(
        name, readers, lambda: {split: [*map(_identify, paths)] for split, paths in files.items()}
    )


def _aligned(pair: list[Path], args: RecordArguments) -> Source:
    names = [name.stem if file_kind(name) else name.name for name in map(unpacked_name, pair)]
    ends = [
        rf"(?i)(?<![a-z]){re.escape(str(language))}$"
        for language in (args.target_lang, args.source_lang)
    ]
    if all(map(re.search, ends, names)):  # the target's file came first
        pair.reverse()
    reader = functools.partial(read_aligned, pair[0], pair[1], args)
    return Source(str(pair[0]), {"train": reader}, lambda: [_identify(path) for path in pair])


def _identify(path: Path) -> list[object]:
    """By content. Past 256 MiB, by its start, size and time, so that starting a run doesn't read the corpus."""
    try:
        with path.open("rb") as file:
            if (stat := path.stat()).st_size > 1 << 28:
                return [
                    str(path),
                    hashlib.sha256(file.read(1 << 24)).hexdigest(),
                    stat.st_size,
                    stat.st_mtime_ns,
                ]
            return [str(path), hashlib.file_digest(file, "sha256").hexdigest()]
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from error


def _from_hub(name: str, args: RecordArguments) -> Source:
    import datasets
    import huggingface_hub

    def failure(error: Exception) -> UserError:
        cause = " ".join(str(error).split())[:400]
        return UserError(
            f"{name} can't be read as a Hub data set, and is no data file on this machine: {cause}"
        )

    revision = args.dataset_revision
    # The library raises many kinds of error, and all are about the name, the network or the files.
    try:
        # Pin the commit: nothing else says when a stream has changed.
        if args.streaming and not Path(name).is_dir():
            revision = huggingface_hub.dataset_info(name, revision=revision, token=args.token).sha
        options = {
            "revision": revision,
            "cache_dir": args.cache_dir,
            "token": args.token,
            "streaming": args.streaming,
        }
        loaded = datasets.load_dataset(
            name, args.dataset_config_name, split=args.dataset_split, **options
        )
    except Exception as error:
        raise failure(error) from error
    parts = {args.dataset_split: loaded} if args.dataset_split else dict(loaded)

    def read(split: str) -> Iterator[Located]:
        try:
            yield from table_rows(f"{name}, {split}", parts[split])
        except Exception as error:
            raise failure(error) from error

    def identity() -> object:
        if Path(name).is_dir():
            return [_identify(file) for files in _folder(Path(name)).values() for file in files]
        return [name, revision, [getattr(part, "_fingerprint", None) for part in parts.values()]]

    names = {split: split if args.dataset_split else _ALIASES.get(split, split) for split in parts}
    return Source(name, {names[split]: functools.partial(read, split) for split in parts}, identity)


def _glue_splits(source: Source, args: RecordArguments) -> dict[str, _Reader]:
    """GLUE's test labels are hidden, so TESS carves a labelled test split out of the others."""
    words = re.findall(
        "[a-z0-9]+", (args.dataset_config_name or source.name).lower().replace("-", "")
    )
    task = next((word for word in reversed(words) if word in _GLUE), None)
    if task is None:
        raise UserError(
            f"--split_glue needs the task as --dataset_config_name: one of {', '.join(_GLUE)}."
        )
    needed = [
        "train",
        *(["validation_mismatched", "validation_matched"] if task == "mnli" else ["validation"]),
    ]
    if missing := [split for split in needed if split not in source.splits]:
        raise UserError(
            f"--split_glue needs a {missing[0]} split, and {source.name} has {', '.join(source.splits)}."
        )
    train, *held = (source.splits[split] for split in needed)
    if task == "mnli":
        return {"train": train, "validation": held[0], "test": held[1]}
    large = task in ("qnli", "qqp", "sst2")

    def part(chosen: bool) -> Iterator[Located]:
        records = list(train() if large else held[0]())
        if large and len(records) <= 1000:
            raise UserError(
                f"--split_glue validates {task} on 1,000 training rows, and there are {len(records)}."
            )
        count = 1000 if large else len(records) // 2
        picks = set(random.Random(args.glue_split_seed).sample(range(len(records)), count))
        return (record for i, record in enumerate(records) if (i in picks) == chosen)

    picked, rest = functools.partial(part, True), functools.partial(part, False)
    return {
        "train": rest if large else train,
        "validation": picked,
        "test": held[0] if large else rest,
    }
