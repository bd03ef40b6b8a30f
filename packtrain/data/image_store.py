"""The images that stored rows refer to by number, in the cache or in a packed folder.

Stored tokens have the model's plain image token. Beside them are two files:

    images.jsonl  a line for each image: its tokens, and each file's digest, size and place
    images.bin    the bytes of the files that have no path, each once, as they were encoded
"""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple, TypedDict

import numpy as np

from packtrain import disk
from packtrain.console import UserError
from packtrain.data import images
from packtrain.data.image_files import ImageFile
from packtrain.data.images import Image, Processor
from packtrain.data.records import BadRecord

_INDEX = "images.jsonl"
_BYTES = "images.bin"
FILES = (_INDEX, _BYTES)
STAMPS = "image_stamps.json"


class Reference(NamedTuple):
    """An Image without its processor, which a worker can send."""

    files: tuple[ImageFile, ...]
    tokens: int


class Summary(TypedDict):
    """What a report or a manifest says of the images that its rows have."""

    count: int
    fewest_tokens: int
    most_tokens: int
    largest: int  # the number of an image with that many
    processor: str  # the identity of the processor that counted them


def references_in(ids: np.ndarray) -> list[Reference]:
    """The images that start among these ids, in order and with any repeats."""
    return [Reference(image.files, image.rows) for image in images.held_by(ids)]


def are_whole(ids: np.ndarray) -> bool:
    """Whether the first tokens of an example have all of each image that starts in them."""
    return int(images.is_image(ids).sum()) == sum(image.rows for image in images.held_by(ids))


class Writer(contextlib.ExitStack):
    """Numbers the distinct images, and writes them to a folder. With none, it writes no file."""

    def __init__(self, folder: Path, copies_files: bool) -> None:
        super().__init__()
        self.tokens: list[int] = []  # of each image
        self._folder = folder
        self._copies_files = copies_files
        self._numbers: dict[str, int] = {}  # by the digests of an image's files
        self._places: dict[str, dict[str, int]] = {}  # in _BYTES, by a file's digest
        self._streams: dict[str, IO[bytes]] = {}

    def add(self, image: Reference) -> int:
        """The image's number. It is written if it is new."""
        key = "".join(file.digest for file in image.files)
        if key not in self._numbers:
            entry = {"tokens": image.tokens, "files": [self._store(one) for one in image.files]}
            self._stream(_INDEX).write(json.dumps(entry).encode() + b"\n")
            self._numbers[key] = len(self.tokens)
            self.tokens.append(image.tokens)
        return self._numbers[key]

    def _store(self, file: ImageFile) -> dict[str, object]:
        """A file's entry. Its bytes are written too, unless its path will do."""
        entry: dict[str, object] = {"digest": file.digest, "size": file.size}
        if file.path and not self._copies_files:
            return entry | {"name": file.name, "path": file.path}
        if file.digest not in self._places:
            stream = self._stream(_BYTES)
            offset = stream.tell()
            self._places[file.digest] = {"offset": offset, "length": stream.write(file.read())}
        # A folder may be published, so it keeps no one's paths or URLs.
        name = os.path.basename(file.name.partition("?")[0])
        return entry | {"name": name} | self._places[file.digest]

    def _stream(self, name: str) -> IO[bytes]:
        if name not in self._streams:
            self._streams[name] = self.enter_context((self._folder / name).open("wb"))
        return self._streams[name]

    def summary(self, numbers: Iterable[int], processor: str) -> Summary:
        """Describe the images with these numbers, of which there is at least one."""
        distinct = sorted(set(numbers), key=self.tokens.__getitem__)
        return Summary(
            count=len(distinct),
            fewest_tokens=self.tokens[distinct[0]],
            most_tokens=self.tokens[distinct[-1]],
            largest=distinct[-1],
            processor=processor,
        )


class Reader:
    """Gives a folder's rows their images' ids. It holds those images, which have no pixels."""

    def __init__(self, folder: Path, processor: Processor) -> None:
        self._folder = folder.absolute()
        self._processor = processor
        self._index = np.memmap(folder / _INDEX, np.uint8, "r").view(np.ndarray)
        line_ends = np.flatnonzero(self._index == ord("\n")) + 1
        self._edges = np.concatenate([[0], line_ends])
        self._held: dict[int, Image] = {}

    def image(self, number: int) -> Image:
        if number not in self._held:
            self._held[number] = self._open(number)
        return self._held[number]

    def keyed_ids(self, ids: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
        """Stored ids, with those of the images with these numbers in place of the image token."""
        found = [self.image(number) for number in numbers]
        image_tokens = np.count_nonzero(ids == self._processor.image_token_id)
        if found and image_tokens != sum(image.rows for image in found):
            raise UserError(
                f"{self._folder}: a row has {image_tokens:,} image tokens, and this processor "
                "gives its images another number. Delete that folder, and make it again."
            )
        return images.keyed_ids(ids, found)

    def _open(self, number: int) -> Image:
        try:
            line = self._index[self._edges[number] : self._edges[number + 1]]
            files = [self._file(**entry) for entry in json.loads(line.tobytes())["files"]]
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{self._folder / _INDEX} is cut off or damaged. Copy or make it again."
            ) from error
        image = self._processor.image(files)
        image.files = tuple(files)  # if it is held already, the copies that it had may be gone
        return image

    def _file(
        self,
        digest: str,
        size: list[int],
        name: str,
        path: str = "",
        offset: int = 0,
        length: int | None = None,
    ) -> ImageFile:
        width, height = size
        path = path or str(self._folder / _BYTES)
        return ImageFile(digest, (width, height), name, path, offset=offset, length=length)


# Noticing that a file has changed.


@dataclasses.dataclass
class Stamps:
    """How the image files were when they were read, so that a later run need not read them."""

    # For each path, the digest of its image, or "" if it was unusable; and its _stamp().
    files: dict[str, tuple[str, list[int]]] = dataclasses.field(default_factory=dict)

    def note(self, path: str, digest: str) -> None:
        if path not in self.files:
            self.files[path] = (digest, _stamp(path))

    def write(self, folder: Path) -> None:
        record = {"format_version": 1, "files": self.files}
        disk.write(folder / STAMPS, json.dumps(record))


def are_unchanged(folder: Path) -> bool:
    """Whether the files in the folder's stamps are as they were. Only touched ones are read."""
    record = disk.read_record(folder / STAMPS, files=dict)
    if record is None:
        return False
    stamps = Stamps(record["files"])
    touched = [path for path, (_, stamp) in stamps.files.items() if _stamp(path) != stamp]
    for path in touched:
        digest, _ = stamps.files.pop(path)
        stamps.note(path, digest)
        if _digest_of(path) != digest:
            return False
    if touched:
        stamps.write(folder)
    return True


def _stamp(path: str) -> list[int]:
    """What changes with a file. The time of the last change of status can't be set back."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest_of(path: str) -> str:
    try:
        return ImageFile.from_path(path).digest
    except BadRecord:
        return ""
