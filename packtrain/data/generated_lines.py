"""Read generate.py's output as data."""

import shlex

from packtrain.data import chat_formats
from packtrain.data.begun_replies import add_completion, is_begun, without_opened_markup
from packtrain.data.chat_formats import read_messages
from packtrain.data.columns import make_chat
from packtrain.data.items import Chat, as_context
from packtrain.data.records import BadRecord, Fields, as_text
from packtrain.data.references import as_references
from packtrain.flags.data import RecordArguments

# The columns that generate.py writes beside a completion.
_GENERATED_COLUMNS = (
    "prompt_index",
    "prompt",
    "references",
    "raw_completion",
    "prompted_with",
    "finish_reason",
    "diffusion_steps",
    "scores",
    "reward",
)


def is_generated(fields: Fields) -> bool:
    """Whether the record is a line of generate.py's output."""
    return "prompt_index" in fields.values and "completion" in fields.values


def read_generated(fields: Fields, args: RecordArguments, need_reply: bool) -> Chat:
    """Read a line of generate.py's output.

    The columns that it kept from its input are about another reply, so none of them is obeyed.
    """
    fields.read |= {name: None for name in _GENERATED_COLUMNS if name in fields.values}
    completion = as_text(fields.need("completion"), "completion")
    reasoning = fields.text("reasoning")
    text = f"<think>{reasoning}</think>{completion}" if reasoning else completion
    reply = {"role": "assistant", "content": text}

    messages = fields.get("messages")
    if messages:
        context = as_context(read_messages(fields, "messages", messages))
        chat = Chat(context, chat_formats.read_tools(fields))
    else:
        user = {"role": "user", "content": args.source_prefix + fields.text("prompt")}
        chat = Chat(make_chat(fields, [user], args).messages, raw=True)
    if args.old_reading:
        chat.messages.append(reply)
        return chat

    if need_reply:
        _check_template_kwargs(fields, args)
    if need_reply and not messages:  # no template will write the reply's markup again
        written = fields.text("raw_completion")
        text = written if completion in written and reasoning in written else text
        reply["content"] = without_opened_markup(user["content"], text)

    if reasoning and is_begun(chat.messages):
        reply |= {"reasoning_content": reasoning, "content": completion}
    add_completion(chat, [reply], need_reply)
    if not need_reply:
        chat.references = as_references(fields.get("references")) or chat.references
    return chat


def _check_template_kwargs(fields: Fields, args: RecordArguments) -> None:
    """Refuse a line whose prompt was rendered with variables that training lacks."""
    used = fields.text("prompted_with")
    if used and not args.chat_template_kwargs:
        raise BadRecord(
            "its reply was written to a prompt with other variables. "
            f"Give --chat_template_kwargs {shlex.quote(used)}"
        )
