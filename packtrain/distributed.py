"""Processes and devices: who is who, and FSDP."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from packtrain import console

_T = TypeVar("_T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class World:
    """This process's place in the job. The defaults are one process on the CPU."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009
    dtype: torch.dtype = torch.float32  # of the arithmetic
    rank: int = 0
    size: int = 1
    pipeline: int = 1
    tensor: int = 1
    mesh: DeviceMesh | None = None  # (pipeline, replica, shard, tensor)
    # Gloo: decisions don't wait for the GPU, and may wait long for a disk.
    host_group: dist.ProcessGroup | None = None
    context: int = 1  # neighbouring ranks that split each row's tokens. FSDP shards over them too

    @property
    def dp_size(self) -> int:
        """How many processes get different rows."""
        return self.size // (self.pipeline * self.tensor * self.context)

    @property
    def dp_rank(self) -> int:
        return self.rank // (self.tensor * self.context) % self.dp_size

    @property
    def stage(self) -> int:
        return self.rank // (self.size // self.pipeline)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def sum(self, value: Tensor | float) -> Tensor:
        """The sum over the step's rows of something that ranks with the same rows all have alike."""
        total = torch.as_tensor(value).detach().cpu().double() / (self.tensor * self.context)
        if self.size > 1:
            dist.all_reduce(total, group=self.host_group)
        return total

    def on_rank_zero(self, work: Callable[[], _T]) -> _T:
        """Run on rank 0 alone. All ranks get the result, or the error."""
        result: Any = None
        if self.rank == 0:
            try:
                result = work()
            except (console.UserError, OSError) as error:
                result = error
        result = self.gather(result)[0]
        if isinstance(result, Exception):
            raise result
        return result


def pick_device(float64: bool = False) -> torch.device:
    """The accelerator that torch reports, else the CPU. `float64` says that the work needs that type."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    index = int(os.environ.get("LOCAL_RANK", 0))
    if accelerator is None:
        return torch.device("cpu")
    if accelerator.type == "mps" and (float64 or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        console.notice(
            f"MPS has no {'float64' if float64 else 'collectives'}, so this runs on the CPU."
        )
        return torch.device("cpu")
    if index >= (count := torch.accelerator.device_count()):
        raise console.UserError(
            f"This machine has {console.counted(count, 'GPU')}. Lower --nproc_per_node."
        )
    if accelerator.type != "mps":
        torch.accelerator.set_device_index(index)
    # cuDNN's SDPA plans anew for each length, and here no two are alike
    if accelerator.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device(accelerator.type, index)


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.float32 if device.type in ("cpu", "mps") else torch.bfloat16


def tune_process(device: torch.device, sharded: bool = False) -> None:
    if device.type == "cpu":
        # oneDNN keeps a kernel for each shape, and lengths seldom come again. Its usual 1,024 would fragment the heap.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "128")  # torch's own cache of them
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # PR_SET_PDEATHSIG: a killed torchrun must leave no worker holding the run
        libc.prctl(1, signal.SIGKILL)
    if device.type != "cpu" or not hasattr(libc, "mallopt"):
        return
    # FSDP's buffers come and go between the activations; on the heap, their holes would undo the
    # saving
    if sharded:
        libc.mallopt(-3, 2**20)  # M_MMAP_THRESHOLD
    # glibc hands big blocks back to the kernel, so every micro-batch would fault in its activations
    # anew
    else:
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_part(whole: Tensor, parameter: Tensor) -> Tensor:
    """A view, so that only this rank's part of a mapped file is read. distribute_tensor would move it all."""
    if not isinstance(parameter, DTensor):
        return whole
    (part,) = parameter.__create_chunk_list__()
    return whole[
        tuple(
            slice(start, start + size) for start, size in zip(part.offsets, part.sizes, strict=True)
        )
    ]


def reshard(net: nn.Module) -> None:
    """After a forward pass with no backward, FSDP keeps the root's weights whole, and would not see them change."""
    if isinstance(net, FSDPModule):
        net.reshard()
