"""Reads from many places in many mapped files, in a few numpy calls.

The maps all lie in one address space, so one array can stretch over them and one fancy index can
read from them all. That array also covers whatever lies between the maps: it never leaves this
module, and every address is held to its own file first.
"""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from jaxdata._base.arrays import Array, Ints, edges_of
from jaxdata._base.copying import at_every_byte, gather_runs
from jaxdata._base.errors import DataError
from jaxdata._storage import guarded, readahead
from jaxdata._storage.files import File

MOST_FILES_AT_ONCE = 4096


class Maps:
    """Keeps some files mapped, as one stretch of memory. Read in a `with` block, or `check`.

    A file that was cut would give SIGBUS or zeros, so each is checked on the way in and out.
    """

    def __init__(self, files: Sequence[File], which: Ints) -> None:
        self._all, self._numbers = files, sorted(set(which.tolist()))
        self._files = [files[number] for number in self._numbers]
        self._maps = [file.map() for file in self._files]
        self._origins = {file.origin for file in self._files}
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
        self.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.check()

    def check(self, which: Ints | None = None) -> None:
        """Checks the files, or just these of them."""
        origins = self._origins
        if which is not None and len(origins) > 1:
            origins = {self._all[number].origin for number in set(which.tolist())}
        for file in origins:
            file.check_unchanged()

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
        self._cached: bool | None = None
        self._mapped = (
            self._map(which, offsets, sizes) if 0 < len(numbers) <= MOST_FILES_AT_ONCE else None
        )
        self._edges = edges_of(sizes)

    def _map(self, which: Ints, offsets: Ints, sizes: Ints) -> tuple[Maps, Ints]:
        maps = Maps(self._files, which)
        return maps, np.column_stack([maps.address + maps.places(which, offsets), sizes])

    def read(self, i: int, j: int) -> Array:
        """The bytes of ranges i up to j, end to end."""
        if i == j:
            return np.empty(0, np.uint8)
        which, size = self._which[i:j], int(self._edges[j] - self._edges[i])
        if self._mapped:
            maps, ranges = self._mapped[0], self._mapped[1][i:j]
        elif j - i > MOST_FILES_AT_ONCE:
            return np.concatenate([self.read(i, (i + j) // 2), self.read((i + j) // 2, j)])
        else:
            maps, ranges = self._map(which, self._offsets[i:j], self._sizes[i:j])
        addresses, sizes = ranges.T
        safe = guarded.is_available() and size <= guarded.MOST_BYTES
        if self._cached is None or not safe:
            maps.check(which)
        if self._cached is None:
            # The middle of a range, since its ends share pages with rows read before.
            self._cached = readahead.seem_cached(addresses + sizes // 2)
        if not self._cached:
            readahead.fetch(addresses, sizes)
        waits = readahead.disk_waits()
        if safe:
            data = guarded.copied(ranges, size)
        else:
            data = gather_runs(np.asarray(maps), addresses - maps.address, sizes)
        if readahead.disk_waits() != waits:
            self._cached = False
        maps.check(which)
        if data is None:
            paths = sorted({self._files[number].origin.path for number in which.tolist()})
            raise DataError(f"A page of {' or '.join(paths):.500} can't be read. Check the disk.")
        return data
