"""Paths, folders and patterns, in an order that is the same on every machine."""

import fnmatch
import glob
import os
import re

from jaxdata._base.errors import DataError


def natural_key(path: str) -> list[tuple[list[str | int], str]]:
    """Sorts `s2` before `s10`, one folder level at a time, with ties by raw name."""
    return [
        ([int(run) if i % 2 else run for i, run in enumerate(re.split("([0-9]+)", name))], name)
        for name in path.split(os.sep)
    ]


def is_pattern(path: str) -> bool:
    return glob.escape(path) != path


def matches(pattern: str) -> list[str]:
    """What a pattern matches, in no order. `**` reaches into subfolders."""
    return glob.glob(pattern, recursive=True)


def would_match(pattern: str, path: str) -> bool:
    """Whether a pattern would match a path if that existed."""

    def fits(parts: list[str], names: list[str]) -> bool:
        if parts[:1] == ["**"]:
            return any(fits(parts[1:], names[k:]) for k in range(len(names) + 1))
        if not parts or not names:
            return parts == names
        return fnmatch.fnmatchcase(names[0], parts[0]) and fits(parts[1:], names[1:])

    return fits(*(os.path.abspath(local_path(each)).split(os.sep) for each in (pattern, path)))


def files_in(folder: str) -> list[str]:
    """The files directly in a folder, in no order, without the hidden ones."""
    try:
        with os.scandir(folder) as entries:
            return [e.path for e in entries if not e.name.startswith(".") and not e.is_dir()]
    except OSError as error:
        raise DataError(
            f"The folder {folder} can't be listed: {error.strerror}. Check its permissions."
        ) from None


def local_path(path: str) -> str:
    """`path` with `~` expanded. Refuses a URL, which would pass for a path in an odd folder."""
    if "://" in path:
        raise ValueError("jaxdata reads and writes local files, not URLs. Use a path on a disk.")
    return os.path.expanduser(path)


def absolute(path: str) -> str:
    # Not abspath, which would resolve `link/..` by its spelling and reach another file.
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
