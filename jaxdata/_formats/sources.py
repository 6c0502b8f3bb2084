"""From what a user passes to `load`, to the files that it means."""

import os
import re
from collections.abc import Sequence
from itertools import groupby

from jaxdata._base.errors import DataError, MissingFileError
from jaxdata._formats import token_files
from jaxdata._formats.arrow.folders import saved_files
from jaxdata._formats.kinds import (
    BINIDX,
    FORMATS,
    SUPPORTED,
    TOKENS,
    format_of,
    without_compression,
)
from jaxdata._formats.tokens import manifest as manifests
from jaxdata._formats.tokens.binidx import pair_of
from jaxdata._formats.tokens.opening import UNPAIRED
from jaxdata._storage.access import Access
from jaxdata._storage.listing import (
    absolute,
    is_pattern,
    natural_key,
)
from jaxdata._storage.paths import exists, files_in, is_dir, matches
from jaxdata._storage.urls import is_url, is_web

Path = str | os.PathLike[str]
Source = Path | Sequence[Path]
# A format and an absolute path.
Found = tuple[str, str]

# After a data file's extension, these mark data that can't be read, and so mustn't be passed over.
_UNREADABLE = {".gz", ".zst", ".bz2", ".xz", ".lz4", ".br", ".zip", ".7z"}
_UNREADABLE |= {".part", ".partial", ".incomplete", ".crdownload"}
# What Spark and the Hugging Face Hub keep beside their data.
_NOTES = re.compile(r"_.*|dataset_infos?\.json")


def paths_of(source: Source) -> list[str]:
    entries = list(source) if isinstance(source, list | tuple) else [source]
    if not entries:
        raise MissingFileError("The source is an empty list. Check the pattern that made it.")
    paths = []
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise TypeError(
                f"A source is a path or a list of paths, not a {type(entry).__name__}. The order"
                " of the files decides the batches, so put a set or a generator through sorted()."
            )
        paths.append(Access.current().path_of(os.fsdecode(entry)))
    return paths


def shown(paths: Sequence[str]) -> str:
    return repr(paths[0]) if len(paths) == 1 else f"[{paths[0]!r}, ... {len(paths) - 1:,} more]"


def find_files(paths: Sequence[str], format: str | None) -> list[tuple[str, list[str]]]:
    """The files in the order of the dataset, in runs that each have one format."""
    paths = token_files.without_companions(list(map(os.path.expanduser, paths)), format)
    found = [each for path in paths for each in _files_at(path, format)]
    return [(name, [path for _, path in run]) for name, run in groupby(found, lambda each: each[0])]


def _files_at(path: str, format: str | None) -> list[Found]:
    if not path:
        raise MissingFileError("The source is an empty path. Use '.' for the current folder.")
    if is_url(path) and is_pattern(path) and ("*" in path or not exists(path)):
        return _matching(path, format)
    # Each look at a URL is a request.
    ends = () if is_url(path) and exists(path) else (".idx", ".bin")
    beside = [path + end for end in ends if exists(path + end)]
    as_prefix = _tokens(token_files.shards(beside, format))
    if is_dir(path):
        return _folder_or_prefix(path, as_prefix, format)
    if format in UNPAIRED and exists(path):
        return [(TOKENS, absolute(path))]
    if format is None and not pair_of(path) and manifests.is_manifest(path):
        return [(TOKENS, absolute(path))]
    if exists(path) and (as_file := _tokens(token_files.shards([path], format))):
        if as_prefix and not pair_of(path):
            return as_prefix
        if as_prefix:
            raise DataError(
                f"{path} is both a file of one shard and the prefix of another. Write"
                f" '{path[:-4]}' for the first, or '{path}.idx' for the second."
            )
        return as_file
    name = format or format_of(path)
    if exists(path) and name and name != BINIDX and (len(beside) < 2 or not as_prefix):
        return [(name, absolute(path))]
    if as_prefix:
        return as_prefix
    if exists(path):
        raise DataError(f"{path} is not a kind of file that jaxdata reads. {SUPPORTED}")
    if is_pattern(path):
        return _matching(path, format)
    if (pair := pair_of(path)) and any(map(exists, pair)) and name in (None, BINIDX):
        return _tokens(token_files.shards([path], format))
    looked = "" if pair or name not in (None, BINIDX) else f", nor {path}.idx"
    hint = "" if pair or name or not os.path.splitext(path)[1] else f" {SUPPORTED}"
    raise MissingFileError(f"There is no {path}{looked}. {_check_path(path)}{hint}")


def _folder_or_prefix(path: str, as_prefix: list[Found], format: str | None) -> list[Found]:
    # Megatron keeps its caches in a folder named like the prefix, so both often exist.
    inside = _tokens(token_files.in_folder(path, format))
    if inside and as_prefix:
        raise DataError(
            f"{path} is both a folder of shards and the prefix of one. Write"
            f" '{path}{os.sep}' for the folder, or '{path}.idx' for the shard."
        )
    if found := inside or as_prefix or _records(_data_in(path, format), format, path):
        return found
    raise MissingFileError(
        f"The folder {path} holds no .idx or .bin files and no records. For files in its"
        " subfolders, give a pattern such as"
        f" '{os.path.join(path, '**', '*.parquet')}'. {SUPPORTED}"
    )


def _matching(pattern: str, format: str | None) -> list[Found]:
    names = matches(pattern)
    if shards := token_files.matched(names + matches(pattern + ".idx"), format, pattern):
        return _tokens(shards)
    files = [name for name in names if not is_dir(name)]
    # `**` matches a folder and the files in it too, and the folder knows which of those are data.
    folders = {os.path.dirname(os.path.join(name, "")) for name in names if is_dir(name)}
    files = [file for file in files if os.path.dirname(file) not in folders]
    for folder in folders:
        files += _data_in(folder, format)
    if found := _records(sorted(files, key=natural_key), format, pattern):
        return found
    what = f"no .idx or .bin files and no records. {SUPPORTED}"
    what = what if names else f"no files. {_check_path(pattern)}"
    raise MissingFileError(f"The pattern {pattern} matches {what}")


def _data_in(folder: str, format: str | None) -> list[str]:
    """In order, the files of a folder that may be records."""
    if format in (None, "arrow") and (saved := saved_files(folder)):
        return saved
    files = [file for file in files_in(folder) if not _NOTES.fullmatch(os.path.basename(file))]
    files.sort(key=natural_key)
    if format is None:
        return files
    named = [file for file in files if format in (format_of(file), _unreadable_as(file))]
    return named or files


def _unreadable_as(path: str) -> str | None:
    if (numbered := re.fullmatch(r"(.*?)[.-][0-9]+(-of-[0-9]+)?", path)) and not format_of(path):
        return format_of(numbered[1])
    stem, suffix = os.path.splitext(path)
    return format_of(stem) if suffix.lower() in _UNREADABLE and not format_of(path) else None


def _records(files: list[str], format: str | None, source: str) -> list[Found]:
    """The record files among those of a folder or a pattern."""
    if format is not None and format not in FORMATS:
        return []
    for file in files:
        if _unreadable_as(file) and (format is None or not file[-1].isdigit()):
            raise DataError(
                f"{source} includes {file}, which jaxdata can't read. Unpack it, finish fetching"
                f" it, pass format=, or leave it out with a pattern. {SUPPORTED}"
            )
    found = [(name, absolute(file)) for file in files if (name := format or format_of(file))]
    examples = dict(reversed(found))
    if len(examples) > 1:
        raise DataError(
            f"{source} has files of several formats, such as {' and '.join(examples.values())}."
            " Pick one with a pattern, or give a list of the files that are data."
        )
    plain: dict[str, str] = {}
    for _, file in found:
        if (twin := plain.setdefault(without_compression(file), file)) != file:
            raise DataError(
                f"{source} has both {twin} and {file}, which would give the same rows twice. Pick"
                " one with a pattern, or list both if they differ."
            )
    return found


def _tokens(paths: list[str]) -> list[Found]:
    return [(TOKENS, path) for path in paths]


def _check_path(path: str) -> str:
    if is_web(path):
        return "A web server has no listings, so name each file, or a manifest."
    return "Check the path" + ("." if absolute(path) == path else f": it starts at {os.getcwd()}.")
