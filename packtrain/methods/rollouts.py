"""Completions to learn from: sampled in groups, with their tool calls run, rewarded and logged."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TextIO

import numpy as np
import torch
from torch import Tensor

from packtrain import console, disk, distributed, patches, stopping
from packtrain.data import templates
from packtrain.data.call_forms import ToolCall
from packtrain.data.chat_formats import Message
from packtrain.data.data_files import notice_once
from packtrain.data.prompts import Prompt
from packtrain.data.records import BadRecord
from packtrain.data.reply_parser import parser_for
from packtrain.inference import decoding, rewarding, sampling, tool_running
from packtrain.training import evaluation, step_log
from packtrain.training.runs import Run

FILE = "completions.jsonl"
_PATIENCE = 5  # steps in a row with nothing to learn from, before the run says so
_LARGE_MISMATCH = 0.1  # rounding in half precision gives a few hundredths
# What is logged of a step besides its rewards, in some runs or in all.
_OUR_NAMES = step_log.OWN_NAMES | {
    "completions/mean_length",
    "completions/clipped_ratio",
    "entropy",
    "frac_reward_zero_std",
    "tools/call_frequency",
    "sampler_mismatch",
    "kl",
    "sampling_seconds",
    "training_seconds",
}


@dataclass
class Completion:
    """All that follows one prompt: the model's turns, and between them any tools' results."""

    prompt: Prompt
    budget: int  # the most tokens that it may have
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # the sampler's; NaN in a tool's result
    text: str = ""  # of the last turn, from any markup that its prompt opened
    calls: list[ToolCall] = field(default_factory=list)  # those in that text
    earlier: list[Message] = field(default_factory=list)  # the calls and results before that
    cut_short: bool = False
    # The total, each function's reward, and whatever those functions logged.
    rewards: dict[str, object] = field(default_factory=dict)

    @property
    def is_sampled(self) -> np.ndarray:
        """Which of its tokens the model wrote."""
        return ~np.isnan(self.log_probs)

    @property
    def sampled_tokens(self) -> int:
        return int(self.is_sampled.sum())


def sample_replies(
    run: Run,
    prompts: list[list[int]],
    budgets: list[int],
    seeds: Sequence[Sequence[int]],
    options: sampling.Options,
) -> list[sampling.Reply]:
    """Sample from the model that is being trained. Each process writes a share, and gets all."""
    world, model = run.world, run.net.model
    share = np.array_split(range(len(prompts)), world.size)[world.rank]
    own_prompts = [prompts[index] for index in share]
    own_seeds = [seeds[index] for index in share]
    row_length = run.data.max_seq_length
    own_budgets = [min(budgets[index], row_length - len(prompts[index])) for index in share]
    options = dataclasses.replace(
        options, ends=_eos_ids(run), compile=run.args.compile, attention=run.args.attention
    )

    distributed.reshard(run.net)  # a forward pass with no backward may have left weights gathered
    with evaluation.evaluating(run.net), stopping.working_alone(), world.autocast():
        own_replies = sampling.sample(model, own_prompts, own_budgets, own_seeds, options)
    return [reply for replies in world.gather(own_replies) for reply in replies]


def _eos_ids(run: Run) -> list[int]:
    return run.net.model.generation_config.eos_token_id or []


@dataclass(kw_only=True)
class Task:
    """What the model is to learn: prompts, tools and rewards. All ranks call each method."""

    prompts: dict[str, list[Prompt]]  # by split
    rewards: rewarding.Rewards
    max_completion_length: int
    temperature: float = 1.0
    tools: rewarding.Tools = field(default_factory=lambda: rewarding.Tools([]))
    max_tool_rounds: int | None = None

    def __post_init__(self) -> None:
        if not self.rewards.funcs:
            raise console.UserError("There is no reward function to learn from.")
        self.rewards.check([prompt for split in self.prompts.values() for prompt in split])
        if self.tools.funcs and not parser_for(self.rewards.tokenizer).reads_calls:
            raise console.UserError(
                "--tool_funcs: the chat template writes calls in a form that can't be read back. "
                "Give the tokenizer a response_template, or give another --template."
            )

    # ------------------------------------------------------------ sampling

    def sample(
        self, run: Run, prompts: list[Prompt], group_size: int, step: int
    ) -> list[Completion]:
        """Sample `group_size` completions of each prompt, side by side.

        The seeds depend on `step`, and not on the rank.
        """
        completions: list[Completion] = []
        for prompt in prompts:
            room = run.data.max_seq_length - len(prompt.input_ids)
            budget = min(self.max_completion_length, room)
            completions += [Completion(prompt, budget) for _ in range(group_size)]

        active = dict(enumerate(completions))  # by position, which seeds the draws
        for turn in itertools.count():
            self._sample_turn(run, active, step, turn)
            if not self.tools.funcs or turn == self.max_tool_rounds:
                break
            for index, completion in list(active.items()):
                if not self._answer_calls(run, completion):
                    del active[index]
            if not active:
                break
        return completions

    def _sample_turn(self, run: Run, active: dict[int, Completion], step: int, turn: int) -> None:
        """Extend each completion by one assistant turn."""
        completions = list(active.values())
        contexts = [completion.prompt.input_ids + completion.ids for completion in completions]
        budgets = [completion.budget - len(completion.ids) for completion in completions]
        seeds = [(run.args.seed, step, index, turn) for index in active]
        options = sampling.Options(temperature=self.temperature)
        replies = sample_replies(run, contexts, budgets, seeds, options)
        parser = parser_for(run.data.tokenizer)
        for completion, context, reply in zip(completions, contexts, replies, strict=True):
            text = decoding.decode(run.data.tokenizer, context, reply.ids, _eos_ids(run))
            parsed = parser.parse(text, context, [*completion.prompt.tools, *self.tools.schemas])
            completion.text = parsed.text
            completion.calls = parsed.calls
            completion.ids += reply.ids
            completion.log_probs += reply.log_probs
            completion.cut_short = reply.finish_reason == "length"

    def _answer_calls(self, run: Run, completion: Completion) -> bool:
        """Run the tools that the last turn calls, and add their results. True if it goes on."""
        functions = completion.calls
        if completion.cut_short or not functions:
            return False

        outputs = run.call_users_code(lambda: [self.tools(**function) for function in functions])
        room = completion.budget - len(completion.ids)
        if tool_running.is_far_too_long("\n".join(outputs), room, run.data.tokenizer):
            completion.cut_short = True
            return False

        calls: list[Message] = []
        results: list[Message] = []
        for index, (function, output) in enumerate(zip(functions, outputs, strict=True)):
            call_id = f"call{index:05}"
            calls.append({"id": call_id, "type": "function", "function": function})
            name = function["name"]
            results.append(
                {"role": "tool", "tool_call_id": call_id, "name": name, "content": output}
            )
        template = templates.own_template(run.data.tokenizer)
        try:
            result_ids = template.after_calls(calls, results, completion.prompt.tools)
        except BadRecord as error:
            notice_once(
                f"a completion ends at its tool calls, since their results can't be shown: {error}."
            )
            return False

        if len(result_ids) >= room:
            completion.cut_short = True
            return False
        completion.ids += result_ids
        completion.log_probs += [np.nan] * len(result_ids)
        turn: Message = {"role": "assistant", "content": completion.text, "tool_calls": calls}
        completion.earlier += [turn, *results]
        return True

    # ------------------------------------------------------------ rewarding

    def reward(
        self, run: Run, completions: list[Completion], group_size: int
    ) -> tuple[Tensor, dict[str, float]]:
        """Run the reward functions on the completions.

        Returns the rewards (prompts, group_size), with NaN where no function applied, and the
        means that the log shows.
        """
        prompts = [completion.prompt for completion in completions]
        texts = [completion.text for completion in completions]
        ids = [completion.ids for completion in completions]
        earlier = [completion.earlier for completion in completions]
        result = run.call_users_code(
            lambda: self.rewards(prompts, texts, ids, run.step, run.steps, earlier)
        )

        by_name = {"reward": result.total}
        by_name |= {f"rewards/{name}": values for name, values in result.by_function.items()}
        extra = {f"extra/{name}": values for name, values in result.columns.items()}
        for name, values in (by_name | extra).items():
            for completion, value in zip(completions, values, strict=True):
                completion.rewards[name] = value

        rewards = torch.from_numpy(np.array(result.total, dtype=float)).view(-1, group_size)
        logged: dict[str, object] = {}
        for name, value in result.logged.items():
            is_ours = name in _OUR_NAMES or name in by_name or name.startswith(("eval_", "test_"))
            logged[f"extra/{name}" if is_ours else name] = value
        logged |= by_name | self._statistics(completions, rewards)
        return rewards, {name: _mean(values) for name, values in logged.items()}

    def _statistics(self, completions: list[Completion], rewards: Tensor) -> dict[str, object]:
        """Values whose means are logged, under TRL's names."""
        highest = rewards.nan_to_num(-np.inf).amax(dim=1)
        lowest = rewards.nan_to_num(np.inf).amin(dim=1)
        statistics: dict[str, object] = {
            "completions/mean_length": [completion.sampled_tokens for completion in completions],
            "completions/clipped_ratio": [completion.cut_short for completion in completions],
            # The mean surprise of the draws estimates it.
            "entropy": [-value for completion in completions for value in completion.log_probs],
            "frac_reward_zero_std": (highest <= lowest).tolist(),
        }
        if self.tools.funcs:
            statistics["tools/call_frequency"] = [
                sum(message["role"] == "tool" for message in completion.earlier)
                for completion in completions
            ]
        return statistics

    def score(self, run: Run, split: str, group_size: int) -> dict[str, float]:
        """Sample and reward a whole split, with the same draws each time."""
        completions = self.sample(run, self.prompts[split], group_size, step=0)
        _, scores = self.reward(run, completions, group_size)
        return evaluation.as_eval_scores(scores)


def _mean(values: object) -> float:
    """The mean of numbers, leaving out NaN and None."""
    return float(torch.from_numpy(np.array(values, dtype=float)).nanmean())


class CompletionLog:
    """Writes one group of each logged step to completions.jsonl, and says if a run goes wrong."""

    def __init__(self, run: Run, group_size: int) -> None:
        """Call after run.resume()."""
        self.run = run
        self.group_size = group_size
        self.file: TextIO | None = run.open_log(FILE)
        self.idle_steps = 0  # in a row, in which every advantage was 0
        self.has_said_mismatch = False

    def add_step(self, completions: list[Completion], advantages: list[float]) -> None:
        if self.file and self.run.logs_step:
            self._write_group(self.file, completions, advantages)
        self.idle_steps = 0 if any(advantages) else self.idle_steps + 1
        if self.idle_steps == _PATIENCE:
            self._say_stalled(completions)
        mismatch = self.run.log.metrics.get("sampler_mismatch", 0)
        if mismatch > _LARGE_MISMATCH and not self.has_said_mismatch:
            self._say_mismatch(mismatch)

    def _write_group(
        self, file: TextIO, completions: list[Completion], advantages: list[float]
    ) -> None:
        """Write the first group that has unequal rewards, or else the first."""
        unequal = next((index for index, advantage in enumerate(advantages) if advantage), 0)
        start = unequal - unequal % self.group_size
        for index in range(start, start + self.group_size):
            completion = completions[index]
            record = {
                "step": self.run.step,
                "prompt": completion.prompt.text,
                "completion": completion.text,
                "advantage": advantages[index],
                **completion.rewards,
                "cut_short": completion.cut_short,
            }
            if completion.earlier:
                record["earlier"] = completion.earlier
            print(disk.to_json(record), file=file, flush=True)

    def _say_stalled(self, completions: list[Completion]) -> None:
        rewards = sorted({str(completion.rewards["reward"]) for completion in completions})
        if all(completion.cut_short for completion in completions):
            advice = "All are cut short: raise --max_completion_length."
        else:
            advice = (
                "The prompts may be too easy or too hard, or the reward too coarse. "
                "A higher --temperature may help."
            )
        console.notice(
            f"the run is learning nothing: for {_PATIENCE} steps, each prompt's completions have "
            f"had equal rewards (now {', '.join(rewards[:4])}). {advice} "
            f"Some are in {self.run.folder / FILE}."
        )

    def _say_mismatch(self, mismatch: float) -> None:
        self.has_said_mismatch = True
        config = self.run.net.model.config
        by_length = patches.inexact_settings(config, self.run.data.max_seq_length)
        if by_length != patches.inexact_settings(config, 0):
            advice = (
                "This model's positions change their scale with a text's length, so a long "
                "reply's first tokens are drawn under one scale and trained under another. "
                "Keep --max_seq_length within the length at which that begins."
            )
        else:
            advice = "If the cause is rounding, a higher --precision helps."
        console.notice(
            f"sampler_mismatch is {mismatch:.2g}: the completions were drawn with other "
            f"probabilities than training finds for them, which biases the gradient. {advice}"
        )
