"""The protocol behind every dataset: a batched read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.spans import RowSpans, Spans

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]
Column = Array | list[Any]
Columns = dict[str, Column]


@dataclass(frozen=True)
class Field:
    """The type of one field of a row. A ragged field has no `shape`, and is read as a list."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None


Schema = Mapping[str, Field]


@dataclass(frozen=True)
class Request:
    """Rows to read, the epoch of each, the fields wanted, and where to get memory for them."""

    rows: Ints
    epochs: Ints
    fields: tuple[str, ...]
    allocate: Allocate = np.empty

    def of(self, rows: Ints) -> Self:
        """The same request, as the dataset under a view numbers its rows."""
        return replace(self, rows=rows)


class Tape(Protocol):
    """Documents end to end, as one run of tokens that can be read at any offset."""

    @property
    def num_tokens(self) -> int: ...

    def spans(self, starts: Ints, stops: Ints) -> RowSpans:
        """The documents in each non-empty range of offsets, a row for each range."""

    def tokens(self, starts: Ints, stops: Ints) -> Array:
        """The tokens in these ranges, end to end."""

    def slice(self, start: int, stop: int) -> "Tape":
        """The tape of documents `start` up to `stop`."""


class Reader(ABC):
    """An immutable, thread-safe sequence of rows. Callers pass only row numbers that exist.

    A reader whose schema has `tokens` holds documents, and has `lengths` and `tokens` too.
    """

    schema: Schema

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, request: Request) -> Columns:
        """The columns asked for, in memory that nothing else refers to."""

    @abstractmethod
    def where(self, row: int) -> str:
        """Where a row comes from, for an error message."""

    def lengths(self, rows: Ints) -> Ints:
        """The number of tokens in each of these documents."""
        raise NotImplementedError

    def tokens(self, spans: Spans) -> Array:
        """The tokens of these spans, end to end."""
        raise NotImplementedError

    def tape(self) -> Tape | None:
        """The documents as a tape, if their offsets are stored and need no pass to find."""
        return None
