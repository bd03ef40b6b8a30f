"""Chats with images get the tokens and the pixels that the model's own processor gives them."""

import gc
import io
import json
import pickle
import shutil
import threading

import numpy as np
import pytest
import torch
import transformers
import vision_models
from vision_models import KINDS, picture

from packtrain.console import UserError
from packtrain.data import image_processors, image_records, images
from packtrain.data.chat_windows import render_chat
from packtrain.data.image_files import ImageFile
from packtrain.data.prompt_rendering import PromptRenderer, prompt_from_item, prompt_from_tokens
from packtrain.data.records import BadRecord
from packtrain.data.schemas import parse_record
from packtrain.data.span_encoder import unmark
from packtrain.data.templates import with_template
from packtrain.data.tokenization_config import TokenizationConfig
from packtrain.flags.data import DataArguments
from packtrain.flags.specs import ModelSource

IMAGE = {"type": "image"}
# One kind for each processor.
FAMILIES = [
    kind
    for kind in KINDS
    if kind not in ("smolvlm", "gemma4:small") and not kind.startswith(("qwen3_5", "qwen3_vl_moe"))
]


def text(words):
    return {"type": "text", "text": words}


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": one} for role, one in zip(roles, contents, strict=False)]


def with_markup(image):
    """An image's ids, among the tokens that its processor puts around and between them."""
    plain = image.processor.stock.tokenizer.encode("".join(image.texts), add_special_tokens=False)
    return images.keyed_ids(plain, [image])


def file_of(seed, height=24, width=40):
    buffer = io.BytesIO()
    picture(seed, height, width).save(buffer, "PNG")
    return ImageFile.from_bytes(buffer.getvalue())


class Model:
    """A tiny model's tokenizer and processor, with the flags of a run."""

    def __init__(self, kind, template=None, max_pixels=None, **flags):
        self.stock = vision_models.build(kind)[1]
        self.tokenizer = with_template(self.stock.tokenizer, template)
        self.args = DataArguments(**flags)
        self.reader = image_records.Reader(self.args, self.tokenizer)
        self.reader.available = True
        self.reader.processor = vision_models.wrapped(self.stock, max_pixels)
        self.notes = set()

    def item(self, messages, pictures, need_reply=True):
        record = {"messages": messages, "images": pictures}
        [item], _ = parse_record(record, self.args, need_reply, images=self.reader)
        return item

    def examples(self, messages, pictures):
        config = TokenizationConfig(self.args, self.tokenizer, 1024, vision_models.VOCAB)
        self.template = config.template
        item = self.item(messages, pictures)
        rendered = render_chat(item, config, self.notes)
        return [self.reader.encode(item, *one, config.encoder) for one in rendered]

    def prompt(self, messages, pictures):
        renderer = PromptRenderer(self.args, self.tokenizer)
        renderer.images = self.reader
        item = self.item(messages, pictures, need_reply=False)
        return prompt_from_item(item, "", renderer, [], self.notes)

    def by_stock(self, messages, pictures, **options):
        options = {"chat_template": self.tokenizer.chat_template} | options
        if not hasattr(self.stock, "apply_chat_template"):  # the stand-in for Pixtral's
            written = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
            return self.stock(text=[written], images=[pictures], return_tensors="pt")
        messages = json.loads(json.dumps(messages))
        parts = [part for one in messages for part in one["content"] if part == IMAGE]
        for part, one in zip(parts, pictures, strict=True):
            part["image"] = one
        return self.stock.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt", **options
        )

    def supervised(self, tokens):
        return self.tokenizer.decode(tokens[tokens >= 0])


@pytest.mark.parametrize("kind", FAMILIES)
def test_examples_and_prompts_have_the_stock_tokens_and_pixels(kind):
    model = Model(kind)
    one = chat([IMAGE, text("What?")], [text("Noise.")])
    several = chat([text("Is"), IMAGE, text("like"), IMAGE], [text("No.")], [IMAGE], [text("So.")])
    cases = [
        (one, [picture(0)], "Noise.<|im_end|>"),
        (several, [picture(1, 48, 16), picture(0), picture(0)], "No.<|im_end|>So.<|im_end|>"),
    ]
    for messages, pictures, replies in cases:
        [(tokens, used)] = model.examples(messages, pictures)
        expected = model.by_stock(messages, pictures)
        assert unmark(tokens)[0].tolist() == expected["input_ids"][0].tolist()
        assert model.supervised(tokens) == replies
        if len(used) == 1:
            for name, value in (used[0].tensors() | used[0].layout).items():
                assert torch.equal(value, expected[name]), name

        prompt = model.prompt(messages, pictures)
        expected = model.by_stock(messages[:-1], pictures, add_generation_prompt=True)
        assert images.plain_ids(prompt.input_ids).tolist() == expected["input_ids"][0].tolist()
        assert images.held_by(prompt.input_ids) == prompt.images == used
        assert [one.tobytes() for one in prompt.pictures()] == [one.tobytes() for one in pictures]
    assert not model.notes


@pytest.mark.parametrize("kind", FAMILIES)
def test_an_images_tokens_are_counted_right_without_its_pixels(kind):
    processor = vision_models.wrapped(vision_models.build(kind)[1])
    for height, width in [(9, 9), (17, 33), (90, 20), (130, 171)]:
        rows, tensors = processor.process([picture(0, height, width)])
        shape = processor.shape(((width, height),))
        assert shape.rows == rows
        assert all(torch.equal(value, tensors[name]) for name, value in shape.layout.items())
        assert ("image_grid_thw" in shape.layout) == ("image_grid_thw" in tensors)


@pytest.mark.parametrize("kind", FAMILIES)
def test_counting_tokens_resizes_nothing(kind, monkeypatch):
    processor = vision_models.wrapped(vision_models.build(kind)[1])
    monkeypatch.setattr("PIL.Image.Image.resize", None)
    assert processor.shape(((8000, 6000),)).rows


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_vl", "gemma3", "internvl"])
def test_training_on_all_leaves_out_an_image_and_its_markup(kind):
    model = Model(kind, train_on="all")
    messages = chat([text("A\n"), IMAGE, text("\nB")], [text("C")])
    [(tokens, _)] = model.examples(messages, [picture(0)])
    expected = model.by_stock(messages, [picture(0)])["input_ids"][0]
    assert unmark(tokens)[0].tolist() == expected.tolist()
    words = model.supervised(tokens).removeprefix("<s>").replace("\n", "")
    assert words == "<|im_start|>userAB<|im_end|><|im_start|>assistantC<|im_end|>"


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_vl"])
def test_a_typed_image_token_stays_text(kind):
    model = Model(kind)
    typed = model.stock.image_token
    messages = chat([IMAGE, text(f"What is {typed}?")], f"It is {typed}.")
    [(tokens, [image])] = model.examples(messages, [picture(0)])
    ids, _ = unmark(tokens)
    assert np.count_nonzero(ids == image.processor.image_token_id) == image.rows
    assert model.supervised(tokens) == f"It is {typed}.<|im_end|>"
    with pytest.raises(BadRecord, match="spell no image token"):
        Model(kind, split_special_tokens=False).examples(messages, [picture(0)])


def test_each_window_of_a_chat_has_its_own_images():
    model = Model("qwen2_vl", exchanges="pairs")
    messages = chat("<image>A", "B", "C", "D", "E<image>", "F")
    files = [file_of(0), file_of(1)]
    used = [[image.files for image in one] for _, one in model.examples(messages, files)]
    assert used == [[(files[0],)], [], [(files[1],)]]


def test_max_source_length_cuts_text_and_never_an_image():
    pictures = [picture(0), picture(1)]
    cut = Model("qwen2_vl", max_source_length=3).prompt(chat("ab<image>cdef<image>gh"), pictures)
    whole = Model("qwen2_vl").prompt(chat("ab<image>c<image>"), pictures)
    assert cut.input_ids == whole.input_ids
    assert cut.text == "abcdefgh"


ONLY_PARTS = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_the_saved_template_carries_images_through_its_preludes():
    model = Model("idefics3", template=ONLY_PARTS)
    messages = [{"role": "system", "content": "Be brief."}, *chat([IMAGE, text("What?")], "This.")]
    [(tokens, _)] = model.examples(messages, [picture(0)])
    ids = unmark(tokens)[0].tolist()
    assert "user\nBe brief.\n\n<fake_token_around_image>" in model.tokenizer.decode(ids)
    saved = model.template.source_to_save(model.notes)
    assert (
        ids == model.by_stock(messages, [picture(0)], chat_template=saved)["input_ids"].tolist()[0]
    )


def test_a_template_that_would_lose_an_image_refuses_it():
    with pytest.raises(BadRecord, match="no place for an image"):
        Model(
            "idefics3", template="{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
        ).examples(chat("A", "B"), [picture(0)])
    first_only = ONLY_PARTS.replace("in m.content", "in m.content[:1]")
    with pytest.raises(BadRecord, match="writes 1 images for its 2"):
        Model("idefics3", template=first_only).examples(chat("A", "B"), [picture(0), picture(1)])


# Ids.


def test_ids_tell_images_and_settings_apart_and_last_while_the_image_is_held():
    stock = vision_models.build("qwen2_vl")[1]
    processor = vision_models.wrapped(stock)
    image = processor.image([file_of(10)])
    assert vision_models.wrapped(stock).image([file_of(10)]) is image
    others = [
        processor.image([file_of(11)]),
        vision_models.wrapped(stock, 512).image([file_of(10)]),
    ]
    ids = np.concatenate([[5], *map(with_markup, [image, others[0], image, others[1]])])
    assert images.first_ids(ids) == [one.first_id for one in (image, *others)]
    assert images.find(image.first_id + image.rows - 1) is image
    assert images.keyed_ids(images.plain_ids(ids), images.held_by(ids)).tolist() == ids.tolist()

    first_id = image.first_id
    del image
    gc.collect()
    with pytest.raises(LookupError):
        images.find(first_id)


def test_images_whose_keys_clash_get_other_ids(monkeypatch):
    monkeypatch.setattr(images, "_KEY_BITS", 2)
    processor = vision_models.wrapped(vision_models.build("llava")[1])
    held = [processor.image([file_of(seed)]) for seed in range(4)]
    assert len({image.first_id for image in held}) == 4
    assert [processor.image(image.files) for image in held] == held


def test_a_prompt_from_an_examples_tokens_keeps_its_images():
    model = Model("qwen2_vl")
    [(tokens, used)] = model.examples(chat("What?", "Noise."), [picture(0)])
    ids = images.keyed_ids(unmark(tokens)[0], used)
    prompt = prompt_from_tokens(np.where(tokens >= 0, ids, ~ids), model.tokenizer)
    assert prompt.input_ids == model.prompt(chat("What?"), [picture(0)]).input_ids
    assert (prompt.images, prompt.references) == (used, ["Noise."])


# --max_pixels, and saving.


def opened(folder, max_pixels=None):
    try:
        return image_processors.open_processor(ModelSource(name=str(folder)), max_pixels)
    except UserError as error:
        if "torchvision" in str(error):
            pytest.skip(str(error))
        raise


@pytest.mark.parametrize(
    ("kind", "max_pixels", "rows"),
    [
        ("idefics3", 1023, 4),  # one tile
        ("idefics3", 100, 1),  # a smaller tile
        ("qwen2_vl", 600, 9),
        ("glm4v", 400, 4),
        ("internvl", 600, 4),
        ("llava_next", 512, 36),
        ("llava_onevision", 512, 36),
    ],
)
def test_max_pixels_limits_an_image_and_is_saved(kind, max_pixels, rows, tmp_path):
    folder = shutil.copytree(vision_models.folder(kind), tmp_path / "model")
    large = [picture(0, 100, 100)]
    processor = opened(folder, max_pixels)
    limited_rows, tensors = processor.process(large)
    assert limited_rows == rows < opened(folder).process(large)[0]

    processor.save(folder)
    for again in (
        opened(folder),
        opened(folder, max_pixels),
        pickle.loads(pickle.dumps(processor)),
    ):
        assert again.identity == processor.identity
        assert torch.equal(again.process(large)[1]["pixel_values"], tensors["pixel_values"])
    # The others' AutoProcessor has a part for video, which needs torchvision.
    has_auto = kind in ("idefics3", "llava_next")
    stock = transformers.AutoProcessor.from_pretrained(folder) if has_auto else opened(folder).stock
    inputs = stock(text=[stock.image_token], images=[large], return_tensors="pt")
    assert torch.equal(inputs["pixel_values"], tensors["pixel_values"])
    # This raises unless the model makes as many features as there are image tokens.
    transformers.AutoModelForImageTextToText.from_pretrained(folder)(**inputs)


def test_max_pixels_overrides_qwens_older_settings_wherever_they_are(tmp_path):
    folder = shutil.copytree(vision_models.folder("qwen2_vl"), tmp_path / "model")
    old = json.loads((folder / "preprocessor_config.json").read_text())
    old |= {"min_pixels": 1000, "max_pixels": 4000}
    own = {
        "processor_class": "Qwen2VLProcessor",
        "image_processor": old,
        "video_processor": {"a": 1},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(old))
    (folder / "processor_config.json").write_text(json.dumps(own))
    opened(folder, 600).save(folder)
    assert opened(folder).shape(((100, 100),)).rows == 9
    assert json.loads((folder / "preprocessor_config.json").read_text())["max_pixels"] == 600
    assert json.loads((folder / "processor_config.json").read_text())["video_processor"] == {"a": 1}


def test_max_pixels_takes_one_of_gemma_4s_budgets_and_pixtrals_whole_tokens():
    gemma = vision_models.build("gemma4")[1]
    gemma.image_processor.max_soft_tokens = 280
    assert 70 < vision_models.wrapped(gemma, 279 * 64).process([picture(0)])[0] <= 140
    pixtral = vision_models.build("mistral3")[1]
    pixtral.patch_size, pixtral.spatial_merge_size = 4, 2
    assert vision_models.wrapped(pixtral, 500).process([picture(0, 99, 99)])[0] == 4


@pytest.mark.parametrize(
    ("kind", "least"),
    [("llava", 256), ("gemma3", 256), ("gemma4", 4480), ("llava_next", 512), ("qwen2_vl", 64)],
)
def test_max_pixels_below_what_a_model_needs_is_refused(kind, least):
    stock = vision_models.build(kind)[1]
    vision_models.wrapped(stock, least)
    with pytest.raises(UserError, match=f"no fewer than {least} pixels"):
        vision_models.wrapped(stock, least - 1)


def test_an_adapter_without_a_processor_has_its_bases(tmp_path):
    base = vision_models.folder("qwen2_vl")
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": str(base)})
    )
    assert opened(tmp_path).identity == opened(base).identity


@pytest.mark.parametrize(
    ("name", "package"), [("PixtralProcessor", "torchvision"), ("SmolVLMProcessor", "num2words")]
)
def test_a_processor_that_needs_a_package_says_how_to_get_it(name, package, tmp_path):
    if transformers.utils.import_utils.importlib.util.find_spec(package):
        pytest.skip(f"{package} is installed")
    folder = shutil.copytree(vision_models.folder("llava"), tmp_path / "model")
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": name}))
    with pytest.raises(UserError, match=f"Run: pip install .*{package}"):
        image_processors.open_processor(ModelSource(name=str(folder)))


# Decoding ahead.


def test_images_are_decoded_ahead_in_workers_a_few_at_a_time(monkeypatch):
    decoder = images._Decoder(workers=1)
    monkeypatch.setattr(images, "_decoder", lambda: decoder)
    processor = vision_models.wrapped(vision_models.build("llava")[1])
    expected = [processor.process([picture(seed)])[1]["pixel_values"] for seed in range(6)]
    held = [processor.image([file_of(seed)]) for seed in range(6)]
    threads = {}
    decode = images.Image._decode

    def recording(image):
        threads[image] = threading.current_thread()
        return decode(image)

    monkeypatch.setattr(images.Image, "_decode", recording)
    for image in held:
        image.decode_ahead()
    decoder._pool.submit(int).result()
    assert list(threads) == held[:2]
    # The first two are never taken, and must not keep the others from the workers for good.
    for image, pixels in zip(held[2:], expected[2:], strict=True):
        assert torch.equal(image.tensors()["pixel_values"], pixels)
    in_worker = [threads[image] is not threading.current_thread() for image in held[2:]]
    assert in_worker == [False, True, True, True]
