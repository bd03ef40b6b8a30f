"""Switches on the fast paths that are exact for the model in hand, and checks them against its stock code."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.sym_node import DynamicInt
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import set_checkpoint_early_stop
from transformers import Cache, PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward
from transformers.utils.output_capturing import _active_collector

import cli
import families
import fused
import losses
import model_parallel
import parallel
import patches
import twins
from arguments import RunArguments
from batches import Batcher, to_device
from compiling import mark_dynamic
from nets import Net, as_net
from packing import Row
from parallel import World

__all__ = [
    "causal_batcher", "check_packing", "compare_with_stock", "pack_attention", "speed_up_layers", "why_not_shared",
]  # fmt: skip

_KERNELS = {
    "flash": "flash-attn varlen",
    "varlen": "torch varlen_attn",
    "flex": "torch flex_attention",
    "sdpa": "SDPA, example by example",
}
_DIFFERENT = "packed and separate examples gave different losses"

# ---------------------------------------------------------------- packing


@cli.working("Checking that packing is exact")
def pack_attention(net: nn.Module, args: RunArguments, world: World, max_length: int) -> str:
    """Give the model packed attention, or set net.unpackable to the reason not to. Returns what it will run."""
    net = as_net(net)
    net.stock_attention = net.model.config.get_text_config()._attn_implementation
    how = "--attention is stock" if args.attention == "stock" else twins.how_to_pack(net.bare, max_length)
    how = world.gather(how)[0]  # machines may round a twin differently
    if isinstance(how, str) and args.attention not in ("auto", "stock"):
        raise cli.UserError(f"--attention {args.attention} would not be exact: {how}. Leave the flag out.")
    if isinstance(how, str):
        _run_on_stock_code(net, args, how)
        return net.attention
    try:
        kernel = families.pack(net.bare, how, args.attention, world.device, world.dtype)
    except ValueError as error:
        raise cli.UserError(f"{error} Leave out --attention to get the best one that works.") from error
    if kernel is None and args.attention != "auto":
        raise cli.UserError(f"--attention {args.attention} has no attention to replace here. Leave the flag out.")
    apart = "the stock token mixers, example by example" if families.runs_apart(net) else None
    net.unpackable, net.attention = None, "; ".join(filter(None, [kernel and _KERNELS[kernel], apart]))
    return net.attention


def _run_on_stock_code(net: Net, args: RunArguments, reason: str) -> None:
    net.unpackable, net.attention = reason, f"stock {net.stock_attention}, one example at a time"
    whatever = ", whatever --micro_batch_size says" if args.micro_batch_size else ""
    cli.notice(f"{reason}, so the model runs one example at a time on its stock code{whatever}.")


def why_not_shared(net: nn.Module) -> str | None:
    """Why a prefix can't be computed once for several examples; None if it can."""
    net = as_net(net)
    if hasattr(net.model.config, "masked_diffusion"):
        return "with two-way attention, a prefix depends on what follows"
    if net.unpackable:
        return "this model's attention can't be told of them"
    if not getattr(net.bare, "packing", families.Packing()).shares_prefixes:
        return "that changed the gradients of a small twin of this model"
    return "with dropout, each example needs draws of its own" if families.has_dropout(net.bare) else None


@torch.no_grad()
@cli.working("Comparing packed examples with stock code")
def check_packing(
    net: Net, world: World, args: RunArguments, collate: Callable[[list[Row]], object] | None = None
) -> None:
    """Run a few examples packed, and apart on stock attention. If their losses differ, stay on stock attention.

    A net that takes no Batch gives `collate`, from rows to what it does take. It has no stock path, so it is refused.
    """
    if net.unpackable:
        return
    tokens = np.random.RandomState(0).randint(net.model.config.get_text_config().vocab_size, size=(3, 12))
    tokens[:, :4] = tokens[0, :4]  # a prefix to share
    rows = [
        {"input_ids": ids, "labels": np.r_[[-100] * 5, ids[5:]], "seq_lengths": np.array([12])}
        for ids in np.array(sorted(tokens.tolist()))  # the order in which the collator lays them
    ]
    causal = Batcher(world, patches.PackingCollator(share_prefixes=not why_not_shared(net)), size=len(rows))

    def token_losses(group: list[Row]) -> Tensor:
        batch = to_device((collate or causal.collate)(group), world.device)
        result = model_parallel.forward(net, batch, world)
        return torch.zeros(1) if result is None else result  # only a pipeline's last stage has any

    net.eval()
    packed = token_losses(rows)
    net.unpackable = _DIFFERENT
    patches.use_attention(net.bare, net.stock_attention)
    plain = torch.cat([token_losses([row]) for row in rows])
    parallel.reshard(net.train())

    tolerance = 1e-3 if world.dtype == torch.float32 else 0.25  # a leak moves them by about their whole spread
    differ = (packed - plain).norm() > tolerance * (plain - plain.mean()).norm() + 1e-5 * plain.norm()
    if not any(world.gather(bool(differ))):
        net.unpackable = None
        patches.use_attention(net.bare, "packed")
    elif collate:
        raise cli.UserError(f"On this model, {_DIFFERENT}, and this script can only train packed. Use another model.")
    elif args.attention != "auto" or world.tensor * world.pipeline > 1:
        raise cli.UserError(f"On this model, {_DIFFERENT}. Use --attention stock, with sharding alone.")
    else:
        _run_on_stock_code(net, args, _DIFFERENT)


def causal_batcher(net: Net, world: World, args: RunArguments, block_diag_attn: bool, share_prefixes: bool) -> Batcher:
    """A batcher that packs and shares as far as is exact for this net. planning.py sets its size."""
    share = share_prefixes and not why_not_shared(net)
    grow = share and not args.micro_batch_size and world.pipeline == 1
    return Batcher(world, patches.PackingCollator(block_diag_attn, share), 1, grow, one_by_one=bool(net.unpackable))


def compare_with_stock(net: nn.Module, batcher: Batcher, args: RunArguments) -> None:
    """check_packing(), for a batcher that was made before it."""
    check_packing(as_net(net), batcher.world, args)
    if net.unpackable:
        batcher.one_by_one, batcher.grow = True, False
        batcher.collator = dataclasses.replace(batcher.collator, share_prefixes=False)


# ---------------------------------------------------------------- layers


def speed_up_layers(model: PreTrainedModel, args: RunArguments, world: World) -> None:
    """wrap_layers() for a model alone, by the flags alone."""
    net = Net(model)
    if args.compile:
        net.compiler.enable()
    wrap_layers(net, args, world)


def wrap_layers(net: Net, args: RunArguments, world: World) -> None:
    """Fuse the layers' small operations: by torch.compile, by Liger, or else by hand on a CPU.

    From here on each layer follows net.compiler and net.checkpointing, also when they change.
    """
    model, net.checkpointing = net.bare, bool(args.gradient_checkpointing)
    if args.use_liger_kernel:
        _apply_liger(model, world)
    by_hand = world.device.type == "cpu" and world.dtype == torch.float32 and args.attention != "stock"
    if by_hand and not net.compiler.enabled:
        fused.fuse(model)
    if world.dtype != torch.float32:
        _group_experts(model, world)
    stack = [layer for layer in parallel.layers(model) if list(layer.parameters())]  # not another stage's
    if not stack and (args.compile or args.gradient_checkpointing):
        flag = "--compile" if args.compile else "--gradient_checkpointing"
        raise cli.UserError(f"{flag} works layer by layer, and this model has no list of layers.")
    for layer in stack:  # replacing forward keeps it inside FSDP's hooks, and the weights' names as they are
        layer.forward = functools.partial(_run_layer, net, layer.forward, families.runs_apart(layer))


def _apply_liger(model: PreTrainedModel, world: World) -> None:
    if world.device.type != "cuda" or world.tensor > 1 or world.pipeline > 1:
        raise cli.UserError("--use_liger_kernel needs CUDA, and no tensor or pipeline parallelism.")
    liger = cli.require("liger_kernel.transformers.monkey_patch", "liger")
    if model.config.model_type not in liger.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise cli.UserError(f"Liger has no kernels for {model.config.model_type}. Drop --use_liger_kernel.")
    # The loss stays ours. Liger's rotary kernel would replace a function that all models of the family share.
    liger._apply_liger_kernel_to_instance(model, rope=False, cross_entropy=False, fused_linear_cross_entropy=False)


def _run_layer(net: Net, forward: Callable[..., object], apart: bool, /, *args: object, **kwargs: object) -> object:
    if not (net.compiler.enabled or net.checkpointing):
        return forward(*args, **kwargs)
    leaves = tree_leaves((args, kwargs))
    if any(isinstance(leaf, Cache) for leaf in leaves):  # generating
        return forward(*args, **kwargs)
    if net.compiler.enabled:
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]  # the first is the hidden states, (1, T, d)
        mark_dynamic(0, *(x for x in tensors if x.dim() == 1))
        mark_dynamic(1, *(x for x in tensors if x.shape[1:2] == tensors[0].shape[1:2]))
        for bounds in (leaf for leaf in leaves if isinstance(leaf, patches.Bounds)):
            mark_dynamic(0, bounds.cu_q, bounds.cu_k, bounds.key_index)
            mark_dynamic(1, bounds.positions)
            bounds.max_q, bounds.max_k = DynamicInt(int(bounds.max_q)), DynamicInt(int(bounds.max_k))

    _active_collector.compiling = False  # an error in _layer_with_mixer leaves it on
    collector = _active_collector.get() or {}
    wanted = tuple(name for name, outputs in collector.items() if isinstance(outputs, list))
    recompute = net.checkpointing and torch.is_grad_enabled()
    layer: tuple[Any, ...] = (_layer_with_mixer, families.running.bounds) if apart else (_layer,)
    with set_checkpoint_early_stop(not apart):  # which stops by raising
        output, collected = net.compiler.run("the layers", *layer, forward, wanted, args, kwargs, recompute=recompute)
    _active_collector.compiling = False  # after flex_attention, Dynamo loses the reset in _layer
    for name in wanted:
        collector[name] += collected[name]
    return output


def _layer(
    forward: Callable[..., object], wanted: tuple[str, ...], args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[object, dict[str, list[Tensor]]]:
    """One graph. transformers collects outputs such as router logits by a side effect; here they are results."""
    collected: dict[str, list[Tensor]] = {name: [] for name in wanted}
    token = _active_collector.set(collected)
    try:
        return forward(*args, **kwargs), collected
    finally:
        _active_collector.reset(token)


def _layer_with_mixer(
    bounds: patches.Bounds | None,
    forward: Callable[..., object],
    wanted: tuple[str, ...],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> tuple[object, dict[str, list[Tensor]]]:
    """_layer() with a graph on either side of the mixer. Dynamo could not resume inside its try block."""
    families.running.bounds, _active_collector.compiling = bounds, False
    collected: dict[str, list[Tensor]] = {name: [] for name in wanted}
    token = _active_collector.set(collected)
    output = forward(*args, **kwargs)
    _active_collector.reset(token)
    return output, collected


# ---------------------------------------------------------------- experts


def _group_experts(model: PreTrainedModel, world: World) -> None:
    """All of a layer's experts in one grouped product, in half precision."""
    if not (blocks := families.expert_blocks(model)):
        return
    if problem := _why_not_grouped(blocks[0].down_proj.shape, world):
        cli.notice(f"the experts run one by one, which is slow: {problem}")
    ALL_EXPERTS_FUNCTIONS.register("grouped_autocast", _grouped_experts)
    for block in blocks:
        block.config._experts_implementation = "eager" if problem else "grouped_autocast"


def _grouped_experts(block: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
    return grouped_mm_experts_forward(_Autocast(block), *args, **kwargs)


def _why_not_grouped(shape: torch.Size, world: World) -> str | None:
    """Try the grouped product and its gradient, on two experts of this shape."""
    ones = functools.partial(torch.ones, device=world.device, dtype=world.dtype, requires_grad=True)
    try:
        x, weight = ones(5, shape[1]), ones(2, *shape[1:])
        output = F.grouped_mm(x, weight, offs=torch.tensor([2, 5], dtype=torch.int32, device=world.device))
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
        return value.to(losses.product_dtype(value)) if isinstance(value, Tensor) else value
