"""A Hugging Face model as a denoiser: from noisy simplexes to logits, and the training loss.

Shapes: T tokens laid end to end, n of them targets, V vocabulary entries, d the model's width.
Only targets get vocabulary-wide tensors, and only a chunk of them at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain import patches
from packtrain.console import UserError
from packtrain.data import batches
from packtrain.data.rows import Row
from packtrain.flags.diffusion import Settings, read_settings
from packtrain.methods import simplex_noise
from packtrain.methods.diffusion_objectives import DiffusionExample, Specials
from packtrain.methods.simplex_noise import (
    Chunk,
    Curve,
    derive_seed,
    draw,
    simplex,
    split_targets,
    warp,
)
from packtrain.model import families, lm_head
from packtrain.model.compiling import mark_dynamic
from packtrain.model.loading import LoadOptions
from packtrain.model.nets import Net
from packtrain.model.products import add_product, product_dtype

_BINS = 100  # of a time warp
_CONTEXT_DROPOUT = 0.1  # the share of examples that classifier-free training shows no context


def is_shifted(config: PreTrainedConfig) -> bool:
    """A decoder's output i - 1 predicts token i, as in its pretraining. An encoder's output i does."""
    return not families.is_encoder(config)


def load_options(config: PreTrainedConfig, length: int = 0) -> LoadOptions:
    """What models.py needs to open a diffusion model. A position table that may grow is grown to hold `length`."""
    auto_class = (
        transformers.AutoModelForCausalLM
        if is_shifted(config)
        else transformers.AutoModelForMaskedLM
    )
    return LoadOptions(auto_class, functools.partial(extend, length=length))


def position_limit(config: PreTrainedConfig) -> int:
    return config.get_text_config().max_position_embeddings - families.first_position(config)


def special_tokens(tokenizer: PreTrainedTokenizerBase, stops: Sequence[int] = ()) -> Specials:
    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    if end is None:  # as in BERT
        start, end = tokenizer.cls_token_id, tokenizer.sep_token_id
    if end is None:
        raise UserError(
            "Diffusion needs a tokenizer with an end token. Name one with --tokenizer_name."
        )
    start, pad = (end if token is None else token for token in (start, tokenizer.pad_token_id))
    return Specials(
        start,
        end,
        pad,
        pad if tokenizer.mask_token_id is None else tokenizer.mask_token_id,
        [end, *stops],
    )


def extend(model: PreTrainedModel, length: int = 0) -> None:
    """Attach the modules that the model's settings call for, under TESS 2's names.

    They start as near to doing nothing as they can, so that a pretrained model first sees inputs that it knows.
    """
    config, settings = model.config, read_settings(model.config)
    assert settings is not None
    d = config.hidden_size
    with torch.device("cpu"):
        if not settings.disable_timestep_embed:
            model.timestep_embed = _linear(torch.zeros(d, 1), bias=not is_shifted(config))
        if settings.deepmind_conditional:  # noisy input, context, previous prediction, mask
            model.project_to_hidden_size = _linear(
                torch.kron(torch.tensor([[0.5, 1, 0.5, 0]]), torch.eye(d))
            )
        elif settings.concatenates:
            model.project_to_hidden_size = mean = _linear(torch.eye(d).repeat(1, 2) / 2)
            if settings.self_condition_mlp_projection:
                activation = transformers.activations.ACT2FN[getattr(config, "hidden_act", "gelu")]
                model.project_to_hidden_size = nn.Sequential(
                    mean, activation, _linear(2 * torch.eye(d))
                )
        if settings.use_model in ("cdcd", "tokenwise_cdcd"):
            width = d if settings.use_model == "tokenwise_cdcd" else 0
            model.time_warp = nn.ModuleDict({"widths": _Bins(width), "rises": _Bins(width)})
        if settings.resize_position_embeddings != "none":
            size = max(families.first_position(config) + length, config.max_position_embeddings)
            _grow_positions(model, size, settings.resize_position_embeddings)


def embedding_table(model: PreTrainedModel) -> Tensor:
    """E, (V, d), with the scale that a lookup has in the Gemma family."""
    embeddings, scale = model.get_input_embeddings(), families.embedding_scale(model)
    return (
        embeddings.weight
        if scale is None
        else embeddings.weight * scale.to(embeddings.weight.dtype)
    )


@dataclass
class _Canvas:
    """Examples laid end to end on the model's device."""

    examples: Sequence[DiffusionExample]
    chunks: list[Chunk]  # over n
    input_ids: Tensor  # (T,)
    attention: patches.Inputs  # positions and boundaries, as the model takes them
    owners: Tensor  # (T,) the example that each token belongs to
    targets: Tensor  # (n,) indices into T
    context: Tensor  # (T - n,) the other indices
    scored: Tensor  # indices into n; unlike a mask, they pick without the host waiting for a count
    is_padding: Tensor  # (n,)

    def per_token(self, values: Sequence[int]) -> Tensor:
        """One value for each example, spread over its tokens, (T,)."""
        return batches.to_device(torch.tensor(values), self.owners.device)[self.owners]


class Denoiser(Net):
    """An extended model with packed attention. Calling it gives the summed loss."""

    def __init__(
        self, model: PreTrainedModel, specials: Specials, chunk_size: int | None = None
    ) -> None:
        super().__init__(model)
        # In a chunk: enough for products at full speed.
        numbers = 2**27 if torch.cuda.is_available() else 2**24
        self.specials = specials
        lm_head.after_head(self.bare)  # measured now, as compiled code will ask for it
        self.chunk_size = chunk_size or max(128, numbers // model.config.vocab_size)
        self.settings: Settings = read_settings(model.config) or Settings()
        for module in model.modules():
            # Set here, as some models pass no arguments on to their attention.
            if hasattr(module, "is_causal"):
                module.is_causal = self.settings.is_causal
        embeddings = self.bare.get_input_embeddings()
        if (
            not is_shifted(model.config)
            and type(embeddings) is nn.Embedding
            and not torch.cuda.is_available()
        ):
            # The lookup's gradient joins _Embed's dense one, and needs no V × d of its own.
            embeddings.sparse = True

    def forward(
        self, examples: Sequence[DiffusionExample], self_conditioned: bool = False
    ) -> Tensor:
        return self._losses(examples, self_conditioned)[0]

    def eval_losses(
        self, batch: Sequence[DiffusionExample], self_conditioned: bool = False
    ) -> Tensor:
        return self.call(lambda: self._losses(batch, self_conditioned)[1])

    def _losses(
        self, examples: Sequence[DiffusionExample], self_conditioned: bool
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and each scored target's cross-entropy."""
        settings, canvas, steps = (
            self.settings,
            self.lay_out(examples),
            self.settings.num_diffusion_steps,
        )
        t = canvas.per_token([derive_seed(example.seed, "time") % steps for example in examples])[
            canvas.targets
        ]
        context, curve, previous = self.lookup(canvas.input_ids), self.loss_curve(canvas), None
        if self_conditioned and settings.self_condition != "none":
            with torch.no_grad():  # the same noise, one step earlier in sampling
                earlier = (t + 1).clamp(max=steps - 1) if self.training else t
                previous = self._noise_and_predict(
                    canvas, context, warp(earlier, curve, steps), None
                )
            torch.clear_autocast_cache()  # or the next pass could reuse casts that have no gradient
        if self.training and settings.classifier_free_uncond_input != "none":
            dropped = [
                derive_seed(example.seed, "drop") % 1000 < 1000 * _CONTEXT_DROPOUT
                for example in examples
            ]
            context = torch.where(
                canvas.per_token(dropped)[:, None], self.empty_context(canvas), context
            )
        times = warp(t, curve, steps)
        hidden = self._noise_and_predict(canvas, context, times, previous)

        scored = canvas.scored
        hidden, labels = hidden.index_select(0, scored), canvas.input_ids[canvas.targets[scored]]
        loss, each = lm_head.chunked_loss(
            self.bare, hidden, labels, chunk_size=self.chunk_size, compiler=self.compiler
        )
        if curve is None or not self.training:
            return loss, each
        seen = each
        if settings.use_model == "cdcd":  # each target is fitted to its example's mean
            owners = canvas.owners[canvas.targets][scored]
            seen = seen.new_zeros(len(examples)).scatter_reduce(
                0, owners, seen, "mean", include_self=False
            )[owners]
        fit = simplex_noise.fit_loss(
            (curve[0][scored], curve[1][scored]), times[scored] / steps, seen
        )
        return (
            loss
            + (
                fit
                if settings.use_model == "cdcd"
                else fit.masked_fill(canvas.is_padding[scored], 0)
            ).sum()
        ), each

    def plain_examples(self, rows: list[Row]) -> list[DiffusionExample]:
        """For speedups.check_packing: each row with two tokens of context, and short of any sliding window."""
        window = getattr(self.bare.config, "sliding_window", None) or None
        sequences = [row["input_ids"][:window] for row in rows]
        return [
            DiffusionExample.of(ids, np.arange(len(ids)) >= 2, seed=int(ids.sum()))
            for ids in sequences
        ]

    def lay_out(self, examples: Sequence[DiffusionExample]) -> _Canvas:
        collate = patches.PackingCollator(first_position=families.first_position(self.bare.config))
        batch = collate([{"input_ids": example.tokens} for example in examples])
        tokens, is_target, is_scored, is_padding, seeds, _ = zip(*examples, strict=True)
        targets = np.flatnonzero(np.concatenate(is_target))
        arrays = {
            "owners": np.repeat(np.arange(len(examples)), list(map(len, tokens))),
            "targets": targets,
            "context": np.flatnonzero(~np.concatenate(is_target)),
            "scored": np.flatnonzero(np.concatenate(is_scored)[targets]),
            "is_padding": np.concatenate(is_padding)[targets],
        }
        device = next(self.bare.get_input_embeddings().parameters()).device
        tensors = batches.to_device(
            {name: torch.from_numpy(x) for name, x in arrays.items()}, device
        )
        attention = batches.to_device(
            {name: x for name, x in batch.items() if name != "labels"}, device
        )
        chunks = split_targets(seeds, [int(mask.sum()) for mask in is_target], self.chunk_size)
        return _Canvas(examples, chunks, attention.pop("input_ids")[0], attention, **tensors)

    def lookup(self, tokens: Tensor) -> Tensor:
        return self.bare.get_input_embeddings()(tokens)

    def table(self) -> Tensor:
        """E as simplexes see it. As in TESS 2, a decoder's gets no gradient from them."""
        table = embedding_table(self.bare)
        return table.detach() if is_shifted(self.bare.config) else table

    def logits(self, hidden: Tensor) -> Tensor:
        return lm_head.logits(self.bare, hidden)

    def distributions(
        self, x: Tensor, previous: Tensor | None, picked: Tensor | None = None
    ) -> list[Tensor]:
        """What multiplies E, from the noisy simplex x and the previous logits: p and q, or their mixture alone.

        `picked` are the tokens drawn from those logits, by default the likeliest. A q of one row serves all targets.
        """
        settings, mode = self.settings, self.settings.self_condition
        if mode == "none":
            return [x.softmax(-1)]
        if previous is not None and "with_projection" in mode:
            previous = simplex(
                previous.argmax(-1) if picked is None else picked,
                x.shape[1],
                settings.simplex_value,
            )
        z = x.new_zeros(1, x.shape[1]) if previous is None else previous
        if settings.self_condition_mix == "logits":
            return [_mix(mode, x, z).softmax(-1)]
        p, q = (
            x.softmax(-1),
            z
            if previous is None and settings.self_condition_zeros_after_softmax
            else z.softmax(-1),
        )
        # A sum or a mean commutes with E, so mixing first saves a product.
        mixes_first = settings.self_condition_mix == "probabilities" or mode.endswith(
            ("addition", "mean")
        )
        return [_mix(mode, p, q)] if mixes_first else [p, q]

    def predict(self, canvas: _Canvas, context: Tensor, embedded: Tensor, times: Tensor) -> Tensor:
        """The hidden states that predict the targets, (n, d). `embedded` is distributions() times E, (1 or 2, n, d)."""
        settings, bare, targets = self.settings, self.bare, (canvas.targets,)
        fractions = times.new_zeros(len(context)).index_put(
            targets, times / settings.num_diffusion_steps
        )[:, None]
        # (T, d)
        time = (
            0
            if settings.disable_timestep_embed
            else bare.timestep_embed(fractions.to(context.dtype))
        )
        embedded, zeros = embedded.to(context.dtype), torch.zeros_like(context)
        if settings.deepmind_conditional:
            p, q, mask = (zeros.index_put(targets, x) for x in (*embedded, zeros.new_ones(1)))
            inputs = (
                bare.project_to_hidden_size(torch.cat([p, (1 - mask) * context, q, mask], -1))
                + time
            )
            return self._encode(canvas, inputs.to(context.dtype))
        if settings.concatenates:
            noisy = bare.project_to_hidden_size(torch.cat(tuple(embedded), -1))
        else:
            noisy = _mix(settings.self_condition, *embedded) if len(embedded) == 2 else embedded[0]
        return self._encode(
            canvas, context.index_put(targets, (noisy + (zeros + time)[targets]).to(context.dtype))
        )

    def empty_context(self, canvas: _Canvas) -> Tensor:
        """What classifier-free guidance shows in place of the context, (T, d)."""
        kind, k, table = (
            self.settings.classifier_free_uncond_input,
            self.settings.simplex_value,
            self.table(),
        )
        if kind == "noisy_simplex":
            counts = [int((~example.is_target).sum()) for example in canvas.examples]
            chunks = split_targets(
                [example.seed for example in canvas.examples], counts, self.chunk_size
            )

            def weights(chunk: Chunk) -> list[Tensor]:
                return _for_products(
                    [(k * draw(chunk, len(table), "empty", table.device)).softmax(-1)], table
                )

            noise = _Embed.apply(table, weights, chunks)[0].to(table.dtype)
            return table.new_zeros(len(canvas.owners), table.shape[1]).index_put(
                (canvas.context,), noise
            )
        tokens = torch.full_like(
            canvas.input_ids, self.specials.mask if "mask" in kind else self.specials.pad
        )
        bounds = canvas.attention["cu_seq_lens_q"]
        tokens[bounds[1:] - 1], tokens[bounds[:-1]] = self.specials.end, self.specials.start
        if kind.endswith("token"):
            return self.lookup(tokens)
        # σ(S(y)) E in closed form: each other token weighs this much against y
        other = math.exp(-2 * k)
        return ((1 - other) * table[tokens] + other * table.sum(0)) / (1 + other * (len(table) - 1))

    def loss_curve(self, canvas: _Canvas) -> Curve | None:
        """Each target's learned loss against time, in the variants that warp time."""
        if self.settings.use_model not in ("cdcd", "tokenwise_cdcd"):
            return None
        states = torch.empty(len(canvas.targets), 0)
        if self.settings.use_model == "tokenwise_cdcd":
            with torch.no_grad():
                masked = canvas.input_ids.index_fill(0, canvas.targets, self.specials.mask)
                states = self._encode(canvas, self.lookup(masked))
            torch.clear_autocast_cache()
        return simplex_noise.loss_curve(*(bins(states) for bins in self.bare.time_warp.values()))

    def _noise_and_predict(
        self, canvas: _Canvas, context: Tensor, times: Tensor, previous: Tensor | None
    ) -> Tensor:
        """Noise the true targets and predict them. The previous prediction is kept as hidden states, (n, d)."""
        tokens, table = canvas.input_ids[canvas.targets], self.table()
        shares = simplex_noise.signal_shares(self.settings, times)

        def weights(chunk: Chunk) -> list[Tensor]:
            # The draws stay outside the compiled kernel, so that a seed gives the same noise with it and without.
            noise = draw(chunk, len(table), "noise", table.device)
            rows = [
                None if x is None else x[chunk.rows].clone() for x in (tokens, shares, previous)
            ]
            mark_dynamic(0, noise, *rows)
            return self.compiler.run("the noise", self._noisy_distributions, noise, *rows, table)

        return self.predict(canvas, context, _Embed.apply(table, weights, canvas.chunks), times)

    def _noisy_distributions(
        self, noise: Tensor, tokens: Tensor, shares: Tensor, previous: Tensor | None, table: Tensor
    ) -> list[Tensor]:
        """Noising, softmax and mixing. Compiled, they write one half-precision (n, V) tensor for each result."""
        x = simplex_noise.add_noise(self.settings, tokens, shares, noise)
        return _for_products(
            self.distributions(x, None if previous is None else self.logits(previous)), table
        )

    def _encode(self, canvas: _Canvas, inputs: Tensor) -> Tensor:
        shifted, attention = is_shifted(self.bare.config), canvas.attention
        if not shifted:  # nothing reads what the last feed-forward block makes of the context
            last = self.bare.base_model.encoder.layer[-1]
            vars(last).pop("feed_forward_chunk", None)
            if not self.compiler.enabled:  # it would be one more graph to compile
                last.feed_forward_chunk = functools.partial(_feed_forward, last, canvas.targets)
        if self.why_not_packed:  # one example on stock attention, to check the packed one against
            mask = (
                inputs.new_full((1, 1, len(inputs), len(inputs)), -1e4).triu(1)
                * self.settings.is_causal
            )
            attention = {
                "attention_mask": mask,
                "position_ids": attention["position_ids"],
                "use_cache": False,
            }
        output = self.bare.base_model(inputs_embeds=inputs[None], **attention)
        return output.last_hidden_state[0].index_select(0, canvas.targets - int(shifted))


def _for_products(distributions: list[Tensor], table: Tensor) -> list[Tensor]:
    return [lm_head.pad_vocabulary(p.to(product_dtype(table)), 1) for p in distributions]


class _Embed(torch.autograd.Function):
    """weights(chunk) @ E for every chunk, (1 or 2, n, d). The backward pass makes the weights again from seeds."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, weights: Callable[[Chunk], list[Tensor]], chunks: list[Chunk]
    ) -> Tensor:
        ctx.weights, ctx.chunks, ctx.autocast = (
            weights,
            chunks,
            lm_head.current_autocast(table.device),
        )
        padded, products = lm_head.pad_vocabulary(table.to(product_dtype(table)), 0), []
        ctx.shape, ctx.vocabulary = padded.shape, len(table)
        for chunk in chunks:
            ctx.last = None  # so that two chunks never exist at once
            ctx.last = weights(chunk)
            products.append(torch.stack(torch.broadcast_tensors(*(w @ padded for w in ctx.last))))
        if not ctx.needs_input_grad[0]:
            ctx.last = None
        return torch.cat(products, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.float32)
        for chunk in reversed(ctx.chunks):
            with ctx.autocast:
                weights, ctx.last = ctx.last or ctx.weights(chunk), None
            for w, g in zip(weights, grad[:, chunk.rows], strict=True):
                add_product(total, w.T, g.sum_to_size(len(w), g.shape[1]))
        return total[: ctx.vocabulary], None, None


class _Bins(nn.Module):
    """One of a time warp's two vectors, for each target: learned outright, or with a width, read from its state."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = (
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, _BINS))
            if width
            else None
        )
        # The MLP's scale, or the offsets.
        self.weight = nn.Parameter(torch.ones(1) if width else torch.zeros(_BINS))

    def forward(self, states: Tensor) -> Tensor:
        offsets = (
            self.weight * self.mlp(states) if self.mlp else self.weight.expand(len(states), -1)
        )
        return offsets.float() - math.log(_BINS)


def _feed_forward(layer: PreTrainedModel, rows: Tensor, states: Tensor) -> Tensor:
    return states.index_copy(
        1, rows, type(layer).feed_forward_chunk(layer, states[:, rows]).to(states.dtype)
    )


def _grow_positions(model: PreTrainedModel, size: int, how: str) -> None:
    """A table that is large enough is replaced too: being new is what has it trained and saved beside an adapter."""
    if (table := families.position_table(model)) is None:
        raise UserError(
            f"--resize_position_embeddings is for a learned table, which {model.config.model_type} lacks. "
            'Use --config_overrides "max_position_embeddings=N".'
        )
    rows = table.weight.detach().float()[torch.arange(size) % len(table.weight)]
    if how == "random":
        rows[len(table.weight) :].normal_(std=model.config.initializer_range)
    table.weight, table.num_embeddings, model.config.max_position_embeddings = (
        nn.Parameter(rows),
        size,
        size,
    )
    if not is_shifted(model.config):
        owner = model.base_model.embeddings
        owner.position_ids, owner.token_type_ids = (
            torch.arange(size)[None],
            torch.zeros(1, size, dtype=torch.long),
        )


def _linear(weight: Tensor, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias)
    layer.load_state_dict({"weight": weight} | ({"bias": torch.zeros(len(weight))} if bias else {}))
    return layer


def _mix(mode: str, a: Tensor, b: Tensor) -> Tensor:
    if mode.endswith("addition"):
        return a + b
    return (
        a.lerp(b, 0.5) if mode == "logits_mean" else a.maximum(b) if mode == "logits_max" else a * b
    )
