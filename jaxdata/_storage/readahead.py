"""Tells the kernel which pages a read will touch, so that they come from disk together.

Left alone, it fetches one range at a time, and dozens of times more bytes than the range has.
"""

import ctypes
import mmap
import os
import sys
from contextlib import suppress

import numpy as np

from jaxdata._base.arrays import Array, Ints, expand

if sys.platform != "win32":
    import resource

    # PyDLL keeps the GIL. Beside a busy thread, each release could cost 5 ms.
    _madvise = ctypes.PyDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    _WHO = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
if sys.platform == "linux":
    _syscall = ctypes.CDLL(None).syscall
    _syscall.argtypes, _syscall.restype = [ctypes.c_long] * 6, ctypes.c_long

_PROCESS_MADVISE, _RANGES_A_CALL = 440, 1024
# Linux cuts each request down to the disk's read-ahead size, which is this by default.
_LARGEST_REQUEST = 128 * 1024
_PROBES = 16


def expect_jumps(address: int, size: int) -> None:
    if sys.platform != "win32":
        _madvise(address, size, mmap.MADV_RANDOM)


def disk_waits() -> int:
    """How often this thread has touched a page that then had to be read."""
    return 0 if sys.platform == "win32" else resource.getrusage(_WHO).ru_majflt


def fetch(addresses: Ints, sizes: Ints | int) -> None:
    """Starts to read these ranges of mapped files."""
    order = addresses.argsort()
    starts = addresses[order] & -mmap.PAGESIZE
    stops = np.maximum.accumulate((addresses + sizes)[order])
    apart = starts[1:] > stops[:-1]
    starts, stops = starts[np.append(True, apart)], stops[np.append(apart, True)]
    counts = -((starts - stops) // _LARGEST_REQUEST)
    starts = starts.repeat(counts) + expand(0, counts) * _LARGEST_REQUEST
    sizes = np.minimum(stops.repeat(counts) - starts, _LARGEST_REQUEST)
    ranges = np.column_stack([starts, sizes])
    for first in range(0, len(ranges), _RANGES_A_CALL):
        some = ranges[first : first + _RANGES_A_CALL]
        if sys.platform != "win32" and not _fetch_in_one_call(some):
            for start, size in some.tolist():
                _madvise(start, size, mmap.MADV_WILLNEED)


def _fetch_in_one_call(ranges: Ints) -> bool:
    """Releases the GIL, and just once. Older kernels lack the call, or keep it for root."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            process = os.pidfd_open(os.getpid())
            try:
                table, count = ranges.ctypes.data, len(ranges)
                return _syscall(_PROCESS_MADVISE, process, table, count, mmap.MADV_WILLNEED, 0) > 0
            finally:
                os.close(process)
    return False


def seem_cached(memory: Array, places: Ints) -> bool:
    """Touches a few of these places in some maps, and notes whether that waited for the disk.

    Fetching cached pages would cost more than copying them. `mincore` can't say which those are:
    it calls every page cached in a file that the process may not write.
    """
    waits = disk_waits()
    memory.take(places.ravel()[:: -(-places.size // _PROBES)], mode="clip")
    return disk_waits() == waits
