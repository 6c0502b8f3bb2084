"""The corpus that every side reads, and control over whether it is in the page cache."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import jaxdata as jd

BATCH_SIZE, SEQ_LEN = 256, 2048
TWO_FIELDS = ("inputs", "targets")
FIVE_FIELDS = (*TWO_FIELDS, "segment_ids", "positions", "loss_mask")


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

    def tokens(self) -> np.ndarray:
        # A plain ndarray: slicing the memmap subclass is several times slower.
        return np.asarray(np.memmap(self.prefix + ".bin", np.uint16, "r"))

    def document_starts(self) -> np.ndarray:
        count = int(np.fromfile(self.prefix + ".idx", "<u8", 1, offset=18)[0])
        return np.fromfile(self.prefix + ".idx", "<i8", count, offset=34 + 4 * count) // 2

    def warm(self) -> None:
        for suffix in ".bin", ".idx":
            with open(self.prefix + suffix, "rb", buffering=0) as file:
                buffer = bytearray(2**20)
                while file.readinto(buffer):
                    pass

    def evict(self) -> None:
        """Drops the files from the page cache. Pages that a process has mapped would stay."""
        for suffix in ".bin", ".idx":
            with open(self.prefix + suffix, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _documents(num_tokens: int):
    rng = np.random.default_rng(0)
    while num_tokens:
        length = min(num_tokens, 1 + int(rng.lognormal(6.0, 1.1)))
        num_tokens -= length
        yield rng.integers(0, 50_257, length, np.uint16)
