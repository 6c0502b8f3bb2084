"""Any rows that have `tokens`, as documents."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from jaxdata._base.arguments import nearest
from jaxdata._base.arrays import Array, Ints, edges_of, expand
from jaxdata._base.columns import values_of
from jaxdata._base.errors import DataError
from jaxdata._base.reader import Fetch, Reader, Request, RowForRow
from jaxdata._base.spans import Spans
from jaxdata._base.tokens import Runs, check_fit
from jaxdata._base.values import Row, numbers
from jaxdata._datasets.walking import chunks

_FIELDS = ("tokens", "loss_mask")


class Documents(RowForRow):
    """Reads every row once, for its length. Reading any of a document's tokens reads it whole."""

    def __init__(self, source: Reader) -> None:
        super().__init__(source)
        lengths = array("q")
        for _, rows in chunks(source, fields=_FIELDS):
            for row in rows:
                lengths.append(len(self._parts(row, len(lengths))[0]))
                self.masked |= "loss_mask" in row
        self._lengths = np.frombuffer(lengths, np.int64)

    def lengths(self, rows: Ints) -> Ints:
        return self._lengths[rows]

    def tokens(self, spans: Spans) -> Runs:
        return partial(self._read, spans, 0)

    def masks(self, spans: Spans) -> Runs:
        return partial(self._read, spans, 1)

    def _read(self, spans: Spans, part: int, i: int, j: int) -> Array:
        documents, which = np.unique(spans.document[i:j], return_inverse=True)
        rows = values_of(self._source.read(documents, _FIELDS), len(documents))
        whole = [self._parts(row, n)[part] for n, row in zip(documents.tolist(), rows, strict=True)]
        for number, values in zip(documents, whole, strict=True):
            if len(values) != self._lengths[number]:
                raise DataError(
                    f"There were {self._lengths[number]:,} tokens in {self.describe(number)}, and"
                    f" now there are {len(values):,}. Make its function give the same each time."
                )
        cuts = zip(which.tolist(), spans.start[i:j], spans.stop[i:j], strict=True)
        return np.concatenate([np.empty(0, bool), *(whole[k][a:b] for k, a, b in cuts)])

    def _parts(self, row: Row, number: int) -> tuple[Array, Array]:
        if "tokens" not in row:
            (row,) = values_of(self._source.read(np.array([number])), 1)
        return document_parts(row, partial(self.describe, number))


def document_parts(row: Row, where: Callable[[], str]) -> tuple[Array, Array]:
    """A row's tokens and its mask, checked."""
    if "tokens" not in row:
        raise DataError(
            f"A document has `tokens`, but {where()} has {list(row)}.{nearest('tokens', row)} Make"
            " that field with tokenize, rename or map."
        )
    tokens = numbers(row["tokens"])
    if tokens is None or tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise DataError(
            f"The tokens of {where()} are {row['tokens']!r:.60}. Make them a flat list of integers."
        )
    check_fit(tokens, np.int32, lambda _: where())
    if "loss_mask" not in row:
        return tokens.astype(np.int32), np.ones(len(tokens), bool)
    mask = numbers(row["loss_mask"])
    if mask is None or mask.shape != tokens.shape or (mask != mask.astype(bool)).any():
        raise DataError(
            f"The loss_mask of {where()} is {row['loss_mask']!r:.60}. Make it true or false for"
            f" each of its {len(tokens):,} tokens."
        )
    return tokens.astype(np.int32), mask.astype(bool)


class HeldDocuments(Reader):
    """A few documents in memory, each as `document_parts` gave it."""

    masked = True

    def __init__(self, parts: Sequence[tuple[Array, Array]]) -> None:
        self._edges = edges_of([len(tokens) for tokens, _ in parts])
        self._tokens, self._masks = (np.concatenate(each) for each in zip(*parts, strict=True))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def prepare(self, request: Request) -> Fetch:
        raise NotImplementedError

    def where(self, row: int) -> str:
        return "a document of the stream"

    def lengths(self, rows: Ints) -> Ints:
        return self._edges[rows + 1] - self._edges[rows]

    def tokens(self, spans: Spans) -> Runs:
        return partial(self._read, self._tokens, spans)

    def masks(self, spans: Spans) -> Runs:
        return partial(self._read, self._masks, spans)

    def _read(self, values: Array, spans: Spans, i: int, j: int) -> Array:
        return values[expand((self._edges[spans.document] + spans.start)[i:j], spans.sizes[i:j])]
