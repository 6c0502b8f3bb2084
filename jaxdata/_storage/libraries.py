"""The Hugging Face Hub, and any other URL that fsspec knows."""

import posixpath
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import unquote

from jaxdata._base.extras import extra
from jaxdata._storage.backends import Backend, Fault, Listing, Meta, within
from jaxdata._storage.objects import Objects
from jaxdata._storage.urls import HUB, NO_HOST

# These can't tell a slow transfer from a stalled one, so a whole call gets this many timeouts.
_PATIENCE = 3
_VERSIONS, _TIMES = ("etag", "generation", "md5hash"), ("mtime", "lastmodified", "created")


class Hub(Backend):
    """A repository, held to the commit that its revision named when it was first asked."""

    def __init__(self, root: str, options: Mapping[str, Any], timeout: float) -> None:
        found = HUB.fullmatch(root)
        assert found is not None
        for name in options.keys() - {"token", "endpoint"}:
            raise Fault(400, f"storage_options has {name!r}, but the Hub takes token and endpoint")
        self._options, self._timeout = options, timeout
        kind, repository = (found[1] or "models")[:-1], found[2]
        self._repository = {"repo_id": repository, "repo_type": kind}
        hub, revision = extra("huggingface_hub", "remote"), found[3] and unquote(found[3])
        commit = self._asked(lambda api: api.repo_info(**self._repository, revision=revision).sha)
        self._repository["revision"] = self.identity = commit
        url = hub.hf_hub_url(**self._repository, filename="_", endpoint=options.get("endpoint"))
        headers = hub.utils.build_hf_headers(token=options.get("token"))
        self._files = Objects.of(url.removesuffix("/_"), "", "", {"headers": headers}, timeout)

    def head(self, key: str) -> Meta | None:
        folder, name = posixpath.split(key)
        if key and name not in (listing := self.list(folder)):
            raise Fault(404, "status 404")
        return listing[name] if key else None

    def list(self, key: str) -> Listing:
        entries = self._asked(
            lambda api: [*api.list_repo_tree(path_in_repo=key or None, **self._repository)]
        )
        return {
            posixpath.basename(each.path): Meta(each.size, each.blob_id)
            if hasattr(each, "size")
            else None
            for each in entries
        }

    def get(self, key: str, start: int, stop: int) -> tuple[Any, Meta | None]:
        return self._files.get(key, start, stop)[0], None

    def _asked(self, question: Callable[[Any], Any]) -> Any:
        api = extra("huggingface_hub", "remote").HfApi(**self._options)
        return within(_PATIENCE * self._timeout, partial(question, api))


class Fsspec(Backend):
    def __init__(self, root: str, tail: str, options: Mapping[str, Any], timeout: float) -> None:
        self._root, self._tail, self._options, self._timeout = root, tail, options, timeout
        self.identity, self._lock = (root, tail, repr(options)), threading.Lock()
        try:
            self._asked("", lambda system, path: None)
        except (ValueError, TypeError) as error:
            raise Fault(400, f"fsspec refuses the URL or storage_options: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def head(self, key: str) -> Meta | None:
        def info(system: Any, path: str) -> Any:
            system.invalidate_cache()
            return system.info(path)

        return _meta(self._asked(key, info))

    def list(self, key: str) -> Listing:
        def listed(system: Any, path: str) -> Listing:
            system.invalidate_cache()
            entries = {each["name"].strip("/"): each for each in system.ls(path, detail=True)}
            entries.pop(path.strip("/"), None)
            return {posixpath.basename(name): _meta(each) for name, each in entries.items()}

        return self._asked(key, listed)

    def get(self, key: str, start: int, stop: int) -> tuple[Any, Meta | None]:
        data = self._asked(key, lambda system, path: system.cat_file(path, start=start, end=stop))
        return data, self.head(key)

    def _asked(self, key: str, question: Callable[[Any, str], Any]) -> Any:
        url = f"{self._root}{'/' * bool(key)}{key}".replace(f"://{NO_HOST}/", "://")
        url = url.removesuffix(NO_HOST * (not key)) + self._tail

        def ask() -> Any:
            system, path = opened[0]
            # Those that aren't asynchronous often share one connection or one open file.
            with nullcontext() if system.async_impl else self._lock:
                return question(system, path)

        # fsspec keeps one system for each thread, process and set of options.
        opened = [extra("fsspec", "remote").url_to_fs(url, **self._options)]
        return within(_PATIENCE * self._timeout, ask)


def _meta(info: Mapping[str, Any]) -> Meta | None:
    if info["type"] == "directory":
        return None
    if info.get("size") is None:
        raise Fault(405, "its store doesn't tell its size. Use a local copy")
    named = {name.lower().replace("_", ""): each for name, each in info.items() if each}
    version, time = (next(filter(None, map(named.get, each)), None) for each in (_VERSIONS, _TIMES))
    time = time.timestamp() if isinstance(time, datetime) else time
    return Meta(
        info["size"], version and str(version), time if isinstance(time, int | float) else None
    )
