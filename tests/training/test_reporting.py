"""What a run reports: metrics.jsonl, the terminal, the plot, TensorBoard and Weights & Biases."""

import json
import math
import sys
from unittest import mock

import pytest
import remotes

from packtrain import console
from packtrain.training.reporting import Reporter, _describe_step, check_reporters, write_whole


def step(step_number, loss=2.0):
    return {
        "step": step_number,
        "loss": loss,
        "grad_norm": 0.5,
        "learning_rate": 1e-4,
        "tokens": 64,
        "tokens_per_second": 1234.5,
    }


def run(folder, start, records, report_to=(), config=None):
    reporter = Reporter(folder, start, 4, list(report_to), config or {})
    for record in records:
        if "split" not in record:
            reporter.advance()
        reporter.log(record)
    reporter.sync()
    reporter.close()
    return reporter


def logged(folder):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


@pytest.mark.plot
def test_lines_are_strict_json_and_readable_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)  # the plot is an extra
    reporter = Reporter(tmp_path, 0, 4, [], {})
    extras = {"skipped": True, "samples": ["NaN"]}
    reporter.log(step(1, math.nan) | {"grad_norm": math.inf} | extras)
    assert logged(tmp_path) == [step(1, None) | {"grad_norm": None} | extras]
    reporter.close()
    assert not (tmp_path / "loss.png").exists()


def test_the_time_left_leaves_out_a_validation_before_the_first_step(tmp_path, monkeypatch, capsys):
    clock = mock.Mock(**{"monotonic.side_effect": [0, 100, 102]})
    monkeypatch.setattr("packtrain.training.reporting.time", clock)
    run(tmp_path, 0, [{"step": 0, "split": "validation", "eval_loss": 1.5}, step(1)])
    assert capsys.readouterr().out.endswith("00:06 left\n")


def test_each_step_appears_once_after_a_resume(tmp_path):
    evaluation = {"step": 2, "split": "validation", "eval_loss": 1.5}
    run(tmp_path, 0, [step(1), step(2), evaluation, step(3), evaluation | {"split": "test"}])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    run(tmp_path, 2, [step(3, 1.0), step(4, 1.0)])
    assert logged(tmp_path) == [step(1), step(2), evaluation, step(3, 1.0), step(4, 1.0)]


def test_a_fresh_start_keeps_nothing(tmp_path):
    run(tmp_path, 0, [{"step": 0, "split": "validation", "eval_loss": 1.5}, step(1)])
    run(tmp_path, 0, [step(1, 3.0)])
    assert logged(tmp_path) == [step(1, 3.0)]


def test_a_damaged_line_is_named(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text(f"{json.dumps(step(1))}\n\0\0\n{json.dumps(step(2))}\n")
    run(tmp_path, 2, [])
    assert logged(tmp_path) == [step(1), step(2)]
    assert "Line 2 of" in capsys.readouterr().err


def test_plain_lines_without_a_terminal(tmp_path, capsys):
    extras = {"shared_tokens": 16, "mfu": 0.41, "peak_memory_gb": 2.53}
    scores = {"step": 1, "split": "test", "eval_loss": 1.5, "eval_loss/web": 1.25}
    run(tmp_path, 0, [step(1) | extras, scores])
    out, err = capsys.readouterr()
    training, evaluation = out.splitlines()
    assert training.startswith(
        "step 1/4: loss 2.0000, 1,234 tokens/s, 25% shared, MFU 41%, 2.5 GB, grad norm 0.500, "
    )
    assert training.endswith(" left")
    assert evaluation == "step 1 test: eval_loss 1.5, eval_loss/web 1.25"
    assert err == ""


def test_a_bar_on_a_terminal(tmp_path, capsys, monkeypatch):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    run(tmp_path, 2, [step(3) | {"a\n\x1b]0;title\x07": 1.0}])
    out, err = capsys.readouterr()
    assert r"a\n\x1b]0;title\x07 1" in err and "\x07" not in err
    assert out == ""
    assert "3/4" in err and "loss 2.0000, 1,234 tokens/s" in err


@pytest.mark.plot
def test_the_plot_holds_the_whole_run(tmp_path, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure").Figure
    drawn = []
    save = figure.savefig

    def keep_and_save(self, *args, **kwargs):
        drawn.append(self)
        save(self, *args, **kwargs)

    monkeypatch.setattr(figure, "savefig", keep_and_save)
    (tmp_path / "metrics.jsonl").write_text(json.dumps(step(1, 3.0)) + "\n")
    evaluation = {"step": 3, "split": "validation", "eval_loss": 1.5}
    run(tmp_path, 1, [step(2), step(3, math.nan), evaluation])
    curves = [[list(line.get_ydata()[:2]) for line in panel.lines] for panel in drawn[0].axes]
    assert curves == [[[3.0, 2.0], [1.5]], [[1e-4, 1e-4]], [[1234.5, 1234.5]]]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_tensorboard_continues_the_run(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(tmp_path, 0, [step(1), step(2), step(3)], ["tensorboard"])
    evaluation = {"step": 3, "split": "validation", "eval_loss": 1.5}
    run(tmp_path, 2, [step(3, 1.0), evaluation], ["tensorboard"])
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()

    def curve(tag):
        return [(event.step, event.value) for event in board.Scalars(tag)]

    assert curve("train/loss") == [(1, 2.0), (2, 2.0), (3, 1.0)]
    assert curve("validation/eval_loss") == [(3, 1.5)]


def test_wandb_continues_the_run_offline(tmp_path, monkeypatch):
    remotes.keep_wandb_offline(monkeypatch, tmp_path / "home")
    monkeypatch.setattr(sys, "argv", ["train.py", "--token", "not-for-upload"])
    wandb = pytest.importorskip("wandb")
    config = {"model": "a-tiny-model", "token": "not-for-upload"}
    ids = []
    try:
        for start in (0, 1, 0):
            reporter = run(tmp_path, start, [step(start + 1, 2.625)], ["wandb"], config)
            ids.append(reporter.wandb.id)
            assert reporter.wandb.settings.program == "packtrain"  # it is in no offline file
    finally:
        wandb.teardown()
    assert ids[0] == ids[1] != ids[2]
    first_run = tmp_path.glob(f"wandb/offline-run-*/run-{ids[0]}.wandb")
    stored = b"".join(path.read_bytes() for path in first_run)
    assert b"train/loss" in stored and b"2.625" in stored and b"a-tiny-model" in stored
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if b"not-for-upload" in path.read_bytes()]


def test_reporters_are_checked_early(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(console.UserError, match=r"\[log\]"):
        check_reporters(["wandb"])
    with pytest.raises(console.UserError, match="Did you mean tensorboard"):
        check_reporters(["tensorbord"])


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_whole(tmp_path / "file", "old")
    with pytest.raises(UnicodeEncodeError):
        write_whole(tmp_path / "file", "new \ud800")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_a_steps_line_shows_a_scripts_own_scores():
    record = {"step": 1, "loss": 2.0, "tokens": 9, "brier": 0.25, "stored/only": 1.0}
    assert _describe_step(record) == "loss 2.0000, brier 0.25"
