"""Train a masked diffusion model (MDLM, LLaDA, Dream), from an encoder or a causal decoder.

Teach RoBERTa to reply, on a laptop or one GPU:
    python train_masked.py --model FacebookAI/roberta-base --data pairs.jsonl \\
        --learning_rate 1e-4 --output_dir runs/masked

Adapt a decoder on plain text, sharded over eight GPUs:
    torchrun --nproc_per_node 8 train_masked.py --model M --data corpus.jsonl \\
        --global_batch_size 64 --output_dir runs/big

The same command again resumes a run that was stopped. generate.py samples from the result.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

from packtrain import cli
from packtrain.flags.training import TrainingArguments


@dataclass(kw_only=True)
class Args(TrainingArguments):
    """What most runs set.

    The other flags are inherited from the classes in packtrain/flags/.
    """

    # a Hub name, or a folder: an encoder, a causal model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # the data to read: files, folders, globs or Hub data sets; each is one source
    data: list[str] = field(default_factory=list)
    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # train, validation and test proportions, such as 98,1,1
    split: str | None = None
    # tokens in a packed row (default: 2,048, or more for a longer example, up to the model's limit)
    max_seq_length: int | None = None
    # pad replies to this many tokens, and drop longer ones (default: the longest, outliers aside)
    max_target_length: int | None = None
    # packed rows per step, over all processes (default: 8, or fewer if that makes under 40 steps)
    global_batch_size: int | None = None
    # passes over the data (default: 1)
    num_train_epochs: float | None = None
    # optimizer steps, in place of --num_train_epochs
    max_steps: int | None = None
    # the peak learning rate (default: 2e-5; 2e-4 with LoRA; 6e-4 from scratch)
    learning_rate: float | None = None
    # train a LoRA adapter; false merges an adapter that is given as --model
    # (default: true if --model is an adapter)
    use_lora: bool | None = None
    # start from random weights; only the architecture and tokenizer come from --model
    from_scratch: bool = False
    # steps between validations; below 1, a share of the run (default: only at the end)
    eval_steps: float | None = None
    # random masks for each held-out example; more give a steadier eval_loss
    eval_draws: int = 4
    # print the start-up summary, an example and a memory estimate, and train nothing
    dry_run: bool = False

    # how a chat becomes examples: its first exchange, each exchange alone (pairs), each reply with
    # its history (multiturn), or multiturn restarted at each exchange (sliding_window)
    exchanges: Literal["first", "pairs", "multiturn", "sliding_window"] = "multiturn"
    # true, unless --train_on is all
    pad_to_max_target_length: bool = field(default=False, init=False)
    # denoising steps for the replies that --metrics scores
    num_inference_diffusion_steps: int = 10

    script = "train_masked.py"  # a copy that keeps this line resumes this script's runs
    takes_images = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "eval_draws", "num_inference_diffusion_steps")
        if self.changed("num_inference_diffusion_steps") and not self.metrics:
            raise cli.UserError(
                "--num_inference_diffusion_steps would do nothing without --metrics."
            )


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import functools
import math
import statistics

import numpy as np
import torch
from torch import Tensor

from packtrain import batches, evaluation, optimization, planning, sampling, stopping
from packtrain.data.prompts import Prompt
from packtrain.data.rows import Row
from packtrain.flags.diffusion import MaskedSettings
from packtrain.methods import diffusion_lengths, masked_model, masked_sampler
from packtrain.parallel import fsdp

Run = planning.Run[Args, masked_model.MaskedLoss]
Step = batches.Step[batches.Batch]


def training_mask(n: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Choose which of an example's n targets are masked, and the weight of their cross-entropy."""
    t = rng.uniform(1e-3, 1)  # the noise level, which is each target's chance to be masked
    return rng.random(n) < t, 1 / t


def bound_mask(
    n: int, rng: np.random.Generator, draw: int = 0, draws: int = 1
) -> tuple[np.ndarray, float]:
    """A mask with the same expected loss and less variance, for evaluation.

    Exactly k targets are masked, and each of the draws takes k from a range of its own.
    """
    k = 1 + int(n * (draw + rng.random()) / draws)
    return rng.permutation(n) < k, n / k


def forward_backward(run: Run, step: Step, step_number: int) -> Tensor:
    """Leave the step's gradient on the weights. Returns this process's part of the loss."""
    net, world = run.net, run.world
    run.seed_dropout(step_number)
    optimization.clear_gradients(net, world)

    loss = torch.zeros((), device=world.device)
    for batch in step.batches:  # gradient accumulation
        run.stop_if_asked()
        fsdp.sync_gradients(net, last=batch is step.batches[-1])
        with world.autocast():
            # This is Σ cross-entropy / t over the masked tokens, which alone get logits. It is
            # divided by the whole step's count of tokens that could have been masked.
            part = net(batch) / max(step.targets, 1)
        (part * run.loss_scale.value).backward()  # the scale is 1, except in fp16
        loss += part.detach()
    return loss


def score(
    settings: MaskedSettings, run: Run, batcher: batches.Batcher, split: str
) -> dict[str, float]:
    """The bound on a token's negative log-likelihood, and any --metrics of the model's replies."""
    args, data = run.args, run.data
    by_draw = []
    for draw in range(args.eval_draws):
        # Each example has the same masks at every evaluation, so that the scores compare.
        make_step = functools.partial(
            masked_model.masked_step,
            batcher,
            settings=settings,
            mask=functools.partial(bound_mask, draw=draw, draws=args.eval_draws),
            seed=f"{args.seed} bound {draw}",
        )
        by_draw.append(evaluation.cross_entropy_scores(run, make_step, split))
    scores = {name: statistics.fmean(found[name] for found in by_draw) for name in by_draw[0]}
    scores["eval_perplexity"] = math.exp(min(scores["eval_loss"], 700))

    def complete(prompts: list[Prompt], places: list[int]) -> list[str]:
        sampler = masked_sampler.MaskedSampler(run.net.model, data.tokenizer, data.stop_token_ids)
        with run.world.autocast(), sampling.whole_weights(run.net.model), stopping.working_alone():
            return sampler.complete(
                prompts,
                args.num_inference_diffusion_steps,
                seeds=places,
                max_new_tokens=args.generation_max_length,
            )

    if args.metrics:
        scores |= evaluation.generation_scores(run, split, complete)
    return scores


def train(args: Args, run: Run, batcher: batches.Batcher) -> None:
    optimizer = optimization.build_optimizer(run.net, args)
    schedule = optimization.schedule(args, run.steps)
    run.resume(optimizer)

    for step_number, step in run.steps_of(batcher):
        with run.timing(step_number):
            loss = run.retry_on_out_of_memory(forward_backward, step, step_number)
            grad_norm = optimization.clip_gradients(
                run.net, run.world, args.max_grad_norm, run.loss_scale.value, optimizer
            )
            optimization.set_learning_rate(optimizer, schedule(step_number))
            if run.loss_scale.accepts(grad_norm):  # all processes skip a step that is not finite
                optimizer.step()

        run.log_step(loss, grad_norm, step.tokens)
        run.validate_and_save()


def main(args: Args) -> dict[str, float]:
    """Set the run up, train, and write the model. Returns the final metrics."""
    with planning.open_run(args) as setup:
        trained_length = diffusion_lengths.trained_length(setup.config)
        settings = masked_model.configure(args, setup.config, setup.tokenizer)
        data, reply_length = diffusion_lengths.load_filled_data(setup, trained_length)
        settings = replace(settings, max_target_length=reply_length)
        settings.store(setup.config)  # generate.py writes replies of this length
        masked_model.fill_with_end_tokens(data)
        if args.metrics and not data.has_prompts:
            raise cli.UserError(
                "--metrics scores replies to prompts, and this data is plain text. Use generate.py."
            )

        def make_step(batcher: batches.Batcher, rows: list[Row], step_number: int) -> Step:
            # A mask depends on the step and the example alone, so any layout gets the same.
            mask = training_mask if step_number else masked_model.mask_everything  # 0 is a trial
            seed = f"{args.seed} {step_number}"
            return masked_model.masked_step(batcher, rows, settings, mask, seed)

        output = "output i - 1" if settings.shifted else "output i"
        description = f"masked by {setup.tokenizer.mask_token}; {output} predicts token i"
        description += f"; max_target_length {reply_length}"
        # Pack, shard and compile the net, fit it to the memory, and print the summary.
        run, batcher = setup.prepare(
            masked_model.MaskedLoss(setup.load_model()),
            forward_backward,
            make_step=make_step,
            score=functools.partial(score, settings),
            lines={"diffusion": description},
        )
        if run.trains:  # neither --dry_run nor --eval_only
            train(args, run, batcher)
        return run.finish()


if __name__ == "__main__":
    cli.run(main, Args)
