"""Batches that are a function of the step: this process reads just its own rows of each."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxdata._base.arrays import Ints, edges_of
from jaxdata._base.reader import Fetch, Reader, Request
from jaxdata._loading.batches import Batches, Served
from jaxdata._loading.collation import Collator
from jaxdata._loading.placement import Batch
from jaxdata._order.passes import Place

# Finding a batch's rows takes hundreds of small numpy calls, which cost more than copying its
# tokens, so many steps are prepared at once: as many as take about this much processor time.
# That bounds the delay and the memory for any kind of data, and never changes a batch.
_SECONDS_AT_ONCE = 0.04
_MOST_STEPS_AT_ONCE, _MOST_ROWS_AT_ONCE = 256, 2**14


@dataclass(frozen=True)
class IndexedBatches(Batches):
    reader: Reader

    @property
    def num_steps(self) -> int:
        return self.order.num_steps

    def place(self, step: int) -> Place:
        return self.order.place(min(step, self.num_steps))

    def work(self, start: int, in_flight: int) -> "Assembler":
        return Assembler(self, start, in_flight)

    def check_from(self, step: int) -> None:
        self._check_sizes(step, [self.num_steps - 1], self.order.batch_size)

    def spec(self, step: int) -> dict[str, Any]:
        return self._spec(step, self.order.batch_size(step), self.layout)


class Assembler:
    """A thread-safe function from steps to batches, quickest when called in turn from `start`."""

    def __init__(self, batches: IndexedBatches, start: int, in_flight: int) -> None:
        self._batches, self._in_flight = batches, in_flight
        self._stage: tuple[int, Collator] | None = None
        self._lock = threading.Lock()
        self._prepared: dict[int, Callable[[], Batch]] = {}
        self._next, self._rows_at_once, self._last_count = start, 1, 1

    def __call__(self, step: int) -> Served:
        build = self._prepared.pop(step, None)
        if build is None:
            with self._lock:
                while self._next <= step:
                    self._prepare_more()
                build = self._prepared.pop(step, None) or self._prepare(range(step, step + 1))[step]
        return build(), None

    def prepare_ahead(self) -> None:
        """Prepares more steps before they are needed, unless another thread is at it."""
        if len(self._prepared) < self._last_count and self._lock.acquire(blocking=False):
            try:
                self._prepare_more()
            finally:
                self._lock.release()

    def _prepare_more(self) -> None:
        order, first = self._batches.order, self._next
        if first == order.num_steps:
            return
        # In rows, so that what was learnt early in a ramp holds for its larger batches.
        count = order.ramp.whole_steps(order.position(first) + self._rows_at_once) - first
        self._last_count = min(max(count, 1), _MOST_STEPS_AT_ONCE, order.num_steps - first)
        self._next += self._last_count
        began = time.thread_time()
        # If one of these steps is at fault, it raises when it is prepared alone, in its turn.
        with suppress(Exception):
            self._prepared.update(self._prepare(range(first, self._next)))
        growth = min(2.0, _SECONDS_AT_ONCE / max(time.thread_time() - began, 1e-6))
        rows = order.position(self._next) - order.position(first)
        # Only this process's rows cost memory.
        most = _MOST_ROWS_AT_ONCE * self._global_rows_a_row()
        self._rows_at_once = min(int(growth * rows), most)

    def _global_rows_a_row(self) -> int:
        return self._stage[0] // max(len(self._stage[1].share.slots), 1) if self._stage else 1

    def _prepare(self, steps: range) -> dict[int, Callable[[], Batch]]:
        batches, order = self._batches, self._batches.order
        collators, positions = [], []
        for step in steps:
            size = order.batch_size(step)
            if self._stage is None or self._stage[0] != size:
                self._stage = size, batches.collator(step, size, batches.layout, self._in_flight)
            collators.append(self._stage[1])
            slots = collators[-1].share.slots
            positions.append(order.position(step) + slots[slots < order.count(step)])
        rows, epochs = order.rows_at(np.concatenate(positions))
        fetch = batches.reader.prepare(Request(rows, epochs))
        edges = edges_of([len(each) for each in positions]).tolist()
        return {
            step: partial(_build, batches.reader, collator, fetch, rows, i, j)
            for step, collator, i, j in zip(steps, collators, edges, edges[1:], strict=False)
        }


def _build(reader: Reader, collator: Collator, fetch: Fetch, rows: Ints, i: int, j: int) -> Batch:
    return collator(fetch(i, j, collator.allocate), j - i, lambda k: reader.describe(rows[i + k]))
