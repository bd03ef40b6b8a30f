"""One data file to plain records, in each format that is read."""

import bz2
import collections
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Literal

from packtrain import console
from packtrain.console import UserError
from packtrain.data.records import (
    MAX_RECORD,
    TOO_DEEP,
    WRAPPERS,
    BadRecord,
    Block,
    Cell,
    Json,
    Located,
    Record,
    as_record,
    column_key,
    parse_json,
    without_nulls,
)
from packtrain.flags.data import RecordArguments

_BLOCK = 1 << 16  # characters read at a time from a file that is not read by lines
_KINDS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_KINDS |= {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".parquet": "arrow",
    ".arrow": "arrow",
    ".feather": "arrow",
}
# By a pattern for the first bytes.
_COMPRESSED = {b"\x1f\x8b": gzip, b"BZh.1AY&SY": bz2, b"\xfd7zXZ\0": lzma}
_MARKS = {
    b"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    b"\xff\xfe|\xfe\xff": "utf-16",
    b"\xef\xbb\xbf": "utf-8-sig",
}


def unpacked_name(path: Path) -> Path:
    """In lower case, and without the suffix of a compression."""
    return Path(re.sub(r"\.(gz|zst|zstd|bz2|xz)$", "", path.name.lower()))


def file_kind(path: Path) -> str | None:
    """json, csv, text or arrow, by the name."""
    return _KINDS.get(unpacked_name(path).suffix)


def read_file(
    path: Path,
    args: RecordArguments,
    columns: Collection[str] = (),
    is_record: Callable[[Json], bool] = lambda value: False,
) -> Iterator[Located]:
    """The records of a file.

    `columns` are likely names, which tell a table's header from a title above it. `is_record` tells a file that is
    one record from a file that is one object around its records.
    """
    with _reading(path):
        with _open_bytes(path) as file:
            head, kind = file.read(8), file_kind(path)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError(
                f"{path} is a spreadsheet or a zip archive. Save it as CSV, or unpack it."
            )
        if kind == "arrow" or head.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")):
            yield from _read_arrow(path, head)
            return
        with _open_text(path, args.encoding) as text:
            start = text.read(_BLOCK).lstrip()
        looks_json = re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', start)
        by_lines = args.line_by_line or args.by_paragraph
        if kind == "json" or (looks_json and kind != "text"):
            yield from _read_json(path, args.encoding, start, columns, is_record)
        elif kind == "csv":
            yield from _read_table(path, args.encoding, columns)
        elif kind == "text" or by_lines:
            if looks_json:
                console.notice(
                    f"{path} looks like JSON but is read as plain text. For its records, name it .jsonl."
                )
            yield from _read_text(path, args) if by_lines else _read_blocks(path, args.encoding)
        else:
            raise UserError(
                f"Can't tell what {path} holds. Name it .json, .jsonl, .csv, .tsv, .txt or .parquet."
            )


def read_aligned(source: Path, target: Path, args: RecordArguments) -> Iterator[Located]:
    """Two text files whose lines translate each other."""

    def lines(path: Path) -> Iterator[str]:
        with _reading(path):
            yield from _lines(path, args.encoding)

    for number, pair in enumerate(itertools.zip_longest(lines(source), lines(target)), 1):
        where, sides = (
            f"{source} and {target}, line {number}",
            [(line or "").rstrip("\n") for line in pair],
        )
        if not "".join(sides).strip():
            continue
        if None in pair:
            raise UserError(
                f"{where}: one file ends before the other, so their lines are not aligned."
            )
        record: Json = {
            "translation": {str(args.source_lang): sides[0], str(args.target_lang): sides[1]}
        }
        blank = (
            None
            if all(side.strip() for side in sides)
            else BadRecord("only one of the two lines has text")
        )
        yield where, blank or _undecodable("".join(sides)) or record


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{path} can't be decoded ({error}). Save it as UTF-8, or give --encoding."
        ) from error
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{path} can't be read, and may be cut off or damaged: {cause}") from error


def refuse_pointer(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Fetch that with: git lfs pull")


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        head = file.read(32)
    refuse_pointer(path, head)
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(pyarrow.OSFile(bytes(path)), "zstd"))
    library = next((library for magic, library in _COMPRESSED.items() if re.match(magic, head)), io)
    return library.open(path, "rb")


def _open_text(path: Path, encoding: str | None) -> IO[str]:
    """Any line ending reads as \\n. A byte that can't be decoded reads as a surrogate, so its line can be named."""
    with _open_bytes(path) as file:
        head = file.read(256)
    # UTF-16 without a mark: the high bytes are mostly zero
    if encoding is None and head.count(0) > len(head) / 8:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    encoding = next((name for mark, name in _MARKS.items() if re.match(mark, head)), encoding)
    return io.TextIOWrapper(_open_bytes(path), encoding or "utf-8", errors="surrogateescape")


def _undecodable(text: str) -> BadRecord | None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        byte = ord(text[error.start]) & 0xFF
        return BadRecord(
            f"byte 0x{byte:02x} is not UTF-8. Save the file as UTF-8, or give --encoding, such as cp1252"
        )
    return None


def _too_long(path: Path, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: a record is over the limit of {MAX_RECORD:,} characters. Split it up."
    )


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    with _open_text(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise _too_long(path, number)
            yield line.removeprefix("\ufeff")  # files joined with cat keep their marks


def _read_text(path: Path, args: RecordArguments) -> Iterator[Located]:
    """A document for each line, or for each paragraph."""
    held, size = list[str](), 0
    for number, line in enumerate(itertools.chain(_lines(path, args.encoding), [""]), 1):
        if held and (args.line_by_line or not line.strip()):
            document = "".join(held).removesuffix("\n")
            yield f"{path}, line {number - len(held)}", _undecodable(document) or {"text": document}
            held, size = [], 0
        if line.strip():
            held.append(line)
            if (size := size + len(line)) > MAX_RECORD:
                raise _too_long(path, number - len(held) + 1)


def text_blocks(text: IO[str]) -> Iterator[Block]:
    """One document in parts, cut where tokenizers cut anyway: before a space between two words."""
    held, first, more = "", True, text.read(_BLOCK)
    while more:
        held, more = held + more, text.read(_BLOCK)
        gap = re.match(r"(?s).*\w(?= \w)", held) or re.match(r"(?s).*\w\n(?=\w)", held)
        if more and not gap and len(held) < 16 * _BLOCK:
            continue
        cut = gap.end() if more and gap else len(held)
        block = Block(text=held[:cut])
        block.first, block.last = first, not more
        yield block
        held, first = held[cut:], False


def _read_blocks(path: Path, encoding: str | None) -> Iterator[Located]:
    line = 1
    with _open_text(path, encoding) as text:
        for block in text_blocks(text):
            # Not skippable: it would leave a hole in the document.
            if bad := _undecodable(block["text"]):
                line += re.split("[\udc80-\udcff]", block["text"], maxsplit=1)[0].count("\n")
                raise UserError(f"{path}, line {line}: {bad}.")
            yield f"{path}, line {line}", block
            line += block["text"].count("\n")


def _json_record(text: str) -> Json | BadRecord:
    try:
        return _undecodable(text) or parse_json(text)
    except BadRecord as bad:
        return bad


def _read_json(
    path: Path,
    encoding: str | None,
    start: str,
    columns: Collection[str],
    is_record: Callable[[Json], bool],
) -> Iterator[Located]:
    """JSON lines, an array, or indented objects one after another: the content decides, not the name."""
    first, _, rest = start.partition("\n")
    second = rest.lstrip("\n").partition("\n")[0]
    if first.startswith("["):  # lines that are each a list of messages, or an array
        chats = second.startswith("[") or re.match(r'\[\s*\{\s*"(role|from)"', first)
        by_lines = bool(chats) and first.rstrip().endswith("]")
    else:  # a damaged first line must not hide that the others are fine
        by_lines = first.rstrip().endswith("}") or (
            second.startswith("{") and not first.rstrip().endswith("[")
        )
    if first.startswith("{") and not (by_lines and second.strip()):
        found = _read_object(path, encoding, columns, is_record)
        if record := next(found, None):
            return itertools.chain([record], found)
    lines = (
        (number, _json_record(line))
        for number, line in enumerate(_lines(path, encoding), 1)
        if line.strip()
    )
    values = lines if by_lines else _JsonStream(path, encoding).values()
    return ((f"{path}, line {line}", value) for line, value in values)


def _read_object(
    path: Path, encoding: str | None, columns: Collection[str], is_record: Callable[[Json], bool]
) -> Iterator[Located]:
    """The records inside a file that is one object. Nothing, if that is itself a record, or the first of several."""
    wrappers = set(WRAPPERS) - {name.partition(".")[0] for name in columns}
    outer, listed, offset = dict[str, Json](), None, 0
    # A first pass, since a key may come after the list.
    for key in (stream := _JsonStream(path, encoding)).members():
        if key in outer or key == listed:
            raise UserError(f"{path}, line {stream.line}: the key {key!r} appears twice.")
        if listed is None and key in wrappers and stream.peek() == "[":
            listed, offset = key, stream.consumed
            collections.deque(stream.items(), maxlen=0)
        elif isinstance(value := stream.value(), BadRecord):
            return
        else:
            outer[key] = value
        if listed is None and stream.consumed > MAX_RECORD:
            raise _too_long(path, 1)
    if stream.peek():
        return
    if listed is None:
        rows = [] if re.search(r"\.(jsonl|ndjson)", path.name.lower()) else _transpose(outer)
        if any(map(is_record, rows[:8])):
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    elif not is_record(outer):
        for number, (_, item) in enumerate(_JsonStream(path, encoding, offset).items(), 1):
            with contextlib.suppress(BadRecord):  # parse_record raises it again
                item = (
                    Record(record, wrapper=outer)
                    if isinstance(record := as_record(item), dict)
                    else item
                )
            yield f"{path}, record {number} of {listed!r}", item


def _transpose(table: dict[str, Json]) -> list[Json]:
    """The rows of an object of columns: lists, or as pandas writes them, objects keyed by row number."""
    columns = []
    for column in table.values():
        if isinstance(column, dict) and all(map(str.isdigit, column)):
            columns.append(column)
        # Those are messages.
        elif isinstance(column, list) and not any(isinstance(cell, dict) for cell in column):
            columns.append({str(number): cell for number, cell in enumerate(column)})
    if (
        not columns
        or len(columns) < len(table)
        or any(column.keys() != columns[0].keys() for column in columns)
    ):
        return []
    return [
        dict(zip(table, (column[row] for column in columns), strict=True)) for row in columns[0]
    ]


class _JsonStream:
    """One value at a time, so that a file is never held in memory."""

    _GAP = re.compile(r"[^\s,\ufeff]|\Z")
    # Finds where a value ends, even a bad record.
    _SKIPPER = json.JSONDecoder(parse_int=str, strict=False)

    def __init__(self, path: Path, encoding: str | None, offset: int = 0) -> None:
        self.path, self.text = path, _open_text(path, encoding)
        weakref.finalize(self, self.text.close)
        self.held, self.at, self.line, self.consumed = "", 0, 1, len(self.text.read(offset))

    def peek(self) -> str:
        """The next character that is no space or comma; nothing at the end."""
        while True:
            self._advance(next(self._GAP.finditer(self.held, self.at)).start())
            if self.at < len(self.held) or not self._read_more():
                return self.held[self.at : self.at + 1]

    def values(self) -> Iterator[tuple[int, Json | BadRecord]]:
        """Top-level values, or the items of a top-level array, with their lines."""
        while opening := self.peek():
            yield from self.items() if opening == "[" else [(self.line, self.value())]

    def items(self) -> Iterator[tuple[int, Json | BadRecord]]:
        for _ in self._until("]", "array"):
            yield self.line, self.value()

    def members(self) -> Iterator[str]:
        """An object's keys. After each, the caller takes its value."""
        for _ in self._until("}", "object"):
            key = self.value()
            if not isinstance(key, str) or self.peek() != ":":
                raise UserError(
                    f"{self.path}, line {self.line}: not valid JSON (expecting a key and a colon)."
                )
            self._advance(self.at + 1)
            yield key

    def value(self) -> Json | BadRecord:
        self.peek()
        while True:
            try:
                end = self._SKIPPER.raw_decode(self.held, self.at)[1]
                # A number at the end might have gone on.
                if end < len(self.held) - 2 or not self._read_more():
                    return _json_record(self._advance(end))
            except json.JSONDecodeError as error:
                cut_short = error.pos >= len(self.held) - 16 or "Unterminated" in error.msg
                if not (cut_short and self._read_more()):
                    line = self.line + self.held.count("\n", self.at, error.pos)
                    cause = error.msg.removesuffix(" at")
                    raise UserError(
                        f"{self.path}, line {line}: not valid JSON ({cause})."
                    ) from None
            except RecursionError:
                raise UserError(f"{self.path}, line {self.line}: {TOO_DEEP}.") from None

    def _until(self, closing: str, what: str) -> Iterator[None]:
        self.peek()
        self._advance(self.at + 1)
        while (following := self.peek()) != closing:
            if not following:
                raise UserError(
                    f"{self.path}, line {self.line}: the {what} is never closed, so the file is cut off."
                )
            yield
        self._advance(self.at + 1)

    def _advance(self, to: int) -> str:
        passed, self.at = self.held[self.at : to], to
        self.line, self.consumed = self.line + passed.count("\n"), self.consumed + len(passed)
        return passed

    def _read_more(self) -> bool:
        size = len(self.held) - self.at
        if size > MAX_RECORD:
            raise _too_long(self.path, self.line)
        # It doubles, so time is linear.
        if more := self.text.read(min(max(_BLOCK, size), MAX_RECORD + 1 - size)):
            self.held, self.at = self.held[self.at :] + more, 0
        return bool(more)


def _find_header(path: Path, lines: list[str], columns: Collection[str]) -> tuple[int, str]:
    """The header's line and the delimiter: the first line with two known names, or one, or else the widest."""
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    # Since the last blank line: what is above a header is narrower than it.
    widest = dict.fromkeys(delimiters, 0)
    best, header, known, width = (0, 0), (0, delimiters[0]), 0, 0
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            cells = [
                cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()
            ]
            count = len({column_key(cell.strip(' "')) for cell in cells} & {*columns})
            fits = (
                len(cells) > widest[delimiter]
                or count > 1
                or count == len(cells) == widest[delimiter]
            )
            in_cell = known and width > 1 and header[0] < number and delimiter != header[1]
            score = (count, 0 if count else len(cells))
            if fits and not in_cell and score > best:
                best, header, known, width = score, (number, delimiter), count, len(cells)
            widest[delimiter] = max(widest[delimiter], len(cells)) if cells else 0
        # The lines to come are rows, or inside a quoted cell.
        if known > 1 or (known and line.count('"') % 2):
            break
    return header


def _read_table(path: Path, encoding: str | None, columns: Collection[str]) -> Iterator[Located]:
    csv.field_size_limit(MAX_RECORD)
    head = list(itertools.islice(_lines(path, encoding), 20))
    skip, delimiter = _find_header(path, head, columns)
    if title := next((line.strip() for line in head[:skip] if line.strip(f"{delimiter} \n")), None):
        console.notice(
            f"{path}: the header is on line {skip + 1}; what is above it is left out ({title[:40]!r})."
        )
    spaced = bool(head) and 0 < head[skip].count(delimiter) == head[skip].count(delimiter + " ")

    def rows(quoting: Literal[0, 3]) -> Iterator[tuple[int, list[str] | BadRecord]]:
        lines = itertools.islice(_lines(path, encoding), skip, None)
        reader = csv.reader(
            lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced
        )
        while True:
            line = skip + reader.line_num + 1
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cause = (
                    f"a cell is over the limit of {MAX_RECORD:,} characters"
                    if "limit" in str(error)
                    else error
                )
                yield (
                    line,
                    BadRecord(f"a quote is not closed, or not doubled inside its cell ({cause})"),
                )

    # Spreadsheets quote tab-separated cells. GLUE and most scripts don't, and there a quote is only a character.
    bare = merges = False
    for _, row in rows(csv.QUOTE_MINIMAL) if delimiter == "\t" else ():
        if bare := isinstance(row, BadRecord):
            break
        merges |= isinstance(row, list) and any("\n" in cell and "\t" in cell for cell in row)
    # Stray quotes may happen to pair up, but then every line is a whole row by itself.
    if merges and not bare:
        bare = (
            len({len(row) for _, row in rows(csv.QUOTE_NONE) if isinstance(row, list) and row}) == 1
        )
        reading = (
            "plain characters, since each line is a whole row"
            if bare
            else "the edges of cells that span lines"
        )
        console.notice(
            f"{path}: quotes are read as {reading}. If that is wrong, save it as JSON lines."
        )

    names: list[str] = []
    for line, row in rows(csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL):
        where = f"{path}, line {line}"
        if isinstance(row, list):
            row = _undecodable("".join(row)) or row
        if isinstance(row, BadRecord):
            if not names:
                raise UserError(f"{where}: {row}.")
            yield where, row
        elif not "".join(row).strip():
            continue
        elif not names:
            header, names = [cell.strip() for cell in row], [column_key(cell) for cell in row]
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise UserError(f"{where}: two columns are called {twice[0]!r}. Rename one.")
            width = max(i + 1 for i, name in enumerate(names) if name)
        elif len(row) < width or "".join(row[width:]).strip():
            yield (
                where,
                BadRecord(
                    f"{len(row)} cells under {width} column names; quote cells that hold {delimiter!r}"
                ),
            )
        elif (
            column_key(row[width - 1]) == names[width - 1]
            and [column_key(cell) for cell in row] == names
        ):
            yield where, BadRecord("the header appears again; remove it")
        else:
            cells = enumerate(
                zip(
                    header, (Cell(x) if x.startswith(("[", "{")) else x for x in row), strict=False
                ),
                1,
            )
            record: dict[str, Json] = {
                name or f"column_{i}": cell for i, (name, cell) in cells if name or cell.strip()
            }
            yield (
                where,
                record
                if header == names
                else Record({column_key(k): x for k, x in record.items()}, record),
            )


def _read_arrow(path: Path, head: bytes) -> Iterator[Located]:
    import pyarrow.ipc
    import pyarrow.parquet

    name = bytes(path)  # pyarrow refuses a str that is not UTF-8
    if head.startswith(b"PAR1"):
        batches = pyarrow.parquet.ParquetFile(pyarrow.OSFile(name)).iter_batches(256)
    elif head.startswith(b"ARROW1"):
        file = pyarrow.ipc.open_file(pyarrow.memory_map(name))
        batches = (file.get_batch(i) for i in range(file.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(pyarrow.memory_map(name))
    rows = (
        row
        for batch in batches
        for at in range(0, len(batch), 256)
        for row in batch.slice(at, 256).to_pylist()
    )
    return table_rows(f"{path},", rows)


def table_rows(name: str, rows: Iterable[dict[str, Json]]) -> Iterator[Located]:
    for number, row in enumerate(rows, 1):
        tidy = {key: without_nulls(value, True) for key, value in row.items()}
        yield f"{name} row {number}", row if tidy == row else Record(tidy, row)
