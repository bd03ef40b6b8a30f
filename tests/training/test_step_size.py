"""Small data gets small steps, and a run keeps the steps that it began with."""

import json

import jobs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import examples, load, pairs, write

from packtrain import cli, train
from packtrain.data.rows import Rows, divide, join
from packtrain.flags.run import Start
from packtrain.training import step_size


@pytest.mark.parametrize(
    ("rows", "flags", "expected"),
    [
        (1000, "", (8, None)),
        (130, "", (3, None)),
        (10, "", (1, 500)),
        (10, "--num_train_epochs 8", (2, None)),
        (10, "--global_batch_size 8", (8, None)),
        (10, "--max_steps 5", (8, None)),
    ],
)
def test_the_step_shrinks_only_where_no_flag_decides(rows, flags, expected):
    args = cli.parse(train.Args, ["--model", "m", "--dry_run", *flags.split()])
    data = Rows(rows, None, examples=30 * rows, tokens=2000 * rows, supervised=1, digest="")
    assert step_size.choose(args, Start(), data) == expected


def test_dividing_rows_keeps_every_example(tmp_path):
    rows = load(tmp_path, write(tmp_path / "a.jsonl", pairs(40))).splits["train"]
    divided = divide(rows, 70)
    assert len(divided) > 2 * len(rows)
    assert examples(divided) == examples(rows)
    assert (divided.examples, divided.tokens) == (rows.examples, rows.tokens)
    assert divided.supervised == rows.supervised


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=12), st.integers(1, 80))
def test_dividing_never_parts_a_pair(lengths, capacity):
    sides = []
    for pair, length in enumerate(lengths):
        tokens = {"input_ids": [pair] * length, "labels": [pair] * length}
        sides += [tokens | {"seq_lengths": length, "example_ids": pair, "source_ids": 0}] * 2
    row = join(sides)
    divided = divide(Rows(1, lambda _: row, 0, 0, 0, ""), capacity)
    assert [token for part in divided for token in part["input_ids"]] == row["input_ids"].tolist()
    assert all(len(part["seq_lengths"]) == 2 * len(set(part["example_ids"])) for part in divided)


def test_a_run_that_is_made_longer_keeps_its_steps(model_dir, tmp_path, capsys):
    data = write(tmp_path / "a.jsonl", pairs(12))
    run = tmp_path / "run"
    flags = ["--model", model_dir, "--data", data, "--cache_dir", tmp_path, "--output_dir", run]
    jobs.run(*flags)
    assert len(jobs.records(run)) == 12  # an example each, where 8 rows would make one step
    stored = json.loads((run / "args.json").read_text())
    assert stored["global_batch_size"] == 1 and stored["row_tokens"] < 20

    jobs.run(*flags, "--max_steps", 14)
    assert "Resuming from" in capsys.readouterr().out
    assert [line["epoch"] for line in jobs.records(run)[11:]] == [1, 13 / 12, 14 / 12]


@pytest.mark.parametrize(("flags", "steps"), [([], 40), (["--max_seq_length", 256], 20)])
def test_short_plain_text_is_cut_shorter_unless_its_length_is_given(
    model_dir, tmp_path, capsys, flags, steps
):
    (tmp_path / "a.txt").write_text("1234567 " * 639 + "1234567")
    data = ["--data", tmp_path / "a.txt", "--cache_dir", tmp_path]
    jobs.run("--model", model_dir, *data, *flags, "--dry_run")
    assert f"steps      {steps} " in capsys.readouterr().out
