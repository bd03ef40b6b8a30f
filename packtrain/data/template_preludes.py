"""Preludes: Jinja that goes before a template, to rewrite messages that it can't take as they are.

They are not Python, so that they can be saved with the template, and apply_chat_template then gives
the trained tokens. They keep to the Jinja that llama.cpp has too.

These texts are saved with models and hashed into caches' keys, so their long lines stay unbroken.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from packtrain.console import UserError
from packtrain.data.chat_formats import IMAGE_PLACE, REASONING, Message

Tools = Sequence[dict[str, Any]]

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
""".replace("MESSAGE", _replace("m", "content", "adapted.text", REASONING))

# The list of tools as text, for a template that has a form only for their calls and results.
_TOOL_LIST_AS_TEXT = r"""{% set adapted = namespace(messages=[], unlisted=tools, text='') %}
{% for m in messages %}
  {% if m.role == 'user' and adapted.unlisted %}
    {% for tool in adapted.unlisted %}
      {% set adapted.text = adapted.text + tool | tojson + '\n' %}
    {% endfor %}
    {% set m = {'role': 'user', 'content': 'Tools that you may call:\n<tools>\n' + adapted.text + '</tools>\n\n' + m.content} %}
    {% set adapted.unlisted = none %}
  {% endif %}
  {% set adapted.messages = adapted.messages + [m] %}
{% endfor %}
{% set messages = adapted.messages %}
"""  # noqa: E501

# System messages as the start of the user's next message. With OPENS, those that open the chat are
# joined into one system message instead.
_SYSTEM_AS_TEXT = r"""{% set adapted = namespace(messages=[], system=[], opens=OPENS) %}
{% for m in messages %}
  {% if m.role == 'system' %}
    {% set adapted.system = adapted.system + [m.content] %}
  {% else %}
    {% if adapted.system and adapted.opens %}
      {% set adapted.messages = [{'role': 'system', 'content': adapted.system | join('\n\n')}] %}
      {% set adapted.system = [] %}
    {% elif adapted.system and m.role == 'user' %}
      {% set m = {'role': 'user', 'content': (adapted.system + [m.content]) | join('\n\n')} %}
      {% set adapted.system = [] %}
    {% endif %}
    {% set adapted.opens = false %}
    {% set adapted.messages = adapted.messages + [m] %}
  {% endif %}
{% endfor %}
{% if adapted.system %}
  {% set adapted.messages = adapted.messages + [{'role': 'user', 'content': adapted.system | join('\n\n')}] %}
{% endif %}
{% set messages = adapted.messages %}
"""  # noqa: E501

# The preludes above work on text. So before them, parts are joined, with a noncharacter for each
# image; and after them, such a text is made parts again.
_IMAGES_AS_TEXT = r"""{% set adapted = namespace(messages=[], joined='') %}
{% for m in messages %}
  {% if m.content and m.content is not string %}
    {% set adapted.joined = '' %}
    {% for part in m.content %}
      {% set adapted.joined = adapted.joined + (part.text if part.type == 'text' else 'PLACE') %}
    {% endfor %}
    MESSAGE
  {% endif %}
  {% set adapted.messages = adapted.messages + [m] %}
{% endfor %}
{% set messages = adapted.messages %}
""".replace("PLACE", IMAGE_PLACE).replace("MESSAGE", _replace("m", "content", "adapted.joined"))

_IMAGES_AS_PARTS = r"""{% set adapted = namespace(messages=[], parts=[]) %}
{% for m in messages %}
  {% if m.content and 'PLACE' in m.content %}
    {% set adapted.parts = [] %}
    {% for text in m.content.split('PLACE') %}
      {% set adapted.parts = adapted.parts + ([] if loop.first else [{'type': 'image'}]) %}
      {% set adapted.parts = adapted.parts + ([{'type': 'text', 'text': text}] if text else []) %}
    {% endfor %}
    MESSAGE
  {% endif %}
  {% set adapted.messages = adapted.messages + [m] %}
{% endfor %}
{% set messages = adapted.messages %}
""".replace("PLACE", IMAGE_PLACE).replace("MESSAGE", _replace("m", "content", "adapted.parts"))


class Prelude(NamedTuple):
    """A rewriting of messages, which template_probes.Traits switches on for a template."""

    jinja: str
    # Whether a chat has what it rewrites. If not, it would change nothing, and is left out.
    applies: Callable[[list[Message], Tools], bool] = lambda messages, tools: True
    note: str = ""  # what is said of such a chat; without one, it is always saved


def _has_tools(messages: list[Message], tools: Tools) -> bool:
    if tools:
        return True
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _has_reasoning(messages: list[Message], tools: Tools) -> bool:
    return any(message.get("reasoning_content") for message in messages)


def _has_system(messages: list[Message], tools: Tools) -> bool:
    return any(message["role"] == "system" for message in messages)


SYSTEM_AS_TEXT = Prelude(
    _SYSTEM_AS_TEXT.replace("OPENS", "false"),
    _has_system,
    "the template has no place for a system message, so it opens the user's next one",
)
LATER_SYSTEM_AS_TEXT = Prelude(
    _SYSTEM_AS_TEXT.replace("OPENS", "true"),
    lambda messages, tools: _has_system(messages[1:], tools),
    "the template has a place for one system message, so others join it or the user's next message",
)
TOOL_LIST_AS_TEXT = Prelude(
    _TOOL_LIST_AS_TEXT,
    lambda messages, tools: bool(tools),
    "the template has no place for the list of tools, so it is written as text",
)
TOOLS_AS_TEXT = Prelude(
    _TOOLS_AS_TEXT,
    _has_tools,
    "the template has no place for tools, so they, their calls and results are written as text",
)
REASONING_AS_TEXT = Prelude(
    _REASONING_AS_TEXT,
    _has_reasoning,
    "the template has no place for reasoning, so it is written as text, in <think> tags",
)
ARGUMENTS_AS_STRINGS = Prelude(_ARGUMENTS_AS_STRINGS)
CONTENT_AS_PARTS = Prelude(_CONTENT_AS_PARTS)
_AROUND_TEXT = (Prelude(_IMAGES_AS_TEXT), Prelude(_IMAGES_AS_PARTS))

# In the order in which they run. Reasoning comes after tools, so that it goes before the calls.
_IN_ORDER = (
    _AROUND_TEXT[0],
    SYSTEM_AS_TEXT,
    LATER_SYSTEM_AS_TEXT,
    TOOL_LIST_AS_TEXT,
    TOOLS_AS_TEXT,
    REASONING_AS_TEXT,
    _AROUND_TEXT[1],
    ARGUMENTS_AS_STRINGS,
    CONTENT_AS_PARTS,
)
# Any version of one of them. The group is its first line, which names it, and so never changes.
_SAVED_PRELUDE = re.compile(
    r"(\{% set adapted = namespace\(.*?\n).*?"
    r"\{% set messages = adapted.messages %\}\n(?:\{% set tools = none %\}\n)?",
    re.DOTALL,
)
_NO_SYSTEM = "{% if messages and messages[0].role != 'system' %}"


def as_jinja(preludes: Collection[Prelude]) -> str:
    """The text of these preludes, in their order."""
    return "".join(prelude.jinja for prelude in _IN_ORDER if prelude in preludes)


def keeping_images(preludes: list[Prelude]) -> list[Prelude]:
    """These preludes, and those that carry images through any of them that rewrites text."""
    rewrites_text = any(prelude.note for prelude in preludes)
    return [*preludes, *_AROUND_TEXT] if rewrites_text else preludes


def default_system(text: str | None) -> str:
    """A line of Jinja that gives this system message to a chat with none. It goes first."""
    if not text:
        return ""
    message = _literal({"role": "system", "content": text})
    return f"{_NO_SYSTEM}{{% set messages = [{message}] + messages %}}{{% endif %}}\n"


def without_default_system(template: str) -> str:
    """A template without the lines that default_system() put before it."""
    while template.startswith(_NO_SYSTEM):
        template = template.partition("\n")[2]
    return template


def merge_templates(first: str, second: str) -> str | None:
    """One template with the preludes of both, or None if they differ in more than those."""
    system, first_preludes, source = _split_preludes(first)
    second_system, second_preludes, second_source = _split_preludes(second)
    if (system, source) != (second_system, second_source):
        return None
    return system + as_jinja(first_preludes + second_preludes) + source


def _split_preludes(template: str) -> tuple[str, list[Prelude], str]:
    """A template's line for a default system message, its preludes, and the rest of it."""
    whole = template
    template = without_default_system(whole)
    system = whole.removesuffix(template)
    preludes = []
    while match := _SAVED_PRELUDE.match(template):
        named = [prelude for prelude in _IN_ORDER if prelude.jinja.startswith(match[1])]
        if not named:
            break
        preludes += named
        template = template[match.end() :]
    return system, preludes, template


def variable_defaults(variables: Mapping[str, object]) -> str:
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
