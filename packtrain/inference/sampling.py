"""The sampler: prompts' token ids in; replies' ids, log-probabilities and finish reasons out.

`open_engine` gives an engine that takes requests at any time, and `sample` answers a list of
prompts with one. Both run a stock transformers model in place, even one that is being trained.
A prompt may have images, as the ids that data/images.py gives them.

The parts are in sampler/, whose docstring lists them.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np
import torch
from transformers import PreTrainedModel

from packtrain import console, patches
from packtrain.inference.sampler import engine_trial
from packtrain.inference.sampler.draws import keep_top_k, keep_top_p, pick
from packtrain.inference.sampler.engine import Engine
from packtrain.inference.sampler.findings import findings_of
from packtrain.inference.sampler.paged_engine import PagedEngine
from packtrain.inference.sampler.replies import Options, Reply, Request, Score, check_finite
from packtrain.inference.sampler.sampled_model import on_stock_attention, whole_weights
from packtrain.inference.sampler.workspace import (
    Settings,
    Workspace,
    default_batch_size,
    open_paged_engine,
)
from packtrain.model import configs, products, vision

__all__ = [
    "Engine",
    "Options",
    "Reply",
    "Request",
    "Score",
    "Workspace",
    "check_finite",
    "keep_image_features",
    "keep_top_k",
    "keep_top_p",
    "on_stock_attention",
    "open_engine",
    "pick",
    "sample",
    "whole_weights",
]

# Of finished keys, in `sample`. Its prompts are in order, so only the last few can be of use.
_KEPT_BYTES = 2**27
_KEPT_FEATURE_BYTES = 2**29  # docs/engine.md states it


@contextlib.contextmanager
def open_engine(
    model: PreTrainedModel,
    batch_size: int | None = None,
    compile: bool | None = None,
    attention: str = "auto",
    kept_bytes: float | None = None,
    *,
    kept_tokens: int | None = None,
    max_length: int | None = None,
    max_requests: int | None = None,
    expected_steps: int = 1000,
    workspace: Workspace | None = None,
) -> Iterator[Engine]:
    """The fastest engine that is exact for this model. Its weights must not change meanwhile.

    Under autocast, the arithmetic is in its dtype. If the model is sharded, all ranks enter this,
    and inside it each does its own work.

    batch_size, compile, attention: as in `Options`.
    kept_bytes: the most memory for the keys of finished requests. By default that is about a tenth
        of a CPU's free memory, and all that a GPU has.
    kept_tokens: a second limit on those keys, in tokens. A page that is not full counts whole.
    max_length: of a prompt with its reply, if it is known. Some models' positions change their
        scale at a certain length, and only below it can they keep keys.
    max_requests: the most that will be under way at once, if that is known.
    expected_steps: about how many steps there will be, for preparations that must repay their time.
    workspace: where an engine on CUDA leaves its graphs for the next one.
    """
    model = _unwrapped(model)
    workspace = workspace or Workspace()
    with _as_stock_model(model, workspace):
        reason = engine_trial.why_not_paged(model, max_length, attention)
        if not reason:
            rows = batch_size or default_batch_size(model)
            rows = min(rows, max_requests or rows)
            settings = Settings(rows, compile, attention, kept_bytes, expected_steps, kept_tokens)
            with open_paged_engine(model, settings, workspace) as engine:
                engine.divert = engine_trial.divert_if_inexact
                yield engine
            return
        note = f"this model is sampled by transformers' generate, which is slower: {reason}."
        findings_of(model).notice_once(note, note)
        with contextlib.closing(engine_trial.stock_engine(model, batch_size, max_length)) as engine:
            yield engine


def sample(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | Sequence[int],
    seeds: Sequence[Sequence[int]],
    options: Options,
    engine: Engine | None = None,
) -> list[Reply]:
    """Sample a reply to each prompt. For several replies to one prompt, repeat it.

    A reply's draws depend on its seed alone: a few whole numbers, such as (42, step, place).
    `max_new_tokens` is one limit for all prompts, or one for each. Under autocast, the arithmetic
    is in its dtype. If the model is sharded, all ranks call this, with their own prompts or none.
    `engine` is one that is open on the model, whose keys are to be used and kept.
    """
    budgets = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
    requests = [
        Request(list(prompt), budget, seed, options, index=index)
        for index, (prompt, budget, seed) in enumerate(zip(prompts, budgets, seeds, strict=True))
    ]
    replies: dict[int, Reply] = {}
    ended = collections.deque[tuple[int, Future[Reply]]]()

    def note_end(index: int, future: Future[Reply]) -> None:
        ended.append((index, future))

    with contextlib.ExitStack() as held:
        engine = engine or held.enter_context(_engine_for(_unwrapped(model), requests, options))
        for request in _in_best_order(requests, engine):
            submitted = engine.submit(request)
            submitted.add_done_callback(functools.partial(note_end, request.index))
            held.callback(submitted.cancel)  # the engine may outlive an interrupted call
        while len(replies) < len(requests):
            engine.step()
            while ended:
                index, future = ended.popleft()
                replies[index] = future.result()
                if options.on_reply:
                    options.on_reply(index, replies[index])
    return [replies[index] for index in range(len(requests))]


def keep_image_features(model: PreTrainedModel) -> None:
    """Encode an image once, whatever text comes before it. The tower must never change again."""
    with contextlib.suppress(console.UserError):  # it takes no images
        vision.of(model).kept_bytes = _KEPT_FEATURE_BYTES


def _unwrapped(model: PreTrainedModel) -> PreTrainedModel:
    """The model without peft's wrapper. LoRA's layers are inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@contextlib.contextmanager
def _as_stock_model(model: PreTrainedModel, workspace: Workspace) -> Iterator[None]:
    # Its hooks must be on the model before `whole_weights` sets the model's hooks aside.
    with contextlib.suppress(console.UserError):  # it takes no images
        vision.of(model)
    with contextlib.ExitStack() as undo:
        undo.callback(workspace.release)
        with (
            torch.no_grad(),
            whole_weights(model, workspace.weight_copies),
            on_stock_attention(model),
            products.at_full_rate(model.device),
        ):
            yield
        if workspace.steps and workspace.bytes <= workspace.max_bytes:
            undo.pop_all()


@contextlib.contextmanager
def _engine_for(
    model: PreTrainedModel, requests: list[Request], options: Options
) -> Iterator[Engine]:
    """An engine of the size that these requests need."""
    longest = max((len(request.prompt) + request.budget for request in requests), default=0)
    longest = min(longest, configs.position_limit(model.config) or longest)
    if options.num_beams > 1 or not requests:
        with _as_stock_model(model, Workspace()):
            yield engine_trial.stock_engine(model, options.batch_size, longest)
        return
    rows = min(len(requests), options.batch_size or default_batch_size(model))
    with open_engine(
        model,
        options.batch_size,
        options.compile,
        options.attention,
        _KEPT_BYTES,
        max_length=longest,
        max_requests=len(requests),
        expected_steps=sum(request.budget for request in requests) // rows,
    ) as engine:
        yield engine


def _in_best_order(requests: list[Request], engine: Engine) -> list[Request]:
    if isinstance(engine, PagedEngine):  # each prompt has the most in common with its neighbors
        order, _ = patches.sort_by_prefix([np.array(request.prompt) for request in requests])
        return [requests[index] for index in order]
    # Like lengths are neighbors. The longest go first, so that a lack of memory shows at once.
    return sorted(requests, key=lambda request: (request.budget, -len(request.prompt)))
