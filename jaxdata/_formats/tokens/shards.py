"""Reads tokens and documents from many shards at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxdata._base.arrays import Array, Ints, cut_at, edges_of
from jaxdata._base.tokens import Runs, grouped, interleaved
from jaxdata._base.values import common_dtype
from jaxdata._formats.tokens.index import Index, index_column
from jaxdata._formats.tokens.shard import Shard, Unopened, opened
from jaxdata._storage.gather import MOST_FILES_AT_ONCE, Maps, runs_of


class Shards:
    """Each method takes parallel arrays: `which` shard, and a place within that shard."""

    def __init__(self, shards: Sequence[Shard | Unopened]) -> None:
        self.listed = shards
        sizes = [shard.piece_sizes for shard in shards]
        self._piece_edges = edges_of([size for some in sizes for size in some])
        self._first_pieces = edges_of([len(some) for some in sizes])
        self._has_mask = np.array([shard.mask is not None for shard in shards])
        kinds = [(shard.dtype, shard.bias) for shard in shards]
        self._forms = list(dict.fromkeys(kinds))
        self._kinds = np.array([self._forms.index(kind) for kind in kinds])
        self.dtype = common_dtype(dtype.newbyteorder("=") for dtype, _ in self._forms)
        self.masked = bool(self._has_mask.any())
        self.paths = [shard.path for shard in shards]
        self.num_documents = [shard.num_documents for shard in shards]
        self.num_tokens = [shard.num_tokens for shard in shards]
        # These are filled in as the shards are opened.
        self._indexes: list[Any] = [None] * len(shards)
        self._pieces: list[Any] = [None] * int(self._first_pieces[-1])
        self._masks: list[Any] = [shard.mask for shard in shards]
        self._table = np.zeros((7, len(shards)), np.int64)
        self._data_at, self._closed = np.zeros(len(shards), np.int64), np.ones(len(shards), bool)
        self._open(np.flatnonzero([isinstance(shard, Shard) for shard in shards]))

    def _open(self, which: Ints) -> None:
        numbers = np.unique(which[self._closed[which]]).tolist()
        for k, shard in zip(numbers, opened([self.listed[k] for k in numbers]), strict=True):
            self._indexes[k], self._table[:, k] = shard.index.file, index_column(shard)
            self._pieces[self._first_pieces[k] : self._first_pieces[k + 1]] = shard.pieces
            self._data_at[k], self._closed[k] = shard.data_at, False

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
        self._open(which)

        def find(kind: int, these: Ints) -> Runs:
            dtype, bias = self._forms[kind]
            shards, width = which[these], dtype.itemsize
            offsets = self._data_at[shards] + starts[these] * width
            read = self._bytes(shards, offsets, sizes[these] * width)
            if bias:
                return lambda i, j: read(i, j).view(dtype) - bias
            return lambda i, j: read(i, j).view(dtype)

        if len(self._forms) == 1 and self._forms[0][0].isnative:
            return find(0, np.arange(len(which)))
        kinds = self._kinds[which]
        return interleaved(kinds, sizes, self.dtype, find, lambda i: self.paths[which[i]])

    def masks(self, which: Ints, starts: Ints, sizes: Ints) -> Runs:
        """Whether each token of these ranges is one to learn. In a shard with no mask, all are."""
        stored = self._has_mask[which]
        kept = np.flatnonzero(stored & (sizes > 0))
        ranges = runs_of(self._masks, which[kept], starts[kept], sizes[kept])
        read = grouped(ranges, kept, len(which))

        def runs(i: int, j: int) -> Array:
            out = np.ones(sizes[i:j].sum(), bool)
            out[stored[i:j].repeat(sizes[i:j])] = read(i, j)
            return out

        return runs

    def _bytes(self, which: Ints, offsets: Ints, sizes: Ints) -> Runs:
        owners = np.flatnonzero(sizes)
        pieces, starts, counts = self._first_pieces[which[owners]], offsets[owners], sizes[owners]
        if len(self._pieces) > len(self._indexes):
            starts = self._piece_edges[pieces] + starts
            ranges, pieces, starts, stops = cut_at(self._piece_edges, starts, starts + counts)
            owners, counts = owners[ranges], stops - starts
        return grouped(runs_of(self._pieces, pieces, starts, counts), owners, len(which))

    def _look_up(
        self, ask: Callable[..., Sequence[Ints]], which: Ints, *places: Ints
    ) -> list[Ints]:
        """Asks the indexes of few enough shards at a time for all their maps to exist together."""
        self._open(which)
        most = len(which) if len(self._indexes) <= MOST_FILES_AT_ONCE else MOST_FILES_AT_ONCE
        answers = []
        for start in range(0, len(which), most):
            part = slice(start, start + most)
            with Maps(self._indexes, which[part]) as maps:
                index = Index(self._indexes, self._table, which[part], maps)
                answers.append(ask(index, *(each[part] for each in places)))
        return [np.concatenate(each) for each in zip(*answers, strict=True)]
