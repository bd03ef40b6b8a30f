"""From a text, two texts or a chat to a classifier's tokens, in training and at inference alike.

They are the tokens of `tokenizer(text, pair, truncation=True)` and of `apply_chat_template`, so a
saved model scores alike in any other program. A control token that a text spells stays text.
"""

import copy
import functools
import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from packtrain.data import templates
from packtrain.data.items import Chat, Text
from packtrain.data.prompt_format import PromptFormat
from packtrain.data.rendered import RenderedChats
from packtrain.data.rows import Row
from packtrain.data.span_encoder import ESCAPE, Encoder, Tokenizer
from packtrain.data.template_probes import any_of
from packtrain.flags.data import RecordArguments
from packtrain.flags.labels import TOKEN_TYPES

_INHERITED_FLAGS = ("split_special_tokens", "system_prompt")
_JOINS_CHATS = "joins_chats"  # a saved format has this option after --template none
_KINDS = "classifier_inputs"  # the option that lists the kinds of Input that a model learned from
# The template for a model that has none. It is saved with the tokenizer, between the tokens that
# the tokenizer puts around a text.
_ROLES = (
    r"{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    r"{{ '' if loop.last else '\n\n' }}{% endfor %}"
)


class Input(NamedTuple):
    """What a classifier is to read, ready for the tokenizer."""

    text: str
    pair: str = ""
    # text: the tokenizer puts its own tokens around it. joined: so too, but it was a prompt and
    # its completion. chat: a template has written all its control tokens.
    kind: str = "text"


class Encoded(NamedTuple):
    """One example's tokens."""

    ids: np.ndarray  # (L,), at most the encoder's max_length
    token_types: np.ndarray | None  # (L,), if the tokenizer has them
    uncut_length: int

    @property
    def is_cut(self) -> bool:
        return self.uncut_length > len(self.ids)

    @property
    def row(self) -> Row:
        """A row of this one example. Only its last token counts as a target."""
        labels = np.full_like(self.ids, -100)
        labels[-1] = self.ids[-1]
        row = {"input_ids": self.ids, "labels": labels, "seq_lengths": np.array([len(self.ids)])}
        if self.token_types is not None:
            row[TOKEN_TYPES] = self.token_types
        return row


class TextEncoder:
    """Makes a classifier's examples, of up to `max_length` tokens, or with None of any length.

    Without `args`, the flags are those that were saved with the tokenizer. `date` is the day that
    a template takes for today. `trains` lets the data decide how a model without a template reads a
    chat. Otherwise it reads one as it did in training.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int | None,
        args: RecordArguments | None = None,
        *,
        date: str | None = None,
        trains: bool = False,
    ) -> None:
        saved = PromptFormat.from_tokenizer(tokenizer)
        args = args or RecordArguments()
        inherited = saved.inherited_flags(args)
        self.args = args.with_values(
            **{name: inherited[name] for name in _INHERITED_FLAGS if name in inherited}
        )
        self.max_length = max_length
        self.has_token_types = TOKEN_TYPES in tokenizer.model_input_names
        self._closing = _closing_ids(tokenizer)
        self._date = date

        self.encoder = Encoder(tokenizer)
        self._special_tokens = any_of(
            self.encoder.special if self.args.split_special_tokens else []
        )

        is_auto = args.template == "auto"
        joins_all = args.template == "none" or (is_auto and _JOINS_CHATS in saved.options)
        self._has_template = not joins_all and (not is_auto or templates.is_chat_model(tokenizer))
        self._joins_chats = joins_all or not (self._has_template or trains)
        self._joins_completions = is_auto and saved.continuation

        learned = None if trains else saved.options.get(_KINDS)
        self.knows_only_texts = learned == ["text"]
        self._knows_only_chats = learned == ["chat"] and self._has_template

    def identity(self) -> list[object]:
        """What decides the tokens beside the flags and the vocabulary, for a cache's key."""
        tokenizer = self.encoder.tokenizer
        inherited = [getattr(self.args, name) for name in _INHERITED_FLAGS]
        joins = [self._joins_chats, self._joins_completions, self._knows_only_chats]
        around_two = self._stock("a", "b", return_token_type_ids=True, verbose=False).data
        cutting = [self.max_length, tokenizer.truncation_side]
        return [
            self.template.identity(),
            inherited,
            joins,
            around_two,
            self.has_token_types,
            cutting,
        ]

    def format_to_save(self, kinds: Collection[str]) -> PromptFormat:
        """The format under which a later encoder renders as this one did, for inputs of `kinds`."""
        continuation = self._joins_completions
        if "chat" in kinds or "joined" in kinds:
            continuation = "joined" in kinds and (continuation or "chat" not in kinds)
        saved = PromptFormat.from_flags(self.args, continuation)
        saved.template_pairs = not continuation
        saved.options[_KINDS] = sorted(kinds)
        if self._joins_chats:
            saved.options[_JOINS_CHATS] = True
        return saved

    # Rendering.

    @functools.cached_property
    def template(self) -> templates.Template:
        """The template that chats are rendered with."""
        if self._has_template:
            return templates.template_of(self.args, self.encoder, self._date)
        start, end = map(self._as_jinja, (self.encoder.start, self._closing))
        source = start + _ROLES + end
        return templates.Template(source, self.encoder, self.args.split_special_tokens, self._date)

    def _as_jinja(self, ids: list[int]) -> str:
        spelling = "".join(self.encoder.tokenizer.convert_ids_to_tokens(ids))
        return "{{ " + json.dumps(spelling, ensure_ascii=False) + " }}" if ids else ""

    @functools.cached_property
    def _rendered(self) -> RenderedChats:
        return RenderedChats(self.template, self.args)

    def render(self, item: Text | Chat, notes: set[str] | None = None) -> Input:
        """The item as text. It raises BadRecord, and adds a line to `notes` for each rewrite."""
        notes = set() if notes is None else notes
        if isinstance(item, Text):
            if self._has_template and not item.pair and self._rendered.is_chat(item.text):
                return Input(item.text, kind="chat")
            if item.pair or not self._knows_only_chats:
                return Input(self._checked(item.text, notes), self._checked(item.pair, notes))
            notes.add("the model learned from chats, so a text is read as a user's message")
            item = Chat([{"role": "user", "content": item.text}])
        if self._has_template and self._rendered.has_prompt(item):
            return Input(self._after_rendered_prompt(item, notes), kind="chat")

        chat = templates.with_system_prompt(item, self.args, notes)
        joins_columns = self._joins_completions or (chat.one_text and self.args.template == "auto")
        if self._joins_chats or (chat.raw and joins_columns):
            return Input(self._checked(_joined(chat, notes), notes), kind="joined")
        return Input(self.template.for_chat(chat).as_it_is(chat, notes), kind="chat")

    def _after_rendered_prompt(self, chat: Chat, notes: set[str]) -> str:
        """A prompt that is rendered already, and its reply as the template would end it."""
        turns = self._rendered.turn(chat, notes)
        if not turns:
            return self._rendered.prompt(chat, notes)
        [(text, _)] = turns
        return text + self.template.traits.trailer

    def _checked(self, text: str, notes: set[str]) -> str:
        """Refuse what is not text, and note a control token. The tokenizer keeps that as text."""
        return self.template.escape(text, notes, self._special_tokens).replace(ESCAPE, "")

    # Tokenizing.

    def encode(self, inputs: Sequence[Input]) -> list[Encoded]:
        """Tokenize many inputs at once, and cut those that are too long."""
        chats = [one.text for one in inputs if one.kind == "chat"]
        texts = [one for one in inputs if one.kind != "chat"]
        of_chats = map(self._cut_chat, self.encoder.encode(chats, [None] * len(chats)))
        of_texts = iter(self._encode_texts(texts))
        return [next(of_chats if one.kind == "chat" else of_texts) for one in inputs]

    @functools.cached_property
    def _stock(self) -> Tokenizer:
        """A copy, since a call leaves its options in the tokenizer, and they would be saved."""
        return copy.deepcopy(self.encoder.tokenizer)

    def _encode_texts(self, inputs: list[Input]) -> list[Encoded]:
        encoded = self._call_stock(inputs, None)
        limit = self.max_length or np.inf
        too_long = [index for index, one in enumerate(encoded) if one.uncut_length > limit]
        cut = self._call_stock([inputs[index] for index in too_long], self.max_length)
        for index, one in zip(too_long, cut, strict=True):
            encoded[index] = one._replace(uncut_length=encoded[index].uncut_length)
        return encoded

    def _call_stock(self, inputs: list[Input], max_length: int | None) -> list[Encoded]:
        if not inputs:
            return []
        batch = self._stock(
            [(one.text, one.pair) if one.pair else one.text for one in inputs],
            truncation=max_length is not None,
            max_length=max_length,
            split_special_tokens=self.args.split_special_tokens,
            return_token_type_ids=True,
            return_attention_mask=False,
            verbose=False,
        )
        encoded = []
        for ids, types in zip(batch["input_ids"], batch[TOKEN_TYPES], strict=True):
            # A blank text has no token of its own to pool.
            tokens = np.array(ids or [self.encoder.end], dtype=np.int64)
            token_types = np.array(types or [0], dtype=np.int64) if self.has_token_types else None
            encoded.append(Encoded(tokens, token_types, len(tokens)))
        return encoded

    def _cut_chat(self, tokens: np.ndarray) -> Encoded:
        """Cut on the tokenizer's side, and keep the tokens that it puts around every text."""
        ids = tokens.astype(np.int64)
        excess = len(ids) - (self.max_length or len(ids))
        if excess > 0:
            if self.encoder.tokenizer.truncation_side == "left":
                start = 0 if self.encoder.lacks_start(ids) else len(self.encoder.start)
            else:
                is_closed = ids[len(ids) - len(self._closing) :].tolist() == self._closing
                start = len(ids) - excess - (len(self._closing) if is_closed else 0)
            ids = np.delete(ids, slice(start, start + excess))
        return Encoded(ids, np.zeros_like(ids) if self.has_token_types else None, len(tokens))


def _closing_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokens that the tokenizer puts after a text, such as an encoder's separator."""
    bare = tokenizer.encode("a", add_special_tokens=False)
    whole = tokenizer.encode("a")
    return whole[whole.index(bare[0]) + len(bare) :] if bare and bare[0] in whole else []


def _joined(chat: Chat, notes: set[str]) -> str:
    """The messages' texts without markup. A completion follows its prompt directly."""
    beyond_text = {"tool_calls", "reasoning_content"}
    if chat.tools or any(beyond_text & message.keys() for message in chat.messages):
        notes.add("without a template, tools, calls and reasoning are left out")
    *prompt, last = [message["content"] for message in chat.messages]
    is_completion = chat.messages[-1]["role"] == "assistant"
    return "\n\n".join(prompt) + last if is_completion else "\n\n".join([*prompt, last])
