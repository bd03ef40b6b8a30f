"""Scoring the lines of generate.py's output, and choosing those that are worth training on.

torch is imported only for a judge or for episodes, so that a file of text is scored without it.
"""

import collections
import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from packtrain import console
from packtrain.data import scored_lines
from packtrain.data.generated_lines import UNFINISHED, is_episode
from packtrain.flags.run import MetricArguments
from packtrain.inference import metrics
from packtrain.inference.generating.completions_file import Record
from packtrain.inference.generating.scores_file import Scores

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    from packtrain.inference.rewarding import Rewarded

# About as many as a training step has, so that --call_timeout suits a file of any length.
_COMPLETIONS_PER_CALL = 128


def add_rewards(records: list[Record], reward: Callable[[slice], "Rewarded"]) -> None:
    """Give each record its rewards. `reward` is called for a part of the list at a time.

    A prompt's records are side by side, and go into one call.
    """
    numbers = prompt_numbers(records)
    start = 0
    for end in range(1, len(records) + 1):
        is_last = end == len(records)
        if is_last or (end - start >= _COMPLETIONS_PER_CALL and numbers[end] != numbers[end - 1]):
            part = slice(start, end)
            store_rewards(records[part], reward(part))
            start = end


def store_rewards(records: list[Record], rewarded: "Rewarded") -> None:
    """Give each record its total reward, and under "scores" what each function said of it."""
    by_function = {f"rewards/{name}": values for name, values in rewarded.by_function.items()}
    columns: dict[str, Sequence[object]] = {**by_function, **rewarded.columns}
    for index, total in enumerate(rewarded.total):
        scores = {key: values[index] for key, values in columns.items()}
        earlier = records[index].get("scores") or {}
        records[index] |= {"reward": total, "scores": earlier | scores}


def worth_training_on(records: list[Record], min_reward: float | None) -> list[Record]:
    """The records that rejection sampling keeps: whole, good enough, and each only once.

    The others are counted. Without `min_reward`, all are kept.
    """
    if min_reward is None:
        return records
    kept: dict[object, Record] = {}
    dropped = collections.Counter[str]()
    for record in records:
        key = _content_key(record)
        reason = scored_lines.why_not_ranked(record)
        if is_episode(record):
            reason = UNFINISHED.get(record["episode"]["outcome"], reason)
        if reason:
            dropped[reason] += 1
        elif record["reward"] < min_reward:
            dropped[f"with a reward below {min_reward:g}"] += 1
        elif key in kept:
            dropped["a duplicate"] += 1
        else:
            kept[key] = record
    console.say(f"Keeping {len(kept):,} of {console.counted(len(records), 'completion')}.")
    for reason, count in dropped.most_common():
        console.say(f"  {count:,} × dropped: {reason}")
    return list(kept.values())


def _content_key(record: Record) -> object:
    """What a line shares only with those that would teach the same."""
    if is_episode(record):
        return json.dumps(record["episode"]["chats"])
    reasoning = record.get("reasoning") or ""
    return scored_lines.prompt_key(record), reasoning.strip(), record["completion"].strip()


def prompt_numbers(records: list[Record]) -> list[int]:
    """For each line, a number that only the samples of its prompt share."""
    numbers: dict[object, int] = {}
    found = []
    for line, record in enumerate(records):
        # A line without an index is taken to answer a prompt of its own. Files that were joined
        # each count from 0, so the prompt itself counts too.
        # The episodes of one record may each open with other messages.
        asked = record["prompt"] if is_episode(record) else scored_lines.prompt_key(record)
        key = (record.get("prompt_index", -1 - line), asked)
        found.append(numbers.setdefault(key, len(numbers)))
    return found


def score_records(
    records: list[Record],
    args: MetricArguments,
    tokenizer: "PreTrainedTokenizerBase | None",
    with_reward: bool = False,
) -> Scores:
    """The scores of --metrics, for each number of diffusion steps. Each record gets its own too.

    `with_reward` adds the mean of the records' rewards. Episodes add their turns and failures.
    """
    by_steps: dict[int | None, list[Record]] = {}
    for record in records:
        by_steps.setdefault(record.get("diffusion_steps"), []).append(record)

    scores: Scores = {}
    for steps, group in by_steps.items():
        means = _apply_metrics(group, args, tokenizer)
        if with_reward:
            means["reward"] = _mean([record.get("reward") for record in group])
        scores[steps] = dict(metrics.by_prompt(means, prompt_numbers(group)))
        if any(map(is_episode, group)):
            from packtrain.inference.generating import episode_lines

            scores[steps] |= _reward_parts(group) | episode_lines.statistics(group)
    return scores


def _mean(values: Sequence[float | None]) -> metrics.Score:
    return metrics.Score.mean(math.nan if value is None else value for value in values)


def _reward_parts(records: list[Record]) -> dict[str, float]:
    """The mean of each reward that adds to the total, if there are several."""
    tables = [record.get("scores") or {} for record in records]
    names = dict.fromkeys(name for table in tables for name in table if name.startswith("rewards/"))
    means = {name: float(_mean([table.get(name) for table in tables])) for name in names}
    return means if len(means) > 1 else {}


def _apply_metrics(
    records: list[Record], args: MetricArguments, tokenizer: "PreTrainedTokenizerBase | None"
) -> dict[str, metrics.Score]:
    """Compute the metrics, and store in each record its value of those that are means."""
    prompts = [record["prompt"] for record in records]
    texts = [record["completion"] for record in records]
    references = _pooled_references(records)
    tools = [record.get("tools") or [] for record in records]
    with _device_for(args.metrics) as device:
        scores = metrics.score(
            args.metrics, prompts, texts, references, tokenizer, args, device, tools
        )
    for key, score in scores.items():
        for record, value in zip(records, score.each, strict=False):
            record["scores"] = (record.get("scores") or {}) | {key: value}
    return scores


@contextlib.contextmanager
def _device_for(metric_names: Sequence[str]) -> Iterator["torch.device | str"]:
    """The device on which any judge of these metrics runs."""
    if not metrics.needs_judge(metric_names):
        yield "cpu"
        return
    from packtrain import distributed
    from packtrain.model import products

    device = distributed.pick_device()
    with products.at_full_rate(device):
        yield device


def _pooled_references(records: list[Record]) -> list[list[str]]:
    """Each line's references. Equal prompts share one list of all of theirs, as in E2E."""
    pools: dict[object, dict[str, None]] = {}  # sets that keep their order
    keys = []
    for line, record in enumerate(records):
        # Another program's line may have no prompt, and an episode's task is more than its prompt.
        is_pooled = "prompt_index" in record and not is_episode(record)
        key = scored_lines.prompt_key(record) if is_pooled else line
        pools.setdefault(key, {}).update(dict.fromkeys(record["references"]))
        keys.append(key)
    lists = {key: list(pool) for key, pool in pools.items()}
    return [lists[key] for key in keys]


def flattened(scores: Scores) -> dict[str, float]:
    """Plain numbers by name. With several numbers of steps, a name is such as rouge1/10."""
    flat = {}
    for steps, by_name in scores.items():
        for name, value in by_name.items():
            flat[f"{name}/{steps}" if len(scores) > 1 else name] = float(value)
    return flat
