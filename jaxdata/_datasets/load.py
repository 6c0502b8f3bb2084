"""`load`: files to a dataset."""

from jaxdata._datasets.corpus import Corpus
from jaxdata._datasets.dataset import Dataset
from jaxdata._datasets.recipe import Recipe
from jaxdata._formats.binidx.header import open_shard
from jaxdata._formats.binidx.shards import Shards
from jaxdata._formats.sources import Source, find_pairs, paths_of


def load(source: Source) -> Dataset:
    """Opens binidx shards as a dataset with one document a row, in the field `tokens`.

    Each pair of files is checked now, and mapped into memory when it is first read.

    Args:
        source: A prefix, a `.idx` or `.bin` file, a folder, a glob, or a list of these. A folder
            or glob is in natural order (`s2` before `s10`); a list keeps its order.

    Raises:
        DataError: A file is damaged or missing. If missing, this is a `FileNotFoundError` too.
    """
    paths = paths_of(source)
    corpus = Corpus(Shards([open_shard(*pair) for pair in find_pairs(paths)]))
    shown = repr(paths[0]) if len(paths) == 1 else f"[{paths[0]!r}, ... {len(paths) - 1:,} more]"
    return Dataset(corpus, Recipe("load", (), f"load({shown})", files=corpus))
