"""Scores for a split during training: its loss, for each source too, and metrics of what the model writes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from packtrain import console, distributed
from packtrain.data import prompts, templates
from packtrain.data.batches import Batcher
from packtrain.data.rows import Row, Rows
from packtrain.data.sources import Data
from packtrain.distributed import World
from packtrain.flags.run import RunArguments
from packtrain.inference import decoding, metrics
from packtrain.model.nets import Net
from packtrain.parallel import pipelining

_NEED_VALIDATION = (
    "eval_steps",
    "eval_strategy",
    "eval_on_start",
    "early_stopping_patience",
    "metric_for_best_model",
)
_T = TypeVar("_T")


class _Run(Protocol):
    args: RunArguments
    world: World
    data: Data
    net: Net


@contextlib.contextmanager
def evaluating(net: Net) -> Iterator[None]:
    """Without dropout or gradients. Afterwards the net is in the mode that it was in, and sharded again."""
    training = net.training
    with torch.no_grad():
        net.eval()
        yield
    distributed.reshard(net.train(training))


def evaluate(net: Net, rows: Rows, batch_size: int, measure: Callable[[list[Row]], _T]) -> list[_T]:
    """The evaluation loop: what measure() makes of each `batch_size` rows of a split. All ranks call this."""
    with evaluating(net):
        starts = range(0, len(rows), batch_size)
        return [
            measure([rows[i] for i in range(start, min(start + batch_size, len(rows)))])
            for start in starts
        ]


def check_splits(args: RunArguments, data: Data) -> list[str]:
    """Refuse the flags that need a split which is not there. Returns the splits that --eval_only scores."""
    held_out: list[str] = [split for split in ("validation", "test") if split in data.splits]
    if args.eval_only:
        return held_out or ["train"]  # data that is not split is all there to be scored
    if "train" not in data.splits:
        raise console.UserError(
            "The data has no training rows. To only score it, pass --eval_only."
        )
    needy = [name for name in _NEED_VALIDATION if vars(args).get(name) not in (None, False, "no")]
    wanting = [] if "validation" in held_out else [f"--{name}" for name in needy]
    if wanting := wanting + ([] if held_out else args.changed("metrics")):
        raise console.UserError(
            f"{wanting[0]} needs validation data: give --split, such as 98,2, or --validation_file."
        )
    return held_out


def causal_scores(run: _Run, batcher: Batcher, split: str) -> dict[str, float]:
    """A causal model's loss on a split, and any --metrics of what it writes."""
    args, data, rows = run.args, run.data, run.data.splits[split]
    scores = causal_loss(run.net, rows, batcher, args.global_batch_size, data.source_names)

    def complete(asked: list[prompts.Prompt], numbers: list[int]) -> list[str]:
        model = run.net.model
        if run.world.pipeline > 1:  # a stage has only some layers
            model = pipelining.all_stages(run.net, run.world)
        ids, length = [prompt.input_ids for prompt in asked], args.generation_max_length or 256
        with run.world.autocast():
            return decoding.complete(
                model,
                data.tokenizer,
                ids,
                length,
                None,
                stop_token_ids=data.stop_token_ids,
                attention=args.attention,
            )

    if args.metrics:
        scores |= generation_scores(args, run.world, rows, data.tokenizer, complete)
    return scores


def causal_loss(
    net: Net, rows: Rows, batcher: Batcher, batch_size: int, source_names: Sequence[str]
) -> dict[str, float]:
    """Cross-entropy per supervised token over all the rows, whatever the layout."""
    world = batcher.world
    totals = torch.zeros(2, len(source_names), dtype=torch.float64)  # losses and counts

    def add(step_rows: list[Row]) -> None:
        results = [
            (batch, pipelining.eval_losses(net, batch, world))
            for batch in batcher(step_rows).batches
        ]
        for batch, losses in results:  # only now does the host wait for the device
            if losses is not None:
                parts = torch.stack([losses * batch.weights, batch.weights]).cpu().double()
                totals.index_add_(1, batch.source_ids[batch.examples].cpu(), parts)

    net.predictions = None
    evaluate(net, rows, batch_size, add)
    scores = loss_scores(world.sum(totals), source_names)
    scores["eval_perplexity"] = float(torch.tensor(scores["eval_loss"], dtype=torch.float64).exp())
    return scores | {f"eval_{name}": value for name, value in token_accuracy(net, world).items()}


def token_accuracy(net: Net, world: World) -> dict[str, float]:
    """The share of targets that were the likeliest token, if the net has counted them. All ranks call this."""
    right, count = world.sum(
        torch.zeros(2) if net.predictions is None else net.predictions
    ).tolist()
    return {"mean_token_accuracy": right / count} if count else {}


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
    texts = [
        text for part in world.gather(complete([asked[i] for i in mine], mine)) for text in part
    ]
    reader = templates.own_template(tokenizer)
    texts = [reader.split_reply(text)[1] for text in texts]  # reasoning is not scored
    inputs, references = [prompt.text for prompt in asked], [prompt.references for prompt in asked]
    scores = world.on_rank_zero(
        lambda: metrics.score(
            args.metrics, inputs, texts, references, tokenizer, args, world.device
        )
    )
    fewer = {
        f"eval_{name}_count": score.count
        for name, score in scores.items()
        if score.count != len(asked)
    }
    return (
        {f"eval_{name}": float(score) for name, score in scores.items()}
        | {"eval_generations": len(asked)}
        | fewer
    )


@dataclass
class RunningMeans:
    """Means over a step or a split. The sums stay on the device until they are asked for."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    counts: dict[str, Tensor] = field(default_factory=dict)

    def add(self, name: str, values: Tensor, counts: Tensor | None = None) -> None:
        """Each value counts once, unless it is itself a sum of `counts` terms."""
        counts = torch.ones_like(values) if counts is None else counts
        self.sums[name] = values.detach().float().sum() + self.sums.get(name, 0)
        self.counts[name] = counts.float().sum() + self.counts.get(name, 0)

    def means(self, world: World) -> dict[str, float]:
        """Over all processes, which must have added the same names. A mean of nothing is left out."""
        sums, counts = (
            world.sum(torch.stack([*self.sums.values(), *self.counts.values()]))
            .view(2, -1)
            .tolist()
        )
        means = {
            name: total / count
            for name, total, count in zip(self.sums, sums, counts, strict=True)
            if count
        }
        if {"rewards/chosen", "rewards/rejected"} <= means.keys():
            means["rewards/margins"] = means["rewards/chosen"] - means["rewards/rejected"]
        return means
