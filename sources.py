"""Any --data to rows: packed folders and token files in place, and raw data through the cache."""

import contextlib
import copy
import dataclasses
import itertools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

import cli
import templates
from arguments import ModelArguments, RunArguments
from cache import Part, open_cached
from cli import UserError
from data_arguments import PREFERENCE, ROW_KEYS, SPLITS, DataArguments
from inputs import Source, choose_split, find_files, is_local, open_sources
from packed_folder import holds_rows, open_packed, read_manifest
from packing import Rows, mix
from prompts import PromptFormat
from token_files import is_token_file, open_token_files
from tokenize_records import Recipe
from vocabulary import load_config, sequence_limit

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Data", "open_data"]

_Split = TypeVar("_Split")
_SHARED = {field.name for field in dataclasses.fields(ModelArguments)}
_OPTIONS = [field.name for field in dataclasses.fields(DataArguments) if field.name not in _SHARED]
_FOR_ANY = ("data", "validation_file", "test_file", "data_weights", "max_seq_length", "extra_columns")
_LIMITS = ("max_train_samples", "max_eval_samples", "max_predict_samples")
_SELECTION = ("split", "split_seed", *_LIMITS, "min_train_seq_length", "min_eval_seq_length")
_FILL = ("max_target_length", "pad_to_max_target_length")


@dataclasses.dataclass
class Data:
    tokenizer: "PreTrainedTokenizerBase"
    max_seq_length: int  # as asked; or more, if nothing was asked and a packed folder's rows are longer
    splits: dict[str, Rows] = dataclasses.field(default_factory=dict)
    source_names: list[str] = dataclasses.field(default_factory=list)
    stop_token_ids: list[int] = dataclasses.field(default_factory=list)
    template: str | None = None  # the Jinja text that conversations were rendered with
    prompts: PromptFormat | None = None  # None for ready tokens, which say nothing of how they were rendered

    @property
    def examples(self) -> dict[str, int]:
        return {split: rows.examples for split, rows in self.splits.items()}

    @property
    def tokens(self) -> dict[str, int]:
        return {split: rows.tokens for split, rows in self.splits.items()}

    @property
    def fingerprint(self) -> str:
        return self.splits["train"].digest if "train" in self.splits else ""

    @property
    def has_prompts(self) -> bool:
        return any(rows.supervised < rows.tokens for rows in self.splits.values())

    def format_example(self, ids: np.ndarray, labels: np.ndarray) -> str:
        """Its text, with the supervised parts between ⟦ and ⟧, and text that only spells a token between « and »."""
        added = self.tokenizer.added_tokens_decoder
        spelling = templates.any_of(token.content for token in added.values() if token.content.strip())
        parts, before = [], list[int]()
        kinds = zip((labels != -100).tolist(), np.isin(ids, list(added)).tolist(), ids.tolist(), strict=True)
        for (supervised, is_added), group in itertools.groupby(kinds, key=lambda kind: kind[:2]):
            run = [token for _, _, token in group]
            # After the tokens before it, since SentencePiece drops a space from the start of a text.
            lead, text = self.tokenizer.batch_decode([before, before + run])
            text = text.removeprefix(lead) if text.startswith(lead) else self.tokenizer.decode(run)
            parts.append((supervised, text if is_added else spelling.sub(r"«\g<0>»", text)))
            before = run[-4:]
        shown = ""
        for supervised, same in itertools.groupby(parts, key=lambda part: part[0]):
            text = "".join(text for _, text in same)
            shown += f"⟦{text}⟧" if supervised else text
        return shown

    def save_tokenizer(self, folder: str | Path) -> None:
        """With the training template, and in its config whatever else it takes to render a prompt as in training."""
        tokenizer = copy.deepcopy(templates.with_template(self.tokenizer, self.template))
        if self.prompts:
            tokenizer.init_kwargs["packtrain"] = dataclasses.asdict(self.prompts)
        tokenizer.save_pretrained(folder)

    def about(self, args: DataArguments) -> dict[str, Any]:
        """What a packed folder's manifest says, beside its counts."""
        options = [name for name in _OPTIONS if name not in ("extra_columns", "split_seed") or args.changed(name)]
        return {
            "sources": self.source_names,
            "template": self.template,
            "stop_token_ids": self.stop_token_ids,
            "prompts": self.prompts and dataclasses.asdict(self.prompts),
            "max_seq_length": self.max_seq_length,
            "options": {name: getattr(args, name) for name in ("seed", *options)},
        } | ({PREFERENCE: True} if args.preference else {})


def open_data(
    args: DataArguments,
    tokenizer: "PreTrainedTokenizerBase",
    max_seq_length: int,
    vocab_size: int,
    cache: Path | None = None,
) -> Data:
    """Every rank calls this. It prints what was read, cut and dropped."""
    args = _read_blend(args)
    data = Data(tokenizer, max_seq_length)
    parts: list[Part] = []
    raw: list[tuple[int, Source]] = []
    weighted: list[int] = []  # the first source number of each entry of --data
    usable = {*_FOR_ANY}  # the flags that apply to at least one source
    for role in SPLITS:
        for name, kind, source in _entries(args.names(role), role, args, tokenizer):
            manifest = read_manifest(name, tokenizer, args.preference)
            if args.preference and (manifest or not source) and not manifest.get(PREFERENCE):
                raise UserError(f"{name} is tokenized, with no preferences. Pack them with pack_data.py --preference.")
            own_names = manifest["sources"] if manifest and kind == "packed" else [name]
            if role != "train" and len(weighted) == len(data.source_names) == len(own_names) == 1:
                number = 0  # held-out files belong to the one training source; beside several, they are their own
            else:
                number = len(data.source_names)
                data.source_names += own_names
            weighted += [number] * (role == "train")
            if manifest:
                _adopt(data, manifest["template"], PromptFormat.saved(manifest["prompts"]), manifest["stop_token_ids"])
            if source:
                raw.append((number, dataclasses.replace(source, splits=_choose(source.splits, name, role, args))))
                splits, usable = {}, usable | set(_OPTIONS) - {"token_dtype"}
            elif kind == "tokens":
                _refuse(
                    args, ["min_train_seq_length", "min_eval_seq_length", "extra_columns"], f"{name} is a token file"
                )
                files = _choose(find_files(name), name, role, args)
                splits = open_token_files(files, number, args, tokenizer, max_seq_length, vocab_size)
                usable |= {"split", "token_dtype", "dataset_split", *_LIMITS, *_FILL}  # no fill goes on plain text
                _adopt(data, None, PromptFormat(continuation=True), [])
            else:
                splits, longest = open_packed(name, manifest, number, vocab_size, args.extra_columns)
                _note_unread_columns(name, args.extra_columns + [PREFERENCE] * args.preference)
                usable |= _admit(splits, longest, manifest.get("options", {}), name, role, args, data)
                splits = _choose(splits, name, role, _with(args, split=None, streaming=False))  # both are done with
            parts += [(split, number, rows) for split, rows in splits.items()]
    if not data.source_names:
        raise UserError("Give --data: files, folders, globs or a Hub data set.")
    _refuse(args, [flag for flag in _OPTIONS if flag not in usable], "this data is tokenized already")
    if raw:
        parts += _open_raw(raw, Recipe(args, tokenizer, max_seq_length, vocab_size), data, cache)
    if tokenizer.eos_token_id is not None:
        data.stop_token_ids = list(dict.fromkeys([tokenizer.eos_token_id, *data.stop_token_ids]))
    data.tokenizer = templates.with_template(tokenizer, data.template)  # replies are read back by it
    _combine(parts, weighted, args, data)
    return data


def _read_blend(args: DataArguments) -> DataArguments:
    """Megatron's spelling of weights: --data 30 first 70 second."""
    words = args.data[::2]
    numbers = all(re.fullmatch(r"\d+\.?\d*|\.\d+", word) and not Path(word).exists() for word in words)
    if not words or len(args.data) % 2 or not numbers:
        return args
    if args.data_weights or not all(map(float, words)):
        raise UserError("Give weights above zero, either in --data or as --data_weights.")
    return _with(args, data=args.data[1::2], data_weights=[float(word) for word in words])


def _with(args: DataArguments, **changes: object) -> DataArguments:
    """Unlike dataclasses.replace, this doesn't run a script's own checks a second time."""
    changed = copy.copy(args)
    vars(changed).update(changes)
    return changed


def _entries(
    names: list[str], role: str, args: DataArguments, tokenizer: "PreTrainedTokenizerBase"
) -> list[tuple[str, str, Source | None]]:
    """Each source's name and kind, and for raw data its records."""
    if role != "train":  # these describe --data
        args = _with(args, dataset_split=None, split_glue=False)
        if all(map(is_local, names)):
            args = _with(args, dataset_config_name=None, dataset_revision=None)
    if names and args.source_lang:
        return [(source.name, "raw", source) for source in open_sources(names, args)]
    entries: list[tuple[str, str, Source | None]] = []
    for name in names:
        files = [path for paths in find_files(name).values() for path in paths]
        if files and all(map(is_token_file, files)):
            entries.append((name, "tokens", None))
        elif holds_rows(name) and not _needs_repacking(name, args, tokenizer):
            entries.append((name, "packed", None))
        else:
            entries.append((name, "raw", open_sources([name], args)[0]))
    return entries


def _needs_repacking(name: str, args: DataArguments, tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Diffusion's fill changes each example's length, so rows that were planned without it are planned again."""
    manifest = read_manifest(name, tokenizer, args.preference)
    if not manifest:  # someone else's rows are kept as they are, unless a flag asks for more
        return bool(args.changed(*(flag for flag in _OPTIONS if flag not in (*_FOR_ANY, "dataset_split"))))
    if not args.pad_to_max_target_length or manifest["options"]["pad_to_max_target_length"]:
        return False
    return any(count["supervised"] < count["tokens"] for count in manifest["counts"].values())


def _note_unread_columns(name: str, extra: list[str]) -> None:
    """Rows that are mapped in place never become records, so their schema has to tell."""
    import pyarrow as pa

    files = [path for paths in find_files(name).values() for path in paths]
    for column in pa.ipc.open_stream(pa.memory_map(str(files[0]))).schema.names:
        if column not in (*ROW_KEYS, *extra):
            cli.notice(f"{name}: unread key {column!r} in every row")


def _choose(splits: dict[str, _Split], name: str, role: str, args: DataArguments) -> dict[str, _Split]:
    """Those of a source's own splits that are used, under the names that they are used by."""
    if role != "train":
        return {role: choose_split(splits, name, role if role in splits else "train")}
    if args.dataset_split:
        return {"train": choose_split(splits, name, args.dataset_split)}
    if "train" not in splits and not _only_evaluates(args):
        choose_split(splits, name, "train")
    unused = [split for split in splits if split not in SPLITS]
    for split, share in zip(SPLITS[1:], args.shares()[1:], strict=True):
        endless = args.streaming and not args.max_samples(split)
        if split in splits and (share or args.names(split) or endless):
            unused.append(split)
    if unused:
        cli.notice(f"{name}: not using its own {' or '.join(unused)} split.")
    return {split: splits[split] for split in SPLITS if split in splits and split not in unused}


def _only_evaluates(args: DataArguments) -> bool:
    return isinstance(args, RunArguments) and args.eval_only


def _refuse(args: DataArguments, flags: list[str], reason: str) -> None:
    if changed := args.changed(*flags):
        raise UserError(f"{' and '.join(changed)} can't apply: {reason}.")


def _admit(
    splits: dict[str, Rows],
    longest: int,
    options: dict[str, object],
    name: str,
    role: str,
    args: DataArguments,
    data: Data,
) -> set[str]:
    """Refuse a packed folder that is not what the flags ask for. Returns the flags that it satisfies."""
    same = {flag for flag, value in options.items() if getattr(args, flag, None) == value}
    selection = _SELECTION if role == "train" else ("min_eval_seq_length", _LIMITS[SPLITS.index(role)])
    _refuse(args, [flag for flag in selection if flag not in same], f"{name} is packed already, with other options")
    if all(rows.supervised == rows.tokens for rows in splits.values()):
        same |= {*_FILL}
    elif args.pad_to_max_target_length and "max_target_length" not in same:
        raise UserError(
            f"{name} has its replies filled already. Give --max_target_length {options['max_target_length']}."
        )
    if longest > data.max_seq_length and args.max_seq_length is None:
        with contextlib.suppress(UserError):
            data.max_seq_length = sequence_limit(load_config(args), longest)
    if longest > data.max_seq_length:
        limit = f"--max_seq_length {args.max_seq_length}" if args.max_seq_length else "the model's limit"
        raise UserError(f"{name} has rows of {longest:,} tokens, more than {limit}. Pack it again with shorter rows.")
    return same | {"dataset_split"}


def _adopt(data: Data, template: str | None, prompts: PromptFormat | None, stops: list[int]) -> None:
    """The first source with conversations decides how the trained model is prompted."""
    if template and data.template and data.template.endswith(template):  # the same, or with a prelude for tools
        template = data.template
    if template and data.template and not template.endswith(data.template):
        cli.notice("The sources were rendered with different templates. The first is saved with the model.")
    elif template or not (data.template or data.prompts):
        data.template, data.prompts = template, prompts
    data.stop_token_ids = list(dict.fromkeys([*data.stop_token_ids, *stops]))


def _open_raw(raw: list[tuple[int, Source]], recipe: Recipe, data: Data, cache: Path | None) -> list[Part]:
    args = recipe.args
    default_home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    home = args.cache_dir or os.environ.get("HF_HOME") or default_home
    parts, report = open_cached(raw, recipe, cache or Path(home, "packtrain").expanduser())
    for name, shapes in report["columns"].items():
        read = [shape.partition(" (not ")[0] for shape in shapes]  # what was not read is counted in the notes
        cli.say(f"{name}: read {'; '.join(read) or 'no records'}")
    for note, (count, where) in report["notes"].items():
        cli.say(f"  {count:,} × {note} [first: {where}]")

    kinds = set(report["kinds"])
    idle = [] if kinds & {"chat", "pair"} else ["exchanges", "max_source_length", "source_prefix", "add_t5_tags"]
    idle += ["train_on", "overlong"] if kinds == {"text"} else []
    idle += ["max_target_length"] if kinds == {"text"} and not args.pad_to_max_target_length else []
    if flags := args.changed(*idle):
        cli.notice(f"{' and '.join(flags)} did nothing: the data is plain text or ready tokens.")
    prompts = PromptFormat.of(args, continuation=not kinds & {"chat", "pair"} and args.template == "auto")
    if "chat" in kinds or args.template != "auto":
        _adopt(data, recipe.template.source_to_save(report["notes"]), prompts, recipe.template.stop_token_ids())
    elif "tokens" not in kinds:
        _adopt(data, recipe.joined.source if "pair" in kinds else None, prompts, [recipe.encoder.end])
    return parts


def _combine(parts: list[Part], weighted: list[int], args: DataArguments, data: Data) -> None:
    if args.data_weights and len(args.data_weights) != len(weighted):
        raise UserError(f"--data_weights has {len(args.data_weights)} weights for {len(weighted)} sources.")
    for split, share in zip(SPLITS, args.shares(), strict=True):
        mine = sorted((part for part in parts if part[0] == split), key=lambda part: part[1])
        weights = args.data_weights if split == "train" else None
        if weights and (empty := sorted(set(weighted) - {number for _, number, _ in mine})):
            raise UserError(f"{data.source_names[empty[0]]} has a weight, but no training examples.")
        if not any(rows.supervised for _, _, rows in mine):
            asked_for = (share and args.data) or (split != "train" and args.names(split))
            if asked_for and not (split == "train" and _only_evaluates(args)):
                hint = " It has too few distinct prompts or documents for --split." if args.split else ""
                raise UserError(f"The {split} split has no supervised token.{hint}")
            continue
        rows, repeats = mix([rows for _, _, rows in mine], weights)
        data.splits[split], fill = rows, rows.tokens / len(rows) / data.max_seq_length
        cli.say(
            f"{split}: {rows.examples:,} examples, {rows.tokens:,} tokens ({rows.supervised:,} supervised), "
            f"in {len(rows):,} rows of {data.max_seq_length:,}, {fill:.2%} full"
        )
        for (_, number, part), repeat in zip(mine, repeats, strict=True) if weights else ():
            share = len(part) * repeat / len(rows)
            cli.say(f"  {data.source_names[number]}: {share:.1%} of the rows, each seen {repeat:.3g} times an epoch")
    if not data.splits:
        raise UserError("The data has no supervised token.")
