"""Aligned buffers that are used again, but only once nothing refers to them."""

import math
from collections import deque
from typing import Any

import numpy as np

from jaxdata._base.arrays import Array

# JAX's CPU backend uses memory with this alignment as it is, and copies any other.
_ALIGNMENT = 64


class BufferPool:
    """Saves the page faults of fresh memory, which cost several times more than filling it.

    At most `spare` free buffers of each size are kept.
    """

    def __init__(self, spare: int) -> None:
        self._spare = spare
        self._free: dict[int, deque[tuple[Array, int]]] = {}

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        free = self._free.setdefault(size, deque(maxlen=self._spare))
        try:
            buffer = free.pop()
        except IndexError:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            buffer = memory, memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT
        return np.asarray(_Loan(buffer, free, shape, dtype))


class _Loan:
    """The base of a lent array. Views, `jax.Array`s and transfers in flight all keep it alive."""

    def __init__(
        self,
        buffer: tuple[Array, int],
        free: deque[tuple[Array, int]],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self._loan = free, buffer
        self.__array_interface__ = {
            "version": 3,
            "data": (buffer[1], False),
            "shape": shape,
            "typestr": dtype.str,
        }

    def __del__(self) -> None:
        # This can run in any thread at any moment, so it must take no lock.
        free, buffer = self._loan
        free.append(buffer)
