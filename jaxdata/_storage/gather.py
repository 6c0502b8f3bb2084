"""Reads from many places in many mapped files, in a few numpy calls.

The maps all lie in one address space, so one array can stretch over them and one fancy index can
read from them all. That array also covers whatever lies between the maps: it never leaves this
module, and every address is held to its own file first.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from jaxdata._base.arrays import Array, Ints, edges_of, expand
from jaxdata._storage import readahead
from jaxdata._storage.files import File

MOST_FILES_AT_ONCE = 4096

# Ranges of mixed sizes are copied in equal pieces, the largest of these that fits.
_PIECES = (4096, 512, 64, 8, 1)
# Wider items could take the size of an array over the whole address space past int64.
_WIDEST_ITEM = 2**15


class _Memory:
    """The addresses from the first of some maps to the last. Keeps them mapped."""

    def __init__(self, maps: list[pa.Buffer]) -> None:
        self._maps = maps
        self.start = min(each.address for each in maps)
        size = max(each.address + each.size for each in maps) - self.start
        self.__array_interface__ = {
            "version": 3,
            "data": (self.start, True),
            "shape": (size,),
            "typestr": "|u1",
        }


@dataclass(frozen=True)
class Lanes:
    """A mapped file for each *lane*: each place on the last axis of the offsets to be read."""

    _memory: _Memory
    _starts: Ints
    _sizes: Ints

    def take(self, lanes: Ints) -> "Lanes":
        return replace(self, _starts=self._starts[lanes], _sizes=self._sizes[lanes])

    def numbers(self, offsets: Ints, dtype: str) -> Array:
        """The number at each byte offset. An offset outside its file reads the file's last one."""
        last = (self._sizes - np.dtype(dtype).itemsize).view(np.uint64)
        inside = np.minimum(offsets.view(np.uint64), last).view(np.int64)
        return _at_every_byte(np.asarray(self._memory), dtype)[self._starts + inside]

    def ranges(self, offsets: Ints, sizes: Ints) -> Array:
        """The bytes of a non-empty range in each lane, end to end."""
        if ((offsets < 0) | (sizes <= 0) | (sizes > self._sizes - offsets)).any():
            raise IndexError("A range lies outside its file.")
        starts = self._starts + offsets
        readahead.fetch(self._memory.start + starts, sizes)
        if sizes[0] <= _WIDEST_ITEM and (sizes == sizes[0]).all():
            return self._pieces(starts, sizes[0]).view(np.uint8).reshape(-1)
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
                pieces = self._pieces(starts[these] + within, piece)
                _at_every_byte(out, f"V{piece}")[edges[these] + within] = pieces
        return out

    def _pieces(self, starts: Ints, size: int) -> Array:
        return _at_every_byte(np.asarray(self._memory), f"V{size}")[starts]


@contextmanager
def mapped(files: Sequence[File], which: Ints) -> Iterator[Lanes]:
    """Lanes over `files[which]`, which must not be empty.

    A file that was cut would give SIGBUS or zeros, so each is checked before and after the reads.
    """
    numbers, lanes = np.unique(which, return_inverse=True)
    used = [files[number] for number in numbers.tolist()]
    for file in used:
        file.check_unchanged()
    maps = [file.map() for file in used]
    memory = _Memory(maps)
    starts, sizes = np.array([(each.address - memory.start, each.size) for each in maps]).T
    yield Lanes(memory, starts[lanes], sizes[lanes])
    for file in used:
        file.check_unchanged()


def _at_every_byte(data: Array, dtype: str) -> Array:
    """A view whose item i begins at byte i, so that items may be unaligned and may overlap."""
    return np.ndarray((len(data) - np.dtype(dtype).itemsize + 1,), dtype, data, strides=(1,))
