"""Pretrain or fine-tune a causal language model on packed rows.

Fine-tune, on a laptop or one GPU:
    python train.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl \\
        --output_dir runs/chat

Pretrain from scratch:
    python train.py --model_type llama --tokenizer_name openai-community/gpt2 --data book.txt \\
        --config_overrides hidden_size=256,intermediate_size=768,num_hidden_layers=4 \\
        --output_dir runs/book

Shard over eight GPUs:
    torchrun --nproc_per_node 8 train.py --model M --data packed --global_batch_size 64 \\
        --output_dir runs/big

The same command again resumes a run that was stopped.
"""

from dataclasses import dataclass, field

from packtrain import cli
from packtrain.flags.specs import ParallelDims
from packtrain.flags.training import TrainingArguments


@dataclass(kw_only=True)
class Args(TrainingArguments):
    """What most runs set.

    The other flags are inherited from the classes in packtrain/flags/.
    """

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # the data to read: files, folders, globs or Hub data sets; each is one source
    data: list[str] = field(default_factory=list)
    # the run folder; the same command again resumes from it
    output_dir: str = ""
    # train, validation and test proportions, such as 98,1,1
    split: str | None = None
    # tokens in a packed row (default: 2,048, or more for a longer example, up to the model's limit)
    max_seq_length: int | None = None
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
    # the LoRA adapter's rank
    lora_rank: int = 16
    # start from random weights; only the architecture and tokenizer come from --model
    from_scratch: bool = False
    # steps between validations; below 1, a share of the run (default: only at the end)
    eval_steps: float | None = None
    # steps between checkpoints; below 1, a share of the run. The last step always saves one
    save_steps: float = 500
    # print the start-up summary, an example and a memory estimate, and train nothing
    dry_run: bool = False

    # each example attends only to itself; false lets a row's examples see each other, as in classic
    # pretraining
    block_diag_attn: bool = True
    # compute a prefix that a micro-batch's examples share only once, where that is exact
    share_prefixes: bool = True
    # split each layer over this many processes
    tensor_parallel: int = 1
    # split the stack of layers into this many stages
    pipeline_parallel: int = 1
    # split each row's tokens over this many processes
    context_parallel: int = 1

    script = "train.py"  # a copy that keeps this line resumes this script's runs

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "tensor_parallel", "pipeline_parallel", "context_parallel")


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import torch
import torch.nn.functional as F
from torch import Tensor

from packtrain import batches, losses, optimization, planning
from packtrain.parallel import fsdp, pipelining

Run = planning.Run[Args, losses.CausalLoss]
Step = batches.Step[batches.Batch]


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The losses (n,) of float32 logits (n, vocabulary) and targets (n,), a chunk at a time."""
    return F.cross_entropy(logits, targets, reduction="none")


def forward_backward(run: Run, step: Step, step_number: int) -> Tensor:
    """Leave the step's gradient on the weights. Returns this process's part of the loss."""
    net, world = run.net, run.world
    run.seed_dropout(step_number)
    optimization.clear_gradients(net, world)
    # Each micro-batch adds its summed loss over the whole step's count of targets, so how the step
    # is cut up changes nothing.
    weight = 1 / max(step.targets, 1)
    scale = run.loss_scale.value  # keeps fp16 gradients from underflowing, and is otherwise 1

    if world.pipeline > 1:  # the stages interleave their forward and backward passes
        run.stop_if_asked()
        return pipelining.pipeline_step(net, step.batches, world, weight * scale) * weight

    loss = torch.zeros((), device=world.device)
    for batch in step.batches:  # gradient accumulation
        run.stop_if_asked()
        fsdp.sync_gradients(net, last=batch is step.batches[-1])
        with world.autocast():
            part = net(batch) * weight
        (part * scale).backward()
        loss += part.detach()
    return loss


def train(args: Args, run: Run, batcher: batches.Batcher) -> None:
    optimizer = optimization.build_optimizer(run.net, args)
    schedule = optimization.schedule(args, run.steps)
    run.resume(optimizer)

    for step_number, step in run.steps_of(batcher):
        with run.timing(step_number):
            loss = run.retry_on_out_of_memory(forward_backward, step, step_number)
            # The norm is the step's one wait for the device. Given the optimizer, fused AdamW may
            # do the clipping, as it reads the gradients anyway.
            grad_norm = optimization.clip_gradients(
                run.net, run.world, args.max_grad_norm, run.loss_scale.value, optimizer
            )
            optimization.set_learning_rate(optimizer, schedule(step_number))
            if run.loss_scale.accepts(grad_norm):  # all processes skip a step that is not finite
                optimizer.step()

        run.log_step(loss, grad_norm, step.tokens, step=step)
        run.validate_and_save()


def main(args: Args) -> dict[str, float]:
    """Set the run up, train, and write the model. Returns the final metrics."""
    dims = ParallelDims(
        tensor=args.tensor_parallel, pipeline=args.pipeline_parallel, context=args.context_parallel
    )
    with planning.open_run(args, dims) as setup:
        setup.identity["--block_diag_attn"] = args.block_diag_attn  # a resume can't change it
        setup.require_causal()
        setup.load_data()
        model = setup.load_model()
        net = losses.CausalLoss(model, token_loss)
        # Pack, shard and compile the net, fit it to the memory, and print the summary.
        run, batcher = setup.prepare(
            net,
            forward_backward,
            share_prefixes=args.share_prefixes,
            block_diag_attn=args.block_diag_attn,
        )
        if run.trains:  # neither --dry_run nor --eval_only
            train(args, run, batcher)
        return run.finish()


if __name__ == "__main__":
    cli.run(main, Args)
