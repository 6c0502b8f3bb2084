"""Lets long work in a background thread end early, once nobody wants its result."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

unwanted: ContextVar[Callable[[], bool]] = ContextVar("unwanted", default=bool)


class Cancelled(BaseException):
    """Not an `Exception`, so that nothing on the way takes it for a fault in the data."""


def check_wanted() -> None:
    if unwanted.get()():
        raise Cancelled


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def side_by_side(jobs: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """The results of jobs that release the GIL. Only `threads` are begun at a time, so an error,
    Ctrl-C or the end of the program never waits for the rest.
    """
    if min(len(jobs), threads) < 2:
        return [job() for job in jobs]
    futures: list[Future[T]] = []
    free = threading.Semaphore(threads)
    with ThreadPoolExecutor(threads, "jaxdata-unpack") as pool:
        for job in jobs:
            free.acquire()
            if any(each.done() and each.exception() for each in futures[-2 * threads :]):
                break
            check_wanted()
            try:
                futures.append(pool.submit(copy_context().run, job))
            except RuntimeError:  # The main thread has ended.
                break
            futures[-1].add_done_callback(lambda _: free.release())
    return [each.result() for each in futures] + [job() for job in jobs[len(futures) :]]
