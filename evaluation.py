"""Scores for a split during training: its loss, for each source too, and metrics of what the model writes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

import cli
import metrics
import model_parallel
import parallel
import prompts
import templates
from arguments import RunArguments
from batches import Batcher
from packing import Rows
from parallel import World

__all__ = ["causal_loss", "check_splits", "generation_scores", "loss_scores"]


def check_splits(args: RunArguments, data: Any) -> list[str]:
    """Refuse the flags that need a split which is not there. Returns the splits that --eval_only scores."""
    held_out = [split for split in ("validation", "test") if split in data.splits]
    if args.eval_only:
        return held_out or ["train"]  # data that is not split is all there to be scored
    if "train" not in data.splits:
        raise cli.UserError("The data has no training rows. To only score it, pass --eval_only.")
    wanting = [] if "validation" in held_out else args.changed("eval_steps", "metric_for_best_model")
    if wanting := wanting + ([] if held_out else args.changed("metrics")):
        raise cli.UserError(f"{wanting[0]} needs validation data: give --split, such as 98,2, or --validation_file.")
    return held_out


@torch.no_grad()
def causal_loss(
    net: Any, rows: Any, batcher: Batcher, batch_size: int, source_names: Sequence[str]
) -> dict[str, float]:
    """Cross-entropy per supervised token over all the rows, whatever the layout."""
    world = batcher.world
    totals = torch.zeros(2, len(source_names), dtype=torch.float64)  # losses and counts
    net.eval()
    for start in range(0, len(rows), batch_size):
        for batch in batcher([rows[i] for i in range(start, min(start + batch_size, len(rows)))]).batches:
            if (losses := model_parallel.forward(net, batch, world)) is not None:
                counts = batch["counts"].cpu().double()
                parts = torch.stack([losses.cpu() * counts, counts])
                totals.index_add_(1, batch["sources"].cpu(), parts)
    parallel.reshard(net.train())
    scores = loss_scores(world.sum(totals), source_names)
    return scores | {"eval_perplexity": float(torch.tensor(scores["eval_loss"], dtype=torch.float64).exp())}


def loss_scores(totals: Tensor, source_names: Sequence[str]) -> dict[str, float]:
    """From summed losses and counts (2, sources)."""
    scores = {"eval_loss": float(totals[0].sum() / totals[1].sum())}
    for name, (loss, count) in zip(source_names, totals.T.tolist(), strict=True):
        if count and len(source_names) > 1:
            scores[f"eval_loss/{name}"] = loss / count
    return scores


def generation_scores(
    args: RunArguments,
    world: World,
    rows: Rows,
    tokenizer: PreTrainedTokenizerBase,
    complete: Callable[[list[prompts.Prompt], list[int]], list[str]],
) -> dict[str, float]:
    """--metrics on the split's first prompts. complete(prompts, their numbers) gets this rank's share."""
    asked = prompts.prompts_from_rows(rows, tokenizer, args.max_eval_generations)
    mine = np.array_split(np.arange(len(asked)), world.size)[world.rank].tolist()
    texts = [text for part in world.gather(complete([asked[i] for i in mine], mine)) for text in part]
    reader = templates.own_template(tokenizer)
    texts = [reader.split_reply(text)[1] for text in texts]  # reasoning is not scored
    inputs, references = [prompt.text for prompt in asked], [prompt.references for prompt in asked]
    scores = world.on_first(
        lambda: metrics.score(args.metrics, inputs, texts, references, tokenizer, args, world.device)
    )
    return {f"eval_{name}": value for name, value in scores.items()}
