"""A record of any known shape to plain text, a conversation, or ready tokens."""

import contextlib
import dataclasses
import re
from typing import Any, cast

import numpy as np

from chat_formats import (
    CHATS,
    MEDIA,
    SYSTEM,
    Message,
    is_masked,
    is_message,
    read_messages,
    read_system,
    read_tools,
    truth,
)
from data_arguments import RecordArguments
from record_fields import Fields, as_json, as_number, as_text, brief, is_null, plain_key
from records import MAX_RECORD, WRAPPERS, BadRecord, Block, Json, Wrapped, as_record, parse_json

__all__ = ["Chat", "Item", "Message", "Text", "Tokens", "known_columns", "parse_messages", "parse_record"]

_MAX_CHAT = 2 << 20  # bytes: a conversation is tokenized whole, which takes up to 300 times its size
_MAX_MESSAGES = 4096  # it is rendered again for each reply


@dataclasses.dataclass
class Text:
    text: str
    first: bool = True  # a large document comes in several parts
    last: bool = True


@dataclasses.dataclass
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    raw: bool = False  # a prompt and a completion, to be joined as they are
    chosen: bool | None = dataclasses.field(default=None, kw_only=True)  # in preference data: or else rejected


@dataclasses.dataclass
class Tokens:
    ids: np.ndarray
    supervised: np.ndarray | None  # None for plain text, which may be split


Item = Text | Chat | Tokens

_TEXTS = ("text", "content")
_NESTED = (*WRAPPERS, "paragraphs", "qas")  # lists of records inside a record; the last two are SQuAD's
_CHOSEN = ("chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output")
_REJECTED = ("rejected", "rejected_response", "response_rejected", "rejected_messages", "non_preferred_output")
_VERDICTS = ("label", "kto_tag")
_YES_OR_NO = ("yes", "no", "true", "false", "1", "0")
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")  # beside a pair, `source` is no prompt
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # in hh-rlhf's transcripts
_FOR_DPO = "for train_dpo.py or pack_data.py --preference"
_DOCUMENTS = ("source", "document", "article", "content")  # prompts that often come as a list of sentences
# The prompt's columns, and the names that its reply may have. The first that a record has decides.
_PAIRS = {
    ("prompt",): ("completion", "response", "answer", "output", "target"),
    ("instruction",): ("output", "response", "answer", "completion", "instances"),
    ("question",): ("answer", "answers", "response"),
    ("query",): ("response", "answer"),
    ("problem",): ("solution", "answer"),
    ("content",): ("summary",),
    ("document",): ("summary",),
    ("article",): ("highlights", "summary"),
    ("source",): ("target",),
    ("input",): ("output", "target"),
    ("mr",): ("ref",),
    ("premise", "hypothesis"): ("label",),
    ("sentence1", "sentence2"): ("label",),
    ("question1", "question2"): ("label",),
    ("question", "sentence"): ("label",),
    ("sentence",): ("label",),
}


def known_columns(args: RecordArguments) -> set[str]:
    paired = (name for prompts, replies in _PAIRS.items() for name in (*prompts, *replies))
    preferred = (*_CHOSEN, *_REJECTED) if args.preference else ()
    return {*map(plain_key, _named(args))} or {*CHATS, *_TEXTS, "input_ids", "context", *paired, *preferred}


def _named(args: RecordArguments) -> list[str]:
    named = [args.text_column, *args.prompt_column, args.response_column, args.messages_column]
    return [name for name in [*named, args.source_lang, args.target_lang] if name]


def is_record(value: Json, args: RecordArguments) -> bool:
    try:
        return bool(parse_record(value, args))
    except BadRecord:
        return False


def parse_messages(value: Json | list[Message]) -> list[Message]:
    """Messages in any known spelling, in the form that Hugging Face templates read."""
    return read_messages(Fields({}), "messages", cast(Json, value))


def parse_record(
    record: Json | BadRecord,
    args: RecordArguments,
    need_reply: bool = True,
    notes: set[str] | None = None,
    *,
    numbers: dict[str, float] | None = None,
) -> tuple[list[Item], str]:
    """The record's items (one for each of several answers), and a description of the columns read.

    `notes` gets a line for each key, at any depth, that was not read, and for whatever was rewritten.
    `numbers` has the names of numeric columns to read as well, and gets their values.
    """
    if isinstance(record, BadRecord):
        raise record
    if isinstance(record, Block) and not (args.prompt_column or args.messages_column or args.source_lang or numbers):
        return [Text(record["text"], record.first, record.last)], "plain text"
    if isinstance(record, Wrapped):
        root = Fields(record.wrapper)
        fields = root.open("", record, "a record")
    else:
        root = fields = Fields(as_record(record))
    if numbers:
        numbers |= {name: as_number(fields.need(name), name) for name in numbers}
        fields.carried = {*map(plain_key, numbers)}
    items = _items(fields, args, need_reply)
    _check_sizes(items, need_reply)
    unread = list(dict.fromkeys(root.unread()))
    if notes is not None:
        notes |= root.notes | {f"unread key {path[:200]!r}" for path in unread}
    return items, ", ".join(fields.read) + (f" (not {', '.join(unread)})" if unread else "")


def _check_sizes(items: list[Item], need_reply: bool) -> None:
    total = 0
    for item in items:
        values: list[object] = [item.text] if isinstance(item, Text) and not need_reply else []  # a prompt is not split
        if isinstance(item, Chat):
            if len(item.messages) > _MAX_MESSAGES:
                raise BadRecord(f"a conversation is over the limit of {_MAX_MESSAGES:,} messages. Split it up")
            values = [*item.tools, *(value for message in item.messages for value in message.values())]
        size = len("".join(map(str, values)).encode(errors="replace"))
        if size > _MAX_CHAT:
            raise BadRecord(f"a prompt or conversation is over the limit of {_MAX_CHAT:,} bytes. Shorten it")
        if (total := total + size) > MAX_RECORD:
            raise BadRecord(f"its examples add up to over the limit of {MAX_RECORD:,} bytes. Split it up")


def _items(fields: Fields, args: RecordArguments, need_reply: bool) -> list[Item]:
    nested = next((name for name in _NESTED if _lists_records(fields.values.get(name))), None)
    if args.preference:
        return [*_preferences(fields, args)]
    if named := _named(args):
        columns = [fields.column(path)[0] for path in named]
        if not nested or fields.first("translation") or all(fields.holder(name).first(name) for name in columns):
            items = _named_items(fields, args, need_reply)
            return _obey(fields, items, named=True) if need_reply else items
    else:
        _refuse_media(fields)
        if need_reply:
            _refuse_pairs(fields)
        if items := _guessed_items(fields, args, need_reply):
            return _obey(fields, items) if need_reply else items
    if nested:
        return [item for inner in fields.each(nested) for item in _items(inner, args, need_reply)]
    if isinstance(languages := fields.values.get("translation"), dict):
        raise BadRecord(f"choose among {', '.join(languages)} with --source_lang and --target_lang")
    raise BadRecord(
        f"no known shape has the columns {', '.join(fields.values)[:300] or '(none)'}. Name them with --text_column, "
        "with --prompt_column and --response_column, or with --messages_column"
    )


def _refuse_media(fields: Fields) -> None:
    if media := next((name for name in MEDIA if fields.get(name)), None):
        raise BadRecord(
            f"{media!r} holds images, audio or video, and only text can be trained on. To leave it out, "
            "name the text with --text_column, --prompt_column and --response_column, or --messages_column"
        )


def _lists_records(value: Json) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not is_message(value[0])


def _holds_objects(value: Json) -> bool:
    """As a list, alone, or as the JSON in a CSV cell."""
    if isinstance(value, str):
        return bool(re.match(r"\[\s*\{", value))
    return isinstance(value[0] if isinstance(value, list) and value else value, dict)


def _is_chat(value: Json) -> bool:
    return is_message(value[0] if isinstance(value, list) and value else value)


def _named_items(fields: Fields, args: RecordArguments, need_reply: bool) -> list[Item]:
    """The user's columns win: whatever else the record has is only named as unread."""
    if args.text_column:
        return [Text(_cell(fields, args.text_column, fields.need(args.text_column)))]
    if name := args.messages_column:
        return [_chat(fields, read_messages(fields, name, fields.need(name)), args)]
    if args.source_lang and args.target_lang:
        inside = "translation." if fields.first("translation") else ""
        return _pair(fields, [inside + args.source_lang], inside + args.target_lang, args)
    if need_reply and not args.response_column:
        raise BadRecord("--prompt_column needs --response_column for training")
    empty = [name for name in args.prompt_column if is_null(fields.values.get(plain_key(name), ""))]
    fields.first(*map(plain_key, empty))
    names = [name for name in args.prompt_column if name not in empty]
    return _pair(fields, names or args.prompt_column, args.response_column, args)


def _guessed_items(fields: Fields, args: RecordArguments, need_reply: bool) -> list[Item]:
    """Nothing, if the record has no known shape."""
    if fields.first("input_ids"):
        return [*_tokens(fields)]
    name = fields.first(*CHATS)
    if name and (name != "contents" or _holds_objects(fields.values[name])):  # a song or a book has contents too
        messages = read_messages(fields, name, fields.get(name))
        if need_reply and fields.first("completions"):  # Vertex's preference data
            raise BadRecord(
                "it has scored 'completions'. Save the best and worst as chosen and rejected, for train_dpo.py"
            )
        if messages[-1]["role"] != "assistant" and (reply := fields.first(*_PAIRS["prompt",])):
            messages = _context(messages) + _reply(fields, reply, fields.get(reply))
        return [_chat(fields, messages, args)]
    names, reply = _guess_pair(fields)
    if reply or (names and not need_reply and not fields.first("text")):
        return _pair(fields, names, reply if need_reply or fields.first(reply or "") else None, args, auto=True)
    if name := next((name for name in _TEXTS if name in fields.values), None):
        if is_message(fields.raw) or fields.values.keys() == {"role", "content"}:
            replies = f"--prompt_column {name} --response_column replies.{name}"  # Open Assistant's trees
            raise BadRecord(
                'it is one message. A record is a whole conversation: {"messages": [...]}. '
                f"Or give {replies if fields.values.get('replies') else f'--text_column {name}'}"
            )
        return [Text(as_text(fields.need(name), name))]
    return []


def _guess_pair(fields: Fields) -> tuple[list[str], str | None]:
    """The prompt's columns, and the reply's if it has one."""
    shapes = [names for names in _PAIRS if all(name in fields.values for name in names)]
    names, reply = max(shapes, key=len, default=()), None
    for shape in shapes:
        present = [name for name in _PAIRS[shape] if name in fields.values]
        if present and fields.first(*shape, *present):
            names, reply = shape, fields.first(*present) or present[0]
            break
    if names == ("question",) and fields.holder("context").first("context"):
        names = ("context", "question")
    return list(names), reply


def _refuse_pairs(fields: Fields) -> None:
    """Preference pairs. The flags that train on the better reply depend on where it and its prompt are."""
    found = [name for name in (*_CHOSEN, *_REJECTED) if fields.values.get(name)]
    found = [name for name in found if isinstance(fields.values[name], str | list | dict)]
    if not found or (len(found) == 1 and str(fields.values[found[0]]).lower() in _YES_OR_NO):
        return
    chat, (prompt, reply) = fields.first(*CHATS), _guess_pair(fields)
    if prompt == ["instruction"] and "input" in fields.values:
        prompt.append("input")
    elif prompt == ["input"] and isinstance(inner := fields.values["input"], dict) and "messages" in inner:
        prompt = ["input.messages"]  # OpenAI's
    if found[0] in _CHOSEN:
        reply, chosen = found[0], fields.values[found[0]]
        if _is_chat(chosen) and parse_messages(chosen)[0]["role"] != "assistant":  # it has its prompt in it
            chat = reply
        elif chat:
            prompt = [chat]
            chat = None
    if chat:
        flags = f"--messages_column {chat}"
    elif prompt:
        flags = f"--prompt_column {' '.join(prompt)} --response_column {reply or 'COLUMN'}"
    else:
        flags = f"--text_column {reply or 'COLUMN'}"
    raise BadRecord(
        f"it is preference data ({', '.join(found)}), {_FOR_DPO}. To train on the chosen reply alone, give {flags}"
    )


def _preferences(fields: Fields, args: RecordArguments) -> list[Chat]:
    """A chosen and a rejected conversation; or as in KTO's data, a lone one that a label says is either."""
    if not _named(args):
        _refuse_media(fields)
    for name, value in fields.values.items():  # a CSV cell holds messages as JSON
        if isinstance(value, str) and value.startswith(("[", "{")):
            with contextlib.suppress(BadRecord):
                fields.values[name] = parsed if _is_chat(parsed := parse_json(value)) else value
    chosen, rejected = args.response_column or fields.first(*_CHOSEN), fields.first(*_REJECTED)
    good = chosen or _guess_pair(fields)[1]  # ms-swift adds a rejected reply to an ordinary record
    if rejected:
        sides = [_side(fields, args, good, "chosen"), _side(fields, args, rejected, "rejected", replace=not good)]
        sides[0].chosen, sides[1].chosen = True, False
        _find_prompt(fields, *sides)
    elif (verdict := fields.first(*_VERDICTS)) and not fields.first(*_CHOSEN):
        if args.needs_pairs:
            raise BadRecord(f"it has {verdict!r} and no rejected reply. Such data needs --loss_type kto")
        sides = [_side(fields, args, good, "labelled")]
        sides[0].chosen = truth(fields.get(verdict))
        if sides[0].chosen is None:
            raise BadRecord(f"{verdict!r} must be true or false, not {brief(fields.values[verdict])}")
    else:
        raise BadRecord(
            f"its rejected reply is missing or null; its columns are {', '.join(fields.values)[:300]}. "
            "Preference data has chosen and rejected, or a label of true or false"
        )
    if is_masked(fields, reply=False):
        for side in sides:
            side.messages = _context(side.messages)
    return sides


def _side(fields: Fields, args: RecordArguments, name: str | None, what: str, replace: bool = False) -> Chat:
    """The prompt, with the reply in this column. With no column, or to `replace` it, a conversation ends in one."""
    value = fields.need(name) if name else None
    if is_null(value) or value == []:
        value = None
    reply = _reply(fields, name, value)
    if isinstance(value, str) and (turns := _SPEAKER.split(value))[:2] == ["", "Human"]:
        roles = ["user" if speaker == "Human" else "assistant" for speaker in turns[1::2]]
        reply = [{"role": role, "content": text} for role, text in zip(roles, turns[2::2], strict=True)]
        fields.notes.add("a transcript of Human and Assistant was read as messages")
    if reply and reply[0]["role"] in ("system", "user"):  # it has its prompt in it
        return _chat(fields, reply, args)

    inner = fields.values.get("input")
    owner = fields.inside("input") if isinstance(inner, dict) and "messages" in inner else fields  # OpenAI's
    guessed = _guess_pair(fields)[0]
    if key := args.messages_column or (None if args.prompt_column else owner.first(*CHATS)):
        chat = _chat(owner, read_messages(owner, key, owner.need(key)), args)
        if (replace or not name) and chat.messages[-1]["role"] == "assistant":
            *chat.messages, last = chat.messages
            reply = reply or [last]
    elif args.prompt_column or (guessed and guessed[-1] in _QUESTIONS and fields.first(guessed[-1])):
        chat = cast(Chat, _pair(fields, args.prompt_column or guessed, None, args, auto=not args.prompt_column)[0])
        chat.raw &= not _is_chat(value)
    elif reply and (what == "labelled" or _is_chat(value)):
        raise BadRecord("it has no prompt. Name its column with --prompt_column or --messages_column")
    else:
        chat = Chat([], raw=True)  # _find_prompt makes one
    if not reply:
        raise BadRecord(f"its {what} reply is missing or null; its columns are {', '.join(fields.values)[:300]}")
    chat.messages = _context(chat.messages) + reply
    return chat


def _find_prompt(fields: Fields, chosen: Chat, rejected: Chat) -> None:
    """What both sides start with is their prompt."""
    if len(chosen.messages) == len(rejected.messages) == 1 and chosen.raw and rejected.raw:
        texts = [side.messages[0]["content"] for side in (chosen, rejected)]
        prompt = texts[0][: [*map(str.__eq__, *texts), False].index(False)]
        prompt = prompt.rpartition(" ")[0] or prompt  # whole words, and as in a token the space goes with the next
        if not prompt:
            raise BadRecord("it has no prompt, and its two texts start differently. Name one with --prompt_column")
        for side, text in zip((chosen, rejected), texts, strict=True):
            side.messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text[len(prompt) :]}]
        return
    alike = [a == b for a, b in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)]
    shared = [*alike, False].index(False)
    for side in (chosen, rejected):
        side.messages[:shared] = _context(side.messages[:shared])
        if side.messages[shared]["role"] != "assistant":
            fields.notes.add("the two sides of a pair differ before their replies")


def _context(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def _obey(fields: Fields, items: list[Item], named: bool = False) -> list[Item]:
    """The keys that say whether a whole record is to be learned."""
    as_in_kto = bool(fields.read.keys() & {"completion", *CHATS})  # beside other columns, a label may be a class
    for name in _VERDICTS if any(isinstance(item, Chat) for item in items) else ():
        value = fields.values.get(name)
        is_boolean = not named and str(value).lower() in ("true", "false")
        is_verdict = is_boolean or ((as_in_kto or name != "label") and truth(value) is not None)
        is_verdict &= name not in fields.read
        if is_verdict and not truth(fields.get(name)):
            raise BadRecord(
                f"it is preference data, {_FOR_DPO}, and {name!r} marks its reply as a bad one. "
                "To train on the good ones alone, give --skip_bad_records"
            )
    for item in items if is_masked(fields, reply=False) else ():
        if isinstance(item, Chat):
            item.messages = _context(item.messages)
        elif isinstance(item, Tokens):
            item.supervised = np.zeros(len(item.ids), dtype=bool)
        else:
            item.text = ""
    return items


def _pair(fields: Fields, names: list[str], reply: str | None, args: RecordArguments, auto: bool = False) -> list[Item]:
    prompts = [fields.need(name) for name in names]
    answers = fields.need(reply) if reply else None
    if len(names) == 1 and _is_chat(prompts[0]):  # TRL's conversational form: only the completion is trained
        asked = _context(read_messages(fields, names[0], prompts[0]))
        return [_chat(fields, asked + _reply(fields, reply, answers or None), args)]

    # Each case is a prompt's parts, Alpaca's input, and an answer.
    cases: list[tuple[list[Json], Json, Json]]
    if reply == "instances" and auto:
        cases = [(prompts, instance.get("input"), instance.need("output")) for instance in fields.each(reply)]
    else:
        extra = fields.get("input", "context") if auto and names == ["instruction"] else None
        several = _answers(fields, reply, answers, auto)
        columns = isinstance(prompts[-1], list) and len(prompts[-1]) == len(several) > 1
        if columns and names[-1] not in _DOCUMENTS:  # as many questions as answers: they go together
            cells = [*prompts, extra]
            rows = zip(*(_spread(cell, len(several)) for cell in cells), several, strict=True)
            cases = [(row[:-2], row[-2], row[-1]) for row in map(list, rows)]
        else:
            cases = [(prompts, extra, answer) for answer in several]

    earlier = fields.get("history")
    history = [] if earlier in (None, "", "[]", []) else read_messages(fields, "history", earlier)
    chats: list[Item] = []
    for cells, extra, answer in cases or [(prompts, None, None)]:
        parts = [_cell(fields, name, cell) for name, cell in zip(names, cells, strict=True)]
        if args.add_t5_tags:
            parts = [" ".join(f"{name}: {part}" for name, part in zip(names, parts, strict=True))]
        prompt = args.source_prefix + "\n".join(part for part in parts if part)
        user: Message = {"role": "user", "content": prompt}
        if more := "" if is_null(extra) else _cell(fields, "input", extra):  # the Alpaca prompt shows the two apart
            user |= {"content": f"{prompt}\n{more}", "input_at": len(prompt) + 1}
        chat = _chat(fields, [*history, user, *_reply(fields, reply, answer)], args)
        chat.raw = auto and names == ["prompt"] and reply in ("completion", None)
        chat.raw &= not (history or chat.tools or _is_chat(answer))
        chats.append(chat)
        if user["content"] == args.source_prefix and not chat.raw:
            fields.notes.add("a prompt is empty")
    return chats


def _spread(cell: Json, count: int) -> list[Json]:
    return cell if isinstance(cell, list) and len(cell) == count else [cell] * count


def _answers(fields: Fields, name: str | None, value: Json, auto: bool) -> list[Json]:
    """A list of texts is several answers. A list of objects is one."""
    if name == "label" and auto:  # GLUE hides a test label as -1; STS-B's are float32
        hidden = str(value) in ("-1", "-1.0", "")
        return [None if hidden else round(value, 4) if isinstance(value, float) else value]
    items = value if isinstance(value, list) else [value]
    if name == "answers" and all(isinstance(item, dict) and "text" in item for item in items):  # SQuAD
        texts = fields.need("answers.text")
        return texts if isinstance(texts, list) else [texts]
    return value if isinstance(value, list) and not any(isinstance(item, dict) for item in value) else [value]


def _reply(fields: Fields, name: str | None, value: Json) -> list[Message]:
    if name is None or value is None:
        return []
    if _is_chat(value):
        return read_messages(fields, name, value)
    return [{"role": "assistant", "content": _cell(fields, name, value)}]


def _cell(fields: Fields, name: str, value: Json) -> str:
    """A column's value as text. What was not text already gets a note."""
    if _is_chat(value):
        raise BadRecord(f"{name!r} holds messages where text is expected. Give it alone, as --messages_column")
    if isinstance(value, dict) or _lists_records(value):
        fields.notes.add("an object was written as JSON text")
        return as_json(value, name)
    if isinstance(value, list) and len(value) > 1:
        fields.notes.add(f"the list in {name!r} was joined with spaces")
    return as_text(value, name)


def _chat(fields: Fields, messages: list[Message], args: RecordArguments) -> Chat:
    owner = fields.holder(*SYSTEM)
    name = args.system_column or owner.first(*SYSTEM)
    value = fields.need(name) if name else None
    if name and not is_null(value) and (system := read_system(owner, name, value)):
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"] != system:
            raise BadRecord("it has two different system prompts, one in a column and one in a message")
    return Chat(messages, read_tools(fields))


def _tokens(fields: Fields) -> list[Tokens]:
    ids = _integers(fields, "input_ids")
    supervised = None
    for name in filter(fields.first, ("labels", "completion_mask", "assistant_masks", "loss_mask")):
        values = _integers(fields, name, len(ids))
        mask = values != (-100 if name == "labels" else 0)
        supervised = mask if supervised is None else supervised & mask
    numbers = _integers(fields, "attention_mask", len(ids)) if fields.first("attention_mask") else np.ones_like(ids)
    labels = _integers(fields, "labels") if fields.first("labels") else ids
    if ((labels != ids) & (labels != -100) & (numbers != 0)).any():
        raise BadRecord("each label must be -100 or equal its input id. Don't shift labels: training does that")
    cuts = np.flatnonzero(np.diff(numbers)) + 1
    if fields.first("seq_lengths"):
        lengths, real = _integers(fields, "seq_lengths"), np.flatnonzero(numbers)
        if lengths.sum() not in (len(ids), len(real)) or (lengths < 1).any():
            raise BadRecord(f"seq_lengths must be positive and sum to the {len(ids)} tokens, not {lengths.sum()}")
        ends = np.cumsum(lengths)[:-1]
        cuts = np.union1d(cuts, ends if lengths.sum() == len(ids) else real[ends])
    spans = [(a, b) for a, b in zip([0, *cuts], [*cuts, len(ids)], strict=True) if a < b and numbers[a]]
    return [Tokens(ids[a:b], None if supervised is None else supervised[a:b]) for a, b in spans or [(0, 0)]]


def _integers(fields: Fields, name: str, length: int | None = None) -> np.ndarray:
    value = fields.get(name)
    try:
        array = np.asarray(parse_json(value) if isinstance(value, str) else value)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise BadRecord(f"{name!r} must be a list of whole numbers, not {brief(value)}")
    if length is not None and len(array) != length:
        raise BadRecord(f"{name!r} has {len(array)} entries for {length} input_ids")
    return array.astype(np.int64)
