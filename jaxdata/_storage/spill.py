"""Arrays that grow with the data, kept out of the process's own memory."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxdata._base.arrays import Array
from jaxdata._base.errors import DataError

_MOST_IN_MEMORY = 2**23


class Spill:
    """Written in parts. Past a few megabytes it is a file without a name, which is then mapped."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype, self._held = np.dtype(dtype), bytearray()
        self._file: IO[bytes] | None = None

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def append(self, values: ArrayLike) -> None:
        self._held += np.asarray(values).astype(self._dtype).tobytes()
        if len(self._held) > _MOST_IN_MEMORY:
            self._write()

    def array(self) -> Array:
        if self._file is None:
            return np.frombuffer(self._held, self._dtype)
        self._write()
        with _explained():
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, self._dtype)

    def _write(self) -> None:
        with _explained():
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            while self._held:
                del self._held[: self._file.write(self._held)]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"A temporary file for the plan of the rows can't be written ({error}). Set TMPDIR to a"
            " folder with 10 bytes free for each document."
        ) from None
