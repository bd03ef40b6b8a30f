"""Megatron, nanoGPT and llm.c token files, which are trained on in place through a memory map.

A row is the next max_seq_length tokens of the file, divided into examples where documents end.
"""

import dataclasses
import functools
import hashlib
import itertools
import random
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from packtrain import console
from packtrain.console import UserError
from packtrain.data.file_streams import refuse_pointer
from packtrain.data.rows import Row, Rows, mix
from packtrain.data.span_encoder import Tokenizer
from packtrain.flags.data import SPLITS, DataArguments

# Magic, version, dtype code, number of sequences, number of document boundaries.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# Magic, version, number of tokens. Zeros fill the rest of the header.
_LLMC_HEADER = struct.Struct("<iiI")
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic and version
_LLMC_MAGICS = {magic for magic, _ in _LLMC_DTYPES}

_SCAN_BLOCK = 1 << 20  # tokens
_ALWAYS_SCANNED = 128  # blocks; the rest are scanned while there is time
_SCAN_SECONDS = 4.0


@dataclasses.dataclass(eq=False)
class _TokenFile:
    """Where a file's tokens are, and how its documents are told apart."""

    path: Path
    dtype: np.dtype
    token_count: int
    header_bytes: int = 0
    # From an index: where each document starts, in tokens, and then where the last one ends.
    document_edges: np.ndarray | None = None
    # Without an index: the ids that open a document, or that close one.
    starts_with: tuple[int, ...] = ()
    ends_with: tuple[int, ...] = ()

    @property
    def unit_count(self) -> int:
        """Its size in the units that it is split by: documents if it has an index, else tokens."""
        return self.token_count if self.document_edges is None else len(self.document_edges) - 1

    @property
    def states_its_dtype(self) -> bool:
        return self.header_bytes > 0 or self.document_edges is not None

    def read(self, start: int, count: int = _SCAN_BLOCK) -> np.ndarray:
        """Read tokens without the memory map, so that a scan doesn't count as process memory."""
        count = min(count, self.token_count - start)
        offset = self.header_bytes + start * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, count, offset=offset)


def is_token_file(path: Path) -> bool:
    """Whether the name is that of a token file, or of its index."""
    return path.suffix in (".bin", ".idx")


def open_token_files(
    files: dict[str, list[Path]],
    source: int,
    args: DataArguments,
    tokenizer: Tokenizer,
    row_size: int,
    vocab_size: int,
) -> dict[str, Rows]:
    """The rows of one source, by split. `files` has its paths by the split they were given for."""
    opened: dict[str, list[_TokenFile]] = {}
    for split, paths in files.items():
        bin_paths = dict.fromkeys(path.with_suffix(".bin") for path in paths)
        opened[split] = [_open(path, args, tokenizer) for path in bin_paths]
    all_files = list(itertools.chain(*opened.values()))
    if args.token_dtype and all(file.states_its_dtype for file in all_files):
        raise UserError(f"--token_dtype does nothing: {all_files[0].path} states its own type.")
    _scan_files(all_files, vocab_size)

    parts: dict[str, list[Rows]] = {split: [] for split in SPLITS}
    examples_left = {split: args.max_samples(split) or 2**62 for split in SPLITS}
    for file, split, start, end in _split_ranges(opened, args):
        # Without an index, a row counts as one example.
        units_per_example = row_size if file.document_edges is None else 1
        end = min(end, start + examples_left[split] * units_per_example)
        if start >= end:
            continue
        rows = _rows(file, start, end, source, row_size, vocab_size)
        if len(rows):
            parts[split].append(rows)
            examples_left[split] -= rows.examples
    return {split: mix(split_parts)[0] for split, split_parts in parts.items() if split_parts}


def _split_ranges(
    opened: dict[str, list[_TokenFile]], args: DataArguments
) -> Iterator[tuple[_TokenFile, str, int, int]]:
    """Yield (file, split, start, end) for each file and split, in the file's units.

    As in Megatron, splits are contiguous ranges of the training files laid end to end.
    """
    for given_split, files in opened.items():
        if given_split == "train":
            shares = args.shares()
        else:
            shares = [float(split == given_split) for split in SPLITS]
        total = sum(file.unit_count for file in files)
        cuts = [round(share * total) for share in (0, *itertools.accumulate(shares))]
        file_start = 0
        for file in files:
            file_cuts = [min(max(cut - file_start, 0), file.unit_count) for cut in cuts]
            for split, (start, end) in zip(SPLITS, itertools.pairwise(file_cuts), strict=True):
                yield file, split, start, end
            file_start += file.unit_count


# Checking token ids.


def check_ids(ids: np.ndarray, vocab_size: int, where: str) -> None:
    """Raise if an id is outside the model's vocabulary."""
    if not len(ids):
        return
    if int(ids.max()) >= vocab_size:
        wrong_id = int(ids.max())
    elif ids.dtype.kind == "i" and ids.min() < 0:
        wrong_id = int(ids.min())
    else:
        return
    raise UserError(
        f"{where}: token id {wrong_id} is outside the model's vocabulary of {vocab_size:,}. "
        "Use the model whose tokenizer made this data."
    )


def scan_ids(blocks: Sequence[tuple[str, Callable[[], np.ndarray]]], vocab_size: int) -> None:
    """Check all ids if that takes a few seconds at most, or else a spread of them.

    A block is its place and a function that reads it. Rows are checked again when they are read.
    """
    first = blocks[:1]
    last = blocks[1:][-1:]
    middle = list(blocks[1:-1])
    random.Random(0).shuffle(middle)
    deadline = time.monotonic() + _SCAN_SECONDS
    for done, (where, read) in enumerate([*first, *last, *middle]):
        if done >= _ALWAYS_SCANNED and time.monotonic() > deadline:
            console.notice(
                f"{done / len(blocks):.0%} of the token ids were checked; "
                "the rest will be as they are read."
            )
            return
        check_ids(read(), vocab_size, where)


def _scan_files(files: list[_TokenFile], vocab_size: int) -> None:
    """Scan those files whose dtype can hold an id outside the vocabulary."""
    blocks = []
    for file in files:
        if file.dtype.kind == "i" or np.iinfo(file.dtype).max >= vocab_size:
            for start in range(0, file.token_count, _SCAN_BLOCK):
                blocks.append((str(file.path), functools.partial(file.read, start)))
    scan_ids(blocks, vocab_size)


# The three formats.


def _open(path: Path, args: DataArguments, tokenizer: Tokenizer) -> _TokenFile:
    """Tell a .bin file's format: Megatron's has an index, llm.c's a header, nanoGPT's neither."""
    try:
        size = path.stat().st_size
        with path.open("rb") as stream:
            head = stream.read(_LLMC_HEADER_BYTES)
        refuse_pointer(path, head)
        if path.with_suffix(".idx").exists():
            return _open_megatron(path, size)
    except OSError as error:
        raise UserError(f"{error.filename} can't be read: {error.strerror}.") from error

    eos_and_bos = (tokenizer.eos_token_id, tokenizer.bos_token_id)
    separators = tuple(token for token in eos_and_bos if token is not None)
    magic, version, token_count = _unpack(_LLMC_HEADER, head)
    if magic not in _LLMC_MAGICS:
        return _open_bare_ids(path, size, head, args, separators[:1])
    if (magic, version) not in _LLMC_DTYPES:
        raise UserError(f"{path} is an llm.c file of version {version}, which is not known.")
    dtype = np.dtype(_LLMC_DTYPES[magic, version])
    _check_size(path, size, _LLMC_HEADER_BYTES + token_count * dtype.itemsize)
    return _TokenFile(path, dtype, token_count, _LLMC_HEADER_BYTES, starts_with=separators)


def _open_bare_ids(
    path: Path, size: int, head: bytes, args: DataArguments, ends_with: tuple[int, ...]
) -> _TokenFile:
    """Open a file of nothing but ids, as nanoGPT writes it, unless it looks like something else."""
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
            f"{path} is cut off or empty: "
            f"{size:,} bytes are not two or more whole {dtype.name} ids."
        )
    if not args.token_dtype and size % 4 == 0 and _looks_32_bit(head):
        raise UserError(
            f"{path} looks like 32-bit ids. Say which with --token_dtype uint32 or uint16."
        )
    if path.with_name("meta.pkl").exists():
        _check_own_vocabulary(path, args)
        ends_with = ()
    return _TokenFile(path, dtype, size // dtype.itemsize, ends_with=ends_with)


def _check_own_vocabulary(path: Path, args: DataArguments) -> None:
    """Refuse ids of nanoGPT's own vocabulary, unless the model is new or said to share it."""
    if args.source.from_scratch or args.tokenizer_name or args.vocab_file or args.old_reading:
        return
    raise UserError(
        f"{path} has a vocabulary of its own, in meta.pkl, so its ids mean nothing to this model. "
        "Give the text itself, or --from_scratch; or if the model has that vocabulary, "
        "its --tokenizer_name."
    )


def _looks_32_bit(head: bytes) -> bool:
    """Whether every other 16-bit value is nearly zero, as the high halves of 32-bit ids are."""
    halves = np.frombuffer(head, "<u2")
    return bool(len(halves) > 32 and halves[1::2].max() < 4 <= np.median(halves[::2]))


def _open_megatron(path: Path, size: int) -> _TokenFile:
    """Read and check the .idx beside a .bin file.

    After its header come each sequence's length (int32), each sequence's offset in bytes (int64),
    each document's first sequence (int64), and perhaps each sequence's modality (int8).
    """
    index = path.with_suffix(".idx")
    with index.open("rb") as stream:
        head = stream.read(_MEGATRON_HEADER.size)
    magic, version, dtype_code, sequence_count, boundary_count = _unpack(_MEGATRON_HEADER, head)
    if magic != b"MMIDIDX\0\0" or version != 1 or dtype_code not in _MEGATRON_DTYPES:
        raise UserError(
            f"{index} is not a Megatron index of version 1 over whole numbers, or it is cut off."
        )
    dtype = np.dtype(_MEGATRON_DTYPES[dtype_code])

    lengths_at = _MEGATRON_HEADER.size
    offsets_at = lengths_at + 4 * sequence_count
    boundaries_at = offsets_at + 8 * sequence_count
    modalities_at = boundaries_at + 8 * boundary_count
    index_size = index.stat().st_size
    _check_size(index, index_size, modalities_at, modalities_at + sequence_count)
    if index_size > modalities_at and np.fromfile(index, np.int8, offset=modalities_at).any():
        console.notice(
            f"{index} marks some sequences as another modality. "
            "Their ids are trained on like any others."
        )
    lengths = np.fromfile(index, "<i4", sequence_count, offset=lengths_at)
    offsets = np.fromfile(index, "<i8", sequence_count, offset=offsets_at)
    boundaries = np.fromfile(index, "<i8", boundary_count, offset=boundaries_at)

    sequence_edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    covers_all = boundary_count > 0 and boundaries[0] == 0 and boundaries[-1] == sequence_count
    is_ordered = (np.diff(boundaries) >= 0).all() and (lengths >= 0).all()
    is_contiguous = (offsets == sequence_edges[:-1] * dtype.itemsize).all()
    if not (covers_all and is_ordered and is_contiguous):
        raise UserError(
            f"{index} is damaged: its lengths, offsets and document boundaries disagree."
        )
    token_count = int(sequence_edges[-1])
    _check_size(path, size, token_count * dtype.itemsize)
    return _TokenFile(path, dtype, token_count, document_edges=sequence_edges[boundaries])


def _unpack(header: struct.Struct, head: bytes) -> tuple:
    """Unpack a header from a file's first bytes, with zeros for those that a short file lacks."""
    return header.unpack_from(head.ljust(header.size, b"\0"))


def _check_size(path: Path, size: int, *expected: int) -> None:
    if size not in expected:
        fault = "cut off" if size < expected[0] else "too long"
        raise UserError(
            f"{path} is {fault}: it has {size:,} bytes, not {expected[0]:,}. Copy or make it again."
        )


# Rows.


@functools.lru_cache(64)  # each map holds a descriptor, and a corpus may have thousands of shards
def _memory_map(file: _TokenFile) -> np.ndarray:
    mapped = np.memmap(file.path, file.dtype, "r", file.header_bytes, (file.token_count,))
    return mapped.view(np.ndarray)


def _rows(
    file: _TokenFile, first_unit: int, end_unit: int, source: int, row_size: int, vocab_size: int
) -> Rows:
    """The rows of a range of a file's documents if it has an index, or else of its tokens."""
    if file.document_edges is None:
        document_edges = None
        begin, end = first_unit, end_unit
    else:
        document_edges = file.document_edges[first_unit : end_unit + 1]
        begin, end = int(document_edges[0]), int(document_edges[-1])

    def read(index: int) -> Row:
        start = begin + index * row_size
        ids = _memory_map(file)[start : min(start + row_size, end)].astype(np.int64)
        check_ids(ids, vocab_size, f"{file.path}, from token {start:,}")
        edges = _example_edges(file, start, ids)
        return {
            "input_ids": ids,
            "labels": ids.copy(),
            "seq_lengths": np.diff(edges),
            "example_ids": start + edges[:-1],
            "source_ids": np.full(len(edges) - 1, source, dtype=np.int64),
        }

    layout = [begin, end, row_size, source, file.starts_with, file.ends_with]
    digest = hashlib.sha256(repr(layout).encode())
    if document_edges is not None:
        digest.update(document_edges.tobytes())
    for sample in _samples(file, begin, end):
        digest.update(sample.tobytes())

    token_count = end - begin
    row_count = (token_count + row_size - 1) // row_size
    return Rows(
        count=row_count,
        read=read,
        examples=row_count if document_edges is None else end_unit - first_unit,
        tokens=token_count,
        supervised=token_count,
        digest=digest.hexdigest(),
    )


def _example_edges(file: _TokenFile, start: int, ids: np.ndarray) -> np.ndarray:
    """Where each example starts in the row `ids`, from the file's token `start`; then its end."""
    if file.document_edges is not None:
        first, stop = np.searchsorted(file.document_edges, [start, start + len(ids)])
        document_starts = file.document_edges[first:stop] - start
    elif file.starts_with:
        document_starts = np.flatnonzero(np.isin(ids, file.starts_with))
    else:
        document_starts = np.flatnonzero(np.isin(ids, file.ends_with)) + 1
    return np.union1d(document_starts, [0, len(ids)]).astype(np.int64)


def _samples(file: _TokenFile, begin: int, end: int) -> Iterator[np.ndarray]:
    """The tokens to hash of a range: all in a small file, and 256 even samples in a large one.

    Reading a whole corpus would hold up every start.
    """
    stride = max((end - begin) // 256, 1 << 16)
    sample_size = stride if file.token_count < 1 << 24 else 1 << 10
    for start in range(begin, end, stride):
        yield file.read(start, min(end - start, sample_size))
