"""EpisodeArguments: the flags that say how an episode is played, in training and outside it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from packtrain import cli, console
from packtrain.console import UserError

_MAX_TURNS = 16
_TOOL_SECONDS = 60.0
_REWARD_SECONDS = 600.0
_WAYS = ("tool_funcs", "environment_factory", "agent")
# These limit only an episode that can have several turns.
_LIMITS = (
    "max_turn_length", "max_turns", "max_tool_calling_iterations", "episode_timeout",
    "max_concurrent_episodes",
)  # fmt: skip

# A class, any function that makes an instance, or several of them by name.
Factory = str | Callable | Mapping[str, Callable]


@dataclass(kw_only=True)
class EpisodeArguments(cli.Arguments):
    """Episodes: tools, environments and agents."""

    # Python files or modules, whose functions the model may call
    tool_funcs: list[str | Callable] = field(default_factory=list)
    # FILE.py:CLASS, in TRL's style or Gymnasium's; each episode gets an instance
    environment_factory: Factory | None = None
    # FILE.py:FUNCTION, which plays an episode through an OpenAI client
    agent: str | Callable | None = None
    # the most tokens in a whole episode after its prompt: replies, results and observations
    max_completion_length: int = 512
    # the most tokens in one reply (default: all that the episode has left)
    max_turn_length: int | None = None
    # the most replies in an episode (default: 16)
    max_turns: int | None = None
    # in place of --max_turns: the most rounds of tool calls, after which comes one more reply
    max_tool_calling_iterations: int | None = None
    # seconds for one call (default: 60 for a tool or an environment, 600 for a reward function)
    call_timeout: float | None = None
    # seconds for an episode, not counting the time that it waits for the model
    episode_timeout: float = 600.0
    # episodes that run at once in a process (default: 256, or twice the sampler's batch)
    max_concurrent_episodes: int | None = None

    # Not a flag: a script with --reward_funcs keeps here what that was given.
    reward_functions = cast(Sequence[str | Callable], ())

    def __post_init__(self) -> None:
        # Python may give functions and classes. Flags are saved as JSON, so they keep the names.
        self.tool_functions = cast(list[str | Callable], console.listed(self.tool_funcs))
        self.environment_class = self.environment_factory
        self.agent_function = self.agent
        self.tool_funcs = [name_of(function) for function in self.tool_functions]
        self.environment_factory = (
            name_of(self.environment_class) if self.environment_class else None
        )
        self.agent = name_of(self.agent_function) if self.agent_function else None
        super().__post_init__()

        self.at_least(1, "max_completion_length", "max_turn_length", "max_turns")
        self.at_least(1, "max_concurrent_episodes")
        self.at_least(0, "max_tool_calling_iterations")
        if self.call_timeout is not None and not self.call_timeout > 0:
            raise UserError("--call_timeout must be above 0.")
        if not self.episode_timeout > 0:
            raise UserError("--episode_timeout must be above 0.")
        self._check_way()

    def _check_way(self) -> None:
        if self.agent and (self.tool_funcs or self.environment_factory):
            raise UserError(
                "An --agent brings its own tools and loop. "
                "Give it without --tool_funcs and --environment_factory."
            )
        if self.max_turns and self.max_tool_calling_iterations is not None:
            raise UserError("Give either --max_turns or --max_tool_calling_iterations.")
        # TRL's configs spell "no tools" as 0 rounds.
        unused = [name for name in _LIMITS if getattr(self, name)]
        if self.changed(*unused) and not self.way_flags:
            raise UserError(
                f"{self.changed(*unused)[0]} needs --tool_funcs, --environment_factory or --agent."
            )

    @property
    def way_flags(self) -> list[str]:
        """Those of --tool_funcs, --environment_factory and --agent that are given."""
        return self.changed(*_WAYS)

    @property
    def turn_limit(self) -> int:
        if self.max_tool_calling_iterations is not None:
            return self.max_tool_calling_iterations + 1
        return self.max_turns or _MAX_TURNS

    @property
    def tool_timeout(self) -> float:
        return self.call_timeout or _TOOL_SECONDS

    @property
    def reward_timeout(self) -> float:
        return self.call_timeout or _REWARD_SECONDS


def name_of(code: Factory) -> str:
    """What the saved flags hold in place of a function or a class. Text stays as it is."""
    if isinstance(code, Mapping):
        return ",".join(map(str, code))
    if callable(code):
        return getattr(code, "__name__", type(code).__name__)
    return str(code)
