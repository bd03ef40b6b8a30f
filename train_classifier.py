"""Train a classifier or a reward model on packed rows. The data says which.

Classes, several labels or a number for each text, on a laptop or one GPU:
    python train_classifier.py --model FacebookAI/roberta-base --data tickets.csv --split 90,10 \\
        --output_dir runs/router

A reward model from chosen and rejected replies, with each prompt computed once for both:
    python train_classifier.py --model runs/chat --data pairs.jsonl --split 95,5 \\
        --output_dir runs/reward

Shard over eight GPUs:
    torchrun --nproc_per_node 8 train_classifier.py --model M --data pairs.jsonl \\
        --global_batch_size 256 --output_dir runs/big

The same command again resumes a run that was stopped.
"""

from dataclasses import dataclass, field

from packtrain import cli
from packtrain.flags.labels import LabelArguments, ProblemType
from packtrain.flags.training import TrainingArguments


@dataclass(kw_only=True)
class Args(LabelArguments, TrainingArguments):
    """What most runs set.

    The other flags are inherited from the classes in packtrain/flags/.
    """

    # a causal model or an encoder; one that has a head keeps it, and its labels
    model: str = ""
    # labelled texts or chats, or pairs: files, folders, globs or Hub data sets
    data: list[str] = field(default_factory=list)
    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # the label's column, if its name does not say so; or several columns of 0 and 1, each a label
    label_column: list[str] = field(default_factory=list, metadata={"changes_tokens": True})
    # what the labels mean (default: as the data or the model's head says)
    problem_type: ProblemType | None = field(default=None, metadata={"changes_tokens": True})
    # train, validation and test proportions, such as 80,10,10
    split: str | None = None
    # the most tokens in a text (default: the model's limit)
    max_seq_length: int | None = None
    # examples or pairs per step, over all processes (default: 32, or fewer for small data)
    global_batch_size: int | None = None
    # passes over the data (default: 3, or 1 for pairs)
    num_train_epochs: float | None = None
    # optimizer steps, in place of --num_train_epochs
    max_steps: int | None = None
    # the peak learning rate (default: 2e-5; 2e-4 with LoRA; 6e-4 from scratch)
    learning_rate: float | None = None
    # train a LoRA adapter and the head; false merges an adapter that is given as --model
    # (default: true if --model is an adapter)
    use_lora: bool | None = None
    # steps between validations; below 1, a share of the run (default: only at the end)
    eval_steps: float | None = None
    # keep the best checkpoint by loss, accuracy, macro_f1 or another score, and end with it
    metric_for_best_model: str | None = None
    # print the start-up summary, an example and a memory estimate, and train nothing
    dry_run: bool = False
    # compute a prefix that a micro-batch's examples share only once, where that is exact
    share_prefixes: bool = True
    # pairs: the weight of a term that keeps the mean reward near 0, such as 0.01
    center_rewards_coefficient: float = 0.0

    script = "train_classifier.py"  # a copy that keeps this line resumes this script's runs
    usual_batch_size = 32
    lower_is_better = ("loss", "mae", "rmse")
    higher_is_better = ("accuracy", "macro_f1", "micro_f1", "pearson", "spearman", "margin")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "center_rewards_coefficient")
        if self.metrics:
            raise cli.UserError(
                "--metrics scores written text. Drop it: a classifier gets the scores of its task."
            )
        if self.row_tokens:
            raise cli.UserError(
                "--row_tokens can't apply: a step here is --global_batch_size examples or pairs."
            )


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain import batches, evaluation, optimization, planning
from packtrain.data.rows import Row
from packtrain.methods import classification, classification_report
from packtrain.methods.classification import LabelledStep, Predictions
from packtrain.model import heads
from packtrain.parallel import fsdp

Run = planning.Run[Args, heads.Classifier]


def example_losses(logits: Tensor, targets: Tensor, problem_type: ProblemType) -> Tensor:
    """One loss for each example, (E,), from float32 logits (E, outputs)."""
    if problem_type == "regression":
        return (logits[:, 0] - targets) ** 2
    if problem_type == "multi_label_classification":  # the targets are 0 or 1, (E, outputs)
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
    return F.cross_entropy(logits, targets, reduction="none")


def pair_losses(chosen: Tensor, rejected: Tensor, margin: Tensor, args: Args) -> Tensor:
    """Bradley and Terry's loss for each pair, (P,), from the rewards of its two sides."""
    centering = args.center_rewards_coefficient * (chosen + rejected) ** 2
    return -F.logsigmoid(chosen - rejected - margin) + centering


def micro_batch_losses(run: Run, batch: batches.Batch, predictions: Predictions) -> Tensor:
    """The loss of each example or pair. It also adds what the model said to `predictions`."""
    columns, problem_type = batch.columns, predictions.labels.problem_type
    with run.world.autocast():
        logits = run.net(batch)  # (E, outputs)

    if problem_type == "preference":
        chosen = logits[columns["chosen"], 0]
        rejected = logits[columns["rejected"], 0]
        margin = columns["margin"][columns["chosen"]]
        losses = pair_losses(chosen, rejected, margin, run.args)
        predictions.add(losses, (chosen - rejected)[:, None], margin)
    else:
        logits = logits[columns["labelled"]]  # without the filler of a process that has no example
        losses = example_losses(logits, columns["targets"], problem_type)
        predictions.add(losses, logits, columns["targets"])
    return losses


def forward_backward(run: Run, step: LabelledStep, step_number: int) -> Tensor:
    """Leave the step's gradient on the weights. Returns this process's part of the loss."""
    net, world = run.net, run.world
    run.seed_dropout(step_number)
    optimization.clear_gradients(net, world)
    step.predictions.clear()  # a step that ran out of memory comes again

    loss = torch.zeros((), device=world.device)
    for batch in step.batches:  # gradient accumulation; a pair is never in two micro-batches
        run.stop_if_asked()
        fsdp.sync_gradients(net, last=batch is step.batches[-1])
        # The sum is divided by the whole step's count, so how the step is cut up changes nothing.
        part = micro_batch_losses(run, batch, step.predictions).sum() / step.records
        (part * run.loss_scale.value).backward()  # the scale is 1, except in fp16
        loss += part.detach()
    return loss


def predict(run: Run, split: str) -> classification.Outcomes:
    """What the model says of each example or pair of a split."""
    predictions = Predictions(classification.labels_of(run.data))

    def add(rows: list[Row]) -> None:
        for batch in run.make_step(run.batcher, rows, 0).batches:
            run.stop_if_asked()
            micro_batch_losses(run, batch, predictions)

    evaluation.evaluate(run.net, run.data.splits[split], classification.records_at_once(run), add)
    return predictions.of_all_ranks(run.world)


def train(args: Args, run: Run, batcher: batches.Batcher) -> None:
    optimizer = optimization.build_optimizer(run.net, args)
    schedule = optimization.schedule(args, run.steps)
    run.resume(optimizer)

    for step_number, step in run.steps_of(batcher):
        assert isinstance(step, LabelledStep)
        with run.timing(step_number):
            loss = run.retry_on_out_of_memory(forward_backward, step, step_number)
            grad_norm = optimization.clip_gradients(
                run.net, run.world, args.max_grad_norm, run.loss_scale.value, optimizer
            )
            optimization.set_learning_rate(optimizer, schedule(step_number))
            if run.loss_scale.accepts(grad_norm):  # all processes skip a step that is not finite
                optimizer.step()

        scores = step.predictions.of_all_ranks(run.world).step_scores() if run.logs_step else {}
        run.log_step(loss, grad_norm, step.tokens, step=step, scores=scores)
        run.validate_and_save()


def main(args: Args) -> dict[str, float]:
    """Set the run up, train, and write the model. Returns the final metrics."""
    with planning.open_run(args, log_files=classification_report.file_names(args)) as setup:
        data = setup.load_data(options=heads.load_options())
        labels = classification.labels_of(data)
        classification.check_best_metric(args, labels)
        if args.center_rewards_coefficient and labels.problem_type != "preference":
            raise cli.UserError("--center_rewards_coefficient is for pairs. Drop it.")
        setup.identity["--problem_type"] = [labels.problem_type, *labels.names]

        batching = classification.LabelledBatching(data)
        report = classification_report.Report(predict)
        for_adapter = bool(args.use_lora) and not args.merge_lora
        options = heads.load_options(
            labels, data.tokenizer, template=data.template, for_adapter=for_adapter
        )
        # Pack, shard and compile the net, fit it to the memory, and print the summary.
        run, batcher = setup.prepare(
            heads.Classifier(setup.load_model(options)),
            forward_backward,
            make_step=batching.make_step,
            score=report.score,
            share_prefixes=args.share_prefixes,
            worst_rows=batching.worst_rows,
            lines=batching.describe(setup.args),
        )
        if run.trains:  # neither --dry_run nor --eval_only
            train(args, run, batcher)
        metrics = run.finish()
        report.write(run)
        return metrics


if __name__ == "__main__":
    cli.run(main, Args)
