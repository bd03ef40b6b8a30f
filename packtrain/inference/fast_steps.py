"""Faster decoding steps on CUDA: compiled layers, compiled draws, and a graph of the whole step.

Any of them could be silently wrong, so each is compared with the plain way at its first use in a
call. One that disagrees is left out for that model, with a note, and the plain result is kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from packtrain import console
from packtrain.inference import draws, sampled_model
from packtrain.inference.replies import Options
from packtrain.inference.slots import Slots
from packtrain.model import tiny_copy

# The parts that are compiled, as notes name them.
LAYERS = "the sampler's layers"
DRAWS = "the draws"
_STEPS_TO_CAPTURE = 16  # by then all is compiled, and a short job is over


class DecodingStep(Protocol):
    """Adds a token to each slot. With `eager`, the layers don't run compiled."""

    def __call__(self, *, eager: bool = False) -> None: ...


class FastSteps:
    """Takes an engine's decoding steps, each in the fastest way that has passed its check."""

    def __init__(
        self, slots: Slots, options: Options, dtype: torch.dtype, static_shapes: bool
    ) -> None:
        self.slots = slots
        self.options = options
        self.dtype = dtype
        self.static_shapes = static_shapes
        self.findings = sampled_model.findings_of(slots.model)
        self.steps_taken = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def take(self, step: DecodingStep) -> None:
        """Advance the slots by exactly one step, however often a check has to run it."""
        if self.steps_taken == 0:
            self._check_compiled_draws()
            step(eager=True)  # it may have to make the cache
        elif self.steps_taken == 1 and self.findings.compiler.compiles(LAYERS):
            self._take_first_compiled(step)
        elif self.steps_taken == _STEPS_TO_CAPTURE and self.static_shapes and self.findings.graphs:
            self._take_first_replayed(step)
        elif self.graph is not None:
            self.graph.replay()
        else:
            step()
        self.steps_taken += 1

    def _check_compiled_draws(self) -> None:
        """Compiled draws must pick the tokens that eager ones do, from made-up logits."""
        compiler = self.findings.compiler
        if not compiler.compiles(DRAWS):
            return
        vocab_size = self.slots.model.config.get_text_config().vocab_size
        logits, uniforms = _made_up_draws(self.slots.count, vocab_size, self.slots.device)
        tokens, log_probs = draws.next_tokens(logits.clone(), uniforms, self.options)
        compiled_tokens, compiled_log_probs = compiler.run(
            DRAWS, draws.next_tokens, logits, uniforms, self.options
        )
        same_tokens = torch.equal(compiled_tokens, tokens)
        if not (same_tokens and torch.allclose(compiled_log_probs, log_probs, atol=1e-3)):
            self._stop_compiling(DRAWS)

    def _take_first_compiled(self, step: DecodingStep) -> None:
        """Take a step eagerly, and then the same one compiled."""
        if not self._take_both_ways(partial(step, eager=True), step, same_kernels=False):
            self._stop_compiling(LAYERS)

    def _stop_compiling(self, part: str) -> None:
        self.findings.compiler.failed.add(part)
        console.notice(
            f"compiling {part} gave a wrong result here, "
            "so the sampler goes on without, more slowly."
        )

    def _take_first_replayed(self, step: DecodingStep) -> None:
        """Take a step, and capture a later one as a graph.

        The graph must then repeat the first step, so a value that was frozen into it shows.
        """
        graph = torch.cuda.CUDAGraph()
        start = self.slots.mark()
        capture = partial(_capture, graph, step)
        try:
            if self._take_both_ways(step, graph.replay, same_kernels=True, between=capture):
                self.graph = graph
                return
            problem = "its result was wrong"
        # For example, a mixture of experts may read on the host which experts were chosen.
        except Exception as error:
            problem = tiny_copy.brief(error)
            self.slots.rewind(start)
            step()
        self.findings.graphs = False
        console.notice(
            f"the sampler's step can't be replayed as a graph, so it is slower: {problem}."
        )

    def _take_both_ways(
        self,
        plain: Callable[[], None],
        fast: Callable[[], None],
        same_kernels: bool,
        between: Callable[[], None] | None = None,
    ) -> bool:
        """Take one step both ways, and say whether they agree. If not, the plain result stays."""
        start = self.slots.mark()
        plain()
        expected = _Outcome.of(self.slots)
        if between:
            between()
        self.slots.rewind(start)
        fast()
        if _Outcome.of(self.slots).agrees_with(expected, self.dtype, same_kernels):
            return True
        self.slots.rewind(start)
        plain()
        return False


def _made_up_draws(rows: int, vocab_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Logits and uniform numbers for a check of the draws.

    Eight tokens of a row have all the probability, so that rounding can't change a draw.
    """
    random = np.random.default_rng(0)
    first = torch.tensor(random.integers(vocab_size, size=(rows, 1)), device=device)
    likely = (first + torch.arange(8, device=device) * (vocab_size // 8)) % vocab_size
    values = torch.tensor(random.random((rows, 8)), dtype=torch.float32, device=device)
    logits = torch.full((rows, vocab_size), -100.0, device=device).scatter_(1, likely, values)
    return logits, torch.tensor(random.random(rows), device=device)


def _capture(graph: torch.cuda.CUDAGraph, step: DecodingStep) -> None:
    """Take a step as a rehearsal, and capture the next one in `graph`."""
    mode = torch.cuda.get_sync_debug_mode()
    # A step that waits for the GPU fails here, and not inside the capture.
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()


@dataclass
class _Outcome:
    """What a step left in each slot."""

    positions: Tensor
    logits: Tensor
    tokens: Tensor
    log_probs: Tensor

    @classmethod
    def of(cls, slots: Slots) -> "_Outcome":
        assert slots.some_logits is not None
        newest = slots.positions[:, None]
        return cls(
            positions=slots.positions.clone(),
            logits=slots.some_logits.clone(),
            tokens=slots.tokens.gather(1, newest)[:, 0],
            log_probs=slots.log_probs.gather(1, newest)[:, 0],
        )

    def agrees_with(self, expected: "_Outcome", dtype: torch.dtype, same_kernels: bool) -> bool:
        """Whether this is the expected outcome, up to rounding in `dtype`."""
        if not expected.logits.isfinite().all():
            return True  # that is the model's fault, and is reported as such
        if not torch.equal(self.positions, expected.positions):
            return False
        tolerance = 0.01 if dtype == torch.float32 else 0.25  # as for the training step
        spread = (expected.logits - expected.logits.mean(1, keepdim=True)).norm()
        error = (self.logits - expected.logits).norm()
        if not error <= tolerance * spread:  # also if it is NaN
            return False
        if not (same_kernels and torch.equal(self.logits, expected.logits)):
            return True  # rounding may have changed a draw, so the draws are not compared
        same_tokens = torch.equal(self.tokens, expected.tokens)
        return same_tokens and torch.allclose(self.log_probs, expected.log_probs)
