"""The endpoint's backend for one episode of an agent: it samples as the run does, and records."""

import asyncio
import collections
import contextlib
import hashlib
import json
from collections.abc import Callable

from packtrain import console
from packtrain.data.chat_formats import Message
from packtrain.data.data_files import notice_once
from packtrain.inference.decoding import Detokenizer
from packtrain.inference.playing.episodes import Episode, LimitReached, Refusal, Turn
from packtrain.inference.playing.tool_running import is_far_too_long
from packtrain.inference.playing.transcripts import Transcript
from packtrain.inference.sampler.replies import Options, Reply
from packtrain.inference.server.openai_answers import Choice, Watch
from packtrain.inference.server.openai_fields import ApiError, context_error
from packtrain.inference.server.openai_requests import ChatRequest

# Past a limit, so many calls get an empty reply, which lets an agent finish and return its reward.
_EMPTY_REPLIES = 32


class AgentCalls:
    """Answers the calls of one episode, of which several may be under way at once."""

    def __init__(self, episode: Episode, detokenizer: Detokenizer) -> None:
        self.episode = episode
        self._detokenizer = detokenizer
        # An agent writes its own prompts, so none of them is taken for the record's.
        episode.transcript = Transcript(episode.rules.renderer, ends=episode.rules.options.ends)
        self.must_end = asyncio.get_running_loop().create_future()  # done if the agent must stop
        self._is_closed = False
        self._unanswered = 0  # calls that came past a limit
        self._times_asked = collections.Counter[int]()  # by a request's digest
        self._drawing: set[asyncio.Future[list[Turn | None]]] = set()
        self._overlapping: list[tuple[tuple[int, ...], Turn]] = []  # the latest turns, with ranks

    async def chat(self, request: ChatRequest, watch: Watch | None) -> list[Choice]:
        """The request's replies, all recorded; or none recorded, if the client leaves first.

        A stream comes in one piece, so that what is recorded doesn't depend on a client's pace.
        """
        if self._is_closed:
            raise ApiError("This key's episode has ended.", code="invalid_api_key", status=401)
        try:
            self._check(request)
            turns = await self._turns_for(request)
        except console.UserError as error:  # the first prompt is too long, or the run must end
            raise context_error(str(error)) from None
        finally:
            is_over = self.episode.refusal or self._unanswered > _EMPTY_REPLIES
            if is_over and not self.must_end.done():
                self.must_end.set_result(None)
        choices = [Choice(turn.context, turn.reply) for turn in turns]
        empty = Choice([], Reply([], [], "length"))
        return choices + [empty] * (request.n - len(choices))

    def close(self) -> None:
        """Record nothing more. An agent may have left calls under way."""
        self._is_closed = True
        for drawing in self._drawing:
            drawing.cancel()

    # ------------------------------------------------------------ sampling

    async def _turns_for(self, request: ChatRequest) -> list[Turn]:
        """A turn for each choice, as far as the episode's limits allow."""
        messages = list(map(self._with_source_prefix, request.messages))
        seeds = self._seeds_for(request)
        if not self._drawing:
            self._overlapping = []
        drawing = asyncio.gather(*(self._draw(request, messages, seed) for seed in seeds))
        self._drawing.add(drawing)
        try:
            drawn = await drawing
        finally:
            self._drawing.remove(drawing)

        for seed, turn in zip(seeds, drawn, strict=True):
            if turn and not self._is_closed:
                self._keep(turn, rank=(len(messages), *seed))
        self._unanswered += not any(drawn)
        return [turn for turn in drawn if turn]

    def _seeds_for(self, request: ChatRequest) -> list[tuple[int, int]]:
        """Calls may arrive in any order, so a draw is seeded by what it answers."""
        as_json = json.dumps([request.messages, request.tools]).encode()
        digest = int.from_bytes(hashlib.sha256(as_json).digest()[:8])
        first = self._times_asked[digest]
        self._times_asked[digest] += request.n
        return [(digest, sample) for sample in range(first, first + request.n)]

    async def _draw(
        self, request: ChatRequest, messages: list[Message], seed: tuple[int, int]
    ) -> Turn | None:
        """One reply, not yet recorded; or None if the episode has no turn or no room left."""
        episode = self.episode
        with contextlib.suppress(LimitReached):
            self._check_size(messages)
            return await episode.draw(
                messages,
                request.tools,
                max_tokens=request.max_tokens,
                seed=seed,
                stop=self._stop_test(request, messages),
                top_log_probs=request.options.top_log_probs,
            )
        return None

    def _check_size(self, messages: list[Message]) -> None:
        """End the episode at a huge result, without tokenizing all of it."""
        episode = self.episode
        assert episode.engine
        room = episode.rules.limits.length or episode.engine.max_length
        results = [message["content"] for message in messages if message["role"] == "tool"]
        if is_far_too_long(max(results, key=len, default=""), room, episode.tokenizer):
            raise episode.reach_limit("out_of_tokens")

    def _stop_test(
        self, request: ChatRequest, messages: list[Message]
    ) -> Callable[[list[int]], bool] | None:
        if not request.stop:
            return None
        prompt = self.episode.transcript.prompt_ids(messages, request.tools)
        return lambda ids: self._detokenizer.ends_at_stop(prompt, ids, request.stop)

    def _keep(self, turn: Turn, rank: tuple[int, ...]) -> None:
        """Record a turn. Those whose calls overlapped are put in the order of their ranks."""
        episode = self.episode
        episode.keep(turn)
        if turn.tools:
            episode.calls += len(turn.parsed.calls)
        self._overlapping.append((rank, turn))
        self._overlapping.sort(key=lambda ranked: ranked[0])
        episode.turns[-len(self._overlapping) :] = [one for _, one in self._overlapping]
        first, last = episode.turns[0], episode.turns[-1]
        episode.opening = first.messages
        episode.messages = [*last.messages, last.message]
        episode.tools = last.tools

    def _with_source_prefix(self, message: Message) -> Message:
        if message["role"] != "user":
            return message
        prefix = self.episode.rules.renderer.args.source_prefix
        return message | {"content": prefix + message["content"]}

    # ------------------------------------------------------------ what a client may ask for

    def _check(self, request: ChatRequest) -> None:
        """Refuse what can't be honored, and say once what the run overrides."""
        rules = self.episode.rules
        if request.image_urls:
            message = "An agent can send the model only text, and this one sent an image."
            self.episode.refusal = Refusal(f"{message} Use --tool_funcs or --environment_factory.")
            raise ApiError(message, param=next(iter(request.image_urls)))
        if request.tools and not rules.renderer.parser.reads_calls:
            message = "tools can't be used: this chat template's calls can't be read back."
            raise ApiError(message, param="tools")
        for name, value in request.template_kwargs.items():
            if rules.renderer.template.variables.get(name) != value:
                message = f"A request can't set {name}. Give the run --chat_template_kwargs."
                raise ApiError(message, param="chat_template_kwargs")
        if request.ignore_eos:
            raise ApiError("ignore_eos can't be true in an episode.", param="ignore_eos")
        if request.max_tokens == 0:
            raise ApiError("max_tokens must be at least 1.", param="max_tokens")

        asked = request.options
        as_usual = Options(temperature=asked.temperature, top_log_probs=asked.top_log_probs)
        has_own_temperature = asked.temperature not in (1.0, rules.options.temperature)
        if has_own_temperature or asked != as_usual or request.seed is not None:
            notice_once(
                "the agent's replies are drawn at the run's --temperature and from its --seed, "
                "whatever temperature, top_p, penalties or seed its client asks for."
            )
