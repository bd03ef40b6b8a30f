"""Tiny stock classifiers, and the plain way to get their logits."""

import json

import jobs
import numpy as np
import tiny
import torch
import transformers

_SIZES = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
_KV = {"num_key_value_heads": 1, "head_dim": 16}
_WINDOW = _KV | {"sliding_window": 5}
_LAYERED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_MODERN = {"local_attention": 6, "cls_token_id": 0, "sep_token_id": 2}
CAUSAL = {
    "llama": _KV,
    "qwen2": {"num_key_value_heads": 1},
    "qwen3": _KV,
    "mistral": _WINDOW,
    "gemma2": _LAYERED,
    "gemma3_text": _LAYERED,
    "gpt2": {},
    "qwen3_moe": _KV | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": _KV
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
}
ENCODERS = {
    "roberta": {},
    "xlm-roberta": {},
    "bert": {},
    "distilbert": {"hidden_dim": 48},
    "electra": {"embedding_size": 16},
    "modernbert": _MODERN,
    "modernbert:mean": _MODERN | {"classifier_pooling": "mean"},
}
UNPACKED = {
    "deberta-v2": {"relative_attention": True, "pooler_hidden_size": 32},
    "t5": {"d_kv": 16, "d_ff": 48, "decoder_start_token_id": 1},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 2}
    | {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
}
KINDS = CAUSAL | ENCODERS | UNPACKED


def model(kind, auto=transformers.AutoModelForSequenceClassification, **changes):
    """A stock model with eager attention and noise on every weight, in evaluation mode."""
    torch.manual_seed(0)
    settings = _SIZES | KINDS[kind] | changes
    config = transformers.AutoConfig.for_model(kind.partition(":")[0], **settings)
    built = auto.from_config(config, attn_implementation="eager")
    for weight in built.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return built.eval()


def save(folder, built):
    """Write a model with the tiny tokenizer, and return the folder's path."""
    built.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def row(ids, number=0, **columns):
    """One example as a row."""
    ids = np.asarray(ids)
    lengths = np.array([len(ids)])
    basics = {"input_ids": ids, "labels": ids, "seq_lengths": lengths}
    return basics | {"example_ids": np.array([number])} | columns


def stock_logits(stock, rows):
    """(E, outputs), by stock code on one example at a time."""
    logits = []
    for example in rows:
        names = example.keys() & {"input_ids", "token_type_ids"}
        inputs = {name: torch.tensor(example[name])[None] for name in names}
        logits.append(stock(**inputs).logits)
    return torch.cat(logits)


TEXTS = ["fine", "not good at all", "so so", "a very good one", "bad", "neither here nor there"]
NAMES = ["good", "bad", "mixed"]
LABELLED = [{"text": text, "label": NAMES[index % 3]} for index, text in enumerate(TEXTS)]


def flags(base, run, records=LABELLED):
    """Those of a short run of train_classifier.py, whose data this writes beside its folder."""
    data = run.with_suffix(".jsonl")
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    steps = ["--max_steps", 2, "--global_batch_size", 3, "--learning_rate", 1e-2]
    return ["--model", base, "--data", data, "--output_dir", run, *steps]


def train(base, run, *more, records=LABELLED):
    jobs.run(*flags(base, run, records), *more, script="train_classifier")
    return run
