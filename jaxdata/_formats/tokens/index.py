"""Looks documents up in the mapped indexes of many shards at once."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxdata._base.arrays import Ints, edges_of, expand
from jaxdata._base.errors import DataError
from jaxdata._formats.tokens.shard import REFETCH, Shard
from jaxdata._storage.files import File
from jaxdata._storage.gather import Maps

# A round of the search costs the same few numpy calls however wide it is, up to about this.
_PROBES_A_ROUND = 1024
# Each probe of a remote index may be a request.
_REMOTE_PROBES = 64

Look = Callable[[Ints], Ints]


def index_column(shard: Shard) -> tuple[int, ...]:
    """What `Index` needs to know of a shard. Its table has one of these for each."""
    index, shift = shard.index, shard.dtype.itemsize.bit_length() - 1
    places = index.lengths_at, index.pointers_at, index.boundaries_at
    return *places, index.num_sequences, index.num_documents, shift, shard.num_tokens << shift


class Index:
    """The index of shard `which[i]` in each lane i. Documents and offsets count within it."""

    def __init__(self, files: Sequence[File], table: Ints, which: Ints, maps: Maps) -> None:
        self._files, self._table, self._which, self._maps = files, table, which, maps
        if (which == which[0]).all():
            which = which[:1]  # One column then serves every lane.
        columns = table.take(which, axis=1)
        self._length = maps.arrays(which, columns[0], "<i4")
        self._stored_pointer = maps.arrays(which, columns[1], "<i8")
        self._stored_boundary = maps.arrays(which, columns[2], "<i8")
        self._bounded = None if columns[2].all() else columns[2] > 0
        self._sequences, self._documents, self._shift, self._size = columns[3:]

    def extents(self, documents: Ints) -> tuple[Ints, Ints]:
        """The token offsets at which documents start and stop, checked against their lengths."""
        first, after = self._boundary(documents), self._boundary(documents + 1)
        start, stop = self._pointer(first), self._pointer(after)
        if (after > first + 1).any():
            agree = self._ends_at(first, self._pointer(first + 1)) & self._ends_at(after - 1, stop)
            # No length vouches for a boundary, but a wrong one is out of order with a neighbour.
            agree &= self._boundary(np.maximum(documents - 1, 0)) <= first
            agree &= self._boundary(np.minimum(documents + 2, self._documents)) >= after
        else:
            agree = start + (self._length(first) << self._shift) == stop
        sound = (first >= 0) & (after <= self._sequences) & ((first == after) | agree)
        sound &= (first <= after) & (start >= 0) & (start <= stop) & (stop <= self._size)
        # A hole of zeros, as a broken download leaves, agrees with itself. But a later document
        # can start at 0 only if the first ones do too.
        if len(suspects := np.flatnonzero((start == 0) & (documents > 0))):
            earlier = np.minimum(np.arange(64)[:, None], documents[suspects])
            sound[suspects] &= ~self._take(suspects)._start(earlier).any(axis=0)
        self._require(sound, documents)
        return start >> self._shift, stop >> self._shift

    def documents_in(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """How many documents each non-empty range touches; then their numbers, starts and stops."""
        # Most often each document is one sequence, and the search can leave out the boundaries.
        plain = [self._stored_pointer] * bool((self._sequences == self._documents).all())
        for start_of in *plain, self._start:
            first, last = self._first_and_last(starts, stops, start_of)
            counts = last - first + 1
            documents = expand(first, counts)
            begins, ends = self._repeated(counts).extents(documents)
            edges = edges_of(counts)
            found = (begins[edges[:-1]] <= starts) & (stops <= ends[edges[1:] - 1])
            if found.all():
                break
        # Damage elsewhere in an index can lead the search astray.
        self._require(found, first)
        return counts, documents, begins, ends

    def _repeated(self, counts: Ints) -> "Index":
        return Index(self._files, self._table, self._which.repeat(counts), self._maps)

    def _take(self, lanes: Ints) -> "Index":
        return Index(self._files, self._table, self._which[lanes], self._maps)

    def _first_and_last(self, starts: Ints, stops: Ints, start_of: Look) -> tuple[Ints, Ints]:
        last_token = stops - 1 << self._shift
        most = int(self._documents.max())
        first = self._search(start_of, np.zeros_like(starts), most, starts << self._shift)
        reach = 16
        while True:
            beyond = first + reach
            if not ((beyond < self._documents) & (start_of(beyond) <= last_token)).any():
                return first, self._search(start_of, first, reach, last_token)
            reach *= 4

    def _require(self, sound: NDArray[np.bool_], documents: Ints) -> None:
        if not sound.all():
            lane = sound.argmin()
            raise DataError(
                f"{self._files[self._which[lane]].origin.path} is damaged near document"
                f" {documents[lane]:,}: its boundaries, pointers and lengths disagree. {REFETCH}"
            )

    def _search(self, start_of: Look, low: Ints, reach: int, byte: Ints) -> Ints:
        """The last document that starts at or before `byte`, among `reach` from `low` on.

        The arrays are unaligned, so `np.searchsorted` would copy them whole on every call.
        """
        last = self._documents - 1
        probes_a_round = _REMOTE_PROBES if self._maps.remote else _PROBES_A_ROUND
        while reach > 1:
            ways = max(2, min(reach, probes_a_round // len(low)))
            reach = -(-reach // ways)
            probes = np.minimum(low + reach * np.arange(1, ways)[:, None], last)
            passed = start_of(probes) <= byte
            low = np.minimum(low + reach * (passed[0] if ways == 2 else passed.sum(axis=0)), last)
        return low

    def _start(self, documents: Ints) -> Ints:
        return self._pointer(self._boundary(documents))

    def _ends_at(self, sequences: Ints, byte: Ints) -> NDArray[np.bool_]:
        return self._pointer(sequences) + (self._length(sequences) << self._shift) == byte

    def _boundary(self, documents: Ints) -> Ints:
        stored = self._stored_boundary(documents)
        return stored if self._bounded is None else np.where(self._bounded, stored, documents)

    def _pointer(self, sequences: Ints) -> Ints:
        stored, past = self._stored_pointer(sequences), sequences >= self._sequences
        return np.where(past, self._size, stored) if past.any() else stored
