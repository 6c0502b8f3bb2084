"""`concat` and `zip`: one dataset from several."""

from collections.abc import Iterable, Mapping

from jaxdata._base.arguments import field_names
from jaxdata._datasets.dataset import Dataset
from jaxdata._datasets.joined import concatenated
from jaxdata._datasets.mapped import Zipped
from jaxdata._datasets.packed import check_paired
from jaxdata._datasets.recipe import Recipe


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """The rows of each dataset in turn. They must have the same fields, of the same shapes."""
    parts = [] if isinstance(datasets, Dataset) else list(datasets)
    if isinstance(datasets, Dataset) or not all(isinstance(part, Dataset) for part in parts):
        raise TypeError("concat takes a list of datasets, as in jd.concat([a, b]).")
    if not parts:
        raise ValueError("concat needs at least one dataset, but the list is empty.")
    for part in parts:
        part._check_finite("concat")
    recipe = Recipe("concat", (), "", tuple(part._recipe for part in parts))
    return Dataset(concatenated([part._reader for part in parts]), recipe)


def zip(datasets: Mapping[str, Dataset]) -> Dataset:
    """Nested rows: row i has, under each name, row i of that dataset. Their lengths must agree."""
    if not isinstance(datasets, Mapping) or not all(
        isinstance(each, Dataset) for each in datasets.values()
    ):
        raise TypeError("zip takes a dict of datasets, as in jd.zip({'chosen': a, 'rejected': b}).")
    if len({len(each._reader) for each in datasets.values()}) != 1:
        found = ", ".join(f"{name!r} has {each._size_text} rows" for name, each in datasets.items())
        raise ValueError(f"zip needs datasets of one length, but {found or 'the dict is empty'}.")
    check_paired([each._reader for each in datasets.values()])
    names = tuple(sorted(field_names(datasets)))
    recipe = Recipe("zip", names, "", tuple(datasets[name]._recipe for name in names))
    return Dataset(Zipped({name: each._reader for name, each in datasets.items()}), recipe)
