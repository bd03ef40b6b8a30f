"""Text from a causal model: greedy, sampled or by beam search, the same in a batch as alone."""

import itertools
from collections.abc import Callable, Sequence

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from packtrain import console
from packtrain.data import templates
from packtrain.inference import sampling
from packtrain.inference.sampling import Reply, context_length
from packtrain.model import families


def complete(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[list[int]],
    max_new_tokens: int = 256,
    batch_size: int | None = 8,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    num_beams: int = 1,
    seed: int = 0,
    indices: Sequence[int] | None = None,
    stop_token_ids: Sequence[int] = (),
    stop_strings: Sequence[str] = (),
    on_text: Callable[[str], None] | None = None,
    probabilities: Callable[[torch.Tensor], torch.Tensor] | None = None,
    *,
    repetition_penalty: float = 1.0,
    samples: Sequence[int] | None = None,
    on_reply: Callable[[int, str, Reply], object] | None = None,
    attention: str = "auto",
) -> list[str]:
    """What the model writes after each prompt, up to its end token. With no batch_size, the sampler chooses one.

    A prompt's draws depend on the seed, its entry in indices (by default its place in the list) and in samples (0).
    on_text gets the text so far as it grows (one prompt, no beams);
    on_reply, each one's place in the list, its text and its tokens.
    `probabilities` turns logits (rows, vocabulary) into what is sampled, in place of temperature, top_k and top_p.
    """
    indices = range(len(prompts)) if indices is None else indices
    known = model.generation_config.eos_token_id
    ends = sorted(
        {*(known if isinstance(known, list) else [known]), tokenizer.eos_token_id, *stop_token_ids}
        - {None}
    )
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    prompts = [list(prompt) or [start] for prompt in prompts]
    if limit := context_length(model.config):
        _check_room(dict(zip(indices, map(len, prompts), strict=True)), max_new_tokens, limit)
    to_text, texts = _decoder(tokenizer, ends), [""] * len(prompts)

    def watch(row: int, ids: list[int]) -> bool:
        text = to_text(prompts[row], ids)
        if on_text:
            on_text(_settled(text, stop_strings))
        return any(stop in text for stop in stop_strings)

    def finish(row: int, reply: Reply) -> None:
        texts[row] = before_stop(to_text(prompts[row], reply.ids), stop_strings)
        if on_reply:
            on_reply(row, texts[row], reply)

    options = sampling.Options(
        ends, temperature, probabilities, repetition_penalty, num_beams, batch_size
    )
    options.top_k, options.top_p = top_k, top_p
    options.attention = attention
    options.stop, options.on_reply = watch if on_text or stop_strings else None, finish
    # numpy ignores a seed's trailing zero, so a prompt's first sample is the one that it gets alone.
    seeds = [
        (seed, index, n) for index, n in zip(indices, samples or [0] * len(prompts), strict=True)
    ]
    replies = sampling.sample(model, prompts, max_new_tokens, seeds, options)
    if (cut := sum(reply.finish_reason == "length" for reply in replies)) and not on_text:
        console.notice(
            f"{cut} of {len(prompts)} completions were cut short at {max_new_tokens} new tokens."
        )
    return texts


def before_stop(text: str, stop_strings: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stop_strings if stop in text), default=None)]


def check_causal(config: PreTrainedConfig, what: str) -> None:
    """transformers would run an encoder left to right too, with only a warning and nonsense for a result."""
    if families.kind(config) != "causal":
        raise console.UserError(f"{what} is a diffusion model, not a causal one. Name another.")
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    ):
        raise console.UserError(
            f"{what} is an encoder ({config.model_type}), not a causal model. Name another."
        )


def _check_room(lengths: dict[int, int], max_new_tokens: int, limit: int) -> None:
    for index, length in lengths.items():
        if length >= limit:
            size = f"{length:,} tokens, and the model holds {limit:,} with the reply"
            raise console.UserError(f"Prompt {index + 1} has {size}. Shorten it.")
    if tight := sum(length + max_new_tokens > limit for length in lengths.values()):
        console.notice(
            f"the model's {limit:,} tokens leave {tight} of the prompts fewer than {max_new_tokens} new ones."
        )


def decode(
    tokenizer: PreTrainedTokenizerBase, prompt: list[int], new: list[int], ends: list[int]
) -> str:
    """The new tokens' text up to an end token. Of special tokens, only the markup of reasoning and tool calls shows."""
    return _decoder(tokenizer, ends)(prompt, new)


def _decoder(
    tokenizer: PreTrainedTokenizerBase, ends: list[int]
) -> Callable[[list[int], list[int]], str]:
    def plain(ids: list[int]) -> str:
        return tokenizer.batch_decode(
            [ids], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )[0]

    def after(prompt: list[int], new: list[int]) -> str:
        new = list(itertools.takewhile(lambda token: token not in ends, new))
        # After the prompt's last tokens, since SentencePiece drops a space from the start of a text.
        lead, whole = to_text(prompt[-4:]), to_text(prompt[-4:] + new)
        return whole[len(lead) :] if whole.startswith(lead) else to_text(new)

    to_text = (
        templates.own_template(tokenizer).decode
        if getattr(tokenizer, "chat_template", None)
        else plain
    )
    return after


def _settled(text: str, stop_strings: Sequence[str]) -> str:
    """The text without what a later token may change: half a character, or the start of a stop string."""
    text = before_stop(text, stop_strings).rstrip("\ufffd")
    held = [n for stop in stop_strings for n in range(len(stop)) if text.endswith(stop[:n])]
    return text[: len(text) - max(held, default=0)]
