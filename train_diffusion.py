"""Train a simplex diffusion model (TESS, TESS 2) on packed rows, from an encoder or a causal decoder.

Teach RoBERTa to reply, on a laptop or one GPU:
    python train_diffusion.py --model FacebookAI/roberta-base --data pairs.jsonl --max_target_length 64 \\
        --self_condition logits_mean --learning_rate 1e-4 --output_dir runs/tess

Adapt a decoder on plain text, sharded over eight GPUs:
    torchrun --nproc_per_node 8 train_diffusion.py --model M --data corpus.jsonl --conditional_generation ul2 \\
        --self_condition logits_mean --global_batch_size 64 --output_dir runs/tess2

The same command again resumes a run that was stopped. generate.py samples from the result.
"""

from dataclasses import dataclass, field
from typing import Literal

from packtrain import cli, console
from packtrain.flags.data import DataArguments
from packtrain.flags.diffusion import (
    DenoiserArguments,
    Objective,
    ObjectiveArguments,
    SelfCondition,
    read_settings,
    store_settings,
)
from packtrain.flags.run import TrainingArguments


@dataclass(kw_only=True)
class Args(DenoiserArguments, ObjectiveArguments, TrainingArguments, DataArguments):
    """What most runs set.

    The method's other flags are in diffusion_arguments.py; the rest, in arguments.py and data_arguments.py.
    """

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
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
    # (default: seq2seq for an example with a prompt, else ul2)
    conditional_generation: Objective | None = None
    # how the previous prediction joins the input (default: none)
    self_condition: SelfCondition | None = None
    # rows per step, over all processes
    global_batch_size: int = 8
    # passes over the data (default: 1)
    num_train_epochs: float | None = None
    # optimizer steps, in place of --num_train_epochs
    max_steps: int | None = None
    # the peak (default: 2e-5; 2e-4 with LoRA; 6e-4 from scratch)
    learning_rate: float | None = None
    # the time embedding's peak (default: --learning_rate)
    timestep_embed_lr: float | None = None
    # train a LoRA adapter; implied when --model is one, unless false: that merges it
    use_lora: bool | None = None
    # steps between validations, or a share of the run (default: only at the end)
    eval_steps: float | None = None
    # print the plan, an example and a memory estimate, and train nothing
    dry_run: bool = False

    # how a chat becomes examples
    exchanges: Literal["first", "pairs", "multiturn", "sliding_window"] = "multiturn"
    # follows from the objective
    pad_to_max_target_length: bool = field(default=False, init=False)
    # the kernel
    attention: Literal["auto", "flash", "varlen", "efficient", "flex", "sdpa"] = "auto"
    # sample four examples at each evaluation, or else at each checkpoint
    log_generated_texts: bool = True
    # for those; scores use the most
    num_inference_diffusion_steps: list[int] = field(default_factory=lambda: [10])
    # also sample every evaluation example, and score its last simplex
    compute_eval_loss_with_simplex: bool = False

    script = "train_diffusion.py"  # a copy that keeps this line resumes this script's runs

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "timestep_embed_lr")
        if min(self.num_inference_diffusion_steps, default=0) < 1:
            raise console.UserError("--num_inference_diffusion_steps takes counts of at least 1.")
        if self.disable_timestep_embed and self.timestep_embed_lr is not None:
            raise console.UserError("Give either --disable_timestep_embed or --timestep_embed_lr.")
        if self.resize_position_embeddings not in (None, "none") and not self.max_seq_length:
            raise console.UserError(
                "--resize_position_embeddings needs the --max_seq_length to grow to."
            )


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from packtrain import patches
from packtrain.data import batches, sources
from packtrain.methods import diffusion_objectives, simplex_evaluation, simplex_model
from packtrain.methods.diffusion_objectives import DiffusionExample
from packtrain.methods.simplex_noise import derive_seed
from packtrain.model import configs, families
from packtrain.parallel import fsdp
from packtrain.training import optimization, planning, runs
from packtrain.training.optimization import build_optimizer as build_plain_optimizer


def build_optimizer(net: simplex_model.Denoiser, args: Args) -> torch.optim.Optimizer:
    rate = args.learning_rate or 0.0
    rates = {
        "timestep_embed": rate if args.timestep_embed_lr is None else args.timestep_embed_lr,
        "time_warp": 1e-3,
    }
    # Its mask is d inputs of size 1, which would drown the tokens in a step.
    if net.settings.deepmind_conditional:
        rates["project_to_hidden_size"] = rate / net.model.config.hidden_size
    return build_plain_optimizer(net, args, rates)


def forward_backward(
    run: runs.Run, step: batches.Step[list[DiffusionExample]], number: int
) -> torch.Tensor:
    """Leave the step's gradient on the weights. Returns this process's part of the loss."""
    net, world = run.net, run.world
    run.seed_dropout(number)
    optimization.clear_gradients(net, world)
    # Each micro-batch adds its summed loss over the whole step's count, so how the step is cut up
    # changes nothing. The scale keeps fp16 gradients from underflowing, and is otherwise 1.
    weight, scale = 1 / max(step.targets, 1), run.loss_scale.value
    # One coin for the whole step: under FSDP, all processes must run the layers equally often.
    self_conditioned = derive_seed(run.args.seed, number, "self-condition") % 2 == 0

    loss = torch.zeros((), device=world.device)
    for examples in step.batches:  # gradient accumulation
        run.stop_if_asked()
        fsdp.sync_gradients(net, last=examples is step.batches[-1])
        with world.autocast():
            part = net(examples, self_conditioned) * weight
        (part * scale).backward()
        loss += part.detach()
    return loss


def train(args: Args, run: runs.Run, masker: diffusion_objectives.ObjectiveBatcher) -> None:
    net, world, rows = run.net, run.world, run.data.splits["train"]
    assert isinstance(net, simplex_model.Denoiser)
    optimizer = build_optimizer(net, args)
    schedule = optimization.schedule(args, run.steps)

    def prepare(number: int) -> batches.Step[list[DiffusionExample]]:  # in a thread, one step ahead
        chosen = batches.step_rows(len(rows), number, args.global_batch_size, args.seed)
        return masker([rows[i] for i in chosen], derive_seed(args.seed, number), training=True)

    numbers = run.resume(optimizer, run.steps)
    if args.eval_on_start and run.step == 0:
        run.report("validation", simplex_evaluation.scores(args, run, masker, "validation"))

    for number, step in batches.prefetch(prepare, numbers):
        with run.timing(number):
            loss = planning.shrinking_on_out_of_memory(forward_backward, run, step, number, masker)
            # The norm is the step's one wait for the device.
            grad_norm = optimization.clip_gradients(
                net, world, args.max_grad_norm, run.loss_scale.value, optimizer
            )
            optimization.set_learning_rate(optimizer, schedule(number))
            if run.loss_scale.accepts(grad_norm):  # all processes skip a step that is not finite
                optimizer.step()

        run.log_step(loss, grad_norm, step.tokens)
        if "validation" in run.data.splits and run.due(number, args.eval_steps):
            run.report("validation", simplex_evaluation.scores(args, run, masker, "validation"))
        if args.log_generated_texts and run.due(number, args.eval_steps or args.save_steps):
            simplex_evaluation.log_samples(args, run, masker)
        run.save_if_due()
        if run.stops_early:
            break


def _configure(args: Args, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    """Put the diffusion settings in the config, and the reply's fill in the flags. Returns the length of a row."""
    if families.kind(config) == "masked":
        raise console.UserError(
            f"{args.model} is a masked diffusion model. Train it further with train_masked.py."
        )
    stored, shifted = read_settings(config), simplex_model.is_shifted(config)
    grows = store_settings(config, args).resize_position_embeddings != "none"
    if reason := patches.why_not_packable(config, args.max_seq_length or 2048):
        raise console.UserError(
            f"Diffusion needs packed two-way attention, and {reason}. Use a RoBERTa, Llama or the like."
        )
    if getattr(config, "output_router_logits", False):
        raise console.UserError(
            "Diffusion has no router loss. Pass --config_overrides output_router_logits=false"
        )
    if args.is_causal and not shifted:
        raise console.UserError("--is_causal is for decoders, and this model is an encoder.")
    if args.extra_padding_ratio and tokenizer.pad_token_id in (None, tokenizer.eos_token_id):
        raise console.UserError(
            "--extra_padding_ratio needs a tokenizer whose pad token is not its end token."
        )
    if not (shifted or grows) and (args.max_seq_length or 0) > (
        limit := simplex_model.position_limit(config)
    ):
        raise console.UserError(
            f"The model has {limit} positions. Lower --max_seq_length, or give --resize_position_embeddings."
        )
    length = (grows and args.max_seq_length) or configs.sequence_limit(config, args.max_seq_length)

    if args.conditional_generation in (None, "seq2seq"):
        diffusion_objectives.fill_replies(
            args, tokenizer, length, stored.max_target_length if stored else None
        )
        store_settings(config, args)
    return diffusion_objectives.room_for_text(args, length, shifted)


def _check_data(args: Args, data: sources.Data, config: PreTrainedConfig) -> None:
    if args.conditional_generation == "seq2seq" and not data.has_prompts:
        raise console.UserError(
            "--conditional_generation seq2seq needs prompts and replies. For plain text, use ul2."
        )
    if args.metrics and not data.has_prompts:
        raise console.UserError(
            "--metrics scores replies to prompts, and this data is plain text. Use generate.py."
        )
    if data.has_prompts and not args.conditional_generation:
        for flag in args.changed("extra_padding_ratio", "eval_context_size"):
            console.notice(f"{flag} applies only to the examples that have no prompt.")
    longest = (
        data.has_prompts and args.pad_to_max_target_length and args.max_target_length
    ) or data.max_seq_length
    if args.truncation_length >= longest:
        raise console.UserError(
            f"--truncation_length would leave no target. Keep it below {longest}."
        )
    room = diffusion_objectives.room_for_text(
        args, simplex_model.position_limit(config), simplex_model.is_shifted(config)
    )
    if data.max_seq_length > room:
        raise console.UserError(
            f"Rows have up to {data.max_seq_length} tokens, and the model has room for {room}."
        )


def _describe(args: Args, data: sources.Data, net: simplex_model.Denoiser) -> str:
    objective = args.conditional_generation or ("seq2seq" if data.has_prompts else "ul2")
    settings = [
        f"{name} {value}"
        for name, value in vars(net.settings).items()
        if value not in (False, "none")
    ]
    return ", ".join([objective, *settings])


def main(args: Args) -> dict[str, float]:
    """Returns the final metrics."""
    with planning.open_run(args, float64=True) as setup:
        world, config, tokenizer = setup.world, setup.config, setup.tokenizer
        data = setup.data = runs.load_data(
            args, config, tokenizer, _configure(args, config, tokenizer)
        )
        model = setup.load_model(
            simplex_model.load_options(config, args.max_seq_length or 0)
        )  # with diffusion's own modules
        _check_data(args, data, model.config)

        net = simplex_model.Denoiser(
            model, simplex_model.special_tokens(tokenizer, data.stop_token_ids)
        )
        masker = diffusion_objectives.ObjectiveBatcher(
            args, net.specials, simplex_model.is_shifted(config), world.dp_size, world.dp_rank
        )
        run, _ = setup.prepare(  # pack, shard, compile, fit the memory, print the plan
            net,
            forward_backward,
            lambda _: masker,
            check_rows=net.plain_examples,
            diffusion=_describe(args, data, net),
        )
        if args.dry_run:
            return {}

        def score(split: str) -> dict[str, float]:
            return simplex_evaluation.scores(args, run, masker, split)

        if args.eval_only:
            return run.score_only(score)
        train(args, run, masker)
        return run.test_and_export(score)


if __name__ == "__main__":
    cli.run(main, Args)
