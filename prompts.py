"""Prompts for generation, rendered exactly as in training, and the replies to score against."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import cli
from cli import UserError
from data_arguments import RecordArguments
from inputs import choose_split, find_files, open_sources
from packed_folder import read_manifest
from packing import Rows
from records import BadRecord, Block, Located, read_file
from shapes import Chat, Item, Message, Text, Tokens, parse_messages, parse_record
from templates import Template, Tools, own_template, template_source, with_template
from token_files import check_ids, is_token_file

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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

    def __init__(self, args: RecordArguments, tokenizer: "PreTrainedTokenizerBase") -> None:
        saved = PromptFormat.saved(tokenizer.init_kwargs.get("packtrain"))
        saved = saved or PromptFormat(continuation=not tokenizer.chat_template)
        options = saved.options | PromptFormat.of(args, False).options
        own = {field.name: getattr(args, field.name) for field in dataclasses.fields(RecordArguments)}
        self.args = RecordArguments(**own | options)
        self.continuation = saved.continuation and args.template == "auto"
        self.template_pairs = saved.template_pairs or args.template != "auto"
        self.reader, self.vocab_size = own_template(tokenizer), len(tokenizer)
        encoder, escape = self.reader.encoder, self.args.split_special_tokens
        self.template, self.joined = (
            _template(template_source(name, encoder), encoder, escape) for name in (args.template, "none")
        )

    def _template_for(self, chat: Chat, joined: bool) -> Template:
        return self.joined if joined else self.template.for_chat(chat)

    def render(self, chat: Chat, joined: bool, notes: set[str]) -> list[int]:
        template = self._template_for(chat, joined)
        ids = template.encoder.encode([template.prompt(chat, self.args.max_source_length, notes)], [None])[0]
        start = template.start if template.encoder.lacks_start(ids) else []
        return [*start, *ids.tolist()] or [template.encoder.end]  # after an end, a new document starts

    def reference(self, chat: Chat, joined: bool) -> str:
        """The last reply's answer. Where it has markup, as it would be read from a model that wrote that reply."""
        template, text = self._template_for(chat, joined), chat.messages[-1]["content"]
        called = any("tool_calls" in message for message in chat.messages)
        if not (called or template.spelled.search(text) or "</think>" in text):
            return text
        [ids] = template.encoder.encode([template.reply(chat, set())], [None])
        return _answer(self.reader, ids.tolist())


_template = functools.lru_cache(8)(Template)


def _answer(reader: Template, reply: list[int]) -> str:
    stops = reader.stop_token_ids()
    return reader.split_reply(reader.decode(itertools.takewhile(lambda token: token not in stops, reply)))[1]


def prompt_tokenizer(args: RecordArguments, tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """With --template as its own, so that replies are read by the template that asked for them."""
    if args.template == "auto":
        return tokenizer
    return with_template(tokenizer, template_source(args.template, own_template(tokenizer).encoder))


def stop_token_ids(args: RecordArguments, tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """EOS, and the tokens with which the template ends a reply."""
    return _Style(args, tokenizer).template.stop_token_ids()


def read_tools(name: str) -> Tools:
    """The tools of a JSON file: a list, one a line, or an object with "tools". Any spelling that a record may use."""
    if not Path(name).is_file():
        raise UserError(f"--tools {name} is not a file. Give a JSON file that lists the tools.")
    args, listed = RecordArguments(), list[Any]()
    try:
        for _, value in read_file(Path(name), args):
            if isinstance(value, BadRecord):
                raise value
            value = value.get("tools", value) if isinstance(value, dict) else value
            listed += value if isinstance(value, list) else [value]
        [chat], _ = parse_record({"messages": [{"role": "user", "content": ""}], "tools": listed}, args)
        tools = chat.tools if isinstance(chat, Chat) else []
        if not tools or not all(isinstance(t["function"], dict) and t["function"].get("name") for t in tools):
            raise BadRecord("it must list tools, each with a name")
    except BadRecord as bad:
        raise UserError(f'--tools {name}: {bad}. Write [{{"name": ..., "parameters": ...}}, ...].') from None
    return tools


def render_prompt(
    args: RecordArguments, tokenizer: "PreTrainedTokenizerBase", prompt: str | list[Message], tools: Tools = ()
) -> Prompt:
    """From a user's text, or from a conversation so far."""
    style, notes = _Style(args, tokenizer), set[str]()
    try:
        messages = parse_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        text = _last_words(messages)
        for message in messages:
            message["content"] = style.args.source_prefix * (message["role"] == "user") + message["content"]
        joined = isinstance(prompt, str) and style.continuation and not tools
        ids = style.render(Chat(messages, list(tools)), joined, notes)
    except BadRecord as bad:
        raise UserError(f"The prompt can't be used: {bad}.") from None
    for note in sorted(notes):
        cli.notice(note)
    return Prompt(text, ids)


def load_prompts(args: RecordArguments, tokenizer: "PreTrainedTokenizerBase", tools: Tools = ()) -> list[Prompt]:
    """One for each record of --data, in order. `tools` are for the conversations that list none of their own.

    Records with the same prompt share one list of all its references.
    """
    style, prompts, counts = _Style(args, tokenizer), [], collections.Counter[str]()
    for where, record in _records(style.args, tokenizer):
        notes: set[str] = set()
        try:
            items, _ = parse_record(record, style.args, need_reply=False, notes=notes)
            items = [_with_tools(item, tools, notes) for item in items]
            found = [_prompt(item, style, notes, where) for item in items]
        except BadRecord as bad:
            if not args.skip_bad_records:
                raise UserError(f"{where}: {bad}. (--skip_bad_records skips such records.)") from None
            items, found, notes = [], [], {"skipped as bad"}
        prompts += found if items and isinstance(items[0], Tokens) else _merge(found)  # a packed row is many records
        if isinstance(record, Block) and "\n" in record["text"].strip():
            notes.add("a text file of many lines is one prompt; --line_by_line or --by_paragraph divides it")
        counts.update(notes)
    for note, count in counts.items():
        cli.notice(f"{count:,} × {note}")
    if not prompts:
        raise UserError(f"{', '.join(args.data)} holds no prompts.")
    shared = {tuple(prompt.input_ids): prompt.references for prompt in _merge(prompts)}
    return [Prompt(prompt.text, prompt.input_ids, shared[tuple(prompt.input_ids)]) for prompt in prompts]


def prompts_from_rows(rows: Rows, tokenizer: "PreTrainedTokenizerBase", limit: int) -> list[Prompt]:
    """The first `limit` distinct prompts in the order of the data, each with all its replies. Plain text has none."""
    found = []
    for row in rows if rows.supervised < rows.tokens else ():
        cuts = np.cumsum(row["seq_lengths"])[:-1]
        examples = zip(row["example_ids"], np.split(row["input_ids"], cuts), np.split(row["labels"], cuts), strict=True)
        found += [
            (number, ids, labels != -100) for number, ids, labels in examples if 0 < (labels != -100).sum() < len(ids)
        ]
    found.sort(key=lambda example: example[0])
    reader = own_template(tokenizer)
    chosen: dict[bytes, list[Prompt]] = {}
    for _, ids, supervised in found:
        key = ids[: _last_reply(supervised)[0]].tobytes()
        if key and (key in chosen or len(chosen) < limit):
            chosen.setdefault(key, []).append(_from_tokens(Tokens(ids, supervised), reader))
    return _merge([prompt for prompts in chosen.values() for prompt in prompts])


def _records(args: RecordArguments, tokenizer: "PreTrainedTokenizerBase") -> Iterator[Located]:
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
                if not record.last:
                    continue
                record = Block(text=text)
            yield where, record


def _with_tools(item: Item, tools: Tools, notes: set[str]) -> Item:
    if tools and isinstance(item, Chat) and not item.tools:
        return Chat(item.messages, list(tools))
    if tools:
        notes.add("--tools is not used: the record lists its own, or is plain text or ready tokens")
    return item


def _prompt(item: Item, style: _Style, notes: set[str], where: str) -> Prompt:
    if isinstance(item, Tokens):
        check_ids(item.ids, style.vocab_size, where)
        return _from_tokens(item, style.reader)
    if isinstance(item, Text):
        return Prompt(item.text, style.render(Chat([{"role": "user", "content": item.text}]), True, notes))
    answered = len(item.messages) > 1 and item.messages[-1]["role"] == "assistant"
    asked = item.messages[:-1] if answered else item.messages
    joined = item.raw and (not style.template_pairs if answered else style.continuation)
    text = _last_words(asked).removeprefix(style.args.source_prefix)
    ids = style.render(Chat(asked, item.tools), joined, notes)
    return Prompt(text, ids, [style.reference(item, joined)] if answered else [])


def _last_words(messages: list[Message]) -> str:
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


def _last_reply(supervised: np.ndarray) -> tuple[int, int]:
    edges = np.flatnonzero(np.diff(supervised, prepend=False, append=False))
    return (int(edges[-2]), int(edges[-1])) if len(edges) else (0, 0)


def _from_tokens(item: Tokens, reader: Template) -> Prompt:
    start, end = (0, 0) if item.supervised is None else _last_reply(item.supervised)
    ids = item.ids[: start or None].tolist()
    text = reader.encoder.tokenizer.decode(ids, skip_special_tokens=True)
    return Prompt(text, ids, [_answer(reader, item.ids[start:end].tolist())] if start else [])


def _merge(prompts: list[Prompt]) -> list[Prompt]:
    """One for each distinct prompt, with all its distinct references."""
    merged: dict[tuple[int, ...], Prompt] = {}
    for prompt in prompts:
        first = merged.setdefault(tuple(prompt.input_ids), Prompt(prompt.text, prompt.input_ids))
        first.references += prompt.references
    for prompt in merged.values():
        prompt.references = list(dict.fromkeys(prompt.references))
    return list(merged.values())
