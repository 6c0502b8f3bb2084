"""Spans: the parts of documents that make up training rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from jaxdata._base.arrays import Ints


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
        return type(self)(**{name: values[which] for name, values in vars(self).items()})


@dataclass(frozen=True)
class RowSpans(Spans):
    """Non-empty spans in reading order, each placed at a `column` of a `row`.

    `length` is that of the span's whole document.
    """

    length: Ints
    row: Ints
    column: Ints

    @classmethod
    def overlaps(cls, row: Ints, document: Ints, column: Ints, length: Ints, widths: Ints) -> Self:
        """The parts of documents that show in rows of these `widths`.

        Each document begins at `column` of its row, which is negative if it began earlier.
        """
        start = np.maximum(-column, 0)
        stop = np.minimum(widths[row] - column, length)
        return cls(document, start, stop, length, row, column + start).take(start < stop)

    def within(self, width: int) -> Self:
        """The parts of these spans that lie in the first `width` columns."""
        stop = np.minimum(self.stop, self.start + (width - self.column))
        return replace(self, stop=stop).take(self.column < width)
