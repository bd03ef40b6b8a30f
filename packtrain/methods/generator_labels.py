"""generate.py with a classifier or a reward model: it adds to each record what the model says.

Records are read, scored and written a part at a time, so a file of any size takes little memory.
"""

import collections
import hashlib
import itertools
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import numpy as np

from packtrain import console, distributed
from packtrain.console import UserError
from packtrain.data import data_files, prompts
from packtrain.data.labelled_records import Labelled, RecordReader
from packtrain.data.labelled_texts import Encoded, Input, TextEncoder
from packtrain.data.labelled_values import Targets
from packtrain.data.labels import MULTI_LABEL, PAIRS, SINGLE_LABEL, Labels
from packtrain.data.records import BadRecord, Block, Json, Located, as_record
from packtrain.flags.labels import LabelColumnArguments
from packtrain.inference import classifying
from packtrain.inference.classifying import TrainedHead
from packtrain.inference.generating import completions_file, terminal
from packtrain.inference.generating.completions_file import Record
from packtrain.inference.generating.output_file import OutputFile
from packtrain.inference.generating.progress_file import ProgressFile
from packtrain.inference.generating.scores_file import Scores
from packtrain.inference.metrics import Score
from packtrain.methods import classification_scores
from packtrain.model import configs

_RECORDS_IN_A_PART = 512
_KEYS = ("predicted_label", "predicted_score", "predicted_scores")
_Target = float | int | tuple[int, ...]  # as Targets gives it


@dataclass
class _Part:
    """Some records that one process has labelled."""

    lines: list[Record] = field(default_factory=list)
    # For the records that say what is right, as classification_scores.py takes them.
    said: list[np.ndarray] = field(default_factory=list)
    true: list[np.ndarray] = field(default_factory=list)
    leads: list[float] = field(default_factory=list)  # of each pair's chosen side
    notes: collections.Counter[str] = field(default_factory=collections.Counter)


@dataclass
class _Read:
    """A record that is ready to be scored."""

    columns: dict[str, Json]
    inputs: list[Input]  # one, or the two sides of a pair, or none if it is left out
    description: str  # which columns were read
    target: _Target | None


class _Progress(ProgressFile):
    """The logits of the parts that are done, each under a hash of its tokens.

    So a record that stopped the job can be mended, and only its part is computed again.
    """

    def _read(self) -> list[Record]:
        """The logits stay in the file until they are asked for."""
        self._offsets: dict[str, int] = {}
        jobs = {}
        for offset, entry in self._whole_lines():
            self._offsets[entry.get("part", "")] = offset
            jobs[entry["job"]] = {"job": entry["job"]}
        return list(jobs.values())

    def _contents(self) -> str:
        return "the results"

    def logits(self, head: TrainedHead, examples: list[Encoded]) -> np.ndarray:
        """The logits of a part: those that a stopped job left, or else new ones, which are kept."""
        digest = hashlib.sha256()
        for ids, token_types in map(classifying.key_of, examples):
            digest.update(len(ids).to_bytes(8) + ids + token_types)
        part = digest.hexdigest()
        if part in self._offsets:
            with self.path.open("rb") as file:
                file.seek(self._offsets[part])
                return np.array(json.loads(file.readline())["logits"], np.float32)
        logits = head.logits(examples)
        self.add({"part": part, "logits": logits.tolist()})
        return logits


class Labeller:
    """Labels records with a trained head, and keeps the score where they say what is right."""

    def __init__(self, args: LabelColumnArguments, head: TrainedHead) -> None:
        self.args = args
        self.head = head
        self.reader = RecordReader(args, head.tokenizer, needs_label=False)
        limit = min(configs.longest_example(head.config), head.tokenizer.model_max_length)
        self.encoder = TextEncoder(head.tokenizer, limit, args)
        self.targets = Targets(head.labels)
        self._progress: _Progress | None = None
        self._first_misfit = ""  # a true label that the model does not have
        if head.is_squashed and not head.labels.has_classes:
            console.notice(
                f"{args.model} has no problem_type, so as in pipeline its number goes through a "
                "sigmoid. For the number itself, set that to regression in its config.json."
            )

    # ------------------------------------------------------------ the three commands

    def label_typed_lines(self) -> None:
        """Print the labels of each line of the input, as soon as that has come."""
        self.head.load()
        if sys.stdin.isatty():
            print("Type a text, or a record as JSON. Ctrl-D leaves.")
        for number, line in enumerate(sys.stdin, 1):
            if line.strip():
                self.label_text(line.rstrip("\r\n"), f"line {number}")

    def label_text(self, text: str, where: str, output: OutputFile | None = None) -> None:
        """Label a text, or a record that is written as JSON."""
        part = self._label_part([(where, as_record(text))])
        _show_notes(part.notes)
        _write(iter(part.lines), output)

    def label_data(
        self,
        world: distributed.World,
        output: OutputFile | None,
        limit: int | None,
        overwrite: bool,
    ) -> Scores:
        """Label the first `limit` records of --data. All processes call this, and share them."""
        records = itertools.islice(_read_records(self.args), limit)
        first = next(records, None)
        if first is None:
            raise UserError(f"{', '.join(self.args.data)} holds no records.")
        if output:
            self._progress = world.on_rank_zero(lambda: self._take_up(output.path, overwrite))
        read = self._read(*first, set())  # a wrong column is refused before the weights are read
        if read:
            console.notice(f"the columns that are read: {read.description}")
        self.head.load()  # before the clock starts

        started = time.perf_counter()
        totals = _Totals(self.head.labels)
        lines = self._lines(itertools.chain([first], records), world, totals)
        if world.rank > 0:  # the first process writes
            collections.deque(lines, maxlen=0)
            return {}
        _write(lines, output)
        if self._progress:
            self._progress.delete()
        _show_notes(totals.notes)
        if self.targets.by_place:
            taken = ", ".join(f"{one} as {name}" for one, name in self.targets.by_place.items())
            console.notice(f"a true label that is a number counts by its place: {taken[:300]}.")

        found = totals.scores()
        if not found:
            return {}
        scores: Scores = {None: {"seconds": time.perf_counter() - started} | found}
        if output:
            metadata = {"model": self.args.model, "data": self.args.data, "count": totals.count}
            output.scores.write(scores, metadata)
        return scores

    # ------------------------------------------------------------ the parts of --data

    def _take_up(self, output: Path, overwrite: bool) -> _Progress:
        """The job's progress file, with what a stopped attempt had finished."""
        job = (self.head.identity, self.head.world.dtype, self.args.load_in_4bit, self.args.data)
        progress = _Progress(output)
        if not progress.take_over(hashlib.sha256(repr(job).encode()).hexdigest()[:16]):
            progress.discard(overwrite)
            return self._take_up(output, overwrite)
        if progress.entries:
            console.say("Going on with a job that was stopped.")
        return progress

    def _lines(
        self, records: Iterator[Located], world: distributed.World, totals: "_Totals"
    ) -> Iterator[Record]:
        """Yield the labelled records in order. In each round, every process takes one part."""
        size = _RECORDS_IN_A_PART
        # Lines that are printed show the progress by themselves.
        with terminal.progress_bar(None if self._progress else 0, "records") as bar:
            while of_all := list(itertools.islice(records, size * world.size)):
                own: _Part | UserError
                try:
                    own = self._label_part(of_all[size * world.rank : size * (world.rank + 1)])
                except UserError as error:
                    own = error
                for part in world.gather(own):
                    if isinstance(part, UserError):
                        raise part
                    totals.add(part)
                    yield from part.lines
                bar.update(len(of_all))

    def _label_part(self, records: list[Located]) -> _Part:
        part = _Part()
        reads = []
        for where, record in records:
            notes: set[str] = set()
            read = self._read(where, record, notes)
            if read:
                reads.append(read)
            part.notes.update(notes)

        examples = self.encoder.encode([one for read in reads for one in read.inputs])
        cut = sum(example.is_cut for example in examples)
        part.notes[f"cut to the model's {self.encoder.max_length:,} tokens"] += cut
        if self._progress and examples:
            logits = self._progress.logits(self.head, examples)
        else:
            logits = self.head.logits(examples)

        scores = self.head.scores(logits)
        start = 0
        for read in reads:
            own = slice(start, start + len(read.inputs))
            start = own.stop
            said = self._judge(read, logits[own], scores[own], part)
            part.lines.append(_with_predictions(read.columns, said))
        return part

    # ------------------------------------------------------------ one record

    def _read(self, where: str, record: Json | BadRecord, notes: set[str]) -> _Read | None:
        """A record's inputs and its right answer. None if it is bad, and is to be skipped."""
        try:
            labelled = self.reader.read(record, notes)
            if len(labelled.inputs) == 2 and self.head.labels.outputs > 1:
                raise BadRecord(
                    f"it is a pair, and {self.args.model} gives classes, not a reward. "
                    "Name one side with --text_column"
                )
            inputs = [self.encoder.render(item, notes) for item in labelled.inputs]
        except BadRecord as bad:
            if not self.args.skip_bad_records:
                raise UserError(
                    f"{where}: {bad}. (--skip_bad_records skips such records.)"
                ) from None
            notes.clear()
            notes.add("skipped as bad")
            return None
        if isinstance(record, Block) and "\n" in record["text"].strip():
            notes.add("a text file of many lines is one text; --line_by_line divides it")
        columns = prompts.stored_columns(record) or cast(dict[str, Json], as_record(record))
        # A column that the model does not read is not lost, since its line keeps it.
        notes -= {note for note in notes if note.startswith("unread key")}
        return _Read(columns, inputs, labelled.description, self._target(labelled, where, notes))

    def _target(self, labelled: Labelled, where: str, notes: set[str]) -> _Target | None:
        """What the model should say. A record whose label the model lacks is still labelled."""
        if labelled.label is None:
            return None
        if self.head.labels.problem_type == PAIRS and not self.args.label_column:
            return None  # a reward has no scale, so a rating is no right answer
        try:
            return self.targets.of(labelled.label)
        except BadRecord as bad:
            self._first_misfit = self._first_misfit or f"{where}: {bad}"
            notes.add(f"labelled, but left out of the scores [first: {self._first_misfit}]")
            return None

    def _judge(self, read: _Read, logits: np.ndarray, scores: np.ndarray, part: _Part) -> Record:
        """What the model says of a record, from its inputs' logits and scores, (inputs, outputs).

        If the record has the right answer, both go to the part's totals.
        """
        labels = self.head.labels
        if not read.inputs:
            return {}
        if len(read.inputs) == 2:
            lead = float(logits[0, 0] - logits[1, 0])
            part.leads.append(lead)
            sides = dict(zip(("chosen", "rejected"), _numbers(scores[:, 0]), strict=True))
            winner = "chosen" if lead > 0 else "rejected" if lead < 0 else "tie"
            return {"predicted_label": winner, "predicted_scores": sides}

        numbers = _numbers(scores[0])
        true = None if read.target is None else np.asarray(read.target)
        said: np.ndarray
        if labels.problem_type == SINGLE_LABEL:
            said = logits[0].argmax()
            line = {"predicted_label": labels.names[said], "predicted_score": numbers[said]}
        elif labels.problem_type == MULTI_LABEL:
            said = logits[0] > 0
            line = {"predicted_label": list(itertools.compress(labels.names, said))}
            true = None if true is None else np.isin(range(labels.outputs), true)
        else:
            said = scores[0, 0]
            line = {"predicted_score": numbers[0]}
        if labels.has_classes:
            line["predicted_scores"] = dict(zip(labels.names, numbers, strict=True))
        if true is not None:
            part.said.append(said)
            part.true.append(true)
        return line


class _Totals:
    """What is kept of all the parts: a few bytes for each record that has a right answer."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.count = 0
        self.notes = collections.Counter[str]()
        self._said: list[np.ndarray] = []
        self._true: list[np.ndarray] = []
        self._leads: list[np.ndarray] = []

    def add(self, part: _Part) -> None:
        self.count += len(part.lines)
        self.notes.update(part.notes)
        if part.true:
            self._said.append(np.stack(part.said))
            self._true.append(np.stack(part.true))
        if part.leads:
            self._leads.append(np.array(part.leads))

    def scores(self) -> dict[str, float]:
        """The task's scores, each with the count of the records that it is over."""
        scores: dict[str, float] = {}
        if self._true:
            task = self.labels if self.labels.has_classes else Labels("regression")
            scores |= _counted(task, np.concatenate(self._said), np.concatenate(self._true))
        if self._leads:
            leads = np.concatenate(self._leads)
            scores |= _counted(Labels(PAIRS), leads, np.zeros_like(leads))
        return scores


def _read_records(args: LabelColumnArguments) -> Iterator[Located]:
    """The records of --data. A file is labelled whole, even if a column divides it into splits."""
    are_files = all(Path(name).expanduser().is_file() for name in args.data)
    if are_files and not (args.dataset_split or args.split_glue):
        args = args.with_values(dataset_split="all")
    for source in data_files.open_sources(args.data, args):
        split = args.dataset_split or prompts.default_split(source)
        read = data_files.choose_split(source.splits, source.name, split)
        yield from prompts.whole_documents(read())


def _counted(task: Labels, said: np.ndarray, true: np.ndarray) -> dict[str, float]:
    scores = classification_scores.scores(task, said, true)
    return {name: Score.over(len(true), value) for name, value in scores.items()}


def _numbers(values: np.ndarray) -> list[float]:
    """float32 values, with only the digits that tell them apart."""
    return [float(str(value)) for value in values]


def _with_predictions(columns: dict[str, Json], said: Record) -> Record:
    """The record and then our keys. If it has one of those, ours all end in _2, or in _3."""
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    suffix = next(one for one in suffixes if not any(key + one in columns for key in _KEYS))
    return columns | {key + suffix: value for key, value in said.items()}


def _write(lines: Iterator[Record], output: OutputFile | None) -> None:
    if output:
        output.write(lines)
        return
    for line in lines:
        print(terminal.printable(completions_file.json_lines([line]).decode()), end="", flush=True)


def _show_notes(notes: collections.Counter[str]) -> None:
    for note, count in notes.items():
        if count:
            console.notice(f"{count:,} × {note}")
