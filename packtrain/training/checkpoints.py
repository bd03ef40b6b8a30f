"""A run's checkpoints: which one to resume from, which is the best, and which to delete.

model/checkpoint.py reads and writes a single one.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from packtrain import console
from packtrain.distributed import World
from packtrain.flags.training import TrainingArguments
from packtrain.inference import metrics
from packtrain.model import checkpoint
from packtrain.model.nets import Net


@dataclass
class Best:
    """The best validation so far, by --metric_for_best_model. Checkpoints store these fields."""

    step: int
    value: float
    metrics: dict[str, float]


class Checkpoints:
    """Saves, finds and prunes the checkpoints in --output_dir. All ranks call each method."""

    def __init__(self, args: TrainingArguments, world: World, net: Net) -> None:
        self.args = args
        self.world = world
        self.net = net
        self.folder = Path(args.output_dir)
        self.saved_step = 0  # that of the newest
        self.best: Best | None = None
        self.stale = 0  # the validations since the best

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def newest_whole(self, paths: list[Path]) -> tuple[Path | None, dict[Path, str]]:
        """Find the last of `paths` that is whole. Also returns what is wrong with each after it."""
        damaged: dict[Path, str] = {}
        for path in reversed(paths):
            problem = checkpoint.damage(path, self.world)
            if not problem:
                return path, damaged
            damaged[path] = problem
        if damaged:
            raise console.UserError(
                f"{paths[0]} is damaged ({damaged[paths[0]]}) and none is whole. "
                "To restart: --overwrite_output_dir"
            )
        return None, damaged

    def save(
        self,
        step: int,
        optimizer: torch.optim.Optimizer,
        record: Mapping[str, object],
        describe: Callable[[Path], None],
    ) -> None:
        """Write a checkpoint with this record. describe(folder) adds the config and tokenizer."""
        checkpoint.save(self.path(step), self.net, optimizer, self.world, record, describe)
        self.saved_step = step
        self.prune()

    # ------------------------------------------------------------ the best

    def note_validation(
        self, step: int, scores: Mapping[str, float], all_metrics: Mapping[str, float]
    ) -> None:
        """Remember this step if it is the best so far by --metric_for_best_model."""
        name = self.args.metric_for_best_model
        if not name:
            return
        if f"eval_{name}" not in scores:
            raise console.UserError(
                f"--metric_for_best_model {name}: this script's validation gives no eval_{name}, "
                f"but only {', '.join(scores)}."
            )
        value = scores[f"eval_{name}"]
        sign = 1 if self._is_higher_better(name) else -1
        is_better = self.best is None or sign * value > sign * self.best.value
        if math.isfinite(value) and is_better:
            self.best = Best(step, value, dict(all_metrics))
            self.stale = 0
        else:
            self.stale += 1

    def _is_higher_better(self, name: str) -> bool:
        if name in self.args.own_scores:
            return name in self.args.higher_is_better
        return metrics.greater_is_better(name)

    def is_best(self, step: int) -> bool:
        return self.best is not None and self.best.step == step

    def restore_best(self, last_step: int) -> Best | None:
        """Load the best checkpoint's weights, if an earlier step has them, and return it."""
        best = self.best
        if best is None or best.step == last_step:
            return None
        path = self.path(best.step)
        problem = checkpoint.damage(path, self.world)
        if problem:
            console.notice(
                f"the best checkpoint, {path}, is damaged ({problem}), "
                "so the run ends with the last."
            )
            return None
        checkpoint.restore(path, self.net, None, self.world)
        name = self.args.metric_for_best_model
        console.say(f"The best {name}, {best.value:.4f}, was that of {path.name}.")
        return best

    # ------------------------------------------------------------ deleting

    def prune(self) -> None:
        """Archive all checkpoints. Delete all but the best and the last --save_total_limit."""

        def on_rank_zero() -> None:
            paths = checkpoint.listed(self.folder)
            limit = self.args.save_total_limit
            old = paths[:-limit] if limit else []
            if self.best:
                old = [path for path in old if path != self.path(self.best.step)]
            self._archive_and_delete(paths, old, "--save_total_limit")

        self.world.on_rank_zero(on_rank_zero)

    def delete_all(self) -> None:
        """For --save_only_model, once the final model is written."""

        def on_rank_zero() -> None:
            paths = checkpoint.listed(self.folder)
            self._archive_and_delete(paths, paths, "--save_only_model")

        self.world.on_rank_zero(on_rank_zero)

    def _archive_and_delete(self, paths: list[Path], unwanted: list[Path], flag: str) -> None:
        """With --archive_url, a checkpoint is deleted only once it is in the archive."""
        url = self.args.archive_url
        safe = [path for path in paths if not url or checkpoint.archive(path, url)]
        for path in unwanted:
            if path in safe:
                console.say(f"Deleting {path}, for {flag}.")
                checkpoint.remove(path)
