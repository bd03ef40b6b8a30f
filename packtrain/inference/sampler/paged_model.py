"""A stock model, fitted out to run the engine's forward passes on the KV cache."""

import contextlib
import functools
from collections.abc import Iterator
from typing import cast
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from packtrain import patches
from packtrain.inference.sampler import cpu_layers, cpu_weights, paged_attention, sampled_model
from packtrain.inference.sampler.findings import findings_of
from packtrain.inference.sampler.kv_cache import KvCache, LayerShape
from packtrain.inference.sampler.mixers import Mixers
from packtrain.inference.sampler.paged_attention import Pass, Probe, Reads
from packtrain.model import families, packed_layers
from packtrain.model.compiling import map_leaves, mark_dynamic

LAYERS = "the sampler's layers"  # the part that is compiled, as notes name it


class PagedModel:
    """A model with its cache, and with any recurrent state of `rows` sequences."""

    cache: KvCache  # from the first `installed` on

    def __init__(self, model: PreTrainedModel, rows: int) -> None:
        self.model = model
        self.rows = rows
        self.device: torch.device = model.device
        self.dtype = sampled_model.compute_dtype(self.device.type, model.dtype)
        self.findings = findings_of(model)
        self.mixers = Mixers(model, rows)
        self._eager = True  # whether the layers of the pass under way run uncompiled
        self._lean_layers: dict[nn.Module, cpu_layers.LeanLayer] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Fit the model out. Afterwards it is as it was."""
        model = self.model
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.mixers.installed())
            self.findings.state_bytes = sum(rows[0].nbytes for rows in self.mixers.tensors())
            undo.callback(patches.use_attention, model, sampled_model.stock_attention(model))
            patches.use_attention(model, paged_attention.ATTENTION)
            packed_layers.mend_queries(model)
            # Training wraps the layers' forward too, to compile it for other shapes.
            for layer in families.layers(model):
                forward = functools.partial(self._run_layer, layer)
                undo.enter_context(patch.object(layer, "forward", forward))
            if not hasattr(self, "cache"):
                shapes = {model.get_submodule(name): each for name, each in self._shapes().items()}
                self.cache = KvCache(shapes, self.device, self.dtype)
            undo.enter_context(self.cache.installed())
            yield

    @contextlib.contextmanager
    def tuned_for_cpu(self, rows: int, steps: int) -> Iterator[None]:
        """Speed up about this many steps of up to `rows` sequences."""
        with cpu_weights.for_few_rows(self.model, rows, steps):
            if self.dtype == torch.float32:
                suitable = filter(cpu_layers.suits, families.layers(self.model))
                self._lean_layers = {layer: cpu_layers.LeanLayer(layer) for layer in suitable}
            try:
                yield
            finally:
                self._lean_layers = {}

    def release(self) -> None:
        """Free the cache and the states for good."""
        self.mixers.memories.clear()
        if hasattr(self, "cache"):
            self.cache.layers.clear()

    def logits(self, forward_pass: Pass, eager: bool = True) -> Tensor:
        """The logits after each of the pass's tokens, (T, vocabulary)."""
        return self._forward(self.model, forward_pass, eager).logits[0]

    def hidden_states(self, forward_pass: Pass) -> Tensor:
        """Run the pass without the head, which is enough to fill the cache. Returns (T, width)."""
        return self._forward(self.model.base_model, forward_pass, eager=True)[0][0]

    def _forward(self, module: nn.Module, forward_pass: Pass, eager: bool) -> ModelOutput:
        self._eager = eager
        states = self.mixers.select(len(forward_pass.tokens))
        if not eager:
            mark_dynamic(0, *self.cache.tensors(), *states)
        inputs = forward_pass.lent or {"input_ids": forward_pass.tokens[None]}
        return module(
            **inputs,
            position_ids=forward_pass.position_ids(),
            attention_mask=forward_pass.as_attention_mask(),
            use_cache=False,
            **sampled_model.no_router_loss(self.model),
        )

    def _run_layer(self, layer: nn.Module, /, *args: object, **kwargs: object) -> object:
        step = kwargs.get("attention_mask")
        if isinstance(step, Reads) and layer in self._lean_layers:
            cos, sin = cast(tuple[Tensor, Tensor], kwargs["position_embeddings"])
            return self._lean_layers[layer](cast(Tensor, args[0]), step, cos, sin)
        if self._eager:
            return _layer_forward(layer, args, kwargs)
        map_leaves(_mark_varying, (args, kwargs))
        return self.findings.compiler.run(LAYERS, _layer_forward, layer, args, kwargs)

    def _shapes(self) -> dict[str, LayerShape]:
        """What each attention module keeps of a token. Only a forward pass can tell."""
        if self.findings.layer_shapes is None:
            zero = torch.zeros(1, dtype=torch.long, device=self.device)
            probe = Probe(tokens=zero, positions=zero)
            with self.mixers.prefill([None], [1]):
                self.hidden_states(probe)
            names = {module: name for name, module in self.model.named_modules()}
            self.findings.layer_shapes = {names[each]: probe.shapes[each] for each in probe.shapes}
        return self.findings.layer_shapes


def _mark_varying(argument: object) -> None:
    """Tell the compiler which sizes of a layer's argument vary, so that it compiles once."""
    if isinstance(argument, Pass):
        mark_dynamic(0, *argument.tensors())
    elif isinstance(argument, Tensor) and argument.dim() > 1:
        mark_dynamic(1, argument)  # (1, T, ...)


def _layer_forward(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """The forward of the layer's class. All layers run this one function, and share its graphs."""
    return type(layer).forward(layer, *args, **kwargs)
