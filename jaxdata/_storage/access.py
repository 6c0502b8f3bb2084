"""How one call of `load` reaches its URLs, and what it has learnt of them."""

import os
import posixpath
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

from jaxdata._base.errors import DataError, MissingFileError
from jaxdata._storage.backends import Listing, Meta
from jaxdata._storage.cache import Cache
from jaxdata._storage.files import File
from jaxdata._storage.remote import RemoteFile
from jaxdata._storage.stores import DeniedError, Store
from jaxdata._storage.urls import is_url, is_web, root_and_key, without_secrets

_current: ContextVar["Access"] = ContextVar("access")
# After asking for this many objects of a folder, it is listed instead.
_MOST_HEADS = 8


class Access:
    """Formats deal in paths. Those of URLs have no secrets, which are kept here."""

    def __init__(self, options: Any = None, cache: Cache | None = None) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}.")
        self._options, self._cache, outer = dict(options or {}), cache, _current.get(None)
        self._secrets: dict[str, tuple[str, str]] = dict(outer._secrets) if outer else {}
        self._stores: dict[tuple[str, str, str], Store] = {}
        self._listings: dict[tuple[str, str], Listing | DataError] = {}
        self._objects: dict[str, Meta | DataError | None] = {}
        self._heads: Counter[tuple[str, str]] = Counter()
        self._denied: DeniedError | None = None
        self._pinned: dict[str, Any] = {}
        self.began = time.time()

    @staticmethod
    def current() -> "Access":
        return _current.get(None) or Access()

    @contextmanager
    def entered(self) -> Iterator["Access"]:
        token = _current.set(self)
        try:
            yield self
        except MissingFileError:
            if self._denied is None:
                raise
            raise DeniedError(*self._denied.args) from None
        finally:
            _current.reset(token)

    def path_of(self, source: str) -> str:
        if source.startswith("file://"):
            return unquote(source[len("file://") :])
        if re.match(r"(https?|s3a?|gc?s|hf):/[^/]", source):
            raise ValueError(
                "A URL has two slashes, of which a Path keeps one. Pass it as a string."
            )
        if not is_url(source):
            return source
        url, user, tail = without_secrets(source)
        if user or tail:
            if self._secrets.setdefault(url, (user, tail)) != (user, tail):
                raise ValueError(
                    f"Two sources are both {url} but for their queries. Load each alone."
                )
            # The files beside it, or under it, are asked for in the same way.
            self._secrets.setdefault(root_and_key(url)[0], (user, tail))
        return url

    def listing(self, url: str) -> Listing:
        """Empty if there is no such folder."""
        if (place := root_and_key(url)) not in self._listings:
            try:
                self._listings[place] = self._store(url).list(url, place[1])
            except MissingFileError:
                self._listings[place] = {}
            except DataError as error:
                self._listings[place] = error
        return _raised(self._listings[place])

    def is_file(self, url: str, sure: bool = False) -> bool:
        """Unless one must be `sure`, a refusal counts as no, and is raised if nothing is found."""
        try:
            return self._meta(url) is not None
        except MissingFileError:
            return False
        except DeniedError as error:
            if sure:
                raise
            self._denied = self._denied or error
            return False

    def is_dir(self, url: str) -> bool:
        if is_web(url):
            return url.endswith("/")
        root, key = root_and_key(url)
        folder, name = posixpath.split(key)
        if key and isinstance(known := self._listings.get((root, folder)), dict):
            return name in known and known[name] is None
        try:
            return not self.is_file(url) and bool(self.listing(url))
        except DeniedError as error:
            self._denied = self._denied or error
            return False

    def file(self, url: str) -> RemoteFile:
        if (meta := self._meta(url)) is None:
            raise DataError(f"{url} is a folder. Give the URL of a file.")
        return RemoteFile(url, self._store(url), meta, self._cache or Cache())

    def learn(self, folder: str) -> bool:
        """Lists a folder if that can be done, to save asking for each of its objects."""
        with suppress(DeniedError):
            return not is_web(folder) and self.listing(folder) is not None
        return False

    def pin(self, folder: str) -> None:
        """Notes what it can of a folder's files without touching one, for `may_have_changed`."""
        if folder not in self._pinned:
            self._pinned[folder] = self.learn(folder) if is_url(folder) else _folder_id(folder)

    def may_have_changed(self, file: File, since: float) -> bool:
        folder = os.path.dirname(file.path)
        if is_url(folder):
            # A listing has each object's version, which every response is held to.
            return not self._pinned.get(folder) and file.changed_at > since
        moved = self._pinned.get(folder) != _folder_id(folder)
        return moved or max(file.changed_at, os.lstat(file.path).st_ctime) > since

    def _meta(self, url: str) -> Meta | None:
        root, key = root_and_key(url)
        folder, name = posixpath.split(key)
        place, parent = (root, folder), f"{root}/{folder}"
        listed = place in self._listings or self._heads[place] >= _MOST_HEADS
        if not (key and (listed or self._store(url).lists_first) and self.learn(parent)):
            found = self._head(url, key, place)
            # A listing can tell a refusal from an absence.
            if not (isinstance(found, DeniedError) and self.learn(parent)):
                return _raised(found)
        if name not in (known := self.listing(parent)):
            raise MissingFileError(f"{url} is missing. Check the URL, or restore it.")
        return known[name]

    def _head(self, url: str, key: str, place: tuple[str, str]) -> Meta | DataError | None:
        if url not in self._objects:
            self._heads[place] += 1
            try:
                self._objects[url] = self._store(url).head(url, key)
            except (MissingFileError, DeniedError) as error:
                self._objects[url] = error
        return self._objects[url]

    def _store(self, url: str) -> Store:
        root = root_and_key(url)[0]
        key = root, *(self._secrets.get(url) or self._secrets.get(root, ("", "")))
        # If two threads both make one, the first decides the Hub's commit.
        return self._stores.get(key) or self._stores.setdefault(key, Store(*key, self._options))


def _folder_id(folder: str) -> Any:
    with suppress(OSError):
        return os.path.realpath(folder), os.stat(folder).st_ino
    return None


def _raised(value: Any) -> Any:
    if isinstance(value, DataError):
        raise type(value)(*value.args)
    return value
