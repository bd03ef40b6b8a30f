"""Frozen weights in 4 bits, by bitsandbytes, which is imported only when there are any.

A model is opened with plain linear maps, and the weights that are to be quantized are only marked.
So peft, the counts and the plan see the real shapes. They are quantized on their way to the device.
"""

import functools
import logging
import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedConfig, PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

import cli
from compiling import is_out_of_memory

__all__: list[str] = []

Settings = dict[str, Any]  # a config's quantization_config
NF4: Settings = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
}
BYTES = 0.5 + 1 / 64  # of a weight: its code, and its share of a block's scale
_DEQUANTIZED = ("mxfp4", "fp8", "mxfp8")  # by transformers, as it loads them
_BLOCK, _NESTED_BLOCK = 64, 256  # weights to a scale, and scales to a scale of scales


def bitsandbytes() -> ModuleType:
    """On some CPUs, importing it would fetch a kernel from the Hub and run it. So `kernels` is hidden meanwhile."""
    if module := sys.modules.get("bitsandbytes"):
        return module
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would ask for that package
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return cli.require("bitsandbytes", "bnb")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


# ---------------------------------------------------------------- configs


def take_settings(config: PreTrainedConfig) -> Settings:
    """Remove how the weights are stored from a config, and return it. Empty if they are plain."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    settings = found[0] or found[1] or {}
    return settings if isinstance(settings, dict) else settings.to_dict()


def is_4bit(settings: Settings) -> bool:
    return bool(settings.get("load_in_4bit"))


def check_stored(settings: Settings, name: str) -> None:
    method = "8-bit bitsandbytes" if settings.get("load_in_8bit") else settings.get("quant_method")
    if settings and not is_4bit(settings) and method not in _DEQUANTIZED:
        raise cli.UserError(
            f"{name} is quantized as {str(method).upper()}, which packtrain can't open. Use the model that it "
            "was made from; --use_lora --load_in_4bit trains that in as little memory."
        )


# ---------------------------------------------------------------- marking


@dataclass
class _Mark:
    """On a weight that is to be held in 4 bits."""

    kind: str  # nf4 or fp4
    nested: bool  # whether the scales are quantized too
    stored: Any = None  # bitsandbytes' Params4bit, if the files hold it so; the weight itself is then empty

    def quantize(self, module: nn.Module, device: torch.device) -> tuple[Tensor, list[Tensor], int]:
        """The codes, the scales and the size of a block."""
        if self.stored is not None:
            codes, state = self.stored.data, self.stored.quant_state
        else:
            weight = module.get_parameter("weight").detach().to(device)
            weight = (weight.T if isinstance(module, Conv1D) else weight).contiguous()
            options = {"blocksize": _BLOCK, "compress_statistics": self.nested, "quant_type": self.kind}
            try:
                codes, state = bitsandbytes().functional.quantize_4bit(weight, **options)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise cli.UserError(
                    f"bitsandbytes can't quantize on {device}: {' '.join(str(error).split())[:200]}\n"
                    "Check it with python -m bitsandbytes, or pass --load_in_4bit false."
                ) from error
        scales = [state.absmax, *([state.state2.absmax, state.state2.code, state.offset] if state.nested else [])]
        return codes.view(torch.uint8).flatten().to(device), [x.to(device) for x in scales], state.blocksize


def is_marked(weight: object) -> bool:
    return hasattr(weight, "in_4_bits")


def marked(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if is_marked(module._parameters.get("weight"))]


def mark(model: PreTrainedModel, settings: Settings, spared: Collection[nn.Parameter]) -> None:
    """Choose the linear maps that transformers would quantize, but for the head and `spared`."""
    skipped = [*(settings.get("llm_int8_skip_modules") or []), *(model._keep_in_fp32_modules or [])]
    kind, nested = settings.get("bnb_4bit_quant_type", "fp4"), settings.get("bnb_4bit_use_double_quant", False)
    spared = {*spared, *model.get_output_embeddings().parameters()}
    for name, module in model.named_modules():
        if type(module) in (nn.Linear, Conv1D) and module.weight not in spared and should_convert_module(name, skipped):
            module.weight.in_4_bits = _Mark(kind, nested)


def adopt(model: PreTrainedModel, skeleton: PreTrainedModel) -> None:
    """Turn the 4-bit modules that transformers loaded into the skeleton's plain ones, marked with their codes."""
    for name, module in list(model.named_modules()):
        if isinstance(module, bitsandbytes().nn.Linear4bit):
            plain, state = skeleton.get_submodule(name), module.weight.quant_state
            empty = torch.tensor(torch.nan, dtype=state.dtype).expand(plain.weight.shape)  # takes no memory
            plain.weight, plain.bias = nn.Parameter(empty), module.bias
            plain.weight.in_4_bits = _Mark(state.quant_type, state.nested, module.weight)
            model.set_submodule(name, plain)
    dequantize(model.get_output_embeddings(), model.get_input_embeddings().weight.dtype)  # the loss reads its weight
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
    for module in marked(model):
        weight: Any = module.weight
        codes, scales, block = weight.in_4_bits.quantize(module, device)
        value = _decode(codes, scales, weight.in_4_bits.kind, block, _shape(module), torch.float32)
        weight.data = (value.T if isinstance(module, Conv1D) else value).to("cpu", dtype).contiguous()
        del weight.in_4_bits


def _shape(module: nn.Module) -> list[int]:
    """(outputs, inputs), which GPT-2's Conv1D has the other way round."""
    return list(module.get_parameter("weight").shape)[:: -1 if isinstance(module, Conv1D) else 1]


# ---------------------------------------------------------------- running


class Linear4bit(nn.Module):
    """bitsandbytes' arithmetic on plain tensors, which FSDP can shard and torch.compile can trace."""

    def __init__(self, plain: Any, dtype: torch.dtype, sharded: bool) -> None:
        super().__init__()
        self.shape, self.transposed = _shape(plain), isinstance(plain, Conv1D)
        self.kind, self.block = plain.weight.in_4_bits.kind, _BLOCK
        # Under FSDP the codes pose as floats that need no cast: torch 2.11 shards no integers.
        self.dtype, storage = dtype, dtype if sharded else torch.uint8
        size = math.ceil(plain.weight.numel() / 2 / storage.itemsize)
        self.codes = nn.Parameter(torch.empty(size, dtype=storage, device="meta"), requires_grad=False)
        self.bias, self.out_features, self.in_features = plain.bias, *self.shape

    def read(self, plain: Any, device: torch.device) -> Tensor:
        """Quantize the module that this one replaced. Keeps the scales, and returns the value for self.codes."""
        codes, scales, self.block = plain.weight.in_4_bits.quantize(plain, device)
        for index, scale in enumerate(scales):
            self.register_buffer(f"scales_{index}", scale, persistent=False)
        return nn.functional.pad(codes, (0, -len(codes) % self.codes.itemsize)).view(self.codes.dtype)

    def forward(self, x: Tensor) -> Tensor:
        kind = x.device.type
        x = x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x
        y = _product(x, self.codes, list(self._buffers.values()), self.kind, self.block, self.shape, False)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    @property
    def weight(self) -> Tensor:
        """For code that reads a map's weight and does not call it, as Mamba's and DoRA's do."""
        scales = list(self.buffers())
        weight = _decode(self.codes, scales, self.kind, self.block, self.shape, self.dtype)
        return weight.T if self.transposed else weight


def convert(
    model: nn.Module, dtype: torch.dtype, sharded: bool
) -> dict[nn.Parameter, Callable[[torch.device], Tensor]]:
    """Replace the marked maps. Returns their codes, which are on the meta device, each with what computes it."""
    new = {plain: Linear4bit(plain, dtype, sharded) for plain in marked(model)}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in new:
            model.set_submodule(name, new[module].train(module.training))
    return {module.codes: functools.partial(module.read, plain) for plain, module in new.items()}


def place(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """convert(), and quantize onto a device."""
    for codes, read in convert(model, dtype, sharded=False).items():
        torch.utils.swap_tensors(codes, nn.Parameter(read(device), requires_grad=False))


def _state(
    codes: Tensor, scales: list[Tensor], kind: str, block: int, shape: list[int], dtype: torch.dtype
) -> tuple[Tensor, Any]:
    """The codes and their QuantState, as bitsandbytes takes them."""
    state_of = bitsandbytes().functional.QuantState
    state = state_of(scales[0], torch.Size(shape), blocksize=block, quant_type=kind, dtype=dtype)
    if len(scales) > 1:
        state.state2 = state_of(scales[1], code=scales[2], blocksize=_NESTED_BLOCK, dtype=torch.float32)
        state.nested, state.offset = True, scales[3]
    return codes.detach().view(torch.uint8)[: (math.prod(shape) + 1) // 2, None], state


def _decode(codes: Tensor, scales: list[Tensor], kind: str, block: int, shape: list[int], dtype: torch.dtype) -> Tensor:
    return bitsandbytes().functional.dequantize_4bit(*_state(codes, scales, kind, block, shape, dtype))


# One opaque operator. Seeing inside, a compiler could keep the dequantized weight for the backward pass.
@torch.library.custom_op("packtrain::product_4bit", mutates_args=())
def _product(
    x: Tensor, codes: Tensor, scales: list[Tensor], kind: str, block: int, shape: list[int], backward: bool
) -> Tensor:
    """x Wᵀ, or for the backward pass x W."""
    if backward:
        return x @ _decode(codes, scales, kind, block, shape, x.dtype)
    return bitsandbytes().matmul_4bit(x.detach().contiguous(), *_state(codes, scales, kind, block, shape, x.dtype))


@_product.register_fake
def _(
    x: Tensor, codes: Tensor, scales: list[Tensor], kind: str, block: int, shape: list[int], backward: bool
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
