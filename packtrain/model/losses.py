"""A model's loss on a packed batch, without ever holding tokens × vocabulary logits.

Shapes: a micro-batch has T tokens, N targets and E examples, and the model's width is d. Examples
that share a prefix repeat its targets. Each is computed once, which leaves n distinct targets.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from packtrain.console import UserError
from packtrain.data.batches import Batch
from packtrain.model import families, lm_head, vision
from packtrain.model.lm_head import ChunkedHead, TokenLoss, chunked_loss, cross_entropy
from packtrain.model.nets import Context, Net


class _OwnTargets(NamedTuple):
    """The distinct targets that this process scores: all n, except under context parallelism."""

    hidden: Tensor  # the states that predict them, (n, d)
    tokens: Tensor  # (n,)
    indices: Tensor | slice  # which of the distinct targets they are
    router_logits: Sequence[Tensor]  # for each layer with experts, of all T tokens


class CausalLoss(Net):
    """A causal model with its loss. To change that, give a token_loss or override summed_loss()."""

    two_way = False  # whether it takes a model that sees the tokens ahead

    def __init__(self, model: PreTrainedModel, token_loss: TokenLoss = cross_entropy) -> None:
        super().__init__(model)
        if families.kind(model.config) == "masked" and not self.two_way:
            raise UserError(
                f"{model.name_or_path} is a masked diffusion model. Train it further with "
                "train_masked.py."
            )
        self.token_loss = token_loss

    def forward(self, batch: Batch) -> Tensor:
        return self.summed_loss(batch)

    def summed_loss(self, batch: Batch) -> Tensor:
        """The sum of token_loss times batch.weights, with any router loss."""
        if self.why_not_packed:
            logits, router_losses = self._on_stock_code(batch)
            self._count_predictions(logits.argmax(-1), batch)
            return ((self.token_loss(logits, batch.targets) + router_losses) * batch.weights).sum()

        own = self._own_targets(batch)
        weights = _distinct_weights(batch)[own.indices]
        predictions = torch.empty_like(own.tokens)
        total, _ = chunked_loss(
            self.bare,
            own.hidden,
            own.tokens,
            self.token_loss,
            weights,
            compiler=self.compiler,
            predictions=predictions,
        )
        self._count_predictions(self._for_each_target(batch, predictions, own), batch)
        if self.context:  # each process puts its part in the same place, so the parts add up
            total = self.context.joined(total[None], own.tokens.new_zeros(1), 1)[0]
        if own.router_logits:
            total = total + _router_loss(self.bare, own.router_logits, batch)
        return total

    def eval_losses(self, batch: Batch) -> Tensor:
        """Each target's plain cross-entropy, (N,), whatever the training loss is."""
        return self.call(lambda: self._token_losses(batch, cross_entropy, count_predictions=True))

    def token_log_probs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Each target's log-probability, (N,). Any function of them can be a loss."""

        def tempered_loss(logits: Tensor, targets: Tensor) -> Tensor:
            return cross_entropy(logits / temperature, targets)

        return -self._token_losses(batch, tempered_loss)

    def log_probs(self, batch: Batch) -> Tensor:
        """The sum of each example's log-probabilities, (E,). Any function of them can be a loss."""
        return -batch.sum_by_example(self._token_losses(batch, cross_entropy))

    def hidden_states(self, batch: Batch) -> Tensor:
        """The last hidden state that predicts each target, as the head takes it, (N, d)."""
        parts = [lm_head.up_to_head(self.bare, inputs)[0] for inputs in self._model_inputs(batch)]
        states = parts[0] if len(parts) == 1 else torch.cat(parts)
        return states.index_select(0, batch.at)

    def head_inputs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
        """For chunked_loss(): the distinct targets' states, tokens and weights; the router loss."""
        results = [lm_head.up_to_head(self.bare, inputs) for inputs in self._model_inputs(batch)]
        states, router_logits = zip(*results, strict=True)
        hidden = torch.cat(states).index_select(0, _distinct(batch, batch.at))
        by_layer = [torch.cat(parts) for parts in zip(*router_logits, strict=True)]
        router_loss = _router_loss(self.bare, by_layer, batch) if by_layer else 0.0
        return hidden, _distinct(batch, batch.targets), _distinct_weights(batch), router_loss

    def _token_losses(
        self, batch: Batch, token_loss: TokenLoss, count_predictions: bool = False
    ) -> Tensor:
        """token_loss for each target, (N,)."""
        if self.why_not_packed:
            logits, _ = self._on_stock_code(batch)
            losses = token_loss(logits, batch.targets)
            predictions = logits.argmax(-1)
        else:
            own = self._own_targets(batch)
            predictions = torch.zeros_like(own.tokens)
            head = ChunkedHead(self.bare, own.tokens, token_loss, self.compiler, predictions)
            losses = self._for_each_target(batch, head.each_loss(own.hidden, own.tokens), own)
            predictions = self._for_each_target(batch, predictions, own)
        if count_predictions:
            self._count_predictions(predictions, batch)
        return losses

    def _count_predictions(self, predictions: Tensor, batch: Batch) -> None:
        """Add to the counts for the log's token accuracy. They stay on the device."""
        right = predictions == batch.targets
        counts = torch.stack([right, torch.ones_like(right)]).sum(1)
        self.predictions = counts if self.predictions is None else self.predictions + counts

    # ------------------------------------------------------------ running the model

    def _own_targets(self, batch: Batch) -> _OwnTargets:
        """Run the packed model up to its head."""
        if self.context:
            return self._own_targets_of_split_rows(batch, self.context)
        states, router_logits = lm_head.up_to_head(self.bare, self._packed_inputs(batch))
        hidden = states.index_select(0, _distinct(batch, batch.at))
        return _OwnTargets(hidden, _distinct(batch, batch.targets), slice(None), router_logits)

    def _own_targets_of_split_rows(self, batch: Batch, context: Context) -> _OwnTargets:
        """Under context parallelism, a process scores the targets that its own tokens predict."""
        inputs, start = context.inputs(batch.inputs)
        states, own_router_logits = lm_head.up_to_head(self.bare, inputs)
        end = start + len(states)
        at = _distinct(batch, batch.at)
        indices = ((start <= at) & (at < end)).nonzero()[:, 0]

        # The last processes' tokens may be padding, which the router loss leaves out.
        token_count = batch.inputs["input_ids"].shape[1]
        places = torch.arange(start, max(start, min(token_count, end)), device=at.device)
        router_logits = [
            context.joined(logits[: len(places)], places, token_count)
            for logits in own_router_logits
        ]
        hidden = states.index_select(0, at[indices] - start)
        tokens = _distinct(batch, batch.targets)[indices]
        return _OwnTargets(hidden, tokens, indices, router_logits)

    def _for_each_target(self, batch: Batch, values: Tensor, own: _OwnTargets) -> Tensor:
        """Spread a value for each of this process's distinct targets over all targets, (N,)."""
        if self.context and isinstance(own.indices, Tensor):
            values = self.context.joined(values, own.indices, len(_distinct(batch, batch.at)))
        return values if batch.copies is None else values[batch.copies]

    def _model_inputs(self, batch: Batch) -> list[dict[str, object]]:
        """The inputs of each call of the model. Stock code takes one sequence at a time."""
        if self.why_not_packed and "images" in batch.inputs:
            stock_inputs = vision.of(self.bare).stock_inputs
            each = [stock_inputs(ids, batch.at.device) for ids in batch.inputs["images"].sequences]
            return [inputs | {"use_cache": False} for inputs in each]
        if self.why_not_packed:
            sequences = batch.inputs["input_ids"].split(batch.inputs["host_lengths"].keys, 1)
            return [{"input_ids": ids, "use_cache": False} for ids in sequences]
        if self.context:
            raise UserError(
                "--context_parallel leaves each process only some hidden states, and this loss "
                "needs all."
            )
        return [self._packed_inputs(batch)]

    def _packed_inputs(self, batch: Batch) -> dict[str, object]:
        if "images" in batch.inputs:
            vision.of(self.bare)  # from then on, the model takes them
        return batch.inputs

    def _on_stock_code(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Each target's logits, (N, vocabulary), and the router loss of its sequence, (N,) or 0."""
        outputs = [self.bare(**inputs) for inputs in self._model_inputs(batch)]
        parts = [output.logits for output in outputs]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts, 1)  # (1, T, vocabulary)
        aux = [output.aux_loss for output in outputs if torch.is_tensor(output.get("aux_loss"))]
        router_losses: Tensor | float = 0.0
        if aux:
            router_losses = families.router_weight(self.bare) * torch.stack(aux)[batch.sequences]
        return logits[0, batch.at].float(), router_losses


class WithoutDropout(CausalLoss):
    """A net for a loss that compares log-probabilities, which must be the same each time."""

    def __init__(self, model: PreTrainedModel, token_loss: TokenLoss = cross_entropy) -> None:
        super().__init__(model, token_loss)
        self.train()
        # The rates are zeroed too, so that speedups.py knows that a prefix can be shared.
        families.zero_dropout(self)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.eval()  # some models read their dropout from the config
        return self


def _distinct(batch: Batch, values: Tensor) -> Tensor:
    """From a value for each target, (N,), to one for each distinct target, (n,)."""
    return values if batch.distinct is None else values[batch.distinct]


def _distinct_weights(batch: Batch) -> Tensor:
    """Each distinct target's weight, (n,), which is the sum of its copies' weights."""
    weights = batch.weights.float()
    if batch.copies is None:
        return weights
    return weights.new_zeros(len(_distinct(batch, weights))).index_add(0, batch.copies, weights)


def _router_loss(model: PreTrainedModel, router_logits: Sequence[Tensor], batch: Batch) -> Tensor:
    """The experts' load-balancing loss.

    It is not a sum over tokens, so it is taken for each example and weighted by its targets.
    """
    probabilities = torch.stack(tuple(router_logits)).softmax(-1).float()  # (layers, T, experts)
    chosen = probabilities.topk(families.experts_per_token(model)).indices
    picks = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0)
    per_token = torch.stack([probabilities.mean(0), picks.mean(0)], 1)  # (T, 2, experts)
    if "key_index" in batch.inputs:  # a shared prefix counts in each of its examples
        per_token = per_token.index_select(0, batch.inputs["key_index"])

    lengths = batch.inputs["cu_seq_lens_k"].diff().long()
    # Given output_size, this does not wait for the device.
    owners = torch.repeat_interleave(lengths, output_size=len(per_token))
    sums = per_token.new_zeros(len(lengths), *per_token.shape[1:]).index_add(0, owners, per_token)
    means = sums / lengths[:, None, None]  # (sequences, 2, experts)
    expert_count = per_token.shape[2]
    per_sequence = expert_count * (means[:, 0] * means[:, 1]).sum(-1)
    return families.router_weight(model) * (per_sequence[batch.sequences] * batch.weights).sum()
