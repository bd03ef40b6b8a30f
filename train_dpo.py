"""Tune a causal language model on preferences, packed, with each prompt computed once for both replies.

DPO, on a laptop or one GPU:
    python train_dpo.py --model runs/chat --data pairs.jsonl --split 95,5 --output_dir runs/dpo

KTO, whose records may each have one reply and a label:
    python train_dpo.py --model runs/chat --data labelled.jsonl --loss_type kto --use_lora --output_dir runs/kto

Shard over eight GPUs:
    torchrun --nproc_per_node 8 train_dpo.py --model M --data pairs.jsonl --global_batch_size 32 --output_dir runs/big

The same command again resumes a run that was stopped.
"""

from dataclasses import dataclass, field
from typing import Literal, cast

from packtrain import cli, console
from packtrain.flags.data import DataArguments, Schema
from packtrain.flags.run import TrainingArguments
from packtrain.flags.specs import ParallelDims


@dataclass(kw_only=True)
class Args(TrainingArguments, DataArguments):
    """What most runs set.

    The other flags are inherited from arguments.py and data_arguments.py.
    """

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # chosen and rejected replies: files, folders, globs or Hub data sets
    data: list[str] = field(default_factory=list)
    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # sigmoid is DPO
    loss_type: Literal["sigmoid", "ipo", "simpo", "orpo", "kto"] = "sigmoid"
    # scales the rewards; SimPO's authors use 2 to 2.5
    beta: float = 0.1
    # adds this much of the chosen replies' NLL; orpo has 1 already
    sft_weight: float = 0.0
    # the margin that simpo asks for
    simpo_gamma: float = 0.5
    # the reference (default: --model, as it starts); simpo and orpo have none
    ref_model: str | None = None
    # train, validation and test proportions, such as 98,1,1
    split: str | None = None
    # tokens in a row, which holds both sides of a pair (default: 2,048)
    max_seq_length: int | None = None
    # rows per step, over all processes
    global_batch_size: int = 8
    # passes over the data (default: 1)
    num_train_epochs: float | None = None
    # optimizer steps, in place of --num_train_epochs
    max_steps: int | None = None
    # the peak (default: 1e-6; 1e-5 with LoRA)
    learning_rate: float | None = None
    # train a LoRA adapter; implied when --model is one, unless false: that merges it
    use_lora: bool | None = None
    # steps between validations, or a share of the run (default: only at the end)
    eval_steps: float | None = None
    # print the plan, an example and a memory estimate, and train nothing
    dry_run: bool = False
    # compute a prompt once, for all of a micro-batch's examples that start with it
    share_prefixes: bool = True
    # sigmoid, simpo: the chance that a pair is mislabelled
    label_smoothing: float = 0.0
    # kto: weighs the loss of each chosen reply
    desirable_weight: float = 1.0
    # kto: and of each rejected one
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
            raise console.UserError("--label_smoothing must be at least 0 and below 0.5.")
        if self.beta <= 0:
            raise console.UserError("--beta must be above 0.")
        unused = self.changed("metrics", "lora_dropout")
        unused += [] if self.loss_type == "simpo" else self.changed("simpo_gamma")
        unused += [] if self.loss_type in ("sigmoid", "simpo") else self.changed("label_smoothing")
        unused += (
            []
            if self.loss_type == "kto"
            else self.changed("desirable_weight", "undesirable_weight")
        )
        if unused := unused + ([] if self.has_reference else self.changed("ref_model")):
            raise console.UserError(
                f"{unused[0]} does nothing in train_dpo.py with --loss_type {self.loss_type}. Drop it."
            )
        if self.eval_only and self.has_reference and not self.ref_model:
            raise console.UserError(
                "--eval_only needs --ref_model: measured against itself, a model's rewards are all 0."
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
        return self.sft_weight + (self.loss_type == "orpo")


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain.data import batches
from packtrain.data.batches import Batch
from packtrain.methods import preference, reference_cache
from packtrain.methods.preference import Replies, Step
from packtrain.parallel import fsdp
from packtrain.training import evaluation, optimization, planning, runs
from packtrain.training.optimization import build_optimizer


def reward(replies: Replies, args: Args) -> Tensor:
    if args.has_reference:
        return args.beta * (replies.logps - replies.reference)
    return args.beta * replies.logps / replies.tokens


def preference_loss(chosen: Replies, rejected: Replies, kl: float, args: Args) -> Tensor:
    """One loss for each pair; for KTO, one for each reply."""
    good, bad = reward(chosen, args), reward(rejected, args)
    if args.loss_type == "ipo":
        return ((good / chosen.tokens - bad / rejected.tokens - 0.5) / args.beta) ** 2
    # Of the odds p / (1 - p), where log p is the mean over the reply's tokens.
    if args.loss_type == "orpo":
        log_p = (torch.stack([good, bad]) / args.beta).clamp(max=-1e-12)
        log_odds = log_p - torch.log(-torch.expm1(log_p))
        return -args.beta * F.logsigmoid(log_odds[0] - log_odds[1])
    if args.loss_type == "kto":
        desirable, undesirable = (args.beta * kl - good).sigmoid(), (bad - args.beta * kl).sigmoid()
        return torch.cat([args.desirable_weight * desirable, args.undesirable_weight * undesirable])
    margin = good - bad - (args.simpo_gamma if args.loss_type == "simpo" else 0)
    return -(1 - args.label_smoothing) * F.logsigmoid(margin) - args.label_smoothing * F.logsigmoid(
        -margin
    )


def one_pass(run: runs.Run, batch: Batch, step: Step, kl: float) -> Tensor:
    """This micro-batch's part of the step's loss. It is divided by the whole step's count, so cuts change nothing."""
    args = cast(Args, run.args)
    with run.world.autocast():
        chosen, rejected = preference.replies(run.net, batch)
    losses, tally = preference_loss(chosen, rejected, kl, args), step.tally
    tally.add("preference_loss", losses)
    tally.add("nll_loss", chosen.nll, chosen.nll_tokens)
    for name, replies in (("chosen", chosen), ("rejected", rejected)):
        tally.add(f"rewards/{name}", reward(replies, args))
        tally.add(
            f"logps/{name}", replies.logps if args.has_reference else replies.logps / replies.tokens
        )
    if args.loss_type == "kto":
        tally.add("kl", torch.full_like(losses, kl))
    else:
        tally.add("rewards/accuracies", reward(chosen, args) > reward(rejected, args))
    return losses.sum() / step.terms + args.nll_weight * chosen.nll.sum() / max(step.nll_tokens, 1)


def forward_backward(run: runs.Run, step: batches.Step[Batch], number: int) -> Tensor:
    """Leave the step's gradient on the weights. Returns this process's part of the loss."""
    assert isinstance(step, Step)
    net, world = run.net, run.world
    optimization.clear_gradients(net, world)
    kl, step.tally = preference.estimate_kl(run, step), evaluation.RunningMeans()
    loss = torch.zeros((), device=world.device)
    for batch in step.batches:  # gradient accumulation; a pair is never in two micro-batches
        run.stop_if_asked()
        fsdp.sync_gradients(net, last=batch is step.batches[-1])
        part = one_pass(run, batch, step, kl)
        (part * run.loss_scale.value).backward()  # the scale is 1, except in fp16
        loss += part.detach()
    return loss


def score(args: Args, run: runs.Run, batcher: preference.Batcher, split: str) -> dict[str, float]:
    means = preference.evaluate(run, batcher, split, one_pass)
    loss = means["preference_loss"] + args.nll_weight * means.get("nll_loss", 0.0)
    return {f"eval_{name}": value for name, value in ({"loss": loss} | means).items()}


def train(
    args: Args, run: runs.Run, batcher: preference.Batcher, reference: reference_cache.Reference
) -> None:
    net, world, rows = run.net, run.world, run.data.splits["train"]
    optimizer = build_optimizer(net, args)
    schedule = optimization.schedule(args, run.steps)
    numbers = run.resume(optimizer, run.steps)
    reference.save()

    def prepare(number: int) -> Step:  # in a thread, one step ahead
        chosen = batches.step_rows(len(rows), number, args.global_batch_size, args.seed)
        return batcher([rows[i] for i in chosen])

    if args.eval_on_start and run.step == 0:
        run.report("validation", score(args, run, batcher, "validation"))

    for number, step in batches.prefetch(prepare, numbers):
        with run.timing(number):
            loss = planning.shrinking_on_out_of_memory(forward_backward, run, step, number, batcher)
            grad_norm = optimization.clip_gradients(
                net, world, args.max_grad_norm, run.loss_scale.value, optimizer
            )
            optimization.set_learning_rate(optimizer, schedule(number))
            if run.loss_scale.accepts(grad_norm):  # all processes skip a step that is not finite
                optimizer.step()

        work = sum(run.flops(batch) for batch in step.batches)
        scores = step.tally.means(world) if run.logs_step else {}
        run.log_step(loss, grad_norm, step.tokens, work, scores=scores, shared_tokens=step.shared)
        if "validation" in run.data.splits and run.due(number, args.eval_steps):
            run.report("validation", score(args, run, batcher, "validation"))
        run.save_if_due()
        if run.stops_early:
            break


def main(args: Args) -> dict[str, float]:
    """Returns the final metrics."""
    with planning.open_run(args, ParallelDims(context=args.context_parallel)) as setup:
        kto = args.loss_type == "kto"
        preference.prepare(setup.data, kto)

        # The reference is only ever a number for each example, so two models are never in memory.
        reference = reference_cache.Reference(args, setup.world, setup.data, kto)
        if args.ref_model:
            reference.use_model(args.ref_model)
        # A resume keeps these.
        setup.identity |= {"--loss_type": args.loss_type, "--ref_model": reference.model_key}

        run, batcher = setup.prepare(  # pack, shard, compile, fit the memory, print the plan
            preference.LogProbs(setup.load_model()),
            forward_backward,
            lambda plain: preference.Batcher.of(plain, kto, with_prompts=args.loss_type == "orpo"),
            loss=f"{args.loss_type}, beta {args.beta:g}",
            reference=(args.ref_model or "the starting model") if args.has_reference else "none",
        )
        if args.dry_run:
            return {}

        if args.has_reference and not args.ref_model:
            reference.use_start(run, batcher)
        if args.eval_only:
            return run.score_only(functools.partial(score, args, run, batcher))
        train(args, run, batcher, reference)
        return run.test_and_export(functools.partial(score, args, run, batcher))


if __name__ == "__main__":
    cli.run(main, Args)
