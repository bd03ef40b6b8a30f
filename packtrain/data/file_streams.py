"""Open a data file as text. Its name gives the compression, and its mark or a flag the encoding."""

import contextlib
import dataclasses
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from packtrain.console import UserError
from packtrain.data.records import MAX_RECORD, BadRecord
from packtrain.flags.data import RecordArguments

_HEAD_SIZE = 32  # bytes, which hold the signature of any format
_CHECKED_START = 1 << 16  # bytes in which a zero is taken as a sign of the wrong encoding
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
# The suffix of each compression, and a pattern for the first bytes of such a file.
_COMPRESSIONS = {
    ".gz": rb"\x1f\x8b",
    ".bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    ".xz": rb"\xfd7zXZ\x00",
    ".zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A file of text, and how to decompress and decode it."""

    path: Path
    compression: str  # a suffix such as .gz, or empty
    encoding: str

    @classmethod
    def of(cls, path: Path, args: RecordArguments) -> "TextFile":
        """Describe a file, and refuse one that its name or the flags would have misread."""
        compression = _compression(path, args)
        with _open_bytes(path, compression) as file:
            start = file.read(_CHECKED_START)
        return cls(path, compression, _encoding(path, start, args))

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Open the text, with any line ending read as a newline.

        A byte that can't be decoded is read as a surrogate, so that an error can name its record.
        """
        with _open_bytes(self.path, self.compression) as file:
            yield io.TextIOWrapper(file, self.encoding, errors="surrogateescape")

    def lines(self) -> Iterator[str]:
        """Yield the lines with their newlines, and refuse one that is too long for a record."""
        with self.open() as text:
            lines = iter(lambda: text.readline(MAX_RECORD + 1), "")
            for line_number, line in enumerate(lines, 1):
                if len(line) > MAX_RECORD:
                    raise too_long_error(f"{self.path}, line {line_number}")
                yield line.removeprefix("\ufeff")  # files joined with cat keep their marks

    def decoding_error(self, text: str) -> BadRecord | None:
        """The error for the first byte of this text that could not be decoded, if there is one."""
        if text.isascii():
            return None
        try:
            text.encode()
        except UnicodeEncodeError as error:
            byte = ord(text[error.start]) & 0xFF
            encoding = self.encoding.removesuffix("-sig").upper()
            return BadRecord(
                f"byte 0x{byte:02x} is not {encoding}. Save the file as UTF-8, "
                "or give its --encoding, such as cp1252, gb18030 or utf-16-le"
            )
        return None


def read_head(path: Path) -> bytes:
    """A file's first bytes, as they are stored."""
    with path.open("rb") as file:
        return file.read(_HEAD_SIZE)


def refuse_pointer(path: Path, head: bytes) -> None:
    """Raise if `head`, the file's first bytes, shows that Git LFS has not fetched the file."""
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Fetch that with: git lfs pull")


def too_long_error(where: str) -> UserError:
    """The error for a record that starts at this place and is longer than MAX_RECORD."""
    return UserError(
        f"{where}: a record is over the limit of {MAX_RECORD:,} characters. Split it up."
    )


def compression_suffix(path: Path) -> str:
    """The usual suffix of the compression in a file's name, or an empty string."""
    suffix = path.suffix.lower().replace(".zstd", ".zst")
    return suffix if suffix in _COMPRESSIONS else ""


def _compression(path: Path, args: RecordArguments) -> str:
    """The compression in a file's name. A file that is stored otherwise is refused."""
    head = read_head(path)
    refuse_pointer(path, head)
    named = compression_suffix(path)
    stored = next((suffix for suffix, start in _COMPRESSIONS.items() if re.match(start, head)), "")
    if args.old_reading or not head:
        return stored
    if stored != named:
        state = f"compressed as {stored}" if stored else "not compressed"
        name = path.stem if named else path.name
        raise UserError(f"{path} is {state}, whatever its name says. Rename it {name}{stored}")
    return named


def _open_bytes(path: Path, compression: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if not compression:
        return path.open("rb")
    if compression == ".zst":
        # fsspec reads zstd with zstandard, which takes a file that is cut off for a whole one.
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(pyarrow.OSFile(bytes(path)), "zstd"))

    import fsspec

    # Unlike fsspec.open, this takes no part of the name for a URL or a glob.
    codec = fsspec.utils.compressions[compression.removeprefix(".")]
    return fsspec.core.OpenFile(fsspec.filesystem("file"), path.absolute(), compression=codec)


def _encoding(path: Path, start: bytes, args: RecordArguments) -> str:
    """The encoding of a file that begins with `start`. A byte order mark overrides --encoding."""
    detected = json.detect_encoding(start)
    if detected in _MARKED_ENCODINGS:
        return detected
    if args.encoding:
        return args.encoding
    # Without a mark, json's answer holds only for text that begins with two ASCII characters.
    begins_in_ascii = start[:8].decode(detected, "replace")[:2].isascii()
    encoding = detected if begins_in_ascii else "utf-8"
    if "\0" in start.decode(encoding, "replace") and not args.old_reading:
        raise UserError(
            f"{path} has zero bytes, so it is damaged, or is UTF-16 or UTF-32 with no byte order "
            "mark. Give its --encoding, such as utf-16-le or utf-32-be; utf-8 keeps the zeros."
        )
    return encoding
