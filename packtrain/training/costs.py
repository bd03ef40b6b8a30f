"""What training costs in arithmetic, memory and time: estimates of it, and measurements."""

import collections
import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain import console
from packtrain.data.batches import Batch
from packtrain.data.images import Image
from packtrain.distributed import World
from packtrain.model import families, lm_head, packed_layers, quantization, vision
from packtrain.model.nets import Net
from packtrain.parallel import fsdp

# Bytes for one number.
_FLOAT32 = 4
_HALF = 2  # bf16 or fp16
_INT8 = 1

# Dense half-precision TFLOP/s, from the makers' data sheets. The first match counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}

# ---------------------------------------------------------------- arithmetic


@dataclass
class Flops:
    """Counts the FLOPs of a forward and backward pass: matrix products, without recomputation."""

    per_token: int  # in the layers' weights
    per_target: int  # in the head
    # For each layer that attends: the FLOPs for a query-key pair, and any sliding window.
    attention: list[tuple[int, int | None]]
    two_way: bool = False  # whether a token also attends to those after it

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """Read the counts from a model, which must not have been split across ranks yet."""
        shape = families.LayerSizes.of(model.config)
        layers = families.layers(model)
        matrices = [weight for weight in layers.parameters() if weight.dim() > 1]
        head = model.get_output_embeddings()
        head_weights = [] if head is None else list(head.parameters())
        return cls(
            per_token=sum(_weight_flops(weight, shape) for weight in matrices),
            per_target=sum(_weight_flops(weight, shape) for weight in head_weights),
            attention=_attention_flops(model, shape),
            two_way=families.is_classifier(model) and families.is_masked_lm(model.config),
        )

    def __call__(self, batch: Batch) -> int:
        """The FLOPs of one micro-batch."""
        lengths = batch.inputs["host_lengths"]
        head_rows = batch.targets if batch.distinct is None else batch.distinct
        total = self.per_token * sum(lengths.queries) + self.per_target * len(head_rows)
        for (per_pair, window), layer_count in collections.Counter(self.attention).items():
            for queries, keys in zip(lengths.queries, lengths.keys, strict=True):
                shared = keys - queries  # a prefix that another example computes
                pairs = _causal_pairs(keys, window) - _causal_pairs(shared, window)
                if self.two_way:
                    pairs = 2 * pairs - keys
                total += layer_count * per_pair * pairs
        return total


def _weight_flops(weight: Tensor, shape: families.LayerSizes) -> int:
    """A token's FLOPs in one weight: 2 for each number, in each of the products that it is in."""
    products = 3 if weight.requires_grad else 2  # a frozen weight needs no gradient of its own
    is_experts = weight.dim() == 3
    used_share = shape.active if is_experts else 1
    return int(2 * products * weight.numel() * used_share)


def _attention_flops(
    model: PreTrainedModel, shape: families.LayerSizes
) -> list[tuple[int, int | None]]:
    layer_types = getattr(model.config.get_text_config(), "layer_types", None)
    if not layer_types:  # then a window, if there is one, holds for every layer
        layer_types = ["sliding"] * len(families.layers(model))
    attention = []
    for layer_type in layer_types:
        if any(word in layer_type for word in ("linear", "conv", "mamba")):
            continue
        per_pair = 12 * shape.heads * shape.head_dim  # two products forward, and four backward
        window = shape.window if "sliding" in layer_type else None
        attention.append((per_pair, window))
    return attention


def _causal_pairs(length: int, window: int | None) -> int:
    """Count the query-key pairs of causal attention over one sequence."""
    ramp = min(length, window or length)  # the first tokens, which each see one key more
    return ramp * (ramp + 1) // 2 + (length - ramp) * ramp


def peak_flops(world: World) -> float | None:
    """One device's peak FLOP/s, where it is known."""
    if world.device.type != "cuda" or world.dtype == torch.float32:
        return None
    device_name = torch.cuda.get_device_name(world.device)
    for gpu, tflops in _PEAK_TFLOPS.items():
        if gpu in device_name:
            return tflops * 1e12
    return None


# ---------------------------------------------------------------- estimating memory


@dataclass(frozen=True)
class Tower:
    """The sizes of a vision tower that the data's images go through. By default there is none."""

    frozen_weights: int = 0  # with the projector's; every process holds these whole
    trained_weights: int = 0  # likewise with the projector's; FSDP gathers them all at once
    is_trained: bool = False
    depth: int = 0
    width: int = 0
    inner: int = 0  # the width of its MLPs
    # For each image token of the language model.
    patches: float = 0
    pixel_values: float = 0

    @classmethod
    def of(cls, model: PreTrainedModel, image: Image) -> Self:
        """Read the sizes from the modules, whose configs name them in many ways, and an image."""
        parts = vision.parts(model)
        weights = {*parts.tower.values(), *parts.projector.values()}
        in_tower = set(parts.tower.values())
        layers = [
            layer
            for layer in families.tower_layers(model)
            if in_tower.issuperset(layer.parameters())
        ]
        shapes = [
            module.weight.shape
            for name, module in nn.ModuleList(layers[:1]).named_modules()
            if isinstance(module, nn.Linear) and "lora_" not in name
        ]
        # The first product in a tower embeds a patch.
        patch_embedding = next(
            module.weight
            for module in model.modules()
            if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d) and module.weight in weights
        )
        pixel_values = image.tensors()["pixel_values"].numel() / image.rows
        return cls(
            frozen_weights=sum(weight.numel() for weight in weights if not weight.requires_grad),
            trained_weights=sum(weight.numel() for weight in weights if weight.requires_grad),
            is_trained=any(weight.requires_grad for weight in in_tower),
            depth=len(layers),
            width=min((inputs for _, inputs in shapes), default=0),
            inner=max((inputs for _, inputs in shapes), default=0),
            patches=pixel_values / math.prod(patch_embedding.shape[1:]),
            pixel_values=pixel_values,
        )


@dataclass
class Size:
    """Counts of weights, taken before a model is split across ranks."""

    weights: int
    trained: int
    outside_layers: int  # mostly the embeddings and the head
    trains_head: bool
    in_4_bits: int = 0
    trained_embeddings: int = 0
    experts_in_4_bits: int = 0
    tower: Tower = Tower()

    @classmethod
    def of(cls, net: nn.Module, image: Image | None = None) -> Self:
        """Count the weights of a Net, or of a transformers model. `image` is one of the data's."""
        model: PreTrainedModel = net.model if isinstance(net, Net) else net
        in_model = sum(weight.numel() for weight in model.parameters())
        in_layers = sum(weight.numel() for weight in families.layers(model).parameters())
        head = model.get_output_embeddings()
        head_weights = [] if head is None else list(head.parameters())
        if families.is_classifier(model):  # what depends on that is then up to the embeddings
            head_weights = list(model.get_input_embeddings().parameters())
        quantized = [weight for weight in net.parameters() if quantization.is_marked(weight)]
        embeddings = {module.weight for module in net.modules() if isinstance(module, nn.Embedding)}
        return cls(
            weights=sum(weight.numel() for weight in net.parameters()),
            trained=sum(weight.numel() for weight in net.parameters() if weight.requires_grad),
            outside_layers=in_model - in_layers,
            trains_head=any(weight.requires_grad for weight in head_weights),
            in_4_bits=sum(weight.numel() for weight in quantized),
            trained_embeddings=sum(weight.numel() for weight in embeddings if weight.requires_grad),
            experts_in_4_bits=sum(weight.numel() for weight in quantized if weight.dim() == 3),
            tower=Tower.of(model, image) if image else Tower(),
        )

    def __str__(self) -> str:
        quantized = f", {self.in_4_bits / 1e6:,.1f}M in 4 bits" if self.in_4_bits else ""
        return f"{self.weights / 1e6:,.1f}M weights, {self.trained / 1e6:,.1f}M trained{quantized}"


@dataclass
class Memory:
    """An estimate of the bytes that one process holds on its device, as in docs/scaling.md.

    The total is weights + optimizer + working + activations. Only the last grows with the tokens.
    """

    weights: float  # with their gradients
    optimizer: float
    working: float  # copies of weights, and what the loss needs
    layer: float  # what one token leaves in one layer for the backward pass
    layer_input: float  # what it leaves there with checkpointing
    offloaded: bool  # whether those inputs wait in host memory
    depth: int  # the number of layers
    logits: float  # of one token, on stock code, which makes all logits at once
    shared_cost: float  # the share of `layer` that a token of a shared prefix takes
    experts: float  # dequantized, which the backward pass keeps unless the layers are checkpointed
    # What a token takes in the vision tower, without checkpointing and with it. In the worst
    # micro-batch, every token is an image's.
    tower: float = 0.0
    checkpointed_tower: float = 0.0

    @classmethod
    def of(cls, net: Net, size: Size, world: World, optim: str, offload: bool) -> Self:
        """Estimate for the net's present layer options. `offload` is --cpu_offload."""
        parts = _MemoryParts(net, size, world, offload)
        working = (
            parts.weight_copies()
            + parts.dequantized_weights()
            + parts.chunk_of_logits()
            + parts.head_gradient()
            + parts.mlp_tile()
        )
        return cls(
            weights=parts.weights_and_gradients(),
            optimizer=parts.optimizer_state(optim),
            working=working,
            # Context parallelism gives each process a part of the tokens.
            layer=parts.layer_activations() / world.context,
            layer_input=parts.layer_input() / world.context,
            offloaded=net.layer_options.activation_offloading,
            depth=parts.depth,
            logits=parts.stock_logits(),
            shared_cost=parts.shared_token_cost(),
            experts=parts.compute_bytes * size.experts_in_4_bits,
            tower=parts.tower_activations(checkpointing=False),
            checkpointed_tower=parts.tower_activations(checkpointing=True),
        )

    def activations(self, tokens: int, checkpointing: bool) -> float:
        """The bytes that a micro-batch of this many tokens keeps for the backward pass."""
        if not checkpointing:
            return tokens * (self.depth * self.layer + self.logits + self.tower) + self.experts
        inputs_on_device = 1 if self.offloaded else self.depth
        recomputed = 2 * self.layer  # one layer's activations, and their gradients
        in_layers = inputs_on_device * self.layer_input + recomputed
        return tokens * (in_layers + self.logits + self.checkpointed_tower)

    def total(self, tokens: int, checkpointing: bool) -> float:
        """The bytes at the peak of a step whose micro-batches have this many tokens."""
        fixed = self.weights + self.optimizer + self.working
        return fixed + self.activations(tokens, checkpointing)

    def longest(self, budget: float, checkpointing: bool = True) -> int:
        """The most tokens that a micro-batch can have within `budget` bytes."""
        fixed = self.total(0, checkpointing)
        per_token = self.total(1, checkpointing) - fixed
        return max(0, int((budget - fixed) / per_token))

    def on_host(self, tokens: int) -> float:
        """The host memory that the layers' inputs take if they are offloaded."""
        one_input = tokens * self.layer_input
        pinned = 2 ** math.ceil(math.log2(one_input))  # pinned memory comes in powers of two
        return self.depth * pinned

    def describe(self, tokens: int, checkpointing: bool) -> str:
        """The estimate in words, for the start-up summary."""
        return (
            f"about {self.total(tokens, checkpointing) / 1e9:.1f} GB a process: "
            f"{(self.weights + self.optimizer) / 1e9:.1f} for weights, gradients and optimizer, "
            f"{self.activations(tokens, checkpointing) / 1e9:.1f} for activations, "
            f"{self.working / 1e9:.1f} for copies and the loss"
        )


class _MemoryParts:
    """The formulas behind Memory, one for each method. They give bytes on one process's device."""

    # Eager code on a GPU holds four float32 tensors of the logits' size at once.
    _EAGER_LOGIT = 4 * _FLOAT32

    def __init__(self, net: Net, size: Size, world: World, cpu_offload: bool) -> None:
        self.net = net
        self.size = size
        self.world = world
        self.cpu_offload = cpu_offload

        config = net.model.config
        self.shape = families.LayerSizes.of(config)
        self.depth = max(1, len(families.layers(net.model)))
        self.vocab_size = families.setting(config.get_text_config(), "vocab_size", default=1)
        if families.is_classifier(net.model):  # it has no logits over the vocabulary
            self.vocab_size = 0
        self.frozen_count = size.weights - size.trained - size.in_4_bits

        # Bytes for one number. Trained weights are always float32.
        self.compute_bytes = world.dtype.itemsize
        self.frozen_bytes = _HALF if world.dtype == torch.bfloat16 else _FLOAT32

        # The share of the weights, gradients and moments that rests on this device.
        shards = world.mesh["shard"].size() if world.mesh else 1
        self.share = 0 if cpu_offload else 1 / (world.pipeline * world.tensor * shards)

    # ------------------------------------------------------------ weights and optimizer

    def weights_and_gradients(self) -> float:
        trained = 2 * _FLOAT32 * self.size.trained  # each with its gradient
        whole_count = self.size.tower.frozen_weights
        frozen = self.frozen_bytes * (self.frozen_count - whole_count)
        quantized = quantization.BYTES * self.size.in_4_bits
        quantized_share = self.share if fsdp.SHARDS_INTEGERS else 1 / self.world.pipeline
        whole = self.frozen_bytes * whole_count
        return self.share * (trained + frozen) + quantized * quantized_share + whole

    def optimizer_state(self, optim: str) -> float:
        size = self.size
        if optim == "adamw_8bit":
            if self.cpu_offload:
                return 0
            in_8_bits = size.trained - size.trained_embeddings
            one_moment = _INT8 * in_8_bits + _FLOAT32 * size.trained_embeddings
            return 2 * one_moment / self.world.pipeline  # whole on every process of a stage
        if optim == "muon":
            # One moment for the layers' weights. The rest are AdamW's, and have a second.
            with_adamw = min(size.trained, size.outside_layers) if size.trains_head else 0
            return self.share * _FLOAT32 * (size.trained + with_adamw)
        if optim == "adamw":
            return self.share * 2 * _FLOAT32 * size.trained
        return 0  # SGD has no state, and Adafactor's is small

    # ------------------------------------------------------------ whatever the number of tokens

    def weight_copies(self) -> float:
        """The weights that the arithmetic reads: gathered by FSDP, or else cast by autocast."""
        if self.world.mesh:
            return self._gathered_weights()
        if self.compute_bytes != _HALF:
            return 0
        in_float32 = self.size.trained
        if self.frozen_bytes == _FLOAT32:
            in_float32 += self.frozen_count
        return _HALF * in_float32

    def _gathered_weights(self) -> float:
        """FSDP keeps two layers gathered at a time, and always what is outside the layers."""
        size = self.size
        two_layers = 2 * (size.weights - size.outside_layers) / self.depth / self.world.tensor
        gradient_bytes = self.compute_bytes + _FLOAT32  # as it is computed, and as it is reduced
        layer_weight_bytes = self.compute_bytes + gradient_bytes * size.trained / size.weights
        # The embeddings and the head are not cast, so all three of those tensors are float32.
        outside_weight_bytes = 3 * _FLOAT32 if size.trains_head else self.frozen_bytes
        tower = size.tower
        outside_count = size.outside_layers - tower.frozen_weights - tower.trained_weights
        outside = outside_count * outside_weight_bytes + 3 * _FLOAT32 * tower.trained_weights
        return two_layers * layer_weight_bytes + outside

    def dequantized_weights(self) -> float:
        """One linear layer at a time is dequantized, but all of a layer's experts are at once."""
        linear_count = self.size.in_4_bits / 2  # allows for one that is half of its layer
        count = linear_count + self.size.experts_in_4_bits
        return self.compute_bytes * count / self.depth

    def chunk_of_logits(self) -> float:
        if not self.vocab_size:
            return 0
        device = self.world.device
        is_compiled = self.net.compiler.enabled
        if is_compiled:
            logit_bytes = 2 * self.compute_bytes  # with its gradient
        elif device.type == "cpu":
            logit_bytes = _FLOAT32
        else:
            logit_bytes = self._EAGER_LOGIT
        rows = lm_head.chunk_rows(self.vocab_size, device, is_compiled)
        return rows * self.vocab_size * logit_bytes

    def head_gradient(self) -> float:
        """The loss sums a trained head's gradient over the chunks, in a tensor of its own."""
        if not self.size.trains_head:
            return 0
        return _FLOAT32 * self.vocab_size * self.shape.width

    def mlp_tile(self) -> float:
        """The activations of one tile of a tiled MLP, and their gradients."""
        if not self.net.layer_options.tiled_mlp:
            return 0
        tile_tokens = self.shape.width
        return 2 * self._mlp_activations() * tile_tokens

    # ------------------------------------------------------------ for each token

    def layer_activations(self) -> float:
        """In bf16 that is 16d + 6f compiled, and 28d + 8f eager, for width d and MLP width f."""
        shape = self.shape
        tensor_count, _ = self._kept_tensors()
        mean_width = (shape.width + shape.heads * shape.head_dim) / 2  # of the model and attention
        outside_mlp = self.compute_bytes * tensor_count * mean_width
        if self.net.layer_options.tiled_mlp:
            return outside_mlp
        return outside_mlp + self._mlp_activations()

    def _mlp_activations(self) -> float:
        _, tensor_count = self._kept_tensors()
        return self.compute_bytes * tensor_count * self.shape.inner / self.world.tensor

    def _kept_tensors(self) -> tuple[int, int]:
        """How many tensors a layer keeps that are as wide as the model, and as wide as its MLP.

        The counts were fitted to measurements. Fusion leaves fewer.
        """
        is_trained = self.size.trains_head  # then the hidden states are float32: see layer_input()
        if self.net.compiler.enabled:
            return 8, 3
        if self.world.device.type != "cpu":
            return (18, 4) if is_trained else (14, 4)
        if self.compute_bytes == _FLOAT32:  # fused.py works in place
            return (8, 2) if is_trained else (8, 3)
        return 14, 3

    def layer_input(self) -> float:
        """The hidden states have the embeddings' dtype, which is float32 if those are trained."""
        hidden_bytes = _FLOAT32 if self.size.trains_head else self.compute_bytes
        return self.shape.width * hidden_bytes

    def tower_activations(self, checkpointing: bool) -> float:
        """What an image token's patches take in the tower, whose layers are eager."""
        tower = self.size.tower
        pixels = (_FLOAT32 + self.compute_bytes) * tower.pixel_values
        if not tower.is_trained:  # nothing is kept, so only one block's tensors exist at a time
            return pixels + tower.patches * self.compute_bytes * (4 * tower.width + 2 * tower.inner)
        layer = self.compute_bytes * (18 * tower.width + 4 * tower.inner)
        if checkpointing:
            return pixels + tower.patches * (tower.depth * _FLOAT32 * tower.width + 2 * layer)
        return pixels + tower.patches * tower.depth * layer

    def stock_logits(self) -> float:
        return self._EAGER_LOGIT * self.vocab_size if self.net.why_not_packed else 0

    def shared_token_cost(self) -> float:
        """What a token of a shared prefix keeps in a layer, as a share of what any other does."""
        if packed_layers.runs_apart(self.net):
            return 1 / 2  # a module that runs example by example computes the prefix for each
        key_and_value = 2 * self.compute_bytes * self.shape.head_dim * self.shape.kv_heads
        return max(1 / 16, key_and_value / self.layer_activations())


# ---------------------------------------------------------------- measuring


def peak_memory_gb(device: torch.device) -> float | None:
    """The most that this process has held so far: on its accelerator, or else resident in RAM."""
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 1e9
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated() / 1e9
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # getrusage would include the parent's peak
        status = Path("/proc/self/status").read_text()
        kibibytes = int(status.partition("VmHWM:")[2].split()[0])
        return kibibytes * 1024 / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def free_memory(device: torch.device) -> float | None:
    """The bytes that this process may hold on its GPU, with what it has already. None off CUDA."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    available = free + torch.cuda.memory_reserved(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(available, allowed)


def free_host_memory() -> float:
    """This process's share of the machine's free bytes, within the limit of any container."""
    free = psutil.virtual_memory().available
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else "max"
    if limit.isdigit():
        in_use = psutil.Process().memory_full_info().uss
        free = min(free, int(limit) - in_use)
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def memory_during(device: torch.device, work: Callable[[], object]) -> tuple[int, int]:
    """Call work(). Returns the bytes in use on the GPU afterwards, and the peak meanwhile."""
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)


@contextlib.contextmanager
def profiled(trace: Path, device: torch.device) -> Iterator[None]:
    """Write a Chrome trace of the block, and print its costliest operators."""
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(trace))
    column = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
    table = profiler.key_averages().table(sort_by=column, row_limit=15)
    console.say(f"{table}\nThe trace is in {trace}")
