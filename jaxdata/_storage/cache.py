"""The cache on local disk: unpacked forms of files that can't be mapped as they are."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import pyarrow as pa

from jaxdata._base.arguments import integer
from jaxdata._base.cancelling import check_wanted
from jaxdata._base.errors import DataError, MissingFileError
from jaxdata._storage.files import File
from jaxdata._storage.listing import absolute, local_path
from jaxdata._storage.staging import StagedFile

# What was unpacked, then which version of its source. Nothing else in the folder is ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{24}-[0-9a-f]{24}\.jaxdata")
_MEND = "Pass cache=jd.Cache(folder, max_bytes) with more room, or read the file with jd.stream."


@dataclass(frozen=True)
class Cache:
    """A folder for the unpacked forms of compressed files and of Parquet columns.

    Processes can share it. When it is full, what was opened longest ago is deleted.

    Args:
        dir: The folder. The default is `jaxdata` in the user's cache folder.
        max_bytes: The most that it holds. The default is half of the room that it has on its disk.
    """

    dir: str | os.PathLike[str] | None = None
    max_bytes: int | None = None
    _room: "_Room" = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        import platformdirs

        given = platformdirs.user_cache_dir("jaxdata") if self.dir is None else self.dir
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"A Cache's dir must be a path, not {given!r:.60}.")
        folder = absolute(local_path(os.fsdecode(given)))
        limit = None if self.max_bytes is None else integer("max_bytes", self.max_bytes, least=1)
        object.__setattr__(self, "dir", folder)
        object.__setattr__(self, "_room", _Room(folder, limit))


class Unpacked(File):
    """What `write(sink)` makes of a source, kept in a cache and made again if it goes missing.

    `form` tells apart the entries of one source, and must change if what `write` makes does.
    """

    def __init__(self, source: File, cache: Cache, form: Any, write: Callable[[Any], None]) -> None:
        self._source, self._room, self._write = source, cache._room, write
        # The end of a file holds its checksum or its index, for when two writes share a time.
        version = source.version, source.read(-4096, 4096)
        name = f"{_hash(os.path.realpath(source.path), form)}-{_hash(version)}.jaxdata"
        self.path, self._map = os.path.join(self._room.folder, name), None
        self.size = self._ensure()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        self._ensure()
        with super().open() as stream:
            yield stream

    @property
    def origin(self) -> File:
        return self._source

    def map(self) -> pa.Buffer:
        if self._map is not None and self._whole_size() is None and os.path.exists(self.path):
            self._map = None
        # Another process may evict the entry before it is mapped, but not after.
        for _ in range(3):
            if self._map is None:
                self._ensure()
            with suppress(MissingFileError):
                return super().map()
        return super().map()

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def _whole_size(self) -> int | None:
        with suppress(OSError):
            status = os.stat(self.path)
            if status.st_mtime == _seal(status.st_size):
                return status.st_size
        return None

    def _ensure(self) -> int:
        from filelock import FileLock

        folder, name = os.path.split(self.path)
        if (size := self._whole_size()) is not None:
            with suppress(OSError):
                os.utime(self.path, (time.time(), _seal(size)))
            return size
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            # The rename makes a race safe. The lock only saves the losers their work.
            with FileLock(os.path.join(folder, f".jaxdata-{name[:2]}.lock")):
                size = self._whole_size()
                return self._unpack(f"jaxdata-{name[:2]}-") if size is None else size
        except DataError:
            raise
        except OSError as error:
            raise DataError(
                f"{self._source.path} can't be unpacked into the cache {folder}:"
                f" {error.strerror or error}. {_MEND}"
            ) from None

    def _unpack(self, prefix: str) -> int:
        self._source.check_unchanged()
        self._room.look(os.path.basename(self.path), prefix)
        with StagedFile(self.path, prefix) as staged:
            sink = _Sink(staged.stream, self._room, self._source.path)
            self._write(sink)
            self._source.check_unchanged()
            staged.finish(modified=_seal(sink.size))
            staged.publish()
        self._room.add(os.path.basename(self.path), sink.size)
        return sink.size


def _hash(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _seal(size: int) -> int:
    """The modification time of a whole entry. Cutting it or writing to it gives it another."""
    return 10**9 + 2 * (size % 10**8)


class _Sink:
    closed = False

    def __init__(self, stream: BinaryIO, room: "_Room", source: str) -> None:
        self._stream, self._room, self._source, self.size = stream, room, source, 0

    def write(self, data: Any) -> None:
        check_wanted()
        self.size += len(data)
        if self.size > self._room.limit:
            raise DataError(
                f"{self._source} unpacks to more than the {self._room.limit:,} bytes that the cache"
                f" {self._room.folder} may hold. {_MEND}"
            )
        self._room.take(len(data))
        self._stream.write(data)


class _Room:
    """The entries of a folder, least recently opened first, as this process last saw them."""

    def __init__(self, folder: str, max_bytes: int | None) -> None:
        self.folder, self._max_bytes = folder, max_bytes
        self.limit = self._held = 0
        self._entries: list[tuple[float, int, str]] = []
        self._next_look = 0.0

    def look(self, name: str, prefix: str) -> None:
        """Before `name` is written. Deletes its older versions, and what killed writers left."""
        began = time.time()
        # With thousands of small entries, listing them for each new one would take all the time.
        if began < self._next_look:
            return
        entries, unfinished = [], 0
        for other in os.listdir(self.folder):
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(other) and other[:24] != name[:24]:
                    status = os.stat(os.path.join(self.folder, other))
                    entries.append((status.st_atime, status.st_size, other))
                elif _ENTRY.fullmatch(other) or other.startswith(f".{prefix}"):
                    os.unlink(os.path.join(self.folder, other))
                elif other.startswith(".jaxdata-") and other.endswith(".tmp"):
                    unfinished += os.stat(os.path.join(self.folder, other)).st_size
        self._entries = sorted(entries)
        self._held = unfinished + sum(size for _, size, _ in entries)
        self.limit = self._max_bytes or (shutil.disk_usage(self.folder).free + self._held) // 2
        self._next_look = time.time() + 10 * (time.time() - began) * (len(entries) > 256)

    def take(self, size: int) -> None:
        self._held += size
        with suppress(IndexError):
            while self._held > self.limit:
                _, freed, name = self._entries.pop(0)
                self._held -= freed
                with suppress(OSError):
                    os.unlink(os.path.join(self.folder, name))

    def add(self, name: str, size: int) -> None:
        self._entries.append((time.time(), size, name))
