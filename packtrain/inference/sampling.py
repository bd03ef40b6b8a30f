"""The sampler: prompts' token ids in; replies' ids, log-probabilities and finish reasons out.

`sample` runs a stock transformers model in place, even one that is being trained. It has two
backends. The engine is the fast one, and transformers' `generate` takes beam search and the
models that the engine can't run. This file chooses between them: before a backend is first used
on a model, a short trial compares its log-probabilities with those of a plain forward pass.

The other parts, in the order in which to read them:

    replies.py        `Options`, `Request` and `Reply`
    engine.py         the decoding loop: prefill, decode, collect
    slots.py          the sequences under way
    kv_cache.py       their keys and values, and the attention that reads them
    draws.py          from logits to tokens, for both backends
    fast_steps.py     on CUDA: compiled steps and graphs, and their checks
    cpu_weights.py    on a CPU: linear layers that suit a few rows
    sampled_model.py  what is changed on the model for a call, and remembered between calls
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from packtrain import console, patches, stopping
from packtrain.inference import draws, engine
from packtrain.inference.draws import keep_top_k, keep_top_p, pick
from packtrain.inference.replies import (
    Options,
    Reply,
    ReplyStream,
    Request,
    check_finite,
    cut_reply,
)
from packtrain.inference.sampled_model import (
    compute_dtype,
    findings_of,
    no_router_loss,
    on_stock_attention,
    whole_weights,
)
from packtrain.model import configs, families, products, tiny_copy
from packtrain.model.compiling import is_out_of_memory

__all__ = [
    "Options",
    "Reply",
    "check_finite",
    "keep_top_k",
    "keep_top_p",
    "on_stock_attention",
    "pick",
    "sample",
    "whole_weights",
]

_Backend = Callable[[PreTrainedModel, list[Request], Options], ReplyStream]


@torch.no_grad()
def sample(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | Sequence[int],
    seeds: Sequence[Sequence[int]],
    options: Options,
) -> list[Reply]:
    """Sample a reply to each prompt. For several replies to one prompt, repeat it.

    A reply's draws depend on its seed alone: a few whole numbers, such as (42, step, place).
    `max_new_tokens` is one limit for all prompts, or one for each. Under autocast, the arithmetic
    is in its dtype. If the model is sharded, all ranks call this, with their own prompts or none.
    """
    if hasattr(model, "get_base_model"):  # peft's wrapper; LoRA's layers are inside the base model
        model = model.get_base_model()
    requests = _requests(prompts, max_new_tokens, seeds, configs.position_limit(model.config))
    # A prompt that fills the context keeps this empty reply.
    replies = [Reply([], [], "length") for _ in requests]
    with_room = [request for request in requests if request.budget > 0]
    with (
        whole_weights(model),
        on_stock_attention(model),
        products.at_full_rate(model.device),
        contextlib.closing(_from_best_backend(model, with_room, options)) as finished,
    ):
        for index, reply in finished:
            replies[index] = reply
            if options.on_reply:
                options.on_reply(index, reply)
    return replies


def _requests(
    prompts: Sequence[Sequence[int]],
    budgets: int | Sequence[int],
    seeds: Sequence[Sequence[int]],
    max_length: int | None,
) -> list[Request]:
    """A request for each prompt, with a token budget that keeps it within `max_length`."""
    if isinstance(budgets, int):
        budgets = [budgets] * len(prompts)
    requests = []
    for index, (prompt, budget, seed) in enumerate(zip(prompts, budgets, seeds, strict=True)):
        if max_length:
            budget = min(budget, max_length - len(prompt))
        requests.append(Request(index, list(prompt), budget, seed))
    return requests


# ---------------------------------------------------------------- choosing an exact backend


def _from_best_backend(
    model: PreTrainedModel, requests: list[Request], options: Options
) -> ReplyStream:
    """Yield the replies from the fastest backend that is exact for this model."""
    if not requests:
        return
    longest = max(request.max_length for request in requests)
    if options.num_beams == 1:
        reason = _why_not_engine(model, longest, options.attention)
        if not reason:
            yield from engine.generate(model, requests, options)
            return
        note = f"this model is sampled by transformers' generate, which is slower: {reason}."
        _notice_once(model, note, note)

    is_batched = options.batch_size != 1 and len(requests) > 1
    reason = _why_not_padded(model, longest) if is_batched else None
    if reason:
        if _why_not_batched(model):
            options = replace(options, batch_size=1)
        which = "no prompts" if options.batch_size == 1 else "only prompts of equal length"
        _notice_once(model, which, f"{which} share a batch: {reason}.")
    yield from _generate_in_batches(model, requests, options, padded=not reason)


def _notice_once(model: PreTrainedModel, topic: str, note: str) -> None:
    findings_of(model).once(topic, lambda: console.notice(note))


def _why_not_engine(model: PreTrainedModel, max_length: int, attention: str) -> str | None:
    """Why the engine can't run this model on sequences up to `max_length`, or None if it can."""
    reason = patches.inexact_settings(model.config, max_length)
    return reason or findings_of(model).once("engine", lambda: _try_engine(model, attention))


def _try_engine(model: PreTrainedModel, attention: str) -> str | None:
    """What goes wrong in the engine, or None. If nothing does, flash attention is tried too."""
    if families.has_mixers(model):
        return "it has recurrent or convolutional layers"
    problem = _trial(model, engine.generate, also_tiny_copy=True, attention=attention)
    if problem:
        return problem

    in_half_precision = compute_dtype(model.device.type, model.dtype) != torch.float32
    if model.device.type == "cuda" and in_half_precision and attention in engine.ALLOWS_FLASH:
        findings = findings_of(model)
        findings.flash = True
        problem = _trial(model, engine.generate, attention=attention)
        if problem:
            findings.flash = False
            console.notice(f"the sampler does without flash attention, more slowly: {problem}.")
    return None


def _why_not_padded(model: PreTrainedModel, max_length: int) -> str | None:
    """Why prompts of different lengths can't share a batch of `generate`, or None if they can."""
    reason = patches.inexact_settings(model.config, max_length)
    # A setting that is inexact only from some length on, as dynamic RoPE is, would pass a trial.
    if reason and reason != patches.inexact_settings(model.config, 0):
        return reason
    return findings_of(model).once(
        "padding", lambda: _trial(model, _generate_in_batches, also_tiny_copy=True)
    )


def _why_not_batched(model: PreTrainedModel) -> str | None:
    """Why not even prompts of equal length can share a batch, or None if they can."""
    return findings_of(model).once(
        "batches", lambda: _trial(model, _generate_in_batches, lengths=(5, 5))
    )


# ---------------------------------------------------------------- the trial


@console.working("Comparing the sampler with stock code")
def _trial(
    model: PreTrainedModel,
    backend: _Backend,
    also_tiny_copy: bool = False,
    lengths: Sequence[int] = (10, 5),
    attention: str = "auto",
) -> str | None:
    """What goes wrong when the backend answers prompts of these lengths, or None.

    Such prompts are too short to reach a sliding window. So with `also_tiny_copy`, a family that
    patches.py doesn't list is tried on a tiny copy too, whose windows are a few tokens long.
    """
    try:
        _compare_with_stock(model, backend, lengths, attention)
        if also_tiny_copy and patches.why_not_packable(model.config, 0):
            with tiny_copy.quietly():
                tiny = tiny_copy.make_tiny_copy(model)  # on the CPU
            with torch.autocast("cpu", enabled=False), on_stock_attention(tiny):
                _compare_with_stock(tiny, backend, (29, 21, 12, 1), "auto")
    except Exception as error:  # an unknown model can fail in any way
        if isinstance(error, console.UserError) or is_out_of_memory(error):
            raise
        return f"it failed a trial against stock code ({tiny_copy.brief(error)})"
    return None


def _compare_with_stock(
    model: PreTrainedModel, backend: _Backend, lengths: Sequence[int], attention: str
) -> None:
    """Raise ValueError unless the backend's log-probabilities are those of a plain forward pass."""
    reply_length = 3
    tokens = np.random.RandomState(0).randint(8, 48, (len(lengths), max(lengths)))
    tokens[:, :3] = tokens[0, :3]  # so that the prompts have a prefix to share
    tokens %= model.config.get_text_config().vocab_size
    prompts = [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
    requests = [Request(i, prompt, reply_length, seed=[i]) for i, prompt in enumerate(prompts)]
    options = Options(temperature=1.0, batch_size=len(lengths), compile=False, attention=attention)
    # Run it to the end first: until then, the engine's attention is on the model.
    replies = list(backend(model, requests, options))

    in_full_precision = compute_dtype(model.device.type, model.dtype).itemsize >= 4
    tolerance = 5e-4 if in_full_precision else 0.4
    for index, reply in replies:
        expected = _stock_log_probs(model, prompts[index] + reply.ids, reply_length)
        error = (expected - torch.tensor(reply.log_probs)).abs().mean()
        if not error < tolerance:  # also if it is NaN
            raise ValueError("the log-probabilities differed")


def _stock_log_probs(model: PreTrainedModel, sequence: list[int], count: int) -> Tensor:
    """The log-probabilities of a sequence's last `count` tokens, without any cache."""
    ids = torch.tensor(sequence, device=model.device)
    with torch.compiler.set_stance("force_eager"):  # training may have wrapped the layers
        output = model(input_ids=ids[None, :-1], use_cache=False, **no_router_loss(model))
    logits = output.logits[0, -count:].float()
    return -F.cross_entropy(logits, ids[-count:], reduction="none").cpu()


# ---------------------------------------------------------------- the fallback: generate


def _generate_in_batches(
    model: PreTrainedModel, requests: list[Request], options: Options, padded: bool = True
) -> ReplyStream:
    """Yield the replies of transformers' `generate`. Unless `padded`, a batch has one length."""

    def batch_key(request: Request) -> tuple[int, int | None]:
        return request.budget, None if padded else len(request.prompt)

    # Like lengths are neighbors. The longest go first, so that a lack of memory shows at once.
    ordered = sorted(requests, key=lambda request: (request.budget, -len(request.prompt)))
    batch_size = options.batch_size or 8
    for _, group in itertools.groupby(ordered, key=batch_key):
        alike = list(group)
        for start in range(0, len(alike), batch_size):
            yield from _generate_batch(model, alike[start : start + batch_size], options)


def _generate_batch(model: PreTrainedModel, batch: list[Request], options: Options) -> ReplyStream:
    """One call of `generate`, for requests with one token budget."""
    device = model.device
    input_ids, attention_mask = _pad_left([request.prompt for request in batch], device)
    width = input_ids.shape[1]
    uniforms = torch.stack([request.uniforms() for request in batch])
    uniforms = uniforms.to(draws.float64_device(device))  # (rows, token budget)
    log_probs: list[Tensor] = []  # (rows,) for each step

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Make our own draw, and leave `generate`, which is greedy, no other token to take."""
        stopping.check()
        step = len(log_probs)
        tokens, step_log_probs = draws.next_tokens(logits.float(), uniforms[:, step], options)
        log_probs.append(step_log_probs)
        return torch.full_like(logits, -torch.inf).scatter_(-1, tokens[:, None], 0.0)

    def should_stop(ids: Tensor, _: Tensor, **__: object) -> Tensor:
        """Ask `options.stop` of each row. In a beam search, a request has several rows."""
        assert options.stop
        indices = np.repeat([request.index for request in batch], len(ids) // len(batch)).tolist()
        stops = list(map(options.stop, indices, ids[:, width:].tolist()))
        return torch.tensor(stops, device=device)

    output = model.generate(
        input_ids=input_ids,
        attention_mask=attention_mask,  # positions are counted from this, row by row
        max_new_tokens=batch[0].budget,
        num_beams=options.num_beams,
        eos_token_id=list(options.ends) or None,
        pad_token_id=next(iter(options.ends), 0),
        use_cache=True,
        repetition_penalty=float(options.repetition_penalty),
        logits_processor=[draw] if options.num_beams == 1 else None,
        stopping_criteria=[should_stop] if options.stop else None,
        **no_router_loss(model),
    )
    ids_by_row = output[:, width:].tolist()
    log_probs_by_row = torch.stack(log_probs, 1).tolist() if log_probs else [[]] * len(batch)
    for request, ids, row_log_probs in zip(batch, ids_by_row, log_probs_by_row, strict=True):
        yield request.index, cut_reply(request, ids, row_log_probs, options)


def _pad_left(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The prompts as one tensor, and its attention mask."""
    width = max(map(len, prompts))
    rows = []
    masks = []
    for prompt in prompts:
        padding = width - len(prompt)
        # The padding is a token of the prompt's own, which the repetition penalty has seen anyway.
        rows.append(prompt[:1] * padding + prompt)
        masks.append([0] * padding + [1] * len(prompt))
    return torch.tensor(rows, device=device), torch.tensor(masks, device=device)
