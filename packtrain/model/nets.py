"""The net: a model with its loss, which is what a training script trains."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from packtrain import patches
from packtrain.model.compiling import Compiler
from packtrain.model.projections import StepWeights

_T = TypeVar("_T")
OWN = "net."  # starts the name of a weight that is on the net and not in its model


@dataclass(frozen=True)
class AttentionMode:
    """How a net's attention runs. speedups.py chooses it."""

    kernel: str = ""  # in words, for the start-up summary
    stock: str = "sdpa"  # the implementation that the model was loaded with
    # Why the model runs one example at a time on its stock code, if it does.
    why_not_packed: str | None = None


@dataclass
class LayerOptions:
    """How a net's layers run. speedups.py sets these, and each layer reads them at each call."""

    compiler: Compiler = field(default_factory=Compiler)
    checkpointing: bool = False
    tiled_mlp: bool = False
    activation_offloading: bool = False


@dataclass(kw_only=True)
class PipelineStage:
    """This process's place in a pipeline. pipelining.py makes it."""

    tied: Sequence[str]  # its weights that the first and the last stage both hold
    ends_group: ProcessGroup  # those two stages
    unsplit: PreTrainedModel  # all stages' modules, on the meta device
    hidden_dtype: torch.dtype  # of the hidden states, which is that of the embeddings
    received: Tensor = field(init=False)  # the previous stage's hidden states, for this micro-batch


class Context(Protocol):
    """This process's part of a micro-batch's T tokens, under context parallelism."""

    def inputs(self, whole: patches.Inputs) -> tuple[patches.Inputs, int]:
        """The model's inputs for this part, and the index of its first token."""

    def joined(self, part: Tensor, places: Tensor, size: int) -> Tensor:
        """On every process, a tensor of `size` rows with each process's part at its places.

        The gradient goes back to the part.
        """


class Net(nn.Module):
    """A model with its loss. net(batch) is the summed loss, in training and in evaluation mode.

    It is a module because FSDP has a weight whole only during the forward pass of a module that
    owns it. A subclass may add parameters and modules in __init__. They are placed, trained and
    saved with the model.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.attention = AttentionMode()
        self.layer_options = LayerOptions()
        self.step_weights = StepWeights()
        # Set by fsdp.shard: this process's parameters, under names that are alike in any layout.
        self.weights: dict[str, nn.Parameter] = {}
        self.stage: PipelineStage | None = None  # set in a pipeline
        self.context: Context | None = None  # set if each row is split over processes
        # Since the gradients were cleared: how many targets were predicted right, and of how many.
        self.predictions: Tensor | None = None

    @property
    def bare(self) -> PreTrainedModel:
        """The transformers model, from inside peft's wrapper if it has one."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def compiler(self) -> Compiler:
        """The layers' compiler, which a loss uses too."""
        return self.layer_options.compiler

    @property
    def why_not_packed(self) -> str | None:
        """Why the model runs one example at a time on its stock code; None if it is packed."""
        return self.attention.why_not_packed

    def call(self, function: Callable[[], _T]) -> _T:
        """Run `function` as a forward pass, outside of which FSDP has only shards of weights."""
        return function()

    def eval_losses(self, batch: Any) -> Tensor:
        """Each target's plain cross-entropy, (N,), whatever the training loss is.

        `batch` is whatever forward() takes. A subclass computes the losses inside call().
        """
        raise NotImplementedError(f"{type(self).__name__} does not define eval_losses().")

    def stage_output(self, inputs: patches.Inputs) -> Tensor:
        """The hidden states, (1, T, d), that a pipeline stage without the head sends on."""
        return self.call(lambda: self.bare.base_model(**inputs).last_hidden_state)

    def named_weights(self, remove_duplicate: bool = True) -> dict[str, nn.Parameter]:
        """The model's parameters under the model's names for them, and then the net's own."""
        named = dict(self.model.named_parameters(remove_duplicate=remove_duplicate))
        in_model = set(named.values())
        for name, parameter in self.named_parameters(remove_duplicate=remove_duplicate):
            if parameter not in in_model:
                named[OWN + name] = parameter
        return named

    def own_state(self) -> dict[str, Tensor]:
        """The parameters and buffers that the net adds to its model, which are saved with it.

        A frozen transformers model, such as a teacher, is left out. Like an adapter's base, it is
        read again on a resume.
        """
        left_out = {*self.model.parameters(), *self.model.buffers()}
        for module in self.modules():
            if isinstance(module, PreTrainedModel) and _is_frozen(module):
                left_out |= {*module.parameters(), *module.buffers()}
        state = self.state_dict(keep_vars=True)
        return {OWN + name: tensor for name, tensor in state.items() if tensor not in left_out}


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())
