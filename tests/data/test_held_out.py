"""What is held out is not trained on: neither a copy of it, nor the rest of its document."""

import itertools

import pytest
from samples import OLD_RUN, examples, load, pairs, shown, tokenizer, write

from packtrain import cli
from packtrain.console import UserError
from packtrain.data import readers
from packtrain.data.packed_folder import write_packed
from packtrain.data.sources import open_prompts
from packtrain.flags.data import DataArguments


def pack(path, records):
    """Write the records as a packed folder, and return its path."""
    data = load(path.parent, write(path.with_suffix(".jsonl"), records))
    write_packed(path, data.splits, tokenizer(), data.about(DataArguments()))
    return path


@pytest.mark.parametrize("split", ["validation", "test"])
def test_copies_of_held_out_examples_leave_the_training_data(tmp_path, capsys, split):
    everything = write(tmp_path / "all.jsonl", pairs(10))
    flags = [everything, f"--{split}_file", write(tmp_path / "held.jsonl", pairs(3))]
    data = load(tmp_path, *flags)
    assert data.examples == {"train": 7, split: 3}
    assert set(shown(data)).isdisjoint(shown(data, split))
    assert "3 × dropped: a copy of a held-out example" in capsys.readouterr().out
    assert load(tmp_path, *flags, start=OLD_RUN).examples == {"train": 10, split: 3}

    _, prompts = open_prompts(cli.parse(DataArguments, ["--data", *flags]), tokenizer(), 256)
    assert [prompt.text for prompt in prompts["train"]] == [f"q{i}" for i in range(3, 10)]


def test_data_that_is_all_held_out_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", pairs(4))
    with pytest.raises(UserError, match="Every training example is in the validation"):
        load(tmp_path, path, "--validation_file", path)
    with pytest.raises(UserError, match="Every validation example is in the training"):
        load(tmp_path, pack(tmp_path / "packed", pairs(4)), "--validation_file", path)


@pytest.mark.parametrize("packed", ["train", "validation", "train validation"])
def test_beside_a_packed_folder_the_copies_leave_the_held_out_data(tmp_path, capsys, packed):
    paths = {}
    for split, records in {"train": pairs(10), "validation": pairs(12)[7:]}.items():
        store = pack if split in packed else write
        paths[split] = store(tmp_path / (split if split in packed else f"{split}.jsonl"), records)
    data = load(tmp_path, paths["train"], "--validation_file", paths["validation"])
    assert data.examples == {"train": 10, "validation": 2}
    assert set(shown(data)).isdisjoint(shown(data, "validation"))
    assert "3 × dropped from validation" in capsys.readouterr().out


def letters(data, split):
    return {letter for text in shown(data, split) for letter in text if letter.isupper()}


def test_split_keeps_each_document_whole(tmp_path):
    documents = [" ".join(f"{letter}{i}" for i in range(20)) for letter in "ABCDEFGHIJ"]
    path = write(tmp_path / "a.jsonl", [{"text": text} for text in documents])
    flags = [path, "--split", "8,2", "--max_seq_length", 16]
    data = load(tmp_path, *flags)
    assert len(letters(data, "validation")) == 2
    assert letters(data, "train").isdisjoint(letters(data, "validation"))

    scattered = load(tmp_path, *flags, start=OLD_RUN)
    assert letters(scattered, "train") & letters(scattered, "validation")


def test_a_lone_book_is_cut_into_contiguous_ranges(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_BLOCK", 50)
    text = " ".join(map(str, range(1000, 1064)))
    (tmp_path / "book.txt").write_text(text)
    data = load(tmp_path, tmp_path / "book.txt", "--split", "8,1,1", "--max_seq_length", 16)
    assert data.examples == {"train": 16, "validation": 2, "test": 2}
    in_order = [ids for rows in data.splits.values() for ids, _ in examples(rows)]
    assert tokenizer().decode([*itertools.chain(*in_order)]) == f"{text}</s>"


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("sizes", [(4000, 4000), (8000, 80, 80), (8000, *[40] * 9)])
def test_books_are_cut_where_whole_ones_would_upset_the_shares(tmp_path, sizes, seed):
    texts = [" ".join(f"{book}{i:06}" for i in range(size // 8)) for book, size in enumerate(sizes)]
    path = write(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    tokens = load(tmp_path, path, "--split", "9,1", "--seed", seed, "--max_seq_length", 64).tokens
    assert 0.025 <= tokens["validation"] / sum(tokens.values()) <= 0.2


def test_a_list_of_files_that_mixes_splits_is_refused(tmp_path):
    paths = [write(tmp_path / f"{name}.jsonl", pairs(2, name)) for name in ("data", "test", "dev")]
    with pytest.raises(UserError, match=r"named for validation or testing: .*test\.jsonl"):
        load(tmp_path, *paths)
    assert load(tmp_path, *paths, "--dataset_split", "all").examples == {"train": 6}
    assert load(tmp_path, *paths, start=OLD_RUN).examples == {"train": 6}
