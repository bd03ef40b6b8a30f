"""The size of a step where no flag gives it: small data gets small steps, so as to have enough."""

import math
from typing import NamedTuple

from packtrain.data.labels import PAIRS, Labels
from packtrain.data.rows import Rows
from packtrain.flags.run import Start
from packtrain.flags.training import TrainingArguments

_ENOUGH_STEPS = 40
# Under a new head, RoBERTa says one class for its first 50 steps or so, whatever their size.
_ENOUGH_STEPS_FOR_LABELS = 200
_EPOCHS_FOR_LABELS = 3


class StepSize(NamedTuple):
    """The values of --global_batch_size and --row_tokens."""

    global_batch_size: int
    row_tokens: int | None = None


def epochs(args: TrainingArguments, labels: Labels | None) -> float | None:
    """The value of --num_train_epochs. None is one epoch, after which a reward model overfits."""
    is_decided = args.num_train_epochs or args.max_steps or args.eval_only
    if is_decided or not _has_labels(labels):
        return args.num_train_epochs
    return _EPOCHS_FOR_LABELS


def choose(
    args: TrainingArguments, start: Start, rows: Rows | None, labels: Labels | None = None
) -> StepSize:
    """The step that the flags give, or that the run began with, or else one that suits `rows`."""
    if start.global_batch_size:  # a run that is made longer must keep its steps
        return StepSize(
            args.global_batch_size or start.global_batch_size, args.row_tokens or start.row_tokens
        )
    is_decided = args.global_batch_size or args.row_tokens or args.max_steps
    if is_decided or args.eval_only or rows is None:
        return StepSize(args.batch_size, args.row_tokens)

    enough_steps = _ENOUGH_STEPS_FOR_LABELS if _has_labels(labels) else _ENOUGH_STEPS
    steps_per_epoch = math.ceil(enough_steps / (args.num_train_epochs or 1))
    if len(rows) >= steps_per_epoch:
        return StepSize(min(args.usual_batch_size, len(rows) // steps_per_epoch))
    if labels or not rows.supervised:  # each is one record, or one prompt
        return StepSize(1)
    return StepSize(1, max(1, rows.tokens // steps_per_epoch))


def _has_labels(labels: Labels | None) -> bool:
    return labels is not None and labels.problem_type != PAIRS
