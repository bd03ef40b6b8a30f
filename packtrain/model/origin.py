"""What is known of the files that a model was loaded from, which saving and resuming need."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn

CARRIED = "carried.safetensors"  # the file in which a checkpoint has the carried tensors
# A key of ModelOrigin.carried starts with one of these two.
# Then comes a key of the files that transformers has no place for, such as an MTP layer's.
UNREAD = "unread/"
# Then comes the name of a weight that stays in float32. The tensor is its value if it is frozen.
FLOAT32 = "float32/"

_ATTRIBUTE = "packtrain_origin"


@dataclass(frozen=True, kw_only=True)
class ModelOrigin:
    """Made when a model is loaded. The defaults describe a model that was made by hand."""

    # A hash of its config and weights, or None if no weights were read.
    identity: str | None = None
    # Files that a result takes over unchanged, such as the licence, by name.
    base_files: dict[str, bytes] = field(default_factory=dict)
    # The rows of its embeddings before they grew for new tokens.
    rows_as_stored: int = 0
    dtype_as_stored: torch.dtype | None = None
    # What a whole result needs from the files and the model itself lacks.
    carried: dict[str, Tensor] = field(default_factory=dict)
    # Likewise for a result that is an adapter: frozen weights that peft stored with it.
    adapter_carried: dict[str, Tensor] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # copies of a model share it, since the carried tensors may be large


def origin_of(model: nn.Module) -> ModelOrigin:
    """The origin of a model, or of the base model inside peft's wrapper."""
    return vars(_unwrapped(model)).get(_ATTRIBUTE) or ModelOrigin()


def set_origin(model: nn.Module, origin: ModelOrigin) -> None:
    """For loading only. The base model keeps it, so it outlasts adding or merging an adapter."""
    vars(_unwrapped(model))[_ATTRIBUTE] = origin


def _unwrapped(model: nn.Module) -> nn.Module:
    get_base_model = getattr(model, "get_base_model", None)
    return get_base_model() if get_base_model else model
