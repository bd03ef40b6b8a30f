"""Tensor parallelism: each process holds a slice of every layer's matrices."""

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
from packtrain.model.families import require_known_family
from packtrain.model.nets import Net

# ---------------------------------------------------------------- tensor parallel


def split_tensors(net: Net, world: World) -> None:
    """Share out each block's linear layers between the ranks of a tensor-parallel group."""
    if world.mesh is None or world.tensor == 1:
        return
    require_known_family(net, "--tensor_parallel")
    config, plans, sizes = net.model.config, [], []
    for block in (block for layer in families.layers(net.model) for block in layer.children()):
        linears = {
            name: child
            for name, child in block.named_children()
            if isinstance(_plain(child), nn.Linear)
        }
        norms = {name: child for name, child in block.named_children() if "norm" in name}
        # Fused layers interleave their parts, and Cohere's norms have weights for each head. There, gather outputs.
        paired = linears.keys() <= families.INTO_BLOCK | families.OUT_OF_BLOCK
        paired = paired and all(p.dim() == 1 for n in norms.values() for p in n.parameters())
        plan: dict[str, ParallelStyle] = {}
        for name, child in linears.items():
            by_input = paired and name in families.OUT_OF_BLOCK
            sizes.append(_plain(child).get_parameter("weight").shape[by_input])  # (outputs, inputs)
            for part in _parts(name, child, by_input):
                colwise = ColwiseParallel(output_layouts=None if paired else Replicate())
                plan[part] = RowwiseParallel() if by_input else colwise
        if paired and "k_proj" in linears:
            sizes.append(config.num_key_value_heads)
            # A query or key norm sees only this rank's heads, so its gradient is a part of a sum.
            plan |= {
                name: SequenceParallel(sequence_dim=1, use_local_output=True) for name in norms
            }
        plans.append((block, plan))
    fits = [n for n in range(1, min(sizes, default=1) + 1) if math.gcd(*sizes) % n == 0]
    if world.tensor not in fits:
        raise console.UserError(
            f"--tensor_parallel {world.tensor} does not divide this model's key-value heads and linear layers. "
            f"It can be {', '.join(map(str, fits[:8]))}; --pipeline_parallel and sharding have no such limit."
        )
    for block, plan in plans:
        if plan:
            parallelize_module(block, world.mesh["tensor"], plan)


def _plain(module: nn.Module) -> nn.Module:
    return getattr(module, "base_layer", module)


def _parts(name: str, module: nn.Module, by_input: bool) -> list[str]:
    """Of a LoRA pair, only the half that touches the split dimension is split."""
    if module is _plain(module):
        return [name]
    if getattr(module, "lora_variant", None):
        raise console.UserError(
            "--tensor_parallel takes plain LoRA adapters, and this one is a variant such as DoRA."
        )
    return [f"{name}.base_layer", f"{name}.{'lora_A' if by_input else 'lora_B'}.default"]
