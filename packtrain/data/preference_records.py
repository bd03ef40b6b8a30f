"""Read preference records, and refuse them where ordinary examples are expected.

A record has two sides, a chosen and a rejected one. In KTO's data it has one side, and a label that
says which it is. scored_lines.py makes pairs of the lines that generate.py has scored.
"""

import dataclasses
import itertools
import operator
import re
from collections.abc import Sequence

from packtrain.data.begun_replies import add_completion, is_begun
from packtrain.data.chat_formats import CHATS, Message, read_messages, truth
from packtrain.data.columns import (
    TRANSCRIPT_NOTE,
    column_value,
    guess_columns,
    is_chat,
    make_chat,
    read_columns,
    read_reply,
    read_transcript,
    with_system,
)
from packtrain.data.generated_lines import read_generated
from packtrain.data.items import Chat, as_context, unweighted
from packtrain.data.labelled_values import FOR_CLASSIFIER, LABEL_COLUMNS, OTHER_LABEL_COLUMNS
from packtrain.data.prompt_parts import context_columns, input_columns
from packtrain.data.records import BadRecord, Fields, Json, brief
from packtrain.data.scored_lines import ScoredLine
from packtrain.flags.data import DataArguments, RecordArguments
from packtrain.flags.run import Start

CHOSEN = ("chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output")
REJECTED = (
    "rejected",
    "rejected_response",
    "response_rejected",
    "rejected_messages",
    "non_preferred_output",
)
FOR_DPO = "for train_dpo.py or pack_data.py --preference"
_LABELS = ("label", "kto_tag")
_YES_OR_NO = ("yes", "no", "true", "false", "1", "0")
# The columns that may hold a pair's prompt. Beside a pair, `source` is not one.
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")

_Side = list[Message]


@dataclasses.dataclass(frozen=True)
class PreferenceRules:
    """How a script reads preference data."""

    needs_pairs: bool  # a lone reply with a label is a bad record
    rejected_column: str | None
    # A prompt is put as the model was trained on it, and may not be empty. This is false only in a
    # run that began when pairs of strings were always joined.
    follows_model: bool

    @classmethod
    def of(cls, args: DataArguments, start: Start) -> "PreferenceRules | None":
        """The rules of this run, or None if its script reads ordinary examples."""
        if not args.reads_preferences:
            return None
        return cls(args.schema == "pairs", args.rejected_column, not start.joins_pairs)


def read_preferences(fields: Fields, args: RecordArguments, rules: PreferenceRules) -> list[Chat]:
    """A chosen and a rejected conversation, or a lone one that a label says is either."""
    if isinstance(fields.raw, ScoredLine):
        return _read_scored(fields, fields.raw, args)
    chosen_column = args.response_column or fields.first(*CHOSEN)
    if not chosen_column:  # ms-swift adds a rejected reply to an ordinary record
        _, chosen_column = guess_columns(fields)

    rejected_column = rules.rejected_column or fields.first(*REJECTED)
    if rejected_column:
        columns = {"chosen": chosen_column, "rejected": rejected_column}
        chosen, rejected = _read_sides(fields, columns, args, rules)
        chosen.chosen = True
        rejected.chosen = False
        return [chosen, rejected]

    if not (chosen_column or args.messages_column or fields.first(*CHATS)):
        _refuse_class(fields)
    label = fields.first(*_LABELS)
    if not label or fields.first(*CHOSEN):
        raise BadRecord(
            f"{_missing_reply('rejected', fields)}. Preference data has chosen and rejected "
            "(or give --response_column and --rejected_column), or a true or false label"
        )
    if rules.needs_pairs:
        raise BadRecord(
            f"it has {label!r} and no rejected reply. Such data needs --loss_type kto; "
            f"or {FOR_CLASSIFIER}"
        )
    [chat] = _read_sides(fields, {"labelled": chosen_column}, args, rules)
    chat.chosen = _is_good(fields.get(label))
    if chat.chosen is None:
        value = brief(fields.values[label])
        raise BadRecord(f"{label!r} must be true or false, not {value}; {FOR_CLASSIFIER}")
    return [chat]


def _refuse_class(fields: Fields) -> None:
    """Refuse a record without a reply, if it has a label."""
    column = fields.first(*LABEL_COLUMNS, *OTHER_LABEL_COLUMNS)
    if column:
        raise BadRecord(f"it has {column!r}, and no reply to rank; {FOR_CLASSIFIER}")


def pairs_by_reward(args: RecordArguments, rules: PreferenceRules) -> bool:
    """Whether generate.py's lines are paired by their rewards. Columns that the user names win."""
    names_columns = args.changed("response_column", "prompt_column", "messages_column")
    return not (names_columns or rules.rejected_column or args.old_reading)


def states_preference(fields: Fields) -> bool:
    """Whether a record has a rejected reply or a label of its own."""
    return bool(fields.first(*REJECTED, *_LABELS))


def _read_scored(fields: Fields, line: ScoredLine, args: RecordArguments) -> list[Chat]:
    """The pair of a prompt's best line. Any other line gives nothing."""
    chosen = read_generated(fields, args, need_reply=True)
    # The columns that it kept from generate.py's input are about another reply.
    fields.carried.update(fields.values)
    if line.note:
        fields.notes.add(line.note)
    if line.worst is None:
        return []
    rejected = read_generated(Fields(dict(line.worst)), args, need_reply=True)
    chosen.chosen = True
    rejected.chosen = False
    return [chosen, rejected]


def _is_good(label: Json) -> bool | None:
    """What a label says of its reply, or None if it is neither true nor false. -1 is false."""
    return False if str(label) in ("-1", "-1.0") else truth(label)


def _missing_reply(which: str, fields: Fields) -> str:
    columns = ", ".join(fields.values)[:300]
    return f"its {which} reply is missing or null; its columns are {columns}"


def _read_sides(
    fields: Fields, columns: dict[str, str | None], args: RecordArguments, rules: PreferenceRules
) -> list[Chat]:
    """A conversation for each reply, all with one prompt and one form.

    `columns` maps what a reply is called in errors to its column. If the first has no column, that
    reply is the end of the record's messages.
    """
    names = list(columns.values())
    values = [column_value(fields, name, lone_message=True) if name else None for name in names]
    sides = [read_reply(fields, name, value) for name, value in zip(names, values, strict=True)]
    transcripts = [read_transcript(value) for value in values]
    if all(transcripts):
        fields.notes.add(TRANSCRIPT_NOTE)
        sides = transcripts

    prompt: Chat | None
    if names[0] and any(map(_has_prompt, sides)):
        prompt = make_chat(fields, [], args)  # only for its tools
        if not args.old_reading:
            sides = _with_opening(fields, sides, args)
    else:
        prompt = _read_prompt(fields, args, rules)
        if TRANSCRIPT_NOTE in fields.notes and not all(transcripts):
            for side in filter(None, sides):  # the space after the prompt's "Assistant:"
                side[0]["content"] = side[0]["content"].removeprefix(" ")

    if prompt and prompt.messages and prompt.messages[-1]["role"] == "assistant":
        if names[0] and _begins_reply(prompt.messages, sides, fields, args):
            sides = [_continuation(prompt.messages, side) if side else side for side in sides]
        elif names[0]:
            prompt.messages = _without_reply(prompt.messages, sides, fields)
        else:
            # In a pair the first side is the whole conversation, as the second may be too.
            start = 0 if len(sides) == 2 else -1
            sides[0] = prompt.messages[start:]
            prompt.messages = prompt.messages[:start]

    for which, side in zip(columns, sides, strict=True):
        if not side:
            raise BadRecord(_missing_reply(which, fields))
    are_texts = not any(map(is_chat, values))
    if prompt is None:
        if are_texts and len(sides) == 2:
            return _split_texts(sides[0][0]["content"], sides[1][0]["content"])
        raise BadRecord(
            "it has no prompt. Name its column with --prompt_column or --messages_column"
        )

    sides = [with_system(fields, side, args) for side in _with_prompts(sides, prompt.messages)]
    prompt.raw = prompt.raw and are_texts
    prompt.one_text = prompt.raw and bool(read_transcript(prompt.messages[-1]["content"]))
    return [dataclasses.replace(prompt, messages=side) for side in _mask_shared(sides, fields)]


def _read_prompt(fields: Fields, args: RecordArguments, rules: PreferenceRules) -> Chat | None:
    """The record's own prompt, if it has a column for one."""
    owner = fields.inside("input") if _has_openai_input(fields) else fields
    chat_column = args.messages_column
    if not chat_column and not args.prompt_column:
        chat_column = owner.first(*CHATS)
    if chat_column:
        return make_chat(owner, read_messages(owner, chat_column, owner.need(chat_column)), args)

    guessed = _guess_prompt_columns(fields)
    names = args.prompt_column or guessed
    if not names:
        return None
    chat = read_columns(fields, names, None, args, guessed=not args.prompt_column)[0]
    is_empty = [message["content"] for message in chat.messages] == [args.source_prefix]
    if is_empty and rules.follows_model:
        raise BadRecord(f"its prompt, {names[0]!r}, is empty")
    return chat


def _with_opening(fields: Fields, sides: list[_Side], args: RecordArguments) -> list[_Side]:
    """Give sides that have their own question what only a prompt of messages has before it.

    That is its system messages, and any whole exchanges.
    """
    names = args.prompt_column or ["prompt"]
    if len(names) > 1 or not fields.first(*fields.steps(names[0])[:1]):
        return sides
    unmarked = Fields(fields.raw)  # a prompt that adds nothing stays unread
    value = column_value(unmarked, names[0])
    if not is_chat(value):
        return sides
    prompt = as_context(read_messages(unmarked, names[0], value))
    system = list(itertools.takewhile(lambda message: message["role"] == "system", prompt))
    history = prompt[len(system) :] if prompt[-1]["role"] == "assistant" else []

    opened = []
    for side in sides:
        if side and side[0]["role"] == "user":
            has_history = _unweighted(side[:1]) == _unweighted(history[:1])
            side = system + ([] if has_history else history) + side
        opened.append(side)
    if opened != sides:
        fields.need(names[0])
    return opened


def _has_openai_input(fields: Fields) -> bool:
    """Whether the prompt is in input.messages, as in OpenAI's preference data."""
    value = fields.values.get("input")
    return isinstance(value, dict) and "messages" in value


def _guess_prompt_columns(fields: Fields) -> list[str]:
    names, _ = guess_columns(fields)
    if names and names[-1] in _QUESTIONS and fields.first(names[-1]):
        return names
    present = [name for name in (*_QUESTIONS, *CHATS) if name in fields.values]
    if not present:
        return []
    return [fields.first(*present) or present[0]]  # a null one is refused when it is read


def _begins_reply(
    prompt: list[Message], sides: list[_Side], fields: Fields, args: RecordArguments
) -> bool:
    """Whether the prompt's last message is the start of a reply that the sides go on with.

    In a column of whole conversations, or where a side repeats it, it is a finished reply.
    """
    is_conversation = args.messages_column or (not args.prompt_column and fields.first(*CHATS))
    if args.old_reading or is_conversation or any(map(_has_prompt, sides)):
        return False
    is_repeated = any(_unweighted(prompt[-len(side) :]) == _unweighted(side) for side in sides)
    return is_begun(prompt) and not is_repeated


def _continuation(prompt: list[Message], side: _Side) -> _Side:
    """The whole conversation, in which the side goes on with the prompt's begun reply."""
    chat = Chat(as_context(prompt))
    add_completion(chat, side, need_reply=True)
    return chat.messages


def _without_reply(prompt: list[Message], sides: list[_Side], fields: Fields) -> list[Message]:
    """Take the answer off a prompt that goes on to one. It is usually one of the sides again."""
    for side in sides:
        if 0 < len(side) < len(prompt):
            ending = prompt[-len(side) :]
            if _unweighted(ending) == _unweighted(side):
                return prompt[: -len(side)]
    fields.notes.add(
        "a reply at the end of the prompt was left out, "
        "as the record has its replies in other columns"
    )
    return prompt[:-1]


def _unweighted(messages: list[Message]) -> list[Message]:
    return [unweighted(message) for message in messages]


def _has_prompt(side: _Side) -> bool:
    return bool(side) and side[0]["role"] in ("system", "user")


def _with_prompts(sides: list[_Side], prompt: list[Message]) -> list[_Side]:
    """Put the record's prompt, or else the other side's, before each side that has none."""
    whole = next(filter(_has_prompt, sides), [])
    prompted = []
    for side in sides:
        if _has_prompt(side):
            prompted.append(side)
        elif prompt:
            prompted.append(as_context(prompt) + side)
        else:
            prompted.append(_borrow_prompt(side, whole) + side)
    return prompted


def _borrow_prompt(side: _Side, whole: _Side) -> list[Message]:
    """The start of `whole` that prompts `side`, which replaces its last message or exchanges."""
    user_ends = [index + 1 for index, message in enumerate(whole) if message["role"] == "user"]
    own_user_turns = sum(message["role"] == "user" for message in side)
    earlier_ends = user_ends[: len(user_ends) - own_user_turns]
    if earlier_ends and len(side) > 1:
        return whole[: earlier_ends[-1]]
    return whole[:-1]


def _mask_shared(sides: list[_Side], fields: Fields) -> list[_Side]:
    """Leave the messages that both sides start with out of the loss."""
    if len(sides) == 1:
        return sides
    chosen, rejected = sides
    shared = _common_length(_unweighted(chosen[:-1]), _unweighted(rejected[:-1]))
    roles = {side[shared]["role"] for side in sides}
    if roles != {"assistant"}:
        has_replied = any(message["role"] == "assistant" for message in chosen[:shared])
        asks_differently = not has_replied or roles <= {"system", "user"}
        if asks_differently and not fields.old_reading:
            raise BadRecord(
                f"its two sides differ at message {shared + 1}, before their replies, "
                "so they answer different prompts. Give both the same prompt"
            )
        fields.notes.add("the two sides of a pair differ before their replies")
    return [as_context(side[:shared]) + side[shared:] for side in sides]


def _common_length(left: Sequence[object], right: Sequence[object]) -> int:
    """How many items both sequences start with."""
    matches = map(operator.eq, left, right)
    return sum(itertools.takewhile(bool, matches))


def _split_texts(chosen: str, rejected: str) -> list[Chat]:
    """Take the words that both texts start with as their prompt.

    Text in a script without spaces is cut anywhere.
    """
    shared = chosen[: _common_length(chosen, rejected)]
    prompt = shared.rpartition(" ")[0] or shared  # as in a token, a space goes with the next word
    cuts_a_word = re.match("[A-Za-z]{2}", chosen[len(prompt) - 1 :])
    if not prompt or cuts_a_word:
        raise BadRecord(
            "it has no prompt, and its two texts start differently. Name one with --prompt_column"
        )
    user = {"role": "user", "content": prompt}
    chats = []
    for text in (chosen, rejected):
        reply = {"role": "assistant", "content": text[len(prompt) :]}
        chats.append(Chat([user, reply], raw=True, one_text=True))
    return chats


def refuse_pairs(fields: Fields) -> None:
    """Refuse a preference pair, and name the flags that would train on its chosen reply alone."""
    found = []
    for name in (*CHOSEN, *REJECTED):
        value = fields.values.get(name)
        if value and isinstance(value, str | list | dict):
            found.append(name)
    if not found:
        return
    if len(found) == 1 and str(fields.values[found[0]]).lower() in _YES_OR_NO:
        return  # a column that only says whether something was chosen
    raise BadRecord(
        f"it is preference data ({', '.join(found)}), {FOR_DPO}; "
        "or for a reward model, train_classifier.py. "
        f"For the chosen reply alone, give {_flags_for_chosen(fields, found[0])}"
    )


def _flags_for_chosen(fields: Fields, column: str) -> str:
    """The flags that read the chosen reply and its prompt. `column` holds one side of the pair."""
    chat_column = fields.first(*CHATS)
    prompt_columns, reply_column = guess_columns(fields)
    if prompt_columns == ["input"] and _has_openai_input(fields):
        prompt_columns = ["input.messages"]
    elif prompt_columns == ["instruction"] and "input" in fields.values:
        prompt_columns = [*context_columns(fields, prompt_columns), "instruction", "input"]
    elif prompt_columns and not is_chat(fields.values.get(prompt_columns[-1])):
        before = context_columns(fields, prompt_columns)
        prompt_columns = [*before, *prompt_columns, *input_columns(fields, prompt_columns)]

    if column in CHOSEN:
        reply_column = column
        chosen = fields.values[column]
        if is_chat(chosen):
            messages = read_messages(Fields({}), "messages", chosen)
            if messages[0]["role"] != "assistant":  # it has its prompt in it
                return f"--messages_column {column}"
        if chat_column:
            prompt_columns = [chat_column]
    elif chat_column:
        return f"--messages_column {chat_column}"

    reply_column = reply_column or "COLUMN"
    if prompt_columns:
        return f"--prompt_column {' '.join(prompt_columns)} --response_column {reply_column}"
    return f"--text_column {reply_column}"


def refuse_bad_reply(fields: Fields, columns_named: bool) -> None:
    """Refuse a record whose label marks its reply as a bad one, as in KTO's data."""
    # Beside other columns than KTO's, a `label` may be a class.
    has_kto_columns = bool(fields.read.keys() & {"completion", *CHATS})
    for name in _LABELS:
        value = fields.values.get(name)
        is_boolean = not columns_named and str(value).lower() in ("true", "false")
        is_kto_label = (has_kto_columns or name != "label") and _is_good(value) is not None
        if not (is_boolean or is_kto_label) or name in fields.read:
            continue
        if not _is_good(fields.get(name)):
            raise BadRecord(
                f"it is preference data, {FOR_DPO}, and {name!r} marks its reply as a bad one. "
                f"{FOR_CLASSIFIER}. To train on the good ones alone, give --skip_bad_records"
            )
