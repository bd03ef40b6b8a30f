"""The cache's steps for a classifier's data: from records to examples, and from labels to numbers.

Labels can be numbered only once all have been seen. Until then, the cache's entry for an example
holds the place of its stated label in a `Tally`.
"""

import collections
from collections.abc import Callable
from typing import TypedDict

import numpy as np

from packtrain.console import UserError
from packtrain.data import labelled_tasks
from packtrain.data.items import Chat
from packtrain.data.labelled_records import Columns, Labelled, RecordReader
from packtrain.data.labelled_tasks import Seen, Sighting
from packtrain.data.labelled_texts import Encoded, Input, TextEncoder
from packtrain.data.labelled_values import HIDDEN, Stated, Targets, is_vector
from packtrain.data.labels import MULTI_LABEL, PAIRS, Labels
from packtrain.data.outcomes import Example, Outcome, digest, prompt_digest
from packtrain.data.records import BadRecord, Located
from packtrain.data.span_encoder import Tokenizer, mark
from packtrain.flags.data import SPLITS
from packtrain.flags.labels import LabelArguments, ProblemType

_TRAIN, _, _TEST = range(len(SPLITS))
_AddNote = Callable[[str, str, int], None]  # a note, where it was first made, and how often


class Task(TypedDict):
    """What the labels turned out to be. The cache stores it."""

    problem_type: ProblemType
    names: list[str]
    sets: list[list[int]]  # with several labels, the sets that an example's number chooses from
    counts: list[int]  # for each class, the training examples that have it
    columns: Columns  # the flags that name the columns that were read, if all records agree


class Labelling:
    """Makes examples of a classifier's records. `known` are the labels of the model's head."""

    def __init__(
        self,
        args: LabelArguments,
        tokenizer: Tokenizer,
        max_length: int,
        date: str | None,
        known: Labels | None,
    ) -> None:
        self.args = args
        self.known = known
        # Other programs cut a text at the tokenizer's own limit.
        self.limit = args.max_seq_length or min(max_length, tokenizer.model_max_length)
        if self.limit <= tokenizer.num_special_tokens_to_add(pair=True):
            raise UserError(
                f"--max_seq_length {self.limit} leaves no room beside the tokenizer's own tokens. "
                "Raise it."
            )
        self.reader = RecordReader(args, tokenizer)
        trains = not args.only_evaluates
        self.encoder = TextEncoder(tokenizer, self.limit, args, date=date, trains=trains)

    def identity(self) -> list[object]:
        """What decides the examples beside the flags and the vocabulary, for the cache's key."""
        return [self.known, self.reader.saved, self.encoder.identity()]

    def tokenize(self, records: list[Located]) -> list[Outcome]:
        """Parse, render and tokenize a batch of records. A bad record's outcome holds its error."""
        outcomes = []
        pending: list[tuple[Outcome, Labelled, list[Input]]] = []
        for where, record in records:
            outcome = Outcome(where, numbers=dict.fromkeys(self.args.extra_columns, 0.0))
            outcomes.append(outcome)
            try:
                labelled = self.reader.read(record, outcome.notes, outcome.numbers)
                inputs = [self.encoder.render(item, outcome.notes) for item in labelled.inputs]
            except BadRecord as bad:
                outcome.error = str(bad)
                continue
            outcome.columns = labelled.description
            outcome.label = labelled.margin if labelled.label is None else labelled.label
            outcome.named_columns = labelled.columns
            pending.append((outcome, labelled, inputs))

        encoded = iter(self.encoder.encode([one for *_, inputs in pending for one in inputs]))
        for outcome, labelled, inputs in pending:
            sides = [next(encoded) for _ in inputs]
            if sides and self._is_kept(labelled, inputs, sides, outcome):
                outcome.examples = [_as_example(labelled, inputs[0], sides)]
            else:  # it keeps its id
                outcome.examples = [Example(np.empty(0, np.int32), "dropped")]
        return outcomes

    def _is_kept(
        self, labelled: Labelled, inputs: list[Input], sides: list[Encoded], outcome: Outcome
    ) -> bool:
        """Count the record if it is dropped or cut."""
        faults = [item.dropped for item in labelled.inputs if isinstance(item, Chat)]
        if not all((one.text + one.pair).strip() for one in inputs):
            faults.append("the text is blank")
        is_cut = any(side.is_cut for side in sides)
        if is_cut and not self._may_cut(inputs, sides, outcome):
            faults.append(f"longer than --max_seq_length {self.limit}")
        if len(sides) == 2 and np.array_equal(sides[0].ids, sides[1].ids):
            faults.append("the chosen and the rejected reply are equal" + ", once cut" * is_cut)

        fault = next(filter(None, faults), "")
        if fault:
            outcome.count(f"dropped: {fault}")
        elif is_cut:
            outcome.count(f"truncated to --max_seq_length {self.limit}")
        return not fault

    def _may_cut(self, inputs: list[Input], sides: list[Encoded], outcome: Outcome) -> bool:
        """By default only a text is cut. The end of a chat is the very reply that is judged."""
        overlong = self.args.overlong
        if overlong == "error":
            length = max(side.uncut_length for side in sides)
            raise UserError(
                f"{outcome.where}: the example has {length:,} tokens, and the limit is "
                f"{self.limit:,}. Raise --max_seq_length, or give --overlong truncate or drop."
            )
        return overlong == "truncate" or (overlong == "turns" and inputs[0].kind == "text")


def _as_example(labelled: Labelled, first: Input, sides: list[Encoded]) -> Example:
    """A record's examples as one, so that nothing parts a pair."""
    rows = [side.row for side in sides]
    tokens = np.concatenate([mark(row["input_ids"], row["labels"] != -100) for row in rows])
    example = Example(tokens, first.kind)
    item = labelled.inputs[0]
    if isinstance(item, Chat):
        example.group = prompt_digest(item.messages)
    elif first.pair:  # a query stays with all its passages
        example.group = digest(first.text.encode())
    if len(sides) == 2:
        example.members = [len(sides[0].ids), -len(sides[1].ids)]
    token_types = [side.token_types for side in sides if side.token_types is not None]
    if token_types:
        example.token_types = np.concatenate(token_types).tolist()
    return example


class Tally:
    """Gathers the stated labels, and then puts their numbers into the cache's table."""

    def __init__(self, labelling: Labelling, add_note: _AddNote) -> None:
        self.labelling = labelling
        self.add_note = add_note
        self._seen: Seen = {}
        self._places: dict[Stated, int] = {}  # in `_seen`
        self._first_pair = ""  # where it is
        self._columns: Columns | None = None
        self._labels = Labels(PAIRS)
        self._sets: list[tuple[int, ...]] = []

    def add(self, outcome: Outcome) -> float:
        """The number for an example's entry: a pair's margin, or the place of its label."""
        if self._columns is None:
            self._columns = outcome.named_columns
        elif self._columns != outcome.named_columns:
            self._columns = {}

        label = outcome.label
        if isinstance(label, Stated):
            self._seen.setdefault(label, Sighting(outcome.where)).count += 1
            number = float(self._places.setdefault(label, len(self._places)))
        else:
            self._first_pair = self._first_pair or outcome.where
            number = label
        if self._first_pair and self._seen:
            labelled = next(iter(self._seen.values())).where
            raise UserError(
                f"{self._first_pair} is a preference pair, and {labelled} has a label. "
                "A head learns one task, so give one kind of data."
            )
        return number

    def settle(self, table: np.ndarray) -> np.ndarray:
        """The entries with their final numbers, less those whose labels are left out."""
        known = self.labelling.known
        if self._first_pair:
            self._labels = labelled_tasks.labels_of_pairs(known)
        if not self._seen:
            return table

        table = self._without_hidden_test(table)
        places = table["numbers"][:, -1].astype(np.int64)
        stated = list(self._seen)
        seen = {stated[place]: self._seen[stated[place]] for place in np.unique(places).tolist()}
        self._labels = labelled_tasks.decide_labels(seen, self.labelling.args.problem_type, known)
        numbers = self._numbers(seen)
        table["numbers"][:, -1] = np.array([numbers.get(label, np.nan) for label in stated])[places]
        return table[~np.isnan(table["numbers"][:, -1])]

    def _without_hidden_test(self, table: np.ndarray) -> np.ndarray:
        """Leave out a data set's own test split if all its labels are hidden, as GLUE's are."""
        hidden = [place for label, place in self._places.items() if label.value == HIDDEN]
        in_test = table["split"] == _TEST
        is_hidden = np.isin(table["numbers"][:, -1], hidden)
        is_own_split = not (self.labelling.args.test_file or in_test.all())
        if not (is_own_split and np.array_equal(is_hidden, in_test)):
            return table
        self.add_note("dropped: the test split's labels are hidden", "test", int(in_test.sum()))
        for place, count in collections.Counter(table["numbers"][in_test, -1].tolist()).items():
            list(self._seen.values())[int(place)].count -= count
        return table[~in_test]

    def _numbers(self, seen: Seen) -> dict[Stated, float]:
        """The number of each stated label that can be used."""
        targets = Targets(self._labels)
        vectors = labelled_tasks.are_vectors(seen)
        values = {}
        for label, sighting in seen.items():
            try:
                values[label] = targets.of(label, vectors and is_vector(label))
            except BadRecord as bad:
                problem = f"{sighting.where}: {bad}"
                if not self.labelling.args.skip_bad_records:
                    raise UserError(
                        f"{problem}. (--skip_bad_records skips such records.)"
                    ) from None
                self.add_note("skipped as bad", problem, sighting.count)
        if targets.by_place:
            read_as = [f"{number} as {name}" for number, name in sorted(targets.by_place.items())]
            note = f"labels were read by their places: {', '.join(read_as)[:300]}"
            self.add_note(note, next(iter(seen.values())).where, 1)

        self._sets = sorted({value for value in values.values() if isinstance(value, tuple)})
        place_of_set = {members: place for place, members in enumerate(self._sets)}
        return {
            label: place_of_set[value] if isinstance(value, tuple) else value
            for label, value in values.items()
        }

    def task(self, table: np.ndarray) -> Task:
        """The task of the final entries. Training examples that all say the same are refused."""
        labels = self._labels
        numbers = table["numbers"][table["split"] == _TRAIN, -1]
        distinct, repeats = np.unique(numbers, return_counts=True)
        args = self.labelling.args
        if len(distinct) == 1 and labels.problem_type != PAIRS and not args.only_evaluates:
            hint = " Is the data sorted by its labels?" if args.max_train_samples else ""
            raise UserError(
                f"Every training example has the same label, which teaches nothing.{hint}"
            )

        counts = [0] * len(labels.names)
        if labels.has_classes:
            for number, repeat in zip(distinct.astype(int).tolist(), repeats.tolist(), strict=True):
                for index in self._sets[number] if labels.problem_type == MULTI_LABEL else [number]:
                    counts[index] += repeat
        return Task(
            problem_type=labels.problem_type,
            names=list(labels.names),
            sets=[list(members) for members in self._sets],
            counts=counts,
            columns=self._columns or {},
        )
