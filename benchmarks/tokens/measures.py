"""The measurements. Each returns a list of figures for each side, one from each round."""

import gc
import itertools
import time
from collections import defaultdict
from contextlib import closing
from functools import partial

import jax
import numpy as np

import jaxdata as jd
from benchmarks.tokens import sides
from benchmarks.tokens.corpus import BATCH_SIZE, FIVE_FIELDS, SEQ_LEN, TWO_FIELDS, Corpus

BATCH_TOKENS = BATCH_SIZE * SEQ_LEN
GRAIN = {
    f"Grain, {name}": partial(sides.grain_batches, **settings)
    for name, settings in sides.GRAIN_SETTINGS.items()
}


def _proc(file: str, key: str) -> int:
    with open(f"/proc/self/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(key + ":"))


def rate(batches, seconds: float) -> float:
    """Million tokens a second, counting a batch once it is ready on the devices."""
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        jax.block_until_ready(next(batches))
        count += 1
    return count * BATCH_TOKENS / elapsed / 1e6


def check_sides(corpus: Corpus, sharding) -> None:
    """Every side must give true windows of the corpus, with the same values in every field."""
    source = sides.WindowSource(corpus, FIVE_FIELDS)
    tokens = corpus.tokens()
    heads = np.lib.stride_tricks.sliding_window_view(tokens, 8)[::SEQ_LEN]
    number = {head.tobytes(): row for row, head in enumerate(heads.astype(np.int32))}
    every = {"jaxdata": sides.jaxdata_batches, "loop": sides.memmap_batches}
    for name, side in (every | GRAIN).items():
        fields = TWO_FIELDS if name == "loop" else FIVE_FIELDS
        with closing(side(corpus, fields, sharding, 0)) as batches:
            batch = next(batches)
        rows = [source[number[row[:8].tobytes()]] for row in np.asarray(batch["inputs"])]
        for field in fields:
            expected = np.stack([row[field] for row in rows])
            np.testing.assert_array_equal(batch[field], expected, f"{name}: {field}", strict=True)
            assert batch[field].sharding == sharding, name


def cached_rates(corpus: Corpus, fields, sharding, rounds: int, seconds: float) -> dict:
    every = {"jaxdata": sides.jaxdata_batches} | GRAIN
    if fields == TWO_FIELDS:
        every["memmap loop"] = sides.memmap_batches
    rates = defaultdict(list)
    for seed, (name, side) in itertools.product(range(rounds), every.items()):
        corpus.warm()
        with closing(side(corpus, fields, sharding, seed)) as batches:
            next(batches)  # Starts any workers.
            rate(batches, seconds / 2)  # Maps the pages, and drains what was prefetched.
            rates[name].append(rate(batches, seconds))
    return rates


def uncached_rates(
    corpus: Corpus, sharding, rounds: int, steps: int, loop_steps: int
) -> tuple[dict, dict]:
    """From an empty page cache: the rates, and the bytes read for each byte of the batches.

    The times include opening the corpus, and jaxdata's bytes include what it prefetched in vain.
    """
    rates, ratios = defaultdict(list), defaultdict(list)
    every = {
        "jaxdata": (sides.jaxdata_batches, steps),
        "memmap loop": (sides.memmap_batches, loop_steps),
    }
    for seed, (name, (side, count)) in itertools.product(range(rounds), every.items()):
        gc.collect()
        corpus.evict()
        read, began = _proc("io", "read_bytes"), time.perf_counter()
        with closing(side(corpus, TWO_FIELDS, sharding, seed)) as batches:
            for batch in itertools.islice(batches, count):
                jax.block_until_ready(batch)
            rates[name].append(count * BATCH_TOKENS / (time.perf_counter() - began) / 1e6)
        ratios[name].append((_proc("io", "read_bytes") - read) / (2 * count * BATCH_TOKENS))
        if ratios[name][-1] < 0.5:
            raise RuntimeError(f"{corpus.prefix} stayed in the page cache. Put it on a real disk.")
    return rates, ratios


def other_input_rates(corpus: Corpus, sharding, rounds: int, seconds: float) -> dict:
    """jaxdata alone, on the same tokens in forms that take more work than one shard does."""
    whole, shards = jd.load(corpus.prefix), corpus.in_shards(1000)
    forms = {
        "one shard": whole,
        "1,000 shards": jd.load([shard.prefix for shard in shards]),
        "documents shuffled": whole.shuffle(0),
        "concat of two halves": jd.concat(whole.split(0.5)),
    }
    rates = defaultdict(list)
    for _, (name, documents) in itertools.product(range(rounds), forms.items()):
        for each in corpus, *shards:
            each.warm()
        with sides.jaxdata_loader(documents, TWO_FIELDS, sharding).iter() as batches:
            rate(batches, seconds / 2)
            rates[name].append(rate(batches, seconds))
    return rates


def start_times(corpus: Corpus, small: Corpus, sharding, rounds: int) -> dict:
    """Milliseconds from `jd.load` to the first ready batch. An index would grow with the corpus."""

    def loader(which: Corpus) -> jd.Loader:
        return sides.jaxdata_loader(jd.load(which.prefix), FIVE_FIELDS, sharding)

    starts = {
        "step 0": (corpus, None),
        "resume at step 10**9": (corpus, loader(corpus).state(10**9)),
        "step 0, corpus 100 times smaller": (small, None),
    }
    corpus.warm()
    small.warm()
    times = defaultdict(list)
    for _, (name, (which, state)) in itertools.product(range(rounds), starts.items()):
        began = time.perf_counter()
        with loader(which).iter(state=state) as batches:
            jax.block_until_ready(next(batches))
            times[name].append((time.perf_counter() - began) * 1e3)
    return times


def private_memory(corpus: Corpus, sharding, steps: int) -> list[float]:
    """Megabytes gained, less the prefetched batches, after every 100 steps.

    Call this first: memory that another measure has freed would hide what the loader takes.
    """
    corpus.warm()
    jax.block_until_ready(jax.device_put(np.zeros(BATCH_SIZE), sharding))
    before, gains = _proc("status", "RssAnon"), []
    with sides.jaxdata_loader(jd.load(corpus.prefix), FIVE_FIELDS, sharding).iter() as batches:
        for step, batch in itertools.islice(batches.with_steps(), steps):
            if step % 100 == 99:
                prefetched = sides.PREFETCH * sum(array.nbytes for array in batch.values())
                gains.append(((_proc("status", "RssAnon") - before) * 1024 - prefetched) / 1e6)
    return gains
