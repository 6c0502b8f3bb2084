"""Where a job's texts are tokenized: in this process, in others, or on a Ray cluster."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.extras import extra
from jaxdata._formats.tokenizers.base import Tokenizer

Result = tuple[Array, Ints] | None
"""The tokens of some texts and their lengths, or None if the tokenizer refused one of them."""


@dataclass(frozen=True)
class Task:
    tokenizer: Tokenizer
    eos: int | None
    dtype: np.dtype[Any]

    def __call__(self, texts: list[str]) -> Result:
        try:
            tokens, lengths = self.tokenizer.documents(texts, self.eos)
        except Exception:
            return None  # The job finds which, since only it knows where they come from.
        limits = np.iinfo(self.dtype.name)
        fits = not len(tokens) or (tokens.min() >= 0 and tokens.max() <= limits.max)
        return (tokens.astype(self.dtype), lengths) if fits else None


@dataclass(frozen=True)
class Workers:
    """`count()` may change, as a cluster does."""

    submit: Callable[[list[str]], "Future[Result]"]
    count: Callable[[], int]


class WorkerError(RuntimeError):
    """A worker or its cluster failed, through no fault of the data."""


_tasks: dict[str, Task] = {}


def _run(key: str, texts: list[str]) -> Result:
    return _tasks[key](texts)


def _start(task: Task) -> None:
    # Each worker has one core, and Ctrl-C is the job's to handle.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _tasks[""] = task


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def local_workers(task: Task, count: int) -> Iterator[Workers]:
    def here(texts: list[str]) -> "Future[Result]":
        future: Future[Result] = Future()
        future.set_result(task(texts))
        return future

    if count == 1:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        yield Workers(here, lambda: 1)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start, (task,))
    try:
        yield Workers(lambda texts: pool.submit(_run, "", texts), lambda: count)
    finally:
        pool.shutdown(cancel_futures=True)


def _run_on_ray(key: str, stored: list[Any], texts: list[str]) -> Result:
    """`stored` is in a list so that Ray doesn't fetch the tokenizer anew for each task."""
    if key not in _tasks:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        _tasks[key] = extra("ray", "ray").get(stored[0])
    return _run(key, texts)


@contextmanager
def ray_workers(task: Task, address: str, most: int | None) -> Iterator[Workers]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = extra("ray", "ray")
    try:
        ray.init(address, log_to_driver=False, logging_level="error")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise WorkerError(
            f"Ray can't be reached at {address}: {error} Check the address."
        ) from None
    try:
        stored = ray.put(task)
        # Ray runs a task again if its worker or its node dies.
        remote = ray.remote(max_retries=10)(_run_on_ray)
        yield Workers(
            lambda texts: remote.remote(stored.hex(), [stored], texts).future(),
            lambda: most or max(1, int(ray.cluster_resources().get("CPU", 0))),
        )
    finally:
        ray.shutdown()
