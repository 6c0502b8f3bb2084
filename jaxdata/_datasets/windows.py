"""Rows of one length, cut from documents laid end to end."""

from collections.abc import Mapping

import numpy as np

from jaxdata._base.arguments import choice, flag, integer
from jaxdata._base.arrays import Array, Ints
from jaxdata._base.columns import Columns
from jaxdata._base.reader import Allocate, Fetch, Field, Reader, Request, Tape
from jaxdata._base.spans import RowSpans
from jaxdata._base.tokens import Runs, check_fit, grouped
from jaxdata._datasets.fields import SPAN_FIELDS, SpanFields, training_schema
from jaxdata._datasets.sums import LengthSums


def window_arguments(
    seq_len: int, boundaries: bool, tail: str
) -> tuple[tuple[int, bool, str], str]:
    """The arguments, checked, and the call as a repr shows it."""
    seq_len = integer("seq_len", seq_len, least=1, most=2**31 - 1)
    arguments = seq_len, flag("boundaries", boundaries), choice("tail", tail, "drop", "pad")
    options = ", boundaries=False" * (not boundaries) + ", tail='pad'" * (tail == "pad")
    return arguments, f".windows({seq_len}{options})"


class Windows(Reader):
    """Row i covers the `seq_len + 1` tokens from `i * seq_len`: its inputs and its last target."""

    schema: Mapping[str, Field]

    def __init__(
        self,
        documents: Reader,
        offsets: Tape | LengthSums,
        seq_len: int,
        boundaries: bool,
        tail: str,
    ) -> None:
        self._documents, self._offsets = documents, offsets
        self._seq_len, self._boundaries = seq_len, boundaries
        targets = max(offsets.num_tokens - 1, 0)
        self._size = -(-targets // seq_len) if tail == "pad" else targets // seq_len
        self.schema = training_schema(seq_len)

    def __len__(self) -> int:
        return self._size

    def prepare(self, request: Request) -> Fetch:
        width, names = self._seq_len, request.names(self.schema)
        starts = request.rows * width
        stops = np.minimum(starts + (width + 1), self._offsets.num_tokens)
        spans = fields = tokens = masks = None
        if not SPAN_FIELDS.isdisjoint(names):
            spans = self._offsets.spans(starts, stops) if self._boundaries else None
            shown = spans or self._one_document(starts, stops)
            fields = SpanFields(shown.within(width), stops - starts, width)
        if not SPAN_FIELDS.issuperset(names):
            tokens = self._runs(starts, stops, spans)
        if self._documents.masked and "loss_mask" in names:
            spans = spans or self._offsets.spans(starts, stops)
            masks = grouped(self._documents.masks(spans), spans.row, len(starts))

        def fetch(i: int, j: int, allocate: Allocate) -> Columns:
            shape = j - i, width
            out = {name: allocate(shape, self.schema[name].dtype) for name in names}
            if tokens:
                rows = self._as_rows(tokens(i, j), starts[i:j], stops[i:j])
                for name, shift in ("inputs", 0), ("targets", 1):
                    if name in out:
                        out[name][:] = rows[:, shift : shift + width]
            if fields:
                fields.fill(out, i, j)
            if masks:
                out["loss_mask"] &= self._as_rows(masks(i, j), starts[i:j], stops[i:j])[:, 1:]
            return dict(out)

        return fetch

    def where(self, row: int) -> str:
        return f"the window that starts in {self._holder(row * self._seq_len)}"

    def _one_document(self, starts: Ints, stops: Ints) -> RowSpans:
        """Spans as if the whole tape were one document."""
        zeros = np.zeros_like(starts)
        lengths = zeros + self._offsets.num_tokens
        return RowSpans(zeros, starts, stops, lengths, np.arange(len(starts)), zeros)

    def _runs(self, starts: Ints, stops: Ints, spans: RowSpans | None) -> Runs:
        if not isinstance(self._offsets, LengthSums):
            return self._offsets.tokens(starts, stops)
        spans = spans or self._offsets.spans(starts, stops)
        return grouped(self._documents.tokens(spans), spans.row, len(starts))

    def _as_rows(self, tokens: Array, starts: Ints, stops: Ints) -> Array:
        """A row of `seq_len + 1` tokens for each range, with zeros after a short one."""
        width = self._seq_len + 1
        if len(tokens) < len(starts) * width:
            padded = np.zeros(len(starts) * width, tokens.dtype)
            padded[(np.arange(width) < (stops - starts)[:, None]).ravel()] = tokens
            tokens = padded
        check_fit(tokens, np.int32, lambda i: self._holder(starts[i // width] + i % width))
        return tokens.reshape(-1, width)

    def _holder(self, offset: int) -> str:
        start = np.array([offset])
        return self._documents.where(int(self._offsets.spans(start, start + 1).document[0]))
