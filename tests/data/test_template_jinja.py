"""The preludes give the same text in transformers, and with only the Jinja that llama.cpp has."""

import re

import pytest
import tiny

from packtrain.console import UserError
from packtrain.data.span_encoder import Encoder
from packtrain.data.template_jinja import Renderer, merge_templates

SOURCE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"name": "add"}, {"name": "é"}]
CHAT = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "1"},
    {"role": "assistant", "content": "One.", "reasoning_content": "\nSo.\n"},
]


def renderer(source=SOURCE, variables=None, **preludes):
    made = Renderer(source, Encoder(tiny.tokenizer()), [], None, variables or {})
    vars(made).update(preludes)
    return made


def apply(template, messages=CHAT, **variables):
    return tiny.tokenizer().apply_chat_template(
        messages, chat_template=template, tokenize=False, **variables
    )


def test_tools_and_reasoning_as_text():
    made = renderer(tools_as_text=True, reasoning_as_text=True)
    expected = (
        'user:Tools that you may call:\n<tools>\n{"name": "add"}\n{"name": "é"}\n</tools>\n\nSum?;'
        "assistant:<think>\nHm.\n</think>\n\n"
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>;'
        "user:<tool_response>\n1\n</tool_response>;"
        "assistant:<think>\nSo.\n</think>\n\nOne.;"
    )
    assert made.render(CHAT, TOOLS) == expected
    assert apply(made.prelude(True, True) + SOURCE, tools=TOOLS) == expected
    assert made.writes_reasoning_as_text(CHAT) and not made.writes_reasoning_as_text(CHAT[:1])
    assert not renderer().writes_reasoning_as_text(CHAT)


def test_the_template_is_not_shown_again_what_became_text():
    source = "{{ messages[1] | list | sort | join(' ') }}"
    made = renderer(source, tools_as_text=True, reasoning_as_text=True)
    assert made.render([CHAT[0], CHAT[1] | {"name": "Al"}], []) == "content name role"


def test_preludes_keep_to_the_jinja_of_llama_cpp():
    prelude = renderer(arguments_as_strings=True, content_as_parts=True).prelude(True, True)
    there = re.sub(r"\{% if dict is defined %\}.*?\{% else %\}", "", prelude)
    assert "dict(" not in there and "rejectattr" not in there and "map('" not in there


@pytest.mark.parametrize("value", [False, None, -1.5, 'é "%}\\\n', {"a": {"b": [None, True]}}])
def test_variables_are_saved_as_defaults(value):
    source = "{{ [effort] }}"
    made = renderer(source, {"effort": value})
    saved = made.prelude(False) + source
    assert made.render(CHAT, []) == apply(saved) == str([value])
    assert apply(saved, effort="high") == "['high']"


def test_a_variable_needs_a_name():
    with pytest.raises(UserError, match="'a b' can't be the name of a variable"):
        renderer(variables={"a b": 1})


def test_templates_that_differ_only_in_preludes_are_merged():
    made = renderer(variables={"effort": 1}, content_as_parts=True)
    tools = made.prelude(True) + SOURCE
    reasoning = made.prelude(False, True) + SOURCE
    assert merge_templates(reasoning, tools) == made.prelude(True, True) + SOURCE
    assert merge_templates(SOURCE, SOURCE) == SOURCE
    assert merge_templates(tools, reasoning + "!") is None
    assert merge_templates(tools, renderer(variables={"effort": 2}).prelude(True) + SOURCE) is None
    # A packed folder may hold an earlier wording of a prelude.
    assert merge_templates(tools.replace("listing", "listed"), tools) == tools
