"""Train a simplex diffusion model (TESS, TESS 2), from an encoder or a causal decoder.

Teach RoBERTa to reply, on a laptop or one GPU:
    python train_diffusion.py --model FacebookAI/roberta-base --data pairs.jsonl \\
        --self_condition logits_mean --learning_rate 1e-4 --output_dir runs/tess

Adapt a decoder on plain text, sharded over eight GPUs:
    torchrun --nproc_per_node 8 train_diffusion.py --model M --data corpus.jsonl \\
        --conditional_generation ul2 --self_condition logits_mean --global_batch_size 64 \\
        --output_dir runs/tess2

The same command again resumes a run that was stopped. generate.py samples from the result.
"""

from dataclasses import asdict, dataclass, field
from typing import Literal

from packtrain import cli
from packtrain.flags.diffusion import (
    DenoiserArguments,
    Objective,
    ObjectiveArguments,
    SelfCondition,
    store_settings,
)
from packtrain.flags.training import TrainingArguments


@dataclass(kw_only=True)
class Args(DenoiserArguments, ObjectiveArguments, TrainingArguments):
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
    # pad replies to this many tokens, and drop longer ones (default: the longest, outliers aside)
    max_target_length: int | None = None
    # the objective, which picks the tokens to generate
    # (default: seq2seq for an example with a prompt, else ul2)
    conditional_generation: Objective | None = None
    # how the previous prediction is combined with the input (default: none)
    self_condition: SelfCondition | None = None
    # packed rows per step, over all processes (default: 8, or fewer if that makes under 40 steps)
    global_batch_size: int | None = None
    # passes over the data (default: 1)
    num_train_epochs: float | None = None
    # optimizer steps, in place of --num_train_epochs
    max_steps: int | None = None
    # the peak learning rate (default: 2e-5; 2e-4 with LoRA; 6e-4 from scratch)
    learning_rate: float | None = None
    # the time embedding's peak learning rate (default: --learning_rate)
    timestep_embed_lr: float | None = None
    # train a LoRA adapter; false merges an adapter that is given as --model
    # (default: true if --model is an adapter)
    use_lora: bool | None = None
    # steps between validations; below 1, a share of the run (default: only at the end)
    eval_steps: float | None = None
    # print the start-up summary, an example and a memory estimate, and train nothing
    dry_run: bool = False

    # how a chat becomes examples: its first exchange, each exchange alone (pairs), each reply with
    # its history (multiturn), or multiturn restarted at each exchange (sliding_window)
    exchanges: Literal["first", "pairs", "multiturn", "sliding_window"] = "multiturn"
    # follows from the objective
    pad_to_max_target_length: bool = field(default=False, init=False)
    # the attention kernel
    attention: Literal["auto", "flash", "varlen", "efficient", "flex", "sdpa"] = "auto"
    # sample four examples at each evaluation, or else at each checkpoint
    log_generated_texts: bool = True
    # denoising steps for the logged samples, one for each count; scores use the largest count
    num_inference_diffusion_steps: list[int] = field(default_factory=lambda: [10])
    # also sample every evaluation example, and score its last simplex
    compute_eval_loss_with_simplex: bool = False

    script = "train_diffusion.py"  # a copy that keeps this line resumes this script's runs
    takes_images = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "timestep_embed_lr")
        if min(self.num_inference_diffusion_steps, default=0) < 1:
            raise cli.UserError("--num_inference_diffusion_steps takes counts of at least 1.")
        if self.disable_timestep_embed and self.timestep_embed_lr is not None:
            raise cli.UserError("Give either --disable_timestep_embed or --timestep_embed_lr.")
        if self.resize_position_embeddings not in (None, "none") and not self.max_seq_length:
            raise cli.UserError(
                "--resize_position_embeddings needs the --max_seq_length to grow to."
            )


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from packtrain import batches, optimization, patches, planning, sources
from packtrain.data.rows import Row
from packtrain.methods import (
    diffusion_lengths,
    diffusion_objectives,
    simplex_evaluation,
    simplex_model,
)
from packtrain.methods.diffusion_objectives import DiffusionExample
from packtrain.methods.simplex_noise import derive_seed
from packtrain.model import configs, families
from packtrain.parallel import fsdp

Run = planning.Run[Args, simplex_model.Denoiser]
Step = batches.Step[list[DiffusionExample]]


def build_optimizer(net: simplex_model.Denoiser, args: Args) -> torch.optim.Optimizer:
    """The usual optimizer, with learning rates of their own for some of diffusion's modules."""
    rate = args.learning_rate or 0.0
    rates = {"timestep_embed": rate, "time_warp": 1e-3}
    if args.timestep_embed_lr is not None:
        rates["timestep_embed"] = args.timestep_embed_lr
    if net.settings.deepmind_conditional:
        # Its mask is d inputs of size 1, which at the full rate would drown the tokens in a step.
        rates["project_to_hidden_size"] = rate / net.model.config.hidden_size
    return optimization.build_optimizer(net, args, rates)


def forward_backward(run: Run, step: Step, step_number: int) -> Tensor:
    """Leave the step's gradient on the weights. Returns this process's part of the loss."""
    net, world = run.net, run.world
    run.seed_dropout(step_number)
    optimization.clear_gradients(net, world)
    # Each micro-batch adds its summed loss over the whole step's count of targets, so how the step
    # is cut up changes nothing.
    weight = 1 / max(step.targets, 1)
    # One coin for the whole step: under FSDP, all processes must run the layers equally often.
    self_conditioned = derive_seed(run.args.seed, step_number, "self-condition") % 2 == 0

    loss = torch.zeros((), device=world.device)
    for examples in step.batches:  # gradient accumulation
        run.stop_if_asked()
        fsdp.sync_gradients(net, last=examples is step.batches[-1])
        with world.autocast():
            part = net(examples, self_conditioned) * weight
        (part * run.loss_scale.value).backward()  # the scale is 1, except in fp16
        loss += part.detach()
    return loss


def train(
    args: Args, run: Run, batcher: batches.Batcher, evaluator: simplex_evaluation.Evaluator
) -> None:
    optimizer = build_optimizer(run.net, args)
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
        if args.log_generated_texts and run.is_due(
            run.intervals.validation or run.intervals.saving
        ):
            evaluator.log_samples(run)
        run.validate_and_save()


# ---------------------------------------------------------------- setting up


def configure(
    args: Args, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> int | None:
    """Put the diffusion settings in the config.

    Returns the length of a row, or None where that is as in any other script.
    """
    if families.kind(config) == "masked":
        raise cli.UserError(
            f"{args.model} is a masked diffusion model. Train it further with train_masked.py."
        )
    is_decoder = simplex_model.is_shifted(config)
    settings = store_settings(config, args, args.max_target_length)
    grows_positions = settings.resize_position_embeddings != "none"
    check_model(args, config, tokenizer, is_decoder, grows_positions)

    if grows_positions and args.max_seq_length:
        return diffusion_objectives.room_for_text(args, args.max_seq_length, is_decoder)
    length = configs.sequence_limit(config, args.max_seq_length)
    room = diffusion_objectives.room_for_text(args, length, is_decoder)
    return room if room < length else None


def check_model(
    args: Args,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    is_decoder: bool,
    grows_positions: bool,
) -> None:
    if reason := patches.why_not_packable(config, args.max_seq_length or 2048):
        raise cli.UserError(
            f"Diffusion needs packed two-way attention, and {reason}. "
            "Use a RoBERTa, Llama or the like."
        )
    if getattr(config, "output_router_logits", False):
        raise cli.UserError(
            "Diffusion has no router loss. Pass --config_overrides output_router_logits=false"
        )
    if args.is_causal and not is_decoder:
        raise cli.UserError("--is_causal is for decoders, and this model is an encoder.")
    if args.extra_padding_ratio and tokenizer.pad_token_id in (None, tokenizer.eos_token_id):
        raise cli.UserError(
            "--extra_padding_ratio needs a tokenizer whose pad token is not its end token."
        )
    if args.max_seq_length and not (is_decoder or grows_positions):
        limit = simplex_model.position_limit(config)
        if args.max_seq_length > limit:
            raise cli.UserError(
                f"The model has {limit} positions. "
                "Lower --max_seq_length, or give --resize_position_embeddings."
            )


def check_data(args: Args, data: sources.Data, config: PreTrainedConfig) -> None:
    if args.conditional_generation == "seq2seq" and not data.has_prompts:
        raise cli.UserError(
            "--conditional_generation seq2seq needs prompts and replies. For plain text, use ul2."
        )
    if args.metrics and not data.has_prompts:
        raise cli.UserError(
            "--metrics scores replies to prompts, and this data is plain text. Use generate.py."
        )
    for_text = args.changed("extra_padding_ratio", "eval_context_size")
    if for_text and not (args.conditional_generation or diffusion_objectives.has_plain_text(data)):
        raise cli.UserError(
            f"{for_text[0]} is for plain text, and every example here has a prompt. Leave it out."
        )
    if reason := patches.why_not_packable(config, data.max_seq_length):
        raise cli.UserError(f"Diffusion needs packed rows, and {reason}. Lower --max_seq_length.")

    longest_target = data.max_seq_length
    if data.has_prompts and args.pad_to_max_target_length and args.max_target_length:
        longest_target = args.max_target_length
    if args.truncation_length >= longest_target:
        raise cli.UserError(
            f"--truncation_length would leave no target. Keep it below {longest_target}."
        )

    positions = simplex_model.position_limit(config)
    room = diffusion_objectives.room_for_text(args, positions, simplex_model.is_shifted(config))
    if data.max_seq_length > room:
        raise cli.UserError(
            f"Rows have up to {data.max_seq_length} tokens, and the model has room for {room}."
        )


def describe(args: Args, data: sources.Data, net: simplex_model.Denoiser) -> str:
    """The objective and the settings that are in use, for the start-up summary."""
    parts: list[str] = [args.conditional_generation or ("seq2seq" if data.has_prompts else "ul2")]
    for name, value in asdict(net.settings).items():
        if value not in (False, "none"):
            parts.append(f"{name} {value}")
    return ", ".join(parts)


def main(args: Args) -> dict[str, float]:
    """Set the run up, train, and write the model. Returns the final metrics."""
    log_files = [simplex_evaluation.SAMPLES_FILE] if args.log_generated_texts else []
    with planning.open_run(args, log_files=log_files, float64=True) as setup:
        config, tokenizer = setup.config, setup.tokenizer
        trained_length = diffusion_lengths.trained_length(config)
        row_length = configure(args, config, tokenizer)
        # These options add diffusion's own modules to the model.
        options = simplex_model.load_options(config, args.max_seq_length or 0)
        if args.conditional_generation in (None, "seq2seq") and args.train_on != "all":
            data, reply_length = diffusion_lengths.load_filled_data(
                setup, trained_length, row_length, options, spare=args.truncation_length
            )
            store_settings(config, args, reply_length)  # generate.py writes replies of this length
        else:
            data = setup.load_data(args, row_length, options)
        model = setup.load_model(options)
        check_data(setup.args, data, model.config)

        specials = simplex_model.special_tokens(tokenizer, data.stop_token_ids)
        net = simplex_model.Denoiser(model, specials)
        objectives = diffusion_objectives.Objectives(
            args, specials, simplex_model.is_shifted(config)
        )
        evaluator = simplex_evaluation.Evaluator(
            objectives, args.num_inference_diffusion_steps, args.compute_eval_loss_with_simplex
        )

        def make_step(batcher: batches.Batcher, rows: list[Row], step_number: int) -> Step:
            seed = derive_seed(args.seed, step_number)
            return objectives.make_step(batcher, rows, seed, training=True)

        lines = {
            "prefixes": "not shared: each example has noise of its own",
            "diffusion": describe(args, data, net),
        }
        # Pack, shard and compile the net, fit it to the memory, and print the summary.
        run, batcher = setup.prepare(
            net,
            forward_backward,
            make_step=make_step,
            score=evaluator.scores,
            share_prefixes=False,
            check_rows=net.plain_examples,
            lines=lines,
        )
        if run.trains:  # neither --dry_run nor --eval_only
            train(args, run, batcher, evaluator)
        return run.finish()


if __name__ == "__main__":
    cli.run(main, Args)
