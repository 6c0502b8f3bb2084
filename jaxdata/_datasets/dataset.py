"""`Dataset`: the public face of a reader."""

import hashlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, SupportsIndex, overload

import numpy as np

from jaxdata._base.arguments import choice, flag, integer, seed_value
from jaxdata._base.arrays import Array, Ints
from jaxdata._base.reader import Reader, Tape
from jaxdata._datasets.indices import row_number, row_numbers
from jaxdata._datasets.joined import Joined
from jaxdata._datasets.recipe import Recipe
from jaxdata._datasets.sums import LengthSums
from jaxdata._datasets.views import Slice, View
from jaxdata._datasets.windows import Windows
from jaxdata._order.permutation import Permutation
from jaxdata._order.splits import split_edges

Row = dict[str, Any]
Indices = slice | Sequence[int] | Array

_ITERATION_BYTES, _ITERATION_ROWS = 2**22, 1024


class Dataset:
    """An immutable sequence of rows, each a dict. Get one from `jd.load`.

    Every method returns a new dataset and reads no tokens. `ds[i]` is a row; `ds[a:b]` and
    `ds[indices]` are views.
    """

    def __init__(self, reader: Reader, recipe: Recipe) -> None:
        self._reader = reader
        self._recipe = recipe

    def __len__(self) -> int:
        return len(self._reader)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} rows ({', '.join(self._reader.schema)}): {self._recipe}>"

    @overload
    def __getitem__(self, index: Indices) -> "Dataset": ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: SupportsIndex) -> Row: ...
    def __getitem__(self, index: Any) -> "Dataset | Row":
        if isinstance(index, slice):
            rows = range(len(self))[index]
            text = f"[{rows.start}:{rows.stop}{f':{rows.step}' * (rows.step != 1)}]"
            arguments = rows.start, len(rows), rows.step
            return self._then(Slice(self._reader, rows), "slice", arguments, text)
        if isinstance(index, tuple | bool):
            raise TypeError(f"ds[{index!r}] is unclear. Use ds[i] for a row, ds[[i, j]] for two.")
        if isinstance(index, SupportsIndex) and np.ndim(index) == 0:  # type: ignore[arg-type]
            return self._rows(np.array([row_number(operator.index(index), len(self))]))[0]
        picked = row_numbers(index, len(self))
        digest = hashlib.sha256(picked.astype("<i8", copy=False).data).hexdigest()
        view = View(self._reader, len(picked), picked.take)
        return self._then(view, "indices", (digest,), f"[<{len(picked):,} indices>]")

    def __iter__(self) -> Iterator[Row]:
        start, count = 0, 1
        while start < len(self):
            rows = self._rows(np.arange(start, min(start + count, len(self))))
            size = sum(value.nbytes for row in rows for value in row.values())
            start += count
            count = min(2 * count, _ITERATION_ROWS, 1 + _ITERATION_BYTES * count // (size + 1))
            yield from rows

    def read(self, indices: Indices | None = None) -> dict[str, Any]:
        """The columns of these rows, or of all: arrays, and lists of arrays for ragged fields."""
        return self._reader.read(
            row_numbers(slice(None) if indices is None else indices, len(self))
        )

    @property
    def num_tokens(self) -> int:
        """The tokens in all the documents.

        Files and slices of them have it stored. Other views make one pass over the lengths.
        """
        return self._offsets.num_tokens

    def select(self, *fields: str) -> "Dataset":
        """Only these fields. The others are never read or computed."""
        self._check_fields(fields)
        return self._with_fields(list(dict.fromkeys(fields)), _call("select", fields))

    def drop(self, *fields: str) -> "Dataset":
        """All but these fields, which are never read or computed."""
        self._check_fields(fields)
        kept = [name for name in self._reader.schema if name not in fields]
        return self._with_fields(kept, _call("drop", fields))

    def shuffle(self, seed: int) -> "Dataset":
        """The rows in one fixed random order, at no cost in time or memory.

        For a new order in each epoch, use `Loader(..., shuffle=True)`.
        """
        seed = seed_value(seed)
        return self._then(self._permuted("shuffle", seed), "shuffle", (seed,), f".shuffle({seed})")

    def split(
        self, shares: float | Sequence[float], *, seed: int | None = None
    ) -> tuple["Dataset", ...]:
        """Parts that hold every row once.

        Args:
            shares: The share of the first of two parts, as in `0.9`, or a weight for each part,
                as in `[969, 30, 1]`.
            seed: Deals the rows out at random. Without it, each part is a run of consecutive rows.
        """
        seed = None if seed is None else seed_value(seed)
        source = self._reader if seed is None else self._permuted("split", seed)
        text = f".split({shares}{'' if seed is None else f', seed={seed}'})"
        return tuple(
            self._then(Slice(source, range(a, b)), "split", (a, b - a, seed), f"{text}[{part}]")
            for part, (a, b) in enumerate(pairwise(split_edges(len(self), shares)))
        )

    def windows(
        self, seq_len: int, *, boundaries: bool = True, tail: Literal["drop", "pad"] = "drop"
    ) -> "Dataset":
        """Training rows of `seq_len` tokens, cut from the documents laid end to end.

        A row has `inputs`, `targets`, `segment_ids`, `positions` and `loss_mask`.

        Args:
            seq_len: The length of each field.
            boundaries: With False, a row is one segment and every target counts, as in Megatron
                and nanoGPT.
            tail: Whether tokens that don't fill a last row are dropped, or padded with zeros.
        """
        seq_len = integer("seq_len", seq_len, least=1, most=2**31 - 1)
        arguments = seq_len, flag("boundaries", boundaries), choice("tail", tail, "drop", "pad")
        reader = Windows(self._reader, self._offsets, *arguments)
        options = ", boundaries=False" * (not boundaries) + ", tail='pad'" * (tail == "pad")
        problem = None
        if not len(reader):
            problem = (
                f"{self._recipe} has {self.num_tokens:,} tokens, but one window of {seq_len:,}"
                f" needs {seq_len + 1 if tail == 'drop' else 2:,}. Use more data"
                + (", a shorter seq_len, or tail='pad'." if tail == "drop" else ".")
            )
        text = f".windows({seq_len}{options})"
        return Dataset(reader, Recipe("windows", arguments, text, (self._recipe,), problem=problem))

    @cached_property
    def _offsets(self) -> Tape | LengthSums:
        if "tokens" not in self._reader.schema:
            raise TypeError(
                "windows and num_tokens need documents, which have `tokens`, but these rows have"
                f" {', '.join(self._reader.schema)}. Use them on the dataset that these came from."
            )
        return self._reader.tape() or LengthSums(self._reader)

    def _rows(self, rows: Ints) -> list[Row]:
        columns = self._reader.read(rows)
        # Copies, so that keeping one row doesn't keep all that were read with it.
        return [
            {name: column[i].copy() for name, column in columns.items()} for i in range(len(rows))
        ]

    def _permuted(self, tag: str, seed: int) -> Reader:
        return View(self._reader, len(self), Permutation(len(self), tag, seed))

    def _check_fields(self, fields: Sequence[str]) -> None:
        for name in fields:
            if not isinstance(name, str):
                raise TypeError(f"Give each field as its own string argument, not as {name!r}.")
            if name not in self._reader.schema:
                known = ", ".join(self._reader.schema)
                raise ValueError(f"There is no field {name!r}. The rows have {known}.")

    def _with_fields(self, fields: list[str], text: str) -> "Dataset":
        if not fields:
            known = ", ".join(self._reader.schema)
            raise ValueError(f"{text[1:]} leaves no fields. Keep at least one of {known}.")
        reader = Slice(self._reader, range(len(self)), fields)
        return self._then(reader, "select", tuple(sorted(fields)), text)

    def _then(self, reader: Reader, name: str, arguments: tuple[Any, ...], text: str) -> "Dataset":
        return Dataset(reader, Recipe(name, arguments, text, (self._recipe,)))


def _call(method: str, fields: Sequence[str]) -> str:
    return f".{method}({', '.join(map(repr, fields))})"


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of each dataset in turn. They must have the same fields, of the same shapes."""
    parts = [] if isinstance(datasets, Dataset) else list(datasets)
    if isinstance(datasets, Dataset) or not all(isinstance(part, Dataset) for part in parts):
        raise TypeError("concat takes a list of datasets, as in jd.concat([a, b]).")
    if not parts:
        raise ValueError("concat needs at least one dataset, but the list is empty.")
    reader = Joined([part._reader for part in parts])
    return Dataset(reader, Recipe("concat", (), "", tuple(part._recipe for part in parts)))
