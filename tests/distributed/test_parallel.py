"""Every layout trains the model that one process trains. One job for each number of processes."""

import json
import shutil

import jobs
import pytest
import tiny
import torch

from packtrain import patches

pytestmark = pytest.mark.slow
TENSOR, PIPELINE = ["--tensor_parallel", 2], ["--pipeline_parallel", 2]
LORA = ["--use_lora", "--lora_rank", 4, "--added_tokens", "yes"]
QLORA = [*LORA, "--load_in_4bit"]
SCORED = ["--metrics", "f1", "--generation_max_length", 12]
SHORT = ["--max_steps", 2, "--eval_steps", 1]

# name -> (processes, the model, flags for both runs, flags for the layout)
CASES = {
    "shard": (2, "llama", [], []),
    "replicate": (2, "llama", [], ["--sharding", "none", "--micro_batch_size", 1]),
    "fewer rows than processes": (2, "llama", ["--global_batch_size", 1], []),
    "shard with everything": (2, "mixtral", SCORED, ["--gradient_checkpointing", "--cpu_offload"]),
    "shard stock": (2, "bloom", [], []),
    "shard lora": (2, "llama", LORA, []),
    "tensor lora": (2, "qwen3", LORA, TENSOR),
    "pipeline lora": (2, "llama", LORA, [*PIPELINE, "--gradient_checkpointing"]),
    "shard 4 bits": (2, "mistral", [*QLORA, *SCORED], ["--gradient_checkpointing"]),
    "replicate 4 bits": (2, "llama", QLORA, ["--sharding", "none"]),
    "pipeline 4 bits": (2, "mistral", [*QLORA, *SCORED], PIPELINE),
    "shard 4-bit experts": (
        2,
        "mixtral",
        [*QLORA, *SHORT, "--lora_target_parameters", "experts.down_proj"],
        [],
    ),
    "shard muon": (2, "mixtral", ["--optim", "muon"], []),
    "shard 8-bit moments": (2, "wide", ["--optim", "adamw_8bit"], []),
    "shard lora on experts": (
        2,
        "mixtral",
        [*LORA, "--lora_target_parameters", "experts.down_proj"],
        [],
    ),
    "pipeline frozen": (2, "mistral", ["--trainable_modules", "layers.1", *SCORED], PIPELINE),
    **{
        f"tensor {name}": (2, name, SHORT, TENSOR)
        for name in ("gemma3_text", "phi", "phi3", "gpt_neox", "glm4")
    },
    "tensor llama": (2, "llama", [], TENSOR),
    **{
        f"pipeline {name}": (2, name, SHORT, PIPELINE)
        for name in ("gemma2", "gpt2", "gpt_bigcode", "falcon", "phi")
    },
    "two nodes": (4, "llama", [], ["--sharding", "node", "--micro_batch_size", 1]),
    "shard x tensor": (4, "qwen3", SHORT, TENSOR),
    "shard x pipeline": (4, "mistral", SCORED, [*PIPELINE, "--micro_batch_size", 1]),
    "replicate x pipeline": (4, "llama", SHORT, [*PIPELINE, "--sharding", "none"]),
    "tensor x pipeline": (4, "qwen3", ["--from_scratch", *SHORT], [*TENSOR, *PIPELINE]),
    "tensor x pipeline tied": (4, "tied", [*SCORED, *SHORT], [*TENSOR, *PIPELINE]),
    "shard x tensor adafactor": (4, "llama", ["--optim", "adafactor", *SHORT], TENSOR),
    "shard x tensor muon": (4, "qwen3", ["--optim", "muon", *SHORT], TENSOR),
    "four stages": (4, "deep", SHORT, ["--pipeline_parallel", 4]),
}
if patches.why_not_packable(tiny.config("falcon")):
    del CASES["pipeline falcon"]
REFUSED = {
    "It can be 1, 2;": ("llama", ["--tensor_parallel", 4]),
    "can be 1 to 2": ("llama", ["--pipeline_parallel", 4]),
    "can be 1, 2, 4": ("llama", ["--tensor_parallel", 3]),
    "blocks of --load_in_4bit": ("llama", [*QLORA, *TENSOR]),
    "router loss": ("mixtral", PIPELINE),
    "can't be trusted": ("bloom", TENSOR),
}


@pytest.fixture(scope="module")
def done(tmp_path_factory, chats):
    folder = tmp_path_factory.mktemp("layouts")
    tiny.save(folder / "deep", num_hidden_layers=5, tie_word_embeddings=True)
    # Bitsandbytes leaves small weights' moments in float32.
    tiny.save(folder / "wide", intermediate_size=160)
    # These generate. With small weights, or a window short of the question, all prompts would get one reply.
    for family in ("mixtral", "mistral"):
        tiny.save(folder / family, family, initializer_range=0.2, sliding_window=32)
    tiny.save(folder / "tied", initializer_range=0.2, tie_word_embeddings=True)

    def flags(model, name, *more):
        if not (folder / model).exists():
            tiny.save(folder / model, model)
        common = [
            "--split",
            "9,1",
            "--max_steps",
            4,
            "--global_batch_size",
            5,
            "--eval_steps",
            2,
            "--save_steps",
            2,
        ]
        common += ["--learning_rate", 3e-3, "--weight_decay", 0.1, "--precision", "fp32"]
        return ["--model", folder / model, *chats, *common, "--output_dir", folder / name, *more]

    plans = {
        2: {},
        4: {name: flags(model, name, *layout) for name, (model, layout) in REFUSED.items()},
    }
    for name, (processes, model, both, layout) in CASES.items():
        with jobs.keeping_texts():
            jobs.run(*flags(model, f"{name} alone", *both))
        plans[processes][name] = flags(model, name, *both, *layout)
    # One run that changes its layout at every step.
    jobs.run(*flags("llama", "relay alone"))
    plans[2]["relay"] = {"flags": flags("llama", "relay", "--save_steps", 1, *PIPELINE), "stop": 1}
    plans[4]["relay"] = {"flags": flags("llama", "relay", "--save_steps", 1, *TENSOR), "stop": 3}
    for precision in ("bf16", "fp16"):
        plans[2][precision] = flags("llama", precision, "--precision", precision)
    unrounded = ["--precision", "bf16", "--max_steps", 1, "--share_prefixes", "false"]
    jobs.run(*flags("llama", "unrounded alone", *unrounded))
    for name, layout in [("unrounded shards", []), ("unrounded stages", PIPELINE)]:
        plans[2][name] = flags("llama", name, *unrounded, *layout)
    plans[2]["bf16 lora"] = flags("llama", "bf16 lora", *LORA, "--precision", "bf16", *PIPELINE)
    for precision in ("bf16", "fp16"):  # on a pretended GPU, whose copies change a NaN's bits
        for name, sharding in [
            (f"{precision} 4 bits", "full"),
            (f"{precision} 4 bits whole", "none"),
        ]:
            more = [*QLORA, *SHORT, "--precision", precision, "--sharding", sharding]
            plans[2][name] = {"flags": flags("wide", name, *more), "card": {"kernels": False}}
    errors = jobs.launch(folder, plans[2], 2) | jobs.launch(folder, plans[4], processes=2, nodes=2)
    shutil.copytree(folder / "relay/checkpoint-3", folder / "from four processes")
    jobs.run(*flags("llama", "relay"))
    return folder, errors


@pytest.mark.parametrize("name", CASES)
def test_a_layout_equals_one_process(done, name):
    folder, errors = done
    assert errors[name] is None
    jobs.assert_same_run(folder / name, folder / f"{name} alone")
    got, expected = jobs.weights(folder / name), jobs.weights(folder / f"{name} alone")
    assert got.keys() == expected.keys()
    # Loosely: where a gradient is zero but for rounding, Adam still takes a whole step.
    assert (
        tiny.error(*(torch.cat([x[key].flatten() for key in got]) for x in (got, expected))) < 2e-3
    )


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "--metrics" in case[2]])
def test_a_layout_generates_the_texts_of_one_process(done, name):
    folder, _ = done
    got, expected = (
        (folder / f"{run}.texts").read_text().splitlines() for run in (name, f"{name} alone")
    )
    assert got == expected
    # The texts follow the prompts and the weights, so a wrong order or a stale copy of the model would show.
    assert len(set(expected)) > 1 and any(len(set(json.loads(line))) > 1 for line in expected)


@pytest.mark.parametrize("message", REFUSED)
def test_a_layout_that_does_not_fit_is_refused(done, message):
    assert message in done[1][message]


def test_a_run_resumes_in_any_other_layout(done):
    folder, errors = done
    assert errors["relay"] == "stopped after 3"
    jobs.assert_same_run(folder / "relay", folder / "relay alone")


def test_a_sharded_checkpoint_is_exported_on_one_machine(done):
    folder, _ = done
    jobs.run(
        "--model",
        folder / "from four processes",
        "--output_dir",
        folder / "exported",
        script="export",
    )
    jobs.run(
        "--model", folder / "relay/checkpoint-4", "--output_dir", folder / "last", script="export"
    )
    torch.testing.assert_close(
        jobs.weights(folder / "last"), jobs.weights(folder / "relay"), rtol=0, atol=0
    )
    torch.testing.assert_close(
        jobs.weights(folder / "exported"), jobs.weights(folder / "relay"), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "plain"), [("bf16", "shard"), ("fp16", "shard"), ("bf16 lora", "shard lora")]
)
def test_half_precision_stays_close_when_sharded(done, name, plain):
    folder, errors = done
    assert errors[name] is None
    jobs.assert_same_run(folder / name, folder / plain, tolerance=5e-2)


@pytest.mark.parametrize("name", ["unrounded shards", "unrounded stages"])
def test_a_layout_rounds_nothing_to_bf16_that_one_process_keeps(done, name):
    """The embeddings, the norms and the hidden states between layers stay in float32."""
    (split,), (alone,) = (jobs.records(done[0] / run) for run in (name, "unrounded alone"))
    assert split["loss"] == pytest.approx(alone["loss"], rel=5e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sharding_leaves_every_4_bit_code_as_it_is(done, precision):
    """Were the codes to pose as floats, those that spell a NaN would change, and the first loss with them."""
    sharded, whole = (
        jobs.records(done[0] / f"{precision} 4 bits{name}")[0] for name in ("", " whole")
    )
    # Fp16's first gradient overflows.
    for key in ["loss"] if precision == "fp16" else ["loss", "grad_norm"]:
        assert sharded[key] == pytest.approx(whole[key], rel=1e-6)
