"""Everyday control of a run: extending it, stopping early, when it validates, and what it logs."""

import dataclasses
import json
import subprocess
import sys
import time

import jobs
import pytest
import tiny
import torch
from exactness import fast, with_prefixes

from packtrain import __version__, cli, console
from packtrain.training import evaluation, step_log


def logged_steps(folder, split=None):
    return [line["step"] for line in jobs.records(folder, split)]


def assert_same_weights(got, expected):
    torch.testing.assert_close(jobs.weights(got), jobs.weights(expected), rtol=0, atol=0)


@pytest.fixture
def train(model_dir, chats, tmp_path):
    def run(name, *flags):
        common = ["--model", model_dir, *chats, "--global_batch_size", 4]
        return jobs.run(*common, "--output_dir", tmp_path / name, *flags)

    return run


@pytest.mark.parametrize(
    ("flag", "short", "long"), [("--max_steps", 2, 5), ("--num_train_epochs", 1, 2)]
)
def test_a_finished_run_is_extended_with_its_optimizer(train, tmp_path, capsys, flag, short, long):
    constant = ["--lr_scheduler_type", "constant", "--learning_rate", 1e-2, "--split", "8,1,1"]
    train("whole", *constant, flag, long)
    train("run", *constant, flag, short)
    for flags, message in [
        ([flag, short], "finished run"),
        ([flag, 1], "finished run"),
        ([flag, 9, "--seed", 1], "seed"),
    ]:
        with pytest.raises(console.UserError, match=message):
            train("run", *constant, *flags)
        assert json.loads((tmp_path / "run/run.json").read_text())["finished"]
    train("run", *constant, flag, long)
    assert "so is 1.00e-02 at step" in capsys.readouterr().err
    assert_same_weights(tmp_path / "run", tmp_path / "whole")
    for split in (None, "test"):
        assert logged_steps(tmp_path / "run", split) == logged_steps(tmp_path / "whole", split)


def test_early_stopping_ends_with_the_best_also_after_a_kill(train, tmp_path, monkeypatch):
    losses = {1: 3.0, 2: 3.5, 3: 2.0, 4: 2.0, 5: 2.5, 6: 1.0, 7: 1.0, 8: 1.0}
    monkeypatch.setattr(
        evaluation, "causal_scores", lambda run, batcher, split: {"eval_loss": losses[run.step]}
    )
    flags = ["--split", "8,2", "--max_steps", 7, "--eval_steps", 1, "--save_steps", 4]
    flags += ["--early_stopping_patience", 2]
    assert train("whole", *flags)["eval_loss"] == 2.0
    for step in (4, 5):
        with jobs.stopping_after(step), pytest.raises(jobs.Stopped):
            train("killed", *flags)
    train("killed", *flags)
    best = tmp_path / "best"
    jobs.run("--model", tmp_path / "whole/checkpoint-3", "--output_dir", best, script="export")
    for name in ("whole", "killed"):
        assert logged_steps(tmp_path / name) == [1, 2, 3, 4, 5]
        assert_same_weights(tmp_path / name, best)
    for steps in (7, 6):
        with pytest.raises(console.UserError, match="finished run"):
            train("whole", *flags, "--max_steps", steps)
    assert train("whole", *flags, "--max_steps", 8)["eval_loss"] == 1.0


@pytest.mark.parametrize(
    ("flags", "validated", "saved"),
    [
        ("--eval_strategy epoch --save_strategy epoch --eval_on_start", [0, 3, 6, 7], [3, 6, 7]),
        ("--eval_steps 0.25 --save_steps 0.5", [2, 4, 6, 7], [4, 7]),
    ],
)
def test_intervals_are_epochs_or_shares_and_survive_a_resume(
    train, tmp_path, flags, validated, saved
):
    with jobs.stopping_after(saved[0]), pytest.raises(jobs.Stopped):
        train("run", "--split", "8,2", "--max_steps", 7, *flags.split())
    jobs.run("--config", tmp_path / "run/args.json")
    assert logged_steps(tmp_path / "run", "validation") == validated
    checkpoints = tmp_path.glob("run/checkpoint-*")
    assert sorted(int(path.name.removeprefix("checkpoint-")) for path in checkpoints) == saved
    epochs = [line["epoch"] for line in jobs.records(tmp_path / "run")]
    assert epochs == pytest.approx([step / 3 for step in range(1, 8)])


@pytest.mark.parametrize("script", ["train_masked", "train_diffusion", "train_dpo"])
def test_the_other_scripts_validate_at_the_start_and_stop_early(model_dir, chats, tmp_path, script):
    flags = ["--model", model_dir, "--output_dir", tmp_path, "--split", "9,1"]
    flags += ["--global_batch_size", 1, "--learning_rate", 0]
    flags += ["--eval_on_start", "--eval_steps", 1, "--early_stopping_patience", 1]
    if script == "train_dpo":
        flags += ["--data", jobs.ROOT / "examples/brevity.jsonl", *chats[4:]]
    else:
        flags += [*chats, "--max_target_length", 8]
    jobs.run(*flags, script=script)
    assert logged_steps(tmp_path, "validation") == [0, 1, 2]


# Phi's head has a bias, and bloom runs on stock code.
@pytest.mark.parametrize("family", ["llama", "phi", "bloom"])
@pytest.mark.parametrize("training", [True, False])
def test_token_accuracy_is_stocks(family, training):
    stock = tiny.model(family)
    net, batcher = fast(tiny.model(family))
    pairs = with_prefixes()
    for ids, labels in pairs:  # so that some targets are the likeliest token
        ids[-1] = labels[-1] = stock(input_ids=torch.tensor(ids[:-1])[None]).logits[0, -1].argmax()
    right = []
    for ids, labels in pairs:
        predictions = stock(input_ids=torch.tensor(ids)[None]).logits[0, :-1].argmax(-1).numpy()
        right += (predictions == labels[1:])[labels[1:] != -100].tolist()
    net.predictions = None
    for batch in batcher([tiny.row(pairs)]).batches:
        net.train(training)(batch)
    accuracy = step_log.token_accuracy(net, batcher.world)
    assert accuracy == {"mean_token_accuracy": sum(right) / len(right)}


def test_tensorboard_has_the_flags_beside_the_curves(train, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.plugins.hparams import metadata

    given = ["--token", "secret", "--weight_decay", 0.25]
    train("run", "--max_steps", 1, "--report_to", "tensorboard", *given)
    events = reader.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    start = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    flags = metadata.parse_session_start_info_plugin_data(start).hparams
    assert flags["weight_decay"].number_value == 0.25 and "token" not in flags
    curves = set(events.Tags()["scalars"])
    assert {"train/loss", "train/epoch", "train/mean_token_accuracy"} <= curves


def test_a_sweep_holds_the_split_fixed(train):
    def held_out(*flags):
        return train("scores", "--split", "7,3", "--eval_only", *flags)["eval_loss"]

    loss = held_out("--seed", 5)
    assert held_out("--seed", 1, "--split_seed", 5) == loss
    assert held_out("--seed", 2, "--split_seed", 5) == loss
    assert held_out("--seed", 1) != loss


def test_the_second_step_of_each_start_is_profiled(train, tmp_path, capsys):
    flags = ["--profile", "--max_steps", 5, "--save_steps", 1]
    for last in (2, 4):
        with jobs.stopping_after(last), pytest.raises(jobs.Stopped):
            train("run", *flags)
        assert capsys.readouterr().out.count("Self CPU time total") == 1
    train("run", *flags)
    assert "checkpoint-4.\n" in capsys.readouterr().out, "no flag has changed"


def test_a_run_speaks_before_torch_loads(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    command = [sys.executable, jobs.ROOT / "train.py", "--model", "m", "--dry_run"]
    done = subprocess.run(
        command, env=jobs.ENV | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.stderr.splitlines() == [
        f"packtrain {__version__}: loading torch and transformers...",
        "torch was imported",
    ]


@pytest.mark.parametrize("terminal", [False, True])
def test_only_long_work_is_announced(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with console.working("Blinking"):
        pass
    said = ""
    deadline = time.monotonic() + 60
    with console.working("Waiting"):
        while "Waiting" not in said and time.monotonic() < deadline:
            time.sleep(0.05)
            said += capsys.readouterr().err
    assert said.strip().startswith("Waiting... 00:0" if terminal else "Waiting...")
    assert "Blinking" not in said


@dataclasses.dataclass(kw_only=True)
class WithBrier(jobs.script_module("train").Args):
    lower_is_better = ("brier",)


def run_with_scores(model_dir, chats, folder, monkeypatch, scores_by_step):
    def score(run, batcher, split):
        assert not torch.is_grad_enabled() and not run.net.training
        return scores_by_step[run.step]

    monkeypatch.setattr(evaluation, "causal_scores", score)
    flags = ["--model", model_dir, *chats, "--split", "8,2", "--max_steps", 2, "--eval_steps", 1]
    flags += ["--metric_for_best_model", "brier", "--output_dir", folder]
    return jobs.script_module("train").main(cli.parse(WithBrier, list(map(str, flags))))


def test_a_script_says_which_way_its_own_score_is_better(model_dir, chats, tmp_path, monkeypatch):
    scores = {1: {"eval_brier": 0.1}, 2: {"eval_brier": 0.9}}
    assert run_with_scores(model_dir, chats, tmp_path, monkeypatch, scores)["eval_brier"] == 0.1


def test_a_score_that_validation_does_not_give_is_named(model_dir, chats, tmp_path, monkeypatch):
    with pytest.raises(cli.UserError, match="no eval_brier, but only eval_other"):
        run_with_scores(model_dir, chats, tmp_path, monkeypatch, {1: {"eval_other": 0.1}})


def test_a_metric_that_can_score_nothing_is_refused_in_a_dry_run(train):
    with pytest.raises(console.UserError, match="tool_call"):
        train("run", "--split", "8,2", "--metrics", "tool_call", "--dry_run")
