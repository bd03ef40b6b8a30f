"""Any vendor's messages and tools, to the form that Hugging Face templates read. One reader, and tables of spellings.

The formats: OpenAI, ShareGPT, LLaMA-Factory, axolotl, Anthropic, Bedrock, Vertex Gemini and ms-swift.
"""

import dataclasses
import itertools
import re
from typing import Any

from packtrain.data.records import (
    BadRecord,
    Fields,
    Json,
    as_json,
    as_list,
    as_object,
    as_text,
    brief,
    column_key,
)

# role and content; perhaps weight, masked_spans, reasoning_content, tool_calls, tool_call_id, name
Message = dict[str, Any]

# Keys are compared in lower case, so toolUse is tooluse.
CHATS = ("messages", "conversations", "conversation", "contents")
SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_FILES = (*MEDIA, "image_url", "document", "inlinedata", "inline_data", "filedata", "file_data")
_ROLE = ("role", "from")
_CONTENT = ("content", "value", "text", "parts")
_REASONING = ("reasoning_content", "thinking", "reasoning")
# Where one object holds both turns.
_ASK = ("human", "user", "input", "question", "query", "prompt")
_ANSWER = ("assistant", "gpt", "bot", "output", "answer", "response")
_CALL = ("function", "tooluse", "functioncall", "function_call")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_RESULT = ("toolresult", "functionresponse", "function_response")
_CALL_ID = ("tool_call_id", "tool_use_id", "tooluseid")
_TOOLS = ("tools", "functions", "toolconfig", "tool_config")
_DECLARATIONS = ("functiondeclarations", "function_declarations")
_SCHEMA = ("input_schema", "inputschema", "parametersjsonschema", "parameters_json_schema")

_CALLERS = ("function_call", "tool_call")  # speakers whose content is a call
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt", "ai", *_CALLERS),
    "tool": ("tool", "observation", "function", "ipython", "function_response", "tool_response"),
}
# A part's type. Bedrock and Gemini have no type key, and use the type as the key of the value.
_PART_TYPES = {
    "call": ("tool_call", "tool_use", *_CALL),
    "result": ("tool_result", *_RESULT),
    "text": ("text", "input_text", "output_text", "value"),
    "reasoning": ("reasoning", "thinking", "reasoningcontent"),
    "json": ("json",),
    # No text: left unread.
    "opaque": ("redacted_thinking", "cachepoint", "thoughtsignature", "thought_signature"),
}
# The value with which each key says "don't train on this".
_MASKS = dict.fromkeys(
    ["weight", "loss_weight", "loss", "loss_scale", "loss_mask", "step_loss_mask"], False
)
_MASKS |= {"train": False, "training": False, "trainable": False, "masked": True, "mask": True}

_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_KINDS = {spelling: kind for kind, spellings in _PART_TYPES.items() for spelling in spellings}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# Templates want lower case.
_GEMINI_TYPE = re.compile('"type": "(OBJECT|STRING|NUMBER|INTEGER|BOOLEAN|ARRAY|NULL)"')
_TAGGED_CALL = re.compile(
    r"(?s)\s*(?:<think>(.*?)</think>)?\s*(?:<tool_call>(.*)</tool_call>\s*|(.*))"
)


@dataclasses.dataclass
class _Piece:
    kind: str  # reasoning, text, call or result
    text: str = ""
    masked: bool = False
    details: Message = dataclasses.field(default_factory=dict)  # a call; or a result's id and name


@dataclasses.dataclass
class _Turn:
    speaker: str
    pieces: list[_Piece]
    details: Message = dataclasses.field(default_factory=dict)


def read_messages(owner: Fields, name: str, value: Json) -> list[Message]:
    """The conversation that was found in `owner`, under `name`."""
    turns: list[_Turn] = []
    for number, raw in enumerate(as_list(value, "the conversation"), 1):
        try:
            found = _turns(owner, name, raw)
        except BadRecord as bad:
            raise BadRecord(f"message {number}: {bad}") from None
        for turn in found:
            for i, call in enumerate(
                piece.details for piece in turn.pieces if piece.kind == "call"
            ):
                # Mistral's templates want nine letters or digits
                call["id"] = call["id"] or f"call{number:03}{i:02}"
            if turn.speaker in _CALLERS and turns and _ROLES[turns[-1].speaker] == "assistant":
                turns[-1].pieces += turn.pieces  # ShareGPT and ms-swift spell one turn as several
            else:
                turns.append(turn)
    if not turns:
        raise BadRecord("the conversation has no messages")
    messages = [_message(turn) for turn in turns]
    _match_results(messages)
    return messages


def read_system(owner: Fields, name: str, value: Json) -> str:
    """A system prompt: text, a message, or a list of parts, each of which is a paragraph."""
    if isinstance(value, dict) and (inner := owner.open(name, value, name)).first(
        "parts", "content"
    ):
        inner.get(*_ROLE)  # Gemini has one here, and gives it no meaning
        owner, name, value = inner, "parts", inner.get("parts", "content")
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return as_text(value, name)
    return _only_text(_content(owner, name, value), "a system prompt", between="\n\n")


def read_tools(record: Fields) -> list[dict[str, Any]]:
    """OpenAI's form: {"type": "function", "function": {name, description, parameters}}."""
    owner = record.holder(*_TOOLS)
    if not owner.first("tools", "functions"):
        owner = owner.inside(*_TOOLS)  # Bedrock's toolConfig
    tools, unread = list[dict[str, Any]](), list[object]()
    for raw in as_list(owner.get("tools", "functions") or [], "tools"):
        given = as_object(raw, "a tool")
        tool, keys = (
            {key: x for key, x in given.items() if key != "cache_control"},
            {*map(column_key, given)},
        )
        unread += given.keys() - tool.keys()
        if keys & {"toolspec", *_DECLARATIONS}:
            box = owner.open("tools", given, "a tool")
            listed = as_list(box.get("toolspec", *_DECLARATIONS), "a tool")
            if box.first(*_DECLARATIONS):
                listed = as_list(
                    _GEMINI_TYPE.sub(lambda found: found[0].lower(), as_json(listed, "tools")),
                    "a tool",
                )
            tools += map(_function, listed)
        elif "function" in tool:
            tools.append(tool)
        elif "name" in tool and (
            tool.get("type") in (None, "function", "custom") or keys & {"parameters", *_SCHEMA}
        ):
            tools.append(_function(tool))
        else:  # a server's own tool, or a mark for its cache: nothing that a model could call
            unread.append(tool.get("type") or next(iter(tool), ""))
    owner.notes.update(f"unread key {f'{owner.path}tools.{key}'[:200]!r}" for key in unread)
    return tools


def is_message(value: object) -> bool:
    items = value.items() if isinstance(value, dict) else ()
    return any(
        column_key(key) in _ROLE and column_key(str(speaker)) in _ROLES for key, speaker in items
    )


def truth(value: Json) -> bool | None:
    """Yes or no, as JSON or a CSV cell spells it; None for anything else."""
    if isinstance(value, str):
        return _TRUTH.get(value.lower())
    return bool(value) if value in (0, 1) else None


def is_masked(fields: Fields, reply: bool = True) -> bool:
    """Whether a key says not to train on this. Only on a reply is the opposite obeyed too, and so read."""
    masked = False
    for name in fields.values.keys() & _MASKS.keys() - fields.carried:
        # A column that is the text.
        if not fields.first(name) or (not fields.path and name in fields.read):
            continue
        said = truth(value := fields.values[name])
        if said is None and reply and name in ("weight", "loss_weight"):
            raise BadRecord(f"its weight is {brief(value)}; only 0 and 1 are supported")
        if said == _MASKS[name] or (reply and said is not None):
            fields.get(name)
        # A table's column may mean something else by that name.
        if said == _MASKS[name] and not fields.path:
            fields.notes.add(f"a record is left out of the loss, as its {name!r} is {brief(value)}")
        masked |= said == _MASKS[name]
    return masked


def start_of(message: Message, length: int) -> Message:
    """A reply's first `length` units, which masked_spans counts: characters of reasoning, then of text, then calls."""
    start: Message = {"role": message["role"], "content": ""}
    for key in ("reasoning_content", "content", "tool_calls"):
        if kept := message.get(key, "")[:length]:
            start[key] = kept
            length -= len(kept)
    return start


def _turns(owner: Fields, name: str, raw: Json) -> list[_Turn]:
    # Nearly every message, so it is spared the bookkeeping.
    if isinstance(raw, dict) and len(raw) == 2:
        speaker, content = raw.get("role"), raw.get("content")
        if speaker in ("system", "user", "assistant") and isinstance(content, str):
            return [_Turn(str(speaker), [_Piece("text", content)])]
    if isinstance(raw, list) and len(raw) == 2:  # Alpaca's history
        raw = {"user": raw[0], "assistant": raw[1]}
    fields = owner.open(name, raw, "a message")
    if fields.get(*MEDIA):
        raise BadRecord("it holds images, audio or video, and only text can be trained on")
    if not fields.first(*_ROLE, "parts") and fields.first(*_ASK, *_ANSWER):
        return _exchange(fields)

    speaker = column_key(fields.text(*_ROLE) or ("user" if fields.first("parts") else "missing"))
    if speaker not in _ROLES:
        raise BadRecord(
            f"its role is {speaker!r}, not one of system, user, assistant, tool or their ShareGPT names"
        )
    role, key = _ROLES[speaker], fields.first(*_CONTENT) or "content"
    content, pieces = fields.get(key), []
    if role == "assistant":
        if reasoning := fields.first(*_REASONING):
            thoughts = _content(fields, reasoning, fields.get(reasoning) or "")
            pieces += [
                dataclasses.replace(piece, kind="reasoning") for piece in thoughts if piece.text
            ]
        pieces += map(_call, fields.each("tool_calls", "function_call"))
    if speaker in _CALLERS:
        pieces += _spelled_calls(fields, key, content)
    elif (
        role == "tool"
        and isinstance(content, dict | list)
        and key != "parts"
        and not _are_parts(content)
    ):
        pieces.append(_Piece("text", as_json(content, key)))
    elif role == "assistant" and isinstance(content, str) and fields.first("train_detail"):
        pieces += _detailed(content, fields.each("train_detail"))
    elif content is not None or not pieces:
        pieces += _content(fields, key, content, role == "assistant")

    # Anthropic, Bedrock and Gemini put results inside another speaker's turn.
    turns, ids = [], _CALL_ID if role == "tool" else ()
    for is_result, group in itertools.groupby(
        pieces or [_Piece("text")], lambda piece: piece.kind == "result"
    ):
        if is_result:
            turns += [_Turn("tool", [_Piece("text", piece.text)], piece.details) for piece in group]
        else:
            turns.append(
                _Turn(speaker, list(group), {} if speaker in _CALLERS else _names(fields, *ids))
            )
    if role != "assistant" and any(piece.kind == "call" for piece in pieces):
        raise BadRecord(f"only the assistant can call a tool, and its role is {speaker!r}")
    if role == "user" and len(turns) == 1 and isinstance(fields.values.get("input_at"), int):
        # generate.py saves where Alpaca's input starts
        turns[0].details["input_at"] = fields.get("input_at")
    # Axolotl's segments.
    unlabelled = fields.values.get("label") is False and fields.get("label") is False
    if is_masked(fields, role == "assistant") | unlabelled:
        for piece in (piece for turn in turns for piece in turn.pieces):
            piece.masked = True
    return turns


def _exchange(fields: Fields) -> list[_Turn]:
    """Both turns in one object, as ms-swift and XTuner have them."""
    turns = [_Turn("system", [_Piece("text", system)])] if (system := fields.text(*SYSTEM)) else []
    if fields.first(*_ASK):
        turns.append(_Turn("user", [_Piece("text", fields.text(*_ASK))]))
    if fields.first(*_ANSWER):
        turns.append(_Turn("assistant", [_Piece("text", fields.text(*_ANSWER), is_masked(fields))]))
    return turns


def _names(fields: Fields, *ids: str) -> Message:
    """Its name; and for a tool's result, the call's id under one of these keys."""
    names = {"tool_call_id": fields.text(*ids), "name": fields.text("name")}
    return {key: value for key, value in names.items() if value}


def _are_parts(value: Json) -> bool:
    """A tool may return any JSON, which is not to be taken for parts."""
    types = (
        "text",
        "input_text",
        "output_text",
        "image",
        "image_url",
        "input_image",
        "audio",
        "input_audio",
    )
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        first.get("type") in (*types, "tool_result") or "toolResult" in first
    )


def _content(owner: Fields, name: str, value: Json, reply: bool = False) -> list[_Piece]:
    if isinstance(value, dict) and not {*map(column_key, value)} & {
        "type",
        "text",
        "parts",
        *_FILES,
        *_CALL,
        *_RESULT,
    }:
        owner.notes.add("an object was written as JSON text")
        return [_Piece("text", as_json(value, name))]
    if not isinstance(value, list | dict):
        return [_Piece("text", as_text(value, name))]
    pieces = []
    for raw in as_list(value, name):
        part = owner.open(name, {"text": raw} if isinstance(raw, str) else raw, "a content part")
        masked = is_masked(part, reply)
        pieces += [
            dataclasses.replace(piece, masked=masked or piece.masked) for piece in _part(part)
        ]
    return pieces


def _part(part: Fields) -> list[_Piece]:
    spelling = part.text("type") or part.first(*_FILES, *_KINDS) or next(iter(part.values), "text")
    kind = _KINDS.get(column_key(spelling))
    if kind == "text":
        text = as_text(part.get("text", "value"), "text")
        thought = isinstance(part.values.get("thought"), bool) and part.get("thought")  # Gemini
        return [_Piece("reasoning" if thought else "text", text)]
    if kind == "reasoning":
        body = part.inside("reasoningcontent").inside("reasoningtext")
        return [_Piece("reasoning", body.text("text", "value", "thinking", "reasoning"))]
    if kind == "call":  # LLaMA-Factory spells it as text
        listed = (
            part.each("value", "text", "tool_call", "tool_use")
            if not part.first("name", *_CALL)
            else []
        )
        return [_call(call) for call in listed or [part]]
    if kind == "result":
        return [_result(part.inside("tool_result", *_RESULT))]
    if kind == "json":
        return [_Piece("text", as_json(part.get("json"), "json"))]
    if kind is None:
        raise BadRecord(
            f"a part has the type {spelling!r}; only text can be trained on, not images or audio"
        )
    return []


def _only_text(pieces: list[_Piece], what: str, between: str = "") -> str:
    if other := next((piece.kind for piece in pieces if piece.kind != "text"), None):
        raise BadRecord(f"{what} must be text, and holds a {other} part")
    return between.join(piece.text for piece in pieces if piece.text)


def _call(call: Fields) -> _Piece:
    if call.values.get("type") in ("function", "tool_call"):
        call.get("type")
    body = call.inside(*_CALL)
    arguments = as_object(body.get(*_ARGUMENTS) or {}, "a tool call's arguments")
    function = {"name": as_text(body.get("name"), "name"), "arguments": arguments}
    details = {
        "id": call.text("id") or body.text("id", *_CALL_ID),
        "type": "function",
        "function": function,
    }
    return _Piece("call", masked=is_masked(call) | is_masked(body), details=details)


def _spelled_calls(message: Fields, name: str, content: Json) -> list[_Piece]:
    """Calls as JSON text, perhaps after reasoning and inside Hermes's tags."""
    pieces = []
    if isinstance(content, str) and (found := _TAGGED_CALL.fullmatch(content)):
        pieces = [_Piece("reasoning", (found[1] or "").strip("\n"))]
        content = (
            found[3]
            if found[2] is None
            else "[" + re.sub(r"</tool_call>\s*<tool_call>", ",", found[2]) + "]"
        )
    return pieces + [
        _call(message.open(name, call, "a tool call"))
        for call in as_list(content, "a function call")
    ]


def _result(result: Fields) -> _Piece:
    name = result.first("content", "response", "value") or "content"
    value = result.get(name)
    if name == "content" and isinstance(value, list):
        text = _only_text(_content(result, name, value), "a tool's result")
    else:
        text = as_json(value, name) if isinstance(value, dict | list) else result.text(name)
    return _Piece("result", text, details=_names(result, *_CALL_ID, "id"))


def _detailed(text: str, spans: list[Fields]) -> list[_Piece]:
    """axolotl's train_detail: only the spans that it lists are trained, and their ends are inclusive."""
    trained = bytearray(len(text))
    for span in spans:
        start, end = span.get("begin_offset"), span.get("end_offset")
        if not (isinstance(start, int) and isinstance(end, int) and 0 <= start <= end):
            raise BadRecord(
                "each train_detail needs a begin_offset, and an end_offset that is not before it"
            )
        trained[start : end + 1] = bytes([not is_masked(span)]) * len(text[start : end + 1])
    runs = re.finditer(b"\0+|\1+", trained)
    return [_Piece("text", text[run.start() : run.end()], not trained[run.start()]) for run in runs]


def _message(turn: _Turn) -> Message:
    message: Message = {"role": _ROLES[turn.speaker], "content": ""}
    spans: list[list[int]] = []
    at = 0
    for kind, key in [
        ("reasoning", "reasoning_content"),
        ("text", "content"),
        ("call", "tool_calls"),
    ]:
        pieces = [
            piece for piece in turn.pieces if piece.kind == kind and (piece.text or piece.details)
        ]
        if pieces:
            message[key] = (
                [p.details for p in pieces] if kind == "call" else "".join(p.text for p in pieces)
            )
        for piece in pieces:
            start, at = at, at + (len(piece.text) or 1)
            if piece.masked:
                spans.append([spans.pop()[0] if spans and spans[-1][1] == start else start, at])
    if spans == [[0, at]] or all(piece.masked for piece in turn.pieces):
        message["weight"] = 0
    elif spans and message["role"] == "assistant":
        message["masked_spans"] = spans
    return message | turn.details


def _match_results(messages: list[Message]) -> None:
    """Give each result its call's id and name. A call is found by id, else by name, else in order."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", []))
        elif message["role"] == "tool" and waiting:
            by_id = (call for call in waiting if call["id"] == message.get("tool_call_id"))
            by_name = (call for call in waiting if call["function"]["name"] == message.get("name"))
            call = next(itertools.chain(by_id, by_name, waiting))
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _function(raw: Json) -> dict[str, Json]:
    """A tool in OpenAI's form. Every key goes on to the template, in its order; only the schema's name changes."""
    function = as_object(raw, "a tool")
    name = next(
        (key for key in function if column_key(key) in _SCHEMA and "parameters" not in function),
        None,
    )
    function = {"parameters" if key == name else key: item for key, item in function.items()}
    # Bedrock
    if name and isinstance(schema := function["parameters"], dict) and schema.keys() == {"json"}:
        function["parameters"] = as_object(schema["json"], "a tool's schema")
    return {"type": "function", "function": function}
