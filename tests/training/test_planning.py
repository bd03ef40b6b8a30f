"""What is chosen for a run: compiling, micro-batches and checkpointing. None changes a result."""

import re
import types

import jobs
import numpy as np
import pytest
import tiny
import torch
import transformers
from exactness import fast
from hypothesis import given
from hypothesis import strategies as st
from out_of_memory import running_out

from packtrain import console, distributed, patches, train
from packtrain.data import batches
from packtrain.model import fused, losses
from packtrain.training import compile_choice, costs, memory_fit

LLAMAS = {  # width, feed-forward width, layers, tied
    "1B": (2048, 8192, 16, True),
    "8B": (4096, 14336, 32, False),
}


class CountedRows:
    """A split of full rows, of which only the size is known."""

    def __init__(self, tokens):
        self.tokens = tokens

    def __len__(self):
        return self.tokens // 2048


def run_on_a_gpu(shape, tokens=10**9, **flags):
    """What planning reads of a run, for a Llama 3 on the meta device. LoRA trains 42M weights."""
    width, inner, depth, tied = LLAMAS[shape]
    config = transformers.LlamaConfig(
        vocab_size=128256, hidden_size=width, intermediate_size=inner, num_hidden_layers=depth,
        num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=tied,
    )  # fmt: skip
    with torch.device("meta"):
        net = losses.CausalLoss(transformers.LlamaForCausalLM(config), train.token_loss)
        if flags.get("use_lora"):
            net.requires_grad_(False)
            net.adapter = torch.nn.Parameter(torch.empty(42_000_000))
    rows = CountedRows(tokens)
    args = train.Args(model="unused", output_dir="unused", **flags)
    world = distributed.World(torch.device("cuda"), torch.bfloat16)
    memory = memory_fit.MemoryPlan(
        args=args,
        world=world,
        net=net,
        batcher=batches.Batcher(world, patches.PackingCollator(), size=1),
        row_length=2048,
        model_size=costs.Size.of(net),
    )
    steps = len(rows) // args.batch_size
    return types.SimpleNamespace(
        args=args,
        net=net,
        world=world,
        memory=memory,
        data=types.SimpleNamespace(splits={"train": rows}),
        steps=steps,
        steps_per_epoch=steps,
    )


@pytest.mark.parametrize(("width", "inner"), [(64, 96), (64, 448), (128, 256)])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("cpu", torch.float32), ("cpu", torch.bfloat16), ("cuda", torch.bfloat16)]
)
def test_the_estimate_is_close_to_the_bytes_that_layers_keep_for_the_backward_pass(
    width, inner, kind, dtype, monkeypatch
):
    monkeypatch.setattr(fused, "_in_place", lambda x: kind == "cpu")
    model = tiny.model(hidden_size=width, intermediate_size=inner)
    net, batcher = fast(model, distributed.World(dtype=dtype))

    def kept_bytes(tokens):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        batch = batcher([tiny.row(tiny.examples([tokens // 2] * 2))]).batches[0]
        with batcher.world.autocast(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            net.hidden_states(batch)
        return sum(storage.nbytes() for storage in storages.values())

    world = distributed.World(torch.device(kind), dtype)
    memory = costs.Memory.of(net, costs.Size.of(net), world, "adamw", offload=False)
    measured = kept_bytes(200) - kept_bytes(100)
    assert memory.activations(100, checkpointing=False) == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize(
    ("shape", "gigabytes", "flags", "rows", "checkpointing"),
    [
        ("1B", 84, {"global_batch_size": 32}, 8, False),  # more would not pay
        ("1B", 42, {"global_batch_size": 32}, 4, False),
        ("8B", 84, {"use_lora": True}, 4, False),  # five fit, but take two micro-batches too
        ("8B", 24, {"use_lora": True}, 2, True),
        ("8B", 24, {"use_lora": True, "gradient_checkpointing": False}, 1, False),
        ("8B", 84, {"use_lora": True, "micro_batch_size": 7}, 7, True),
    ],
    ids=str,
)
def test_the_micro_batch_fits_the_gpu_unless_a_flag_says_otherwise(
    monkeypatch, shape, gigabytes, flags, rows, checkpointing
):
    monkeypatch.setattr(costs, "free_memory", lambda _: gigabytes * 1e9)
    run = run_on_a_gpu(shape, **flags)
    run.net.compiler.enabled = True
    run.memory.fit(trial=None)
    assert (run.memory.batcher.size, run.net.layer_options.checkpointing) == (rows, checkpointing)


@pytest.mark.parametrize(
    ("shape", "tokens", "flags", "reason"),
    [
        ("1B", 50_000_000, {}, None),
        ("1B", 2_000_000, {}, "too short"),
        ("8B", 2_000_000, {"use_lora": True}, None),
        ("1B", 2_000_000, {"compile": True}, None),
        ("1B", 50_000_000, {"compile": False}, "--compile is false"),
    ],
    ids=str,
)
def test_a_run_on_cuda_is_compiled_if_it_is_long_enough(monkeypatch, shape, tokens, flags, reason):
    monkeypatch.setattr(costs, "peak_flops", lambda _: 989e12)
    why_not = compile_choice.why_not_compiled(run_on_a_gpu(shape, tokens, **flags))
    if reason:
        assert reason in why_not
    else:
        assert why_not is None


# ---------------------------------------------------------------- micro-batches from lengths

EXAMPLE = st.builds(
    lambda prefix_length, rest: [7] * prefix_length + rest,
    st.integers(0, 12),
    st.lists(st.integers(0, 2), min_size=2, max_size=4),
)


@given(
    st.lists(st.lists(EXAMPLE, min_size=1, max_size=3), min_size=1, max_size=12),
    st.integers(1, 3),
    st.integers(1, 2),
)
def test_grown_micro_batches_hold_each_example_once_within_their_budget(groups, ranks, size):
    rows = [tiny.row([(np.array(ids), np.array(ids)) for ids in group]) for group in groups]
    collator = patches.PackingCollator(share_prefixes=True)
    seen = []
    counts = set()
    for rank in range(ranks):
        world = distributed.World(rank=rank, size=ranks)
        step = batches.Batcher(world, collator, size, grow=True, row_length=48)(rows)
        counts.add(len(step.batches))
        for batch in step.batches:
            if not len(batch.targets):  # a dummy batch
                continue
            ids = batch.inputs["input_ids"][0]
            lengths = batch.inputs["host_lengths"].keys
            shared_tokens = sum(lengths) - len(ids)
            assert len(ids) + shared_tokens / 16 <= size * 48
            unshared = ids[batch.inputs.get("key_index", slice(None))]
            seen += [example.tolist() for example in unshared.split(lengths)]
    assert sorted(seen) == sorted(ids for group in groups for ids in group)
    assert len(counts) == 1
    assert max(counts) <= len(batches.split_across_ranks(rows, ranks, size)[0])


@pytest.mark.parametrize(
    ("prefix", "share", "longest"), [(0, True, 60), (4, True, 60), (30, True, 180), (30, False, 60)]
)
def test_on_a_cpu_a_micro_batch_is_cut_short_unless_that_would_repeat_a_long_prefix(
    prefix, share, longest
):
    pairs = tiny.examples([15] * 24, prefix=prefix)
    rows = batches.pack([tiny.row([pair]) for pair in pairs], 180)
    collator = patches.PackingCollator(True, share)
    world = distributed.World()
    batcher = batches.Batcher(world, collator, size=1, grow=share, row_length=180, enough=60)
    micro_batches = batcher(rows).batches
    sizes = [batch.inputs["input_ids"].numel() for batch in micro_batches]
    assert 0.6 * longest < max(sizes) <= longest
    assert sum(len(batch.example_ids) for batch in micro_batches) == 24


def test_each_example_of_a_step_is_collated_once():
    collated = []

    class Counting(patches.PackingCollator):
        def __call__(self, rows):
            collated.extend(rows)
            return super().__call__(rows)

    rows = [tiny.row([pair]) for pair in tiny.examples([4] * 400, prefix=60)]
    collator = Counting(share_prefixes=True)
    step = batches.Batcher(distributed.World(), collator, size=4, grow=True, row_length=64)(rows)
    assert len(collated) == 400
    assert len(step.batches) <= 17  # by rows, it would be 100


# ---------------------------------------------------------------- running out of memory


@pytest.mark.parametrize(
    ("script", "above", "after", "remedy"),
    [
        ("train", 200, 5, r"in micro-batches of \d row"),
        ("train", 50, 0, "checkpointing"),
        ("train_diffusion", 200, 3, "1 row"),
    ],
)
def test_out_of_memory_redoes_the_step_and_leaves_the_same_weights(
    model_dir, chats, tmp_path, monkeypatch, capsys, script, above, after, remedy
):
    flags = ["--model", model_dir, *chats, "--max_steps", 4, "--global_batch_size", 5]
    flags += ["--optim", "sgd", "--learning_rate", 0.1]
    if script == "train_diffusion":
        flags += ["--max_target_length", 16]
    jobs.run(*flags, "--output_dir", tmp_path / "roomy", script=script)
    running_out(monkeypatch, above, after)
    jobs.run(*flags, "--output_dir", tmp_path / "tight", script=script)
    assert re.search(f"out of memory in step .*{remedy}", capsys.readouterr().err)
    jobs.assert_same_run(tmp_path / "tight", tmp_path / "roomy")
    torch.testing.assert_close(
        jobs.weights(tmp_path / "tight"), jobs.weights(tmp_path / "roomy"), rtol=0, atol=1e-6
    )


def test_out_of_memory_overrides_no_flag(model_dir, chats, tmp_path, monkeypatch):
    running_out(monkeypatch, above=200)
    flags = ["--model", model_dir, *chats, "--global_batch_size", 8, "--micro_batch_size", 4]
    flags += ["--output_dir", tmp_path / "run"]
    with pytest.raises(console.UserError, match="Out of memory"):
        jobs.run(*flags, "--gradient_checkpointing", "false")


# ---------------------------------------------------------------- several processes

FORK = "tempered_fork"
ROW = 160 * 10**7  # the bytes that a row takes on the fake GPU, far more than the estimate
# For each job, its flags and the fake GPU's options.
LAYOUTS = {
    "fit": ([], {"free": [40 * ROW, 3 * ROW], "token_bytes": 10**7}),
    "checkpoint": ([], {"free": [40 * ROW, ROW / 2], "token_bytes": 10**7}),
    "compiled": (["--compile", "--gradient_checkpointing", "--share_prefixes", "false"], {}),
    "pipeline": (
        ["--compile", "--pipeline_parallel", 2, "--share_prefixes", "false"],
        {"free": [40 * ROW] * 2, "token_bytes": 10**7},
    ),
}


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory, chats):
    """Qwen3's layers differ only in their window, so one that ran the other's graph would show."""
    folder = tmp_path_factory.mktemp("planned")
    model = tiny.save(folder / "model", "qwen3")
    flags = ["--model", model, *chats, "--max_steps", 3, "--learning_rate", 1e-3]
    jobs.run(*flags, "--output_dir", folder / "alone")
    jobs.run(*flags, "--output_dir", folder / "fork alone", script=FORK)
    plans = {}
    for name, (own_flags, gpu) in LAYOUTS.items():
        plans[name] = {"flags": [*flags, *own_flags, "--output_dir", folder / name], "card": gpu}
    plans["fork"] = {"flags": [*flags, "--output_dir", folder / "fork"], "script": FORK}
    return folder, jobs.launch(folder, plans, 2)


@pytest.mark.distributed
@pytest.mark.parametrize("name", LAYOUTS)
def test_several_processes_plan_alike_and_train_as_one(two_processes, name):
    folder, reports = two_processes
    first, second = reports[name]
    assert first["trials"] == second["trials"]
    assert not first["breaks"]
    jobs.assert_same_run(folder / name, folder / "alone")
    assert second["layers"] == {"compiled": 2, "pipeline": 1}.get(name, 0)
    assert second["graphs"] == second["layers"] + ("--compile" in LAYOUTS[name][0])


@pytest.mark.distributed
def test_several_processes_try_the_worst_micro_batch_up_to_what_the_smallest_gpu_holds(
    two_processes,
):
    _, reports = two_processes
    assert reports["fit"][0]["trials"] == [[160, False], [320, False]]
    trials = reports["checkpoint"][0]["trials"]  # the tokens of each, and whether it checkpointed
    assert trials == [[160, False], [160, True], [320, True], [640, True]]


@pytest.mark.distributed
def test_a_nets_own_parameters_are_sharded_with_the_model(two_processes):
    folder, _ = two_processes
    jobs.assert_same_run(folder / "fork", folder / "fork alone")
    got, expected = (jobs.weights(folder / name)["sharpness"] for name in ("fork", "fork alone"))
    assert abs(got - expected) < 1e-6
    assert abs(got - 0.7) > 1e-4


@pytest.mark.parametrize(
    ("family", "flags"),
    [("roberta", ["--freeze_model"]), ("llama", ["--trainable_modules", "timestep_embed"])],
)
def test_the_first_check_of_the_memory_knows_the_modules_that_a_method_adds(
    family, flags, chats, tmp_path, monkeypatch
):
    monkeypatch.setattr(costs, "free_memory", lambda _: 80e9)
    model = tiny.save(tmp_path / "model", family)
    flags = [*flags, "--model", model, *chats, "--max_target_length", 8, "--max_steps", 1]
    scores = jobs.run(*flags, "--output_dir", tmp_path / "run", script="train_diffusion")
    assert scores["step"] == 1
