"""Records of every known schema become the same examples, and the others are refused by name."""

import json
import re

import pytest
from samples import OLD_RUN, chat, examples, load, render, shown, write

from packtrain.console import UserError
from packtrain.data.records import BadRecord, parse_json
from packtrain.data.schemas import parse_record
from packtrain.flags.data import DataArguments, RecordArguments

PLAIN = ("--template", "none")


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"messages": chat("a\nb", "7")}, ""),
        (chat("a\nb", "7"), ""),
        ({"Messages": json.dumps(chat("a\nb", 7))}, ""),
        (
            {"conversations": [{"from": "Human", "value": "a\nb"}, {"from": "gpt", "value": "7"}]},
            "",
        ),
        (
            {
                "messages": chat(
                    [{"type": "text", "text": "a\n"}, {"type": "text", "value": "b"}], "7"
                )
            },
            "",
        ),
        ({"instruction": "a", "input": "b", "output": 7, "text": "not this"}, ""),
        ({"instruction": "a", "instances": [{"input": "b", "output": "7"}]}, ""),
        ({"prompt": chat("a\nb"), "completion": [{"role": "assistant", "content": "7"}]}, ""),
        ({" Question": "a\nb", "ANSWER": "7"}, ""),
        ({"context": "a", "question": "b", "answers": {"text": ["7"]}}, ""),
        ({"content": "a\nb", "summary": "7"}, ""),
        ({"source": "a\nb", "target": ["7"]}, ""),
        ({"mr": "a\nb", "ref": "7"}, ""),
        ({"premise": "a", "hypothesis": "b", "label": 7}, ""),
        ({"translation": {"en": "a\nb", "ro": "7"}}, "--source_lang en --target_lang ro"),
        ({"EN": "\nb", "RO": "7"}, "--source_lang en --target_lang ro --source_prefix a"),
        ({"x y": "a", "z": "b", "r": {"s": "7"}}, "--prompt_column x_y Z --response_column r.s"),
        ({"talk": chat("a\nb", "7")}, "--messages_column talk"),
    ],
)
def test_every_spelling_gives_the_same_example(tmp_path, record, flags):
    expected = "<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n⟦7<|im_end|>⟧\n"
    assert render(tmp_path, [record], *flags.split()) == [expected]


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        ({"prompt": "a", "completion": "b"}, PLAIN, ["a⟦b</s>⟧"]),
        (
            {"prompt": "a", "completion": "b"},
            ["--template", "tulu"],
            ["<|user|>\na\n<|assistant|>\n⟦b</s>⟧"],
        ),
        ({"text": "a", "source": "web"}, [], ["⟦a</s>⟧"]),
        ({"body": "a", "text": "b"}, ["--text_column", "body"], ["⟦a</s>⟧"]),
        (
            {"instruction": "c", "output": "d", "system": "S", "history": [["a", "b"]]},
            PLAIN,
            ["S\n\na⟦b</s>⟧c⟦d</s>⟧"],
        ),
        (
            {"question": "a", "answer": "b", "rules": "S"},
            [*PLAIN, "--system_column", "rules"],
            ["S\n\na⟦b</s>⟧"],
        ),
        ({"prompt": chat(*"abc"), "completion": chat(*"cd")[1:]}, PLAIN, ["ab</s>c⟦d</s>⟧"]),
        (
            {"messages": [*chat("a"), chat(*"ab")[1] | {"weight": 0}, *chat(*"cd")]},
            PLAIN,
            ["ab</s>c⟦d</s>⟧"],
        ),
        ({"source": ["a.", "b."], "target": ["c", "d"]}, PLAIN, ["a. b.⟦c</s>⟧", "a. b.⟦d</s>⟧"]),
        (
            {"sentence1": "a", "sentence2": "b", "label": 3.799999952316284},
            [*PLAIN, "--add_t5_tags"],
            ["sentence1: a sentence2: b⟦3.8</s>⟧"],
        ),
    ],
)
def test_schemas(tmp_path, record, flags, expected):
    assert render(tmp_path, [record], *flags) == expected


def test_a_number_keeps_its_spelling():
    [item], _ = parse_record(parse_json('{"question": true, "answer": 1.50}'), RecordArguments())
    assert [message["content"] for message in item.messages] == ["true", "1.50"]


def test_every_spelling_of_a_tool_call_is_the_same():
    schema = {"name": "f", "parameters": {}}
    function = {"name": "f", "arguments": {"x": 1}}
    quoted = function | {"arguments": '{"x": 1}'}
    spellings = [
        ({"role": "assistant", "tool_calls": [{"type": "function", "function": quoted}]}, "tool"),
        ({"role": "assistant", "content": None, "function_call": quoted}, "function"),
        ({"from": "function_call", "value": json.dumps(function)}, "observation"),
        (
            {
                "role": "assistant",
                "content": [{"type": "tool_call", "value": json.dumps(function)}],
            },
            "tool",
        ),
    ]
    for call, speaker in spellings:
        record = {
            "messages": [*chat("a"), call, {"role": speaker, "content": "r"}],
            "tools": json.dumps([schema]),
        }
        [item], _ = parse_record(record, RecordArguments())
        assert item.tools == [{"type": "function", "function": schema}]
        assert item.messages[1:] == [
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "call00200", "type": "function", "function": function}],
            },
            {"role": "tool", "content": "r", "tool_call_id": "call00200", "name": "f"},
        ]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({}, [([6, 7, 8, 9], [6, 7, 8, 9])]),
        ({"labels": [-100, 7, 8, 0], "attention_mask": [1, 1, 1, 0]}, [([6, 7, 8], [-100, 7, 8])]),
        ({"loss_mask": [0, 0, 1, 1]}, [([6, 7, 8, 9], [-100, -100, 8, 9])]),
        ({"attention_mask": [1, 1, 2, 2]}, [([6, 7], [6, 7]), ([8, 9], [8, 9])]),
        (
            {"completion_mask": [0, 1, 0, 1], "seq_lengths": [2, 2]},
            [([6, 7], [-100, 7]), ([8, 9], [-100, 9])],
        ),
        (
            {"assistant_masks": [0, 0, 1, 1], "attention_mask": [0, 1, 1, 1]},
            [([7, 8, 9], [-100, 8, 9])],
        ),
    ],
)
def test_ready_tokens(tmp_path, record, expected):
    path = write(tmp_path / "data.jsonl", [{"input_ids": [6, 7, 8, 9], **record}])
    assert examples(load(tmp_path, path).splits["train"]) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [], "labels": []},
        {"input_ids": [0, 0], "labels": [-100, -100], "attention_mask": [0, 0]},
    ],
)
def test_labelled_tokens_that_are_empty_or_all_padding_are_dropped(tmp_path, capsys, record):
    path = write(tmp_path / "data.jsonl", [record, {"input_ids": [6, 7]}])
    assert examples(load(tmp_path, path).splits["train"]) == [([6, 7], [6, 7])]
    assert "1 × dropped: no reply to train on" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"title": "a", "body": "b"}, "columns title, body. Name them with --text_column"),
        ({"translation": {"en": "a", "ro": "b"}}, "en, ro with --source_lang"),
        ({"question": "a", "answer": None}, "'answer' is missing or null"),
        ({"question": "a", "answer": float("nan")}, "must be text"),
        ({"text": "\ud800"}, "surrogate"),
        (
            {"messages": chat([{"type": "image_url", "image_url": {}}], "b")},
            "it has images, and",
        ),
        ({"messages": chat("a", "b"), "audios": ["a.wav"]}, "audio or video"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "narrator"),
        (
            {"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0.5}]},
            "only 0 and 1",
        ),
        ({"messages": chat("a", "b", system="S"), "system": "T"}, "two different system prompts"),
        ({"input_ids": [6, 7, 8], "labels": [7, 8, -100]}, "Don't shift"),
        ({"input_ids": [6, 7], "labels": [6]}, "1 entries for 2"),
        ({"input_ids": [6, 7], "seq_lengths": [3]}, "seq_lengths"),
        ({"input_ids": [6, 7.5]}, "whole numbers"),
        ({"input_ids": [6, 2**40]}, "outside the model's vocabulary"),
        (7, "must be an object"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, message):
    with pytest.raises(UserError, match=f"data.jsonl, line 2: .*{message}"):
        render(tmp_path, [{"text": "fine"}, record])


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        ({"question": "a", "context": None, "answer": "b"}, "", ["a⟦b</s>⟧"]),
        (
            {"instruction": "a", "input": float("nan"), "system": float("nan"), "output": "b"},
            "",
            ["a⟦b</s>⟧"],
        ),
        ({"x": "a", "y": None, "z": "b"}, "--prompt_column x y --response_column z", ["a⟦b</s>⟧"]),
        ({"input": "a", "output": {"é": [1]}}, "", ['a⟦{"é": [1]}</s>⟧']),
        (
            {"input": {"a": 1}, "output": [{"b": 2}, {"c": 3}]},
            "",
            ['{"a": 1}⟦[{"b": 2}, {"c": 3}]</s>⟧'],
        ),
        ({"messages": chat("a", {"b": 2})}, "", ['a⟦{"b": 2}</s>⟧']),
        ({"question": ["a", "c"], "answer": ["b", "d"]}, "", ["a⟦b</s>⟧", "c⟦d</s>⟧"]),
        ({"conversation": [{"system": "S", "input": "a", "output": "b"}]}, "", ["S\n\na⟦b</s>⟧"]),
        ({"query": "c", "response": "d", "history": chat("a", "b")}, "", ["a⟦b</s>⟧c⟦d</s>⟧"]),
        (
            {"x": "a", "z": "b", "image": "a.png", "label": False},
            "--prompt_column x --response_column z",
            ["a⟦b</s>⟧"],
        ),
        ({"sentence": "a", "label": False}, "", ["a⟦false</s>⟧"]),
        ("a", "", ["⟦a</s>⟧"]),
        (json.dumps({"question": "a", "answer": "b"}), "", ["a⟦b</s>⟧"]),
    ],
)
def test_ordinary_records(tmp_path, record, flags, expected):
    assert render(tmp_path, [record], *PLAIN, *flags.split()) == expected


@pytest.mark.parametrize(
    "flags", ["", "--prompt_column context question --response_column answers.text"]
)
def test_squad_as_published(tmp_path, capsys, flags):
    def paragraph(context, *pairs):
        return {
            "context": context,
            "qas": [{"question": q, "answers": [{"text": a, "at": 0}]} for q, a in pairs],
        }

    article = {"title": "T", "paragraphs": [paragraph("A", "bc", "de"), paragraph("F", "gh")]}
    found = render(tmp_path, [{"version": "1.1", "data": [article]}], *PLAIN, *flags.split())
    assert found == ["A\nb⟦c</s>⟧", "A\nd⟦e</s>⟧", "F\ng⟦h</s>⟧"]
    unread = re.findall("unread key '(.*?)'", capsys.readouterr().out)
    assert unread == ["paragraphs.qas.answers.at", "title", "version"]


GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "good", "rejected": "bad"},
        {"instruction": "q", "input": None, "chosen": [GOOD], "rejected": [BAD]},
        {"conversations": chat("q"), "chosen": GOOD, "rejected": BAD},
        {"prompt": "q", "chosen": chat("q", "good"), "rejected": chat("q", "bad")},
        {"messages": chat("q", "good"), "rejected_response": "bad"},
        {"query": "q", "response": "good", "rejected_response": "bad"},
        {
            "input": {"messages": chat("q")},
            "preferred_output": [GOOD],
            "non_preferred_output": [BAD],
        },
        {"chosen": "q good", "rejected": "q bad"},
        {"prompt": "q", "completion": "bad", "label": False},
        {"messages": chat("q", "bad"), "kto_tag": "False"},
        {"role": "prompter", "text": "q", "replies": [{"role": "assistant", "text": "good"}]},
    ],
)
def test_a_record_that_means_something_else_is_refused_with_flags_that_work(tmp_path, record):
    with pytest.raises(UserError, match=r"line 1: it is (preference data|one message)") as refusal:
        render(tmp_path, [record])
    flags = re.search(r"give (--.*?)\. ", str(refusal.value))[1].split()
    records = [record]
    if flags == ["--skip_bad_records"]:
        records.append({"prompt": "q", "completion": "good", "label": True})
    assert render(tmp_path, records, *PLAIN, *flags) in (["q⟦good</s>⟧"], ["⟦q good</s>⟧"])


def test_each_unread_key_is_counted_over_all_records_and_schemas(tmp_path, capsys):
    alpaca = {"instruction": "a", "input": "", "output": "b"}
    records = [
        alpaca | {"input": "i", "topic": "c", "ID": 1},
        alpaca,
        {"text": "a", "ID": 2},
        {"question": "a", "answer": "b"},
        {"question": "", "answer": "b"},
        {"messages": [*chat("a"), GOOD | {"score": 3, "tool_calls": None}], "ID": 3},
    ]
    render(tmp_path, records)
    said = capsys.readouterr().out
    counts = re.findall(r"(\d) × unread key '(.*?)' \[first: .*line (\d)", said)
    assert counts == [("3", "ID", "1"), ("1", "topic", "1"), ("1", "messages.score", "6")]
    assert "; text; question, answer; messages\n" in said


@pytest.mark.parametrize(
    ("record", "limit"),
    [
        ({"question": "a", "answer": "é" * 1_100_000}, "2,097,152 bytes"),
        ({"messages": chat(*"ab" * 2049)}, "4,096 messages"),
        ({"question": "a" * 2_000_000, "answers": ["b"] * 9}, "16,777,216 bytes"),
    ],
    ids=["long", "many turns", "many answers"],
)
def test_a_huge_conversation_is_refused_at_once(record, limit):
    with pytest.raises(BadRecord, match=f"over the limit of {limit}"):
        parse_record(record, RecordArguments())


@pytest.mark.parametrize(
    "texts", [["a", "word " * 900_000], "ab" * 2049], ids=["long", "many turns"]
)
def test_a_conversation_that_may_fit_a_row_of_a_million_tokens_is_read(texts):
    [item], _ = parse_record({"messages": chat(*texts)}, DataArguments(max_seq_length=1_000_000))
    assert item.messages == chat(*texts)


@pytest.mark.parametrize("cell", ["a hammer", '["hammer", "saw"]', "[1] see above"])
def test_beside_named_columns_a_plain_tools_or_history_column_is_only_unread(
    tmp_path, capsys, cell
):
    quoted = cell.replace('"', '""')
    (tmp_path / "a.csv").write_text(f'job,steps,tools,history\na,b,"{quoted}","{quoted}"\n')
    named = ["--prompt_column", "job", "--response_column", "steps"]
    assert shown(load(tmp_path, tmp_path / "a.csv", *named, *PLAIN)) == ["a⟦b</s>⟧"]
    said = capsys.readouterr().out
    assert "unread key 'tools'" in said and "unread key 'history'" in said


def test_several_replies_are_noted_and_an_apis_items_are_refused(tmp_path, capsys):
    record = {"instruction": "a", "output": ["b", "c"]}
    assert render(tmp_path, [record], *PLAIN) == ["a⟦b</s>⟧", "a⟦c</s>⟧"]
    said = capsys.readouterr().out
    assert "1 × it lists several replies to one prompt, and each becomes an example" in said
    items = [
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "name": "f", "arguments": "{}"},
    ]
    for asked in ("a", chat("a")):
        with pytest.raises(UserError, match="'output' holds an API's items"):
            render(tmp_path, [{"input": asked, "output": items}])


def test_system_parts_are_paragraphs_and_what_is_for_a_server_is_no_tool():
    tool = {"name": "f", "input_schema": {}}
    notes = set()
    tools = [
        {"googleSearch": {}},
        {"cachePoint": {}},
        {"type": "web_search_1", "name": "w"},
        tool | {"cache_control": {}},
    ]
    record = {
        "system": [{"text": "A."}, {"text": "B."}],
        "messages": chat("a", "b"),
        "tools": tools,
    }
    [item], _ = parse_record(record, RecordArguments(), notes=notes)
    assert item.messages[0]["content"] == "A.\n\nB."
    assert item.tools == [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    unread = ("googleSearch", "cachePoint", "web_search_1", "cache_control")
    assert notes == {f"unread key 'tools.{key}'" for key in unread}


ASKED = {"question": "a", "answer": "b"}
CUT = {"role": "assistant", "content": "b", "finish_reason": "length"}


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        (ASKED | {"finish_reason": "length"}, ""),
        (ASKED | {"finish_reason": {"type": "length"}, "stop_reason": None}, ""),
        ({"messages": chat("a", "b"), "stop_reason": "max_tokens"}, ""),
        ({"messages": chat("a", "b"), "finishReason": "MAX_TOKENS"}, ""),
        ({"messages": [*chat("a"), CUT, *chat("c", "d")]}, ""),
        ({"prompt": chat("a", "a"), "completion": [CUT]}, ""),
        ({"text": "ab", "finish_reason": "length"}, ""),
        ({"prompt_index": 0, "prompt": "a", "completion": "b", "finish_reason": "length"}, ""),
        (ASKED | {"finish_reason": "length"}, "--prompt_column question --response_column answer"),
    ],
    ids=str,
)
def test_a_reply_that_ran_out_of_room_is_dropped_and_counted(tmp_path, capsys, record, flags):
    records = [record, {"question": "q", "answer": "whole", "finish_reason": "stop"}]
    assert render(tmp_path, records, *PLAIN, *flags.split()) == ["q⟦whole</s>⟧"]
    said = capsys.readouterr().out
    assert "1 × dropped: the reply was cut off" in said and "unread" not in said
    assert len(render(tmp_path, records, *PLAIN, *flags.split(), start=OLD_RUN)) == 2


def test_only_a_cut_reply_that_would_be_trained_counts(tmp_path):
    records = [
        {"prompt": [*chat("a"), CUT, *chat("c")], "completion": "d"},
        {"question": "a", "answers": ["b", "c"], "finish_reason": ["length", "stop"]},
    ]
    assert render(tmp_path, records, *PLAIN) == ["ab</s>c⟦d</s>⟧", "a⟦c</s>⟧"]
    generated = ASKED | {"prompt_index": 0, "completion": "x", "finish_reason": "length"}
    named = ["--prompt_column", "question", "--response_column", "answer"]
    assert render(tmp_path, [generated], *PLAIN, *named) == ["a⟦b</s>⟧"]


@pytest.mark.parametrize(
    ("record", "expected", "before"),
    [
        ({"text": "a", "summary": "b", "title": "c"}, "a⟦b</s>⟧", "⟦a</s>⟧"),
        ({"text": "a", "summary": None}, "⟦a</s>⟧", "⟦a</s>⟧"),
        ({"text": "a", "label": "good", "target": 1}, "⟦a</s>⟧", "⟦a</s>⟧"),
        ({"text": "Q: a A: b", "response": "b"}, "⟦Q: a A: b</s>⟧", "⟦Q: a A: b</s>⟧"),
        ({"text": "a: b <e>", "summary": "b"}, "⟦a: b <e></s>⟧", "⟦a: b <e></s>⟧"),
        (ASKED | {"solution": "So b."}, "a⟦So b.</s>⟧", "a⟦b</s>⟧"),
        (ASKED | {"solution": ""}, "a⟦b</s>⟧", "a⟦b</s>⟧"),
    ],
    ids=str,
)
def test_the_reply_is_the_summary_or_the_working(tmp_path, record, expected, before):
    assert render(tmp_path, [record], *PLAIN) == [expected]
    assert render(tmp_path, [record], *PLAIN, start=OLD_RUN) == [before]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a", "output": "b"}, "--prompt_column text --response_column output"),
        ({"content": "Is 4 even?", "answer": 4}, "--text_column content"),
        ({"prompt": "a", "response": ["b", "c"], "scores": [1, 0.5]}, "'scores' ranks its 2"),
        ({"query": "a", "answer": ["b", "c"], "is_correct": [False, True]}, "'is_correct' ranks"),
    ],
    ids=str,
)
def test_a_record_that_no_default_reads_rightly_is_refused(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        render(tmp_path, [record])
    assert render(tmp_path, [record], start=OLD_RUN)
    assert parse_record(record, RecordArguments(), need_reply=False)[0]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "response": ["b", "c"], "scores": [1, 1], "lengths": [1, 2]},
        {"source": ["a", "a"], "target": ["b", "c"], "rouge_scores": [0.1, 0.2]},
    ],
)
def test_replies_that_are_not_ranked_are_all_trained(record):
    assert len(parse_record(record, RecordArguments())[0]) == 2


@pytest.mark.parametrize(
    ("record", "reasoning"),
    [
        (ASKED | {"reasoning": "Add them."}, "Add them."),
        ({"instruction": "a", "output": "b", "Complex CoT": ["One.", "Two."]}, "One.\nTwo."),
        ({"messages": chat("a", "b"), "thinking": "<think>\n1+1=2\n</think>"}, "1+1=2"),
        (ASKED | {"reasoning": "off"}, None),
        (ASKED | {"reasoning": {"effort": "low"}}, None),
        ({"question": "a", "answer": "Add them. So b", "reasoning": "Add them."}, None),
        ({"question": "a", "answer": "<think>Hm.</think>b", "reasoning": "Add them."}, None),
    ],
    ids=str,
)
def test_a_column_of_reasoning_goes_with_the_reply(record, reasoning):
    [item], _ = parse_record(record, RecordArguments())
    assert item.messages[-1].get("reasoning_content") == reasoning
    [item], _ = parse_record(record, RecordArguments().with_values(old_reading=True))
    assert "reasoning_content" not in item.messages[-1]


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"score": 5, "reasoning": "It is polite, so 5."}, "q⟦3</s>⟧"),
        ({"story": "Once."}, "q⟦3</s>⟧"),
        ({"choices": [{"index": 0, "text": "3"}]}, "q⟦3</s>⟧"),
        ({"a": 1, "b": 2, "c": 3}, "q⟦3</s>⟧"),
        ({"choices": ["2", "3", "4"]}, "q\nA. 2\nB. 3\nC. 4⟦3</s>⟧"),
    ],
)
def test_columns_that_only_look_like_parts_of_an_exchange(tmp_path, more, expected):
    assert render(tmp_path, [{"prompt": "q", "response": "3", **more}], *PLAIN) == [expected]
