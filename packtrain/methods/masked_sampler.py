"""Text from a masked diffusion model, as in MDLM, LLaDA and Dream.

A reply or a gap starts as mask tokens. At each step the model proposes a token for every mask, and
some of the proposals are revealed: the most confident, or a random choice. A revealed token stays.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from packtrain import stopping
from packtrain.data.prompts import Prompt
from packtrain.flags.diffusion import MaskedSettings, UnmaskingArguments
from packtrain.inference import sampling
from packtrain.methods import simplex_model
from packtrain.methods.diffusion_objectives import DiffusionExample
from packtrain.methods.diffusion_prompts import Layout, OnReply, Watch


def reveal_counts(masks: int, steps: int, block_length: int | None) -> list[int]:
    """How many tokens each step reveals. The blocks share the steps, and each gets at least one."""
    block_length = block_length or masks
    block_sizes = [min(block_length, masks - start) for start in range(0, masks, block_length)]
    block_steps = _split_evenly(steps, len(block_sizes))
    counts = []
    for size, own_steps in zip(block_sizes, block_steps, strict=True):
        counts += _split_evenly(size, min(size, max(own_steps, 1)))
    return counts


def _split_evenly(total: int, parts: int) -> list[int]:
    """Whole numbers that add up to `total` and differ by at most 1, the larger ones first."""
    share, remainder = divmod(total, parts)
    return [share + 1] * remainder + [share] * (parts - remainder)


@dataclass
class _Draft:
    """One example while it is being unmasked."""

    ids: np.ndarray  # all its tokens, with the mask token at targets that are not revealed yet
    targets: np.ndarray  # the positions of its targets
    counts: list[int]  # how many tokens each step reveals, unless a threshold decides that
    generator: np.random.Generator


@dataclass
class MaskedSampler:
    """A masked diffusion model, with everything else that sampling from it takes."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    stop_token_ids: Sequence[int] = ()
    args: UnmaskingArguments = field(default_factory=UnmaskingArguments)
    gap_marker: str = ""
    # From logits to the probabilities that tokens are drawn with. None is greedy.
    probabilities: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        if hasattr(self.model, "get_base_model"):  # peft's wrapper
            self.model = self.model.get_base_model()  # LoRA's layers are inside it
        settings = MaskedSettings.read(self.model.config)
        assert settings is not None
        self.settings = settings
        self.specials = simplex_model.special_tokens(self.tokenizer, self.stop_token_ids)

    def complete(
        self,
        prompts: Sequence[Prompt],
        steps: int,
        *,
        seeds: Sequence[int],
        max_new_tokens: int | None = None,
        batch_size: int = 8,
        watch: Watch | None = None,
        on_reply: OnReply | None = None,
    ) -> list[str]:
        """Generate what follows each prompt, up to the end token, or its text with gaps filled.

        A prompt's seed alone decides its draws. After each step, `watch` is called with (step,
        steps, the batch's texts so far). `on_reply` gets each reply, with why it ended.
        """
        limit = simplex_model.position_limit(self.model.config)
        layout = Layout(
            self.tokenizer, self.specials, self.gap_marker, limit, needs_first_token=True
        )
        length = max_new_tokens or self.settings.max_target_length
        examples, infills = layout.examples(prompts, seeds, length)
        texts = []
        with sampling.on_stock_attention(self.model):
            for start in range(0, len(examples), batch_size):
                batch = slice(start, start + batch_size)
                generated = self._unmask(examples[batch], steps, watch)
                texts += layout.decode(examples[batch], generated, infills[batch])
                if on_reply:
                    replies = layout.replies(examples[batch], generated, infills[batch])
                    for index, reply in enumerate(replies, start):
                        on_reply(index, texts[index], reply)
        return texts

    @torch.no_grad()
    def _unmask(
        self, examples: Sequence[DiffusionExample], steps: int, watch: Watch | None
    ) -> Tensor:
        """Generate the targets of a batch, and return them all in one vector."""
        drafts = [self._start(example, steps) for example in examples]
        if self.args.confidence_threshold is None:
            max_steps = max(len(draft.counts) for draft in drafts)
        else:  # at worst, one token a step
            max_steps = max(len(draft.targets) for draft in drafts)

        active = drafts
        for step in range(max_steps):
            stopping.check()
            active = [draft for draft in active if self._is_masked(draft).any()]
            if not active:
                break
            candidates = [self._open_positions(draft) for draft in active]
            all_logits = self._logits([draft.ids for draft in active], candidates)
            for draft, positions, logits in zip(active, candidates, all_logits, strict=True):
                self._reveal(draft, positions, logits, step)
            if watch:
                watch(step + 1, max_steps, [self._preview(draft) for draft in drafts])
        return torch.from_numpy(np.concatenate([draft.ids[draft.targets] for draft in drafts]))

    def _start(self, example: DiffusionExample, steps: int) -> _Draft:
        """The example with all its targets masked."""
        targets = np.flatnonzero(example.is_target)
        return _Draft(
            ids=np.where(example.is_target, self.settings.mask_token_id, example.tokens),
            targets=targets,
            counts=reveal_counts(len(targets), steps, self.args.block_length),
            generator=np.random.default_rng(example.seed),
        )

    def _is_masked(self, draft: _Draft) -> np.ndarray:
        """For each target, whether it is still masked."""
        return draft.ids[draft.targets] == self.settings.mask_token_id

    def _open_positions(self, draft: _Draft) -> np.ndarray:
        """The positions that this step may reveal: the masks of the first block that has any."""
        masked = np.flatnonzero(self._is_masked(draft))  # indices among the targets
        if self.args.block_length:
            blocks = masked // self.args.block_length
            masked = masked[blocks == blocks[0]]
        return draft.targets[masked]

    def _logits(self, texts: list[np.ndarray], positions: list[np.ndarray]) -> Sequence[Tensor]:
        """Run a padded batch, for each text's logits at its positions, (positions, vocabulary)."""
        device = self.model.device
        ids = pad_sequence([torch.from_numpy(text) for text in texts], batch_first=True).to(device)
        lengths = torch.tensor([len(text) for text in texts])
        attention_mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long().to(device)

        counts = [len(own) for own in positions]
        rows = np.repeat(np.arange(len(texts)), counts)
        columns = np.concatenate(positions) - int(self.settings.shifted)

        def select_states(head: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            """Show the head only the states that predict those positions, as one row."""
            return inputs[0][rows, columns][None]

        with self.model.get_output_embeddings().register_forward_pre_hook(select_states):
            output = self.model(input_ids=ids, attention_mask=attention_mask, use_cache=False)
        return output.logits[0].split(counts)

    def _reveal(self, draft: _Draft, positions: np.ndarray, logits: Tensor, step: int) -> None:
        """Propose a token for each of these positions, and write this step's share of them."""
        tokens, confidence = self._propose(logits, draft.generator)
        # The end tokens that fill up a reply are the easiest part. Revealed first, they would grow
        # from the right and cut the reply short. So they rank last while there is any other token.
        is_end = np.isin(tokens, self.specials.stops)
        priority = confidence if is_end.all() else confidence - is_end

        threshold = self.args.confidence_threshold
        if threshold is None:
            count = draft.counts[step]
        else:
            count = max(1, int((priority > threshold).sum()))
        if self.args.unmask_order == "random":
            priority = draft.generator.random(len(positions))
        chosen = np.argsort(-priority, kind="stable")[:count]
        draft.ids[positions[chosen]] = tokens[chosen]

    def _propose(
        self, logits: Tensor, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A token for each mask, and the probability that the model gives it."""
        logits = logits.float()
        logits[:, self.settings.mask_token_id] = -math.inf
        sampling.check_finite(logits.amax(-1))
        if self.probabilities is None:
            tokens = logits.argmax(-1)
        else:
            uniforms = torch.from_numpy(generator.random(len(logits)))
            tokens = sampling.pick(self.probabilities(logits), uniforms)
        confidence = logits.softmax(-1).gather(1, tokens[:, None])[:, 0]
        return tokens.cpu().numpy(), confidence.cpu().numpy()

    def _preview(self, draft: _Draft) -> str:
        """The text from the first target on, with a shaded block for each mask."""
        mask_id = self.settings.mask_token_id
        shown = draft.ids[draft.targets[0] :].tolist()
        pieces = []
        for is_masked, span in itertools.groupby(shown, lambda token: token == mask_id):
            ids = list(span)
            if is_masked:
                pieces.append("░" * len(ids))
            else:
                pieces.append(self.tokenizer.decode(ids, skip_special_tokens=True))
        return "".join(pieces)
