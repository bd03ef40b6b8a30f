"""Images in data: the ids that stand for them, their files, the model's processor, and records.

Token r of an image has the id FIRST_ID + (key << 16) + r, where the key is a hash of the image and
of the processor's settings. So whatever compares ids tells images apart, and `find` leads from an
id back to its image.

Pillow, torch and transformers are imported only when an image is met.
"""

import base64
import binascii
import collections
import contextlib
import copy
import dataclasses
import functools
import hashlib
import inspect
import io
import itertools
import json
import math
import os
import re
import sys
import threading
import time
import urllib.parse
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from packtrain import console, disk
from packtrain.console import UserError
from packtrain.data import chat_formats
from packtrain.data.chat_formats import IMAGE_END, IMAGE_MARK, IMAGE_PLACE, Message
from packtrain.data.items import Chat, Item, Text
from packtrain.data.records import BadRecord, Fields, Json
from packtrain.data.span_encoder import Encoder, Span, Tokenizer, mark
from packtrain.flags.data import IMAGE_FLAGS, RecordArguments
from packtrain.flags.specs import ModelSource

if TYPE_CHECKING:
    import PIL.Image
    import PIL.ImageFile
    from torch import Tensor
    from transformers import BaseImageProcessor, PreTrainedConfig, ProcessorMixin

Size: TypeAlias = tuple[int, int]  # width and height
Tensors: TypeAlias = dict[str, "Tensor"]
_Settings: TypeAlias = dict[str, Any]  # as a config file has them
_Ids = TypeVar("_Ids", np.ndarray, "Tensor")

# ---------------------------------------------------------------- ids

FIRST_ID = 2**62
_ROW_BITS = 16
_KEY_BITS = 46

# Each image lasts as long as whoever handed out its ids holds it.
_live: "weakref.WeakValueDictionary[int, Image]" = weakref.WeakValueDictionary()
_live_lock = threading.Lock()


def is_image(ids: _Ids) -> _Ids:
    """Which of these ids are an image's."""
    return ids >= FIRST_ID


def first_ids(ids: np.ndarray | Sequence[int]) -> list[int]:
    """The first id of each distinct image among these ids, in order."""
    ids = np.asarray(ids, np.int64)
    firsts = ids[is_image(ids)] >> _ROW_BITS << _ROW_BITS
    return list(dict.fromkeys(firsts.tolist()))


def find(token_id: int) -> "Image":
    """The image that has this id."""
    try:
        return _live[int(token_id) >> _ROW_BITS << _ROW_BITS]
    except KeyError:
        raise LookupError(f"The image with the id {token_id} is no longer held.") from None


def held_by(ids: np.ndarray | Sequence[int]) -> list["Image"]:
    """The images among these ids, in order. One that is there twice is listed twice."""
    ids = np.asarray(ids, np.int64)
    is_first = is_image(ids) & (ids % (1 << _ROW_BITS) == 0)
    return [find(first_id) for first_id in ids[is_first].tolist()]


def plain_ids(ids: np.ndarray | Sequence[int]) -> np.ndarray:
    """These ids with the model's own image token in place of each image's."""
    ids = np.asarray(ids, np.int64)
    mask = is_image(ids)
    if not mask.any():
        return ids
    return np.where(mask, find(ids[mask][0]).processor.image_token_id, ids)


def keyed_ids(ids: np.ndarray | Sequence[int], images: Sequence["Image"]) -> np.ndarray:
    """Plain ids with those of these images, in order, in place of the model's image token."""
    ids = np.array(ids, np.int64)
    if images:
        own_ids = [image.first_id + np.arange(image.rows) for image in images]
        ids[ids == images[0].processor.image_token_id] = np.concatenate(own_ids)
    return ids


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


# ---------------------------------------------------------------- files

MAX_FILE_BYTES = 64 << 20
MAX_FILE_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200  # Qwen's processor raises beyond this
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
_MAX_REMEMBERED = 1 << 16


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
        digest = _digest(data)
        size = _checked_sizes.get(digest) or _check_image(data, name)
        if len(_checked_sizes) >= _MAX_REMEMBERED:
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
        path = downloads / _digest(text.encode(errors="replace"))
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
        if _digest(data) != self.digest:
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


# ---------------------------------------------------------------- the processor

_PROCESSOR_FILE = "processor_config.json"
_IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_LARGEST_LAYOUT = 256  # values in a tensor
_BETWEEN_IMAGES = "\ufdd2"  # a noncharacter, which no processor writes


class _Shape(NamedTuple):
    """What a processor makes of images of some sizes, whatever they show."""

    texts: list[str]  # what it writes in place of each file's placeholder
    rows: int
    layout: Tensors


class Processor:
    """A model's own processor. It is given one image at a time, so that nothing is padded."""

    def __init__(
        self, stock: "ProcessorMixin", files: dict[str, _Settings], max_pixels: int | None
    ) -> None:
        """`files` are the config files that `stock` was made from, by name."""
        self.stock = copy.copy(stock)
        self._files = copy.deepcopy(files)
        self._files.get(_PROCESSOR_FILE, {}).pop("chat_template", None)  # the tokenizer's is saved
        self.max_pixels = max_pixels
        self._shapes: dict[tuple[Size, ...], _Shape] = {}
        if max_pixels:
            self._change(*_size_settings(stock, max_pixels))

        self.placeholder = str(stock.image_token)  # what a chat template writes for an image
        tokenizer = stock.tokenizer
        # Gemma 3's placeholder is the token that opens an image.
        is_opener = self.placeholder == getattr(stock, "boi_token", None)
        image_token = tokenizer.image_token if is_opener else self.placeholder
        self.image_token_id: int = tokenizer.convert_tokens_to_ids(image_token)

        # All that decides an image's tokens and pixels. It is taken from the files, which unlike
        # the processor's attributes are the same under any version of transformers.
        own = self._files.get(_PROCESSOR_FILE, {})
        settings = {name: value for name, value in own.items() if not isinstance(value, dict)}
        settings |= _image_settings(self._files)
        settings.pop("processor_class", None)
        settings["image_processor_type"] = _family(settings)
        self.identity = _digest(json.dumps(settings, sort_keys=True).encode())

    @classmethod
    def of(cls, stock: "ProcessorMixin", max_pixels: int | None = None) -> "Processor":
        """Wrap a processor of transformers."""
        named = {"processor_class": type(stock).__name__}
        files = {
            _PROCESSOR_FILE: _own_settings(stock) | named,
            _IMAGE_PROCESSOR_FILE: json.loads(stock.image_processor.to_json_string()) | named,
        }
        return cls(stock, files, max_pixels)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_blank"}

    def _change(self, image_settings: _Settings, own_settings: _Settings) -> None:
        """Change settings, both in the processor and in the files that it will save."""
        if not image_settings:
            return
        nested = self._files.get(_PROCESSOR_FILE, {}).get("image_processor")
        stored = [one for one in (self._files.get(_IMAGE_PROCESSOR_FILE), nested) if one]
        current = self.stock.image_processor.to_dict()
        for settings in (current, *stored):
            settings |= image_settings
            # Qwen's older names, which win over `size`.
            for old, new in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
                if old in settings:
                    settings[old] = settings["size"][new]
        self.stock.image_processor = type(self.stock.image_processor).from_dict(current)
        vars(self.stock).update(own_settings)
        if own_settings:
            self._files.setdefault(_PROCESSOR_FILE, {}).update(own_settings)

    @property
    def model_settings(self) -> _Settings:
        """What the model's config must say as the processor does: LLaVA-NeXT's grids of tiles."""
        grids = getattr(self.stock.image_processor, "image_grid_pinpoints", None)
        return {"image_grid_pinpoints": [list(grid) for grid in grids]} if grids else {}

    def fit_config(self, config: "PreTrainedConfig") -> None:
        """Make a model's config agree with this processor."""
        config.update(self.model_settings)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write its config files, for AutoProcessor. A model's config there is made to agree."""
        files = dict(self._files)
        config = Path(folder, "config.json")
        if self.model_settings and config.is_file():
            files[config.name] = json.loads(config.read_bytes()) | self.model_settings
        for name, settings in files.items():
            Path(folder, name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    def image(self, files: Sequence[ImageFile]) -> "Image":
        """The image of these files. While it is held, equal files give the same object."""
        files = tuple(files)
        named = " ".join([self.identity, *(file.digest for file in files)])
        key = int(_digest(named.encode()), 16)
        with _live_lock:
            while True:
                first_id = FIRST_ID + (key % (1 << _KEY_BITS) << _ROW_BITS)
                image = _live.get(first_id)
                if image is None:
                    image = _live[first_id] = Image(self, files, first_id)
                if image.files == files and image.processor._is_like(self):
                    image.files = files  # the same bytes, where they were seen last
                    return image
                key += 1

    def _is_like(self, other: "Processor") -> bool:
        return (self.identity, self.image_token_id) == (other.identity, other.image_token_id)

    def images(self, files: Sequence[ImageFile]) -> list["Image"]:
        """The images of one example, which has these files in this order."""
        if len(files) > 1 and self._joins_files:
            return [self.image(files)]
        return [self.image([file]) for file in files]

    @functools.cached_property
    def _joins_files(self) -> bool:
        """Whether an image's tokens depend on the example's other images, as in LLaVA-OneVision."""
        size = (640, 480)
        return self.shape((size, size)).rows != 2 * self.shape((size,)).rows

    def process(self, pictures: Sequence["PIL.Image.Image"]) -> tuple[int, Tensors]:
        """How many image tokens these pictures get, and the tensors for the model."""
        return self._call(self.stock, pictures)

    def _call(self, stock: "ProcessorMixin", pictures: Sequence[object]) -> tuple[int, Tensors]:
        text = _BETWEEN_IMAGES.join([self.placeholder] * len(pictures))
        found = stock(
            text=[text], images=[list(pictures)], return_tensors="pt", add_special_tokens=False
        )
        rows = int((found["input_ids"] == self.image_token_id).sum())
        return rows, {name: value for name, value in found.items() if name not in _PER_TOKEN}

    def shape(self, sizes: tuple[Size, ...]) -> _Shape:
        """The tokens and the layout of one image whose files have these sizes."""
        shape = self._shapes.get(sizes)
        if shape is None:
            if len(self._shapes) >= _MAX_REMEMBERED:
                self._shapes.clear()
            shape = self._shapes[sizes] = self._measure(sizes)
        return shape

    def _measure(self, sizes: tuple[Size, ...]) -> _Shape:
        stock = copy.copy(self.stock)
        stock.image_processor = self._blank
        stock.tokenizer = listener = _Listener(stock.tokenizer)
        try:
            rows, tensors = self._call(stock, [_blank_pixels(3, *size) for size in sizes])
        except (ValueError, ZeroDivisionError) as error:
            cause = " ".join(str(error).split())[:200]
            shown = ", ".join(f"{width} × {height}" for width, height in sizes)
            raise BadRecord(f"the processor refuses an image of {shown} pixels ({cause})") from None
        if not 0 < rows <= 1 << _ROW_BITS:
            raise BadRecord(
                f"an image has {rows:,} tokens, and may have from 1 to {1 << _ROW_BITS:,}. "
                "See --max_pixels"
            )
        layout = {}
        for name, value in tensors.items():
            is_small = hasattr(value, "numel") and value.numel() <= _LARGEST_LAYOUT
            if is_small and not name.startswith("pixel"):
                layout[name] = value
        texts = [sys.intern(text) for text in listener.text.split(_BETWEEN_IMAGES)]
        return _Shape(texts, rows, layout)

    @functools.cached_property
    def _blank(self) -> "BaseImageProcessor":
        return _without_pixels(self.stock.image_processor)


class _Listener:
    """Stands in for a processor's tokenizer, to learn what text the processor writes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.text = ""

    def __getattr__(self, name: str) -> object:
        return getattr(self._tokenizer, name)

    def __call__(self, text: list[str], **options: object) -> object:
        [self.text] = text
        return self._tokenizer(text, **options)


def _blank_pixels(channels: int, width: int, height: int) -> np.ndarray:
    """A black image (channels, height, width) that takes no memory."""
    return np.broadcast_to(np.uint8(0), (channels, height, width))


def _without_pixels(image_processor: "BaseImageProcessor") -> "BaseImageProcessor":
    """A copy of an image processor that works out sizes as it does, and computes no pixel."""
    from transformers.image_processing_backends import PilBackend
    from transformers.image_transforms import get_resize_output_image_size

    if not isinstance(image_processor, PilBackend):
        return image_processor

    class Blank(PilBackend):
        def process_image(self, image: np.ndarray, *args: object, **options: object) -> np.ndarray:
            return image

        def resize(self, image: np.ndarray, size: Any, *args: object, **options: object) -> Any:
            if size.height and size.width:
                return _blank_pixels(len(image), size.width, size.height)
            if size.shortest_edge and not size.longest_edge:
                height, width = get_resize_output_image_size(
                    image, size.shortest_edge, False, input_data_format="channels_first"
                )
                return _blank_pixels(len(image), width, height)
            return super().resize(image, size, *args, **options)

        rescale = normalize = process_image

    # In this order of bases, the family's own resize() runs, and its super() is Blank.
    family = type(image_processor)
    blank = copy.copy(image_processor)
    blank.__class__ = type(family.__name__, (family, Blank), {})
    if hasattr(blank, "max_image_size"):  # SmolVLM's padding would copy each tile, as floats
        blank.do_pad = False
    if hasattr(blank, "max_soft_tokens"):
        blank.aspect_ratio_preserving_resize = _resize_blank_as_gemma4
    if hasattr(blank, "patchify"):  # Qwen's would too, so it is given no channels
        patchify = blank.patchify
        blank.patchify = lambda image, *args, **options: patchify(image[:0], *args, **options)
    return blank


def _resize_blank_as_gemma4(image: np.ndarray, resample: object, **limits: int) -> np.ndarray:
    from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4

    height, width = gemma4.get_aspect_ratio_preserving_size(*image.shape[1:], **limits)
    return _blank_pixels(len(image), width, height)


def _own_settings(stock: "ProcessorMixin") -> _Settings:
    """A processor's settings, other than those of its parts."""
    names = inspect.signature(type(stock).__init__).parameters.keys() - {"chat_template"}
    values = {name: getattr(stock, name, None) for name in sorted(names)}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str)}


# ---------------------------------------------------------------- --max_pixels


def _size_settings(stock: "ProcessorMixin", max_pixels: int) -> tuple[_Settings, _Settings]:
    """The settings of the image processor, and of the processor, that keep to --max_pixels.

    They never enlarge an image. The small overview that goes with tiles is not counted.
    """
    part = stock.image_processor
    if hasattr(part, "max_image_size"):
        return _smolvlm_settings(stock, max_pixels)
    if hasattr(part, "max_soft_tokens"):
        return _gemma4_settings(part, max_pixels)
    if hasattr(part, "merge_size") and part.size.get("longest_edge"):
        return _area_settings(part, max_pixels), {}

    is_cropped = getattr(part, "do_center_crop", False)
    size = part.crop_size if is_cropped else part.size
    if size.get("longest_edge") and not size.get("shortest_edge"):  # Pixtral
        step = stock.patch_size * getattr(stock, "spatial_merge_size", 1)
        _require_pixels(step**2, max_pixels)
        side = min(math.isqrt(max_pixels) // step * step, size["longest_edge"])
        return {"size": {"longest_edge": side}}, {}
    if not size.get("height") or getattr(part, "do_pan_and_scan", False):
        raise UserError(f"--max_pixels can't limit {type(part).__name__}. Leave it out.")

    tile = size["height"] * size["width"]
    if grids := getattr(part, "image_grid_pinpoints", None):  # LLaVA-NeXT
        _require_pixels(min(map(math.prod, grids)), max_pixels)
        return {"image_grid_pinpoints": [one for one in grids if math.prod(one) <= max_pixels]}, {}
    _require_pixels(tile, max_pixels)
    if hasattr(part, "max_patches"):  # InternVL
        most = min(max_pixels // tile, part.max_patches)
        return {"max_patches": most, "min_patches": min(getattr(part, "min_patches", 1), most)}, {}
    return {}, {}


def _require_pixels(least: int, max_pixels: int) -> None:
    if max_pixels < least:
        raise UserError(
            f"--max_pixels {max_pixels} is too small: this model sees an image in no fewer than "
            f"{least} pixels. Give at least that."
        )


def _smolvlm_settings(stock: "ProcessorMixin", max_pixels: int) -> tuple[_Settings, _Settings]:
    """Fewer tiles; or below two a side, one tile, which may be smaller and so have fewer tokens."""
    part = stock.image_processor
    tile = part.max_image_size["longest_edge"]
    side = math.isqrt(max_pixels)
    if side >= 2 * tile:
        return {"size": {"longest_edge": min(side // tile * tile, part.size["longest_edge"])}}, {}
    token_side = tile // math.isqrt(stock.image_seq_len)
    _require_pixels(token_side**2, max_pixels)
    tokens_a_side = min(side, tile) // token_side
    size = {"longest_edge": tokens_a_side * token_side}
    image_settings = {"do_image_splitting": False, "size": size, "max_image_size": size}
    return image_settings, {"image_seq_len": tokens_a_side**2}


def _gemma4_settings(part: "BaseImageProcessor", max_pixels: int) -> tuple[_Settings, _Settings]:
    budgets = (70, 140, 280, 560, 1120)  # the numbers of tokens that it was trained with
    token_pixels = (part.patch_size * part.pooling_kernel_size) ** 2
    _require_pixels(budgets[0] * token_pixels, max_pixels)
    fitting = max(budget for budget in budgets if budget * token_pixels <= max_pixels)
    tokens = min(fitting, part.max_soft_tokens)
    return {"max_soft_tokens": tokens}, {"image_seq_length": tokens}


def _area_settings(part: "BaseImageProcessor", max_pixels: int) -> _Settings:
    """For Qwen and GLM, whose `size` is a range of areas."""
    _require_pixels((part.patch_size * part.merge_size) ** 2, max_pixels)
    # GLM counts the pixels of each frame that an image is repeated to.
    frames = part.temporal_patch_size if type(part).__name__.startswith("Glm") else 1
    most = min(max_pixels * frames, part.size["longest_edge"])
    # An image that is enlarged has its sides rounded up, which must not take it past the limit.
    least = min(part.size["shortest_edge"], most // 4)
    if most == part.size["longest_edge"]:
        return {}
    return {"size": {"shortest_edge": least, "longest_edge": most}}


# ---------------------------------------------------------------- opening a model's processor


class _StoredProcessor(NamedTuple):
    """Where a model's processor is, and what its config files say."""

    name: str
    options: _Settings  # for from_pretrained
    files: dict[str, _Settings]


def _image_settings(files: dict[str, _Settings]) -> _Settings:
    """What a processor's config files say of its image processor."""
    nested = files.get(_PROCESSOR_FILE, {}).get("image_processor")
    return nested or files.get(_IMAGE_PROCESSOR_FILE, {})


def _family(image_settings: _Settings) -> str:
    """The name of an image processor's class, without that of its backend."""
    return image_settings.get("image_processor_type", "").removesuffix("Fast").removesuffix("Pil")


def _read_config(name: str, file: str, options: _Settings) -> _Settings:
    """A model's JSON file, which is empty if the model has none."""
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)
        return json.loads(Path(path).read_bytes()) if path else {}
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"Can't load {file} of {name}: {cause}") from error


def _find_processor(source: ModelSource) -> _StoredProcessor | None:
    """The files of the model's processor, or of its base's. None if it takes no images."""
    name = source.name
    revision = source.revision
    while name:
        access = source.access
        options = {"cache_dir": access.cache_dir, "token": access.token, "revision": revision}
        names = (_PROCESSOR_FILE, _IMAGE_PROCESSOR_FILE)
        files = {file: _read_config(name, file, options) for file in names}
        stored = _StoredProcessor(name, options, {file: one for file, one in files.items() if one})
        if _image_settings(stored.files).keys() & {"image_processor_type", "image_mean"}:
            return stored
        is_base = name != source.name
        adapter = {} if is_base else _read_config(name, "adapter_config.json", options)
        name = adapter.get("base_model_name_or_path", "")
        revision = adapter.get("revision")
    return None


def open_processor(source: ModelSource, max_pixels: int | None = None) -> Processor:
    """The model's processor, with --max_pixels applied."""
    stored = _find_processor(source)
    if stored is None:
        raise UserError(
            f"{source.name or 'The model'} has no image processor, so it can't read images. "
            "Give a vision-language --model."
        )
    console.require("PIL.Image", "images")
    try:
        stock = _build_processor(stored, source.access.trust_remote_code)
    except ImportError as error:
        packages = [one for one in ("torchvision", "num2words") if one in str(error).lower()]
        if not packages:
            raise UserError(f"Can't load the processor of {stored.name}: {error}") from error
        raise UserError(
            f"The processor of {stored.name} needs {' and '.join(packages)}. "
            f"Run: pip install {' '.join(packages)}"
        ) from error
    except (OSError, ValueError, TypeError, AttributeError, KeyError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"Can't load the processor of {stored.name}: {cause}") from error
    if not getattr(stock, "image_token", None):
        raise UserError(f"{type(stock).__name__} has no image token, so it is not supported.")
    return Processor(stock, stored.files, max_pixels)


def _build_processor(stored: _StoredProcessor, trust_remote_code: bool) -> "ProcessorMixin":
    """A processor without its video and audio parts, which can't be made without torchvision."""
    import transformers

    settings = stored.files.get(_PROCESSOR_FILE, {})
    image_settings = _image_settings(stored.files)
    options = stored.options | {"trust_remote_code": trust_remote_code}
    class_name = settings.get("processor_class") or image_settings.get("processor_class")
    if not class_name:
        config = transformers.AutoConfig.from_pretrained(stored.name, **options)
        class_name = transformers.PROCESSOR_MAPPING[type(config)].__name__
    if not hasattr(transformers, class_name):  # it comes with the model
        return transformers.AutoProcessor.from_pretrained(stored.name, **options)
    cls = getattr(transformers, class_name)

    parts = dict.fromkeys(cls.get_attributes())
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(stored.name, **options)
    pillow_name = _family(image_settings) + "Pil"
    if hasattr(transformers, pillow_name):
        image_processor = getattr(transformers, pillow_name).from_dict(image_settings)
    else:
        image_processor = transformers.AutoImageProcessor.from_pretrained(stored.name, **options)
    parts["image_processor"] = image_processor

    parameters = inspect.signature(cls.__init__).parameters
    named = {name: value for name, value in settings.items() if name in parameters}
    stock = cls.__new__(cls)
    stock.check_argument_for_proper_class = lambda name, part: None  # it would refuse None
    stock.__init__(**named | parts)
    del stock.check_argument_for_proper_class
    return stock


# ---------------------------------------------------------------- images


class Image:
    """What the tower encodes as one: a file, or in LLaVA-OneVision all of an example's files.

    Processor.image makes these.
    """

    def __init__(self, processor: Processor, files: tuple[ImageFile, ...], first_id: int) -> None:
        self.processor = processor
        self.files = files
        self.first_id = first_id

    def __repr__(self) -> str:
        return f"Image({', '.join(file.name or file.digest for file in self.files)})"

    @functools.cached_property
    def _shape(self) -> _Shape:
        return self.processor.shape(tuple(file.size for file in self.files))

    @property
    def rows(self) -> int:
        """How many image tokens it has."""
        return self._shape.rows

    @property
    def layout(self) -> Tensors:
        """Its small tensors, such as image_grid_thw, which are known without decoding it."""
        return self._shape.layout

    @property
    def texts(self) -> list[str]:
        """The text, with all its image tokens, that stands for each of its files."""
        return self._shape.texts

    @property
    def ids(self) -> np.ndarray:
        """Its ids, among the tokens that the processor puts around and between them."""
        plain = self.processor.stock.tokenizer.encode("".join(self.texts), add_special_tokens=False)
        return keyed_ids(plain, [self])

    def decode_ahead(self) -> None:
        """Have a worker prepare what the next call of tensors() returns."""
        _decoder().request(self)

    def tensors(self) -> Tensors:
        """All that the processor gives the model for it. The pixels are not kept."""
        future = _decoder().take(self)
        return future.result() if future else self._decode()

    def _decode(self) -> Tensors:
        rows, tensors = self.processor.process([file.open() for file in self.files])
        if rows != self.rows:
            raise UserError(
                f"{self} has {rows} tokens, and a blank one of its size {self.rows}. "
                "A processor whose tokens depend on what an image shows is not supported."
            )
        return tensors


class _Decoder:
    """Decodes images in threads, in the order of the requests. Pillow and numpy free the GIL.

    Only a few results wait at a time, since one may take 100 MB. The other requests queue.
    """

    def __init__(self, workers: int) -> None:
        self._pool = ThreadPoolExecutor(workers, "decode")
        self._limit = 2 * workers
        self._lock = threading.Lock()
        self._queued: weakref.WeakKeyDictionary[Image, None] = weakref.WeakKeyDictionary()
        self._started: collections.OrderedDict[Image, Future[Tensors]] = collections.OrderedDict()

    def request(self, image: Image) -> None:
        with self._lock:
            if image not in self._started:
                self._queued[image] = None
                self._start_more()

    def take(self, image: Image) -> Future[Tensors] | None:
        """The image's result, if work on it has started."""
        with self._lock:
            future = self._started.pop(image, None)
            if image in self._queued:
                del self._queued[image]
                # It was passed over for results that may never be taken, so the oldest goes.
                _, oldest = self._started.popitem(last=False)
                oldest.cancel()
            self._start_more()
            return future

    def _start_more(self) -> None:
        while len(self._started) < self._limit and (image := next(iter(self._queued), None)):
            del self._queued[image]
            self._started[image] = self._pool.submit(image._decode)


_MAX_WORKERS = 8


@functools.cache
def _decoder_of(process_id: int) -> _Decoder:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return _Decoder(min(max((os.cpu_count() or 1) // local_ranks, 1), _MAX_WORKERS))


def _decoder() -> _Decoder:
    return _decoder_of(os.getpid())  # a forked process has none of its parent's threads


# ---------------------------------------------------------------- records

# LLaVA's marker. The line break that sets it apart from the text is the template's to write.
_TYPED_MARKER = re.compile(r"<image>\n|\n<image>\Z|<image>")
_RENDERED_IMAGE = re.compile(f"{IMAGE_MARK.pattern}(.*?){IMAGE_END}")
# How the readers name a record's place: its file, or its data set and split, and then a number.
_PLACE = re.compile(r"(?s)(.*), (?:\S+ )?(?:line|row|record) \d")
_TEXT_ONLY = "this script reads only text"


class UnreadImages(BadRecord):
    """A record has images, and whoever reads it takes only text."""


class Reader:
    """Opens the images of records, and tokenizes the texts that have them.

    The model's processor is opened at the first image, so text needs neither it nor Pillow.
    """

    def __init__(self, args: RecordArguments, tokenizer: Tokenizer) -> None:
        self.args = args
        # From Python, the flags may name no model.
        self._source = dataclasses.replace(args.source, name=args.model or tokenizer.name_or_path)
        flags = args.changed(*IMAGE_FLAGS)
        if flags and not self.available:
            raise UserError(f"{flags[0]} is for images, and {self._why_not()}.")

    @functools.cached_property
    def available(self) -> bool:
        """Whether both the script and the model take images."""
        return self.args.takes_images and _find_processor(self._source) is not None

    def _why_not(self) -> str:
        if not self.args.takes_images:
            return _TEXT_ONLY
        return f"{self._source.name or 'the model'} has no image processor"

    @functools.cached_property
    def processor(self) -> Processor:
        return open_processor(self._source, self.args.max_pixels)

    def open(self, value: object, where: str = "") -> ImageFile:
        """Check one image of the record at `where`."""
        args = self.args
        downloads = args.cache_folder / "downloads" if args.allow_image_urls else None
        folder = Path(args.image_folder).expanduser() if args.image_folder else _folder_of(where)
        return ImageFile.from_value(value, folder, downloads)

    def encode(
        self, chat: Chat, text: str, spans: list[Span] | None, encoder: Encoder
    ) -> tuple[np.ndarray, list["Image"]]:
        """Tokenize a text that was rendered from this chat, as the processor would.

        Returns marked tokens with the model's plain image token, and the text's images in order.
        With None for `spans`, all is supervised but the images and their markup.
        """
        marks = list(_RENDERED_IMAGE.finditer(text))
        if not chat.images.keys() >= {found[1] for found in marks}:
            raise BadRecord("it holds the mark of an image that it does not have")
        used = self.processor.images([chat.images[found[1]] for found in marks])
        own_texts = [own for image in used for own in image.texts]

        supervises_all = spans is None
        spans = [(0, len(text))] if spans is None else spans
        for found, own in reversed(list(zip(marks, own_texts, strict=True))):
            written = found[2].replace(self.processor.placeholder, own, 1)
            text = text[: found.start()] + written + text[found.end() :]
            spans = _around(spans, found.span(), written)
        [tokens] = encoder.encode([text], [spans])

        written_rows = np.count_nonzero(tokens == ~self.processor.image_token_id)
        expected_rows = sum(image.rows for image in used)
        if written_rows != expected_rows or self.processor.image_token_id in tokens:
            raise BadRecord(
                f"its text has {written_rows:,} image tokens, and its images {expected_rows:,}. "
                "Use the model's own tokenizer and template, and spell no image token"
            )
        if encoder.lacks_start(tokens):  # a processor adds BOS, unless the template has
            tokens = np.concatenate([mark(encoder.start, supervises_all), tokens])
        return tokens, used


def _around(spans: list[Span], replaced: Span, written: str) -> list[Span]:
    """The spans once an image is `written` in place of a part of the text. None includes it."""
    start, end = replaced
    shift = len(written) - (end - start)
    # Space at its ends may share a token with the text beside it, so that counts as text.
    image_start = start + len(written) - len(written.lstrip())
    image_end = start + len(written.rstrip())
    moved = []
    for first, last in spans:
        if last <= start:
            moved.append((first, last))
        elif first >= end:
            moved.append((first + shift, last + shift))
        else:
            moved += [(first, image_start), (image_end, last + shift)]
    return [(first, last) for first, last in moved if first < last]


def _folder_of(where: str) -> Path:
    """The folder of the record's file or data set; or the current one, if it has none here."""
    found = _PLACE.match(where)
    if not (found and os.path.exists(found[1])):
        return Path()
    path = Path(found[1])
    return path if path.is_dir() else path.parent


def read_column(fields: Fields, named: Sequence[str], reader: Reader | None) -> list[Json] | None:
    """The images in a record's column for them, or None if it has no such column.

    `named` are the columns that flags name as text. Beside those, the column is left unread if the
    model could not take it.
    """
    if reader and reader.args.image_column:
        return _read_named_column(fields, reader.args.image_column)
    owner = fields.holder(*chat_formats.IMAGES)
    name = owner.first(*chat_formats.IMAGES)
    if not name:  # it is missing or null
        return None if owner.values.keys().isdisjoint(chat_formats.IMAGES) else []
    if name in named:
        return None
    if named and not (reader and reader.available and not reader.args.old_reading):
        return None
    listed = owner.get(name)
    if fields.get("rejected_images") not in (None, [], "", listed):
        raise BadRecord("its 'rejected_images' differ, so its sides answer different prompts")
    return chat_formats.list_images(listed)


def _read_named_column(fields: Fields, column: str) -> list[Json] | None:
    if column.lower() == "none":
        return None
    name = fields.steps(column)[0]
    if fields.holder(name).first(name):
        return chat_formats.list_images(fields.need(column))
    if name in fields.values:
        return []
    if usual := fields.first(*chat_formats.IMAGES):
        raise BadRecord(f"it has {usual!r}, and no --image_column {column}")
    fields.notes.add(f"a record has no --image_column {column}, and is read as text")
    return None


def attach_column(
    items: Sequence[Item], listed: list[Json] | None, reader: Reader | None, where: str
) -> list[Item]:
    """A record's items, with what read_column() found attached to each."""
    attached = [attach(item, listed or [], reader, where) for item in items]
    if listed == [] and reader and any(map(_lacks_image, attached)) and reader.available:
        raise BadRecord("its text has an <image>, and its column of images is empty")
    return attached


def _lacks_image(item: Item) -> bool:
    if not isinstance(item, Chat) or item.images:
        return False
    return any("<image>" in one["content"] for one in item.messages if one["role"] != "assistant")


def attach(item: Item, listed: Sequence[object], reader: Reader | None, where: str) -> Item:
    """The item with its images opened, and marked in its messages.

    `listed` are those that its record has beside the messages.
    """
    if listed and isinstance(item, Text):
        caption = {"role": "assistant", "content": item.text}
        item = Chat([{"role": "user", "content": ""}, caption], references=item.references)
    if isinstance(item, Chat):
        _attach(item, listed, reader, where)
    elif listed:
        raise BadRecord("it has images beside ready tokens. Give its messages")
    return item


def _attach(chat: Chat, listed: Sequence[object], reader: Reader | None, where: str) -> None:
    has_places = any(IMAGE_PLACE in message["content"] for message in chat.messages)
    if not (has_places or (listed and chat.messages)):
        return
    if not (reader and reader.available):
        raise UnreadImages(
            f"it has images, and {reader._why_not() if reader else _TEXT_ONLY}. To leave out a "
            "column of them, name the text with --text_column, --prompt_column and "
            "--response_column, or --messages_column"
        )
    messages = chat.messages if has_places else _with_places(chat.messages, len(listed))
    unplaced = iter(_in_order(messages, listed))
    chat.messages = []
    chat.images = {}
    for message in map(dict, messages):  # copies, since a record's chats may share messages
        own = message.pop("images", [])
        content, *texts = message["content"].split(IMAGE_PLACE)
        if len(texts) != len(own):
            raise BadRecord("its text holds the noncharacters that mark an image's place")
        for text in texts:
            file = reader.open(next(unplaced), where)
            chat.images[file.digest] = file
            content += IMAGE_PLACE + file.digest + text
        if own:
            message.pop("input_at", None)
        chat.messages.append(message | {"content": content})
    # Only the chat template can write an image, so the chat is never joined as plain text.
    chat.raw = chat.of_columns = chat.one_text = False


def _in_order(messages: list[Message], listed: Sequence[object]) -> list[object]:
    """The image for each place: a part's own, or else one of those that are listed."""
    values = [value for message in messages for value in message.get("images", [])]
    counter = itertools.count()
    values = [next(counter) if value is None else value for value in values]
    indices = {value for value in values if isinstance(value, int)}
    if indices != set(range(len(listed))):
        raise BadRecord(
            f"its messages have places for {console.counted(len(indices), 'listed image')}, "
            f"and it lists {len(listed):,}. Give one for each place, in order"
        )
    return [listed[value] if isinstance(value, int) else value for value in values]


def _with_places(messages: list[Message], count: int) -> list[Message]:
    """The messages with a place for each <image>. With none, `count` open the user's first one."""
    placed = []
    for message in messages:
        if message["role"] != "assistant":
            content, found = _TYPED_MARKER.subn(IMAGE_PLACE, message["content"])
            message = message | {"content": content, "images": [None] * found}
        placed.append(message)
    if any(message.get("images") for message in placed):
        return placed
    first = next((message for message in placed if message["role"] == "user"), None)
    if first is None:
        raise BadRecord("it has images, and no message of the user to put them in")
    first |= {"content": IMAGE_PLACE * count + first["content"], "images": [None] * count}
    return placed


def as_json_values(value: Any, files: Mapping[str, ImageFile]) -> Json:
    """A record's value, with a path or a data URL for each image that JSON can't hold.

    `files` are the record's images by digest.
    """
    if isinstance(value, list):
        return [as_json_values(item, files) for item in value]
    is_hub_image = isinstance(value, dict) and isinstance(value.get("bytes"), bytes)
    if isinstance(value, dict) and not is_hub_image:
        return {key: as_json_values(item, files) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_hub_image or isinstance(value, bytes) or hasattr(value, "getexif"):
        with contextlib.suppress(BadRecord):  # other bytes are left to whoever writes the record
            file = ImageFile.from_value(value)
            return files.get(file.digest, file).reference()
    return value
