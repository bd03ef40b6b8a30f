"""Tokenize raw data once, into a folder of arrays with its splits made and its rows planned.

cache.py names the folder and reads it. It holds:

    tokens       int32, each example's tokens in the order of the input; ~id where unsupervised
    examples     an entry for each example, in the order of the rows
    rows         int64, where in `examples` each row starts, and where the last one ends
    report.json  what was read, cut and dropped, and which rows each split has

Data with images also has the files of image_store.py.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import IO, TypedDict

import numpy as np
from tqdm import tqdm

from packtrain import disk
from packtrain.console import UserError
from packtrain.data import held_out, image_files, image_records, image_rows, image_store, images
from packtrain.data.data_files import Source
from packtrain.data.labelled_examples import Tally, Task
from packtrain.data.outcomes import Example, Outcome, digest
from packtrain.data.records import Located
from packtrain.data.rows import plan_rows
from packtrain.data.span_encoder import unmark
from packtrain.data.tokenization_config import TokenizationConfig
from packtrain.data.workers import tokenize_stream
from packtrain.flags.data import (
    MIN_LENGTH_FLAGS,
    SPLITS,
    DataArguments,
)

VERSION = 1
ARRAYS = ("tokens", "examples", "rows", *image_store.FILES)
_ENTRY_FIELDS = [
    ("start", "<i8"),  # in `tokens`
    ("length", "<i4"),
    ("supervised", "<i4"),  # how many of its tokens are
    ("source", "<i4"),
    ("split", "u1"),  # an index into SPLITS
    ("id", "<i8"),
    ("group", "<u8"),  # a hash of its prompt or document: equal ones stay in one split
    ("is_text", "?"),  # it is a piece of a document
    ("digest", "<u8"),  # a hash of its tokens, to detect damage
    ("members", "<i4"),  # in preference data, how many examples it joins
    ("images", "<i4"),  # how many it has
    ("first_image", "<u8"),  # a hash of it
]
_TRAIN = SPLITS.index("train")
_UNREAD_IMAGES = re.compile(rf"(?i)unread .*'{image_records.LIKELY_COLUMN}'")

NumberedSources = list[tuple[int, Source]]
StoredAnswers = tuple[int, int, list[str]]  # a source, an example's id, and its ground truth
_Notes = dict[str, tuple[int, str]]  # for each note, how often it was made and where first
# A split, a source, its first row, its numbers of rows, examples, tokens and supervised tokens, and
# a digest of them.
_StoredPart = tuple[str, int, int, int, int, int, int, str]


class _ImageReading(TypedDict):
    """What decides the rows of records with images, beside the key.

    It is checked only for such data, since text must not need the model's processor.
    """

    origins: list[str]  # where relative paths start, whatever the working folder
    takes_images: bool  # both the script and the model
    processor: str  # its identity, if any image was read


class Report(TypedDict):
    """What tokenizing found. It is stored, so that a cached run can print it too."""

    notes: _Notes
    columns: dict[str, list[str]]  # for each source, the sets of columns that were read
    kinds: list[str]  # of the examples
    answers: list[StoredAnswers]  # of the examples that may be scored
    longest: int  # the tokens of the longest example, or of the longest row with images
    parts: list[_StoredPart]
    task: Task | None  # of a classifier's data
    images: image_store.Summary | None
    image_reading: _ImageReading | None


# What reading needs too.


def current_image_reading(
    sources: NumberedSources, config: TokenizationConfig, has_images: bool
) -> _ImageReading:
    names = [source.name for _, source in sources]
    origins = [config.args.image_folder] if config.args.image_folder else names
    takes_images = config.images.available
    return _ImageReading(
        origins=[os.path.abspath(os.path.expanduser(name)) for name in origins],
        takes_images=takes_images,
        processor=config.images.processor.identity if has_images and takes_images else "",
    )


def example_digest(tokens: np.ndarray, files: Iterable[image_files.ImageFile]) -> int:
    """A hash of an example's tokens, and of the content of any images."""
    return digest(tokens.tobytes() + "".join(file.digest for file in files).encode())


def image_numbers_of(tokens: np.ndarray, entry: np.void) -> list[int]:
    """The numbers of an entry's images. They follow its tokens and the lengths of its sides."""
    start = entry["start"] + entry["length"] + entry["members"]
    return tokens[start : start + entry["images"]].tolist()


def fingerprints(folder: Path) -> dict[str, str]:
    """A fingerprint of each array. A large one is only sampled, so rows are checked on reading."""
    return {name: disk.fingerprint(folder / name) for name in ARRAYS if (folder / name).is_file()}


def entry_type(config: TokenizationConfig) -> np.dtype:
    """An entry of `examples`. Its numbers are --extra_columns, and perhaps one more.

    That is a pair's chosen length; or in a classifier's data, the label or a pair's margin.
    """
    numbers = len(config.args.extra_columns) + bool(config.preference or config.labelling)
    return np.dtype([*_ENTRY_FIELDS, ("numbers", "<f8", (numbers,))])


# Building.


def build(sources: NumberedSources, config: TokenizationConfig, folder: Path) -> None:
    """Tokenize the sources, make the splits, plan the rows, and write all of it to `folder`."""
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "examples").open("wb") as entries,
        image_store.Writer(folder, copies_files=False) as store,
    ):
        writer = _ExampleWriter(config, tokens, entries, store)
        for number, source in sources:
            writer.add_source(number, source)

    table = np.fromfile(folder / "examples", entry_type(config))
    args = config.args
    if writer.tally:
        table = writer.tally.settle(table)
    if args.split:
        with_images = table["images"] > 0
        table["group"][with_images] = writer.relatives.groups(table["first_image"][with_images])
        held_out.split_off(table, args.shares(), args.seed_of_split)
    table = _apply_limits(table, args, writer.notes)
    if not (args.old_reading or args.only_evaluates):
        table = _drop_copies(table, writer.notes)
    _check_supervised(table, sources, args, writer.notes)
    task = writer.tally.task(table) if writer.tally else None
    planner = _Planner(folder, config, store)
    parts = _write_rows(table, config, folder, task, planner)

    image_reading = None
    if writer.met_images or any(map(_UNREAD_IMAGES.search, writer.notes)):
        image_reading = current_image_reading(sources, config, writer.met_images)
        writer.stamps.write(folder)

    columns = {name: list(found) for name, found in writer.columns.items()}
    report = Report(
        notes=writer.notes,
        columns=columns,
        kinds=list(writer.kinds),
        answers=_scored_answers(table, writer.answers, args),
        longest=planner.longest,
        parts=parts,
        task=task,
        images=planner.summary(),
        image_reading=image_reading,
    )
    stored = {**report, "format_version": VERSION, "checks": fingerprints(folder)}
    (folder / "report.json").write_text(json.dumps(stored))


def _scored_answers(
    table: np.ndarray, answers: dict[int, list[str]], args: DataArguments
) -> list[StoredAnswers]:
    """The ground truths of the held-out examples, or of all if the data is only scored."""
    scored = table if args.only_evaluates else table[table["split"] != _TRAIN]
    stated = scored[np.isin(scored["id"], list(answers))]
    keys = zip(stated["source"].tolist(), stated["id"].tolist(), strict=True)
    return [(source, example_id, answers[example_id]) for source, example_id in keys]


def _add_note(notes: _Notes, note: str, where: str, count: int = 1) -> None:
    if count:
        total, first = notes.get(note, (0, where))
        notes[note] = (total + count, first)


class _ExampleWriter:
    """Writes every example's tokens and entry in the order of the input, and gathers the notes."""

    def __init__(
        self,
        config: TokenizationConfig,
        tokens: IO[bytes],
        entries: IO[bytes],
        store: image_store.Writer,
    ) -> None:
        self.config = config
        self.tokens = tokens
        self.entries = entries
        self.entry_type = entry_type(config)
        self.written = 0  # values in `tokens`
        # Dropped examples keep their ids, so that an id leads back to its record.
        self.ids = itertools.count()
        self.notes: _Notes = {}
        self.columns: dict[str, dict[str, None]] = {}  # by source, as sets that keep their order
        self.kinds: set[str] = set()
        self.answers: dict[int, list[str]] = {}  # by example id
        add_note = functools.partial(_add_note, self.notes)
        self.tally = Tally(config.labelling, add_note) if config.labelling else None
        self.store = store
        self.met_images = False
        self.stamps = image_store.Stamps()
        self.relatives = image_rows.Relatives()

    def add_source(self, number: int, source: Source) -> None:
        self.columns.setdefault(source.name, {})
        for split in source.splits:
            self._add_split(number, source, split)

    def _add_split(self, number: int, source: Source, split: str) -> None:
        """Read one split of a source, until it ends or has given enough examples."""
        args = self.config.args
        remaining = _examples_needed(args, split)
        min_length = args.min_length(split)
        title = f"tokenizing {source.name}"
        bar = tqdm(desc=title, unit=" records", delay=2, leave=False, disable=None)
        with bar, contextlib.closing(_outcomes(source.splits[split](), self.config)) as outcomes:
            for outcome in outcomes:
                bar.update()
                self._stamp_images(outcome)
                if outcome.error:
                    self._skip(outcome)
                    continue
                self._note(outcome, source)
                for example in outcome.examples:
                    example_id = next(self.ids)
                    if not len(example.tokens):
                        continue
                    self._write(example, example_id, outcome, number, split)
                    if len(example.tokens) >= min_length:
                        remaining -= 1
                if remaining <= 0:
                    break

    def _stamp_images(self, outcome: Outcome) -> None:
        """Note the record's image files, even if it is dropped: with others, it might not be."""
        if outcome.image_files or outcome.bad_image:
            self.met_images = True
        if outcome.bad_image:
            self.stamps.note(outcome.bad_image, "")
        for file in outcome.image_files.values():
            if file.path:
                self.stamps.note(file.path, file.digest)

    def _skip(self, outcome: Outcome) -> None:
        """Count a bad record, or stop at it if the flags don't allow any."""
        problem = f"{outcome.where}: {outcome.error}"
        if not self.config.args.skip_bad_records:
            raise UserError(f"{problem}. (--skip_bad_records skips such records.)")
        _add_note(self.notes, "skipped as bad", problem)
        next(self.ids)

    def _note(self, outcome: Outcome, source: Source) -> None:
        columns_read, _, _ = outcome.columns.partition(" (not ")  # the notes name the unread ones
        self.columns[source.name][columns_read] = None
        for note in sorted(outcome.notes):
            _add_note(self.notes, note, outcome.where, outcome.counts[note] or 1)

    def _write(
        self, example: Example, example_id: int, outcome: Outcome, source: int, split: str
    ) -> None:
        content = example.tokens.tobytes()
        files = [file for image in example.images for file in image.files]
        content_digest = example_digest(example.tokens, files)
        file_hashes = [digest(file.digest.encode()) for file in files]
        if files:
            self.relatives.join(file_hashes)
        numbers = list(outcome.numbers.values())
        if self.config.preference:
            numbers.append(example.chosen_length)
        if self.tally:
            numbers.append(self.tally.add(outcome))
        entry = (
            self.written,
            len(example.tokens),
            np.count_nonzero(example.tokens >= 0),
            source,
            SPLITS.index(split),
            example_id,
            example.group or content_digest,
            example.kind == "text" and bool(example.group) and not self.tally,
            content_digest,
            len(example.members),
            len(example.images),
            file_hashes[0] if files else 0,
            numbers,
        )
        self.entries.write(np.array(entry, self.entry_type).tobytes())
        image_numbers = [self.store.add(image) for image in example.images]
        after_tokens = np.array(example.members + image_numbers + example.token_types, np.int32)
        self.tokens.write(content + after_tokens.tobytes())
        self.written += len(example.tokens) + len(after_tokens)
        self.kinds.add(example.kind)
        if outcome.answers and example is outcome.examples[-1]:
            self.answers[example_id] = outcome.answers


def _examples_needed(args: DataArguments, split: str) -> float:
    """How many examples of a source's split must be read to fill its limit."""
    limit = args.max_samples(split) or np.inf
    if split != "train" or not args.split:
        return limit
    # To be the same at any limit, --split needs all the examples. But a stream has no end.
    if not args.streaming:
        return np.inf
    train_share = args.shares()[0]
    return limit / train_share if train_share else limit


def _outcomes(
    records: Iterator[Located], config: TokenizationConfig
) -> Generator[Outcome, None, None]:
    """Each record's outcome, with plain text cut into examples that fit a row. No token is lost."""
    size = config.row_length
    carried = np.empty(0, dtype=np.int32)  # the end of a document that goes on in the next example
    document = 0  # the group of that document: a hash of its first piece
    with contextlib.closing(tokenize_stream(records, config)) as outcomes:
        for outcome in outcomes:
            examples = []
            for example in outcome.examples:
                if example.kind != "text" or config.labelling:
                    examples.append(example)
                    continue
                text = np.concatenate([carried, example.tokens])
                pieces = [text[at : at + size] for at in range(0, len(text), size)] or [text]
                carried = pieces.pop() if example.continues else text[:0]
                if len(text) < 2 and not example.continues:
                    outcome.count("dropped: empty")
                    pieces = [text[:0]]
                if pieces and not document and not config.args.old_reading:
                    document = digest(pieces[0].tobytes())
                examples += [Example(piece, "text", document) for piece in pieces]
                if not example.continues:
                    document = 0
            outcome.examples = examples
            yield outcome


def _drop_copies(table: np.ndarray, notes: _Notes) -> np.ndarray:
    """Keep the training examples that are not held out too."""
    copies = held_out.find_copies(table)
    if not copies.any():
        return table
    if copies.sum() == (table["split"] == _TRAIN).sum():
        raise UserError(
            "Every training example is in the validation or test data too, so none would be "
            "left. Give other data there, or use --split."
        )
    first = f"example {table['id'][copies][0]}"
    _add_note(notes, "dropped: a copy of a held-out example", first, int(copies.sum()))
    return table[~copies]


def _apply_limits(table: np.ndarray, args: DataArguments, notes: _Notes) -> np.ndarray:
    """Keep the examples that are long enough, up to the limit for each source and split."""
    keep = np.ones(len(table), dtype=bool)
    for source, split in itertools.product(np.unique(table["source"]), SPLITS):
        here = (table["source"] == source) & (table["split"] == SPLITS.index(split))
        min_length = args.min_length(split)
        short = here & (table["length"] < min_length)
        keep[short] = False
        note = f"dropped: shorter than --{MIN_LENGTH_FLAGS[split]} {min_length}"
        _add_note(notes, note, split, int(short.sum()))
        limit = args.max_samples(split)
        if limit:
            keep[np.flatnonzero(here & ~short)[limit:]] = False
    return table[keep]


def _check_supervised(
    table: np.ndarray, sources: NumberedSources, args: DataArguments, notes: _Notes
) -> None:
    """Refuse data that has no examples at all, or training data with nothing to train on."""
    train_share = args.shares()[0]
    is_for_training = train_share and any("train" in source.splits for _, source in sources)
    trainable = (table["split"] == _TRAIN) & (table["supervised"] > 0)
    if len(table) and (trainable.any() or not is_for_training):
        return
    names = ", ".join(source.name for _, source in sources)
    reasons = [f"{note} ({count:,}, first: {where})" for note, (count, where) in notes.items()]
    why = "; ".join(reasons) or "There are no records"
    missing = "example" if args.schema == "labelled" else "supervised token"
    raise UserError(f"{names}: no {missing} to train on. {why}.")


class _Planner:
    """Assigns entries to rows. Those with images have rows of their own."""

    def __init__(self, folder: Path, config: TokenizationConfig, store: image_store.Writer) -> None:
        self.config = config
        self.store = store
        self.tokens = np.memmap(folder / "tokens", np.int32, "r").view(np.ndarray)
        self.longest = 0  # as in Report
        self.image_numbers: set[int] = set()  # of the images in any row

    def plan(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The order of the entries, and how many each row then has."""
        of_text = np.flatnonzero(entries["images"] == 0)
        row_of_text = self._text_rows(entries["length"][of_text])
        orders = [of_text[np.argsort(row_of_text, kind="stable")]]
        of_images = np.flatnonzero(entries["images"])
        orders += [of_images[row] for row in self._image_rows(entries[of_images])]
        image_row_sizes = np.array([len(row) for row in orders[1:]], np.int64)
        return np.concatenate(orders), np.concatenate([np.bincount(row_of_text), image_row_sizes])

    def _text_rows(self, lengths: np.ndarray) -> np.ndarray:
        """The row of each entry with these lengths."""
        self.longest = int(lengths.max(initial=self.longest))
        if (
            self.config.labelling
        ):  # rows of a file that is sorted by label would each have one class
            return np.arange(len(lengths))
        # An example that is longer than a row has one to itself.
        return plan_rows(lengths.clip(max=self.config.row_length), self.config.row_length)

    def _image_rows(self, entries: np.ndarray) -> list[list[int]]:
        """The entries of each row."""
        config = self.config
        rows, longest = image_rows.plan_image_rows(
            entries["first_image"],
            lambda index: self._examples(entries[index]),
            row_length=config.row_length,
            longest_row=config.max_seq_length,
            max_group=config.args.max_image_group,
        )
        self.longest = max(self.longest, longest)
        return rows

    def _examples(self, entry: np.void) -> list[np.ndarray]:
        """The ids of an entry's examples. An image's number stands in for its key."""
        end = entry["start"] + entry["length"]
        ids, _ = unmark(self.tokens[entry["start"] : end])
        numbers = image_numbers_of(self.tokens, entry)
        self.image_numbers.update(numbers)
        of_tokens = np.repeat(numbers, [self.store.tokens[number] for number in numbers])
        ids[ids == self.config.images.processor.image_token_id] = images.FIRST_ID + of_tokens
        lengths = np.abs(self.tokens[end : end + entry["members"]])
        return np.split(ids, np.cumsum(lengths)[:-1])

    def summary(self) -> image_store.Summary | None:
        """Describe the images of all the rows so far."""
        if not self.image_numbers:
            return None
        return self.store.summary(self.image_numbers, self.config.images.processor.identity)


def _write_rows(
    table: np.ndarray,
    config: TokenizationConfig,
    folder: Path,
    task: Task | None,
    planner: _Planner,
) -> list[_StoredPart]:
    """Pack each part's examples into rows, and write `examples` again in that order, and `rows`."""
    # Only with --data_weights are the sources kept apart, and then only in the training rows.
    kept_apart = (table["split"] == _TRAIN) & bool(config.args.data_weights)
    keys = table["split"].astype(np.int64) << 32 | np.where(kept_apart, table["source"], 0)

    meaning = [repr([task["names"], task["sets"]])] if task else []  # of the labels' numbers
    parts: list[_StoredPart] = []
    edges = [np.zeros(1, dtype=np.int64)]
    first_row = 0
    first_entry = 0
    with (folder / "examples").open("wb") as file:
        for key in np.unique(keys).tolist():
            entries = table[keys == key]
            order, row_sizes = planner.plan(entries)
            entries = entries[order]
            entries.tofile(file)
            row_ends = np.cumsum(row_sizes)
            edges.append(first_entry + row_ends)

            split, source = divmod(key, 1 << 32)
            sizes = _count(entries)
            processor = [config.images.processor.identity] if entries["images"].any() else []
            names = config.args.extra_columns + meaning + processor
            content = _content_digest(entries, row_ends, names)
            parts.append((SPLITS[split], source, first_row, len(row_ends), *sizes, content))
            first_row += len(row_ends)
            first_entry += len(entries)
    np.concatenate(edges).tofile(folder / "rows")
    return parts


def _count(entries: np.ndarray) -> tuple[int, int, int]:
    """The numbers of examples, tokens and supervised tokens."""
    examples = entries["members"].clip(min=1).sum()
    return int(examples), int(entries["length"].sum()), int(entries["supervised"].sum())


def _content_digest(entries: np.ndarray, row_ends: np.ndarray, extra_columns: list[str]) -> str:
    """A hash of a part's rows. Checkpoints store it, so what goes into it must never change."""
    content = hashlib.sha256()
    for column in (row_ends, entries["digest"], entries["id"], entries["source"]):
        content.update(column.tobytes())
    content.update(" ".join(extra_columns).encode())
    content.update(entries["numbers"].tobytes())
    return content.hexdigest()
