"""What surrounds optimizer.step(): parameter groups, the schedule, loss scaling and clipping."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from packtrain import console, distributed
from packtrain.distributed import World
from packtrain.flags.training import TrainingArguments
from packtrain.model import families, quantization
from packtrain.model.compiling import multiply_all
from packtrain.model.nets import OWN, Net


def build_optimizer(
    net: Net, args: TrainingArguments, rates: dict[str, float] | None = None
) -> torch.optim.Optimizer:
    """`rates` gives some modules a peak learning rate of their own."""
    groups = parameter_groups(net, args.learning_rate, args.weight_decay, rates)
    if args.optim == "sgd":
        return torch.optim.SGD(groups)
    if args.optim == "adafactor":  # it looks across a matrix, so it can't run on shards
        options = {"scale_parameter": False, "relative_step": False}
        return OnWholeTensors(transformers.Adafactor, groups, **options)
    betas = (args.adam_beta1, args.adam_beta2)
    if args.optim == "adamw_8bit":
        return adamw_8bit(net, groups, betas, args.adam_epsilon)
    if args.optim == "muon":
        return Muon(net, groups, betas, args.adam_epsilon)
    return torch.optim.AdamW(groups, betas=betas, eps=args.adam_epsilon, fused=True)


def parameter_groups(
    net: Net,
    learning_rate: float | None,
    weight_decay: float,
    rates: Mapping[str, float] | None = None,
) -> list[dict[str, Any]]:
    """No decay on norms and biases. Modules named in `rates` get that peak rate, and no decay either."""
    placed = set(net.weights.values())
    if late := [name for name, p in net.named_parameters() if p.requires_grad and p not in placed]:
        raise console.UserError(
            f"{late[0]} was added after parallel.shard(), so it would not be trained. Add it before."
        )
    groups = defaultdict(list)
    for name, parameter in net.weights.items():
        if parameter.requires_grad:
            own = next(
                (rate for module, rate in (rates or {}).items() if module in name.split(".")), None
            )
            decays = parameter.dim() > 1 and "norm" not in name and own is None
            # A fused optimizer takes one mesh a group.
            mesh = getattr(parameter, "device_mesh", None)
            groups[
                learning_rate if own is None else own, weight_decay if decays else 0.0, mesh
            ].append(parameter)
    listed = [
        {"params": params, "lr": rate, "weight_decay": decay}
        for (rate, decay, _), params in groups.items()
    ]
    # The first group's rate is the one logged.
    listed.sort(key=lambda group: group["lr"] != learning_rate)
    return listed or [{"params": [], "lr": learning_rate}]  # a pipeline stage may be all frozen


def schedule(args: TrainingArguments, steps: int) -> Callable[[int], float]:
    """The share of the peak rate for each step, counted from 1, by transformers' own schedules."""
    warmup = int(args.warmup_steps * steps if args.warmup_steps < 1 else args.warmup_steps)
    try:
        options = json.loads(args.lr_scheduler_kwargs or "{}")
        if options and args.lr_scheduler_type.startswith("constant"):
            raise TypeError("a constant schedule has no options")
        stand_in = torch.optim.SGD([torch.zeros(())], lr=args.learning_rate or 0.0)
        scheduler = transformers.get_scheduler(
            args.lr_scheduler_type, stand_in, warmup, steps, options
        )
    except (TypeError, ValueError) as error:
        raise console.UserError(
            f"--lr_scheduler_kwargs doesn't fit a {args.lr_scheduler_type} schedule: {error}"
        ) from None
    return lambda step: scheduler.lr_lambdas[0](step - 1)


def set_learning_rate(optimizer: torch.optim.Optimizer, share: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("peak_lr", group["lr"]) * share


class OnWholeTensors(torch.optim.Optimizer):
    """Runs an optimizer that looks across a matrix, such as Adafactor or Muon, on one gathered weight at a time.

    Such optimizers fail on shards, or go wrong. Their state is then whole on every rank.
    """

    def __init__(
        self,
        kind: Callable[..., torch.optim.Optimizer],
        groups: list[dict[str, Any]],
        **options: object,
    ) -> None:
        super().__init__(groups, {})
        self.kind, self.options = kind, options

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for part in (parameter for parameter in group["params"] if parameter.grad is not None):
                sharded = isinstance(part, DTensor)
                whole = part.full_tensor().detach() if sharded else part
                whole.grad = part.grad.full_tensor() if sharded else part.grad
                options = self.options | group.get("options", {})
                inner = self.kind(
                    [whole], lr=group["lr"], weight_decay=group["weight_decay"], **options
                )
                inner.state[whole] = self.state[part]
                inner.step()
                if sharded:
                    part.to_local().copy_(distributed.own_part(whole, part))


def adamw_8bit(
    net: Net, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float
) -> OnWholeTensors:
    """bitsandbytes' AdamW. Its moments are quantized in blocks of a whole tensor, so every layout has the same."""
    code_books: dict[str, Tensor] = {}

    class AdamW8bit(quantization.bitsandbytes().optim.AdamW8bit):  # type: ignore[misc]
        def fill_qmap(self) -> None:  # once, and not for each weight in each step
            self.name2qmap = code_books
            if not code_books:
                super().fill_qmap()

    # Rare tokens' moments are too uneven for 8 bits, so embeddings keep theirs in float32, as in transformers.
    tables = {
        p
        for module in net.modules()
        if isinstance(module, nn.Embedding)
        for p in module.parameters(False)
    }
    parts = [
        group
        | {"params": [p for p in group["params"] if (p in tables) == exact], "options": options}
        for group in groups
        for exact, options in ((False, {}), (True, {"min_8bit_size": math.inf}))
    ]
    return OnWholeTensors(AdamW8bit, parts, betas=betas, eps=eps)


class Muon(torch.optim.AdamW):
    """Muon for the layers' matrices and experts, and AdamW for the rest.

    An update is scaled to the size of AdamW's, so one learning rate serves both. The momentum is sharded as the
    weights are. Orthogonalizing needs a whole matrix, so processes take turns to own one.
    """

    def __init__(
        self, net: Net, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float
    ) -> None:
        named = families.layers(net.model).named_parameters()
        matrices = {
            p
            for name, p in named
            if p.dim() > 1 and min(p.shape[-2:]) > 1 and not re.search("norm|bias", name)
        }
        parts = [
            group
            | {"params": [p for p in group["params"] if (p in matrices) == muon], "muon": muon}
            for group in groups
            for muon in (True, False)
        ]
        super().__init__(parts, betas=betas, eps=eps, fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        super().step()
        self.param_groups = groups
        for group in (group for group in groups if group["muon"]):
            weights = [p for p in group["params"] if p.grad is not None]
            mesh = getattr(weights[0], "device_mesh", None) if weights else None
            owners = mesh.mesh.flatten().tolist() if mesh else [0]
            # So that the owners of a turn have about the same work.
            weights.sort(key=lambda p: p.shape)
            for start in range(0, len(weights), len(owners)):
                turn = weights[start : start + len(owners)]
                updates = _orthogonalized([self._nesterov(p) for p in turn], owners)
                for weight, update in zip(turn, updates, strict=True):
                    size = group["lr"] * 0.2 * math.sqrt(max(weight.shape[-2:]))
                    distributed.local(weight).mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                        update, alpha=size
                    )

    def _nesterov(self, weight: Tensor, momentum: float = 0.95) -> Tensor:
        assert weight.grad is not None
        if "momentum_buffer" not in self.state[weight]:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return weight.grad.lerp(
            self.state[weight]["momentum_buffer"].lerp_(weight.grad, 1 - momentum), momentum
        )


def _orthogonalized(updates: list[Tensor], owners: list[int]) -> list[Tensor]:
    """This rank's part of each. All are gathered first, so that their owners work at the same time."""
    if not isinstance(first := updates[0], DTensor):
        return [_newton_schulz(update) for update in updates]
    mesh, rank = first.device_mesh, torch.distributed.get_rank()
    whole = [cast(DTensor, update).to(mesh.device_type).full_tensor() for update in updates]  # type: ignore[attr-defined]
    done = [
        _newton_schulz(x) if owner == rank else torch.zeros_like(x)
        for x, owner in zip(whole, owners, strict=False)
    ]
    summed = [DTensor.from_local(x, mesh, [Partial()] * mesh.ndim).full_tensor() for x in done]
    return [
        distributed.own_part(x, like).to(like.device)
        for x, like in zip(summed, updates, strict=True)
    ]


def _newton_schulz(matrix: Tensor) -> Tensor:
    """Five steps toward the nearest orthogonal matrix, for each of (..., rows, columns). bf16 is exact enough."""
    tall, half = (
        matrix.shape[-2] > matrix.shape[-1],
        matrix.is_cuda and torch.cuda.is_bf16_supported(False),
    )
    x = (matrix.mT if tall else matrix).to(torch.bfloat16 if half else torch.float32)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return (x.mT if tall else x).to(matrix.dtype)


@dataclass
class LossScale:
    """What the loss is multiplied by, so that fp16 gradients don't underflow; and a watch on non-finite steps.

    It goes by the gradient norm, which all ranks share, so they agree on which steps to skip in any layout.
    """

    dynamic: bool  # fp16 only
    value: float = 1.0
    good_steps: int = 0
    bad_steps: int = 0

    def __post_init__(self) -> None:
        self.value = 2.0**16 if self.dynamic else 1.0

    def restore(self, stored: Mapping[str, float]) -> None:
        """Take a checkpoint's values, unless the run has since changed to or from fp16."""
        if stored["dynamic"] == self.dynamic:
            self.value = stored["value"]
            self.good_steps = int(stored["good_steps"])
            self.bad_steps = int(stored["bad_steps"])

    def accepts(self, grad_norm: float) -> bool:
        """Whether to take this step."""
        if math.isfinite(grad_norm):
            self.good_steps, self.bad_steps = self.good_steps + 1, 0
            if self.dynamic and self.good_steps % 2000 == 0:
                self.value *= 2
            return True
        self.good_steps = 0
        if self.value > 1:
            self.value /= 2
            console.notice(
                f"fp16 overflowed, so this step is skipped and the loss scale falls to {self.value:.0f}."
            )
            return False
        self.bad_steps += 1
        console.notice("the gradient is not finite, so this step is skipped.")
        if self.bad_steps == 5:
            raise console.UserError(
                "The gradient was not finite for 5 steps in a row. None of them changed the weights. "
                "Lower --learning_rate, or raise --precision."
            )
        return False


def clear_gradients(net: Net, world: World) -> None:
    """Call before a step. On a CPU the buffers are kept: made during a backward pass, they would end up scattered
    among the activations and fragment the heap. Only a packed model is known to give every weight a gradient.
    """
    net.predictions = None
    net.step_weights.begin_step()
    keep = (
        world.device.type == "cpu"
        and world.mesh is None
        and net.model.config._attn_implementation == "packed"
    )
    for name, parameter in net.weights.items():
        if keep and parameter.requires_grad and not name.startswith(OWN):
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
            )
        else:
            parameter.grad = None


def clip_gradients(
    net: Net,
    world: World,
    max_norm: float,
    loss_scale: float = 1.0,
    optimizer: torch.optim.Optimizer | None = None,
) -> float:
    """Unscale the gradients and clip them; a max_norm of 0 doesn't clip. Returns the whole model's norm before.

    Given the optimizer, it leaves the multiplication to fused AdamW, which reads each gradient anyway.
    torch's clip_grad_norm_ fails on a mix of meshes and knows nothing of pipeline stages.
    """
    net.step_weights.end_step()
    tied = net.stage.tied if net.stage else ()
    by_copies = defaultdict(list)  # a part that several ranks hold must count once
    for name, parameter in net.weights.items():
        if parameter.grad is not None:
            holders = world.size // world.pipeline * (2 if name in tied else 1)
            by_copies[holders // _pieces(parameter)].append(distributed.local(parameter.grad))
    square = sum(_norm(gradients) ** 2 / copies for copies, gradients in by_copies.items())
    # The host waits here.
    norm = math.sqrt(world.sum(square) * world.tensor * world.context) / loss_scale
    factor = (min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0) / loss_scale
    is_needed = factor != 1 and math.isfinite(norm)
    if _scales_gradients(optimizer, world, count=sum(map(len, by_copies.values()))):
        divisor = torch.full((), 1 / factor, device=world.device) if is_needed else None
        vars(optimizer)["grad_scale"] = divisor  # as torch's GradScaler hands it over
    elif is_needed:
        for gradients in by_copies.values():
            multiply_all(gradients, factor)
    return norm


def _scales_gradients(optimizer: torch.optim.Optimizer | None, world: World, count: int) -> bool:
    """Whether it is a fused AdamW that reads all `count` gradients."""
    if (
        type(optimizer) is not torch.optim.AdamW
        or world.mesh is not None
        or world.device.type not in ("cpu", "cuda")
    ):
        return False
    fused = [
        weight for group in optimizer.param_groups if group["fused"] for weight in group["params"]
    ]
    return sum(weight.grad is not None for weight in fused) == count


def _pieces(parameter: Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 1
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def _norm(tensors: list[Tensor]) -> Tensor:
    # Row by row: one float32 sum over millions of squares loses its fourth digit.
    if tensors[0].is_cpu:
        return (
            torch.cat([torch.linalg.vector_norm(x, dim=-1).flatten() for x in tensors])
            .double()
            .norm()
        )
    return torch.nn.utils.get_total_norm(tensors)
