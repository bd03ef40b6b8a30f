"""Random models of real shapes, and generated examples, for benchmarks that need no network."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

__all__: list[str] = []

Example = dict[str, list[int]]  # input_ids and labels


def _config(
    kind: str, width: int, inner: int, depth: int, heads: tuple[int, int], vocabulary: int, **more: int
) -> dict:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "max_position_embeddings": 8192}
    return {"model_type": kind, **sizes, **more}


SMOLLM2 = _config("llama", 576, 1536, 30, (9, 3), 49152, tie_word_embeddings=True)
TINYLLAMA = _config("llama", 2048, 5632, 22, (32, 4), 32000)
_LLAMA_1B = _config("llama", 2048, 8192, 16, (32, 8), 128256, tie_word_embeddings=True)
_LLAMA_8B = _config("llama", 4096, 14336, 32, (32, 8), 128256)
_QWEN3 = _config("qwen3", 1024, 3072, 28, (16, 8), 151936, head_dim=128, tie_word_embeddings=True)


@dataclass
class Shape:
    config: dict
    work: str = "chats"  # see examples()
    tokens: int = 65536  # in a step
    lora: bool = False
    peer_tokens: int = 16384  # in a pass of the tuned TRL


SHAPES = {
    "llama-1b": Shape(_LLAMA_1B),
    "llama-1b-text": Shape(_LLAMA_1B, "text"),
    "llama-1b-tools": Shape(_LLAMA_1B, "tools"),
    "qwen3-0.6b": Shape(_QWEN3),
    "smollm2-135m": Shape(SMOLLM2),
    "llama-8b-lora": Shape(_LLAMA_8B, tokens=32768, lora=True, peer_tokens=8192),
}


def save_random_model(sizes: dict, folder: Path, device: torch.device) -> str:
    """In bf16, as published models are, with a tokenizer of as many words."""
    config = transformers.AutoConfig.for_model(**sizes)
    with device:  # a CPU would take minutes over 8B weights
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(folder)
    return str(folder)


def examples(work: str, tokens: int, row_length: int, vocabulary: int, seed: int) -> list[Example]:
    """Random tokens in the lengths of some real work, `tokens` of them in all."""
    random, made = np.random.default_rng(seed), list[Example]()
    prefix = random.integers(3, vocabulary, row_length * 5 // 16).tolist() if work == "tools" else []
    while tokens > len(prefix) + 1:
        length, supervised = {
            "short": (2 + random.lognormal(5.3, 0.6), 0.5),
            "chats": (8 + random.lognormal(6, 0.8), 0.6),  # about 520 tokens
            "text": (row_length, 1.0),
            "tools": (len(prefix) * random.uniform(1.1, 1.25) + 2, 0.08),  # 85% is one system prompt with schemas
        }[work]
        length = min(int(length), tokens, row_length)
        ids = prefix + random.integers(3, vocabulary, length - len(prefix)).tolist()
        prompt = int(length * (1 - supervised))
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
        tokens -= length
    return made
