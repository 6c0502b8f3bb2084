"""Best-fit decreasing: which documents share a row."""

from heapq import heappop, heappush

import numpy as np

from jaxdata._base.arrays import Ints, expand

# Documents are packed with those of their own block. Part of the order's format.
_BITS = 12
BLOCK = 1 << _BITS


def packed(lengths: Ints, width: int, most: int | None) -> tuple[Ints, Ints, Ints]:
    """Packs one block. A document is cut into pieces of `width`, and an empty one has none.

    Gives the number of pieces in each row, then each piece's document and its number within it.
    """
    counts = -(-lengths // width)
    documents, pieces = np.arange(len(lengths)).repeat(counts), expand(0, counts)
    sizes = np.minimum(lengths[documents] - pieces * width, width)
    short = np.flatnonzero(sizes < width)
    firsts = np.arange(len(sizes))
    if len(short):
        # A stable sort of narrow integers is a radix sort.
        keys = (width - sizes[short]).astype(np.min_scalar_type(width))
        short = short[keys.argsort(kind="stable")]
        bins = _best_fit(sizes[short], width, most or BLOCK)
        lowest = np.full(BLOCK, len(sizes))
        np.minimum.at(lowest, bins, short)
        firsts[short] = lowest[bins]
    order = firsts.astype(np.min_scalar_type(len(sizes))).argsort(kind="stable")
    members = np.bincount(firsts)
    return members[members > 0], documents[order], pieces[order]


def _best_fit(sizes: Ints, width: int, most: int) -> Ints:
    """A bin for each of these falling sizes: the tightest that fits, and the first on a tie.

    A bin is one integer, its room above its number. As sizes only fall, a bin that comes to fit is
    tighter than all that fitted before, so those that fit form a stack. The rest wait in a heap.
    """
    if most == 1:
        return np.arange(len(sizes))
    opened = int((2 * sizes > width).sum())
    bins, members = list(range(opened)), [1] * opened + [0] * (len(sizes) - opened)
    waiting = [*(((sizes[:opened] - width) << _BITS) - np.arange(opened))[::-1].tolist(), 0]
    fitting: list[int] = []
    new, least, capped = (width << _BITS) + opened, int(sizes[-1]) << _BITS, most < len(sizes)
    for size in (sizes[opened:] << _BITS).tolist():
        while -waiting[0] >= size:
            fitting.append(-heappop(waiting))
        if fitting:
            left = fitting.pop() - size
        else:
            left, new = new - size, new + 1
        bins.append(left)
        if capped:
            members[left % BLOCK] += 1
            if members[left % BLOCK] == most:
                continue
        if left >= size:
            fitting.append(left)
        elif left >= least:
            heappush(waiting, -left)
    return np.array(bins) % BLOCK
