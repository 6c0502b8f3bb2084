"""Batches that are a function of the step: this process reads just its own rows of each."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import inf, prod
from typing import Any

import numpy as np

from jaxdata._base.arrays import Ints, edges_of
from jaxdata._base.columns import values_of
from jaxdata._base.reader import Fetch, Reader, Request
from jaxdata._base.tracing import Parts, Traced
from jaxdata._base.values import Row
from jaxdata._loading.batches import Batches, ReadRows, Served
from jaxdata._loading.collation import Collator
from jaxdata._loading.placement import Batch
from jaxdata._order.passes import Place
from jaxdata._order.ramp import Shape

# Finding a batch's rows takes hundreds of small numpy calls, which cost more than copying its
# tokens, so many steps are prepared at once: as many as take about this much processor time.
# That bounds the delay and the memory for any kind of data, and never changes a batch.
_SECONDS_AT_ONCE = 0.04
# Or this many times the quickest so far, since with many sources even one step takes longer.
_OVER_LEAST = 8
_MOST_STEPS_AT_ONCE, _MOST_ROWS_AT_ONCE = 256, 2**14


@dataclass(frozen=True)
class IndexedBatches(Batches):
    reader: Reader
    # A group's rows are asked for together, so that each of its blocks is one request.
    group: int | None
    in_any_thread: bool

    @property
    def num_steps(self) -> int:
        return self.order.num_steps

    def place(self, step: int) -> Place:
        return self.order.place(min(step, self.num_steps))

    def work(self, start: int, in_flight: int) -> "Assembler":
        return Assembler(self, start, in_flight)

    def check_from(self, step: int) -> None:
        self._check_shapes(step, [self.num_steps - 1], self.order.shape)

    def spec(self, step: int) -> dict[str, Any]:
        return self._spec(step, self.order.shape(step), self.layout)

    def trace(self, step: int) -> tuple[Traced, ReadRows]:
        order = self.order
        rows, epochs = order.rows_at(np.arange(order.position(step), order.position(step + 1)))

        def read(slots: Sequence[int]) -> list[Row]:
            fetch = self.reader.prepare(Request(rows[list(slots)], epochs[list(slots)]))
            return values_of(fetch(0, len(slots), np.empty), len(slots))

        return self.reader.trace(Parts.of_rows(rows, epochs)), read


class Assembler:
    """A thread-safe function from steps to batches, quickest when called in turn from `start`."""

    def __init__(self, batches: IndexedBatches, start: int, in_flight: int) -> None:
        self._batches, self._in_flight = batches, in_flight
        self.in_any_thread = batches.in_any_thread
        self._stage: tuple[Shape, Collator] | None = None
        self._lock = threading.Lock()
        self._prepared: dict[int, Callable[[], Batch]] = {}
        self._next, self._rows_at_once, self._last_count = start, 1, 1
        self._least_seconds = inf

    def __call__(self, step: int) -> Served:
        build = self._prepared.pop(step, None)
        if build is None:
            with self._lock:
                while self._next <= step:
                    self._prepare_more()
                build = self._prepared.pop(step, None) or self._prepare([step])[step]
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
        # In rows, so that what was learnt early in a ramp holds for its larger batches.
        count = order.ramp.whole_steps(order.position(first) + self._rows_at_once) - first
        count = min(max(count, 1), _MOST_STEPS_AT_ONCE)
        steps = list(islice(order.skips.kept(first, order.num_steps), count))
        if not steps:
            return
        # The very first batch doesn't wait for its group.
        if self._batches.group and self._stage is not None:
            around = order.steps_around(range(steps[0], steps[-1] + 1), self._batches.group)
            steps = list(order.skips.kept(around.start, around.stop))
        self._last_count, self._next = len(steps), steps[-1] + 1
        began = time.thread_time()
        # If one of these steps is at fault, it raises when it is prepared alone, in its turn.
        with suppress(Exception):
            self._prepared.update(each for each in self._prepare(steps).items() if each[0] >= first)
        seconds = max(time.thread_time() - began, 1e-6)
        self._least_seconds = min(self._least_seconds, seconds)
        growth = min(2.0, max(_SECONDS_AT_ONCE, _OVER_LEAST * self._least_seconds) / seconds)
        # Only this process's rows cost memory.
        most = _MOST_ROWS_AT_ONCE * self._global_rows_a_row()
        self._rows_at_once = min(int(growth * count * order.count(steps[0])), most)

    def _global_rows_a_row(self) -> int:
        if self._stage is None:
            return 1
        return prod(self._stage[0]) // max(len(self._stage[1].share.slots), 1)

    def _prepare(self, steps: Sequence[int]) -> dict[int, Callable[[], Batch]]:
        batches, order = self._batches, self._batches.order
        collators, positions = [], []
        for step in steps:
            lead = order.shape(step, count := order.count(step))
            if self._stage is None or self._stage[0] != lead:
                self._stage = lead, batches.collator(step, lead, batches.layout, self._in_flight)
            collators.append(self._stage[1])
            slots = collators[-1].share.slots
            positions.append(order.position(step) + slots[slots < count])
        rows, epochs = order.rows_at(np.concatenate(positions))
        fetch = batches.reader.prepare(Request(rows, epochs))
        edges = edges_of([len(each) for each in positions]).tolist()
        return {
            step: partial(_build, batches.reader, collator, fetch, rows, i, j)
            for step, collator, i, j in zip(steps, collators, edges, edges[1:], strict=False)
        }


def _build(reader: Reader, collator: Collator, fetch: Fetch, rows: Ints, i: int, j: int) -> Batch:
    return collator(fetch(i, j, collator.allocate), j - i, lambda k: reader.describe(rows[i + k]))
