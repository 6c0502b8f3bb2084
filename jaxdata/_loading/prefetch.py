"""Threads that compute the steps ahead of the one in use."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_running: "weakref.WeakSet[Prefetcher[Any]]" = weakref.WeakSet()
_exiting = threading.Event()


class _Job(Generic[T]):
    def __init__(self, step: int) -> None:
        self.step = step
        self.results: list[T] = []
        self.error: BaseException | None = None
        # A bare lock, because Ctrl-C can't leave one half way through a wait.
        self.unfinished = threading.Lock()
        self.unfinished.acquire()


class Prefetcher(Generic[T]):
    """Computes `work(step)` for up to `depth` steps ahead, below `end`.

    Without threads (`depth` is 0, or they were stopped, or this is a forked child), `take` does
    the work itself. So whatever happens to the threads, a step gives the same result.
    """

    def __init__(self, work: Callable[[int], T], start: int, end: int, depth: int, threads: int):
        self._work, self._end, self._depth = work, end, depth
        self._next = start
        self._jobs: dict[int, _Job[T]] = {}
        self._queue: SimpleQueue[_Job[T] | None] = SimpleQueue()
        self._stopped = False
        self._process = os.getpid()
        self._threads: list[threading.Thread] = []
        # Hooks run last first. Moving ours to the end stops the threads before JAX shuts down.
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)
        _running.add(self)
        for _ in range(0 if _exiting.is_set() else min(threads, depth, end - start)):
            thread = threading.Thread(target=self._serve, name="jaxdata-prefetch", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 and later refuse once the main thread has ended.
                break
            self._threads.append(thread)
        if self._active():
            self._submit(start + depth)

    def take(self, step: int) -> T:
        """The result of a step, or its error. Steps must be taken in order."""
        if self._active() and (job := self._jobs.pop(step, None)):
            job.unfinished.acquire()
            if job.error:
                raise job.error
            if job.results:
                self._submit(step + 1 + self._depth)
                return job.results.pop()
        return self._work(step)

    def stop(self, patience: float | None = None) -> None:
        """Ends the threads, and waits up to `patience` seconds for each to finish its step."""
        self._stopped = True
        for _ in self._threads:
            self._queue.put(None)
        # The garbage collector can bring us here in one of the threads themselves.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(patience)
        self._jobs.clear()

    def _active(self) -> bool:
        return bool(self._threads) and not self._stopped and self._process == os.getpid()

    def _submit(self, until: int) -> None:
        while self._next < min(until, self._end):
            job = self._jobs[self._next] = _Job(self._next)
            self._queue.put(job)
            self._next += 1

    def _serve(self) -> None:
        while job := self._queue.get():
            try:
                if not self._stopped:
                    job.results.append(self._work(job.step))
            except BaseException as error:
                job.error = error
            job.unfinished.release()


def _stop_all() -> None:
    # A daemon thread that is still inside JAX when the interpreter ends aborts the process.
    _exiting.set()
    for prefetcher in list(_running):
        prefetcher.stop()
