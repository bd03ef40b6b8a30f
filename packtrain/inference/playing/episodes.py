"""An episode: a conversation that awaits the model's replies, and records what was sampled.

A `Way` says how an episode is played: in one turn, with tools, with an environment
(environments.py) or by an agent (agents.py). episode_runner.py plays many side by side on one
engine, and episode_results.py keeps what is needed of each. Nothing here knows of training.
"""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from transformers import PreTrainedTokenizerBase

from packtrain import console
from packtrain.data.chat_formats import Message
from packtrain.data.prompt_rendering import Prompt, PromptRenderer
from packtrain.data.reply_parser import ParsedReply
from packtrain.data.template_jinja import Tools
from packtrain.inference import decoding
from packtrain.inference.playing import transcripts
from packtrain.inference.sampler.engine import Engine
from packtrain.inference.sampler.replies import Options, Reply, Request

Outcome = Literal["finished", "out_of_turns", "out_of_tokens", "failed", "timed_out"]


class LimitReached(Exception):
    """The episode has no turn or no token left. It ends, and is rewarded as it stands."""


class Refusal(console.UserError):
    """A mistake that ends the whole run, and not only the episode in which it was found."""


@dataclass(frozen=True)
class Limits:
    """How far an episode may go."""

    # The most that the model may write in all, and that a conversation may grow after its prompt.
    tokens: int
    turn_tokens: int | None = None  # in one reply
    turns: int | None = None
    length: int | None = None  # the most tokens in a conversation, with its prompt
    seconds: float = math.inf  # not counting those in which it waits for the model


@dataclass(frozen=True)
class Rules:
    """What the episodes of one run share."""

    renderer: PromptRenderer  # the one that made their prompts
    options: Options  # how replies are drawn
    limits: Limits


@dataclass
class Turn:
    """One reply of the model."""

    messages: list[Message]  # those that it answers
    tools: Tools
    context: list[int]  # the ids that it follows
    reply: Reply
    parsed: ParsedReply
    message: Message  # the reply as the conversation goes on with it; its calls have ids

    @property
    def cut_short(self) -> bool:
        return self.reply.finish_reason == "length"


class Episode:
    """One attempt at one prompt.

    Its reply number n is drawn with the seed (*seed, n), so it depends on no other episode.
    `group_seed` is the same for all attempts at the prompt, and gives them the same task.
    """

    def __init__(
        self, prompt: Prompt, rules: Rules, seed: Sequence[int], group_seed: Sequence[int]
    ) -> None:
        self.prompt = prompt
        self.rules = rules
        self.seed = tuple(seed)
        self.task_seed = int(np.random.default_rng(group_seed).spawn(1)[0].integers(2**31))
        self.transcript = transcripts.Transcript(rules.renderer, prompt, rules.options.ends)
        self.turns: list[Turn] = []
        self.opening = transcripts.opening(prompt)  # the messages of the first call
        self.messages = list(self.opening)  # those of the latest call, and then its reply
        self.tools = prompt.tools  # those of the latest call
        self.outcome: Outcome = "finished"
        self.error: BaseException | None = None  # why it failed or timed out
        self.refusal: Refusal | None = None  # the runner raises it

        # The way of playing fills these in.
        self.reward: float | None = None
        self.calls = 0
        self.failed_calls = 0
        self.environment: object = None
        self.resources = contextlib.AsyncExitStack()  # closed once the episode has been rewarded

        self.engine: Engine | None = None  # the runner sets it
        self.clock = Clock(rules.limits.seconds)
        self._turns_begun = 0
        self._opening_length: int | None = None

    # ------------------------------------------------------------ playing

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Tools = (),
        *,
        on_tokens: Callable[[Reply], object] | None = None,
    ) -> Turn:
        """The model's reply to a conversation. It is recorded, unless the call is cancelled.

        Raises LimitReached if the episode has no turn or token left, and BadRecord if the template
        can't show the messages.
        """
        turn = await self.draw(messages, tools, on_tokens=on_tokens)
        self.keep(turn)
        return turn

    async def draw(
        self,
        messages: Sequence[Message],
        tools: Tools = (),
        *,
        max_tokens: int | None = None,
        seed: Sequence[int] | None = None,
        top_log_probs: int | None = None,
        stop: Callable[[list[int]], bool] | None = None,
        on_tokens: Callable[[Reply], object] | None = None,
    ) -> Turn:
        """The first half of `chat`: it takes a turn and samples a reply, but records nothing.

        `seed` stands in for the call's number, where calls come in no fixed order. `stop` says
        whether a reply ends at these ids. It and `on_tokens` run on the engine's thread.
        """
        if not self.has_turns_left:
            raise self.reach_limit("out_of_turns")
        messages = list(messages)
        context = self.transcript.prompt_ids(messages, tools)
        if self._opening_length is None:
            self._check_opening(context)
            self._opening_length = len(context)
            self.opening = messages
        elif all(message["role"] != "assistant" for message in messages):
            # An agent begins another conversation, whose prompt is no part of a completion.
            self._opening_length = max(self._opening_length, len(context))
        room = self._room_after(len(context))
        if room <= 0:
            raise self.reach_limit("out_of_tokens")

        budget = min(room, self.rules.limits.turn_tokens or room, max_tokens or room)
        options = replace(self.rules.options, top_log_probs=top_log_probs)
        if stop:
            options = replace(options, stop=lambda _, ids: stop(ids))
        own_seed = (self._turns_begun,) if seed is None else seed
        self._turns_begun += 1
        request = Request(context, budget, (*self.seed, *own_seed), options, on_tokens)
        reply = await self._sample(request)

        text = decoding.decode(self.tokenizer, context, reply.ids, list(options.ends))
        parsed = self.rules.renderer.parser.parse(text, context, tools)
        parsed = self.rules.renderer.as_run_reads(parsed, tools)
        return Turn(messages, tools, context, reply, parsed, _as_message(parsed))

    def keep(self, turn: Turn) -> None:
        """The second half of `chat`: record a reply as one that the episode has had."""
        self.transcript.record(turn.messages, turn.tools, turn.context, turn.reply)
        self.turns.append(turn)
        self.messages = [*turn.messages, turn.message]
        self.tools = turn.tools
        if turn.cut_short and self.room <= 0:
            self.outcome = "out_of_tokens"

    async def _sample(self, request: Request) -> Reply:
        assert self.engine
        try:
            with self.clock.paused():
                return await self.engine.reply(request)
        except console.UserError as error:  # the model is at fault, even if an agent catches this
            self.refusal = Refusal(*error.args)
            raise

    def add_reward(self, reward: float) -> None:
        self.reward = (self.reward or 0.0) + reward

    def reach_limit(self, outcome: Literal["out_of_turns", "out_of_tokens"]) -> LimitReached:
        """Note that a limit ends the episode. Returns the exception that says so."""
        if self.outcome == "finished":
            self.outcome = outcome
        return LimitReached(f"the episode is {outcome.replace('_', ' ')}")

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.rules.renderer.tokenizer

    @property
    def has_turns_left(self) -> bool:
        return self._turns_begun < (self.rules.limits.turns or math.inf)

    @property
    def room(self) -> int:
        """The tokens that are left for whatever follows the latest reply."""
        if not self.turns:
            return self.rules.limits.tokens
        last = self.turns[-1]
        return self._room_after(len(last.context) + len(last.reply.ids))

    def _room_after(self, length: int) -> int:
        """The most that the model may write after a conversation of this many tokens."""
        assert self._opening_length is not None
        used = max(length - self._opening_length, self.sampled_tokens)
        return min(self.rules.limits.tokens - used, self._max_length - length)

    @property
    def _max_length(self) -> int:
        assert self.engine
        return min(self.engine.max_length, self.rules.limits.length or self.engine.max_length)

    def _check_opening(self, context: list[int]) -> None:
        if len(context) >= self._max_length:
            raise console.UserError(
                f"The first prompt of its episode has {len(context):,} tokens, and with a reply it "
                f"may have {self._max_length:,}. Shorten it, or raise any --max_seq_length."
            )

    # ------------------------------------------------------------ once it has ended

    @property
    def cut_short(self) -> bool:
        """Whether a limit on tokens ended it, or its last reply."""
        return self.outcome == "out_of_tokens" or bool(self.turns and self.turns[-1].cut_short)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.reply.ids) for turn in self.turns)


def group(
    prompt: Prompt, rules: Rules, seed: int, step: int, place: int, size: int
) -> list[Episode]:
    """The episodes of the prompt at this place of a step. Outside training, the step is 0."""
    indices = range(place * size, (place + 1) * size)
    return [Episode(prompt, rules, (seed, step, index), (seed, step, place)) for index in indices]


def _as_message(parsed: ParsedReply) -> Message:
    message: Message = {"role": "assistant", "content": parsed.answer}
    if parsed.reasoning:
        message["reasoning_content"] = parsed.reasoning
    if parsed.calls:
        message["tool_calls"] = [
            {"id": f"call{index:05}", "type": "function", "function": call}
            for index, call in enumerate(parsed.calls)
        ]
    return message


class Clock:
    """An episode's time limit. It stands still while the episode waits for the model.

    So a slow machine or a crowded engine fails no episode.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.has_run_out = False
        self._timeout: asyncio.Timeout | None = None  # while the episode is under way
        self.seconds_left = seconds  # as of the latest pause
        self._pauses = 0  # an agent may make several calls at once

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Cancel the block when the time is up. It then raises TimeoutError."""
        timeout = self._timeout = asyncio.timeout(self.seconds)
        token = _clock.set(self)
        try:
            async with timeout:
                yield
        finally:
            self.has_run_out = timeout.expired()
            self._timeout = None
            _clock.reset(token)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        self._pauses += 1
        if self._pauses == 1 and self._timeout and not self._timeout.expired():
            self.seconds_left = (self._timeout.when() or math.inf) - now()
            self._timeout.reschedule(None)
        try:
            yield
        finally:
            self._pauses -= 1
            if self._pauses == 0 and self._timeout and not self._timeout.expired():
                self._timeout.reschedule(now() + self.seconds_left)


_clock: contextvars.ContextVar[Clock] = contextvars.ContextVar("clock")


def current_clock() -> Clock:
    """The clock of the episode that is running here. Outside of any, one that has no limit."""
    return _clock.get(Clock(math.inf))


class Way:
    """How an episode is played. This one is a single reply, and the others override its parts."""

    description = ""  # for the start-up summary
    tools: Tools = ()  # the schemas that every prompt lists
    gives_rewards = False  # it calls `add_reward`, so no reward function is needed
    has_environments = False  # it sets `episode.environment`
    writes_prompts = False  # an episode's first prompt may be longer than its record's

    async def start(self, prompts: Sequence[Prompt], renderer: PromptRenderer) -> None:
        """Get ready, once and before any episode. A UserError refuses what can't be played."""

    async def play(self, episode: Episode) -> None:
        """Play the episode to its end. Any exception but LimitReached and Refusal loses it."""
        await episode.chat(episode.opening, episode.prompt.tools)

    async def close(self) -> None:
        """Give up what outlives an episode."""
