"""Read a classifier's record: a text, two texts or a chat with its label, or a preference pair.

Columns that the user names win. Next come those that the model was trained on, and then the guess.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from packtrain.data import schemas
from packtrain.data.chat_formats import CHATS, is_masked, read_messages
from packtrain.data.columns import (
    column_text,
    column_value,
    guess_columns,
    is_chat,
    make_chat,
    read_reply,
)
from packtrain.data.generated_lines import is_generated, read_generated
from packtrain.data.items import Chat, Item, Text
from packtrain.data.labelled_values import (
    LABEL_COLUMNS,
    OTHER_LABEL_COLUMNS,
    Stated,
    is_number,
    read_label,
)
from packtrain.data.preference_records import CHOSEN, REJECTED, PreferenceRules
from packtrain.data.prompt_format import PromptFormat
from packtrain.data.records import BadRecord, Fields, Json, column_key, is_null
from packtrain.data.scored_lines import ScoredLine
from packtrain.data.span_encoder import Tokenizer
from packtrain.flags.data import PREFERENCE
from packtrain.flags.labels import MARGIN, LabelArguments, LabelColumnArguments

SAVED_COLUMNS = "classifier_columns"  # their key among a PromptFormat's options
Columns = dict[str, Any]  # the flags that name the columns that were read, with their values

_TWO_TEXTS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("title", "content"),
)
_TEXTS = (
    *("text", "sentence", "content", "review", "comment", "comment_text", "tweet", "message"),
    *("body", "document", "article", "utterance", "prompt", "question", "query", "input"),
    "instruction",
)
_NO_TEXT = re.compile(r"(.*_)?(id|idx|index|uid|uuid|url|date|time|split)|unnamed.*|column_\d+")
_REPLY = re.compile(
    r"(.*_)?(response|completion|answer|output|generation|reply|solution)s?(_?[ab0-9])?"
)
_INPUT_FLAGS = (
    "text_column",
    "text_pair_column",
    "prompt_column",
    "response_column",
    "messages_column",
)


@dataclasses.dataclass
class Labelled:
    """What a record holds for a classifier."""

    # One; or a chosen and a rejected chat; or none, if the record is left out with a note.
    inputs: list[Text | Chat] = dataclasses.field(default_factory=list)
    label: Stated | None = None  # a pair has none
    margin: float = 0.0  # of a pair
    columns: Columns = dataclasses.field(default_factory=dict)
    description: str = ""  # which columns were read, and which were not


def pair_rules(args: LabelColumnArguments) -> PreferenceRules | None:
    """How pairs are read, or None if the flags say that records have labels."""
    if args.flags_for_labels:
        return None
    rejected_column = args.rejected_column if isinstance(args, LabelArguments) else None
    return PreferenceRules(needs_pairs=True, rejected_column=rejected_column, follows_model=True)


class RecordReader:
    """Reads records for the model with this tokenizer. Without `needs_label`, one may lack it."""

    def __init__(
        self,
        args: LabelColumnArguments,
        tokenizer: "Tokenizer | None" = None,
        needs_label: bool = True,
    ) -> None:
        self.args = args
        self.needs_label = needs_label
        self.pairs = pair_rules(args)
        self._only_pairs = isinstance(args, LabelArguments) and args.problem_type == PREFERENCE
        options = PromptFormat.from_tokenizer(tokenizer).options if tokenizer else {}
        self.saved = cast(Columns, options.get(SAVED_COLUMNS, {}))
        self._given = {name: getattr(args, name) for name in _INPUT_FLAGS if getattr(args, name)}

    def read(
        self,
        record: Json | BadRecord,
        notes: set[str] | None = None,
        numbers: dict[str, float] | None = None,
    ) -> Labelled:
        """Read a record, or raise BadRecord. `notes` and `numbers` are parse_record's."""
        labelled = Labelled()

        def read_inputs(fields: Fields) -> Sequence[Item]:
            if self._is_pair(fields):
                self._read_pair(fields, labelled)
            else:
                self._read_example(fields, labelled)
            return labelled.inputs

        _, labelled.description = schemas.parse_record(
            record, self.args, need_reply=False, notes=notes, numbers=numbers, read=read_inputs
        )
        return labelled

    def is_record(self, value: Json) -> bool:
        """Whether the value can be read."""
        try:
            self.read(value)
        except BadRecord:
            return False
        return True

    def known_columns(self) -> set[str]:
        """The column names that a record is likely to have, by which a table's header is found."""
        named = [*self.args.label_column, self.args.text_pair_column or ""]
        known = {
            *LABEL_COLUMNS,
            *OTHER_LABEL_COLUMNS,
            *_TEXTS,
            *map(column_key, filter(None, named)),
        }
        return known.union(schemas.known_columns(self.args, self.pairs), *_TWO_TEXTS)

    # Pairs.

    def _is_pair(self, fields: Fields) -> bool:
        if not self.pairs:
            return False
        if self._only_pairs or self.pairs.rejected_column or isinstance(fields.raw, ScoredLine):
            return True
        sides = [
            names for names in (CHOSEN, REJECTED) if not fields.values.keys().isdisjoint(names)
        ]
        if len(sides) == 2:
            return True
        # One such column may be anything in a record that has a label.
        return bool(sides) and fields.values.keys().isdisjoint(LABEL_COLUMNS)

    def _read_pair(self, fields: Fields, labelled: Labelled) -> None:
        assert self.pairs is not None
        if not (self.pairs.rejected_column or fields.first(*REJECTED) or is_generated(fields)):
            raise BadRecord(
                f"its rejected reply is missing or null; its columns are {_column_list(fields)}. "
                "A pair has chosen and rejected, or give --response_column and --rejected_column"
            )
        sides = cast(list[Chat], schemas.read_items(fields, self.args, True, self.pairs))
        if is_masked(fields, reply=False):
            return
        labelled.inputs = list(sides)
        if fields.get(MARGIN) not in (None, ""):
            labelled.margin = fields.number(MARGIN)

    # Labels.

    def _read_example(self, fields: Fields, labelled: Labelled) -> None:
        label_columns = self._label_columns(fields)
        if label_columns:
            labelled.label = self._read_label(fields, label_columns)
        taken = {fields.steps(name)[0] for name in label_columns if "." not in name}
        item, labelled.columns = self._read_input(fields, taken)
        if label_columns:
            labelled.columns = labelled.columns | {"label_column": label_columns}
        if not (self.needs_label and is_masked(fields, reply=False)):
            labelled.inputs = [item]

    def _label_columns(self, fields: Fields) -> list[str]:
        if self.args.label_column:
            return self.args.label_column
        saved = self.saved.get("label_column")
        if saved and _has_columns(fields, saved):
            return saved
        named = {column_key(name) for name in _names_in(self._given)}
        present = [name for name in fields.values if name not in named | fields.carried]
        usual = [name for name in LABEL_COLUMNS if name in present]
        others = [name for name in OTHER_LABEL_COLUMNS if name in present]
        if saved and not self.needs_label:
            others = []  # in training they were no labels, and "target" may have been the reply
        candidates = usual[:1] or others
        if len(candidates) == 1:
            return candidates
        if not self.needs_label:
            return []
        if candidates:
            problem = f"its label could be {' or '.join(candidates)}"
        else:
            problem = f"it has no label among its columns {_column_list(fields)}"
        raise BadRecord(f"{problem}. Name the column with --label_column")

    def _read_label(self, fields: Fields, columns: list[str]) -> Stated | None:
        is_asked_for = self.needs_label or self.args.label_column
        try:
            return read_label({name: fields.need(name) for name in columns})
        except BadRecord:
            if is_asked_for:
                raise
            return None

    # Inputs.

    def _read_input(self, fields: Fields, taken: set[str]) -> tuple[Text | Chat, Columns]:
        """The input, with the flags that would name it. `taken` are the label's columns."""
        if self._given:
            return self._read_named(fields, self._given), self._given
        saved = {name: self.saved[name] for name in _INPUT_FLAGS if name in self.saved}
        if saved and _has_columns(fields, _names_in(saved)):
            return self._read_named(fields, saved), saved

        schemas.refuse_media(fields)
        if fields.first("input_ids") and not fields.first(*_TEXTS, *CHATS):
            raise BadRecord("it is tokenized already. A classifier reads texts or chats")
        chat = self._guess_chat(fields, taken)
        if chat:
            return chat, {}
        columns = _guess_texts(fields, taken)
        if "text_pair_column" in saved.keys() - columns.keys() and not self.needs_label:
            raise BadRecord(
                f"the model reads two texts, {' and '.join(saved.values())}. "
                "Name their columns with --text_column and --text_pair_column"
            )
        if "text_column" in saved and not (self.needs_label or _is_usual(columns)):
            raise BadRecord(
                f"the model reads {saved['text_column']!r}, and the record's columns are "
                f"{_column_list(fields)}. Name its text with --text_column"
            )
        return self._read_named(fields, columns), columns

    def _read_named(self, fields: Fields, columns: Columns) -> Text | Chat:
        if "messages_column" in columns:
            name = columns["messages_column"]
            chat = make_chat(fields, read_messages(fields, name, fields.need(name)), self.args)
            reply = columns.get("response_column")
            if reply:
                chat.messages += read_reply(fields, reply, column_value(fields, reply))
            return chat
        if "text_column" in columns:
            return self._read_texts(fields, columns["text_column"], columns.get("text_pair_column"))
        if "prompt_column" not in columns:
            raise BadRecord("--response_column needs --prompt_column, unless the records are pairs")
        args = self.args.with_values(**columns)
        return _only(schemas.read_named(fields, args, need_reply=bool(args.response_column)))

    def _read_texts(self, fields: Fields, name: str, pair_name: str | None) -> Text | Chat:
        value = column_value(fields, name)
        if is_chat(value) and not pair_name:
            return make_chat(fields, read_messages(fields, name, value), self.args)
        text = Text(column_text(fields, name, value))
        if not pair_name:
            return text
        key = column_key(pair_name)
        if key in fields.values and (is_null(fields.values[key]) or fields.values[key] == ""):
            fields.get(key)
            fields.notes.add(f"{pair_name!r} is blank, so the first text stands alone")
        else:
            text.pair = column_text(fields, pair_name, fields.need(pair_name))
        return text

    def _guess_chat(self, fields: Fields, taken: set[str]) -> Chat | None:
        """A conversation, or a prompt with its reply, if the record has the columns of one."""
        if is_generated(fields):
            return read_generated(fields, self.args, need_reply=True)
        column = schemas.chat_column(fields)
        if column:
            return schemas.read_conversation(fields, column, self.args, need_reply=False)
        others = Fields({name: fields.values[name] for name in fields.values.keys() - taken})
        names, reply = guess_columns(others)
        if not reply or reply in LABEL_COLUMNS or set(names) <= {"content", "document", "article"}:
            return None
        return _only(schemas.read_prompt_and_reply(fields, names, reply, self.args, True))


def _guess_texts(fields: Fields, taken: set[str]) -> Columns:
    """The column of the text, and that of a second one if there are two."""
    present = [name for name in fields.values if name not in taken | fields.carried]
    for first, second in _TWO_TEXTS:
        if first in present and second in present:
            return {"text_column": first, "text_pair_column": second}
    candidates = [name for name in present if name in _TEXTS]
    if not candidates:
        candidates = [name for name in present if _may_be_text(name, fields.values[name])]
    others = [name for name in present if name not in candidates]
    replies = [name for name in others if _may_be_reply(name, fields.values[name])]
    if len(candidates) == 1 and not replies:
        return {"text_column": candidates[0]}
    if len(candidates) == 1:
        problem = f"its label may be about {replies[0]}, and not about {candidates[0]} alone"
    elif candidates:
        problem = f"its text could be {' or '.join(candidates)[:300]}"
    else:
        problem = f"it has no text among its columns {_column_list(fields)}"
    raise BadRecord(
        f"{problem}. Give --text_column, and --text_pair_column for a second text; "
        "or --messages_column; or --prompt_column and --response_column"
    )


def _is_usual(columns: Columns) -> bool:
    """Whether the names of the guessed columns say that they hold texts."""
    return "text_pair_column" in columns or columns["text_column"] in _TEXTS


def _may_be_text(name: str, value: Json) -> bool:
    if name in (*LABEL_COLUMNS, *OTHER_LABEL_COLUMNS) or _NO_TEXT.fullmatch(name):
        return False
    return is_chat(value) or (isinstance(value, str) and not is_number(value))


def _may_be_reply(name: str, value: Json) -> bool:
    return bool(_REPLY.fullmatch(name)) and (isinstance(value, list) or _may_be_text(name, value))


def _only(items: Sequence[Item]) -> Chat:
    if len(items) != 1:
        raise BadRecord(f"it has {len(items)} replies to one label. Give a record for each")
    return cast(Chat, items[0])


def _names_in(columns: Mapping[str, str | list[str]]) -> list[str]:
    names = []
    for value in columns.values():
        names += [value] if isinstance(value, str) else value
    return names


def _has_columns(fields: Fields, names: list[str]) -> bool:
    return all(fields.steps(name)[0] in fields.values for name in names)


def _column_list(fields: Fields) -> str:
    return ", ".join(fields.values)[:300] or "(none)"
