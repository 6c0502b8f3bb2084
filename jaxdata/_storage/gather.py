"""Reads from many places in many mapped files, in a few numpy calls.

The maps all lie in one address space, so one array can stretch over them and one fancy index can
read from them all. That array also covers whatever lies between the maps: it never leaves this
module, and every address is held to its own file first.
"""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.copying import at_every_byte, gather_runs
from jaxdata._storage import readahead
from jaxdata._storage.files import File

MOST_FILES_AT_ONCE = 4096


class Maps:
    """Keeps some files mapped, as one stretch of memory. Read inside a `with` block.

    A file that was cut would give SIGBUS or zeros, so each is checked on the way in and out.
    """

    def __init__(self, files: Sequence[File], which: Ints) -> None:
        self._numbers = sorted(set(which.tolist()))
        self._files = [files[number] for number in self._numbers]
        self._maps = [file.map() for file in self._files]
        self._addresses = [each.address for each in self._maps]
        self.address = min(self._addresses)
        size = max(each.address + each.size for each in self._maps) - self.address
        self.__array_interface__ = {
            "version": 3,
            "data": (self.address, True),
            "shape": (size,),
            "typestr": "|u1",
        }

    def __enter__(self) -> Self:
        for file in self._files:
            file.check_unchanged()
        return self

    def __exit__(self, *exception: object) -> None:
        self.__enter__()

    def arrays(self, which: Ints, offsets: Ints, dtype: str) -> Callable[[Ints], Array]:
        """Indexes arrays, aligned or not, that begin at these byte offsets of these files.

        The last axis of an index runs over the arrays. One that leads outside its file reads the
        file's last bytes instead.
        """
        numbers = at_every_byte(np.asarray(self), dtype)
        width = numbers.itemsize
        sizes = np.array([file.size for file in self._files])[np.searchsorted(self._numbers, which)]
        offsets = np.minimum(offsets, sizes - width)
        starts = self.places(which, offsets)
        last = ((sizes - offsets) // width - 1).view(np.uint64)

        def take(index: Ints) -> Array:
            places = starts + width * np.minimum(index.view(np.uint64), last).view(np.int64)
            addresses = self.address + places.ravel()
            if not readahead.seem_cached(addresses):
                readahead.fetch(addresses, width)
            return numbers[places]

        return take

    def places(self, which: Ints, offsets: Ints) -> Ints:
        """How far past `address` these offsets of these files lie."""
        if len(self._files) == 1:
            return offsets
        starts = np.array(self._addresses) - self.address
        return starts[np.searchsorted(self._numbers, which)] + offsets


class Ranges:
    """Non-empty ranges of bytes in `files[which]`, to be read some at a time."""

    def __init__(self, files: Sequence[File], which: Ints, offsets: Ints, sizes: Ints) -> None:
        self._files, self._which, self._offsets, self._sizes = files, which, offsets, sizes
        numbers, places = np.unique(which, return_inverse=True)
        limits = np.array([files[number].size for number in numbers.tolist()], np.int64)[places]
        if ((offsets < 0) | (sizes <= 0) | (sizes > limits - offsets)).any():
            raise IndexError("A range lies outside its file.")
        self._many_files = len(numbers) > MOST_FILES_AT_ONCE
        self._cached: bool | None = None

    def read(self, i: int, j: int) -> Array:
        """The bytes of ranges i up to j, end to end."""
        if i == j:
            return np.empty(0, np.uint8)
        if self._many_files and j - i > MOST_FILES_AT_ONCE:
            return np.concatenate([self.read(i, (i + j) // 2), self.read((i + j) // 2, j)])
        which, sizes = self._which[i:j], self._sizes[i:j]
        with Maps(self._files, which) as maps:
            starts = maps.places(which, self._offsets[i:j])
            if self._cached is None:
                # The middle of a range, since its ends share pages with rows read before.
                self._cached = readahead.seem_cached(maps.address + starts + sizes // 2)
            if not self._cached:
                readahead.fetch(maps.address + starts, sizes)
            waits = readahead.disk_waits()
            data = gather_runs(np.asarray(maps), starts, sizes)
            if readahead.disk_waits() != waits:
                self._cached = False
        return data
