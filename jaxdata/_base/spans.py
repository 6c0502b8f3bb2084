"""Spans: the parts of documents that make up training rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from jaxdata._base.arrays import Ints
from jaxdata._base.tokens import Runs


@dataclass(frozen=True)
class Spans:
    """Tokens `start` up to `stop` of each `document`, as parallel arrays."""

    document: Ints
    start: Ints
    stop: Ints

    @property
    def sizes(self) -> Ints:
        return self.stop - self.start

    def take(self, which: Ints | NDArray[np.bool_]) -> Self:
        if which.dtype == bool:
            if which.all():
                return self
            which = np.flatnonzero(which)
        arrays = {name: v for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **{name: values.take(which) for name, values in arrays.items()})


@dataclass(frozen=True)
class Found:
    """Documents that have been looked up, which is most of the cost of finding their tokens.

    `runs(spans, masks)` finds tokens, or their masks. Its spans number the documents among these.
    """

    lengths: Ints
    runs: Callable[[Spans, bool], Runs]

    def whole(self, masks: bool) -> Runs:
        places = np.arange(len(self.lengths))
        return self.runs(Spans(places, np.zeros_like(places), self.lengths), masks)


@dataclass(frozen=True)
class RowSpans(Spans):
    """Non-empty spans in reading order, each placed at a `column` of a `row`.

    `length` is that of the span's whole document. If that is `found`, `place` is its number there.
    """

    length: Ints
    row: Ints
    column: Ints
    found: Found | None = None
    place: Ints | None = None

    @classmethod
    def overlaps(
        cls,
        row: Ints,
        document: Ints,
        column: Ints,
        length: Ints,
        widths: Ints,
        found: Found | None = None,
    ) -> Self:
        """The parts of documents that show in rows of these `widths`.

        Each document begins at `column` of its row, which is negative if it began earlier.
        """
        start = np.maximum(-column, 0)
        stop = np.minimum(widths.take(row) - column, length)
        place = None if found is None else np.arange(len(row))
        spans = cls(document, start, stop, length, row, column + start, found, place)
        return spans.take(start < stop)

    def within(self, width: int) -> Self:
        """The parts of these spans that lie in the first `width` columns."""
        stop = np.minimum(self.stop, self.start + (width - self.column))
        return replace(self, stop=stop, place=None, found=None).take(self.column < width)
