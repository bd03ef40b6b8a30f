"""Find what --data names, and open it as streams of records by split.

A name may be a file, a glob, a folder, a Hub data set, or a datasets.Dataset that is loaded.
A name's role is the split whose flag gave it: train for --data, validation for --validation_file.
"""

import copy
import dataclasses
import functools
import glob
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from packtrain import console, disk
from packtrain.console import UserError
from packtrain.data import image_files, scored_lines, split_column, split_names
from packtrain.data.class_ids import names_in_features, with_class_ids
from packtrain.data.glue import Reader, glue_splits
from packtrain.data.labelled_records import RecordReader
from packtrain.data.preference_records import PreferenceRules, pairs_by_reward, states_preference
from packtrain.data.readers import (
    file_kind,
    name_without_compression,
    read_aligned,
    read_file,
    table_rows,
)
from packtrain.data.records import Json, Located
from packtrain.data.schemas import is_record, known_columns
from packtrain.data.split_names import usual_name
from packtrain.data.token_files import is_token_file
from packtrain.flags.data import SPLITS, DataArguments, DatasetName, RecordArguments
from packtrain.flags.labels import LabelColumnArguments

if TYPE_CHECKING:
    import datasets

_Split = TypeVar("_Split")
_Args = TypeVar("_Args", bound=RecordArguments)
_ALL = "all"  # as --dataset_split, and as in the datasets library: every split together
_NOT_DATA = re.compile(
    r"(?i)(readme|license|licence)(\..*)?|(dataset_infos?|dataset_dict|state|packtrain)\.json"
    r"|.*\.metrics\.json"  # generate.py's scores
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_HASHED_WHOLE = 1 << 28  # bytes; of a larger file only the start is hashed
_HASHED_START = 1 << 24

notice_once = functools.cache(console.notice)


@dataclasses.dataclass
class Source:
    """One entry of --data, as records."""

    name: str
    splits: dict[str, Reader]
    identity: Callable[[], object]  # changes when the data does; for the cache's key


def open_sources(
    names: list[str], args: RecordArguments, preference: PreferenceRules | None = None
) -> list[Source]:
    """A source for each name, or for each two names if they are line-aligned translations."""
    if not names:
        raise UserError("Give --data: files, folders, globs or a Hub data set.")
    _check_text_flags(names, args)
    paths = [Path(name) for name in names]
    if args.source_lang and all(path.is_file() and _is_text_file(path) for path in paths):
        if len(paths) % 2:
            raise UserError(
                "Line-aligned text files come in pairs: the source's file, then the target's."
            )
        pairs = zip(paths[::2], paths[1::2], strict=True)
        return [_from_aligned_files(first, second, args) for first, second in pairs]

    sources = []
    for name in names:
        source = _open(name, args, preference)
        if args.split_glue:
            source.splits = glue_splits(source.name, source.splits, args)
        elif (
            list(source.splits) == ["train"] and args.dataset_split != _ALL and not args.old_reading
        ):
            source.splits = split_column.divide(source.name, source.splits["train"], args.streaming)
        sources.append(source)
    if preference and pairs_by_reward(args, preference):
        _pair_scored_lines(sources)
    return sources


def _pair_scored_lines(sources: list[Source]) -> None:
    """Have each split give generate.py's scored lines as pairs, made across all the sources."""
    for split in {split for source in sources for split in source.splits}:
        holders = [source for source in sources if split in source.splits]
        readers = [source.splits[split] for source in holders]
        paired = scored_lines.paired(readers, states_preference)
        for source, reader in zip(holders, paired, strict=True):
            source.splits[split] = reader


def _is_text_file(path: Path) -> bool:
    return file_kind(path) in ("text", None)


def _check_text_flags(names: list[str], args: RecordArguments) -> None:
    """Refuse the flags that divide text files, if there is none."""
    flags = args.changed("line_by_line", "by_paragraph")
    if not flags:
        return
    for name in {*args.data, *names}:
        if any(map(_is_text_file, all_files(name))):
            return
    raise UserError(
        f"{flags[0]} is for text files. Each record of {names[0]} is a document already."
    )


# Choosing splits.


def for_role(args: _Args, names: list[str], role: str) -> _Args:
    """The flags for reading `names`. Those that describe --data don't hold for held-out files."""
    if role == "train":
        return args
    args = args.with_values(dataset_split=None, split_glue=False)
    if all(map(_is_local, names)):
        args = args.with_values(dataset_config_name=None, dataset_revision=None)
    return args


def choose_split(splits: dict[str, _Split], name: str, wanted: str) -> _Split:
    """The split that is called `wanted`, or by the usual name that it is an alias of."""
    for spelling in (wanted, usual_name(wanted)):
        if spelling in splits:
            return splits[spelling]
    if wanted == _ALL and len(splits) == 1:
        [only] = splits.values()
        return only
    raise _no_such_split(splits, name, wanted)


def check_listed_files(args: DataArguments) -> None:
    """Refuse a --data that lists held-out files among others, unless the flags say to use all."""
    if args.dataset_split or args.old_reading or args.only_evaluates:
        return
    paths = [Path(name) for name in args.data if not isinstance(name, DatasetName)]
    split_names.refuse_held_out_among([path for path in paths if path.is_file()])


def used_splits(
    splits: dict[str, _Split], name: str, role: str, args: DataArguments
) -> dict[str, _Split]:
    """Those of a source's own splits that the run uses, under the names that it uses them by."""
    if role != "train":
        return {role: _split_for_role(splits, name, role)}
    if args.dataset_split:
        return {"train": choose_split(splits, name, args.dataset_split)}
    if "train" not in splits and not args.only_evaluates:
        raise _no_such_split(splits, name, "train")

    unused = [split for split in splits if split not in SPLITS]
    for split, share in zip(SPLITS[1:], args.shares()[1:], strict=True):
        is_replaced = share or args.names(split)
        is_endless = args.streaming and not args.max_samples(split)
        if split in splits and (is_replaced or is_endless):
            unused.append(split)
    if unused:
        console.notice(f"{name}: not using its own {' or '.join(unused)} split.")
    return {split: splits[split] for split in SPLITS if split in splits and split not in unused}


def _split_for_role(splits: dict[str, _Split], name: str, role: str) -> _Split:
    """What to use of a source that --validation_file or --test_file names."""
    if len(splits) == 1:
        [only] = splits.values()
        return only
    if role not in splits and "train" not in splits:
        raise UserError(f"{name} has no {role} split, only {', '.join(splits)}. Name the files.")
    split = role if role in splits else "train"
    console.notice(f"{name}: using only its {split} split as --{role}_file.")
    return splits[split]


def _no_such_split(splits: dict[str, _Split], name: str, wanted: str) -> UserError:
    return UserError(
        f"{name} has no {wanted} split, only {', '.join(splits)}. Choose one with --dataset_split."
    )


# Finding files.


def find_files(name: str, args: RecordArguments | None = None) -> dict[str, list[Path]]:
    """The files that a name stands for, by split. There are none if it is not on this machine.

    The files of a folder or a glob are divided by their names, unless --dataset_split is all.
    """
    if args and args.old_reading:
        return _find(name, split_names.divide_as_before)
    if args and args.dataset_split == _ALL:
        files = all_files(name)
        return {"train": files} if files else {}
    return _find(name, split_names.divide)


def all_files(name: str) -> list[Path]:
    """The files that a name stands for, of all its splits."""
    splits = _find(name, split_names.keep_together)
    return [path for paths in splits.values() for path in paths]


def _find(name: str, divide: split_names.Divide) -> dict[str, list[Path]]:
    if isinstance(name, DatasetName):
        return {}
    path = Path(name).expanduser()
    if path.is_file():
        return {"train": [path]}
    if (path / "dataset_dict.json").is_file():
        splits = read_json(path / "dataset_dict.json", "splits")["splits"]
        return {usual_name(split): _saved_files(path / split) for split in splits}
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return {"train": _saved_files(path)}
    if path.is_dir():
        return divide(path, _folder_files(path), "")
    if path.exists():
        raise UserError(
            f"{name} is a pipe or a device, and data is read more than once. Save it to a file."
        )
    if Path(f"{path}.bin").is_file():  # Megatron's prefix
        return {"train": [Path(f"{path}.bin")]}
    return _glob_splits(name, path, divide)


def _is_local(name: str) -> bool:
    return isinstance(name, DatasetName) or bool(_find(name, split_names.keep_together))


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    """Read a small file that describes a folder, and check that it has these keys."""
    try:
        content = json.loads(path.read_bytes())
        required = {key: content[key] for key in keys}  # a missing key raises here
        return content | required
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is missing or damaged ({error}). Make that folder again."
        ) from error


def _saved_files(folder: Path) -> list[Path]:
    """The Arrow files of a folder that Dataset.save_to_disk wrote."""
    state = read_json(folder / "state.json", "_data_files")
    files = [folder / entry["filename"] for entry in state["_data_files"]]
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing, so {folder} is incomplete. Copy or make it again.")
    return files


def _glob_splits(name: str, pattern: Path, divide: split_names.Divide) -> dict[str, list[Path]]:
    """The files that a glob matches, by split. If it matches only folders, they are their files."""
    matches = [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]
    wanted = [match for match in matches if match.exists() and not _NOT_DATA.fullmatch(match.name)]
    files = [match for match in wanted if match.is_file()]
    if not files:
        is_old = divide is split_names.divide_as_before
        for folder in wanted:
            splits = _find(str(folder), divide if is_old else split_names.keep_together)
            for split, paths in splits.items():
                matches += paths
                if split == "train" or (split in SPLITS and not is_old):
                    files += paths

    read = set(files)
    for file in files:
        read.update(file.parents)
    _notice_paths(f"{name}: not reading", [match for match in matches if match not in read])
    if not files:
        return {}
    folder = next(parent for parent in pattern.parents if not glob.has_magic(str(parent)))
    return divide(folder, files, str(pattern.relative_to(folder)))


def _folder_files(folder: Path) -> list[Path]:
    """The data files below a folder. A notice names the others."""
    present, skipped = disk.walk(folder)
    names = [name for name in present if not _NOT_DATA.fullmatch(name.name)]
    # Token files win, since nanoGPT leaves its input.txt beside them.
    token_files = [name for name in names if name.suffix == ".bin"]
    data = token_files or [name for name in names if file_kind(name)]
    if not data:
        raise UserError(
            f"{folder} holds no data files: "
            ".json, .jsonl, .csv, .tsv, .txt, .parquet, .arrow or .bin."
        )
    indexes = {name.with_suffix(".idx") for name in token_files}
    unread = sorted(set(present) - set(data) - indexes)
    pictures = {name for name in unread if name.suffix.lower() in image_files.SUFFIXES}
    if pictures:
        count = console.counted(len(pictures), "image file")
        notice_once(f"{folder} has {count}. Only those that its records name are read.")
    others = [name for name in unread if name not in pictures]
    _notice_paths(f"{folder}: not reading", others + skipped)
    return [folder / name for name in data]


def _notice_paths(lead: str, paths: list[Path]) -> None:
    if paths:
        notice_once(f"{lead} {split_names.first_few(paths)}.")


# Opening one source.


def _open(name: str, args: RecordArguments, preference: PreferenceRules | None) -> Source:
    """Decide whether a name is a loaded data set, files, or a Hub data set, and open it."""
    path = Path(name)
    if isinstance(name, DatasetName):
        _refuse_hub_flags(name, "loaded already", args, uses_config=False)
        return _from_dataset(name)
    if _is_hub_clone(path):
        return _from_hub(name, args)

    config = args.dataset_config_name
    config_folder = path / config if config and (path / config).is_dir() else None
    files = find_files(str(config_folder) if config_folder else name, args)
    if files:
        _refuse_hub_flags(name, "on this machine", args, uses_config=bool(config_folder))
        return _from_files(name, files, args, preference)

    is_path = file_kind(path) or is_token_file(path) or ("/" in name and path.parent.is_dir())
    if _HUB_NAME.fullmatch(name) and not is_path:
        return _from_hub(name, args)
    hint = console.nearest(name, map(str, path.parent.glob("*")))
    raise UserError(f"{name}: no such file or folder.{hint}")


def _is_hub_clone(folder: Path) -> bool:
    """Whether the folder has a data set card with configs, which the datasets library reads."""
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"(?m)^configs:", card.read_bytes()))


def _refuse_hub_flags(name: str, state: str, args: RecordArguments, uses_config: bool) -> None:
    """Refuse the flags that choose from the Hub, if nothing comes from there."""
    unused = args.changed("dataset_revision")
    if not (uses_config or args.split_glue):
        unused += args.changed("dataset_config_name")
    if unused and all(map(_is_local, args.data)):
        raise UserError(f"{unused[0]} is for Hub data sets, and {name} is {state}.")


def _from_dataset(name: DatasetName) -> Source:
    splits: dict[str, Reader] = {}
    for split, dataset in name.parts.items():
        # Read plain values, not tensors. A custom transform is kept.
        if dataset.format["type"] not in (None, "custom"):
            dataset = dataset.with_format(None)
        splits[usual_name(split)] = functools.partial(_dataset_rows, f"{name}, {split}", dataset)
    return Source(name, splits, lambda: [dataset._fingerprint for dataset in name.parts.values()])


def _dataset_rows(name: str, dataset: "datasets.Dataset") -> Iterator[Located]:
    features = dataset.features.to_dict() if dataset.features else {}  # a stream may not know them
    return table_rows(name, with_class_ids(_undecoded(dataset), names_in_features(features)))


def _undecoded(dataset: "datasets.Dataset") -> "datasets.Dataset":
    """The data set, giving each image as its bytes and path, as a Parquet file does."""
    if "Image(" not in repr(dataset.features):
        return dataset
    if hasattr(dataset, "decode"):  # a stream
        return dataset.decode(False)
    if dataset.format["type"] == "custom":  # its transform expects pictures
        return dataset
    undecoded = copy.deepcopy(dataset)  # this shares the table
    features = list(undecoded.info.features.values())
    while features:
        feature = features.pop()
        if isinstance(feature, dict):
            features += feature.values()
        elif hasattr(feature, "feature"):  # a list
            features.append(feature.feature)
        elif type(feature).__name__ == "Image":
            feature.decode = False
    return undecoded


def _from_files(
    name: str,
    files: dict[str, list[Path]],
    args: RecordArguments,
    preference: PreferenceRules | None,
) -> Source:
    columns = known_columns(args, preference)
    recognises: Callable[[Json], bool] = functools.partial(
        is_record, args=args, preference=preference
    )
    if isinstance(args, LabelColumnArguments) and args.schema == "labelled":
        reader = RecordReader(args)
        columns = reader.known_columns()
        recognises = reader.is_record

    def read(paths: list[Path]) -> Iterator[Located]:
        for path in paths:
            yield from read_file(path, args, columns, recognises)

    def identity() -> object:
        return {split: [_identify(path) for path in paths] for split, paths in files.items()}

    splits: dict[str, Reader] = {}
    for split, paths in files.items():
        splits[split] = functools.partial(read, paths)
    return Source(name, splits, identity)


def _from_aligned_files(source: Path, target: Path, args: RecordArguments) -> Source:
    """Two text files whose lines translate each other. Their names may say that they're swapped."""
    if _is_named_for(source, args.target_lang) and _is_named_for(target, args.source_lang):
        source, target = target, source
    read = functools.partial(read_aligned, source, target, args)
    return Source(str(source), {"train": read}, lambda: [_identify(source), _identify(target)])


def _is_named_for(path: Path, language: str | None) -> bool:
    """Whether the file's name ends with the language, as news.en and news_en.txt.gz do."""
    unpacked = name_without_compression(path)
    name = unpacked.stem if file_kind(unpacked) else unpacked.name
    return bool(re.search(rf"(?i)(?<![a-z]){re.escape(str(language))}$", name))


def _identify(path: Path) -> list[object]:
    """What changes when a file does: a hash of its content.

    For a large file it is its start, size and time, so that starting a run doesn't read the corpus.
    """
    try:
        with path.open("rb") as file:
            stat = path.stat()
            if stat.st_size <= _HASHED_WHOLE:
                return [str(path), hashlib.file_digest(file, "sha256").hexdigest()]
            start = hashlib.sha256(file.read(_HASHED_START)).hexdigest()
            return [str(path), start, stat.st_size, stat.st_mtime_ns]
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from error


def _from_hub(name: str, args: RecordArguments) -> Source:
    """A Hub data set, or a clone of one, through the datasets library."""
    import datasets
    import huggingface_hub

    revision = args.dataset_revision
    # The library raises many kinds of error, and all are about the name, the network or the files.
    try:
        if args.streaming and not Path(name).is_dir():
            # Pin the commit: nothing else says when a stream has changed.
            revision = huggingface_hub.dataset_info(name, revision=revision, token=args.token).sha
        loaded = datasets.load_dataset(
            name,
            args.dataset_config_name,
            split=args.dataset_split,
            revision=revision,
            cache_dir=args.cache_dir,
            token=args.token,
            streaming=args.streaming,
        )
    except Exception as error:
        raise _hub_error(name, error) from error
    parts = {args.dataset_split: loaded} if args.dataset_split else dict(loaded)

    def read(split: str) -> Iterator[Located]:
        try:
            yield from _dataset_rows(f"{name}, {split}", parts[split])
        except Exception as error:
            raise _hub_error(name, error) from error

    def identity() -> object:
        if Path(name).is_dir():
            return [_identify(path) for path in _folder_files(Path(name))]
        # A stream has no fingerprint.
        return [name, revision, [getattr(part, "_fingerprint", None) for part in parts.values()]]

    splits: dict[str, Reader] = {}
    for split in parts:
        used_as = split if args.dataset_split else usual_name(split)
        splits[used_as] = functools.partial(read, split)
    return Source(name, splits, identity)


def _hub_error(name: str, error: Exception) -> UserError:
    cause = " ".join(str(error).split())[:400]
    return UserError(
        f"{name} can't be read as a Hub data set, and is no data file on this machine: {cause}"
    )
