"""The protocol behind every dataset: a batched read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.columns import Chunk
from jaxdata._base.spans import RowSpans, Spans
from jaxdata._base.tokens import Runs
from jaxdata._base.values import Row

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

Fetch = Callable[[int, int, Allocate], Chunk]
"""`fetch(i, j, allocate)` reads rows i up to j of a request, into memory that is theirs alone.

Users' functions run here, and never in `prepare`.
"""

Names = tuple[str, ...] | None
"""Some fields, or None for all that a row has."""

Item = tuple[Row, Callable[[], str]]
"""A row of a stream, and a function that says where it comes from."""

Flow = Callable[[int, Names], Iterator[Item]]
"""The protocol behind every stream: `flow(epoch, fields)` gives its rows from the start."""


@dataclass(frozen=True)
class Field:
    """The type of a numeric field. Without a `shape`, it may differ from row to row."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None


Schema = Mapping[str, "Kind"]
Kind = Field | Schema | None
"""What is known of a field before it is read: it is numbers, a dict, or (None) nothing."""


@dataclass(frozen=True)
class Request:
    """Rows to read, the epoch of each, and the fields wanted."""

    rows: Ints
    epochs: Ints
    fields: Names = None

    def names(self, schema: Mapping[str, Any]) -> tuple[str, ...]:
        """The fields wanted that a schema has."""
        wanted = schema if self.fields is None else self.fields
        return tuple(name for name in wanted if name in schema)


def only(fields: Names, row: Row) -> Row:
    return row if fields is None else {name: row[name] for name in fields if name in row}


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

    `schema` is None where rows may have any fields. A reader that `stores_tokens` has just the
    field `tokens`. A reader of documents has `lengths` and `tokens`, and `masks` if it is `masked`.
    """

    schema: Schema | None = None
    stores_tokens = masked = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def prepare(self, request: Request) -> Fetch:
        """Finds the rows of a request, which may span many batches, but reads none of them."""

    def read(self, rows: Ints, fields: Names = None) -> Chunk:
        """These rows, as they are in epoch 0."""
        return self.prepare(Request(rows, np.zeros_like(rows), fields))(0, len(rows), np.empty)

    @abstractmethod
    def where(self, row: int) -> str:
        """Where a row comes from, for an error message."""

    def describe(self, row: int) -> str:
        return f"row {row:,} ({self.where(row)})"

    def documents(self, tokens: str, mask: str | None) -> "Reader | None":
        """These fields as documents, if parts of them can be read without reading whole rows."""
        return None

    def lengths(self, rows: Ints) -> Ints:
        """The number of tokens in each of these documents."""
        raise NotImplementedError

    def tokens(self, spans: Spans) -> Runs:
        """The tokens of these spans."""
        raise NotImplementedError

    def masks(self, spans: Spans) -> Runs:
        """Whether each token of these spans is one to learn, if the reader is `masked`."""
        raise NotImplementedError

    def tape(self) -> Tape | None:
        """The documents as a tape, if their offsets are stored and need no pass to find."""
        return None


class RowForRow(Reader):
    """Row i comes from row i of `source`. Unless a subclass has its own `prepare`, unchanged."""

    def __init__(self, source: Reader) -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source)

    def prepare(self, request: Request) -> Fetch:
        return self._source.prepare(request)

    def where(self, row: int) -> str:
        return self._source.where(row)
