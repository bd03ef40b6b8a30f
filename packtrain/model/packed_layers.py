"""Making a model's layers keep packed examples apart, family by family."""

import copy
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

from packtrain import patches
from packtrain.model.compiling import map_leaves, mix_in
from packtrain.model.families import Shape, is_mixer, kind, setting, text_modules


def _among_keys(bounds: patches.Bounds, count: int) -> Tensor:
    """The place among the K keys of each of the T tokens that are computed."""
    tokens = torch.arange(count, device=bounds.cu_q.device)
    return tokens + (bounds.cu_k - bounds.cu_q)[torch.searchsorted(bounds.cu_q, tokens, right=True)]


def _positions_after_padding(bounds: patches.Bounds, input_ids: Tensor, pad: int) -> Tensor:
    """RoBERTa and its kin count an example's tokens from pad + 1, and leave the padding token out."""
    assert bounds.positions is not None
    real, own = input_ids[0] != pad, _among_keys(bounds, input_ids.shape[1])
    counts = F.pad((real if bounds.key_index is None else real[bounds.key_index]).cumsum(0), (1, 0))
    return (pad + real * (counts[own + 1] - counts[own - bounds.positions[0]]))[None]


class _Temperature:
    """Llama 4 scales a query by its place in the row. This makes that its place in the example."""

    def __init__(self, attention: Any) -> None:
        self.floor, self.scale = attention.floor_scale, attention.attn_scale

    def __call__(self, query: Tensor, positions: Tensor) -> Tensor:
        places = torch.stack([positions[0], torch.arange(query.shape[2], device=query.device)])
        right, given = torch.log1p(torch.floor((places.float() + 1) / self.floor)) * self.scale + 1
        return query * (right / given)[:, None]


def _in_chunks(bounds: patches.Bounds, size: int) -> patches.Bounds:
    """Each chunk as an example of its own. Those wholly inside a shared prefix have no queries, and are left out."""
    if bounds.max_k <= size:
        return replace(bounds)
    whole, chunks, index = _lengths(bounds), patches.Lengths([], []), []
    for queries, keys, end in zip(
        whole.queries, whole.keys, itertools.accumulate(whole.keys), strict=True
    ):
        for start in range(end - keys + (keys - queries) // size * size, end, size):
            index.append(torch.arange(start, stop := min(start + size, end)))
            chunks.queries.append(stop - max(start, end - queries))
            chunks.keys.append(stop - start)
    on_host = [patches.cumulative(torch.tensor(x)) for x in (chunks.queries, chunks.keys)] + [
        torch.cat(index)
    ]
    cu_q, cu_k, kept = (x.to(bounds.cu_q.device, non_blocking=True) for x in on_host)
    key_index = None if bounds.key_index is None else bounds.key_index[kept]
    return patches.Bounds(
        cu_q, cu_k, max(chunks.queries), size, chunks, key_index, bounds.positions
    )


def _lengths(bounds: patches.Bounds) -> patches.Lengths:
    return bounds.lengths or patches.Lengths(
        bounds.cu_q.diff().tolist(), bounds.cu_k.diff().tolist()
    )


# ---------------------------------------------------------------- packing


@dataclass(frozen=True)
class Packing:
    """How a model is packed exactly."""

    # Its attention chooses keys or adds a bias, so it runs as the mixers do.
    attention_apart: bool = False
    shares_prefixes: bool = True


def pack(
    model: PreTrainedModel, how: Packing, kernel: str, device: torch.device, dtype: torch.dtype
) -> str | None:
    """patches.install(), and what it leaves to others. Returns the kernel, or None if no module uses one."""
    text = model.config.get_text_config()
    stock, first_time = text._attn_implementation, not hasattr(model, "packed_kernel")
    chosen = patches.install(model, kernel, device, dtype)
    model.packing, modules, masked = how, text_modules(model), kind(model.config) == "masked"
    for module in _token_mixers(modules, how.attention_apart):
        if not isinstance(module, _Apart):
            mix_in(module, _Apart)
            vars(module).update(text_config=text, stock_attention=stock)
    for module in modules:
        # Some models pass no arguments on to their attention.
        if masked and hasattr(module, "is_causal"):
            module.is_causal = False
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            vars(module)["mend_query"] = _Temperature(module)
    counting = (m.padding_idx for m in modules if hasattr(m, "create_position_ids_from_input_ids"))
    # A simplex model brings its own.
    pad = next(counting, None) if masked or model.can_generate() else None
    for module in dict.fromkeys([model, model.base_model]) if first_time else ():
        module.register_forward_pre_hook(
            functools.partial(_start_micro_batch, pad), with_kwargs=True
        )
    attends = not how.attention_apart and any(
        hasattr(m, "packed_kernel") for m in modules[1:] if not is_mixer(m)
    )
    return chosen if attends else None


def _start_micro_batch(
    pad: int | None, model: PreTrainedModel, args: tuple, kwargs: patches.Inputs
) -> tuple[tuple, patches.Inputs]:
    bounds = getattr(kwargs.get("attention_mask"), "bounds", None)
    if bounds is None or bounds is running.bounds:
        return args, kwargs
    running.bounds, config = bounds, model.config.get_text_config()
    if size := setting(config, "attention_chunk_size"):
        bounds.in_chunks = _in_chunks(bounds, size)
    kinds = getattr(config, "layer_types", None) or ()
    if "indexed_attention" in kinds and hasattr(masking_utils, "create_compression_mask"):
        # Sparse attention's mask is a count of the tokens so far, which no mask function is asked for.
        counts = tuple(
            torch.arange(n + 1, device=bounds.cu_q.device)[None] for n in _lengths(bounds).keys
        )
        masks = {
            "indexed_attention": _EachExample(counts),
            "full_attention": bounds,
            "linear_attention": None,
        }
        masks["sliding_attention"] = replace(bounds, window=setting(config, "sliding_window"))
        kwargs = kwargs | {"attention_mask": masks}
    if pad is not None and bounds.positions is not None:
        kwargs = kwargs | {
            "position_ids": _positions_after_padding(bounds, kwargs["input_ids"], pad)
        }
    return args, kwargs


# ---------------------------------------------------------------- recurrent and convolutional mixers


class _Running:
    """The micro-batch under way. Mixers are given no mask, so a layer that is recomputed must put its own back."""

    bounds: patches.Bounds | None = None


running = _Running()


def _token_mixers(modules: list[nn.Module], attention_too: bool) -> Iterator[Any]:
    inside: set[nn.Module] = set()
    for module in modules:
        attends = type(module).__name__.endswith(("Attention", "MLA"))
        if module not in inside and (is_mixer(module) or (attention_too and attends)):
            inside.update(module.modules())
            yield module


def runs_apart(module: nn.Module) -> bool:
    """Whether some part of it runs example by example."""
    return any(isinstance(part, _Apart) for part in module.modules())


@dataclass
class _EachExample:
    """An argument with a value for each example, such as the keys that an earlier layer chose."""

    values: tuple[object, ...]


class _Apart(nn.Module):
    """A stock module that is given one whole example at a time, while the rest of its layer stays packed."""

    text_config: PreTrainedConfig
    stock_attention: str
    takes_boundaries = False  # whether its kernels keep packed examples apart by themselves

    @torch.compiler.disable
    def forward(self, *args: object, **kwargs: object) -> object:
        config, bounds = self.text_config, running.bounds
        if config._attn_implementation != "packed" or bounds is None:
            return super().forward(*args, **kwargs)
        if self.takes_boundaries:
            return self._at_once(bounds, args, kwargs)
        lengths = _lengths(bounds)
        given = map_leaves(functools.partial(_split, bounds, lengths), (args, kwargs))
        outputs = []
        config._attn_implementation_internal = self.stock_attention
        try:
            for i, length in enumerate(lengths.keys):
                its_args, its_kwargs = map_leaves(
                    functools.partial(self._for_example, i, length), given
                )
                outputs.append(super().forward(*its_args, **its_kwargs))
        finally:
            config._attn_implementation_internal = "packed"
        hidden, *rest = zip(*(x if isinstance(x, tuple) else (x,) for x in outputs), strict=True)
        joined = torch.cat(
            [x[:, -queries:] for x, queries in zip(hidden, lengths.queries, strict=True)], 1
        )
        return (
            (joined, *(None if x[0] is None else _EachExample(x) for x in rest)) if rest else joined
        )

    def _at_once(
        self, bounds: patches.Bounds, args: tuple[object, ...], kwargs: patches.Inputs
    ) -> Tensor:
        """All examples in one call, with any shared prefix written out. The names are those that stock code reads."""
        tokens = sum(_lengths(bounds).queries)

        def whole(x: object) -> object:
            if isinstance(x, patches.Bounds) or hasattr(x, "bounds"):
                return None
            per_token = (
                isinstance(x, Tensor)
                and x.shape[:2] == (1, tokens)
                and bounds.key_index is not None
            )
            return x[:, bounds.key_index] if per_token else x  # type: ignore[index]

        keys = torch.arange(sum(_lengths(bounds).keys), device=bounds.cu_k.device)
        examples = torch.searchsorted(bounds.cu_k, keys, right=True, out_int32=True)[None] - 1
        args, kwargs = map_leaves(whole, (args, kwargs))
        output = super().forward(
            *args, **kwargs | {"cu_seq_lens_q": bounds.cu_k, "seq_idx": examples}
        )
        return output if bounds.key_index is None else output[:, _among_keys(bounds, tokens)]

    def _for_example(self, index: int, length: int, x: object) -> object:
        if isinstance(x, _EachExample):
            return x.values[index]
        if not isinstance(x, patches.Bounds):
            return x
        if is_mixer(self):
            return None
        hidden = torch.ones(length, length, dtype=torch.bool, device=x.cu_q.device)
        hidden = hidden.triu(1) | hidden.tril(-(x.window or length))
        return torch.where(hidden, -torch.inf, 0.0)[None, None]


def _split(bounds: patches.Bounds, lengths: patches.Lengths, x: object) -> object:
    """A tensor over all tokens, (..., 1, T, ...), cut into the examples, with any shared prefix written out."""
    if not isinstance(x, Tensor):
        return x
    if hasattr(x, "bounds"):  # the mask as it came in
        return None
    sizes = list(itertools.pairwise(x.shape))
    if (1, sum(lengths.queries)) not in sizes:
        return x
    dim = sizes.index((1, sum(lengths.queries))) + 1
    whole = x if bounds.key_index is None else x.index_select(dim, bounds.key_index)
    return _EachExample(whole.split(lengths.keys, dim))


def join_mixers(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> str | None:
    """Hand the boundaries to the mixers, if a trial shows that they obey them.

    Returns None if so. Else the packages with the kernels that would, or "" if none is known.
    """
    parts = [module for module in model.modules() if isinstance(module, _Apart)]
    if not all(map(is_mixer, parts)):
        return ""
    kinds = {type(part): part for part in parts}.values()
    if all(_obeys_boundaries(part, device, dtype) for part in kinds):
        for part in parts:
            part.takes_boundaries = True
        return None
    if not all(hasattr(part, "conv1d") or hasattr(part, "conv") for part in kinds):
        return ""
    recurrent = [part for part in kinds if hasattr(part, "A_log")]
    needs = {"mamba-ssm" if hasattr(part, "D") else "flash-linear-attention" for part in recurrent}
    return " ".join([*sorted(needs), "causal-conv1d"])


def _obeys_boundaries(mixer: _Apart, device: torch.device, dtype: torch.dtype) -> bool:
    """A copy with random weights, packed against the loop. The first example must not reach the others at all."""
    lengths, random = [67, 3, 70, 9], torch.Generator().manual_seed(0)
    edges = patches.cumulative(torch.tensor(lengths)).to(device)
    before, running.bounds = running.bounds, patches.Bounds(edges, edges, 70, 70, None, None, None)
    try:
        with (
            torch.enable_grad(),
            torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        ):
            blank = {
                id(p): nn.Parameter(0.05 * torch.randn(p.shape, generator=random))
                for p in mixer.parameters()
            }
            trial, results = copy.deepcopy(mixer, blank).to(device).train(), []
            for module in trial.modules():
                module.training = not isinstance(module, nn.Dropout)
            x = torch.randn(
                1, sum(lengths), Shape.of(mixer.text_config).width, generator=random
            ).to(device)
            for trial.takes_boundaries in (True, False):
                output = trial(x.requires_grad_()).float()
                results += [output, *torch.autograd.grad(output[:, lengths[0] :].square().sum(), x)]
    except Exception:  # a missing or a compiled kernel can fail in any way
        return False
    finally:
        running.bounds = before
    close = all(
        (fast - plain).norm() <= 0.05 * plain.norm()
        for fast, plain in (results[::2], results[1::2])
    )
    return close and not results[1][:, : lengths[0]].any()
