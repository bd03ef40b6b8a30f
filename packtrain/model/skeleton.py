"""Building a model's architecture without allocating its weights."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeAlias

import torch
import transformers
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel

from packtrain.flags.specs import ModelSource
from packtrain.model import model_files

AutoClass: TypeAlias = "type[transformers.models.auto.auto_factory._BaseAutoModelClass]"


def build(auto_class: AutoClass, config: PreTrainedConfig, source: ModelSource) -> PreTrainedModel:
    """A model with float32 buffers, and with its parameters on the meta device.

    The exception is a model from scratch that can't be initialized layer by layer later on. It
    gets real weights here.
    """
    options = {"dtype": torch.float32, "trust_remote_code": source.access.trust_remote_code}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # stock SDPA has no softcap

    # Remote code may set its initial weights anywhere, so only its constructor can be trusted to.
    # The same holds if transformers renames the private method that initial_weights() calls.
    is_stock = type(config).__module__.startswith("transformers.")
    initializes_by_layer = is_stock and hasattr(PreTrainedModel, "_init_weights")
    on_each_parameter: Callable[..., RemovableHandle] = (
        nn.modules.module.register_module_parameter_registration_hook
    )
    with model_files.loading(f"a {config.model_type} model"), contextlib.ExitStack() as stack:
        if initializes_by_layer or not source.from_scratch:
            stack.enter_context(on_each_parameter(_to_meta))
        if initializes_by_layer:
            stack.enter_context(_Unallocated())
        return auto_class.from_config(config, **options)


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    if not parameter.is_meta:
        parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
    # This saves transformers time: there are no values to initialize.
    vars(parameter)["_is_hf_initialized"] = True
    return parameter


class _Unallocated(torch.overrides.TorchFunctionMode):
    """Makes large blank tensors of floats on the meta device.

    In transformers' constructors, such a tensor is about to become a weight. Made and freed, each
    would leave a hole in the heap, and a process whose heap is larger than the memory can't fork.
    """

    def __torch_function__(
        self, func: Callable, _: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        make = functools.partial(func, *args, **(kwargs or {}))
        if func in (torch.empty, torch.zeros):
            blank = make(device="meta")
            if blank.is_floating_point() and blank.numel() >= 2**20:
                return blank
        return make()
