"""Joining the job that torchrun started, and laying its processes out in a mesh."""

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
from torch.distributed.device_mesh import init_device_mesh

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
    """Join the job that torchrun started, or be the whole of it."""
    tensor, pipeline, context = dims.tensor, dims.pipeline, dims.context
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if context > 1 and (size % context or tensor * pipeline > 1):
        raise console.UserError(
            f"--context_parallel {context} needs a multiple of {context} processes, by torchrun --nproc_per_node, and "
            f"no tensor or pipeline parallelism. This job has {size}."
        )
    if size % (tensor * pipeline):
        processes = console.counted(size, "process", "processes")
        fits = ", ".join(str(n) for n in range(1, size + 1) if size % n == 0)
        raise console.UserError(
            f"--tensor_parallel {tensor} times --pipeline_parallel {pipeline} does not divide the {processes}. "
            f"Their product can be {fits}; or start a multiple of {tensor * pipeline} with torchrun --nproc_per_node."
        )
    device = pick_device(float64)
    world = World(
        device, pick_dtype(precision, device), rank, size, pipeline, tensor, context=context
    )
    logging.getLogger("packtrain").disabled = rank > 0
    tune_process(device, sharded=size > 1)
    if cpu_offload:
        _prepare_offload(device)
    if size == 1 and not cpu_offload:
        yield world
        return

    owned = not dist.is_initialized()
    if owned:
        store = _join_attempt(rank, size) if size > 1 else dist.HashStore()
        backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
        backend = backend if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    world.host_group = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=1))
    shards = _shard_count(sharding, world)
    shape = (pipeline, world.dp_size * context // shards, shards, tensor)
    world.mesh = init_device_mesh(
        device.type, shape, mesh_dim_names=("pipeline", "replica", "shard", "tensor")
    )
    # After an error there is no clean-up, which would wait for ranks that may never come.
    yield world
    world.gather(None)
    if owned:
        dist.destroy_process_group()


def _join_attempt(rank: int, size: int) -> dist.Store:
    """A part of the job's store that no earlier attempt has used.

    torchrun keeps its store across restarts, and with it the addresses of the processes that died. Its nodes count
    restarts separately, so rank 0 names the attempt. The others ask by a new ticket, and can't get an old answer.
    """
    store = next(dist.rendezvous("env://"))[0]
    if rank > 0:
        attempt = store.get(f"answer/{store.add('tickets', 1)}").decode()
        store.add(f"{attempt}/joined", 1)
        return dist.PrefixStore(attempt, store)
    attempt, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while store.add(f"{attempt}/joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise console.UserError(
                f"Not all {size} processes joined within {store.timeout}. See the other nodes' logs."
            )
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"answer/{answered}", attempt)
        time.sleep(0.01)
    return dist.PrefixStore(attempt, store)


def _prepare_offload(device: torch.device) -> None:
    if device.type == "mps":
        raise console.UserError(
            "--cpu_offload does not work on MPS, whose memory is the host's already."
        )
    if device.type == "cpu":
        console.notice("--cpu_offload saves nothing here: the device is the CPU.")
    elif torch.get_num_threads() == 1:  # torchrun's default, but now the optimizer runs on the host
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _shard_count(sharding: str, world: World) -> int:
    holders = world.dp_size * world.context
    if sharding != "node":
        return holders if sharding == "full" else 1
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    shards = min(holders, per_node // world.tensor)
    if len(set(world.gather(per_node))) > 1 or per_node % world.tensor or holders % shards:
        raise console.UserError(
            "--sharding node needs nodes of one size that hold whole tensor-parallel groups, and pipeline stages "
            "that don't end inside a node. --sharding full and --sharding none fit any layout."
        )
    return shards
