"""A template that prints the date prints one date for a whole run."""

import datetime
import os
import shutil

import jobs
import pytest
import tiny
from samples import chat, render, tokenizer, write

from packtrain import cli
from packtrain.data.sources import open_prompts
from packtrain.flags.data import DataArguments
from packtrain.flags.run import Start
from packtrain.model import checkpoint


@pytest.fixture
def dated(tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b') }}" + tiny.TEMPLATE)
    return ["--template", tmp_path / "dated.jinja"]


def set_today(monkeypatch, day):
    class Date(datetime.date):
        @classmethod
        def today(cls):
            return cls(2031, 3, day)

    monkeypatch.setattr(datetime, "date", Date)


def test_the_cache_does_not_keep_yesterdays_date(tmp_path, dated, monkeypatch):
    for day in (14, 15):
        set_today(monkeypatch, day)
        [text] = render(tmp_path, [{"messages": chat("a", "b")}], *dated)
        assert text.startswith(f"{day} Mar<|im_start|>")


def test_prompts_have_the_date_on_which_their_run_started(tmp_path, dated, monkeypatch):
    set_today(monkeypatch, 15)
    path = write(tmp_path / "a.jsonl", [{"messages": chat("a")}])
    args = cli.parse(DataArguments, ["--data", path, *dated])
    _, prompts = open_prompts(args, tokenizer(), 256, start=Start(date="2031-03-14"))
    assert tokenizer().decode(prompts["train"][0].input_ids).startswith("14 Mar<|im_start|>")


@pytest.mark.parametrize("recorded", [True, False])  # the first release recorded no date
def test_a_run_resumes_on_the_next_day_without_its_cache(
    model_dir, chats, dated, tmp_path, monkeypatch, recorded
):
    flags = ["--model", model_dir, *chats, *dated, "--cache_dir", tmp_path / "cache"]
    flags += ["--max_steps", 2, "--save_steps", 1, "--output_dir"]
    set_today(monkeypatch, 14)
    jobs.run(*flags, tmp_path / "unbroken")
    with jobs.stopping_after(1), pytest.raises(jobs.Stopped):
        jobs.run(*flags, tmp_path / "run")
    if not recorded:
        read = checkpoint.read_record
        noon = datetime.datetime(2031, 3, 14, 12).timestamp()
        monkeypatch.setattr(checkpoint, "read_record", lambda path: read(path) | {"date": None})
        os.utime(tmp_path / "run/checkpoint-1", (noon, noon))
    shutil.rmtree(tmp_path / "cache")
    set_today(monkeypatch, 15)
    jobs.run(*flags, tmp_path / "run")
    jobs.assert_same_run(tmp_path / "run", tmp_path / "unbroken")

    jobs.run(*flags, tmp_path / "run", "--overwrite_output_dir")  # a new run, on the new day
    first_loss = jobs.records(tmp_path / "run")[0]["loss"]
    assert first_loss != jobs.records(tmp_path / "unbroken")[0]["loss"]
