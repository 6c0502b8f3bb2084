"""Learns from one system call that none of many files has changed.

A `stat` of each file in a batch can cost more than copying its tokens. On a local disk, Linux can
tell that nobody has a file open for writing, and then reports whoever opens or changes it.
"""

import ctypes
import math
import os
import signal
import struct
import sys
import threading
import time
import weakref
from collections.abc import Sequence

from jaxdata._base.errors import DataError
from jaxdata._storage.files import File

# Processes that share files disturb each other's watches as they renew their own, so they wait.
_QUIET_SECONDS = 0.5
# The system's limit is shared with the user's other programs.
_MOST_WATCHES = 4096
_OPENED = 0x20
# And modified, its attributes changed, closed after writing, deleted and moved.
_EVENTS = _OPENED | 0x2 | 0x4 | 0x8 | 0x400 | 0x800
# ext4, XFS, Btrfs, ZFS and tmpfs. Elsewhere, another machine or a lower layer may write unseen.
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994}

if sys.platform == "linux":
    import fcntl

    _libc = ctypes.PyDLL(None)


class _Watch:
    """One for each inode, for as long as a `File` of it lives."""

    def __init__(self, number: int) -> None:
        self.number, self.events = number, 0


class _Watcher:
    """Use it under its `lock`."""

    def __init__(self) -> None:
        self.lock, self.last_event, self._process = threading.Lock(), -math.inf, os.getpid()
        self._descriptor, self._buffer = -1, ctypes.create_string_buffer(2**14)
        if sys.platform == "linux":
            self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches = weakref.WeakValueDictionary[int, _Watch]()
        # Each file's watch, and the events that it had had when the file was last found sound.
        self._sound = weakref.WeakKeyDictionary[File, tuple[_Watch, int]]()
        self._broken = self._descriptor < 0

    def take_events(self, own: _Watch | None = None) -> None:
        """The opening of `own` is no news."""
        while sys.platform == "linux" and not self._broken:
            self._broken = True  # If Ctrl-C loses an event, no watch can be trusted again.
            size = _libc.read(self._descriptor, self._buffer, len(self._buffer))
            for number, mask, *_ in struct.iter_unpack(
                "iIII", ctypes.string_at(self._buffer, max(size, 0))
            ):
                if own is None or (number, mask) != (own.number, _OPENED):
                    self.last_event = time.monotonic()
                    overflowed = list(self._watches.values()) if number < 0 else []
                    for watch in filter(None, [self._watches.get(number), *overflowed]):
                        watch.events += 1
            self._broken = False
            if size <= 0:
                return
        self.last_event = math.inf

    def vouches_for(self, file: File) -> bool:
        """Whether it is unchanged, and can't change without an event."""
        watch, events = self._sound.get(file) or (self._watch(file), -1)
        if watch is None or watch.events == events:
            return watch is not None
        self._sound[file] = watch, -1
        try:
            with open(file.path, "rb", buffering=0) as opened:
                self.take_events(own=watch)
                events, watch.events = watch.events, watch.events + 1
                _check_no_writer(opened.fileno())
                watch.events = events
            file.check_unchanged()
        except (OSError, DataError):  # The error belongs to the step that reads that file.
            self.last_event = time.monotonic()
            return False
        self._sound[file] = watch, events
        return True

    def _watch(self, file: File) -> _Watch | None:
        if sys.platform != "linux" or type(file) is not File or len(self._watches) >= _MOST_WATCHES:
            return None
        path, about = os.fsencode(file.path), (ctypes.c_ulong * 32)()
        if _libc.statfs(path, about) or about[0] not in _LOCAL:
            return None
        if (number := _libc.inotify_add_watch(self._descriptor, path, _EVENTS)) < 0:
            return None
        if (watch := self._watches.setdefault(number, new := _Watch(number))) is new:
            weakref.finalize(watch, self._unwatch, number).atexit = False
        return watch

    def _unwatch(self, number: int) -> None:
        # A forked child shares the descriptor. The file may have a new watch of that number.
        if sys.platform == "linux" and os.getpid() == self._process and number not in self._watches:
            _libc.inotify_rm_watch(self._descriptor, number)


def _check_no_writer(descriptor: int) -> None:
    """A lease is refused if there is one, even through a map, and to all but the file's owner."""
    if sys.platform == "linux":
        # A writer that comes just now has us sent a signal, and this one is ignored by default.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


_watchers: dict[int, _Watcher] = {}


class Watched:
    """Some mapped files."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files, self._hopeless = files, False
        self._sound_after: tuple[_Watcher, float] | None = None

    def are_unchanged(self) -> bool:
        """False if only checking each one can tell."""
        process = os.getpid()
        watcher = _watchers.get(process) or _watchers.setdefault(process, _Watcher())
        if self._hopeless or not watcher.lock.acquire(blocking=False):
            return False
        try:
            watcher.take_events()
            if self._sound_after != (now := (watcher, watcher.last_event)):
                if time.monotonic() < watcher.last_event + _QUIET_SECONDS:
                    return False
                self._hopeless = not all(map(watcher.vouches_for, self._files))
                watcher.take_events()
                self._sound_after = now
            return not self._hopeless and now[1] == watcher.last_event
        finally:
            watcher.lock.release()
