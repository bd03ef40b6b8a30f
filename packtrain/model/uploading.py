"""Uploading an exported model to the Hub, with no local path, URL or secret in its configs."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub

from packtrain import console
from packtrain.flags import public
from packtrain.model.model_files import TOKEN_LISTS, forget_hub_answers

# Files of an earlier upload that a loader would prefer to the new ones. They match no subfolder's.
_SHADOWING = [
    "config.json", "base_config.json", "generation_config.json", "adapter_config.json",
    "adapter_model.*", "extra.safetensors", "net.safetensors", "model.safetensors*",
    "model-?????-of-?????.safetensors", "pytorch_model.bin*", "pytorch_model-?????-of-?????.bin",
    "consolidated.safetensors", "tokenizer.*", "tekken.json", "chat_template.*",
    "additional_chat_templates/*", *TOKEN_LISTS,
]  # fmt: skip

_SECRET_KEY = re.compile(r"((.*_)?(hf|hub|auth|access)_)?token|(.*_)?(api_key|password|secret)")
_PATH_KEY = re.compile(r".*_(path|file|dir|folder)s?")
# What is under these keys is text that the model reads or writes, even if it looks like a path.
_MODEL_TEXT_KEY = re.compile(r".*_tokens?|added_tokens_decoder|chat_template|id2label|packtrain")
_PATH_OR_URL = re.compile(r"(~|\.\.?)?/[^/\s]|[A-Za-z]:[/\\]|\\\\\w|[\w:+-]+://")


@contextlib.contextmanager
def pushing(folder: Path, name: str, private: bool, token: str | bool | None) -> Iterator[None]:
    """Upload what the block writes to the folder.

    The repository is made and checked first, so that a refusal costs no time.
    """
    api = huggingface_hub.HfApi(token=token)
    with _explained(f"Can't make {name} on the Hub", "Run `hf auth login`, or give --token."):
        repository = api.create_repo(name, private=private, exist_ok=True)
        is_private = api.repo_info(repository.repo_id).private  # one that existed stays as it was
    if private and not is_private:
        raise console.UserError(
            f"{repository.repo_id} exists on the Hub and is public. Choose another --hub_model_id, "
            "or to publish the model there in place of what it holds: --hub_private_repo false"
        )
    yield

    for path in sorted(folder.glob("*config.json")):
        _clean_config(path)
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
    forget_hub_answers()
    visibility = "private" if is_private else "public"
    console.say(f"It is on the Hub, in the {visibility} repository {repository}")


@contextlib.contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    """Turn any error into a UserError. The Hub's client and its HTTP library have many kinds."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise console.UserError(f"{what}: {cause}\n{remedy}") from error


# ---------------------------------------------------------------- configs


def _clean_config(path: Path) -> None:
    """Remove the paths, URLs and secrets that a config took over from its base."""
    config = json.loads(path.read_bytes())
    removed = _remove_private_keys(config, path.parent)
    if removed:
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        keys = ", ".join(dict.fromkeys(removed))
        console.say(f"Left out of {path}, as a local path, a URL or a secret: {keys}")


def _remove_private_keys(part: object, folder: Path) -> list[str]:
    """Remove them at any depth of this part of a config, and return their names."""
    removed = []
    if isinstance(part, list):
        for item in part:
            removed += _remove_private_keys(item, folder)
    elif isinstance(part, dict):
        for key, value in list(part.items()):
            if any(_is_private(key, item, folder) for item in console.listed(value)):
                del part[key]
                removed.append(key)
            elif not _MODEL_TEXT_KEY.fullmatch(key):
                removed += _remove_private_keys(value, folder)
    return removed


def _is_private(key: str, value: object, folder: Path) -> bool:
    if not (isinstance(value, str) and value):
        return False
    if key == "_name_or_path" or _SECRET_KEY.fullmatch(key):  # the first is of no use to a loader
        return True
    if _MODEL_TEXT_KEY.fullmatch(key):
        return False
    if _PATH_OR_URL.match(value):
        return True
    if value in {path.name for path in folder.iterdir()}:
        return False
    if _PATH_KEY.fullmatch(key):
        return not public.could_be_hub_id(value)
    return "/" in value.strip("/") and os.path.exists(value)
