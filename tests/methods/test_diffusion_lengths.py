"""The length of diffusion's replies comes from the data: each is trained whole, or is dropped."""

import json
import re

import jobs
import numpy as np
import pytest
import tiny

from packtrain import console
from packtrain.methods import diffusion_lengths
from packtrain.methods.diffusion_lengths import choose_length

SCRIPTS = ["train_masked", "train_diffusion"]


@pytest.mark.parametrize(
    ("replies", "length"),
    [
        ([300], 300),
        ([5, 5, 900], 900),  # too few to call one an outlier
        ([5] * 20 + [900], 5),
        ([5] * 20 + [128], 128),
        ([200] * 20 + [400, 5000], 400),
        ([5] * 980 + [900] * 20, 5),
        ([5] * 950 + [900] * 50, 900),  # these are a kind of reply
    ],
)
def test_the_length_holds_the_longest_reply_that_is_no_outlier(replies, length):
    assert choose_length(np.array(replies)) == length


# ---------------------------------------------------------------- whole runs


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lengths") / "llama"
    tiny.save(folder, "llama", max_position_embeddings=4096)
    return folder


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    """run(script, flags) gives what the script printed."""
    monkeypatch.chdir(tmp_path)

    def run(script, flags):
        common = f"--model {model} --cache_dir cache"
        if "book.txt" not in flags:
            common += " --template none"
        jobs.run(*f"{common} {flags}".split(), script=script)
        return capsys.readouterr().out

    return run


def write_replies(name, lengths):
    """A letter is a token, so these are the replies' lengths with their end token."""
    with open(name, "w") as file:
        for index, length in enumerate(lengths):
            record = {"prompt": f"{name} {index}:", "completion": "a" * (length - 2) + "z"}
            print(json.dumps(record), file=file)


def length_in(plan):
    return int(re.findall(r"max_target_length (\d+)", plan)[-1])


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_reply_longer_than_a_usual_row_is_trained_whole(run, script):
    write_replies("long.jsonl", [2100])
    said = run(script, "--data long.jsonl --dry_run")
    assert said.count("(2,100 supervised)") == 1
    assert length_in(said) == 2100


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_outlier_is_dropped_and_counted_and_held_out_replies_are_kept(run, script):
    write_replies("train.jsonl", [6] * 20 + [700])
    write_replies("held.jsonl", [9])
    said = run(script, "--data train.jsonl --validation_file held.jsonl --dry_run")
    assert "1 × dropped: a reply is longer than --max_target_length 9 " in said
    assert "(180 supervised)" in said
    assert "validation: 1 example" in said


def test_packed_folders_are_measured_unless_they_are_filled(run):
    write_replies("a.jsonl", [6, 150])
    write_replies("b.jsonl", [4])
    run("pack_data", "--data a.jsonl --output_dir plain")
    fill = "--max_target_length 160 --pad_to_max_target_length"
    run("pack_data", f"--data a.jsonl --output_dir filled {fill}")
    assert length_in(run("train_masked", "--data b.jsonl plain --dry_run")) == 150
    assert length_in(run("train_masked", "--data b.jsonl filled --dry_run")) == 160


def test_plain_text_is_tokenized_once_and_binds_no_later_replies(run, tmp_path):
    (tmp_path / "book.txt").write_text("Once upon a time. " * 20)
    said = run("train_masked", "--data book.txt --max_steps 1 --output_dir run")
    assert length_in(said) == 128
    assert len(list(tmp_path.glob("cache/packtrain/*/tokens"))) == 1
    write_replies("a.jsonl", [6])
    assert length_in(run("train_masked", "--model run --data a.jsonl --dry_run")) == 6


def test_measuring_repeats_no_message_and_hides_none_that_explains_a_failure(
    model, tmp_path, capsys
):
    (tmp_path / "a.csv").write_text("prompt,completion\nPeru,Lima\nChile,Santiago\n")
    flags = ["--model", model, "--data", tmp_path / "a.csv", "--cache_dir", tmp_path, "--dry_run"]
    jobs.run(*flags, script="train_masked")
    assert "".join(capsys.readouterr()).count("a.csv: read prompt, completion") == 1
    with pytest.raises(console.UserError, match="weights for"):
        jobs.run(*flags, "--data_weights", 1, 2, script="train_masked")
    assert "a.csv: read prompt, completion" in capsys.readouterr().out


def test_a_long_prompt_gets_the_fill_that_fits_and_a_masked_end_gets_none(run, tmp_path):
    labels = [[-100] * 2 + [9] * 29 + [2], [-100] * 30 + [9, 2], [-100, 9, 9, -100, -100]]
    with (tmp_path / "ids.jsonl").open("w") as file:
        for own in labels:
            print(json.dumps({"input_ids": np.abs(own).tolist(), "labels": own}), file=file)
    said = run("train_masked", "--data ids.jsonl --max_seq_length 40 --dry_run")
    assert "train: 2 examples, 72 tokens (40 supervised)" in said
    assert "1 × dropped: the end of a reply is masked" in said


def test_truncation_takes_only_the_fill(run):
    write_replies("a.jsonl", [6])
    assert length_in(run("train_diffusion", "--data a.jsonl --truncation_length 3 --dry_run")) == 9


def test_quiet_holds_back_notices_too(capsys):
    with console.quiet():
        console.notice("first")
    console.notice("second")
    assert capsys.readouterr().err == "note: second\n"


def test_data_in_which_no_reply_fits_is_refused_with_the_reason(run):
    write_replies("a.jsonl", [60])
    with pytest.raises(console.UserError, match="longer than --max_seq_length 48"):
        run("train_masked", "--data a.jsonl --max_seq_length 48 --dry_run")


@pytest.mark.parametrize(
    ("script", "key"), [("train_masked", "masked_diffusion"), ("train_diffusion", "diffusion")]
)
def test_the_length_is_saved_and_outlasts_other_data(run, tmp_path, script, key):
    flags = "--data a.jsonl --output_dir run --max_steps 2 --save_steps 1"
    write_replies("a.jsonl", [6, 11])
    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        run(script, flags)
    write_replies("a.jsonl", [6, 30])
    said = run(script, f"{flags} --allow_data_change")
    assert "1 × dropped: a reply is longer than --max_target_length 11 " in said
    assert json.loads((tmp_path / "run/config.json").read_text())[key]["max_target_length"] == 11

    write_replies("short.jsonl", [4])
    assert length_in(run(script, "--model run --data short.jsonl --dry_run")) == 11
    assert length_in(run(script, "--model run --data a.jsonl --dry_run")) == 30


def test_a_large_split_is_sampled(run, monkeypatch):
    write_replies("a.jsonl", [20] * 40)
    monkeypatch.setattr(diffusion_lengths, "_MAX_ROWS_MEASURED", 4)
    measured = []
    monkeypatch.setattr(
        diffusion_lengths, "choose_length", lambda replies: measured.append(replies) or 20
    )
    run("train_masked", "--data a.jsonl --max_seq_length 40 --dry_run")
    assert measured[0].tolist() == [20] * 4
