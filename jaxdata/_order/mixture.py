"""Mixtures: the source of each position, and its row of that source. See docs/order.md."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from jaxdata._base.arrays import Array, Ints, groups, locate
from jaxdata._order.blocks import Blocks, lap_rows
from jaxdata._order.hashing import Words, hashed, seed_key
from jaxdata._order.permutation import in_laps, permuted_each

Shares = Mapping[int, Fraction]
"""The sources that have a share, by rising number. The shares add up to 1."""

_HALF, _LOW, _SHIFT = np.uint64(2**63), np.uint64(2**32 - 1), np.uint64(32)


class _Dealer:
    """Deals positions out by halving the sources again and again.

    Of a node's first i positions, its first half gets i times its share, rounded. That count never
    falls, so no row repeats; and nothing is rounded to a block, so no source starves.
    """

    def __init__(self, shares: Shares) -> None:
        self._sources = list(shares)
        sums = list(accumulate(shares.values(), initial=Fraction()))
        self._depth = (len(shares) - 1).bit_length()
        # Nodes are numbered as in a heap. A lone source goes on down as a second half.
        self._cuts = np.zeros(1 << self._depth, np.uint64)
        level = [(0, len(shares))]
        for _ in range(self._depth):
            middles = [(a + b) // 2 for a, b in level]
            for node, ((a, b), middle) in enumerate(zip(level, middles, strict=True), len(level)):
                if a < middle:
                    cut = -(-(sums[middle] - sums[a]) * 2**64 // (sums[b] - sums[a]))
                    self._cuts[node] = min(cut, 2**64 - 1)
            level = [h for (a, b), m in zip(level, middles, strict=True) for h in ((a, m), (m, b))]
        self._leaves = np.array([self._sources[min(a, len(shares) - 1)] for a, _ in level])

    def __call__(self, positions: Ints) -> tuple[Ints, Ints]:
        """The source of each position, and how many earlier ones that source has had."""
        counts, nodes = positions.astype(np.uint64), np.ones_like(positions)
        for _ in range(self._depth):
            cuts = self._cuts[nodes]
            firsts, fractions = _rounded_product(counts, cuts)
            # The first half's count rises at this position only if the fraction wraps.
            second = fractions + cuts >= fractions
            counts = np.where(second, counts - firsts, firsts)
            nodes += nodes + second
        return self._leaves[nodes - len(self._leaves)], counts.view(np.int64)

    def positions(self, source: int, counts: Ints) -> Array:
        """The inverse of a call, in Python's integers, since these may lie past any int64."""
        node = len(self._leaves) + int(np.flatnonzero(self._leaves == source)[-1])
        found = counts.astype(object)
        while node > 1:
            node, second = divmod(node, 2)
            cut, reach = int(self._cuts[node]), found * 2**64 + 2**63
            found = reach // (2**64 - cut) if second else (reach - 1) // cut
        return found

    def add_counts(self, totals: Ints, positions: int) -> None:
        """Adds to each source's total what it has of the first `positions`."""
        counts = np.array([positions], np.uint64)
        for _ in range(self._depth):
            firsts = _rounded_product(counts, self._cuts[len(counts) : 2 * len(counts)])[0]
            counts = np.column_stack([firsts, counts - firsts]).ravel()
        np.add.at(totals, self._leaves, counts.view(np.int64))


def _rounded_product(a: Words, b: Words) -> tuple[Words, Words]:
    """The high and the low word of `a * b + 2**63`."""
    a_low, a_high, b_low, b_high = a & _LOW, a >> _SHIFT, b & _LOW, b >> _SHIFT
    middle = a_high * b_low + (a_low * b_low >> _SHIFT)
    high = a_high * b_high + (middle >> _SHIFT) + ((middle & _LOW) + a_low * b_high >> _SHIFT)
    low = a * b
    return high + (low >= _HALF), low + _HALF


@dataclass(frozen=True)
class Mixture:
    """`stages` has the shares from each first position on. Only `shuffled` sources are permuted."""

    names: Sequence[str]
    sizes: Ints
    shuffled: Sequence[bool]
    stages: Mapping[int, Shares]
    seed: int
    length: int | None
    blocks: Blocks | None

    def __call__(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """The source at each position, the row of that source, and that source's lap."""
        if self.blocks:
            return self._in_blocks(self.blocks, positions)
        sources, counts = self._dealt(positions)
        laps, rows = divmod(counts, sizes := self.sizes[sources])
        these, keys = np.array(self.shuffled)[sources], hashed(self._keys["mix"][sources], laps)
        rows[these] = permuted_each(sizes[these], keys[these], rows[these])
        return sources, rows, laps

    def positions(self, source: int, rows: Ints, stop: int) -> Ints:
        """The inverse of a call: where these rows of a source come, in every lap up to `stop`."""
        size, lanes = self._group
        length, shuffled = int(self.sizes[source]), self.shuffled[source]
        given = int(self.reach(stop)[source])
        laps, places = in_laps(rows[: len(rows) * bool(given)], -(-given // length))
        sizes = np.full(len(laps), length)
        keys = {tag: each[source].repeat(len(laps)) for tag, each in self._keys.items()}
        if shuffled and self.blocks:
            places = lap_rows(size, sizes, keys["blocks"], laps, places, inverse=True)
        elif shuffled:
            places = permuted_each(sizes, hashed(keys["mix"], laps), places, inverse=True)
        reached = (places := laps * length + places) < given
        counts, turns = divmod(places[reached], size)
        if shuffled and self.blocks:
            block_keys = hashed(keys["block"][reached], counts)
            turns = permuted_each(np.full(len(turns), size), block_keys, turns, inverse=True)
        units, firsts = np.empty_like(counts), list(self._stages)
        befores = np.array([before[source] for _, before in self._dealers])
        stages, within = locate(befores, counts)
        for stage, these in groups(stages):
            units[these] = firsts[stage] + self._dealers[stage][0].positions(source, within[these])
        return units // lanes * (size * lanes) + turns * lanes + units % lanes

    def counts(self, stop: int) -> Ints:
        """The rows that each source has among the first `stop`."""
        size, lanes = self._group
        group, within = divmod(stop, size * lanes)
        turns, lane = divmod(within, lanes)
        first, some, after = (self._units(group * lanes + k) for k in (0, lane, lanes))
        return first * size + (after - first) * turns + some - first

    def reach(self, stop: int) -> Ints:
        """How far into each source's laps the first `stop` rows can lie: to the end of a group."""
        return self.counts(stop + -stop % prod(self._group))

    def _units(self, stop: int) -> Ints:
        firsts = list(self._stages)
        dealer, before = self._dealers[stage := bisect_right(firsts, stop) - 1]
        dealer.add_counts(totals := before.copy(), stop - firsts[stage])
        return totals

    def _in_blocks(self, blocks: Blocks, positions: Ints) -> tuple[Ints, Ints, Ints]:
        group, within = divmod(positions, blocks.size * blocks.lanes)
        turns, lanes = divmod(within, blocks.lanes)
        sources, counts = self._dealt(group * blocks.lanes + lanes)
        these, keys = np.array(self.shuffled)[sources], hashed(self._keys["block"][sources], counts)
        turns[these] = permuted_each(np.full(these.sum(), blocks.size), keys[these], turns[these])
        laps, rows = divmod(counts * blocks.size + turns, sizes := self.sizes[sources])
        keys = self._keys["blocks"][sources]
        rows[these] = lap_rows(blocks.size, sizes[these], keys[these], laps[these], rows[these])
        return sources, rows, laps

    def _dealt(self, units: Ints) -> tuple[Ints, Ints]:
        """The source of each row or block, and how many of those it has given before."""
        sources, counts = np.empty((2, len(units)), np.int64)
        stages, within = locate(np.array(list(self._stages)), units)
        for stage, these in groups(stages):
            dealer, before = self._dealers[stage]
            sources[these], counts[these] = dealer(within[these])
            counts[these] += before[sources[these]]
        return sources, counts

    @property
    def _group(self) -> tuple[int, int]:
        return (self.blocks.size, self.blocks.lanes) if self.blocks else (1, 1)

    @cached_property
    def _stages(self) -> Mapping[int, Shares]:
        """By first row or block. A stage waits for a new group, so it changes no earlier row."""
        size, lanes = self._group
        return {-(-first // (size * lanes)) * lanes: each for first, each in self.stages.items()}

    @cached_property
    def _keys(self) -> dict[str, Words]:
        return {
            tag: np.concatenate([seed_key(f"{tag}:{name}", self.seed) for name in self.names])
            for tag in (["blocks", "block"] if self.blocks else ["mix"])
        }

    @cached_property
    def _dealers(self) -> list[tuple[_Dealer, Ints]]:
        """For each stage, with what each source gave before it."""
        dealers = [(_Dealer(shares), np.zeros_like(self.sizes)) for shares in self._stages.values()]
        for ((dealer, before), (_, after)), (first, end) in zip(
            pairwise(dealers), pairwise(self._stages), strict=True
        ):
            after += before
            dealer.add_counts(after, end - first)
        return dealers
