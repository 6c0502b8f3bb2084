"""Tuple batch sizes, `rows_before` and `skip`."""

import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata as jd
from tests import oracle

P, HOST = jax.P, jd.Host()


def on_mesh(*spec):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("a", "b"))
    return jax.NamedSharding(mesh, P(*spec))


@pytest.mark.parametrize(
    ("lead", "spec"),
    [
        ((3, 8), None),
        ((3, 8), (None, ("a", "b"))),
        ((2, 4), ("a", "b")),
        ((4, 3), ("b", None, "a")),
        ((2, 1, 4), ("a", None, "b")),
        ((8,), ("b",)),
    ],
)
def test_a_tuple_is_the_same_rows_in_another_shape(numbered, lead, spec):
    rows, sharding = numbered(53), spec and on_mesh(*spec)
    options = {"shuffle": True, "last": "pad"}
    flat = jd.Loader(rows, int(np.prod(lead)), sharding=HOST, **options)
    loader = jd.Loader(rows, lead, sharding=sharding, **options)
    for batch, expected in zip(loader, flat, strict=True):
        oracle.assert_same(batch, {n: v.reshape(*lead, *v.shape[1:]) for n, v in expected.items()})
        for name, each in loader.spec().items():
            assert (each.shape, each.sharding or batch[name].sharding) == (
                batch[name].shape,
                batch[name].sharding,
            )
    assert loader.state(2) == flat.state(2)


def test_hosts_split_the_last_axis(counted):
    named = counted(24).map(lambda row: row | {"name": str(row["id"])})
    for data in named, jd.stream(lambda: named):
        batch = next(iter(jd.Loader(data, (2, 6), sharding=jd.Host(1, 3))))
        assert oracle.plain(batch) == {"id": [[2, 3], [8, 9]], "name": ["2", "3", "8", "9"]}


def test_a_scan_over_microbatches_needs_no_collective(numbered):
    loader = jd.Loader(numbered(64), (4, 8), sharding=on_mesh(None, ("a", "b")))

    def step(batch):
        start = batch["inputs"][0] * 0
        return jax.lax.scan(lambda total, micro: (total + micro["inputs"], None), start, batch)[0]

    compiled = jax.jit(step).lower(loader.spec()).compile()
    assert not re.search("all-gather|all-to-all|all-reduce|collective-permute", compiled.as_text())
    assert (compiled(loader[1]) == np.asarray(loader[1]["inputs"]).sum(axis=0)).all()


def test_short_batches_ramps_and_refusals(counted):
    ramp = {0: 4, 1: (2, 2), 2: (3, 4)}
    loader = jd.Loader(counted(28), ramp, sharding=HOST)
    assert [batch["id"].shape for batch in loader] == [(4,), (2, 2), (3, 4), (2, 4)]
    assert [jd.rows_before(step, ramp) for step in range(4)] == [0, 4, 8, 20]
    assert (jd.rows_before(10**12, (4, 8)), jd.rows_before(2, jd.FixedSize(3))) == (32 * 10**12, 6)
    with pytest.raises(jd.StateError, match=r"batch_size=\{0: 4, 2: \(2, 4\)\}"):
        jd.Loader(counted(32), (2, 4), sharding=HOST).iter(state=jd.Loader(counted(32), 4).state(2))
    for size, sharding, message in [
        ((2, 4), None, "5 rows don't make a shape like .* last='pad'"),
        ((29, 1), on_mesh("a"), r"axis 0 .* P\(None, 'data'\)"),
        ((29, 1), jd.Host(0, 2), "axis 1"),
        ((2, 0), None, "at least 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            jd.Loader(counted(29), size, sharding=sharding)
    with pytest.raises(TypeError, match="integer"):
        jd.Loader(counted(29), ())


@settings(max_examples=50)
@given(st.sets(st.integers(0, 12)), st.integers(0, 13), st.sampled_from([0, 3]))
def test_skipped_steps_are_left_out_and_never_read(skipped, start, prefetch):
    read = []
    data = jd.Dataset.from_arrays({"id": np.arange(50)}).map(
        lambda row: read.append(row["id"]) or row
    )
    whole = jd.Loader(data, {0: 2, 1: 4, 12: 9}, shuffle=True, sharding=HOST, prefetch=prefetch)
    batches = [whole[step]["id"].tolist() for step in range(13)]
    loader = whole.skip(sorted(skipped)[::2]).skip(step for step in sorted(skipped)[1::2])
    kept = [step for step in range(13) if step not in skipped]
    assert (len(loader), bool(loader)) == (len(kept), bool(kept))
    assert loader.num_items == sum(len(batches[step]) for step in kept)
    read.clear()
    with loader.iter(state=whole.state(start)) as iterator:
        for step in (step for step in kept if step >= start):
            assert iterator.step == step
            assert iterator.get_state() == whole.state(step)
            assert next(iterator)["id"].tolist() == batches[step] == loader[step]["id"].tolist()
        assert list(iterator) == []
        assert iterator.progress() == (loader.num_items, loader.num_items)
    assert not {row for step in skipped for row in batches[step]} & set(read)


def test_a_long_range_costs_nothing_and_bad_steps_are_refused(counted):
    loader = jd.Loader(counted(10), 2, epochs=None, sharding=HOST)
    assert next(loader.skip(range(10**12)).iter().with_steps())[0] == 10**12
    for call, error, message in [
        (lambda: loader.skip([3])[3], IndexError, "is skipped"),
        (lambda: loader.skip(3), TypeError, r"skip\(\[3\]\)"),
        (lambda: loader.skip([-1]), ValueError, "at least 0"),
        (lambda: loader.epoch(0).skip([5]), IndexError, "steps 0 to 4"),
        (lambda: jd.Loader(jd.stream(lambda: counted(4)), 2).skip([0]), TypeError, "sequential"),
    ]:
        with pytest.raises(error, match=message):
            call()
