"""Switch on the fast paths that are exact for the model in hand, and check them against stock code.

planning.py calls pack_attention(), wrap_layers() and check_packing() on each net. The layers then
follow net.layer_options at every call, so compiling and saving memory can be switched on later.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop
from transformers import Cache, PreTrainedModel

from packtrain import console, distributed, patches
from packtrain.console import UserError
from packtrain.data.batches import Batcher, ImageTokens, to_device
from packtrain.data.images import Processor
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
    vision,
)
from packtrain.model.compiling import map_leaves
from packtrain.model.nets import AttentionMode, Net
from packtrain.parallel import pipelining
from packtrain.training import expert_products, gradient_samples, layer_calls

# The flags that trade time for memory, cheapest first.
MEMORY_OPTIMIZATIONS = ("gradient_checkpointing", "tiled_mlp", "activation_offloading")

_KERNEL_DESCRIPTIONS = {
    "flash": "flash-attn varlen",
    "varlen": "torch varlen_attn",
    "efficient": "torch's memory-efficient attention",
    "flex": "torch flex_attention",
    "blocks": "products over blocks of queries, example by example",
    "sdpa": "SDPA, example by example",
}
_LOSSES_DIFFER = "packed and separate examples gave different losses"

# ---------------------------------------------------------------- choosing packed attention


@console.working("Checking that packing is exact")
def pack_attention(
    net: Net,
    execution: ExecutionSpec,
    world: World,
    max_length: int,
    processor: Processor | None = None,
) -> None:
    """Give the model packed attention, or record in net.attention the reason not to.

    `processor` is the data's, if that has images.
    """
    if processor:
        vision.of(net.bare).check_processor(processor)
        vision.of(net.bare).dtype = world.dtype
    stock = net.model.config.get_text_config()._attn_implementation
    net.attention = AttentionMode(stock=stock)

    packing: packed_layers.Packing | str = "--attention is stock"  # a string is a reason not to
    if execution.attention != "stock":
        packing = packing_check.how_to_pack(net.bare, max_length, processor)
    packing = world.gather(packing)[0]  # machines may round the check's tiny copy differently
    if isinstance(packing, str):
        if execution.attention not in ("auto", "stock"):
            raise UserError(
                f"--attention {execution.attention} would not be exact: {packing}. "
                "Leave the flag out."
            )
        _use_stock_code(net, execution, reason=packing)
        return

    descriptions = []
    kernel = _install_kernel(net, packing, execution, world)
    if kernel:
        descriptions.append(_KERNEL_DESCRIPTIONS[kernel])
    if packed_layers.runs_apart(net):
        descriptions.append(_pack_mixers(net, world))
    net.attention = AttentionMode("; ".join(descriptions), stock)


def _install_kernel(
    net: Net, packing: packed_layers.Packing, execution: ExecutionSpec, world: World
) -> str | None:
    """Install packed attention. Returns its kernel's name, or None if no module attends."""
    wanted: str = execution.attention
    if wanted == "auto":
        wanted = products.best_attention(world.device)
    try:
        kernel = packed_layers.pack(net.bare, packing, wanted, world.device, world.dtype)
    except ValueError as error:
        raise UserError(f"{error} Leave out --attention to get the best one that works.") from error
    if kernel is None and execution.attention != "auto":
        raise UserError(
            f"--attention {execution.attention} has no attention to replace here. "
            "Leave the flag out."
        )
    return kernel


def _pack_mixers(net: Net, world: World) -> str:
    """Pack the recurrent and convolutional layers too, if they allow it. Says how they now run."""
    missing_packages = packed_layers.join_mixers(net.bare, world.device, world.dtype)
    missing_packages = world.gather(missing_packages)[0]
    if missing_packages is None:
        return "the stock token mixers, packed"
    if missing_packages:
        console.notice(
            "this model's recurrent or convolutional layers run example by example, which is slow. "
            f"On a GPU, they take packed examples after pip install {missing_packages}"
        )
    return "the stock token mixers, example by example"


def _use_stock_code(net: Net, execution: ExecutionSpec, reason: str) -> None:
    stock = net.attention.stock
    net.attention = AttentionMode(f"stock {stock}, one example at a time", stock, reason)
    caveat = ", whatever --micro_batch_size says" if execution.micro_batch_size else ""
    console.notice(f"{reason}, so the model runs one example at a time on its stock code{caveat}.")


def why_not_shared(net: Net) -> str | None:
    """Say why a prefix can't be computed once for several examples. None if it can."""
    config = net.model.config
    is_encoder = families.is_classifier(net.model) and families.is_masked_lm(config)
    if is_encoder or families.kind(config) == "masked":
        return "with two-way attention, a prefix depends on what follows"
    if net.why_not_packed:
        return "this model's attention can't be told of them"
    packing = getattr(net.bare, "packing", packed_layers.Packing())
    if not packing.shares_prefixes:
        return "that changed the gradients of a tiny copy of this model"
    if families.has_dropout(net.bare):
        return "with dropout, each example needs draws of its own"
    return None


def causal_batcher(
    net: Net,
    world: World,
    execution: ExecutionSpec,
    block_diag_attn: bool,
    share_prefixes: bool,
    beside: Sequence[Net] = (),
) -> Batcher:
    """Make a batcher that packs, and shares prefixes, as far as that is exact.

    `beside` are the other nets that will run its micro-batches. The memory plan sets its size.
    """
    shares = share_prefixes and not any(why_not_shared(each) for each in [net, *beside])
    collator = patches.PackingCollator(block_diag_attn, shares)
    grow = shares and not execution.micro_batch_size and world.pipeline == 1
    return Batcher(
        world,
        collator,
        size=1,
        grow=grow,
        one_by_one=bool(net.why_not_packed),
        prepare_images=functools.partial(_prepare_images, [net, *beside]),
    )


def _prepare_images(nets: Sequence[Net], tokens: ImageTokens) -> None:
    for net in nets:
        vision.of(net.bare).decode_ahead(tokens.ids)
        if not net.why_not_packed:
            vision.of(net.bare).layout(tokens)


# ---------------------------------------------------------------- checking packed attention


@torch.no_grad()
@console.working("Comparing packed examples with stock code")
def check_packing(
    net: Net,
    world: World,
    execution: ExecutionSpec,
    collate: Callable[[list[Row]], object] | None = None,
    processor: Processor | None = None,
) -> None:
    """Run a few examples packed, then each alone on stock attention, which stays if they differ.

    A net that takes no Batch gives `collate`, from rows to what it does take. Such a net has no
    stock path to fall back on, so it is refused instead. Given a processor, one example has an
    image.
    """
    if net.why_not_packed:
        return
    image = vision.probe_image(processor) if processor else None
    banned_ids = vision.of(net.bare).banned_ids if processor else ()
    vocab_size = net.model.config.get_text_config().vocab_size
    rows = packing_check.probe_rows(vocab_size, image, banned_ids)
    collator = patches.PackingCollator(share_prefixes=not why_not_shared(net))
    make_batch = collate or Batcher(world, collator, size=len(rows)).collate

    def token_losses(group: list[Row]) -> Tensor:
        batch = to_device(make_batch(group), world.device)
        losses = pipelining.eval_losses(net, batch, world)
        return torch.zeros(1) if losses is None else losses  # only a pipeline's last stage has any

    net.eval()
    try:
        packed_losses = token_losses(rows)
    except vision.EncodingError:  # the tiny copy has no tower, so only this run shows that
        packed_losses = None
    packed_mode = net.attention
    net.attention = dataclasses.replace(packed_mode, why_not_packed=_LOSSES_DIFFER)
    patches.use_attention(net.bare, net.attention.stock)
    stock_losses = torch.cat([token_losses([row]) for row in rows])
    net.train()
    distributed.reshard(net)

    differs = packed_losses is None or packing_check.results_differ(
        packed_losses, stock_losses, world.dtype
    )
    if not any(world.gather(differs)):
        net.attention = packed_mode
        patches.use_attention(net.bare, "packed")
        return
    if collate:
        raise UserError(
            f"On this model, {_LOSSES_DIFFER}, and this script can only train packed. "
            "Use another model."
        )
    if execution.attention != "auto" or world.tensor * world.pipeline * world.context > 1:
        raise UserError(
            f"On this model, {_LOSSES_DIFFER}. Use --attention stock, with sharding alone."
        )
    _use_stock_code(net, execution, _LOSSES_DIFFER)


# ---------------------------------------------------------------- wrapping the layers


def wrap_layers(net: Net, execution: ExecutionSpec, world: World) -> None:
    """Fuse the layers' small operations, and have each layer follow net.layer_options from now on.

    The fusing is Liger's, or fused.py's on a CPU, or torch.compile's once the compiler is enabled.
    """
    model = net.bare
    net.layer_options.checkpointing = False
    if execution.use_liger_kernel:
        _apply_liger(model, world)
    elif execution.attention != "stock":
        fused.fuse(model)
    if world.dtype != torch.float32:
        expert_products.group_experts(model, world)

    # A layer without weights stands in for one of another pipeline stage.
    layers = [layer for layer in families.layers(model) if list(layer.parameters())]
    _check_layer_flags(model, layers, execution, world)
    # Replacing forward keeps it inside FSDP's hooks, and the weights' names as they are.
    for layer in layers:
        per_example = packed_layers.runs_apart(layer)
        layer.forward = functools.partial(_run_layer, net, layer, layer.forward, per_example)

    # With a mesh, FSDP gathers, casts and sums for itself.
    if world.mesh is None and execution.attention != "stock":
        projections.add_rows_in_place(model.get_input_embeddings())
        for layer in layers:
            net.step_weights.add_layer(layer, world.dtype)

    for flag in MEMORY_OPTIMIZATIONS:
        if getattr(execution, flag):
            save_memory(net, flag)


def wrap_frozen_layers(frozen: Net, trained: Net, attention: str, world: World) -> None:
    """Wrap a frozen model's layers. They compile if the trained ones do, and save no memory."""
    if not frozen.why_not_packed:
        frozen.layer_options.compiler = trained.compiler
    wrap_layers(frozen, ExecutionSpec(attention=attention), world)


def _check_layer_flags(
    model: PreTrainedModel, layers: list[nn.Module], execution: ExecutionSpec, world: World
) -> None:
    for flag in ("compile", *MEMORY_OPTIMIZATIONS):
        if getattr(execution, flag) and not layers:
            raise UserError(f"--{flag} works layer by layer, and this model has no list of layers.")
    if execution.tiled_mlp and not families.mlps(families.layers(model)):
        raise UserError(
            "--tiled_mlp found no dense MLP in this model's layers, and experts are not tiled. "
            "Drop it."
        )
    if execution.activation_offloading and world.device.type == "cpu":
        console.notice("--activation_offloading saves nothing here: the device is the CPU.")


def _apply_liger(model: PreTrainedModel, world: World) -> None:
    if world.device.type != "cuda" or world.tensor > 1 or world.pipeline > 1:
        raise UserError("--use_liger_kernel needs CUDA, and no tensor or pipeline parallelism.")
    liger = console.require("liger_kernel.transformers.monkey_patch", "liger")
    model_type = model.config.model_type
    if model_type not in liger.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise UserError(f"Liger has no kernels for {model_type}. Drop --use_liger_kernel.")
    # The loss stays ours. Liger's rotary kernel would replace a function that all models of the
    # family share.
    liger._apply_liger_kernel_to_instance(
        model, rope=False, cross_entropy=False, fused_linear_cross_entropy=False
    )


def saves_memory(net: Net, flag: str) -> bool:
    """Whether one of MEMORY_OPTIMIZATIONS is on."""
    if flag == "gradient_checkpointing":
        return net.layer_options.checkpointing
    return getattr(net.layer_options, flag)


def save_memory(net: Net, flag: str) -> None:
    """Switch one of MEMORY_OPTIMIZATIONS on."""
    options = net.layer_options
    if flag == "gradient_checkpointing":
        options.checkpointing = True
    elif flag == "activation_offloading":
        options.checkpointing = True  # it is a checkpoint's input that is offloaded
        options.activation_offloading = True
    elif flag == "tiled_mlp" and not options.tiled_mlp:
        options.tiled_mlp = True
        for mlp in families.mlps(families.layers(net.bare)):
            mlp.forward = functools.partial(layer_calls.call_in_tiles, net, mlp.forward)


def _run_layer(
    net: Net,
    layer: nn.Module,
    forward: Callable[..., object],
    per_example: bool,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """A layer's new forward: its own, but compiled, checkpointed and offloaded as the options say.

    `per_example` says that some module in the layer runs example by example.
    """
    options = net.layer_options
    net.step_weights.refresh(layer, saves_memory=options.checkpointing)
    if not (net.compiler.enabled or options.checkpointing):
        return forward(*args, **kwargs)
    inputs: list[object] = []
    map_leaves(inputs.append, (args, kwargs))
    is_generating = any(isinstance(value, Cache) for value in inputs)
    if is_generating:
        return forward(*args, **kwargs)
    if net.compiler.enabled:
        layer_calls.mark_lengths_dynamic(inputs)

    # A checkpoint saves, and so offloads, only positional tensors.
    if not args and "hidden_states" in kwargs:
        args = (kwargs.pop("hidden_states"),)
    recompute = options.checkpointing and torch.is_grad_enabled()
    offloading: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if recompute and options.activation_offloading:
        offloading = torch.autograd.graph.saved_tensors_hooks(_offload, _fetch)
    # A recomputation stops early by raising, which it must not do between two graphs.
    in_parts = per_example or options.tiled_mlp
    with set_checkpoint_early_stop(not in_parts), offloading:
        return layer_calls.call_layer(
            net.compiler, forward, args, kwargs, in_parts=in_parts, recompute=recompute
        )


def _offload(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Copy to pinned host memory. Unlike with torch's save_on_cpu, the host does not wait."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda), tensor.device


def _fetch(offloaded: tuple[Tensor, torch.device]) -> Tensor:
    tensor, device = offloaded
    return tensor.to(device, non_blocking=device.type == "cuda")


# ---------------------------------------------------------------- checking compiled code


def compare_with_eager(net: Net, world: World, step: Callable[[], Tensor]) -> str | None:
    """Run step() eagerly and then compiled. Says what differs on any rank; None if nothing does.

    step() leaves gradients and returns a loss. The compiler is left enabled.
    """
    net.compiler.enabled = False
    eager = gradient_samples.take(net, step())
    net.compiler.enabled = True
    compiled = gradient_samples.take(net, step())
    net.zero_grad()
    net.step_weights.end_step()

    difference = gradient_samples.first_difference(net, world.dtype, eager, compiled)
    return next(filter(None, world.gather(difference)), None)
