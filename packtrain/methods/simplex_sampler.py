"""Text from a simplex diffusion model: continuation, reply and infilling, with or without guidance."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console, patches
from packtrain.data.prompts import Prompt, stop_token_ids
from packtrain.flags.data import RecordArguments
from packtrain.flags.diffusion import SamplerArguments, read_settings
from packtrain.flags.specs import TokenizerSpec
from packtrain.inference import decoding
from packtrain.methods.diffusion_objectives import DiffusionExample, Specials
from packtrain.methods.simplex_model import (
    Denoiser,
    embedding_table,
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
    split_targets,
    warp,
)
from packtrain.model import configs, loading, model_files, tokenization

_GAP_LENGTH = 8
_TARGET = -1  # among a prompt's ids, a token to generate
# --use_model confidence: above this top probability, a token gets next to no noise
_CONFIDENT = 0.99


@dataclass
class SimplexSampler:
    denoiser: Denoiser
    tokenizer: PreTrainedTokenizerBase
    args: SamplerArguments = field(default_factory=SamplerArguments)
    classifier: PreTrainedModel | None = None  # for reward guidance

    @property
    def model(self) -> PreTrainedModel:
        return self.denoiser.bare

    @property
    def layout(self) -> "Layout":
        readers = [self.model] if self.classifier is None else [self.model, self.classifier]
        limit = min(position_limit(model.config) for model in readers)
        shifted = is_shifted(self.model.config)
        return Layout(self.tokenizer, self.denoiser.specials, self.args.gap_marker, limit, shifted)


def is_diffusion(config: PreTrainedConfig) -> bool:
    return read_settings(config) is not None


def load_sampler(
    args: RecordArguments,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
    dtype: torch.dtype,
) -> SimplexSampler:
    """The diffusion model of --model, and any classifier. `args` are SamplerArguments too."""
    assert isinstance(args, SamplerArguments)
    config = configs.load_config(args.source)
    classifier = None
    if name := args.classifier_model_name_or_path:
        classifier = _load_classifier(args, name, args.classifier_label, tokenizer).to(device)
    model = loading.load_for_inference(args.source, device, dtype, load_options(config))
    patches.enable_packing(model)
    denoiser = Denoiser(model, special_tokens(tokenizer, stop_token_ids(args, tokenizer))).eval()
    if (
        classifier is None
        and args.guidance_scale != 1
        and denoiser.settings.classifier_free_uncond_input == "none"
    ):
        raise console.UserError(
            "--guidance_scale needs --classifier_model_name_or_path, or a model that was trained with "
            "--classifier_free_uncond_input."
        )
    return SimplexSampler(denoiser, tokenizer, args, classifier)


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
    watch: Callable[[int, int, list[str]], object] | None = None,
) -> list[str]:
    """What follows each prompt, up to the end token; or for a prompt with gaps, the whole text with them filled.

    A prompt's seed alone decides its noise. After each step, watch gets (step, steps, the batch's texts so far).
    """
    length = max_new_tokens or sampler.denoiser.settings.max_target_length
    examples, infills = sampler.layout.examples(prompts, seeds, length)

    def run(batch: slice) -> list[str]:
        def texts(tokens: Tensor) -> list[str]:
            return sampler.layout.decode(examples[batch], tokens, infills[batch])

        report = (lambda step, tokens: watch(step, steps, texts(tokens))) if watch else None
        generated, _ = denoise(sampler, examples[batch], steps, temperature, top_p or 1.0, report)
        return texts(generated)

    completions = []
    for start in range(0, len(examples), batch_size):
        completions += run(slice(start, start + batch_size))
    return completions


@torch.no_grad()
def denoise(
    sampler: SimplexSampler,
    examples: Sequence[DiffusionExample],
    steps: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    watch: Callable[[int, Tensor], object] | None = None,
) -> tuple[Tensor, Tensor]:
    """Generate the targets from noise. Returns the argmax of the last logits, and the cross-entropy of the last
    step's input simplex against the examples' own tokens, both (n,).

    Between steps only embeddings are kept: each chunk goes from hidden states to the next input in one go.
    """
    denoiser, args, settings = sampler.denoiser, sampler.args, sampler.denoiser.settings
    canvas, table, levels = (
        denoiser.lay_out(examples),
        denoiser.table(),
        settings.num_diffusion_steps,
    )
    contexts, chunks = [denoiser.lookup(canvas.input_ids)], canvas.chunks
    if sampler.classifier is not None:  # it reads an example whole
        chunks = split_targets(
            [e.seed for e in examples], [int(e.is_target.sum()) for e in examples], None
        )
    elif args.guidance_scale != 1:
        contexts.append(denoiser.empty_context(canvas))
    truth = canvas.input_ids[canvas.targets]
    curve = denoiser.loss_curve(canvas)
    schedule = sampling_times(levels, steps)
    best, simplex_loss = torch.empty_like(truth), torch.empty(len(truth), device=truth.device)

    def embed(
        step: int,
        chunk: Chunk,
        tokens: Tensor | None,
        previous: Tensor | None,
        picked: Tensor | None,
    ) -> Tensor:
        noise = draw(chunk, len(table), f"noise {step}", table.device)
        x = noisy_simplex(settings, tokens, times[chunk.rows], noise)  # (targets, vocabulary)
        if step == steps - 1:
            simplex_loss[chunk.rows] = F.cross_entropy(x, truth[chunk.rows], reduction="none")
        products = (w.to(table.dtype) @ table for w in denoiser.distributions(x, previous, picked))
        return torch.stack(torch.broadcast_tensors(*products))

    times = warp(torch.full_like(truth, schedule[0]), curve, levels)
    embedded = torch.cat([embed(0, chunk, None, None, None) for chunk in chunks], 1)
    for step in range(1, steps + 1):
        hidden = [denoiser.predict(canvas, context, embedded, times) for context in contexts]
        if step < steps:
            times = warp(torch.full_like(truth, schedule[step]), curve, levels)
        for number, chunk in enumerate(chunks):
            logits = guided = denoiser.logits(hidden[0][chunk.rows])
            if sampler.classifier is not None:
                logits = guided = _raise_reward(sampler, examples[number], logits, chunk, step)
            elif len(hidden) == 2:
                guided = _combine(args, logits, denoiser.logits(hidden[1][chunk.rows]))
            if watch or step == steps:
                best[chunk.rows] = guided.argmax(-1)
            if step < steps:
                tokens = pick_tokens(guided, temperature, top_p, chunk, f"pick {step}")
                if settings.use_model == "confidence":
                    doubt, now = 1 - guided.softmax(-1).amax(-1), times[chunk.rows]
                    times[chunk.rows] = torch.where(
                        doubt < 1 - _CONFIDENT, now.minimum(levels * doubt), now
                    )
                embedded[:, chunk.rows] = embed(
                    step, chunk, tokens, logits, tokens if guided is logits else None
                )
        if watch:
            watch(step, best)
    return best, simplex_loss


def _combine(args: SamplerArguments, conditional: Tensor, unconditional: Tensor) -> Tensor:
    """Classifier-free guidance, u + w (c - u), as logits."""
    if not args.guidance_softmax_combination:
        return unconditional.lerp(conditional, args.guidance_scale)
    p = unconditional.softmax(-1).lerp(conditional.softmax(-1), args.guidance_scale).clamp(min=0)
    return (p / p.sum(-1, keepdim=True)).log()


@torch.enable_grad()
def _raise_reward(
    sampler: SimplexSampler, example: DiffusionExample, logits: Tensor, chunk: Chunk, step: int
) -> Tensor:
    """Reward guidance: z + w ∇R, where the classifier reads the context and the softmax of one example's z."""
    args, classifier, device = sampler.args, sampler.classifier, logits.device
    assert classifier is not None
    table = embedding_table(classifier)[: logits.shape[1]]  # either model may have spare rows
    context, is_target = (
        table[torch.from_numpy(example.tokens)],
        torch.from_numpy(example.is_target).to(device),
    )
    label = classifier.config.label2id[args.classifier_label] if args.classifier_label else -1
    for repeat in range(args.num_guidance_steps):
        z = logits.detach().requires_grad_()
        gumbel: Tensor | float = 0.0
        if args.gumbel_softmax:
            uniform = draw(chunk, z.shape[1], f"gumbel {step} {repeat}", device, uniform=True)
            gumbel = -torch.log(-torch.log(uniform))
        soft = ((z + gumbel) / args.softmax_temperature).softmax(-1)
        if args.gumbel_softmax == "hard":
            # Straight-through.
            soft = F.one_hot(soft.argmax(-1), soft.shape[1]) + soft - soft.detach()
        inputs = context.index_put((is_target,), soft[:, : len(table)] @ table)
        with torch.autocast(device.type, enabled=False):
            scores = classifier(inputs_embeds=inputs[None]).logits[0]
        reward = scores[0] if len(scores) == 1 else scores.log_softmax(-1)[label]
        logits = z.detach() + args.guidance_scale * torch.autograd.grad(reward, z)[0]
    return logits


def _load_classifier(
    args: RecordArguments, name: str, label: str | None, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedModel:
    flag = "--classifier_model_name_or_path"
    own_tokenizer = TokenizerSpec(template=args.template)
    own = dataclasses.replace(args.source.another(name), tokenizer=own_tokenizer)
    if tokenization.load_tokenizer(own).get_vocab() != tokenizer.get_vocab():
        raise console.UserError(
            f"{flag} {name} has another vocabulary. Use a classifier with the model's tokenizer."
        )
    with model_files.loading(f"{flag} {name}"):
        classifier, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=args.trust_remote_code,
            use_safetensors=None if args.allow_pickle else True, use_kernels=False, **model_files.hub_options(own, name),
        )  # fmt: skip
    if report["missing_keys"]:
        raise console.UserError(
            f"{flag} {name} is not a trained classifier: it lacks {min(report['missing_keys'])}."
        )
    if label not in (None, *classifier.config.label2id):
        raise console.UserError(
            f"--classifier_label takes one of {', '.join(classifier.config.label2id)}."
        )
    return classifier.eval().requires_grad_(False)


@dataclass
class Layout:
    """From prompts to examples with targets to generate, and back to text. Masked diffusion uses it too."""

    tokenizer: PreTrainedTokenizerBase
    specials: Specials
    gap_marker: str
    limit: int  # positions
    gives_first: bool  # the model can't predict an example's first token

    def examples(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], length: int
    ) -> tuple[list[DiffusionExample], list[bool]]:
        """And for each, whether its targets are gaps in the prompt. Any other gets `length` targets after it."""
        examples = [
            self._example(prompt, length, seed) for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        infills = [len(self._split_at_gaps(prompt.text)) > 1 for prompt in prompts]
        replies = [example for example, infill in zip(examples, infills, strict=True) if not infill]
        if short := sum(example.is_target.sum() < length for example in replies):
            console.notice(
                f"there is room for fewer than {length} new tokens after {console.counted(short, 'prompt')}."
            )
        return examples, infills

    def _split_at_gaps(self, text: str) -> list[str]:
        """Texts and gap lengths in turn. A space before a gap goes, as tokenizers attach it to the next word."""
        marker = re.escape(self.gap_marker)
        return re.split(rf" ?<{marker}(?::([1-9]\d{{0,5}}))?>", text) if marker else [text]

    def _example(self, prompt: Prompt, length: int, seed: int) -> DiffusionExample:
        specials, limit, pieces = self.specials, self.limit, self._split_at_gaps(prompt.text)
        if len(pieces) == 1:
            tokens = list(prompt.input_ids) or [specials.start]
            room = max(limit - len(tokens), 1)  # with none, the check below refuses the prompt
            tokens += [_TARGET] * min(length, room)
        else:
            adds_start = self.tokenizer("")["input_ids"][:1] == [specials.start]
            tokens = [specials.start] if adds_start else []
            for text, gap in itertools.zip_longest(pieces[::2], pieces[1::2], fillvalue="0"):
                tokens += self.tokenizer(text, add_special_tokens=False, split_special_tokens=True)[
                    "input_ids"
                ]
                tokens += [_TARGET] * int(gap or _GAP_LENGTH)
            if tokens[0] == _TARGET and self.gives_first:
                tokens.insert(0, specials.start)
        if len(tokens) > limit:
            raise console.UserError(
                f"The prompt {prompt.text[:40]!r} needs more than the {limit:,} positions there are."
            )
        is_target = np.array(tokens) == _TARGET
        return DiffusionExample.of(np.where(is_target, specials.pad, tokens), is_target, seed)

    def decode(
        self, examples: Sequence[DiffusionExample], generated: Tensor, infills: Sequence[bool]
    ) -> list[str]:
        texts, stops = [], list(self.specials.stops)
        parts = generated.cpu().split([int(example.is_target.sum()) for example in examples])
        for example, part, infill in zip(examples, parts, infills, strict=True):
            given, new = example.tokens[~example.is_target].tolist(), part.tolist()
            if infill:
                tokens = example.tokens.copy()
                tokens[example.is_target] = new
                runs = np.split(tokens, np.flatnonzero(np.diff(example.is_target)) + 1)
                # A text may start with the end token, which isn't shown.
                first, *rest = (run.tolist() for run in runs)
                kept = [
                    first,
                    *(itertools.takewhile(lambda token: token not in stops, run) for run in rest),
                ]
                given, new = [], list(itertools.chain(*kept))
            texts.append(decoding.decode(self.tokenizer, given, new, [] if infill else stops))
        return texts
