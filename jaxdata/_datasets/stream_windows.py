"""`windows` over a stream: the dataset's own code, on a few documents at a time."""

from collections.abc import Iterator

import numpy as np

from jaxdata._base.arrays import Array, edges_of, locate
from jaxdata._base.columns import values_of
from jaxdata._base.reader import Flow, Item, Names
from jaxdata._datasets.documents import HeldDocuments, document_parts
from jaxdata._datasets.functions import Where
from jaxdata._datasets.sums import LengthSums
from jaxdata._datasets.windows import Windows

_TOKENS_AT_ONCE = 2**17


def windowed(
    flow: Flow, seq_len: int, boundaries: bool, tail: str, epoch: int, fields: Names
) -> Iterator[Item]:
    held: list[tuple[Array, Array]] = []
    wheres: list[Where] = []

    def cut(tail: str) -> Iterator[Item]:
        """Gives the rows that are ready, and keeps the tokens from the last target on."""
        if not held:
            return
        documents = HeldDocuments(held)
        windows = Windows(documents, LengthSums(documents), seq_len, boundaries, tail)
        starts = np.arange(len(windows) + 1) * seq_len
        owners, within = locate(edges_of([len(tokens) for tokens, _ in held]), starts)
        step = 1 + _TOKENS_AT_ONCE // seq_len
        for first in range(0, len(windows), step):
            rows = np.arange(first, min(first + step, len(windows)))
            values = values_of(windows.read(rows, fields), len(rows))
            yield from zip(values, [wheres[k] for k in owners[rows]], strict=True)
        del held[: owners[-1]], wheres[: owners[-1]]
        if held:
            held[0] = held[0][0][within[-1] :], held[0][1][within[-1] :]

    count, wanted, source = 0, seq_len, flow(epoch, None)
    while True:
        try:
            if (item := next(source, None)) is None:
                break
            parts = document_parts(*item)
        except Exception:
            yield from cut("drop")  # All the rows before a bad one come before its error.
            raise
        if len(parts[0]):
            held.append(parts)
            wheres.append(item[1])
        if (count := count + len(parts[0])) > wanted:
            yield from cut("drop")
            count = sum(len(tokens) for tokens, _ in held)
            wanted = max(seq_len, min(2 * wanted, _TOKENS_AT_ONCE))
    yield from cut(tail)
