"""Finds the lines of a text, and reads plain text as a row a line."""

from collections.abc import Iterator

import numpy as np

from jaxdata._base.values import Row
from jaxdata._formats.text.records import LARGEST_RECORD, TOO_LARGE, Block, Parse, decoded
from jaxdata._storage.text import Text

SPACE = b" \t\r\n"


def lines(text: Text) -> Iterator[Block]:
    newline, offset, skip = text.newline, text.start, text.start
    pending: list[bytes | memoryview] = []
    size = 0
    for chunk in text.chunks():
        chunk, skip = chunk[skip:], 0
        ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == newline[0]) + 1
        if size + (ends[0] - 1 if len(ends) else len(chunk)) > LARGEST_RECORD:
            raise text.error(offset, TOO_LARGE)
        if len(ends):
            data = b"".join([*pending, memoryview(chunk)[: ends[-1]]])
            yield Block(offset, data, np.append(0, size + ends[:-1]))
            offset, pending, size, chunk = offset + len(data), [], 0, chunk[ends[-1] :]
        pending.append(chunk)
        size += len(chunk)
    if size:
        yield Block(offset, b"".join(pending), np.zeros(1, np.int64))


def filled_lines(text: Text) -> Iterator[Block]:
    """The lines that have more than white space."""
    for block in lines(text):
        data, starts = block.data, block.starts
        stops = np.append(starts[1:], len(data))
        filled = np.frombuffer(data, np.uint8)[starts] > ord(" ")
        doubtful = np.flatnonzero(~filled)
        extents = zip(starts[doubtful].tolist(), stops[doubtful].tolist(), strict=True)
        filled[doubtful] = [bool(data[a:b].strip(SPACE)) for a, b in extents]
        yield Block(block.offset, data, starts[filled])


def plain_text(text: Text) -> tuple[Iterator[Block], Parse]:
    return lines(text), _line


def _line(record: bytes) -> Row:
    return {"text": decoded(record).removesuffix("\n").removesuffix("\r")}
