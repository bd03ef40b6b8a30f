"""What a diffusion run reports between steps: its loss on a split, scores of its replies, and a few samples."""

import functools
import json
import math
from typing import Protocol, cast

import numpy as np
import torch

from packtrain import console
from packtrain.data.prompts import Prompt
from packtrain.data.rows import Row
from packtrain.flags.diffusion import Objective, SamplerArguments
from packtrain.methods import simplex_sampler
from packtrain.methods.diffusion_objectives import ObjectiveBatcher
from packtrain.methods.simplex_model import Denoiser
from packtrain.training import evaluation, reporting
from packtrain.training.runs import Run

_SAMPLES = 4


class _Flags(Protocol):
    """Those that a script adds for evaluation. The rest are read from the run."""

    num_inference_diffusion_steps: list[int]
    compute_eval_loss_with_simplex: bool
    conditional_generation: Objective | None


def scores(args: _Flags, run: Run, masker: ObjectiveBatcher, split: str) -> dict[str, float]:
    """Each example has the same mask, timestep and noise at every evaluation, so that they compare."""
    net, data, rows = cast(Denoiser, run.net), run.data, run.data.splits[split]
    drawer, steps = _drawer(run), max(args.num_inference_diffusion_steps)
    # Losses, counts and simplex losses.
    totals = torch.zeros(3, len(data.source_names), dtype=torch.float64)

    def complete(prompts: list[Prompt], numbers: list[int]) -> list[str]:
        length = run.args.generation_max_length
        asked, seeds = (
            prompts or [Prompt("", [])],
            [(run.args.seed << 32) + n for n in numbers or [0]],
        )
        # One batch on every rank, also on one with no prompt: under FSDP each micro-batch is a collective.
        texts = net.call(
            lambda: simplex_sampler.complete(
                drawer, asked, steps, seeds=seeds, max_new_tokens=length, batch_size=len(asked)
            )
        )
        return texts[: len(prompts)]

    def add(chosen: list[Row]) -> None:
        for examples in masker(chosen, run.args.seed, training=False).batches:
            scored = torch.from_numpy(np.concatenate([e.is_scored[e.is_target] for e in examples]))
            losses, simplex_losses = (
                net.eval_losses(examples, self_conditioned=True).cpu(),
                torch.zeros(len(scored)),
            )
            if args.compute_eval_loss_with_simplex:
                simplex_losses = net.call(
                    functools.partial(simplex_sampler.denoise, drawer, examples, steps)
                )[1].cpu()
            sources = np.repeat([e.source for e in examples], [e.is_scored.sum() for e in examples])
            parts = torch.stack([losses, torch.ones_like(losses), simplex_losses[scored]]).double()
            totals.index_add_(1, torch.from_numpy(sources), parts)

    with evaluation.evaluating(net), run.world.autocast():
        evaluation.evaluate(net, rows, run.args.global_batch_size, add)
        totals = run.world.sum(totals)
        if not totals[1].sum():
            raise console.UserError(
                f"The {split} split has no target. Lower --eval_context_size or --truncation_length."
            )
        result = evaluation.loss_scores(totals[:2], data.source_names)
        result["eval_perplexity"] = math.exp(min(result["eval_loss"], 700))
        if args.compute_eval_loss_with_simplex:
            result["eval_simplex_loss"] = float(totals[2].sum() / totals[1].sum())
        if run.args.metrics:
            result |= evaluation.generation_scores(
                run.args, run.world, rows, data.tokenizer, complete
            )
    return result


def log_samples(args: _Flags, run: Run, masker: ObjectiveBatcher) -> None:
    """Denoise the first examples of the validation split, or else of the training split, into samples.jsonl."""
    rows, records = (
        run.data.splits["validation" if "validation" in run.data.splits else "train"],
        [],
    )
    examples = masker.mask(
        [rows[i] for i in range(min(_SAMPLES, len(rows)))], run.args.seed, False
    )[:_SAMPLES]
    drawer, infills = (
        _drawer(run),
        [args.conditional_generation == "span_infilling"] * len(examples),
    )
    with evaluation.evaluating(run.net), run.world.autocast():  # every rank draws the same
        for steps in args.num_inference_diffusion_steps:
            tokens, _ = drawer.denoiser.call(
                functools.partial(simplex_sampler.denoise, drawer, examples, steps)
            )
            texts = drawer.layout.decode(examples, tokens, infills)
            for example, text in zip(examples, texts, strict=True):
                given, truth = (
                    example.tokens[mask].tolist()
                    for mask in (~example.is_target, example.is_target)
                )
                prompt, reference = drawer.tokenizer.batch_decode(
                    [given, truth], skip_special_tokens=True
                )
                record = {
                    "prompt": prompt,
                    "completion": text,
                    "references": [reference],
                    "diffusion_steps": steps,
                }
                records.append({"step": run.step, **record})
                console.say(
                    f"sample, {console.counted(steps, 'step')}: {prompt[-80:]!r} -> {text!r}"
                )

    def write() -> None:  # a resumed run draws its later samples again
        path = run.folder / "samples.jsonl"
        earlier = map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
        kept = [record for record in earlier if record["step"] < run.step]
        reporting.write_whole(path, "".join(json.dumps(record) + "\n" for record in kept + records))

    run.world.on_rank_zero(write)


def _drawer(run: Run) -> simplex_sampler.SimplexSampler:
    """Sampling runs on the model as it is sharded, so it needs no whole copy."""
    return simplex_sampler.SimplexSampler(
        cast(Denoiser, run.net), run.data.tokenizer, SamplerArguments(gap_marker="")
    )
