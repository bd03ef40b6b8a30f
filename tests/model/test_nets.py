"""What a fork can count on: a Batch knows its examples, and a Net's own parameters are trained."""

import jobs
import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tempered_fork import Tempered
from torch import nn

from packtrain import cli, console, distributed, patches, train
from packtrain.data import batches
from packtrain.flags.specs import ExecutionSpec
from packtrain.model import losses
from packtrain.parallel import fsdp
from packtrain.training import optimization, planning, speedups

EXECUTION = ExecutionSpec()
WORLD = distributed.World()
EXAMPLE = st.builds(
    lambda n, rest: [7] * n + rest,
    st.integers(0, 9),
    st.lists(st.integers(0, 2), min_size=2, max_size=5),
)


@given(
    st.lists(st.lists(EXAMPLE, min_size=1, max_size=3), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_each_target_knows_its_example_and_position(groups, separate, share):
    examples = [ids for group in groups for ids in group]
    rows = []
    for group in groups:
        numbers = np.arange(len(group)) + sum(len(row["seq_lengths"]) for row in rows)
        row = tiny.row([(np.array(ids), np.where(np.array(ids) == 2, -100, ids)) for ids in group])
        rows.append(row | {"example_ids": numbers, "source_ids": numbers % 2, "score": numbers / 4})
    batch = batches.Batcher(WORLD, patches.PackingCollator(separate, share), size=3).collate(rows)

    found = zip(
        batch.example_ids[batch.examples].tolist(),
        batch.positions.tolist(),
        batch.targets.tolist(),
        strict=True,
    )
    first = set(range(len(examples))) if separate else {int(row["example_ids"][0]) for row in rows}
    expected = [
        (n, i, token)
        for n, ids in enumerate(examples)
        for i, token in enumerate(ids)
        if i or n not in first
    ]
    assert sorted(found) == [target for target in expected if target[2] != 2]
    assert torch.equal(batch.columns["score"], batch.example_ids / 4)
    assert torch.equal(batch.source_ids, batch.example_ids % 2)
    if separate:
        assert torch.equal(batch.inputs["position_ids"][0, batch.at] + 1, batch.positions)
    if batch.distinct is not None:
        assert all(
            torch.equal(x[batch.distinct][batch.copies], x) for x in (batch.at, batch.targets)
        )


def packed(family, make=losses.CausalLoss):
    net = make(tiny.model(family), train.token_loss)
    speedups.pack_attention(net, EXECUTION, WORLD, 256)
    return net, speedups.causal_batcher(
        net, WORLD, EXECUTION, block_diag_attn=True, share_prefixes=True
    )


@pytest.mark.parametrize("family", ["gemma2", "phi", "bloom"])
def test_any_function_of_an_examples_log_probability_is_exact(family):
    (net, batcher) = packed(family)
    stock = tiny.model(family)
    pairs = tiny.examples(prefix=8)
    expected = torch.stack(
        [-tiny.stock_loss(stock, [pair]) * (pair[1][1:] != -100).sum() for pair in pairs]
    )
    got = torch.zeros(len(pairs))
    for batch in batcher([tiny.row(pairs)]).batches:
        got = got.index_add(0, batch.example_ids, net.log_probs(batch))
    for values in (got, expected):
        (values / 50).softmax(0).square().sum().backward()
    assert tiny.error(got, expected) < 1e-5
    assert tiny.error(tiny.gradient(net), tiny.gradient(stock)) < 1e-4


@pytest.mark.parametrize("family", ["llama", "bloom"])  # packed, and on stock code
def test_a_net_gives_its_summed_loss_in_either_mode_and_each_targets_on_request(family):
    net, batcher = packed(family)
    batch = batcher([tiny.row(tiny.examples())]).batches[0]
    total = net(batch)
    each = net.eval().eval_losses(batch)
    assert torch.equal(net(batch), total)
    assert each.shape == batch.targets.shape
    assert tiny.error(each @ batch.weights, total) < 1e-5


def test_a_rows_other_keys_reach_a_forks_collator():
    class Weighing(patches.PackingCollator):
        def __call__(self, rows):
            return super().__call__(rows) | {"own": np.concatenate([row["own"] for row in rows])}

    row = tiny.row(tiny.examples())
    row |= {"own": np.arange(len(row["input_ids"])), "step": 3, "language": ["en"] * 6}
    batch = batches.Batcher(WORLD, Weighing(), size=1).collate([row])
    assert batch.inputs["own"].tolist() == row["own"].tolist() and not batch.columns


@given(st.lists(EXAMPLE, min_size=1, max_size=9), st.booleans(), st.integers(1, 3))
def test_a_scripts_own_examples_keep_their_numbers_through_packing_and_sharing(lists, share, ranks):
    examples = [
        batches.example(ids, ids, number=n, own=100 * n + np.arange(len(ids)))
        for n, ids in enumerate(lists)
    ]
    rows = batches.pack(examples, 20)
    found = []
    assert all(len(row["input_ids"]) <= 20 for row in rows)
    for rank in range(ranks):
        world = distributed.World(rank=rank, size=ranks)
        collator = patches.PackingCollator(True, share)
        batcher = batches.Batcher(world, collator, 1, share, row_length=20)
        for batch in batcher(rows).batches:
            assert torch.equal(
                batch.per_target["own"],
                100 * batch.columns["number"][batch.examples] + batch.positions,
            )
            found += zip(batch.per_target["own"].tolist(), batch.targets.tolist(), strict=True)
    assert sorted(found) == [
        (100 * n + i, token) for n, ids in enumerate(lists) for i, token in enumerate(ids) if i
    ]


def test_an_example_whose_numbers_do_not_line_up_is_refused():
    with pytest.raises(ValueError, match="3 tokens and 2 advantages"):
        batches.example([1, 2, 3], [1, 2, 3], advantages=[0.5, 0.5])


@pytest.mark.parametrize(
    ("student", "frozen"), [("llama", "gemma2"), ("llama", "bloom"), ("bloom", "gpt2")]
)
def test_a_frozen_model_gives_stock_log_probabilities_on_the_same_batch(
    student, frozen, chats, tmp_path
):
    folders = [tiny.save(tmp_path / name, name) for name in (student, frozen)]
    args = cli.parse(
        train.Args, ["--model", folders[0], *chats, "--output_dir", str(tmp_path / "run")]
    )
    args.teacher = folders[1]
    pairs = tiny.examples(prefix=8)
    with planning.open_run(args) as setup:
        second = setup.load_frozen("teacher")
        run, batcher = setup.prepare(
            losses.CausalLoss(setup.load_model(), train.token_loss), train.forward_backward
        )
        step = batcher([tiny.row(pairs)])
        stock = tiny.model(frozen).eval()
        assert bool(step.shared) == ("bloom" not in (student, frozen))
        assert run.identity["--teacher"]
        assert run.memory.frozen_bytes
        for batch in step.batches:
            log_probs = second.token_log_probs(batch, 0.7)
            for number, got in enumerate(log_probs.split(batch.examples.bincount().tolist())):
                ids, labels = map(torch.tensor, pairs[batch.example_ids[number]])
                each = -F.cross_entropy(
                    stock(ids[None]).logits[0, :-1] / 0.7, labels[1:], reduction="none"
                )
                assert tiny.error(got, each[labels[1:] != -100]) < 1e-5 and not got.requires_grad


def test_muon_is_torchs_for_the_layers_matrices_and_adamw_for_the_rest():
    args = train.Args(
        model="-", dry_run=True, optim="muon", adam_beta1=0.5, learning_rate=1e-2, weight_decay=0.5
    )
    (net, _) = packed("phi")
    stock = tiny.model("phi")
    start = tiny.model("phi")
    net.weights = net.named_weights()
    named = dict(stock.named_parameters())
    matrices = {name for name, p in named.items() if p.dim() == 2 and ".layers." in name}
    rest = [
        {"params": [p], "weight_decay": 0.5 * (p.dim() > 1)}
        for name, p in named.items()
        if name not in matrices
    ]
    optimizers = [
        optimization.build_optimizer(net, args),
        torch.optim.Muon(
            [named[name] for name in matrices], 1e-2, 0.5, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(rest, 1e-2, betas=(0.5, 0.999)),
    ]
    for _ in range(3):
        for name, weight in named.items():
            weight.grad = torch.randn_like(weight)
            net.weights[name].grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for name, before in start.named_parameters():  # torch orthogonalizes in bf16
        tolerance = 5e-2 if name in matrices else 1e-4
        assert tiny.error(net.weights[name] - before, named[name] - before) < tolerance, name


def test_a_nets_own_parameter_is_placed_and_gets_its_gradient():
    (net, batcher) = packed("llama", Tempered)
    stock = tiny.model()
    pairs = tiny.examples()
    fsdp.shard(net, WORLD, initial=None)
    net(batcher([tiny.row(pairs)]).batches[0]).backward()
    sharpness = torch.full((1,), 0.7, requires_grad=True)
    shift = torch.linspace(0, 1, tiny.VOCAB)
    for ids, labels in pairs:
        logits = stock(torch.tensor(ids)[None]).logits[0, :-1] * sharpness + shift
        F.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum").backward()
    assert tiny.error(net.weights["net.sharpness"].grad, sharpness.grad) < 1e-5
    assert tiny.error(tiny.gradient(net.model), tiny.gradient(stock)) < 1e-5


def test_a_parameter_that_could_not_be_trained_is_refused():
    net, _ = packed("llama")
    fsdp.shard(net, WORLD, initial=None)
    net.late = nn.Parameter(torch.ones(()))
    with pytest.raises(console.UserError, match="late was added after"):
        optimization.parameter_groups(net, 1e-3, 0.0)
    for world, message in [
        (distributed.World(mesh=object()), "the shape"),
        (distributed.World(pipeline=2), "no stage"),
    ]:
        with pytest.raises(console.UserError, match=message):
            fsdp.shard(net, world, initial=None)


@pytest.mark.parametrize("more", [[], ["--use_lora"]], ids=str)
def test_a_nets_own_parameters_are_trained_resumed_and_exported(model_dir, chats, tmp_path, more):
    flags = ["--model", model_dir, *chats, "--split", "8,1,1", "--max_steps", 4, "--save_steps", 2]
    flags += [*more]
    # One micro-batch a step, which `micro_batches` counts.
    flags += ["--learning_rate", 1e-2, "--micro_batch_size", 8]
    metrics = jobs.run(*flags, "--output_dir", tmp_path / "whole", script="tempered_fork")
    with jobs.stopping_after(2), pytest.raises(jobs.Stopped):
        jobs.run(*flags, "--output_dir", tmp_path / "resumed", script="tempered_fork")
    jobs.run(*flags, "--output_dir", tmp_path / "resumed", script="tempered_fork")
    whole = jobs.weights(tmp_path / "whole")
    torch.testing.assert_close(jobs.weights(tmp_path / "resumed"), whole, rtol=0, atol=0)
    assert (
        abs(whole["sharpness"] - 0.7) > 1e-4
        and whole["micro_batches"] == 4
        and whole["shift"][-1] == 1
    )

    last, (validation,), (test,) = (
        jobs.records(tmp_path / "whole", split) for split in (None, "validation", "test")
    )
    logged = (last[-1]["loss"], validation["eval_loss"], test["eval_loss"])
    assert (metrics["loss"], metrics["eval_loss"], metrics["test_loss"]) == logged
