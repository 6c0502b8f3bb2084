"""What a library that reaches remote objects must do. Each call is one try."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

_STATUS = re.compile(r"status code: ([345]\d\d) ")


@dataclass(frozen=True)
class Meta:
    """An object. `version` changes with its bytes, or is None if the store has no such thing."""

    size: int
    version: str | None
    modified: float | None = None


Listing = dict[str, Meta | None]
"""What a folder holds, by name. None stands for a folder."""


class Fault(Exception):
    """`args` are the HTTP status, or 0 if there is none, and what went wrong."""


def fault_of(error: BaseException) -> Fault:
    """From whatever a library raises."""
    text = str(error)
    owners = error, getattr(error, "response", None), error.__cause__
    found = [getattr(each, name, None) for each in owners for name in ("status", "status_code")]
    found += map(int, _STATUS.findall(text.partition("\n")[0]))
    found += [404] * isinstance(error, FileNotFoundError) + [403] * isinstance(
        error, PermissionError
    )
    if status := next((each for each in found if isinstance(each, int) and each >= 300), 0):
        # The body of a refusal may quote the credentials.
        code = re.search(r"<Code>(\w+)</Code>", text)
        return Fault(status, f"status {status}{f', {code[1]}' if code else ''}")
    if re.search("timed ?out", text, re.I) or isinstance(error, TimeoutError):
        return Fault(0, "the request timed out")
    return Fault(0, f"{type(error).__name__}: {text}")


class Backend(ABC):
    """Thread-safe and picklable. Keys are paths within one bucket, host or repository."""

    # Tells apart stores that have the same URL.
    identity: Any = None

    @abstractmethod
    def head(self, key: str) -> Meta | None:
        """None for a folder."""

    @abstractmethod
    def list(self, key: str) -> Listing: ...

    @abstractmethod
    def get(self, key: str, start: int, stop: int) -> tuple[Any, Meta | None]:
        """Those bytes, and the object that they came from, unless it can't change."""


def within(seconds: float, call: Callable[[], T]) -> T:
    """For a library with no time limit of its own. A call that is stuck is left behind."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="jaxdata-request", daemon=True).start()
    return future.result(seconds)
