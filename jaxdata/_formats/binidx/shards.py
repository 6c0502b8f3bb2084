"""Reads tokens and documents from many shards at once."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxdata._base.arrays import Ints
from jaxdata._base.tokens import Runs, grouped, interleaved
from jaxdata._base.values import common_dtype
from jaxdata._formats.binidx.header import Shard
from jaxdata._formats.binidx.index import Index, index_table
from jaxdata._storage.gather import MOST_FILES_AT_ONCE, Maps, Ranges


class Shards:
    """Each method takes parallel arrays: `which` shard, and a place within that shard."""

    def __init__(self, shards: Sequence[Shard]) -> None:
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
        return self._look_up(Index.extents, which, documents)

    def documents_in(self, which: Ints, starts: Ints, stops: Ints) -> list[Ints]:
        """How many documents each non-empty range touches; then their numbers, starts and stops."""
        if not len(which):
            return [which] * 4
        return self._look_up(Index.documents_in, which, starts, stops)

    def tokens(self, which: Ints, starts: Ints, sizes: Ints) -> Runs:
        """The tokens of these ranges."""

        def find(kind: int, these: Ints) -> Runs:
            dtype, width = self._dtypes[kind], self._dtypes[kind].itemsize
            filled = np.flatnonzero(sizes[these])
            kept = these[filled]
            ranges = Ranges(self._data, which[kept], starts[kept] * width, sizes[kept] * width)
            return grouped(lambda i, j: ranges.read(i, j).view(dtype), filled, len(these))

        if len(self._dtypes) == 1:
            return find(0, np.arange(len(which)))
        kinds = self._kinds[which]
        return interleaved(kinds, sizes, self.dtype, find, lambda i: self.paths[which[i]])

    def _look_up(
        self, ask: Callable[..., Sequence[Ints]], which: Ints, *places: Ints
    ) -> list[Ints]:
        """Asks the indexes of few enough shards at a time for all their maps to exist together."""
        most = len(which) if len(self._indexes) <= MOST_FILES_AT_ONCE else MOST_FILES_AT_ONCE
        answers = []
        for start in range(0, len(which), most):
            part = slice(start, start + most)
            with Maps(self._indexes, which[part]) as maps:
                index = Index(self._indexes, self._table, which[part], maps)
                answers.append(ask(index, *(each[part] for each in places)))
        return [np.concatenate(each) for each in zip(*answers, strict=True)]
