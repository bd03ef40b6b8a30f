"""Tiled MLPs, offloaded layer inputs and rows split over processes change no result."""

import dataclasses
import itertools
import json
import re

import fake_gpu
import family_configs
import jobs
import numpy as np
import psutil
import pytest
import tiny
import torch
import transformers
from exactness import ARGS, check, with_prefixes

from packtrain import distributed
from packtrain.console import UserError
from packtrain.model import lm_head, losses
from packtrain.training import costs, speedups

ALL = dict.fromkeys(speedups.MEMORY_OPTIMIZATIONS, True)


def saving(model, flags, compiled=False):
    world, net = distributed.World(), losses.CausalLoss(model, lm_head.cross_entropy)
    speedups.pack_attention(net, ARGS.execution, world, 256)
    if compiled:
        net.compiler.enable()
    speedups.wrap_layers(net, dataclasses.replace(ARGS, **flags).execution, world)
    batcher = speedups.causal_batcher(
        net, world, ARGS.execution, block_diag_attn=True, share_prefixes=True
    )
    batcher.size = 3
    return net, batcher


@pytest.fixture
def host(monkeypatch):
    """Offload into numpy arrays, which torch's count of memory misses. Returns their shapes."""
    shapes = []

    def to_host(x):
        shapes.append(tuple(x.shape))
        return x.detach().numpy().copy()

    monkeypatch.setattr(speedups, "_offload", to_host)
    monkeypatch.setattr(speedups, "_fetch", torch.tensor)
    return shapes


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "phi3", "falcon", "bloom"])
@pytest.mark.parametrize("flags", [{"tiled_mlp": True}, ALL], ids=["tiled", "all"])
def test_tiling_and_offloading_give_stocks_loss_and_gradients(family, flags, host):
    step = check(tiny.model(family), *saving(tiny.model(family), flags), with_prefixes())
    states = [
        (1, batch.inputs["input_ids"].shape[1], 32) for batch in step.batches for _ in range(2)
    ]
    assert [shape for shape in host if shape[2:] == (32,)] == (states if flags == ALL else [])


@pytest.mark.compile
def test_tiles_are_compiled_once_whatever_their_count():
    with fake_gpu.pretending() as gpu:
        net, batcher = saving(tiny.model(num_hidden_layers=3), ALL, compiled=True)
        counts = []
        for lengths in [(40, 50, 9), (70, 80, 90), (33, 20, 10)]:
            net.zero_grad()
            check(tiny.model(num_hidden_layers=3), net, batcher, tiny.examples(lengths))
            counts.append(len(gpu.graphs))
    assert counts[1] == counts[2] and len(gpu.layers) == 1 and not net.compiler.failed
    assert sum("silu" in graph.code for graph in gpu.graphs) == 1


def batch_of(batcher, tokens):
    (batch,) = batcher([tiny.row(tiny.examples([tokens // 4] * 4))]).batches
    return batch


def peak_bytes(net, batch):
    with torch.profiler.profile(profile_memory=True) as profile:
        net(batch).backward()
    events = profile.profiler.kineto_results.events()
    changes = [event for event in events if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in changes]).max()


@pytest.mark.lengthy
def test_the_bytes_that_a_token_keeps_alive_fall_as_the_estimate_says(host):
    """Llama-3.1-8B's proportions at a 64th of its width, with half its layers."""
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 224,
        "num_hidden_layers": 16,
        "num_key_value_heads": 1,
    }
    measured = []
    for count in range(4):
        net, batcher = saving(
            tiny.model(**sizes), dict.fromkeys(speedups.MEMORY_OPTIMIZATIONS[:count], True)
        )
        net(batch_of(batcher, 8)).backward()  # so that the gradients exist
        long, short = (peak_bytes(net, batch_of(batcher, tokens)) for tokens in (1024, 512))
        measured.append((long - short) / 512)
        memory = costs.Memory.of(net, costs.Size.of(net), batcher.world, "adamw", offload=False)
        assert 0.6 < measured[-1] / memory.activations(1, net.layer_options.checkpointing) < 1.1
    assert all(after < 0.95 * before for before, after in itertools.pairwise(measured))


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """What is printed for Llama-3.1-8B with 4-bit LoRA on a GPU of that size, with no weights."""
    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
    }
    transformers.LlamaConfig(
        vocab_size=128256, max_position_embeddings=2**20, **sizes
    ).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    np.full(400_000, 7, np.uint32).tofile(tmp_path / "long.bin")
    monkeypatch.setattr(costs, "free_memory", lambda _: free[0])
    monkeypatch.setattr(costs, "free_host_memory", lambda: free[1])
    monkeypatch.setattr(lm_head, "chunk_rows", lambda *_: 4096)
    free = []

    def plan(tokens, gigabytes, *more, host=1000):
        free[:] = gigabytes * 1e9, host * 1e9
        flags = ["--model", tmp_path, "--data", tmp_path / "long.bin", "--token_dtype", "uint32"]
        flags += ["--use_lora", "--load_in_4bit", "--precision", "bf16", "--compile"]
        flags += ["--cache_dir", tmp_path / "cache"]
        jobs.run(*flags, "--max_seq_length", tokens, *(more or ["--dry_run"]))
        out, err = capsys.readouterr()
        return re.search("layers +(.*)", out)[1].replace(" to fit the memory", ""), err

    return plan


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("tokens", "gigabytes", "savings"),
    [
        (16_000, 24, "checkpointed"),
        (28_000, 24, "checkpointed, MLPs tiled"),
        (80_000, 24, "checkpointed, MLPs tiled, inputs in host memory"),
        (400_000, 80, "checkpointed, MLPs tiled, inputs in host memory"),
    ],
)
def test_the_planner_saves_only_as_much_as_a_row_needs(plan, tokens, gigabytes, savings):
    before = psutil.Process().memory_info().vms
    layers, notes = plan(tokens, gigabytes)
    assert layers == f"compiled, {savings}" and "can't fit" not in notes
    # With the weights' 32 GB reserved, a fork could fail.
    assert psutil.Process().memory_info().vms < before + 8e9


@pytest.mark.lengthy
def test_a_row_that_cannot_fit_is_refused_before_the_weights_are_read(plan, tmp_path):
    with pytest.raises(
        UserError,
        match=r"(?s)row of 200,000 tokens can't fit.*should is [89]\d,\d+.*--context_parallel",
    ):
        plan(200_000, 24, "--output_dir", tmp_path / "run")
    with pytest.raises(UserError, match=r"--tiled_mlp \(to [89]\d,"):
        plan(80_000, 24, "--output_dir", tmp_path / "run", "--tiled_mlp", "false")
    with pytest.raises(UserError, match=r"34\.4 GB of host memory, and 16 are free"):
        plan(80_000, 24, "--output_dir", tmp_path / "run", host=16)


# ---------------------------------------------------------------- context parallel

LORA = ["--use_lora", "--lora_rank", 4]
# name -> (processes, processes to a row, the model, flags for both runs, flags for the split run)
SPLIT = {
    "windows": (2, 2, "qwen3", [], ["--tiled_mlp", "--activation_offloading"]),
    "sinks and a router loss": (2, 2, "gpt_oss", [], ["--sharding", "none"]),
    "chunks": (2, 2, "llama4", LORA, []),
    "three heads": (2, 2, "odd", ["--metrics", "f1", "--generation_max_length", 4], []),
    "pairs": (2, 2, "llama", ["--learning_rate", 1e-3], []),
    "compiled": (
        2,
        2,
        "llama",
        ["--share_prefixes", "false"],
        ["--compile", "--gradient_checkpointing"],
    ),
    "fewer key-value heads than processes": (4, 4, "llama", ["--global_batch_size", 1], []),
    "two rows at a time, in 4 bits": (
        4,
        2,
        "llama",
        [*LORA, "--load_in_4bit", "--global_batch_size", 1],
        [],
    ),
}


@pytest.fixture(scope="module")
def done(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("split")
    records = [
        {"prompt": f"{i} + {i}?", "chosen": f"{2 * i}", "rejected": "no" * (1 + i % 4)}
        for i in range(14)
    ]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    pairs = ["--data", folder / "pairs.jsonl", *chats[2:]]
    for family in ("gpt_oss", "llama4", "lfm2"):
        family_configs.build(family).save_pretrained(folder / family)
        tiny.tokenizer().save_pretrained(folder / family)
    tiny.save(folder / "odd", hidden_size=24, num_attention_heads=3, num_key_value_heads=1)

    def job(name, model, *more):
        if not (folder / model).exists():
            tiny.save(folder / model, model)
        flags = ["--model", folder / model, *(pairs if "pairs" in name else chats)]
        flags += ["--split", "8,2", "--max_steps", 2]
        flags += ["--global_batch_size", 3, "--learning_rate", 3e-3, "--adam_epsilon", 1e-4]
        flags += ["--output_dir", folder / name, *more]
        card = {"card": {}} if "--compile" in more else {}
        return {"flags": flags, "script": "train_dpo" if "pairs" in name else "train", **card}

    plans = {2: {"refused": job("refused", "lfm2", "--context_parallel", 2)}, 4: {}}
    for name, (processes, context, model, both, more) in SPLIT.items():
        alone = job(f"{name} alone", model, *both)
        jobs.run(*alone["flags"], script=alone["script"])
        plans[processes][name] = job(name, model, *both, *more, "--context_parallel", context)
    relay = job("relay", "qwen3", "--save_steps", 1, "--context_parallel", 2)
    plans[2]["relay"] = relay | {"stop": 1}
    results = jobs.launch(folder, plans[2], 2) | jobs.launch(folder, plans[4], 4)
    jobs.run(*job("relay", "qwen3", "--tiled_mlp")["flags"])
    return folder, results


@pytest.mark.distributed
@pytest.mark.parametrize("name", SPLIT)
def test_a_split_row_trains_as_one_process_does(done, name):
    folder, results = done
    assert results[name] is None or all(
        rank["layers"] and not rank["breaks"] for rank in results[name]
    )
    jobs.assert_same_run(folder / name, folder / f"{name} alone")
    accuracies = [
        [line.get("mean_token_accuracy") for line in jobs.records(folder / run)]
        for run in (name, f"{name} alone")
    ]
    assert accuracies[0] == pytest.approx(accuracies[1])


@pytest.mark.distributed
def test_a_split_run_resumes_on_one_process(done):
    jobs.assert_same_run(done[0] / "relay", done[0] / "windows alone")


@pytest.mark.distributed
def test_what_cannot_be_split_is_refused_by_name(done, model_dir, chats):
    assert "its Lfm2ShortConv needs whole examples" in done[1]["refused"]
    with pytest.raises(UserError, match="multiple of 2 processes"):
        jobs.run("--model", model_dir, *chats, "--dry_run", "--context_parallel", 2)
