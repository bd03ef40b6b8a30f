"""All that decides a record's tokens: the flags, the tokenizer, the templates and the lengths."""

import functools

from packtrain.data import image_records
from packtrain.data.items import Chat
from packtrain.data.labelled_examples import Labelling
from packtrain.data.labels import Labels
from packtrain.data.preference_records import PreferenceRules
from packtrain.data.rendered import RenderedChats
from packtrain.data.span_encoder import Encoder, Tokenizer
from packtrain.data.templates import (
    Template,
    is_chat_model,
    joining_template,
    template_of,
)
from packtrain.flags.data import DataArguments
from packtrain.flags.labels import LabelArguments
from packtrain.flags.run import Start

NEW_RUN = Start()  # what a run that begins today fixes


class TokenizationConfig:
    """All that decides a record's tokens."""

    def __init__(
        self,
        args: DataArguments,
        tokenizer: Tokenizer,
        row_length: int,
        vocab_size: int,
        start: Start = NEW_RUN,
        longest_example: int | None = None,
        known_labels: Labels | None = None,
    ) -> None:
        self.args = args
        self.row_length = row_length  # rows are filled up to this, and plain text is split at it
        self.max_seq_length = max(row_length, longest_example or 0)  # of any other example
        self.vocab_size = vocab_size
        self.preference = PreferenceRules.of(args, start)
        self.encoder = Encoder(tokenizer)
        self.images = image_records.Reader(args, tokenizer)
        self.template = template_of(args, self.encoder, start.date)
        self.joined = joining_template(args, self.encoder)
        self.rendered = RenderedChats(self.template, args)
        # The model's own chat template is used, and not one that the user chose.
        self.chat_model = args.template == "auto" and is_chat_model(tokenizer)
        # Prompts are put as the model was trained on them. Otherwise the data teaches it how.
        self.follows_model = bool(self.preference and self.preference.follows_model)
        # The model was last trained on joined or plain text.
        saved_format = tokenizer.init_kwargs.get("packtrain") or {}
        self.continues = bool(saved_format.get("continuation"))
        self.labelling = None
        if isinstance(args, LabelArguments):
            limit = self.max_seq_length
            self.labelling = Labelling(args, tokenizer, limit, start.date, known_labels)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a turn. Pre-tokenized data may come with a broken template."""
        return [self.encoder.end] if self.template.traits.fault else self.template.stop_token_ids()

    def identity(self) -> list[object]:
        """What decides tokens beside the flags, tokenizer and template, for the cache's key."""
        sizes = [self.row_length, self.max_seq_length, self.vocab_size]
        labelling = self.labelling.identity() if self.labelling else []
        return [self.preference, self.chat_model, self.continues, *sizes, *labelling]

    def is_left_alone(self, chat: Chat) -> bool:
        """Whether the chat's prompt is only joined to its reply, since it has markup of its own."""
        is_text = chat.raw or (self.follows_model and len(chat.messages) == 2)
        if not (self.chat_model and is_text):
            return False
        return self.template.leaves_as_it_is(chat)

    def template_for(self, chat: Chat) -> Template:
        """The template that renders this chat, which may be the one that only joins its texts."""
        if self.follows_model:
            asked_as_chat = self.chat_model and not (self.continues or chat.one_text)
        else:
            asked_as_chat = self.chat_model and not (self.args.old_reading or self.preference)
        joins = chat.raw and self.args.template == "auto" and not asked_as_chat
        if joins or self.is_left_alone(chat):
            return self.joined.for_chat(chat)
        return self.template.for_chat(chat)
