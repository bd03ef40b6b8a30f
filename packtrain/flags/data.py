"""The flags that say which data to read and how it becomes rows. Light: no torch, no transformers."""

import codecs
import copy
import math
import sys
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import TYPE_CHECKING, Literal, Self

from packtrain.console import UserError, listed
from packtrain.flags.run import ModelArguments
from packtrain.flags.specs import ModelSource

if TYPE_CHECKING:
    import datasets


SPLITS = ("train", "validation", "test")
# The flags that limit each split's examples: their number, and their least length.
MOST = dict(
    zip(SPLITS, ("max_train_samples", "max_eval_samples", "max_predict_samples"), strict=True)
)
SHORTEST = dict(
    zip(SPLITS, ("min_train_seq_length", "min_eval_seq_length", "min_eval_seq_length"), strict=True)
)
ROW_KEYS = ("input_ids", "labels", "seq_lengths", "example_ids", "source_ids")
# One more in preference data: 1 for a chosen reply, -1 for a rejected one.
PREFERENCE = "preference"
Schema = Literal["examples", "ranked", "pairs"]


class DatasetName(str):
    """A datasets.Dataset or DatasetDict, standing among file names: it prints, compares and is saved as its name."""

    parts: dict[str, "datasets.Dataset"]

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # dataclasses.asdict would copy the data


def _named(dataset: "datasets.Dataset | datasets.DatasetDict", flag: str) -> DatasetName:
    # Whoever has a Dataset has imported it.
    library, kind = (sys.modules.get("datasets"), type(dataset).__name__)
    if library and isinstance(dataset, library.IterableDataset | library.IterableDatasetDict):
        raise UserError(
            "An IterableDataset has no fingerprint to cache it by. Give Dataset.from_list(list(it))."
        )
    if not (library and isinstance(dataset, library.Dataset | library.DatasetDict)):
        raise UserError(f"{flag} takes names of files or a datasets.Dataset, not a {kind}.")
    parts = dict(dataset) if isinstance(dataset, dict) else {"train": dataset}
    name = DatasetName(f"<{kind} {'+'.join(part._fingerprint[:8] for part in parts.values())}>")
    name.parts = parts
    return name


@dataclass(kw_only=True)
class RecordArguments(ModelArguments):
    """Reading records."""

    # files, folders, globs or Hub data sets; each is one source
    data: list[str] = field(default_factory=list)
    # auto, chat (the model's own), alpaca, chatml, tulu, none, a .jinja file, or a model
    template: str = "auto"
    # the column of plain text
    text_column: str | None = None
    # the prompt's column; several are joined; a.b looks inside
    prompt_column: list[str] = field(default_factory=list)
    # the reply's column
    response_column: str | None = None
    # the system prompt's column, if it is not called system
    system_column: str | None = None
    # the column that holds a list of messages
    messages_column: str | None = None
    # translation: the key, column or line-aligned file to translate from
    source_lang: str | None = None
    # translation: the one to translate into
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
    # of text files that are neither UTF-8 nor UTF-16, such as cp1252
    encoding: str | None = None
    # a control token spelled in the data stays text; false makes it the token
    split_special_tokens: bool = True
    # count and skip records that can't be read, rather than stop at the first
    skip_bad_records: bool = False
    # the config of a Hub data set
    dataset_config_name: str | None = None
    # use only this split of a Hub data set or folder
    dataset_split: str | None = None
    # the branch, tag or commit of a Hub data set
    dataset_revision: str | None = None
    # read a Hub data set as it arrives, without downloading it
    streaming: bool = False

    def __post_init__(self) -> None:
        self._accept_datasets("data")
        super().__post_init__()
        self.at_least(1, "max_source_length")
        if (
            len(
                shapes := self.changed(
                    "text_column", "prompt_column", "messages_column", "source_lang"
                )
            )
            > 1
        ):
            raise UserError(f"{' and '.join(shapes)} describe different records. Give one of them.")
        if self.response_column and not (self.prompt_column or self.schema != "examples"):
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

        examples: text, conversations or ready tokens, to be trained on as they are.
        ranked: chosen and rejected pairs, or lone replies that a label says are good or bad.
        pairs: chosen and rejected pairs only. A lone reply is a bad record.
        """
        return "examples"

    @property
    def given_row_length(self) -> int | None:
        """--max_seq_length, in the scripts that have that flag."""
        return None

    @property
    def source(self) -> ModelSource:
        source = super().source
        return replace(source, tokenizer=replace(source.tokenizer, template=self.template))

    def with_values(self, **values: object) -> Self:
        """Unlike dataclasses.replace, this doesn't run a script's own checks a second time."""
        changed = copy.copy(self)
        vars(changed).update(values)
        return changed

    def _accept_datasets(self, *flags: str) -> None:
        for flag in flags:
            names = [
                x if isinstance(x, str | PathLike) else _named(x, flag)
                for x in listed(getattr(self, flag))
            ]
            setattr(self, flag, names)


@dataclass(kw_only=True)
class DataArguments(RecordArguments):
    """Making rows."""

    # tokens in a row (default: 2,048, or the model's limit if lower)
    max_seq_length: int | None = None
    # train, validation and test proportions, such as 98,1,1
    split: str | None = None
    # validation data, in any form that --data takes
    validation_file: list[str] = field(default_factory=list)
    # test data, likewise
    test_file: list[str] = field(default_factory=list)
    # each source's share of the training rows
    data_weights: list[float] = field(default_factory=list)
    # what is supervised: replies, the last one, or all tokens
    train_on: Literal["replies", "last", "all"] = "replies"
    # how a chat becomes examples
    exchanges: Literal["all", "first", "pairs", "multiturn", "sliding_window"] = "all"
    # for an example over a row; plain text is split
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    # cut each reply to this many tokens, its end token included
    max_target_length: int | None = None
    # fill the last reply out to that length, supervised; for diffusion
    pad_to_max_target_length: bool = False
    # drop training examples with fewer tokens
    min_train_seq_length: int = 0
    # drop validation and test examples with fewer tokens
    min_eval_seq_length: int = 0
    # keep the first N training examples of each source
    max_train_samples: int | None = None
    # likewise for validation
    max_eval_samples: int | None = None
    # likewise for the test split
    max_predict_samples: int | None = None
    # of a .bin file with no header or index (default: uint16)
    token_dtype: Literal["uint16", "uint32"] | None = None
    # processes that tokenize (default: one a core, up to 16)
    preprocessing_num_workers: int | None = None
    # numeric columns, for a script's own loss
    extra_columns: list[str] = field(default_factory=list)
    # of --split, to hold it fixed (default: --seed)
    split_seed: int | None = None
    # preference data: the rejected reply's column
    rejected_column: str | None = None

    eval_only = False  # a flag only of runs

    def __post_init__(self) -> None:
        self._accept_datasets("validation_file", "test_file")
        super().__post_init__()
        self.at_least(2, "max_seq_length")
        self.at_least(1, "max_target_length", "preprocessing_num_workers", *MOST.values())
        self.at_least(0, *SHORTEST.values(), "split_seed")
        if self.split_seed is not None and not self.split:
            raise UserError("--split_seed needs --split.")
        self.extra_columns = list(dict.fromkeys(self.extra_columns))
        if taken := [name for name in self.extra_columns if name in (*ROW_KEYS, PREFERENCE)]:
            raise UserError(
                f"--extra_columns {taken[0]}: a row has a key of its own by that name. Rename the column."
            )
        if self.rejected_column and self.schema == "examples":
            raise UserError("--rejected_column is for train_dpo.py, and pack_data.py --preference.")
        if self.schema != "examples":
            unfit = self.changed(
                "text_column", "source_lang", "split_glue", "line_by_line", "by_paragraph"
            )
            unfit += self.changed("exchanges", "pad_to_max_target_length", "token_dtype")
            if unfit := unfit + ["--train_on all"] * (self.train_on == "all"):
                raise UserError(f"{unfit[0]} can't apply to preference data. Leave it out.")
        if self.pad_to_max_target_length and self.max_target_length is None:
            raise UserError("--pad_to_max_target_length needs --max_target_length.")
        if self.train_on == "all" and self.pad_to_max_target_length:
            raise UserError(
                "--train_on all leaves no reply for --pad_to_max_target_length to fill. Leave one out."
            )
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
                    f"--split {self.split} and --{split}_file both make the {split} split. Give one."
                )

    def shares(self) -> list[float]:
        """--split as three fractions that sum to one."""
        try:
            parts = [float(part) for part in (self.split or "1").split(",")]
        except ValueError:
            parts = []
        if not 1 <= len(parts) <= 3 or min(parts) < 0 or not 0 < sum(parts) < math.inf:
            raise UserError(
                f"--split takes up to three proportions, such as 98,1,1, not {self.split!r}. "
                "For a named split of a data set, use --dataset_split."
            )
        if len(parts) == 1 and parts[0] not in (1, 100):
            held = parts[0] if parts[0] < 1 else parts[0] / 100 if parts[0] < 100 else 0.1
            raise UserError(
                f"--split {self.split} would hold nothing out. Give the training share first, "
                f"then the validation share: --split {1 - held:g},{held:g}"
            )
        return [part / sum(parts) for part in (*parts, 0, 0)][:3]

    @property
    def source(self) -> ModelSource:
        source = super().source
        return replace(source, tokenizer=replace(source.tokenizer, learns_template=True))

    @property
    def seed_of_split(self) -> int:
        return self.seed if self.split_seed is None else self.split_seed

    @property
    def only_evaluates(self) -> bool:
        return self.eval_only

    @property
    def sign_column(self) -> str | None:
        """If a record is a group of examples that stays together, the key under which a row has each one's sign."""
        return None if self.schema == "examples" else PREFERENCE

    @property
    def given_row_length(self) -> int | None:
        return self.max_seq_length

    def names(self, split: str) -> list[str]:
        return (self.data, self.validation_file, self.test_file)[SPLITS.index(split)]

    def max_samples(self, split: str) -> int | None:
        return getattr(self, MOST[split])
