"""The reference's log-probabilities, computed before the first step and kept with the run.

The reference is then only a number for each example, so two models are never in memory at once.
"""

import dataclasses
import functools
import gc
import hashlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from packtrain import console, disk
from packtrain.data.batches import Batcher
from packtrain.data.rows import Row, Rows
from packtrain.flags.specs import ModelSource, TokenizerSpec
from packtrain.methods.preference import REFERENCE_COLUMN, LogProbs, PairBatching
from packtrain.model import configs, loading
from packtrain.training import evaluation, image_runs, memory_fit, reporting, speedups
from packtrain.training.frozen_models import Frozen
from packtrain.training.planning import Setup

FILE = "reference.json"
_NUMBER = "dpo/number"  # a column: each example's place among the rows that are scored together

# For each row, a number for each example: its side's log-probability if it is the side's first.
_SplitValues = list[list[float]]
# Gives the reference's net and batcher. It is only called if the stored values don't fit.
_MakeReady = Callable[[], tuple[LogProbs, Batcher]]


class Reference:
    """Adds each example's log-probability under the reference to the data, as a column."""

    def __init__(self, setup: Setup[Any], kto: bool) -> None:
        self.setup = setup
        self.kto = kto
        self.path = Path(setup.args.output_dir, FILE)
        self.model_key: str | None = None  # tells one --ref_model from another
        self._unsaved: dict[str, object] = {}

    def use_model(self, name: str, share_prefixes: bool) -> None:
        """Load --ref_model, take it as the reference, and free it. Call before load_model()."""
        setup = self.setup
        args = setup.args
        source = dataclasses.replace(
            setup.source.another(name, args.load_in_4bit),
            tokenizer=TokenizerSpec(added_tokens=tuple(args.added_tokens)),
        )
        tokenizer = setup.data.tokenizer
        frozen = Frozen(
            "ref_model", source, tokenizer, seed=args.seed, with_weights=not args.dry_run
        )
        if frozen.shared_tokens < len(tokenizer):
            raise frozen.vocabulary_error()
        frozen.check_images(setup.data)
        configs.sequence_limit(frozen.bare.config, setup.data.max_seq_length)
        if args.dry_run:
            return

        self._use_loaded(source, LogProbs(frozen.model), share_prefixes)
        del frozen
        gc.collect()  # a module's hooks refer back to it
        torch.cuda.empty_cache()

    def _use_loaded(self, source: ModelSource, net: LogProbs, share_prefixes: bool) -> None:
        setup = self.setup
        args, world = setup.args, setup.world

        def make_ready() -> tuple[LogProbs, Batcher]:
            setup.place(net)
            if setup.data.processor:
                image_runs.keep_features([net], args)
            batcher = speedups.causal_batcher(net, world, args.execution, True, share_prefixes)
            batcher.size = memory_fit.rows_per_micro_batch(args, world, setup.data.max_seq_length)
            return net, batcher

        weights = loading.weights_identity(net.model, source.legacy)
        self.model_key = _model_key(source, args.seed, weights)
        self._use(source.name, self.model_key, make_ready)

    def use_start(self, net: LogProbs, batcher: Batcher, weights_identity: object) -> None:
        """Take the run's own model as the reference. Call before run.resume() changes it."""
        setup = self.setup
        key = _model_key(setup.source, setup.args.seed, weights_identity)
        self._use(setup.source.name, key, lambda: (net, batcher))

    def _use(self, model_name: str, model_key: str, make_ready: _MakeReady) -> None:
        args, splits = self.setup.args, self.setup.data.splits
        names = args.splits_to_score(splits) if args.eval_only else list(splits)
        key = _digest([model_key, self.kto, [(name, splits[name].digest) for name in names]])

        values = None
        if not (args.eval_only or args.overwrite_output_dir):
            values = self.setup.world.on_rank_zero(lambda: self._read(key))
        if values is None:
            console.say("Computing the reference's log-probabilities.")
            net, batcher = make_ready()
            values = {name: self._compute(net, batcher, name) for name in names}
            self._unsaved = {
                "format_version": 1,
                "key": key,
                "check": _digest(values),
                "log_probs": values,
            }

        for name in names:
            by_row = [np.array(row) for row in values[name]]
            if not all(np.isfinite(row).all() for row in by_row):
                raise console.UserError(
                    f"The reference, {model_name}, gives log-probabilities that are not finite. "
                    "Check its weights (--ref_model, or else --model), or raise --precision."
                )
            read = functools.partial(_with_reference, splits[name], by_row)
            splits[name] = dataclasses.replace(splits[name], read=read)

    def _read(self, key: str) -> dict[str, _SplitValues] | None:
        """The stored values, if they are whole and are of this model and this data."""
        stored = disk.read_record(self.path, key=str, check=str, log_probs=dict)
        if stored and stored["key"] == key and stored["check"] == _digest(stored["log_probs"]):
            console.say(f"The reference's log-probabilities are those in {self.path}")
            return stored["log_probs"]
        if self.path.exists():
            console.notice(
                f"{self.path} is damaged, or is of other data or another model. "
                "It is computed again."
            )
        return None

    def _compute(self, net: LogProbs, batcher: Batcher, split: str) -> _SplitValues:
        world, rows = self.setup.world, self.setup.data.splits[split]
        batching = PairBatching(kto=self.kto)
        is_hidden = True if world.rank > 0 else None  # None hides it off a terminal
        bar = tqdm(desc=split, total=len(rows), unit=" rows", leave=False, disable=is_hidden)

        def score_rows(group: list[Row]) -> _SplitValues:
            # Number the examples, to find each again after they are split across ranks and sorted.
            ends = np.cumsum([len(row["seq_lengths"]) for row in group])
            spans = list(itertools.pairwise([0, *ends]))
            numbered = [
                row | {_NUMBER: np.arange(start, end)}
                for row, (start, end) in zip(group, spans, strict=True)
            ]
            step = batching.make_step(batcher, numbered, 0)
            log_probs = torch.zeros(ends[-1], device=world.device)
            for batch in step.batches + step.mismatched:
                with world.autocast():
                    own = net.side_log_probs(batch)[0]  # a dummy's is 0
                log_probs.index_add_(0, batch.columns[_NUMBER].long(), own)
            log_probs = world.sum(log_probs)
            bar.update(len(group))
            return [log_probs[start:end].tolist() for start, end in spans]

        with bar:
            groups = evaluation.evaluate(net, rows, self.setup.args.batch_size, score_rows)
        return [row for group in groups for row in group]

    def save(self) -> None:
        """Store what was computed. Call after run.resume(), which makes the folder this run's."""
        if not self._unsaved:
            return
        self.setup.world.on_rank_zero(
            lambda: reporting.write_whole(self.path, json.dumps(self._unsaved))
        )
        self._unsaved = {}


def _model_key(source: ModelSource, seed: int, weights_identity: object) -> str:
    # A legacy run knows its weights only by a number, which needs the model's name beside it.
    name = None if isinstance(weights_identity, str) else source.name
    parts = [name, source.config_overrides, seed, weights_identity]
    if source.load_in_4bit is not None:
        parts.append(source.load_in_4bit)
    return _digest(parts)


def _with_reference(rows: Rows, values: list[np.ndarray], index: int) -> Row:
    return rows[index] | {REFERENCE_COLUMN: values[index]}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
