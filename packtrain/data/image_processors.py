"""Find a model's processor, and open it without the parts that need torchvision."""

import inspect
import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from packtrain import console
from packtrain.console import UserError
from packtrain.data.image_sizes import Settings
from packtrain.data.images import (
    IMAGE_PROCESSOR_FILE,
    PROCESSOR_FILE,
    Processor,
    family_of,
    image_settings_in,
)
from packtrain.flags.specs import ModelSource

if TYPE_CHECKING:
    from transformers import ProcessorMixin


class _StoredProcessor(NamedTuple):
    """Where a model's processor is, and what its config files say."""

    name: str
    options: Settings  # for from_pretrained
    files: dict[str, Settings]


def _read_config(name: str, file: str, options: Settings) -> Settings:
    """A model's JSON file, which is empty if the model has none."""
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)
        return json.loads(Path(path).read_bytes()) if path else {}
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"Can't load {file} of {name}: {cause}") from error


def find_processor(source: ModelSource) -> _StoredProcessor | None:
    """The files of the model's processor, or of its base's. None if it takes no images."""
    name = source.name
    revision = source.revision
    while name:
        access = source.access
        options = {"cache_dir": access.cache_dir, "token": access.token, "revision": revision}
        names = (PROCESSOR_FILE, IMAGE_PROCESSOR_FILE)
        files = {file: _read_config(name, file, options) for file in names}
        stored = _StoredProcessor(name, options, {file: one for file, one in files.items() if one})
        if image_settings_in(stored.files).keys() & {"image_processor_type", "image_mean"}:
            return stored
        is_base = name != source.name
        adapter = {} if is_base else _read_config(name, "adapter_config.json", options)
        name = adapter.get("base_model_name_or_path", "")
        revision = adapter.get("revision")
    return None


def open_processor(source: ModelSource, max_pixels: int | None = None) -> Processor:
    """The model's processor, with --max_pixels applied."""
    stored = find_processor(source)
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

    settings = stored.files.get(PROCESSOR_FILE, {})
    image_settings = image_settings_in(stored.files)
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
    pillow_name = family_of(image_settings) + "Pil"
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
