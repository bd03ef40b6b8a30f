"""Open the cache of tokenized data, and read its rows.

A cache folder is named by a hash of all that decides its content. If it is missing or stale,
cache_building.py makes it, and that file describes what it holds.
"""

import dataclasses
import functools
import hashlib
import importlib
import inspect
import json
import re
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from packtrain import disk
from packtrain.console import UserError
from packtrain.data import cache_building, image_store
from packtrain.data.cache_building import NumberedSources, Report
from packtrain.data.outcomes import digest
from packtrain.data.rows import Row, Rows
from packtrain.data.span_encoder import unmark
from packtrain.data.tokenization_config import TokenizationConfig
from packtrain.flags.data import PREFERENCE, DataArguments, RecordArguments
from packtrain.flags.labels import LABEL, MARGIN, TOKEN_TYPES

# The code of every other module in this folder decides the cached tokens.
_NOT_CACHED = (
    "__init__",
    "batches",
    "episode_records",
    "labelled_data",
    "mixing",
    "opened_data",
    "packed_folder",
    "prompt_format",
    "prompt_rendering",
    "prompts",
    "reply_stream",
    "sources",
    "template_sequels",
    "token_files",
)
_CODE = sorted(path for path in Path(__file__).parent.glob("*.py") if path.stem not in _NOT_CACHED)


class Part(NamedTuple):
    """Rows of one split. Sources that are packed together share a part, with the source 0."""

    split: str
    source: int
    rows: Rows


def open_cached(
    sources: NumberedSources, config: TokenizationConfig, root: Path
) -> tuple[list[Part], Report, image_store.Reader | None]:
    """The rows of these sources and any images, from a cache under `root`, made if need be."""
    folder = root / _key(sources, config)
    try:
        # One process builds. The others wait on the lock, however long it takes.
        with disk.writing(root), filelock.FileLock(f"{folder}.lock"):
            if not _is_usable(folder, sources, config):
                stale = ["report.json", image_store.STAMPS, *cache_building.ARRAYS]
                disk.delete(folder, stale)  # make room
                with disk.temporary_path(folder) as temporary:
                    temporary.mkdir()
                    cache_building.build(sources, config, temporary)
                    disk.publish(temporary, folder, last=["report.json"])
    except disk.WriteError as error:
        raise UserError(f"{error} --cache_dir says where.") from error

    report: Report = json.loads((folder / "report.json").read_text())
    store = image_store.Reader(folder, config.images.processor) if report["images"] else None
    reader = _RowReader(folder, config, store)
    parts = []
    for split, source, first, count, examples, tokens, supervised, content in report["parts"]:
        read = functools.partial(reader.read, first)
        parts.append(Part(split, source, Rows(count, read, examples, tokens, supervised, content)))
    return parts, report, store


def _is_usable(folder: Path, sources: NumberedSources, config: TokenizationConfig) -> bool:
    """Whether the folder is whole, and any images would be read now as they were then."""
    report = disk.read_record(folder / "report.json", checks=dict)
    if report is None or report["checks"] != cache_building.fingerprints(folder):
        return False
    then = report["image_reading"]
    if then is None:
        return True
    now = cache_building.current_image_reading(sources, config, has_images=bool(then["processor"]))
    return now == then and image_store.are_unchanged(folder)


class _RowReader:
    """Assembles rows from the memory-mapped arrays."""

    def __init__(
        self, folder: Path, config: TokenizationConfig, store: image_store.Reader | None
    ) -> None:
        self.folder = folder
        self.store = store
        self.extra_columns = config.args.extra_columns
        self.labelling = config.labelling
        self.tokens = np.memmap(folder / "tokens", np.int32, "r").view(np.ndarray)
        self.entries = np.memmap(folder / "examples", cache_building.entry_type(config), "r").view(
            np.ndarray
        )
        self.edges = np.memmap(folder / "rows", np.int64, "r").view(np.ndarray)

    def read(self, first: int, index: int) -> Row:
        """Row `index` of the part that starts at row `first`."""
        entries = self.entries[self.edges[first + index] : self.edges[first + index + 1]]
        examples = self._slices(entries["start"], entries["length"])
        if not examples or self._digests(examples, entries) != entries["digest"].tolist():
            raise self._damaged()
        ids, labels = unmark(np.concatenate(examples))
        if self.store:
            numbers = [
                one
                for entry in entries
                for one in cache_building.image_numbers_of(self.tokens, entry)
            ]
            ids = self.store.keyed_ids(ids, numbers)
        by_example = {
            "seq_lengths": entries["length"].astype(np.int64),
            "example_ids": entries["id"].astype(np.int64),
            "source_ids": entries["source"].astype(np.int64),
        }
        by_example.update(zip(self.extra_columns, entries["numbers"].T.copy(), strict=False))
        by_token = {"input_ids": ids, "labels": labels}
        has_sides = entries["members"].any()
        if self.labelling:
            by_example[MARGIN if has_sides else LABEL] = entries["numbers"][:, -1].copy()
        if self.labelling and self.labelling.encoder.has_token_types:
            # They follow the record's tokens and the lengths of its sides.
            starts = entries["start"] + entries["length"] + entries["members"]
            token_types = self._slices(starts, entries["length"])
            by_token[TOKEN_TYPES] = np.concatenate(token_types).astype(np.int64)
        if has_sides:
            by_example = self._unfold_sides(by_example, entries, len(ids))
        return by_token | by_example

    def _digests(self, examples: list[np.ndarray], entries: np.ndarray) -> list[int]:
        if not self.store:
            return [digest(tokens) for tokens in examples]
        digests = []
        for tokens, entry in zip(examples, entries, strict=True):
            own = map(self.store.image, cache_building.image_numbers_of(self.tokens, entry))
            digests.append(
                cache_building.example_digest(tokens, [file for one in own for file in one.files])
            )
        return digests

    def _unfold_sides(self, columns: Row, entries: np.ndarray, row_length: int) -> Row:
        """Give each example of a preference record its own values. They share an id and numbers."""
        # Their lengths follow the record's tokens, and are negative for the rejected ones.
        stored = self._slices(entries["start"] + entries["length"], entries["members"])
        lengths = np.concatenate(stored).astype(np.int64)
        if np.abs(lengths).sum() != row_length:
            raise self._damaged()
        columns = {name: values.repeat(entries["members"]) for name, values in columns.items()}
        columns["seq_lengths"] = np.abs(lengths)
        columns[PREFERENCE] = np.sign(lengths).astype(np.float64)
        return columns

    def _slices(self, starts: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        spans = zip(starts.tolist(), lengths.tolist(), strict=True)
        return [self.tokens[start : start + length] for start, length in spans]

    def _damaged(self) -> UserError:
        return UserError(
            f"The cached tokens in {self.folder} are damaged. "
            "Delete that folder, and they are made again."
        )


# The key.


def _key(sources: NumberedSources, config: TokenizationConfig) -> str:
    """A hash of all that decides the cached rows."""
    args = config.args
    options = {name: getattr(args, name) for name in _keyed_flags(args)}
    options["data_weights"] = bool(args.data_weights)  # they only keep the sources' rows apart
    options["old_reading"] = args.old_reading
    options["only_evaluates"] = args.only_evaluates  # then copies may stay
    options["takes_images"] = args.takes_images
    options["max_seq_length"] = None  # the config has the lengths that are used
    options["split_seed"] = args.seed_of_split if args.split else None

    encoder = config.encoder
    if encoder.plain:
        vocabulary = encoder.plain.to_str()
    else:
        vocabulary = repr(sorted(encoder.tokenizer.get_vocab().items()))
    special_tokens = sorted(encoder.tokenizer.special_tokens_map.items())

    # The code is part of the key, so that a fork's edit to a reader or template takes effect.
    parts = [
        cache_building.VERSION,
        _code(),
        options,
        config.identity(),
        config.template.identity(),
    ]
    parts += [vocabulary, encoder.start, special_tokens]
    parts += [(number, list(source.splits), source.identity()) for number, source in sources]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _code() -> list[str]:
    return [path.read_text(encoding="utf-8") for path in _CODE]


def _keyed_flags(args: DataArguments) -> list[str]:
    """The data's flags, those that a fork reads, and any with metadata={"changes_tokens": True}."""
    names = {*inspect.get_annotations(RecordArguments), *inspect.get_annotations(DataArguments)}
    names.remove("preprocessing_num_workers")
    names |= _read_by_a_fork(args)
    for field in dataclasses.fields(args):
        if field.metadata.get("changes_tokens"):
            names.add(field.name)
    return sorted(names)


def _read_by_a_fork(args: DataArguments) -> set[str]:
    """The script's own flags that may change tokens.

    Those are the ones that an edited reader names, or all if the script has replaced a reader.
    """
    data_flags = {field.name for field in dataclasses.fields(DataArguments)}
    script_flags = {field.name for field in dataclasses.fields(args)} - data_flags
    if _has_patched_a_reader(type(args).__module__):
        return script_flags
    named = re.findall(r"""args(?:\.|, ["'])(\w+)""", "".join(_code()))
    return script_flags.intersection(named)


def _has_patched_a_reader(script: str) -> bool:
    """Whether a module or class that makes tokens holds a function from the module `script`."""
    members: list[object] = []
    for name in ["sources", *(path.stem for path in _CODE)]:
        module = importlib.import_module(f"packtrain.data.{name}")
        for member in vars(module).values():
            members.append(member)
            if isinstance(member, type):
                members += vars(member).values()
    functions = filter(callable, members)
    return any(getattr(function, "__module__", None) == script for function in functions)
