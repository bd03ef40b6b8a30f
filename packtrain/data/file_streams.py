"""Open a data file as bytes, text or lines, whatever its compression and encoding."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from packtrain.console import UserError
from packtrain.data.records import MAX_RECORD, BadRecord

# The keys of both tables are patterns for a file's first bytes.
_COMPRESSIONS = {b"\x1f\x8b": gzip, b"BZh.1AY&SY": bz2, b"\xfd7zXZ\0": lzma}
_BYTE_ORDER_MARKS = {
    b"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    b"\xff\xfe|\xfe\xff": "utf-16",
    b"\xef\xbb\xbf": "utf-8-sig",
}


def refuse_pointer(path: Path, head: bytes) -> None:
    """Raise if `head`, the file's first bytes, shows that Git LFS has not fetched the file."""
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Fetch that with: git lfs pull")


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file, and decompress it if its first bytes are those of a known compression."""
    with path.open("rb") as file:
        head = file.read(32)
    refuse_pointer(path, head)
    is_zstd = head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18"
    if is_zstd:
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(pyarrow.OSFile(bytes(path)), "zstd"))
    for magic, library in _COMPRESSIONS.items():
        if re.match(magic, head):
            return library.open(path, "rb")
    return path.open("rb")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Open a file as text, with any line ending read as a newline.

    A byte that can't be decoded is read as a surrogate, so that an error can name its line.
    """
    with open_bytes(path) as file:
        head = file.read(256)
    encoding = _detect_encoding(head, encoding)
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def _detect_encoding(head: bytes, given: str | None) -> str:
    """The encoding of a file that starts with `head`. A byte order mark overrides --encoding."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if re.match(mark, head):
            return encoding
    # In UTF-16 without a mark, the high bytes are mostly zero.
    if given is None and head.count(0) > len(head) / 8:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return given or "utf-8"


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield a file's lines with their newlines, and refuse one that is too long for a record."""
    with open_text(path, encoding) as text:
        lines = iter(lambda: text.readline(MAX_RECORD + 1), "")
        for line_number, line in enumerate(lines, 1):
            if len(line) > MAX_RECORD:
                raise too_long_error(path, line_number)
            yield line.removeprefix("\ufeff")  # files joined with cat keep their byte order marks


def decoding_error(text: str) -> BadRecord | None:
    """The error for the first byte of this text that `open_text` could not decode, if any."""
    if text.isascii():
        return None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        byte = ord(text[error.start]) & 0xFF
        return BadRecord(
            f"byte 0x{byte:02x} is not UTF-8. "
            "Save the file as UTF-8, or give --encoding, such as cp1252"
        )
    return None


def too_long_error(path: Path, line_number: int) -> UserError:
    """The error for a record that starts on this line and is longer than MAX_RECORD."""
    return UserError(
        f"{path}, line {line_number}: a record is over the limit of {MAX_RECORD:,} characters. "
        "Split it up."
    )
