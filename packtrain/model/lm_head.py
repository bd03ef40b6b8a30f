"""The LM head and its loss, run a chunk of tokens at a time, so that few logits exist at once.

In shapes, n is the number of tokens with a target, and d is the hidden size.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from packtrain import patches
from packtrain.model.compiling import Compiler, mark_dynamic
from packtrain.model.families import is_roberta, kind, setting
from packtrain.model.products import add_product, product_dtype
from packtrain.model.projections import add_scaled_gradient

# Float32 logits (n, vocabulary), targets (n,) -> losses (n,).
TokenLoss = Callable[[Tensor, Tensor], Tensor]
# The head's raw product (n, padded vocabulary), targets (n,) -> losses, predictions (n,).
_Scorer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
_PART = "the loss"  # what the compiler's messages call this code


# ---------------------------------------------------------------- before the head


def up_to_head(model: PreTrainedModel, inputs: patches.Inputs) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Run the stock model without its head.

    Returns the head's input (T, d), and the router logits if the model has a load-balancing loss.
    """
    hidden_states: list[Tensor] = []
    router_logits: tuple[Tensor, ...] = ()

    def capture_hidden(hidden: Tensor) -> Tensor:
        hidden_states.append(hidden[0])
        return hidden.new_zeros(1, 0, _vocab_size(model))

    def capture_router_logits(module: nn.Module, args: object, output: ModelOutput) -> None:
        nonlocal router_logits
        if getattr(output, "router_logits", None):
            router_logits = output.router_logits
            output.router_logits = []  # given a list, the stock loss is 0 and costs nothing

    head = model.get_output_embeddings()
    instance_forward = vars(head).get("forward")  # another library may have patched it
    head.forward = capture_hidden
    try:
        with model.base_model.register_forward_hook(capture_router_logits):
            output = model(**inputs)
    finally:
        del head.forward
        if instance_forward:
            head.forward = instance_forward
    has_balancing_loss = output.get("aux_loss") is not None
    return hidden_states[-1], router_logits if has_balancing_loss else ()


def before_head(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The head's input. For most models that is `hidden` itself.

    Simplex diffusion runs a RoBERTa only to its last hidden state, one block short of its head.
    """
    stops_early = is_roberta(model.config) and kind(model.config) != "masked"
    if stops_early and type(model).__name__.endswith("ForMaskedLM"):
        return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))
    return hidden


def _vocab_size(model: PreTrainedModel) -> int:
    return setting(model.config.get_text_config(), "vocab_size")


# ---------------------------------------------------------------- after the head


@dataclass(frozen=True)
class AfterHead:
    """What a model does to its head's output: a scale, and then perhaps a softcap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = torch.tanh(logits / self.cap) * self.cap
        return logits


def after_head(model: PreTrainedModel) -> AfterHead:
    """The model's scale and softcap, found once. Raises ValueError if it does anything else."""
    if "after_head" not in vars(model):
        model.after_head = _fit_ramp(model) if isinstance(model, PreTrainedModel) else AfterHead()
    return model.after_head


def _fit_ramp(model: PreTrainedModel) -> AfterHead:
    """Feed known values through the code after the head, and fit a scale and a softcap to them."""
    # The tiny value shows the scale, the huge one shows the cap, and the ramp checks the fit.
    values = [2.0**-30, 2.0**60, *range(-90, 90, 7)]
    points = torch.tensor(values, dtype=torch.float64, device="cpu")
    vocab_size = _vocab_size(model)
    head = model.get_output_embeddings()
    try:
        hollow_model = _hollow(model, head, points[None, :, None], vocab_size)
        input_ids = torch.zeros(1, len(points), dtype=torch.long)
        logits = type(model).forward(hollow_model, input_ids=input_ids).logits
        slope = _rounded(logits[0, 0, 0] / points[0])
        top = _rounded(logits[0, 1, 0])
        fit = AfterHead(scale=slope, cap=top if top < 1e9 else None)
        fits = torch.allclose(logits.double(), fit(points)[:, None], rtol=1e-5, atol=0)
        if fits and logits.shape[-1] == vocab_size:
            return fit
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        pass
    raise ValueError("its logits are not its head's output under a scale or a softcap")


def _hollow(module: nn.Module, head: nn.Module, ramp: Tensor, vocab_size: int) -> nn.Module:
    """A copy of `module` that keeps only the code on the way to the head, which returns `ramp`.

    The rest is mocked. So it runs wherever the weights are, and draws no random numbers.
    """
    if module is head:
        return MagicMock(return_value=ramp.expand(-1, -1, vocab_size))
    if any(part is head for part in module.modules()):
        shell = copy.copy(module)
        shell._modules = dict(module._modules)
        for name, child in module._modules.items():
            if child:  # None and empty containers stay
                shell._modules[name] = _hollow(child, head, ramp, vocab_size)
        return shell
    if isinstance(module, PreTrainedModel):  # the backbone, which may hold the scale
        floats = {name: value for name, value in vars(module).items() if isinstance(value, float)}
        return MagicMock(**floats)
    return MagicMock(return_value=ramp)


def _rounded(value: Tensor) -> float:
    """The value to 8 significant digits."""
    return float(f"{float(value):.8g}")


# ---------------------------------------------------------------- logits


def pad_vocabulary(tensor: Tensor, dim: int) -> Tensor:
    """Pad a dimension with zeros, up to a size that tensor cores take.

    At a size such as 50,257, half-precision matrix products get slow kernels.
    """
    size = tensor.shape[dim]
    if tensor.dtype == torch.float32 or size % 8 == 0:
        return tensor
    later_dims = tensor.dim() - 1 - dim  # F.pad counts from the last dimension
    return F.pad(tensor, (0, 0) * later_dims + (0, -size % 64))


def logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The float32 logits that the stock model makes of its last hidden states."""
    head = model.get_output_embeddings()
    hidden = before_head(model, hidden)
    if type(head) is not nn.Linear:
        return after_head(model)(head(hidden).float())
    raw = F.linear(hidden, _padded_table(head.weight))
    return _to_logits(raw, len(head.weight), head.bias, after_head(model))


def _padded_table(table: Tensor) -> Tensor:
    """The head's weight (vocabulary, d), in the dtype and at the size for a fast product."""
    return pad_vocabulary(table.to(product_dtype(table)), 0)


def _to_logits(raw: Tensor, vocab_size: int, bias: Tensor | None, after: AfterHead) -> Tensor:
    """Float32 logits from the head's raw product. The padding ends here, so no loss sees it."""
    if raw.shape[-1] != vocab_size:
        raw = raw[..., :vocab_size]
    logits = raw.float()
    return after(logits if bias is None else logits + bias)


# ---------------------------------------------------------------- the loss


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The default TokenLoss: each target's negative log-likelihood."""
    return F.cross_entropy(logits, targets, reduction="none")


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
    """The weighted sum of `token_loss` over hidden states (n, d), and the detached losses (n,).

    `predictions` (n,) is filled with the likeliest tokens. A token loss may give k terms (n, k), if
    `weights` is (n, k). On a CPU it gets `piece_size` rows at a time: by default so few that they
    stay in the cache.
    """
    if weights is None:
        weights = torch.ones(len(targets), device=hidden.device)
    compiler = compiler or Compiler()
    head = ChunkedHead(model, targets, token_loss, compiler, predictions, chunk_size, piece_size)
    if head.manual_backward and torch.is_grad_enabled() and not weights.requires_grad:
        hidden = before_head(model, hidden)
        return _SummedLoss.apply(hidden, head.weight, head.bias, targets, weights, head)
    losses = head.each_loss(hidden, targets)
    return (losses * weights).sum(), losses.detach()


def chunk_rows(vocabulary: int, device: torch.device, compiled: bool) -> int:
    """The rows of logits in a chunk: enough for the matrix product to run at full speed."""
    if device.type == "cpu":
        return max(128, 2**25 // vocabulary)
    if not compiled:
        return max(128, 2**27 // vocabulary)
    # Compiled, a chunk never exists in float32, so it can be larger.
    blocks = max(1, 2**29 // vocabulary // 128)
    return min(4096, blocks * 128)


class _Gradients(NamedTuple):
    """Float32 gradients of the head's inputs. One that is not needed is None."""

    hidden: Tensor | None  # (n, d)
    weight: Tensor | None  # (vocabulary, d), or (trained rows, d)
    bias: Tensor | None  # (vocabulary,)


class ChunkedHead:
    """A model's head and a token loss, run so that one chunk of logits exists at a time.

    The backward pass is written by hand. Autograd does it only if the head has an adapter, or if
    the token loss has parameters of its own.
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
        self.model = model
        self.token_loss = token_loss
        self.compiler = compiler
        self.predictions = predictions
        self.chunk_size = chunk_size
        self.piece_size = piece_size
        self.manual_backward = False

        head = model.get_output_embeddings()
        trained_copies = getattr(head, "modules_to_save", None)  # peft trains a copy of the head
        if trained_copies:
            head = trained_copies["default"]
        adapter = getattr(head, "token_adapter", None)  # peft trains a few of its rows
        if adapter is not None:
            head = adapter.base_layer
        if type(head) is not nn.Linear:
            return

        self.table = head.weight  # (vocabulary, d)
        self.bias = head.bias
        # What gets the gradient: the table, or the trained rows that replace some of it.
        self.weight: Tensor = self.table
        self.tokens: Tensor | None = None  # those rows' places in the table
        if adapter is not None and adapter.rows is not None:
            self.weight = adapter.rows
            self.tokens = adapter.tokens

        # Try the loss on one token, to see its shape and whether it has parameters.
        trial_targets = targets[:1]
        trial_logits = torch.zeros(len(trial_targets), len(self.table), device=self.table.device)
        trial_loss = token_loss(trial_logits, trial_targets)
        self.manual_backward = not trial_loss.requires_grad
        self.loss_shape = trial_loss.shape[1:]  # of one token's loss

    def each_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Each token's loss (n,), with a gradient. The backward pass computes the logits again."""
        if self.manual_backward:
            hidden = before_head(self.model, hidden)
            return _EachLoss.apply(hidden, self.weight, self.bias, targets, self)

        def chunk_losses(chunk_hidden: Tensor, rows: slice) -> Tensor:
            chunk_logits = logits(self.model, chunk_hidden)
            if self.predictions is not None:
                self.predictions[rows] = chunk_logits.argmax(-1)
            return self.token_loss(chunk_logits, targets[rows])

        vocab_size = self.model.config.get_text_config().vocab_size
        size = self.chunk_size or chunk_rows(vocab_size, hidden.device, compiled=False)
        losses = []
        for index, chunk_hidden in enumerate(hidden.split(size)):
            rows = slice(index * size, (index + 1) * size)
            losses.append(checkpoint(chunk_losses, chunk_hidden, rows, use_reentrant=False))
        return torch.cat(losses)

    def run(
        self,
        hidden: Tensor,
        targets: Tensor,
        weights: Tensor | None = None,
        needed: Sequence[bool] = (False, False, False),
    ) -> tuple[Tensor, _Gradients]:
        """Each token's loss (n,) and, given `weights`, the gradients of the weighted sum.

        `needed` says which to compute: that of `hidden`, of the head's weight and of its bias.
        """
        losses = torch.empty(len(hidden), *self.loss_shape, device=hidden.device)
        table = _padded_table(self.table)
        weight = table if self.tokens is None else self.weight.to(table.dtype)
        gradients = self._new_gradients(hidden, weight, needed)
        hidden = hidden.to(table.dtype)

        compiled = self.compiler.compiles(_PART)
        differentiate = self._in_one_kernel if compiled else self._in_pieces
        size = self.chunk_size or chunk_rows(len(self.table), table.device, compiled)
        buffer = None if compiled else hidden.new_empty(min(size, len(hidden)), len(table))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            chunk_hidden = hidden[rows]
            chunk_weights = None if weights is None else weights[rows]
            out = None if buffer is None else buffer[: len(chunk_hidden)]
            # (rows, padded vocabulary). One name holds first the raw logits and then their
            # gradient, so that the logits are freed.
            chunk = torch.mm(chunk_hidden, table.T, out=out)
            if self.tokens is not None:
                chunk.index_copy_(1, self.tokens, chunk_hidden @ weight.T)
            losses[rows], predictions, chunk = differentiate(chunk, targets[rows], chunk_weights)
            if self.predictions is not None:
                self.predictions[rows] = predictions
            self._add_gradients(gradients, rows, chunk, chunk_hidden, table, weight)

        if gradients.weight is not None:
            without_padding = gradients.weight[: len(self.weight)]
            gradients = gradients._replace(weight=without_padding)
        return losses, gradients

    def _new_gradients(self, hidden: Tensor, weight: Tensor, needed: Sequence[bool]) -> _Gradients:
        # The chunks overwrite the first two, so those need zeros only if there are no chunks.
        allocate = torch.empty_like if len(hidden) else torch.zeros_like
        return _Gradients(
            hidden=allocate(hidden, dtype=torch.float32) if needed[0] else None,
            weight=allocate(weight, dtype=torch.float32) if needed[1] else None,
            bias=torch.zeros_like(self.bias, dtype=torch.float32) if needed[2] else None,
        )

    def _add_gradients(
        self,
        gradients: _Gradients,
        rows: slice,
        d_logits: Tensor,
        hidden: Tensor,
        table: Tensor,
        weight: Tensor,
    ) -> None:
        """Take one chunk's gradient back through the head. This may overwrite `d_logits`."""
        d_hidden, d_weight, d_bias = gradients
        if d_bias is not None:
            d_bias += d_logits.sum(0, dtype=torch.float32)[: len(self.table)]
        # The columns that came from `weight`.
        d_columns = d_logits if self.tokens is None else d_logits.index_select(1, self.tokens)
        if d_hidden is not None:
            d_hidden[rows] = d_columns @ weight
            if self.tokens is not None:  # the other columns came from the frozen table
                d_hidden[rows] += d_logits.index_fill_(1, self.tokens, 0) @ table
        if d_weight is not None:
            # Without headroom, a sum over thousands of rows can overflow fp16 at any loss scale.
            add_product(d_weight, d_columns.T, hidden, headroom=64, overwrite=rows.start == 0)

    def _in_one_kernel(
        self, raw: Tensor, targets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """_loss_and_gradient() of a chunk, compiled."""
        # Copies, since a view would compile anew.
        targets = targets.clone()
        if weights is not None:
            weights = weights.clone()
        mark_dynamic(0, raw, targets, weights)
        return self.compiler.run(_PART, _loss_and_gradient, self._scorer(), raw, targets, weights)

    def _in_pieces(
        self, raw: Tensor, targets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """_loss_and_gradient() of a chunk, not compiled. The gradient overwrites `raw`."""
        size = len(raw)
        if raw.is_cpu:
            # The loss reads its input several times, so it gets pieces that stay in the cache.
            size = self.piece_size or max(1, 2**19 // len(self.table))
        score = self._scorer()
        losses = raw.new_empty(len(raw), *self.loss_shape, dtype=torch.float32)
        predictions = targets.new_empty(len(raw), dtype=torch.long)
        for start in range(0, len(raw), size):
            rows = slice(start, start + size)
            piece_weights = None if weights is None else weights[rows]
            losses[rows], predictions[rows], raw[rows] = _loss_and_gradient(
                score, raw[rows], targets[rows], piece_weights
            )
        return losses, predictions, raw

    def _scorer(self) -> _Scorer:
        """The function from the head's raw product to each token's loss and prediction."""
        after = after_head(self.model)
        vocab_size = len(self.table)
        token_loss = self.token_loss
        bias = None if self.bias is None else self.bias.detach()

        def score(raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            logits = _to_logits(raw, vocab_size, bias, after)
            return token_loss(logits, targets), logits.detach().max(-1).indices

        return score


def _loss_and_gradient(
    score: _Scorer, raw: Tensor, targets: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss and prediction, and the weighted sum's gradient with respect to `raw`.

    Without weights, `raw` is returned in place of the gradient.
    """
    if weights is None:
        losses, predictions = score(raw, targets)
        return losses, predictions, raw
    if torch.compiler.is_compiling():
        # vjp puts everything in one graph, but supports fewer functions than autograd does.
        outputs = torch.func.vjp(lambda raw: score(raw, targets), raw, has_aux=True)
        losses, pull_back, predictions = outputs  # type: ignore[misc]
        (gradient,) = pull_back(weights)
        return losses, predictions, gradient
    with torch.enable_grad():
        leaf = raw.detach().requires_grad_()
        losses, predictions = score(leaf, targets)
    (gradient,) = torch.autograd.grad(losses, leaf, weights)
    return losses.detach(), predictions, gradient


class _SummedLoss(torch.autograd.Function):
    """The weighted sum of the losses, with no logits computed twice.

    The weights are known, so the forward pass takes each chunk's gradients while its logits exist.
    """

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
    """Each token's loss. Its weight is known only in the backward pass, which recomputes logits."""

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
        ctx.head = head
        ctx.autocast = current_autocast(hidden.device)
        losses, _ = head.run(hidden, targets)
        return losses

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.autocast:
            hidden, targets = ctx.saved_tensors
            _, gradients = ctx.head.run(hidden, targets, weights, ctx.needs_input_grad)
        return *gradients, None, None


def current_autocast(device: torch.device) -> torch.autocast:
    """The present autocast state, for a backward pass that recomputes what the forward pass did."""
    dtype = torch.get_autocast_dtype(device.type)
    return torch.autocast(device.type, dtype, torch.is_autocast_enabled(device.type))
