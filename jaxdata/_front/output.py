"""The folder that a tokenizing job writes: its shards, and a manifest of those that are done."""

import os
import sys
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.errors import DataError
from jaxdata._formats.tokenizers.base import Tokenizer
from jaxdata._formats.tokens import manifest as manifests
from jaxdata._formats.tokens.binidx import open_binidx
from jaxdata._formats.tokens.manifest import STAGING, Entry, Manifest
from jaxdata._formats.tokens.shard import Options
from jaxdata._formats.tokens.writer import write_index
from jaxdata._storage.staging import StagedFile

_ELSEWHERE = "Give --out a new folder, or delete this one."


class Output:
    def __init__(
        self, folder: str, tokenizer: Tokenizer, eos: int | None, job: dict[str, Any]
    ) -> None:
        self.folder, self._path = folder, os.path.join(folder, manifests.NAME)
        self._about = {"tokenizer": tokenizer.vocabulary, "eos": eos, "job": job}
        self._file = tokenizer.file
        before = manifests.job_manifest(folder)
        self.shards, self.finished = list(before.shards) if before else [], False
        if before:
            self._check_same(before, eos, job)
        if before and before.shards:
            # The same tokenizer may go by another name now.
            self._about["tokenizer"], self.finished = before.tokenizer, before.finished
        for name in os.listdir(folder):
            if name.startswith(f".{STAGING}") and name.endswith(".tmp"):
                os.unlink(os.path.join(folder, name))
            elif not before and not name.startswith(".") and name != "lost+found":
                raise DataError(f"{folder} already holds {name}. Give --out a new or empty folder.")
        if not before or not self.shards:
            self._save(finished=False)
        if self._file and not os.path.exists(path := os.path.join(folder, self._file[0])):
            manifests.write_whole(path, self._file[1])

    def _check_same(self, before: Manifest, eos: int | None, job: dict[str, Any]) -> None:
        was = {"eos": before.eos, **(before.job or {})}
        differing = [name for name, value in {"eos": eos, **job}.items() if was.get(name) != value]
        if differing and before.shards:
            what = " and ".join(name.removesuffix("_sha256") for name in differing)
            raise DataError(f"{self.folder} was written with another {what}. {_ELSEWHERE}")
        if differing and before.tokenizer and before.tokenizer.file:
            # No shard was finished, so a mistaken first try needn't stand in the way.
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self.folder, os.path.basename(before.tokenizer.file)))

    def has(self, number: int) -> bool:
        """Whether a shard is done and still there."""
        if number >= len(self.shards):
            return False
        sizes = {os.path.join(self.folder, f.path): f.bytes for f in self.shards[number].files}
        return all(os.path.isfile(p) and os.path.getsize(p) == size for p, size in sizes.items())

    def check_text(self, number: int, digest: str) -> None:
        """Refuses input that isn't what the folder was made from."""
        known = number < len(self.shards)
        if self.shards[number].text_sha256 != digest if known else self.finished:
            raise DataError(
                f"{self.folder} holds the tokens of other text: the input differs at shard"
                f" {number:,}. {_ELSEWHERE}"
            )

    @contextmanager
    def writing(self, number: int, dtype: np.dtype[Any]) -> Iterator["ShardWriter"]:
        prefix = os.path.join(self.folder, f"shard_{number:05}")
        with ExitStack() as stack:
            data, index = (
                stack.enter_context(StagedFile(prefix + s, STAGING)) for s in (".bin", ".idx")
            )
            yield (writer := ShardWriter(data))
            self.check_text(number, writer.text_sha256)
            write_index(index.stream, np.frombuffer(writer.lengths, np.int32), dtype)
            for step in data.finish, index.finish, data.publish, index.publish:
                step()
        shard = open_binidx(prefix + ".idx", prefix + ".bin", Options())
        entry: Entry = manifests.entry_for(shard, self.folder, True, text_sha256=writer.text_sha256)
        self.shards[number : number + 1] = [entry]
        self._save(self.finished)

    def finish(self, count: int) -> Manifest:
        if count < len(self.shards):
            self.check_text(count, "")
        return self._save(finished=True)

    def _save(self, finished: bool) -> Manifest:
        return manifests.write_manifest(self._path, self.shards, finished=finished, **self._about)


class ShardWriter:
    def __init__(self, data: StagedFile) -> None:
        self._stream, self.lengths, self.text_sha256 = data.stream, array("i"), ""

    def add(self, tokens: Array, lengths: Ints) -> None:
        self._stream.write(tokens.data)
        self.lengths.frombytes(lengths.astype(np.int32).tobytes())


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Makes the folder, and keeps other jobs out of it. The lock ends with the process."""
    os.makedirs(folder, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataError(
                f"Another job is writing to {folder}. Wait for it, or end it."
            ) from None
        except OSError:
            pass  # Some network file systems can't lock a folder.
        yield
    finally:
        os.close(descriptor)
