"""`jaxdata tokenize`: records to shards.

One process reads the text and writes the tokens, in order, and workers only tokenize. Shards are
cut by the amount of text, so the bytes depend on no worker, and a rerun knows what it can skip.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxdata._base.errors import DataError
from jaxdata._base.reader import Item
from jaxdata._datasets.functions import Where
from jaxdata._datasets.tokenizing import Tokenizing
from jaxdata._formats.tokens.manifest import Manifest
from jaxdata._front.output import Output, locked
from jaxdata._front.workers import Result, Task, WorkerError, Workers

# Shards double from this size, so that a small job, too, keeps most of its work when it is killed.
# It decides the bytes written.
_FIRST_SHARD = 2**22
_TASK_BYTES, _TASK_ROWS = 2**18, 4096
_TASKS_A_WORKER = 4


@dataclass
class _Piece:
    """Consecutive texts of one shard. Its last piece has the digest of all the shard's text."""

    shard: int
    texts: list[str] = field(default_factory=list)
    wheres: list[Where] = field(default_factory=list)
    size: int = 0
    digest: str | None = None
    result: "Future[Result] | None" = None


@dataclass
class Tally:
    """What a job has got through. The bytes of text and the tokens count only new work."""

    documents: int = 0
    text_bytes: int = 0
    tokens: int = 0
    shards_kept: int = 0


def narrowest_dtype(size: int) -> np.dtype[Any]:
    """For ids below `size`, among the types that Megatron reads."""
    return np.dtype("u1" if size <= 2**8 else "<u2" if size <= 2**16 else "<i4")


def run_job(
    items: Iterable[Item],
    step: Tokenizing,
    folder: str,
    shard_size: int,
    start_workers: Callable[[Task], AbstractContextManager[Workers]],
    report: Callable[[Tally], None],
) -> tuple[Manifest, Tally]:
    tokenizer, tally = step.tokenizer, Tally()
    assert tokenizer.vocabulary and tokenizer.vocabulary.size
    dtype = narrowest_dtype(max(tokenizer.vocabulary.size, 1 + (step.eos or 0)))
    digest = hashlib.sha256(tokenizer.file[1] if tokenizer.file else b"").hexdigest()
    job = {"tokenizer_sha256": digest, "field": step.field, "shard_size": shard_size}
    with locked(folder):
        output = Output(folder, tokenizer, step.eos, job)
        with start_workers(Task(tokenizer, step.eos, dtype)) as workers:
            pieces = _under_way(_pieces(items, step, shard_size), output, workers)
            count = 0
            for piece in pieces:
                count, shard = count + 1, _of_one_shard(piece, pieces, tally, report)
                if piece.result is None:
                    output.check_text(piece.shard, str(deque(shard, 1)[0].digest))
                    tally.shards_kept += 1
                    continue
                with output.writing(piece.shard, dtype) as writer:
                    for each in shard:
                        tokens, lengths = _result(each, step)
                        writer.add(tokens, lengths)
                        writer.text_sha256 = str(each.digest)
                        tally.text_bytes += each.size
                        tally.tokens += len(tokens)
        return output.finish(count), tally


def _of_one_shard(
    piece: _Piece, rest: Iterator[_Piece], tally: Tally, report: Callable[[Tally], None]
) -> Iterator[_Piece]:
    while True:
        yield piece
        tally.documents += len(piece.texts)
        report(tally)
        if piece.digest is not None:
            return
        piece = next(rest)


def _pieces(items: Iterable[Item], step: Tokenizing, shard_size: int) -> Iterator[_Piece]:
    piece, hasher, size = _Piece(0), hashlib.sha256(), 0
    for row, where in items:
        text = step.text_of(row, where)
        data = text.encode(errors="surrogatepass")
        hasher.update(data)
        hasher.update(b"\xff")  # No UTF-8 has this byte.
        piece.texts.append(text)
        piece.wheres.append(where)
        piece.size += len(data)
        size += len(data) + 1
        if size >= min(shard_size, _FIRST_SHARD << min(piece.shard, 40)):
            piece.digest = hasher.hexdigest()
            yield piece
            piece, hasher, size = _Piece(piece.shard + 1), hashlib.sha256(), 0
        elif piece.size >= _TASK_BYTES or len(piece.texts) == _TASK_ROWS:
            yield piece
            piece = _Piece(piece.shard)
    if not size and not piece.shard:
        raise DataError("The input has no rows, so there is nothing to tokenize. Check its path.")
    if size:
        piece.digest = hasher.hexdigest()
        yield piece


def _under_way(pieces: Iterator[_Piece], output: Output, workers: Workers) -> Iterator[_Piece]:
    """The same pieces, each some time after it was submitted, unless its shard is done."""
    waiting: deque[_Piece] = deque()
    shard, done, ahead = -1, False, 0
    try:
        for piece in pieces:
            if piece.shard != shard:
                shard, done = piece.shard, output.has(piece.shard)
                ahead = _TASKS_A_WORKER * workers.count()
                if output.finished and shard >= len(output.shards):
                    output.check_text(shard, "")
            if not done:
                piece.result = _submitted(workers, piece.texts)
            waiting.append(piece)
            while len(waiting) > ahead:
                yield waiting.popleft()
    except DataError:
        yield from waiting  # The shards before a bad row can still be finished.
        raise
    yield from waiting


def _submitted(workers: Workers, texts: list[str]) -> "Future[Result]":
    try:
        return workers.submit(texts)
    except Exception as error:
        raise _failed(error) from None


def _result(piece: _Piece, step: Tokenizing) -> tuple[Any, Any]:
    assert piece.result is not None
    try:
        result = piece.result.result()
    except Exception as error:
        raise _failed(error) from None
    if result is None:
        try:
            step.encode(piece.texts, piece.wheres)
        except (DataError, ImportError):
            raise
        except Exception as error:
            notes = " ".join(getattr(error, "__notes__", ()))
            raise DataError(f"The tokenizer failed: {error}. {notes} Mend that row.") from None
        raise WorkerError(
            "A worker couldn't tokenize text that this process can, or gave an id outside the"
            " vocabulary. Install the tokenizer's library on every machine."
        )
    return result


def _failed(error: Exception) -> WorkerError:
    reason = (str(error).strip().splitlines() or [type(error).__name__])[-1]
    return WorkerError(f"A worker failed: {reason} Run the same command again to carry on.")
