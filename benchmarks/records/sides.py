"""The loaders under test. Each gives one shuffled epoch of whole batches, sharded."""

import datasets
import grain
import jax
import numpy as np

import jaxdata as jd

BATCH_SIZE = 256

datasets.disable_progress_bars()


def jaxdata_epoch(data: jd.Dataset, sharding, seed: int):
    loader = jd.Loader(data, BATCH_SIZE, shuffle=True, seed=seed, last="drop", sharding=sharding)
    with loader.iter() as batches:
        yield from batches


def hf_load(path, cache) -> datasets.Dataset:
    kind = {".jsonl": "json", ".parquet": "parquet"}[path.suffix]
    return datasets.load_dataset(kind, data_files=str(path), split="train", cache_dir=str(cache))


def hf_images(columns: dict) -> datasets.Dataset:
    kinds = {"id": datasets.Value("int64"), "image": datasets.Array2D((28, 28), "uint8")}
    return datasets.Dataset.from_dict(columns, datasets.Features(kinds))


def hf_epoch(data: datasets.Dataset, sharding, seed: int, flatten=False, format="numpy"):
    """`flatten` rewrites the rows in their new order first, as its docs advise for speed."""
    data = data.shuffle(seed=seed, keep_in_memory=True)
    if flatten:
        data = data.flatten_indices()
    for batch in data.with_format(format).iter(BATCH_SIZE, drop_last_batch=True):
        if format == "arrow":
            batch = {name: _unnested(batch[name].combine_chunks()) for name in batch.column_names}
        arrays = {name: each for name, each in batch.items() if each.dtype.kind in "iuf"}
        yield batch | jax.device_put(arrays, sharding)


def _unnested(column) -> np.ndarray:
    """A conversion by hand, which trusts every list to have the length of the first."""
    column, shape = getattr(column, "storage", column), [len(column)]
    while hasattr(column, "flatten"):
        shape.append(len(column[0]))
        column = column.flatten()
    return column.to_numpy().reshape(shape)


class _Rows:
    def __init__(self, columns: dict):
        self.columns = columns

    def __len__(self):
        return len(self.columns["id"])

    def __getitem__(self, index):
        return {name: column[index] for name, column in self.columns.items()}


def grain_epoch(columns: dict, sharding, seed: int, threads=0):
    rows = grain.MapDataset.source(_Rows(columns)).shuffle(seed)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    for batch in rows.batch(BATCH_SIZE, drop_remainder=True).to_iter_dataset(options):
        yield jax.device_put(batch, sharding)
