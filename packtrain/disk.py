"""Safe writing and deleting.

A file appears whole or not at all, and only files that packtrain recorded writing are removed.
"""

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

# These flags take globs, and read all of a folder. Any other flag reads only the model in a folder.
_DATA_FLAG = re.compile("data$|_files?$")
_OUTPUT_FLAGS = ("output_dir", "output_file", "cache_dir", "archive_url")
_MODEL_FILES = ("*config.json", "*.safetensors*", "token*", "*.jinja")


class WriteError(console.UserError):
    """The disk is full, or refuses in some other way."""


# ---------------------------------------------------------------- writing


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn a failed write into a WriteError of one line."""
    try:
        yield
    except console.UserError:
        raise
    except Exception as error:
        cause = _system_error(error)
        if cause is None:
            raise
        message = f"Can't write {target}: {cause}. Make room, or write elsewhere."
        raise WriteError(message) from error


def _system_error(error: Exception) -> str | None:
    """The operating system's words for the error, or None if it did not come from there."""
    # safetensors and tokenizers are written in Rust, and give the system's error as text.
    code = re.search(r"\(os error (\d+)\)", str(error))
    if code:
        return os.strerror(int(code[1]))
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return None


@contextlib.contextmanager
def temporary_path(target: Path) -> Iterator[Path]:
    """Yield an unused path beside `target`, at which to make a file or a folder.

    Whatever publish() has not moved from there by the end of the block is removed.
    """
    with writing(target):
        target = _real_target(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        sweep(target.parent, target.name)
        scratch = Path(tempfile.mkdtemp(".partial", f".{target.name}.", target.parent))
        try:
            with filelock.FileLock(scratch / "lock"):
                (scratch / "record").write_text(scratch.name)
                yield scratch / "draft"
        finally:
            _remove_scratch(scratch)


def check_utf8(folder: Path) -> None:
    """Refuse an output folder whose path is not valid UTF-8."""
    if re.search("[\ud800-\udfff]", str(folder.resolve())):
        raise console.UserError(
            f"safetensors writes only to paths in UTF-8. Rename --output_dir {folder.resolve()}"
        )


def _real_target(target: Path) -> Path:
    """Follow a link to a folder, but not one to a file, since that file would be replaced."""
    return target.resolve() if target.is_dir() else target.absolute()


def sweep(folder: Path, name: str = "") -> None:
    """Remove the scratch folders that killed processes left, for targets that start with `name`.

    Such a folder holds a record of its own name, and a lock that no process holds.
    """
    for scratch in folder.glob(f".{glob.escape(name)}*.partial"):
        with contextlib.suppress(OSError, ValueError):  # filelock's Timeout is an OSError
            if (scratch / "record").read_text() == scratch.name:
                with filelock.FileLock(scratch / "lock", timeout=0):
                    pass
                _remove_scratch(scratch)


def _remove_scratch(scratch: Path) -> None:
    # The contents go first, so that a kill leaves the record for sweep().
    shutil.rmtree(scratch / "draft", ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)


def publish(
    temporary: Path, target: Path, replaces: Collection[str] = (), last: Collection[str] = ()
) -> None:
    """Sync what was written at a temporary path, and give it the target's name.

    A folder that exists loses the files in `replaces` and keeps its others. The files in `last` are
    deleted first and moved in last, so that the folder never looks whole when it is not.
    """
    target = _real_target(target)
    flush(*temporary.rglob("*"), temporary)
    if temporary.is_file() or not target.exists():
        temporary.replace(target)
        flush(target.parent)
        return

    names = sorted(files_in(temporary), key=lambda name: name in last)
    check_free(target, names, replaces)
    markers = [name for name in last if name in replaces]
    # Any other file that is about to be replaced stays until then: it may be the folder's record.
    obsolete = [name for name in replaces if name not in names]
    delete(target, markers + obsolete)
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (temporary / name).replace(target / name)
    changed_folders = {(target / name).parent for name in names}
    flush(*changed_folders, target)


def write(path: Path, content: str | bytes) -> None:
    """Write a file atomically."""
    with temporary_path(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        publish(temporary, path)


def to_json(record: Mapping[str, object]) -> str:
    """One line of strict JSON, which has no NaN or Infinity: they become null."""
    finite = json.loads(json.dumps(record), parse_constant=lambda _: None)
    return json.dumps(finite)


def flush(*paths: Path) -> None:
    """Sync these files and folders to the disk. Only POSIX systems can."""
    if os.name != "posix":
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


# ---------------------------------------------------------------- what is ours to delete


def read_record(path: Path, newest: int = 1, /, **keys: type) -> dict[str, Any] | None:
    """Read the record in which packtrain describes a folder. Returns None if the file is not one.

    A record is JSON with a format version, and with `keys` of the given types. One whose version
    is above `newest` raises a UserError.
    """
    try:
        record = json.loads(path.read_bytes())
        version = record["format_version"]
        if version > newest:
            raise console.UserError(
                f"{path} has format version {version}. Upgrade packtrain to open it."
            )
        has_keys = all(isinstance(record[key], kind) for key, kind in keys.items())
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return record if has_keys else None


def sample(file: BinaryIO, start: int, end: int, size: int) -> bytes:
    """A digest of a file's bytes from `start` to `end`, which reads about `size` of them at most.

    It reads 16 evenly spaced pieces, which cover all of a stretch that is no longer than `size`.
    """
    length = end - start
    piece_size = min(size, length) // 16 + 1
    last_offset = max(length - piece_size, 0)
    digest = hashlib.sha256(str(length).encode())
    for index in range(16):
        file.seek(start + last_offset * index // 15)
        digest.update(file.read(min(piece_size, length)))
    return digest.digest()


def fingerprint(path: Path) -> str:
    """A short hash of a file's content, so a copy has the same. It is quick at any size."""
    with path.open("rb") as file:
        return sample(file, 0, path.stat().st_size, 1 << 25).hex()[:16]


def files_in(folder: Path) -> list[str]:
    """The sorted names of all files under a folder, relative to it."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return sorted(path.relative_to(folder).as_posix() for path in files)


def delete(folder: Path, names: Iterable[str]) -> None:
    """Delete exactly these files, in order, and the subfolders that this empties.

    A name that leads out of the folder, through ".." or a link, is passed over.
    """
    folder = folder.resolve()
    for name in names:
        path = folder / name
        if path.is_file() and path.parent == path.parent.resolve() and folder in path.parents:
            path.unlink()
            with contextlib.suppress(OSError):  # stop at the first subfolder that holds more
                for parent in path.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()


def check_free(folder: Path, names: Iterable[str], recorded: Collection[str]) -> None:
    """Refuse to write these names over files that are not among those `recorded` as ours."""
    for name in names:
        if name not in recorded and os.path.lexists(folder / name):
            raise console.UserError(
                f"{folder / name} is in the way: packtrain did not write it, or it was changed "
                "since. Move it, or write elsewhere."
            )


# ---------------------------------------------------------------- what a command reads


def check_unread(paths: Iterable[Path], flags: Mapping[str, object]) -> None:
    """Refuse to delete or replace these files if the flags make the command read one of them."""
    at_risk = {path.resolve() for path in paths if path.exists()}
    if not at_risk:
        return
    for flag, name in _possible_inputs(flags):
        for path in _files_read(flag, name):
            if path.resolve() in at_risk:
                raise console.UserError(
                    f"--{flag} {name} reads {path}, which would be overwritten. Write elsewhere."
                )


def _possible_inputs(flags: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Each flag with each value that could be a path to read. So a fork's flags count too."""
    for flag, value in flags.items():
        if flag in _OUTPUT_FLAGS:
            continue
        items = value if isinstance(value, list) else [value]
        for item in items:
            if isinstance(item, str | Path) and item:
                yield flag, str(item)
            if isinstance(item, str) and item.find(":") > 0:
                yield flag, item.partition(":")[0]  # of FOLDER:LABEL or FILE.py:FUNCTION


def _files_read(flag: str, name: str) -> Iterator[Path]:
    """The files that a command reads when `flag` has the value `name`."""
    is_data = _DATA_FLAG.search(flag)
    pattern = os.path.expanduser(name)
    matches = [pattern]
    if is_data:
        matches += glob.glob(pattern, recursive=True)
    for match in matches:
        if os.path.isfile(match):
            yield Path(match)
        elif os.path.isdir(match) and is_data:
            files, _ = walk(Path(match))
            yield from (match / file for file in files)
        elif os.path.isdir(match):
            yield from _model_files(Path(match))


def walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files below a folder, through links too, and the paths that were skipped.

    Both are sorted, and relative to the folder. Skipped is whatever is hidden, broken, unreadable
    or linked twice.
    """
    files: list[Path] = []
    skipped: list[Path] = []
    seen = set()

    def skip_unreadable(error: OSError) -> None:
        skipped.append(Path(error.filename))

    for root, subfolders, names in os.walk(folder, onerror=skip_unreadable, followlinks=True):
        here = Path(root).relative_to(folder)
        resolved = Path(root).resolve()
        if resolved in seen or here.name.startswith("."):
            skipped.append(here)
            subfolders.clear()
            continue
        seen.add(resolved)
        subfolders.sort()
        for name in names:
            if Path(root, name).is_file() and not name.startswith("."):
                files.append(here / name)
            else:
                skipped.append(here / name)
    return sorted(files), sorted(skipped)


def _model_files(folder: Path) -> Iterator[Path]:
    """A model's own files, and its base's if it is an adapter.

    These are not all of the folder, since a run or completions may lie among them.
    """
    model_folders = [folder]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        adapter_config = json.loads((folder / "adapter_config.json").read_bytes())
        model_folders.append(Path(adapter_config["base_model_name_or_path"]))
    for model_folder in model_folders:
        for pattern in _MODEL_FILES:
            yield from model_folder.glob(pattern)
