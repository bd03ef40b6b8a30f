"""Prompts for generation, rendered exactly as in training, and the replies to score against."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from packtrain import console
from packtrain.console import UserError
from packtrain.data import chat_formats
from packtrain.data.chat_formats import Message
from packtrain.data.data_files import (
    Source,
    choose_split,
    find_files,
    for_role,
    notice_once,
    open_sources,
    used_splits,
)
from packtrain.data.examples import prompt_digest, reply_spans
from packtrain.data.packed_folder import read_manifest
from packtrain.data.readers import read_file
from packtrain.data.records import BadRecord, Block, Fields, Json, Located, as_record, column_key
from packtrain.data.rows import Rows, assign_splits
from packtrain.data.schemas import (
    Chat,
    Item,
    Text,
    Tokens,
    ground_truth,
    parse_messages,
    parse_record,
    unweighted,
)
from packtrain.data.span_encoder import Tokenizer, mark, unmark
from packtrain.data.templates import (
    Template,
    Tools,
    is_chat_model,
    own_template,
    template_source,
    with_template,
)
from packtrain.data.token_files import check_ids, is_token_file
from packtrain.flags.data import SPLITS, DataArguments, RecordArguments

_VERSION = 1
_CARRIED = ("source_prefix", "max_source_length", "add_t5_tags", "split_special_tokens")
_CONTINUES = (
    "this model was last trained on joined or plain text, so a prompt is continued as it is. To ask it as a chat, "
    "give --template chat."
)


@dataclasses.dataclass
class Prompt:
    text: str  # the user's own words: the last user message, not the rendered template
    input_ids: list[int]
    references: list[str] = dataclasses.field(default_factory=list)
    _: dataclasses.KW_ONLY
    # None if it was joined.
    messages: list[Message] = dataclasses.field(default_factory=list, compare=False)
    tools: Tools = dataclasses.field(default_factory=list, compare=False)
    # Its whole record, as it is.
    columns: dict[str, Json] = dataclasses.field(default_factory=dict, compare=False)
    # Which of --data and the held-out files it is from.
    source: int = dataclasses.field(default=0, compare=False)
    where: str = dataclasses.field(default="", compare=False)  # its file and line


@dataclasses.dataclass
class PromptFormat:
    """What the template doesn't say about how a model was prompted. Kept as "packtrain" in tokenizer_config.json."""

    continuation: bool = False  # trained on plain or joined text, so a prompt is text to continue
    template_pairs: bool = False  # prompt and completion records went through the template, too
    # The flags that shaped prompts.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    version: int = _VERSION

    @classmethod
    def of(cls, args: RecordArguments, continuation: bool) -> "PromptFormat":
        options = {
            name: x
            for name in _CARRIED
            if (x := getattr(args, name)) != getattr(RecordArguments, name)
        }
        return cls(continuation, args.template != "auto", options)

    @classmethod
    def saved(cls, values: dict[str, Any] | None) -> "PromptFormat | None":
        if values and values.get("version") != _VERSION:
            raise UserError(
                f"The saved prompt format has version {values.get('version')}. Upgrade packtrain."
            )
        return cls(**values) if values else None

    @classmethod
    def read(cls, tokenizer: Tokenizer) -> "PromptFormat":
        """The saved one. Any other model is asked through its chat template, if it has one."""
        chats = bool(tokenizer.chat_template)
        return cls.saved(tokenizer.init_kwargs.get("packtrain")) or cls(
            continuation=not chats, template_pairs=chats
        )

    def kept(self, args: RecordArguments) -> dict[str, object]:
        """The saved flags that `args` does not set anew."""
        return {
            name: value
            for name, value in self.options.items()
            if name in _CARRIED and not args.changed(name)
        }


class _Style:
    """The flags, over what was saved with the model."""

    def __init__(
        self, args: RecordArguments, tokenizer: Tokenizer, date: str | None = None
    ) -> None:
        saved = PromptFormat.read(tokenizer)
        self.args = args.with_values(**saved.kept(args))
        self.continuation = saved.continuation and args.template == "auto"
        self.template_pairs = saved.template_pairs or args.template != "auto"
        self.joins_columns = self.continuation and saved.options.get("template") == "none"
        self.chat_model = args.template == "auto" and is_chat_model(tokenizer)
        self.notes: set[str] = set()  # of all that was read
        self.reader, self.vocab_size = own_template(tokenizer), len(tokenizer)
        encoder, escape = self.reader.encoder, self.args.split_special_tokens
        self.template, self.joined = (
            _template(template_source(name, encoder), encoder, escape, date)
            for name in (args.template, "none")
        )

    def render(self, chat: Chat, joined: bool, notes: set[str]) -> Prompt:
        template = self.joined if joined else self.template.for_chat(chat)
        ids = template.encoder.encode(
            [template.prompt(chat, self.args.max_source_length, notes)], [None]
        )[0]
        start = template.start if template.encoder.lacks_start(ids) else []
        asked = next(
            (
                message["content"]
                for message in reversed(chat.messages)
                if message["role"] == "user"
            ),
            "",
        )
        # After an end token, a new document starts.
        prompt = Prompt(
            asked.removeprefix(self.args.source_prefix),
            [*start, *ids.tolist()] or [template.encoder.end],
        )
        if template.joins and self.continuation and self.chat_model:
            notice_once(_CONTINUES)
        if not (joined or (template.joins and len(chat.messages) == 1)):
            prompt.messages, prompt.tools = list(map(_as_context, chat.messages)), chat.tools
        return prompt

    def reference(self, chat: Chat, joined: bool) -> str:
        """The last reply's answer. Where it has markup, as it would be read from a model that wrote that reply."""
        template, text = (
            self.joined if joined else self.template.for_chat(chat),
            chat.messages[-1]["content"],
        )
        called = any("tool_calls" in message for message in chat.messages)
        if not (called or template.spelled.search(text) or "</think>" in text):
            return text
        [ids] = template.encoder.encode([template.reply(chat, set())], [None])
        return _answer(self.reader, ids.tolist())


_template = functools.lru_cache(8)(Template)


def _as_context(message: Message) -> Message:
    """So that the prompt and a new reply, saved as a record, train that reply alone."""
    return unweighted(message) | ({"weight": 0} if message["role"] == "assistant" else {})


def _answer(reader: Template, reply: list[int]) -> str:
    stops = reader.stop_token_ids()
    return reader.split_reply(
        reader.decode(itertools.takewhile(lambda token: token not in stops, reply))
    )[1]


def prompt_tokenizer(args: RecordArguments, tokenizer: Tokenizer) -> Tokenizer:
    """With --template as its own, so that replies are read by the template that asked for them."""
    if args.template == "auto":
        return tokenizer
    return with_template(tokenizer, template_source(args.template, own_template(tokenizer).encoder))


def stop_token_ids(args: RecordArguments, tokenizer: Tokenizer) -> list[int]:
    """EOS, and the tokens with which the template ends a reply."""
    return _Style(args, tokenizer).template.stop_token_ids()


def read_tools(name: str) -> Tools:
    """The tools of a JSON file: a list, one a line, or an object with "tools". Any spelling that a record may use."""
    if not Path(name).is_file():
        raise UserError(f"--tools {name} is not a file. Give a JSON file that lists the tools.")
    listed: list[Json] = []
    try:
        for _, value in read_file(Path(name), RecordArguments()):
            if isinstance(value, BadRecord):
                raise value
            value = value.get("tools", value) if isinstance(value, dict) else value
            listed += value if isinstance(value, list) else [value]
        tools = chat_formats.read_tools(fields := Fields({"tools": listed}))
        named = all(
            isinstance(tool["function"], dict) and tool["function"].get("name") for tool in tools
        )
        if not (tools and named):
            raise BadRecord("it must list tools, each with a name")
    except BadRecord as bad:
        raise UserError(
            f'--tools {name}: {bad}. Write [{{"name": ..., "parameters": ...}}, ...].'
        ) from None
    for note in sorted(fields.notes):
        console.notice(f"--tools {name}: {note}")
    return tools


def render_prompt(
    args: RecordArguments, tokenizer: Tokenizer, prompt: str | list[Message], tools: Tools = ()
) -> Prompt:
    """From a user's text, or from a conversation so far."""
    style, notes = _Style(args, tokenizer), set[str]()
    try:
        messages = parse_messages(
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        for message in messages:
            message["content"] = (
                style.args.source_prefix * (message["role"] == "user") + message["content"]
            )
        joined = isinstance(prompt, str) and style.continuation and not tools
        rendered = style.render(Chat(messages, list(tools)), joined, notes)
    except BadRecord as bad:
        raise UserError(f"The prompt can't be used: {bad}.") from None
    for note in sorted(notes):
        console.notice(note)
    return rendered


def load_prompts(args: RecordArguments, tokenizer: Tokenizer, tools: Tools = ()) -> list[Prompt]:
    """One for each record of --data, in order. `tools` are for the conversations that list none of their own.

    Records with the same prompt share one list of all its references.
    """
    style, prompts = _Style(args, tokenizer), []
    for source in _open(args.data, style.args, tokenizer):
        split = args.dataset_split or next(
            (s for s in ("test", "validation") if s in source.splits), "train"
        )
        if len(source.splits) > 1 and not args.dataset_split:
            console.notice(
                f"{source.name}: using its {split} split. --dataset_split chooses another."
            )
        prompts += _read(choose_split(source.splits, source.name, split)(), style, tools)
    if not prompts:
        raise UserError(f"{', '.join(args.data)} holds no prompts.")
    return _share_references(prompts)


def split_prompts(
    args: DataArguments, tokenizer: Tokenizer, max_length: int, tools: Tools, date: str | None
) -> tuple[dict[str, list[Prompt]], list[str], str | None]:
    """The prompts by split, the names of their sources, and the template to save if any prompt went through one."""
    style, splits, names = (
        _Style(args, tokenizer, date),
        {split: list[Prompt]() for split in SPLITS},
        list[str](),
    )
    for role in filter(args.names, SPLITS):
        for source in _open(args.names(role), style.args, tokenizer, role):
            # Else it is that one source's split.
            names += [source.name] * (role == "train" or len(args.data) != 1)
            for split, read in used_splits(source.splits, source.name, role, args).items():
                records = itertools.islice(
                    read(), args.max_samples(split) if args.streaming else None
                )
                found = [
                    dataclasses.replace(p, source=len(names) - 1)
                    for p in _read(records, style, tools)
                ]
                splits[split] += _that_fit(found, max_length, args)
    if args.split:
        pool, splits["train"] = splits["train"], []
        groups = [prompt_digest(p.messages or [{"role": "user", "content": p.text}]) for p in pool]
        places = assign_splits(np.array(groups, np.uint64), args.shares(), args.seed_of_split)
        for prompt, place in zip(pool, places, strict=True):
            splits[SPLITS[place]].append(prompt)
    for split, share in zip(SPLITS, args.shares(), strict=True):
        if (
            not splits[split]
            and (share or args.names(split))
            and not (split == "train" and args.only_evaluates)
        ):
            raise UserError(f"The {split} split has no prompts.")
        sources = itertools.groupby(_share_references(splits[split]), lambda prompt: prompt.source)
        splits[split] = [
            prompt
            for _, own in sources
            for prompt in itertools.islice(own, args.max_samples(split))
        ]
    templated = args.template != "auto" or any(
        prompt.messages for found in splits.values() for prompt in found
    )
    template = style.template.source_to_save(style.notes) if templated else None
    return {split: found for split, found in splits.items() if found}, names, template


def _that_fit(prompts: list[Prompt], limit: int, args: DataArguments) -> list[Prompt]:
    """A prompt is never cut, since its end is what asks for the reply."""
    if long := [prompt for prompt in prompts if len(prompt.input_ids) > limit]:
        problem = (
            f"longer than the {limit:,} tokens that a prompt may have (see --max_source_length)"
        )
        if args.overlong == "error":
            raise UserError(
                f"{long[0].where}: it is {problem}. Raise --max_seq_length, or give --overlong drop."
            )
        console.notice(f"{len(long):,} × dropped: {problem} [first: {long[0].where}]")
    return [prompt for prompt in prompts if len(prompt.input_ids) <= limit]


def prompts_from_rows(rows: Rows, tokenizer: Tokenizer, limit: int) -> list[Prompt]:
    """The first `limit` distinct prompts in the order of the data, each with all its replies. Plain text has none."""
    found = []
    for row in rows if rows.supervised < rows.tokens else ():
        examples = np.split(
            mark(row["input_ids"], row["labels"] != -100), np.cumsum(row["seq_lengths"])[:-1]
        )
        found += [
            (n, x)
            for n, x in zip(row["example_ids"], examples, strict=True)
            if x.min() < 0 <= x.max()
        ]
    found.sort(key=lambda example: example[0])
    reader = own_template(tokenizer)
    chosen: dict[bytes, list[Prompt]] = {}
    for _, tokens in found:
        key = unmark(tokens[: reply_spans(tokens)[-1][0]])[0].tobytes()
        if key and (key in chosen or len(chosen) < limit):
            chosen.setdefault(key, []).append(_from_tokens(tokens, reader))
    return _merge([prompt for prompts in chosen.values() for prompt in prompts])


def _open(
    names: list[str], args: RecordArguments, tokenizer: Tokenizer, role: str = "train"
) -> list[Source]:
    for name in names:
        read_manifest(name, tokenizer)
        if any(is_token_file(path) for paths in find_files(name).values() for path in paths):
            raise UserError(f"{name} is a token file, which has no prompts. Give text or records.")
    return open_sources(names, for_role(args, names, role))


def _read(records: Iterator[Located], style: _Style, tools: Tools) -> list[Prompt]:
    prompts, counts, text = [], collections.Counter[str](), ""
    for where, record in records:
        notes: set[str] = set()
        if isinstance(record, Block):
            text = record["text"] if record.first else text + record["text"]
            if not record.last:
                continue
            record = Block(text=text)
            if "\n" in text.strip():
                notes.add(
                    "a text file of many lines is one prompt; --line_by_line or --by_paragraph divides it"
                )
        try:
            items, _ = parse_record(record, style.args, need_reply=False, notes=notes)
            found = [_prompt(item, tools, style, notes, where) for item in items]
        except BadRecord as bad:
            if not style.args.skip_bad_records:
                raise UserError(
                    f"{where}: {bad}. (--skip_bad_records skips such records.)"
                ) from None
            counts["skipped as bad"] += 1
            continue
        is_tokens = any(isinstance(item, Tokens) for item in items)  # a packed row is many records
        stored = getattr(record, "as_stored", None) or as_record(record)
        columns = (
            dict(stored)
            if isinstance(stored, dict) and not (is_tokens or isinstance(record, Block))
            else {}
        )
        for prompt in found if is_tokens else _merge(found):
            references = prompt.references or ground_truth(columns, notes)
            prompts.append(
                dataclasses.replace(prompt, references=references, columns=columns, where=where)
            )
        kept = {
            f"unread key {name!r}": name
            for column in columns
            for name in (column, column_key(column))
        }
        counts.update(
            f"the column {kept[x]!r} is kept beside the prompt, not in it" if x in kept else x
            for x in notes
        )
    style.notes.update(counts)
    for note, count in counts.items():
        console.notice(f"{count:,} × {note}")
    return prompts


def _prompt(item: Item, tools: Tools, style: _Style, notes: set[str], where: str) -> Prompt:
    if tools and isinstance(item, Chat) and not item.tools:
        item = Chat(item.messages, list(tools))
    elif tools:
        notes.add("--tools is not used: the record lists its own, or is plain text or ready tokens")
    if isinstance(item, Tokens):
        check_ids(item.ids, style.vocab_size, where)
        return _from_tokens(
            mark(item.ids, True if item.supervised is None else item.supervised), style.reader
        )
    if isinstance(item, Text):
        return Prompt(
            item.text,
            style.render(Chat([{"role": "user", "content": item.text}]), True, notes).input_ids,
        )
    answered = len(item.messages) > 1 and item.messages[-1]["role"] == "assistant"
    joins = not style.template_pairs if answered else style.continuation
    joined = item.raw and (joins or (style.chat_model and style.template.has_rendered(item)))
    joined |= item.of_columns and style.joins_columns
    prompt = style.render(
        Chat(item.messages[:-1] if answered else item.messages, item.tools), joined, notes
    )
    prompt.references = [style.reference(item, joined)] if answered else []
    return prompt


def _from_tokens(tokens: np.ndarray, reader: Template) -> Prompt:
    """What comes before the last reply; all of it, if there is none."""
    ids, (start, end) = unmark(tokens)[0].tolist(), [(0, 0), *reply_spans(tokens)][-1]
    text = reader.encoder.tokenizer.decode(ids[: start or None], skip_special_tokens=True)
    return Prompt(text, ids[: start or None], [_answer(reader, ids[start:end])] if start else [])


def _share_references(prompts: list[Prompt]) -> list[Prompt]:
    """Give equal prompts one list of all their distinct references."""
    groups: dict[tuple[int, ...], list[Prompt]] = {}
    for prompt in prompts:
        groups.setdefault(tuple(prompt.input_ids), []).append(prompt)
    for group in groups.values():
        references = list(dict.fromkeys(text for prompt in group for text in prompt.references))
        for prompt in group:
            prompt.references = references
    return prompts


def _merge(prompts: list[Prompt]) -> list[Prompt]:
    """One for each distinct prompt, with all its references."""
    return list({tuple(prompt.input_ids): prompt for prompt in _share_references(prompts)}.values())
