"""Teach a small causal language model the next-token distribution of a larger one.

On fixed text, on a laptop or one GPU:
    python train_distill.py --model STUDENT --teacher TEACHER --data chats.jsonl \\
        --output_dir runs/small

On the student's own replies:
    python train_distill.py --model STUDENT --teacher TEACHER --data prompts.jsonl --on_policy \\
        --output_dir runs/small

On the student's own episodes, with tools or an environment:
    python train_distill.py --model STUDENT --teacher TEACHER --data tasks.jsonl --on_policy \\
        --environment_factory shop.py:Shop --output_dir runs/small

Shard both models over eight GPUs:
    torchrun --nproc_per_node 8 train_distill.py --model STUDENT --teacher TEACHER --data packed \\
        --output_dir runs/big

The same command again resumes a run that was stopped.
"""

from dataclasses import dataclass, field
from typing import cast

from packtrain import cli, console
from packtrain.flags.episodes import EpisodeArguments
from packtrain.flags.training import TrainingArguments


@dataclass(kw_only=True)
class Args(TrainingArguments, EpisodeArguments):
    """What most runs set.

    The other flags are inherited from the classes in packtrain/flags/.
    """

    # the student: a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # the model to learn from, as a Hub name or a folder; it must have the student's tokenizer
    teacher: str = ""
    # the data to read: files, folders, globs or Hub data sets; each is one source
    data: list[str] = field(default_factory=list)
    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # hold the teacher's layers in 4-bit NF4 (default: as it was saved)
    teacher_in_4bit: bool | None = None
    # --data has prompts, and the student learns on its own replies to them
    on_policy: bool = False
    # the divergence: 0 is forward KL, 1 reverse KL, and between is JSD
    # (default: 0; 1 with --on_policy)
    beta: float | None = None
    # the temperature of both models' distributions, and of the student's sampling
    temperature: float = 1.0
    # add this much of the text's cross-entropy to the loss
    sft_weight: float = 0.0
    # with --on_policy: the most tokens in a reply, or in a whole episode after its prompt
    max_completion_length: int = 512
    # compute a prefix that a micro-batch's examples share only once, in both models
    share_prefixes: bool = True

    script = "train_distill.py"  # a copy that keeps this line resumes this script's runs
    lower_is_better = ("divergence", "loss")
    higher_is_better = ("agreement",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta is None:
            self.beta = 1.0 if self.on_policy else 0.0

        self.at_least(0, "sft_weight")
        if not self.teacher:
            raise cli.UserError("Give --teacher, the model to learn from.")
        if not 0 <= self.beta <= 1:
            raise cli.UserError("--beta must be from 0 to 1.")
        if self.temperature <= 0:
            raise cli.UserError("--temperature must be above 0.")
        if self.on_policy and (unfit := self.changed("sft_weight", "metrics")):
            raise cli.UserError(f"{' and '.join(unfit)} can't be used with --on_policy.")
        unused = self.way_flags + self.changed("max_completion_length")
        if unused and not self.on_policy:
            raise cli.UserError(f"{unused[0]} can't be used without --on_policy.")
        if self.environment_factory and not (self.data or self.max_steps or self.eval_only):
            raise cli.UserError("Give --data, or --max_steps if the environment needs no records.")
        if self.call_timeout and not self.way_flags:
            raise cli.UserError("--call_timeout needs --tool_funcs or --environment_factory.")


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import contextlib
import functools
import math
import statistics

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from packtrain import batches, evaluation, losses, optimization, planning, sampling
from packtrain.data import images
from packtrain.data.prompts import Prompt
from packtrain.data.rows import Row, Rows, join
from packtrain.inference.playing import episode_results
from packtrain.methods import rollouts
from packtrain.methods.rollouts import Player
from packtrain.model import lm_head, model_files
from packtrain.model.compiling import mark_dynamic
from packtrain.parallel import fsdp
from packtrain.training import costs

_REMEDY = (
    "Have the teacher write the replies with generate.py, and fine-tune on its output with "
    "train.py."
)
_PIECE = 32  # on a CPU, the targets at a time: enough for the teacher's head to run near full speed


def divergence(log_q: Tensor, log_p: Tensor, beta: float) -> Tensor:
    """The divergence (n,) of the student's log_q from the teacher's log_p, both (n, vocabulary)."""

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    # The Jensen-Shannon divergence below tends to 0 at both ends, so those are the plain KLs.
    if beta == 0:
        return kl(log_p, log_q)
    if beta == 1:
        return kl(log_q, log_p)
    log_mixture = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    return beta * kl(log_p, log_mixture) + (1 - beta) * kl(log_q, log_mixture)


class Student(losses.CausalLoss):
    """The model that is trained, whose loss is its divergence from the teacher."""

    teacher: planning.Frozen

    def __init__(self, model: PreTrainedModel, teacher: planning.Frozen, args: Args) -> None:
        super().__init__(model)
        # Plain assignment would make it a submodule, to be sharded and counted with the student.
        object.__setattr__(self, "teacher", teacher)
        self.args = args
        self.means = evaluation.RunningMeans()  # what is logged
        for net in (self, teacher):
            try:
                lm_head.after_head(net.bare)  # the loss computes the logits itself
            except ValueError as error:
                name = net.bare.name_or_path
                raise cli.UserError(f"Can't distill with {name}: {error}. {_REMEDY}") from error

    def softened(self, logits: Tensor) -> Tensor:
        """Log-probabilities at the temperature, over the tokens that both models have."""
        shared = logits[:, : self.teacher.shared_tokens]
        return (shared / self.args.temperature).log_softmax(-1)

    def summed_loss(self, batch: batches.Batch) -> Tensor:
        """Both models' logits are made a chunk of targets at a time, and never exist in full."""
        teacher = self.teacher
        beta = self.args.beta or 0.0
        sft_weight = self.args.sft_weight
        # The teacher goes first, while the student holds no activations.
        teacher_hidden = teacher.call(lambda: teacher.head_inputs(batch)[0])  # (n, d)
        hidden, targets, weights, router_loss = self.head_inputs(batch)
        mark_dynamic(0, teacher_hidden, targets)

        def chunk_terms(logits: Tensor, chunk: Tensor) -> Tensor:
            """The divergence, the plain loss and the agreement of these targets, (chunk, 3)."""
            log_q = self.softened(logits)
            log_p = self.softened(lm_head.logits(teacher.bare, teacher_hidden[chunk]))
            nll = losses.cross_entropy(logits if sft_weight else logits.detach(), targets[chunk])
            agrees = log_q.argmax(-1) == log_p.argmax(-1)
            return torch.stack([divergence(log_q, log_p, beta), nll, agrees], dim=1)

        indices = torch.arange(len(targets), device=targets.device)
        term_weights = torch.stack([weights, sft_weight * weights, 0 * weights], dim=1)  # (n, 3)
        one_model = lm_head.chunk_rows(teacher.shared_tokens, targets.device, self.compiler.enabled)
        total, terms = lm_head.chunked_loss(
            self.bare,
            hidden,
            indices,
            chunk_terms,
            term_weights,
            one_model // 2,  # a chunk has two sets of logits
            compiler=self.compiler,
            piece_size=_PIECE,
        )
        for name, values in zip(("divergence", "nll_loss", "agreement"), terms.T, strict=True):
            self.means.add(name, values * weights, weights)
        return total + router_loss


Run = planning.Run[Args, Student]
Step = batches.Step[batches.Batch]


def forward_backward(run: Run, step: Step, step_number: int) -> Tensor:
    """Leave the step's gradient on the weights. Returns this process's part of the loss."""
    net, world = run.net, run.world
    run.seed_dropout(step_number)
    optimization.clear_gradients(net, world)
    net.means = evaluation.RunningMeans()  # a step that ran out of memory comes again
    weight = 1 / max(step.targets, 1)  # the whole step's count, so cuts change nothing

    loss = torch.zeros((), device=world.device)
    for batch in step.batches:  # gradient accumulation
        run.stop_if_asked()
        fsdp.sync_gradients(net, last=batch is step.batches[-1])
        with world.autocast():
            part = net(batch) * weight
        (part * run.loss_scale.value).backward()  # the scale is 1, except in fp16
        loss += part.detach()
    return loss


def sampling_options(run: Run) -> sampling.Options:
    """The student draws from the distribution that is compared with the teacher's."""
    return sampling.Options(probabilities=lambda logits: run.net.softened(logits).exp())


def own_replies(run: Run, rows: list[Row], step_number: int) -> tuple[list[Row], dict[str, float]]:
    """Sample the student's reply to each row's prompt. Returns them as examples, and scores."""
    prompts = [row["input_ids"].tolist() for row in rows]
    budgets = [run.args.max_completion_length] * len(rows)
    seeds = [(run.args.seed, step_number, row["example_ids"][0]) for row in rows]
    replies = rollouts.sample_replies(run, prompts, budgets, seeds, sampling_options(run))

    examples = [
        batches.example(prompt + reply.ids, [-100] * len(prompt) + reply.ids)
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    cut_short = sum(reply.finish_reason == "length" for reply in replies)
    return examples, {
        "completions/mean_length": sum(len(reply.ids) for reply in replies) / len(replies),
        "completions/clipped_ratio": cut_short / len(replies),
    }


def own_episodes(
    run: Run, player: Player, prompts: list[Prompt], step_number: int
) -> tuple[list[Row], dict[str, float]]:
    """Have the student play an episode of each prompt. Returns a row for each, and scores.

    A row has an example for each branch, in which only the tokens that were sampled are targets.
    """
    episodes = player.play(run, prompts, 1, step_number, sampling_options(run))
    rows = []
    for place, episode in enumerate(episodes):
        if episode.branches and not episode.is_lost:
            examples = [rollouts.as_example(one, example_ids=place) for one in episode.branches]
            rows.append(join(examples))

    teacher = run.net.teacher
    highest = max(int(images.plain_ids(row["input_ids"]).max()) for row in rows)
    if highest >= teacher.shared_tokens:  # the template wrote it, as around a tool's result
        token = run.data.tokenizer.decode([highest])
        raise teacher.vocabulary_error(f": an episode has {token!r}, which they don't share")

    scores = {
        "completions/mean_length": statistics.fmean(one.sampled_tokens for one in episodes),
        "completions/clipped_ratio": statistics.fmean(one.cut_short for one in episodes),
    }
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    if rewards:  # it is only logged
        scores["reward"] = statistics.fmean(rewards)
    return rows, scores | episode_results.statistics(episodes)


def score(
    run: Run, batcher: batches.Batcher, split: str, player: Player | None = None
) -> dict[str, float]:
    """The divergence and the agreement on a split. On fixed text, also train.py's scores."""
    args, net = run.args, run.net
    rows: Rows | list[Row] = run.data.splits[split]
    scores: dict[str, float] = {}
    if player:  # all at once, since an episode's task and draws depend on its place
        rows, figures = own_episodes(run, player, player.prompts[split], 0)
        scores = evaluation.as_eval_scores(figures)

    def add(rows: list[Row]) -> None:
        if args.on_policy and not player:
            rows, _ = own_replies(run, rows, 0)
        for batch in batcher(rows).batches:
            run.stop_if_asked()
            with run.world.autocast():
                net(batch)  # it adds to net.means

    net.means = evaluation.RunningMeans()
    evaluation.evaluate(net, rows, run.batch_size, add)
    means = net.means.means(run.world)
    scores = {f"eval_{name.removeprefix('nll_')}": value for name, value in means.items()} | scores
    if not args.on_policy:
        scores |= evaluation.causal_scores(run, batcher, split)
    return scores


def train(args: Args, run: Run, batcher: batches.Batcher, player: Player | None) -> None:
    optimizer = optimization.build_optimizer(run.net, args)
    schedule = optimization.schedule(args, run.steps)
    run.resume(optimizer)

    for step_number, step in run.steps_of(batcher):
        with run.timing(step_number):
            scores: dict[str, float] = {}
            if player:  # so far the step holds only prompts
                prompts = player.prompts["train"]
                prompts = batches.rows_of_step(prompts, step_number, run.batch_size, args.seed)
                examples, scores = own_episodes(run, player, prompts, step_number)
                step = batcher(examples)
            elif args.on_policy:
                examples, scores = own_replies(run, run.rows_of(step_number), step_number)
                step = batcher(examples)
            loss = run.retry_on_out_of_memory(forward_backward, step, step_number)
            grad_norm = optimization.clip_gradients(
                run.net, run.world, args.max_grad_norm, run.loss_scale.value, optimizer
            )
            optimization.set_learning_rate(optimizer, schedule(step_number))
            if run.loss_scale.accepts(grad_norm):  # all processes skip a step that is not finite
                optimizer.step()

        if run.logs_step:
            scores = run.net.means.means(run.world) | scores
        run.log_step(loss, grad_norm, step.tokens, step=step, scores=scores)
        run.validate_and_save()


def eos_ids(args: Args, model: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens with which this model ends a reply."""
    saved = model_files.read_json(args.source, model, "generation_config.json").get("eos_token_id")
    found = console.listed(tokenizer.eos_token_id) + console.listed(saved)
    return sorted(set(cast(list[int], found)))


def main(args: Args) -> dict[str, float]:
    """Set the run up, train, and write the model. Returns the final metrics."""
    with planning.open_run(args) as setup, contextlib.ExitStack() as held:
        teacher = setup.load_frozen("teacher", args.teacher_in_4bit, _REMEDY)
        student_ends = eos_ids(args, args.model, setup.tokenizer)
        teacher_ends = eos_ids(args, args.teacher, teacher.tokenizer)
        if student_ends != teacher_ends:
            student_tokens = setup.tokenizer.convert_ids_to_tokens(student_ends)
            teacher_tokens = teacher.tokenizer.convert_ids_to_tokens(teacher_ends)
            console.notice(
                f"the student ends a reply with {student_tokens}, and the teacher with "
                f"{teacher_tokens}, so the student may not learn to stop. Fine-tune it on the "
                "teacher's template first, with train.py --template TEACHER."
            )

        settings = f"beta {args.beta:g}, temperature {args.temperature:g}"
        lines = {
            "teacher": f"{args.teacher}: {costs.Size.of(teacher)}",
            "loss": f"{settings}, over {teacher.shared_tokens:,} tokens",
        }
        player = None
        if args.way_flags:
            player = held.enter_context(rollouts.open_player(setup))
            lines |= player.lines
            lines["a step"] = f"an episode of each of up to {setup.args.batch_size} prompts"
        elif args.on_policy:
            setup.load_prompts(args.max_completion_length)
            lines["a step"] = f"a reply to each of up to {setup.args.batch_size} prompts"
        else:
            setup.require_causal()
            setup.load_data()
        # The student learns to write the teacher's end tokens, so they must end its replies too.
        setup.data.stop_token_ids += [end for end in teacher_ends if end < teacher.shared_tokens]

        # Pack, shard and compile both models, fit them to the memory, and print the summary.
        run, batcher = setup.prepare(
            Student(setup.load_model(), teacher, args),
            forward_backward,
            score=functools.partial(score, player=player),
            share_prefixes=args.share_prefixes,
            lines=lines,
        )
        if run.trains:  # neither --dry_run nor --eval_only
            train(args, run, batcher, player)
        return run.finish()


if __name__ == "__main__":
    cli.run(main, Args)
