"""`Dataset`: the public face of a reader."""

import hashlib
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, SupportsIndex, overload

import numpy as np

from jaxdata._base.arguments import field_names, flag, function, seed_value
from jaxdata._base.arrays import Array, Ints
from jaxdata._base.columns import columns_of, values_of
from jaxdata._base.reader import Reader, Tape
from jaxdata._base.values import Row
from jaxdata._datasets import saving
from jaxdata._datasets.documents import Documents
from jaxdata._datasets.indices import row_number, row_numbers
from jaxdata._datasets.joined import Joined
from jaxdata._datasets.mapped import BatchMapped, Enumerated, Mapped, Renamed, Tokenized
from jaxdata._datasets.memory import Arrays, Foreign, Rows, row_copy
from jaxdata._datasets.recipe import Recipe, call_text, function_text
from jaxdata._datasets.scans import check_fields, kept_rows
from jaxdata._datasets.sums import LengthSums
from jaxdata._datasets.tokenizing import Tokenizing
from jaxdata._datasets.views import Slice, View
from jaxdata._datasets.walking import chunks
from jaxdata._datasets.windows import Windows, window_arguments
from jaxdata._order.permutation import Permutation
from jaxdata._order.splits import split_edges

Indices = slice | Sequence[int] | Array


class Dataset:
    """An immutable sequence of rows, each a dict. Get one from `jd.load` or a `from_` method.

    Every method returns a new dataset. `ds[i]` is a row; `ds[a:b]` and `ds[indices]` are views.
    """

    def __init__(self, reader: Reader, recipe: Recipe) -> None:
        self._reader = reader
        self._recipe = recipe
        # After `with_row`: the dataset before the first such call, and the rows added since.
        self._grown: tuple[Dataset, Rows] | None = None

    @staticmethod
    def from_rows(rows: Iterable[Mapping[str, Any]]) -> "Dataset":
        """A copy of these dicts."""
        held = [row_copy(row, f"row {number:,}") for number, row in enumerate(rows)]
        reader = Rows(held, len(held))
        return Dataset(reader, Recipe("from_rows", (), "from_rows(...)", files=reader))

    @staticmethod
    def from_arrays(columns: Mapping[str, Any]) -> "Dataset":
        """Row i has item i of each array or list. A dict among them gives nested rows.

        The arrays are copied, unless they are read-only or memory-mapped.
        """
        reader = Arrays(columns)
        return Dataset(reader, Recipe("from_arrays", (), "from_arrays(...)", files=reader))

    @staticmethod
    def from_source(obj: Any, *, fields: str | Sequence[str] | None = None) -> "Dataset":
        """The items of anything with `__len__` and `__getitem__`, each read when it is needed.

        Args:
            obj: Such as a Hugging Face, Grain or torch dataset. One thread reads it at a time.
            fields: For items that aren't dicts: a name for each part of a tuple, or one name for
                the whole item.
        """
        reader = Foreign(obj, fields if isinstance(fields, str | None) else field_names(fields))
        text = f"from_source({type(obj).__name__})"
        return Dataset(reader, Recipe("from_source", (), text, files=reader))

    def __len__(self) -> int:
        return len(self._reader)

    def __repr__(self) -> str:
        fields = f" ({', '.join(map(str, self._reader.schema))})" if self._reader.schema else ""
        return f"<Dataset of {len(self):,} rows{fields}: {self._recipe}>"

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
            row = row_number(operator.index(index), len(self))
            return values_of(self._reader.read(np.array([row])), 1)[0]
        picked = row_numbers(index, len(self))
        return self._picked(picked, f"[<{len(picked):,} indices>]")

    def __iter__(self) -> Iterator[Row]:
        for _, rows in chunks(self._reader):
            yield from rows

    def read(self, indices: Indices | None = None) -> dict[str, Any]:
        """The columns of these rows, or of all: arrays of numbers, and lists of anything else.

        A ragged field is a list of arrays, and a nested one a dict of columns. A list has None for
        a row that lacks the field.
        """
        rows = row_numbers(slice(None) if indices is None else indices, len(self))
        return columns_of(self._reader.read(rows))

    @property
    def num_tokens(self) -> int:
        """The tokens in all the documents.

        Files and slices of them have it stored. Other views make one pass over the lengths.
        """
        return self._offsets.num_tokens

    def with_row(self, row: Mapping[str, Any]) -> "Dataset":
        """These rows and a copy of one more."""
        row, schema = row_copy(row, "the one given"), self._reader.schema
        if schema and row.keys() != schema.keys():
            raise ValueError(f"The row has {list(row)}, but the others have {list(schema)}.")
        base, added = self._grown or (self, Rows([], 0))
        added = added.extended(row)
        recipes = base._recipe, Recipe("from_rows", (), "from_rows(...)", files=added)
        longer = Dataset(
            Joined([base._reader, added], schema or None), Recipe("concat", (), "", recipes)
        )
        longer._grown = base, added
        return longer

    def select(self, *fields: str) -> "Dataset":
        """Only these fields. The others are never read or computed."""
        return self._with_fields(self._existing(fields), call_text("select", fields))

    def drop(self, *fields: str) -> "Dataset":
        """All but these fields, which are never read or computed."""
        names, text = self._existing(fields), call_text("drop", fields)
        if self._reader.schema is None:
            reader = Renamed(self._reader, dict.fromkeys(names))
            return self._then(reader, "drop", tuple(sorted(names)), text)
        return self._with_fields(tuple(n for n in self._reader.schema if n not in names), text)

    def rename(self, names: Mapping[str, str]) -> "Dataset":
        """The same rows, with some fields renamed: `{old: new}`."""
        if not isinstance(names, Mapping) or not all(isinstance(n, str) for n in names.values()):
            raise TypeError(f"rename takes a dict such as {{'old': 'new'}}, not {names!r:.60}.")
        self._existing(list(names))
        if len(set(names.values())) < len(names):
            raise ValueError(f"rename({names}) would give two fields one name.")
        arguments = tuple(name for pair in sorted(names.items()) for name in pair)
        return self._then(
            Renamed(self._reader, dict(names)), "rename", arguments, f".rename({names})"
        )

    def enumerate(self, field: str = "index") -> "Dataset":
        """Adds each row's number in this dataset, which stays with it through later steps."""
        reader = Enumerated(self._reader, *field_names([field]))
        return self._then(reader, "enumerate", (field,), call_text("enumerate", [field]))

    def map(self, fn: Callable[[Any], Any], *, batched: bool = False) -> "Dataset":
        """Replaces each row with `fn(row)`, whenever the row is read and in any thread.

        With `batched`, `fn` takes and gives the columns of some rows, as `read` has them. Which
        rows come together varies, so a row's result must not depend on the others.
        """
        kind = BatchMapped if flag("batched", batched) else Mapped
        return self._then(
            kind(self._reader, function("map", fn)), "map", (), function_text("map", fn)
        )

    def random_map(self, fn: Callable[[Any, np.random.Generator], Any], seed: int) -> "Dataset":
        """Replaces each row with `fn(row, rng)`.

        The seed, the row's number in this dataset and its epoch fix the generator. Outside a
        loader, the epoch is 0.
        """
        seed = seed_value(seed)
        reader = Mapped(self._reader, function("random_map", fn), seed)
        return self._then(reader, "random_map", (seed,), function_text("random_map", fn, seed))

    def filter(self, fn: Callable[[Row], Any]) -> "Dataset":
        """The rows for which `fn(row)` is true. This reads every row now, once."""
        self._check_fixed("filter")
        return self._picked(
            kept_rows(self._reader, function("filter", fn)), function_text("filter", fn)
        )

    def tokenize(self, tokenizer: Any, *, field: str = "text", eos: Any = ...) -> "Dataset":
        """Makes each row a document, whenever it is read: `tokens` comes, and only numbers stay.

        Args:
            tokenizer: "bytes", the path of a tokenizer.json, a SentencePiece model or an RWKV
                vocabulary, a Hugging Face name, a tiktoken or transformers object, or a function
                from a string to ids.
            field: The field that has the text.
            eos: The id that ends each document, or None. The default is the tokenizer's own.
        """
        step = Tokenizing(tokenizer, field, eos)
        return Dataset(Tokenized(self._reader, step), step.recipe(self._recipe))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the rows as Arrow, which `jd.load(path)` maps.

        `path` is a folder, or a file that ends in `.arrow`. The file appears only once it is
        complete, and replaces one that an earlier `save` wrote there.
        """
        saving.save(self._reader, path)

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
        arguments, text = window_arguments(seq_len, boundaries, tail)
        reader = Windows(self._documents, self._offsets, *arguments)
        problem = None
        if not len(reader):
            problem = (
                f"{self._recipe} has {self.num_tokens:,} tokens, but one window of {seq_len:,}"
                f" needs {seq_len + 1 if tail == 'drop' else 2:,}. Use more data"
                + (", a shorter seq_len, or tail='pad'." if tail == "drop" else ".")
            )
        return Dataset(reader, Recipe("windows", arguments, text, (self._recipe,), problem=problem))

    @cached_property
    def _documents(self) -> Reader:
        schema = self._reader.schema
        if schema is not None and "tokens" not in schema:
            raise TypeError(
                "windows and num_tokens need documents, which have `tokens`, but these rows have"
                f" {', '.join(schema)}. Rename a field, or use the dataset that these came from."
            )
        self._check_fixed("windows or num_tokens")
        stored = None
        if schema is not None:
            stored = self._reader.documents(
                "tokens", "loss_mask" if "loss_mask" in schema else None
            )
        return Documents(self._reader) if stored is None else stored

    @cached_property
    def _offsets(self) -> Tape | LengthSums:
        return self._documents.tape() or LengthSums(self._documents)

    def _check_fixed(self, step: str) -> None:
        if self._recipe.has("random_map"):
            raise ValueError(
                f"{step} can't follow random_map, whose rows differ from epoch to epoch. Put"
                " random_map last."
            )

    def _permuted(self, tag: str, seed: int) -> Reader:
        return View(self._reader, len(self), Permutation(len(self), tag, seed))

    def _picked(self, rows: Ints, text: str) -> "Dataset":
        digest = hashlib.sha256(rows.astype("<i8", copy=False).data).hexdigest()
        return self._then(View(self._reader, len(rows), rows.take), "indices", (digest,), text)

    def _existing(self, fields: Sequence[str]) -> tuple[str, ...]:
        names = field_names(fields)
        if self._reader.schema is not None or not self._recipe.runs_code:
            check_fields(self._reader, names)
        return names

    def _with_fields(self, fields: tuple[str, ...], text: str) -> "Dataset":
        if not fields:
            known = ", ".join(self._reader.schema or ["them"])
            raise ValueError(f"{text[1:]} leaves no fields. Keep at least one of {known}.")
        reader = Slice(self._reader, range(len(self)), fields)
        return self._then(reader, "select", tuple(sorted(fields)), text)

    def _then(self, reader: Reader, name: str, arguments: tuple[Any, ...], text: str) -> "Dataset":
        return Dataset(reader, Recipe(name, arguments, text, (self._recipe,)))
