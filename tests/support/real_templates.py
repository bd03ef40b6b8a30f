"""Real chat templates, and tokenizers that have them."""

import importlib.util
import re
from pathlib import Path

import tiny

from packtrain.data.examples import tokenize_records
from packtrain.data.span_encoder import unmark

TRL = importlib.util.find_spec("trl")
TEMPLATES = (
    {p.stem: p for p in sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja"))}
    if TRL
    else {}
)
MARKUP = r"<\|[^<>\s|]+\|?>|<[a-z_]+\|>|<｜[^<>\s]+｜>|</?(?:think|assistant)>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
MARKUP += r"|</?tool_(?:call|response)>"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "The sky", "parameters": PARAMETERS},
    }
]
TOOL_TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}",
)


def tokenizer_for(source):
    made = tiny.tokenizer()
    made.add_tokens(sorted(set(re.findall(MARKUP, source))), special_tokens=True)
    made.chat_template = source
    return made


def replies(recipe, messages, **record):
    """Each supervised run as (the text before it, its text, its ids), and the outcome."""
    [outcome] = tokenize_records([("here", {"messages": messages, **record})], recipe)
    decode, runs = recipe.encoder.tokenizer.decode, []
    for example in outcome.examples:
        ids, labels = unmark(example.tokens)
        assert (ids == 0).sum() <= 1, "BOS twice"
        for run in re.finditer("1+", "".join("01"[label != -100] for label in labels.tolist())):
            runs.append(
                (
                    decode(ids[: run.start()]),
                    decode(ids[slice(*run.span())]),
                    ids[slice(*run.span())].tolist(),
                )
            )
    return runs, outcome
