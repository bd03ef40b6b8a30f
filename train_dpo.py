"""Tune a causal language model on preferences, with each prompt computed once for both replies.

DPO, on a laptop or one GPU:
    python train_dpo.py --model runs/chat --data pairs.jsonl --split 95,5 --output_dir runs/dpo

KTO, whose records may each have one reply and a label:
    python train_dpo.py --model runs/chat --data labelled.jsonl --loss_type kto --use_lora \\
        --output_dir runs/kto

Shard over eight GPUs:
    torchrun --nproc_per_node 8 train_dpo.py --model M --data pairs.jsonl \\
        --global_batch_size 32 --output_dir runs/big

The same command again resumes a run that was stopped.
"""

from dataclasses import dataclass, field
from typing import Literal

from packtrain import cli
from packtrain.flags.data import Schema
from packtrain.flags.specs import ParallelDims
from packtrain.flags.training import TrainingArguments


@dataclass(kw_only=True)
class Args(TrainingArguments):
    """What most runs set.

    The other flags are inherited from the classes in packtrain/flags/.
    """

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # chosen and rejected replies: files, folders, globs or Hub data sets
    data: list[str] = field(default_factory=list)
    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # the preference loss; sigmoid is DPO
    loss_type: Literal["sigmoid", "ipo", "simpo", "orpo", "kto"] = "sigmoid"
    # scales the implicit rewards; SimPO's authors use 2 to 2.5
    beta: float = 0.1
    # add this much of the chosen replies' cross-entropy to the loss; orpo has 1 already
    sft_weight: float = 0.0
    # simpo: the target margin between the two rewards
    simpo_gamma: float = 0.5
    # the reference model; simpo and orpo have none (default: --model, as it starts)
    ref_model: str | None = None
    # train, validation and test proportions, such as 98,1,1
    split: str | None = None
    # tokens in a row, which holds both sides of a pair (default: 2,048, or more for a longer pair)
    max_seq_length: int | None = None
    # packed rows per step, over all processes (default: 8, or fewer if that makes under 40 steps)
    global_batch_size: int | None = None
    # passes over the data (default: 1)
    num_train_epochs: float | None = None
    # optimizer steps, in place of --num_train_epochs
    max_steps: int | None = None
    # the peak learning rate (default: 1e-6; 1e-5 with LoRA)
    learning_rate: float | None = None
    # train a LoRA adapter; false merges an adapter that is given as --model
    # (default: true if --model is an adapter)
    use_lora: bool | None = None
    # steps between validations; below 1, a share of the run (default: only at the end)
    eval_steps: float | None = None
    # print the start-up summary, an example and a memory estimate, and train nothing
    dry_run: bool = False
    # compute a prompt once, for all of a micro-batch's examples that start with it
    share_prefixes: bool = True
    # sigmoid, simpo: the chance that a pair is mislabelled
    label_smoothing: float = 0.0
    # kto: the weight of each chosen reply's loss
    desirable_weight: float = 1.0
    # kto: the weight of each rejected reply's loss
    undesirable_weight: float = 1.0
    # split each row's tokens over this many processes
    context_parallel: int = 1

    script = "train_dpo.py"  # a copy that keeps this line resumes this script's runs

    def __post_init__(self) -> None:
        if self.learning_rate is None:
            self.learning_rate = 1e-5 if self.trains_adapter else 1e-6
        super().__post_init__()
        self.at_least(1, "context_parallel")
        self.at_least(0, "sft_weight", "desirable_weight", "undesirable_weight")
        if not 0 <= self.label_smoothing < 0.5:
            raise cli.UserError("--label_smoothing must be at least 0 and below 0.5.")
        if self.beta <= 0:
            raise cli.UserError("--beta must be above 0.")

        unused = self.changed("metrics", "lora_dropout")
        if self.loss_type != "simpo":
            unused += self.changed("simpo_gamma")
        if self.loss_type not in ("sigmoid", "simpo"):
            unused += self.changed("label_smoothing")
        if self.loss_type != "kto":
            unused += self.changed("desirable_weight", "undesirable_weight")
        if not self.has_reference:
            unused += self.changed("ref_model")
        if unused:
            raise cli.UserError(
                f"{unused[0]} does nothing in train_dpo.py with --loss_type {self.loss_type}. "
                "Drop it."
            )
        if self.eval_only and self.has_reference and not self.ref_model:
            raise cli.UserError(
                "--eval_only needs --ref_model: measured against itself, a model's rewards are "
                "all 0."
            )

    @property
    def schema(self) -> Schema:
        """Only KTO can learn from a lone reply with a label."""
        return "ranked" if self.loss_type == "kto" else "pairs"

    @property
    def has_reference(self) -> bool:
        return self.loss_type not in ("simpo", "orpo")

    @property
    def nll_weight(self) -> float:
        """The weight of the chosen replies' plain loss."""
        return self.sft_weight + 1 if self.loss_type == "orpo" else self.sft_weight


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain import batches, evaluation, optimization, planning
from packtrain.data.rows import Row
from packtrain.methods import preference, reference_cache
from packtrain.methods.preference import PreferenceStep, Replies
from packtrain.parallel import fsdp

Run = planning.Run[Args, preference.LogProbs]


def reward(replies: Replies, args: Args) -> Tensor:
    """Each reply's implicit reward: its log-ratio to the reference, or its mean log-probability."""
    if args.has_reference:
        return args.beta * (replies.logps - replies.reference)
    return args.beta * replies.logps / replies.tokens


def preference_loss(chosen: Replies, rejected: Replies, kl: float, args: Args) -> Tensor:
    """One loss for each pair; for KTO, one for each reply. Only KTO uses `kl`."""
    chosen_reward = reward(chosen, args)
    rejected_reward = reward(rejected, args)

    if args.loss_type == "ipo":
        margin = chosen_reward / chosen.tokens - rejected_reward / rejected.tokens
        return ((margin - 0.5) / args.beta) ** 2
    if args.loss_type == "orpo":
        # The odds are p / (1 - p), where log p is the mean over the reply's tokens.
        log_p = (torch.stack([chosen_reward, rejected_reward]) / args.beta).clamp(max=-1e-12)
        chosen_log_odds, rejected_log_odds = log_p - torch.log(-torch.expm1(log_p))
        return -args.beta * F.logsigmoid(chosen_log_odds - rejected_log_odds)
    if args.loss_type == "kto":
        desirable = (args.beta * kl - chosen_reward).sigmoid()
        undesirable = (rejected_reward - args.beta * kl).sigmoid()
        return torch.cat([args.desirable_weight * desirable, args.undesirable_weight * undesirable])

    margin = chosen_reward - rejected_reward
    if args.loss_type == "simpo":
        margin = margin - args.simpo_gamma
    smoothing = args.label_smoothing
    return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)


def micro_batch_loss(run: Run, batch: batches.Batch, step: PreferenceStep, kl: float) -> Tensor:
    """This micro-batch's part of the step's loss. It also adds what is logged to step.means."""
    args, means = run.args, step.means
    with run.world.autocast():
        chosen, rejected = run.net.replies(batch)
    losses = preference_loss(chosen, rejected, kl, args)

    means.add("preference_loss", losses)
    means.add("nll_loss", chosen.nll, chosen.nll_tokens)
    for name, replies in (("chosen", chosen), ("rejected", rejected)):
        logps = replies.logps if args.has_reference else replies.logps / replies.tokens
        means.add(f"rewards/{name}", reward(replies, args))
        means.add(f"logps/{name}", logps)
    if args.loss_type == "kto":
        means.add("kl", torch.full_like(losses, kl))
    else:
        means.add("rewards/accuracies", reward(chosen, args) > reward(rejected, args))

    # Both terms are divided by the whole step's counts, so how it is cut up changes nothing.
    nll = args.nll_weight * chosen.nll.sum() / max(step.nll_tokens, 1)
    return losses.sum() / step.terms + nll


def forward_backward(run: Run, step: PreferenceStep, step_number: int) -> Tensor:
    """Leave the step's gradient on the weights. Returns this process's part of the loss."""
    net, world = run.net, run.world
    optimization.clear_gradients(net, world)
    step.means = evaluation.RunningMeans()  # a step that ran out of memory comes again
    kl = preference.estimate_kl(net, world, step)

    loss = torch.zeros((), device=world.device)
    for batch in step.batches:  # gradient accumulation; a pair is never in two micro-batches
        run.stop_if_asked()
        fsdp.sync_gradients(net, last=batch is step.batches[-1])
        part = micro_batch_loss(run, batch, step, kl)
        (part * run.loss_scale.value).backward()  # the scale is 1, except in fp16
        loss += part.detach()
    return loss


def logged_scores(run: Run, means: evaluation.RunningMeans) -> dict[str, float]:
    scores = means.means(run.world)
    if "rewards/chosen" in scores and "rewards/rejected" in scores:  # KTO's data may lack one
        scores["rewards/margins"] = scores["rewards/chosen"] - scores["rewards/rejected"]
    return scores


def score(run: Run, batcher: batches.Batcher, split: str) -> dict[str, float]:
    """The loss and the logged scores, as means over a whole split."""
    means = evaluation.RunningMeans()

    def add(rows: list[Row]) -> None:
        step = run.make_step(batcher, rows, 0)
        assert isinstance(step, PreferenceStep)
        step.means = means
        kl = preference.estimate_kl(run.net, run.world, step)
        for batch in step.batches:
            run.stop_if_asked()
            micro_batch_loss(run, batch, step, kl)

    evaluation.evaluate(run.net, run.data.splits[split], run.batch_size, add)
    scores = logged_scores(run, means)
    loss = scores["preference_loss"] + run.args.nll_weight * scores.get("nll_loss", 0.0)
    return evaluation.as_eval_scores({"loss": loss} | scores)


def train(
    args: Args, run: Run, batcher: batches.Batcher, reference: reference_cache.Reference
) -> None:
    optimizer = optimization.build_optimizer(run.net, args)
    schedule = optimization.schedule(args, run.steps)
    run.resume(optimizer)
    reference.save()

    for step_number, step in run.steps_of(batcher):
        assert isinstance(step, PreferenceStep)
        with run.timing(step_number):
            loss = run.retry_on_out_of_memory(forward_backward, step, step_number)
            grad_norm = optimization.clip_gradients(
                run.net, run.world, args.max_grad_norm, run.loss_scale.value, optimizer
            )
            optimization.set_learning_rate(optimizer, schedule(step_number))
            if run.loss_scale.accepts(grad_norm):  # all processes skip a step that is not finite
                optimizer.step()

        scores = logged_scores(run, step.means) if run.logs_step else {}
        run.log_step(loss, grad_norm, step.tokens, step=step, scores=scores)
        run.validate_and_save()


def main(args: Args) -> dict[str, float]:
    """Set the run up, train, and write the model. Returns the final metrics."""
    dims = ParallelDims(context=args.context_parallel)
    log_files = [reference_cache.FILE] if args.has_reference else []
    with planning.open_run(args, dims, log_files=log_files) as setup:
        kto = args.loss_type == "kto"
        setup.require_causal()
        data = setup.load_data()
        if kto:
            preference.add_mismatched_examples(data)
        else:
            preference.refuse_lone_replies(data)

        # The reference is only ever a number for each example, so two models are never in memory.
        reference = reference_cache.Reference(setup, kto)
        if args.ref_model:
            reference.use_model(args.ref_model, args.share_prefixes)
        setup.identity["--loss_type"] = args.loss_type  # a resume can't change these two
        setup.identity["--ref_model"] = reference.model_key

        batching = preference.PairBatching(kto, with_prompts=args.loss_type == "orpo")
        lines = {
            "loss": f"{args.loss_type}, beta {args.beta:g}",
            "reference": args.ref_model or ("the starting model" if args.has_reference else "none"),
        }
        if not args.eval_only:
            first_rows = batches.rows_of_step(
                data.splits["train"], 1, setup.args.batch_size, args.seed
            )
            lines["a step"] = batching.describe(first_rows)
        # Pack, shard and compile the net, fit it to the memory, and print the summary.
        run, batcher = setup.prepare(
            preference.LogProbs(setup.load_model()),
            forward_backward,
            make_step=batching.make_step,
            score=score,
            share_prefixes=args.share_prefixes,
            lines=lines,
        )
        if run.trains:  # neither --dry_run nor --eval_only
            if args.has_reference and not args.ref_model:
                reference.use_start(run.net, batcher, run.identity["--model's weights"])
            train(args, run, batcher, reference)
        return run.finish()


if __name__ == "__main__":
    cli.run(main, Args)
