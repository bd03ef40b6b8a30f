"""Rows with images: their tokens, their limits, their groups and splits, and their cache."""

import base64
import functools
import gc
import io
import json
import os
import shutil
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import samples
import transformers
import vision_models
from hypothesis import given
from hypothesis import strategies as st
from vision_models import picture

from packtrain import cli, patches, train_dpo
from packtrain.console import UserError
from packtrain.data import (
    cache_building,
    image_files,
    image_records,
    image_rows,
    images,
    readers,
    workers,
)
from packtrain.data.batches import Batcher
from packtrain.data.rows import divide, first_image, split_row
from packtrain.data.sources import open_data
from packtrain.distributed import World
from packtrain.flags.data import DataArguments

KIND = "idefics3"  # its tiles have markup between them


@functools.cache
def tokenizer(kind):
    return transformers.AutoTokenizer.from_pretrained(vision_models.folder(kind))


def png(seed, *size):
    buffer = io.BytesIO()
    picture(seed, *size).save(buffer, "PNG")
    return buffer.getvalue()


def ask(image, question="What?", answer="That."):
    """A record on the drawing with this number, or on those with these numbers."""
    names = [f"{number}.png" for number in np.atleast_1d(image)]
    return {"images": names, "messages": samples.chat(question, answer)}


@pytest.fixture
def folder(tmp_path):
    for number in range(12):
        (tmp_path / f"{number}.png").write_bytes(png(number))
    return tmp_path


def load(folder, records, *flags, kind=KIND, cls=DataArguments, length=256, **options):
    """open_data on these records, or with None on the file as it is."""
    path = folder / "data.jsonl"
    if records is not None:
        samples.write(path, records)
    args = cli.parse(cls, ["--model", vision_models.folder(kind), "--data", path, *flags])
    length = args.max_seq_length or length
    return open_data(args, tokenizer(kind), length, 320, cache=folder / ".cache", **options)


def examples_of(data, split="train"):
    found = [example for row in data.splits[split] for example in split_row(row)]
    return sorted(found, key=lambda example: example["example_ids"][0])


def names_in(row):
    held = images.held_by(row["input_ids"])
    return [os.path.basename(file.name) for image in held for file in image.files]


def assert_images_are_whole(example):
    ids = example["input_ids"]
    whole = [image.first_id + np.arange(image.rows) for image in images.held_by(ids)]
    assert ids[images.is_image(ids)].tolist() == np.concatenate([ids[:0], *whole]).tolist()
    assert (example["labels"][images.is_image(ids)] == -100).all()


@pytest.mark.parametrize("kind", [KIND, "qwen3_vl", "gemma3", "llava_onevision"])
def test_rows_have_the_processors_tokens_and_lead_back_to_their_images(folder, kind):
    used = [[0], [], [1, 0], [2, 2]]
    data = load(folder, [ask(numbers) for numbers in used], kind=kind)
    gc.collect()  # only the rows' reader holds the images now
    _, stock = vision_models.build(kind)
    for numbers, example in zip(used, examples_of(data), strict=True):
        parts = [{"type": "image"}] * len(numbers) + [{"type": "text", "text": "What?"}]
        text = stock.tokenizer.apply_chat_template(samples.chat(parts, "That."), tokenize=False)
        pictures = [[picture(number) for number in numbers]] if numbers else None
        [expected] = stock(text=[text], images=pictures, add_special_tokens=False)["input_ids"]
        assert images.plain_ids(example["input_ids"]).tolist() == list(expected)
        assert names_in(example) == [f"{number}.png" for number in numbers]
        assert_images_are_whole(example)
    assert data.largest_image.rows == max(
        image.rows for row in data.splits["train"] for image in images.held_by(row["input_ids"])
    )


def test_the_summary_counts_images_and_an_example_shows_each_briefly(folder, capsys):
    (folder / "tall.png").write_bytes(png(0, 48, 16))
    data = load(folder, [ask(0), ask(0, "Why?"), ask(["tall"])])
    assert "2 images, of 12 to 20 tokens each" in capsys.readouterr().out
    example = examples_of(data)[0]
    shown = data.format_example(example["input_ids"], example["labels"])
    assert "[0.png, 40 × 24: 20 tokens]<fake_token_around_image>What?" in shown
    assert shown.count("<row_") == 1 and "⟦That.<|im_end|>⟧" in shown


def test_text_needs_no_processor_and_keeps_its_fingerprint(folder, monkeypatch, capsys):
    monkeypatch.delattr(image_records, "open_processor")
    data = load(folder, samples.pairs(9), "--max_image_group", 2)
    assert "--max_image_group did nothing" in capsys.readouterr().err
    plain = samples.load(folder, folder / "data.jsonl", using=tokenizer(KIND))
    assert data.processor is None and data.fingerprint == plain.fingerprint
    assert not list(folder.glob(".cache/*/image*"))


# ---------------------------------------------------------------- limits on length

TURNS = {
    "images": ["0.png", "1.png"],
    "messages": samples.chat("<image>a", "bbbbbb", "<image>c", "dddddd"),
}


@pytest.mark.parametrize("kind", [KIND, "llava_onevision"])
@pytest.mark.parametrize(
    "flags",
    [
        "--overlong turns",
        "--overlong truncate",
        "--overlong truncate --train_on all",
        "--max_target_length 3 --max_source_length 1",
        "--max_target_length 3 --train_on all",
    ],
)
def test_no_limit_cuts_an_image(folder, kind, flags):
    records = [TURNS, {"question": "a", "answer": "b"}]
    whole = examples_of(load(folder, records, kind=kind))[0]["input_ids"]
    counts = set()
    for limit in [*np.flatnonzero(images.is_image(whole))[9::14].clip(min=30), len(whole)]:
        data = load(folder, None, "--max_seq_length", limit, *flags.split(), kind=kind)
        for example in examples_of(data):
            assert len(example["input_ids"]) <= limit
            assert_images_are_whole(example)
            counts.add(len(names_in(example)))
    assert 2 in counts


def test_whole_turns_stay_with_their_images_and_the_rest_is_counted(folder, capsys):
    data = load(folder, [TURNS, ask([2, 3, 4])], "--max_seq_length", 70)
    [example] = examples_of(data)
    assert names_in(example) == ["0.png"]
    said = capsys.readouterr().out
    assert "1 × dropped: longer than --max_seq_length 70 with its images (see --max_pixels)" in said
    assert "1 image, of 20 tokens" in said
    with pytest.raises(UserError, match=r"line 1: .* lower --max_pixels"):
        load(folder, None, "--max_seq_length", 70, "--overlong", "error")


def test_max_target_length_leaves_the_text_between_images_alone(folder):
    flags = ["--train_on", "all"]
    [whole] = examples_of(load(folder, [TURNS], *flags))
    [limited] = examples_of(load(folder, None, *flags, "--max_target_length", 2))
    assert limited["input_ids"].tolist() == whole["input_ids"].tolist()


# ---------------------------------------------------------------- groups

QUESTIONS = [ask(image, f"Q{question}") for question in range(4) for image in range(6)]


def test_an_images_questions_share_a_row_however_far_apart_they_are(folder):
    data = load(folder, QUESTIONS, "--max_seq_length", 128)
    rows = list(data.splits["train"])
    assert sorted(map(names_in, rows)) == [[f"{number}.png"] * 4 for number in range(6)]
    collator = patches.PackingCollator(share_prefixes=True)
    for row in rows:
        computed = Batcher(World(), collator, 1).collate([row]).inputs["input_ids"].numel()
        assert computed <= data.max_seq_length == 128 < len(row["input_ids"])


@pytest.mark.parametrize("most", [1, 3])
def test_max_image_group_limits_an_images_records_in_a_row(folder, most):
    rows = load(folder, QUESTIONS, "--max_image_group", most, length=4096).splits["train"]
    assert max(names_in(row).count("0.png") for row in rows) == most
    assert rows.examples == len(QUESTIONS)


def test_an_image_that_fills_a_row_keeps_its_questions_where_rows_may_grow(folder):
    (folder / "0.png").write_bytes(png(0, 40, 40))
    records = [ask(0, question, "a") for question in "xy"]
    data = load(folder, records, kind="gemma4", length=88, longest_example=1000)
    [row] = data.splits["train"]
    assert 88 < data.max_seq_length < len(row["input_ids"])


def test_dividing_rows_and_cutting_micro_batches_keep_an_image_together(folder):
    rows = load(folder, QUESTIONS, length=4096).splits["train"]
    assert len(rows) == 1
    assert [names_in(row).count(names_in(row)[0]) for row in divide(rows, 10)] == [4] * 6

    collator = patches.PackingCollator(share_prefixes=True)
    for sizes in ({"row_length": 200}, {"row_length": 4096, "enough": 500}):
        [micro_batches] = Batcher(World(), collator, 1, **sizes).cut(list(rows), 1)
        of_each = [set(map(first_image, units)) for units in micro_batches]
        assert len(of_each) > 1 and sum(map(len, of_each)) == 6
    [parted] = Batcher(World(), collator, 1, row_length=90).cut(list(rows), 1)
    assert len(parted) > 6 and sum(map(len, parted)) == len(QUESTIONS)


def test_pairs_count_their_image_once_and_share_a_row(folder, capsys):
    pairs = [
        {"image": f"{image}.png", "prompt": f"Q{question}", "chosen": "yes", "rejected": "no"}
        for question in range(2)
        for image in range(3)
    ]
    flags = ["--dry_run", "--max_seq_length"]
    rows = load(folder, pairs, *flags, 100, cls=train_dpo.Args).splits["train"]
    assert sorted(map(names_in, rows)) == [[f"{number}.png"] * 4 for number in range(3)]
    assert all(row["preference"].tolist() == [1, -1, 1, -1] for row in rows)
    for overlong in ("turns", "truncate"):
        with pytest.raises(UserError, match=r"with its images \(see --max_pixels\)"):
            load(folder, None, *flags, 20, "--overlong", overlong, cls=train_dpo.Args)


SEQUENCES = st.lists(st.integers(0, 1), min_size=1, max_size=6)


@given(st.lists(SEQUENCES, max_size=6))
def test_the_computed_length_is_the_number_of_distinct_prefixes(sequences):
    examples = [np.array([*ids, 9 + number]) for number, ids in enumerate(sequences)]
    prefixes = {tuple(ids[: end + 1]) for ids in examples for end in range(len(ids))}
    assert image_rows.computed_length(examples) == len(prefixes)


@given(st.lists(st.tuples(st.integers(1, 4), SEQUENCES)), st.integers(10, 40), st.integers(1, 5))
def test_planned_rows_hold_each_record_once_within_their_limits(records, length, most):
    examples = [np.array([images.FIRST_ID + image] * 4 + text) for image, text in records]
    hashes = np.array([image for image, _ in records], np.uint64)
    rows, longest = image_rows.plan_image_rows(
        hashes, lambda index: [examples[index]], length, length, most
    )
    assert sorted(index for row in rows for index in row) == list(range(len(records)))
    for row in rows:
        assert image_rows.computed_length(examples[index] for index in row) <= longest <= length
        _, counts = np.unique(hashes[row], return_counts=True)
        assert counts.max() <= most
        assert np.count_nonzero(np.diff(hashes[row])) == len(counts) - 1  # they are neighbours


# ---------------------------------------------------------------- splits and copies


def test_an_image_stays_in_one_split_with_any_that_a_record_has_beside_it(folder):
    records = [ask(image, f"Q{question}") for question in range(2) for image in range(12)]
    records += [ask([0, 1]), ask([2, 1]), ask([3, 2])]
    for seed in range(3):
        data = load(folder, records, "--split", "1,1", "--split_seed", seed)
        train, held_out = (
            {name for row in rows for name in names_in(row)} for rows in data.splits.values()
        )
        assert train and held_out and not train & held_out


def test_equal_text_is_a_copy_only_with_an_equal_image(folder, capsys):
    shutil.copy(folder / "0.png", folder / "again.png")
    held_out = samples.write(folder / "held.jsonl", [ask(["again"]), ask(1)])
    data = load(folder, [ask(0), ask(2)], "--validation_file", held_out)
    assert [names_in(example) for example in examples_of(data)] == [["2.png"]]
    assert "1 × dropped: a copy of a held-out example" in capsys.readouterr().out


# ---------------------------------------------------------------- the cache


@pytest.fixture
def builds(monkeypatch):
    """A list that gets an item whenever a cache is built."""
    made, build = [], cache_building.build
    monkeypatch.setattr(cache_building, "build", lambda *args: made.append(build(*args)))
    return made


def test_an_unchanged_file_is_not_read_again_and_a_touched_one_once(folder, builds, monkeypatch):
    first = load(folder, [ask(0), ask(1)])
    read, read_file = [], image_files._read_file
    monkeypatch.setattr(
        image_files, "_read_file", lambda *args: read.append(args) or read_file(*args)
    )
    assert load(folder, None).fingerprint == first.fingerprint and not read
    os.utime(folder / "1.png", (1, 1))
    for _ in range(2):
        assert load(folder, None).fingerprint == first.fingerprint
    assert len(read) == len(builds) == 1


def test_a_changed_deleted_or_mended_file_is_noticed_at_the_start(folder):
    path = folder / "1.png"
    picture(1).save(path, "BMP")  # so that another has the same size
    first = load(folder, [ask(0), ask(1)])
    before = path.stat()
    picture(2).save(path, "BMP")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(folder, None).fingerprint != first.fingerprint

    path.rename(folder / "moved.png")
    with pytest.raises(UserError, match=r"line 2: the image .*1\.png is not a file"):
        load(folder, None)
    assert load(folder, None, "--skip_bad_records").examples == {"train": 1}
    picture(1).save(path, "BMP")
    assert load(folder, None, "--skip_bad_records").fingerprint == first.fingerprint


def test_the_same_file_name_in_another_folder_has_its_own_images(folder, monkeypatch):
    fingerprints = set()
    for number in range(2):
        samples.write(folder / f"set{number}/data.jsonl", [ask(0)])
        monkeypatch.chdir(folder / f"set{number}")
        picture(number).save("0.png")
        flags = ["--model", vision_models.folder(KIND)]
        data = samples.load(folder, "data.jsonl", *flags, using=tokenizer(KIND))
        fingerprints.add(data.fingerprint)
    assert len(fingerprints) == 2


def test_another_processor_with_the_same_tokenizer_is_noticed(folder):
    model = shutil.copytree(vision_models.folder(KIND), folder / "model")
    settings = model / "preprocessor_config.json"
    records = [{"image": "0.png", "question": "a", "answer": "b"}]
    flags = ["--model", model, "--prompt_column", "question", "--response_column", "answer"]
    settings.rename(folder / "settings.json")
    assert load(folder, records, *flags).processor is None  # a text model leaves the column unread

    fingerprints = set()
    for mean in (0.5, 0.25):
        changed = json.loads((folder / "settings.json").read_text()) | {"image_mean": [mean] * 3}
        settings.write_text(json.dumps(changed))
        data = load(folder, None, *flags)
        assert data.processor
        fingerprints.add(data.fingerprint)
    assert len(fingerprints) == 2


def test_embedded_bytes_are_kept_once_and_workers_give_the_same_rows(folder, monkeypatch):
    by_path = load(folder, QUESTIONS)
    embedded = []
    for record in QUESTIONS:
        data = (folder / record["images"][0]).read_bytes()
        embedded.append(record | {"images": [base64.b64encode(data).decode()]})
    monkeypatch.setattr(workers, "_BATCH_RECORDS", 4)
    data = load(folder, embedded, "--preprocessing_num_workers", 2)
    assert data.fingerprint == by_path.fingerprint
    [stored] = folder.glob(".cache/*/images.bin")
    assert stored.read_bytes() == b"".join(png(number) for number in range(6))

    (folder / "3.png").unlink()
    [image] = images.held_by(examples_of(data)[3]["input_ids"])
    assert image.files[0].open().tobytes() == picture(3).tobytes()


def test_a_parquet_file_of_images_is_read_a_few_at_a_time(tmp_path):
    random = np.random.default_rng(0)
    rows = [{"images": [{"bytes": random.bytes(1 << 20), "path": None}]} for _ in range(64)]
    path = tmp_path / "large.parquet"
    options = {"use_dictionary": False, "compression": "none", "write_batch_size": 1}
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path, **options)
    del rows
    in_arrow = [pa.total_allocated_bytes()]
    tracemalloc.start()
    for _ in workers._batches(readers.read_file(path, DataArguments())):
        in_arrow.append(pa.total_allocated_bytes())
    _, in_python = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert in_python < 32 << 20 and max(in_arrow) - in_arrow[0] < 32 << 20
