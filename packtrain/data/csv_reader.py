"""Read records from CSV and TSV: first guess the file's dialect, then read the rows under it."""

import csv
import dataclasses
import itertools
from collections.abc import Collection, Iterator

from packtrain import console
from packtrain.console import UserError
from packtrain.data.file_streams import TextFile
from packtrain.data.records import MAX_RECORD, BadRecord, Cell, Json, Located, Record, column_key

_HEADER_SEARCH_LINES = 20


@dataclasses.dataclass(frozen=True)
class _Dialect:
    """How a table is written."""

    title_lines: int  # lines above the header
    delimiter: str
    space_after_delimiter: bool
    quoted: bool = True  # if not, a quote is a character like any other


def read_csv(file: TextFile, columns: Collection[str], old_reading: bool) -> Iterator[Located]:
    """Yield a record for each row. `columns` are likely names, which help to find the header."""
    csv.field_size_limit(MAX_RECORD)
    dialect = _guess_dialect(file, columns, old_reading)
    header = None
    for line_number, row in _read_rows(file, dialect):
        where = f"{file.path}, line {line_number}"
        if isinstance(row, list):
            text = "".join(row)
            if not text.strip():
                continue
            row = file.decoding_error(text) or row
        if header is None:
            header = _Header(row, where, dialect.delimiter)
        elif isinstance(row, BadRecord):
            yield where, row
        else:
            yield where, header.record(row)


def _read_rows(file: TextFile, dialect: _Dialect) -> Iterator[tuple[int, list[str] | BadRecord]]:
    """Yield the cells of the header and of each row below it, with the line that it starts on."""
    reader = csv.reader(
        itertools.islice(file.lines(), dialect.title_lines, None),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.space_after_delimiter,
        strict=True,
    )
    while True:
        line_number = dialect.title_lines + reader.line_num + 1
        try:
            yield line_number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = str(error)
            if "limit" in cause:
                cause = f"a cell is over the limit of {MAX_RECORD:,} characters"
            message = f"a quote is not closed, or not doubled inside its cell ({cause})"
            yield line_number, BadRecord(message)


class _Header:
    """A table's column names, which turn each row below them into a record."""

    def __init__(self, row: list[str] | BadRecord, where: str, delimiter: str) -> None:
        if isinstance(row, BadRecord):
            raise UserError(f"{where}: {row}.")
        self.delimiter = delimiter
        self.names = [cell.strip() for cell in row]
        self.keys = [column_key(cell) for cell in row]
        for key in self.keys:
            if key and self.keys.count(key) > 1:
                raise UserError(f"{where}: two columns are called {key!r}. Rename one.")
        # Columns after the last named one must be empty, and may be left out.
        self.width = max(count for count, key in enumerate(self.keys, 1) if key)

    def record(self, row: list[str]) -> Json | BadRecord:
        """The row's cells under their columns' names. A column without a name is column_N."""
        if len(row) < self.width or "".join(row[self.width :]).strip():
            return BadRecord(
                f"{len(row)} cells under {self.width} column names; "
                f"quote cells that hold {self.delimiter!r}"
            )
        last = self.width - 1  # comparing one cell first spares nearly every row the rest
        if column_key(row[last]) == self.keys[last] and list(map(column_key, row)) == self.keys:
            return BadRecord("the header appears again; remove it")

        record: dict[str, Json] = {}
        for position, (name, cell) in enumerate(zip(self.names, row, strict=False), 1):
            if name or cell.strip():
                value = Cell(cell) if cell.startswith(("[", "{")) else cell
                record[name or f"column_{position}"] = value
        if self.names == self.keys:
            return record
        return Record({column_key(name): cell for name, cell in record.items()}, as_stored=record)


# Guessing the dialect.


def _guess_dialect(file: TextFile, columns: Collection[str], old_reading: bool) -> _Dialect:
    """Find the header, the delimiter and the quoting, and say where the guess could be wrong."""
    lines = list(itertools.islice(file.lines(), _HEADER_SEARCH_LINES))
    delimiters = "\t,;|" if ".tsv" in file.path.name.lower() else ",;\t|"
    header = _find_header(lines, delimiters, columns, old_reading)
    delimiter = header.delimiter

    titles = [line.strip() for line in lines[: header.index] if line.strip(f"{delimiter} \n")]
    if titles and titles[0]:
        console.notice(
            f"{file.path}: the header is on line {header.index + 1}; "
            f"what is above it is left out ({titles[0][:40]!r})."
        )

    header_line = lines[header.index] if lines else ""
    spaced = 0 < header_line.count(delimiter) == header_line.count(delimiter + " ")
    dialect = _Dialect(header.index, delimiter, space_after_delimiter=spaced)
    if delimiter == "\t":
        return _guess_tsv_quoting(file, dialect)
    return dialect


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """A line that could be the header, as one delimiter splits it."""

    index: int
    delimiter: str
    known: int = 0  # cells that are likely column names
    width: int = 0  # cells that are not blank
    fits_rows: bool = False  # it has several cells, and most rows below it have as many

    def score(self) -> tuple[int, bool, int]:
        """More known names are better, and then a fit. The width counts only without such names."""
        return self.known, self.fits_rows, 0 if self.known else self.width

    def stands_out(self, widest_above: int) -> bool:
        """Whether it looks like a header below lines of that width, as titles are narrower."""
        all_known = self.known == self.width == widest_above
        return self.width > widest_above or self.known > 1 or all_known

    def is_in_a_cell_under(self, header: "_Candidate") -> bool:
        """Whether it is more likely the text of a cell, in a table that has a good header."""
        is_good = header.fits_rows or (header.known > 0 and header.width > 1)
        return is_good and header.index < self.index and header.delimiter != self.delimiter


def _find_header(
    lines: list[str], delimiters: str, columns: Collection[str], old_reading: bool
) -> _Candidate:
    """The first line with two known names, or with one, or else the widest that fits the rows."""
    best = _Candidate(0, delimiters[0])
    widest = dict.fromkeys(delimiters, 0)  # of the lines since the last blank one
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            row = next(csv.reader([line], delimiter=delimiter), [])
            cells = [cell for cell in row if cell.strip()]
            known = {column_key(cell.strip(' "')) for cell in cells}.intersection(columns)
            fits_rows = len(cells) > 1 and not old_reading and _fits_rows(lines[index:], delimiter)
            candidate = _Candidate(index, delimiter, len(known), len(cells), fits_rows)
            if (
                candidate.score() > best.score()
                and candidate.stands_out(widest[delimiter])
                and not candidate.is_in_a_cell_under(best)
            ):
                best = candidate
            widest[delimiter] = max(widest[delimiter], len(cells)) if cells else 0
        leaves_a_quote_open = line.count('"') % 2 == 1
        if best.known > 1 or (best.known and leaves_a_quote_open):
            break  # the lines to come are rows, or inside a quoted cell
    return best


def _fits_rows(lines: list[str], delimiter: str) -> bool:
    """Whether the next row and most others have as many cells as the first of these lines."""
    rows = csv.reader(lines, delimiter=delimiter)
    header_width, *widths = [len(row) for row in rows if row]
    return widths[:1] == [header_width] and widths.count(header_width) > len(widths) / 2


def _guess_tsv_quoting(file: TextFile, quoted: _Dialect) -> _Dialect:
    """Read through a tab-separated file to find out whether its quotes enclose cells.

    Spreadsheets quote tab-separated cells. GLUE and most scripts don't, and there a quote is only a
    character.
    """
    unquoted = dataclasses.replace(quoted, quoted=False)
    may_merge_rows = False
    for _, row in _read_rows(file, quoted):
        if isinstance(row, BadRecord):
            return unquoted
        may_merge_rows |= any("\n" in cell and "\t" in cell for cell in row)
    if not may_merge_rows:
        return quoted

    # Stray quotes may happen to pair up, but then every line is a whole row by itself.
    lines = _read_rows(file, unquoted)
    widths = {len(row) for _, row in lines if isinstance(row, list) and row}
    if len(widths) == 1:
        dialect = unquoted
        meaning = "plain characters, since each line is a whole row"
    else:
        dialect = quoted
        meaning = "the edges of cells that span lines"
    console.notice(
        f"{file.path}: quotes are read as {meaning}. If that is wrong, save it as JSON lines."
    )
    return dialect
