"""The Muon optimizer, which orthogonalizes each matrix's momentum, on whole or sharded weights."""

import math
import re
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from packtrain import distributed
from packtrain.model import families
from packtrain.model.nets import Net

_MOMENTUM = 0.95
_ADAMW_UPDATE_RMS = 0.2  # the usual root mean square of AdamW's update, before the learning rate


class Muon(torch.optim.AdamW):
    """Muon for the layers' matrices and experts, and AdamW for the rest.

    An update is scaled to the size of AdamW's, so one learning rate serves both. The momentum is
    sharded as the weights are. Orthogonalizing needs a whole matrix, so ranks take one each.
    """

    def __init__(
        self, net: Net, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float
    ) -> None:
        matrices = _layer_matrices(net)
        split_groups = []
        for group in groups:
            for_muon = [weight for weight in group["params"] if weight in matrices]
            for_adamw = [weight for weight in group["params"] if weight not in matrices]
            split_groups.append(group | {"params": for_muon, "muon": True})
            split_groups.append(group | {"params": for_adamw, "muon": False})
        super().__init__(split_groups, betas=betas, eps=eps, fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]  # all that AdamW sees
        super().step()
        self.param_groups = groups
        for group in groups:
            if group["muon"]:
                self._update_matrices(group["params"], group["lr"], group["weight_decay"])

    def _update_matrices(self, matrices: list[Tensor], rate: float, weight_decay: float) -> None:
        weights = [weight for weight in matrices if weight.grad is not None]
        if not weights:
            return
        mesh = getattr(weights[0], "device_mesh", None)
        ranks = mesh.mesh.flatten().tolist() if mesh else [0]
        # In each turn, each rank takes one matrix. Sorted, they all have about the same work.
        weights.sort(key=lambda weight: weight.shape)
        for start in range(0, len(weights), len(ranks)):
            turn = weights[start : start + len(ranks)]
            directions = [self._nesterov_direction(weight) for weight in turn]
            for weight, update in zip(turn, _orthogonalize(directions, ranks), strict=True):
                step_size = rate * _ADAMW_UPDATE_RMS * math.sqrt(max(weight.shape[-2:]))
                shard = distributed.local(weight)
                shard.mul_(1 - rate * weight_decay)
                shard.sub_(update, alpha=step_size)

    def _nesterov_direction(self, weight: Tensor) -> Tensor:
        """Add the gradient to the weight's momentum, and return the direction that looks ahead."""
        assert weight.grad is not None
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        momentum = state["momentum_buffer"]
        momentum.lerp_(weight.grad, 1 - _MOMENTUM)
        return weight.grad.lerp(momentum, _MOMENTUM)


def _layer_matrices(net: Net) -> set[Tensor]:
    """The weights that Muon updates: matrices in the layers, and stacks of them such as experts."""
    matrices: set[Tensor] = set()
    for name, weight in families.layers(net.model).named_parameters():
        is_matrix = weight.dim() > 1 and min(weight.shape[-2:]) > 1
        if is_matrix and not re.search("norm|bias", name):
            matrices.add(weight)
    return matrices


def _orthogonalize(directions: list[Tensor], ranks: list[int]) -> list[Tensor]:
    """Orthogonalize directions[i] on ranks[i]. Returns this rank's shard of each result."""
    first = directions[0]
    if not isinstance(first, DTensor):
        return [_newton_schulz(direction) for direction in directions]
    mesh = first.device_mesh

    # All are gathered first, so that the ranks then work at the same time.
    gathered = []
    for direction in directions:
        on_device = cast(DTensor, direction.to(mesh.device_type))
        gathered.append(on_device.full_tensor())

    # The other ranks give zeros, so that a sum over the ranks hands each result to all.
    addends = []
    for matrix, owner in zip(gathered, ranks, strict=False):
        is_mine = owner == torch.distributed.get_rank()
        addends.append(_newton_schulz(matrix) if is_mine else torch.zeros_like(matrix))
    as_addend = [Partial()] * mesh.ndim
    results = [DTensor.from_local(addend, mesh, as_addend).full_tensor() for addend in addends]

    shards = []
    for result, direction in zip(results, directions, strict=True):
        shards.append(distributed.own_part(result, direction).to(direction.device))
    return shards


def _newton_schulz(matrix: Tensor) -> Tensor:
    """Take five steps toward the nearest orthogonal matrix, for each of (..., rows, columns)."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix  # so that the Gram matrix is the smaller one
    has_bf16 = matrix.is_cuda and torch.cuda.is_bf16_supported(False)
    x = x.to(torch.bfloat16 if has_bf16 else torch.float32)  # bf16 is exact enough
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    if is_tall:
        x = x.mT
    return x.to(matrix.dtype)
