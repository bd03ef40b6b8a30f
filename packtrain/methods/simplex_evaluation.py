"""What a simplex diffusion run reports between steps: a split's scores, and a few samples."""

import functools
import json
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from packtrain import console
from packtrain.data.batches import Batcher
from packtrain.data.prompts import Prompt
from packtrain.data.rows import Row
from packtrain.flags.diffusion import SamplerArguments
from packtrain.flags.training import TrainingArguments
from packtrain.methods import simplex_sampler
from packtrain.methods.diffusion_objectives import DiffusionExample, Objectives
from packtrain.methods.simplex_model import Denoiser
from packtrain.training import evaluation, reporting, runs

SAMPLES_FILE = "samples.jsonl"
_SAMPLES = 4

Run = runs.Run[TrainingArguments, Denoiser]


@dataclass(frozen=True)
class Evaluator:
    """Each example has the same mask, timestep and noise at every evaluation, so scores compare."""

    objectives: Objectives
    sampling_steps: list[int]  # samples are drawn with each count, and scores use the highest
    scores_simplex: bool  # also sample every example, and score its last simplex

    def scores(self, run: Run, batcher: Batcher, split: str) -> dict[str, float]:
        """The loss on a split, and any --metrics of the replies that the model writes."""
        with run.world.autocast():
            scores = self._loss_scores(run, batcher, split)
            if run.args.metrics:
                complete = functools.partial(self._complete, run)
                scores |= evaluation.generation_scores(run, split, complete)
        return scores

    def _loss_scores(self, run: Run, batcher: Batcher, split: str) -> dict[str, float]:
        names = run.data.source_names
        totals = torch.zeros(3, len(names), dtype=torch.float64)  # losses, counts, simplex losses

        def add(rows: list[Row]) -> None:
            step = self.objectives.make_step(batcher, rows, run.args.seed, training=False)
            for examples in step.batches:
                losses = run.net.eval_losses(examples, self_conditioned=True).cpu()  # (scored,)
                simplex_losses = torch.zeros_like(losses)
                if self.scores_simplex:
                    simplex_losses = self._simplex_losses(run, examples)
                counts = [example.is_scored.sum() for example in examples]
                sources = np.repeat([example.source for example in examples], counts)
                parts = torch.stack([losses, torch.ones_like(losses), simplex_losses])
                totals.index_add_(1, torch.from_numpy(sources), parts.double())

        evaluation.evaluate(run.net, run.data.splits[split], run.batch_size, add)
        totals = run.world.sum(totals)
        count = totals[1].sum()
        if not count:
            raise console.UserError(
                f"The {split} split has no target. "
                "Lower --eval_context_size or --truncation_length."
            )
        scores = evaluation.loss_scores(totals[:2], names)
        scores["eval_perplexity"] = math.exp(min(scores["eval_loss"], 700))
        if self.scores_simplex:
            scores["eval_simplex_loss"] = float(totals[2].sum() / count)
        return scores

    def _simplex_losses(self, run: Run, examples: list[DiffusionExample]) -> Tensor:
        """Sample the examples, and give each scored target's loss under the last simplex."""
        _, losses = _denoise(run, examples, max(self.sampling_steps))
        is_scored = np.concatenate([example.is_scored[example.is_target] for example in examples])
        return losses.cpu()[torch.from_numpy(is_scored)]

    def _complete(self, run: Run, prompts: list[Prompt], places: list[int]) -> list[str]:
        """Write this rank's replies in one batch."""
        # Under FSDP each batch is a collective, so a rank with no prompt runs an empty one.
        asked = prompts or [Prompt("", [])]
        complete = functools.partial(
            simplex_sampler.complete,
            _sampler(run),
            asked,
            max(self.sampling_steps),
            seeds=[(run.args.seed << 32) + place for place in places or [0]],
            max_new_tokens=run.args.generation_max_length,
            batch_size=len(asked),
        )
        return run.net.call(complete)[: len(prompts)]

    def log_samples(self, run: Run) -> None:
        """Denoise the first examples of the validation split, or else of the training split.

        Every rank draws the same. They are shown, and added to samples.jsonl.
        """
        rows = run.data.splits["validation" if "validation" in run.data.splits else "train"]
        first_rows = [rows[index] for index in range(min(_SAMPLES, len(rows)))]
        examples = self.objectives.examples(first_rows, run.args.seed, training=False)[:_SAMPLES]
        infills = [self.objectives.args.conditional_generation == "span_infilling"] * len(examples)

        records = []
        for steps in self.sampling_steps:
            with evaluation.evaluating(run.net), run.world.autocast():
                tokens, _ = _denoise(run, examples, steps)
            layout = _sampler(run).layout
            texts = layout.decode(examples, tokens, infills)
            replies = layout.replies(examples, tokens, infills)
            for example, text, reply in zip(examples, texts, replies, strict=True):
                parts = [example.tokens[~example.is_target], example.tokens[example.is_target]]
                prompt, reference = run.data.tokenizer.batch_decode(
                    [part.tolist() for part in parts], skip_special_tokens=True
                )
                record = {
                    "step": run.step,
                    "prompt": prompt,
                    "completion": text,
                    "references": [reference],
                    "finish_reason": reply.finish_reason,
                    "diffusion_steps": steps,
                }
                records.append(record)
                console.say(
                    f"sample, {console.counted(steps, 'step')}: {prompt[-80:]!r} -> {text!r}"
                )
        run.world.on_rank_zero(lambda: _write_samples(run, records))


def _sampler(run: Run) -> simplex_sampler.SimplexSampler:
    """It samples from the model as that is sharded, and so needs no whole copy."""
    options = SamplerArguments(gap_marker="")
    return simplex_sampler.SimplexSampler(run.net, run.data.tokenizer, options)


def _denoise(run: Run, examples: list[DiffusionExample], steps: int) -> tuple[Tensor, Tensor]:
    return run.net.call(lambda: simplex_sampler.denoise(_sampler(run), examples, steps))


def _write_samples(run: Run, records: list[dict[str, object]]) -> None:
    path = run.folder / SAMPLES_FILE
    lines = path.read_bytes().splitlines() if path.exists() else []
    # A resumed run draws its later samples again.
    earlier = [record for record in map(json.loads, lines) if record["step"] < run.step]
    reporting.write_whole(path, "".join(json.dumps(record) + "\n" for record in earlier + records))
