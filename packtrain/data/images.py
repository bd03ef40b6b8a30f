"""Images as a model's processor sees them, and the token ids that stand for them.

Token r of an image has the id FIRST_ID + (key << 16) + r, where the key is a hash of the image and
of the processor's settings. So whatever compares ids tells images apart, and `find` leads from an
id back to its image. The rest of the data's code needs to know no more than that.

On an image's way here, image_records.py finds it in a record, image_files.py checks its bytes, and
image_processors.py opens the processor, with the settings of image_sizes.py. Afterwards
image_rows.py keeps its questions together, and image_store.py stores it.

Pillow, torch and transformers are imported only when an image is met.
"""

import collections
import copy
import functools
import json
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from packtrain.console import UserError
from packtrain.data.image_files import MAX_REMEMBERED, ImageFile, Size, digest_of
from packtrain.data.image_sizes import Settings, size_settings
from packtrain.data.records import BadRecord

if TYPE_CHECKING:
    import PIL.Image
    from torch import Tensor
    from transformers import BaseImageProcessor, PreTrainedConfig, ProcessorMixin

Tensors: TypeAlias = dict[str, "Tensor"]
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
        own_ids = [image.row_ids for image in images]
        ids[ids == images[0].processor.image_token_id] = np.concatenate(own_ids)
    return ids


# ---------------------------------------------------------------- the processor

PROCESSOR_FILE = "processor_config.json"
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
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
        self, stock: "ProcessorMixin", files: dict[str, Settings], max_pixels: int | None
    ) -> None:
        """`files` are the config files that `stock` was made from, by name."""
        self.stock = copy.copy(stock)
        self._files = copy.deepcopy(files)
        self._files.get(PROCESSOR_FILE, {}).pop("chat_template", None)  # the tokenizer's is saved
        self.max_pixels = max_pixels
        self._shapes: dict[tuple[Size, ...], _Shape] = {}
        if max_pixels:
            self._change(*size_settings(stock, max_pixels))
        # Whether --max_pixels is below the processor's own limit.
        self.is_scaled_down = any(
            getattr(self.stock.image_processor, name, None) != value
            for name, value in vars(stock.image_processor).items()
        )

        self.placeholder = str(stock.image_token)  # what a chat template writes for an image
        tokenizer = stock.tokenizer
        # Gemma 3's placeholder is the token that opens an image.
        is_opener = self.placeholder == getattr(stock, "boi_token", None)
        image_token = tokenizer.image_token if is_opener else self.placeholder
        self.image_token_id: int = tokenizer.convert_tokens_to_ids(image_token)

        # All that decides an image's tokens and pixels. It is taken from the files, which unlike
        # the processor's attributes are the same under any version of transformers.
        own = self._files.get(PROCESSOR_FILE, {})
        settings = {name: value for name, value in own.items() if not isinstance(value, dict)}
        settings |= image_settings_in(self._files)
        settings.pop("processor_class", None)
        settings["image_processor_type"] = family_of(settings)
        self.identity = digest_of(json.dumps(settings, sort_keys=True).encode())

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_blank"}

    def _change(self, image_settings: Settings, own_settings: Settings) -> None:
        """Change settings, both in the processor and in the files that it will save."""
        if not image_settings:
            return
        nested = self._files.get(PROCESSOR_FILE, {}).get("image_processor")
        stored = [one for one in (self._files.get(IMAGE_PROCESSOR_FILE), nested) if one]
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
            self._files.setdefault(PROCESSOR_FILE, {}).update(own_settings)

    @property
    def model_settings(self) -> Settings:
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
        key = int(digest_of(named.encode()), 16)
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
            if len(self._shapes) >= MAX_REMEMBERED:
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


def image_settings_in(files: dict[str, Settings]) -> Settings:
    """What a processor's config files say of its image processor."""
    nested = files.get(PROCESSOR_FILE, {}).get("image_processor")
    return nested or files.get(IMAGE_PROCESSOR_FILE, {})


def family_of(image_settings: Settings) -> str:
    """The name of an image processor's class, without that of its backend."""
    return image_settings.get("image_processor_type", "").removesuffix("Fast").removesuffix("Pil")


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
    def row_ids(self) -> np.ndarray:
        """The ids of its rows of features, without the tokens that go around them."""
        return self.first_id + np.arange(self.rows)

    @property
    def layout(self) -> Tensors:
        """Its small tensors, such as image_grid_thw, which are known without decoding it."""
        return self._shape.layout

    @property
    def texts(self) -> list[str]:
        """The text, with all its image tokens, that stands for each of its files."""
        return self._shape.texts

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
