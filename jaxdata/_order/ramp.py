"""Batch sizes by step."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping

from jaxdata._base.arguments import integer


class Ramp:
    """Stages of constant batch size, each from its first step on. The last never ends."""

    def __init__(self, stages: Iterable[tuple[int, int]]) -> None:
        self._steps: list[int] = []
        self._sizes: list[int] = []
        self._rows: list[int] = []
        for step, size in sorted(stages):
            if not self._sizes or size != self._sizes[-1]:
                self._rows.append(self.rows_before(step) if step else 0)
                self._steps.append(step)
                self._sizes.append(size)

    @classmethod
    def of(cls, batch_size: int | Mapping[int, int]) -> "Ramp":
        """The ramp that a user's `batch_size` describes."""
        given = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
        stages = {
            integer("A ramp's step", step): integer("batch_size", size, least=1)
            for step, size in given.items()
        }
        if 0 not in stages:
            raise ValueError(
                f"The ramp {stages} has no size for step 0. Its keys are first steps, as in"
                " {0: 64, 1000: 256}."
            )
        return cls(stages.items())

    @property
    def stages(self) -> list[tuple[int, int]]:
        return list(zip(self._steps, self._sizes, strict=True))

    def size_at(self, step: int) -> int:
        return self._sizes[bisect_right(self._steps, step) - 1]

    def rows_before(self, step: int) -> int:
        stage = bisect_right(self._steps, step) - 1
        return self._rows[stage] + (step - self._steps[stage]) * self._sizes[stage]

    def whole_steps(self, rows: int) -> int:
        """How many full batches `rows` rows make."""
        stage = bisect_right(self._rows, rows) - 1
        return self._steps[stage] + (rows - self._rows[stage]) // self._sizes[stage]

    def past(self, step: int, last_size: int) -> list[tuple[int, int]]:
        """The stages before `step`, if the batch just before it had `last_size` rows."""
        earlier = [stage for stage in self.stages if stage[0] < step - 1]
        return Ramp([*earlier, (step - 1, last_size)]).stages if step else []

    def __repr__(self) -> str:
        return repr(self._sizes[0] if len(self._sizes) == 1 else dict(self.stages))
