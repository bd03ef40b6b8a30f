"""What training costs: arithmetic, memory, and where the time goes."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

import cli
import families
import losses
import parallel
import quantization
from arguments import RunArguments
from nets import Batch, Net
from parallel import World

__all__ = ["Flops", "estimate_memory", "peak_flops", "peak_memory_gb", "profiled"]

# Dense half-precision TFLOP/s, from the makers' data sheets. The first match counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


@dataclass
class Flops:
    """The matrix arithmetic that a forward and backward pass need. Recomputation does not count."""

    per_token: int
    per_target: int
    per_key: list[tuple[int, int | None]]  # for each layer: per query-key pair, and its window

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Flops":
        """Call before the model is split."""
        shape, stack, head = families.Shape.of(model.config), parallel.layers(model), model.get_output_embeddings()

        def cost(weight: torch.Tensor) -> int:  # a frozen weight saves one product of three
            return int((6 if weight.requires_grad else 4) * weight.numel() * (shape.active if weight.dim() == 3 else 1))

        kinds = getattr(model.config.get_text_config(), "layer_types", None) or ["sliding"] * len(stack)
        attending = [kind for kind in kinds if not any(word in kind for word in ("linear", "conv", "mamba"))]
        return cls(
            sum(cost(weight) for weight in stack.parameters() if weight.dim() > 1),
            sum(cost(weight) for weight in head.parameters()) if head is not None else 0,
            [(12 * shape.heads * shape.head_dim, shape.window if "sliding" in kind else None) for kind in attending],
        )

    def __call__(self, batch: Batch | Mapping[str, object]) -> int:
        def pairs(length: int, window: int | None) -> int:
            ramp = min(length, window or length)
            return ramp * (ramp + 1) // 2 + (length - ramp) * ramp

        batch = Batch.of(batch)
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
    return next((peak * 1e12 for card, peak in _PEAKS.items() if card in name), None)


def peak_memory_gb(device: torch.device) -> float | None:
    """The most that this process has held so far: on its accelerator, or else resident in RAM."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 1e9
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated() / 1e9
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # getrusage would include the parent's peak
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def free_memory(device: torch.device) -> float | None:
    """The bytes that this process may hold on its card, with what it holds already. None off CUDA."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))


def memory_during(device: torch.device, work: Callable[[], object]) -> tuple[int, int]:
    """The bytes on the card after work(), and the most while it ran."""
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

    @classmethod
    def of(cls, net: nn.Module) -> "Size":
        model: PreTrainedModel = net.model if isinstance(net, Net) else net
        head = model.get_output_embeddings()
        in_layers = sum(p.numel() for p in parallel.layers(model).parameters())
        tables = {module.weight for module in net.modules() if isinstance(module, nn.Embedding)}
        return cls(
            in_4_bits=sum(p.numel() for p in net.parameters() if quantization.is_marked(p)),
            trained_embeddings=sum(p.numel() for p in tables if p.requires_grad),
            weights=sum(p.numel() for p in net.parameters()),
            trained=sum(p.numel() for p in net.parameters() if p.requires_grad),
            outside_layers=sum(p.numel() for p in model.parameters()) - in_layers,
            trains_head=head is not None and any(p.requires_grad for p in head.parameters()),
        )


@dataclass
class Memory:
    """An estimate of the bytes that one process holds on its device. docs/scaling.md has the formulas."""

    weights: float  # with their gradients
    optimizer: float
    working: float  # whatever the size of a pass: copies of weights, and a chunk of logits
    layer: float  # what a token leaves in a layer for the backward pass
    layer_input: float  # and what it leaves with checkpointing
    depth: int
    logits: float  # of a token, on stock code
    shared_cost: float  # a shared token's part of `layer`

    @classmethod
    def of(cls, net: Net, size: Size, world: World, optim: str, offload: bool) -> "Memory":
        shape, depth = families.Shape.of(net.model.config), max(1, len(parallel.layers(net.model)))
        item, frozen = world.dtype.itemsize, size.weights - size.trained - size.in_4_bits
        frozen_item = 2 if world.dtype == torch.bfloat16 else 4
        shards = world.mesh["shard"].size() if world.mesh else 1
        share = 0 if offload else 1 / (world.pipeline * world.tensor * shards)

        if world.mesh:  # FSDP gathers all but the layers, and two of those, each with its gradient
            gathered = size.outside_layers + 2 * (size.weights - size.outside_layers) / depth / world.tensor
            working = gathered * (item + (item + 4) * size.trained / size.weights)
        else:  # autocast keeps a half-precision copy of each float32 weight
            working = 2 * (size.trained + frozen * (frozen_item == 4)) if item == 2 else 0
        working += item * size.in_4_bits / depth / 2  # one map at a time is dequantized
        moments = share * 8 * size.trained * optim.startswith("adamw")
        if optim == "adamw_8bit":  # whole on every process of a stage
            moments = (2 * size.trained + 6 * size.trained_embeddings) / world.pipeline * (not offload)
        width, compiled = shape.width, net.compiler.enabled
        vocabulary = families.setting(net.model.config.get_text_config(), "vocab_size", default=1)
        chunk = losses.chunk_rows(vocabulary, world.device, compiled) * vocabulary
        working += chunk * (2 * item if compiled else 4 if world.device.type == "cpu" else 16)
        working += 4 * vocabulary * width * size.trains_head

        # Compiled, or fused by hand on a CPU, a layer keeps fewer tensors. These factors fit an H100's peaks.
        wide, deep = (8, 3) if compiled or world.device.type == "cpu" else (14, 4)
        layer = item * (wide * (width + shape.heads * shape.head_dim) / 2 + deep * shape.inner / world.tensor)
        # A module that runs example by example computes a shared prefix for each.
        key_and_value = layer / 2 if families.runs_apart(net) else 2 * item * shape.head_dim * shape.kv_heads
        return cls(
            weights=share * (8 * size.trained + frozen_item * frozen + quantization.BYTES * size.in_4_bits),
            optimizer=moments,
            working=working,
            layer=layer,
            layer_input=width * (4 if size.trains_head and not world.mesh else item),
            depth=depth,
            logits=16 * vocabulary if net.unpackable else 0,
            shared_cost=max(1 / 16, key_and_value / layer),
        )

    def activations(self, tokens: int, checkpointing: bool) -> float:
        kept = self.depth * self.layer_input + 2 * self.layer if checkpointing else self.depth * self.layer
        return tokens * (kept + self.logits)

    def total(self, tokens: int, checkpointing: bool) -> float:
        return self.weights + self.optimizer + self.working + self.activations(tokens, checkpointing)

    def describe(self, tokens: int, checkpointing: bool) -> str:
        return (
            f"about {self.total(tokens, checkpointing) / 1e9:.1f} GB a process: "
            f"{(self.weights + self.optimizer) / 1e9:.1f} for weights, gradients and optimizer, "
            f"{self.activations(tokens, checkpointing) / 1e9:.1f} for activations, "
            f"{self.working / 1e9:.1f} for copies and the loss"
        )


def estimate_memory(model: PreTrainedModel, args: RunArguments, world: World, tokens: int) -> str:
    """A line on the memory of one process that runs `tokens` a pass, by the flags alone."""
    net = Net(model)
    net.compiler.enabled = bool(args.compile)
    memory = Memory.of(net, Size.of(model), world, vars(args)["optim"], args.cpu_offload)
    return memory.describe(tokens, bool(args.gradient_checkpointing))


@contextlib.contextmanager
def profiled(trace: Path, device: torch.device) -> Iterator[None]:
    """Write a Chrome trace of the block, and print its costliest operators."""
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(trace))
    key = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
    cli.say(f"{profiler.key_averages().table(sort_by=key, row_limit=15)}\nThe trace is in {trace}")
