"""The optimizer and what surrounds its step: the schedule, loss scaling and gradient clipping."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from packtrain import console, distributed
from packtrain.distributed import World
from packtrain.flags.training import TrainingArguments
from packtrain.model import quantization
from packtrain.model.compiling import multiply_all
from packtrain.model.nets import OWN, Net
from packtrain.training.muon import Muon

# One of torch's parameter groups: "params", "lr", "weight_decay", and an optimizer's own options.
ParameterGroup = dict[str, Any]

_FIRST_FP16_SCALE = 2.0**16
_GOOD_STEPS_TO_DOUBLE_SCALE = 2000
_BAD_STEPS_TO_STOP = 5

# ---------------------------------------------------------------- optimizers


def build_optimizer(
    net: Net, args: TrainingArguments, rates: dict[str, float] | None = None
) -> torch.optim.Optimizer:
    """Make the optimizer of --optim. `rates` gives modules, by name, their own peak rates."""
    groups = parameter_groups(net, args.learning_rate, args.weight_decay, rates)
    if args.optim == "sgd":
        return torch.optim.SGD(groups)
    if args.optim == "adafactor":  # it looks across a matrix, so it can't run on shards
        return OnWholeTensors(
            transformers.Adafactor, groups, scale_parameter=False, relative_step=False
        )
    betas = (args.adam_beta1, args.adam_beta2)
    if args.optim == "adamw_8bit":
        return _adamw_8bit(net, groups, betas, args.adam_epsilon)
    if args.optim == "muon":
        return Muon(net, groups, betas, args.adam_epsilon)
    return torch.optim.AdamW(groups, betas=betas, eps=args.adam_epsilon, fused=True)


def parameter_groups(
    net: Net,
    learning_rate: float | None,
    weight_decay: float,
    rates: Mapping[str, float] | None = None,
) -> list[ParameterGroup]:
    """Group the trained weights by their peak learning rate and their weight decay.

    Norms and biases get no decay. Modules named in `rates` get that rate, and no decay either.
    """
    _refuse_late_parameters(net)
    by_settings = defaultdict(list)
    for name, weight in net.weights.items():
        if not weight.requires_grad:
            continue
        own_rate = _own_rate(name, rates or {})
        rate = learning_rate if own_rate is None else own_rate
        decays = weight.dim() > 1 and "norm" not in name and own_rate is None
        decay = weight_decay if decays else 0.0
        mesh = getattr(weight, "device_mesh", None)  # a fused optimizer takes one mesh a group
        by_settings[rate, decay, mesh].append(weight)
    if not by_settings:  # a pipeline stage may be all frozen
        return [{"params": [], "lr": learning_rate}]

    groups: list[ParameterGroup] = []
    for (rate, decay, _), weights in by_settings.items():
        groups.append({"params": weights, "lr": rate, "weight_decay": decay})
    # The first group's rate is the one that is logged.
    groups.sort(key=lambda group: group["lr"] != learning_rate)
    return groups


def _refuse_late_parameters(net: Net) -> None:
    known = set(net.weights.values())
    for name, parameter in net.named_parameters():
        if parameter.requires_grad and parameter not in known:
            raise console.UserError(
                f"{name} was added after setup.prepare(), so it would not be trained. "
                "Add it before."
            )


def _own_rate(weight_name: str, rates: Mapping[str, float]) -> float | None:
    for module_name, rate in rates.items():
        if module_name in weight_name.split("."):
            return rate
    return None


class OnWholeTensors(torch.optim.Optimizer):
    """Runs an optimizer that looks across a matrix, such as Adafactor, on one weight at a time.

    Such optimizers fail on shards, or go wrong, so each weight is gathered for its update. Their
    state is whole on every rank. kind(weights, lr=, weight_decay=, **options) makes the optimizer,
    and a group may add "options" of its own.
    """

    def __init__(
        self,
        kind: Callable[..., torch.optim.Optimizer],
        groups: list[ParameterGroup],
        **options: object,
    ) -> None:
        super().__init__(groups, {})
        self.kind = kind
        self.options = options

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            options = self.options | group.get("options", {})
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                whole = weight
                if isinstance(weight, DTensor):
                    whole = weight.full_tensor().detach()
                    whole.grad = weight.grad.full_tensor()
                optimizer = self.kind(
                    [whole], lr=group["lr"], weight_decay=group["weight_decay"], **options
                )
                optimizer.state[whole] = self.state[weight]  # it fills this same dict
                optimizer.step()
                if isinstance(weight, DTensor):
                    weight.to_local().copy_(distributed.own_part(whole, weight))


def _adamw_8bit(
    net: Net, groups: list[ParameterGroup], betas: tuple[float, float], eps: float
) -> OnWholeTensors:
    """bitsandbytes' AdamW. It quantizes blocks of a whole tensor, so all layouts train alike."""
    code_books: dict[str, Tensor] = {}

    class AdamW8bit(quantization.bitsandbytes().optim.AdamW8bit):  # type: ignore[misc]
        def fill_qmap(self) -> None:  # once, and not for each weight in each step
            self.name2qmap = code_books
            if not code_books:
                super().fill_qmap()

    # Rare tokens' moments are too uneven for 8 bits, so embeddings keep theirs in float32, as they
    # do in transformers.
    embeddings: set[Tensor] = set()
    for module in net.modules():
        if isinstance(module, nn.Embedding):
            embeddings.update(module.parameters(recurse=False))
    split_groups = []
    for group in groups:
        in_8_bits = [weight for weight in group["params"] if weight not in embeddings]
        in_float32 = [weight for weight in group["params"] if weight in embeddings]
        split_groups.append(group | {"params": in_8_bits, "options": {}})
        split_groups.append(group | {"params": in_float32, "options": {"min_8bit_size": math.inf}})
    return OnWholeTensors(AdamW8bit, split_groups, betas=betas, eps=eps)


# ---------------------------------------------------------------- the learning rate


def schedule(args: TrainingArguments, steps: int) -> Callable[[int], float]:
    """Return the function from a step, counted from 1, to its share of the peak learning rate.

    The schedules are transformers' own.
    """
    is_share = args.warmup_steps < 1
    warmup_steps = int(args.warmup_steps * steps if is_share else args.warmup_steps)
    try:
        options = json.loads(args.lr_scheduler_kwargs or "{}")
        if options and args.lr_scheduler_type.startswith("constant"):
            raise TypeError("a constant schedule has no options")
        stand_in = torch.optim.SGD([torch.zeros(())], lr=args.learning_rate or 0.0)
        scheduler = transformers.get_scheduler(
            args.lr_scheduler_type, stand_in, warmup_steps, steps, options
        )
    except (TypeError, ValueError) as error:
        raise console.UserError(
            f"--lr_scheduler_kwargs doesn't fit a {args.lr_scheduler_type} schedule: {error}"
        ) from None
    return lambda step: scheduler.lr_lambdas[0](step - 1)


def set_learning_rate(optimizer: torch.optim.Optimizer, share: float) -> None:
    """Set each group's rate to this share of its peak, which is the rate that it was made with."""
    for group in optimizer.param_groups:
        peak = group.setdefault("peak_lr", group["lr"])
        group["lr"] = peak * share


# ---------------------------------------------------------------- gradients


@dataclass
class LossScale:
    """The factor on the loss that keeps fp16 gradients from underflowing.

    In any precision it also decides which steps to skip. It goes by the gradient norm, which all
    ranks share, so they agree in any layout.
    """

    dynamic: bool  # true in fp16 only; otherwise the value stays 1
    value: float = 1.0
    good_steps: int = 0  # in a row, with a finite gradient
    bad_steps: int = 0  # in a row, with one that was not finite even at a scale of 1

    def __post_init__(self) -> None:
        self.value = _FIRST_FP16_SCALE if self.dynamic else 1.0

    def restore(self, stored: Mapping[str, float]) -> None:
        """Take a checkpoint's values, unless the run has since changed to or from fp16."""
        if stored["dynamic"] == self.dynamic:
            self.value = stored["value"]
            self.good_steps = int(stored["good_steps"])
            self.bad_steps = int(stored["bad_steps"])

    def accepts(self, grad_norm: float) -> bool:
        """Whether to take the step that has this gradient norm. It adjusts the scale too."""
        if math.isfinite(grad_norm):
            self.good_steps += 1
            self.bad_steps = 0
            if self.dynamic and self.good_steps % _GOOD_STEPS_TO_DOUBLE_SCALE == 0:
                self.value *= 2
            return True

        self.good_steps = 0
        if self.value > 1:
            self.value /= 2
            console.notice(
                "fp16 overflowed, so this step is skipped and the loss scale falls to "
                f"{self.value:.0f}."
            )
            return False

        self.bad_steps += 1
        console.notice("the gradient is not finite, so this step is skipped.")
        if self.bad_steps == _BAD_STEPS_TO_STOP:
            raise console.UserError(
                f"The gradient was not finite for {_BAD_STEPS_TO_STOP} steps in a row. "
                "None of them changed the weights. Lower --learning_rate, or raise --precision."
            )
        return False


def clear_gradients(net: Net, world: World) -> None:
    """Begin a step: clear the gradients, and what else the net kept of the last step."""
    net.predictions = None
    net.step_weights.begin_step()
    # On a CPU the buffers are kept. Made during a backward pass, they would end up scattered among
    # the activations and fragment the heap. But only a packed model is known to give every weight
    # a gradient.
    keeps_buffers = (
        world.device.type == "cpu"
        and world.mesh is None
        and net.model.config._attn_implementation == "packed"
    )
    for name, weight in net.weights.items():
        if not keeps_buffers or not weight.requires_grad or name.startswith(OWN):
            weight.grad = None
        elif weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        else:
            weight.grad.zero_()


def clip_gradients(
    net: Net,
    world: World,
    max_norm: float,
    loss_scale: float = 1.0,
    optimizer: torch.optim.Optimizer | None = None,
) -> float:
    """Unscale the gradients and clip them. Returns the whole model's norm before clipping.

    A max_norm of 0 doesn't clip. Given the optimizer, this leaves the multiplication to fused
    AdamW, which reads each gradient anyway. torch's clip_grad_norm_ would not do: it fails on a
    mix of meshes, and knows nothing of pipeline stages.
    """
    net.step_weights.end_step()
    by_copies = _gradients_by_copies(net, world)
    # A shard that several ranks hold must count once.
    squares = sum(_norm(gradients) ** 2 / copies for copies, gradients in by_copies.items())
    # The host waits here. world.sum() counts the ranks of a tensor or context group as one.
    total = world.sum(squares) * world.tensor * world.context
    norm = math.sqrt(total) / loss_scale

    clip_factor = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
    factor = clip_factor / loss_scale
    needs_scaling = factor != 1 and math.isfinite(norm)
    gradient_count = sum(len(gradients) for gradients in by_copies.values())
    if _scales_gradients(optimizer, world, gradient_count):
        divisor = torch.full((), 1 / factor, device=world.device) if needs_scaling else None
        # This is how torch's GradScaler hands it over.
        optimizer.grad_scale = divisor  # type: ignore[union-attr]
    elif needs_scaling:
        for gradients in by_copies.values():
            multiply_all(gradients, factor)
    return norm


def _gradients_by_copies(net: Net, world: World) -> dict[int, list[Tensor]]:
    """This rank's shards of the gradients, by the number of ranks that hold the same shard."""
    tied = net.stage.tied if net.stage else ()
    ranks_per_stage = world.size // world.pipeline
    by_copies = defaultdict(list)
    for name, weight in net.weights.items():
        if weight.grad is None:
            continue
        stages = 2 if name in tied else 1
        copies = stages * ranks_per_stage // _shard_count(weight)
        by_copies[copies].append(distributed.local(weight.grad))
    return by_copies


def _shard_count(weight: Tensor) -> int:
    """The number of different shards that a weight is cut into."""
    if not isinstance(weight, DTensor):
        return 1
    mesh_dims = zip(weight.device_mesh.shape, weight.placements, strict=True)
    return math.prod(size for size, placement in mesh_dims if not placement.is_replicate())


def _norm(tensors: list[Tensor]) -> Tensor:
    """The norm of all the tensors together."""
    if not tensors[0].is_cpu:
        return torch.nn.utils.get_total_norm(tensors)
    # Row by row: one float32 sum over millions of squares loses its fourth digit.
    row_norms = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
    return torch.cat(row_norms).double().norm()


def _scales_gradients(
    optimizer: torch.optim.Optimizer | None, world: World, gradient_count: int
) -> bool:
    """Whether the optimizer is a fused AdamW that reads all the gradients, and can scale them."""
    if type(optimizer) is not torch.optim.AdamW:
        return False
    if world.mesh is not None or world.device.type not in ("cpu", "cuda"):
        return False
    fused_count = 0
    for group in optimizer.param_groups:
        if group["fused"]:
            fused_count += sum(weight.grad is not None for weight in group["params"])
    return fused_count == gradient_count
