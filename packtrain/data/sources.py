"""Any --data to rows: packed folders and token files in place, and raw data through the cache."""

import collections
import contextlib
import copy
import dataclasses
import hashlib
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from packtrain import console
from packtrain.console import UserError
from packtrain.data import templates
from packtrain.data.cache import Part, open_cached
from packtrain.data.data_files import Source, find_files, for_role, open_sources, used_splits
from packtrain.data.examples import NEW_RUN, TokenizationConfig
from packtrain.data.packed_folder import holds_rows, open_packed, read_manifest, require_signs
from packtrain.data.prompts import Prompt, PromptFormat, split_prompts, stop_token_ids
from packtrain.data.rows import Row, Rows, mix
from packtrain.data.schemas import PreferenceRules
from packtrain.data.span_encoder import Encoder, Tokenizer
from packtrain.data.token_files import is_token_file, open_token_files
from packtrain.flags.data import MOST, SHORTEST, SPLITS, DataArguments
from packtrain.flags.run import ModelArguments, Start

_SHARED = {field.name for field in dataclasses.fields(ModelArguments)}
_OPTIONS = [field.name for field in dataclasses.fields(DataArguments) if field.name not in _SHARED]
_FOR_ANY = (
    "data",
    "validation_file",
    "test_file",
    "data_weights",
    "max_seq_length",
    "extra_columns",
)
_LIMITS, _SHORTEST = MOST.values(), dict.fromkeys(SHORTEST.values())
_LATER = ("extra_columns", "split_seed", "rejected_column")  # in a manifest only if they were given
_FILL = ("max_target_length", "pad_to_max_target_length")


@dataclasses.dataclass
class Data:
    tokenizer: Tokenizer
    # As asked; or more, if nothing was asked and a packed folder's rows are longer.
    max_seq_length: int
    splits: dict[str, Rows] = dataclasses.field(default_factory=dict)
    source_names: list[str] = dataclasses.field(default_factory=list)
    stop_token_ids: list[int] = dataclasses.field(default_factory=list)
    template: str | None = None  # the Jinja text that conversations were rendered with
    # None for ready tokens, which say nothing of how they were rendered
    prompts: PromptFormat | None = None
    template_name: str = dataclasses.field(default="", kw_only=True)  # for the plan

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
        spelling = templates.any_of(
            token.content for token in added.values() if token.content.strip()
        )
        shown, before, inside = list[str](), list[int](), False
        kinds = zip(
            (labels != -100).tolist(), np.isin(ids, list(added)).tolist(), ids.tolist(), strict=True
        )
        for (supervised, is_added), group in itertools.groupby(kinds, key=lambda kind: kind[:2]):
            run = [token for _, _, token in group]
            # After the tokens before it, since SentencePiece drops a space from the start of a text.
            lead, text = self.tokenizer.batch_decode([before, before + run])
            text = text.removeprefix(lead) if text.startswith(lead) else self.tokenizer.decode(run)
            edge = "" if supervised == inside else "⟦" if supervised else "⟧"
            shown += [edge, text if is_added else spelling.sub(r"«\g<0>»", text)]
            before, inside = run[-4:], supervised
        return "".join(shown) + "⟧" * inside

    def save_tokenizer(self, folder: str | Path) -> None:
        """With the training template, and in its config whatever else it takes to render a prompt as in training."""
        tokenizer = copy.deepcopy(templates.with_template(self.tokenizer, self.template))
        if self.prompts:
            tokenizer.init_kwargs["packtrain"] = dataclasses.asdict(self.prompts)
        tokenizer.save_pretrained(folder)

    def about(self, args: DataArguments) -> dict[str, Any]:
        """What a packed folder's manifest says, beside its counts."""
        options = [name for name in _OPTIONS if name not in _LATER or args.changed(name)]
        return {
            "sources": self.source_names,
            "template": self.template,
            "stop_token_ids": self.stop_token_ids,
            "prompts": self.prompts and dataclasses.asdict(self.prompts),
            "max_seq_length": self.max_seq_length,
            "options": {name: getattr(args, name) for name in ("seed", *options)},
        } | ({args.sign_column: True} if args.sign_column else {})


def open_data(
    args: DataArguments,
    tokenizer: Tokenizer,
    max_seq_length: int,
    vocab_size: int,
    cache: Path | None = None,
    check_length: Callable[[int], object] | None = None,
    *,
    start: Start = NEW_RUN,
) -> Data:
    """Every rank calls this. It prints what was read, cut and dropped.

    check_length(n) refuses a length that the model can't take. Given that, a packed folder may have longer rows.
    """
    args = _read_blend(args)
    preference = PreferenceRules.of(args, start)
    data = Data(tokenizer, max_seq_length)
    parts: list[Part] = []
    raw: list[tuple[int, Source]] = []
    weighted: list[int] = []  # the first source number of each entry of --data
    usable = {*_FOR_ANY}  # the flags that apply to at least one source
    for role in SPLITS:
        for name, source in _entries(args.names(role), role, args, tokenizer, preference):
            manifest = read_manifest(name, tokenizer, bool(args.sign_column))
            if args.sign_column and (manifest or not source):
                require_signs(name, manifest)
            own_names = manifest["sources"] if manifest and not source else [name]
            if role != "train" and len(weighted) == len(data.source_names) == len(own_names) == 1:
                # Held-out files belong to the one training source; beside several, they are their
                # own.
                number = 0
            else:
                number = len(data.source_names)
                data.source_names += own_names
            weighted += [number] * (role == "train")
            if manifest:
                _adopt(
                    data,
                    manifest["template"],
                    PromptFormat.saved(manifest["prompts"]),
                    manifest["stop_token_ids"],
                )
            if source:
                raw.append(
                    (
                        number,
                        dataclasses.replace(
                            source, splits=used_splits(source.splits, name, role, args)
                        ),
                    )
                )
                splits, usable = {}, usable | set(_OPTIONS) - {"token_dtype"}
            elif not holds_rows(name):
                _refuse(args, [*_SHORTEST, "extra_columns"], f"{name} is a token file")
                files = used_splits(find_files(name), name, role, args)
                splits = open_token_files(
                    files, number, args, tokenizer, max_seq_length, vocab_size
                )
                # No fill goes on plain text.
                usable |= {"split", "token_dtype", "dataset_split", *_LIMITS, *_FILL}
                _adopt(data, None, PromptFormat(continuation=True), [])
            else:
                splits, longest = open_packed(
                    name, manifest, number, vocab_size, args.extra_columns
                )
                usable |= _admit(splits, manifest.get("options", {}), name, role, args)
                data.max_seq_length = _row_length(
                    longest, data.max_seq_length, name, args, check_length
                )
                splits = used_splits(
                    splits, name, role, args.with_values(split=None, streaming=False)
                )
            parts += [(split, number, rows) for split, rows in splits.items()]
    if not data.source_names:
        raise UserError("Give --data: files, folders, globs or a Hub data set.")
    _refuse(
        args, [flag for flag in _OPTIONS if flag not in usable], "this data is tokenized already"
    )
    if raw:
        recipe = TokenizationConfig(
            _as_prompted(args, tokenizer, preference), tokenizer, max_seq_length, vocab_size, start
        )
        parts += _open_raw(raw, recipe, data, cache)
    if tokenizer.eos_token_id is not None:
        data.stop_token_ids = list(dict.fromkeys([tokenizer.eos_token_id, *data.stop_token_ids]))
    _settle_template(data, args)
    _combine(parts, weighted, args, data)
    return data


def open_prompts(
    args: DataArguments,
    tokenizer: Tokenizer,
    max_length: int,
    tools: templates.Tools = (),
    *,
    start: Start = NEW_RUN,
) -> tuple[Data, dict[str, list[Prompt]]]:
    """For a script that writes its own replies: the prompts by split, and a Data in which each is one row.

    A row's example_ids is its prompt's place in that split's list. No prompt has more than `max_length` tokens.
    """
    unfit = [
        "data_weights",
        "train_on",
        "exchanges",
        "token_dtype",
        "extra_columns",
        "preprocessing_num_workers",
    ]
    _refuse(args, [*unfit, *_FILL, *_SHORTEST], "only prompts are read")
    splits, names, template = split_prompts(args, tokenizer, max_length, tools, start.date)
    data = Data(
        tokenizer,
        max_length,
        {split: _prompt_rows(found) for split, found in splits.items()},
        names,
    )
    saved, given = PromptFormat.read(tokenizer), PromptFormat.of(args, continuation=False)
    if args.template == "auto":
        given = dataclasses.replace(saved, options=saved.options | given.options)
        given.continuation &= not template
    _adopt(data, template, given, stop_token_ids(args, tokenizer))
    _settle_template(data, args)
    for split, rows in data.splits.items():
        console.say(f"{split}: {console.counted(rows.examples, 'prompt')}, {rows.tokens:,} tokens")
    return data, splits


def _prompt_rows(prompts: list[Prompt]) -> Rows:
    def read(index: int) -> Row:
        ids = np.array(prompts[index].input_ids, dtype=np.int64)
        numbers = {
            "seq_lengths": len(ids),
            "example_ids": index,
            "source_ids": prompts[index].source,
        }
        return {"input_ids": ids, "labels": np.full_like(ids, -100)} | {
            k: np.array([n]) for k, n in numbers.items()
        }

    digest = hashlib.sha256()
    for prompt in prompts:  # a reward may depend on any column
        digest.update(ascii([prompt.input_ids, prompt.references, prompt.columns]).encode())
    tokens = sum(len(prompt.input_ids) for prompt in prompts)
    return Rows(len(prompts), read, len(prompts), tokens, 0, digest.hexdigest())


def _as_prompted(
    args: DataArguments, tokenizer: Tokenizer, preference: PreferenceRules | None
) -> DataArguments:
    """To follow the model is also to take the flags that shaped its prompts."""
    if not (preference and preference.follows_model):
        return args
    kept = PromptFormat.read(tokenizer).kept(args)
    for name, value in kept.items():
        console.notice(f"--{name} is {value!r}, as it was when the model was trained.")
    return args.with_values(**kept)


def _settle_template(data: Data, args: DataArguments) -> None:
    """Name it, say if the model will be prompted otherwise, and give it to the tokenizer that reads replies back."""
    if not data.template or _joins(data.template, data):
        data.template_name = (
            "none (the text is used as it is)" if data.prompts else "none (ready tokens)"
        )
    elif args.template not in ("auto", "chat"):
        data.template_name = args.template
    elif data.template.endswith(templates.own_template(data.tokenizer).source):
        data.template_name = (
            "the model's own" if data.tokenizer.chat_template else "alpaca (the model has none)"
        )
    else:
        data.template_name = "the one that the data was packed with"
    was_asked = (
        templates.is_chat_model(data.tokenizer)
        and not PromptFormat.read(data.tokenizer).continuation
    )
    if was_asked and data.prompts and data.prompts.continuation and not args.only_evaluates:
        console.notice(
            "after training on this text, generate.py --prompt continues a prompt as it is. The model keeps its chat "
            "template: to ask it as a chat, give generate.py --template chat."
        )
    data.tokenizer = templates.with_template(data.tokenizer, data.template)


def _read_blend(args: DataArguments) -> DataArguments:
    """Megatron's spelling of weights: --data 30 first 70 second."""
    words = args.data[::2]
    numbers = all(
        re.fullmatch(r"\d+\.?\d*|\.\d+", word) and not Path(word).exists() for word in words
    )
    if not words or len(args.data) % 2 or not numbers:
        return args
    if args.data_weights or not all(map(float, words)):
        raise UserError("Give weights above zero, either in --data or as --data_weights.")
    return args.with_values(data=args.data[1::2], data_weights=[float(word) for word in words])


def _entries(
    names: list[str],
    role: str,
    args: DataArguments,
    tokenizer: Tokenizer,
    preference: PreferenceRules | None,
) -> list[tuple[str, Source | None]]:
    """Each source's name, and unless it is ready its records."""
    args = for_role(args, names, role)
    if names and args.source_lang:
        return [(source.name, source) for source in open_sources(names, args, preference)]
    return [
        (
            name,
            None if _is_ready(name, args, tokenizer) else open_sources([name], args, preference)[0],
        )
        for name in names
    ]


def _is_ready(name: str, args: DataArguments, tokenizer: Tokenizer) -> bool:
    """Whether it is token files, or rows that can be trained on as they were packed."""
    if not holds_rows(name):
        return {is_token_file(path) for paths in find_files(name).values() for path in paths} == {
            True
        }
    manifest = read_manifest(name, tokenizer, bool(args.sign_column))
    if not manifest:  # someone else's rows are kept as they are, unless a flag asks for more
        return not args.changed(
            *(flag for flag in _OPTIONS if flag not in (*_FOR_ANY, "dataset_split"))
        )
    # Diffusion's fill changes each example's length, so rows that were planned without it are planned again.
    needs_fill = (
        args.pad_to_max_target_length and not manifest["options"]["pad_to_max_target_length"]
    )
    return not (
        needs_fill
        and any(count["supervised"] < count["tokens"] for count in manifest["counts"].values())
    )


def _refuse(args: DataArguments, flags: list[str], reason: str) -> None:
    if changed := args.changed(*flags):
        raise UserError(f"{' and '.join(changed)} can't apply: {reason}.")


def _admit(
    splits: dict[str, Rows], options: dict[str, object], name: str, role: str, args: DataArguments
) -> set[str]:
    """Refuse a packed folder that is not what the flags ask for. Returns the flags that it satisfies."""
    same = {
        "dataset_split",
        *(
            flag
            for flag, value in options.items()
            if flag in ("seed", *_OPTIONS) and getattr(args, flag) == value
        ),
    }
    selection = (
        ["split", "split_seed", *_LIMITS, *_SHORTEST]
        if role == "train"
        else [SHORTEST[role], MOST[role]]
    )
    _refuse(
        args,
        [flag for flag in selection if flag not in same],
        f"{name} is packed already, with other options",
    )
    if all(rows.supervised == rows.tokens for rows in splits.values()):
        return same | {*_FILL}
    if args.pad_to_max_target_length and "max_target_length" not in same:
        raise UserError(
            f"{name} is filled already. Give --max_target_length {options['max_target_length']}."
        )
    return same


def _row_length(
    longest: int,
    length: int,
    name: str,
    args: DataArguments,
    check_length: Callable[[int], object] | None,
) -> int:
    """A packed folder's rows may be longer than the default, if the model takes them."""
    if longest > length and args.max_seq_length is None and check_length:
        with contextlib.suppress(UserError):
            check_length(longest)
            length = longest
    if longest > length:
        limit = (
            f"--max_seq_length {args.max_seq_length}"
            if args.max_seq_length
            else "the model's limit"
        )
        raise UserError(
            f"{name} has rows of {longest:,} tokens, more than {limit}. Pack it again with shorter rows."
        )
    return length


def _joins(template: str, data: Data) -> bool:
    return template.endswith(templates.template_source("none", Encoder(data.tokenizer)))


def _adopt(
    data: Data, template: str | None, prompts: PromptFormat | None, stops: list[int]
) -> None:
    """The first source with conversations decides how the trained model is prompted."""
    if template and prompts and templates.is_chat_model(data.tokenizer) and _joins(template, data):
        # The model keeps its own template. If other columns than prompt and completion were joined, the format says so.
        options = prompts.options | ({"template": "none"} if prompts.template_pairs else {})
        template, prompts = None, PromptFormat(continuation=True, options=options)
        stops = templates.own_template(data.tokenizer).stop_token_ids()
    # The same, or with a prelude for tools.
    if template and data.template and data.template.endswith(template):
        template = data.template
    if template and data.template and not template.endswith(data.template):
        console.notice(
            "The sources were rendered with different templates. The first is saved with the model."
        )
    elif template or not (data.template or data.prompts):
        data.template, data.prompts = template, prompts
    data.stop_token_ids = list(dict.fromkeys([*data.stop_token_ids, *stops]))


def _open_raw(
    raw: list[tuple[int, Source]], recipe: TokenizationConfig, data: Data, cache: Path | None
) -> list[Part]:
    args = recipe.args
    default_home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    home = args.cache_dir or os.environ.get("HF_HOME") or default_home
    parts, report = open_cached(raw, recipe, cache or Path(home, "packtrain").expanduser())
    for name, shapes in report["columns"].items():
        console.say(f"{name}: read {'; '.join(shapes) or 'no records'}")
    for note, (count, where) in report["notes"].items():
        console.say(f"  {count:,} × {note} [first: {where}]")

    kinds = set(report["kinds"])
    idle = (
        []
        if kinds & {"chat", "pair"}
        else ["exchanges", "max_source_length", "source_prefix", "add_t5_tags"]
    )
    idle += ["train_on", "overlong"] if kinds == {"text"} else []
    idle += ["max_target_length"] if kinds == {"text"} and not args.pad_to_max_target_length else []
    if flags := args.changed(*idle):
        console.notice(
            f"{' and '.join(flags)} did nothing: the data is plain text or ready tokens."
        )
    if "pair" in kinds and recipe.chat_model:
        console.notice(
            "prompts and replies were joined as they are. For the model's chat template, give --template chat."
        )
    prompts = PromptFormat.of(
        args, continuation=not kinds & {"chat", "pair"} and args.template == "auto"
    )
    if (
        args.template == "auto"
        and recipe.preference
        and recipe.preference.follows_model
        and "pair" not in kinds
    ):
        prompts.template_pairs = PromptFormat.read(data.tokenizer).template_pairs
    elif args.template in ("auto", "none"):
        prompts.template_pairs = "chat" in kinds and (
            "pair" not in kinds or args.template == "none"
        )
    if "chat" in kinds or args.template != "auto":
        _adopt(
            data,
            recipe.template.source_to_save(report["notes"]),
            prompts,
            recipe.template.stop_token_ids(),
        )
    elif "tokens" not in kinds:
        _adopt(
            data, recipe.joined.source if "pair" in kinds else None, prompts, [recipe.encoder.end]
        )
    return parts


def _examples(rows: Rows, args: DataArguments) -> str:
    if not args.sign_column:
        return console.counted(rows.examples, "example")
    sides = collections.Counter[int]()  # how many groups have one sign, and how many have both
    for row in rows:
        signed = {*zip(row["source_ids"], row["example_ids"], row[args.sign_column], strict=True)}
        sides.update(collections.Counter(side[:2] for side in signed).values())
    counts = [
        console.counted(sides[2], "pair"),
        console.counted(sides[1], "labelled reply", "labelled replies"),
    ]
    return " and ".join(count for count in counts if not count.startswith("0"))


def _combine(parts: list[Part], weighted: list[int], args: DataArguments, data: Data) -> None:
    if args.data_weights and len(args.data_weights) != len(weighted):
        raise UserError(
            f"--data_weights has {len(args.data_weights)} weights for {len(weighted)} sources."
        )
    for split, share in zip(SPLITS, args.shares(), strict=True):
        mine = sorted((part for part in parts if part[0] == split), key=lambda part: part[1])
        weights = args.data_weights if split == "train" else None
        if weights and (empty := sorted(set(weighted) - {number for _, number, _ in mine})):
            raise UserError(
                f"{data.source_names[empty[0]]} has a weight, but no training examples."
            )
        if not any(rows.supervised for _, _, rows in mine):
            asked_for = (share and args.data) or (split != "train" and args.names(split))
            if asked_for and not (split == "train" and args.only_evaluates):
                hint = (
                    " It has too few distinct prompts or documents for --split."
                    if args.split
                    else ""
                )
                raise UserError(f"The {split} split has no supervised token.{hint}")
            continue
        rows, repeats = mix([rows for _, _, rows in mine], weights)
        data.splits[split], fill = rows, rows.tokens / len(rows) / data.max_seq_length
        console.say(
            f"{split}: {_examples(rows, args)}, {rows.tokens:,} tokens ({rows.supervised:,} supervised), "
            f"in {console.counted(len(rows), 'row')} of {data.max_seq_length:,}, {fill:.2%} full"
        )
        for (_, number, part), repeat in zip(mine, repeats, strict=True) if weights else ():
            share = len(part) * repeat / len(rows)
            console.say(
                f"  {data.source_names[number]}: {share:.1%} of the rows, each seen {repeat:.3g} times an epoch"
            )
    if not data.splits:
        raise UserError("The data has no supervised token.")
