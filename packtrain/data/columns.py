"""Make conversations from a record's columns: its prompt, reply, history, system and tools."""

import re
from typing import NamedTuple

from packtrain.data import chat_formats, records
from packtrain.data.chat_formats import Message, is_message, read_messages
from packtrain.data.items import Chat, as_context
from packtrain.data.prompt_parts import choices_text, context_columns, input_columns
from packtrain.data.records import BadRecord, Cell, Fields, Json, as_text, is_null
from packtrain.flags.data import RecordArguments

# A prompt's columns, and the names that its reply may have. The first that a record has decides.
REPLY_COLUMNS = {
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
# Prompts that often come as a list of sentences.
_DOCUMENTS = ("source", "document", "article", "content")
# How a list of messages starts when it is printed into a table's cell.
_PRINTED_MESSAGE = re.compile(
    r"""(?is)\[\s*\{(?=.*?['"](role|from)['"]: ?['"](user|human|assistant|gpt|system)['"])"""
)
# The `type` of an item in an API's response.
_API_ITEM = re.compile(r"message|reasoning|thinking|tool_use|output_text|\w+_call(_output)?")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # in hh-rlhf's transcripts
TRANSCRIPT_NOTE = "a transcript of Human and Assistant was read as messages"


class _Exchange(NamedTuple):
    """The values that make one prompt and its reply."""

    prompt_parts: list[Json]
    alpaca_input: Json
    answer: Json


def guess_columns(fields: Fields) -> tuple[list[str], str | None]:
    """The prompt's columns, and the reply's column if the record has one."""
    candidates = [names for names in REPLY_COLUMNS if all(name in fields.values for name in names)]
    prompt = max(candidates, key=len, default=())
    reply = None
    for names in candidates:
        replies = [name for name in REPLY_COLUMNS[names] if name in fields.values]
        if replies and fields.first(*names, *replies):
            prompt = names
            reply = fields.first(*replies) or replies[0]
            break
    if prompt == ("question",) and fields.holder("context").first("context"):
        prompt = ("context", "question")
    return list(prompt), reply


def read_columns(
    fields: Fields,
    names: list[str],
    reply: str | None,
    args: RecordArguments,
    guessed: bool = False,
) -> list[Chat]:
    """A conversation for each answer in the column `reply`, to the prompt in the columns `names`.

    If the columns were `guessed` rather than named by the user, the conventions of the data sets
    that use those names apply too.
    """
    prompts = [column_value(fields, name) for name in names]
    answers = column_value(fields, reply) if reply else None
    if len(names) == 1 and is_chat(prompts[0]):
        # TRL's conversational form, in which only the completion is trained.
        context = as_context(read_messages(fields, names[0], prompts[0]))
        return [make_chat(fields, context + read_reply(fields, reply, answers or None), args)]

    is_completion = guessed and names == ["prompt"] and reply in ("completion", None)
    keeps_text = args.old_reading or args.template == "none" or reply == "completion"
    if len(names) == 1 and not keeps_text and (turns := _read_open_transcript(prompts[0])):
        return [_answer_transcript(fields, turns, read_reply(fields, reply, answers), args)]

    reads_parts = guessed and not args.old_reading
    contexts = context_columns(fields, names) if reads_parts else []
    all_names = [*contexts, *names]
    prompts = [column_value(fields, name) for name in contexts] + prompts

    choices = ""
    if guessed and reply == "instances":  # Self-Instruct
        instances = fields.each(reply)
        exchanges = [_Exchange(prompts, one.get("input"), one.need("output")) for one in instances]
    else:
        alpaca_input = _read_input(fields, names) if guessed else None
        answers = _list_answers(fields, reply, answers, guessed)
        if reads_parts:
            choices = choices_text(fields, names, answers)
        exchanges = _match_answers(names, prompts, alpaca_input, answers)

    history = _read_history(fields, lenient=not guessed)
    chats = []
    for exchange in exchanges or [_Exchange(prompts, None, None)]:
        user = _user_message(fields, all_names, exchange, args)
        if choices:
            user["content"] += f"\n{choices}"
        replies = read_reply(fields, reply, exchange.answer)
        chat = make_chat(fields, [*history, user, *replies], args)
        chat.of_columns = not (history or chat.tools or is_chat(exchange.answer))
        chat.raw = chat.of_columns and is_completion
        if isinstance(exchange.prompt_parts[-1], str) and (guessed or len(names) == 1):
            chat.own_prompt = exchange.prompt_parts[-1]
        chats.append(chat)
    return chats


def _read_input(fields: Fields, names: list[str]) -> Json:
    """What follows the prompt in the columns `names`, as Alpaca's input follows its instruction."""
    if fields.old_reading:
        return fields.get("input", "context") if names == ["instruction"] else None
    values = {name: fields.get(name) for name in input_columns(fields, names)}
    if len(values) < 2:
        return next(iter(values.values()), None)
    texts = [column_text(fields, name, value) for name, value in values.items()]
    return "\n".join(text for text in texts if text)


def read_transcript(value: Json) -> list[Message]:
    """hh-rlhf's "Human: ... Assistant: ..." as messages. Any other value gives an empty list."""
    parts = _SPEAKER.split(value) if isinstance(value, str) else []
    if parts[:2] != ["", "Human"]:
        return []
    roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[1::2]]
    return [{"role": role, "content": text} for role, text in zip(roles, parts[2::2], strict=True)]


def _read_open_transcript(value: Json) -> list[Message]:
    """The messages of a transcript that stops at "Assistant:". Any other value gives none."""
    turns = read_transcript(value)
    is_open = turns and turns[-1]["role"] == "assistant" and not turns[-1]["content"].strip()
    return turns[:-1] if is_open else []


def _answer_transcript(
    fields: Fields, turns: list[Message], replies: list[Message], args: RecordArguments
) -> Chat:
    """The conversation of a transcript's turns, which are only context, and their replies."""
    fields.notes.add(TRANSCRIPT_NOTE)
    for reply in replies[:1]:
        reply["content"] = reply["content"].removeprefix(" ")  # the space after "Assistant:"
    return make_chat(fields, as_context(turns) + replies, args)


def _list_answers(fields: Fields, name: str | None, value: Json, guessed: bool) -> list[Json]:
    """The answers in a reply's column. A list of texts is several, and a list of objects is one."""
    if guessed and name == "label":
        if str(value) in ("-1", "-1.0", ""):  # GLUE hides its test labels
            return [None]
        return [round(value, 4) if isinstance(value, float) else value]  # STS-B's are float32
    items = value if isinstance(value, list) else [value]
    if name == "answers" and all(isinstance(item, dict) and "text" in item for item in items):
        texts = fields.need("answers.text")  # SQuAD
        return texts if isinstance(texts, list) else [texts]
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return value
    return [value]


def _match_answers(
    names: list[str], prompts: list[Json], alpaca_input: Json, answers: list[Json]
) -> list[_Exchange]:
    """Give each answer its prompt.

    As many questions as answers go together one by one, and so does any other list of that length.
    Otherwise all the answers share one prompt.
    """
    count = len(answers)
    questions = prompts[-1]
    one_each = isinstance(questions, list) and len(questions) == count > 1
    if not one_each or names[-1] in _DOCUMENTS:
        return [_Exchange(prompts, alpaca_input, answer) for answer in answers]

    def pick(value: Json, index: int) -> Json:
        return value[index] if isinstance(value, list) and len(value) == count else value

    exchanges = []
    for index, answer in enumerate(answers):
        parts = [pick(part, index) for part in prompts]
        exchanges.append(_Exchange(parts, pick(alpaca_input, index), answer))
    return exchanges


def _read_history(fields: Fields, lenient: bool) -> list[Message]:
    """The earlier turns in `history`. If `lenient`, that column may hold something else."""
    history: list[Message] = []
    with fields.optional(lenient=lenient):
        value = fields.get("history")
        if value not in (None, "", "[]", []):
            history = read_messages(fields, "history", value)
    return history


def _user_message(
    fields: Fields, names: list[str], exchange: _Exchange, args: RecordArguments
) -> Message:
    """Join the parts of a prompt."""
    values = zip(names, exchange.prompt_parts, strict=True)
    parts = [column_text(fields, name, value) for name, value in values]
    if args.add_t5_tags:
        text = " ".join(f"{name}: {part}" for name, part in zip(names, parts, strict=True))
    else:
        text = "\n".join(part for part in parts if part)
    prompt = args.source_prefix + text

    if not is_null(exchange.alpaca_input):
        alpaca_input = column_text(fields, "input", exchange.alpaca_input)
        if alpaca_input:
            # The Alpaca template shows the two apart, so it is told where the input starts.
            content = f"{prompt}\n{alpaca_input}"
            return {"role": "user", "content": content, "input_at": len(prompt) + 1}
    return {"role": "user", "content": prompt}


def read_reply(fields: Fields, name: str | None, value: Json) -> list[Message]:
    """The value of a reply's column as messages. The list is empty if there is no reply."""
    if name is None or value is None or value == []:
        return []
    if is_chat(value):
        return read_messages(fields, name, value)
    return [{"role": "assistant", "content": column_text(fields, name, value)}]


def column_value(fields: Fields, name: str, lone_message: bool = False) -> Json:
    """A column's value, in which a table's cell that prints a list of messages is parsed.

    With `lone_message`, so is a cell that prints one message. Any other string stays text.
    """
    value = fields.need(name)
    _refuse_unknown_roles(fields, name, value)
    if not isinstance(value, Cell) or not re.search("(?i)role|from", value):
        return value
    try:
        parsed = records.parse_cell(value)
    except BadRecord as bad:
        if _PRINTED_MESSAGE.match(value):
            raise BadRecord(f"{name!r} holds messages that are cut off or damaged: {bad}") from None
        return value
    if is_chat(parsed) and (lone_message or isinstance(parsed, list)):
        return parsed
    if isinstance(parsed, list):
        _refuse_unknown_roles(fields, name, parsed)
    return value


def _refuse_unknown_roles(fields: Fields, name: str, value: Json) -> None:
    """Refuse messages whose first has no known role, since they would be taken for plain JSON."""
    if fields.old_reading or is_chat(value) or not chat_formats.has_message_form(value):
        return
    try:
        read_messages(fields, name, value)
    except BadRecord as bad:
        raise BadRecord(f"in {name!r}, {bad}") from None
    raise BadRecord(f"in {name!r}, message 1 has no role")


def column_text(fields: Fields, name: str, value: Json) -> str:
    """A column's value as text. An object or a list that had to be converted gets a note."""
    if is_chat(value):
        raise BadRecord(
            f"{name!r} holds messages where text is expected. Give it alone, as --messages_column"
        )
    if isinstance(value, list):
        types = [item.get("type") for item in value if isinstance(item, dict)]
        if types and all(_API_ITEM.fullmatch(str(kind)) for kind in types):
            raise BadRecord(
                f"{name!r} holds an API's items, such as {types[0]}. "
                "Save the conversation as `messages`"
            )
    if isinstance(value, dict) or lists_records(value):
        fields.notes.add("an object was written as JSON text")
        return records.as_json(value, name)
    if isinstance(value, list) and len(value) > 1:
        fields.notes.add(f"the list in {name!r} was joined with spaces")
    return as_text(value, name)


def make_chat(fields: Fields, messages: list[Message], args: RecordArguments) -> Chat:
    """A conversation of these messages, with the record's system prompt and tools."""
    chat = Chat(with_system(fields, messages, args) if messages else [])
    # Beside columns that the user named, one called `tools` may be about anything.
    named = bool(args.prompt_column or args.messages_column)
    with fields.holder("tools").optional(lenient=named):
        chat.tools = chat_formats.read_tools(fields)
    return chat


def with_system(fields: Fields, messages: list[Message], args: RecordArguments) -> list[Message]:
    """The messages, led by the system prompt that the record keeps in a column, if it has one."""
    keys = chat_formats.system_keys(fields)
    owner = fields.holder(*keys)
    name = args.system_column or owner.first(*keys)
    if not name:
        return messages
    value = fields.need(name)
    system = "" if is_null(value) else chat_formats.read_system(owner, name, value)
    if not system:
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] != system:
        raise BadRecord("it has two different system prompts, one in a column and one in a message")
    return messages


def is_chat(value: Json) -> bool:
    """Whether the value is a message, or a list that starts with one."""
    return is_message(value[0] if isinstance(value, list) and value else value)


def lists_records(value: Json) -> bool:
    """Whether the value is a list of objects that are not messages."""
    if not (isinstance(value, list) and value):
        return False
    return isinstance(value[0], dict) and not is_message(value[0])
