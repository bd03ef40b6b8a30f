"""Sample a step's loss and gradients, to tell whether compiled code agrees with eager code."""

import torch
from torch import Tensor

from packtrain import distributed
from packtrain.model import families
from packtrain.model.nets import Net

_LOSS = "the loss"
# About this many numbers are kept of each gradient, since a second copy of all might not fit.
_SAMPLE_SIZE = 2**15

# Flat float32 tensors on the CPU, by the words that a message has for them.
Samples = dict[str, Tensor]


def take(net: Net, loss: Tensor) -> Samples:
    """Copy the loss, and evenly spaced numbers from this rank's part of each gradient."""
    samples = {_LOSS: loss.detach().flatten().float().cpu()}
    for name, weight in net.weights.items():
        if not weight.requires_grad:
            continue
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        numbers = distributed.local(gradient).flatten()
        stride = (len(numbers) // _SAMPLE_SIZE) | 1  # odd, so as not to keep to a few columns
        samples[f"the gradient of {name}"] = numbers[::stride].float().to("cpu", copy=True)
    return samples


def first_difference(net: Net, dtype: torch.dtype, eager: Samples, compiled: Samples) -> str | None:
    """Describe the first sample that is further off than rounding explains, if there is one."""
    is_half = dtype != torch.float32
    # Compiled dropout draws other numbers, and in half precision a near tie picks another expert.
    # The norms still agree.
    may_reroute = is_half and families.LayerSizes.of(net.model.config).active < 1
    only_norms = families.has_dropout(net.bare) or may_reroute
    if only_norms:
        tolerance = 0.5
    elif is_half:
        tolerance = 0.25
    else:
        tolerance = 0.01
    # Some gradients are zero but for rounding, so each may also be off by a share of a typical one.
    floor = 0.1 * _typical_gradient_norm(eager)

    for name, expected in eager.items():
        if not expected.isfinite().all():
            continue
        if only_norms:
            distance = (compiled[name].norm() - expected.norm()).abs()
        else:
            distance = (compiled[name] - expected).norm()
        allowed = tolerance * (expected.norm() + floor) + 1e-6
        if not distance <= allowed:  # true of a NaN too
            return f"{name} is off by {distance / expected.norm():.0%}"
    return None


def _typical_gradient_norm(samples: Samples) -> Tensor:
    """The root mean square of the gradients' norms, or 0 if this rank has none."""
    norms = torch.stack([sample.norm() for sample in samples.values()])
    gradient_norms = norms[1:]  # the first is the loss's
    return gradient_norms.square().mean().nan_to_num().sqrt()
