"""Switches on the fast paths that are exact for the model in hand, and checks them against its stock code."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop
from transformers import Cache, PreTrainedModel

from packtrain import console, distributed, patches
from packtrain.data.batches import Batcher, to_device
from packtrain.data.rows import Row
from packtrain.distributed import World
from packtrain.flags.specs import ExecutionSpec
from packtrain.model import (
    families,
    fused,
    packed_layers,
    packing_check,
    products,
    projections,
    quantization,
)
from packtrain.model.compiling import (
    collector,
    dynamic_int,
    grouped_experts,
    map_leaves,
    mark_dynamic,
)
from packtrain.model.nets import AttentionMode, Net
from packtrain.parallel import pipelining

_KERNELS = {
    "flash": "flash-attn varlen",
    "varlen": "torch varlen_attn",
    "efficient": "torch's memory-efficient attention",
    "flex": "torch flex_attention",
    "blocks": "products over blocks of queries, example by example",
    "sdpa": "SDPA, example by example",
}
# The flags that save memory for time, the cheapest first.
MEMORY_OPTIMIZATIONS = ("gradient_checkpointing", "tiled_mlp", "activation_offloading")
_DIFFERENT = "packed and separate examples gave different losses"

# ---------------------------------------------------------------- packing


@console.working("Checking that packing is exact")
def pack_attention(net: Net, execution: ExecutionSpec, world: World, max_length: int) -> None:
    """Give the model packed attention, or record in net.attention the reason not to."""
    stock = net.model.config.get_text_config()._attn_implementation
    net.attention = AttentionMode(stock=stock)
    how = (
        "--attention is stock"
        if execution.attention == "stock"
        else packing_check.how_to_pack(net.bare, max_length)
    )
    how = world.gather(how)[0]  # machines may round a twin differently
    if isinstance(how, str) and execution.attention not in ("auto", "stock"):
        raise console.UserError(
            f"--attention {execution.attention} would not be exact: {how}. Leave the flag out."
        )
    if isinstance(how, str):
        _run_on_stock_code(net, execution, how)
        return
    try:
        kernel = packed_layers.pack(
            net.bare, how, _kernel_to_ask_for(execution, world), world.device, world.dtype
        )
    except ValueError as error:
        raise console.UserError(
            f"{error} Leave out --attention to get the best one that works."
        ) from error
    if kernel is None and execution.attention != "auto":
        raise console.UserError(
            f"--attention {execution.attention} has no attention to replace here. Leave the flag out."
        )
    mixers = None
    if packed_layers.runs_apart(net):
        missing = world.gather(packed_layers.join_mixers(net.bare, world.device, world.dtype))[0]
        mixers = f"the stock token mixers, {'packed' if missing is None else 'example by example'}"
        if missing:
            console.notice(
                "this model's recurrent or convolutional layers run example by example, which is slow. "
                f"On a GPU, they take packed examples after pip install {missing}"
            )
    description = "; ".join(filter(None, [kernel and _KERNELS[kernel], mixers]))
    net.attention = AttentionMode(description, stock)


def _kernel_to_ask_for(execution: ExecutionSpec, world: World) -> str:
    """The products inside SDPA are MKL's. Where oneDNN's are faster, so is attention that is made of them."""
    if execution.attention == "auto" and world.device.type == "cpu" and products.prefers_onednn():
        return "blocks"
    return execution.attention


def _run_on_stock_code(net: Net, execution: ExecutionSpec, reason: str) -> None:
    stock = net.attention.stock
    net.attention = AttentionMode(f"stock {stock}, one example at a time", stock, reason)
    whatever = ", whatever --micro_batch_size says" if execution.micro_batch_size else ""
    console.notice(
        f"{reason}, so the model runs one example at a time on its stock code{whatever}."
    )


def why_not_shared(net: Net) -> str | None:
    """Why a prefix can't be computed once for several examples; None if it can."""
    if families.kind(net.model.config) == "masked":
        return "with two-way attention, a prefix depends on what follows"
    if net.why_not_packed:
        return "this model's attention can't be told of them"
    if not getattr(net.bare, "packing", packed_layers.Packing()).shares_prefixes:
        return "that changed the gradients of a small twin of this model"
    return (
        "with dropout, each example needs draws of its own"
        if families.has_dropout(net.bare)
        else None
    )


@torch.no_grad()
@console.working("Comparing packed examples with stock code")
def check_packing(
    net: Net,
    world: World,
    execution: ExecutionSpec,
    collate: Callable[[list[Row]], object] | None = None,
) -> None:
    """Run a few examples packed, and apart on stock attention. If their losses differ, stay on stock attention.

    A net that takes no Batch gives `collate`, from rows to what it does take. It has no stock path, so it is refused.
    """
    if net.why_not_packed:
        return
    tokens = np.random.RandomState(0).randint(
        net.model.config.get_text_config().vocab_size, size=(3, 12)
    )
    tokens[:, :4] = tokens[0, :4]  # a prefix to share
    rows = [
        {"input_ids": ids, "labels": np.r_[[-100] * 5, ids[5:]], "seq_lengths": np.array([12])}
        for ids in np.array(sorted(tokens.tolist()))  # the order in which the collator lays them
    ]
    causal = Batcher(
        world, patches.PackingCollator(share_prefixes=not why_not_shared(net)), size=len(rows)
    )

    def token_losses(group: list[Row]) -> Tensor:
        batch = to_device((collate or causal.collate)(group), world.device)
        result = pipelining.eval_losses(net, batch, world)
        return torch.zeros(1) if result is None else result  # only a pipeline's last stage has any

    net.eval()
    packed = token_losses(rows)
    packed_mode = net.attention
    net.attention = dataclasses.replace(packed_mode, why_not_packed=_DIFFERENT)
    patches.use_attention(net.bare, net.attention.stock)
    plain = torch.cat([token_losses([row]) for row in rows])
    distributed.reshard(net.train())

    # A leak moves them by about their whole spread.
    tolerance = 1e-3 if world.dtype == torch.float32 else 0.25
    differ = (packed - plain).norm() > tolerance * (
        plain - plain.mean()
    ).norm() + 1e-5 * plain.norm()
    if not any(world.gather(bool(differ))):
        net.attention = packed_mode
        patches.use_attention(net.bare, "packed")
    elif collate:
        raise console.UserError(
            f"On this model, {_DIFFERENT}, and this script can only train packed. Use another model."
        )
    elif execution.attention != "auto" or world.tensor * world.pipeline * world.context > 1:
        raise console.UserError(
            f"On this model, {_DIFFERENT}. Use --attention stock, with sharding alone."
        )
    else:
        _run_on_stock_code(net, execution, _DIFFERENT)


def causal_batcher(
    net: Net,
    world: World,
    execution: ExecutionSpec,
    block_diag_attn: bool,
    share_prefixes: bool,
    beside: Sequence[Net] = (),
) -> Batcher:
    """A batcher that packs and shares as far as is exact for this net and any beside it. planning.py sets its size."""
    share = share_prefixes and not any(map(why_not_shared, [net, *beside]))
    grow = share and not execution.micro_batch_size and world.pipeline == 1
    return Batcher(
        world,
        patches.PackingCollator(block_diag_attn, share),
        1,
        grow,
        one_by_one=bool(net.why_not_packed),
    )


# ---------------------------------------------------------------- layers


def wrap_layers(net: Net, execution: ExecutionSpec, world: World) -> None:
    """Fuse the layers' small operations: by torch.compile, by Liger, or else by hand on a CPU.

    From here on each layer follows net.compiler and the net's savings of memory, also when they change.
    """
    model, net.layer_options.checkpointing = net.bare, False
    if execution.use_liger_kernel:
        _apply_liger(model, world)
    elif execution.attention != "stock":
        fused.fuse(model)
    if world.dtype != torch.float32:
        _group_experts(model, world)
    # Not another stage's.
    stack = [layer for layer in families.layers(model) if list(layer.parameters())]
    if not stack and (
        flags := [name for name in ("compile", *MEMORY_OPTIMIZATIONS) if getattr(execution, name)]
    ):
        raise console.UserError(
            f"--{flags[0]} works layer by layer, and this model has no list of layers."
        )
    # Replacing forward keeps it inside FSDP's hooks, and the weights' names as they are.
    for layer in stack:
        layer.forward = functools.partial(
            _run_layer, net, layer, layer.forward, packed_layers.runs_apart(layer)
        )
    if (
        world.mesh is None and execution.attention != "stock"
    ):  # FSDP gathers, casts and sums for itself
        projections.add_rows_in_place(model.get_input_embeddings())
        for layer in stack:
            net.step_weights.add_layer(layer, world.dtype)
    if execution.tiled_mlp and not families.mlps(families.layers(model)):
        raise console.UserError(
            "--tiled_mlp found no dense MLP in this model's layers, and experts are not tiled. Drop it."
        )
    if execution.activation_offloading and world.device.type == "cpu":
        console.notice("--activation_offloading saves nothing here: the device is the CPU.")
    for name in MEMORY_OPTIMIZATIONS:
        if getattr(execution, name):
            save_memory(net, name)


def wrap_frozen_layers(frozen: Net, trained: Net, attention: str, world: World) -> None:
    """wrap_layers() for a frozen model. It compiles if the trained one does, and saves no memory."""
    if not frozen.why_not_packed:
        frozen.layer_options.compiler = trained.compiler
    wrap_layers(frozen, ExecutionSpec(attention=attention), world)


def saves_memory(net: Net, flag: str) -> bool:
    return (
        net.layer_options.checkpointing
        if flag == "gradient_checkpointing"
        else getattr(net.layer_options, flag)
    )


def save_memory(net: Net, flag: str) -> None:
    """Switch one of MEMORY_OPTIMIZATIONS on."""
    if flag == "tiled_mlp" and not net.layer_options.tiled_mlp:
        net.layer_options.tiled_mlp = True
        for block in families.mlps(families.layers(net.bare)):
            block.forward = functools.partial(_in_tiles, net, block.forward)
    net.layer_options.checkpointing |= (
        flag != "tiled_mlp"
    )  # it is a checkpoint's input that is offloaded
    net.layer_options.activation_offloading |= flag == "activation_offloading"


@torch.compiler.disable  # or each count of tiles would compile anew
def _in_tiles(
    net: Net, forward: Callable[..., Tensor], /, x: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """An MLP on as many tokens at a time as the model is wide, so that only one tile's wide tensors exist at once."""
    if args or kwargs or x.shape[-2] <= x.shape[-1]:
        return forward(x, *args, **kwargs)
    # Views would recompile.
    tiles = [tile.clone() for tile in x.tensor_split(math.ceil(x.shape[-2] / x.shape[-1]), -2)]
    mark_dynamic(x.dim() - 2, *tiles)
    run = functools.partial(
        net.compiler.run, "the MLP", _call, forward, recompute=torch.is_grad_enabled()
    )
    return torch.cat([run(tile) for tile in tiles], -2)


def _call(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)


def compare_with_eager(net: Net, world: World, step: Callable[[], Tensor]) -> str | None:
    """What differs between step(), which leaves gradients and returns a loss, compiled and eager; on any process."""
    results = []
    for net.compiler.enabled in (False, True):
        found = {"the loss": step().detach().flatten().float().cpu()}
        for name, weight in net.weights.items():
            # A sample of each: a second copy of the gradients might not fit.
            if weight.requires_grad:
                whole = distributed.local(
                    torch.zeros_like(weight) if weight.grad is None else weight.grad
                ).flatten()
                found[f"the gradient of {name}"] = (
                    whole[:: len(whole) // 2**15 | 1].float().to("cpu", copy=True)
                )
        results.append(found)
    net.zero_grad()
    net.step_weights.end_step()
    (eager, compiled), half = results, world.dtype != torch.float32
    # Compiled dropout draws other numbers, and in half precision a near tie picks another expert. Sizes still agree.
    by_size = families.has_dropout(net.bare) or (
        half and families.Shape.of(net.model.config).active < 1
    )
    tolerance = 0.5 if by_size else 0.25 if half else 0.01
    sizes = torch.stack([x.norm() for x in eager.values()])[1:]
    # Some gradients are zero but for rounding.
    floor = 0.1 * sizes.square().mean().nan_to_num().sqrt()
    wrong = []
    for name, plain in eager.items():
        distance = (
            (compiled[name].norm() - plain.norm()).abs()
            if by_size
            else (compiled[name] - plain).norm()
        )
        if plain.isfinite().all() and not distance <= tolerance * (plain.norm() + floor) + 1e-6:
            wrong.append(f"{name} is off by {distance / plain.norm():.0%}")
    return next((names[0] for names in world.gather(wrong) if names), None)


def _apply_liger(model: PreTrainedModel, world: World) -> None:
    if world.device.type != "cuda" or world.tensor > 1 or world.pipeline > 1:
        raise console.UserError(
            "--use_liger_kernel needs CUDA, and no tensor or pipeline parallelism."
        )
    liger = console.require("liger_kernel.transformers.monkey_patch", "liger")
    if model.config.model_type not in liger.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise console.UserError(
            f"Liger has no kernels for {model.config.model_type}. Drop --use_liger_kernel."
        )
    # The loss stays ours. Liger's rotary kernel would replace a function that all models of the family share.
    liger._apply_liger_kernel_to_instance(
        model, rope=False, cross_entropy=False, fused_linear_cross_entropy=False
    )


def _run_layer(
    net: Net,
    module: nn.Module,
    forward: Callable[..., object],
    apart: bool,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    net.step_weights.refresh(module, saves_memory=net.layer_options.checkpointing)
    if not (net.compiler.enabled or net.layer_options.checkpointing):
        return forward(*args, **kwargs)
    leaves: list[object] = []
    map_leaves(leaves.append, (args, kwargs))
    if any(isinstance(leaf, Cache) for leaf in leaves):  # generating
        return forward(*args, **kwargs)
    if net.compiler.enabled:
        # The first is the hidden states, (1, T, d).
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        mark_dynamic(0, *(x for x in tensors if x.dim() == 1))
        mark_dynamic(1, *(x for x in tensors if x.shape[1:2] == tensors[0].shape[1:2]))
        for bounds in (leaf for leaf in leaves if isinstance(leaf, patches.Bounds)):
            mark_dynamic(0, bounds.cu_q, bounds.cu_k, bounds.key_index)
            mark_dynamic(1, bounds.positions)
            bounds.max_q, bounds.max_k = (
                dynamic_int(int(bounds.max_q)),
                dynamic_int(int(bounds.max_k)),
            )

    collector.compiling = False  # an error in _layer_in_parts leaves it on
    so_far = collector.get() or {}
    wanted = tuple(name for name, outputs in so_far.items() if isinstance(outputs, list))
    recompute = net.layer_options.checkpointing and torch.is_grad_enabled()
    # Then a recomputation must not stop early, which it does by raising.
    broken = apart or net.layer_options.tiled_mlp
    layer: tuple[Any, ...] = (
        (_layer_in_parts, packed_layers.running.bounds) if broken else (_layer,)
    )
    # A checkpoint saves, and so offloads, only positional tensors.
    if not args and "hidden_states" in kwargs:
        args = (kwargs.pop("hidden_states"),)
    on_host = torch.autograd.graph.saved_tensors_hooks(_offload, _fetch)
    with (
        set_checkpoint_early_stop(not broken),
        on_host if recompute and net.layer_options.activation_offloading else nullcontext(),
    ):
        output, collected = net.compiler.run(
            "the layers", *layer, forward, wanted, kwargs, *args, recompute=recompute
        )
    collector.compiling = False  # after flex_attention, Dynamo loses the reset in _layer
    for name in wanted:
        so_far[name] += collected[name]
    return output


def _offload(x: Tensor) -> tuple[Tensor, torch.device]:
    """From a GPU the copy goes to pinned memory, and the host does not wait for it, as torch's save_on_cpu would."""
    return x.to("cpu", non_blocking=x.is_cuda), x.device


def _fetch(offloaded: tuple[Tensor, torch.device]) -> Tensor:
    x, device = offloaded
    return x.to(device, non_blocking=device.type == "cuda")


def _layer(
    forward: Callable[..., object],
    wanted: tuple[str, ...],
    kwargs: dict[str, object],
    *args: object,
) -> tuple[object, dict[str, list[Tensor]]]:
    """One graph. transformers collects outputs such as router logits by a side effect; here they are results."""
    collected: dict[str, list[Tensor]] = {name: [] for name in wanted}
    token = collector.set(collected)
    try:
        return forward(*args, **kwargs), collected
    finally:
        collector.reset(token)


def _layer_in_parts(
    bounds: patches.Bounds | None,
    forward: Callable[..., object],
    wanted: tuple[str, ...],
    kwargs: dict[str, object],
    *args: object,
) -> tuple[object, dict[str, list[Tensor]]]:
    """_layer() with a graph on either side of a mixer or a tiled MLP. Dynamo could not resume inside its try block."""
    packed_layers.running.bounds, collector.compiling = bounds, False
    collected: dict[str, list[Tensor]] = {name: [] for name in wanted}
    token = collector.set(collected)
    output = forward(*args, **kwargs)
    collector.reset(token)
    return output, collected


# ---------------------------------------------------------------- experts


def _group_experts(model: PreTrainedModel, world: World) -> None:
    """All of a layer's experts in one grouped product, in half precision."""
    if not (blocks := families.expert_blocks(model)):
        return
    if problem := _why_not_grouped(quantization.shape_of(blocks[0], "down_proj"), world):
        console.notice(f"the experts run one by one, which is slow: {problem}")
    offered = grouped_experts("grouped_autocast", _under_autocast)
    for block in blocks:
        block.config._experts_implementation = (
            "grouped_autocast" if offered and not problem else "eager"
        )


@functools.cache  # the same function each time, or the layers would compile again
def _under_autocast(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda block, *args, **kwargs: forward(_Autocast(block), *args, **kwargs)


def _why_not_grouped(shape: Sequence[int], world: World) -> str | None:
    """Try the grouped product and its gradient, on two experts of this shape."""
    ones = functools.partial(torch.ones, device=world.device, dtype=world.dtype, requires_grad=True)
    try:
        x, weight = ones(5, shape[1]), ones(2, *shape[1:])
        output = F.grouped_mm(
            x, weight, offs=torch.tensor([2, 5], dtype=torch.int32, device=world.device)
        )
        torch.autograd.grad(output, (x, weight), torch.ones_like(output))
    except (RuntimeError, NotImplementedError) as error:
        return str(error).partition("\n")[0]
    return None


class _Autocast:
    """A module's attributes, with its weights in autocast's dtype. The grouped product ignores autocast."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __getattr__(self, name: str) -> object:
        value = getattr(self.module, name)
        return value.to(products.product_dtype(value)) if isinstance(value, Tensor) else value
