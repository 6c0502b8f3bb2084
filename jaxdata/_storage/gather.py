"""Reads from many places in many mapped files, in a few numpy calls.

The maps all lie in one address space, so one array can stretch over them and one fancy index can
read from them all. That array also covers whatever lies between the maps: it never leaves this
module, and every address is held to its own file first.
"""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from jaxdata._base.arrays import Array, Ints, edges_of, expand
from jaxdata._storage import readahead
from jaxdata._storage.files import File

MOST_FILES_AT_ONCE = 4096

# Ranges of mixed sizes are copied in equal pieces, the largest of these that fits.
_PIECES = (4096, 512, 64, 8, 1)
# Wider rows could take the size of an array over the whole address space past int64.
_WIDEST_ROW = 2**15


class Maps:
    """Keeps some files mapped, as one stretch of memory. Read inside a `with` block.

    A file that was cut would give SIGBUS or zeros, so each is checked on the way in and out.
    """

    def __init__(self, files: Sequence[File], which: Ints) -> None:
        self._numbers = sorted(set(which.tolist()))
        self._files = [files[number] for number in self._numbers]
        self._maps = [file.map() for file in self._files]
        self._addresses = [each.address for each in self._maps]
        self._address = min(self._addresses)
        size = max(each.address + each.size for each in self._maps) - self._address
        self.__array_interface__ = {
            "version": 3,
            "data": (self._address, True),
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
        numbers = _at_every_byte(np.asarray(self), dtype)
        width = numbers.itemsize
        sizes = np.array([file.size for file in self._files])[np.searchsorted(self._numbers, which)]
        offsets = np.minimum(offsets, sizes - width)
        starts = self._places(which, offsets)
        last = ((sizes - offsets) // width - 1).view(np.uint64)

        def take(index: Ints) -> Array:
            places = starts + width * np.minimum(index.view(np.uint64), last).view(np.int64)
            addresses = self._address + places.ravel()
            if not readahead.seem_cached(addresses):
                readahead.fetch(addresses, width)
            return numbers[places]

        return take

    def _places(self, which: Ints, offsets: Ints) -> Ints:
        if len(self._files) == 1:
            return offsets
        starts = np.array(self._addresses) - self._address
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
        self._size_changes = edges_of(sizes[1:] != sizes[:-1])
        self._cached: bool | None = None

    def read(self, i: int, j: int) -> Array:
        """The bytes of ranges i up to j, end to end."""
        if i == j:
            return np.empty(0, np.uint8)
        if self._many_files and j - i > MOST_FILES_AT_ONCE:
            return np.concatenate([self.read(i, (i + j) // 2), self.read((i + j) // 2, j)])
        which, sizes = self._which[i:j], self._sizes[i:j]
        with Maps(self._files, which) as maps:
            starts = maps._places(which, self._offsets[i:j])
            if self._cached is None:
                # The middle of a range, since its ends share pages with rows read before.
                self._cached = readahead.seem_cached(maps._address + starts + sizes // 2)
            if not self._cached:
                readahead.fetch(maps._address + starts, sizes)
            waits = readahead.disk_waits()
            alike = self._size_changes[i] == self._size_changes[j - 1] and sizes[0] <= _WIDEST_ROW
            data = (
                _copy_rows(maps, starts, sizes[0]) if alike else _copy_pieces(maps, starts, sizes)
            )
            if readahead.disk_waits() != waits:
                self._cached = False
        return data


def _copy_rows(maps: Maps, starts: Ints, size: int) -> Array:
    memory = np.asarray(maps)
    # Two axes, because numpy keeps the GIL for a few items, however wide they are.
    rows: Array = np.ndarray((len(memory) - size + 1, size), np.uint8, memory, strides=(1, 1))
    return rows[starts].reshape(-1)


def _copy_pieces(maps: Maps, starts: Ints, sizes: Ints) -> Array:
    edges = edges_of(sizes)
    out = np.empty(edges[-1], np.uint8)
    left = np.arange(len(sizes))
    for piece in _PIECES:
        fits = sizes[left] >= piece
        these, left = left[fits], left[~fits]
        if len(these):
            counts = -(-sizes[these] // piece)
            these = these.repeat(counts)
            # A range's last piece steps back to end with it, and copies some bytes twice.
            within = np.minimum(expand(0, counts) * piece, sizes[these] - piece)
            pieces = _at_every_byte(np.asarray(maps), f"V{piece}")[starts[these] + within]
            _at_every_byte(out, f"V{piece}")[edges[these] + within] = pieces
    return out


def _at_every_byte(data: Array, dtype: str) -> Array:
    """A view whose item i begins at byte i, so that items may be unaligned and may overlap."""
    return np.ndarray((len(data) - np.dtype(dtype).itemsize + 1,), dtype, data, strides=(1,))
