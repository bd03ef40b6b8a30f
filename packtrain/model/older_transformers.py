"""Saving a model so that transformers 4.57 computes the same with it as transformers 5.

Version 5 renamed some settings, RoPE's above all, and a few weights. Version 4.57 passes over a
name that it does not know and takes a default or a random value, so it computes something else
without an error. Version 5 still reads the old names, so one folder can serve both. The old names
are derived anew at every save, and never kept from the base.
"""

import json
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_Settings = dict[str, Any]  # a config, or a part of one, as JSON

_NEOX = ("gpt_neox", "gpt_neox_japanese")
_PHI3 = ("phi3", "phi4_multimodal")
# In 4.57 these refuse a scaling that names its kind as "rope_type", and not as "type".
_SCALING_BY_TYPE = (*_PHI3, "chameleon", "fuyu", "olmo", "olmo2")
# For the types with a RoPE for each kind of layer: the old names of the bases of full attention and
# of sliding attention.
_BASES_BY_LAYER = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert": ("global_rope_theta", "local_rope_theta"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta", "rope_theta"),
}
# In 4.57 these read their number of experts from "num_experts".
_COUNTS_NUM_EXPERTS = ("qwen3_moe", "qwen3_vl_moe_text")
# For the hybrids: the key that lists their layers, and the old names of the kinds in it.
_LAYER_KINDS = {
    "granitemoehybrid": (
        "layer_types",
        {"linear_attention": "mamba", "full_attention": "attention"},
    ),
    "zamba": ("layers_block_type", {"linear_attention": "mamba"}),
    "zamba2": ("layers_block_type", {"linear_attention": "mamba"}),
}
# In 4.57 these types have their vision tower's weights one level deeper, under "vision_model".
_DEEPER_TOWERS = (
    "aya_vision",
    "cohere2_vision",
    "deepseek_vl",
    "deepseek_vl_hybrid",
    "gemma3",
    "lfm2_vl",
    "llava",
    "llava_next",
    "llava_next_video",
    "llava_onevision",
    "paligemma",
    "vipllava",
)
_TOWER_CLASSES = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")


# ---------------------------------------------------------------- weights


def arrange_weights(model: PreTrainedModel) -> None:
    """Lay the weights out for save_pretrained as 4.57 has them. The model may no longer run."""
    if model.config.model_type == "qwen3_vl_moe":
        _transpose_experts(model)
    if model.config.model_type in _DEEPER_TOWERS:
        _deepen_towers(model)


def _deepen_towers(model: PreTrainedModel) -> None:
    """Put each vision tower under "vision_model".

    save_pretrained restores this level only if the model was loaded from files that had it, which
    our checkpoints never do.
    """
    for path, module in list(model.named_modules()):
        if type(module).__name__ in _TOWER_CLASSES and not hasattr(module, "vision_model"):
            model.set_submodule(path, nn.ModuleDict({"vision_model": module}))


def _transpose_experts(model: PreTrainedModel) -> None:
    """Transpose the experts' weights back to the layout of 4.57.

    Version 5 transposes them as it loads, but saves them in their parameters' shape.
    """
    names = ("experts.gate_up_proj", "experts.down_proj")
    experts = [weight for name, weight in model.named_parameters() if name.endswith(names)]
    if any(weight.shape[1] == weight.shape[2] for weight in experts):
        # Version 5 tells the two layouts apart by their shapes, so it would misread a square one.
        return
    for weight in experts:
        weight.data = weight.data.transpose(1, 2).contiguous()


# ---------------------------------------------------------------- the config


def write_config(config: PreTrainedConfig, path: Path, tied: bool | None = None) -> list[str]:
    """Write the config for both versions. Returns the settings that 4.57 will still not follow.

    `tied` says whether the saved weights have one matrix for the embeddings and the head, if that
    is known.
    """
    settings = json.loads(config.to_json_string())
    lost = _add_old_names(config, settings)

    # Version 5 looks to a multimodal wrapper for whether to tie, and 4.57 to its language model.
    text_config = settings.get("text_config")
    if text_config and tied is not None and text_config.get("tie_word_embeddings", False) != tied:
        text_config["tie_word_embeddings"] = tied

    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    return lost


def _add_old_names(config: PreTrainedConfig, settings: _Settings) -> list[str]:
    """Add the old names to `settings`, the config as JSON, and to the configs inside it.

    Returns the settings that have no old name.
    """
    lost = []
    for name, part in vars(config).items():
        if isinstance(part, PreTrainedConfig) and name in settings:
            lost += _add_old_names(part, settings[name])

    settings |= _old_architecture(config, settings)
    old_rope = _old_rope(config, settings)
    if not old_rope:
        return lost
    if not _changes_nothing(config, settings, old_rope):
        return [*lost, "its RoPE settings"]
    settings |= old_rope
    return lost + _rope_without_old_names(config.model_type, settings)


def _old_architecture(config: PreTrainedConfig, settings: _Settings) -> _Settings:
    """The settings, other than RoPE's, that 4.57 needs in another form."""
    old: _Settings = {}
    if config.model_type in _COUNTS_NUM_EXPERTS:
        old["num_experts"] = config.num_experts
    if config.model_type in _LAYER_KINDS:
        key, old_kinds = _LAYER_KINDS[config.model_type]
        old[key] = [old_kinds.get(kind, kind) for kind in settings[key]]
    if config.model_type == "mamba2":
        # Version 5 writes infinity as an object.
        old["time_step_limit"] = list(config.time_step_limit)
    return old


# ---------------------------------------------------------------- RoPE


def _old_rope(config: PreTrainedConfig, settings: _Settings) -> _Settings:
    """The keys in which 4.57 has what `rope_parameters` says."""
    # A wrapper may have a copy of its language model's, which nothing uses.
    if settings.get("text_config"):
        return {}
    rope = settings.get("rope_parameters") or {}
    if config.model_type in _BASES_BY_LAYER:
        full_name, sliding_name = _BASES_BY_LAYER[config.model_type]
        old = {sliding_name: rope["sliding_attention"]["rope_theta"]}
        old[full_name] = rope["full_attention"]["rope_theta"]
        old["rope_scaling"] = _old_scaling(config, rope["full_attention"])
        return old
    # It has no RoPE, or it has one for each kind of layer and is newer than 4.57.
    if "rope_theta" not in rope:
        return {}

    old = {"rope_theta": rope["rope_theta"]}
    if "partial_rotary_factor" in rope:
        old["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if config.model_type in _NEOX:
        # 4.57 saves the usual names beside NeoX's own, and prefers them when it reads. So those
        # that are in the config must be kept up to date.
        old = {name: value for name, value in old.items() if name in settings}
        old["rotary_emb_base"] = rope["rope_theta"]
        old["rotary_pct"] = rope["partial_rotary_factor"]
    is_default_factor = config.model_type in _PHI3 and rope["partial_rotary_factor"] == 1
    if is_default_factor and "partial_rotary_factor" not in settings:
        del old["partial_rotary_factor"]  # version 5 would keep it as one more attribute
    # Written even if it is None, since some types are scaled by default.
    old["rope_scaling"] = _old_scaling(config, rope)
    return old


def _old_scaling(config: PreTrainedConfig, rope: _Settings) -> _Settings | None:
    """The value of `rope_scaling`, or None for plain RoPE.

    Version 5 takes it in place of `rope_parameters`, so it holds all that has no key of its own.
    """
    own_keys = ("rope_theta", "partial_rotary_factor")
    scaling = {key: value for key, value in rope.items() if key not in own_keys}
    kind = scaling.get("rope_type", "default")
    is_plain = kind in ("default", getattr(config, "default_rope_type", "default"))
    if is_plain and scaling.keys() <= {"rope_type"}:
        return None
    if config.model_type in _SCALING_BY_TYPE:
        scaling["type"] = scaling.pop("rope_type")
    if config.model_type in _PHI3:
        # These types have it beside the scaling, and refuse it inside.
        scaling.pop("original_max_position_embeddings", None)
    return scaling


def _changes_nothing(config: PreTrainedConfig, settings: _Settings, old: _Settings) -> bool:
    """Whether the installed transformers reads the same config with and without the old keys."""
    readings = []
    for candidate in (settings, settings | old):
        try:
            reading = type(config).from_dict(_with_floats(candidate)).to_dict()
        except Exception:  # a model's own code can fail in any way
            return False
        # Some types keep a copy of one as an attribute, which no model of version 5 prefers.
        for name in old:
            reading.pop(name, None)
        if config.model_type in _SCALING_BY_TYPE:
            reading["rope_parameters"].pop("type", None)
        readings.append(reading)
    return readings[0] == readings[1]


def _with_floats(settings: _Settings) -> _Settings:
    """A copy in which the objects that stand for infinity are floats again."""

    def decode(value: _Settings) -> _Settings | float:
        return float(value["__float__"]) if "__float__" in value else value

    return json.loads(json.dumps(settings), object_hook=decode)


def _rope_without_old_names(model_type: str, settings: _Settings) -> list[str]:
    """What version 5 can say about RoPE and 4.57 can't."""
    rope = settings["rope_parameters"]
    lost = []
    if model_type in _BASES_BY_LAYER:
        full, sliding = rope["full_attention"], rope["sliding_attention"]
        if sliding["rope_type"] != "default" and not model_type.startswith("modernbert"):
            lost.append("the RoPE scaling of its sliding layers")
        if model_type == "olmo3" and sliding["rope_theta"] != full["rope_theta"]:
            lost.append("the RoPE base of its sliding layers")
        rope = full
    if model_type in ("bamba", "nemotron") and rope["rope_type"] != "default":
        lost.append("its RoPE scaling")
    if model_type == "bamba":
        is_default = rope["rope_theta"] == 10_000 and rope.get("partial_rotary_factor") == 0.5
        if not is_default:
            lost.append("its RoPE frequencies")
    if rope.get("rope_type") == "longrope" and not _longrope_agrees(rope, settings):
        lost.append("its longrope settings")
    return lost


def _longrope_agrees(rope: _Settings, settings: _Settings) -> bool:
    """Whether 4.57 reads the same longrope as version 5.

    It looks for the original length only beside the scaling. If the length is there, it also
    derives the factor from it.
    """
    limit = settings.get("max_position_embeddings")
    original = settings.get("original_max_position_embeddings")
    if not (limit and original):
        return rope.get("original_max_position_embeddings", limit) == limit
    return "attention_factor" in rope or rope.get("factor") in (None, limit / original)
