"""Rows of one length, cut from documents laid end to end."""

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.reader import Columns, Reader, Request, Tape
from jaxdata._base.spans import RowSpans
from jaxdata._base.tokens import check_fit
from jaxdata._datasets.fields import SPAN_FIELDS, fill_from_spans, training_schema
from jaxdata._datasets.sums import LengthSums


class Windows(Reader):
    """Row i covers the `seq_len + 1` tokens from `i * seq_len`: its inputs and its last target."""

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

    def read(self, request: Request) -> Columns:
        width = self._seq_len
        shape = len(request.rows), width
        out = {name: request.allocate(shape, self.schema[name].dtype) for name in request.fields}
        if not len(request.rows):
            return dict(out)
        starts = request.rows * width
        stops = np.minimum(starts + (width + 1), self._offsets.num_tokens)
        spans = None
        if not SPAN_FIELDS.isdisjoint(out):
            if self._boundaries:
                shown = spans = self._offsets.spans(starts, stops)
            else:
                shown = self._one_document(starts, stops)
            fill_from_spans(out, shown.within(width), stops - starts, width)
        if not SPAN_FIELDS.issuperset(out):
            tokens = self._tokens(starts, stops, spans)
            for name, shift in ("inputs", 0), ("targets", 1):
                if name in out:
                    out[name][:] = tokens[:, shift : shift + width]
        return dict(out)

    def where(self, row: int) -> str:
        return f"the window that starts in {self._holder(row * self._seq_len)}"

    def _one_document(self, starts: Ints, stops: Ints) -> RowSpans:
        """Spans as if the whole tape were one document."""
        zeros = np.zeros_like(starts)
        lengths = zeros + self._offsets.num_tokens
        return RowSpans(zeros, starts, stops, lengths, np.arange(len(starts)), zeros)

    def _tokens(self, starts: Ints, stops: Ints, spans: RowSpans | None) -> Array:
        """A row of `seq_len + 1` tokens for each range, with zeros after a short one."""
        if isinstance(self._offsets, LengthSums):
            tokens = self._documents.tokens(spans or self._offsets.spans(starts, stops))
        else:
            tokens = self._offsets.tokens(starts, stops)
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
