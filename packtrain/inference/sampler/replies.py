"""What the sampler is asked for, and what it gives back: `Options`, `Request` and `Reply`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from packtrain import console
from packtrain.data import images

NOT_FINITE = "The model's logits are not finite. Try --precision fp32, or an earlier checkpoint."


@dataclass
class Score:
    """How likely a token was under the model's own distribution, and what was likeliest."""

    log_prob: float
    top: list[tuple[int, float]]  # ids and log-probabilities, the likeliest first


@dataclass
class Reply:
    """The tokens that the model wrote after one prompt."""

    ids: list[int]  # with its end token, if it has one
    # Each token's, under the distribution that it was drawn from; if greedy, under the model's.
    # Beam search gives none.
    log_probs: list[float]
    finish_reason: Literal["stop", "length"]
    scores: list[Score] = field(default_factory=list)  # with `top_log_probs`: one for each id
    # With `score_prompt`: one for each of the prompt's tokens but the first.
    prompt_scores: list[Score] = field(default_factory=list)
    # The prompt's tokens whose keys were there already. That depends on the other requests.
    reused: int = field(default=0, compare=False)


@dataclass
class Options:
    """How a reply is sampled.

    `batch_size`, `compile`, `attention` and `on_reply` are for a whole call of `sample`.
    """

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
    presence_penalty: float = 0.0  # taken from the logit of each token that the reply has
    frequency_penalty: float = 0.0  # the same, once for each time that it has it
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # added, by token id
    top_log_probs: int | None = None  # score each token, and list this many of the likeliest
    score_prompt: bool = False  # score the prompt's tokens too

    @property
    def changes_logits(self) -> bool:
        """Whether there is any penalty or bias."""
        has_penalty = self.presence_penalty or self.frequency_penalty
        return bool(has_penalty or self.repetition_penalty != 1 or self.logit_bias)


@dataclass
class Request:
    """One prompt that is to get a reply."""

    prompt: list[int]  # it may have the ids of images, as `Prompt.input_ids` does
    budget: int  # the most tokens that the reply may have
    seed: Sequence[int]  # a few whole numbers, on which alone the draws depend
    options: Options = field(default_factory=Options)
    # Takes the reply so far, as it grows. It runs on the engine's thread.
    on_tokens: Callable[[Reply], object] | None = None
    index: int = 0  # what `options.stop` is told

    @property
    def has_images(self) -> bool:
        return max(self.prompt, default=0) >= images.FIRST_ID

    def check(self, vocab_size: int) -> None:
        """Raise ValueError for what would otherwise fail in a step, along with other requests."""
        options = self.options
        if not self.prompt:
            raise ValueError("a prompt needs at least one token")
        text = self.prompt
        if self.has_images:
            text = [token for token in text if token < images.FIRST_ID]
        ids = [*text, *options.logit_bias]
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < vocab_size:
                raise ValueError(f"token ids must be from 0 to {vocab_size - 1}, not {token}")
        if any(number < 0 for number in self.seed):
            raise ValueError(f"a seed's numbers must be 0 or above, not {self.seed}")
        if not options.temperature >= 0:
            raise ValueError(f"temperature must be 0 or above, not {options.temperature}")
        if not options.repetition_penalty > 0:
            raise ValueError(f"repetition_penalty must be above 0: {options.repetition_penalty}")
        if (options.top_log_probs or 0) < 0:
            raise ValueError(f"top_log_probs must be 0 or above, not {options.top_log_probs}")
        check_top_k(options.top_k)
        check_top_p(options.top_p)


def check_top_k(top_k: int | None) -> None:
    if top_k and top_k < 0:
        raise ValueError(f"top_k must be above 0, not {top_k}")


def check_top_p(top_p: float | None) -> None:
    if top_p and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")


def check_finite(values: Tensor) -> None:
    """Refuse logits or log-probabilities that hold an infinity or a NaN."""
    if not values.isfinite().all():
        raise console.UserError(NOT_FINITE)
