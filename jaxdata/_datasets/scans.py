"""Passes over a dataset that a method makes when it is called."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxdata._base.arguments import nearest
from jaxdata._base.arrays import Ints
from jaxdata._base.progress import Bar
from jaxdata._base.reader import Reader
from jaxdata._datasets.functions import Function, is_kept
from jaxdata._datasets.walking import chunks

# Some 100 MB of rows, or some 50,000.
_CHUNKS_SEARCHED = 48


def kept_rows(reader: Reader, function: Function) -> Ints:
    kept = array("q")
    with Bar("Filtering", len(reader), "rows") as bar:
        for numbers, rows in chunks(reader):
            for number, row in zip(numbers.tolist(), rows, strict=True):
                if is_kept(function, row, partial(reader.describe, number)):
                    kept.append(number)
                bar.add(1)
    return np.frombuffer(kept, np.int64)


def check_fields(reader: Reader, names: Sequence[str]) -> None:
    """Refuses a field that no row has. Without a schema, it gives up on a large dataset."""
    known: dict[Any, Any] = dict(reader.schema or {})
    if reader.schema is None:
        for searched, (_, rows) in enumerate(chunks(reader), 1):
            known |= {name: None for row in rows for name in row}
            if searched == _CHUNKS_SEARCHED or known.keys() >= set(names):
                return
    for name in names:
        if name not in known and (known or len(reader)):
            raise ValueError(
                f"There is no field {name!r}. The rows have {', '.join(map(str, known)):.400}."
                f"{nearest(name, known)}"
            )
