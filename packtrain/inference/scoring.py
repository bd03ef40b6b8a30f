"""Scoring the lines of generate.py's output: each line gets its own scores, and all get means."""

import math
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from packtrain import distributed
from packtrain.flags.run import MetricArguments
from packtrain.inference import metrics
from packtrain.inference.completions_file import Record, Scores
from packtrain.inference.rewarding import Rewarded
from packtrain.model import products


def add_rewards(records: list[Record], rewarded: Rewarded) -> None:
    """Give each record its total reward, and under "scores" what each function said of it."""
    by_function = {f"rewards/{name}": values for name, values in rewarded.by_function.items()}
    columns: dict[str, Sequence[object]] = {**by_function, **rewarded.columns}
    for index, total in enumerate(rewarded.total):
        scores = {key: values[index] for key, values in columns.items()}
        records[index] |= {"reward": total, "scores": scores}


def score_records(
    records: list[Record],
    args: MetricArguments,
    tokenizer: PreTrainedTokenizerBase | None,
    with_reward: bool = False,
) -> Scores:
    """The scores of --metrics, for each number of diffusion steps. Each record gets its own too.

    `with_reward` adds the mean of the rewards that `add_rewards` gave.
    """
    by_steps: dict[int | None, list[Record]] = {}
    for record in records:
        by_steps.setdefault(record.get("diffusion_steps"), []).append(record)

    scores: Scores = {}
    for steps, group in by_steps.items():
        means = _apply_metrics(group, args, tokenizer)
        if with_reward:
            rewards = [record["reward"] for record in group]
            values = [math.nan if reward is None else reward for reward in rewards]
            means["reward"] = metrics.Score.mean(values)
        # A line without an index is taken to answer a prompt of its own.
        prompts = [record.get("prompt_index", -1 - line) for line, record in enumerate(group)]
        scores[steps] = dict(metrics.by_prompt(means, prompts))
    return scores


def _apply_metrics(
    records: list[Record], args: MetricArguments, tokenizer: PreTrainedTokenizerBase | None
) -> dict[str, metrics.Score]:
    """Compute the metrics, and store in each record its value of those that are means."""
    prompts = [record["prompt"] for record in records]
    texts = [record["completion"] for record in records]
    references = [record["references"] for record in records]
    device = distributed.pick_device()
    with products.at_full_rate(device):  # for a judge
        scores = metrics.score(args.metrics, prompts, texts, references, tokenizer, args, device)
    for key, score in scores.items():
        for record, value in zip(records, score.each, strict=False):
            record.setdefault("scores", {})[key] = value if math.isfinite(value) else None
    return scores


def flattened(scores: Scores) -> dict[str, float]:
    """Plain numbers by name. With several numbers of steps, a name is such as rouge1/10."""
    flat = {}
    for steps, by_name in scores.items():
        for name, value in by_name.items():
            flat[f"{name}/{steps}" if len(scores) > 1 else name] = float(value)
    return flat
