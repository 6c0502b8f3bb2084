"""Turns the spans of training rows into their segment ids, positions and loss mask."""

from collections.abc import Mapping

import numpy as np

from jaxdata._base.arrays import Array
from jaxdata._base.spans import RowSpans

SPAN_FIELDS = frozenset({"segment_ids", "positions", "loss_mask"})


class SpanFields:
    """The fields of `count` rows. A row's spans are side by side, and the rest of it is padding."""

    def __init__(self, spans: RowSpans, count: int, seq_len: int) -> None:
        self._seq_len = seq_len
        rows, numbers = np.arange(count + 1), np.arange(len(spans.row))
        first_spans = spans.row.searchsorted(rows)
        starts, sizes = spans.row * seq_len + spans.column, spans.sizes
        ids, ends = 1 + numbers - first_spans[spans.row], starts + sizes - 1
        # The cells whose next token isn't their target: a document's last, and padding before one.
        stops = np.column_stack([starts - 1, ends])
        stops = stops[
            np.column_stack([(ids == 1) & (spans.column > 0), spans.stop == spans.length])
        ]
        self._stops, self._first_stops = stops, stops.searchsorted(rows * seq_len)
        self._padded = int(sizes.sum()) < count * seq_len
        # A row is a run for each span. Where there is padding, it has a run of that on each side.
        places, self._first_runs = numbers, first_spans
        if self._padded:
            places, self._first_runs = numbers + 2 * spans.row + 1, first_spans + 2 * rows
        edges = np.empty(self._first_runs[-1] + 1, np.int64)
        edges[self._first_runs] = rows * seq_len
        if self._padded:
            edges[self._first_runs[1:] - 1] = rows[:-1] * seq_len
            edges[places + 1] = ends + 1
        edges[places] = starts
        self._runs = np.diff(edges)
        # The time goes on memory traffic, so narrow values are repeated, and widened once.
        self._columns = np.arange(seq_len, dtype=np.min_scalar_type(seq_len))
        self._ids = np.zeros(len(self._runs), np.min_scalar_type(ids.max(initial=0)))
        self._first_columns = np.zeros(len(self._runs), self._columns.dtype)
        self._ids[places], self._first_columns[places] = ids, spans.column

    def fill(self, out: Mapping[str, Array], i: int, j: int) -> None:
        """Writes rows i up to j into those of `SPAN_FIELDS` that `out` has."""
        runs = slice(self._first_runs[i], self._first_runs[j])

        def repeated(values: Array) -> Array:
            return values[runs].repeat(self._runs[runs]).reshape(j - i, self._seq_len)

        used: Array | bool = True
        if "segment_ids" in out or (self._padded and not SPAN_FIELDS.isdisjoint(out)):
            ids = repeated(self._ids)
            used = ids != 0 if self._padded else True
        if "segment_ids" in out:
            out["segment_ids"][:] = ids
        if "positions" in out:
            positions = repeated(self._first_columns)
            np.subtract(self._columns, positions, out=positions)
            if self._padded:
                positions *= used
            out["positions"][:] = positions
        if "loss_mask" in out:
            out["loss_mask"][:] = used
            self.clear_stops(out["loss_mask"], i, j)

    def clear_stops(self, values: Array, i: int, j: int) -> None:
        stops = self._stops[self._first_stops[i] : self._first_stops[j]]
        values.flat[stops - i * self._seq_len] = 0
