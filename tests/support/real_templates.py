"""Real chat templates, and tokenizers that have them."""

import importlib.util
import re
from pathlib import Path

import tiny

from packtrain.data.examples import tokenize_records
from packtrain.data.span_encoder import unmark


def _trl_templates():
    """The path of each template that TRL ships, by name; none if TRL is not installed."""
    trl = importlib.util.find_spec("trl")
    if not trl:
        return {}
    folder = Path(trl.origin).with_name("chat_templates")
    return {path.stem: path for path in sorted(folder.glob("*.jinja"))}


TEMPLATES = _trl_templates()
# The control tokens that these templates spell.
MARKUP = (
    r"<\|[^<>\s|]+\|?>|<[a-z_]+\|>|<｜[^<>\s]+｜>|</?(?:think|assistant)>"
    r"|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?tool_(?:call|response)>"
)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
FUNCTION = {"name": "weather", "description": "The sky", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
TOOL_TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}",
)


def tokenizer_for(source):
    """The tiny tokenizer, with this chat template and the control tokens that it spells."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(sorted(set(re.findall(MARKUP, source))), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


def replies(config, messages, **record):
    """Each run of supervised tokens as (the text before it, its text, its ids), and the outcome."""
    [outcome] = tokenize_records([("here", {"messages": messages, **record})], config)
    decode = config.encoder.tokenizer.decode
    runs = []
    for example in outcome.examples:
        ids, labels = unmark(example.tokens)
        assert (ids == 0).sum() <= 1, "BOS twice"
        supervised = "".join("0" if label == -100 else "1" for label in labels.tolist())
        for run in re.finditer("1+", supervised):
            start, end = run.span()
            runs.append((decode(ids[:start]), decode(ids[start:end]), ids[start:end].tolist()))
    return runs, outcome
