"""A run that is stopped, killed or starved of disk carries on as if it never had been."""

import errno
import json
import os
import pickle
import random
import shutil
import signal
import time
import zlib
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple
from unittest import mock

import jobs
import pytest
import tiny
import torch
import transformers
from specimens import RUNS

from packtrain import cli, train
from packtrain.console import UserError
from packtrain.data import cache_building
from packtrain.distributed import World
from packtrain.model import checkpoint
from packtrain.training import run_folder


class Base(NamedTuple):
    flags: list
    unbroken: Path


@pytest.fixture(scope="module")
def base(tmp_path_factory, chats):
    """The flags of a run with dropout that crosses an epoch's end, and its folder, unbroken."""
    folder = tmp_path_factory.mktemp("recovery")
    model = tiny.save(folder / "model", attention_dropout=0.2)
    flags = ["--model", model, *chats, "--split", "8,1,1", "--precision", "fp32"]
    flags += ["--max_steps", 7, "--global_batch_size", 3, "--learning_rate", 1e-2]
    flags += ["--save_steps", 2, "--eval_steps", 3]
    jobs.run(*flags, "--output_dir", folder / "unbroken")
    return Base(flags, folder / "unbroken")


@pytest.fixture(scope="module")
def crashed(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashed")
    with jobs.stopping_after(5), pytest.raises(jobs.Stopped):
        jobs.run(*base.flags, "--output_dir", folder)
    return folder


@pytest.fixture
def stopped(base, crashed, tmp_path):
    """The flags of that run, crashed after step 5."""
    return [*base.flags, "--output_dir", shutil.copytree(crashed, tmp_path / "run")]


def logged(folder, key, split=None):
    return [line[key] for line in jobs.records(folder, split)]


def assert_same_weights(got, expected):
    torch.testing.assert_close(jobs.weights(got), jobs.weights(expected), rtol=0, atol=0)


def assert_unbroken(folder, unbroken):
    assert_same_weights(folder, unbroken)
    for split, key in [(None, "loss"), ("validation", "eval_loss"), ("test", "eval_loss")]:
        assert logged(folder, "step", split) == logged(unbroken, "step", split)
        assert logged(folder, key, split) == logged(unbroken, key, split)


def names(folder):
    return [path.name for path in checkpoint.listed(folder)]


def test_resuming_inside_the_second_epoch_with_dropout(base, stopped, tmp_path, capsys):
    jobs.run(*stopped)
    assert "Resuming from" in capsys.readouterr().out
    assert_unbroken(tmp_path / "run", base.unbroken)


@pytest.mark.parametrize(
    ("where", "call"),
    [
        ("packtrain.model.checkpoint.dcp.save", 2),
        ("packtrain.disk.flush", 15),
        ("packtrain.disk.flush", 16),
        ("packtrain.disk.delete", 2),
        ("packtrain.model.saving.export", 1),
        ("packtrain.training.run_folder.mark", 2),
    ],
)
def test_a_crash_at_any_stage_of_a_save(base, tmp_path, where, call):
    """Those two flushes come just before and just after the second checkpoint takes its name."""
    flags = [*base.flags, "--output_dir", tmp_path, "--save_total_limit", 1]
    function = resolve_name(where)
    calls = []

    def crash(*args, **kwargs):
        calls.append(1)
        if len(calls) == call:
            raise jobs.Stopped
        return function(*args, **kwargs)

    with mock.patch(where, crash), pytest.raises(jobs.Stopped):
        jobs.run(*flags)
    if where == "packtrain.disk.flush":
        assert names(tmp_path) == {15: ["checkpoint-2"], 16: ["checkpoint-2", "checkpoint-4"]}[call]
    jobs.run(*flags)
    assert_unbroken(tmp_path, base.unbroken)
    assert names(tmp_path) == ["checkpoint-7"] and not list(tmp_path.glob(".*partial"))


def test_evaluating_leaves_the_layers_as_they_were(base, tmp_path):
    """With Hub kernels on, transformers resets each layer's forward in eval() and train()."""
    jobs.run(*base.flags, "--output_dir", tmp_path, "--eval_steps", 100)
    assert_same_weights(tmp_path, base.unbroken)


def test_a_full_disk_leaves_the_earlier_checkpoint_in_use(base, stopped, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match=r"No space left.*checkpoint-4 is whole"),
    ):
        patch.setattr(torch, "save", full)
        jobs.run(*stopped, "--save_total_limit", 1)
    assert not list((tmp_path / "run").glob(".*partial"))
    jobs.run(*stopped)
    assert_unbroken(tmp_path / "run", base.unbroken)


@pytest.mark.parametrize("harm", ["flip", "cut", "delete", "record"])
def test_a_damaged_checkpoint_is_set_aside(base, stopped, tmp_path, harm, capsys):
    newest = tmp_path / "run/checkpoint-4"
    path = newest / ("checkpoint.json" if harm == "record" else "state/__0_0.distcp")
    data = path.read_bytes()
    if harm == "flip":
        path.write_bytes(data[:9000] + bytes([data[9000] ^ 1]) + data[9001:])
    elif harm == "delete":
        path.unlink()
    else:
        path.write_bytes(data[:100])
    with pytest.raises(UserError, match="damaged"):
        jobs.run("--model", newest, "--output_dir", tmp_path / "exported", script="export")
    jobs.run(*stopped)
    assert "checkpoint-2 is used instead" in capsys.readouterr().err
    assert_unbroken(tmp_path / "run", base.unbroken)
    assert len(list(newest.parent.glob("checkpoint-4.damaged-*"))) == 1


def test_a_checkpoint_that_threads_wrote_resumes_and_has_each_file_checked(
    base, stopped, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint, "_file_threads", lambda: 3)
    shutil.rmtree(tmp_path / "run")
    with jobs.stopping_after(4), pytest.raises(jobs.Stopped):
        jobs.run(*stopped)
    newest = checkpoint.listed(tmp_path / "run")[-1]
    parts = sorted(newest.glob("state/*.distcp"))
    assert len(parts) == 3
    for part in parts:
        data = part.read_bytes()
        part.write_bytes(data[:-1])
        assert checkpoint.damage(newest, World()) == f"state/{part.name} has changed"
        part.write_bytes(data)
    jobs.run(*stopped)
    assert_unbroken(tmp_path / "run", base.unbroken)


def test_another_run_is_refused_by_name_and_nothing_is_lost(base, stopped, tmp_path, model_dir):
    other = tiny.model(attention_dropout=0.2)
    other.model.norm.weight.data += 1
    other.save_pretrained(tiny.save(tmp_path / "other"))
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    for change, message in [
        (["--global_batch_size", 4], "--global_batch_size was 3 and is now 4"),
        (["--max_seq_length", 200], "--data"),
        (["--model", tmp_path / "other"], "--model's weights"),
        (["--model", model_dir], "attention_dropout was 0.2 and is now 0.0"),
        (["--use_lora"], "--use_lora"),
        (["--optim", "sgd"], "--optim"),
        (["--max_steps", 3], "past this run's 3 steps"),
        (["--eval_only"], "Give --model"),
        (
            ["--model", tmp_path / "run/checkpoint-2", "--overwrite_output_dir"],
            "would be overwritten",
        ),
        (["--overwrite_output_dir", "--lora_rank", 2], "needs --use_lora"),
    ]:
        with pytest.raises(UserError, match=message):
            jobs.run(*stopped, *change)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_data_that_is_now_read_differently_resumes_only_on_request(tmp_path, monkeypatch, capsys):
    """The run is the first release's. The reader has changed since, and drops the last record."""
    monkeypatch.chdir(shutil.copytree(jobs.ROOT / "tests/stored/v1", tmp_path / "v1"))
    flags = [*RUNS["lora"][1].split(), "--output_dir", "lora", "--cache_dir", "cache"]
    outcomes = cache_building._outcomes
    monkeypatch.setattr(
        cache_building, "_outcomes", lambda records, recipe: outcomes(iter([*records][:-1]), recipe)
    )
    with pytest.raises(UserError, match=r"(?s)reads them differently.*--allow_data_change"):
        jobs.run(*flags)
    with pytest.raises(UserError, match="--seed was 42"):
        jobs.run(*flags, "--allow_data_change", "--seed", 1)
    # The exact way on: the rows as the first release packed them.
    packed_flags = [*RUNS["full"][1].split(), "--use_lora", "--lora_rank", 2]
    jobs.run(*packed_flags, "--output_dir", shutil.copytree("lora", "exact"))
    expected = json.loads(Path("expected.json").read_text())["lora"]
    assert logged("exact", "loss") == pytest.approx(expected, rel=1e-4)

    before = jobs.records("lora")
    with jobs.stopping_after(3), pytest.raises(jobs.Stopped):
        jobs.run(*flags, "--allow_data_change", "--save_steps", 1)
    assert "this resume is not exact" in capsys.readouterr().err
    jobs.run(*flags)  # the new checkpoint knows the new data
    assert jobs.records("lora")[:2] == before
    assert logged("lora", "step") == [1, 2, 3, 4]


def test_the_mean_loss_is_that_of_the_whole_window_across_a_resume(base, tmp_path):
    flags = [*base.flags, "--output_dir", tmp_path, "--logging_steps", 3]
    with jobs.stopping_after(4), pytest.raises(jobs.Stopped):
        jobs.run(*flags)
    jobs.run(*flags)
    losses = logged(base.unbroken, "loss")
    assert logged(tmp_path, "loss") == [losses[2], losses[5], losses[6]]
    means = [sum(losses[:3]) / 3, sum(losses[3:6]) / 3, losses[6]]
    assert logged(tmp_path, "mean_loss") == pytest.approx(means)


def test_a_finished_run_is_overwritten_only_on_request(base, tmp_path):
    folder = shutil.copytree(base.unbroken, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="finished run"):
        jobs.run(*base.flags, "--output_dir", folder)
    other_run = ["--max_steps", 1, "--use_lora"]
    jobs.run(*base.flags, *other_run, "--output_dir", folder, "--overwrite_output_dir")
    assert names(folder) == ["checkpoint-1"] and len(jobs.records(folder)) == 1
    assert (folder / "notes.txt").exists() and not (folder / "model.safetensors").exists()
    with pytest.raises(UserError, match="in the way"):
        jobs.run(*base.flags, "--output_dir", tiny.save(tmp_path / "a model"))


def test_save_only_model_leaves_the_result_and_its_logs(base, stopped, tmp_path, capsys):
    jobs.run(*stopped, "--save_only_model")
    assert "can't be extended" in capsys.readouterr().out
    assert not list(tmp_path.glob("run/checkpoint*"))
    assert_unbroken(tmp_path / "run", base.unbroken)
    with pytest.raises(UserError, match="give it as --model"):
        jobs.run(*stopped, "--max_steps", 9)


def test_only_a_runs_own_script_or_a_fork_of_it_carries_it_on(stopped, tmp_path, monkeypatch):
    pairs = ["--data", jobs.ROOT / "examples/brevity.jsonl"]
    # These runs name no script.
    old = shutil.copytree(jobs.ROOT / "tests/stored/v1", tmp_path / "v1")
    other_scripts = {
        tmp_path / "run": ["train_dpo", "train_masked", "train_diffusion"],
        old / "full": ["train_dpo", "train_masked"],
        old / "diffusion": ["train", "train_masked"],
    }
    for folder, scripts in other_scripts.items():
        flags = [*stopped[:2], *pairs, "--output_dir", folder, "--allow_data_change"]
        for script in scripts:
            with pytest.raises(UserError, match="which this one can't carry on"):
                jobs.run(*flags, script=script)
    source = (jobs.ROOT / "train.py").read_text()
    fork = source.replace("    dry_run: ", "    mine: int = 0\n    dry_run: ")
    (tmp_path / "my_fork.py").write_text(fork)
    monkeypatch.syspath_prepend(tmp_path)
    assert jobs.run(*stopped, "--mine", 1, script="my_fork")["step"] == 7


def test_two_runs_cannot_share_a_folder(base, tmp_path):
    flags = [*base.flags, "--output_dir", tmp_path]
    with (
        run_folder.claim(cli.parse(train.Args, flags), launchers={}),
        pytest.raises(UserError, match="Another run"),
    ):
        jobs.run(*flags)


def test_a_later_format_is_refused(stopped, tmp_path):
    path = tmp_path / "run/checkpoint-4/checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="Upgrade packtrain"):
        jobs.run(*stopped)


def test_a_checkpoint_cannot_run_code(stopped, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = tmp_path / "run/checkpoint-4"
    payload = pickle.dumps(Payload())
    (folder / "state/.metadata").write_bytes(payload)
    record = checkpoint.read_record(folder)
    record["crc32"]["state/.metadata"] = zlib.crc32(payload)
    (folder / "checkpoint.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="mkdir"):
        jobs.run(*stopped)
    with pytest.raises(UserError, match="mkdir"):
        jobs.run("--model", folder, "--output_dir", tmp_path / "exported", script="export")
    assert not (tmp_path / "ran").exists()


def test_the_best_checkpoint_is_kept_tested_and_exported(base, tmp_path):
    flags = [*base.flags, "--output_dir", tmp_path / "run"]
    flags += ["--metric_for_best_model", "loss", "--save_total_limit", 1]
    # Up and up, until it diverges.
    flags += ["--eval_steps", 1, "--learning_rate", 1, "--warmup_steps", 7]
    with jobs.stopping_after(6), pytest.raises(jobs.Stopped):
        jobs.run(*flags)
    jobs.run(*flags)
    best = min(jobs.records(tmp_path / "run", "validation"), key=lambda record: record["eval_loss"])
    assert best["step"] < 6
    best_checkpoint = f"checkpoint-{best['step']}"
    assert names(tmp_path / "run") == [best_checkpoint, "checkpoint-7"]
    test_loss = logged(tmp_path / "run", "eval_loss", "test")[0]
    for name in ("", best_checkpoint):
        out = tmp_path / f"scored{name}"
        jobs.run(
            *base.flags, "--model", tmp_path / "run" / name, "--eval_only", "--output_dir", out
        )
        validation_loss = logged(out, "eval_loss", "validation")[0]
        assert validation_loss == pytest.approx(best["eval_loss"], rel=1e-6)
        assert logged(out, "eval_loss", "test")[0] == pytest.approx(test_loss)


def test_checkpoints_are_archived_to_s3_before_they_are_pruned(base, tmp_path, monkeypatch, capsys):
    s3fs = pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.setenv(name, "true")
    try:
        store = s3fs.S3FileSystem()
        store.mkdir("bucket")
        store.pipe("bucket/run/checkpoint-2/checkpoint.json", b"another run's")
        store.pipe("bucket/run/checkpoint-6/config.json", b"another program's")
        archiving = ["--archive_url", "s3://bucket/run", "--save_total_limit", 1]
        jobs.run(*base.flags, *archiving, "--output_dir", tmp_path / "run")
        assert names(tmp_path / "run") == ["checkpoint-2", "checkpoint-6", "checkpoint-7"]
        assert store.cat("bucket/run/checkpoint-6/config.json") == b"another program's"
        assert "checkpoint-2 could not be copied" in capsys.readouterr().err
        store.get("bucket/run/checkpoint-4", str(tmp_path / "again/checkpoint-4"), recursive=True)
    finally:
        server.stop()
    jobs.run(*base.flags, "--output_dir", tmp_path / "again")
    assert_same_weights(tmp_path / "again", base.unbroken)


def test_a_non_finite_step_changes_nothing_and_a_run_of_them_stops(base, tmp_path, monkeypatch):
    plain = train.token_loss
    monkeypatch.setattr(train, "token_loss", lambda *args: plain(*args) * torch.inf)
    folder = tmp_path / "two"
    for _ in range(2):  # the same command again finds nothing left to do, and is no success either
        with pytest.raises(UserError, match="No step changed the weights"):
            jobs.run(*base.flags, "--output_dir", folder, "--max_steps", 2, "--weight_decay", 0.5)
    assert not jobs.weights(folder)
    jobs.run("--model", folder / "checkpoint-2", "--output_dir", tmp_path / "last", script="export")
    assert logged(folder, "loss") == [None, None]
    assert logged(folder, "skipped") == [True, True]
    first_model = base.flags[1]
    assert_same_weights(tmp_path / "last", first_model)
    with pytest.raises(UserError, match="5 steps in a row"):
        jobs.run(*base.flags, "--output_dir", tmp_path / "many")


def test_fp16_lowers_its_scale_until_the_gradient_fits(base, tmp_path, monkeypatch):
    plain = train.token_loss
    monkeypatch.setattr(train, "token_loss", lambda *args: plain(*args) * 100)
    jobs.run(*base.flags, "--output_dir", tmp_path, "--precision", "fp16", "--max_steps", 12)
    skipped = ["skipped" in line for line in jobs.records(tmp_path)]
    assert skipped[0] and not all(skipped)
    loss_scale = checkpoint.read_record(tmp_path / "checkpoint-12")["loss_scale"]
    assert loss_scale["value"] == 2.0 ** (16 - sum(skipped))


def test_out_of_memory_names_the_flags_that_help(base, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "token_loss", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="--gradient_checkpointing"):
        jobs.run(*base.flags, "--output_dir", tmp_path)


def test_ctrl_c_in_the_middle_of_a_step_saves_the_one_before(base, tmp_path, monkeypatch):
    flags = [*base.flags, "--output_dir", tmp_path]
    plain = train.token_loss
    sent = []

    def interrupted(*args):
        if len(jobs.records(tmp_path)) == 3 and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))
        return plain(*args)

    jobs.run(*flags, "--output_dir", tmp_path / "unbroken", "--micro_batch_size", 1)
    monkeypatch.setattr(train, "token_loss", interrupted)
    with pytest.raises(SystemExit, match="130"):
        jobs.run(*flags, "--micro_batch_size", 1)
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-3"]
    jobs.run(*flags, "--micro_batch_size", 1)
    assert_unbroken(tmp_path, tmp_path / "unbroken")


# ---------------------------------------------------------------- real processes and real signals

KILLS = int(os.environ.get("PACKTRAIN_KILLS", 2))


def wait_for_step(alive, folder, step):
    """Until the log shows that step, written by this process and not by the one before."""
    log = folder / "metrics.jsonl"
    started = time.time()
    while not (
        log.exists() and log.stat().st_mtime > started and f'"step": {step},' in log.read_text()
    ):
        assert alive() and time.time() < started + 300, (folder.parent / "output").read_text()
        time.sleep(0.005)


@pytest.mark.lengthy
@pytest.mark.parametrize("script", ["train", "train_diffusion"])
def test_killed_at_random_moments(base, tmp_path, script):
    """Most kills land in a save, which is most of a tiny step. PACKTRAIN_KILLS=20 tries more."""
    flags = [*base.flags, "--max_steps", 3 * KILLS + 6, "--save_steps", 1, "--save_total_limit", 2]
    if script == "train_diffusion":
        flags += ["--max_target_length", 40, "--self_condition", "logits_mean"]
    chance = random.Random(0)
    for kill in range(KILLS):
        process = jobs.start(
            tmp_path / "output", jobs.as_script, script, *flags, "--output_dir", tmp_path / "run"
        )
        try:
            wait_for_step(process.is_alive, tmp_path / "run", 3 * kill + 3)
            time.sleep(chance.uniform(0, 0.12))
        finally:
            process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    for name in ("run", "unbroken"):
        jobs.run(*flags, "--output_dir", tmp_path / name, script=script)
    assert_unbroken(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.distributed
def test_torchrun_survives_the_loss_of_a_rank_and_saves_on_sigterm(base, tmp_path):
    psutil = pytest.importorskip("psutil")
    folder = tmp_path / "run"
    flags = [*base.flags, "--max_steps", 30, "--save_steps", 4]
    flags += ["--config_overrides", "attention_dropout=0"]
    command = [*jobs.on_one_node(2), "--max-restarts", 1]
    command += [jobs.ROOT / "train.py", *flags, "--output_dir", folder]
    agent = jobs.start(tmp_path / "output", jobs.as_torchrun, *command, "--overwrite_output_dir")
    try:
        wait_for_step(agent.is_alive, folder, 6)
        psutil.Process(agent.pid).children()[-1].kill()
        wait_for_step(agent.is_alive, folder, 14)
        agent.terminate()
        agent.join(60)
    finally:
        agent.kill()
    said = (tmp_path / "output").read_text()
    last = logged(folder, "step")[-1]
    assert "Resuming from" in said
    assert f"Stopped after step {last}" in said
    assert names(folder)[-1] == f"checkpoint-{last}"
    assert "To carry on, run the command without --overwrite_output_dir" in said
    for name in ("run", "unbroken"):
        jobs.run(*flags, "--output_dir", tmp_path / name)
    jobs.assert_same_run(folder, tmp_path / "unbroken", tolerance=1e-4)
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).config.attention_dropout == 0


BLOCKING = """
import os, pathlib, signal, sys, time
from packtrain import cli, train
from packtrain.distributed import World
from packtrain.training import runs

def save_and_block(run, save=runs.Run.save_if_due):
    save(run)
    note = pathlib.Path(__file__).with_name(f"blocked{run.world.rank}")
    if run.step == 4 and not note.exists():  # so neither worker can notice the other's death
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        note.write_text(str(os.getpid()))
        time.sleep(300)

restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
print(f"rank {os.environ['RANK']} counts {restarts} restarts", flush=True)
runs.Run.save_if_due = save_and_block
cli.run(train.main, train.Args)
"""


@pytest.mark.distributed
def test_two_nodes_carry_on_when_only_the_second_counts_the_restart(base, tmp_path):
    (tmp_path / "blocking.py").write_text(BLOCKING)
    flags = [*base.flags, "--config_overrides", "attention_dropout=0", "--logging_steps", 3]
    jobs.run(*flags, "--output_dir", tmp_path / "unbroken")
    jobs.run(*flags, "--output_dir", tmp_path / "run", "--max_steps", 1)  # an old run to overwrite
    command = ["--nnodes", 2, "--max-restarts", 1, "--local_addr", "127.0.0.1"]
    command += ["--rdzv_backend", "c10d", "--rdzv_endpoint", f"127.0.0.1:{jobs.free_port()}"]
    command += [tmp_path / "blocking.py", *flags]
    command += ["--output_dir", tmp_path / "run", "--overwrite_output_dir"]
    log = tmp_path / "output"
    notes = [tmp_path / "blocked0", tmp_path / "blocked1"]
    agents = [jobs.start(log, jobs.as_torchrun, *command) for _ in range(2)]
    try:
        deadline = time.time() + 300
        while not all(note.exists() and note.read_text() for note in notes):
            assert all(agent.is_alive() for agent in agents), log.read_text()
            assert time.time() < deadline, log.read_text()
            time.sleep(0.05)
        os.kill(int((tmp_path / "blocked1").read_text()), signal.SIGKILL)
        for agent in agents:
            agent.join(300)
        assert [agent.exitcode for agent in agents] == [0, 0], log.read_text()
    finally:
        for agent in agents:
            agent.kill()
    said = log.read_text()
    assert said.count("rank 0 counts 0 restarts") == 2 and "rank 1 counts 1 restarts" in said
    assert said.count("Deleting the old run") == 1
    assert f"Resuming from {tmp_path / 'run/checkpoint-4'}" in said
    jobs.assert_same_run(tmp_path / "run", tmp_path / "unbroken", tolerance=1e-4)
    expected_means = logged(tmp_path / "unbroken", "mean_loss")
    assert logged(tmp_path / "run", "mean_loss") == pytest.approx(expected_means, rel=1e-4)
