"""Brings a model card of version 1, which had the run's paths and URLs, to the current version.

Each part that the run wrote is replaced where it stands, so that what the user added is kept.
"""

import contextlib
import re
import shlex
from collections.abc import Collection
from pathlib import Path

import huggingface_hub

from packtrain import console
from packtrain.flags import public
from packtrain.flags.training import TrainingArguments
from packtrain.model import model_card, model_files

_COMMAND = re.compile(r"```bash\npython ([^`]*\n    --output_dir[^`]*)\n```")
_TITLE = re.compile(r"^# (.*?)(?=\n\nTrained from )", re.MULTILINE | re.DOTALL)
_ORIGIN = re.compile(r"Trained from (`|random weights).*(?= for [\d,]+ steps)")
_TABLE = re.compile(r"(?<=\| metric \| value \|\n\| --- \| --- \|\n).*?\|\n(?=\n|\Z)", re.DOTALL)
_ROW = re.compile(r"\| (.*?) \| ([^|\n]*) \|\n", re.DOTALL)


def upgraded(path: Path, cache_dir: str | None) -> str:
    """The text of a card in the current version."""
    text = path.read_text(encoding="utf-8", errors="replace")
    *_, signature = model_card.SIGNATURE.finditer(text)
    if signature["version"]:
        return text
    with model_files.loading(f"the header of {path}"):
        card = huggingface_hub.ModelCard(model_card.SIGNATURE.sub("", text))
    found = _COMMAND.search(card.text)
    script, flags = _read_command(found[1] if found else "")

    # The header could take the prefix of a local file for a data set.
    data = console.listed(flags.get("data"))
    local_data = [name for name in data if not _is_on_hub(str(name), cache_dir)]
    datasets = [name for name in console.listed(card.data["datasets"]) if name not in local_data]
    card.data["datasets"] = datasets or None
    base = card.data["base_model"]
    hub_ids = {str(name) for name in [*datasets, *console.listed(base)]}
    shown = public.flags(flags, TrainingArguments, hub_ids)

    body = _COMMAND.sub(lambda _: model_card.command(script, shown), card.text)
    from_header = {"model": base, "data": datasets}
    body = _ORIGIN.sub(lambda _: model_card.origin(from_header | shown, hub_ids), body)
    body = _TABLE.sub(lambda table: _upgraded_rows(table[0], hub_ids), body)
    title = _TITLE.search(body)
    folder_name = Path(str(flags.get("output_dir"))).name
    if title and (title[1] == folder_name or not model_card.is_edited(path)):
        body = body.replace(title[0], model_card.TITLE, 1)
    for name in _paths_and_urls(flags, hub_ids):  # an edit may have moved them
        body = body.replace(name, public.WITHHELD)
    return model_card.signed(f"---\n{card.data.to_yaml()}\n---\n{body}")


def _is_on_hub(name: str, cache_dir: str | None) -> bool:
    return public.could_be_hub_id(name) and public.is_downloaded(name, cache_dir)


def _read_command(command: str) -> tuple[str, dict[str, object]]:
    """The script and the flags of a card's command. A line that can't be read is left out."""
    script, *lines = command.split(" \\\n")
    words_of: dict[str, list[str]] = {}
    for line in lines:
        with contextlib.suppress(ValueError):
            name, *words = shlex.split(re.sub(r"^\s*(--\w+)=", r"\1 ", line))
            if re.fullmatch(r"--\w+", name):
                words_of.setdefault(name.removeprefix("--"), []).extend(words)

    flags: dict[str, object] = {}
    for name, words in words_of.items():
        values = [_as_value(word) for word in words] or [True]  # a switch has no word
        flags[name] = values[0] if len(values) == 1 else values
    return script, flags


def _as_value(word: str) -> object:
    if word == "false":
        return False
    if re.fullmatch(r"-?\d+", word):
        return int(word)
    if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]\d+)?", word):
        return float(word)
    return word


def _upgraded_rows(rows: str, hub_ids: Collection[str]) -> str:
    shown = public.score_names([name for name, _ in _ROW.findall(rows)], hub_ids)
    return _ROW.sub(lambda row: f"| {model_card.as_text(shown[row[1]])} | {row[2]} |\n", rows)


def _paths_and_urls(flags: dict[str, object], hub_ids: Collection[str]) -> list[str]:
    """The flags' values that no other text is likely to contain, longest first."""
    values = [str(item) for value in flags.values() for item in console.listed(value)]
    paths = [value for value in values if re.search(r"\w/+\w", value) or "://" in value]
    return sorted(set(paths) - set(hub_ids), key=len, reverse=True)
