"""What a finished model needs out in the world: its end token where servers look, a model card, and the Hub."""

import contextlib
import json
import shlex
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import huggingface_hub
import yaml
from transformers import PreTrainedTokenizerBase

import cli
import templates

__all__: list[str] = []

CARD = "README.md"
_SIGNATURE = "<!-- packtrain card "  # and the checksum of what comes before


def set_end_token(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make the token that ends a reply the model's EOS. Some servers never read generation_config.json."""
    config_file, tokenizer_file = folder / "config.json", folder / "tokenizer_config.json"
    saved = json.loads(tokenizer_file.read_bytes())
    config = json.loads((config_file if config_file.exists() else folder / "base_config.json").read_bytes())
    replies = not saved.get("packtrain", {}).get("continuation", True)
    if not replies or config.keys() & {"diffusion", "masked_diffusion"}:
        return
    if (end := templates.own_template(tokenizer).reply_end()) is None:
        return
    if "eos_token" not in str(tokenizer.chat_template):  # or the template would render something else
        saved["eos_token"] = tokenizer.convert_ids_to_tokens(end)
        tokenizer_file.write_text(json.dumps(saved, indent=2), encoding="utf-8")
    if config_file.exists():
        for part in (config, config.get("text_config") or {}):
            if end not in (known := cli.listed(part.get("eos_token_id"))):
                part["eos_token_id"] = [end, *known] if len(known) > 1 else end
        config_file.write_text(json.dumps(config, indent=2), encoding="utf-8")


def card(script: str, flags: Mapping[str, object], step: int, scores: Mapping[str, float]) -> str:
    """`flags` are those that the run set."""
    base, data = flags.get("model"), cli.listed(flags.get("data"))
    header: dict[str, object] = {"tags": ["packtrain"]}
    if base and not flags.get("from_scratch") and _is_hub_name(base):  # the Hub refuses a card that names a folder
        header["base_model"] = base
    if on_hub := list(filter(_is_hub_name, data)):
        header["datasets"] = on_hub
    lines = [f"python {script}"]
    for name, value in flags.items():
        words = [] if value is True else ["false"] if value is False else list(map(str, cli.listed(value)))
        lines.append(shlex.join([f"--{name}", *words]))
    command = " \\\n    ".join(lines)
    start = "random weights" if flags.get("from_scratch") else f"`{base}`"
    table = [f"| {name} | {value:.5g} |" for name, value in scores.items() if name not in ("step", "tokens_per_second")]
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {Path(str(flags['output_dir'])).resolve().name}",
        f"Trained from {start} on {', '.join(f'`{name}`' for name in data)} for {step:,} steps, "
        f"with packtrain {cli.VERSION}.",
        "\n".join(["| metric | value |", "| --- | --- |", *table]),
        f"```bash\n{command}\n```",
    ]
    return _signed("\n\n".join(parts) + "\n\n")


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
    again = f"The model is whole in {folder}. To try again: hf upload {repository.repo_id} {folder}"
    with _explained("The upload failed", again):
        api.upload_folder(repo_id=repository.repo_id, folder_path=folder, commit_message="Upload with packtrain")
    cli.say(f"It is on the Hub, at {repository}")


@contextlib.contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client and its HTTP library each have errors of their own
        raise cli.UserError(f"{what}: {' '.join(str(error).split())[:300]}\n{remedy}") from error
