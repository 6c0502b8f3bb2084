"""Readers that show another reader's rows in a new order, or some of its fields."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.reader import Fetch, Names, Reader, Request, Tape, altered, only
from jaxdata._base.spans import Found
from jaxdata._base.tracing import Parts, Sought, Traced
from jaxdata._order.permutation import Permutation


class View(Reader):
    """`size` rows, of which row i is row `source_rows(i)` of `source`."""

    def __init__(self, source: Reader, size: int, source_rows: Callable[[Ints], Ints]) -> None:
        self.source, self._size, self.source_rows = source, size, source_rows
        self.schema, self.stores_tokens = source.schema, source.stores_tokens
        self.masked = source.masked

    def __len__(self) -> int:
        return self._size

    def prepare(self, request: Request) -> Fetch:
        return self.source.prepare(replace(request, rows=self.source_rows(request.rows)))

    def where(self, row: int) -> str:
        return self.source.where(int(self.source_rows(np.array([row]))[0]))

    def trace(self, parts: Parts) -> Traced:
        return self.source.trace(replace(parts, document=self.source_rows(parts.document)))

    def holders(self, sought: Sought, stop: int) -> Ints:
        raise NotImplementedError  # A plain view is only ever made to read from.

    def narrowed(self, fields: tuple[str, ...]) -> Reader:
        return altered(self, source=self.source.narrowed(fields))

    def fill(self, rows: Ints) -> Ints | None:
        return self.source.fill(self.source_rows(rows))

    def documents(self, tokens: str, mask: str | None) -> Reader | None:
        inner = self.source.documents(tokens, mask)
        return None if inner is None else self._over(inner)

    def _over(self, source: Reader) -> Reader:
        return View(source, self._size, self.source_rows)

    def look_up(self, rows: Ints) -> Found:
        return self.source.look_up(self.source_rows(rows))


class Picked(View):
    def __init__(self, source: Reader, rows: Array) -> None:
        self._rows = rows
        super().__init__(source, len(rows), partial(_taken, rows))

    def holders(self, sought: Sought, stop: int) -> Ints:
        rows = self._rows[:stop]
        found = self.source.holders(sought, int(rows.max(initial=-1)) + 1)
        pieces = range(0, len(rows), 2**20)
        places = [k + np.flatnonzero(np.isin(rows[k : k + 2**20], found)) for k in pieces]
        return np.concatenate([np.arange(0), *places])


def _taken(rows: Array, places: Ints) -> Ints:
    return rows.take(places).astype(np.int64, copy=False)


class Permuted(View):
    def __init__(self, source: Reader, tag: str, seed: int) -> None:
        self._order = Permutation(len(source), tag, seed)
        super().__init__(source, len(source), self._order)

    def holders(self, sought: Sought, stop: int) -> Ints:
        return self._order(self.source.holders(sought, len(self)), inverse=True)


class Slice(View):
    """A range of rows, with these `fields` or with all.

    The other fields are never asked of the source, so they are never computed.
    """

    def __init__(self, source: Reader, rows: range, fields: Names = None) -> None:
        schema = source.schema and only(fields, dict(source.schema))
        # Slicing in a loop must not build a chain of views that outgrows the stack.
        if isinstance(source, Slice):
            fields = _both(fields, source._fields)
            outer, source = source.rows, source.source
            first, step = outer.start + rows.start * outer.step, outer.step * rows.step
            rows = range(first, first + len(rows) * step, step)
        if len(rows) < 2:
            rows = range(rows[0], rows[0] + 1) if rows else range(0)
        self.rows: range = rows
        self._fields: Names = fields
        super().__init__(source, len(rows), self._in_source)
        self.schema = schema

    def prepare(self, request: Request) -> Fetch:
        return super().prepare(replace(request, fields=_both(request.fields, self._fields)))

    def holders(self, sought: Sought, stop: int) -> Ints:
        first = self.rows[:stop]
        found = self.source.holders(sought, max(first[0], first[-1]) + 1 if first else 0)
        rows, off = divmod(found - self.rows.start, self.rows.step)
        return rows[(off == 0) & (rows >= 0) & (rows < len(self))]

    def _over(self, source: Reader) -> Reader:
        return Slice(source, self.rows)

    def _in_source(self, rows: Ints) -> Ints:
        return self.rows.start + rows * self.rows.step

    def tape(self) -> Tape | None:
        whole = self.source.tape() if self.rows.step == 1 else None
        return whole and whole.slice(self.rows.start, self.rows.start + len(self))


def peeled(reader: Reader) -> tuple[Reader, list[Callable[[Ints], Ints]]]:
    """What lies under a reader's views, and their maps of rows, outermost first."""
    views = []
    while isinstance(reader, View):
        if not (isinstance(reader, Slice) and reader.rows == range(len(reader.source))):
            views.append(reader.source_rows)
        reader = reader.source
    return reader, views


def _both(wanted: Names, kept: Names) -> Names:
    if wanted is None or kept is None:
        return kept if wanted is None else wanted
    return tuple(name for name in wanted if name in kept)
