"""Tell a reply's reasoning, answer and tool calls apart while it is still being written.

Only what no later text can change is given out early: the reasoning that opens the reply, and the
answer up to any further markup. The rest waits for the end, when the parser reads the whole reply.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from packtrain.data.call_forms import ToolCall
from packtrain.data.reply_parser import ReplyParser
from packtrain.data.template_jinja import Tools


@dataclass
class Parts:
    """What a piece of text adds to each part of a reply."""

    reasoning: str = ""
    answer: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class _Markers:
    """Finds any of these texts, or the start of one at the end of what has been written.

    In `loose`, white space may differ.
    """

    def __init__(self, exact: frozenset[str], loose: str = "") -> None:
        spellings = [list(map(re.escape, marker)) for marker in exact if marker]
        if loose:
            first, *others = map(re.escape, "".join(loose.split()))
            spellings.append([first, *(rf"\s*{other}" for other in others)])
        self._whole = re.compile("|".join(map("".join, spellings)))
        begun = []
        for first, *others in spellings:
            begun.append(first + "".join(rf"(?:{other}|\s*\Z)" for other in others))
        self._begun = re.compile("|".join(begun))

    def find(self, text: str) -> tuple[int, bool]:
        """Where the first may start (the text's length if none can), and whether it is whole."""
        begun = self._begun.search(text)
        if not begun:
            return len(text), False
        return begun.start(), bool(self._whole.match(text, begun.start()))


_markers = functools.lru_cache(32)(_Markers)


class ReplyStream:
    """Reads one reply to the tokens `prompt`. Without `tools`, the markup of a call is just text.

    What `read` and `finish` return adds up to the same, however the text is divided. It is what
    the parser makes of the whole reply, but that a closing tag with no opening one is text: what
    came before it has been given out as the answer by then.
    """

    def __init__(self, parser: ReplyParser, prompt: Sequence[int], tools: Tools = ()) -> None:
        self._parser = parser
        self._tools = tools
        self._prompt = prompt
        opened = parser.opened_by(prompt)
        if opened.strip() not in parser.reasoning.closers:
            # Of a reply that the prompt began, only the fact that it is reasoning counts.
            openers = [one for one in parser.reasoning.closers if one in opened]
            self._prompt = () if opened else prompt
            opened = openers[0] if parser.reasoning.is_open(opened) else ""
        self._text = [opened]
        self._pending = opened  # the text that has not been given out
        self._closer = ""  # of the reasoning, if the reply opens with that
        self._reasoning: list[str] = []  # the pieces that have been given out
        self._answer: list[str] = []
        self._read_next: Callable[[], None] | None = self._read_opener  # None waits for the end

    def read(self, text: str) -> Parts:
        """Take more of the reply's text, and return what has become certain."""
        self._text.append(text)
        self._pending += text
        return self._advance() if text.strip() else Parts()

    def finish(self, text: str = "") -> Parts:
        """Take the last of the reply's text, and return all that has not been given out."""
        self._text.append(text)
        self._pending += text
        certain = self._advance()
        rest = self._rest()
        return Parts(certain.reasoning + rest.reasoning, certain.answer + rest.answer, rest.calls)

    def _advance(self) -> Parts:
        """Go through the stages below, until one needs more text."""
        reasoning_count, answer_count = len(self._reasoning), len(self._answer)
        stage = None
        while self._read_next and self._read_next != stage:
            stage = self._read_next
            stage()
        reasoning = "".join(self._reasoning[reasoning_count:])
        return Parts(reasoning, "".join(self._answer[answer_count:]))

    def _rest(self) -> Parts:
        """What the parser finds in the whole reply, beyond what has been given out."""
        parsed = self._parser.parse("".join(self._text), self._prompt, self._tools)
        calls = parsed.calls if self._tools else []
        whole_answer = parsed.answer if self._tools else parsed.body
        reasoning = _remainder(parsed.reasoning, self._reasoning)
        answer = _remainder(whole_answer, self._answer)
        if reasoning is not None and answer is not None:
            return Parts(reasoning, answer, calls)
        if self._read_next == self._read_reasoning:
            return Parts(reasoning=self._pending.rstrip())
        if calls:
            return Parts("", self._parser.parse(self._pending, (), self._tools).answer, calls)
        return Parts(answer=self._pending)

    # ------------------------------------------------------------ the stages, in order

    def _read_opener(self) -> None:
        text = self._pending.lstrip()
        closers = self._parser.reasoning.closers
        for opener, closer in closers.items():
            if text.startswith(opener):
                self._pending = text.removeprefix(opener)
                self._closer = closer
                self._read_next = self._read_reasoning
                return
        if not any(opener.startswith(text) for opener in closers):
            self._read_next = self._read_answer_start

    def _read_reasoning(self) -> None:
        if not self._reasoning:
            self._pending = self._pending.lstrip()
        if self._give_out(self._reasoning, _markers(frozenset([self._closer]))):
            self._pending = self._pending.lstrip().removeprefix(self._closer)
            self._read_next = self._read_bridge

    def _read_bridge(self) -> None:
        bridge = self._parser.reasoning.bridge
        if self._pending.startswith(bridge) or not bridge.startswith(self._pending):
            self._pending = self._pending.removeprefix(bridge)
            self._read_next = self._read_answer_start

    def _read_answer_start(self) -> None:
        parser = self._parser
        text = self._pending.lstrip()
        if parser.answer_prefix.startswith(text):
            return
        is_bare_call = parser.has_bare_calls and text[0] == parser.call_start[0]
        if not text.startswith(parser.answer_prefix) or (self._tools and is_bare_call):
            self._read_next = None
            return
        if self._closer or parser.answer_prefix:
            answer = text.removeprefix(parser.answer_prefix).lstrip()
            if not answer:
                return
            self._pending = answer
        else:
            self._pending = self._pending.removeprefix(parser.space_after(self._prompt))
        self._read_next = self._read_answer

    def _read_answer(self) -> None:
        if self._give_out(self._answer, self._answer_markers):
            self._read_next = None

    @functools.cached_property
    def _answer_markers(self) -> _Markers:
        parser = self._parser
        closers = parser.reasoning.closers
        exact = {*closers, *closers.values(), *parser.shown_tokens, parser.answer_suffix.strip()}
        has_head = self._tools and not parser.has_bare_calls
        return _markers(frozenset(exact), parser.call_start if has_head else "")

    def _give_out(self, pieces: list[str], markers: _Markers) -> bool:
        """Give out the pending text up to any marker and the space before it. Is one whole?"""
        end, is_whole = markers.find(self._pending)
        if piece := self._pending[:end].rstrip():
            pieces.append(piece)
            self._pending = self._pending[len(piece) :]
        return is_whole


def _remainder(whole: str, pieces: list[str]) -> str | None:
    """What follows these pieces in a text, or None if it doesn't start with them."""
    if not pieces:
        return whole
    start = "".join(pieces).lstrip()
    whole = whole.lstrip()
    return whole[len(start) :] if whole.startswith(start) else None
