"""Recognise text that went through a chat template already, so that it keeps its control tokens.

Only a whole text or a whole prompt can be rendered. It must open as the template's chats do, and
have the header of a reply. Text that merely holds a control token stays text.
"""

import re

from packtrain.data import template_probes as probes
from packtrain.data.chat_formats import Message
from packtrain.data.items import Chat, Text
from packtrain.data.records import BadRecord
from packtrain.data.span_encoder import Span
from packtrain.data.template_probes import THINK_TAGS, any_of
from packtrain.data.template_replies import MarkedText
from packtrain.data.templates import Template, is_supervised
from packtrain.flags.data import RecordArguments


class RenderedChats:
    """Reads the texts that one template has rendered."""

    def __init__(self, template: Template, args: RecordArguments) -> None:
        self.template = template
        self.args = args
        traits = template.traits
        # Alpaca's template, as the default of a model that has none, is nobody's choice.
        is_chosen = args.template != "auto" or template.encoder.tokenizer.chat_template
        leaves_marks = not (template.joins or traits.fault) and traits.reply_header.strip()
        self.is_usable = bool(is_chosen and leaves_marks) and not args.old_reading
        if not self.is_usable:
            return
        header = traits.reply_header.lstrip()
        trailing_space = header.removeprefix(header.rstrip())
        self._header = re.compile(f"{re.escape(header.rstrip())}(?:{re.escape(trailing_space)})?")
        # A recipe may put BOS or the like before a template that writes none.
        lead = any_of(map(str, template.renderer.named_tokens - {None})).pattern
        self._opening = re.compile(rf"\s*(?:{lead})?\s*(?:{any_of(traits.openings).pattern})")
        self._stop = any_of(traits.stops)
        self._escaped_in_replies = any_of(
            template.escaped_tokens - traits.reply_tokens - set(THINK_TAGS)
        )

    def is_chat(self, text: str) -> bool:
        """Whether this text is a rendered conversation, or the start of one."""
        if not (self.is_usable and self._opening.match(text)):
            return False
        return bool(self._header.search(text))

    def is_open(self, text: str) -> bool:
        """Whether a rendered text ends in a reply that has no end yet, as a prompt does."""
        headers = list(self._header.finditer(text))
        return bool(headers) and not self._stop.search(text, headers[-1].end())

    def has_prompt(self, chat: Chat) -> bool:
        """Whether the chat was made from a column of text that holds a rendered prompt."""
        if not (self.is_usable and (chat.raw or chat.of_columns)):
            return False
        prompt = _prompt_of(chat)
        if not self._opening.match(prompt):
            return False
        text = prompt + chat.messages[-1]["content"] if chat.one_text else prompt
        lacks_header = prompt.rstrip().endswith(self.template.traits.end)
        return lacks_header or bool(self._header.search(text))

    def whole(self, text: str) -> MarkedText:
        """A rendered conversation with its replies' spans. A last reply with no end gets one."""
        text = self._with_start(text)
        spans: list[Span] = []
        position = 0
        while header := self._header.search(text, position):
            stop = self._stop.search(text, header.end())
            if not stop and not text[header.end() :].strip():  # it ends as a prompt does
                break
            if not stop:
                text += self.template.traits.end
            position = stop.end() if stop else len(text)
            spans.append((header.end(), position))
            if stop and self.template.traits.lacks_end:  # that token opens the next turn
                position = stop.start()
        return text, spans

    def replies(self, text: str, spans: list[Span]) -> list[Message]:
        """The replies of what whole() returned, without their end tokens."""
        contents = [self._without_end(text[start:end]) for start, end in spans]
        return [{"role": "assistant", "content": content} for content in contents]

    def prompt(self, chat: Chat, notes: set[str]) -> str:
        """The rendered prompt of a chat for which has_prompt() holds."""
        prompt = _prompt_of(chat)
        self._check_prompt(chat, prompt, notes)
        return self._with_start(prompt)

    def turn(self, chat: Chat, notes: set[str]) -> list[MarkedText]:
        """Such a prompt with its reply, which stays text and ends as the template's replies do."""
        message = chat.messages[-1]
        if not is_supervised(message):
            return []
        prompt = _prompt_of(chat)
        if message.keys() & {"reasoning_content", "tool_calls"}:
            reply = self.template.reply(Chat([probes.QUESTION, message], chat.tools), notes)
        else:
            prompt, reply = self._move_header(prompt, message["content"], chat.one_text)
            reply = self.template.escape(self._without_end(reply), notes, self._escaped_in_replies)
        self._check_prompt(chat, prompt, notes)

        traits = self.template.traits
        prompt = self._with_start(prompt)
        text = prompt + reply + (traits.call_end if "tool_calls" in message else traits.end)
        return [(text, [(len(prompt), len(text))])]

    def _move_header(self, prompt: str, reply: str, is_one_text: bool) -> tuple[str, str]:
        """Give the prompt the reply's header, if that was put on the reply's side.

        In one text that was cut where a pair's sides part, it may lie well after the cut.
        """
        text = prompt + reply
        headers = self._header.finditer(text)
        reach = len(text) if is_one_text else len(text) - len(reply.lstrip())
        cut = max([len(prompt), *(header.end() for header in headers if header.start() <= reach)])
        return text[:cut], text[cut:]

    def _without_end(self, reply: str) -> str:
        """A rendered reply brings its own end token, and perhaps EOS after that."""
        stops = self.template.traits.stops
        while stop := next(filter(reply.rstrip().endswith, stops), None):
            reply = reply.rstrip().removesuffix(stop)
        return reply

    def _check_prompt(self, chat: Chat, prompt: str, notes: set[str]) -> None:
        flags = self.args.changed("system_prompt", "chat_template_kwargs", "max_source_length")
        notes.update(f"a prompt is rendered already, so {flag} leaves it alone" for flag in flags)
        if _prompt_of(chat) != _question_of(chat):
            notes.add("a prompt is rendered already, so no other column or prefix is joined to it")
        if not self.is_open(prompt):
            raise BadRecord(
                "its prompt is rendered already, but opens no reply. "
                "Render it with add_generation_prompt=True, or give the messages"
            )
        roles = [message["role"] for message in chat.messages if message["role"] != "system"]
        systems = [message["content"] for message in chat.messages if message["role"] == "system"]
        if len(roles) > 2 or not all(system in prompt for system in systems):
            raise BadRecord(
                "its prompt is rendered already, so no system prompt or other turn can be added"
            )

    def _with_start(self, text: str) -> str:
        """Put back the template's BOS, which recipes remove because a tokenizer adds it again."""
        start = self.template.traits.start
        return text if text.lstrip().startswith(start) else start + text


def _prompt_of(chat: Chat) -> str:
    return chat.own_prompt or _question_of(chat)


def _question_of(chat: Chat) -> str:
    return next((one["content"] for one in chat.messages if one["role"] == "user"), "")


def escape_document(part: Text, joining: Template, notes: set[str]) -> str:
    """Escape a part of plain text, but for a BOS that opens the text and an EOS that closes it."""
    if part.first and part.last and joining.is_markup(part.text):
        return joining.escape(part.text, notes, any_of([]))

    encoder = joining.encoder
    start = joining.renderer.start_text
    if not (part.first and part.text.startswith(start)):
        start = ""
    body = part.text.removeprefix(start)
    end = encoder.tokenizer.convert_ids_to_tokens(encoder.end)
    if not (part.last and body.rstrip().endswith(end)):
        return start + joining.escape(body, notes)
    body, _, space = body.rpartition(end)
    return start + joining.escape(body, notes) + end + space
