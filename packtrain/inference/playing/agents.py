"""--agent: a user's function plays the episode, and calls the model through an OpenAI client.

One server on loopback answers all of a process's episodes, and tells them apart by their keys.
agent_calls.py answers one episode's calls.
"""

import asyncio
import contextlib
import dis
import functools
import inspect
import math
import os
import secrets
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from typing import SupportsFloat

from packtrain import console
from packtrain.data.prompt_rendering import Prompt, PromptRenderer
from packtrain.flags.episodes import EpisodeArguments
from packtrain.inference import user_code, user_modules
from packtrain.inference.decoding import Detokenizer
from packtrain.inference.playing import thread_guards
from packtrain.inference.playing.agent_calls import AgentCalls
from packtrain.inference.playing.episodes import Episode, Refusal, Way
from packtrain.inference.playing.user_threads import Worker
from packtrain.inference.reward_conventions import taken_by
from packtrain.inference.server import endpoint_guards

_HOST = "127.0.0.1"
_MODEL = "packtrain"  # what an agent is told to ask for; any other name gets the same model
_CLIENT_PARAMETERS = ("base_url", "api_key", "model")


def way_of(args: EpisodeArguments) -> "Agent":
    """Load the user's function. Close the result."""
    assert args.agent_function
    console.require("aiohttp", "serve")
    with contextlib.ExitStack() as guards:
        guards.enter_context(_bypassing_proxies())
        guards.enter_context(thread_guards.installed())
        way = Agent(_load(args.agent_function), str(args.agent))
        guards.enter_context(user_code.serving_loop())
        way.resources.enter_context(guards.pop_all())
    return way


class Agent(Way):
    """Plays each episode with one call of the user's function."""

    gives_rewards = True
    writes_prompts = True

    def __init__(self, function: Callable, name: str) -> None:
        self.description = f"the agent {name}, at the run's temperature and seeds"
        self.resources = contextlib.AsyncExitStack()
        self._name = name
        self._takes_record = _check_parameters(function, name)
        self._function = function
        self._under_way: dict[str, AgentCalls] = {}  # by their keys
        self._base_url = ""

    async def start(self, prompts: Sequence[Prompt], renderer: PromptRenderer) -> None:
        for prompt in prompts:
            if prompt.images:
                raise console.UserError(
                    f"{prompt.where or 'The prompt'} has images, and --agent can send the model "
                    "only text. Use --tool_funcs or --environment_factory, or if the images are "
                    "for the agent alone, give --image_column none."
                )

    async def play(self, episode: Episode) -> None:
        detokenizer = Detokenizer(episode.tokenizer, list(episode.rules.options.ends))
        await self._serve(detokenizer)
        key = f"sk-{secrets.token_hex(24)}"
        calls = self._under_way[key] = AgentCalls(episode, detokenizer)
        worker = Worker()
        running = asyncio.create_task(self._run(worker, episode, key))
        try:
            await asyncio.wait([running, calls.must_end], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._under_way[key]
            calls.close()
            running.cancel()
            await asyncio.wait([running])
            worker.stop()
        if not running.cancelled():
            self._conclude(episode, running.result())

    async def close(self) -> None:
        await self.resources.aclose()

    async def _serve(self, detokenizer: Detokenizer) -> None:
        """Start the server at the first episode, whose rules say which tokens end a reply."""
        if self._base_url:
            return  # a client waits at the socket until that is served
        from packtrain.inference.server.endpoint import Endpoint  # it needs aiohttp

        endpoint = Endpoint(_MODEL, detokenizer, self._calls_of, any_name=True)
        listener = endpoint_guards.listen(_HOST, 0)
        self._base_url = endpoint_guards.base_url(listener)
        await self.resources.enter_async_context(endpoint.serving(listener))

    def _calls_of(self, key: str) -> AgentCalls | None:
        calls = self._under_way.get(key)
        if calls and not self._under_way.keys().isdisjoint(os.environ.values()):
            calls.episode.refusal = Refusal(
                f"--agent {self._name} puts its api_key in os.environ, which all episodes share, "
                "so their calls would be mixed up. Give the key to the client itself."
            )
        return calls

    async def _run(self, worker: Worker, episode: Episode, key: str) -> object:
        """Call the function. Gives what it returns, or a Failure."""
        prompt = episode.prompt
        record = prompt.columns or ({"prompt": prompt.text} if prompt.text else {})
        function = self._function
        offered: dict[str, object] = {"base_url": self._base_url, "api_key": key, "model": _MODEL}
        if self._takes_record:
            function = functools.partial(function, user_code.copied(record))
        else:
            offered["record"] = record
        keywords = taken_by(function, offered)
        if _never_awaits(self._function):
            function = functools.partial(_run_on_own_loop, function)
        return await worker.call_aside(function, keywords, lambda returned: returned, math.inf)

    def _conclude(self, episode: Episode, returned: object) -> None:
        """Take the function's reward, or raise its error."""
        if isinstance(returned, user_code.Failure):
            if episode.outcome == "finished":
                raise returned.error
            return  # it could not cope with a reply that a limit had cut
        if not episode.turns:
            raise console.UserError(
                "the agent got no reply. Each episode needs a client of its own, with the "
                "base_url and api_key that it is given."
            )
        if returned is not None:
            episode.add_reward(_as_reward(returned, self._name))


def _load(given: str | Callable) -> Callable:
    if callable(given):
        return given
    place_and_name = user_modules.split_spec(given)
    if not place_and_name:
        raise console.UserError(f"--agent takes FILE.py:FUNCTION, not {given}.")
    return user_modules.load_function(*place_and_name, "--agent")


def _check_parameters(function: Callable, name: str) -> bool:
    """Refuse a function that can't be an agent. Returns whether it takes the record first."""
    signature = inspect.signature(function)
    first = next(iter(signature.parameters.values()), None)
    takes_record = (
        first is not None
        and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
        and first.name not in _CLIENT_PARAMETERS
    )
    offered = _CLIENT_PARAMETERS if takes_record else ("record", *_CLIENT_PARAMETERS)
    keywords = taken_by(function, dict.fromkeys(offered))
    remedy = "Write it as FUNCTION(record, base_url, api_key, model)."
    try:
        signature.bind(*[None] * takes_record, **keywords)
    except TypeError as error:
        raise console.UserError(f"--agent {name} can't be called: {error}. {remedy}") from None
    if not keywords.keys() >= {"base_url", "api_key"}:
        raise console.UserError(
            f"--agent {name} needs base_url and api_key to reach the model. {remedy}"
        )
    return takes_record


def _never_awaits(function: Callable) -> bool:
    """Whether an async function has no await, and so would keep the shared loop to itself."""
    if not (inspect.isfunction(function) and inspect.iscoroutinefunction(function)):
        return False
    return all(step.opname != "YIELD_VALUE" for step in dis.get_instructions(function))


def _run_on_own_loop(function: Callable, /, **keywords: object) -> object:
    return asyncio.run(function(**keywords))


def _as_reward(returned: object, name: str) -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if isinstance(returned, SupportsFloat) and math.isfinite(returned):
            return float(returned)
    raise Refusal(
        f"--agent {name} returned {repr(returned)[:100]}. Return its reward, a finite number, "
        "or None."
    )


@contextlib.contextmanager
def _bypassing_proxies() -> Iterator[None]:
    """Exempt loopback from the environment's proxies, which clients would send its calls to."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.pop("no", "")
    if not proxies or exempt == "*":
        yield
        return
    before = {name: os.environ.get(name) for name in ("no_proxy", "NO_PROXY")}
    os.environ.update(dict.fromkeys(before, f"{exempt},{_HOST}".lstrip(",")))
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
