"""The rewards of completions: our metrics, users' functions and models, and their weighted sum.

reward_conventions.py says what a function is given, and user_code.py runs it. reward_models.py says
what a model reads.
This file is not called rewards.py, because that is what people call the file of their functions.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

from transformers import PreTrainedTokenizerBase

from packtrain import console
from packtrain.data.chat_formats import Message
from packtrain.data.prompts import Prompt
from packtrain.data.reply_parser import parser_for
from packtrain.flags.specs import ModelSource
from packtrain.inference import metrics, reward_conventions, reward_models, user_code, user_modules
from packtrain.inference.classifying import TrainedHead
from packtrain.inference.playing.episode_results import Result
from packtrain.inference.reward_conventions import Completion, Verdict
from packtrain.inference.reward_models import RewardModel
from packtrain.inference.user_code import Failure
from packtrain.inference.user_modules import import_file

__all__ = ["Rewarded", "Rewards", "import_file"]

_T = TypeVar("_T")
# The metrics that have a value for each completion, and so can be rewards.
_METRICS = (
    "exact_match", "f1", "final_number", "math_verify", "tool_call", "accuracy", "rouge",
    "repetition",
)  # fmt: skip
OWN_REWARD = "episode"  # the name of the reward that an environment or an agent gives
ModelScores = dict[str, float]  # what each reward model gives one completion, by the model's name


@dataclass
class Rewarded:
    """The rewards of some completions. Each list has an entry for each completion.

    None says that a function did not apply or, in `total`, that none did.
    """

    total: list[float | None] = field(default_factory=list)  # the weighted sum
    by_function: dict[str, list[float | None]] = field(default_factory=dict)  # without the weights
    # From TRL's log_extra, and the dicts that verl's functions return.
    columns: dict[str, list[object]] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)  # from TRL's log_metric

    def add(self, name: str, verdict: Verdict) -> None:
        """Add what the function `name` said. A key that is taken gets that name before it."""
        self.by_function[name] = verdict.rewards
        for key, column in verdict.columns.items():
            is_taken = key in self.columns or key.startswith("rewards/")
            self.columns[f"{name}/{key}" if is_taken else key] = column
        for key, value in verdict.logged.items():
            self.logged[f"{name}/{key}" if key in self.logged else key] = value

    @classmethod
    def joined(cls, parts: Sequence["Rewarded"]) -> "Rewarded":
        """The parts one after another. A name that a part lacks is None there."""
        sizes = [len(part.total) for part in parts]
        whole = cls(
            total=[value for part in parts for value in part.total],
            by_function=_joined_columns([part.by_function for part in parts], sizes),
            columns=_joined_columns([part.columns for part in parts], sizes),
        )
        for name in dict.fromkeys(name for part in parts for name in part.logged):
            having = [part for part in parts if name in part.logged]
            values = [part.logged[name] for part in having]
            whole.logged[name] = statistics.fmean(values, [len(part.total) for part in having])
        return whole


def _joined_columns(
    tables: Sequence[Mapping[str, list[_T | None]]], sizes: list[int]
) -> dict[str, list[_T | None]]:
    joined: dict[str, list[_T | None]] = {name: [] for table in tables for name in table}
    for table, size in zip(tables, sizes, strict=True):
        for name, values in joined.items():
            values += table.get(name) or [None] * size
    return joined


class Rewards:
    """The functions of --reward_funcs: names of metrics, functions or models, or Python functions.

    One call of a user's function may take `timeout` seconds. A model is fetched as `beside` is, and
    runs at `precision`. Its weights are read by load(), or else when it is first used.
    """

    def __init__(
        self,
        funcs: Sequence[str | Callable],
        weights: Sequence[float],
        tokenizer: PreTrainedTokenizerBase,
        timeout: float = user_code.TIMEOUT,
        beside: ModelSource | None = None,
        precision: str = "auto",
    ) -> None:
        if weights and len(weights) != len(funcs):
            raise console.UserError(
                f"--reward_weights has {len(weights)} values "
                f"for the {len(funcs)} of --reward_funcs."
            )
        self.weights = weights or [1.0] * len(funcs)
        self.tokenizer = tokenizer
        self.timeout = timeout
        self._noted_failures: set[tuple[str, type]] = set()
        self.funcs: dict[str, str | Callable | RewardModel] = {}  # a metric stays a string
        self.heads: dict[str, TrainedHead] = {}  # each once, though several labels are rewards
        for number, func in enumerate(funcs, 1):
            name, reward = self._open(func, beside or ModelSource(), precision)
            if name in self.funcs or name == OWN_REWARD:
                name = f"{name}_{number}"
            self.funcs[name] = reward
        self.models = {
            name: func for name, func in self.funcs.items() if isinstance(func, RewardModel)
        }

    def _open(
        self, func: str | Callable, beside: ModelSource, precision: str
    ) -> tuple[str, str | Callable | RewardModel]:
        """One value of --reward_funcs: its name in logs, and what gives the reward."""
        if callable(func) or func in _METRICS:
            return _name_of(func), func
        spec = reward_models.parse(func)
        if spec is None:
            return _name_of(func), _load_reward(func)
        if spec.model not in self.heads:
            self.heads[spec.model] = reward_models.open_head(spec.model, beside, precision)
        return spec.name, RewardModel(self.heads[spec.model], spec.label)

    def load(self) -> None:
        """Read the models' weights now, so that whatever fits itself to the memory finds them."""
        for head in self.heads.values():
            head.load()

    @property
    def model_identities(self) -> list[str]:
        """What changes when a model's weights do, or the label that is rewarded."""
        return sorted(f"{one.head.identity} {one.label}" for one in self.models.values())

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse, before any time is spent, a metric or a model that can't score some prompt."""
        names = [func for func in self.funcs.values() if isinstance(func, str)]
        metrics.check_references(names, prompts, self.tokenizer, flag="--reward_funcs")
        for model, prompt in itertools.product(self.models.values(), prompts):
            model.check(prompt, prompt.messages)

    def __call__(
        self,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        step: int = 0,
        steps: int = 0,
        earlier: Sequence[list[Message]] = (),
        scored: Sequence[ModelScores] = (),
    ) -> Rewarded:
        """Reward completions. The lists have an entry for each, and a prompt's are side by side.

        `texts` include any reasoning. Where tools were run, a text is the whole last turn, and
        `earlier` has the calls and results before it. Training is at `step` of `steps`.
        `scored` is what score_replies() gave, if several processes have shared the models' work.
        """
        rows = zip(prompts, texts, ids, earlier or [[]] * len(texts), strict=True)
        return self._of_completions([self._parse(*row) for row in rows], step, steps, scored)

    def score_replies(self, prompts: Sequence[Prompt], texts: Sequence[str]) -> list[ModelScores]:
        """What only the models say of each completion."""
        pairs = zip(prompts, texts, strict=True)
        return self._score([self._parse(prompt, text, [], []) for prompt, text in pairs])

    def score_episodes(self, episodes: Sequence[Result]) -> list[ModelScores]:
        """What only the models say of each episode that did not fail or time out."""
        return self._score(_as_completions(episodes))

    def _score(self, completions: list[Completion]) -> list[ModelScores]:
        scored: list[ModelScores] = [{} for _ in completions]
        for name, model in self.models.items():
            for scores, reward in zip(scored, model.rewards(completions), strict=True):
                scores[name] = reward
        return scored

    def of_episodes(
        self,
        episodes: Sequence[Result],
        step: int = 0,
        steps: int = 0,
        scored: Sequence[ModelScores] = (),
    ) -> Rewarded:
        """Reward episodes, and add what their environments or agent gave them.

        No function sees an episode that failed or timed out, and all its values are None.
        `scored` is what score_episodes() gave, if several processes have shared the models' work.
        """
        rewarded = self._of_completions(_as_completions(episodes), step, steps, scored)

        def with_gaps(values: Iterable[_T]) -> list[_T | None]:
            remaining = iter(values)
            return [None if episode.is_lost else next(remaining, None) for episode in episodes]

        result = Rewarded(
            total=with_gaps(rewarded.total),
            by_function={
                name: with_gaps(rewarded.by_function.get(name, [])) for name in self.funcs
            },
            columns={name: with_gaps(values) for name, values in rewarded.columns.items()},
            logged=rewarded.logged,
        )
        own_rewards = [episode.reward for episode in episodes]
        for index, reward in enumerate(own_rewards):
            if reward is not None:
                result.total[index] = (result.total[index] or 0.0) + reward
                result.by_function[OWN_REWARD] = own_rewards
        return result

    def _of_completions(
        self, completions: list[Completion], step: int, steps: int, scored: Sequence[ModelScores]
    ) -> Rewarded:
        result = Rewarded()
        if not completions:
            return result
        scored = scored or self._score(completions)
        for name, func in self.funcs.items():
            if isinstance(func, RewardModel):
                verdict = Verdict([scores[name] for scores in scored])
            elif isinstance(func, str):
                verdict = Verdict(self._apply_metric(func, completions))
            elif reward_conventions.is_for_verl(func):
                verdict = self._call_as_verl(name, func, completions)
            else:
                verdict = self._call_as_trl(name, func, completions, step, steps)
            result.add(name, verdict)
        for values in zip(*result.by_function.values(), strict=True):
            result.total.append(self._weighted_sum(values))
        return result

    def _parse(
        self, prompt: Prompt, text: str, ids: list[int], earlier: list[Message]
    ) -> Completion:
        context = [] if earlier else prompt.input_ids  # only the first turn follows the prompt
        reply = parser_for(self.tokenizer).parse(text, context, prompt.tools)
        return Completion(prompt, reply, ids, earlier)

    def _weighted_sum(self, values: Sequence[float | None]) -> float | None:
        pairs = zip(self.weights, values, strict=True)
        terms = [weight * value for weight, value in pairs if value is not None]
        return sum(terms) if terms else None

    def _apply_metric(self, name: str, completions: list[Completion]) -> list[float | None]:
        prompts = [completion.prompt for completion in completions]
        replies = [completion.reply for completion in completions]
        # A loop in reasoning that never ends is a loop too.
        texts = [reply.text if name == "repetition" else reply.body for reply in replies]
        scores = metrics.score(
            [name],
            [prompt.text for prompt in prompts],
            texts,
            [prompt.references for prompt in prompts],
            self.tokenizer,
            tools=[prompt.tools for prompt in prompts],
        )
        values = scores["rougeL" if name == "rouge" else name].each
        return [None if math.isnan(value) else value for value in values]

    def _call_as_verl(self, name: str, func: Callable, completions: list[Completion]) -> Verdict:
        """Call a function for each completion, and once more for each that it fails on."""
        read = reward_conventions.read_verl
        calls = [
            reward_conventions.taken_by(func, reward_conventions.verl_keywords(completion))
            for completion in completions
        ]
        outcomes = user_code.call_each(func, calls, read, self.timeout)
        verdicts = []
        for completion, keywords, outcome in zip(completions, calls, outcomes, strict=True):
            if isinstance(outcome, Failure):
                self._note_failure(name, outcome)
                outcome = user_code.call(func, keywords, read, self.timeout)
            if isinstance(outcome, Failure):
                _give_up(name, outcome, completion.prompt)
            verdicts.append(outcome)
        return reward_conventions.joined(verdicts)

    def _call_as_trl(
        self, name: str, func: Callable, completions: list[Completion], step: int, steps: int
    ) -> Verdict:
        """Call a function on all the completions, and once more if it fails."""
        rows = reward_conventions.trl_rows(completions, func)

        def attempt(indices: Iterable[int]) -> Verdict | Failure:
            call = reward_conventions.TrlCall([rows[index] for index in indices], step, steps)
            keywords = reward_conventions.taken_by(func, call.keywords)
            return user_code.call(func, keywords, call.read, self.timeout)

        outcome = attempt(range(len(rows)))
        if isinstance(outcome, Failure):
            self._note_failure(name, outcome)
            outcome = attempt(range(len(rows)))
        if isinstance(outcome, Failure):
            prompts = [completion.prompt for completion in completions]
            _give_up(name, outcome, _prompt_to_blame(outcome, attempt, prompts))
        return outcome

    def _note_failure(self, name: str, failure: Failure) -> None:
        """Say that a call is tried again, once for each function and kind of error."""
        kind = (name, type(failure.error))
        if kind not in self._noted_failures:
            self._noted_failures.add(kind)
            console.notice(f"the reward {name} failed, and is tried again: {failure.with_place()}")


def _as_completions(episodes: Sequence[Result]) -> list[Completion]:
    return [_as_completion(episode) for episode in episodes if not episode.is_lost]


def _as_completion(episode: Result) -> Completion:
    return Completion(
        episode.prompt,
        episode.reply,
        episode.ids,
        episode.earlier,
        episode.opening,
        episode.environment,
    )


def _prompt_to_blame(
    failure: Failure,
    attempt: Callable[[Iterable[int]], Verdict | Failure],
    prompts: list[Prompt],
) -> Prompt | None:
    """The first prompt on which alone a function fails in the same way, if it passes on another."""
    if isinstance(failure.error, TimeoutError | ConnectionError):  # a search would only wait again
        return None
    groups = itertools.groupby(range(len(prompts)), prompts.__getitem__)
    culprit = None
    has_passed = prompts[0] == prompts[-1]  # with one prompt, there is no other to try
    for prompt, indices in groups:
        outcome = attempt(indices)
        if not isinstance(outcome, Failure):
            has_passed = True
        elif not culprit and type(outcome.error) is type(failure.error):
            culprit = prompt
        if culprit and has_passed:
            return culprit
    return None


def _give_up(name: str, failure: Failure, prompt: Prompt | None) -> NoReturn:
    where = f"on {prompt.where or 'the prompt'}, {prompt.text[:100]!r}" if prompt else "twice"
    message = f"The reward {name} failed {where}: {failure.with_place()}"
    if failure.is_past_limit:
        message += ". If it needs longer, raise --call_timeout."
    raise console.UserError(message) from failure.error


def _name_of(func: str | Callable) -> str:
    if isinstance(func, str):
        place_and_name = user_modules.split_spec(func)
        return place_and_name[1] if place_and_name else func
    return getattr(func, "__name__", type(func).__name__)


def _load_reward(spec: str) -> Callable:
    place_and_name = user_modules.split_spec(spec)
    if not place_and_name:
        raise console.UserError(
            "--reward_funcs takes FILE.py:FUNCTION, MODULE:FUNCTION, a model's folder or Hub name "
            f"(OWNER/NAME), or {', '.join(_METRICS)}, not {spec!r}."
            f"{console.nearest(spec, _METRICS)}"
        )
    return user_modules.load_function(*place_and_name, "--reward_funcs")
