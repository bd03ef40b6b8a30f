"""All that a reply depends on is in its prompt, whichever columns hold it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import chat

from packtrain.data.records import BadRecord, Cell
from packtrain.data.schemas import parse_record
from packtrain.flags.data import RecordArguments

ASKED = {"question": "Which?", "answer": "B"}
LISTED = "Which?\nA. oak\nB. fig"


def texts(record, need_reply=True, **flags):
    [item], _ = parse_record(record, RecordArguments().with_values(**flags), need_reply)
    return [message["content"] for message in item.messages]


@pytest.mark.parametrize(
    ("record", "prompt", "before"),
    [
        ({"prompt": "Sum up.", "context": "Long.", "response": "B"}, "Long.\nSum up.", "Sum up."),
        ({"prompt": "Q", "passages": ["C.", "D."], "completion": "B"}, "C. D.\nQ", "Q"),
        ({"query": "Q", "context": "C", "input": 7, "response": "B"}, "C\nQ\n7", "Q"),
        (ASKED | {"passage": "P", "input": "Which"}, "P\nWhich?\nWhich", "Which?"),
        ({"instruction": "Q", "input": "I", "context": "C", "output": "B"}, "C\nQ\nI", "Q\nI"),
        (ASKED | {"instruction": "Pick."}, "Pick.\nWhich?", "Pick."),
        ({"question": "Q", "input": "I", "output": "B"}, "Q\nI", "I"),
        ({"prompt": "Add 2, 3:", "input": "2, 3", "output": "B"}, "Add 2, 3:", "Add 2, 3:"),
        ({"prompt": "Q", "context": [5, 6], "input": "", "response": "B"}, "Q", "Q"),
        (ASKED | {"choices": ["oak", "fig"]}, LISTED, "Which?"),
        (ASKED | {"choices": Cell("['oak' 'fig']")}, LISTED, "Which?"),
        (ASKED | {"choices": {"text": ["oak", "fig"], "label": ["A", "B"]}}, LISTED, "Which?"),
        (ASKED | {"options": {"A": "oak", "B": "fig"}}, LISTED, "Which?"),
        (ASKED | {"A": "oak", "B": "fig", "C": ""}, LISTED, "Which?"),
        (ASKED | {"options": ["A)1", "B)2"]}, "Which?\nA)1\nB)2", "Which?"),
        (ASKED | {"options": {"temperature": 0}, "choices": None}, "Which?", "Which?"),
    ],
    ids=str,
)
def test_context_input_and_choices_join_the_prompt(record, prompt, before):
    assert texts(record) == texts(record, need_reply=False) == [prompt, "B"]
    assert texts(record, old_reading=True) == [before, "B"]


def test_named_columns_are_all_of_the_prompt():
    record = ASKED | {"context": "C", "choices": ["oak", "fig"]}
    assert texts(record, prompt_column=["question"], response_column="answer") == ["Which?", "B"]


@settings(max_examples=100)
@given(
    st.sampled_from(["prompt", "instruction", "question", "query", "problem"]),
    st.sets(st.sampled_from(["context", "passage", "input", "system_message", "choices"])),
)
def test_each_part_is_in_the_prompt_once(name, parts):
    record = {part: f"<{part}>" for part in (name, *parts)}
    *prompt, reply = texts(record | {"answer": "B"})
    assert sorted(" ".join(prompt).split()) == sorted(record.values()) and reply == "B"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (ASKED | {"choices": ["oak", "fig"], "answer": 1}, "from 0 or from 1"),
        (ASKED | {"choices": [{"message": "B"}]}, "'choices' is not a list of texts"),
        ({"prompt": [{"role": "usr", "content": "Q"}], "answer": "B"}, "its role is 'usr'"),
        ({"prompt": Cell('[{"from": "me", "value": "Q"}]'), "answer": "B"}, "its role is 'me'"),
        ({"prompt": [{"content": "S"}, *chat("Q")], "answer": "B"}, "in 'prompt', message 1"),
        ({"prompt": "Q", "completion": [{"role": "bto", "content": "B"}]}, "in 'completion'"),
    ],
    ids=str,
)
def test_a_prompt_that_cannot_be_made_whole_is_refused(record, message):
    for need_reply in (True, False):
        with pytest.raises(BadRecord, match=message):
            texts(record, need_reply)
    assert texts(record, old_reading=True)


def test_objects_that_are_no_messages_are_still_written_as_json():
    staff = [{"name": "Ann", "role": "cook"}, {"from": "Ann", "to": "Bo", "value": 5}]
    assert texts({"input": staff, "output": "B"}) == [json.dumps(staff), "B"]


def test_a_transcript_that_asks_for_a_reply_is_read_as_messages():
    prompt = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
    assert texts({"prompt": prompt, "response": " d"}) == [*"abcd"]
    assert texts({"prompt": prompt}, need_reply=False) == [*"abc"]
    for flags in ({"template": "none"}, {"old_reading": True}):
        assert texts({"prompt": prompt, "response": " d"}, **flags) == [prompt, " d"]
