"""How a dataset was built: what its repr shows, and what a saved state is checked against."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol


class Files(Protocol):
    def counts(self) -> list[list[int]]:
        """The documents and tokens of each file."""

    def sample(self) -> list[list[int]]:
        """A few values from fixed places, to tell apart files with the same counts."""


@dataclass(frozen=True)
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

    def steps(self) -> Iterator["Recipe"]:
        """Every step, each after its inputs."""
        for each in self.inputs:
            yield from each.steps()
        yield self

    def __str__(self) -> str:
        if self.name == "concat":
            shown = ", ".join(map(str, self.inputs[:3]))
            return f"concat([{shown}{', ...' * (len(self.inputs) > 3)}])"
        return "".join(map(str, self.inputs)) + self.text
