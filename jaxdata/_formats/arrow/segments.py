"""Segments: runs of rows of one file, whose columns can each be decoded alone or mapped."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from jaxdata._base.errors import DataError
from jaxdata._formats.arrow.decoding import plain
from jaxdata._storage.cache import Cache, Unpacked
from jaxdata._storage.files import File


@dataclass(frozen=True)
class Segment(ABC):
    file: File
    schema: pa.Schema
    first_row: int
    num_rows: int

    @abstractmethod
    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """These columns at least, a few megabytes at a time where the format allows."""

    def stored(self, name: str, cache: Cache) -> File:
        """An uncompressed Arrow file that has a column of this segment."""
        form = "arrow", name, self.first_row, self.num_rows
        return Unpacked(self.file, cache, form, partial(self._unpack, name))

    def _unpack(self, name: str, sink: Any) -> None:
        field = self.schema.field(name)
        if pa.types.is_dictionary(field.type):
            field = field.with_type(field.type.value_type)
        schema = pa.schema([field])
        with pa.ipc.new_stream(pa.PythonFile(sink, "w"), schema) as writer:
            for batch in self.batches([name]):
                writer.write_batch(pa.record_batch([plain(batch.column(name))], schema=schema))
        # Or each thread that has unpacked something keeps its buffers.
        pa.default_memory_pool().release_unused()


Segments = Callable[[File], list[Segment]]
"""Opens a file. It has at least one segment, even with no rows."""


@contextmanager
def reading(file: File, what: str) -> Iterator[None]:
    """Turns Arrow's complaints about a file into errors that name it."""
    try:
        yield
    except DataError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        file.check_unchanged()
        reason = " ".join(re.findall(r"[!-~]+", str(error))).rstrip(".")
        raise DataError(
            f"{file.path}: {what} can't be read ({reason:.300})."
            " The file is damaged, was cut short, or is in another format: fetch it again."
        ) from None
    file.check_unchanged()
