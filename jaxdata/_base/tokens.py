"""Runs of tokens of different widths, joined and narrowed without changing a value."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxdata._base.arrays import Array, Ints, edges_of, expand, first_misfit, groups
from jaxdata._base.errors import DataError


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    dtype = np.result_type(*set(dtypes))
    # numpy's answer for uint64 beside a signed type is float64, which would round.
    return np.dtype(np.int64) if dtype.kind == "f" else dtype


def check_fit(tokens: Array, dtype: DTypeLike, where: Callable[[int], str]) -> None:
    """Refuses a token that `dtype` can't hold. `where` names the origin of `tokens[i]`."""
    if (i := first_misfit(tokens, dtype)) is not None:
        raise DataError(
            f"{where(i)} holds the token {tokens[i]:,}, which doesn't fit {np.dtype(dtype)}."
            " The file may be damaged, or may hold something other than token ids."
        )


def interleave(
    labels: Ints,
    sizes: Ints,
    dtype: np.dtype[Any],
    read: Callable[[int, Ints], Array],
    where: Callable[[int], str],
) -> Array:
    """Runs of these `sizes` end to end, from `read(label, runs)` for the runs of each label."""
    edges = edges_of(sizes)
    tokens = np.empty(edges[-1], dtype)
    for label, runs in groups(labels):
        part, places = read(label, runs), expand(edges[runs], sizes[runs])

        def origin(i: int, places: Ints = places) -> str:
            return where(int(edges.searchsorted(places[i], "right")) - 1)

        check_fit(part, dtype, origin)
        tokens[places] = part
    return tokens
