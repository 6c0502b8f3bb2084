"""Batch strategies: rules that decide from the rows themselves where a batch ends."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

from jaxdata._base.arguments import integer
from jaxdata._base.reader import Item
from jaxdata._datasets.functions import called
from jaxdata._order.ramp import Ramp


@runtime_checkable
class BatchStrategy(Protocol):
    """Collects rows into batches. Given the same rows, it must always give the same batches.

    A loader clones it for each pass, and asks for batches after each row that it adds. At the end
    of the pass it forces out what is left.
    """

    @property
    def batch_size(self) -> int | None:
        """The most rows in a batch, to which `last="pad"` fills every batch; or None."""

    def add(self, item: Any) -> None:
        """Takes the next row."""

    def batch(self, force: bool = False) -> list[Any] | None:
        """Gives up a full batch, or None. With `force`, what there is, or None if nothing is."""

    def clone(self) -> "BatchStrategy":
        """An empty strategy with the same settings."""


class FixedSize:
    """The strategy of `batch_size` rows a batch. In a loader it is the same as that number."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = integer("batch_size", batch_size, least=1)
        self._items: list[Any] = []

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._batch_size})"

    @property
    def batch_size(self) -> int:
        return self._batch_size

    def add(self, item: Any) -> None:
        self._items.append(item)

    def batch(self, force: bool = False) -> list[Any] | None:
        if len(self._items) < (1 if force else self._batch_size):
            return None
        items = self._items[: self._batch_size]
        del self._items[: self._batch_size]
        return items

    def clone(self) -> "FixedSize":
        twin = copy.copy(self)
        twin._items = []
        return twin


def sizes_of(batch_size: Any, last: str) -> tuple[Ramp, BatchStrategy | None]:
    """What a `batch_size` argument means. With a strategy, the ramp has only the size to pad to."""
    if type(batch_size) is FixedSize:
        return Ramp.of(batch_size.batch_size), None
    if isinstance(batch_size, type) or not hasattr(batch_size, "batch"):
        return Ramp.of(batch_size), None
    if not isinstance(batch_size, BatchStrategy):
        lacks = [name for name in ("add", "clone", "batch_size") if not hasattr(batch_size, name)]
        raise TypeError(f"{batch_size!r:.60} isn't a BatchStrategy: it lacks {', '.join(lacks)}.")
    if batch_size.batch_size is None and last == "pad":
        raise ValueError(
            "last='pad' fills batches up to the strategy's batch_size, which is None. Give the"
            " strategy a batch_size, or use another last."
        )
    size = 1 if batch_size.batch_size is None else batch_size.batch_size
    return Ramp.of(size), _fresh(batch_size)


def rows_before(step: int, batch_size: Any) -> int:
    """The rows in the steps before `step`, for a `batch_size` as a `Loader` takes it.

    This is the key of `after_rows` for a mixture's stage that begins at that step.
    """
    ramp, strategy = sizes_of(batch_size, "partial")
    if strategy is not None:
        raise TypeError("Under a batch strategy only the rows can tell. Use the state's 'row'.")
    return ramp.rows_before(integer("step", step))


def cut(strategy: BatchStrategy, items: Iterable[Item]) -> Iterator[tuple[list[Any], bool]]:
    """Each batch, and whether it was forced."""
    strategy = _fresh(strategy)
    for row, where in items:
        called("the batch strategy", strategy.add, (row,), where)
        yield from _drained(strategy, False)
    yield from _drained(strategy, True)


def _fresh(strategy: BatchStrategy) -> BatchStrategy:
    twin = strategy.clone()
    if twin is strategy or not isinstance(twin, BatchStrategy) or twin.batch(True):
        raise ValueError(f"{type(strategy).__name__}.clone() must return a new, empty strategy.")
    return twin


def _drained(strategy: BatchStrategy, force: bool) -> Iterator[tuple[list[Any], bool]]:
    name, before = type(strategy).__name__, None
    while given := strategy.batch(force):
        if not isinstance(given, list | tuple) or not all(isinstance(row, dict) for row in given):
            raise TypeError(f"{name}.batch() must return a list of rows, not {given!r:.60}.")
        rows = list(given)
        if before and list(map(id, rows)) == list(map(id, before)):
            raise ValueError(f"{name}.batch() gave the same rows twice. It must let go of them.")
        yield (before := rows), force
