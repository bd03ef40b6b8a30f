"""A packed folder holds its images, and opens wherever it is moved to."""

import json
import shutil

import jobs
import pytest
import samples
import transformers
import vision_models

from packtrain import cli
from packtrain.console import UserError
from packtrain.data import image_store, images
from packtrain.data.image_files import ImageFile
from packtrain.data.sources import open_data, open_prompts
from packtrain.flags.data import DataArguments

datasets = pytest.importorskip("datasets")
SIZE = ["--max_pixels", 512]


@pytest.fixture
def model():
    return vision_models.folder("qwen2_vl")


@pytest.fixture
def pack(tmp_path, model):
    """Pack three questions on each of four images, and one record of text."""
    records = [{"question": "Text?", "answer": "Yes."}]
    (tmp_path / "raw").mkdir()
    for number in range(4):
        vision_models.picture(number).save(tmp_path / f"raw/{number}.png")
        records += [{"image": f"{number}.png", "question": one, "answer": "a"} for one in "xyz"]
    path = samples.write(tmp_path / "raw/data.jsonl", records)

    def pack(*flags):
        flags = ["--data", path, "--output_dir", tmp_path / "packed", *SIZE, *flags]
        jobs.run("--model", model, *flags, script="pack_data")
        return tmp_path / "packed"

    return pack


def opened(model, data, *flags, **values):
    args = cli.parse(DataArguments, ["--model", model, "--data", data, *flags])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    length = args.max_seq_length or 256
    return open_data(args.with_values(**values), tokenizer, length, 320, data.parent / "cache")


def contents(data):
    """Each split's rows as lists, each with its images' pixels."""
    found = {}
    for split, rows in data.splits.items():
        for row in rows:
            held = images.held_by(row["input_ids"])
            pixels = [image.files[0].open().tobytes() for image in held]
            found.setdefault(split, []).append(({key: row[key].tolist() for key in row}, pixels))
    return found


def test_a_moved_folder_has_the_raw_datas_rows_and_images(tmp_path, model, pack):
    flags = ["--split", "3,2", "--max_seq_length", 80]
    folder = pack(*flags).rename(tmp_path / "moved")
    raw = opened(model, tmp_path / "raw/data.jsonl", *flags, *SIZE)
    expected = contents(raw)
    shutil.rmtree(tmp_path / "raw")
    packed = opened(model, folder, *flags)  # it takes the folder's --max_pixels
    assert contents(packed) == expected and packed.fingerprint == raw.fingerprint
    assert packed.largest_image.rows == raw.largest_image.rows
    assert max(len(row["input_ids"]) for row in packed.splits["train"]) > 80
    assert contents(opened(model, folder / "validation"))["train"] == expected["validation"]

    assert json.loads((folder / "packtrain.json").read_text())["format_version"] == 4
    index = (folder / "images.jsonl").read_text()
    assert index.count("\n") == 4 and str(tmp_path) not in index
    image_token = packed.processor.image_token_id
    for row in datasets.load_from_disk(folder)["train"]:
        tokens = [json.loads(index.splitlines()[one])["tokens"] for one in row["image_numbers"]]
        assert row["input_ids"].count(image_token) == sum(tokens)


def test_a_folder_keeps_nothing_of_a_signed_url(tmp_path):
    file = ImageFile("digest", (1, 1), "https://host/a.png?signature=very/secret", data=b"bytes")
    with image_store.Writer(tmp_path, copies_files=True) as store:
        store.add(image_store.Reference((file,), 1))
    assert json.loads((tmp_path / "images.jsonl").read_text())["files"][0]["name"] == "a.png"


def test_show_names_each_image(pack, capsys):
    pack("--show", 2)
    assert "<|vision_start|>[0.png, 40 × 24: 6 tokens]<|vision_end|>x" in capsys.readouterr().out


def test_other_settings_for_images_and_readers_of_text_are_refused(model, pack):
    folder = pack()
    with pytest.raises(UserError, match=r"other settings for images: .* --max_pixels 512"):
        opened(model, folder, "--max_pixels", 256)
    with pytest.raises(UserError, match="more than --max_seq_length 40"):
        opened(model, folder, "--max_seq_length", 40)
    with pytest.raises(UserError, match="is packed with images"):
        opened(model, folder, takes_images=False)
    with pytest.raises(UserError, match="is packed with images"):
        opened(model, folder, "--max_target_length", 4, "--pad_to_max_target_length")
    args = cli.parse(DataArguments, ["--model", model, "--data", folder])
    with pytest.raises(UserError, match="is packed with images"):
        open_prompts(args, transformers.AutoTokenizer.from_pretrained(model), 256)


@pytest.mark.parametrize("name", ["images.bin", "images.jsonl"])
def test_damaged_images_are_named_at_the_start(model, pack, name):
    path = pack() / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{name} is missing, cut off or changed"):
        opened(model, path.parent)


def test_overwriting_replaces_only_the_folders_own_images(model, pack):
    folder = pack()
    (folder / "mine.png").write_text("mine")
    pack("--overwrite_output_dir", "--max_train_samples", 2)
    assert (folder / "images.jsonl").read_text().count("\n") == 1
    pack("--overwrite_output_dir", "--max_train_samples", 1)  # only the text is left
    assert json.loads((folder / "packtrain.json").read_text())["format_version"] == 1
    assert [path.name for path in folder.glob("*.*") if "json" not in path.name] == ["mine.png"]

    (folder / "images.bin").write_text("mine")
    with pytest.raises(UserError, match=r"images\.bin is in the way"):
        pack("--overwrite_output_dir")
    assert (folder / "images.bin").read_text() == "mine"


def test_a_version_4_folder_opens(tmp_path):
    stored = shutil.copytree(jobs.ROOT / "tests/stored/v4-images", tmp_path / "stored")
    data = opened(stored / "processor", stored / "packed")
    found = []
    for row in data.splits["train"]:
        held = images.held_by(row["input_ids"])
        colours = [list(image.files[0].open().getpixel((0, 0))) for image in held]
        found.append([data.format_example(row["input_ids"], row["labels"]), colours])
        assert all(image.tensors()["pixel_values"].shape[0] == 4 * image.rows for image in held)
    assert found == json.loads((stored / "expected.json").read_text(encoding="utf-8"))
