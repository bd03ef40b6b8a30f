"""Replies are read back as their templates wrote them, and as TRL reads them."""

import functools

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from real_templates import TEMPLATES, tokenizer_for

from packtrain.data import call_forms
from packtrain.data.items import Chat
from packtrain.data.records import BadRecord
from packtrain.data.reply_parser import parser_for
from packtrain.data.templates import own_template

QUESTION = {"role": "user", "content": "When is <think> high tide?"}
TYPES = {"port": "string", "days": "integer", "metric": "boolean", "at": "array", "by": "object"}
PROPERTIES = {key: {"type": kind, "description": "A"} for key, kind in TYPES.items()}
PROPERTIES["note"] = {"type": "string", "nullable": True, "description": "A"}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A", "parameters": PARAMETERS}}
    for name in ("get_tide", "sea-level")
]
ARGUMENTS = {"port": "3.10", "days": -2, "metric": True, "at": [1.5, "x: {y}"], "by": {"a": None}}
CALL = {"name": "get_tide", "arguments": ARGUMENTS | {"note": "7 # spare"}}
BARE_CALL = {"name": "sea-level", "arguments": {}}
HERMES = '<tool_call>\n{"name": "sea-level", "arguments": {}}\n</tool_call>'
# One template for each way of writing reasoning or calls.
FORMS = [
    "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder_v2", "llama3_1", "glm4moe", "glm5",
    "gemma4", "gemma4_v10", "gptoss", "lfm2_2_5", "lfm2_2_5_v3", "olmo3_instruct_v2", "inkling",
    "mistral_large_4", "deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "muse_spark", "laguna",
    "smollm2", "cohere2", "olmo3_think",
]  # fmt: skip

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="needs trl's templates")


@functools.cache
def reader(name, stock=False):
    """A template and its parser; with `stock`, by the response template that TRL has for it."""
    tokenizer = tokenizer_for(TEMPLATES[name].read_text())
    if stock:
        pytest.importorskip("trl.chat_template_utils").add_response_schema(tokenizer)
    return own_template(tokenizer), parser_for(tokenizer)


def encode(template, text):
    return template.encoder.encode([text], [None])[0].tolist()


def written(template, answer="", reasoning="", calls=()):
    """The tokens of a prompt and of this reply to it, as they are trained on."""
    message = {"role": "assistant", "content": answer}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": f"call0000{number}", "type": "function", "function": call}
            for number, call in enumerate(calls)
        ]
    chat = Chat([QUESTION, message], TOOLS if calls else [])
    text, [(start, end)] = template.turns(chat, None, set())[-1]
    return encode(template, text[:start]), encode(template, text[start:end])


def check_round_trip(template, parser, answer="", reasoning="", calls=()):
    try:
        prompt, ids = written(template, answer, reasoning, calls)
    except BadRecord:  # some templates take only one call, or no text beside it
        assert calls and (answer or len(calls) > 1)
        return
    reply = parser.parse_ids(ids, prompt, TOOLS)
    text = parser.decode(ids)
    assert reply.calls == list(calls)
    assert reply.answer.strip() == (answer if answer in text else "")
    assert reply.reasoning == (reasoning if reasoning in text else "")
    assert parser.parse(reply.text, prompt, TOOLS) == reply
    assert parser.parse(reply.body, (), TOOLS).calls == reply.calls


def parse(name, text, begun="", stock=False):
    template, parser = reader(name, stock)
    prompt = template.prompt(Chat([QUESTION], TOOLS), None, set()) + begun
    return parser.parse(text, encode(template, prompt), TOOLS)


@pytest.mark.parametrize("name", FORMS)
def test_a_message_is_read_back(name):
    template, parser = reader(name)
    check_round_trip(template, parser, "At noon.")
    check_round_trip(template, parser, "At noon.", "The moon is full.")
    check_round_trip(template, parser, calls=[CALL])
    check_round_trip(template, parser, reasoning="The moon is full.", calls=[BARE_CALL])
    check_round_trip(template, parser, "One moment.", "The moon is full.", [CALL, BARE_CALL])


@pytest.mark.parametrize("name", FORMS)
def test_a_reply_that_is_cut_has_no_unfinished_part(name):
    template, parser = reader(name)
    prompt, ids = written(template, "", "Maybe 12, or not", [CALL])
    for length in range(0, len(ids), 3):
        reply = parser.parse_ids(ids[:length], prompt, TOOLS)
        assert "Maybe" not in reply.body and reply.calls in ([], [CALL])


@pytest.mark.parametrize("name", FORMS)
def test_a_call_can_be_read_without_its_template(name):
    template, parser = reader(name)
    prompt, ids = written(template, calls=[CALL])
    body = parser.parse_ids(ids, prompt).body
    found = [form.split(body, TOOLS)[1] for form in call_forms.known_forms()]
    assert next(filter(None, found)) == [CALL]


TEXTS = st.text("ab1 .,:{}[]()=#'\"\\\né<>", max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
SOME_ARGUMENTS = st.fixed_dictionaries(
    {}, optional={"port": TEXTS, "days": st.integers(), "at": st.lists(VALUES, max_size=2)}
)


# The first template of LFM2 escapes nothing, so what it writes has several readings.
@settings(max_examples=60)
@given(st.sampled_from([name for name in FORMS if name != "lfm2_2_5"]), SOME_ARGUMENTS)
def test_any_arguments_are_read_back(name, arguments):
    check_round_trip(*reader(name), calls=[{"name": "get_tide", "arguments": arguments}])


PIECES = ['{"', '"name"', ":", "}", "<tool_call>", "</tool_call>", "f", "(", ")", "'", "=", "1e999"]
PIECES += ["<think>", "</think>", "\n", "<function=", ">", "<parameter=", "<|tool_call_start|>["]


@settings(max_examples=200)
@given(st.sampled_from(FORMS), st.lists(st.sampled_from(PIECES)))
def test_any_text_can_be_parsed(name, pieces):
    text = "".join(pieces)
    assert reader(name)[1].parse(text).text == text


@pytest.mark.parametrize("stock", [False, True])
def test_reasoning_holds_no_answer_and_no_call(stock):
    for text in (
        f"<think>\nI might send {HERMES}",
        "<think>Perhaps 12",
        "<think></think><think>12",
    ):
        reply = parse("qwen3", text, stock=stock)
        assert (reply.body, reply.answer, reply.calls) == ("", "", [])
    reply = parse("qwen3", f"<think>\nNot {HERMES}\n</think>\n\nAt 12", stock=stock)
    assert (reply.reasoning, reply.answer, reply.calls) == (f"Not {HERMES}", "At 12", [])
    reply = parse("qwen3_5_think", "Perhaps 12", stock=stock)
    assert (reply.text, reply.reasoning, reply.body) == ("<think>\nPerhaps 12", "Perhaps 12", "")
    assert parse("gemma4", "<think>Or 11</think>At 12", stock=stock).body == "At 12"
    assert parse("nemotron_3_nano", "Perhaps 12", stock=stock).body == ""
    assert parse("qwen3_5_nothink", "At 12", stock=stock).text == "At 12"


@pytest.mark.parametrize("stock", [False, True])
def test_only_the_templates_form_is_a_call(stock):
    json_call = '{"name": "sea-level", "parameters": {}}'
    assert parse("llama3_1", json_call, stock=stock).calls == [BARE_CALL]
    for name, text in [
        ("llama3_1", f"The form is {json_call}"),
        ("llama3_1", '{"name": "Ada"}'),
        ("qwen3", '{"name": "sea-level", "arguments": {}}'),
        ("qwen3", HERMES + '<tool_call>{"name": </tool_call>'),
        ("qwen3", "[TOOL_CALLS]sea-level[ARGS]{}"),
    ]:
        reply = parse(name, text, stock=stock)
        assert (reply.answer, reply.calls) == (text, [])


def test_a_reply_starts_at_the_markup_that_its_prompt_left_open():
    assert parse("qwen2_5", " at 12", begun="First,").text == " at 12"
    assert parse("qwen2_5", "12</answer>", begun="<b>So</b> <answer>").text == "<answer>12</answer>"
    assert parse("smollm2", " 12", begun="<think>Perhaps").reasoning == "Perhaps 12"
    assert parse("qwen3", HERMES[22:], begun=HERMES[:22]).calls == [BARE_CALL]
    plain = tiny.tokenizer()
    plain.chat_template = None
    parser = parser_for(plain)
    assert parser.parse("12", plain.encode("Q: When? A: <think>")).body == ""
    assert parser.parse("12", plain.encode("Use a <think> tag. When?")).body == "12"


def test_markup_that_is_only_mentioned_or_quoted_is_text():
    for text in ("Write `<think>` first.", "It ends at </think> there."):
        assert parse("qwen3", text).answer == text
    call = {"name": "get_tide", "arguments": {"port": "\n<think>\na\n</think>\n"}}
    check_round_trip(*reader("qwen3_5_nothink"), calls=[call])


def test_gpt_oss_may_name_the_tool_after_the_channel():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    reply = parse(
        "gptoss", thought + "<|channel|>commentary to=functions.sea-level json<|message|>{}"
    )
    assert (reply.reasoning, reply.answer, reply.calls) == ("Hm.", "", [BARE_CALL])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("port", "1,2", "1,2"),
        ("port", "null", "null"),
        ("note", "12", "12"),
        ("note", "None", None),
        ("days", "3.0", 3),
        ("days", "many", "many"),
        ("unlisted", "[1, true]", [1, True]),
        ("unlisted", "7 # spare", "7 # spare"),
    ],
)
def test_an_argument_has_the_type_in_its_schema(key, text, value):
    tags = f"<function=get_tide>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
    [call] = parse("qwen3_coder", f"<tool_call>\n{tags}\n</tool_call>").calls
    assert repr(call["arguments"]) == repr({key: value})


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gptoss", "nemotron_3_nano"])
def test_trl_reads_the_same(name):
    template, stock = reader(name, stock=True)
    trl = pytest.importorskip("trl.chat_template_utils")
    call = {"name": "get_tide", "arguments": {"port": "Cork", "days": 2, "at": [1]}}
    for message in ({"answer": "At noon."}, {"calls": [call]}):
        prompt, ids = written(template, reasoning="The moon is full.", **message)
        theirs = trl.parse_response(stock.tokenizer, ids, prefix=prompt, tools=TOOLS)
        calls = [entry["function"] for entry in theirs.get("tool_calls", [])]
        reasoning = theirs.get("reasoning_content") or theirs.get("thinking", "")
        for parser in (stock, reader(name)[1]):
            ours = parser.parse_ids(ids, prompt, TOOLS)
            assert (ours.answer, ours.calls) == (theirs["content"], calls)
            assert ours.reasoning == reasoning


def test_the_tokenizers_response_template_is_followed():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|muse|>", "<|done|>"], special_tokens=True)
    function = {"name": "{name}", "arguments": "{content}"}
    call = {"open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "kv-lines", "repeats": True}
    fields = {
        "thinking": {"open": "<|muse|>", "close": "<|done|>"},
        "tool_calls": call | {"transform": {"type": "function", "function": function}},
        "content": {},
    }
    tokenizer.response_template = {"start_anchor": "assistant", "fields": fields}
    ids = tokenizer.encode("<|muse|>Hm.<|done|>Wait.@get_tide days: 2;", add_special_tokens=False)
    reply = parser_for(tokenizer).parse_ids(ids, tools=TOOLS)
    assert (reply.reasoning, reply.answer) == ("Hm.", "Wait.")
    assert reply.calls == [{"name": "get_tide", "arguments": {"days": 2}}]
