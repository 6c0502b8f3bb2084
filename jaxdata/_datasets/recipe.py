"""How a dataset was built: what its repr shows, and what a saved state is checked against."""

from dataclasses import dataclass
from typing import Protocol

_MOST_SHOWN = 12


class Files(Protocol):
    def counts(self) -> list[list[int]]:
        """The documents and tokens of each file."""

    def sample(self) -> list[list[int]]:
        """A few values from fixed places, to tell apart files with the same counts."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """One step and the steps before it.

    `name` and `arguments` go into saved states (docs/order.md), so they never change.
    """

    name: str
    arguments: tuple[int | str | bool | None, ...]
    text: str
    inputs: tuple["Recipe", ...] = ()
    files: Files | None = None
    # Set if the step left no rows in a way that its caller can't have meant.
    problem: str | None = None

    def steps(self) -> list["Recipe"]:
        """Every step, each after its inputs."""
        # Loops here and below, because views made in a loop can outgrow the stack.
        steps, waiting = [], [self]
        while waiting:
            steps.append(waiting.pop())
            waiting += steps[-1].inputs
        return steps[::-1]

    def __str__(self) -> str:
        return self._shown(depth=3)

    def _shown(self, depth: int) -> str:
        step, calls = self, []
        while step.inputs and step.name != "concat":
            calls.append(step.text)
            step = step.inputs[0]
        if len(calls) > _MOST_SHOWN:
            calls[_MOST_SHOWN:] = ["..."]
        first = step.text
        if step.inputs:
            parts = [each._shown(depth - 1) for each in step.inputs[:depth]]
            first = f"concat([{', '.join(parts + ['...'] * (len(step.inputs) > depth))}])"
        return first + "".join(reversed(calls))
