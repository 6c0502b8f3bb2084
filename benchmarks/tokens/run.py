"""The measures of token shards, and their targets."""

import os
from dataclasses import replace
from functools import partial

import jaxdata as jd
from benchmarks.report import show
from benchmarks.tokens import measures, plot, sides
from benchmarks.tokens.checks import check_traced
from benchmarks.tokens.corpus import FIVE_FIELDS, Corpus, Job
from benchmarks.tokens.floor import floor_rate
from benchmarks.tokens.peers import checked, levanter_in, peers
from benchmarks.tokens.timing import best_of, in_turns, measure_of, ratio


def run(options, sharding) -> list:
    two = Job(Corpus.build(options.folder, options.tokens), sharding)
    five = replace(two, fields=FIVE_FIELDS)
    # First, since a page that a peer keeps mapped can't be dropped from the cache.
    results = uncached(two, options)
    two.corpus.warm()
    results += against_peers(two, five, options) + other_inputs(two, options)
    return results + beside_training(two, five, options) + single_calls(two, five, options)


def against_peers(two: Job, five: Job, options) -> list:
    def rates(job: Job, floor: bool, **more) -> dict:
        every = {"jaxdata": checked(sides.jaxdata_batches, job), **more}
        others = peers(job, levanter, options)
        if floor:
            counts = sorted({1, 2, min(len(os.sched_getaffinity(0)), 8)})
            tried = {f"{n} threads": partial(floor_rate, job, threads=n) for n in counts}
            every |= (best := best_of("floor", tried, options))
            # For scale: what the floor's work gives once no batch is written over while in use.
            every["the floor with a spare buffer"] = partial(*best.values(), depth=2)
        found = in_turns(every | others, options)
        title = f"{job.batch_size} x {job.seq_len}, {len(job.fields)} fields"
        show(f"{title}, million tokens a second", found)
        return found

    rows = jd.load(five.corpus.prefix).pack(five.seq_len, overflow="split")
    check_traced(rows, five)
    with levanter_in(options.levanter) as levanter:
        narrow = rates(two, floor=True)
        wide = rates(
            five, True, **{"jaxdata packed": measure_of(sides.jaxdata_batches, five, rows=rows)}
        )
        small, long = (rates(replace(two, batch_size=8, seq_len=n), False) for n in (512, 2**17))
    panels = {"inputs and targets": narrow, "all five fields": wide}
    plot.draw(panels, options.folder / "rates.svg")
    any_peer = "Grain", "nanoGPT", "Megatron", "HF", "Levanter"
    return [
        ("two fields, over the floor", ratio(narrow, "jaxdata", "floor"), ">=", 0.8),
        ("two fields, over the fastest peer", ratio(narrow, "jaxdata", *any_peer), ">=", 6),
        ("two fields, over the nanoGPT loop", ratio(narrow, "jaxdata", "nanoGPT"), ">=", 3),
        ("two fields, over Grain", ratio(narrow, "jaxdata", "Grain"), ">=", 8),
        ("five fields, over the floor", ratio(wide, "jaxdata", "floor"), ">=", 0.7),
        ("five fields, packed, over the floor", ratio(wide, "jaxdata packed", "floor"), ">=", 0.7),
        ("five fields, over Grain", ratio(wide, "jaxdata", "Grain"), ">=", 15),
        ("8 x 512, over the fastest peer", ratio(small, "jaxdata", *any_peer), ">=", 1),
        ("8 x 131,072, over the fastest peer", ratio(long, "jaxdata", *any_peer), ">=", 1),
    ]


def other_inputs(job: Job, options) -> list:
    shards, larger = job.corpus.in_shards(1000), job.corpus.repeated(10)
    files = {"1,000 shards": shards, "ten times larger": [larger]}
    whole = jd.load(job.corpus.prefix)
    forms = {
        "one shard": whole,
        "1,000 shards": jd.load([shard.prefix for shard in shards]),
        "documents shuffled": whole.shuffle(0),
        "ten times larger": jd.load(larger.prefix),
        "concat of two halves": jd.concat(whole.split(0.5)),
    }
    for documents in forms.values():
        check_traced(documents.windows(job.seq_len), job)
    every = {
        name: measure_of(
            sides.jaxdata_batches, job, files.get(name), rows=documents.windows(job.seq_len)
        )
        for name, documents in forms.items()
    }
    show("jaxdata on other inputs, million tokens a second", rates := in_turns(every, options))
    gains, more = (measures.private_memory(each, 10_000) for each in (job.corpus, larger))
    parts = {"to step 5,000": gains[:50], "to 10,000": gains[50:], "ten times larger": more[50:]}
    early, late, large = show("Private MB beyond the prefetched batches", parts).values()
    targets = {"1,000 shards": 0.8, "documents shuffled": 0.8, "ten times larger": 0.9}
    return [
        *((f"{n}, over one shard", ratio(rates, n, "one"), ">=", t) for n, t in targets.items()),
        ("private MB, at most", max(gains + more), "<=", 100),
        ("private MB, second half less first", late - early, "<=", 10),
        ("private MB, more on ten times the corpus", large - late, "<=", 10),
    ]


def uncached(job: Job, options) -> list:
    # The loop reads so much around each row that a few batches bring this corpus into the cache,
    # which no large one ever does. So for the target it runs one, from an empty cache.
    rates, ratios = measures.uncached_rates(job, options.rounds, 40, loop_steps=1)
    show("Out of the page cache, million tokens a second", rates)
    read = show("Out of the page cache, bytes read for each byte needed", ratios)
    filling, _ = measures.uncached_rates(job, options.rounds, 10, loop_steps=10)
    show("The first 10 batches as the cache fills, million tokens a second", filling)
    return [
        ("out of the page cache, over the loop", ratio(rates, "jaxdata", "nanoGPT"), ">=", 15),
        ("out of the page cache, bytes read over needed", read["jaxdata"], "<=", 3),
    ]


def beside_training(two: Job, five: Job, options) -> list:
    results = []
    for job in two, five:
        times = measures.training_times(job, 10 * options.rounds)
        show(f"A training step with {len(job.fields)} fields, milliseconds", times)
        slower = 100 * (ratio(times, "from the loader", "constant") - 1)
        results.append((f"a step with {len(job.fields)} fields, percent slower", slower, "<=", 2))
    return results


def single_calls(two: Job, five: Job, options) -> list:
    small, documents = (
        Corpus.build(options.folder, options.tokens // 100),
        jd.load(two.corpus.prefix),
    )
    starts = show("Milliseconds to the first batch", measures.start_times(five, small, 21))
    results = [
        ("slowest start over quickest", max(starts.values()) / min(starts.values()), "<=", 5)
    ]
    for title, rows, job in (
        ("two fields", documents.windows(two.seq_len), two),
        ("five fields", documents.windows(two.seq_len), five),
        ("packed", documents.pack(two.seq_len, overflow="split"), five),
    ):
        show(f"Milliseconds, {title}", times := measures.trace_times(rows, job, 41))
        results.append((f"trace over the batch, {title}", ratio(times, "trace", "loader"), "<=", 1))
    return results
