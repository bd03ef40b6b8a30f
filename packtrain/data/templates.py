"""A conversation to text, with the spans of its replies, under any chat template as it is.

A reply is what the template adds to the prompt that the model would get at inference. So no text is ever searched
for, and no generation markers are needed. What a template can do is learnt by rendering a few probes.
"""

import contextlib
import copy
import datetime
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from packtrain.console import UserError, nearest
from packtrain.data.chat_formats import Message
from packtrain.data.records import BadRecord
from packtrain.data.schemas import Chat
from packtrain.data.span_encoder import ESCAPE, Encoder, Span, Tokenizer

Tools = Sequence[dict[str, Any]]
Marked = tuple[str, list[Span]]  # a text, and the spans of its replies
_STRIDE = 3  # replies of a long chat that are rendered together

# START and END become the tokens that the tokenizer puts around a text.
_BUILT_IN = {
    "alpaca": r"""START{% for m in messages %}
{% if m.role == 'system' %}{{ m.content + '\n\n' }}
{%- elif m.role == 'assistant' %}{{ m.content }}END
{%- else %}
{% if not loop.first and loop.previtem.role != 'system' %}{{ '\n\n' }}
{%- elif loop.first %}Below is an instruction that describes a task
{{- ', paired with an input that provides further context' if m.input_at is defined else '' }}
{{- '. Write a response that appropriately completes the request.\n\n' }}
{%- endif %}
{{ '### Instruction:\n' }}
{%- if m.input_at is defined %}{{ m.content[:m.input_at - 1] + '\n\n### Input:\n' + m.content[m.input_at:] }}
{%- else %}{{ m.content }}{% endif %}{{ '\n\n### Response:' }}
{%- endif %}{% endfor %}""",
    "chatml": r"""START{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}""",
    "tulu": r"""START{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content }}
{%- if m.role == 'assistant' %}END{% endif %}
{{ '' if loop.last and m.role == 'assistant' and not add_generation_prompt else '\n' }}
{%- endfor %}{{ '<|assistant|>\n' if add_generation_prompt else '' }}""",
    "none": r"""START{% for m in messages %}{{ m.content }}
{%- if m.role == 'assistant' %}END{% elif m.role == 'system' %}{{ '\n\n' }}{% endif %}{% endfor %}""",
}

# A prelude rewrites the messages for a template that can't take them as they are. It is Jinja rather than Python so
# that it can be saved with the template, and apply_chat_template then gives the trained tokens.
_AS_PARTS = """{% set adapted = namespace(messages=[]) %}
{% for m in messages %}
  {% set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}
  {% set adapted.messages = adapted.messages + [dict(m, content=parts)] %}
{% endfor %}
{% set messages = adapted.messages %}
"""
_ARGUMENTS_AS_STRINGS = """{% set adapted = namespace(messages=[], calls=[]) %}
{% for m in messages %}
  {% set adapted.calls = [] %}
  {% for call in m.tool_calls or [] %}
    {% set given = call.function.arguments %}
    {% set function = dict(call.function, arguments=given if given is string else given | tojson) %}
    {% set adapted.calls = adapted.calls + [dict(call, function=function)] %}
  {% endfor %}
  {% set adapted.messages = adapted.messages + [dict(m, tool_calls=adapted.calls) if adapted.calls else m] %}
{% endfor %}
{% set messages = adapted.messages %}
"""
# In the form that Hermes and Qwen use.
_TOOLS_AS_TEXT = r"""{% set adapted = namespace(messages=[], tools=tools, text='') %}
{% for m in messages %}
  {% set adapted.text = m.content or '' %}
  {% if m.role == 'user' and adapted.tools %}
    {% set listing = adapted.tools | map('tojson') | join('\n') %}
    {% set adapted.text = 'Tools that you may call:\n<tools>\n' + listing + '\n</tools>\n\n' + adapted.text %}
    {% set adapted.tools = none %}
    {% set m = {'role': 'user', 'content': adapted.text} %}
  {% elif m.role == 'tool' %}
    {% set adapted.text = '<tool_response>\n' + adapted.text + '\n</tool_response>' %}
    {% if not loop.first and loop.previtem.role == 'tool' %}
      {% set adapted.text = adapted.messages[-1].content + '\n' + adapted.text %}
      {% set adapted.messages = adapted.messages[:-1] %}
    {% endif %}
    {% set m = {'role': 'user', 'content': adapted.text} %}
  {% elif m.tool_calls %}
    {% for f in m.tool_calls | map(attribute='function') %}
      {% set arguments = f.arguments if f.arguments is string else f.arguments | tojson %}
      {% set call = '<tool_call>\n{"name": ' + f.name | tojson + ', "arguments": ' + arguments + '}\n</tool_call>' %}
      {% set adapted.text = adapted.text + ('\n' if adapted.text else '') + call %}
    {% endfor %}
    {% set m = dict(m.items() | rejectattr('0', 'eq', 'tool_calls') | list, content=adapted.text) %}
  {% endif %}
  {% set adapted.messages = adapted.messages + [m] %}
{% endfor %}
{% set messages = adapted.messages %}
{% set tools = none %}
"""
_TOOL_TAGS = " ".join(re.findall(r"</?tool\w+>", _TOOLS_AS_TEXT))
_NO_PLACE_FOR_TOOLS = (
    "the template has no place for tools, so they, their calls and results are written as text"
)

# Our key, and what other templates call it.
_THOUGHT = ("reasoning_content", "thinking", "reasoning")
_THINKING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
# What a model writes whose prompt opened the block. Prose that only mentions the tag has a space on both sides.
_OPENED_THINKING = re.compile(r"(.*?)(?:(?<=\n)</think>|</think>(?=[\n\w]))(.*)", re.DOTALL)
_THINKING_OFF = (
    "the template's generation prompt switches reasoning off, but replies are trained with theirs"
)
_ASK, _REPLY, _AGAIN = (
    {"role": r, "content": c} for r, c in [("user", "QQ1"), ("assistant", "QQ2"), ("user", "QQ3")]
)
_SYSTEM = {"role": "system", "content": "QQ0"}
_REASONED = _REPLY | {"reasoning_content": "QQ7"}
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "QQ4", "arguments": {"key": "QQ5"}},
}
_CALLS: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "QQ6", "tool_call_id": "call00001", "name": "QQ4"}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A"}},
    "required": ["key"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "QQ4", "description": "QQ9", "parameters": _PARAMETERS},
    }
]


def template_source(name: str, encoder: Encoder) -> str:
    """The Jinja text that --template stands for."""
    own = encoder.tokenizer.chat_template
    if name == "chat" and not Path(name).is_file():
        if not own:
            raise UserError(
                "--template chat is the model's own, and it has none. Give chatml, or a chat model's name."
            )
        name = "auto"
    if (
        found := own
        if name == "auto"
        else vars(encoder.tokenizer).get("borrowed_templates", {}).get(name)
    ):
        return found if isinstance(found, str) else _default(found)
    if name in ("auto", *_BUILT_IN) and not (name == "chatml" and Path(name).is_file()):
        tokens = encoder.tokenizer.convert_ids_to_tokens
        edges = {"START": "".join(tokens(encoder.start)), "END": tokens(encoder.end)}
        source = _BUILT_IN.get(name, _BUILT_IN["alpaca"])
        return re.sub(
            "START|END",
            lambda m: "{{ " + json.dumps(edges[m[0]], ensure_ascii=False) + " }}",
            source,
        )
    try:
        return Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        names = ["auto", "chat", *_BUILT_IN]
        wanted = f"{', '.join(names)}, a Jinja file or a model"
        raise UserError(f"--template takes {wanted}, not {name}.{nearest(name, names)}") from error


def _default(named: dict[str, str]) -> str:
    return named.get("default") or next(iter(named.values()))


def with_template(tokenizer: Tokenizer, source: str | None) -> Tokenizer:
    """The tokenizer with that chat template. The one that was passed is left as it is."""
    own = tokenizer.chat_template
    if not source or source == own:
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    # Then its other named templates stay.
    is_own = isinstance(own, dict) and source.endswith(_default(own))
    tokenizer.chat_template = own | {"default": source} if is_own else source
    return tokenizer


def is_chat_model(tokenizer: Tokenizer) -> bool:
    """Whether it has a chat template that does more than join texts."""
    return bool(tokenizer.chat_template) and not own_template(tokenizer).joins


def own_template(tokenizer: Tokenizer) -> "Template":
    """The tokenizer's template, to read a model's replies with. Probing is slow, so it is made once."""
    return _own_template(
        tokenizer, len(tokenizer.added_tokens_decoder), str(tokenizer.chat_template)
    )


@functools.lru_cache(4)
def _own_template(tokenizer: Tokenizer, *state: object) -> "Template":
    encoder = Encoder(tokenizer)
    template = Template(template_source("auto", encoder), encoder)
    # If it renders nothing, the model's text can't be in its form.
    return Template(template_source("none", encoder), encoder) if template.fault else template


def _stopped_clock(date: str | None) -> str:
    """Jinja that hides transformers' strftime_now behind one for which it is always the start of that day."""
    day = datetime.date.fromisoformat(date) if date else datetime.date.today()
    fields = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdDeFGHIjmMpRSTuUVwWxXyYzZ"}
    fields |= {"%-d": str(day.day), "%-m": str(day.month)}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


class Template:
    """Methods add a line to `notes` for whatever they could not keep as it was. Their texts follow the ids `start`."""

    def __init__(
        self, source: str, encoder: Encoder, escape: bool = True, date: str | None = None
    ) -> None:
        self.source, self.encoder = source, encoder
        self.clock = _stopped_clock(date) if "strftime_now" in source else ""
        self.variables = encoder.tokenizer.special_tokens_map
        # Joined text must get the tokens of tokenizer(text). SentencePiece starts differently after a spelled BOS.
        self.joins = source.endswith(template_source("none", encoder))
        self.start = encoder.start if self.joins else []
        self.start_text = "".join(encoder.tokenizer.convert_ids_to_tokens(self.start))

        markup = source if self.joins else source + _TOOL_TAGS
        self.used = {
            token
            for token in [*encoder.added, "<think>", "</think>"]
            if token in markup and token.strip()
        }
        self.escaped = encoder.special | self.used if escape else set()
        self.controls, self.spelled = any_of(self.escaped), any_of(encoder.special | self.used)
        # Markup is compared whole.
        self.atom = re.compile(self.spelled.pattern + r"|<[^<>\s]+>|.", re.DOTALL)
        self.as_parts = self.as_strings = self.as_text = False  # the preludes that it needs

        # Of several named templates, transformers picks tool_use whenever there are tools.
        named = encoder.tokenizer.chat_template
        named = (
            named
            if isinstance(named, dict) and named.get("tool_use") != named.get("default")
            else {}
        )
        self.needs_tools = source == named.get("tool_use")
        self.tool_use = None
        if "tool_use" in named and not self.needs_tools and source.endswith(_default(named)):
            self.tool_use = Template(named["tool_use"], encoder, escape, date)
        # A broken one matters only to a chat that has tools.
        self.siblings = [self.tool_use] if self.tool_use and not self.tool_use.fault else []

        # It is raised only on use, since plain text needs no template.
        self.fault: str = self._find_fault()
        if not self.fault:
            self._learn_endings()
            self._learn_markup()

    def for_chat(self, chat: Chat) -> "Template":
        return self.tool_use if chat.tools and self.tool_use else self

    def identity(self) -> str:
        """All that decides its texts, for a cache's key."""
        return self.clock + self.source + (self.tool_use.identity() if self.tool_use else "")

    def source_to_save(self, notes: Collection[str]) -> str:
        """With the preludes that it takes to render the data that left these notes."""
        return self._prelude(tools_as_text=_NO_PLACE_FOR_TOOLS in notes) + self.source

    # What the template does, found by probing it.

    def _find_fault(self) -> str:
        """Why it can't render a question and its answer, if it can't."""
        self.as_parts = "QQ2" not in self._probe([_ASK, _REPLY])
        try:
            answered = self._render([_ASK, _REPLY], _TOOLS if self.needs_tools else [])
        except BadRecord as bad:
            return str(bad)
        shows = "QQ2" in answered and "QQ1" in self._probe([_ASK], prompt=True)
        return "" if shows else "it leaves out the text of messages"

    def _learn_endings(self) -> None:
        """The tokens that end a reply and a turn of tool calls, and what the template puts after them."""
        eos = self.encoder.tokenizer.convert_ids_to_tokens(self.encoder.end)

        # GLM's replies end at that token. Without one, EOS has to do
        def next_speaker(following: str) -> str:
            return next((atom for atom in self.atom.findall(following)[:1] if len(atom) > 1), eos)

        last = self._probe([_ASK, _REPLY]).partition("QQ2")[2]
        inner = (
            self._probe([_ASK, _REPLY, _AGAIN], prompt=True).partition("QQ2")[2].partition("QQ3")[0]
        )
        # It always opens a new reply.
        if last.strip() and last == self._probe([_ASK], prompt=True).partition("QQ1")[2]:
            ending = next((last[: m.end()] for m in self.atom.finditer(last) if len(m[0]) > 1), "")
        else:
            ending = self.shared(last, inner).rstrip() or last.rstrip()
        atoms = self.atom.findall(ending)
        self.trailer, self.adds_end = last[len(ending) :], all(len(atom) == 1 for atom in atoms)
        self.end = self.call_end = next_speaker(inner) if self.adds_end else atoms[-1]

        # Most want arguments as a dictionary, some as JSON text.
        for self.as_strings in (False, True):
            called = self._probe([_ASK, _CALLS], _TOOLS).partition("QQ1")[2]
            answered = self._probe([_ASK, _CALLS, _RESULT], _TOOLS, prompt=True).partition("QQ1")[2]
            if "QQ5" in called and "QQ6" in answered and "{'key'" not in called:
                after = called.rpartition("QQ5")[2].removesuffix(self.trailer).rstrip()
                following = answered.rpartition("QQ5")[2].removeprefix(after)
                self.call_end = (
                    next_speaker(following)
                    if self.adds_end
                    else [self.end, *self.atom.findall(after)][-1]
                )
                break
        else:  # it can't show calls and their results
            self.as_strings, self.as_text = False, not self.needs_tools
        self.stops = [eos, self.end, self.call_end]

    def _learn_markup(self) -> None:
        reasoned = self._probe([_ASK, _REASONED])
        asked, instructed = (self._probe(chat, prompt=True) for chat in ([_ASK], [_SYSTEM, _ASK]))
        self.lists_tools = "QQ9" in self._probe([_ASK], _TOOLS, prompt=True)
        chats = [[_SYSTEM, _ASK], [_ASK, _REPLY], [_ASK, _CALLS, _RESULT]]
        text = "".join(
            self._probe([m | {"name": f"QQ{m['role']}"} for m in chat]) for chat in chats
        )
        # Whose messages' names it shows.
        self.named_roles = set(re.findall("QQ(system|user|assistant|tool)", text))

        # What a prompt ends with if it opens the reasoning, and the text that closes it.
        before, found, after = reasoned.partition("QQ7")
        opener = (
            before.removeprefix(self.shared(before, self._probe([_ASK, _REPLY]))).strip()
            if found
            else ""
        )
        self.reads_reasoning = bool(found)
        self.thought_openers = tuple(
            filter(None, [opener, "<think>" if "<think>" in self.source else ""])
        )
        self.thought_closer = after.partition("QQ2")[0] if found else "\n</think>\n\n"

        # The tokens that a reply's text may hold, such as <tool_call>: not those that start, divide or end a turn.
        frames = " ".join([reasoned, instructed, self._probe([_ASK, _REPLY, _AGAIN], prompt=True)])
        named = [
            self.variables.get(f"{role}_token")
            for role in ("bos", "eos", "pad", "unk", "mask", "sep", "cls")
        ]
        self.own_tokens = self.used - {
            *self.spelled.findall(frames),
            *self.stops,
            *named,
            "<think>",
            "</think>",
        }
        self.controls_in_replies = any_of(self.escaped - self.own_tokens)

        # A text is rendered if it opens as a conversation does and has more markup, or if it ends as a prompt does.
        bos = str(self.variables.get("bos_token", ""))
        firsts = [
            x
            for text in (asked, instructed)
            for x in self.atom.findall(text.removeprefix(bos).lstrip())[:1]
        ]
        opens, closes = (
            any_of([bos, *firsts]).pattern,
            any_of([asked.partition("QQ1")[2].strip()]).pattern,
        )
        self.rendered = re.compile(
            rf"(?s)\s*(?:{opens}).*(?:{self.spelled.pattern})|.*(?:{closes})\s*$"
        )

    def _check(self) -> None:
        if self.fault:
            raise UserError(
                f"The chat template can't render a question and its answer: {self.fault}. Give --template."
            )

    def reply_end(self) -> int | None:
        """The token that ends a plain reply, if it is one token."""
        return self.encoder.added.get(self.end)

    def stop_token_ids(self) -> list[int]:
        self._check()
        stops = [
            self.encoder.added.get(token)
            for template in (self, *self.siblings)
            for token in template.stops
        ]
        return [stop for stop in dict.fromkeys([self.encoder.end, *stops]) if stop is not None]

    def has_rendered(self, chat: Chat) -> bool:
        """Whether a prompt is in a chat template's form already, so that this one must not be put around it."""
        text = next(
            (message["content"] for message in chat.messages if message["role"] == "user"), ""
        )
        # --split_special_tokens false is for rendered text, which may be in another template's form.
        declared = chat.raw and not self.escaped and ("<|" in text or self.spelled.search(text))
        return bool(declared or self.rendered.match(text))

    def _probe(self, messages: list[Message], tools: Tools = (), prompt: bool = False) -> str:
        with contextlib.suppress(BadRecord):
            return self._render(messages, _TOOLS if self.needs_tools else tools, prompt)
        return ""

    def shared(self, left: str, right: str) -> str:
        """What both texts start with, in whole tokens of markup."""
        pairs = zip(self.atom.findall(left), self.atom.findall(right), strict=False)
        return "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    # Rendering.

    def _prelude(self, tools_as_text: bool) -> str:
        return (
            _TOOLS_AS_TEXT * tools_as_text
            + _ARGUMENTS_AS_STRINGS * self.as_strings
            + _AS_PARTS * self.as_parts
        )

    def _render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        source = (
            self.clock + self._prelude(self.as_text and _has_tools(messages, tools)) + self.source
        )
        chat = [
            m | dict.fromkeys(_THOUGHT, m[_THOUGHT[0]]) if _THOUGHT[0] in m else m for m in messages
        ]
        options = {"tools": tools or None, "chat_template": source, "add_generation_prompt": prompt}
        try:
            text = render_jinja_template([chat], **options, **self.variables)[0][0]
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(
                f"the chat template refuses it ({' '.join(str(error).split())[:200]})"
            ) from None
        # As tojson may have spelled it.
        return text.removeprefix(self.start_text).replace(ascii(ESCAPE)[1:-1], ESCAPE)

    def escape(self, value: Any, notes: set[str], controls: re.Pattern[str] | None = None) -> Any:
        """Break each control token's spelling, wherever in the value it is."""
        controls = controls or self.controls
        if isinstance(value, str):
            if not value.isascii() and re.search("[\ud800-\udfff]", value):
                raise BadRecord("it holds half of a surrogate pair, which is not text")
            if controls.search(value):
                notes.add(
                    "a control token's spelling was kept as text (--split_special_tokens false makes it one)"
                )
                return controls.sub(lambda m: m[0][0] + ESCAPE + m[0][1:], value)
        elif isinstance(value, list):
            return [self.escape(item, notes, controls) for item in value]
        elif isinstance(value, dict):
            return {
                self.escape(k, notes, controls): self.escape(item, notes, controls)
                for k, item in value.items()
            }
        return value

    def _inline_thought(self, text: str) -> re.Match[str] | None:
        opened = "think>" in self.source and "</think>" in text
        return _THINKING.fullmatch(text) or (_OPENED_THINKING.fullmatch(text) if opened else None)

    def _prepare_reply(self, original: Message, notes: set[str]) -> Message:
        """A reply's own control tokens stay tokens, and so do the tags around its reasoning."""
        own = functools.partial(self.escape, notes=notes, controls=self.controls_in_replies)
        escape = functools.partial(self.escape, notes=notes)
        message = {
            key: (own if key == _THOUGHT[0] else escape)(x)
            for key, x in original.items()
            if key != "content"
        }
        inline = self._inline_thought(original["content"])
        thought, answer = own([inline[1], inline[2]] if inline else ["", original["content"]])
        # The template will add it again.
        if self.end in self.encoder.added and answer.rstrip().endswith(self.end):
            answer = answer.rstrip().removesuffix(self.end)
        if inline and self.reads_reasoning and "reasoning_content" not in message:
            return message | {
                "reasoning_content": thought.strip("\n"),
                "content": answer.lstrip("\n"),
            }
        return message | {"content": f"<think>{thought}</think>{answer}" if inline else answer}

    def _prepare(
        self, chat: Chat, source_limit: int | None, notes: set[str]
    ) -> tuple[list[Message], Tools]:
        self._check()
        if self.end not in self.encoder.added:
            notes.add(
                f"replies end in {self.end}, not one token, so generation can't stop there; see --added_tokens"
            )
        messages = []
        for original in chat.messages:
            if original["role"] == "assistant":
                messages.append(self._prepare_reply(original, notes))
                continue
            message = {key: self.escape(value, notes) for key, value in original.items()}
            if "input_at" in message:
                message["input_at"] = len(
                    self.escape(original["content"][: original["input_at"]], notes)
                )
            text = message["content"]
            if (
                source_limit
                and message["role"] == "user"
                and (cut := self.encoder.shorten(text, source_limit)) != text
            ):
                message["content"] = cut
                notes.add("a prompt was cut to --max_source_length")
            messages.append(message)
        tools = self.escape(chat.tools, notes)
        if self.as_text and _has_tools(messages, tools):
            notes.add(_NO_PLACE_FOR_TOOLS)
        elif tools and not self.lists_tools:
            notes.add("the template leaves out the list of tools")
        if named := [message for message in messages if "name" in message]:
            called = {
                call["function"]["name"]
                for message in messages
                for call in message.get("tool_calls", [])
            }
            if any(m["name"] not in called and m["role"] not in self.named_roles for m in named):
                notes.add("unread key 'name' of a message: the template has no place for it")
        return messages, tools

    def prompt(self, chat: Chat, source_limit: int | None, notes: set[str]) -> str:
        """What the model is given, to write the next reply."""
        messages, tools = self._prepare(chat, source_limit, notes)
        text = self._render(messages, tools, prompt=True)
        _note_losses(messages, text, notes)
        return text

    def turns(self, chat: Chat, source_limit: int | None, notes: set[str]) -> list[Marked]:
        """One text with all the replies; or several, if the template shows a reply differently once it is past."""
        messages, tools = self._prepare(chat, source_limit, notes)
        replies = [i for i, message in enumerate(messages) if is_supervised(message)]
        if replies[:1] == [0]:
            notes.add("a reply that opens its conversation has no prompt, and is not supervised")
            del replies[0]
        if not replies:
            return []
        examples = self._stitched(messages, replies, tools, notes) or self._each(
            messages, replies, tools, notes
        )
        text, spans = examples[-1]
        _note_losses(messages[: replies[-1]], text[: spans[-1][0]], notes)
        if replies[-1] + 1 < len(messages):
            notes.add("messages after the last supervised reply were left out")
        if len(examples) > 1:
            notes.add(
                "the template rewrites earlier turns, so each reply is trained on what it would see at inference"
            )
        return examples

    def _each(
        self, messages: list[Message], replies: list[int], tools: Tools, notes: set[str]
    ) -> list[Marked]:
        """Render each reply after all that precedes it, which takes the square of the turns."""
        examples: list[Marked] = []
        so_far = ""
        for i in replies:
            prompt, reply, trailer = self._turn(messages[: i + 1], tools, notes)
            spans = examples.pop()[1] if examples and prompt.startswith(so_far) else []
            so_far = prompt + reply
            examples.append((so_far + trailer, [*spans, (len(prompt), len(so_far))]))
        return examples

    def _stitched(
        self, messages: list[Message], replies: list[int], tools: Tools, notes: set[str]
    ) -> list[Marked]:
        """_each in linear time: a few replies at a time, after only the chat's opening and the reply before them.

        Nothing, unless the pieces join to the very text of the whole chat.
        """
        if len(replies) <= 2 * _STRIDE:
            return []
        opening = next(
            i for i, message in enumerate(messages) if i and message["role"] == "assistant"
        )
        parts, spans, own_notes = list[str](), list[Span](), set[str]()
        with contextlib.suppress(BadRecord):
            for at in range(0, len(replies) - 1, _STRIDE):
                some = replies[at : at + _STRIDE + 1]
                skipped = some[0] - opening if at else 0
                short = messages[:opening] + messages[opening + skipped : some[-1] + 1]
                (text, found), *rewritten = self._each(
                    short, [i - skipped for i in some], tools, own_notes
                )
                if rewritten:
                    return []
                # Its first reply is there already.
                start, done = (found.pop(0)[1], spans[-1][1]) if at else (0, 0)
                parts.append(text[start : found[-1][1]])
                spans += [(a - start + done, b - start + done) for a, b in found]
            prompt, reply, trailer = self._turn(messages[: replies[-1] + 1], tools, own_notes)
            if "".join(parts) == prompt + reply and spans[-1][0] == len(prompt):
                notes |= own_notes
                return [(prompt + reply + trailer, spans)]
        return []

    def whole(self, chat: Chat, source_limit: int | None, notes: set[str]) -> str:
        """The conversation as one text, for training on all of it."""
        messages, tools = self._prepare(chat, source_limit, notes)
        ends_in_reply = len(messages) > 1 and messages[-1]["role"] == "assistant"
        text = (
            "".join(self._turn(messages, tools, notes))
            if ends_in_reply
            else self._render(messages, tools)
        )
        _note_losses(messages, text, notes)
        return text

    def _turn(self, messages: list[Message], tools: Tools, notes: set[str]) -> tuple[str, str, str]:
        """The last message's prompt, its text through its end token, and what the template puts after that."""
        *history, message = messages
        prompt, whole = self._render(history, tools, prompt=True), self._render(messages, tools)
        thought, answer = _thought_and_answer(message)
        reply = whole[len(prompt) :]
        if not whole.startswith(prompt):
            prompt, reply = self._realign(prompt, messages, tools, thought, notes)
        openers, closer = self.thought_openers, self.thought_closer
        # DeepSeek-R1 opens, and never closes
        if prompt.rstrip().endswith(openers) and closer.strip() not in reply:
            reply = thought + (closer.rstrip() if reply[:1].isspace() else closer) + reply
        if (
            thought
            and reply.lstrip().startswith("<think>")
            and prompt.rstrip().endswith("</think>")
        ):
            prompt = re.sub(r"(<think>\s*)?</think>\s*$", "", prompt)
            notes.add(_THINKING_OFF)
        trailer = self.trailer if reply.endswith(self.trailer) else ""
        reply = reply.removesuffix(trailer)
        if self.adds_end:
            reply, trailer = reply + (self.call_end if "tool_calls" in message else self.end), ""

        calls = [call["function"]["name"] for call in message.get("tool_calls", [])]
        repeats = calls.count(calls[0]) if len(calls) > 1 else 0
        if not all(_shows(reply, name) for name in calls) or (
            repeats and reply.count(calls[0]) < repeats
        ):
            raise BadRecord("the chat template leaves out one of a reply's tool calls")
        if not (calls or answer.strip()):
            notes.add("a reply is empty, and teaches the model to stop at once")
        if not _shows(reply, answer):
            if not calls:
                raise BadRecord("the chat template alters a reply's text")
            notes.add("the template leaves out the text beside a tool call")
        if not _shows(reply, thought):
            notes.add("the template leaves out a reply's reasoning, so that is not trained on")
        return prompt, reply, trailer

    def _realign(
        self, prompt: str, messages: list[Message], tools: Tools, thought: str, notes: set[str]
    ) -> tuple[str, str]:
        """The template shows the history, or opens the reply, differently once the reply is there."""
        pin = "QQ8" + ESCAPE
        pinned = [*messages[:-2], messages[-2] | {"content": messages[-2]["content"] + pin}]
        _, found, asked = self._render(pinned, tools, prompt=True).rpartition(pin)
        _, found_too, answered = self._render([*pinned, messages[-1]], tools).rpartition(pin)
        if not (found and found_too):
            raise BadRecord(
                "the chat template leaves out the message before a reply, so the reply can't be placed"
            )
        shared = len(self.shared(asked, answered))
        # Opening: what only inference has, such as <think>.
        opening, reply = (asked[shared:], answered[shared:])
        if (
            thought
            and opening.strip() not in ("", *self.thought_openers)
            and _shows(reply, thought)
        ):
            notes.add(_THINKING_OFF)
            return prompt.removesuffix(opening), reply
        return prompt, reply

    # Reading what a model wrote.

    def reply(self, chat: Chat, notes: set[str]) -> str:
        """The last message as a model would write it, without the token that stops it."""
        messages, tools = self._prepare(chat, None, notes)
        text = self._turn(messages, tools, notes)[1]
        return next((text.removesuffix(stop) for stop in self.stops if text.endswith(stop)), text)

    def after_calls(self, calls: list[Message], results: list[Message], tools: Tools) -> list[int]:
        """The tokens between the one that ends these calls and the next reply. The calls are not rendered again."""
        marked = [
            *calls[:-1],
            calls[-1] | {"function": calls[-1]["function"] | {"arguments": {"key": "QQmark"}}},
        ]
        chat = Chat([_ASK, _CALLS | {"tool_calls": marked}, *results], list(tools))
        rest = self.for_chat(chat).prompt(chat, None, set()).partition("QQmark")[2]
        ids, stops = self.encoder.encode([rest], [None])[0].tolist(), self.stop_token_ids()
        if not (ends := [at for at, token in enumerate(ids) if token in stops]):
            raise BadRecord("the chat template puts no end token after a call")
        return ids[ends[0] + 1 :]

    def _probe_reply(self, message: Message) -> str:
        tools = _TOOLS if self.needs_tools or "tool_calls" in message else []
        with contextlib.suppress(BadRecord):
            return self.reply(Chat([_ASK, message], tools), set())
        return ""

    @functools.cached_property
    def _hidden_ids(self) -> set[int]:
        """The special tokens that are no part of a reply's markup."""
        replies = " ".join(map(self._probe_reply, [_REPLY, _REASONED, _CALLS]))
        markup = {*self.spelled.findall(replies), *self.own_tokens, "<think>", "</think>"}
        # As decoding.decode has it.
        shown = markup if self.encoder.tokenizer.chat_template else set()
        hidden = {self.encoder.added[token] for token in self.encoder.special - shown}
        return hidden.intersection(*(sibling._hidden_ids for sibling in self.siblings))

    def decode(self, ids: Iterable[int]) -> str:
        """With the tokens that mark reasoning and tool calls, and without other special tokens."""
        shown = [token for token in ids if token not in self._hidden_ids]
        return self.encoder.tokenizer.decode(shown, clean_up_tokenization_spaces=False)

    @functools.cached_property
    def _reply_form(self) -> tuple[re.Pattern[str], str, str]:
        """A pattern for the reasoning and the rest; and the markup before and after a plain answer."""
        lead, _, tail = self._probe_reply(_REPLY).partition("QQ2")
        opener, found, rest = self._probe_reply(_REASONED).partition("QQ7")
        closer = rest.partition("QQ2")[0]
        closer = closer.removesuffix(lead).strip() or closer.strip()  # a tool call has another lead
        pattern = rf"\s*{re.escape(opener.strip())}(.*?){re.escape(closer)}(.*)"
        return (
            re.compile(pattern if found and self.spelled.search(closer) else "(?!)", re.DOTALL),
            lead.strip(),
            tail,
        )

    def split_reply(self, text: str) -> tuple[str, str]:
        """A decoded reply's reasoning, and its answer or tool calls."""
        pattern, lead, tail = self._reply_form
        thought = ""
        if match := pattern.fullmatch(text) or self._inline_thought(text):
            thought, text = match[1].strip(), match[2].lstrip()
        if lead and text.lstrip().startswith(lead):
            text = text.lstrip().removeprefix(lead).lstrip()
        return thought, text.removesuffix(tail)


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Finds these tokens in a text, the longest first. One of a single character is no markup."""
    tokens = sorted((token for token in spellings if len(token) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def is_supervised(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


def _has_tools(messages: list[Message], tools: Tools) -> bool:
    return bool(tools) or any(
        message["role"] == "tool" or "tool_calls" in message for message in messages
    )


def _thought_and_answer(message: Message) -> tuple[str, str]:
    inline = _THINKING.fullmatch(message["content"]) if message["role"] == "assistant" else None
    return (
        (inline[1].strip(), inline[2])
        if inline
        else (message.get("reasoning_content", ""), message["content"])
    )


def _shows(text: str, part: str) -> bool:
    """Trimming it, or quoting it as JSON, is the template's right."""
    return part.strip() in text or json.dumps(part.strip(), ensure_ascii=False)[1:-1] in text


def _note_losses(messages: list[Message], text: str, notes: set[str]) -> None:
    # A part is nearly always just after the one before, so that a long text is searched once.
    at = 0
    for message in messages:
        thought, answer = _thought_and_answer(message)
        parts = {"the template leaves out earlier reasoning": thought}
        parts[f"the template leaves out or rewrites {message['role']} messages"] = answer * (
            "input_at" not in message
        )
        for note in (note for note in parts if note not in notes):
            if (found := text.find(parts[note].strip(), at)) >= 0:
                at = found
            elif not _shows(text, parts[note]):
                notes.add(note)
