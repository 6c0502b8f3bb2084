"""Lines a row of a batch up with its spans, and decodes it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from jaxdata._base.arrays import Array
from jaxdata._base.tracing import Span
from jaxdata._base.values import Row, numbers
from jaxdata._formats.tokenizers.base import Tokenizer

_TOKENS = "inputs", "tokens", "input_ids"


@dataclass(frozen=True)
class Passage:
    """Some of a row. Each run is a text, and whether it is masked. `field` is for nested rows."""

    field: str
    spans: Sequence[Span]
    runs: Sequence[tuple[str, bool]]


def passages(
    row: Row, spans: Sequence[Span], tokenizer: Tokenizer | None, left: bool
) -> list[Passage]:
    """One for each span, if the row's tokens add up to those. `left` says where padding is."""
    if not (sides := list(_sides(row, ""))):
        text = "\n".join(f"{name}: {brief(value)}" for name, value in row.items())
        return [Passage("", spans, [(text, False)])]
    found, rest = [], list(spans)
    for number, (name, tokens, used, learned) in enumerate(sides, 1):
        room, own = len(tokens) if used is None else int(used.sum()), list[Span]()
        while len(rest) > len(sides) - number and (not own or 0 < _size(rest[0]) <= room):
            own.append(rest.pop(0))
            room -= _size(own[-1])
            if len(spans) == len(sides):
                break
        own += rest if number == len(sides) else []
        sizes = [_size(span) for span in own]
        start = int(used.argmax()) if used is not None else max(room, 0) * left
        fits = sum(sizes) <= len(tokens) if used is None else sum(sizes) == used.sum()
        if fits and own and all(span.start is not None for span in own):
            for span, size in zip(own, sizes, strict=True):
                part, start = slice(start, start + size), start + size
                found.append(Passage(name, [span], _runs(tokens[part], learned[part], tokenizer)))
        else:
            kept = slice(None) if used is None else used
            found.append(Passage(name, own, _runs(tokens[kept], learned[kept], tokenizer)))
    return found


def _size(span: Span) -> int:
    return (span.stop or 0) - (span.start or 0)


def _sides(row: Mapping[Any, Any], name: str) -> Iterator[tuple[str, Array, Array | None, Array]]:
    """Each run of tokens: its name, the cells that aren't padding, and the tokens to learn."""
    key = next((key for key in _TOKENS if key in row), None)
    tokens = numbers(row.get(key))
    if tokens is None or tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        for inner, value in row.items():
            if isinstance(value, Mapping):
                yield from _sides(value, f"{name}.{inner}".lstrip("."))
        return

    def flags(*names: str) -> Array | None:
        values = numbers(next((row[each] for each in names if each in row), None))
        return values != 0 if values is not None and values.shape == tokens.shape else None

    learned = flags("loss_mask", "targets_segmentation")
    if learned is None:
        learned = np.ones(len(tokens), bool)
    elif key == "inputs":  # Its mask is for the targets, which are a cell later.
        learned = np.roll(learned, 1)
    yield name, tokens, flags("segment_ids", "inputs_segmentation"), learned


def _runs(tokens: Array, learned: Array, tokenizer: Tokenizer | None) -> list[tuple[str, bool]]:
    # A span's first token is no target of its row, whatever the mask, so it goes with the next.
    masked = [*~learned[1:2], *~learned[1:]] or [False] * len(tokens)
    runs: list[tuple[str, bool]] = []
    for is_masked, some in groupby(zip(masked, tokens.tolist(), strict=True), lambda pair: pair[0]):
        ids = [token for _, token in some]
        text = tokenizer.text_of(ids) if tokenizer else " " * bool(runs) + " ".join(map(str, ids))
        runs.append((text, bool(is_masked)))
    return runs


def brief(value: Any, most: int = 12) -> str:
    """Text in full, and just the start of a long array or list."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {brief(each, most)}" for name, each in value.items()) + "}"
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        more = [f"… {len(value):,} in all"] * (len(value) > most)
        return f"[{', '.join([*(brief(each, most) for each in value[:most]), *more])}]"
    return str(value)
