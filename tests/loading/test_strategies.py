"""`FixedSize`, and strategies of a user's own."""

import itertools
import json

import jax
import numpy as np
import pytest

import jaxdata as jd
from tests import oracle
from tests.oracle import column, plain


class Buckets:
    """Holds rows back, so that its batches aren't in the order of the rows."""

    def __init__(self, batch_size=3):
        self.batch_size, self.waiting = batch_size, {}

    def add(self, item):
        self.waiting.setdefault(len(item["x"]), []).append(item)

    def batch(self, force):
        for length, rows in self.waiting.items():
            if force or len(rows) == self.batch_size:
                return self.waiting.pop(length)

    def clone(self):
        return type(self)(self.batch_size)


ROWS = [{"id": k, "x": [k] * (1 + k % 3)} for k in range(20)]
DATA = jd.Dataset.from_rows(ROWS)


def bucketed(order, size=3):
    strategy, batches = Buckets(size), []
    for k in order:
        strategy.add(ROWS[k])
        batches += filter(None, [strategy.batch(False)])
    return [[row["id"] for row in rows] for rows in (*batches, *strategy.waiting.values())]


def test_fixed_size():
    strategy = jd.FixedSize(2)
    assert isinstance(strategy, jd.BatchStrategy)
    assert strategy.batch(force=True) is None
    strategy.add("a")
    assert (strategy.batch(force=False), strategy.clone().batch(True)) == (None, None)
    strategy.add("b")
    strategy.add("c")
    found = [strategy.batch(force) for force in (False, False, True, True)]
    assert (found, strategy.clone().batch_size) == ([["a", "b"], None, ["c"], None], 2)
    with pytest.raises(ValueError, match="at least 1"):
        jd.FixedSize(0)


def test_fixed_size_is_the_same_as_its_number(counted):
    a, b = (jd.Loader(counted(9), size, shuffle=True) for size in (jd.FixedSize(4), 4))
    assert (len(a), plain(a[1]), a.state(2)) == (3, plain(b[1]), b.state(2))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_strategy_that_holds_rows_back_resumes_at_every_step(streamed):
    order = oracle.spec.rows_of_step(0, 20, {0: 40}, shuffle=not streamed, seed=0, epochs=2)
    data = jd.stream(lambda: ROWS) if streamed else DATA
    loader = jd.Loader(data, Buckets(), shuffle=not streamed, epochs=2)
    batches, expected = iter(loader), bucketed(order)
    for step, ids in enumerate(expected):
        state = json.loads(json.dumps(batches.get_state()))
        assert column(loader.iter(state=state)) == expected[step:]
        assert plain(next(batches)["x"]) == [ROWS[k]["x"] for k in ids]
        assert loader.spec(step)["x"].shape == (len(ids), len(ROWS[ids[0]]["x"]))
    assert (list(batches), batches.progress()) == ([], (40, None if streamed else 40))
    with pytest.raises(TypeError, match="sequential"):
        len(loader)


def test_last_drops_or_pads_what_was_forced():
    expected = bucketed(range(20), 4)
    assert column(jd.Loader(DATA, Buckets(4), last="drop")) == expected[:3]
    rows = jax.NamedSharding(jax.make_mesh((4, 2), ("data", "model")), jax.P("data"))
    padded = jd.Loader(DATA, Buckets(4), last="pad", sharding=rows)
    assert [np.array(b["id"])[np.array(b["valid"])].tolist() for b in padded] == expected
    with pytest.raises(ValueError, match=r"strategy's batch at step 3 has 3 rows.*last='pad'"):
        list(jd.Loader(DATA, Buckets(4), sharding=rows))
    with pytest.raises(ValueError, match="batch_size, which is None"):
        jd.Loader(DATA, Buckets(None), last="pad")


def test_a_state_is_refused_if_the_cuts_differ():
    class Early(Buckets):
        def batch(self, force):
            return super().batch(force or any(len(rows) == 2 for rows in self.waiting.values()))

    loader = jd.Loader(DATA, Buckets())
    for other, step, message in [
        (jd.Loader(DATA, Early()), 2, "cut other batches"),
        (jd.Loader(DATA, Buckets(), epochs=2), 7, "same epochs"),
        (jd.Loader(DATA, 3), 2, "batch strategy"),
    ]:
        with pytest.raises(jd.StateError, match=message):
            other.iter(state=loader.state(step))
    longer = jd.Loader(DATA, Buckets(), epochs=2).iter(state=loader.state(6))
    assert column(longer) == bucketed([*range(20)] * 2)[6:]


def test_strategies_that_misbehave():
    class Clinging(Buckets):
        def batch(self, force):
            return self.waiting.get(1)

    class Shared(Buckets):
        def clone(self):
            return self

    for strategy, message in (Clinging(), "same rows twice"), (Shared(), "new, empty strategy"):
        with pytest.raises(ValueError, match=message):
            list(itertools.islice(jd.Loader(DATA, strategy), 50))


def test_drop_keeps_the_full_batches_of_a_pool(counted):
    class Pool(jd.FixedSize):
        def batch(self, force=False):
            return super().batch(True) if force else None

    assert column(jd.Loader(counted(5), Pool(2), last="drop")) == [[0, 1], [2, 3]]
    with pytest.raises(KeyError, match=r"in the batch strategy, on row 0 \(row 0 of the arrays"):
        jd.Loader(counted(5), Buckets())
