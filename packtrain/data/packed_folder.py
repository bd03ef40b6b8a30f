"""The packed folder: a datasets.DatasetDict of rows, with packtrain.json beside it. Written and mapped with Arrow."""

import bisect
import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from packtrain import cli, console, disk
from packtrain.console import UserError
from packtrain.data.data_files import find_files, read_json
from packtrain.data.rows import Row, Rows
from packtrain.data.schemas import TOKEN_MASKS
from packtrain.data.span_encoder import Tokenizer, vocabulary_digest
from packtrain.data.token_files import check_ids, scan_ids
from packtrain.flags.data import PREFERENCE, ROW_KEYS

if TYPE_CHECKING:
    import pyarrow as pa


MANIFEST = "packtrain.json"
# A folder has the lowest version that can hold it, so that only a release which would misread it refuses it.
_VERSION = 3  # 2 has preferences; 3 also has sides of several examples
_COLUMNS = dict.fromkeys(ROW_KEYS, "int32") | {"example_ids": "int64"}
_SHARD = "data-00000-of-00001.arrow"
_SPLIT_FILES = (_SHARD, "state.json", "dataset_info.json")
_INDEX = "dataset_dict.json"
_Columns = dict[str, tuple[np.ndarray, np.ndarray]]


@contextlib.contextmanager
def drafting(folder: Path, overwrite: bool, args: cli.Arguments | None = None) -> Iterator[Path]:
    """A scratch folder beside `folder`, whose `packed` takes that name if all goes well. What `args` read is safe."""

    def replaceable() -> list[str]:
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return []
        if not (
            manifest := disk.read_record(folder / MANIFEST, _VERSION, tokenizer=dict, counts=dict)
        ):
            raise UserError(
                f"--output_dir {folder} exists and is not a packed folder. Choose another."
            )
        if not overwrite:
            raise UserError(
                f"{folder} already holds packed data. To replace it, give --overwrite_output_dir."
            )
        # The manifest names the splits, and each is the same three files.
        names = [f"{split}/{name}" for split in manifest["counts"] for name in _SPLIT_FILES] + [
            MANIFEST,
            _INDEX,
        ]
        present = [
            (name, then)
            for name, then in manifest.get("files", {}).items()
            if (folder / name).is_file()
        ]
        disk.check_free(
            folder, [name for name, then in present if disk.fingerprint(folder / name) != then], []
        )
        disk.check_unread([folder / name for name in names], vars(args) if args else {})
        return names

    replaceable()
    with disk.temporary_path(folder) as scratch:
        scratch.mkdir()
        yield scratch
        old = replaceable()  # another run may have finished meanwhile
        disk.publish(scratch / "packed", folder, replaces=old, last=[_INDEX])
    if old:
        console.say(f"Replaced the old rows in {folder}: {', '.join(old)}")


def write_packed(
    folder: Path, splits: dict[str, Rows], tokenizer: Tokenizer, about: dict[str, object]
) -> None:
    counts = {split: _write_split(folder / split, rows) for split, rows in splits.items()}
    size = max(tokenizer.get_vocab().values()) + 1
    known = {
        "name": tokenizer.name_or_path,
        "size": size,
        "fingerprint": vocabulary_digest(tokenizer, size),
    }
    version = 1
    if about.get(PREFERENCE):
        keys = ("source_ids", "example_ids", PREFERENCE)
        sides = (
            np.stack([row[key] for key in keys], 1) for rows in splits.values() for row in rows
        )
        version = 2 + any((side[1:] == side[:-1]).all(1).any() for side in sides)
    manifest = {"format_version": version, "tokenizer": known, "counts": counts, **about}
    (folder / _INDEX).write_text(json.dumps({"splits": list(splits)}))
    manifest["files"] = {
        name: disk.fingerprint(folder / name) for name in disk.files_in(folder) if name != MANIFEST
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _write_split(folder: Path, rows: Rows) -> dict[str, int | str]:
    """What Dataset.save_to_disk writes, but a few rows at a time and without a second copy."""
    import pyarrow as pa

    columns = {
        name: kind
        for name, kind in _COLUMNS.items()
        if name != "labels" or rows.supervised < rows.tokens
    }
    columns |= {name: "float64" for name in rows[0] if name not in _COLUMNS}
    schema = pa.schema({name: pa.list_(pa.type_for_alias(kind)) for name, kind in columns.items()})
    counts = {"rows": len(rows), "examples": 0, "tokens": 0, "supervised": 0}
    folder.mkdir(parents=True)
    with pa.OSFile(bytes(folder / _SHARD), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        stream = iter(rows)
        size = max(1, (1 << 19) * len(rows) // rows.tokens)  # rows in about half a million tokens
        while batch := list(itertools.islice(stream, size)):
            values = {name: np.concatenate([row[name] for row in batch]) for name in batch[0]}
            edges = {
                name: np.cumsum([0, *(len(row[name]) for row in batch)], dtype=np.int32)
                for name in columns
            }
            arrays = [
                pa.ListArray.from_arrays(edges[name], values[name].astype(columns[name]))
                for name in columns
            ]
            writer.write_batch(pa.record_batch(arrays, schema=schema))
            counts["examples"] += len(values["seq_lengths"])
            counts["tokens"] += len(values["input_ids"])
            counts["supervised"] += int((values["labels"] != -100).sum())
    state: dict[str, object] = {
        "_data_files": [{"filename": _SHARD}],
        "_fingerprint": rows.digest[:16],
        "_split": None,
    }
    state |= {
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
    }
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text("{}")
    return counts | {"fingerprint": rows.digest}


def read_manifest(name: str, tokenizer: Tokenizer, preference: bool = False) -> dict[str, Any]:
    """packtrain.json of a packed folder or one of its splits, checked against the tokenizer; else nothing."""
    folder = Path(name).expanduser()
    path = (folder.parent if (folder / "state.json").is_file() else folder) / MANIFEST
    ours = disk.read_record(path, _VERSION, counts=dict)
    # A user's config may have that name.
    if not (path.is_file() and (ours or path.with_name(_INDEX).is_file())):
        return {}
    if not path.with_name(_INDEX).is_file() and path.parent == folder:
        raise UserError(f"{folder} has no {_INDEX}, so it is incomplete. Copy or make it again.")
    manifest = read_json(
        path, "tokenizer", "counts", "options", "sources", "template", "prompts", "stop_token_ids"
    )
    if manifest.get(PREFERENCE) and not preference:
        raise UserError(
            f"{name} holds preference data, which is for train_dpo.py or pack_data.py --preference."
        )
    known = manifest["tokenizer"]
    if vocabulary_digest(tokenizer, known["size"]) != known["fingerprint"]:
        raise UserError(
            f"{name} was packed with another tokenizer ({known['name']}), or with --added_tokens that this run lacks. "
            "Use that one, or pack the data again."
        )
    return manifest


def require_signs(name: str, manifest: Mapping[str, object]) -> None:
    """Tokens that were stored without signs can't be given any."""
    if not manifest.get(PREFERENCE):
        raise UserError(
            f"{name} is tokenized, with no preferences. Pack them with pack_data.py --preference."
        )


def holds_rows(name: str) -> bool:
    """Whether this is a save_to_disk folder of rows that are packed already, by packtrain or by anything else."""
    if not any(Path(name, marker).expanduser().is_file() for marker in ("state.json", _INDEX)):
        return False
    paths = [
        path for paths in find_files(name).values() for path in paths if path.suffix == ".arrow"
    ]
    columns = {
        column
        for batch in (_batches(paths[0], 1) if paths else [])
        for column in batch.schema.names
    }
    return {"input_ids", "seq_lengths"} <= columns and columns.isdisjoint(TOKEN_MASKS)


def _batches(path: Path, limit: int | None = None) -> list["pa.RecordBatch"]:
    import pyarrow as pa

    try:
        return list(itertools.islice(pa.ipc.open_stream(pa.memory_map(bytes(path))), limit))
    except (OSError, pa.ArrowException) as error:
        raise UserError(
            f"{path} is cut off or damaged ({error}). Copy or make it again."
        ) from error


def open_packed(
    name: str, manifest: dict[str, Any], source: int, vocab_size: int, extra: Sequence[str] = ()
) -> tuple[dict[str, Rows], int]:
    """Its rows by split, with source_ids that count from `source`, and the length of the longest.

    `extra` names the numeric columns to read as well.
    """
    splits, longest, blocks = dict[str, Rows](), 0, []
    columns = [*extra, PREFERENCE] if manifest.get(PREFERENCE) else extra
    for split, paths in find_files(name).items():
        where = str(paths[0].parent) if paths else name
        stored = [batch for path in paths for batch in _batches(path) if len(batch)]
        # Rows never become records.
        for column in stored[0].schema.names if stored and not splits else ():
            if column not in (*_COLUMNS, *columns):
                console.notice(f"{name}: unread key {column!r} in every row")
        batches = [_columns(batch, where, columns) for batch in stored]
        starts = [0, *itertools.accumulate(len(batch["input_ids"][0]) - 1 for batch in batches)]
        read = functools.partial(_read, batches, starts, source, bool(manifest), vocab_size, where)
        counts = (
            manifest["counts"].get(Path(where).name, {"rows": 0})
            if manifest
            else _count(read, starts[-1])
        )
        if counts["rows"] != starts[-1]:
            raise UserError(
                f"{where} is cut off or changed: it has {starts[-1]:,} rows, not {counts['rows']:,}."
            )
        longest = max([longest, *(int(np.diff(batch["input_ids"][0]).max()) for batch in batches)])
        blocks += [(where, batch["input_ids"][1].view) for batch in batches]
        if batches:
            # Not the data that was stored.
            if manifest and [*extra] != manifest["options"].get("extra_columns", []):
                counts = counts | {
                    "fingerprint": hashlib.sha256(f"{counts}{extra}".encode()).hexdigest()
                }
            sizes = (counts[key] for key in ("examples", "tokens", "supervised", "fingerprint"))
            splits[split] = Rows(starts[-1], read, *sizes)
    scan_ids(blocks, vocab_size)
    return splits, longest


def _columns(batch: "pa.RecordBatch", where: str, extra: Sequence[str]) -> _Columns:
    """Each column's offsets and values, as views of the map."""
    import pyarrow as pa

    if missing := [name for name in extra if name not in batch.schema.names]:
        raise UserError(
            f"{where} has no column {missing[0]!r}. Pack it again with --extra_columns {' '.join(extra)}."
        )
    try:
        names = [name for name in (*_COLUMNS, *extra) if name in batch.schema.names]
        columns = {name: batch[name] for name in names}
        columns |= {
            n: c.cast(pa.list_(c.type.value_type))
            for n, c in columns.items()
            if not hasattr(c, "offsets")
        }
        return {
            name: (column.offsets.to_numpy(), column.values.to_numpy())
            for name, column in columns.items()
        }
    except (AttributeError, ValueError, NotImplementedError) as error:
        raise UserError(
            f"{where}: each of {', '.join(names)} must hold lists of numbers, with no nulls."
        ) from error


def _read(
    batches: list[_Columns],
    starts: list[int],
    source: int,
    ours: bool,
    vocab_size: int,
    where: str,
    index: int,
) -> Row:
    at = bisect.bisect_right(starts, index) - 1
    i, where = index - starts[at], f"{where}, row {index + 1}"
    row = {
        name: values[edges[i] : edges[i + 1]].astype(np.int64 if name in _COLUMNS else np.float64)
        for name, (edges, values) in batches[at].items()
    }
    ids, lengths = row["input_ids"], row["seq_lengths"]
    labels = row.setdefault("labels", ids.copy())
    check_ids(ids, vocab_size, where)
    if lengths.sum() != len(ids) or not len(ids) or lengths.min() < 1:
        raise UserError(
            f"{where}: seq_lengths must be positive and sum to the row's {len(ids)} tokens."
        )
    if len(labels) != len(ids) or ((labels != ids) & (labels != -100)).any():
        raise UserError(
            f"{where}: each label must be -100 or equal its input id. Don't shift labels: training does."
        )
    for name in row.keys() - _COLUMNS:
        if len(row[name]) != len(lengths) or not np.isfinite(row[name]).all():
            raise UserError(
                f"{where}: {name!r} must hold a finite number for each of its {len(lengths)} examples."
            )
    row.setdefault("example_ids", (index << 24) + np.arange(len(lengths)))
    return row | {"source_ids": source + (row["source_ids"] if ours else np.zeros_like(lengths))}


def _count(read: Callable[[int], Row], rows: int) -> dict[str, Any]:
    """The counts of a folder that has no manifest to give them."""
    digest, totals = hashlib.sha256(), np.zeros(3, dtype=np.int64)
    for row in map(read, range(rows)):
        digest.update(b"".join(row[name].tobytes() for name in _COLUMNS | row))
        totals += len(row["seq_lengths"]), len(row["input_ids"]), (row["labels"] != -100).sum()
    counts = dict(zip(["examples", "tokens", "supervised"], totals.tolist(), strict=True))
    return counts | {"rows": rows, "fingerprint": digest.hexdigest()}
