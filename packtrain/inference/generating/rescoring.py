"""Completions from files, to be rewarded again without the model that wrote them."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import transformers
from transformers import PreTrainedTokenizerBase

from packtrain.console import UserError
from packtrain.data.generated_lines import is_episode
from packtrain.data.prompts import Prompt
from packtrain.data.reply_parser import parser_for
from packtrain.inference import rewarding
from packtrain.inference.generating import completions_file, episode_lines, scoring
from packtrain.inference.generating.completions_file import Record

# In place of ids that are not known. A function that finds them among its **kwargs must fail, and
# not score other ids.
_NO_IDS = cast(list[int], None)


def add_rewards(
    records: dict[str, Record],
    open_rewards: Callable[[PreTrainedTokenizerBase], rewarding.Rewards],
    tokenizer: PreTrainedTokenizerBase | None,
) -> None:
    """Reward the lines. The functions get what they would have got when those were generated."""
    # Replies are read by a tokenizer's template. This one needs no files, and has only <think>.
    rewards = open_rewards(tokenizer or transformers.ByT5Tokenizer())
    if tokenizer is None:
        _refuse_readers_of(
            "completion_ids",
            rewards,
            "Give --tokenizer_name, with the model that wrote the completions.",
        )

    # Functions may count on a prompt's completions being side by side.
    numbers = dict(zip(records, scoring.prompt_numbers(list(records.values())), strict=True))
    places = sorted(records, key=numbers.__getitem__)
    prompts = {place: completions_file.prompt_of(records[place], place) for place in places}
    rewards.check(list(prompts.values()))

    episodes = [(records[place], prompts[place]) for place in places if is_episode(records[place])]
    replies = [
        (records[place], prompts[place]) for place in places if not is_episode(records[place])
    ]
    _reward_episodes(episodes, rewards, tokenizer)
    _reward_replies(replies, rewards, tokenizer)


def _reward_replies(
    replies: list[tuple[Record, Prompt]],
    rewards: rewarding.Rewards,
    tokenizer: PreTrainedTokenizerBase | None,
) -> None:
    lines = [line for line, _ in replies]
    prompts = [prompt for _, prompt in replies]
    texts = [_as_written(line, knows_markup=tokenizer is not None) for line in lines]
    if tokenizer:
        ids = [_token_ids(tokenizer, text, line) for text, line in zip(texts, lines, strict=True)]
    else:
        ids = [_NO_IDS] * len(lines)
    scoring.add_rewards(lines, lambda part: rewards(prompts[part], texts[part], ids[part]))


def _reward_episodes(
    episodes: list[tuple[Record, Prompt]],
    rewards: rewarding.Rewards,
    tokenizer: PreTrainedTokenizerBase | None,
) -> None:
    if not episodes:
        return
    for keyword in ("environments", "completion_ids"):
        remedy = "A file does not keep those of episodes, so give it when they are played."
        _refuse_readers_of(keyword, rewards, remedy)

    results = []
    for line, prompt in episodes:
        text = _as_written(line, knows_markup=tokenizer is not None)
        reply = parser_for(rewards.tokenizer).parse(text, (), prompt.tools)
        results.append(replace(episode_lines.result_of(line, prompt), reply=reply, ids=_NO_IDS))
    lines = [line for line, _ in episodes]
    scoring.add_rewards(lines, lambda part: rewards.of_episodes(results[part]))


def _refuse_readers_of(keyword: str, rewards: rewarding.Rewards, remedy: str) -> None:
    for name, func in rewards.funcs.items():
        if callable(func) and keyword in inspect.signature(func).parameters:
            raise UserError(f"The reward {name} takes {keyword}. {remedy}")


def _as_written(line: Record, knows_markup: bool) -> str:
    """A line's whole reply, with its reasoning. Without `knows_markup`, that is in <think> tags."""
    reasoning = line.get("reasoning") or ""
    answer = line["completion"]
    raw = line.get("raw_completion")
    is_unedited = raw and reasoning in raw and answer in raw
    if raw and is_unedited and (knows_markup or "think>" in raw):
        return raw
    return f"<think>{reasoning}</think>{answer}" if reasoning else answer


def _token_ids(tokenizer: PreTrainedTokenizerBase, text: str, line: Record) -> list[int]:
    """The text's tokens, and an end token if the reply ended."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    has_ended = line.get("finish_reason") != "length" and tokenizer.eos_token_id is not None
    return [*ids, tokenizer.eos_token_id] if has_ended else ids
