"""Text from a simplex diffusion model: continuation, reply and infilling, with or without guidance.

Sampling starts from pure noise, x = k ε. Each step predicts logits for all targets, picks tokens
from them, and noises those tokens' simplexes to the next, lower timestep. So any token may still
change at any step. The text is the argmax of the last logits.

Shapes: n targets, V vocabulary entries, d the model's width.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console, patches, stopping
from packtrain.data.prompts import Prompt, stop_token_ids
from packtrain.flags.data import RecordArguments
from packtrain.flags.diffusion import SamplerArguments, read_settings
from packtrain.flags.specs import TokenizerSpec
from packtrain.methods.diffusion_objectives import DiffusionExample
from packtrain.methods.diffusion_prompts import Layout, OnReply, Watch
from packtrain.methods.simplex_canvas import target_chunks
from packtrain.methods.simplex_embedding import embedding_table, input_distributions
from packtrain.methods.simplex_model import (
    Denoiser,
    is_shifted,
    load_options,
    position_limit,
    special_tokens,
)
from packtrain.methods.simplex_noise import (
    Chunk,
    draw,
    noisy_simplex,
    pick_tokens,
    sampling_times,
    warp,
)
from packtrain.model import configs, loading, model_files, tokenization

# With --use_model confidence, a token whose top probability is above this gets next to no noise.
_CONFIDENT = 0.99


@dataclass
class SimplexSampler:
    """A denoiser, with everything else that sampling from it takes."""

    denoiser: Denoiser
    tokenizer: PreTrainedTokenizerBase
    args: SamplerArguments = field(default_factory=SamplerArguments)
    classifier: PreTrainedModel | None = None  # for reward guidance

    @property
    def model(self) -> PreTrainedModel:
        return self.denoiser.bare

    @property
    def layout(self) -> Layout:
        """How prompts become examples, which must fit the classifier too."""
        limit = position_limit(self.model.config)
        if self.classifier is not None:
            limit = min(limit, position_limit(self.classifier.config))
        shifted = is_shifted(self.model.config)
        return Layout(self.tokenizer, self.denoiser.specials, self.args.gap_marker, limit, shifted)


def is_simplex(config: PreTrainedConfig) -> bool:
    """Whether this is the config of a simplex diffusion model."""
    return read_settings(config) is not None


# ---------------------------------------------------------------- sampling


def complete(
    sampler: SimplexSampler,
    prompts: Sequence[Prompt],
    steps: int,
    *,
    seeds: Sequence[int],
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_p: float | None = None,
    batch_size: int = 8,
    watch: Watch | None = None,
    on_reply: OnReply | None = None,
) -> list[str]:
    """Generate what follows each prompt, up to the end token, or its whole text with gaps filled.

    A prompt's seed alone decides its noise. After each step, `watch` is called with (step, steps,
    the batch's texts so far). `on_reply` gets each reply, with why it ended.
    """
    layout = sampler.layout
    length = max_new_tokens or sampler.denoiser.settings.max_target_length
    examples, infills = layout.examples(prompts, seeds, length)

    def show(batch: slice, step: int, tokens: Tensor) -> None:
        assert watch is not None
        watch(step, steps, layout.decode(examples[batch], tokens, infills[batch]))

    texts = []
    for start in range(0, len(examples), batch_size):
        batch = slice(start, start + batch_size)
        on_step = functools.partial(show, batch) if watch else None
        tokens, _ = denoise(sampler, examples[batch], steps, temperature, top_p or 1.0, on_step)
        texts += layout.decode(examples[batch], tokens, infills[batch])
        if on_reply:
            replies = layout.replies(examples[batch], tokens, infills[batch])
            for index, reply in enumerate(replies, start):
                on_reply(index, texts[index], reply)
    return texts


@torch.no_grad()
def denoise(
    sampler: SimplexSampler,
    examples: Sequence[DiffusionExample],
    steps: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    watch: Callable[[int, Tensor], object] | None = None,
) -> tuple[Tensor, Tensor]:
    """Generate the examples' targets from noise. `watch` gets each step and its likeliest tokens.

    Returns the argmax of the last logits, and the cross-entropy of the last step's noisy simplex
    against the examples' own tokens, both (n,).
    """
    process = _ReverseProcess(sampler, examples, steps)
    best = torch.empty_like(process.truth)
    for step in range(1, steps + 1):
        stopping.check_together()  # in a run, all ranks take these steps
        is_last = step == steps
        hidden = process.predict()
        if not is_last:
            process.move_to(step)
        for index, chunk in enumerate(process.chunks):
            logits, guided = process.logits(hidden, index, step)
            if watch or is_last:
                best[chunk.rows] = guided.argmax(-1)
            if not is_last:
                tokens = pick_tokens(guided, temperature, top_p, chunk, f"pick {step}")
                process.renoise(step, chunk, tokens, logits, guided)
        if watch:
            watch(step, best)
    return best, process.simplex_loss


class _ReverseProcess:
    """The state of a batch between denoising steps, where `step` counts the predictions made.

    It keeps only embeddings. Each chunk goes from hidden states through logits and noisy simplexes
    to its next embeddings in one go, so that no (n, V) tensor ever exists whole.
    """

    def __init__(
        self, sampler: SimplexSampler, examples: Sequence[DiffusionExample], steps: int
    ) -> None:
        denoiser = sampler.denoiser
        self.sampler = sampler
        self.settings = denoiser.settings
        self.canvas = denoiser.lay_out(examples)
        self.table = denoiser.table()
        self.chunks = self.canvas.chunks
        # The model runs once for each of these: the real context, and perhaps the empty one.
        self.contexts = [denoiser.lookup(self.canvas.input_ids)]
        if sampler.classifier is not None:
            self.chunks = target_chunks(examples, None)  # it reads an example whole
        elif sampler.args.guidance_scale != 1:
            self.contexts.append(denoiser.empty_context(self.canvas))

        self.truth = self.canvas.input_ids[self.canvas.targets]  # (n,)
        self.simplex_loss = torch.empty(len(self.truth), device=self.truth.device)
        self.curve = denoiser.loss_curve(self.canvas)
        self.schedule = sampling_times(self.settings.num_diffusion_steps, steps)
        self.move_to(0)
        pure_noise = [self._noise_and_embed(0, chunk) for chunk in self.chunks]
        self.embedded = torch.cat(pure_noise, 1)  # (1 or 2, n, d): the next prediction's input

    def move_to(self, step: int) -> None:
        """Set every target's time, (n,), to that of the input which follows `step` predictions."""
        timesteps = torch.full_like(self.truth, self.schedule[step])
        self.times = warp(timesteps, self.curve, self.settings.num_diffusion_steps)

    def predict(self) -> list[Tensor]:
        """Run the model under each context, for the targets' hidden states, (n, d)."""
        predict = self.sampler.denoiser.predict
        return [predict(self.canvas, each, self.embedded, self.times) for each in self.contexts]

    def logits(self, hidden: list[Tensor], chunk_index: int, step: int) -> tuple[Tensor, Tensor]:
        """A chunk's logits to self-condition on, and its guided logits to pick tokens from.

        They are the same tensor, except under classifier-free guidance.
        """
        sampler = self.sampler
        chunk = self.chunks[chunk_index]
        logits = sampler.denoiser.logits(hidden[0][chunk.rows])
        if sampler.classifier is not None:
            example = self.canvas.examples[chunk_index]
            logits = _reward_guidance(sampler, example, logits, chunk, step)
        elif len(hidden) == 2:
            unconditional = sampler.denoiser.logits(hidden[1][chunk.rows])
            return logits, _classifier_free_guidance(sampler.args, logits, unconditional)
        return logits, logits

    def renoise(
        self, step: int, chunk: Chunk, tokens: Tensor, logits: Tensor, guided: Tensor
    ) -> None:
        """Make a chunk's next input from the tokens that were picked from its guided logits."""
        if self.settings.use_model == "confidence":
            doubt = 1 - guided.softmax(-1).amax(-1)
            times = self.times[chunk.rows]
            lowered = times.minimum(self.settings.num_diffusion_steps * doubt)
            self.times[chunk.rows] = torch.where(doubt < 1 - _CONFIDENT, lowered, times)
        picked = tokens if guided is logits else None  # only if they were drawn from `logits`
        self.embedded[:, chunk.rows] = self._noise_and_embed(step, chunk, tokens, logits, picked)

    def _noise_and_embed(
        self,
        step: int,
        chunk: Chunk,
        tokens: Tensor | None = None,
        previous: Tensor | None = None,
        picked: Tensor | None = None,
    ) -> Tensor:
        """Noise a chunk's tokens to the present times, and embed them: (1 or 2, its targets, d)."""
        table = self.table
        noise = draw(chunk, len(table), f"noise {step}", table.device)
        x = noisy_simplex(self.settings, tokens, self.times[chunk.rows], noise)
        if step == len(self.schedule) - 1:
            truth = self.truth[chunk.rows]
            self.simplex_loss[chunk.rows] = F.cross_entropy(x, truth, reduction="none")
        distributions = input_distributions(self.settings, x, previous, picked)
        products = [p.to(table.dtype) @ table for p in distributions]
        return torch.stack(torch.broadcast_tensors(*products))


# ---------------------------------------------------------------- guidance


def _classifier_free_guidance(
    args: SamplerArguments, conditional: Tensor, unconditional: Tensor
) -> Tensor:
    """Extrapolate to u + w (c - u), in logits or in probabilities. The result is logits, (n, V)."""
    if not args.guidance_softmax_combination:
        return unconditional.lerp(conditional, args.guidance_scale)
    p = unconditional.softmax(-1).lerp(conditional.softmax(-1), args.guidance_scale).clamp(min=0)
    return (p / p.sum(-1, keepdim=True)).log()


@torch.enable_grad()
def _reward_guidance(
    sampler: SimplexSampler, example: DiffusionExample, logits: Tensor, chunk: Chunk, step: int
) -> Tensor:
    """Move one example's logits z (n, V) up the reward's gradient, to z + w ∇R, as TESS 2 does.

    R is the score of the classifier, which reads the context, and softmax(z) E for the targets.
    """
    args = sampler.args
    classifier = sampler.classifier
    assert classifier is not None
    device = logits.device
    table = embedding_table(classifier)[: logits.shape[1]]  # either model may have spare rows
    context = table[torch.from_numpy(example.tokens)]
    is_target = torch.from_numpy(example.is_target).to(device)
    label = classifier.config.label2id[args.classifier_label] if args.classifier_label else -1

    for repeat in range(args.num_guidance_steps):
        z = logits.detach().requires_grad_()
        soft_tokens = _soft_tokens(args, z, chunk, f"gumbel {step} {repeat}")
        inputs = context.index_put((is_target,), soft_tokens[:, : len(table)] @ table)
        with torch.autocast(device.type, enabled=False):
            scores = classifier(inputs_embeds=inputs[None]).logits[0]
        # A reward model has one score. For classes, the reward is the label's log-probability.
        reward = scores[0] if len(scores) == 1 else scores.log_softmax(-1)[label]
        (gradient,) = torch.autograd.grad(reward, z)
        logits = z.detach() + args.guidance_scale * gradient
    return logits


def _soft_tokens(args: SamplerArguments, logits: Tensor, chunk: Chunk, purpose: str) -> Tensor:
    """Differentiable stand-ins for one-hot tokens, (n, V): a softmax, perhaps with Gumbel noise."""
    if args.gumbel_softmax:
        uniform = draw(chunk, logits.shape[1], purpose, logits.device, uniform=True)
        gumbel = -torch.log(-torch.log(uniform))
        logits = logits + gumbel
    soft = (logits / args.softmax_temperature).softmax(-1)
    if args.gumbel_softmax == "hard":  # straight-through: one-hot, with the gradient of `soft`
        return F.one_hot(soft.argmax(-1), soft.shape[1]) + soft - soft.detach()
    return soft


# ---------------------------------------------------------------- loading


def load_sampler(
    args: RecordArguments,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
    dtype: torch.dtype,
) -> SimplexSampler:
    """Load the diffusion model of --model, and any classifier. `args` are SamplerArguments too."""
    assert isinstance(args, SamplerArguments)
    config = configs.load_config(args.source)
    classifier = None
    classifier_name = args.classifier_model_name_or_path
    if classifier_name:
        classifier = _load_classifier(args, classifier_name, args.classifier_label, tokenizer)
        classifier = classifier.to(device)
    model = loading.load_for_inference(args.source, device, dtype, load_options(config))
    patches.enable_packing(model)
    specials = special_tokens(tokenizer, stop_token_ids(args, tokenizer))
    denoiser = Denoiser(model, specials).eval()

    is_classifier_free = classifier is None and args.guidance_scale != 1
    if is_classifier_free and denoiser.settings.classifier_free_uncond_input == "none":
        raise console.UserError(
            "--guidance_scale needs --classifier_model_name_or_path, or a model that was trained "
            "with --classifier_free_uncond_input."
        )
    return SimplexSampler(denoiser, tokenizer, args, classifier)


def _load_classifier(
    args: RecordArguments, name: str, label: str | None, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedModel:
    """Load the frozen classifier of reward guidance, and check that it fits the diffusion model."""
    flag = "--classifier_model_name_or_path"
    own_tokenizer = TokenizerSpec(template=args.template)
    source = dataclasses.replace(args.source.another(name), tokenizer=own_tokenizer)
    if tokenization.load_tokenizer(source).get_vocab() != tokenizer.get_vocab():
        raise console.UserError(
            f"{flag} {name} has another vocabulary. Use a classifier with the model's tokenizer."
        )
    with model_files.loading(f"{flag} {name}"):
        classifier, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=args.trust_remote_code,
            use_safetensors=None if args.allow_pickle else True,
            use_kernels=False,
            **model_files.hub_options(source, name),
        )
    if report["missing_keys"]:
        raise console.UserError(
            f"{flag} {name} is not a trained classifier: it lacks {min(report['missing_keys'])}."
        )
    labels = classifier.config.label2id
    if label is not None and label not in labels:
        raise console.UserError(f"--classifier_label takes one of {', '.join(labels)}.")
    return classifier.eval().requires_grad_(False)
