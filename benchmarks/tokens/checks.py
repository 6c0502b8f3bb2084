"""A side's batch must hold true rows of the corpus, on the devices, before it is timed."""

from functools import cache
from itertools import islice

import numpy as np

import jaxdata as jd
from benchmarks.tokens import sides
from benchmarks.tokens.corpus import Corpus, Job


def _check(job: Job, batch: dict, expected: dict) -> None:
    assert set(batch) == set(job.fields)
    for name in job.fields:
        np.testing.assert_array_equal(batch[name], expected[name], name, strict=True)
        assert batch[name].shape == (job.batch_size, job.seq_len)
        assert batch[name].sharding.is_equivalent_to(job.sharding, 2)


def check_windows(job: Job, batch: dict, step: int = 0, stride: int | None = None) -> None:
    stride, source = stride or job.seq_len, sides.WindowSource(job)
    heads = np.lib.stride_tricks.sliding_window_view(job.corpus.tokens(), 8)[::stride]
    keys = np.ascontiguousarray(heads).view("V16").ravel().tolist()
    starts = dict(zip(keys, range(0, stride * len(keys), stride), strict=True))
    found = [starts[row[:8].astype(np.uint16).tobytes()] for row in np.asarray(batch["inputs"])]
    assert found != sorted(found), f"the rows of step {step} aren't shuffled"
    rows = list(map(source.at, found))
    _check(job, batch, {name: np.stack([row[name] for row in rows]) for name in job.fields})


def check_megatron(job: Job, batch: dict, step: int) -> None:
    """Its documents are shuffled too, so its rows are compared with `jd.megatron`'s."""
    settings = {"seed": sides.MEGATRON_SEED, "num_samples": sides.MEGATRON_TOKENS // job.seq_len}
    rows = jd.megatron(job.corpus.prefix, job.seq_len, split="1", **settings)
    _check(job, batch, rows.read(step * job.batch_size + np.arange(job.batch_size)))


def check_traced(rows: jd.Dataset, job: Job) -> None:
    """The inputs of a later batch must be what the files hold at its spans."""
    loader = sides.jaxdata_loader(rows, job)
    with loader.iter() as batches:
        *_, batch = islice(batches, 9)
    files = cache(lambda path: ((corpus := Corpus(path[:-4])).tokens(), corpus.document_starts()))
    for inputs, spans in zip(np.asarray(batch["inputs"]), loader.trace(8), strict=True):
        parts = [files(s.path)[0][files(s.path)[1][s.document] :][s.start : s.stop] for s in spans]
        expected = np.concatenate(parts)
        np.testing.assert_array_equal(inputs, np.pad(expected, (0, job.seq_len - len(expected))))
