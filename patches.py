"""Exact packing for transformers models: a collator, an attention override and numbered masks.

This file imports nothing of the project, so it can be copied alone:

    enable_packing(model)
    batch = PackingCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    model(**batch).loss.backward()          # as if each example had run alone
    model.set_attn_implementation("sdpa")   # stock attention again, for generate()

A patched model also takes a padded batch whose attention_mask numbers the examples of each row.
"""

import functools
import importlib
import inspect
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.attention import flex_attention, varlen
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import ModelOutput

__all__ = [
    "PackingCollator",
    "enable_packing",
    "get_seqlens_in_batch",
    "get_unpad_data",
    "why_not_packable",
]

_IGNORE = -100
_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")
_NAMESPACE = __name__.replace(".", "_")  # of the operators below; a copy of this file keeps its own
_log = logging.getLogger("packtrain")
Inputs = dict[str, Any]  # a model's keyword arguments

# What this file packs by itself, checked against stock eager attention with windows and softcaps that bite.
# A probe of the real model can't replace the list: it is too short to reach a window, and would pass a model
# that ignores one.
EXACT_FAMILIES = frozenset(
    {
        "cohere",
        "falcon",
        "gemma",
        "gemma2",
        "gemma3_text",
        "glm",
        "glm4",
        "gpt2",
        "gpt_bigcode",
        "gpt_neox",
    }
    | {"llama", "mistral", "mixtral", "phi", "phi3", "qwen2", "qwen3", "roberta", "starcoder2"}
)

# ---------------------------------------------------------------- the collator


@dataclass
class Lengths:
    """Each example's query and key count, on the host, so that looping over them never waits for a GPU."""

    queries: list[int]
    keys: list[int]


@dataclass
class PackingCollator:
    """Lays rows end to end as one sequence, without padding.

    A row has `input_ids`, and may have unshifted `labels` and the `seq_lengths` of its examples.
    With T tokens to compute and K tokens in the examples, the batch has `input_ids` and `position_ids`
    (1, T), `labels` (1, K), and the boundaries under transformers' names.

    T equals K unless a prefix is shared. Then the examples are reordered, `key_index` (K,) says where each of
    their tokens is computed, and it is `logits[:, key_index]` that lines up with `labels`. Sharing is exact
    only for causal attention without dropout.
    """

    block_diag_attn: bool = True  # False makes each row one sequence
    share_prefixes: bool = False
    first_position: int = 0  # RoBERTa counts from pad_token_id + 1

    def __call__(self, rows: Sequence[Mapping[str, ArrayLike]]) -> Inputs:
        examples = [example for row in rows for example in _examples(row, self.block_diag_attn)]
        prefixes = [0] * len(examples)
        if self.share_prefixes:
            order, prefixes = sort_by_prefix([ids for ids, _ in examples])
            examples = [examples[i] for i in order]

        tokens, positions, key_index = [], [], []
        index, computed = np.empty(0, np.int64), 0
        for (ids, _), shared in zip(examples, prefixes, strict=True):
            index = np.concatenate([index[:shared], computed + np.arange(len(ids) - shared)])
            tokens.append(ids[shared:])
            positions.append(self.first_position + np.arange(shared, len(ids)))
            key_index.append(index)
            computed += len(ids) - shared

        lengths = Lengths([len(part) for part in tokens], [len(part) for part in key_index])
        batch = {
            "input_ids": _joined(tokens)[None],
            "position_ids": _joined(positions)[None],
            "labels": _joined([labels for _, labels in examples])[None],
            "cu_seq_lens_q": cumulative(torch.tensor(lengths.queries)),
            "cu_seq_lens_k": cumulative(torch.tensor(lengths.keys)),
            "max_length_q": max(lengths.queries),
            "max_length_k": max(lengths.keys),
            "host_lengths": lengths,
            "use_cache": False,
        }
        if lengths.queries != lengths.keys:
            batch["key_index"] = _joined(key_index)
        return batch


def _examples(row: Mapping[str, ArrayLike], separate: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    ids = np.asarray(row["input_ids"], dtype=np.int64)
    # A copy.
    labels = np.asarray(ids if row.get("labels") is None else row["labels"]).astype(np.int64)
    lengths = np.asarray(
        row["seq_lengths"] if separate and row.get("seq_lengths") is not None else [len(ids)]
    )
    if len(labels) != len(ids) or lengths.sum() != len(ids) or (lengths < 1).any():
        raise ValueError(
            f"A row has {len(ids)} tokens, {len(labels)} labels and seq_lengths {lengths.tolist()}."
        )
    starts = np.cumsum(lengths) - lengths
    labels[starts] = _IGNORE  # or the example before would be taught to predict it
    return list(zip(np.split(ids, starts[1:]), np.split(labels, starts[1:]), strict=True))


def sort_by_prefix(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """The sorted order, in which the longest prefix on offer is the previous sequence's; and how much each shares."""
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u4").tobytes())
    pairs = itertools.pairwise(sequences[i] for i in order)
    return order, [0, *itertools.starmap(_shared_length, pairs)]


def _shared_length(previous: np.ndarray, ids: np.ndarray) -> int:
    # One token stays, so that no kernel meets an empty query.
    limit = min(len(previous), len(ids) - 1)
    differences = np.flatnonzero(previous[:limit] != ids[:limit])
    shared = int(differences[0]) if len(differences) else limit
    # Less would not pay for gathering the keys.
    return shared if shared >= max(4, len(ids) // 32) else 0


def _joined(parts: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))


def cumulative(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0)).int()


# ---------------------------------------------------------------- numbered masks


def get_seqlens_in_batch(mask: Tensor) -> Tensor:
    """The examples' lengths, where 0 is padding: [[1, 1, 1, 2, 0], [1, 2, 2, 2, 2]] gives [3, 1, 1, 4]."""
    rows = torch.arange(len(mask), device=mask.device)[:, None]
    examples = mask.long() * len(mask) + rows  # (B, L), never the same number in two rows
    return torch.unique_consecutive(examples[mask != 0], return_counts=True)[1].int()


def get_unpad_data(mask: Tensor) -> tuple[Tensor, Tensor, int]:
    """The flat indices of the real tokens, the examples' cu_seqlens, and the longest example's length."""
    lengths = get_seqlens_in_batch(mask)
    return (
        mask.flatten().nonzero().flatten(),
        cumulative(lengths),
        int(lengths.max()) if len(lengths) else 0,
    )


def _is_padded(module: PreTrainedModel, kwargs: Inputs) -> bool:
    mask = kwargs.get("attention_mask")
    return (
        module.config._attn_implementation == "packed"
        and isinstance(mask, Tensor)
        and not hasattr(mask, "bounds")
    )


def _by_name(module: nn.Module, args: tuple, kwargs: Inputs) -> Inputs:
    return (
        dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        if args
        else kwargs
    )


def _unpad_inputs(
    module: PreTrainedModel, args: tuple, kwargs: Inputs
) -> tuple[tuple, Inputs] | None:
    """Before the layers: a padded batch (B, L) becomes one sequence (1, T)."""
    kwargs = _by_name(module, args, kwargs)
    if not _is_padded(module, kwargs):
        return None
    mask = kwargs["attention_mask"]
    if mask.dim() != 2:
        raise ValueError("Packed attention takes a (batch, length) attention_mask, or none.")
    if kwargs.get("cu_seq_lens_q") is not None:
        raise ValueError(
            "Give packed attention either an attention_mask or cu_seq_lens_q, not both."
        )
    inputs = {name: kwargs[name] for name in _PER_TOKEN if kwargs.get(name) is not None}
    if any(x.shape[1] != mask.shape[1] for x in inputs.values()):
        raise ValueError(_NO_CACHE)
    # A position that restarts ends an example, whatever the mask says.
    if kwargs.get("position_ids") is not None:
        mask = mask.long() + (mask != 0) * (mask.max() + 1) * _restarts(
            kwargs["position_ids"], mask
        ).cumsum(1)
    indices, cu_seqlens, longest = get_unpad_data(mask)
    flat: Inputs = {"attention_mask": None, "use_cache": False, "unpadded": (indices, mask.shape)}
    flat |= {
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": longest,
        "max_length_k": longest,
    }
    first = module.config.pad_token_id + 1 if module.config.model_type == "roberta" else 0
    starts = cu_seqlens[:-1].repeat_interleave(cu_seqlens.diff())
    flat["position_ids"] = (first + torch.arange(len(indices), device=mask.device) - starts)[None]
    return (), kwargs | flat | {name: x.flatten(0, 1)[indices][None] for name, x in inputs.items()}


def _restarts(positions: Tensor, mask: Tensor) -> Tensor:
    real = mask != 0  # positions on padding are arbitrary
    return F.pad((positions.diff() < 1) & real[:, 1:] & real[:, :-1], (1, 0))


def _repad_outputs(
    module: PreTrainedModel, args: tuple, kwargs: Inputs, output: ModelOutput
) -> ModelOutput | None:
    """After the layers: (1, T, d) back to (B, L, d), with zeros on the padding."""
    if "unpadded" not in kwargs:
        return None
    indices, shape = kwargs["unpadded"]

    def repad(hidden: Tensor) -> Tensor:
        return (
            hidden.new_zeros(shape.numel(), hidden.shape[-1])
            .index_copy(0, indices, hidden[0])
            .view(*shape, -1)
        )

    output["last_hidden_state"] = repad(output["last_hidden_state"])
    if output.get("hidden_states"):
        output["hidden_states"] = tuple(map(repad, output["hidden_states"]))
    return output


def _separate_labels(
    module: PreTrainedModel, args: tuple, kwargs: Inputs
) -> tuple[tuple, Inputs] | None:
    """A padded batch's labels, without those that padding or another example would have to predict."""
    if (
        not _is_padded(module, kwargs)
        or kwargs.get("labels") is None
        or module.config.model_type == "roberta"
    ):
        return None
    mask = kwargs["attention_mask"].long()
    foreign = (mask == 0) | (mask != F.pad(mask, (1, 0))[:, :-1])
    if kwargs.get("position_ids") is not None:
        foreign |= _restarts(kwargs["position_ids"], mask)
    return args, kwargs | {"labels": kwargs["labels"].masked_fill(foreign, _IGNORE)}


# ---------------------------------------------------------------- kernels
# Each takes q (T, heads, dim) and k, v (K, kv_heads, dim), and returns (T, heads, dim). Where an example has
# fewer queries than keys, the queries are its last tokens: causality is aligned bottom-right.


@dataclass
class AttentionCall:
    cu_q: Tensor
    cu_k: Tensor
    max_q: int
    max_k: int
    lengths: Lengths | None
    causal: bool
    scale: float
    window: int | None  # a token sees itself and window - 1 neighbours
    softcap: float | None
    dropout: float
    sinks: Tensor | None = None  # (heads,): the score of one more key, whose value is zero


def _sdpa(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """Example by example. It runs anywhere, and the other kernels are tried against it."""
    # Traced, the loop would compile again for each count of examples.
    if torch.compiler.is_compiling():
        return _opaque("sdpa", q, k, v, call)
    lengths = call.lengths or Lengths(call.cu_q.diff().tolist(), call.cu_k.diff().tolist())
    # What SDPA lacks.
    by_hand = call.softcap or call.sinks is not None or (call.dropout and q.is_mps)
    if by_hand or not q.is_cpu:  # on a GPU, SDPA with grouped heads may drop to its slowest kernel
        k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    # On a CPU, short neighbours of one length run as a batch. A batch of long ones would only take more memory.
    sizes, short = zip(lengths.queries, lengths.keys, strict=True), 256 if q.is_cpu else 0
    runs = [
        list(run)
        for _, run in itertools.groupby(sizes, lambda size: size if size[1] <= short else object())
    ]
    queries, keys = ([len(run) * run[0][side] for run in runs] for side in (0, 1))
    outputs = []
    for run, *parts in zip(runs, q.split(queries), k.split(keys), v.split(keys), strict=True):
        # (B, heads, length, dim)
        query, key, value = (x.unflatten(0, (len(run), -1)).transpose(1, 2) for x in parts)
        n_q, n_k = query.shape[2], key.shape[2]
        window = call.window if call.window and call.window < n_k else None
        mask = None
        if window or by_hand or (call.causal and n_q != n_k):
            mask = torch.ones(n_q, n_k, dtype=torch.bool, device=q.device)
            mask = mask.tril(n_k - n_q + (0 if call.causal else (window or n_k) - 1))
            mask = mask.triu(n_k - n_q - window + 1) if window else mask
        if mask is not None and by_hand:
            scores = attention_scores(query, key, call.scale)
            scores = torch.tanh(scores / call.softcap) * call.softcap if call.softcap else scores
            scores = scores.masked_fill(~mask, -torch.inf)
            if call.sinks is not None:
                scores = torch.cat(
                    [scores, call.sinks.view(1, -1, 1, 1).expand(len(run), -1, n_q, 1)], -1
                )
            output = F.dropout(scores.softmax(-1)[..., :n_k].to(value.dtype), call.dropout) @ value
        else:
            causal, grouped = call.causal and mask is None, query.shape[1] != key.shape[1]
            output = F.scaled_dot_product_attention(
                query, key, value, mask, call.dropout, causal, scale=call.scale, enable_gqa=grouped
            )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def attention_scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """q kᵀ * scale in float32. In fp16 the product is in float32 too, since a score can be past that range."""
    if q.dtype == torch.float16:
        with torch.autocast(q.device.type, enabled=False):
            return q.float() @ k.float().mT * scale
    return (q @ k.mT).float() * scale


def _blocks(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """For a CPU whose matrix products are faster than those inside its SDPA. It also skips more of a causal mask."""
    is_plain = not (call.softcap or call.dropout or call.sinks is not None)
    has_window = call.window is not None and call.window < call.max_k
    if (
        torch.compiler.is_compiling()
        or not is_plain
        or has_window
        or call.max_k not in _KEYS_FOR_BLOCKS
    ):
        return _sdpa(q, k, v, call)
    # In float32 at any precision, as SDPA's scores are.
    return _Blocks.apply(q.float(), k.float(), v.float(), call).to(q.dtype)


_BLOCK = 128  # queries
# With fewer, the calls cost too much; with more, the scores leave the cache.
_KEYS_FOR_BLOCKS = range(160, 4097)


def _each_block(
    q: Tensor, k: Tensor, call: AttentionCall
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Each block's place among the queries, the keys that it sees, its scaled queries, and their softmax.

    k is (kv_heads, K, dim). The heads that share their keys are folded into the rows: (kv_heads, rows, ...).
    """
    lengths = call.lengths or Lengths(call.cu_q.diff().tolist(), call.cu_k.diff().tolist())
    future = torch.full((_BLOCK, _BLOCK), -torch.inf, device=q.device).triu(1)
    first_query = first_key = 0
    for n_q, n_k in zip(lengths.queries, lengths.keys, strict=True):
        for start in range(0, n_q, _BLOCK):
            size = min(_BLOCK, n_q - start)
            seen = n_k - n_q + start + size if call.causal else n_k
            queries = slice(first_query + start, first_query + start + size)
            keys = slice(first_key, first_key + seen)
            scaled = _fold_heads(q[queries] * call.scale, len(k))
            scores = torch.bmm(scaled, k[:, keys].contiguous().mT)
            if call.causal:
                scores.view(len(k), size, -1, seen)[..., -size:].add_(future[:size, None, :size])
            yield queries, keys, scaled, torch.softmax(scores, -1, out=scores)
        first_query += n_q
        first_key += n_k


def _fold_heads(x: Tensor, kv_heads: int) -> Tensor:
    """(T, heads, dim) to (kv_heads, T * heads / kv_heads, dim)."""
    return x.unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous().flatten(1, 2)


def _unfold_heads(folded: Tensor, out: Tensor) -> None:
    by_group = out.unflatten(1, (len(folded), -1)).transpose(0, 1)
    by_group.copy_(folded.view(by_group.shape))


class _BlocksContext(torch.autograd.function.FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    call: AttentionCall


class _Blocks(torch.autograd.Function):
    """Attention as plain products, a block of queries at a time. The backward pass computes the softmax again."""

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(
        ctx: _BlocksContext, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.call = call
        k, v = k.transpose(0, 1), v.transpose(0, 1)
        output = q.new_empty(*q.shape[:2], v.shape[2])
        for queries, keys, _, softmax in _each_block(q, k, call):
            _unfold_heads(torch.bmm(softmax, v[:, keys].contiguous()), output[queries])
        return output

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: _BlocksContext, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v = ctx.saved_tensors
        k, v = k.transpose(0, 1), v.transpose(0, 1)
        d_q, d_k, d_v = q.new_empty(q.shape), torch.zeros_like(k), torch.zeros_like(v)
        for queries, keys, scaled, softmax in _each_block(q, k, ctx.call):
            d_output = _fold_heads(gradient[queries], len(k))
            d_v[:, keys].add_(torch.bmm(softmax.mT, d_output))
            d_scores = torch.bmm(d_output, v[:, keys].contiguous().mT)
            torch.ops.aten._softmax_backward_data.out(
                d_scores, softmax, -1, q.dtype, grad_input=d_scores
            )
            d_k[:, keys].add_(torch.bmm(d_scores.mT, scaled))
            _unfold_heads(torch.bmm(d_scores, k[:, keys].contiguous()), d_q[queries])
        return d_q.mul_(ctx.call.scale), d_k.transpose(0, 1), d_v.transpose(0, 1), None


# A kernel as one operator, which a compiled layer calls and does not look into. Its backward pass recomputes it.


def _opaque(kernel: str, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    seed = torch.randint(2**62, (), device=q.device) if call.dropout else None
    options = (call.causal, call.scale, call.window, call.softcap, call.dropout)
    return _kernel_op(
        q, k, v, call.sinks, call.cu_q, call.cu_k, seed, kernel, call.max_q, call.max_k, *options
    )


def _seeded_kernel(*operands: Any) -> Tensor:
    q, k, v, sinks, cu_q, cu_k, seed, kernel, max_q, max_k, *options = operands
    with torch.random.fork_rng([q.device] if q.is_cuda else [], enabled=seed is not None):
        if seed is not None:  # so that the backward pass draws the same dropout
            torch.manual_seed(int(seed))
        return _KERNELS[kernel](
            q, k, v, AttentionCall(cu_q, cu_k, max_q, max_k, None, *[*options, sinks])
        ).contiguous()


def _kernel_gradients(grad: Tensor, *operands: object) -> list[Tensor]:
    count = 3 if operands[3] is None else 4  # q, k, v and any sinks
    pull_back = torch.func.vjp(
        lambda *first: _seeded_kernel(*first, *operands[count:]), *operands[:count]
    )[1]
    return [x.contiguous() for x in pull_back(grad)]


def _keep_operands(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.options = inputs[7:]


def _operator(function: Callable[..., object], schema: str) -> torch.library.CustomOpDef:
    operands = (
        "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor cu_q, Tensor cu_k, Tensor? seed, "
    )
    operands += "str kernel, SymInt max_q, SymInt max_k, "
    operands += "bool causal, float scale, SymInt? window, float? softcap, float dropout"
    name = f"{_NAMESPACE}::{function.__name__}"
    return torch.library.custom_op(name, function, mutates_args=(), schema=schema.format(operands))


_kernel_op = _operator(_seeded_kernel, "({}) -> Tensor")
_kernel_op.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
_kernel_gradients_op = _operator(_kernel_gradients, "(Tensor grad, {}) -> Tensor[]")
_kernel_gradients_op.register_fake(
    lambda grad, *operands: [x.new_empty(x.shape) for x in operands[:4] if x is not None]
)
_kernel_op.register_autograd(
    lambda ctx, grad: (*_kernel_gradients_op(grad, *ctx.saved_tensors, *ctx.options), *[None] * 12)[
        :15
    ],
    setup_context=_keep_operands,
)


def _varlen(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """The flash attention that is built into torch."""
    operands = (
        q.contiguous(),
        k.contiguous(),
        v.contiguous(),
        call.cu_q,
        call.cu_k,
        call.max_q,
        call.max_k,
    )
    left = call.window - 1 if call.window else -1
    right = 0 if call.causal else left
    options = {"scale": call.scale, "window_size_left": left, "window_size_right": right}
    if call.sinks is not None:
        return _Sinks.apply(call.sinks, *operands, call.dropout, call.causal, options)
    if call.dropout:  # varlen_attn calls this operator, but leaves out its dropout
        return torch.ops.aten._flash_attention_forward(
            *operands, call.dropout, call.causal, False, **options
        )[0]
    return cast(
        Tensor,
        varlen.varlen_attn(*operands, scale=call.scale, window_size=(left, right), **_GROUPED),
    )


class _Sinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator. Told the new one, the stock backward kernel is right."""

    @staticmethod
    def forward(ctx: Any, sinks: Tensor, *operands: Any) -> Tensor:
        output, log_sum, *random, _ = torch.ops.aten._flash_attention_forward(
            *operands[:-1], False, **operands[-1]
        )
        with_sink = torch.logaddexp(log_sum, sinks[:, None])  # (heads, T)
        # A copy even in float32: compiling, torch 2.11 drops the gradient of a result that .to() returned unchanged.
        output = (output * (log_sum - with_sink).exp().T[..., None]).to(output.dtype, copy=True)
        ctx.save_for_backward(sinks, output, with_sink, *random, *operands[:5])
        ctx.settings = operands[5:]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, output, with_sink, seed, offset, q, k, v, cu_q, cu_k = ctx.saved_tensors
        operands = (
            grad.contiguous(),
            q,
            k,
            v,
            output,
            with_sink,
            cu_q,
            cu_k,
            *ctx.settings[:-1],
            seed,
            offset,
        )
        d_sinks = -((sinks[:, None] - with_sink).exp() * (grad.float() * output).sum(-1).T).sum(1)
        return (
            d_sinks,
            *torch.ops.aten._flash_attention_backward(*operands, **ctx.settings[-1]),
            *[None] * 7,
        )


# torch 2.11 takes grouped heads without being told.
_GROUPED: Inputs = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
)


def _efficient(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """torch's memory-efficient attention, which also runs in float32 and on GPUs as old as the T4."""
    if torch.compiler.is_compiling():  # torch can't trace its backward pass
        return _opaque("efficient", q, k, v, call)
    # Its backward pass puts a window in the wrong place.
    if call.window and call.window < call.max_k:
        return _sdpa(q, k, v, call)
    q, k, v = (_repeat_heads(x, q).contiguous()[None] for x in (q, k, v))
    # 2 aligns it bottom-right
    boundaries, mask = ((call.cu_q, call.cu_k, call.max_q, call.max_k), 2 * call.causal)
    outputs = torch.ops.aten._efficient_attention_forward(
        q, k, v, None, *boundaries, 0.0, mask, True, scale=call.scale
    )
    return outputs[0][0]


def _flash(package: str, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    options: Inputs = {"softmax_scale": call.scale, "causal": call.causal}
    if call.window:  # the versions spell "no window" differently, so leave that to their defaults
        options["window_size"] = (call.window - 1, 0 if call.causal else call.window - 1)
    if call.softcap:
        options["softcap"] = call.softcap
    if call.dropout:
        options["dropout_p"] = call.dropout
    output = sys.modules[package].flash_attn_varlen_func(
        q, k, v, cu_seqlens_q=call.cu_q, cu_seqlens_k=call.cu_k, max_seqlen_q=call.max_q, max_seqlen_k=call.max_k,
        **options,
    )  # fmt: skip
    return output[0] if isinstance(output, tuple) else output


def _flex(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """flex_attention, which has a softcap. Uncompiled, it would hold all T × K scores."""
    if torch.compiler.is_compiling():
        return _traced_flex(q, k, v, call)
    # If these private names are gone, the kernel fails its trial.
    for x in (q, k, v, call.cu_q, call.cu_k):
        torch._dynamo.maybe_mark_dynamic(x, 0)
    # Only those sizes vary.
    with torch._dynamo.config.patch(specialize_float=True, recompile_limit=64):
        return torch.compile(_traced_flex, fullgraph=True, dynamic=False)(q, k, v, call)


def _traced_flex(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    cap, mask = call.softcap, _block_mask(len(q), len(k), call)
    softcap = (lambda score, *_: torch.tanh(score / cap) * cap) if cap else None
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    output = flex_attention.flex_attention(
        q, k, v, softcap, mask, scale=call.scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


@torch.library.custom_op(f"{_NAMESPACE}::key_ranges", mutates_args=())
def _key_ranges(
    cu_q: Tensor, cu_k: Tensor, queries: int, padded: int, causal: bool, window: int
) -> list[Tensor]:
    """The first and last key that each query sees, (padded,). An operator, or Inductor would try to fuse it."""
    query = torch.arange(padded, device=cu_q.device).clamp(max=queries - 1)
    example = torch.searchsorted(cu_q, query, right=True)  # counted from 1
    first, last = cu_k[example - 1], cu_k[example] - 1
    own = last - (cu_q[example] - 1 - query)
    if window:
        first, last = first.maximum(own - window + 1), last.minimum(own + window - 1)
    return [first.int(), (own if causal else last).int()]


_key_ranges.register_fake(
    lambda cu_q, cu_k, queries, padded, *_: [cu_q.new_empty(padded).int() for _ in range(2)]
)


def _block_mask(
    queries: int, keys: int, call: AttentionCall, size: int = 128
) -> flex_attention.BlockMask:
    """Each query sees one run of keys, so the blocks to visit follow from the boundaries, with no T × K mask."""
    padded = (queries + size - 1) // size * size
    first, last = _key_ranges(call.cu_q, call.cu_k, queries, padded, call.causal, call.window or 0)
    start, stop = first.view(-1, size)[:, 0] // size, last.view(-1, size)[:, -1] // size + 1
    key_blocks = (keys + size - 1) // size
    # Only each row's first stop - start are read.
    visited = (start[:, None] + torch.arange(key_blocks, device=start.device)) % key_blocks
    return flex_attention.BlockMask.from_kv_blocks(
        (stop - start).int()[None, None], visited.int()[None, None], BLOCK_SIZE=size, seq_lengths=(queries, keys),
        mask_mod=lambda batch, head, i, j: (first[i] <= j) & (j <= last[i]),
    )  # fmt: skip


def _repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


_KERNELS: dict[str, Callable[[Tensor, Tensor, Tensor, AttentionCall], Tensor]] = {  # best first
    "flash_attn_interface": functools.partial(_flash, "flash_attn_interface"),  # flash-attn 3
    "flash_attn": functools.partial(_flash, "flash_attn"),
    "varlen": _varlen,
    "efficient": _efficient,
    "flex": _flex,
    # flash-attn 4 can't be traced, and a layer that is compiled in pieces loses more than the kernel gains.
    "flash_attn.cute": torch.compiler.disable(functools.partial(_flash, "flash_attn.cute")),
    "blocks": _blocks,
    "sdpa": _sdpa,
}
_PLAIN = ("blocks", "sdpa")  # made of torch's ordinary operators
_FEATURES = ("softcap", "dropout", "sinks")
# The other fused kernels lack sinks and dropout. On packed examples, efficient's two passes would draw differently.
_LACKING = {"flash_attn": "sinks", "varlen": "softcap", "efficient": "softcap sinks dropout"}
_NO_FLASH = "flash-attn is not installed (pip install flash-attn --no-build-isolation)"


def run_kernel(name: str, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    if name in _PLAIN or q.shape[2] == v.shape[2]:
        return _KERNELS[name](q, k, v, call)
    # The fused kernels take one head size, and zeros change no product.
    size = max(q.shape[2], v.shape[2])
    padded = [F.pad(x, (0, size - x.shape[2])) for x in (q, k, v)]
    return _KERNELS[name](padded[0], padded[1], padded[2], call)[..., : v.shape[2]]


def _runs_on(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda":
        return False
    if not name.startswith(("flash", "varlen")):
        return True
    generation = torch.cuda.get_device_capability(device)[0]
    # On a GPU that it was not built for, flash-attn 3 ends the process, so no trial could tell.
    newest = 9 if name == "flash_attn_interface" else generation
    return dtype in (torch.float16, torch.bfloat16) and 8 <= generation <= newest


@functools.cache
def _choose_kernel(
    asked: str, device: torch.device, dtype: torch.dtype, qk_dim: int, v_dim: int, *needs: str
) -> str:
    """The best kernel that has what the model needs, and passes its trial."""
    if asked == "blocks" and device.type != "cpu":
        raise ValueError("The blocks attention kernel can't be used: it is for a CPU.")
    if asked in _PLAIN:
        return asked
    wanted = [
        name
        for name in _KERNELS
        if name not in _PLAIN and (asked == "auto" or name.startswith(asked))
    ]
    names, problems = [name for name in wanted if _runs_on(name, device, dtype)], list[str]()
    if not names and asked == "auto":
        return "sdpa"
    if not names:
        more = " from Ampere on, and bf16 or fp16" if asked in ("flash", "varlen") else ""
        raise ValueError(
            f"The {asked} attention kernel can't be used: it needs a CUDA device{more}."
        )
    for name in names:
        if lacks := [need for need in needs if need in _LACKING.get(name, "sinks dropout")]:
            problems += (
                []
                if name.startswith("flash") and asked == "auto"
                else [f"{name} has no {lacks[0]}"]
            )
        elif not (problem := _trial(name, device, dtype, qk_dim, v_dim, needs)):
            return name
        elif problem == _NO_FLASH or asked != "auto":
            problems.append(problem)
        else:
            _log.warning(f"note: not using the {name} attention kernel: {problem}.")
    reasons = "; ".join(dict.fromkeys(problems))
    if asked != "auto":
        raise ValueError(f"The {asked} attention kernel can't be used: {reasons}.")
    _log.warning(
        f"note: attention runs example by example, which is slow. No fused kernel fits: {reasons}."
    )
    return "sdpa"


@torch.compiler.assume_constant_result  # chosen while a layer is traced, and no part of its graph
def kernel_for(
    asked: str, device: torch.device, dtype: torch.dtype, qk_dim: int, v_dim: int, *uses: bool
) -> str:
    return _choose_kernel(asked, device, dtype, qk_dim, v_dim, *itertools.compress(_FEATURES, uses))


def _trial(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    qk_dim: int,
    v_dim: int,
    needs: Sequence[str],
) -> str:
    """What goes wrong when the kernel runs beside SDPA on a small case, or nothing."""
    random = torch.Generator().manual_seed(0)
    # The second example shares a prefix.
    cu_q, cu_k = (torch.tensor([0, 150, 180]), torch.tensor([0, 150, 290]))
    call = AttentionCall(
        cu_q.int().to(device),
        cu_k.int().to(device),
        150,
        150,
        None,
        True,
        qk_dim**-0.5,
        None,
        None,
        0.0,
    )
    call.softcap = 2.0 if "softcap" in needs else None
    try:
        if name.startswith("flash") and not hasattr(
            importlib.import_module(name), "flash_attn_varlen_func"
        ):
            return _NO_FLASH  # version 4 alone leaves flash_attn empty
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            # Unseen by activation checkpointing.
            torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            shapes = [(180, 4, qk_dim), (290, 2, qk_dim), (290, 2, v_dim)]
            leaves = [
                torch.randn(shape, generator=random).to(device, dtype).requires_grad_()
                for shape in shapes
            ]
            q, k, v = leaves
            if "sinks" in needs:
                call.sinks = torch.arange(4.0, device=device, requires_grad=True)
                leaves.append(call.sinks)
            outputs = run_kernel(name, q, k, v, call), _sdpa(q, k, v, call)
            gradients = [torch.autograd.grad(output.sin().sum(), leaves) for output in outputs]
            for fast, plain in [outputs, *zip(*gradients, strict=True)]:
                if not (fast - plain).norm() < 0.05 * plain.norm():
                    return "its result differs from SDPA's"
            if "dropout" in needs:
                run_kernel(name, q, k, v, replace(call, dropout=0.1)).sum().backward()
    except Exception as error:  # a compiled extension can fail in any way
        if isinstance(error, ModuleNotFoundError) and name.startswith(error.name or "?"):
            return _NO_FLASH
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return ""


# ---------------------------------------------------------------- the override

_HEAD_SIZES = ("qk_head_dim", "head_dim", "head_size", "attention_head_size")
_NO_CACHE = 'Packed attention has no KV cache. Before generating, call model.set_attn_implementation("sdpa").'


@dataclass
class Bounds:
    """What attention gets for a mask. As an argument of each layer, it is there again when the layer is recomputed."""

    cu_q: Tensor
    cu_k: Tensor
    max_q: int
    max_k: int
    lengths: Lengths | None
    key_index: Tensor | None
    positions: Tensor | None  # (1, T)
    window: int | None = None
    in_chunks: "Bounds | None" = None  # for layers that attend within chunks

    # Gemma 4 cuts its masks to the logits that it keeps
    def __getitem__(self, index: tuple[slice, ...]) -> "Bounds":
        if any(part.start or part.stop for part in index):
            raise ValueError("Packed attention computes every token. Leave out logits_to_keep.")
        return self


def _hand_over(module: PreTrainedModel, args: tuple, kwargs: Inputs) -> tuple[tuple, Inputs] | None:
    """Move the boundaries to the mask, which every model passes on. Some drop their other arguments."""
    kwargs = dict(_by_name(module, args, kwargs))
    if module.config._attn_implementation != "packed" or kwargs.get("attention_mask") is not None:
        return None
    tokens = kwargs["inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"]
    names = (
        "cu_seq_lens_q",
        "cu_seq_lens_k",
        "max_length_q",
        "max_length_k",
        "host_lengths",
        "key_index",
    )
    cu_q, cu_k, max_q, max_k, lengths, key_index = (kwargs.pop(name, None) for name in names)
    positions = kwargs.get("position_ids")
    if cu_q is None:  # an example starts with each row, and wherever the positions restart
        starts = (torch.arange(tokens.shape[1], device=tokens.device) == 0).repeat(len(tokens), 1)
        starts[:, 1:] = False if positions is None else positions.diff() < 1
        _, cu_q, max_q = _, cu_k, max_k = get_unpad_data(starts.cumsum(1))
    # transformers reads a mask of two or four dimensions, or with none the positions, and waits for the device.
    mask: Any = torch.ones(1, 1, 1, 1, tokens.shape[1], dtype=torch.bool, device=tokens.device)
    mask.bounds = Bounds(cu_q, cu_k, int(max_q), int(max_k), lengths, key_index, positions)
    return (), kwargs | {"attention_mask": mask}


def _mask(
    attention_mask: Any, config: PreTrainedConfig, local_size: int | None = None, **rest: object
) -> Bounds | None:
    """transformers' mask function. It is told each kind of layer's window or chunk, which attention may not be."""
    bounds: Bounds | None = getattr(attention_mask, "bounds", None)
    if bounds is None or not local_size:
        return bounds
    if local_size == getattr(config, "attention_chunk_size", None):
        return bounds.in_chunks
    # That kind counts from 0.
    return replace(bounds, window=local_size + ("allow_is_bidirectional_skip" in rest))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """transformers' attention function: (B, heads, L, dim) in, (B, L, heads, dim) out."""
    if query.shape[2] != key.shape[2]:
        raise ValueError(_NO_CACHE)
    bounds = cast(Bounds, attention_mask)  # perhaps the class of another copy of this file
    if not hasattr(bounds, "cu_q"):
        raise ValueError("This model's attention is given a mask of its own, or none.")
    for name, x in kwargs.items():
        # A bias, or a choice of keys.
        if isinstance(x, Tensor) and x.dim() > 2 and name != "position_ids":
            raise ValueError(f"Packed attention does not know the argument {name}.")
    size, _, length, head_dim = query.shape
    device = query.device
    # Under autocast the rotary embedding leaves q and k in float32.
    dtype = (
        torch.get_autocast_dtype(device.type)
        if torch.is_autocast_enabled(device.type)
        else value.dtype
    )
    if mend := getattr(module, "mend_query", None):
        query = mend(query, bounds.positions)
    q, k, v = (x.transpose(1, 2).flatten(0, 1).to(dtype) for x in (query, key, value))
    sinks = None if kwargs.get("s_aux") is None else kwargs["s_aux"].float()
    # From all heads of some tokens, to some heads of all.
    if split := getattr(module, "split_rows", None):
        q, k, v, sinks = split.by_heads(q, k, v, sinks)
    if bounds.key_index is not None:
        k, v = k.index_select(0, bounds.key_index), v.index_select(0, bounds.key_index)

    call = AttentionCall(
        bounds.cu_q, bounds.cu_k, int(bounds.max_q), int(bounds.max_k), bounds.lengths,
        causal=bool(getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]),
        scale=kwargs.get("scaling") or head_dim**-0.5,
        window=bounds.window,
        softcap=kwargs.get("softcap"),
        dropout=kwargs.get("dropout", 0.0),
        sinks=sinks,
    )  # fmt: skip
    uses = bool(call.softcap), bool(call.dropout), call.sinks is not None
    kernel = kernel_for(str(module.packed_kernel), device, dtype, head_dim, v.shape[2], *uses)
    output = run_kernel(kernel, q, k, v, call)
    return (split.by_tokens(output, query.shape[1]) if split else output).unflatten(
        0, (size, length)
    ), None


def why_not_packable(config: PreTrainedConfig, max_length: int | None = None) -> str | None:
    """Why packing examples of up to max_length tokens could change this model's results; None if it can't."""
    if (
        type(config).__module__.startswith("transformers.")
        and config.model_type not in EXACT_FAMILIES
    ):
        return f"{config.model_type} is not among the families known to pack exactly"
    return inexact_settings(config, max_length)


def inexact_settings(config: PreTrainedConfig, max_length: int | None) -> str | None:
    """What rules packing out in any family."""
    if not type(config).__module__.startswith("transformers."):
        return "its code is not transformers' own"
    config = config.get_text_config()
    if getattr(config, "alibi", False):
        return "ALiBi takes its positions from the attention mask"
    two_way = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if two_way or getattr(config, "add_cross_attention", False):
        return "it builds attention masks of its own"
    if config.model_type == "falcon":
        module = importlib.import_module("transformers.models.falcon.modeling_falcon")
        if not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
            return "this version of transformers has no way to replace Falcon's attention"
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (
        [ropes] if "rope_type" in ropes else [x for x in ropes.values() if isinstance(x, dict)]
    ):
        limit = getattr(config, "max_position_embeddings", 0)
        limit = (
            rope.get("original_max_position_embeddings", limit)
            if rope["rope_type"] == "longrope"
            else limit
        )
        if rope["rope_type"] in ("longrope", "dynamic") and (
            max_length is None or max_length > limit
        ):
            return f"with {rope['rope_type']} positions, one example over {limit} tokens would change the others"
    return None


def enable_packing(
    model: nn.Module,
    kernel: str = "auto",
    *,
    max_length: int | None = None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> str:
    """Give the model packed attention, or raise ValueError if that would not be exact.

    kernel is "auto", "flash", "varlen", "efficient", "flex", "blocks" or "sdpa". Returns the one that training will
    use on the given device and dtype, which default to the model's own.
    """
    inner: PreTrainedModel = getattr(model, "get_base_model", lambda: model)()  # peft
    if reason := why_not_packable(inner.config, max_length):
        raise ValueError(f"This model can't be packed exactly: {reason}.")
    return install(inner, kernel, device or inner.device, dtype or inner.dtype)


def install(model: PreTrainedModel, kernel: str, device: torch.device, dtype: torch.dtype) -> str:
    """enable_packing(), for a caller that has its own evidence that this is exact."""
    if kernel not in (
        choices := ("auto", "flash", "varlen", "efficient", "flex", "blocks", "sdpa")
    ):
        raise ValueError(
            f"There is no attention kernel {kernel!r}; choose from {', '.join(choices)}."
        )
    config, chosen = model.config.get_text_config(), set()
    names = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
    dropout = any(getattr(config, name, 0.0) for name in names)
    for module in model.modules():
        qk_dim = next(filter(None, map(vars(module).get, _HEAD_SIZES)), None)
        if (
            qk_dim
            and hasattr(module, "is_causal")
            and type(getattr(module, "config", config)) is type(config)
        ):
            softcap, sinks = (
                getattr(module, "attn_logit_softcapping", None),
                getattr(module, "sinks", None),
            )
            sizes = qk_dim, getattr(module, "v_head_dim", qk_dim)
            chosen.add(
                kernel_for(kernel, device, dtype, *sizes, bool(softcap), dropout, sinks is not None)
            )

    if not hasattr(model, "packed_kernel"):
        model.register_forward_pre_hook(_separate_labels, with_kwargs=True)
        model.base_model.register_forward_pre_hook(_unpad_inputs, with_kwargs=True)
        model.base_model.register_forward_hook(_repad_outputs, with_kwargs=True)
        for module in dict.fromkeys([model, model.base_model]):  # peft skips the hooks of the first
            module.register_forward_pre_hook(_hand_over, with_kwargs=True)
    for module in model.modules():
        if module is model or hasattr(module, "is_causal") or "Attention" in type(module).__name__:
            module.packed_kernel = kernel
    AttentionInterface.register("packed", _attention)
    AttentionMaskInterface.register("packed", _mask)
    use_attention(model, "packed")
    model.attention_breaks_graphs = "flash_attn.cute" in chosen
    # The slowest, if layers differ.
    return max(chosen, key=list(_KERNELS).index, default="sdpa").partition("_")[0]


def use_attention(model: PreTrainedModel, name: str) -> None:
    """set_attn_implementation() for the text alone. A wrapper's towers keep their own."""
    for config in (model.config, model.config.get_text_config()):
        config._attn_implementation_internal = name
