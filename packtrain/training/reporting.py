"""Where a run's log goes: metrics.jsonl, the terminal, TensorBoard, Weights & Biases and a plot."""

import json
import math
import os
import re
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from tqdm import tqdm

from packtrain import cli, console, disk
from packtrain.flags import public
from packtrain.flags.training import TrainingArguments
from packtrain.training import loss_plot, run_folder
from packtrain.training.loss_plot import Record

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter
    from wandb import Run

# The module that each choice of --report_to needs.
_REPORTER_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}

# How a step's line shows each value that its record has, in this order.
_FORMATS = {
    "completions/mean_length": "length {:.1f}",
    "completions/clipped_ratio": "{:.0%} cut short",
    "episodes/mean_turns": "{:.1f} turns",
    "tools/failure_frequency": "{:.0%} of calls failed",
    "episodes/failed_ratio": "{:.0%} failed",
    "episodes/timed_out_ratio": "{:.0%} timed out",
    "entropy": "entropy {:.2f}",
    "frac_reward_zero_std": "{:.0%} equal groups",
    "sampler_mismatch": "mismatch {:.0e}",
    "kl": "KL {:.2g}",
    "sampling_seconds": "sampling {:.1f} s",
    "training_seconds": "training {:.1f} s",
    "loss": "loss {:.4f}",
    "mean_loss": "mean {:.4f}",
    "rewards/accuracies": "accuracy {:.0%}",
    "mean_token_accuracy": "accuracy {:.0%}",
    "accuracy": "accuracy {:.0%}",
    "rewards/margins": "margin {:.3f}",
    "margin": "margin {:.3f}",
    "divergence": "divergence {:.4f}",
    "agreement": "agreement {:.0%}",
    "epoch": "epoch {:.2f}",
    "tokens_per_second": "{:,.0f} tokens/s",
}
_ONLY_IF_ANY = ("tools/failure_frequency", "episodes/failed_ratio", "episodes/timed_out_ratio")
# What a step's line shows in another way, or not at all.
_NOT_AS_SCORES = (
    "reward", "grad_norm", "learning_rate", "tokens", "shared_tokens", "mfu", "peak_memory_gb",
    "skipped",
)  # fmt: skip


class Reporter:
    """Writes the log of a run that has start_step steps behind it. Only rank 0 makes one.

    `config` holds the run's flags, and `declared` is their class. TensorBoard and Weights & Biases
    get only what may leave the machine.
    """

    def __init__(
        self,
        folder: Path,
        start_step: int,
        total_steps: int,
        report_to: Sequence[str],
        config: Mapping[str, object],
        declared: type[cli.Arguments] = TrainingArguments,
    ) -> None:
        self.start_step = start_step
        self.total_steps = total_steps
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "metrics.jsonl"
        self.file = open_log(self.path, start_step)

        self.hub_ids = public.hub_ids(config)
        flags = public.flags(config, declared, self.hub_ids)
        self.tensorboard: SummaryWriter | None = None
        if "tensorboard" in report_to:
            self.tensorboard = _open_tensorboard(folder, start_step, flags)
        self.wandb: Run | None = None
        if "wandb" in report_to:
            self.wandb = _open_wandb(folder, start_step, flags)

        self.has_terminal = sys.stdout.isatty() and sys.stderr.isatty()
        self.bar = tqdm(
            total=total_steps,
            initial=start_step,
            unit="step",
            dynamic_ncols=True,
            disable=not self.has_terminal,
        )
        self.started = time.monotonic()

    def log(self, record: Record) -> None:
        """Store and show the record of one step, or of one evaluation, which has a "split"."""
        line = disk.to_json(record)
        print(line, file=self.file, flush=True)
        self._send_scalars(json.loads(line))  # as stored, where what is not finite is null
        if "split" in record:
            console.say(_describe_evaluation(record))
            if record["step"] == self.start_step:  # or the time left would count it for each step
                self.started = time.monotonic()
        elif "loss" in record:
            self._show_step(record)

    def _send_scalars(self, record: Record) -> None:
        step = record["step"]
        split = record.get("split", "train")
        shown = public.score_names(record, self.hub_ids)
        scalars = {}
        for name, value in _scores(record).items():
            scalars[console.harmless(f"{split}/{shown[name]}")] = float(value)
        if self.tensorboard:
            for tag, value in scalars.items():
                self.tensorboard.add_scalar(tag, value, step)
        if self.wandb:
            self.wandb.log({"step": step, **scalars})

    def _show_step(self, record: Record) -> None:
        """Show a step beside the progress bar, or without a terminal on a line of its own."""
        # A reward may have named a score, and the name must stay text on one line.
        description = console.harmless(_describe_step(record)).replace("\n", r"\n")
        if self.has_terminal:
            self.bar.set_postfix_str(description)
            return
        step = record["step"]
        seconds_per_step = (time.monotonic() - self.started) / max(step - self.start_step, 1)
        time_left = tqdm.format_interval(seconds_per_step * (self.total_steps - step))
        grad_norm = record.get("grad_norm", math.nan)
        console.say(
            f"step {step}/{self.total_steps}: {description}, grad norm {grad_norm:.3f}, "
            f"lr {record['learning_rate']:.2e}, {time_left} left"
        )

    def advance(self) -> None:
        """Move the progress bar on by one step."""
        self.bar.update()

    def sync(self) -> None:
        """Put the log on disk, so that no checkpoint is ever ahead of it."""
        os.fsync(self.file.fileno())
        if self.tensorboard:
            self.tensorboard.flush()

    def close(self) -> None:
        """Close every output, and draw loss.png from the whole log."""
        self.bar.close()
        self.file.close()
        if self.tensorboard:
            self.tensorboard.close()
        if self.wandb:
            self.wandb.finish()
        try:
            _plot(_read_log(self.path), self.path.with_name("loss.png"))
        except console.UserError as error:  # it must not hide why the run ended
            console.notice(str(error))


# ---------------------------------------------------------------- files


def write_whole(path: Path, text: str | bytes) -> None:
    """Replace a file atomically. In a run folder, it is recorded as one of the run's files."""
    run_folder.add_log(path)
    disk.write(path, text)
    run_folder.adopt(path.parent, [path.name], complete=True)


def open_log(path: Path, start_step: int) -> TextIO:
    """Open a run's file of JSON lines, each with its "step", to append to after start_step."""
    kept = []
    if start_step:
        for record in _read_log(path):
            # The later steps, and the test at the end, are about to be run and logged again.
            if record["step"] <= start_step and record.get("split") != "test":
                kept.append(disk.to_json(record) + "\n")
    run_folder.add_log(path)  # it grows, so it has no fingerprint until the run stops
    disk.write(path, "".join(kept))
    return path.open("a", encoding="utf-8")


def _read_log(path: Path) -> list[Record]:
    """Read a log's records, but not an unfinished last line, which a kill may leave."""
    if not path.exists():
        return []
    whole_lines = path.read_bytes().split(b"\n")[:-1]
    records = []
    for line_number, line in enumerate(whole_lines, 1):
        try:
            record = json.loads(line)
            records.append(record | {"step": int(record["step"])})
        except (ValueError, TypeError, KeyError):
            console.notice(f"Line {line_number} of {path} is damaged, and is left out.")
    return records


def _plot(records: list[Record], path: Path) -> None:
    image = loss_plot.draw(records, title=path.resolve().parent.name)
    if image:
        write_whole(path, image)


# ---------------------------------------------------------------- lines for the terminal


def describe_scores(split: str, scores: Mapping[str, float]) -> str:
    """The line that --eval_only prints for a split."""
    parts = []
    for name, value in scores.items():
        parts.append(f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4f}")
    label = "data" if split == "train" else split  # data that is not split is scored whole
    return f"{label}: {', '.join(parts)}"


def _describe_evaluation(record: Record) -> str:
    parts = [f"{name} {value:.5g}" for name, value in _scores(record).items()]
    return f"step {record['step']} {record['split']}: {', '.join(parts)}"


def _describe_step(record: Record) -> str:
    parts = []
    if "reward" in record:  # the total comes with each reward function's own
        for name, value in record.items():
            if re.fullmatch("reward(s/.*)?", name):
                parts.append(f"{name.removeprefix('rewards/')} {value:.3f}")
    for name, template in _FORMATS.items():
        if name not in record or (name in _ONLY_IF_ANY and not record[name]):
            continue
        part = template.format(record[name])
        if name == "loss" and record.get("skipped"):
            part += " (skipped)"
        parts.append(part)
    for name, value in _scores(record).items():
        is_known = name in _FORMATS or name in _NOT_AS_SCORES
        if not is_known and "/" not in name:  # a script's own; with a slash, it is only stored
            parts.append(f"{name} {value:.4g}")
    if record.get("shared_tokens"):
        parts.append(f"{record['shared_tokens'] / record['tokens']:.0%} shared")
    if record.get("mfu"):
        parts.append(f"MFU {record['mfu']:.0%}")
    if record.get("peak_memory_gb"):
        parts.append(f"{record['peak_memory_gb']:.1f} GB")
    return ", ".join(parts)


def _scores(record: Record) -> dict[str, float]:
    """All of a record's numbers but its step."""
    scores = {}
    for name, value in record.items():
        if name != "step" and isinstance(value, int | float):
            scores[name] = value
    return scores


# ---------------------------------------------------------------- TensorBoard and Weights & Biases


def check_reporters(report_to: Sequence[str]) -> None:
    """Refuse an unknown or uninstalled reporter before any time is spent."""
    for name in report_to:
        if name not in _REPORTER_MODULES:
            hint = console.nearest(name, _REPORTER_MODULES)
            raise console.UserError(f"--report_to takes tensorboard or wandb, not {name!r}.{hint}")
        console.require(_REPORTER_MODULES[name], "log")


def log_in(report_to: Sequence[str]) -> None:
    """Log in to Weights & Biases, so that a failure comes before an old run is deleted."""
    if "wandb" not in report_to:
        return
    wandb = console.require("wandb", "log")
    if wandb.setup().settings.mode != "online":
        return
    try:
        wandb.login()
    except wandb.Error as error:
        raise _wandb_refusal(error) from error


def _wandb_refusal(error: Exception) -> console.UserError:
    return console.UserError(
        f"--report_to wandb: {error} Run `wandb login`, or set WANDB_MODE=offline."
    )


def _open_wandb(folder: Path, start_step: int, flags: dict[str, object]) -> "Run":
    """Start a Weights & Biases run, or after a resume carry on the one whose id was stored."""
    wandb = console.require("wandb", "log")
    id_file = folder / "wandb_run_id"
    if start_step == 0 or not id_file.exists():
        write_whole(id_file, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
    # Each of these would send paths, URLs or secrets.
    settings = wandb.Settings(
        x_disable_meta=True,  # the command line, Python's path and the working folder
        program="packtrain",  # in place of the script's path, which an online run sends
        console="off",  # all that is printed
        disable_git=True,  # the remote's URL
        save_code=False,
        host="",
    )
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "packtrain"),
            id=id_file.read_text(),
            resume="allow",
            dir=folder,
            settings=settings,
            config=flags,
        )
    except wandb.Error as error:
        raise _wandb_refusal(error) from error
    run.define_metric("*", step_metric="step")  # wandb's own step can't go back to a checkpoint
    return run


def _open_tensorboard(folder: Path, start_step: int, flags: dict[str, object]) -> "SummaryWriter":
    """Start an event file, which hides what earlier ones hold of the steps that are to come."""
    tensorboard = console.require(_REPORTER_MODULES["tensorboard"], "log")
    events = folder / "tensorboard"
    old_files = set(disk.files_in(events))
    writer = tensorboard.SummaryWriter(str(events), purge_step=start_step + 1 if start_step else 0)
    new_files = [name for name in disk.files_in(events) if name not in old_files]
    run_folder.adopt(folder, [f"tensorboard/{name}" for name in new_files])

    # Not add_hparams(), which would make a second run in a subfolder, without these curves.
    hparams = {name: _as_hparam(value) for name, value in flags.items()}
    metrics = {"train/loss": 0, "validation/eval_loss": 0}
    for summary in tensorboard.summary.hparams(hparams, metrics):
        writer.file_writer.add_summary(summary)
    return writer


def _as_hparam(value: object) -> float | str:
    """TensorBoard takes only numbers and text."""
    if isinstance(value, int | float):
        return value
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return console.harmless(text)
