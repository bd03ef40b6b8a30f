"""Prompts for generation are rendered as in training, and keep their records and references."""

import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import transformers
from samples import chat, examples, load, pairs, shown, tokenizer, write

from packtrain import cli, pack_data
from packtrain.console import UserError
from packtrain.data.packed_folder import write_packed
from packtrain.data.prompts import load_prompts, prompts_from_rows, render_prompt, stop_token_ids
from packtrain.data.sources import open_data, open_prompts
from packtrain.flags.data import DataArguments, RecordArguments
from packtrain.flags.training import TrainingArguments


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"question": "say </s>", "answer": "b"}, ""),
        ({"question": "say </s>", "answer": "b"}, "--template alpaca"),
        (
            {"question": "say </s>", "answer": "b"},
            "--template tulu --source_prefix Q: --max_source_length 4",
        ),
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
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "copy")
    args = RecordArguments(data=[str(path)])
    [loaded] = load_prompts(args, saved)
    expected = ids[: next(i for i, label in enumerate(labels) if label != -100)]
    assert loaded.input_ids == render_prompt(args, saved, "say </s>").input_ids == expected
    assert (loaded.text, loaded.references) == ("say </s>", ["b"])
    assert stop_token_ids(args, saved) == data.stop_token_ids
    assert tokenizer().chat_template == tiny.TEMPLATE


def test_a_model_of_plain_text_continues_its_prompt(tmp_path):
    load(tmp_path, write(tmp_path / "a.jsonl", [{"text": "ab"}])).save_tokenizer(tmp_path / "run")
    base = tiny.tokenizer()
    base.chat_template = None
    for using in (transformers.AutoTokenizer.from_pretrained(tmp_path / "run"), base):
        assert render_prompt(RecordArguments(), using, "a").input_ids == using.encode("a")
        assert render_prompt(RecordArguments(), using, "").input_ids == [using.eos_token_id]


def test_one_prompt_a_record_with_all_its_references(tmp_path):
    records = [
        {"mr": "a", "ref": "x"},
        {"source": "b", "target": ["y", "z"]},
        {"mr": "a", "ref": "w"},
    ]
    records += [{"instruction": "c"}, {"messages": chat(*"defg")}, {"messages": chat("h")}]
    path = write(tmp_path / "a.jsonl", records)
    found = load_prompts(RecordArguments(data=[str(path)]), tokenizer())
    expected = [
        ("a", ["x"]),
        ("b", ["y", "z"]),
        ("a", ["w"]),
        ("c", []),
        ("f", ["g"]),
        ("h", []),
    ]
    assert [(prompt.text, prompt.references) for prompt in found] == expected
    rendered = tokenizer().apply_chat_template(chat(*"def"), add_generation_prompt=True)
    assert found[4].input_ids == rendered["input_ids"]
    write(path, [{"a": "b"}])
    with pytest.raises(UserError, match="line 1: no known shape"):
        load_prompts(RecordArguments(data=[str(path)]), tokenizer())


def test_prompts_come_back_out_of_rows(tmp_path):
    records = [{"text": "plain"}, *pairs(9), {"question": "q0", "answer": "z"}]
    flags = ["--template", "none", "--max_target_length", 9, "--pad_to_max_target_length"]
    data = load(tmp_path, write(tmp_path / "a.jsonl", records), *flags)
    found = prompts_from_rows(data.splits["train"], tokenizer(), 2)
    assert [(prompt.text, prompt.references) for prompt in found] == [
        ("q0", ["a", "z"]),
        ("q1", ["aa"]),
    ]


def test_a_text_file_of_many_lines_is_one_prompt_with_a_note(tmp_path, capsys):
    for text, flags, count, noted in [
        ("a\n", {}, 1, 0),
        ("a\nb\n", {}, 1, 1),
        ("a\nb\n", {"line_by_line": True}, 2, 0),
    ]:
        (tmp_path / "a.txt").write_text(text)
        args = RecordArguments(data=[str(tmp_path / "a.txt")], **flags)
        assert len(load_prompts(args, tokenizer())) == count
        assert capsys.readouterr().err.count("--line_by_line") == noted


def test_many_records_with_one_prompt_take_linear_memory(tmp_path):
    records = [{"mr": "a", "ref": str(i)} for i in range(1500)]
    args = RecordArguments(data=[str(write(tmp_path / "a.jsonl", records))])
    render_prompt(args, tokenizer(), "warm up")
    tracemalloc.start()
    found = load_prompts(args, tokenizer())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found[-1].references == ["1499"]
    assert peak < 8e6  # a list for each record would be 1500 x 1500 x 8 bytes


def test_a_reference_stops_at_an_end_token_that_is_not_special(tmp_path):
    using = tiny.tokenizer()
    using.add_tokens(["<end>"])
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE.replace("<|im_end|>", "<end>"))
    path = write(tmp_path / "a.jsonl", pairs(1))
    data = load(tmp_path, path, "--template", tmp_path / "t.jinja", using=using)
    assert prompts_from_rows(data.splits["train"], data.tokenizer, 1)[0].references == ["a"]


VERL = {
    "data_source": "sums",
    "reward_model": {"ground_truth": "4", "style": None},
    "extra_info": {"index": 7},
}


def test_a_prompt_keeps_its_record_and_the_messages_that_were_rendered(tmp_path, capsys):
    records = [
        VERL | {"prompt": chat("a", "b", "c", system="s")},
        {"prompt": "q", "solution": 5, "Level": [1]},
    ]
    pq.write_table(pa.Table.from_pylist(records[:1]), tmp_path / "a.parquet")
    (tmp_path / "c.csv").write_text("Question,Gold Label\nq,007\n")
    names = [tmp_path / "a.parquet", write(tmp_path / "b.jsonl", records[1:]), tmp_path / "c.csv"]
    found = load_prompts(RecordArguments(data=names, source_prefix="Q: "), tokenizer())
    assert [prompt.columns for prompt in found] == [
        *records,
        {"Question": "q", "Gold Label": "007"},
    ]
    assert found[0].references == ["4"] and found[1].references == ["5"]
    assert [message.get("weight") for message in found[0].messages] == [None, None, 0, None]
    said = capsys.readouterr().err
    assert found[1].messages == chat("Q: q") and "reward_model" not in said and "unread" not in said
    assert "the column 'Level' is kept" in said and "the column 'gold_label' is kept" in said
    for prompt in found:
        rendered = tokenizer().apply_chat_template(prompt.messages, add_generation_prompt=True)
        assert prompt.input_ids == rendered["input_ids"]


def test_prompts_are_split_as_examples_are_and_each_is_a_row(tmp_path, capsys):
    def opened(records, *flags):
        path = write(tmp_path / "a.jsonl", records)
        args = cli.parse(DataArguments, ["--data", path, "--split", "7,3", *flags])
        return open_prompts(args, tokenizer(), 30)

    data, splits = opened([*pairs(10), {"question": "long" * 9}])
    assert "1 × dropped: longer than the 30 tokens" in capsys.readouterr().err
    trained = load(tmp_path, write(tmp_path / "b.jsonl", pairs(10)), "--split", "7,3")
    for split, rows in trained.splits.items():
        ids = [prompt.input_ids for prompt in splits[split]]
        assert ids == [prompt.input_ids for prompt in prompts_from_rows(rows, tokenizer(), 99)]
        assert examples(data.splits[split]) == [(row, [-100] * len(row)) for row in ids]
    assert data.examples == {"train": 7, "validation": 3}
    assert data.template == tiny.TEMPLATE
    assert data.prompts == trained.prompts
    assert data.stop_token_ids == trained.stop_token_ids
    assert data.fingerprint == opened(pairs(10))[0].fingerprint
    with_a_column, _ = opened([record | {"level": 1} for record in pairs(10)])
    assert data.fingerprint != with_a_column.fingerprint
    assert opened(pairs(10), "--max_train_samples", 2)[1]["train"] == splits["train"][:2]
    with pytest.raises(UserError, match="line 1: it is longer"):
        opened([{"question": "long" * 9}], "--overlong", "error")


JOINED = {"prompt": "q", "completion": "a"}
PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}
ASKED = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"


def trained_on(folder, record, *flags, using=None):
    """The first example, and the tokenizer that the run would save."""
    words = ["--data", write(folder / "a.jsonl", [record]), "--show", 1, *flags]
    if "chosen" in record:
        words.append("--preference")
    args = cli.parse(pack_data.Args, words)
    data = open_data(args, using or tokenizer(), 256, tiny.VOCAB, folder / ".cache")
    data.save_tokenizer(folder / "run")
    return shown(data)[0], transformers.AutoTokenizer.from_pretrained(folder / "run")


def asked(folder, record, using, **flags):
    """The record's prompt, as text."""
    args = RecordArguments(data=[write(folder / "b.jsonl", [record])], **flags)
    [prompt] = load_prompts(args, using)
    return using.decode(prompt.input_ids)


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        (JOINED, "--template none"),
        (PAIR, "--template none"),
        ({"question": "q", "answer": "a"}, "--template none"),
        ({"text": "q"}, ""),
    ],
)
def test_training_on_joined_text_keeps_the_chat_template(tmp_path, record, flags):
    _, saved = trained_on(tmp_path, record, *flags.split())
    assert saved.chat_template == tiny.TEMPLATE
    assert saved.decode(render_prompt(RecordArguments(), saved, "q").input_ids) == "q"
    assert asked(tmp_path, JOINED, saved) == "q"
    as_chat = render_prompt(RecordArguments(template="chat"), saved, "q")
    assert saved.decode(as_chat.input_ids) == ASKED
    assert asked(tmp_path, {"messages": chat("q")}, saved) == ASKED
    example, _ = trained_on(tmp_path, {"messages": chat("q", "a")}, using=saved)
    assert example == f"{ASKED}⟦a<|im_end|>⟧\n"


@pytest.mark.parametrize(
    ("record", "flags", "prompt"),
    [
        (None, "", ASKED),
        (JOINED, "", ASKED),
        (JOINED, "--template none", "q"),
        (JOINED, "--template chat", ASKED),
        (JOINED, "--template tulu --source_prefix Q:", "<|user|>\nQ:q\n<|assistant|>\n"),
        ({"question": "q", "answer": "a"}, "", ASKED),
    ],
)
def test_preference_tuning_asks_as_the_model_is_asked_and_changes_nothing_of_that(
    tmp_path, record, flags, prompt
):
    before = trained_on(tmp_path, record, *flags.split())[1] if record else tokenizer()
    example, after = trained_on(tmp_path, PAIR, using=before)
    assert example.startswith(f"{prompt}⟦a") and after.chat_template == before.chat_template
    for using in (before, after):
        assert asked(tmp_path, JOINED, using) == asked(tmp_path, {"prompt": "q"}, using) == prompt


def test_text_that_is_rendered_already_is_not_rendered_again(tmp_path):
    rendered = PAIR | {"prompt": ASKED}
    example, saved = trained_on(tmp_path, rendered, "--split_special_tokens", "false")
    assert example == f"{ASKED}⟦a<|im_end|>⟧" == trained_on(tmp_path, rendered)[0]
    assert asked(tmp_path, {"prompt": ASKED}, saved) == asked(tmp_path, JOINED, saved) == ASKED
    example, _ = trained_on(tmp_path, PAIR | {"prompt": "Is <|im_end|> one?"})
    assert example.startswith("<|im_start|>user\nIs")


def test_a_model_without_a_template_gets_joined_pairs(tmp_path):
    base = tiny.tokenizer()
    base.chat_template = None
    assert trained_on(tmp_path, PAIR, using=base)[0] == "q⟦a</s>⟧"
    with pytest.raises(UserError, match="it has none"):
        trained_on(tmp_path, PAIR, "--template", "chat", using=base)


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"messages": chat("a", "b", "c", "d", system="s"), "label": False}, ""),
        (PAIR | {"weight": 0}, ""),
        ({"instruction": "a", "input": "b", "output": "c"}, "--template alpaca"),
        ({"prompt": "a", "system": "s", "label": 0}, "--template none"),
    ],
)
def test_a_line_of_generated_output_trains_its_reply_as_it_was_prompted(tmp_path, record, flags):
    path = write(tmp_path / "in.jsonl", [record])
    args = cli.parse(RecordArguments, ["--data", path, *flags.split()])
    [prompt] = load_prompts(args, tokenizer())
    line = prompt.columns | {
        "prompt": prompt.text,
        "completion": "new",
        "prompt_index": 0,
        "finish_reason": "stop",
    }
    if prompt.messages:
        line["messages"] = prompt.messages
    data = load(tmp_path, write(tmp_path / "out.jsonl", [line]), *flags.split())
    [(ids, labels)] = examples(data.splits["train"])
    length = len(prompt.input_ids)
    assert (ids[:length], labels[:length]) == (prompt.input_ids, [-100] * length)
    assert tokenizer().decode(labels[length : length + 3]) == "new"


CALL = {"function": {"name": "add", "arguments": {"a": 1}}}
CALLING = [
    *chat("Sum?"),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "1"},
    {"role": "assistant", "content": "One."},
]


def test_a_chat_with_a_call_is_asked_for_the_call_where_that_is_scored_or_run(tmp_path):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    path = write(tmp_path / "a.jsonl", [{"messages": CALLING, "tools": tools}])
    flags = ["--model", "m", "--dry_run", "--data", path]
    args = cli.parse(TrainingArguments, flags)
    [after] = load_prompts(args, tokenizer())
    assert (len(after.messages), after.references) == (3, ["One."])

    _, splits = open_prompts(args, tokenizer(), 999, tools)
    [run] = splits["train"]
    assert (len(run.messages), run.references) == (1, ["One."])

    scoring = cli.parse(TrainingArguments, [*flags, "--metrics", "tool_call"])
    [scored] = load_prompts(scoring, tokenizer())
    assert scored.input_ids == run.input_ids and '"add"' in scored.references[0]
    data = load(tmp_path, path, "--max_seq_length", 999)
    [of_rows] = prompts_from_rows(data.splits["train"], data.tokenizer, 9, before_calls=True)
    assert (of_rows.input_ids, of_rows.references) == (scored.input_ids, scored.references)


def test_scoring_a_file_without_prompts_is_refused(tmp_path):
    flags = ["--model", "m", "--eval_only", "--data", write(tmp_path / "a.jsonl", [])]
    with pytest.raises(UserError, match=r"a\.jsonl holds no prompts"):
        open_prompts(cli.parse(TrainingArguments, flags), tokenizer(), 99)


def test_a_blank_cell_is_no_prompt_and_no_reference(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("question,answer\nq,\n")
    [prompt] = load_prompts(RecordArguments(data=[path]), tokenizer())
    assert prompt.references == []
    path.write_text("question,answer\n,1\n,2\n")
    with pytest.raises(UserError, match="line 2: its prompt is blank"):
        load_prompts(RecordArguments(data=[path]), tokenizer())


def test_a_record_is_rewarded_by_its_own_answer(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "Guess.", "answer": n} for n in "72"])
    _, splits = open_prompts(DataArguments(data=[path]), tokenizer(), 99)
    assert [prompt.references for prompt in splits["train"]] == [["7"], ["2"]]


def test_packed_rows_are_scored_against_the_answer_and_not_the_working(tmp_path):
    records = [{"problem": f"{i}?", "solution": "See page 5.", "answer": i} for i in range(4)]
    raw = load(tmp_path, write(tmp_path / "a.jsonl", records), "--split", "1,1")
    write_packed(tmp_path / "packed", raw.splits, tokenizer(), raw.about(DataArguments()))
    other = write(tmp_path / "b.jsonl", pairs(2))
    for data in (raw, load(tmp_path, other, tmp_path / "packed")):
        asked = prompts_from_rows(data.splits["validation"], tokenizer(), 9, answers=data.answers)
        assert len(asked) == 2
        assert all(f"\n{prompt.references[0]}?" in prompt.text for prompt in asked)
