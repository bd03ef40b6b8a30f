"""pack_data.py writes a folder that holds the raw data's rows, and that training can trust."""

import itertools
import json
import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from samples import examples, load, pairs, shown, write

from packtrain import cli, pack_data
from packtrain.console import UserError
from packtrain.data.sources import open_data
from packtrain.flags.data import DataArguments

datasets = pytest.importorskip("datasets")


@pytest.fixture
def pack(tmp_path, model_dir):
    def pack(*flags, records=None):
        path = write(tmp_path / "a.jsonl", records or pairs(30))
        words = ["--model", model_dir, "--data", path, "--output_dir", tmp_path / "packed", *flags]
        pack_data.main(cli.parse(pack_data.Args, words))
        return tmp_path / "packed"

    return pack


def test_the_folder_opens_with_datasets_and_holds_the_rows_of_the_raw_data(tmp_path, pack):
    folder = pack("--split", "8,1,1")
    raw = load(tmp_path, tmp_path / "a.jsonl", "--split", "8,1,1")
    packed = load(tmp_path, folder, "--split", "8,1,1")
    stored = datasets.load_from_disk(folder)
    assert list(stored) == ["train", "validation", "test"]
    columns = ["input_ids", "labels", "seq_lengths", "example_ids", "source_ids"]
    assert stored["train"].column_names == columns
    for split, data in itertools.product(stored, (raw, packed)):
        rows = [{name: row[name].tolist() for name in row} for row in data.splits[split]]
        assert list(stored[split]) == rows
    about_rows = ["fingerprint", "examples", "tokens", "source_names"]
    for name in [*about_rows, "stop_token_ids", "template", "prompts"]:
        assert getattr(packed, name) == getattr(raw, name)
    manifest = json.loads((folder / "packtrain.json").read_text())
    assert (manifest["format_version"], manifest["template"]) == (1, tiny.TEMPLATE)
    assert manifest["counts"]["train"]["examples"] == 24 and raw.stop_token_ids == [2, 5]


def test_show_marks_the_supervised_part(pack, capsys):
    pack("--show", 2, "--template", "none")
    said = capsys.readouterr().out
    assert "q0⟦a</s>⟧" in said and "q1⟦aa</s>⟧" in said and "q2" not in said


def test_plain_text_needs_no_labels(tmp_path, pack):
    folder = pack(records=[{"text": "ab"}])
    assert "labels" not in datasets.load_from_disk(folder)["train"].column_names
    assert shown(load(tmp_path, folder)) == ["⟦ab</s>⟧"]


def test_output_is_whole_or_absent_and_never_replaced_silently(tmp_path, pack, monkeypatch):
    folder = tmp_path / "packed"
    folder.mkdir()
    (folder / "thesis.txt").write_text("mine")
    with pytest.raises(UserError, match="not a packed folder"):
        pack("--overwrite_output_dir")
    (folder / "thesis.txt").unlink()
    pack()
    with pytest.raises(UserError, match="--overwrite_output_dir"):
        pack()
    (folder / "train/dataset_info.json").write_text('{"description": "my own"}')
    with pytest.raises(UserError, match=r"dataset_info\.json is in the way"):
        pack("--overwrite_output_dir")
    (folder / "train/dataset_info.json").unlink()
    pack("--overwrite_output_dir", records=pairs(2))

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UserError, match="No space"):
        pack("--overwrite_output_dir")
    assert load(tmp_path, folder).examples == {"train": 2}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "packed"]


@pytest.mark.parametrize(
    "flags", ["--max_seq_length 64", "--split 1,1", "--template tulu", "--max_train_samples 1"]
)
def test_what_a_packed_folder_cannot_honour_is_refused(tmp_path, pack, flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        load(tmp_path, pack(), *flags.split())


def test_rows_longer_than_the_default_are_taken_if_the_model_can(pack, model_dir):
    args = DataArguments(model=model_dir, data=[str(pack())])
    data = open_data(args, tiny.tokenizer(), 64, tiny.VOCAB, check_length=lambda length: None)
    assert data.max_seq_length == max(len(row["input_ids"]) for row in data.splits["train"]) > 64


def test_another_tokenizer_a_smaller_model_and_a_cut_off_folder_are_refused(tmp_path, pack):
    folder = pack("--added_tokens", "aa")
    same = tiny.tokenizer()
    same.add_tokens(["aa", "later"])
    other = tiny.tokenizer()
    other.add_tokens(["bb"])
    assert load(tmp_path, folder, using=same).examples == {"train": 30}
    for name in (folder, folder / "train"):
        with pytest.raises(UserError, match="another tokenizer"):
            load(tmp_path, name, using=other)
    with pytest.raises(UserError, match="token id 262"):
        load(tmp_path, folder, using=same, vocab_size=262)
    shard = next(folder.glob("train/*.arrow"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UserError, match="cut off"):
        load(tmp_path, folder, using=same)


def test_diffusion_can_pad_a_folder_that_was_packed_without_padding(tmp_path, pack):
    folder = pack("--template", "none", records=pairs(2))
    data = load(tmp_path, folder, "--max_target_length", 4, "--pad_to_max_target_length")
    assert shown(data) == ["q0⟦a</s><pad><pad>⟧", "q1⟦aa</s><pad>⟧"]
    assert data.template == load(tmp_path, folder).template


def test_any_saved_data_set_of_ids(tmp_path):
    columns = {"input_ids": [[6, 7, 8, 9], [10, 11]]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "ids")
    found = examples(load(tmp_path, tmp_path / "ids").splits["train"])
    assert found == [(ids, ids) for ids in columns["input_ids"]]
    rows = datasets.Dataset.from_dict(
        columns | {"seq_lengths": [[2, 2], [2]], "labels": [[-100, 7, 8, 9], [10, 11]]}
    )
    datasets.DatasetDict(train=rows, valid=rows).save_to_disk(tmp_path / "rows")
    data = load(tmp_path, tmp_path / "rows")
    # As they were packed.
    assert [row["seq_lengths"].tolist() for row in data.splits["validation"]] == [[2, 2], [2]]
    limited = load(tmp_path, tmp_path / "rows/train", "--max_train_samples", 1)
    assert examples(limited.splits["train"]) == [([6, 7], [-100, 7])]


def weighed(data, name="weight"):
    """Each example's value, by its source and number."""
    values = {}
    for row in itertools.chain(*data.splits.values()):
        keys = zip(row["source_ids"], row["example_ids"], strict=True)
        values.update(zip(keys, row[name], strict=True))
    return values


def test_extra_columns_follow_their_examples_through_splits_mixtures_and_packed_folders(
    tmp_path, pack, capsys
):
    records = [record | {"weight": i / 4, "Score": str(-i)} for i, record in enumerate(pairs(30))]
    flags = ["--split", "8,1,1", "--extra_columns", "weight", "score"]
    folder = pack(*flags, records=records)
    assert "unread" not in capsys.readouterr().out
    raw = load(tmp_path, tmp_path / "a.jsonl", *flags)
    packed = load(tmp_path, folder, *flags)
    # A weight of 0 masks nothing.
    assert weighed(raw) == weighed(packed) == {(0, i): i / 4 for i in range(30)}
    assert weighed(packed, "score") == {(0, i): -i for i in range(30)}
    mixed = load(tmp_path, folder, tmp_path / "a.jsonl", *flags, "--data_weights", 1, 2)
    assert weighed(mixed) == {(source, i): i / 4 for source in (0, 1) for i in range(30)}

    other = write(tmp_path / "b.jsonl", [record | {"score": 1} for record in pairs(30)])
    variants = [
        load(tmp_path, other, *flags[:3], "score"),
        load(tmp_path, tmp_path / "a.jsonl", *flags[:3], "score"),
        raw,
        load(tmp_path, folder),
    ]
    assert len({data.fingerprint for data in variants}) == 4
    assert packed.fingerprint == raw.fingerprint
    assert "unread key 'weight' in every row" in capsys.readouterr().err


def test_extra_columns_that_are_not_there_are_refused(tmp_path, pack):
    for value in ({}, {"w": None}, {"w": "heavy"}, {"w": [1]}, {"w": 1e39}):
        with pytest.raises(UserError, match=r"line 2: 'w' (is missing|must be a finite number)"):
            pack("--extra_columns", "w", records=[{"text": "a", "w": 1}, {"text": "b"} | value])
    (tmp_path / "a.bin").write_bytes(bytes(8))
    (tmp_path / "a.txt").write_text("plain")
    for data, message in [
        (pack(), "no column 'w'"),
        ("a.bin", "is a token file"),
        ("a.txt", "'w' is missing"),
    ]:
        with pytest.raises(UserError, match=message):
            load(tmp_path, tmp_path / data, "--extra_columns", "w")
    with pytest.raises(UserError, match="key of its own"):
        DataArguments(extra_columns=["labels"])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_need_not_be_utf8(tmp_path, model_dir):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    odd.mkdir()
    with (odd / "a.parquet").open("wb") as file:
        pq.write_table(pa.Table.from_pylist([{"text": "a"}]), file)
    (odd / "b.jsonl.zst").write_bytes(pa.compress(b'{"text": "b"}', "zstd", asbytes=True))
    pack_data.main(pack_data.Args(model=model_dir, data=[odd], output_dir=odd / "packed"))
    assert shown(load(tmp_path, odd / "packed")) == ["⟦a</s>⟧", "⟦b</s>⟧"]
