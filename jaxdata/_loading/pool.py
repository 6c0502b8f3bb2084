"""Aligned buffers that are used again, but only once nothing refers to them."""

import math
import mmap
import sys
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

import numpy as np

from jaxdata._base.arrays import Array

# JAX's CPU backend uses memory with this alignment as it is, and copies any other.
_ALIGNMENT = 64
_HUGE_PAGE = 2**21


class _Loan:
    """The base of a lent array. Views, `jax.Array`s and transfers in flight all keep it alive."""

    def __init__(
        self, memory: Array, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._memory = memory
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "typestr": dtype.str,
        }


def _new_memory(size: int) -> tuple[Array, int]:
    if sys.platform == "linux" and size >= _HUGE_PAGE:
        pages, alignment = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE), _HUGE_PAGE
        memory = np.frombuffer(pages, np.uint8)
        with suppress(OSError):  # Whole ones only, so that they take no more memory.
            pages.madvise(mmap.MADV_HUGEPAGE, -memory.ctypes.data % alignment, size)
    else:
        memory, alignment = np.empty(size + _ALIGNMENT, np.uint8), _ALIGNMENT
    return memory, memory.ctypes.data + -memory.ctypes.data % alignment


class BufferPool:
    """Saves the page faults of fresh memory, which cost several times more than filling it.

    Free buffers beyond `spare` of each size are let go.
    """

    def __init__(self, spare: int) -> None:
        self._spare = spare
        self._buffers: dict[weakref.ref[_Loan], tuple[Array, int]] = {}
        self._ended: defaultdict[int, deque[weakref.ref[_Loan]]] = defaultdict(deque)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        ended = self._ended[size]
        with suppress(IndexError):
            while len(ended) > self._spare:
                del self._buffers[ended.popleft()]
        try:
            memory, address = self._buffers.pop(ended.pop())
        except IndexError:
            memory, address = _new_memory(size)
        # The array interface can't name types such as bfloat16.
        plain = dtype if dtype.isbuiltin < 2 else np.dtype(f"u{dtype.itemsize}")
        loan = _Loan(memory, address, shape, plain)
        # A loan can end in any thread at any moment. A callback written in Python would swallow a
        # Ctrl-C that landed in it, and one that took a lock could deadlock.
        self._buffers[weakref.ref(loan, ended.append)] = memory, address
        return np.asarray(loan) if plain is dtype else np.asarray(loan).view(dtype)
