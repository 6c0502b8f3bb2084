"""Packed batches from jaxdata and from Grain: the same five fields, of the same pieces."""

import numpy as np

from benchmarks.tokens.corpus import BATCH_SIZE, SEQ_LEN, Corpus, Job
from benchmarks.tokens.sides import from_grain

GRAIN_SETTINGS = {
    "256 bins": {"bins": 256},
    "1,024 bins": {"bins": 1024},
    "256 bins, 2 threads": {"bins": 256, "threads": 2},
    "256 bins, 2 worker processes": {"bins": 256, "workers": 2},
}


class PieceSource:
    """Grain's packing refuses a long document, so this cuts it as `overflow="split"` does."""

    def __init__(self, corpus: Corpus):
        self.corpus, self.tokens = corpus, None
        edges = np.append(corpus.document_starts(), len(corpus.tokens()))
        counts = -(-np.diff(edges) // SEQ_LEN)
        within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        self.starts, self.ends = (
            edges[:-1].repeat(counts) + within * SEQ_LEN,
            edges[1:].repeat(counts),
        )

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, index):
        if self.tokens is None:
            self.tokens = self.corpus.tokens()
        start, end = self.starts[index], self.ends[index]
        piece = self.tokens[start : min(start + SEQ_LEN + 1, end)]
        inputs = piece[:SEQ_LEN].astype(np.int32)
        # One more than each target, so that 0 is none: a third feature would slow Grain down.
        targets = np.zeros_like(inputs)
        np.add(piece[1:], 1, out=targets[: len(piece) - 1], dtype=np.int32)
        return {"inputs": inputs, "targets": targets}


def five_fields(batch):
    mask = batch["targets"] > 0
    return {
        "inputs": batch["inputs"],
        "targets": batch["targets"] - mask,
        "segment_ids": batch["inputs_segment_ids"],
        "positions": batch["inputs_positions"],
        "loss_mask": mask,
    }


def grain_batches(job: Job, seed: int, bins: int, threads=0, workers=0):
    import grain

    pieces = grain.MapDataset.source(PieceSource(job.corpus)).shuffle(seed).repeat()
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=500 * bool(threads))
    rows = grain.experimental.BestFitPackIterDataset(
        pieces.to_iter_dataset(options),
        length_struct={"inputs": SEQ_LEN, "targets": SEQ_LEN},
        num_packing_bins=bins,
        seed=seed,
    )
    return from_grain(rows.batch(BATCH_SIZE).map(five_fields), job, workers, device_prefetch=True)
