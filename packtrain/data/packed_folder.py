"""Write and open a packed folder: a datasets.DatasetDict of rows, with packtrain.json beside it.

It is written and memory-mapped with Arrow alone, so the datasets library is not needed. Any images
are beside the splits, in the files of image_store.py.
"""

import bisect
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packtrain import cli, console, disk
from packtrain.console import UserError
from packtrain.data import image_store, images
from packtrain.data.data_files import all_files, find_files, read_json
from packtrain.data.image_rows import computed_length
from packtrain.data.rows import Row, Rows
from packtrain.data.span_encoder import Tokenizer, vocabulary_digest
from packtrain.data.token_files import check_ids, scan_ids
from packtrain.data.token_records import TOKEN_MASKS
from packtrain.flags.data import PREFERENCE, ROW_KEYS

if TYPE_CHECKING:
    import pyarrow as pa

MANIFEST = "packtrain.json"
_VERSION = 4  # the newest that can be read
_COLUMN_TYPES = dict.fromkeys(ROW_KEYS, "int32") | {"example_ids": "int64"}
_IMAGES = "image_numbers"  # a column: the images that a row's image tokens stand for, in order
_SHARD = "data-00000-of-00001.arrow"
_SPLIT_FILES = (_SHARD, "state.json", "dataset_info.json")
_INDEX = "dataset_dict.json"
_BATCH_TOKENS = 1 << 19  # about this many are written at a time

Manifest = dict[str, Any]  # empty for rows that something else packed
_Counts = dict[str, Any]  # a split's rows, examples, tokens, supervised tokens and fingerprint


# Writing.


@contextlib.contextmanager
def publishing(folder: Path, overwrite: bool, args: cli.Arguments) -> Iterator[Path]:
    """Yield a temporary folder, whose subfolder `packed` becomes `folder` if all goes well.

    No file that `args` names as an input is replaced.
    """
    _files_to_replace(folder, overwrite, args)  # refuse before the work is done
    with disk.temporary_path(folder) as temporary:
        temporary.mkdir()
        yield temporary
        old = _files_to_replace(folder, overwrite, args)  # another run may have finished meanwhile
        disk.publish(temporary / "packed", folder, replaces=old, last=[_INDEX])
    if old:
        console.say(f"Replaced the old rows in {folder}: {', '.join(old)}")


def _files_to_replace(folder: Path, overwrite: bool, args: cli.Arguments) -> list[str]:
    """The files of the packed folder that is there. Anything else in the way is an error."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return []
    manifest = disk.read_record(folder / MANIFEST, _VERSION, tokenizer=dict, counts=dict)
    if not manifest:
        raise UserError(f"--output_dir {folder} exists and is not a packed folder. Choose another.")
    if not overwrite:
        raise UserError(
            f"{folder} already holds packed data. To replace it, give --overwrite_output_dir."
        )

    edited = []
    for name, fingerprint in manifest.get("files", {}).items():
        if (folder / name).is_file() and disk.fingerprint(folder / name) != fingerprint:
            edited.append(name)
    disk.check_free(folder, edited, [])

    # The manifest names the splits, and each is the same three files.
    names = [f"{split}/{name}" for split in manifest["counts"] for name in _SPLIT_FILES]
    names += [MANIFEST, _INDEX]
    if "images" in manifest:
        names += image_store.FILES
    disk.check_unread([folder / name for name in names], vars(args))
    return names


def write_packed(
    folder: Path, splits: dict[str, Rows], tokenizer: Tokenizer, about: dict[str, object]
) -> None:
    """Write the splits and the manifest. `about` is what else the manifest says."""
    if "images" in about:
        splits, about = _write_images(folder, splits, about)
    counts = {split: _write_split(folder / split, rows) for split, rows in splits.items()}
    (folder / _INDEX).write_text(json.dumps({"splits": list(splits)}))
    files = [name for name in disk.files_in(folder) if name != MANIFEST]
    vocab_size = max(tokenizer.get_vocab().values()) + 1
    manifest = {
        "format_version": _lowest_version(splits, about),
        "tokenizer": {
            "name": tokenizer.name_or_path,
            "size": vocab_size,
            "fingerprint": vocabulary_digest(tokenizer, vocab_size),
        },
        "counts": counts,
        **about,
        "files": {name: disk.fingerprint(folder / name) for name in files},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _write_images(
    folder: Path, splits: dict[str, Rows], about: Manifest
) -> tuple[dict[str, Rows], Manifest]:
    """Copy the rows' images into the folder. Returns the rows as they are stored, and `about`."""
    folder.mkdir(parents=True, exist_ok=True)
    longest_row = 0
    with image_store.Writer(folder, copies_files=True) as store:
        for row in itertools.chain(*splits.values()):
            ids = row["input_ids"]
            numbers = [store.add(image) for image in image_store.references_in(ids)]
            examples = np.split(ids, np.cumsum(row["seq_lengths"])[:-1])
            longest_row = max(longest_row, computed_length(examples) if numbers else len(ids))
    if not store.tokens:  # they were all in splits that are not used
        return splits, {key: value for key, value in about.items() if key != "images"}

    def read(rows: Rows, index: int) -> Row:
        row = rows[index]
        ids = row["input_ids"]
        numbers = [store.add(image) for image in image_store.references_in(ids)]
        return row | {"input_ids": images.plain_ids(ids), _IMAGES: np.array(numbers, np.int64)}

    stored = {}
    for split, rows in splits.items():
        stored[split] = dataclasses.replace(rows, read=functools.partial(read, rows))
    summary = store.summary(range(len(store.tokens)), about["images"]["processor"])
    return stored, about | {"images": {**about["images"], **summary, "longest_row": longest_row}}


def _lowest_version(splits: dict[str, Rows], about: Manifest) -> int:
    """The lowest format version that can hold the rows.

    So only a release that would misread the folder refuses it. Version 2 added preferences,
    version 3 a chosen or rejected side of several examples, and version 4 images.
    """
    if "images" in about:
        return 4
    if not about.get(PREFERENCE):
        return 1
    for row in itertools.chain(*splits.values()):
        sides = np.stack([row["source_ids"], row["example_ids"], row[PREFERENCE]], axis=1)
        continues_side = (sides[1:] == sides[:-1]).all(axis=1)
        if continues_side.any():
            return 3
    return 2


def _write_split(folder: Path, rows: Rows) -> _Counts:
    """Write what Dataset.save_to_disk does, but a few rows at a time and without a second copy."""
    import pyarrow as pa

    types = dict(_COLUMN_TYPES)
    if rows.supervised >= rows.tokens:
        del types["labels"]  # they equal the input ids
    types |= {name: "float64" for name in rows[0] if name not in _COLUMN_TYPES}
    if _IMAGES in types:
        types[_IMAGES] = "int32"
    schema = pa.schema({name: pa.list_(pa.type_for_alias(kind)) for name, kind in types.items()})

    counts = {"rows": len(rows), "examples": 0, "tokens": 0, "supervised": 0}
    batch_size = max(1, _BATCH_TOKENS * len(rows) // rows.tokens)
    stream = iter(rows)
    folder.mkdir(parents=True)
    with pa.OSFile(bytes(folder / _SHARD), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        while batch := list(itertools.islice(stream, batch_size)):
            values = {name: np.concatenate([row[name] for row in batch]) for name in batch[0]}
            arrays = []
            for name, kind in types.items():
                offsets = np.cumsum([0, *(len(row[name]) for row in batch)], dtype=np.int32)
                arrays.append(pa.ListArray.from_arrays(offsets, values[name].astype(kind)))
            writer.write_batch(pa.record_batch(arrays, schema=schema))
            _add_counts(counts, values)

    state: dict[str, object] = {
        "_data_files": [{"filename": _SHARD}],
        "_fingerprint": rows.digest[:16],
        "_split": None,
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
    }
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text("{}")
    return {**counts, "fingerprint": rows.digest}


def _add_counts(counts: dict[str, int], row: Row) -> None:
    counts["examples"] += len(row["seq_lengths"])
    counts["tokens"] += len(row["input_ids"])
    counts["supervised"] += int((row["labels"] != -100).sum())


# Reading.


def _root(name: str) -> Path:
    """The packed folder that has this name, or of which it names a split."""
    folder = Path(name).expanduser()
    return folder.parent if (folder / "state.json").is_file() else folder


def read_manifest(
    name: str, tokenizer: Tokenizer, preference: bool = False, takes_images: bool = False
) -> Manifest:
    """The manifest of a packed folder or of one of its splits. It is empty for any other name.

    A folder of another tokenizer is refused. So are preferences and images, unless asked for.
    """
    folder = Path(name).expanduser()
    path = _root(name) / MANIFEST
    is_ours = disk.read_record(path, _VERSION, counts=dict)
    has_index = path.with_name(_INDEX).is_file()
    if not (path.is_file() and (is_ours or has_index)):  # a user's config may have that name
        return {}
    if not has_index and path.parent == folder:
        raise UserError(f"{folder} has no {_INDEX}, so it is incomplete. Copy or make it again.")

    keys = ("tokenizer", "counts", "options", "sources", "template", "prompts", "stop_token_ids")
    manifest = read_json(path, *keys)
    if manifest.get(PREFERENCE) and not preference:
        raise UserError(
            f"{name} holds preference data, which is for train_dpo.py or pack_data.py --preference."
        )
    if "images" in manifest and not takes_images:
        raise UserError(
            f"{name} is packed with images, which only train.py and train_dpo.py read, as they "
            "were packed. Give the records that it was made from."
        )
    packed_with = manifest["tokenizer"]
    if vocabulary_digest(tokenizer, packed_with["size"]) != packed_with["fingerprint"]:
        raise UserError(
            f"{name} was packed with another tokenizer ({packed_with['name']}), "
            "or with --added_tokens that this run lacks. Use that one, or pack the data again."
        )
    return manifest


def require_preferences(name: str, manifest: Mapping[str, object]) -> None:
    """Refuse tokens that were stored without saying which are chosen and which rejected."""
    if not manifest.get(PREFERENCE):
        raise UserError(
            f"{name} is tokenized, with no preferences. Pack them with pack_data.py --preference."
        )


def holds_rows(name: str) -> bool:
    """Whether this is a save_to_disk folder of packed rows, whatever program packed them."""
    if not any(Path(name, marker).expanduser().is_file() for marker in ("state.json", _INDEX)):
        return False
    shards = [path for path in all_files(name) if path.suffix == ".arrow"]
    batches = _map_batches(shards[0], limit=1) if shards else []
    if not batches:
        return False
    columns = set(batches[0].schema.names)
    return {"input_ids", "seq_lengths"} <= columns and columns.isdisjoint(TOKEN_MASKS)


def open_images(name: str, manifest: Manifest, processor: images.Processor) -> image_store.Reader:
    """The folder's images, if they are whole and were packed for this processor."""
    if manifest["images"]["processor"] != processor.identity:
        max_pixels = manifest["images"]["max_pixels"]
        size = f"--max_pixels {max_pixels}" if max_pixels else "no --max_pixels"
        raise UserError(
            f"{name} was packed with other settings for images: those of "
            f"{manifest['tokenizer']['name']} with {size}. Use those, or pack the data again."
        )
    folder = _root(name)
    for file in image_store.FILES:
        path = folder / file
        if not path.is_file() or disk.fingerprint(path) != manifest["files"].get(file):
            raise UserError(f"{path} is missing, cut off or changed. Copy or make it again.")
    return image_store.Reader(folder, processor)


def open_packed(
    name: str,
    manifest: Manifest,
    source: int,
    vocab_size: int,
    extra_columns: Sequence[str] = (),
    store: image_store.Reader | None = None,
) -> tuple[dict[str, Rows], int]:
    """The folder's rows by split, and the length of the longest.

    Their source_ids count from `source`. `extra_columns` names numeric columns to read as well.
    `store` has the folder's images, if it has any.
    """
    numeric = [*extra_columns, PREFERENCE] if manifest.get(PREFERENCE) else extra_columns
    if store:
        numeric = [*numeric, _IMAGES]
    splits: dict[str, Rows] = {}
    longest = 0
    token_blocks = []
    for split, paths in find_files(name).items():
        where = str(paths[0].parent) if paths else name
        batches = [batch for path in paths for batch in _map_batches(path) if len(batch)]
        if batches and not splits:
            _notice_unread(name, batches[0], numeric)
        stored = _StoredSplit(batches, where, numeric, source, vocab_size, bool(manifest), store)
        counts = _stated_counts(stored, manifest, extra_columns) if manifest else stored.count()
        if not batches:
            continue

        sizes = [counts[key] for key in ("examples", "tokens", "supervised", "fingerprint")]
        splits[split] = Rows(stored.row_count, stored.read, *sizes)
        for batch in stored.batches:
            ids = batch["input_ids"]
            longest = max(longest, int(np.diff(ids.offsets).max()))
            token_blocks.append((where, ids.values.view))
    scan_ids(token_blocks, vocab_size)
    # Written out, a row whose examples share an image is longer than the room that it takes.
    return splits, manifest["images"]["longest_row"] if store else longest


def _map_batches(path: Path, limit: int | None = None) -> list["pa.RecordBatch"]:
    import pyarrow as pa

    try:
        return list(itertools.islice(pa.ipc.open_stream(pa.memory_map(bytes(path))), limit))
    except (OSError, pa.ArrowException) as error:
        raise UserError(
            f"{path} is cut off or damaged ({error}). Copy or make it again."
        ) from error


def _notice_unread(name: str, batch: "pa.RecordBatch", numeric: Sequence[str]) -> None:
    """Name the columns that are left out. Rows never become records, whose reader would do that."""
    for column in batch.schema.names:
        if column not in _COLUMN_TYPES and column not in numeric:
            console.notice(f"{name}: unread key {column!r} in every row")


class _ListColumn(NamedTuple):
    """An Arrow column of lists, as views of the memory map."""

    offsets: np.ndarray  # row i is values[offsets[i] : offsets[i + 1]]
    values: np.ndarray


def _view_columns(
    batch: "pa.RecordBatch", where: str, numeric: Sequence[str]
) -> dict[str, _ListColumn]:
    import pyarrow as pa

    for name in numeric:
        if name not in batch.schema.names:
            raise UserError(
                f"{where} has no column {name!r}. "
                f"Pack it again with --extra_columns {' '.join(numeric)}."
            )
    names = [name for name in (*_COLUMN_TYPES, *numeric) if name in batch.schema.names]
    columns = {}
    try:
        for name in names:
            column = batch[name]
            if not hasattr(column, "offsets"):  # lists of a fixed size
                column = column.cast(pa.list_(column.type.value_type))
            columns[name] = _ListColumn(column.offsets.to_numpy(), column.values.to_numpy())
    except (AttributeError, ValueError, NotImplementedError) as error:
        raise UserError(
            f"{where}: each of {', '.join(names)} must hold lists of numbers, with no nulls."
        ) from error
    return columns


class _StoredSplit:
    """Reads one split's rows from its Arrow batches, and checks each as it is read."""

    def __init__(
        self,
        batches: list["pa.RecordBatch"],
        where: str,
        numeric: Sequence[str],
        source: int,
        vocab_size: int,
        has_manifest: bool,
        store: image_store.Reader | None,
    ) -> None:
        self.batches = [_view_columns(batch, where, numeric) for batch in batches]
        self.first_rows = [0, *itertools.accumulate(len(batch) for batch in batches)]
        self.row_count = self.first_rows[-1]
        self.where = where
        self.source = source
        self.vocab_size = vocab_size
        self.has_manifest = has_manifest
        self.store = store

    def read(self, index: int) -> Row:
        batch = bisect.bisect_right(self.first_rows, index) - 1
        i = index - self.first_rows[batch]
        row = {}
        for name, (offsets, values) in self.batches[batch].items():
            dtype = np.int64 if name in _COLUMN_TYPES else np.float64
            row[name] = values[offsets[i] : offsets[i + 1]].astype(dtype)
        if "labels" not in row:
            row["labels"] = row["input_ids"].copy()
        image_numbers = row.pop(_IMAGES).astype(np.int64).tolist() if self.store else []
        _check_row(row, self.vocab_size, f"{self.where}, row {index + 1}")
        if self.store:
            row["input_ids"] = self.store.keyed_ids(row["input_ids"], image_numbers)

        lengths = row["seq_lengths"]
        if "example_ids" not in row:
            row["example_ids"] = (index << 24) + np.arange(len(lengths))
        # Only a manifest names a folder's own sources. Without one, it is a single source.
        own_sources = row["source_ids"] if self.has_manifest else np.zeros_like(lengths)
        row["source_ids"] = self.source + own_sources
        return row

    def count(self) -> _Counts:
        """Read every row to count it, for a folder that has no manifest to give the counts."""
        counts = {"rows": self.row_count, "examples": 0, "tokens": 0, "supervised": 0}
        digest = hashlib.sha256()
        for row in map(self.read, range(self.row_count)):
            for name in _COLUMN_TYPES | row:  # in a fixed order, with the numeric columns last
                digest.update(row[name].tobytes())
            _add_counts(counts, row)
        return {**counts, "fingerprint": digest.hexdigest()}


def _check_row(row: Row, vocab_size: int, where: str) -> None:
    ids = row["input_ids"]
    labels = row["labels"]
    lengths = row["seq_lengths"]
    check_ids(ids, vocab_size, where)
    if lengths.sum() != len(ids) or not len(ids) or lengths.min() < 1:
        raise UserError(
            f"{where}: seq_lengths must be positive and sum to the row's {len(ids)} tokens."
        )
    if len(labels) != len(ids) or ((labels != ids) & (labels != -100)).any():
        raise UserError(
            f"{where}: each label must be -100 or equal its input id. "
            "Don't shift labels: training does."
        )
    for name in row.keys() - _COLUMN_TYPES:
        if len(row[name]) != len(lengths) or not np.isfinite(row[name]).all():
            raise UserError(
                f"{where}: {name!r} must hold a finite number "
                f"for each of its {len(lengths)} examples."
            )


def _stated_counts(
    stored: _StoredSplit, manifest: Manifest, extra_columns: Sequence[str]
) -> _Counts:
    """The manifest's counts for a split, checked against its number of rows."""
    counts = manifest["counts"].get(Path(stored.where).name, {"rows": 0})
    if counts["rows"] != stored.row_count:
        raise UserError(
            f"{stored.where} is cut off or changed: "
            f"it has {stored.row_count:,} rows, not {counts['rows']:,}."
        )
    if list(extra_columns) == manifest["options"].get("extra_columns", []):
        return counts
    # With other columns than were packed, this is other data, and needs another fingerprint.
    fingerprint = hashlib.sha256(f"{counts}{extra_columns}".encode()).hexdigest()
    return counts | {"fingerprint": fingerprint}
