"""Times a program from outside: its first result, its end, and its peak memory."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

import psutil
from huggingface_hub import constants

from packtrain.bench import servers
from packtrain.console import UserError

# A program that prints this line is timed from there to its last output.
_READY = "ready\n"
_SECONDS_BETWEEN_SAMPLES = 0.1


@dataclass
class Timing:
    seconds: float
    first_seconds: float | None  # until the first step or token, if the job has one
    peak_gb: float


@dataclass
class _Moments:
    """When a program printed certain things. Each is 0 if it never did."""

    ready: float = 0.0
    first: float = 0.0
    last: float = 0.0


class Job(Protocol):
    def run(self, folder: Path) -> Timing:
        """Do the work in this empty folder."""


@dataclass
class Program:
    """A Python module, run as `python -m` in a process of its own."""

    words: Sequence[str]
    first: str | None = None  # a pattern for the output that shows the first step or token
    typed: str = ""  # its standard input
    after: "Program | None" = None  # runs first in the same folder, and is not timed

    def run(self, folder: Path) -> Timing:
        if self.after:
            self.after.run(folder)
        typed_file = folder / "typed.txt"
        typed_file.write_text(self.typed, encoding="utf-8")
        with (
            typed_file.open() as stdin,
            tempfile.TemporaryFile("w+", errors="replace") as log,
        ):
            started = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", *self.words],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env=_with_empty_caches(folder),
            )
            with process, _peak_memory(process.pid) as peak:
                assert process.stdout
                moments = self._watch(process.stdout)
                process.wait()
                ended = time.perf_counter()
            if process.returncode or (self.first and not moments.first):
                log.seek(0)
                last_lines = "".join(log.readlines()[-3:]).strip()
                raise UserError(f"{' '.join(self.words[:2])} did not do its work: {last_lines}")
        if moments.ready:
            started = moments.ready
            ended = moments.last
        first_seconds = moments.first - started if moments.first else None
        return Timing(ended - started, first_seconds, peak.gb)

    def _watch(self, output: IO[bytes]) -> _Moments:
        """Read the output to its end."""
        moments = _Moments()
        text = ""
        while piece := os.read(output.fileno(), 2**16):
            moments.last = time.perf_counter()
            text += piece.decode(errors="replace")
            if text.startswith(_READY):
                moments.ready = moments.last
                text = text.removeprefix(_READY)
            if self.first and not moments.first and re.search(self.first, text, re.MULTILINE):
                moments.first = moments.last
        return moments


@dataclass
class Requests:
    """Starts a server, and has clients ask it at once."""

    server: servers.Server
    chats: Sequence[servers.Messages]  # one for each client
    tokens: int  # in a reply
    counts_start_up: bool

    def run(self, folder: Path) -> Timing:
        started = time.perf_counter()
        with servers.running(self.server) as client, _peak_memory(client.pid) as peak:
            if not self.counts_start_up:
                client.ask([{"role": "user", "content": "Warm up."}], 2)
                started = time.perf_counter()
            ask = functools.partial(client.stream, tokens=self.tokens)
            asked = time.perf_counter()
            with ThreadPoolExecutor(len(self.chats)) as threads:
                answers = list(threads.map(ask, self.chats))
            ended = time.perf_counter()
        wait = min(answer.first_token_seconds or 0 for answer in answers)
        return Timing(ended - started, asked - started + wait, peak.gb)


def _with_empty_caches(folder: Path) -> dict[str, str]:
    """The environment, with downloaded models where they are, but no data tokenized before."""
    return os.environ | {
        "HF_HOME": str(folder / "cache"),
        "HF_DATASETS_CACHE": str(folder / "cache" / "datasets"),
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_TOKEN_PATH": constants.HF_TOKEN_PATH,
    }


@dataclass
class _Peak:
    gb: float = 0.0


@contextlib.contextmanager
def _peak_memory(pid: int) -> Iterator[_Peak]:
    """Sample the host memory of a process and its children while the block runs."""
    process = psutil.Process(pid)
    peak = _Peak()
    done = threading.Event()

    def sample() -> None:
        while not done.is_set():
            with contextlib.suppress(psutil.Error):  # a process may end at any time
                # A forked child shares most of its pages, so only its own are added.
                children = process.children(recursive=True)
                of_children = sum(child.memory_full_info().uss for child in children)
                peak.gb = max(peak.gb, (process.memory_info().rss + of_children) / 1e9)
            done.wait(_SECONDS_BETWEEN_SAMPLES)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()
