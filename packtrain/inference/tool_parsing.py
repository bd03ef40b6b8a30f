"""Reading the tool calls in a reply, in any of the forms that chat templates write.

There are three forms: a name in markup that is followed by its arguments, Python code, and JSON
objects that hold both the name and the arguments.
"""

import ast
import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import TypedDict

# A call's name in markup, as in Qwen 3.5, GLM, Gemma 4, Mistral, gpt-oss and DeepSeek.
_NAME_IN_MARKUP = re.compile(
    r'(?:<function=|invoke name="|<tool_call>|<\|tool_call>call:|\[TOOL_CALLS\]|to=functions\.'
    r"|<.tool▁call▁begin.>(?:function<.tool▁sep.>)?)([\w.-]+)"
)
# One argument in tags of its own: its name, and its value.
_TAGGED_ARGUMENT = re.compile(
    r'(?:parameter=|parameter name="|<arg_key>)([^"<>]+).*?>(?:\s*<arg_value>)?\n?(.*?)\n?'
    r"</[^<>]*(?:parameter|arg_value)>",
    re.DOTALL,
)
_PYTHON_CODE = re.compile(
    r"(?:<function_calls>|<\|tool_call_start\|>)(.*?)(?:</function_calls>|<\|tool_call_end|$)",
    re.DOTALL,
)
_OBJECT_START = re.compile(r'\{\s*["}]')
_JSON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_PARSING_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)

_Candidate = tuple[object, object]  # a name and arguments, whose types are not checked yet


class ToolCall(TypedDict):
    """A call, as a message's `tool_calls` has it under "function"."""

    name: str
    arguments: dict[str, object]


def tool_calls(text: str) -> list[ToolCall]:
    """The calls in a reply. One that is malformed is left out."""
    candidates = _calls_in_markup(text) or _calls_in_python(text) or _calls_in_json(text)
    calls = []
    for name, arguments in candidates:
        if isinstance(name, str) and isinstance(arguments, dict):
            calls.append(ToolCall(name=name, arguments=arguments))
    return calls


def call_digests(text: str) -> list[str]:
    """A hash of each call in a reply, so that replies can be compared by their calls' values.

    The order of calls and of keys makes no difference, and 2.0 is 2.
    """

    def as_ratio(number: Decimal) -> dict[str, str]:
        return {"": str(number.as_integer_ratio())}

    calls = json.loads(json.dumps(tool_calls(text)), parse_int=Decimal, parse_float=Decimal)
    canonical = [json.dumps(call, sort_keys=True, default=as_ratio) for call in calls]
    return sorted(hashlib.sha256(call.encode()).hexdigest() for call in canonical)


def _calls_in_markup(text: str) -> list[_Candidate]:
    parts = _NAME_IN_MARKUP.split(text)[1:]  # a name, the text after it, the next name, and so on
    return list(zip(parts[::2], map(_arguments_after_name, parts[1::2]), strict=True))


def _arguments_after_name(text: str) -> dict[str, object] | None:
    """The arguments in the text that follows a call's name: tags, or one object."""
    tagged = _TAGGED_ARGUMENT.findall(text)
    if tagged or "{" not in text:
        return {name: _value(value) for name, value in tagged}
    has_quoted_keys = re.match(r'[^{]*\{\s*"', text)
    if not has_quoted_keys:
        text = _gemma_to_json(text)
    return next(_json_objects(text), None)


def _gemma_to_json(text: str) -> str:
    """Gemma writes an object's keys bare, and has a special token for a quotation mark."""
    parts = []
    for index, part in enumerate(text.split('<|"|>')):
        is_string = index % 2 == 1
        parts.append(json.dumps(part) if is_string else re.sub(r"([^\s,:{]+):", r'"\1":', part))
    return "".join(parts)


def _calls_in_python(text: str) -> list[_Candidate]:
    """Calls such as f(a=1). One with positional arguments is left out."""
    code = _PYTHON_CODE.search(text)
    if not code:
        return []
    candidates: list[_Candidate] = []
    try:
        nodes = list(ast.walk(ast.parse(code[1].strip())))
        for node in nodes:
            if isinstance(node, ast.Name):  # some templates write the values as JSON
                node.id = _JSON_CONSTANTS.get(node.id, node.id)
        for node in nodes:
            if isinstance(node, ast.Call) and not node.args:
                arguments = {item.arg: _value(ast.unparse(item.value)) for item in node.keywords}
                candidates.append((ast.unparse(node.func), arguments))
    except _PARSING_ERRORS:
        return []
    return candidates


def _calls_in_json(text: str) -> list[_Candidate]:
    candidates: list[_Candidate] = []
    for found in _json_objects(text):
        function = found.get("function")
        call = function if isinstance(function, dict) else found
        keys = [key for key in ("arguments", "parameters", "args") if key in call]
        arguments = call[keys[0]] if keys else None
        if isinstance(arguments, str):
            arguments = _value(arguments)
        candidates.append((call.get("name", call.get("tool_name")), arguments))
    return candidates


def _json_objects(text: str) -> Iterator[dict[str, object]]:
    """The JSON objects in a text, up to the first that is broken."""
    decoder = json.JSONDecoder(strict=False)
    end = 0
    with contextlib.suppress(*_PARSING_ERRORS):
        while match := _OBJECT_START.search(text, end):
            value, end = decoder.raw_decode(text, match.start())
            yield value


def _value(text: str) -> object:
    """What a text holds as JSON or as a Python literal, in JSON's types; or else the text."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(*_PARSING_ERRORS):
            return json.loads(json.dumps(parse(text)))
    return text
