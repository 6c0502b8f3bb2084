"""Tells the kernel which pages a read will touch, so that they come from disk together.

Left alone, it fetches one range at a time, and dozens of times more bytes than the range has.
"""

import ctypes
import mmap
import sys

import numpy as np

from jaxdata._base.arrays import Ints, expand

if sys.platform == "win32":

    def _advise(address: int, size: int, advice: str) -> None:
        pass

    def disk_waits() -> int:
        return 0

else:
    import resource

    # PyDLL keeps the GIL. Beside a busy thread, each release could cost 5 ms.
    _madvise = ctypes.PyDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    _WHO = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)

    def _advise(address: int, size: int, advice: str) -> None:
        _madvise(address, size, getattr(mmap, advice))

    def disk_waits() -> int:
        """How often this thread has touched a page that then had to be read."""
        return resource.getrusage(_WHO).ru_majflt


# Linux cuts each request down to the disk's read-ahead size, which is this by default.
_LARGEST_REQUEST = 128 * 1024
_PROBES = 16


def expect_jumps(address: int, size: int) -> None:
    _advise(address, size, "MADV_RANDOM")


def fetch(addresses: Ints, sizes: Ints) -> None:
    """Starts to read these ranges of mapped files."""
    order = addresses.argsort()
    starts = addresses[order] & -mmap.PAGESIZE
    stops = np.maximum.accumulate((addresses + sizes)[order])
    apart = starts[1:] > stops[:-1]
    starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
    counts = -((starts - stops) // _LARGEST_REQUEST)
    starts = starts.repeat(counts) + expand(0, counts) * _LARGEST_REQUEST
    sizes = np.minimum(stops.repeat(counts) - starts, _LARGEST_REQUEST)
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        _advise(start, size, "MADV_WILLNEED")


def seem_cached(addresses: Ints, sizes: Ints) -> bool:
    """Touches a few of these non-empty ranges, and stops at the first that waits for the disk.

    Fetching cached pages would cost more than copying them. `mincore` can't say which those are:
    it calls every page cached in a file that the process may not write.
    """
    waits = disk_waits()
    stride = -(-len(addresses) // _PROBES)
    # The middle of a range, since its ends share pages with rows that were read before.
    for address in (addresses[::stride] + sizes[::stride] // 2).tolist():
        ctypes.string_at(address, 1)
        if disk_waits() != waits:
            return False
    return True
