"""`trace` and `find`, against a naive version, against each other and against the tokens."""

import json
import pickle
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxdata as jd
from tests import oracle, recipes

HOST = jd.Host()


def assert_true_to_the_tokens(batch, trace):
    for inputs, segments, spans in zip(batch["inputs"], batch["segment_ids"], trace, strict=True):
        read = [jd.load(s.path)[s.document]["tokens"][s.start : s.stop].tolist() for s in spans]
        assert inputs[segments > 0].tolist() == [token for each in read for token in each]


def assert_inverse(loader, steps, stop):
    expected = defaultdict(set)
    for step in steps:
        for row, spans in enumerate(loader.trace(step)):
            for span in spans:
                expected[span.path, span.document].add((step, row))
    assert expected
    for (path, document), places in expected.items():
        assert loader.find(path, document, stop=stop) == sorted(places)


@pytest.mark.parametrize("seed", range(24))
def test_any_recipe(seed, tmp_path):
    recipes.write_corpus(tmp_path)
    case = recipes.random_case(seed, tmp_path)
    loader, expected = case.loader(sharding=HOST), defaultdict(set)
    for step in case.steps(20):
        assert loader.trace(step) == case.trace(step)
        oracle.assert_same(loader[step], case.batch(step))
        for row, spans in enumerate(case.trace(step)):
            for _, path, document, _, _ in spans:
                expected[path, document].add((step, row))
    for path in sorted({path for path, _ in expected})[:2]:
        for document in range(seed % 3, len(jd.load(path)), 3):
            assert loader.find(path, document, stop=20) == sorted(expected[path, document])


@pytest.fixture
def large(tmp_path):
    """Past the sizes at which permutations and packing change their ways."""
    lengths = np.random.default_rng(0).integers(0, 12, 15_000)
    documents = oracle.counting_documents(lengths.tolist())
    for name, some in ("a", documents[:9000]), ("b", documents[9000:]):
        jd.write(tmp_path / name, some)
    return jd.load(tmp_path / "a"), jd.load(tmp_path / "b")


@pytest.mark.parametrize("shuffle", [True, jd.Blocks(1, 5), jd.Blocks(5000, 2)], ids=str)
@pytest.mark.parametrize("mixed", [False, True])
def test_far_into_a_run(large, shuffle, mixed):
    a, b = large[0].shuffle(1).pack(8, overflow="split"), large[1].shuffle(2).windows(4 + 4 * mixed)
    if mixed:
        stages = {10**5: {"a": 1, "b": 1e-3}, 3 * 10**5: {"a": 1, "b": 3}}
        data = jd.mix({"a": a, "b": b}, {"a": 1}, seed=3, after_rows=stages, shuffle=shuffle)
        loader = jd.Loader(data, (2, 4), sharding=HOST)
    else:
        loader = jd.Loader(b, (2, 4), shuffle=shuffle, epochs=None, sharding=HOST).skip([5])
    for step in 0, 41_337, 10**15:
        batch = {name: each.reshape(8, -1) for name, each in loader[step].items()}
        assert_true_to_the_tokens(batch, loader.trace(step))
    for row, (span, *_) in enumerate(loader.trace(41_337)):
        places = loader.find(span.path, span.document, stop=41_338)
        assert (41_337, row) in places and places[-1][0] == 41_337
        for step, place in places[:: len(places) // 4 + 1]:
            assert span[1:3] in [each[1:3] for each in loader.trace(step)[place]]


def test_a_document_comes_once_in_each_of_a_great_many_epochs(large):
    loader = jd.Loader(large[0].pack(16), 64, shuffle=True, epochs=2000, sharding=HOST)
    path, rows = loader.trace(0)[0][0].path, len(large[0].pack(16))
    epochs = [(64 * step + row) // rows for step, row in loader.find(path, 1)]
    assert epochs == list(range(2000))
    with pytest.raises(ValueError, match="earlier stop"):
        jd.Loader(large[0].pack(16), 64, epochs=None, sharding=HOST).find(path, 1, stop=10**15)


def test_offsets_among_millions_of_shuffled_documents(tmp_path):
    oracle.write_index(tmp_path / "s", np.arange(2**21) % 3)
    (tmp_path / "s.bin").write_bytes(bytes(2 * int((np.arange(2**21) % 3).sum())))
    loader = jd.Loader(jd.load(tmp_path)[::-1].windows(8), 2, sharding=HOST)
    for row, spans in enumerate(loader.trace(9999)):
        assert all((9999, row) in loader.find("s", span.document) for span in spans)


def test_megatron_and_nested_mixtures(tmp_path):
    recipes.write_corpus(tmp_path)
    blend = jd.megatron({tmp_path / "s0": 1, tmp_path / "s1": 2}, 8, seed=1, num_samples=150)
    inner = jd.mix({"x": jd.load(tmp_path / "s2").windows(8)}, {"x": 1}, seed=0)
    sources = {"blend": blend.drop("source"), "endless": inner.drop("source")}
    for data in blend, jd.mix(sources, {"blend": 2, "endless": 1}, seed=0):
        loader = jd.Loader(data, 10, sharding=HOST)
        assert_true_to_the_tokens(loader[3], loader.trace(3))
        assert_inverse(loader, range(15), 15)
    assert [spans[0].source for spans in loader.trace(1)] == [
        list(sources)[number] for number in loader[1]["source"]
    ]


@pytest.fixture
def records(tmp_path):
    rows = [{"id": k, "text": "x" * k} for k in range(12)]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows[:4])))
    pq.write_table(pa.Table.from_pylist(rows[4:8]), tmp_path / "b.parquet", row_group_size=3)
    (tmp_path / "c.csv").write_text("id,text\n" + "".join(f"{k},{'x' * k}\n" for k in range(8, 12)))
    return [str(tmp_path / name) for name in ("a.jsonl", "b.parquet", "c.csv")]


def test_records_have_a_file_and_a_row(records, opened):
    data = opened(records).filter(lambda row: row["id"] != 5)
    data = data.shuffle(0) if opened is jd.load else data.shuffle(0, buffer=8)
    loader = jd.Loader(data, 6, last="pad", sharding=HOST)
    for step, batch in enumerate(loader):
        ids = batch["id"][batch["valid"]]
        expected = [[(None, records[k // 4], k % 4, None, None)] for k in ids]
        assert loader.trace(step) == expected + [[]] * step
    with pytest.raises(IndexError, match="steps 0 to 1"):
        loader.trace(2)
    if opened is jd.load:
        assert_inverse(loader, range(2), None)
        assert loader.find("b.parquet", 1) == []


@pytest.mark.parametrize("step", ["windows", "pack", "pad"])
def test_text_that_is_tokenized_on_the_fly(records, opened, step):
    options = {} if step == "windows" else {"overflow": "split" if step == "pack" else "truncate"}
    rows = getattr(opened(records).tokenize("bytes"), step)(4, **options)
    loader, places = jd.Loader(rows, 3, sharding=HOST), defaultdict(list)
    for number, batch in enumerate(loader):
        for spans, used in zip(loader.trace(number), batch["segment_ids"] > 0, strict=True):
            assert sum(span.stop - span.start for span in spans) == used.sum()
            for span in spans:
                places[4 * records.index(span.path) + span.document] += range(span.start, span.stop)
    ends = [min(k + 1, 4) if step == "pad" else k + 1 for k in range(12)]
    ends[-1] -= 2 * (step == "windows")
    assert [sorted(places[k]) for k in range(12)] == [list(range(end)) for end in ends]


def test_a_stream_of_shards_is_traced_as_their_dataset_is(tmp_path):
    jd.write(tmp_path / "s", oracle.counting_documents([3, 0, 200, 2, 50]))
    a, b = (jd.Loader(f(tmp_path).windows(4), 16, sharding=HOST) for f in (jd.load, jd.stream))
    assert [a.trace(step) for step in range(len(a))] == [b.trace(step) for step in range(len(a))]
    whole = jd.Loader(jd.load(tmp_path).map(lambda row: {"n": len(row["tokens"])}), 5).trace(0)
    assert [spans[0][3:] for spans in whole] == [(0, 3), (0, 0), (0, 200), (0, 2), (0, 50)]


def test_random_rows_are_traced_as_their_epoch_has_them():
    data = jd.Dataset.from_rows([{"tokens": list(range(1, 9))}] * 4)
    data = data.random_map(lambda row, rng: {"tokens": row["tokens"][: rng.integers(1, 9)]}, 0)
    loader = jd.Loader(data.pad(8), 4, epochs=3, sharding=HOST)
    for step, batch in enumerate(loader):
        sizes = (batch["inputs"] > 0).sum(axis=1)
        assert loader.trace(step) == [[(None, None, k, 0, n)] for k, n in enumerate(sizes)]
    assert loader.find(None, 2) == [(0, 2), (1, 2), (2, 2)]


def test_a_pair_has_the_spans_of_each_side(corpus):
    a, b = corpus([[1, 2], [3]]), corpus([[4], [5, 6, 7]])
    loader = jd.Loader(jd.zip({"chosen": a.pad(4), "rejected": b.pad(4)}), 2, sharding=HOST)
    assert [[span[2:] for span in row] for row in loader.trace(0)] == [
        [(0, 0, 2), (0, 0, 1)],
        [(1, 0, 1), (1, 0, 3)],
    ]
    assert_inverse(loader, [0], None)


def test_a_side_that_is_left_out_leaves_no_trace(corpus):
    a = corpus([[1], [2, 3], [4, 5, 6]])
    pairs = jd.zip({"x": a.pad(4), "y": a[::-1].pad(4)})
    wrapped = jd.concat([pairs.enumerate().rename({"y": "z"})[[0, 1, 2]]])
    mixed = jd.mix({"m": wrapped}, {"m": 1}, seed=0, shuffle=False, length=3)
    for data in pairs.drop("x"), mixed.select("z", "index"):
        loader = jd.Loader(data, 3, sharding=HOST)
        assert [[span.document for span in row] for row in loader.trace(0)] == [[2], [1], [0]]
        assert loader.find("shard0", 0) == [(0, 2)] and loader.plan().tokens == 6
    joined = jd.zip({"x": a, "y": a[::-1]}).map(lambda row: {"tokens": row["y"]["tokens"]})
    assert [s[2:] for s in jd.Loader(joined.windows(2), 1).trace(0)[0]] == [(0, 0, 1), (2, 0, 3)]
    unknown = jd.zip({"x": a.pad(4), "y": a.map(dict).pad(4)})
    assert jd.Loader(unknown, 3).plan().tokens is None


def test_a_trace_is_of_the_global_batch_and_is_plain_data(numbered):
    rows = numbered(8)
    trace = jd.Loader(rows, 4, sharding=jd.Host(1, 2)).trace(-1)
    assert [spans[0].start for spans in trace] == [16, 20, 24, 28]
    assert pickle.loads(pickle.dumps(trace)) == trace == jd.Loader(rows, 4).trace(1)
    assert json.loads(json.dumps(trace))[0] == [[None, trace[0][0].path, 0, 16, 20]]
    assert repr(trace).startswith("<Trace of step 1, 4 rows in 4 spans: load(")


def test_a_file_goes_by_any_of_its_names(tmp_path, monkeypatch):
    for name in "web/s0", "code/s0", "code/s1", "elsewhere/s1":
        jd.write(tmp_path / name, [[1, 2], [3, 4]])
    (tmp_path / "link").symlink_to("code")
    loader = jd.Loader(jd.load([tmp_path / "web", tmp_path / "code"]).pad(2), 1, sharding=HOST)
    monkeypatch.chdir(tmp_path)
    for name in "code/s1", "./code/s1.bin", tmp_path / "link/s1.idx", "s1.idx", "s1":
        assert loader.find(name, 1) == [(5, 0)]
    with pytest.raises(ValueError, match=r"could be .*web/s0.idx or .*code/s0.idx"):
        loader.find("s0", 1)
    monkeypatch.chdir("elsewhere")
    for name in "s1.idx", "s1", "s1.bin", "s9", "", None:
        with pytest.raises(ValueError, match=r"isn't a file of this loader's data.*web/s0.idx"):
            loader.find(name, 1)


def test_refusals(numbered):
    loader = jd.Loader(numbered(8), 2, sharding=HOST)
    path = loader.trace(0)[0][0].path
    with pytest.raises(IndexError, match="no step 4: the pass has steps 0 to 3"):
        loader.trace(4)
    with pytest.raises(IndexError, match="is skipped"):
        loader.skip([1]).trace(1)
    for document in -1, 1:
        with pytest.raises(IndexError, match=r"shard0.idx has documents 0 to 0"):
            loader.find(path, document)
    with pytest.raises(ValueError, match="stop="):
        jd.Loader(numbered(8), 2, epochs=None).find(path, 0)

    class Own(jd.FixedSize):
        pass

    sequential = jd.Loader(numbered(8), Own(2))
    for call in lambda: sequential.find(path, 0), sequential.plan, lambda: sequential.trace(0):
        with pytest.raises(TypeError, match="strategy"):
            call()
