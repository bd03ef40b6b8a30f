"""Translates other trainers' descriptions of data sets into --data and the flags for columns."""

import json
import os
import re
from pathlib import Path

from packtrain.other_trainers_names import WHY, Settings

# The keys that describe one data set, and our flags for them. They stand in Axolotl's and TRL's
# `datasets`, and in LLaMA-Factory's dataset_info.json. A prompt's parts are joined in this order.
_DATA_KEYS = {
    "name": "dataset_config_name",
    "subset": "dataset_config_name",
    "split": "dataset_split",
    "revision": "dataset_revision",
    "num_samples": "max_train_samples",
    "field": "text_column",
    "field_messages": "messages_column",
    "messages": "messages_column",
    "field_instruction": "prompt_column",
    "field_prompt": "prompt_column",
    "prompt": "prompt_column",
    "field_input": "prompt_column",
    "query": "prompt_column",
    "field_system": "system_column",
    "system": "system_column",
    "field_output": "response_column",
    "field_completion": "response_column",
    "field_chosen": "response_column",
    "response": "response_column",
    "chosen": "response_column",
    "field_rejected": "rejected_column",
    "rejected": "rejected_column",
    "images": "image_column",
}
# Columns with these names are found without a flag.
_USUAL_COLUMN = re.compile(
    "instruction|input|output|system|conversations|messages|text|chosen|rejected"
)
# Settings, written as key=value, that say what happens here anyway.
_IMPLIED_SETTING = re.compile(
    r"(system|chosen|rejected|tools|history|kto_tag|images)=\1|(kto_tag|label)=label|split=train"
)
# Keys that are used for the path, or that say what is detected here.
_IGNORED_KEY = re.compile("file_name|.*_hub_url|ds_type|formatting|ranking|tags")
_KNOWN_TYPE = re.compile("alpaca$|chat_template|completion|pretrain")


def as_list(value: object) -> list[object]:
    """A config may give one value in place of a list."""
    return value if isinstance(value, list) else [value]


def from_list(datasets: object, flag: str) -> Settings:
    """Our flags for Axolotl's or TRL's list of data sets. Their paths become `flag`."""
    entries = [entry if isinstance(entry, dict) else {"path": entry} for entry in as_list(datasets)]
    return _from_entries(entries, flag)


def from_registry(datasets: object, dataset_dir: object, flag: str) -> Settings:
    """Our flags for LLaMA-Factory's data sets, which are names in a dataset_info.json."""
    file = Path(str(dataset_dir), "dataset_info.json")
    names = re.findall(r"[^,\s]+", ",".join(map(str, as_list(datasets))))
    if file.parent.name == "ONLINE":  # its way to say that the names are the Hub's
        return _from_entries([{"path": name} for name in names], flag)
    entries = []
    try:
        registry = json.loads(file.read_bytes())
        for name in names:
            entry = {"path": registry[name].get("hf_hub_url"), **registry[name]}
            if not entry["path"]:
                entry["path"] = str(file.parent / entry["file_name"])
            entries.append(entry)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {WHY: f"{file} does not give its files. Give them, or Hub data sets, as --{flag}."}
    return _from_entries(entries, flag)


def _from_entries(entries: list[dict[str, object]], flag: str) -> Settings:
    """Our flags hold for all data sets at once, so only what every entry agrees on is kept."""
    paths: list[object] = []
    flags_of_each = []
    lost: set[str] = set()
    for entry in map(_flattened, entries):
        paths += _pop_paths(entry)
        flags, without_equivalent = _entry_flags(entry)
        flags_of_each.append(flags)
        lost |= without_equivalent

    shared = _agreed(flags_of_each) if flag == "data" else {}
    for flags in flags_of_each:
        lost |= {f"--{name}" for name in flags if name not in shared}

    translated = {flag: paths, **shared}
    if lost:
        translated[WHY] = (
            f"converted without {', '.join(sorted(lost))}. "
            "Check how it is read with pack_data.py --show."
        )
    return translated


def _flattened(entry: dict[str, object]) -> dict[str, object]:
    """A copy without empty values, with the keys under `type` and `columns` at the top."""
    nested = [part for part in (entry.get("type"), entry.get("columns")) if isinstance(part, dict)]
    flat: dict[str, object] = {}
    for part in (entry, *nested):
        flat |= {key: value for key, value in part.items() if value and value not in nested}
    return flat


def _pop_paths(entry: dict[str, object]) -> list[object]:
    """Take out of the entry the keys that say where its data is."""
    path = entry.pop("path", None)
    is_on_hub = "/" in str(path) and not os.path.exists(str(path))
    if is_on_hub:  # single files of a Hub data set can't be picked here, so `data_files` is lost
        return as_list(path)
    return as_list(entry.pop("data_files", path))


def _entry_flags(entry: dict[str, object]) -> tuple[dict[str, object], set[str]]:
    """Our flags for how one data set is read, and those of its keys that have no equivalent."""
    flags: dict[str, object] = {}
    lost = set()
    dataset_type = str(entry.get("type", "completion"))
    if dataset_type == "alpaca":
        flags["template"] = "alpaca"
    if not _KNOWN_TYPE.match(dataset_type):
        lost.add(f"type {dataset_type}")

    text_keys = [key for key in entry if _DATA_KEYS.get(key, "").endswith("_column")]
    if "images" in text_keys:
        text_keys.remove("images")
    columns = [entry[key] for key in text_keys]
    has_usual_columns = all(_USUAL_COLUMN.fullmatch(str(column)) for column in columns)
    for key, value in entry.items():
        if key == "type" or _IMPLIED_SETTING.fullmatch(f"{key.removeprefix('field_')}={value}"):
            continue
        name = _DATA_KEYS.get(key, "")
        if key == "prompt" and len(columns) == 1:  # LLaMA-Factory's plain text
            name = "text_column"
        if has_usual_columns and key in text_keys:
            continue
        if name == "prompt_column":
            prompt_keys = [theirs for theirs, ours in _DATA_KEYS.items() if ours == name]
            flags[name] = [entry[theirs] for theirs in prompt_keys if theirs in entry]
        elif name:
            flags[name] = value
        elif not _IGNORED_KEY.fullmatch(key):
            lost.add(key)
    return flags, lost


def _agreed(flags_of_each: list[dict[str, object]]) -> dict[str, object]:
    """The flags that have the same value for every data set."""
    agreed = {}
    for flags in flags_of_each:
        for name, value in flags.items():
            if all(other.get(name) == value for other in flags_of_each):
                agreed[name] = value
    return agreed
