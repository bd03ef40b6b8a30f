"""A tiny net whose layers are compiled."""

import dataclasses

import torch

from packtrain import distributed
from packtrain.flags.run import RunArguments
from packtrain.model import lm_head, losses
from packtrain.training import speedups

ARGS = RunArguments(model="unused", dry_run=True)


def compiled_net(model, dtype=torch.float32, token_loss=lm_head.cross_entropy, attention="auto"):
    world, net = distributed.World(dtype=dtype), losses.CausalLoss(model, token_loss)
    speedups.pack_attention(
        net, dataclasses.replace(ARGS, attention=attention).execution, world, 256
    )
    net.compiler.enable()
    speedups.wrap_layers(net, ARGS.execution, world)
    return net, speedups.causal_batcher(
        net, world, ARGS.execution, block_diag_attn=True, share_prefixes=True
    )
