"""Parquet, whose rows can be reached only by decoding their row group from its start."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from jaxdata._base.errors import DataError
from jaxdata._formats.arrow.segments import Segment, reading
from jaxdata._storage.files import File

# Small row groups are unpacked together, so that the cache has few files.
_SEGMENT_BYTES = 2**25
_BATCH_BYTES, _BATCH_ROWS, _PROBE_ROWS = 2**20, 2**14, 16


@dataclass(frozen=True)
class _RowGroups(Segment):
    groups: range

    def batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with reading(self.file, "its footer"):
            parquet = _open(self.file)
        with parquet:
            row = self.first_row
            for group in self.groups:
                last = row + parquet.metadata.row_group(group).num_rows
                with reading(self.file, f"row group {group}, from row {row:,},"):
                    for batch in _batches(parquet, group, names) if row < last else ():
                        self.file.check_unchanged()
                        yield batch
                        row += batch.num_rows
                if row != last:
                    raise DataError(
                        f"{self.file.path}: row group {group} ends at row {row:,}, but the footer"
                        f" says {last:,}. The file is damaged: fetch it again."
                    )


def _batches(parquet: Any, group: int, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    def read(size: int) -> Iterator[pa.RecordBatch]:
        return parquet.iter_batches(size, [group], list(names), use_threads=False)

    # The footer's size is that of the encoded rows, and a dictionary can make it far too small.
    about = parquet.metadata.row_group(group)
    probe = next(read(_PROBE_ROWS), None)
    if probe is None or not probe.num_rows:
        return iter(())
    width = max(1, probe.nbytes // probe.num_rows, about.total_byte_size // about.num_rows)
    return read(min(_BATCH_ROWS, 1 + _BATCH_BYTES // width))


def _open(file: File) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(
        file.native(),
        pre_buffer=False,
        # With 0, a column of a row group is one read, which a remote file fetches side by side.
        buffer_size=0 if file.is_remote else 2**20,
        page_checksum_verification=True,
    )


def parquet_segments(file: File) -> list[Segment]:
    with reading(file, "its Parquet footer"), _open(file) as parquet:
        schema, about = parquet.schema_arrow.remove_metadata(), parquet.metadata
        groups = [about.row_group(number) for number in range(about.num_row_groups)]
    segments: list[Segment] = []
    first = first_row = rows = size = 0
    for after, group in enumerate(groups, 1):
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if size >= _SEGMENT_BYTES or after == len(groups):
            segments.append(_RowGroups(file, schema, first_row, rows, range(first, after)))
            first, first_row, rows, size = after, first_row + rows, 0, 0
    return segments or [_RowGroups(file, schema, 0, 0, range(0))]
