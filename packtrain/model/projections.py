"""Linear layers and embeddings that move no more bytes than a step needs, in one process.

Stock code casts each weight again for every micro-batch, writes its gradient to a new tensor, and adds that to .grad.
Here a weight is cast once a step, layers that read the same input share one product, and a gradient is added in place.
"""

import weakref
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from packtrain.model.compiling import TELLS_BACKWARDS_APART, is_plain_backward, mix_in
from packtrain.model.products import add_product, product_dtype


class Projection(Protocol):
    """A faster way to run one linear layer, or several that read the same input."""

    def takes(self, x: Tensor) -> bool:
        """Whether it applies to this input. If not, the layers run as they are."""

    def __call__(self, x: Tensor) -> Tensor:
        """The layers' outputs, side by side."""


class _Projected(nn.Module):
    """A linear layer that may have a projection."""

    projection: Projection | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.projection is not None and self.projection.takes(x):
            return self.projection(x)
        return super().forward(x)


def project(layer: nn.Linear, projection: Projection) -> None:
    mix_in(layer, _Projected)
    vars(layer)["projection"] = projection


class Joined(nn.Module):
    """A block whose first linear layers all read its input, and may have one projection together."""

    inputs: tuple[str, ...]  # their names
    projection: Projection | None = None

    def input_layers(self) -> list[nn.Linear]:
        return [getattr(self, name) for name in self.inputs]

    def project(self, x: Tensor) -> Sequence[Tensor]:
        layers = self.input_layers()
        if self.projection is not None and self.projection.takes(x):
            return self.projection(x).split_with_sizes([layer.out_features for layer in layers], -1)
        return [layer(x) for layer in layers]


def is_plain(layer: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """Whether calling it does no more than `kind` does: it is no adapter or subclass, and has no hooks."""
    is_that_kind = type(layer) is kind or type(layer).__bases__ == (_Projected, kind)
    hooks = (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
    )
    return is_that_kind and not hooks and "forward" not in vars(layer)


def joined_bias(layers: Sequence[nn.Linear]) -> Tensor | None:
    """A block's input layers all have a bias, or none has."""
    if layers[0].bias is None:
        return None
    return torch.cat([layer.bias for layer in layers])


# ---------------------------------------------------------------- gradients in place


def _is_trained(weight: Tensor) -> bool:
    """Whether it is a float32 weight whose gradient goes to .grad and nowhere else."""
    if (
        type(weight) is not nn.Parameter
        or weight.dtype != torch.float32
        or not weight.requires_grad
    ):
        return False
    return not (weight._backward_hooks or weight._post_accumulate_grad_hooks)


def add_scaled_gradient(weight: Tensor, gradient: Tensor, scale: Tensor) -> Tensor | None:
    """In a backward pass: add gradient * scale to weight.grad in one pass, or else return it for autograd to add."""
    if not (_is_trained(weight) and is_plain_backward()):
        return gradient.mul_(scale)
    if weight.grad is None:
        weight.grad = gradient.mul_(scale)
    else:
        weight.grad.addcmul_(gradient, scale)
    return None


def add_weight_gradients(
    weights: Sequence[Tensor], gradient: Tensor, x: Tensor
) -> list[Tensor | None]:
    """In the backward pass of linear layers with input x (..., inputs) and a gradient (..., all outputs).

    Each weight's product adds to its .grad, or else is returned for autograd to add.
    """
    x = x.reshape(-1, x.shape[-1])
    parts = gradient.reshape(-1, gradient.shape[-1]).split([len(weight) for weight in weights], 1)
    returned: list[Tensor | None] = []
    for weight, part in zip(weights, parts, strict=True):
        if not (_is_trained(weight) and is_plain_backward()):
            returned.append(part.T @ x)
            continue
        is_first = weight.grad is None
        if weight.grad is None:
            weight.grad = torch.empty_like(weight)
        add_product(weight.grad, part.T, x, overwrite=is_first)
        returned.append(None)
    return returned


class _RowGradients(nn.Embedding):
    """An embedding whose backward pass adds to the rows that were read, and makes no table of zeros."""

    def forward(self, ids: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and _is_trained(self.weight)):
            return super().forward(ids)
        return _Lookup.apply(self.weight, ids, self.padding_idx)


class _LookupContext(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    table: Tensor
    padding: int | None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _LookupContext, table: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table = table
        ctx.padding = padding
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: _LookupContext, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        ids = ctx.saved_tensors[0].flatten()
        rows = gradient.reshape(len(ids), ctx.table.shape[1])
        if ctx.padding is not None:  # the padding token's row is not trained
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)
        if ctx.table.grad is not None and is_plain_backward():
            ctx.table.grad.index_add_(0, ids, rows)
            return None, None, None
        return torch.zeros_like(ctx.table).index_add_(0, ids, rows), None, None


# ---------------------------------------------------------------- a step's weights

# A compiled graph can hand an operator only tensors, so the operator finds a projection by its weight's address.
_BY_ADDRESS = weakref.WeakValueDictionary[int, "StepProjection"]()


class StepProjection:
    """Trained linear layers as one weight in the products' dtype, which is kept until the layers' weights change."""

    def __init__(self, owner: nn.Linear | Joined, dtype: torch.dtype) -> None:
        self.owner = owner
        self.dtype = dtype
        self.weight: Tensor | None = None  # (all outputs, inputs)
        self.versions: list[tuple[int, int]] = []  # of the weights that it was made from

    def layers(self) -> list[nn.Linear]:
        if isinstance(self.owner, Joined):
            return self.owner.input_layers()
        return [self.owner]

    def applies(self) -> bool:
        return TELLS_BACKWARDS_APART and all(
            is_plain(layer) and _is_trained(layer.weight) for layer in self.layers()
        )

    def refresh(self) -> None:
        """Call before the layers run, outside compiled code."""
        if not self.applies():
            self.release()
            return
        weights = [layer.weight for layer in self.layers()]
        versions = [(weight.data_ptr(), weight._version) for weight in weights]
        # With no gradient yet, a new step has begun.
        if versions == self.versions and weights[0].grad is not None:
            return
        self.versions = versions
        if len(weights) == 1:
            self.weight = weights[0].detach().to(self.dtype)
        else:  # the cast writes the joined weight, so joining is free
            sizes = [len(weight) for weight in weights]
            self.weight = weights[0].new_empty(sum(sizes), weights[0].shape[1], dtype=self.dtype)
            for part, weight in zip(self.weight.split(sizes), weights, strict=True):
                part.copy_(weight.detach())
        _BY_ADDRESS[self.weight.data_ptr()] = self

    def release(self) -> None:
        if self.weight is not None:
            _BY_ADDRESS.pop(self.weight.data_ptr(), None)
        self.weight = None
        self.versions = []

    def takes(self, x: Tensor) -> bool:
        # A compiler would drop the whole backward operator if nothing read the input's gradient.
        is_differentiated = torch.is_grad_enabled() and x.requires_grad
        return is_differentiated and self.weight is not None and product_dtype(x) == self.dtype

    def __call__(self, x: Tensor) -> Tensor:
        layers = self.layers()
        bias = joined_bias(layers)
        if bias is not None:
            bias = bias.to(self.dtype)
        weights = [] if torch.compiler.is_compiling() else [layer.weight for layer in layers]
        rows = x.to(self.dtype).reshape(-1, x.shape[-1])
        # Shaped out here, since a view that is made inside a Function can't be changed in place.
        return _Product.apply(rows, self.weight, bias, *weights).unflatten(0, x.shape[:-1])


class _ProductContext(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    weights: tuple[Tensor, ...]


class _Product(torch.autograd.Function):
    """x joinedᵀ + bias, where x is (T, inputs) and `joined` is the cast copy of `weights`."""

    @staticmethod
    def forward(
        ctx: _ProductContext, x: Tensor, joined: Tensor, bias: Tensor | None, *weights: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, joined)
        ctx.weights = weights
        return F.linear(x, joined, bias)

    @staticmethod
    def backward(ctx: _ProductContext, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, joined = ctx.saved_tensors
        gradient = gradient.contiguous()
        d_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        if not ctx.weights:
            return _compiled_backward(gradient, x, joined), None, d_bias
        return gradient @ joined, None, d_bias, *add_weight_gradients(ctx.weights, gradient, x)


# It writes to .grad, which no graph reads. Its result is what keeps it in the graph.
@torch.library.custom_op("packtrain::projection_backward", mutates_args=())
def _compiled_backward(gradient: Tensor, x: Tensor, joined: Tensor) -> Tensor:
    if not is_plain_backward():
        raise RuntimeError(
            "Compiled layers add their gradients to .grad. For torch.autograd.grad: --compile false."
        )
    layers = _BY_ADDRESS[joined.data_ptr()].layers()
    add_weight_gradients([layer.weight for layer in layers], gradient, x)
    return gradient @ joined


_compiled_backward.register_fake(lambda gradient, x, joined: gradient.new_empty(x.shape))


class StepWeights:
    """A net's projections. They hold weights only during a step, since not every optimizer says what it changed."""

    def __init__(self) -> None:
        self.by_layer: dict[nn.Module, list[StepProjection]] = {}
        self.in_step = False

    def add_layer(self, layer: nn.Module, dtype: torch.dtype) -> None:
        """Give a projection to each trained linear layer in a transformer layer, or to each group that can join."""
        found = self.by_layer[layer] = []
        taken: set[nn.Module] = set()
        for name, module in layer.named_modules():
            if isinstance(module, Joined):
                joined = StepProjection(module, dtype)
                # In float32 there is no cast, and so no copy to join.
                if dtype != torch.float32 and joined.applies():
                    module.projection = joined
                    found.append(joined)
                    taken.update(joined.layers())
            elif isinstance(module, nn.Linear) and module not in taken and is_plain(module):
                is_adapter = "lora_" in name  # its weights are too small to matter
                if module.weight.requires_grad and not is_adapter:
                    single = StepProjection(module, dtype)
                    project(module, single)
                    found.append(single)

    def begin_step(self) -> None:
        self.end_step()
        self.in_step = True

    def refresh(self, layer: nn.Module, saves_memory: bool) -> None:
        """With `saves_memory`, no cast copy is kept: they take 2 bytes for each weight, throughout the step."""
        if not (self.in_step and torch.is_grad_enabled()):
            return
        for projection in self.by_layer.get(layer, ()):
            if saves_memory and projection.dtype != torch.float32:
                projection.release()
            else:
                projection.refresh()

    def end_step(self) -> None:
        self.in_step = False
        for projections in self.by_layer.values():
            for projection in projections:
                projection.release()


def add_rows_in_place(embeddings: nn.Module) -> None:
    if type(embeddings) is not nn.Embedding:
        return
    if embeddings.max_norm is None and not (embeddings.scale_grad_by_freq or embeddings.sparse):
        mix_in(embeddings, _RowGradients)
