"""Every script and interface beside its peer, as whole jobs, on a small and a large input.

packtrain bench all
packtrain bench all --only generate.py export.py --sizes small --seed 7
"""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from packtrain import cli, console, disk
from packtrain.bench import command_line

_Size = Literal["small", "large"]


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """Each job runs in a new process, and is timed from outside, start-up and saving included."""

    # the chat model: a Hub name or a folder
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # for classes and diffusion
    encoder: str = "FacebookAI/roberta-base"
    # for images, from the Idefics3 family
    vision_model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    # time only the rows whose names have one of these words
    only: list[str] = field(default_factory=list)
    # the large input is ten times the small one (default: both)
    sizes: list[_Size] = field(default_factory=list)
    # another seed gives other inputs
    seed: int = 0
    # also draw the leads, in this new PNG file
    chart_file: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(0, "seed")
        if self.chart_file and Path(self.chart_file).exists():
            raise cli.UserError(f"--chart_file {self.chart_file} exists. Name a new file.")


if __name__ == "__main__":
    command_line.check(Args)  # so that --help and typos answer before torch loads

import datasets
import huggingface_hub
import transformers

from packtrain.bench import harness
from packtrain.bench.whole_jobs.cases import CASES, Case
from packtrain.bench.whole_jobs.inputs import Inputs
from packtrain.bench.whole_jobs.stopwatch import Job, Timing

_TIMES_LARGER = {"small": 1, "large": 10}
_HEADER = ["job", "input", "peer", "seconds", "lead", "to the first step or token", "peak GB"]


def _chosen_cases(words: list[str]) -> list[Case]:
    for word in words:
        if not any(word in case.name for case in CASES):
            names = "; ".join(case.name for case in CASES)
            raise console.UserError(f"--only {word} is in no row's name. The rows are: {names}.")
    return [case for case in CASES if not words or any(word in case.name for word in words)]


def _download(names: list[str]) -> None:
    """Fetch the models now, so that the first job to need one does not pay for it."""
    for name in names:
        if not Path(name).is_dir():
            wanted = ["*.json", "*.txt", "*.jinja", "*.safetensors"]
            huggingface_hub.snapshot_download(name, allow_patterns=wanted)


def _absolute(model: str) -> str:
    """The jobs run in folders of their own, where a relative path would lead nowhere."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def _time(job: Job) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        return job.run(Path(folder))


def _row(case: Case, size: int, ours: Timing, theirs: Timing) -> list[str]:
    first = ""
    if ours.first_seconds and theirs.first_seconds:
        first = f"{ours.first_seconds:.1f} / {theirs.first_seconds:.1f}"
    return [
        case.name,
        console.counted(size, case.unit.removesuffix("s"), case.unit),
        case.peer,
        f"{ours.seconds:.1f} / {theirs.seconds:.1f}",
        f"{theirs.seconds / ours.seconds:.2f}×",
        first,
        f"{ours.peak_gb:.1f} / {theirs.peak_gb:.1f}",
    ]


def main(args: Args) -> None:
    """Time the jobs one after another, and print each row of the table as it is known."""
    cases = _chosen_cases(args.only)
    if args.chart_file:
        console.require("matplotlib", "plot")  # now, and not after all the timing
    model, encoder, vision_model = map(_absolute, [args.model, args.encoder, args.vision_model])
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    _download([model, encoder, vision_model])

    machine = harness.machine(harness.world_of("auto"))
    console.say(f"{machine}. Of two figures, the first is packtrain's and the second its peer's.")
    harness.table(_HEADER, [])
    leads: dict[str, dict[str, float]] = {name: {} for name in args.sizes or _TIMES_LARGER}
    for case in cases:
        for name in leads:
            size = case.small * _TIMES_LARGER[name]
            with tempfile.TemporaryDirectory() as folder:
                inputs = Inputs(Path(folder), model, encoder, vision_model, args.seed)
                ours, theirs = map(_time, case.jobs(inputs, size))
            console.say(harness.table_line(_row(case, size, ours, theirs)))
            leads[name][f"{case.name} ({case.peer})"] = theirs.seconds / ours.seconds
    if args.chart_file:
        from packtrain.bench.whole_jobs import chart

        disk.write(Path(args.chart_file), chart.draw(leads, machine))


if __name__ == "__main__":
    cli.run(main, Args)
