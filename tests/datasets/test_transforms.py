"""map, filter, rename and the rest, against the same steps on a list."""

import pickle
import traceback

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdata as jd
from tests import oracle
from tests.oracle import column, plain


def doubled(row):
    return {**row, "id": row["id"] * 2}


def pick(row, names):
    return {name: row[name] for name in names}


def swapped(row):
    return {{"id": "x", "x": "id"}.get(name, name): value for name, value in row.items()}


STEPS = [
    (lambda d: d.map(doubled), lambda r: [doubled(row) for row in r]),
    (lambda d: d.map(doubled, batched=True), lambda r: [doubled(row) for row in r]),
    (lambda d: d.filter(lambda row: row["id"] % 3), lambda r: [x for x in r if x["id"] % 3]),
    (lambda d: d[::-2], lambda r: r[::-2]),
    (lambda d: d.rename({"id": "x", "x": "id"}), lambda r: [swapped(row) for row in r]),
    (lambda d: d.select("x", "id"), lambda r: [pick(row, ["x", "id"]) for row in r]),
    (lambda d: jd.concat([d, d.map(dict)]), lambda r: r + r),
    (
        lambda d: d.drop("x").enumerate("x"),
        lambda r: [{**row, "x": k} for k, row in enumerate(r)],
    ),
    (
        lambda d: jd.zip({"a": d, "b": d[::-1]}).map(lambda r: {**r["a"], "x": r["b"]["id"]}),
        lambda r: [{**a, "x": b["id"]} for a, b in zip(r, r[::-1], strict=True)],
    ),
]


@given(st.lists(st.sampled_from(STEPS), max_size=5), st.integers(1, 9), st.booleans())
def test_any_chain(steps, n, typed):
    rows = [{"id": k, "x": 10 + k, "s": str(k)} for k in range(n)]
    data = jd.Dataset.from_rows(rows)
    if typed:
        data = jd.Dataset.from_arrays(data.read())
    for on_dataset, on_list in steps:
        data, rows = on_dataset(data), on_list(rows)
    assert plain(list(data)) == rows
    assert column(data.select("x"), "x") == [row["x"] for row in rows]
    batches = plain(list(jd.Loader(data, 4, sharding=jd.Host())))
    assert batches == [
        {name: [row[name] for row in rows[k : k + 4]] for name in rows[0]}
        for k in range(0, len(rows), 4)
    ]


def test_map_is_lazy_and_unselected_parts_never_run(counted):
    calls = []
    data = counted(9).map(lambda row: calls.append(row["id"]) or row)
    assert column(jd.zip({"a": data, "b": counted(9)}).select("b"), "b")[8] == {"id": 8}
    assert column(data.select("id").enumerate().select("index"), "index") == list(range(9))
    assert (data.shuffle(0)[:3] and data[4], calls) == ({"id": 4}, [4])


def test_random_map_follows_the_specification(counted):
    data = counted(6)[1:].random_map(lambda row, rng: {**row, "r": rng.integers(10**9)}, seed=3)
    batches = jd.Loader(data.shuffle(1), 5, shuffle=True, epochs=3, threads=3)
    for epoch, batch in enumerate(batches):
        draws = [oracle.spec.generator_for(k - 1, 3, epoch) for k in plain(batch["id"])]
        assert plain(batch["r"]) == [rng.integers(10**9) for rng in draws]
    assert data[0]["r"] == oracle.spec.generator_for(0, 3, 0).integers(10**9)
    for step in lambda d: d.filter(bool), lambda d: d.windows(4):
        with pytest.raises(ValueError, match="can't follow random_map"):
            step(jd.concat([data[:2]]))
    loader = jd.Loader(data, 5)
    list(loader)
    with pytest.warns(UserWarning, match="loader.epoch"):
        list(loader)


def faulty(row, rng=None):
    if np.any(row["id"] == 13):
        raise KeyError("mine")
    return row


@pytest.mark.parametrize(
    "step",
    [
        lambda d: d.map(faulty),
        lambda d: d.map(faulty, batched=True),
        lambda d: d.random_map(faulty, 0),
        lambda d: d.filter(faulty),
    ],
)
def test_an_error_keeps_its_traceback_and_names_the_row(tmp_path, step):
    data = jd.load(oracle.write_jsonl(tmp_path / "a.jsonl", ({"id": k} for k in range(30))))[10:]
    served = []
    with pytest.raises(KeyError, match=r"on row 3 \(line 14 of .*a\.jsonl\)") as caught:
        served.extend(jd.Loader(step(data), 2))
    assert "in faulty" in "".join(traceback.format_exception(caught.value))
    assert column(served) in ([[10, 11]], [])


def test_functions_that_misbehave(counted):
    data = counted(4)
    with pytest.raises(RuntimeError, match=r"StopIteration was raised in map, on row 0"):
        list(jd.Loader(data.map(lambda row: next(iter(()))), 2))
    with pytest.raises(jd.DataError, match="returned None for row 0"):
        data.map(lambda row: None)[0]
    with pytest.raises(jd.DataError, match=r"given 4 rows.*'id' has 3.*use filter"):
        data.map(lambda columns: {"id": columns["id"][1:]}, batched=True).read()
    array, listed = np.zeros(1), [0]

    def reusing(row):
        array[0] = listed[0] = row["id"]
        return {"a": array, "b": listed}

    assert plain(data.map(reusing).read()) == dict.fromkeys("ab", [[0], [1], [2], [3]])  # noqa: RUF024
    with pytest.warns(UserWarning, match="'lable'.*none of the first rows"):
        jd.Loader(data.map(dict).select("id", "lable").shuffle(0), 2)


@pytest.mark.parametrize("typed", [True, False])
def test_names_that_are_wrong_or_taken(typed):
    data = jd.Dataset.from_arrays({"text": ["a"], "index": [5]})
    data = data if typed else jd.Dataset.from_rows(data)
    for step in data.select, data.drop, lambda name: data.rename({name: "x"}):
        with pytest.raises(ValueError, match=r"no field 'txet'.*Did you mean 'text'"):
            step("txet")
    with pytest.raises(ValueError, match="two fields the name 'index'"):
        data.rename({"text": "index"})[0]
    with pytest.raises(ValueError, match="Give enumerate another field"):
        data.enumerate()[0]
    with pytest.raises(ValueError, match="'a' has 1 rows, 'b' has 0"):
        jd.zip({"a": data, "b": data[:0]})


def test_datasets_can_be_pickled(tmp_path):
    data = jd.load(oracle.write_jsonl(tmp_path / "a.jsonl", [{"id": 1}])).with_row({"id": 2})
    data = jd.concat([data, jd.Dataset.from_source([{"id": 3}])]).map(doubled).enumerate()
    assert column(data) == column(pickle.loads(pickle.dumps(data))) == [2, 4, 6]


@given(st.lists(st.integers(0, 6), max_size=6), st.integers(1, 5), st.randoms())
def test_windows_of_any_rows_with_tokens_heed_their_masks(lengths, seq_len, random):
    documents = oracle.counting_documents(lengths)
    learn = {token: random.random() < 0.5 for document in documents for token in document}
    rows = [{"tokens": each, "loss_mask": [learn[token] for token in each]} for each in documents]
    expected = oracle.windows(documents, seq_len, tail="pad")
    data = jd.Dataset.from_rows(rows).map(dict)
    oracle.assert_same(data.drop("loss_mask").windows(seq_len, tail="pad").read(), expected)
    expected["loss_mask"] &= np.isin(expected["targets"], [t for t in learn if learn[t]])
    oracle.assert_same(data.windows(seq_len, tail="pad").read(), expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"token": [1]}, "has \\['token'\\]"),
        ({"tokens": [1.5]}, "flat list of integers"),
        ({"tokens": [2**31]}, "doesn't fit int32"),
        ({"tokens": [1], "loss_mask": [1, 1]}, "each of its 1 tokens"),
    ],
)
def test_rows_that_are_not_documents(row, message):
    with pytest.raises(jd.DataError, match=message):
        jd.Dataset.from_rows([{"tokens": [1]}, row]).windows(1)
