"""Records to examples: which replies are supervised, and what is cut or dropped. Pure, so workers can run it."""

import dataclasses
import hashlib
import io
import itertools
import re
from typing import TYPE_CHECKING, cast

import numpy as np

from chat_formats import start_of
from cli import UserError
from data_arguments import DataArguments
from records import BadRecord, Located, text_blocks
from shapes import Chat, Item, Text, Tokens, parse_record
from templates import Template, template_source
from tokenizing import Encoder, Span, mark

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Example", "Outcome", "Recipe", "digest", "tokenize_records"]

_AT_ONCE = 1 << 20  # characters


class Recipe:
    """All that decides a record's tokens."""

    def __init__(
        self, args: DataArguments, tokenizer: "PreTrainedTokenizerBase", max_seq_length: int, vocab_size: int
    ) -> None:
        self.args, self.max_seq_length, self.vocab_size = args, max_seq_length, vocab_size
        self.encoder = Encoder(tokenizer)
        self.template, self.joined = (
            Template(template_source(name, self.encoder), self.encoder, args.split_special_tokens, args.run_start.date)
            for name in (args.template, "none")
        )

    def template_for(self, chat: Chat) -> Template:
        return self.joined if chat.raw and self.args.template == "auto" else self.template.for_chat(chat)


@dataclasses.dataclass
class Example:
    tokens: np.ndarray  # ~id where unsupervised; empty if the example was dropped
    kind: str  # text, pair, chat or tokens. Text may be any length, and is split into rows later
    group: int = 0  # examples with the same prompt share it, and so stay in one split
    continues: bool = False  # the next example is more of the same document
    # A preference pair is one Example, so that nothing parts it: this many tokens are chosen, and the rest rejected.
    chosen_length: int = dataclasses.field(default=0, kw_only=True)


@dataclasses.dataclass
class Outcome:
    """What became of one record."""

    where: str
    examples: list[Example] = dataclasses.field(default_factory=list)
    notes: set[str] = dataclasses.field(default_factory=set)
    columns: str = ""
    error: str = ""
    numbers: dict[str, float] = dataclasses.field(default_factory=dict, kw_only=True)  # its --extra_columns


def digest(data: bytes | np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(cast(bytes, data), digest_size=8).digest(), "little")


def tokenize_records(records: list[Located], recipe: Recipe) -> list[Outcome]:
    outcomes = [Outcome(where, numbers=dict.fromkeys(recipe.args.extra_columns, 0.0)) for where, _ in records]
    pieces: list[tuple[Outcome, Item, str, list[Span] | None]] = []
    for outcome, (_, record) in zip(outcomes, records, strict=True):
        try:
            items, outcome.columns = parse_record(record, recipe.args, notes=outcome.notes, numbers=outcome.numbers)
            items = [part for item in items for part in _in_parts(item)]
            own = [(outcome, item, *piece) for item in items for piece in _render(item, recipe, outcome.notes)]
            if recipe.args.preference and len(own) > len(items):
                raise BadRecord("a side has several replies, which the template shows apart. Give --train_on last")
            pieces += own
        except BadRecord as bad:
            outcome.error = str(bad)
    # The tokenizer holds some 200 bytes for each character that it is given, so it gets a bounded group at a time.
    ends = itertools.accumulate(len(text) for _, _, text, _ in pieces)
    for _, numbered in itertools.groupby(zip(ends, pieces, strict=True), lambda pair: pair[0] // _AT_ONCE):
        group = [piece for _, piece in numbered]
        encoded = recipe.encoder.encode([piece[2] for piece in group], [piece[3] for piece in group])
        for (outcome, item, text, _), tokens in zip(group, encoded, strict=True):
            outcome.examples.append(_example(item, text, tokens, recipe, outcome))
    for outcome in outcomes:
        if recipe.args.preference and outcome.examples:
            outcome.examples = [_join_sides(outcome, recipe)]
    return outcomes


def _in_parts(item: Item) -> list[Item]:
    """A very long document is cut as a text file is."""
    if not isinstance(item, Text) or len(item.text) <= _AT_ONCE:
        return [item]
    blocks = text_blocks(io.StringIO(item.text, newline=""))
    return [Text(block["text"], item.first and block.first, item.last and block.last) for block in blocks]


def _render(item: Item, recipe: Recipe, notes: set[str]) -> list[tuple[str, list[Span] | None]]:
    args = recipe.args
    if isinstance(item, Tokens):
        return [("", None)]
    if isinstance(item, Text):
        return [(recipe.joined.escape(item.text, notes), None)]
    template = recipe.template_for(item)
    chats = _exchanges(item, "last" if args.exchanges == "all" and args.train_on == "last" else args.exchanges)
    if args.train_on == "all":
        if any(m.get("weight") == 0 or "masked_spans" in m for m in item.messages if m["role"] == "assistant"):
            notes.add("--train_on all also trains on replies of weight 0")
        return [(template.whole(chat, args.max_source_length, notes), None) for chat in chats] or [("", [])]
    return [turn for chat in chats for turn in _turns(template, chat, args.max_source_length, notes)] or [("", [])]


def _turns(template: Template, chat: Chat, source_limit: int | None, notes: set[str]) -> list[tuple[str, list[Span]]]:
    """The template's texts, with the masked parts of replies taken out of their spans."""

    def place(i: int, length: int, reply: str) -> int | None:
        """Where the first `length` units of message i end: where its reply parts from a reply of only those."""
        start = start_of(chat.messages[i], length)
        if length == 0 or start == start_of(chat.messages[i], length + 1):
            return length and len(reply)  # the markup around a reply goes with its first part and its last
        history = [message | {"weight": 0} for message in chat.messages[:i]]
        [(text, [(a, b)])] = template.turns(Chat([*history, start], chat.tools), source_limit, set())
        atoms = zip(template.atom.findall(reply), template.atom.findall(text[a:b]), strict=False)
        shared = "".join(atom for atom, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], atoms))
        words = re.findall(r"\w+", f"{start.get('reasoning_content', '')} {start['content']}")
        rearranged = words and words[-1] in text[a:b] and words[-1] not in shared  # as when calls go before the text
        return None if rearranged else len(shared)

    replies = (i for i, m in enumerate(chat.messages) if i and m["role"] == "assistant" and m.get("weight", 1))
    turns = template.turns(chat, source_limit, notes)
    for text, spans in turns:
        edges = []
        for (start, end), i in zip(spans, replies, strict=False):
            masked = itertools.chain(*chat.messages[i].get("masked_spans", []))
            places = [place(i, length, text[start:end]) for length in masked]
            if None in places:
                notes.add("the template rearranges a reply that is partly masked, so none of that reply is supervised")
            else:
                edges += [start, *(start + at for at in places if at is not None), end]
        spans[:] = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
    return turns


def _exchanges(chat: Chat, mode: str) -> list[Chat]:
    """The chat as it is; or windows of it, each with the system prompt and with only its last reply supervised."""
    if mode == "all":
        return [chat]
    messages = chat.messages
    system = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    ends = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1) and i]
    asks = [i for i, m in enumerate(messages) if m["role"] == "user" and i and messages[i - 1]["role"] == "assistant"]
    starts = [len(system), *asks]
    windows = {
        "first": [(starts[0], end) for end in ends[:1]],
        "last": [(starts[0], end) for end in ends[-1:]],
        "multiturn": [(starts[0], end) for end in ends],
        "pairs": [(max(start for start in starts if start <= end), end) for end in ends],
        "sliding_window": [(start, end) for start in starts for end in ends if start <= end],
    }[mode]
    unsupervised = [message | {"weight": 0} for message in messages]
    return [Chat([*system, *unsupervised[a:b], messages[b]], chat.tools, chat.raw) for a, b in windows]


def _example(item: Item, text: str, tokens: np.ndarray, recipe: Recipe, outcome: Outcome) -> Example:
    encoder, notes = recipe.encoder, outcome.notes
    if isinstance(item, Tokens):
        if len(item.ids) and not 0 <= item.ids.min() <= item.ids.max() < recipe.vocab_size:
            wrong = item.ids.min() if item.ids.min() < 0 else item.ids.max()
            raise UserError(
                f"{outcome.where}: token id {wrong} is outside the model's vocabulary of {recipe.vocab_size:,}. "
                "Use the model whose tokenizer made this data."
            )
        if item.supervised is None:
            return Example(item.ids.astype(np.int32), "text")
        tokens = mark(item.ids, item.supervised | (recipe.args.train_on == "all"))
        if recipe.args.train_on == "last" and (replies := _replies(tokens)):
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
    asked = itertools.takewhile(lambda m: m["role"] != "assistant" or not m.get("weight", 1), item.messages)
    group = digest("\0".join(message["content"] for message in asked).encode(errors="replace"))
    tokens, kind = _fit(tokens, recipe, outcome), "pair" if template is recipe.joined else "chat"
    return Example(tokens, kind, group, chosen_length=len(tokens) if item.chosen else 0)


def _join_sides(outcome: Outcome, recipe: Recipe) -> Example:
    """The two sides of a pair, or a lone one, as one Example that fits a row. Both are cut at the same length."""
    first, limit, notes = outcome.examples[0], recipe.max_seq_length, outcome.notes
    dropped = Example(first.tokens[:0], first.kind)
    if not all(len(side.tokens) for side in outcome.examples):  # _fit has said why
        return dropped
    sides = [side.tokens[: _replies(side.tokens)[-1][1]] for side in outcome.examples]  # no target sees what follows
    if _are_equal(sides):
        notes.add("dropped: the chosen and the rejected reply are equal")
        return dropped
    if (total := sum(map(len, sides))) > limit:
        if not _truncates(total, recipe, outcome):
            return dropped
        length = limit if len(sides) == 1 else max(limit // 2, limit - min(map(len, sides)))
        sides = [side[:length] for side in sides]
        if any(side[1:].max(initial=-1) < 0 for side in sides) or _are_equal(sides):
            notes.add(f"dropped: --max_seq_length {limit}, for both sides together, leaves no replies to tell apart")
            return dropped
        notes.add(f"truncated to --max_seq_length {limit}, for both sides together")
    chosen_length = len(sides[0]) if first.chosen_length else 0
    return Example(np.concatenate(sides), first.kind, first.group, chosen_length=chosen_length)


def _are_equal(sides: list[np.ndarray]) -> bool:
    return len(sides) == 2 and np.array_equal(sides[0], sides[1])


def _replies(tokens: np.ndarray) -> list[Span]:
    edges = np.flatnonzero(np.diff(tokens >= 0, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _fit(tokens: np.ndarray, recipe: Recipe, outcome: Outcome) -> np.ndarray:
    """Apply --max_target_length, its fill, and --overlong."""
    args, limit, notes = recipe.args, recipe.max_seq_length, outcome.notes
    if not (tokens[1:] >= 0).any():
        notes.add("dropped: no reply to train on")
        return tokens[:0]
    target = args.max_target_length
    if target and tokens.min() >= 0:
        notes.add("--max_target_length cut nothing: with every token supervised, as by --train_on all, none is a reply")
    elif target:
        for start, end in reversed(_replies(tokens)):
            if end - start > target:
                tokens = np.delete(tokens, slice(start + target - 1, end - 1))  # the end token stays
                notes.add("a reply was cut to --max_target_length")
        if args.pad_to_max_target_length:
            start, end = _replies(tokens)[-1]
            pad = recipe.encoder.tokenizer.pad_token_id
            fill = np.full(start + target - end, recipe.encoder.end if pad is None else pad, dtype=np.int32)
            tokens = np.concatenate([tokens[:end], fill])
    if len(tokens) <= limit or args.preference:  # _join_sides cuts a pair
        return tokens
    if tokens[limit:].max() < 0:  # nothing is lost: no supervised token can see what is cut
        return tokens[:limit]
    if not _truncates(len(tokens), recipe, outcome):
        return tokens[:0]
    if (args.pad_to_max_target_length and tokens.min() < 0) or not (tokens[1:limit] >= 0).any():
        notes.add(f"dropped: the prompt leaves the reply no room in --max_seq_length {limit} (see --max_source_length)")
        return tokens[:0]
    notes.add(f"truncated to --max_seq_length {limit}")
    return tokens[:limit]


def _truncates(length: int, recipe: Recipe, outcome: Outcome) -> bool:
    """Whether --overlong keeps the start of an example that is too long."""
    if recipe.args.overlong == "error":
        raise UserError(
            f"{outcome.where}: the example has {length:,} tokens, and a row holds {recipe.max_seq_length:,}. "
            "Raise --max_seq_length, or give --overlong truncate or drop."
        )
    if recipe.args.overlong == "drop":
        outcome.notes.add(f"dropped: longer than --max_seq_length {recipe.max_seq_length}")
    return recipe.args.overlong == "truncate"
