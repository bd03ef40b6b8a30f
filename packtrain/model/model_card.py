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
_SIGNATURE = "<!-- packtrain card "  # and the checksum of what comes before
# What an earlier upload may have left that a loader would take over the new files. These match no subfolder's.
_SHADOWING = [
    "config.json", "base_config.json", "generation_config.json", "adapter_config.json", "adapter_model.*",
    "extra.safetensors", "net.safetensors", "model.safetensors*", "model-?????-of-?????.safetensors",
    "pytorch_model.bin*", "pytorch_model-?????-of-?????.bin", "consolidated.safetensors", "tokenizer.*", "tekken.json",
    "chat_template.*", "additional_chat_templates/*", *TOKEN_LISTS,
]  # fmt: skip


def card(script: str, flags: Mapping[str, object], step: int, scores: Mapping[str, float]) -> str:
    """`flags` are those that the run set."""
    base, data = flags.get("model"), console.listed(flags.get("data"))
    header: dict[str, object] = {"tags": ["packtrain"]}
    # The Hub refuses a card that names a folder.
    if base and not flags.get("from_scratch") and _is_hub_name(base):
        header["base_model"] = base
    if on_hub := list(filter(_is_hub_name, data)):
        header["datasets"] = on_hub
    lines = [f"python {script}"]
    for name, value in flags.items():
        words = (
            []
            if value is True
            else ["false"]
            if value is False
            else list(map(str, console.listed(value)))
        )
        if any(word.startswith("-") for word in words):  # on its own, it would be taken for a flag
            lines += [f"--{name}={_quoted(word)}" for word in words]
        else:
            lines.append(" ".join([f"--{name}", *map(_quoted, words)]))
    command = " \\\n    ".join(lines)
    start = "random weights" if flags.get("from_scratch") else _code(base)
    table = [
        f"| {name} | {value:.5g} |"
        for name, value in scores.items()
        if name not in ("step", "tokens_per_second")
    ]
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {Path(str(flags['output_dir'])).resolve().name}",
        f"Trained from {start} on {', '.join(map(_code, data))} for {step:,} steps, with packtrain {__version__}.",
        "\n".join(["| metric | value |", "| --- | --- |", *table]),
        f"```bash\n{command}\n```",
    ]
    return _signed(console.harmless("\n\n".join(parts) + "\n\n"))


def _quoted(word: str) -> str:
    """For bash. Whatever could end the card's code block, or can't be shown in it, is given as escaped bytes."""
    if word.isprintable() and "`" not in word:
        return shlex.quote(word)
    escaped = (
        chr(b) if 32 <= b < 127 and chr(b) not in "`'\\" else f"\\x{b:02x}"
        for b in os.fsencode(word)
    )
    return f"$'{''.join(escaped)}'"


def _code(name: object) -> str:
    return f"`{_quoted(str(name))}`"


def _signed(text: str) -> str:
    return f"{text}{_SIGNATURE}{zlib.crc32(text.encode())} -->\n"


def is_card(path: Path) -> bool:
    """Whether a run wrote this README, whatever was edited since."""
    return _SIGNATURE in path.read_text(encoding="utf-8", errors="replace")


def is_edited(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return text != _signed(text.partition(_SIGNATURE)[0])


def _is_hub_name(name: object) -> bool:
    with contextlib.suppress(ValueError):
        huggingface_hub.utils.validate_repo_id(str(name))
        return not Path(str(name)).exists() and any(letter.isalpha() for letter in str(name))
    return False


@contextlib.contextmanager
def pushing(folder: Path, name: str, private: bool, token: str | bool | None) -> Iterator[None]:
    """Upload what the block writes to the folder. The repository is made first, so that a bad token costs no time."""
    api = huggingface_hub.HfApi(token=token)
    with _explained(f"Can't make {name} on the Hub", "Run `hf auth login`, or give --token."):
        repository = api.create_repo(name, private=private, exist_ok=True)
    yield
    command = [
        "hf",
        "upload",
        repository.repo_id,
        str(folder),
        *(f"--delete={pattern}" for pattern in _SHADOWING),
    ]
    with _explained(
        "The upload failed", f"The model is whole in {folder}. To try again: {shlex.join(command)}"
    ):
        repo, message = repository.repo_id, "Upload with packtrain"
        api.upload_folder(
            repo_id=repo, folder_path=folder, delete_patterns=_SHADOWING, commit_message=message
        )
    console.say(f"It is on the Hub, at {repository}")


@contextlib.contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    # The Hub's client and its HTTP library each have errors of their own.
    except Exception as error:
        raise console.UserError(
            f"{what}: {' '.join(str(error).split())[:300]}\n{remedy}"
        ) from error
