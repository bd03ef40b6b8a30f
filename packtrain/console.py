"""What the user reads: messages, notices, and the error for a mistake that they can mend."""

import contextlib
import contextvars
import difflib
import importlib
import os
import re
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Sequence, Set, ValuesView
from typing import TextIO

from tqdm import tqdm

# Control codes but for tab and newline, and the surrogates that stand for bytes that are not UTF-8.
_UNSAFE_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# Inside quiet(), the lines that are held back, each with its stream.
_held: contextvars.ContextVar[list[tuple[str, TextIO]]] = contextvars.ContextVar("held")


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return harmless(super().__str__())


def harmless(text: str) -> str:
    """Escape control codes, which a terminal would obey, and a file name's non-UTF-8 bytes."""
    return _UNSAFE_CHARACTER.sub(lambda found: ascii(found[0]).strip("'"), text)


def _is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print on rank 0 only, above any progress bar."""
    _write(str(message), sys.stdout)


def notice(message: str) -> None:
    """Like say(), on stderr: for a fallback, or anything else that the user did not ask for."""
    _write(f"note: {message}", sys.stderr)


def _write(line: str, stream: TextIO) -> None:
    held = _held.get(None)
    if held is not None:
        held.append((line, stream))
    elif _is_rank_zero():
        tqdm.write(harmless(line), file=stream)
        stream.flush()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Show the block's messages and notices only if it fails. Progress bars show as usual."""
    held: list[tuple[str, TextIO]] = []
    token = _held.set(held)
    try:
        yield
        held.clear()
    finally:
        _held.reset(token)
        for line, stream in held:
            _write(line, stream)


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """If the block takes over a second, say what it does. A terminal also gets a clock."""
    done = threading.Event()
    thread = threading.Thread(target=_show_until_done, args=(harmless(what), done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _show_until_done(what: str, done: threading.Event) -> None:
    if done.wait(1) or not _is_rank_zero():
        return
    if not sys.stderr.isatty():
        print(f"{what}...", file=sys.stderr, flush=True)
        return
    with tqdm(desc=what, bar_format="{desc}... {elapsed}", leave=False) as clock:
        while not done.wait(0.5):
            clock.refresh()


def require(module: str, extra: str) -> types.ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f'This needs {module} ({error}). In a clone, run: pip install -e ".[{extra}]"'
        ) from error


def listed(value: object) -> list[object]:
    """A value as a list: a plain collection gives its items, None none, and anything else one."""
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        value = value.tolist()
    if value is None:
        return []
    if isinstance(value, str | bytes):
        return [value]
    if isinstance(value, Sequence | Set | Iterator | ValuesView):
        return list(value)
    return [value]


def counted(number: int, one: str, many: str = "") -> str:
    """A number with its noun, as in "1 row" or "2,048 rows". `many` is an irregular plural."""
    plural = many or one + "s"
    return f"{number:,} {one if number == 1 else plural}"


def nearest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A ' Did you mean ...?' to append to a message, or "" if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""
