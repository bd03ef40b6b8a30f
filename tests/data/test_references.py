"""A prompt's reference is the answer that its record states, and a begun reply is continued."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from real_templates import TEMPLATES, replies, tokenizer_for
from samples import OLD_RUN, chat, render

from packtrain.console import UserError
from packtrain.data.examples import TokenizationConfig
from packtrain.data.schemas import parse_record, stated_references
from packtrain.flags.data import DataArguments, RecordArguments

PLAIN = ("--template", "none")
BEGUN = chat("Half of 8?", "So,")
GENERATED = {"prompt_index": 0, "prompt": "Half of 8?", "messages": BEGUN, "completion": " 4."}


def prompts_of(record, **flags):
    return parse_record(record, RecordArguments().with_values(**flags), need_reply=False)[0]


def references(record, **flags):
    """What each of the record's prompts is scored against."""
    found = []
    for item in prompts_of(record, **flags):
        found.append(stated_references(item) or [item.messages[-1]["content"]])
    return found


@pytest.mark.parametrize(
    "record",
    [
        {"Problem": "q", "Solution": "Halve it, as on page 9.", "Answer": 4},
        {"problem": "q", "solution": "4", "answer": " "},
        {"question": "q", "solution": "See 9.", "answer": "4"},
        {"question": "q", "answer": "See 9.", "final_answer": ["4"]},
        {"prompt": chat("q"), "solution": "See 9.", "expected_answer": "4"},
        {"prompt": "q", "completion": "5", "ground_truth": "4"},
        {"prompt": chat("q"), "answer": "5", "reward_model": {"ground_truth": "4"}},
        {"messages": chat("q", "See 9."), "answer": "4", "reward_model": {"ground_truth": None}},
        {"messages": chat("q", "4")},
        {"text": "q", "answer": "4"},
        {"data": [{"problem": "q", "solution": "See 9.", "answer": "4"}]},
        {"prompt": BEGUN, "answer": "4"},
        {"prompt": BEGUN, "completion": " 4"},
        {"prompt": BEGUN, "completion": " 5", "reward_model": {"ground_truth": 4}},
        GENERATED | {"references": ["4"]},
    ],
    ids=str,
)
def test_the_answer_is_the_reference(record):
    assert references(record) == [["4"]]


def test_listed_answers_go_to_one_prompt_or_to_one_each():
    assert references({"prompt": chat("q"), "answer": [0, "nil"]}) == [["0", "nil"]]
    assert references({"prompt": chat("q"), "answer": 0}) == [["0"]]
    record = {"problem": ["a", "b"], "solution": ["c", "d"], "answer": [1, 2]}
    assert references(record) == [["1"], ["2"]]


def test_a_named_column_and_an_old_run_keep_the_working():
    record = {"problem": "q", "solution": "See 9.", "answer": "4"}
    named = {"prompt_column": ["problem"], "response_column": "solution"}
    assert references(record, **named) == references(record, old_reading=True) == [["See 9."]]
    assert references(record, prompt_column=["problem"]) == [["4"]]
    assert references(record, prompt_column=["problem"], old_reading=True) == [["See 9."]]
    assert references({"prompt": BEGUN}, old_reading=True) == [["So,"]]


@pytest.mark.parametrize("record", [{"prompt": BEGUN}, {"query": BEGUN, "answer": 4}, GENERATED])
def test_a_prompt_that_ends_in_a_reply_is_begun(record):
    [item] = prompts_of(record)
    assert item.begun and [message["content"] for message in item.messages] == ["Half of 8?", "So,"]


def test_a_conversation_and_an_empty_last_message_are_not_begun():
    [whole] = prompts_of({"messages": BEGUN})
    [asked] = prompts_of({"prompt": chat("q", "")})
    assert not whole.begun and not asked.begun and len(asked.messages) == 1


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": BEGUN, "completion": " 4."},
        {"prompt": BEGUN, "completion": chat("", " 4.")[1:]},
        GENERATED,
    ],
)
def test_a_completion_continues_a_begun_reply(tmp_path, record):
    asked = "<|im_start|>user\nHalf of 8?<|im_end|>\n<|im_start|>assistant\n"
    assert render(tmp_path, [record]) == [f"{asked}So,⟦ 4.<|im_end|>⟧\n"]
    assert render(tmp_path, [record], *PLAIN, start=OLD_RUN) == ["Half of 8?So,</s>⟦ 4.</s>⟧"]


def test_what_follows_a_begun_reply_keeps_its_masks_and_speakers(tmp_path):
    parts = [{"text": "c", "weight": 0}, {"text": "d"}]
    records = [
        {"prompt": chat("a", "b"), "completion": chat("", parts)[1:]},
        {"prompt": chat("a", "b"), "completion": chat("c", "d")},
        {"prompt": chat("a", "b"), "completion": " "},
        {"prompt": chat("a", "b<i>c"), "completion": "<i>cd</i>"},
    ]
    assert render(tmp_path, records, *PLAIN) == [
        "abc⟦d</s>⟧",
        "ab</s>c⟦d</s>⟧",
        "ab<i>c⟦d</i></s>⟧",
    ]
    with pytest.raises(UserError, match="has begun the answer"):
        render(tmp_path, [GENERATED | {"reasoning": "Hm."}])


@settings(max_examples=50)
@given(st.text("ab \n", min_size=1), st.text("ab ").filter(str.strip))
def test_exactly_the_begun_part_is_masked(start, rest):
    [item], _ = parse_record({"prompt": chat("q", start), "completion": rest}, RecordArguments())
    assert item.messages[1:] == [
        {"role": "assistant", "content": start + rest, "masked_spans": [[0, len(start)]]}
    ]


@pytest.mark.skipif("qwen3" not in TEMPLATES, reason="needs trl")
@pytest.mark.parametrize(
    "ending",
    [
        {"completion": " halve it.\n</think>\n\n4"},
        {"prompt_index": 0, "reasoning": " halve it.", "completion": "4"},
        {"prompt_index": 0, "reasoning": "Well, halve it.", "completion": "4"},
    ],
)
def test_reasoning_that_the_prompt_began_is_continued(ending):
    prompt = chat("q", "<think>\nWell,")
    record = {"messages" if "prompt_index" in ending else "prompt": prompt} | ending
    using = tokenizer_for(TEMPLATES["qwen3"].read_text())
    config = TokenizationConfig(DataArguments(), using, 4096, len(using))
    runs, _ = replies(config, record.pop("messages", None), **record)
    assert [text for _, text, _ in runs] == [" halve it.\n</think>\n\n4<|im_end|>"]
