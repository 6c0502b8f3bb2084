"""Copies many runs of bytes in a few numpy calls, with no index for each byte."""

import numpy as np

from jaxdata._base.arrays import Array, Ints, edges_of, expand

# Runs of mixed sizes are copied in equal pieces, the largest of these that fits.
_PIECES = (4096, 512, 64, 8, 1)
# Wider items could take the size of a view over the whole address space past int64.
_WIDEST_ITEM = 2**15


def _at_every_byte(data: Array, dtype: str) -> Array:
    """A view of bytes whose item i begins at byte i, so items may be unaligned and may overlap."""
    return np.ndarray((len(data) - np.dtype(dtype).itemsize + 1,), dtype, data, strides=(1,))


def gather_runs(source: Array, starts: Ints, sizes: Ints) -> Array:
    """These runs of `source`, end to end."""
    if (size := int(sizes[0])) <= _WIDEST_ITEM and (sizes == size).all():
        return _rows(source, size)[starts].reshape(-1)
    edges = edges_of(sizes)
    out = np.empty(edges[-1], np.uint8)
    copy_runs(out, edges[:-1], source, starts, sizes)
    return out


def copy_runs(out: Array, places: Ints, source: Array, starts: Ints, sizes: Ints) -> None:
    """Copies each run from its start in `source` to its place in `out`."""
    # Most runs are often whole rows, which are the longest.
    longest = min(int(sizes.max()), _WIDEST_ITEM)
    whole = sizes == longest
    _rows(out, longest)[places[whole]] = _rows(source, longest)[starts[whole]]
    left = np.flatnonzero(~whole)
    for piece in _PIECES:
        fits = sizes[left] >= piece
        these, left = left[fits], left[~fits]
        if len(these):
            counts = -(-sizes[these] // piece)
            these = these.repeat(counts)
            # A run's last piece steps back to end with it, and copies some bytes twice.
            within = np.minimum(expand(0, counts) * piece, sizes[these] - piece)
            pieces = _at_every_byte(source, f"V{piece}")[starts[these] + within]
            _at_every_byte(out, f"V{piece}")[places[these] + within] = pieces


def _rows(data: Array, size: int) -> Array:
    # Two axes, because numpy keeps the GIL for a few items, however wide they are.
    return np.ndarray((len(data) - size + 1, size), np.uint8, data, strides=(1, 1))
