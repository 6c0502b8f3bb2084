"""The folder that a tokenizing job writes: its shards, and a manifest of those that are done."""

import os
import sys
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from jaxdata._base.arrays import Array, Ints
from jaxdata._base.errors import DataError
from jaxdata._formats.tokenizers.base import Tokenizer
from jaxdata._formats.tokens import manifest as manifests
from jaxdata._formats.tokens.binidx import open_binidx, pair_of
from jaxdata._formats.tokens.manifest import STAGING, Entry, Manifest
from jaxdata._formats.tokens.shard import Options
from jaxdata._formats.tokens.writer import write_index
from jaxdata._storage.files import File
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
        # A job may have been killed between renaming a shard and listing it.
        ours = {f"{_name(k)}.{end}" for k in range(len(self.shards) + 1) for end in ("bin", "idx")}
        for name in os.listdir(folder):
            if name.startswith(f".{STAGING}") and name.endswith(".tmp"):
                os.unlink(os.path.join(folder, name))
            elif (pair_of(name) and name not in ours) if before else _is_data(name):
                raise DataError(f"{folder} already holds {name}. Give --out a new or empty folder.")
        if not before or not self.shards:
            self._save(finished=False)
        if self._file:
            path, data = os.path.join(folder, self._file[0]), self._file[1]
            if not os.path.lexists(path):
                manifests.write_whole(path, data)
            elif File(path).read(0, len(data) + 1) != data:
                raise _not_ours(path)

    def _check_same(self, before: Manifest, eos: int | None, job: dict[str, Any]) -> None:
        was = {"eos": before.eos, **(before.job or {})}
        differing = [name for name, value in {"eos": eos, **job}.items() if was.get(name) != value]
        if differing and before.shards:
            what = " and ".join(name.removesuffix("_sha256") for name in differing)
            raise DataError(f"{self.folder} was written with another {what}. {_ELSEWHERE}")
        if differing and before.tokenizer and before.tokenizer.file:
            # No shard was finished, so a mistaken first try needn't stand in the way.
            path = os.path.join(self.folder, os.path.basename(before.tokenizer.file))
            if os.path.isfile(path) and manifests.checksum(File(path)) == was.get(
                "tokenizer_sha256"
            ):
                os.unlink(path)

    def has(self, number: int) -> bool:
        """Whether a shard is done, and still whole."""
        if number >= len(self.shards):
            return False
        sums = {os.path.join(self.folder, f.path): f.sha256 for f in self.shards[number].files}
        return all(os.path.isfile(p) and manifests.checksum(File(p)) == s for p, s in sums.items())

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
        prefix = os.path.join(self.folder, _name(number))
        with ExitStack() as stack:
            data, index = (
                stack.enter_context(StagedFile(prefix + s, STAGING)) for s in (".bin", ".idx")
            )
            yield (writer := ShardWriter(data))
            self.check_text(number, writer.text_sha256)
            write_index(index.stream, np.frombuffer(writer.lengths, np.int32), dtype)
            for staged, suffix in (data, ".bin"), (index, ".idx"):
                _check_replaceable(prefix + suffix, staged)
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


def _name(number: int) -> str:
    return f"shard_{number:05}"


def _is_data(name: str) -> bool:
    return not name.startswith(".") and name != "lost+found"


def _check_replaceable(path: str, staged: StagedFile) -> None:
    """Replacing a file loses nothing only if the new one begins with all its bytes."""
    if os.path.lexists(path):
        staged.stream.seek(0)
        with File(path).open() as old:
            while some := old.read(2**20):
                if staged.stream.read(len(some)) != some:
                    raise _not_ours(path)


def _not_ours(path: str) -> DataError:
    return DataError(
        f"{path} isn't what this job writes there: it is damaged, or is other data. Delete or move"
        " it, and run the same command again."
    )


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
