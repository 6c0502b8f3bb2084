"""The record files that every side reads. Each row's values follow from its `id`."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

JSONL_ROWS, PARQUET_ROWS = 1_000_000, 100_000


def features(ids: np.ndarray, width: int) -> np.ndarray:
    return ((ids[:, None] * 7919 + np.arange(width) ** 3 * 104_729) % 4099 / 64).astype(np.float32)


def tokens(ids: np.ndarray) -> np.ndarray:
    return (((ids[:, None] * 256 + np.arange(256)) ** 2 >> 7) % 50_257).astype(np.int32)


def jsonl_columns(ids: np.ndarray) -> dict:
    return {"id": ids, "features": features(ids, 16)}


def parquet_columns(ids: np.ndarray) -> dict:
    return {"id": ids, "input_ids": tokens(ids), "features": features(ids, 64)}


def jsonl_file(folder: Path, rows: int) -> Path:
    """About 1,000 bytes a row: an id, 16 floats and some of the text that comes with Python."""
    from pydoc_data.topics import topics

    path, text = folder / f"rows_{rows}.jsonl", " ".join(topics.values())
    if not path.exists():
        with open(path.with_suffix(".tmp"), "w") as file:
            for ids in np.array_split(np.arange(rows), 100):
                for k, values in zip(ids.tolist(), features(ids, 16).tolist(), strict=True):
                    some = text[k * 997 % (len(text) - 2000) :][: 300 + k * 31 % 950]
                    print(json.dumps({"id": k, "features": values, "text": some}), file=file)
        path.with_suffix(".tmp").rename(path)
    return path


def parquet_file(folder: Path, rows: int) -> Path:
    """Lists of 256 tokens and of 64 floats, in row groups of 10,000."""
    path = folder / f"rows_{rows}.parquet"
    if not path.exists():
        tables = (_table(np.arange(k, k + 10_000)) for k in range(0, rows, 10_000))
        with pq.ParquetWriter(path.with_suffix(".tmp"), _table(np.arange(1)).schema) as writer:
            for table in tables:
                writer.write_table(table)
        path.with_suffix(".tmp").rename(path)
    return path


def _table(ids: np.ndarray) -> pa.Table:
    columns = parquet_columns(ids)
    return pa.table({name: list(each) if each.ndim > 1 else each for name, each in columns.items()})


def warm(path: Path) -> None:
    with open(path, "rb", buffering=0) as file:
        buffer = bytearray(2**20)
        while file.readinto(buffer):
            pass
