"""A Hugging Face model as the denoiser of simplex diffusion (TESS), and its training loss.

An example's tokens are context, which is given, or targets, which are generated. In training:

1. Each example draws a timestep t, and its targets become noisy simplexes x (simplex_noise.py).
2. A target enters the model as softmax(x) E (simplex_embedding.py), plus an embedding of t. Context
   enters as its plain embedding. Attention runs both ways.
3. The loss is the cross-entropy of the model's logits against the true targets.

Shapes: T tokens laid end to end, n of them targets, V vocabulary entries, d the model's width.
Only targets get vocabulary-wide tensors, and only a chunk of them at a time.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain.console import UserError
from packtrain.data.rows import Row
from packtrain.flags.diffusion import Settings, read_settings
from packtrain.methods import simplex_canvas, simplex_noise
from packtrain.methods.diffusion_objectives import DiffusionExample, Specials
from packtrain.methods.simplex_canvas import Canvas
from packtrain.methods.simplex_embedding import (
    cast_and_pad,
    embed_in_chunks,
    embedding_table,
    input_distributions,
    mix,
)
from packtrain.methods.simplex_noise import Chunk, Curve, derive_seed, draw, split_targets, warp
from packtrain.model import families, lm_head
from packtrain.model.compiling import mark_dynamic
from packtrain.model.loading import LoadOptions
from packtrain.model.nets import Net

_WARPING_VARIANTS = ("cdcd", "tokenwise_cdcd")  # the values of --use_model that warp time
_WARP_BINS = 100
_CONTEXT_DROPOUT = 0.1  # the share of examples that classifier-free training shows no context


def is_shifted(config: PreTrainedConfig) -> bool:
    """Whether output i - 1 predicts token i, as in a decoder. In an encoder, output i does."""
    return not families.is_roberta(config)


def load_options(config: PreTrainedConfig, length: int = 0) -> LoadOptions:
    """The options with which loading.py loads a simplex model. extend() explains `length`."""
    if is_shifted(config):
        auto_class = transformers.AutoModelForCausalLM
    else:
        auto_class = transformers.AutoModelForMaskedLM
    return LoadOptions(auto_class, functools.partial(extend, length=length))


def position_limit(config: PreTrainedConfig) -> int:
    """The most tokens that one example can have. RoBERTa's first positions are reserved."""
    return config.get_text_config().max_position_embeddings - families.first_position(config)


def special_tokens(tokenizer: PreTrainedTokenizerBase, stops: Sequence[int] = ()) -> Specials:
    """The tokens that have a role in diffusion. Another stands in for one that is missing."""
    start = tokenizer.bos_token_id
    end = tokenizer.eos_token_id
    if end is None:  # as in BERT
        start = tokenizer.cls_token_id
        end = tokenizer.sep_token_id
    if end is None:
        raise UserError(
            "Diffusion needs a tokenizer with an end token. Name one with --tokenizer_name."
        )
    if start is None:
        start = end
    pad = end if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    mask = pad if tokenizer.mask_token_id is None else tokenizer.mask_token_id
    return Specials(start, end, pad, mask, stops=[end, *stops])


# ---------------------------------------------------------------- the denoiser


class Denoiser(Net):
    """A model that extend() has prepared, on packed attention, which predicts clean targets."""

    def __init__(
        self, model: PreTrainedModel, specials: Specials, chunk_size: int | None = None
    ) -> None:
        super().__init__(model)
        self.specials = specials
        self.settings: Settings = read_settings(model.config) or Settings()
        # By default, a chunk has just enough numbers for products at full speed.
        chunk_numel = 2**27 if torch.cuda.is_available() else 2**24
        self.chunk_size = chunk_size or max(128, chunk_numel // model.config.vocab_size)
        lm_head.after_head(self.bare)  # measured now, as compiled code will ask for it

        # Set on the modules, as some models pass no arguments on to their attention.
        for module in model.modules():
            if hasattr(module, "is_causal"):
                module.is_causal = self.settings.is_causal

        embeddings = self.bare.get_input_embeddings()
        has_dense_gradient = not is_shifted(model.config)  # from embed_in_chunks(); see table()
        if (
            has_dense_gradient
            and type(embeddings) is nn.Embedding
            and not torch.cuda.is_available()
        ):
            # The lookup's gradient is added to that one, and needs no (V, d) tensor of its own.
            embeddings.sparse = True

    def forward(
        self, examples: Sequence[DiffusionExample], self_conditioned: bool = False
    ) -> Tensor:
        """The summed loss. With `self_conditioned`, a first prediction joins the input."""
        loss, _ = self._losses(examples, self_conditioned)
        return loss

    def eval_losses(
        self, batch: Sequence[DiffusionExample], self_conditioned: bool = False
    ) -> Tensor:
        """The cross-entropy of each scored target."""
        return self.call(lambda: self._losses(batch, self_conditioned)[1])

    def _losses(
        self, examples: Sequence[DiffusionExample], self_conditioned: bool
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, with a time warp's in training, and each scored target's own loss."""
        settings = self.settings
        steps = settings.num_diffusion_steps
        canvas = self.lay_out(examples)
        drawn = [derive_seed(example.seed, "time") % steps for example in examples]
        timesteps = canvas.per_token(drawn)[canvas.targets]  # (n,)
        context = self.lookup(canvas.input_ids)  # (T, d)
        curve = self.loss_curve(canvas)

        previous = None
        if self_conditioned and settings.self_condition != "none":
            previous = self._previous_prediction(canvas, context, timesteps, curve)
        if self.training and settings.classifier_free_uncond_input != "none":
            context = self._drop_some_contexts(canvas, context)
        times = warp(timesteps, curve, steps)
        hidden = self._noise_and_predict(canvas, context, times, previous)  # (n, d)

        hidden = hidden.index_select(0, canvas.scored)
        labels = canvas.input_ids[canvas.targets[canvas.scored]]
        loss, token_losses = lm_head.chunked_loss(
            self.bare, hidden, labels, chunk_size=self.chunk_size, compiler=self.compiler
        )
        if self.training and curve is not None:
            loss = loss + self._warp_loss(canvas, curve, times, token_losses)
        return loss, token_losses

    def plain_examples(self, rows: list[Row]) -> list[DiffusionExample]:
        """Examples for the check of packing: two tokens of context, within any sliding window."""
        window = getattr(self.bare.config, "sliding_window", None) or None
        examples = []
        for row in rows:
            ids = row["input_ids"][:window]
            is_target = np.arange(len(ids)) >= 2
            examples.append(DiffusionExample.of(ids, is_target, seed=int(ids.sum())))
        return examples

    # ------------------------------------------------------------ shared with the sampler

    def lay_out(self, examples: Sequence[DiffusionExample]) -> Canvas:
        """Pack the examples into one row on the model's device."""
        first_position = families.first_position(self.bare.config)
        device = next(self.bare.get_input_embeddings().parameters()).device
        return simplex_canvas.lay_out(examples, first_position, self.chunk_size, device)

    def lookup(self, tokens: Tensor) -> Tensor:
        """The plain embeddings of tokens, (T, d)."""
        return self.bare.get_input_embeddings()(tokens)

    def table(self) -> Tensor:
        """E as simplexes see it, (V, d). As in TESS 2, a decoder's gets no gradient from them."""
        table = embedding_table(self.bare)
        return table.detach() if is_shifted(self.bare.config) else table

    def logits(self, hidden: Tensor) -> Tensor:
        """The head's logits, (n, V), for hidden states, (n, d)."""
        return lm_head.logits(self.bare, hidden)

    def predict(self, canvas: Canvas, context: Tensor, embedded: Tensor, times: Tensor) -> Tensor:
        """Run the model, and return the hidden states that predict the targets, (n, d).

        `context` (T, d) has an embedding for every token, of which the targets' are not used.
        `embedded` (1 or 2, n, d) is input_distributions() times E, and `times` is (n,).
        """
        time = self._time_embedding(canvas, times, context.dtype)
        embedded = embedded.to(context.dtype)
        if self.settings.deepmind_conditional:
            inputs = self._project_with_context(canvas, context, embedded) + time
            return self._encode(canvas, inputs.to(context.dtype))

        if self.settings.concatenates:
            noisy = self.bare.project_to_hidden_size(torch.cat(tuple(embedded), -1))
        elif len(embedded) == 2:
            noisy = mix(self.settings.self_condition, *embedded)
        else:
            noisy = embedded[0]
        time_of_targets = (torch.zeros_like(context) + time)[canvas.targets]
        noisy = (noisy + time_of_targets).to(context.dtype)
        return self._encode(canvas, context.index_put((canvas.targets,), noisy))

    def empty_context(self, canvas: Canvas) -> Tensor:
        """What classifier-free guidance shows in place of the context, (T, d)."""
        kind = self.settings.classifier_free_uncond_input
        table = self.table()
        if kind == "noisy_simplex":
            return self._noise_as_context(canvas, table)

        # Each example becomes its start token, masks or pads, and its end token.
        blank = self.specials.mask if "mask" in kind else self.specials.pad
        tokens = torch.full_like(canvas.input_ids, blank)
        bounds = canvas.attention["cu_seq_lens_q"]
        tokens[bounds[1:] - 1] = self.specials.end
        tokens[bounds[:-1]] = self.specials.start
        if kind.endswith("token"):
            return self.lookup(tokens)

        # softmax(S(y)) E in closed form: if y weighs 1, then every other token weighs exp(-2k).
        other_weight = math.exp(-2 * self.settings.simplex_value)
        weighted_sum = (1 - other_weight) * table[tokens] + other_weight * table.sum(0)
        return weighted_sum / (1 + other_weight * (len(table) - 1))

    def loss_curve(self, canvas: Canvas) -> Curve | None:
        """Each target's learned loss against time, or None in a variant that doesn't warp time."""
        if self.settings.use_model not in _WARPING_VARIANTS:
            return None
        states = torch.empty(len(canvas.targets), 0)  # one curve for all needs only their count
        if self.settings.use_model == "tokenwise_cdcd":
            with torch.no_grad():
                masked = canvas.input_ids.index_fill(0, canvas.targets, self.specials.mask)
                states = self._encode(canvas, self.lookup(masked))
            torch.clear_autocast_cache()  # or the next pass could reuse casts that have no gradient
        time_warp = self.bare.time_warp
        return simplex_noise.loss_curve(time_warp["widths"](states), time_warp["rises"](states))

    # ------------------------------------------------------------ the parts of training

    def _previous_prediction(
        self, canvas: Canvas, context: Tensor, timesteps: Tensor, curve: Curve | None
    ) -> Tensor:
        """What sampling would have predicted one step earlier, from the same noise, (n, d)."""
        steps = self.settings.num_diffusion_steps
        with torch.no_grad():
            earlier = (timesteps + 1).clamp(max=steps - 1) if self.training else timesteps
            previous = self._noise_and_predict(canvas, context, warp(earlier, curve, steps), None)
        torch.clear_autocast_cache()  # or the next pass could reuse casts that have no gradient
        return previous

    def _drop_some_contexts(self, canvas: Canvas, context: Tensor) -> Tensor:
        """Give some examples the empty context, to train for classifier-free guidance, (T, d)."""
        draws = [derive_seed(example.seed, "drop") % 1000 for example in canvas.examples]
        is_dropped = canvas.per_token([drawn < 1000 * _CONTEXT_DROPOUT for drawn in draws])
        return torch.where(is_dropped[:, None], self.empty_context(canvas), context)

    def _noise_and_predict(
        self, canvas: Canvas, context: Tensor, times: Tensor, previous: Tensor | None
    ) -> Tensor:
        """Noise the true targets, and predict them.

        The result and `previous` are hidden states, (n, d), which are far smaller than logits.
        """
        tokens = canvas.input_ids[canvas.targets]
        table = self.table()
        shares = simplex_noise.signal_shares(self.settings, times)

        def distributions(chunk: Chunk) -> list[Tensor]:
            # Draw outside compiled code, so that a seed gives the same noise with it and without.
            noise = draw(chunk, len(table), "noise", table.device)
            own_tokens = tokens[chunk.rows].clone()
            own_shares = shares[chunk.rows].clone()
            own_previous = None if previous is None else previous[chunk.rows].clone()
            inputs = (noise, own_tokens, own_shares, own_previous)
            mark_dynamic(0, *inputs)
            return self.compiler.run("the noise", self._noisy_distributions, *inputs, table)

        embedded = embed_in_chunks(table, distributions, canvas.chunks)
        return self.predict(canvas, context, embedded, times)

    def _noisy_distributions(
        self, noise: Tensor, tokens: Tensor, shares: Tensor, previous: Tensor | None, table: Tensor
    ) -> list[Tensor]:
        """Noise, softmax and mix. Compiled, that writes one half-precision (n, V) for a result."""
        x = simplex_noise.add_noise(self.settings, tokens, shares, noise)
        previous_logits = None if previous is None else self.logits(previous)
        return cast_and_pad(input_distributions(self.settings, x, previous_logits), table)

    def _warp_loss(
        self, canvas: Canvas, curve: Curve, times: Tensor, token_losses: Tensor
    ) -> Tensor:
        """The summed loss that fits the curve to the scored targets' cross-entropies."""
        scored = canvas.scored
        curve = Curve(curve.times[scored], curve.losses[scored])
        fractions = times[scored] / self.settings.num_diffusion_steps
        if self.settings.use_model == "tokenwise_cdcd":
            errors = simplex_noise.fit_loss(curve, fractions, token_losses)
            return errors.masked_fill(canvas.is_padding[scored], 0).sum()

        # With one curve for all, each target is fitted to the mean of its example.
        owners = canvas.owners[canvas.targets][scored]
        means = token_losses.new_zeros(len(canvas.examples))
        means = means.scatter_reduce(0, owners, token_losses, "mean", include_self=False)
        return simplex_noise.fit_loss(curve, fractions, means[owners]).sum()

    # ------------------------------------------------------------ the parts of a prediction

    def _time_embedding(self, canvas: Canvas, times: Tensor, dtype: torch.dtype) -> Tensor | int:
        """A linear function of time, from 0 (the context's) to 1, (T, d). It is 0 if disabled."""
        if self.settings.disable_timestep_embed:
            return 0
        fractions = times / self.settings.num_diffusion_steps
        per_token = times.new_zeros(len(canvas.input_ids)).index_put((canvas.targets,), fractions)
        return self.bare.timestep_embed(per_token[:, None].to(dtype))

    def _project_with_context(self, canvas: Canvas, context: Tensor, embedded: Tensor) -> Tensor:
        """CDCD's input, (T, d): a projection of noisy input, context, last prediction and mask."""
        zeros = torch.zeros_like(context)
        targets = (canvas.targets,)
        noisy, previous = (zeros.index_put(targets, part) for part in embedded)
        mask = zeros.index_put(targets, zeros.new_ones(1))
        parts = [noisy, (1 - mask) * context, previous, mask]
        return self.bare.project_to_hidden_size(torch.cat(parts, -1))

    def _noise_as_context(self, canvas: Canvas, table: Tensor) -> Tensor:
        """softmax(k ε) E at each token of the context, and zeros at the targets, (T, d)."""
        seeds = [example.seed for example in canvas.examples]
        counts = [int((~example.is_target).sum()) for example in canvas.examples]
        chunks = split_targets(seeds, counts, self.chunk_size)

        def distributions(chunk: Chunk) -> list[Tensor]:
            x = self.settings.simplex_value * draw(chunk, len(table), "empty", table.device)
            return cast_and_pad([x.softmax(-1)], table)

        embedded = embed_in_chunks(table, distributions, chunks)[0].to(table.dtype)
        zeros = table.new_zeros(len(canvas.input_ids), table.shape[1])
        return zeros.index_put((canvas.context,), embedded)

    def _encode(self, canvas: Canvas, inputs: Tensor) -> Tensor:
        """Run the layers on inputs (T, d), and pick the states that predict the targets, (n, d)."""
        shifted = is_shifted(self.bare.config)
        if not shifted:
            self._skip_context_in_last_layer(canvas)
        attention = canvas.attention
        if self.why_not_packed:  # one example on stock attention, to check the packed one against
            future = inputs.new_full((1, 1, len(inputs), len(inputs)), -1e4).triu(1)
            attention = {
                "attention_mask": future if self.settings.is_causal else torch.zeros_like(future),
                "position_ids": attention["position_ids"],
                "use_cache": False,
            }
        output = self.bare.base_model(inputs_embeds=inputs[None], **attention)
        return output.last_hidden_state[0].index_select(0, canvas.targets - int(shifted))

    def _skip_context_in_last_layer(self, canvas: Canvas) -> None:
        """Run an encoder's last feed-forward block on the targets alone: nothing reads the rest."""
        layer = self.bare.base_model.encoder.layer[-1]
        vars(layer).pop("feed_forward_chunk", None)  # the override for the last canvas
        if not self.compiler.enabled:  # it would be one more graph to compile
            layer.feed_forward_chunk = functools.partial(_feed_forward_at, layer, canvas.targets)


def _feed_forward_at(layer: PreTrainedModel, positions: Tensor, states: Tensor) -> Tensor:
    """Apply the layer's stock feed-forward block to these positions of states, (1, T, d)."""
    outputs = type(layer).feed_forward_chunk(layer, states[:, positions])
    return states.index_copy(1, positions, outputs.to(states.dtype))


# ---------------------------------------------------------------- the added modules


def extend(model: PreTrainedModel, length: int = 0) -> None:
    """Attach the modules that the model's settings call for, under TESS 2's names.

    They start as near to doing nothing as they can, so that a pretrained model first sees inputs
    that it knows. A position table that may grow is grown to hold `length` tokens.
    """
    config = model.config
    settings = read_settings(config)
    assert settings is not None
    width = config.hidden_size
    with torch.device("cpu"):
        if not settings.disable_timestep_embed:
            model.timestep_embed = _linear(torch.zeros(width, 1), bias=not is_shifted(config))
        if settings.concatenates:
            model.project_to_hidden_size = _input_projection(config, settings)
        if settings.use_model in _WARPING_VARIANTS:
            state_width = width if settings.use_model == "tokenwise_cdcd" else 0
            bins = {"widths": _WarpBins(state_width), "rises": _WarpBins(state_width)}
            model.time_warp = nn.ModuleDict(bins)
        if settings.resize_position_embeddings != "none":
            size = max(families.first_position(config) + length, config.max_position_embeddings)
            _grow_positions(model, size, settings.resize_position_embeddings)


def _input_projection(config: PreTrainedConfig, settings: Settings) -> nn.Module:
    """The module from concatenated inputs to the model's width. It starts as their mean."""
    identity = torch.eye(config.hidden_size)
    if settings.deepmind_conditional:
        # For the noisy input, the context, the previous prediction and the mask.
        shares = torch.tensor([[0.5, 1, 0.5, 0]])
        return _linear(torch.kron(shares, identity))
    mean = _linear(identity.repeat(1, 2) / 2)
    if not settings.self_condition_mlp_projection:
        return mean
    activation = transformers.activations.ACT2FN[getattr(config, "hidden_act", "gelu")]
    return nn.Sequential(mean, activation, _linear(2 * identity))  # near 0, GELU halves its input


def _linear(weight: Tensor, bias: bool = False) -> nn.Linear:
    """A linear layer with this weight, and a bias of zeros if it has one."""
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias)
    state = {"weight": weight}
    if bias:
        state["bias"] = torch.zeros(len(weight))
    layer.load_state_dict(state)
    return layer


class _WarpBins(nn.Module):
    """The logarithms of either the widths or the rises of a time warp's bins, for each target.

    With a `state_width`, an MLP reads them from the target's hidden state. With 0, one learned
    vector serves all targets.
    """

    def __init__(self, state_width: int) -> None:
        super().__init__()
        self.mlp: nn.Module | None
        if state_width:
            self.mlp = nn.Sequential(
                nn.Linear(state_width, state_width), nn.ReLU(), nn.Linear(state_width, _WARP_BINS)
            )
            self.weight = nn.Parameter(torch.ones(1))  # the scale of the MLP's offsets
        else:
            self.mlp = None
            self.weight = nn.Parameter(torch.zeros(_WARP_BINS))  # the offsets

    def forward(self, states: Tensor) -> Tensor:
        """From (n, state_width) to (n, bins). Offsets of 0 give equal bins, which warp nothing."""
        if self.mlp is None:
            offsets = self.weight.expand(len(states), -1)
        else:
            offsets = self.weight * self.mlp(states)
        return offsets.float() - math.log(_WARP_BINS)


def _grow_positions(model: PreTrainedModel, size: int, how: str) -> None:
    """Give the position table `size` rows. The new ones are "random", or "repeat" the old ones.

    A table that is large enough is replaced too, since only a new parameter is trained and saved
    beside an adapter.
    """
    table = families.position_table(model)
    if table is None:
        raise UserError(
            "--resize_position_embeddings is for a learned table, "
            f"which {model.config.model_type} lacks. "
            'Use --config_overrides "max_position_embeddings=N".'
        )
    old_size = len(table.weight)
    rows = table.weight.detach().float()[torch.arange(size) % old_size]
    if how == "random":
        rows[old_size:].normal_(std=model.config.initializer_range)
    table.weight = nn.Parameter(rows)
    table.num_embeddings = size
    model.config.max_position_embeddings = size
    if not is_shifted(model.config):  # an encoder has buffers of the same length
        embeddings = model.base_model.embeddings
        embeddings.position_ids = torch.arange(size)[None]
        embeddings.token_type_ids = torch.zeros(1, size, dtype=torch.long)
