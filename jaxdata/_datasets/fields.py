"""Turns the spans of training rows into their segment ids, positions and loss mask."""

from collections.abc import Mapping

import numpy as np

from jaxdata._base.arrays import Array, Ints, edges_of, expand
from jaxdata._base.spans import RowSpans

SPAN_FIELDS = frozenset({"segment_ids", "positions", "loss_mask"})


class SpanFields:
    """The fields of `count` rows. A row's spans are side by side, and the rest of it is padding."""

    def __init__(self, spans: RowSpans, count: int, seq_len: int) -> None:
        self._seq_len = seq_len
        rows, numbers = np.arange(count + 1), np.arange(len(spans.row))
        first_spans = edges_of(np.bincount(spans.row, minlength=count))
        starts, sizes = spans.row * seq_len + spans.column, spans.sizes
        ids, ends = 1 + numbers - first_spans.take(spans.row), starts + sizes
        # The cells whose next token isn't their target: a document's last, and padding before one.
        stops = ends[spans.stop == spans.length]
        if (margins := (ids == 1) & (spans.column > 0)).any():
            stops = np.sort(np.concatenate([stops, starts[margins]]))
        self._stops = _Cells(stops - 1, count, seq_len)
        # A row is a run for each span. Where there is padding, it has a run of that on each side.
        self._runs, self._first_runs, places = sizes, first_spans, numbers
        self._blanks: _Cells | None = None
        self._padded = (padding := count * seq_len - int(sizes.sum())) > 0
        if self._padded:
            places, self._first_runs = numbers + 2 * spans.row + 1, first_spans + 2 * rows
            edges = np.empty(self._first_runs[-1] + 1, np.int64)
            edges[self._first_runs] = rows * seq_len
            edges[self._first_runs[1:] - 1] = rows[:-1] * seq_len
            edges[places + 1] = ends
            edges[places] = starts
            self._runs = np.diff(edges)
            if is_sparse(padding, count * seq_len):
                sides = np.column_stack([self._first_runs[:-1], self._first_runs[1:] - 1]).ravel()
                self._blanks = _Cells(expand(edges[sides], self._runs[sides]), count, seq_len)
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

        by_mask = self._padded and not self._blanks and not SPAN_FIELDS.isdisjoint(out)
        if "segment_ids" in out or by_mask:
            ids = repeated(self._ids)
        used: Array | bool = ids != 0 if by_mask else True
        if "segment_ids" in out:
            out["segment_ids"][:] = ids
        if "positions" in out:
            positions = repeated(self._first_columns)
            np.subtract(self._columns, positions, out=positions)
            if by_mask:
                positions *= used
            out["positions"][:] = positions
        if "loss_mask" in out:
            out["loss_mask"][:] = used
            self.clear_stops(out["loss_mask"], i, j)
        if self._blanks:
            for name in out.keys() & ("positions", "loss_mask"):
                self._blanks.clear(out[name], i, j)

    def clear_stops(self, values: Array, i: int, j: int) -> None:
        self._stops.clear(values, i, j)


def is_sparse(padding: int, cells: int) -> bool:
    """Whether writing zeros to just the padding is quicker than a pass over all the cells."""
    return 64 * padding < cells


class _Cells:
    """Some cells of `count` rows, by their rising places among them all."""

    def __init__(self, places: Ints, count: int, seq_len: int) -> None:
        self._places, self._seq_len = places, seq_len
        self._firsts = edges_of(np.bincount(places // seq_len, minlength=count))

    def clear(self, values: Array, i: int, j: int) -> None:
        values.put(self._places[self._firsts[i] : self._firsts[j]] - i * self._seq_len, 0)
