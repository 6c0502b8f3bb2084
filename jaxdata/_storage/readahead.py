"""Tells the kernel which pages a read will touch, so that they come from disk together.

Left alone, it fetches one range at a time, and dozens of times more bytes than the range has.
"""

import ctypes
import mmap
import os

import numpy as np

from jaxdata._base.arrays import Ints, expand

if os.name == "posix":
    import resource

    # PyDLL keeps the GIL. Beside a busy thread, each release could cost 5 ms.
    _madvise = ctypes.PyDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

# Linux cuts each request down to the disk's read-ahead size, which is this by default.
_LARGEST_REQUEST = 128 * 1024
_PROBES = 16


def expect_jumps(address: int, size: int) -> None:
    if os.name == "posix":
        _madvise(address, size, mmap.MADV_RANDOM)


def fetch(addresses: Ints, sizes: Ints) -> None:
    """Starts to read these non-empty ranges of mapped files, unless they seem to be in memory."""
    if os.name != "posix" or _seem_cached(addresses, sizes):
        return
    order = addresses.argsort()
    starts = addresses[order] & -mmap.PAGESIZE
    stops = np.maximum.accumulate((addresses + sizes)[order])
    apart = starts[1:] > stops[:-1]
    starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
    counts = -((starts - stops) // _LARGEST_REQUEST)
    starts = starts.repeat(counts) + expand(0, counts) * _LARGEST_REQUEST
    sizes = np.minimum(stops.repeat(counts) - starts, _LARGEST_REQUEST)
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        _madvise(start, size, mmap.MADV_WILLNEED)


def _seem_cached(addresses: Ints, sizes: Ints) -> bool:
    """Touches a few of the ranges, and stops at the first that has to wait for the disk.

    Advice on cached pages would cost more than copying them. `mincore` can't say which those
    are: it calls every page cached in a file that the process may not write.
    """
    who = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
    faults = resource.getrusage(who).ru_majflt
    stride = -(-len(addresses) // _PROBES)
    # The middle of a range, since its ends share pages with rows that were read before.
    for address in (addresses[::stride] + sizes[::stride] // 2).tolist():
        ctypes.string_at(address, 1)
        if resource.getrusage(who).ru_majflt != faults:
            return False
    return True
