"""Open any --data as rows.

Packed folders and token files are mapped where they are. Raw records go through the cache.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from packtrain import console
from packtrain.console import UserError
from packtrain.data import image_records, image_store, templates
from packtrain.data.cache import Part, open_cached
from packtrain.data.cache_building import NumberedSources, Report
from packtrain.data.data_files import (
    Source,
    all_files,
    check_listed_files,
    find_files,
    for_role,
    open_sources,
    used_splits,
)
from packtrain.data.labelled_data import adopt_labels
from packtrain.data.labelled_records import pair_rules
from packtrain.data.labels import Labels
from packtrain.data.mixing import mix_splits, without_copies
from packtrain.data.opened_data import Data, adopt_format, settle_template
from packtrain.data.packed_folder import (
    Manifest,
    holds_rows,
    open_images,
    open_packed,
    read_manifest,
    require_preferences,
)
from packtrain.data.preference_records import PreferenceRules
from packtrain.data.prompt_format import PromptFormat
from packtrain.data.prompts import Prompt, split_prompts, stop_token_ids
from packtrain.data.rows import Row, Rows
from packtrain.data.span_encoder import Tokenizer
from packtrain.data.token_files import is_token_file, open_token_files
from packtrain.data.tokenization_config import NEW_RUN, TokenizationConfig
from packtrain.flags.data import (
    DATA_FLAGS,
    MAX_SAMPLES_FLAGS,
    MIN_LENGTH_FLAGS,
    SPLITS,
    DataArguments,
)
from packtrain.flags.labels import LabelArguments
from packtrain.flags.run import Start

_MIN_LENGTHS = tuple(dict.fromkeys(MIN_LENGTH_FLAGS.values()))
_MAX_SAMPLES = tuple(MAX_SAMPLES_FLAGS.values())
_PADDING = ("max_target_length", "pad_to_max_target_length")
# The flags that apply to every kind of source.
_FOR_ANY_SOURCE = (
    "data",
    "validation_file",
    "test_file",
    "data_weights",
    "max_seq_length",
    "extra_columns",
)
# Plain text is never padded, so the flags for padding do no harm there.
_FOR_TOKEN_FILES = ("split", "token_dtype", "dataset_split", *_MAX_SAMPLES, *_PADDING)
_NOT_FOR_PROMPTS = (
    "data_weights",
    "train_on",
    "exchanges",
    "token_dtype",
    "extra_columns",
    "preprocessing_num_workers",
    "max_image_group",
    *_PADDING,
    *_MIN_LENGTHS,
)


def open_data(
    args: DataArguments,
    tokenizer: Tokenizer,
    max_seq_length: int,
    vocab_size: int,
    cache: Path | None = None,
    check_length: Callable[[int], object] | None = None,
    *,
    longest_example: int | None = None,
    start: Start = NEW_RUN,
    known_labels: Labels | None = None,
) -> Data:
    """Open --data and the held-out files as packed rows, and print what was read, cut and dropped.

    Every rank calls this. `check_length(n)` raises a UserError if the model can't take n tokens;
    given that, a packed folder may have rows longer than `max_seq_length`. Unless the flags give a
    length, an example of up to `longest_example` tokens that fits no row gets a row of its own.
    `start` is what the run fixed when it first started. A classifier's data gets the
    `known_labels` of a head that is trained already, and a row for each record.
    """
    args = _as_begun(_read_megatron_weights(args), start)
    check_listed_files(args)
    opener = _Opener(args, tokenizer, max_seq_length, vocab_size, check_length, start)
    for role in SPLITS:
        opener.add_sources(role)
    data = opener.data
    if not data.source_names:
        raise UserError("Give --data: files, folders, globs or a Hub data set.")
    unusable = [flag for flag in DATA_FLAGS if flag not in opener.usable_flags]
    _refuse(args, unusable, "this data is tokenized already")

    if opener.raw:
        may_grow = not (args.max_seq_length or args.old_reading)
        longest = longest_example if may_grow else None
        opener.tokenize_raw(cache or args.cache_folder, longest, known_labels)
    if tokenizer.eos_token_id is not None:
        data.stop_token_ids = list(dict.fromkeys([tokenizer.eos_token_id, *data.stop_token_ids]))
    settle_template(data, args)
    parts = opener.token_parts + without_copies(opener.packings, args)
    mix_splits(data, parts, opener.train_sources, max_seq_length, args)
    return data


def open_prompts(
    args: DataArguments,
    tokenizer: Tokenizer,
    max_length: int,
    tools: templates.Tools = (),
    *,
    start: Start = NEW_RUN,
) -> tuple[Data, dict[str, list[Prompt]]]:
    """Open --data as prompts, for a script that writes its own replies.

    Returns a Data in which each prompt is one row, and the prompts by split. A row's example_ids is
    its prompt's place in that split's list. No prompt has more than `max_length` tokens.
    """
    _refuse(args, _NOT_FOR_PROMPTS, "only prompts are read")
    args = _as_begun(args, start)
    check_listed_files(args)
    splits, source_names, template = split_prompts(args, tokenizer, max_length, tools, start.date)
    rows = {split: _prompt_rows(prompts) for split, prompts in splits.items()}
    data = Data(tokenizer, max_length, rows, source_names)
    for prompt in itertools.chain(*splits.values()):
        for image in prompt.images:
            data.note_image(image)

    prompt_format = PromptFormat.from_flags(args, continuation=False)
    if args.template == "auto":
        saved = PromptFormat.from_tokenizer(tokenizer)
        prompt_format = PromptFormat(
            continuation=saved.continuation and not template,
            template_pairs=saved.template_pairs,
            options=saved.options | prompt_format.options,
        )
    adopt_format(data, template, prompt_format, stop_token_ids(args, tokenizer), args.old_reading)
    settle_template(data, args)
    for split, count in data.examples.items():
        console.say(f"{split}: {console.counted(count, 'prompt')}, {data.tokens[split]:,} tokens")
    return data, splits


def _as_begun(args: DataArguments, start: Start) -> DataArguments:
    """A copy of the flags that reads the data as the run did when it began."""
    if not start.old_reading:
        return args
    if (
        args.overlong == "truncate"
    ):  # the default of that time, which the run's args.json spells out
        args = args.with_values(overlong=DataArguments.overlong)
    return args.with_values(old_reading=True)


def _prompt_rows(prompts: list[Prompt]) -> Rows:
    """A row for each prompt, with nothing supervised."""

    def read(index: int) -> Row:
        ids = np.array(prompts[index].input_ids, dtype=np.int64)
        return {
            "input_ids": ids,
            "labels": np.full_like(ids, -100),
            "seq_lengths": np.array([len(ids)]),
            "example_ids": np.array([index]),
            "source_ids": np.array([prompts[index].source]),
        }

    digest = hashlib.sha256()
    for prompt in prompts:  # a reward may depend on any column
        digest.update(ascii([prompt.input_ids, prompt.references, prompt.columns]).encode())
    tokens = sum(len(prompt.input_ids) for prompt in prompts)
    return Rows(len(prompts), read, len(prompts), tokens, supervised=0, digest=digest.hexdigest())


def _refuse(args: DataArguments, flags: Sequence[str], reason: str) -> None:
    """Raise an error if any of these flags was given."""
    given = args.changed(*flags)
    if given:
        raise UserError(f"{' and '.join(given)} can't apply: {reason}.")


def _read_megatron_weights(args: DataArguments) -> DataArguments:
    """Read Megatron's spelling of weights, --data 30 first 70 second, into --data_weights."""
    words = args.data[::2]
    if not words or len(args.data) % 2 or not all(map(_is_weight, words)):
        return args
    weights = [float(word) for word in words]
    if args.data_weights or 0 in weights:
        raise UserError("Give weights above zero, either in --data or as --data_weights.")
    return args.with_values(data=args.data[1::2], data_weights=weights)


def _is_weight(word: str) -> bool:
    return bool(re.fullmatch(r"\d+\.?\d*|\.\d+", word)) and not Path(word).exists()


class _Opener:
    """Numbers the sources and gathers their rows. The raw ones are tokenized together, last."""

    def __init__(
        self,
        args: DataArguments,
        tokenizer: Tokenizer,
        max_seq_length: int,
        vocab_size: int,
        check_length: Callable[[int], object] | None,
        start: Start,
    ) -> None:
        self.args = args
        self.tokenizer = tokenizer
        self.max_seq_length = max_seq_length
        self.vocab_size = vocab_size
        self.check_length = check_length
        self.start = start
        self.preference = PreferenceRules.of(args, start)

        self.data = Data(tokenizer, max_seq_length)
        self.packings: list[list[Part]] = []  # the parts of each packed folder, and of the cache
        self.token_parts: list[Part] = []
        self.raw: NumberedSources = []
        self.train_sources: list[int] = []  # the first source number of each entry of --data
        self.usable_flags = set(_FOR_ANY_SOURCE)  # those that apply to at least one source

    def add_sources(self, role: str) -> None:
        """Add what --data, --validation_file or --test_file names."""
        for name, source in self._find_sources(role):
            manifest = _read_manifest(name, self.tokenizer, self.args)
            if self.preference and (manifest or not source):
                require_preferences(name, manifest)
            # A packed folder that is used as it is keeps the sources that it was packed from.
            own_names = manifest["sources"] if manifest and not source else [name]
            number = self._number_source(own_names, role)
            if manifest:
                prompts = PromptFormat.from_saved(manifest["prompts"])
                adopt_format(
                    self.data,
                    manifest["template"],
                    prompts,
                    manifest["stop_token_ids"],
                    self.args.old_reading,
                )

            if source:
                self._add_raw(source, role, number)
            elif holds_rows(name):
                self._add_packed(name, manifest, role, number)
            else:
                self._add_token_files(name, role, number)

    def _find_sources(self, role: str) -> list[tuple[str, Source | None]]:
        """Each source's name, with its records, or with None if its rows are ready."""
        names = self.args.names(role)
        args = for_role(self.args, names, role)
        if names and isinstance(args, LabelArguments):
            _refuse_tokens(names)
            return list(zip(names, open_sources(names, args, pair_rules(args)), strict=True))
        if names and args.source_lang:  # two files may be one source
            return [(source.name, source) for source in open_sources(names, args, self.preference)]
        # They are opened together, since a prompt's scored lines may be in several of them.
        raw = [name for name in names if not _is_ready(name, args, self.tokenizer)]
        opened = iter(open_sources(raw, args, self.preference) if raw else [])
        return [(name, next(opened) if name in raw else None) for name in names]

    def _number_source(self, names: list[str], role: str) -> int:
        """Register an entry's sources, and return the number of the first."""
        known = self.data.source_names
        # Held-out files belong to the one training source. Beside several, they are their own.
        if role != "train" and len(self.train_sources) == len(known) == len(names) == 1:
            return 0
        number = len(known)
        known.extend(names)
        if role == "train":
            self.train_sources.append(number)
        return number

    def _add_raw(self, source: Source, role: str, number: int) -> None:
        splits = used_splits(source.splits, source.name, role, self.args)
        self.raw.append((number, dataclasses.replace(source, splits=splits)))
        self.usable_flags |= set(DATA_FLAGS) - {"token_dtype"}

    def _add_token_files(self, name: str, role: str, number: int) -> None:
        args = self.args
        _refuse(args, [*_MIN_LENGTHS, "extra_columns"], f"{name} is a token file")
        files = used_splits(find_files(name, args), name, role, args)
        splits = open_token_files(
            files, number, args, self.tokenizer, self.max_seq_length, self.vocab_size
        )
        self.token_parts += [Part(split, number, rows) for split, rows in splits.items()]
        self.usable_flags.update(_FOR_TOKEN_FILES)
        adopt_format(self.data, None, PromptFormat(continuation=True), [], args.old_reading)

    def _add_packed(self, name: str, manifest: Manifest, role: str, number: int) -> None:
        store = self._open_images(name, manifest) if "images" in manifest else None
        args = self.args
        splits, longest = open_packed(
            name, manifest, number, self.vocab_size, args.extra_columns, store
        )
        self.usable_flags |= _check_packed(splits, manifest.get("options", {}), name, role, args)
        for source, example_id, answers in manifest.get("answers", []):
            self.data.answers[number + source, example_id] = answers
        if longest > self.data.max_seq_length:
            self._lengthen_rows(name, longest)
        # The folder's own splits are the ones that --split made.
        splits = used_splits(splits, name, role, args.with_values(split=None, streaming=False))
        self.packings.append([Part(split, number, rows) for split, rows in splits.items()])

    def _open_images(self, name: str, manifest: Manifest) -> image_store.Reader:
        """Open a packed folder's images. Unless a flag gives another, the run takes their size."""
        if self.args.max_pixels is None:
            self.args = self.args.with_values(max_pixels=manifest["images"]["max_pixels"])
        store = open_images(
            name, manifest, image_records.Reader(self.args, self.tokenizer).processor
        )
        self._note_images(store, manifest["images"], f"{name}: ")
        return store

    def _note_images(
        self, store: image_store.Reader, summary: image_store.Summary, lead: str
    ) -> None:
        self.data.note_image(store.image(summary["largest"]))
        counts = dict.fromkeys([summary["fewest_tokens"], summary["most_tokens"]])
        tokens = " to ".join(f"{count:,}" for count in counts)
        console.say(f"{lead}{console.counted(summary['count'], 'image')}, of {tokens} tokens each")

    def _lengthen_rows(self, name: str, length: int) -> None:
        """Take a packed folder's rows that are longer than the default, if the model can."""
        asked = self.args.max_seq_length
        if asked is None and self.check_length:
            with contextlib.suppress(UserError):
                self.check_length(length)
                self.data.max_seq_length = length
                return
        limit = f"--max_seq_length {asked}" if asked else "the model's limit"
        raise UserError(
            f"{name} has rows of {length:,} tokens, more than {limit}. "
            "Pack it again with shorter rows."
        )

    def tokenize_raw(
        self, cache: Path, longest_example: int | None, known_labels: Labels | None
    ) -> None:
        """Add the rows of the raw sources from the cache, which tokenizes them if it must."""
        args = self.args
        if self.preference and self.preference.follows_model:
            args = _inherit_prompt_flags(args, self.tokenizer)
        config = TokenizationConfig(
            args,
            self.tokenizer,
            self.max_seq_length,
            self.vocab_size,
            self.start,
            longest_example,
            known_labels,
        )
        parts, report, store = open_cached(self.raw, config, cache)
        self.packings.append(parts)
        for source, example_id, answers in report["answers"]:
            self.data.answers[source, example_id] = answers
        _print_report(report, config)
        if store and report["images"]:
            self._note_images(store, report["images"], "  ")
        elif not self.data.processor:
            _notice_idle_image_flags(args)
        if config.labelling:
            adopt_labels(self.data, report, config.labelling)
        else:
            self.data.max_seq_length = max(self.data.max_seq_length, report["longest"])
            _adopt_raw_format(self.data, report, config)


def _refuse_tokens(names: list[str]) -> None:
    """A classifier reads whole texts. Even packed pairs end earlier, with their replies."""
    for name in names:
        if holds_rows(name) or any(map(is_token_file, all_files(name))):
            raise UserError(
                f"{name} is tokenized for a language model, and a classifier reads other tokens. "
                "Give the records that it was made from."
            )


def _read_manifest(name: str, tokenizer: Tokenizer, args: DataArguments) -> Manifest:
    # Under these flags a packed folder is read as records, which would not have its images.
    keeps_rows = not (args.pad_to_max_target_length or args.source_lang)
    return read_manifest(name, tokenizer, args.reads_preferences, args.takes_images and keeps_rows)


def _is_ready(name: str, args: DataArguments, tokenizer: Tokenizer) -> bool:
    """Whether the name is token files, or rows that can be trained on as they were packed."""
    if not holds_rows(name):
        files = all_files(name)
        return bool(files) and all(map(is_token_file, files))
    manifest = _read_manifest(name, tokenizer, args)
    if not manifest:  # another program's rows are kept as they are, unless a flag asks for more
        harmless = (*_FOR_ANY_SOURCE, "dataset_split")
        return not args.changed(*(flag for flag in DATA_FLAGS if flag not in harmless))
    if not args.pad_to_max_target_length or manifest["options"]["pad_to_max_target_length"]:
        return True
    # Diffusion's padding changes the length of each reply, so rows with replies are planned again.
    return all(count["supervised"] >= count["tokens"] for count in manifest["counts"].values())


def _check_packed(
    splits: dict[str, Rows], options: dict[str, object], name: str, role: str, args: DataArguments
) -> set[str]:
    """Refuse a packed folder that is not what the flags ask for.

    `options` are the flags that it was packed with. Returns the flags that it satisfies.
    """
    satisfied = {"dataset_split"}
    for flag in DATA_FLAGS:
        if flag in options and options[flag] == getattr(args, flag):
            satisfied.add(flag)
    if role == "train":
        selecting = ["split", "split_seed", *_MAX_SAMPLES, *_MIN_LENGTHS]
    else:
        selecting = [MIN_LENGTH_FLAGS[role], MAX_SAMPLES_FLAGS[role]]
    unsatisfied = [flag for flag in selecting if flag not in satisfied]
    _refuse(args, unsatisfied, f"{name} is packed already, with other options")

    if all(rows.supervised == rows.tokens for rows in splits.values()):
        satisfied.update(_PADDING)  # plain text is never padded
    elif args.pad_to_max_target_length and "max_target_length" not in satisfied:
        raise UserError(
            f"{name} is filled already. Give --max_target_length {options['max_target_length']}."
        )
    return satisfied


def _inherit_prompt_flags(args: DataArguments, tokenizer: Tokenizer) -> DataArguments:
    """Take over the flags that shaped the model's prompts when it was trained."""
    inherited = PromptFormat.from_tokenizer(tokenizer).inherited_flags(args)
    for name, value in inherited.items():
        console.notice(f"--{name} is {value!r}, as it was when the model was trained.")
    return args.with_values(**inherited)


def _print_report(report: Report, config: TokenizationConfig) -> None:
    """Say which columns were read, what was cut or dropped, and which flags did nothing."""
    for name, columns in report["columns"].items():
        console.say(f"{name}: read {'; '.join(columns) or 'no records'}")
    for note, (count, where) in report["notes"].items():
        console.say(f"  {count:,} × {note} [first: {where}]")

    kinds = set(report["kinds"])
    idle = []
    if not kinds & {"chat", "pair"}:
        idle += [
            "exchanges",
            "max_source_length",
            "source_prefix",
            "add_t5_tags",
            "system_prompt",
            "chat_template_kwargs",
        ]
    if config.labelling:
        idle = [] if kinds - {"text"} else ["template", "system_prompt", "chat_template_kwargs"]
    elif kinds == {"text"}:
        idle += ["train_on", "overlong"]
        if not config.args.pad_to_max_target_length:
            idle.append("max_target_length")
    given = config.args.changed(*idle)
    if given:
        console.notice(
            f"{' and '.join(given)} did nothing: the data is plain text or pre-tokenized data."
        )


def _notice_idle_image_flags(args: DataArguments) -> None:
    given = args.changed("max_pixels", "image_folder", "allow_image_urls", "max_image_group")
    if given:
        console.notice(f"{' and '.join(given)} did nothing: no example has an image.")


def _adopt_raw_format(data: Data, report: Report, config: TokenizationConfig) -> None:
    """Work out how to prompt the trained model from the kinds of example that were made."""
    args = config.args
    template = args.template
    has_chats = "chat" in report["kinds"]
    has_joined_pairs = "pair" in report["kinds"]
    continuation = template == "auto" and not (has_chats or has_joined_pairs)
    prompts = PromptFormat.from_flags(args, continuation)
    if template == "none":
        prompts.template_pairs = has_chats
    elif template == "auto" and not has_joined_pairs:
        if config.follows_model:
            prompts.template_pairs = PromptFormat.from_tokenizer(data.tokenizer).template_pairs
        else:
            prompts.template_pairs = has_chats

    if has_chats or template != "auto":
        source = config.template.source_to_save(report["notes"], args.system_prompt)
        adopt_format(data, source, prompts, config.template.stop_token_ids(), args.old_reading)
    elif "tokens" not in report["kinds"]:
        joined_source = (
            config.joined.source_to_save([], args.system_prompt) if has_joined_pairs else None
        )
        adopt_format(data, joined_source, prompts, [config.encoder.end], args.old_reading)
