"""Programs written against a release keep working. tests/released has each release's names and scripts, unedited."""

import dataclasses
import importlib
import importlib.util
import inspect
import json
import sys

import jobs
import pytest
import tiny

RELEASE = jobs.ROOT / "tests/released/5b3a450"
OFFERED = json.loads((RELEASE / "names.json").read_text())


@pytest.mark.parametrize("path", OFFERED["names"])
def test_a_released_name_takes_its_parameters_in_their_order(path):
    module, name = importlib.import_module(path.split(".")[0]), path.split(".")[1]
    assert name in module.__all__ and hasattr(module, name)
    if (released := OFFERED["names"][path]) is None:
        return
    now = inspect.signature(getattr(module, name)).parameters
    assert [parameter for parameter in now if parameter in released] == released
    for index, parameter in enumerate(now.values()):
        if parameter.name not in released:  # a new one is optional, and takes no old one's place
            assert parameter.default is not parameter.empty
            assert parameter.kind == parameter.KEYWORD_ONLY or index >= len(released)


@pytest.mark.parametrize("script", OFFERED["flags"])
def test_a_released_script_keeps_its_flags(script):
    fields = dataclasses.fields(importlib.import_module(script.removesuffix(".py")).Args)
    assert not set(OFFERED["flags"][script]) - {field.name for field in fields}


@pytest.fixture
def copies(monkeypatch):
    """The released scripts, as old_train and so on, importing today's modules."""
    for path in RELEASE.glob("*.py"):
        spec = importlib.util.spec_from_file_location(f"old_{path.stem}", path)
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[spec.name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "family", "more"),
    [
        ("train", "llama", ["--use_lora", "--gradient_checkpointing"]),
        ("train", "mixtral", ["--micro_batch_size", 1, "--metrics", "f1", "--generation_max_length", 2]),
        ("train", "bloom", []),
        ("train_diffusion", "roberta", ["--max_target_length", 8, "--self_condition", "logits_mean"]),
    ],
)
def test_a_copy_of_a_released_script_trains_as_today(copies, chats, tmp_path, script, family, more):
    flags = ["--model", tiny.save(tmp_path / "model", family), *chats, "--split", "8,2", "--max_steps", 3, *more]
    flags += ["--global_batch_size", 4, "--learning_rate", 1e-3, "--save_steps", 2]
    jobs.run(*flags, "--output_dir", tmp_path / "today", script=script)
    jobs.run(*flags, "--dry_run", script=f"old_{script}")
    with jobs.stopping_after(2), pytest.raises(jobs.Stopped):
        jobs.run(*flags, "--output_dir", tmp_path / "copy", script=f"old_{script}")
    jobs.run(*flags, "--output_dir", tmp_path / "copy", script=f"old_{script}")
    assert len(jobs.records(tmp_path / "copy")) == 3
    jobs.assert_same_run(tmp_path / "copy", tmp_path / "today")


@pytest.mark.slow
def test_copies_of_the_other_scripts_pack_export_and_generate_as_today(copies, model_dir, chats, tmp_path):
    results = []
    for prefix in ("", "old_"):
        packed, run, model, output = (tmp_path / f"{prefix}{name}" for name in ("packed", "run", "model", "out.jsonl"))
        jobs.run("--model", model_dir, *chats, "--show", 1, "--output_dir", packed, script=f"{prefix}pack_data")
        jobs.run("--model", model_dir, "--data", packed, "--max_steps", 1, "--output_dir", run)
        jobs.run("--model", run / "checkpoint-1", "--output_dir", model, script=f"{prefix}export")
        asked = [*chats[:2], "--max_predict_samples", 2, "--max_new_tokens", 4, "--metrics", "f1"]
        jobs.run("--model", model, *asked, "--output_file", output, script=f"{prefix}generate")
        results.append((jobs.records(run)[0]["loss"], output.read_text()))
    assert results[0] == results[1] and results[0][1].count("completion") == 2
