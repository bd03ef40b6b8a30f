"""What the user reads: messages, notices, and the error for a mistake that they can mend."""

import contextlib
import difflib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import re
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Sequence, Set, ValuesView

from tqdm import tqdm


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return harmless(super().__str__())


def harmless(text: str) -> str:
    """Spell out control codes, which a terminal would obey, and the bytes of a file name that are not UTF-8."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda code: ascii(code[0])[1:-1], text
    )


def say(message: str) -> None:
    """Print once per job, above any progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(harmless(str(message)))
        sys.stdout.flush()


def notice(message: str) -> None:
    """Like say, on stderr: for a fallback, or anything else that the user did not ask for."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(harmless(f"note: {message}"), file=sys.stderr)


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """If the block takes over a second, say what it does: with a clock on a terminal, or else in one line."""
    done, what = threading.Event(), harmless(what)

    def show() -> None:
        if done.wait(1) or os.environ.get("RANK", "0") != "0":
            return
        if not sys.stderr.isatty():
            print(f"{what}...", file=sys.stderr, flush=True)
            return
        with tqdm(desc=what, bar_format="{desc}... {elapsed}", leave=False) as clock:
            while not done.wait(0.5):
                clock.refresh()

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def require(module: str, extra: str) -> types.ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'This needs {module} ({error}). In a clone, run: pip install -e ".[{extra}]"'
        ) from error


def listed(value: object) -> list[object]:
    """What Python gave for a list of values. Anything but a plain collection is one value."""
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        value = value.tolist()
    if isinstance(value, Sequence | Set | Iterator | ValuesView) and not isinstance(
        value, str | bytes
    ):
        return list(value)
    return [] if value is None else [value]


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def refuse(*checks: tuple[object, str]) -> None:
    """Raise the message of the first check whose condition holds."""
    for wrong, message in checks:
        if wrong:
            raise UserError(message)


def nearest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A ' Did you mean ...?' to append to a message, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""
