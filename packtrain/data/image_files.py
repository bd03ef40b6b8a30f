"""An image's file: checking it, fetching it, and decoding it as a viewer would.

Pillow is imported only when an image is met.
"""

import base64
import binascii
import contextlib
import dataclasses
import hashlib
import io
import os
import re
import time
import urllib.parse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from packtrain import console, disk
from packtrain.console import UserError
from packtrain.data.records import BadRecord

if TYPE_CHECKING:
    import PIL.Image
    import PIL.ImageFile

Size: TypeAlias = tuple[int, int]  # width and height

MAX_FILE_BYTES = 64 << 20
MAX_FILE_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200  # Qwen's processor raises beyond this
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_URL_SECONDS = 60
# Raster formats that Pillow decodes by itself. For EPS, it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# How a JPEG, PNG, GIF, WebP, BMP or TIFF file starts in base64.
_BASE64_FILE = re.compile(r"(?:[/_]9j[/_]|iVBORw0K|R0lGOD|UklGR|Qk|SUkq|TU0A)[-\w+/=\s]{64,}")
_ORIENTATION = 274  # EXIF's tag
# What sets an image of each orientation upright. From 5 on, width and height change places.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

_checked_sizes: dict[str, Size] = {}  # by digest, since many records may share an image
MAX_REMEMBERED = 1 << 16


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class BadImageFile(BadRecord):
    """A record's fault is in the file at `path`, which may be mended while the record is not."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


@dataclasses.dataclass(frozen=True)
class ImageFile:
    """The bytes of an image, which were seen to decode. Two are equal if their bytes are."""

    digest: str
    size: Size  # once it is upright
    name: str = dataclasses.field(default="", compare=False)  # what errors call it
    # One of these two is set.
    path: str | None = dataclasses.field(default=None, compare=False)
    data: bytes | None = dataclasses.field(default=None, compare=False, repr=False)
    # If the file at `path` holds many images: where this one's bytes start, and how many they are.
    offset: int = dataclasses.field(default=0, compare=False)
    length: int | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "") -> "ImageFile":
        """Check a file's content. Here and below, a file that can't be used is a BadRecord."""
        _check_byte_count(len(data), name)
        digest = digest_of(data)
        size = _checked_sizes.get(digest) or _check_image(data, name)
        if len(_checked_sizes) >= MAX_REMEMBERED:
            _checked_sizes.clear()
        _checked_sizes[digest] = size
        return cls(digest, size, name, data=data)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], name: str = "") -> "ImageFile":
        """Check a file. Its bytes are read again when they are needed."""
        name = name or str(path)
        try:
            checked = cls.from_bytes(_read_file(path, name), name)
        except BadRecord as bad:
            raise BadImageFile(str(bad), os.path.abspath(path)) from None
        return dataclasses.replace(checked, path=os.path.abspath(path), data=None)

    @classmethod
    def from_base64(cls, text: str) -> "ImageFile":
        """Check a data URL, or bare base64. Nothing is read from a disk or a network."""
        if text[:5].lower() == "data:":
            header, _, text = text.partition(",")
            if not header.lower().endswith(";base64"):
                raise BadRecord("an image's data URL must start as data:image/png;base64, does")
        text = "".join(text.split())
        _check_byte_count(len(text) * 3 // 4, "")
        try:
            data = base64.b64decode(text + "=" * (-len(text) % 4), "-_", validate=True)
        except (binascii.Error, ValueError):
            raise BadRecord("an image is not valid base64") from None
        return cls.from_bytes(data)

    @classmethod
    def from_value(
        cls, value: object, folder: Path = Path(), downloads: Path | None = None
    ) -> "ImageFile":
        """Check what a record holds: a path, bytes, base64, a URL, a Hub image or a PIL image.

        A path is relative to `folder`. A URL is fetched only given `downloads`, to keep it in.
        """
        if isinstance(value, ImageFile):
            return value
        if isinstance(value, dict) and value.get("bytes"):
            return cls._from_hub_image(value["bytes"], str(value.get("path") or ""), folder)
        if isinstance(value, dict):
            value = value.get("path") or value.get("url") or value
        if isinstance(value, bytes | bytearray):
            return cls.from_bytes(bytes(value))
        if isinstance(value, os.PathLike):
            return cls.from_path(folder / value)
        if isinstance(value, str):
            return cls._from_text(value.strip(), folder, downloads)
        if isinstance(value, console.require("PIL.Image", "images").Image):
            buffer = io.BytesIO()
            with _as_bad_record(getattr(value, "filename", "")):  # it may not be decoded yet
                _as_rgb(value).save(buffer, "PNG", compress_level=1)
            return cls.from_bytes(buffer.getvalue())
        raise BadRecord(f"an image must be a path, bytes or base64, not {repr(value)[:60]}")

    @classmethod
    def _from_hub_image(cls, data: object, path: str, folder: Path) -> "ImageFile":
        """The bytes decide. The path is kept in their place if it still leads to them."""
        file = cls.from_bytes(data, path) if isinstance(data, bytes) else cls.from_base64(str(data))
        with contextlib.suppress(BadRecord):
            on_disk = cls.from_path(folder / path)
            if on_disk == file:
                return on_disk
        return file

    @classmethod
    def _from_text(cls, text: str, folder: Path, downloads: Path | None) -> "ImageFile":
        scheme = re.match(r"(?i)([a-z][a-z\d+]+)://", text)
        if _is_base64(text):
            return cls.from_base64(text)
        if not scheme:
            return cls.from_path(folder / os.path.expanduser(text.replace("\\", "/")))
        if scheme[1].lower() == "file":
            return cls.from_path(folder / urllib.parse.unquote(text[scheme.end() :]))
        if scheme[1].lower() not in ("http", "https"):
            raise BadRecord(f"{_called(text)} is not an http or https URL. Download it first")
        if downloads is None:
            raise BadRecord(f"{_called(text)} is a URL. To fetch it, give --allow_image_urls")
        path = downloads / digest_of(text.encode(errors="replace"))
        if not path.is_file():
            data = _download(text)
            cls.from_bytes(data, text)  # so that an error page is not kept
            with disk.writing(downloads), disk.temporary_path(path) as temporary:
                temporary.write_bytes(data)
                temporary.replace(path)
        return cls.from_path(path, text)

    def read(self) -> bytes:
        """Its bytes, as they were when they were checked."""
        if self.data is not None:
            return self.data
        try:
            data = _read_file(str(self.path), self.name, self.offset, self.length)
        except BadRecord as bad:
            raise UserError(f"Since the data was read, something has changed: {bad}.") from None
        if digest_of(data) != self.digest:
            raise UserError(
                f"The image {self.path} has changed since the data was read. "
                "Put it back, or start again."
            )
        return data

    def open(self) -> "PIL.Image.Image":
        """The picture: upright, in RGB of 8 bits, and on white where it was transparent."""
        return _as_rgb(_open_image(self.read()))

    def reference(self) -> str:
        """What a record can hold for it: its file's path if it has a file, or else a data URL."""
        if self.path and self.length is None:
            return self.path
        data = self.read()
        media_type = _open_image(data).get_format_mimetype()
        return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def looks_like_image(value: object) -> bool:
    """Whether a record's value holds or names an image, by its form alone."""
    if isinstance(value, list):
        return any(map(looks_like_image, value))
    if isinstance(value, dict):
        return any(looks_like_image(value.get(key)) for key in ("bytes", "path", "url"))
    if isinstance(value, str):
        return _is_base64(value) or value.partition("?")[0].lower().endswith(SUFFIXES)
    return isinstance(value, bytes) or hasattr(value, "getexif")


def _is_base64(text: str) -> bool:
    return text[:5].lower() == "data:" or bool(_BASE64_FILE.fullmatch(text))


def _called(name: str) -> str:
    return f"the image {name[:300]}" if name else "an image"


def _check_byte_count(count: int, name: str) -> None:
    if count > MAX_FILE_BYTES:
        limit = MAX_FILE_BYTES >> 20
        raise BadRecord(f"{_called(name)} is over the limit of {limit} MB. Scale it down")


def _read_file(
    path: str | os.PathLike[str], name: str, offset: int = 0, length: int | None = None
) -> bytes:
    if not os.path.isfile(path):  # nor a pipe or a device, which might never end
        raise BadRecord(
            f"{_called(name)} is not a file. --image_folder says where relative paths start"
        )
    try:
        _check_byte_count(length or os.path.getsize(path), name)
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise BadRecord(f"{_called(name)} can't be read ({error.strerror})") from None


def _download(url: str) -> bytes:
    """The body at an http or https URL, within the limits on size and time."""
    import http.client
    import urllib.request

    class HttpOnly(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *args: Any) -> urllib.request.Request | None:
            is_http = args[-1].lower().startswith(("http://", "https://"))
            return super().redirect_request(*args) if is_http else None

    deadline = time.monotonic() + _URL_SECONDS
    body = bytearray()
    try:
        quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        request = urllib.request.Request(quoted, headers={"User-Agent": "packtrain"})
        with urllib.request.build_opener(HttpOnly).open(request, timeout=_URL_SECONDS) as response:
            _check_byte_count(response.length or 0, url)
            while block := response.read1(1 << 20):
                body += block
                _check_byte_count(len(body), url)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes over {_URL_SECONDS} seconds")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BadRecord(f"{_called(url)} can't be fetched ({error})") from None
    return bytes(body)


def _open_image(data: bytes) -> "PIL.ImageFile.ImageFile":
    """Read the header of an image."""
    pillow = console.require("PIL.Image", "images")
    return pillow.open(io.BytesIO(data), formats=_FORMATS)


def _check_image(data: bytes, name: str) -> Size:
    """Decode an image, since only that shows a file to be whole. Returns its upright size."""
    with _as_bad_record(name):
        picture = _open_image(data)
        width, height = picture.size
        if width * height > MAX_FILE_PIXELS:
            raise _too_many_pixels(name)
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise BadRecord(
                f"{_called(name)} is {width:,} × {height:,} pixels, and its sides may be at most "
                f"{MAX_ASPECT_RATIO} to 1. Crop it"
            )
        is_jpeg = picture.format in ("JPEG", "MPO")  # MPO is a photo with its previews
        if not is_jpeg:
            if getattr(picture, "is_animated", False):
                raise BadRecord(f"{_called(name)} has several frames or pages. Save one of them")
            return _as_rgb(picture).size
        picture.draft(None, (1, 1))  # all of the file is read, and an eighth of each side is made
        picture.load()
        return (height, width) if _orientation(picture) >= 5 else (width, height)


def _too_many_pixels(name: str) -> BadRecord:
    return BadRecord(
        f"{_called(name)} is over the limit of {MAX_FILE_PIXELS:,} pixels. Scale it down"
    )


@contextlib.contextmanager
def _as_bad_record(name: str) -> Iterator[None]:
    """Turn the errors of Pillow's decoders into one that names the file."""
    pillow = console.require("PIL.Image", "images")
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except BadRecord:
        raise
    except pillow.DecompressionBombError:
        raise _too_many_pixels(name) from None
    except pillow.UnidentifiedImageError:
        raise BadRecord(
            f"{_called(name)} is damaged, or is none of {', '.join(_FORMATS)}. Save it as one"
        ) from None
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise BadRecord(f"{_called(name)} is cut short or damaged ({error})") from None


def _orientation(picture: "PIL.Image.Image") -> int:
    orientation = picture.getexif().get(_ORIENTATION)
    return orientation if orientation in _TURNS else 1


def _as_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """The picture as a viewer shows it."""
    import PIL.Image

    picture.load()  # this turns a TIFF, and takes its orientation off
    orientation = _orientation(picture)
    if picture.mode.startswith(("I", "F")):
        picture = _grey_in_8_bits(picture)
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    picture = picture.convert("RGB")
    if orientation in _TURNS:
        picture = picture.transpose(PIL.Image.Transpose[_TURNS[orientation]])
    picture.info = {}  # or whoever saves it would have it turned again
    return picture


def _grey_in_8_bits(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Scale grey of 16 bits or of floats, which Pillow would only clip."""
    import PIL.Image

    values = np.nan_to_num(np.asarray(picture, np.float32))
    # A file of 32 bits doesn't say what white is, so that is the least of the usual values.
    whites = [65535] if picture.mode.startswith("I;16") else [1, 255, 65535]
    white = next((one for one in whites if values.max() <= one), values.max())
    grey = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    if "transparency" in picture.info:
        grey[values == picture.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)
