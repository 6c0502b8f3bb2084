"""Reads from many places in many mapped files, in a few numpy calls.

The maps all lie in one address space, so one array can stretch over them and one fancy index can
read from them all. That array also covers whatever lies between the maps: it never leaves this
module, and every address is held to its own file first.
"""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from jaxdata._base.arrays import Array, Ints, edges_of
from jaxdata._base.copying import gather_runs
from jaxdata._base.errors import DataError
from jaxdata._base.tokens import Runs, interleaved
from jaxdata._storage import guarded, readahead
from jaxdata._storage.downloads import Download
from jaxdata._storage.files import File
from jaxdata._storage.remote import PAGE, fill_pages
from jaxdata._storage.watching import Watched

MOST_FILES_AT_ONCE = 4096
_FEW_FILES = 8


class Maps:
    """Keeps some files mapped, as one stretch of memory. Read in a `with` block, or `check`.

    A file that was cut would give SIGBUS or zeros, so each is checked on the way in and out.
    """

    def __init__(self, files: Sequence[File], which: Ints) -> None:
        self._all, used = files, np.bincount(which) > 0
        self._numbers, self._among = np.flatnonzero(used).tolist(), used.cumsum() - 1
        self._files = [files[number] for number in self._numbers]
        self._sizes = np.array([file.size for file in self._files])
        self._maps = [file.map() for file in self._files]
        self.remote = any(file.is_remote for file in self._files)
        self._filled, self._cold = np.empty(0, np.int64), self.remote
        self._watched = Watched(self._files) if len(self._files) > _FEW_FILES else None
        self._addresses = np.array([each.address for each in self._maps])
        self.address = int(self._addresses.min())
        size = int((self._addresses + self._sizes).max()) - self.address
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
        if self._watched and self._watched.are_unchanged():
            return
        numbers = self._numbers if which is None or len(self._numbers) == 1 else set(which.tolist())
        for number in numbers:
            self._all[number].check_unchanged()

    def arrays(self, which: Ints, offsets: Ints, dtype: str) -> Callable[[Ints], Array]:
        """Indexes arrays, aligned or not, that begin at these byte offsets of these files.

        The last axis of an index runs over the arrays. One that leads outside its file reads the
        file's last bytes instead.
        """
        width = np.dtype(dtype).itemsize
        sizes = self._sizes[among := self._among[which]]
        offsets = np.minimum(offsets, sizes - width)
        starts = self.places(which, offsets)
        last = ((sizes - offsets) // width - 1).view(np.uint64)
        # `take` is four times as quick as an index, but copies an array that isn't aligned. Items
        # without a type always are, so it takes the widest that lie in step in all these arrays.
        apart = int(np.bitwise_or.reduce(starts - starts[0])) | width
        phase, unit = int(starts[0]) % (apart & -apart), apart & -apart
        memory = np.asarray(self)[phase:]
        items, firsts = memory[: len(memory) // unit * unit].view(f"V{unit}"), starts // unit

        def take(index: Ints) -> Array:
            places = np.minimum(index.view(np.uint64), last).view(np.int64)
            if unit < width:
                places *= width // unit
            places += firsts
            self._cold = self._cold or not readahead.seem_cached(items, places)
            if self._cold:
                addresses = (self.address + phase) + unit * places.ravel()
                if self.remote:
                    self._fill(np.broadcast_to(among, places.shape).ravel(), addresses, width)
                else:
                    readahead.fetch(addresses, width)
            if unit == width:
                return items.take(places, mode="clip").view(dtype)
            parts = [items[k:].take(places, mode="clip") for k in range(width // unit)]
            return np.stack([each.view(f"u{unit}") for each in parts], -1).view(dtype)[..., 0]

        return take

    def _fill(self, among: Ints, addresses: Ints, width: int) -> None:
        """Fetches the pages of remote files that these items lie in."""
        pages = np.concatenate([addresses, addresses + (width - 1)]) // PAGE
        pages, places = np.unique(pages, return_index=True)
        if (new := ~np.isin(pages, self._filled, assume_unique=True)).any():
            among, pages = among[places[new] % len(among)], pages[new]
            fill_pages(self._maps, among, pages - self._addresses[among] // PAGE)
            self._filled = np.concatenate([self._filled, pages])

    def places(self, which: Ints, offsets: Ints) -> Ints:
        """How far past `address` these offsets of these files lie."""
        if len(self._files) == 1:
            return offsets
        return (self._addresses - self.address)[self._among[which]] + offsets


def runs_of(files: Sequence[File], which: Ints, offsets: Ints, sizes: Ints) -> Runs:
    """Non-empty ranges of bytes in `files[which]`, to be read some at a time."""
    present = np.bincount(which) > 0
    used = [files[number] for number in np.flatnonzero(present).tolist()]
    places = (present.cumsum() - 1)[which]
    limits = np.array([file.size for file in used], np.int64)[places]
    if ((offsets < 0) | (sizes <= 0) | (sizes > limits - offsets)).any():
        raise IndexError("A range lies outside its file.")
    remote = np.array([file.is_remote for file in used], np.int64)

    def find(is_remote: int, these: Ints | slice) -> Runs:
        kind = Download if is_remote else _Ranges
        return kind(used, places[these], offsets[these], sizes[these]).read

    if remote.any() and not remote.all():
        return interleaved(remote[places], sizes, np.dtype(np.uint8), find, str)
    return find(int(remote.any()), slice(None))


class _Ranges:
    def __init__(self, files: Sequence[File], which: Ints, offsets: Ints, sizes: Ints) -> None:
        self._files, self._which, self._offsets, self._sizes = files, which, offsets, sizes
        self._cached: bool | None = None
        self._mapped = (
            self._map(which, offsets, sizes)
            if len(which) and len(files) <= MOST_FILES_AT_ONCE
            else None
        )
        self._edges = edges_of(sizes)

    def _map(self, which: Ints, offsets: Ints, sizes: Ints) -> tuple[Maps, Ints]:
        maps = Maps(self._files, which)
        return maps, np.column_stack([maps.address + maps.places(which, offsets), sizes])

    def read(self, i: int, j: int) -> Array:
        """The bytes of ranges i up to j, end to end."""
        if i == j:
            return np.empty(0, np.uint8)
        which, size = self._which[i:j], self._edges.item(j) - self._edges.item(i)
        if self._mapped:
            maps, ranges = self._mapped[0], self._mapped[1][i:j]
        elif j - i > MOST_FILES_AT_ONCE:
            return np.concatenate([self.read(i, (i + j) // 2), self.read((i + j) // 2, j)])
        else:
            maps, ranges = self._map(which, self._offsets[i:j], self._sizes[i:j])
        safe = guarded.is_available() and size <= guarded.MOST_BYTES
        if self._cached is None or not safe:
            maps.check(which)
        if self._cached is None:
            # The middle of a range, since its ends share pages with rows read before.
            middles = ranges[:, 0] - maps.address + ranges[:, 1] // 2
            self._cached = readahead.seem_cached(np.asarray(maps), middles)
        if not self._cached:
            readahead.fetch(*ranges.T)
        waits = readahead.disk_waits()
        if safe:
            data = guarded.copied(ranges, size)
        else:
            data = gather_runs(np.asarray(maps), ranges[:, 0] - maps.address, ranges[:, 1])
        if readahead.disk_waits() != waits:
            self._cached = False
        maps.check(which)
        if data is None:
            paths = sorted({self._files[number].origin.path for number in which.tolist()})
            raise DataError(f"A page of {' or '.join(paths):.500} can't be read. Check the disk.")
        return data
