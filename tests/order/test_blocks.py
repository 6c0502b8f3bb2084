"""`jd.Blocks`, in loaders and in mixtures."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata as jd
from tests import oracle

SMALL = st.integers(1, 9)


def counted(n):
    return jd.Dataset.from_arrays({"id": np.arange(n)})


def ids(loader):
    return np.concatenate([batch["id"] for batch in loader]).tolist()


@given(st.integers(1, 90), SMALL, SMALL, SMALL)
def test_a_loader_has_the_specified_order(n, size, lanes, batch_size):
    options = {"shuffle": jd.Blocks(size, lanes), "seed": 3, "sharding": jd.Host(), "prefetch": 0}
    found = ids(jd.Loader(counted(n), batch_size, epochs=2, **options))
    assert found == [row for e in (0, 1) for row in oracle.spec.block_order(n, size, lanes, 3, e)]
    assert sorted(found[:n]) == sorted(found[n:]) == list(range(n))


@pytest.mark.parametrize("blocks", [jd.Blocks(2, 3), jd.Blocks(5000, 2)])
def test_long_permutations(blocks):
    found = ids(jd.Loader(counted(10_001), 999, shuffle=blocks, sharding=jd.Host()))
    assert found == oracle.spec.block_order(10_001, blocks.size, blocks.lanes, 0, 0)


def test_a_block_falls_in_one_slot_in_every_epoch():
    n, size, lanes = 1003, 10, 16
    loader = jd.Loader(counted(n), 8, shuffle=jd.Blocks(size, lanes), epochs=3, sharding=jd.Host())
    found = np.array(ids(loader))
    for epoch in range(3):
        places = epoch * n + np.arange(n // (size * lanes) * size * lanes)
        assert len(set(zip(found[places] // size, places % 8, strict=True))) == len(places) // size


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40), SMALL, SMALL, st.integers(1, 99))
def test_a_mixture_has_the_specified_order_and_keeps_its_laps(a, b, size, lanes, row):
    sizes, stages, group = (
        {"a": a, "b": b},
        {0: {"a": 1, "b": 2}, row: {"a": 3, "b": 1}},
        size * lanes,
    )
    sources, options = (
        {n: counted(each) for n, each in sizes.items()},
        {"seed": 1, "shuffle": jd.Blocks(size, lanes)},
    )
    rows = jd.mix(sources, stages[0], after_rows={row: stages[row]}, **options)
    found = rows.read(slice(300))
    for i in *range(0, 300, 7), 10**12:
        name, expected, _ = oracle.spec.mixed_block_row(i, sizes, stages, 1, size, lanes)
        assert oracle.plain(rows[i]) == {"id": expected, "source": "ab".index(name)}
    oracle.assert_same(
        jd.mix(sources, stages[0], **options).read(slice(row)), rows.read(slice(row))
    )
    for end in range(group, 300, group):
        for number, n in enumerate(sizes.values()):
            counts = np.bincount(found["id"][:end][found["source"][:end] == number], minlength=n)
            assert counts.max() - counts.min() <= 1


def test_the_order_never_changes():
    loader = jd.Loader(counted(11), 11, shuffle=jd.Blocks(3, 2), sharding=jd.Host())
    assert ids(loader) == [6, 4, 8, 3, 7, 5, 0, 10, 1, 9, 2]


def test_states_know_the_blocks():
    def loaders(shuffle):
        rows = jd.mix({"a": counted(50)}, {"a": 1}, seed=0, shuffle=shuffle)
        return jd.Loader(counted(50), 4, shuffle=shuffle), jd.Loader(rows, 4)

    for saved, same, *others in zip(
        *map(loaders, [jd.Blocks(4, 4)] * 2 + [True, jd.Blocks(4, 8)]), strict=True
    ):
        assert same.iter(state=saved.state(3)).step == 3
        for other in others:
            with pytest.raises(jd.StateError, match="shuffle"):
                other.iter(state=saved.state(3))
    with pytest.raises(ValueError, match="at least 1"):
        jd.Blocks(0, 4)
