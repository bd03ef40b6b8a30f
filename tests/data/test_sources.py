"""Any --data becomes rows: finding files, splits, limits, weights, workers and the cache."""

import collections
import dataclasses
import itertools
import json
import os
import re
import threading
import types

import datasets
import jobs
import pytest
import tiny
from samples import chat, examples, load, pairs, render, shown, tokenizer, write

from packtrain.console import UserError
from packtrain.data import cache_building, readers
from packtrain.data import examples as examples_module
from packtrain.data.sources import open_data
from packtrain.data.span_encoder import Encoder
from packtrain.flags.data import DataArguments

PLAIN = ("--template", "none")


def prompts(data, split):
    return [text.partition("⟦")[0] for text in shown(data, split)]


def test_plain_text_is_split_and_no_token_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_BLOCK", 50)
    text = "one two three, " * 40
    (tmp_path / "a.txt").write_text(text)
    rows = load(tmp_path, tmp_path / "a.txt", "--max_seq_length", 16).splits["train"]
    found = [ids for ids, _ in examples(rows)]
    assert [*itertools.chain(*found)] == [*tokenizer().encode(text), 2]
    assert {len(ids) for ids in found[:-1]} == {16}


def test_line_by_line_needs_a_text_file_among_the_sources(tmp_path):
    lines = tmp_path / "a.txt"
    lines.write_text("a\nb\n")
    path = write(tmp_path / "b.jsonl", [{"text": "c\nd"}])
    data = load(tmp_path, lines, path, "--line_by_line")
    assert shown(data) == ["⟦a</s>⟧", "⟦b</s>⟧", "⟦c\nd</s>⟧"]
    with pytest.raises(UserError, match="--line_by_line is for text files"):
        load(tmp_path, path, "--line_by_line")


def test_overlong_examples(tmp_path, capsys):
    data = [{"prompt": "a" * n, "completion": "bbbb"} for n in (1, 5, 8)]
    short = [*PLAIN, "--max_seq_length", 8]
    assert render(tmp_path, data, *short, "--overlong", "truncate") == ["a⟦bbbb</s>⟧", "aaaaa⟦bbb⟧"]
    said = capsys.readouterr().out
    assert "1 × truncated" in said and "1 × dropped: the prompt" in said
    assert "train: 2 examples, 14 tokens (8 supervised), in 2 rows of 8, 87.50% full" in said
    for flags in ([], ["--overlong", "drop"]):
        assert render(tmp_path, data, *short, *flags) == ["a⟦bbbb</s>⟧"]
        assert "2 × dropped: longer than --max_seq_length 8" in capsys.readouterr().out
    with pytest.raises(UserError, match="line 2: the example has 10 tokens"):
        render(tmp_path, data, *short, "--overlong", "error")
    with pytest.raises(UserError, match=r"no supervised token.*the prompt leaves"):
        render(tmp_path, data[2:], *short, "--overlong", "truncate")


@pytest.mark.parametrize(
    "data", [[], [{"messages": chat("a")}], [{"text": " "}], [{"input_ids": [7], "labels": [7]}]]
)
def test_nothing_to_train_on_is_an_error(tmp_path, data):
    with pytest.raises(UserError, match="no supervised token"):
        render(tmp_path, data)


def test_source_and_target_limits_and_padding(tmp_path):
    data = [
        {"question": "abcdef", "answer": "uvwxyz"},
        {"question": "a", "answer": "u"},
        {"text": "plain text"},
    ]
    flags = (*PLAIN, "--max_source_length", 3, "--max_target_length", 4)
    assert render(tmp_path, data, *flags) == ["abc⟦uvw</s>⟧", "a⟦u</s>⟧", "⟦plain text</s>⟧"]
    flags += ("--pad_to_max_target_length",)
    filled = ["a⟦u</s><pad><pad>⟧", "⟦plain text</s>⟧"]
    assert render(tmp_path, data, *flags) == filled
    assert render(tmp_path, data, *flags, "--overlong", "truncate") == ["abc⟦uvw</s>⟧", *filled]
    with pytest.raises(UserError, match="line 1: a reply is longer than --max_target_length 4"):
        render(tmp_path, data, *flags, "--overlong", "error")


def test_bad_records_are_skipped_only_on_request_and_counted(tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", [{"text": "a"}, {"what": 1}, 7, {"text": "b"}])
    with pytest.raises(UserError, match=r"line 2: .*--skip_bad_records"):
        load(tmp_path, path)
    data = load(tmp_path, path, "--skip_bad_records")
    assert data.splits["train"][0]["example_ids"].tolist() == [0, 3]
    assert "2 × skipped as bad" in capsys.readouterr().out


def test_a_prompt_stays_in_one_split_even_across_sources(tmp_path):
    records = [pair | {"answer": answer} for answer in "xyz" for pair in pairs(40)]
    a = write(tmp_path / "a.jsonl", records)
    b = write(tmp_path / "b.jsonl", pairs(60)[20:])
    data = load(tmp_path, a, b, *PLAIN, "--split", "2,1,1")
    found = [set(prompts(data, split)) for split in data.splits]
    assert sum(map(len, found)) == len(set.union(*found)) == 60
    assert sum(data.examples.values()) == 160
    sources = {int(source) for row in data.splits["validation"] for source in row["source_ids"]}
    assert sources == {0, 1}
    limited = load(tmp_path, a, b, *PLAIN, "--split", "2,1,1", "--max_train_samples", 3)
    assert limited.examples["train"] == 6 and shown(limited, "test") == shown(data, "test")
    reseeded = load(tmp_path, a, b, *PLAIN, "--split", "2,1,1", "--seed", 1)
    assert shown(reseeded, "test") != shown(data, "test")
    with pytest.raises(UserError, match="too few distinct prompts"):
        load(tmp_path, write(tmp_path / "c.jsonl", pairs(1) * 9), "--split", "2,1")


def test_held_out_files_limits_and_minimum_lengths(tmp_path):
    a, b, c = (write(tmp_path / f"{name}.jsonl", pairs(7, name)) for name in "abc")
    flags = ["--max_train_samples", 2, "--min_train_seq_length", 6]
    flags += ["--max_eval_samples", 1, "--min_eval_seq_length", 9]
    data = load(tmp_path, a, *PLAIN, "--validation_file", b, "--test_file", c, *flags)
    assert [prompts(data, split) for split in data.splits] == [["a2", "a3"], ["b5"], ["c5", "c6"]]
    assert data.source_names == [str(a)]


def test_weights_are_shares_of_the_rows(tmp_path):
    a = write(tmp_path / "a.jsonl", pairs(100, "a"))
    b = write(tmp_path / "b.jsonl", pairs(9, "b"))
    rows = load(tmp_path, a, b, "--data_weights", 1, 3).splits["train"]
    shares = collections.Counter(tuple(set(row["source_ids"].tolist())) for row in rows)
    assert shares.keys() == {(0,), (1,)} and shares[1,] == 3 * shares[0,]
    assert len({int(number) for row in rows for number in row["example_ids"]}) == 109
    with pytest.raises(UserError, match="1 weights for 2 sources"):
        load(tmp_path, a, b, "--data_weights", 1)


def test_folders_globs_and_aligned_files(tmp_path):
    for name in ("train-1", "train-2", "dev", "test"):
        write(tmp_path / "set" / f"{name}.jsonl", pairs(2, name))
    (tmp_path / "set" / "README.md").write_text("not data")
    assert load(tmp_path, tmp_path / "set").examples == {"train": 4, "validation": 2, "test": 2}
    assert load(tmp_path, tmp_path / "set" / "*", "--dataset_split", "all").examples == {"train": 8}
    dev = load(tmp_path, tmp_path / "set", *PLAIN, "--dataset_split", "dev")
    assert prompts(dev, "train") == ["dev0", "dev1"]
    ro = tmp_path / "news_ro.txt"
    en = tmp_path / "news_en.txt"
    ro.write_text("unu\n")
    en.write_text("one\n")
    aligned = load(tmp_path, ro, en, *PLAIN, "--source_lang", "en", "--target_lang", "ro")
    assert shown(aligned) == ["one⟦unu</s>⟧"]
    with pytest.raises(UserError, match=r"no such file.*Did you mean .*dev\.jsonl"):
        load(tmp_path, tmp_path / "set" / "dev.json")


@pytest.mark.parametrize(
    ("task", "expected"), [("RTE", (1010, 3, 3)), ("sst2", (10, 1000, 6)), ("mnli", (1010, 4, 5))]
)
def test_glue_splits(tmp_path, task, expected):
    sizes = {
        "train": 1010,
        "validation": 6,
        "validation_mismatched": 4,
        "validation_matched": 5,
        "test": 2,
    }
    for split, size in sizes.items():
        label = -1 if split == "test" else 1
        rows = [{"sentence": f"{split}{i}", "label": label} for i in range(size)]
        write(tmp_path / task / f"{split}.jsonl", rows)
    data = load(tmp_path, tmp_path / task, *PLAIN, "--split_glue")
    assert tuple(data.examples.values()) == expected
    distinct = {prompt for split in data.splits for prompt in prompts(data, split)}
    assert len(distinct) == sum(expected)
    other = load(tmp_path, tmp_path / task, *PLAIN, "--split_glue", "--glue_split_seed", 1)
    assert (shown(other, "validation") == shown(data, "validation")) == (task == "mnli")


@pytest.mark.parametrize("flags", ["", "--streaming --max_train_samples 9 --max_eval_samples 9"])
def test_a_data_set_with_configs_through_the_datasets_library(tmp_path, flags):
    pytest.importorskip("datasets")
    for name, count in [("small/train", 3), ("small/validation", 2), ("large/train", 8)]:
        write(tmp_path / "set" / f"{name}.jsonl", pairs(count, name))
    card = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("small", "large"))
    (tmp_path / "set" / "README.md").write_text(f"---\nconfigs:\n{card}---\n")
    words = [tmp_path / "set", "--cache_dir", tmp_path / "hub", *flags.split()]
    words.append("--dataset_config_name")
    assert load(tmp_path, *words, "small").examples == {"train": 3, "validation": 2}
    assert load(tmp_path, *words, "small", "--dataset_split", "validation").examples == {"train": 2}
    with pytest.raises(UserError, match="small"):
        load(tmp_path, *words, "medium")


def test_an_endless_stream_is_read_up_to_the_limit_at_a_pinned_commit(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    calls = []

    def endless():
        return ({"text": f"text {i}"} for i in itertools.count())

    def load_dataset(name, config, **options):
        calls.append((name, config, options["revision"], options["streaming"]))
        return {"train": datasets.IterableDataset.from_generator(endless)}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(
        "huggingface_hub.dataset_info",
        lambda _, revision, token: types.SimpleNamespace(sha=revision * 2),
    )
    flags = ["--streaming", "--max_train_samples", 90, "--split", "9,1"]
    flags += ["--dataset_config_name", "en", "--dataset_revision", "v1"]
    assert load(tmp_path, "owner/corpus", *flags).examples == {"train": 90, "validation": 10}
    assert calls == [("owner/corpus", "en", "v1v1", True)]


def test_workers_change_nothing(tmp_path):
    path = write(tmp_path / "a.jsonl", pairs(1100))
    one, two = (load(tmp_path / str(n), path, "--preprocessing_num_workers", n) for n in (1, 2))
    assert examples(one.splits["train"]) == examples(two.splits["train"])
    assert one.fingerprint == two.fingerprint
    write(path, [*pairs(1100), {"input_ids": [999]}])
    with pytest.raises(UserError, match="line 1101: token id 999"):
        load(tmp_path, path, "--preprocessing_num_workers", 2)


def test_a_worker_that_cannot_start_is_not_taken_for_a_full_disk(tmp_path, monkeypatch):
    def no_memory():
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr("os.fork", no_memory)
    with pytest.raises(UserError, match="could not start, likely for memory"):
        load(tmp_path, write(tmp_path / "a.jsonl", pairs(1100)), "--preprocessing_num_workers", 2)


@pytest.fixture
def builds(monkeypatch):
    """A list that grows by one each time that a cache is built."""
    calls = []
    build = cache_building.build

    def counted(*arguments):
        calls.append(1)
        build(*arguments)

    monkeypatch.setattr(cache_building, "build", counted)
    return calls


def test_the_cache_is_keyed_on_data_tokenizer_template_and_options(tmp_path, builds):
    path = write(tmp_path / "a.jsonl", pairs(3))
    template = tmp_path / "t.jinja"
    template.write_text(tiny.TEMPLATE)
    first = load(tmp_path, path)
    assert load(tmp_path, path, "--seed", 1).fingerprint == first.fingerprint and len(builds) == 1
    assert load(tmp_path, path, "--template", template).fingerprint == first.fingerprint
    template.write_text("!" + tiny.TEMPLATE)
    grown = tiny.tokenizer()
    grown.add_tokens(["aa"])
    others = [
        load(tmp_path, path, "--template", template),
        load(tmp_path, path, using=grown),
        load(tmp_path, path, "--train_on", "all"),
        load(tmp_path, path, "--max_seq_length", 40),
    ]
    times = path.stat()
    # The same size and time.
    os.utime(write(path, pairs(3, "z")), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert len({data.fingerprint for data in [first, *others, load(tmp_path, path)]}) == 6


def test_one_packs_while_the_others_wait_and_a_damaged_cache_is_made_again(tmp_path, builds):
    path = write(tmp_path / "a.jsonl", pairs(200))
    results = []
    arguments = DataArguments(data=[str(path)]), tokenizer(), 256, tiny.VOCAB, tmp_path / ".cache"
    threads = [
        threading.Thread(target=lambda: results.append(shown(open_data(*arguments))))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(builds) == 1 and results[0] == results[1] == results[2]
    next(tmp_path.glob(".cache/*/tokens")).write_bytes(b"")
    assert shown(load(tmp_path, path)) == results[0] and len(builds) == 2


def test_linked_skipped_and_held_out_files(tmp_path, capsys):
    folder = tmp_path / "books"
    write(tmp_path / "elsewhere" / "linked.jsonl", pairs(1, "linked"))
    for name in ("night-train", "the-acid-test", ".draft"):
        write(folder / f"{name}.jsonl", pairs(1, name))
    (folder / "license.txt").write_text("A novel")
    (folder / "more").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    (folder / "gone.jsonl").symlink_to(tmp_path / "nowhere")
    assert prompts(load(tmp_path, folder, *PLAIN), "train") == ["linked0", "night-train0"]
    said = capsys.readouterr().err
    assert "not reading license.txt, .draft.jsonl, gone.jsonl, loop." in said
    assert "held out by name as its test split: the-acid-test.jsonl" in said
    assert load(tmp_path, folder / "*").examples == {"train": 1, "test": 1}
    unread = re.findall(r"books/(\w+)", capsys.readouterr().err)
    assert unread == ["gone", "license", "loop", "more"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.txt", "a.bin"])
def test_a_git_lfs_pointer_is_called_one(tmp_path, name):
    (tmp_path / name).write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 120\n"
    )
    with pytest.raises(UserError, match=r"Git LFS pointer.*git lfs pull"):
        load(tmp_path, tmp_path / name)


@pytest.mark.parametrize("share", ["0.1", "10"])
def test_one_share_is_no_split(share):
    with pytest.raises(UserError, match=r"hold nothing out.*--split 0.9,0.1$"):
        DataArguments(split=share)


@pytest.mark.parametrize("words", ["one two three, ", "潮"])
def test_a_long_record_is_tokenized_a_part_at_a_time(tmp_path, monkeypatch, words):
    sizes = []
    encode = Encoder.encode

    def measured(self, texts, spans):
        sizes.append(sum(map(len, texts)))
        return encode(self, texts, spans)

    monkeypatch.setattr(Encoder, "encode", measured)
    monkeypatch.setattr(examples_module, "_CHARACTERS_AT_ONCE", 1600)
    monkeypatch.setattr(readers, "_BLOCK", 100)
    text = words * (20_000 // len(words))
    rows = load(tmp_path, write(tmp_path / "a.jsonl", [{"text": text}])).splits["train"]
    assert [token for ids, _ in examples(rows) for token in ids] == [*tokenizer().encode(text), 2]
    assert max(sizes) <= 3200


def test_columns_beside_ready_rows_are_named(tmp_path, capsys):
    rows = datasets.Dataset.from_list(
        [{"input_ids": [7, 8, 9], "seq_lengths": [3], "position_ids": [0, 1, 2]}]
    )
    rows.save_to_disk(tmp_path / "rows")
    assert load(tmp_path, tmp_path / "rows").examples == {"train": 1}
    assert "unread key 'position_ids'" in capsys.readouterr().err


def test_datasets_as_data(tmp_path, builds):
    def opened(**flags):
        args = DataArguments(template="none", **flags)
        return open_data(args, tokenizer(), 256, tiny.VOCAB, tmp_path / ".cache")

    a, b = (datasets.Dataset.from_list(pairs(2, name)) for name in "ab")
    assert prompts(opened(data=a), "train") == prompts(opened(data=[a]), "train") == ["a0", "a1"]
    assert len(builds) == 1
    assert prompts(opened(data=a.map(lambda row: {"question": "z"})), "train") == ["z", "z"]
    assert prompts(opened(data=datasets.DatasetDict(train=a, dev=b)), "validation") == ["b0", "b1"]
    path = write(tmp_path / "c.jsonl", pairs(1))
    mixed = opened(data=[a, str(path)], validation_file=b, test_file=[b])
    assert mixed.examples == {"train": 3, "validation": 2, "test": 2}
    assert mixed.source_names[0].startswith("<Dataset ")
    tensors = datasets.Dataset.from_dict({"input_ids": [[7, 8]]}).with_format("torch")
    assert examples(opened(data=tensors).splits["train"]) == [([7, 8], [7, 8])]
    args = DataArguments(data=a)
    assert dataclasses.asdict(args)["data"][0].parts["train"] is a
    assert dataclasses.replace(args).data[0].parts["train"] is a
    for flags, message in [
        ({"data": a.to_iterable_dataset()}, "no fingerprint"),
        ({"data": pairs(2)}, "not a dict"),
        ({"data": a, "dataset_revision": "v1"}, "loaded already"),
        ({"data": a.remove_columns("answer")}, r"<Dataset \w+>, train row 1: no known shape"),
    ]:
        with pytest.raises(UserError, match=message):
            opened(**flags)


def test_the_scripts_take_a_dataset(tmp_path, model_dir):
    from packtrain import pack_data, train

    dataset = datasets.Dataset.from_list(pairs(6))
    flags = {"model": model_dir, "cache_dir": str(tmp_path / "cache"), "max_seq_length": 64}
    pack_data.main(pack_data.Args(data=dataset, output_dir=str(tmp_path / "packed"), **flags))
    for name, data in [("direct", dataset), ("ahead", [str(tmp_path / "packed")])]:
        train.main(train.Args(data=data, output_dir=str(tmp_path / name), max_steps=1, **flags))
    jobs.assert_same_run(tmp_path / "direct", tmp_path / "ahead")
    manifest = json.loads((tmp_path / "packed" / "packtrain.json").read_text())
    saved = json.loads((tmp_path / "direct" / "args.json").read_text())
    assert saved["data"] == manifest["sources"] == [f"<Dataset {dataset._fingerprint[:8]}>"]
