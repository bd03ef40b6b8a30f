"""The frozen model that judges completions for the metrics `perplexity` and `mauve`."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain import console
from packtrain.flags.run import MetricArguments, ModelArguments
from packtrain.flags.specs import Access, ModelSource
from packtrain.inference import decoding
from packtrain.model import configs, kinds, loading, tokenization


class Judge:
    """The causal model `name`, in float32. `flag` is the flag that named it, for messages."""

    def __init__(
        self, name: str, flag: str, args: MetricArguments, device: torch.device | str
    ) -> None:
        source = ModelSource(name=name, access=_access(args))
        try:
            kinds.check_causal(source, configs.load_config(source), "the model")
            self.model = loading.load_for_inference(source, device, torch.float32)
            self.tokenizer = tokenization.load_tokenizer(source)
        except console.UserError as error:
            raise console.UserError(f"{flag} can't be used: {error}") from error
        self.context_length = configs.position_limit(self.model.config) or 2048

    def added_losses(self, prompts: list[str], completions: list[str]) -> tuple[Tensor, Tensor]:
        """How much each completion adds to its prompt's loss, and how many tokens it adds."""
        added = []
        for prompt, completion in zip(prompts, completions, strict=True):
            alone = self._token_losses(prompt)
            whole = self._token_losses(prompt + completion)
            added.append((whole.sum() - alone.sum(), len(whole) - len(alone)))
        losses, counts = torch.tensor(added, dtype=torch.float64).reshape(-1, 2).T
        return losses, counts

    def _token_losses(self, text: str) -> Tensor:
        """The negative log-likelihood of each of a text's tokens, in float64."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids = torch.tensor([decoding.start_token_id(self.tokenizer), *tokens]).to(self.model.device)
        losses = torch.zeros(0)
        # A text that is longer than the context is read in windows that overlap by half.
        while len(losses) < len(tokens):
            start = max(len(losses) - self.context_length // 2, 0)
            window = ids[start : start + self.context_length]
            logits = self.model(window[None]).logits[0, :-1]
            window_losses = F.cross_entropy(logits, window[1:], reduction="none")
            losses = torch.cat([losses, window_losses[len(losses) - start :].cpu()])
        return losses.double()

    def features(self, texts: Sequence[str]) -> np.ndarray:
        """The last hidden state of each text's first 1,024 tokens, as in the mauve package."""
        max_length = min(self.context_length, 1024)
        rows = self.tokenizer(list(texts), truncation=True, max_length=max_length)["input_ids"]
        states = []
        for row in rows:
            ids = torch.tensor([row or [self.tokenizer.eos_token_id]], device=self.model.device)
            # A copy, so that the other tokens' states are freed.
            states.append(self.model.base_model(ids).last_hidden_state[0, -1].clone())
        return torch.stack(states).cpu().numpy()


def _access(args: MetricArguments) -> Access:
    """How a judge may be fetched. Trust in the code of --model does not extend to a judge's."""
    if not isinstance(args, ModelArguments):
        return Access()
    return Access(cache_dir=args.cache_dir, token=args.token, allow_pickle=args.allow_pickle)
