"""A script that runs out of memory."""

import torch

from packtrain.training import speedups

# ---------------------------------------------------------------- whole runs


def running_out(monkeypatch, above, after=0):
    """From the layers' call `after` on, one that would keep more than `above` tokens runs out of memory."""
    run_layer, calls = speedups._run_layer, []

    def limited(net, layer, forward, apart, hidden, *args, **kwargs):
        calls.append(1)
        kept = (
            hidden.shape[1]
            * torch.is_grad_enabled()
            / (10 if net.layer_options.checkpointing else 1)
        )
        if len(calls) > after and kept > above:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run_layer(net, layer, forward, apart, hidden, *args, **kwargs)

    monkeypatch.setattr(speedups, "_run_layer", limited)
