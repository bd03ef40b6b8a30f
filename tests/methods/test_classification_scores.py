"""A classifier's scores equal scikit-learn's and SciPy's."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from packtrain.data.labels import Labels
from packtrain.methods import classification_scores
from packtrain.methods.classification_scores import ClassCounts, confusion_matrix

NAMES = ("a", "b", "c", "d")


def scored(problem_type, said, true, names=NAMES):
    scores = classification_scores.scores(Labels(problem_type, names), said, true)
    assert tuple(scores) == classification_scores.NAMES[problem_type]
    return scores


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_classes(pairs):
    said, true = np.array(pairs).T
    expected = {
        "accuracy": np.mean(said == true),
        "macro_f1": metrics.f1_score(true, said, average="macro", zero_division=0),
    }
    assert scored("single_label_classification", said, true) == pytest.approx(expected)


def test_each_class():
    said, true = np.random.RandomState(0).randint(3, size=(2, 40))
    counts = ClassCounts.of(said, true, 4)
    expected = metrics.precision_recall_fscore_support(true, said, labels=range(4), zero_division=0)
    assert np.allclose([counts.precision, counts.recall, counts.f1, counts.true], expected)
    matrix = metrics.confusion_matrix(true, said, labels=range(4))
    assert (confusion_matrix(said, true, 4) == matrix).all()


def test_several_labels():
    said, true = np.random.RandomState(0).rand(2, 40, 4) < 0.3
    expected = {
        "accuracy": metrics.accuracy_score(true, said),
        "macro_f1": metrics.f1_score(true, said, average="macro"),
        "micro_f1": metrics.f1_score(true, said, average="micro"),
    }
    scores = scored("multi_label_classification", said, true.astype(np.float32))
    assert scores == pytest.approx(expected)


def test_numbers_with_ties():
    said, true = np.random.RandomState(0).randint(5, size=(2, 40)).astype(np.float32)
    expected = {
        "mae": metrics.mean_absolute_error(true, said),
        "rmse": metrics.root_mean_squared_error(true, said),
        "pearson": stats.pearsonr(true, said)[0],
        "spearman": stats.spearmanr(true, said)[0],
    }
    assert scored("regression", said, true, ()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_constant_has_no_correlation():
    assert math.isnan(scored("regression", np.ones(3), np.arange(3.0), ())["pearson"])


def test_a_tied_pair_is_not_right():
    scores = scored("preference", np.array([2.0, 0.0, -1.0, 3.0]), np.zeros(4), ())
    assert scores == {"accuracy": 0.5, "margin": 1.0}
