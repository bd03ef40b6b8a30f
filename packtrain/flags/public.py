"""What may leave the machine of a run's flags and scores: in a model card, or for a logger.

Any text could be a path, a URL or a secret, in a fork's flags too. So text is withheld unless it is
known to be of a harmless kind. Numbers, switches and choices from a fixed list are always shown.
"""

import numbers
import os
import re
import typing
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import huggingface_hub
from huggingface_hub.file_download import repo_folder_name

from packtrain import cli, flag_types

WITHHELD = "..."

# A run has opened what these flags name, so a name that is not on this machine is on the Hub.
_OPENED_FLAGS = ("model", "data", "validation_file", "test_file")
# The flags whose text is a setting, and the form that it must have. No form has a slash.
_SETTINGS = {
    "template|reward_funcs|metrics|metric_for_best_model|loss_type|model_type": r"\w+",
    "source_lang|target_lang|encoding|dataset_config_name|dataset_split": r"\w[\w-]*",
    "trainable_modules|lora_target_(modules|parameters)|.*_columns?|.*_revision": r"\w[\w.,-]*",
    "split|data": r"[\d.,]+",  # in --data, a source's weight
    "config_overrides|lr_scheduler_kwargs": r'[\w .,:="{}\[\]+-]+',
}
# The loss on one source of a mixture is named for that source.
_SOURCE_SCORE = re.compile(r"((?:eval|test)_loss)/(.*)", re.DOTALL)


def flags(
    values: Mapping[str, object], declared: type[cli.Arguments], hub_ids: Collection[str]
) -> dict[str, object]:
    """The flags of the class `declared`, with WITHHELD in place of all that may not be shown."""
    hints = flag_types.hints(declared)
    shown: dict[str, object] = {}
    for name, value in values.items():
        if name == "token":
            continue
        known_text = {"", *hub_ids, *_choices(hints.get(name))}
        if isinstance(value, list | tuple):
            shown[name] = [_public_value(name, item, known_text) for item in value]
        else:
            shown[name] = _public_value(name, value, known_text)
    return shown


def _choices(hint: flag_types.Hint) -> Iterable[str]:
    """The fixed choices of a flag's type, or of the items of its list."""
    kind = flag_types.main_type(hint)
    if typing.get_origin(kind) is list and typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    return flag_types.choices(kind)


def _public_value(name: str, value: object, known_text: Collection[str]) -> object:
    if value is None or isinstance(value, numbers.Real):
        return value
    if isinstance(value, str) and (value in known_text or _is_setting(name, value)):
        return str(value)
    return WITHHELD


def _is_setting(name: str, text: str) -> bool:
    forms = [form for names, form in _SETTINGS.items() if re.fullmatch(names, name)]
    return any(re.fullmatch(form, text) for form in forms) and not os.path.exists(text)


def score_names(names: Iterable[str], hub_ids: Collection[str]) -> dict[str, str]:
    """The name under which to show each score. A source that is not on the Hub gets a number."""
    number_of: dict[str, int] = {}
    shown = {}
    for name in names:
        shown[name] = name
        if found := _SOURCE_SCORE.fullmatch(name):
            score, source = found.groups()
            number = number_of.setdefault(source, len(number_of) + 1)
            if source not in hub_ids:
                shown[name] = f"{score}/source_{number}"
    return shown


# ---------------------------------------------------------------- Hub ids


def hub_ids(values: Mapping[str, object]) -> set[str]:
    """The models and data sets of the Hub that a run's flags name. Call it once they are open.

    Its form does not tell an id from a relative path or a key, and asking the Hub would send it
    there. So it counts only if the run has opened it, or if it was once downloaded.
    """
    cache_dir = str(values.get("cache_dir") or "")
    found = set()
    for name, value in values.items():
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            if not (isinstance(item, str) and could_be_hub_id(item)):
                continue
            if name in _OPENED_FLAGS or is_downloaded(item, cache_dir):
                found.add(item)
    return found


def could_be_hub_id(text: str) -> bool:
    """Whether the text has the form of a Hub id, and names nothing on this machine."""
    try:
        huggingface_hub.utils.validate_repo_id(text)
    except ValueError:
        return False
    is_local = os.path.exists(text) or os.path.exists(f"{text}.bin")  # Megatron's prefix
    return not is_local and any(letter.isalpha() for letter in text)


def is_downloaded(hub_id: str, cache_dir: str | None) -> bool:
    """Whether a model or a data set of this name is in the Hub's cache, or in --cache_dir."""
    caches = [huggingface_hub.constants.HF_HUB_CACHE]
    if cache_dir:
        caches.append(os.path.expanduser(cache_dir))
    folders = [repo_folder_name(repo_id=hub_id, repo_type=kind) for kind in ("model", "dataset")]
    return any(Path(cache, folder).is_dir() for cache in caches for folder in folders)
