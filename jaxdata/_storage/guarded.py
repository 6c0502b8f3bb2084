"""Has the kernel copy from maps. A page that is gone then fails the call, and not the process.

It is also one call, outside the GIL, however many ranges there are and whatever their sizes.
"""

import ctypes
import os
import sys
from functools import cache

import numpy as np

from jaxdata._base.arrays import Array, Ints

if sys.platform == "linux":
    _write = ctypes.CDLL(None).process_vm_writev
    _write.argtypes, _write.restype = [ctypes.c_long] * 6, ctypes.c_long

_RANGES_A_CALL = 1024
MOST_BYTES = 2**30
_Range, _first_byte = ctypes.c_size_t * 2, ctypes.c_char.from_buffer


@cache
def is_available() -> bool:
    """Some sandboxes refuse the call."""
    one = np.ones(1, np.uint8)
    return sys.platform == "linux" and copied(np.array([[one.ctypes.data, 1]]), 1) is not None


def _address(array: Array) -> int:
    return ctypes.addressof(_first_byte(array.data))  # Several times as quick as `array.ctypes`.


def copied(ranges: Ints, size: int) -> Array | None:
    """The `size` bytes in these rows of an address and a size, or None if one can't be read."""
    out, done = np.empty(size, np.uint8), 0
    source, target = _address(ranges), _address(out)
    for first in range(0, len(ranges), _RANGES_A_CALL):
        # The ranges are the local side, which the kernel reads without pinning each one's pages.
        rest, count = _Range(target + done, size - done), min(len(ranges) - first, _RANGES_A_CALL)
        done += max(
            _write(os.getpid(), source + 16 * first, count, ctypes.addressof(rest), 1, 0), 0
        )
    return out if done == size else None
