"""The slow engine: batches of transformers' `generate`, for beam search and for other models.

A step runs one batch to its end. Nothing is kept between requests. A prompt with images runs
alone, with their pixels.
"""

import sys
from collections.abc import Callable
from typing import Literal
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from packtrain import console, patches, stopping
from packtrain.data import images
from packtrain.inference.sampler.drawer import Drawer, score_tokens
from packtrain.inference.sampler.engine import Engine
from packtrain.inference.sampler.generations import Generation
from packtrain.inference.sampler.replies import NOT_FINITE
from packtrain.inference.sampler.sampled_model import no_router_loss
from packtrain.model import vision

# Which prompts can share a batch of this model, with exact results.
Batching = Literal["any", "equal lengths", "none"]
_BATCH_SIZE = 8
_STEPS_TO_PREPARE = 64  # at a time, since a budget may be far more than a reply will use


class StockEngine(Engine):
    """`batching` is asked only once there is more than one request, since it makes a trial."""

    def __init__(
        self, model: PreTrainedModel, batch_size: int | None, batching: Callable[[], Batching]
    ) -> None:
        super().__init__(model, batch_size or _BATCH_SIZE, sys.maxsize)
        self.batching = batching

    def _advance(self) -> None:
        batch = self._next_batch()
        for generation in batch:
            self._start(generation)
        self.answer(batch)

    def answer(self, batch: list[Generation]) -> None:
        """Bring generations that can share a batch to their ends."""
        try:
            self._answer(batch)
        except Exception as error:
            if not batch[0].may_have_caused(error):
                raise
            batch[0].fail(error)

    def _answer(self, batch: list[Generation]) -> None:
        for generation in batch:
            if generation.scores_missing:
                self._score(generation)
            if not generation.budget:
                generation.finish()
        batch = [generation for generation in batch if not generation.future.done()]
        if batch and batch[0].options.num_beams > 1:
            self._search(batch)
        elif batch:
            self._sample(batch)

    def _next_batch(self) -> list[Generation]:
        """The first waiting generation, and those right behind it that can join it."""
        batch: list[Generation] = []
        for generation in self._waiting:
            if batch and not self._can_join(batch, generation):
                break
            batch.append(generation)
        return batch

    def _can_join(self, batch: list[Generation], generation: Generation) -> bool:
        first = batch[0]
        if first.images or generation.images:
            return False
        if len(batch) == self.batch_size or self.batching() == "none":
            return False
        if self.batching() == "equal lengths" and generation.length != first.length:
            return False
        if max(first.options.num_beams, generation.options.num_beams) > 1:
            return generation.options is first.options and generation.budget == first.budget
        # A row runs on until all have ended, and must not pass the model's last position.
        longest = max(each.length for each in [*batch, generation])
        steps = max(each.budget for each in [*batch, generation])
        return longest + steps <= self.max_length

    def _score(self, generation: Generation) -> None:
        ids = torch.tensor(generation.plain_prompt, device=self.model.device)
        whole = generation.tokens()[: generation.prefill_length]
        logits = plain_logits(self.model, whole)[: len(ids) - 1]
        top = generation.options.top_log_probs or 0
        generation.reply.prompt_scores = score_tokens(logits, ids[1:], top)
        if logits.isnan().any():
            generation.fail(console.UserError(NOT_FINITE))

    def _sample(self, batch: list[Generation]) -> None:
        device = self.model.device
        steps = max(generation.budget for generation in batch)
        drawer = Drawer(batch, _STEPS_TO_PREPARE, device)

        def draw(_: Tensor, logits: Tensor) -> Tensor:
            """Make our own draw, and leave `generate`, which is greedy, no other token to take."""
            nonlocal drawer
            stopping.check()
            if drawer.steps_taken == _STEPS_TO_PREPARE:
                drawer = Drawer(batch, _STEPS_TO_PREPARE, device)
            tokens = drawer.draw(logits)
            for generation, drawn in zip(batch, drawer.results(), strict=True):
                if not generation.future.done():
                    generation.extend(drawn)
                    self.positions_computed += 1
            return torch.full_like(logits, -torch.inf).scatter_(-1, tokens[:, None], 0.0)

        def have_ended(*_: Tensor, **__: object) -> Tensor:
            return torch.tensor([each.future.done() for each in batch], device=device)

        self._generate(batch, steps, logits_processor=[draw], stopping_criteria=[have_ended])

    def _search(self, batch: list[Generation]) -> None:
        """Beam search, for generations with the same options and budget."""
        options = batch[0].options
        width = max(generation.length for generation in batch)

        def should_stop(ids: Tensor, _: Tensor, **__: object) -> Tensor:
            stopping.check()
            beams = len(ids) // len(batch)
            replies = ids[:, width:].tolist()
            stops = [batch[row // beams].stops_after(reply) for row, reply in enumerate(replies)]
            return torch.tensor(stops, device=ids.device)

        output = self._generate(
            batch,
            batch[0].budget,
            num_beams=options.num_beams,
            eos_token_id=list(options.ends) or None,
            repetition_penalty=float(options.repetition_penalty),
            suppress_tokens=batch[0].banned_ids or None,
            stopping_criteria=[should_stop],
        )
        for generation, ids in zip(batch, output[:, width:].tolist(), strict=True):
            for token in ids:
                generation.reply.ids.append(token)
                if generation.stops_after(generation.reply.ids):
                    generation.reply.finish_reason = "stop"
                    break
            generation.finish()

    def _generate(self, batch: list[Generation], steps: int, **settings: object) -> Tensor:
        input_ids, attention_mask = _pad_left([each.request.prompt for each in batch])
        self.positions_computed += input_ids.size - len(batch)
        inputs = _stock_inputs(self.model, input_ids)
        # The model's generation_config.json would change the decoding.
        with patch.object(self.model, "generation_config", GenerationConfig()):
            return self.model.generate(
                **inputs,
                # Positions are counted from this, row by row.
                attention_mask=torch.tensor(attention_mask, device=self.model.device),
                max_new_tokens=steps,
                pad_token_id=next(iter(batch[0].options.ends), 0),
                use_cache=True,
                **settings,
                **no_router_loss(self.model),
            )


def plain_logits(model: PreTrainedModel, ids: np.ndarray) -> Tensor:
    """The logits (T, vocabulary) of one sequence, on stock code without any cache."""
    inputs = _stock_inputs(model, ids[None])
    with torch.compiler.set_stance("force_eager"):  # training may have wrapped the layers
        return model(**inputs, use_cache=False, **no_router_loss(model)).logits[0]


def _stock_inputs(model: PreTrainedModel, ids: np.ndarray) -> patches.Inputs:
    """The model's inputs for ids (rows, T). With images there is one row."""
    if images.is_image(ids).any():
        return vision.of(model).stock_inputs(ids[0], model.device)
    return {"input_ids": torch.tensor(ids, device=model.device)}


def _pad_left(prompts: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The prompts as one array, and its attention mask."""
    width = max(map(len, prompts))
    rows = []
    masks = []
    for prompt in prompts:
        padding = width - len(prompt)
        # The padding is a token of the prompt's own, which the repetition penalty has seen anyway.
        rows.append(prompt[:1] * padding + prompt)
        masks.append([0] * padding + [1] * len(prompt))
    return np.array(rows), np.array(masks)
