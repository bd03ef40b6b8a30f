"""Run all of a layer's experts in one grouped matrix product, under autocast."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain import console
from packtrain.distributed import World
from packtrain.model import compiling, families, products, quantization

_IMPLEMENTATION = "grouped_autocast"  # its name among transformers' implementations of experts


def group_experts(model: PreTrainedModel, world: World) -> None:
    """Give the model's experts the grouped product if it works here, or else transformers' loop."""
    blocks = families.expert_blocks(model)
    if not blocks:
        return
    problem = _why_not_grouped(quantization.shape_of(blocks[0], "down_proj"), world)
    if problem:
        console.notice(f"the experts run one by one, which is slow: {problem}")
    is_registered = compiling.register_grouped_experts(_IMPLEMENTATION, _under_autocast)
    implementation = _IMPLEMENTATION if is_registered and not problem else "eager"
    for block in blocks:
        block.config._experts_implementation = implementation


def _why_not_grouped(shape: Sequence[int], world: World) -> str | None:
    """Try the grouped product and its gradient, on two experts of this shape. Returns any error."""
    ones = functools.partial(torch.ones, device=world.device, dtype=world.dtype, requires_grad=True)
    try:
        inputs = ones(5, shape[1])
        weight = ones(2, *shape[1:])
        group_ends = torch.tensor([2, 5], dtype=torch.int32, device=world.device)
        output = F.grouped_mm(inputs, weight, offs=group_ends)
        torch.autograd.grad(output, (inputs, weight), torch.ones_like(output))
    except (RuntimeError, NotImplementedError) as error:
        return str(error).partition("\n")[0]
    return None


@functools.cache  # the same function each time, or the layers would compile again
def _under_autocast(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The grouped product ignores autocast, so this hands it weights that are cast already."""

    def cast_and_forward(block: nn.Module, *args: object, **kwargs: object) -> Tensor:
        return forward(_AutocastView(block), *args, **kwargs)

    return cast_and_forward


class _AutocastView:
    """A module's attributes, with its tensors in autocast's dtype."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __getattr__(self, name: str) -> object:
        value = getattr(self.module, name)
        if isinstance(value, Tensor):
            return value.to(products.product_dtype(value))
        return value
