"""Read the records of one data file, each with the place that it came from.

This module tells the formats apart, and reads plain text, Parquet and Arrow. JSON is read by
json_reader.py, and CSV and TSV by csv_reader.py.
"""

import contextlib
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

from packtrain import console
from packtrain.console import UserError
from packtrain.data.chat_formats import is_message
from packtrain.data.class_ids import names_in_metadata, with_class_ids
from packtrain.data.csv_reader import read_csv
from packtrain.data.file_streams import (
    TextFile,
    compression_suffix,
    read_head,
    refuse_pointer,
    too_long_error,
)
from packtrain.data.json_reader import read_json
from packtrain.data.records import (
    MAX_RECORD,
    BadRecord,
    Block,
    Json,
    Located,
    Record,
    column_key,
    without_nulls,
)
from packtrain.flags.data import RecordArguments

_BLOCK = 1 << 16  # characters read at a time from a file that is not read by lines
_ARROW_ROWS = 256  # rows converted to Python objects at a time
_ARROW_BYTES = 1 << 23  # or as many as have about this size, since a row may hold images
_KIND_OF_SUFFIX = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".parquet": "arrow",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_SPREADSHEET_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # zip, as in .xlsx; and .xls
_ARROW_MAGIC = (b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")  # Parquet, Arrow file, Arrow stream
_JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')


def name_without_compression(path: Path) -> Path:
    """The file's name in lower case, without the suffix of a compression."""
    name = path.stem if compression_suffix(path) else path.name
    return Path(name.lower())


def file_kind(path: Path) -> str | None:
    """The format that the file's name suggests: json, csv, text or arrow."""
    return _KIND_OF_SUFFIX.get(name_without_compression(path).suffix)


def read_file(
    path: Path,
    args: RecordArguments,
    columns: Collection[str] = (),
    is_record: Callable[[Json], bool] = lambda value: False,
) -> Iterator[Located]:
    """Yield the records of a file, whose format is told by its name and its first bytes.

    `columns` are likely column names, which tell a table's header from a title above it.
    `is_record` tells a file that is one record from a file that is one object around its records.
    """
    with _as_user_errors(path):
        kind = file_kind(path)
        head = read_head(path)
        refuse_pointer(path, head)
        if head.startswith(_SPREADSHEET_MAGIC):
            raise UserError(
                f"{path} is a spreadsheet or a zip archive. Save it as CSV, or unpack it."
            )
        if kind == "arrow" or head.startswith(_ARROW_MAGIC):
            yield from table_rows(f"{path},", _arrow_rows(path, head))
            return

        file = TextFile.of(path, args)
        with file.open() as text:
            start = text.read(_BLOCK).lstrip()
        looks_like_json = _JSON_START.match(start)
        if looks_like_json and kind == "text" and _holds_records(file, start, columns, args):
            kind = "json"
        if kind == "json" or (looks_like_json and kind != "text"):
            yield from read_json(file, start, columns, is_record)
        elif kind == "csv":
            yield from read_csv(file, columns, args.old_reading)
        elif kind == "text" or args.line_by_line or args.by_paragraph:
            if looks_like_json and not (args.line_by_line or args.by_paragraph):
                console.notice(
                    f"{path} looks like JSON but is read as plain text. "
                    "For its records, name it .jsonl."
                )
            if args.line_by_line or args.by_paragraph:
                yield from _read_lines_or_paragraphs(file, args)
            else:
                yield from _read_one_document(file)
        else:
            raise UserError(
                f"Can't tell what {path} holds. "
                "Name it .json, .jsonl, .csv, .tsv, .txt or .parquet."
            )


def _holds_records(
    file: TextFile, start: str, columns: Collection[str], args: RecordArguments
) -> bool:
    """Whether a text file is JSON whose first record has a known column, as Notepad saves it."""
    if args.line_by_line or args.by_paragraph or args.old_reading:
        return False
    try:
        _, first = next(iter(read_json(file, start, columns, lambda value: False)), ("", None))
    except UserError:
        return False
    if isinstance(first, list):
        return bool(first) and is_message(first[0])
    return isinstance(first, dict) and any(column_key(name) in columns for name in first)


@contextlib.contextmanager
def _as_user_errors(path: Path) -> Iterator[None]:
    """Turn the errors of decoders and decompressors into ones that name the file."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{path} can't be decoded ({error}). Save it as UTF-8, or give its --encoding."
        ) from error
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{path} can't be read, and may be cut off or damaged: {cause}") from error


# Plain text.


def read_aligned(source: Path, target: Path, args: RecordArguments) -> Iterator[Located]:
    """Yield translation records from two text files whose lines translate each other."""

    def lines(file: TextFile) -> Iterator[str]:
        with _as_user_errors(file.path):
            yield from file.lines()

    with _as_user_errors(source):
        source_file = TextFile.of(source, args)
    with _as_user_errors(target):
        target_file = TextFile.of(target, args)
    pairs = itertools.zip_longest(lines(source_file), lines(target_file))
    for line_number, (source_line, target_line) in enumerate(pairs, 1):
        where = f"{source} and {target}, line {line_number}"
        source_text = (source_line or "").rstrip("\n")
        target_text = (target_line or "").rstrip("\n")
        if not (source_text.strip() or target_text.strip()):
            continue
        if source_line is None or target_line is None:
            raise UserError(
                f"{where}: one file ends before the other, so their lines are not aligned."
            )
        if not (source_text.strip() and target_text.strip()):
            yield where, BadRecord("only one of the two lines has text")
            continue
        texts: Json = {str(args.source_lang): source_text, str(args.target_lang): target_text}
        error = source_file.decoding_error(source_text) or target_file.decoding_error(target_text)
        yield where, error or {"translation": texts}


def _read_lines_or_paragraphs(file: TextFile, args: RecordArguments) -> Iterator[Located]:
    """Yield a document for each line with --line_by_line, or else for each paragraph."""
    document_lines: list[str] = []
    size = 0
    lines = itertools.chain(file.lines(), [""])  # "" ends the last document
    for line_number, line in enumerate(lines, 1):
        is_blank = not line.strip()
        if document_lines and (args.line_by_line or is_blank):
            where = f"{file.path}, line {line_number - len(document_lines)}"
            document = "".join(document_lines).removesuffix("\n")
            yield where, file.decoding_error(document) or {"text": document}
            document_lines = []
            size = 0
        if not is_blank:
            document_lines.append(line)
            size += len(line)
            if size > MAX_RECORD:
                raise too_long_error(f"{file.path}, line {line_number - len(document_lines) + 1}")


def _read_one_document(file: TextFile) -> Iterator[Located]:
    """Yield a whole file as one document, in blocks."""
    line_number = 1
    with file.open() as text:
        for block in text_blocks(text):
            # Such a block can't be skipped, since that would leave a hole in the document.
            if error := file.decoding_error(block["text"]):
                decoded = re.split("[\udc80-\udcff]", block["text"], maxsplit=1)[0]
                line_number += decoded.count("\n")
                raise UserError(f"{file.path}, line {line_number}: {error}.")
            yield f"{file.path}, line {line_number}", block
            line_number += block["text"].count("\n")


def text_blocks(text: IO[str]) -> Iterator[Block]:
    """Cut one document into blocks, between two words, where tokenizers cut anyway."""
    pending = ""
    is_first = True
    following = text.read(_BLOCK)
    while following:
        pending += following
        following = text.read(_BLOCK)
        cut = _last_word_gap(pending) if following else len(pending)
        if cut is None:
            if len(pending) < 16 * _BLOCK:
                continue
            cut = len(pending)
        block = Block(text=pending[:cut])
        block.first = is_first
        block.last = not following
        yield block
        pending = pending[cut:]
        is_first = False


def _last_word_gap(text: str) -> int | None:
    """Where to cut: before the last space between two words, or else after such a newline."""
    before = re.match(r"(?s).*\w(?= \w)", text) or re.match(r"(?s).*\w\n(?=\w)", text)
    return before.end() if before else None


# Parquet and Arrow.


def _arrow_rows(path: Path, head: bytes) -> Iterator[dict[str, Json]]:
    """Yield the rows of a Parquet file, an Arrow file or an Arrow stream."""
    import pyarrow.ipc
    import pyarrow.parquet

    name = bytes(path)  # pyarrow refuses a str that is not UTF-8
    if head.startswith(b"PAR1"):
        # Without a buffer, a whole row group would be read at once.
        table = pyarrow.parquet.ParquetFile(
            pyarrow.OSFile(name), buffer_size=1 << 20, pre_buffer=False
        )
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        counts = [_rows_at_once(group.num_rows, group.total_byte_size) for group in groups]
        batches = table.iter_batches(min(counts, default=_ARROW_ROWS))
    elif head.startswith(b"ARROW1"):
        file = pyarrow.ipc.open_file(pyarrow.memory_map(name))
        batches = (file.get_batch(i) for i in range(file.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(pyarrow.memory_map(name))
    class_names = None
    for batch in batches:
        if class_names is None:
            class_names = names_in_metadata(batch.schema.metadata)
        count = _rows_at_once(len(batch), batch.nbytes)
        for start in range(0, len(batch), count):
            yield from with_class_ids(batch.slice(start, count).to_pylist(), class_names)


def _rows_at_once(rows: int, size: int) -> int:
    """How many to convert at a time, of rows that have `size` bytes in all."""
    return min(max(_ARROW_BYTES * rows // size, 1), _ARROW_ROWS) if rows and size else _ARROW_ROWS


def table_rows(name: str, rows: Iterable[dict[str, Json]]) -> Iterator[Located]:
    """Yield an Arrow table's rows as records, without the nulls that Arrow adds to objects."""
    for row_number, row in enumerate(rows, 1):
        cleaned = {key: without_nulls(value, inside=True) for key, value in row.items()}
        yield f"{name} row {row_number}", row if cleaned == row else Record(cleaned, row)
