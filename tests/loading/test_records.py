"""What a batch makes of rows: arrays of one dtype, lists, pytrees, or an error."""

import jax
import numpy as np
import pytest

import jaxdata as jd
from tests.oracle import plain

P = jax.P


def batch_of(values, **settings):
    """The last two rows."""
    data = jd.Dataset.from_rows({"v": value} for value in values)
    return jd.Loader(data, 2, **settings)[-1]["v"]


def test_nested_rows_are_sharded_pytrees(counted):
    rows = counted(20).map(lambda r: {"x": [r["id"]] * 2, "m": {"s": str(r["id"]), "f": 0.5}})
    mesh = jax.make_mesh((4, 2), ("data", "model"))
    sharding = {"a": {"x": P("data", "model"), "m": P("data")}, "b": P()}
    with jax.set_mesh(mesh):
        loader = jd.Loader(jd.zip({"a": rows, "b": counted(20)}), 8, last="pad", sharding=sharding)
    batch = loader[2]
    assert plain(batch) == {
        "a": {
            "x": [[k, k] for k in (16, 17, 18, 19, 0, 0, 0, 0)],
            "m": {"s": ["16", "17", "18", "19", *[None] * 4], "f": [0.5] * 4 + [0] * 4},
        },
        "b": {"id": [16, 17, 18, 19, 0, 0, 0, 0]},
        "valid": [True] * 4 + [False] * 4,
    }
    assert batch["a"]["x"].sharding.spec == P("data", "model")
    del batch["a"]["m"]["s"]
    spec = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), batch
    )
    assert loader.spec() == spec


def test_rows_without_numbers_are_lists_of_this_share():
    rows = [{"text": t, "turns": [{"n": 1}], "words": [t, t]} for t in ["a", "b", None, "d"]]
    data = jd.Dataset.from_rows(rows)
    assert jd.Loader(data, 4)[0]["text"] == ["a", "b", None, "d"]
    assert jd.Loader(data, 4, sharding=jd.Host(1, 2))[0] == {
        "text": [None, "d"],
        "turns": [[{"n": 1}]] * 2,
        "words": [[None, None], ["d", "d"]],
    }


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0.5, 0.5, 1, 2], np.float64),
        ([1, 1, 1, 1, 1, 0.5, 1, 2], np.float64),
        ([1] * 2000 + [1.0, 2.0], np.int64),
        ([np.uint8(1)] * 2000 + [1, 255], np.uint8),
        ([1, 2**64 - 1], np.uint64),
        ([[1, 2**64 - 1], [2, 3]], np.uint64),
        ([True, False], bool),
    ],
    ids=range(7),
)
def test_the_first_rows_decide_the_dtype(values, dtype):
    found = batch_of(values, sharding=jd.Host())
    assert (found.dtype, found.tolist()) == (dtype, values[-2:])


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (1, 0.5, "is int64.*holds 0.5"),
        (1, float("nan"), "is int64.*holds nan"),
        (1, True, "is int64.*holds True"),
        (True, 2, "is bool.*holds 2"),
        (np.uint8(1), 256, "is uint8.*holds 256"),
        (1, "1", "holds numbers, but is '1'"),
        (1, None, "missing or null"),
        (1, 2**70, "holds numbers, but is 1180591620717411303424"),
        ([1, 2], [1, None], r"holds numbers, but is \[1, None\]"),
        ([1, 2], [1], "is ragged"),
        (1, [1], "is ragged"),
        ("a", 1, "no numbers in the first rows"),
        (None, [0.5], "no numbers in the first rows"),
        ({"a": 1}, {"a": 1, "b": 2}, "no numbers in the first rows"),
        ({"a": 1}, {}, "missing or null"),
        ({"a": 1}, 1, "is a dict in the first rows"),
    ],
)
def test_a_later_value_that_doesnt_fit(first, later, message):
    with pytest.raises(jd.DataError, match=f"The field 'v.*{message}.* row 1,025 .*map"):
        batch_of([first] * 1025 + [later])


@pytest.mark.parametrize("value", [2**32 + 5, -(2**31) - 1, 1e300])
def test_nothing_wraps_or_overflows_on_its_way_to_jax(value):
    with pytest.raises(jd.DataError, match=r"'v' of row 1 .*doesn't fit (int|float)32.*x64"):
        batch_of([1, value])
    with jax.enable_x64():
        assert batch_of([1, value]).tolist() == [1, value]


@pytest.mark.parametrize(
    "values", [[1, "n/a"], ["n/a", 1], [None, 1], [[[1], [1, 2]]] * 2, [2**70]]
)
def test_mixed_first_rows_are_an_error_too(values):
    with pytest.raises(jd.DataError, match="'v' holds numbers"):
        batch_of(values)


def test_valid_is_never_overwritten():
    data = jd.Dataset.from_rows([{"valid": 5}])
    assert plain(jd.Loader(data, 2)[0]) == {"valid": [5]}
    with pytest.raises(ValueError, match="Rename or drop"):
        jd.Loader(data, 2, last="pad")


def test_a_state_knows_its_rows_and_steps(counted):
    def loader(first=0, seed=0, keep=2, name="n"):
        data = jd.Dataset.from_rows({"id": k} for k in range(first, first + 12))
        data = data.filter(lambda row: row["id"] % 3 != keep).rename({"id": name})
        return jd.Loader(data.random_map(lambda row, rng: row, seed), 2)

    state = loader().state(2)
    assert plain(next(loader().iter(state=state))) == {"n": [6, 7]}
    others = {"sampled": {"first": 3}, "random_map": {"seed": 1}, "by filter": {"keep": 1}}
    for part, settings in {**others, "rename": {"name": "m"}}.items():
        with pytest.raises(jd.StateError, match=part):
            loader(**settings).iter(state=state)
