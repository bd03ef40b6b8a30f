"""serve.py with images, through the real openai client over loopback."""

import base64
import gc
import io
import socket
import threading

import openai
import pytest
import serving
import torch
import transformers
import vision_models

from packtrain.data import image_files, images
from packtrain.inference.server import endpoint_model, openai_requests

KIND = "qwen2_5_vl"
FIRST_PART = "messages[0].content[0].image_url"


def data_url(seed=0, height=24, width=40, keep=None):
    buffer = io.BytesIO()
    vision_models.picture(seed, height, width).save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()[:keep]).decode()


def question(*urls, text="What is it?", **fields):
    parts = [{"type": "image_url", "image_url": {"url": url, **fields}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


@pytest.fixture(scope="module")
def server():
    with serving.real("--model", vision_models.folder(KIND), "--max_pixels", 1024) as running:
        yield running


def refusal(server, messages):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat(messages, max_tokens=1)
    return caught.value.body


def test_an_answer_is_stock_codes_and_counts_the_images_tokens(server):
    _, processor = vision_models.build(KIND)
    stock = transformers.AutoModelForImageTextToText.from_pretrained(vision_models.folder(KIND))
    parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "What is it?"}]
    chat = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    pictures = [vision_models.picture(0), vision_models.picture(1, 48, 16)]
    inputs = processor(text=[text], images=[pictures], return_tensors="pt")
    with torch.no_grad():
        expected = stock(**inputs).logits[0, -1].log_softmax(-1).topk(3).values.tolist()

    messages = question(data_url(0), data_url(1, 48, 16), detail="auto")
    options = {"max_tokens": 3, "temperature": 0}
    answer = server.chat(messages, logprobs=True, top_logprobs=3, **options)
    likeliest = answer.choices[0].logprobs.content[0].top_logprobs
    assert [one.logprob for one in likeliest] == pytest.approx(expected, abs=1e-4)
    assert answer.usage.prompt_tokens == inputs["input_ids"].shape[1]

    chunks = list(
        server.chat(messages, stream=True, stream_options={"include_usage": True}, **options)
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
    assert streamed == answer.choices[0].message.content
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == answer.usage.prompt_tokens - 1


def test_max_pixels_scales_an_image_down(server):
    counts = [
        server.chat(question(data_url(0, side, side)), max_tokens=1).usage.prompt_tokens
        for side in (24, 32, 40)
    ]
    assert counts[0] < counts[1] == counts[2]


def test_no_url_is_fetched_and_no_file_opened(server, tmp_path):
    path = tmp_path / "secret.png"
    vision_models.picture(0).save(path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for named in (url, str(path), path.as_uri()):
            assert "opens no URL or file" in refusal(server, question(named))["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    for part in ({"type": "image", "image": str(path)}, {"type": "image_url", "path": str(path)}):
        refusal(server, [{"role": "user", "content": [part]}])
    refusal(server, [{"role": "user", "content": "What is it?", "images": [str(path)]}])


@pytest.mark.parametrize(
    ("messages", "param", "words"),
    [
        (question(data_url(keep=500)), FIRST_PART, "cut short or damaged"),
        (question("data:image/png;base64,????"), FIRST_PART, "not valid base64"),
        (question("data:text/plain;base64,SGk="), FIRST_PART, "is none of JPEG"),
        (question(data_url(), detail="low"), f"{FIRST_PART}.detail", "supports only"),
        (question(*["data:,"] * (openai_requests.MAX_IMAGES + 1)), "messages", "the limit is 32"),
        ([question(data_url())[0] | {"role": "assistant"}], "messages", "a reply holds an image"),
        (question(data_url(), text="\ufdd2\ufded" + "0" * 32), "messages", "noncharacters"),
        (question(data_url(), text="word " * 5000), "messages", "context_length_exceeded"),
    ],
)
def test_a_bad_image_gets_a_400_that_names_it(server, messages, param, words):
    error = refusal(server, messages)
    assert error["param"] == param and words in error["message"]


def test_the_pixels_of_a_request_are_limited_and_decoded_off_the_loop(server, monkeypatch):
    threads = []
    check = image_files.ImageFile.from_base64

    def noting(text):
        threads.append(threading.current_thread().name)
        return check(text)

    monkeypatch.setattr(image_files.ImageFile, "from_base64", noting)
    monkeypatch.setattr(endpoint_model, "MAX_PIXELS", 1000)
    assert "pixels together" in refusal(server, question(*[data_url()] * 3))["message"]
    assert len(threads) == 2 and all(name.startswith("ThreadPoolExecutor") for name in threads)


def test_ids_do_not_reach_an_image_and_none_outlives_its_request(server):
    before = set(images._live)
    server.chat(question(data_url(5)), max_tokens=1)
    [newest] = list(server.engine.pages._by_age.values())[-1:]
    assert images.first_ids(newest.tokens)
    with pytest.raises(openai.BadRequestError, match="must have token ids from 0 to"):
        server.complete(newest.tokens.tolist())
    typed = server.chat("<|vision_start|><|image_pad|><|vision_end|>", max_tokens=1)
    assert typed.usage.prompt_tokens > 40  # they stay text, a token a byte

    def is_freed():
        gc.collect()
        return set(images._live) <= before

    serving.wait_until(is_freed)


def test_a_model_without_a_tower_says_so(model_dir):
    with serving.real("--model", model_dir) as server:
        error = refusal(server, question(data_url()))
    assert error["message"] == f"{FIRST_PART} can't be used: this model reads only text."
