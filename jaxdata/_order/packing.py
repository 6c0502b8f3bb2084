"""Best-fit decreasing: which documents share a row."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxdata._base.arrays import Array, Ints, expand

# Documents are packed with those of their own block. Part of the order's format.
_BITS = 12
BLOCK = 1 << _BITS
_STRETCH = 64


def packed(
    blocks: Sequence[Ints], width: int, most: int | None
) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Packs blocks of lengths. A document is cut into pieces of `width`, and an empty one has none.

    Gives for each block the number of pieces in each row, then each piece's document and its number
    within that. Many blocks at once take much less time each.
    """
    # Only a document's last piece can be short. A stable sort of narrow integers is a radix sort.
    rests = [(lengths % width).astype(np.min_scalar_type(width)) for lengths in blocks]
    orders = [(~rest).argsort(kind="stable")[: np.count_nonzero(rest)] for rest in rests]
    sizes = np.zeros(
        (max(map(len, orders)), len(blocks)), np.uint32 if width < 2**19 else np.uint64
    )
    for lane, (rest, order) in enumerate(zip(rests, orders, strict=True)):
        sizes[: len(order), lane] = rest[order]
    for lengths, order, bins in zip(blocks, orders, _best_fit(sizes, width, most).T, strict=True):
        counts = -(-lengths // width)
        documents, short = np.arange(len(lengths)).repeat(counts), counts.cumsum()[order] - 1
        firsts, lowest = np.arange(len(documents)), np.full(BLOCK, len(documents))
        np.minimum.at(lowest, bins := bins[: len(order)].astype(np.int64), short)
        firsts[short] = lowest[bins]
        by_row = firsts.astype(np.min_scalar_type(len(firsts))).argsort(kind="stable")
        members = np.bincount(firsts)
        yield members[members > 0], documents[by_row], expand(0, counts)[by_row]


def _best_fit(sizes: Array, width: int, most: int | None) -> Array:
    """A bin for each of the falling sizes in each column: the tightest, and the first on a tie.

    A bin is one unsigned integer, its room above its number. So it is the least once the size is
    taken off, which wraps for those that are too full. The columns go in step.
    """
    sizes, lanes = sizes << _BITS, np.arange(sizes.shape[1])
    empty = (width << _BITS) + np.arange(BLOCK + _STRETCH, dtype=sizes.dtype)
    bins, chosen = np.tile(empty, (len(lanes), 1)), np.empty_like(sizes)
    members, opened = np.zeros((len(lanes), BLOCK), np.int64), 0
    for first in range(0, len(sizes), _STRETCH):
        some, live = sizes[first : first + _STRETCH], bins[:, : opened + _STRETCH]
        live.sort()
        # Of the bins that fit all these sizes, they can reach only as many as they are.
        low, high = (np.count_nonzero(live < each[:, None], axis=1) for each in (some[-1], some[0]))
        count = min(int((high - low).max()) + _STRETCH, live.shape[1])
        places = np.minimum(low, live.shape[1] - count)[:, None] + np.arange(count)
        near = np.take_along_axis(live, places, 1)
        left, row_starts = np.empty_like(near), lanes * count
        for size, choice in zip(some[..., None], chosen[first:], strict=False):
            best = np.subtract(near, size, out=left).argmin(axis=1) + row_starts
            near.put(best, left.take(best, out=choice))
            if most is not None:
                members[lanes, numbers := choice % BLOCK] += 1
                near.put(best, np.where(members[lanes, numbers] < most, choice, numbers))
        np.put_along_axis(live, places, near, 1)
        opened = max(opened, int((chosen[first : first + _STRETCH] % BLOCK).max()) + 1)
    return chosen % BLOCK
