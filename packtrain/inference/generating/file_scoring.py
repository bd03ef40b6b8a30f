"""Scoring and filtering files of completions. Nothing here imports torch, which takes seconds."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from packtrain.console import UserError
from packtrain.data.data_files import all_files
from packtrain.flags.run import MetricArguments
from packtrain.inference import metrics
from packtrain.inference.generating import completions_file, scoring
from packtrain.inference.generating.completions_file import Record
from packtrain.inference.generating.output_file import OutputFile
from packtrain.inference.generating.scores_file import Scores

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def score_files(
    args: MetricArguments,
    data: list[str],
    output_file: str | None,
    *,
    overwrite: bool,
    min_reward: float | None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    add_rewards: Callable[[dict[str, Record]], None] | None = None,
) -> Scores:
    """Score the completions of `data` into `output_file`, or else those of that file in place."""
    output = OutputFile(Path(output_file)) if output_file else None
    with output.claim() if output else contextlib.nullcontext():
        if output and data:
            output.check(args, overwrite)
        by_place = _read_completions(data, output_file)
        records = list(by_place.values())
        prompts = [completions_file.prompt_of(line, place) for place, line in by_place.items()]
        metrics.check_references(args.metrics, prompts, tokenizer)
        if add_rewards:
            add_rewards(by_place)
        with_reward = add_rewards is not None or min_reward is not None
        if with_reward and not any("reward" in record for record in records):
            raise UserError(f"{data[0]} has no rewards for --min_reward. Give --reward_funcs.")

        scores = scoring.score_records(records, args, tokenizer, with_reward)
        count = len(records) // len(scores)
        if output and data:
            output.write(scoring.worth_training_on(records, min_reward))
            output.scores.write(scores, {"data": data, "count": count})
        elif output:
            output.add_scores(records, scores, {"count": count})
    return scores


def _read_completions(data: Sequence[str], output_file: str | None) -> dict[str, Record]:
    """The lines of --data's files, folders and globs, or else of --output_file, by their places."""
    paths = []
    for name in data:
        paths += all_files(name) or [Path(name)]
    records: dict[str, Record] = {}
    for path in paths or [Path(str(output_file))]:
        records |= completions_file.read_records(path)
    if not records:
        raise UserError(f"{', '.join(data) or output_file} holds nothing to score.")
    return records
