"""Datasets over rows, arrays and other libraries' sources."""

import collections
import io
import time
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdata as jd
from tests.oracle import assert_rows, column, plain


@pytest.mark.parametrize("make", ["rows", "arrays", "source", "with_row"])
def test_changing_a_row_never_changes_the_dataset(make):
    row = {"x": np.arange(2), "meta": {"tags": ["a"]}}
    data = {
        "rows": lambda: jd.Dataset.from_rows([row]),
        "arrays": lambda: jd.Dataset.from_arrays({"x": row["x"][None], "meta": [row["meta"]]}),
        "source": lambda: jd.Dataset.from_source([row]),
        "with_row": lambda: jd.Dataset.from_rows([]).with_row(row),
    }[make]()

    def spoil(row):
        row["x"] += 1
        row["meta"]["tags"].append("b")
        return row

    for each in data[0], next(iter(data)), data.map(spoil)[0], *[row] * (make != "source"):
        spoil(each)
    data.filter(spoil).read()["x"][:] = 7
    assert_rows(data, [{"x": [0, 1], "meta": {"tags": ["a"]}}])


def test_arrays_of_every_kind(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(6, 4, 4, 3), dtype=np.uint8)
    np.save(tmp_path / "a.npy", images)
    columns = {
        "image": images,
        "mapped": np.load(tmp_path / "a.npy", mmap_mode="r")[:, ::2],
        "swapped": np.arange(6, dtype=">f4"),
        "half": jnp.arange(6, dtype=jnp.bfloat16),
        "name": np.array(list("abcdef")),
        "listed": [[k, k] for k in range(6)],
    }
    data = jd.Dataset.from_arrays({**columns, "nest": {"n": range(6)}})[::-1]
    batch = jd.Loader(data, 4, last="pad")[1]
    assert plain(batch.pop("nest")) == {"n": [1, 0, 0, 0]}
    assert batch.pop("name") == ["b", "a", None, None]
    dtypes = [np.uint8, np.uint8, np.float32, jnp.bfloat16, np.int32, bool]
    assert [each.dtype for each in batch.values()] == dtypes
    for name in columns.keys() - {"name"}:
        assert plain(batch[name][:2]) == plain(columns[name][1::-1])
        assert not batch[name][2:].any()


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"'a' has 2, 'b'\['c'\] has 1"):
        jd.Dataset.from_arrays({"a": [1, 2], "b": {"c": [1]}})
    for columns in {}, np.zeros(3), {"a": 1}, {"a": "text"}:
        with pytest.raises(TypeError, match="column"):
            jd.Dataset.from_arrays(columns)
    with pytest.raises(TypeError, match="row 1 is 5"):
        jd.Dataset.from_rows([{}, 5])
    with pytest.raises(TypeError, match=r"jd\.stream"):
        jd.Dataset.from_source(iter([]))


def test_read_makes_arrays_only_of_what_they_hold_exactly():
    rows = [
        {"n": 1, "f": 1, "big": 2**63, "mixed": 1, "id": 2**60 + 1, "r": [1], "d": {"a": 1}},
        {"n": 2, "f": 0.5, "big": 1, "mixed": True, "id": 0.5, "r": [], "d": {"a": 2}, "s": "x"},
    ]
    columns = jd.Dataset.from_rows(rows).read()
    assert [columns[name].dtype for name in ("n", "f", "big")] == [np.int64, float, np.uint64]
    assert_rows(
        [columns[name] for name in ("big", "mixed", "id", "r", "d", "s")],
        [[2**63, 1], [1, True], [2**60 + 1, 0.5], [[1], []], {"a": [1, 2]}, [None, "x"]],
    )


def test_with_row_branches_and_shares_its_rows(counted):
    base = counted(2).with_row({"id": 2})
    left, right = base.with_row({"id": 3}), base.with_row({"id": 4})
    assert [column(each) for each in (base, left, right)] == [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 4]]
    tracemalloc.start()
    every = [left]
    for k in range(4, 5000):
        every.append(every[-1].with_row({"id": k}))
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 5000 * 4000  # A list for each would take 20,000 bytes a row.
    assert column(jd.Loader(every[-1], 5000)) == [list(range(5000))]
    with pytest.raises(ValueError, match=r"\['x'\], but the others have \['id'\]"):
        base.with_row({"x": 1})


def test_a_source_is_read_by_one_thread_at_a_time():
    class SharedFile:
        file = io.BytesIO(bytes(range(64)))

        def __len__(self):
            return 64

        def __getitem__(self, index):
            assert type(index) is int
            self.file.seek(index)
            time.sleep(0.001)
            return {"id": self.file.read(1)[0]}

    loader = jd.Loader(jd.Dataset.from_source(SharedFile()), 4, threads=3)
    assert np.ravel(column(loader)).tolist() == list(range(64))


def test_items_that_are_not_dicts():
    pair = collections.namedtuple("Pair", "x y")
    assert jd.Dataset.from_source([pair(1, 2)])[0] == {"x": 1, "y": 2}
    assert jd.Dataset.from_source(["a"], fields="text")[0] == {"text": "a"}
    with pytest.raises(jd.DataError, match=r"item 0 of the list is \(1, 2\).*fields="):
        jd.Dataset.from_source([(1, 2)])[0]


@pytest.mark.filterwarnings("ignore")
def test_a_torch_dataset():
    torch = pytest.importorskip("torch")
    source = torch.utils.data.TensorDataset(torch.ones(4, 3), torch.arange(4))
    batch = jd.Loader(jd.Dataset.from_source(source, fields=("x", "y")), 2)[1]
    assert plain(batch) == {"x": [[1, 1, 1]] * 2, "y": [2, 3]}


def test_a_read_only_view_of_memory_that_changes_is_copied():
    values = np.arange(3)
    view = values[:]
    view.flags.writeable = False
    data = jd.Dataset.from_arrays({"id": view})
    values[0] = 9
    assert column(data) == [0, 1, 2]
