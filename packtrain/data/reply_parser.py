"""The parser of a model's replies: it tells the reasoning, the answer and the tool calls apart.

Where the tokenizer has a response template, transformers' parser reads what that defines. All else
is read in the markup that the chat template writes, which is learned by rendering a few probes.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from packtrain.data import call_forms, images
from packtrain.data import template_probes as probes
from packtrain.data.call_forms import CallForm, ToolCall
from packtrain.data.chat_formats import REASONING, Message
from packtrain.data.items import Chat
from packtrain.data.reasoning_markup import ReasoningMarkup
from packtrain.data.records import BadRecord
from packtrain.data.span_encoder import Tokenizer
from packtrain.data.template_jinja import Tools
from packtrain.data.templates import Template, own_template

_THOUGHT = {"reasoning_content": probes.THOUGHT_TEXT}
_TAG = re.compile(r"<(/?)([\w:-]+)>")


@dataclass(frozen=True)
class ParsedReply:
    """A reply in its parts. If it ends inside its reasoning, all that is reasoning."""

    text: str  # all of it, from any markup that the prompt opened
    reasoning: str
    body: str  # all but the reasoning, with the calls as they were written; metrics score this
    answer: str  # the body without the calls
    calls: list[ToolCall] = field(default_factory=list)


def parser_for(tokenizer: Tokenizer) -> "ReplyParser":
    """The parser for the replies of a model with this tokenizer. It is cached."""
    response_template = getattr(tokenizer, "response_template", None) or {}
    return _cached_parser(own_template(tokenizer), json.dumps(response_template))


@functools.lru_cache(4)
def _cached_parser(template: Template, response_template: str) -> "ReplyParser":
    return ReplyParser(template, json.loads(response_template))


class ReplyParser:
    """Decodes and parses the replies to prompts that `template` has rendered."""

    def __init__(self, template: Template, response_template: Message) -> None:
        self.tokenizer = template.encoder.tokenizer
        self._template = template
        self._response_template = response_template
        self._header = self._learn_header()
        self.reasoning = ReasoningMarkup(self._learn_reasoning(), template)

        self._usual_start = self._begun_reply(self._render([], prompt=True)).lstrip()
        plain = self._probe_body(probes.ANSWER)
        prefix, _, self.answer_suffix = plain.partition(probes.ANSWER_TEXT)
        self.answer_prefix = prefix.strip()
        self._answer_space = prefix if prefix.isspace() else ""
        self.reasoning.answer_prefix = self.answer_prefix
        self._call_form = self._learn_call_form()
        beside_call = self._probe_body(_calling(1) | {"content": probes.ANSWER_TEXT})
        around, _ = self._split_calls(beside_call, ())
        self._prefix_beside_calls = around[0].rpartition(probes.ANSWER_TEXT)[0].strip()
        self.hidden_ids = self._find_hidden_ids()  # the special tokens that `decode` leaves out

    @property
    def reads_calls(self) -> bool:
        """Whether the template writes calls in a form that can be read."""
        return self._call_form is not None or "tool_calls" in self._stock_fields

    @functools.cached_property
    def shown_tokens(self) -> set[str]:
        """The spellings of the special tokens that `decode` keeps."""
        encoder = self._template.encoder
        return {token for token in encoder.special if encoder.added[token] not in self.hidden_ids}

    @functools.cached_property
    def call_start(self) -> str:
        """What every call starts with, but for white space; "" if the template writes none."""
        sample = self._call_sample(1)
        if call_forms.NAME not in sample:
            return ""
        # All that may differ from call to call follows: an object, a name, an id or a number.
        fixed = re.match(rf"(?s).*?(?:\{{|(?={call_forms.NAME}|call\d|\d))", sample.lstrip())
        return fixed[0] if fixed else ""

    @property
    def has_bare_calls(self) -> bool:
        """Whether calls have no markup, so that only a reply that is nothing else is one."""
        return bool(self._call_form and self._call_form.is_bare)

    def opened_by(self, prompt: Sequence[int]) -> str:
        """The end of a prompt, from the first markup that it leaves open for the reply; or ""."""
        asked = self._prompt_text(prompt)
        return self._open_markup(self._begun_reply(asked))

    def space_after(self, prompt: Sequence[int]) -> str:
        """The space that the template puts before an answer, as after SmolVLM's "Assistant:".

        A model writes it, and it is no part of the answer: the template would add another.
        """
        if self._answer_space and self._header and self._prompt_text(prompt).endswith(self._header):
            return self._answer_space
        return ""

    def decode(self, ids: Iterable[int]) -> str:
        """Decode a reply. Of special tokens, only those that mark reasoning and calls are kept."""
        shown = [token for token in ids if token not in self.hidden_ids]
        return self.tokenizer.decode(shown, clean_up_tokenization_spaces=False)

    def parse_ids(
        self, ids: Sequence[int], prompt: Sequence[int] = (), tools: Tools = ()
    ) -> ParsedReply:
        """Parse a reply's tokens, up to the first that ends a turn."""
        stop_ids = self._template.stop_token_ids()
        ends = (position for position, token in enumerate(ids) if token in stop_ids)
        return self.parse(self.decode(ids[: next(ends, len(ids))]), prompt, tools)

    def parse(self, text: str, prompt: Sequence[int] = (), tools: Tools = ()) -> ParsedReply:
        """Parse a decoded reply to the tokens `prompt`. The schemas of `tools` type arguments."""
        asked = self._prompt_text(prompt)
        begun = self._begun_reply(asked)
        opened = self._open_markup(begun)
        text = text.removeprefix(self.space_after(prompt))
        if not text.lstrip().startswith(opened.strip()):  # or else it is whole already
            text = opened + text
        reply = self._parse_as_learned(text, tools)
        # Some response templates, such as Nemotron's, take unfinished reasoning for the answer.
        if not self._response_template or (reply.reasoning and not reply.body):
            return reply
        # transformers would count a begun reply's text as the answer's, so it gets only markup.
        is_markup = begun.lstrip() in (opened, self._usual_start)
        if is_markup and self._header and asked.endswith(self._header + begun):
            return self._parse_with_transformers(reply, asked, text.removeprefix(opened), tools)
        return self._parse_with_transformers(reply, "", text, tools)

    # ------------------------------------------------------------ what the prompt opened

    def _prompt_text(self, prompt: Sequence[int]) -> str:
        """A prompt's text, without its images, whose ids no tokenizer knows."""
        ids = [token for token in prompt if token < images.FIRST_ID]
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _begun_reply(self, prompt: str) -> str:
        """The end of a prompt that is part of the reply. The template or the data wrote it."""
        _, found, begun = prompt.rpartition(self._header) if self._header else ("", "", "")
        stops = filter(None, self._template.traits.stops)
        if found and not any(stop in begun for stop in stops):
            return begun
        # This is plain text, or a turn that goes on after a tool's result.
        return self.reasoning.final_opener(prompt)

    def _open_markup(self, begun: str) -> str:
        """A begun reply from the first markup that it leaves open, or "" if there is none."""
        if self.reasoning.is_open(begun):
            return begun.lstrip()
        _, rest = self.reasoning.split(begun, None)
        starts: dict[str, int] = {}
        for tag in _TAG.finditer(rest):
            is_closing, name = tag.groups()
            if is_closing:
                starts.pop(name, None)
            else:
                starts.setdefault(name, tag.start())
        box, found, inside = rest.rpartition("\\boxed{")
        if found and inside.count("}") <= inside.count("{"):
            starts["boxed"] = len(box)
        return rest[min(starts.values(), default=len(rest)) :]

    # ------------------------------------------------------------ in the chat template's markup

    def _parse_as_learned(self, text: str, tools: Tools) -> ParsedReply:
        reasoning, body = self.reasoning.split(text, self._call_form)
        around, calls = self._split_calls(body, tools)
        if not calls:
            answer = _without_prefix(body, self.answer_prefix).removesuffix(self.answer_suffix)
            return ParsedReply(text, reasoning, answer, answer)
        answer = "\n".join(filter(None, map(self._text_beside_calls, around)))
        return ParsedReply(text, reasoning, body, answer, calls)

    def _split_calls(self, text: str, tools: Tools) -> tuple[list[str], list[ToolCall]]:
        return self._call_form.split(text, tools) if self._call_form else ([text], [])

    def _text_beside_calls(self, text: str) -> str:
        """The text without the markup around it, such as <|end|><|start|>assistant."""
        text = _without_prefix(_without_prefix(text, self.answer_prefix), self._prefix_beside_calls)
        end = len(text)
        for token in reversed(list(self._template.spelled.finditer(text))):
            if not re.fullmatch(r"\w*\s*", text[token.end() : end]):
                break
            end = token.start()
        return text[:end].strip()

    # ------------------------------------------------------------ by the response template

    @property
    def _stock_fields(self) -> Message:
        return self._response_template.get("fields", {})

    def _parse_with_transformers(
        self, learned: ParsedReply, prompt: str, text: str, tools: Tools
    ) -> ParsedReply:
        """Read the parts that the response template defines. The others stay as in `learned`."""
        knows_reasoning = any(key in self._stock_fields for key in REASONING)
        # <think> holds reasoning under any template, also one that has other markup for it.
        starts_thinking = learned.text.lstrip().startswith(probes.THINK_TAGS[0])
        thoughts = []
        if starts_thinking or (learned.reasoning and not knows_reasoning):
            thoughts.append(learned.reasoning)
            prompt, text = "", learned.body
        message = self._stock_message(prompt, text, tools)
        if message is None:  # a call is malformed
            return replace(learned, answer=learned.body, calls=[])

        thoughts += [str(message[key]) for key in REASONING if key in message]
        reasoning = "\n".join(thoughts).strip()
        answer = str(message.get("content") or "")
        if "tool_calls" not in self._stock_fields and learned.calls:
            return replace(learned, reasoning=reasoning)
        calls = _stock_calls(message)
        if calls and answer.strip() and self.has_bare_calls:
            return learned  # it has taken JSON in a sentence for a call
        return ParsedReply(
            learned.text, reasoning, learned.body if calls else answer, answer, calls
        )

    def _stock_message(self, prompt: str, text: str, tools: Tools) -> Message | None:
        """What transformers makes of a reply, or None if it finds that malformed."""
        # A decoded reply lacks its end token, which some response templates need to close a call.
        for end in ("", self._template.traits.call_end):
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                return self.tokenizer.parse_response(text + end, prefix=prompt, tools=list(tools))
        return None

    # ------------------------------------------------------------ probing

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        """What the template writes after a probe's question, or "" if it refuses these messages."""
        tools = self._probe_tools(messages)
        template = self._template.for_chat(Chat([], tools))
        try:
            text = template.renderer.render([probes.QUESTION, *messages], tools, prompt)
        except BadRecord:
            return ""
        return text.partition(probes.QUESTION["content"])[2]

    def _probe_tools(self, messages: list[Message]) -> list[Message]:
        has_calls = any("tool_calls" in message for message in messages)
        return probes.TOOLS if has_calls or self._template.needs_tools else []

    def _probe_reply(self, message: Message) -> str:
        """A probe's reply as a model would write it, or "" if the template refuses it."""
        chat = Chat([probes.QUESTION, message], self._probe_tools([message]))
        try:
            return self._template.for_chat(chat).reply(chat, set())
        except BadRecord:
            return ""

    def _probe_body(self, message: Message) -> str:
        """A probe's reply without the empty reasoning that some templates put first."""
        _, body = self.reasoning.split(self._probe_reply(message), None)
        return body

    def _learn_header(self) -> str:
        """The text between a question and its reply, without any markup of reasoning."""
        header = self._render([], prompt=True)
        followed_up = [probes.ANSWER, probes.QUESTION]
        for messages in (followed_up, [probes.ANSWER], [probes.REASONED_ANSWER]):
            header = self._template.shared(header, self._render(messages) or header)
        return re.split("</?think>", header)[0].strip()

    def _learn_reasoning(self) -> str:
        """A reply with the probe's thought, from its header on; or "" if none shows the thought."""
        # Gemma 4 shows reasoning only before a call.
        for message in (probes.REASONED_ANSWER, _calling(1) | _THOUGHT):
            reply = self._render([message]).lstrip().removeprefix(self._header)
            if probes.THOUGHT_TEXT in reply:
                return reply
        return ""

    def _call_sample(self, count: int) -> str:
        """A probe's reply with so many calls, from the first of them on."""
        # Inkling's template writes an empty answer before the calls, which a model need not.
        empty_answer = self.answer_prefix + self.answer_suffix + self.reasoning.bridge
        return self._probe_body(_calling(count)).removeprefix(empty_answer)

    def _learn_call_form(self) -> CallForm | None:
        try:
            return CallForm(self._call_sample(1), self._call_sample(2))
        except ValueError:
            return None

    def _find_hidden_ids(self) -> set[int]:
        """The special tokens that are no part of a reply's markup."""
        template, encoder = self._template, self._template.encoder
        shown: set[str] = set()
        if self.tokenizer.chat_template:  # or else all are hidden
            messages = [probes.ANSWER, probes.REASONED_ANSWER, _calling(1) | _THOUGHT, _calling(2)]
            markup = " ".join(map(self._probe_reply, messages))
            # Its patterns have the tokens' spellings escaped.
            markup += json.dumps(self._stock_fields, ensure_ascii=False).replace("\\", "")
            shown = {token for token in encoder.special if token in markup}
            shown -= set(template.traits.stops)
            shown |= {*template.traits.reply_tokens, *probes.THINK_TAGS}
            if template.tool_use and not template.tool_use.traits.fault:
                shown |= template.tool_use.traits.reply_tokens
        return {encoder.added[token] for token in encoder.special - shown}


def _calling(count: int) -> Message:
    """A probe's reply with so many calls."""
    function = {"name": call_forms.NAME, "arguments": call_forms.ARGUMENTS}
    calls = [
        {"id": call_id, "type": "function", "function": function}
        for call_id in call_forms.CALL_IDS[:count]
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _without_prefix(text: str, prefix: str) -> str:
    if prefix and text.lstrip().startswith(prefix):
        return text.lstrip().removeprefix(prefix).lstrip()
    return text


def _stock_calls(message: Message) -> list[ToolCall]:
    """The calls in what transformers has parsed, which may be any JSON. One amiss voids all."""
    entries = message.get("tool_calls", [])
    calls = []
    for entry in entries if isinstance(entries, list) else [entries]:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict):
            return []
        name, arguments = function.get("name"), function.get("arguments") or {}
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            return []
        calls.append(ToolCall(name=name, arguments=arguments))
    return calls
