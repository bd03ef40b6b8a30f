"""Convert any vendor's messages and tools to the form that Hugging Face chat templates read.

The formats are OpenAI, ShareGPT, LLaMA-Factory, axolotl, Anthropic, Bedrock, Vertex Gemini and
ms-swift. One reader serves them all, with tables of how each spells a key. It breaks a message into
pieces, groups the pieces into turns, and writes each turn as a message.
"""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any

from packtrain.data.records import (
    BadRecord,
    Cell,
    Fields,
    Json,
    as_json,
    as_list,
    as_object,
    as_text,
    brief,
    column_key,
    parse_cell,
)

# role and content; perhaps weight, masked_spans, reasoning_content, tool_calls, tool_call_id, name;
# and cut_off and images, until parse_record has seen them
Message = dict[str, Any]

# An image's place in a message's content. These are noncharacters, which no text holds. Until the
# files are opened, the message lists under "images" what _read_image() found for each place.
IMAGE_PLACE = "\ufdd2\ufded"
# After that, each place is followed by its file's digest, which is the group.
IMAGE_MARK = re.compile(IMAGE_PLACE + "([0-9a-f]{32})")
IMAGE_END = "\ufdd3\ufded"  # in a rendered text, it follows a mark and the template's tokens for it

# The spellings of each key. Keys are compared in lower case, so toolUse is tooluse.
CHATS = ("messages", "conversations", "conversation", "contents")
SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction", "system_message")
IMAGES = ("image", "images")
AUDIO_AND_VIDEO = ("audio", "audios", "video", "videos")
MEDIA = (*IMAGES, *AUDIO_AND_VIDEO)
REASONING = ("reasoning_content", "thinking", "reasoning")  # ours is the first; templates read any
FINISH = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")
_GEMINI_FILES = ("inlinedata", "inline_data", "filedata", "file_data")
_FILES = (*MEDIA, "image_url", "document", *_GEMINI_FILES)
_ROLE = ("role", "from")
_CONTENT = ("content", "value", "text", "parts")
_CALL = ("function", "tooluse", "functioncall", "function_call")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_RESULT = ("toolresult", "functionresponse", "function_response")
_CALL_ID = ("tool_call_id", "tool_use_id", "tooluseid")
_TOOLS = ("tools", "functions", "toolconfig", "tool_config")
_DECLARATIONS = ("functiondeclarations", "function_declarations")
_SCHEMA = ("input_schema", "inputschema", "parametersjsonschema", "parameters_json_schema")
# These two are for one object that holds both turns of an exchange.
_QUESTION = ("human", "user", "input", "question", "query", "prompt")
_ANSWER = ("assistant", "gpt", "bot", "output", "answer", "response")
# An object with one of these keys is a content part, and not just JSON.
_PART_KEYS = {"type", "text", "parts", *_FILES, *_CALL, *_RESULT}

# What a part of text may have beside it, other than a mask.
_TEXT_PART_KEYS = {"text", "thought", "cache_control", "citations", "annotations", "signature"}
# The types of the parts that hold no text.
_NO_TEXT_TYPE = re.compile("(?i)image|audio|video|file|document|refusal|tool")

_CALLERS = ("function_call", "tool_call")  # speakers whose content is a tool call
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatgpt", "ai", *_CALLERS),
    "tool": ("tool", "observation", "function", "ipython", "function_response", "tool_response"),
}
_ROLE_OF = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}

# A part's type. Bedrock and Gemini have no type key, and use the type as the key of the value.
_PART_TYPES = {
    "call": ("tool_call", "tool_use", *_CALL),
    "result": ("tool_result", *_RESULT),
    "text": ("text", "input_text", "output_text", "value"),
    "reasoning": ("reasoning", "thinking", "reasoningcontent"),
    "json": ("json",),
    "image": ("image", "image_url", "input_image", *_GEMINI_FILES),
    # These have no text, and are left unread.
    "opaque": ("redacted_thinking", "cachepoint", "thoughtsignature", "thought_signature"),
}
_KIND_OF = {spelling: kind for kind, spellings in _PART_TYPES.items() for spelling in spellings}
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio")
# The key of a message under which each kind of piece goes, in the order that a model writes them.
_MESSAGE_KEYS = {"reasoning": "reasoning_content", "text": "content", "call": "tool_calls"}

# The value with which each key says "don't train on this".
_MASKS = dict.fromkeys(
    ["weight", "loss_weight", "loss", "loss_scale", "loss_mask", "step_loss_mask"], False
)
_MASKS |= {"train": False, "training": False, "trainable": False, "masked": True, "mask": True}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

# The reasons for an end that say that the reply ran out of room.
_OUT_OF_ROOM = ("length", "max_tokens", "model_length", "model_context_window_exceeded")

_GEMINI_TYPE = re.compile('"type": "(OBJECT|STRING|NUMBER|INTEGER|BOOLEAN|ARRAY|NULL)"')
_CALLS_AS_TEXT = re.compile(
    r"(?s)\s*(?:<think>(?P<reasoning>.*?)</think>)?"
    r"\s*(?:<tool_call>(?P<tagged>.*)</tool_call>\s*|(?P<bare>.*))"
)


@dataclasses.dataclass
class _Piece:
    """A part of a message that is of one kind, and is either masked or not."""

    kind: str  # reasoning, text, call or result
    text: str = ""
    masked: bool = False
    details: Message = dataclasses.field(default_factory=dict)  # a call; or a result's id and name
    images: list[Json] = dataclasses.field(default_factory=list)  # one for each place in the text


@dataclasses.dataclass
class _Turn:
    """The pieces that will make one message."""

    speaker: str  # the role, as the data spells it
    pieces: list[_Piece]
    details: Message = dataclasses.field(default_factory=dict)  # the message's other keys


def read_messages(owner: Fields, name: str, value: Json) -> list[Message]:
    """Read the conversation `value`, which was found in `owner` under `name`."""
    turns: list[_Turn] = []
    for position, raw in enumerate(as_list(value, "the conversation"), 1):
        try:
            new_turns = _read_turns(owner, name, raw)
        except BadRecord as error:
            raise BadRecord(f"message {position}: {error}") from None
        for turn in new_turns:
            calls = [piece.details for piece in turn.pieces if piece.kind == "call"]
            for i, call in enumerate(calls):
                # Mistral's templates want an id of nine letters or digits.
                call["id"] = call["id"] or f"call{position:03}{i:02}"
            if turn.speaker in _CALLERS and turns and _ROLE_OF[turns[-1].speaker] == "assistant":
                turns[-1].pieces += turn.pieces  # ShareGPT and ms-swift spell one turn as several
                turns[-1].details |= turn.details
            else:
                turns.append(turn)
    if not turns:
        raise BadRecord("the conversation has no messages")
    messages = [_as_message(turn) for turn in turns]
    _match_results_to_calls(messages)
    return messages


def read_system(owner: Fields, name: str, value: Json) -> str:
    """Read a system prompt: text, a message, or a list of parts, each of which is a paragraph."""
    if isinstance(value, dict):
        message = owner.open(name, value, name)
        if message.first("parts", "content"):
            message.get(*_ROLE)  # Gemini has a role here, and gives it no meaning
            owner = message
            name = "parts"
            value = message.get("parts", "content")
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return as_text(value, name)
    pieces = _read_content(owner, name, value)
    if any(piece.images for piece in pieces):
        raise BadRecord(f"{name!r} holds an image. Put it in a message")
    return _join_text(pieces, "a system prompt", separator="\n\n")


def system_keys(fields: Fields) -> tuple[str, ...]:
    """The names that a system prompt may have."""
    return SYSTEM[:-1] if fields.old_reading else SYSTEM


def has_message_form(value: Json) -> bool:
    """Whether a value is written as a message or a list of them is, whatever the roles."""
    for item in value if isinstance(value, list) else [value]:
        keys = set(map(column_key, item)) if isinstance(item, dict) else set()
        if keys in ({"role", "content"}, {"role", "parts"}, {"from", "value"}):
            return True
        if isinstance(value, list) and keys >= {"role", "content"}:
            return True
    return False


def is_message(value: object) -> bool:
    """Whether a value is an object with a known role."""
    if not isinstance(value, dict):
        return False
    speakers = (speaker for key, speaker in value.items() if column_key(key) in _ROLE)
    return any(column_key(str(speaker)) in _ROLE_OF for speaker in speakers)


def truth(value: Json) -> bool | None:
    """Yes or no, as JSON or a CSV cell spells it; None for anything else."""
    if isinstance(value, str):
        return _TRUTH.get(value.lower())
    return bool(value) if value in (0, 1) else None


def is_masked(fields: Fields, reply: bool = True) -> bool:
    """Whether a key of this record, message or part says not to train on it.

    A key that says to train is obeyed only on a `reply`. Elsewhere it stays unread, to be reported.
    """
    is_record = not fields.path
    masked = False
    for name in (fields.values.keys() & _MASKS.keys()) - fields.carried:
        was_read_as_text = is_record and name in fields.read
        if not fields.first(name) or was_read_as_text:
            continue
        value = fields.values[name]
        answer = truth(value)
        if answer == _MASKS[name]:
            masked = True
            fields.get(name)
            if is_record:  # a table's column may mean something else by that name, so say so
                note = f"a record is left out of the loss, as its {name!r} is {brief(value)}"
                fields.notes.add(note)
        elif reply and answer is not None:
            fields.get(name)
        elif reply and name in ("weight", "loss_weight"):
            raise BadRecord(f"its weight is {brief(value)}; only 0 and 1 are supported")
    return masked


def is_cut_off(fields: Fields) -> bool:
    """Whether a key of this record or message says that its reply ran out of room."""
    reasons = [fields.get(name) for name in FINISH if name in fields.values]
    for reason in reasons:
        if isinstance(reason, dict):  # SGLang's
            reason = reason.get("type")
        if str(reason).lower() in _OUT_OF_ROOM:
            return True
    return False


def start_of(message: Message, length: int) -> Message:
    """A reply's first `length` units.

    The units are those of masked_spans: characters of reasoning, then of text, then whole calls.
    """
    start: Message = {"role": message["role"], "content": ""}
    for key in _MESSAGE_KEYS.values():
        kept = message.get(key, "")[:length]
        if kept:
            start[key] = kept
            length -= len(kept)
    return start


# From a message of the data to turns.


def _read_turns(owner: Fields, name: str, raw: Json) -> list[_Turn]:
    """Read one item of a conversation. It may hold a whole exchange, or tools' results."""
    # Nearly every message is this simple, so it is spared the bookkeeping of Fields.
    if isinstance(raw, dict) and len(raw) == 2:
        plain_role = raw.get("role")
        content = raw.get("content")
        if plain_role in ("system", "user", "assistant") and isinstance(content, str):
            return [_Turn(str(plain_role), [_Piece("text", content)])]
    if isinstance(raw, list) and len(raw) == 2:  # Alpaca's history
        raw = {"user": raw[0], "assistant": raw[1]}
    fields = owner.open(name, raw, "a message")
    if fields.get(*AUDIO_AND_VIDEO):
        raise BadRecord("it holds audio or video, and only text and images can be read")
    if not fields.first(*_ROLE, "parts") and fields.first(*_QUESTION, *_ANSWER):
        return _read_exchange(fields)

    speaker = _read_speaker(fields)
    role = _ROLE_OF[speaker]
    pieces = [*_read_listed_images(fields), *_read_pieces(fields, speaker)]
    if role == "assistant" and any(piece.images for piece in pieces):
        raise BadRecord("a reply holds an image, and a model can only write text")
    turns = _group_into_turns(fields, speaker, pieces)
    if role != "assistant" and any(piece.kind == "call" for piece in pieces):
        raise BadRecord(f"only the assistant can call a tool, and its role is {speaker!r}")
    # generate.py saves where Alpaca's input starts.
    if role == "user" and len(turns) == 1 and isinstance(fields.values.get("input_at"), int):
        turns[0].details["input_at"] = fields.get("input_at")
    if role == "assistant" and is_cut_off(fields):
        turns[-1].details["cut_off"] = True
    # axolotl masks a segment with "label": false. Any other label stays unread.
    is_unlabelled = fields.values.get("label") is False
    if is_unlabelled:
        fields.get("label")
    if is_masked(fields, reply=role == "assistant") or is_unlabelled:
        for turn in turns:
            for piece in turn.pieces:
                piece.masked = True
    return turns


def _read_exchange(fields: Fields) -> list[_Turn]:
    """Read an object that holds both turns of an exchange, as ms-swift and XTuner have them."""
    turns = []
    if system := fields.text(*system_keys(fields)):
        turns.append(_Turn("system", [_Piece("text", system)]))
    if fields.first(*_QUESTION):
        question = _Piece("text", fields.text(*_QUESTION))
        turns.append(_Turn("user", [*_read_listed_images(fields), question]))
    if fields.first(*_ANSWER):
        answer = _Piece("text", fields.text(*_ANSWER), masked=is_masked(fields))
        turns.append(_Turn("assistant", [answer]))
    return turns


def _read_speaker(message: Fields) -> str:
    speaker = message.text(*_ROLE)
    if not speaker:
        speaker = "user" if message.first("parts") else "missing"  # Gemini's default is the user
    speaker = column_key(speaker)
    if speaker not in _ROLE_OF:
        raise BadRecord(
            f"its role is {speaker!r}, "
            "not one of system, user, assistant, tool or their ShareGPT names"
        )
    return speaker


def _read_pieces(message: Fields, speaker: str) -> list[_Piece]:
    """Read a message's reasoning, tool calls and content."""
    role = _ROLE_OF[speaker]
    key = message.first(*_CONTENT) or "content"
    content = message.get(key)
    pieces: list[_Piece] = []
    if role == "assistant":
        pieces += _read_reasoning(message)
        pieces += map(_read_call, message.each("tool_calls", "function_call"))

    if speaker in _CALLERS:
        pieces += _read_calls_as_content(message, key, content)
    elif role == "tool" and key != "parts" and _is_plain_json(content):
        pieces.append(_Piece("text", as_json(content, key)))
    elif role == "assistant" and isinstance(content, str) and message.first("train_detail"):
        pieces += _split_by_train_detail(content, message.each("train_detail"))
    elif content is not None or not pieces:
        pieces += _read_content(message, key, content, reply=role == "assistant")
    return pieces


def _group_into_turns(message: Fields, speaker: str, pieces: list[_Piece]) -> list[_Turn]:
    """Make a turn of each tool's result, which Anthropic, Bedrock and Gemini put in other turns."""
    id_keys = _CALL_ID if _ROLE_OF[speaker] == "tool" else ()
    pieces = pieces or [_Piece("text")]
    turns = []
    for is_result, group in itertools.groupby(pieces, lambda piece: piece.kind == "result"):
        if is_result:
            for piece in group:
                text = _Piece("text", piece.text, images=piece.images)
                turns.append(_Turn("tool", [text], piece.details))
        else:
            details = {} if speaker in _CALLERS else _read_id_and_name(message, *id_keys)
            turns.append(_Turn(speaker, list(group), details))
    return turns


def _read_id_and_name(fields: Fields, *id_keys: str) -> Message:
    """A message's name; and for a tool's result, its call's id under one of these keys."""
    details = {"tool_call_id": fields.text(*id_keys), "name": fields.text("name")}
    return {key: value for key, value in details.items() if value}


# Pieces.


def _read_reasoning(message: Fields) -> list[_Piece]:
    key = message.first(*REASONING)
    if not key:
        return []
    pieces = _read_content(message, key, message.get(key) or "")
    return [dataclasses.replace(piece, kind="reasoning") for piece in pieces if piece.text]


def _is_plain_json(content: Json) -> bool:
    """Whether a tool returned an object or a list that is not to be taken for content parts."""
    if not isinstance(content, list):
        return isinstance(content, dict)
    if not content or not isinstance(content[0], dict):
        return True
    part_types = ("text", "input_text", "output_text", "tool_result", *_MEDIA_TYPES)
    return content[0].get("type") not in part_types and "toolResult" not in content[0]


def _read_content(owner: Fields, name: str, value: Json, reply: bool = False) -> list[_Piece]:
    """Read text, one content part, or a list of parts."""
    if not isinstance(value, list | dict):
        return [_Piece("text", as_text(value, name))]
    is_no_part = isinstance(value, dict) and _PART_KEYS.isdisjoint(map(column_key, value))
    if is_no_part or (reply and not owner.old_reading and _only_resembles_parts(name, value)):
        owner.notes.add("an object was written as JSON text")
        return [_Piece("text", as_json(value, name))]
    pieces = []
    for raw in as_list(value, name):
        part = owner.open(name, {"text": raw} if isinstance(raw, str) else raw, "a content part")
        masked = is_masked(part, reply)
        for piece in _read_part(part):
            piece.masked |= masked
            pieces.append(piece)
    return pieces


def _only_resembles_parts(name: str, value: Json) -> bool:
    """Whether a reply is JSON whose own keys happen to include `text` or `type`."""
    objects = value if isinstance(value, list) else [value]
    if name == "parts" or not objects:
        return False
    for one in objects:
        if not isinstance(one, dict):
            return False
        keys = set(map(column_key, one))
        if "type" in keys:
            spelling = column_key(str(Fields(one).values["type"]))
            is_part = spelling in _KIND_OF or bool(_NO_TEXT_TYPE.search(spelling))
        else:
            own_keys = keys - _TEXT_PART_KEYS - _MASKS.keys() - _KIND_OF.keys()
            is_part = "text" not in keys or not own_keys
        if is_part or keys & (_PART_KEYS - {"type", "text"}):
            return False
    return True


def _read_part(part: Fields) -> list[_Piece]:
    """Read one content part, by its type."""
    first_key = next(iter(part.values), "text")
    spelling = part.text("type") or part.first(*_FILES, *_KIND_OF) or first_key
    kind = _KIND_OF.get(column_key(spelling))
    if kind == "text":
        text = as_text(part.get("text", "value"), "text")
        is_thought = isinstance(part.values.get("thought"), bool) and part.get("thought")  # Gemini
        return [_Piece("reasoning" if is_thought else "text", text)]
    if kind == "reasoning":
        body = part.inside("reasoningcontent").inside("reasoningtext")
        return [_Piece("reasoning", body.text("text", "value", "thinking", "reasoning"))]
    if kind == "call":
        if part.first("name", *_CALL):
            return [_read_call(part)]
        # LLaMA-Factory spells the calls as text.
        calls = part.each("value", "text", "tool_call", "tool_use") or [part]
        return [_read_call(call) for call in calls]
    if kind == "result":
        return [_read_result(part.inside("tool_result", *_RESULT))]
    if kind == "json":
        return [_Piece("text", as_json(part.get("json"), "json"))]
    if kind == "image":
        return [_image_piece(_read_image(part))]
    if kind == "opaque":
        return []
    raise _no_text_or_image(spelling)


def _no_text_or_image(kind: str) -> BadRecord:
    return BadRecord(f"a part has the type {kind!r}; only text and images can be read")


def _image_piece(image: Json) -> _Piece:
    return _Piece("text", IMAGE_PLACE, images=[image])


def _read_listed_images(message: Fields) -> list[_Piece]:
    """The images that a message lists beside its text, as Ollama's do. They go before it."""
    return [_image_piece(image) for image in list_images(message.get(*IMAGES))]


def list_images(value: Json) -> list[Json]:
    """The images in a column, which may hold one, a list, or a table's cell that prints either."""
    if isinstance(value, Cell):
        with contextlib.suppress(BadRecord):  # a file's name may start with a bracket
            value = parse_cell(value)
    if isinstance(value, list):
        return list(value)
    return [] if value is None or value in ("", {}) else [value]


def _read_image(part: Fields) -> Json:
    """A part's path, URL, bytes or base64.

    For an image in the record's column, it is the index there, or None for the next one.
    """
    part.first("text", "index")  # a table gives every part the keys of all, as nulls
    body = part
    # OpenAI's image_url, Anthropic's source, Bedrock's image.source and Gemini's two are objects.
    for name in ("image", "image_url", "source", *_GEMINI_FILES):
        if isinstance(body.values.get(name), dict):
            body = body.inside(name)
            body.get("format")  # Bedrock's; the file itself tells it
    media_type = body.text("media_type", "mimetype", "mime_type")
    if media_type and not media_type.startswith("image/"):
        raise _no_text_or_image(media_type)
    body.get("type")
    if body.get("file_id"):
        raise BadRecord("an image is a file_id, which only its vendor can open. Give the file")
    if body.values.get("detail") == "auto":  # any other asks for a size, and so is left unread
        body.get("detail")
    image = body.get("bytes", "data", "base64", "image", "image_url", "url", "path", "value")
    if isinstance(image, bytes):
        body.get("path")  # beside a Hub image's bytes, it is only the name that the file had
    image = image or body.get("fileuri", "file_uri")
    if isinstance(image, int):
        raise BadRecord(f"an image must be a path, bytes or base64, not {image}")
    return image or (part.get("index") if isinstance(part.values.get("index"), int) else None)


def with_image_parts(message: Message, sources: Mapping[str, object] = {}) -> Message:
    """The message with its content as parts, if it has images, as chat templates take it.

    Given `sources` by digest, each image's part has its source.
    """
    content = message["content"]
    if not (isinstance(content, str) and IMAGE_PLACE in content):
        return message
    first, *rest = IMAGE_MARK.split(content)
    parts: list[dict[str, object]] = [{"type": "text", "text": first}]
    for digest, text in zip(rest[::2], rest[1::2], strict=True):
        source = {"image": sources[digest]} if sources else {}
        parts += [{"type": "image", **source}, {"type": "text", "text": text}]
    return message | {"content": [part for part in parts if part.get("text") != ""]}


def _join_text(pieces: list[_Piece], what: str, separator: str = "") -> str:
    """Join pieces that must all be text."""
    for piece in pieces:
        if piece.kind != "text":
            raise BadRecord(f"{what} must be text, and holds a {piece.kind} part")
    return separator.join(piece.text for piece in pieces if piece.text)


def _read_call(call: Fields) -> _Piece:
    """Read one tool call into OpenAI's form."""
    if call.values.get("type") in ("function", "tool_call"):
        call.get("type")  # any other type stays unread, to be reported
    body = call.inside(*_CALL)
    arguments = as_object(body.get(*_ARGUMENTS) or {}, "a tool call's arguments")
    function = {"name": as_text(body.get("name"), "name"), "arguments": arguments}
    call_id = call.text("id") or body.text("id", *_CALL_ID)
    masked = is_masked(call) | is_masked(body)  # not `or`, since the keys of both must be read
    details = {"id": call_id, "type": "function", "function": function}
    return _Piece("call", masked=masked, details=details)


def _read_calls_as_content(message: Fields, name: str, content: Json) -> list[_Piece]:
    """Read calls that are a message's content: JSON, perhaps after reasoning, in Hermes's tags."""
    pieces = []
    match = _CALLS_AS_TEXT.fullmatch(content) if isinstance(content, str) else None
    if match:
        pieces.append(_Piece("reasoning", (match["reasoning"] or "").strip("\n")))
        if match["tagged"] is None:
            content = match["bare"]
        else:
            content = "[" + re.sub(r"</tool_call>\s*<tool_call>", ",", match["tagged"]) + "]"
    for call in as_list(content, "a function call"):
        pieces.append(_read_call(message.open(name, call, "a tool call")))
    return pieces


def _read_result(result: Fields) -> _Piece:
    name = result.first("content", "response", "value") or "content"
    value = result.get(name)
    images: list[Json] = []
    if name == "content" and isinstance(value, list):
        pieces = _read_content(result, name, value)
        text = _join_text(pieces, "a tool's result")
        images = [image for piece in pieces for image in piece.images]
    elif isinstance(value, dict | list):
        text = as_json(value, name)
    else:
        text = result.text(name)
    details = _read_id_and_name(result, *_CALL_ID, "id")
    return _Piece("result", text, details=details, images=images)


def _split_by_train_detail(text: str, spans: list[Fields]) -> list[_Piece]:
    """Apply axolotl's train_detail: only the spans that it lists are trained, ends included."""
    trained = bytearray(len(text))  # 1 for each character to train on
    for span in spans:
        start = span.get("begin_offset")
        last = span.get("end_offset")
        if not (isinstance(start, int) and isinstance(last, int) and 0 <= start <= last):
            raise BadRecord(
                "each train_detail needs a begin_offset, and an end_offset that is not before it"
            )
        flag = b"\0" if is_masked(span) else b"\1"
        trained[start : last + 1] = flag * len(text[start : last + 1])
    runs = [run.span() for run in re.finditer(b"\0+|\1+", trained)]
    return [_Piece("text", text[start:end], masked=not trained[start]) for start, end in runs]


# From turns to messages.


def _as_message(turn: _Turn) -> Message:
    """Join a turn's pieces, and record which are masked: in `weight` if all, or `masked_spans`."""
    message: Message = {"role": _ROLE_OF[turn.speaker], "content": ""}
    masked_spans: list[list[int]] = []
    length = 0  # in characters, with a call counted as one
    for kind, key in _MESSAGE_KEYS.items():
        pieces = [piece for piece in turn.pieces if piece.kind == kind]
        if kind == "call" and pieces:
            message[key] = [piece.details for piece in pieces]
        elif pieces and (text := "".join([piece.text for piece in pieces])):
            message[key] = text
        for piece in pieces:
            start = length
            length += 1 if kind == "call" else len(piece.text)
            if piece.masked and length > start:
                if masked_spans and masked_spans[-1][1] == start:
                    masked_spans[-1][1] = length
                else:
                    masked_spans.append([start, length])
    if masked_spans == [[0, length]] or all(piece.masked for piece in turn.pieces):
        message["weight"] = 0
    elif masked_spans and message["role"] == "assistant":
        message["masked_spans"] = masked_spans
    if images := [image for piece in turn.pieces for image in piece.images]:
        message["images"] = images
    return message | turn.details


def _match_results_to_calls(messages: list[Message]) -> None:
    """Give each result its call's id and name. The call is found by id, or name, or in order."""
    unanswered: list[Message] = []
    for message in messages:
        if message["role"] == "assistant":
            unanswered = list(message.get("tool_calls", []))
        elif message["role"] == "tool" and unanswered:
            call_id = message.get("tool_call_id")
            name = message.get("name")
            by_id = (call for call in unanswered if call["id"] == call_id)
            by_name = (call for call in unanswered if call["function"]["name"] == name)
            call = next(itertools.chain(by_id, by_name, unanswered))
            unanswered.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


# The tools that a model may call.


def read_tools(record: Fields) -> list[dict[str, Any]]:
    """A record's tools, each as {"type": "function", "function": {name, description, ...}}."""
    owner = record.holder(*_TOOLS)
    if not owner.first("tools", "functions"):
        owner = owner.inside(*_TOOLS)  # Bedrock's toolConfig
    tools: list[dict[str, Any]] = []
    unread: list[Json] = []
    for raw in as_list(owner.get("tools", "functions") or [], "tools"):
        given = as_object(raw, "a tool")
        keys = set(map(column_key, given))
        tool = {key: value for key, value in given.items() if key != "cache_control"}
        if "cache_control" in given:
            unread.append("cache_control")
        has_schema = not keys.isdisjoint(["parameters", *_SCHEMA])
        if not keys.isdisjoint(["toolspec", *_DECLARATIONS]):
            tools += map(_as_openai_tool, _read_declarations(owner.open("tools", given, "a tool")))
        elif "function" in tool:
            tools.append(tool)
        elif "name" in tool and (has_schema or tool.get("type") in (None, "function", "custom")):
            tools.append(_as_openai_tool(tool))
        else:  # a server's own tool, or a mark for its cache: nothing that a model could call
            unread.append(tool.get("type") or next(iter(tool), ""))
    for key in unread:
        path = f"{owner.path}tools.{key}"
        owner.notes.add(f"unread key {path[:200]!r}")
    return tools


def _read_declarations(tool: Fields) -> list[Json]:
    """The functions in Bedrock's toolSpec, or in Gemini's functionDeclarations."""
    functions = as_list(tool.get("toolspec", *_DECLARATIONS), "a tool")
    if not tool.first(*_DECLARATIONS):
        return functions
    # Gemini spells a schema's types in upper case, and templates want lower case.
    text = _GEMINI_TYPE.sub(lambda match: match[0].lower(), as_json(functions, "tools"))
    return as_list(text, "a tool")


def _as_openai_tool(raw: Json) -> dict[str, Json]:
    """Wrap a function, and call its schema "parameters". Its keys reach the template in order."""
    function = as_object(raw, "a tool")
    schema_key = next((key for key in function if column_key(key) in _SCHEMA), None)
    if schema_key and "parameters" not in function:
        keys = ["parameters" if key == schema_key else key for key in function]
        function = dict(zip(keys, function.values(), strict=True))
        schema = function["parameters"]
        if isinstance(schema, dict) and schema.keys() == {"json"}:  # Bedrock
            function["parameters"] = as_object(schema["json"], "a tool's schema")
    return {"type": "function", "function": function}
