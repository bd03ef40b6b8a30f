"""The attention function that writes and reads the engine's KV cache.

The model runs with `use_cache=False`, on one row of T new tokens that belong to many sequences.
What kind of pass it is, and where each token belongs, reaches the layers in place of a mask.

- In a `Prefill` the tokens are parts of prompts, end to end, and a kernel of patches.py attends.
- In a `Decode` there is one token for each sequence. It attends to each of its pages apart, which
  is called a read, and the reads are then merged by their log-sum-exps. So the work follows the
  tokens that are there, a long sequence keeps a whole GPU busy, and shared pages are not copied.
  A CPU has a shorter way, in cpu_attention.py.

Shapes: R rows or sequences, N reads, P tokens in a page, H key-value heads, G query heads for each.
"""

from dataclasses import dataclass, field, replace
from typing import Self, cast

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from packtrain import patches
from packtrain.inference.sampler import cpu_attention
from packtrain.inference.sampler.kv_cache import LayerShape
from packtrain.model import packed_layers

ATTENTION = "sampling"  # the name under which transformers knows this attention
TILE = 32  # a prefill's queries are padded to multiples of this many positions
_UNSEEN = -1e30  # the score of a masked key. It is finite, since a whole page may be masked.


@dataclass(kw_only=True)
class Pass:
    """What attention is told of a forward pass."""

    tokens: Tensor  # (T,)
    positions: Tensor  # (T,): each token's place in its sequence
    lent: patches.Inputs | None = None  # with images: what the model gets in place of `tokens`

    def position_ids(self) -> Tensor:
        """The model's input of that name. Only images may make it differ from `positions`."""
        return self.positions[None]

    def as_attention_mask(self) -> Tensor:
        """A dummy mask that carries this through the model to `_make_masks`, as in patches.py."""
        shape = (1, 1, 1, 1, len(self.tokens))
        mask = torch.ones(shape, dtype=torch.bool, device=self.tokens.device)
        vars(mask)["forward_pass"] = self
        return mask

    def tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def for_layers(self, window: int | None, chunk: int | None) -> "Pass":
        """What the layers are given that attend within this window or chunk, or to all keys."""
        return self

    def __getitem__(self, index: object) -> Self:
        """Gemma 4 cuts its masks to the logits that it keeps, which here are all."""
        return self


@dataclass(kw_only=True)
class Probe(Pass):
    """A pass that only finds out what each attention layer needs in the cache."""

    shapes: dict[nn.Module, LayerShape] = field(default_factory=dict)


@dataclass(kw_only=True)
class Prefill(Pass):
    """Parts of prompts. What is before a part gives keys, but no queries."""

    pages: Tensor  # (T,): where each token's keys go
    offsets: Tensor  # (T,)
    key_pages: Tensor  # the pages of all the prompts, end to end
    key_index: Tensor  # (keys,): which tokens of those pages the kernel gets
    query_index: Tensor  # (queries,): and which of the T tokens, with padding
    output_index: Tensor  # (T,): where each token is among those queries
    lengths: patches.Lengths
    cu_q: Tensor  # (prompts + 1,): the cumulative counts of queries
    cu_k: Tensor  # and of keys
    dtype: torch.dtype  # of the arithmetic
    kernel: str  # as --attention names it
    window: int | None = None
    rotary: Tensor | None = None  # (axes, 1, T), where images have positions on several axes
    # For images whose tokens see each other, by the window of the layers in which they do.
    two_way: dict[int | None, tuple[patches.Spans, ...]] = field(default_factory=dict)

    def position_ids(self) -> Tensor:
        return super().position_ids() if self.rotary is None else self.rotary

    def for_layers(self, window: int | None, chunk: int | None) -> "Prefill":
        if not chunk:
            return replace(self, window=window)
        longest = max(self.lengths.queries), max(self.lengths.keys)
        prompts = patches.Bounds(self.cu_q, self.cu_k, *longest, self.lengths, self.key_index, None)
        chunks = packed_layers.in_chunks(prompts, chunk)
        assert chunks.lengths and chunks.key_index is not None
        return replace(
            self,
            lengths=chunks.lengths,
            cu_q=chunks.cu_q,
            cu_k=chunks.cu_k,
            key_index=chunks.key_index,
        )


@dataclass(kw_only=True)
class Decode(Pass):
    """One token for each of R sequences. A CUDA graph replays a step on these very tensors."""

    lengths: Tensor  # (R,): how many keys each reads
    first_reads: Tensor  # (R + 1,): where each one's reads begin
    read_rows: Tensor  # (N,): whose each read is
    read_pages: Tensor  # (N,)
    page_size: int
    flash: bool  # whether flash attention may be used
    shifts: Tensor  # (R,): each one's rotary position, less its place

    def position_ids(self) -> Tensor:
        return (self.positions + self.shifts)[None]

    def written(self) -> tuple[Tensor, Tensor]:
        """The page and the offset at which each row's new keys go."""
        reads = self.first_reads[:-1] + self.positions // self.page_size
        return self.read_pages[reads], self.positions % self.page_size

    def for_layers(self, window: int | None, chunk: int | None) -> "Reads":
        size = self.page_size
        reads = torch.arange(len(self.read_rows), device=self.tokens.device)
        page_start = (reads - self.first_reads[self.read_rows]) * size
        # Where the sequence's visible keys start and stop, counted from the start of the page.
        stop = self.lengths[self.read_rows] - page_start
        if chunk:
            start = self.positions[self.read_rows] // chunk * chunk - page_start
        else:
            start = stop - window if window else torch.zeros_like(stop)
        start = start.clamp(0, size)
        stop = stop.clamp(0, size)
        in_page = torch.arange(size, device=reads.device)
        unseen = (in_page < start[:, None]) | (in_page >= stop[:, None])
        pages, offsets = self.written()
        return Reads(
            tokens=self.tokens,
            positions=self.positions,
            pages=pages,
            offsets=offsets,
            first_reads=self.first_reads,
            read_rows=self.read_rows,
            read_pages=self.read_pages,
            starts=F.pad(self.read_pages * size + start, (0, 1)).int(),
            counts=(stop - start).clamp(min=0).int(),  # an ended reply stops before its chunk
            unseen=unseen[:, None, None],
            flash=self.flash,
        )


@dataclass(kw_only=True)
class Reads(Pass):
    """A decoding step, worked out once for all the layers of a kind."""

    pages: Tensor  # (R,): where each row's new keys go
    offsets: Tensor
    first_reads: Tensor  # these three are as in `Decode`
    read_rows: Tensor
    read_pages: Tensor
    starts: Tensor  # (N + 1,): each read's first visible key, among all the cache's tokens
    counts: Tensor  # (N,): and how many it sees
    unseen: Tensor  # (N, 1, 1, P)
    flash: bool
    # On a CPU, by a layer's counts of heads and their size.
    bags: dict[tuple[int, ...], cpu_attention.Bags] = field(default_factory=dict)

    def bags_for(self, q: Tensor, keys: Tensor) -> cpu_attention.Bags:
        heads = q.shape[1]
        sizes = (heads, *keys.shape[2:])
        if sizes not in self.bags:
            reads = self.read_rows, self.read_pages, self.unseen[:, 0, 0]
            self.bags[sizes] = cpu_attention.make_bags(*reads, heads, keys)
        return self.bags[sizes]


@dataclass
class Scoring:
    """How a layer turns the products of queries and keys into attention weights."""

    scale: float
    softcap: float | None
    sinks: Tensor | None  # (heads,): the score of one more key, whose value is zero


# ---------------------------------------------------------------- what transformers calls


def _make_masks(
    attention_mask: Tensor, config: PreTrainedConfig, local_size: int | None = None, **_: object
) -> Pass:
    """The mask function. transformers calls it once for all the layers of a kind."""
    forward_pass: Pass = vars(attention_mask)["forward_pass"]
    if local_size == getattr(config, "attention_chunk_size", None):
        return forward_pass.for_layers(window=None, chunk=local_size)
    return forward_pass.for_layers(window=local_size, chunk=None)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Probe | Prefill | Reads,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """The attention function: (1, heads, T, dim) in, (1, T, heads, dim) out."""
    step = attention_mask
    mend_query = getattr(module, "mend_query", None)
    if mend_query:
        query = mend_query(query, step.positions[None])
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))  # (T, heads, dim)
    if isinstance(step, Probe):
        step.shapes[module] = LayerShape(k.shape[1], k.shape[2], v.shape[2])
        return v.new_zeros(1, *q.shape[:2], v.shape[2]), None

    sinks = None if s_aux is None else s_aux.float()
    scoring = Scoring(scaling or query.shape[3] ** -0.5, softcap, sinks)
    return attend(module, q, k, v, step, scoring)[None].to(v.dtype), None


def attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, step: Prefill | Reads, scoring: Scoring
) -> Tensor:
    """Write new keys and values into the module's pages, and attend. All are (T, heads, dim)."""
    keys, values = cast(list[Tensor], module.kv_pages)
    keys.index_put_((step.pages, step.offsets), k.to(keys.dtype))
    values.index_put_((step.pages, step.offsets), v.to(values.dtype))
    if isinstance(step, Prefill):
        return _attend_prompts(q.to(step.dtype), keys, values, step, scoring)
    return _attend_pages(q.to(keys.dtype), keys, values, step, scoring)


transformers.AttentionMaskInterface.register(ATTENTION, _make_masks)
transformers.AttentionInterface.register(ATTENTION, _attention)

# ---------------------------------------------------------------- a prefill


def _attend_prompts(
    q: Tensor, keys: Tensor, values: Tensor, step: Prefill, scoring: Scoring
) -> Tensor:
    """Gather the prompts' keys from the cache, and attend as training does."""
    call = patches.AttentionCall(
        cu_q=step.cu_q,
        cu_k=step.cu_k,
        max_q=max(step.lengths.queries),
        max_k=max(step.lengths.keys),
        lengths=step.lengths,
        causal=True,
        scale=scoring.scale,
        window=step.window,
        softcap=scoring.softcap,
        dropout=0,
        sinks=scoring.sinks,
        two_way=step.two_way.get(step.window, ()),
    )
    kernel = patches.kernel_for(
        step.kernel,
        q.device,
        q.dtype,
        qk_dim=keys.shape[3],
        v_dim=values.shape[3],
        has_softcap=bool(scoring.softcap),
        has_dropout=False,
        has_sinks=scoring.sinks is not None,
    )

    def gathered(cache: Tensor) -> Tensor:
        tokens = cache.index_select(0, step.key_pages).flatten(0, 1)
        return tokens.index_select(0, step.key_index).to(q.dtype)

    padded = q.index_select(0, step.query_index)
    is_tiled = kernel == "sdpa" and q.is_cpu and not call.two_way
    attend = _attend_by_tile if is_tiled else patches.run_kernel
    output = attend(kernel, padded, gathered(keys), gathered(values), call)
    return output.index_select(0, step.output_index)


def _attend_by_tile(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, call: patches.AttentionCall
) -> Tensor:
    """The same as `patches.run_kernel`, for `TILE` positions at a time.

    A product's rounding depends on its shape. This way the shape follows from a token's position
    alone, so its bits are the same wherever its prompt was cut, and whoever computed its prefix.
    """
    assert call.lengths
    lengths = call.lengths
    outputs = []
    prompts = q.split(lengths.queries), k.split(lengths.keys), v.split(lengths.keys)
    for queries, keys, values in zip(*prompts, strict=True):
        seen = len(keys) - len(queries)
        for tile in queries.split(TILE):
            seen += len(tile)  # a chunk may end inside a tile
            own = replace(call, lengths=patches.Lengths([len(tile)], [seen]))
            outputs.append(patches.run_kernel(kernel, tile, keys[:seen], values[:seen], own))
    return torch.cat(outputs)


# ---------------------------------------------------------------- a decoding step


def _attend_pages(q: Tensor, keys: Tensor, values: Tensor, step: Reads, scoring: Scoring) -> Tensor:
    """(R, heads, dim) in and out."""
    if q.is_cpu and not (step.flash or scoring.softcap) and scoring.sinks is None:
        return cpu_attention.attend(q, keys, values, step.bags_for(q, keys), scoring.scale)
    # The query heads that share a key-value head become its queries, so its keys are read once.
    queries = q.index_select(0, step.read_rows).unflatten(1, (keys.shape[2], -1))  # (N, H, G, dim)
    if step.flash and not scoring.softcap and keys.shape == values.shape:
        outputs, log_sums = _read_with_flash(queries, keys, values, step, scoring.scale)
    else:
        outputs, log_sums = _read_plainly(queries, keys, values, step, scoring)
    return _merge(outputs.flatten(1, 2), log_sums.flatten(1), step, scoring.sinks)


def _read_with_flash(
    queries: Tensor, keys: Tensor, values: Tensor, step: Reads, scale: float
) -> tuple[Tensor, Tensor]:
    """Each read's output (N, H, G, dim) and log-sum-exp (N, H, G), from one kernel.

    The kernel takes each read as a sequence. Given their lengths, it needs only where they start,
    and so it reads the cache as it lies. It leaves an empty read at once.
    """
    reads, heads, group, dim = queries.shape
    cu_q = torch.arange(reads + 1, dtype=torch.int32, device=queries.device) * group
    outputs, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        queries.transpose(1, 2).reshape(-1, heads, dim),
        keys.flatten(0, 1),
        values.flatten(0, 1),
        cu_q,
        step.starts,
        group,  # the most queries of a read
        keys.shape[1],  # and the most keys
        0.0,  # dropout
        False,  # causal
        False,  # return a debug mask
        scale=scale,
        seqused_k=step.counts,
    )
    log_sums = log_sums.view(heads, reads, group).transpose(0, 1)
    log_sums = log_sums.masked_fill(step.counts[:, None, None] == 0, _UNSEEN)
    return outputs.view(reads, group, heads, dim).transpose(1, 2), log_sums


def _read_plainly(
    queries: Tensor, keys: Tensor, values: Tensor, step: Reads, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """The same as `_read_with_flash`, written out."""
    k = keys[step.read_pages].transpose(1, 2)
    scores = patches.attention_scores(queries, k, scoring.scale)
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores = scores.masked_fill_(step.unseen, _UNSEEN)  # (N, H, G, P)
    weights = scores.softmax(-1)
    # The highest score's weight is exp(score - log_sum).
    log_sums = scores.amax(-1) - weights.amax(-1).log()
    return weights.to(values.dtype) @ values[step.read_pages].transpose(1, 2), log_sums


def _merge(outputs: Tensor, log_sums: Tensor, step: Reads, sinks: Tensor | None) -> Tensor:
    """Join the reads' outputs (N, heads, dim) into the rows' (R, heads, dim)."""
    highest = _reduce_by_row(log_sums, step, "max")
    shares = (log_sums - highest.index_select(0, step.read_rows)).exp()
    total = _reduce_by_row(shares, step, "sum")
    if sinks is not None:
        total = total + (sinks - highest).exp()
    return _reduce_by_row(outputs * shares[..., None], step, "sum") / total[..., None]


def _reduce_by_row(values: Tensor, step: Reads, how: str) -> Tensor:
    """The "sum" or the "max" over each row's reads, which are added in their order."""
    if values.is_cuda:  # where index_add_ adds in any order
        return _reduce_segments(values, step, how)
    result = values.new_zeros(len(step.positions), *values.shape[1:])
    if how == "sum":
        return result.index_add_(0, step.read_rows, values)
    rows = step.read_rows[:, None].expand_as(values)
    return result.scatter_reduce_(0, rows, values, "amax", include_self=False)


def _reduce_segments(values: Tensor, step: Reads, how: str) -> Tensor:
    # Checking the offsets would wait for the device.
    return torch.segment_reduce(values, how, offsets=step.first_reads, unsafe=True)
