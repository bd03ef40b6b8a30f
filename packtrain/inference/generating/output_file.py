"""generate.py's --output_file: one job at a time may write it, and only over what we wrote.

Two hidden files lie beside out.jsonl. `.out.jsonl.lock` is there while a job runs, and
`.out.jsonl.written` has a hash of what was written, by which an edit is noticed.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock

from packtrain import cli, console, disk
from packtrain.console import UserError
from packtrain.data import readers
from packtrain.inference.generating import completions_file
from packtrain.inference.generating.completions_file import Record
from packtrain.inference.generating.scores_file import Scores, ScoresFile

_VERSION = 1  # of the record of what was written


class OutputFile:
    """A file of completions, with its scores. All else that it does happens inside `claim`."""

    def __init__(self, path: Path, noun: str = "completion") -> None:
        """`noun` is what messages call a line."""
        if not path.name:
            raise UserError(f"--output_file {path} is a folder. Name a file.")
        self.path = path
        self.noun = noun
        self.scores = ScoresFile(path)
        self._record_path = path.with_name(f".{path.name}.written")
        self._found: str | None = None  # the hash of what was there when the job began

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other jobs from this file, or refuse it if one has it."""
        lock_path = self.path.absolute().with_name(f".{self.path.name}.lock")
        try:
            if lock_path.is_file() and lock_path.stat().st_size:  # ours is empty
                disk.check_free(lock_path.parent, [lock_path.name], [])
            lock = filelock.FileLock(lock_path).acquire(timeout=0)  # freed when its process dies
        except filelock.Timeout:
            raise UserError(
                f"Another job is writing {self.path}. Stop it, or choose another --output_file."
            ) from None
        except OSError as error:
            raise UserError(
                f"--output_file {self.path} can't be written: {error.strerror}."
            ) from error
        with lock:
            try:
                self._found = _hash_of(self.path)
                yield
            finally:
                # While it is held, so that no other job is left holding a file that has no name.
                with contextlib.suppress(OSError):
                    lock_path.unlink()

    def check(self, args: cli.Arguments, overwrite: bool) -> None:
        """Find out now, and not after an hour of generating, if write() would be refused."""
        disk.check_unread([self.path, self.scores.path], vars(args))
        if readers.file_kind(self.path) in ("csv", "arrow"):
            raise UserError(
                f"--output_file {self.path} would hold JSON lines, whatever its name says. "
                "End it in .jsonl."
            )
        recorded = self._recorded_hashes()
        self.scores.read()
        if not os.path.lexists(self.path):
            return
        if self._found not in recorded:
            # Reading a FIFO would hang.
            if not (self.path.is_file() and completions_file.holds_completions(self.path)):
                raise UserError(
                    f"--output_file {self.path} exists, and generate.py did not write it. "
                    "Choose another name."
                )
            if recorded:
                raise UserError(
                    f"--output_file {self.path} was changed after generate.py wrote it. "
                    "Move it, or choose another name."
                )
        if not overwrite:
            raise UserError(
                f"{self.path} exists. Pass --overwrite_output_file, or choose another name."
            )

    def write(self, records: Iterable[Record]) -> None:
        """Write the file whole or not at all, and delete the scores of the one that it replaces.

        The records may be made as they are written, so that few are in memory at a time.
        """
        replaced = []
        with self._draft(records) as (draft, count):
            if self._found in self._recorded_hashes():
                replaced.append(self.path.name)
            elif self.path.exists():
                self._set_aside()
            if self.scores.read() is not None:
                replaced.append(self.scores.path.name)
                self.scores.path.unlink()
            self._record(draft)
            disk.publish(draft, self.path)
        note = f", in place of the old {' and '.join(replaced)}" if replaced else ""
        console.say(f"Wrote {console.counted(count, self.noun)} to {self.path}{note}")

    def add_scores(
        self, records: list[Record], scores: Scores, metadata: Mapping[str, object]
    ) -> None:
        """Add scores to the earlier ones. `records` are the file's lines, with their new scores."""
        earlier = self.scores.still_true()
        # A file without this key is someone else's, and stays as it is.
        if all("prompt_index" in record for record in records):
            with self._draft(records) as (draft, _):
                if self._found in self._recorded_hashes():  # an edited file stays the user's
                    self._record(draft)
                disk.publish(draft, self.path)
        self.scores.write(scores, {**earlier, **metadata})

    @contextlib.contextmanager
    def _draft(self, records: Iterable[Record]) -> Iterator[tuple[Path, int]]:
        """Write the lines under a temporary name, and check that the file is as it was found.

        Yields that name, and how many lines there are.
        """
        with disk.temporary_path(self.path) as draft:
            count = 0
            with draft.open("wb") as file:
                for record in records:
                    file.write(completions_file.json_lines([record]))
                    count += 1
            if _hash_of(self.path) not in (self._found, None):
                raise UserError(
                    f"{self.path} was written by something else while this job ran, and is left as "
                    "it is. Move it, and run the same command again."
                )
            yield draft, count

    def _record(self, draft: Path) -> None:
        """Record a draft as ours. So is what it replaces, in case the job is killed in between."""
        hashes = [_hash_of(draft)]
        if self._found in self._recorded_hashes():
            hashes.append(self._found)
        record = {"format_version": _VERSION, "sha256": hashes}
        disk.write(self._record_path, disk.to_json(record) + "\n")

    def _recorded_hashes(self) -> set[str]:
        record = disk.read_record(self._record_path, _VERSION, sha256=list)
        if record is None:
            disk.check_free(self.path.parent, [self._record_path.name], [])
            return set()
        return set(record["sha256"])

    def _set_aside(self) -> None:
        """Rename a file that has no record, such as a copy, since it may have been edited."""
        kept = self.path.with_name(f"{self.path.name}.kept-{time.time():.0f}")
        disk.check_free(kept.parent, [kept.name], [])
        self.path.rename(kept)
        console.say(f"The old {self.path} may have been edited, so it is now {kept.name}")


def _hash_of(path: Path) -> str | None:
    """The hash of a file's content. It is empty for anything else, and None if nothing is there."""
    if not path.is_file():
        return "" if os.path.lexists(path) else None
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from error
