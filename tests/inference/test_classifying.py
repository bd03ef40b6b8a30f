"""Many examples scored packed, against stock code on one at a time."""

import functools

import classifiers
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import console
from packtrain.data.labelled_texts import Encoded
from packtrain.flags.specs import ModelSource
from packtrain.inference import classifying
from packtrain.model import heads, products


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def open_kind(kind):
        stock = classifiers.model(kind, num_labels=3)
        return stock, classifiers.save(tmp_path_factory.mktemp(kind), stock)

    return open_kind


@functools.cache
def loaded(folder):
    return classifying.TrainedHead(ModelSource(name=folder))


def example(ids, token_types=None):
    return Encoded(np.array(ids), token_types, len(ids))


def assert_as_stock(logits, stock, examples):
    with torch.no_grad():
        expected = classifiers.stock_logits(stock, [one.row for one in examples])
    assert logits == pytest.approx(expected.numpy(), abs=2e-5)


@pytest.fixture
def computed(monkeypatch):
    """For each micro-batch: its examples, and the tokens that were computed."""
    sizes = []
    forward = heads.Classifier.forward

    def watched(net, batch):
        sizes.append((len(batch.example_ids), batch.inputs["input_ids"].numel()))
        return forward(net, batch)

    monkeypatch.setattr(heads.Classifier, "forward", watched)
    return sizes


@pytest.mark.parametrize("kind", ["llama", "bert", "deberta-v2"])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(6, 8), min_size=1, max_size=9), min_size=1, max_size=12))
def test_logits_are_stock_codes_in_the_order_given(opened, kind, texts):
    stock, folder = opened(kind)
    examples = [example(ids) for ids in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "enough_tokens", lambda layers: 12)  # for several micro-batches
        assert_as_stock(loaded(folder).logits(examples), stock, examples)


def test_texts_that_differ_only_in_their_token_types_are_not_taken_for_one(opened):
    stock, folder = opened("bert")
    examples = [example([7, 8, 9], np.array(types)) for types in ([0, 0, 1], [0, 1, 1])]
    assert_as_stock(loaded(folder).logits(examples), stock, examples)


def test_a_prompt_is_computed_once_and_equal_examples_tie(opened, computed, monkeypatch):
    monkeypatch.setattr(classifying.batches, "default_tokens", lambda _: 50)  # less than a prompt
    prompts = [[10] * 100, [11] * 90]
    examples = [example([*prompt, last, 20]) for last in (7, 8, 9, 7) for prompt in prompts]
    stock, folder = opened("llama")
    logits = loaded(folder).logits(examples)
    assert sum(tokens for _, tokens in computed) == 100 + 90 + 6 * 2
    assert (logits[:2] == logits[6:]).all()
    assert_as_stock(logits, stock, examples)


def test_batch_size_limits_a_micro_batch(opened, computed):
    head = classifying.TrainedHead(ModelSource(name=opened("llama")[1]), batch_size=2)
    head.logits([example([first, 7]) for first in range(10, 15)])
    assert [count for count, _ in computed] == [2, 2, 1]


def test_micro_batches_shrink_when_the_memory_runs_out(opened, monkeypatch):
    forward = heads.Classifier.forward

    def in_little_memory(net, batch):
        if batch.inputs["input_ids"].numel() > 40:
            raise torch.OutOfMemoryError
        return forward(net, batch)

    monkeypatch.setattr(heads.Classifier, "forward", in_little_memory)
    stock, folder = opened("llama")
    head = classifying.TrainedHead(ModelSource(name=folder))
    examples = [example([first] * 15) for first in range(10, 18)]
    assert_as_stock(head.logits(examples), stock, examples)
    with pytest.raises(console.UserError, match=r"Out of memory .* a text of 41 tokens"):
        head.logits([example([7] * 41)])


def test_a_callers_autocast_and_random_numbers_are_left_alone(opened):
    stock, folder = opened("llama")
    head = classifying.TrainedHead(ModelSource(name=folder))
    state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        logits = head.logits([example([7, 8, 9])])
    assert torch.equal(state, torch.get_rng_state())
    assert_as_stock(logits, stock, [example([7, 8, 9])])


def test_a_score_that_is_not_finite_is_refused(tmp_path):
    broken = classifiers.model("llama", num_labels=1)
    broken.score.weight.data[0, 0] = torch.nan
    with pytest.raises(console.UserError, match="not finite"):
        loaded(classifiers.save(tmp_path, broken)).logits([example([7])])
