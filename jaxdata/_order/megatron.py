"""The order of megatron-core's GPTDataset and BlendedDataset, down to their rounding.

It comes from numpy's legacy `RandomState`, whose output numpy has frozen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxdata._base.arrays import Array, Ints

Floats = NDArray[np.float64]

_SURPLUS, _SEPARATE_BELOW = 0.005, 0.8
_STEPS_A_LANE, _CELLS_AT_ONCE = 512, 2**14
# More than any memory holds, and few enough that numpy's sizes can't overflow.
_MOST_ENTRIES = 2**48


@dataclass(frozen=True)
class Blend:
    """The prefixes, the samples in one epoch of each, and the prefix of each sample, if several."""

    names: Sequence[str]
    sizes: Ints
    sources: Array | None

    def counts(self, stop: int) -> Ints:
        """The samples that each prefix has among the first `stop`."""
        if self.sources is None:
            return np.array([stop])
        counts = np.zeros_like(self.sizes)
        for start in range(0, stop, 2**20):
            counts += np.bincount(self.sources[start:stop][: 2**20], minlength=len(counts))
        return counts


def normalized(weights: Sequence[float] | Array) -> Floats:
    values = np.array(weights, np.float64)
    return values / values.sum()


def part_range(count: int, split: Sequence[float], part: int) -> range:
    edges = [0.0, *accumulate(normalized(split).tolist())]
    return range(round(edges[part] * count), round(edges[part + 1] * count))


def samples_asked(weights: Floats, total: int) -> tuple[list[int], int]:
    """What a weighted blend asks of each source, and its own length."""
    shares = [ceil(total * weight) for weight in weights.tolist()]
    return [ceil(share * (1 + _SURPLUS)) for share in shares], sum(shares)


def source_order(
    sequences: range, tokens: int, seq_len: int, asked: int | None, seed: int
) -> tuple[Array, Array]:
    """The sequences in the order in which they are joined, and the window of each sample."""
    epochs = 1 if asked is None else max(1, -(-(asked * seq_len + 1) // tokens))
    windows, earlier = (epochs * tokens - 1) // seq_len, ((epochs - 1) * tokens - 1) // seq_len
    separate = epochs > 1 and (asked or 0) - earlier < int(
        _SEPARATE_BELOW * ((tokens - 1) // seq_len)
    )
    if max(windows, epochs * len(sequences)) > _MOST_ENTRIES:
        raise MemoryError
    once = np.arange(sequences.start, sequences.stop, dtype=_index_type(sequences.stop))
    order, samples = np.tile(once, epochs), np.arange(windows, dtype=_index_type(windows))
    generator = np.random.RandomState(seed)
    for values, cut in (order, len(order) - len(once)), (samples, earlier):
        for part in np.split(values, [cut] if separate else []):
            generator.shuffle(part)
    return order, samples


def _index_type(count: int) -> Any:
    return np.int32 if count < 2**31 else np.int64


def blend_sources(weights: Floats, length: int, limits: Ints | None) -> Array:
    """The source of each sample: the one furthest behind its weight, and short of its limit.

    Each choice rests on the one before, so stretches run side by side from guessed counts, and run
    again until each begins with the counts that the one before it ended with.
    """
    sources = np.empty(length + _STEPS_A_LANE, np.min_scalar_type(len(weights)))
    counts = np.zeros(len(weights))
    wave = _STEPS_A_LANE * max(1, _CELLS_AT_ONCE // len(weights))
    for first in range(0, length, wave):
        firsts = np.arange(first, min(first + wave, length), _STEPS_A_LANE)
        chosen = sources[first : firsts[-1] + _STEPS_A_LANE].reshape(len(firsts), -1)
        starts = _guessed(weights, firsts)
        starts[0], ends = counts, np.empty_like(starts)
        lanes = np.arange(len(firsts))
        while len(lanes):
            chosen[lanes], ends[lanes] = _choose(weights, limits, firsts[lanes], starts[lanes])
            lanes = 1 + np.flatnonzero((ends[:-1] != starts[1:]).any(axis=1))
            starts[lanes] = ends[lanes - 1]
        counts = ends[-1]
    return sources[:length]


def _guessed(weights: Floats, firsts: Ints) -> Floats:
    counts, behind = np.divmod(firsts[:, None] * weights, 1)
    ranks = (-behind).argsort(axis=1, kind="stable").argsort(axis=1)
    return counts + (ranks < (firsts - counts.sum(axis=1))[:, None])


def _choose(
    weights: Floats, limits: Ints | None, firsts: Ints, counts: Floats
) -> tuple[Ints, Floats]:
    chosen, lanes = np.empty((_STEPS_A_LANE, len(firsts)), np.int64), np.arange(len(firsts))
    places = np.maximum(firsts + np.arange(_STEPS_A_LANE)[:, None], 1.0)[..., None]
    for place, choice in zip(places, chosen, strict=True):
        behind = place * weights
        behind -= counts
        if limits is not None:
            behind[counts >= limits] = -np.inf
        counts[lanes, behind.argmax(axis=1, out=choice)] += 1
    return chosen.T, counts
