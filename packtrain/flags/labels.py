"""The flags that say how labelled records are read, for a classifier or a reward model.

This module imports neither torch nor transformers, so that --help answers at once.
"""

from dataclasses import dataclass, field
from typing import Literal

from packtrain.console import UserError
from packtrain.flags.data import PREFERENCE, DataArguments, RecordArguments, Schema

ProblemType = Literal[
    "single_label_classification", "multi_label_classification", "regression", "preference"
]
# A labelled row's own keys: LABEL for each example, or in pairs PREFERENCE and MARGIN.
LABEL = "label"
MARGIN = "margin"
TOKEN_TYPES = "token_type_ids"  # for each token, if the tokenizer has them

# These are about replies to learn, or would change a text as no other program that opens the model
# does.
_NOT_FOR_LABELS = (
    "source_lang",
    "source_prefix",
    "max_source_length",
    "add_t5_tags",
    "line_by_line",
    "by_paragraph",
    "train_on",
    "exchanges",
    "max_target_length",
    "pad_to_max_target_length",
    "token_dtype",
)
_IN_THE_CACHE_KEY = {"changes_tokens": True}


@dataclass(kw_only=True)
class LabelColumnArguments(RecordArguments):
    """Reading labelled records."""

    # the label's column; or several columns of 0 and 1, each of which is a label
    label_column: list[str] = field(default_factory=list, metadata=_IN_THE_CACHE_KEY)
    # the column of a second text, such as a hypothesis, beside --text_column
    text_pair_column: str | None = field(default=None, metadata=_IN_THE_CACHE_KEY)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_pair_column and not self.text_column:
            raise UserError("--text_pair_column needs --text_column.")

    @property
    def flags_for_labels(self) -> list[str]:
        """The given flags that rule out reading a record as a preference pair."""
        return self.changed("label_column", "text_column", "split_glue")


@dataclass(kw_only=True)
class LabelArguments(LabelColumnArguments, DataArguments):
    """The classifier's task."""

    # what the labels mean (default: as the data or the model's head says)
    problem_type: ProblemType | None = field(default=None, metadata=_IN_THE_CACHE_KEY)

    takes_images = False

    def __post_init__(self) -> None:
        unfit = self.changed(*_NOT_FOR_LABELS)
        if unfit:
            raise UserError(f"{unfit[0]} can't apply to a classifier's data. Leave it out.")
        super().__post_init__()
        for name in {LABEL, MARGIN, TOKEN_TYPES}.intersection(self.extra_columns):
            raise UserError(f"--extra_columns {name}: a row has a key of its own by that name.")
        has_label_columns = len(self.label_column) > 1
        if has_label_columns and self.problem_type == "regression":
            raise UserError("--problem_type regression learns one number. Give one --label_column.")

    def _check_preference_flags(self) -> None:
        for_pairs = self.changed("rejected_column")
        if self.problem_type == PREFERENCE:
            for_pairs.append("--problem_type preference")
        if for_pairs and self.flags_for_labels:
            raise UserError(
                f"{for_pairs[0]} is for pairs, and {self.flags_for_labels[0]} for labels. "
                "Give one of them."
            )

    @property
    def flags_for_labels(self) -> list[str]:
        flags = super().flags_for_labels
        if self.problem_type not in (None, PREFERENCE):
            flags.append(f"--problem_type {self.problem_type}")
        return flags

    @property
    def schema(self) -> Schema:
        return "labelled"
