"""Which rows each step holds."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxdata as jd
from tests.oracle import all_ids, ids, spec

HOST = jd.Host()
sizes = st.integers(1, 12)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    n=st.integers(1, 40),
    ramp=st.builds(lambda a, b: {0: a} | b, sizes, st.dictionaries(st.integers(1, 9), sizes)),
    shuffle=st.booleans(),
    epochs=st.integers(1, 4),
    last=st.sampled_from(["partial", "drop", "pad"]),
    prefetch=st.integers(0, 3),
)
def test_a_pass_is_what_the_docs_specify(numbered, n, ramp, shuffle, epochs, last, prefetch):
    order = {"shuffle": shuffle, "seed": 3, "epochs": epochs}
    expected, full = [], []
    while rows := spec.rows_of_step(len(expected), n, ramp, **order):
        full.append(ramp[max(first for first in ramp if first <= len(expected))])
        expected.append(rows)
    if last == "drop" and len(expected[-1]) < full[-1]:
        expected.pop()
    loader = jd.Loader(numbered(n), ramp, **order, last=last, prefetch=prefetch, sharding=HOST)
    assert (len(loader), loader.num_items) == (len(expected), sum(map(len, expected)))
    for step, (batch, rows) in enumerate(zip(loader, expected, strict=True)):
        padding = full[step] - len(rows) if last == "pad" else 0
        assert ids(batch) == ids(loader[step]) == rows + [0] * padding
        if last == "pad":
            assert batch["valid"].tolist() == [True] * len(rows) + [False] * padding
            assert not batch["targets"][len(rows) :].any()


def test_every_epoch_has_every_row_once_in_its_own_order(numbered):
    loader = jd.Loader(numbered(5000), 64, shuffle=True, epochs=3, sharding=HOST)
    epochs = np.concatenate(all_ids(loader)).reshape(3, 5000)
    assert (np.sort(epochs) == np.arange(5000)).all()
    assert (epochs[0] != epochs[1]).mean() > 0.99
    for e in range(3):
        assert np.concatenate(all_ids(loader.epoch(e))).tolist() == epochs[e].tolist()


def test_a_view_keeps_its_members_in_every_epoch(numbered):
    five = numbered(20).shuffle(0)[:5]
    served = np.concatenate(all_ids(jd.Loader(five, 2, shuffle=True, epochs=4))).tolist()
    assert Counter(served) == dict.fromkeys(ids(five.read()), 4)


@pytest.mark.parametrize("step", [2**29 + 1, np.int32(2**29 + 1)])
def test_positions_past_32_bits(numbered, step):
    loader = jd.Loader(numbered(1000), np.int8(8), epochs=None)
    assert ids(loader[step]) == ids(next(loader.iter(step=step))) == list(range(304, 312))


def test_a_million_epochs_write_and_build_nothing(numbered, tmp_path):
    rows = numbered(1000)
    files = set(tmp_path.iterdir())
    loader = jd.Loader(rows, 8, shuffle=True, epochs=10**6)
    assert len(loader) == 125 * 10**6
    assert ids(loader[-1]) == ids(loader.epoch(10**6 - 1)[124])
    assert set(tmp_path.iterdir()) == files


def test_padding_is_zeros_and_is_marked(corpus):
    rows = corpus([range(1, 4 * 1003 + 2)]).windows(4)
    batches = list(jd.Loader(rows, 64, last="pad"))
    assert len(batches) == 16
    assert sum(int(batch["valid"].sum()) for batch in batches) == 1003
    assert not any(np.asarray(values)[43:].any() for values in batches[-1].values())
