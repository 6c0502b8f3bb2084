"""Batch sizes by step."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from jaxdata._base.arguments import integer

Shape = tuple[int, ...]
"""The leading axes of a batch, which its rows fill in order."""


class Ramp:
    """Stages of one batch shape, each from its first step on. The last never ends."""

    def __init__(self, stages: Iterable[tuple[int, int | Shape]]) -> None:
        self.firsts: list[int] = []
        self._shapes: list[Shape] = []
        self._sizes: list[int] = []
        self._rows: list[int] = []
        for step, given in sorted(stages):
            shape = given if isinstance(given, tuple) else (given,)
            if [shape] != self._shapes[-1:]:
                self._rows.append(self.rows_before(step) if step else 0)
                self.firsts.append(step)
                self._shapes.append(shape)
                self._sizes.append(prod(shape))

    @classmethod
    def of(cls, batch_size: Any) -> "Ramp":
        """The ramp that a user's `batch_size` describes."""
        given = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
        stages = {integer("A ramp's step", step): _shape(size) for step, size in given.items()}
        if 0 not in stages:
            raise ValueError(
                f"The ramp {dict(given)} has no size for step 0. Its keys are first steps, as in"
                " {0: 64, 1000: 256}."
            )
        return cls(stages.items())

    @property
    def stages(self) -> list[tuple[int, int]]:
        """Each first step at which the number of rows changes, and that number."""
        sizes = self._sizes
        return [(self.firsts[k], n) for k, n in enumerate(sizes) if not k or n != sizes[k - 1]]

    @property
    def written(self) -> dict[int, int | Shape]:
        """The stages as a user writes them."""
        return dict(zip(self.firsts, map(written, self._shapes), strict=True))

    def shape_at(self, step: int) -> Shape:
        return self._shapes[bisect_right(self.firsts, step) - 1]

    def size_at(self, step: int) -> int:
        return self._sizes[bisect_right(self.firsts, step) - 1]

    def rows_before(self, step: int) -> int:
        stage = bisect_right(self.firsts, step) - 1
        return self._rows[stage] + (step - self.firsts[stage]) * self._sizes[stage]

    def whole_steps(self, rows: int) -> int:
        """How many full batches `rows` rows make."""
        stage = bisect_right(self._rows, rows) - 1
        return self.firsts[stage] + (rows - self._rows[stage]) // self._sizes[stage]

    def past(self, step: int, last_size: int) -> list[tuple[int, int]]:
        """The stages before `step`, if the batch just before it had `last_size` rows."""
        earlier = [stage for stage in self.stages if stage[0] < step - 1]
        return Ramp([*earlier, (step - 1, last_size)]).stages if step else []

    def __repr__(self) -> str:
        return repr(self.written[0] if len(self.firsts) == 1 else self.written)


def written(shape: Shape) -> int | Shape:
    return shape if len(shape) > 1 else shape[0]


def _shape(size: Any) -> Shape:
    sizes = size if isinstance(size, tuple | list) and size else [size]
    shape = tuple(integer("batch_size", each, least=1) for each in sizes)
    integer("batch_size", prod(shape))
    return shape
