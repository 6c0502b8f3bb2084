"""The measures that are more than a rate. Each gives a list of figures for each side."""

import gc
import inspect
import itertools
import multiprocessing
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import jaxdata as jd
from benchmarks.tokens import sides
from benchmarks.tokens.corpus import FIVE_FIELDS, Corpus, Job
from benchmarks.tokens.timing import rate

PREFETCH = inspect.signature(jd.Loader).parameters["prefetch"].default


def _proc(file: str, key: str) -> int:
    with open(f"/proc/self/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(key + ":"))


def _loader(job: Job) -> jd.Loader:
    return sides.jaxdata_loader(jd.load(job.corpus.prefix).windows(job.seq_len), job)


def uncached_rates(job: Job, rounds: int, steps: int, loop_steps: int) -> tuple[dict, dict]:
    """From an empty page cache: the rates, and the bytes read for each byte of the batches.

    The times include opening the corpus, and jaxdata's bytes include what it prefetched in vain.
    """
    rates, ratios = defaultdict(list), defaultdict(list)
    every = {
        "jaxdata": (sides.jaxdata_batches, steps),
        "nanoGPT loop": (sides.memmap_batches, loop_steps),
    }
    for seed, (name, (side, count)) in itertools.product(range(rounds), every.items()):
        gc.collect()
        job.corpus.evict()
        tokens = count * job.batch_size * job.seq_len
        read, began = _proc("io", "read_bytes"), time.perf_counter()
        with closing(side(job, seed)) as batches:
            for batch in itertools.islice(batches, count):
                jax.block_until_ready(batch)
            rates[name].append(tokens / (time.perf_counter() - began) / 1e6)
        ratios[name].append((_proc("io", "read_bytes") - read) / (2 * tokens))
        if ratios[name][-1] < 0.5:
            raise RuntimeError("The corpus stayed in the page cache. Put it on a real disk.")
    return rates, ratios


def start_times(job: Job, small: Corpus, rounds: int) -> dict:
    """Milliseconds from `jd.load` to the first ready batch. An index would grow with the corpus."""
    starts = {
        "step 0": (job, None),
        "resume at step 10**9": (job, _loader(job).state(10**9)),
        "step 0, corpus 100 times smaller": (replace(job, corpus=small), None),
    }
    small.warm()
    job.corpus.warm()
    times = defaultdict(list)
    for _, (name, (which, state)) in itertools.product(range(rounds), starts.items()):
        began = time.perf_counter()
        with _loader(which).iter(state=state) as batches:
            jax.block_until_ready(next(batches))
            times[name].append((time.perf_counter() - began) * 1e3)
    return times


def trace_times(rows: jd.Dataset, job: Job, rounds: int) -> dict:
    """Milliseconds for one call, at steps far into the run."""
    loader, times = sides.jaxdata_loader(rows, job), defaultdict(list)
    job.corpus.warm()
    path = loader.trace(0)[0][0].path
    for k in range(rounds):
        calls = {
            "loader[step]": lambda k: jax.block_until_ready(loader[10**9 + k]),
            "trace": lambda k: loader.trace(10**8 + k),
            "find, in 100,000 steps": lambda k: loader.find(path, k, stop=10**5),
        }
        for name, call in calls.items():
            began = time.perf_counter()
            call(k)
            times[name].append((time.perf_counter() - began) * 1e3)
    return times


def training_times(job: Job, rounds: int) -> dict:
    """Milliseconds for a jitted step of about 50, in turns of 8 steps."""

    @jax.jit
    def step(weights, batch, repeats):
        weights += 1e-9 * sum(each[:, :1].astype("float32").sum() for each in batch.values())
        return jax.lax.fori_loop(0, repeats, lambda _, x: jnp.tanh(x @ x), weights)

    def turn(source) -> float:
        began = time.perf_counter()
        for batch in itertools.islice(source, 8):
            step(weights, batch, repeats).block_until_ready()
        return (time.perf_counter() - began) / 8 * 1e3

    weights, repeats = jax.device_put(np.eye(256, dtype="f"), job.sharding.update(spec=jax.P())), 4
    job.corpus.warm()
    with _loader(job).iter() as batches:
        rate(batches, 2)  # Maps the pages.
        sources = {"from the loader": batches, "constant": itertools.repeat(next(batches))}
        for _ in range(4):
            repeats = max(1, round(repeats * 50 / turn(sources["constant"])))
        times = defaultdict(list)
        for number in range(rounds):
            for name in list(sources)[:: 1 if number % 2 else -1]:
                times[name].append(turn(sources[name]))
    return times


def private_memory(corpus: Corpus, steps: int) -> list[float]:
    """Megabytes gained, less the prefetched batches, after every 100 steps, in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_private_memory, corpus, steps).result()


def _private_memory(corpus: Corpus, steps: int) -> list[float]:
    jax.config.update("jax_num_cpu_devices", 8)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
    job = Job(corpus, sharding, FIVE_FIELDS)
    corpus.warm()
    jax.block_until_ready(jax.device_put(np.zeros(job.batch_size), sharding))
    before, gains = _proc("status", "RssAnon"), []
    with _loader(job).iter() as batches:
        for step, batch in itertools.islice(batches.with_steps(), steps):
            if step % 100 == 99:
                prefetched = PREFETCH * sum(array.nbytes for array in batch.values())
                gains.append(((_proc("status", "RssAnon") - before) * 1024 - prefetched) / 1e6)
    return gains
