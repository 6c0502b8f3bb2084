"""Steps that a pass leaves out."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxdata._base.arguments import integer


def steps_named(steps: Iterable[int]) -> list[range]:
    """The steps that a user names, checked."""
    if isinstance(steps, range) and steps.step == 1 and steps:
        return [range(integer("A skipped step", steps.start), steps.stop)]
    if not isinstance(steps, Iterable):
        raise TypeError(
            f"skip takes the steps to leave out, as in skip([{steps!r}]) or skip(range(a, b)). To"
            " begin at a step, use loader.iter(step=...)."
        )
    return [range(n := integer("A skipped step", step), n + 1) for step in steps]


@dataclass(frozen=True)
class Skips:
    """`edges` rise, and are in turn the first step of a skipped run and the step after it."""

    edges: tuple[int, ...] = ()

    @property
    def runs(self) -> list[range]:
        return list(map(range, self.edges[::2], self.edges[1::2]))

    def including(self, added: Iterable[range]) -> "Skips":
        edges: list[int] = []
        for run in sorted([*self.runs, *added], key=lambda run: run.start):
            if edges and run.start <= edges[-1]:
                edges[-1] = max(edges[-1], run.stop)
            else:
                edges += run.start, run.stop
        return Skips(tuple(edges))

    def first_kept(self, step: int) -> int:
        place = bisect_right(self.edges, step)
        return self.edges[place] if place % 2 else step

    def kept(self, step: int, end: int) -> Iterator[int]:
        while (step := self.first_kept(step)) < end:
            yield step
            step += 1

    def kept_before(self, step: int, amount_before: Callable[[int], Any] = int) -> Any:
        """An amount that grows with the steps, such as their rows, less the skipped steps' part."""
        skipped = (
            amount_before(min(run.stop, step)) - amount_before(run.start)
            for run in self.runs
            if run.start < step
        )
        return amount_before(step) - sum(skipped)
