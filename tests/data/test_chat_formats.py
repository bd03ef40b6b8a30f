"""Each vendor's spelling of a chat, the keys that mask a reply, and reporting unread keys."""

import functools
import json

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from real_templates import TEMPLATES, replies, tokenizer_for
from samples import chat, render

from packtrain.console import UserError
from packtrain.data import chat_formats
from packtrain.data.examples import TokenizationConfig, tokenize_records
from packtrain.data.records import BadRecord
from packtrain.data.schemas import parse_record
from packtrain.flags.data import DataArguments, RecordArguments

PLAIN = ("--template", "none")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
LOUD_SCHEMA = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}}
ABOUT = {"name": "sky", "description": "The weather"}
OSLO, RAIN = {"city": "Oslo"}, {"rain": True}
CALL = json.dumps({"name": "sky", "arguments": OSLO})
TOOLS = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}]


def turn(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


VENDORS = {
    "openai": {
        "messages": [
            *chat("Wet?", system="Be brief."),
            {
                "role": "assistant",
                "reasoning_content": "Look.",
                "tool_calls": [
                    {"id": "c1", "type": "function", "function": {"name": "sky", "arguments": OSLO}}
                ],
            },
            {"role": "tool", "tool_call_id": "c1", "content": json.dumps(RAIN)},
            {"role": "assistant", "content": "Yes."},
        ],
        "tools": TOOLS,
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            *chat("Wet?"),
            turn(
                "assistant",
                {"type": "thinking", "thinking": "Look."},
                {"type": "tool_use", "id": "c1", "name": "sky", "input": OSLO},
            ),
            turn(
                "user",
                {
                    "type": "tool_result",
                    "tool_use_id": "c1",
                    "content": [{"text": json.dumps(RAIN)}],
                },
            ),
            turn("assistant", {"type": "text", "text": "Yes."}),
        ],
        "tools": [ABOUT | {"input_schema": SCHEMA}],
    },
    "bedrock": {
        "system": [{"text": "Be brief."}],
        "messages": [
            turn("user", {"text": "Wet?"}),
            turn(
                "assistant",
                {"reasoningContent": {"reasoningText": {"text": "Look."}}},
                {"toolUse": {"toolUseId": "c1", "name": "sky", "input": OSLO}},
            ),
            turn("user", {"toolResult": {"toolUseId": "c1", "content": [{"json": RAIN}]}}),
            turn("assistant", {"text": "Yes."}),
        ],
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]},
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "contents": [
            turn("user", {"text": "Wet?"}, key="parts"),
            turn(
                "model",
                {"text": "Look.", "thought": True},
                {"functionCall": {"name": "sky", "args": OSLO}},
                key="parts",
            ),
            {"parts": [{"functionResponse": {"name": "sky", "response": RAIN}}]},
            turn("model", {"text": "Yes."}, key="parts"),
        ],
        "tools": [{"functionDeclarations": [ABOUT | {"parameters": LOUD_SCHEMA}]}],
    },
    "swift": {
        "messages": [
            *chat("Wet?", system="Be brief."),
            {"role": "tool_call", "content": f"<think>\nLook.\n</think>\n\n{CALL}"},
            {"role": "tool_response", "content": json.dumps(RAIN)},
            {"role": "assistant", "content": "Yes."},
        ],
        "tools": json.dumps(TOOLS),
    },
    "sharegpt": {
        "system": "Be brief.",
        "conversations": [
            {"from": "human", "value": "Wet?"},
            {
                "from": "function_call",
                "value": f"<think>Look.</think><tool_call>\n{CALL}\n</tool_call>",
            },
            {"from": "observation", "value": RAIN},
            {"from": "gpt", "value": "Yes."},
        ],
        "tools": [ABOUT | {"parameters": SCHEMA}],
    },
}


def parsed(record):
    """A record's one chat, and the notes that reading it left."""
    notes = set()
    [item], _ = parse_record(record, RecordArguments(), notes=notes)
    return item, notes


@pytest.mark.parametrize("vendor", VENDORS)
def test_every_vendor_gives_the_same_chat(vendor):
    item, notes = parsed(VENDORS[vendor])
    call_id = item.messages[2]["tool_calls"][0]["id"]
    call = {"id": call_id, "type": "function", "function": {"name": "sky", "arguments": OSLO}}
    assert item.messages == [
        *chat("Wet?", system="Be brief."),
        {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [call]},
        {"role": "tool", "content": '{"rain": true}', "tool_call_id": call_id, "name": "sky"},
        {"role": "assistant", "content": "Yes."},
    ]
    assert json.dumps(item.tools) == json.dumps(TOOLS) and not notes


def test_results_find_their_calls_by_id_or_name_and_text_may_follow_them():
    calls = [{"type": "tool_use", "id": f"id_{name}", "name": name, "input": {}} for name in "abc"]
    results = [
        {"type": "tool_result", "tool_use_id": "id_c", "content": "3", "is_error": True},
        {"functionResponse": {"name": "b", "response": "2"}},
        {"cachePoint": {"type": "default"}},
        "Go on.",
    ]
    item, notes = parsed([*chat("q"), turn("assistant", *calls), turn("user", *results)])
    assert item.messages[2:] == [
        {"role": "tool", "content": "3", "tool_call_id": "id_c", "name": "c"},
        {"role": "tool", "content": "2", "tool_call_id": "id_b", "name": "b"},
        {"role": "user", "content": "Go on."},
    ]
    assert notes == {
        "unread key 'messages.content.is_error'",
        "unread key 'messages.content.cachePoint'",
    }


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "source": {}},
        {"image": {"format": "png"}},
        {"fileData": {"fileUri": "gs://a"}},
        {"type": "tool_result", "content": [{"type": "image", "source": {}}]},
    ],
)
def test_a_text_model_refuses_an_image_in_any_spelling(tmp_path, part):
    with pytest.raises(UserError, match="it has images, and"):
        render(tmp_path, [{"messages": chat([part], "a")}])


@pytest.mark.parametrize(
    "flag",
    [
        {"loss": False},
        {"train": "False"},
        {"masked": True},
        {"loss_weight": 0.0},
        {"step_loss_mask": 0},
    ],
)
def test_a_masked_message_part_or_record_is_not_supervised(tmp_path, flag):
    masked_reply = {"role": "assistant", "content": "b", **flag}
    exchanges = [{"human": "a", "assistant": "b", **flag}, {"human": "c", "assistant": "d"}]
    parts = [{"text": "b", **flag}, {"text": "c"}, {"text": "d", **flag}, {"text": "e"}]
    records = [
        {"messages": [*chat("a"), masked_reply, *chat("c", "d")]},
        {"conversation": exchanges},
        {"messages": chat("a", parts)},
        {"question": "a", "answer": "b", **flag},
    ]
    expected = ["ab</s>c⟦d</s>⟧", "ab</s>c⟦d</s>⟧", "ab⟦c⟧d⟦e</s>⟧"]
    assert render(tmp_path, records, *PLAIN) == expected


def test_spans_of_characters_and_keys_that_only_look_like_masks(tmp_path, capsys):
    detail = [
        {"begin_offset": 0, "end_offset": 1, "train": False},
        {"begin_offset": 2, "end_offset": 3, "train": True},
    ]
    asked = {"role": "user", "content": "q", "train": True}
    messages = [
        asked,
        {"role": "assistant", "content": "abcde", "train_detail": detail, "loss": 2.5},
    ]
    assert render(tmp_path, [{"messages": messages, "weight": 2}], *PLAIN) == ["qab⟦cd⟧e</s>"]
    said = capsys.readouterr().out
    for key in ("messages.train", "messages.loss", "weight"):
        assert f"1 × unread key '{key}'" in said


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "glm4moe", "deepseekv3"])
def test_masked_calls_and_parts_under_real_templates(name):
    if name not in TEMPLATES:
        pytest.skip("needs trl")
    using = tokenizer_for(TEMPLATES[name].read_text())
    config = TokenizationConfig(DataArguments(), using, 4096, len(using))

    def supervised(*turns):
        runs, outcome = replies(config, [*chat("q"), *turns])
        assert not outcome.error
        return "|".join(text for _, text, _ in runs)

    def call(tool, **flags):
        value = json.dumps({"name": tool, "arguments": {"at": tool * 2}})
        return {"from": "function_call", "value": value, **flags}

    text = supervised({"from": "gpt", "value": "Checking."}, call("wrong", weight=0), call("right"))
    assert "Checking." in text and "wrong" not in text and text.count("right") == 3
    text = supervised({"from": "gpt", "value": "Checking.", "loss": False}, call("right"))
    assert "Checking" not in text and text.count("right") == 3
    text = supervised(turn("assistant", {"text": "Rome. No:", "weight": 0}, {"text": " Oslo."}))
    assert text.startswith(" Oslo.") and "Rome" not in text


@pytest.mark.skipif("llama3_1" not in TEMPLATES, reason="needs trl")
def test_a_mask_that_cannot_be_placed_covers_its_whole_reply():
    using = tokenizer_for(TEMPLATES["llama3_1"].read_text())  # it shows no text beside a call
    call = {"from": "function_call", "value": CALL, "weight": 0}
    messages = [
        *chat("q", "Checking."),
        call,
        {"role": "tool", "content": "r"},
        {"role": "assistant", "content": "No."},
    ]
    runs, outcome = replies(TokenizationConfig(DataArguments(), using, 4096, len(using)), messages)
    assert [text for _, text, _ in runs] == ["No.<|eot_id|>"]
    assert "partly masked" in str(outcome.notes)


def test_a_speaker_s_name_is_shown_or_reported(tmp_path, capsys):
    records = [{"messages": [{"role": "user", "name": "Ann", "content": "a"}, *chat("a", "b")[1:]]}]
    assert render(tmp_path, records, *PLAIN) == ["a⟦b</s>⟧"]
    assert "unread key 'name'" in capsys.readouterr().out
    using = tokenizer_for(tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.name }}{{ m.content }}"))
    assert "Anna" in render(tmp_path, records, using=using)[0]
    assert "unread" not in capsys.readouterr().out


OTHERS = [
    {"instruction": "a", "instances": [{"input": "b", "output": "c"}]},
    {"conversation": [{"human": "a", "assistant": "b"}]},
    {"prompt": chat("a"), "completion": chat("a", "b")[1:]},
    {"paragraphs": [{"context": "a", "qas": [{"question": "b", "answers": [{"text": "c"}]}]}]},
    {"input": "a", "output": {"b": {"c": 1}}},
    {"text": "a"},
    {"input_ids": [7, 8, 9]},
]
# Any spelling that means something somewhere, since a key in the wrong place is the likeliest to be
# lost. But not ids: they join a result to its call, and few templates print them.
TABLES = [
    table
    for name, table in vars(chat_formats).items()
    if name.isupper() and isinstance(table, tuple | dict)
]
SPELLINGS = {key for table in TABLES for key in table}
SPELLINGS |= {"name", "type", "context", "history", "label", "thought"}
SPELLINGS -= {*chat_formats._CALL_ID, "id"}
SPELLINGS -= {*chat_formats.FINISH}  # a reply that ended well is trained as it would be without


def objects(value):
    """Every object in a JSON value, at any depth."""
    if isinstance(value, dict):
        return [value, *objects(list(value.values()))]
    if isinstance(value, list):
        return [found for item in value for found in objects(item)]
    return []


@functools.cache
def plain_config():
    source = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    using = tokenizer_for(source)
    return TokenizationConfig(DataArguments(), using, 4096, len(using))


def tokens_of(outcome):
    return [example.tokens.tolist() for example in outcome.examples]


@settings(max_examples=200)
@given(
    st.sampled_from([*VENDORS.values(), *OTHERS]),
    st.integers(0, 999),
    st.sampled_from(sorted(SPELLINGS)) | st.text("abcXYZ_é", min_size=1),
    st.sampled_from(["new", 7, ["new"], {"new": "new"}, [{"text": "new"}]]),
)
def test_a_new_key_anywhere_changes_the_tokens_or_is_reported(record, place, key, value):
    changed = json.loads(json.dumps(record))
    targets = [found for found in objects(changed) if key not in map(str.lower, found)]
    if not targets:
        return
    targets[place % len(targets)][key] = value
    before, after = tokenize_records([("before", record), ("after", changed)], plain_config())
    assert not before.error
    # The new key may be the one that is read, and then the one that it displaced is reported.
    assert after.error or tokens_of(before) != tokens_of(after) or after.notes - before.notes


def read(record, **flags):
    notes = set()
    return parse_record(record, RecordArguments(**flags), notes=notes)[0], notes


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"messages": chat("Q", "A"), "weight": 0}, {"messages_column": "messages"}),
        (
            {"title": "Q", "body": "A", "train": "false"},
            {"prompt_column": ["title"], "response_column": "body"},
        ),
        ({"text": "Some text.", "weight": 0}, {}),
        ({"input_ids": [7, 8, 9], "train": False}, {}),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "mask": True}]}, {}),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "label": False}]}, {}),
    ],
    ids=str,
)
def test_a_mask_holds_for_every_schema_and_for_named_columns(record, flags):
    config = TokenizationConfig(DataArguments(**flags), tiny.tokenizer(), 256, tiny.VOCAB)
    (outcome,) = tokenize_records([("here", record)], config)
    assert not outcome.error
    assert not any((example.tokens >= 0).any() for example in outcome.examples)
    for key in record.keys() & {"weight", "train"}:
        assert any(f"left out of the loss, as its {key!r}" in note for note in outcome.notes)


@pytest.mark.parametrize("label", [0, "0", False])
@pytest.mark.parametrize(
    "flags", [{}, {"prompt_column": ["prompt"], "response_column": "completion"}], ids=str
)
def test_a_reply_that_is_labelled_bad_is_refused_however_the_label_is_spelled(label, flags):
    with pytest.raises(BadRecord, match="marks its reply as a bad one"):
        read({"prompt": "Q", "completion": "A", "label": label}, **flags)


def test_scored_completions_are_refused():
    completions = [{"score": 1, "completion": "B"}]
    with pytest.raises(BadRecord, match=r"train_dpo\.py"):
        read({"contents": chat("Q", "A", "More?"), "completions": completions})


CALLING = {"role": "assistant", "content": "", "function_call": {"name": "sky", "arguments": OSLO}}


@pytest.mark.parametrize(
    ("record", "clean"),
    [
        (
            {"messages": [*chat("Q"), CALLING | {"tool_calls": []}]},
            {"messages": [*chat("Q"), CALLING]},
        ),
        (
            {"messages": [*chat("Q"), {"role": "assistant", "content": "", "value": "A"}]},
            {"messages": chat("Q", "A")},
        ),
        (
            {"instruction": "Q", "input": "", "context": "C", "output": "A"},
            {"instruction": "Q", "input": "C", "output": "A"},
        ),
        (
            {"messages": chat("Q", "A"), "system": "", "system_prompt": "S"},
            {"messages": chat("Q", "A", system="S")},
        ),
        ({"messages": chat("Q"), "response": "A"}, {"messages": chat("Q", "A")}),
        ({"text": "A song.", "contents": "[Verse 1] La"}, {"text": "A song."}),
        ({"text": "A book.", "contents": ["One", "Two"]}, {"text": "A book."}),
        ({"question": "Q", "answer": "A", "rejected": "no"}, {"question": "Q", "answer": "A"}),
        ({"instruction": "Q", "output": "A", "label": 0}, {"instruction": "Q", "output": "A"}),
    ],
    ids=str,
)
def test_empty_spellings_and_lookalike_columns_change_nothing(record, clean):
    config = TokenizationConfig(DataArguments(), tiny.tokenizer(), 256, tiny.VOCAB)
    outcomes = tokenize_records([("", record), ("", clean)], config)
    got, expected = (tokens_of(outcome)[0] for outcome in outcomes)
    assert got == expected and max(got) > 0


@pytest.mark.parametrize(
    "content",
    [
        {"text": "pear", "label": "fruit"},
        {"type": "fruit", "name": "pear"},
        [{"text": "pear", "start": 2}, {"text": "fig", "start": 9}],
        [{"type": "PER", "text": "Ann"}],
    ],
    ids=str,
)
def test_a_reply_that_is_json_keeps_all_its_keys(content):
    item, _ = parsed(chat("q", content))
    assert item.messages[1]["content"] == json.dumps(content)


def test_a_part_with_only_a_part_s_keys_is_text_as_is_any_in_an_old_run():
    item, _ = parsed(chat("q", {"text": "pear", "cache_control": {}, "weight": 1}))
    old = RecordArguments().with_values(old_reading=True)
    [before], _ = parse_record(chat("q", {"text": "pear", "label": "fruit"}), old)
    assert item.messages == before.messages == chat("q", "pear")
