"""Every layout trains the model that one process trains. Each number of processes is one job."""

import functools
import json
import shutil

import jobs
import pytest
import tiny
import torch

from packtrain import patches

pytestmark = pytest.mark.distributed
TENSOR, PIPELINE = ["--tensor_parallel", 2], ["--pipeline_parallel", 2]
LORA = ["--use_lora", "--lora_rank", 4, "--added_tokens", "yes"]
QLORA = [*LORA, "--load_in_4bit"]
SCORED = ["--metrics", "f1", "--generation_max_length", 12]
TWO_STEPS = ["--max_steps", 2, "--global_batch_size", 3, "--eval_steps", 1]
# These end an epoch, with a step that is not full, and go on after a checkpoint.
FOUR_STEPS = ["--max_steps", 4, "--global_batch_size", 5, "--eval_steps", 2, "--save_steps", 2]
# The weights change by exactly the gradient.
GRADIENT = ["--max_steps", 1, "--optim", "sgd", "--learning_rate", 1, "--weight_decay", 0]
EXPERTS = ["--lora_target_parameters", "experts.down_proj"]

# name -> (processes, the model, flags for both runs, flags for the layout)
CASES = {
    "shard": (2, "llama", FOUR_STEPS, []),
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
    "shard 4-bit experts": (2, "mixtral", [*QLORA, *EXPERTS], []),
    "shard muon": (2, "mixtral", ["--optim", "muon"], []),
    "shard 8-bit moments": (2, "wide", ["--optim", "adamw_8bit"], []),
    "shard lora on experts": (2, "mixtral", [*LORA, *EXPERTS], []),
    "pipeline frozen": (2, "mistral", ["--trainable_modules", "layers.1", *SCORED], PIPELINE),
    "tensor llama": (2, "llama", [], TENSOR),
    **{
        f"tensor {family}": (2, family, GRADIENT, TENSOR)
        for family in ("gemma3_text", "phi", "phi3", "gpt_neox", "glm4")
    },
    **{
        f"pipeline {family}": (2, family, GRADIENT, PIPELINE)
        for family in ("gemma2", "gpt2", "gpt_bigcode", "falcon", "phi")
    },
    "two nodes": (4, "llama", [], ["--sharding", "node", "--micro_batch_size", 1]),
    "shard x tensor": (4, "qwen3", [], TENSOR),
    "shard x pipeline": (4, "mistral", SCORED, [*PIPELINE, "--micro_batch_size", 1]),
    "replicate x pipeline": (4, "llama", [], [*PIPELINE, "--sharding", "none"]),
    "tensor x pipeline": (4, "qwen3", ["--from_scratch"], [*TENSOR, *PIPELINE]),
    "tensor x pipeline tied": (4, "tied", SCORED, [*TENSOR, *PIPELINE]),
    "shard x tensor adafactor": (4, "llama", ["--optim", "adafactor"], TENSOR),
    "shard x tensor muon": (4, "qwen3", ["--optim", "muon"], TENSOR),
    "four stages": (4, "deep", [], ["--pipeline_parallel", 4]),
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


def save_special_models(folder):
    tiny.save(folder / "deep", num_hidden_layers=5, tie_word_embeddings=True)
    # Bitsandbytes leaves small weights' moments in float32.
    tiny.save(folder / "wide", intermediate_size=160)
    # These generate. With small weights, or a window short of the question, all prompts would get
    # one reply.
    for family in ("mixtral", "mistral"):
        tiny.save(folder / family, family, initializer_range=0.2, sliding_window=32)
    tiny.save(folder / "tied", initializer_range=0.2, tie_word_embeddings=True)


def alone(name):
    """The name of a case's run on one process. Cases with the same model and flags share it."""
    first = next(other for other, case in CASES.items() if case[1:3] == CASES[name][1:3])
    return f"{first} alone"


def half_precision_jobs(flags):
    planned = {}
    for precision in ("bf16", "fp16"):
        planned[precision] = flags("llama", precision, *FOUR_STEPS, "--precision", precision)
        for name, sharding in [("4 bits", "full"), ("4 bits whole", "none")]:
            name = f"{precision} {name}"
            more = [*QLORA, "--precision", precision, "--sharding", sharding, "--max_steps", 1]
            if precision == "fp16":  # a run whose every step overflows is an error
                more += ["--max_steps", 2]
            # On a fake GPU, whose copies change a NaN's bits.
            planned[name] = {"flags": flags("wide", name, *more), "card": {"kernels": False}}
    planned["bf16 lora"] = flags("llama", "bf16 lora", *LORA, "--precision", "bf16", *PIPELINE)
    return planned


@pytest.fixture(scope="module")
def done(tmp_path_factory, chats):
    """Make all the runs of this file. Returns their folder, and each job's error or None."""
    folder = tmp_path_factory.mktemp("layouts")
    save_special_models(folder)

    def flags(model, name, *more):
        if not (folder / model).exists():
            tiny.save(folder / model, model)
        common = ["--split", "9,1", "--learning_rate", 3e-3, "--weight_decay", 0.1]
        common += ["--precision", "fp32", *TWO_STEPS]
        return ["--model", folder / model, *chats, *common, "--output_dir", folder / name, *more]

    plans = {2: half_precision_jobs(flags), 4: {}}
    for message, (model, layout) in REFUSED.items():
        plans[4][message] = flags(model, message, *layout)
    for name, (processes, model, both, layout) in CASES.items():
        if not (folder / alone(name)).exists():
            with jobs.keeping_texts():
                jobs.run(*flags(model, alone(name), *both))
        plans[processes][name] = flags(model, name, *both, *layout)

    # One run that changes its layout twice.
    relay = functools.partial(flags, "llama", "relay", *FOUR_STEPS)
    plans[2]["relay"] = {"flags": relay("--save_steps", 1, *PIPELINE), "stop": 1}
    plans[4]["relay"] = {"flags": relay("--save_steps", 1, *TENSOR), "stop": 3}

    unrounded = ["--precision", "bf16", "--max_steps", 1, "--share_prefixes", "false"]
    unrounded += ["--global_batch_size", 5]
    jobs.run(*flags("llama", "unrounded alone", *unrounded))
    for name, layout in [("unrounded shards", []), ("unrounded stages", PIPELINE)]:
        plans[2][name] = flags("llama", name, *unrounded, *layout)

    errors = jobs.launch(folder, plans[2], 2) | jobs.launch(folder, plans[4], processes=2, nodes=2)
    shutil.copytree(folder / "relay/checkpoint-3", folder / "from four processes")
    jobs.run(*relay())
    return folder, errors


def flat(weights):
    return torch.cat([weights[key].flatten() for key in sorted(weights)])


@pytest.mark.parametrize("name", CASES)
def test_a_layout_equals_one_process(done, name):
    folder, errors = done
    assert errors[name] is None
    jobs.assert_same_run(folder / name, folder / alone(name))
    got, expected = jobs.weights(folder / name), jobs.weights(folder / alone(name))
    assert got.keys() == expected.keys()
    _, model, both, _ = CASES[name]
    if both == GRADIENT:
        before = flat(jobs.weights(folder / model))
        assert tiny.error(before - flat(got), before - flat(expected)) < 1e-4
    else:
        # Loosely: where a gradient is zero but for rounding, Adam still takes a whole step.
        assert tiny.error(flat(got), flat(expected)) < 1e-3


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "--metrics" in case[2]])
def test_a_layout_generates_the_texts_of_one_process(done, name):
    folder, _ = done
    got, expected = (
        (folder / f"{run}.texts").read_text().splitlines() for run in (name, alone(name))
    )
    assert got == expected
    # The texts follow the prompts and the weights, so a wrong order or stale weights would show.
    assert len(set(expected)) > 1 and any(len(set(json.loads(line))) > 1 for line in expected)


@pytest.mark.parametrize("message", REFUSED)
def test_a_layout_that_does_not_fit_is_refused(done, message):
    assert message in done[1][message]


def test_a_run_resumes_in_any_other_layout(done):
    folder, errors = done
    assert errors["relay"] == "stopped after 3"
    jobs.assert_same_run(folder / "relay", folder / alone("shard"))


def test_a_sharded_checkpoint_is_exported_on_one_machine(done):
    folder, _ = done
    final = jobs.weights(folder / "relay")
    for checkpoint, tolerance in [("relay/checkpoint-4", 0), ("from four processes", 1e-3)]:
        output = folder / f"exported within {tolerance}"
        jobs.run("--model", folder / checkpoint, "--output_dir", output, script="export")
        torch.testing.assert_close(jobs.weights(output), final, rtol=0, atol=tolerance)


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
    """Were the codes to pose as floats, those that spell a NaN would change, and so the loss."""
    sharded, whole = (
        jobs.records(done[0] / f"{precision} 4 bits{name}")[0] for name in ("", " whole")
    )
    # Fp16's first gradient overflows.
    for key in ["loss"] if precision == "fp16" else ["loss", "grad_norm"]:
        assert sharded[key] == pytest.approx(whole[key], rel=1e-6)
