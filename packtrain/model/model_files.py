"""All of a model but its weights, in a folder or on the Hub: its files, identity, config, tokenizer and card."""

import contextlib
import hashlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub
import safetensors
import transformers
from torch import Tensor
from transformers import PreTrainedConfig

from packtrain import console, disk
from packtrain.flags.specs import ModelSource

BASE_CONFIG = "base_config.json"  # beside an adapter: the base model's config as it was trained
EXTRA = "extra.safetensors"  # beside an adapter: the other weights that were trained with it
VOLATILE = (  # the keys of a config that say where it is and who wrote it, not what it computes
    "transformers_version", "peft_version", "_name_or_path", "base_model_name_or_path", "revision", "base_identity",
    "dtype", "torch_dtype", "architectures", "use_cache", "inference_mode",
)  # fmt: skip
# What a result takes over from its base. Servers refuse a multimodal model without its processors.
_MODEL_FILES = ["*processor_config.json", "LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*"]
_TOKENIZER_FILES = [
    "tokenizer*.model*", "spiece.model", "sentencepiece*.model", "spm.model", "tiktoken.model", "*.tiktoken",
    "tekken.json", "vocab.json", "vocab.txt", "merges.txt",
]  # fmt: skip
# These follow the tokenizer, so they are written anew.
TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")


# ---------------------------------------------------------------- files and identity


def hub_options(source: ModelSource, name: str) -> dict[str, Any]:
    """What from_pretrained needs to fetch `name`. --model_revision is --model's; an adapter records its base's."""
    revision = source.revision
    if name != source.name:
        adapter = read_json(source, source.name, "adapter_config.json") if source.name else {}
        revision = (
            adapter.get("revision") if name == adapter.get("base_model_name_or_path") else None
        )
    return {
        "cache_dir": source.access.cache_dir,
        "token": source.access.token,
        "revision": revision,
    }


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn the many ways in which a download or a model file fails into one short message."""
    try:
        yield
    except console.UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            cause = (
                "it comes with code of its own. If you trust that code, pass --trust_remote_code."
            )
        elif "model.safetensors" in cause:
            cause = "it has no safetensors weights. If it has pickled ones that you trust, pass --allow_pickle."
        elif "above report" in cause:
            cause = "transformers can't convert them. For its report, set TRANSFORMERS_VERBOSITY=warning."
        raise console.UserError(f"Can't load {what}: {cause}") from error


def find_file(source: ModelSource, name: str, file: str) -> Path | None:
    """A file of the model `name`, downloaded if need be; None if it has none."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    with loading(name), contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
        return Path(huggingface_hub.hf_hub_download(name, file, **hub_options(source, name)))
    return None


def commit(source: ModelSource) -> str | None:
    """The commit that --model and --model_revision stand for on the Hub, whose cache names a folder for it."""
    config = None if Path(source.name).exists() else find_file(source, source.name, "config.json")
    return config.parent.name if config else None


def base_files(source: ModelSource) -> dict[str, bytes]:
    """The files of --model, of its base and of the tokenizer that transformers would not save again."""
    models = list(filter(None, [adapter_base(source), source.name])) if source.name else []
    tokenizers = (
        []
        if source.tokenizer.vocab_file
        else [source.tokenizer.name]
        if source.tokenizer.name
        else list(models)
    )
    # An adapter may have been trained with another tokenizer than its base's.
    if len(tokenizers) == 2:
        of_base, own = (
            read_json(source, name, "tokenizer.json").get("model", {}).get("vocab")
            for name in tokenizers
        )
        tokenizers = tokenizers if own in (None, of_base) else tokenizers[1:]
    files: dict[str, bytes] = {}
    for name in dict.fromkeys(models + tokenizers):
        patterns = _MODEL_FILES * (name in models) + [*_TOKENIZER_FILES, *TOKEN_LISTS] * (
            name in tokenizers
        )
        folder = Path(name)
        if not folder.is_dir():
            # Offline, there is only what the cache has. The files are small, and need no progress bar.
            with contextlib.suppress(OSError), contextlib.redirect_stderr(io.StringIO()):
                huggingface_hub.snapshot_download(
                    name, allow_patterns=patterns, **hub_options(source, name)
                )
            known = find_file(source, name, "tokenizer_config.json") or find_file(
                source, name, "config.json"
            )
            folder = known.parent if known else folder
        paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
        files |= {
            path.name: b"{}" if path.name in TOKEN_LISTS else path.read_bytes() for path in paths
        }
    if "tekken.json" in files and (
        source.tokenizer.added_tokens or source.tokenizer.template not in (None, "auto", "none")
    ):
        del files["tekken.json"]
        console.notice(
            "tekken.json is left out of the result: servers would take it over the new tokens or template."
        )
    return files


def read_json(source: ModelSource, name: str, file: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    path = find_file(source, name, file)
    with loading(str(path)):
        return json.loads(path.read_bytes()) if path else {}


def weight_files(source: ModelSource, name: str, file: str = "model.safetensors") -> list[Path]:
    """That file of a model, or else its shards."""
    if whole := find_file(source, name, file):
        return [whole]
    shards = sorted(
        set(read_json(source, name, f"{file}.index.json").get("weight_map", {}).values())
    )
    return [path for shard in shards if (path := find_file(source, name, shard))]


def read_tensors(
    source: ModelSource, name: str, file: str = "model.safetensors"
) -> dict[str, Tensor]:
    """All that those files hold. They are mapped, so a tensor is read only when it is used."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(source, name, file):
        with loading(str(path)), safetensors.safe_open(path, "pt") as stored:
            tensors |= {key: stored.get_tensor(key) for key in stored.offset_keys()}
    return tensors


def model_identity(source: ModelSource, name: str | None = None) -> str:
    """What tells --model, or `name`, from every other model: its config and weights, and an adapter's base's.

    Its path and its sharding don't count. Each tensor is sampled, so that at most about 128 MB are read.
    """
    name = name or source.name
    adapter = read_json(source, name, "adapter_config.json")
    config = adapter or read_json(source, name, "config.json")
    parts = {
        key: value for key, value in config.items() if key not in VOLATILE and value is not None
    }
    parts |= {
        key: sorted(value, key=str)
        for key, value in parts.items()
        if adapter and isinstance(value, list)
    }
    if adapter:
        parts["base"] = model_identity(source, adapter["base_model_name_or_path"])
    with loading(f"the weights of {name}"):
        sums = read_json(source, name, "checkpoint.json").get("crc32", {})
        parts["weights"] = {file: crc for file, crc in sums.items() if file.startswith("state/")}
        if files := weight_files(
            source, name, "adapter_model.safetensors" if adapter else "model.safetensors"
        ):
            parts["weights"] = _sampled_tensors(
                files + (weight_files(source, name, EXTRA) if adapter else [])
            )
        elif source.access.allow_pickle and not sums:
            files = weight_files(
                source, name, "adapter_model.bin" if adapter else "pytorch_model.bin"
            )
            parts["weights"] = [disk.fingerprint(path) for path in files]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _sampled_tensors(files: list[Path]) -> dict[str, str]:
    with contextlib.ExitStack() as stack:
        places: dict[str, tuple[BinaryIO, int, int]] = {}
        for file in (stack.enter_context(path.open("rb")) for path in files):
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 1 << 27)))
            header.pop("__metadata__", None)
            for key, tensor in header.items():
                places[key] = (
                    file,
                    file.tell() + tensor["data_offsets"][0],
                    file.tell() + tensor["data_offsets"][1],
                )
        return {
            key: disk.sample(*place, (1 << 27) // len(places)).hex()
            for key, place in places.items()
        }


def adapter_base(source: ModelSource) -> str | None:
    """The base model's name, if --model is a LoRA adapter or a checkpoint of one."""
    folder = Path(source.name)
    is_gguf = (
        any(folder.glob("*.gguf"))
        if folder.is_dir()
        else source.name.lower().endswith(("-gguf", ".gguf"))
    )
    if (
        is_gguf
        and not (folder / "config.json").exists()
        and not (folder / "adapter_config.json").exists()
    ):
        raise console.UserError(
            f"--model {source.name} is GGUF, which packtrain can't open. Use the model that it was made from; "
            "--use_lora --load_in_4bit trains that in as little memory."
        )
    if folder.is_dir() and not any(
        (folder / name).exists() for name in ("config.json", "adapter_config.json")
    ):
        if steps := sorted(
            int(x.name[11:]) for x in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", x.name)
        ):
            raise console.UserError(
                f"{folder} is an unfinished run. Try --model {folder}/checkpoint-{steps[-1]}"
            )
        raise console.UserError(f"--model {folder} has no config.json, so it is not a model.")
    if not folder.is_dir() and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source.name):
        raise console.UserError(f"--model {source.name} is neither a folder nor a Hub name.")
    return read_json(source, source.name, "adapter_config.json").get("base_model_name_or_path")


# ---------------------------------------------------------------- config and tokenizer


def stored_config(source: ModelSource, name: str, **options: object) -> PreTrainedConfig:
    options |= hub_options(source, name)
    with loading(name):
        return transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=source.access.trust_remote_code, **options
        )
