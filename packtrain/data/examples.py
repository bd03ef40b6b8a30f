"""Records to examples: which replies are supervised, and what is cut or dropped. Pure, so workers can run it."""

import bisect
import collections
import dataclasses
import hashlib
import io
import itertools
import re
from typing import cast

import numpy as np

from packtrain.console import UserError
from packtrain.data.chat_formats import Message, start_of
from packtrain.data.readers import text_blocks
from packtrain.data.records import BadRecord, Located
from packtrain.data.schemas import Chat, Item, PreferenceRules, Text, Tokens, parse_record
from packtrain.data.span_encoder import Encoder, Span, Tokenizer, mark
from packtrain.data.templates import Marked, Template, is_chat_model, is_supervised, template_source
from packtrain.data.token_files import check_ids
from packtrain.flags.data import DataArguments
from packtrain.flags.run import Start

_AT_ONCE = 1 << 20  # characters
_MANY_WINDOWS = 8
NEW_RUN = Start()  # what a run that begins today fixes


class TokenizationConfig:
    """All that decides a record's tokens."""

    def __init__(
        self,
        args: DataArguments,
        tokenizer: Tokenizer,
        max_seq_length: int,
        vocab_size: int,
        start: Start = NEW_RUN,
    ) -> None:
        self.preference = PreferenceRules.of(args, start)
        self.args, self.max_seq_length, self.vocab_size = args, max_seq_length, vocab_size
        self.encoder = Encoder(tokenizer)
        self.template, self.joined = (
            Template(
                template_source(name, self.encoder),
                self.encoder,
                args.split_special_tokens,
                start.date,
            )
            for name in (args.template, "none")
        )
        self.chat_model = args.template == "auto" and is_chat_model(tokenizer)
        self.follows_model, self.sign_column = (
            self.chat_model and bool(self.preference and self.preference.follows_model),
            args.sign_column,
        )
        self.continues = bool((tokenizer.init_kwargs.get("packtrain") or {}).get("continuation"))

    def identity(self) -> list[object]:
        """What decides tokens beside the flags, the tokenizer and the template, for a cache's key."""
        reading = [self.sign_column, self.preference]
        return [*reading, self.chat_model, self.continues, self.max_seq_length, self.vocab_size]

    def is_rendered(self, chat: Chat) -> bool:
        is_text = chat.raw or (self.follows_model and len(chat.messages) == 2)
        return self.chat_model and is_text and self.template.has_rendered(chat)

    def template_for(self, chat: Chat) -> Template:
        is_asked = self.follows_model and not (self.continues or chat.one_text)
        joins = chat.raw and self.args.template == "auto" and not is_asked
        return self.joined if joins or self.is_rendered(chat) else self.template.for_chat(chat)


@dataclasses.dataclass
class Example:
    tokens: np.ndarray  # ~id where unsupervised; empty if the example was dropped
    kind: str  # text, pair, chat or tokens. Text may be any length, and is split into rows later
    group: int = 0  # examples with the same prompt share it, and so stay in one split
    continues: bool = False  # the next example is more of the same document
    # A group is one Example, so that nothing parts it. These are its examples' lengths, each with its sign.
    members: list[int] = dataclasses.field(default_factory=list, kw_only=True)
    # The tokens of those whose sign is plus.
    chosen_length: int = dataclasses.field(default=0, kw_only=True)


@dataclasses.dataclass
class Outcome:
    """What became of one record."""

    where: str
    examples: list[Example] = dataclasses.field(default_factory=list)
    notes: set[str] = dataclasses.field(default_factory=set)
    columns: str = ""
    error: str = ""
    # Its --extra_columns.
    numbers: dict[str, float] = dataclasses.field(default_factory=dict, kw_only=True)
    counts: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter, kw_only=True
    )

    def count(self, note: str) -> None:
        """A note that is about one example, of which a record may have many."""
        self.notes.add(note)
        self.counts[note] += 1


def digest(data: bytes | np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(cast(bytes, data), digest_size=8).digest(), "little")


def prompt_digest(messages: list[Message]) -> int:
    """Of what comes before the first supervised reply. --split keeps equal ones together."""
    asked = itertools.takewhile(lambda message: not is_supervised(message), messages)
    return digest("\0".join(message["content"] for message in asked).encode(errors="replace"))


def tokenize_records(records: list[Located], recipe: TokenizationConfig) -> list[Outcome]:
    outcomes = [
        Outcome(where, numbers=dict.fromkeys(recipe.args.extra_columns, 0.0))
        for where, _ in records
    ]
    pieces: list[tuple[Outcome, Item, str, list[Span] | None]] = []
    for outcome, (_, record) in zip(outcomes, records, strict=True):
        try:
            items, outcome.columns = parse_record(
                record,
                recipe.args,
                notes=outcome.notes,
                numbers=outcome.numbers,
                preference=recipe.preference,
            )
            items = [part for item in items for part in _in_parts(item)]
            pieces += [
                (outcome, item, *piece)
                for item in items
                for piece in _render(item, recipe, outcome.notes)
            ]
        except BadRecord as bad:
            outcome.error = str(bad)
    # The tokenizer holds some 200 bytes for each character that it is given, so it gets a bounded batch at a time.
    # Equal ones are encoded once.
    runs = [list(run) for _, run in itertools.groupby(pieces, lambda piece: piece[2:])]
    ends = itertools.accumulate(len(run[0][2]) for run in runs)
    for _, numbered in itertools.groupby(
        zip(ends, runs, strict=True), lambda pair: pair[0] // _AT_ONCE
    ):
        batch = [run for _, run in numbered]
        encoded = recipe.encoder.encode([run[0][2] for run in batch], [run[0][3] for run in batch])
        for run, tokens in zip(batch, encoded, strict=True):
            for outcome, item, text, _ in run:
                outcome.examples.append(_example(item, text, tokens, recipe, outcome))
    for outcome in outcomes:
        if recipe.sign_column and outcome.examples:
            outcome.examples = [_group(outcome, recipe)]
    return outcomes


def _in_parts(item: Item) -> list[Item]:
    """A very long document is cut as a text file is."""
    if not isinstance(item, Text) or len(item.text) <= _AT_ONCE:
        return [item]
    blocks = text_blocks(io.StringIO(item.text, newline=""))
    return [
        Text(block["text"], item.first and block.first, item.last and block.last)
        for block in blocks
    ]


def _render(
    item: Item, recipe: TokenizationConfig, notes: set[str]
) -> list[tuple[str, list[Span] | None]]:
    args = recipe.args
    if isinstance(item, Tokens):
        return [("", None)]
    if isinstance(item, Text):
        return [(recipe.joined.escape(item.text, notes), None)]
    template = recipe.template_for(item)
    series = _exchanges(
        item, "last" if args.exchanges == "all" and args.train_on == "last" else args.exchanges
    )
    if args.train_on != "all":
        return [
            turn for ends in series for turn in _until_overlong(item, *ends, recipe, notes)
        ] or [("", [])]
    if any(
        m.get("weight") == 0 or "masked_spans" in m
        for m in item.messages
        if m["role"] == "assistant"
    ):
        notes.add("--train_on all also trains on replies of weight 0")
    chats = (_window(item, start, end) for start, ends in series for end in ends)
    return [(template.whole(chat, args.max_source_length, notes), None) for chat in chats] or [
        ("", [])
    ]


def _until_overlong(
    chat: Chat, start: int, ends: list[int | None], recipe: TokenizationConfig, notes: set[str]
) -> list[Marked]:
    """The texts of ever longer windows. Once a prompt fills a row, that text stands for the rest: all are dropped."""
    template, limit = recipe.template_for(chat), recipe.args.max_source_length

    def fills_a_row(end: int | None) -> bool:
        [(text, spans)] = template.turns(_window(chat, start, end), limit, set())
        return len(recipe.encoder.encode([text[: spans[0][0]]], [None])[0]) > recipe.max_seq_length

    last = len(ends)
    if len(ends) > _MANY_WINDOWS and fills_a_row(ends[-1]):
        # Only just after a user's turn is a history no longer than later ones: a template may hide reasoning there.
        asked = [
            i for i, end in enumerate(ends) if end and chat.messages[end - 1]["role"] == "user"
        ]
        last = [*asked, last][
            bisect.bisect_left(asked, True, key=lambda i: fills_a_row(ends[i]))
        ] + 1
    turns = [
        turn
        for end in ends[:last]
        for turn in _turns(template, _window(chat, start, end), limit, notes)
    ]
    return turns + turns[-1:] * (len(ends) - last)


def _turns(
    template: Template, chat: Chat, source_limit: int | None, notes: set[str]
) -> list[Marked]:
    """The template's texts, with the masked parts of replies taken out of their spans."""

    def place(i: int, length: int, reply: str) -> int | None:
        """Where the first `length` units of message i end: where its reply parts from a reply of only those."""
        start = start_of(chat.messages[i], length)
        if length == 0 or start == start_of(chat.messages[i], length + 1):
            # The markup around a reply goes with its first part and its last.
            return length and len(reply)
        earlier = [at for at in range(max(i - 8, 1), i) if chat.messages[at]["role"] == "assistant"]
        opening = next(
            at for at, message in enumerate(chat.messages) if at and message["role"] == "assistant"
        )
        # Enough to place it.
        recent = chat.messages[:opening] + chat.messages[earlier[0] if earlier else opening : i]
        history = [message | {"weight": 0} for message in recent]
        [(text, [(a, b)])] = template.turns(
            Chat([*history, start], chat.tools), source_limit, set()
        )
        shared = template.shared(reply, text[a:b])
        words = re.findall(r"\w+", f"{start.get('reasoning_content', '')} {start['content']}")
        # As when calls go before the text.
        rearranged = words and words[-1] in text[a:b] and words[-1] not in shared
        return None if rearranged else len(shared)

    replies = (i for i, m in enumerate(chat.messages) if i and is_supervised(m))
    turns = template.turns(chat, source_limit, notes)
    for text, spans in turns:
        edges = []
        for (start, end), i in zip(spans, replies, strict=False):
            masked = itertools.chain(*chat.messages[i].get("masked_spans", []))
            places = [place(i, length, text[start:end]) for length in masked]
            if None in places:
                notes.add(
                    "the template rearranges a reply that is partly masked, so none of that reply is supervised"
                )
            else:
                edges += [start, *(start + at for at in places if at is not None), end]
        spans[:] = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
    return turns


def _exchanges(chat: Chat, mode: str) -> list[tuple[int, list[int | None]]]:
    """Where windows of the chat start, and for each start the replies that they end in. None is the chat as it is."""
    if mode == "all":
        return [(0, [None])]
    messages = chat.messages
    ends = [i for i, message in enumerate(messages) if i and is_supervised(message)]
    asks = [
        i
        for i, m in enumerate(messages)
        if m["role"] == "user" and i and messages[i - 1]["role"] == "assistant"
    ]
    if mode in ("first", "last", "multiturn"):
        return [(0, [*{"first": ends[:1], "last": ends[-1:], "multiturn": ends}[mode]])]
    places = [bisect.bisect_left(ends, start) for start in (0, *asks, len(messages))]
    spans = zip((0, *asks), itertools.pairwise(places), strict=True)
    return [(start, [*ends[a : b if mode == "pairs" else None]]) for start, (a, b) in spans]


def _window(chat: Chat, start: int, end: int | None) -> Chat:
    """With the system prompt, and with only its last reply supervised."""
    if end is None:
        return chat
    system = list(itertools.takewhile(lambda message: message["role"] == "system", chat.messages))
    history = [message | {"weight": 0} for message in chat.messages[max(start, len(system)) : end]]
    return dataclasses.replace(chat, messages=[*system, *history, chat.messages[end]])


def _example(
    item: Item, text: str, tokens: np.ndarray, recipe: TokenizationConfig, outcome: Outcome
) -> Example:
    encoder, notes = recipe.encoder, outcome.notes
    if isinstance(item, Tokens):
        check_ids(item.ids, recipe.vocab_size, outcome.where)
        if item.supervised is None:
            return Example(item.ids.astype(np.int32), "text")
        tokens = mark(item.ids, item.supervised | (recipe.args.train_on == "all"))
        if recipe.args.train_on == "last" and (replies := reply_spans(tokens)):
            tokens = mark(item.ids, item.supervised & (np.arange(len(tokens)) >= replies[-1][0]))
        prompt = item.ids[: np.argmax(item.supervised) or None]
        return Example(_fit(tokens, recipe, outcome), "tokens", digest(prompt.tobytes()))
    if encoder.unknown is not None and (encoder.unknown in tokens or ~encoder.unknown in tokens):
        notes.add("some text is not in the tokenizer's vocabulary, and became its unknown token")
    if isinstance(item, Text):
        if item.first and item.last and not text.strip():
            return Example(tokens[:0], "text")
        # With --split_special_tokens false, a text may bring its own start and end.
        has_end = text.rstrip().endswith(encoder.tokenizer.convert_ids_to_tokens(encoder.end))
        start = encoder.start if item.first and encoder.lacks_start(tokens) else []
        end = [encoder.end] if item.last and not has_end else []
        tokens = np.concatenate([start, tokens, end], dtype=np.int32, casting="unsafe")
        return Example(tokens, "text", continues=not item.last)
    template = recipe.template_for(item)
    if template.start and encoder.lacks_start(tokens):
        tokens = np.concatenate([mark(template.start, recipe.args.train_on == "all"), tokens])
    is_joined = item.raw and template.joins and not recipe.is_rendered(item)
    tokens, kind = _fit(tokens, recipe, outcome), "pair" if is_joined else "chat"
    return Example(
        tokens, kind, prompt_digest(item.messages), chosen_length=len(tokens) if item.chosen else 0
    )


def _group(outcome: Outcome, recipe: TokenizationConfig) -> Example:
    """A record's examples, of one sign or both, as one Example that fits a row. All are cut at the same length."""
    first, limit = outcome.examples[0], recipe.max_seq_length
    dropped = Example(first.tokens[:0], first.kind)
    if not all(len(example.tokens) for example in outcome.examples):  # _fit has said why
        return dropped
    # No target sees what follows the last reply.
    members = [
        (1 if x.chosen_length else -1, x.tokens[: reply_spans(x.tokens)[-1][1]])
        for x in outcome.examples
    ]

    def cut(length: int) -> list[tuple[int, np.ndarray]]:
        return [
            (sign, tokens[:length])
            for sign, tokens in members
            if tokens[1:length].max(initial=-1) >= 0
        ]

    def sides(kept: list[tuple[int, np.ndarray]]) -> set[bytes]:
        return {
            b"".join(tokens.tobytes() for sign, tokens in kept if sign == side) for side in (1, -1)
        } - {b""}

    count = len({sign for sign, _ in members})
    if len(sides(members)) < count:
        outcome.count("dropped: the chosen and the rejected reply are equal")
        return dropped
    if (total := sum(len(tokens) for _, tokens in members)) > limit:
        if not _truncates(total, recipe, outcome):
            return dropped
        members = cut(
            bisect.bisect(range(limit + 1), limit, key=lambda n: sum(len(x) for _, x in cut(n))) - 1
        )
        if len(sides(members)) < count:
            outcome.count(
                f"dropped: --max_seq_length {limit}, for both sides together, leaves no replies that differ"
            )
            return dropped
        outcome.count(f"truncated to --max_seq_length {limit}, for both sides together")
    lengths = [sign * len(tokens) for sign, tokens in members]
    tokens, chosen = (
        np.concatenate([tokens for _, tokens in members]),
        sum(max(length, 0) for length in lengths),
    )
    return Example(tokens, first.kind, first.group, members=lengths, chosen_length=chosen)


def reply_spans(tokens: np.ndarray) -> list[Span]:
    edges = np.flatnonzero(np.diff(tokens >= 0, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _fit(tokens: np.ndarray, recipe: TokenizationConfig, outcome: Outcome) -> np.ndarray:
    """Apply --max_target_length, its fill, and --overlong."""
    args, limit = recipe.args, recipe.max_seq_length
    if not (tokens[1:] >= 0).any():
        outcome.count("dropped: no reply to train on")
        return tokens[:0]
    target = args.max_target_length
    if target and tokens.min() >= 0:
        outcome.count(
            "--max_target_length cut nothing: where every token is supervised, none is a reply"
        )
    elif target:
        if cuts := [
            np.arange(a + target - 1, b - 1) for a, b in reply_spans(tokens) if b - a > target
        ]:
            tokens = np.delete(tokens, np.concatenate(cuts))  # a reply's end token stays
            outcome.count("a reply was cut to --max_target_length")
        if args.pad_to_max_target_length:
            start, end = reply_spans(tokens)[-1]
            pad = recipe.encoder.tokenizer.pad_token_id
            fill = np.full(
                start + target - end, recipe.encoder.end if pad is None else pad, dtype=np.int32
            )
            tokens = np.concatenate([tokens[:end], fill])
    if len(tokens) <= limit or recipe.sign_column:  # _group cuts all of a group alike
        return tokens
    if tokens[limit:].max() < 0:  # nothing is lost: no supervised token can see what is cut
        return tokens[:limit]
    if not _truncates(len(tokens), recipe, outcome):
        return tokens[:0]
    if (args.pad_to_max_target_length and tokens.min() < 0) or not (tokens[1:limit] >= 0).any():
        hint = "(see --max_source_length)"
        outcome.count(
            f"dropped: the prompt leaves the reply no room in --max_seq_length {limit} {hint}"
        )
        return tokens[:0]
    outcome.count(f"truncated to --max_seq_length {limit}")
    return tokens[:limit]


def _truncates(length: int, recipe: TokenizationConfig, outcome: Outcome) -> bool:
    """Whether --overlong keeps the start of an example that is too long."""
    if recipe.args.overlong == "error":
        raise UserError(
            f"{outcome.where}: the example has {length:,} tokens, and a row holds {recipe.max_seq_length:,}. "
            "Raise --max_seq_length, or give --overlong truncate or drop."
        )
    if recipe.args.overlong == "drop":
        outcome.count(f"dropped: longer than --max_seq_length {recipe.max_seq_length}")
    return recipe.args.overlong == "truncate"
