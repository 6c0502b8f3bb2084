"""Builds the batch of a step: this process's rows, read into pooled buffers and placed."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from jaxdata._base.arrays import Array, Ints, edges_of, first_misfit
from jaxdata._base.errors import DataError
from jaxdata._base.reader import Column, Fetch, Request
from jaxdata._loading.batches import Batches
from jaxdata._loading.placement import VALID, Batch, Share
from jaxdata._loading.pool import BufferPool

# Finding a batch's rows takes hundreds of small numpy calls, which cost more than copying its
# tokens, so many steps are prepared at once: as many as take about this much processor time.
# That bounds the delay and the memory for any kind of data, and never changes a batch.
_SECONDS_AT_ONCE = 0.04
_MOST_STEPS_AT_ONCE = 256


class Assembler:
    """A thread-safe function from steps to batches, quickest when called in turn from `start`.

    `in_flight` is the number of batches that the caller holds or has under way at a time.
    """

    def __init__(self, batches: Batches, start: int, in_flight: int = 1) -> None:
        self._batches, self._in_flight = batches, in_flight
        self._stage: _Stage | None = None
        self._lock = threading.Lock()
        self._prepared: dict[int, Callable[[], Batch]] = {}
        self._next, self._rows_at_once, self._last_count = start, 1, 1

    def __call__(self, step: int) -> Batch:
        build = self._prepared.pop(step, None)
        if build is None:
            with self._lock:
                while self._next <= step:
                    self._prepare_more()
                build = self._prepared.pop(step, None) or self._prepare(range(step, step + 1))[step]
        return build()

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
        self._rows_at_once = int(growth * (order.position(self._next) - order.position(first)))

    def _prepare(self, steps: range) -> dict[int, Callable[[], Batch]]:
        order, reader = self._batches.order, self._batches.reader
        stages, positions = [], []
        for step in steps:
            if self._stage is None or self._stage.size != order.batch_size(step):
                self._stage = _Stage(self._batches, step, self._in_flight)
            slots = self._stage.share.slots
            stages.append(self._stage)
            positions.append(order.position(step) + slots[slots < order.count(step)])
        rows, epochs = order.rows_at(np.concatenate(positions))
        fetch = reader.prepare(Request(rows, epochs, tuple(reader.schema)))
        edges = edges_of([len(each) for each in positions]).tolist()
        return {
            step: partial(stage.build, fetch, rows[i:j], i, j)
            for step, stage, i, j in zip(steps, stages, edges, edges[1:], strict=False)
        }


class _Stage:
    """Builds the batches that have the same size as the one at `step`."""

    def __init__(self, batches: Batches, step: int, in_flight: int) -> None:
        self._reader, self._shapes = batches.reader, batches.shapes
        self.size = batches.order.batch_size(step)
        self.share: Share = batches.share(step)
        self._dtypes = {
            name: batches.placement.dtype(field.dtype)
            for name, field in self._reader.schema.items()
        }
        # JAX is a little late to let go of a batch.
        self._pool = BufferPool(spare=(in_flight + 2) * len(self._shapes))

    def build(self, fetch: Fetch, rows: Ints, i: int, j: int) -> Batch:
        read = fetch(i, j, self._pool.allocate)
        columns = {name: self._fitted(name, read[name], rows) for name in self._dtypes}
        if VALID in self._shapes:
            columns[VALID] = np.arange(len(self.share.slots)) < len(rows)
        return self.share.put(columns)

    def _fitted(self, name: str, column: Column, rows: Ints) -> Array:
        """A column as one array of the batch's dtype, with zeros in the slots after its rows."""
        shape, dtype = (len(self.share.slots), *self._shapes[name]), self._dtypes[name]
        if isinstance(column, list):
            column = self._stacked(name, column, rows)
        elif column.shape == shape and column.dtype == dtype:
            return column
        if (misfit := first_misfit(column, dtype)) is not None:
            row = rows[misfit // column[0].size]
            raise DataError(
                f"The field {name!r} of {self._describe(row)} holds {column.flat[misfit]:,}, which"
                f" doesn't fit {dtype}. Turn on jax_enable_x64 before making the loader, or use"
                " sharding=jd.Host()."
            )
        out = self._pool.allocate(shape, dtype)
        out[: len(rows)] = column
        out[len(rows) :] = 0
        return out

    def _stacked(self, name: str, values: list[Array], rows: Ints) -> Array:
        shape = self._shapes[name]
        for row, value in zip(rows, values, strict=True):
            if value.shape != shape:
                raise DataError(
                    f"The field {name!r} is ragged, so it can't be batched: it has shape {shape} in"
                    f" row 0, but {value.shape} in {self._describe(row)}. Cut the documents to one"
                    " length with .windows(seq_len)."
                )
        return np.array(values, self._reader.schema[name].dtype).reshape(len(rows), *shape)

    def _describe(self, row: int) -> str:
        return f"row {row:,} ({self._reader.where(row)})"
