"""Call a layer, or a tiled MLP, in a way that torch.compile and gradient checkpointing accept.

speedups.py puts these functions in place of the modules' own forward.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from packtrain import patches
from packtrain.model import packed_layers
from packtrain.model.compiling import Compiler, collector, dynamic_int, mark_dynamic
from packtrain.model.nets import Net

# A layer's output, and its side outputs by name, such as router logits.
_Outputs = tuple[object, dict[str, list[Tensor]]]


def mark_lengths_dynamic(inputs: list[object]) -> None:
    """Tell the compiler which sizes of a layer's inputs vary, so that one graph serves them all."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    for tensor in tensors:
        if tensor.dim() == 1:
            mark_dynamic(0, tensor)
        if tensor.shape[1:2] == tensors[0].shape[1:2]:  # the first is the hidden states, (1, T, d)
            mark_dynamic(1, tensor)
    for bounds in inputs:
        if isinstance(bounds, patches.Bounds):
            mark_dynamic(0, bounds.cu_q, bounds.cu_k, bounds.key_index)
            mark_dynamic(1, bounds.positions)
            _mark_longest_dynamic(bounds)
            for spans in bounds.two_way:
                mark_dynamic(0, spans.queries, spans.keys, spans.cu_q, spans.cu_k)
                _mark_longest_dynamic(spans)


def _mark_longest_dynamic(bounds: patches.Bounds | patches.Spans) -> None:
    bounds.max_q = dynamic_int(int(bounds.max_q))
    bounds.max_k = dynamic_int(int(bounds.max_k))


def call_layer(
    compiler: Compiler,
    forward: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    *,
    in_parts: bool,
    recompute: bool,
) -> object:
    """Return forward(*args, **kwargs), by way of the compiler.

    transformers collects outputs such as router logits by a side effect, which neither a graph nor
    a checkpoint may have. So the layer returns them, and they are handed to the collector here.
    `in_parts` is for a layer that can't be one graph, and `recompute` checkpoints it.
    """
    collector.compiling = False  # an error in _layer_in_parts() leaves it on
    collected = collector.get() or {}
    wanted = tuple(name for name, outputs in collected.items() if isinstance(outputs, list))
    call = (forward, wanted, kwargs, *args)
    if in_parts:
        bounds = packed_layers.running.bounds
        outputs = compiler.run("the layers", _layer_in_parts, bounds, *call, recompute=recompute)
    else:
        outputs = compiler.run("the layers", _layer, *call, recompute=recompute)
    collector.compiling = False  # after flex_attention, Dynamo loses the reset in _layer()

    output, side_outputs = outputs
    for name in wanted:
        collected[name] += side_outputs[name]
    return output


def _layer(
    forward: Callable[..., object],
    wanted: tuple[str, ...],
    kwargs: dict[str, object],
    *args: object,
) -> _Outputs:
    """What is compiled for a layer that is one graph."""
    side_outputs: dict[str, list[Tensor]] = {name: [] for name in wanted}
    token = collector.set(side_outputs)
    try:
        return forward(*args, **kwargs), side_outputs
    finally:
        collector.reset(token)


def _layer_in_parts(
    bounds: patches.Bounds | None,
    forward: Callable[..., object],
    wanted: tuple[str, ...],
    kwargs: dict[str, object],
    *args: object,
) -> _Outputs:
    """What is compiled for a layer with a graph on either side of a token mixer or a tiled MLP.

    It is _layer() without the try block, inside which Dynamo could not resume.
    """
    packed_layers.running.bounds = bounds  # a recomputation needs those of its own micro-batch
    collector.compiling = False
    side_outputs: dict[str, list[Tensor]] = {name: [] for name in wanted}
    token = collector.set(side_outputs)
    output = forward(*args, **kwargs)
    collector.reset(token)
    return output, side_outputs


@torch.compiler.disable  # or each count of tiles would compile anew
def call_in_tiles(
    net: Net, forward: Callable[..., Tensor], /, x: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """Run an MLP on x (..., T, d) in tiles of at most d tokens.

    Each tile is checkpointed, so that only one tile's wide activations exist at a time.
    """
    if args or kwargs:
        return forward(x, *args, **kwargs)
    tokens, width = x.shape[-2:]
    if tokens <= width:
        return forward(x)
    views = x.tensor_split(math.ceil(tokens / width), dim=-2)
    tiles = [view.clone() for view in views]  # views would recompile
    mark_dynamic(x.dim() - 2, *tiles)
    recompute = torch.is_grad_enabled()
    outputs = []
    for tile in tiles:
        outputs.append(net.compiler.run("the MLP", _tile, forward, tile, recompute=recompute))
    return torch.cat(outputs, dim=-2)


def _tile(forward: Callable[[Tensor], Tensor], tile: Tensor) -> Tensor:
    """What is compiled for a tile. All MLPs go through this one function, and share its graphs."""
    return forward(tile)
