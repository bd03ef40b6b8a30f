"""The preludes give the same text in transformers, and with only the Jinja that llama.cpp has."""

import re

import pytest
import tiny

from packtrain.console import UserError
from packtrain.data import template_preludes as preludes
from packtrain.data.span_encoder import Encoder
from packtrain.data.template_jinja import Renderer
from packtrain.data.template_preludes import as_jinja, merge_templates

SOURCE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
AS_TEXT = [preludes.TOOLS_AS_TEXT, preludes.REASONING_AS_TEXT]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"name": "add"}, {"name": "é"}]
CHAT = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "1"},
    {"role": "assistant", "content": "One.", "reasoning_content": "\nSo.\n"},
]


def renderer(source=SOURCE, variables=None, needed=()):
    made = Renderer(source, Encoder(tiny.tokenizer()), [], None, variables or {})
    made.preludes.update(needed)
    return made


def apply(template, messages=CHAT, **variables):
    return tiny.tokenizer().apply_chat_template(
        messages, chat_template=template, tokenize=False, **variables
    )


def test_tools_and_reasoning_as_text():
    made = renderer(needed=AS_TEXT)
    expected = (
        'user:Tools that you may call:\n<tools>\n{"name": "add"}\n{"name": "é"}\n</tools>\n\nSum?;'
        "assistant:<think>\nHm.\n</think>\n\n"
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>;'
        "user:<tool_response>\n1\n</tool_response>;"
        "assistant:<think>\nSo.\n</think>\n\nOne.;"
    )
    assert made.render(CHAT, TOOLS) == expected
    assert apply(as_jinja(AS_TEXT) + SOURCE, tools=TOOLS) == expected
    assert made.preludes_for(CHAT[:1], []) == []


def test_the_template_is_not_shown_again_what_became_text():
    source = "{{ messages[1] | list | sort | join(' ') }}"
    made = renderer(source, needed=AS_TEXT)
    assert made.render([CHAT[0], CHAT[1] | {"name": "Al"}], []) == "content name role"


def test_preludes_keep_to_the_jinja_of_llama_cpp():
    prelude = as_jinja(preludes._IN_ORDER)
    there = re.sub(r"\{% if dict is defined %\}.*?\{% else %\}", "", prelude)
    assert "dict(" not in there and "rejectattr" not in there and "map('" not in there


@pytest.mark.parametrize("value", [False, None, -1.5, 'é "%}\\\n', {"a": {"b": [None, True]}}])
def test_variables_are_saved_as_defaults(value):
    source = "{{ [effort] }}"
    made = renderer(source, {"effort": value})
    saved = made.defaults + source
    assert made.render(CHAT, []) == apply(saved) == str([value])
    assert apply(saved, effort="high") == "['high']"


def test_a_variable_needs_a_name():
    with pytest.raises(UserError, match="'a b' can't be the name of a variable"):
        renderer(variables={"a b": 1})


def test_templates_that_differ_only_in_preludes_are_merged():
    def saved(*needed, effort=1, system="Be\nbrief."):
        parts = [preludes.default_system(system), as_jinja([*needed, preludes.CONTENT_AS_PARTS])]
        return "".join([*parts, preludes.variable_defaults({"effort": effort}), SOURCE])

    tools, reasoning = map(saved, AS_TEXT)
    assert merge_templates(reasoning, tools) == saved(*AS_TEXT)
    assert merge_templates(SOURCE, SOURCE) == SOURCE
    for other in (reasoning + "!", saved(effort=2), saved(system="Be long.")):
        assert merge_templates(tools, other) is None
    # A packed folder may hold an earlier wording of a prelude.
    assert merge_templates(tools.replace("listing", "listed"), tools) == tools
