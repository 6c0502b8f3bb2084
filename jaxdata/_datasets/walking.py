"""Reads rows one after another, a few megabytes at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxdata._base.arrays import Ints
from jaxdata._base.columns import values_of
from jaxdata._base.reader import Item, Names, Reader, Request
from jaxdata._base.values import Row, size_of

_BYTES_AT_ONCE, _ROWS_AT_ONCE = 2**22, 1024


def chunks(
    reader: Reader,
    positions: range | None = None,
    fields: Names = None,
    rows_at: Callable[[Ints], tuple[Ints, Ints]] = lambda rows: (rows, np.zeros_like(rows)),
) -> Iterator[tuple[Ints, list[Row]]]:
    """Row numbers and their rows. All the rows before a bad one come before its error."""

    def read(start: int, stop: int) -> tuple[Ints, list[Row]]:
        rows, epochs = rows_at(np.arange(start, stop))
        chunk = reader.prepare(Request(rows, epochs, fields))(0, len(rows), np.empty)
        return rows, values_of(chunk, len(rows))

    start, end = (0, len(reader)) if positions is None else (positions.start, positions.stop)
    count = 1
    while start < end:
        stop, failure = min(start + count, end), None
        try:
            numbers, rows = read(start, stop)
        except Exception as error:
            failure = error
        if failure is not None:
            if stop - start > 1:
                yield from (read(each, each + 1) for each in range(start, stop))
            raise failure
        size = sum(map(size_of, rows))
        start, count = stop, min(2 * count, _ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE * count // (size + 1))
        yield numbers, rows


def items(reader: Reader, epoch: int, fields: Names) -> Iterator[Item]:
    """A reader as the flow of a stream."""
    for numbers, rows in chunks(reader, None, fields, lambda r: (r, np.full_like(r, epoch))):
        for number, row in zip(numbers.tolist(), rows, strict=True):
            yield row, reader.origin(number, epoch, reader.where)
