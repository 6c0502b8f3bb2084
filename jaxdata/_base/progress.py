"""A bar for a long pass, on a terminal or in a notebook. Logs get nothing."""

import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any, Self

import numpy as np

from jaxdata._base.arrays import Ints

_DELAY = 1.0

_innermost: ContextVar["Bar | None"] = ContextVar("bar", default=None)


class Bar:
    """Appears once its `with` block has taken a while. One inside another's block never does."""

    def __init__(self, what: str, total: int | None, unit: str) -> None:
        self._about = {"desc": what, "total": total, "unit": unit if unit == "B" else f" {unit}"}
        self._done, self._lock = 0, threading.Lock()
        self._shown: Any = None

    def __enter__(self) -> Self:
        watched = _innermost.get() is None and _is_watched()
        self._due = time.monotonic() + _DELAY if watched else None
        self._token = _innermost.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _innermost.reset(self._token)
        if self._shown is not None:
            self._shown.close()

    def add(self, amount: int) -> None:
        with self._lock:
            self._done += amount
            self._show(self._done)

    def numbers(self, count: int, at_once: int) -> Iterator[Ints]:
        """The numbers below `count`, some at a time, each added once it has been dealt with."""
        for start in range(0, count, at_once):
            yield (some := np.arange(start, min(start + at_once, count)))
            self.add(len(some))

    def _show(self, done: float) -> None:
        if self._shown is not None:
            self._shown.update(max(done - self._shown.n, 0))
        elif self._due is not None and time.monotonic() > self._due:
            self._shown = _tqdm()(initial=done, leave=False, unit_scale=True, **self._about)


def reached(offset: int, size: int) -> None:
    """Tells a bar that counts files, or their bytes, how far into the next file the pass is."""
    if (bar := _innermost.get()) and (unit := bar._about["unit"]) in ("B", " files"):
        with bar._lock:
            bar._show(bar._done + (offset if unit == "B" else offset / max(size, 1)))


def _is_watched() -> bool:
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return True
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is None, a stand-in, or closed.
        return False


@cache
def _tqdm() -> Any:
    from tqdm import tqdm

    # Left alone, tqdm starts a thread that never ends, and takes a lock shared between processes.
    quiet: Any = type("tqdm", (tqdm,), {"monitor_interval": 0})
    quiet.set_lock(threading.RLock())
    return quiet
