"""Text from a masked diffusion model. A reply or a gap starts as masks, and a token that is revealed stays."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from packtrain.data.prompts import Prompt
from packtrain.flags.diffusion import MaskedSettings, UnmaskingArguments
from packtrain.inference import sampling
from packtrain.methods import simplex_model
from packtrain.methods.diffusion_objectives import DiffusionExample
from packtrain.methods.simplex_sampler import Layout


def reveal_counts(masks: int, steps: int, block_length: int | None) -> list[int]:
    """How many tokens each step reveals. The blocks share the steps, and each gets at least one."""
    size = block_length or masks
    blocks = [min(size, masks - start) for start in range(0, masks, size)]
    counts = []
    for block, own in zip(blocks, np.array_split(np.arange(steps), len(blocks)), strict=True):
        counts += [
            len(part) for part in np.array_split(np.arange(block), min(block, max(len(own), 1)))
        ]
    return counts


@dataclass
class MaskedSampler:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    stop_token_ids: Sequence[int] = ()
    args: UnmaskingArguments = field(default_factory=UnmaskingArguments)
    gap_marker: str = ""
    # From logits to what is sampled; None is greedy.
    probabilities: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        # LoRA's layers are inside it
        self.model = getattr(self.model, "get_base_model", lambda: self.model)()
        settings = MaskedSettings.read(self.model.config)
        assert settings is not None
        self.settings, self.specials = (
            settings,
            simplex_model.special_tokens(self.tokenizer, self.stop_token_ids),
        )

    def complete(
        self,
        prompts: Sequence[Prompt],
        steps: int,
        *,
        seeds: Sequence[int],
        max_new_tokens: int | None = None,
        batch_size: int = 8,
        watch: Callable[[int, int, list[str]], object] | None = None,
    ) -> list[str]:
        """What follows each prompt, up to the end token; or for a prompt with gaps, the whole text with them filled.

        A prompt's seed alone decides its draws. After each step, watch gets (step, steps, the batch's texts so far).
        """
        limit = simplex_model.position_limit(self.model.config)
        layout = Layout(self.tokenizer, self.specials, self.gap_marker, limit, gives_first=True)
        examples, infills = layout.examples(
            prompts, seeds, max_new_tokens or self.settings.max_target_length
        )
        texts = []
        with sampling.on_stock_attention(self.model):
            for start in range(0, len(examples), batch_size):
                batch = slice(start, start + batch_size)
                texts += layout.decode(
                    examples[batch], self._unmask(examples[batch], steps, watch), infills[batch]
                )
        return texts

    @torch.no_grad()
    def _unmask(
        self,
        examples: Sequence[DiffusionExample],
        steps: int,
        watch: Callable[[int, int, list[str]], object] | None,
    ) -> Tensor:
        """All the examples' targets, (n,)."""
        mask, block = self.settings.mask_token_id, self.args.block_length
        texts = [np.where(example.is_target, mask, example.tokens) for example in examples]
        targets = [np.flatnonzero(example.is_target) for example in examples]
        counts = [reveal_counts(len(places), steps, block) for places in targets]
        generators = [np.random.default_rng(example.seed) for example in examples]
        most = max(map(len, counts if self.args.confidence_threshold is None else targets))
        for step in range(most):
            # For each example that is not done, the masks of its first block that has any.
            open_places = {}
            for row, (text, places) in enumerate(zip(texts, targets, strict=True)):
                if len(left := np.flatnonzero(text[places] == mask)):
                    open_places[row] = places[
                        left[left // block == left[0] // block] if block else left
                    ]
            if not open_places:
                break
            logits = self._logits([texts[row] for row in open_places], list(open_places.values()))
            for (row, places), own in zip(open_places.items(), logits, strict=True):
                tokens, confidence = self._propose(own, generators[row])
                # The fill is the easiest part. Revealed first, it would grow from the right and cut the reply short.
                ends = np.isin(tokens, self.specials.stops)
                rank = confidence - (ends & ~ends.all())
                if (threshold := self.args.confidence_threshold) is None:
                    count = counts[row][step]
                else:
                    count = max(1, int((rank > threshold).sum()))
                if self.args.unmask_order == "random":
                    rank = generators[row].random(len(places))
                chosen = np.argsort(-rank, kind="stable")[:count]
                texts[row][places[chosen]] = tokens[chosen]
            if watch:
                watch(
                    step + 1,
                    most,
                    [self._draft(*pair) for pair in zip(texts, targets, strict=True)],
                )
        return torch.from_numpy(
            np.concatenate([text[places] for text, places in zip(texts, targets, strict=True)])
        )

    def _logits(self, texts: list[np.ndarray], places: list[np.ndarray]) -> Sequence[Tensor]:
        """For each text, (its places, vocabulary). The head sees no other position."""
        device, sizes = self.model.device, [len(own) for own in places]
        ids = pad_sequence([torch.from_numpy(text) for text in texts], batch_first=True).to(device)
        real = torch.arange(ids.shape[1]) < torch.tensor([[len(text)] for text in texts])
        rows, columns = (
            np.repeat(np.arange(len(texts)), sizes),
            np.concatenate(places) - self.settings.shifted,
        )
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][rows, columns][None]):
            logits = self.model(
                input_ids=ids, attention_mask=real.long().to(device), use_cache=False
            ).logits
        return logits[0].split(sizes)

    def _propose(
        self, logits: Tensor, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A token for each mask, and the probability that the model gives it."""
        logits = logits.float()
        logits[:, self.settings.mask_token_id] = -math.inf
        sampling.check_finite(logits.amax(-1))
        tokens = logits.argmax(-1)
        if self.probabilities:
            tokens = sampling.pick(
                self.probabilities(logits), torch.from_numpy(generator.random(len(logits)))
            )
        return tokens.cpu().numpy(), logits.softmax(-1).gather(1, tokens[:, None])[
            :, 0
        ].cpu().numpy()

    def _draft(self, text: np.ndarray, places: np.ndarray) -> str:
        """From the first target on, with a block for each mask."""
        runs = itertools.groupby(
            text[places[0] :].tolist(), lambda token: token == self.settings.mask_token_id
        )
        decode = self.tokenizer.decode
        return "".join("░" * len(ids) if masked else decode(ids, True) for masked, (*ids,) in runs)
