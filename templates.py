"""A conversation to text, with the spans of its replies, under any chat template as it is.

A reply is what the template adds to the prompt that the model would get at inference. So no text is ever searched
for, and no generation markers are needed. What a template can do is learnt by rendering a few probes.
"""

import contextlib
import datetime
import functools
import itertools
import json
import re
from pathlib import Path
from typing import Any

from cli import UserError, nearest
from records import BadRecord
from shapes import Chat, Message
from tokenizing import ESCAPE, Encoder, Span

__all__ = ["Template", "template_source"]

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
    "tulu": r"""START{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content }}
{%- if m.role == 'assistant' %}END{% endif %}
{{ '' if loop.last and m.role == 'assistant' and not add_generation_prompt else '\n' }}
{%- endfor %}{{ '<|assistant|>\n' if add_generation_prompt else '' }}""",
    "none": r"""START{% for m in messages %}{{ m.content }}
{%- if m.role == 'assistant' %}END{% elif m.role == 'system' %}{{ '\n\n' }}{% endif %}{% endfor %}""",
}
_THINKING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_THINKING_OFF = "the template's generation prompt switches reasoning off, but replies are trained with theirs"
_ASK, _REPLY, _AGAIN = ({"role": r, "content": c} for r, c in [("user", "QQ1"), ("assistant", "QQ2"), ("user", "QQ3")])
_CALL = {"id": "call00001", "type": "function", "function": {"name": "QQ4", "arguments": {"key": "QQ5"}}}
_CALLS = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "QQ6", "tool_call_id": "call00001", "name": "QQ4"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "QQ4", "description": "QQ9", "parameters": _PARAMETERS}}]


def template_source(name: str, encoder: Encoder) -> str:
    """The Jinja text that --template stands for."""
    own = encoder.tokenizer.chat_template
    if name == "auto" and own:
        return own if isinstance(own, str) else own.get("default") or next(iter(own.values()))
    if name in ("auto", *_BUILT_IN):
        tokens = encoder.tokenizer.convert_ids_to_tokens
        edges = {"START": "".join(tokens(encoder.start)), "END": tokens(encoder.end)}
        source = _BUILT_IN.get(name, _BUILT_IN["alpaca"])
        return re.sub("START|END", lambda m: "{{ " + json.dumps(edges[m[0]], ensure_ascii=False) + " }}", source)
    try:
        return Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        hint = nearest(name, ["auto", *_BUILT_IN])
        raise UserError(f"--template takes auto, alpaca, tulu, none or a Jinja file, not {name}.{hint}") from error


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
        used = {token for token in [*encoder.added, "<think>", "</think>"] if token in source and token.strip()}
        controls = sorted((token for token in encoder.special | used if len(token) > 1), key=len, reverse=True)
        spelled = "|".join(map(re.escape, controls)) or "(?!)"
        self.controls = re.compile(spelled if escape else "(?!)")
        self.atom = re.compile(spelled + r"|<[^<>\s]+>|.", re.DOTALL)  # markup is compared whole
        self.as_parts = self.as_strings = False
        # Joined text must get the tokens of tokenizer(text). SentencePiece starts differently after a spelled BOS.
        self.start = encoder.start if source == template_source("none", encoder) else []
        self.start_text = "".join(encoder.tokenizer.convert_ids_to_tokens(self.start))

    def identity(self) -> str:
        """All that decides its texts, for a cache's key."""
        return self.clock + self.source

    # What the template does, found by probing it. All is lazy, since plain text needs none of it.

    @functools.cached_property
    def _ending(self) -> tuple[str, str, str]:
        """What ends a reply, what the template puts after that, and an end token to add if it has none."""
        self.as_parts = "QQ2" not in self._probe([_ASK, _REPLY])
        if "QQ2" not in self._probe([_ASK, _REPLY]) or "QQ1" not in self._probe([_ASK], prompt=True):
            self.as_parts, cause = False, "it leaves out the text of messages"
            try:
                self._render([_ASK, _REPLY], [])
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
        return None

    @functools.cached_property
    def _reads_reasoning(self) -> bool:
        return "QQ7" in self._probe([_ASK, _REPLY | {"reasoning_content": "QQ7"}])

    @functools.cached_property
    def _lists_tools(self) -> bool:
        return "QQ9" in self._probe([_ASK], _TOOLS, prompt=True)

    def stop_token_ids(self) -> list[int]:
        ending, _, added = self._ending
        spellings = [added or self.atom.findall(ending)[-1], self._call_ending or ""]
        stops = [self.encoder.added[token] for token in spellings if token in self.encoder.added]
        return list(dict.fromkeys([self.encoder.end, *stops]))

    def _probe(self, messages: list[Message], tools: Any = (), prompt: bool = False) -> str:
        with contextlib.suppress(BadRecord):
            return self._render(messages, tools, prompt)
        return ""

    def _shared(self, left: str, right: str) -> str:
        pairs = zip(self.atom.findall(left), self.atom.findall(right), strict=False)
        return "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    # Rendering.

    def _render(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            options = {
                "tools": tools or None,
                "chat_template": self.clock + self.source,
                "add_generation_prompt": prompt,
            }
            text = render_jinja_template([[self._dialect(m) for m in messages]], **options, **self.variables)[0][0]
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRecord(f"the chat template refuses it ({' '.join(str(error).split())[:200]})") from None
        return text.removeprefix(self.start_text).replace(ascii(ESCAPE)[1:-1], ESCAPE)  # as tojson may have spelled it

    def _dialect(self, message: Message) -> Message:
        if "reasoning_content" in message:
            message = message | dict.fromkeys(["thinking", "reasoning"], message["reasoning_content"])
        if self.as_strings and "tool_calls" in message:
            calls = [(call, call["function"]) for call in message["tool_calls"]]
            calls = [c | {"function": f | {"arguments": _json(f["arguments"])}} for c, f in calls]
            message = message | {"tool_calls": calls}
        return message | {"content": [{"type": "text", "text": message["content"]}]} if self.as_parts else message

    def escape(self, value: Any, notes: set[str]) -> Any:
        """Break each control token's spelling, wherever in the value it is."""
        if isinstance(value, str):
            if not value.isascii() and re.search("[\ud800-\udfff]", value):
                raise BadRecord("it holds half of a surrogate pair, which is not text")
            if self.controls.search(value):
                notes.add("a control token's spelling was kept as text (--split_special_tokens false makes it one)")
                return self.controls.sub(lambda m: m[0][0] + ESCAPE + m[0][1:], value)
        elif isinstance(value, list):
            return [self.escape(item, notes) for item in value]
        elif isinstance(value, dict):
            return {self.escape(key, notes): self.escape(item, notes) for key, item in value.items()}
        return value

    def _prepare(self, chat: Chat, source_limit: int | None, notes: set[str]) -> tuple[list[Message], Any]:
        ending, _, added = self._ending
        if (end := added or self.atom.findall(ending)[-1]) not in self.encoder.added:
            notes.add(
                f"replies end in {end}, which is not one token, so generation can't stop there; see --added_tokens"
            )
        messages = []
        for original in chat.messages:
            inline = _THINKING.fullmatch(original["content"]) if original["role"] == "assistant" else None
            message = original | {"content": ""} if inline else original
            message = {key: self.escape(value, notes) for key, value in message.items()}
            if inline:
                thought, answer = self.escape([inline[1], inline[2]], notes)  # the tags themselves are meant
                message["content"] = f"<think>{thought}</think>{answer}"
                if self._reads_reasoning and "reasoning_content" not in message:
                    message |= {"reasoning_content": thought.strip("\n"), "content": answer.lstrip("\n")}
            if "input_at" in message:
                message["input_at"] = len(self.escape(original["content"][: original["input_at"]], notes))
            if source_limit and message["role"] == "user":
                short = self.encoder.shorten(message["content"], source_limit)
                if short != message["content"]:
                    message["content"] = short
                    notes.add("a prompt was cut to --max_source_length")
            messages.append(message)
        tools = self.escape(chat.tools, notes)
        if (tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)) and self._call_ending is None:
            notes.add("the template has no place for tools, so they, their calls and results are written as text")
            return _tools_as_text(messages, tools), []
        if tools and not self._lists_tools:
            notes.add("the template leaves out the list of tools")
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

    def _turn(self, messages: list[Message], tools: Any, notes: set[str]) -> tuple[str, str, str]:
        """The last message's prompt, its text through its end token, and what the template puts after that."""
        *history, message = messages
        prompt, whole = self._render(history, tools, prompt=True), self._render(messages, tools)
        thought, answer = _thought_and_answer(message)
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
        else:
            prompt, reply = self._realign(prompt, messages, tools, thought, notes)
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
        self, prompt: str, messages: list[Message], tools: Any, thought: str, notes: set[str]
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
        if thought and opening.strip() == "<think>" and "</think>" not in reply:  # DeepSeek-R1 drops all reasoning
            return prompt, f"{thought}\n</think>{reply if reply[:1].isspace() else chr(10) * 2 + reply}"
        if thought and opening.strip() and _shows(reply, thought):
            notes.add(_THINKING_OFF)
            return prompt.removesuffix(opening), reply
        return prompt, reply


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


def _tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """In the form that Hermes and Qwen use."""
    listing = "Tools that you may call:\n<tools>\n" + "\n".join(map(_json, tools)) + "\n</tools>\n\n" if tools else ""
    plain: list[Message] = []
    for before, message in itertools.pairwise([{"role": ""}, *messages]):
        role, content = message["role"], message["content"]
        calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
            content = f"{plain.pop()['content']}\n{content}" if before["role"] == "tool" else content
        elif role == "user":
            content, listing = listing + content, ""
        kept: Message = {key: message[key] for key in ("weight", "reasoning_content") if key in message}
        plain.append({"role": role, "content": "\n".join(filter(None, [content, *calls])), **kept})
    return plain


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
