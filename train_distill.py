"""Teach a small causal language model the next-token distribution of a larger one, on packed rows.

On fixed text, on a laptop or one GPU:
    python train_distill.py --model STUDENT --teacher TEACHER --data chats.jsonl --output_dir runs/small

On the student's own replies:
    python train_distill.py --model STUDENT --teacher TEACHER --data prompts.jsonl --on_policy --output_dir runs/small

Shard both models over eight GPUs:
    torchrun --nproc_per_node 8 train_distill.py --model STUDENT --teacher TEACHER --data packed --output_dir runs/big

The same command again resumes a run that was stopped.
"""

from dataclasses import dataclass, field
from typing import cast

from packtrain import cli, console
from packtrain.flags.data import DataArguments
from packtrain.flags.run import TrainingArguments


@dataclass(kw_only=True)
class Args(TrainingArguments, DataArguments):
    """What most runs set.

    The other flags are inherited from arguments.py and data_arguments.py.
    """

    # the student: a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # a Hub name or a folder; it must have the student's tokenizer
    teacher: str = ""
    # files, folders, globs or Hub data sets
    data: list[str] = field(default_factory=list)
    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # hold its layers in NF4 (default: as it was saved)
    teacher_in_4bit: bool | None = None
    # --data has prompts, and the student learns on its own replies to them
    on_policy: bool = False
    # 0 is forward KL, 1 reverse KL, and between is JSD (default: 0; 1 with --on_policy)
    beta: float | None = None
    # of both distributions, and of the student's sampling
    temperature: float = 1.0
    # adds this much of the plain loss on the text
    sft_weight: float = 0.0
    # with --on_policy: the most tokens in a reply
    max_completion_length: int = 512
    # compute once, in both models, what a micro-batch's examples start with
    share_prefixes: bool = True

    script = "train_distill.py"  # a copy that keeps this line resumes this script's runs
    main_score = "divergence"

    def __post_init__(self) -> None:
        if self.metric_for_best_model in ("loss", "eval_loss", "agreement", "eval_agreement"):
            self.main_score = self.metric_for_best_model.removeprefix("eval_")
        super().__post_init__()
        self.beta = float(self.on_policy) if self.beta is None else self.beta
        self.at_least(0, "sft_weight")
        self.at_least(1, "max_completion_length")
        unfit = (
            self.changed("sft_weight", "metrics")
            if self.on_policy
            else self.changed("max_completion_length")
        )
        console.refuse(
            (not self.teacher, "Give --teacher, the model to learn from."),
            (not 0 <= self.beta <= 1, "--beta must be from 0 to 1."),
            (not self.temperature > 0, "--temperature must be above 0."),
            (
                unfit,
                f"{' and '.join(unfit)} can't be used {'with' if self.on_policy else 'without'} --on_policy.",
            ),
        )


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import functools
import math

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from packtrain import train as plain
from packtrain.data import batches
from packtrain.data.batches import Batch
from packtrain.data.rows import Row
from packtrain.inference import sampling
from packtrain.methods import rollouts
from packtrain.model import lm_head, losses, model_files
from packtrain.model.compiling import mark_dynamic
from packtrain.training import costs, evaluation, optimization, planning, runs
from packtrain.training.evaluation import RunningMeans

_REMEDY = "Have the teacher write the replies with generate.py, and fine-tune on its output with train.py."
_PIECE = 32  # on a CPU, the targets at a time: enough for the teacher's head to run near full speed


def divergence(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    """From the student's log-probabilities and the teacher's, both (n, vocabulary), to (n,)."""

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    if beta in (0, 1):  # the formula below tends to 0 at both ends
        return kl(log_q, log_p) if beta else kl(log_p, log_q)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)


class Student(losses.CausalLoss):
    teacher: planning.Frozen

    def __init__(self, model: PreTrainedModel, teacher: planning.Frozen, args: Args) -> None:
        super().__init__(model, lm_head.cross_entropy)
        # Not a submodule, which would be sharded and counted with the student.
        vars(self)["teacher"] = teacher
        self.args, self.tally = args, RunningMeans()
        for net in (self, teacher):
            try:
                lm_head.after_head(net.bare)
            except ValueError as error:
                raise console.UserError(
                    f"Can't distill with {net.bare.name_or_path}: {error}. {_REMEDY}"
                ) from error

    def softened(self, logits: Tensor) -> Tensor:
        """Log-probabilities at the temperature, over the tokens that both models have. Padding is cut off."""
        return (logits[:, : self.teacher.shared_tokens] / self.args.temperature).log_softmax(-1)

    def summed_loss(self, batch: Batch) -> Tensor:
        teacher, beta, sft_weight = self.teacher, self.args.beta or 0.0, self.args.sft_weight
        # First, while no activations are held.
        states = teacher.call(lambda: teacher.head_inputs(batch)[0])
        hidden, targets, weights, router_loss = self.head_inputs(batch)
        mark_dynamic(0, states, targets)

        def terms(logits: Tensor, rows: Tensor) -> Tensor:
            """A chunk's divergence, plain loss and agreement, (n, 3). The teacher's logits exist only here."""
            log_q, log_p = (
                self.softened(logits),
                self.softened(lm_head.logits(teacher.bare, states[rows])),
            )
            nll = lm_head.cross_entropy(logits if sft_weight else logits.detach(), targets[rows])
            return torch.stack(
                [divergence(log_q, log_p, beta), nll, log_q.argmax(-1) == log_p.argmax(-1)], 1
            )

        rows = torch.arange(len(targets), device=targets.device)
        shares = torch.stack([weights, sft_weight * weights, 0 * weights], 1)
        # Two sets of logits.
        size = lm_head.chunk_rows(teacher.shared_tokens, rows.device, self.compiler.enabled) // 2
        total, each = lm_head.chunked_loss(
            self.bare, hidden, rows, terms, shares, size, compiler=self.compiler, piece_size=_PIECE
        )
        for name, values in zip(("divergence", "nll_loss", "agreement"), each.T, strict=True):
            self.tally.add(name, values * weights, weights)
        return total + router_loss


def forward_backward(run: runs.Run, step: batches.Step[Batch], number: int) -> Tensor:
    cast(Student, run.net).tally = RunningMeans()  # a step that ran out of memory comes again
    return plain.forward_backward(run, step, number)


def own_replies(run: runs.Run, rows: list[Row], number: int) -> tuple[list[Row], dict[str, float]]:
    """Each prompt, with the student's reply as its targets; and the replies' lengths."""
    net, prompts = cast(Student, run.net), [row["input_ids"].tolist() for row in rows]
    seeds = [(run.args.seed, number, row["example_ids"][0]) for row in rows]
    options = sampling.Options(probabilities=lambda logits: net.softened(logits).exp())
    replies = rollouts.replies(
        run, prompts, [net.args.max_completion_length] * len(rows), seeds, options
    )
    made = [
        batches.example(x + y.ids, [-100] * len(x) + y.ids)
        for x, y in zip(prompts, replies, strict=True)
    ]
    return made, {
        "completions/mean_length": sum(len(reply.ids) for reply in replies) / len(rows),
        "completions/clipped_ratio": sum(reply.finish_reason == "length" for reply in replies)
        / len(rows),
    }


def score(args: Args, run: runs.Run, batcher: batches.Batcher, split: str) -> dict[str, float]:
    net = cast(Student, run.net)

    def add(rows: list[Row]) -> None:
        for batch in batcher(own_replies(run, rows, 0)[0] if args.on_policy else rows).batches:
            with run.world.autocast():
                net.call(functools.partial(net.summed_loss, batch))

    net.tally = RunningMeans()
    evaluation.evaluate(net, run.data.splits[split], args.global_batch_size, add)
    scores = {
        f"eval_{name.removeprefix('nll_')}": value
        for name, value in net.tally.means(run.world).items()
    }
    return scores if args.on_policy else scores | evaluation.causal_scores(run, batcher, split)


def train(args: Args, run: runs.Run, batcher: batches.Batcher) -> None:
    net, world, rows = cast(Student, run.net), run.world, run.data.splits["train"]
    optimizer, schedule = plain.build_optimizer(net, args), optimization.schedule(args, run.steps)

    # In a thread, one step ahead.
    def prepare(number: int) -> tuple[list[Row], batches.Step[Batch] | None]:
        chosen = [
            rows[i] for i in batches.step_rows(len(rows), number, args.global_batch_size, args.seed)
        ]
        return chosen, None if args.on_policy else batcher(chosen)

    numbers = run.resume(optimizer, run.steps)
    if args.eval_on_start and run.step == 0:
        run.report("validation", score(args, run, batcher, "validation"))

    for number, (chosen, ready) in batches.prefetch(prepare, numbers):
        with run.timing(number):
            chosen, lengths = own_replies(run, chosen, number) if args.on_policy else (chosen, {})
            step = ready or batcher(chosen)
            loss = planning.shrinking_on_out_of_memory(forward_backward, run, step, number, batcher)
            grad_norm = optimization.clip_gradients(
                net, world, args.max_grad_norm, run.loss_scale.value, optimizer
            )
            optimization.set_learning_rate(optimizer, schedule(number))
            if run.loss_scale.accepts(grad_norm):  # all processes skip a step that is not finite
                optimizer.step()

        work = sum(map(run.flops, step.batches))
        scores = net.tally.means(world) | lengths if run.logs_step else {}
        run.log_step(loss, grad_norm, step.tokens, work, scores=scores, shared_tokens=step.shared)
        if "validation" in run.data.splits and run.due(number, args.eval_steps):
            run.report("validation", score(args, run, batcher, "validation"))
        run.save_if_due()
        if run.stops_early:
            break


def end_tokens(args: Args, model: str, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    saved = model_files.read_json(args.source, model, "generation_config.json").get("eos_token_id")
    return set(cast(list[int], console.listed(tokenizer.eos_token_id) + console.listed(saved)))


def main(args: Args) -> dict[str, float]:
    """Returns the final metrics."""
    with planning.open_run(args) as setup:
        teacher, tokenizer = (
            setup.load_frozen("teacher", args.teacher_in_4bit, _REMEDY),
            setup.tokenizer,
        )
        own, its = (
            end_tokens(args, args.model, tokenizer),
            end_tokens(args, args.teacher, teacher.tokenizer),
        )
        if own != its:
            console.notice(
                f"the student ends a reply with {tokenizer.convert_ids_to_tokens(sorted(own))}, and the teacher with "
                f"{teacher.tokenizer.convert_ids_to_tokens(sorted(its))}, so the student may not learn to stop. "
                "Fine-tune it on the teacher's template first, with train.py --template TEACHER."
            )
        if args.on_policy:
            rollouts.load_prompts(setup, args.max_completion_length)
        # It learns to write these.
        setup.data.stop_token_ids += sorted(x for x in its if x < teacher.shared_tokens)

        run, batcher = setup.prepare(  # pack, shard, compile, fit the memory, print the plan
            Student(setup.load_model(), teacher, args),
            forward_backward,
            a_step=f"a reply to each of up to {args.global_batch_size} prompts"
            if args.on_policy
            else "",
            teacher=f"{args.teacher}: {costs.Size.of(teacher)}",
            loss=f"beta {args.beta:g}, temperature {args.temperature:g}, over {teacher.shared_tokens:,} tokens",
        )
        if args.dry_run:
            return {}
        if args.eval_only:
            return run.score_only(functools.partial(score, args, run, batcher))
        train(args, run, batcher)
        return run.test_and_export(functools.partial(score, args, run, batcher))


if __name__ == "__main__":
    cli.run(main, Args)
