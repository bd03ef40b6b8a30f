"""What the sampler is asked for, and what it gives back: `Options`, `Request` and `Reply`."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from packtrain import console


@dataclass
class Reply:
    """The tokens that the model wrote after one prompt."""

    ids: list[int]  # with its end token, if it has one
    # Each token's, under the distribution that it was drawn from; if greedy, under the model's.
    # Beam search gives none.
    log_probs: list[float]
    finish_reason: Literal["stop", "length"]


@dataclass
class Options:
    """How all the replies of one call are sampled."""

    ends: Sequence[int] = ()  # the tokens that end a reply
    temperature: float = 0.0  # 0 is greedy
    # Turns logits (rows, vocabulary) into probabilities, in place of temperature, top_k and top_p.
    probabilities: Callable[[Tensor], Tensor] | None = None
    repetition_penalty: float = 1.0
    num_beams: int = 1
    # Replies at a time (default: as many as pay, and fit the free memory).
    batch_size: int | None = None
    # Whether to compile on CUDA (default: once the model's steps add up to enough to repay it).
    compile: bool | None = None
    # Takes a prompt's index and its reply so far, and says whether the reply ends there. It is
    # asked after each token, so it need look only at the last few.
    stop: Callable[[int, list[int]], bool] | None = None
    # Takes a prompt's index and its reply, as soon as that ends. Replies end in any order.
    on_reply: Callable[[int, Reply], object] | None = None
    top_k: int | None = None  # with a temperature: draw from this many tokens
    top_p: float | None = None  # and from the likeliest that hold this much probability
    attention: str = "auto"  # the kernel, as --attention names it


@dataclass
class Request:
    """One prompt that is to get a reply."""

    index: int  # its place in the caller's list
    prompt: list[int]
    budget: int  # the most tokens that the reply may have
    seed: Sequence[int]

    @property
    def max_length(self) -> int:
        """The length of the prompt with the longest reply that it can get."""
        return len(self.prompt) + self.budget

    def uniforms(self) -> Tensor:
        """A random number in [0, 1) for each token of the reply, from the seed alone."""
        return torch.from_numpy(np.random.default_rng(self.seed).random(self.budget))


# Yields a request's index and its reply, as each one ends.
ReplyStream = Generator[tuple[int, Reply], None, None]


def cut_reply(
    request: Request, ids: list[int], log_probs: list[float], options: Options, checked: int = 0
) -> Reply:
    """Cut drawn tokens after the first end token, or where `options.stop` first holds.

    With `options.stop`, an earlier call has seen the first `checked` tokens.
    """
    length = len(ids)
    has_ended = False
    start = checked if options.stop else 0
    for position in range(start, length):
        is_end = ids[position] in options.ends
        if is_end or (options.stop and options.stop(request.index, ids[: position + 1])):
            length, has_ended = position + 1, True
            break
    check_finite(torch.tensor(log_probs[start:length]))
    return Reply(ids[:length], log_probs[:length], "stop" if has_ended else "length")


def check_finite(values: Tensor) -> None:
    """Refuse logits or log-probabilities that hold an infinity or a NaN."""
    if not values.isfinite().all():
        raise console.UserError(
            "The model's logits are not finite. Try --precision fp32, or an earlier checkpoint."
        )
