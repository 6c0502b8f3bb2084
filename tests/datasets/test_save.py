"""Whatever `save` wrote, `load` gives back."""

import datetime
import json

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxdata as jd
from tests import oracle
from tests.oracle import plain

LEAVES = [
    st.none(),
    st.booleans(),
    st.integers(-(2**65), 2**65) | st.integers(-3, 3),
    st.floats(allow_nan=False),
    st.text("aé", max_size=2),
    arrays.arrays(
        st.sampled_from(["u1", "i8", "u8", "?"]), arrays.array_shapes(min_side=0, max_side=2)
    ),
]
VALUES = st.recursive(
    st.one_of(LEAVES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.lists(st.fixed_dictionaries({"x": VALUES}, optional={"y": VALUES}), max_size=4))
def test_any_rows_come_back_equal(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("saved")
    jd.Dataset.from_rows(rows).save(path)
    assert plain(list(jd.load(path))) == plain(list(jd.stream(path))) == plain(rows)


def test_dtypes_shapes_and_masks_last(tmp_path, corpus):
    windows = corpus(oracle.counting_documents([7, 3, 50])).windows(4, tail="pad")
    windows.save(tmp_path / "w")
    oracle.assert_same(jd.load(tmp_path / "w").read(), windows.read())
    assert jd.Loader(jd.load(tmp_path / "w"), 2).spec() == jd.Loader(windows, 2).spec()
    row = {"half": jnp.ones((2, 3), jnp.bfloat16), "raw": b"\xff", "day": datetime.date(2024, 1, 2)}
    jd.Dataset.from_rows([row]).save(tmp_path / "a.arrow")
    found = jd.load(tmp_path / "a.arrow")[0]
    assert (plain(found), found["half"].dtype) == (plain(row), jnp.bfloat16)


def test_the_function_runs_once_and_other_tools_read_the_file(tmp_path, counted):
    calls = []
    data = counted(3000).map(lambda r: calls.append(1) or {"t": np.arange(r["id"] % 3), "s": "x"})
    data.save(tmp_path)
    table = pa.ipc.open_file(tmp_path / "data.arrow").read_all()
    assert table.to_pylist() == [{"t": list(range(k % 3)), "s": "x"} for k in range(3000)]
    assert len(calls) == 3000


def test_saving_over_what_is_being_read(tmp_path, counted):
    counted(5).save(tmp_path)
    jd.load(tmp_path)[::-2].save(tmp_path)
    assert oracle.column(jd.load(tmp_path)) == [4, 2, 0]


def test_a_failed_save_leaves_what_was_there(tmp_path, counted):
    counted(2).save(tmp_path)
    with pytest.raises(jd.DataError, match="'x' of row 2 can't be saved"):
        jd.Dataset.from_rows([{"x": 1}, {"x": 2}, {"x": {1, 2}}]).save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["data.arrow"]
    assert len(jd.load(tmp_path)) == 2
    oracle.write_jsonl(tmp_path / "mine.jsonl", [{}])
    with pytest.raises(FileExistsError, match=r"mine\.jsonl"):
        counted(2).save(tmp_path)
    with pytest.raises(ValueError, match="another kind of file"):
        counted(2).save(tmp_path / "mine.jsonl")


def test_nothing_is_rounded(tmp_path):
    pandas = pytest.importorskip("pandas")
    (tmp_path / "a.json").write_text('[{"input": [0.1, 16777217], "target": [1234567890123]}]')
    deep = json.loads('{"a":' * 200 + "1" + "}" * 200)
    more = {"t": pandas.Timestamp(3), "d": pandas.Timedelta(3), "deep": deep}
    more |= {"words": np.array(["a", "b"]), "day": np.datetime64("2024-01-02")}
    data = jd.load(tmp_path / "a.json").map(lambda row: row | more)
    data.save(tmp_path / "saved")
    assert plain(jd.load(tmp_path / "saved")[0]) == plain(data[0])
