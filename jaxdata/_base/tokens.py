"""Runs of tokens: found now, read later, and joined or narrowed without changing a value."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxdata._base.arrays import Array, Ints, edges_of, first_misfit, groups
from jaxdata._base.copying import copy_runs
from jaxdata._base.errors import DataError

Runs = Callable[[int, int], Array]
"""Runs of tokens that have been found. `runs(i, j)` reads runs i up to j, end to end."""


def grouped(runs: Runs, owners: Ints, count: int) -> Runs:
    """`count` longer runs, where run i of `runs` is part of `owners[i]`, which never falls."""
    counts = np.bincount(owners, minlength=count)
    if (counts == 1).all():
        return runs
    edges = edges_of(counts)
    return lambda i, j: runs(int(edges[i]), int(edges[j]))


def separately(runs: Runs, sizes: Ints, i: int, j: int) -> list[Array]:
    tokens = runs(i, j)
    return [tokens[a:b] for a, b in pairwise(edges_of(sizes[i:j]).tolist())]


def interleaved(
    labels: Ints,
    sizes: Ints,
    dtype: np.dtype[Any],
    find: Callable[[int, Ints], Runs],
    where: Callable[[int], str],
) -> Runs:
    """Runs from several places: `find(label, numbers)` finds those that have one label."""
    edges = edges_of(sizes) * dtype.itemsize
    parts = [(numbers, find(label, numbers)) for label, numbers in groups(labels)]

    def converted(tokens: Array, numbers: Ints) -> Array:
        check_fit(tokens, dtype, lambda k: where(numbers.repeat(sizes[numbers])[k]))
        return tokens.astype(dtype, copy=False)

    def read(i: int, j: int) -> Array:
        out = np.empty(edges[j] - edges[i], np.uint8)
        for numbers, runs in parts:
            low, high = numbers.searchsorted((i, j)).tolist()
            if low < high:
                these = numbers[low:high]
                tokens = converted(runs(low, high), these)
                if len(these) == j - i:
                    return tokens
                counts = sizes[these] * dtype.itemsize
                source = tokens.view(np.uint8)
                copy_runs(out, edges[these] - edges[i], source, edges_of(counts)[:-1], counts)
        return out.view(dtype)

    return read


def check_fit(tokens: Array, dtype: DTypeLike, where: Callable[[int], str]) -> None:
    """Refuses a token that `dtype` can't hold. `where` names the origin of `tokens[i]`."""
    if (i := first_misfit(tokens, dtype)) is not None:
        raise DataError(
            f"The token {tokens[i]:,} in {where(i)} doesn't fit {np.dtype(dtype)}. The file may be"
            " damaged, or may hold something other than token ids."
        )
