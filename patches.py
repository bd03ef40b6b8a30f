"""Exact packing for transformers models: a collator, an attention override and numbered masks.

This file imports nothing of the project, so it can be copied alone:

    enable_packing(model)
    batch = PackingCollator()([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    model(**batch).loss.backward()          # as if each example had run alone
    model.set_attn_implementation("sdpa")   # stock attention again, for generate()

A patched model also takes a padded batch whose attention_mask numbers the examples of each row.

The parts, in the order of the file:

1. The collator lays examples end to end, and records their boundaries.
2. Hooks turn a padded batch into that form before the layers, and back after them.
3. The kernels compute attention within each example.
4. The fastest kernel that agrees with SDPA on a small trial is chosen.
5. The override carries the boundaries from the model's arguments to the kernel.
6. enable_packing() checks that a model packs exactly, and installs the hooks and the override.

In shapes, B is a batch's rows and L their length. T counts the tokens that are computed (the
queries) and K the tokens of all examples (the keys). They are equal unless a prefix is shared.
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

Inputs = dict[str, Any]  # a model's keyword arguments

# The model types that this file packs by itself. Each is tested against stock eager attention, with
# windows and softcaps small enough to matter. A probe of the real model can't replace the list: it
# is too short to reach a window, and would pass a model that ignores one.
EXACT_FAMILIES = frozenset({
    "cohere", "falcon", "gemma", "gemma2", "gemma3_text", "glm", "glm4", "gpt2", "gpt_bigcode",
    "gpt_neox", "llama", "mistral", "mixtral", "phi", "phi3", "qwen2", "qwen3", "roberta",
    "starcoder2",
})  # fmt: skip

_IGNORE_INDEX = -100  # the label of a token that has no loss
# A caller may give image tokens ids from here on. A shared prefix never ends in a run of them.
FIRST_IMAGE_ID = 2**62
# The namespace of the custom operators below. Two copies of this file each get their own.
_NAMESPACE = __name__.replace(".", "_")
_NO_CACHE = (
    "Packed attention has no KV cache. "
    'Before generating, call model.set_attn_implementation("sdpa").'
)
_log = logging.getLogger("packtrain")


# ---------------------------------------------------------------- the collator


@dataclass
class Lengths:
    """Each example's query and key count, on the host, so that a loop never waits for the GPU."""

    queries: list[int]
    keys: list[int]


@dataclass
class PackingCollator:
    """Lays rows end to end as one sequence, without padding.

    A row has `input_ids`, and may have unshifted `labels` and the `seq_lengths` of its examples.
    With T tokens to compute and K tokens in the examples, the batch has `input_ids` and
    `position_ids` (1, T), `labels` (1, K), and the boundaries under transformers' names.

    T equals K unless a prefix is shared. Then the examples are reordered, `key_index` (K,) says
    where each of their tokens is computed, and it is `logits[:, key_index]` that lines up with
    `labels`. Sharing is exact only for causal attention without dropout.
    """

    block_diag_attn: bool = True  # False makes each row one sequence
    share_prefixes: bool = False
    first_position: int = 0  # RoBERTa counts from pad_token_id + 1

    def __call__(self, rows: Sequence[Mapping[str, ArrayLike]]) -> Inputs:
        examples = [example for row in rows for example in _split_row(row, self.block_diag_attn)]
        shared_lengths = [0] * len(examples)
        if self.share_prefixes:
            order, shared_lengths = sort_by_prefix([ids for ids, _ in examples])
            examples = [examples[i] for i in order]

        tokens, positions, key_indices = [], [], []
        key_index = np.empty(0, np.int64)
        computed = 0
        for (ids, _), shared in zip(examples, shared_lengths, strict=True):
            tokens.append(ids[shared:])
            positions.append(self.first_position + np.arange(shared, len(ids)))
            # The keys of a shared prefix are the previous example's.
            own_keys = computed + np.arange(len(ids) - shared)
            key_index = np.concatenate([key_index[:shared], own_keys])
            key_indices.append(key_index)
            computed += len(own_keys)

        lengths = Lengths(queries=list(map(len, tokens)), keys=list(map(len, key_indices)))
        batch = {
            "input_ids": _concatenate(tokens)[None],
            "position_ids": _concatenate(positions)[None],
            "labels": _concatenate([labels for _, labels in examples])[None],
            "cu_seq_lens_q": cu_seqlens_of(torch.tensor(lengths.queries)),
            "cu_seq_lens_k": cu_seqlens_of(torch.tensor(lengths.keys)),
            "max_length_q": max(lengths.queries),
            "max_length_k": max(lengths.keys),
            "host_lengths": lengths,
            "use_cache": False,
        }
        if lengths.queries != lengths.keys:
            batch["key_index"] = _concatenate(key_indices)
        return batch


def _split_row(row: Mapping[str, ArrayLike], separate: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """The (input_ids, labels) of each example in a row. Unless `separate`, the row is just one."""
    ids = np.asarray(row["input_ids"], dtype=np.int64)
    given_labels = ids if row.get("labels") is None else row["labels"]
    labels = np.asarray(given_labels).astype(np.int64)  # a copy, since it is changed below
    if separate and row.get("seq_lengths") is not None:
        lengths = np.asarray(row["seq_lengths"])
    else:
        lengths = np.asarray([len(ids)])
    if len(labels) != len(ids) or lengths.sum() != len(ids) or (lengths < 1).any():
        raise ValueError(
            f"A row has {len(ids)} tokens, {len(labels)} labels and seq_lengths {lengths.tolist()}."
        )
    starts = np.cumsum(lengths) - lengths
    labels[starts] = _IGNORE_INDEX  # or the example before would be taught to predict it
    return list(zip(np.split(ids, starts[1:]), np.split(labels, starts[1:]), strict=True))


def sort_by_prefix(sequences: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """The sequences' sorted order, and how many tokens each then shares with the one before it.

    In that order, no earlier sequence offers a longer common prefix than the previous one.
    """
    # Big-endian bytes sort as the ids do.
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u8").tobytes())
    shared = [_shared_length(sequences[i], sequences[j]) for i, j in itertools.pairwise(order)]
    return order, [0, *shared]


def _shared_length(previous: np.ndarray, ids: np.ndarray) -> int:
    """How many tokens at the start of `ids` to take from `previous` instead of computing them."""
    limit = min(len(previous), len(ids) - 1)  # one stays, so that no kernel meets an empty query
    differences = np.flatnonzero(previous[:limit] != ids[:limit])
    common = int(differences[0]) if len(differences) else limit
    if common and ids[common - 1] >= FIRST_IMAGE_ID:
        following = np.r_[previous[common : common + 1], ids[common]]
        if following.max() >= FIRST_IMAGE_ID:  # an image's tokens may see those that follow them
            text = np.flatnonzero(ids[:common] < FIRST_IMAGE_ID)
            common = int(text[-1]) + 1 if len(text) else 0
    worthwhile = max(4, len(ids) // 32)  # less would not pay for gathering the keys
    return common if common >= worthwhile else 0


def _concatenate(parts: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))


def cu_seqlens_of(lengths: Tensor) -> Tensor:
    """The boundaries (cu_seqlens) of examples with these lengths: [3, 1] gives [0, 3, 4]."""
    return F.pad(lengths.cumsum(0), (1, 0)).int()


# ---------------------------------------------------------------- numbered masks

_PER_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "token_type_ids")


def get_seqlens_in_batch(mask: Tensor) -> Tensor:
    """The examples' lengths in a numbered mask, where 0 is padding.

    [[1, 1, 1, 2, 0], [1, 2, 2, 2, 2]] gives [3, 1, 1, 4].
    """
    rows = torch.arange(len(mask), device=mask.device)[:, None]
    examples = mask.long() * len(mask) + rows  # (B, L), never the same number in two rows
    _, lengths = torch.unique_consecutive(examples[mask != 0], return_counts=True)
    return lengths.int()


def get_unpad_data(mask: Tensor) -> tuple[Tensor, Tensor, int]:
    """The flat indices of the real tokens, the examples' cu_seqlens, and the longest length."""
    lengths = get_seqlens_in_batch(mask)
    indices = mask.flatten().nonzero().flatten()
    longest = int(lengths.max()) if len(lengths) else 0
    return indices, cu_seqlens_of(lengths), longest


def _is_padded(model: PreTrainedModel, kwargs: Inputs) -> bool:
    """Whether packed attention is on, and the mask is the caller's and not _bounds_into_mask's."""
    if model.config._attn_implementation != "packed":
        return False
    mask = kwargs.get("attention_mask")
    return isinstance(mask, Tensor) and not hasattr(mask, "bounds")


def _as_keywords(module: nn.Module, args: tuple, kwargs: Inputs) -> Inputs:
    """All arguments of a forward call, by name."""
    if not args:
        return kwargs
    names = inspect.signature(module.forward).parameters
    return dict(zip(names, args, strict=False)) | kwargs


def _restarts(positions: Tensor, mask: Tensor) -> Tensor:
    """(B, L): True where the positions start again, which begins a new example."""
    real = mask != 0  # positions on padding are arbitrary
    return F.pad((positions.diff() < 1) & real[:, 1:] & real[:, :-1], (1, 0))


def _unpad_inputs(
    model: PreTrainedModel, args: tuple, kwargs: Inputs
) -> tuple[tuple, Inputs] | None:
    """A hook before the layers: turn a padded batch (B, L) into one sequence (1, T)."""
    kwargs = _as_keywords(model, args, kwargs)
    if not _is_padded(model, kwargs):
        return None
    mask = kwargs["attention_mask"]
    if mask.dim() != 2:
        raise ValueError("Packed attention takes a (batch, length) attention_mask, or none.")
    if kwargs.get("cu_seq_lens_q") is not None:
        raise ValueError(
            "Give packed attention either an attention_mask or cu_seq_lens_q, not both."
        )
    per_token = {name: kwargs[name] for name in _PER_TOKEN_INPUTS if kwargs.get(name) is not None}
    if any(tensor.shape[1] != mask.shape[1] for tensor in per_token.values()):
        raise ValueError(_NO_CACHE)

    if kwargs.get("position_ids") is not None:
        # A position that restarts ends an example, whatever the mask says. Renumber from there on.
        restarts_so_far = _restarts(kwargs["position_ids"], mask).cumsum(1)
        mask = mask.long() + (mask != 0) * (mask.max() + 1) * restarts_so_far
    indices, cu_seqlens, longest = get_unpad_data(mask)

    first_position = model.config.pad_token_id + 1 if model.config.model_type == "roberta" else 0
    example_starts = cu_seqlens[:-1].repeat_interleave(cu_seqlens.diff())  # (T,)
    positions = first_position + torch.arange(len(indices), device=mask.device) - example_starts
    packed = {
        "attention_mask": None,
        "use_cache": False,
        "unpadded": (indices, mask.shape),  # for _repad_outputs
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": longest,
        "max_length_k": longest,
        "position_ids": positions[None],
    }
    for name, tensor in per_token.items():
        packed[name] = tensor.flatten(0, 1)[indices][None]
    return (), kwargs | packed


def _repad_outputs(
    model: PreTrainedModel, args: tuple, kwargs: Inputs, output: ModelOutput
) -> ModelOutput | None:
    """A hook after the layers: turn (1, T, d) back into (B, L, d), with zeros on the padding."""
    if "unpadded" not in kwargs:
        return None
    indices, shape = kwargs["unpadded"]

    def repad(hidden: Tensor) -> Tensor:
        zeros = hidden.new_zeros(shape.numel(), hidden.shape[-1])
        return zeros.index_copy(0, indices, hidden[0]).view(*shape, -1)

    output["last_hidden_state"] = repad(output["last_hidden_state"])
    if output.get("hidden_states"):
        output["hidden_states"] = tuple(map(repad, output["hidden_states"]))
    return output


def _separate_labels(
    model: PreTrainedModel, args: tuple, kwargs: Inputs
) -> tuple[tuple, Inputs] | None:
    """A hook on a padded batch: ignore the labels that padding or another example would predict."""
    if not _is_padded(model, kwargs) or kwargs.get("labels") is None:
        return None
    if model.config.model_type == "roberta":  # each token predicts its own label
        return None
    mask = kwargs["attention_mask"].long()
    previous = F.pad(mask, (1, 0))[:, :-1]
    ignored = (mask == 0) | (mask != previous)
    if kwargs.get("position_ids") is not None:
        ignored |= _restarts(kwargs["position_ids"], mask)
    return args, kwargs | {"labels": kwargs["labels"].masked_fill(ignored, _IGNORE_INDEX)}


# ---------------------------------------------------------------- kernels
# Each takes q (T, heads, dim) and k, v (K, kv_heads, dim), and returns (T, heads, dim). Where an
# example has fewer queries than keys, the queries are its last tokens: causality is aligned
# bottom-right.


@dataclass
class Spans:
    """Some of the queries, in sequences of their own, which a second call of the kernel attends."""

    queries: Tensor  # their places among the T queries
    keys: Tensor  # the places of their keys among the K keys
    cu_q: Tensor  # the rest is as in AttentionCall
    cu_k: Tensor
    max_q: int
    max_k: int
    lengths: Lengths
    causal: bool


@dataclass
class AttentionCall:
    """All that a kernel needs besides q, k and v."""

    cu_q: Tensor  # (examples + 1,) in int32: the examples' boundaries among the queries
    cu_k: Tensor  # and among the keys
    max_q: int  # the most queries in one example
    max_k: int
    lengths: Lengths | None  # if the host has them
    causal: bool
    scale: float
    window: int | None  # a token sees itself and window - 1 neighbours
    softcap: float | None
    dropout: float
    sinks: Tensor | None = None  # (heads,): the score of one more key, whose value is zero
    two_way: tuple[Spans, ...] = ()  # queries that also see ahead. run_kernel() sees to them


def _host_lengths(call: AttentionCall) -> Lengths:
    """The examples' lengths. If the call has none, this waits for the device."""
    return call.lengths or Lengths(call.cu_q.diff().tolist(), call.cu_k.diff().tolist())


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeat grouped keys or values: (K, kv_heads, dim) becomes (K, heads, dim)."""
    if tensor.shape[1] == heads:
        return tensor
    return tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


# ---------------------------------------------------------------- kernels: SDPA

# On a CPU, neighbours of one length run as a batch, up to this many keys. A batch of longer ones
# would only take more memory.
_MAX_BATCHED_KEYS = 256


def _sdpa(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """Attend example by example. This runs anywhere, and the other kernels are tried against it."""
    # Traced, the loop would compile again for each count of examples.
    if torch.compiler.is_compiling():
        return _opaque("sdpa", q, k, v, call)
    # SDPA has no softcap, no sinks, and on MPS no dropout.
    eager = call.softcap or call.sinks is not None or (call.dropout and q.is_mps)
    attend = _eager_batch if eager else _sdpa_batch
    if eager or not q.is_cpu:  # on a GPU, SDPA with grouped heads may drop to its slowest kernel
        k = _repeat_heads(k, q.shape[1])
        v = _repeat_heads(v, q.shape[1])

    batch_sizes, totals = _batch_neighbours(_host_lengths(call), q.is_cpu)
    batches = zip(q.split(totals.queries), k.split(totals.keys), v.split(totals.keys), strict=True)
    outputs = []
    for batch_size, parts in zip(batch_sizes, batches, strict=True):
        # Each becomes (B, heads, length, dim).
        query, key, value = (part.unflatten(0, (batch_size, -1)).transpose(1, 2) for part in parts)
        output = attend(query, key, value, call)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _batch_neighbours(lengths: Lengths, on_cpu: bool) -> tuple[list[int], Lengths]:
    """Group the examples into batches. Returns each one's size, and its total queries and keys."""
    batch_sizes = []
    totals = Lengths([], [])
    examples = zip(lengths.queries, lengths.keys, strict=True)
    for (n_q, n_k), neighbours in itertools.groupby(examples):
        count = len(list(neighbours))
        batch_size = count if on_cpu and n_k <= _MAX_BATCHED_KEYS else 1
        for _ in range(count // batch_size):
            batch_sizes.append(batch_size)
            totals.queries.append(batch_size * n_q)
            totals.keys.append(batch_size * n_k)
    return batch_sizes, totals


def _sdpa_batch(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """Attention by SDPA over examples of one length, (B, heads, length, dim)."""
    n_q, n_k = query.shape[2], key.shape[2]
    mask = None
    # SDPA's is_causal has no window, and is aligned top-left.
    if (call.window and call.window < n_k) or (call.causal and n_q != n_k):
        mask = _visible_keys(n_q, n_k, call, query.device)
    is_causal = call.causal and mask is None
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, mask, call.dropout, is_causal, scale=call.scale, enable_gqa=grouped
    )


def _eager_batch(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    """The same as _sdpa_batch, written out, so that it can have a softcap and sinks."""
    batch_size, _, n_q, _ = query.shape
    n_k = key.shape[2]
    scores = attention_scores(query, key, call.scale)  # (B, heads, n_q, n_k)
    if call.softcap:
        scores = torch.tanh(scores / call.softcap) * call.softcap
    scores = scores.masked_fill(~_visible_keys(n_q, n_k, call, query.device), -torch.inf)
    if call.sinks is not None:
        sinks = call.sinks.view(1, -1, 1, 1).expand(batch_size, -1, n_q, 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., :n_k].to(value.dtype)
    return F.dropout(weights, call.dropout) @ value


def _visible_keys(n_q: int, n_k: int, call: AttentionCall, device: torch.device) -> Tensor:
    """One example's mask, (n_q, n_k): True where the query sees the key."""
    diagonal = n_k - n_q  # query i is key i + diagonal
    has_window = call.window and call.window < n_k
    reach = (call.window or n_k) - 1
    mask = torch.ones(n_q, n_k, dtype=torch.bool, device=device)
    mask = mask.tril(diagonal if call.causal else diagonal + reach)
    return mask.triu(diagonal - reach) if has_window else mask


def attention_scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """q kᵀ * scale, in float32."""
    if q.dtype == torch.float16:  # a score can be past fp16's range, so multiply in float32 too
        with torch.autocast(q.device.type, enabled=False):
            return q.float() @ k.float().mT * scale
    return (q @ k.mT).float() * scale


# ---------------------------------------------------------------- kernels: blocks, for a CPU

_BLOCK = 128  # queries
# With fewer keys, the calls cost too much; with more, the scores leave the cache.
_KEYS_FOR_BLOCKS = range(160, 4097)


def _blocks(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """Attention for a CPU whose matrix products are faster than those inside its SDPA.

    It also skips more of a causal mask. What it can't do, or can't do faster, is left to _sdpa.
    """
    if torch.compiler.is_compiling():
        return _sdpa(q, k, v, call)
    has_extras = call.softcap or call.dropout or call.sinks is not None
    has_window = call.window is not None and call.window < call.max_k
    if has_extras or has_window or call.max_k not in _KEYS_FOR_BLOCKS:
        return _sdpa(q, k, v, call)
    # In float32 at any precision, as SDPA's scores are.
    return _Blocks.apply(q.float(), k.float(), v.float(), call).to(q.dtype)


class _BlocksContext(torch.autograd.function.FunctionCtx):
    """What _Blocks keeps for its backward pass, declared for type checkers."""

    saved_tensors: tuple[Tensor, ...]
    call: AttentionCall


class _Blocks(torch.autograd.Function):
    """Attention as plain products, a block of queries at a time. The softmax is not kept."""

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def forward(
        ctx: _BlocksContext, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.call = call
        k, v = k.transpose(0, 1), v.transpose(0, 1)  # (kv_heads, K, dim)
        output = q.new_empty(*q.shape[:2], v.shape[2])
        for queries, keys, _, softmax in _each_block(q, k, call):
            _unfold_heads(torch.bmm(softmax, v[:, keys].contiguous()), out=output[queries])
        return output

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: _BlocksContext, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v = ctx.saved_tensors
        k, v = k.transpose(0, 1), v.transpose(0, 1)  # (kv_heads, K, dim)
        d_q = q.new_empty(q.shape)
        d_k = torch.zeros_like(k)
        d_v = torch.zeros_like(v)
        for queries, keys, scaled_q, softmax in _each_block(q, k, ctx.call):
            d_output = _fold_heads(gradient[queries], len(k))
            d_v[:, keys].add_(torch.bmm(softmax.mT, d_output))
            d_softmax = torch.bmm(d_output, v[:, keys].contiguous().mT)
            d_scores = torch.ops.aten._softmax_backward_data.out(  # in place
                d_softmax, softmax, -1, q.dtype, grad_input=d_softmax
            )
            d_k[:, keys].add_(torch.bmm(d_scores.mT, scaled_q))
            _unfold_heads(torch.bmm(d_scores, k[:, keys].contiguous()), out=d_q[queries])
        return d_q.mul_(ctx.call.scale), d_k.transpose(0, 1), d_v.transpose(0, 1), None


def _each_block(
    q: Tensor, k: Tensor, call: AttentionCall
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yield each block's slice of the queries and of the keys, its scaled queries and its softmax.

    k is (kv_heads, K, dim). In the tensors that are yielded, the heads that share their keys are
    folded into the rows: (kv_heads, rows, ...).
    """
    lengths = _host_lengths(call)
    kv_heads = len(k)
    future = torch.full((_BLOCK, _BLOCK), -torch.inf, device=q.device).triu(1)
    first_query = first_key = 0
    for n_q, n_k in zip(lengths.queries, lengths.keys, strict=True):
        for start in range(0, n_q, _BLOCK):
            size = min(_BLOCK, n_q - start)
            seen = n_k - n_q + start + size if call.causal else n_k
            queries = slice(first_query + start, first_query + start + size)
            keys = slice(first_key, first_key + seen)
            scaled_q = _fold_heads(q[queries] * call.scale, kv_heads)
            scores = torch.bmm(scaled_q, k[:, keys].contiguous().mT)
            if call.causal:  # only the block's own keys can be in a query's future
                own_scores = scores.view(kv_heads, size, -1, seen)[..., -size:]
                own_scores.add_(future[:size, None, :size])
            yield queries, keys, scaled_q, torch.softmax(scores, -1, out=scores)
        first_query += n_q
        first_key += n_k


def _fold_heads(tensor: Tensor, kv_heads: int) -> Tensor:
    """(T, heads, dim) becomes (kv_heads, T * heads / kv_heads, dim)."""
    return tensor.unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous().flatten(1, 2)


def _unfold_heads(folded: Tensor, out: Tensor) -> None:
    """Undo _fold_heads, and write the result to `out`."""
    by_group = out.unflatten(1, (len(folded), -1)).transpose(0, 1)
    by_group.copy_(folded.view(by_group.shape))


# ---------------------------------------------------------------- kernels: torch's fused ones

# torch 2.11 takes grouped heads without being told.
_VARLEN_GQA: Inputs = {}
if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:
    _VARLEN_GQA["enable_gqa"] = True


def _varlen(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """The flash attention that is built into torch."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    operands = (q, k, v, call.cu_q, call.cu_k, call.max_q, call.max_k)
    left = call.window - 1 if call.window else -1  # -1 is no limit
    right = 0 if call.causal else left
    options = {"scale": call.scale, "window_size_left": left, "window_size_right": right}
    if call.sinks is not None:
        return _Sinks.apply(call.sinks, *operands, call.dropout, call.causal, options)
    if call.dropout:  # varlen_attn calls this operator, but leaves out its dropout
        results = torch.ops.aten._flash_attention_forward(
            *operands, call.dropout, call.causal, False, **options
        )
        return results[0]
    window = (left, right)
    output = varlen.varlen_attn(*operands, scale=call.scale, window_size=window, **_VARLEN_GQA)
    return cast(Tensor, output)


class _SinksContext(torch.autograd.function.FunctionCtx):
    """What _Sinks keeps for its backward pass, declared for type checkers."""

    saved_tensors: tuple[Tensor, ...]
    settings: tuple[int, int, float, bool, dict[str, float]]


class _Sinks(torch.autograd.Function):
    """torch's flash attention, with attention sinks.

    A sink only adds to the softmax's denominator. So the forward pass rescales the stock output,
    and the stock backward kernel is right once it is given the new denominator.
    """

    @staticmethod
    def forward(
        ctx: _SinksContext,
        sinks: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_q: Tensor,
        cu_k: Tensor,
        max_q: int,
        max_k: int,
        dropout: float,
        causal: bool,
        options: dict[str, float],
    ) -> Tensor:
        output, log_sum, seed, offset, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, False, **options
        )
        log_total = torch.logaddexp(log_sum, sinks[:, None])  # (heads, T)
        keys_share = (log_sum - log_total).exp().T[..., None]  # (T, heads, 1)
        # A copy even in float32: compiling, torch 2.11 drops the gradient of a result that .to()
        # returned unchanged.
        output = (output * keys_share).to(output.dtype, copy=True)
        ctx.save_for_backward(sinks, output, log_total, seed, offset, q, k, v, cu_q, cu_k)
        ctx.settings = (max_q, max_k, dropout, causal, options)
        return output

    @staticmethod
    def backward(ctx: _SinksContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, output, log_total, seed, offset, q, k, v, cu_q, cu_k = ctx.saved_tensors
        max_q, max_k, dropout, causal, options = ctx.settings
        tensors = (grad.contiguous(), q, k, v, output, log_total, cu_q, cu_k)
        sinks_share = (sinks[:, None] - log_total).exp()  # (heads, T)
        d_sinks = -(sinks_share * (grad.float() * output).sum(-1).T).sum(1)
        d_q, d_k, d_v = torch.ops.aten._flash_attention_backward(
            *tensors, max_q, max_k, dropout, causal, seed, offset, **options
        )
        return d_sinks, d_q, d_k, d_v, None, None, None, None, None, None, None


def _efficient(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """torch's memory-efficient attention, which also runs in float32, and on GPUs like the T4."""
    if torch.compiler.is_compiling():  # torch can't trace its backward pass
        return _opaque("efficient", q, k, v, call)
    if call.window and call.window < call.max_k:  # its backward pass misplaces a window
        return _sdpa(q, k, v, call)
    heads = q.shape[1]
    q, k, v = (_repeat_heads(tensor, heads).contiguous()[None] for tensor in (q, k, v))
    boundaries = (call.cu_q, call.cu_k, call.max_q, call.max_k)
    mask_type = 2 if call.causal else 0  # 2 is causal, aligned bottom-right
    # It gets no bias and no dropout, and keeps the log-sum-exp for the backward pass.
    results = torch.ops.aten._efficient_attention_forward(
        q, k, v, None, *boundaries, 0.0, mask_type, True, scale=call.scale
    )
    output = results[0]  # (1, T, heads, dim)
    return output[0]


# ---------------------------------------------------------------- kernels: flash-attn


def _flash(package: str, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """flash-attn 2, 3 or 4, by the name of its package. The kernel's trial has imported it."""
    options: Inputs = {
        "cu_seqlens_q": call.cu_q,
        "cu_seqlens_k": call.cu_k,
        "max_seqlen_q": call.max_q,
        "max_seqlen_k": call.max_k,
        "softmax_scale": call.scale,
        "causal": call.causal,
    }
    if call.window:  # the versions spell "no window" differently, so leave that to their defaults
        options["window_size"] = (call.window - 1, 0 if call.causal else call.window - 1)
    if call.softcap:
        options["softcap"] = call.softcap
    if call.dropout:
        options["dropout_p"] = call.dropout
    output = sys.modules[package].flash_attn_varlen_func(q, k, v, **options)
    return output[0] if isinstance(output, tuple) else output


# ---------------------------------------------------------------- kernels: flex_attention


def _flex(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """flex_attention, which has a softcap. Uncompiled, it would hold all T × K scores."""
    if torch.compiler.is_compiling():
        return _traced_flex(q, k, v, call)
    # Only the counts of tokens and examples vary from call to call. If a later torch lacks these
    # private names, the kernel fails its trial.
    for tensor in (q, k, v, call.cu_q, call.cu_k):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    with torch._dynamo.config.patch(specialize_float=True, recompile_limit=64):
        return torch.compile(_traced_flex, fullgraph=True, dynamic=False)(q, k, v, call)


def _traced_flex(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """The part of _flex that is compiled."""
    cap = call.softcap
    score_mod = (lambda score, *_: torch.tanh(score / cap) * cap) if cap else None
    block_mask = _block_mask(len(q), len(k), call)
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))  # (1, heads, length, dim)
    output = flex_attention.flex_attention(
        q, k, v, score_mod, block_mask, scale=call.scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


def _block_mask(
    n_q: int, n_k: int, call: AttentionCall, size: int = 128
) -> flex_attention.BlockMask:
    """The blocks of keys that each block of queries visits, found without a T × K mask.

    Each query sees one unbroken range of keys, so they follow from the examples' boundaries.
    """
    padded = (n_q + size - 1) // size * size
    first, last = _key_ranges(call.cu_q, call.cu_k, n_q, padded, call.causal, call.window or 0)
    start_block = first.view(-1, size)[:, 0] // size
    stop_block = last.view(-1, size)[:, -1] // size + 1
    # Each row lists all blocks of keys from its start on, but only its first `counts` are read.
    key_blocks = (n_k + size - 1) // size
    visited = (start_block[:, None] + torch.arange(key_blocks, device=first.device)) % key_blocks
    counts = stop_block - start_block
    return flex_attention.BlockMask.from_kv_blocks(
        counts.int()[None, None],
        visited.int()[None, None],
        BLOCK_SIZE=size,
        seq_lengths=(n_q, n_k),
        mask_mod=lambda batch, head, i, j: (first[i] <= j) & (j <= last[i]),
    )


@torch.library.custom_op(f"{_NAMESPACE}::key_ranges", mutates_args=())
def _key_ranges(
    cu_q: Tensor, cu_k: Tensor, queries: int, padded: int, causal: bool, window: int
) -> list[Tensor]:
    """The first and the last key that each query sees, both (padded,).

    It is a custom operator because Inductor would otherwise try to fuse it.
    """
    query = torch.arange(padded, device=cu_q.device).clamp(max=queries - 1)
    example = torch.searchsorted(cu_q, query, right=True)  # counted from 1
    first = cu_k[example - 1]
    last = cu_k[example] - 1
    own_key = last - (cu_q[example] - 1 - query)
    if window:
        first = first.maximum(own_key - window + 1)
        last = last.minimum(own_key + window - 1)
    if causal:
        last = own_key
    return [first.int(), last.int()]


@_key_ranges.register_fake
def _fake_key_ranges(
    cu_q: Tensor, cu_k: Tensor, queries: int, padded: int, causal: bool, window: int
) -> list[Tensor]:
    return [cu_q.new_empty(padded).int(), cu_q.new_empty(padded).int()]


# ---------------------------------------------------------------- kernels that can't be traced


def _opaque(kernel: str, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """Run a kernel as one custom operator, which a compiled layer calls and does not look into.

    The operator's backward pass runs the kernel again.
    """
    seed = torch.randint(2**62, (), device=q.device) if call.dropout else None
    tensors = (q, k, v, call.sinks, call.cu_q, call.cu_k, seed)
    options = (call.causal, call.scale, call.window, call.softcap, call.dropout)
    return _kernel_op(*tensors, kernel, call.max_q, call.max_k, *options)


def _seeded_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cu_q: Tensor,
    cu_k: Tensor,
    seed: Tensor | None,
    kernel: str,
    max_q: int,
    max_k: int,
    causal: bool,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """The operator's forward pass. With the seed, the backward pass draws the same dropout."""
    call = AttentionCall(
        cu_q, cu_k, max_q, max_k, None, causal, scale, window, softcap, dropout, sinks
    )
    with torch.random.fork_rng([q.device] if q.is_cuda else [], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(int(seed))
        return _KERNELS[kernel](q, k, v, call).contiguous()


def _kernel_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *rest: Any
) -> list[Tensor]:
    """The operator's backward pass: the gradients of q, k, v and any sinks."""

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return _seeded_kernel(q, k, v, sinks, *rest)

    leaves = [q, k, v] if sinks is None else [q, k, v, sinks]
    pull_back = torch.func.vjp(attend, *leaves)[1]
    return [gradient.contiguous() for gradient in pull_back(grad)]


_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor cu_q, Tensor cu_k, Tensor? seed, "
    "str kernel, SymInt max_q, SymInt max_k, "
    "bool causal, float scale, SymInt? window, float? softcap, float dropout"
)
_TENSOR_OPERANDS = 7  # from q to seed
_kernel_op = torch.library.custom_op(
    f"{_NAMESPACE}::_seeded_kernel",
    _seeded_kernel,
    mutates_args=(),
    schema=f"({_OPERANDS}) -> Tensor",
)
_kernel_gradients_op = torch.library.custom_op(
    f"{_NAMESPACE}::_kernel_gradients",
    _kernel_gradients,
    mutates_args=(),
    schema=f"(Tensor grad, {_OPERANDS}) -> Tensor[]",
)


@_kernel_op.register_fake
def _fake_kernel(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


@_kernel_gradients_op.register_fake
def _fake_kernel_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *rest: object
) -> list[Tensor]:
    return [leaf.new_empty(leaf.shape) for leaf in (q, k, v, sinks) if leaf is not None]


class _OperatorContext(torch.autograd.function.FunctionCtx):
    """What the operator keeps for its backward pass, declared for type checkers."""

    saved_tensors: tuple[Tensor | None, ...]
    options: tuple[object, ...]


def _save_operands(ctx: _OperatorContext, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSOR_OPERANDS])
    ctx.options = inputs[_TENSOR_OPERANDS:]


def _operator_backward(ctx: _OperatorContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    operands = (*ctx.saved_tensors, *ctx.options)
    gradients = _kernel_gradients_op(grad, *operands)
    no_gradients = [None] * (len(operands) - len(gradients))
    return (*gradients, *no_gradients)


_kernel_op.register_autograd(_operator_backward, setup_context=_save_operands)


# ---------------------------------------------------------------- two-way blocks


def two_way_spans(
    in_block: np.ndarray,
    lengths: Lengths,
    window: int | None,
    move: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> tuple[Spans, ...]:
    """What lets each run of the tokens `in_block` (T,) see all of itself, as Gemma's images do.

    A window limits only how far they see back. No kernel has that, so the queries that it limits
    are reversed with their keys, which makes it the causal mask. `move` is from host to device.
    """
    unlimited: list[tuple[np.ndarray, np.ndarray]] = []  # the queries and keys of each sequence
    limited: list[tuple[np.ndarray, np.ndarray]] = []
    first_query = first_key = 0
    for n_q, n_k in zip(lengths.queries, lengths.keys, strict=True):
        own = in_block[first_query : first_query + n_q]
        edges = np.flatnonzero(np.diff(own, prepend=False, append=False)) + n_k - n_q
        queries = first_query + np.arange(n_q - n_k, n_q)  # these two, by place in the example
        keys = first_key + np.arange(n_k)
        reach = window or n_k
        for start, stop in edges.reshape(-1, 2):
            middle = min(max(start, reach), stop)  # the first token that can't see the example's
            if start < middle:
                unlimited.append((queries[start:middle], keys[:stop]))
            if middle < stop:
                limited.append((queries[middle:stop][::-1], keys[middle - reach + 1 : stop][::-1]))
        first_query += n_q
        first_key += n_k
    groups = [(unlimited, False), (limited, True)]
    return tuple(_spans(sequences, causal, move) for sequences, causal in groups if sequences)


def _spans(
    sequences: list[tuple[np.ndarray, np.ndarray]], causal: bool, move: Callable[[Tensor], Tensor]
) -> Spans:
    queries = [places for places, _ in sequences]
    keys = [places for _, places in sequences]
    lengths = Lengths(list(map(len, queries)), list(map(len, keys)))
    return Spans(
        queries=move(_concatenate(queries)),
        keys=move(_concatenate(keys)),
        cu_q=move(cu_seqlens_of(torch.tensor(lengths.queries))),
        cu_k=move(cu_seqlens_of(torch.tensor(lengths.keys))),
        max_q=max(lengths.queries),
        max_k=max(lengths.keys),
        lengths=lengths,
        causal=causal,
    )


def _attend_spans(
    name: str, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall, spans: Spans
) -> Tensor:
    """The output for the queries of these spans."""
    own_call = replace(
        call,
        cu_q=spans.cu_q,
        cu_k=spans.cu_k,
        max_q=int(spans.max_q),
        max_k=int(spans.max_k),
        lengths=spans.lengths,
        causal=spans.causal,
        window=None,
    )
    q = q.index_select(0, spans.queries)
    k = k.index_select(0, spans.keys)
    v = v.index_select(0, spans.keys)
    return _run_once(name, q, k, v, own_call)


# ---------------------------------------------------------------- choosing a kernel

_KERNELS: dict[str, Callable[[Tensor, Tensor, Tensor, AttentionCall], Tensor]] = {  # best first
    "flash_attn_interface": functools.partial(_flash, "flash_attn_interface"),  # flash-attn 3
    "flash_attn": functools.partial(_flash, "flash_attn"),
    "varlen": _varlen,
    "efficient": _efficient,
    "flex": _flex,
    # flash-attn 4 can't be traced, and a layer that is compiled in pieces loses more than the
    # kernel gains.
    "flash_attn.cute": torch.compiler.disable(functools.partial(_flash, "flash_attn.cute")),
    "blocks": _blocks,
    "sdpa": _sdpa,
}
# The fused kernels, and what each can do. The other two are made of torch's ordinary operators,
# and can do everything.
_FUSED_FEATURES = {
    "flash_attn_interface": {"softcap"},
    "flash_attn": {"softcap", "dropout"},
    "varlen": {"dropout", "sinks"},
    "efficient": set[str](),  # on packed examples, its two passes would draw different dropout
    "flex": {"softcap"},
    "flash_attn.cute": {"softcap"},
}
# What a caller may ask for. "flash" is any version of flash-attn.
_KERNEL_CHOICES = ("auto", "flash", "varlen", "efficient", "flex", "blocks", "sdpa")
_NO_FLASH = "flash-attn is not installed (pip install flash-attn --no-build-isolation)"


def run_kernel(name: str, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    """Run the kernel that kernel_for() named. v may have another head size than q and k."""
    output = _run_once(name, q, k, v, call)
    for spans in call.two_way:
        output = output.index_copy(0, spans.queries, _attend_spans(name, q, k, v, call, spans))
    return output


def _run_once(name: str, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> Tensor:
    kernel = _KERNELS[name]
    qk_dim, v_dim = q.shape[2], v.shape[2]
    if name not in _FUSED_FEATURES or qk_dim == v_dim:
        return kernel(q, k, v, call)
    # The fused kernels take one head size, and zeros change no product.
    head_dim = max(qk_dim, v_dim)
    q, k, v = (F.pad(tensor, (0, head_dim - tensor.shape[2])) for tensor in (q, k, v))
    return kernel(q, k, v, call)[..., :v_dim]


@torch.compiler.assume_constant_result  # chosen while a layer is traced, and no part of its graph
def kernel_for(
    asked: str,
    device: torch.device,
    dtype: torch.dtype,
    qk_dim: int,
    v_dim: int,
    has_softcap: bool,
    has_dropout: bool,
    has_sinks: bool,
) -> str:
    """The name of the kernel for such attention. Raises ValueError if `asked` can't be used."""
    features = {"softcap": has_softcap, "dropout": has_dropout, "sinks": has_sinks}
    needs = [feature for feature, is_used in features.items() if is_used]
    return _choose_kernel(asked, device, dtype, qk_dim, v_dim, *needs)


@functools.cache
def _choose_kernel(
    asked: str, device: torch.device, dtype: torch.dtype, qk_dim: int, v_dim: int, *needs: str
) -> str:
    """The best kernel that has the features that the model needs, and passes its trial."""
    if asked == "blocks" and device.type != "cpu":
        raise _unusable(asked, "it is for a CPU")
    if asked in ("blocks", "sdpa"):
        return asked
    candidates = _fused_candidates(asked, device, dtype)
    if not candidates:
        return "sdpa"

    auto = asked == "auto"
    problems = []
    for name in candidates:
        lacking = [need for need in needs if need not in _FUSED_FEATURES[name]]
        if lacking:
            # It may not even be installed, so flash-attn is only named if it was asked for.
            if not (auto and name.startswith("flash")):
                problems.append(f"{name} has no {lacking[0]}")
            continue
        problem = _trial(name, device, dtype, qk_dim, v_dim, needs)
        if not problem:
            return name
        if auto and problem != _NO_FLASH:  # a broken kernel is reported even if the next one works
            _log.warning(f"note: not using the {name} attention kernel: {problem}.")
        else:
            problems.append(problem)

    reasons = "; ".join(dict.fromkeys(problems))
    if not auto:
        raise _unusable(asked, reasons)
    _log.warning(
        f"note: attention runs example by example, which is slow. No fused kernel fits: {reasons}."
    )
    return "sdpa"


def _fused_candidates(asked: str, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The fused kernels that `asked` means and the device runs. Only "auto" may find none."""
    fused = [name for name in _KERNELS if name in _FUSED_FEATURES]
    wanted = [name for name in fused if asked == "auto" or name.startswith(asked)]
    candidates = [name for name in wanted if _runs_on(name, device, dtype)]
    if candidates or asked == "auto":
        return candidates
    if asked in ("flash", "varlen"):
        raise _unusable(asked, "it needs a CUDA device from Ampere on, and bf16 or fp16")
    raise _unusable(asked, "it needs a CUDA device")


def _unusable(asked: str, reason: str) -> ValueError:
    return ValueError(f"The {asked} attention kernel can't be used: {reason}.")


def _runs_on(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a fused kernel is made for this device and dtype."""
    if device.type != "cuda":
        return False
    if not name.startswith(("flash", "varlen")):
        return True
    generation = torch.cuda.get_device_capability(device)[0]
    # On a GPU that it was not built for, flash-attn 3 ends the process, so no trial could tell.
    if name == "flash_attn_interface" and generation > 9:
        return False
    return generation >= 8 and dtype in (torch.float16, torch.bfloat16)


def _trial(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    qk_dim: int,
    v_dim: int,
    needs: Sequence[str],
) -> str:
    """Run the kernel beside SDPA on a small case. Returns what went wrong, or "" if nothing did."""
    try:
        if name.startswith("flash"):
            package = importlib.import_module(name)
            if not hasattr(package, "flash_attn_varlen_func"):
                return _NO_FLASH  # version 4 alone leaves flash_attn empty
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            # These hooks hide the trial from activation checkpointing.
            torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            q, k, v, call = _trial_inputs(device, dtype, qk_dim, v_dim, needs)
            if not _agrees_with_sdpa(name, q, k, v, call):
                return "its result differs from SDPA's"
            if "dropout" in needs:  # it is random, so it only has to run
                run_kernel(name, q, k, v, replace(call, dropout=0.1)).sum().backward()
    except Exception as error:  # a compiled extension can fail in any way
        if isinstance(error, ModuleNotFoundError) and error.name and name.startswith(error.name):
            return _NO_FLASH
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    return ""


def _trial_inputs(
    device: torch.device, dtype: torch.dtype, qk_dim: int, v_dim: int, needs: Sequence[str]
) -> tuple[Tensor, Tensor, Tensor, AttentionCall]:
    """q, k, v and the call for two random examples, of which the second shares a prefix."""
    random = torch.Generator().manual_seed(0)

    def random_leaf(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device, dtype).requires_grad_()

    q = random_leaf(180, 4, qk_dim)
    k = random_leaf(290, 2, qk_dim)
    v = random_leaf(290, 2, v_dim)
    call = AttentionCall(
        cu_q=torch.tensor([0, 150, 180]).int().to(device),
        cu_k=torch.tensor([0, 150, 290]).int().to(device),
        max_q=150,
        max_k=150,
        lengths=None,
        causal=True,
        scale=qk_dim**-0.5,
        window=None,
        softcap=2.0 if "softcap" in needs else None,
        dropout=0.0,
        sinks=torch.arange(4.0, device=device, requires_grad=True) if "sinks" in needs else None,
    )
    return q, k, v, call


def _agrees_with_sdpa(name: str, q: Tensor, k: Tensor, v: Tensor, call: AttentionCall) -> bool:
    """Whether the kernel's output and each of its gradients are within 5% of SDPA's."""
    leaves = [q, k, v] if call.sinks is None else [q, k, v, call.sinks]

    def with_gradients(output: Tensor) -> list[Tensor]:
        return [output, *torch.autograd.grad(output.sin().sum(), leaves)]

    results = with_gradients(run_kernel(name, q, k, v, call))
    expected = with_gradients(_sdpa(q, k, v, call))
    pairs = zip(results, expected, strict=True)
    return all((fast - plain).norm() < 0.05 * plain.norm() for fast, plain in pairs)


# ---------------------------------------------------------------- the override
# _bounds_into_mask() attaches the boundaries to a dummy attention_mask. transformers gives that to
# _mask() for each kind of layer, and passes what it returns to _attention() as the layer's mask.


@dataclass
class Bounds:
    """The examples' boundaries, which attention gets in place of a mask.

    As an argument of each layer, they are there again when checkpointing recomputes the layer.
    """

    cu_q: Tensor  # these five are as in AttentionCall
    cu_k: Tensor
    max_q: int
    max_k: int
    lengths: Lengths | None
    key_index: Tensor | None  # (K,), if a prefix is shared: where each key is computed
    positions: Tensor | None  # (1, T)
    window: int | None = None
    in_chunks: "Bounds | None" = None  # for layers that attend within chunks
    two_way: tuple[Spans, ...] = ()  # from two_way_spans(), for this kind of layer

    def __getitem__(self, index: tuple[slice, ...]) -> "Bounds":
        """Allow a slice that cuts nothing. Gemma 4 cuts its masks to the logits that it keeps."""
        if any(part.start or part.stop for part in index):
            raise ValueError("Packed attention computes every token. Leave out logits_to_keep.")
        return self


def _bounds_into_mask(
    model: PreTrainedModel, args: tuple, kwargs: Inputs
) -> tuple[tuple, Inputs] | None:
    """A hook before the layers: move the boundaries from their own arguments to the mask.

    Every model passes its mask on to attention. Some drop their other arguments.
    """
    kwargs = dict(_as_keywords(model, args, kwargs))
    if model.config._attn_implementation != "packed" or kwargs.get("attention_mask") is not None:
        return None
    tokens = kwargs["inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"]
    positions = kwargs.get("position_ids")
    cu_q = kwargs.pop("cu_seq_lens_q", None)
    cu_k = kwargs.pop("cu_seq_lens_k", None)
    max_q = kwargs.pop("max_length_q", None)
    max_k = kwargs.pop("max_length_k", None)
    lengths = kwargs.pop("host_lengths", None)
    key_index = kwargs.pop("key_index", None)
    if cu_q is None:
        _, cu_q, max_q = get_unpad_data(_number_examples(tokens, positions))
        cu_k, max_k = cu_q, max_q

    # Five dimensions, so that transformers leaves it alone. It would read a mask of two or four,
    # or with no mask the positions, and wait for the device.
    mask: Any = torch.ones(1, 1, 1, 1, tokens.shape[1], dtype=torch.bool, device=tokens.device)
    mask.bounds = Bounds(cu_q, cu_k, int(max_q), int(max_k), lengths, key_index, positions)
    return (), kwargs | {"attention_mask": mask}


def _number_examples(tokens: Tensor, positions: Tensor | None) -> Tensor:
    """A numbered mask (B, L): an example starts with each row, and where the positions restart."""
    starts = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    starts[:, 1:] = False if positions is None else positions.diff() < 1
    return starts.cumsum(1)


def _mask(
    attention_mask: object, config: PreTrainedConfig, local_size: int | None = None, **rest: object
) -> Bounds | None:
    """The mask function for transformers: the bounds for one kind of layer.

    This function is told the layer's window or chunk as `local_size`. Attention may not be.
    """
    bounds: Bounds | None = getattr(attention_mask, "bounds", None)
    if bounds is None or not local_size:
        return bounds
    if local_size == getattr(config, "attention_chunk_size", None):
        return bounds.in_chunks
    if "allow_is_bidirectional_skip" in rest:  # a two-way window does not count the token itself
        return replace(bounds, window=local_size + 1)
    return replace(bounds, window=local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The attention function for transformers: (B, heads, L, dim) in, (B, L, heads, dim) out.

    A caller may set two attributes on `module`: `mend_query`, to correct a query that depends on
    its place in the row, and `split_rows`, for context parallelism.
    """
    _check_attention_arguments(query, key, attention_mask, kwargs)
    bounds = cast(Bounds, attention_mask)
    batch_size, heads, length, head_dim = query.shape
    device = query.device
    # Under autocast the rotary embedding leaves q and k in float32.
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    else:
        dtype = value.dtype

    mend_query = getattr(module, "mend_query", None)
    if mend_query:
        query = mend_query(query, bounds.positions)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1).to(dtype) for tensor in (query, key, value))
    sinks = None if kwargs.get("s_aux") is None else kwargs["s_aux"].float()
    split_rows = getattr(module, "split_rows", None)
    if split_rows:  # from all heads of some tokens, to some heads of all
        q, k, v, sinks = split_rows.by_heads(q, k, v, sinks)
    if bounds.key_index is not None:  # give each example its copy of a shared prefix
        k = k.index_select(0, bounds.key_index)
        v = v.index_select(0, bounds.key_index)

    causal = kwargs.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    call = AttentionCall(
        cu_q=bounds.cu_q,
        cu_k=bounds.cu_k,
        max_q=int(bounds.max_q),
        max_k=int(bounds.max_k),
        lengths=bounds.lengths,
        causal=bool(causal),
        scale=kwargs.get("scaling") or head_dim**-0.5,
        window=bounds.window,
        softcap=kwargs.get("softcap"),
        dropout=kwargs.get("dropout", 0.0),
        sinks=sinks,
        two_way=bounds.two_way,
    )
    features = (bool(call.softcap), bool(call.dropout), sinks is not None)
    kernel = kernel_for(str(module.packed_kernel), device, dtype, head_dim, v.shape[2], *features)
    output = run_kernel(kernel, q, k, v, call)
    if split_rows:
        output = split_rows.by_tokens(output, heads)
    return output.unflatten(0, (batch_size, length)), None


def _check_attention_arguments(
    query: Tensor, key: Tensor, attention_mask: object, kwargs: Inputs
) -> None:
    """Raise ValueError for a call that packed attention would get wrong."""
    if query.shape[2] != key.shape[2]:
        raise ValueError(_NO_CACHE)
    # Not isinstance(): the bounds may come from another copy of this file.
    if not hasattr(attention_mask, "cu_q"):
        raise ValueError("This model's attention is given a mask of its own, or none.")
    for name, argument in kwargs.items():
        # Such a tensor is a bias, or a choice of keys.
        if isinstance(argument, Tensor) and argument.dim() > 2 and name != "position_ids":
            raise ValueError(f"Packed attention does not know the argument {name}.")


# ---------------------------------------------------------------- enabling it

# What the families call these, on an attention module and in a config.
_HEAD_DIM_NAMES = ("qk_head_dim", "head_dim", "head_size", "attention_head_size")
_DROPOUT_NAMES = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")


def enable_packing(
    model: nn.Module,
    kernel: str = "auto",
    *,
    max_length: int | None = None,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> str:
    """Give the model packed attention, or raise ValueError if that would not be exact.

    `kernel` is "auto", "flash", "varlen", "efficient", "flex", "blocks" or "sdpa". `max_length` is
    the longest example's, if it is known. Returns the kernel that training will use on the given
    device and dtype, which default to the model's own.
    """
    inner: PreTrainedModel = model
    if hasattr(inner, "get_base_model"):  # a peft model
        inner = inner.get_base_model()
    reason = why_not_packable(inner.config, max_length)
    if reason:
        raise ValueError(f"This model can't be packed exactly: {reason}.")
    return install(inner, kernel, device or inner.device, dtype or inner.dtype)


def why_not_packable(config: PreTrainedConfig, max_length: int | None = None) -> str | None:
    """Why packing examples of up to max_length tokens could change the results, or None."""
    if _is_from_transformers(config) and config.model_type not in EXACT_FAMILIES:
        return f"{config.model_type} is not among the families known to pack exactly"
    return inexact_settings(config, max_length)


def inexact_settings(config: PreTrainedConfig, max_length: int | None) -> str | None:
    """What in this config rules packing out, whatever the family, or None."""
    if not _is_from_transformers(config):
        return "its code is not transformers' own"
    config = config.get_text_config()
    if getattr(config, "alibi", False):
        return "ALiBi takes its positions from the attention mask"
    two_way = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if two_way or getattr(config, "add_cross_attention", False):
        return "it builds attention masks of its own"
    if config.model_type == "falcon":
        falcon = importlib.import_module("transformers.models.falcon.modeling_falcon")
        if not hasattr(falcon, "ALL_ATTENTION_FUNCTIONS"):
            return "this version of transformers has no way to replace Falcon's attention"
    return _inexact_rope(config, max_length)


def _is_from_transformers(config: PreTrainedConfig) -> bool:
    return type(config).__module__.startswith("transformers.")


def _inexact_rope(config: PreTrainedConfig, max_length: int | None) -> str | None:
    """Past a limit, two kinds of RoPE change their frequencies by the batch's highest position."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in parameters:
        ropes = [parameters]
    else:  # one for each kind of layer
        ropes = [rope for rope in parameters.values() if isinstance(rope, dict)]
    for rope in ropes:
        kind = rope["rope_type"]
        limit = getattr(config, "max_position_embeddings", 0)
        if kind == "longrope":
            limit = rope.get("original_max_position_embeddings", limit)
        if kind in ("longrope", "dynamic") and (max_length is None or max_length > limit):
            return f"with {kind} positions, one example over {limit} tokens would change the others"
    return None


def install(model: PreTrainedModel, kernel: str, device: torch.device, dtype: torch.dtype) -> str:
    """enable_packing() without its check, for a caller with its own evidence that it is exact."""
    if kernel not in _KERNEL_CHOICES:
        choices = ", ".join(_KERNEL_CHOICES)
        raise ValueError(f"There is no attention kernel {kernel!r}; choose from {choices}.")
    # This comes first, so that a kernel that can't be used leaves the model as it was.
    chosen = _kernels_of_layers(model, kernel, device, dtype)

    if not hasattr(model, "packed_kernel"):
        _register_hooks(model)
    for module in model.modules():
        if module is model or hasattr(module, "is_causal") or "Attention" in type(module).__name__:
            module.packed_kernel = kernel
    AttentionInterface.register("packed", _attention)
    AttentionMaskInterface.register("packed", _mask)
    use_attention(model, "packed")
    model.attention_breaks_graphs = "flash_attn.cute" in chosen

    slowest = max(chosen, key=list(_KERNELS).index, default="sdpa")
    return "flash" if slowest.startswith("flash") else slowest


def _kernels_of_layers(
    model: PreTrainedModel, asked: str, device: torch.device, dtype: torch.dtype
) -> set[str]:
    """The kernels that the text model's attention will use in training. Layers can differ."""
    config = model.config.get_text_config()
    has_dropout = any(getattr(config, name, 0.0) for name in _DROPOUT_NAMES)
    kernels = set()
    for module in model.modules():
        qk_dim = _head_dim(module)
        if not qk_dim or not hasattr(module, "is_causal"):
            continue
        if type(getattr(module, "config", config)) is not type(config):  # a multimodal tower's
            continue
        v_dim = getattr(module, "v_head_dim", qk_dim)
        has_softcap = bool(getattr(module, "attn_logit_softcapping", None))
        has_sinks = getattr(module, "sinks", None) is not None
        name = kernel_for(asked, device, dtype, qk_dim, v_dim, has_softcap, has_dropout, has_sinks)
        kernels.add(name)
    return kernels


def _head_dim(module: nn.Module) -> int | None:
    """The head size of the module's queries and keys, if it has one."""
    for name in _HEAD_DIM_NAMES:
        if vars(module).get(name):
            return vars(module)[name]
    return None


def _register_hooks(model: PreTrainedModel) -> None:
    """Add the hooks that prepare a batch. They do nothing while another attention is in use."""
    base_model = model.base_model
    model.register_forward_pre_hook(_separate_labels, with_kwargs=True)
    base_model.register_forward_pre_hook(_unpad_inputs, with_kwargs=True)
    base_model.register_forward_hook(_repad_outputs, with_kwargs=True)
    model.register_forward_pre_hook(_bounds_into_mask, with_kwargs=True)
    if base_model is not model:  # there too, because peft skips the hooks of the outer model
        base_model.register_forward_pre_hook(_bounds_into_mask, with_kwargs=True)


def use_attention(model: PreTrainedModel, name: str) -> None:
    """set_attn_implementation() for the text model alone. Multimodal towers keep their own."""
    for config in (model.config, model.config.get_text_config()):
        config._attn_implementation_internal = name
