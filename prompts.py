"""Prompts for generation, rendered exactly as in training, and the replies to score against."""

import collections
import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

import cli
from cli import UserError
from data_arguments import RecordArguments
from inputs import choose_split, find_files, open_sources
from packed_folder import read_manifest
from packing import Rows
from records import BadRecord, Block, Located
from shapes import Chat, Item, Text, Tokens, parse_messages, parse_record
from templates import Template, template_source
from token_files import check_ids, is_token_file
from tokenizing import Encoder

__all__ = ["Prompt", "PromptFormat", "load_prompts", "prompts_from_rows", "render_prompt", "stop_token_ids"]

_VERSION = 1
_CARRIED = ("source_prefix", "max_source_length", "add_t5_tags", "split_special_tokens")


@dataclasses.dataclass
class Prompt:
    text: str  # the user's own words: the last user message, not the rendered template
    input_ids: list[int]
    references: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class PromptFormat:
    """What the template doesn't say about how a model was prompted. Kept as "packtrain" in tokenizer_config.json."""

    continuation: bool = False  # trained on plain text, so a prompt is text to continue
    template_pairs: bool = False  # prompt and completion records went through the template, too
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # the flags that shaped prompts
    version: int = _VERSION

    @classmethod
    def of(cls, args: RecordArguments, continuation: bool) -> "PromptFormat":
        options = {
            name: getattr(args, name) for name in _CARRIED if getattr(args, name) != getattr(RecordArguments, name)
        }
        return cls(continuation, args.template != "auto", options)

    @classmethod
    def saved(cls, values: dict[str, Any] | None) -> "PromptFormat | None":
        if values and values.get("version") != _VERSION:
            raise UserError(f"The saved prompt format has version {values.get('version')}. Upgrade packtrain.")
        return cls(**values) if values else None


class _Style:
    """The flags, over what was saved with the model."""

    def __init__(self, args: RecordArguments, tokenizer: Any) -> None:
        saved = PromptFormat.saved(tokenizer.init_kwargs.get("packtrain"))
        saved = saved or PromptFormat(continuation=not tokenizer.chat_template)
        options = saved.options | PromptFormat.of(args, False).options
        own = {field.name: getattr(args, field.name) for field in dataclasses.fields(RecordArguments)}
        self.args = RecordArguments(**own | options)
        self.continuation = saved.continuation and args.template == "auto"
        self.template_pairs = saved.template_pairs or args.template != "auto"
        encoder, escape = _encoder(tokenizer, len(tokenizer)), self.args.split_special_tokens
        self.template, self.joined = (
            _template(template_source(n, encoder), encoder, escape) for n in (args.template, "none")
        )

    def render(self, chat: Chat, joined: bool, notes: set[str]) -> list[int]:
        template = self.joined if joined else self.template
        ids = template.encoder.encode([template.prompt(chat, self.args.max_source_length, notes)], [None])[0]
        return [*template.start, *ids.tolist()] or [template.encoder.end]  # after an end, a new document starts


_template = functools.lru_cache(8)(Template)


@functools.lru_cache(2)
def _encoder(tokenizer: Any, size: int) -> Encoder:
    """Building one copies the vocabulary. `size` makes added tokens count as a change."""
    return Encoder(tokenizer)


def stop_token_ids(args: RecordArguments, tokenizer: Any) -> list[int]:
    """EOS, and the tokens with which the template ends a reply."""
    return _Style(args, tokenizer).template.stop_token_ids()


def render_prompt(args: RecordArguments, tokenizer: Any, prompt: str | list[dict[str, Any]]) -> Prompt:
    """From a user's text, or from a conversation so far."""
    style, notes = _Style(args, tokenizer), set[str]()
    try:
        messages = parse_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        text = _last_words(messages)
        for message in messages:
            message["content"] = style.args.source_prefix * (message["role"] == "user") + message["content"]
        ids = style.render(Chat(messages), isinstance(prompt, str) and style.continuation, notes)
    except BadRecord as bad:
        raise UserError(f"The prompt can't be used: {bad}.") from None
    for note in sorted(notes):
        cli.notice(note)
    return Prompt(text, ids)


def load_prompts(args: RecordArguments, tokenizer: Any) -> list[Prompt]:
    """One for each record of --data, in order. Records with the same prompt each get all of its references."""
    style, prompts, counts = _Style(args, tokenizer), [], collections.Counter[str]()
    for where, record in _records(style.args, tokenizer):
        notes: set[str] = set()
        try:
            items, _ = parse_record(record, style.args, need_reply=False, notes=notes)
            found = [_prompt(item, style, tokenizer, notes, where) for item in items]
        except BadRecord as bad:
            if not args.skip_bad_records:
                raise UserError(f"{where}: {bad}. (--skip_bad_records skips such records.)") from None
            items, found, notes = [], [], {"skipped as bad"}
        prompts += found if items and isinstance(items[0], Tokens) else _merge(found)  # a packed row is many records
        counts.update(notes)
    for note, count in counts.items():
        cli.notice(f"{count:,} × {note}")
    if not prompts:
        raise UserError(f"{', '.join(args.data)} holds no prompts.")
    shared = {tuple(prompt.input_ids): prompt.references for prompt in _merge(prompts)}
    return [Prompt(prompt.text, prompt.input_ids, list(shared[tuple(prompt.input_ids)])) for prompt in prompts]


def prompts_from_rows(rows: Rows, tokenizer: Any, limit: int) -> list[Prompt]:
    """The first `limit` distinct prompts in the order of the data, each with all its replies. Plain text has none."""
    found = []
    for row in rows if rows.supervised < rows.tokens else ():
        cuts = np.cumsum(row["seq_lengths"])[:-1]
        examples = zip(row["example_ids"], np.split(row["input_ids"], cuts), np.split(row["labels"], cuts), strict=True)
        found += [
            (number, ids, labels != -100) for number, ids, labels in examples if 0 < (labels != -100).sum() < len(ids)
        ]
    found.sort(key=lambda example: example[0])
    chosen: dict[bytes, list[Prompt]] = {}
    for _, ids, supervised in found:
        key = ids[: _last_reply(supervised)[0]].tobytes()
        if key and (key in chosen or len(chosen) < limit):
            chosen.setdefault(key, []).append(_from_tokens(Tokens(ids, supervised), tokenizer))
    return _merge([prompt for prompts in chosen.values() for prompt in prompts])


def _records(args: RecordArguments, tokenizer: Any) -> Iterator[Located]:
    for name in args.data:
        read_manifest(name, tokenizer)
        if any(is_token_file(path) for paths in find_files(name).values() for path in paths):
            raise UserError(f"{name} is a token file, which has no prompts. Give text or records.")
    for source in open_sources(args.data, args):
        split = args.dataset_split or next((s for s in ("test", "validation") if s in source.splits), "train")
        if len(source.splits) > 1 and not args.dataset_split:
            cli.notice(f"{source.name}: using its {split} split. --dataset_split chooses another.")
        text = ""
        for where, record in choose_split(source.splits, source.name, split)():
            if isinstance(record, Block):
                text = record["text"] if record.first else text + record["text"]
                record = {"text": text} if record.last else None
                if record is None:
                    continue
            yield where, record


def _prompt(item: Item, style: _Style, tokenizer: Any, notes: set[str], where: str) -> Prompt:
    if isinstance(item, Tokens):
        check_ids(item.ids, len(tokenizer), where)
        return _from_tokens(item, tokenizer)
    if isinstance(item, Text):
        return Prompt(item.text, style.render(Chat([{"role": "user", "content": item.text}]), True, notes))
    *asked, last = item.messages
    if last["role"] == "assistant" and asked:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in last.get("tool_calls", [])]
        references = [last["content"] or "\n".join(calls)]
    else:
        asked, references = item.messages, []
    joined = item.raw and (not style.template_pairs if references else style.continuation)
    text = _last_words(asked).removeprefix(style.args.source_prefix)
    return Prompt(text, style.render(Chat(asked, item.tools), joined, notes), references)


def _last_words(messages: list[dict[str, Any]]) -> str:
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


def _last_reply(supervised: np.ndarray) -> tuple[int, int]:
    edges = np.flatnonzero(np.diff(supervised, prepend=False, append=False))
    return (int(edges[-2]), int(edges[-1])) if len(edges) else (0, 0)


def _from_tokens(item: Tokens, tokenizer: Any) -> Prompt:
    start, end = (0, 0) if item.supervised is None else _last_reply(item.supervised)
    decode = functools.partial(tokenizer.decode, skip_special_tokens=True)
    ids = item.ids[: start or None].tolist()
    return Prompt(decode(ids), ids, [decode(item.ids[start:end].tolist())] if start else [])


def _merge(prompts: list[Prompt]) -> list[Prompt]:
    merged: dict[tuple[int, ...], Prompt] = {}
    for prompt in prompts:
        first = merged.setdefault(tuple(prompt.input_ids), Prompt(prompt.text, prompt.input_ids))
        first.references += [reference for reference in prompt.references if reference not in first.references]
    return list(merged.values())
