"""The scores that suit a classifier's task, from what it said and what was right.

For N examples, `said` and `true` are class indices (N,), numbers (N,), or with several labels
matrices of 0 and 1 (N, labels). For N pairs, `said` is the chosen side's lead over the rejected.
"""

import math
from dataclasses import dataclass

import numpy as np

from packtrain.data.labels import Labels

NAMES = {
    "single_label_classification": ("accuracy", "macro_f1"),
    "multi_label_classification": ("accuracy", "macro_f1", "micro_f1"),
    "regression": ("mae", "rmse", "pearson", "spearman"),
    "preference": ("accuracy", "margin"),
}


@dataclass(frozen=True)
class ClassCounts:
    """For each class, (classes,): how many examples have it, were given it, and both."""

    true: np.ndarray
    said: np.ndarray
    right: np.ndarray

    @classmethod
    def of(cls, said: np.ndarray, true: np.ndarray, classes: int) -> "ClassCounts":
        if true.ndim == 2:
            return cls(
                np.count_nonzero(true, axis=0),
                np.count_nonzero(said, axis=0),
                np.count_nonzero(said * true, axis=0),
            )
        return cls(
            np.bincount(true, minlength=classes),
            np.bincount(said, minlength=classes),
            np.bincount(true[said == true], minlength=classes),
        )

    @property
    def precision(self) -> np.ndarray:
        return self.right / self.said.clip(min=1)

    @property
    def recall(self) -> np.ndarray:
        return self.right / self.true.clip(min=1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.right / (self.true + self.said).clip(min=1)

    @property
    def macro_f1(self) -> float:
        """The mean over the classes that some example has, or was given."""
        occurs = self.true + self.said > 0
        return float(self.f1[occurs].mean()) if occurs.any() else math.nan

    @property
    def micro_f1(self) -> float:
        total = self.true.sum() + self.said.sum()
        return float(2 * self.right.sum() / total) if total else math.nan


def scores(labels: Labels, said: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """The scores that NAMES lists for the task. One that is undefined is NaN."""
    if labels.problem_type == "preference":
        return {"accuracy": float((said > 0).mean()), "margin": float(said.mean())}
    if labels.problem_type == "regression":
        errors = said.astype(np.float64) - true
        return {
            "mae": float(np.abs(errors).mean()),
            "rmse": math.sqrt(np.square(errors).mean()),
            "pearson": _correlation(said, true),
            "spearman": _correlation(_ranks(said), _ranks(true)),
        }

    counts = ClassCounts.of(said, true, labels.outputs)
    # With several labels, an example is right only if all of them are.
    is_right = (said == true).reshape(len(true), -1).all(1)
    found = {"accuracy": float(is_right.mean()), "macro_f1": counts.macro_f1}
    if labels.problem_type == "multi_label_classification":
        found["micro_f1"] = counts.micro_f1
    return found


def confusion_matrix(said: np.ndarray, true: np.ndarray, classes: int) -> np.ndarray:
    """How many examples of each class (a row) were given each class (a column)."""
    cells = np.bincount(true * classes + said, minlength=classes * classes)
    return cells.reshape(classes, classes)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    if not (np.ptp(first) > 0 and np.ptp(second) > 0):
        return math.nan
    return float(np.corrcoef(first, second)[0, 1])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[which]
