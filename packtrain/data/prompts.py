"""Read prompts for generation, by split, each with the replies to score against."""

import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from packtrain import console
from packtrain.console import UserError
from packtrain.data import chat_formats, episode_records
from packtrain.data.begun_replies import is_begun
from packtrain.data.chat_formats import Message
from packtrain.data.data_files import (
    Source,
    all_files,
    choose_split,
    for_role,
    open_sources,
    used_splits,
)
from packtrain.data.image_records import Reader, as_json_values, attach
from packtrain.data.images import is_image, plain_ids
from packtrain.data.items import Chat, Tokens
from packtrain.data.outcomes import digest, prompt_digest, reply_spans
from packtrain.data.packed_folder import read_manifest
from packtrain.data.prompt_rendering import (
    Prompt,
    PromptRenderer,
    prompt_from_item,
    prompt_from_tokens,
)
from packtrain.data.readers import read_file
from packtrain.data.records import (
    BadRecord,
    Block,
    Fields,
    Json,
    Located,
    Record,
    as_record,
    column_key,
)
from packtrain.data.reply_parser import parser_for
from packtrain.data.rows import Rows, assign_splits
from packtrain.data.schemas import parse_unopened
from packtrain.data.span_encoder import Tokenizer, unmark
from packtrain.data.templates import (
    Tools,
    own_template,
    template_source,
    with_template,
)
from packtrain.data.token_files import is_token_file
from packtrain.flags.data import SPLITS, DataArguments, RecordArguments
from packtrain.flags.episodes import EpisodeArguments
from packtrain.flags.training import TrainingArguments

_TASKS_WITHOUT_DATA = 8


def prompt_tokenizer(args: RecordArguments, tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with --template as its own, so that the template that asks reads the reply."""
    if args.template == "auto":
        return tokenizer
    return with_template(tokenizer, template_source(args.template, own_template(tokenizer).encoder))


def stop_token_ids(args: RecordArguments, tokenizer: Tokenizer) -> list[int]:
    """EOS, and the tokens with which the template ends a reply."""
    return PromptRenderer(args, tokenizer).template.stop_token_ids()


def read_tools(name: str) -> Tools:
    """Read the file of --tools: a JSON list, a tool on each line, or an object with "tools".

    A tool may have any spelling that it may have in a record.
    """
    if not Path(name).is_file():
        raise UserError(f"--tools {name} is not a file. Give a JSON file that lists the tools.")
    try:
        fields = Fields({"tools": _list_tools(Path(name))})
        tools = chat_formats.read_tools(fields)
        functions = [tool["function"] for tool in tools]
        are_named = all(isinstance(one, dict) and one.get("name") for one in functions)
        if not (tools and are_named):
            raise BadRecord("it must list tools, each with a name")
    except BadRecord as bad:
        raise UserError(
            f'--tools {name}: {bad}. Write [{{"name": ..., "parameters": ...}}, ...].'
        ) from None
    for note in sorted(fields.notes):
        console.notice(f"--tools {name}: {note}")
    return tools


def _list_tools(path: Path) -> list[Json]:
    tools: list[Json] = []
    for _, value in read_file(path, RecordArguments()):
        if isinstance(value, BadRecord):
            raise value
        if isinstance(value, dict):
            value = value.get("tools", value)
        tools += value if isinstance(value, list) else [value]
    return tools


def render_prompt(
    args: RecordArguments,
    tokenizer: Tokenizer,
    prompt: str | list[Message],
    tools: Tools = (),
    date: str | None = None,
    images: Sequence[object] = (),
    reader: Reader | None = None,
) -> Prompt:
    """Render a user's text, or a conversation so far. `date` is the day that a template prints.

    `images` are paths, bytes or PIL images, which are placed as a record's column of them is.
    A `reader` that is kept between calls opens the model's processor only once.
    """
    renderer = PromptRenderer(args, tokenizer, date)
    renderer.images = reader or renderer.images
    is_text = isinstance(prompt, str) and not tools
    joined = is_text and renderer.continuation and not args.system_prompt
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    notes: set[str] = set()
    try:
        messages = parse_unopened(prompt)
        for message in messages:
            if message["role"] == "user":
                message["content"] = renderer.args.source_prefix + message["content"]
        chat = Chat(messages, list(tools), of_columns=is_text, begun=is_begun(messages))
        attach(chat, images, renderer.images, where="")
        rendered = renderer.render(chat, joined, notes)
    except BadRecord as bad:
        raise UserError(f"The prompt can't be used: {bad}.") from None
    for note in sorted(notes):
        console.notice(note)
    return rendered


def load_prompts(
    args: RecordArguments, tokenizer: Tokenizer, tools: Tools = (), date: str | None = None
) -> list[Prompt]:
    """A prompt for each record of --data, in order.

    `tools` are for the conversations that list none of their own.
    """
    renderer = PromptRenderer(args, tokenizer, date, _runs_tools(args))
    prompts = []
    for source in _open(args.data, renderer.args, tokenizer):
        split = args.dataset_split or default_split(source)
        read = choose_split(source.splits, source.name, split)
        prompts += _read_prompts(read(), renderer, tools)
    if not prompts:
        raise UserError(f"{', '.join(args.data)} holds no prompts.")
    return prompts


def _runs_tools(args: RecordArguments) -> bool:
    """Whether the script answers the model's calls by itself."""
    return isinstance(args, EpisodeArguments) and bool(args.way_flags)


def default_split(source: Source) -> str:
    """The split to generate for: a held-out one, if the source has any."""
    split = next((name for name in ("test", "validation") if name in source.splits), "train")
    if len(source.splits) > 1:
        console.notice(f"{source.name}: using its {split} split. --dataset_split chooses another.")
    return split


def split_prompts(
    args: DataArguments, tokenizer: Tokenizer, max_length: int, tools: Tools, date: str | None
) -> tuple[dict[str, list[Prompt]], list[str], str | None]:
    """The prompts of a run by split, the names of their sources, and the template to save.

    There is no template if no prompt went through one. `date` is the day that a template prints.
    """
    renderer = PromptRenderer(args, tokenizer, date, bool(tools) or _runs_tools(args))
    splits, source_names = _read_splits(args, tokenizer, renderer, max_length, tools)
    if args.split:
        _split_off(splits, args)
    for split in SPLITS:
        if not splits[split] and _is_asked_for(split, args):
            raise UserError(f"The {split} split has no prompts.")
        if args.old_reading:  # a reward then got the answers of all records with that prompt
            _share_references(splits[split])
        splits[split] = _first_of_each_source(splits[split], args.max_samples(split))
    if not any(splits.values()):
        raise UserError(f"{', '.join(source_names)} holds no prompts.")
    if not (args.old_reading or args.only_evaluates):
        _drop_copies(splits, args)

    has_chats = any(prompt.messages for prompt in itertools.chain(*splits.values()))
    template = None
    if has_chats or args.template != "auto":
        notes = renderer.notes
        if episode_records.applies(args):  # what an episode will show the template is not known
            notes = notes | {prelude.note for prelude in renderer.template.renderer.preludes}
        template = renderer.template.source_to_save(notes, renderer.args.system_prompt)
    splits = {split: prompts for split, prompts in splits.items() if prompts}
    return splits, source_names, template


def _read_splits(
    args: DataArguments,
    tokenizer: Tokenizer,
    renderer: PromptRenderer,
    max_length: int,
    tools: Tools,
) -> tuple[dict[str, list[Prompt]], list[str]]:
    """The prompts of --data and of the held-out files by split, and the names of the sources."""
    splits: dict[str, list[Prompt]] = {split: [] for split in SPLITS}
    names: list[str] = []
    if not (args.data or args.only_evaluates) and episode_records.applies(args):
        names.append("the environment")
        splits["train"] = _read_prompts(_empty_records(args), renderer, tools)
    for role in SPLITS:
        if not args.names(role):
            continue
        for source in _open(args.names(role), renderer.args, tokenizer, role):
            # Beside one training source, a held-out file is a split of that source.
            if role == "train" or len(args.data) != 1:
                names.append(source.name)
            for split, read in used_splits(source.splits, source.name, role, args).items():
                limit = args.max_samples(split) if args.streaming else None
                prompts = _read_prompts(itertools.islice(read(), limit), renderer, tools)
                for prompt in prompts:
                    prompt.source = len(names) - 1
                splits[split] += _drop_overlong(prompts, max_length, args)
    return splits, names


def _empty_records(args: DataArguments) -> Iterator[Located]:
    """A step's worth of records, for an environment that makes up its own tasks."""
    count = args.global_batch_size if isinstance(args, TrainingArguments) else None
    for number in range(count or _TASKS_WITHOUT_DATA):
        yield f"task {number + 1}", {}


def _drop_overlong(prompts: list[Prompt], limit: int, args: DataArguments) -> list[Prompt]:
    """Keep the prompts that fit. One is never cut, since its end is what asks for the reply."""
    overlong = [prompt for prompt in prompts if len(prompt.input_ids) > limit]
    if not overlong:
        return prompts
    first = overlong[0].where
    flag = "--max_pixels" if overlong[0].images else "--max_source_length"
    problem = f"longer than the {limit:,} tokens that a prompt may have (see {flag})"
    if args.overlong == "error":
        raise UserError(
            f"{first}: it is {problem}. Raise --max_seq_length, or give --overlong drop."
        )
    console.notice(f"{len(overlong):,} × dropped: {problem} [first: {first}]")
    return [prompt for prompt in prompts if len(prompt.input_ids) <= limit]


def _split_off(splits: dict[str, list[Prompt]], args: DataArguments) -> None:
    """Apply --split to the training prompts. Each goes where an example with that prompt would."""
    pool = splits["train"]
    groups = []
    for prompt in pool:
        messages = prompt.messages or [{"role": "user", "content": prompt.text}]
        if episode_records.applies(args):
            messages = [{"role": "user", "content": episode_records.as_key(prompt)}]
        if prompt.images:  # a held-out question must not be about an image that was trained on
            groups.append(digest(prompt.images[0].files[0].digest.encode()))
        else:
            groups.append(prompt_digest(messages))
    assigned = assign_splits(np.array(groups, np.uint64), args.shares(), args.seed_of_split)
    splits["train"] = []
    for prompt, index in zip(pool, assigned, strict=True):
        splits[SPLITS[index]].append(prompt)


def _drop_copies(splits: dict[str, list[Prompt]], args: DataArguments) -> None:
    """Take the prompts that are held out too out of training."""
    is_by_record = episode_records.applies(args)

    def key(prompt: Prompt) -> Hashable:
        return episode_records.as_key(prompt) if is_by_record else tuple(prompt.input_ids)

    held_out = {key(prompt) for prompt in splits["validation"] + splits["test"]}
    copies = [prompt for prompt in splits["train"] if key(prompt) in held_out]
    if not copies:
        return
    if len(copies) == len(splits["train"]):
        raise UserError(
            "Every training prompt is in the validation or test data too, so none would be left. "
            "Give other data there, or use --split."
        )
    splits["train"] = [one for one in splits["train"] if key(one) not in held_out]
    console.notice(
        f"{len(copies):,} × dropped: a copy of a held-out prompt [first: {copies[0].where}]"
    )


def _is_asked_for(split: str, args: DataArguments) -> bool:
    """Whether the flags ask for this split, so that it may not be empty."""
    if split == "train" and args.only_evaluates:
        return False
    return bool(args.shares()[SPLITS.index(split)] or args.names(split))


def _first_of_each_source(prompts: list[Prompt], limit: int | None) -> list[Prompt]:
    kept: list[Prompt] = []
    for _, of_source in itertools.groupby(prompts, lambda prompt: prompt.source):
        kept += itertools.islice(of_source, limit)
    return kept


def prompts_from_rows(
    rows: Rows,
    tokenizer: Tokenizer,
    limit: int,
    before_calls: bool = False,
    answers: Mapping[tuple[int, int], list[str]] = {},
) -> list[Prompt]:
    """The first `limit` distinct prompts in the order of the data, each with all its replies.

    Plain text has none. With `before_calls`, an example that calls a tool is asked for that call.
    Otherwise any `answers`, by source and example id, stand in for the replies.
    """
    examples = _prompted_examples(rows)
    by_prompt: dict[bytes, list[Prompt]] = {}
    for origin, tokens in examples:
        if before_calls:
            tokens = _through_last_call(tokens, tokenizer)
        reply_start, _ = reply_spans(tokens)[-1]
        ids, _ = unmark(tokens[:reply_start])
        key = ids.tobytes()
        if key and (key in by_prompt or len(by_prompt) < limit):
            prompt = prompt_from_tokens(tokens, tokenizer)
            if origin in answers and not before_calls:
                prompt.references = answers[origin]
            by_prompt.setdefault(key, []).append(prompt)
    return _merge_equal(list(itertools.chain(*by_prompt.values())))


def _through_last_call(tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """An example up to the end of its last reply that calls a tool, or all of it."""
    ids = plain_ids(unmark(tokens)[0]).tolist()
    for start, end in reversed(reply_spans(tokens)):
        if parser_for(tokenizer).parse_ids(ids[start:end], ids[:start]).calls:
            return tokens[:end]
    return tokens


def _prompted_examples(rows: Rows) -> list[tuple[tuple[int, int], np.ndarray]]:
    """The source, id and marked tokens of each partly supervised example, in order of the ids."""
    if rows.supervised >= rows.tokens:
        return []
    found = []
    for row in rows:
        ids = row["input_ids"]
        marked = np.where(row["labels"] != -100, ids, ~ids)  # mark() would narrow images' ids
        examples = np.split(marked, np.cumsum(row["seq_lengths"])[:-1])
        origins = zip(row["source_ids"].tolist(), row["example_ids"].tolist(), strict=True)
        for origin, tokens in zip(origins, examples, strict=True):
            # Under --train_on all, an image is not supervised, but makes no prompt.
            is_whole = tokens[:2].max() >= 0 and is_image(~tokens).any()
            if tokens.min() < 0 <= tokens.max() and not is_whole:
                found.append((origin, tokens))
    return sorted(found, key=lambda example: example[0][1])


# From records to prompts.


def _open(
    names: list[str], args: RecordArguments, tokenizer: Tokenizer, role: str = "train"
) -> list[Source]:
    for name in names:
        read_manifest(name, tokenizer)  # refuses a packed folder of another tokenizer
        if any(map(is_token_file, all_files(name))):
            raise UserError(f"{name} is a token file, which has no prompts. Give text or records.")
    return open_sources(names, for_role(args, names, role))


def _read_prompts(
    records: Iterator[Located], renderer: PromptRenderer, tools: Tools
) -> list[Prompt]:
    """The records' prompts. The notes on all of them are printed, each with its count."""
    prompts = []
    counts = collections.Counter[str]()
    for where, record in whole_documents(records):
        try:
            found, notes = _read_record(record, where, renderer, tools)
        except BadRecord as bad:
            if not renderer.args.skip_bad_records:
                raise UserError(
                    f"{where}: {bad}. (--skip_bad_records skips such records.)"
                ) from None
            counts["skipped as bad"] += 1
            continue
        prompts += found
        counts.update(notes)
    renderer.notes.update(counts)
    for note, count in counts.items():
        console.notice(f"{count:,} × {note}")
    return prompts


def whole_documents(records: Iterator[Located]) -> Iterator[Located]:
    """Join the blocks that a large text file is read in, since a prompt is never split."""
    text = ""
    for where, record in records:
        if not isinstance(record, Block):
            yield where, record
            continue
        text = record["text"] if record.first else text + record["text"]
        if record.last:
            yield where, Block(text=text)


def _read_record(
    record: Json | BadRecord, where: str, renderer: PromptRenderer, tools: Tools
) -> tuple[list[Prompt], list[str]]:
    """One record's prompts, and the notes on it."""
    notes: set[str] = set()
    if isinstance(record, Block) and "\n" in record["text"].strip():
        notes.add(
            "a text file of many lines is one prompt; --line_by_line or --by_paragraph divides it"
        )
    is_packed = False  # a packed row is many records
    if episode_records.applies(renderer.args) and not isinstance(record, BadRecord):
        prompts = episode_records.read(
            record, stored_columns(record), where, renderer, tools, notes
        )
    else:
        items = renderer.items_of(record, where, notes)
        prompts = [prompt_from_item(item, where, renderer, tools, notes) for item in items]
        is_packed = any(isinstance(item, Tokens) for item in items)

    columns: dict[str, Json] = {}
    if not is_packed:
        prompts = _merge_equal(prompts)
        columns = stored_columns(record)
    if files := {key: file for prompt in prompts for key, file in prompt.files.items()}:
        columns = {name: as_json_values(value, files) for name, value in columns.items()}
    for prompt in prompts:
        prompt.columns = columns
        prompt.where = where
    return prompts, _reword_unread(notes, columns)


def stored_columns(record: Json | BadRecord) -> dict[str, Json]:
    """The record as its file has it. A text file has no columns."""
    if isinstance(record, Block):
        return {}
    stored = record.as_stored if isinstance(record, Record) else None
    value = stored or as_record(record)
    return dict(value) if isinstance(value, dict) else {}


def _reword_unread(notes: set[str], columns: dict[str, Json]) -> list[str]:
    """A column that is not in the prompt is not lost, since the prompt keeps its record."""
    rewordings = {}
    for column in columns:
        for name in (column, column_key(column)):
            kept = f"the column {name!r} is kept beside the prompt, not in it"
            rewordings[f"unread key {name!r}"] = kept
    return [rewordings.get(note, note) for note in notes]


def _share_references(prompts: list[Prompt]) -> None:
    """Give equal prompts one list of all their distinct references."""
    groups: dict[tuple[int, ...], list[Prompt]] = {}
    for prompt in prompts:
        groups.setdefault(tuple(prompt.input_ids), []).append(prompt)
    for group in groups.values():
        references = list(dict.fromkeys(text for prompt in group for text in prompt.references))
        for prompt in group:
            prompt.references = references


def _merge_equal(prompts: list[Prompt]) -> list[Prompt]:
    """Keep one of each distinct prompt, with all its references."""
    _share_references(prompts)
    distinct = {tuple(prompt.input_ids): prompt for prompt in prompts}
    return list(distinct.values())
