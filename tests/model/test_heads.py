"""Classifiers on packed rows, against stock code on one example at a time."""

import copy
import dataclasses

import classifiers
import emulated_gpu
import fake_gpu
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from packtrain import patches
from packtrain.data.batches import Batcher, to_device
from packtrain.distributed import World
from packtrain.flags.specs import ExecutionSpec
from packtrain.model import heads, packing_check, pooling
from packtrain.training import costs, speedups

WORLD = World()


def fast(model, dropout=False, world=WORLD):
    net = heads.Classifier(copy.deepcopy(model), dropout)
    speedups.pack_attention(net, ExecutionSpec(), world, 256)
    speedups.check_packing(net, world, ExecutionSpec())
    speedups.wrap_layers(net, ExecutionSpec(), world)
    return net


def examples(kind):
    """Two pairs that each share a prompt, and a short one. All end in EOS, as T5 needs."""
    pairs = tiny.examples((5, 14), prefix=11, seed=1) + tiny.examples((7, 2), prefix=6, seed=2)
    texts = [np.r_[ids, 2] for ids, _ in [*pairs, *tiny.examples((1,))]]
    texts[0][3] = texts[1][3] = 1  # RoBERTa's positions skip the pad token
    if kind in classifiers.CAUSAL:
        texts[2][-2:] = 1  # and a causal head reads the last token that is not one
    rows = [classifiers.row(ids, number) for number, ids in enumerate(texts)]
    if kind in ("bert", "electra"):
        for row in rows:
            row["token_type_ids"] = (np.arange(len(row["input_ids"])) > 4).astype(np.int64)
    return rows


def collate(rows, shares=False):
    return Batcher(WORLD, patches.PackingCollator(share_prefixes=shares), 1).collate(rows)


def logits_of(net, batch):
    return net(batch)[batch.example_ids.argsort()]


def loss_of(logits):
    return (logits - torch.arange(logits.numel()).view_as(logits)).square().sum()


@pytest.mark.parametrize("kind", classifiers.KINDS)
def test_logits_and_gradients_are_those_of_stock_code(kind):
    stock = classifiers.model(kind, num_labels=3)
    net = fast(stock)
    assert bool(net.why_not_packed) == (kind in classifiers.UNPACKED), net.why_not_packed
    assert (speedups.why_not_shared(net) is None) == (kind in classifiers.CAUSAL)
    assert net.shares_prefixes == (kind in classifiers.CAUSAL)
    rows = examples(kind)
    expected = classifiers.stock_logits(stock, rows)
    loss_of(expected).backward()

    for shares, checkpointing in [(False, False), (net.shares_prefixes, True)]:
        net.layer_options.checkpointing = checkpointing
        net.zero_grad()
        net.step_weights.begin_step()
        batch = collate(rows, shares)
        assert ("key_index" in batch.inputs) == shares
        logits = logits_of(net, batch)
        loss_of(logits).backward()
        assert tiny.error(logits, expected) < 1e-5
        assert tiny.error(tiny.gradient(net), tiny.gradient(stock)) < 2e-5
    with torch.no_grad():
        assert tiny.error(logits_of(net.eval(), batch), expected) < 1e-5


@pytest.fixture(scope="module")
def llama():
    stock = classifiers.model("llama")
    return stock, fast(stock)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.sampled_from([1, 7, 7]), min_size=1, max_size=9), min_size=1, max_size=5)
)
def test_any_mix_of_pad_tokens_and_prefixes_is_pooled_as_stock_code_does(llama, texts):
    stock, net = llama
    rows = [classifiers.row(ids, number) for number, ids in enumerate(texts)]
    logits = logits_of(net, collate(rows, shares=True))
    assert tiny.error(logits, classifiers.stock_logits(stock, rows)) < 1e-5


def test_a_prefix_is_not_shared_between_other_token_types():
    stock = classifiers.model("gpt2")
    net = fast(stock)
    for boundary, is_shared in [(8, True), (3, False)]:
        rows = examples("gpt2")[:2]
        for row, start in zip(rows, (8, boundary), strict=True):
            row["token_type_ids"] = 5 * (np.arange(len(row["input_ids"])) >= start)
        batch = collate(rows, shares=True)
        assert ("key_index" in batch.inputs) == is_shared
        assert tiny.error(logits_of(net, batch), classifiers.stock_logits(stock, rows)) < 1e-5


def test_a_wrong_pooling_is_found_on_the_tiny_copy(monkeypatch):
    monkeypatch.setattr(pooling, "method", lambda config: "last")
    assert "not exact" in packing_check.how_to_pack(classifiers.model("roberta"), 64)


def test_attention_that_leaks_is_found_on_the_real_model(monkeypatch):
    net = heads.Classifier(classifiers.model("bert"))
    speedups.pack_attention(net, ExecutionSpec(), WORLD, 256)
    run_kernel = patches.run_kernel

    def as_one_example(name, q, k, v, call):
        lengths = patches.Lengths([len(q)], [len(k)])
        return run_kernel(name, q, k, v, dataclasses.replace(call, lengths=lengths))

    monkeypatch.setattr(patches, "run_kernel", as_one_example)
    speedups.check_packing(net, WORLD, ExecutionSpec())
    assert "different" in net.why_not_packed


def test_only_a_reward_model_loses_its_dropout():
    batch = collate(examples("gpt2"))
    for task, is_steady in [("preference", True), ("regression", False)]:
        net = fast(classifiers.model("gpt2", num_labels=1, packtrain_task=task), dropout=None)
        assert torch.equal(net(batch), net(batch)) == is_steady
        assert (speedups.why_not_shared(net) is None) == is_steady


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_the_head_runs_in_float32_under_autocast(kind):
    stock = classifiers.model(kind)
    world = World(dtype=torch.bfloat16)
    net = fast(stock, world=world)
    rows = examples(kind)
    with world.autocast():
        logits = logits_of(net, collate(rows))
    assert not net.why_not_packed
    assert not torch.equal(logits, logits.bfloat16().float())
    assert 1e-5 < tiny.error(logits, classifiers.stock_logits(stock, rows)) < 0.05


def test_the_estimates_have_no_logits_over_the_vocabulary():
    net = heads.Classifier(classifiers.model("llama"))
    memory = costs.Memory.of(net, costs.Size.of(net), WORLD, "adamw", offload=False)
    assert memory.working == 0
    assert costs.Flops.of(net.model).per_target == 0


@pytest.mark.parametrize("kind", ["llama", "roberta", "distilbert"])
def test_the_last_layer_multiplies_only_the_pooled_tokens(kind):
    net = fast(classifiers.model(kind))
    batch = collate(examples(kind))

    def flops(checkpointing):
        net.layer_options.checkpointing = checkpointing
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            net(batch)
        return counter.get_total_flops()

    assert flops(checkpointing=False) < 0.7 * flops(checkpointing=True)  # of two layers


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_filler_runs_where_stock_code_needs_an_end_token(kind):
    stock = classifiers.model(kind)
    expected = classifiers.stock_logits(stock, [classifiers.row([0, 0, 2])])
    assert tiny.error(fast(stock)(collate([classifiers.row([0, 0])])), expected) < 1e-5


def test_compiled_layers_give_the_same_gradients():
    stock = classifiers.model("bert")
    rows = examples("bert")
    loss_of(classifiers.stock_logits(stock, rows)).backward()
    with fake_gpu.pretending(kernels=False) as card:
        net = fast(stock, dropout=True).eval()
        net.compiler.enable()
        loss_of(logits_of(net, collate(rows))).backward()
    assert card.graphs and not net.compiler.failed
    assert tiny.error(tiny.gradient(net), tiny.gradient(stock)) < 2e-5


@pytest.mark.parametrize("kind", ["llama", "roberta", "modernbert:mean"])
def test_a_pass_on_a_gpu_never_waits_for_it(kind):
    stock = classifiers.model(kind)
    rows = examples(kind)
    expected = classifiers.stock_logits(stock, rows)
    with emulated_gpu.h100() as gpu:
        world = World(device=emulated_gpu.GPU, dtype=torch.bfloat16)
        net = fast(emulated_gpu.moved(stock), world=world)
        batch = to_device(collate(rows, net.shares_prefixes), world.device)
        gpu.waits = []
        with world.autocast():
            logits = logits_of(net, batch)
        logits.sum().backward()
        assert not net.why_not_packed and not gpu.waits
        assert tiny.error(logits.cpu(), expected) < 0.05
