"""Splitting a net by tensor, pipeline and context parallelism, before it is sharded."""

from packtrain.distributed import World
from packtrain.model.nets import Net
from packtrain.parallel.context_parallel import split_rows
from packtrain.parallel.pipelining import split_layers, without_weights
from packtrain.parallel.tensor_parallel import split_tensors


def split(net: Net, world: World) -> None:
    """Divide the model as --tensor_parallel, --pipeline_parallel and --context_parallel say, if they do."""
    if world.pipeline > 1:
        # Not a submodule, which would be sharded and filled.
        vars(net)["unsplit"] = without_weights(net.model)
    split_tensors(net, world)
    split_layers(net, world)
    split_rows(net, world)
