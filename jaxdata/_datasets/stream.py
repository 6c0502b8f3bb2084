"""`Stream`: the public face of a flow."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

from jaxdata._base.arguments import field_names, flag, function, integer, seed_value
from jaxdata._base.reader import Flow, Item
from jaxdata._base.values import Row
from jaxdata._datasets import flows, stream_rows
from jaxdata._datasets.chat import Chat
from jaxdata._datasets.packed import pack_step, pad_step
from jaxdata._datasets.recipe import Recipe, call_text, function_text
from jaxdata._datasets.tokenizing import Encoding, Tokenizing
from jaxdata._datasets.training import Carry, Step
from jaxdata._datasets.windows import windows_step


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
        return self._encoded(Tokenizing(tokenizer, field, eos))

    def chat(self, tokenizer: Any, *, template: str | os.PathLike[str] | None = None) -> "Stream":
        """Makes each conversation a document, as `Dataset.chat` does."""
        return self._encoded(Chat(tokenizer, template))

    def windows(
        self,
        seq_len: int,
        *,
        boundaries: bool = True,
        tail: Literal["drop", "pad"] = "drop",
        carry: Carry = (),
    ) -> "Stream":
        """The rows that `Dataset.windows` would cut from the same documents."""
        return self._laid_out(stream_rows.windowed, windows_step(seq_len, boundaries, tail, carry))

    def pack(
        self,
        seq_len: int,
        *,
        overflow: Literal["error", "split", "truncate"] = "error",
        max_segments: int | None = None,
        carry: Carry = (),
    ) -> "Stream":
        """The rows of `Dataset.pack`. It holds 4,096 documents at a time."""
        return self._laid_out(stream_rows.packed, pack_step(seq_len, overflow, max_segments, carry))

    def pad(
        self,
        seq_len: int,
        *,
        overflow: Literal["error", "truncate"] = "error",
        side: Literal["right", "left"] = "right",
        carry: Carry = (),
    ) -> "Stream":
        """The rows of `Dataset.pad`."""
        return self._laid_out(stream_rows.padded, pad_step(seq_len, overflow, side, carry))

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

    def _encoded(self, step: Encoding) -> "Stream":
        return Stream(partial(flows.tokenized, self._flow, step), step.recipe(self._recipe))

    def _laid_out(self, rows: Callable[..., Iterator[Item]], step: Step) -> "Stream":
        return Stream(partial(rows, self._flow, step), step.recipe(self._recipe))

    def _then(self, flow: Flow, name: str, arguments: tuple[Any, ...], text: str) -> "Stream":
        return Stream(flow, Recipe(name, arguments, text, (self._recipe,)))
