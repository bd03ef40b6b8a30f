"""Reinforcement learning from a reward: GRPO and its kin, on the one model that is being trained.

Each step samples a group of completions of each prompt and rewards them. It then raises the
probability of those that beat their group, and lowers that of the others.

On a laptop or one GPU:
    python train_grpo.py --model M --data tasks.jsonl --reward_funcs final_number rewards.py:tidy \\
        --output_dir runs/rl

Episodes of several turns, with an environment that rewards them (or --tool_funcs, or --agent):
    python train_grpo.py --model M --data tasks.jsonl --environment_factory shop.py:Shop \\
        --output_dir runs/agent

Shard over eight GPUs:
    torchrun --nproc_per_node 8 train_grpo.py --model M --data tasks.jsonl \\
        --reward_funcs final_number --global_batch_size 64 --output_dir runs/big

The same command again resumes a run that was stopped.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, cast

from packtrain import cli, console
from packtrain.flags.episodes import EpisodeArguments, name_of
from packtrain.flags.training import TrainingArguments


@dataclass(kw_only=True)
class Args(EpisodeArguments, TrainingArguments):
    """What most runs set.

    The other flags are inherited from the classes in packtrain/flags/.
    """

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # prompts, with or without reference answers, in any form that generate.py reads
    data: list[str] = field(default_factory=list)
    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # the rewards: names of metrics, FILE.py:FUNCTION, MODULE:FUNCTION, or reward models as MODEL or
    # MODEL:LABEL
    reward_funcs: list[str | Callable] = field(default_factory=list)
    # a weight for each of --reward_funcs (default: 1)
    reward_weights: list[float] = field(default_factory=list)
    # prompts per step, over all processes (default: 8, or fewer if that makes under 40 steps)
    global_batch_size: int | None = None
    # completions that are sampled for each prompt
    num_generations: int = 8
    # completions for each held-out prompt (default: --num_generations)
    num_generations_eval: int | None = None
    # the most tokens in a completion, with any tool results and observations
    max_completion_length: int = 512
    # the most tokens in a prompt and its completion
    # (default: what they need, within the model's limit)
    max_seq_length: int | None = None
    # the temperature of sampling, and of the probabilities in the loss
    temperature: float = 1.0
    # the peak learning rate (default: 1e-6; 1e-5 with LoRA)
    learning_rate: float | None = None
    # train a LoRA adapter; false merges an adapter that is given as --model
    # (default: true if --model is an adapter)
    use_lora: bool | None = None
    # the policy loss; docs/grpo.md has the formulas
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo"] = "dapo"
    # divide the advantages by the rewards' standard deviation in each group, or in the batch
    scale_rewards: Literal["group", "batch", "none"] = "group"
    # the weight of the KL divergence from the model as it starts
    beta: float = 0.0
    # optimizer updates in a step, all on the same completions
    num_iterations: int = 1
    # the ratio of new to old probability is clipped below at 1 - epsilon
    epsilon: float = 0.2
    # the ratio is clipped above at 1 + this, or with cispo at this itself
    # (default: --epsilon; 5 with cispo)
    epsilon_high: float | None = None
    # one probability ratio for each token, or one for each completion, as in GSPO
    importance_sampling_level: Literal["token", "sequence"] = "token"
    # leave completions that were cut short out of the loss
    mask_truncated_completions: bool = False
    # give reward to keep the checkpoint that validates best, and end with it
    metric_for_best_model: str | None = None
    # in training, compute a prompt once for all its completions
    share_prefixes: bool = True

    script = "train_grpo.py"  # a copy that keeps this line resumes this script's runs
    lower_is_better = ()
    higher_is_better = ("reward",)

    def __post_init__(self) -> None:
        if self.learning_rate is None:
            self.learning_rate = 1e-5 if self.trains_adapter else 1e-6
        # Python may give functions. Flags are saved as JSON, so they keep only the names.
        self.reward_functions = cast(list[str | Callable], console.listed(self.reward_funcs))
        self.reward_funcs = [name_of(function) for function in self.reward_functions]
        super().__post_init__()

        self.at_least(2, "num_generations")
        self.at_least(1, "num_generations_eval", "num_iterations")
        self.at_least(0, "beta", "epsilon", "epsilon_high")
        if not (self.reward_funcs or self.environment_class or self.agent_function):
            raise cli.UserError(
                "Give --reward_funcs: metrics such as final_number, FILE.py:FUNCTION, or a reward "
                "model."
            )
        if self.temperature <= 0:
            raise cli.UserError(
                "--temperature must be above 0, or a prompt's completions would all be the same."
            )
        if self.metrics:
            raise cli.UserError(
                "To log a metric, add it to --reward_funcs with a weight of 0, in place of "
                "--metrics."
            )
        if self.lora_dropout:
            raise cli.UserError(
                "--lora_dropout does nothing: the loss needs the probabilities of the draws."
            )
        if self.max_target_length:
            raise cli.UserError("Use --max_completion_length in place of --max_target_length.")
        if self.environment_factory and not (self.data or self.max_steps or self.eval_only):
            raise cli.UserError("Give --data, or --max_steps if the environment needs no records.")

    @property
    def rows_per_step(self) -> int:
        """For the memory plan: a step trains on all its completions, each up to a row long."""
        return self.batch_size * self.num_generations

    @property
    def scores_calls(self) -> bool:
        return super().scores_calls or "tool_call" in self.reward_funcs


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import functools
import time

import numpy as np
import torch
from torch import Tensor

from packtrain import batches, evaluation, optimization, planning
from packtrain.data.rows import Row, join
from packtrain.inference.playing.episode_results import Result
from packtrain.methods import completion_log, policy, reward_setup, rollouts
from packtrain.methods.policy import Policy
from packtrain.parallel import fsdp

Run = planning.Run[Args, Policy]
Step = batches.Step[batches.Batch]

# A token has three log-probabilities beside its present one. They are kept in batch.per_target:
#   sampled    the sampler's, when it drew the token
#   old        the trainer's, before the step's first update
#   reference  the trainer's with the weights that the run started from; only with --beta
#
# A completion is a whole episode. It is one example, or if its history forked, one for each branch.
# All of them have the episode's place as their example_ids, and its numbers in batch.columns:
#   advantage  how much better than its group it did
#   weight     what the loss of each of its tokens is multiplied by
#   length     how many tokens it sampled

# A smaller gap between two log-probabilities of a token is only the order of float32's additions.
NOISE = 2e-3


def advantages(rewards: Tensor, args: Args) -> Tensor:
    """Each reward minus its group's mean, (prompts, generations). A NaN is left out, and gets 0."""
    # Subtract the group's maximum first, so that equal rewards give 0 and not a rounding error.
    shifted = rewards - rewards.nan_to_num(-torch.inf).amax(dim=1, keepdim=True)
    centered = shifted - shifted.nanmean(dim=1, keepdim=True)
    if args.scale_rewards == "none":
        return centered.nan_to_num()

    deviations = centered
    if args.scale_rewards == "batch":
        deviations = (rewards - rewards.nanmean()).view(1, -1)
    count = deviations.isfinite().sum(dim=1, keepdim=True)
    std = (deviations.square().nansum(dim=1, keepdim=True) / (count - 1)).sqrt()
    return (centered / (std + 1e-4)).nan_to_num()


def policy_loss(log_probs: Tensor, batch: batches.Batch, args: Args) -> Tensor:
    """Each sampled token's loss (N,), from its present log-probability (N,)."""
    advantage = batch.columns["advantage"][batch.examples]
    old = batch.per_target["old"]
    token_log_ratio = log_probs - old

    log_ratio = token_log_ratio
    if args.importance_sampling_level == "sequence":
        # The ratio has the value of the completion's mean, and the gradient of the token's own.
        own_sums = batch.sum_by_example(token_log_ratio.detach())
        means = (own_sums + batch.columns.get("other_branches", 0)) / batch.columns["length"]
        log_ratio = means[batch.examples] + (token_log_ratio - token_log_ratio.detach())
    ratio = log_ratio.exp()

    if args.loss_type == "cispo":  # clips the weight, and so keeps every token's gradient
        weight = ratio.detach().clamp(max=args.epsilon_high or 5.0)
        loss = -weight * advantage * log_probs
    else:  # PPO's clipped objective
        epsilon_high = args.epsilon if args.epsilon_high is None else args.epsilon_high
        clipped = ratio.clamp(1 - args.epsilon, 1 + epsilon_high)
        loss = -torch.minimum(ratio * advantage, clipped * advantage)

    # The sampler rounds differently from the trainer. Truncated importance sampling corrects that.
    # Noise is left out: it depends on the sampler's batch, so no run would resume to the same bits.
    gap = old - batch.per_target["sampled"]
    loss = loss * torch.where(gap.abs() > NOISE, gap.exp().clamp(max=2), 1)
    if args.beta:
        kl = divergence(log_probs, batch.per_target["reference"])
        loss = loss + args.beta * kl * token_log_ratio.exp()  # the ratio unbiases its gradient
    return loss


def divergence(log_probs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of the KL divergence at each token, which is never negative."""
    log_ratio = reference - log_probs
    return log_ratio.exp() - log_ratio - 1


def token_weights(lengths: list[int], args: Args) -> list[float]:
    """For each completion of a step, what the loss of each of its tokens is multiplied by."""
    count = len(lengths)
    if args.loss_type == "grpo":  # a mean over each completion, and then over the completions
        return [1 / (count * max(length, 1)) for length in lengths]
    if args.loss_type == "dr_grpo":  # as if every completion had the greatest length
        return [1 / (count * args.max_completion_length)] * count
    return [1 / max(sum(lengths), 1)] * count  # a mean over all the step's tokens


def to_rows(episodes: list[Result], advantage: list[float], args: Args, ranks: int) -> list[Row]:
    """Lay the episodes that have a gradient into a row for each rank."""
    lengths = []  # the tokens that are trained on
    for episode in episodes:
        is_masked = episode.is_lost or (args.mask_truncated_completions and episode.cut_short)
        lengths.append(0 if is_masked else episode.sampled_tokens)
    weights = token_weights(lengths, args)  # those that are left out below still count here

    trees = []  # an episode's branches stay together, so that what they share is computed once
    for place, episode in enumerate(episodes):
        has_gradient = advantage[place] != 0 or args.beta
        if not (lengths[place] and has_gradient):
            continue
        numbers = {
            "example_ids": place,
            "advantage": advantage[place],
            "weight": weights[place],
            "length": lengths[place],
        }
        trees.append(join([rollouts.as_example(branch, **numbers) for branch in episode.branches]))
    if not trees:  # the optimizer still takes its step, on a gradient of 0
        numbers = {"advantage": 0, "weight": 0, "length": 0}
        trees = [batches.example([0, 0], [-100, -100], sampled=[0, 0], **numbers)]

    # A row here only says which examples go to one rank. The batcher cuts it to fit the memory.
    largest = max(len(tree["input_ids"]) for tree in trees)
    return batches.pack(trees, batches.count_tokens(trees) // ranks + largest)


def worst_rows(length: int, vocab_size: int, count: int) -> list[Row]:
    """Make the longest completions of one short prompt, for the trials that fit the memory."""
    tokens = np.random.RandomState(0).randint(vocab_size, size=(count, length))
    prompt_length = min(16, length // 2)
    tokens[:, :prompt_length] = tokens[0, :prompt_length]
    numbers = {"advantage": 1, "weight": 1 / tokens.size, "length": length - 1}
    return [
        batches.example(ids, [-100, *ids[1:]], sampled=[-50.0] * length, **numbers)
        for ids in tokens.tolist()
    ]


def forward_backward(run: Run, step: Step, step_number: int) -> Tensor:
    """Leave the gradient of one update on the weights. Returns this process's part of the loss."""
    args, net, world = run.args, run.net, run.world

    def token_log_probs(batch: batches.Batch) -> Tensor:
        with world.autocast():
            return net.call(lambda: net.token_log_probs(batch, args.temperature))

    optimization.clear_gradients(net, world)
    has_reference = "reference" in step.batches[-1].per_target  # from the step's first update
    if args.beta and not has_reference:
        with net.as_reference(world.device):
            for batch in step.batches:
                batch.per_target["reference"] = token_log_probs(batch)
    if args.importance_sampling_level == "sequence":
        policy.sum_other_branches(run, step, token_log_probs)

    loss = torch.zeros((), device=world.device)
    for batch in step.batches:  # gradient accumulation
        is_first_update = "old" not in batch.per_target
        if is_first_update:  # later, the weights are those of no complete step, and can't be saved
            run.stop_if_asked()
        fsdp.sync_gradients(net, last=batch is step.batches[-1])
        log_probs = token_log_probs(batch)
        if is_first_update:
            batch.per_target["old"] = log_probs.detach()
        weights = batch.columns["weight"][batch.examples]
        part = (policy_loss(log_probs, batch, args) * weights).sum()
        (part * run.loss_scale.value).backward()  # the scale is 1, except in fp16
        loss += part.detach()
    return loss


def drift(run: Run, step: Step) -> dict[str, float]:
    """How far the model was from the sampler and the reference, as means over the targets."""
    if not step.targets:
        return {}

    def joined(name: str) -> Tensor:
        return torch.cat([batch.per_target[name] for batch in step.batches])

    gaps = {"sampler_mismatch": (joined("old") - joined("sampled")).abs()}
    if run.args.beta:
        gaps["kl"] = divergence(joined("old"), joined("reference"))
    return {name: float(run.world.sum(gap.sum())) / step.targets for name, gap in gaps.items()}


def train(args: Args, run: Run, batcher: batches.Batcher, task: rollouts.Task) -> None:
    net, world = run.net, run.world
    optimizer = optimization.build_optimizer(net, args)
    schedule = optimization.schedule(args, run.steps)
    if args.beta:
        net.remember_start()  # before a checkpoint replaces the weights
    run.resume(optimizer)
    log = completion_log.CompletionLog(run)

    for step_number in run.step_numbers():
        run.stop_if_asked()
        with run.timing(step_number):
            # Play a group of episodes of each prompt, and reward them.
            started = time.perf_counter()
            optimization.clear_gradients(net, world)  # this makes room for the sampler's cache
            prompts = batches.rows_of_step(
                task.prompts["train"], step_number, run.batch_size, args.seed
            )
            played = task.play(run, prompts, args.num_generations, step_number)
            sampling_seconds = time.perf_counter() - started

            # Learn from them, in one or more updates.
            advantage = advantages(played.rewards, args).flatten().tolist()
            step = batcher(to_rows(played.episodes, advantage, args, world.dp_size))
            for _ in range(args.num_iterations):
                loss = run.retry_on_out_of_memory(forward_backward, step, step_number)
                step.freeze()  # its micro-batches now hold the old log-probabilities
                grad_norm = optimization.clip_gradients(
                    net, world, args.max_grad_norm, run.loss_scale.value, optimizer
                )
                optimization.set_learning_rate(optimizer, schedule(step_number))
                if run.loss_scale.accepts(grad_norm):  # all processes skip what is not finite
                    optimizer.step()

        scores = played.scores | (drift(run, step) if run.logs_step else {})
        scores["sampling_seconds"] = sampling_seconds
        scores["training_seconds"] = run.seconds - sampling_seconds
        run.log_step(loss, grad_norm, played.tokens, scores=scores)
        log.add_step(played, advantage)
        run.validate_and_save()


def main(args: Args) -> dict[str, float]:
    """Set the run up, train, and write the model. Returns the final metrics."""
    with (
        planning.open_run(args, log_files=[completion_log.FILE]) as setup,
        rollouts.open_player(setup) as player,
    ):
        rewards = reward_setup.open_rewards(
            setup, args.reward_functions, args.reward_weights, args.reward_timeout
        )
        task = rollouts.Task(player, rewards, args.temperature)

        def score(run: Run, batcher: batches.Batcher, split: str) -> dict[str, float]:
            group_size = args.num_generations_eval or args.num_generations
            played = task.play(run, task.prompts[split], group_size, step=0)  # the same draws
            if args.eval_only:
                completion_log.save_scored(run, split, played)
            return evaluation.as_eval_scores(played.scores)

        reference = f"beta {args.beta:g}" if args.beta else "with no reference"
        groups = f"{args.num_generations} completions of each of up to {setup.args.batch_size}"
        lines = {
            "loss": f"{args.loss_type}, {reference}",
            "rewards": ", ".join(task.reward_names),
            **player.lines,
            "a step": f"{groups} prompts",
            "batching": "gradient accumulation over the completions that have something to teach",
        }
        model = setup.load_model()
        # Pack, shard and compile the net, fit it to the memory, and print the summary.
        run, batcher = setup.prepare(
            Policy(model, rollouts.banned_ids(model, setup.data)),
            forward_backward,
            score=score,
            share_prefixes=args.share_prefixes,
            worst_rows=functools.partial(
                worst_rows, setup.data.max_seq_length, len(setup.tokenizer)
            ),
            lines=lines,
        )
        if run.trains:  # neither --dry_run nor --eval_only
            train(args, run, batcher, task)
        return run.finish()


if __name__ == "__main__":
    cli.run(main, Args)
