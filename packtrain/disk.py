"""Writing and deleting. A file appears whole or not at all, and only what packtrain recorded writing is removed."""

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from packtrain import console

# These take globs, and read all of a folder; others read the model in it.
_DATA_FLAG = re.compile("data$|_files?$")
_WRITTEN_TO = ("output_dir", "output_file", "cache_dir", "archive_url")
_MODEL_FILES = ("*config.json", "*.safetensors*", "token*", "*.jinja")


class WriteError(console.UserError):
    """The disk is full, or refuses in some other way."""


# ---------------------------------------------------------------- writing


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn a failed write into one line."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers are written in Rust, and give the system's error as text.
        code = re.search(r"\(os error (\d+)\)", str(error))
        if isinstance(error, console.UserError) or not (code or isinstance(error, OSError)):
            raise
        cause = os.strerror(int(code[1])) if code else getattr(error, "strerror", None) or error
        raise WriteError(
            f"Can't write {target}: {cause}. Make room, or write elsewhere."
        ) from error


@contextlib.contextmanager
def temporary_path(target: Path) -> Iterator[Path]:
    """An unused path beside `target`, to make a file or folder at. Whatever publish() doesn't take is removed."""
    with writing(target):
        target = _place(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        sweep(target.parent, target.name)
        scratch = Path(tempfile.mkdtemp(".partial", f".{target.name}.", target.parent))
        try:
            with filelock.FileLock(scratch / "lock"):
                (scratch / "record").write_text(scratch.name)
                yield scratch / "draft"
        finally:
            _discard(scratch)


def check_utf8(folder: Path) -> None:
    if re.search("[\ud800-\udfff]", str(folder.resolve())):
        raise console.UserError(
            f"safetensors writes only to paths in UTF-8. Rename --output_dir {folder.resolve()}"
        )


def _place(target: Path) -> Path:
    """A link to a folder is followed. A link to a file is not, since what it points at would be replaced."""
    return target.resolve() if target.is_dir() else target.absolute()


def sweep(folder: Path, name: str = "") -> None:
    """Remove the drafts that killed processes left: each holds a record of its own name, and a lock that is free."""
    for scratch in folder.glob(f".{glob.escape(name)}*.partial"):
        with contextlib.suppress(OSError, ValueError):  # filelock's Timeout is an OSError
            if (scratch / "record").read_text() == scratch.name:
                with filelock.FileLock(scratch / "lock", timeout=0):
                    pass
                _discard(scratch)


def _discard(scratch: Path) -> None:
    # First, so that a kill leaves the record for sweep().
    shutil.rmtree(scratch / "draft", ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)


def publish(
    draft: Path, target: Path, replaces: Collection[str] = (), last: Collection[str] = ()
) -> None:
    """Sync a draft, and give it the target's name.

    A folder that exists loses the files in `replaces` and keeps its others. The files in `last` go
    first and come last, so that it never looks whole when it is not.
    """
    target = _place(target)
    flush(*draft.rglob("*"), draft)
    if draft.is_file() or not target.exists():
        draft.replace(target)
        flush(target.parent)
        return
    names = sorted(files_in(draft), key=lambda name: name in last)
    check_free(target, names, replaces)
    # A file that is about to be replaced stays until then: it may be the folder's record.
    delete(
        target,
        [name for name in last if name in replaces]
        + [name for name in replaces if name not in names],
    )
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(target / name)
    flush(*{(target / name).parent for name in names}, target)


def write(path: Path, content: str | bytes) -> None:
    with temporary_path(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        publish(draft, path)


def to_json(record: Mapping[str, object]) -> str:
    """One line of strict JSON, which has no NaN or Infinity: they become null."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))


def flush(*paths: Path) -> None:
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


# ---------------------------------------------------------------- what is ours to delete


def read_record(path: Path, newest: int = 1, /, **keys: type) -> dict[str, Any] | None:
    """A folder's record, if that is what the file is: JSON with a format version, and these keys of these types."""
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > newest:
            raise console.UserError(
                f"{path} has format version {record['format_version']}. Upgrade packtrain to open it."
            )
        return record if all(isinstance(record[key], kind) for key, kind in keys.items()) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def sample(file: BinaryIO, start: int, end: int, size: int) -> bytes:
    """A digest of a stretch of a file: all of it, or if it is over `size` bytes, 16 pieces from end to end."""
    digest, piece = hashlib.sha256(str(end - start).encode()), min(size, end - start) // 16 + 1
    for number in range(16):
        file.seek(start + max(end - start - piece, 0) * number // 15)
        digest.update(file.read(min(piece, end - start)))
    return digest.digest()


def fingerprint(path: Path) -> str:
    """By content, so that a copy has the same; and quick for a file of any size."""
    with path.open("rb") as file:
        return sample(file, 0, path.stat().st_size, 1 << 25).hex()[:16]


def files_in(folder: Path) -> list[str]:
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
    )


def delete(folder: Path, names: Iterable[str]) -> None:
    """Delete exactly these files, in order, and the subfolders that this empties. No name leads out of the folder."""
    folder = folder.resolve()
    for name in names:
        path = folder / name
        if path.is_file() and path.parent == path.parent.resolve() and folder in path.parents:
            path.unlink()
            with contextlib.suppress(OSError):  # it holds more
                for parent in path.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()


def check_free(folder: Path, names: Iterable[str], recorded: Collection[str]) -> None:
    """Refuse to write these names over files that are someone else's."""
    for name in names:
        if name not in recorded and os.path.lexists(folder / name):
            raise console.UserError(
                f"{folder / name} is in the way: packtrain did not write it, or it was changed since. "
                "Move it, or write elsewhere."
            )


def check_unread(paths: Iterable[Path], flags: dict[str, object]) -> None:
    """Refuse to delete or replace these files if the flags make the command read one of them."""
    doomed = {path.resolve() for path in paths if path.exists()}
    for flag, name, path in _inputs(flags) if doomed else ():
        if path.resolve() in doomed:
            raise console.UserError(
                f"--{flag} {name} reads {path}, which would be overwritten. Write elsewhere."
            )


def _inputs(flags: dict[str, object]) -> Iterator[tuple[str, str, Path]]:
    """Each flag, value and file that is read. They are found from the values, so a fork's flags count too."""
    for flag, value in flags.items():
        for name in value if isinstance(value, list) else [value]:
            if flag in _WRITTEN_TO or not name or not isinstance(name, str | Path):
                continue
            pattern, is_data = os.path.expanduser(name), _DATA_FLAG.search(flag)
            for match in [pattern, *(glob.glob(pattern, recursive=True) if is_data else ())]:
                files: Iterable[Path] = [Path(match)] if os.path.isfile(match) else []
                if os.path.isdir(match):
                    files = _walk(match) if is_data else _model_files(Path(match))
                yield from ((flag, str(name), file) for file in files)


def _walk(folder: str) -> Iterator[Path]:
    seen = set()
    for root, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(root))
        folders[:] = [name for name in folders if os.path.realpath(Path(root, name)) not in seen]
        yield from (Path(root, name) for name in names)


def _model_files(folder: Path) -> list[Path]:
    """A model's own files, and its base's if it is an adapter. A run or completions may lie among them."""
    folders = [folder]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        folders.append(
            Path(
                json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
            )
        )
    return [path for each in folders for pattern in _MODEL_FILES for path in each.glob(pattern)]
