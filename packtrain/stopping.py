"""Stopping a run on SIGTERM or Ctrl-C, at a point from which its last whole step can be saved.

The signal is only noted. Long work asks for it where it can be left: with `check_together` if the
processes work in step, and with `check` if each has work of its own. Signals belong to the process,
so the state here does too.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

SIGNALS = (signal.SIGTERM, signal.SIGINT)
_EXCHANGE_SECONDS = 0.25


class Stopped(BaseException):
    """Unwinds work that a signal has cut off. The run catches it, saves, and exits."""


@dataclass
class _State:
    received: int = 0  # the signal's number
    is_catching: bool = False
    is_working_alone: bool = False
    # A collective that gives the highest of the processes' numbers. A lone process has none.
    highest: Callable[[int], int] | None = None


_state = _State()


@contextlib.contextmanager
def catching(highest: Callable[[int], int] | None) -> Iterator[None]:
    """Note the signals during the block. `highest` must have a process group to itself."""
    global _state
    outer = _state
    _state = _State(is_catching=True, highest=highest)
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                undo.callback(signal.signal, number, signal.signal(number, _note))
        try:
            yield
        finally:
            _state = outer


def _note(number: int, _: FrameType | None) -> None:
    is_second_interrupt = _state.received == number == signal.SIGINT
    if is_second_interrupt and not _state.highest:
        raise KeyboardInterrupt
    _state.received = number


def is_catching() -> bool:
    return _state.is_catching


def received_by_any() -> int:
    """The signal that any process has received, or 0. All ranks call this."""
    if _state.highest:
        return _state.highest(_state.received)
    return _state.received


def check_together() -> None:
    """Raise Stopped on every rank if one has received a signal. All ranks call this."""
    if received_by_any():
        raise Stopped


# ---------------------------------------------------------------- work that a process does alone


def is_due() -> bool:
    """Whether this process should leave the work that it is doing alone."""
    return _state.is_working_alone and bool(_state.received)


def check() -> None:
    """Within working_alone(), raise Stopped after a signal. Anywhere else it does nothing."""
    if is_due():
        raise Stopped


@contextlib.contextmanager
def working_alone() -> Iterator[None]:
    """A block that each process may leave by itself, at any check(). All ranks enter it.

    So no collective may follow its first check(). After a signal, all ranks raise Stopped.
    """
    is_done = threading.Event()
    exchange = threading.Thread(target=_exchange_signals, args=(_state, is_done), daemon=True)
    if _state.highest:
        exchange.start()
    _state.is_working_alone = True
    try:
        with contextlib.suppress(Stopped):
            yield
    finally:
        _state.is_working_alone = False
        is_done.set()
    if _state.highest:
        exchange.join()  # unlike a wait in a collective, this lets a signal be noted
    check_together()


def _exchange_signals(state: _State, is_done: threading.Event) -> None:
    """Pass one process's signal on to the others, until there is one or all are done."""
    assert state.highest
    working = 1  # below every signal's number that is caught
    while True:
        highest = state.highest(state.received or (0 if is_done.is_set() else working))
        if highest != working:
            break
        is_done.wait(_EXCHANGE_SECONDS)
    if highest:
        state.received = highest


# ---------------------------------------------------------------- forked processes

_forking = threading.local()


def _before_fork() -> None:
    """Hold signals back, since Python drops those that reach a child before it has started."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    """A child has no step to save, so a signal ends it as it does any process."""
    global _state
    _state = _State()
    if signal.getsignal(signal.SIGTERM) is _note:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is _note:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    _after_fork()


if os.name == "posix":
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
