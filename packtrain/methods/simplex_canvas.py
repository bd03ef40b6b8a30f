"""A micro-batch of simplex diffusion: examples packed into one row, with indices of the targets.

Shapes: T tokens laid end to end, n of them targets. The others are context.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from packtrain import patches
from packtrain.data import batches
from packtrain.methods.diffusion_objectives import DiffusionExample
from packtrain.methods.simplex_noise import Chunk, split_targets


@dataclass
class Canvas:
    """Examples laid end to end on the model's device.

    It holds indices and not masks, since picking by a mask makes the host wait for a count.
    """

    examples: Sequence[DiffusionExample]
    chunks: list[Chunk]  # of the n targets
    input_ids: Tensor  # (T,)
    attention: patches.Inputs  # positions and boundaries, as the model takes them
    owners: Tensor  # (T,): the example that each token belongs to
    targets: Tensor  # (n,): indices into T
    context: Tensor  # (T - n,): the other indices into T
    scored: Tensor  # indices into n, of the targets that count in the loss
    is_padding: Tensor  # (n,)

    def per_token(self, values: Sequence[int]) -> Tensor:
        """Spread one value for each example over its tokens, (T,)."""
        return batches.to_device(torch.tensor(values), self.owners.device)[self.owners]


def lay_out(
    examples: Sequence[DiffusionExample], first_position: int, chunk_size: int, device: torch.device
) -> Canvas:
    """Pack the examples into one row, in which each one's positions start at `first_position`."""
    is_target = np.concatenate([example.is_target for example in examples])
    is_scored = np.concatenate([example.is_scored for example in examples])
    is_padding = np.concatenate([example.is_padding for example in examples])
    lengths = [len(example.tokens) for example in examples]
    arrays = {
        "owners": np.repeat(np.arange(len(examples)), lengths),
        "targets": np.flatnonzero(is_target),
        "context": np.flatnonzero(~is_target),
        "scored": np.flatnonzero(is_scored[is_target]),
        "is_padding": is_padding[is_target],
    }
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    tensors = batches.to_device(tensors, device)

    collate = patches.PackingCollator(first_position=first_position)
    packed = collate([{"input_ids": example.tokens} for example in examples])
    del packed["labels"]
    attention = batches.to_device(packed, device)
    input_ids = attention.pop("input_ids")[0]
    return Canvas(examples, target_chunks(examples, chunk_size), input_ids, attention, **tensors)


def target_chunks(examples: Sequence[DiffusionExample], chunk_size: int | None) -> list[Chunk]:
    """Cut the examples' targets into chunks. With no size, each example is one chunk."""
    seeds = [example.seed for example in examples]
    counts = [int(example.is_target.sum()) for example in examples]
    return split_targets(seeds, counts, chunk_size)
