"""The protocol behind every dataset: a batched read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.spans import RowSpans, Spans
from jaxdata._base.tokens import Runs

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]
Column = Array | list[Any]
Columns = dict[str, Column]

Fetch = Callable[[int, int, Allocate], Columns]
"""`fetch(i, j, allocate)` reads rows i up to j of a request, into memory that is theirs alone."""


@dataclass(frozen=True)
class Field:
    """The type of one field of a row. A ragged field has no `shape`, and is read as a list."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None


Schema = Mapping[str, Field]


@dataclass(frozen=True)
class Request:
    """Rows to read, the epoch of each, and the fields wanted."""

    rows: Ints
    epochs: Ints
    fields: tuple[str, ...]


class Tape(Protocol):
    """Documents end to end, as one run of tokens that can be read at any offset."""

    @property
    def num_tokens(self) -> int: ...

    def spans(self, starts: Ints, stops: Ints) -> RowSpans:
        """The documents in each non-empty range of offsets, a row for each range."""

    def tokens(self, starts: Ints, stops: Ints) -> Runs:
        """The tokens in these ranges."""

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
    def prepare(self, request: Request) -> Fetch:
        """Finds the rows of a request, which may span many batches, but reads none of them."""

    def read(self, rows: Ints) -> Columns:
        """Every field of these rows, as they are in epoch 0."""
        fetch = self.prepare(Request(rows, np.zeros_like(rows), tuple(self.schema)))
        return fetch(0, len(rows), np.empty)

    @abstractmethod
    def where(self, row: int) -> str:
        """Where a row comes from, for an error message."""

    def lengths(self, rows: Ints) -> Ints:
        """The number of tokens in each of these documents."""
        raise NotImplementedError

    def tokens(self, spans: Spans) -> Runs:
        """The tokens of these spans."""
        raise NotImplementedError

    def tape(self) -> Tape | None:
        """The documents as a tape, if their offsets are stored and need no pass to find."""
        return None
