import itertools
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdata as jd
from tests import oracle

shards = st.tuples(
    st.lists(st.integers(0, 12), max_size=8),
    st.sampled_from(["uint16", "int32", "uint64"]),
    st.sampled_from(["megatron", "sentences", "neox-merged", "fairseq"]),
)
ends = st.none() | st.integers(-9, 9)
views = st.one_of(
    st.builds(slice, ends, ends, st.sampled_from([1, 1, 1, 2, -1])),
    st.integers(0, 9),
    st.sampled_from(["concat", "repeats", "select"]),
)


def apply(view, dataset, documents):
    """One view of a dataset, and the same of a list."""
    n = len(documents)
    if isinstance(view, slice):
        return dataset[view], documents[view]
    if isinstance(view, int):
        order = [oracle.spec.permuted(i, n, "shuffle", view) for i in range(n)]
        return dataset.shuffle(view), [documents[i] for i in order]
    if view == "concat":
        return jd.concat([dataset[1:], dataset]), documents[1:] + documents
    if view == "repeats":
        return dataset[[i // 2 for i in range(n)]], [documents[i // 2] for i in range(n)]
    return dataset.select("tokens"), documents


@settings(max_examples=400)
@given(
    shards=st.lists(shards, min_size=1, max_size=4),
    views=st.lists(views, max_size=3),
    seq_len=st.integers(1, 9),
    boundaries=st.booleans(),
    tail=st.sampled_from(["drop", "pad"]),
)
def test_windows_over_any_shards_and_views(shards, views, seq_len, boundaries, tail):
    with tempfile.TemporaryDirectory() as folder:
        documents = []
        for number, (lengths, dtype, dialect) in enumerate(shards):
            more = oracle.counting_documents(lengths, first=1 + 100 * number)
            oracle.write_shard(f"{folder}/{number}", more, dtype, dialect)
            documents += more
        dataset = jd.load(folder)
        for view in views:
            dataset, documents = apply(view, dataset, documents)
        assert oracle.tokens_of(dataset) == documents
        assert dataset.num_tokens == sum(map(len, documents))
        rows = dataset.windows(seq_len, boundaries=boundaries, tail=tail)
        expected = oracle.windows(documents, seq_len, boundaries, tail)
        oracle.assert_same(rows.read(), expected)
        if len(rows):
            batches = list(jd.Loader(rows[::-1], 2, sharding=jd.Host()))
            served = {name: np.concatenate([b[name] for b in batches])[::-1] for name in expected}
            oracle.assert_same(served, expected)


def test_a_worked_example_where_tokens_look_like_padding(corpus):
    rows = corpus([[5, 0, 7], [], [0, 9], [4, 0]]).windows(4, tail="pad")
    assert {name: values.tolist() for name, values in rows.read([1, 0]).items()} == {
        "inputs": [[9, 4, 0, 0], [5, 0, 7, 0]],
        "targets": [[4, 0, 0, 0], [0, 7, 0, 9]],
        "segment_ids": [[1, 2, 2, 0], [1, 1, 1, 2]],
        "positions": [[0, 0, 1, 0], [0, 1, 2, 0]],
        "loss_mask": [[0, 1, 0, 0], [1, 1, 0, 1]],
    }


def test_any_choice_of_fields_has_the_same_values(corpus):
    documents = oracle.counting_documents([3, 9, 0, 5, 1])
    dataset, expected = corpus(documents), oracle.windows(documents, 4, tail="pad")
    for source, count in itertools.product([dataset, dataset[list(range(5))]], range(1, 5)):
        for fields in itertools.combinations(oracle.FIELDS, count):
            found = source.windows(4, tail="pad").select(*fields).read()
            oracle.assert_same(found, {name: expected[name] for name in fields})


@pytest.mark.parametrize("seq_len", [255, 256, 257, 2048, 65_535, 65_536, 70_001])
def test_long_rows_of_long_and_tiny_documents(tmp_path, seq_len):
    lengths = [1] * 70_000 + [0] * 3000 + [90_000, 3, 700, 40] + [2] * 500
    documents = oracle.counting_documents(lengths)
    jd.write(tmp_path / "a", documents[:-502])
    jd.write(tmp_path / "b", documents[-502:])
    expected, dataset = oracle.windows(documents, seq_len, tail="pad"), jd.load(tmp_path)
    for source in dataset, jd.concat([dataset]):
        oracle.assert_same(source.windows(seq_len, tail="pad").read(), expected)


def test_millions_of_shuffled_documents(tmp_path):
    """Enough that their lengths are summed in blocks."""
    lengths = np.random.default_rng(0).integers(0, 4, 2**21 + 3)
    oracle.write_index(tmp_path / "s", lengths.tolist(), "int32")
    np.arange(len(lengths), dtype="<i4").repeat(lengths).tofile(tmp_path / "s.bin")
    numbers = tmp_path / "numbers"
    jd.write(numbers, [np.arange(len(lengths) + 1)])
    order = jd.load(numbers).windows(1).select("inputs").shuffle(4).read()["inputs"].ravel()
    tokens = order.repeat(lengths[order])
    rows = jd.load(tmp_path / "s").shuffle(4).windows(50)
    picks = np.array([0, 1, 777, 30_001, len(rows) - 1])
    places, found = picks[:, None] * 50 + np.arange(50), rows.read(picks)
    assert len(rows) == (len(tokens) - 1) // 50
    np.testing.assert_array_equal(found["inputs"], tokens[places])
    np.testing.assert_array_equal(found["loss_mask"], tokens[places] == tokens[places + 1])


@pytest.mark.parametrize(("dtype", "token"), [("uint32", 2**31), ("int64", -(2**40))])
def test_a_token_that_int32_cannot_hold_is_an_error(tmp_path, dtype, token):
    oracle.write_shard(tmp_path / "s", [[1, 2, 2**31 - 1], [4, token]], dtype)
    rows = jd.load(tmp_path).windows(2)
    assert rows[0]["targets"].tolist() == [2, 2**31 - 1]
    with pytest.raises(jd.DataError, match=rf"{token:,} in .*document 1 of .*s\.idx.*int32"):
        rows[1]


def test_bad_arguments(corpus):
    documents = corpus([range(9)])
    with pytest.raises(ValueError, match="seq_len must be at least 1"):
        documents.windows(0)
    with pytest.raises(TypeError, match="seq_len must be an integer"):
        documents.windows(4.0)
    with pytest.raises(ValueError, match="'drop', 'pad'"):
        documents.windows(4, tail="keep")
    with pytest.raises(TypeError, match="needs documents"):
        documents.windows(4).windows(2)


def test_as_many_documents_as_sequences_need_not_be_one_each(tmp_path):
    documents = oracle.counting_documents([0, 0, 9, 3, 0, 6, 2])
    oracle.write_shard(tmp_path / "s", documents, dialect="sentences")
    oracle.assert_same(jd.load(tmp_path).windows(2).read(), oracle.windows(documents, 2))
