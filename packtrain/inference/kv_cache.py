"""The engine's KV cache, and the attention function that writes and reads it.

The model runs with `use_cache=False`, on one row of T new tokens that belong to many sequences.
A `CacheAccess` says where each token belongs, and reaches the layers in place of a mask. Each
attention module keeps its keys and values as `slot_cache`: two tensors of shape
(slots, key-value heads, slot length, dim), with one sequence in each slot.

There are two kinds of call. In a prefill the tokens are prompts, laid end to end, and one of
patches.py's kernels attends. In a decoding step there is one token for each slot.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from packtrain import patches

ATTENTION = "sampling"  # the name under which transformers knows this attention


class Span(NamedTuple):
    """Neighboring slots that attend in one product, in a decoding step."""

    start: int
    stop: int  # the slot after its last
    width: int  # how many keys it reads from each slot


@dataclass
class PackedPrompts:
    """The prompts of a prefill. A prefix that is already cached gives keys, but no queries."""

    lengths: patches.Lengths
    cu_q: Tensor  # (prompts + 1,): the cumulative counts of queries
    cu_k: Tensor  # and of keys
    key_slots: Tensor  # (keys,): where in the cache each key is
    key_positions: Tensor
    kernel: str  # as --attention names it


@dataclass
class CacheAccess:
    """Where in the cache T new tokens belong, and which keys they attend to."""

    slot_count: int
    slot_length: int
    slots: Tensor  # (T,)
    positions: Tensor  # (T,)
    dtype: torch.dtype  # of the arithmetic
    prompts: PackedPrompts | None = None  # in a prefill
    spans: Sequence[Span] = ()  # in a decoding step
    flash: bool = False  # whether a decoding step may use flash attention

    # `_make_masks` fills these in, for each kind of layer.
    window: int | None = None
    # For each span, (slots, 1, 1, width): 0 for a key that is seen, and else -inf.
    masks: Sequence[Tensor] = ()

    def as_attention_mask(self) -> Tensor:
        """A dummy mask that carries this through the model to `_make_masks`, as in patches.py."""
        mask = torch.ones(1, 1, 1, 1, len(self.slots), dtype=torch.bool, device=self.slots.device)
        vars(mask)["access"] = self
        return mask


def tensors(model: nn.Module) -> list[Tensor]:
    """The cached keys and values of all layers. There are none before the first forward pass."""
    return [cache for module in model.modules() for cache in vars(module).get("slot_cache", ())]


def free(model: nn.Module) -> None:
    """Take the cache off the model."""
    for module in model.modules():
        vars(module).pop("slot_cache", None)


def group_slots(widths: list[int], max_waste: float) -> list[Span]:
    """Group neighboring slots into spans, given how many keys each needs to read.

    A span is as wide as its widest slot. A slot starts a new span if joining the last one would
    mean reading over `max_waste` more keys that are masked.
    """
    spans = [Span(0, 1, widths[0])]
    for slot, width in enumerate(widths[1:], 1):
        span = spans[-1]
        wasted_by_others = (width - span.width) * (slot - span.start)
        wasted_by_slot = span.width - width
        if max(wasted_by_others, wasted_by_slot) > max_waste:
            spans.append(Span(slot, slot + 1, width))
        else:
            spans[-1] = Span(span.start, slot + 1, max(span.width, width))
    return spans


# ---------------------------------------------------------------- what transformers calls


def _make_masks(
    attention_mask: Tensor, config: PreTrainedConfig, local_size: int | None = None, **_: object
) -> CacheAccess:
    """The mask function. transformers calls it once for all the layers of a kind."""
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        raise ValueError("it attends in chunks")
    access: CacheAccess = vars(attention_mask)["access"]
    window = local_size if local_size and local_size < access.slot_length else None
    masks = []
    for start, stop, width in access.spans:
        key_positions = torch.arange(width, device=access.positions.device)
        distance = access.positions[start:stop, None, None, None] - key_positions
        unseen = distance < 0
        if window:
            unseen = unseen | (distance >= window)
        masks.append(torch.zeros_like(unseen, dtype=access.dtype).masked_fill_(unseen, -torch.inf))
    return replace(access, window=window, masks=masks)


@dataclass
class _Scoring:
    """How a layer turns the products of queries and keys into attention weights."""

    scale: float
    softcap: float | None
    sinks: Tensor | None  # (heads,): the score of one more key, whose value is zero

    @property
    def is_plain(self) -> bool:
        """Whether SDPA and flash attention can do it."""
        return not self.softcap and self.sinks is None


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CacheAccess,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """The attention function: (1, heads, T, dim) in, (1, T, heads, dim) out."""
    access = attention_mask
    # Each is now (T, heads, dim).
    q, k, v = (states[0].transpose(0, 1).to(access.dtype) for states in (query, key, value))
    sinks = None if s_aux is None else s_aux.float()
    scoring = _Scoring(scaling or query.shape[3] ** -0.5, softcap, sinks)
    keys, values = _store(module, k, v, access)
    if access.prompts is not None:
        return _attend_prompts(q, keys, values, access.prompts, access.window, scoring)[None], None

    # The query heads that share a key-value head become its queries, so its keys are read once.
    rows, kv_heads, dim = k.shape
    value_dim = v.shape[2]
    q = q.reshape(rows, kv_heads, -1, dim)
    if access.flash and scoring.is_plain and not access.window and dim == value_dim:
        output = _attend_with_flash(q, keys, values, access.positions, scoring.scale)
    else:
        output = _attend_by_span(q, keys, values, access, scoring)
    return output.reshape(1, rows, -1, value_dim), None


transformers.AttentionMaskInterface.register(ATTENTION, _make_masks)
transformers.AttentionInterface.register(ATTENTION, _attention)

# ---------------------------------------------------------------- the parts of attention


def _store(module: nn.Module, k: Tensor, v: Tensor, access: CacheAccess) -> tuple[Tensor, Tensor]:
    """Write new keys and values, (T, heads, dim), into the module's cache, and return that."""
    if not hasattr(module, "slot_cache"):  # only now are the layer's heads and their sizes known
        shape = (access.slot_count, k.shape[1], access.slot_length)
        vars(module)["slot_cache"] = [new.new_zeros(*shape, new.shape[2]) for new in (k, v)]
    keys, values = cast(list[Tensor], module.slot_cache)
    keys[access.slots, :, access.positions] = k
    values[access.slots, :, access.positions] = v
    return keys, values


def _attend_prompts(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    prompts: PackedPrompts,
    window: int | None,
    scoring: _Scoring,
) -> Tensor:
    """A prefill: gather the prompts' keys from the cache, and attend as training does."""
    call = patches.AttentionCall(
        cu_q=prompts.cu_q,
        cu_k=prompts.cu_k,
        max_q=max(prompts.lengths.queries),
        max_k=max(prompts.lengths.keys),
        lengths=prompts.lengths,
        causal=True,
        scale=scoring.scale,
        window=window,
        softcap=scoring.softcap,
        dropout=0,
        sinks=scoring.sinks,
    )
    kernel = patches.kernel_for(
        prompts.kernel,
        q.device,
        q.dtype,
        qk_dim=keys.shape[3],
        v_dim=values.shape[3],
        has_softcap=bool(scoring.softcap),
        has_dropout=False,
        has_sinks=scoring.sinks is not None,
    )
    k = keys[prompts.key_slots, :, prompts.key_positions]
    v = values[prompts.key_slots, :, prompts.key_positions]
    return patches.run_kernel(kernel, q, k, v, call)


def _attend_with_flash(
    q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float
) -> Tensor:
    """A decoding step in one kernel, which reads only the keys that each slot has so far.

    The kernel takes each key-value head of each slot as a sequence of its own, with one head.
    So it can read the cache as it lies.
    """
    rows, kv_heads, queries, dim = q.shape
    slot_length = keys.shape[2]
    sequences = torch.arange(rows * kv_heads + 1, dtype=torch.int32, device=q.device)
    keys_in_use = (positions + 1).int().repeat_interleave(kv_heads)
    outputs = torch.ops.aten._flash_attention_forward(
        q.reshape(-1, 1, dim),
        keys.reshape(-1, 1, dim),
        values.reshape(-1, 1, dim),
        sequences * queries,  # where each sequence's queries start
        sequences * slot_length,  # and its keys
        queries,
        slot_length,
        0.0,  # dropout
        False,  # causal
        False,  # return a debug mask
        scale=scale,
        seqused_k=keys_in_use,
    )
    return outputs[0]


def _attend_by_span(
    q: Tensor, keys: Tensor, values: Tensor, access: CacheAccess, scoring: _Scoring
) -> Tensor:
    """A decoding step with one masked product for each span."""
    outputs = []
    for (start, stop, width), mask in zip(access.spans, access.masks, strict=True):
        queries = q[start:stop]
        k = keys[start:stop, :, :width]
        v = values[start:stop, :, :width]
        if scoring.is_plain:
            outputs.append(F.scaled_dot_product_attention(queries, k, v, mask, scale=scoring.scale))
        else:
            outputs.append(_attend_manually(queries, k, v, mask, scoring))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _attend_manually(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: _Scoring) -> Tensor:
    """Attention with a softcap or sinks, which SDPA lacks.

    Each of q, k and v is (slots, key-value heads, queries or keys, dim).
    """
    scores = patches.attention_scores(q, k, scoring.scale)
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores + mask
    if scoring.sinks is not None:
        sinks = scoring.sinks.view(1, q.shape[1], -1, 1).expand(len(q), -1, -1, 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]]  # without the sinks
    return weights.to(v.dtype) @ v
