"""Reading sound shards, of every dialect and dtype."""

import hashlib

import numpy as np
import pytest

import jaxdata as jd
from tests import oracle

DIALECTS = ["megatron", "multimodal", "sentences", "neox-merged", "fairseq"]
INTEGERS = [name for name in oracle.CODES if "int" in name]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_dialect_and_dtype(tmp_path, dialect, dtype):
    limits = np.iinfo(dtype)
    documents = [[], [limits.min, 1, 2, 3, 4, 5, limits.max], [], [7], [8, 9], []]
    oracle.write_shard(tmp_path / "s", documents, dtype, dialect)
    dataset = jd.load(tmp_path / "s")
    assert oracle.tokens_of(dataset) == documents
    assert (dataset.num_tokens, dataset[1]["tokens"].dtype) == (10, dtype)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_shard_without_documents(tmp_path, dialect):
    oracle.write_shard(tmp_path / "s", [], dialect=dialect)
    dataset = jd.load(tmp_path)
    assert (len(dataset), dataset.num_tokens, list(dataset)) == (0, 0, [])
    assert dataset.read() == {"tokens": []}


def test_shards_of_different_widths_keep_their_values(tmp_path):
    oracle.write_shard(tmp_path / "a", [[70000, 1, 2], [3, 4]], "int32")
    oracle.write_shard(tmp_path / "b", [[9]], "uint16")
    oracle.write_shard(tmp_path / "c", [[2**60 + 1], [2**63]], "uint64")
    dataset = jd.load([tmp_path / "a", tmp_path / "b"])
    assert (dataset.num_tokens, oracle.tokens_of(dataset)) == (6, [[70000, 1, 2], [3, 4], [9]])
    assert dataset[2]["tokens"].dtype == np.int32
    assert jd.load(tmp_path)[3]["tokens"].tolist() == [2**60 + 1]
    with pytest.raises(jd.DataError, match=r"9,223,372,036,854,775,808 in .*c\.idx"):
        jd.load(tmp_path)[4]


def test_offsets_past_2_to_the_32_tokens(tmp_path):
    oracle.write_index(tmp_path / "s", [2**30] * 5 + [2049])
    with open(tmp_path / "s.bin", "wb") as file:
        file.seek(2 * (5 * 2**30 - 1))
        file.write(np.arange(7, 7 + 2050, dtype="<u2").tobytes())
    dataset = jd.load(tmp_path / "s")
    assert dataset.num_tokens == 5 * 2**30 + 2049
    assert (dataset[:3].num_tokens, len(dataset[:3].windows(2048))) == (3_221_225_472, 1_572_863)
    assert dataset[5]["tokens"].tolist() == list(range(8, 2057))
    for view in dataset, dataset[1:], dataset[[4, 3, 2, 1, 4, 5]]:
        before, last = view.windows(2048)[-2:]
        assert (before["inputs"][-1], before["targets"][-1]) == (7, 8)
        assert before["loss_mask"].tolist() == [True] * 2047 + [False]
        assert last["targets"].tolist() == list(range(9, 2057))
    loader = jd.Loader(dataset.windows(2048), 1)
    assert loader[5 * 2**19]["inputs"].tolist() == [list(range(8, 2056))]


def int64_hash(values):
    return hashlib.sha256(np.asarray(values).astype("<i8").tobytes()).hexdigest()
