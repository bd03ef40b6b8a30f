"""Playing an episode with --tool_funcs, with --environment_factory, or with both.

The model replies. Its calls are run, or else an environment with a `step` answers it, and so on
until there is nothing to answer.
"""

import asyncio
import contextlib
import inspect
import itertools
from collections.abc import Callable, Sequence

from packtrain import console
from packtrain.data import episode_records
from packtrain.data.call_forms import ToolCall
from packtrain.data.chat_formats import IMAGE_MARK, Message
from packtrain.data.data_files import notice_once
from packtrain.data.prompt_rendering import Prompt, PromptRenderer
from packtrain.data.records import BadRecord
from packtrain.data.templates import Tools
from packtrain.flags.episodes import EpisodeArguments, name_of
from packtrain.inference import user_code, user_modules
from packtrain.inference.playing import thread_guards, tool_running, tool_state
from packtrain.inference.playing.environment_pools import Pool, Pools
from packtrain.inference.playing.environment_styles import FLAG, Instance, Observation
from packtrain.inference.playing.episodes import Episode, LimitReached, Refusal, Turn, Way
from packtrain.inference.playing.user_threads import Worker
from packtrain.inference.user_code import Failure


def way_of(args: EpisodeArguments) -> "ToolsAndEnvironment":
    """Load the user's files. Close the result."""
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(thread_guards.installed())
        way = ToolsAndEnvironment(args)
        on_failure.enter_context(user_code.serving_loop())
        way.guards = on_failure.pop_all()
    return way


class ToolsAndEnvironment(Way):
    """What all episodes share: the plain tools, and the environment's factories."""

    def __init__(self, args: EpisodeArguments) -> None:
        self.args = args
        self.guards = contextlib.ExitStack()
        self.funcs = tool_running.load_tools(args.tool_functions)
        self.tools = tool_running.schemas_of(self.funcs, "--tool_funcs")
        factory = args.environment_class
        self.pools = Pools(factory, args) if factory else None
        self.has_environments = self.writes_prompts = bool(factory)
        self.watch = tool_state.Watch(self.funcs, _users_rewards(args) if self.funcs else {})
        self.episodes_begun = 0

    async def start(self, prompts: Sequence[Prompt], renderer: PromptRenderer) -> None:
        if self.pools:
            await self.pools.learn(prompts)
        pools = self.pools.used if self.pools else []
        self.gives_rewards = any(pool.gives_rewards for pool in pools)
        parts = [_described(pool) for pool in pools]
        if self.funcs:
            parts.append(f"the tools {', '.join(self.funcs)}")
        self.description = "; ".join(parts)

        for pool in pools:
            for name in self.funcs.keys() & _names(pool.schemas):
                raise console.UserError(
                    f"{name} is both in --tool_funcs and a method of {pool.name}. Rename one."
                )
        has_tools = self.funcs or any(pool.schemas for pool in pools)
        if has_tools and not renderer.parser.reads_calls:
            raise console.UserError(
                f"{'--tool_funcs' if self.funcs else FLAG}: the chat template writes calls in a "
                "form that can't be read back. Give the tokenizer a response_template, or give "
                "another --template."
            )

    async def begin(self, episode: Episode) -> "Conversation":
        """Give an episode its instance, and reset that. `episode.resources` gives it back."""
        self.episodes_begun += 1
        conversation = Conversation(self, episode)
        episode.resources.push_async_callback(conversation.release)
        if self.pools:
            await conversation.enter(self.pools.pool_for(episode.prompt))
        return conversation

    async def play(self, episode: Episode) -> None:
        conversation = await self.begin(episode)
        with contextlib.suppress(LimitReached):  # it is rewarded as it stands
            await conversation.run()
        await conversation.finish()

    async def close(self) -> None:
        if self.pools:
            self.pools.stop()
        self.guards.close()


class Conversation:
    """One episode's messages, tools and environment."""

    def __init__(self, way: ToolsAndEnvironment, episode: Episode) -> None:
        self.messages = list(episode.opening)
        self.has_ended = False  # the environment has said so
        self.on_message: Callable[[Message], object] | None = None  # for results and observations
        self._way = way
        self._episode = episode
        self._tools = list(episode.prompt.tools or way.tools)
        self._funcs = dict(way.funcs)
        self._worker = Worker()
        self._pool: Pool | None = None
        self._instance: Instance | None = None

    # ------------------------------------------------------------ beginning and ending

    async def enter(self, pool: Pool) -> None:
        """Take an instance, and begin with what it says."""
        episode = self._episode
        instance = await pool.take(episode.prompt)
        self._pool, self._instance, self._worker = pool, instance, instance.worker
        episode.environment = instance.value
        if pool.schemas:
            self._funcs |= instance.tools()
            others = [tool for tool in self._tools if not _names([tool]) & _names(pool.schemas)]
            self._tools = others + pool.schemas

        if pool.style == "SkyRL":
            if episode.prompt.images:
                raise instance.refusal(
                    "writes the whole prompt in init, so a record's images can't be shown. "
                    "Write it with reset, or give --image_column none."
                )
            self.messages = await instance.init(_without_blank_end(self.messages))
        else:
            keywords = pool.reset_keywords(instance, episode.prompt, episode.task_seed, pool.style)
            observation, _ = await instance.reset(keywords)
            self._open_with(observation, pool, instance)
        if not any(message["content"].strip() for message in self.messages):
            raise instance.refusal(
                f"gives no text to begin with, and {episode.prompt.where or 'the record'} has no "
                "prompt. Return text from reset, or name a --prompt_column."
            )

    def _open_with(self, observation: Observation, pool: Pool, instance: Instance) -> None:
        """Text is added to the user's last message. Messages follow it."""
        if not observation:
            return
        *earlier, last = self.messages
        if last["role"] != "user":
            self.messages += _as_messages(observation)
            return
        text = last["content"]
        if self._is_for_reset(observation, instance):  # which can't show the model an image
            text = "".join(mark[0] for mark in IMAGE_MARK.finditer(text))
        if isinstance(observation, list):
            opening = _without_blank_end([*earlier, last | {"content": text}])
            has_own_system = observation[0]["role"] == "system"
            self.messages = observation if has_own_system and not text else opening + observation
            return
        # TRL adds no space, and its environments count on that.
        touches = IMAGE_MARK.sub("", text)[-1:].strip() and observation[0].strip()
        space = "\n\n" if touches and pool.style != "TRL" else ""
        self.messages = [*earlier, last | {"content": text + space + observation}]

    def _is_for_reset(self, observation: Observation, instance: Instance) -> bool:
        """Whether a column was only guessed to be the prompt, and reset says it, or hides it."""
        prompt = self._episode.prompt
        if episode_records.states_prompt(self._episode.rules.renderer.args, prompt.columns):
            return False
        named = [prompt.columns.get(name) for name in instance.columns_named()]
        is_named = any(
            isinstance(text, str) and text and prompt.text.startswith(text) for text in named
        )
        return is_named or prompt.text in str(observation)

    async def finish(self) -> None:
        """Add the reward of the final state."""
        if self._instance and self._instance.has("get_reward"):
            self._add_reward(await self._instance.get_reward(self._way.args.reward_timeout))

    async def release(self) -> None:
        if self._pool and self._instance:
            has_failed = bool(self._episode.error or self._episode.refusal)
            await self._pool.give_back(self._instance, has_failed)
        else:
            self._worker.stop()

    def _add_reward(self, reward: float | None) -> None:
        if reward is not None:
            self._episode.add_reward(reward)

    # ------------------------------------------------------------ the loop

    async def run(self) -> None:
        """Let the model reply until there is nothing to answer. It may raise LimitReached."""
        has_steps = bool(self._pool and self._pool.style != "TRL")
        while not self.has_ended:
            turn = await self._reply()
            if not turn:
                return
            if turn.parsed.calls and self._funcs and not turn.cut_short:
                self.messages.append(turn.message)
                self._show(await self._answer_calls(turn))
                continue
            self.messages.append(_without_calls(turn))
            if not has_steps:
                return
            self._show(await self._step(turn))

    async def _reply(self) -> Turn | None:
        try:
            return await self._episode.chat(self.messages, self._tools)
        except BadRecord as error:
            if self.messages[-1]["role"] != "tool":
                raise Refusal(f"{FLAG}: the model can't be shown an episode: {error}.") from None
            notice_once(
                f"an episode ends at its tool calls, since their results can't be shown: {error}."
            )
            return None

    def _show(self, messages: list[Message]) -> None:
        text = "\n".join(message["content"] for message in messages)
        if tool_running.is_far_too_long(text, self._episode.room, self._episode.tokenizer):
            raise self._episode.reach_limit("out_of_tokens")
        self.messages += messages
        if self.on_message:
            for message in messages:
                self.on_message(message)

    async def _step(self, turn: Turn) -> list[Message]:
        assert self._instance
        step = await self._instance.step(turn.parsed.text)
        self._add_reward(step.reward)
        self.has_ended = step.is_done
        return [] if step.is_done else _as_messages(step.observation)

    # ------------------------------------------------------------ tools

    async def _answer_calls(self, turn: Turn) -> list[Message]:
        """Run a reply's calls in order. Async ones that follow one another run together."""
        if not self._episode.has_turns_left:  # no reply would read the results
            raise self._episode.reach_limit("out_of_turns")
        results: list[str] = []
        for is_async, calls in itertools.groupby(turn.parsed.calls, self._is_async):
            if is_async:
                results += await asyncio.gather(*map(self._call, calls))
            else:
                results += [await self._call(call) for call in calls]
        return [
            {
                "role": "tool",
                "tool_call_id": call["id"],
                "name": call["function"]["name"],
                "content": result,
            }
            for call, result in zip(turn.message["tool_calls"], results, strict=True)
        ]

    def _is_async(self, call: ToolCall) -> bool:
        return inspect.iscoroutinefunction(self._funcs.get(call["name"]))

    async def _call(self, call: ToolCall) -> str:
        name, arguments = call["name"], call["arguments"]
        self._episode.calls += 1
        if name not in self._funcs:
            self._episode.failed_calls += 1
            return f"There is no tool called {name}."

        is_plain = name in self._way.funcs
        read = self._instance.read_result if self._instance and not is_plain else str
        timeout = self._way.args.tool_timeout
        outcome = await self._worker.call(self._funcs[name], arguments, read, timeout)
        if isinstance(outcome, Failure):
            if isinstance(outcome.error, Refusal):
                raise outcome.error
            self._episode.failed_calls += 1
        if is_plain and self._way.episodes_begun > 1:  # a lone chat shares with nobody
            self._way.watch.after_call(name, arguments, outcome)
        return tool_running.as_text(outcome)


def _users_rewards(args: EpisodeArguments) -> dict[str, Callable]:
    """The reward functions that are not built in, by name."""
    rewards = {}
    for reward in args.reward_functions:
        place_and_name = None if callable(reward) else user_modules.split_spec(str(reward))
        if callable(reward):
            rewards[name_of(reward)] = reward
        elif place_and_name:
            rewards[str(reward)] = user_modules.load_function(*place_and_name, "--reward_funcs")
    return rewards


def _described(pool: Pool) -> str:
    tools = f", with the tools {', '.join(sorted(_names(pool.schemas)))}" if pool.schemas else ""
    return f"the environment {pool.name}, in {pool.style}'s style{tools}"


def _names(schemas: Tools) -> set[str]:
    return {schema["function"]["name"] for schema in schemas}


def _as_messages(observation: Observation) -> list[Message]:
    if isinstance(observation, list):
        return observation
    return [{"role": "user", "content": observation or ""}]


def _without_blank_end(messages: list[Message]) -> list[Message]:
    """A record with no prompt ends in a blank message, which only holds the place of one."""
    return messages if messages[-1]["content"] else messages[:-1]


def _without_calls(turn: Turn) -> Message:
    """A reply whose calls are not run goes on as the text that it is."""
    if not turn.parsed.calls:
        return turn.message
    message = {key: value for key, value in turn.message.items() if key != "tool_calls"}
    return message | {"content": turn.parsed.body}
