"""The Jinja side of chat templates: the built-in ones, the preludes, and rendering.

A prelude is Jinja that goes before a template, and rewrites the messages for a template that can't
take them as they are. It is not Python, so that it can be saved with the template, and
apply_chat_template then gives the trained tokens. It keeps to the Jinja that llama.cpp has too.

These texts are saved with models and hashed into caches' keys, so their long lines stay unbroken.
"""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from packtrain.console import UserError
from packtrain.data.chat_formats import Message
from packtrain.data.records import BadRecord
from packtrain.data.span_encoder import ESCAPE, Encoder

Tools = Sequence[dict[str, Any]]

# START and END become the tokens that the tokenizer puts around a text.
BUILT_IN = {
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
{%- endif %}{% endfor %}""",  # noqa: E501
    "chatml": r"""START{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}""",  # noqa: E501
    "tulu": r"""START{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content }}
{%- if m.role == 'assistant' %}END{% endif %}
{{ '' if loop.last and m.role == 'assistant' and not add_generation_prompt else '\n' }}
{%- endfor %}{{ '<|assistant|>\n' if add_generation_prompt else '' }}""",
    "none": r"""START{% for m in messages %}{{ m.content }}
{%- if m.role == 'assistant' %}END{% elif m.role == 'system' %}{{ '\n\n' }}{% endif %}{% endfor %}""",  # noqa: E501
}

# Our key for a reply's reasoning, and what other templates call it.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The keys that llama.cpp gives a message, a tool call and its function, by the preludes' names.
_KEYS_IN_LLAMA_CPP = {
    "m": ("role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id"),
    "call": ("id", "type", "function"),
    "function": ("name", "arguments"),
}


def _replace(name: str, key: str, value: str, without: Sequence[str] = ()) -> str:
    """Jinja that sets `name` to a copy of itself, with `value` at `key`, and `without` some keys.

    llama.cpp has no dict(), and transformers can't set a dictionary's key, so each has its branch.
    """
    items = name
    if without:
        items = f"{name}.items() | rejectattr('0', 'in', {list(without)}) | list"
    tags = [
        "if dict is defined",
        f"set {name} = dict({items}, {key}={value})",
        "else",
        f"set copy = {{'{key}': {value}}}",
    ]
    for kept in _KEYS_IN_LLAMA_CPP[name]:
        if kept != key and kept not in without:
            tags += [f"if '{kept}' in {name}", f"set copy.{kept} = {name}.{kept}", "endif"]
    tags += [f"set {name} = copy", "endif"]
    return "".join("{% " + tag + " %}" for tag in tags)


# Content as a list of parts, as multimodal templates want it.
_CONTENT_AS_PARTS = """{% set adapted = namespace(messages=[]) %}
{% for m in messages %}
  {% set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}
  MESSAGE
  {% set adapted.messages = adapted.messages + [m] %}
{% endfor %}
{% set messages = adapted.messages %}
""".replace("MESSAGE", _replace("m", "content", "parts"))

# The arguments of tool calls as JSON text.
_ARGUMENTS_AS_STRINGS = (
    """{% set adapted = namespace(messages=[], calls=[]) %}
{% for m in messages %}
  {% set adapted.calls = [] %}
  {% for call in m.tool_calls or [] %}
    {% set function = call.function %}
    {% set text = function.arguments if function.arguments is string else function.arguments | tojson %}
    FUNCTION
    CALL
    {% set adapted.calls = adapted.calls + [call] %}
  {% endfor %}
  {% if adapted.calls %}
    MESSAGE
  {% endif %}
  {% set adapted.messages = adapted.messages + [m] %}
{% endfor %}
{% set messages = adapted.messages %}
""".replace("FUNCTION", _replace("function", "arguments", "text"))  # noqa: E501
    .replace("CALL", _replace("call", "function", "function"))
    .replace("MESSAGE", _replace("m", "tool_calls", "adapted.calls"))
)

# Tools, their calls and their results as text, in the form that Hermes and Qwen use.
_TOOLS_AS_TEXT = r"""{% set adapted = namespace(messages=[], tools=tools, text='') %}
{% for m in messages %}
  {% set adapted.text = m.content or '' %}
  {% if m.role == 'user' and adapted.tools %}
    {% set listing = namespace(text='') %}
    {% for tool in adapted.tools %}
      {% set listing.text = listing.text + tool | tojson + '\n' %}
    {% endfor %}
    {% set adapted.text = 'Tools that you may call:\n<tools>\n' + listing.text + '</tools>\n\n' + adapted.text %}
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
    MESSAGE
  {% endif %}
  {% set adapted.messages = adapted.messages + [m] %}
{% endfor %}
{% set messages = adapted.messages %}
{% set tools = none %}
""".replace("MESSAGE", _replace("m", "content", "adapted.text", ["tool_calls"]))  # noqa: E501
TOOL_TAGS = " ".join(re.findall(r"</?tool\w+>", _TOOLS_AS_TEXT))

# A reply's reasoning as text before its content, in the form that DeepSeek and Qwen use.
_REASONING_AS_TEXT = r"""{% set adapted = namespace(messages=[], text='') %}
{% for m in messages %}
  {% if m.role == 'assistant' and m.reasoning_content %}
    {% set thought = '<think>\n' + m.reasoning_content.strip('\n') + '\n</think>\n\n' %}
    {% set adapted.text = thought + (m.content or '') %}
    MESSAGE
  {% endif %}
  {% set adapted.messages = adapted.messages + [m] %}
{% endfor %}
{% set messages = adapted.messages %}
""".replace("MESSAGE", _replace("m", "content", "adapted.text", _REASONING_KEYS))

# In the order in which they run. Reasoning comes after tools, so that it goes before the calls.
_PRELUDES = (_TOOLS_AS_TEXT, _REASONING_AS_TEXT, _ARGUMENTS_AS_STRINGS, _CONTENT_AS_PARTS)
# Any version of one of them. The group is its first line, which names it, and so never changes.
_SAVED_PRELUDE = re.compile(
    r"(\{% set adapted = namespace\(.*?\n).*?"
    r"\{% set messages = adapted.messages %\}\n(?:\{% set tools = none %\}\n)?",
    re.DOTALL,
)

_ESCAPE_IN_JSON = ascii(ESCAPE)[1:-1]  # as the tojson filter may spell it


def built_in_source(name: str, encoder: Encoder) -> str:
    """A built-in template's Jinja, with this tokenizer's start and end tokens."""
    spell = encoder.tokenizer.convert_ids_to_tokens
    tokens = {"START": "".join(spell(encoder.start)), "END": spell(encoder.end)}

    def as_jinja(match: re.Match[str]) -> str:
        return "{{ " + json.dumps(tokens[match[0]], ensure_ascii=False) + " }}"

    return re.sub("START|END", as_jinja, BUILT_IN[name])


def merge_templates(first: str, second: str) -> str | None:
    """One template with the preludes of both, or None if they differ in more than those."""
    first_names, source = _split_preludes(first)
    second_names, second_source = _split_preludes(second)
    if source != second_source:
        return None
    names = (*first_names, *second_names)
    return "".join(prelude for prelude in _PRELUDES if prelude.startswith(names)) + source


def _split_preludes(template: str) -> tuple[list[str], str]:
    """The first line of each prelude that a template starts with, and the rest of it."""
    names = []
    while match := _SAVED_PRELUDE.match(template):
        if not any(prelude.startswith(match[1]) for prelude in _PRELUDES):
            break
        names.append(match[1])
        template = template[match.end() :]
    return names, template


class Renderer:
    """Renders messages with a template, after the preludes that probing shows it to need.

    `variables` are values for the template's own variables, such as enable_thinking.
    """

    def __init__(
        self,
        source: str,
        encoder: Encoder,
        start: list[int],
        date: str | None,
        variables: Mapping[str, object] = {},
    ) -> None:
        self.source = source
        self.defaults = _defaults(variables)
        self.clock = _stopped_clock(date) if "strftime_now" in source else ""
        self.variables = encoder.tokenizer.special_tokens_map  # transformers passes these to all
        # The caller adds the tokens `start` as ids, so their spelling is removed from each text.
        self.start_text = "".join(encoder.tokenizer.convert_ids_to_tokens(start))
        # The preludes that it needs. template_probes.Traits sets these.
        self.content_as_parts = False
        self.arguments_as_strings = False
        self.tools_as_text = False
        self.reasoning_as_text = False

    def prelude(self, tools_as_text: bool, reasoning_as_text: bool = False) -> str:
        """The Jinja to put before the template."""
        prelude = ""
        if tools_as_text:
            prelude += _TOOLS_AS_TEXT
        if reasoning_as_text:
            prelude += _REASONING_AS_TEXT
        if self.arguments_as_strings:
            prelude += _ARGUMENTS_AS_STRINGS
        if self.content_as_parts:
            prelude += _CONTENT_AS_PARTS
        return prelude + self.defaults

    def writes_tools_as_text(self, messages: list[Message], tools: Tools) -> bool:
        """Whether this chat has tools, calls or results, and the template has no place for them."""
        if not self.tools_as_text:
            return False
        if tools:
            return True
        return any(message["role"] == "tool" or "tool_calls" in message for message in messages)

    def writes_reasoning_as_text(self, messages: list[Message]) -> bool:
        """Whether this chat has reasoning, and the template has no place for it."""
        if not self.reasoning_as_text:
            return False
        return any(message.get("reasoning_content") for message in messages)

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        """The text of these messages; with `prompt`, followed by the generation prompt."""
        from transformers.utils.chat_template_utils import render_jinja_template

        prelude = self.prelude(
            self.writes_tools_as_text(messages, tools), self.writes_reasoning_as_text(messages)
        )
        chat = [_with_all_reasoning_keys(message) for message in messages]
        try:
            texts, _ = render_jinja_template(
                [chat],
                tools=tools or None,
                chat_template=self.clock + prelude + self.source,
                add_generation_prompt=prompt,
                **self.variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split())[:200]
            raise BadRecord(f"the chat template refuses it ({cause})") from None
        return texts[0].removeprefix(self.start_text).replace(_ESCAPE_IN_JSON, ESCAPE)


def _with_all_reasoning_keys(message: Message) -> Message:
    if "reasoning_content" not in message:
        return message
    return message | dict.fromkeys(_REASONING_KEYS, message["reasoning_content"])


def _defaults(variables: Mapping[str, object]) -> str:
    """Jinja that sets each of these variables, unless the template's caller has defined it."""
    lines = []
    for name, value in sorted(variables.items()):
        if not (name.isascii() and name.isidentifier()):
            raise UserError(f"--chat_template_kwargs: {name!r} can't be the name of a variable.")
        is_unset = f"{name} is not defined"
        if name == "enable_thinking":
            # llama.cpp, which has no dict(), defines this one whether its caller did or not.
            is_unset += " or dict is not defined"
        lines.append(f"{{% if {is_unset} %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n")
    return "".join(lines)


def _literal(value: object) -> str:
    """A JSON value as Jinja, which spells null another way."""
    if value is None:
        return "none"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, dict):
        pairs = [f"{_literal(key)}: {_literal(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    return json.dumps(value, ensure_ascii=False)


def _stopped_clock(date: str | None) -> str:
    """Jinja that replaces transformers' strftime_now by one that gives the start of that day."""
    day = datetime.date.fromisoformat(date) if date else datetime.date.today()
    values = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdDeFGHIjmMpRSTuUVwWxXyYzZ"}
    values |= {"%-d": str(day.day), "%-m": str(day.month)}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
