"""Readers that make each row from the row of the same number in other readers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxdata._base.columns import Chunk, values_of
from jaxdata._base.errors import DataError
from jaxdata._base.reader import Allocate, Fetch, Field, Reader, Request, RowForRow, only
from jaxdata._base.values import Row
from jaxdata._datasets.functions import Function, mapped_columns, mapped_row
from jaxdata._datasets.tokenizing import Tokenizing
from jaxdata._order.hashing import row_keys


class Mapped(RowForRow):
    """With a `seed`, the function is given a generator too."""

    def __init__(self, source: Reader, function: Function, seed: int | None = None) -> None:
        super().__init__(source)
        self._function, self._seed = function, seed

    def prepare(self, request: Request) -> Fetch:
        fetch_source = self._source.prepare(replace(request, fields=None))
        step, keys = "map", None
        if self._seed is not None:
            step, keys = (
                "random_map",
                row_keys("random_map", self._seed, request.epochs, request.rows),
            )

        def fetch(i: int, j: int, allocate: Allocate) -> list[Row]:
            rows = []
            for k, row in enumerate(values_of(fetch_source(i, j, np.empty), j - i), i):
                rng = () if keys is None else (np.random.Generator(np.random.PCG64(int(keys[k]))),)
                where = partial(self.describe, request.rows[k])
                rows.append(
                    only(request.fields, mapped_row(step, self._function, (row, *rng), where))
                )
            return rows

        return fetch


class BatchMapped(RowForRow):
    def __init__(self, source: Reader, function: Function) -> None:
        super().__init__(source)
        self._function = function

    def prepare(self, request: Request) -> Fetch:
        fetch_source = self._source.prepare(replace(request, fields=None))

        def fetch(i: int, j: int, allocate: Allocate) -> Chunk:
            if i == j:
                return []
            columns = mapped_columns(
                self._function,
                j - i,
                lambda a, b: fetch_source(i + a, i + b, np.empty),
                lambda k: self.describe(request.rows[i + k]),
            )
            return only(request.fields, columns)

        return fetch


class Tokenized(RowForRow):
    def __init__(self, source: Reader, step: Tokenizing) -> None:
        super().__init__(source)
        self._step = step
        if source.schema is not None and step.field not in source.schema:
            raise ValueError(
                f"There is no field {step.field!r} to tokenize. The rows have"
                f" {', '.join(source.schema)}. Name the one that has the text with field=."
            )

    def prepare(self, request: Request) -> Fetch:
        wanted = request.fields
        inner = None if wanted is None else (self._step.field, *wanted)
        fetch_source = self._source.prepare(replace(request, fields=inner))

        def fetch(i: int, j: int, allocate: Allocate) -> list[Row]:
            rows = values_of(fetch_source(i, j, np.empty), j - i)
            wheres = [partial(self.describe, row) for row in request.rows[i:j].tolist()]
            return [only(wanted, row) for row in self._step(rows, wheres)]

        return fetch


class Renamed(RowForRow):
    """Fields under new names. One whose new name is None is left out."""

    def __init__(self, source: Reader, names: Mapping[str, str | None]) -> None:
        super().__init__(source)
        self._names = names
        if source.schema is not None:
            self.schema = self._renamed(source.schema, None)

    def prepare(self, request: Request) -> Fetch:
        wanted = request.fields
        if wanted is not None:
            olds = [old for old, new in self._names.items() if new in wanted]
            wanted = (*olds, *(name for name in wanted if name not in self._names))
        fetch_source = self._source.prepare(replace(request, fields=wanted))

        def fetch(i: int, j: int, allocate: Allocate) -> Chunk:
            chunk = fetch_source(i, j, allocate)
            if isinstance(chunk, dict):
                return self._renamed(chunk, request.rows[i] if i < j else None)
            return list(map(self._renamed, chunk, request.rows[i:j].tolist()))

        return fetch

    def documents(self, tokens: str, mask: str | None) -> Reader | None:
        old = {new: old for old, new in self._names.items()}
        return self._source.documents(old.get(tokens, tokens), mask and old.get(mask, mask))

    def _renamed(self, fields: Mapping[str, Any], row: int | None) -> dict[str, Any]:
        out = {}
        for old, value in fields.items():
            if (new := self._names.get(old, old)) in out:
                problem = f"rename would give two fields the name {new!r}"
                if row is None:
                    raise ValueError(f"{problem}. Drop or rename the other.")
                raise DataError(f"{problem} in {self.describe(row)}. Drop or rename the other.")
            if new is not None:
                out[new] = value
        return out


class Enumerated(RowForRow):
    def __init__(self, source: Reader, field: str) -> None:
        super().__init__(source)
        self._field = field
        if source.schema is not None:
            if field in source.schema:
                raise ValueError(f"The rows already have {field!r}. Give enumerate another field.")
            self.schema = {**source.schema, field: Field(np.dtype(np.int64), ())}

    def prepare(self, request: Request) -> Fetch:
        name, wanted = self._field, request.fields
        if wanted is not None and name not in wanted:
            return self._source.prepare(request)
        if wanted == (name,):
            return lambda i, j, allocate: {name: request.rows[i:j].copy()}
        fetch_source = self._source.prepare(request)

        def fetch(i: int, j: int, allocate: Allocate) -> Chunk:
            chunk, rows = fetch_source(i, j, allocate), request.rows[i:j]
            for k, fields in enumerate([chunk] if isinstance(chunk, dict) else chunk):
                if name in fields:
                    raise DataError(
                        f"{name!r} is already in {self.describe(rows[k])}. Give enumerate another"
                        " field."
                    )
                fields[name] = rows.copy() if fields is chunk else rows[k]
            return chunk

        return fetch

    def documents(self, tokens: str, mask: str | None) -> Reader | None:
        return None if self._field in (tokens, mask) else self._source.documents(tokens, mask)


class Zipped(RowForRow):
    def __init__(self, parts: Mapping[str, Reader]) -> None:
        super().__init__(next(iter(parts.values())))
        self._parts = parts
        self.schema = {name: part.schema for name, part in parts.items()}

    def prepare(self, request: Request) -> Fetch:
        whole = replace(request, fields=None)
        fetches = {name: self._parts[name].prepare(whole) for name in request.names(self._parts)}
        return lambda i, j, allocate: {name: each(i, j, allocate) for name, each in fetches.items()}

    def where(self, row: int) -> str:
        return ", and ".join(dict.fromkeys(part.where(row) for part in self._parts.values()))
