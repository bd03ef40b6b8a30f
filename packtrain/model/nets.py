"""What a training script's loss module is, and what it is given."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from packtrain import patches
from packtrain.model.compiling import Compiler
from packtrain.model.projections import StepWeights

_T = TypeVar("_T")
OWN = "net."  # starts the name of a weight that is on the net and not in its model


class Context(Protocol):
    """This process's part of a micro-batch's T tokens."""

    def inputs(self, whole: patches.Inputs) -> tuple[patches.Inputs, int]:
        """The model's inputs for that part, and where it starts."""

    def joined(self, part: Tensor, places: Tensor, size: int) -> Tensor:
        """On every process: `size` rows, with each process's part at its places. The gradient goes back to the part."""


class Net(nn.Module):
    """A model with its loss. net(batch) is the summed loss; in evaluation mode, each target's.

    A module, because FSDP has a weight whole only during the forward pass of a module that owns it.
    A subclass may add parameters and modules in __init__. They are placed, trained and saved with the model.
    """

    # Set by speedups.pack_attention.
    attention: str = ""  # the kernel, for the plan
    stock_attention: str = "sdpa"  # what the model had before
    # Why it runs one example at a time on its stock code, if it does.
    why_not_packed: str | None = None

    # Since the gradients were cleared: the targets that were the likeliest, and all.
    predictions: Tensor | None = None

    # Set by planning. Each layer reads them at each call.
    compiler: Compiler
    step_weights: StepWeights
    checkpointing: bool = False
    tiled_mlp: bool = False
    activation_offloading: bool = False

    # Set by parallel.shard: this process's parameters, under names that are alike in any layout.
    weights: dict[str, nn.Parameter]

    context: Context | None = None  # set by model_parallel, if each row is split over processes

    # Set by model_parallel, in a pipeline.
    tied: Sequence[str] = ()  # weights that the first and last stage both hold
    ends_group: ProcessGroup | None = None  # those two stages
    received: Tensor  # the previous stage's hidden states
    hidden_dtype: torch.dtype  # theirs, which is that of the embeddings
    unsplit: PreTrainedModel  # all stages' modules, on the meta device

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.compiler = Compiler()
        self.step_weights = StepWeights()
        self.weights = {}

    @property
    def bare(self) -> PreTrainedModel:
        """The transformers model, from inside peft's wrapper if it has one."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def call(self, function: Callable[[], _T]) -> _T:
        """Run function as a forward pass, since FSDP has the embeddings and the head whole only during one."""
        return function()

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

        A frozen transformers model, such as a teacher, is left out: like an adapter's base, it is read again.
        """
        elsewhere = {*self.model.parameters(), *self.model.buffers()}
        for module in self.modules():
            if isinstance(module, PreTrainedModel) and not any(
                p.requires_grad for p in module.parameters()
            ):
                elsewhere |= {*module.parameters(), *module.buffers()}
        state = self.state_dict(keep_vars=True)
        return {OWN + name: tensor for name, tensor in state.items() if tensor not in elsewhere}
