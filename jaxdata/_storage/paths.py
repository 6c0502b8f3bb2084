"""What `os.path` and `glob` do, for paths on a disk and for URLs alike."""

import fnmatch
import glob
import os
import posixpath

from jaxdata._base.errors import DataError
from jaxdata._storage.access import Access
from jaxdata._storage.files import File
from jaxdata._storage.listing import is_pattern
from jaxdata._storage.urls import is_url, root_and_key


def file_at(path: str) -> File:
    return Access.current().file(path) if is_url(path) else File(path)


def exists(path: str, sure: bool = False) -> bool:
    """True for a broken link too, so that opening it says what is wrong.

    A store that won't say counts as no, or if one must be `sure`, is an error.
    """
    return Access.current().is_file(path, sure) if is_url(path) else os.path.lexists(path)


def is_file(path: str) -> bool:
    return Access.current().is_file(path) if is_url(path) else os.path.isfile(path)


def is_dir(path: str) -> bool:
    return Access.current().is_dir(path) if is_url(path) else os.path.isdir(path)


def real(path: str) -> str:
    """The same for every spelling of a path."""
    return "/".join(root_and_key(path)) if is_url(path) else os.path.realpath(path)


def files_in(folder: str) -> list[str]:
    """The files directly in a folder, in no order, without the hidden ones."""
    if is_url(folder):
        listing = Access.current().listing(folder)
        return [posixpath.join(folder, n) for n, m in listing.items() if m and n[0] != "."]
    try:
        with os.scandir(folder) as entries:
            return [e.path for e in entries if not e.name.startswith(".") and not e.is_dir()]
    except OSError as error:
        raise DataError(
            f"The folder {folder} can't be listed: {error.strerror}. Check its permissions."
        ) from None


def matches(pattern: str) -> list[str]:
    """What a pattern matches, in no order. `**` reaches into subfolders."""
    if not is_url(pattern):
        return glob.glob(pattern, recursive=True)
    root, key = root_and_key(pattern)
    found = _matches(root, key.split("/"))
    return [each for each in dict.fromkeys(found) if not pattern.endswith("/") or is_dir(each)]


def _matches(folder: str, parts: list[str]) -> list[str]:
    if not parts:
        return [folder]
    part, rest = parts[0], parts[1:]
    if rest and not is_pattern(part):
        return _matches(f"{folder}/{part}", rest)
    found = _matches(folder, rest) if part == "**" else []
    for name, meta in Access.current().listing(folder).items():
        if (name[0] != "." or part[0] == ".") and fnmatch.fnmatchcase(name, part):
            if meta is None:
                found += _matches(f"{folder}/{name}", parts if part == "**" else rest)
            elif not rest:
                found.append(f"{folder}/{name}")
    return found
