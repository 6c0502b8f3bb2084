"""How a dataset was built: what its repr shows, and what a saved state is checked against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from jaxdata._datasets.corpus import Corpus
from jaxdata._formats.tokenizers.base import Tokenizer
from jaxdata._formats.tokens.manifest import Vocabulary
from jaxdata._formats.tokens.opening import one_vocabulary
from jaxdata._order.megatron import Blend
from jaxdata._order.mixture import Mixture

_MOST_SHOWN = 12
_MAKE_ROWS = "map", "random_map", "tokenize", "chat"
_ROW_FOR_ROW = *_MAKE_ROWS, "select", "drop", "rename", "enumerate", "pad"


class Files(Protocol):
    def counts(self) -> list[list[int]]:
        """What is counted of each file, such as its documents and tokens."""

    def sample(self) -> list[Any]:
        """A few values from fixed places, to tell apart files with the same counts."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """One step and the steps before it.

    `name` and `arguments` go into saved states (docs/order.md), so they never change.
    """

    name: str
    arguments: tuple[float | str | None, ...]
    text: str
    inputs: tuple["Recipe", ...] = ()
    files: Files | None = None
    # Set if the step left no rows in a way that its caller can't have meant.
    problem: str | None = None
    # The tokenizer that made its ids, if that is known. Later steps inherit it.
    vocabulary: Vocabulary | None = None
    mixture: Mixture | None = None
    blend: Blend | None = None
    remote: bool = False
    # The tokenizer that made its ids, or a function that may find it.
    decoder: Tokenizer | Callable[[], Tokenizer | None] | None = None

    def __post_init__(self) -> None:
        # A function may put other ids in their place, and the parts of a zip stay apart.
        if self.vocabulary is None and self.name not in (*_MAKE_ROWS, "zip"):
            inherited = one_vocabulary([each.vocabulary for each in self.inputs])
            object.__setattr__(self, "vocabulary", inherited)

    def steps(self, above: "Recipe | None" = None) -> list["Recipe"]:
        """Every step, each after its inputs. The inputs of `above` are left out."""
        # Loops here and below, because views made in a loop can outgrow the stack.
        steps, waiting = [], [self]
        while waiting:
            steps.append(waiting.pop())
            waiting += () if steps[-1] is above else steps[-1].inputs
        return steps[::-1]

    def has(self, *names: str) -> bool:
        return any(step.name in names for step in self.steps())

    def selected(self) -> tuple[Any, ...]:
        """The fields that a `select` named, if no later step can have changed them."""
        step = self
        while step.name in ("slice", "indices", "shuffle", "split", "filter", "take", "buffer"):
            step = step.inputs[0]
        return step.arguments if step.name == "select" else ()

    @property
    def runs_code(self) -> bool:
        """Whether reading a row calls a user's function, or a tokenizer."""
        return self.has(*_MAKE_ROWS, "filter", "from_source", "generate")

    @property
    def owns_order(self) -> bool:
        """Whether its order is the point of it, so that a shuffle can only be a mistake."""
        return self.has("mix", "megatron")

    @property
    def is_remote(self) -> bool:
        return any(step.remote for step in self.steps())

    @property
    def is_of_shards(self) -> bool:
        return all(isinstance(step.files, Corpus | None) for step in self.steps())

    def first_problem(self) -> str | None:
        return next((step.problem for step in self.steps() if step.problem), None)

    def open_mixture(self) -> "Recipe | None":
        """The mixture whose row i this has as its row i, if there is one."""
        step = self
        while step.name in _ROW_FOR_ROW:
            step = step.inputs[0]
        return step if step.mixture else None

    def sources(self) -> tuple[Mixture | Blend, int] | None:
        """The mixture or blend of which this is a run of rows, and the first row of that run."""
        step, first = self, 0
        while True:
            arguments: Any = step.arguments
            if (step.name, *arguments[2:]) in (("slice", 1), ("split", None)):
                first += arguments[0]
            elif step.name not in _ROW_FOR_ROW:
                found = step.mixture or step.blend
                return (found, first) if found else None
            step = step.inputs[0]

    def tokenizer(self) -> Tokenizer | None:
        """The one that made its ids, if there is just one and it is at hand."""
        steps = [step for step in self.steps() if step.decoder]
        known = {step.vocabulary and step.vocabulary.sha256 for step in steps}
        if len(known) > 1 or None in known:
            return None
        found = (step.decoder() if callable(step.decoder) else step.decoder for step in steps)
        return next(filter(None, found), None)

    def __str__(self) -> str:
        return self._shown(depth=3)

    def _shown(self, depth: int) -> str:
        step, calls = self, []
        while step.inputs and step.name not in ("concat", "zip", "mix", "megatron"):
            calls.append(step.text)
            step = step.inputs[0]
        if len(calls) > _MOST_SHOWN:
            calls[_MOST_SHOWN:] = ["..."]
        first = step.text
        if step.inputs and step.name != "megatron":
            parts = [each._shown(depth - 1) for each in step.inputs[:depth]]
            if step.name != "concat":
                names = step.mixture.names if step.mixture else step.arguments
                parts = [f"{name!r}: {p}" for name, p in zip(names, parts, strict=False)]
            listed = ", ".join(parts + ["..."] * (len(step.inputs) > depth))
            listed = f"[{listed}]" if step.name == "concat" else f"{{{listed}}}"
            first = f"{step.name}({listed}{step.text})"
        return first + "".join(reversed(calls))


def call_text(method: str, arguments: Sequence[Any]) -> str:
    return f".{method}({', '.join(map(repr, arguments))})"


def function_text(method: str, function: Any, *more: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return f".{method}({', '.join([name, *map(repr, more)])})"
