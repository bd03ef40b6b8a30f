"""How model types differ. It is found from the model where it can be, and checked against the stock code."""

import copy
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

import parallel
import patches
from compiling import map_leaves, mix_in
from diffusion_arguments import MaskedSettings, read_settings
from patches import Bounds, Inputs


def kind(config: PreTrainedConfig) -> Literal["causal", "masked", "simplex"]:
    """How a model writes: token by token, or by one of the two diffusions."""
    return "masked" if MaskedSettings.read(config) else "simplex" if read_settings(config) else "causal"


# ---------------------------------------------------------------- parts


def text_modules(model: PreTrainedModel) -> list[Any]:
    """All but a multimodal model's towers, which text never passes through."""
    own = type(model.config), type(model.config.get_text_config())
    towers = [m for m in model.modules() if isinstance(m, PreTrainedModel) and type(m.config) not in own]
    in_towers = {module for tower in towers for module in tower.modules()}
    return [module for module in model.modules() if module not in in_towers]


def auto_class(config: PreTrainedConfig) -> type:
    """A multimodal model stays in its wrapper. For some, the causal class would drop all but the text model."""
    if (masked := MaskedSettings.read(config)) and not masked.shifted:
        return transformers.AutoModelForMaskedLM
    wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if wrapper and not config.is_encoder_decoder:
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not causal or wrapper.__name__ in (config.architectures or []):
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def towers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The parts of a multimodal wrapper that text never passes through, by name."""
    used = {*parallel.text_model(model).parameters(), *model.get_output_embeddings().parameters()}
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        inside = any(name.startswith(f"{tower}.") for tower in found)
        if not inside and (own := set(module.parameters())) and used.isdisjoint(own):
            found[name] = module
    return found


def linear_layers(model: PreTrainedModel) -> dict[nn.Module, str]:
    """What an adapter covers by default, each with its name inside its layer."""
    found = {}
    for layer in parallel.layers(model):
        for name, module in layer.named_modules():
            owner, _, leaf = name.rpartition(".")
            # Mamba reads these layers' weights without calling them, so an adapter would be passed over.
            bypassed = leaf in ("out_proj", "dt_proj") and hasattr(layer.get_submodule(owner), "D")
            if isinstance(module, nn.Linear | transformers.Conv1D) and leaf != "router" and not bypassed:
                found[module] = name
    return found


def expert_weights(model: PreTrainedModel) -> dict[nn.Parameter, str]:
    """A mixture's experts are no modules, but weights (experts, ...), such as experts.down_proj."""
    named = parallel.layers(model).named_parameters()
    return {p: ".".join(name.split(".")[-2:]) for name, p in named if p.dim() == 3 and "conv" not in name}


def mlps(layer: nn.Module) -> list[nn.Module]:
    """Its feed-forward blocks that treat each token alone. One with a router is left out, for the router's loss."""
    blocks = [module for module in layer.modules() if type(module).__name__.endswith("MLP")]
    return [block for block in blocks if not hasattr(block, "experts") and not any(map(is_mixer, block.modules()))]


def other_token_tables(model: PreTrainedModel) -> list[nn.Module]:
    """What grows with the embeddings besides the head: Gemma 4's table of inputs for each layer."""
    table = getattr(parallel.text_model(model), "embed_tokens_per_layer", None)
    return [] if table is None else [table]


def setting(config: PreTrainedConfig, *names: str, default: int = 0) -> int:
    """The first of these that is a positive number; where layers differ, the usual one. It never raises."""
    for name in names:
        value = vars(config).get(config.attribute_map.get(name, name))  # as an attribute, one that differs raises
        value = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(value, int) and value > 0:
            return value
    return default


@dataclass
class Shape:
    """A layer's sizes, near enough for estimates."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int  # of the feed-forward blocks that a token passes through
    active: float  # the share of the experts that it uses
    window: int | None

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Shape":
        get = functools.partial(setting, config.get_text_config())
        width, heads = get("hidden_size", "d_model", default=1), get("num_attention_heads")
        experts, top_k = get(*_EXPERTS, default=1), get(*_TOP_K, default=1)
        inner = get("moe_intermediate_size", "intermediate_size", default=4 * width) * (top_k if experts > 1 else 1)
        head_dim = get("qk_head_dim", "head_dim", default=width // (heads or 1))
        kv_heads, window = get("num_key_value_heads", default=heads), get("sliding_window") or None
        return cls(width, heads, kv_heads, head_dim, inner, min(1, top_k / experts), window)


def embedding_scale(model: PreTrainedModel) -> Tensor | None:
    """What a lookup is multiplied by, as in the Gemma family."""
    parts = model.get_input_embeddings().modules()
    return next((module.embed_scale for module in parts if hasattr(module, "embed_scale")), None)


def has_dropout(model: PreTrainedModel) -> bool:
    """Whether a training micro-batch draws random numbers."""
    for module in text_modules(model):
        rates = [rate for name, rate in vars(module).items() if re.search("dropout|jitter|layerdrop", name)]
        if any(isinstance(p, float) and p > 0 for p in ([module.p] if isinstance(module, nn.Dropout) else rates)):
            return True
    return False


def has_llama_forward(module: nn.Module, part: str) -> bool:
    """Whether this is Llama's RMSNorm, MLP or Attention under another name."""
    name, home = type(module).__name__.removesuffix(part), type(module).__module__
    return home.startswith("transformers.") and name in ("Llama", "Mistral", "Qwen2", "Qwen3")


# ---------------------------------------------------------------- layouts

# Compared with one process under each layout. Other families share state between layers, or weights between heads.
_SPLIT_BOTH_WAYS = patches._EXACT_FAMILIES | {"granite", "ministral", "ministral3", "qwen3_moe", "smollm3"}
_SPLIT = {
    "--tensor_parallel": _SPLIT_BOTH_WAYS,
    "--pipeline_parallel": _SPLIT_BOTH_WAYS
    | {"deepseek_v3", "glm4_moe", "gpt_oss", "granitemoehybrid", "lfm2", "olmo2", "olmo3", "qwen3_5_text"},
}
# Tensor parallelism splits the linear layers into a block by output, and the one out of it by input.
INTO_BLOCK = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1", "c_fc", "dense_h_to_4h"}
OUT_OF_BLOCK = {"o_proj", "dense", "down_proj", "fc2", "c_proj", "dense_4h_to_h"}


def why_not_split(config: PreTrainedConfig, flag: str) -> str | None:
    return None if config.model_type in _SPLIT[flag] else f"{config.model_type} is not among the families that take it"


def as_layer_output(config: PreTrainedConfig, hidden: Tensor) -> Tensor | tuple[Tensor]:
    return (hidden,) if config.model_type == "falcon" else hidden


# ---------------------------------------------------------------- positions


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether it is a RoBERTa, the encoder that simplex diffusion takes."""
    return "roberta" in config.model_type


def is_masked_lm(config: PreTrainedConfig) -> bool:
    """Whether it is any encoder: its output i predicts token i."""
    one_way = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not one_way


def first_position(config: PreTrainedConfig) -> int:
    return config.pad_token_id + 1 if is_encoder(config) else 0


def position_table(model: PreTrainedModel) -> nn.Embedding | None:
    """The learned positions of a family that diffusion takes, if it has any."""
    base = model.base_model
    return base.embeddings.position_embeddings if is_encoder(model.config) else getattr(base, "wpe", None)


def _among_keys(bounds: Bounds, count: int) -> Tensor:
    """The place among the K keys of each of the T tokens that are computed."""
    tokens = torch.arange(count, device=bounds.cu_q.device)
    return tokens + (bounds.cu_k - bounds.cu_q)[torch.searchsorted(bounds.cu_q, tokens, right=True)]


def _positions_after_padding(bounds: Bounds, input_ids: Tensor, pad: int) -> Tensor:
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


def _in_chunks(bounds: Bounds, size: int) -> Bounds:
    """Each chunk as an example of its own. Those wholly inside a shared prefix have no queries, and are left out."""
    if bounds.max_k <= size:
        return replace(bounds)
    whole, chunks, index = _lengths(bounds), patches._Lengths([], []), []
    for queries, keys, end in zip(whole.queries, whole.keys, itertools.accumulate(whole.keys), strict=True):
        for start in range(end - keys + (keys - queries) // size * size, end, size):
            index.append(torch.arange(start, stop := min(start + size, end)))
            chunks.queries.append(stop - max(start, end - queries))
            chunks.keys.append(stop - start)
    on_host = [patches._cumulative(torch.tensor(x)) for x in (chunks.queries, chunks.keys)] + [torch.cat(index)]
    cu_q, cu_k, kept = (x.to(bounds.cu_q.device, non_blocking=True) for x in on_host)
    key_index = None if bounds.key_index is None else bounds.key_index[kept]
    return Bounds(cu_q, cu_k, max(chunks.queries), size, chunks, key_index, bounds.positions)


def _lengths(bounds: Bounds) -> patches._Lengths:
    return bounds.lengths or patches._Lengths(bounds.cu_q.diff().tolist(), bounds.cu_k.diff().tolist())


# ---------------------------------------------------------------- packing


@dataclass(frozen=True)
class Packing:
    """How a model is packed exactly."""

    attention_apart: bool = False  # its attention chooses keys or adds a bias, so it runs as the mixers do
    shares_prefixes: bool = True


def pack(model: PreTrainedModel, how: Packing, kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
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
        if masked and hasattr(module, "is_causal"):  # some models pass no arguments on to their attention
            module.is_causal = False
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            vars(module)["mend_query"] = _Temperature(module)
    counting = (m.padding_idx for m in modules if hasattr(m, "create_position_ids_from_input_ids"))
    pad = next(counting, None) if masked or model.can_generate() else None  # a simplex model brings its own
    for module in dict.fromkeys([model, model.base_model]) if first_time else ():
        module.register_forward_pre_hook(functools.partial(_start_micro_batch, pad), with_kwargs=True)
    attends = not how.attention_apart and any(hasattr(m, "packed_kernel") for m in modules[1:] if not is_mixer(m))
    return chosen if attends else None


def _start_micro_batch(pad: int | None, model: PreTrainedModel, args: tuple, kwargs: Inputs) -> tuple[tuple, Inputs]:
    bounds = getattr(kwargs.get("attention_mask"), "bounds", None)
    if bounds is None or bounds is running.bounds:
        return args, kwargs
    running.bounds, config = bounds, model.config.get_text_config()
    if size := setting(config, "attention_chunk_size"):
        bounds.in_chunks = _in_chunks(bounds, size)
    kinds = getattr(config, "layer_types", None) or ()
    if "indexed_attention" in kinds and hasattr(masking_utils, "create_compression_mask"):
        # Sparse attention's mask is a count of the tokens so far, which no mask function is asked for.
        counts = tuple(torch.arange(n + 1, device=bounds.cu_q.device)[None] for n in _lengths(bounds).keys)
        masks = {"indexed_attention": _EachExample(counts), "full_attention": bounds, "linear_attention": None}
        masks["sliding_attention"] = replace(bounds, window=setting(config, "sliding_window"))
        kwargs = kwargs | {"attention_mask": masks}
    if pad is not None and bounds.positions is not None:
        kwargs = kwargs | {"position_ids": _positions_after_padding(bounds, kwargs["input_ids"], pad)}
    return args, kwargs


# ---------------------------------------------------------------- recurrent and convolutional mixers


class _Running:
    """The micro-batch under way. Mixers are given no mask, so a layer that is recomputed must put its own back."""

    bounds: Bounds | None = None


running = _Running()


def is_mixer(module: nn.Module) -> bool:
    if hasattr(module, "gradient_checkpointing") or isinstance(module, nn.ModuleList):  # a whole layer, or more
        return False
    return "LightningAttention" in type(module).__name__ or any(isinstance(m, nn.Conv1d) for m in module.children())


def _token_mixers(modules: list[nn.Module], attention_too: bool) -> Iterator[Any]:
    inside: set[nn.Module] = set()
    for module in modules:
        attends = type(module).__name__.endswith(("Attention", "MLA"))
        if module not in inside and (is_mixer(module) or (attention_too and attends)):
            inside.update(module.modules())
            yield module


def has_mixers(model: PreTrainedModel) -> bool:
    return any(map(is_mixer, text_modules(model)))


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
                its_args, its_kwargs = map_leaves(functools.partial(self._for_example, i, length), given)
                outputs.append(super().forward(*its_args, **its_kwargs))
        finally:
            config._attn_implementation_internal = "packed"
        hidden, *rest = zip(*(x if isinstance(x, tuple) else (x,) for x in outputs), strict=True)
        joined = torch.cat([x[:, -queries:] for x, queries in zip(hidden, lengths.queries, strict=True)], 1)
        return (joined, *(None if x[0] is None else _EachExample(x) for x in rest)) if rest else joined

    def _at_once(self, bounds: Bounds, args: tuple[object, ...], kwargs: Inputs) -> Tensor:
        """All examples in one call, with any shared prefix written out. The names are those that stock code reads."""
        tokens = sum(_lengths(bounds).queries)

        def whole(x: object) -> object:
            if isinstance(x, Bounds) or hasattr(x, "bounds"):
                return None
            per_token = isinstance(x, Tensor) and x.shape[:2] == (1, tokens) and bounds.key_index is not None
            return x[:, bounds.key_index] if per_token else x  # type: ignore[index]

        keys = torch.arange(sum(_lengths(bounds).keys), device=bounds.cu_k.device)
        examples = torch.searchsorted(bounds.cu_k, keys, right=True, out_int32=True)[None] - 1
        args, kwargs = map_leaves(whole, (args, kwargs))
        output = super().forward(*args, **kwargs | {"cu_seq_lens_q": bounds.cu_k, "seq_idx": examples})
        return output if bounds.key_index is None else output[:, _among_keys(bounds, tokens)]

    def _for_example(self, index: int, length: int, x: object) -> object:
        if isinstance(x, _EachExample):
            return x.values[index]
        if not isinstance(x, Bounds):
            return x
        if is_mixer(self):
            return None
        hidden = torch.ones(length, length, dtype=torch.bool, device=x.cu_q.device)
        hidden = hidden.triu(1) | hidden.tril(-(x.window or length))
        return torch.where(hidden, -torch.inf, 0.0)[None, None]


def _split(bounds: Bounds, lengths: patches._Lengths, x: object) -> object:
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
    edges = patches._cumulative(torch.tensor(lengths)).to(device)
    before, running.bounds = running.bounds, Bounds(edges, edges, 70, 70, None, None, None)
    try:
        with torch.enable_grad(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            blank = {id(p): nn.Parameter(0.05 * torch.randn(p.shape, generator=random)) for p in mixer.parameters()}
            trial, results = copy.deepcopy(mixer, blank).to(device).train(), []
            for module in trial.modules():
                module.training = not isinstance(module, nn.Dropout)
            x = torch.randn(1, sum(lengths), Shape.of(mixer.text_config).width, generator=random).to(device)
            for trial.takes_boundaries in (True, False):
                output = trial(x.requires_grad_()).float()
                results += [output, *torch.autograd.grad(output[:, lengths[0] :].square().sum(), x)]
    except Exception:  # a missing or a compiled kernel can fail in any way
        return False
    finally:
        running.bounds = before
    close = all((fast - plain).norm() <= 0.05 * plain.norm() for fast, plain in (results[::2], results[1::2]))
    return close and not results[1][:, : lengths[0]].any()


# ---------------------------------------------------------------- the head


def up_to_head(model: PreTrainedModel, inputs: Inputs) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Run the stock model but for its head. Returns the head's input (T, d), and the router logits of any loss."""
    head, taken = model.get_output_embeddings(), dict[str, Any]()

    def take(hidden: Tensor) -> Tensor:
        taken["hidden"] = hidden[0]
        return hidden.new_zeros(1, 0, setting(model.config.get_text_config(), "vocab_size"))

    def take_routing(module: nn.Module, args: object, output: Any) -> None:
        if routing := getattr(output, "router_logits", None):  # given a list, the stock loss is 0 and costs nothing
            taken["routing"], output.router_logits = routing, []

    own, head.forward = vars(head).get("forward"), take
    try:
        with model.base_model.register_forward_hook(take_routing):
            output = model(**inputs)
    finally:
        del head.forward
        if own:
            head.forward = own
    return taken["hidden"], () if output.get("aux_loss") is None else taken.get("routing", ())


def before_head(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Simplex diffusion runs a RoBERTa as far as its last hidden state, which is a block short of its head."""
    stops_early = is_encoder(model.config) and kind(model.config) != "masked"
    if stops_early and type(model).__name__.endswith("ForMaskedLM"):
        return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))
    return hidden


@dataclass(frozen=True)
class AfterHead:
    """What a model does to its head's output."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


def after_head(model: PreTrainedModel) -> AfterHead:
    """Found by feeding known values through the code after the head. Raises ValueError unless it scales or caps."""
    if "after_head" not in vars(model):
        model.after_head = _fit_ramp(model) if isinstance(model, PreTrainedModel) else AfterHead()
    return model.after_head


def _fit_ramp(model: PreTrainedModel) -> AfterHead:
    points = torch.tensor([2.0**-30, 2.0**60, *range(-90, 90, 7)], dtype=torch.float64, device="cpu")
    vocabulary = setting(model.config.get_text_config(), "vocab_size")
    head, ramp = model.get_output_embeddings(), points[None, :, None]

    def hollow(module: nn.Module) -> Any:
        """The code on the way to the head, with no weights. So it runs wherever those are, and draws nothing."""
        if module is head:
            return MagicMock(return_value=ramp.expand(-1, -1, vocabulary))
        if all(part is not head for part in module.modules()):
            scales = {name: x for name, x in vars(module).items() if isinstance(x, float)}
            return MagicMock(**scales) if isinstance(module, PreTrainedModel) else MagicMock(return_value=ramp)
        shell = copy.copy(module)
        shell._modules = {name: child and hollow(child) for name, child in module._modules.items()}
        return shell

    try:
        logits = type(model).forward(hollow(model), input_ids=torch.zeros(1, len(points), dtype=torch.long)).logits
        slope, top = (float(f"{float(x):.8g}") for x in (logits[0, 0, 0] / points[0], logits[0, 1, 0]))
        fit = AfterHead(slope, top if top < 1e9 else None)
        if logits.shape[-1] == vocabulary and torch.allclose(logits.double(), fit(points)[:, None], rtol=1e-5, atol=0):
            return fit
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        pass
    raise ValueError("its logits are not its head's output under a scale or a softcap")


# ---------------------------------------------------------------- experts

_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def router_weight(model: PreTrainedModel) -> float:
    """The coefficient of the stock router loss."""
    owners = vars(model), vars(model.config.get_text_config())
    return next((own[name] for own in owners for name in ("router_aux_loss_coef", "aux_loss_coef") if name in own), 0.0)


def experts_per_token(model: PreTrainedModel) -> int:
    return vars(model).get("num_experts_per_tok") or setting(model.config.get_text_config(), *_TOP_K)


def expert_blocks(model: PreTrainedModel) -> list[Any]:
    """The modules that hold all of a layer's experts, and can run them in one grouped product."""
    return [module for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "down_proj")]
