"""Seeded permutations that can be evaluated at any index, in constant memory."""

from dataclasses import dataclass
from math import isqrt

import numpy as np

from jaxdata._base.arrays import Ints, groups
from jaxdata._order.hashing import Words, hashed, row_keys

# A Feistel network over a few values reaches some orders more often than others, however many
# rounds it has, so short permutations sort hashes instead.
_LONGEST_SORTED = 4096
# Four and six rounds leave patterns between pairs of indices.
_ROUNDS = 8
_HASHES_AT_ONCE = 2**18
_MOST_FOUND = 2**22


@dataclass(frozen=True)
class Permutation:
    """An order of `range(size)` for each epoch."""

    size: int
    tag: str
    seed: int

    def __call__(self, indices: Ints, epochs: Ints | int = 0, inverse: bool = False) -> Ints:
        """The values at these indices, each in the order of its own epoch."""
        if not len(indices):
            return indices
        distinct, which = np.unique(np.atleast_1d(epochs), return_inverse=True)
        keys = row_keys(self.tag, self.seed, distinct, self.size)
        sizes = np.full(len(keys), self.size)
        return _permuted(sizes, keys, np.broadcast_to(which, indices.shape), indices, inverse)


def permuted_each(sizes: Ints, keys: Words, indices: Ints, inverse: bool = False) -> Ints:
    """Each index in the permutation of its own size and key. The size is then hashed in."""
    if not len(indices):
        return indices
    keys, firsts, which = np.unique(hashed(keys, sizes), return_index=True, return_inverse=True)
    return _permuted(sizes[firsts], keys, which, indices, inverse)


def _permuted(sizes: Ints, keys: Words, which: Ints, indices: Ints, inverse: bool) -> Ints:
    """The value at each index of its own permutation, of `sizes[which]` under `keys[which]`."""
    if sizes.min() > _LONGEST_SORTED:
        return _feistel(sizes, keys, which, indices, inverse)
    values = np.empty_like(indices)
    for size, these in groups(np.where(sizes > _LONGEST_SORTED, 0, sizes)[which]):
        used, among = np.unique(which[these], return_inverse=True)
        if size:
            values[these] = _sorted(size, keys[used], among, indices[these], inverse)
        else:
            values[these] = _feistel(sizes[used], keys[used], among, indices[these], inverse)
    return values


def in_laps(rows: Ints, laps: int) -> tuple[Ints, Ints]:
    """Each of these rows in each lap: the laps, and the rows."""
    if len(rows) * laps > _MOST_FOUND:
        raise ValueError(f"It comes about {len(rows) * laps:,} times. Give an earlier stop.")
    which, places = divmod(np.arange(len(rows) * laps), max(len(rows), 1))
    return which, rows[places]


def buffer_order(size: int, seed: int, epoch: int, number: int) -> Ints:
    """The order of the rows in one buffer of a shuffled stream."""
    return hashed(row_keys("buffer", seed, epoch, number), np.arange(size)).argsort()


def _sorted(size: int, keys: Words, which: Ints, indices: Ints, inverse: bool) -> Ints:
    values = np.empty_like(indices)
    step = _HASHES_AT_ONCE // size
    for first in range(0, len(keys), step):
        orders = hashed(keys[first : first + step, None], np.arange(size)).argsort(axis=1)
        orders = orders.argsort(axis=1) if inverse else orders
        these = (first <= which) & (which < first + step)
        values[these] = orders[which[these] - first, indices[these]]
    return values


def _feistel(sizes: Ints, keys: Words, which: Ints, indices: Ints, inverse: bool) -> Ints:
    heights = np.array([isqrt(size - 1) + 1 for size in sizes.tolist()])
    shapes = np.array([heights, -(-sizes // heights), sizes], np.uint64)
    table = *shapes, *hashed(keys, np.arange(_ROUNDS)[:, None])
    values = indices.astype(np.uint64)
    walking = np.arange(len(values))
    while len(walking):
        among = which[walking] if len(keys) > 1 else slice(None)
        height, width, size, *round_keys = (each[among] for each in table)
        left = values[walking] // width
        right = values[walking] - left * width
        sides = height, width
        if inverse:
            left, right, sides, round_keys = right, left, sides[::-1], round_keys[::-1]
        for key in round_keys:
            step = (hashed(key, right) >> np.uint64(32)) * sides[0] >> np.uint64(32)
            left += sides[0] - step if inverse else step
            # The sum modulo the side: the difference wraps, and loses, unless it is the answer.
            left, right, sides = right, np.minimum(left, left - sides[0]), sides[::-1]
        values[walking] = right * width + left if inverse else left * width + right
        # The rectangle is a little larger than `size`. Values beyond it go round again.
        walking = walking[values[walking] >= size]
    return values.view(np.int64)
