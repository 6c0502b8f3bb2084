"""Remote objects as files: held to the version that was opened, and read through the cache."""

import io
import mmap
import sys
import uuid
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from jaxdata._base.arrays import Array, Ints, groups
from jaxdata._storage.backends import Meta
from jaxdata._storage.cache import Cache, Unpacked
from jaxdata._storage.downloads import Download
from jaxdata._storage.extents import Extents
from jaxdata._storage.files import File
from jaxdata._storage.stores import Store
from jaxdata._storage.urls import root_and_key

PAGE = 4096
# The pages of indexes that a process keeps in memory. The others are in the cache.
_MOST_PAGES = 2**15
# Wanting this many pages of a small file, and one in this many, it is quicker to fetch them all.
_MANY, _SMALL_PAGES = 32, 2**13
_LONGEST_READ_AHEAD = 2**25
_NO_RESERVE = 0x4000 * (sys.platform == "linux")

_filled: deque[tuple["weakref.ref[RemoteFile]", int]] = deque()
_pages_held = 0


class RemoteFile(File):
    is_remote = True

    def __init__(self, url: str, store: Store, meta: Meta, cache: Cache) -> None:
        self.path, self.size, self.changed_at = url, meta.size, meta.modified or 0.0
        self._store, self._meta, self._cache, self._map = store, meta, cache, None
        # A time can't tell apart two writes in one second, so no other opening shares such bytes.
        self.version = meta.size, meta.version or uuid.uuid4().hex
        self._key = root_and_key(url)[1]
        self._extents = Extents(cache, (self.identity, self.version))

    @property
    def identity(self) -> Any:
        return root_and_key(self.path), self._store.identity

    def check_unchanged(self) -> None:
        """Every response is checked instead."""

    def fill(self, start: int, out: Array) -> None:
        """Writes the bytes from `start` on into `out`. Only what the cache lacks is fetched."""
        first, end = self._extents.read(start, out)
        if first < end:
            data = self._store.get(self.path, self._key, self._meta, first, end)
            out[first - start : end - start] = np.frombuffer(data, np.uint8)
            self._extents.add(first, out[first - start : end - start])

    def read(self, offset: int, size: int) -> bytes:
        start = min(offset if offset >= 0 else max(0, self.size + offset), self.size)
        if (stop := min(start + size, self.size)) == start:
            return b""
        if stop - start <= PAGE and self.size <= _SMALL_PAGES * PAGE:
            pages = self.map()
            fill_pages([pages], np.zeros(2, np.int64), np.array([start, stop - 1]) // PAGE)
            return pages.bytes[start:stop].tobytes()
        which, starts, sizes = np.array([[0], [start], [stop - start]])
        return Download([self], which, starts, sizes, urgent=True).whole().tobytes()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with _Stream(self) as stream:
            yield stream  # type: ignore[misc]

    def native(self) -> Any:
        return pa.PythonFile(_Stream(self), "r")

    def local(self) -> File:
        return Unpacked(self, self._cache, "copy", self._copy)

    def map(self) -> "Pages":
        pages = self._map = self._map or Pages(self)
        return pages

    def _copy(self, sink: Any) -> None:
        for start in range(0, self.size, _LONGEST_READ_AHEAD):
            sink.write(self.read(start, _LONGEST_READ_AHEAD))


class Pages:
    """Room for all of a file's bytes. Only the pages that `fill_pages` has fetched take memory."""

    def __init__(self, file: RemoteFile) -> None:
        private = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE | _NO_RESERVE}
        memory = mmap.mmap(-1, file.size, **private)
        if sys.platform == "linux" and file.size > 2**21:
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.file, self.bytes = weakref.ref(file), np.frombuffer(memory, np.uint8)
        self.address, self.size = self.bytes.ctypes.data, file.size
        self.present = np.zeros(-(-file.size // PAGE), bool)


def fill_pages(maps: Sequence[Any], which: Ints, numbers: Ints) -> None:
    """Fetches, all at once, those of these pages of `maps[which]` that are missing."""
    global _pages_held
    wanted = []
    for k, these in groups(which):
        if isinstance(pages := maps[k], Pages):
            missing = np.unique(numbers[these][~pages.present[numbers[these]]])
            if len(missing) >= _MANY and len(pages.present) <= min(
                _MANY * len(missing), _SMALL_PAGES
            ):
                missing = np.flatnonzero(~pages.present)
            wanted += [(pages, missing)] * bool(len(missing))
    if not wanted:
        return
    files = [pages.file() for pages, _ in wanted]
    owners = np.arange(len(wanted)).repeat([len(missing) for _, missing in wanted])
    starts = np.concatenate([missing for _, missing in wanted]) * PAGE
    sizes = np.minimum(np.array([pages.size for pages, _ in wanted])[owners] - starts, PAGE)
    data, at = Download(files, owners, starts, sizes, urgent=True).read(0, len(starts)), 0
    for owner, start, size in zip(owners.tolist(), starts.tolist(), sizes.tolist(), strict=True):
        wanted[owner][0].bytes[start : start + size] = data[at : (at := at + size)]
    for pages, missing in wanted:
        pages.present[missing] = True
        _filled.append((pages.file, len(missing)))
        _pages_held += len(missing)
    while _pages_held > _MOST_PAGES and _filled:
        oldest, count = _filled.popleft()
        _pages_held -= count
        if (file := oldest()) is not None:
            file._map = None


class _Stream(io.RawIOBase):
    """The longer it is read in turn, the further it reads ahead."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._place, self._start, self._held, self._run = file, 0, 0, b"", 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def tell(self) -> int:
        return self._place

    def seek(self, offset: int, whence: int = 0) -> int:
        place = offset + (0, self._place, self._file.size)[whence]
        self._place, self._run = place, self._run * (place == self._place)
        return place

    def read(self, size: int = -1) -> bytes:
        size = max(0, min(self._file.size if size < 0 else size, self._file.size - self._place))
        at = self._place - self._start
        data = self._held[at : at + size] if at >= 0 else b""
        if len(data) < size:
            self._start, more = self._place + len(data), size - len(data)
            self._held = self._file.read(
                self._start, max(more, min(self._run, _LONGEST_READ_AHEAD))
            )
            data += self._held[:more]
        self._place, self._run = self._place + size, self._run + size
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
