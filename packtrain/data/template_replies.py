"""Locate a chat's replies in its rendered text, and notice what the template has left out.

A reply is what the template adds to the prompt that the model would get at inference. So no text is
ever searched for, and the template needs no generation markers.
"""

import bisect
import json
import re
from collections.abc import Callable
from typing import NamedTuple

from packtrain.data.chat_formats import IMAGE_MARK, Message
from packtrain.data.records import BadRecord
from packtrain.data.span_encoder import ESCAPE, Span
from packtrain.data.template_jinja import Renderer
from packtrain.data.template_preludes import Tools
from packtrain.data.template_probes import Markup, Traits

MarkedText = tuple[str, list[Span]]  # a text, and the spans of its replies

INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
OPEN_THOUGHT = re.compile(r"\s*<think>\n*((?:(?!</think>).)*)", re.DOTALL)  # never closed
_STRIDE = 3  # replies of a long chat that are rendered together
_REASONING_OFF_NOTE = (
    "the template's generation prompt switches reasoning off, but replies are trained with theirs"
)


class Turn(NamedTuple):
    """The text of a chat that ends in a reply, in three parts."""

    prompt: str
    reply: str  # through its end token
    trailer: str  # what the template puts after that


class ReplyLocator:
    """Renders chats so that each reply follows exactly the prompt that it would have at inference.

    Methods add a line to `notes` for whatever they could not keep as it was.
    """

    def __init__(
        self, renderer: Renderer, markup: Markup, traits: Traits, old_reading: bool
    ) -> None:
        self.old_reading = old_reading
        self.renderer = renderer
        self.markup = markup
        self.traits = traits

    def mark_replies(
        self,
        messages: list[Message],
        replies: list[int],
        tools: Tools,
        notes: set[str],
        fills_row: Callable[[str], bool] | None = None,
    ) -> list[MarkedText]:
        """Texts with the spans of the messages at the indices `replies`.

        There is one text, unless the template shows a reply differently once it is past. Then the
        texts of a long chat end with the first whose prompt is too long, by `fills_row`.
        """
        if len(replies) > 2 * _STRIDE:
            example = self._mark_in_windows(messages, replies, tools, notes)
            if example:
                return [example]
            if fills_row:
                replies = self._through_first_overlong(messages, replies, tools, fills_row)
        return self._mark_one_by_one(messages, replies, tools, notes)

    def _through_first_overlong(
        self,
        messages: list[Message],
        replies: list[int],
        tools: Tools,
        fills_row: Callable[[str], bool],
    ) -> list[int]:
        """The replies, less those that follow one whose prompt fills a row."""

        def is_overlong(index: int) -> bool:
            return fills_row(self.last_turn(messages[: index + 1], tools, set()).prompt)

        last = first_overlong(messages, replies, is_overlong)
        return [index for index in replies if index <= last]

    def _mark_one_by_one(
        self, messages: list[Message], replies: list[int], tools: Tools, notes: set[str]
    ) -> list[MarkedText]:
        """Render each reply after all that precedes it, which takes quadratic time."""
        examples: list[MarkedText] = []
        text = ""
        for index in replies:
            turn = self.last_turn(messages[: index + 1], tools, notes)
            spans: list[Span] = []
            if examples and turn.prompt.startswith(text):  # it extends the last example
                _, spans = examples.pop()
            text = turn.prompt + turn.reply
            spans.append((len(turn.prompt), len(text)))
            examples.append((text + turn.trailer, spans))
        return examples

    def _mark_in_windows(
        self, messages: list[Message], replies: list[int], tools: Tools, notes: set[str]
    ) -> MarkedText | None:
        """Mark a long chat in linear time; or None, unless its windows join to its very text."""
        own_notes: set[str] = set()
        try:
            joined = self._join_windows(messages, replies, tools, own_notes)
            if joined is None:
                return None
            turn = self.last_turn(messages[: replies[-1] + 1], tools, own_notes)
        except BadRecord:
            return None
        text, spans = joined
        last_start, _ = spans[-1]
        if text != turn.prompt + turn.reply or last_start != len(turn.prompt):
            return None
        notes |= own_notes
        return text + turn.trailer, spans

    def _join_windows(
        self, messages: list[Message], replies: list[int], tools: Tools, notes: set[str]
    ) -> MarkedText | None:
        """Render a few replies at a time, after only the chat's opening and the reply before them.

        Return None if the template rewrites earlier turns.
        """
        roles = [message["role"] for message in messages]
        opening = roles.index("assistant", 1)  # the number of messages before the first reply
        texts: list[str] = []
        spans: list[Span] = []
        for first in range(0, len(replies) - 1, _STRIDE):
            indices = replies[first : first + _STRIDE + 1]
            skipped = indices[0] - opening if first else 0
            window = messages[:opening] + messages[opening + skipped : indices[-1] + 1]
            window_replies = [index - skipped for index in indices]
            examples = self._mark_one_by_one(window, window_replies, tools, notes)
            if len(examples) > 1:
                return None
            [(text, new_spans)] = examples
            new_start = joined_length = 0
            if first:  # this window's first reply was the last of the window before
                _, new_start = new_spans.pop(0)
                _, joined_length = spans[-1]
            _, new_end = new_spans[-1]
            texts.append(text[new_start:new_end])
            shift = joined_length - new_start
            spans += [(start + shift, end + shift) for start, end in new_spans]
        return "".join(texts), spans

    def last_turn(self, messages: list[Message], tools: Tools, notes: set[str]) -> Turn:
        """Render a chat that ends in a reply, and split its text around that reply."""
        *history, message = messages
        prompt = self.renderer.render(history, tools, prompt=True)
        whole = self.renderer.render(messages, tools)
        thought, answer = thought_and_answer(message)
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
        else:
            prompt, reply = self._realign(prompt, messages, tools, thought, notes)
        prompt, reply = self._balance_thought(prompt, reply, thought, notes)

        traits = self.traits
        trailer = traits.trailer if reply.endswith(traits.trailer) else ""
        reply = reply.removesuffix(trailer)
        if traits.lacks_end:
            reply += traits.call_end if "tool_calls" in message else traits.end
            trailer = ""
        _check_reply(reply, answer, message.get("tool_calls", []), notes)
        return Turn(prompt, reply, trailer)

    def _realign(
        self, prompt: str, messages: list[Message], tools: Tools, thought: str, notes: set[str]
    ) -> tuple[str, str]:
        """The prompt and the reply, where the chat's text does not start with the prompt.

        The template shows the history, or opens the reply, differently once the reply is there. So
        both texts are compared only from a marker at the end of the message before the reply.
        """
        marker = "QQ8" + ESCAPE
        *earlier, previous, message = messages
        history = [*earlier, previous | {"content": previous["content"] + marker}]
        asked = self.renderer.render(history, tools, prompt=True)
        answered = self.renderer.render([*history, message], tools)
        if marker not in asked or marker not in answered:
            raise BadRecord(
                "the chat template leaves out the message before a reply, "
                "so the reply can't be placed"
            )
        asked = asked.rpartition(marker)[2]
        answered = answered.rpartition(marker)[2]
        common = self.markup.common_prefix(asked, answered)
        only_at_inference = asked[len(common) :]  # such as <think>
        reply = answered[len(common) :]
        allows_reasoning = only_at_inference.strip() in ("", *self.traits.thought_openers)
        if thought and not allows_reasoning and _shows(reply, thought):
            notes.add(_REASONING_OFF_NOTE)
            return prompt.removesuffix(only_at_inference), reply
        return prompt, reply

    def _balance_thought(
        self, prompt: str, reply: str, thought: str, notes: set[str]
    ) -> tuple[str, str]:
        """Mend a prompt and its reply, so that between them reasoning opens and closes once."""
        closer = self.traits.thought_closer
        prompt_end = prompt.rstrip()
        # DeepSeek-R1's template opens the reasoning in the prompt, and never closes it.
        is_opened = prompt_end.endswith(self.traits.thought_openers)
        if is_opened and closer.strip() not in reply:
            if reply[:1].isspace():
                closer = closer.rstrip()
            reply = thought + closer + reply
        if not (_shows(reply, thought) or self.old_reading):
            reply = thought + reply if is_opened else f"<think>\n{thought}\n</think>\n\n{reply}"
        if is_opened and not self.old_reading:
            reply = reply.removeprefix("<think>")
        if thought and prompt_end.endswith("</think>") and reply.lstrip().startswith("<think>"):
            prompt = re.sub(r"(<think>\s*)?</think>\s*$", "", prompt)
            notes.add(_REASONING_OFF_NOTE)
        return prompt, reply


def first_overlong(
    messages: list[Message], replies: list[int], is_overlong: Callable[[int], bool]
) -> int:
    """The index of a reply from which on all prompts are too long, or else of the last reply."""
    # Only just after a user's turn is a history no longer than the later ones, since a template may
    # hide reasoning there.
    after_user = [index for index in replies if messages[index - 1]["role"] == "user"]
    # The search starts from the front, so it never renders much more than a row holds.
    end = 1
    while end < len(after_user) and not is_overlong(after_user[end]):
        end *= 2
    end = min(end, len(after_user))
    found = bisect.bisect_left(after_user, True, end // 2, end, key=is_overlong)
    return after_user[found] if found < len(after_user) else replies[-1]


def _check_reply(reply: str, answer: str, calls: list[Message], notes: set[str]) -> None:
    """Raise or add a note if a rendered reply lacks a part of its message."""
    if calls and not _shows_calls(reply, calls):
        raise BadRecord("the chat template leaves out one of a reply's tool calls")
    if not _shows(reply, answer):
        if not calls:
            raise BadRecord("the chat template alters a reply's text")
        notes.add("the template leaves out the text beside a tool call")


def _shows_calls(reply: str, calls: list[Message]) -> bool:
    names = [call["function"]["name"] for call in calls]
    # Some templates show only the first call, which calls of the same tool would hide.
    if len(names) > 1 and reply.count(names[0]) < names.count(names[0]):
        return False
    return all(_shows(reply, name) for name in names)


def note_omissions(messages: list[Message], text: str, notes: set[str]) -> None:
    """Add a note if the rendered text lacks a message's content or reasoning."""
    # A part is nearly always just after the one before, so that a long text is searched once.
    position = 0
    for message in messages:
        thought, answer = thought_and_answer(message)
        parts = [(thought, "the template leaves out earlier reasoning")]
        if "input_at" not in message:  # Alpaca's template divides such a message
            role = message["role"]
            for words in IMAGE_MARK.split(answer)[::2]:  # a template may move the images
                parts.append((words, f"the template leaves out or rewrites {role} messages"))
        for part, note in parts:
            if note in notes:
                continue
            found_at = text.find(part.strip(), position)
            if found_at >= 0:
                position = found_at
            elif not _shows(text, part):
                notes.add(note)


def thought_and_answer(message: Message) -> tuple[str, str]:
    """A message's reasoning, whether inline or under its own key, and the rest of its content."""
    if message["role"] == "assistant":
        inline = INLINE_THOUGHT.fullmatch(message["content"])
        if inline:
            return inline[1].strip(), inline[2]
    return message.get("reasoning_content", ""), message["content"]


def _shows(text: str, part: str) -> bool:
    """Whether a rendered text holds this part. A template may trim it, or quote it as JSON."""
    part = part.strip()
    return part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text
