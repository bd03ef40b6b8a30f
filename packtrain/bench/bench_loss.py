"""The working memory of the chunked loss, which should not grow with the tokens.

python bench.py loss --vocab_size 256000 --tokens 2048 8192
"""

import types
from dataclasses import dataclass, field

import torch

from packtrain import cli, distributed
from packtrain.bench import harness
from packtrain.model import lm_head
from packtrain.training import costs


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """Loss benchmark."""

    # rows of the head
    vocab_size: int = 256_000
    # its columns
    hidden_size: int = 256
    # supervised tokens, a process for each count
    tokens: list[int] = field(default_factory=lambda: [2048, 8192])


def _peak_before_loss(args: Args, tokens: int) -> float:
    """Run the loss and its backward pass. What they add to the peak includes the head's gradient."""
    device = distributed.pick_device()
    head = torch.nn.Linear(args.hidden_size, args.vocab_size, bias=False, device=device)
    config = types.SimpleNamespace(model_type="llama", vocab_size=args.vocab_size)
    model = types.SimpleNamespace(config=config, get_output_embeddings=lambda: head)
    hidden = torch.randn(tokens, args.hidden_size, device=device, requires_grad=True)
    before = costs.peak_memory_gb(device) or 0
    lm_head.chunked_loss(model, hidden, torch.randint(args.vocab_size, (tokens,), device=device))[
        0
    ].backward()
    return before


def main(args: Args) -> None:
    rows = []
    for tokens in args.tokens:
        before, peak = harness.apart(_peak_before_loss, args, tokens)
        rows.append(
            [f"{tokens:,}", f"{peak - before:.2f}", f"{tokens * args.vocab_size * 4 / 1e9:.1f}"]
        )
    harness.table(["tokens", "working memory, GB", "one float32 copy of the logits, GB"], rows)
