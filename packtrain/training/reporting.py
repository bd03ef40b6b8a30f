"""What a run reports: metrics.jsonl, a progress bar, TensorBoard, Weights & Biases and loss.png."""

import io
import json
import math
import os
import re
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from tqdm import tqdm

from packtrain import console, disk
from packtrain.disk import to_json
from packtrain.training import run_folder

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter
    from wandb import Run


_Record = dict[str, Any]
_REPORTERS = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}
_SHOWN = {  # in a step's line, each where the record has it
    "completions/mean_length": "length {:.1f}", "completions/clipped_ratio": "{:.0%} cut short",
    "entropy": "entropy {:.2f}", "frac_reward_zero_std": "{:.0%} equal groups", "sampler_mismatch": "mismatch {:.0e}",
    "kl": "KL {:.2g}", "sampling_seconds": "sampling {:.1f} s", "training_seconds": "training {:.1f} s",
    "loss": "loss {:.4f}", "mean_loss": "mean {:.4f}", "rewards/accuracies": "accuracy {:.0%}",
    "mean_token_accuracy": "accuracy {:.0%}", "rewards/margins": "margin {:.3f}", "divergence": "divergence {:.4f}",
    "agreement": "agreement {:.0%}", "epoch": "epoch {:.2f}", "tokens_per_second": "{:,.0f} tokens/s",
}  # fmt: skip


def check_reporters(report_to: Sequence[str]) -> None:
    """Refuse an unknown or uninstalled reporter before any time is spent."""
    for name in report_to:
        if name not in _REPORTERS:
            raise console.UserError(
                f"--report_to takes tensorboard or wandb, not {name!r}.{console.nearest(name, _REPORTERS)}"
            )
        console.require(_REPORTERS[name], "log")


def log_in(report_to: Sequence[str]) -> None:
    """Refuse a reporter that would not start, before an old run is deleted."""
    if (
        "wandb" in report_to
        and (wandb := console.require("wandb", "log")).setup().settings.mode == "online"
    ):
        try:
            wandb.login()
        except wandb.Error as error:
            raise console.UserError(
                f"--report_to wandb: {error} Run `wandb login`, or set WANDB_MODE=offline."
            ) from error


def describe_scores(split: str, scores: Mapping[str, float]) -> str:
    """The line that --eval_only prints for a split."""
    parts = []
    for name, value in scores.items():
        parts.append(f"{name} {value:,}" if isinstance(value, int) else f"{name} {value:.4f}")
    label = "data" if split == "train" else split  # data that is not split is scored whole
    return f"{label}: {', '.join(parts)}"


def write_whole(path: Path, text: str | bytes) -> None:
    """Replace a file all at once, or not at all. In a run folder, it is recorded as the run's."""
    run_folder.add_log(path)
    disk.write(path, text)
    run_folder.adopt(path.parent, [path.name], complete=True)


def open_log(path: Path, start_step: int) -> TextIO:
    """A run's file of JSON lines, each with its step, to append to."""
    # The steps after the checkpoint, and the test at the end, are about to be run and logged again.
    earlier = _read(path) if start_step else []
    kept = [
        record
        for record in earlier
        if record["step"] <= start_step and record.get("split") != "test"
    ]
    run_folder.add_log(path)  # it grows, so it has no fingerprint until the run stops
    disk.write(path, "".join(to_json(record) + "\n" for record in kept))
    return path.open("a", encoding="utf-8")


class Reporter:
    """The log of a run that has start_step steps behind it. Only rank 0 makes one."""

    def __init__(
        self,
        folder: Path,
        start_step: int,
        total_steps: int,
        report_to: Sequence[str],
        config: _Record,
    ) -> None:
        self.path, self.start_step, self.total_steps = (
            folder / "metrics.jsonl",
            start_step,
            total_steps,
        )
        folder.mkdir(parents=True, exist_ok=True)
        self.file = open_log(self.path, start_step)
        self.tensorboard = (
            _open_tensorboard(folder, start_step, config) if "tensorboard" in report_to else None
        )
        self.wandb = _open_wandb(folder, start_step, config) if "wandb" in report_to else None
        self.terminal = sys.stdout.isatty() and sys.stderr.isatty()
        self.bar = tqdm(
            total=total_steps,
            initial=start_step,
            unit="step",
            dynamic_ncols=True,
            disable=not self.terminal,
        )
        self.started = time.monotonic()

    def log(self, record: _Record) -> None:
        """Store and show one training record, or one evaluation record (which has a split)."""
        line = to_json(record)
        print(line, file=self.file, flush=True)
        step = record["step"]
        scalars = {
            console.harmless(f"{record.get('split', 'train')}/{key}"): float(value)
            for key, value in json.loads(line).items()
            if _is_score(key, value)
        }
        if self.tensorboard:
            for tag, value in scalars.items():
                self.tensorboard.add_scalar(tag, value, step)
        if self.wandb:
            self.wandb.log({"step": step, **scalars})
        if "split" in record:
            shown = (f"{key} {value:.5g}" for key, value in record.items() if _is_score(key, value))
            console.say(f"step {step} {record['split']}: {', '.join(shown)}")
        elif "loss" in record and self.terminal:
            self.bar.set_postfix_str(_describe(record))
        elif "loss" in record:
            pace = (time.monotonic() - self.started) / max(step - self.start_step, 1)
            left = tqdm.format_interval(pace * (self.total_steps - step))
            rates = f"grad norm {record.get('grad_norm', math.nan):.3f}, lr {record['learning_rate']:.2e}"
            console.say(
                f"step {step}/{self.total_steps}: {_describe(record)}, {rates}, {left} left"
            )

    def advance(self) -> None:
        self.bar.update()

    def sync(self) -> None:
        """Put the log on disk, so that no checkpoint is ever ahead of it."""
        os.fsync(self.file.fileno())
        if self.tensorboard:
            self.tensorboard.flush()

    def close(self) -> None:
        self.bar.close()
        self.file.close()
        if self.tensorboard:
            self.tensorboard.close()
        if self.wandb:
            self.wandb.finish()
        try:
            _plot(_read(self.path), self.path.with_name("loss.png"))
        except console.UserError as error:  # it must not hide why the run ended
            console.notice(str(error))


def _read(path: Path) -> list[_Record]:
    """The records of a log, without the last line if a kill tore it."""
    records = []
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
            records.append(record | {"step": int(record["step"])})
        except (ValueError, TypeError, KeyError):
            console.notice(f"Line {number} of {path} is damaged, and is left out.")
    return records


def _is_score(key: str, value: object) -> bool:
    return key != "step" and isinstance(value, int | float)


def _describe(record: _Record) -> str:
    rewards = (
        [key for key in record if re.fullmatch("reward(s/.*)?", key)] if "reward" in record else []
    )
    parts = [f"{key.removeprefix('rewards/')} {record[key]:.3f}" for key in rewards]
    forms = _SHOWN | ({"loss": "loss {:.4f} (skipped)"} if record.get("skipped") else {})
    parts += [form.format(record[key]) for key, form in forms.items() if key in record]
    parts += (
        [f"{record['shared_tokens'] / record['tokens']:.0%} shared"]
        if record.get("shared_tokens")
        else []
    )
    parts += [f"MFU {record['mfu']:.0%}"] if record.get("mfu") else []
    parts += [f"{record['peak_memory_gb']:.1f} GB"] if record.get("peak_memory_gb") else []
    return ", ".join(parts)


def _open_tensorboard(folder: Path, start_step: int, config: _Record) -> "SummaryWriter":
    board, events = console.require(_REPORTERS["tensorboard"], "log"), folder / "tensorboard"
    before = set(disk.files_in(events))
    writer = board.SummaryWriter(str(events), purge_step=start_step + 1 if start_step else 0)
    run_folder.adopt(
        folder, [f"tensorboard/{name}" for name in disk.files_in(events) if name not in before]
    )
    # Not add_hparams(), which would make a second run in a subfolder, without these curves.
    flags = {
        key: x if isinstance(x, int | float | str) else json.dumps(x, default=str)
        for key, x in config.items()
    }
    flags |= {key: console.harmless(x) for key, x in flags.items() if isinstance(x, str)}
    flags.pop("token", None)
    for summary in board.summary.hparams(flags, {"train/loss": 0, "validation/eval_loss": 0}):
        writer.file_writer.add_summary(summary)
    return writer


def _open_wandb(folder: Path, start_step: int, config: _Record) -> "Run":
    wandb, id_file = console.require("wandb", "log"), folder / "wandb_run_id"
    if start_step == 0 or not id_file.exists():
        write_whole(id_file, os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
    # Wandb's metadata holds the command line.
    secret = any(word.split("=")[0] == "--token" for word in sys.argv)
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "packtrain"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            id=id_file.read_text(),
            resume="allow",
            dir=folder,
            settings=wandb.Settings(x_disable_meta=secret),
            # A secret, and this is uploaded.
            config={key: value for key, value in config.items() if key != "token"},
        )
    except wandb.Error as error:
        raise console.UserError(
            f"--report_to wandb: {error} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    run.define_metric("*", step_metric="step")  # wandb's own step can't go back to a checkpoint
    return run


def _plot(records: list[_Record], path: Path) -> None:
    training = [record for record in records if "loss" in record and "split" not in record]
    if not training:
        return
    try:
        from matplotlib.figure import Figure  # not pyplot, which looks for a screen
    except ImportError:
        return

    def curve(chosen: list[_Record], key: str) -> tuple[list[int], list[float]]:
        return [r["step"] for r in chosen], [
            math.nan if r.get(key) is None else r[key] for r in chosen
        ]

    figure = Figure(figsize=(8, 7), layout="constrained")
    panels = figure.subplots(3, sharex=True, height_ratios=[3, 1, 1])
    main = next(key for key in ("reward", "divergence", "loss") if key in training[0])
    for panel, key in zip(panels, (main, "learning_rate", "tokens_per_second"), strict=True):
        panel.plot(
            *curve(training, key),
            ".-" if len(training) < 30 else "-",
            linewidth=1,
            label="training",
        )
        panel.set_ylabel(key.replace("_per_", " / ").replace("_", " "))
        panel.grid(alpha=0.3)
    for split, style in (("validation", "o-"), ("test", "s")):
        if chosen := [
            record
            for record in records
            if record.get("split") == split and f"eval_{main}" in record
        ]:
            panels[0].plot(*curve(chosen, f"eval_{main}"), style, markersize=4, label=split)
    panels[0].set_title(path.resolve().parent.name, parse_math=False)
    panels[0].legend()
    panels[1].ticklabel_format(axis="y", scilimits=(0, 0))
    panels[2].set(xlabel="step", ylim=(0, panels[2].get_ylim()[1] * 1.1))
    panels[2].locator_params(axis="x", integer=True)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    write_whole(path, image.getvalue())
