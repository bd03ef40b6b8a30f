"""The flags that say which data to read and how it becomes rows.

This module imports neither torch nor transformers, so that --help answers at once.
"""

import codecs
import contextlib
import copy
import json
import math
import sys
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, cast

from packtrain.console import UserError, listed
from packtrain.flags.run import ModelArguments
from packtrain.flags.specs import ModelSource

if TYPE_CHECKING:
    import datasets

SPLITS = ("train", "validation", "test")
MAX_SAMPLES_FLAGS = {
    "train": "max_train_samples",
    "validation": "max_eval_samples",
    "test": "max_predict_samples",
}
MIN_LENGTH_FLAGS = {
    "train": "min_train_seq_length",
    "validation": "min_eval_seq_length",
    "test": "min_eval_seq_length",
}
IMAGE_FLAGS = ("max_pixels", "image_column", "image_folder", "allow_image_urls")
ROW_KEYS = ("input_ids", "labels", "seq_lengths", "example_ids", "source_ids")
# A row of preference data has this key too: 1 for a chosen reply, and -1 for a rejected one.
PREFERENCE = "preference"

Schema = Literal["examples", "ranked", "pairs", "labelled"]


class DatasetName(str):
    """A datasets.Dataset or DatasetDict among the file names of --data.

    It prints, compares and is saved as a name that is made from its fingerprint.
    """

    parts: dict[str, "datasets.Dataset"]  # by split

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # dataclasses.asdict would copy the data


def _name_dataset(dataset: "datasets.Dataset | datasets.DatasetDict", flag: str) -> DatasetName:
    library = sys.modules.get("datasets")  # whoever has a Dataset has imported it
    kind = type(dataset).__name__
    if library and isinstance(dataset, library.IterableDataset | library.IterableDatasetDict):
        raise UserError(
            "An IterableDataset has no fingerprint to cache it by. "
            "Give Dataset.from_list(list(it))."
        )
    if not (library and isinstance(dataset, library.Dataset | library.DatasetDict)):
        raise UserError(f"{flag} takes names of files or a datasets.Dataset, not a {kind}.")
    parts = dict(dataset) if isinstance(dataset, dict) else {"train": dataset}
    fingerprints = "+".join(part._fingerprint[:8] for part in parts.values())
    name = DatasetName(f"<{kind} {fingerprints}>")
    name.parts = parts
    return name


def _as_names(value: object, flag: str) -> list[str]:
    """A flag's value as a list of names, in which each loaded data set has been given one."""
    names = []
    for entry in listed(value):
        is_name = isinstance(entry, str | PathLike)
        names.append(entry if is_name else _name_dataset(entry, flag))
    return cast(list[str], names)  # checking the flags' types turns paths into strings


def _as_variables(value: object) -> str | None:
    """--chat_template_kwargs as JSON in one spelling. From Python it may be a dict."""
    variables = value
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            variables = json.loads(value)
    if variables is None or variables == {}:
        return None
    if not isinstance(variables, dict):
        raise UserError(
            f"--chat_template_kwargs takes a JSON object, not {value!r}. "
            """For example: '{"enable_thinking": false}'"""
        )
    for name in ("messages", "tools", "add_generation_prompt"):
        if name in variables:
            raise UserError(f"--chat_template_kwargs can't set {name}, which the data decides.")
    return json.dumps(variables, sort_keys=True, ensure_ascii=False)


@dataclass(kw_only=True)
class RecordArguments(ModelArguments):
    """Reading records."""

    # the data to read: files, folders, globs or Hub data sets; each is one source
    data: list[str] = field(default_factory=list)
    # the chat template: auto, chat (the model's own), alpaca, chatml, tulu, none, a .jinja file, or
    # a model to borrow it from
    template: str = "auto"
    # values for the template's variables, as JSON: '{"enable_thinking": false}'
    chat_template_kwargs: str | None = None
    # the system message of each conversation that has none
    system_prompt: str | None = None
    # the column of plain text
    text_column: str | None = None
    # the prompt's column; several are concatenated; a.b is the key b of the column a
    prompt_column: list[str] = field(default_factory=list)
    # the reply's column
    response_column: str | None = None
    # the system prompt's column, if it is not called system
    system_column: str | None = None
    # the column that holds a list of messages
    messages_column: str | None = None
    # translation: the key, column or line-aligned file to translate from
    source_lang: str | None = None
    # translation: the key, column or line-aligned file to translate into
    target_lang: str | None = None
    # text to put before each prompt, such as "Summarise: "
    source_prefix: str = ""
    # cut each prompt's own text to this many tokens, before the template
    max_source_length: int | None = None
    # put its column's name before each part of a prompt: "premise: ... hypothesis: ..."
    add_t5_tags: bool = False
    # make labelled validation and test splits for a GLUE task, as TESS does
    split_glue: bool = False
    # the seed of --split_glue
    glue_split_seed: int = 42
    # each line of a text file is a document, rather than the whole file
    line_by_line: bool = False
    # each paragraph of a text file is a document
    by_paragraph: bool = False
    # the encoding of text files that are not UTF-8 and have no byte order mark, such as cp1252
    encoding: str | None = None
    # a special token that is spelled out in the data stays plain text; false makes it the token
    split_special_tokens: bool = True
    # count and skip records that can't be read, rather than stop at the first
    skip_bad_records: bool = False
    # the config of a Hub data set
    dataset_config_name: str | None = None
    # use only this split of a Hub data set, folder or glob; all takes every file
    dataset_split: str | None = None
    # the branch, tag or commit of a Hub data set
    dataset_revision: str | None = None
    # read a Hub data set as it arrives, without downloading it
    streaming: bool = False
    # scale images down to at most this many pixels (default: as the model's processor does)
    max_pixels: int | None = None
    # the column of images, if it is not called image or images; none reads no such column
    image_column: str | None = None
    # the folder that images' paths are relative to (default: the folder of their data file)
    image_folder: str | None = None
    # fetch images that records give as http or https URLs, and keep them in --cache_dir
    allow_image_urls: bool = False

    # Not a flag: it is Start.old_reading, in the copy of the flags that the readers are given.
    old_reading = False
    # Nor is this. A script whose loss knows nothing of images sets it to False.
    takes_images = True

    def __post_init__(self) -> None:
        self.data = _as_names(self.data, "data")
        self.chat_template_kwargs = _as_variables(self.chat_template_kwargs)
        super().__post_init__()
        self.at_least(1, "max_source_length", "max_pixels")
        if not self.takes_images and (flags := self.changed(*IMAGE_FLAGS)):
            raise UserError(f"{flags[0]} is for images, and this script reads only text.")
        if self.image_folder and not Path(self.image_folder).expanduser().is_dir():
            raise UserError(f"--image_folder {self.image_folder} is not a folder.")
        schemas = self.changed("text_column", "prompt_column", "messages_column", "source_lang")
        if len(schemas) > 1:
            raise UserError(
                f"{' and '.join(schemas)} describe different records. Give one of them."
            )
        if self.response_column and not self.prompt_column and self.schema == "examples":
            raise UserError("--response_column needs --prompt_column.")
        if (self.source_lang is None) != (self.target_lang is None):
            raise UserError("--source_lang and --target_lang go together.")
        if self.line_by_line and self.by_paragraph:
            raise UserError("Give --line_by_line or --by_paragraph, not both.")
        if self.changed("glue_split_seed") and not self.split_glue:
            raise UserError("--glue_split_seed needs --split_glue.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"--encoding {self.encoding} is unknown. Try cp1252, latin-1 or gb18030."
            ) from None

    @property
    def schema(self) -> Schema:
        """What the script reads. A script that reads preference data overrides this.

        examples: text, conversations or pre-tokenized data, to be trained on as they are.
        ranked: chosen and rejected pairs, or lone replies that a label says are good or bad.
        pairs: chosen and rejected pairs only. A lone reply is a bad record.
        labelled: whole texts with a label each, or in pairs, for a classifier's head.
        """
        return "examples"

    @property
    def reads_preferences(self) -> bool:
        return self.schema in ("ranked", "pairs")

    @property
    def scores_calls(self) -> bool:
        """Whether tool calls are scored, so that a conversation is asked for its call."""
        return False

    @property
    def given_row_length(self) -> int | None:
        """--max_seq_length, in the scripts that have that flag."""
        return None

    @property
    def source(self) -> ModelSource:
        """The model's source, with --template for its tokenizer."""
        source = super().source
        return replace(source, tokenizer=replace(source.tokenizer, template=self.template))

    @property
    def cache_folder(self) -> Path:
        """Where tokenized data and fetched images are kept."""
        from huggingface_hub import constants

        return Path(self.cache_dir or constants.HF_HOME, "packtrain").expanduser()

    def with_values(self, **values: object) -> Self:
        """A copy with other values. Unlike dataclasses.replace, it doesn't run the checks again."""
        changed = copy.copy(self)
        for name, value in values.items():
            setattr(changed, name, value)
        return changed


@dataclass(kw_only=True)
class DataArguments(RecordArguments):
    """Splitting and packing."""

    # tokens in a packed row (default: 2,048, or more for a longer example, up to the model's limit)
    max_seq_length: int | None = None
    # train, validation and test proportions, such as 98,1,1
    split: str | None = None
    # validation data, in any form that --data takes
    validation_file: list[str] = field(default_factory=list)
    # test data, in any form that --data takes
    test_file: list[str] = field(default_factory=list)
    # each source's share of the training rows
    data_weights: list[float] = field(default_factory=list)
    # which tokens get a loss: every reply, the last reply, or all tokens
    train_on: Literal["replies", "last", "all"] = "replies"
    # how a chat becomes examples: whole (all), its first exchange, each exchange alone (pairs),
    # each reply with its history (multiturn), or multiturn restarted at each exchange
    # (sliding_window)
    exchanges: Literal["all", "first", "pairs", "multiturn", "sliding_window"] = "all"
    # what to do with an example that is too long; turns keeps the whole turns that fit. Plain text
    # is split across rows
    overlong: Literal["turns", "truncate", "drop", "error"] = "turns"
    # cut each reply to this many tokens, its end token included
    max_target_length: int | None = None
    # for diffusion: pad the last reply to --max_target_length, and train on the padding
    pad_to_max_target_length: bool = False
    # drop training examples with fewer tokens
    min_train_seq_length: int = 0
    # drop validation and test examples with fewer tokens
    min_eval_seq_length: int = 0
    # keep the first N training examples of each source
    max_train_samples: int | None = None
    # keep the first N validation examples of each source
    max_eval_samples: int | None = None
    # keep the first N test examples of each source
    max_predict_samples: int | None = None
    # the type of the ids in a .bin file with no header or index (default: uint16)
    token_dtype: Literal["uint16", "uint32"] | None = None
    # processes that tokenize (default: one for each core, up to 16)
    preprocessing_num_workers: int | None = None
    # numeric columns to carry with each example, for a loss of your own (docs/forking.md)
    extra_columns: list[str] = field(default_factory=list)
    # the seed of --split, to hold it fixed (default: --seed)
    split_seed: int | None = None
    # preference data: the rejected reply's column
    rejected_column: str | None = None
    # the most records about one image that are packed into one row, where the image is encoded once
    max_image_group: int = 8

    eval_only = False  # not a flag here: a training script has it from RunArguments

    def __post_init__(self) -> None:
        self.validation_file = _as_names(self.validation_file, "validation_file")
        self.test_file = _as_names(self.test_file, "test_file")
        super().__post_init__()
        self.extra_columns = list(dict.fromkeys(self.extra_columns))
        self.at_least(2, "max_seq_length")
        self.at_least(1, "max_target_length", "preprocessing_num_workers", "max_image_group")
        self.at_least(1, *MAX_SAMPLES_FLAGS.values())
        self.at_least(0, *MIN_LENGTH_FLAGS.values(), "split_seed")
        if self.split_seed is not None and not self.split:
            raise UserError("--split_seed needs --split.")
        for name in self.extra_columns:
            if name in (*ROW_KEYS, PREFERENCE):
                raise UserError(
                    f"--extra_columns {name}: a row has a key of its own by that name. "
                    "Rename the column."
                )
        self._check_preference_flags()
        self._check_target_padding()
        self._check_sources_and_splits()

    def _check_preference_flags(self) -> None:
        if not self.reads_preferences:
            if self.rejected_column:
                raise UserError(
                    "--rejected_column is for train_dpo.py, train_classifier.py, and "
                    "pack_data.py --preference."
                )
            return
        unfit = self.changed("text_column", "source_lang", "split_glue")
        unfit += self.changed("line_by_line", "by_paragraph")
        unfit += self.changed("exchanges", "pad_to_max_target_length", "token_dtype")
        if self.train_on == "all":
            unfit.append("--train_on all")
        if unfit:
            raise UserError(f"{unfit[0]} can't apply to preference data. Leave it out.")

    def _check_target_padding(self) -> None:
        if not self.pad_to_max_target_length:
            return
        if self.max_target_length is None:
            raise UserError("--pad_to_max_target_length needs --max_target_length.")
        if self.train_on == "all":
            raise UserError(
                "--train_on all leaves no reply for --pad_to_max_target_length to fill. "
                "Leave one out."
            )

    def _check_sources_and_splits(self) -> None:
        if self.streaming and self.max_train_samples is None:
            raise UserError("--streaming needs --max_train_samples, to know when to stop.")
        if any(weight <= 0 for weight in self.data_weights):
            raise UserError(
                "--data_weights must be above zero. To leave a source out, take it off --data."
            )
        if self.split and self.split_glue:
            raise UserError("--split and --split_glue both make the splits. Give one of them.")
        for split, share in zip(SPLITS[1:], self.shares()[1:], strict=True):
            if share and self.names(split):
                raise UserError(
                    f"--split {self.split} and --{split}_file both make the {split} split. "
                    "Give one."
                )

    def shares(self) -> list[float]:
        """--split as three fractions that sum to one."""
        try:
            parts = [float(part) for part in (self.split or "1").split(",")]
        except ValueError:
            parts = []
        total = sum(parts)
        if not 1 <= len(parts) <= 3 or min(parts) < 0 or not 0 < total < math.inf:
            raise UserError(
                f"--split takes up to three proportions, such as 98,1,1, not {self.split!r}. "
                "For a named split of a data set, use --dataset_split."
            )
        if len(parts) == 1 and total not in (1, 100):
            held_out = _guess_held_out_share(total)
            raise UserError(
                f"--split {self.split} would hold nothing out. Give the training share first, "
                f"then the validation share: --split {1 - held_out:g},{held_out:g}"
            )
        parts += [0.0] * (3 - len(parts))
        return [part / total for part in parts]

    @property
    def source(self) -> ModelSource:
        """The model's source, for a model that is trained on its template."""
        source = super().source
        return replace(source, tokenizer=replace(source.tokenizer, learns_template=True))

    @property
    def truncates(self) -> bool:
        """Whether an example that is too long is cut in the middle of a reply."""
        return self.overlong == "truncate" or (self.overlong == "turns" and self.old_reading)

    @property
    def seed_of_split(self) -> int:
        """--split_seed, or else --seed."""
        return self.seed if self.split_seed is None else self.split_seed

    @property
    def only_evaluates(self) -> bool:
        """Whether the data is only scored, and so needs no training split."""
        return self.eval_only

    @property
    def given_row_length(self) -> int | None:
        return self.max_seq_length

    def names(self, split: str) -> list[str]:
        """What --data, --validation_file or --test_file names."""
        names = {"train": self.data, "validation": self.validation_file, "test": self.test_file}
        return names[split]

    def max_samples(self, split: str) -> int | None:
        """The most examples that each source gives to this split."""
        return getattr(self, MAX_SAMPLES_FLAGS[split])

    def min_length(self, split: str) -> int:
        """The fewest tokens that an example of this split may have."""
        return getattr(self, MIN_LENGTH_FLAGS[split])


def _guess_held_out_share(number: float) -> float:
    """What a lone number in --split probably meant: a fraction, or else a percentage."""
    if number < 1:
        return number
    return number / 100 if number < 100 else 0.1


_MODEL_FLAGS = {flag.name for flag in fields(ModelArguments)}
# The flags that this module declares, in order.
DATA_FLAGS = [flag.name for flag in fields(DataArguments) if flag.name not in _MODEL_FLAGS]
