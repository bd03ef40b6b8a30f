"""Frozen weights in 4 bits, by bitsandbytes, which is imported only when there are any.

A model is opened with plain modules, and the weights that are to be quantized are only marked.
So peft, the counts and the plan see the real shapes. They are quantized on their way to the device.
"""

import collections
import functools
import logging
import math
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedConfig, PreTrainedModel

from packtrain import console
from packtrain.model.compiling import is_out_of_memory, mix_in

Settings = dict[str, Any]  # a config's quantization_config
NF4_WITHOUT_EXPERTS: Settings = {  # as transformers quantizes
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
}
NF4 = NF4_WITHOUT_EXPERTS | {"quantize_experts": True}
BYTES = 0.5 + 1 / 64  # of a weight: its code, and its share of a block's scale
_DEQUANTIZED = ("mxfp4", "fp8", "mxfp8")  # by transformers, as it loads them
_MOST_WEIGHTS = 2**31  # in one tensor: bitsandbytes counts them in 32 bits
_BLOCK, _NESTED_BLOCK = 64, 256  # weights to a scale, and scales to a scale of scales


def bitsandbytes() -> ModuleType:
    """On some CPUs, importing it would fetch a kernel from the Hub and run it. So `kernels` is hidden meanwhile."""
    if module := sys.modules.get("bitsandbytes"):
        return module
    # It would ask for that package.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return console.require("bitsandbytes", "bnb")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


# ---------------------------------------------------------------- configs


def take_settings(config: PreTrainedConfig) -> Settings:
    """Remove how the weights are stored from a config, and return it. Empty if they are plain."""
    found = [
        vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())
    ]
    settings = found[0] or found[1] or {}
    return settings if isinstance(settings, dict) else settings.to_dict()


def is_4bit(settings: Settings) -> bool:
    return bool(settings.get("load_in_4bit"))


def check_stored(settings: Settings, name: str) -> None:
    method = "8-bit bitsandbytes" if settings.get("load_in_8bit") else settings.get("quant_method")
    if settings and not is_4bit(settings) and method not in _DEQUANTIZED:
        raise console.UserError(
            f"{name} is quantized as {str(method).upper()}, which packtrain can't open. Use the model that it "
            "was made from; --use_lora --load_in_4bit trains that in as little memory."
        )


# ---------------------------------------------------------------- marking


@dataclass
class _Mark:
    """On a weight that is to be held in 4 bits."""

    kind: str  # nf4 or fp4
    nested: bool  # whether the scales are quantized too
    # GPT-2's Conv1D holds (inputs, outputs), and bitsandbytes the other way round
    transposed: bool = False
    # Bitsandbytes' Params4bit, if the files hold it so; the weight itself is then empty.
    stored: Any = None

    def quantize(self, weight: Tensor, device: torch.device) -> tuple[Tensor, list[Tensor]]:
        """The codes and the scales."""
        if self.stored is not None:
            codes, state = self.stored.data, self.stored.quant_state
        else:
            weight = weight.detach().to(device)
            weight = (weight.T if self.transposed else weight).flatten(0, -2).contiguous()
            options = {
                "blocksize": _BLOCK,
                "compress_statistics": self.nested,
                "quant_type": self.kind,
            }
            try:
                codes, state = bitsandbytes().functional.quantize_4bit(weight, **options)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise console.UserError(
                    f"bitsandbytes can't quantize on {device}: {' '.join(str(error).split())[:200]}\n"
                    "Check it with python -m bitsandbytes, or pass --load_in_4bit false."
                ) from error
        scales = [
            state.absmax,
            *([state.state2.absmax, state.state2.code, state.offset] if state.nested else []),
        ]
        return codes.view(torch.uint8).flatten().to(device), [x.to(device) for x in scales]


def is_marked(weight: object) -> bool:
    return hasattr(weight, "in_4_bits")


def marked(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if any(map(is_marked, module.parameters(recurse=False)))
    ]


def mark(model: PreTrainedModel, settings: Settings, spared: Collection[nn.Parameter]) -> None:
    """Choose the linear layers that transformers would quantize, and any experts; but not the head and `spared`."""
    skipped = [
        *(settings.get("llm_int8_skip_modules") or []),
        *(getattr(model, "_keep_in_fp32_modules", None) or []),
    ]
    kind, nested = (
        settings.get("bnb_4bit_quant_type", "fp4"),
        settings.get("bnb_4bit_use_double_quant", False),
    )
    spared = {*spared, *model.get_output_embeddings().parameters()}
    for name, module in model.named_modules():
        if any(re.match(pattern, name) or name.endswith(pattern) for pattern in skipped):
            continue
        weights = [module.weight] if type(module) in (nn.Linear, Conv1D) else []
        # (experts, ..., ...)
        if settings.get("quantize_experts") and "Experts" in type(module).__name__:
            weights = [
                p
                for p in module.parameters(recurse=False)
                if p.dim() == 3 and p.numel() < _MOST_WEIGHTS
            ]
        for weight in set(weights) - spared:
            weight.in_4_bits = _Mark(kind, nested, isinstance(module, Conv1D))


def adopt(model: PreTrainedModel, skeleton: PreTrainedModel) -> None:
    """Turn the 4-bit modules that transformers loaded into the skeleton's plain ones, marked with their codes."""
    for name, module in list(model.named_modules()):
        if isinstance(module, bitsandbytes().nn.Linear4bit):
            plain, state = skeleton.get_submodule(name), module.weight.quant_state
            # Takes no memory.
            empty = torch.tensor(torch.nan, dtype=state.dtype).expand(plain.weight.shape)
            plain.weight, plain.bias = nn.Parameter(empty), module.bias
            plain.weight.in_4_bits = _Mark(
                state.quant_type, state.nested, isinstance(plain, Conv1D), module.weight
            )
            model.set_submodule(name, plain)
    # The loss reads its weight.
    dequantize(model.get_output_embeddings(), model.get_input_embeddings().weight.dtype)
    # Or peft would look for bitsandbytes' modules, and transformers would refuse to cast or save the model.
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = False
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)


def dequantize(model: nn.Module, dtype: torch.dtype) -> None:
    """Give the marked weights the values that they have in 4 bits, one at a time."""
    # Where training quantizes them: another device may round a few scales the other way.
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    for weight in filter(is_marked, model.parameters()):
        packed = _Packed(weight, torch.float32)
        packed.codes = nn.Parameter(packed.read(weight, device), requires_grad=False)
        weight.data = packed.weight.to("cpu", dtype).contiguous()
        delattr(weight, "in_4_bits")


# ---------------------------------------------------------------- running


class _Packed(nn.Module):
    """A weight as bitsandbytes holds it, but in plain tensors, which FSDP can shard and torch.compile can trace."""

    def __init__(self, plain: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        mark: _Mark = vars(plain)["in_4_bits"]
        self.kind, self.transposed, self.dtype = mark.kind, mark.transposed, dtype
        self.block = _BLOCK if mark.stored is None else mark.stored.quant_state.blocksize
        self.shape = list(plain.shape)[:: -1 if mark.transposed else 1]  # (..., outputs, inputs)
        # Always bytes. As floats, some pairs of codes would spell a NaN, which CUDA's copies don't keep as it is.
        codes = torch.empty((plain.numel() + 1) // 2, dtype=torch.uint8, device="meta")
        self.codes = nn.Parameter(codes, requires_grad=False)

    def read(self, plain: Tensor, device: torch.device) -> Tensor:
        """Quantize the weight that this stands for. Keeps the scales, and returns the value for self.codes."""
        codes, scales = vars(plain)["in_4_bits"].quantize(plain, device)
        for index, scale in enumerate(scales):
            self.register_buffer(f"scales_{index}", scale, persistent=False)
        return codes

    @property
    def weight(self) -> Tensor:
        """For code that reads a weight and calls no module, as that of experts, Mamba and DoRA does."""
        weight = _decode(
            self.codes, list(self.buffers()), self.kind, self.block, self.shape, self.dtype
        )
        return weight.T if self.transposed else weight


class Linear4bit(_Packed):
    def __init__(self, plain: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(plain.weight, dtype)
        self.bias, self.out_features, self.in_features = plain.bias, *self.shape

    def forward(self, x: Tensor) -> Tensor:
        kind = x.device.type
        x = x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x
        y = _product(x, self.codes, list(self.buffers()), self.kind, self.block, self.shape, False)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _Unpacking(nn.Module):
    """A block of experts, or peft's wrapper of one, whose weights exist only while its stock code runs."""

    def forward(self, *args: object, **kwargs: object) -> object:
        block: Any = self.get_base_layer() if hasattr(self, "get_base_layer") else self  # type: ignore[operator]
        for name, packed in block.packed.items():
            setattr(block, name, packed.weight)
        try:
            return super().forward(*args, **kwargs)
        finally:  # a checkpoint stops its recomputation early by raising
            for name in block.packed:
                setattr(block, name, None)


def shape_of(block: nn.Module, name: str) -> list[int]:
    """Of an experts' weight, in 4 bits or not."""
    weight = getattr(block, name)
    return list((block.get_submodule(f"packed.{name}") if weight is None else weight).shape)  # type: ignore[arg-type]


def convert(
    model: nn.Module, dtype: torch.dtype
) -> dict[nn.Parameter, Callable[[torch.device], Tensor]]:
    """Replace the marked weights. Returns their codes, which are on the meta device, each with what computes it."""
    plain: dict[_Packed, Tensor] = {}
    paths = collections.defaultdict(list)  # layers may share a module
    for path, module in model.named_modules(remove_duplicate=False):
        paths[module].append(path)
    for module in marked(model):
        weights = {name: p for name, p in module.named_parameters(recurse=False) if is_marked(p)}
        if isinstance(module, nn.Linear | Conv1D):
            plain[linear := Linear4bit(module, dtype).train(module.training)] = weights["weight"]
            for path in paths[module]:
                model.set_submodule(path, linear)
            continue
        module.packed = nn.ModuleDict()
        for name, weight in weights.items():
            module.packed[name] = packed = _Packed(weight, dtype)
            plain[packed] = weight
            delattr(module, name)
            # peft adapts a buffer as it does a parameter
            module.register_buffer(name, None, persistent=False)
        outermost = model.get_submodule(re.sub(r"(\.base_layer)+$", "", paths[module][0]))
        mix_in(outermost, _Unpacking)
    return {
        packed.codes: functools.partial(packed.read, weight) for packed, weight in plain.items()
    }


def place(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """convert(), and quantize onto a device."""
    for codes, read in convert(model, dtype).items():
        torch.utils.swap_tensors(codes, nn.Parameter(read(device), requires_grad=False))


def _state(
    codes: Tensor, scales: list[Tensor], kind: str, block: int, shape: list[int], dtype: torch.dtype
) -> tuple[Tensor, Any]:
    """The codes and their QuantState, as bitsandbytes takes them."""
    state_of = bitsandbytes().functional.QuantState
    state = state_of(
        scales[0],
        torch.Size([math.prod(shape[:-1]), shape[-1]]),
        blocksize=block,
        quant_type=kind,
        dtype=dtype,
    )
    if len(scales) > 1:
        state.state2 = state_of(
            scales[1], code=scales[2], blocksize=_NESTED_BLOCK, dtype=torch.float32
        )
        state.nested, state.offset = True, scales[3]
    return codes.detach()[:, None], state


@torch.library.custom_op("packtrain::decode_4bit", mutates_args=())
def _decode(
    codes: Tensor, scales: list[Tensor], kind: str, block: int, shape: list[int], dtype: torch.dtype
) -> Tensor:
    return (
        bitsandbytes()
        .functional.dequantize_4bit(*_state(codes, scales, kind, block, shape, dtype))
        .reshape(shape)
    )


_decode.register_fake(
    lambda codes, scales, kind, block, shape, dtype: codes.new_empty(shape, dtype=dtype)
)


# One opaque operator. Seeing inside, a compiler could keep the dequantized weight for the backward pass.
@torch.library.custom_op("packtrain::product_4bit", mutates_args=())
def _product(
    x: Tensor,
    codes: Tensor,
    scales: list[Tensor],
    kind: str,
    block: int,
    shape: list[int],
    backward: bool,
) -> Tensor:
    """x Wᵀ, or for the backward pass x W."""
    if backward:
        return x @ _decode(codes, scales, kind, block, shape, x.dtype)
    return bitsandbytes().matmul_4bit(
        x.detach().contiguous(), *_state(codes, scales, kind, block, shape, x.dtype)
    )


@_product.register_fake
def _(
    x: Tensor,
    codes: Tensor,
    scales: list[Tensor],
    kind: str,
    block: int,
    shape: list[int],
    backward: bool,
) -> Tensor:
    return x.new_empty(*x.shape[:-1], shape[backward])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1], *inputs[2])
    ctx.layout, ctx.backward_pass = inputs[3:6], inputs[6]


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[object, ...]:
    codes, *scales = ctx.saved_tensors
    d_x = _product(gradient, codes, scales, *ctx.layout, not ctx.backward_pass)
    return d_x, None, [None] * len(scales), None, None, None, None


_product.register_autograd(_differentiate, setup_context=_remember)
