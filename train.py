"""Pretrain or fine-tune a causal language model on packed rows.

Fine-tune, on a laptop or one GPU:
    python train.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --output_dir runs/chat

Pretrain from scratch:
    python train.py --model_type llama --tokenizer_name openai-community/gpt2 --data book.txt --output_dir runs/book \\
        --config_overrides hidden_size=256,intermediate_size=768,num_hidden_layers=4,num_attention_heads=4

Shard over eight GPUs:
    torchrun --nproc_per_node 8 train.py --model M --data packed --global_batch_size 64 --output_dir runs/big

The same command again resumes a run that was stopped.
"""

from dataclasses import dataclass
from typing import Any, Literal

import cli
from arguments import RunArguments
from data_arguments import DataArguments


@dataclass
class Args(RunArguments, DataArguments):
    """Training.

    --model, --data, --output_dir and the other flags that scripts share are in arguments.py and data_arguments.py.
    """

    learning_rate: float | None = None  # the peak (default: 2e-5; 2e-4 with LoRA; 6e-4 from scratch)
    lr_scheduler_type: Literal[  # the shape of the schedule
        "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"
    ] = "cosine"
    lr_scheduler_kwargs: str | None = None  # its options, as JSON: '{"num_cycles": 3}' or '{"power": 2}'
    warmup_steps: float = 0.03  # a count, or below 1 a share of all steps, rounded down
    optim: Literal["adamw", "adafactor", "sgd"] = "adamw"  # see build_optimizer
    adam_beta1: float = 0.9  # the decay of AdamW's mean gradient
    adam_beta2: float = 0.999  # and of its mean square
    adam_epsilon: float = 1e-8  # added to the root of the latter
    weight_decay: float = 0.0  # never on norms or biases
    max_grad_norm: float = 1.0  # clip the gradient to this norm; 0 does not clip

    block_diag_attn: bool = True  # false lets the examples in a row see each other, as classic pretraining does
    share_prefixes: bool = True  # compute once what examples in a micro-batch start with, wherever that is exact
    tensor_parallel: int = 1  # split each layer over this many processes
    pipeline_parallel: int = 1  # split the stack of layers into this many stages

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_optimizer()
        self.at_least(1, "tensor_parallel", "pipeline_parallel")


if __name__ == "__main__":
    cli.parse(Args)  # --help and typos answer before torch loads

import torch
import torch.nn.functional as F
import transformers

import batches
import decoding
import evaluation
import losses
import measure
import model_parallel
import models
import optimization
import parallel
import patches
import runs
import sources
import speedups
import vocabulary

__all__ = ["Args", "build_optimizer", "main", "token_loss", "train"]


def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """float32 logits (n, vocabulary) and targets (n,) to losses (n,). Called on a few supervised tokens at a time."""
    return F.cross_entropy(logits, targets, reduction="none")


def build_optimizer(net: losses.CausalLoss, args: Args) -> torch.optim.Optimizer:
    groups = optimization.parameter_groups(net, args.learning_rate, args.weight_decay)
    if args.optim == "sgd":
        return torch.optim.SGD(groups)
    if args.optim == "adafactor":
        return optimization.OnWholeTensors(transformers.Adafactor, groups, scale_parameter=False, relative_step=False)
    return torch.optim.AdamW(groups, betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon, fused=True)


def train(args: Args, run: runs.Run, batcher: batches.Batcher, steps: int, flops: measure.Flops) -> None:
    net, world, rows = run.net, run.world, run.data.splits["train"]
    optimizer = build_optimizer(net, args)
    schedule = optimization.schedule(args, steps)

    def prepare(number: int) -> batches.Step:
        return batcher([rows[i] for i in batches.step_rows(len(rows), number, args.global_batch_size, args.seed)])

    for number, step in batches.ahead(prepare, run.resume(optimizer, steps)):
        with run.timed_step(number):
            # Each pass adds its summed loss over the whole step's count, so how the step is cut up changes nothing.
            weight, scale = 1 / max(step.targets, 1), run.loss_scale.value
            loss = torch.zeros((), device=world.device)
            optimization.clear_gradients(net, world)
            if world.pipeline > 1:
                run.stop_if_asked()
                loss = model_parallel.pipeline_step(net, step.batches, world, weight * scale) * weight
            else:
                for batch in step.batches:
                    run.stop_if_asked()
                    parallel.sync_gradients(net, last=batch is step.batches[-1])
                    with world.autocast():
                        part = net(batch) * weight
                    (part * scale).backward()
                    loss += part.detach()

            grad_norm = optimization.clip_gradients(net, world, args.max_grad_norm, scale)
            optimization.set_learning_rate(optimizer, schedule(number))
            if run.loss_scale.accepts(grad_norm):
                optimizer.step()

        run.log_step(loss, grad_norm, step.tokens, sum(map(flops, step.batches)), shared_tokens=step.shared)
        if "validation" in run.data.splits and run.due(number, args.eval_steps):
            run.report("validation", _evaluate(args, run, batcher, "validation"))
        run.save_if_due()


def _evaluate(args: Args, run: runs.Run, batcher: batches.Batcher, split: str) -> dict[str, float]:
    data, rows = run.data, run.data.splits[split]
    scores = evaluation.causal_loss(run.net, rows, batcher, args.global_batch_size, data.source_names)

    def complete(prompts: list[Any], numbers: list[int]) -> list[str]:
        model, ids = run.whole_model(), [prompt.input_ids for prompt in prompts]
        with run.world.autocast():
            return decoding.complete(
                model, data.tokenizer, ids, args.generation_max_length, stop_token_ids=data.stop_token_ids
            )

    if args.metrics:
        scores |= evaluation.generation_scores(args, run.world, rows, data.tokenizer, complete)
    return scores


def main(args: Args) -> None:
    with (
        parallel.launch(args, args.tensor_parallel, args.pipeline_parallel) as world,
        runs.guarded(args, world) as stack,
    ):
        # The data and the model. No weights are in memory yet.
        config, tokenizer = vocabulary.load_config(args), vocabulary.load_tokenizer(args)
        length = vocabulary.sequence_limit(config, args.max_seq_length)
        data = sources.open_data(args, tokenizer, length, models.vocabulary_size(args, config, tokenizer))
        scored = evaluation.check_splits(args, data)
        model = models.load_model(args, config, tokenizer, data.stop_token_ids, rows=data.splits.get("train"))
        net = losses.CausalLoss(model, token_loss)

        # The plan.
        attention = speedups.pack_attention(net, args, world, data.max_seq_length)
        unshared = speedups.why_not_shared(net) if args.share_prefixes else "--share_prefixes is false"
        collator = patches.PackingCollator(args.block_diag_attn, share_prefixes=not unshared)
        size = batches.rows_per_pass(args, world, data.max_seq_length)
        grow = not unshared and not args.micro_batch_size and world.pipeline == 1
        batcher = batches.Batcher(world, collator, size, grow, one_by_one=bool(net.unpackable))
        steps = 0 if args.eval_only else batches.count_steps(len(data.splits["train"]), args)
        prefixes = f"not shared: {unshared}" if unshared else "shared"
        runs.announce(args, world, net, data, steps, size, attention=attention, prefixes=prefixes)
        if args.dry_run:
            return

        # Each process takes its part of the model.
        run, flops = runs.Run(args, world, stack, net, data), measure.Flops.of(net.model)
        with parallel.place(net, world, args, models.initial_weights(net.model, args.seed)):
            model_parallel.split_tensors(net, world)
            model_parallel.split_layers(net, world)
        speedups.compare_with_stock(net, batcher, args)
        speedups.speed_up_layers(net.model, args, world)

        if args.eval_only:
            for split in scored:
                run.report(split, _evaluate(args, run, batcher, split))
            return
        train(args, run, batcher, steps, flops)
        best = run.load_best()
        if "test" in scored:
            run.report("test", _evaluate(args, run, batcher, "test"), best)
        run.finish(best)


if __name__ == "__main__":
    cli.run(main, Args)
