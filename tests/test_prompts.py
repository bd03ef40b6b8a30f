import tracemalloc

import pytest
import tiny
import transformers
from samples import chat, examples, load, pairs, tokenizer, write

from cli import UserError
from data_arguments import RecordArguments
from prompts import load_prompts, prompts_from_rows, render_prompt, stop_token_ids


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"question": "say </s>", "answer": "b"}, ""),
        ({"question": "say </s>", "answer": "b"}, "--template alpaca"),
        ({"question": "say </s>", "answer": "b"}, "--template tulu --source_prefix Q: --max_source_length 4"),
        ({"question": "say </s>", "answer": "b"}, "--template none --split_special_tokens false"),
        ({"prompt": "say </s>", "completion": "b"}, ""),
        ({"prompt": "say </s>", "completion": "b"}, "--template tulu"),
    ],
)
def test_a_saved_tokenizer_renders_prompts_as_in_training(tmp_path, record, flags):
    path = write(tmp_path / "a.jsonl", [record])
    data = load(tmp_path, path, *flags.split())
    [(ids, labels)] = examples(data.splits["train"])
    data.save_tokenizer(tmp_path / "run")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "run").save_pretrained(tmp_path / "copy")
    saved, args = transformers.AutoTokenizer.from_pretrained(tmp_path / "copy"), RecordArguments(data=[str(path)])
    [loaded] = load_prompts(args, saved)
    expected = ids[: next(i for i, label in enumerate(labels) if label != -100)]
    assert loaded.input_ids == render_prompt(args, saved, "say </s>").input_ids == expected
    assert (loaded.text, loaded.references) == ("say </s>", ["b"])
    assert stop_token_ids(args, saved) == data.stop_token_ids
    assert tokenizer().chat_template == tiny.TEMPLATE


def test_a_model_of_plain_text_continues_its_prompt(tmp_path):
    load(tmp_path, write(tmp_path / "a.jsonl", [{"text": "ab"}])).save_tokenizer(tmp_path / "run")
    (base := tiny.tokenizer()).chat_template = None
    for using in (transformers.AutoTokenizer.from_pretrained(tmp_path / "run"), base):
        assert render_prompt(RecordArguments(), using, "a").input_ids == using.encode("a")
        assert render_prompt(RecordArguments(), using, "").input_ids == [using.eos_token_id]


def test_one_prompt_a_record_with_all_its_references(tmp_path):
    records = [{"mr": "a", "ref": "x"}, {"source": "b", "target": ["y", "z"]}, {"mr": "a", "ref": "w"}]
    records += [{"instruction": "c"}, {"messages": chat(*"defg")}, {"messages": chat("h")}]
    found = load_prompts(RecordArguments(data=[str(write(tmp_path / "a.jsonl", records))]), tokenizer())
    expected = [("a", ["x", "w"]), ("b", ["y", "z"]), ("a", ["x", "w"]), ("c", []), ("f", ["g"]), ("h", [])]
    assert [(prompt.text, prompt.references) for prompt in found] == expected
    assert found[4].input_ids == tokenizer().apply_chat_template(chat(*"def"), add_generation_prompt=True)["input_ids"]
    with pytest.raises(UserError, match="line 1: no known shape"):
        load_prompts(RecordArguments(data=[str(write(tmp_path / "a.jsonl", [{"a": "b"}]))]), tokenizer())


def test_prompts_come_back_out_of_rows(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "plain"}, *pairs(9), {"question": "q0", "answer": "z"}])
    data = load(tmp_path, path, "--template", "none", "--max_target_length", 9, "--pad_to_max_target_length")
    found = prompts_from_rows(data.splits["train"], tokenizer(), 2)
    assert [(prompt.text, prompt.references) for prompt in found] == [("q0", ["a", "z"]), ("q1", ["aa"])]


def test_a_text_file_of_many_lines_is_one_prompt_with_a_note(tmp_path, capsys):
    for text, flags, count, noted in [
        ("a\n", {}, 1, 0),
        ("a\nb\n", {}, 1, 1),
        ("a\nb\n", {"line_by_line": True}, 2, 0),
    ]:
        (tmp_path / "a.txt").write_text(text)
        assert len(load_prompts(RecordArguments(data=[str(tmp_path / "a.txt")], **flags), tokenizer())) == count
        assert capsys.readouterr().err.count("--line_by_line") == noted


@pytest.mark.slow
def test_many_records_with_one_prompt_take_linear_memory(tmp_path):
    args = RecordArguments(data=[str(write(tmp_path / "a.jsonl", [{"mr": "a", "ref": str(i)} for i in range(1500)]))])
    render_prompt(args, tokenizer(), "warm up")
    tracemalloc.start()
    found = load_prompts(args, tokenizer())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found[-1].references == list(map(str, range(1500)))
    assert peak < 8e6  # a list for each record would be 1500 x 1500 x 8 bytes


def test_a_reference_stops_at_an_end_token_that_is_not_special(tmp_path):
    using = tiny.tokenizer()
    using.add_tokens(["<end>"])
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE.replace("<|im_end|>", "<end>"))
    data = load(tmp_path, write(tmp_path / "a.jsonl", pairs(1)), "--template", tmp_path / "t.jinja", using=using)
    assert prompts_from_rows(data.splits["train"], data.tokenizer, 1)[0].references == ["a"]
