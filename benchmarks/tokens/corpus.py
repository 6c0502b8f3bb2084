"""The corpus that every side reads, and control over whether it is in the page cache."""

import os
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import jaxdata as jd

BATCH_SIZE, SEQ_LEN = 256, 2048
TWO_FIELDS = ("inputs", "targets")
FIVE_FIELDS = (*TWO_FIELDS, "segment_ids", "positions", "loss_mask")


@dataclass(frozen=True)
class Job:
    """What every side is asked for: shuffled batches without end, on the devices."""

    corpus: "Corpus"
    sharding: object
    fields: tuple = TWO_FIELDS
    batch_size: int = BATCH_SIZE
    seq_len: int = SEQ_LEN


@dataclass(frozen=True)
class Corpus:
    prefix: str

    @classmethod
    def build(cls, folder: Path, num_tokens: int) -> "Corpus":
        """Random uint16 tokens in documents of web-like lengths: log-normal, 740 on average."""
        prefix = folder / f"tokens_{num_tokens}"
        if not prefix.with_suffix(".idx").exists():
            jd.write(prefix, _documents(num_tokens), dtype="uint16")
        return cls(str(prefix))

    def in_shards(self, count: int) -> list["Corpus"]:
        shards = [Corpus(f"{self.prefix}_in_{count}/{number}") for number in range(count)]
        for shard, part in zip(shards, jd.load(self.prefix).split([1] * count), strict=True):
            if not os.path.exists(shard.prefix + ".idx"):
                jd.write(shard.prefix, part, dtype="uint16")
        return shards

    def repeated(self, times: int) -> "Corpus":
        longer = Corpus(f"{self.prefix}_times_{times}")
        if not os.path.exists(longer.prefix + ".idx"):
            with open(longer.prefix + ".bin", "wb") as out:
                for _ in range(times):
                    with open(self.prefix + ".bin", "rb") as source:
                        shutil.copyfileobj(source, out, 2**22)
            lengths = np.diff(self.document_starts(), append=len(self.tokens()))
            write_index(longer.prefix, np.tile(lengths, times))
        return longer

    def tokens(self) -> np.ndarray:
        # A plain ndarray: slicing the memmap subclass is several times slower.
        return np.asarray(np.memmap(self.prefix + ".bin", np.uint16, "r"))

    def document_starts(self) -> np.ndarray:
        count = int(np.fromfile(self.prefix + ".idx", "<u8", 1, offset=18)[0])
        return np.fromfile(self.prefix + ".idx", "<i8", count, offset=34 + 4 * count) // 2

    def warm(self) -> None:
        for suffix in ".bin", ".idx":
            read_through(self.prefix + suffix)

    def evict(self) -> None:
        """Drops the files from the page cache. Pages that a process has mapped would stay."""
        for suffix in ".bin", ".idx":
            with open(self.prefix + suffix, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path) -> None:
    with open(path, "rb", buffering=0) as file:
        buffer = bytearray(2**20)
        while file.readinto(buffer):
            pass


def write_index(prefix, lengths: np.ndarray) -> None:
    count = len(lengths)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    arrays = lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(count + 1)
    Path(f"{prefix}.idx").write_bytes(header + b"".join(each.tobytes() for each in arrays))


def _documents(num_tokens: int):
    rng = np.random.default_rng(0)
    while num_tokens:
        length = min(num_tokens, 1 + int(rng.lognormal(6.0, 1.1)))
        num_tokens -= length
        yield rng.integers(0, 50_257, length, np.uint16)
