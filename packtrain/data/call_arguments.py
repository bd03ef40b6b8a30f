"""The values of a tool call's arguments: reading them, and typing them by the tool's schema."""

import ast
import contextlib
import json
import re
import warnings

from packtrain.data.records import Json
from packtrain.data.template_jinja import Tools

# A piece of a literal, as Python and Gemma write one. LFM2 does not escape a quotation mark inside
# a string, so only one that comes before punctuation ends the string.
_PIECE = re.compile(
    r"""\s*(?:
        <\|"\|>(?P<verbatim>.*?)<\|"\|>
      | (?P<string>(?P<quote>['"])(?:\\.|[^\\])*?(?P=quote))(?=\s*[,:)\]}])
      | (?P<key>[^\s,:=(){}\[\]'"<]+)\s*[:=]
      | (?P<other>[\w.+-]+|[,:(){}\[\]])
    )""",
    re.DOTALL | re.VERBOSE,
)
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "{", ")": "}"}
_SCHEMA_TYPES: dict[type, tuple[str, ...]] = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


class Untyped(str):
    """An argument from between tags, where the string "12" and the number 12 look alike."""


def read_json(text: str, start: int) -> tuple[Json, int]:
    """The JSON value that starts there, and its end. Raises ValueError if there is none."""
    try:
        # Models write a long string with real line breaks.
        return json.JSONDecoder(strict=False).raw_decode(text, start)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_literal(text: str, start: int) -> tuple[Json, int]:
    """Like `read_json`, for a value in brackets in Python's or Gemma's spelling.

    Keyword arguments in parentheses give a dictionary.
    """
    pieces = []
    depth = 0
    while piece := _PIECE.match(text, start):
        start = piece.end()
        pieces.append(_piece_as_json(piece))
        depth += (pieces[-1] in ("{", "[")) - (pieces[-1] in ("}", "]"))
        if depth <= 0:
            return _whole_json(" ".join(pieces)), start
    raise ValueError("a bracket is not closed")


def _piece_as_json(piece: re.Match[str]) -> str:
    if piece["verbatim"] is not None:
        return json.dumps(piece["verbatim"])
    if piece["string"]:
        return json.dumps(_unquote(piece["string"]))
    if piece["key"]:
        return json.dumps(piece["key"]) + ":"
    return _AS_JSON.get(piece["other"], piece["other"])


def _unquote(string: str) -> str:
    """The text of a string in quotation marks. If its escapes make no sense, they are text too."""
    with contextlib.suppress(ValueError):
        return str(_whole_json(string))
    with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(string)
        if isinstance(value, str):
            return value
    return string[1:-1]


def _whole_json(text: str) -> Json:
    value, end = read_json(text, 0)
    if end < len(text):
        raise ValueError("there is text after the value")
    return value


def spelled_value(text: str) -> Json:
    """The value that a whole text spells, in JSON or as Python prints it; or else the text."""
    bare = text.strip()
    with contextlib.suppress(ValueError):
        return _whole_json(_AS_JSON.get(bare, bare))
    if bare.startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            value, end = read_literal(bare, 0)
            if end == len(bare):
                return value
    return str(text)


def typed(name: str, arguments: dict[str, Json], tools: Tools) -> dict[str, Json]:
    """The arguments of a call of that tool, with the types that its schema gives them."""
    properties: Json = None
    for tool in tools:
        function = tool.get("function", tool)
        if _entry(function, "name") == name:
            properties = _entry(_entry(function, "parameters"), "properties")
    return {key: _cast(value, _types(_entry(properties, key))) for key, value in arguments.items()}


def _entry(owner: Json, key: str) -> Json:
    """A part of a schema. Schemas come from users' data, so any part may be amiss."""
    return owner.get(key) if isinstance(owner, dict) else None


def _types(schema: Json) -> set[str]:
    """The names of the types that a parameter's schema allows. It is empty if that names none."""
    declared = _entry(schema, "type")
    types = set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    for choice in [*_items(schema, "anyOf"), *_items(schema, "oneOf")]:
        types |= _types(choice)
    if any(isinstance(value, str) for value in _items(schema, "enum")):
        types.add("string")
    types &= {"string", "integer", "number", "boolean", "array", "object", "null"}
    if types and _entry(schema, "nullable"):
        types.add("null")
    return types


def _items(schema: Json, key: str) -> list[Json]:
    items = _entry(schema, key)
    return items if isinstance(items, list) else []


def _cast(value: Json, types: set[str]) -> Json:
    """Turn a text into the value that it spells, if the schema allows that, as transformers does.

    A string in quotation marks stays one, unless the schema rules that out.
    """
    if not isinstance(value, str):
        return value
    if not isinstance(value, Untyped) and (not types or "string" in types):
        return value
    spelled = spelled_value(value)
    # With no schema to say so, 3.10 is not taken for a number, which would lose its last digit.
    if not types and isinstance(spelled, float) and json.dumps(spelled) != value.strip():
        return str(value)
    if not types or types.intersection(_SCHEMA_TYPES.get(type(spelled), ())):
        return spelled
    if "integer" in types and isinstance(spelled, float) and spelled.is_integer():
        return int(spelled)
    return str(value)
