"""The size of a step where no flag gives it: small data gets small steps, so as to have enough."""

import math
from typing import NamedTuple

from packtrain.data.rows import Rows
from packtrain.flags.run import Start
from packtrain.flags.training import TrainingArguments

_ENOUGH_STEPS = 40


class StepSize(NamedTuple):
    """The values of --global_batch_size and --row_tokens."""

    global_batch_size: int
    row_tokens: int | None = None


def choose(args: TrainingArguments, start: Start, rows: Rows | None) -> StepSize:
    """The step that the flags give, or that the run began with, or else one that suits `rows`."""
    if start.global_batch_size:  # a run that is made longer must keep its steps
        return StepSize(
            args.global_batch_size or start.global_batch_size, args.row_tokens or start.row_tokens
        )
    is_decided = args.global_batch_size or args.row_tokens or args.max_steps
    if is_decided or args.eval_only or rows is None:
        return StepSize(args.batch_size, args.row_tokens)

    steps_per_epoch = math.ceil(_ENOUGH_STEPS / (args.num_train_epochs or 1))
    if len(rows) >= steps_per_epoch:
        return StepSize(min(args.usual_batch_size, len(rows) // steps_per_epoch))
    if not rows.supervised:  # each is one prompt
        return StepSize(1)
    return StepSize(1, max(1, rows.tokens // steps_per_epoch))
