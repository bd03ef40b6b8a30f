"""A model's config, with --config_overrides, and the length of row that it allows."""

import json
import re
from typing import Any

import transformers
from transformers import PreTrainedConfig

from packtrain import console
from packtrain.flags.specs import ModelSource
from packtrain.model.model_files import (
    BASE_CONFIG,
    adapter_base,
    find_file,
    loading,
    read_tensors,
    stored_config,
)


def load_config(source: ModelSource) -> PreTrainedConfig:
    """The config of --model or --model_type, with --config_overrides where the script has that flag."""
    family, overrides = source.model_type, _parse_overrides(source.config_overrides or "")
    if family:
        if family not in transformers.CONFIG_MAPPING:
            hint = console.nearest(family, transformers.CONFIG_MAPPING.keys())
            raise console.UserError(
                f"--model_type {family} is not an architecture that transformers knows.{hint}"
            )
        config, values = transformers.AutoConfig.for_model(family), {}
    elif not source.name:
        raise console.UserError("Give --model: a Hub name or a folder.")
    else:
        base = adapter_base(source)
        config = stored_config(source, base or source.name)
        if base:
            config = _as_adapted(source, config)
        values = config.to_dict()
        if not overrides:
            return config

    text = config.get_text_config()  # a wrapper's sizes are its language model's
    of_text = (
        values.setdefault("text_config", {})
        if text is getattr(config, "text_config", None)
        else values
    )
    if "num_hidden_layers" in overrides:
        of_text.pop("layer_types", None)  # derived from the depth
    if {"hidden_size", "num_attention_heads"} & overrides.keys():
        of_text.pop("head_dim", None)
    for key, value in overrides.items():
        owners = [
            (part, own) for part, own in ((config, values), (text, of_text)) if hasattr(part, key)
        ]
        rope = of_text.get("rope_parameters") or getattr(text, "rope_parameters", None) or {}
        if rope and key in ("rope_parameters", "rope_scaling") and isinstance(value, dict):
            of_text["rope_parameters"] = _with_scaling(rope, value)
        elif key in rope:
            of_text["rope_parameters"] = rope | {key: value}
        elif owners:
            for part, own in owners:
                own[part.attribute_map.get(key, key)] = value
        else:
            hint = console.nearest(key, config.to_dict() | text.to_dict())
            raise console.UserError(f"--config_overrides: {config.model_type} has no {key}.{hint}")
    # Some types keep this beside rope_parameters too, and transformers 5.17 lets that copy undo an override.
    if "partial_rotary_factor" in of_text and "partial_rotary_factor" in (
        of_text.get("rope_parameters") or {}
    ):
        of_text["partial_rotary_factor"] = of_text["rope_parameters"]["partial_rotary_factor"]
    with loading("the config with --config_overrides"):
        changed = type(config).from_dict(values)  # built anew, so that derived values follow
    changed.name_or_path = config.name_or_path
    return changed


def _with_scaling(rope: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    """A new scaling takes the place of the old. The model's frequencies stay, unless it names them too."""
    if not any(isinstance(value, dict) for value in rope.values()):
        return {
            key: x
            for key, x in rope.items()
            if key.startswith(("rope_theta", "partial_", "mrope_"))
        } | scaling
    if not scaling.keys() <= rope.keys():
        raise console.UserError(
            f"--config_overrides: this model has rope_parameters under each of {', '.join(rope)}."
        )
    return rope | {kind: _with_scaling(rope[kind], own) for kind, own in scaling.items()}


def _as_adapted(source: ModelSource, config: PreTrainedConfig) -> PreTrainedConfig:
    """The base's config as the adapter was trained on it, which may have been without a multimodal wrapper."""
    text = config.get_text_config()
    if trained := find_file(source, source.name, BASE_CONFIG):
        alone = json.loads(trained.read_text()).get("model_type") == text.model_type
        return type(text if alone else config).from_json_file(trained)
    names = (
        read_tensors(source, source.name, "adapter_model.safetensors") if text is not config else {}
    )
    return (
        text if any(name.startswith("base_model.model.model.layers.") for name in names) else config
    )


def _parse_overrides(text: str) -> dict[str, Any]:
    overrides = {}
    # A comma inside a JSON value stays.
    for item in filter(None, re.split(r",(?=\s*\w+\s*=)", text)):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise console.UserError(f"--config_overrides takes name=value pairs, not {item!r}.")
        try:
            overrides[key] = json.loads(
                {"True": "true", "False": "false", "None": "null"}.get(value, value)
            )
        except ValueError:
            overrides[key] = value
    return overrides


def sequence_limit(config: PreTrainedConfig, asked: int | None) -> int:
    """--max_seq_length, checked against the model; by default 2,048, or the model's limit if that is lower."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if limit and "roberta" in config.model_type:
        limit -= config.pad_token_id + 1  # its positions start there
    if asked and limit and asked > limit:
        past = f"--max_seq_length {asked} is more than the {limit} positions that the model"
        if not (rope := getattr(config, "rope_parameters", None)):
            raise console.UserError(
                f"{past} has. Lower it, or if they are not learned: --config_overrides max_position_embeddings={asked}"
            )
        scaled = (
            (rope.get("factor") or 1)
            if rope.get("rope_type") in ("yarn", "linear", "dynamic")
            else 1
        )
        if asked > scaled * rope.get("original_max_position_embeddings", limit):
            yarn = {
                "rope_type": "yarn",
                "factor": asked / limit,
                "original_max_position_embeddings": limit,
            }
            scaling = {"full_attention": yarn} if "full_attention" in rope else yarn
            console.notice(
                f"{past} was trained on, so the loss may start high. To stretch them, as the result will then too: "
                f"--config_overrides 'max_position_embeddings={asked},rope_parameters={json.dumps(scaling)}'"
            )
    return asked or min(2048, limit or 2048)
