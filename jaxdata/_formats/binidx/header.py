"""Opens one pair of files, and checks what can be checked without a pass over them."""

import os
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from jaxdata._base.arrays import Ints
from jaxdata._base.errors import DataError, MissingFileError
from jaxdata._storage.files import File

MAGIC = b"MMIDIDX\0\0"
# Magic, version, dtype code, sequences, boundaries. fairseq's header lacks the last.
HEADER = struct.Struct("<9sQBQQ")
_FAIRSEQ_HEADER_SIZE = HEADER.size - 8

MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_DTYPES = {**MEGATRON_DTYPES, 9: "uint32", 10: "uint64"}
_FLOAT_CODES = (6, 7)

# The entries after these are checked when they are used.
_CHECKED_ENTRIES = 4096

REFETCH = "Fetch both files again, or write them anew."


@dataclass(frozen=True)
class Shard:
    """A pair of files. Each `_at` is the byte offset of an array in the index.

    Without `boundaries_at`, which is then 0, each sequence is a document.
    """

    index: File
    data: File
    dtype: np.dtype[Any]
    num_sequences: int
    num_documents: int
    lengths_at: int
    pointers_at: int
    boundaries_at: int

    @property
    def num_tokens(self) -> int:
        return self.data.size // self.dtype.itemsize


def pair_of(path: str) -> tuple[str, str] | None:
    """The paths of the index and the data, if `path` is named as either."""
    prefix, suffix = path[:-4], path[-4:]
    if suffix in (".idx", ".bin"):
        return prefix + ".idx", prefix + ".bin"
    if suffix in (".IDX", ".BIN"):
        return prefix + ".IDX", prefix + ".BIN"
    return None


def open_shard(index_path: str, data_path: str) -> Shard:
    index = _open_one(index_path, data_path)
    with index.open() as stream:
        head = stream.read(HEADER.size)
        dtype = _token_dtype(index, head)
        data = _open_one(data_path, index_path)
        shard = _layout(index, data, dtype, head, stream)
        _check_pointers(shard, stream)
    return shard


def _open_one(path: str, partner: str) -> File:
    if not os.path.lexists(path):
        raise MissingFileError(
            f"{path} is missing, and {partner} can't be read without it. Put the .idx and the"
            " .bin side by side, under one name. If the .bin is in pieces, join them first."
            " If these aren't shards, and lie beside records, pass format=."
        )
    file = File(path)
    file.check_fetched()
    return file


def _token_dtype(index: File, head: bytes) -> np.dtype[Any]:
    if head.startswith(b"TNTIDX"):
        raise DataError(
            f"{index.path} is an index of the older TNTIDX kind, which jaxdata doesn't read."
            " Preprocess the data again with --dataset-impl mmap."
        )
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise DataError(
            f"{index.path} is not a binidx index: it begins with {head[: len(MAGIC)]!r}, not the"
            f" magic {MAGIC!r}. Other programs use .idx too. Name only the shards, or fetch the"
            " file again if it is one."
        )
    if len(head) < _FAIRSEQ_HEADER_SIZE:
        raise DataError(
            f"{index.path} has {index.size} bytes, too few for a header. The copy may have been"
            " cut short: fetch the file again."
        )
    _, version, code, _, _ = HEADER.unpack(head.ljust(HEADER.size, b"\0"))
    if version != 1:
        raise DataError(
            f"{index.path} has version {version}, but jaxdata reads version 1 (2 and 3 are"
            " Fast-LLM's). Write the tokens anew with jd.write."
        )
    if code in _FLOAT_CODES:
        raise DataError(
            f"{index.path} has dtype code {code}, a float type, but tokens are integers. Write"
            " the data anew with an integer dtype."
        )
    if code not in _DTYPES:
        raise DataError(f"{index.path} has the unknown dtype code {code}. {REFETCH}")
    return np.dtype(_DTYPES[code]).newbyteorder("<")


def _layout(index: File, data: File, dtype: np.dtype[Any], head: bytes, stream: BinaryIO) -> Shard:
    """Tells the dialects apart, by the size of the index."""
    *_, sequences, boundaries = HEADER.unpack(head.ljust(HEADER.size, b"\0"))
    fairseq = index.size == _FAIRSEQ_HEADER_SIZE + 12 * sequences
    lengths_at = _FAIRSEQ_HEADER_SIZE if fairseq else HEADER.size
    documents, boundaries_at = sequences, 0
    if not fairseq:
        expected = HEADER.size + 12 * sequences + 8 * boundaries
        # A multimodal index ends with a byte for each sequence.
        if index.size not in (expected, expected + sequences):
            raise DataError(
                f"{index.path} has {index.size:,} bytes, but its header describes {expected:,}"
                f" (or {_FAIRSEQ_HEADER_SIZE + 12 * sequences:,}, if fairseq wrote it). The copy"
                " may have been cut short: fetch the file again."
            )
        # gpt-neox's merge leaves the one boundary 0. Its sequences are its documents.
        if boundaries > 1:
            documents, boundaries_at = boundaries - 1, HEADER.size + 12 * sequences
            first, last = _head_and_last(stream, boundaries_at, boundaries, "<i8")
            if first[0] != 0 or last != sequences or (np.diff(first, append=last) < 0).any():
                raise DataError(
                    f"{index.path} is damaged: its document boundaries should rise from 0 to"
                    f" {sequences:,}, the number of sequences, but they"
                    f" {'fall on the way' if (first[0], last) == (0, sequences) else 'run'}"
                    f" from {first[0]:,} to {last:,}. {REFETCH}"
                )
    pointers_at = lengths_at + 4 * sequences
    return Shard(index, data, dtype, sequences, documents, lengths_at, pointers_at, boundaries_at)


def _check_pointers(shard: Shard, stream: BinaryIO) -> None:
    count, width, described = shard.num_sequences, shard.dtype.itemsize, 0
    if count:
        lengths, last_length = _head_and_last(stream, shard.lengths_at, count, "<i4")
        pointers, last_pointer = _head_and_last(stream, shard.pointers_at, count, "<i8")
        wrong = (lengths < 0) | (pointers != (lengths.cumsum() - lengths) * width)
        if wrong.any() or last_length < 0 or last_pointer % width:
            raise DataError(
                f"{shard.index.path} is damaged at sequence"
                f" {wrong.argmax() if wrong.any() else count - 1:,}: its pointer and length don't"
                f" follow from the lengths before it. {REFETCH}"
            )
        described = last_pointer + last_length * width
    if shard.data.size != described:
        cause = "The copy may have been cut short, or the files are not a pair."
        if shard.data.size > described:
            cause = "The files are not a pair, or their writer didn't count its end tokens."
        raise DataError(
            f"{shard.data.path} has {shard.data.size:,} bytes ({shard.num_tokens:,} {shard.dtype}"
            f" tokens), but {shard.index.path} describes {described:,} ({described // width:,}"
            f" tokens). {cause} {REFETCH}"
        )


def _head_and_last(stream: BinaryIO, offset: int, count: int, dtype: str) -> tuple[Ints, int]:
    width = np.dtype(dtype).itemsize
    stream.seek(offset)
    head = np.frombuffer(stream.read(min(count, _CHECKED_ENTRIES) * width), dtype)
    stream.seek(offset + (count - 1) * width)
    return head.astype(np.int64), int.from_bytes(stream.read(width), "little", signed=True)
