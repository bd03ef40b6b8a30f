"""The validation and test files of a folder or a glob are held out."""

import json

import numpy as np
import pytest
from samples import OLD_RUN, load, pairs, shown, write

from packtrain.console import UserError
from packtrain.data.data_files import find_files, for_role
from packtrain.flags.data import DataArguments


def splits(folder, names, pattern="", old_reading=False):
    """Make these files, and give the split of each."""
    for name in names:
        write(folder / name, pairs(1, name))
    args = DataArguments().with_values(old_reading=old_reading)
    found = find_files(str(folder / pattern), args)
    split_of = {path: split for split, paths in found.items() for path in paths}
    return [split_of.get(folder / name) for name in names]


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl"])
def test_a_word_of_the_name_holds_a_file_out(tmp_path, pattern):
    names = {
        "train": ["data", "contest", "latest", "invalid", "device", "interval", "trainset"],
        "validation": ["val", "my_valid", "dev-1", "Evaluation", "eval/a", "devset", "HumanEval"],
        "test": ["test", "data/test-00000-of-00002", "TEST2", "testing/a", "eval/test", "myTest"],
    }
    files = [f"{name}.jsonl" for group in names.values() for name in group]
    expected = [split for split, group in names.items() for _ in group]
    assert splits(tmp_path / "test", files, pattern) == expected  # the folder's own name is no sign


def test_a_glob_takes_the_split_that_it_spells_and_divides_the_folders_it_matches(tmp_path):
    names = ["en/a.jsonl", "en/test.jsonl", "dev/a.jsonl"]
    assert splits(tmp_path, names, "*") == ["train", "test", "validation"]
    assert splits(tmp_path, names, "*/test*") == [None, "train", None]
    assert splits(tmp_path, names, "dev/*") == [None, None, "train"]


@pytest.mark.parametrize("name", ["train_test.jsonl", "test/train.jsonl", "train/dev.jsonl"])
def test_a_name_for_both_training_and_holding_out_is_refused(tmp_path, name):
    with pytest.raises(UserError, match=f"{name} is named both.*--dataset_split all"):
        splits(tmp_path / "set", ["a.jsonl", name])
    assert load(tmp_path, tmp_path / "set", "--dataset_split", "all").examples == {"train": 2}


def test_the_output_says_what_is_held_out(tmp_path, capsys):
    folder = tmp_path / "set"
    for count, name in enumerate(["test", "validation", "data"], 1):
        write(folder / f"{name}.jsonl", pairs(count, name))
    assert load(tmp_path, folder).examples == {"train": 3, "validation": 2, "test": 1}
    assert "held out by name as its test split: test.jsonl." in capsys.readouterr().err
    data = load(tmp_path, folder / "data.jsonl", "--validation_file", folder)
    assert data.examples == {"train": 3, "validation": 2}
    assert "using only its validation split" in capsys.readouterr().err


def test_a_folder_of_test_files_alone_is_not_trained_on_unasked(tmp_path):
    write(tmp_path / "set" / "test.jsonl", pairs(2, "test"))
    with pytest.raises(UserError, match="no train split, only test"):
        load(tmp_path, tmp_path / "set")
    data = write(tmp_path / "a.jsonl", pairs(1, "a"))
    assert load(tmp_path, data, "--validation_file", tmp_path / "set").examples["validation"] == 2


@pytest.mark.parametrize("pattern", ["", "web_*.bin"])
def test_token_files_are_held_out_too(tmp_path, pattern):
    (tmp_path / "set").mkdir()
    np.full(30, 7, np.uint16).tofile(tmp_path / "set" / "web_000001.bin")
    np.full(10, 8, np.uint16).tofile(tmp_path / "set" / "web_val_000000.bin")
    assert load(tmp_path, tmp_path / "set" / pattern).tokens == {"train": 30, "validation": 10}


def test_an_older_run_keeps_its_splits(tmp_path):
    names = ["a/data.jsonl", "a/test.jsonl", "b/train_test.jsonl", "b/test.jsonl"]
    assert splits(tmp_path, names, "a", old_reading=True) == ["train", "train", None, None]
    assert splits(tmp_path, names, "b", old_reading=True) == [None, None, "train", "test"]
    assert splits(tmp_path, names, "b/*", old_reading=True) == [None, None, "train", "train"]
    assert splits(tmp_path, names, "*", old_reading=True) == ["train", "train", "train", None]


def test_an_older_run_is_refused_no_name(tmp_path):
    write(tmp_path / "train_test.jsonl", pairs(1, "a"))
    args = DataArguments().with_values(old_reading=True)
    args = for_role(args, [str(tmp_path)], "validation")
    assert find_files(str(tmp_path), args) == {"train": [tmp_path / "train_test.jsonl"]}


def test_a_folder_that_names_both_leaves_the_choice_to_its_files(tmp_path):
    names = ["train_test_split/train.jsonl", "train_test_split/test.jsonl"]
    assert splits(tmp_path, names) == ["train", "test"]


def test_a_word_in_the_title_of_prose_holds_nothing_out(tmp_path):
    names = {
        "train": [
            "night-train",
            "the-turing-test",
            "src/test/x",
            "src/main/x",
            "wiki.train",
            "001",
        ],
        "validation": ["wiki.valid", "dev/a", "val_2"],
        "test": ["wiki.test", "en/test/a", "de/test", "newstest2014"],
    }
    names["train"].append("en/train/a")
    files = [f"{name}.txt" for group in names.values() for name in group]
    assert splits(tmp_path, files) == [split for split, group in names.items() for _ in group]


def test_prose_beside_records_is_skipped_if_it_is_a_project_s_and_else_refused(tmp_path):
    names = ["a.jsonl", "requirements.txt", "CHANGELOG.md", "test.txt"]
    assert splits(tmp_path, names) == ["train", None, None, "test"]
    with pytest.raises(UserError, match=r"also prose: todo\.txt.*with a glob"):
        splits(tmp_path, ["todo.txt"])
    assert splits(tmp_path, names, old_reading=True) == ["train"] * 4


def stating(*values):
    return [pair | {"Split": value} for pair, value in zip(pairs(9), values, strict=False)]


def test_a_column_called_split_holds_records_out(tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", stating("test", "train", "Dev", None, "test-driven", "val"))
    assert load(tmp_path, path).examples == {"train": 3, "validation": 2, "test": 1}
    assert "holds out a validation and a test split" in capsys.readouterr().err
    assert load(tmp_path, path, "--dataset_split", "all").examples == {"train": 6}
    assert load(tmp_path, path, "--dataset_split", "dev").examples == {"train": 2}
    assert load(tmp_path, path, start=OLD_RUN).examples == {"train": 6}
    only_tests = write(tmp_path / "b.jsonl", stating("test", "test"))
    assert load(tmp_path, only_tests).examples == {"train": 2}


def test_held_out_records_that_the_scan_misses_are_not_trained_on(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("packtrain.data.split_column._SCANNED", 2)
    path = write(tmp_path / "a.jsonl", stating("train", "train", "test", "test"))
    assert load(tmp_path, path).examples == {"train": 2}
    assert "line 3: the records whose 'split' is test are left out" in capsys.readouterr().err


@pytest.mark.parametrize("indent", [None, 2])
def test_records_in_a_text_file_are_read_as_records(tmp_path, indent):
    path = write(tmp_path / "a.jsonl.txt", pairs(2))
    if indent:
        path.write_text(json.dumps(pairs(2), indent=indent))
    assert shown(load(tmp_path, path, "--template", "none")) == ["q0⟦a</s>⟧", "q1⟦aa</s>⟧"]
    assert '"question"' in shown(load(tmp_path, path, "--by_paragraph"))[0]
    assert '"question"' in shown(load(tmp_path, path, start=OLD_RUN))[0]
