"""The boundary around users' code: every reward, tool and imported file is run through `call`.

The code gets copies of its arguments. It can't end the process, or leave it in another folder or
with other signal handlers, and it is interrupted at its time limit or when the run must stop.

It runs in this process and on the main thread, since it may keep state, hold a model on the GPU or
use signal.alarm. So this guards against accidents, and is no sandbox.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import torch

from packtrain import console, leftovers, stopping
from packtrain.inference import time_limits
from packtrain.inference.time_limits import Deadline

_T = TypeVar("_T")
TIMEOUT = 600.0  # seconds for one call, unless --call_timeout is given


@dataclass
class Failure:
    """How a call failed. As text it names the error, and is the same on any machine."""

    error: BaseException
    is_past_limit: bool = False

    def __str__(self) -> str:
        if isinstance(self.error, console.UserError):  # the result was refused
            return str(self.error)
        try:
            return f"{type(self.error).__name__}: {self.error}".removesuffix(": ")
        except Exception:  # its __str__ is the user's code too
            return type(self.error).__name__

    def with_place(self) -> str:
        """The error, and the line that raised it."""
        frames = traceback.extract_tb(self.error.__traceback__)
        if not frames or isinstance(self.error, console.UserError):
            return str(self)
        theirs = [frame for frame in frames if frame.filename != __file__] or frames
        return f"{self} at {theirs[-1].filename}:{theirs[-1].lineno}"


def call(
    func: Callable,
    keywords: Mapping[str, object],
    read: Callable[[object], _T],
    timeout: float,
) -> _T | Failure:
    """Call a plain or an async function, and give read(its result), or else how it failed.

    `read` runs inside the boundary, since even str() of a result may run the user's code.
    """
    [outcome] = call_each(func, [keywords], read, timeout)
    return outcome


def call_each(
    func: Callable,
    calls: Sequence[Mapping[str, object]],
    read: Callable[[object], _T],
    timeout: float,
) -> Iterator[_T | Failure]:
    """Like call(), for each dict of keywords. An async function's calls run together.

    A plain function's are made one by one as the caller iterates, so it can stop at a failure.
    """

    def start(keywords: Mapping[str, object]) -> "_T | _Waiting":
        result = func(**{name: copied(value) for name, value in keywords.items()})
        return _Waiting(result) if inspect.isawaitable(result) else read(result)

    started = (_guarded(functools.partial(start, each), Deadline(timeout)) for each in calls)
    for outcome in started:
        if isinstance(outcome, _Waiting):
            yield from _awaited([outcome, *started], read, timeout)
        else:
            yield outcome


def copied(value: object) -> object:
    """A copy of nested lists and dicts. Unlike deepcopy's, no two of its parts are one object."""
    if isinstance(value, list):
        return [copied(item) for item in value]
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return value


# ---------------------------------------------------------------- the process


def _guarded(work: Callable[[], _T], deadline: Deadline, on_thread: bool = False) -> _T | Failure:
    """Run `work` inside the boundary. Only a signal's Stopped or KeyboardInterrupt comes out."""
    stopping.check()
    process_id = os.getpid()
    outcome: _T | Failure
    with leftovers.noting(), _keeping_process_state():
        try:
            outcome = time_limits.run(work, deadline, on_thread)
        except BaseException as error:  # also sys.exit(), and a cancelled task
            if type(error) is KeyboardInterrupt and not stopping.is_catching():
                leftovers.do_not_wait()
                raise
            outcome = Failure(error)
    if os.getpid() != process_id:  # the code forked, and its child must not carry the run on
        _end_child(outcome)

    if deadline.has_interrupted:
        leftovers.do_not_wait()
    stopping.check()
    if deadline.has_interrupted:  # whatever the code made of the interruption
        too_late = TimeoutError(f"no result within {deadline.seconds:g} seconds")
        return Failure(too_late, is_past_limit=True)
    return outcome


@contextlib.contextmanager
def _keeping_process_state() -> Iterator[None]:
    """Put back what the run depends on, and have os._exit() raise as sys.exit() does."""
    process_id = os.getpid()
    real_exit = os._exit

    def raising_exit(status: int) -> NoReturn:
        if os.getpid() != process_id:  # this is how multiprocessing ends a child
            real_exit(status)
        raise SystemExit(status)

    with contextlib.ExitStack() as undo:
        undo.callback(os.chdir, os.getcwd())
        undo.callback(setattr, sys, "stdout", sys.stdout)
        undo.callback(setattr, sys, "stderr", sys.stderr)
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        if time_limits.has_signals():
            for number in stopping.SIGNALS:
                undo.callback(signal.signal, number, signal.getsignal(number))
            has_alarm = any(signal.getitimer(signal.ITIMER_REAL))
            if not has_alarm:  # one that the code leaves set would go off in ours
                undo.callback(signal.alarm, 0)
        undo.callback(setattr, os, "_exit", real_exit)
        os._exit = raising_exit
        yield


def _end_child(outcome: object) -> NoReturn:
    status = 0
    if isinstance(outcome, Failure):
        code = outcome.error.code if isinstance(outcome.error, SystemExit) else 1
        status = code if isinstance(code, int) else int(code is not None)
    os._exit(status)


# ---------------------------------------------------------------- async functions


@dataclass
class _Waiting:
    """A call of an async function that has yet to be awaited."""

    result: Awaitable[object]


def _awaited(
    started: "Sequence[_T | Failure | _Waiting]", read: Callable[[object], _T], timeout: float
) -> list[_T | Failure]:
    """The outcomes of these calls, of which those that are waiting run together."""
    loop = _event_loop()
    deadline = Deadline(timeout)
    outcomes = {index: each for index, each in enumerate(started) if not isinstance(each, _Waiting)}

    async def finish(index: int, waiting: _Waiting) -> None:
        outcome: _T | Failure
        try:
            outcome = read(await waiting.result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            outcome = Failure(error)
        if not deadline.has_interrupted:
            outcomes[index] = outcome
            deadline.renew()  # the others may be queueing for the same server

    tasks = [
        loop.create_task(finish(index, each))
        for index, each in enumerate(started)
        if isinstance(each, _Waiting)
    ]

    def run_tasks() -> None:
        loop.run_until_complete(asyncio.wait(tasks))

    try:
        failure = _guarded(run_tasks, deadline, on_thread=_has_running_loop())
    finally:
        unfinished = [task for task in tasks if not task.done()]
        for task in unfinished:
            loop.call_soon_threadsafe(task.cancel)
    if unfinished and not loop.is_running():  # let them clean up
        _guarded(run_tasks, Deadline(1), on_thread=_has_running_loop())
    for task in tasks:
        if task.done() and not task.cancelled():
            task.exception()  # or asyncio would print the interruption
    failure = failure or Failure(asyncio.CancelledError())
    return [outcomes.get(index, failure) for index in range(len(started))]


def _has_running_loop() -> bool:
    """Whether this thread is inside an event loop, as a notebook's is, and so can't run another."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a client may be bound to it, until one is stuck in it."""
    if _shared_loop().is_running() or _shared_loop().is_closed():
        _shared_loop.cache_clear()
    return _shared_loop()


@functools.cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()
