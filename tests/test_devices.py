"""Choosing the device, and whole runs on a GPU beside the CPU's."""

import json
import re
from unittest import mock

import jobs
import pytest
import tiny
import torch

from packtrain import console, distributed
from packtrain.parallel import process_groups


def test_mps_is_passed_over_for_work_that_it_cannot_do(monkeypatch, capsys):
    monkeypatch.setattr(
        torch.accelerator, "current_accelerator", lambda check_available: torch.device("mps")
    )
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert distributed.pick_device().type == "mps"
    assert (
        distributed.pick_device(float64=True).type == "cpu"
        and "no float64" in capsys.readouterr().err
    )
    with (
        pytest.raises(console.UserError, match="--cpu_offload"),
        process_groups.launch(cpu_offload=True),
    ):
        pass
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert distributed.pick_device().type == "cpu"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        ("--precision fp32", 1e-4),
        ("--precision fp32 --cpu_offload", 1e-4),
        ("--precision bf16", 5e-2),
        ("--precision fp16", 5e-2),
        ("--precision bf16 --gradient_checkpointing --compile", 5e-2),
        ("--precision bf16 --cpu_offload --compile", 5e-2),
    ],
)
def test_a_stopped_and_resumed_gpu_run_follows_the_cpu_run(
    model_dir, chats, tmp_path, capsys, change, tolerance
):
    flags = ["--model", model_dir, *chats, "--split", "9,1", "--max_steps", 4, "--save_steps", 2]
    with mock.patch.object(torch.accelerator, "current_accelerator", return_value=None):
        jobs.run(*flags, "--output_dir", tmp_path / "cpu")
    flags += [*change.split(), "--output_dir", tmp_path / "gpu"]
    with jobs.stopping_after(2), pytest.raises(jobs.Stopped):
        jobs.run(*flags)
    jobs.run(*flags)
    jobs.assert_same_run(tmp_path / "gpu", tmp_path / "cpu", tolerance)
    assert "failed" not in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "changes", "kernel"),
    [
        ("gemma2", {"head_dim": 64}, "flex"),
        ("gpt2", {"attn_pdrop": 0.01}, "varlen"),
        ("mixtral", {}, "varlen"),
    ],
)
def test_softcaps_dropout_and_experts_compile_with_a_fused_kernel(
    chats, tmp_path, capsys, family, changes, kernel
):
    flags = ["--model", tiny.save(tmp_path / "model", family, **changes), *chats, "--max_steps", 3]
    jobs.run(*flags, "--precision", "fp32", "--output_dir", tmp_path / "plain")
    jobs.run(*flags, "--compile", "--attention", kernel, "--output_dir", tmp_path / "fast")
    err = capsys.readouterr().err
    assert "failed" not in err and "one by one" not in err
    jobs.assert_same_run(tmp_path / "fast", tmp_path / "plain", 0.1)


@pytest.mark.gpu
def test_a_run_fits_a_capped_card(chats, tmp_path, capsys):
    model = tiny.save(
        tmp_path / "model", hidden_size=256, intermediate_size=65536, num_hidden_layers=1
    )
    flags = ["--model", model, *chats, "--use_lora", "--global_batch_size", 13, "--max_steps", 2]
    jobs.run(*flags, "--output_dir", tmp_path / "roomy")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.7e9 / torch.cuda.mem_get_info()[1])
    try:
        jobs.run(*flags, "--output_dir", tmp_path / "capped")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    roomy, capped = map(int, re.findall(r"of up to (\d+) row", capsys.readouterr().out))
    assert capped < roomy
    jobs.assert_same_run(tmp_path / "capped", tmp_path / "roomy", 5e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["roberta", "llama"])
def test_diffusion_learns_and_samples_on_a_gpu(chats, tmp_path, family):
    flags = [
        "--model",
        tiny.save(tmp_path / "model", family),
        *chats,
        "--max_target_length",
        32,
        "--max_steps",
        30,
    ]
    flags += [
        "--self_condition",
        "logits_mean",
        "--compile",
        "--learning_rate",
        3e-3,
        "--output_dir",
        tmp_path / "run",
    ]
    jobs.run(*flags, script="train_diffusion")
    first, *_, last = jobs.records(tmp_path / "run")
    assert last["loss"] < 0.8 * first["loss"]
    jobs.run(
        "--model",
        tmp_path / "run",
        "--prompt",
        "1 + 1?",
        "--output_file",
        tmp_path / "out",
        script="generate",
    )
    completion = json.loads((tmp_path / "out").read_text())["completion"]
    # The replies' letters.
    assert sum(letter in "0123456789 yes" for letter in completion) > 0.8 * len(completion) > 0
