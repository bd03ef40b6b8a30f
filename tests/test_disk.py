"""No command deletes or replaces what packtrain did not record writing, or what it reads."""

import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import jobs
import pytest
import tiny
from samples import pairs, write

from packtrain import cli, disk, train
from packtrain.console import UserError
from packtrain.model import checkpoint
from packtrain.training import run_folder

OVERWRITE = "--overwrite_output_dir"


def contents(folder):
    names = [name for name in disk.files_in(Path(folder)) if name != ".lock"]
    return {name: Path(folder, name).read_bytes() for name in names}


def put(folder, *names):
    """Write files as a user would, and return them as contents() does."""
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text("mine")
    return dict.fromkeys(names, b"mine")


@contextmanager
def refused(folder, message):
    """The block must end in this message, and change nothing in the folder."""
    before = contents(folder)
    with pytest.raises(UserError, match=message):
        yield
    assert contents(folder) == before


@pytest.fixture(scope="module")
def flags(model_dir, chats):
    short_run = ["--max_steps", 2, "--save_steps", 1, "--global_batch_size", 1]
    return ["--model", model_dir, *chats, *short_run]


@pytest.fixture(scope="module")
def finished(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    jobs.run(*flags, "--output_dir", folder, "--profile")
    return folder


@pytest.fixture
def run(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(finished, "run"))


# ---------------------------------------------------------------- the routine


def test_a_killed_temporary_path_is_swept_but_a_live_one_and_a_lookalike_stay(tmp_path):
    code = (
        "import os, pathlib\n"
        "from packtrain import disk\n"
        "with disk.temporary_path(pathlib.Path('out')) as temporary:\n"
        "    temporary.mkdir()\n"
        "    (temporary / 'old').touch()\n"
        "    os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=jobs.ENV).returncode == 9
    (killed,) = tmp_path.iterdir()
    mine = put(tmp_path, ".out.partial/draft/notes", ".out.partial/record", ".out.1.partial")
    with disk.temporary_path(tmp_path / "out") as live:
        live.write_text("live")
        with disk.temporary_path(tmp_path / "out") as temporary:
            put(temporary, "new")
            disk.publish(temporary, tmp_path / "out")
        assert live.read_text() == "live" and not killed.exists()
    assert contents(tmp_path) == mine | {"out/new": b"mine"}


def test_a_file_is_synced_before_it_has_its_name_and_the_name_after(tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "a").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    disk.write(tmp_path / "a", "text")
    assert synced == [((tmp_path / "a").stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_no_recorded_name_leads_out_of_the_folder(tmp_path):
    mine = put(tmp_path, "outside/file", "folder/now a folder/file")
    (tmp_path / "folder/link").symlink_to(tmp_path / "outside")
    (tmp_path / "folder/log").symlink_to(tmp_path / "outside/file")
    disk.write(tmp_path / "folder/log", "new")
    outside = ["../outside/file", str(tmp_path / "outside/file"), "link/file"]
    disk.delete(tmp_path / "folder", [*outside, "link", "now a folder", "", "log"])
    assert contents(tmp_path) == mine


# ---------------------------------------------------------------- run folders


@pytest.mark.parametrize("listed", ["everything", "the model", "nothing"])
def test_overwriting_deletes_the_old_run_and_nothing_else(flags, run, listed, capsys):
    if listed != "everything":  # by the first release: finished, or killed as it moved its model in
        (run / "README.md").unlink()  # it wrote no card
        files = json.loads((run / "run.json").read_text())["files"] if listed == "the model" else []
        record = {"format_version": 1, "finished": bool(files), "files": files, "launcher": 1}
        write(run / "run.json", [record])
    shutil.copytree(run / "checkpoint-2", run / "checkpoint-2-best")
    mine = {name: content for name, content in contents(run).items() if "best" in name}
    mine |= put(run, "checkpoint-2.tar.gz", "model_v1.safetensors", ".a.partial")
    mine |= put(run, "wandb/notes", "tensorboard/notes")
    mine |= put(run, "checkpoint-1/notes", "checkpoint-2/state.txt", "checkpoint-9/notes")
    jobs.run(*flags, "--output_dir", run, OVERWRITE, "--use_lora", "--max_steps", 1)
    lines = capsys.readouterr().out.splitlines()
    said = next(line for line in lines if line.startswith("Deleting"))
    for name in ("checkpoint-1, checkpoint-2, ", "args.json", "model.safetensors"):
        assert name in said
    assert "best" not in said
    record = json.loads((run / "run.json").read_text())
    after = contents(run)
    ours = [*record["files"], *record["logs"]]
    ours += [f"checkpoint-1/{name}" for name in checkpoint.files(run / "checkpoint-1")]
    assert {name: after[name] for name in after.keys() - {*ours, "run.json"}} == mine
    assert not {"model.safetensors", "trace.json"} & after.keys() and len(jobs.records(run)) == 1


@pytest.mark.plot
def test_every_file_of_a_run_is_recorded(flags, tmp_path):
    pytest.importorskip("tensorboard")
    more = ["--max_target_length", 8, "--num_inference_diffusion_steps", 1]
    more += ["--report_to", "tensorboard"]
    jobs.run(*flags, *more, "--output_dir", tmp_path, script="train_diffusion")
    old = contents(tmp_path)
    assert {"samples.jsonl", "loss.png"} < old.keys()
    assert any(name.startswith("tensorboard/") for name in old)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("packtrain.training.runs.Run._open_folder", lambda *_: 1 / 0)
        jobs.run(*flags, "--output_dir", tmp_path, OVERWRITE)
    assert contents(tmp_path).keys() == {"run.json"}


def test_pruning_leaves_what_was_put_in_a_checkpoint_and_follows_no_link(flags, run):
    shutil.move(run / "checkpoint-1", "elsewhere")
    (run / "checkpoint-1").symlink_to(Path("elsewhere").resolve())
    (run / "run.json").write_text((run / "run.json").read_text().replace("true", "false"))
    linked = contents("elsewhere")
    mine = put(run / "checkpoint-2", "answers.jsonl")
    jobs.run(*flags, "--output_dir", run, "--max_steps", 3, "--save_total_limit", 1)
    assert contents("elsewhere") == linked and contents(run / "checkpoint-2") == mine
    assert checkpoint.listed(run) == [run / "checkpoint-3"]


@pytest.mark.parametrize(
    "name", ["config.json", "metrics.jsonl", "run.json", "checkpoint-5/config.json", ".lock"]
)
def test_a_name_that_the_run_needs_is_refused_at_once(flags, tmp_path, name):
    put(tmp_path, name)
    (tmp_path / name).write_text(
        '{"format_version": 1, "files": ["notes"], "by": "another program"}'
    )
    put(tmp_path, "notes")
    with refused(tmp_path, f"{name} is (in the way|damaged, or is not packtrain's)"):
        jobs.run(*flags, "--output_dir", tmp_path, OVERWRITE)
    assert (tmp_path / name).stat().st_size


def test_a_file_is_the_runs_only_while_it_is_as_written(flags, run):
    for name in ("config.json", "model.safetensors", "metrics.jsonl", "args.json"):
        written = (run / name).read_bytes()
        (run / name).write_bytes(written[:-9] + b"X" + written[-8:])
        with refused(run, f"{name} is in the way"):
            jobs.run(*flags, "--output_dir", run, OVERWRITE)
        (run / name).write_bytes(written)
    mine = put(run, "README.md", "trace.json")
    put(run, "checkpoint-1/README.md")
    jobs.run(*flags, "--output_dir", run, OVERWRITE)
    assert mine.items() < contents(run).items()
    assert contents(next(run.glob("checkpoint-1.kept-*"))) == {"README.md": b"mine"}
    put(run, "args.json")
    jobs.run(*flags, "--output_dir", run, "--max_steps", 3)
    assert [path.read_text() for path in run.glob("args.json.kept-*")] == ["mine"]


def test_a_killed_run_knows_the_files_that_it_had_finished(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "seal_logs", lambda _: None)  # a kill leaves no time for that
    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        jobs.run(*flags, "--output_dir", tmp_path)
    put(tmp_path, "args.json")
    with refused(tmp_path, "args.json is in the way"):
        jobs.run(*flags, "--output_dir", tmp_path, OVERWRITE)
    (tmp_path / "args.json").unlink()
    jobs.run(*flags, "--output_dir", tmp_path, OVERWRITE)


def test_every_refusal_comes_before_the_first_deletion(flags, run, monkeypatch):
    pairs = write(Path("pairs.jsonl"), [{"question": "a", "chosen": "b", "rejected": "c"}])
    dpo_flags = [*flags[:2], "--data", pairs, *flags[4:]]
    needed = ["reference.json", "net.safetensors", "checkpoint-7", "checkpoint-8/tokenizer.json"]
    for name in needed:
        put(run, name)
        with refused(run, f"{name} is in the way"):
            jobs.run(*dpo_flags, "--output_dir", run, OVERWRITE, script="train_dpo")
        (run / name).unlink()
    wandb = mock.Mock(Error=KeyError)
    wandb.login.side_effect = KeyError
    wandb.setup.return_value.settings.mode = "online"
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    with refused(run, "wandb login"):
        jobs.run(*flags, "--output_dir", run, OVERWRITE, "--report_to", "wandb")


def test_a_fetched_checkpoint_does_not_make_the_files_beside_it_ours(flags, run):
    shutil.copytree(run / "checkpoint-1", "project/checkpoint-1")
    put("project", "args.json", "metrics.jsonl")
    with refused("project", "args.json is in the way"):
        jobs.run(*flags, "--output_dir", "project")


@pytest.mark.parametrize("listed", [True, False])
def test_a_log_that_these_flags_never_write_is_the_users(flags, run, listed):
    if not listed:  # as the first release wrote it
        record = {"format_version": 1, "finished": True, "files": []}
        (run / "run.json").write_text(json.dumps(record))
    mine = put(run, "samples.jsonl", "wandb_run_id")
    jobs.run(*flags, "--output_dir", run, "--overwrite_output_dir")
    assert mine.items() <= contents(run).items()


def test_scores_are_added_to_no_file_but_our_own(flags, run):
    data = write(Path("scores/metrics.jsonl"), pairs(3))
    with refused("scores", "would be overwritten"):
        jobs.run(*flags[:2], "--data", data, "--eval_only", "--output_dir", "scores")
    with refused("scores", "is in the way"):
        jobs.run(*flags, "--eval_only", "--output_dir", "scores")
    # Scores as the first release wrote them.
    write(data, [{"step": 0, "split": "train", "eval_loss": 1.0, "eval_perplexity": 2.7}])
    with refused("scores", "holds a finished run"):
        jobs.run(*flags, "--output_dir", "scores")
    jobs.run(*flags, "--output_dir", "scores", "--overwrite_output_dir")
    assert len(jobs.records("scores")) == 2 and not jobs.records("scores", "train")


def test_what_a_run_reads_is_not_overwritten(flags, run):
    jobs.run(*flags, "--model", run, "--use_lora", "--output_dir", run / "lora", "--max_steps", 1)
    Path("linked").mkdir()
    Path("linked/inner").symlink_to(run.resolve())
    for reads in [
        ["--model", run / "lora", "--merge_lora"],
        ["--model", run / "lora/checkpoint-1"],
        ["--tokenizer_name", "run"],
        ["--template", "run"],
        ["--tokenizer_name", run / "checkpoint-1"],
        ["--template", run / "chat_template.jinja"],
        ["--config", run / "args.json"],
        ["--data", run / "metrics.jsonl"],
        ["--data", "linked"],
        ["--validation_file", "r*/*.jsonl"],
    ]:
        with refused(run, f"{reads[0]} .* would be overwritten"):
            jobs.run(*flags, *reads, "--output_dir", run, OVERWRITE)
    # Neither a model above the folder nor a flag that happens to spell its name is at risk.
    again = [OVERWRITE, "--max_steps", 1]
    jobs.run(*flags, "--model", run, "--output_dir", run / "lora", *again)
    jobs.run(*flags, "--output_dir", run.rename("tulu"), "--template", "tulu", *again)
    jobs.run(*flags, "--output_dir", Path("tulu").rename("full"), "--sharding", "full", *again)


def test_a_run_resumes_from_its_own_flags_and_leaves_them(flags, tmp_path):
    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        jobs.run(*flags, "--output_dir", tmp_path)
    before = (tmp_path / "args.json").read_text()
    jobs.run("--config", tmp_path / "args.json", "--max_steps", 3)
    assert (tmp_path / "args.json").read_text() == before and len(jobs.records(tmp_path)) == 3


def test_a_requeued_job_carries_on_and_a_person_starts_afresh(flags, tmp_path, monkeypatch, capsys):
    for job, restarts, resumes in [(7, 0, False), (7, 1, True), (7, 1, False), (8, 2, False)]:
        monkeypatch.setenv("SLURM_JOB_ID", str(job))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        with jobs.stopping_after(1 + resumes), pytest.raises(jobs.Stopped):
            jobs.run(*flags, "--output_dir", tmp_path, OVERWRITE)
        assert ("Resuming from" in capsys.readouterr().out) == resumes


def test_one_surviving_node_makes_it_a_restart(flags, run):
    args = cli.parse(train.Args, [*flags, "--output_dir", run, OVERWRITE])
    run_folder.prepare(args, {"first node": "1", "second node": "1"})
    run_folder.add_log(run / "log")
    put(run, "log")
    run_folder.prepare(args, {"a spare node": "2", "second node": "2"})
    assert (run / "log").exists()
    run_folder.prepare(args, {"another job's node": "3"})
    assert not (run / "log").exists()


# ---------------------------------------------------------------- the other scripts


def test_packing_again_replaces_only_the_rows(model_dir, tmp_path, capsys):
    project = tmp_path / "project"
    raw = write(project / "raw.jsonl", pairs(20))
    config = write(project / "packtrain.json", [{"model": model_dir}])

    def pack(*more):
        flags = ["--model", model_dir, "--output_dir", project, OVERWRITE]
        jobs.run(*flags, *more, script="pack_data")

    with refused(project, "not a packed folder"):
        pack("--config", config, "--data", raw)
    # Nor is it read as a manifest.
    jobs.run("--config", config, "--data", project, "--show", 1, script="pack_data")

    raw = project.rename(tmp_path / "old") / raw.name
    pack("--data", raw, "--split", "1,1")
    mine = put(project, "README.md", "train/notes")
    for data in (project, project / "train", project / "*/*.arrow"):
        with refused(project, "would be overwritten"):
            pack("--data", data)
    pack("--data", shutil.copy(raw, project))
    after = contents(project)
    assert mine.items() < after.items()
    assert "raw.jsonl" in after
    assert not (project / "validation").exists()
    assert "Replaced the old rows" in capsys.readouterr().out


def test_an_export_takes_nothing_from_an_earlier_temporary_folder(model_dir, tmp_path):
    mine = put(tmp_path, ".out.partial/adapter_config.json")
    jobs.run("--model", model_dir, "--output_dir", tmp_path / "out", script="export")
    assert contents(tmp_path / "out").keys() == contents(model_dir).keys()
    assert mine.items() < contents(tmp_path).items()


def test_generate_replaces_only_its_own_output_and_never_its_input(tmp_path):
    model = Path(tiny.save(tmp_path / "model"))
    data = write(tmp_path / "data/a.jsonl", [{"prompt": "a", "completion": "b"}])

    def generate(output, source=data):
        flags = ["--model", model, "--data", source, "--max_new_tokens", 1]
        jobs.run(*flags, "--output_file", output, "--overwrite_output_file", script="generate")

    put(tmp_path, "thesis.txt", "new.jsonl.metrics.json")
    write(tmp_path / "labelled.jsonl", [{"prompt": "a", "completion": "b", "grade": 1}])
    write(tmp_path / "training.jsonl", [{"prompt": "a", "completion": "b"}])
    for output, source, message in [
        (data, data.parent, "would be overwritten"),
        (data, data.parent / "*.jsonl", "would be overwritten"),
        (model / "config.json", data, "would be overwritten"),
        (tmp_path / "thesis.txt", data, "did not write it"),
        (tmp_path / "labelled.jsonl", data, "did not write it"),
        (tmp_path / "training.jsonl", data, "did not write it"),
        (tmp_path / "new.jsonl", data, "in the way"),
    ]:
        with refused(tmp_path, message):
            generate(output, source)
    generate(write(model / "out.jsonl", [{"prompt": "old", "completion": "old", "references": []}]))
    assert "old" not in (model / "out.jsonl").read_text()


# ---------------------------------------------------------------- a full disk


@contextmanager
def room_for(size):
    """Writes really fail, in Python and in Rust alike, once a file passes this size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_one_line_and_costs_nothing(flags, run, model_dir, capsys):
    out = write(Path("out.jsonl"), [{"prompt": "a", "completion": "b", "references": []}])
    full = r"^Can't write .*: File too large"
    with refused(".", full), room_for(20_000):
        jobs.run("--model", model_dir, "--output_dir", "exported", script="export")
    asking = ["--model", model_dir, "--prompt", "a" * 200, "--max_new_tokens", 1]
    with refused(".", full), room_for(100):
        jobs.run(*asking, "--output_file", out, "--overwrite_output_file", script="generate")
    (run / "run.json").write_text((run / "run.json").read_text().replace("true", "false"))
    resumable = rf"{full}.*\nThe same command carries on"
    with pytest.raises(UserError, match=resumable), room_for(20_000):
        jobs.run(*flags, "--output_dir", run)  # only the final export is left to do
    jobs.run(*flags, "--output_dir", run)
    assert "Finished" in capsys.readouterr().out and not list(run.glob(".*.partial"))
