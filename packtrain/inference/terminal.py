"""What generate.py shows and asks on a terminal: text as it is written, diffusion's live view, and the chat's input."""

import contextlib
import io
import math
import os
import re
import shutil
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

Show = Callable[[str], None]  # takes the whole text so far
_CLEAR_BELOW = "\033[J"


def progress_bar(total: int) -> tqdm:
    """On a terminal a bar. In a log, a line at the start, every 20 seconds, and at the end."""
    wanted = total > 1 and os.environ.get("RANK", "0") == "0"
    return (
        _Logged(total)
        if wanted and not sys.stderr.isatty()
        else tqdm(total=total, leave=False, disable=not wanted)
    )


class _Logged(tqdm):
    def __init__(self, total: int) -> None:
        line = "{n:,} of {total:,} completions after {elapsed}"
        unseen = io.StringIO()  # on stderr, tqdm would erase and redraw it around every note
        super().__init__(
            total=total,
            file=unseen,
            bar_format=line,
            mininterval=math.inf,
            leave=False,
            disable=False,
        )
        # No reply may end for minutes.
        threading.Thread(target=self.keep_logging, daemon=True).start()

    def keep_logging(self) -> None:
        while not self.disable:  # until it is closed
            time.sleep(20)
            self.refresh()

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        print(self, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """On a terminal, a model's control characters are shown and not obeyed."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text) if sys.stdout.isatty() else text


def stream(write: Callable[[Show], str]) -> str:
    """Call write(show), printing its text as it comes. Returns the text."""
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        print(printable(text[len(shown) :]), end="", flush=True)
        shown = max(shown, text, key=len)

    try:
        text = write(show)
    finally:
        print(_CLEAR_BELOW if sys.stdout.isatty() else "", end="")  # the last draft
    show(text + "\n")
    return text


def draw_draft(step: int, steps: int, texts: list[str]) -> None:
    """The live view: draw the text as it now stands, and go back up so that whatever comes next replaces it."""
    columns, rows = shutil.get_terminal_size()
    lines = [f"[step {step}/{steps}]", *textwrap.wrap(printable(texts[0]), max(columns - 1, 1))]
    lines = lines[: max(rows - 1, 1)]
    # Wrapping is off meanwhile: a line of wide characters would otherwise take more rows than were counted.
    wrap_off, wrap_on, up = "\033[?7l", "\033[?7h", f"\033[{len(lines)}A"
    print(_CLEAR_BELOW + wrap_off + "\n".join(lines) + "\n" + wrap_on + up, end="", flush=True)


def chat_lines() -> Iterator[str]:
    """What the user types or pipes in, up to /quit or the end of the input."""
    typing = sys.stdin.isatty()
    if typing:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print(
            "Type a message. /new forgets the conversation, Ctrl-C stops a reply, and /quit or Ctrl-D leaves."
        )
    with contextlib.suppress(EOFError):
        while (text := input("> " if typing else "")).strip() != "/quit":
            yield text
