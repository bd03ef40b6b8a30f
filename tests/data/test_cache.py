"""The cache of tokens is reused when it may be, and never when it is stale or damaged."""

import dataclasses

import jobs
import pytest
import tiny
from samples import load, pairs, shown, tokenizer, write

from packtrain import cli, train
from packtrain.console import UserError
from packtrain.data import cache, schemas
from packtrain.data.sources import open_data
from packtrain.flags.data import DataArguments
from packtrain.flags.labels import LabelArguments


@dataclasses.dataclass
class Fork(train.Args):
    margin: float = 0.0
    shout: bool = False
    marked: bool = dataclasses.field(default=False, metadata={"changes_tokens": True})


def opened(folder, *flags):
    """How many caches there are after opening the data with these flags, and its first example."""
    path = write(folder / "a.jsonl", pairs(3))
    words = ["--model", "m", "--output_dir", "o", "--data", path, *flags]
    data = open_data(cli.parse(Fork, words), tokenizer(), 256, tiny.VOCAB, folder / "cache")
    return len(list(folder.glob("cache/*/tokens"))), shown(data)[0]


def test_a_flag_that_a_fork_adds_is_in_the_key_only_if_its_field_says_so(tmp_path):
    assert opened(tmp_path)[0] == 1
    assert opened(tmp_path, "--learning_rate", 0.5, "--output_dir", "p", "--margin", 1)[0] == 1
    assert opened(tmp_path, "--marked")[0] == 2


def test_an_unmarked_flag_of_a_fork_that_replaced_a_reader_is_not_served_stale_tokens(
    tmp_path, monkeypatch
):
    def shouting(record, args, **options):
        return schemas.parse_record(
            record | {"answer": "A" if args.shout else "a"}, args, **options
        )

    monkeypatch.setattr("packtrain.data.examples.parse_record", shouting)
    assert "⟦a" in opened(tmp_path)[1] and "⟦A" in opened(tmp_path, "--shout")[1]


@pytest.mark.parametrize("edit", ["if args.shout:", 'getattr(config.args, "shout", False)'])
def test_an_unmarked_flag_that_an_edited_reader_names_is_in_the_key(tmp_path, monkeypatch, edit):
    monkeypatch.setattr(cache, "_code", [*cache._code(), edit].copy)
    assert opened(tmp_path)[0] == 1
    assert opened(tmp_path, "--margin", 1)[0] == 1
    assert opened(tmp_path, "--shout")[0] == 2


@pytest.mark.parametrize(
    "script", ["pack_data", *sorted(path.stem for path in jobs.ROOT.glob("train*.py"))]
)
def test_only_the_data_flags_of_a_shipped_script_are_in_the_key(script):
    needed = {"train_distill": ["--teacher", "t"], "train_grpo": ["--reward_funcs", "f1"]}
    words = ["--model", "m", "--data", "d", "--output_dir", "o", *needed.get(script, [])]
    args = cli.parse(jobs.script_module(script).Args, words)
    data_flags = LabelArguments() if script == "train_classifier" else DataArguments()
    assert cache._keyed_flags(args) == cache._keyed_flags(data_flags)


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
