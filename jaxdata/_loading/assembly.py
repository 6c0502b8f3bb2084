"""Builds the batch of a step: this process's rows, read into pooled buffers and placed."""

from functools import lru_cache, partial

import numpy as np

from jaxdata._base.arrays import Array, Ints, first_misfit
from jaxdata._base.errors import DataError
from jaxdata._base.reader import Column, Request
from jaxdata._loading.batches import Batches
from jaxdata._loading.placement import VALID, Batch
from jaxdata._loading.pool import BufferPool
from jaxdata._order.passes import Pass

# A call of the permutation costs as much as thousands of indices do, so many steps share one.
_ROWS_AT_ONCE = 8192


class Assembler:
    """A thread-safe function from steps to batches, for a caller `ahead` steps ahead of its use."""

    def __init__(self, batches: Batches, ahead: int) -> None:
        self._batches, self._ahead = batches, ahead
        self._stage: _Stage | None = None

    def __call__(self, step: int) -> Batch:
        stage = self._stage
        if stage is None or stage.size != self._batches.order.batch_size(step):
            stage = self._stage = _Stage(self._batches, step, self._ahead)
        return stage.batch(step)


class _Stage:
    """Builds the batches that have the same size as the one at `step`."""

    def __init__(self, batches: Batches, step: int, ahead: int) -> None:
        self._reader, self._shapes, self._order = batches.reader, batches.shapes, batches.order
        self.size = self._order.batch_size(step)
        self._share = batches.share(step)
        self._dtypes = {
            name: batches.placement.dtype(field.dtype)
            for name, field in self._reader.schema.items()
        }
        # The consumer holds one batch, and JAX is a little late to let go of the one before.
        self._pool = BufferPool(spare=(ahead + 2) * len(self._shapes))
        slots = self._share.slots
        self._steps_at_once = 1 + _ROWS_AT_ONCE // (len(slots) + 1) if ahead else 1
        offsets = np.arange(self._steps_at_once)[:, None] * self.size + slots
        self._rows_from = lru_cache(maxsize=2)(partial(_rows_from, self._order, offsets))

    def batch(self, step: int) -> Batch:
        slots, nth = self._share.slots, step % self._steps_at_once
        rows, epochs = self._rows_from(self._order.position(step) - nth * self.size)
        real = slots.searchsorted(self._order.count(step))
        rows, epochs = rows[nth, :real], epochs[nth, :real]
        read = self._reader.read(Request(rows, epochs, tuple(self._dtypes), self._pool.allocate))
        columns = {name: self._fitted(name, read[name], rows) for name in self._dtypes}
        if VALID in self._shapes:
            columns[VALID] = np.arange(len(slots)) < real
        return self._share.put(columns)

    def _fitted(self, name: str, column: Column, rows: Ints) -> Array:
        """A column as one array of the batch's dtype, with zeros in the slots after its rows."""
        shape, dtype = (len(self._share.slots), *self._shapes[name]), self._dtypes[name]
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


def _rows_from(order: Pass, offsets: Ints, start: int) -> tuple[Ints, Ints]:
    # Some of these steps may lie outside the pass, or in another stage. Nothing reads those.
    rows, epochs = order.rows_at((start + offsets.ravel()).clip(0, order.num_rows - 1))
    return rows.reshape(offsets.shape), epochs.reshape(offsets.shape)
