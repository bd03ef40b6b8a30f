"""A result's model card, and uploading a model to the Hub."""

import contextlib
import os
import shlex
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import huggingface_hub
import yaml

from packtrain import __version__, console
from packtrain.model.model_files import TOKEN_LISTS

CARD = "README.md"
_SIGNATURE = "<!-- packtrain card "  # then comes the checksum of the text before it
# Files of an earlier upload that a loader would prefer to the new ones. They match no subfolder's.
_SHADOWING = [
    "config.json", "base_config.json", "generation_config.json", "adapter_config.json",
    "adapter_model.*", "extra.safetensors", "net.safetensors", "model.safetensors*",
    "model-?????-of-?????.safetensors", "pytorch_model.bin*", "pytorch_model-?????-of-?????.bin",
    "consolidated.safetensors", "tokenizer.*", "tekken.json", "chat_template.*",
    "additional_chat_templates/*", *TOKEN_LISTS,
]  # fmt: skip


def card(script: str, flags: Mapping[str, object], step: int, scores: Mapping[str, float]) -> str:
    """The text of a result's README. `flags` are those that the run set."""
    title = Path(str(flags["output_dir"])).resolve().name
    start = "random weights" if flags.get("from_scratch") else _code_span(flags.get("model"))
    data = ", ".join(_code_span(name) for name in console.listed(flags.get("data")))
    paragraphs = [
        f"---\n{yaml.safe_dump(_metadata(flags))}---",
        f"# {title}",
        f"Trained from {start} on {data} for {step:,} steps, with packtrain {__version__}.",
        _score_table(scores),
        f"```bash\n{_command(script, flags)}\n```",
    ]
    return _signed(console.harmless("\n\n".join(paragraphs) + "\n\n"))


def is_card(path: Path) -> bool:
    """Whether a run wrote this README, whatever was edited since."""
    return _SIGNATURE in path.read_text(encoding="utf-8", errors="replace")


def is_edited(path: Path) -> bool:
    """Whether this README is anything but a card as a run wrote it."""
    text = path.read_text(encoding="utf-8", errors="replace")
    return text != _signed(text.partition(_SIGNATURE)[0])


def _signed(text: str) -> str:
    return f"{text}{_SIGNATURE}{zlib.crc32(text.encode())} -->\n"


def _metadata(flags: Mapping[str, object]) -> dict[str, object]:
    """The card's YAML header. It names only what is on the Hub, which refuses a folder there."""
    metadata: dict[str, object] = {"tags": ["packtrain"]}
    base = flags.get("model")
    if base and not flags.get("from_scratch") and _is_hub_name(base):
        metadata["base_model"] = base
    datasets = [name for name in console.listed(flags.get("data")) if _is_hub_name(name)]
    if datasets:
        metadata["datasets"] = datasets
    return metadata


def _is_hub_name(name: object) -> bool:
    text = str(name)
    with contextlib.suppress(ValueError):
        huggingface_hub.utils.validate_repo_id(text)
        return not Path(text).exists() and any(letter.isalpha() for letter in text)
    return False


def _score_table(scores: Mapping[str, float]) -> str:
    lines = ["| metric | value |", "| --- | --- |"]
    for name, value in scores.items():
        if name not in ("step", "tokens_per_second"):
            lines.append(f"| {name} | {value:.5g} |")
    return "\n".join(lines)


def _command(script: str, flags: Mapping[str, object]) -> str:
    """The bash command that repeats the run, with one flag on each line."""
    lines = [f"python {script}"]
    for name, value in flags.items():
        words = _flag_words(value)
        if any(word.startswith("-") for word in words):  # on its own, it would be taken for a flag
            lines += [f"--{name}={_quoted(word)}" for word in words]
        else:
            lines.append(" ".join([f"--{name}", *map(_quoted, words)]))
    return " \\\n    ".join(lines)


def _flag_words(value: object) -> list[str]:
    """What follows a flag's name on the command line."""
    if value is True:
        return []
    if value is False:
        return ["false"]
    return [str(item) for item in console.listed(value)]


def _code_span(name: object) -> str:
    return f"`{_quoted(str(name))}`"


def _quoted(word: str) -> str:
    """Quote for bash. What could end a code block, or can't be shown, becomes escaped bytes."""
    if word.isprintable() and "`" not in word:
        return shlex.quote(word)
    escaped = ""
    for byte in os.fsencode(word):
        is_plain = 32 <= byte < 127 and chr(byte) not in "`'\\"
        escaped += chr(byte) if is_plain else f"\\x{byte:02x}"
    return f"$'{escaped}'"


# ---------------------------------------------------------------- uploading


@contextlib.contextmanager
def pushing(folder: Path, name: str, private: bool, token: str | bool | None) -> Iterator[None]:
    """Upload what the block writes to the folder.

    The repository is made first, so that a bad token costs no time.
    """
    api = huggingface_hub.HfApi(token=token)
    with _explained(f"Can't make {name} on the Hub", "Run `hf auth login`, or give --token."):
        repository = api.create_repo(name, private=private, exist_ok=True)
    yield

    deletions = [f"--delete={pattern}" for pattern in _SHADOWING]
    command = shlex.join(["hf", "upload", repository.repo_id, str(folder), *deletions])
    remedy = f"The model is whole in {folder}. To try again: {command}"
    with _explained("The upload failed", remedy):
        api.upload_folder(
            repo_id=repository.repo_id,
            folder_path=folder,
            delete_patterns=_SHADOWING,
            commit_message="Upload with packtrain",
        )
    console.say(f"It is on the Hub, at {repository}")


@contextlib.contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    """Turn any error into a UserError. The Hub's client and its HTTP library have many kinds."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise console.UserError(f"{what}: {cause}\n{remedy}") from error
