"""A side's batch must hold true rows of the corpus, on the devices, before it is timed."""

import numpy as np

import jaxdata as jd
from benchmarks.tokens import sides
from benchmarks.tokens.corpus import Job


def _check(job: Job, batch: dict, expected: dict) -> None:
    assert set(batch) == set(job.fields)
    for name in job.fields:
        np.testing.assert_array_equal(batch[name], expected[name], name, strict=True)
        assert batch[name].shape == (job.batch_size, job.seq_len)
        assert batch[name].sharding.is_equivalent_to(job.sharding, 2)


def check_windows(job: Job, batch: dict, stride: int | None = None) -> None:
    stride, source = stride or job.seq_len, sides.WindowSource(job)
    heads = np.lib.stride_tricks.sliding_window_view(job.corpus.tokens(), 8)[::stride]
    keys = np.ascontiguousarray(heads).view("V16").ravel().tolist()
    starts = dict(zip(keys, range(0, stride * len(keys), stride), strict=True))
    found = [starts[row[:8].astype(np.uint16).tobytes()] for row in np.asarray(batch["inputs"])]
    assert found != sorted(found), "the rows aren't shuffled"
    rows = list(map(source.at, found))
    _check(job, batch, {name: np.stack([row[name] for row in rows]) for name in job.fields})


def check_megatron(job: Job, batch: dict) -> None:
    """Its documents are shuffled too, so its rows are compared with `jd.megatron`'s."""
    settings = {"seed": sides.MEGATRON_SEED, "num_samples": sides.MEGATRON_TOKENS // job.seq_len}
    rows = jd.megatron(job.corpus.prefix, job.seq_len, split="1", **settings)
    _check(job, batch, rows.read(range(job.batch_size)))
