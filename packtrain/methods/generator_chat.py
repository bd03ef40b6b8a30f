"""Who answers in generate.py's chat: the model alone, or with tools, an environment or an agent."""

import asyncio
import contextlib
from collections.abc import Iterator

from packtrain import console
from packtrain.data.chat_formats import Message
from packtrain.data.reply_parser import ParsedReply, parser_for
from packtrain.inference.generating import chat
from packtrain.inference.generating.tasks import Task
from packtrain.inference.generating.watched_episodes import WatchedEpisode, print_ending
from packtrain.inference.playing.environments import Conversation, ToolsAndEnvironment
from packtrain.inference.playing.episode_results import Result
from packtrain.inference.playing.episodes import LimitReached
from packtrain.inference.sampler.engine import Engine
from packtrain.inference.user_code import Failure
from packtrain.methods.generator import Generator
from packtrain.methods.generator_episodes import Player


@contextlib.contextmanager
def with_model(generator: Generator) -> Iterator[chat.Partner]:
    """A partner that replies once to each line."""
    remembers = bool(generator.render("?").messages)
    if not remembers:
        console.notice("This model continues plain text, so each line stands alone.")

    def respond(prompt: str | list[Message], number: int) -> ParsedReply | None:
        task = Task(generator.render(prompt), prompt_index=number)
        [text] = generator.stream([task], generator.step_counts[0])
        reply = parser_for(generator.tokenizer).parse(text, task.prompt.input_ids)
        return reply if remembers else None

    generator.load()  # before the user is asked to type
    with generator.keeping_keys():
        yield chat.Replies(respond)


@contextlib.contextmanager
def with_episodes(player: Player) -> Iterator[chat.Partner]:
    """A partner that may take several turns to answer a line."""
    way = player.runner.way
    with player.generator.open_engine() as engine:
        if isinstance(way, ToolsAndEnvironment) and not _has_steps(way):
            yield _KeptConversation(player, way, engine)
            return

        def respond(line: str | list[Message], number: int) -> None:
            task = Task(player.generator.render(line), prompt_index=number)
            player.watch(engine, task, lambda *_: None)

        console.notice("Each line is the prompt of a whole episode, and stands alone.")
        yield chat.Replies(respond)


def _has_steps(way: ToolsAndEnvironment) -> bool:
    """Whether the environment answers the model's replies, and so leaves the user no turn."""
    return bool(way.pools and any(pool.style != "TRL" for pool in way.pools.used))


class _KeptConversation:
    """One episode that lasts until /new, and so does its environment.

    Each of its answers has the limits of a whole episode.
    """

    def __init__(self, player: Player, way: ToolsAndEnvironment, engine: Engine) -> None:
        self._player = player
        self._way = way
        self._engine = engine
        self._episode: WatchedEpisode | None = None
        self._conversation: Conversation | None = None
        self._history: list[Message] = []  # up to the last whole answer
        self._is_busy = asyncio.Lock()  # an answer that was stopped takes a moment to end

    @property
    def has_history(self) -> bool:
        return bool(self._history)

    def answer(self, text: str, number: int) -> None:
        if not self._history:
            self.forget()  # a first answer that was stopped leaves its environment behind
        prompt = self._player.generator.render(text, with_images=not self._history)
        alone = self._player.watched(Task(prompt, number))
        episode = self._episode = self._episode or alone
        episode.engine = self._engine
        self._history = self._player.runner.run(self._engine, self._answer(episode, alone))
        print_ending(Result.of(episode))

    def forget(self) -> None:
        episode, self._episode = self._episode, None
        self._history = []
        if episode:
            self._player.runner.run(self._engine, self._release(episode))

    # ------------------------------------------------------------ on the episodes' loop

    async def _answer(self, episode: WatchedEpisode, alone: WatchedEpisode) -> list[Message]:
        """Answer the line that is the prompt of the episode `alone`. Returns all the messages."""
        try:
            async with self._is_busy, episode.clock.running():
                return await self._go_on(episode, alone)
        except (console.UserError, asyncio.CancelledError):
            raise
        except BaseException as error:  # users' code may raise anything
            cause = Failure(error).with_place()
            if episode.clock.has_run_out:
                cause = f"it did not end within --episode_timeout {episode.clock.seconds:g}."
            raise console.UserError(f"The answer failed: {cause}") from error

    async def _go_on(self, episode: WatchedEpisode, alone: WatchedEpisode) -> list[Message]:
        if self._conversation:
            self._conversation.messages = [*self._history, alone.opening[-1]]
            episode.go_on(self._conversation.messages, alone.seed)
        else:
            self._conversation = await self._way.begin(episode)
        with contextlib.suppress(LimitReached):
            await self._conversation.run()
        return list(self._conversation.messages)

    async def _release(self, episode: WatchedEpisode) -> None:
        async with self._is_busy:
            self._conversation = None
            await episode.resources.aclose()
