"""Reads tokens and documents from many shards at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from jaxdata._base.arrays import Array, Ints, edges_of, expand
from jaxdata._base.tokens import common_dtype, interleave
from jaxdata._formats.binidx.header import Shard
from jaxdata._formats.binidx.index import Index, index_table
from jaxdata._storage.gather import MOST_FILES_AT_ONCE, mapped


class Shards:
    """Each method takes parallel arrays: `which` shard, and a place within that shard."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._indexes = [shard.index for shard in shards]
        self._data = [shard.data for shard in shards]
        self._table = index_table(shards)
        self._dtypes = list(dict.fromkeys(shard.dtype for shard in shards))
        self._kinds = np.array([self._dtypes.index(shard.dtype) for shard in shards])
        self.dtype = common_dtype(self._dtypes)
        self.paths = [file.path for file in self._indexes]
        self.num_documents = [shard.num_documents for shard in shards]
        self.num_tokens = [shard.num_tokens for shard in shards]

    def extents(self, which: Ints, documents: Ints) -> list[Ints]:
        """The token offsets at which these documents start and stop."""
        if not len(which):
            return [which, which]
        return self._in_parts(self._extents, which, documents)

    def documents_in(self, which: Ints, starts: Ints, stops: Ints) -> list[Ints]:
        """How many documents each non-empty range touches; then their numbers, starts and stops."""
        if not len(which):
            return [which] * 4
        return self._in_parts(self._documents_in, which, starts, stops)

    def tokens(self, which: Ints, starts: Ints, sizes: Ints) -> Array:
        """The tokens of these ranges, end to end."""
        if not sizes.all():
            which, starts, sizes = which[sizes > 0], starts[sizes > 0], sizes[sizes > 0]
        if not len(which):
            return np.empty(0, self.dtype)
        return self._in_parts(self._tokens, which, starts, sizes)[0]

    def _in_parts(self, read: Callable[..., Sequence[Array]], *arrays: Ints) -> list[Array]:
        """Calls `read` on few enough shards at a time for all their maps to exist together."""
        count, most = len(arrays[0]), MOST_FILES_AT_ONCE
        if min(count, len(self._shards)) <= most:
            return list(read(*arrays))
        parts = [read(*(each[i : i + most] for each in arrays)) for i in range(0, count, most)]
        return [np.concatenate(results) for results in zip(*parts, strict=True)]

    @contextmanager
    def _index(self, which: Ints) -> Iterator[Index]:
        with mapped(self._indexes, which) as lanes:
            yield Index(self._shards, self._table, which, lanes)

    def _extents(self, which: Ints, documents: Ints) -> Sequence[Ints]:
        with self._index(which) as index:
            return index.extents(documents)

    def _documents_in(self, which: Ints, starts: Ints, stops: Ints) -> Sequence[Ints]:
        with self._index(which) as index:
            first, last = index.documents_between(starts, stops)
            counts = last - first + 1
            documents = expand(first, counts)
            begins, ends = index.take(np.arange(len(which)).repeat(counts)).extents(documents)
            # Damage elsewhere in an index can lead the search astray.
            edges = edges_of(counts)
            index.require((begins[edges[:-1]] <= starts) & (stops <= ends[edges[1:] - 1]), first)
            return counts, documents, begins, ends

    def _tokens(self, which: Ints, starts: Ints, sizes: Ints) -> Sequence[Array]:
        def read(kind: int, these: Ints | slice) -> Array:
            dtype = self._dtypes[kind]
            with mapped(self._data, which[these]) as lanes:
                raw = lanes.ranges(starts[these] * dtype.itemsize, sizes[these] * dtype.itemsize)
            return raw.view(dtype)

        if len(self._dtypes) == 1:
            return [read(0, slice(None))]
        kinds = self._kinds[which]
        return [interleave(kinds, sizes, self.dtype, read, lambda i: self.paths[which[i]])]
