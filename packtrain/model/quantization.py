"""Frozen weights in 4 bits, by bitsandbytes, which is imported only when there are any.

A model is loaded with plain modules, and the weights that are to be quantized are only marked.
So peft, the counts and the estimates see the real shapes. The weights are quantized on their way
to the device.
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
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedConfig, PreTrainedModel

from packtrain import console
from packtrain.model import families
from packtrain.model.compiling import is_out_of_memory, mix_in

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState
    from bitsandbytes.nn import Params4bit

Settings = dict[str, Any]  # a config's quantization_config
NF4_WITHOUT_EXPERTS: Settings = {  # as transformers quantizes
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
}
NF4 = NF4_WITHOUT_EXPERTS | {"quantize_experts": True}
BYTES = 0.5 + 1 / 64  # per weight: its code, and its share of a block's scale
_DEQUANTIZED = ("mxfp4", "fp8", "mxfp8")  # the formats that transformers dequantizes as it loads
_MAX_WEIGHTS = 2**31  # in one tensor: bitsandbytes counts them in 32 bits
_BLOCK_SIZE = 64  # the weights that share a scale
_NESTED_BLOCK_SIZE = 256  # under double quantization, the scales that share a scale


def bitsandbytes() -> ModuleType:
    """Import bitsandbytes, with the package `kernels` hidden.

    On some CPUs the import would otherwise fetch a kernel from the Hub and run it.
    """
    imported = sys.modules.get("bitsandbytes")
    if imported:
        return imported
    # It would warn that `kernels` should be installed.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return console.require("bitsandbytes", "bnb")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


# ---------------------------------------------------------------- configs


def take_settings(config: PreTrainedConfig) -> Settings:
    """Remove the quantization settings from a config and return them. Plain weights have none."""
    text_config = config.get_text_config()
    outer = vars(config).pop("quantization_config", None)
    inner = vars(text_config).pop("quantization_config", None)
    settings = outer or inner or {}
    return settings if isinstance(settings, dict) else settings.to_dict()


def is_4bit(settings: Settings) -> bool:
    """Whether these are the settings of bitsandbytes' 4 bits."""
    return bool(settings.get("load_in_4bit"))


def check_stored(settings: Settings, name: str) -> None:
    """Refuse the model `name` if its files are quantized in a way that packtrain can't load."""
    method = "8-bit bitsandbytes" if settings.get("load_in_8bit") else settings.get("quant_method")
    if settings and not is_4bit(settings) and method not in _DEQUANTIZED:
        raise console.UserError(
            f"{name} is quantized as {str(method).upper()}, which packtrain can't open. Use the "
            "model that it was made from; --use_lora --load_in_4bit trains that in as little "
            "memory."
        )


# ---------------------------------------------------------------- marking


@dataclass
class _Mark:
    """How a weight is to be held in 4 bits. It is the weight's attribute `in_4_bits`."""

    quant_type: str  # nf4 or fp4
    double_quant: bool  # whether the scales are quantized too
    # GPT-2's Conv1D holds (inputs, outputs), and bitsandbytes the other way round.
    transposed: bool = False
    # The quantized weight, if the files hold it so. The marked weight itself is then empty.
    stored: "Params4bit | None" = None

    def quantize(self, weight: Tensor, device: torch.device) -> tuple[Tensor, list[Tensor]]:
        """The weight's codes, two to a byte, and its scales, on `device`."""
        if self.stored is None:
            codes, state = self._quantize_plain(weight, device)
        else:
            codes = self.stored.data
            state = self.stored.quant_state
        scales = [state.absmax]
        if state.nested:
            scales += [state.state2.absmax, state.state2.code, state.offset]
        codes = codes.view(torch.uint8).flatten().to(device)
        return codes, [scale.to(device) for scale in scales]

    def _quantize_plain(self, weight: Tensor, device: torch.device) -> tuple[Tensor, "QuantState"]:
        weight = weight.detach().to(device)
        if self.transposed:
            weight = weight.T
        weight = weight.flatten(0, -2).contiguous()  # experts are stacked into one matrix
        try:
            return bitsandbytes().functional.quantize_4bit(
                weight,
                blocksize=_BLOCK_SIZE,
                compress_statistics=self.double_quant,
                quant_type=self.quant_type,
            )
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())[:200]
            raise console.UserError(
                f"bitsandbytes can't quantize on {device}: {cause}\n"
                "Check it with python -m bitsandbytes, or pass --load_in_4bit false."
            ) from error


def is_marked(weight: object) -> bool:
    """Whether this weight is to be held in 4 bits."""
    return hasattr(weight, "in_4_bits")


def _mark_of(weight: Tensor) -> _Mark:
    return vars(weight)["in_4_bits"]


def _marked_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """The marked weights of the module itself, without those of its children."""
    own = module.named_parameters(recurse=False)
    return {name: weight for name, weight in own if is_marked(weight)}


def marked(model: nn.Module) -> list[nn.Module]:
    """The modules that have a marked weight of their own."""
    return [module for module in model.modules() if _marked_weights(module)]


def mark(model: PreTrainedModel, settings: Settings, spared: Collection[nn.Parameter]) -> None:
    """Mark the linear layers that transformers would quantize, and the experts if asked.

    The head and the weights in `spared` stay as they are.
    """
    skipped = list(settings.get("llm_int8_skip_modules") or [])
    skipped += getattr(model, "_keep_in_fp32_modules", None) or []
    quant_type = settings.get("bnb_4bit_quant_type", "fp4")
    double_quant = settings.get("bnb_4bit_use_double_quant", False)
    spared = {*spared, *families.head_weights(model)}
    for name, module in model.named_modules():
        if any(re.match(pattern, name) or name.endswith(pattern) for pattern in skipped):
            continue
        transposed = isinstance(module, Conv1D)
        for weight in _quantizable_weights(module, settings):
            if weight not in spared:
                vars(weight)["in_4_bits"] = _Mark(quant_type, double_quant, transposed)


def _quantizable_weights(module: nn.Module, settings: Settings) -> list[Tensor]:
    if settings.get("quantize_experts") and "Experts" in type(module).__name__:
        # A stack of matrices, (experts, ..., ...).
        own = module.parameters(recurse=False)
        return [weight for weight in own if weight.dim() == 3 and weight.numel() < _MAX_WEIGHTS]
    if type(module) in (nn.Linear, Conv1D):
        return [cast(Tensor, module.weight)]
    return []


def adopt(model: PreTrainedModel, skeleton: PreTrainedModel) -> None:
    """Replace the 4-bit modules that transformers loaded with the skeleton's plain ones.

    Each plain weight is empty, and its mark holds the codes that were loaded.
    """
    for name, module in list(model.named_modules()):
        if not isinstance(module, bitsandbytes().nn.Linear4bit):
            continue
        plain = skeleton.get_submodule(name)
        state = module.weight.quant_state
        # One value, expanded, takes no memory.
        empty = torch.tensor(torch.nan, dtype=state.dtype).expand(plain.weight.shape)
        plain.weight = nn.Parameter(empty)
        plain.bias = module.bias
        transposed = isinstance(plain, Conv1D)
        plain.weight.in_4_bits = _Mark(state.quant_type, state.nested, transposed, module.weight)
        model.set_submodule(name, plain)

    # The loss reads the head's weight directly.
    head = nn.ParameterList(families.head_weights(model))
    dequantize(head, model.get_input_embeddings().weight.dtype)
    _forget_quantizer(model)


def _forget_quantizer(model: PreTrainedModel) -> None:
    """Make the model look plain.

    Otherwise peft would look for bitsandbytes' modules, and transformers would refuse to cast or
    save the model.
    """
    model.hf_quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = False
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)


def dequantize(model: nn.Module, dtype: torch.dtype) -> None:
    """Give the marked weights the values that they have in 4 bits, one at a time, on the CPU."""
    # Quantize where training does: another device may round a few scales the other way.
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    for weight in filter(is_marked, model.parameters()):
        quantized = _Weight4bit(weight, torch.float32)
        quantized.codes = nn.Parameter(quantized.quantize(weight, device), requires_grad=False)
        weight.data = quantized.weight.to("cpu", dtype).contiguous()
        delattr(weight, "in_4_bits")


# ---------------------------------------------------------------- modules in 4 bits


class _Weight4bit(nn.Module):
    """A weight in bitsandbytes' format, but in plain tensors.

    So FSDP can shard it, and torch.compile can trace it. The codes are a parameter, which starts on
    the meta device, and the scales are buffers.
    """

    def __init__(self, plain: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        mark = _mark_of(plain)
        self.quant_type = mark.quant_type
        self.transposed = mark.transposed
        self.dtype = dtype
        self.block_size = _BLOCK_SIZE if mark.stored is None else mark.stored.quant_state.blocksize
        self.shape = list(plain.shape)  # (..., outputs, inputs)
        if mark.transposed:
            self.shape.reverse()
        # Always bytes. As floats, some pairs of codes would spell a NaN, whose bits CUDA's copies
        # don't keep.
        codes = torch.empty((plain.numel() + 1) // 2, dtype=torch.uint8, device="meta")
        self.codes = nn.Parameter(codes, requires_grad=False)

    def quantize(self, plain: Tensor, device: torch.device) -> Tensor:
        """Quantize the weight that this stands for. Keeps the scales, and returns the codes."""
        codes, scales = _mark_of(plain).quantize(plain, device)
        for index, scale in enumerate(scales):
            self.register_buffer(f"scales_{index}", scale, persistent=False)
        return codes

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, for code that calls no module: experts, Mamba and DoRA."""
        scales = list(self.buffers())
        weight = _decode(self.codes, scales, *self._layout(), self.dtype)
        return weight.T if self.transposed else weight

    def _layout(self) -> tuple[str, int, list[int]]:
        """What the operators below need to know besides the codes and the scales."""
        return self.quant_type, self.block_size, self.shape


class Linear4bit(_Weight4bit):
    """A frozen nn.Linear or Conv1D whose weight is in 4 bits."""

    def __init__(self, plain: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__(plain.weight, dtype)
        self.bias = plain.bias
        self.out_features, self.in_features = self.shape

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        y = _product(x, self.codes, list(self.buffers()), *self._layout(), False)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _DequantizingExperts(nn.Module):
    """A mixin for a block of experts, or for peft's wrapper of one.

    The block's plain weights exist only while its stock code runs.
    """

    def forward(self, *args: object, **kwargs: object) -> object:
        block: Any = self
        if hasattr(block, "get_base_layer"):
            block = block.get_base_layer()
        for name, quantized in block.packed.items():
            setattr(block, name, quantized.weight)
        try:
            return super().forward(*args, **kwargs)
        finally:  # activation checkpointing stops its recomputation early by raising
            for name in block.packed:
                setattr(block, name, None)


def shape_of(block: nn.Module, name: str) -> list[int]:
    """The shape of a weight of a block of experts, whether it is in 4 bits or not."""
    weight = getattr(block, name)
    if weight is None:
        weight = block.get_submodule(f"packed.{name}")
    return list(weight.shape)


def convert(
    model: nn.Module, dtype: torch.dtype
) -> dict[nn.Parameter, Callable[[torch.device], Tensor]]:
    """Replace the marked weights with modules in 4 bits, but quantize nothing yet.

    Returns each module's codes, which are on the meta device, with the function that computes them.
    """
    paths = collections.defaultdict(list)  # layers may share a module
    for path, module in model.named_modules(remove_duplicate=False):
        paths[module].append(path)

    plain_of: dict[_Weight4bit, Tensor] = {}
    for module in marked(model):
        if isinstance(module, nn.Linear | Conv1D):
            linear = Linear4bit(module, dtype).train(module.training)
            plain_of[linear] = module.weight
            for path in paths[module]:
                model.set_submodule(path, linear)
        else:
            plain_of |= _convert_experts(module, dtype)
            wrapper_path = re.sub(r"(\.base_layer)+$", "", paths[module][0])  # peft's outermost
            mix_in(model.get_submodule(wrapper_path), _DequantizingExperts)
    return {
        quantized.codes: functools.partial(quantized.quantize, plain)
        for quantized, plain in plain_of.items()
    }


def _convert_experts(block: nn.Module, dtype: torch.dtype) -> dict[_Weight4bit, Tensor]:
    """Move a block's marked weights into `block.packed`. Returns the plain weight of each."""
    plain_of: dict[_Weight4bit, Tensor] = {}
    block.packed = nn.ModuleDict()
    for name, weight in _marked_weights(block).items():
        quantized = _Weight4bit(weight, dtype)
        block.packed[name] = quantized
        plain_of[quantized] = weight
        delattr(block, name)
        block.register_buffer(name, None, persistent=False)  # peft adapts buffers like parameters
    return plain_of


def place(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Convert the model, and quantize its marked weights onto a device."""
    for codes, quantize in convert(model, dtype).items():
        torch.utils.swap_tensors(codes, nn.Parameter(quantize(device), requires_grad=False))


# ---------------------------------------------------------------- operators


def _quant_state(
    scales: list[Tensor], quant_type: str, block_size: int, shape: list[int], dtype: torch.dtype
) -> "QuantState":
    """The scales and the layout of a weight, as bitsandbytes takes them."""
    state_class = bitsandbytes().functional.QuantState
    matrix_shape = torch.Size([math.prod(shape[:-1]), shape[-1]])
    absmax, *nested = scales
    state = state_class(
        absmax, matrix_shape, blocksize=block_size, quant_type=quant_type, dtype=dtype
    )
    if nested:
        nested_absmax, code, offset = nested
        state.state2 = state_class(
            nested_absmax, code=code, blocksize=_NESTED_BLOCK_SIZE, dtype=torch.float32
        )
        state.nested = True
        state.offset = offset
    return state


@torch.library.custom_op("packtrain::decode_4bit", mutates_args=())
def _decode(
    codes: Tensor,
    scales: list[Tensor],
    quant_type: str,
    block_size: int,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """The dequantized weight."""
    state = _quant_state(scales, quant_type, block_size, shape, dtype)
    matrix = bitsandbytes().functional.dequantize_4bit(codes.detach()[:, None], state)
    return matrix.reshape(shape)


@_decode.register_fake
def _fake_decode(
    codes: Tensor,
    scales: list[Tensor],
    quant_type: str,
    block_size: int,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    return codes.new_empty(shape, dtype=dtype)


@torch.library.custom_op("packtrain::product_4bit", mutates_args=())
def _product(
    x: Tensor,
    codes: Tensor,
    scales: list[Tensor],
    quant_type: str,
    block_size: int,
    shape: list[int],
    backward: bool,
) -> Tensor:
    """x Wᵀ, or for the backward pass x W.

    This is one opaque operator, since a compiler that saw inside could keep the dequantized weight
    for the backward pass.
    """
    if backward:
        return x @ _decode(codes, scales, quant_type, block_size, shape, x.dtype)
    state = _quant_state(scales, quant_type, block_size, shape, x.dtype)
    return bitsandbytes().matmul_4bit(x.detach().contiguous(), codes.detach()[:, None], state)


@_product.register_fake
def _fake_product(
    x: Tensor,
    codes: Tensor,
    scales: list[Tensor],
    quant_type: str,
    block_size: int,
    shape: list[int],
    backward: bool,
) -> Tensor:
    out_features, in_features = shape
    return x.new_empty(*x.shape[:-1], in_features if backward else out_features)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, *layout, backward = inputs
    ctx.save_for_backward(codes, *scales)
    ctx.layout = layout
    ctx.was_backward = backward


def _product_backward(ctx: Any, gradient: Tensor) -> tuple[object, ...]:
    """Only x gets a gradient, which is the product in the other direction."""
    codes, *scales = ctx.saved_tensors
    d_x = _product(gradient, codes, scales, *ctx.layout, not ctx.was_backward)
    return d_x, None, [None] * len(scales), None, None, None, None


_product.register_autograd(_product_backward, setup_context=_save_product)
