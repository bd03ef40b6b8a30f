"""A model's loss on a packed batch, without ever holding tokens × vocabulary logits."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain.console import UserError
from packtrain.data.batches import Batch
from packtrain.model import families, lm_head
from packtrain.model.lm_head import ChunkedHead, TokenLoss, chunked_loss, cross_entropy
from packtrain.model.nets import Net


class CausalLoss(Net):
    """A causal model with its loss. For another loss, give another token_loss or override summed_loss()."""

    two_way = False  # whether it takes a model that sees the tokens ahead

    def __init__(self, model: PreTrainedModel, token_loss: TokenLoss) -> None:
        super().__init__(model)
        if families.kind(model.config) == "masked" and not self.two_way:
            raise UserError(
                f"{model.name_or_path} is a masked diffusion model. Train it further with train_masked.py."
            )
        self.token_loss = token_loss

    def forward(self, batch: Batch) -> Tensor:
        return self.summed_loss(batch)

    def eval_losses(self, batch: Batch) -> Tensor:
        return self.call(lambda: self._token_losses(batch, cross_entropy, counted=True))

    def summed_loss(self, batch: Batch) -> Tensor:
        """The sum of token_loss times batch.weights, with any router loss."""
        if self.why_not_packed:
            chosen, balance = self._on_stock_code(batch)
            self._count(chosen.argmax(-1), batch)
            return ((self.token_loss(chosen, batch.targets) + balance) * batch.weights).sum()

        hidden, targets, own, router_logits = self._to_head(batch)
        weights, predictions = _distinct_weights(batch), torch.empty_like(targets)
        total, _ = chunked_loss(
            self.bare,
            hidden,
            targets,
            self.token_loss,
            weights[own],
            compiler=self.compiler,
            predictions=predictions,
        )
        self._count(self._for_each_target(batch, predictions, own), batch)
        if self.context:
            total = self.context.joined(total[None], targets.new_zeros(1), 1)[0]
        return total + _router_loss(self.bare, router_logits, batch) if router_logits else total

    def _to_head(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | slice, Sequence[Tensor]]:
        """The states (n, d) and targets (n,) that this process scores, which distinct targets those are, and any router
        logits. A target that a shared prefix repeats is taken once.
        """
        at, targets = _distinct(batch, batch.at), _distinct(batch, batch.targets)
        if not self.context:
            states, router_logits = lm_head.up_to_head(self.bare, batch.inputs)
            return states.index_select(0, at), targets, slice(None), router_logits
        inputs, start = self.context.inputs(batch.inputs)
        states, parts = lm_head.up_to_head(self.bare, inputs)
        own, tokens = (
            ((start <= at) & (at < start + len(states))).nonzero()[:, 0],
            batch.inputs["input_ids"].shape[1],
        )
        places = torch.arange(start, max(start, min(tokens, start + len(states))), device=at.device)
        whole = [self.context.joined(part[: len(places)], places, tokens) for part in parts]
        return states.index_select(0, at[own] - start), targets[own], own, whole

    def _for_each_target(self, batch: Batch, values: Tensor, own: Tensor | slice) -> Tensor:
        if self.context and isinstance(own, Tensor):
            values = self.context.joined(values, own, len(_distinct(batch, batch.at)))
        return values if batch.copies is None else values[batch.copies]

    def hidden_states(self, batch: Batch) -> Tensor:
        """The last hidden state that predicts each target, as the head takes it, (N, d)."""
        parts = [lm_head.up_to_head(self.bare, inputs)[0] for inputs in self._inputs(batch)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).index_select(0, batch.at)

    def head_inputs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
        """For chunked_loss(): the distinct targets' hidden states, tokens and weights; and any router loss."""
        parts, routing = zip(
            *(lm_head.up_to_head(self.bare, inputs) for inputs in self._inputs(batch)), strict=True
        )
        hidden = torch.cat(parts).index_select(0, _distinct(batch, batch.at))
        layers = [torch.cat(layer) for layer in zip(*routing, strict=True)]
        router_loss = _router_loss(self.bare, layers, batch) if layers else 0.0
        return hidden, _distinct(batch, batch.targets), _distinct_weights(batch), router_loss

    def token_log_probs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Each target's log-probability, (N,). Any function of them can be a loss."""
        return -self._token_losses(
            batch, lambda logits, targets: cross_entropy(logits / temperature, targets)
        )

    def log_probs(self, batch: Batch) -> Tensor:
        """Each example's summed log-probability of its targets, (E,). Any function of them can be a loss."""
        return -batch.sum_by_example(self._token_losses(batch, cross_entropy))

    def _inputs(self, batch: Batch) -> list[dict[str, object]]:
        """For each call of the model. Stock code takes one sequence at a time."""
        if self.context and not self.why_not_packed:
            raise UserError(
                "--context_parallel leaves each process only some hidden states, and this loss needs all."
            )
        if not self.why_not_packed:
            return [batch.inputs]
        sequences = batch.inputs["input_ids"].split(batch.inputs["host_lengths"].keys, 1)
        return [{"input_ids": ids, "use_cache": False} for ids in sequences]

    def _on_stock_code(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Each target's logits (N, vocabulary), and the router loss of its sequence."""
        outputs = [self.bare(**inputs) for inputs in self._inputs(batch)]
        whole = (
            outputs[0].logits
            if len(outputs) == 1
            else torch.cat([output.logits for output in outputs], 1)
        )
        balance = [output.aux_loss for output in outputs if torch.is_tensor(output.get("aux_loss"))]
        each = (
            families.router_weight(self.bare) * torch.stack(balance)[batch.sequences]
            if balance
            else 0.0
        )
        return whole[0, batch.at].float(), each

    def _token_losses(self, batch: Batch, token_loss: TokenLoss, counted: bool = False) -> Tensor:
        if self.why_not_packed:
            chosen = self._on_stock_code(batch)[0]
            losses, predictions = token_loss(chosen, batch.targets), chosen.argmax(-1)
        else:
            hidden, targets, own, _ = self._to_head(batch)
            predictions = torch.zeros_like(targets)
            losses = ChunkedHead(
                self.bare, targets, token_loss, self.compiler, predictions
            ).each_loss(hidden, targets)
            losses, predictions = (
                self._for_each_target(batch, x, own) for x in (losses, predictions)
            )
        if counted:
            self._count(predictions, batch)
        return losses

    def _count(self, predictions: Tensor, batch: Batch) -> None:
        """For the log's token accuracy. The sums stay on the device."""
        right = predictions == batch.targets
        counts = torch.stack([right, torch.ones_like(right)]).sum(1)
        self.predictions = counts if self.predictions is None else self.predictions + counts


class WithoutDropout(CausalLoss):
    """For a loss that compares log-probabilities, which must then be the same each time that they are computed."""

    def __init__(self, model: PreTrainedModel, token_loss: TokenLoss = cross_entropy) -> None:
        super().__init__(model, token_loss)
        # So that speedups.py knows that a prefix can be shared.
        for module in self.train().modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            for name, value in list(vars(module).items()):
                if isinstance(value, float) and ("dropout" in name or "jitter" in name):
                    setattr(module, name, 0.0)

    def train(self, mode: bool = True) -> Self:
        super().train(mode).model.eval()  # some models read their dropout from the config
        return self


def _distinct(batch: Batch, values: Tensor) -> Tensor:
    return values if batch.distinct is None else values[batch.distinct]


def _distinct_weights(batch: Batch) -> Tensor:
    """A target that is computed once counts for all its copies."""
    weights = batch.weights.float()
    if batch.copies is None:
        return weights
    return weights.new_zeros(len(_distinct(batch, weights))).index_add(0, batch.copies, weights)


def _router_loss(model: PreTrainedModel, router_logits: Sequence[Tensor], batch: Batch) -> Tensor:
    """The balancing loss is not a sum over tokens. Take it per example, weighted by its supervised tokens."""
    probabilities = torch.stack(tuple(router_logits)).softmax(-1).float()  # (layers, T, experts)
    chosen = probabilities.topk(families.experts_per_token(model)).indices
    picks = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0)
    both = torch.stack([probabilities.mean(0), picks.mean(0)], 1)  # (T, 2, experts)
    if "key_index" in batch.inputs:
        both = both.index_select(0, batch.inputs["key_index"])

    lengths = batch.inputs["cu_seq_lens_k"].diff().long()
    # Given the size, it waits for no device.
    owners = torch.repeat_interleave(lengths, output_size=len(both))
    means = (
        both.new_zeros(len(lengths), *both.shape[1:]).index_add(0, owners, both)
        / lengths[:, None, None]
    )
    each = both.shape[2] * (means[:, 0] * means[:, 1]).sum(-1)
    return families.router_weight(model) * (each[batch.sequences] * batch.weights).sum()
