"""The head and its loss, a chunk of targets at a time, so that all the logits never exist at once."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from packtrain import patches
from packtrain.model.compiling import Compiler, mark_dynamic
from packtrain.model.families import is_encoder, kind, setting
from packtrain.model.products import add_product, product_dtype
from packtrain.model.projections import add_scaled_gradient

# ---------------------------------------------------------------- the head


def up_to_head(model: PreTrainedModel, inputs: patches.Inputs) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Run the stock model but for its head. Returns the head's input (T, d), and the router logits of any loss."""
    head, taken = model.get_output_embeddings(), dict[str, Any]()

    def take(hidden: Tensor) -> Tensor:
        taken["hidden"] = hidden[0]
        return hidden.new_zeros(1, 0, setting(model.config.get_text_config(), "vocab_size"))

    def take_routing(module: nn.Module, args: object, output: Any) -> None:
        # Given a list, the stock loss is 0 and costs nothing.
        if routing := getattr(output, "router_logits", None):
            taken["routing"], output.router_logits = routing, []

    own, head.forward = vars(head).get("forward"), take
    try:
        with model.base_model.register_forward_hook(take_routing):
            output = model(**inputs)
    finally:
        del head.forward
        if own:
            head.forward = own
    return taken["hidden"], () if output.get("aux_loss") is None else taken.get("routing", ())


def before_head(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Simplex diffusion runs a RoBERTa as far as its last hidden state, which is a block short of its head."""
    stops_early = is_encoder(model.config) and kind(model.config) != "masked"
    if stops_early and type(model).__name__.endswith("ForMaskedLM"):
        return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))
    return hidden


@dataclass(frozen=True)
class AfterHead:
    """What a model does to its head's output."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


def after_head(model: PreTrainedModel) -> AfterHead:
    """Found by feeding known values through the code after the head. Raises ValueError unless it scales or caps."""
    if "after_head" not in vars(model):
        model.after_head = _fit_ramp(model) if isinstance(model, PreTrainedModel) else AfterHead()
    return model.after_head


def _fit_ramp(model: PreTrainedModel) -> AfterHead:
    points = torch.tensor(
        [2.0**-30, 2.0**60, *range(-90, 90, 7)], dtype=torch.float64, device="cpu"
    )
    vocabulary = setting(model.config.get_text_config(), "vocab_size")
    head, ramp = model.get_output_embeddings(), points[None, :, None]

    def hollow(module: nn.Module) -> Any:
        """The code on the way to the head, with no weights. So it runs wherever those are, and draws nothing."""
        if module is head:
            return MagicMock(return_value=ramp.expand(-1, -1, vocabulary))
        if all(part is not head for part in module.modules()):
            scales = {name: x for name, x in vars(module).items() if isinstance(x, float)}
            return (
                MagicMock(**scales)
                if isinstance(module, PreTrainedModel)
                else MagicMock(return_value=ramp)
            )
        shell = copy.copy(module)
        shell._modules = {name: child and hollow(child) for name, child in module._modules.items()}
        return shell

    try:
        logits = (
            type(model)
            .forward(hollow(model), input_ids=torch.zeros(1, len(points), dtype=torch.long))
            .logits
        )
        slope, top = (
            float(f"{float(x):.8g}") for x in (logits[0, 0, 0] / points[0], logits[0, 1, 0])
        )
        fit = AfterHead(slope, top if top < 1e9 else None)
        if logits.shape[-1] == vocabulary and torch.allclose(
            logits.double(), fit(points)[:, None], rtol=1e-5, atol=0
        ):
            return fit
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        pass
    raise ValueError("its logits are not its head's output under a scale or a softcap")


# Float32 logits (n, vocabulary), targets (n,) -> losses (n,).
TokenLoss = Callable[[Tensor, Tensor], Tensor]
# The head's product, targets -> losses, likeliest tokens.
_Scorer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
_Gradients = list[Tensor | None]  # of the hidden states, the head's weight and its bias
_PART = "the loss"


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


# ---------------------------------------------------------------- the head


def pad_vocabulary(x: Tensor, dim: int) -> Tensor:
    """With zeros up to a size that tensor cores take. At 50,257, half-precision products get slow kernels."""
    size = x.shape[dim]
    if x.dtype == torch.float32 or size % 8 == 0:
        return x
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, -size % 64))


def logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """What the stock model makes of its last hidden states, in float32."""
    head, hidden = model.get_output_embeddings(), before_head(model, hidden)
    if type(head) is not nn.Linear:
        return after_head(model)(head(hidden).float())
    raw = F.linear(hidden, pad_vocabulary(head.weight.to(product_dtype(head.weight)), 0))
    return _finish(after_head(model), raw, len(head.weight), head.bias)


def _finish(after: AfterHead, raw: Tensor, vocabulary: int, bias: Tensor | None) -> Tensor:
    """From the head's product to float32 logits. The padding ends here, so no loss ever sees it."""
    logits = (raw if raw.shape[-1] == vocabulary else raw[..., :vocabulary]).float()
    return after(logits if bias is None else logits + bias)


def chunked_loss(
    model: PreTrainedModel,
    hidden: Tensor,
    targets: Tensor,
    token_loss: TokenLoss = cross_entropy,
    weights: Tensor | None = None,
    chunk_size: int | None = None,
    *,
    compiler: Compiler | None = None,
    predictions: Tensor | None = None,
    piece_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The weighted sum of token_loss over hidden states (n, d), and each token's loss (n,), detached.

    `predictions` (n,) is filled with the likeliest tokens. A token_loss may give k terms (n, k), if `weights` is (n, k).
    On a CPU it gets `piece_size` rows at a time: by default so few that they stay in the cache.
    """
    weights = torch.ones(len(targets), device=hidden.device) if weights is None else weights
    head = ChunkedHead(
        model, targets, token_loss, compiler or Compiler(), predictions, chunk_size, piece_size
    )
    if head.by_hand and torch.is_grad_enabled() and not weights.requires_grad:
        return _SummedLoss.apply(
            before_head(model, hidden), head.weight, head.bias, targets, weights, head
        )
    losses = head.each_loss(hidden, targets)
    return (losses * weights).sum(), losses.detach()


def chunk_rows(vocabulary: int, device: torch.device, compiled: bool) -> int:
    """Enough rows for the matrix product to run at full speed. Compiled, a chunk never exists in float32."""
    if compiled and device.type != "cpu":
        return min(4096, max(1, 2**29 // vocabulary // 128) * 128)
    return max(128, 2 ** (25 if device.type == "cpu" else 27) // vocabulary)


class ChunkedHead:
    """A model's head and a token loss, run so that one chunk of logits exists at a time.

    They are differentiated by hand, unless the head has an adapter or the token loss has parameters of its own.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        targets: Tensor,
        token_loss: TokenLoss,
        compiler: Compiler,
        predictions: Tensor | None,  # (n,), to fill with the likeliest tokens
        chunk_size: int | None = None,
        piece_size: int | None = None,
    ) -> None:
        self.model, self.token_loss, self.compiler, self.predictions = (
            model,
            token_loss,
            compiler,
            predictions,
        )
        self.chunk_size, self.piece_size = chunk_size, piece_size
        self.by_hand, head = False, model.get_output_embeddings()
        if trained := getattr(head, "modules_to_save", None):  # peft's copy of it
            head = trained["default"]
        adapter = getattr(head, "token_adapter", None)  # peft trains a few of its rows
        head = head if adapter is None else adapter.base_layer
        if type(head) is not nn.Linear:
            return
        self.table, self.bias = head.weight, head.bias  # (vocabulary, d)
        # What gets the gradient: the table, or the rows that replace some of it.
        self.weight: Tensor = self.table
        self.tokens: Tensor | None = None  # those rows' places in the table
        if adapter is not None and adapter.rows is not None:
            self.weight, self.tokens = adapter.rows, adapter.tokens
        sample = token_loss(
            torch.zeros(len(targets[:1]), len(self.table), device=self.table.device), targets[:1]
        )
        self.by_hand = not sample.requires_grad
        self.terms = sample.shape[1:]  # the shape of one token's loss

    def each_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each token's loss (n,), with a gradient. The logits are made again for the backward pass."""
        if self.by_hand:
            return _EachLoss.apply(
                before_head(self.model, hidden), self.weight, self.bias, targets, self
            )

        def one_chunk(hidden: Tensor, rows: slice) -> Tensor:
            chunk = logits(self.model, hidden)
            if self.predictions is not None:
                self.predictions[rows] = chunk.argmax(-1)
            return self.token_loss(chunk, targets[rows])

        vocabulary = self.model.config.get_text_config().vocab_size
        size = self.chunk_size or chunk_rows(vocabulary, hidden.device, compiled=False)
        chunks = [
            (part, slice(i * size, (i + 1) * size)) for i, part in enumerate(hidden.split(size))
        ]
        return torch.cat([checkpoint(one_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    def run(
        self,
        hidden: Tensor,
        targets: Tensor,
        weights: Tensor | None = None,
        needed: Sequence[bool] = (False,) * 3,
    ) -> tuple[Tensor, _Gradients]:
        """Each token's loss (n,); and with `weights`, the needed gradients of the weighted sum."""
        vocabulary, losses = (
            len(self.table),
            torch.empty(len(hidden), *self.terms, device=hidden.device),
        )
        table = pad_vocabulary(self.table.to(product_dtype(self.table)), 0)
        weight = table if self.tokens is None else self.weight.to(table.dtype)
        # The chunks overwrite them, if there are any.
        allocate = torch.empty_like if len(hidden) else torch.zeros_like
        d_hidden = allocate(hidden, dtype=torch.float32) if needed[0] else None
        d_weight = allocate(weight, dtype=torch.float32) if needed[1] else None
        d_bias = torch.zeros_like(self.bias, dtype=torch.float32) if needed[2] else None
        hidden, compiled = hidden.to(table.dtype), self.compiler.compiles(_PART)
        size = self.chunk_size or chunk_rows(vocabulary, table.device, compiled)
        buffer = None if compiled else hidden.new_empty(min(size, len(hidden)), len(table))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            # First the chunk's logits, (rows, vocabulary), and then their gradient.
            chunk = torch.mm(
                hidden[rows], table.T, out=None if buffer is None else buffer[: len(hidden[rows])]
            )
            if self.tokens is not None:
                chunk.index_copy_(1, self.tokens, hidden[rows] @ weight.T)
            differentiate = self._in_one_kernel if compiled else self._in_pieces
            losses[rows], predictions, chunk = differentiate(
                chunk, targets[rows], None if weights is None else weights[rows]
            )
            if self.predictions is not None:
                self.predictions[rows] = predictions
            if d_bias is not None:
                d_bias += chunk.sum(0, dtype=torch.float32)[:vocabulary]
            # Those of `weight`.
            columns = chunk if self.tokens is None else chunk.index_select(1, self.tokens)
            if d_hidden is not None:
                d_hidden[rows] = columns @ weight
                if self.tokens is not None:
                    d_hidden[rows] += chunk.index_fill_(1, self.tokens, 0) @ table
            # A sum over thousands of rows can overflow fp16, whatever the loss scale.
            if d_weight is not None:
                add_product(d_weight, columns.T, hidden[rows], headroom=64, overwrite=start == 0)
        return losses, [
            d_hidden,
            None if d_weight is None else d_weight[: len(self.weight)],
            d_bias,
        ]

    def _in_one_kernel(
        self, raw: Tensor, targets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # A view would compile anew.
        operands = (raw, targets.clone(), None if weights is None else weights.clone())
        mark_dynamic(0, *operands)
        return self.compiler.run(_PART, _loss_and_gradient, self._scorer(), *operands)

    def _in_pieces(
        self, raw: Tensor, targets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # On a CPU the loss reads its input several times, so it gets pieces that stay in the cache.
        size = (self.piece_size or max(1, 2**19 // len(self.table))) if raw.is_cpu else len(raw)
        score = self._scorer()
        losses = raw.new_empty(len(raw), *self.terms, dtype=torch.float32)
        predictions = targets.new_empty(len(raw), dtype=torch.long)
        for start in range(0, len(raw), size):
            rows = slice(start, start + size)
            its_weights = None if weights is None else weights[rows]
            losses[rows], predictions[rows], raw[rows] = _loss_and_gradient(
                score, raw[rows], targets[rows], its_weights
            )
        return losses, predictions, raw

    def _scorer(self) -> _Scorer:
        after, vocabulary, token_loss = after_head(self.model), len(self.table), self.token_loss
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
    # Vjp puts all in one graph, but takes fewer functions than autograd does.
    if torch.compiler.is_compiling():
        losses, pull_back, predictions = torch.func.vjp(
            lambda x: score(x, targets), raw, has_aux=True
        )  # type: ignore[misc]
        return losses, predictions, pull_back(weights)[0]
    with torch.enable_grad():
        leaf = raw.detach().requires_grad_()
        losses, predictions = score(leaf, targets)
    return losses.detach(), predictions, torch.autograd.grad(losses, leaf, weights)[0]


class _SummedLoss(torch.autograd.Function):
    """The loss is a sum, so each chunk's gradients can be taken while its logits exist. None is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        head: ChunkedHead,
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
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: ChunkedHead,
    ) -> Tensor:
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
