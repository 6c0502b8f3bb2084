"""`Stream`: the public face of a flow."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

from jaxdata._base.arguments import field_names, flag, function, integer, seed_value
from jaxdata._base.reader import Flow
from jaxdata._base.values import Row
from jaxdata._datasets import flows
from jaxdata._datasets.recipe import Recipe, call_text, function_text
from jaxdata._datasets.stream_windows import windowed
from jaxdata._datasets.tokenizing import Tokenizing
from jaxdata._datasets.windows import window_arguments


class Stream:
    """Rows that can only be read in turn, from the start. Get one from `jd.stream`.

    It is immutable and has no `len`. Every method returns a new stream and reads nothing.
    """

    def __init__(self, flow: Flow, recipe: Recipe) -> None:
        self._flow = flow
        self._recipe = recipe

    def __repr__(self) -> str:
        return f"<Stream: {self._recipe}>"

    def __iter__(self) -> Iterator[Row]:
        for row, _ in self._flow(0, None):
            yield row

    def map(self, fn: Callable[[Any], Any], *, batched: bool = False) -> "Stream":
        """Replaces each row with `fn(row)`, as `Dataset.map` does."""
        step = flows.batch_mapped if flag("batched", batched) else flows.mapped
        flow = partial(step, self._flow, function("map", fn))
        return self._then(flow, "map", (), function_text("map", fn))

    def filter(self, fn: Callable[[Row], Any]) -> "Stream":
        """The rows for which `fn(row)` is true."""
        flow = partial(flows.filtered, self._flow, function("filter", fn))
        return self._then(flow, "filter", (), function_text("filter", fn))

    def select(self, *fields: str) -> "Stream":
        """Only these fields. Other columns of Parquet and Arrow files are never read."""
        if not (names := field_names(fields)):
            raise ValueError("select() leaves no fields. Name at least one.")
        flow = partial(flows.selected, self._flow, names)
        return self._then(flow, "select", tuple(sorted(names)), call_text("select", fields))

    def drop(self, *fields: str) -> "Stream":
        """All but these fields."""
        flow = partial(flows.dropped, self._flow, names := field_names(fields))
        return self._then(flow, "drop", tuple(sorted(names)), call_text("drop", fields))

    def tokenize(self, tokenizer: Any, *, field: str = "text", eos: Any = ...) -> "Stream":
        """Makes each row a document, as `Dataset.tokenize` does."""
        step = Tokenizing(tokenizer, field, eos)
        return Stream(partial(flows.tokenized, self._flow, step), step.recipe(self._recipe))

    def windows(
        self, seq_len: int, *, boundaries: bool = True, tail: Literal["drop", "pad"] = "drop"
    ) -> "Stream":
        """The rows that `Dataset.windows` would cut from the same documents."""
        arguments, text = window_arguments(seq_len, boundaries, tail)
        return self._then(partial(windowed, self._flow, *arguments), "windows", arguments, text)

    def take(self, count: int) -> "Stream":
        """The first `count` rows, which are the same ones in every epoch."""
        count = integer("take's count", count)
        flow = partial(flows.taken, self._flow, count)
        return self._then(flow, "take", (count,), f".take({count})")

    def shuffle(self, seed: int, buffer: int) -> "Stream":
        """Permutes each `buffer` consecutive rows, anew in each epoch of a loader."""
        arguments = seed_value(seed), integer("buffer", buffer, least=1)
        flow = partial(flows.shuffled, self._flow, *arguments)
        return self._then(flow, "buffer", arguments, ".shuffle({}, buffer={})".format(*arguments))

    def _then(self, flow: Flow, name: str, arguments: tuple[Any, ...], text: str) -> "Stream":
        return Stream(flow, Recipe(name, arguments, text, (self._recipe,)))
