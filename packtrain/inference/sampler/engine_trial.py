"""Choosing an engine that is exact for a model.

Before an engine is first used on a model, a short trial compares its log-probabilities with those
of a plain forward pass. Another comes before the first image, since wrong positions and masks
raise nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from packtrain import console, patches
from packtrain.data import images
from packtrain.inference.sampler import kv_cache, workspace
from packtrain.inference.sampler.engine import Engine
from packtrain.inference.sampler.findings import findings_of
from packtrain.inference.sampler.generations import Generation
from packtrain.inference.sampler.paged_engine import PagedEngine
from packtrain.inference.sampler.replies import Options, Reply, Request
from packtrain.inference.sampler.sampled_model import compute_dtype, on_stock_attention
from packtrain.inference.sampler.stock_engine import Batching, StockEngine, plain_logits
from packtrain.model import configs, families, tiny_copy, vision
from packtrain.model.compiling import is_out_of_memory

_REPLY_LENGTH = 3
# Opens an engine on a model, for this many requests at a time.
_Opener = Callable[[PreTrainedModel, int], contextlib.AbstractContextManager[Engine]]


def why_not_paged(model: PreTrainedModel, max_length: int | None, attention: str) -> str | None:
    """Why the paged engine can't run this model up to `max_length`, or None if it can."""
    reason = patches.inexact_settings(model.config, max_length)
    return reason or findings_of(model).once("engine", lambda: _try_paged(model, attention))


def _try_paged(model: PreTrainedModel, attention: str) -> str | None:
    """What goes wrong in the paged engine, or None. If nothing does, flash attention is tried."""

    def opener(tried: PreTrainedModel, rows: int) -> contextlib.AbstractContextManager[Engine]:
        return _paged(tried, rows, attention if tried is model else "auto")  # a copy is on the CPU

    problem = _trial(model, opener, also_tiny_copy=True)
    if problem:
        return problem

    in_half_precision = compute_dtype(model.device.type, model.dtype) != torch.float32
    if model.device.type == "cuda" and in_half_precision and attention in workspace.ALLOWS_FLASH:
        findings = findings_of(model)
        findings.flash = True
        # The reads of two pages are merged by what the kernel gives besides its output.
        two_pages = kv_cache.page_size(model.device) + 40
        longest = min(two_pages, (configs.position_limit(model.config) or 2 * two_pages) - 10)
        problem = _trial(model, opener, lengths=(longest, 5))
        if problem:
            findings.flash = False
            console.notice(f"the sampler does without flash attention, more slowly: {problem}.")
    return None


def _paged(
    model: PreTrainedModel, rows: int, attention: str = "auto"
) -> contextlib.AbstractContextManager[Engine]:
    settings = workspace.Settings(rows, False, attention)
    return workspace.open_paged_engine(model, settings, workspace.Workspace())


def divert_if_inexact(engine: PagedEngine, generation: Generation) -> bool:
    """Answer a prompt with images by `generate`, unless the paged engine is exact with images.

    Says whether it did. Prompts of text alone stay on the paged engine either way.
    """
    assert generation.images
    model = engine.model
    findings = findings_of(model)
    if findings.has_passed("images"):
        return False
    processor = generation.images.processor
    with engine.as_stock():
        reason = findings.once("images", lambda: _try_images(model, processor))
        if reason:
            note = f"images are sampled by transformers' generate, which is slower: {reason}."
            findings.notice_once(note, note)
            StockEngine(model, 1, lambda: "none").answer([generation])
    return bool(reason)


def _try_images(model: PreTrainedModel, processor: images.Processor) -> str | None:
    """What goes wrong with images in the paged engine, or None.

    A tiny copy in float32 shows a wrong position, which a real model's rounding might hide.
    """
    if not vision.of(model).is_known:
        return f"the sampler does not know what {model.config.model_type} does with them"

    def compare() -> None:
        with vision.tiny_trial(model, processor) as trial, _trying(trial.model):
            prompts = [example.tolist() for example in trial.examples]
            # The copy's context is too short for an image, and rotary positions have no end.
            text_config = trial.model.config.get_text_config()
            text_config.max_position_embeddings = 2 * max(map(len, prompts))
            _compare_with_stock(trial.model, _paged, prompts)

    return _problem_in(compare)


def stock_engine(model: PreTrainedModel, batch_size: int | None, max_length: int | None) -> Engine:
    """An engine on `generate`, which batches the prompts that it can."""
    return StockEngine(model, batch_size, functools.cache(lambda: _batching(model, max_length)))


def _batching(model: PreTrainedModel, max_length: int | None) -> Batching:
    findings = findings_of(model)
    reason = patches.inexact_settings(model.config, max_length)
    # A setting that is inexact only from some length on, as dynamic RoPE is, would pass a trial.
    if not reason or reason == patches.inexact_settings(model.config, 0):
        reason = findings.once("padding", lambda: _trial(model, _padding, also_tiny_copy=True))
    if not reason:
        return "any"
    is_alone = findings.once("batches", lambda: _trial(model, _padding, lengths=(5, 5)))
    which = "no prompts" if is_alone else "only prompts of equal length"
    findings.notice_once(which, f"{which} share a batch: {reason}.")
    return "none" if is_alone else "equal lengths"


def _padding(model: PreTrainedModel, rows: int) -> contextlib.AbstractContextManager[Engine]:
    return contextlib.closing(StockEngine(model, rows, lambda: "any"))


def _trial(
    model: PreTrainedModel,
    opener: _Opener,
    also_tiny_copy: bool = False,
    lengths: Sequence[int] = (10, 5),
) -> str | None:
    """What goes wrong when an engine answers prompts of these lengths, or None.

    Such prompts are too short to reach a sliding window. So with `also_tiny_copy`, a family that
    patches.py doesn't list is tried on a tiny copy too, whose windows are a few tokens long.
    """

    def compare() -> None:
        _compare_with_stock(model, opener, _prompts(model, lengths))
        if also_tiny_copy and patches.why_not_packable(model.config, 0):
            with tiny_copy.quietly():
                tiny = tiny_copy.make_tiny_copy(model)  # on the CPU
            with _trying(tiny):
                _compare_with_stock(tiny, opener, _prompts(tiny, (26, 21, 12, 1)))

    return _problem_in(compare)


@console.working("Comparing the sampler with stock code")
def _problem_in(compare: Callable[[], None]) -> str | None:
    try:
        compare()
    except Exception as error:  # an unknown model can fail in any way
        if isinstance(error, console.UserError) or is_out_of_memory(error):
            raise
        return f"it failed a trial against stock code ({tiny_copy.brief(error)})"
    return None


@contextlib.contextmanager
def _trying(tiny: PreTrainedModel) -> Iterator[None]:
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        on_stock_attention(tiny),
        tiny_copy.without_gpu_kernels(tiny),
    ):
        yield


def _prompts(model: PreTrainedModel, lengths: Sequence[int]) -> list[list[int]]:
    tokens = np.random.RandomState(0).randint(8, 48, (len(lengths), max(lengths)))
    tokens[:, :3] = tokens[0, :3]  # so that the prompts have a prefix to share
    tokens %= model.config.get_text_config().vocab_size
    return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]


def _compare_with_stock(model: PreTrainedModel, opener: _Opener, prompts: list[list[int]]) -> None:
    """Raise ValueError unless the engine's log-probabilities are those of a plain forward pass."""
    # Stock code runs afterwards, since until then the engine's attention is on the model.
    with opener(model, len(prompts)) as engine:
        replies = _answer(engine, prompts)
        if families.has_mixers(model):  # a second turn, whose prefill begins from a kept state
            prompts.append(prompts[1] + replies[1].ids + prompts[1][:3])
            replies += _answer(engine, prompts[-1:])

    in_full_precision = compute_dtype(model.device.type, model.dtype).itemsize >= 4
    tolerance = 5e-4 if in_full_precision else 0.4
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = plain_logits(model, np.array(prompt + reply.ids[:-1]))[-_REPLY_LENGTH:]
        logits = logits.float().cpu()
        if images.first_ids(prompt):
            logits[:, vision.of(model).banned_ids] = -torch.inf
        expected = -F.cross_entropy(logits, torch.tensor(reply.ids), reduction="none")
        error = (expected - torch.tensor(reply.log_probs)).abs().mean()
        if not error < tolerance:  # also if it is NaN
            raise ValueError("the log-probabilities differed")


def _answer(engine: Engine, prompts: list[list[int]]) -> list[Reply]:
    options = Options(temperature=1.0)
    requests = [Request(prompt, _REPLY_LENGTH, [i], options) for i, prompt in enumerate(prompts)]
    futures = [engine.submit(request) for request in requests]
    while not engine.is_idle:
        engine.step()
    return [future.result() for future in futures]
