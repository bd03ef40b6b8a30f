"""Who may use a run folder, and what may be deleted from it."""

import contextlib
import datetime
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

import checkpoint
import cli
import progress
from arguments import RunArguments, Start

__all__ = ["claim", "mark", "prepare", "publish"]

_VERSION = 1
_STATE = "run.json"
# What a run writes. Anything else in the folder is the user's, and is never deleted.
_OURS = [
    "checkpoint-[0-9]*", "args.json", "metrics.jsonl", "samples.jsonl", "loss.png", "trace.json", "tensorboard",
    "wandb", "wandb_run_id", "config.json", "base_config.json", "generation_config.json", "adapter_config.json",
    "model*.safetensors*", "adapter_model.safetensors", "extra.safetensors", "tokenizer.json", "tokenizer_config.json",
    "chat_template.jinja",
]  # fmt: skip


def _state(folder: Path) -> dict[str, Any]:
    try:
        state = json.loads((folder / _STATE).read_text()) if (folder / _STATE).exists() else {}
    except ValueError as error:
        raise cli.UserError(f"{folder / _STATE} is damaged ({error}). Delete it to resume.") from error
    if state.get("format_version", 0) > _VERSION:
        raise cli.UserError(f"{folder} has format version {state['format_version']}. Upgrade packtrain to open it.")
    return state


def _contents(folder: Path) -> list[Path]:
    names = [*_OURS, *(Path(name).name for name in _state(folder).get("files", []))]
    return sorted({path for pattern in names if pattern not in ("", "..") for path in folder.glob(pattern)})


def _starts_afresh(args: RunArguments) -> bool:
    """--overwrite_output_dir, except when torchrun is restarting the very job that it overwrote for."""
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return args.overwrite_output_dir and not (
        restarted and _state(Path(args.output_dir)).get("launcher") == os.getppid()
    )


def read_start(args: RunArguments) -> Start:
    """From the checkpoints that this command will carry on from. Without any, the run starts today."""
    folder = Path(args.output_dir)
    for path in [] if args.eval_only or _starts_afresh(args) else checkpoint.listed(folder):
        with contextlib.suppress(OSError, ValueError, KeyError):  # resuming reports a damaged one
            record, adapter, rows = checkpoint.read_record(path), path / "adapter_config.json", None
            if adapter.exists() and not record["args"]["freeze_embedding"]:
                by_module = json.loads(adapter.read_text())["trainable_token_indices"] or {"": []}
                rows = by_module if isinstance(by_module, list) else next(iter(by_module.values()))
            written = datetime.date.fromtimestamp(path.stat().st_mtime)  # the first release recorded no date
            return Start(record.get("date") or written.isoformat(), rows)
    return Start(datetime.date.today().isoformat())


@contextlib.contextmanager
def claim(args: RunArguments) -> Iterator[None]:
    """Hold the folder against other runs, or refuse it. Nothing in it changes yet."""
    folder = Path(args.output_dir)
    lock = filelock.FileLock(folder / ".lock")  # the kernel frees it when its process dies
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=2)
    except filelock.Timeout:
        raise cli.UserError(f"Another run is using {folder}. Stop it, or choose another --output_dir.") from None
    except OSError as error:
        raise cli.UserError(f"--output_dir {folder} can't be written: {error.strerror}.") from error
    try:
        _check(args, folder)
        yield
    finally:
        lock.release()


def _check(args: RunArguments, folder: Path) -> None:
    state, contents = _state(folder), _contents(folder)
    inside = bool(args.model) and Path(args.model).resolve() in (folder.resolve(), *map(Path.resolve, contents))
    if args.eval_only:
        if checkpoint.listed(folder) and not inside:
            raise cli.UserError(f"--eval_only scores --model, not the run in --output_dir. Give --model {folder}")
    elif inside:
        raise cli.UserError(f"--model {args.model} would be overwritten. Choose another --output_dir.")
    elif not args.overwrite_output_dir:
        if state.get("finished"):
            raise cli.UserError(
                f"{folder} holds a finished run. Choose another --output_dir, or --overwrite_output_dir."
            )
        if contents and not state and not checkpoint.listed(folder):
            raise cli.UserError(f"{contents[0]} is in the way. Choose another --output_dir, or --overwrite_output_dir.")


def prepare(args: RunArguments) -> None:
    """Clear away what a kill left half-written; with --overwrite_output_dir, the whole of the old run."""
    folder = Path(args.output_dir)
    if _starts_afresh(args):
        for path in checkpoint.listed(folder):
            checkpoint.remove(path)
        for path in _contents(folder):
            _delete(path)
    for path in folder.glob(".*.partial"):
        _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def mark(folder: Path, finished: bool, files: list[str]) -> None:
    state = {"format_version": _VERSION, "finished": finished, "files": files, "launcher": os.getppid()}
    progress.write_whole(folder / _STATE, json.dumps(state, indent=1))


def publish(aside: Path, folder: Path) -> None:
    """Move the final model into the run folder, its config last: until then the folder is no model."""
    files = sorted(aside.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json"))
    checkpoint.flush(*files)
    for path in files:
        if (folder / path.name).is_dir():
            _delete(folder / path.name)
        path.replace(folder / path.name)
    aside.rmdir()
    mark(folder, True, [path.name for path in files])
