"""Episodes to learn from: played in groups by the model that is being trained, and rewarded.

Each process plays its share of a step on one open engine, and then all gather the results. These
are kept in the order of their places, so nothing depends on when an episode ended.
"""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from packtrain import console, distributed
from packtrain.data import batches
from packtrain.data.data_files import notice_once
from packtrain.data.prompt_rendering import PromptRenderer
from packtrain.data.prompts import Prompt, prompt_tokenizer
from packtrain.data.rows import Row
from packtrain.data.sources import Data
from packtrain.flags.episodes import EpisodeArguments
from packtrain.flags.training import TrainingArguments
from packtrain.inference import rewarding, sampling
from packtrain.inference.playing import episode_results, episode_runner, episodes
from packtrain.inference.playing.episode_results import Result
from packtrain.inference.playing.episode_runner import Runner
from packtrain.inference.playing.episodes import Episode, Limits, Rules
from packtrain.inference.playing.transcripts import Branch
from packtrain.inference.sampler.engine import Engine
from packtrain.methods import reward_setup
from packtrain.model import vision
from packtrain.training import evaluation, step_log
from packtrain.training.planning import Setup
from packtrain.training.runs import Run

_T = TypeVar("_T")
_Part = tuple[list[Result], _T | None]  # some episodes, and any verdict on them
# The tokens that an environment or an agent may add to a record's prompt, without --max_seq_length.
_ADDED_TO_PROMPT = 2048
# What is logged of a step besides its rewards, in some runs or in all.
_OUR_NAMES = step_log.OWN_NAMES | {
    "completions/mean_length",
    "completions/clipped_ratio",
    "entropy",
    "frac_reward_zero_std",
    "sampler_mismatch",
    "kl",
    "sampling_seconds",
    "training_seconds",
}


def sample_replies(
    run: Run,
    prompts: list[list[int]],
    budgets: list[int],
    seeds: Sequence[Sequence[int]],
    options: sampling.Options,
) -> list[sampling.Reply]:
    """Sample from the model that is being trained. Each process writes a share, and gets all."""
    share = np.array_split(range(len(prompts)), run.world.size)[run.world.rank]
    options = _for_run(options, run)
    requests = []
    for index in share:
        budget = min(budgets[index], run.data.max_seq_length - len(prompts[index]))
        requests.append(sampling.Request(prompts[index], budget, seeds[index], options))

    async def await_all(futures: list[Future[sampling.Reply]]) -> list[sampling.Reply]:
        return await asyncio.gather(*map(asyncio.wrap_future, futures))

    def sample_own() -> list[sampling.Reply]:
        with _open_engine(run, len(requests), max(budgets)) as engine:
            return engine.run(await_all([engine.submit(request) for request in requests]))

    return _sample_on_each_rank(run, sample_own)


def _sample_on_each_rank(run: Run, sample_own: Callable[[], list[_T]]) -> list[_T]:
    """The lists that the ranks make with an engine each, joined."""
    distributed.reshard(run.net)  # a forward pass with no backward may have left weights gathered
    with evaluation.evaluating(run.net):
        return list(itertools.chain(*run.call_on_each_rank(sample_own)))


@contextlib.contextmanager
def _open_engine(run: Run, count: int, tokens: int, has_turns: bool = False) -> Iterator[Engine]:
    """An engine for one step's `count` completions of up to `tokens` tokens. All ranks enter it."""
    steps_left = max(run.steps - run.step, 1)
    opening = sampling.open_engine(
        run.net.model,
        compile=run.args.compile,
        attention=run.args.attention,
        kept_bytes=math.inf if has_turns else None,
        max_length=run.data.max_seq_length,
        max_requests=max(count, 1),
        expected_steps=steps_left * tokens,  # so a long run is compiled from its first step
        workspace=run.memory.workspace,
    )
    with run.world.autocast(), opening as engine:
        yield engine


def _for_run(options: sampling.Options, run: Run) -> sampling.Options:
    """The options with the model's end tokens, and without the tokens that no reply may have."""
    model = run.net.bare
    ban = dict.fromkeys(banned_ids(model, run.data), -math.inf)
    ends = model.generation_config.eos_token_id or []
    return dataclasses.replace(options, ends=ends, logit_bias={**options.logit_bias, **ban})


def banned_ids(model: PreTrainedModel, data: Data) -> list[int]:
    """If the data has images, the model's tokens for images and video.

    A prompt without an image has the ban too, since its replies share micro-batches with others.
    """
    return list(vision.of(model).banned_ids) if data.processor else []


def as_example(branch: Branch, **numbers: float) -> Row:
    """A branch with only its sampled tokens labelled, and their log-probabilities as `sampled`."""
    labels = np.where(np.isnan(branch.log_probs), -100, branch.ids).tolist()
    return batches.example(branch.ids, labels, sampled=branch.log_probs, **numbers)


# ---------------------------------------------------------------- playing


@contextlib.contextmanager
def open_player(setup: Setup) -> Iterator["Player"]:
    """Load the tools, the environment or the agent that the flags name, and read the prompts."""
    flags: TrainingArguments = setup.args
    assert isinstance(flags, EpisodeArguments)
    args = flags.with_values(old_reading=setup.start.old_reading)
    if args.old_reading:  # such a run began without a default limit on turns or an episode's time
        args = args.with_values(
            max_turns=args.max_turns or args.max_completion_length,
            call_timeout=args.reward_timeout,
            episode_timeout=args.episode_timeout if args.changed("episode_timeout") else math.inf,
        )

    with episode_runner.open_runner(args) as runner:
        prompts = setup.load_prompts(args.max_completion_length, runner.way.tools)
        tokenizer = prompt_tokenizer(args, setup.tokenizer)
        renderer = PromptRenderer(args, tokenizer, setup.start.date)
        runner.start([prompt for split in prompts.values() for prompt in split], renderer)
        if runner.way.writes_prompts:  # how long those are is not known before they are played
            setup.lengthen_rows(args.max_seq_length or _ADDED_TO_PROMPT)
        limits = episode_runner.limits_of(args, setup.data.max_seq_length)
        yield Player(prompts, runner, renderer, limits, has_turns=bool(args.way_flags))


@dataclass
class Player:
    """Plays a run's episodes. All ranks call each method."""

    prompts: dict[str, list[Prompt]]  # by split
    runner: Runner
    renderer: PromptRenderer
    limits: Limits
    has_turns: bool  # whether an episode may have several
    _noted_losses: set[str] = field(default_factory=set)

    @property
    def lines(self) -> dict[str, str]:
        """What the printed plan says of the episodes."""
        if not self.has_turns:
            return {}
        limits = self.limits
        turns = console.counted(limits.turns or 0, "turn")
        tokens = f"{limits.tokens:,} tokens after its prompt, and {limits.length:,} with it"
        return {"episodes": self.runner.way.description, "an episode": f"up to {turns}, {tokens}"}

    def play(
        self, run: Run, prompts: list[Prompt], group_size: int, step: int, options: sampling.Options
    ) -> list[Result]:
        """Play `group_size` episodes of each prompt, side by side. Every rank gets all results.

        The seeds depend on `step`, and not on the rank.
        """
        results, _ = self.play_and_judge(run, prompts, group_size, step, options, None)
        return results

    def play_and_judge(
        self,
        run: Run,
        prompts: list[Prompt],
        group_size: int,
        step: int,
        options: sampling.Options,
        judge: Callable[[list[Result]], _T] | None,
    ) -> tuple[list[Result], list[_T]]:
        """Like play(), and give what `judge` says of each part of the results, in order.

        A part is one or more whole groups. It is judged in the process that played it, while its
        environments are as they ended.
        """
        rules = Rules(self.renderer, _for_run(options, run), self.limits)
        # Groups are parted only to keep every process busy.
        keeps_groups = judge or (self.has_turns and len(prompts) >= run.world.size)
        places = _own_places(run, len(prompts) * group_size, group_size if keeps_groups else 1)

        def own_episodes() -> Iterator[Episode]:
            for index, prompt in enumerate(prompts):
                first = index * group_size
                if places.start < first + group_size and first < places.stop:
                    group = episodes.group(prompt, rules, run.args.seed, step, index, group_size)
                    yield from group[max(places.start - first, 0) : places.stop - first]

        def batch_size(bound: int) -> int:
            if len(places) <= bound or not self.has_turns:
                return len(places)
            if not judge:  # each gives its instance back as it ends
                return 1
            # Several are under way, so that one batch's last episodes hold up no other.
            return group_size * max(1, bound // 4 // group_size)

        def play_own() -> list[_Part[_T]]:
            parts = {}  # by the seed of the first episode, which ends in its place
            with _open_engine(run, len(places), self.limits.tokens, self.has_turns) as engine:
                size = batch_size(self.runner.max_under_way(engine))
                ended = self.runner.play(engine, _in_batches(own_episodes(), size))
                with contextlib.closing(ended):
                    for batch in ended:
                        parts[batch[0].seed] = _judged(batch, judge, run)
            return [parts[seed] for seed in sorted(parts)]

        parts = _sample_on_each_rank(run, play_own)
        sent = [result for part, _ in parts for result in part]
        results = [
            dataclasses.replace(result, prompt=prompts[place // group_size])
            for place, result in enumerate(sent)
        ]
        self._check(run, results)
        return results, [verdict for _, verdict in parts if verdict is not None]

    def _check(self, run: Run, results: list[Result]) -> None:
        """Stop if every episode was lost, and otherwise say what went wrong in some."""
        error = episode_results.why_all_are_lost(results)
        if error:
            run.save()
            raise error
        episode_results.note_losses(results, self._noted_losses)

        longest = max(result.prompt_tokens for result in results)
        row_length = run.data.max_seq_length
        if self.runner.way.writes_prompts and longest + self.limits.tokens > row_length:
            notice_once(
                f"the limit of {row_length:,} tokens leaves some episodes less room than "
                f"--max_completion_length {self.limits.tokens}. --max_seq_length sets it."
            )


def _own_places(run: Run, count: int, unit: int) -> range:
    """This rank's share of a step's `count` places, in whole units."""
    shares = np.array_split(range(count // unit), run.world.size)
    start = unit * sum(len(share) for share in shares[: run.world.rank])
    return range(start, start + unit * len(shares[run.world.rank]))


def _in_batches(waiting: Iterator[Episode], size: int) -> Iterator[list[Episode]]:
    while batch := list(itertools.islice(waiting, size)):
        yield batch


def _judged(
    batch: list[Episode], judge: Callable[[list[Result]], _T] | None, run: Run
) -> _Part[_T]:
    """The episodes' results, fit to be sent to other processes, and what `judge` says of them."""
    results = [Result.of(episode) for episode in batch]
    with torch.autocast(run.world.device.type, enabled=False):  # the sampler's is not for its code
        verdict = judge(results) if judge else None
    return [_to_send(result) for result in results], verdict


def _to_send(result: Result) -> Result:
    """The result without its environment, and without the record and images that all ranks have."""
    prompt = dataclasses.replace(result.prompt, columns={}, images=[])
    return dataclasses.replace(result, prompt=prompt, environment=None)


# ---------------------------------------------------------------- rewarding


@dataclass
class Rollouts:
    """The rewarded episodes of some prompts. Each prompt's are side by side."""

    episodes: list[Result]
    rewards: Tensor  # (prompts, group size), with NaN where there is none
    # The total, each function's reward, and whatever those functions logged, for each episode.
    columns: dict[str, Sequence[object]]
    scores: dict[str, float]  # the means that the log shows
    has_turns: bool  # whether an episode may have several

    @property
    def tokens(self) -> int:
        """In all the branches, with shared prefixes counted in full."""
        return sum(len(branch.ids) for episode in self.episodes for branch in episode.branches)


@dataclass
class Task:
    """What the model is to learn: episodes and their rewards. All ranks call each method."""

    player: Player
    rewards: rewarding.Rewards
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not (self.rewards.funcs or self.player.runner.way.gives_rewards):
            raise console.UserError(
                "The environment gives no reward. Give it a get_reward method, or give "
                "--reward_funcs."
            )
        self.rewards.check([prompt for split in self.prompts.values() for prompt in split])

    @property
    def prompts(self) -> dict[str, list[Prompt]]:
        return self.player.prompts

    @property
    def reward_names(self) -> list[str]:
        own = [rewarding.OWN_REWARD] if self.player.runner.way.gives_rewards else []
        return [*self.rewards.funcs, *own]

    def play(self, run: Run, prompts: list[Prompt], group_size: int, step: int) -> Rollouts:
        """Play `group_size` episodes of each prompt, and reward them. A validation's step is 0."""
        options = sampling.Options(temperature=self.temperature)
        reward = functools.partial(self.rewards.of_episodes, step=run.step, steps=run.steps)
        has_users_code = any(callable(func) for func in self.rewards.funcs.values())
        if has_users_code and self.player.runner.way.has_environments:  # those can't be sent away
            results, parts = self.player.play_and_judge(
                run, prompts, group_size, step, options, reward
            )
            rewarded = rewarding.Rewarded.joined(parts)
        else:
            results = self.player.play(run, prompts, group_size, step, options)
            scored = reward_setup.score_on_each_rank(run, self.rewards, results, group_size)
            rewarded = run.call_users_code(lambda: reward(results, scored=scored))

        if not self.rewards.funcs and all(value is None for value in rewarded.total):
            run.save()
            raise console.UserError(
                "No episode was given a reward. Have the agent or the environment return one, or "
                "give --reward_funcs."
            )
        return self._summed_up(results, rewarded, group_size)

    def _summed_up(
        self, results: list[Result], rewarded: rewarding.Rewarded, group_size: int
    ) -> Rollouts:
        rewards = torch.from_numpy(np.array(rewarded.total, dtype=float)).view(-1, group_size)
        by_name: dict[str, Sequence[object]] = {"reward": rewarded.total}
        by_name |= {f"rewards/{name}": values for name, values in rewarded.by_function.items()}
        ours = {name: _mean(values) for name, values in by_name.items()}
        ours |= _statistics(results, rewards)
        if self.player.has_turns:
            ours |= episode_results.statistics(results)

        theirs = {}
        for name, value in rewarded.logged.items():
            is_taken = name in _OUR_NAMES or name in ours or name.startswith(("eval_", "test_"))
            theirs[f"extra/{name}" if is_taken else name] = value
        extra = {f"extra/{name}": values for name, values in rewarded.columns.items()}
        columns = {**by_name, **extra}
        return Rollouts(results, rewards, columns, theirs | ours, self.player.has_turns)


def _statistics(results: list[Result], rewards: Tensor) -> dict[str, float]:
    """What every run logs, under TRL's names."""
    highest = rewards.nan_to_num(-np.inf).amax(dim=1)
    lowest = rewards.nan_to_num(np.inf).amin(dim=1)
    return {
        "completions/mean_length": _mean([result.sampled_tokens for result in results]),
        "completions/clipped_ratio": _mean([result.cut_short for result in results]),
        "entropy": episode_results.entropy(results),
        "frac_reward_zero_std": _mean((highest <= lowest).tolist()),
    }


def _mean(values: Sequence[object]) -> float:
    """The mean of numbers, leaving out NaN and None."""
    return float(torch.from_numpy(np.array(values, dtype=float)).nanmean())
