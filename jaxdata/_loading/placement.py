"""Where batches go, and so which of their rows this process reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jaxdata._base.arguments import integer
from jaxdata._base.arrays import Array, Ints
from jaxdata._base.reader import Schema
from jaxdata._loading.layout import Path

Shapes = Mapping[Path, tuple[int, ...]]
Batch = dict[str, Any]

VALID = "valid"


@dataclass(frozen=True)
class Share:
    """This process's part of a batch.

    `slots` are its rows' places in the batch, ascending and each once. `put` takes arrays of just
    those rows, and may be called from any thread.
    """

    slots: Ints
    put: Callable[[Mapping[Path, Array]], Mapping[Path, Any]]


class UnevenBatchError(ValueError):
    """A batch's rows can't be dealt out equally. `args` are into how many shares, and by what."""


class Placement(Protocol):
    def for_layout(self, layout: Schema) -> "Placement":
        """The same placement, once it is known which fields the batches have."""

    def dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype in which values of `dtype` arrive."""

    def share(self, size: int, shapes: Shapes) -> Share:
        """For a batch of `size` rows whose numeric fields have these shapes in one row."""

    def layout(self, path: Path, shape: tuple[int, ...]) -> tuple[tuple[int, ...], Any]:
        """The shape and sharding in which a field of this global shape arrives."""


@dataclass(frozen=True)
class Host:
    """A `sharding` for batches of numpy arrays, made without JAX.

    Each batch is cut into `count` equal runs of rows, and this is the one numbered `index`.
    """

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        count = integer("Host's count", self.count, least=1)
        object.__setattr__(self, "count", count)
        object.__setattr__(self, "index", integer("Host's index", self.index, most=count - 1))


@dataclass(frozen=True)
class HostPlacement:
    host: Host

    def for_layout(self, layout: Schema) -> Placement:
        return self

    def dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype

    def share(self, size: int, shapes: Shapes) -> Share:
        rows, over = divmod(size, self.host.count)
        if over:
            raise UnevenBatchError(self.host.count, str(self.host))
        return Share(self.host.index * rows + np.arange(rows), dict)

    def layout(self, path: Path, shape: tuple[int, ...]) -> tuple[tuple[int, ...], Any]:
        return (shape[0] // self.host.count, *shape[1:]), None


def placement_for(sharding: Any) -> Placement:
    if isinstance(sharding, Host):
        return HostPlacement(sharding)
    from jaxdata._loading.devices import DevicePlacement  # Imports JAX.

    return DevicePlacement(sharding)
