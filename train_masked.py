"""Train a masked diffusion model (MDLM, LLaDA, Dream) on packed rows, from an encoder or a causal decoder.

Teach RoBERTa to reply, on a laptop or one GPU:
    python train_masked.py --model FacebookAI/roberta-base --data pairs.jsonl --max_target_length 64 \\
        --learning_rate 1e-4 --output_dir runs/masked

Adapt a decoder on plain text, sharded over eight GPUs:
    torchrun --nproc_per_node 8 train_masked.py --model M --data corpus.jsonl --global_batch_size 64 --output_dir runs/m

The same command again resumes a run that was stopped. generate.py samples from the result.
"""

from dataclasses import dataclass, field
from typing import Literal

from packtrain import cli, console
from packtrain.flags.data import DataArguments
from packtrain.flags.run import TrainingArguments


@dataclass(kw_only=True)
class Args(TrainingArguments, DataArguments):
    """What most runs set.

    The other flags are inherited from arguments.py and data_arguments.py.
    """

    # a Hub name, or a folder: an encoder, a causal model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # files, folders, globs or Hub data sets
    data: list[str] = field(default_factory=list)
    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # train, validation and test proportions, such as 98,1,1
    split: str | None = None
    # tokens in a row (default: 2,048, or the model's limit)
    max_seq_length: int | None = None
    # replies are cut or filled to this (default: 128, at most half a row)
    max_target_length: int | None = None
    # rows per step, over all processes
    global_batch_size: int = 8
    # passes over the data (default: 1)
    num_train_epochs: float | None = None
    # optimizer steps, in place of --num_train_epochs
    max_steps: int | None = None
    # the peak (default: 2e-5; 2e-4 with LoRA; 6e-4 from scratch)
    learning_rate: float | None = None
    # train a LoRA adapter; implied when --model is one, unless false: that merges it
    use_lora: bool | None = None
    # random weights; only the architecture comes from --model
    from_scratch: bool = False
    # steps between validations, or a share of the run (default: only at the end)
    eval_steps: float | None = None
    # masks for each held-out example; more give a steadier bound
    eval_draws: int = 4
    # print the plan, an example and a memory estimate, and train nothing
    dry_run: bool = False

    # how a chat becomes examples
    exchanges: Literal["first", "pairs", "multiturn", "sliding_window"] = "multiturn"
    # true, unless --train_on is all
    pad_to_max_target_length: bool = field(default=False, init=False)
    # of the replies that --metrics scores
    num_inference_diffusion_steps: int = 10

    script = "train_masked.py"  # a copy that keeps this line resumes this script's runs

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "eval_draws", "num_inference_diffusion_steps")
        if self.changed("num_inference_diffusion_steps") and not self.metrics:
            raise console.UserError(
                "--num_inference_diffusion_steps would do nothing without --metrics."
            )


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import dataclasses
import functools
import math
import statistics

import numpy as np
import torch

from packtrain.data import batches
from packtrain.data.batches import Batch
from packtrain.data.prompts import Prompt
from packtrain.inference import sampling
from packtrain.methods import masked_model, masked_sampler
from packtrain.model.lm_head import cross_entropy as token_loss
from packtrain.parallel import fsdp
from packtrain.training import evaluation, optimization, planning, runs
from packtrain.training.optimization import build_optimizer


def training_mask(n: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Which of an example's n targets are masked, and the weight of their cross-entropy."""
    t = rng.uniform(1e-3, 1)
    return rng.random(n) < t, 1 / t


def bound_mask(
    n: int, rng: np.random.Generator, draw: int = 0, draws: int = 1
) -> tuple[np.ndarray, float]:
    """The same expected loss, with less variance: exactly k are masked. Each draw has its own range of k."""
    k = 1 + int(n * (draw + rng.random()) / draws)
    return rng.permutation(n) < k, n / k


def forward_backward(run: runs.Run, step: batches.Step[Batch], number: int) -> torch.Tensor:
    """Leave the step's gradient on the weights. Returns this process's part of the loss."""
    net, world = run.net, run.world
    run.seed_dropout(number)
    optimization.clear_gradients(net, world)
    loss = torch.zeros((), device=world.device)
    for batch in step.batches:  # gradient accumulation
        run.stop_if_asked()
        fsdp.sync_gradients(net, last=batch is step.batches[-1])
        with world.autocast():
            # Σ cross-entropy / t over the masked tokens, which alone get logits. It is divided
            # by the whole step's count of tokens that could have been masked.
            part = net(batch) / max(step.targets, 1)
        (part * run.loss_scale.value).backward()  # the scale is 1, except in fp16
        loss += part.detach()
    return loss


def score(
    args: Args, run: runs.Run, masker: masked_model.MaskedBatcher, split: str
) -> dict[str, float]:
    """The bound on the NLL of a token. Each example has the same masks at every evaluation, so that they compare."""
    data, rows, each = run.data, run.data.splits[split], []
    for draw in range(args.eval_draws):
        mask = functools.partial(bound_mask, draw=draw, draws=args.eval_draws)
        fixed = dataclasses.replace(masker, mask=mask, seed=f"{args.seed} bound {draw}")
        each.append(
            evaluation.causal_loss(run.net, rows, fixed, args.global_batch_size, data.source_names)
        )
    scores = {name: statistics.fmean(one[name] for one in each) for name in each[0]}
    scores["eval_perplexity"] = math.exp(min(scores["eval_loss"], 700))

    def complete(prompts: list[Prompt], numbers: list[int]) -> list[str]:
        sampler = masked_sampler.MaskedSampler(run.net.model, data.tokenizer, data.stop_token_ids)
        length = args.generation_max_length
        with run.world.autocast(), sampling.whole_weights(run.net.model):
            return sampler.complete(
                prompts, args.num_inference_diffusion_steps, seeds=numbers, max_new_tokens=length
            )

    if args.metrics:
        scores |= evaluation.generation_scores(args, run.world, rows, data.tokenizer, complete)
    return scores


def train(args: Args, run: runs.Run, masker: masked_model.MaskedBatcher) -> None:
    net, world, rows = run.net, run.world, run.data.splits["train"]
    optimizer = build_optimizer(net, args)
    schedule = optimization.schedule(args, run.steps)

    def prepare(number: int) -> batches.Step[Batch]:  # in a thread, one step ahead
        chosen = batches.step_rows(len(rows), number, args.global_batch_size, args.seed)
        # A mask depends on the step and the example alone, so any layout and any resume get the same.
        return masker([rows[i] for i in chosen], training_mask, seed=f"{args.seed} {number}")

    numbers = run.resume(optimizer, run.steps)
    if args.eval_on_start and run.step == 0:
        run.report("validation", score(args, run, masker, "validation"))

    for number, step in batches.prefetch(prepare, numbers):
        with run.timing(number):
            loss = planning.shrinking_on_out_of_memory(forward_backward, run, step, number, masker)
            grad_norm = optimization.clip_gradients(
                net, world, args.max_grad_norm, run.loss_scale.value, optimizer
            )
            optimization.set_learning_rate(optimizer, schedule(number))
            if run.loss_scale.accepts(grad_norm):  # all processes skip a step that is not finite
                optimizer.step()

        run.log_step(loss, grad_norm, step.tokens)
        if "validation" in run.data.splits and run.due(number, args.eval_steps):
            run.report("validation", score(args, run, masker, "validation"))
        run.save_if_due()
        if run.stops_early:
            break


def main(args: Args) -> dict[str, float]:
    """Returns the final metrics."""
    with planning.open_run(args) as setup:
        # Two-way attention, and a mask token.
        settings = masked_model.configure(args, setup.config, setup.tokenizer)
        masked_model.fill_with_end_tokens(setup.data)
        if args.metrics and not setup.data.has_prompts:
            raise console.UserError(
                "--metrics scores replies to prompts, and this data is plain text. Use generate.py."
            )

        reading = (
            "output i - 1 predicts token i" if settings.shifted else "output i predicts token i"
        )
        run, masker = setup.prepare(  # pack, shard, compile, fit the memory, print the plan
            masked_model.MaskedLoss(setup.load_model(), token_loss),
            forward_backward,
            lambda plain: masked_model.MaskedBatcher(**vars(plain), settings=settings),
            diffusion=f"masked by {setup.tokenizer.mask_token}; {reading}",
        )
        if args.dry_run:
            return {}

        if args.eval_only:
            return run.score_only(functools.partial(score, args, run, masker))
        train(args, run, masker)
        return run.test_and_export(functools.partial(score, args, run, masker))


if __name__ == "__main__":
    cli.run(main, Args)
