"""The shuffle, against its specification and as a statistician would test it.

Every seed is fixed, so a test that passes once passes always. `TOO_UNLIKELY` is two-sided, since
counts that are too even are a pattern as well.
"""

import math

import numpy as np
import pytest
from scipy import stats

import jaxdata as jd
from jaxdata._order.permutation import Permutation
from tests import oracle

TOO_UNLIKELY = 1e-5
SIZES = [4096, 4097, 65_536, 100_003]


def order(n, seed=0, epoch=0, tag="loader"):
    return Permutation(n, tag, seed)(np.arange(n), epoch)


def assert_plausible(p_value):
    assert TOO_UNLIKELY < p_value < 1 - TOO_UNLIKELY


def assert_independent(a, b, n):
    """Neither the high bits of two sequences go together, nor the low bits, nor the values."""
    for x in a * 16 // n, a % 16:
        for y in b * 16 // n, b % 16:
            table = np.bincount(x * 16 + y, minlength=256).reshape(16, 16)
            assert_plausible(stats.chi2_contingency(table).pvalue)
    assert abs(np.corrcoef(a, b)[0, 1]) < 4.5 / math.sqrt(len(a))


def test_the_hash_is_splitmix64():
    assert oracle.spec.hashed(0, 0) == 0xE220A8397B1DCDAF
    assert oracle.spec.hashed(1234567, 0) == 6457827717110365317


@pytest.mark.parametrize(
    ("n", "shuffle", "split", "loader"),
    [
        (10, [9, 8, 4, 5], [8, 0, 9, 2], [6, 1, 3, 9]),
        (4096, [2334, 2162, 3080, 3737], [181, 1769, 2652, 795], [3831, 3446, 3991, 3396]),
        (4097, [2118, 2845, 2952, 1176], [2290, 2272, 553, 2838], [3173, 3408, 1258, 1125]),
        (
            10**6,
            [842509, 944895, 700058, 94811],
            [841602, 830061, 115365, 383221],
            [130217, 480625, 334756, 523313],
        ),
    ],
)
def test_golden_orders(numbered, n, shuffle, split, loader):
    rows, places = numbered(n, 1), [0, 1, 2, n - 1]
    assert oracle.ids(rows.shuffle(2026).read(places)) == shuffle
    assert oracle.ids(rows.split([1], seed=2026)[0].read(places)) == split
    batches = jd.Loader(rows, 1, shuffle=True, seed=2026, sharding=jd.Host())
    assert [oracle.ids(batches[step])[0] for step in places] == loader


def test_golden_batch_far_into_a_run(numbered):
    loader = jd.Loader(numbered(1000), 6, shuffle=True, seed=2**64 - 1, epochs=None)
    assert oracle.ids(loader[10**9]) == [223, 750, 980, 919, 192, 36]


@pytest.mark.parametrize("n", [1, 2, 100, 4096, 4097, 4160, 4161, 2**31 + 5, 2**40, 2**62 - 1])
def test_it_is_what_the_docs_specify(n):
    rng = np.random.default_rng(0)
    indices, epochs = rng.integers(n, size=30), rng.choice([0, 1, 2**61], 30)
    for seed in 0, 2**64 - 1:
        expected = [
            oracle.spec.permuted(int(i), n, "loader", seed, int(epoch))
            for i, epoch in zip(indices, epochs, strict=True)
        ]
        assert Permutation(n, "loader", seed)(indices, epochs).tolist() == expected


def test_a_bijection_at_every_small_size_and_around_powers_of_two():
    around = [2**k + d for k in range(11, 21) for d in (-2, -1, 0, 1, 2)]
    for n in [*range(2001), *range(4090, 4300), *around]:
        np.testing.assert_array_equal(np.sort(order(n, seed=n)), np.arange(n))


@pytest.mark.parametrize("n", [4, 5])
@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_all_orders_are_equally_likely(n, varied):
    if varied == "seed":
        orders = np.array([order(n, seed) for seed in range(12_000)])
    else:
        epochs, indices = np.divmod(np.arange(n * 600_000), n)
        orders = Permutation(n, "loader", 0)(indices, epochs).reshape(-1, n)
    _, counts = np.unique(orders @ n ** np.arange(n), return_counts=True)
    assert len(counts) == math.factorial(n)
    assert_plausible(stats.chisquare(counts).pvalue)


@pytest.mark.parametrize("n", SIZES)
def test_a_row_says_nothing_of_its_place_or_its_neighbours(n):
    rows = order(n)
    assert_independent(np.arange(n), rows, n)
    side = math.isqrt(n - 1) + 1
    for lag in 1, 2, 3, 16, side - 1, side:
        assert_independent(rows[:-lag], rows[lag:], n)


@pytest.mark.parametrize("n", SIZES)
def test_seeds_epochs_and_uses_are_unrelated(n):
    orders = [order(n), order(n, seed=1), order(n, seed=2**32), order(n, epoch=1)]
    orders += [order(n, 1, 1), order(n, tag="shuffle"), order(n, tag="split")]
    for i, a in enumerate(orders):
        for b in orders[:i]:
            assert_independent(a, b, n)


@pytest.mark.parametrize("other", [1, 64, 65, 4096])
def test_two_places_hold_any_pair_of_rows_over_the_epochs(other):
    n, epochs = 4097, np.arange(400_000)
    a, b = (Permutation(n, "loader", 0)(np.full(len(epochs), i), epochs) for i in (0, other))
    assert_independent(a, b, n)
    assert_plausible(stats.chisquare(np.bincount(a, minlength=n)).pvalue)
    assert_plausible(stats.chisquare(np.bincount((a - b) % n, minlength=n)[1:]).pvalue)


def test_the_steps_between_neighbours_vary_as_in_a_true_shuffle(numbered):
    rows = np.array(oracle.ids(numbered(10_000).shuffle(0).read()))
    assert 6150 < len(set(np.diff(rows) % 10_000)) < 6500


def test_these_statistics_catch_a_linear_shuffle():
    rows = (np.arange(65_536) * 40_503 + 7) % 65_536
    with pytest.raises(AssertionError):
        assert_independent(rows[:-1], rows[1:], 65_536)
