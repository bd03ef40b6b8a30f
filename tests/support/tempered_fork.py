"""A fork of train.py whose net has weights of its own, for jobs.run(script="tempered_fork")."""

import pytest
import tiny
import torch
from torch import nn

from packtrain import losses, train


class Tempered(losses.CausalLoss):
    """A parameter inside the token loss, a frozen one, and a buffer that changes."""

    def __init__(self, model, token_loss):
        super().__init__(
            model, lambda logits, targets: token_loss(logits * self.sharpness + self.shift, targets)
        )
        self.sharpness = nn.Parameter(torch.full((1,), 0.7))
        self.shift = nn.Parameter(torch.linspace(0, 1, tiny.VOCAB), requires_grad=False)
        self.register_buffer("micro_batches", torch.zeros(1))

    def summed_loss(self, batch):
        self.micro_batches += 1
        return super().summed_loss(batch)


def main(args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(losses, "CausalLoss", Tempered)
        return train.main(args)


Args = train.Args
