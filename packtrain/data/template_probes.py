"""Learn what a chat template does by rendering a few small chats, the probes.

Each text of a probe is a marker that no template holds. Where a marker appears in the output shows
whether the template keeps that text, and what markup it puts around it.
"""

import functools
import itertools
import re
from collections.abc import Iterable

from packtrain.data import template_preludes as preludes
from packtrain.data.chat_formats import Message
from packtrain.data.records import BadRecord
from packtrain.data.span_encoder import Encoder
from packtrain.data.template_jinja import Renderer
from packtrain.data.template_preludes import Tools

_SYSTEM_TEXT = "QQ0"
_QUESTION_TEXT = "QQ1"
ANSWER_TEXT = "QQ2"
_FOLLOW_UP_TEXT = "QQ3"
_TOOL_NAME = "QQ4"
_ARGUMENT_TEXT = "QQ5"
_RESULT_TEXT = "QQ6"
THOUGHT_TEXT = "QQ7"
_TOOL_DESCRIPTION = "QQ9"

_SYSTEM = {"role": "system", "content": _SYSTEM_TEXT}
QUESTION = {"role": "user", "content": _QUESTION_TEXT}
ANSWER = {"role": "assistant", "content": ANSWER_TEXT}
REASONED_ANSWER = ANSWER | {"reasoning_content": THOUGHT_TEXT}
_FOLLOW_UP = {"role": "user", "content": _FOLLOW_UP_TEXT}
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": _TOOL_NAME, "arguments": {"key": _ARGUMENT_TEXT}},
}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": _RESULT_TEXT, "tool_call_id": "call00001", "name": _TOOL_NAME}
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A"}},
    "required": ["key"],
}
_FUNCTION = {"name": _TOOL_NAME, "description": _TOOL_DESCRIPTION, "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _FUNCTION}]

THINK_TAGS = ("<think>", "</think>")


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern that finds these tokens, the longest first. A single character is no markup."""
    tokens = sorted((token for token in spellings if len(token) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


class Markup:
    """The control tokens of a tokenizer and a template, and comparing texts that hold them."""

    def __init__(self, source: str, encoder: Encoder) -> None:
        candidates = [*encoder.added, *THINK_TAGS]
        self.template_tokens = {token for token in candidates if token in source and token.strip()}
        self.control_tokens = encoder.special | self.template_tokens
        self.pattern = any_of(self.control_tokens)
        # Texts are compared in atoms: a control token, a tag such as <user>, or else one character.
        self.atom = re.compile(self.pattern.pattern + r"|<[^<>\s]+>|.", re.DOTALL)

    def atoms(self, text: str) -> list[str]:
        return self.atom.findall(text)

    def common_prefix(self, left: str, right: str) -> str:
        """What both texts start with, in whole atoms."""
        pairs = zip(self.atoms(left), self.atoms(right), strict=False)
        equal_pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
        return "".join(atom for atom, _ in equal_pairs)

    def through_first_token(self, text: str) -> str:
        """The text up to the end of its first control token or tag, or "" if it has none."""
        for match in self.atom.finditer(text):
            if len(match[0]) > 1:
                return text[: match.end()]
        return ""


class Traits:
    """What probing has shown of a template. If it has a `fault`, nothing else is known."""

    fault: str  # why it can't render a question and its answer, or ""

    end: str  # the token that ends a plain reply
    call_end: str  # the token that ends a reply with tool calls
    stops: list[str]  # those two and EOS
    lacks_end: bool  # the template writes neither, so they must be added to its replies
    trailer: str  # what it writes after the end of the last reply

    lists_tools: bool
    named_roles: set[str]  # the roles whose messages' names it shows
    reads_reasoning: bool  # it shows a message's reasoning_content
    thought_openers: tuple[str, ...]  # what a prompt ends with if it opens the reasoning
    thought_closer: str  # the text between the reasoning and the answer
    reply_tokens: set[str]  # the control tokens that a reply's text may hold, such as <tool_call>

    start: str  # BOS, if the template writes it before a chat
    openings: list[str]  # the texts that a chat may open with
    reply_header: str  # what stands before each reply

    def __init__(
        self,
        renderer: Renderer,
        markup: Markup,
        encoder: Encoder,
        needs_tools: bool,
        old_reading: bool,
    ) -> None:
        """Probe the template, and switch on those of the renderer's preludes that it needs."""
        self._renderer = renderer
        self._markup = markup
        self._needs_tools = needs_tools
        self._eos = encoder.tokenizer.convert_ids_to_tokens(encoder.end)

        if ANSWER_TEXT not in self._probe([QUESTION, ANSWER]):
            renderer.preludes.add(preludes.CONTENT_AS_PARTS)
        self.fault = self._find_fault()
        if self.fault:
            return
        self._learn_reply_end()
        self._learn_tool_calls()
        self.stops = [self._eos, self.end, self.call_end]
        self.lists_tools = _TOOL_DESCRIPTION in self._probe([QUESTION], TOOLS, prompt=True)
        self.named_roles = self._find_named_roles()
        self._learn_reasoning()
        self.reply_tokens = self._find_reply_tokens()
        renderer.image_tokens = self._find_tokens_of_part("image")
        if not old_reading:
            for kind in ("image", "video", "audio"):
                self.reply_tokens -= set(markup.atoms(self._find_tokens_of_part(kind)))
        self._learn_frame()
        if not old_reading:
            self._add_places()

    def _probe(self, messages: list[Message], tools: Tools = (), prompt: bool = False) -> str:
        """The rendered text, or "" if the template refuses these messages."""
        try:
            return self._renderer.render(messages, TOOLS if self._needs_tools else tools, prompt)
        except BadRecord:
            return ""

    def _find_fault(self) -> str:
        try:
            answered = self._renderer.render([QUESTION, ANSWER], TOOLS if self._needs_tools else [])
        except BadRecord as error:
            return str(error)
        if ANSWER_TEXT in answered and _QUESTION_TEXT in self._probe([QUESTION], prompt=True):
            return ""
        return "it leaves out the text of messages"

    def _learn_reply_end(self) -> None:
        """Compare what follows a chat's last reply with what follows an earlier one."""
        after_last = _after(self._probe([QUESTION, ANSWER]), ANSWER_TEXT)
        followed_up = self._probe([QUESTION, ANSWER, _FOLLOW_UP], prompt=True)
        after_earlier = _before(_after(followed_up, ANSWER_TEXT), _FOLLOW_UP_TEXT)
        after_question = _after(self._probe([QUESTION], prompt=True), _QUESTION_TEXT)

        always_opens_a_reply = after_last.strip() and after_last == after_question
        if always_opens_a_reply:
            ending = self._markup.through_first_token(after_last)
        else:
            common = self._markup.common_prefix(after_last, after_earlier)
            ending = common.rstrip() or after_last.rstrip()
        atoms = self._markup.atoms(ending)
        self.trailer = after_last[len(ending) :]
        self.lacks_end = all(len(atom) == 1 for atom in atoms)
        self.end = self._next_speaker_token(after_earlier) if self.lacks_end else atoms[-1]

    def _next_speaker_token(self, following: str) -> str:
        """The token that opens the next turn, at which GLM's replies end; or else EOS has to do."""
        atoms = self._markup.atoms(following)
        return atoms[0] if atoms and len(atoms[0]) > 1 else self._eos

    def _learn_tool_calls(self) -> None:
        """Find the form in which the template shows calls and results, and what ends a call."""
        # Most templates want the arguments as a dictionary, and some as JSON text.
        for as_strings in (False, True):
            if as_strings:
                self._renderer.preludes.add(preludes.ARGUMENTS_AS_STRINGS)
            called = _after(self._probe([QUESTION, CALLING], TOOLS), _QUESTION_TEXT)
            with_result = self._probe([QUESTION, CALLING, _RESULT], TOOLS, prompt=True)
            answered = _after(with_result, _QUESTION_TEXT)
            prints_python_dict = "{'key'" in called
            if _ARGUMENT_TEXT in called and _RESULT_TEXT in answered and not prints_python_dict:
                self.call_end = self._find_call_end(called, answered)
                return
        self._renderer.preludes.remove(preludes.ARGUMENTS_AS_STRINGS)
        if not self._needs_tools:
            self._renderer.preludes.add(preludes.TOOLS_AS_TEXT)
        self.call_end = self.end

    def _find_call_end(self, called: str, answered: str) -> str:
        """The token that ends a call, from a text that ends in one and a text with its result."""
        closing = called.rpartition(_ARGUMENT_TEXT)[2].removesuffix(self.trailer).rstrip()
        if self.lacks_end:
            following = answered.rpartition(_ARGUMENT_TEXT)[2].removeprefix(closing)
            return self._next_speaker_token(following)
        atoms = self._markup.atoms(closing)
        return atoms[-1] if atoms else self.end

    def _find_named_roles(self) -> set[str]:
        text = ""
        for chat in ([_SYSTEM, QUESTION], [QUESTION, ANSWER], [QUESTION, CALLING, _RESULT]):
            text += self._probe([message | {"name": f"QQ{message['role']}"} for message in chat])
        return set(re.findall("QQ(system|user|assistant|tool)", text))

    def _learn_reasoning(self) -> None:
        """Compare a reply that has reasoning with one that has none."""
        reasoned = self._probe([QUESTION, REASONED_ANSWER])
        self.reads_reasoning = THOUGHT_TEXT in reasoned
        openers = []
        if self.reads_reasoning:
            before_thought = _before(reasoned, THOUGHT_TEXT)
            common = self._markup.common_prefix(before_thought, self._probe([QUESTION, ANSWER]))
            if opener := before_thought.removeprefix(common).strip():
                openers.append(opener)
            self.thought_closer = _before(_after(reasoned, THOUGHT_TEXT), ANSWER_TEXT)
        else:
            self.thought_closer = "\n</think>\n\n"
        if "<think>" in self._renderer.source:
            openers.append("<think>")
        self.thought_openers = tuple(openers)

    def _find_reply_tokens(self) -> set[str]:
        """The template's tokens, except for those that start, divide or end a turn."""
        texts = [
            self._probe([QUESTION, REASONED_ANSWER]),
            self._probe([_SYSTEM, QUESTION], prompt=True),
            self._probe([QUESTION, ANSWER, _FOLLOW_UP], prompt=True),
        ]
        framing = self._markup.pattern.findall(" ".join(texts))
        named = self._renderer.named_tokens
        return self._markup.template_tokens - {*framing, *named, *self.stops, *THINK_TAGS}

    def _find_tokens_of_part(self, kind: str) -> str:
        """The run of control tokens that the template writes for a part of this type, or ""."""
        if kind not in self._renderer.source:
            return ""
        parts = [{"type": kind}, {"type": "text", "text": _QUESTION_TEXT}]
        try:
            text = self._renderer.run([QUESTION | {"content": parts}], [], True, [])
        except BadRecord:
            return ""
        usual = self._markup.pattern.findall(self._probe([QUESTION], prompt=True))
        added = set(self._markup.pattern.findall(text)).difference(usual)
        run = re.search(f"(?:{any_of(added).pattern})+", text)
        return run[0] if run else ""

    def _learn_frame(self) -> None:
        """Find what a chat opens with, and what stands between a question and its reply."""
        asked = self._probe([QUESTION], prompt=True)
        bos = str(self._renderer.variables.get("bos_token", ""))
        self.openings = []
        for text in (asked, self._probe([_SYSTEM, QUESTION], prompt=True)):
            lead = text.partition("QQ")[0]
            for version in (lead.strip(), lead.removeprefix(bos).strip()):
                first = next(iter(self._markup.atoms(version)), "")
                self.openings.append(first if len(first) > 1 else version)
        # Some tokenizers' BOS opens every turn, and so can't have been left out.
        self.start = bos if bos and asked.startswith(bos) and asked.count(bos) == 1 else ""

        answered = _after(self._probe([QUESTION, ANSWER]), _QUESTION_TEXT)
        between = self._markup.common_prefix(_after(asked, _QUESTION_TEXT), answered)
        between = re.split("</?think>", between)[0]  # that depends on the template's variables
        question_end = _after(self._probe([QUESTION]), _QUESTION_TEXT)
        header = between.removeprefix(question_end)
        self.reply_header = header if header.strip() else between

    def _add_places(self) -> None:
        """Switch on a prelude for each thing that the template would leave out in silence."""
        needed = self._renderer.preludes
        if not self.lists_tools:
            needed.add(preludes.TOOL_LIST_AS_TEXT)
        # One that only sometimes shows reasoning has its replies mended by template_replies.py.
        reasoned_call = self._probe(
            [QUESTION, CALLING | {"reasoning_content": THOUGHT_TEXT}], TOOLS
        )
        knows_reasoning = THOUGHT_TEXT in reasoned_call or "think>" in self._renderer.source
        if not (self.reads_reasoning or knows_reasoning):
            needed.add(preludes.REASONING_AS_TEXT)

        later = _SYSTEM | {"content": _FOLLOW_UP_TEXT}
        chats = [[_SYSTEM, later, QUESTION], [_SYSTEM, QUESTION, ANSWER, later, QUESTION]]
        if self._drops_a_message([_SYSTEM, QUESTION]):
            needed.add(preludes.SYSTEM_AS_TEXT)
        elif any(map(self._drops_a_message, chats)):
            needed.add(preludes.LATER_SYSTEM_AS_TEXT)

    def _drops_a_message(self, chat: list[Message]) -> bool:
        """Whether the template renders the chat, but without the text of one of its messages."""
        text = self._probe(chat, prompt=True)
        return bool(text) and any(message["content"] not in text for message in chat)

    @functools.cached_property
    def old_rendered_text(self) -> re.Pattern[str]:
        """What version 0.1.0 took for a rendered prompt. It needed no more than a prompt's end."""
        asked = self._probe([QUESTION], prompt=True)
        instructed = self._probe([_SYSTEM, QUESTION], prompt=True)
        bos = str(self._renderer.variables.get("bos_token", ""))
        openings = [bos]
        for text in (asked, instructed):
            openings += self._markup.atoms(text.removeprefix(bos).lstrip())[:1]
        opening = any_of(openings).pattern
        closing = any_of([_after(asked, _QUESTION_TEXT).strip()]).pattern
        token = self._markup.pattern.pattern
        return re.compile(rf"(?s)\s*(?:{opening}).*(?:{token})|.*(?:{closing})\s*$")


def _before(text: str, marker: str) -> str:
    """The text before the first marker, or all of it."""
    return text.partition(marker)[0]


def _after(text: str, marker: str) -> str:
    """The text after the first marker, or nothing."""
    return text.partition(marker)[2]
