"""The one length that diffusion fills every reply to, and writes replies at.

Without the fill, the room that a reply is given would give away where it ends. The length should
hold every reply whole and be no longer than that, so by default it comes from the data.
"""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
from transformers import PreTrainedConfig

from packtrain import console
from packtrain.data import packed_folder
from packtrain.data.examples import reply_spans
from packtrain.data.prompt_format import PromptFormat
from packtrain.data.rows import Rows
from packtrain.data.sources import Data
from packtrain.data.span_encoder import mark
from packtrain.flags.data import SPLITS
from packtrain.flags.diffusion import MaskedSettings, read_settings
from packtrain.flags.training import TrainingArguments
from packtrain.model import checkpoint, configs
from packtrain.model.loading import LoadOptions
from packtrain.training.planning import Setup

_Args = TypeVar("_Args", bound=TrainingArguments)

_USUAL_LENGTH = 128  # for data without replies. A reply no longer than this is never an outlier
_OUTLIER_SHARE = 0.02  # of the replies, at most
_FEW_REPLIES = 10  # among fewer than this, none is an outlier
_MAX_ROWS_MEASURED = 100_000  # of a split; a larger one is sampled evenly


def trained_length(config: PreTrainedConfig) -> int | None:
    """The length that a diffusion model writes replies at. None for any other model."""
    settings = MaskedSettings.read(config) or read_settings(config)
    return settings.max_target_length if settings else None


def load_filled_data(
    setup: Setup[_Args],
    trained: int | None,
    row_length: int | None = None,
    options: LoadOptions | None = None,
    spare: int = 0,
) -> tuple[Data, int]:
    """Load the data with all replies filled to one length, and return that length too.

    `trained` is the trained_length() of --model. A length that comes from the data has `spare`
    tokens after the longest reply. `row_length` and `options` are as for setup.load_data().
    """
    args = setup.args
    limit = row_length or args.max_seq_length or configs.longest_example(setup.config)
    usual = min(_USUAL_LENGTH, limit // 2)
    if args.train_on == "all":  # there are no replies
        return setup.load_data(args, row_length, options), args.max_target_length or usual

    def load(length: int | None) -> Data:
        filled = args.with_values(max_target_length=length, pad_to_max_target_length=True)
        return setup.load_data(filled, row_length, options)

    length = args.max_target_length or _length_to_keep(setup, trained, usual)
    if length:
        return load(length), length

    # A model that has learned to write longer replies than these stays able to.
    is_from_text = trained == usual and PromptFormat.from_tokenizer(setup.tokenizer).continuation
    at_least = trained if trained and not is_from_text else 0
    with console.quiet():  # the second reading reports
        replies = measure(load(None).splits.values())
    if not len(replies):
        return load(None), trained or usual  # the same rows again, from the cache
    length = max(choose_length(replies) + spare, at_least)
    return load(length), length


def _length_to_keep(setup: Setup[_Args], trained: int | None, usual: int) -> int | None:
    """The length that a resumed run, a packed folder or a model that is only scored has fixed."""
    args = setup.args
    resumed = setup.world.on_rank_zero(lambda: _resumed_length(args))
    if resumed:
        return resumed
    for split in SPLITS:
        for name in args.names(split):
            packed_with = packed_folder.read_manifest(name, setup.tokenizer).get("options", {})
            if packed_with.get("pad_to_max_target_length"):
                return packed_with["max_target_length"]
    if setup.start.old_reading:
        return trained or usual
    return trained if args.eval_only else None


def _resumed_length(args: TrainingArguments) -> int | None:
    """The length in the checkpoints that this command resumes from, if there are any."""
    if not args.output_dir or args.overwrite_output_dir or args.eval_only:
        return None
    for path in checkpoint.listed(Path(args.output_dir)):
        with contextlib.suppress(OSError, ValueError, KeyError):  # resuming reports a damaged one
            return checkpoint.read_record(path)["args"]["max_target_length"]
    return None


def measure(splits: Iterable[Rows]) -> np.ndarray:
    """The length of each example's longest reply, in rows that are not filled."""
    replies = []
    for rows in splits:
        if rows.supervised >= rows.tokens:  # plain text
            continue
        for index in range(0, len(rows), math.ceil(len(rows) / _MAX_ROWS_MEASURED)):
            row = rows[index]
            marked = mark(row["input_ids"], row["labels"] != -100)
            for tokens in np.split(marked, np.cumsum(row["seq_lengths"])[:-1]):
                if tokens.min() < 0 <= tokens.max():
                    replies.append(max(end - start for start, end in reply_spans(tokens)))
    return np.array(replies)


def choose_length(replies: np.ndarray) -> int:
    """The length of the longest reply that is no outlier."""
    return int(replies[replies <= _outlier_threshold(replies)].max())


def _outlier_threshold(replies: np.ndarray) -> float:
    """An outlier is over twice as long as nearly all replies, which would all be filled to it."""
    if len(replies) < _FEW_REPLIES:
        return math.inf
    nearly_all = np.quantile(replies, 1 - _OUTLIER_SHARE, method="lower")
    return max(_USUAL_LENGTH, 2 * float(nearly_all))
