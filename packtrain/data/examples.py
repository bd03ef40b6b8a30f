"""Turn records into examples: parse, render and tokenize them, and fit them to the limits.

Nothing here prints or reads a file, so that worker processes can run it.
"""

import dataclasses
import io
import itertools
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from packtrain.console import UserError
from packtrain.data import image_files, image_store, images
from packtrain.data.chat_windows import only_whole_replies, render_chat, why_not_whole
from packtrain.data.items import Chat, Item, Text, Tokens
from packtrain.data.lengths import fit, is_split_like_text, join_sides
from packtrain.data.outcomes import Example, Outcome, digest, prompt_digest, reply_spans
from packtrain.data.readers import text_blocks
from packtrain.data.records import BadRecord, Located
from packtrain.data.rendered import escape_document
from packtrain.data.schemas import parse_record
from packtrain.data.span_encoder import Encoder, Span, mark, unmark
from packtrain.data.templates import (
    Template,
)
from packtrain.data.token_files import check_ids
from packtrain.data.tokenization_config import TokenizationConfig

# The tokenizer holds some 200 bytes for each character that it is given, so it gets this many.
_CHARACTERS_AT_ONCE = 1 << 20


class _Pending(NamedTuple):
    """An example that is rendered, and waits for the tokenizer."""

    outcome: Outcome
    item: Item
    text: str
    spans: list[Span] | None
    # One with images is tokenized already. It holds them, so that their ids stay valid.
    tokens: np.ndarray | None = None
    held: Sequence[images.Image] = ()


def tokenize_records(records: list[Located], config: TokenizationConfig) -> list[Outcome]:
    """Parse, render and tokenize a batch of records. A bad record's outcome holds its error."""
    if config.labelling:
        return config.labelling.tokenize(records)
    outcomes = []
    pending: list[_Pending] = []
    for where, record in records:
        outcome = Outcome(where, numbers=dict.fromkeys(config.args.extra_columns, 0.0))
        outcomes.append(outcome)
        try:
            items, outcome.columns = parse_record(
                record,
                config.args,
                notes=outcome.notes,
                numbers=outcome.numbers,
                preference=config.preference,
                images=config.images,
                where=where,
            )
            pending += _render_items(items, config, outcome)
        except BadRecord as bad:
            outcome.error = str(bad)
            if isinstance(bad, image_files.BadImageFile):
                outcome.bad_image = bad.path

    for (outcome, item, text, spans, *_), tokens in _encode(pending, config.encoder):
        if isinstance(item, Tokens):
            example = _token_example(item, config, outcome)
        elif isinstance(item, Text) and spans is not None and item.is_file:
            outcome.examples += _rendered_file_examples(tokens, config, outcome)
            continue
        elif isinstance(item, Text) and spans is not None:
            example = _rendered_example(tokens, config, outcome)
        elif isinstance(item, Text):
            example = _text_example(item, text, tokens, config.encoder, outcome)
        else:
            example = _chat_example(item, tokens, config, outcome)
        outcome.examples.append(example)

    if config.preference:
        for outcome in outcomes:
            if outcome.examples:
                outcome.examples = [join_sides(outcome, config)]
    for outcome in outcomes:
        if outcome.image_files:
            outcome.examples = [_with_plain_ids(one, outcome) for one in outcome.examples]
    return outcomes


def _encode(pending: list[_Pending], encoder: Encoder) -> Iterator[tuple[_Pending, np.ndarray]]:
    """Tokenize a bounded number of characters at a time. Equal neighbours are encoded once."""
    batches: dict[int, list[list[_Pending]]] = {}
    characters = 0
    for (text, _), equals in itertools.groupby(pending, key=lambda one: (one.text, one.spans)):
        characters += len(text)
        batches.setdefault(characters // _CHARACTERS_AT_ONCE, []).append(list(equals))

    for batch in batches.values():
        texts = [run[0].text for run in batch]
        spans = [run[0].spans for run in batch]
        for run, tokens in zip(batch, encoder.encode(texts, spans), strict=True):
            for one in run:
                yield one, tokens if one.tokens is None else one.tokens


# Rendering: from items to texts.


def _render_items(
    items: list[Item], config: TokenizationConfig, outcome: Outcome
) -> list[_Pending]:
    pending = []
    for item in items:
        if isinstance(item, Tokens):
            pending.append(_Pending(outcome, item, "", None))
        elif isinstance(item, Text):
            pending += _render_document(item, config, outcome)
        else:
            outcome.answers = item.references
            outcome.image_files |= item.images
            chat = only_whole_replies(item, config, outcome)
            texts = [] if chat.dropped else render_chat(chat, config, outcome.notes)
            # A chat without a reply still gives an example, to be counted as dropped.
            for text, spans in texts or [("", [])]:
                one = _Pending(outcome, chat, text, spans)
                pending.append(_with_keyed_ids(one, chat, config) if chat.images and text else one)
    return pending


def _with_keyed_ids(one: _Pending, chat: Chat, config: TokenizationConfig) -> _Pending:
    """Tokenize a text with images. Until it has been fitted to the limits, it has their own ids."""
    tokens, used = config.images.encode(chat, one.text, one.spans, config.encoder)
    ids = images.keyed_ids(unmark(tokens)[0], used)
    return _Pending(one.outcome, chat, "", [], np.where(tokens < 0, ~ids, ids), used)


def _with_plain_ids(example: Example, outcome: Outcome) -> Example:
    """The example as it is stored: with the model's image token, and references to its images."""
    ids, _ = unmark(example.tokens)
    tokens = mark(images.plain_ids(ids), example.tokens >= 0).astype(np.int32)
    references = []
    for image in images.held_by(ids):
        # An Image may have come from a copy of the record's file, in other data.
        files = tuple(outcome.image_files[file.digest] for file in image.files)
        references.append(image_store.Reference(files, image.rows))
    return dataclasses.replace(example, tokens=tokens, images=references)


def _render_document(
    document: Text, config: TokenizationConfig, outcome: Outcome
) -> list[_Pending]:
    """Plain text in parts; or a conversation that is rendered already, with its replies' spans."""
    parts = _split_document(document)
    if document.first and config.rendered.is_chat(document.text):
        if len(parts) == 1 and document.last:
            return [_rendered_chat(document, config, outcome)]
        if config.args.split_special_tokens:  # skipping it as bad would still read the other parts
            raise UserError(
                f"{outcome.where}: it holds rendered conversations, and is too long to read as "
                "such. Give a record for each; or --split_special_tokens false, for plain text."
            )

    pending = []
    for part in parts:
        if config.args.old_reading:
            text = config.joined.escape(part.text, outcome.notes)
        else:
            text = escape_document(part, config.joined, outcome.notes)
        pending.append(_Pending(outcome, part, text, None))
    return pending


def _rendered_chat(document: Text, config: TokenizationConfig, outcome: Outcome) -> _Pending:
    """A record with an unfinished reply is dropped. A file may hold many chats, so it stays."""
    text, spans = config.rendered.whole(document.text)
    if not document.is_file:
        for reply in config.rendered.replies(text, spans):
            fault = why_not_whole(reply)
            if fault:
                return _Pending(outcome, Chat([], dropped=fault), "", [])
    return _Pending(outcome, document, text, spans)


def _split_document(document: Text) -> list[Text]:
    """Cut a very long document into parts, as a text file is cut."""
    if len(document.text) <= _CHARACTERS_AT_ONCE:
        return [document]
    parts = []
    for block in text_blocks(io.StringIO(document.text, newline="")):
        first = document.first and block.first
        last = document.last and block.last
        parts.append(Text(block["text"], first, last))
    return parts


# From tokens to examples.


def _token_example(item: Tokens, config: TokenizationConfig, outcome: Outcome) -> Example:
    """Apply --train_on and the limits on length to pre-tokenized data."""
    check_ids(item.ids, config.vocab_size, outcome.where)
    if item.supervised is None:
        return Example(item.ids.astype(np.int32), "text")
    train_on = config.args.train_on
    tokens = mark(item.ids, item.supervised | (train_on == "all"))
    if is_split_like_text(tokens, config):
        return Example(tokens, "text")
    if train_on == "last" and item.supervised.any():
        last_start, _ = reply_spans(tokens)[-1]
        tokens = mark(item.ids, item.supervised & (np.arange(len(tokens)) >= last_start))
    prompt_length = np.argmax(item.supervised) if len(item.ids) else 0
    prompt = item.ids[:prompt_length] if prompt_length else item.ids
    return Example(fit(tokens, config, outcome), "tokens", digest(prompt.tobytes()))


def _text_example(
    item: Text, text: str, tokens: np.ndarray, encoder: Encoder, outcome: Outcome
) -> Example:
    """Put the start and end tokens around a document."""
    _note_unknown(tokens, encoder, outcome)
    if item.first and item.last and not text.strip():
        return Example(tokens[:0], "text")
    # With --split_special_tokens false, a text may bring its own start and end.
    has_end = text.rstrip().endswith(encoder.tokenizer.convert_ids_to_tokens(encoder.end))
    start = encoder.start if item.first and encoder.lacks_start(tokens) else []
    end = [encoder.end] if item.last and not has_end else []
    tokens = np.concatenate([start, tokens, end], dtype=np.int32, casting="unsafe")
    return Example(tokens, "text", continues=not item.last)


def _rendered_file_examples(
    tokens: np.ndarray, config: TokenizationConfig, outcome: Outcome
) -> list[Example]:
    """A file may hold many rendered conversations, so it is divided between turns to fit rows."""
    cuts = [0]
    previous_end = 0
    for _, end in reply_spans(tokens):
        if end - cuts[-1] > config.row_length and previous_end > cuts[-1]:
            cuts.append(previous_end)
        previous_end = end
    return [_rendered_example(part, config, outcome) for part in np.split(tokens, cuts[1:])]


def _rendered_example(tokens: np.ndarray, config: TokenizationConfig, outcome: Outcome) -> Example:
    """A rendered conversation is supervised whole, as all `text` is. It is cut as a chat is."""
    _note_unknown(tokens, config.encoder, outcome)
    prompt = tokens[: np.argmax(tokens >= 0)]
    tokens = fit(tokens, config, outcome)
    if config.args.train_on != "last" and not config.args.pad_to_max_target_length:
        ids, _ = unmark(tokens)
        tokens = mark(ids, True)
    elif len(tokens):
        last_start, _ = reply_spans(tokens)[-1]
        history, _ = unmark(tokens[:last_start])
        tokens[:last_start] = mark(history, False)
    return Example(tokens, "chat", digest(prompt.tobytes()))


def _chat_example(
    chat: Chat, tokens: np.ndarray, config: TokenizationConfig, outcome: Outcome
) -> Example:
    """Give a rendered chat its start token, and apply the limits on length."""
    if chat.dropped:
        outcome.count(f"dropped: {chat.dropped}")
        return Example(tokens[:0], "chat")
    unknown = config.encoder.unknown
    if unknown is not None and unknown in tokens and not config.args.old_reading:
        outcome.count("dropped: a reply has text that is not in the tokenizer's vocabulary")
        return Example(tokens[:0], "chat")
    _note_unknown(tokens, config.encoder, outcome)
    is_rendered = config.rendered.has_prompt(chat)
    template = config.template if is_rendered else config.template_for(chat)
    _check_stops(tokens, template, config)
    if template.start and config.encoder.lacks_start(tokens):
        start = mark(template.start, config.args.train_on == "all")
        tokens = np.concatenate([start, tokens])
    tokens = fit(tokens, config, outcome)
    is_joined = chat.raw and template.joins and not config.is_left_alone(chat)
    kind = "pair" if is_joined else "chat"
    chosen_length = len(tokens) if chat.chosen else 0
    group = prompt_digest(chat.episode_prompt or chat.messages)
    return Example(tokens, kind, group, chosen_length=chosen_length)


def _check_stops(tokens: np.ndarray, template: Template, config: TokenizationConfig) -> None:
    """Refuse a template under which the model would never learn a token to stop at."""
    if not len(tokens) or config.args.old_reading or template.reply_end() is not None:
        return
    if not np.isin(tokens, config.stop_ids).any():
        end = template.traits.end
        raise UserError(
            f"The template ends a reply with {end}, which is not one token of this tokenizer, so "
            f"the model could never stop. Give --added_tokens {shlex.quote(end)}"
        )


def _note_unknown(tokens: np.ndarray, encoder: Encoder, outcome: Outcome) -> None:
    if encoder.unknown is not None and (encoder.unknown in tokens or ~encoder.unknown in tokens):
        outcome.notes.add(
            "some text is not in the tokenizer's vocabulary, and became its unknown token"
        )
