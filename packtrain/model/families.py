"""The ways in which model types differ: their parts, sizes, positions and experts.

Wherever possible an answer is read from the model itself, and not from a list of families.
packing_check.py compares the result with the stock code.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any, Literal

import transformers
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from packtrain import console, patches
from packtrain.flags.diffusion import MaskedSettings, read_settings
from packtrain.model.nets import Net

# ---------------------------------------------------------------- kinds of model

CLASSIFIER = "SequenceClassification"  # in the name of each of transformers' classes for that


def kind(config: PreTrainedConfig) -> Literal["causal", "masked", "simplex"]:
    """How a model generates: token by token, by masked diffusion or by simplex diffusion."""
    if MaskedSettings.read(config):
        return "masked"
    if read_settings(config):
        return "simplex"
    return "causal"


def is_roberta(config: PreTrainedConfig) -> bool:
    """Whether the model is a RoBERTa, the encoder that simplex diffusion takes."""
    return "roberta" in config.model_type


def is_masked_lm(config: PreTrainedConfig) -> bool:
    """Whether the model is an encoder of any family, whose output i predicts token i."""
    one_way = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not one_way


def is_classifier(model: nn.Module) -> bool:
    """Whether the model's head scores whole texts, as a reward model's does too."""
    return CLASSIFIER in type(_without_adapter(model)).__name__


def names_classifier(config: PreTrainedConfig) -> bool:
    """Whether the config is that of such a model."""
    return any(CLASSIFIER in name for name in config.architectures or [])


def name_classifier(config: PreTrainedConfig) -> None:
    """Make the config that of such a model."""
    stock_class = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    config.architectures = [stock_class.__name__ if stock_class else f"AutoModelFor{CLASSIFIER}"]


def _without_adapter(model: nn.Module) -> Any:
    get_base_model = getattr(model, "get_base_model", None)
    return get_base_model() if get_base_model else model


def auto_class(config: PreTrainedConfig) -> type:
    """The transformers Auto class that loads this model.

    A multimodal model stays in its wrapper. For some, the causal class would drop all but the text
    model.
    """
    masked = MaskedSettings.read(config)
    if masked and not masked.shifted:
        return transformers.AutoModelForMaskedLM
    wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if wrapper and not config.is_encoder_decoder:
        has_causal_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        saved_in_wrapper = wrapper.__name__ in (config.architectures or [])
        if saved_in_wrapper or not has_causal_class:
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


# ---------------------------------------------------------------- parts

_DROPOUT_NAME = re.compile("dropout|jitter|layerdrop")


def text_model(module: nn.Module) -> nn.Module:
    """The language model inside a multimodal wrapper. Any other model is its own text model."""
    models = [child for child in module.modules() if isinstance(child, PreTrainedModel)]
    for model in models:
        if model.config is models[0].config.get_text_config():
            return model
    return module


def text_modules(model: PreTrainedModel) -> list[Any]:
    """All of a model's modules but those of its multimodal towers, which text never reaches."""
    text_configs = (type(model.config), type(model.config.get_text_config()))
    in_towers = set()
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and type(module.config) not in text_configs:
            in_towers.update(module.modules())
    return [module for module in model.modules() if module not in in_towers]


def classifier_head(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that run on a classifier's pooled state, by name. Other models have none."""
    if not is_classifier(model):
        return {}
    stock = _without_adapter(model)
    body = stock.base_model
    parts = {name: child for name, child in stock.named_children() if child is not body}
    if getattr(body, "pooler", None) is not None:
        parts[f"{stock.base_model_prefix}.pooler"] = body.pooler
    return {name: part for name, part in parts.items() if count_weights(part)}


def head_weights(model: PreTrainedModel) -> set[nn.Parameter]:
    """The weights of a classifier's head, or of a language model's, if it has one."""
    parts = [*classifier_head(model).values(), model.get_output_embeddings()]
    return {weight for part in parts if part is not None for weight in part.parameters()}


def towers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The outermost parts of a multimodal wrapper whose weights text never reaches, by name."""
    text_weights = set(text_model(model).parameters()) | head_weights(model)
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if any(name.startswith(f"{tower}.") for tower in found):
            continue
        weights = set(module.parameters())
        if weights and text_weights.isdisjoint(weights):
            found[name] = module
    return found


def tower_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The transformer layers inside the towers."""
    modules = nn.ModuleList(towers(model).values()).modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def layers(module: nn.Module) -> nn.ModuleList:
    """The stack of transformer layers: the text model's ModuleList with the most weights."""
    lists = [child for child in text_model(module).modules() if isinstance(child, nn.ModuleList)]
    return max(lists, key=count_weights, default=nn.ModuleList())


def count_weights(module: nn.Module) -> int:
    """How many numbers the module's parameters hold."""
    return sum(weight.numel() for weight in module.parameters())


def linear_layers(model: PreTrainedModel) -> dict[nn.Module, str]:
    """The linear layers that an adapter covers by default, each with its name inside its layer."""
    found = {}
    for layer in layers(model):
        for name, module in layer.named_modules():
            if not isinstance(module, nn.Linear | transformers.Conv1D):
                continue
            parent, _, leaf = name.rpartition(".")
            # Mamba reads these weights without calling their layers, so it would skip an adapter.
            bypassed = leaf in ("out_proj", "dt_proj") and hasattr(layer.get_submodule(parent), "D")
            if leaf != "router" and not bypassed:
                found[module] = name
    return found


def mlps(layer: nn.Module) -> list[nn.Module]:
    """The layer's feed-forward blocks that treat each token alone.

    One with a router is left out, because the router's loss depends on all tokens together.
    """
    found = []
    for module in layer.modules():
        is_dense_mlp = type(module).__name__.endswith("MLP") and not hasattr(module, "experts")
        if is_dense_mlp and not any(map(is_mixer, module.modules())):
            found.append(module)
    return found


def is_mixer(module: nn.Module) -> bool:
    """Whether the module mixes tokens by a recurrence or a convolution, which take no mask."""
    # These are a whole layer, or more.
    if hasattr(module, "gradient_checkpointing") or isinstance(module, nn.ModuleList):
        return False
    if "LightningAttention" in type(module).__name__:
        return True
    return any(isinstance(child, nn.Conv1d) for child in module.children())


def has_mixers(model: PreTrainedModel) -> bool:
    """Whether the text model has any recurrent or convolutional mixer."""
    return any(map(is_mixer, text_modules(model)))


def other_token_tables(model: PreTrainedModel) -> list[nn.Module]:
    """What grows with the vocabulary besides embeddings and head: Gemma 4's per-layer inputs."""
    table = getattr(text_model(model), "embed_tokens_per_layer", None)
    return [] if table is None else [table]


def embedding_scale(model: PreTrainedModel) -> Tensor | None:
    """The factor on the input embeddings, in a family such as Gemma that has one."""
    for module in model.get_input_embeddings().modules():
        if hasattr(module, "embed_scale"):
            return module.embed_scale
    return None


def has_dropout(model: PreTrainedModel) -> bool:
    """Whether a forward pass in training draws random numbers."""
    return any(map(drops_out, text_modules(model)))


def drops_out(module: nn.Module) -> bool:
    """Whether the module itself, without its children, draws random numbers in training."""
    if isinstance(module, nn.Dropout):
        rates = [module.p]
    else:
        rates = [rate for name, rate in vars(module).items() if _DROPOUT_NAME.search(name)]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def zero_dropout(model: nn.Module) -> None:
    """Zero the rates of dropout, so that has_dropout() lets a prefix be shared."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and _DROPOUT_NAME.search(name):
                setattr(module, name, 0.0)


def has_llama_forward(module: nn.Module, part: str) -> bool:
    """Whether the module is Llama's `part` (RMSNorm, MLP or Attention), under any family's name."""
    family = type(module).__name__.removesuffix(part)
    is_stock = type(module).__module__.startswith("transformers.")
    return is_stock and family in ("Llama", "Mistral", "Qwen2", "Qwen3")


# ---------------------------------------------------------------- sizes

# What the families' configs call the number of experts, and the number that a token uses.
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def setting(config: PreTrainedConfig, *names: str, default: int = 0) -> int:
    """The first of the named settings that is a positive whole number. It never raises.

    Where the layers differ, it is the model's usual value, or the first of a list.
    """
    for name in names:
        # Not getattr(), which raises for a setting that differs between layers.
        value = vars(config).get(config.attribute_map.get(name, name))
        if isinstance(value, list | tuple) and value:
            value = value[0]
        if isinstance(value, int) and value > 0:
            return value
    return default


@dataclass
class LayerSizes:
    """A layer's sizes, near enough for estimates."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int  # the summed width of the feed-forward blocks that a token passes through
    active: float  # the share of the experts that a token uses
    window: int | None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "LayerSizes":
        """Read the sizes from a config, with the usual value for any that it lacks."""
        read = functools.partial(setting, config.get_text_config())
        width = read("hidden_size", "d_model", default=1)
        heads = read("num_attention_heads")
        experts = read(*_EXPERTS, default=1)
        top_k = read(*_TOP_K, default=1)
        inner = read("moe_intermediate_size", "intermediate_size", default=4 * width)
        return cls(
            width=width,
            heads=heads,
            kv_heads=read("num_key_value_heads", default=heads),
            head_dim=read("qk_head_dim", "head_dim", default=width // (heads or 1)),
            inner=inner * top_k if experts > 1 else inner,
            active=min(1, top_k / experts),
            window=read("sliding_window") or None,
        )


# ---------------------------------------------------------------- positions


def first_position(config: PreTrainedConfig) -> int:
    """The position id of an example's first token."""
    return config.pad_token_id + 1 if is_roberta(config) else 0


def position_table(model: PreTrainedModel) -> nn.Embedding | None:
    """The learned position embeddings of a family that diffusion takes, if it has any."""
    if is_roberta(model.config):
        return model.base_model.embeddings.position_embeddings
    return getattr(model.base_model, "wpe", None)


# ---------------------------------------------------------------- experts


def router_weight(model: PreTrainedModel) -> float:
    """The coefficient of the stock router loss, or 0 if the model has none."""
    for attributes in (vars(model), vars(model.config.get_text_config())):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if name in attributes:
                return attributes[name]
    return 0.0


def experts_per_token(model: PreTrainedModel) -> int:
    """How many experts the router chooses for a token, or 0 if the model has none."""
    in_config = setting(model.config.get_text_config(), *_TOP_K)
    return vars(model).get("num_experts_per_tok") or in_config


def expert_blocks(model: PreTrainedModel) -> list[Any]:
    """The modules that hold all of a layer's experts, and can run them in one grouped product."""
    gated = [module for module in model.modules() if hasattr(module, "has_gate")]
    return [module for module in gated if hasattr(module, "down_proj")]


def expert_weights(model: PreTrainedModel) -> dict[nn.Parameter, str]:
    """The experts' weights, each with the end of its name, such as experts.down_proj.

    A mixture's experts are not modules. They are stacked in weights of the shape (experts, ...).
    """
    found = {}
    for name, weight in layers(model).named_parameters():
        if weight.dim() == 3 and "conv" not in name:
            found[weight] = ".".join(name.split(".")[-2:])
    return found


# ---------------------------------------------------------------- tensor and pipeline parallelism

# The families that are tested against one process under each layout. Others share state between
# layers, or weights between heads.
_TENSOR_PARALLEL = patches.EXACT_FAMILIES | {
    "granite", "ministral", "ministral3", "qwen3_moe", "smollm3",
}  # fmt: skip
_PIPELINE_PARALLEL = _TENSOR_PARALLEL | {
    "deepseek_v3", "glm4_moe", "gpt_oss", "granitemoehybrid", "lfm2", "olmo2", "olmo3",
    "qwen3_5_text",
}  # fmt: skip
_FAMILIES_OF_FLAG = {
    "--tensor_parallel": _TENSOR_PARALLEL,
    "--pipeline_parallel": _PIPELINE_PARALLEL,
}

# Tensor parallelism splits the linear layers into a block by output, and the one out by input.
INTO_BLOCK: set[str] = {
    "q_proj",
    "k_proj",
    "v_proj",
    "gate_proj",
    "up_proj",
    "fc1",
    "c_fc",
    "dense_h_to_4h",
}
OUT_OF_BLOCK: set[str] = {"o_proj", "dense", "down_proj", "fc2", "c_proj", "dense_4h_to_h"}


def why_not_split(config: PreTrainedConfig, flag: str) -> str | None:
    """Why this family can't take --tensor_parallel or --pipeline_parallel, or None if it can."""
    if config.model_type in _FAMILIES_OF_FLAG[flag]:
        return None
    return f"{config.model_type} is not among the families that take it"


def require_known_family(net: Net, flag: str) -> None:
    """Raise UserError unless the net is packed, and of a family that is tested with the flag."""
    reason = net.why_not_packed or why_not_split(net.model.config, flag)
    if reason:
        raise console.UserError(
            f"{flag} can't be trusted with this model: {reason}. Sharding alone works."
        )


def as_layer_output(config: PreTrainedConfig, hidden: Tensor) -> Tensor | tuple[Tensor]:
    """The hidden states in the form that this family's layers return them."""
    return (hidden,) if config.model_type == "falcon" else hidden
