"""Puts rows that were read from several places back in the order that was asked for."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata._base.arrays import Array, Ints, first_misfit
from jaxdata._base.columns import Column, values_of
from jaxdata._base.reader import Allocate, Fetch, Field, Kind, Schema


def merged(parts: Sequence[tuple[Ints, Fetch]], schema: Schema | None) -> Fetch:
    """Each part has the places of its rows in the request, ascending, and fetches those."""

    def fetch(i: int, j: int, allocate: Allocate) -> Any:
        pieces = []
        for these, fetch_part in parts:
            low, high = bisect_left(these, i), bisect_left(these, j)
            if low < high:
                chunk = fetch_part(low, high, allocate if high - low == j - i else np.empty)
                pieces.append((these[low:high] - i, chunk))
        return _merge(pieces, j - i, schema, allocate) if pieces else no_rows(schema)

    return fetch


def no_rows(kind: Kind) -> Any:
    if isinstance(kind, Mapping):
        return {name: no_rows(each) for name, each in kind.items()}
    return [] if kind is None or kind.shape is None else np.empty((0, *kind.shape), kind.dtype)


def _merge(pieces: list[tuple[Ints, Any]], count: int, kind: Kind, allocate: Allocate) -> Column:
    columns = [column for _, column in pieces]
    if all(isinstance(each, dict) and each.keys() == columns[0].keys() for each in columns):
        kinds = kind if isinstance(kind, Mapping) else {}
        return {
            name: _merge(
                [(at, each[name]) for at, each in pieces], count, kinds.get(name), allocate
            )
            for name in columns[0]
        }
    if all(isinstance(c, np.ndarray) and c.shape[1:] == columns[0].shape[1:] for c in columns):
        dtype = kind.dtype if isinstance(kind, Field) else columns[0].dtype
        if len(pieces) == 1 and columns[0].dtype == dtype:
            return columns[0]
        if all(_keeps_its_values(each, dtype) for each in columns):
            out = allocate((count, *columns[0].shape[1:]), dtype)
            for places, column in pieces:
                out[places] = column
            return out
    if len(pieces) == 1:
        return columns[0]
    values: list[Any] = [None] * count
    for places, column in pieces:
        for place, value in zip(places.tolist(), values_of(column, len(places)), strict=True):
            values[place] = value
    return values


def _keeps_its_values(array: Array, dtype: np.dtype[Any]) -> bool:
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        return first_misfit(array, dtype) is None
    return array.dtype.kind == dtype.kind and np.can_cast(array.dtype, dtype)
