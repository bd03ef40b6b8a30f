"""What training costs: arithmetic, memory, and where the time goes."""

import collections
import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from packtrain import console
from packtrain.data.batches import Batch
from packtrain.distributed import World
from packtrain.model import families, lm_head, packed_layers, quantization
from packtrain.model.nets import Net
from packtrain.parallel import fsdp

# Dense half-precision TFLOP/s, from the makers' data sheets. The first match counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}


@dataclass
class Flops:
    """The matrix arithmetic that a forward and backward pass need. Recomputation does not count."""

    per_token: int
    per_target: int
    per_key: list[tuple[int, int | None]]  # for each layer: per query-key pair, and its window

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Flops":
        """Call before the model is split."""
        shape, stack, head = (
            families.Shape.of(model.config),
            families.layers(model),
            model.get_output_embeddings(),
        )

        def cost(weight: torch.Tensor) -> int:  # a frozen weight saves one product of three
            return int(
                (6 if weight.requires_grad else 4)
                * weight.numel()
                * (shape.active if weight.dim() == 3 else 1)
            )

        kinds = getattr(model.config.get_text_config(), "layer_types", None) or ["sliding"] * len(
            stack
        )
        attending = [
            kind for kind in kinds if not any(word in kind for word in ("linear", "conv", "mamba"))
        ]
        return cls(
            sum(cost(weight) for weight in stack.parameters() if weight.dim() > 1),
            sum(cost(weight) for weight in head.parameters()) if head is not None else 0,
            [
                (12 * shape.heads * shape.head_dim, shape.window if "sliding" in kind else None)
                for kind in attending
            ],
        )

    def __call__(self, batch: Batch) -> int:
        def pairs(length: int, window: int | None) -> int:
            ramp = min(length, window or length)
            return ramp * (ramp + 1) // 2 + (length - ramp) * ramp

        lengths = batch.inputs["host_lengths"]
        total = self.per_token * sum(lengths.queries)
        total += self.per_target * len(batch.targets if batch.distinct is None else batch.distinct)
        for (cost, window), layers in collections.Counter(self.per_key).items():
            for queries, keys in zip(lengths.queries, lengths.keys, strict=True):
                total += layers * cost * (pairs(keys, window) - pairs(keys - queries, window))
        return total


def peak_flops(world: World) -> float | None:
    """One device's peak FLOP/s, where it is known."""
    if world.device.type != "cuda" or world.dtype == torch.float32:
        return None
    name = torch.cuda.get_device_name(world.device)
    return next((peak * 1e12 for gpu, peak in _PEAKS.items() if gpu in name), None)


def peak_memory_gb(device: torch.device) -> float | None:
    """The most that this process has held so far: on its accelerator, or else resident in RAM."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 1e9
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated() / 1e9
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # getrusage would include the parent's peak
        return (
            int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
            * 1024
            / 1e9
        )
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def free_memory(device: torch.device) -> float | None:
    """The bytes that this process may hold on its GPU, with what it holds already. None off CUDA."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return min(
        free + torch.cuda.memory_reserved(device),
        total * torch.cuda.get_per_process_memory_fraction(device),
    )


def free_host_memory() -> float:
    """This process's share of what the machine has free, within the limit of any container."""
    free, limit = psutil.virtual_memory().available, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        free = min(free, int(text) - psutil.Process().memory_full_info().uss)
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def memory_during(device: torch.device, work: Callable[[], object]) -> tuple[int, int]:
    """The bytes on the GPU after work(), and the most while it ran."""
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)


@dataclass
class Size:
    """Counts of weights, taken before a model is split."""

    weights: int
    trained: int
    outside_layers: int
    trains_head: bool
    in_4_bits: int = 0
    trained_embeddings: int = 0
    experts_in_4_bits: int = 0

    @classmethod
    def of(cls, net: nn.Module) -> "Size":
        model: PreTrainedModel = net.model if isinstance(net, Net) else net
        head = model.get_output_embeddings()
        in_layers = sum(p.numel() for p in families.layers(model).parameters())
        tables = {module.weight for module in net.modules() if isinstance(module, nn.Embedding)}
        return cls(
            in_4_bits=sum(p.numel() for p in net.parameters() if quantization.is_marked(p)),
            experts_in_4_bits=sum(
                p.numel() for p in net.parameters() if quantization.is_marked(p) and p.dim() == 3
            ),
            trained_embeddings=sum(p.numel() for p in tables if p.requires_grad),
            weights=sum(p.numel() for p in net.parameters()),
            trained=sum(p.numel() for p in net.parameters() if p.requires_grad),
            outside_layers=sum(p.numel() for p in model.parameters()) - in_layers,
            trains_head=head is not None and any(p.requires_grad for p in head.parameters()),
        )

    def __str__(self) -> str:
        quantized = f", {self.in_4_bits / 1e6:,.1f}M in 4 bits" if self.in_4_bits else ""
        return f"{self.weights / 1e6:,.1f}M weights, {self.trained / 1e6:,.1f}M trained{quantized}"


@dataclass
class Memory:
    """An estimate of the bytes that one process holds on its device. docs/scaling.md has the formulas."""

    weights: float  # with their gradients
    optimizer: float
    working: float  # whatever the size of a micro-batch: copies of weights, and a chunk of logits
    layer: float  # what a token leaves in a layer for the backward pass
    # And what it leaves with checkpointing: on the device, or with `offloaded` on the host.
    layer_input: float
    offloaded: bool
    depth: int
    logits: float  # of a token, on stock code
    shared_cost: float  # a shared token's part of `layer`
    experts: float  # dequantized, which the backward pass keeps unless the layers are checkpointed

    @classmethod
    def of(cls, net: Net, size: Size, world: World, optim: str, offload: bool) -> "Memory":
        shape, depth = families.Shape.of(net.model.config), max(1, len(families.layers(net.model)))
        item, frozen = world.dtype.itemsize, size.weights - size.trained - size.in_4_bits
        frozen_item = 2 if world.dtype == torch.bfloat16 else 4
        shards = world.mesh["shard"].size() if world.mesh else 1
        share = 0 if offload else 1 / (world.pipeline * world.tensor * shards)

        if world.mesh:  # FSDP gathers all but the layers, and two of those, each with its gradient
            two_layers = 2 * (size.weights - size.outside_layers) / depth / world.tensor
            working = two_layers * (item + (item + 4) * size.trained / size.weights)
            # These are not rounded.
            working += size.outside_layers * (12 if size.trains_head else frozen_item)
        else:  # autocast keeps a half-precision copy of each float32 weight
            working = 2 * (size.trained + frozen * (frozen_item == 4)) if item == 2 else 0
        # One linear layer at a time is dequantized, but all of a layer's experts are at once.
        working += item * (size.in_4_bits + 2 * size.experts_in_4_bits) / depth / 2
        codes = (
            quantization.BYTES
            * size.in_4_bits
            * (share if fsdp.SHARDS_INTEGERS else 1 / world.pipeline)
        )
        moments = share * 8 * size.trained * optim.startswith("adamw")
        if optim == "muon":  # one moment for the layers' weights
            moments = (
                share
                * 4
                * (size.trained + min(size.trained, size.outside_layers) * size.trains_head)
            )
        if optim == "adamw_8bit":  # whole on every process of a stage
            moments = (
                (2 * size.trained + 6 * size.trained_embeddings) / world.pipeline * (not offload)
            )
        width, compiled = shape.width, net.compiler.enabled
        vocabulary = families.setting(net.model.config.get_text_config(), "vocab_size", default=1)
        chunk = lm_head.chunk_rows(vocabulary, world.device, compiled) * vocabulary
        working += chunk * (2 * item if compiled else 4 if world.device.type == "cpu" else 16)
        working += 4 * vocabulary * width * size.trains_head

        # The tensors that a layer keeps, as wide as the model and as its MLP. Fusion leaves fewer.
        in_float32 = size.trains_head  # the hidden states, as the embeddings are
        if compiled:
            wide, deep = 8, 3
        elif world.device.type != "cpu":
            wide, deep = 14 + 4 * in_float32, 4
        elif item == 4:  # fused.py works in place
            wide, deep = 8, 2 if size.trains_head else 3
        else:
            wide, deep = 14, 3
        inner = item * deep * shape.inner / world.tensor
        layer = item * wide * (width + shape.heads * shape.head_dim) / 2 + (
            0 if net.layer_options.tiled_mlp else inner
        )
        working += 2 * inner * width * net.layer_options.tiled_mlp  # one tile, with its gradients
        # A module that runs example by example computes a shared prefix for each.
        key_and_value = (
            layer / 2
            if packed_layers.runs_apart(net)
            else 2 * item * shape.head_dim * shape.kv_heads
        )
        return cls(
            weights=share * (8 * size.trained + frozen_item * frozen) + codes,
            optimizer=moments,
            working=working,
            layer=layer / world.context,
            layer_input=width * (4 if in_float32 else item) / world.context,
            offloaded=net.layer_options.activation_offloading,
            depth=depth,
            logits=16 * vocabulary if net.why_not_packed else 0,
            shared_cost=max(1 / 16, key_and_value / layer),
            experts=item * size.experts_in_4_bits,
        )

    def activations(self, tokens: int, checkpointing: bool) -> float:
        inputs = self.layer_input * (1 if self.offloaded else self.depth)
        kept = inputs + 2 * self.layer if checkpointing else self.depth * self.layer
        return tokens * (kept + self.logits) + (0 if checkpointing else self.experts)

    def total(self, tokens: int, checkpointing: bool) -> float:
        return (
            self.weights + self.optimizer + self.working + self.activations(tokens, checkpointing)
        )

    def longest(self, budget: float, checkpointing: bool = True) -> int:
        """The most tokens that a micro-batch can have."""
        fixed = self.total(0, checkpointing)
        return max(0, int((budget - fixed) / (self.total(1, checkpointing) - fixed)))

    def on_host(self, tokens: int) -> float:
        """The layers' inputs, if they are offloaded. Pinned memory comes in powers of two."""
        return self.depth * 2 ** math.ceil(math.log2(tokens * self.layer_input))

    def describe(self, tokens: int, checkpointing: bool) -> str:
        return (
            f"about {self.total(tokens, checkpointing) / 1e9:.1f} GB a process: "
            f"{(self.weights + self.optimizer) / 1e9:.1f} for weights, gradients and optimizer, "
            f"{self.activations(tokens, checkpointing) / 1e9:.1f} for activations, "
            f"{self.working / 1e9:.1f} for copies and the loss"
        )


@contextlib.contextmanager
def profiled(trace: Path, device: torch.device) -> Iterator[None]:
    """Write a Chrome trace of the block, and print its costliest operators."""
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(trace))
    key = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
    console.say(
        f"{profiler.key_averages().table(sort_by=key, row_limit=15)}\nThe trace is in {trace}"
    )
