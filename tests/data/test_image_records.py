"""Records with images are read in every shape that people have them in."""

import base64
import contextlib
import functools
import io
import json
import shutil

import datasets
import pytest
import tiny
import transformers
import vision_models
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import chat, load, write
from vision_models import picture

from packtrain import train_diffusion, train_masked
from packtrain.console import UserError
from packtrain.data import image_records
from packtrain.data.chat_formats import IMAGE_MARK, IMAGE_PLACE
from packtrain.data.image_files import ImageFile
from packtrain.data.preference_records import PreferenceRules
from packtrain.data.prompts import load_prompts, prompts_from_rows, render_prompt, split_prompts
from packtrain.data.records import BadRecord
from packtrain.data.schemas import parse_record
from packtrain.flags.data import DataArguments
from packtrain.model.tokenization import load_tokenizer

IMAGE = {"type": "image"}


def png(seed):
    buffer = io.BytesIO()
    picture(seed).save(buffer, "PNG")
    return buffer.getvalue()


A, B = png(0), png(1)
A64, B64 = (base64.b64encode(data).decode() for data in (A, B))
A_URL = f"data:image/png;base64,{A64}"
NAMES = {ImageFile.from_bytes(A).digest: "[A]", ImageFile.from_bytes(B).digest: "[B]"}


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(vision_models.folder("qwen2_vl"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.png").write_bytes(A)
    (tmp_path / "b.png").write_bytes(B)
    return tmp_path


def text(words):
    return {"type": "text", "text": words}


def contents(messages):
    return [IMAGE_MARK.sub(lambda mark: NAMES[mark[1]], one["content"]) for one in messages]


def read(record, folder=None, using=None, preference=None, **flags):
    """The contents of each chat's messages, with [A] and [B] for the images; and the notes."""
    args = DataArguments(**flags)
    reader = image_records.Reader(args, using or tokenizer())
    where = f"{write(folder / 'data.jsonl', [])}, line 1" if folder else ""
    notes = set()
    chats, _ = parse_record(
        record, args, notes=notes, preference=preference, images=reader, where=where
    )
    return [contents(one.messages) for one in chats], notes


def asked(*parts):
    return {"messages": chat(list(parts), "R")}


SHAPES = {
    "TRL": asked(IMAGE, text("Q")) | {"images": ["a.png"]},
    "TRL, strings": {"messages": chat("Q", "R"), "image": "a.png"},
    "TRL, completion": {"prompt": "Q", "completion": "R", "image": A64},
    "TRL, two lists": {
        "prompt": chat([IMAGE, text("Q")]),
        "completion": chat("", "R")[1:],
        "images": [A],
    },
    "LLaMA-Factory": {"messages": chat("<image>Q", "R"), "images": ["a.png"]},
    "Alpaca": {"instruction": "<image>Q", "input": "", "output": "R", "images": ["a.png"]},
    "LLaVA": {
        "conversations": [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "R"}],
        "image": "a.png",
    },
    "Qwen": asked({"type": "image", "image": "a.png"}, text("Q")),
    "transformers": asked({"type": "image", "path": "a.png"}, text("Q")),
    "OpenAI": asked(
        {"type": "image_url", "image_url": {"url": A_URL, "detail": "auto"}}, text("Q")
    ),
    "OpenAI's responses": asked({"type": "input_image", "image_url": A_URL}, text("Q")),
    "Anthropic": asked(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": A64}},
        text("Q"),
    ),
    "Bedrock": asked({"image": {"format": "png", "source": {"bytes": A64}}}, {"text": "Q"}),
    "Gemini": asked({"inlineData": {"mimeType": "image/png", "data": A64}}, {"text": "Q"}),
    "Gemini, a file": asked({"fileData": {"mimeType": "image/png", "fileUri": "a.png"}}, "Q"),
    "Ollama": {"messages": [{"role": "user", "content": "Q", "images": [A64]}, chat("", "R")[1]]},
    "a table's nulls": asked(IMAGE | {"text": None, "index": 0}, text("Q"))
    | {"images": [A], "image": None},
    "The Cauldron": {"images": [{"bytes": A}], "texts": [{"user": "Q", "assistant": "R"}]},
    "VQA": {"image": {"bytes": A, "path": "gone.png"}, "question": "Q", "answer": "R"},
    "nested": {"image": "a.png", "qas": [{"question": "Q", "answer": "R"}]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_chat_with_nothing_unread(shape, folder):
    assert read(SHAPES[shape], folder) == ([["[A]Q", "R"]], set())


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": chat("Q", "R", "S", "T"), "images": [A, B]}, ["[A][B]Q", "R", "S", "T"]),
        (
            {"messages": chat("Q\n<image>", "<image>", "<image>", "T"), "images": [A, B]},
            ["Q[A]", "<image>", "[B]", "T"],
        ),
        ({"messages": chat("<image>Q", "R")}, ["<image>Q", "R"]),
        (asked(IMAGE, text("<image>")) | {"image": A}, ["[A]<image>", "R"]),
        (asked({"image": B}, IMAGE) | {"image": A}, ["[B][A]", "R"]),
        (
            asked(*(IMAGE | {"index": i} for i in (1, 0, 1))) | {"images": [A, B]},
            ["[B][A][B]", "R"],
        ),
        (asked({"type": "tool_result", "content": [text("Q"), {"image": A}]}), ["Q[A]", "R"]),
        ({"image": A, "text": "R"}, ["[A]", "R"]),
    ],
)
def test_images_take_their_places(record, expected):
    assert read(record)[0] == [expected]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": chat("<image><image>", "R"), "image": A}, "2 listed images, and it lists 1"),
        ({"messages": chat("<image>", "R"), "images": [A, B]}, "1 listed image, and it lists 2"),
        ({"messages": chat("<image>", "R"), "images": []}, "column of images is empty"),
        ({"messages": chat("<image>", "R"), "image": None}, "column of images is empty"),
        (asked(IMAGE), "1 listed image, and it lists 0"),
        (asked(IMAGE | {"index": 1}) | {"image": A}, "in order"),
        (asked({"image": B}) | {"image": A}, "0 listed images, and it lists 1"),
        ({"messages": chat("Q", [IMAGE]), "image": A}, "a reply holds an image"),
        ({"input_ids": [1, 2], "image": A}, "beside pre-tokenized data"),
        (asked(text(IMAGE_PLACE + next(iter(NAMES)))), "noncharacters"),
        (asked({"type": "video", "video": "a.mp4"}), "only text and images"),
        (asked({"inlineData": {"mimeType": "audio/wav", "data": A64}}), "'audio/wav'"),
        (asked({"type": "input_image", "file_id": "file-1"}), "file_id"),
        (asked(text("Q")) | {"image": A, "videos": ["a.mp4"]}, "'videos' holds"),
        (asked(text("Q")) | {"system": [{"image": A}]}, "Put it in a message"),
    ],
)
def test_a_record_whose_images_do_not_fit_is_bad(record, cause):
    with pytest.raises(BadRecord, match=cause):
        read(record)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "R", "rejected": "S", "image": A},
        {"prompt": chat([IMAGE, text("Q")]), "chosen": "R", "rejected": "S", "images": [A]},
        {"chosen": chat([{"image": A}, "Q"], "R"), "rejected": chat([{"image": A}, "Q"], "S")},
        {
            "messages": chat("<image>Q", "R"),
            "rejected_response": "S",
            "images": [A],
            "rejected_images": [A],
        },
    ],
)
def test_both_sides_of_a_pair_have_its_images(record):
    rules = PreferenceRules(True, None, True)
    assert read(record, preference=rules) == ([["[A]Q", "R"], ["[A]Q", "S"]], set())


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "R", "rejected": "S", "images": [A], "rejected_images": [B]},
        {"chosen": chat([{"image": A}], "R"), "rejected": chat([{"image": B}], "S")},
    ],
)
def test_sides_with_different_images_are_refused(record):
    with pytest.raises(BadRecord, match="different prompts"):
        read(record, preference=PreferenceRules(True, None, True))


def test_flags_name_the_column_and_the_folder(folder):
    record = {"x": "Q", "y": "R", "meta": {"photo": "b.png"}, "image": A}
    named = {"prompt_column": ["x"], "response_column": "y"}
    assert read(record, **named)[0] == [["[A]Q", "R"]]
    assert read(record, image_column="none", **named)[0] == [["Q", "R"]]
    chats, notes = read(record, image_column="meta.photo", image_folder=str(folder), **named)
    assert (chats, notes) == ([["[B]Q", "R"]], {"unread key 'image'"})
    with pytest.raises(BadRecord, match="--image_column foto"):
        read(record, image_column="foto", **named)
    assert read({"x": "Q", "y": "R"}, image_column="photo", **named)[0] == [["Q", "R"]]


@pytest.mark.parametrize(
    ("column", "value"),
    [("file_name", "a.png"), ("image_url", A_URL), ("img", [{"bytes": A, "path": None}])],
)
def test_an_image_in_another_column_is_not_passed_over(column, value, folder):
    record = {"question": "Q", "answer": "R", column: value}
    with pytest.raises(BadRecord, match=f"Give --image_column {column}, or --image_column none"):
        read(record)
    assert read(record, folder, image_column=column)[0] == [["[A]Q", "R"]]
    assert read(record, image_column="none")[0] == [["Q", "R"]]
    assert read(record, using=tiny.tokenizer())[0] == [["Q", "R"]]
    assert read(record | {"image": B})[0] == [["[B]Q", "R"]]
    assert read(record | {column: "notes.txt"})[0] == [["Q", "R"]]


def test_a_text_model_refuses_images_unless_the_text_is_named():
    record = {"question": "Q", "answer": "R", "image": "nowhere.png"}
    with pytest.raises(BadRecord, match="has no image processor"):
        read(record, using=tiny.tokenizer())
    named = {"prompt_column": ["question"], "response_column": "answer"}
    assert read(record, using=tiny.tokenizer(), **named) == ([["Q", "R"]], {"unread key 'image'"})
    with pytest.raises(UserError, match="--max_pixels is for images"):
        read(record, using=tiny.tokenizer(), max_pixels=100, **named)


@pytest.mark.parametrize("script", [train_masked, train_diffusion])
def test_a_script_for_text_refuses_images_and_their_flags(script):
    flags = {"model": str(vision_models.folder("qwen2_vl")), "data": "a", "output_dir": "b"}
    args = script.Args(**flags)
    with pytest.raises(BadRecord, match="this script reads only text"):
        parse_record(SHAPES["VQA"], args, images=image_records.Reader(args, tokenizer()))
    with pytest.raises(UserError, match="--max_pixels is for images"):
        script.Args(max_pixels=100, **flags)


WORDS = st.text("ab <>\n", max_size=4)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(WORDS | st.sampled_from([A, B]), min_size=1, max_size=6), st.data())
def test_images_and_text_keep_their_order_whether_inline_or_listed(pieces, data):
    parts, listed = [], []
    for piece in pieces:
        if isinstance(piece, str):
            parts.append(text(piece))
        elif data.draw(st.booleans()):
            parts.append({"image": piece})
        else:
            parts.append(IMAGE)
            listed.append(piece)
    expected = "".join({A: "[A]", B: "[B]"}.get(piece, piece) for piece in pieces)
    assert read(asked(*parts) | {"images": listed})[0] == [[expected, "R"]]


KEYS = st.sampled_from(
    ["type", "image", "image_url", "source", "bytes", "data", "index", "inlineData"]
)
ANY_VALUE = st.recursive(
    st.sampled_from([None, True, 0, -1, 1.5, "", "image", A, A64]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.dictionaries(KEYS, ANY_VALUE, max_size=2), ANY_VALUE)
def test_any_part_and_column_is_read_or_is_a_bad_record(part, column):
    with contextlib.suppress(BadRecord):
        [[question, _]], _ = read(asked(IMAGE | part) | {"images": column})
        assert IMAGE_PLACE not in question


# Prompts, from files of each kind.


def prompts_of(data, **flags):
    return load_prompts(DataArguments(data=data, **flags), tokenizer())


def test_every_container_gives_the_same_prompts(folder):
    records = [
        {"question": "Q", "images": ["a.png", "b.png"]},
        {"question": "Text alone", "images": None},
    ]
    expected = [render_prompt(DataArguments(), tokenizer(), "Q", images=[A, folder / "b.png"])]
    expected.append(render_prompt(DataArguments(), tokenizer(), "Text alone"))
    assert [len(prompt.images) for prompt in expected] == [2, 0]

    write(folder / "a.jsonl", records)
    (folder / "a.json").write_text(json.dumps(records, indent=1))
    (folder / "a.csv").write_text("question,images\nQ,\"['a.png', 'b.png']\"\nText alone,\n")
    columns = {"question": ["Q", "Text alone"], "images": [[{"bytes": A}, {"bytes": B}], []]}
    features = {"question": datasets.Value("string"), "images": datasets.List(datasets.Image())}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    dataset.to_parquet(folder / "a.parquet")
    dataset.save_to_disk(folder / "saved")
    names = [str(folder / name) for name in ("a.jsonl", "a.json", "a.csv", "a.parquet", "saved")]
    for data in [*names, dataset]:
        prompts = prompts_of(data)
        assert prompts == expected
        stored = json.loads(json.dumps(prompts[0].columns))["images"]
        assert data in names[:3] or stored == [A_URL, f"data:image/png;base64,{B64}"]
    assert dataset[0]["images"][0].size == (40, 24)  # the user's own still decodes

    [prompt, _] = prompts_of(dataset.with_transform(lambda batch: batch))  # it gives PIL images
    assert [one.tobytes() for one in prompt.pictures()] == [picture(i).tobytes() for i in (0, 1)]
    json.dumps(prompt.columns)


def test_a_bad_image_is_named_with_its_record(folder):
    records = [{"question": "Q", "image": name} for name in ("a.png", "c.png")]
    path = str(write(folder / "a.jsonl", records))
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: the image .*c\.png is not a file"):
        prompts_of(path)
    assert len(prompts_of(path, skip_bad_records=True)) == 1


def test_a_generated_line_refers_to_its_images_and_is_read_back(folder):
    [prompt] = prompts_of(str(write(folder / "a.jsonl", [{"question": "Q", "image": "a.png"}])))
    line = prompt.columns | {"prompt_index": 0, "completion": "R", "messages": prompt.as_record()}
    assert line["messages"] == chat([IMAGE | {"image": str(folder / "a.png")}, text("Q")])
    assert read(line)[0] == [["[A]Q", "R"]]


def test_a_split_keeps_an_images_prompts_together_and_no_image_is_cut(folder, capsys):
    records = []
    for seed in range(8):
        picture(seed).save(folder / f"{seed}.png")
        records += [{"question": question, "image": f"{seed}.png"} for question in "QRS"]
    records.append({"question": "Q", "images": ["a.png"] * 9})
    args = DataArguments(data=str(write(folder / "a.jsonl", records)), split="1,1")
    splits, _, _ = split_prompts(args, tokenizer(), 64, [], None)
    train, held_out = ([one.columns["image"] for one in splits[name]] for name in splits)
    assert len(train + held_out) == 24
    assert train and held_out and not set(train) & set(held_out)
    assert (
        "dropped: longer than the 64 tokens that a prompt may have (see --max_pixels)"
        in capsys.readouterr().err
    )


def test_prompts_from_rows_are_those_of_the_records(folder):
    records = [{"question": "Q", "answer": name, "image": name} for name in ("a.png", "b.png")]
    path = write(folder / "a.jsonl", records)
    rows = load(folder, path, using=tokenizer()).splits["train"]
    from_rows = prompts_from_rows(rows, tokenizer(), 9)
    for found, expected in zip(from_rows, prompts_of(str(path)), strict=True):
        assert (found.input_ids, found.images) == (expected.input_ids, expected.images)
        assert found.references == expected.references
    whole = load(folder, path, "--train_on", "all", using=tokenizer()).splits["train"]
    assert prompts_from_rows(whole, tokenizer(), 9) == []


def test_a_template_that_only_the_processor_has_can_be_asked_for(tmp_path):
    model = shutil.copytree(vision_models.folder("llava"), tmp_path / "model")
    args = DataArguments(model=str(model))
    expected = render_prompt(args, load_tokenizer(args.source), "Q", images=[A])
    template = model / "chat_template.jinja"
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    with pytest.raises(UserError, match="give --template"):
        render_prompt(args, load_tokenizer(args.source), "Q", images=[A])
    args = DataArguments(model=str(model), template=str(model))
    assert render_prompt(args, load_tokenizer(args.source), "Q", images=[A]) == expected
