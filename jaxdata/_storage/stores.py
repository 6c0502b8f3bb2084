"""One bucket, host or repository: tries again after a passing fault, and explains any other."""

import math
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxdata._base.arguments import integer, weight
from jaxdata._base.cancelling import check_wanted
from jaxdata._base.errors import DataError, MissingFileError
from jaxdata._base.extras import extra
from jaxdata._storage.backends import Backend, Fault, Listing, Meta, fault_of
from jaxdata._storage.libraries import Fsspec, Hub
from jaxdata._storage.objects import SCHEMES, Objects
from jaxdata._storage.urls import HUB, scrubbed

T = TypeVar("T")

_RETRIES, _TIMEOUT = 8, 15.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
# A try that runs out of time has had its pause, and counts as this many.
_COST_OF_A_STALL = 3
_PASSING = 0, 408, 429
# Not the global one, which users seed.
_jitter = random.SystemRandom()


class DeniedError(DataError):
    """Some stores say this of a missing object too."""


class Store:
    def __init__(self, root: str, user: str, tail: str, options: Mapping[str, Any]) -> None:
        extra("xxhash", "remote")
        self._secrets, options = (user, tail, options), dict(options)
        self._retries = integer("storage_options' retries", options.pop("retries", _RETRIES))
        timeout = float(weight("storage_options' timeout", options.pop("timeout", _TIMEOUT)))
        timeout, scheme = max(timeout, 1e-3), root.partition("://")[0]

        def backend() -> Backend:
            if HUB.fullmatch(root):
                return Hub(root, options, timeout)
            if scheme in SCHEMES:
                return Objects.of(root, user, tail, options, timeout)
            return Fsspec(root.replace("://", f"://{user}", 1), tail, options, timeout)

        self._backend = self._tried(root, backend)
        self.identity = self._backend.identity
        # Whether asking for one object costs as much as listing its folder.
        self.lists_first = isinstance(self._backend, Hub)

    def head(self, url: str, key: str) -> Meta | None:
        return self._tried(url, lambda: self._backend.head(key))

    def list(self, url: str, key: str) -> Listing:
        return self._tried(url, lambda: self._backend.list(key))

    def get(self, url: str, key: str, meta: Meta, start: int, stop: int) -> Any:
        def fetch() -> Any:
            try:
                data, found = self._backend.get(key, start, stop)
            except Fault as fault:
                if fault.args[0] == 416:
                    raise _changed(url, "it is shorter than it was") from None
                raise
            if found is not None and found.size != meta.size:
                raise _changed(url, f"it had {meta.size:,} bytes and now has {found.size:,}")
            if found is not None and _version(found) != _version(meta):
                raise _changed(url, "it was replaced")
            if len(data) != stop - start:
                raise Fault(0, f"{len(data):,} of {stop - start:,} bytes came")
            return data

        return self._tried(url, fetch)

    def _tried(self, url: str, call: Callable[[], T]) -> T:
        tries = spent = 0
        while True:
            check_wanted()
            try:
                return call()
            except (DataError, ImportError):
                raise
            except Exception as error:
                status, reason = (error if isinstance(error, Fault) else fault_of(error)).args
            tries, spent = tries + 1, spent + (_COST_OF_A_STALL if "timed out" in reason else 1)
            if (status < 500 and status not in _PASSING) or spent > self._retries:
                raise _explained(url, status, scrubbed(reason, self._secrets), tries)
            pause = min(_FIRST_PAUSE * 2 ** min(tries - 1, 16), _LONGEST_PAUSE)
            for _ in range(steps := math.ceil(pause / _FIRST_PAUSE)):
                check_wanted()
                time.sleep(pause / steps * _jitter.uniform(0.5, 1))


def _version(meta: Meta) -> Any:
    return meta.version or meta.modified


def _changed(url: str, how: str) -> DataError:
    return DataError(
        f"{url} changed after it was opened: {how}. Restore the object if that was a mistake, then"
        " load it again and resume from the last state."
    )


def _explained(url: str, status: int, reason: str, tries: int) -> DataError:
    if status == 404:
        return MissingFileError(f"{url} is missing ({reason}). Check the URL, or restore it.")
    if status in (401, 403):
        return DeniedError(
            f"Access to {url} is denied ({reason}). Check the URL and your credentials, which come"
            " from storage_options or the environment. For a public bucket, pass"
            " storage_options={'anon': True}."
        )
    if status < 500 and status not in _PASSING:
        return DataError(f"{url} can't be read: {reason.rstrip('.')}.")
    return DataError(
        f"{url} can't be read, after {tries} {'tries' if tries > 1 else 'try'}: {reason}."
        " Check the network and the store, then resume from the last state. storage_options can"
        " raise 'retries' and 'timeout'."
    )
