"""A shard that disagrees with its own description is an error that names it, never data."""

import struct

import numpy as np
import pytest

import jaxdata as jd
from tests import oracle

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 200\n"


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.fixture
def shard(tmp_path):
    """10 documents of 10 tokens, after a sound shard. Gives the index and the data."""
    for name in "a", "b":
        oracle.write_shard(tmp_path / name, oracle.counting_documents([10] * 10))
    return tmp_path / "b.idx", tmp_path / "b.bin"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda idx, bin: cut(bin, 150), r"b\.bin has 150 bytes.*b\.idx describes 200 .*cut short"),
        (lambda idx, bin: cut(bin, 0), r"b\.bin has 0 bytes.*describes 200"),
        (lambda idx, bin: patch(bin, 200, bytes(20)), r"220 bytes.*describes 200.*end tokens"),
        (lambda idx, bin: cut(idx, 100), r"b\.idx has 100 bytes.*describes 242.*fetch"),
        (lambda idx, bin: cut(idx, 0), r"b\.idx has 0 bytes.*fetch"),
        (lambda idx, bin: patch(idx, 242, b"\0"), r"b\.idx has 243 bytes"),
        (lambda idx, bin: patch(idx, 0, b"NOTANIDX"), r"b\.idx is not a binidx index.*NOTANIDX"),
        (lambda idx, bin: patch(idx, 0, b"TNTIDX\0\0"), r"b\.idx .*unknown dtype code"),
        (lambda idx, bin: patch(idx, 9, b"\7"), r"b\.idx has version 7"),
        (lambda idx, bin: patch(idx, 17, b"\6"), r"b\.idx .*float.*integer"),
        (lambda idx, bin: patch(idx, 17, b"\7"), r"b\.idx .*float.*integer"),
        (lambda idx, bin: patch(idx, 17, b"\x63"), r"b\.idx .*unknown dtype code 99"),
        (lambda idx, bin: patch(idx, 18, b"\xff" * 8), r"b\.idx has 242 bytes"),
        (lambda idx, bin: patch(idx, 46, b"\xff" * 4), r"b\.idx is damaged at sequence 3"),
        (lambda idx, bin: patch(idx, 114, b"\1"), r"b\.idx is damaged at sequence 5"),
        (lambda idx, bin: patch(idx, 194, b"\1"), r"b\.idx is damaged.*boundaries"),
        (lambda idx, bin: patch(idx, 234, b"\x09"), r"b\.idx is damaged.*0 to 10.*0 to 9"),
        (lambda idx, bin: idx.write_bytes(LFS), r"b\.idx is a Git LFS pointer.*git lfs pull"),
        (lambda idx, bin: bin.write_bytes(LFS), r"b\.bin is a Git LFS pointer.*git lfs pull"),
    ],
)
def test_damage_is_refused_on_loading(shard, damage, message):
    damage(*shard)
    with pytest.raises(jd.DataError, match=message):
        jd.load(shard[0].parent)


@pytest.mark.parametrize("gone", [0, 1])
@pytest.mark.parametrize("source", ["b", "b.idx", "b.bin", ".", "*"])
def test_a_missing_partner_is_never_passed_over(shard, tmp_path, gone, source):
    shard[gone].unlink()
    with pytest.raises(jd.DataError, match=f"{shard[gone]} is missing.*side by side") as caught:
        jd.load(tmp_path / source)
    assert isinstance(caught.value, FileNotFoundError)


def test_an_index_cut_at_any_byte_is_refused(shard):
    for size in reversed(range(242)):
        cut(shard[0], size)
        with pytest.raises(jd.DataError, match=r"b\.idx"):
            jd.load(shard[0])


@pytest.mark.parametrize("array", ["lengths", "pointers", "boundaries"])
@pytest.mark.parametrize("kind", ["zeros", "noise", "huge"])
def test_damage_deep_in_a_large_index_gives_an_error_or_the_right_rows(tmp_path, array, kind):
    count, rng = 12_000, np.random.default_rng(0)
    documents = oracle.counting_documents(rng.integers(1, 9, count))
    oracle.write_shard(tmp_path / "s", documents, "int32")
    expected = oracle.windows(documents, 64)
    at = {"lengths": 4 * 5900, "pointers": 4 * count + 8 * 5900, "boundaries": 12 * count + 47_200}
    data = {"zeros": bytes(4096), "noise": rng.bytes(4096), "huge": struct.pack("<q", 2**61 + 9)}
    patch(tmp_path / "s.idx", 34 + at[array], data[kind])
    dataset = jd.load(tmp_path / "s")
    rows, errors = dataset.windows(64), []
    for i in range(0, len(rows), 7):
        try:
            oracle.assert_same(rows[i], {name: expected[name][i] for name in expected})
        except jd.DataError as error:
            errors.append(str(error))
    for i in [*range(5895, 5905), *range(5905, 7000, 13), *range(6405, 6415)]:
        try:
            assert dataset[i]["tokens"].tolist() == documents[i]
        except jd.DataError as error:
            errors.append(str(error))
    assert errors
    assert all("s.idx is damaged near document" in error for error in errors)


@pytest.mark.parametrize("value", [2909, 7003, 7007, 9053])
def test_one_wrong_boundary_spoils_neither_document_nor_a_cut_there(tmp_path, value):
    jd.write(tmp_path / "s", np.ones((10_000, 4), int))
    patch(tmp_path / "s.idx", 34 + 12 * 10_000 + 8 * 7005, struct.pack("<q", value))
    dataset = jd.load(tmp_path)
    for view in dataset[7004:7005], dataset[7005:7006], dataset[7005:], dataset[:7005]:
        with pytest.raises(jd.DataError, match=r"damaged near document 7,00[45]"):
            view.windows(4)
    for row in 7004, 7005:
        with pytest.raises(jd.DataError, match=f"damaged near document {row:,}"):
            dataset[row]
