"""Reinforcement learning from a reward: GRPO and its kin, sampled from the one model that is being trained.

On a laptop or one GPU:
    python train_grpo.py --model M --data tasks.jsonl --reward_funcs final_number rewards.py:tidy --output_dir runs/rl

Shard over eight GPUs:
    torchrun --nproc_per_node 8 train_grpo.py --model M --data tasks.jsonl --reward_funcs final_number \\
        --global_batch_size 64 --output_dir runs/big

The same command again resumes a run that was stopped.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, cast

from packtrain import cli, console
from packtrain.flags.data import DataArguments
from packtrain.flags.run import TrainingArguments


@dataclass(kw_only=True)
class Args(TrainingArguments, DataArguments):
    """What most runs set.

    The other flags are inherited from arguments.py and data_arguments.py.
    """

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # prompts, with or without references: all that generate.py reads
    data: list[str] = field(default_factory=list)
    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # names of metrics, and FILE.py:FUNCTION
    reward_funcs: list[str | Callable] = field(default_factory=list)
    # one for each of them (default: 1)
    reward_weights: list[float] = field(default_factory=list)
    # prompts per step, over all processes
    global_batch_size: int = 8
    # completions of each prompt
    num_generations: int = 8
    # the same, of each held-out prompt (default: --num_generations)
    num_generations_eval: int | None = None
    # the most tokens in a completion, with any tool results
    max_completion_length: int = 512
    # the most in a prompt and its completion (default: the model's limit)
    max_seq_length: int | None = None
    # of the sampler, and of the probabilities in the loss
    temperature: float = 1.0
    # the peak (default: 1e-6; 1e-5 with LoRA)
    learning_rate: float | None = None
    # train a LoRA adapter; implied when --model is one, unless false: that merges it
    use_lora: bool | None = None
    # docs/grpo.md has the formulas
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = "dapo"
    # divide advantages by that standard deviation
    scale_rewards: Literal["group", "batch", "none"] = "group"
    # weighs the KL divergence from the model as it starts
    beta: float = 0.0
    # updates in a step, all on the same completions
    num_iterations: int = 1
    # the ratio of new to old probability is clipped at 1 - epsilon
    epsilon: float = 0.2
    # and at 1 + this (default: --epsilon); with cispo, at this itself (default: 5)
    epsilon_high: float | None = None
    # sequence: one ratio a completion, as in GSPO
    importance_sampling_level: Literal["token", "sequence"] = "token"
    # no loss on a completion that was cut short
    mask_truncated_completions: bool = False
    # Python files, whose functions the model may call
    tool_funcs: list[str | Callable] = field(default_factory=list)
    # rounds of calls in a completion (default: as many as fit)
    max_tool_calling_iterations: int | None = None
    # reward: keep the checkpoint that validates best, and end with it
    metric_for_best_model: str | None = None
    # in training, compute a prompt once for all its completions
    share_prefixes: bool = True

    script = "train_grpo.py"  # a copy that keeps this line resumes this script's runs
    main_score = "reward"

    def __post_init__(self) -> None:
        if self.learning_rate is None:
            self.learning_rate = 1e-5 if self.trains_adapter else 1e-6
        # Python may give functions, and flags are saved as JSON
        self.functions: dict[str, list[str | Callable]] = {}
        for flag in ("reward_funcs", "tool_funcs"):
            given = self.functions[flag] = cast(
                list[str | Callable], console.listed(getattr(self, flag))
            )
            setattr(
                self,
                flag,
                [
                    getattr(x, "__name__", type(x).__name__) if callable(x) else str(x)
                    for x in given
                ],
            )
        super().__post_init__()
        self.at_least(2, "num_generations")
        self.at_least(1, "num_generations_eval", "max_completion_length", "num_iterations")
        self.at_least(0, "beta", "epsilon", "epsilon_high", "max_tool_calling_iterations")
        console.refuse(
            (
                not self.reward_funcs,
                "Give --reward_funcs: metrics such as final_number, or FILE.py:FUNCTION.",
            ),
            (
                self.temperature <= 0,
                "--temperature must be above 0, or a prompt's completions would all be the same.",
            ),
            (
                self.metrics,
                "To log a metric, add it to --reward_funcs with a weight of 0, in place of --metrics.",
            ),
            (
                self.lora_dropout,
                "--lora_dropout does nothing: the loss needs the probabilities of the draws.",
            ),
            (
                self.max_target_length,
                "Use --max_completion_length in place of --max_target_length.",
            ),
            (
                self.max_tool_calling_iterations and not self.tool_funcs,
                "Tool calling needs --tool_funcs.",
            ),
        )

    @property
    def rows_per_step(self) -> int:
        return self.global_batch_size * self.num_generations


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import contextlib
import functools
import time

import numpy as np
import torch
from torch import Tensor

from packtrain import distributed
from packtrain.data import batches
from packtrain.data.batches import Batch
from packtrain.data.rows import Row
from packtrain.methods import rollouts
from packtrain.methods.rollouts import Completion
from packtrain.model import losses
from packtrain.parallel import fsdp
from packtrain.training import costs, optimization, planning, reporting, run_folder, runs
from packtrain.training.optimization import build_optimizer


def advantages(rewards: Tensor, args: Args) -> Tensor:
    """How much better each completion is than its group, (prompts, generations). A reward of NaN counts for nothing."""
    # Equal ones then have a mean of exactly 0.
    shifted = rewards - rewards.nan_to_num(-torch.inf).amax(1, keepdim=True)
    centred = shifted - shifted.nanmean(1, keepdim=True)
    pool = (rewards - rewards.nanmean()).view(1, -1) if args.scale_rewards == "batch" else centred
    spread = (
        pool.square().nansum(1, keepdim=True) / (pool.isfinite().sum(1, keepdim=True) - 1)
    ).sqrt()
    return (centred if args.scale_rewards == "none" else centred / (spread + 1e-4)).nan_to_num()


def policy_loss(log_probs: Tensor, batch: Batch, args: Args) -> Tensor:
    """Each sampled token's loss (N,), from its log-probability now."""
    advantage, old = batch.columns["advantage"][batch.examples], batch.per_target["old"]
    log_ratio = change = log_probs - old
    # The completion's mean, with the token's own gradient.
    if args.importance_sampling_level == "sequence":
        means = batch.sum_by_example(change.detach()) / batch.sum_by_example(torch.ones_like(old))
        log_ratio = means[batch.examples] + (change - change.detach())
    ratio = log_ratio.exp()
    if args.loss_type == "cispo":
        loss = -ratio.detach().clamp(max=args.epsilon_high or 5.0) * advantage * log_probs
    else:
        clipped = ratio.clamp(
            1 - args.epsilon, 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)
        )
        loss = -torch.minimum(ratio * advantage, clipped * advantage)
    # The sampler rounds differently.
    loss = loss * (old - batch.per_target["sampled"]).exp().clamp(max=2)
    if args.beta:
        loss = (
            loss + args.beta * divergence(log_probs, batch.per_target["reference"]) * change.exp()
        )
    return loss


def divergence(log_probs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of the KL divergence at each token, which is never negative."""
    return (reference - log_probs).exp() - (reference - log_probs) - 1


def to_rows(
    completions: list[Completion], advantage: list[float], args: Args, ranks: int
) -> list[Row]:
    """A row for each process, of the completions that have a gradient. The others still count in the divisor."""
    counts = [
        0 if args.mask_truncated_completions and x.cut_short else sum(x.is_sampled)
        for x in completions
    ]
    examples = []
    for completion, count, its_advantage in zip(completions, counts, advantage, strict=True):
        if count and (its_advantage or args.beta):
            each = {"grpo": count, "dr_grpo": args.max_completion_length}.get(args.loss_type)
            weight = 1 / (len(completions) * each if each else sum(counts))
            ids = completion.prompt.input_ids + completion.ids
            sampled = [np.nan] * len(completion.prompt.input_ids) + completion.log_probs
            labels = np.where(np.isnan(sampled), -100, ids).tolist()
            examples.append(
                batches.example(
                    ids, labels, sampled=sampled, advantage=its_advantage, weight=weight
                )
            )
    # With nothing to learn from, the optimizer still takes its step, on a gradient of 0.
    examples = examples or [
        batches.example([0, 0], [-100, -100], sampled=[0, 0], advantage=0, weight=0)
    ]
    lengths = [len(example["input_ids"]) for example in examples]
    return batches.pack(examples, sum(lengths) // ranks + max(lengths))


def worst_rows(length: int, vocabulary: int, count: int) -> list[Row]:
    """To fit the memory: the longest completions, of one short prompt."""
    ids = np.random.RandomState(0).randint(vocabulary, size=(count, length))
    ids[:, : min(16, length // 2)] = ids[0, : min(16, length // 2)]
    example = functools.partial(
        batches.example, sampled=[-50.0] * length, advantage=1, weight=1 / ids.size
    )
    return [example(row, [-100, *row[1:]]) for row in ids.tolist()]


class Policy(losses.WithoutDropout):
    """The model. Its reference is itself, with the weights that it started with."""

    # Each trained weight, and in host memory its first value.
    start: tuple[tuple[Tensor, Tensor], ...] = ()

    def remember_start(self) -> None:
        trained = [weight for weight in self.weights.values() if weight.requires_grad]
        parts = [distributed.local(weight).detach() for weight in trained]
        # Pinned, a copy goes back to a GPU without holding up the host. It may take twice its size.
        has_room = 2 * sum(part.nbytes for part in parts) < costs.free_host_memory()
        copies = [
            torch.empty(part.shape, pin_memory=part.is_cuda and has_room).copy_(part)
            for part in parts
        ]
        self.start = tuple(zip(trained, copies, strict=True))

    @contextlib.contextmanager
    def as_reference(self, device: torch.device) -> Iterator[None]:
        """Without gradients. The current weights wait beside it meanwhile, in the room that those will take."""
        with torch.no_grad():
            current = [distributed.local(weight).clone() for weight, _ in self.start]
            try:
                self._set_weights([first for _, first in self.start], device)
                yield
            finally:
                self._set_weights(current, device)

    def _set_weights(self, values: list[Tensor], device: torch.device) -> None:
        distributed.reshard(self)
        parts = [distributed.local(weight) for weight, _ in self.start]
        # With --cpu_offload, the GPU may still be fetching them.
        if parts[0].device.type != device.type:
            torch.accelerator.synchronize()
        for part, value in zip(parts, values, strict=True):
            part.copy_(value, non_blocking=True)


def forward_backward(run: runs.Run, step: batches.Step[Batch], number: int) -> Tensor:
    """Leave the gradient of one update on the weights. Returns this process's part of the loss."""
    args, net, world = cast(Args, run.args), cast(Policy, run.net), run.world

    def log_probs(batch: Batch) -> Tensor:
        with world.autocast():
            return net.call(lambda: net.token_log_probs(batch, args.temperature))

    optimization.clear_gradients(net, world)
    if args.beta and "reference" not in step.batches[-1].per_target:
        with net.as_reference(world.device):
            for batch in step.batches:
                batch.per_target["reference"] = log_probs(batch)

    loss = torch.zeros((), device=world.device)
    for batch in step.batches:  # gradient accumulation
        # After a step's first update, the weights are no checkpoint's.
        if "old" not in batch.per_target:
            run.stop_if_asked()
        fsdp.sync_gradients(net, last=batch is step.batches[-1])
        now = log_probs(batch)
        batch.per_target.setdefault("old", now.detach())
        part = (policy_loss(now, batch, args) * batch.columns["weight"][batch.examples]).sum()
        (part * run.loss_scale.value).backward()  # the scale is 1, except in fp16
        loss += part.detach()
    return loss


def drift(step: batches.Step[Batch], world: distributed.World) -> dict[str, float]:
    """How far the model was from the sampler and from the reference, as means over the tokens that were trained on."""
    each = {
        name: torch.cat([x.per_target[name] for x in step.batches])
        for name in step.batches[0].per_target
    }
    gaps = {"sampler_mismatch": (each["old"] - each["sampled"]).abs()}
    gaps |= {"kl": divergence(each["old"], each["reference"])} if "reference" in each else {}
    return {
        name: float(world.sum(gap.sum())) / step.targets
        for name, gap in gaps.items()
        if step.targets
    }


def train(args: Args, run: runs.Run, batcher: batches.Batcher, task: rollouts.Task) -> None:
    net, world, prompts = cast(Policy, run.net), run.world, task.prompts["train"]
    optimizer = build_optimizer(net, args)
    schedule = optimization.schedule(args, run.steps)
    if args.beta:
        net.remember_start()
    world.on_rank_zero(lambda: run_folder.check_writable(args, [rollouts.FILE]))
    numbers = run.resume(optimizer, run.steps)
    if world.rank == 0:
        task.file = run.stack.enter_context(
            reporting.open_log(run.folder / rollouts.FILE, run.step)
        )
    if args.eval_on_start and run.step == 0:
        run.report("validation", task.score(run, "validation"))

    for number in numbers:
        run.stop_if_asked()
        with run.timing(number):
            started = time.perf_counter()
            optimization.clear_gradients(net, world)  # room for the sampler's cache
            chosen = [
                prompts[i]
                for i in batches.step_rows(len(prompts), number, args.global_batch_size, args.seed)
            ]
            completions = task.sample(run, chosen, args.num_generations, number)
            rewards, scores = task.reward(run, completions, args.num_generations)
            sampling_seconds = time.perf_counter() - started

            advantage = advantages(rewards, args).flatten().tolist()
            step = batcher(to_rows(completions, advantage, args, world.dp_size))
            for _ in range(args.num_iterations):
                loss = planning.shrinking_on_out_of_memory(
                    forward_backward, run, step, number, batcher
                )
                step.recut = None  # from here on, its micro-batches hold the old log-probabilities
                grad_norm = optimization.clip_gradients(
                    net, world, args.max_grad_norm, run.loss_scale.value, optimizer
                )
                optimization.set_learning_rate(optimizer, schedule(number))
                # All processes skip an update that is not finite.
                if run.loss_scale.accepts(grad_norm):
                    optimizer.step()

        if run.logs_step:
            scores |= drift(step, world)
        scores |= {
            "sampling_seconds": sampling_seconds,
            "training_seconds": run.seconds - sampling_seconds,
        }
        run.log_step(
            loss,
            grad_norm,
            sum(len(x.prompt.input_ids) + len(x.ids) for x in completions),
            scores=scores,
        )
        task.log(run, completions, advantage)
        if "validation" in run.data.splits and run.due(number, args.eval_steps):
            run.report("validation", task.score(run, "validation"))
        run.save_if_due()
        if run.stops_early:
            break


def main(args: Args) -> dict[str, float]:
    """Returns the final metrics."""
    with planning.open_run(args) as setup:
        task = rollouts.Task(args, setup)  # the prompts, the rewards and the tools
        run, batcher = setup.prepare(  # pack, shard, compile, fit the memory, print the plan
            Policy(setup.load_model()),
            forward_backward,
            worst_rows=functools.partial(
                worst_rows, setup.data.max_seq_length, len(setup.tokenizer)
            ),
            loss=f"{args.loss_type}, "
            + (f"beta {args.beta:g}" if args.beta else "with no reference"),
            rewards=", ".join(task.rewards.funcs),
            batching="gradient accumulation over the completions that have something to teach",
            a_step=f"{args.num_generations} completions of each of up to {args.global_batch_size} prompts",
        )
        if args.dry_run:
            return {}
        if args.eval_only:
            return run.score_only(functools.partial(task.score, run))
        train(args, run, batcher, task)
        return run.test_and_export(functools.partial(task.score, run))


if __name__ == "__main__":
    cli.run(main, Args)
