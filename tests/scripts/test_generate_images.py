"""generate.py with images: a prompt, a chat, a file, episodes, and what training makes of those."""

import functools
import io
import json
import shutil

import datasets
import jobs
import pytest
import tiny
import torch
import transformers
import vision_models
from samples import write

from packtrain import generate
from packtrain.console import UserError
from packtrain.data import images
from packtrain.inference.generating import tasks

KIND = "qwen2_5_vl"
IM_START = tiny.SPECIAL.index("<|im_start|>")  # no prompt of a trial begins with it
NEW = 5  # tokens
CODE = """
def width(images, **columns):
    return [sum(picture.width for picture in own) for own in images]

def shortness(completions, **columns):
    return [-sum(map(ord, str(text))) for text in completions]

class Quiz:
    def reset(self, **columns):
        self.turns = 0
        return columns["question"], {}

    def step(self, reply):
        self.turns += 1
        return "Sure?", 1.0, self.turns == 2, False, {}

def agent(record, base_url, api_key, model):
    import openai

    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    client.chat.completions.create(model=model, messages=[{"role": "user", "content": [part]}])
"""
SIZES = {"wide": (24, 40), "tall": (48, 16)}
RECORDS = [
    {"image": "pictures/wide.png", "question": "What?", "answer": "Wide."},
    {"image": "pictures/tall.png", "question": "What?", "answer": "Tall."},
    {"question": "What?", "answer": "Nothing."},
]


def picture(name):
    return vision_models.picture(0, *SIZES[name])


def run(*flags, kind=KIND):
    model = ["--model", vision_models.folder(kind), "--max_new_tokens", NEW]
    return jobs.run(*model, *flags, script="generate")


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@functools.cache
def stock(kind):
    model = transformers.AutoModelForImageTextToText.from_pretrained(vision_models.folder(kind))
    return model, vision_models.build(kind)[1]


def stock_answer(names, *turns, kind=KIND):
    """Stock code's greedy reply, to turns that begin with these images."""
    model, processor = stock(kind)
    roles = ["user", "assistant", "user"]
    chat = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    chat[0]["content"] = [{"type": "image"}] * len(names) + [{"type": "text", "text": turns[0]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    pictures = [list(map(picture, names))] if names else None
    inputs = processor(text=[text], images=pictures, return_tensors="pt")
    with torch.no_grad():
        ids = model.generate(**inputs, max_new_tokens=NEW)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The current folder, with data in another one."""
    (tmp_path / "data/pictures").mkdir(parents=True)
    for name in SIZES:
        picture(name).save(tmp_path / f"data/pictures/{name}.png")
    write(tmp_path / "data/test.jsonl", RECORDS)
    (tmp_path / "own.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_prompt_and_a_chat_answer_as_stock_code_does(home, capsys, monkeypatch):
    both = ["--image", "data/pictures/wide.png", "data/pictures/tall.png"]
    run(*both, "--prompt", "Which?")
    first = stock_answer(["wide", "tall"], "Which?")
    assert capsys.readouterr().out == first + "\n"

    monkeypatch.setattr("sys.stdin", io.StringIO("Which?\nWhy?\n/new\nWhich?\n"))
    run(*both)
    second = stock_answer(["wide", "tall"], "Which?", first.strip(), "Why?")
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"


def test_max_pixels_changes_the_tiles_that_the_model_expects_too(home, capsys):
    flags = ["--image", "data/pictures/wide.png", "--prompt", "What?"]
    run(*flags, kind="llava_next")
    assert capsys.readouterr().out == stock_answer(["wide"], "What?", kind="llava_next") + "\n"
    args = generate.Args(model=str(vision_models.folder("llava_next")), image=flags[1])
    small = generate.Generator(args.with_values(max_pixels=512, max_new_tokens=2))
    assert len(small.render("?").input_ids) < len(generate.Generator(args).render("?").input_ids)
    assert len(small(["What?"])) == 1


def test_a_mixed_file_is_answered_rewarded_and_scored_again(home):
    flags = ["--reward_funcs", "own.py:width", "--metrics", "exact_match"]
    run("--data", "data/test.jsonl", "--output_file", "out.jsonl", *flags)
    written = lines(home / "out.jsonl")
    expected = [stock_answer(names, "What?") for names in (["wide"], ["tall"], [])]
    assert [line["completion"] for line in written] == expected
    assert [line["reward"] for line in written] == [40, 16, 0]
    image, text = written[1]["messages"][0]["content"]
    assert image == {"type": "image", "image": str(home / "data/pictures/tall.png")}
    assert text == {"type": "text", "text": "What?"}

    # Equal words about other images share no references.
    written[0]["completion"] = written[1]["completion"] = "Tall."
    write(home / "edited.jsonl", written)
    scores = jobs.run("--data", "edited.jsonl", *flags, script="generate")
    assert scores["exact_match"] == pytest.approx(1 / 3) and scores["reward"] == 56 / 3


@pytest.mark.parametrize(("script", "is_embedded"), [("train", True), ("train_dpo", False)])
def test_the_output_is_trained_on_from_another_folder(home, script, is_embedded, monkeypatch):
    data = home / "data/test.jsonl"
    if is_embedded:
        data = home / "data/test.parquet"
        columns = {"image": list(map(picture, SIZES)), "question": ["What?"] * 2}
        datasets.Dataset.from_dict(columns).to_parquet(data)
    flags = ["--num_return_sequences", 2, "--reward_funcs", "own.py:shortness"]
    run("--data", data, "--output_file", "out.jsonl", *flags)
    (home / "elsewhere").mkdir()
    ended = [line | {"finish_reason": "stop"} for line in lines(home / "out.jsonl")]
    write(home / "elsewhere/out.jsonl", ended)
    monkeypatch.chdir(home / "elsewhere")
    if is_embedded:
        shutil.rmtree(home / "data")

    flags = ["--model", vision_models.folder(KIND), "--data", "out.jsonl", "--cache_dir", "cache"]
    seen = set()
    decode = images.Image._decode
    monkeypatch.setattr(
        images.Image, "_decode", lambda one: seen.add(one.files[0].size) or decode(one)
    )
    jobs.run(
        *flags, "--output_dir", "run", "--max_steps", 1, "--max_seq_length", 512, script=script
    )
    assert seen >= {(40, 24), (16, 48)}


def test_a_stopped_job_goes_on_unless_an_image_has_changed(home, monkeypatch, capsys):
    flags = ["--data", "data/test.jsonl", "--output_file", "out.jsonl"]
    save = tasks.Job._save

    def stopping(job, *entry):
        save(job, *entry)
        raise jobs.Stopped

    with monkeypatch.context() as patch, pytest.raises(jobs.Stopped):
        patch.setattr(tasks.Job, "_save", stopping)
        run(*flags)
    vision_models.picture(1).save("data/pictures/wide.png")
    with pytest.raises(UserError, match="other prompts"):
        run(*flags)
    picture("wide").save("data/pictures/wide.png")
    run(*flags)
    assert "Going on after the 1 completions" in capsys.readouterr().out
    assert lines(home / "out.jsonl")[0]["completion"] == stock_answer(["wide"], "What?")


def test_an_episode_keeps_its_records_image_in_every_turn(home, capsys, monkeypatch):
    asked = []
    submit = generate.sampling.Engine.submit

    def noting(engine, request):
        asked.append(request.prompt)
        return submit(engine, request)

    monkeypatch.setattr(generate.sampling.Engine, "submit", noting)
    flags = ["--environment_factory", "own.py:Quiz", "--max_predict_samples", 1]
    run("--data", "data/test.jsonl", "--output_file", "out.jsonl", *flags)
    first, *_, second = [ids for ids in asked if ids[0] == IM_START]
    assert images.first_ids(first) and second[: len(first)] == first
    [line] = lines(home / "out.jsonl")
    opening, reply, *_ = line["episode"]["chats"][0]["messages"]
    assert opening["content"][0]["image"] == str(home / "data/pictures/wide.png")
    assert reply["content"] == stock_answer(["wide"], "What?")
    assert "\ufdd2" not in (home / "out.jsonl").read_text(encoding="utf-8")

    run("--data", "data/test.jsonl", *flags)
    assert "> [image]What?\n" in capsys.readouterr().out


def test_an_environment_shows_the_image_of_a_record_that_has_no_prompt(home):
    (home / "asker.py").write_text("class Asker:\n    def reset(self):\n        return 'What?'\n")
    write(home / "bare.jsonl", [{"image": "data/pictures/wide.png"}, {"image": "python:3.11"}])
    flags = ["--environment_factory", "asker.py:Asker"]
    run("--data", "bare.jsonl", "--output_file", "out.jsonl", *flags)
    shown, text_alone = lines(home / "out.jsonl")
    assert shown["completion"] == stock_answer(["wide"], "What?")
    assert text_alone["completion"] == stock_answer([], "What?")


def test_metrics_in_training_are_of_answers_to_the_images(home, capsys):
    answers = [stock_answer([name], "What?") for name in SIZES]
    assert answers[0] != answers[1]
    held_out = [record | {"answer": text} for record, text in zip(RECORDS, answers, strict=False)]
    write(home / "data/held_out.jsonl", held_out)
    flags = ["--model", vision_models.folder(KIND), "--validation_file", "data/held_out.jsonl"]
    flags += ["--metrics", "exact_match", "--generation_max_length", NEW, "--cache_dir", "cache"]
    jobs.run(*flags, "--eval_only", "--output_dir", "run")
    assert "eval_exact_match 1.0000, eval_generations 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--image missing.png --prompt Hi", "--image: the image missing.png is not a file"),
        ("--image own.py --prompt Hi", "--image: the image own.py is damaged"),
        ("--image http://127.0.0.1:9/a.png --prompt Hi", "give --allow_image_urls"),
        ("--image a.png --data data/test.jsonl", "--image is for --prompt or a chat"),
        ("--max_pixels 512 --prompt Hi", "--max_pixels needs --image or --data"),
        ("--max_pixels 512", "--max_pixels needs --image or --data"),
        ("--data data/test.jsonl --agent own.py:agent", "line 1 has images, and --agent can send"),
        ("--prompt Hi --agent own.py:agent", "only text, and this one sent an image"),
    ],
)
def test_mistakes_are_named(home, flags, words):
    with pytest.raises(UserError, match=words):
        run(*flags.split())


def test_a_model_of_text_refuses_an_image(home, model_dir):
    with pytest.raises(UserError, match="which reads only text"):
        jobs.run("--model", model_dir, "--image", "data/pictures/wide.png", script="generate")
