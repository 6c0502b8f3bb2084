"""Readers end to end."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxdata._base.arrays import Ints, edges_of, groups, locate
from jaxdata._base.reader import Allocate, Columns, Fetch, Field, Reader, Request
from jaxdata._base.spans import Spans
from jaxdata._base.tokens import Runs, common_dtype, interleaved, separately


class Joined(Reader):
    def __init__(self, readers: Sequence[Reader]) -> None:
        shapes = [{name: field.shape for name, field in each.schema.items()} for each in readers]
        for number, found in enumerate(shapes):
            if found != shapes[0]:
                raise ValueError(
                    "concat needs the same fields, of the same shapes, in every dataset, but"
                    f" dataset 0 has {shapes[0]} and dataset {number} has {found}. Use select and"
                    " one seq_len to make them agree."
                )
        self.schema = {
            name: Field(common_dtype(each.schema[name].dtype for each in readers), shape)
            for name, shape in shapes[0].items()
        }
        self._parts: list[Reader] = [
            part for each in readers for part in (each._parts if type(each) is Joined else [each])
        ]
        self._edges = edges_of([len(part) for part in self._parts])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def prepare(self, request: Request) -> Fetch:
        if "tokens" in self.schema:
            lengths = self.lengths(request.rows)
            runs = self.tokens(Spans(request.rows, np.zeros_like(lengths), lengths))
            return lambda i, j, allocate: {"tokens": separately(runs, lengths, i, j)}
        which, rows = locate(self._edges, request.rows)
        parts = [
            (
                these,
                self._parts[part].prepare(
                    Request(rows[these], request.epochs[these], request.fields)
                ),
            )
            for part, these in groups(which)
        ]

        def fetch(i: int, j: int, allocate: Allocate) -> Columns:
            fields = {name: self.schema[name] for name in request.fields}
            out = {name: allocate((j - i, *(f.shape or ())), f.dtype) for name, f in fields.items()}
            for these, fetch_part in parts:
                low, high = these.searchsorted((i, j)).tolist()
                if low < high:
                    for name, column in fetch_part(low, high, np.empty).items():
                        out[name][these[low:high] - i] = column
            return dict(out)

        return fetch

    def where(self, row: int) -> str:
        (part,), (within,) = locate(self._edges, np.array([row]))
        return self._parts[int(part)].where(int(within))

    def lengths(self, rows: Ints) -> Ints:
        lengths = np.empty_like(rows)
        which, within = locate(self._edges, rows)
        for part, these in groups(which):
            lengths[these] = self._parts[part].lengths(within[these])
        return lengths

    def tokens(self, spans: Spans) -> Runs:
        which, documents = locate(self._edges, spans.document)
        within = replace(spans, document=documents)
        return interleaved(
            which,
            spans.sizes,
            self.schema["tokens"].dtype,
            lambda part, these: self._parts[part].tokens(within.take(these)),
            lambda i: self.where(spans.document[i]),
        )
