"""Make a prompt of one item: render it exactly as in training, and find its references."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from packtrain.data import image_records, images
from packtrain.data.call_forms import calls_as_before
from packtrain.data.chat_formats import IMAGE_MARK, Message, with_image_parts
from packtrain.data.data_files import (
    notice_once,
)
from packtrain.data.image_files import ImageFile
from packtrain.data.images import Image
from packtrain.data.items import Chat, Item, Text, Tokens, unweighted
from packtrain.data.outcomes import reply_spans
from packtrain.data.prompt_format import PromptFormat
from packtrain.data.records import (
    BadRecord,
    Json,
)
from packtrain.data.rendered import RenderedChats
from packtrain.data.reply_parser import ParsedReply, parser_for
from packtrain.data.schemas import parse_record, stated_references
from packtrain.data.span_encoder import Tokenizer, mark, unmark
from packtrain.data.templates import (
    Template,
    Tools,
    is_chat_model,
    joining_template,
    own_template,
    template_of,
    with_system_prompt,
)
from packtrain.data.token_files import check_ids
from packtrain.flags.data import RecordArguments

if TYPE_CHECKING:
    import PIL.Image


@dataclasses.dataclass
class Prompt:
    """What a model is asked, with the replies that would be right."""

    text: str  # the user's own words: the last user message, not the rendered template
    input_ids: list[int]
    references: list[str] = dataclasses.field(default_factory=list)
    _: dataclasses.KW_ONLY
    # The conversation that was rendered. It is empty if the prompt is text to continue.
    messages: list[Message] = dataclasses.field(default_factory=list, compare=False)
    tools: Tools = dataclasses.field(default_factory=list, compare=False)
    template_kwargs: str | None = dataclasses.field(default=None, compare=False)  # as JSON
    # Its whole record, as the file has it.
    columns: dict[str, Json] = dataclasses.field(default_factory=dict, compare=False)
    # Which of --data and the held-out files it is from.
    source: int = dataclasses.field(default=0, compare=False)
    where: str = dataclasses.field(default="", compare=False)  # its file and line
    # The images whose ids are among input_ids, in order. Those ids last while these are held.
    images: list[Image] = dataclasses.field(default_factory=list, compare=False)
    # Their files by digest, as a Chat that goes on from its messages needs them.
    files: dict[str, ImageFile] = dataclasses.field(default_factory=dict, compare=False)

    def pictures(self) -> list["PIL.Image.Image"]:
        """Its images, decoded, in order."""
        return [file.open() for image in self.images for file in image.files]

    def as_record(self, messages: list[Message] | None = None) -> list[Message]:
        """Its messages, or others with its images, with a path or data URL in each image's part."""
        sources = {digest: file.reference() for digest, file in self.files.items()}
        return [with_image_parts(message, sources) for message in messages or self.messages]


class PromptRenderer:
    """Renders prompts in the format that was saved with the model, unless the flags override it."""

    def __init__(
        self,
        args: RecordArguments,
        tokenizer: Tokenizer,
        date: str | None = None,
        runs_tools: bool = False,
    ) -> None:
        self.runs_tools = runs_tools  # the script answers the model's calls by itself
        saved = PromptFormat.from_tokenizer(tokenizer)
        follows_model = args.template == "auto"
        self.args = args.with_values(**saved.inherited_flags(args))
        self.continuation = saved.continuation and follows_model
        self.template_pairs = saved.template_pairs or not follows_model
        # The model was trained with --template none, which joins prompts from any columns.
        self.joins_columns = self.continuation and saved.options.get("template") == "none"
        self.chat_model = follows_model and is_chat_model(tokenizer)
        self.tokenizer = tokenizer
        self.vocab_size = len(tokenizer)
        self.notes: set[str] = set()  # of all the records that were read
        self.parser = parser_for(tokenizer)
        encoder = own_template(tokenizer).encoder
        self.template = template_of(self.args, encoder, date)
        self.joined = joining_template(self.args, encoder)
        self.rendered = RenderedChats(self.template, self.args)
        self.images = image_records.Reader(self.args, tokenizer)

    def items_of(self, record: Json | BadRecord, where: str, notes: set[str]) -> list[Item]:
        """What a record asks, with its images opened. It need not have a reply."""
        items, _ = parse_record(
            record, self.args, need_reply=False, notes=notes, images=self.images, where=where
        )
        return items

    def _template_for(self, chat: Chat, joined: bool) -> Template:
        return (self.joined if joined else self.template).for_chat(chat)

    def as_run_reads(self, reply: ParsedReply, tools: Tools) -> ParsedReply:
        """The reply, with the calls in other forms that a run which 0.1.0 began still takes."""
        if not (self.args.old_reading and tools) or reply.calls:
            return reply
        return dataclasses.replace(reply, calls=calls_as_before(reply.body, tools))

    def joins(self, chat: Chat, answered: bool) -> bool:
        """Whether a record's prompt is text to continue, and not put through the chat template."""
        if chat.of_columns and self.joins_columns:
            return True
        if not chat.raw:
            return False
        joins_pairs = not self.template_pairs if answered else self.continuation
        if joins_pairs:
            return True
        return self.chat_model and self.template.leaves_as_it_is(chat)

    def encode(self, text: str, template: Template) -> list[int]:
        """The ids of a text that this template made."""
        encoder = template.encoder
        [ids] = encoder.encode([text], [None])
        start = template.start if encoder.lacks_start(ids) else []
        # An empty prompt is an end token, after which a new document starts.
        return [*start, *ids.tolist()] or [encoder.end]

    def render(self, chat: Chat, joined: bool, notes: set[str]) -> Prompt:
        """The prompt that asks for the chat's next reply, or for the rest of a begun one."""
        if self.rendered.has_prompt(chat):
            text = self.rendered.prompt(chat, notes)
            return Prompt(text, self.encode(text, self.template))
        joined = joined and not chat.images
        template = self._template_for(chat, joined)
        chat = with_system_prompt(chat, self.args, notes)
        write = template.begun_prompt if chat.begun else template.prompt
        text = write(chat, self.args.max_source_length, notes)
        used: list[Image] = []
        if IMAGE_MARK.search(text):
            tokens, used = self.images.encode(chat, text, [], template.encoder)
            input_ids = images.keyed_ids(unmark(tokens)[0], used).tolist()
        else:
            input_ids = self.encode(text, template)

        questions = [message["content"] for message in chat.messages if message["role"] == "user"]
        question = IMAGE_MARK.sub("", questions[-1]) if questions else ""
        prompt = Prompt(question.removeprefix(self.args.source_prefix), input_ids)
        prompt.images = used
        prompt.files = chat.images
        if template.joins and self.continuation and self.chat_model:
            notice_once(
                "this model was last trained on joined or plain text, so a prompt is continued as "
                "it is. To ask it as a chat, give --template chat."
            )
        is_plain_text = joined or (template.joins and len(chat.messages) == 1)
        if not is_plain_text:
            prompt.messages = [_as_history(message) for message in chat.messages]
            prompt.tools = chat.tools
            prompt.template_kwargs = self.args.chat_template_kwargs
        return prompt

    def reference(self, chat: Chat, joined: bool) -> str:
        """The answer in the chat's last reply.

        A reply with markup is rendered and read back, as it would be from a model that wrote it.
        """
        template = self._template_for(chat, joined)
        text = chat.messages[-1]["content"]
        has_calls = any("tool_calls" in message for message in chat.messages)
        if not (has_calls or template.spelled.search(text) or "</think>" in text):
            return text
        [ids] = template.encoder.encode([template.reply(chat, set())], [None])
        return self.parser.parse_ids(ids.tolist()).body


def _as_history(message: Message) -> Message:
    """Mask an earlier reply, so that the prompt and a new reply, as a record, train only that."""
    message = unweighted(message)
    if message["role"] == "assistant":
        message["weight"] = 0
    return message


def prompt_from_item(
    item: Item, where: str, renderer: PromptRenderer, tools: Tools, notes: set[str]
) -> Prompt:
    """The item's prompt, with the answers that its record states, or else its last reply."""
    if tools and isinstance(item, Chat) and not item.tools:
        item = dataclasses.replace(item, tools=list(tools), raw=False, of_columns=False)
    elif tools and not isinstance(item, Chat):
        notes.add("plain text and pre-tokenized data have no place for the list of tools")

    if isinstance(item, Tokens):
        check_ids(item.ids, renderer.vocab_size, where)
        supervised = True if item.supervised is None else item.supervised
        return prompt_from_tokens(mark(item.ids, supervised), renderer.tokenizer)
    if isinstance(item, Text):
        prompt = _from_text(item, renderer, notes)
    else:
        prompt = _from_chat(item, renderer, notes)
    prompt.references = stated_references(item) or prompt.references
    return prompt


def _from_text(item: Text, renderer: PromptRenderer, notes: set[str]) -> Prompt:
    """Text to continue. Of a rendered conversation, the last reply is the reference."""
    if renderer.rendered.is_chat(item.text) and not renderer.rendered.is_open(item.text):
        text, spans = renderer.rendered.whole(item.text)
        [tokens] = renderer.template.encoder.encode([text], [spans])
        return prompt_from_tokens(tokens, renderer.tokenizer)
    chat = Chat([{"role": "user", "content": item.text}], raw=True)
    return Prompt(item.text, renderer.render(chat, joined=True, notes=notes).input_ids)


def _from_chat(chat: Chat, renderer: PromptRenderer, notes: set[str]) -> Prompt:
    """Ask for the chat's last reply, which becomes the reference, or else for the next."""
    call = None if renderer.args.old_reading or chat.begun else _first_call_of_last_use(chat)
    if call and renderer.args.scores_calls:
        chat = dataclasses.replace(chat, messages=chat.messages[: call + 1])
    last = chat.messages[-1]
    answered = len(chat.messages) > 1 and last["role"] == "assistant" and not chat.begun
    joined = renderer.joins(chat, answered)
    asked = dataclasses.replace(chat, messages=chat.messages[:-1]) if answered else chat
    if renderer.args.old_reading:
        prompt = renderer.render(asked, joined, notes)
        prompt.references = [renderer.reference(chat, joined)] if answered else []
        return prompt

    asks_again = any(message["role"] == "user" for message in chat.messages[call or 0 :])
    if call and renderer.runs_tools and not asks_again:  # the model is to make the calls itself
        asked = dataclasses.replace(chat, messages=chat.messages[:call])
    texts = [message["content"] for message in asked.messages]
    if not joined and "".join(texts).strip() == renderer.args.source_prefix.strip():
        raise BadRecord("its prompt is blank")
    prompt = renderer.render(asked, joined, notes)
    if answered:
        reference = renderer.reference(chat, joined or renderer.rendered.has_prompt(chat))
        prompt.references = [reference] if reference.strip() else []
    return prompt


def _first_call_of_last_use(chat: Chat) -> int | None:
    """The index of the first reply with a call, in the last exchange that has one."""
    found = None
    is_new_exchange = True
    for index, message in enumerate(chat.messages):
        if message["role"] == "user":
            is_new_exchange = True
        elif "tool_calls" in message and is_new_exchange:
            found = index
            is_new_exchange = False
    return found


def prompt_from_tokens(tokens: np.ndarray, tokenizer: Tokenizer) -> Prompt:
    """Take all before the last reply as the prompt. If nothing is before it, take everything."""
    ids = unmark(tokens)[0].tolist()
    plain = images.plain_ids(ids).tolist()
    replies = reply_spans(tokens)
    start, end = replies[-1] if replies else (0, 0)
    references = []
    if start:
        references.append(parser_for(tokenizer).parse_ids(plain[start:end], plain[:start]).body)
        ids = ids[:start]
    text = tokenizer.decode(plain[: len(ids)], skip_special_tokens=True)
    return Prompt(text, ids, references, images=images.held_by(ids))
