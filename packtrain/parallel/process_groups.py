"""Joining the job that torchrun started, and laying its processes out in a device mesh."""

import contextlib
import datetime
import logging
import os
import sys
import time
import uuid
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from packtrain import console
from packtrain.distributed import World, pick_device, pick_dtype, tune_process
from packtrain.flags.specs import ParallelDims


@contextlib.contextmanager
def launch(
    dims: ParallelDims = ParallelDims(),
    *,
    precision: str = "auto",
    sharding: str = "full",
    cpu_offload: bool = False,
    float64: bool = False,
) -> Iterator[World]:
    """Join the job that torchrun started, or run as a lone process. Yields this process's World."""
    rank = int(os.environ.get("RANK", 0))
    size = int(os.environ.get("WORLD_SIZE", 1))
    _check_layout(dims, size)
    device = pick_device(float64)
    world = World(
        device=device,
        dtype=pick_dtype(precision, device),
        rank=rank,
        size=size,
        pipeline=dims.pipeline,
        tensor=dims.tensor,
        context=dims.context,
    )
    logging.getLogger("packtrain").disabled = rank > 0
    tune_process(device, sharded=size > 1)
    if cpu_offload:
        _prepare_offload(device)
    if size == 1 and not cpu_offload:  # FSDP does the offloading, so that needs a mesh of one
        yield world
        return

    owns_group = not dist.is_initialized()
    if owns_group:
        _init_process_group(world)
    world.host_group = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=1))
    world.mesh = _new_mesh(world, sharding)
    # After an error there is no clean-up, which would wait for ranks that may never come.
    yield world
    world.gather(None)  # a barrier
    if owns_group:
        dist.destroy_process_group()


def _check_layout(dims: ParallelDims, size: int) -> None:
    """Refuse degrees of parallelism that a job of `size` processes can't have."""
    model_parallel = dims.tensor * dims.pipeline
    if dims.context > 1 and (size % dims.context or model_parallel > 1):
        raise console.UserError(
            f"--context_parallel {dims.context} needs a multiple of {dims.context} processes, by "
            "torchrun --nproc_per_node, and no tensor or pipeline parallelism. "
            f"This job has {size}."
        )
    if size % model_parallel:
        processes = console.counted(size, "process", "processes")
        divisors = ", ".join(str(count) for count in range(1, size + 1) if size % count == 0)
        raise console.UserError(
            f"--tensor_parallel {dims.tensor} times --pipeline_parallel {dims.pipeline} does not "
            f"divide the {processes}. Their product can be {divisors}; or start a multiple of "
            f"{model_parallel} with torchrun --nproc_per_node."
        )


def _prepare_offload(device: torch.device) -> None:
    """Check that --cpu_offload suits the device, and give the optimizer a share of the cores."""
    if device.type == "mps":
        raise console.UserError(
            "--cpu_offload does not work on MPS, whose memory is the host's already."
        )
    if device.type == "cpu":
        console.notice("--cpu_offload saves nothing here: the device is the CPU.")
    elif torch.get_num_threads() == 1:  # torchrun's default, but now the optimizer runs on the host
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        ranks_per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        torch.set_num_threads(max(1, cores // ranks_per_node))


# ---------------------------------------------------------------- the rendezvous


def _init_process_group(world: World) -> None:
    """Start the default group, with Gloo for CPU tensors beside the device's own backend."""
    store = _store_for_attempt(world) if world.size > 1 else dist.HashStore()
    backend = dist.Backend.default_device_backend_map.get(world.device.type, "gloo")
    if backend != "gloo":
        backend = f"cpu:gloo,{world.device.type}:{backend}"
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size)


def _store_for_attempt(world: World) -> dist.Store:
    """A part of the job's store that no earlier attempt has used.

    torchrun keeps its store across restarts, and with it the addresses of the processes that died.
    Its nodes count restarts separately, so rank 0 names the attempt, and the others ask it.
    """
    store, _, _ = next(dist.rendezvous("env://"))
    if world.rank == 0:
        attempt = _name_attempt(store, world.size, store.timeout)
    else:
        attempt = _ask_for_attempt(store)
    return dist.PrefixStore(attempt, store)


def _ask_for_attempt(store: dist.Store) -> str:
    """Get the attempt's name from rank 0. The ticket is new, so the answer can't be an old one."""
    ticket = store.add("tickets", 1)
    attempt = store.get(f"answer/{ticket}").decode()
    store.add(f"{attempt}/joined", 1)
    return attempt


def _name_attempt(store: dist.Store, size: int, timeout: datetime.timedelta) -> str:
    """Make up a name, and answer every ticket with it until all other ranks have joined."""
    attempt = uuid.uuid4().hex
    answered = 0
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"{attempt}/joined", 0) < size - 1:  # adding 0 reads a counter
        if time.monotonic() > deadline:
            raise console.UserError(
                f"Not all {size} processes joined within {timeout}. See the other nodes' logs."
            )
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"answer/{answered}", attempt)
        time.sleep(0.01)
    return attempt


# ---------------------------------------------------------------- the mesh


def _new_mesh(world: World, sharding: str) -> DeviceMesh:
    """Lay the ranks out as (pipeline, replica, shard, tensor). FSDP uses the middle two."""
    fsdp_ranks = world.dp_size * world.context
    shards = _shard_count(sharding, world, fsdp_ranks)
    shape = (world.pipeline, fsdp_ranks // shards, shards, world.tensor)
    names = ("pipeline", "replica", "shard", "tensor")
    return init_device_mesh(world.device.type, shape, mesh_dim_names=names)


def _shard_count(sharding: str, world: World, fsdp_ranks: int) -> int:
    """Over how many ranks --sharding spreads each weight: all of FSDP's, a node's, or one."""
    if sharding == "full":
        return fsdp_ranks
    if sharding != "node":
        return 1
    ranks_per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    shards = min(fsdp_ranks, ranks_per_node // world.tensor)
    nodes_differ = len(set(world.gather(ranks_per_node))) > 1
    if nodes_differ or ranks_per_node % world.tensor or fsdp_ranks % shards:
        raise console.UserError(
            "--sharding node needs nodes of one size that hold whole tensor-parallel groups, and "
            "pipeline stages that don't end inside a node. "
            "--sharding full and --sharding none fit any layout."
        )
    return shards
