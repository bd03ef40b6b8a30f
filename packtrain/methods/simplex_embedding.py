"""From noisy simplexes to the model's input: softmax, self-conditioning, and the product with E.

A target enters the model as softmax(x) E: a mean of the embeddings, weighted by its noisy simplex
x. With self-conditioning, the logits z of the previous prediction join in, as softmax(z).

Shapes: n targets, V vocabulary entries, d the model's width. E is the embedding table, (V, d).
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from transformers import PreTrainedModel

from packtrain.flags.diffusion import SelfCondition, Settings
from packtrain.methods.simplex_noise import Chunk, simplex
from packtrain.model import families, lm_head
from packtrain.model.products import add_product, product_dtype

# Makes one or two distributions over the vocabulary for a chunk's targets, the same at every call.
_MakeDistributions = Callable[[Chunk], list[Tensor]]


def embedding_table(model: PreTrainedModel) -> Tensor:
    """E, (V, d), with the scale that a lookup has in the Gemma family."""
    table = model.get_input_embeddings().weight
    scale = families.embedding_scale(model)
    return table if scale is None else table * scale.to(table.dtype)


def input_distributions(
    settings: Settings, x: Tensor, previous: Tensor | None, picked: Tensor | None = None
) -> list[Tensor]:
    """What multiplies E, given the noisy simplex x and the previous logits z, both (n, V).

    That is p = softmax(x) without self-conditioning. With it, it is the mixture of p and
    q = softmax(z), or [p, q] where they can only be joined as embeddings. Before the first
    prediction z is zeros, and q has one row, which serves all targets.

    The modes "with projection" replace z by S(picked), where `picked` (n,) are the tokens that were
    drawn from z, by default its likeliest.
    """
    mode = settings.self_condition
    if mode == "none":
        return [x.softmax(-1)]

    vocab_size = x.shape[1]
    if previous is None:
        z = x.new_zeros(1, vocab_size)
    elif "with_projection" in mode:
        tokens = previous.argmax(-1) if picked is None else picked
        z = simplex(tokens, vocab_size, settings.simplex_value)
    else:
        z = previous
    if settings.self_condition_mix == "logits":
        return [mix(mode, x, z).softmax(-1)]

    p = x.softmax(-1)
    stays_zero = previous is None and settings.self_condition_zeros_after_softmax
    q = z if stays_zero else z.softmax(-1)
    # A sum or a mean commutes with E, so mixing first saves a product.
    is_linear = mode.endswith(("addition", "mean"))
    if settings.self_condition_mix == "probabilities" or is_linear:
        return [mix(mode, p, q)]
    return [p, q]


def mix(mode: SelfCondition, current: Tensor, previous: Tensor) -> Tensor:
    """Mix the noisy input with the previous prediction, as logits, probabilities or embeddings."""
    if mode.endswith("addition"):
        return current + previous
    if mode == "logits_mean":
        return current.lerp(previous, 0.5)
    if mode == "logits_max":
        return current.maximum(previous)
    return current * previous


def cast_and_pad(distributions: list[Tensor], table: Tensor) -> list[Tensor]:
    """Give distributions the dtype and the padded vocabulary that embed_in_chunks() expects."""
    dtype = product_dtype(table)
    return [lm_head.pad_vocabulary(p.to(dtype), 1) for p in distributions]


def embed_in_chunks(table: Tensor, make: _MakeDistributions, chunks: list[Chunk]) -> Tensor:
    """Multiply the distributions make(chunk) by E for every chunk, giving (1 or 2, n, d).

    Only one chunk's distributions exist at a time: the backward pass calls `make` again. They must
    come from cast_and_pad(), and get no gradient.
    """
    return _EmbedInChunks.apply(table, make, chunks)


class _Context(FunctionCtx):
    needs_input_grad: tuple[bool, ...]
    make: _MakeDistributions
    chunks: list[Chunk]
    autocast: AbstractContextManager[object]
    padded_shape: torch.Size
    vocab_size: int
    kept: list[Tensor] | None  # the last chunk's distributions, with which the backward pass begins


class _EmbedInChunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, table: Tensor, make: _MakeDistributions, chunks: list[Chunk]
    ) -> Tensor:
        padded = lm_head.pad_vocabulary(table.to(product_dtype(table)), 0)
        ctx.make = make
        ctx.chunks = chunks
        ctx.autocast = lm_head.current_autocast(table.device)
        ctx.padded_shape = padded.shape
        ctx.vocab_size = len(table)

        embedded = []
        for chunk in chunks:
            ctx.kept = None  # so that two chunks never exist at once
            ctx.kept = make(chunk)
            products = [p @ padded for p in ctx.kept]
            embedded.append(torch.stack(torch.broadcast_tensors(*products)))
        if not ctx.needs_input_grad[0]:
            ctx.kept = None
        return torch.cat(embedded, 1)

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None, None]:
        d_table = gradient.new_zeros(ctx.padded_shape, dtype=torch.float32)
        for chunk in reversed(ctx.chunks):
            with ctx.autocast:
                distributions = ctx.kept or ctx.make(chunk)
            ctx.kept = None
            for p, d_product in zip(distributions, gradient[:, chunk.rows], strict=True):
                # A distribution of one row was broadcast to all targets.
                add_product(d_table, p.T, d_product.sum_to_size(len(p), d_product.shape[1]))
        return d_table[: ctx.vocab_size], None, None
