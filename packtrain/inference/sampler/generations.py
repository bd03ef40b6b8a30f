"""A request while an engine works on it: its reply so far, and the future that its caller holds."""

import contextlib
import functools
import math
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple

import numpy as np
from torch import Tensor

from packtrain import console
from packtrain.data import images
from packtrain.inference.sampler.prompt_images import PromptImages
from packtrain.inference.sampler.replies import NOT_FINITE, Reply, Request, Score
from packtrain.model.compiling import is_out_of_memory
from packtrain.model.vision import Vision


class Drawn(NamedTuple):
    """What one step gave one reply."""

    token: int
    log_prob: float
    score: Score | None


class Generation:
    """One request, from its arrival until its future is done.

    `vision` is the model's, if the prompt has images.
    """

    def __init__(self, request: Request, budget: int, vision: Vision | None = None) -> None:
        self.request = request
        self.options = request.options
        self.budget = budget  # the request's, within the model's positions
        self.reply = Reply([], [], "length")
        # It is never marked as running, so that its holder can cancel it at any time.
        self.future: Future[Reply] = Future()
        self._uniforms: list[float] = []
        self.images = PromptImages(self._prompt, vision) if vision else None

        # The paged engine's bookkeeping.
        self.pages: list[int] = []  # of the KV cache, in the order of its tokens
        self.computed = 0  # how many of its tokens have keys there
        self.state: list[Tensor] | None = None  # a hybrid's, after those tokens, during the prefill
        self.branch = (
            0  # where it parts from an earlier prompt, so a hybrid's state is worth keeping
        )

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.reply.ids)

    @property
    def max_length(self) -> int:
        return len(self.request.prompt) + self.budget

    @property
    def last_token(self) -> int:
        return (self.reply.ids or self.request.prompt)[-1]

    @property
    def scores_missing(self) -> int:
        """How many of the prompt's tokens are still to be scored."""
        wanted = len(self.request.prompt) - 1 if self.options.score_prompt else 0
        return wanted - len(self.reply.prompt_scores)

    @property
    def ends_in_image(self) -> bool:
        return bool(self.images and self.images.is_last and not self.reply.ids)

    @property
    def prefill_length(self) -> int:
        """The tokens that a prefill computes. A decoding step takes the last, unless an image's."""
        return self.length if self.ends_in_image else self.length - 1

    @property
    def needs_logits(self) -> bool:
        """Whether its prefill must run the head too."""
        return bool(self.scores_missing) or self.ends_in_image

    @property
    def banned_ids(self) -> list[int]:
        """The tokens that the reply may not have, since they would be taken for an image's."""
        return self.images.banned_ids if self.images else []

    @functools.cached_property
    def plain_prompt(self) -> list[int]:
        """The prompt in the model's own ids, which can index its vocabulary."""
        return images.plain_ids(self._prompt).tolist() if self.images else self.request.prompt

    def tokens(self) -> np.ndarray:
        """The prompt and the reply so far."""
        return np.concatenate([self._prompt, np.array(self.reply.ids, dtype=np.int64)])

    @functools.cached_property
    def _prompt(self) -> np.ndarray:
        return np.array(self.request.prompt, dtype=np.int64)

    @functools.cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self.request.seed)

    def next_uniforms(self, count: int) -> list[float]:
        """The numbers in [0, 1) that draw the next tokens. They depend on the seed alone."""
        start = len(self.reply.ids)
        missing = start + count - len(self._uniforms)
        if missing > 0:
            self._uniforms += self._random.random(missing).tolist()
        return self._uniforms[start : start + count]

    def extend(self, drawn: Iterable[Drawn]) -> None:
        """Add tokens, up to the reply's end. A failure here is this request's alone."""
        try:
            has_ended = any(self._add(*each) for each in drawn)
            if self.request.on_tokens:
                self.request.on_tokens(self.reply)
        except Exception as error:  # the caller's functions can fail in any way
            self.fail(error)
            return
        if has_ended:
            self.finish()

    def _add(self, token: int, log_prob: float, score: Score | None) -> bool:
        """Add one token, and say whether the reply ends with it."""
        if not math.isfinite(log_prob):
            raise console.UserError(NOT_FINITE)
        self.reply.ids.append(token)
        self.reply.log_probs.append(log_prob)
        if score:
            self.reply.scores.append(score)
        if self.stops_after(self.reply.ids):
            self.reply.finish_reason = "stop"
            return True
        return len(self.reply.ids) == self.budget

    def stops_after(self, ids: list[int]) -> bool:
        """Whether a reply with these tokens ends at the last of them."""
        stop = self.options.stop
        return ids[-1] in self.options.ends or bool(stop and stop(self.request.index, list(ids)))

    def may_have_caused(self, error: Exception) -> bool:
        """Whether a forward pass's failure may be this request's alone: that of one of its images.

        A lack of memory is the whole step's, since training recovers from that.
        """
        return bool(self.images) and not is_out_of_memory(error)

    def finish(self) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            self.future.set_result(self.reply)

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)
