"""Tensor parallelism, as in Megatron-LM: P ranks each hold a slice of every layer's matrices.

A block is a layer's attention or its MLP. Its input and output, (T, d), are whole on every rank:

- The matrices into the block (q, k, v; gate, up) are column-parallel, (T, d) to (T, n / P). So a
  rank has whole heads, or a slice of the MLP's width, and works on them alone.
- The matrix out of it (o; down) is row-parallel, (T, n / P) to a partial sum of (T, d). An
  all-reduce adds up the ranks' sums.

If a block can't be paired so, all its matrices are column-parallel, and an all-gather makes each
one's output whole. The embeddings and the head are not split.
"""

import math

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from packtrain import console
from packtrain.distributed import World
from packtrain.model import families
from packtrain.model.nets import Net

_Plan = dict[str, ParallelStyle]  # by the name of a module within its block


def split_tensors(net: Net, world: World) -> None:
    """Split each block's linear layers across the ranks of a tensor-parallel group."""
    if world.mesh is None or world.tensor == 1:
        return
    families.require_known_family(net, "--tensor_parallel")
    plans = []
    split_sizes = []
    for layer in families.layers(net.model):
        for block in layer.children():
            plan, sizes = _plan_block(block, net)
            plans.append((block, plan))
            split_sizes += sizes
    _check_divides(world.tensor, split_sizes)
    for block, plan in plans:
        if plan:
            parallelize_module(block, world.mesh["tensor"], plan)


def _plan_block(block: nn.Module, net: Net) -> tuple[_Plan, list[int]]:
    """How to split a block's modules, and the sizes that the number of ranks must divide."""
    children = dict(block.named_children())
    linears = {name: child for name, child in children.items() if _is_linear(child)}
    norms = {name: child for name, child in children.items() if "norm" in name}
    is_paired = _can_pair(linears, norms)

    plan: _Plan = {}
    sizes = []
    for name, linear in linears.items():
        is_row_parallel = is_paired and name in families.OUT_OF_BLOCK
        out_features, in_features = _base_layer(linear).get_parameter("weight").shape
        sizes.append(in_features if is_row_parallel else out_features)
        for part in _parts_to_split(name, linear, is_row_parallel):
            if is_row_parallel:
                plan[part] = RowwiseParallel()
            elif is_paired:
                plan[part] = ColwiseParallel()
            else:
                plan[part] = ColwiseParallel(output_layouts=Replicate())

    if is_paired and "k_proj" in linears:
        sizes.append(net.model.config.num_key_value_heads)
        # A query or key norm sees only this rank's heads, so its gradient is a partial sum.
        # SequenceParallel keeps the weight whole on each rank, and marks its gradient as partial.
        for name in norms:
            plan[name] = SequenceParallel(sequence_dim=1, use_local_output=True)
    return plan, sizes


def _can_pair(linears: dict[str, nn.Module], norms: dict[str, nn.Module]) -> bool:
    """Whether a block's activations can stay split between its first matrices and its last."""
    # A fused matrix, such as a qkv_proj, interleaves its parts.
    if not linears.keys() <= families.INTO_BLOCK | families.OUT_OF_BLOCK:
        return False
    # Cohere's norms have weights for each head.
    return all(weight.dim() == 1 for norm in norms.values() for weight in norm.parameters())


def _check_divides(ranks: int, sizes: list[int]) -> None:
    common_divisor = math.gcd(*sizes)
    smallest = min(sizes, default=1)
    allowed = [count for count in range(1, smallest + 1) if common_divisor % count == 0]
    if ranks not in allowed:
        raise console.UserError(
            f"--tensor_parallel {ranks} does not divide this model's key-value heads and linear "
            f"layers. It can be {', '.join(map(str, allowed[:8]))}; "
            "--pipeline_parallel and sharding have no such limit."
        )


def _base_layer(module: nn.Module) -> nn.Module:
    """The module inside peft's LoRA wrapper, or the module itself if it has no wrapper."""
    return getattr(module, "base_layer", module)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(_base_layer(module), nn.Linear)


def _parts_to_split(name: str, linear: nn.Module, is_row_parallel: bool) -> list[str]:
    """The names of the matrices to split in a linear layer, which may have a LoRA adapter.

    Of the adapter's A, (r, in), and B, (out, r), only the one with the split dimension is split.
    """
    if linear is _base_layer(linear):
        return [name]
    if getattr(linear, "lora_variant", None):
        raise console.UserError(
            "--tensor_parallel takes plain LoRA adapters, and this one is a variant such as DoRA."
        )
    adapter_half = "lora_A" if is_row_parallel else "lora_B"
    return [f"{name}.base_layer", f"{name}.{adapter_half}.default"]
