"""Turn records into examples: decide which replies are supervised, and what is cut or dropped.

Nothing here prints or reads a file, so that worker processes can run it.
"""

import bisect
import collections
import dataclasses
import functools
import hashlib
import io
import itertools
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from packtrain.console import UserError
from packtrain.data.chat_formats import Message, start_of
from packtrain.data.items import Chat, Item, Text, Tokens, as_context
from packtrain.data.preference_records import PreferenceRules
from packtrain.data.readers import text_blocks
from packtrain.data.records import BadRecord, Located
from packtrain.data.rendered import RenderedChats, escape_document
from packtrain.data.schemas import parse_record
from packtrain.data.span_encoder import Encoder, Span, Tokenizer, mark, unmark
from packtrain.data.template_replies import OPEN_THOUGHT, thought_and_answer
from packtrain.data.templates import (
    MarkedText,
    Template,
    is_chat_model,
    is_supervised,
    joining_template,
    template_of,
    with_system_prompt,
)
from packtrain.data.token_files import check_ids
from packtrain.flags.data import DataArguments
from packtrain.flags.run import Start

NEW_RUN = Start()  # what a run that begins today fixes
# The tokenizer holds some 200 bytes for each character that it is given, so it gets this many.
_CHARACTERS_AT_ONCE = 1 << 20
_MANY_WINDOWS = 8  # of a chat; beyond this, those that can't fit a row are not rendered

# A text and the spans of its replies. With None for spans, all of it is supervised.
_Rendered = tuple[str, list[Span] | None]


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
    ) -> None:
        self.args = args
        self.row_length = row_length  # rows are filled up to this, and plain text is split at it
        self.max_seq_length = max(row_length, longest_example or 0)  # of any other example
        self.vocab_size = vocab_size
        self.preference = PreferenceRules.of(args, start)
        self.encoder = Encoder(tokenizer)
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

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a turn. Ready tokens may come with a template that can't be used."""
        return [self.encoder.end] if self.template.traits.fault else self.template.stop_token_ids()

    def identity(self) -> list[object]:
        """What decides tokens beside the flags, tokenizer and template, for the cache's key."""
        sizes = [self.row_length, self.max_seq_length, self.vocab_size]
        return [self.preference, self.chat_model, self.continues, *sizes]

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
            return self.joined
        return self.template.for_chat(chat)


@dataclasses.dataclass
class Example:
    """The tokens of one example, or of all the examples of one preference record."""

    tokens: np.ndarray  # ~id where unsupervised; empty if the example was dropped
    kind: str  # text, pair, chat or tokens. Text may be any length, and is split into rows later
    group: int = 0  # examples with the same prompt share it, and so stay in one split
    continues: bool = False  # the next example is more of the same document
    _: dataclasses.KW_ONLY
    # A preference record is one Example, so that nothing parts its sides. These are the lengths of
    # the examples in it: positive if chosen, and negative if rejected.
    members: list[int] = dataclasses.field(default_factory=list)
    chosen_length: int = 0  # how many of the tokens are in chosen examples


@dataclasses.dataclass
class Outcome:
    """What became of one record."""

    where: str
    examples: list[Example] = dataclasses.field(default_factory=list)
    notes: set[str] = dataclasses.field(default_factory=set)
    columns: str = ""  # which were read, and which were not
    error: str = ""
    _: dataclasses.KW_ONLY
    numbers: dict[str, float] = dataclasses.field(default_factory=dict)  # its --extra_columns
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def count(self, note: str) -> None:
        """Add a note that is about one example, of which a record may have many."""
        self.notes.add(note)
        self.counts[note] += 1


class _Pending(NamedTuple):
    """An example that is rendered, and waits for the tokenizer."""

    outcome: Outcome
    item: Item
    text: str
    spans: list[Span] | None


def digest(data: bytes | np.ndarray) -> int:
    """A 64-bit hash that is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(cast(bytes, data), digest_size=8).digest(), "little")


def prompt_digest(messages: list[Message]) -> int:
    """A hash of all before the first supervised reply. --split keeps equal ones together."""
    prompt = itertools.takewhile(lambda message: not is_supervised(message), messages)
    return digest("\0".join(message["content"] for message in prompt).encode(errors="replace"))


def reply_spans(tokens: np.ndarray) -> list[Span]:
    """Where each stretch of supervised tokens starts and ends."""
    edges = np.flatnonzero(np.diff(tokens >= 0, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def tokenize_records(records: list[Located], config: TokenizationConfig) -> list[Outcome]:
    """Parse, render and tokenize a batch of records. A bad record's outcome holds its error."""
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
            )
            pending += _render_items(items, config, outcome)
        except BadRecord as bad:
            outcome.error = str(bad)

    for (outcome, item, text, spans), tokens in _encode(pending, config.encoder):
        if isinstance(item, Tokens):
            example = _token_example(item, config, outcome)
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
                outcome.examples = [_join_sides(outcome, config)]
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
                yield one, tokens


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
            chat = item if config.args.old_reading else _only_whole_replies(item, config, outcome)
            texts = [] if chat.dropped else _render_chat(chat, config, outcome.notes)
            # A chat without a reply still gives an example, to be counted as dropped.
            for text, spans in texts or [("", [])]:
                pending.append(_Pending(outcome, chat, text, spans))
    return pending


def _render_document(
    document: Text, config: TokenizationConfig, outcome: Outcome
) -> list[_Pending]:
    """Plain text in parts; or a conversation that is rendered already, with its replies' spans."""
    parts = _split_document(document)
    if document.first and config.rendered.is_chat(document.text):
        if len(parts) > 1 or not document.last:
            raise BadRecord(
                "it holds conversations that are rendered already, and is too long to be one. "
                "Give a record for each, or read it as plain text with --template none"
            )
        return [_Pending(outcome, document, *config.rendered.whole(document.text))]

    pending = []
    for part in parts:
        if config.args.old_reading:
            text = config.joined.escape(part.text, outcome.notes)
        else:
            text = escape_document(part, config.joined, outcome.notes)
        pending.append(_Pending(outcome, part, text, None))
    return pending


def _only_whole_replies(chat: Chat, config: TokenizationConfig, outcome: Outcome) -> Chat:
    """Mask each reply that would teach stopping too soon, and drop a chat that asks nothing."""
    first = chat.messages[0]
    asks_nothing = not first["content"].removeprefix(config.args.source_prefix).strip()
    if first["role"] == "user" and asks_nothing and not config.template_for(chat).joins:
        return dataclasses.replace(chat, dropped="the prompt is blank")

    messages = []
    for message in chat.messages:
        fault = _why_not_whole(message) if is_supervised(message) else ""
        if fault and (config.args.train_on == "all" or len(_reply_indices(chat)) == 1):
            return dataclasses.replace(chat, dropped=fault)
        if fault:
            outcome.count(f"left out of the loss: {fault}")
            [message] = as_context([message])
        messages.append(message)
    return dataclasses.replace(chat, messages=messages)


def _why_not_whole(reply: Message) -> str:
    """What a reply lacks, if it has neither an answer nor a call."""
    if "tool_calls" in reply:
        return ""
    thought, answer = thought_and_answer(reply)
    if not answer.strip():
        return "a reply has reasoning, but no answer" if thought else "a reply is blank"
    return "a reply's reasoning is never closed" if OPEN_THOUGHT.fullmatch(answer) else ""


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


def _render_chat(chat: Chat, config: TokenizationConfig, notes: set[str]) -> list[_Rendered]:
    """The texts that --exchanges and --train_on make of a chat."""
    args = config.args
    if config.rendered.has_prompt(chat):
        turns = config.rendered.turn(chat, notes)
        return [(text, None if args.train_on == "all" else spans) for text, spans in turns]
    template = config.template_for(chat).for_training(chat, notes)
    chat = with_system_prompt(chat, args, notes)
    mode = "last" if args.exchanges == "all" and args.train_on == "last" else args.exchanges
    windows = _plan_windows(chat, mode)
    texts: list[_Rendered] = []
    if args.train_on != "all":
        for start, ends in windows:
            texts += _render_windows(chat, start, ends, template, config, notes)
        return texts

    replies = (message for message in chat.messages if message["role"] == "assistant")
    if any(reply.get("weight") == 0 or "masked_spans" in reply for reply in replies):
        notes.add("--train_on all also trains on replies of weight 0")
    for start, ends in windows:
        for end in ends:
            text = template.whole(_window(chat, start, end), args.max_source_length, notes)
            texts.append((text, None))
    return texts


def _reply_indices(chat: Chat) -> list[int]:
    """Which messages are supervised replies. One that opens the chat has no prompt, so is not."""
    return [i for i, message in enumerate(chat.messages) if i and is_supervised(message)]


def _plan_windows(chat: Chat, mode: str) -> list[tuple[int, list[int | None]]]:
    """The message at which each window starts, with the replies at which those windows end.

    An end of None stands for the chat as it is.
    """
    if mode == "all":
        return [(0, [None])]
    replies = _reply_indices(chat)
    if mode == "first":
        return [(0, list(replies[:1]))]
    if mode == "last":
        return [(0, list(replies[-1:]))]
    if mode == "multiturn":
        return [(0, list(replies))]

    # In pairs and sliding_window, a window starts at each user's turn that follows a reply.
    starts = [0]
    for i, (previous, message) in enumerate(itertools.pairwise(chat.messages), start=1):
        if previous["role"] == "assistant" and message["role"] == "user":
            starts.append(i)
    windows: list[tuple[int, list[int | None]]] = []
    for start, next_start in itertools.pairwise([*starts, len(chat.messages)]):
        first = bisect.bisect_left(replies, start)
        stop = bisect.bisect_left(replies, next_start) if mode == "pairs" else len(replies)
        windows.append((start, list(replies[first:stop])))
    return windows


def _window(chat: Chat, start: int, end: int | None) -> Chat:
    """Messages `start` to `end`, after the system prompt. Only the last reply is supervised."""
    if end is None:
        return chat
    system = list(itertools.takewhile(lambda message: message["role"] == "system", chat.messages))
    history = as_context(chat.messages[max(start, len(system)) : end])
    return dataclasses.replace(chat, messages=[*system, *history, chat.messages[end]])


def _render_windows(
    chat: Chat,
    start: int,
    ends: list[int | None],
    template: Template,
    config: TokenizationConfig,
    notes: set[str],
) -> list[MarkedText]:
    """Render ever longer windows of a chat.

    Once a prompt fills a row, the longer windows will be dropped too. That text then stands in for
    them, so that they are counted without being rendered.
    """
    source_limit = config.args.max_source_length

    def prompt_fills_row(index: int) -> bool:
        [(text, spans)] = template.turns(_window(chat, start, ends[index]), source_limit, set())
        prompt = text[: spans[0][0]]
        [tokens] = config.encoder.encode([prompt], [None])
        return len(tokens) > config.max_seq_length

    count = len(ends)
    if count > _MANY_WINDOWS and prompt_fills_row(-1):
        # Only just after a user's turn is a history no longer than the later ones, since a template
        # may hide reasoning there.
        after_user = []
        for index, end in enumerate(ends):
            if end and chat.messages[end - 1]["role"] == "user":
                after_user.append(index)
        first_overlong = bisect.bisect_left(after_user, True, key=prompt_fills_row)
        if first_overlong < len(after_user):
            count = after_user[first_overlong] + 1

    texts = []
    for end in ends[:count]:
        texts += _render_turns(template, _window(chat, start, end), source_limit, notes)
    stand_ins = texts[-1:] * (len(ends) - count)
    return texts + stand_ins


def _render_turns(
    template: Template, chat: Chat, source_limit: int | None, notes: set[str]
) -> list[MarkedText]:
    """The template's texts, with the masked parts of replies taken out of their spans."""
    replies = iter(_reply_indices(chat))
    texts = []
    for text, spans in template.turns(chat, source_limit, notes):
        edges = []  # supervision starts at the even ones, and stops at the odd ones
        for (start, end), index in zip(spans, replies, strict=False):
            cuts = []
            for length in itertools.chain(*chat.messages[index].get("masked_spans", [])):
                cuts.append(_locate(template, chat, index, length, text[start:end], source_limit))
            if None in cuts:
                notes.add(
                    "the template rearranges a reply that is partly masked, "
                    "so none of that reply is supervised"
                )
            else:
                edges += [start, *(start + cut for cut in cuts if cut is not None), end]
        supervised = zip(edges[::2], edges[1::2], strict=True)
        texts.append((text, [(start, end) for start, end in supervised if start < end]))
    return texts


def _locate(
    template: Template, chat: Chat, index: int, length: int, reply: str, source_limit: int | None
) -> int | None:
    """Where in `reply`, the rendering of message `index`, the message's first `length` units end.

    That is where it parts from the rendering of a reply of only those units. The answer is None if
    the template moves them, as when it puts calls before the text.
    """
    # The markup around a reply goes with its first part and its last.
    if length == 0:
        return 0
    beginning = start_of(chat.messages[index], length)
    if beginning == start_of(chat.messages[index], length + 1):
        return len(reply)

    short_chat = Chat([*_short_history(chat.messages, index), beginning], chat.tools)
    [(text, [(start, end)])] = template.turns(short_chat, source_limit, set())
    rendered = text[start:end]
    shared = template.shared(reply, rendered)
    words = re.findall(r"\w+", f"{beginning.get('reasoning_content', '')} {beginning['content']}")
    if words and words[-1] in rendered and words[-1] not in shared:
        return None
    return len(shared)


def _short_history(messages: list[Message], index: int) -> list[Message]:
    """Enough context to render reply `index` as the whole chat does: the opening and last turns."""
    first_reply = next(i for i in range(1, len(messages)) if messages[i]["role"] == "assistant")
    recent = range(max(index - 8, 1), index)
    resume_at = next((i for i in recent if messages[i]["role"] == "assistant"), first_reply)
    return as_context(messages[:first_reply] + messages[resume_at:index])


# From tokens to examples.


def _token_example(item: Tokens, config: TokenizationConfig, outcome: Outcome) -> Example:
    """Apply --train_on and the limits on length to ready tokens."""
    check_ids(item.ids, config.vocab_size, outcome.where)
    if item.supervised is None:
        return Example(item.ids.astype(np.int32), "text")
    train_on = config.args.train_on
    tokens = mark(item.ids, item.supervised | (train_on == "all"))
    if tokens.min(initial=0) >= 0 and len(tokens) > config.max_seq_length and _splits(config.args):
        return Example(tokens, "text")
    if train_on == "last" and item.supervised.any():
        last_start, _ = reply_spans(tokens)[-1]
        tokens = mark(item.ids, item.supervised & (np.arange(len(tokens)) >= last_start))
    prompt_length = np.argmax(item.supervised) if len(item.ids) else 0
    prompt = item.ids[:prompt_length] if prompt_length else item.ids
    return Example(_fit(tokens, config, outcome), "tokens", digest(prompt.tobytes()))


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


def _rendered_example(tokens: np.ndarray, config: TokenizationConfig, outcome: Outcome) -> Example:
    """A rendered conversation is supervised whole, as all `text` is. It is cut as a chat is."""
    _note_unknown(tokens, config.encoder, outcome)
    prompt = tokens[: np.argmax(tokens >= 0)]
    tokens = _fit(tokens, config, outcome)
    if config.args.train_on != "last" and not config.args.pad_to_max_target_length:
        ids, _ = unmark(tokens)
        tokens = mark(ids, True)
    elif len(tokens):
        last_start, _ = reply_spans(tokens)[-1]
        tokens[:last_start] = mark(unmark(tokens[:last_start])[0], False)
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
    tokens = _fit(tokens, config, outcome)
    is_joined = chat.raw and template.joins and not config.is_left_alone(chat)
    kind = "pair" if is_joined else "chat"
    chosen_length = len(tokens) if chat.chosen else 0
    return Example(tokens, kind, prompt_digest(chat.messages), chosen_length=chosen_length)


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


def _has_target(tokens: np.ndarray) -> bool:
    """Whether any token is predicted. The first one never is."""
    return bool((tokens[1:] >= 0).any())


def _splits(args: DataArguments) -> bool:
    """Whether ready tokens that are all supervised, and too long, are split as plain text is."""
    return args.overlong == "turns" and not args.old_reading


def _fit(tokens: np.ndarray, config: TokenizationConfig, outcome: Outcome) -> np.ndarray:
    """Apply --max_target_length and --overlong. A dropped example is returned empty."""
    args = config.args
    limit = config.max_seq_length
    if not _has_target(tokens):
        outcome.count("dropped: no reply to train on")
        return tokens[:0]
    if args.max_target_length:
        tokens = _fit_replies(tokens, args.max_target_length, config, outcome)
    if len(tokens) <= limit or config.preference:  # _join_sides treats both sides alike
        return tokens
    if tokens[limit:].max() < 0:  # nothing is lost: no supervised token can see what is cut
        return tokens[:limit]

    _refuse_if_asked(len(tokens), config, outcome)
    if args.truncates:
        return _truncate(tokens, config, outcome)
    if args.overlong == "turns" and not args.pad_to_max_target_length:
        end = _end_of_whole_turns(tokens, config)
        if end:
            outcome.count(f"cut to the whole turns that fit --max_seq_length {limit}")
            return tokens[:end]
    outcome.count(f"dropped: longer than --max_seq_length {limit}")
    return tokens[:0]


def _end_of_whole_turns(tokens: np.ndarray, config: TokenizationConfig) -> int:
    """Where the last reply that fits with its end token ends, or 0 if none does."""
    for start, end in reversed(reply_spans(tokens)):
        if end <= config.max_seq_length and np.isin(tokens[start:end], config.stop_ids).any():
            return end
    return 0


def _truncate(tokens: np.ndarray, config: TokenizationConfig, outcome: Outcome) -> np.ndarray:
    """Keep the start of an example, as --overlong truncate asks."""
    limit = config.max_seq_length
    is_padded = config.args.pad_to_max_target_length and tokens.min() < 0
    if is_padded or not _has_target(tokens[:limit]):
        outcome.count(
            f"dropped: the prompt leaves the reply no room in --max_seq_length {limit} "
            "(see --max_source_length)"
        )
        return tokens[:0]
    outcome.count(f"truncated to --max_seq_length {limit}")
    return tokens[:limit]


def _fit_replies(
    tokens: np.ndarray, length: int, config: TokenizationConfig, outcome: Outcome
) -> np.ndarray:
    """Cut each reply to `length` tokens, and if the flags ask, pad the last one to that length.

    With padding, the length is all the room that diffusion has, so --overlong applies to it.
    """
    args = config.args
    if tokens.min() >= 0:
        outcome.count(
            "--max_target_length cut nothing: where every token is supervised, none is a reply"
        )
        return tokens
    excess = []
    for start, end in reply_spans(tokens):
        if end - start > length:
            excess.append(np.arange(start + length - 1, end - 1))  # a reply's end token stays
    may_cut = args.truncates or args.old_reading or not args.pad_to_max_target_length
    if excess and not may_cut:
        problem = f"a reply is longer than --max_target_length {length}"
        if args.overlong == "error":
            raise UserError(f"{outcome.where}: {problem}. Raise that, or give --overlong drop.")
        outcome.count(f"dropped: {problem}")
        return tokens[:0]
    if excess:
        tokens = np.delete(tokens, np.concatenate(excess))
        outcome.count("a reply was cut to --max_target_length")
    if args.pad_to_max_target_length:
        start, end = reply_spans(tokens)[-1]
        pad_id = config.encoder.tokenizer.pad_token_id
        if pad_id is None:
            pad_id = config.encoder.end
        padding = np.full(start + length - end, pad_id, dtype=np.int32)
        tokens = np.concatenate([tokens[:end], padding])
    return tokens


def _refuse_if_asked(length: int, config: TokenizationConfig, outcome: Outcome) -> None:
    """Under --overlong error, stop at this example, which is too long."""
    if config.args.overlong == "error":
        raise UserError(
            f"{outcome.where}: the example has {length:,} tokens, "
            f"and a row holds {config.max_seq_length:,}. "
            "Raise --max_seq_length, or give --overlong truncate or drop."
        )


# Preference records.


class _Member(NamedTuple):
    """One example of a preference record. A side has several if its turns are rendered apart."""

    chosen: bool
    tokens: np.ndarray


def _join_sides(outcome: Outcome, config: TokenizationConfig) -> Example:
    """A preference record's examples as one Example that fits a row."""
    first = outcome.examples[0]
    limit = config.max_seq_length
    dropped = Example(first.tokens[:0], first.kind)
    if not all(len(example.tokens) for example in outcome.examples):  # _fit has said why
        return dropped

    members = []
    for example in outcome.examples:
        _, end = reply_spans(example.tokens)[-1]  # no target sees what follows the last reply
        members.append(_Member(example.chosen_length > 0, example.tokens[:end]))
    sides = len({member.chosen for member in members})
    if _count_distinct_sides(members) < sides:
        outcome.count("dropped: the chosen and the rejected reply are equal")
        return dropped

    if _total_length(members) > limit:
        _refuse_if_asked(_total_length(members), config, outcome)
        if not config.args.truncates:
            outcome.count(f"dropped: longer than --max_seq_length {limit}")
            return dropped
        members = _truncate_members(members, limit)
        if _count_distinct_sides(members) < sides:
            outcome.count(
                f"dropped: --max_seq_length {limit}, for both sides together, "
                "leaves no replies that differ"
            )
            return dropped
        outcome.count(f"truncated to --max_seq_length {limit}, for both sides together")

    return Example(
        np.concatenate([member.tokens for member in members]),
        first.kind,
        first.group,
        members=[len(tokens) if chosen else -len(tokens) for chosen, tokens in members],
        chosen_length=sum(len(tokens) for chosen, tokens in members if chosen),
    )


def _total_length(members: list[_Member]) -> int:
    return sum(len(member.tokens) for member in members)


def _count_distinct_sides(members: list[_Member]) -> int:
    chosen = b"".join(member.tokens.tobytes() for member in members if member.chosen)
    rejected = b"".join(member.tokens.tobytes() for member in members if not member.chosen)
    return len({chosen, rejected} - {b""})


def _truncate_members(members: list[_Member], limit: int) -> list[_Member]:
    """Cut all at the greatest length at which they fit together. Those left without a target go."""

    def cut_at(length: int) -> list[_Member]:
        cut = [_Member(chosen, tokens[:length]) for chosen, tokens in members]
        return [member for member in cut if _has_target(member.tokens)]

    lengths = range(limit + 1)
    too_long = bisect.bisect(lengths, limit, key=lambda length: _total_length(cut_at(length)))
    return cut_at(too_long - 1)
