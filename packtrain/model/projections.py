"""Linear layers and embeddings that move no more bytes than a step needs, in one process.

Stock code casts each weight again for every micro-batch, writes its gradient to a new tensor, and
adds that to .grad. Here a weight is cast once a step, layers that read the same input share one
matrix product, and gradients are accumulated in place.
"""

import weakref
from collections.abc import Sequence
from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from packtrain.model.compiling import CAN_DETECT_PLAIN_BACKWARD, is_plain_backward, mix_in
from packtrain.model.products import add_product, product_dtype


class Projection(Protocol):
    """A faster way to run one linear layer, or several that read the same input."""

    def takes(self, x: Tensor) -> bool:
        """Whether it applies to this input. If not, the layers run as they are."""

    def __call__(self, x: Tensor) -> Tensor:
        """The layers' outputs, concatenated along the last dimension."""


class _Projected(nn.Module):
    """A mixin for a linear layer, which runs its projection in its place where that applies."""

    projection: Projection | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.projection is not None and self.projection.takes(x):
            return self.projection(x)
        return super().forward(x)


def project(layer: nn.Linear, projection: Projection) -> None:
    """Give one linear layer a projection."""
    mix_in(layer, _Projected)
    cast(_Projected, layer).projection = projection


class Joined(nn.Module):
    """A block whose first linear layers all read its input, and so may share one projection."""

    inputs: tuple[str, ...]  # the names of those layers
    projection: Projection | None = None

    def input_layers(self) -> list[nn.Linear]:
        """The linear layers that read the block's input."""
        return [getattr(self, name) for name in self.inputs]

    def project(self, x: Tensor) -> Sequence[Tensor]:
        """The output of each input layer, from one product where the projection applies."""
        layers = self.input_layers()
        if self.projection is not None and self.projection.takes(x):
            widths = [layer.out_features for layer in layers]
            return self.projection(x).split_with_sizes(widths, -1)
        return [layer(x) for layer in layers]


def is_plain(layer: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """Whether the layer does just what `kind` does: it is no adapter or subclass, with no hooks."""
    is_that_kind = type(layer) is kind or type(layer).__bases__ == (_Projected, kind)
    has_forward_hooks = layer._forward_hooks or layer._forward_pre_hooks
    has_backward_hooks = layer._backward_hooks or layer._backward_pre_hooks
    is_patched = "forward" in vars(layer)
    return is_that_kind and not (has_forward_hooks or has_backward_hooks or is_patched)


def joined_bias(layers: Sequence[nn.Linear]) -> Tensor | None:
    """Concatenate the biases of a block's input layers. Either all have one, or none has."""
    if layers[0].bias is None:
        return None
    return torch.cat([layer.bias for layer in layers])


# ---------------------------------------------------------------- gradients in place


def _owns_its_gradient(weight: Tensor) -> bool:
    """Whether this is a trained float32 parameter whose gradient goes to .grad and to no hook."""
    if type(weight) is not nn.Parameter:
        return False
    if weight.dtype != torch.float32 or not weight.requires_grad:
        return False
    return not (weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _may_write_grad(weight: Tensor) -> bool:
    """Whether the running backward pass may add to weight.grad itself, bypassing autograd."""
    return _owns_its_gradient(weight) and is_plain_backward()


def add_scaled_gradient(weight: Tensor, gradient: Tensor, scale: Tensor) -> Tensor | None:
    """In a backward pass, add gradient * scale to weight.grad with one kernel, and return None.

    Where that is not allowed, return the product, for autograd to add. `gradient` is used up.
    """
    if not _may_write_grad(weight):
        return gradient.mul_(scale)
    if weight.grad is None:
        weight.grad = gradient.mul_(scale)
    else:
        weight.grad.addcmul_(gradient, scale)
    return None


def add_weight_gradients(
    weights: Sequence[Tensor], gradient: Tensor, x: Tensor
) -> list[Tensor | None]:
    """In a backward pass, accumulate the weights' gradients of linear layers that all read x.

    x is (..., inputs), and `gradient` is that of the concatenated outputs, (..., all outputs). The
    result has None for each weight whose .grad was added to, and else the gradient for autograd.
    """
    x = x.reshape(-1, x.shape[-1])
    widths = [len(weight) for weight in weights]
    parts = gradient.reshape(-1, gradient.shape[-1]).split(widths, 1)
    for_autograd: list[Tensor | None] = []
    for weight, part in zip(weights, parts, strict=True):
        if not _may_write_grad(weight):
            for_autograd.append(part.T @ x)
            continue
        is_first = weight.grad is None
        if weight.grad is None:
            weight.grad = torch.empty_like(weight)
        add_product(weight.grad, part.T, x, overwrite=is_first)
        for_autograd.append(None)
    return for_autograd


def add_rows_in_place(embeddings: nn.Module) -> None:
    """Have plain embeddings add to the rows of .grad that were read, with no table of zeros."""
    if type(embeddings) is not nn.Embedding:
        return
    if embeddings.max_norm is None and not (embeddings.scale_grad_by_freq or embeddings.sparse):
        mix_in(embeddings, _RowGradients)


class _RowGradients(nn.Embedding):
    """A mixin for embeddings, which looks tokens up with _Lookup in training."""

    def forward(self, ids: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and _owns_its_gradient(self.weight)):
            return super().forward(ids)
        return _Lookup.apply(self.weight, ids, self.padding_idx)


class _LookupContext(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    table: Tensor
    padding_id: int | None


class _Lookup(torch.autograd.Function):
    """table[ids], with a backward pass that adds straight to the table's .grad once it has one."""

    @staticmethod
    def forward(ctx: _LookupContext, table: Tensor, ids: Tensor, padding_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.table = table
        ctx.padding_id = padding_id
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: _LookupContext, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        ids = ctx.saved_tensors[0].flatten()
        rows = gradient.reshape(len(ids), ctx.table.shape[1])
        if ctx.padding_id is not None:  # the padding token's row is not trained
            rows = rows.masked_fill((ids == ctx.padding_id)[:, None], 0)
        if ctx.table.grad is not None and is_plain_backward():
            ctx.table.grad.index_add_(0, ids, rows)
            return None, None, None
        return torch.zeros_like(ctx.table).index_add_(0, ids, rows), None, None


# ---------------------------------------------------------------- weights cast once a step

# A compiled graph can hand an operator only tensors. So the backward operator finds its projection
# by the address of the cast weight.
_BY_ADDRESS = weakref.WeakValueDictionary[int, "StepProjection"]()


class StepProjection:
    """A projection for training, which holds its layers' weights cast and concatenated.

    The copy serves every micro-batch until the layers' weights change.
    """

    def __init__(self, owner: nn.Linear | Joined, dtype: torch.dtype) -> None:
        self.owner = owner
        self.dtype = dtype  # of the products
        self.weight: Tensor | None = None  # (all outputs, inputs)
        self.versions: list[tuple[int, int]] = []  # the address and version of each source weight

    def layers(self) -> list[nn.Linear]:
        """The linear layers that it stands in for."""
        if isinstance(self.owner, Joined):
            return self.owner.input_layers()
        return [self.owner]

    def applies(self) -> bool:
        """Whether the layers can be bypassed. A hook or an adapter may be added at any time."""
        if not CAN_DETECT_PLAIN_BACKWARD:
            return False
        return all(is_plain(layer) and _owns_its_gradient(layer.weight) for layer in self.layers())

    def refresh(self) -> None:
        """Cast the weights if they changed. Call it before the layers, outside compiled code."""
        if not self.applies():
            self.release()
            return
        weights = [layer.weight for layer in self.layers()]
        versions = [(weight.data_ptr(), weight._version) for weight in weights]
        is_new_step = weights[0].grad is None
        if versions == self.versions and not is_new_step:
            return
        self.versions = versions
        if len(weights) == 1:
            self.weight = weights[0].detach().to(self.dtype)
        else:  # the cast writes into the joined weight, so joining is free
            widths = [len(weight) for weight in weights]
            self.weight = weights[0].new_empty(sum(widths), weights[0].shape[1], dtype=self.dtype)
            for part, weight in zip(self.weight.split(widths), weights, strict=True):
                part.copy_(weight.detach())
        _BY_ADDRESS[self.weight.data_ptr()] = self

    def release(self) -> None:
        """Free the copy. The layers run as they are until the next refresh()."""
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
        output = _Product.apply(rows, self.weight, bias, *weights)
        # Reshape out here, since a view that is made inside a Function can't be changed in place.
        return output.unflatten(0, x.shape[:-1])


class _ProductContext(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    weights: tuple[Tensor, ...]


class _Product(torch.autograd.Function):
    """x @ joined.T + bias, where x is (tokens, inputs) and `joined` is the cast copy of `weights`.

    The gradient of `joined` goes to `weights`. Compiled code passes none, and finds them later.
    """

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
        d_x = gradient @ joined
        d_weights = add_weight_gradients(ctx.weights, gradient, x)
        return d_x, None, d_bias, *d_weights


@torch.library.custom_op("packtrain::projection_backward", mutates_args=())
def _compiled_backward(gradient: Tensor, x: Tensor, joined: Tensor) -> Tensor:
    """Add to the weights' .grad from inside a compiled graph, and return the gradient of x.

    No graph reads .grad, so the result is all that keeps this operator in the graph.
    """
    if not is_plain_backward():
        raise RuntimeError(
            "Compiled layers add their gradients to .grad. "
            "For torch.autograd.grad: --compile false."
        )
    layers = _BY_ADDRESS[joined.data_ptr()].layers()
    add_weight_gradients([layer.weight for layer in layers], gradient, x)
    return gradient @ joined


_compiled_backward.register_fake(lambda gradient, x, joined: gradient.new_empty(x.shape))


class StepWeights:
    """All of a net's step projections.

    They hold weights only between begin_step() and end_step(), since not every optimizer marks the
    weights that it changes with a new version.
    """

    def __init__(self) -> None:
        self.by_layer: dict[nn.Module, list[StepProjection]] = {}
        self.in_step = False

    def add_layer(self, layer: nn.Module, dtype: torch.dtype) -> None:
        """Give projections to a transformer layer's trained linear layers, joined if they can."""
        projections: list[StepProjection] = []
        joined_layers: set[nn.Module] = set()
        for name, module in layer.named_modules():
            if isinstance(module, Joined):
                joined = StepProjection(module, dtype)
                # In float32 there is no cast, and so no copy in which to join the weights.
                if dtype != torch.float32 and joined.applies():
                    module.projection = joined
                    projections.append(joined)
                    joined_layers.update(joined.layers())
            elif isinstance(module, nn.Linear) and module not in joined_layers and is_plain(module):
                is_adapter = "lora_" in name  # its weights are too small to matter
                if module.weight.requires_grad and not is_adapter:
                    single = StepProjection(module, dtype)
                    project(module, single)
                    projections.append(single)
        self.by_layer[layer] = projections

    def begin_step(self) -> None:
        """Drop any old copies, and let refresh() make new ones."""
        self.end_step()
        self.in_step = True

    def refresh(self, layer: nn.Module, saves_memory: bool) -> None:
        """Bring a transformer layer's copies up to date, before it runs.

        With `saves_memory`, no cast copy is kept: each takes 2 bytes a weight throughout the step.
        """
        if not (self.in_step and torch.is_grad_enabled()):
            return
        for projection in self.by_layer.get(layer, ()):
            if saves_memory and projection.dtype != torch.float32:
                projection.release()
            else:
                projection.refresh()

    def end_step(self) -> None:
        """Free all copies. Call it before the optimizer changes the weights."""
        self.in_step = False
        for projections in self.by_layer.values():
            for projection in projections:
                projection.release()
