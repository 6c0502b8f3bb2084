"""Learns from one system call that none of many files has changed.

A `stat` of each file in a batch can cost more than copying its tokens. Linux reports whoever opens
or changes a file on a local disk, so while it reports nothing, a `stat` now and then will do. That
one is for a writer that has long had the file open, and writes through a map.
"""

import ctypes
import math
import os
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress

from jaxdata._base.errors import DataError
from jaxdata._storage.files import File

_SECONDS = 1.0
# The system's limit is shared with the user's other programs.
_MOST_WATCHES = 4096
# Modify, attributes, close after writing, open, delete and move.
_EVENTS = 0x2 | 0x4 | 0x8 | 0x20 | 0x400 | 0x800
# ext4, XFS, Btrfs, ZFS, tmpfs and overlay. Elsewhere, another machine may write unseen.
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994, 0x794C7630}

if sys.platform == "linux":
    import termios

    _libc = ctypes.PyDLL(None)


class _Watch:
    """One for each inode, for as long as a `File` of it lives."""


class _Watcher:
    def __init__(self) -> None:
        self._process, self._last_event = os.getpid(), -math.inf
        self._descriptor = -1
        if sys.platform == "linux":
            self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches = weakref.WeakValueDictionary[int, _Watch]()
        self._checks = weakref.WeakKeyDictionary[File, tuple[_Watch | None, float]]()

    def last_event(self) -> float:
        waiting = ctypes.c_int(1)
        if sys.platform == "linux":
            _libc.ioctl(self._descriptor, termios.FIONREAD, ctypes.byref(waiting))
        if waiting.value:
            # Before they are taken, or another thread could see neither the events nor this.
            self._last_event = math.inf
            with suppress(OSError):
                os.read(self._descriptor, waiting.value)
            self._last_event = time.monotonic()
        return self._last_event

    def checked_at(self, file: File, since: float) -> float:
        """When it was last found unchanged under a watch. It is checked if that isn't `since`."""
        watch, checked = self._checks.get(file) or (self._watch(file), -math.inf)
        if watch and checked <= since:
            checked = time.monotonic()
            file.check_unchanged()
        self._checks[file] = watch, checked
        return checked

    def _watch(self, file: File) -> _Watch | None:
        if sys.platform != "linux" or type(file) is not File or len(self._watches) >= _MOST_WATCHES:
            return None
        path, about = os.fsencode(file.path), (ctypes.c_ulong * 32)()
        if _libc.statfs(path, about) or about[0] not in _LOCAL:
            return None
        if (number := _libc.inotify_add_watch(self._descriptor, path, _EVENTS)) < 0:
            return None
        if (watch := self._watches.setdefault(number, new := _Watch())) is new:
            weakref.finalize(watch, self._unwatch, number).atexit = False
        return watch

    def _unwatch(self, number: int) -> None:
        # A forked child shares the descriptor.
        if sys.platform == "linux" and os.getpid() == self._process:
            _libc.inotify_rm_watch(self._descriptor, number)


_watchers: dict[int, _Watcher] = {}


class Watched:
    """Some mapped files."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files, self._hopeless = files, False
        self._oldest_check: dict[int, float] = {}

    def are_unchanged(self) -> bool:
        """False if only checking each one can tell."""
        if self._hopeless:
            return False
        process = os.getpid()
        watcher = _watchers.get(process) or _watchers.setdefault(process, _Watcher())
        if watcher.last_event() > (since := time.monotonic() - _SECONDS):
            return False
        if self._oldest_check.get(process, -math.inf) <= since:
            try:
                oldest = min(watcher.checked_at(file, since) for file in self._files)
            except DataError:  # It belongs to the step that reads that file.
                oldest = -math.inf
            self._oldest_check[process], self._hopeless = oldest, oldest == -math.inf
        return not self._hopeless
