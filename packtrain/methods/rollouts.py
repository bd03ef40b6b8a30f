"""Completions to learn from: sampled in groups, with their tool calls run, then rewarded and logged."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TextIO, cast

import numpy as np
import torch
from torch import Tensor

from packtrain import console, distributed
from packtrain.data import sources, templates
from packtrain.data.chat_formats import Message
from packtrain.data.data_files import notice_once
from packtrain.data.prompts import Prompt
from packtrain.data.records import BadRecord
from packtrain.flags.data import DataArguments
from packtrain.inference import decoding, metrics, rewarding, sampling
from packtrain.model import configs
from packtrain.training import evaluation
from packtrain.training.planning import Setup
from packtrain.training.runs import Run

FILE = "completions.jsonl"
_PATIENCE = 5  # steps in a row with nothing to learn from, before the run says so


class _Flags(Protocol):
    functions: dict[str, list[str | Callable]]
    reward_weights: list[float]
    num_generations: int
    num_generations_eval: int | None
    max_completion_length: int
    max_tool_calling_iterations: int | None
    temperature: float


@dataclass
class Completion:
    prompt: Prompt
    most: int  # the tokens that it may have
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # the sampler's; NaN in a tool's result
    text: str = ""  # of the last turn
    earlier: list[Message] = field(default_factory=list)  # the calls and results before that
    cut_short: bool = False
    # The total, each function's, and what those logged.
    rewards: dict[str, object] = field(default_factory=dict)

    @property
    def is_sampled(self) -> np.ndarray:
        return ~np.isnan(self.log_probs)


def load_prompts(setup: Setup, most: int, tools: templates.Tools = ()) -> dict[str, list[Prompt]]:
    """--data as prompts, by split. It gives `setup` its data, in rows with room for replies of `most` tokens."""
    args = cast(DataArguments, setup.args)
    decoding.check_causal(setup.config, f"--model {args.model}")
    limit = configs.sequence_limit(
        setup.config, args.max_seq_length or sampling.context_length(setup.config)
    )
    setup.data, prompts = sources.open_prompts(
        args, setup.tokenizer, limit - 1, tools, start=args.run_start
    )
    evaluation.check_splits(setup.args, setup.data)
    lengths = [len(prompt.input_ids) + most for split in prompts.values() for prompt in split]
    if tight := sum(length > limit for length in lengths):
        room = f"less room than --max_completion_length {most}"
        console.notice(f"the limit of {limit:,} tokens leaves {tight:,} of the prompts {room}.")
    setup.data.max_seq_length = min(limit, max(lengths))
    return prompts


def replies(
    run: Run,
    prompts: list[list[int]],
    most: list[int],
    seeds: Sequence[Sequence[int]],
    options: sampling.Options,
) -> list[sampling.Reply]:
    """From the model that is being trained, as far as a row has room. Each process writes a share, and gets all."""
    mine = np.array_split(range(len(prompts)), run.world.size)[run.world.rank]
    rooms = [min(most[i], run.data.max_seq_length - len(prompts[i])) for i in mine]
    ends = run.net.model.generation_config.eos_token_id or []
    options = replace(options, ends=ends, compile=run.args.compile, attention=run.args.attention)
    # A forward pass with no backward may have left some weights gathered.
    distributed.reshard(run.net)
    with evaluation.evaluating(run.net), run.world.autocast():
        own = sampling.sample(
            run.net.model, [prompts[i] for i in mine], rooms, [seeds[i] for i in mine], options
        )
    return [reply for share in run.world.gather(own) for reply in share]


class Task:
    """What the flags ask the model to learn. It gives `setup` its data. All ranks call each method."""

    file: TextIO | None = None  # the first process opens it, once the run has resumed

    def __init__(self, args: _Flags, setup: Setup) -> None:
        self.args, self.idle, self.tools = args, 0, rewarding.Tools(args.functions["tool_funcs"])
        self.prompts = load_prompts(setup, args.max_completion_length, self.tools.schemas)
        self.tokenizer = setup.data.tokenizer
        self.rewards = rewarding.Rewards(
            args.functions["reward_funcs"], args.reward_weights, self.tokenizer
        )
        self.rewards.check([prompt for split in self.prompts.values() for prompt in split])

    def sample(self, run: Run, prompts: list[Prompt], count: int, number: int) -> list[Completion]:
        """`count` completions of each prompt, side by side. Their draws depend on `number`, and not on the ranks."""
        most = [
            min(self.args.max_completion_length, run.data.max_seq_length - len(x.input_ids))
            for x in prompts
        ]
        every = [
            Completion(*each) for each in zip(prompts, most, strict=True) for _ in range(count)
        ]
        going, turn, ends = (
            dict(enumerate(every)),
            0,
            run.net.model.generation_config.eos_token_id or [],
        )
        while going:
            asked = [x.prompt.input_ids + x.ids for x in going.values()]
            rooms = [x.most - len(x.ids) for x in going.values()]
            seeds = [(run.args.seed, number, place, turn) for place in going]
            written = replies(
                run, asked, rooms, seeds, sampling.Options(temperature=self.args.temperature)
            )
            for x, before, reply in zip(going.values(), asked, written, strict=True):
                x.text = decoding.decode(self.tokenizer, before, reply.ids, ends)
                x.ids, x.log_probs = x.ids + reply.ids, x.log_probs + reply.log_probs
                x.cut_short = reply.finish_reason == "length"
            may_call = self.tools.funcs and turn != self.args.max_tool_calling_iterations
            going, turn = (
                {i: x for i, x in going.items() if may_call and self._answer_calls(run, x)},
                turn + 1,
            )
        return every

    def _answer_calls(self, run: Run, completion: Completion) -> bool:
        """Run the tools that its last turn calls, and append their results. Returns whether it goes on."""
        template = templates.own_template(self.tokenizer)
        if completion.cut_short or not (
            calls := metrics.tool_calls(template.split_reply(completion.text)[1])
        ):
            return False
        called: list[Message] = [
            {"id": f"call{n:05}", "type": "function", "function": x} for n, x in enumerate(calls)
        ]
        results: list[Message] = [
            {
                "role": "tool",
                "tool_call_id": call["id"],
                "name": call["function"]["name"],
                "content": text,
            }
            for call, text in zip(
                called,
                run.world.on_rank_zero(lambda: [self.tools(**x) for x in calls]),
                strict=True,
            )
        ]
        try:
            ids = template.after_calls(called, results, completion.prompt.tools)
        except BadRecord as bad:
            notice_once(
                f"a completion ends at its tool calls, since their results can't be shown: {bad}."
            )
            return False
        completion.cut_short = len(completion.ids + ids) >= completion.most
        if not completion.cut_short:
            completion.ids += ids
            completion.log_probs += [np.nan] * len(ids)
            completion.earlier += [
                {"role": "assistant", "content": completion.text, "tool_calls": called},
                *results,
            ]
        return not completion.cut_short

    def reward(
        self, run: Run, completions: list[Completion], count: int
    ) -> tuple[Tensor, dict[str, float]]:
        """The rewards (prompts, count), with NaN where no function applied; and the scores to log."""
        columns = ((x.prompt, x.text, x.ids, x.earlier) for x in completions)
        prompts, texts, ids, earlier = zip(*columns, strict=True)
        try:
            found = run.world.on_rank_zero(
                lambda: self.rewards(prompts, texts, ids, run.step, run.steps, earlier)
            )
        except console.UserError:
            run.save()  # so that the same command carries on, once the function is mended
            raise
        named = {"reward": found.total} | {
            f"rewards/{name}": values for name, values in found.by_function.items()
        }
        for name, values in (
            named | {f"extra/{name}": values for name, values in found.columns.items()}
        ).items():
            for completion, value in zip(completions, values, strict=False):
                completion.rewards[name] = value
        each = {
            name: torch.from_numpy(np.array(values, dtype=float)) for name, values in named.items()
        }
        rewards = each["reward"].view(-1, count)
        each |= {
            "completions/mean_length": torch.tensor([x.is_sampled.sum() for x in completions]),
            "completions/clipped_ratio": torch.tensor([x.cut_short for x in completions]),
            # Estimated from the draws.
            "entropy": -torch.tensor([value for x in completions for value in x.log_probs]),
            "frac_reward_zero_std": rewards.nan_to_num(-np.inf).amax(1)
            <= rewards.nan_to_num(np.inf).amin(1),
        }
        if self.tools.funcs:
            each["tools/call_frequency"] = torch.tensor(
                [sum(m["role"] == "tool" for m in turns) for turns in earlier]
            )
        return rewards, {
            key: float(torch.as_tensor(x).double().nanmean())
            for key, x in (found.logged | each).items()
        }

    def score(self, run: Run, split: str) -> dict[str, float]:
        """On a whole split, with the same draws each time."""
        count = self.args.num_generations_eval or self.args.num_generations
        _, scores = self.reward(run, self.sample(run, self.prompts[split], count, 0), count)
        return {f"eval_{name}": value for name, value in scores.items()}

    def log(self, run: Run, completions: list[Completion], advantages: list[float]) -> None:
        """Write one group of a logged step, with unequal rewards if any has them. Say if none has for a while."""
        count = self.args.num_generations
        start = next((n for n, advantage in enumerate(advantages) if advantage), 0) // count * count
        for n in (
            range(start, start + count)
            if self.file and run.due(run.step, run.args.logging_steps)
            else ()
        ):
            x = completions[n]
            record = {
                "step": run.step,
                "prompt": x.prompt.text,
                "completion": x.text,
                "advantage": advantages[n],
            }
            record |= (
                x.rewards
                | {"cut_short": x.cut_short}
                | ({"earlier": x.earlier} if x.earlier else {})
            )
            print(json.dumps(record, default=str), file=self.file, flush=True)
        self.idle = 0 if any(advantages) else self.idle + 1
        if self.idle == _PATIENCE:
            seen = sorted({f"{x.rewards['reward']}" for x in completions})
            why = "The prompts may be too easy or too hard, or the reward too coarse. A higher --temperature may help."
            why = (
                "All are cut short: raise --max_completion_length."
                if all(x.cut_short for x in completions)
                else why
            )
            console.notice(
                f"the run is learning nothing: for {_PATIENCE} steps, each prompt's completions have had equal rewards "
                f"(now {', '.join(seen[:4])}). {why} Some are in {run.folder / FILE}."
            )
