"""Prompts to sample from, and the check of replies against stock code."""

import numpy as np
import pytest
import tiny
import torch


def lively(family="llama", **changes):
    """With small or tied weights, a random model repeats one token whatever the prompt."""
    return tiny.model(family, tie_word_embeddings=False, initializer_range=0.3, **changes)


SYSTEM = list(range(20, 34))
PROMPTS = [
    [*SYSTEM, 7, 8, 9],
    [40],
    [*SYSTEM, 7, 8, 9],
    SYSTEM,
    [50, 51, 52],
    [*SYSTEM, 60, 61],
    [*SYSTEM, 7, 8, 9],
]
SEEDS = [(3, place) for place in range(len(PROMPTS))]
ENDS = list(range(100, 130))  # so that replies are uneven
HEADS = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
OTHERS = {
    "gpt_oss": HEADS | {"num_local_experts": 4, "sliding_window": 5},  # sinks
    "qwen3_moe": HEADS | EXPERTS,
    "olmo2": HEADS,
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "intermediate_size": 48,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
}


@torch.no_grad()
def plain(model, prompt, count, seed=None, temperature=1.0, ends=ENDS):
    """A reply's ids and log-probabilities, from the plainest loop. Without a seed it is greedy.

    There is no cache, and each token is drawn on the host by a sum over the whole vocabulary.
    """
    generator = np.random.default_rng(seed)
    reply = []
    log_probs = []
    for _ in range(count):
        ids = torch.tensor([[*prompt, *reply]], device=model.device)
        logits = model(ids, use_cache=False).logits[0, -1].float().cpu()
        if seed is None:
            token = int(logits.argmax())
        else:
            cumulative = (logits / temperature).softmax(-1).double().cumsum(0)
            token = int((cumulative <= generator.random() * cumulative[-1]).sum())
        reply.append(token)
        log_probs.append(float((logits / temperature).log_softmax(-1)[token]))
        if token in ends:
            break
    return reply, log_probs


def assert_as_stock(replies, stock, count=8, temperature=1.0, prompts=PROMPTS, ends=ENDS):
    """The replies, which were sampled with SEEDS, must be those of `plain` on the stock model."""
    assert len(replies) == len(prompts)
    for place, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        seed = (3, place) if temperature else None
        ids, log_probs = plain(stock.eval(), prompt, count, seed, temperature or 1, ends)
        assert reply.ids == ids
        assert reply.log_probs == pytest.approx(log_probs, abs=1e-4)
        assert reply.finish_reason == ("stop" if ids[-1] in ends else "length")
