"""`load` and `stream`: files to a dataset, and files or a function to a stream."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from functools import partial
from typing import Any

from jaxdata._base.errors import DataError
from jaxdata._datasets import flows
from jaxdata._datasets.corpus import Corpus
from jaxdata._datasets.dataset import Dataset
from jaxdata._datasets.joined import Joined, joint_schema
from jaxdata._datasets.recipe import Recipe
from jaxdata._datasets.stream import Stream
from jaxdata._datasets.walking import items
from jaxdata._formats.binidx.header import open_shard, pair_of
from jaxdata._formats.binidx.shards import Shards
from jaxdata._formats.kinds import BINIDX, FORMATS, format_named, format_of
from jaxdata._formats.records import RawFiles, Records
from jaxdata._formats.sources import Source, find_files, paths_of, shown
from jaxdata._storage.cache import Cache
from jaxdata._storage.files import File


def load(source: Source, *, format: str | None = None, cache: Cache | None = None) -> Dataset:
    """Opens files as a dataset. Token shards give one document a row, in the field `tokens`.

    Args:
        source: A file, a binidx prefix, a folder, a glob, or a list of these. A folder or glob is
            in natural order (`s2` before `s10`); a list keeps its order.
        format: "binidx", "jsonl", "json", "parquet", "arrow", "csv", "tsv" or "text". By default,
            each file's extension decides.
        cache: Where compressed files and Parquet columns are unpacked.

    Raises:
        DataError: A file is damaged or missing. If missing, this is a `FileNotFoundError` too.
    """
    if not isinstance(cache, Cache | None):
        raise TypeError(f"cache must be a jd.Cache, as in jd.Cache(folder), not {cache!r:.60}.")
    paths, format = paths_of(source), format_named(format)
    with _quoting(paths, format):
        runs = find_files(paths, format)
    readers = [_open(name, some, cache) for name, some in runs]
    recipes = tuple(
        Recipe("load", (), f"load({shown(some if len(runs) > 1 else paths)})", files=reader)
        for (_, some), reader in zip(runs, readers, strict=True)
    )
    if len(runs) == 1:
        return Dataset(readers[0], recipes[0])
    try:
        return Dataset(Joined(readers, joint_schema(readers)), Recipe("concat", (), "", recipes))
    except ValueError as error:
        raise DataError(f"{', '.join(map(str, recipes))} can't be joined: {error}") from None


def stream(
    source: Source | Callable[[], Iterable[Mapping[str, Any]]], *, format: str | None = None
) -> Stream:
    """Rows in turn, in memory that doesn't grow with the data. Nothing is indexed or unpacked.

    Args:
        source: Anything that `load` takes, or a function without arguments that returns a new
            iterator of the same rows each time, such as a generator function.
        format: As for `load`.
    """
    if callable(source):
        if format is not None:
            raise ValueError("format is for files, but the source is a function. Leave it out.")
        flow = flows.Generated(source)
        name = getattr(source, "__name__", "...")
        return Stream(flow, Recipe("generate", (), f"stream({name})", files=flow))
    if isinstance(source, Iterable) and not isinstance(source, str | list | tuple | Set):
        raise TypeError(
            f"A stream must be able to start again, so it takes files or a function, not"
            f" {source!r:.60}. Pass a generator function itself, or `lambda: iter(rows)`."
            " Put paths through sorted()."
        )
    paths, format = paths_of(source), format_named(format)
    with _quoting(paths, format):
        runs = find_files(paths, format)
    parts, files = [], []
    for name, some in runs:
        if name == BINIDX:
            parts.append(partial(items, _open(name, some, None)))
            files += [File(path) for index in some for path in pair_of(index) or ()]
        else:
            files += (opened := _files(name, some))
            parts.append(FORMATS[name].stream(opened))  # type: ignore[arg-type]
    recipe = Recipe("stream", (), f"stream({shown(paths)})", files=RawFiles(files))
    return Stream(partial(flows.chained, parts), recipe)


def _open(format: str, paths: list[str], cache: Cache | None) -> Corpus | Records:
    if format == BINIDX:
        return Corpus(Shards([open_shard(*pair) for path in paths if (pair := pair_of(path))]))
    return FORMATS[format].open(_files(format, paths), cache or Cache())


def _files(format: str, paths: list[str]) -> list[File]:
    with _quoting(paths, format):
        files = [File(path) for path in paths]
        for file in files:
            file.check_fetched()
    return files


@contextmanager
def _quoting(paths: list[str], format: str | None) -> Iterator[None]:
    """Ends an error that comes before any parsing, too, with what such a file should hold."""
    try:
        yield
    except DataError as error:
        names = [format] if format else [format_of(path) for path in paths]
        expected = dict.fromkeys(FORMATS[name].expected for name in names if name in FORMATS)
        error.args = (str(error) + "".join(expected),)
        raise
