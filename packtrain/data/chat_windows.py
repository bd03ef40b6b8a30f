"""Render a chat as the texts to train on: which replies are supervised, after which history."""

import bisect
import dataclasses
import functools
import itertools
import re

from packtrain.data.chat_formats import Message, start_of
from packtrain.data.items import Chat, as_context
from packtrain.data.outcomes import Outcome
from packtrain.data.span_encoder import Span
from packtrain.data.template_replies import OPEN_THOUGHT, first_overlong, thought_and_answer
from packtrain.data.templates import (
    MarkedText,
    Template,
    is_supervised,
    with_system_prompt,
)
from packtrain.data.tokenization_config import TokenizationConfig

_MANY_WINDOWS = 8  # of a chat; beyond this, those that can't fit a row are not rendered

# A text and the spans of its replies. With None for spans, all of it is supervised.
_Rendered = tuple[str, list[Span] | None]


def only_whole_replies(chat: Chat, config: TokenizationConfig, outcome: Outcome) -> Chat:
    """Mask each reply that is unfinished or answers nothing. A chat with no other is dropped."""
    if chat.dropped or config.args.old_reading:
        return chat
    first = chat.messages[0]
    asks_nothing = not first["content"].removeprefix(config.args.source_prefix).strip()
    is_blank = first["role"] == "user" and asks_nothing and not config.template_for(chat).joins

    messages = []
    for index, message in enumerate(chat.messages):
        fault = why_not_whole(message) if is_supervised(message) else ""
        if is_blank and index == 1 and is_supervised(message):
            fault = "the prompt is blank"
        if fault and (config.args.train_on == "all" or len(_reply_indices(chat)) == 1):
            return dataclasses.replace(chat, dropped=fault)
        if fault:
            outcome.count(f"left out of the loss: {fault}")
            [message] = as_context([message])
        messages.append(message)
    return dataclasses.replace(chat, messages=messages)


def why_not_whole(reply: Message) -> str:
    """What a reply lacks, if it has neither an answer nor a call."""
    if "tool_calls" in reply:
        return ""
    thought, answer = thought_and_answer(reply)
    if not answer.strip():
        return "a reply has reasoning, but no answer" if thought else "a reply is blank"
    return "a reply's reasoning is never closed" if OPEN_THOUGHT.fullmatch(answer) else ""


def render_chat(chat: Chat, config: TokenizationConfig, notes: set[str]) -> list[_Rendered]:
    """The texts that --exchanges and --train_on make of a chat."""
    args = config.args
    if config.rendered.has_prompt(chat):
        turns = config.rendered.turn(chat, notes)
        return [(text, None if args.train_on == "all" else spans) for text, spans in turns]
    template = config.template_for(chat).for_training(chat, notes)
    chat = with_system_prompt(chat, args, notes)
    mode = "last" if args.exchanges == "all" and args.train_on == "last" else args.exchanges
    windows = _plan_windows(chat, mode)
    texts: list[_Rendered] = []
    if args.train_on != "all":
        for start, ends in windows:
            texts += _render_windows(chat, start, ends, template, config, notes)
        return texts

    replies = (message for message in chat.messages if message["role"] == "assistant")
    if any(reply.get("weight") == 0 or "masked_spans" in reply for reply in replies):
        notes.add("--train_on all also trains on replies of weight 0")
    for start, ends in windows:
        for end in ends:
            text = template.whole(_window(chat, start, end), args.max_source_length, notes)
            texts.append((text, None))
    return texts


def _reply_indices(chat: Chat) -> list[int]:
    """Which messages are supervised replies. One that opens the chat has no prompt, so is not."""
    return [i for i, message in enumerate(chat.messages) if i and is_supervised(message)]


def _plan_windows(chat: Chat, mode: str) -> list[tuple[int, list[int | None]]]:
    """The message at which each window starts, with the replies at which those windows end.

    An end of None stands for the chat as it is.
    """
    if mode == "all":
        return [(0, [None])]
    replies = _reply_indices(chat)
    if mode == "first":
        return [(0, list(replies[:1]))]
    if mode == "last":
        return [(0, list(replies[-1:]))]
    if mode == "multiturn":
        return [(0, list(replies))]

    # In pairs and sliding_window, a window starts at each user's turn that follows a reply.
    starts = [0]
    for i, (previous, message) in enumerate(itertools.pairwise(chat.messages), start=1):
        if previous["role"] == "assistant" and message["role"] == "user":
            starts.append(i)
    windows: list[tuple[int, list[int | None]]] = []
    for start, next_start in itertools.pairwise([*starts, len(chat.messages)]):
        first = bisect.bisect_left(replies, start)
        stop = bisect.bisect_left(replies, next_start) if mode == "pairs" else len(replies)
        windows.append((start, list(replies[first:stop])))
    return windows


def _window(chat: Chat, start: int, end: int | None) -> Chat:
    """Messages `start` to `end`, after the system prompt. Only the last reply is supervised."""
    if end is None:
        return chat
    system = list(itertools.takewhile(lambda message: message["role"] == "system", chat.messages))
    history = as_context(chat.messages[max(start, len(system)) : end])
    return dataclasses.replace(chat, messages=[*system, *history, chat.messages[end]])


def _render_windows(
    chat: Chat,
    start: int,
    ends: list[int | None],
    template: Template,
    config: TokenizationConfig,
    notes: set[str],
) -> list[MarkedText]:
    """Render ever longer windows of a chat.

    Once a prompt fills a row, the longer windows will be dropped too. That text then stands in for
    them, so that they are counted without being rendered.
    """
    source_limit = config.args.max_source_length

    def is_overlong(end: int) -> bool:
        [(text, spans)] = template.turns(_window(chat, start, end), source_limit, set())
        return _fills_row(config, text[: spans[0][0]])

    count = len(ends)
    if count > _MANY_WINDOWS:
        replies = [end for end in ends if end]
        count = replies.index(first_overlong(chat.messages, replies, is_overlong)) + 1

    texts = []
    for end in ends[:count]:
        texts += _render_turns(template, _window(chat, start, end), config, notes)
    stand_ins = texts[-1:] * (len(ends) - count)
    return texts + stand_ins


def _fills_row(config: TokenizationConfig, prompt: str) -> bool:
    [tokens] = config.encoder.encode([prompt], [None])
    return len(tokens) > config.max_seq_length


def _render_turns(
    template: Template, chat: Chat, config: TokenizationConfig, notes: set[str]
) -> list[MarkedText]:
    """The template's texts, with the masked parts of replies taken out of their spans.

    Where each reply has a text of its own, the first that is too long stands in for the rest.
    """
    source_limit = config.args.max_source_length
    # A history whose replies will be cut may fit after all.
    fills_row = None if config.args.max_target_length else functools.partial(_fills_row, config)
    replies = iter(_reply_indices(chat))
    texts = []
    spans: list[Span] = []
    for text, spans in template.turns(chat, source_limit, notes, fills_row):
        edges = []  # supervision starts at the even ones, and stops at the odd ones
        for (start, end), index in zip(spans, replies, strict=False):
            cuts = []
            for length in itertools.chain(*chat.messages[index].get("masked_spans", [])):
                cuts.append(_locate(template, chat, index, length, text[start:end], source_limit))
            if None in cuts:
                notes.add(
                    "the template rearranges a reply that is partly masked, "
                    "so none of that reply is supervised"
                )
            else:
                edges += [start, *(start + cut for cut in cuts if cut is not None), end]
        supervised = zip(edges[::2], edges[1::2], strict=True)
        texts.append((text, [(start, end) for start, end in supervised if start < end]))
    if len(texts) > 1 or len(spans) == 1:  # else all is one text, which will be cut
        texts += [(text, spans[-1:]) for _ in replies]
    return texts


def _locate(
    template: Template, chat: Chat, index: int, length: int, reply: str, source_limit: int | None
) -> int | None:
    """Where in `reply`, the rendering of message `index`, the message's first `length` units end.

    That is where it parts from the rendering of a reply of only those units. The answer is None if
    the template moves them, as when it puts calls before the text.
    """
    # The markup around a reply goes with its first part and its last.
    if length == 0:
        return 0
    beginning = start_of(chat.messages[index], length)
    if beginning == start_of(chat.messages[index], length + 1):
        return len(reply)

    short_chat = Chat([*_short_history(chat.messages, index), beginning], chat.tools)
    [(text, [(start, end)])] = template.turns(short_chat, source_limit, set())
    rendered = text[start:end]
    shared = template.shared(reply, rendered)
    words = re.findall(r"\w+", f"{beginning.get('reasoning_content', '')} {beginning['content']}")
    if words and words[-1] in rendered and words[-1] not in shared:
        return None
    return len(shared)


def _short_history(messages: list[Message], index: int) -> list[Message]:
    """Enough context to render reply `index` as the whole chat does: the opening and last turns."""
    first_reply = next(i for i in range(1, len(messages)) if messages[i]["role"] == "assistant")
    recent = range(max(index - 8, 1), index)
    resume_at = next((i for i in recent if messages[i]["role"] == "assistant"), first_reply)
    return as_context(messages[:first_reply] + messages[resume_at:index])
