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
from typing import TYPE_CHECKING, Any

from cli import UserError, nearest
from records import BadRecord
from shapes import Chat, Message
from tokenizing import ESCAPE, Encoder, Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Template", "template_source"]

Tools = Sequence[dict[str, Any]]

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
_CONTENT_AS_PARTS = """{% set adapted = namespace(messages=[]) %}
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
_NO_PLACE_FOR_TOOLS = "the template has no place for tools, so they, their calls and results are written as text"

_THINKING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
# What a model writes whose prompt opened the block. Prose that only mentions the tag has a space on both sides.
_OPENED_THINKING = re.compile(r"(.*?)(?:(?<=\n)</think>|</think>(?=[\n\w]))(.*)", re.DOTALL)
_THINKING_OFF = "the template's generation prompt switches reasoning off, but replies are trained with theirs"
_ASK, _REPLY, _AGAIN = ({"role": r, "content": c} for r, c in [("user", "QQ1"), ("assistant", "QQ2"), ("user", "QQ3")])
_SYSTEM = {"role": "system", "content": "QQ0"}
_REASONED = _REPLY | {"reasoning_content": "QQ7"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "QQ4", "arguments": {"key": "QQ5"}}}
_CALLS: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "QQ6", "tool_call_id": "call00001", "name": "QQ4"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "QQ4", "description": "QQ9", "parameters": _PARAMETERS}}]


def template_source(name: str, encoder: Encoder) -> str:
    """The Jinja text that --template stands for."""
    own = encoder.tokenizer.chat_template
    if name == "auto" and own:
        return own if isinstance(own, str) else _default(own)
    if borrowed := vars(encoder.tokenizer).get("borrowed_templates", {}).get(name):
        return borrowed if isinstance(borrowed, str) else _default(borrowed)
    if name in ("auto", *_BUILT_IN) and not (name == "chatml" and Path(name).is_file()):
        tokens = encoder.tokenizer.convert_ids_to_tokens
        edges = {"START": "".join(tokens(encoder.start)), "END": tokens(encoder.end)}
        source = _BUILT_IN.get(name, _BUILT_IN["alpaca"])
        return re.sub("START|END", lambda m: "{{ " + json.dumps(edges[m[0]], ensure_ascii=False) + " }}", source)
    try:
        return Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        hint = nearest(name, ["auto", *_BUILT_IN])
        raise UserError(
            f"--template takes auto, alpaca, chatml, tulu, none, a Jinja file or a model, not {name}.{hint}"
        ) from error


def _default(named: dict[str, str]) -> str:
    return named.get("default") or next(iter(named.values()))


def with_template(tokenizer: "PreTrainedTokenizerBase", source: str | None) -> "PreTrainedTokenizerBase":
    """The tokenizer with that chat template. The one that was passed is left as it is."""
    own = tokenizer.chat_template
    if not source or source == own:
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    is_own = isinstance(own, dict) and source.endswith(_default(own))  # then its other named templates stay
    tokenizer.chat_template = own | {"default": source} if is_own else source
    return tokenizer


def own_template(tokenizer: "PreTrainedTokenizerBase") -> "Template":
    """The tokenizer's template, to read a model's replies with. Probing is slow, so it is made once."""
    return _own_template(tokenizer, len(tokenizer.added_tokens_decoder), str(tokenizer.chat_template))


@functools.lru_cache(4)
def _own_template(tokenizer: "PreTrainedTokenizerBase", *state: object) -> "Template":
    encoder = Encoder(tokenizer)
    template = Template(template_source("auto", encoder), encoder)
    try:
        template.stop_token_ids()
    except UserError:  # it renders nothing, so the model's text can't be in its form
        return Template(template_source("none", encoder), encoder)
    return template


def _stopped_clock(date: str | None) -> str:
    """Jinja that hides transformers' strftime_now behind one for which it is always the start of that day."""
    day = datetime.date.fromisoformat(date) if date else datetime.date.today()
    fields = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdDeFGHIjmMpRSTuUVwWxXyYzZ"}
    fields |= {"%-d": str(day.day), "%-m": str(day.month)}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


class Template:
    """Methods add a line to `notes` for whatever they could not keep as it was. Their texts follow the ids `start`."""

    def __init__(self, source: str, encoder: Encoder, escape: bool = True, date: str | None = None) -> None:
        self.source, self.encoder = source, encoder
        self.clock = _stopped_clock(date) if "strftime_now" in source else ""
        self.variables = encoder.tokenizer.special_tokens_map
        # Joined text must get the tokens of tokenizer(text). SentencePiece starts differently after a spelled BOS.
        joins = source.endswith(template_source("none", encoder))
        self.start = encoder.start if joins else []
        self.start_text = "".join(encoder.tokenizer.convert_ids_to_tokens(self.start))

        markup = source if joins else source + _TOOL_TAGS
        self.used = {token for token in [*encoder.added, "<think>", "</think>"] if token in markup and token.strip()}
        self.escaped = encoder.special | self.used if escape else set()
        self.controls, self.spelled = any_of(self.escaped), any_of(encoder.special | self.used)
        self.atom = re.compile(self.spelled.pattern + r"|<[^<>\s]+>|.", re.DOTALL)  # markup is compared whole
        self.as_parts = self.as_strings = self.as_text = False  # the preludes that it needs

        # Of several named templates, transformers picks tool_use whenever there are tools.
        named = encoder.tokenizer.chat_template
        named = named if isinstance(named, dict) and named.get("tool_use") != named.get("default") else {}
        self.needs_tools = source == named.get("tool_use")
        self.tool_use = None
        if "tool_use" in named and not self.needs_tools and source.endswith(_default(named)):
            self.tool_use = Template(named["tool_use"], encoder, escape, date)

    def for_chat(self, chat: Chat) -> "Template":
        return self.tool_use if chat.tools and self.tool_use else self

    def identity(self) -> str:
        """All that decides its texts, for a cache's key."""
        return self.clock + self.source + (self.tool_use.identity() if self.tool_use else "")

    def source_to_save(self, notes: Collection[str]) -> str:
        """With the preludes that it takes to render the data that left these notes."""
        self.stop_token_ids()  # runs the probes
        return self._prelude(tools_as_text=_NO_PLACE_FOR_TOOLS in notes) + self.source

    # What the template does, found by probing it. All is lazy, since plain text needs none of it.

    @functools.cached_property
    def _ending(self) -> tuple[str, str, str]:
        """What ends a reply, what the template puts after that, and an end token to add if it has none."""
        self.as_parts = "QQ2" not in self._probe([_ASK, _REPLY])
        if "QQ2" not in self._probe([_ASK, _REPLY]) or "QQ1" not in self._probe([_ASK], prompt=True):
            self.as_parts, cause = False, "it leaves out the text of messages"
            try:
                self._render([_ASK, _REPLY], _TOOLS if self.needs_tools else [])
            except BadRecord as bad:
                cause = str(bad)
            raise UserError(f"The chat template can't render a question and its answer: {cause}. Give --template.")
        last = self._probe([_ASK, _REPLY]).partition("QQ2")[2]
        inner = self._probe([_ASK, _REPLY, _AGAIN], prompt=True).partition("QQ2")[2].partition("QQ3")[0]
        if last.strip() and last == self._probe([_ASK], prompt=True).partition("QQ1")[2]:  # it always opens a new reply
            ending = next((last[: m.end()] for m in self.atom.finditer(last) if len(m[0]) > 1), "")
        else:
            ending = self._shared(last, inner).rstrip() or last.rstrip()
        if any(len(atom) > 1 for atom in self.atom.findall(ending)):
            return ending, last[len(ending) :], ""
        return ending, last[len(ending) :], self._opener(inner)

    def _opener(self, following: str) -> str:
        """GLM's replies end at the next speaker's token. Where there is no such token, EOS has to do."""
        atom = next(iter(self.atom.findall(following)), "")
        return atom if len(atom) > 1 else self.encoder.tokenizer.convert_ids_to_tokens(self.encoder.end)

    @functools.cached_property
    def _call_ending(self) -> str | None:
        """The token that ends a turn of tool calls; None if the template can't show calls and their results."""
        _, trailer, added = self._ending
        for self.as_strings in (False, True):  # most want arguments as a dictionary, some as JSON text
            called = self._probe([_ASK, _CALLS], _TOOLS).partition("QQ1")[2]
            answered = self._probe([_ASK, _CALLS, _RESULT], _TOOLS, prompt=True).partition("QQ1")[2]
            if "QQ5" in called and "QQ6" in answered and "{'key'" not in called:
                after = called.rpartition("QQ5")[2].removesuffix(trailer).rstrip()
                if added:
                    return self._opener(answered.rpartition("QQ5")[2].removeprefix(after))
                return "".join(self.atom.findall(after)[-1:])
        self.as_strings, self.as_text = False, not self.needs_tools
        return None

    @functools.cached_property
    def _reads_reasoning(self) -> bool:
        return "QQ7" in self._probe([_ASK, _REASONED])

    @functools.cached_property
    def _thought_marks(self) -> tuple[tuple[str, ...], str]:
        """What a prompt ends with if it opens the reasoning, and the text that closes it."""
        before, found, after = self._probe([_ASK, _REASONED]).partition("QQ7")
        opener = before.removeprefix(self._shared(before, self._probe([_ASK, _REPLY]))).strip() if found else ""
        openers = tuple(filter(None, [opener, "<think>" if "<think>" in self.source else ""]))
        return openers, after.partition("QQ2")[0] if found else "\n</think>\n\n"

    @functools.cached_property
    def _named_roles(self) -> set[str]:
        """The roles whose messages' names it shows."""
        chats = [[_SYSTEM, _ASK], [_ASK, _REPLY], [_ASK, _CALLS, _RESULT]]
        text = "".join(self._probe([m | {"name": f"QQ{m['role']}"} for m in chat]) for chat in chats)
        return set(re.findall("QQ(system|user|assistant|tool)", text))

    @functools.cached_property
    def _lists_tools(self) -> bool:
        return "QQ9" in self._probe([_ASK], _TOOLS, prompt=True)

    @functools.cached_property
    def _stops(self) -> list[str]:
        """The spellings of EOS, of a reply's last token and of a call's."""
        ending, _, added = self._ending
        eos = self.encoder.tokenizer.convert_ids_to_tokens(self.encoder.end)
        return [eos, added or self.atom.findall(ending)[-1], *filter(None, [self._call_ending])]

    @functools.cached_property
    def _working_tool_use(self) -> "Template | None":
        """A broken one matters only to a chat that has tools."""
        with contextlib.suppress(UserError):
            return self.tool_use if self.tool_use and self.tool_use.stop_token_ids() else None
        return None

    def reply_end(self) -> int | None:
        """The token that ends a plain reply, if it is one token."""
        return self.encoder.added.get(self._stops[1])

    def stop_token_ids(self) -> list[int]:
        stops = [self.encoder.added[token] for token in self._stops if token in self.encoder.added]
        stops += self._working_tool_use.stop_token_ids() if self._working_tool_use else []
        return list(dict.fromkeys([self.encoder.end, *stops]))

    @functools.cached_property
    def _own_tokens(self) -> set[str]:
        """Those that a reply's text may hold, such as <tool_call>: not those that start, divide or end a turn."""
        frames = [self._probe([_ASK, _REASONED]), self._probe([_ASK, _REPLY, _AGAIN], prompt=True)]
        frames += [self._probe([_SYSTEM, _ASK], prompt=True)]
        named = [self.variables.get(f"{role}_token") for role in ("bos", "eos", "pad", "unk", "mask", "sep", "cls")]
        return self.used - {*self.spelled.findall(" ".join(frames)), *self._stops, *named, "<think>", "</think>"}

    @functools.cached_property
    def _controls_in_replies(self) -> re.Pattern[str]:
        return any_of(self.escaped - self._own_tokens)

    def _probe(self, messages: list[Message], tools: Tools = (), prompt: bool = False) -> str:
        with contextlib.suppress(BadRecord):
            return self._render(messages, _TOOLS if self.needs_tools else tools, prompt)
        return ""

    def _shared(self, left: str, right: str) -> str:
        pairs = zip(self.atom.findall(left), self.atom.findall(right), strict=False)
        return "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    # Rendering.

    def _prelude(self, tools_as_text: bool) -> str:
        needed = {_TOOLS_AS_TEXT: tools_as_text, _ARGUMENTS_AS_STRINGS: self.as_strings}
        needed |= {_CONTENT_AS_PARTS: self.as_parts}
        return "".join(prelude for prelude in needed if needed[prelude])

    def _render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        source = self.clock + self._prelude(self.as_text and _has_tools(messages, tools)) + self.source
        options = {"tools": tools or None, "chat_template": source, "add_generation_prompt": prompt}
        try:
            text = render_jinja_template([list(map(_with_aliases, messages))], **options, **self.variables)[0][0]
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(f"the chat template refuses it ({' '.join(str(error).split())[:200]})") from None
        return text.removeprefix(self.start_text).replace(ascii(ESCAPE)[1:-1], ESCAPE)  # as tojson may have spelled it

    def escape(self, value: Any, notes: set[str], controls: re.Pattern[str] | None = None) -> Any:
        """Break each control token's spelling, wherever in the value it is."""
        controls = controls or self.controls
        if isinstance(value, str):
            if not value.isascii() and re.search("[\ud800-\udfff]", value):
                raise BadRecord("it holds half of a surrogate pair, which is not text")
            if controls.search(value):
                notes.add("a control token's spelling was kept as text (--split_special_tokens false makes it one)")
                return controls.sub(lambda m: m[0][0] + ESCAPE + m[0][1:], value)
        elif isinstance(value, list):
            return [self.escape(item, notes, controls) for item in value]
        elif isinstance(value, dict):
            return {self.escape(k, notes, controls): self.escape(item, notes, controls) for k, item in value.items()}
        return value

    def _inline_thought(self, text: str) -> re.Match[str] | None:
        opened = "think>" in self.source and "</think>" in text
        return _THINKING.fullmatch(text) or (_OPENED_THINKING.fullmatch(text) if opened else None)

    def _prepare_reply(self, original: Message, notes: set[str]) -> Message:
        """A reply's own control tokens stay tokens, and so do the tags around its reasoning."""
        own = functools.partial(self.escape, notes=notes, controls=self._controls_in_replies)
        written = ("content", "reasoning_content")
        message = {key: self.escape(value, notes) for key, value in original.items() if key not in written}
        if "reasoning_content" in original:
            message["reasoning_content"] = own(original["reasoning_content"])
        inline = self._inline_thought(original["content"])
        thought, answer = own([inline[1], inline[2]] if inline else ["", original["content"]])
        end = self._stops[1]
        if end in self.encoder.added and answer.rstrip().endswith(end):  # the template will add it again
            answer = answer.rstrip().removesuffix(end)
        if inline and self._reads_reasoning and "reasoning_content" not in message:
            return message | {"reasoning_content": thought.strip("\n"), "content": answer.lstrip("\n")}
        return message | {"content": f"<think>{thought}</think>{answer}" if inline else answer}

    def _prepare(self, chat: Chat, source_limit: int | None, notes: set[str]) -> tuple[list[Message], Tools]:
        if (end := self._stops[1]) not in self.encoder.added:
            notes.add(
                f"replies end in {end}, which is not one token, so generation can't stop there; see --added_tokens"
            )
        messages = []
        for original in chat.messages:
            if original["role"] == "assistant":
                messages.append(self._prepare_reply(original, notes))
                continue
            message = {key: self.escape(value, notes) for key, value in original.items()}
            if "input_at" in message:
                message["input_at"] = len(self.escape(original["content"][: original["input_at"]], notes))
            if source_limit and message["role"] == "user":
                short = self.encoder.shorten(message["content"], source_limit)
                if short != message["content"]:
                    message["content"] = short
                    notes.add("a prompt was cut to --max_source_length")
            messages.append(message)
        tools = self.escape(chat.tools, notes)
        if self.as_text and _has_tools(messages, tools):
            notes.add(_NO_PLACE_FOR_TOOLS)
        elif tools and not self._lists_tools:
            notes.add("the template leaves out the list of tools")
        if named := [message for message in messages if "name" in message]:
            called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", [])}
            if any(m["name"] not in called and m["role"] not in self._named_roles for m in named):
                notes.add("unread key 'name' of a message: the template has no place for it")
        return messages, tools

    def prompt(self, chat: Chat, source_limit: int | None, notes: set[str]) -> str:
        """What the model is given, to write the next reply."""
        messages, tools = self._prepare(chat, source_limit, notes)
        text = self._render(messages, tools, prompt=True)
        _note_losses(messages, text, notes)
        return text

    def turns(self, chat: Chat, source_limit: int | None, notes: set[str]) -> list[tuple[str, list[Span]]]:
        """One text with all the replies; or several, if the template shows a reply differently once it is past."""
        messages, tools = self._prepare(chat, source_limit, notes)
        examples: list[tuple[str, list[Span]]] = []
        so_far = ""
        for i, message in enumerate(messages):
            if message["role"] != "assistant" or not message.get("weight", 1):
                continue
            if i == 0:
                notes.add("a reply that opens its conversation has no prompt, and is not supervised")
                continue
            prompt, reply, trailer = self._turn(messages[: i + 1], tools, notes)
            spans = examples.pop()[1] if examples and prompt.startswith(so_far) else []
            so_far, history = prompt + reply, messages[:i]
            examples.append((so_far + trailer, [*spans, (len(prompt), len(so_far))]))
        if examples:
            _note_losses(history, prompt, notes)
            if len(history) + 1 < len(messages):
                notes.add("messages after the last supervised reply were left out")
        if len(examples) > 1:
            notes.add("the template rewrites earlier turns, so each reply is trained on what it would see at inference")
        return examples

    def whole(self, chat: Chat, source_limit: int | None, notes: set[str]) -> str:
        """The conversation as one text, for training on all of it."""
        messages, tools = self._prepare(chat, source_limit, notes)
        ends_in_reply = len(messages) > 1 and messages[-1]["role"] == "assistant"
        text = "".join(self._turn(messages, tools, notes)) if ends_in_reply else self._render(messages, tools)
        _note_losses(messages, text, notes)
        return text

    def _turn(self, messages: list[Message], tools: Tools, notes: set[str]) -> tuple[str, str, str]:
        """The last message's prompt, its text through its end token, and what the template puts after that."""
        *history, message = messages
        prompt, whole = self._render(history, tools, prompt=True), self._render(messages, tools)
        thought, answer = _thought_and_answer(message)
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
        else:
            prompt, reply = self._realign(prompt, messages, tools, thought, notes)
        openers, closer = self._thought_marks
        if prompt.rstrip().endswith(openers) and closer.strip() not in reply:  # DeepSeek-R1 opens, and never closes
            reply = thought + (closer.rstrip() if reply[:1].isspace() else closer) + reply
        if thought and reply.lstrip().startswith("<think>") and prompt.rstrip().endswith("</think>"):
            prompt = re.sub(r"(<think>\s*)?</think>\s*$", "", prompt)
            notes.add(_THINKING_OFF)
        _, trailer, added = self._ending
        trailer = trailer if reply.endswith(trailer) else ""
        reply = reply.removesuffix(trailer)
        if added:
            reply, trailer = reply + ((self._call_ending or added) if "tool_calls" in message else added), ""

        calls = [call["function"]["name"] for call in message.get("tool_calls", [])]
        if not all(_shows(reply, name) for name in calls) or (
            len(calls) > 1 and reply.count(calls[0]) < calls.count(calls[0])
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
            raise BadRecord("the chat template leaves out the message before a reply, so the reply can't be placed")
        shared = len(self._shared(asked, answered))
        opening, reply = asked[shared:], answered[shared:]  # opening: what only inference has, such as <think>
        opens_reasoning = opening.strip() in self._thought_marks[0]
        if thought and opening.strip() and not opens_reasoning and _shows(reply, thought):
            notes.add(_THINKING_OFF)
            return prompt.removesuffix(opening), reply
        return prompt, reply

    # Reading what a model wrote.

    def reply(self, chat: Chat, notes: set[str]) -> str:
        """The last message as a model would write it, without the token that stops it."""
        messages, tools = self._prepare(chat, None, notes)
        text = self._turn(messages, tools, notes)[1]
        return next((text.removesuffix(stop) for stop in self._stops if text.endswith(stop)), text)

    def _probe_reply(self, message: Message) -> str:
        tools = _TOOLS if self.needs_tools or "tool_calls" in message else []
        with contextlib.suppress(BadRecord):
            return self.reply(Chat([_ASK, message], tools), set())
        return ""

    @functools.cached_property
    def _hidden_ids(self) -> set[int]:
        """The special tokens that are no part of a reply's markup."""
        replies = " ".join(map(self._probe_reply, [_REPLY, _REASONED, _CALLS]))
        markup = {*self.spelled.findall(replies), *self._own_tokens, "<think>", "</think>"}
        shown = markup if self.encoder.tokenizer.chat_template else set()  # as decoding.decode has it
        hidden = {self.encoder.added[token] for token in self.encoder.special - shown}
        return hidden & self._working_tool_use._hidden_ids if self._working_tool_use else hidden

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
        return re.compile(pattern if found and self.spelled.search(closer) else "(?!)", re.DOTALL), lead.strip(), tail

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


def _has_tools(messages: list[Message], tools: Tools) -> bool:
    return bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _with_aliases(message: Message) -> Message:
    """Templates differ in what they call the reasoning."""
    if "reasoning_content" not in message:
        return message
    return message | dict.fromkeys(["thinking", "reasoning"], message["reasoning_content"])


def _thought_and_answer(message: Message) -> tuple[str, str]:
    inline = _THINKING.fullmatch(message["content"]) if message["role"] == "assistant" else None
    return (inline[1].strip(), inline[2]) if inline else (message.get("reasoning_content", ""), message["content"])


def _shows(text: str, part: str) -> bool:
    """Trimming it, or quoting it as JSON, is the template's right."""
    return part.strip() in text or _json(part.strip())[1:-1] in text


def _note_losses(messages: list[Message], text: str, notes: set[str]) -> None:
    for message in messages:
        thought, answer = _thought_and_answer(message)
        if "input_at" not in message and not _shows(text, answer):
            notes.add(f"the template leaves out or rewrites {message['role']} messages")
        if not _shows(text, thought):
            notes.add("the template leaves out earlier reasoning")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
