"""A model's config, with --config_overrides, and the length of row that it allows."""

import json
import re
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from packtrain import console
from packtrain.flags.specs import ModelSource
from packtrain.model import families, model_files

_Json = dict[str, Any]  # a config, or a part of one
_DEFAULT_ROW_LENGTH = 2048
# For a model without a limit, such as Mamba. No conversation that the readers accept is longer.
_UNLIMITED = 1 << 22
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}


def load_config(source: ModelSource) -> PreTrainedConfig:
    """The config of --model or --model_type, with any --config_overrides."""
    overrides = _parse_overrides(source.config_overrides or "")
    if source.model_type:
        return _overridden(_default_config(source.model_type), {}, overrides)
    if not source.name:
        raise console.UserError("Give --model: a Hub name or a folder.")

    base_name = model_files.adapter_base(source)
    config = model_files.stored_config(source, base_name or source.name)
    if base_name:
        config = _as_adapted(source, config)
    return _overridden(config, config.to_dict(), overrides) if overrides else config


def _default_config(model_type: str) -> PreTrainedConfig:
    if model_type not in transformers.CONFIG_MAPPING:
        hint = console.nearest(model_type, transformers.CONFIG_MAPPING.keys())
        raise console.UserError(
            f"--model_type {model_type} is not an architecture that transformers knows.{hint}"
        )
    return transformers.AutoConfig.for_model(model_type)


def _as_adapted(source: ModelSource, base_config: PreTrainedConfig) -> PreTrainedConfig:
    """The base's config as the adapter was trained on it, maybe without a multimodal wrapper."""
    text_config = base_config.get_text_config()
    recorded = model_files.find_file(source, source.name, model_files.BASE_CONFIG)
    if recorded:
        is_text_only = json.loads(recorded.read_bytes()).get("model_type") == text_config.model_type
        return type(text_config if is_text_only else base_config).from_json_file(recorded)
    _take_head_of_adapter(source, base_config)
    if text_config is base_config:
        return base_config
    # Another trainer's adapter shows it only in the names of its weights.
    keys = model_files.read_tensors(source, source.name, model_files.ADAPTER_WEIGHTS)
    is_text_only = any(key.startswith("base_model.model.model.layers.") for key in keys)
    return text_config if is_text_only else base_config


def _take_head_of_adapter(source: ModelSource, config: PreTrainedConfig) -> None:
    """Another trainer's adapter shows a classifier's outputs only in the shape of its weights."""
    adapter = model_files.read_json(source, source.name, model_files.ADAPTER_CONFIG)
    if adapter.get("task_type") != "SEQ_CLS":
        return
    tensors = model_files.read_tensors(source, source.name, model_files.ADAPTER_WEIGHTS)
    for key, tensor in tensors.items():
        if re.search(r"\.(score|classifier|(classifier|_head)\.out_proj)\.weight$", key):
            config.num_labels = len(tensor)
            families.name_classifier(config)


def fit_to_tokenizer(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, source: ModelSource
) -> None:
    """Give the config of a model from scratch the size and the special tokens of its tokenizer."""
    config = config.get_text_config()
    size_is_given = "vocab_size" in (source.config_overrides or "")
    if size_is_given and config.vocab_size < len(tokenizer):
        raise console.UserError(
            f"--config_overrides: vocab_size must be at least the tokenizer's {len(tokenizer)}."
        )
    if not (source.model_type or source.tokenizer.name or source.tokenizer.vocab_file):
        return  # the config and the tokenizer are both --model's, and agree

    if not size_is_given:
        config.vocab_size = len(tokenizer)
    config.bos_token_id = tokenizer.bos_token_id
    config.eos_token_id = tokenizer.eos_token_id
    pad_id = tokenizer.pad_token_id
    if pad_id is None and families.is_roberta(config):
        return  # an encoder keeps its own, since it counts positions from there
    # The padding token's embedding gets no gradient, which would not do for an end token.
    config.pad_token_id = None if pad_id == tokenizer.eos_token_id else pad_id


# ---------------------------------------------------------------- --config_overrides


def _parse_overrides(text: str) -> _Json:
    """Read name=value pairs. A value is JSON if it can be, and else a string."""
    overrides = {}
    # Only a comma before the next name separates, so one inside a JSON value stays.
    for item in filter(None, re.split(r",(?=\s*\w+\s*=)", text)):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise console.UserError(f"--config_overrides takes name=value pairs, not {item!r}.")
        try:
            overrides[key] = json.loads(_PYTHON_TO_JSON.get(value, value))
        except ValueError:
            overrides[key] = value
    return overrides


def _overridden(config: PreTrainedConfig, values: _Json, overrides: _Json) -> PreTrainedConfig:
    """A config of the same class, built anew from `values`, so that derived values follow."""
    # A multimodal wrapper's sizes are those of its language model.
    is_wrapper = config.get_text_config() is getattr(config, "text_config", None)
    text_values = values.setdefault("text_config", {}) if is_wrapper else values
    if "num_hidden_layers" in overrides:
        text_values.pop("layer_types", None)  # derived from the depth
    if "hidden_size" in overrides or "num_attention_heads" in overrides:
        text_values.pop("head_dim", None)
    for key, value in overrides.items():
        _override(config, values, text_values, key, value)

    # Some types also keep this outside rope_parameters, and in transformers 5.17 that copy wins.
    rope = text_values.get("rope_parameters") or {}
    if "partial_rotary_factor" in text_values and "partial_rotary_factor" in rope:
        text_values["partial_rotary_factor"] = rope["partial_rotary_factor"]
    with model_files.loading("the config with --config_overrides"):
        changed = type(config).from_dict(values)
    changed.name_or_path = config.name_or_path
    return changed


def _override(
    config: PreTrainedConfig, values: _Json, text_values: _Json, key: str, value: object
) -> None:
    """Set one key where it belongs: in the rotary parameters, the wrapper or its language model."""
    text_config = config.get_text_config()
    rope = text_values.get("rope_parameters") or getattr(text_config, "rope_parameters", None) or {}
    if rope and key in ("rope_parameters", "rope_scaling") and isinstance(value, dict):
        text_values["rope_parameters"] = _with_scaling(rope, value)
    elif key in rope:
        text_values["rope_parameters"] = rope | {key: value}
    elif hasattr(config, key) or hasattr(text_config, key):
        for part, part_values in ((config, values), (text_config, text_values)):
            if hasattr(part, key):
                part_values[part.attribute_map.get(key, key)] = value
    else:
        hint = console.nearest(key, config.to_dict() | text_config.to_dict())
        raise console.UserError(f"--config_overrides: {config.model_type} has no {key}.{hint}")


def _with_scaling(rope: _Json, scaling: _Json) -> _Json:
    """Rotary parameters with a new scaling. The frequencies stay, unless it names them too."""
    is_by_layer_type = any(isinstance(value, dict) for value in rope.values())
    if not is_by_layer_type:
        frequencies = ("rope_theta", "partial_", "mrope_")
        kept = {key: value for key, value in rope.items() if key.startswith(frequencies)}
        return kept | scaling
    if not scaling.keys() <= rope.keys():
        raise console.UserError(
            f"--config_overrides: this model has rope_parameters under each of {', '.join(rope)}."
        )
    return rope | {kind: _with_scaling(rope[kind], scaling[kind]) for kind in scaling}


# ---------------------------------------------------------------- the length of a row


def position_limit(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes in one sequence, if its config says."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if limit and "roberta" in config.model_type:
        limit -= config.pad_token_id + 1  # its positions start there
    return limit


def longest_example(config: PreTrainedConfig) -> int:
    """The most tokens that an example may have when no --max_seq_length is given."""
    return position_limit(config) or _UNLIMITED


def sequence_limit(config: PreTrainedConfig, asked: int | None) -> int:
    """--max_seq_length, checked against the model. By default 2,048, or its limit if lower."""
    limit = position_limit(config)
    if not asked:
        return min(_DEFAULT_ROW_LENGTH, limit or _DEFAULT_ROW_LENGTH)
    if limit and asked > limit:
        _check_past_limit(config.get_text_config(), asked, limit)
    return asked


def _check_past_limit(config: PreTrainedConfig, asked: int, limit: int) -> None:
    """Only rotary positions reach past the model's limit. Suggest a scaling if they lack one."""
    too_long = f"--max_seq_length {asked} is more than the {limit} positions that the model"
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        raise console.UserError(
            f"{too_long} has. Lower it, or if they are not learned: "
            f"--config_overrides max_position_embeddings={asked}"
        )
    factor = 1
    if rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        factor = rope.get("factor") or 1
    if asked <= factor * rope.get("original_max_position_embeddings", limit):
        return

    yarn = {"rope_type": "yarn", "factor": asked / limit, "original_max_position_embeddings": limit}
    scaling = json.dumps({"full_attention": yarn} if "full_attention" in rope else yarn)
    console.notice(
        f"{too_long} was trained on, so the loss may start high. To stretch them, as the result "
        "will then too: "
        f"--config_overrides 'max_position_embeddings={asked},rope_parameters={scaling}'"
    )
