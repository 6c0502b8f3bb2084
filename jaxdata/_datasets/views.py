"""Readers that show another reader's rows in a new order, or some of its fields."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.reader import Fetch, Names, Reader, Request, Tape, only
from jaxdata._base.spans import Spans
from jaxdata._base.tokens import Runs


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

    def documents(self, tokens: str, mask: str | None) -> Reader | None:
        inner = self.source.documents(tokens, mask)
        return None if inner is None else self._over(inner)

    def _over(self, source: Reader) -> Reader:
        return View(source, self._size, self.source_rows)

    def masks(self, spans: Spans) -> Runs:
        return self.source.masks(replace(spans, document=self.source_rows(spans.document)))

    def lengths(self, rows: Ints) -> Ints:
        return self.source.lengths(self.source_rows(rows))

    def tokens(self, spans: Spans) -> Runs:
        return self.source.tokens(replace(spans, document=self.source_rows(spans.document)))


def picked(source: Reader, rows: Array) -> View:
    return View(source, len(rows), partial(_taken, rows))


def _taken(rows: Array, places: Ints) -> Ints:
    return rows.take(places).astype(np.int64, copy=False)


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
