"""The cache of tokens is reused when it may be, and never when it is stale or damaged."""

import dataclasses
import importlib

import jobs
import pytest
import tiny
from samples import load, pairs, shown, tokenizer, write

import cache
import cli
import train
from cli import UserError
from data_arguments import DataArguments
from sources import open_data


def test_a_flag_that_a_fork_adds_is_in_the_key_and_those_of_training_are_not(tmp_path):
    @dataclasses.dataclass
    class Args(train.Args):
        shout: bool = False

    def entries(*flags):
        words = ["--model", "m", "--output_dir", "o", "--data", write(tmp_path / "a.jsonl", pairs(3)), *flags]
        open_data(cli.parse(Args, words), tokenizer(), 256, tiny.VOCAB, tmp_path / "cache")
        return len(list(tmp_path.glob("cache/*/tokens")))

    assert entries() == entries("--learning_rate", 0.5, "--compile", "--output_dir", "other") == 1
    assert entries("--shout") == 2


@pytest.mark.parametrize("script", ["pack_data", *sorted(path.stem for path in jobs.ROOT.glob("train*.py"))])
def test_only_the_data_flags_of_a_shipped_script_are_in_the_key(script):
    """A new flag that changes no token goes in cache._SCRIPT_FLAGS."""
    args = cli.parse(importlib.import_module(script).Args, ["--model", "m", "--data", "d", "--output_dir", "o"])
    assert cache._keyed_flags(args) == cache._keyed_flags(DataArguments())


@pytest.mark.parametrize("name", ["tokens", "examples", "rows"])
def test_a_file_that_is_zeroed_at_the_same_size_is_made_again(tmp_path, name):
    path = write(tmp_path / "a.jsonl", pairs(30))
    right = shown(load(tmp_path, path))
    (file,) = tmp_path.glob(f".cache/*/{name}")
    file.write_bytes(bytes(file.stat().st_size))
    assert shown(load(tmp_path, path)) == right


def test_damage_that_the_samples_miss_is_found_when_its_row_is_read(tmp_path):
    data = load(tmp_path, write(tmp_path / "a.jsonl", pairs(30)))
    with next(tmp_path.glob(".cache/*/tokens")).open("r+b") as file:
        file.seek(400)
        file.write(bytes(4))
    with pytest.raises(UserError, match="are damaged"):
        shown(data)
