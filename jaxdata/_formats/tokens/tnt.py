"""TNTIDX, the index of fairseq's and gpt-neox's `lazy` and `cached` datasets."""

import struct
from functools import partial
from typing import Any

import numpy as np

from jaxdata._base.arrays import Ints
from jaxdata._base.errors import DataError
from jaxdata._formats.tokens.shard import (
    REFETCH,
    Options,
    Shard,
    check_ends,
    check_size,
    made_index,
)
from jaxdata._storage.files import File

MAGIC = b"TNTIDX\0\0"
# Magic, version, dtype code, item size, items, dimensions, and for gpt-neox boundaries.
HEADER = struct.Struct("<8s6Q")


def open_tnt(index: File, data: File, dtype: np.dtype[Any], options: Options) -> Shard:
    _, version, _, width, items, dimensions, boundaries = HEADER.unpack(index.read(0, HEADER.size))
    if (version, width, dimensions) != (1, dtype.itemsize, items):
        raise DataError(
            f"{index.path} has version {version}, items of {width} bytes and {dimensions:,}"
            f" dimensions for {items:,} items, so it isn't a list of {dtype} tokens. {REFETCH}"
        )
    fairseq = index.size == 64 + 24 * items
    if not fairseq:
        check_size(index, 72 + 24 * items + 8 * boundaries, "its header")
    if data.size % width:
        check_size(data, data.size - data.size % width + width, index.path)
    at = HEADER.size - 8 * fairseq + 8 * (items + 1)
    ends = partial(_ends, index, data, at, items, data.size // width)
    layout = made_index(index, options, ("tnt", data.size), ends, width, items)
    return Shard("tntidx", (index, data), layout, dtype, (data,), bias=int(fairseq))


def _ends(index: File, data: File, at: int, items: int, num_tokens: int) -> Ints:
    values = np.frombuffer(index.read(at, index.size), "<i8")
    offsets, sizes, boundaries = np.split(values, [items + 1, 2 * items + 1])
    # gpt-neox's merge leaves the one boundary 0.
    boundaries = boundaries if len(boundaries) > 1 else np.arange(items + 1)
    sound = offsets[0] == boundaries[0] == 0 and boundaries[-1] == items
    if not sound or (np.diff(offsets) != sizes).any() or (np.diff(boundaries) < 0).any():
        raise DataError(f"{index.path} is damaged: its offsets and sizes disagree. {REFETCH}")
    return check_ends(offsets[boundaries[1:]], num_tokens, index, data)
