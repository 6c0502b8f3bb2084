"""The cache on local disk, and the unpacked forms of files that can't be mapped as they are."""

import os
import random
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
from jaxdata._storage.room import UNPACKED, Crowded, Room, hashed
from jaxdata._storage.staging import StagedFile

_MEND = "Pass cache=jd.Cache(folder, max_bytes) with more room, or read the file with jd.stream."
_CROWDED_PAUSES = 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 40

# When each folder may next be searched for entries that are out of date.
_next_sweep: dict[str, float] = {}


@dataclass(frozen=True)
class Cache:
    """A folder for what was fetched from URLs, and for unpacked text and Parquet columns.

    Processes can share it. When it is full, what was opened longest ago is deleted.

    Args:
        dir: The folder. The default is `jaxdata` in the user's cache folder.
        max_bytes: The most that it holds. The default is half of the room that it has on its disk.
    """

    dir: str | os.PathLike[str] | None = None
    max_bytes: int | None = None
    _room: Room = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        import platformdirs

        given = platformdirs.user_cache_dir("jaxdata") if self.dir is None else self.dir
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"A Cache's dir must be a path, not {given!r:.60}.")
        folder = absolute(local_path(os.fsdecode(given)))
        limit = None if self.max_bytes is None else integer("max_bytes", self.max_bytes, least=1)
        object.__setattr__(self, "dir", folder)
        object.__setattr__(self, "_room", Room(folder, limit))


class Unpacked(File):
    """What `write(sink)` makes of a source, kept in a cache and made again if it goes missing.

    `form` tells apart the entries of one source, and must change if what `write` makes does.
    """

    def __init__(self, source: File, cache: Cache, form: Any, write: Callable[[Any], None]) -> None:
        self._source, self._room, self._write = source, cache._room, write
        # The end of a file holds its checksum or its index, for when two writes share a time.
        version = source.version, source.read(-4096, 4096)
        name = f"{hashed(source.identity, form)}-{hashed(version)}.jaxdata"
        self.path, self._map = os.path.join(self._room.folder, name), None
        self.size = self._ensure()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        self._make_whole()
        with super().open() as stream:
            yield stream

    def native(self) -> Any:
        self._make_whole()
        return super().native()

    def _make_whole(self) -> None:
        self._map = None if self._is_damaged() else self._map
        self._ensure()

    @property
    def origin(self) -> File:
        return self._source.origin

    def map(self) -> pa.Buffer:
        if self._map is not None and self._is_damaged():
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
        if self._map is not None and self._is_damaged():
            self._map = None
            raise DataError(
                f"{self.path}, the unpacked form of {self.origin.path}, was written to while it was"
                " in use. Resume from the last state, and it is unpacked again."
            )

    def _is_damaged(self) -> bool:
        with suppress(OSError):
            status = os.stat(self.path)
            return status.st_mtime != _seal(status.st_size)
        return False

    def _whole_size(self) -> int | None:
        with suppress(OSError):
            status = os.stat(self.path)
            if status.st_mtime == _seal(status.st_size):
                return status.st_size
        return None

    def _ensure(self) -> int:
        folder = self._room.folder
        if (size := self._whole_size()) is not None:
            with suppress(OSError):
                os.utime(self.path, (time.time(), _seal(size)))
            return size
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            for pause in _CROWDED_PAUSES:
                with suppress(Crowded):
                    return self._unpack_once()
                time.sleep(random.SystemRandom().uniform(0, pause))
            return self._unpack_once()
        except DataError:
            raise
        except OSError as error:
            raise DataError(
                f"{self._source.path} can't be unpacked into the cache {folder}:"
                f" {error.strerror or error}. {_MEND}"
            ) from None

    def _unpack_once(self) -> int:
        from filelock import FileLock

        prefix = f"jaxdata-{os.path.basename(self.path)[:2]}"
        # The rename makes a race safe. The lock only saves the losers their work.
        with FileLock(os.path.join(self._room.folder, f".{prefix}.lock")):
            size = self._whole_size()
            return self._unpack(f"{prefix}-") if size is None else size

    def _unpack(self, prefix: str) -> int:
        self._source.check_unchanged()
        self._sweep(prefix)
        with StagedFile(self.path, prefix) as staged:
            sink = _Sink(staged.stream, self._room, self._source.path)
            self._write(sink)
            self._source.check_unchanged()
            staged.stream.truncate()
            staged.finish(modified=_seal(sink.size))
            # Under the lock, or a process that is measuring the folder could miss both names.
            with self._room.taken(0):
                staged.publish()
        return sink.size

    def _sweep(self, prefix: str) -> None:
        """Deletes this entry's older versions, and what killed writers left."""
        (folder, name), began = os.path.split(self.path), time.time()
        # With thousands of small entries, listing them for each new one would take all the time.
        if began >= _next_sweep.get(folder, 0):
            for other in (names := os.listdir(folder)):
                if (UNPACKED.fullmatch(other) and other[:24] == name[:24]) or other.startswith(
                    f".{prefix}"
                ):
                    with suppress(FileNotFoundError):
                        os.unlink(os.path.join(folder, other))
            _next_sweep[folder] = time.time() + 10 * (time.time() - began) * (len(names) > 256)


def _seal(size: int) -> int:
    """The modification time of a whole entry. Cutting it or writing to it gives it another."""
    return 10**9 + 2 * (size % 10**8)


class _Sink:
    closed = False

    def __init__(self, stream: BinaryIO, room: Room, source: str) -> None:
        self._stream, self._room, self._source = stream, room, source
        self.size = self._taken = 0

    def write(self, data: Any) -> None:
        check_wanted()
        self.size += len(data)
        if self.size > self._taken:
            if self.size > (limit := self._room.limit()):
                raise DataError(
                    f"{self._source} unpacks to more than the {self._room.max_bytes:,} bytes that"
                    f" the cache {self._room.folder} may hold. {_MEND}"
                )
            more = min(self.size + min(limit // 256, 2**22), limit) - self._taken
            with self._room.taken(more):
                self._stream.truncate(self._taken + more)
            self._taken += more
        self._stream.write(data)
