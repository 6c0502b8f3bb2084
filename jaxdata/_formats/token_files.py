"""Which files of a list, a folder or a pattern are shards, so that each is read once.

A shard goes by its `.idx`, by its one file of tokens, or by a manifest that lists it.
"""

import os
import re
from collections.abc import Iterable, Sequence

from jaxdata._base.errors import DataError, MissingFileError
from jaxdata._formats.kinds import BINIDX, FORMATS, format_of
from jaxdata._formats.tokens import manifest as manifests
from jaxdata._formats.tokens.binidx import PIECE, pair_of
from jaxdata._formats.tokens.opening import UNPAIRED
from jaxdata._storage.listing import absolute, natural_key
from jaxdata._storage.paths import exists, files_in, is_dir, real

_SPLIT = re.compile(r"(?:^|[_.-])(train|val|valid|validation|dev|eval|test)(?![a-z])", re.I)


def _place(path: str) -> tuple[str, str]:
    """The same for every spelling of a path, and only for those: `link/..` is not `.`."""
    folder, name = os.path.split(path)
    return real(folder), name


def _joined_name(path: str) -> str:
    """The name of the .bin that this is a piece of, if it is one."""
    piece = PIECE.fullmatch(path)
    if piece and exists(piece[1] + ".idx") and not exists(path[:-4] + ".idx"):
        return piece[1] + ".bin"
    return path


def _companions(path: str) -> list[str]:
    """The other files that loading this one reads, or that belong with it."""
    if pair := pair_of(path):
        return [pair[1]] if path == pair[0] else []
    if path.lower().endswith(".ds"):
        return [f"{path}.{end}" for end in ("index", "metadata", "loss")]
    if path.lower().endswith(".npy"):
        return [path[:-4] + ".csv.gz"]
    if not manifests.is_manifest(path):
        return []
    manifest = manifests.read_manifest(path)
    names = [file.path for entry in manifest.shards for file in entry.files]
    names += [manifest.tokenizer.file] if manifest.tokenizer and manifest.tokenizer.file else []
    return [manifests.beside(path, name) for name in names]


def without_companions(paths: Sequence[str], format: str | None) -> list[str]:
    """A listing of a folder names all the files of a shard, and doesn't mean it several times."""
    if format in FORMATS or len(paths) == 1:
        return list(paths)
    covered = {_place(each) for path in paths for each in _companions(path)}
    kept = []
    for path in paths:
        whole = _joined_name(path)
        if _place(whole) not in covered and _place(path) not in covered:
            kept.append(path)
            covered |= {_place(whole)} if whole != path else set()
    return kept


def shards(paths: Iterable[str], format: str | None) -> list[str]:
    """Each shard that one of these files belongs to, once, in natural order."""
    if format in FORMATS:
        return []
    paths = list(map(absolute, paths))
    pairs = {pair for path in paths if (pair := pair_of(_joined_name(path)))}
    if format == BINIDX or (format is None and any(exists(each[0]) for each in pairs)):
        # Megatron keeps .npy files beside its shards, and a lone .bin there has lost its index.
        return sorted((index for index, _ in pairs), key=natural_key)
    suffixes = UNPAIRED[format][0] if format else (".npy", ".ds")
    found = {path for path in paths if path.lower().endswith(suffixes)}
    return sorted(found | {data for _, data in pairs if format is None}, key=natural_key)


def in_folder(folder: str, format: str | None) -> list[str]:
    files = files_in(folder)
    if format in (None, BINIDX) and (job := _job_in(folder, files)):
        return job
    found = shards(files, format)
    if not _are_binidx(found):
        _check_one_split(folder, found)
        _check_no_records(folder, found, files, format)
    return found


def matched(names: Sequence[str], format: str | None, pattern: str) -> list[str]:
    """The shards among the files and folders that a pattern matches."""
    if format in FORMATS:
        return []
    folders = {real(name): name for name in names if is_dir(name)}
    files = [name for name in names if not is_dir(name) and _place(name)[0] not in folders]
    for file in files if format in (None, BINIDX) else ():
        folder, name = os.path.split(file)
        if name == manifests.NAME and manifests.job_manifest(folder):
            folders[real(folder)] = folder or os.curdir
    files = [file for file in files if _place(file)[0] not in folders]
    loose = shards(files, format)
    if not _are_binidx(loose):
        _check_no_records(pattern, loose, files, format)
    found = loose + [each for folder in folders.values() for each in in_folder(folder, format)]
    if _are_binidx(found):
        found = [each for each in found if not each.lower().endswith((".npy", ".ds"))]
    if not found and format is None:
        found = [absolute(file) for file in files if manifests.is_manifest(file)]
    return sorted(set(found), key=natural_key)


def _are_binidx(found: list[str]) -> bool:
    """Those are one corpus, whatever their names and whatever lies beside them."""
    return not found or any(path.lower().endswith(".idx") for path in found)


def _job_in(folder: str, files: list[str]) -> list[str]:
    """The manifest of a folder that `jaxdata tokenize` wrote."""
    if not (manifest := manifests.job_manifest(folder)):
        return []
    path = absolute(os.path.join(folder, manifests.NAME))
    manifests.check_finished(manifest, path)
    known = {file.path for entry in manifest.shards for file in entry.files}
    for name in known - {os.path.basename(file) for file in files}:
        raise MissingFileError(
            f"{os.path.join(folder, name)} is missing, but {path} lists it. Restore it, or rerun"
            " its job."
        )
    for file in files:
        if pair_of(file) and os.path.basename(file) not in known:
            raise DataError(
                f"{file} isn't among the shards that {path} lists. Move it elsewhere, load that"
                " manifest to leave it out, or take it in with a pattern that ends in *.idx."
            )
    return [path]


def _check_no_records(source: str, found: list[str], files: list[str], format: str | None) -> None:
    """JSON and text beside tokens are notes about them."""
    sidecars = {os.path.basename(each) for path in found for each in _companions(path)}
    for file in files if format is None else ():
        if format_of(file) not in (None, "json", "text") and os.path.basename(file) not in sidecars:
            raise DataError(
                f"{source} has files of several formats, such as {found[0]} and {file}. Pick one"
                " with a pattern, or with format=."
            )


def _check_one_split(folder: str, found: list[str]) -> None:
    """nanoGPT and llm.c keep their validation tokens beside those for training."""
    splits = {}
    for path in found:
        stem, suffix = os.path.splitext(os.path.basename(path))
        for word in list(_SPLIT.finditer(stem))[-1:]:
            rest = stem[word.end() :]
            after = rest and (rest[0] if rest[0] in "_.-" else "") + "*"
            splits[word[1]] = os.path.join(
                folder, "*" * (word.start() > 0) + word[0] + after + suffix
            )
    if len(splits) > 1:
        raise DataError(
            f"{folder} holds several splits. Load one of them:"
            f" {', '.join(map(repr, sorted(splits.values())))}."
        )
