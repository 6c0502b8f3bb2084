"""Finds token offsets in documents that have none stored, such as shuffled ones."""

import numpy as np

from jaxdata._base.arrays import Ints, edges_of, expand, touched
from jaxdata._base.progress import Bar
from jaxdata._base.spans import RowSpans
from jaxdata._datasets.documents import Documents

_DOCUMENTS_AT_ONCE = 2**15
# Finding an offset reads its block's lengths again, so blocks grow only as memory demands.
_SUMS_WANTED, _LARGEST_BLOCK = 2**20, 64


class LengthSums:
    """The tokens before each block of documents, from one pass over their lengths."""

    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        count = len(documents)
        self._block = block = min(_LARGEST_BLOCK, 1 << (count // _SUMS_WANTED).bit_length())
        self._edges = np.zeros(-(-count // block) + 1, np.int64)
        with Bar("Measuring", count, "documents") as bar:
            for rows in bar.numbers(count, _DOCUMENTS_AT_ONCE):
                sums = np.add.reduceat(documents.lengths(rows), np.arange(0, len(rows), block))
                self._edges[1 + rows[0] // block :][: len(sums)] = sums
        np.cumsum(self._edges, out=self._edges)
        self.num_tokens = int(self._edges[-1])

    def offsets(self, documents: Ints) -> Ints:
        """Where these documents begin."""
        blocks, within = divmod(documents, self._block)
        running = edges_of(self._documents.lengths(expand(documents - within, within)))
        return self._edges[blocks] + np.diff(running[edges_of(within)])

    def spans(self, starts: Ints, stops: Ints) -> RowSpans:
        """The documents in each non-empty range of offsets, a row for each range."""
        first, after = touched(self._edges, starts, stops)
        counts = np.minimum(after * self._block, len(self._documents)) - first * self._block
        documents = expand(first * self._block, counts)
        lengths, found = self._documents.look_up(documents)
        running = edges_of(lengths)
        shift = self._edges[first] - starts - running[edges_of(counts)[:-1]]
        rows = np.arange(len(starts)).repeat(counts)
        columns = running[:-1] + shift.take(rows)
        return RowSpans.overlaps(rows, documents, columns, lengths, stops - starts, found)
