"""How model types differ. It is found from the model where it can be, and checked against the stock code."""

import functools
import re
from dataclasses import dataclass
from typing import Any, Literal

import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from packtrain import console, patches
from packtrain.flags.diffusion import MaskedSettings, read_settings
from packtrain.model.nets import Net


def text_model(module: nn.Module) -> nn.Module:
    """The language model inside a multimodal wrapper. Any other model is its own."""
    models = [child for child in module.modules() if isinstance(child, PreTrainedModel)]
    return next(
        (model for model in models if model.config is models[0].config.get_text_config()), module
    )


def layers(module: nn.Module) -> nn.ModuleList:
    """The stack of transformer layers: the text model's list of modules that holds the most weights."""
    lists = [child for child in text_model(module).modules() if isinstance(child, nn.ModuleList)]
    return max(
        lists, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList()
    )


def kind(config: PreTrainedConfig) -> Literal["causal", "masked", "simplex"]:
    """How a model writes: token by token, or by one of the two diffusions."""
    return (
        "masked"
        if MaskedSettings.read(config)
        else "simplex"
        if read_settings(config)
        else "causal"
    )


# ---------------------------------------------------------------- parts


def text_modules(model: PreTrainedModel) -> list[Any]:
    """All but a multimodal model's towers, which text never passes through."""
    own = type(model.config), type(model.config.get_text_config())
    towers = [
        m for m in model.modules() if isinstance(m, PreTrainedModel) and type(m.config) not in own
    ]
    in_towers = {module for tower in towers for module in tower.modules()}
    return [module for module in model.modules() if module not in in_towers]


def auto_class(config: PreTrainedConfig) -> type:
    """A multimodal model stays in its wrapper. For some, the causal class would drop all but the text model."""
    if (masked := MaskedSettings.read(config)) and not masked.shifted:
        return transformers.AutoModelForMaskedLM
    wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if wrapper and not config.is_encoder_decoder:
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not causal or wrapper.__name__ in (config.architectures or []):
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def towers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The parts of a multimodal wrapper that text never passes through, by name."""
    used = {*text_model(model).parameters(), *model.get_output_embeddings().parameters()}
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        inside = any(name.startswith(f"{tower}.") for tower in found)
        if not inside and (own := set(module.parameters())) and used.isdisjoint(own):
            found[name] = module
    return found


def linear_layers(model: PreTrainedModel) -> dict[nn.Module, str]:
    """What an adapter covers by default, each with its name inside its layer."""
    found = {}
    for layer in layers(model):
        for name, module in layer.named_modules():
            owner, _, leaf = name.rpartition(".")
            # Mamba reads these layers' weights without calling them, so an adapter would be passed over.
            bypassed = leaf in ("out_proj", "dt_proj") and hasattr(layer.get_submodule(owner), "D")
            if (
                isinstance(module, nn.Linear | transformers.Conv1D)
                and leaf != "router"
                and not bypassed
            ):
                found[module] = name
    return found


def expert_weights(model: PreTrainedModel) -> dict[nn.Parameter, str]:
    """A mixture's experts are no modules, but weights (experts, ...), such as experts.down_proj."""
    named = layers(model).named_parameters()
    return {
        p: ".".join(name.split(".")[-2:])
        for name, p in named
        if p.dim() == 3 and "conv" not in name
    }


def mlps(layer: nn.Module) -> list[nn.Module]:
    """Its feed-forward blocks that treat each token alone. One with a router is left out, for the router's loss."""
    blocks = [module for module in layer.modules() if type(module).__name__.endswith("MLP")]
    return [
        block
        for block in blocks
        if not hasattr(block, "experts") and not any(map(is_mixer, block.modules()))
    ]


def other_token_tables(model: PreTrainedModel) -> list[nn.Module]:
    """What grows with the embeddings besides the head: Gemma 4's table of inputs for each layer."""
    table = getattr(text_model(model), "embed_tokens_per_layer", None)
    return [] if table is None else [table]


def setting(config: PreTrainedConfig, *names: str, default: int = 0) -> int:
    """The first of these that is a positive number; where layers differ, the usual one. It never raises."""
    for name in names:
        # As an attribute, one that differs raises.
        value = vars(config).get(config.attribute_map.get(name, name))
        value = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(value, int) and value > 0:
            return value
    return default


@dataclass
class Shape:
    """A layer's sizes, near enough for estimates."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int  # of the feed-forward blocks that a token passes through
    active: float  # the share of the experts that it uses
    window: int | None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Shape":
        get = functools.partial(setting, config.get_text_config())
        width, heads = get("hidden_size", "d_model", default=1), get("num_attention_heads")
        experts, top_k = get(*_EXPERTS, default=1), get(*_TOP_K, default=1)
        inner = get("moe_intermediate_size", "intermediate_size", default=4 * width) * (
            top_k if experts > 1 else 1
        )
        head_dim = get("qk_head_dim", "head_dim", default=width // (heads or 1))
        kv_heads, window = get("num_key_value_heads", default=heads), get("sliding_window") or None
        return cls(width, heads, kv_heads, head_dim, inner, min(1, top_k / experts), window)


def embedding_scale(model: PreTrainedModel) -> Tensor | None:
    """What a lookup is multiplied by, as in the Gemma family."""
    parts = model.get_input_embeddings().modules()
    return next((module.embed_scale for module in parts if hasattr(module, "embed_scale")), None)


def has_dropout(model: PreTrainedModel) -> bool:
    """Whether a training micro-batch draws random numbers."""
    for module in text_modules(model):
        rates = [
            rate
            for name, rate in vars(module).items()
            if re.search("dropout|jitter|layerdrop", name)
        ]
        if any(
            isinstance(p, float) and p > 0
            for p in ([module.p] if isinstance(module, nn.Dropout) else rates)
        ):
            return True
    return False


def has_llama_forward(module: nn.Module, part: str) -> bool:
    """Whether this is Llama's RMSNorm, MLP or Attention under another name."""
    name, home = type(module).__name__.removesuffix(part), type(module).__module__
    return home.startswith("transformers.") and name in ("Llama", "Mistral", "Qwen2", "Qwen3")


# ---------------------------------------------------------------- layouts

# Compared with one process under each layout. Other families share state between layers, or weights between heads.
_SPLIT_BOTH_WAYS = patches.EXACT_FAMILIES | {
    "granite",
    "ministral",
    "ministral3",
    "qwen3_moe",
    "smollm3",
}
_SPLIT = {
    "--tensor_parallel": _SPLIT_BOTH_WAYS,
    "--pipeline_parallel": _SPLIT_BOTH_WAYS
    | {
        "deepseek_v3",
        "glm4_moe",
        "gpt_oss",
        "granitemoehybrid",
        "lfm2",
        "olmo2",
        "olmo3",
        "qwen3_5_text",
    },
}
# Tensor parallelism splits the linear layers into a block by output, and the one out of it by input.
INTO_BLOCK = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1", "c_fc", "dense_h_to_4h"}
OUT_OF_BLOCK = {"o_proj", "dense", "down_proj", "fc2", "c_proj", "dense_4h_to_h"}


def why_not_split(config: PreTrainedConfig, flag: str) -> str | None:
    return (
        None
        if config.model_type in _SPLIT[flag]
        else f"{config.model_type} is not among the families that take it"
    )


def as_layer_output(config: PreTrainedConfig, hidden: Tensor) -> Tensor | tuple[Tensor]:
    return (hidden,) if config.model_type == "falcon" else hidden


# ---------------------------------------------------------------- positions


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether it is a RoBERTa, the encoder that simplex diffusion takes."""
    return "roberta" in config.model_type


def is_masked_lm(config: PreTrainedConfig) -> bool:
    """Whether it is any encoder: its output i predicts token i."""
    one_way = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not one_way


def first_position(config: PreTrainedConfig) -> int:
    return config.pad_token_id + 1 if is_encoder(config) else 0


def position_table(model: PreTrainedModel) -> nn.Embedding | None:
    """The learned positions of a family that diffusion takes, if it has any."""
    base = model.base_model
    return (
        base.embeddings.position_embeddings
        if is_encoder(model.config)
        else getattr(base, "wpe", None)
    )


def is_mixer(module: nn.Module) -> bool:
    # A whole layer, or more.
    if hasattr(module, "gradient_checkpointing") or isinstance(module, nn.ModuleList):
        return False
    return "LightningAttention" in type(module).__name__ or any(
        isinstance(m, nn.Conv1d) for m in module.children()
    )


def has_mixers(model: PreTrainedModel) -> bool:
    return any(map(is_mixer, text_modules(model)))


# ---------------------------------------------------------------- experts

_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def router_weight(model: PreTrainedModel) -> float:
    """The coefficient of the stock router loss."""
    owners = vars(model), vars(model.config.get_text_config())
    return next(
        (
            own[name]
            for own in owners
            for name in ("router_aux_loss_coef", "aux_loss_coef")
            if name in own
        ),
        0.0,
    )


def experts_per_token(model: PreTrainedModel) -> int:
    return vars(model).get("num_experts_per_tok") or setting(
        model.config.get_text_config(), *_TOP_K
    )


def expert_blocks(model: PreTrainedModel) -> list[Any]:
    """The modules that hold all of a layer's experts, and can run them in one grouped product."""
    return [
        module
        for module in model.modules()
        if hasattr(module, "has_gate") and hasattr(module, "down_proj")
    ]


def require_known_family(net: Net, flag: str) -> None:
    if reason := net.why_not_packed or why_not_split(net.model.config, flag):
        raise console.UserError(
            f"{flag} can't be trusted with this model: {reason}. Sharding alone works."
        )
