"""The loaders under test. Each is a generator of shuffled, sharded batches without end."""

import inspect

import numpy as np

import jaxdata as jd
from benchmarks.tokens.corpus import BATCH_SIZE, SEQ_LEN, TWO_FIELDS, Corpus

PREFETCH = inspect.signature(jd.Loader).parameters["prefetch"].default
GRAIN_SETTINGS = {
    "no threads": {},
    "no threads, device prefetch": {"device_prefetch": True},
    "2 threads": {"threads": 2},
    "16 threads": {"threads": 16},
    "2 worker processes": {"workers": 2},
}


def jaxdata_loader(documents: jd.Dataset, fields, sharding, seed: int = 0) -> jd.Loader:
    rows = documents.windows(SEQ_LEN).select(*fields)
    return jd.Loader(rows, BATCH_SIZE, shuffle=True, seed=seed, epochs=None, sharding=sharding)


def jaxdata_batches(corpus: Corpus, fields, sharding, seed: int):
    with jaxdata_loader(jd.load(corpus.prefix), fields, sharding, seed).iter() as batches:
        yield from batches


def memmap_batches(corpus: Corpus, fields, sharding, seed: int):
    """nanoGPT's way, but with the map kept open between batches, which is faster."""
    import jax

    tokens, rng = corpus.tokens(), np.random.default_rng(seed)
    while True:
        starts = (rng.integers((len(tokens) - 1) // SEQ_LEN, size=BATCH_SIZE) * SEQ_LEN).tolist()
        batch = {
            name: np.stack([tokens[i + shift : i + shift + SEQ_LEN] for i in starts], dtype="int32")
            for shift, name in enumerate(TWO_FIELDS)
        }
        yield jax.device_put(batch, sharding)


class WindowSource:
    """A Grain source of training rows. It maps the file in whichever process reads it."""

    def __init__(self, corpus: Corpus, fields):
        self.corpus, self.fields = corpus, fields
        self.rows = (len(corpus.tokens()) - 1) // SEQ_LEN
        self.starts = None if fields == TWO_FIELDS else corpus.document_starts()
        self.columns = np.arange(SEQ_LEN, dtype=np.int32)
        self.tokens = None

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        if self.tokens is None:
            self.tokens = self.corpus.tokens()
        first = index * SEQ_LEN
        window = self.tokens[first : first + SEQ_LEN + 1].astype(np.int32)
        row = {"inputs": window[:-1], "targets": window[1:]}
        if self.starts is not None:
            low, high = self.starts.searchsorted((first + 1, first + SEQ_LEN + 1))
            segment_ids, positions = np.empty((2, SEQ_LEN), np.int32)
            mask = np.ones(SEQ_LEN, bool)
            cuts = (self.starts[low:high] - first).tolist()
            for number, (a, b) in enumerate(zip([0, *cuts], [*cuts, SEQ_LEN], strict=True), 1):
                segment_ids[a:b] = number
                positions[a:b] = self.columns[: b - a]
            for cut in cuts:
                mask[cut - 1] = False
            row |= {"segment_ids": segment_ids, "positions": positions, "loss_mask": mask}
        return row


def grain_batches(corpus, fields, sharding, seed, threads=0, workers=0, device_prefetch=False):
    import grain
    import jax

    rows = grain.MapDataset.source(WindowSource(corpus, fields)).shuffle(seed).repeat()
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    batches = rows.batch(BATCH_SIZE).to_iter_dataset(options)
    if workers:
        batches = batches.mp_prefetch(
            grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
        )
    if device_prefetch:
        batches = grain.experimental.device_put(batches, sharding)
    else:
        batches = batches.map(lambda batch: jax.device_put(batch, sharding))
    iterator = iter(batches)
    try:
        yield from iterator
    finally:
        iterator.close()
