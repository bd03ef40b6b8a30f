"""A classifier's scores on a split, and for the final model each class's counts and a picture."""

import io
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np

from packtrain import console
from packtrain.data.batches import Batcher
from packtrain.flags.training import TrainingArguments
from packtrain.methods import classification
from packtrain.methods.classification import Outcomes
from packtrain.methods.classification_scores import ClassCounts, confusion_matrix
from packtrain.training import evaluation, reporting
from packtrain.training.runs import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Run = TypeVar("_Run", bound=Run)
_PRINTED_CLASSES = 20
_NAMED_CLASSES = 40  # a picture of more has neither their names nor the counts
_LONGEST_NAME = 24


class FileNames(NamedTuple):
    counts: str
    picture: str


def file_names(args: TrainingArguments) -> FileNames:
    """The report's files. Those of --eval_only do not replace those of training."""
    prefix = "eval_" if args.eval_only else ""
    return FileNames(f"{prefix}classes.json", f"{prefix}confusion_matrix.png")


class Report(Generic[_Run]):
    """Scores splits with predict(run, split), and keeps what the final report will need.

    All ranks call each method.
    """

    def __init__(self, predict: Callable[[_Run, str], Outcomes]) -> None:
        self._predict = predict
        self._kept: dict[tuple[str, int], Outcomes] = {}  # by split and step

    def score(self, run: _Run, batcher: Batcher, split: str) -> dict[str, float]:
        """For prepare(): the loss and the task's scores over a whole split."""
        steps = (run.step, _final_step(run))
        self._kept = {key: kept for key, kept in self._kept.items() if key[1] in steps}
        self._kept[split, run.step] = outcomes = self._predict(run, split)
        return evaluation.as_eval_scores(outcomes.scores())

    def write(self, run: _Run) -> None:
        """After run.finish(): print each class's counts, and store them with their picture."""
        labels = classification.labels_of(run.data)
        if run.args.dry_run or not labels.has_classes:
            return
        splits = run.args.splits_to_score(run.data.splits)
        if run.trains and splits == ["train"]:
            return
        by_split = {split: self._of_final_model(run, split) for split in splits}
        for split, outcomes in by_split.items():
            console.say(_table("data" if split == "train" else split, outcomes))
        if run.args.output_dir:
            run.world.on_rank_zero(lambda: _store(run, by_split))

    def _of_final_model(self, run: _Run, split: str) -> Outcomes:
        # The test split is scored last, when the net already has the final weights.
        step = _final_step(run) if split == "validation" else run.step
        return self._kept.get((split, step)) or self._predict(run, split)


def _final_step(run: Run) -> int:
    best = run.checkpoints.best
    return best.step if best else run.step


def _counts(outcomes: Outcomes) -> ClassCounts:
    return ClassCounts.of(outcomes.said, outcomes.true, outcomes.labels.outputs)


def _shortened(name: str) -> str:
    line = " ".join(console.harmless(name).split())
    return line if len(line) <= _LONGEST_NAME else f"{line[: _LONGEST_NAME - 1]}…"


def _table(title: str, outcomes: Outcomes) -> str:
    """A line for each class; or if there are many, for those with the most mistakes."""
    counts = _counts(outcomes)
    mistakes = counts.true + counts.said - 2 * counts.right
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_PRINTED_CLASSES])
    names = [_shortened(outcomes.labels.names[index]) for index in shown]
    width = max(map(len, [title, *names]))

    lines = [f"{title:<{width}}  examples  predicted    right  precision  recall     F1"]
    for name, index in zip(names, shown, strict=True):
        lines.append(
            f"{name:<{width}}  {counts.true[index]:>8,}  {counts.said[index]:>9,}  "
            f"{counts.right[index]:>7,}  {counts.precision[index]:>9.3f}  "
            f"{counts.recall[index]:>6.3f}  {counts.f1[index]:>5.3f}"
        )
    if len(shown) < len(mistakes):
        lines.append(f"These are the {len(shown)} of {len(mistakes):,} with the most mistakes.")
    return "\n".join(lines)


# ---------------------------------------------------------------- files


def _store(run: Run, by_split: Mapping[str, Outcomes]) -> None:
    names = file_names(run.args)
    stored = {split: _class_records(outcomes) for split, outcomes in by_split.items()}
    reporting.write_whole(run.folder / names.counts, json.dumps(stored, indent=1))
    try:
        picture = _draw(by_split)
    except console.UserError as error:  # matplotlib is an extra
        console.notice(f"the confusion matrix was not drawn. {error}")
        return
    reporting.write_whole(run.folder / names.picture, picture)
    console.say(f"The confusion matrix is in {run.folder / names.picture}")


def _class_records(outcomes: Outcomes) -> dict[str, dict[str, object]]:
    """Each class's counts and scores, and with one class for each text, what it was taken for."""
    names, counts = outcomes.labels.names, _counts(outcomes)
    columns = {
        "examples": counts.true,
        "predicted": counts.said,
        "right": counts.right,
        "precision": counts.precision,
        "recall": counts.recall,
        "f1": counts.f1,
    }
    records: dict[str, dict[str, object]] = {}
    for index, name in enumerate(names):
        records[name] = {column: values[index].item() for column, values in columns.items()}
    if outcomes.true.ndim == 1:
        matrix = confusion_matrix(outcomes.said, outcomes.true, len(names))
        for name, row in zip(names, matrix, strict=True):
            records[name]["taken_for"] = {names[i]: int(row[i]) for i in np.flatnonzero(row)}
    return records


def _draw(by_split: Mapping[str, Outcomes]) -> bytes:
    """A PNG with a panel for each split."""
    figures = console.require("matplotlib.figure", "plot")  # not pyplot, which looks for a screen
    classes = next(iter(by_split.values())).labels.outputs
    side = min(12.0, 4 + 0.3 * classes)  # inches
    figure = figures.Figure(figsize=(side * len(by_split), side), layout="constrained")
    [panels] = figure.subplots(1, len(by_split), squeeze=False)
    for panel, (split, outcomes) in zip(panels, by_split.items(), strict=True):
        _draw_split(panel, outcomes)
        panel.set_title("data" if split == "train" else split)

    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the font lacks some scripts
        figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def _draw_split(panel: "Axes", outcomes: Outcomes) -> None:
    names = [_shortened(name) for name in outcomes.labels.names]
    if outcomes.true.ndim == 1:
        _draw_matrix(
            panel, confusion_matrix(outcomes.said, outcomes.true, len(names)), names, names
        )
        panel.set(xlabel="predicted", ylabel="true")
        return
    # With several labels, no label is taken for another. Each has a small matrix of its own.
    counts = _counts(outcomes)
    matrix = np.stack([counts.right, counts.true - counts.right, counts.said - counts.right], 1)
    _draw_matrix(panel, matrix, names, ["found", "missed", "wrongly given"])


def _draw_matrix(
    panel: "Axes", matrix: np.ndarray, rows: Sequence[str], columns: Sequence[str]
) -> None:
    """Shade each cell by its share of its row, so that a rare class shows as a common one does."""
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    panel.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    if len(columns) <= _NAMED_CLASSES:
        places = range(len(columns))
        panel.set_xticks(
            places, columns, parse_math=False, rotation=45, ha="right", rotation_mode="anchor"
        )
    if len(rows) > _NAMED_CLASSES:
        return
    panel.set_yticks(range(len(rows)), rows, parse_math=False)
    for row, column in np.argwhere(matrix):
        color = "white" if shares[row, column] > 0.5 else "black"
        panel.text(column, row, f"{matrix[row, column]:,}", ha="center", va="center", color=color)
