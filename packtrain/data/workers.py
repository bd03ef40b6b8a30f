"""Tokenize a stream of records in worker processes, and keep its order."""

import collections
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor

from packtrain.console import UserError
from packtrain.data.examples import tokenize_records
from packtrain.data.outcomes import Outcome
from packtrain.data.records import Located
from packtrain.data.tokenization_config import TokenizationConfig

_BATCH_RECORDS = 256
_BATCH_CHARACTERS = 1 << 19
_MAX_DEFAULT_WORKERS = 16
# Elsewhere a worker can't be forked, and would take seconds to import torch.
_CAN_FORK = sys.platform == "linux"

_worker_config: TokenizationConfig  # set in each worker process


def tokenize_stream(
    records: Iterator[Located], config: TokenizationConfig
) -> Generator[Outcome, None, None]:
    """Each record's outcome, in order.

    Only a few batches are read ahead, so that memory doesn't grow with the size of the data.
    """
    workers = config.args.preprocessing_num_workers or _default_workers()
    batches = _batches(records)
    # This process does the first two batches, so that small data never starts a worker.
    own_batches = itertools.islice(batches, 2) if workers > 1 else batches
    for batch in own_batches:
        yield from tokenize_records(batch, config)
    third = next(batches, None)
    if third is not None:
        yield from _tokenize_in_pool(itertools.chain([third], batches), config, workers)


def _default_workers() -> int:
    if not _CAN_FORK:
        return 1
    return min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_WORKERS)


def _batches(records: Iterator[Located]) -> Iterator[list[Located]]:
    """Batches that are bounded by their number of records and, roughly, by their size."""
    batch = []
    size = 0
    for where, record in records:
        batch.append((where, record))
        size += _size(record)
        if len(batch) == _BATCH_RECORDS or size > _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    yield batch


def _size(value: object) -> int:
    """About how many characters or bytes a value has. An image may lie deep inside a message."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return sum(map(_size, value))
    return len(value) if isinstance(value, list) else 0


def _tokenize_in_pool(
    batches: Iterator[list[Located]], config: TokenizationConfig, workers: int
) -> Iterator[Outcome]:
    context = multiprocessing.get_context("fork" if _CAN_FORK else None)
    pool = ProcessPoolExecutor(workers, context, initializer=_start_worker, initargs=(config,))
    pending: collections.deque[Future[list[Outcome]]] = collections.deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_tokenize_batch, batch))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
    except (BrokenExecutor, OSError) as error:  # the readers' own errors are UserErrors by now
        fate = "could not start" if isinstance(error, OSError) else "was killed"
        raise UserError(
            f"A worker {fate}, likely for memory. Lower --preprocessing_num_workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(config: TokenizationConfig) -> None:
    global _worker_config
    _worker_config = config
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # an image processor uses it
        torch.set_num_threads(1)  # a forked process would wait for its parent's threads
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    """A worker that outlived its parent would hold the parent's lock on the cache for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _tokenize_batch(records: list[Located]) -> list[Outcome]:
    return tokenize_records(records, _worker_config)
