"""Recognise a record's schema, and read it as plain text, conversations or pre-tokenized data.

Columns that the user names win. Otherwise the schema is guessed from the names of the columns.
"""

import re
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from packtrain.data import records
from packtrain.data.begun_replies import add_completion
from packtrain.data.chat_formats import (
    AUDIO_AND_VIDEO,
    CHATS,
    MEDIA,
    Message,
    is_masked,
    is_message,
    read_messages,
)
from packtrain.data.columns import (
    REPLY_COLUMNS,
    column_text,
    column_value,
    guess_columns,
    is_chat,
    lists_records,
    make_chat,
    read_columns,
    read_reply,
)
from packtrain.data.generated_lines import is_generated, read_generated_chats
from packtrain.data.image_records import (
    Reader,
    UnreadImages,
    attach,
    attach_column,
    read_column,
    refuse_other_column,
)
from packtrain.data.items import Chat, Item, Text, Tokens, as_context
from packtrain.data.labelled_values import FOR_CLASSIFIER, LABEL_COLUMNS, OTHER_LABEL_COLUMNS
from packtrain.data.preference_records import (
    CHOSEN,
    FOR_DPO,
    REJECTED,
    PreferenceRules,
    read_preferences,
    refuse_bad_reply,
    refuse_pairs,
)
from packtrain.data.records import (
    MAX_RECORD,
    WRAPPERS,
    BadRecord,
    Block,
    Fields,
    Json,
    Record,
    as_text,
    column_key,
    is_null,
)
from packtrain.data.references import (
    answers_beside_reply,
    as_references,
    read_references,
    share_a_prompt,
)
from packtrain.data.reply_checks import (
    add_reasoning,
    drop_unfinished,
    refuse_ranked_replies,
    reply_to_text,
)
from packtrain.data.scored_lines import ScoredLine
from packtrain.data.split_names import split_called
from packtrain.data.token_records import read_tokens
from packtrain.flags.data import RecordArguments

# A conversation is tokenized whole, which takes up to 300 times its size in memory.
_MAX_CHAT_BYTES = 2 << 20
_MAX_MESSAGES = 4096  # a template that rewrites earlier turns renders it again for each reply
_TEXT_COLUMNS = ("text", "content")
# Columns that list records inside a record. The last two are SQuAD's.
_NESTED_COLUMNS = (*WRAPPERS, "paragraphs", "qas")
# How an object or a list of objects starts, as Python prints it or as JSON.
_OBJECTS = re.compile(r"\[\s*\{|\{'")


def parse_record(
    record: Json | BadRecord,
    args: RecordArguments,
    need_reply: bool = True,
    notes: set[str] | None = None,
    *,
    numbers: dict[str, float] | None = None,
    preference: PreferenceRules | None = None,
    read: Callable[[Fields], Sequence[Item]] | None = None,
    images: Reader | None = None,
    where: str = "",
) -> tuple[list[Item], str]:
    """The record's items, one for each of several answers, and a description of the columns read.

    `notes` gets a line for each key, at any depth, that was not read, and for each rewrite.
    `numbers` has the names of numeric columns to read as well, and gets their values.
    With `preference`, the record is read as preference data. `read` is another schema's reader.
    `images` opens the images of the record, which is at `where`. Without it, they are refused.
    """
    if isinstance(record, BadRecord):
        raise record
    needs_columns = args.prompt_column or args.messages_column or args.source_lang or numbers
    if isinstance(record, Block) and not (needs_columns or read):
        return [Text(record["text"], record.first, record.last, is_file=True)], "plain text"

    value = records.as_object(cast(Json, records.as_record(record)), "a record")
    if isinstance(record, Record) and record.wrapper:
        root = Fields(cast(dict[str, Json], record.wrapper))
        fields = root.open("", value, "a record")
    else:
        root = fields = Fields(value)
    root.old_reading = fields.old_reading = args.old_reading
    if numbers:
        numbers |= {name: fields.number(name) for name in numbers}
        fields.carried = {column_key(name) for name in numbers}

    if read:
        items = [attach(item, [], None, where) for item in read(fields)]
    else:
        items = list(read_items(fields, args, need_reply, preference, images, where))
        # A line of generate.py's only keeps the columns of its input.
        if images and not is_generated(fields):
            refuse_other_column(fields, items, images)
    for item in items:
        if isinstance(item, Chat):
            _forget_cuts(item.messages)
    if need_reply and not preference and len(items) == 1 and isinstance(items[0], Chat):
        items[0].references = answers_beside_reply(fields, args)
    _check_sizes(items, need_reply, args.given_row_length or 0)
    if need_reply and not preference and share_a_prompt(items):
        fields.notes.add("it lists several replies to one prompt, and each becomes an example")

    stated_split = fields.values.get("split")
    if isinstance(stated_split, str) and split_called(stated_split) and not args.old_reading:
        fields.get("split")  # split_column.py has obeyed it
    unread = list(dict.fromkeys(root.unread()))
    if unread and need_reply and not (preference or _named_columns(args, preference)):
        for name in set(LABEL_COLUMNS).intersection(map(column_key, unread)):
            root.notes.add(f"its {name!r} is not learned, only its text ({FOR_CLASSIFIER})")
    if notes is not None:
        notes |= root.notes | {f"unread key {path[:200]!r}" for path in unread}
    description = ", ".join(fields.read)
    if unread:
        description += f" (not {', '.join(unread)})"
    return items, description


def is_record(
    value: Json, args: RecordArguments, preference: PreferenceRules | None = None
) -> bool:
    """Whether the value can be read as a record to train on."""
    try:
        parse_record(value, args, preference=preference)
    except UnreadImages:
        return True
    except BadRecord:
        return False
    return True


def known_columns(args: RecordArguments, preference: PreferenceRules | None = None) -> set[str]:
    """The column names that a record is likely to have, by which a table's header is found."""
    named = {column_key(name) for name in _named_columns(args, preference)}
    guessed = {*CHATS, *_TEXT_COLUMNS, "input_ids", "context"}
    for prompts, replies in REPLY_COLUMNS.items():
        guessed.update(prompts, replies)
    if preference:
        return {*named, *guessed, *CHOSEN, *REJECTED}
    return named or guessed


def parse_messages(value: Json | list[Message]) -> list[Message]:
    """Messages of text in any known spelling, in the form that Hugging Face templates read."""
    chat = Chat(parse_unopened(value))
    attach(chat, [], None, where="")  # it refuses any image
    return chat.messages


def parse_unopened(value: Json | list[Message]) -> list[Message]:
    """Like parse_messages, for messages that may have images, for attach() to open later."""
    messages = read_messages(Fields({}), "messages", cast(Json, value))
    _forget_cuts(messages)
    return messages


def stated_references(item: Item) -> list[str]:
    """The right answers to an item that was read with need_reply=False.

    If there are none, and the item ends in a whole reply, then that reply is the reference.
    """
    return [] if isinstance(item, Tokens) else item.references


def _forget_cuts(messages: list[Message]) -> None:
    """Take off the mark of a reply that was cut off, which no template is to see."""
    for message in messages:
        message.pop("cut_off", None)


def _named_columns(args: RecordArguments, preference: PreferenceRules | None) -> list[str]:
    """The columns that the user's flags name."""
    names = [args.text_column, *args.prompt_column, args.response_column, args.messages_column]
    names += [args.source_lang, args.target_lang]
    if preference:
        names.append(preference.rejected_column)
    return [name for name in names if name]


def read_items(
    fields: Fields,
    args: RecordArguments,
    need_reply: bool,
    preference: PreferenceRules | None,
    images: Reader | None = None,
    where: str = "",
) -> Sequence[Item]:
    """The items of a record, or of the records that are nested in it."""
    named = [fields.steps(path)[0] for path in _named_columns(args, preference)]
    if is_generated(fields) and not (named or preference):
        chats = read_generated_chats(fields, args, need_reply)
        opened = [attach(chat, [], images, where) for chat in chats]
        return _finished(fields, opened, args) if need_reply else opened
    if not named:
        refuse_media(fields, AUDIO_AND_VIDEO)
    # A line of generate.py's has its images in its messages, and only keeps the column.
    listed = [] if isinstance(fields.raw, ScoredLine) else read_column(fields, named, images)
    if preference:
        replies = read_preferences(fields, args, preference)
        sides = attach_column(replies, listed, images, where)
        return _finished(fields, _apply_record_mask(fields, sides), args)
    if need_reply and not named:
        refuse_pairs(fields)

    nested = _nested_column(fields)
    if not nested or _has_own_columns(fields, named):
        read = read_named if named else _read_guessed
        items = read(fields, args, need_reply)
        if listed and not (items or named) and fields.first("texts"):  # The Cauldron, FineVision
            items = [read_conversation(fields, "texts", args, need_reply)]
        if listed and any(isinstance(item, Text) for item in items):
            fields.notes.add("a text beside an image is its caption: the reply to the image alone")
        items = attach_column(items, listed, images, where)
        if items and need_reply:
            if any(isinstance(item, Chat) for item in items):
                refuse_bad_reply(fields, bool(named))
            if not args.old_reading:
                if not named:
                    add_reasoning(fields, items)
                if share_a_prompt(items):
                    refuse_ranked_replies(fields, len(items))
            return _finished(fields, _apply_record_mask(fields, items), args)
        if items:
            read_references(fields, items, args)
            return items
    if nested:
        inner_items: list[Item] = []
        for inner in fields.each(nested):
            inner_items += read_items(inner, args, need_reply, preference, images, where)
        return inner_items

    languages = fields.values.get("translation")
    if isinstance(languages, dict):
        raise BadRecord(f"choose among {', '.join(languages)} with --source_lang and --target_lang")
    columns = ", ".join(fields.values)[:300] or "(none)"
    label = need_reply and fields.first(*LABEL_COLUMNS, *OTHER_LABEL_COLUMNS)
    hint = f"; {FOR_CLASSIFIER}, such as its {label!r}" if label else ""
    raise BadRecord(
        f"no known shape has the columns {columns}. Name them with --text_column, "
        f"with --prompt_column and --response_column, or with --messages_column{hint}"
    )


def _finished(fields: Fields, items: Sequence[Item], args: RecordArguments) -> Sequence[Item]:
    """The items, with those that have an unfinished reply marked as dropped."""
    # A generated line's finish_reason is not about the columns that it kept from its input.
    is_about_another = is_generated(fields) and "completion" not in fields.read
    return items if args.old_reading or is_about_another else drop_unfinished(fields, items)


def refuse_media(fields: Fields, names: Sequence[str] = MEDIA) -> None:
    """Refuse a record that has anything in one of these columns."""
    for name in names:
        if fields.get(name):
            raise BadRecord(
                f"{name!r} holds images, audio or video that this script can't read. "
                "To leave it out, name the text with --text_column, --prompt_column and "
                "--response_column, or --messages_column"
            )


def _nested_column(fields: Fields) -> str | None:
    """The column that lists records inside this one, if there is one."""
    for name in _NESTED_COLUMNS:
        if name in fields.values and lists_records(fields.values[name]):
            return name
    return None


def _has_own_columns(fields: Fields, named: list[str]) -> bool:
    """Whether the named columns are at this level or above it, rather than in nested records."""
    if fields.first("translation"):
        return True
    return all(fields.holder(name).first(name) for name in named)


def read_named(fields: Fields, args: RecordArguments, need_reply: bool) -> Sequence[Item]:
    """Read the columns that the flags name. Whatever else the record has is noted as unread."""
    if args.text_column:
        return [Text(column_text(fields, args.text_column, fields.need(args.text_column)))]
    if args.messages_column:
        messages = read_messages(fields, args.messages_column, fields.need(args.messages_column))
        return [make_chat(fields, messages, args)]
    if args.source_lang and args.target_lang:
        prefix = "translation." if fields.first("translation") else ""
        return read_columns(fields, [prefix + args.source_lang], prefix + args.target_lang, args)
    if need_reply and not args.response_column:
        raise BadRecord("--prompt_column needs --response_column for training")

    # A null part of a prompt is left out. If all are null, reading them gives the error.
    names = []
    for name in args.prompt_column:
        key = column_key(name)
        if key in fields.values and is_null(fields.values[key]):
            fields.first(key)  # a null that was looked for is not noted as unread
        else:
            names.append(name)
    return read_prompt_and_reply(
        fields, names or args.prompt_column, args.response_column, args, need_reply
    )


def _read_guessed(fields: Fields, args: RecordArguments, need_reply: bool) -> Sequence[Item]:
    """Read the record by the names of its columns. The list is empty if no schema has them."""
    if fields.first("input_ids"):
        return read_tokens(fields)

    if column := chat_column(fields):
        return [read_conversation(fields, column, args, need_reply)]

    names, reply = guess_columns(fields)
    if reply or (names and not need_reply and not fields.first("text")):
        if reply and not need_reply and not fields.first(reply):
            reply = None
        if reply in LABEL_COLUMNS and need_reply:
            fields.notes.add(f"its {reply!r} is trained as text ({FOR_CLASSIFIER} with a head)")
        if reply == "answer" and need_reply and not args.old_reading:
            reply = "solution" if _has_text(fields, "solution") else reply  # the working
        return read_prompt_and_reply(fields, names, reply, args, need_reply)

    for name in _TEXT_COLUMNS:
        if name in fields.values:
            _refuse_lone_message(fields, name)
            summary = None if args.old_reading else reply_to_text(fields, name, need_reply)
            if summary:
                return read_columns(fields, [name], summary, args, guessed=True)
            return [Text(as_text(fields.need(name), name))]
    return []


def chat_column(fields: Fields) -> str | None:
    """The column that holds a conversation by its usual name, if there is one."""
    name = fields.first(*CHATS)
    if name == "contents" and not _OBJECTS.match(str(fields.values[name])):
        return None  # a song or a book has contents too
    return name


def read_prompt_and_reply(
    fields: Fields, names: list[str], reply: str | None, args: RecordArguments, need_reply: bool
) -> list[Chat]:
    """Read the prompt in the columns `names`, and the replies in the column `reply`."""
    prompt = column_value(fields, names[0])
    if len(names) > 1 or not is_chat(prompt) or args.old_reading:
        return read_columns(fields, names, reply, args, guessed=not args.prompt_column)

    # TRL's conversational form, in which only the completion is trained.
    chat = make_chat(fields, as_context(read_messages(fields, names[0], prompt)), args)
    value = column_value(fields, reply) if reply else None
    answers = as_references(value) if isinstance(value, list) and not need_reply else []
    completion = [] if answers or value == "" else read_reply(fields, reply, value)
    add_completion(chat, completion, need_reply)
    chat.references = answers or chat.references
    return [chat]


def read_conversation(fields: Fields, name: str, args: RecordArguments, need_reply: bool) -> Chat:
    """Read a column of messages. If they end without a reply, another column may hold it."""
    messages = read_messages(fields, name, fields.get(name))
    if need_reply and fields.first("completions"):  # Vertex's preference data
        raise BadRecord(
            "it has scored 'completions'. "
            f"Save the best and worst as chosen and rejected, {FOR_DPO}"
        )
    if messages[-1]["role"] != "assistant":
        reply = fields.first(*REPLY_COLUMNS[("prompt",)])
        if reply:
            messages = as_context(messages) + read_reply(fields, reply, column_value(fields, reply))
    return make_chat(fields, messages, args)


def _has_text(fields: Fields, name: str) -> bool:
    value = fields.values.get(name)
    return isinstance(value, str) and bool(value.strip())


def _refuse_lone_message(fields: Fields, name: str) -> None:
    """Refuse a record whose text, in the column `name`, is one message of a conversation."""
    if not (is_message(fields.raw) or fields.values.keys() == {"role", "content"}):
        return
    if fields.values.get("replies"):  # Open Assistant's trees
        flags = f"--prompt_column {name} --response_column replies.{name}"
    else:
        flags = f"--text_column {name}"
    raise BadRecord(
        'it is one message. A record is a whole conversation: {"messages": [...]}. '
        f"Or give {flags}"
    )


def _apply_record_mask(fields: Fields, items: Sequence[Item]) -> Sequence[Item]:
    """Obey a key that leaves the whole record out of the loss."""
    if not is_masked(fields, reply=False):
        return items
    for item in items:
        if isinstance(item, Chat):
            item.messages = as_context(item.messages)
        elif isinstance(item, Tokens):
            item.supervised = np.zeros(len(item.ids), dtype=bool)
        else:
            item.text = ""
    return items


def _check_sizes(items: list[Item], need_reply: bool, row_length: int) -> None:
    """Refuse what is too large to tokenize at once.

    The limits grow with a very long row, so that any conversation that fits it can be read.
    """
    max_bytes = max(_MAX_CHAT_BYTES, 8 * row_length)
    max_messages = max(_MAX_MESSAGES, row_length // 32)
    total = 0
    for item in items:
        values: list[object] = []
        if isinstance(item, Chat):
            if len(item.messages) > max_messages:
                raise BadRecord(
                    f"a conversation is over the limit of {max_messages:,} messages. Split it up"
                )
            values += item.tools
            for message in item.messages:
                values += message.values()
        elif isinstance(item, Text) and not need_reply:
            values += [item.text, item.pair]  # text to train on is split, but a prompt is not

        size = len("".join(map(str, values)).encode(errors="replace"))
        if size > max_bytes:
            raise BadRecord(
                f"a prompt or conversation is over the limit of {max_bytes:,} bytes. Shorten it"
            )
        total += size
        if total > MAX_RECORD:
            raise BadRecord(
                f"its examples add up to over the limit of {MAX_RECORD:,} bytes. Split it up"
            )
