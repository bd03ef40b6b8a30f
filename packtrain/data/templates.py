"""Turn a chat into text, with the spans of its replies, under any chat template as it is.

`Template` is what the rest of the package uses. It renders with template_jinja.py, learns what a
template can do with template_probes.py, and locates replies with template_replies.py.
"""

import copy
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from packtrain.console import UserError, nearest
from packtrain.data import template_preludes as preludes
from packtrain.data import template_probes as probes
from packtrain.data.chat_formats import IMAGE_MARK, Message
from packtrain.data.items import Chat
from packtrain.data.records import BadRecord
from packtrain.data.span_encoder import ESCAPE, Encoder, Tokenizer
from packtrain.data.template_jinja import BUILT_IN, Renderer, built_in_source
from packtrain.data.template_preludes import TOOL_TAGS, Tools
from packtrain.data.template_probes import Markup, Traits, any_of
from packtrain.data.template_replies import (
    INLINE_THOUGHT,
    OPEN_THOUGHT,
    MarkedText,
    ReplyLocator,
    note_omissions,
    thought_and_answer,
)
from packtrain.flags.data import RecordArguments

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_THINKING_NOTE = "a reply has reasoning, so that is switched on in the template, and saved so"
# What a model writes if its prompt opened the reasoning. Prose that only mentions the tag has a
# space on both sides of it.
_OPENED_THOUGHT = re.compile(r"(.*?)(?:(?<=\n)</think>|</think>(?=[\n\w]))(.*)", re.DOTALL)


def template_source(name: str, encoder: Encoder) -> str:
    """The Jinja text that --template stands for."""
    tokenizer = encoder.tokenizer
    if name == "chat" and not Path(name).is_file():
        if not tokenizer.chat_template:
            raise UserError(
                "--template chat is the model's own, and it has none. "
                "Give chatml, or a chat model's name."
            )
        name = "auto"
    if name == "auto":
        if tokenizer.chat_template:
            return _default_source(tokenizer.chat_template)
        return built_in_source("alpaca", encoder)
    # If the name is another model's, its template was fetched when the tokenizer was loaded.
    if borrowed := vars(tokenizer).get("borrowed_templates", {}).get(name):
        return _default_source(borrowed)
    if name in BUILT_IN and not (name == "chatml" and Path(name).is_file()):
        return built_in_source(name, encoder)
    try:
        return Path(name).read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise UserError(f"--template {name} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        names = ["auto", "chat", *BUILT_IN]
        wanted = f"{', '.join(names)}, a Jinja file or a model"
        raise UserError(f"--template takes {wanted}, not {name}.{nearest(name, names)}") from error


def _default_source(chat_template: str | dict[str, str]) -> str:
    """A tokenizer's chat template; or if it has several named ones, the default."""
    if isinstance(chat_template, str):
        return chat_template
    return chat_template.get("default") or next(iter(chat_template.values()))


def with_template(tokenizer: Tokenizer, source: str | None) -> Tokenizer:
    """A tokenizer with that chat template. The one that was passed is left as it is."""
    own = tokenizer.chat_template
    if not source or source == own:
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    if not (own and source.endswith(_default_source(own))):
        tokenizer.response_template = None  # it tells how to parse the old template's replies
    if isinstance(own, dict) and source.endswith(_default_source(own)):
        # This is its own default, perhaps after a prelude, so its other named templates stay.
        tokenizer.chat_template = own | {"default": source}
    else:
        tokenizer.chat_template = source
    return tokenizer


def is_chat_model(tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer has a chat template that does more than join texts."""
    return bool(tokenizer.chat_template) and not own_template(tokenizer).joins


def own_template(tokenizer: Tokenizer) -> "Template":
    """The tokenizer's template, to read a model's replies with. It is cached: probing is slow."""
    added_count = len(tokenizer.added_tokens_decoder)
    return _own_template(tokenizer, added_count, str(tokenizer.chat_template))


@functools.lru_cache(4)
def _own_template(tokenizer: Tokenizer, *state: object) -> "Template":
    """`state` is only for the cache's key, since a tokenizer can be changed in place."""
    encoder = Encoder(tokenizer)
    template = Template(template_source("auto", encoder), encoder)
    if template.traits.fault:  # it renders nothing, so the model's text can't be in its form
        return Template(template_source("none", encoder), encoder)
    return template


def template_of(args: RecordArguments, encoder: Encoder, date: str | None) -> "Template":
    """The template that --template names, with the variables of --chat_template_kwargs."""
    source = template_source(args.template, encoder)
    if args.system_prompt == "":
        source = preludes.without_default_system(source)
    for name in json.loads(args.chat_template_kwargs or "{}"):
        if not re.search(rf"\b{re.escape(name)}\b", source):
            raise UserError(f"--chat_template_kwargs: the template has no variable {name!r}.")
    return _cached_template(
        source,
        encoder,
        args.split_special_tokens,
        date,
        kwargs=args.chat_template_kwargs,
        old_reading=args.old_reading,
    )


def joining_template(args: RecordArguments, encoder: Encoder) -> "Template":
    """The template `none`, which joins texts without markup."""
    source = template_source("none", encoder)
    return _cached_template(
        source, encoder, args.split_special_tokens, old_reading=args.old_reading
    )


def with_system_prompt(chat: Chat, args: RecordArguments, notes: set[str]) -> Chat:
    """The chat after --system_prompt, unless it has a system message of its own."""
    if not args.system_prompt:
        return chat
    if chat.messages[0]["role"] == "system":
        notes.add("a record has a system message of its own, in place of --system_prompt")
        return chat
    system = {"role": "system", "content": args.system_prompt}
    return dataclasses.replace(chat, messages=[system, *chat.messages])


def is_supervised(message: Message) -> bool:
    """Whether a message is a reply that is trained on."""
    return message["role"] == "assistant" and bool(message.get("weight", 1))


class Template:
    """A chat template with its tokenizer, to render chats with.

    With `escape`, a control token that the data spells stays text. `date` is the day that the
    template takes for today, and `kwargs` is JSON with values for its variables. `old_reading` is
    Start's.

    Methods add a line to `notes` for whatever they could not keep as it
    was. Each text that they return is to be tokenized after the ids `start`.
    """

    def __init__(
        self,
        source: str,
        encoder: Encoder,
        escape: bool = True,
        date: str | None = None,
        *,
        kwargs: str | None = None,
        old_reading: bool = False,
    ) -> None:
        self.source = source
        self.encoder = encoder
        self.date = date
        self.old_reading = old_reading
        self.joins = source.endswith(template_source("none", encoder))  # it only joins texts
        # Joined text must get the tokens of tokenizer(text). SentencePiece starts differently after
        # a spelled BOS, so there BOS is added as an id.
        self.start = encoder.start if self.joins else []

        # Of several named templates, transformers picks tool_use whenever there are tools.
        named = encoder.tokenizer.chat_template
        tool_source = _tool_use_source(named)
        self.needs_tools = source == tool_source
        self.tool_use = None
        if tool_source not in (None, source) and source.endswith(_default_source(named)):
            self.tool_use = Template(
                named["tool_use"], encoder, escape, date, kwargs=kwargs, old_reading=old_reading
            )

        self.markup = Markup(source if self.joins else source + TOOL_TAGS, encoder)
        self.spelled = self.markup.pattern  # finds the spelling of any control token
        self.variables: dict[str, object] = json.loads(kwargs or "{}")
        self.renderer = Renderer(source, encoder, self.start, date, self.variables)
        self.traits = Traits(self.renderer, self.markup, encoder, self.needs_tools, old_reading)
        self._locator = ReplyLocator(self.renderer, self.markup, self.traits, old_reading)
        self.escaped_tokens = self.markup.control_tokens if escape else set()
        self._to_escape = any_of(self.escaped_tokens)

    def for_chat(self, chat: Chat) -> "Template":
        """The template that transformers would pick for this chat.

        Where texts are only joined, a prompt with markup of its own gets one that escapes nothing.
        """
        is_text = self.joins and (chat.raw or chat.of_columns) and not self.old_reading
        if is_text and self.is_markup(chat.messages[0]["content"]):
            return _cached_template(self.source, self.encoder, False)
        return self.tool_use if chat.tools and self.tool_use else self

    def for_training(self, chat: Chat, notes: set[str]) -> "Template":
        """This template, with reasoning switched on if it is off and the chat's replies reason."""
        replies = filter(is_supervised, chat.messages)
        reasons = any(thought_and_answer(reply)[0] for reply in replies)
        if not (reasons and self._thinking):
            return self
        notes.add(_THINKING_NOTE)
        return self._thinking

    @functools.cached_property
    def _thinking(self) -> "Template | None":
        """The template with its switch for reasoning on, if it has one that is off by default."""
        if self.old_reading or self.traits.fault or self.needs_tools:
            return None
        asked = self.renderer.render([probes.QUESTION], [], prompt=True)
        for switch in _THINKING_SWITCHES:
            if switch in self.variables or switch not in self.source:
                continue
            kwargs = json.dumps(self.variables | {switch: True})
            escape = bool(self.escaped_tokens)
            other = Template(self.source, self.encoder, escape, self.date, kwargs=kwargs)
            if (
                not other.traits.fault
                and other.renderer.render([probes.QUESTION], [], True) != asked
            ):
                return other
        return None

    def identity(self) -> str:
        """All that decides its texts, for a cache's key."""
        tool_use = self.tool_use.identity() if self.tool_use else ""
        return self.renderer.clock + self.renderer.defaults + self.source + tool_use

    def source_to_save(self, notes: Collection[str], system_prompt: str | None = None) -> str:
        """Its Jinja, after all that it takes to prompt as for the data that left these notes."""
        needed = [one for one in self.renderer.preludes if not one.note or one.note in notes]
        if self.renderer.image_tokens:
            needed = preludes.keeping_images(needed)
        thinking = self._thinking if _THINKING_NOTE in notes else None
        parts = [preludes.default_system(system_prompt), preludes.as_jinja(needed)]
        return "".join([*parts, (thinking or self).renderer.defaults, self.source])

    def reply_end(self) -> int | None:
        """The id of the token that ends a plain reply, if that is one token."""
        return self.encoder.added.get(self.traits.end)

    def stop_token_ids(self) -> list[int]:
        """The ids at which generation should stop, with EOS first."""
        self._refuse_if_faulty()
        stops = list(self.traits.stops)
        if tool_use := self._working_tool_use():
            stops += tool_use.traits.stops
        ids = [self.encoder.added[token] for token in stops if token in self.encoder.added]
        return list(dict.fromkeys([self.encoder.end, *ids]))

    def leaves_as_it_is(self, chat: Chat) -> bool:
        """Whether a prompt that is not in this template's form must still not be wrapped in it."""
        prompts = (message["content"] for message in chat.messages if message["role"] == "user")
        text = next(prompts, "")
        # --split_special_tokens false is for rendered text, perhaps in another template's form.
        if chat.raw and not self.escaped_tokens and ("<|" in text or self.spelled.search(text)):
            return True
        return self.old_reading and bool(self.traits.old_rendered_text.match(text))

    def is_markup(self, text: str) -> bool:
        """Whether a text was written with this tokenizer's control tokens, and so keeps them.

        It opens with one that has no other role, such as <|im_start|>, and has more of them.
        """
        text = text.removeprefix(self.renderer.start_text)
        opening = self.spelled.match(text)
        if not opening or opening[0] in self.renderer.named_tokens:
            return False
        return bool(self.spelled.search(text, opening.end()))

    def shared(self, left: str, right: str) -> str:
        """What both texts start with, without cutting a token of markup in two."""
        return self.markup.common_prefix(left, right)

    def _refuse_if_faulty(self) -> None:
        """A fault is raised only on use, since plain text needs no template."""
        if self.traits.fault:
            raise UserError(
                f"The chat template can't render a question and its answer: {self.traits.fault}. "
                "Give --template."
            )

    def _working_tool_use(self) -> "Template | None":
        """The tool_use template, unless it is broken, which matters only to a chat with tools."""
        return self.tool_use if self.tool_use and not self.tool_use.traits.fault else None

    # Rendering.

    def prompt(self, chat: Chat, source_limit: int | None, notes: set[str]) -> str:
        """The text that the model is given, to write the next reply.

        Here and below, `source_limit` is the most tokens to keep of each of the user's messages.
        """
        messages, tools = self._prepare(chat, source_limit, notes)
        text = self.renderer.render(messages, tools, prompt=True)
        note_omissions(messages, text, notes)
        return text

    def begun_prompt(self, chat: Chat, source_limit: int | None, notes: set[str]) -> str:
        """The text that the model is given, to go on with the chat's last reply."""
        marker = "QQmark"
        *history, start = chat.messages
        if not (start["content"] or "reasoning_content" in start):  # it only asks for the reply
            return self.prompt(Chat(history, chat.tools), source_limit, notes)
        opened = OPEN_THOUGHT.fullmatch(start["content"])
        if opened:
            start = start | {"reasoning_content": opened[1], "content": ""}
        key = "content" if start["content"] else "reasoning_content"
        marked = Chat([*history, start | {key: start[key] + marker}], chat.tools)
        turn = self._locator.last_turn(*self._prepare(marked, source_limit, notes), notes)
        return turn.prompt + turn.reply.rpartition(marker)[0]

    def turns(
        self,
        chat: Chat,
        source_limit: int | None,
        notes: set[str],
        fills_row: Callable[[str], bool] | None = None,
    ) -> list[MarkedText]:
        """One text with all supervised replies; or several, if the template rewrites past turns.

        Given `fills_row`, those may end early, with a reply whose prompt it finds too long.
        """
        messages, tools = self._prepare(chat, source_limit, notes)
        replies = [index for index, message in enumerate(messages) if is_supervised(message)]
        if replies and replies[0] == 0:
            notes.add("a reply that opens its conversation has no prompt, and is not supervised")
            del replies[0]
        if not replies:
            return []
        examples = self._locator.mark_replies(messages, replies, tools, notes, fills_row)

        text, spans = examples[-1]
        last_reply_start, _ = spans[-1]
        marked_count = sum(len(spans) for _, spans in examples)
        note_omissions(messages[: replies[marked_count - 1]], text[:last_reply_start], notes)
        if replies[-1] + 1 < len(messages):
            notes.add("messages after the last supervised reply were left out")
        if len(examples) > 1:
            notes.add(
                "the template rewrites earlier turns, "
                "so each reply is trained on what it would see at inference"
            )
        return examples

    def whole(self, chat: Chat, source_limit: int | None, notes: set[str]) -> str:
        """The chat as one text, for training on all of it."""
        messages, tools = self._prepare(chat, source_limit, notes)
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            turn = self._locator.last_turn(messages, tools, notes)
            text = turn.prompt + turn.reply + turn.trailer
        else:
            text = self.renderer.render(messages, tools)
        note_omissions(messages, text, notes)
        return text

    def as_it_is(self, chat: Chat, notes: set[str]) -> str:
        """The chat as apply_chat_template gives it, for a classifier."""
        messages, tools = self._prepare(chat, None, notes)
        text = self.renderer.render(messages, tools)
        note_omissions(messages, text, notes)
        return text

    def reply(self, chat: Chat, notes: set[str]) -> str:
        """The last message as a model would write it, without the token that stops it."""
        messages, tools = self._prepare(chat, None, notes)
        text = self._locator.last_turn(messages, tools, notes).reply
        for stop in self.traits.stops:
            if text.endswith(stop):
                return text.removesuffix(stop)
        return text

    # Preparing messages for the template.

    def escape(self, value: Any, notes: set[str], controls: re.Pattern[str] | None = None) -> Any:
        """Break the spelling of each control token, or of `controls`, in any JSON value."""
        controls = controls or self._to_escape
        if isinstance(value, str):
            return _escape_text(value, notes, controls)
        if isinstance(value, list):
            return [self.escape(item, notes, controls) for item in value]
        if isinstance(value, dict):
            return {
                self.escape(key, notes, controls): self.escape(item, notes, controls)
                for key, item in value.items()
            }
        return value

    def _prepare(
        self, chat: Chat, source_limit: int | None, notes: set[str]
    ) -> tuple[list[Message], Tools]:
        """A chat's messages and tools, escaped and cut, and notes of what the template can't do."""
        self._refuse_if_faulty()
        messages = []
        for message in chat.messages:
            if message["role"] == "assistant":
                messages.append(self._prepare_reply(message, notes))
            else:
                messages.append(self._prepare_context(message, source_limit, notes))
        tools = self.escape(chat.tools, notes)
        notes.update(one.note for one in self.renderer.preludes_for(messages, tools) if one.note)
        if self._drops_a_name(messages):
            notes.add("unread key 'name' of a message: the template has no place for it")
        return messages, tools

    def _prepare_context(
        self, original: Message, source_limit: int | None, notes: set[str]
    ) -> Message:
        """Escape a message that is not a reply, and cut a user's to `source_limit` tokens."""
        message = {key: self.escape(value, notes) for key, value in original.items()}
        if "input_at" in message:  # escaping moves where Alpaca's input starts
            instruction = original["content"][: original["input_at"]]
            message["input_at"] = len(self.escape(instruction, notes))
        if source_limit and message["role"] == "user":
            shortened = self._shorten(message["content"], source_limit)
            if shortened != message["content"]:
                message["content"] = shortened
                notes.add("a prompt was cut to --max_source_length")
        return message

    def _shorten(self, content: str, limit: int) -> str:
        """Cut a message's text to `limit` tokens. Its images all stay, and are not counted."""
        kept = ""
        start = 0
        for mark in IMAGE_MARK.finditer(content):
            text = self.encoder.shorten(content[start : mark.start()], limit)
            [ids] = self.encoder.encode([text], [None])
            limit = max(limit - len(ids), 0)
            kept += text + mark[0]
            start = mark.end()
        return kept + self.encoder.shorten(content[start:], limit)

    def _prepare_reply(self, original: Message, notes: set[str]) -> Message:
        """Escape a reply, but for its own control tokens and the tags around its reasoning."""
        message = {}
        for key, value in original.items():
            if key == "reasoning_content":
                message[key] = self.escape(value, notes, self._to_escape_in_replies)
            elif key != "content":
                message[key] = self.escape(value, notes)

        inline = self._match_inline_thought(original["content"])
        answer = inline[2] if inline else original["content"]
        answer = self.escape(answer, notes, self._to_escape_in_replies)
        end = self.traits.end
        if end in self.encoder.added and answer.rstrip().endswith(end):
            answer = answer.rstrip().removesuffix(end)  # the template will add it again
        if not inline:
            return message | {"content": answer}

        thought = self.escape(inline[1], notes, self._to_escape_in_replies)
        if self.traits.reads_reasoning and "reasoning_content" not in message:
            message["reasoning_content"] = thought.strip("\n")
            return message | {"content": answer.lstrip("\n")}
        return message | {"content": f"<think>{thought}</think>{answer}"}

    @functools.cached_property
    def _to_escape_in_replies(self) -> re.Pattern[str]:
        return any_of(self.escaped_tokens - self.traits.reply_tokens)

    def _match_inline_thought(self, text: str) -> re.Match[str] | None:
        """Match a text that starts with reasoning. The groups are that and the rest."""
        if match := INLINE_THOUGHT.fullmatch(text):
            return match
        if "think>" in self.source and "</think>" in text:
            return _OPENED_THOUGHT.fullmatch(text)
        return None

    def _drops_a_name(self, messages: list[Message]) -> bool:
        """Whether a message has a name that the template won't show, and that no call shows."""
        dropped = [
            message["name"]
            for message in messages
            if "name" in message and message["role"] not in self.traits.named_roles
        ]
        if not dropped:
            return False
        calls = [call for message in messages for call in message.get("tool_calls", [])]
        called = {call["function"]["name"] for call in calls}
        return not called.issuperset(dropped)


_cached_template = functools.lru_cache(8)(Template)  # probing is slow


def _tool_use_source(chat_template: str | dict[str, str] | None) -> str | None:
    """A tokenizer's template named tool_use, if it has one that differs from the default."""
    if not isinstance(chat_template, dict):
        return None
    source = chat_template.get("tool_use")
    return None if source == chat_template.get("default") else source


def _escape_text(text: str, notes: set[str], controls: re.Pattern[str]) -> str:
    """Put ESCAPE after the first character of each match of `controls`."""
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise BadRecord("it holds half of a surrogate pair, which is not text")
    if not controls.search(text):
        return text
    notes.add(
        "a control token's spelling was kept as text (--split_special_tokens false makes it one)"
    )
    return controls.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)
