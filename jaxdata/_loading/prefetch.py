"""Threads that build the batches ahead of the one in use."""

import atexit
import os
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue

from jaxdata._base.cancelling import Cancelled, cores, unwanted
from jaxdata._base.errors import DataError
from jaxdata._loading.batches import Served, Work

# A thread may be stuck in a user's code, and the garbage collector may have interrupted code that
# holds a lock which it needs, so `stop` can't wait without limit.
_PATIENCE = 5.0
# Waking and parking a thread is a large part of a step that takes less than this. So while steps
# are that quick, a consumer that would wait builds one instead, and has a core left to it.
_QUICK_SECONDS = 0.01
# If building a batch and using it take less than this together, passing it and the GIL between
# threads costs more than it saves. A consumer that is well ahead of that pace builds them all.
_PACE_SECONDS, _WELL_AHEAD = 0.0005, 16
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

_running: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()
_exiting = threading.Event()


class _Job:
    def __init__(self, step: int) -> None:
        self.step = step
        self.served: Served | None = None
        self.error: BaseException | None = None
        # A bare lock, because Ctrl-C can't leave one half way through a wait.
        self.unfinished = threading.Lock()
        self.unfinished.acquire()


class Prefetcher:
    """Builds the batches of some steps, up to `depth` ahead of the one last taken.

    Without threads, `take` does the work itself, so a step's batch never depends on them.
    """

    def __init__(self, work: Work, steps: Iterator[int], depth: int) -> None:
        self._work, self._steps, self._depth = work, steps, depth
        self._jobs: dict[int, _Job] = {}
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()
        self._stopped, self._deadline = False, 0.0
        self._process = os.getpid()
        self._threads: list[threading.Thread] = []
        self._wakes: list[SimpleQueue[None]] = []
        # Threads from this number on are parked. Only `take` changes it.
        self._working, self._cores = depth, cores()
        self._last_seconds = self._usual_seconds = _QUICK_SECONDS
        self._taken_at = self._lead = 0.0

    @property
    def spent(self) -> bool:
        """Whether it was stopped, or a fork left its threads behind, and perhaps a lock held."""
        return self._stopped or self._process != os.getpid()

    def start(self, threads: int) -> None:
        # Hooks run last first. Moving ours to the end stops the threads before JAX shuts down.
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)
        _running.add(self)
        for number in range(0 if _exiting.is_set() else min(threads, self._depth)):
            self._wakes.append(SimpleQueue())
            serve = partial(self._serve, number)
            thread = threading.Thread(target=serve, name="jaxdata-prefetch", daemon=True)
            self._threads.append(thread)
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 refuses once the main thread has ended.
                self._threads.pop()
        if self._threads:
            self._submit(self._depth)

    def take(self, step: int) -> Served:
        """The batch of a step, or its error. Steps must be taken in order."""
        if job := self._jobs.pop(step, None):
            helps = self._share_work()
            while helps and job.unfinished.locked() and self._help():
                pass
            job.unfinished.acquire()
            if job.error:
                raise job.error
            if job.served:
                self._submit(1)
                self._taken_at = time.perf_counter()
                return job.served
        return self._work(step)

    def stop(self) -> None:
        """Ends the threads, and waits a while for them to finish their steps."""
        self._stopped = True
        self._deadline = self._deadline or time.monotonic() + _PATIENCE
        self._queue.put(None)
        self._wake()
        # The garbage collector can bring us here in one of the threads themselves.
        # At exit it may come once more, when the modules have already been emptied.
        if self._threads and threading.current_thread() not in self._threads:
            for thread in filter(threading.Thread.is_alive, self._threads):
                thread.join(self._deadline - time.monotonic())
            self._threads = list(filter(threading.Thread.is_alive, self._threads))
        self._jobs.clear()

    def _submit(self, count: int) -> None:
        for step in islice(self._steps, count):
            job = self._jobs[step] = _Job(step)
            self._queue.put(job)

    def _share_work(self) -> bool:
        """Parks or wakes threads to suit the pace of the steps. True if the consumer is to help."""
        seconds = self._usual_seconds + time.perf_counter() - self._taken_at
        quick = self._work.in_any_thread and self._last_seconds < _QUICK_SECONDS
        quick = quick and not _handles_signals()
        # A burst of batches that were ready, as for accumulated gradients, must not be enough.
        enough = self._depth + _WELL_AHEAD
        self._lead = min(max(self._lead + 1 - seconds / _PACE_SECONDS, 0), enough + _WELL_AHEAD)
        before, self._working = self._working, max(self._cores - 1, 1) if quick else self._depth
        if quick and self._lead > enough:
            self._working = 0
        if self._working > before:
            self._wake()
        return quick

    def _wake(self) -> None:
        for wake in self._wakes:
            if wake.empty():
                wake.put(None)

    def _help(self) -> bool:
        try:
            job = self._queue.get_nowait()
        except Empty:
            return False
        if job is None:
            self._queue.put(None)
            return False
        # Anything else, such as Ctrl-C, mustn't wait for this job's step.
        self._build(job, DataError)
        return True

    def _serve(self, number: int) -> None:
        unwanted.set(lambda: self._stopped)
        while job := self._queue.get():
            self._build(job, BaseException)
            del job  # An idle thread must not keep a batch alive.
            if not self._stopped:
                with suppress(Cancelled):
                    self._work.prepare_ahead()
            while number >= self._working and not self._stopped:
                self._wakes[number].get()
        self._queue.put(None)  # For the next thread.

    def _build(self, job: _Job, kept: type[BaseException]) -> None:
        began = time.perf_counter()
        try:
            with suppress(Cancelled):
                job.served = None if self._stopped else self._work(job.step)
        except kept as error:
            job.error = error
        job.unfinished.release()
        seconds = self._last_seconds = time.perf_counter() - began
        # Beside other threads, only the quickest of the recent builds didn't wait for the GIL.
        self._usual_seconds = min(seconds, 1.1 * self._usual_seconds) if self._working else seconds


def _handles_signals() -> bool:
    """What a handler raised in the middle of a read could pass for a fault in the data."""
    handlers = map(signal.getsignal, _SIGNALS)
    return any(callable(each) and each is not signal.default_int_handler for each in handlers)


def _stop_all() -> None:
    # A daemon thread that is still inside JAX when the interpreter ends aborts the process.
    _exiting.set()
    for prefetcher in list(_running):
        prefetcher.stop()
