"""Megatron, nanoGPT and llm.c token files, trained on in place through a memory map.

A row is the next max_seq_length tokens of the file, divided where documents end.
"""

import dataclasses
import functools
import hashlib
import itertools
import random
import struct
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from packtrain import console
from packtrain.console import UserError
from packtrain.data.readers import refuse_pointer
from packtrain.data.rows import Row, Rows, mix
from packtrain.data.span_encoder import Tokenizer
from packtrain.flags.data import SPLITS, DataArguments

_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_BLOCK = 1 << 20  # tokens
_ALWAYS_SCANNED = 128  # blocks; the rest are scanned while there is time
_SCAN_SECONDS = 4.0


@dataclasses.dataclass(eq=False)
class _File:
    path: Path
    dtype: np.dtype
    header: int  # bytes
    count: int  # tokens
    # From an index: where each starts, in tokens, and then the end.
    documents: np.ndarray | None = None
    # Without one: the ids that open a document, or that close one.
    starts_with: tuple[int, ...] = ()
    ends_with: tuple[int, ...] = ()


def is_token_file(path: Path) -> bool:
    return path.suffix in (".bin", ".idx")


def open_token_files(
    files: dict[str, list[Path]],
    source: int,
    args: DataArguments,
    tokenizer: Tokenizer,
    row_size: int,
    vocab_size: int,
) -> dict[str, Rows]:
    """The rows of one source, by split."""
    bins = {
        split: dict.fromkeys(path.with_suffix(".bin") for path in paths)
        for split, paths in files.items()
    }
    opened = {
        split: [_open(path, args, tokenizer) for path in paths] for split, paths in bins.items()
    }
    every = list(itertools.chain(*opened.values()))
    if args.token_dtype and all(file.header or file.documents is not None for file in every):
        raise UserError(f"--token_dtype does nothing: {every[0].path} states its own type.")
    risky = [
        file for file in every if file.dtype.kind == "i" or np.iinfo(file.dtype).max >= vocab_size
    ]
    blocks = [(file, at) for file in risky for at in range(0, file.count, _BLOCK)]
    scan_ids(
        [(str(file.path), functools.partial(_read_block, file, at)) for file, at in blocks],
        vocab_size,
    )

    # As in Megatron, splits are contiguous: ranges of documents where there is an index, else of tokens.
    parts: dict[str, list[Rows]] = {split: [] for split in SPLITS}
    left = {split: args.max_samples(split) or 2**62 for split in SPLITS}
    for split, members in opened.items():
        sizes = [
            file.count if file.documents is None else len(file.documents) - 1 for file in members
        ]
        shares = args.shares() if split == "train" else [float(name == split) for name in SPLITS]
        cuts = [round(share * sum(sizes)) for share in (0, *itertools.accumulate(shares))]
        for file, size, before in zip(
            members, sizes, itertools.accumulate([0, *sizes]), strict=False
        ):
            own_cuts = [min(max(cut - before, 0), size) for cut in cuts]
            for name, (a, b) in zip(SPLITS, itertools.pairwise(own_cuts), strict=True):
                b = min(b, a + left[name] * (row_size if file.documents is None else 1))
                if a < b and len(rows := _rows(file, a, b, source, row_size, vocab_size)):
                    parts[name].append(rows)
                    left[name] -= rows.examples
    return {split: mix(found)[0] for split, found in parts.items() if found}


def check_ids(ids: np.ndarray, vocab_size: int, where: str) -> None:
    if len(ids) and (
        (high := int(ids.max())) >= vocab_size or (ids.dtype.kind == "i" and ids.min() < 0)
    ):
        raise UserError(
            f"{where}: token id {high if high >= vocab_size else ids.min()} is outside the model's vocabulary "
            f"of {vocab_size:,}. Use the model whose tokenizer made this data."
        )


def scan_ids(blocks: Sequence[tuple[str, Callable[[], np.ndarray]]], vocab_size: int) -> None:
    """Check all ids if that takes a few seconds at most, else a spread of them. Rows are checked when read, too."""
    middle = list(blocks[1:-1])
    random.Random(0).shuffle(middle)
    deadline = time.monotonic() + _SCAN_SECONDS
    for done, (where, read) in enumerate([*blocks[:1], *blocks[1:][-1:], *middle]):
        if done >= _ALWAYS_SCANNED and time.monotonic() > deadline:
            console.notice(
                f"{done / len(blocks):.0%} of the token ids were checked; the rest will be as they are read."
            )
            return
        check_ids(read(), vocab_size, where)


def _read_block(file: _File, at: int, count: int = _BLOCK) -> np.ndarray:
    """Read, not mapped, so that a scan doesn't count as the process's memory."""
    offset = file.header + at * file.dtype.itemsize
    return np.fromfile(file.path, file.dtype, min(count, file.count - at), offset=offset)


@functools.lru_cache(64)  # each map holds a descriptor, and a corpus may have thousands of shards
def _map(file: _File) -> np.ndarray:
    return np.memmap(file.path, file.dtype, "r", file.header, (file.count,)).view(np.ndarray)


def _open(path: Path, args: DataArguments, tokenizer: Tokenizer) -> _File:
    try:
        size = path.stat().st_size
        with path.open("rb") as stream:
            head = stream.read(1024)
        refuse_pointer(path, head)
        if path.with_suffix(".idx").exists():
            return _open_megatron(path, size)
    except OSError as error:
        raise UserError(f"{error.filename} can't be read: {error.strerror}.") from error
    magic, version, count = struct.unpack("<iiI", head[:12].ljust(12, b"\0"))
    edges = tuple(
        token for token in (tokenizer.eos_token_id, tokenizer.bos_token_id) if token is not None
    )
    if magic in dict(_LLMC_DTYPES.keys()):
        if (magic, version) not in _LLMC_DTYPES:
            raise UserError(f"{path} is an llm.c file of version {version}, which is not known.")
        dtype = np.dtype(_LLMC_DTYPES[magic, version])
        _check_size(path, size, 1024 + count * dtype.itemsize)
        return _File(path, dtype, 1024, count, starts_with=edges)
    if path.stem.endswith(("_document", "_sentence")):
        raise UserError(
            f"{path} is named like a Megatron file, but {path.with_suffix('.idx')} is missing."
        )
    if head.startswith((b"PK\x03\x04", b"\x93NUMPY")):
        raise UserError(
            f"{path} was written by torch.save or numpy.save. Write bare ids, with array.tofile."
        )
    dtype = np.dtype("<u4" if args.token_dtype == "uint32" else "<u2")
    if size % dtype.itemsize or size < 2 * dtype.itemsize:
        raise UserError(
            f"{path} is cut off or empty: {size:,} bytes are not two or more whole {dtype.name} ids."
        )
    halves = np.frombuffer(head, "<u2")
    # Every other half is nearly zero.
    wide = len(halves) > 32 and halves[1::2].max() < 4 <= np.median(halves[::2])
    if wide and size % 4 == 0 and not args.token_dtype:
        raise UserError(
            f"{path} looks like 32-bit ids. Say which with --token_dtype uint32 or uint16."
        )
    if path.with_name("meta.pkl").exists():
        console.notice(
            f"{path} has a vocabulary of its own in meta.pkl, which is not read: its ids are used as they are."
        )
        edges = ()
    return _File(path, dtype, 0, size // dtype.itemsize, ends_with=edges[:1])


def _check_size(path: Path, size: int, *expected: int) -> None:
    if size not in expected:
        fault = "cut off" if size < expected[0] else "too long"
        raise UserError(
            f"{path} is {fault}: it has {size:,} bytes, not {expected[0]:,}. Copy or make it again."
        )


def _open_megatron(path: Path, size: int) -> _File:
    index = path.with_suffix(".idx")
    with index.open("rb") as stream:
        magic, version, code, sequences, boundaries = struct.unpack(
            "<9sQBQQ", stream.read(34).ljust(34, b"\0")
        )
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in _MEGATRON_DTYPES:
        raise UserError(
            f"{index} is not a Megatron index of version 1 over whole numbers, or it is cut off."
        )
    dtype, end = np.dtype(_MEGATRON_DTYPES[code]), 34 + 12 * sequences + 8 * boundaries
    _check_size(index, index.stat().st_size, end, end + sequences)
    if index.stat().st_size > end and np.fromfile(index, np.int8, offset=end).any():
        console.notice(
            f"{index} marks some sequences as another modality. Their ids are trained on like any others."
        )
    lengths = np.fromfile(index, "<i4", sequences, offset=34)
    starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    offsets = np.fromfile(index, "<i8", sequences, offset=34 + 4 * sequences)
    first = np.fromfile(index, "<i8", boundaries, offset=34 + 12 * sequences)
    ordered = (
        boundaries > 0 and first[0] == 0 and first[-1] == sequences and (np.diff(first) >= 0).all()
    )
    if not ordered or (lengths < 0).any() or (offsets != starts[:-1] * dtype.itemsize).any():
        raise UserError(
            f"{index} is damaged: its lengths, offsets and document boundaries disagree."
        )
    _check_size(path, size, int(starts[-1]) * dtype.itemsize)
    return _File(path, dtype, 0, int(starts[-1]), documents=starts[first])


def _rows(file: _File, a: int, b: int, source: int, row_size: int, vocab_size: int) -> Rows:
    """Documents a to b of a file with an index, or else tokens a to b."""
    documents = None if file.documents is None else file.documents[a : b + 1]
    begin, end = (a, b) if documents is None else (int(documents[0]), int(documents[-1]))

    def read(index: int) -> Row:
        start = begin + index * row_size
        ids = _map(file)[start : min(start + row_size, end)].astype(np.int64)
        check_ids(ids, vocab_size, f"{file.path}, from token {start:,}")
        if documents is not None:
            inside = (
                documents[slice(*np.searchsorted(documents, [start, start + len(ids)]))] - start
            )
        elif file.starts_with:
            inside = np.flatnonzero(np.isin(ids, file.starts_with))
        else:
            inside = np.flatnonzero(np.isin(ids, file.ends_with)) + 1
        edges = np.union1d(inside, [0, len(ids)]).astype(np.int64)
        row = {"input_ids": ids, "labels": ids.copy(), "seq_lengths": np.diff(edges)}
        return row | {
            "example_ids": start + edges[:-1],
            "source_ids": np.full(len(edges) - 1, source, dtype=np.int64),
        }

    # All of a small file, and of a large one 256 even samples: reading a corpus would hold up every start.
    digest = hashlib.sha256(
        repr([begin, end, row_size, source, file.starts_with, file.ends_with]).encode()
    )
    digest.update(b"" if documents is None else documents.tobytes())
    step = max((end - begin) // 256, 1 << 16)
    for at in range(begin, end, step):
        digest.update(
            _read_block(
                file, at, min(end - at, step if file.count < 1 << 24 else 1 << 10)
            ).tobytes()
        )
    count = (end - begin + row_size - 1) // row_size
    return Rows(
        count,
        read,
        count if documents is None else b - a,
        end - begin,
        end - begin,
        digest.hexdigest(),
    )
