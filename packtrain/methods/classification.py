"""What train_classifier.py builds on: micro-batches with their labels, and what the model said.

A record is one example or one pair, and each row of the data is one record. So a step's records
are drawn one by one, and only then packed. Rows that were filled once would keep the file's
neighbours together, and in a file that is sorted by label those are all of one class.
"""

import functools
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from packtrain import console
from packtrain.data import batches
from packtrain.data.batches import Batch, Batcher
from packtrain.data.labels import Labels
from packtrain.data.rows import Row, join, split_groups, split_row
from packtrain.data.sources import Data
from packtrain.distributed import World
from packtrain.flags.data import PREFERENCE
from packtrain.flags.labels import LABEL, TOKEN_TYPES
from packtrain.flags.training import TrainingArguments
from packtrain.methods import classification_scores
from packtrain.training.runs import Run

_PLACE = "classifier/place"  # an example's place in the micro-batch, before the collator sorts it
_REAL = "classifier/real"  # 0 in the filler of a process that has no record
_SCORED_AT_ONCE = 256  # records, for each process


def labels_of(data: Data) -> Labels:
    assert data.labels is not None  # the script's flags ask for labelled data
    return data.labels


def check_best_metric(args: TrainingArguments, labels: Labels) -> None:
    """Refuse, before the first step, a --metric_for_best_model that the task does not have."""
    names = ("loss", *classification_scores.NAMES[labels.problem_type])
    if args.metric_for_best_model not in (None, *names):
        raise console.UserError(
            f"--metric_for_best_model {args.metric_for_best_model}: the scores of "
            f"{labels.problem_type} are {', '.join(names)}."
        )


def records_at_once(run: Run) -> int:
    """How many records an evaluation packs together. A small step would leave rows half empty."""
    return max(run.batch_size, _SCORED_AT_ONCE * run.world.dp_size)


# ---------------------------------------------------------------- what the model said


@dataclass(frozen=True)
class Outcomes:
    """The records of a step or a split, on the host. classification_scores.py has the shapes."""

    labels: Labels
    losses: np.ndarray
    said: np.ndarray
    true: np.ndarray

    def scores(self) -> dict[str, float]:
        loss = float(self.losses.mean(dtype=np.float64))
        return {"loss": loss} | classification_scores.scores(self.labels, self.said, self.true)

    def step_scores(self) -> dict[str, float]:
        """Only the scores that are plain means. The others say little of so few records."""
        scores = self.scores()
        return {name: scores[name] for name in ("accuracy", "margin", "mae") if name in scores}


@dataclass
class Predictions:
    """What the model says on this process. It stays on the device until it is asked for."""

    labels: Labels
    parts: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)

    def add(self, losses: Tensor, logits: Tensor, targets: Tensor) -> None:
        """Add a micro-batch's records. A pair's one logit is the lead of its chosen side."""
        if self.labels.problem_type == "single_label_classification":
            said = logits.argmax(1)
        elif self.labels.problem_type == "multi_label_classification":
            said = logits > 0
        else:
            said = logits[:, 0]
        self.parts.append((losses.detach(), said.detach(), targets))

    def clear(self) -> None:
        self.parts.clear()

    def of_all_ranks(self, world: World) -> Outcomes:
        own = [torch.cat(parts).cpu().numpy() for parts in zip(*self.parts, strict=True)]
        losses, said, true = map(np.concatenate, zip(*world.gather(own), strict=True))
        return Outcomes(self.labels, losses, said, true)


# ---------------------------------------------------------------- micro-batches


@dataclass(kw_only=True)
class LabelledStep(batches.Step[Batch]):
    records: int  # what the loss is a mean over, on all ranks: examples or pairs
    predictions: Predictions


class LabelledBatching:
    """Packs a step's records, and adds to batch.columns what the loss needs.

    For pairs, `chosen` and `rejected` (P,) index the micro-batch's examples, and line up.
    Otherwise `labelled` (n,) indexes them, and `targets` has the labels of those.
    """

    def __init__(self, data: Data) -> None:
        self.data = data
        self.labels = labels_of(data)
        self.has_pairs = self.labels.problem_type == "preference"

    def make_step(self, batcher: Batcher, rows: list[Row], step_number: int) -> LabelledStep:
        real = [row | {_REAL: np.ones(len(row["seq_lengths"]))} for row in rows]
        # One long row for each process, which the batcher cuts between records.
        shares = batches.rank_shares(real, batcher.world.dp_size)
        long_rows = [join(share) for share in shares if share]
        plain = batcher(long_rows, functools.partial(self._collate, batcher), _records)
        return LabelledStep(
            batches=plain.batches,
            targets=plain.targets,
            tokens=plain.tokens,
            size=plain.size,
            records=len(rows),
            predictions=Predictions(self.labels),
        )

    def _collate(self, batcher: Batcher, rows: list[Row]) -> Batch:
        whole = join(rows)
        batch = batcher.collate([whole | {_PLACE: np.arange(len(whole["seq_lengths"]))}])
        # The collator sorts examples by prefix. sorted_place[i] is where the i-th has gone.
        columns = batch.columns
        sorted_place = columns.pop(_PLACE).argsort()
        real = sorted_place[columns.pop(_REAL)[sorted_place] == 1]
        if self.has_pairs:
            columns["chosen"] = real[columns[PREFERENCE][real] == 1]
            columns["rejected"] = real[columns[PREFERENCE][real] == -1]
        else:
            columns["labelled"] = real
            columns["targets"] = torch.tensor(self.data.targets(columns[LABEL][real].numpy()))
        return batch

    def worst_rows(self, count: int) -> list[Row]:
        """Records that are as long as any can be, and share nothing."""
        record = next(iter(self.data.splits.values()))[0]
        sides = split_row(record)
        length = max(self.data.max_seq_length, self.data.longest_record) // len(sides)
        random = np.random.RandomState(0)
        rows = []
        for number in range(count):
            longest = []
            for side in sides:
                ids = random.choice(side["input_ids"], length)
                own = batches.example(ids, ids, example_ids=number)
                if TOKEN_TYPES in side:
                    own[TOKEN_TYPES] = np.zeros_like(ids)
                longest.append(side | own)
            rows.append(join(longest))
        return rows

    def describe(self, args: TrainingArguments) -> dict[str, str]:
        """The start-up summary's lines on a step."""
        lines = {"batching": ""}  # it would count rows
        if "train" in self.data.splits:
            rows = batches.rows_of_step(self.data.splits["train"], 1, args.batch_size, args.seed)
            records = console.counted(len(rows), "pair" if self.has_pairs else "example")
            lines["a step"] = f"{records}; the first has {batches.count_tokens(rows):,} tokens"
        return lines


def _records(rows: list[Row]) -> list[Row]:
    return [record for row in rows for record in split_groups(row)]
