"""Keeping packed examples apart in the families that need more than patches.py gives them.

patches.py replaces attention. This file adds what else can carry one example into the next:
positions that a model counts by itself, attention within chunks, and the recurrent and
convolutional mixers, which run example by example unless their kernels take the boundaries.
"""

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
from packtrain.model import families
from packtrain.model.compiling import map_leaves, mix_in


@dataclass(frozen=True)
class Packing:
    """What it takes to pack a model exactly."""

    # Its attention chooses keys or adds a bias, so it runs example by example, as mixers do.
    attention_apart: bool = False
    shares_prefixes: bool = True  # whether it is still exact when a prefix is computed once


class _Running:
    """The micro-batch under way, for mixers, which are given no mask.

    A layer that checkpointing recomputes must put its own micro-batch's bounds back here.
    """

    bounds: patches.Bounds | None = None


running = _Running()


@dataclass
class _EachExample:
    """An argument with a value for each example, such as the keys that an earlier layer chose."""

    values: tuple[object, ...]


def pack(
    model: PreTrainedModel, how: Packing, kernel: str, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Install packed attention, and whatever else this family needs to keep examples apart.

    Returns the name of the attention kernel, or None if no module uses one.
    """
    text_config = model.config.get_text_config()
    stock_attention = text_config._attn_implementation
    first_time = not hasattr(model, "packed_kernel")
    chosen = patches.install(model, kernel, device, dtype)
    model.packing = how

    modules = families.text_modules(model)
    for module in _modules_to_run_apart(modules, how.attention_apart):
        if not isinstance(module, _Apart):
            mix_in(module, _Apart)
            module.text_config = text_config
            module.stock_attention = stock_attention

    is_masked_diffusion = families.kind(model.config) == "masked"
    for module in modules:
        # It is set on the module, because some models pass no arguments on to their attention.
        if is_masked_diffusion and hasattr(module, "is_causal"):
            module.is_causal = False
    mend_queries(model)

    if first_time:
        # A simplex model brings its own positions.
        counts_positions = (
            is_masked_diffusion or model.can_generate() or families.is_classifier(model)
        )
        pad_id = _uncounted_token(modules) if counts_positions else None
        hook = functools.partial(_start_micro_batch, pad_id)
        model.register_forward_pre_hook(hook, with_kwargs=True)
        if model.base_model is not model:
            model.base_model.register_forward_pre_hook(hook, with_kwargs=True)

    # The first module is the model itself, which always has the attribute.
    attention = [module for module in modules[1:] if hasattr(module, "packed_kernel")]
    if how.attention_apart or all(map(families.is_mixer, attention)):
        return None
    return chosen


def _start_micro_batch(
    pad_id: int | None, model: PreTrainedModel, args: tuple, kwargs: patches.Inputs
) -> tuple[tuple, patches.Inputs]:
    """A hook before the layers: note the bounds, and derive the family's masks and positions."""
    bounds = getattr(kwargs.get("attention_mask"), "bounds", None)
    if bounds is None or bounds is running.bounds:  # not packed, or the outer model's hook has run
        return args, kwargs
    running.bounds = bounds
    config = model.config.get_text_config()
    chunk_size = families.setting(config, "attention_chunk_size")
    if chunk_size:
        bounds.in_chunks = in_chunks(bounds, chunk_size)
    layer_types = getattr(config, "layer_types", None) or ()
    if "indexed_attention" in layer_types and hasattr(masking_utils, "create_compression_mask"):
        kwargs = kwargs | {"attention_mask": _sparse_attention_masks(bounds, config)}
    if pad_id is not None and bounds.positions is not None:
        positions = _positions_after_padding(bounds, kwargs["input_ids"], pad_id)
        kwargs = kwargs | {"position_ids": positions}
    return args, kwargs


def _host_lengths(bounds: patches.Bounds) -> patches.Lengths:
    """The examples' lengths. If the bounds have none, this waits for the device."""
    if bounds.lengths:
        return bounds.lengths
    return patches.Lengths(bounds.cu_q.diff().tolist(), bounds.cu_k.diff().tolist())


def _index_among_keys(bounds: patches.Bounds, n_tokens: int) -> Tensor:
    """(T,): the index among the K keys of each token that is computed."""
    tokens = torch.arange(n_tokens, device=bounds.cu_q.device)
    example = torch.searchsorted(bounds.cu_q, tokens, right=True)  # counted from 1
    shared_so_far = bounds.cu_k - bounds.cu_q
    return tokens + shared_so_far[example]


# ---------------------------------------------------------------- positions


def _uncounted_token(modules: list[Any]) -> int | None:
    """The padding token of a model that, as RoBERTa does, derives positions from its tokens."""
    for module in modules:
        if hasattr(module, "create_position_ids_from_input_ids"):
            return module.padding_idx
    return None


def _positions_after_padding(bounds: patches.Bounds, input_ids: Tensor, pad_id: int) -> Tensor:
    """RoBERTa's positions, (1, T). They count from pad_id + 1, and skip the padding token."""
    assert bounds.positions is not None
    is_real = input_ids[0] != pad_id  # (T,)
    key_is_real = is_real if bounds.key_index is None else is_real[bounds.key_index]  # (K,)
    real_before = F.pad(key_is_real.cumsum(0), (1, 0))
    own_key = _index_among_keys(bounds, input_ids.shape[1])
    first_key = own_key - bounds.positions[0]
    real_in_example = real_before[own_key + 1] - real_before[first_key]
    return (pad_id + is_real * real_in_example)[None]


def mend_queries(model: PreTrainedModel) -> None:
    """Set `mend_query` on the attention modules that need it. Stock attention doesn't read it."""
    for module in families.text_modules(model):
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            module.mend_query = _Temperature(module.floor_scale, module.attn_scale)


class _Temperature:
    """Llama 4 scales a query by its place in the row. This makes that its place in the example."""

    def __init__(self, floor_scale: float, attn_scale: float) -> None:
        self.floor_scale = floor_scale
        self.attn_scale = attn_scale

    def __call__(self, query: Tensor, positions: Tensor) -> Tensor:
        in_row = torch.arange(query.shape[2], device=query.device)
        places = torch.stack([positions[0], in_row])  # (2, T)
        steps = torch.floor((places.float() + 1) / self.floor_scale)
        wanted, applied = torch.log1p(steps) * self.attn_scale + 1
        return query * (wanted / applied)[:, None]


# ---------------------------------------------------------------- masks


def in_chunks(bounds: patches.Bounds, size: int) -> patches.Bounds:
    """Bounds in which each chunk of `size` tokens is an example of its own.

    Chunks that lie wholly inside a shared prefix have no queries, and are left out.
    """
    if bounds.max_k <= size:
        return replace(bounds)
    examples = _host_lengths(bounds)
    chunks = patches.Lengths([], [])
    kept_keys = []
    end = 0  # like all indices here, among the keys
    for n_q, n_k in zip(examples.queries, examples.keys, strict=True):
        first_chunk = end + (n_k - n_q) // size * size
        end += n_k
        first_query = end - n_q
        for start in range(first_chunk, end, size):
            stop = min(start + size, end)
            kept_keys.append(torch.arange(start, stop))
            chunks.queries.append(stop - max(start, first_query))
            chunks.keys.append(stop - start)

    def on_device(tensor: Tensor) -> Tensor:
        return tensor.to(bounds.cu_q.device, non_blocking=True)

    key_index = bounds.key_index
    if key_index is not None:
        key_index = key_index[on_device(torch.cat(kept_keys))]
    return patches.Bounds(
        cu_q=on_device(patches.cu_seqlens_of(torch.tensor(chunks.queries))),
        cu_k=on_device(patches.cu_seqlens_of(torch.tensor(chunks.keys))),
        max_q=max(chunks.queries),
        max_k=size,
        lengths=chunks,
        key_index=key_index,
        positions=bounds.positions,
    )


def _sparse_attention_masks(bounds: patches.Bounds, config: PreTrainedConfig) -> dict[str, object]:
    """The mask for each kind of layer, in a model with sparse attention.

    That attention's mask is a count of the tokens so far, which no mask function is asked for.
    """
    device = bounds.cu_q.device
    counts = [torch.arange(n_k + 1, device=device)[None] for n_k in _host_lengths(bounds).keys]
    return {
        "indexed_attention": _EachExample(tuple(counts)),
        "full_attention": bounds,
        "linear_attention": None,
        "sliding_attention": replace(bounds, window=families.setting(config, "sliding_window")),
    }


# ---------------------------------------------------------------- running example by example


def _modules_to_run_apart(modules: list[nn.Module], attention_too: bool) -> Iterator[Any]:
    """The outermost mixers and, if asked, the attention modules."""
    covered: set[nn.Module] = set()
    for module in modules:
        if module in covered:
            continue
        is_attention = type(module).__name__.endswith(("Attention", "MLA"))
        if families.is_mixer(module) or (attention_too and is_attention):
            covered.update(module.modules())
            yield module


def runs_apart(module: nn.Module) -> bool:
    """Whether some part of the module runs example by example."""
    return any(isinstance(part, _Apart) for part in module.modules())


class _Apart(nn.Module):
    """A mixin that gives a stock module one whole example at a time. Its layer stays packed."""

    text_config: PreTrainedConfig
    stock_attention: str  # the attention implementation from before packing
    takes_boundaries = False  # whether its kernels keep packed examples apart by themselves

    @torch.compiler.disable
    def forward(self, *args: object, **kwargs: object) -> object:
        bounds = running.bounds
        if self.text_config._attn_implementation != "packed" or bounds is None:
            return super().forward(*args, **kwargs)
        if self.takes_boundaries:
            return self._all_at_once(bounds, args, kwargs)
        return self._one_by_one(bounds, args, kwargs)

    def _one_by_one(
        self, bounds: patches.Bounds, args: tuple[object, ...], kwargs: patches.Inputs
    ) -> object:
        """Call the stock module on each example, with stock attention, and join the outputs."""
        lengths = _host_lengths(bounds)
        split = functools.partial(_split_by_example, bounds, lengths)
        arguments = map_leaves(split, (args, kwargs))
        outputs = []
        self.text_config._attn_implementation_internal = self.stock_attention
        try:
            for index, length in enumerate(lengths.keys):
                select = functools.partial(self._for_example, index, length)
                example_args, example_kwargs = map_leaves(select, arguments)
                outputs.append(super().forward(*example_args, **example_kwargs))
        finally:
            self.text_config._attn_implementation_internal = "packed"
        return _join_outputs(outputs, lengths)

    def _for_example(self, index: int, length: int, argument: object) -> object:
        """One example's version of an argument. Bounds become the mask that stock code expects."""
        if isinstance(argument, _EachExample):
            return argument.values[index]
        if not isinstance(argument, patches.Bounds):
            return argument
        if families.is_mixer(self):
            return None
        pairs = torch.ones(length, length, dtype=torch.bool, device=argument.cu_q.device)
        unseen = pairs.triu(1) | pairs.tril(-(argument.window or length))
        return torch.where(unseen, -torch.inf, 0.0)[None, None]

    def _all_at_once(
        self, bounds: patches.Bounds, args: tuple[object, ...], kwargs: patches.Inputs
    ) -> Tensor:
        """Call the stock module once, with the boundaries, and any shared prefix written out."""
        lengths = _host_lengths(bounds)
        n_tokens = sum(lengths.queries)
        key_index = bounds.key_index

        def with_prefixes(argument: object) -> object:
            if isinstance(argument, patches.Bounds) or hasattr(argument, "bounds"):  # a mask
                return None
            if key_index is None or not isinstance(argument, Tensor):
                return argument
            return argument[:, key_index] if argument.shape[:2] == (1, n_tokens) else argument

        keys = torch.arange(sum(lengths.keys), device=bounds.cu_k.device)
        example_of_key = torch.searchsorted(bounds.cu_k, keys, right=True, out_int32=True) - 1
        # These are the names that stock code reads.
        boundaries = {"cu_seq_lens_q": bounds.cu_k, "seq_idx": example_of_key[None]}
        args, kwargs = map_leaves(with_prefixes, (args, kwargs))
        output = super().forward(*args, **(kwargs | boundaries))
        if key_index is None:
            return output
        return output[:, _index_among_keys(bounds, n_tokens)]


def _split_by_example(bounds: patches.Bounds, lengths: patches.Lengths, argument: object) -> object:
    """Cut a tensor over all tokens, (..., 1, T, ...), into whole examples. Others are unchanged."""
    if not isinstance(argument, Tensor):
        return argument
    if hasattr(argument, "bounds"):  # the mask as it came in
        return None
    all_tokens = (1, sum(lengths.queries))
    adjacent_sizes = list(itertools.pairwise(argument.shape))
    if all_tokens not in adjacent_sizes:
        return argument
    dim = adjacent_sizes.index(all_tokens) + 1
    if bounds.key_index is not None:  # write out the shared prefixes
        argument = argument.index_select(dim, bounds.key_index)
    return _EachExample(argument.split(lengths.keys, dim))


def _join_outputs(outputs: list[Tensor | tuple[Tensor, ...]], lengths: patches.Lengths) -> object:
    """Pack the examples' hidden states again, without shared prefixes. Other outputs stay apart."""
    tuples = [output if isinstance(output, tuple) else (output,) for output in outputs]
    hidden_states, *others = zip(*tuples, strict=True)
    own = [hidden[:, -n_q:] for hidden, n_q in zip(hidden_states, lengths.queries, strict=True)]
    joined = torch.cat(own, 1)
    if not others:
        return joined
    kept_apart = [None if values[0] is None else _EachExample(values) for values in others]
    return (joined, *kept_apart)


# ---------------------------------------------------------------- mixers that take the boundaries

_TRIAL_LENGTHS = [67, 3, 70, 9]


def join_mixers(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> str | None:
    """Have the mixers run all examples in one call, if a trial shows that they obey the boundaries.

    Returns None if they now do. Otherwise it returns the pip packages whose kernels would allow
    it, or "" if none is known.
    """
    parts = [module for module in model.modules() if isinstance(module, _Apart)]
    if not all(map(families.is_mixer, parts)):
        return ""
    one_of_each_class = list({type(part): part for part in parts}.values())
    if not all(_obeys_boundaries(mixer, device, dtype) for mixer in one_of_each_class):
        return _kernel_packages(one_of_each_class)
    for part in parts:
        part.takes_boundaries = True
    return None


def _kernel_packages(mixers: list[_Apart]) -> str:
    """The pip packages that have kernels with boundaries for all of these mixers, or ""."""
    if not all(hasattr(mixer, "conv1d") or hasattr(mixer, "conv") for mixer in mixers):
        return ""
    packages = set()
    for mixer in mixers:
        if hasattr(mixer, "A_log"):  # it is recurrent
            packages.add("mamba-ssm" if hasattr(mixer, "D") else "flash-linear-attention")
    return " ".join([*sorted(packages), "causal-conv1d"])


def _obeys_boundaries(mixer: _Apart, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a copy of the mixer computes in one packed call what it does example by example."""
    random = torch.Generator().manual_seed(0)
    cu_seqlens = patches.cu_seqlens_of(torch.tensor(_TRIAL_LENGTHS)).to(device)
    longest = max(_TRIAL_LENGTHS)
    previous_bounds = running.bounds
    running.bounds = patches.Bounds(cu_seqlens, cu_seqlens, longest, longest, None, None, None)
    try:
        with (
            torch.enable_grad(),
            torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        ):
            trial = _random_copy(mixer, device, random)
            width = families.LayerSizes.of(mixer.text_config).width
            hidden = torch.randn(1, sum(_TRIAL_LENGTHS), width, generator=random).to(device)
            output, gradient = _output_and_gradient(trial, hidden, packed=True)
            plain_output, plain_gradient = _output_and_gradient(trial, hidden, packed=False)
    except Exception:  # a missing or a compiled kernel can fail in any way
        return False
    finally:
        running.bounds = previous_bounds
    pairs = [(output, plain_output), (gradient, plain_gradient)]
    is_close = all((fast - plain).norm() <= 0.05 * plain.norm() for fast, plain in pairs)
    # The first example must not reach the others at all.
    return is_close and not gradient[:, : _TRIAL_LENGTHS[0]].any()


def _random_copy(mixer: _Apart, device: torch.device, random: torch.Generator) -> _Apart:
    """A copy of the mixer with random weights, in training mode but without dropout."""
    replacements = {}  # as deepcopy's memo, so that the real weights are never read
    for weight in mixer.parameters():
        replacements[id(weight)] = nn.Parameter(0.05 * torch.randn(weight.shape, generator=random))
    trial = copy.deepcopy(mixer, replacements).to(device).train()
    for module in trial.modules():
        module.training = not isinstance(module, nn.Dropout)
    return trial


def _output_and_gradient(trial: _Apart, hidden: Tensor, packed: bool) -> tuple[Tensor, Tensor]:
    """The mixer's output, and the gradient on `hidden` of a loss on all examples but the first."""
    trial.takes_boundaries = packed
    output = trial(hidden.requires_grad_()).float()
    loss = output[:, _TRIAL_LENGTHS[0] :].square().sum()
    (gradient,) = torch.autograd.grad(loss, hidden)
    return output, gradient
