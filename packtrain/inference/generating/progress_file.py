"""A job's completions as they end, in out.jsonl.progress, so that a stopped job can go on."""

import contextlib
import datetime
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from packtrain import disk, distributed
from packtrain.console import UserError
from packtrain.data.prompts import Prompt
from packtrain.flags.run import Start
from packtrain.inference.generating.completions_file import Record


class ProgressFile:
    """The file beside an output. Anything at its path that is no progress file is refused.

    Each line has the job's digest, a hash of all that decides the completions' text, and the day
    on which the job began, which its template may print.
    """

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.progress")
        self.entries = self._read()
        self.start = self._start()
        self.digest = ""  # set by take_over()

    def take_over(self, digest: str) -> bool:
        """Make the file this job's. Returns False if it holds another job's completions."""
        self.digest = digest
        return all(entry["job"] == digest for entry in self.entries)

    def discard(self, overwrite: bool) -> None:
        """Delete another job's completions if `overwrite`, and otherwise refuse to."""
        if not overwrite:
            raise UserError(
                f"{self.path} holds {self._contents()} of a stopped job with "
                "another model, other prompts or other flags. Repeat that command to finish it, "
                "or pass --overwrite_output_file to start anew."
            )
        self.delete()

    def add(self, entry: Record) -> None:
        """Append a completion, in one write, so that processes can share the file."""
        job = {"job": self.digest, "date": self.start.date}
        line = json.dumps(job | entry)
        with disk.writing(self.path), self.path.open("ab") as file:
            file.write(b"\n" + line.encode())

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    def _contents(self) -> str:
        return f"{len(self.entries):,} completions"

    def _read(self) -> list[Record]:
        return [entry for _, entry in self._whole_lines()]

    def _whole_lines(self) -> Iterator[tuple[int, Record]]:
        """The lines that were not cut short, each after its offset in the file."""
        if not (self.path.is_file() and self._begins_as_ours()):
            disk.check_free(self.path.parent, [self.path.name], [])
            return
        offset = 0
        with self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    yield offset, json.loads(line)
                offset += len(line)

    def _begins_as_ours(self) -> bool:
        with self.path.open("rb") as file:
            first_line = next(filter(None, map(bytes.strip, file)), b"")
        # A kill may have cut any line short, even the first.
        line_start = b'{"job": "'
        return line_start.startswith(first_line[: len(line_start)])

    def _start(self) -> Start:
        """What the job fixed when it began. With no job to go on with, that is today."""
        if not self.entries:
            return Start(datetime.date.today().isoformat())
        # Version 0.1.0 recorded no date.
        written = datetime.date.fromtimestamp(self.path.stat().st_mtime)
        date = self.entries[-1].get("date", written.isoformat())
        return Start(date, old_reading="date" not in self.entries[0])


def take_up(
    output: Path,
    world: distributed.World,
    read_prompts: Callable[[Start], list[Prompt]],
    digest_of: Callable[[list[Prompt]], str],
    overwrite: bool,
) -> tuple[list[Prompt], ProgressFile]:
    """A job's prompts, and its progress file, which holds what a stopped attempt had finished."""
    progress = world.on_rank_zero(lambda: ProgressFile(output))
    prompts = read_prompts(progress.start)
    if progress.take_over(world.on_rank_zero(lambda: digest_of(prompts))):
        return prompts, progress
    world.on_rank_zero(lambda: progress.discard(overwrite))
    return take_up(output, world, read_prompts, digest_of, overwrite)  # anew, with today's date
