"""Turns the spans of training rows into their segment ids, positions and loss mask."""

from collections.abc import Mapping

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.reader import Field
from jaxdata._base.spans import RowSpans

SPAN_FIELDS = frozenset({"segment_ids", "positions", "loss_mask"})


def training_schema(seq_len: int) -> dict[str, Field]:
    number, truth = Field(np.dtype(np.int32), (seq_len,)), Field(np.dtype(bool), (seq_len,))
    return {
        "inputs": number,
        "targets": number,
        "segment_ids": number,
        "positions": number,
        "loss_mask": truth,
    }


class SpanFields:
    """The fields of rows whose first `used` columns, at least one, are tiled by these spans."""

    def __init__(self, spans: RowSpans, used: Ints, seq_len: int) -> None:
        self._used, self._seq_len = used, seq_len
        self._padded = bool((used < seq_len).any())
        rows = np.arange(len(used) + 1)
        self._first_spans = spans.row.searchsorted(rows)
        starts = spans.row * seq_len + spans.column
        # Each span runs on to the next, over any padding, which is cleared at the end.
        self._runs = np.diff(starts, append=len(used) * seq_len)
        # The time goes on memory traffic, so narrow values are repeated, and widened once.
        ids = 1 + np.arange(len(starts)) - self._first_spans[spans.row]
        self._ids = ids.astype(np.min_scalar_type(ids.max(initial=0)))
        self._columns = np.arange(seq_len, dtype=np.min_scalar_type(seq_len))
        self._first_columns = spans.column.astype(self._columns.dtype)
        self._document_ends = (starts + spans.sizes - 1)[spans.stop == spans.length]
        self._first_ends = self._document_ends.searchsorted(rows * seq_len)

    def fill(self, out: Mapping[str, Array], i: int, j: int) -> None:
        """Writes rows i up to j into those of `SPAN_FIELDS` that `out` has."""
        shape = j - i, self._seq_len
        spans = slice(self._first_spans[i], self._first_spans[j])
        if "segment_ids" in out:
            out["segment_ids"][:] = self._ids[spans].repeat(self._runs[spans]).reshape(shape)
        if "positions" in out:
            firsts = self._first_columns[spans].repeat(self._runs[spans]).reshape(shape)
            out["positions"][:] = np.subtract(self._columns, firsts, out=firsts)
        if "loss_mask" in out:
            ends = self._document_ends[self._first_ends[i] : self._first_ends[j]]
            out["loss_mask"].fill(True)
            out["loss_mask"].flat[ends - i * self._seq_len] = False
        if self._padded:
            short = np.flatnonzero(self._used[i:j] < self._seq_len)
            for name in SPAN_FIELDS.intersection(out):
                out[name][short] *= self._columns < self._used[i + short, None]
