"""The Jinja side of chat templates: the built-in ones, and rendering.

The built-in ones are saved with models, so their long lines stay unbroken.
"""

import datetime
import json
import re
from collections.abc import Mapping

from packtrain.data import template_preludes as preludes
from packtrain.data.chat_formats import (
    IMAGE_END,
    IMAGE_MARK,
    REASONING,
    Message,
    with_image_parts,
)
from packtrain.data.records import BadRecord
from packtrain.data.span_encoder import ESCAPE, Encoder
from packtrain.data.template_preludes import Prelude, Tools

# START and END become the tokens that the tokenizer puts around a text.
BUILT_IN = {
    "alpaca": r"""START{% for m in messages %}
{% if m.role == 'system' %}{{ m.content + '\n\n' }}
{%- elif m.role == 'assistant' %}{{ m.content }}END
{%- else %}
{% if not loop.first and loop.previtem.role != 'system' %}{{ '\n\n' }}
{%- elif loop.first %}Below is an instruction that describes a task
{{- ', paired with an input that provides further context' if m.input_at is defined else '' }}
{{- '. Write a response that appropriately completes the request.\n\n' }}
{%- endif %}
{{ '### Instruction:\n' }}
{%- if m.input_at is defined %}{{ m.content[:m.input_at - 1] + '\n\n### Input:\n' + m.content[m.input_at:] }}
{%- else %}{{ m.content }}{% endif %}{{ '\n\n### Response:' }}
{%- endif %}{% endfor %}""",  # noqa: E501
    "chatml": r"""START{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}""",  # noqa: E501
    "tulu": r"""START{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content }}
{%- if m.role == 'assistant' %}END{% endif %}
{{ '' if loop.last and m.role == 'assistant' and not add_generation_prompt else '\n' }}
{%- endfor %}{{ '<|assistant|>\n' if add_generation_prompt else '' }}""",
    "none": r"""START{% for m in messages %}{{ m.content }}
{%- if m.role == 'assistant' %}END{% elif m.role == 'system' %}{{ '\n\n' }}{% endif %}{% endfor %}""",  # noqa: E501
}

_ESCAPE_IN_JSON = ascii(ESCAPE)[1:-1]  # as the tojson filter may spell it


def built_in_source(name: str, encoder: Encoder) -> str:
    """A built-in template's Jinja, with this tokenizer's start and end tokens."""
    spell = encoder.tokenizer.convert_ids_to_tokens
    tokens = {"START": "".join(spell(encoder.start)), "END": spell(encoder.end)}

    def as_jinja(match: re.Match[str]) -> str:
        return "{{ " + json.dumps(tokens[match[0]], ensure_ascii=False) + " }}"

    return re.sub("START|END", as_jinja, BUILT_IN[name])


class Renderer:
    """Renders messages with a template, after the preludes that probing shows it to need.

    `variables` are values for the template's own variables, such as enable_thinking.
    """

    def __init__(
        self,
        source: str,
        encoder: Encoder,
        start: list[int],
        date: str | None,
        variables: Mapping[str, object] = {},
    ) -> None:
        self.source = source
        self.defaults = preludes.variable_defaults(variables)
        self.clock = _stopped_clock(date) if "strftime_now" in source else ""
        self.variables = encoder.tokenizer.special_tokens_map  # transformers passes these to all
        roles = ("bos", "eos", "pad", "unk", "mask", "sep", "cls")
        self.named_tokens = {self.variables.get(f"{role}_token") for role in roles}
        # The caller adds the tokens `start` as ids, so their spelling is removed from each text.
        self.start_text = "".join(encoder.tokenizer.convert_ids_to_tokens(start))
        self.preludes: set[Prelude] = set()  # those that it needs; template_probes.Traits adds them
        self.image_tokens = ""  # what it writes for an image, if anything; Traits sets this too

    def preludes_for(self, messages: list[Message], tools: Tools) -> list[Prelude]:
        """The preludes that this chat is rendered with."""
        return [prelude for prelude in self.preludes if prelude.applies(messages, tools)]

    def render(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        """The text of these messages; with `prompt`, followed by the generation prompt.

        The template's tokens for an image stand between that image's mark and IMAGE_END.
        """
        needed = self.preludes_for(messages, tools)
        marks = [mark[0] for one in messages for mark in IMAGE_MARK.finditer(one["content"])]
        if not marks:
            return self.run(messages, tools, prompt, needed)
        if not self.image_tokens:
            raise BadRecord(
                "the chat template has no place for an image. For the one of a model's processor, "
                "give --template that model's name, which may be --model's"
            )
        with_parts = [with_image_parts(message) for message in messages]
        text = self.run(with_parts, tools, prompt, preludes.keeping_images(needed))
        first, *following = text.split(self.image_tokens)
        if len(following) != len(marks):
            raise BadRecord(
                f"the chat template writes {len(following)} images for its {len(marks)}. "
                "Put each in a user's message, and spell no image token"
            )
        pairs = zip(marks, following, strict=True)
        return first + "".join(mark + self.image_tokens + IMAGE_END + rest for mark, rest in pairs)

    def run(
        self, messages: list[Message], tools: Tools, prompt: bool, needed: list[Prelude]
    ) -> str:
        """What the template writes, after these preludes, for messages in its own form."""
        from transformers.utils.chat_template_utils import render_jinja_template

        prelude = preludes.as_jinja(needed) + self.defaults
        chat = [_with_all_reasoning_keys(message) for message in messages]
        try:
            texts, _ = render_jinja_template(
                [chat],
                tools=tools or None,
                chat_template=self.clock + prelude + self.source,
                add_generation_prompt=prompt,
                **self.variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split())[:200]
            raise BadRecord(f"the chat template refuses it ({cause})") from None
        return texts[0].removeprefix(self.start_text).replace(_ESCAPE_IN_JSON, ESCAPE)


def _with_all_reasoning_keys(message: Message) -> Message:
    if "reasoning_content" not in message:
        return message
    return message | dict.fromkeys(REASONING, message["reasoning_content"])


def _stopped_clock(date: str | None) -> str:
    """Jinja that replaces transformers' strftime_now by one that gives the start of that day."""
    day = datetime.date.fromisoformat(date) if date else datetime.date.today()
    values = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdDeFGHIjmMpRSTuUVwWxXyYzZ"}
    values |= {"%-d": str(day.day), "%-m": str(day.month)}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
