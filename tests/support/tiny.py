"""Tiny random models, their tokenizer, and the plain way to compute what the fast paths do."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "<pad>", "</s>", "<mask>", "<|im_start|>", "<|im_end|>"]
VOCAB = 256 + len(SPECIAL)

_WINDOW = {"sliding_window": 5}  # shorter than the examples
_LAYERED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_GQA = {"num_key_value_heads": 2, "intermediate_size": 48}
_GEMMA = _GQA | _LAYERED
_GEMMA |= {"head_dim": 8, "query_pre_attn_scalar": 3, "final_logit_softcapping": 0.7}
_EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": _GQA | {"tie_word_embeddings": True},
    "mistral": _GQA | _WINDOW,
    "qwen2": _GQA | _LAYERED | {"use_sliding_window": True},
    "qwen3": _GQA | _LAYERED | {"use_sliding_window": True, "head_dim": 8},
    "gemma": _GQA | {"head_dim": 16},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 0.5},
    "gemma3_text": _GEMMA,
    "phi": _GQA,
    "phi3": _GQA | _WINDOW,
    "cohere": _GQA | {"logit_scale": 0.3},
    "falcon": {},
    "starcoder2": _GQA | _WINDOW,
    "gpt2": _NO_DROPOUT | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": _NO_DROPOUT,
    "glm": _GQA | {"head_dim": 8},
    "glm4": _GQA | {"head_dim": 8},
    "gpt_neox": {"intermediate_size": 48},
    "mixtral": _GQA | _WINDOW | _EXPERTS,
}
_OTHERS = {
    "roberta": {
        "intermediate_size": 48,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    }
}


def tokenizer():
    """One token a byte, with a chat template."""
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: i for i, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    names = dict(zip(["bos_token", "pad_token", "eos_token", "mask_token"], SPECIAL, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **names
    )


def config(family="llama", **changes):
    """A tiny config of the family, with any changes."""
    own_settings = (FAMILIES | _OTHERS).get(family, {})
    return transformers.AutoConfig.for_model(family, **(_SIZES | own_settings | changes))


def model(family="llama", **changes):
    """A stock model with eager attention. Biases and norms get noise, so forgetting one shows."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    if family == "roberta":
        auto = transformers.AutoModelForMaskedLM
    built = auto.from_config(config(family, **changes), attn_implementation="eager")
    with torch.no_grad():
        for parameter in built.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return built


def save(folder, family="llama", **changes):
    """Write a tiny model and its tokenizer to the folder, and return its path."""
    model(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def examples(lengths=(17, 3, 26, 9, 2, 12), prefix=0, seed=0):
    """(input_ids, labels) pairs, about a third unsupervised, that share `prefix` first tokens."""
    random = np.random.default_rng(seed)
    start = random.integers(6, VOCAB, prefix)
    pairs = []
    for length in lengths:
        ids = np.concatenate([start, random.integers(6, VOCAB, length)])
        labels = np.where(random.random(len(ids)) < 0.35, -100, ids)
        labels[-1] = ids[-1]
        pairs.append((ids, labels))
    return pairs


def row(pairs):
    """The examples as one packed row."""
    return {
        "input_ids": np.concatenate([ids for ids, _ in pairs]),
        "labels": np.concatenate([labels for _, labels in pairs]),
        "seq_lengths": np.array([len(ids) for ids, _ in pairs]),
        "example_ids": np.arange(len(pairs)),
        "source_ids": np.zeros(len(pairs), dtype=np.int64),
    }


def stock_loss(stock, pairs):
    """The mean loss per supervised token, by transformers' own loss on one example at a time."""
    counts = [int((labels[1:] != -100).sum()) for _, labels in pairs]
    losses = []
    for (ids, labels), count in zip(pairs, counts, strict=True):
        if count:
            inputs = {"input_ids": torch.tensor(ids)[None], "labels": torch.tensor(labels)[None]}
            losses.append(count * stock(**inputs, use_cache=False).loss)
    return sum(losses) / sum(counts)


def gradient(module):
    """The gradients of all trained weights as one vector, with zeros for any that has none."""
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in trained]
    return torch.cat([part.flatten() for part in parts])


def error(got, expected):
    """The norm of the difference over the norm of the whole."""
    return float((got - expected).detach().norm() / expected.detach().norm())
