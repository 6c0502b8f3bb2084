"""From what a user passes to `load`, to the files that it means."""

import os
from collections.abc import Iterable, Sequence

from jaxdata._base.errors import DataError, MissingFileError
from jaxdata._formats.binidx.header import pair_of
from jaxdata._storage.listing import (
    absolute,
    files_in,
    is_pattern,
    local_path,
    matches,
    natural_key,
)

Path = str | os.PathLike[str]
Source = Path | Sequence[Path]
Pair = tuple[str, str]


def paths_of(source: Source) -> list[str]:
    entries = list(source) if isinstance(source, list | tuple) else [source]
    if not entries:
        raise MissingFileError("load was given an empty list. Check the pattern that made it.")
    paths = []
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise TypeError(
                f"load takes a path or a list of paths, not {entry!r:.60}. The order of the files"
                " decides the batches, so put a set or a generator through sorted()."
            )
        paths.append(os.fsdecode(entry))
    return paths


def find_pairs(paths: Sequence[str]) -> list[Pair]:
    """The index and data file of every shard, as absolute paths, in the order of the dataset."""
    paths = [local_path(path) for path in paths]
    named = set(map(_place, paths))
    found = []
    for path in paths:
        # A listing of a folder names both files of a shard, and doesn't mean it twice.
        if (pair := pair_of(path)) and path == pair[1] and _place(pair[0]) in named:
            continue
        found += _pairs_at(path)
    return found


def _place(path: str) -> tuple[str, str]:
    """The same for every spelling of a path, and only for those: `link/..` is not `.`."""
    folder, name = os.path.split(path)
    return os.path.realpath(folder), name


def _pairs_at(path: str) -> list[Pair]:
    if not path:
        raise MissingFileError("load was given an empty path. Use '.' for the current folder.")
    as_prefix = _pairs([name for name in (path + ".idx", path + ".bin") if os.path.lexists(name)])
    if os.path.isdir(path):
        return _folder_or_prefix(path, as_prefix)
    if os.path.lexists(path) and (as_file := _pairs([path])):
        if as_prefix:
            raise DataError(
                f"{path} is both a file of one shard and the prefix of another. Write"
                f" '{path[:-4]}' for the first, or '{path}.idx' for the second."
            )
        return as_file
    if as_prefix:
        return as_prefix
    if os.path.lexists(path):
        raise DataError(f"{path} is not a kind of file that load reads. Give a .idx or .bin file.")
    if is_pattern(path):
        return _matching(path)
    if (pair := pair_of(path)) and any(map(os.path.lexists, pair)):
        return _pairs([path])
    looked = "" if pair else f", nor {path}.idx"
    raise MissingFileError(f"There is no {path}{looked}. {_check_path(path)}")


def _folder_or_prefix(path: str, as_prefix: list[Pair]) -> list[Pair]:
    # Megatron keeps its caches in a folder named like the prefix, so both often exist.
    inside = _pairs(files_in(path))
    if inside and as_prefix:
        raise DataError(
            f"{path} is both a folder of shards and the prefix of one. Write"
            f" '{path}{os.sep}' for the folder, or '{path}.idx' for the shard."
        )
    if not inside and not as_prefix:
        raise MissingFileError(
            f"The folder {path} holds no .idx or .bin files. For shards in its subfolders, load"
            f" '{os.path.join(path, '**', '*.idx')}'."
        )
    return inside or as_prefix


def _matching(pattern: str) -> list[Pair]:
    names = matches(pattern) + matches(pattern + ".idx")
    files = [file for name in names for file in (files_in(name) if os.path.isdir(name) else [name])]
    if found := _pairs(files):
        return found
    what = "no .idx or .bin files" if names else "no files"
    raise MissingFileError(f"The pattern {pattern} matches {what}. {_check_path(pattern)}")


def _pairs(paths: Iterable[str]) -> list[Pair]:
    """Each shard that one of these files belongs to, once, in natural order."""
    pairs = {pair for path in paths if (pair := pair_of(absolute(path)))}
    return sorted(pairs, key=lambda pair: natural_key(pair[0]))


def _check_path(path: str) -> str:
    return "Check the path" + ("." if os.path.isabs(path) else f": it starts at {os.getcwd()}.")
