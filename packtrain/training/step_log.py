"""What is recorded of each step and each evaluation. reporting.py shows and stores it."""

import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from packtrain.distributed import World
from packtrain.model.nets import Net
from packtrain.training import costs
from packtrain.training.reporting import Reporter

_KEPT_AS_METRICS = ("step", "loss", "grad_norm", "tokens_per_second")
# What a line has besides the scores that a script gives.
OWN_NAMES = {
    *_KEPT_AS_METRICS,
    "split",
    "learning_rate",
    "tokens",
    "peak_memory_gb",
    "shared_tokens",
    "epoch",
    "mean_loss",
    "mfu",
    "skipped",
    "mean_token_accuracy",
}


@dataclass
class StepResult:
    """What one step did."""

    step: int
    epoch: float
    grad_norm: float
    learning_rate: float
    seconds: float
    tokens: int
    # These are this rank's parts, to be summed over the ranks that have other rows.
    loss: Tensor
    flops: float
    shared_tokens: int | None


class StepLog:
    """Turns steps and evaluations into lines of the log. All ranks call each method."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.reporter: Reporter | None = None  # only rank 0 has one, once the run has resumed
        self.metrics: dict[str, float] = {}  # the latest value of each that was logged
        self.skipped = 0  # the steps that changed nothing, since their gradient was not finite
        self.window: list[float] = []  # the losses of the steps since the last line
        self._on_device: list[Tensor] = []  # this rank's parts of the latest of those

    def count_step(self, loss: Tensor, grad_norm: float, keep_loss: bool) -> None:
        """Note a step without waiting for the device. A kept loss joins the next line's mean."""
        if self.reporter:
            self.reporter.advance()
        if not math.isfinite(grad_norm):
            self.skipped += 1
        elif keep_loss:
            self._on_device.append(loss.detach().clone())

    def summed_window(self) -> list[float]:
        """The losses since the last line, each summed over the ranks."""
        if self._on_device:
            self.window += self.world.sum(torch.stack(self._on_device)).flatten().tolist()
            self._on_device.clear()
        return self.window

    def write_step(self, result: StepResult, scores: Mapping[str, float]) -> None:
        """Write a step's line. `scores` are the whole step's, and are logged as they are."""
        world = self.world
        # Every stage of a pipeline counts all of its micro-batches, but only the last has a loss.
        parts = [
            float(result.loss),
            result.flops / world.pipeline,
            (result.shared_tokens or 0) / world.pipeline,
        ]
        loss, flops, shared_tokens = world.sum(torch.tensor(parts, dtype=torch.float64)).tolist()

        record = {
            "step": result.step,
            "loss": loss,
            "grad_norm": result.grad_norm,
            "learning_rate": result.learning_rate,
            "tokens": result.tokens,
            "tokens_per_second": result.tokens / result.seconds,
            "peak_memory_gb": costs.peak_memory_gb(world.device),
        }
        if result.shared_tokens is not None:
            record["shared_tokens"] = round(shared_tokens)
        record["epoch"] = result.epoch
        if self.summed_window():
            record["mean_loss"] = statistics.fmean(self.window)
            self.window.clear()
        peak_flops = costs.peak_flops(world)
        if flops and peak_flops:
            record["mfu"] = flops / result.seconds / (peak_flops * world.size)
        record |= scores
        if not math.isfinite(result.grad_norm):
            record["skipped"] = True

        self.metrics |= {name: record[name] for name in _KEPT_AS_METRICS}
        self.metrics |= scores
        if self.reporter:
            self.reporter.log(record)

    def write_evaluation(self, step: int, split: str, scores: Mapping[str, float]) -> None:
        self._keep_as_metrics(split, scores)
        if self.reporter:
            self.reporter.log({"step": step, "split": split, **scores})

    def recall_validation(self, step: int) -> dict[str, float] | None:
        """The scores of this step's validation, if the log ends with them."""
        lines = self.reporter.path.read_bytes().splitlines() if self.reporter else []
        last_line = self.world.gather(lines[-1] if lines else b"{}")[0]
        record = json.loads(last_line)
        if (record.pop("step", None), record.pop("split", None)) != (step, "validation"):
            return None
        scores = {name: math.nan if value is None else value for name, value in record.items()}
        self._keep_as_metrics("validation", scores)
        return scores

    def _keep_as_metrics(self, split: str, scores: Mapping[str, float]) -> None:
        prefix = "test_" if split == "test" else "eval_"  # as in transformers' Trainer
        for name, value in scores.items():
            self.metrics[prefix + name.removeprefix("eval_")] = value


def token_accuracy(net: Net, world: World) -> dict[str, float]:
    """The share of targets that were the likeliest token, if the net has counted them."""
    counts = torch.zeros(2) if net.predictions is None else net.predictions
    right, total = world.sum(counts).tolist()
    return {"mean_token_accuracy": right / total} if total else {}
