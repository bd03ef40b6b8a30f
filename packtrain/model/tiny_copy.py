"""A tiny copy of a model, with its architecture and random weights, to check fast paths on."""

import contextlib
import copy
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from packtrain.model import families
from packtrain.model.compiling import mix_in

VOCABULARY = 96
_MOST_NUMBERS = 50_000_000  # in a twin; checked before any has memory

# The most that a config's whole number may be, by its name. The first match counts; None leaves it as it is.
_LIMITS = {
    r"(^|_)layers?(_|$)(?!input)|_idxs$|^original_max|^seed$": None,
    # More than an example, and less than all of them.
    r"position|^(n_ctx|max_seq_len|model_max_length)$": 36,
    r"head_?(dim|size)|^(d_head|kv_channels|rotary_dim|mrope_section)$": None,
    r"scalar$|^scale_|scaling$|multiplier|theta|^beta_|factor|clip|alpha|_base$": None,
    r"vocab": VOCABULARY,
    r"experts_per_tok|top_?k_experts|moe_(top_?k|k)$|shared_experts$|(n|num|num_expert)_?groups?$|topk_group": 2,
    r"experts$|expert_num$": 8,
    r"index.*(topk$|budget|pool_size)": 8,
    r"window|^local_attention$|num_local_tokens": 5,
    r"chunk|floor_scale": 8,
    r"block_size|compress|topk_blocks|ngram_parts": 2,
    r"intermediate|ffn|inner|^dff$|rank$|state|_dim$|embedding_size|per_layer_input|multiple_of|_bins$": 32,
    r"^mamba|token|limit|iters$|^mask_|proj_size|codebooks": None,
}


def brief(error: Exception) -> str:
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:120].rstrip(".")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """With no draw from the run's random numbers, and no remarks on a config that the user never wrote."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with (
            torch.random.fork_rng([]),
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(level)


@contextlib.contextmanager
def without_gpu_kernels(model: PreTrainedModel) -> Iterator[None]:
    """transformers 5.17 calls an installed kernel, such as causal-conv1d's, also for the twin on the CPU."""
    with contextlib.ExitStack() as stack:
        for home in {
            sys.modules[type(module).__module__]
            for module in model.modules()
            if families.is_mixer(module)
        }:
            for name, function in list(vars(home).items()):
                if inspect.isfunction(function) and re.search("conv1d_fn|delta_rule|scan", name):
                    stack.enter_context(mock.patch.object(home, name, inspect.unwrap(function)))
        yield


# ---------------------------------------------------------------- shrinking


def shrunken(model: PreTrainedModel) -> PreTrainedModel:
    """A narrow copy in float32 on the CPU, with random weights, that runs one layer of each kind."""
    config = copy.deepcopy(model.config)
    classes = {
        type(m)
        for m in families.text_modules(model)
        if type(m).__module__.startswith("transformers.models")
    }
    homes = {sys.modules[kind.__module__] for kind in (*classes, type(config.get_text_config()))}
    _shrink(config.get_text_config(), code="".join(map(inspect.getsource, homes)))
    with torch.device("meta"):
        twin = type(model)._from_config(config, attn_implementation="eager", dtype=torch.float32)
    modules = families.text_modules(twin)
    if lost := {kind.__name__ for kind in classes} - {type(module).__name__ for module in modules}:
        raise ValueError(f"it would have no {min(lost)}")

    skipped = _skip_repeats(modules, getattr(config.get_text_config(), "layer_types", None) or [])
    kept = [module for module in modules if module not in skipped]
    if sum(x.numel() for module in kept for x in _own_tensors(module)) > _MOST_NUMBERS:
        raise ValueError("it would be too large")
    for module in twin.modules():
        module._is_hf_initialized = True
    with torch.no_grad():
        for module in kept:
            module.to_empty(device="cpu", recurse=False)._is_hf_initialized = False
            for tensor in _own_tensors(module):
                tensor.zero_()
        twin.initialize_weights()
        # So that no gate is shut, and attention is far from uniform.
        for weight in twin.parameters():
            if weight.is_floating_point() and not weight.is_meta:
                weight += torch.randn_like(weight) * (
                    0.2 if weight.dim() < 2 else 0.7 * weight.shape[-1] ** -0.5
                )
    for block in families.expert_blocks(twin):
        block.config._experts_implementation = "eager"
    return twin.eval()


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _shrink(config: PreTrainedConfig, code: str) -> None:
    """Two heads of the real size, few experts and short lengths. Every layer stays, so no list of them goes wrong."""
    fields, width = vars(config), families.setting(config, "hidden_size", "d_model")
    heads = families.setting(config, "num_attention_heads")
    narrow = 2 * (width // heads) if heads and width % heads == 0 else 64

    def shrunk(name: str, value: Any, own_heads: int) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(shrunk(name, item, own_heads) for item in value)
        if isinstance(value, dict) or name.endswith(("_config", "_spec")):
            inner = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            own_heads = inner.get("num_attention_heads", own_heads)  # some layers have their own
            if (
                "original_max_position_embeddings" in inner
                and inner.get("rope_type", "longrope") != "longrope"
            ):
                # Some scale their queries from there on.
                inner["original_max_position_embeddings"] = 8
            if not re.match("vision|audio|depth", name):  # a tower is never given memory
                inner.update(
                    {key: shrunk(str(key), item, own_heads) for key, item in inner.items()}
                )
        elif isinstance(value, float | int) and re.search("soft_?cap|loss_(coef$|weight)", name):
            return 1.5  # so that they bite
        if type(value) is not int:
            return value
        if name.endswith(("token_id", "_index")):
            return 1 if name == "pad_token_id" and value >= VOCABULARY else value
        if re.search("heads?(_per_layer|_per_ngram)?$|query_groups", name):
            return min(
                value, 1 if re.search("kv|key|query_groups", name) and value < own_heads else 2
            )
        if (
            re.search("(hidden|input)_size$|^dim$|d_model|n_embd|_width$|(embed|proj)_dim$", name)
            and value % width == 0
        ):
            return value // width * narrow
        for pattern, limit in _LIMITS.items():
            if re.search(pattern, name):
                return min(value, limit or value)
        # Published configs have leftovers.
        if value > 16 and re.search(rf"\b{re.escape(name)}\b", code):
            raise ValueError(f"{name} may be a length that its examples would not reach")
        return value

    shrunk("", fields, heads)
    # A state-space mixer's heads must fill its inner width.
    if expand := fields.get("mamba_expand") or fields.get("expand"):
        inner = int(expand * narrow)
        sizes = dict.fromkeys(("mamba_d_head", "mamba_headdim", "mamba_head_dim"), inner // 2) | {
            "mamba_d_ssm": inner
        }
        sizes |= {} if heads else {"head_dim": inner // 2, "intermediate_size": inner}
        fields.update({name: size for name, size in sizes.items() if name in fields})


def _skip_repeats(modules: list[nn.Module], layer_types: list[str]) -> set[nn.Module]:
    """Have each layer that is like an earlier one pass its input on. Returns the modules that then never run."""
    lists = [module for module in modules if isinstance(module, nn.ModuleList)]
    stack: Any = max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))
    seen, skipped, last = set(), set[nn.Module](), SimpleNamespace(output=None)
    for index, layer in enumerate(stack):
        kind = (*layer_types[index : index + 1], index == 0, *map(_kind, layer.modules()))
        if kind in seen:
            mix_in(layer, _Skipped)
            skipped.update(layer.modules())
        seen.add(kind)
        vars(layer)["last"] = last
        layer.register_forward_hook(lambda layer, _, output: setattr(layer.last, "output", output))
    return skipped - {
        part for layer in stack if not isinstance(layer, _Skipped) for part in layer.modules()
    }


def _kind(module: nn.Module) -> tuple[object, ...]:
    """Its class and switches. Of a number only whether it is set, or each layer's index would make it a kind."""
    plain = {name: x for name, x in vars(module).items() if isinstance(x, str | int | float | None)}
    return type(module), *(
        (name, x if isinstance(x, str) else bool(x)) for name, x in plain.items()
    )


class _Skipped(nn.Module):
    last: SimpleNamespace  # has the output of the layer before

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.last.output
