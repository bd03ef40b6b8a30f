"""The engine's slots: which request is in each, its tokens, and how far it has come.

What a decoding step reads and writes is in tensors that stay in place on the device. So the host
need not look after each step, and a CUDA graph can replay one.
"""

import collections
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from packtrain.inference import draws, kv_cache
from packtrain.inference.replies import Request


@dataclass
class Admitted:
    """A prompt that has got a slot, and needs keys there for all its tokens but the last.

    The last token is left to the first decoding step, which gives the logits to draw from.
    """

    slot: int
    shared: int  # how many of its first keys an earlier prompt computes
    sources: np.ndarray  # (length,): the slot in which each of its keys is computed

    @property
    def length(self) -> int:
        return len(self.sources)

    def addresses(self) -> np.ndarray:
        """(3, length): each key's slot, its position, and the slot in which it is computed."""
        return np.stack([np.full(self.length, self.slot), np.arange(self.length), self.sources])


class Slots:
    """`count` sequences of up to `length` tokens, each of them a prompt and its reply so far."""

    def __init__(self, model: PreTrainedModel, count: int, length: int) -> None:
        self.model = model
        self.device = device = model.device
        self.count = count
        self.length = length
        self.requests: dict[int, Request] = {}  # by slot, for the slots that are in use

        # A finished slot writes one token past its end, so these have a spare column.
        self.tokens = torch.zeros(count, length + 1, dtype=torch.long, device=device)
        self.log_probs = torch.zeros(count, length + 1, dtype=torch.float32, device=device)
        # At each position, the number that draws the token after it.
        self.uniforms = torch.zeros(
            count, length, dtype=torch.float64, device=draws.float64_device(device)
        )
        # The position of each slot's newest token, and that at which its reply ends.
        # A slot is finished, or empty, when they are equal.
        self.positions = torch.zeros(count, dtype=torch.long, device=device)
        self.final_positions = torch.zeros(count, dtype=torch.long, device=device)
        # (slots, a few hundred) of the last step's logits, for fast_steps.py's checks.
        self.some_logits: Tensor | None = None

        # The slot that was filled last, and the tokens whose keys it got.
        self._newest_slot = 0
        self._newest_ids = np.zeros(0)

    @property
    def are_full(self) -> bool:
        return len(self.requests) == self.count

    def admit(self, waiting: collections.deque[Request], token_budget: int) -> list[Admitted]:
        """Move waiting requests into free slots, until `token_budget` tokens need a prefill.

        What a prompt has in common with the one admitted before it is not computed again.
        """
        # The newest slot goes first, so that its keys are not overwritten before they are read.
        free = set(range(self.count)) - self.requests.keys()
        in_order = sorted(free, key=lambda slot: slot != self._newest_slot)
        sources = np.full(len(self._newest_ids), self._newest_slot)
        admitted = []
        for slot in in_order:
            if not waiting or token_budget <= 0:
                break
            request = waiting.popleft()
            ids = np.array(request.prompt[:-1])
            shared = _common_prefix_length(ids, self._newest_ids)
            computed = len(ids) - shared
            sources = np.concatenate([sources[:shared], np.full(computed, slot)])
            admitted.append(Admitted(slot, shared, sources))
            token_budget -= computed
            self._fill(slot, request)
            self._newest_slot = slot
            self._newest_ids = ids
        return admitted

    def _fill(self, slot: int, request: Request) -> None:
        position = len(request.prompt) - 1
        final_position = position + request.budget
        self.requests[slot] = request
        self.tokens[slot, : position + 1] = torch.tensor(request.prompt)
        self.uniforms[slot, position:final_position] = request.uniforms()
        self.positions[slot] = position
        self.final_positions[slot] = final_position

    def close_gaps(self) -> None:
        """Move the last sequences into the empty slots, so that a step need not run those.

        There are gaps only once no request is waiting.
        """
        for gap in set(range(len(self.requests))) - self.requests.keys():
            last = max(self.requests)
            self.requests[gap] = self.requests.pop(last)
            own = [self.tokens, self.log_probs, self.uniforms, self.positions, self.final_positions]
            for tensor in own + kv_cache.tensors(self.model):
                tensor[gap] = tensor[last]
            self.final_positions[last] = self.positions[last]

    def keep_some_logits(self, logits: Tensor) -> None:
        """Keep a few hundred columns of a step's logits, always in the same tensor."""
        columns = logits[:, :: logits.shape[1] // 256 + 1]
        if self.some_logits is None:
            self.some_logits = columns.clone()
        else:
            self.some_logits.copy_(columns)

    def mark(self) -> tuple[Tensor, Tensor]:
        """Where the slots are now, for `rewind`."""
        return self.positions.clone(), self.final_positions.clone()

    def rewind(self, mark: tuple[Tensor, Tensor]) -> None:
        """Go back to a mark. What the next step must write is wiped, so that a lost write shows."""
        assert self.some_logits is not None
        positions, final_positions = mark
        self.positions.copy_(positions)
        self.final_positions.copy_(final_positions)
        self.some_logits.zero_()
        for drawn in (self.tokens, self.log_probs):
            drawn.scatter_(1, positions[:, None] + 1, 0)
        for cache in kv_cache.tensors(self.model):
            _, heads, _, dim = cache.shape
            cache.scatter_(2, positions.view(-1, 1, 1, 1).expand(-1, heads, 1, dim), 0)


def _common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    matches = first[: len(second)] == second[: len(first)]
    return int(np.cumprod(matches).sum())
