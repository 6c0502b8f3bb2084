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


@dataclass(frozen=True)
class _Side:
    """One field of tokens. `used` has the cells that aren't padding, if the row tells."""

    name: str
    tokens: Array
    used: Array | None
    mask: Array
    # Whether the mask is for each token's target, rather than for itself.
    shifted: bool

    def passage(self, spans: Sequence[Span], cells: Any, tokenizer: Tokenizer | None) -> Passage:
        mask = self.mask[cells].tolist()
        # The first token is no target of its row, whatever the mask, so it goes with the next.
        pairs = zip(mask[: self.shifted] + mask, self.tokens[cells].tolist(), strict=False)
        runs: list[tuple[str, bool]] = []
        for learned, some in groupby(pairs, lambda pair: pair[0]):
            ids = [token for _, token in some]
            numbered = " " * bool(runs) + " ".join(map(str, ids))
            runs.append((tokenizer.text_of(ids) if tokenizer else numbered, not learned))
        return Passage(self.name, spans, runs)


def passages(
    row: Row, spans: Sequence[Span], tokenizer: Tokenizer | None, left: bool
) -> list[Passage]:
    """One for each span, if the row's tokens add up to those. Padding may be on the `left`."""
    if not (sides := list(_sides(row, ""))):
        text = "\n".join(f"{name}: {brief(value)}" for name, value in row.items())
        return [Passage("", spans, [(text, False)])]
    rest = [span for span in spans if span.start is not None] or list(spans)
    found = [Passage("", [span], []) for span in spans if span not in rest]
    one_each = len(rest) == len(sides)
    for later, side in zip(reversed(range(len(sides))), sides, strict=True):
        room = len(side.tokens) if side.used is None else int(side.used.sum())
        own: list[Span] = []
        while len(rest) > later and not (own and later and (one_each or _size(rest[0]) > room)):
            own.append(rest.pop(0))
            room -= _size(own[-1])
        if room < 0 or (room and side.used is not None) or not own or own[0].start is None:
            found.append(
                side.passage(own, slice(None) if side.used is None else side.used, tokenizer)
            )
            continue
        start = room * (left and not side.tokens[:room].any())
        start = start if side.used is None else int(side.used.argmax())
        for span in own:
            found.append(
                side.passage([span], slice(start, start := start + _size(span)), tokenizer)
            )
    return found


def _size(span: Span) -> int:
    return (span.stop or 0) - (span.start or 0)


def _sides(row: Mapping[Any, Any], name: str) -> Iterator[_Side]:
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

    used, mask = (
        flags("segment_ids", "inputs_segmentation"),
        flags("loss_mask", "targets_segmentation"),
    )
    yield _Side(
        name, tokens, used, np.ones(len(tokens), bool) if mask is None else mask, key == "inputs"
    )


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
