"""Tiny models of the families that need more than packed attention."""

import copy

import torch
import transformers
from model_types import EXPERTS, FAMILIES, HYBRID, TEXT, auto_class

ROUTER = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
# Not on transformers 5.17, whose own loss raises if it is asked for.
GRANITE_HAS_ROUTER_LOSS = "router_logits" in transformers.GraniteMoeHybridModel._can_record_outputs


def without(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


ENCODER = without(TEXT, "head_dim") | {"is_decoder": True}
ENCODER |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
JETMOE = without(TEXT, "head_dim", "num_attention_heads") | EXPERTS
JETMOE |= {"kv_channels": 8, "output_router_logits": True, "aux_loss_coef": 0.5}
LLAMA4_TEXT = FAMILIES["llama4"]["text_config"] | {"floor_scale": 4}
INDEXER = {"index_topk": 6, "index_n_heads": 16, "index_head_dim": 16}
CONFIGS = FAMILIES | {
    "llama4": FAMILIES["llama4"] | {"text_config": LLAMA4_TEXT},
    "qwen3_moe": FAMILIES["qwen3_moe"] | ROUTER,
    "gpt_oss": FAMILIES["gpt_oss"] | ROUTER,
    "granitemoehybrid": FAMILIES["granitemoehybrid"] | (ROUTER if GRANITE_HAS_ROUTER_LOSS else {}),
    "deepseek_v3": FAMILIES["deepseek_v3"] | {"v_head_dim": 12},
    # One for each mechanism that those leave out.
    "nemotron": TEXT,  # passes attention no arguments
    # Only its mask has the window.
    "phimoe": TEXT | EXPERTS | {"sliding_window": 5, "router_jitter_noise": 0.0},
    "roberta": ENCODER,  # a block before the head, and positions that start late
    "jetmoe": JETMOE,
    # No attention at all.
    "mamba": {"vocab_size": 272, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "minimax": TEXT | EXPERTS | HYBRID | {"block_size": 4},  # a mixer without a convolution
    "doge": TEXT | {"keep_window_size": 64},  # attention with a bias of its own
    "deepseek_v32": FAMILIES["deepseek_v3"] | INDEXER,
}


def build(family):
    """A stock model with eager attention, and noise on all of its weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]))
    auto = auto_class(family) if family in FAMILIES else transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.train(family != "phimoe")  # it samples its experts in training
