"""Finding and reading a model's files, in a folder or on the Hub, and hashing them to an identity.

Most functions take a source and a name. The name is that of the source itself or of a related
model, such as an adapter's base, and the source says how to fetch it.
"""

import contextlib
import functools
import hashlib
import io
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub
import safetensors
import transformers
from torch import Tensor
from transformers import PreTrainedConfig

from packtrain import console, disk
from packtrain.flags.specs import Access, ModelSource

WEIGHTS = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE_CONFIG = "base_config.json"  # beside an adapter: the base model's config as it was trained
EXTRA = "extra.safetensors"  # beside an adapter: the other weights that were trained with it
# The keys of a config that say where it is and who wrote it, and not what it computes.
VOLATILE = (
    "transformers_version", "peft_version", "_name_or_path", "base_model_name_or_path", "revision",
    "base_identity", "dtype", "torch_dtype", "architectures", "use_cache", "inference_mode",
)  # fmt: skip
# What a result takes over from its base. Servers refuse a multimodal model without its processors.
_MODEL_FILES = ["*processor_config.json", "LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*"]
_TOKENIZER_FILES = [
    "tokenizer*.model*", "spiece.model", "sentencepiece*.model", "spm.model", "tiktoken.model",
    "*.tiktoken", "tekken.json", "vocab.json", "vocab.txt", "merges.txt",
]  # fmt: skip
# A result has these if its base does. They follow the tokenizer, so they are written anew.
TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
_BYTES_TO_SAMPLE = 1 << 27  # of all the weights, for an identity
_LONGEST_HEADER = 1 << 27  # of a safetensors file, in bytes
_SECONDS_TO_TRUST_HUB = 60  # a notebook that loads a model again gets what was pushed since


# ---------------------------------------------------------------- calling the libraries


def hub_options(source: ModelSource, name: str) -> dict[str, Any]:
    """The keyword arguments with which from_pretrained fetches `name`."""
    revision = None
    if name == source.name:
        revision = source.revision
    elif source.name:  # an adapter records its base's revision
        adapter = read_json(source, source.name, ADAPTER_CONFIG)
        if name == adapter.get("base_model_name_or_path"):
            revision = adapter.get("revision")
    access = source.access
    if not Path(name).exists():
        revision = _resolved(name, revision, access, _period())
    return {"cache_dir": access.cache_dir, "token": access.token, "revision": revision}


def _period() -> int:
    """A key under which the Hub's answers are kept. Offline they cost nothing, so none is kept."""
    now = time.monotonic_ns()
    return now if huggingface_hub.is_offline_mode() else now // (_SECONDS_TO_TRUST_HUB * 10**9)


def forget_hub_answers() -> None:
    """After an upload, so that this process opens the new commit."""
    _resolved.cache_clear()
    _download.cache_clear()


@functools.lru_cache
def _resolved(name: str, revision: str | None, access: Access, period: int) -> str | None:
    """The revision with its commit, so that the libraries need not ask the Hub about each file."""
    with contextlib.suppress(Exception):  # the download that follows names the cause
        return huggingface_hub.resolve_revision(
            name,
            revision=revision,
            cache_dir=access.cache_dir,
            token=access.token,
            local_files_only=huggingface_hub.is_offline_mode(),
        )
    return revision


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn the many ways in which a download or a model file fails into one short message."""
    try:
        yield
    except console.UserError:
        raise
    except Exception as error:
        raise console.UserError(f"Can't load {what}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    summary = " ".join(str(error).split())[:400]
    if "trust_remote_code" in str(error):
        return "it comes with code of its own. If you trust that code, pass --trust_remote_code."
    if "model.safetensors" in summary:
        return (
            "it has no safetensors weights. If it has pickled ones that you trust, pass "
            "--allow_pickle."
        )
    if "above report" in summary:
        return (
            "transformers can't convert them. For its report, set TRANSFORMERS_VERBOSITY=warning."
        )
    return summary


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hide transformers' reports and progress bars. packtrain checks what matters in them."""
    log = transformers.utils.logging
    level = log.get_verbosity()
    had_bars = log.is_progress_bar_enabled()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        log.set_verbosity(log.ERROR)
    log._tqdm_active = False  # disable_progress_bar() would hide the download's bar too
    try:
        yield
    finally:
        log.set_verbosity(level)
        log._tqdm_active = had_bars


# ---------------------------------------------------------------- reading


def find_file(source: ModelSource, name: str, file: str) -> Path | None:
    """A file of the model `name`, downloaded if need be; None if it has none."""
    if Path(name).is_dir():
        path = Path(name, file)
        return path if path.is_file() else None
    return _download(name, file, _period(), **hub_options(source, name))


@functools.lru_cache
def _download(name: str, file: str, period: int, **options: Any) -> Path | None:
    with loading(name), contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
        return Path(huggingface_hub.hf_hub_download(name, file, **options))
    return None


def read_json(source: ModelSource, name: str, file: str) -> dict[str, Any]:
    """The content of a model's JSON file, which is empty if the model has no such file."""
    path = find_file(source, name, file)
    with loading(str(path)):
        return json.loads(path.read_bytes()) if path else {}


def stored_config(source: ModelSource, name: str) -> PreTrainedConfig:
    """The config of the model `name`, as its config.json has it."""
    options = hub_options(source, name)
    with loading(name):
        return transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=source.access.trust_remote_code, **options
        )


def weight_files(source: ModelSource, name: str, file: str = WEIGHTS) -> list[Path]:
    """That file of a model, or else its shards. The list is empty if there are neither."""
    whole = find_file(source, name, file)
    if whole:
        return [whole]
    weight_map = read_json(source, name, f"{file}.index.json").get("weight_map", {})
    shards = [find_file(source, name, shard) for shard in sorted(set(weight_map.values()))]
    return [path for path in shards if path]


def read_tensors(source: ModelSource, name: str, file: str = WEIGHTS) -> dict[str, Tensor]:
    """The tensors of that file or its shards. They are mapped, and read only when they are used."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(source, name, file):
        with loading(str(path)), safetensors.safe_open(path, "pt") as stored:
            tensors |= {key: stored.get_tensor(key) for key in stored.offset_keys()}
    return tensors


def commit(source: ModelSource) -> str | None:
    """The Hub commit that the source's name and revision stand for; None for a local folder."""
    if Path(source.name).exists():
        return None
    config = find_file(source, source.name, "config.json")
    return config.parent.name if config else None  # the Hub's cache names a folder for it


def adapter_base(source: ModelSource) -> str | None:
    """The base model's name, if the source is a LoRA adapter or a checkpoint of one."""
    _check_is_model(source.name)
    return read_json(source, source.name, ADAPTER_CONFIG).get("base_model_name_or_path")


def _check_is_model(name: str) -> None:
    """Explain the common mistakes in --model, before a library fails on them."""
    folder = Path(name)
    if (folder / "config.json").exists() or (folder / ADAPTER_CONFIG).exists():
        return
    if folder.is_dir():
        is_gguf = any(folder.glob("*.gguf"))
    else:
        is_gguf = name.lower().endswith(("-gguf", ".gguf"))
    if is_gguf:
        raise console.UserError(
            f"--model {name} is GGUF, which packtrain can't open. Use the model that it was made "
            "from; --use_lora --load_in_4bit trains that in as little memory."
        )
    if folder.is_dir():
        matches = [re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.iterdir()]
        steps = [int(match[1]) for match in matches if match]
        if steps:
            raise console.UserError(
                f"{folder} is an unfinished run. Try --model {folder}/checkpoint-{max(steps)}"
            )
        raise console.UserError(f"--model {folder} has no config.json, so it is not a model.")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise console.UserError(f"--model {name} is neither a folder nor a Hub name.")


# ---------------------------------------------------------------- files that a result takes over


def base_files(source: ModelSource) -> dict[str, bytes]:
    """The files of the model, its base and its tokenizer that transformers would not save again."""
    models = []
    if source.name:
        base_name = adapter_base(source)
        models = [base_name, source.name] if base_name else [source.name]
    tokenizers = _tokenizer_owners(source, models)

    files: dict[str, bytes] = {}
    for name in dict.fromkeys(models + tokenizers):  # a later one's files win
        patterns = []
        if name in models:
            patterns += _MODEL_FILES
        if name in tokenizers:
            patterns += [*_TOKENIZER_FILES, *TOKEN_LISTS]
        for path in _matching_files(source, name, patterns):
            files[path.name] = b"{}" if path.name in TOKEN_LISTS else path.read_bytes()

    has_other_template = source.tokenizer.template not in (None, "auto", "none")
    if "tekken.json" in files and (source.tokenizer.added_tokens or has_other_template):
        del files["tekken.json"]
        console.notice(
            "tekken.json is left out of the result: servers would take it over the new tokens or "
            "template."
        )
    return files


def _tokenizer_owners(source: ModelSource, models: list[str]) -> list[str]:
    """The models whose tokenizer files belong to the result. `models` starts with any base."""
    if source.tokenizer.vocab_file:
        return []
    if source.tokenizer.name:
        return [source.tokenizer.name]
    if len(models) == 2:
        # An adapter may have been trained with another tokenizer than its base's.
        base_vocab, own_vocab = (_stored_vocab(source, name) for name in models)
        if own_vocab not in (None, base_vocab):
            return models[1:]
    return models


def _stored_vocab(source: ModelSource, name: str) -> object:
    return read_json(source, name, "tokenizer.json").get("model", {}).get("vocab")


def _matching_files(source: ModelSource, name: str, patterns: list[str]) -> list[Path]:
    folder = Path(name)
    if not folder.is_dir():
        # Offline, there is only what the cache has. The files are small, and need no progress bar.
        with contextlib.suppress(OSError), contextlib.redirect_stderr(io.StringIO()):
            options = hub_options(source, name)
            huggingface_hub.snapshot_download(name, allow_patterns=patterns, **options)
        cached = find_file(source, name, "tokenizer_config.json")
        cached = cached or find_file(source, name, "config.json")
        if cached:
            folder = cached.parent
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


# ---------------------------------------------------------------- identity


def model_identity(source: ModelSource, name: str | None = None) -> str:
    """A hash of the config and weights of the source, or of `name`; and of an adapter's base.

    Its path and its sharding don't count. Tensors are sampled, so at most about 128 MB are read.
    """
    name = name or source.name
    adapter = read_json(source, name, ADAPTER_CONFIG)
    config = adapter or read_json(source, name, "config.json")
    parts = {}
    for key, value in config.items():
        if key in VOLATILE or value is None:
            continue
        is_unordered = adapter and isinstance(value, list)  # peft writes its sets in any order
        parts[key] = sorted(value, key=str) if is_unordered else value
    if adapter:
        parts["base"] = model_identity(source, adapter["base_model_name_or_path"])
    with loading(f"the weights of {name}"):
        parts["weights"] = _weight_hashes(source, name, is_adapter=bool(adapter))
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _weight_hashes(source: ModelSource, name: str, is_adapter: bool) -> object:
    """Hashes of a model's safetensors; or else of its pickles, or a checkpoint's own checksums."""
    checksums = read_json(source, name, "checkpoint.json").get("crc32", {})
    files = weight_files(source, name, ADAPTER_WEIGHTS if is_adapter else WEIGHTS)
    if files:
        if is_adapter:
            files += weight_files(source, name, EXTRA)
        return _sampled_tensors(files)
    if source.access.allow_pickle and not checksums:
        pickle = "adapter_model.bin" if is_adapter else "pytorch_model.bin"
        return [disk.fingerprint(path) for path in weight_files(source, name, pickle)]
    return {file: crc for file, crc in checksums.items() if file.startswith("state/")}


def _sampled_tensors(paths: list[Path]) -> dict[str, str]:
    """For each tensor of these safetensors files, the hash of a sample of its bytes."""
    with contextlib.ExitStack() as stack:
        spans: dict[str, tuple[BinaryIO, int, int]] = {}
        for path in paths:
            file = stack.enter_context(path.open("rb"))
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(header_size, _LONGEST_HEADER)))
            header.pop("__metadata__", None)
            data_start = file.tell()
            for key, tensor in header.items():
                start, end = tensor["data_offsets"]
                spans[key] = (file, data_start + start, data_start + end)

        hashes = {}
        for key, span in spans.items():
            hashes[key] = disk.sample(*span, _BYTES_TO_SAMPLE // len(spans)).hex()
        return hashes
