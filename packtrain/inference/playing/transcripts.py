"""The tokens of one episode: what the model was shown at each call, and what it wrote.

Text does not tell which tokens were sampled, so a request that goes on from an earlier call gets
that call's ids, and only the rest is encoded. If the history was rewritten, by the caller or by the
template, the episode forks there. It is trained on as a tree, with one example for each branch.
"""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from packtrain.data import images
from packtrain.data import template_sequels as sequels
from packtrain.data.begun_replies import is_begun
from packtrain.data.chat_formats import Message
from packtrain.data.items import Chat
from packtrain.data.prompt_rendering import Prompt, PromptRenderer
from packtrain.data.records import BadRecord
from packtrain.data.reply_parser import ParsedReply
from packtrain.data.template_replies import thought_and_answer
from packtrain.data.templates import Template, Tools, own_template, with_system_prompt
from packtrain.inference.sampler.replies import Reply

_SHORT_CHAT = 32  # messages, up to which a chat is rendered whole at each turn


@dataclass
class Branch:
    """One example: a call's prompt and reply, and those of the calls that went on from it."""

    ids: list[int] = field(default_factory=list)
    # The sampler's, for each id. It is NaN where this branch does not label the token.
    log_probs: list[float] = field(default_factory=list)


@dataclass
class _Call:
    """A recorded call. Its prompt is the start of a branch, which holds it for all its calls."""

    request: bytes  # a digest of its messages and tools
    branch: Branch
    prompt_length: int
    reply: Reply
    parsed: ParsedReply | None = None  # once a later request has needed it

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.reply.ids)

    def prompt_ids(self) -> list[int]:
        return self.branch.ids[: self.prompt_length]

    def begins(self, other: "_Call") -> bool:
        """Whether the other call's prompt starts with this call's prompt and reply."""
        ids = other.branch.ids
        if ids[self.prompt_length : self.length] != self.reply.ids:
            return False
        return ids[: self.prompt_length] == self.prompt_ids()

    def order(self) -> tuple[int, list[int], bytes, list[float]]:
        """A key to sort by, which does not depend on when the call ended."""
        return self.length, self.reply.ids, self.request, self.reply.log_probs


def opening(prompt: Prompt) -> list[Message]:
    """The messages that stand for a prompt. Plain text is one message from the user."""
    return list(prompt.messages) or [{"role": "user", "content": prompt.text}]


class Transcript:
    """Renders the requests of one episode, and keeps its calls.

    A request for `opening(prompt)` with the prompt's tools gets the prompt's own ids. `ends` are
    the tokens that end the model's replies, besides those of its template.
    """

    def __init__(
        self, renderer: PromptRenderer, prompt: Prompt | None = None, ends: Sequence[int] = ()
    ) -> None:
        self._renderer = renderer
        self._prompt = prompt
        self._ends = {*ends, *own_template(renderer.tokenizer).stop_token_ids()}
        self._opening = opening(prompt) if prompt else []
        self._calls: dict[bytes, list[_Call]] = {}  # by their requests
        self._middle_matters = False  # to what the template writes after a reply
        self._checked_at = 0  # the index of the reply at which that was last tried

    def prompt_ids(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """The ids after which the model writes the next reply. It raises BadRecord."""
        chat = Chat(self._with_observations_escaped(messages), list(tools))
        if self._prompt and chat == Chat(self._opening, list(self._prompt.tools)):
            return list(self._prompt.input_ids)
        chat.images = self._prompt.files if self._prompt else {}

        for index, call in self._calls_shown(messages, tools):
            ids = self._ids_after(call, chat, index)
            if ids is not None:
                return call.prompt_ids() + call.reply.ids + ids
        return self._render(chat)

    def record(
        self, messages: Sequence[Message], tools: Tools, prompt_ids: list[int], reply: Reply
    ) -> None:
        """Keep a call: its request, the ids that `prompt_ids` gave for that, and all its reply."""
        branches = {id(call.branch): call.branch for call in self._all_calls()}
        branch = _extend_one(list(branches.values()), prompt_ids, reply)
        request = _digests(messages, tools)[-1]
        call = _Call(request, branch, len(prompt_ids), reply)
        self._calls.setdefault(request, []).append(call)

    def branches(self) -> list[Branch]:
        """The examples to train on. Each sampled token is labelled in exactly one."""
        # They are merged anew, since calls that ran side by side were recorded in any order.
        branches: list[Branch] = []
        for call in sorted(self._all_calls(), key=_Call.order):
            _extend_one(branches, call.prompt_ids(), call.reply)
        return branches

    def _all_calls(self) -> list[_Call]:
        return [call for calls in self._calls.values() for call in calls]

    # ------------------------------------------------------------ going on from a call

    def _calls_shown(
        self, messages: Sequence[Message], tools: Tools
    ) -> Iterator[tuple[int, _Call]]:
        """The calls that this chat goes on from, latest first, each after its reply's index."""
        digests = _digests(messages, tools)
        latest = None
        for index in reversed(range(len(messages))):
            asked = self._calls.get(digests[index], [])
            for call in sorted(asked, key=_Call.order):
                # What the latest call was no longer shown, the template has dropped.
                if latest and not call.begins(latest):
                    continue
                if is_echo(messages[index], self._parsed(call, tools)):
                    latest = latest or call
                    yield index, call
                    break

    def _ids_after(self, call: _Call, chat: Chat, index: int) -> list[int] | None:
        """The ids from a call's reply, at `index`, to the next; or None if the chat forks."""
        template = self._template_for(chat)
        chat = self._with_sources_cut(chat, template, index + 1)
        parsed = self._parsed(call, chat.tools)
        sequel = self._sequel(template, parsed, chat, index)
        if not sequel:
            return None

        if not self._has_end(call.reply):
            is_closed = parsed.calls or parsed.text.endswith(sequel.closing)
            closing = "" if is_closed else sequel.closing
            return _encode_after(template, "", closing + sequel.end + sequel.rest)
        # GLM's replies end at the token that opens the next turn, so the right one must be there.
        is_other_end = template.encoder.added.get(sequel.end) != call.reply.ids[-1]
        if template.traits.lacks_end and is_other_end and not self._renderer.args.old_reading:
            return _encode_after(template, "", sequel.end + sequel.rest)
        return _encode_after(template, sequel.end, sequel.rest)

    def _sequel(
        self, template: Template, reply: ParsedReply, chat: Chat, index: int
    ) -> sequels.Sequel | None:
        """The text after the reply at `index`, or None if the template no longer shows it so."""
        args = self._renderer.args
        if args.old_reading:  # such a run's tool loops never fork
            sequel = sequels.sequel_alone(template, chat, index)
            if not (sequel and sequel.end in template.traits.stops):
                raise BadRecord("the chat template puts no end token after a call")
            return sequel
        # These prompts are not what their messages render to, so the template has no say on them.
        if self._opens_with_text(chat) or self._opens_with_begun_reply(chat):
            return sequels.sequel_alone(template, chat, index)

        whole = with_system_prompt(chat, args, set())
        place = index + len(whole.messages) - len(chat.messages)
        try:
            return self._sequel_if_kept(template, whole, place, reply.text)
        except BadRecord:
            # A model may write what its template refuses, such as text and reasoning beside a call
            # of gpt-oss's. That is there as ids, so only what follows must be rendered.
            return sequels.sequel_alone(template, chat, index)

    def _sequel_if_kept(
        self, template: Template, chat: Chat, index: int, written: str
    ) -> sequels.Sequel | None:
        """Rendering a long chat at each turn takes quadratic time, so its middle is left out.

        That is checked against the whole each time the chat has doubled, since a template may
        count its calls.
        """
        if index <= _SHORT_CHAT or self._middle_matters:
            return sequels.sequel_if_kept(template, chat, index, written)
        short = sequels.without_middle(chat, index)
        left_out = len(chat.messages) - len(short.messages)
        sequel = sequels.sequel_if_kept(template, short, index - left_out, written)
        if not sequel or index < 2 * self._checked_at:  # a fork is rendered whole anyway
            return sequel

        of_whole = sequels.sequel_if_kept(template, chat, index, written)
        self._middle_matters = sequel != of_whole
        if left_out:  # otherwise, their agreeing shows nothing
            self._checked_at = index
        return of_whole

    def _parsed(self, call: _Call, tools: Tools) -> ParsedReply:
        """All that the model wrote in a call. The caller may have got less, up to a stop string."""
        if not call.parsed:
            ids = call.reply.ids[:-1] if self._has_end(call.reply) else call.reply.ids
            parsed = self._renderer.parser.parse_ids(ids, call.prompt_ids(), tools)
            call.parsed = self._renderer.as_run_reads(parsed, tools)
        return call.parsed

    def _has_end(self, reply: Reply) -> bool:
        return bool(reply.ids) and reply.ids[-1] in self._ends

    # ------------------------------------------------------------ rendering

    def _render(self, chat: Chat) -> list[int]:
        """The ids of a chat that goes on from no call."""
        if not (self._prompt and self._opens_with_text(chat)):
            chat = dataclasses.replace(chat, begun=is_begun(chat.messages))
            return self._renderer.render(chat, joined=False, notes=set()).input_ids
        if self._is_rendered_already:
            raise BadRecord("its prompt is rendered already, so it can't be changed. Give messages")
        first, *others = chat.messages
        added = first | {"content": first["content"].removeprefix(self._prompt.text)}
        text = self._renderer.joined.prompt(Chat([added, *others]), None, set())
        return self._prompt.input_ids + _encode_after(self._renderer.joined, "", text)

    def _template_for(self, chat: Chat) -> Template:
        """The chat template; or for plain text, one that joins turns, unless tools need markup."""
        has_results = chat.messages[-1]["role"] == "tool"
        if self._opens_with_text(chat) and not (has_results or self._is_rendered_already):
            return self._renderer.joined
        return self._renderer.template.for_chat(chat)

    def _opens_with_text(self, chat: Chat) -> bool:
        """Whether the chat opens with a prompt that has no messages of its own."""
        if not self._prompt or self._prompt.messages:
            return False
        first = chat.messages[0]
        return first["role"] == "user" and first["content"].startswith(self._prompt.text)

    def _opens_with_begun_reply(self, chat: Chat) -> bool:
        opening = self._opening
        return bool(opening) and is_begun(opening) and chat.messages[: len(opening)] == opening

    @functools.cached_property
    def _is_rendered_already(self) -> bool:
        """Whether the prompt's ids are in the chat template's form."""
        ids = images.plain_ids(self._prompt.input_ids if self._prompt else []).tolist()
        return self._renderer.rendered.is_chat(self._renderer.tokenizer.decode(ids))

    def _with_observations_escaped(self, messages: Sequence[Message]) -> list[Message]:
        """Keep control tokens as text in all but the record, even if its own are to be tokens."""
        if self._renderer.template.escaped_tokens:  # it escapes everything
            return list(messages)
        template = own_template(self._renderer.tokenizer)
        escaped = []
        for message in messages:
            is_observation = message["role"] != "assistant" and message not in self._opening
            escaped.append(template.escape(message, set()) if is_observation else message)
        return escaped

    def _with_sources_cut(self, chat: Chat, template: Template, start: int) -> Chat:
        """Cut the user's messages from `start` on to --max_source_length."""
        limit = self._renderer.args.max_source_length
        messages = chat.messages[:start]
        for message in chat.messages[start:]:
            if limit and message["role"] == "user":
                content = template.escape(message["content"], set())
                message = message | {"content": template.encoder.shorten(content, limit)}
            messages.append(message)
        return dataclasses.replace(chat, messages=messages)


def _extend_one(branches: list[Branch], prompt_ids: list[int], reply: Reply) -> Branch:
    """Add a call to the longest branch that begins its prompt, or else to a new one."""
    begun = [branch for branch in branches if _starts_with(prompt_ids, branch.ids)]
    branch = max(begun, key=lambda one: len(one.ids), default=None)
    if branch is None:
        branch = Branch()
        branches.append(branch)
    context = prompt_ids[len(branch.ids) :]
    branch.ids += context + reply.ids
    branch.log_probs += [math.nan] * len(context) + reply.log_probs
    return branch


def _starts_with(ids: list[int], start: list[int]) -> bool:
    # Branches differ near their ends, so this check spares nearly all the long comparisons.
    near_end = max(len(start) - 16, 0)
    return ids[near_end : len(start)] == start[near_end:] and ids[: len(start)] == start


def _encode_after(template: Template, token: str, text: str) -> list[int]:
    """The ids of a text that follows a control token, which is EOS if `token` is none.

    SentencePiece would put a space before a text that stands alone.
    """
    encoder = template.encoder
    if token not in encoder.added:
        token = encoder.tokenizer.convert_ids_to_tokens(encoder.end)
    [ids] = encoder.encode([token + text], [None])
    return ids[1:].tolist()


def _digests(messages: Sequence[Message], tools: Tools) -> list[bytes]:
    """A digest of the tools with each start of the chat, from no message to all of them."""
    digest = hashlib.sha256(json.dumps(list(tools)).encode())
    digests = [digest.digest()]
    for message in messages:
        filled = {key: value for key, value in message.items() if value}
        digest.update(json.dumps(filled, sort_keys=True).encode())
        digests.append(digest.digest())
    return digests


def is_echo(message: Message, reply: ParsedReply) -> bool:
    """Whether a message says all that a sampled reply said, and no more."""
    if message["role"] != "assistant":
        return False
    thought, answer = (part.strip() for part in thought_and_answer(message))
    calls = [call["function"] for call in message.get("tool_calls") or []]
    if not calls and message["content"].strip() == reply.text.strip():
        return True
    if thought != reply.reasoning.strip():
        return False
    if not calls:
        return answer == reply.body.strip()
    return answer == reply.answer.strip() and _as_json(calls) == _as_json(reply.calls)


def _as_json(calls: Sequence[Mapping[str, object]]) -> str:
    """Calls in a form to compare, in which 1 is not true and NaN equals itself."""
    return json.dumps([[call["name"], call["arguments"]] for call in calls], sort_keys=True)
