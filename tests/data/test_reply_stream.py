"""A reply that is read as it grows adds up to what the parser makes of all of it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from real_templates import TEMPLATES, tokenizer_for
from test_reply_parser import BARE_CALL, CALL, FORMS, HERMES, TOOLS, encode, reader, written

from packtrain.data.records import BadRecord
from packtrain.data.reply_parser import parser_for
from packtrain.data.reply_stream import ReplyStream
from packtrain.data.templates import own_template

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="needs trl's templates")

ANSWER = "Go to the <port> at noon,\n\nor {later}."
THOUGHT = "The moon is full.\nSo it is < 12."


def read(parser, prompt, pieces, tools=TOOLS):
    """The reasoning, answer and calls, and the reasoning and answer that came before the end."""
    stream = ReplyStream(parser, prompt, tools)
    parts = [*map(stream.read, pieces[:-1]), stream.finish(pieces[-1])]
    reasoning = [part.reasoning for part in parts]
    answer = [part.answer for part in parts]
    whole = "".join(reasoning), "".join(answer), parts[-1].calls
    return whole, ("".join(reasoning[:-1]), "".join(answer[:-1]))


@pytest.mark.parametrize(
    ("name", "stock"), [(name, False) for name in FORMS] + [("qwen3", True), ("gptoss", True)]
)
def test_a_reply_flows_and_adds_up_to_the_parsers_reading(name, stock):
    template, parser = reader(name, stock)
    cases = [(ANSWER, "", []), (ANSWER, THOUGHT, []), ("", THOUGHT, [CALL])]
    for answer, thought, calls in [*cases, (ANSWER, THOUGHT, [CALL, BARE_CALL])]:
        try:
            prompt, ids = written(template, answer, thought, calls)
        except BadRecord:  # some templates take only one call, or no text beside it
            continue
        parsed = parser.parse_ids(ids, prompt, TOOLS)
        text = parser.decode([token for token in ids if token not in template.stop_token_ids()])
        whole, early = read(parser, prompt, [*text, ""])
        assert whole == read(parser, prompt, [text])[0]
        assert whole[0] == early[0] == parsed.reasoning and whole[2] == parsed.calls == calls
        assert whole[1].strip() == parsed.answer.strip()
        assert calls or early[1].strip() == ANSWER


def test_the_space_that_a_template_puts_before_an_answer_is_no_part_of_it():
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    tokenizer = tokenizer_for(source + "{{ 'assistant:' if add_generation_prompt }}")
    template, parser = own_template(tokenizer), parser_for(tokenizer)
    prompt, ids = written(template, "Otter")
    assert parser.decode(ids) == " Otter"
    assert parser.parse_ids(ids, prompt).answer == "Otter"
    assert read(parser, prompt, [*"  Otter", ""])[0][1] == " Otter"
    assert parser.parse(" Otter", encode(template, "It is an")).answer == " Otter"


PIECES = ["<think>", "</think>", "</th", "\n", " ", "a", "to", "=", "<", "{", HERMES, "<tool_call>"]
PIECES += ["<|channel|>final<|message|>", "<|channel|>analysis<|message|>", "<|end|>"]
PIECES += ["<|start|>assistant", '{"name": "f", "parameters": {}}']


@settings(max_examples=300)
@given(
    st.sampled_from(["qwen3", "qwen3_5_think", "gptoss", "llama3_1", "laguna"]),
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=8),
    st.sampled_from([TOOLS, []]),
)
def test_any_text_adds_up_to_the_same_however_it_is_divided(name, pieces, tools):
    template, parser = reader(name)
    prompt, _ = written(template, "A", "B")
    text = "".join(pieces)
    whole, _ = read(parser, prompt, [text], tools)
    assert whole == read(parser, prompt, pieces, tools)[0]
    assert whole == read(parser, prompt, [*text, ""], tools)[0]
    assert whole[2] == (parser.parse(text, prompt, tools).calls if tools else [])


@pytest.mark.parametrize(
    ("begun", "text", "tools", "expected"),
    [
        ("", f"So. {HERMES}", [], ("", f"So. {HERMES}", [])),
        ("", "So <tool_call>\n{broken", TOOLS, ("", "So <tool_call>\n{broken", [])),
        ("", "Hm.\n</think>\nNoon.", TOOLS, ("", "Hm.\n</think>\nNoon.", [])),
        ("<think>\nThe moon", " is full.\n</think>\n\nNoon.", [], ("is full.", "Noon.", [])),
        ("It is <answer>no", "on</answer>", [], ("", "on</answer>", [])),
    ],
)
def test_nothing_is_lost_or_repeated(begun, text, tools, expected):
    template, parser = reader("qwen3")
    prompt = written(template, "A", "B")[0] + encode(template, begun)
    assert read(parser, prompt, [*text, ""], tools)[0] == expected
