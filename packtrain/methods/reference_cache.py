"""The reference's log-probabilities, computed once and kept with the run."""

import dataclasses
import functools
import gc
import hashlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm
from transformers import PreTrainedModel

from packtrain import console, disk
from packtrain.data import batches
from packtrain.data.rows import Row, Rows
from packtrain.data.sources import Data
from packtrain.distributed import World
from packtrain.flags.run import RunArguments
from packtrain.flags.specs import ModelSource, TokenizerSpec
from packtrain.methods.preference import NUMBER_COLUMN, REFERENCE_COLUMN, Batcher, LogProbs
from packtrain.model import configs, loading
from packtrain.model.nets import Net
from packtrain.training import evaluation, planning, reporting, run_folder, runs, speedups

_FILE = "reference.json"


# ---------------------------------------------------------------- the reference


class Reference:
    """Every example's log-probability under the reference: computed before the first step, and kept with the run."""

    def __init__(self, args: RunArguments, world: World, data: Data, kto: bool) -> None:
        self.args, self.world, self.data, self.kto = args, world, data, kto
        self.path = Path(args.output_dir, _FILE)
        self.model_key: str | None = None  # tells one --ref_model from another
        self.unsaved: dict[str, object] = {}

    def use_model(self, name: str) -> None:
        """Load a model, take it as the reference, and let it go again. Call before the trained model is loaded."""
        source = planning.source_of(self.args).another(name, self.args.load_in_4bit)
        tokenizer = TokenizerSpec(added_tokens=tuple(self.args.added_tokens))
        source = dataclasses.replace(source, tokenizer=tokenizer)
        frozen = planning.Frozen(self.args, self.data.tokenizer, "ref_model", source)
        if frozen.shared_tokens < len(self.data.tokenizer):
            raise console.UserError(
                f"{frozen.name} has another vocabulary than --model. {frozen.remedy}"
            )
        configs.sequence_limit(frozen.bare.config, self.data.max_seq_length)
        if not self.args.dry_run:
            self._use_opened(source, frozen.model)
            del frozen
            gc.collect()  # a module's hooks refer back to it
            torch.cuda.empty_cache()

    def _use_opened(self, source: ModelSource, model: PreTrainedModel) -> None:
        net, world, length = LogProbs(model), self.world, self.data.max_seq_length
        args, weights = self.args, loading.weights_identity(model, source.legacy)
        self.model_key = _model_key(source, args.seed, weights)

        def ready() -> tuple[Net, batches.Batcher]:
            planning.place(net, args, world, length)
            batcher = speedups.causal_batcher(
                net, world, args.execution, True, vars(self.args).get("share_prefixes", True)
            )
            return net, dataclasses.replace(
                batcher, size=batches.rows_per_micro_batch(args, world, length)
            )

        self._use(self.model_key, ready)

    def use_start(self, run: runs.Run, batcher: batches.Batcher) -> None:
        """Take the run's own model as the reference, with its adapter as it starts. Call before run.resume()."""
        weights = run.identity["--model's weights"]
        self._use(_model_key(run.args.source, run.args.seed, weights), lambda: (run.net, batcher))

    def _use(self, model_key: str, ready: Callable[[], tuple[Net, batches.Batcher]]) -> None:
        args, splits = self.args, self.data.splits
        names = evaluation.check_splits(args, self.data) if args.eval_only else list(splits)
        key = _digest([model_key, self.kto, [(name, splits[name].digest) for name in names]])
        if not args.eval_only:
            self.world.on_rank_zero(lambda: run_folder.check_writable(args, [_FILE]))
        values = (
            None
            if args.eval_only or args.overwrite_output_dir
            else self.world.on_rank_zero(lambda: self._read(key))
        )
        if values is None:
            console.say("Computing the reference's log-probabilities.")
            net, batcher = ready()
            values = {name: self._compute(net, batcher, name) for name in names}
            self.unsaved = {
                "format_version": 1,
                "key": key,
                "check": _digest(values),
                "log_probs": values,
            }
        for name in names:
            if not all(np.isfinite(row).all() for row in values[name]):
                raise console.UserError(
                    f"The reference, {vars(args).get('ref_model') or args.model}, gives log-probabilities that are not "
                    "finite. Check its weights (--ref_model, or else --model), or raise --precision."
                )
            read = functools.partial(
                _with_reference, splits[name], [np.array(row) for row in values[name]]
            )
            splits[name] = dataclasses.replace(splits[name], read=read)

    def _read(self, key: str) -> dict[str, list[list[float]]] | None:
        stored = disk.read_record(self.path, key=str, check=str, log_probs=dict)
        if stored and stored["key"] == key and stored["check"] == _digest(stored["log_probs"]):
            console.say(f"The reference's log-probabilities are those in {self.path}")
            return stored["log_probs"]
        if self.path.exists():
            console.notice(
                f"{self.path} is damaged, or is of other data or another model. It is computed again."
            )
        return None

    def _compute(self, net: Net, like: batches.Batcher, split: str) -> list[list[float]]:
        """For each row, one number for each example: its side's if it is the side's first, or else 0."""
        assert isinstance(net, LogProbs)
        world, rows = self.world, self.data.splits[split]
        plain = {
            field.name: getattr(like, field.name) for field in dataclasses.fields(batches.Batcher)
        }
        batcher = Batcher(**plain, kto=self.kto)

        def measure(group: list[Row]) -> list[list[float]]:
            edges = list(
                itertools.pairwise(np.cumsum([0, *(len(row["seq_lengths"]) for row in group)]))
            )
            step = batcher(
                [
                    row | {NUMBER_COLUMN: np.arange(*own)}
                    for row, own in zip(group, edges, strict=True)
                ]
            )
            found = torch.zeros(edges[-1][1], device=world.device)
            for batch in step.batches + step.mismatched:
                with world.autocast():
                    # A filler adds 0.
                    found.index_add_(
                        0, batch.columns[NUMBER_COLUMN].long(), net.side_log_probs(batch)[0]
                    )
            found = world.sum(found)
            bar.update(len(group))
            return [found[start:end].tolist() for start, end in edges]

        with tqdm(
            desc=split, total=len(rows), unit=" rows", leave=False, disable=world.rank > 0 or None
        ) as bar:
            return list(
                itertools.chain(
                    *evaluation.evaluate(net, rows, self.args.global_batch_size, measure)
                )
            )

    def save(self) -> None:
        """Call after run.resume(), which makes the folder this run's."""
        if self.unsaved:
            self.world.on_rank_zero(
                lambda: reporting.write_whole(self.path, json.dumps(self.unsaved))
            )
            self.unsaved = {}


def _model_key(source: ModelSource, seed: int, weights: object) -> str:
    in_4_bits = [] if source.load_in_4bit is None else [source.load_in_4bit]
    # An identity needs no name; first_numbers() does.
    name = None if isinstance(weights, str) else source.name
    return _digest([name, source.config_overrides, seed, weights, *in_4_bits])


def _with_reference(rows: Rows, values: list[np.ndarray], index: int) -> Row:
    return rows[index] | {REFERENCE_COLUMN: values[index]}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
