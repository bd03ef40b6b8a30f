"""What every engine does: it takes requests from any thread, and steps them on one.

paged_engine.py and stock_engine.py say what a step is. `sampling.open_engine` chooses between them.
"""

import abc
import asyncio
import collections
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import TypeVar

from transformers import PreTrainedModel

from packtrain import stopping
from packtrain.inference.sampler.generations import Generation
from packtrain.inference.sampler.replies import Reply, Request
from packtrain.model import configs, vision

_T = TypeVar("_T")
_IDLE_SECONDS = 0.1  # an idle engine looks for a signal this often
_UNWIND_SECONDS = 3.0  # how long an event loop gets to clean up


class Engine(abc.ABC):
    """Samples replies side by side. `submit` and `reply` are safe on any thread."""

    def __init__(self, model: PreTrainedModel, batch_size: int, max_length: int) -> None:
        self.model = model
        self.batch_size = batch_size  # requests at a time; the others wait in order
        self.positions_computed = 0
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.position_limit = configs.position_limit(model.config)
        # The longest prompt with its reply that both the model and the memory hold.
        self.max_length = min(max_length, self.position_limit or max_length)
        # A generation is put here when it arrives, and again when it is done. None only wakes.
        self._inbox = queue.SimpleQueue[Generation | None]()
        # These two are ordered sets.
        self._waiting = collections.OrderedDict[Generation, None]()
        self._running: dict[Generation, None] = {}

    # ------------------------------------------------------------ on any thread

    def submit(self, request: Request) -> Future[Reply]:
        """Queue a request. Cancelling the future frees its slot."""
        request.check(self.vocab_size)
        budget = request.budget
        if self.position_limit:
            budget = min(budget, self.position_limit - len(request.prompt))
        for_images = vision.of(self.model) if request.has_images else None
        generation = Generation(request, max(budget, 0), for_images)
        self._check(generation)
        if not (generation.budget or generation.scores_missing):
            generation.finish()
            return generation.future
        self._inbox.put(generation)
        # Weakly, since a cycle would keep its tokens until the garbage is collected.
        inbox, reference = self._inbox, weakref.ref(generation)
        generation.future.add_done_callback(lambda _: inbox.put(reference()))
        return generation.future

    async def reply(self, request: Request) -> Reply:
        """Await a request's reply. Cancelling the task frees its slot."""
        return await asyncio.wrap_future(self.submit(request))

    def _check(self, generation: Generation) -> None:
        limit = self.position_limit
        if generation.scores_missing and limit and generation.length > limit:
            raise ValueError(f"a prompt to be scored can have at most {limit} tokens")

    # ------------------------------------------------------------ on the thread that opened it

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running) and self._inbox.empty()

    def warm_up(self) -> None:  # noqa: B027
        """Do now what the first requests would wait for: on CUDA, compiling and a capture."""

    def step(self) -> None:
        """Take in new requests, and give those under way their next tokens."""
        stopping.check()
        self._read_inbox()
        if self._waiting or self._running:
            self._advance()
            self._read_inbox()

    def run(
        self,
        main: Coroutine[object, object, _T],
        on_error: Callable[[Exception], object] | None = None,
    ) -> _T:
        """Run a coroutine on an event loop in another thread, and step until it returns.

        A step that fails, as for lack of memory, cancels it. With `on_error`, that is told
        instead, only the requests under way fail, and the engine goes on.
        """
        outcome: Future[_T] = Future()
        outcome.add_done_callback(lambda _: self._inbox.put(None))
        cancelled: Future[None] = Future()
        thread = threading.Thread(target=_run_loop, args=(main, outcome, cancelled), daemon=True)
        thread.start()
        try:
            while not outcome.done():
                self._wait_for_work()
                try:
                    self.step()
                except Exception as error:
                    if not on_error:
                        raise
                    self._abort(error)
                    on_error(error)
        finally:
            with contextlib.suppress(InvalidStateError):  # the loop has ended
                cancelled.set_result(None)
            thread.join(_UNWIND_SECONDS)
        return outcome.result()

    def close(self) -> None:
        """Cancel what is left, so that no caller waits for ever."""
        self._read_inbox()
        for generation in [*self._running, *self._waiting]:
            generation.future.cancel()
        self._running.clear()
        self._waiting.clear()

    def _wait_for_work(self) -> None:
        if self.is_idle:
            with contextlib.suppress(queue.Empty):
                self._note(self._inbox.get(timeout=_IDLE_SECONDS))

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._note(self._inbox.get())

    def _note(self, generation: Generation | None) -> None:
        if generation is None:
            return
        if not generation.future.done():
            self._waiting[generation] = None
        elif generation in self._running:
            self._retire(generation)
        else:
            self._waiting.pop(generation, None)

    def _start(self, generation: Generation) -> None:
        del self._waiting[generation]
        self._running[generation] = None

    def _retire(self, generation: Generation) -> None:
        """Free a generation's slot."""
        del self._running[generation]

    def _abort(self, error: Exception) -> None:
        """Fail all that a failed step worked on."""
        for generation in self._running or list(self._waiting)[:1]:
            generation.fail(error)
        self._running.clear()

    @abc.abstractmethod
    def _advance(self) -> None:
        """Do the next piece of work on the waiting and running generations."""


def _run_loop(
    main: Coroutine[object, object, _T], outcome: Future[_T], cancelled: Future[None]
) -> None:
    """Run `main` to its end, or until `cancelled` is done, and put its result in `outcome`."""

    async def supervised() -> None:
        task = asyncio.ensure_future(main)
        asyncio.wrap_future(cancelled).add_done_callback(lambda _: task.cancel())
        # Before the loop closes, since that waits for any thread that users' code left running.
        try:
            outcome.set_result(await task)
        except Exception as error:
            outcome.set_exception(error)

    try:
        asyncio.run(supervised())
    except BaseException as error:
        with contextlib.suppress(InvalidStateError):
            outcome.set_exception(error)
