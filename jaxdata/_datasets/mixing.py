"""`mix`: checks a recipe, and builds its dataset."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import numpy as np

from jaxdata._base.arguments import integer, nearest, seed_value, weight
from jaxdata._base.columns import values_of
from jaxdata._base.errors import DataError
from jaxdata._base.reader import Field, Kind, Reader, Schema
from jaxdata._base.schemas import check_alike, joint_schema
from jaxdata._base.values import Row, numbers
from jaxdata._datasets.dataset import Dataset
from jaxdata._datasets.mixed import SOURCE, SOURCE_MEND, Mixed
from jaxdata._datasets.parsing import TOKENS
from jaxdata._datasets.recipe import Recipe
from jaxdata._order.blocks import Blocks, shuffle_value
from jaxdata._order.mixture import Mixture, Shares
from jaxdata._order.passes import MOST_FINITE

_ROWS_COMPARED = 8


def mix(
    sources: Mapping[str, Dataset],
    weights: Mapping[str, float],
    *,
    seed: int,
    after_rows: Mapping[int, Mapping[str, float]] | None = None,
    shuffle: bool | Blocks = True,
    length: int | None = None,
) -> Dataset:
    """Rows from several datasets in exact shares. Each is used up before it repeats a row.

    Rows gain `source`, the number of their source among the keys of `sources`.

    Args:
        sources: Datasets with the same fields, by name.
        weights: Shares of rows, by name. A name that is left out has none.
        seed: Decides the order of each lap through each source.
        after_rows: Other weights from some rows on. `jd.rows_before` gives the row of a step.
        shuffle: With False, each lap takes a source's rows in turn. With `jd.Blocks`, whole
            blocks are dealt out.
        length: The rows in the mixture. Without it there is no end.
    """
    if not isinstance(sources, Mapping) or not all(
        isinstance(name, str) and isinstance(each, Dataset) for name, each in sources.items()
    ):
        raise TypeError(
            "mix takes datasets by name, as in jd.mix({'web': a, 'code': b}, {'web': 7, 'code': 3},"
            " seed=0). A stream can't be mixed: open its files with jd.load."
        )
    if not isinstance(after_rows, Mapping | None):
        raise TypeError(f"after_rows is a dict such as {{1000: weights}}, not {after_rows!r:.60}.")
    names = {name: number for number, name in enumerate(sources)}
    given = {0: _shares("weights", weights, names)}
    for row, each in (after_rows or {}).items():
        given[integer("A row of after_rows", row)] = _shares(f"after_rows[{row}]", each, names)
    stages: dict[int, Shares] = {}
    for row in sorted(given):
        if not stages or given[row] != next(reversed(stages.values())):
            stages[row] = given[row]
    for name, source in sources.items():
        if not source:
            problem = source._recipe.first_problem() or "Give it data, or leave it out."
            raise DataError(f"The source {name!r} has no rows. {problem}")
    readers = {f"the source {name!r}": source._reader for name, source in sources.items()}
    schema = joint_schema("mix", {name: reader.schema for name, reader in readers.items()})
    seen = {name: _seen(reader) for name, reader in readers.items()}
    check_alike("mix", seen)
    if SOURCE in next(iter(seen.values())):
        raise ValueError(f"The sources have a field {SOURCE!r}. {SOURCE_MEND}")
    shuffle = shuffle_value(shuffle)
    blocks = shuffle if isinstance(shuffle, Blocks) else None
    for name, source in sources.items() if shuffle else ():
        if any(
            step.name in ("concat", "zip") and step.owns_order for step in source._recipe.steps()
        ):
            raise ValueError(
                f"The source {name!r} joins a mixture, which can't be shuffled again, to other"
                " rows. Make each a source of its own."
            )
    order = Mixture(
        names=list(sources),
        sizes=np.array([len(reader) for reader in readers.values()]),
        shuffled=[bool(shuffle) and not source._recipe.owns_order for source in sources.values()],
        stages=stages,
        seed=seed_value(seed),
        length=None if length is None else integer("length", length, most=MOST_FINITE),
        blocks=blocks,
    )
    inputs = tuple(source._recipe for source in sources.values())
    text = str(dict(weights)) if len(weights) <= 3 else "..."
    recipe = Recipe(
        "mix",
        (order.seed, *(astuple(blocks) if blocks else [bool(shuffle)])),
        f", {text}{', after_rows=...' * (len(stages) > 1)}, seed={order.seed}"
        + f", shuffle={shuffle}" * (shuffle is not True)
        + f", length={length}" * (length is not None),
        inputs,
        mixture=order,
    )
    return Dataset(Mixed(list(readers.values()), schema, order), recipe)


def _shares(what: str, weights: Any, names: Mapping[str, int]) -> Shares:
    if not isinstance(weights, Mapping):
        raise TypeError(f"{what} is a dict by name, such as {{'web': 7}}, not {weights!r:.60}.")
    for name in weights.keys() - names.keys():
        raise ValueError(
            f"{what} has {name!r}, but the sources are {list(names)!s:.300}.{nearest(name, names)}"
        )
    exact = {names[name]: weight(f"{what}[{name!r}]", each) for name, each in weights.items()}
    if not (total := sum(exact.values())):
        raise ValueError(f"{what} is {dict(weights)!s:.200}. Give a source a weight above 0.")
    return {number: each / total for number, each in sorted(exact.items()) if each}


def _seen(reader: Reader) -> Schema:
    """The schema, and where that is silent, what the first rows suggest."""
    if reader.schema is not None and None not in reader.schema.values():
        return reader.schema
    first = np.arange(min(len(reader), _ROWS_COMPARED))
    return _suggested(values_of(reader.read(first), len(first)))


def _suggested(rows: list[Row]) -> Schema:
    seen: dict[str, Kind] = {name: None for row in rows for name in row}
    # Documents may differ in length, and one row can't show that any other list doesn't.
    even = TOKENS not in seen and (len(rows) > 1 or "inputs" in seen)
    for name in seen:
        values: list[Any] = [row.get(name) for row in rows]
        if all(isinstance(each, dict) for each in values):
            seen[name] = _suggested(values)
        elif even and (array := numbers(values)) is not None:
            seen[name] = Field(array.dtype, array.shape[1:])
    return seen
