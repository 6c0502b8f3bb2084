"""Documents, however their rows are kept: their lengths, and what spans of them hold."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxdata._base.arrays import Ints
from jaxdata._base.columns import values_of
from jaxdata._base.errors import DataError
from jaxdata._base.progress import Bar
from jaxdata._base.reader import Field, Reader, Tape
from jaxdata._base.spans import Found, RowSpans, Spans
from jaxdata._base.tokens import separately
from jaxdata._base.tracing import Parts, Sought, Traced
from jaxdata._base.values import common_dtype
from jaxdata._datasets.functions import Where
from jaxdata._datasets.parsing import (
    MASK,
    TOKENS,
    Document,
    carried,
    document_of,
    first_target,
    joined_values,
)
from jaxdata._datasets.walking import chunks

Contents = Callable[[int, int], Document]
"""`contents(i, j)` reads spans i up to j, end to end, for each field that was asked for."""


class Documents(ABC):
    """`carry` has the dtype of each carried field, or None where only its values can tell."""

    masked: bool
    carry: dict[str, np.dtype[Any] | None]
    describe: Callable[[int], str]
    trace: Callable[[Parts], Traced]
    holders: Callable[[Sought, int], Ints]
    # The bytes in a stored token.
    width = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def lengths(self, rows: Ints) -> Ints: ...

    def look_up(self, rows: Ints) -> tuple[Ints, Found | None]:
        """Their lengths, and what `find` can use in place of looking them up again."""
        return self.lengths(rows), None

    @abstractmethod
    def first_targets(self, rows: Ints) -> Ints:
        """`first_target` of each one's mask."""

    @abstractmethod
    def find(self, spans: RowSpans, names: Sequence[str]) -> Contents: ...

    def tape(self) -> Tape | None:
        return None

    def _dtypes(self, names: Sequence[str]) -> dict[str, np.dtype[Any] | None]:
        known = {TOKENS: np.dtype(np.int32), MASK: np.dtype(bool), **self.carry}
        return {name: known[name] for name in names}


def stored_documents(rows: Reader, carry: Sequence[str]) -> "StoredDocuments | None":
    """Refuses rows that are known to lack a field. None unless their tokens are stored."""
    if (schema := rows.schema) is None:
        return None
    if TOKENS not in schema:
        raise TypeError(
            "This needs documents, which have `tokens`, but these rows have"
            f" {', '.join(schema)}. Rename a field, or use the dataset that these came from."
        )
    for name in carry:
        if name not in schema:
            raise ValueError(f"There is no field {name!r} to carry among {', '.join(schema)}.")
    stored = rows.documents(TOKENS, MASK if MASK in schema else None)
    return None if stored is None else StoredDocuments(stored, rows, carry)


class StoredDocuments(Documents):
    """Any part of one can be read without the rest. Carried fields come from `rows`."""

    def __init__(self, stored: Reader, rows: Reader, carry: Sequence[str] = ()) -> None:
        self.stored, self._rows = stored, rows
        self.masked, self.describe = stored.masked, rows.describe
        self.trace, self.holders = rows.trace, rows.holders
        kind = (rows.schema or {})[TOKENS]
        self.width = kind.dtype.itemsize if isinstance(kind, Field) else 0
        kinds = {name: (rows.schema or {})[name] for name in carry}
        self.carry = {
            n: kind.dtype if isinstance(kind, Field) else None for n, kind in kinds.items()
        }
        if carry and len(rows):
            first = np.zeros(1, np.int64)
            self._carried(Spans(first, first, np.minimum(self.lengths(first), 1)), carry, 0, 1)

    def __len__(self) -> int:
        return len(self.stored)

    def lengths(self, rows: Ints) -> Ints:
        return self.stored.look_up(rows).lengths

    def look_up(self, rows: Ints) -> tuple[Ints, Found]:
        return (found := self.stored.look_up(rows)).lengths, found

    def first_targets(self, rows: Ints) -> Ints:
        found = self.stored.look_up(rows)
        masks = separately(found.whole(masks=True), found.lengths, 0, len(rows))
        return np.fromiter(map(first_target, masks), np.int64, len(rows))

    def find(self, spans: RowSpans, names: Sequence[str]) -> Contents:
        runs, carry = {}, [name for name in names if name not in (TOKENS, MASK)]
        if len(carry) < len(names):
            found = spans.found or self.stored.look_up(spans.document)
            places = np.arange(len(spans.row)) if spans.place is None else spans.place
            own = Spans(places, spans.start, spans.stop)
            runs = {name: found.runs(own, name == MASK) for name in names if name not in carry}

        def contents(i: int, j: int) -> Document:
            read = {name: each(i, j) for name, each in runs.items()}
            return read | self._carried(spans, carry, i, j) if carry else read

        return contents

    def tape(self) -> Tape | None:
        return self.stored.tape()

    def _carried(self, spans: Spans, names: Sequence[str], i: int, j: int) -> Document:
        spans = spans.take(np.arange(i, j))
        chunk: Any = self._rows.read(spans.document, tuple(names))
        if isinstance(chunk, dict) and all(getattr(c, "ndim", 0) == 1 for c in chunk.values()):
            return {name: chunk[name].repeat(spans.sizes) for name in names}
        wheres = [partial(self.describe, number) for number in spans.document.tolist()]
        rows = zip(values_of(chunk, j - i), self.lengths(spans.document), wheres, strict=True)
        held = [{name: carried(row, name, n, where) for name in names} for row, n, where in rows]
        return _cut_out(held, wheres, np.arange(j - i), spans, self._dtypes(names))


class ComputedDocuments(Documents):
    """Reads every row once, for its length. Reading any part of a document reads it whole."""

    def __init__(self, rows: Reader, carry: Sequence[str]) -> None:
        self._rows, self._fields = rows, (TOKENS, MASK, *carry)
        self.masked, self.describe = False, rows.describe
        self.trace, self.holders = rows.trace, rows.holders
        lengths, firsts = array("q"), array("q")
        dtypes: dict[str, set[np.dtype[Any]]] = {name: set() for name in carry}
        with Bar("Measuring", len(rows), "documents") as bar:
            for _, some in chunks(rows, fields=self._fields):
                for row in some:
                    document = self._parsed(row, len(lengths))
                    lengths.append(len(document[TOKENS]))
                    firsts.append(first_target(document[MASK]))
                    self.masked |= MASK in row
                    for name in carry if lengths[-1] else ():
                        dtypes[name].add(document[name].dtype)
                bar.add(len(some))
        self.carry = {name: common_dtype(each) if each else None for name, each in dtypes.items()}
        self._lengths = np.frombuffer(lengths, np.int64)
        self._firsts = np.frombuffer(firsts if self.masked else b"", np.int64)

    def __len__(self) -> int:
        return len(self._rows)

    def lengths(self, rows: Ints) -> Ints:
        return self._lengths[rows]

    def first_targets(self, rows: Ints) -> Ints:
        return self._firsts[rows]

    def find(self, spans: RowSpans, names: Sequence[str]) -> Contents:
        return lambda i, j: self._read(spans.take(np.arange(i, j)), names)

    def _read(self, spans: Spans, names: Sequence[str]) -> Document:
        numbers, which = np.unique(spans.document, return_inverse=True)
        rows = values_of(self._rows.read(numbers, self._fields), len(numbers))
        held = list(map(self._parsed, rows, numbers.tolist()))
        for number, document in zip(numbers, held, strict=True):
            if len(document[TOKENS]) != self._lengths[number]:
                raise DataError(
                    f"There were {self._lengths[number]:,} tokens in {self.describe(number)}, and"
                    f" now there are {len(document[TOKENS]):,}. Make its function give the same"
                    " each time."
                )
        wheres = [partial(self.describe, number) for number in numbers]
        return _cut_out(held, wheres, which, spans, self._dtypes(names))

    def _parsed(self, row: Any, number: int) -> Document:
        if not row.keys() >= {TOKENS, *self._fields[2:]}:  # The error lists all that it has.
            (row,) = values_of(self._rows.read(np.array([number])), 1)
        return document_of(row, self._fields[2:], partial(self.describe, number))


class HeldDocuments(Documents):
    """A few documents in memory."""

    masked = True

    def __init__(
        self, held: Sequence[Document], wheres: Sequence[Where], carry: Sequence[str]
    ) -> None:
        self._held, self._wheres, self.carry = held, wheres, dict.fromkeys(carry)
        self._lengths = np.array([len(each[TOKENS]) for each in held], np.int64)
        self.describe = lambda number: wheres[number]()
        self.trace = partial(_traced, wheres)

    def __len__(self) -> int:
        return len(self._held)

    def lengths(self, rows: Ints) -> Ints:
        return self._lengths[rows]

    def first_targets(self, rows: Ints) -> Ints:
        return np.array([first_target(self._held[row][MASK]) for row in rows], np.int64)

    def find(self, spans: RowSpans, names: Sequence[str]) -> Contents:
        def contents(i: int, j: int) -> Document:
            some = spans.take(np.arange(i, j))
            return _cut_out(self._held, self._wheres, some.document, some, self._dtypes(names))

        return contents


def _traced(origins: Sequence[Any], parts: Parts) -> Traced:
    """Only a stream's documents are traced, and each of those has an `Origin`."""
    cuts = zip(parts.document.tolist(), parts.start.tolist(), parts.stop.tolist(), strict=True)
    return [origins[number].spans(start, stop) for number, start, stop in cuts]


def _cut_out(
    held: Sequence[Document],
    wheres: Sequence[Where],
    which: Ints,
    spans: Spans,
    dtypes: dict[str, np.dtype[Any] | None],
) -> Document:
    """The spans, of `held[which]`, end to end."""
    cuts = list(zip(which.tolist(), spans.start.tolist(), spans.stop.tolist(), strict=True))
    places = [wheres[k] for k, _, _ in cuts]
    return {
        name: joined_values([held[k][name][a:b] for k, a, b in cuts], name, dtype, places)
        for name, dtype in dtypes.items()
    }
