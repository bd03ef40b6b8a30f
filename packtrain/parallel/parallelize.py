"""Splitting a net by tensor, pipeline and context parallelism, before FSDP shards it."""

import copy

from packtrain.distributed import World
from packtrain.model.nets import Net
from packtrain.parallel.context_parallel import split_rows
from packtrain.parallel.pipelining import split_layers
from packtrain.parallel.tensor_parallel import split_tensors


def split(net: Net, world: World) -> None:
    """Apply whichever of --tensor_parallel, --pipeline_parallel and --context_parallel are on.

    fsdp.shard() calls this while the parameters are on the meta device.
    """
    # A pipeline needs the modules of the whole model to generate with. The copy holds no weights.
    unsplit = copy.deepcopy(net.model) if world.pipeline > 1 else None
    split_tensors(net, world)
    if unsplit is not None:
        split_layers(net, world, unsplit)
    split_rows(net, world)
