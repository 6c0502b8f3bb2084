"""Opens the shards that some paths and manifests name, each in its own format."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from jaxdata._base.arguments import integer
from jaxdata._base.errors import DataError, MissingFileError
from jaxdata._formats.tokens import manifest as manifests
from jaxdata._formats.tokens.binidx import open_binidx, pair_of
from jaxdata._formats.tokens.headerless import NPY_MAGIC, is_llmc, open_llmc, open_npy, open_raw
from jaxdata._formats.tokens.manifest import Entry, Manifest, Vocabulary
from jaxdata._formats.tokens.shard import Options, Shard, Unopened, open_file
from jaxdata._formats.tokens.sidecars import open_datatrove, open_dolma
from jaxdata._storage.access import Access
from jaxdata._storage.cache import Cache
from jaxdata._storage.files import File
from jaxdata._storage.paths import exists, file_at


def _npy_or_dolma(file: File, options: Options) -> Shard:
    return (open_npy if file.read(0, 6) == NPY_MAGIC else open_dolma)(file, options)


# The formats that `format=` can name, besides binidx, with their extensions.
UNPAIRED: dict[str, tuple[str, Callable[[File, Options], Shard]]] = {
    "raw": (".bin", open_raw),
    "llmc": (".bin", open_llmc),
    "npy": (".npy", _npy_or_dolma),
    "dolma": (".npy", open_dolma),
    "datatrove": (".ds", open_datatrove),
}


def options_of(dtype: Any, eos: Any, bos: Any, cache: Any) -> Options:
    if not isinstance(cache, Cache | None):
        raise TypeError(f"cache must be a jd.Cache, as in jd.Cache(folder), not {cache!r:.60}.")
    if eos is not None and bos is not None:
        raise ValueError("Give eos or bos, not both: one is enough to find the documents.")
    if dtype is not None:
        try:
            dtype = np.dtype(dtype)
        except (TypeError, ValueError, SyntaxError):
            raise ValueError(f"dtype must be an integer type, not {dtype!r:.60}.") from None
        if dtype.kind not in "iu":
            raise ValueError(f"dtype must be an integer type, such as 'uint16', not {dtype}.")
    eos, bos = (v if v is None else integer(name, v) for name, v in (("eos", eos), ("bos", bos)))
    return Options(dtype, eos, bos, cache)


@dataclass(frozen=True)
class Listed:
    """A shard that is yet to be opened, and what a manifest says of it, if one does."""

    path: str
    format: str | None
    options: Options
    manifest: Manifest | None = None
    manifest_path: str = ""
    entry: Entry | None = None
    access: Access = field(default_factory=Access.current)
    # A shard that is opened late must be the one that was there at this time.
    pinned_at: float = math.inf

    @property
    def vocabulary(self) -> Vocabulary | None:
        return self.manifest.tokenizer if self.manifest else None

    def open(self) -> Shard:
        with self.access.entered():
            if self.entry is None:
                shard = _open(self.path, self.format, self.options)
            else:
                shard = self._open_pinned(self.entry)
        self._check_dtype(shard.dtype)
        return shard

    def unopened(self) -> Unopened | None:
        """If its manifest tells enough."""
        entry = self.entry
        if entry is None or entry.format not in ("binidx", *UNPAIRED):
            return None
        if self._is_cut_anew(entry) or any(file.path.endswith(".loss") for file in entry.files):
            return None
        dtype, size = self._pinned(entry).dtype, max(file.bytes for file in entry.files)
        assert dtype is not None
        self._check_dtype(dtype)
        if entry.tokens * dtype.itemsize > size or max(size, entry.documents) >= 2**48:
            return None
        return Unopened(self.path, dtype, entry.documents, entry.tokens, [size], self.open)

    def _is_cut_anew(self, entry: Entry) -> bool:
        """Whether `load` was given a separator, in place of the one that the manifest has."""
        return entry.format in UNPAIRED and (self.options.eos, self.options.bos) != (None, None)

    def _check_dtype(self, dtype: np.dtype[Any]) -> None:
        wanted = self.options.dtype
        if wanted is not None and wanted.name != dtype.name:
            raise DataError(
                f"{self.path} records that its tokens are {dtype.name}, but dtype is {wanted.name}."
                " Leave dtype out."
            )

    def _pinned(self, entry: Entry) -> Options:
        try:
            return options_of(entry.dtype, entry.eos, entry.bos, self.options.cache)
        except ValueError as error:
            raise DataError(f"{self.manifest_path} is a damaged manifest: {error}") from None

    def _open_pinned(self, entry: Entry) -> Shard:
        mend = "Restore the file, or if the change is meant, write the manifest anew."
        for each in entry.files:
            file = file_at(manifests.beside(self.manifest_path, each.path))
            if file.size != each.bytes:
                raise DataError(
                    f"{file.path} has {file.size:,} bytes, but {self.manifest_path} records"
                    f" {each.bytes:,}. {mend}"
                )
            if self.access.may_have_changed(file, self.pinned_at) and not (
                each.sha256 and manifests.checksum(file) == each.sha256
            ):
                raise DataError(
                    f"{file.path} changed after {self.manifest_path} was loaded. Restore the file"
                    " if that was a mistake, then load it again and resume from the last state."
                )
        options = self._pinned(entry)
        shard = _open(self.path, entry.format if entry.format in UNPAIRED else "binidx", options)
        found = shard.index.num_documents, shard.num_tokens, str(shard.dtype)
        if found != (pinned := (entry.documents, entry.tokens, entry.dtype)):
            what = "{:,} documents and {:,} {} tokens".format
            raise DataError(
                f"{shard.path} has {what(*found)}, but {self.manifest_path} records"
                f" {what(*pinned)}. {mend}"
            )
        if self._is_cut_anew(entry):
            return _open(self.path, entry.format, replace(self.options, dtype=options.dtype))
        return shard


def listed(paths: Sequence[str], format: str | None, options: Options) -> list[Listed]:
    """A manifest stands for its shards. A shard that `tokenize` wrote brings its folder's."""

    def of_manifest(path: str, manifest: Manifest) -> list[Listed]:
        manifests.check_finished(manifest, path)
        access, places = Access.current(), []
        for entry in manifest.shards:
            files = [manifests.beside(path, file.path) for file in entry.files]
            places.append(files[0])
            for file in files:
                access.pin(os.path.dirname(file))
        # The manifest's own time allows for a file server whose clock is ahead.
        now = max(access.began, file_at(path).changed_at)
        pairs = zip(places, manifest.shards, strict=True)
        return [
            Listed(at, None, options, manifest, path, entry, access, now) for at, entry in pairs
        ]

    @cache
    def beside(folder: str) -> dict[str, Listed]:
        manifest = manifests.job_manifest(folder)
        some = of_manifest(os.path.join(folder, manifests.NAME), manifest) if manifest else []
        return {os.path.basename(each.path): each for each in some}

    found = []
    for path in paths:
        folder, name = os.path.split(path)
        if not pair_of(path) and manifests.is_manifest(path):
            found += of_manifest(path, manifests.read_manifest(path))
        else:
            found.append(beside(folder).get(name) or Listed(path, format, options))
    return found


def _open(path: str, format: str | None, options: Options) -> Shard:
    if format in UNPAIRED:
        return UNPAIRED[format][1](open_file(path), options)
    if (pair := pair_of(path)) is None:
        suffix = os.path.splitext(path)[1].lower()
        return _open(path, "datatrove" if suffix == ".ds" else "npy", options)
    if format is None and not exists(pair[0]) and exists(pair[1]):
        file = open_file(pair[1])
        if is_llmc(file):
            return open_llmc(file, options)
        if path == pair[0]:
            return open_binidx(*pair, options)
        if options.dtype is None:
            raise MissingFileError(
                f"{pair[0]} is missing, and {pair[1]} can't be read without it. Put the .idx and"
                " the .bin side by side, under one name. For bare tokens, such as nanoGPT's, pass"
                " their type, as in dtype='uint16'. For records beside it, pass format=."
            )
        return open_raw(file, options)
    return open_binidx(*pair, options)


def one_vocabulary(vocabularies: Sequence[Vocabulary | None]) -> Vocabulary | None:
    """The tokenizer of some corpora, which mustn't be known to differ in it."""
    known = {each.sha256: each for each in reversed(vocabularies) if each}
    if len(known) > 1:
        names = " and ".join(f"{each.name!r} ({key[:8]})" for key, each in reversed(known.items()))
        raise DataError(
            f"These corpora have different tokenizers, {names}, so one id would mean two things."
            " Tokenize them all with one."
        )
    return next(iter(known.values()), None)
