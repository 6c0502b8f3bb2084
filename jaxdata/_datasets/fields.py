"""Turns the spans of training rows into their segment ids, positions and loss mask."""

from collections.abc import Mapping

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.reader import Field, Schema
from jaxdata._base.spans import RowSpans

SPAN_FIELDS = frozenset({"segment_ids", "positions", "loss_mask"})


def training_schema(seq_len: int) -> Schema:
    number, truth = Field(np.dtype(np.int32), (seq_len,)), Field(np.dtype(bool), (seq_len,))
    return {
        "inputs": number,
        "targets": number,
        "segment_ids": number,
        "positions": number,
        "loss_mask": truth,
    }


def fill_from_spans(out: Mapping[str, Array], spans: RowSpans, used: Ints, seq_len: int) -> None:
    """Writes those of `SPAN_FIELDS` that `out` has. Spans tile the first `used` columns of rows."""
    starts = spans.row * seq_len + spans.column
    # Each span runs on to the next, over any padding, which is cleared at the end.
    runs = np.diff(starts[1:], prepend=0, append=len(used) * seq_len)
    # Most of the time goes on memory traffic, so repeat narrow values and widen them once.
    narrow = np.min_scalar_type(seq_len)
    if "segment_ids" in out:
        numbers = np.arange(len(starts))
        ids = 1 + numbers - np.maximum.accumulate(np.where(spans.column == 0, numbers, 0))
        repeated = ids.astype(np.min_scalar_type(ids.max())).repeat(runs)
        out["segment_ids"][:] = repeated.reshape(-1, seq_len)
    if "positions" in out:
        begun = spans.column.astype(narrow).repeat(runs).reshape(-1, seq_len)
        out["positions"][:] = np.subtract(np.arange(seq_len, dtype=narrow), begun, out=begun)
    if "loss_mask" in out:
        out["loss_mask"].fill(True)
        ends = spans.stop == spans.length
        out["loss_mask"][spans.row[ends], (spans.column + spans.sizes - 1)[ends]] = False
    if len(short := np.flatnonzero(used < seq_len)):
        filled = np.arange(seq_len) < used[short, None]
        for name in SPAN_FIELDS.intersection(out):
            out[name][short] *= filled
