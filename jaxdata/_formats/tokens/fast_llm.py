"""Fast-LLM's versions 2 and 3 of binidx, which may list spans of tokens that aren't learnt."""

import struct
from functools import partial
from typing import Any

import numpy as np

from jaxdata._base.arrays import edges_of, expand
from jaxdata._base.errors import DataError
from jaxdata._formats.tokens.shard import REFETCH, IndexLayout, Options, check_size
from jaxdata._storage.derived import derived
from jaxdata._storage.files import File

FLAGS_AT = 17
_TOKENS_AT_ONCE = 2**22


def fast_llm_layout(index: File, version: int) -> tuple[IndexLayout, bool]:
    """The layout, and whether there are spans. Each version has one flag byte more."""
    head = index.read(FLAGS_AT, version + 16).ljust(version + 16, b"\0")
    has_spans, has_preferences = head[0], version == 3 and head[1]
    (count,) = struct.unpack_from("<Q", head, version)
    at = FLAGS_AT + len(head)
    expected = at + (20 + 4 * bool(has_spans) + 16 * bool(has_preferences)) * count + 8
    if has_spans and index.size >= expected:
        expected += 8 * int(np.frombuffer(index.read(at + 12 * count, 4 * count), "<u4").sum())
    check_size(index, expected, f"its header, of Fast-LLM's version {version},")
    return IndexLayout(index, count, count, at, at + 4 * count, 0), bool(has_spans)


def span_mask(layout: IndexLayout, num_tokens: int, options: Options) -> File:
    return derived(layout.file, options.cache, "mask", partial(_write_mask, layout), num_tokens)


def _write_mask(layout: IndexLayout, sink: Any) -> None:
    index, count = layout.file, layout.num_sequences

    def read(at: int, number: int) -> Any:
        return np.frombuffer(index.read(at, 4 * number), "<i4").astype(np.int64)

    lengths, counts = read(layout.lengths_at, count), read(layout.pointers_at + 8 * count, count)
    first, last = read(layout.pointers_at + 12 * count, 2 * int(counts.sum())).reshape(-1, 2).T
    owners, edges = np.arange(count).repeat(counts), edges_of(lengths)
    if (bad := (first < 0) | (last < first - 1) | (first > lengths[owners])).any():
        raise DataError(
            f"{index.path} is damaged: a span lies outside document {owners[bad.argmax()]:,}."
            f" {REFETCH}"
        )
    starts, stops = edges[owners] + first, edges[owners] + np.minimum(last + 1, lengths[owners])
    for begin in range(0, edges[-1], _TOKENS_AT_ONCE):
        mask = np.ones(min(_TOKENS_AT_ONCE, edges[-1] - begin), np.uint8)
        low, high = (np.clip(each - begin, 0, len(mask)) for each in (starts, stops))
        mask[expand(low, high - low)] = 0
        sink.write(mask.tobytes())
