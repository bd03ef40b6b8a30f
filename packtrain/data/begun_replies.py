"""Read a prompt whose last message is the start of the reply, which the model is to go on with."""

import re

from packtrain.data.chat_formats import Message
from packtrain.data.items import Chat, unweighted
from packtrain.data.records import BadRecord
from packtrain.data.template_replies import OPEN_THOUGHT

_OPENER = re.compile(r"<[\w:-]+>|\\boxed\{")


def is_begun(prompt: list[Message]) -> bool:
    """Whether the prompt ends in a reply that can be continued. One that calls a tool is whole."""
    last = prompt[-1]
    return len(prompt) > 1 and last["role"] == "assistant" and "tool_calls" not in last


def add_completion(chat: Chat, completion: list[Message], need_reply: bool) -> None:
    """Follow the chat, which is a prompt, with its completion.

    If the prompt has begun the reply, training gets the two as one message. Where no reply is
    needed, the chat stays begun, and the completion is its reference.
    """
    other_speaker = completion and completion[0]["role"] != "assistant"
    if other_speaker or not is_begun(chat.messages):
        chat.messages += completion
        return

    start = chat.messages[-1]
    if not (start["content"] or "reasoning_content" in start):
        chat.messages[-1:] = completion  # an empty message only asks for the reply
    elif not need_reply:
        chat.begun = True
        answers = [_without_reasoning(message["content"]) for message in completion[-1:]]
        chat.references = [answer for answer in answers if answer]
    elif completion:
        chat.messages[-1:] = [_continued(start, completion[0]), *completion[1:]]


def _without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _continued(start: Message, rest: Message) -> Message:
    """One reply of both parts, with the first left out of the loss."""
    start, rest = _with_reasoning_apart(unweighted(start), rest)
    rest = _without_repeated_markup(start, rest)
    if start["content"] and "reasoning_content" in rest:
        raise BadRecord("its prompt has begun the answer, so its completion can't have reasoning")

    reply = start | rest
    begun = 0  # in the units of masked_spans
    for key in ("reasoning_content", "content"):
        if key in reply:
            reply[key] = start.get(key, "") + rest.get(key, "")
            begun += len(start.get(key, ""))

    adds_text = any(rest.get(key, "").strip() for key in ("reasoning_content", "content"))
    if not (adds_text or "tool_calls" in rest):
        reply["weight"] = 0  # a blank completion is no reply, and must not teach stopping there
    spans = [[first + begun, end + begun] for first, end in rest.get("masked_spans", [])]
    if begun:
        reply["masked_spans"] = [[0, begun], *spans]
    return reply


def _without_repeated_markup(start: Message, rest: Message) -> Message:
    """A generated reply repeats the reasoning, or the tag, that its prompt left open."""
    if "masked_spans" in rest:
        return rest
    if "reasoning_content" in rest:
        begun_thought = start.get("reasoning_content", "")
        return rest | {"reasoning_content": rest["reasoning_content"].removeprefix(begun_thought)}
    return rest | {"content": without_opened_markup(start["content"], rest["content"])}


def without_opened_markup(prompt: str, reply: str) -> str:
    """A parsed reply starts at any markup that its prompt left open. This takes that off again."""
    opener = _OPENER.match(reply)
    if not (opener and opener[0] in prompt):
        return reply
    return reply.removeprefix(prompt[prompt.rindex(opener[0]) :])


def _with_reasoning_apart(start: Message, rest: Message) -> tuple[Message, Message]:
    """Where a reply is parted in the middle of its reasoning, take that out of both contents.

    A template can't render the first part alone while its <think> is open.
    """
    opened = OPEN_THOUGHT.fullmatch(start["content"])
    is_thinking = opened or not start["content"]
    if not is_thinking:
        return start, rest

    thought, closes, answer = rest["content"].partition("</think>")
    if closes and not rest.keys() & {"reasoning_content", "masked_spans"}:
        thought = thought.removeprefix("<think>").rstrip("\n")
        rest = rest | {"reasoning_content": thought, "content": answer.lstrip("\n")}
    if opened and "reasoning_content" in rest:
        start = start | {"reasoning_content": opened[1], "content": ""}
    return start, rest
