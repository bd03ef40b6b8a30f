"""A patch that makes a run's layers run out of memory."""

import itertools

import torch

from packtrain.training import speedups


def running_out(monkeypatch, above, after=0):
    """After `after` calls of layers, fail any call that would keep more than `above` tokens."""
    run_layer = speedups._run_layer
    calls = itertools.count(1)

    def limited(net, layer, forward, per_example, hidden, *args, **kwargs):
        kept_tokens = hidden.shape[1] if torch.is_grad_enabled() else 0
        if net.layer_options.checkpointing:
            kept_tokens /= 10
        if next(calls) > after and kept_tokens > above:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run_layer(net, layer, forward, per_example, hidden, *args, **kwargs)

    monkeypatch.setattr(speedups, "_run_layer", limited)
