"""Folders that earlier releases wrote must still open.

Never rewrite what is in tests/stored. A new format gets a new folder.
"""

import dataclasses
import json
import shutil
from unittest import mock

import jobs
import pytest
import torch
from specimens import RUN, RUNS

from packtrain import cli, console, generate, train
from packtrain.flags.run import ModelArguments, Start
from packtrain.model import loading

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


def losses(folder):
    return [line["loss"] for line in jobs.records(folder)]


@pytest.mark.parametrize("name", RUNS)
def test_a_version_1_run_resumes(stored, name, capsys):
    script, flags = RUNS[name]
    jobs.run(*flags.split(), "--output_dir", name, "--cache_dir", "cache", script=script)
    assert "Resuming from" in capsys.readouterr().out
    expected = json.loads((stored / "expected.json").read_text())[name]
    assert losses(name) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_version_1_checkpoint_is_exported_and_sampled(stored, name):
    jobs.run("--model", f"{name}/checkpoint-2", "--output_dir", "exported", script="export")
    flags = ["--prompt", "1 + 1?", "--max_new_tokens", 8, "--precision", "fp32", "--top_p", 0.9]
    flags += ["--output_file", "out.jsonl", "--overwrite_output_file"]
    if name != "diffusion":
        flags += ["--temperature", 0.7, "--top_k", 20]
    for model in ("exported", f"{name}/checkpoint-2"):
        generate.main(cli.parse(generate.Args, ["--model", model, *flags]))
        assert json.loads((stored / "out.jsonl").read_text())["completion"] == SAMPLES[name]


@pytest.mark.parametrize(
    ("folder", "script"),
    [
        ("v1/full", "train"),
        ("v1/diffusion", "train_diffusion"),
        ("v1-distill/text", "train_distill"),
    ],
)
def test_in_version_1_flags_a_generation_length_of_256_was_not_given(folder, script):
    path = jobs.ROOT / "tests/stored" / folder / "args.json"
    assert json.loads(path.read_text())["generation_max_length"] == 256
    args = jobs.script_module(script).Args.from_config(path)
    assert args.generation_max_length is None


@pytest.mark.parametrize("name", RUNS)
def test_a_version_1_run_resumes_from_its_own_flags_and_finds_none_changed(stored, name, capsys):
    script, _ = RUNS[name]
    flags_file = stored / name / "args.json"
    before = flags_file.read_bytes()
    jobs.run("--config", f"{name}/args.json", script=script)
    said = capsys.readouterr().out
    assert "Resuming from" in said
    assert "with other" not in said
    assert flags_file.read_bytes() == before
    expected = json.loads((stored / "expected.json").read_text())[name]
    assert losses(name) == pytest.approx(expected, rel=1e-4)


def test_version_2_flags_keep_a_generation_length_of_256_and_version_3_is_refused(stored):
    flags = ["--model", "model", "--data", "chats.jsonl", *RUN.split(), "--cache_dir", "cache"]
    flags += ["--split", "8,2", "--metrics", "f1", "--generation_max_length", 256]
    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        jobs.run(*flags, "--output_dir", "today")
    path = stored / "today/args.json"
    written = json.loads(path.read_text())
    assert written["format_version"] == 2
    assert train.Args.from_config(path).generation_max_length == 256

    path.write_text(json.dumps(written | {"format_version": 3}))
    with pytest.raises(console.UserError, match=r"stored in version 3\. Upgrade packtrain"):
        train.Args.from_config(path)


def test_a_run_with_version_2_flags_resumes_from_them(stored, capsys):
    shutil.copytree(jobs.ROOT / "tests/stored/v2-flags", "flags")
    assert train.Args.from_config("flags/run/args.json").generation_max_length == 256
    jobs.run("--config", "flags/run/args.json")
    assert "Resuming from flags/run/checkpoint-2.\n" in capsys.readouterr().out
    expected = json.loads((stored / "flags/losses.json").read_text())
    assert [line["loss"] for line in jobs.records("flags/run")] == pytest.approx(expected, rel=1e-4)


def test_an_adapter_on_4_bits_with_8_bit_moments_resumes_and_remembers_its_base(stored):
    shutil.copytree(jobs.ROOT / "tests/stored/v1-quantized", "quantized")
    flags = ["--model", "model", "--data", "chats.jsonl", *RUN.split(), "--optim", "adamw_8bit"]
    flags += ["--use_lora", "--lora_rank", 512, "--lora_target_modules", "0.self_attn.o_proj"]
    flags += ["--cache_dir", "cache", "--output_dir", "quantized"]
    with pytest.raises(console.UserError, match="--load_in_4bit was True and is now False"):
        jobs.run(*flags)
    unquantized = [*RUNS["lora"][1].split(), "--cache_dir", "cache", "--output_dir", "lora"]
    with pytest.raises(console.UserError, match="--load_in_4bit was False and is now True"):
        jobs.run(*unquantized, "--load_in_4bit")
    jobs.run(*flags, "--load_in_4bit")
    assert losses("quantized") == pytest.approx(QUANTIZED, rel=1e-4)

    scoring = ["--model", "quantized/checkpoint-2", "--data", "chats.jsonl", "--eval_only"]
    scoring += ["--precision", "fp32", "--cache_dir", "cache"]
    by_default = jobs.run(*scoring)
    assert jobs.run(*scoring, "--load_in_4bit") == by_default
    assert jobs.run(*scoring, "--load_in_4bit", "false") != by_default


def test_a_released_run_on_an_adapter_keeps_it_although_its_flags_say_use_lora_false(stored):
    """Its args.json has that, as the flag was not given."""
    flags = ["--data", "chats.jsonl", *RUN.split(), "--cache_dir", "cache", "--output_dir", "more"]
    legacy = mock.patch("packtrain.training.run_folder.read_start", return_value=Start(legacy=True))
    with legacy, jobs.stopping_after(2), pytest.raises(jobs.Stopped):
        jobs.run("--model", "lora/checkpoint-2", *flags)
    jobs.run("--model", "lora/checkpoint-2", *flags, "--use_lora", "false")
    assert (stored / "more/adapter_model.safetensors").exists()


def test_runs_that_know_their_models_and_their_files_resume(stored, capsys):
    """The base is a mixture in bf16, with a float32 norm and a weight that transformers ignores."""
    shutil.copytree(jobs.ROOT / "tests/stored/v1-identified", "new")
    runs = json.loads((stored / "new/expected.json").read_text())
    for name, (script, flags, expected) in runs.items():
        jobs.run(*flags.split(), "--output_dir", f"new/{name}", script=script)
        said = capsys.readouterr()
        assert "Resuming from" in said.out
        assert "Computing" not in said.out
        assert "was changed" not in said.err
        assert losses(f"new/{name}") == pytest.approx(expected, rel=1e-4)

    def dtypes(folder):
        return {name: weight.dtype for name, weight in jobs.weights(folder).items()}

    shutil.move("new/base", "base")
    exporting = ["--model", "new/full/checkpoint-2", "--save_dtype", "bf16"]
    jobs.run(*exporting, "--output_dir", "exported", script="export")
    assert dtypes("exported") == dtypes("base")
    assert "mtp.weight" in dtypes("exported")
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
    flags = [*RUNS["lora"][1].split(), "--cache_dir", "cache", "--save_total_limit", 1]
    jobs.run(*flags, "--output_dir", "lora")
    expected = json.loads((stored / "expected.json").read_text())["lora"]
    assert losses("lora") == pytest.approx(expected, rel=1e-4)
    assert not old.exists()


def test_a_run_that_lists_its_logs_resumes_and_is_overwritten(stored):
    """The "full" run again, with --logging_steps 4 and the keys that later releases added."""
    shutil.copytree(jobs.ROOT / "tests/stored/v1-listed", "listed")
    flags = [*RUNS["full"][1].split(), "--logging_steps", 4, "--output_dir", "listed"]
    jobs.run(*flags)
    expected = json.loads((stored / "expected.json").read_text())["full"]
    mean_losses = [line["mean_loss"] for line in jobs.records("listed")]
    assert mean_losses == pytest.approx([sum(expected) / 4], rel=1e-4)
    jobs.run(*flags, "--overwrite_output_dir", "--max_steps", 1)
    assert [path.name for path in stored.glob("listed/checkpoint-*")] == ["checkpoint-1"]


def test_a_run_on_a_packed_folder_of_pairs_resumes_with_its_stored_reference(stored, capsys):
    shutil.copytree(jobs.ROOT / "tests/stored/v2-pairs", stored, dirs_exist_ok=True)
    flags = ["--model", "model", "--data", "pairs", "--optim", "sgd", *RUN.split()]
    jobs.run(*flags, "--output_dir", "dpo", script="train_dpo")
    said = capsys.readouterr().out
    assert "Resuming from" in said
    assert "Computing the reference" not in said
    expected = json.loads((stored / "losses.json").read_text())
    assert losses("dpo") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["text", "on_policy"])
def test_a_run_of_distillation_resumes(stored, name, capsys):
    """Commit 6f824cb wrote these, and stopped them after step 2."""
    shutil.copytree(jobs.ROOT / "tests/stored/v1-distill", "distill")
    flags, expected = json.loads((stored / "distill/expected.json").read_text())[name]
    jobs.run(*flags.split(), "--output_dir", f"distill/{name}", script="train_distill")
    assert "Resuming from distill" in capsys.readouterr().out
    assert losses(f"distill/{name}") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("from_config", [False, True])
def test_a_run_keeps_the_reading_and_the_defaults_that_it_began_with(stored, capsys, from_config):
    """Commit 6f824cb began it. Today each of its first records, and each split, would differ."""
    shutil.copytree(jobs.ROOT / "tests/stored/v1-reading", "reading")
    flags = (
        "--model model --data reading/data --split 8,2 --test_file reading/copies.jsonl "
        "--max_seq_length 128 --num_train_epochs 2 --save_steps 1 --learning_rate 1e-1 "
        "--optim sgd --precision fp32 --cache_dir cache --output_dir reading/run"
    )
    if from_config:
        flags = "--config reading/run/args.json"
    # The checkpoint that today's code writes on the way must keep that reading too.
    with jobs.stopping_after(2), pytest.raises(jobs.Stopped):
        jobs.run(*flags.split())
    assert "Resuming from reading/run/checkpoint-1.\n" in capsys.readouterr().out
    jobs.run(*flags.split())
    expected = json.loads((stored / "reading/losses.json").read_text())
    assert losses("reading/run") == pytest.approx(expected, rel=1e-4)
