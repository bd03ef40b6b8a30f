"""From logits to next tokens: temperature, top-k, top-p and the draw itself.

Nothing here makes random numbers. Each row comes with a uniform number from its request's seed,
and gets the token at which its cumulative probability passes that number. So a reply does not
depend on what else is in the batch, and a draw can be compiled and replayed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain.inference.replies import Options


def next_tokens(logits: Tensor, uniforms: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Each row's next token and its log-probability.

    `logits` are float32, (rows, vocabulary), and are overwritten. `uniforms` are (rows,).
    """
    if options.probabilities:
        probabilities = options.probabilities(logits)
    elif options.temperature:
        # In place, because on a CPU fresh memory costs more than the arithmetic.
        logits.sub_(logits.amax(-1, keepdim=True))  # so that a tiny temperature can't overflow
        logits.div_(max(options.temperature, 1e-30))
        logits = keep_top_k(logits, options.top_k)
        logits = keep_top_p(logits, options.top_p)
        probabilities = torch.softmax(logits, -1, out=logits)
    else:
        return logits.argmax(-1), logits.log_softmax(-1).amax(-1)
    tokens = pick(probabilities, uniforms)
    return tokens, probabilities.gather(1, tokens[:, None])[:, 0].log()


def keep_top_k(logits: Tensor, top_k: int | None) -> Tensor:
    """Give -inf to all but each row's `top_k` likeliest tokens. None keeps them all."""
    if not top_k:
        return logits
    if top_k < 0:
        raise ValueError(f"top_k must be above 0, not {top_k}")
    kth_best = logits.topk(min(top_k, logits.shape[-1])).values[:, -1:]
    return logits.masked_fill(logits < kth_best, -torch.inf)


def keep_top_p(logits: Tensor, top_p: float | None) -> Tensor:
    """Give -inf to all but each row's likeliest tokens that hold `top_p`. None keeps them all."""
    if not top_p or top_p == 1:
        return logits
    if not 0 < top_p < 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
    ranked, order = logits.softmax(-1).sort(descending=True)
    # A token is dropped if the likelier ones hold enough without it.
    dropped = ranked.cumsum(-1) - ranked >= top_p
    return logits.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)


def pick(probabilities: Tensor, uniforms: Tensor, block_size: int = 256) -> Tensor:
    """The token at which each row's cumulative probability passes its uniform number.

    Cumulative sums are in float64, or they would lose the rare tokens. To keep that cheap, this
    finds a block of tokens first, and then the token in it. It works on the device of `uniforms`:
    see `float64_device`.
    """
    padding = -probabilities.shape[1] % block_size
    padded = F.pad(probabilities, (0, padding)) if padding else probabilities
    blocks = padded.to(uniforms.device).unflatten(1, (-1, block_size))  # (rows, blocks, block_size)
    rows = torch.arange(len(blocks), device=blocks.device)

    block_sums = blocks.sum(-1, dtype=torch.float32).double()
    edges = F.pad(block_sums.cumsum(-1), (1, 0))  # (rows, blocks + 1), from 0 to the total
    target = uniforms[:, None] * edges[:, -1:]
    block = (edges[:, 1:-1] <= target).sum(-1)

    cumulative = edges[rows, block, None] + blocks[rows, block].double().cumsum(-1)
    # Rounding may put the target past the block's sum. Then its last possible token is taken.
    passed = (cumulative <= target) & (cumulative < cumulative[:, -1:])
    tokens = block * block_size + passed.sum(-1)
    return tokens.to(probabilities.device)


def float64_device(device: torch.device) -> torch.device:
    """Where the uniform numbers for a model on `device` are kept. MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device
