"""Readers end to end."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from jaxdata._base.arrays import Array, Ints, edges_of, groups, locate
from jaxdata._base.reader import Columns, Field, Reader, Request
from jaxdata._base.spans import Spans
from jaxdata._base.tokens import common_dtype, interleave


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

    def read(self, request: Request) -> Columns:
        if "tokens" in self.schema:
            lengths = self.lengths(request.rows)
            tokens = self.tokens(Spans(request.rows, np.zeros_like(lengths), lengths))
            return {"tokens": [tokens[a:b] for a, b in pairwise(edges_of(lengths).tolist())]}
        columns = {}
        for name in request.fields:
            field = self.schema[name]
            columns[name] = request.allocate((len(request.rows), *(field.shape or ())), field.dtype)
        which, rows = locate(self._edges, request.rows)
        for part, these in groups(which):
            asked = Request(rows[these], request.epochs[these], request.fields)
            for name, column in self._parts[part].read(asked).items():
                columns[name][these] = column
        return dict(columns)

    def where(self, row: int) -> str:
        (part,), (within,) = locate(self._edges, np.array([row]))
        return self._parts[int(part)].where(int(within))

    def lengths(self, rows: Ints) -> Ints:
        lengths = np.empty_like(rows)
        which, within = locate(self._edges, rows)
        for part, these in groups(which):
            lengths[these] = self._parts[part].lengths(within[these])
        return lengths

    def tokens(self, spans: Spans) -> Array:
        which, documents = locate(self._edges, spans.document)
        within = replace(spans, document=documents)
        return interleave(
            which,
            spans.sizes,
            self.schema["tokens"].dtype,
            lambda part, these: self._parts[part].tokens(within.take(these)),
            lambda i: self.where(spans.document[i]),
        )
