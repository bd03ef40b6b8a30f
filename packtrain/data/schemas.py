"""A record of any known shape to plain text, a conversation, or ready tokens."""

import dataclasses
import operator
import re
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from packtrain.data import chat_formats, records
from packtrain.data.chat_formats import (
    CHATS,
    MEDIA,
    SYSTEM,
    Message,
    is_masked,
    is_message,
    read_messages,
    truth,
)
from packtrain.data.records import (
    MAX_RECORD,
    WRAPPERS,
    BadRecord,
    Block,
    Cell,
    Fields,
    Json,
    as_text,
    brief,
    column_key,
    is_null,
)
from packtrain.flags.data import DataArguments, RecordArguments
from packtrain.flags.run import Start

# Bytes: a conversation is tokenized whole, which takes up to 300 times its size.
_MAX_CHAT = 2 << 20
_MAX_MESSAGES = 4096  # a template that rewrites earlier turns renders it again for each reply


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
    # In preference data: or else rejected.
    chosen: bool | None = dataclasses.field(default=None, kw_only=True)
    # The record had no messages.
    of_columns: bool = dataclasses.field(default=False, kw_only=True, compare=False)
    # Raw, and its prompt is no user's message.
    one_text: bool = dataclasses.field(default=False, kw_only=True)


@dataclasses.dataclass
class Tokens:
    ids: np.ndarray
    supervised: np.ndarray | None  # None for plain text, which may be split


Item = Text | Chat | Tokens


@dataclasses.dataclass(frozen=True)
class PreferenceRules:
    """How a script reads preference data."""

    needs_pairs: bool  # a lone reply with a label is a bad record
    rejected_column: str | None
    # A prompt is put as the model was trained on it, and may not be empty. It is false only in a
    # run that began when pairs of strings were always joined.
    follows_model: bool

    @classmethod
    def of(cls, args: DataArguments, start: Start) -> "PreferenceRules | None":
        """The rules of this run, or None if its script reads ordinary examples."""
        if args.schema == "examples":
            return None
        return cls(args.schema == "pairs", args.rejected_column, not start.joins_pairs)


TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "attention_mask")
_TEXTS = ("text", "content")
# Lists of records inside a record; the last two are SQuAD's.
_NESTED = (*WRAPPERS, "paragraphs", "qas")
_CHOSEN = ("chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output")
_REJECTED = (
    "rejected",
    "rejected_response",
    "response_rejected",
    "rejected_messages",
    "non_preferred_output",
)
_VERDICTS = ("label", "kto_tag")
_YES_OR_NO = ("yes", "no", "true", "false", "1", "0")
# Beside a pair, `source` is no prompt.
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # in hh-rlhf's transcripts
_PRINTED_MESSAGE = re.compile(
    r"""(?is)\[\s*\{(?=.*?['"](role|from)['"]: ?['"](user|human|assistant|gpt|system)['"])"""
)
_OBJECTS = re.compile(r"\[\s*\{|\{'")  # how one prints, or a list of them, or the JSON of that list
# As a `type`.
_API_ITEM = re.compile(r"message|reasoning|thinking|tool_use|output_text|\w+_call(_output)?")
_GENERATED = (
    "prompt_index",
    "prompt",
    "references",
    "finish_reason",
    "diffusion_steps",
    "scores",
    "reward",
)
_FOR_DPO = "for train_dpo.py or pack_data.py --preference"
# Prompts that often come as a list of sentences.
_DOCUMENTS = ("source", "document", "article", "content")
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


def known_columns(args: RecordArguments, preference: PreferenceRules | None = None) -> set[str]:
    paired = (name for prompts, replies in _PAIRS.items() for name in (*prompts, *replies))
    guessed = {*CHATS, *_TEXTS, "input_ids", "context", *paired}
    named = {*map(column_key, _named(args, preference))}
    return named | {*_CHOSEN, *_REJECTED, *guessed} if preference else named or guessed


def _named(args: RecordArguments, preference: PreferenceRules | None) -> list[str]:
    named = [args.text_column, *args.prompt_column, args.response_column, args.messages_column]
    named += [
        args.source_lang,
        args.target_lang,
        preference.rejected_column if preference else None,
    ]
    return [name for name in named if name]


def is_record(
    value: Json, args: RecordArguments, preference: PreferenceRules | None = None
) -> bool:
    try:
        return bool(parse_record(value, args, preference=preference))
    except BadRecord:
        return False


def ground_truth(columns: dict[str, Json], notes: set[str]) -> list[str]:
    """The right answers that verl's and TRL's records keep for a reward function, beside a prompt with no reply."""
    fields = Fields(columns)
    owner = (
        fields.inside("reward_model")
        if isinstance(fields.values.get("reward_model"), dict)
        else fields
    )
    value = owner.get("ground_truth", "solution", "answer")
    answers = [
        item for item in (value if isinstance(value, list) else [value]) if not is_null(item)
    ]
    if texts := [str(item) for item in answers if isinstance(item, str | int | float)]:
        notes -= {f"unread key {name!r}" for name in fields.read}
    return texts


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
    preference: PreferenceRules | None = None,
) -> tuple[list[Item], str]:
    """The record's items (one for each of several answers), and a description of the columns read.

    `notes` gets a line for each key, at any depth, that was not read, and for whatever was rewritten.
    `numbers` has the names of numeric columns to read as well, and gets their values.
    """
    if isinstance(record, BadRecord):
        raise record
    if isinstance(record, Block) and not (
        args.prompt_column or args.messages_column or args.source_lang or numbers
    ):
        return [Text(record["text"], record.first, record.last)], "plain text"
    value = records.as_object(cast(Json, records.as_record(record)), "a record")
    root = Fields((wrapper := getattr(record, "wrapper", None)) or value)
    fields = root.open("", value, "a record") if wrapper else root
    if numbers:
        numbers |= {name: fields.number(name) for name in numbers}
        fields.carried = {*map(column_key, numbers)}
    items = _items(fields, args, need_reply, preference)
    _check_sizes(items, need_reply, args.given_row_length or 0)
    asked = [item.messages[:-1] for item in items[:2] if isinstance(item, Chat)]
    if need_reply and not preference and len(asked) == 2 and asked[0] == asked[1]:
        fields.notes.add(
            "it lists several replies to one prompt, and each becomes an example, whatever its rank"
        )
    unread = list(dict.fromkeys(root.unread()))
    if notes is not None:
        notes |= root.notes | {f"unread key {path[:200]!r}" for path in unread}
    return items, ", ".join(fields.read) + (f" (not {', '.join(unread)})" if unread else "")


def _check_sizes(items: list[Item], need_reply: bool, row: int) -> None:
    """The limits grow with a very long row, so that any conversation that fits it can be read."""
    total, most_bytes, most_messages = 0, max(_MAX_CHAT, 8 * row), max(_MAX_MESSAGES, row // 32)
    for item in items:
        # A prompt is not split.
        values: list[object] = [item.text] if isinstance(item, Text) and not need_reply else []
        if isinstance(item, Chat):
            if len(item.messages) > most_messages:
                raise BadRecord(
                    f"a conversation is over the limit of {most_messages:,} messages. Split it up"
                )
            values = [
                *item.tools,
                *(value for message in item.messages for value in message.values()),
            ]
        size = len("".join(map(str, values)).encode(errors="replace"))
        if size > most_bytes:
            raise BadRecord(
                f"a prompt or conversation is over the limit of {most_bytes:,} bytes. Shorten it"
            )
        if (total := total + size) > MAX_RECORD:
            raise BadRecord(
                f"its examples add up to over the limit of {MAX_RECORD:,} bytes. Split it up"
            )


def _items(
    fields: Fields, args: RecordArguments, need_reply: bool, preference: PreferenceRules | None
) -> list[Item]:
    named = [fields.steps(path)[0] for path in _named(args, preference)]
    if (
        "prompt_index" in fields.values
        and "completion" in fields.values
        and not (named or preference)
    ):
        return [_generated(fields, args)]
    if not named and (media := next((name for name in MEDIA if fields.get(name)), None)):
        raise BadRecord(
            f"{media!r} holds images, audio or video, and only text can be trained on. To leave it out, "
            "name the text with --text_column, --prompt_column and --response_column, or --messages_column"
        )
    if preference:
        return _masked(fields, [*_preferences(fields, args, preference)])
    if need_reply and not named:
        _refuse_pairs(fields)
    nested = next((name for name in _NESTED if _lists_records(fields.values.get(name))), None)
    is_here = (
        not nested
        or fields.first("translation")
        or all(fields.holder(name).first(name) for name in named)
    )
    if is_here and (items := (_named_items if named else _guessed_items)(fields, args, need_reply)):
        if need_reply and any(isinstance(item, Chat) for item in items):
            _refuse_bad_reply(fields, bool(named))
        return _masked(fields, items) if need_reply else items
    if nested:
        return [
            item
            for inner in fields.each(nested)
            for item in _items(inner, args, need_reply, preference)
        ]
    if isinstance(languages := fields.values.get("translation"), dict):
        raise BadRecord(f"choose among {', '.join(languages)} with --source_lang and --target_lang")
    raise BadRecord(
        f"no known shape has the columns {', '.join(fields.values)[:300] or '(none)'}. Name them with --text_column, "
        "with --prompt_column and --response_column, or with --messages_column"
    )


def _generated(fields: Fields, args: RecordArguments) -> Chat:
    """A line of generate.py's output. The columns that it kept are about another reply, so none of them is obeyed."""
    fields.read |= {name: None for name in _GENERATED if name in fields.values}
    if fields.values.get("finish_reason") == "length":
        fields.notes.add(
            "a generated reply was cut off by --max_new_tokens, and is trained as if it ended there"
        )
    text, thought = as_text(fields.need("completion"), "completion"), fields.text("reasoning")
    reply = {"role": "assistant", "content": f"<think>{thought}</think>{text}" if thought else text}
    if messages := fields.get("messages"):
        return Chat(
            [*_context(read_messages(fields, "messages", messages)), reply],
            chat_formats.read_tools(fields),
        )
    asked = {"role": "user", "content": args.source_prefix + fields.text("prompt")}
    return Chat(_chat(fields, [asked, reply], args).messages, raw=True)


def _lists_records(value: Json) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and not is_message(value[0])
    )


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
    empty = [
        name for name in args.prompt_column if is_null(fields.values.get(column_key(name), ""))
    ]
    fields.first(*map(column_key, empty))
    names = [name for name in args.prompt_column if name not in empty]
    return _pair(fields, names or args.prompt_column, args.response_column, args)


def _guessed_items(fields: Fields, args: RecordArguments, need_reply: bool) -> list[Item]:
    """Nothing, if the record has no known shape."""
    if fields.first("input_ids"):
        return _tokens(fields)
    name = fields.first(*CHATS)
    # A song or a book has contents too.
    if name and (name != "contents" or _OBJECTS.match(str(fields.values[name]))):
        messages = read_messages(fields, name, fields.get(name))
        if need_reply and fields.first("completions"):  # Vertex's preference data
            raise BadRecord(
                f"it has scored 'completions'. Save the best and worst as chosen and rejected, {_FOR_DPO}"
            )
        if messages[-1]["role"] != "assistant" and (reply := fields.first(*_PAIRS["prompt",])):
            messages = _context(messages) + _reply(fields, reply, _value(fields, reply))
        return [_chat(fields, messages, args)]
    names, reply = _guess_pair(fields)
    if reply or (names and not need_reply and not fields.first("text")):
        return _pair(
            fields,
            names,
            reply if need_reply or fields.first(reply or "") else None,
            args,
            auto=True,
        )
    if name := next((name for name in _TEXTS if name in fields.values), None):
        if is_message(fields.raw) or fields.values.keys() == {"role", "content"}:
            # Open Assistant's trees
            replies = f"--prompt_column {name} --response_column replies.{name}"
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
    elif (
        prompt == ["input"]
        and isinstance(inner := fields.values["input"], dict)
        and "messages" in inner
    ):
        prompt = ["input.messages"]  # OpenAI's
    if found[0] in _CHOSEN:
        reply, chosen = found[0], fields.values[found[0]]
        # It has its prompt in it.
        if _is_chat(chosen) and parse_messages(chosen)[0]["role"] != "assistant":
            chat = reply
        elif chat:
            prompt, chat = [chat], None
    if chat:
        flags = f"--messages_column {chat}"
    elif prompt:
        flags = f"--prompt_column {' '.join(prompt)} --response_column {reply or 'COLUMN'}"
    else:
        flags = f"--text_column {reply or 'COLUMN'}"
    raise BadRecord(
        f"it is preference data ({', '.join(found)}), {_FOR_DPO}. For the chosen reply alone, give {flags}"
    )


def _preferences(fields: Fields, args: RecordArguments, rules: PreferenceRules) -> list[Chat]:
    """A chosen and a rejected conversation; or as in KTO's data, a lone one that a label says is either."""
    chosen = args.response_column or fields.first(*_CHOSEN)
    good = chosen or _guess_pair(fields)[1]  # ms-swift adds a rejected reply to an ordinary record
    if rejected := rules.rejected_column or fields.first(*_REJECTED):
        sides = _sides(fields, args, rules, {"chosen": good, "rejected": rejected})
        sides[0].chosen, sides[1].chosen = True, False
    elif (verdict := fields.first(*_VERDICTS)) and not fields.first(*_CHOSEN):
        if rules.needs_pairs:
            raise BadRecord(
                f"it has {verdict!r} and no rejected reply. Such data needs --loss_type kto"
            )
        sides = _sides(fields, args, rules, {"labelled": good})
        sides[0].chosen = _verdict(fields.get(verdict))
        if sides[0].chosen is None:
            raise BadRecord(
                f"{verdict!r} must be true or false, not {brief(fields.values[verdict])}"
            )
    else:
        raise BadRecord(
            f"its rejected reply is missing or null; its columns are {', '.join(fields.values)[:300]}. Preference "
            "data has chosen and rejected (or give --response_column and --rejected_column), or a true or false label"
        )
    return sides


def _verdict(value: Json) -> bool | None:
    return False if str(value) in ("-1", "-1.0") else truth(value)


def _sides(
    fields: Fields, args: RecordArguments, rules: PreferenceRules, columns: dict[str, str | None]
) -> list[Chat]:
    """A conversation for each reply's column, all with one prompt and one form. None means the end of `messages`."""
    names = list(columns.values())
    values = [_value(fields, name, lone=True) if name else None for name in names]
    sides = [_reply(fields, name, value) for name, value in zip(names, values, strict=True)]
    if all(transcripts := [_transcript(value) for value in values]):
        fields.notes.add("a transcript of Human and Assistant was read as messages")
        sides = transcripts
    chat = (
        _chat(fields, [], args)
        if names[0] and any(map(_has_prompt, sides))
        else _asked(fields, args, rules)
    )
    if chat and chat.messages and chat.messages[-1]["role"] == "assistant":
        if names[0]:
            chat.messages = _without_reply(chat.messages, sides, fields)
        elif len(sides) == 2:
            sides[0], chat.messages = chat.messages, []
        else:
            sides[0], chat.messages = chat.messages[-1:], chat.messages[:-1]
    if missing := [what for what, side in zip(columns, sides, strict=True) if not side]:
        raise BadRecord(
            f"its {missing[0]} reply is missing or null; its columns are {', '.join(fields.values)[:300]}"
        )
    is_text = not any(map(_is_chat, values))
    if chat is None:
        if is_text and len(sides) == 2:
            return _from_texts(sides[0][0]["content"], sides[1][0]["content"])
        raise BadRecord(
            "it has no prompt. Name its column with --prompt_column or --messages_column"
        )

    whole = next(filter(_has_prompt, sides), [])
    sides = [
        side if _has_prompt(side) else (_context(chat.messages) or _before(side, whole)) + side
        for side in sides
    ]
    sides = [_with_system(fields, side, args) for side in sides]
    shared = 0
    if len(sides) == 2:
        shared = _shared([*map(unweighted, sides[0][:-1])], [*map(unweighted, sides[1][:-1])])
        if any(side[shared]["role"] != "assistant" for side in sides):
            fields.notes.add("the two sides of a pair differ before their replies")
    chat.raw &= is_text
    chat.one_text = chat.raw and bool(_transcript(chat.messages[-1]["content"]))
    return [
        dataclasses.replace(chat, messages=_context(side[:shared]) + side[shared:])
        for side in sides
    ]


def _has_prompt(side: list[Message]) -> bool:
    return bool(side) and side[0]["role"] in ("system", "user")


def _before(replies: list[Message], whole: list[Message]) -> list[Message]:
    """The prompt of a side that has none: it stands for the other's last message, or for its last exchanges."""
    asks = [at + 1 for at, message in enumerate(whole) if message["role"] == "user"]
    earlier = asks[: len(asks) - sum(message["role"] == "user" for message in replies)]
    return whole[: earlier[-1] if earlier and len(replies) > 1 else -1]


def _shared(left: Sequence[object], right: Sequence[object]) -> int:
    """How many items both start with."""
    return [*map(operator.eq, left, right), False].index(False)


def _asked(fields: Fields, args: RecordArguments, rules: PreferenceRules) -> Chat | None:
    """A preference record's own prompt, if it has a column for one."""
    inner = fields.values.get("input")
    # OpenAI's
    owner = fields.inside("input") if isinstance(inner, dict) and "messages" in inner else fields
    if key := args.messages_column or (None if args.prompt_column else owner.first(*CHATS)):
        return _chat(owner, read_messages(owner, key, owner.need(key)), args)
    guessed = _guess_pair(fields)[0]
    if not (guessed and guessed[-1] in _QUESTIONS and fields.first(guessed[-1])):
        present = [name for name in (*_QUESTIONS, *CHATS) if name in fields.values]
        # A null one is refused below.
        guessed = [fields.first(*present) or present[0]] if present else []
    if not (names := args.prompt_column or guessed):
        return None
    chat = cast(Chat, _pair(fields, names, None, args, auto=not args.prompt_column)[0])
    if [message["content"] for message in chat.messages] == [
        args.source_prefix
    ] and rules.follows_model:
        raise BadRecord(f"its prompt, {names[0]!r}, is empty")
    return chat


def _without_reply(
    messages: list[Message], sides: list[list[Message]], fields: Fields
) -> list[Message]:
    """A prompt's column may go on to an answer, which is usually one of the sides again."""
    for side in sides:
        if 0 < len(side) < len(messages) and [*map(unweighted, messages[-len(side) :])] == [
            *map(unweighted, side)
        ]:
            return messages[: -len(side)]
    fields.notes.add(
        "a reply at the end of the prompt was left out, as the record has its replies in other columns"
    )
    return messages[:-1]


def _transcript(value: Json) -> list[Message]:
    """hh-rlhf's "Human: ... Assistant: ..." as messages. Nothing, for any other value."""
    turns = _SPEAKER.split(value) if isinstance(value, str) else []
    if turns[:2] != ["", "Human"]:
        return []
    roles = ["user" if speaker == "Human" else "assistant" for speaker in turns[1::2]]
    return [{"role": role, "content": text} for role, text in zip(roles, turns[2::2], strict=True)]


def _from_texts(*texts: str) -> list[Chat]:
    """The words that both texts start with are their prompt. A script without spaces is cut anywhere."""
    shared = texts[0][: _shared(*texts)]
    prompt = shared.rpartition(" ")[0] or shared  # as in a token, a space goes with the next word
    if not prompt or re.match("[A-Za-z]{2}", texts[0][len(prompt) - 1 :]):
        raise BadRecord(
            "it has no prompt, and its two texts start differently. Name one with --prompt_column"
        )
    asked = {"role": "user", "content": prompt}
    return [
        Chat([asked, {"role": "assistant", "content": x[len(prompt) :]}], raw=True, one_text=True)
        for x in texts
    ]


def unweighted(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in ("weight", "masked_spans")}


def _context(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} for message in messages]


def _refuse_bad_reply(fields: Fields, named: bool) -> None:
    # Beside other columns, a label may be a class.
    as_in_kto = bool(fields.read.keys() & {"completion", *CHATS})
    for name in _VERDICTS:
        value = fields.values.get(name)
        is_boolean = not named and str(value).lower() in ("true", "false")
        is_verdict = is_boolean or ((as_in_kto or name != "label") and _verdict(value) is not None)
        if is_verdict and name not in fields.read and not _verdict(fields.get(name)):
            advice = "To train on the good ones alone, give --skip_bad_records"
            raise BadRecord(
                f"it is preference data, {_FOR_DPO}, and {name!r} marks its reply as a bad one. {advice}"
            )


def _masked(fields: Fields, items: list[Item]) -> list[Item]:
    """Obey a key that leaves the whole record out of the loss."""
    for item in items if is_masked(fields, reply=False) else ():
        if isinstance(item, Chat):
            item.messages = _context(item.messages)
        elif isinstance(item, Tokens):
            item.supervised = np.zeros(len(item.ids), dtype=bool)
        else:
            item.text = ""
    return items


def _pair(
    fields: Fields, names: list[str], reply: str | None, args: RecordArguments, auto: bool = False
) -> list[Item]:
    prompts = [_value(fields, name) for name in names]
    answers = _value(fields, reply) if reply else None
    # TRL's conversational form: only the completion is trained
    if len(names) == 1 and _is_chat(prompts[0]):
        asked = _context(read_messages(fields, names[0], prompts[0]))
        return [_chat(fields, asked + _reply(fields, reply, answers or None), args)]

    # Each case is a prompt's parts, Alpaca's input, and an answer.
    cases: list[tuple[list[Json], Json, Json]] = []
    if reply == "instances" and auto:
        cases = [
            (prompts, instance.get("input"), instance.need("output"))
            for instance in fields.each(reply)
        ]
    else:
        extra = fields.get("input", "context") if auto and names == ["instruction"] else None
        several = _answers(fields, reply, answers, auto)
        # As many questions as answers go together, and so does any other list of that length.
        paired = (
            isinstance(prompts[-1], list)
            and len(prompts[-1]) == len(several) > 1
            and names[-1] not in _DOCUMENTS
        )
        for i, answer in enumerate(several):
            own = [
                x[i] if paired and isinstance(x, list) and len(x) == len(several) else x
                for x in (*prompts, extra)
            ]
            cases.append((own[:-1], own[-1], answer))

    history: list[Message] = []
    with fields.optional(lenient=not auto):
        if (earlier := fields.get("history")) not in (None, "", "[]", []):
            history = read_messages(fields, "history", earlier)
    chats: list[Item] = []
    for cells, extra, answer in cases or [(prompts, None, None)]:
        parts = [_cell(fields, name, cell) for name, cell in zip(names, cells, strict=True)]
        if args.add_t5_tags:
            parts = [" ".join(f"{name}: {part}" for name, part in zip(names, parts, strict=True))]
        prompt = args.source_prefix + "\n".join(part for part in parts if part)
        user: Message = {"role": "user", "content": prompt}
        # The Alpaca prompt shows the two apart.
        if more := "" if is_null(extra) else _cell(fields, "input", extra):
            user |= {"content": f"{prompt}\n{more}", "input_at": len(prompt) + 1}
        chat = _chat(fields, [*history, user, *_reply(fields, reply, answer)], args)
        chat.of_columns = not (history or chat.tools or _is_chat(answer))
        chat.raw = (
            chat.of_columns and auto and names == ["prompt"] and reply in ("completion", None)
        )
        chats.append(chat)
        if user["content"] == args.source_prefix and not chat.raw:
            fields.notes.add("a prompt is empty")
    return chats


def _value(fields: Fields, name: str, lone: bool = False) -> Json:
    """A string is text, unless it is a table's cell that prints a list of messages, or if `lone` one message."""
    if not isinstance(value := fields.need(name), Cell) or not re.search("(?i)role|from", value):
        return value
    try:
        parsed = records.parse_cell(value)
    except BadRecord as bad:
        if _PRINTED_MESSAGE.match(value):
            raise BadRecord(f"{name!r} holds messages that are cut off or damaged: {bad}") from None
        return value
    return parsed if _is_chat(parsed) and (lone or isinstance(parsed, list)) else value


def _answers(fields: Fields, name: str | None, value: Json, auto: bool) -> list[Json]:
    """A list of texts is several answers. A list of objects is one."""
    if name == "label" and auto:  # GLUE hides a test label as -1; STS-B's are float32
        hidden = str(value) in ("-1", "-1.0", "")
        return [None if hidden else round(value, 4) if isinstance(value, float) else value]
    items = value if isinstance(value, list) else [value]
    # SQuAD
    if name == "answers" and all(isinstance(item, dict) and "text" in item for item in items):
        texts = fields.need("answers.text")
        return texts if isinstance(texts, list) else [texts]
    return (
        value
        if isinstance(value, list) and not any(isinstance(item, dict) for item in value)
        else [value]
    )


def _reply(fields: Fields, name: str | None, value: Json) -> list[Message]:
    if name is None or value is None or value == []:
        return []
    if _is_chat(value):
        return read_messages(fields, name, value)
    return [{"role": "assistant", "content": _cell(fields, name, value)}]


def _cell(fields: Fields, name: str, value: Json) -> str:
    """A column's value as text. What was not text already gets a note."""
    if _is_chat(value):
        raise BadRecord(
            f"{name!r} holds messages where text is expected. Give it alone, as --messages_column"
        )
    kinds = (
        [item.get("type") for item in value if isinstance(item, dict)]
        if isinstance(value, list)
        else []
    )
    if kinds and all(_API_ITEM.fullmatch(str(kind)) for kind in kinds):
        raise BadRecord(
            f"{name!r} holds an API's items, such as {kinds[0]}. Save the conversation as `messages`"
        )
    if isinstance(value, dict) or _lists_records(value):
        fields.notes.add("an object was written as JSON text")
        return records.as_json(value, name)
    if isinstance(value, list) and len(value) > 1:
        fields.notes.add(f"the list in {name!r} was joined with spaces")
    return as_text(value, name)


def _chat(fields: Fields, messages: list[Message], args: RecordArguments) -> Chat:
    chat = Chat(messages and _with_system(fields, messages, args))
    with fields.holder("tools").optional(lenient=bool(args.prompt_column or args.messages_column)):
        chat.tools = chat_formats.read_tools(fields)
    return chat


def _with_system(fields: Fields, messages: list[Message], args: RecordArguments) -> list[Message]:
    owner = fields.holder(*SYSTEM)
    name = args.system_column or owner.first(*SYSTEM)
    value = fields.need(name) if name else None
    if name and not is_null(value) and (system := chat_formats.read_system(owner, name, value)):
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"] != system:
            raise BadRecord(
                "it has two different system prompts, one in a column and one in a message"
            )
    return messages


def _tokens(fields: Fields) -> list[Item]:
    ids = _integers(fields, "input_ids")
    given = {
        name: _integers(fields, name, len(ids))
        for name in ("labels", *TOKEN_MASKS)
        if fields.first(name)
    }
    numbers, labels = given.pop("attention_mask", np.ones_like(ids)), given.get("labels", ids)
    masks = [values != (-100 if name == "labels" else 0) for name, values in given.items()]
    if ((labels != ids) & (labels != -100) & (numbers != 0)).any():
        raise BadRecord(
            "each label must be -100 or equal its input id. Don't shift labels: training does that"
        )
    cuts = np.flatnonzero(np.diff(numbers)) + 1
    if fields.first("seq_lengths"):
        lengths, real = _integers(fields, "seq_lengths"), np.flatnonzero(numbers)
        if lengths.sum() not in (len(ids), len(real)) or (lengths < 1).any():
            raise BadRecord(
                f"seq_lengths must be positive and sum to the {len(ids)} tokens, not {lengths.sum()}"
            )
        ends = np.cumsum(lengths)[:-1]
        cuts = np.union1d(cuts, ends if lengths.sum() == len(ids) else real[ends])
    spans = [
        (a, b) for a, b in zip([0, *cuts], [*cuts, len(ids)], strict=True) if a < b and numbers[a]
    ]
    return [
        Tokens(ids[a:b], np.all([x[a:b] for x in masks], 0) if masks else None)
        for a, b in spans or [(0, 0)]
    ]


def _integers(fields: Fields, name: str, length: int | None = None) -> np.ndarray:
    value = fields.get(name)
    try:
        array = np.asarray(records.parse_json(value) if isinstance(value, str) else value)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise BadRecord(f"{name!r} must be a list of whole numbers, not {brief(value)}")
    if length is not None and len(array) != length:
        raise BadRecord(f"{name!r} has {len(array)} entries for {length} input_ids")
    return array.astype(np.int64)
