"""A model's loss on a packed batch, without ever holding tokens × vocabulary logits."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

import families
from cli import UserError
from compiling import Compiler, mark_dynamic
from nets import Batch, Net
from products import add_product, product_dtype
from projections import add_scaled_gradient

_TokenLoss = Callable[[Tensor, Tensor], Tensor]  # float32 logits (n, vocabulary), targets (n,) -> losses (n,)
_Scorer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # the head's product, targets -> losses, likeliest tokens
_Gradients = list[Tensor | None]  # of the hidden states, the head's weight and its bias
_PART = "the loss"


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


class CausalLoss(Net):
    """A causal model with its loss. For another loss, give another token_loss or override summed_loss()."""

    two_way = False  # whether it takes a model that sees the tokens ahead

    def __init__(self, model: PreTrainedModel, token_loss: _TokenLoss) -> None:
        super().__init__(model)
        if families.kind(model.config) == "masked" and not self.two_way:
            raise UserError(f"{model.name_or_path} is a masked diffusion model. Train it further with train_masked.py.")
        self.token_loss = token_loss

    def forward(self, batch: Batch) -> Tensor:
        """In evaluation mode: each target's plain cross-entropy (N,), whatever the training loss is."""
        if self.bare.get_output_embeddings() is None:  # an earlier stage of a pipeline
            return self.bare.base_model(**batch.inputs).last_hidden_state
        if self.training:
            return self.summed_loss(batch)
        return self._token_losses(batch, cross_entropy, counted=True)

    def summed_loss(self, batch: Batch) -> Tensor:
        """The sum of token_loss times batch.weights, with any router loss."""
        if self.unpackable:
            chosen, balance = self._on_stock_code(batch)
            self._count(chosen.argmax(-1), batch)
            return ((self.token_loss(chosen, batch.targets) + balance) * batch.weights).sum()

        hidden, targets, own, router_logits = self._to_head(batch)
        weights, guesses = _distinct_weights(batch), torch.empty_like(targets)
        total, _ = chunked_loss(
            self.bare, hidden, targets, self.token_loss, weights[own], compiler=self.compiler, guesses=guesses
        )
        self._count(self._for_each_target(batch, guesses, own), batch)
        if self.context:
            total = self.context.joined(total[None], targets.new_zeros(1), 1)[0]
        return total + _router_loss(self.bare, router_logits, batch) if router_logits else total

    def _to_head(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | slice, Sequence[Tensor]]:
        """The states (n, d) and targets (n,) that this process scores, which distinct targets those are, and any router
        logits. A target that a shared prefix repeats is taken once.
        """
        at, targets = _distinct(batch, batch.at), _distinct(batch, batch.targets)
        if not self.context:
            states, router_logits = families.up_to_head(self.bare, batch.inputs)
            return states.index_select(0, at), targets, slice(None), router_logits
        inputs, start = self.context.inputs(batch.inputs)
        states, parts = families.up_to_head(self.bare, inputs)
        own, tokens = ((start <= at) & (at < start + len(states))).nonzero()[:, 0], batch.inputs["input_ids"].shape[1]
        places = torch.arange(start, max(start, min(tokens, start + len(states))), device=at.device)
        whole = [self.context.joined(part[: len(places)], places, tokens) for part in parts]
        return states.index_select(0, at[own] - start), targets[own], own, whole

    def _for_each_target(self, batch: Batch, values: Tensor, own: Tensor | slice) -> Tensor:
        if self.context and isinstance(own, Tensor):
            values = self.context.joined(values, own, len(_distinct(batch, batch.at)))
        return values if batch.copies is None else values[batch.copies]

    def hidden_states(self, batch: Batch) -> Tensor:
        """The last hidden state that predicts each target, as the head takes it, (N, d)."""
        parts = [families.up_to_head(self.bare, inputs)[0] for inputs in self._inputs(batch)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).index_select(0, batch.at)

    def head_inputs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
        """For chunked_loss(): the distinct targets' hidden states, tokens and weights; and any router loss."""
        parts, routing = zip(*(families.up_to_head(self.bare, inputs) for inputs in self._inputs(batch)), strict=True)
        hidden = torch.cat(parts).index_select(0, _distinct(batch, batch.at))
        layers = [torch.cat(layer) for layer in zip(*routing, strict=True)]
        router_loss = _router_loss(self.bare, layers, batch) if layers else 0.0
        return hidden, _distinct(batch, batch.targets), _distinct_weights(batch), router_loss

    def token_log_probs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Each target's log-probability, (N,). Any function of them can be a loss."""
        return -self._token_losses(batch, lambda logits, targets: cross_entropy(logits / temperature, targets))

    def log_probs(self, batch: Batch) -> Tensor:
        """Each example's summed log-probability of its targets, (E,). Any function of them can be a loss."""
        return -batch.sum_by_example(self._token_losses(batch, cross_entropy))

    def _inputs(self, batch: Batch) -> list[dict[str, object]]:
        """For each call of the model. Stock code takes one sequence at a time."""
        if self.context and not self.unpackable:
            raise UserError("--context_parallel leaves each process only some hidden states, and this loss needs all.")
        if not self.unpackable:
            return [batch.inputs]
        sequences = batch.inputs["input_ids"].split(batch.inputs["host_lengths"].keys, 1)
        return [{"input_ids": ids, "use_cache": False} for ids in sequences]

    def _on_stock_code(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """Each target's logits (N, vocabulary), and the router loss of its sequence."""
        outputs = [self.bare(**inputs) for inputs in self._inputs(batch)]
        whole = outputs[0].logits if len(outputs) == 1 else torch.cat([output.logits for output in outputs], 1)
        balance = [output.aux_loss for output in outputs if torch.is_tensor(output.get("aux_loss"))]
        each = families.router_weight(self.bare) * torch.stack(balance)[batch.sequences] if balance else 0.0
        return whole[0, batch.at].float(), each

    def _token_losses(self, batch: Batch, token_loss: _TokenLoss, counted: bool = False) -> Tensor:
        if self.unpackable:
            chosen = self._on_stock_code(batch)[0]
            losses, guesses = token_loss(chosen, batch.targets), chosen.argmax(-1)
        else:
            hidden, targets, own, _ = self._to_head(batch)
            guesses = torch.zeros_like(targets)
            losses = _Head(self.bare, targets, token_loss, self.compiler, guesses).each_loss(hidden, targets)
            losses, guesses = (self._for_each_target(batch, x, own) for x in (losses, guesses))
        if counted:
            self._count(guesses, batch)
        return losses

    def _count(self, guesses: Tensor, batch: Batch) -> None:
        """For the log's token accuracy. The sums stay on the device."""
        right = guesses == batch.targets
        counts = torch.stack([right, torch.ones_like(right)]).sum(1)
        self.guesses = counts if self.guesses is None else self.guesses + counts


class WithoutDropout(CausalLoss):
    """For a loss that compares log-probabilities, which must then be the same each time that they are computed."""

    def __init__(self, model: PreTrainedModel, token_loss: _TokenLoss = cross_entropy) -> None:
        super().__init__(model, token_loss)
        for module in self.train().modules():  # so that speedups.py knows that a prefix can be shared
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
    owners = torch.repeat_interleave(lengths, output_size=len(both))  # given the size, it waits for no device
    means = both.new_zeros(len(lengths), *both.shape[1:]).index_add(0, owners, both) / lengths[:, None, None]
    each = both.shape[2] * (means[:, 0] * means[:, 1]).sum(-1)
    return families.router_weight(model) * (each[batch.sequences] * batch.weights).sum()


# ---------------------------------------------------------------- the head


def pad_vocabulary(x: Tensor, dim: int) -> Tensor:
    """With zeros up to a size that tensor cores take. At 50,257, half-precision products get slow kernels."""
    size = x.shape[dim]
    if x.dtype == torch.float32 or size % 8 == 0:
        return x
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, -size % 64))


def logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """What the stock model makes of its last hidden states, in float32."""
    head, hidden = model.get_output_embeddings(), families.before_head(model, hidden)
    if type(head) is not nn.Linear:
        return families.after_head(model)(head(hidden).float())
    raw = F.linear(hidden, pad_vocabulary(head.weight.to(product_dtype(head.weight)), 0))
    return _finish(families.after_head(model), raw, len(head.weight), head.bias)


def _finish(after: families.AfterHead, raw: Tensor, vocabulary: int, bias: Tensor | None) -> Tensor:
    """From the head's product to float32 logits. The padding ends here, so no loss ever sees it."""
    logits = (raw if raw.shape[-1] == vocabulary else raw[..., :vocabulary]).float()
    return after(logits if bias is None else logits + bias)


def chunked_loss(
    model: PreTrainedModel,
    hidden: Tensor,
    targets: Tensor,
    token_loss: _TokenLoss = cross_entropy,
    weights: Tensor | None = None,
    chunk_size: int | None = None,
    *,
    compiler: Compiler | None = None,
    guesses: Tensor | None = None,
    piece_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The weighted sum of token_loss over hidden states (n, d), and each token's loss (n,), detached.

    `guesses` (n,) is filled with the likeliest tokens. A token_loss may give k terms (n, k), if `weights` is (n, k).
    On a CPU it gets `piece_size` rows at a time: by default so few that they stay in the cache.
    """
    weights = torch.ones(len(targets), device=hidden.device) if weights is None else weights
    head = _Head(model, targets, token_loss, compiler or Compiler(), guesses, chunk_size, piece_size)
    if head.by_hand and torch.is_grad_enabled() and not weights.requires_grad:
        return _SummedLoss.apply(families.before_head(model, hidden), head.weight, head.bias, targets, weights, head)
    losses = head.each_loss(hidden, targets)
    return (losses * weights).sum(), losses.detach()


def chunk_rows(vocabulary: int, device: torch.device, compiled: bool) -> int:
    """Enough rows for the matrix product to run at full speed. Compiled, a chunk never exists in float32."""
    if compiled and device.type != "cpu":
        return min(4096, max(1, 2**29 // vocabulary // 128) * 128)
    return max(128, 2 ** (25 if device.type == "cpu" else 27) // vocabulary)


class _Head:
    """A model's head and a token loss, run so that one chunk of logits exists at a time.

    They are differentiated by hand, unless the head has an adapter or the token loss has parameters of its own.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        targets: Tensor,
        token_loss: _TokenLoss,
        compiler: Compiler,
        guesses: Tensor | None,  # (n,), to fill with the likeliest tokens
        chunk_size: int | None = None,
        piece_size: int | None = None,
    ) -> None:
        self.model, self.token_loss, self.compiler, self.guesses = model, token_loss, compiler, guesses
        self.chunk_size, self.piece_size = chunk_size, piece_size
        self.by_hand, head = False, model.get_output_embeddings()
        if trained := getattr(head, "modules_to_save", None):  # peft's copy of it
            head = trained["default"]
        adapter = getattr(head, "token_adapter", None)  # peft trains a few of its rows
        head = head if adapter is None else adapter.base_layer
        if type(head) is not nn.Linear:
            return
        self.table, self.bias = head.weight, head.bias  # (vocabulary, d)
        self.weight: Tensor = self.table  # what gets the gradient: the table, or the rows that replace some of it
        self.tokens: Tensor | None = None  # those rows' places in the table
        if adapter is not None and adapter.rows is not None:
            self.weight, self.tokens = adapter.rows, adapter.tokens
        sample = token_loss(torch.zeros(len(targets[:1]), len(self.table), device=self.table.device), targets[:1])
        self.by_hand = not sample.requires_grad
        self.terms = sample.shape[1:]  # the shape of one token's loss

    def each_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each token's loss (n,), with a gradient. The logits are made again for the backward pass."""
        if self.by_hand:
            return _EachLoss.apply(families.before_head(self.model, hidden), self.weight, self.bias, targets, self)

        def one_chunk(hidden: Tensor, rows: slice) -> Tensor:
            chunk = logits(self.model, hidden)
            if self.guesses is not None:
                self.guesses[rows] = chunk.argmax(-1)
            return self.token_loss(chunk, targets[rows])

        vocabulary = self.model.config.get_text_config().vocab_size
        size = self.chunk_size or chunk_rows(vocabulary, hidden.device, compiled=False)
        chunks = [(part, slice(i * size, (i + 1) * size)) for i, part in enumerate(hidden.split(size))]
        return torch.cat([checkpoint(one_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    def run(
        self, hidden: Tensor, targets: Tensor, weights: Tensor | None = None, needed: Sequence[bool] = (False,) * 3
    ) -> tuple[Tensor, _Gradients]:
        """Each token's loss (n,); and with `weights`, the needed gradients of the weighted sum."""
        vocabulary, losses = len(self.table), torch.empty(len(hidden), *self.terms, device=hidden.device)
        table = pad_vocabulary(self.table.to(product_dtype(self.table)), 0)
        weight = table if self.tokens is None else self.weight.to(table.dtype)
        allocate = torch.empty_like if len(hidden) else torch.zeros_like  # the chunks overwrite them, if there are any
        d_hidden = allocate(hidden, dtype=torch.float32) if needed[0] else None
        d_weight = allocate(weight, dtype=torch.float32) if needed[1] else None
        d_bias = torch.zeros_like(self.bias, dtype=torch.float32) if needed[2] else None
        hidden, compiled = hidden.to(table.dtype), self.compiler.compiles(_PART)
        size = self.chunk_size or chunk_rows(vocabulary, table.device, compiled)
        buffer = None if compiled else hidden.new_empty(min(size, len(hidden)), len(table))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            # First the chunk's logits, (rows, vocabulary), and then their gradient.
            chunk = torch.mm(hidden[rows], table.T, out=None if buffer is None else buffer[: len(hidden[rows])])
            if self.tokens is not None:
                chunk.index_copy_(1, self.tokens, hidden[rows] @ weight.T)
            differentiate = self._in_one_kernel if compiled else self._in_pieces
            losses[rows], guesses, chunk = differentiate(
                chunk, targets[rows], None if weights is None else weights[rows]
            )
            if self.guesses is not None:
                self.guesses[rows] = guesses
            if d_bias is not None:
                d_bias += chunk.sum(0, dtype=torch.float32)[:vocabulary]
            columns = chunk if self.tokens is None else chunk.index_select(1, self.tokens)  # those of `weight`
            if d_hidden is not None:
                d_hidden[rows] = columns @ weight
                if self.tokens is not None:
                    d_hidden[rows] += chunk.index_fill_(1, self.tokens, 0) @ table
            if d_weight is not None:  # a sum over thousands of rows can overflow fp16, whatever the loss scale
                add_product(d_weight, columns.T, hidden[rows], headroom=64, overwrite=start == 0)
        return losses, [d_hidden, None if d_weight is None else d_weight[: len(self.weight)], d_bias]

    def _in_one_kernel(self, raw: Tensor, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        operands = raw, targets.clone(), None if weights is None else weights.clone()  # a view would compile anew
        mark_dynamic(0, *operands)
        return self.compiler.run(_PART, _loss_and_gradient, self._scorer(), *operands)

    def _in_pieces(self, raw: Tensor, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        # On a CPU the loss reads its input several times, so it gets pieces that stay in the cache.
        size = (self.piece_size or max(1, 2**19 // len(self.table))) if raw.is_cpu else len(raw)
        score = self._scorer()
        losses = raw.new_empty(len(raw), *self.terms, dtype=torch.float32)
        guesses = targets.new_empty(len(raw), dtype=torch.long)
        for start in range(0, len(raw), size):
            rows = slice(start, start + size)
            its_weights = None if weights is None else weights[rows]
            losses[rows], guesses[rows], raw[rows] = _loss_and_gradient(score, raw[rows], targets[rows], its_weights)
        return losses, guesses, raw

    def _scorer(self) -> _Scorer:
        after, vocabulary, token_loss = families.after_head(self.model), len(self.table), self.token_loss
        bias = None if self.bias is None else self.bias.detach()

        def score(raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            logits = _finish(after, raw, vocabulary, bias)
            return token_loss(logits, targets), logits.detach().max(-1).indices

        return score


def _loss_and_gradient(
    score: _Scorer, raw: Tensor, targets: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss and likeliest token, and the gradient of the weighted sum; with no weights, `raw` as it is."""
    if weights is None:
        return *score(raw, targets), raw
    if torch.compiler.is_compiling():  # vjp puts all in one graph, but takes fewer functions than autograd does
        losses, pull_back, guesses = torch.func.vjp(lambda x: score(x, targets), raw, has_aux=True)  # type: ignore[misc]
        return losses, guesses, pull_back(weights)[0]
    with torch.enable_grad():
        leaf = raw.detach().requires_grad_()
        losses, guesses = score(leaf, targets)
    return losses.detach(), guesses, torch.autograd.grad(losses, leaf, weights)[0]


class _SummedLoss(torch.autograd.Function):
    """The loss is a sum, so each chunk's gradients can be taken while its logits exist. None is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, weights: Tensor, head: _Head
    ) -> tuple[Tensor, Tensor]:
        losses, ctx.gradients = head.run(hidden, targets, weights, ctx.needs_input_grad)
        ctx.weight = weight
        ctx.mark_non_differentiable(losses)
        return (losses * weights).sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight, d_bias = ctx.gradients
        ctx.gradients = None  # they are scaled in place, and so good for one backward pass only
        if d_weight is not None:
            d_weight = add_scaled_gradient(ctx.weight, d_weight, scale)
        for gradient in (d_hidden, d_bias):
            if gradient is not None:
                gradient.mul_(scale)
        return d_hidden, d_weight, d_bias, None, None, None


class _EachLoss(torch.autograd.Function):
    """Here each token's weight is known only in the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: _Head) -> Tensor:
        ctx.save_for_backward(hidden, targets)
        ctx.head, ctx.autocast = head, current_autocast(hidden.device)
        return head.run(hidden, targets)[0]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.autocast:
            return *ctx.head.run(*ctx.saved_tensors, weights, ctx.needs_input_grad)[1], None, None


def current_autocast(device: torch.device) -> torch.autocast:
    """For a backward pass that computes again what the forward pass did."""
    kind = device.type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
