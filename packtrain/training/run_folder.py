"""Who may use a run folder, and what may be deleted from it.

run.json lists what the run wrote, but for checkpoints, which list their own files. A name is listed before it is
written, so a kill leaves no file of ours unlisted. Once a file is complete its fingerprint is listed too, and it is
the run's only while that fits.
"""

import contextlib
import dataclasses
import datetime
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from packtrain import cli, console, disk, other_trainers
from packtrain.flags.data import DataArguments
from packtrain.flags.run import RunArguments, Start, TrainingArguments
from packtrain.model import checkpoint, model_card, model_files

_RECORD = "run.json"
_CONFIGS = ["config.json", "adapter_config.json"]  # without one, a folder is no model
_MODEL = [
    *_CONFIGS, "base_config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json",
    "adapter_model.safetensors", "extra.safetensors", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
    "net.safetensors",
]  # fmt: skip
_PROCESS = uuid.uuid4().hex


@dataclass
class _Record:
    finished: bool = False
    files: list[str] = field(default_factory=list)  # the final model's
    logs: list[str] = field(default_factory=list)  # all the others
    launchers: dict[str, str] = field(default_factory=dict)
    script: str = ""
    fingerprints: dict[str, str] = field(default_factory=dict)

    def intact(self, folder: Path, names: list[str]) -> list[str]:
        """Those of the names whose file has not been changed since the run wrote it."""

        def is_changed(path: Path, then: str | None) -> bool:
            return (
                disk.fingerprint(path) != then
                if then
                else path.name == "README.md" and model_card.is_edited(path)
            )

        return [
            x
            for x in names
            if not ((folder / x).is_file() and is_changed(folder / x, self.fingerprints.get(x)))
        ]

    def save(
        self, folder: Path, complete: Iterable[str] = (), changing: Collection[str] = ()
    ) -> None:
        """Save, with the fingerprints of the files that are complete, and none for those about to be written."""
        self.fingerprints = {
            name: then for name, then in self.fingerprints.items() if name not in changing
        }
        self.fingerprints |= {
            name: disk.fingerprint(folder / name) for name in complete if (folder / name).is_file()
        }
        disk.write(
            folder / _RECORD,
            json.dumps({"format_version": 1, **dataclasses.asdict(self)}, indent=1),
        )

    def is_restarted_by(self, launchers: dict[str, str]) -> bool:
        """Whether a launcher that worked on this run is making another attempt. One node that knows is enough."""
        return any(
            self.launchers.get(name, attempt) != attempt for name, attempt in launchers.items()
        )


def _read(folder: Path) -> _Record:
    stored = disk.read_record(folder / _RECORD, finished=bool, files=list)
    if stored and "logs" in stored:
        return _Record(
            **{
                item.name: stored[item.name]
                for item in dataclasses.fields(_Record)
                if item.name in stored
            }
        )
    logs = _unlisted_logs(folder)
    if stored:  # the first release listed only the model, and only once it was whole
        paths = [folder / name for name in stored["files"] or _MODEL]
        files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
        return _Record(stored["finished"], [os.path.relpath(file, folder) for file in files], logs)
    if os.path.lexists(folder / _RECORD):
        raise console.UserError(
            f"{folder / _RECORD} is damaged, or is not packtrain's. Move it, or write elsewhere."
        )
    # Checkpoints alone are a run too: they were fetched from an archive, or a damaged run.json was moved.
    return _Record(finished=bool(logs) and not checkpoint.listed(folder), logs=logs)


def _logs(flags: Mapping[str, object]) -> list[str]:
    """What a run with these flags writes beside its checkpoints."""
    optional = {
        "samples.jsonl": flags.get("log_generated_texts"),
        "trace.json": flags.get("profile"),
    }
    optional["wandb_run_id"] = "wandb" in str(flags.get("report_to"))
    return [
        "args.json",
        "metrics.jsonl",
        "loss.png",
        *(name for name, written in optional.items() if written),
    ]


def own_launchers() -> dict[str, str]:
    """What started this process and may start it again, each with a name for this attempt."""
    launchers = {}
    if job := os.environ.get("SLURM_JOB_ID"):  # a job that is requeued keeps its id
        launchers[f"slurm {job}"] = os.environ.get("SLURM_RESTART_COUNT", "0")
    # A torchrun agent makes one log folder with a random name. Its count of restarts misses those of other nodes.
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        launchers[f"torchrun {Path(error_file).parents[2].name}"] = _PROCESS
    return launchers


def _starts_afresh(args: RunArguments, launchers: dict[str, str]) -> bool:
    return args.overwrite_output_dir and not _read(Path(args.output_dir)).is_restarted_by(launchers)


def read_start(args: RunArguments, launchers: dict[str, str]) -> Start:
    """From the checkpoints that this command will carry on from. Without any, the run starts today."""
    folder = Path(args.output_dir)
    for path in (
        [] if args.eval_only or _starts_afresh(args, launchers) else checkpoint.listed(folder)
    ):
        if not all((path / name).exists() for name in checkpoint.files(path)):
            continue  # a kill came while it was being deleted
        with contextlib.suppress(OSError, ValueError, KeyError):  # resuming reports a damaged one
            record, adapter, rows = checkpoint.read_record(path), path / "adapter_config.json", None
            if adapter.exists() and not record["args"]["freeze_embedding"]:
                by_module = json.loads(adapter.read_text())["trainable_token_indices"] or {"": []}
                rows = by_module if isinstance(by_module, list) else next(iter(by_module.values()))
            # The first release recorded no date.
            written = datetime.date.fromtimestamp(path.stat().st_mtime)
            date = record.get("date") or written.isoformat()
            return Start(date, rows, record.get("joins_pairs", True), record.get("legacy", True))
    return Start(datetime.date.today().isoformat())


@contextlib.contextmanager
def claim(args: RunArguments, launchers: dict[str, str] | None = None) -> Iterator[None]:
    """Hold the folder against other runs, or refuse it. Nothing in it changes yet. `launchers` are all the ranks'."""
    folder = Path(args.output_dir)
    disk.check_utf8(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / ".lock").is_file() and (folder / ".lock").stat().st_size:  # ours is empty
            disk.check_free(folder, [".lock"], [])
        # The kernel frees it when its process dies.
        held = filelock.FileLock(folder / ".lock").acquire(timeout=2)
    except filelock.Timeout:
        raise console.UserError(
            f"Another run is using {folder}. Stop it, or choose another --output_dir."
        ) from None
    except OSError as error:
        raise console.UserError(
            f"--output_dir {folder} can't be written: {error.strerror}."
        ) from error
    with held:
        _check(args, folder, launchers or own_launchers())
        yield


def _check(args: RunArguments, folder: Path, launchers: dict[str, str]) -> None:
    checkpoints = checkpoint.listed(folder)
    inside = bool(args.model) and Path(args.model).resolve() in map(
        Path.resolve, [folder, *checkpoints]
    )
    if args.eval_only:
        if checkpoints and not inside:
            raise console.UserError(
                f"--eval_only scores --model, not the run in --output_dir. Give --model {folder}"
            )
        disk.check_unread([folder / "metrics.jsonl"], _paths(args))
        disk.check_free(folder, ["metrics.jsonl"], _read(folder).logs)
        return
    if inside:
        raise console.UserError(
            f"--model {args.model} would be overwritten. Choose another --output_dir."
        )
    record = _read(folder)
    last = (
        checkpoints and disk.read_record(checkpoints[-1] / "checkpoint.json", args=dict, step=int)
    ) or {}
    script, flags = last.get("script", record.script), last.get("args", {})
    if not _starts_afresh(args, launchers) and not _is_same_script(args, script, flags):
        raise console.UserError(
            f"{folder} holds a run of {script or 'another script'}, which this one can't carry on. To start from its "
            "model, give that as --model, with another --output_dir."
        )
    # Only its data will tell for certain whether these flags ask for more steps than a finished run took.
    longer = flags and any(
        flags[name] != vars(args)[name] for name in ("max_steps", "num_train_epochs")
    )
    if record.finished and not (
        args.overwrite_output_dir or record.is_restarted_by(launchers) or longer
    ):
        raise _finished_already(folder)

    # Find out now, and not after training, that a file can't be written.
    numbered = [path for path in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)]
    strangers = [path for path in numbered if path not in checkpoints]
    needed = [f"{path.name}/{name}" for path in strangers for name in (*_MODEL, "README.md")]
    needed += [
        path.name
        for path in [*strangers, *folder.glob("model-*-of-*.safetensors")]
        if not path.is_dir()
    ]
    check_writable(args, [*_logs(vars(args)), *_MODEL, *needed], launchers)

    doomed = [folder / name for name in record.logs + record.files]
    doomed += [path / name for path in checkpoints for name in checkpoint.files(path)]
    # --config RUN/args.json is a way to resume, and that file is then left alone
    if not args.overwrite_output_dir:
        doomed = [path for path in doomed if path != folder / "args.json"]
    paths = _paths(args)
    # An adapter on the Hub may name a local base.
    if doomed and args.model and not Path(args.model).exists():
        paths["model"] = model_files.adapter_base(args.source)
    disk.check_unread(doomed, paths)


def _paths(args: RunArguments) -> dict[str, object]:
    """The flags that may name a path. A choice from a fixed list never does, whatever the folder is called."""
    choices = [item.name for item in dataclasses.fields(args) if "Literal" in str(item.type)]
    choices += ["template"] if vars(args).get("template") in other_trainers.TEMPLATES else []
    return {name: value for name, value in vars(args).items() if name not in choices}


def check_writable(
    args: RunArguments, names: list[str], launchers: dict[str, str] | None = None
) -> None:
    """Refuse a file that is in the way of these. Call before prepare(), so that nothing has been deleted yet."""
    folder = Path(args.output_dir)
    record = _read(folder)
    logs = (
        record.intact(folder, record.logs)
        if _starts_afresh(args, launchers or own_launchers())
        else record.logs
    )
    disk.check_free(
        folder,
        names,
        logs + record.intact(folder, [name for name in record.files if name in names]),
    )


def to_resume_from(
    args: RunArguments, steps: int, names: list[str], launchers: dict[str, str]
) -> list[Path]:
    """The checkpoints, unless the run starts afresh. What only its steps and its model's files show is refused here."""
    folder = Path(args.output_dir)
    check_writable(args, names, launchers)
    found = [] if _starts_afresh(args, launchers) else checkpoint.listed(folder)
    if found and _read(folder).finished and not _read(folder).is_restarted_by(launchers):
        last = checkpoint.read_record(found[-1])
        if steps <= last.get("steps", last["step"]):
            raise _finished_already(folder)
    return found


def _finished_already(folder: Path) -> console.UserError:
    further = (
        "raise --max_steps or --num_train_epochs"
        if checkpoint.listed(folder)
        else "give it as --model"
    )
    return console.UserError(
        f"{folder} holds a finished run. To train it further, {further}. "
        "For a new run, choose another --output_dir, or give --overwrite_output_dir."
    )


def is_free(folder: Path, name: str) -> bool:
    record = _read(folder)
    return bool(name in record.files and record.intact(folder, [name])) or not os.path.lexists(
        folder / name
    )


def prepare(args: RunArguments, launchers: dict[str, str] | None = None) -> None:
    """Clear away what a kill left half-written; with --overwrite_output_dir, the whole of the old run."""
    folder, launchers = Path(args.output_dir), launchers or own_launchers()
    record = _read(folder)
    disk.sweep(folder)
    if _starts_afresh(args, launchers):
        names = sorted(
            name
            for name in record.intact(folder, record.logs + record.files)
            if (folder / name).is_file()
        )
        checkpoints = checkpoint.listed(folder)
        if deleted := [path.name for path in checkpoints if checkpoint.files(path)] + names:
            console.say(f"Deleting the old run from {folder}: {', '.join(deleted)}")
        for path in checkpoints:
            checkpoint.remove(path)
        disk.delete(folder, names)
        record = _Record()
    changed = sorted(set(record.logs) - set(record.intact(folder, record.logs)))
    for name in changed:
        kept = shutil.copy(folder / name, folder / f"{name}.kept-{time.time():.0f}")
        console.notice(
            f"{folder / name} was changed since the run wrote it, so it is first copied to {kept}."
        )
    record.finished, record.launchers, record.script = (
        False,
        launchers,
        args.script or record.script,
    )
    record.save(folder, changing=changed)


def seal_logs(folder: Path) -> None:
    """Call when a run ends or stops. After a kill, the logs that it had open have no fingerprints."""
    with contextlib.suppress(disk.WriteError):  # it must not hide why the run ended
        record = _read(folder)
        record.save(folder, [name for name in record.logs if name not in record.fingerprints])


def add_log(path: Path) -> None:
    """Record a file that is about to be written, if it is in a run folder. Someone else's is refused."""
    if _is_run(path.parent):
        disk.check_free(path.parent, [path.name], _read(path.parent).logs)
    adopt(path.parent, [path.name])


def adopt(folder: Path, names: list[str], complete: bool = False) -> None:
    """Record these files as the run's logs, if the folder is a run's."""
    if _is_run(folder):
        record = _read(folder)
        record.logs = sorted({*record.logs, *names})
        record.save(folder, names if complete else [], changing=names)


def _is_run(folder: Path) -> bool:
    return bool(disk.read_record(folder / _RECORD, finished=bool, files=list))


def mark(folder: Path, finished: bool, files: list[str]) -> None:
    record = dataclasses.replace(_read(folder), finished=finished, files=files)
    record.save(
        folder, files if finished else [], changing=record.fingerprints.keys() - record.logs
    )


def append_scores(folder: Path, line: str) -> None:
    """Add a line to metrics.jsonl for --eval_only, which counts as a finished run in a folder that held none."""
    if not any(os.path.lexists(folder / name) for name in (_RECORD, "metrics.jsonl")):
        _Record(finished=True, logs=["metrics.jsonl"]).save(folder)
    intact = _read(folder).intact(folder, ["metrics.jsonl"])
    with (folder / "metrics.jsonl").open("a") as file:
        print(line, file=file)
    adopt(folder, intact, complete=True)


def publish(aside: Path, folder: Path) -> None:
    """Move the final model into the run folder, its config last: until then the folder is no model."""
    record = _read(folder)
    earlier, names = record.intact(folder, record.files), disk.files_in(aside)
    disk.check_free(folder, names, earlier)
    mark(folder, False, sorted({*earlier, *names}))
    disk.publish(aside, folder, replaces=earlier, last=_CONFIGS)
    shutil.rmtree(aside)
    mark(folder, True, names)


# ---------------------------------------------------------------- the folders of earlier releases


def _unlisted_logs(folder: Path) -> list[str]:
    """The first release kept no list. Its args.json says what it wrote; with --eval_only, that was only scores."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        flags = json.loads((folder / "args.json").read_bytes())
        if flags.keys() >= {"global_batch_size", "archive_url", "overwrite_output_dir"}:
            return [name for name in _logs(flags) if (folder / name).is_file()]
    with contextlib.suppress(OSError, ValueError, AttributeError):
        lines = [
            json.loads(line).keys() for line in (folder / "metrics.jsonl").read_bytes().splitlines()
        ]
        if lines and all(
            keys >= {"step", "split", "eval_perplexity"} or "peak_memory_gb" in keys
            for keys in lines
        ):
            return ["metrics.jsonl"]
    return []


def _is_same_script(args: RunArguments, script: str, flags: Mapping[str, object]) -> bool:
    """Where the run or the script has no name, as in the first releases, most of their own flags must agree."""
    if script and args.script:
        return script == args.script
    shared = {
        item.name
        for kind in (TrainingArguments, DataArguments)
        for item in dataclasses.fields(kind)
    }
    then, now = (
        cli.upgraded(flags).keys() - shared,
        {item.name for item in dataclasses.fields(args)} - shared,
    )
    return not (then and now) or 2 * len(then & now) > min(len(then), len(now))
