"""Folders that earlier releases wrote must still open. Never rewrite tests/stored; a new format gets a new folder."""

import dataclasses
import json
import shutil
from unittest import mock

import jobs
import pytest
import torch
from specimens import RUN, RUNS

from packtrain import cli, console, generate
from packtrain.flags.run import ModelArguments, Start
from packtrain.model import loading

pytestmark = pytest.mark.slow
# What generate.py of commit 5b3a450 wrote from each checkpoint-2, with the flags of the test below.
SAMPLES = {
    "full": "\x19y\x19\x0bA\ufffd\x17\x1f",
    "lora": "\x19\xc1\x0bI\ufffd\ufffd\ufffd",
    "diffusion": "\n\ufffd\x1e\x1c\ufffd\ufffd\ufffdh",
}
QUANTIZED = [5.519093, 5.608953, 5.5722, 5.419196]  # of tests/stored/v1-quantized's run, unbroken


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(jobs.ROOT / "tests/stored/v1", tmp_path / "v1"))
    return tmp_path / "v1"


@pytest.mark.parametrize("name", RUNS)
def test_a_version_1_run_resumes(stored, name, capsys):
    script, flags = RUNS[name]
    jobs.run(*flags.split(), "--output_dir", name, "--cache_dir", "cache", script=script)
    assert "Resuming from" in capsys.readouterr().out
    expected = json.loads((stored / "expected.json").read_text())[name]
    assert [line["loss"] for line in jobs.records(name)] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_version_1_checkpoint_is_exported_and_sampled(stored, name):
    jobs.run("--model", f"{name}/checkpoint-2", "--output_dir", "exported", script="export")
    for model in ("exported", f"{name}/checkpoint-2"):
        flags = [
            "--model",
            model,
            "--prompt",
            "1 + 1?",
            "--max_new_tokens",
            8,
            "--precision",
            "fp32",
            "--top_p",
            0.9,
        ]
        flags += [] if name == "diffusion" else ["--temperature", 0.7, "--top_k", 20]
        generate.main(
            cli.parse(
                generate.Args, [*flags, "--output_file", "out.jsonl", "--overwrite_output_file"]
            )
        )
        assert json.loads((stored / "out.jsonl").read_text())["completion"] == SAMPLES[name]


def test_an_adapter_on_4_bits_with_8_bit_moments_resumes_and_remembers_its_base(stored):
    shutil.copytree(jobs.ROOT / "tests/stored/v1-quantized", "quantized")
    flags = f"--model model --data chats.jsonl --use_lora --lora_rank 512 --lora_target_modules 0.self_attn.o_proj {RUN}"
    flags = [
        *flags.split(),
        "--optim",
        "adamw_8bit",
        "--cache_dir",
        "cache",
        "--output_dir",
        "quantized",
    ]
    with pytest.raises(console.UserError, match="--load_in_4bit was True and is now False"):
        jobs.run(*flags)
    with pytest.raises(console.UserError, match="--load_in_4bit was False and is now True"):
        jobs.run(
            *RUNS["lora"][1].split(),
            "--load_in_4bit",
            "--cache_dir",
            "cache",
            "--output_dir",
            "lora",
        )
    jobs.run(*flags, "--load_in_4bit")
    assert [line["loss"] for line in jobs.records("quantized")] == pytest.approx(
        QUANTIZED, rel=1e-4
    )
    scored = ["--data", "chats.jsonl", "--eval_only", "--precision", "fp32", "--cache_dir", "cache"]
    scores = [
        jobs.run("--model", "quantized/checkpoint-2", *scored, *more)
        for more in ([], ["--load_in_4bit"])
    ]
    assert (
        scores[0]
        == scores[1]
        != jobs.run("--model", "quantized/checkpoint-2", *scored, "--load_in_4bit", "false")
    )


def test_a_released_run_on_an_adapter_keeps_it_although_its_flags_say_use_lora_false(stored):
    """Its args.json has that, as the flag was not given."""
    flags = ["--data", "chats.jsonl", *RUN.split(), "--cache_dir", "cache", "--output_dir", "more"]
    legacy = mock.patch("packtrain.training.run_folder.read_start", return_value=Start(legacy=True))
    with legacy, jobs.stopping_after(2), pytest.raises(jobs.Stopped):
        jobs.run("--model", "lora/checkpoint-2", *flags)
    jobs.run("--model", "lora/checkpoint-2", *flags, "--use_lora", "false")
    assert (stored / "more/adapter_model.safetensors").exists()


def test_runs_that_know_their_models_and_their_files_resume(stored, capsys):
    """The base is a mixture in bf16, with a norm in float32 and a weight that transformers leaves unread."""
    shutil.copytree(jobs.ROOT / "tests/stored/v1-identified", "new")
    for name, (script, flags, losses) in json.loads(
        (stored / "new/expected.json").read_text()
    ).items():
        jobs.run(*flags.split(), "--output_dir", f"new/{name}", script=script)
        said = capsys.readouterr()
        assert (
            "Resuming from" in said.out
            and "Computing" not in said.out
            and "was changed" not in said.err
        )
        assert [line["loss"] for line in jobs.records(f"new/{name}")] == pytest.approx(
            losses, rel=1e-4
        )
    shutil.move("new/base", "base")
    jobs.run(
        "--model",
        "new/full/checkpoint-2",
        "--save_dtype",
        "bf16",
        "--output_dir",
        "exported",
        script="export",
    )
    kinds = [
        {name: x.dtype for name, x in jobs.weights(folder).items()}
        for folder in ("base", "exported")
    ]
    assert kinds[0] == kinds[1] and "mtp.weight" in kinds[1]
    shutil.copytree("exported", "new/base")
    with pytest.raises(console.UserError, match="--allow_base_change"):
        jobs.run("--model", "new/qlora/checkpoint-2", "--output_dir", "refused", script="export")


@pytest.mark.parametrize("legacy", [True, False])
def test_a_released_run_in_4_bits_keeps_its_experts_whole(legacy):
    args = ModelArguments(model=jobs.ROOT / "tests/stored/v1-identified/base", load_in_4bit=True)
    source = dataclasses.replace(args.source, legacy=legacy)
    experts = loading.load_for_inference(source, "cpu", torch.float32).model.layers[0].mlp.experts
    assert (experts.down_proj is not None) == legacy


def test_a_half_deleted_checkpoint_is_passed_over_and_pruned(stored):
    old = shutil.copytree(stored / "lora/checkpoint-2", stored / "lora/checkpoint-1")
    (old / "adapter_config.json").unlink()
    jobs.run(
        *RUNS["lora"][1].split(),
        "--output_dir",
        "lora",
        "--cache_dir",
        "cache",
        "--save_total_limit",
        1,
    )
    expected = json.loads((stored / "expected.json").read_text())["lora"]
    assert [line["loss"] for line in jobs.records("lora")] == pytest.approx(expected, rel=1e-4)
    assert not old.exists()


def test_a_run_that_lists_its_logs_resumes_and_is_overwritten(stored):
    """The "full" run again, with --logging_steps 4 and the keys that later releases added to version 1."""
    shutil.copytree(jobs.ROOT / "tests/stored/v1-listed", "listed")
    flags = [*RUNS["full"][1].split(), "--logging_steps", 4, "--output_dir", "listed"]
    jobs.run(*flags)
    expected = json.loads((stored / "expected.json").read_text())["full"]
    assert [line["mean_loss"] for line in jobs.records("listed")] == pytest.approx(
        [sum(expected) / 4], rel=1e-4
    )
    jobs.run(*flags, "--overwrite_output_dir", "--max_steps", 1)
    assert [path.name for path in stored.glob("listed/checkpoint-*")] == ["checkpoint-1"]


def test_a_run_on_a_packed_folder_of_pairs_resumes_with_its_stored_reference(stored, capsys):
    shutil.copytree(jobs.ROOT / "tests/stored/v2-pairs", stored, dirs_exist_ok=True)
    jobs.run(
        *f"--model model --data pairs --optim sgd {RUN} --output_dir dpo".split(),
        script="train_dpo",
    )
    said = capsys.readouterr().out
    assert "Resuming from" in said and "Computing the reference" not in said
    expected = json.loads((stored / "losses.json").read_text())
    assert [line["loss"] for line in jobs.records("dpo")] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["text", "on_policy"])
def test_a_run_of_distillation_resumes(stored, name, capsys):
    """Commit 6f824cb wrote these, and stopped them after step 2."""
    shutil.copytree(jobs.ROOT / "tests/stored/v1-distill", "distill")
    flags, losses = json.loads((stored / "distill/expected.json").read_text())[name]
    jobs.run(*flags.split(), "--output_dir", f"distill/{name}", script="train_distill")
    assert "Resuming from distill" in capsys.readouterr().out
    assert [line["loss"] for line in jobs.records(f"distill/{name}")] == pytest.approx(
        losses, rel=1e-4
    )
