"""Keys and hashes, from the SplitMix64 finaliser. All arithmetic wraps at 64 bits."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

Words = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def hashed(key: Words, value: ArrayLike) -> Words:
    """Output number `value` of the SplitMix64 generator whose state is `key`."""
    # Arrays, never scalars: numpy warns when a scalar wraps.
    z: Words = key + (np.array(value, np.uint64, ndmin=1) + np.uint64(1)) * _GOLDEN
    z ^= z >> np.uint64(30)
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> np.uint64(27)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


@lru_cache(maxsize=256)
def seed_key(tag: str, seed: int) -> Words:
    """The key for one use of a seed. Uses with different tags are unrelated."""
    key = np.zeros(1, np.uint64)
    for value in (*tag.encode(), seed):
        key = hashed(key, value)
    return key


def row_keys(tag: str, seed: int, epochs: ArrayLike, numbers: ArrayLike) -> Words:
    """A key for each pair of an epoch and a number."""
    return hashed(hashed(seed_key(tag, seed), epochs), numbers)
