"""Looks documents up in the mapped indexes of many shards at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from jaxdata._base.arrays import Ints
from jaxdata._base.errors import DataError
from jaxdata._formats.binidx.header import REFETCH, Shard
from jaxdata._storage.gather import Lanes

# A round of the search costs the same few numpy calls however wide it is, up to about this.
_PROBES_A_ROUND = 2048


def index_table(shards: Sequence[Shard]) -> Ints:
    """What `Index` needs to know, a column for each shard."""
    rows = [
        (
            *(s.lengths_at, s.pointers_at, s.boundaries_at),
            *(s.num_sequences, s.num_documents, s.dtype.itemsize, s.data.size),
        )
        for s in shards
    ]
    return np.array(rows, np.int64).T.copy()


class Index:
    """The index of shard `which[i]` in each lane i. Documents and offsets count within it."""

    def __init__(self, shards: Sequence[Shard], table: Ints, which: Ints, lanes: Lanes) -> None:
        self._shards, self._table, self._which, self._lanes = shards, table, which, lanes
        columns = table[:, which]
        self._lengths_at, self._pointers_at, self._boundaries_at = columns[:3]
        self._sequences, self._documents, self._width, self._size = columns[3:]

    def take(self, lanes: Ints) -> "Index":
        return Index(self._shards, self._table, self._which[lanes], self._lanes.take(lanes))

    def extents(self, documents: Ints) -> tuple[Ints, Ints]:
        """The token offsets at which documents start and stop, checked against their lengths."""
        first, after = bounds = self._boundary(np.stack([documents, documents + 1]))
        start, stop = self._pointer(bounds)
        sound = (first >= 0) & (first <= after) & (after <= self._sequences)
        sound &= (start >= 0) & (start <= stop) & (stop <= self._size)
        ends = np.stack([first, after - 1])
        lengths = self._lanes.numbers(self._lengths_at + 4 * ends, "<i4")
        agree = self._pointer(ends) + lengths * self._width == self._pointer(ends + 1)
        sound &= agree.all(axis=0) | (first == after)
        # A hole of zeros, as a broken download leaves, agrees with itself. But a later document
        # can start at 0 only if the first ones do too.
        if len(suspects := np.flatnonzero((start == 0) & (documents > 0))):
            earlier = np.minimum(np.arange(64)[:, None], documents[suspects])
            sound[suspects] &= ~self.take(suspects)._start(earlier).any(axis=0)
        self.require(sound, documents)
        return start // self._width, stop // self._width

    def documents_between(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
        """The documents that hold the first and the last token of each range."""
        last_token = (stops - 1) * self._width
        first = self._search(np.zeros_like(starts), self._documents.max(), starts * self._width)
        reach = 64
        while True:
            beyond = first + reach
            if not ((beyond < self._documents) & (self._start(beyond) <= last_token)).any():
                return first, self._search(first, reach, last_token)
            reach *= 8

    def require(self, sound: NDArray[np.bool_], documents: Ints) -> None:
        if not sound.all():
            lane = sound.argmin()
            raise DataError(
                f"{self._shards[self._which[lane]].index.path} is damaged near document"
                f" {documents[lane]:,}: its boundaries, pointers and lengths disagree. {REFETCH}"
            )

    def _search(self, low: Ints, reach: int, byte: Ints) -> Ints:
        """The last document that starts at or before `byte`, among `reach` from `low` on.

        The arrays are unaligned, so `np.searchsorted` would copy them whole on every call.
        """
        last = self._documents - 1
        while reach > 1:
            ways = min(reach, max(2, _PROBES_A_ROUND // len(low)))
            reach = -(-reach // ways)
            probes = np.minimum(low + reach * np.arange(1, ways)[:, None], last)
            low = np.minimum(low + reach * (self._start(probes) <= byte).sum(axis=0), last)
        return low

    def _start(self, documents: Ints) -> Ints:
        return self._pointer(self._boundary(documents))

    def _boundary(self, documents: Ints) -> Ints:
        stored = self._lanes.numbers(self._boundaries_at + 8 * documents, "<i8")
        return np.where(self._boundaries_at, stored, documents)

    def _pointer(self, sequences: Ints) -> Ints:
        stored = self._lanes.numbers(self._pointers_at + 8 * sequences, "<i8")
        return np.where(sequences < self._sequences, stored, self._size)
