"""What must be worked out from a file before it can be mapped, such as an index that it lacks."""

import io
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from jaxdata._storage.cache import Cache, Unpacked
from jaxdata._storage.files import File

_MOST_IN_MEMORY = 2**20


class _Held(File):
    def __init__(self, source: File, data: bytes) -> None:
        self._source, self._data = source, data
        self.path, self.size = source.path, len(data)

    @property
    def origin(self) -> File:
        return self._source

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset:][:size]

    def map(self) -> pa.Buffer:
        return pa.py_buffer(self._data)

    def check_unchanged(self) -> None:
        self._source.check_unchanged()


def derived(
    source: File, cache: Cache | None, form: Any, write: Callable[[Any], None], about: int
) -> File:
    """What `write(sink)` makes: in memory if that is `about` a megabyte or less, else cached."""
    if about > _MOST_IN_MEMORY:
        return Unpacked(source, cache or Cache(), form, write)
    write(sink := io.BytesIO())
    return _Held(source, sink.getvalue())
