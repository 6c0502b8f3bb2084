import json
import sys

import numpy as np
import pytest

import jaxdata as jd
from tests import oracle, processes

DTYPES = ["uint8", "int8", "int16", "uint16", "int32", "int64"]
DOCUMENTS = [[], [5, 6, 7], [], [127], [0, 1], []]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("documents", [DOCUMENTS, []])
def test_the_bytes_written(tmp_path, dtype, documents):
    jd.write(tmp_path / "a", iter(documents), dtype=dtype)
    oracle.write_shard(tmp_path / "b", documents, dtype)
    for suffix in "idx", "bin":
        assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="megatron-core is installed only on Linux")
def test_megatron_reads_what_is_written(tmp_path):
    for dtype in DTYPES:
        jd.write(tmp_path / dtype, DOCUMENTS, dtype=dtype)
    code = """
        import json, sys
        from megatron.core.datasets.indexed_dataset import IndexedDataset
        for prefix in sys.argv[1:]:
            shard = IndexedDataset(prefix)
            rows = [shard[i].tolist() for i in range(len(shard))]
            print(json.dumps([str(shard[1].dtype), rows, shard.document_indices.tolist()]))
    """
    lines = processes.run(code, *(tmp_path / dtype for dtype in DTYPES)).splitlines()
    expected = [[dtype, DOCUMENTS, list(range(7))] for dtype in DTYPES]
    assert [json.loads(line) for line in lines[-len(DTYPES) :]] == expected


@pytest.mark.parametrize(
    ("token", "dtype"), [(65535, "uint16"), (65536, "int32"), (-100, "int32"), (2**31, "int64")]
)
def test_the_default_dtype_widens_for_a_late_token(corpus, token, dtype):
    long = np.arange(5_000_000) % 60_000
    dataset = corpus(iter([long, [1, token], [2]]))
    np.testing.assert_array_equal(dataset[0]["tokens"], long.astype(dtype), strict=True)
    assert oracle.tokens_of(dataset[1:]) == [[1, token], [2]]


def test_the_forms_of_a_document(corpus):
    documents = [b"\0\xff", (3,), range(2), np.arange(6, dtype=">i8")[::3], {"tokens": [4]}]
    expected = [[0, 255], [3], [0, 1], [0, 3], [4]]
    assert oracle.tokens_of(corpus(corpus(documents))) == expected


@pytest.mark.parametrize(
    ("bad", "dtype", "message"),
    [
        ([1, 65536], "uint16", "Document 1 .* 65,536 at position 1, which doesn't fit uint16"),
        ([-1], "uint16", "-1 at position 0"),
        (np.array([2**63], np.uint64), None, "doesn't fit int64"),
        *((bad, None, "flat sequence of integers") for bad in ([1.5], "text", 7, [[1], [2, 3]])),
        *((bad, None, "flat sequence of integers") for bad in ([2**70], [None], [True], None)),
        ({"tokens": [1], "loss_mask": [True]}, None, "no mask"),
        ([1], "float32", "Megatron doesn't read"),
        ([1], "uint32", "Megatron doesn't read"),
    ],
)
def test_a_refused_write_leaves_the_old_shard_and_nothing_else(tmp_path, bad, dtype, message):
    jd.write(tmp_path / "s", [[1, 2]])
    with pytest.raises(ValueError, match=message):
        jd.write(tmp_path / "s", [[3], bad], dtype=dtype)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["s.bin", "s.idx"]
    assert oracle.tokens_of(jd.load(tmp_path)) == [[1, 2]]


def test_a_killed_write_leaves_the_old_shard(tmp_path):
    jd.write(tmp_path / "s", [[1, 2]])
    code = """
        import os, sys, jaxdata as jd
        documents = (range(9999) if i < 50 else os.kill(os.getpid(), 9) for i in range(99))
        jd.write(sys.argv[1], documents)
    """
    processes.finish(processes.start(code, tmp_path / "s"), status=-9)
    assert oracle.tokens_of(jd.load(tmp_path)) == [[1, 2]]


def test_a_shard_can_be_rewritten_from_itself(tmp_path):
    jd.write(tmp_path / "s", DOCUMENTS)
    jd.write(tmp_path / "s", jd.load(tmp_path / "s")[::-1])
    assert oracle.tokens_of(jd.load(tmp_path)) == DOCUMENTS[::-1]
