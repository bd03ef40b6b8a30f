"""One file to plain records, each with the place it came from, and a record to its fields.

No schema is inferred, so no value is altered. Every read goes through Fields, so what was never read can be named.
"""

import ast
import bz2
import collections
import contextlib
import csv
import functools
import gzip
import io
import itertools
import json
import lzma
import math
import re
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias, cast

import cli
from cli import UserError
from data_arguments import RecordArguments

MAX_RECORD = 16 << 20  # characters
_MAX_DEPTH = 64
_BLOCK = 1 << 16  # characters read at a time from a file that is not read by lines
_KINDS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_KINDS |= {".txt": "text", ".text": "text", ".md": "text", ".parquet": "arrow", ".arrow": "arrow", ".feather": "arrow"}
_COMPRESSED = {b"\x1f\x8b": gzip, b"BZh.1AY&SY": bz2, b"\xfd7zXZ\0": lzma}  # by a pattern for the first bytes
_MARKS = {b"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32", b"\xff\xfe|\xfe\xff": "utf-16", b"\xef\xbb\xbf": "utf-8-sig"}
WRAPPERS = ("data", "records", "rows", "examples", "items")  # keys under which an object lists records
_EMPTY: tuple[object, ...] = ("", [], {})  # as merged tables fill the spellings that a record does not use
# numpy leaves out the commas between items, and wraps an inner list in array(..., dtype=object).
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY = re.compile(rf"(?P<end>(?:{_QUOTED}|[]}})])(?=\s+['\"[{{a]))|(?P<text>{_QUOTED})|array(?=\()|,\s*dtype=[^)]+")

Json: TypeAlias = dict[str, "Json"] | list["Json"] | str | int | float | bool | None


class BadRecord(Exception):
    """One record can't be used. Readers yield it in the record's place, so that the caller may skip it."""


class Block(dict[str, Any]):
    """A record that holds part of a text file, which may be too large to tokenize at once."""

    first = last = True


class Record(dict[str, Json]):
    """A record, with what else its file says of it."""

    def __init__(self, fields: dict[str, Json], as_stored: Json = None, wrapper: Json = None) -> None:
        super().__init__(fields)
        self.as_stored = as_stored  # if its names or nulls were tidied for the readers
        self.wrapper = wrapper  # the other keys of {"version": 2, "data": [...]}, to be read or named


class Cell(str):
    """A table's cell that starts as a list or an object would. It has no other way to hold one."""


Located = tuple[str, Json | BadRecord]  # "file, line 3", and what is there


def as_record(value: Json | BadRecord) -> Json | BadRecord:
    """A bare list is a conversation, and a bare string a document, unless it is a record encoded twice."""
    if isinstance(value, str):
        return parse_json(value) if re.match(r'\{\s*"[^"]*"\s*:', value) else {"text": value}
    return {"messages": value} if isinstance(value, list) else value


@functools.lru_cache(4096)
def column_key(name: object) -> str:
    """'Prompt Text ' and 'prompt_text' name the same column."""
    return "_".join(str(name).lower().replace("-", " ").split())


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
            raise UserError(f"{path} is a spreadsheet or a zip archive. Save it as CSV, or unpack it.")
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
                cli.notice(f"{path} looks like JSON but is read as plain text. For its records, name it .jsonl.")
            yield from _read_text(path, args) if by_lines else _read_blocks(path, args.encoding)
        else:
            raise UserError(f"Can't tell what {path} holds. Name it .json, .jsonl, .csv, .tsv, .txt or .parquet.")


def read_aligned(source: Path, target: Path, args: RecordArguments) -> Iterator[Located]:
    """Two text files whose lines translate each other."""

    def lines(path: Path) -> Iterator[str]:
        with _reading(path):
            yield from _lines(path, args.encoding)

    for number, pair in enumerate(itertools.zip_longest(lines(source), lines(target)), 1):
        where, sides = f"{source} and {target}, line {number}", [(line or "").rstrip("\n") for line in pair]
        if not "".join(sides).strip():
            continue
        if None in pair:
            raise UserError(f"{where}: one file ends before the other, so their lines are not aligned.")
        record: Json = {"translation": {str(args.source_lang): sides[0], str(args.target_lang): sides[1]}}
        blank = None if all(side.strip() for side in sides) else BadRecord("only one of the two lines has text")
        yield where, blank or _undecodable("".join(sides)) or record


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{path} can't be decoded ({error}). Save it as UTF-8, or give --encoding.") from error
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
    if encoding is None and head.count(0) > len(head) / 8:  # UTF-16 without a mark: the high bytes are mostly zero
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    encoding = next((name for mark, name in _MARKS.items() if re.match(mark, head)), encoding)
    return io.TextIOWrapper(_open_bytes(path), encoding or "utf-8", errors="surrogateescape")


def _undecodable(text: str) -> BadRecord | None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        byte = ord(text[error.start]) & 0xFF
        return BadRecord(f"byte 0x{byte:02x} is not UTF-8. Save the file as UTF-8, or give --encoding, such as cp1252")
    return None


def _too_long(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: a record is over the limit of {MAX_RECORD:,} characters. Split it up.")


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
            if bad := _undecodable(block["text"]):  # not skippable: it would leave a hole in the document
                line += re.split("[\udc80-\udcff]", block["text"], maxsplit=1)[0].count("\n")
                raise UserError(f"{path}, line {line}: {bad}.")
            yield f"{path}, line {line}", block
            line += block["text"].count("\n")


class _Number(float):
    """Keeps its spelling, since 1.50 may be wanted as text."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def _unique(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    if len(record := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise BadRecord(f"the key {key!r} appears twice")
    return record


_DECODER = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_unique, strict=False)
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} levels deep"


def parse_json(text: str) -> Json:
    try:
        level = [value := _DECODER.decode(text)]
    except RecursionError:
        raise BadRecord(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRecord(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    except ValueError:
        raise BadRecord("a number has too many digits") from None
    if text.count("{") + text.count("[") > _MAX_DEPTH and isinstance(value, dict | list):
        for _ in range(_MAX_DEPTH):
            children = (node.values() if isinstance(node, dict) else node for node in level)
            level = [child for nodes in children for child in nodes if isinstance(child, dict | list)]
        if level:
            raise BadRecord(_TOO_DEEP)
    return value


def _json_record(text: str) -> Json | BadRecord:
    try:
        return _undecodable(text) or parse_json(text)
    except BadRecord as bad:
        return bad


def _read_json(
    path: Path, encoding: str | None, start: str, columns: Collection[str], is_record: Callable[[Json], bool]
) -> Iterator[Located]:
    """JSON lines, an array, or indented objects one after another: the content decides, not the name."""
    first, _, rest = start.partition("\n")
    second = rest.lstrip("\n").partition("\n")[0]
    if first.startswith("["):  # lines that are each a list of messages, or an array
        chats = second.startswith("[") or re.match(r'\[\s*\{\s*"(role|from)"', first)
        by_lines = bool(chats) and first.rstrip().endswith("]")
    else:  # a damaged first line must not hide that the others are fine
        by_lines = first.rstrip().endswith("}") or (second.startswith("{") and not first.rstrip().endswith("["))
    if first.startswith("{") and not (by_lines and second.strip()):
        found = _read_object(path, encoding, columns, is_record)
        if record := next(found, None):
            return itertools.chain([record], found)
    lines = ((number, _json_record(line)) for number, line in enumerate(_lines(path, encoding), 1) if line.strip())
    values = lines if by_lines else _JsonStream(path, encoding).values()
    return ((f"{path}, line {line}", value) for line, value in values)


def _read_object(
    path: Path, encoding: str | None, columns: Collection[str], is_record: Callable[[Json], bool]
) -> Iterator[Located]:
    """The records inside a file that is one object. Nothing, if that is itself a record, or the first of several."""
    wrappers = set(WRAPPERS) - {name.partition(".")[0] for name in columns}
    outer, listed, offset = dict[str, Json](), None, 0
    for key in (stream := _JsonStream(path, encoding)).members():  # a first pass, since a key may come after the list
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
                item = Record(record, wrapper=outer) if isinstance(record := as_record(item), dict) else item
            yield f"{path}, record {number} of {listed!r}", item


def _transpose(table: dict[str, Json]) -> list[Json]:
    """The rows of an object of columns: lists, or as pandas writes them, objects keyed by row number."""
    columns = []
    for column in table.values():
        if isinstance(column, dict) and all(map(str.isdigit, column)):
            columns.append(column)
        elif isinstance(column, list) and not any(isinstance(cell, dict) for cell in column):  # those are messages
            columns.append({str(number): cell for number, cell in enumerate(column)})
    if not columns or len(columns) < len(table) or any(column.keys() != columns[0].keys() for column in columns):
        return []
    return [dict(zip(table, (column[row] for column in columns), strict=True)) for row in columns[0]]


class _JsonStream:
    """One value at a time, so that a file is never held in memory."""

    _GAP = re.compile(r"[^\s,\ufeff]|\Z")
    _SKIPPER = json.JSONDecoder(parse_int=str, strict=False)  # finds where a value ends, even a bad record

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
                raise UserError(f"{self.path}, line {self.line}: not valid JSON (expecting a key and a colon).")
            self._advance(self.at + 1)
            yield key

    def value(self) -> Json | BadRecord:
        self.peek()
        while True:
            try:
                end = self._SKIPPER.raw_decode(self.held, self.at)[1]
                if end < len(self.held) - 2 or not self._read_more():  # a number at the end might have gone on
                    return _json_record(self._advance(end))
            except json.JSONDecodeError as error:
                cut_short = error.pos >= len(self.held) - 16 or "Unterminated" in error.msg
                if not (cut_short and self._read_more()):
                    line = self.line + self.held.count("\n", self.at, error.pos)
                    cause = error.msg.removesuffix(" at")
                    raise UserError(f"{self.path}, line {line}: not valid JSON ({cause}).") from None
            except RecursionError:
                raise UserError(f"{self.path}, line {self.line}: {_TOO_DEEP}.") from None

    def _until(self, closing: str, what: str) -> Iterator[None]:
        self.peek()
        self._advance(self.at + 1)
        while (following := self.peek()) != closing:
            if not following:
                raise UserError(f"{self.path}, line {self.line}: the {what} is never closed, so the file is cut off.")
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
        if more := self.text.read(min(max(_BLOCK, size), MAX_RECORD + 1 - size)):  # it doubles, so time is linear
            self.held, self.at = self.held[self.at :] + more, 0
        return bool(more)


def _find_header(path: Path, lines: list[str], columns: Collection[str]) -> tuple[int, str]:
    """The header's line and the delimiter: the first line with two known names, or one, or else the widest."""
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    widest = dict.fromkeys(delimiters, 0)  # since the last blank line: what is above a header is narrower than it
    best, header, known, width = (0, 0), (0, delimiters[0]), 0, 0
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            cells = [cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]
            count = len({column_key(cell.strip(' "')) for cell in cells} & {*columns})
            fits = len(cells) > widest[delimiter] or count > 1 or count == len(cells) == widest[delimiter]
            in_cell = known and width > 1 and header[0] < number and delimiter != header[1]
            score = (count, 0 if count else len(cells))
            if fits and not in_cell and score > best:
                best, header, known, width = score, (number, delimiter), count, len(cells)
            widest[delimiter] = max(widest[delimiter], len(cells)) if cells else 0
        if known > 1 or (known and line.count('"') % 2):  # the lines to come are rows, or inside a quoted cell
            break
    return header


def _read_table(path: Path, encoding: str | None, columns: Collection[str]) -> Iterator[Located]:
    csv.field_size_limit(MAX_RECORD)
    head = list(itertools.islice(_lines(path, encoding), 20))
    skip, delimiter = _find_header(path, head, columns)
    if title := next((line.strip() for line in head[:skip] if line.strip(f"{delimiter} \n")), None):
        cli.notice(f"{path}: the header is on line {skip + 1}; what is above it is left out ({title[:40]!r}).")
    spaced = bool(head) and 0 < head[skip].count(delimiter) == head[skip].count(delimiter + " ")

    def rows(quoting: Literal[0, 3]) -> Iterator[tuple[int, list[str] | BadRecord]]:
        lines = itertools.islice(_lines(path, encoding), skip, None)
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=spaced)
        while True:
            line = skip + reader.line_num + 1
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cause = f"a cell is over the limit of {MAX_RECORD:,} characters" if "limit" in str(error) else error
                yield line, BadRecord(f"a quote is not closed, or not doubled inside its cell ({cause})")

    # Spreadsheets quote tab-separated cells. GLUE and most scripts don't, and there a quote is only a character.
    bare = merges = False
    for _, row in rows(csv.QUOTE_MINIMAL) if delimiter == "\t" else ():
        if bare := isinstance(row, BadRecord):
            break
        merges |= isinstance(row, list) and any("\n" in cell and "\t" in cell for cell in row)
    if merges and not bare:  # stray quotes may happen to pair up, but then every line is a whole row by itself
        bare = len({len(row) for _, row in rows(csv.QUOTE_NONE) if isinstance(row, list) and row}) == 1
        reading = "plain characters, since each line is a whole row" if bare else "the edges of cells that span lines"
        cli.notice(f"{path}: quotes are read as {reading}. If that is wrong, save it as JSON lines.")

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
            yield where, BadRecord(f"{len(row)} cells under {width} column names; quote cells that hold {delimiter!r}")
        elif column_key(row[width - 1]) == names[width - 1] and [column_key(cell) for cell in row] == names:
            yield where, BadRecord("the header appears again; remove it")
        else:
            cells = enumerate(zip(header, (Cell(x) if x.startswith(("[", "{")) else x for x in row), strict=False), 1)
            record: dict[str, Json] = {name or f"column_{i}": cell for i, (name, cell) in cells if name or cell.strip()}
            yield where, record if header == names else Record({column_key(k): x for k, x in record.items()}, record)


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
    rows = (row for batch in batches for at in range(0, len(batch), 256) for row in batch.slice(at, 256).to_pylist())
    return table_rows(f"{path},", rows)


def table_rows(name: str, rows: Iterable[dict[str, Json]]) -> Iterator[Located]:
    for number, row in enumerate(rows, 1):
        tidy = {key: without_nulls(value, True) for key, value in row.items()}
        yield f"{name} row {number}", row if tidy == row else Record(tidy, row)


def without_nulls(value: Json, inside: bool = False) -> Json:
    """Arrow gives each object every key that any other has, as a null."""
    if isinstance(value, dict):
        return {key: without_nulls(item, True) for key, item in value.items() if item is not None or not inside}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [without_nulls(item, True) for item in value]
    return value


# The fields of a record.


class Fields:
    """One object's values under their plain names, and the objects that were opened inside it."""

    def __init__(self, value: dict[str, Json], path: str = "", outer: "Fields | None" = None) -> None:
        self.raw, self.path, self.outer = value, path, outer
        self.values: dict[str, Json] = {column_key(name): item for name, item in value.items()}
        if len(self.values) < len(value):
            raise BadRecord(f"two of the names {', '.join(map(str, value))} differ only in case or spacing")
        self.read: dict[str, None] = {}  # a set that keeps its order
        self.asked: set[str] = set()
        self.carried: set[str] = set()  # columns that go to the script as they are, and mean nothing to a reader
        self.opened: dict[int, Fields] = {}
        self.notes: set[str] = outer.notes if outer else set()

    def first(self, *names: str) -> str | None:
        """The first of these spellings that has a value, or else an empty one. Looking is not reading."""
        self.asked.update(names)
        empty = None
        for name in names:
            if name in self.values and not is_null(value := self.values[name]):
                if value not in _EMPTY:
                    return name
                empty = empty or name
        return empty

    def get(self, *names: str) -> Json:
        if name := self.first(*names):
            self.read[name] = None
            return self.values[name]
        return None

    def text(self, *names: str) -> str:
        value = self.get(*names)
        return "" if value is None else as_text(value, names[0])

    def number(self, name: str) -> float:
        """From a number, true or false, or a CSV cell. It must be finite in float32, as a batch holds it."""
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if abs(number := float(cast(str, self.need(name)))) < 3e38:
                return number
        raise BadRecord(f"{name!r} must be a finite number, not {brief(self.need(name))}")

    def open(self, name: str, value: Json, what: str) -> "Fields":
        """An object that was found under this name. With no name, its keys are named as this object's own are."""
        value = as_object(value, what)
        if id(value) not in self.opened:
            self.opened[id(value)] = Fields(value, f"{self.path}{name}." if name else self.path, self)
        return self.opened[id(value)]

    def inside(self, *names: str) -> "Fields":
        """The object under one of these names; or this one, for formats that don't nest it."""
        name = self.first(*names)
        return self.open(name, self.get(name), repr(name)) if name else self

    def each(self, *names: str) -> list["Fields"]:
        """The objects that are listed under one of these names."""
        name = self.first(*names) or ""
        items = as_list(self.get(name) or [], repr(name))
        return [self.open(name, item, f"an item of {name!r}") for item in items]

    def holder(self, *names: str) -> "Fields":
        """The nearest object with one of these names, since a wrapper may hold what its records share."""
        found: Fields | None = self
        while found and not found.first(*names):
            found = found.outer
        return found or self

    @contextlib.contextmanager
    def optional(self, lenient: bool) -> Iterator[None]:
        """If `lenient`, columns that the block finds not to be what their names suggest stay unread."""
        before = (dict(self.read), dict(self.opened)) if lenient else None
        try:
            yield
        except BadRecord:
            if before is None:
                raise
            self.read, self.opened = before

    def steps(self, path: str) -> list[str]:
        """The column that a dotted path starts at, and the keys inside it."""
        return [column_key(path)] if column_key(path) in self.values else column_key(path).split(".")

    def need(self, path: str) -> Json:
        """A column, or with dots something inside one: answers.text."""
        name, *steps = self.steps(path)
        owner = self.holder(name)
        owner.get(name)
        value = owner.values.get(name)
        for step in steps:
            items = value if isinstance(value, list) else [value]
            found = [owner.open(name, item, repr(name)).get(step) for item in items if item is not None]
            value = found if isinstance(value, list) else next(iter(found), None)
            name = f"{name}.{step}"
        if value is None:
            raise BadRecord(f"{path!r} is missing or null; its columns are {', '.join(self.values)}")
        return value

    def unread(self) -> Iterator[str]:
        """The dotted path of each key that was never read. No value under a name that was looked for loses nothing."""
        for spelled, (name, value) in zip(self.raw, self.values.items(), strict=True):
            if name not in self.read and not (name in self.asked and (is_null(value) or value in _EMPTY)):
                yield f"{self.path}{spelled}"
        for inner in self.opened.values():
            yield from inner.unread()


def is_null(value: Json) -> bool:
    """pandas writes an empty cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Json, name: str) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):  # a document in sentences
        value = " ".join(map(str, value))
    if isinstance(value, str):
        if len(value) > MAX_RECORD:
            raise BadRecord(f"{name!r} is over the limit of {MAX_RECORD:,} characters")
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    raise BadRecord(f"{name!r} must be text, not {brief(value)}")


def as_json(value: Json, name: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:  # Arrow has bytes and dates
        raise BadRecord(f"{name!r} can't be written as JSON ({error})") from None


def as_list(value: Json, what: str) -> list[Json]:
    """A list, from a list, one object, or the JSON of either, as a CSV cell has to hold it."""
    value = _from_json(value, what)
    if not isinstance(value, list | dict):
        raise BadRecord(f"{what} must be a list, not {brief(value)}")
    return value if isinstance(value, list) else [value]


def as_object(value: Json, what: str) -> dict[str, Json]:
    value = _from_json(value, what)
    if not isinstance(value, dict):
        raise BadRecord(f"{what} must be an object, not {brief(value)}")
    return value


def _from_json(value: Json, what: str) -> Json:
    try:
        return parse_cell(value) if isinstance(value, Cell) else parse_json(value) if isinstance(value, str) else value
    except BadRecord as bad:
        raise BadRecord(f"{what}: {bad}") from None


def parse_cell(cell: str) -> Json:
    """JSON; or a list or object as pandas and numpy print it. Nothing in it is run."""
    try:
        return parse_json(cell)
    except BadRecord:
        with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            literal = _NUMPY.sub(lambda m: m["end"] + "," if m["end"] else m["text"] or "", cell)
            return parse_json(json.dumps(ast.literal_eval(literal)))
        raise


def brief(value: Json) -> str:
    return "null" if value is None else repr(value)[:60]
