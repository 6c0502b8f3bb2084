"""The measures of mixtures and packing, and their targets."""

import struct
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from itertools import islice, product

import numpy as np

import jaxdata as jd
from benchmarks.recipes import sides
from benchmarks.report import show
from benchmarks.tokens.corpus import FIVE_FIELDS, SEQ_LEN, TWO_FIELDS, Corpus
from benchmarks.tokens.measures import rate


def rates(every: dict, warm: list, options) -> dict:
    found = defaultdict(list)
    for seed, (name, side) in product(range(options.rounds), every.items()):
        for corpus in warm:
            corpus.warm()
        with closing(side(seed)) as batches:
            next(batches)
            rate(batches, options.seconds / 2)
            found[name].append(rate(batches, options.seconds))
    return found


def mixture_ratio(corpus: Corpus, title: str, make, fields, options, sharding) -> float:
    shards = corpus.in_shards(30)
    one = make(jd.load(corpus.prefix)).select(*(name for name in fields if name != "source"))
    sources = {str(k): make(jd.load(shard.prefix)) for k, shard in enumerate(shards)}
    weights = {name: 1 + k % 5 for k, name in enumerate(sources)}
    every = {
        "one source": partial(sides.endless, one, sharding),
        "30 sources": lambda seed: sides.endless(
            jd.mix(sources, weights, seed=seed).select(*fields), sharding, 0, False
        ),
    }
    found = show(f"{title}, million tokens a second", rates(every, [corpus, *shards], options))
    return found["30 sources"] / found["one source"]


def checked_fill(corpus: Corpus, batches) -> float:
    """The percentage of 16 batches that isn't padding. Their first must hold true pieces."""
    source = sides.PieceSource(corpus)
    tokens, batches = corpus.tokens(), list(islice(batches, 16))
    long = np.flatnonzero(source.ends - source.starts >= 8)
    numbers = {tokens[source.starts[k] :][:8].tobytes(): k for k in long}
    for row in range(len(batches[0]["inputs"])):
        fields = {name: np.asarray(batches[0][name])[row] for name in FIVE_FIELDS}
        for segment in range(1, fields["segment_ids"].max() + 1):
            found = {name: each[fields["segment_ids"] == segment] for name, each in fields.items()}
            if (count := len(found["inputs"])) >= 8:
                piece = source[numbers[found["inputs"][:8].astype(np.uint16).tobytes()]]
                piece |= {"inputs_segment_ids": segment, "inputs_positions": np.arange(count)}
                for name, expected in sides.five_fields(piece).items():
                    np.testing.assert_array_equal(found[name], expected, name)
    return 100 * np.mean([np.asarray(batch["segment_ids"]) > 0 for batch in batches])


def planning_seconds(folder, count: int, rounds: int) -> dict:
    """Over a sparse shard, since planning reads only the index."""
    lengths = (1 + np.random.default_rng(0).lognormal(6.0, 1.1, count)).astype(np.int64)
    prefix, ends = folder / f"lengths_{count}", 2 * lengths.cumsum()
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1)
    arrays = lengths.astype("<i4"), ends - 2 * lengths, np.arange(count + 1)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(each.tobytes() for each in arrays))
    with open(prefix.with_suffix(".bin"), "wb") as file:
        file.truncate(ends[-1])
    every = {
        "jaxdata": lambda: jd.load(prefix).pack(SEQ_LEN, overflow="split"),
        "np.argsort": partial(np.argsort, lengths.astype(np.int32)),
    }
    seconds = defaultdict(list)
    for _, (name, side) in product(range(rounds), every.items()):
        began = time.perf_counter()
        side()
        seconds[name].append(time.perf_counter() - began)
    return show(f"Seconds to plan {count:,} documents", seconds)


def run(options, sharding) -> list:
    corpus, results = Corpus.build(options.folder, options.tokens), []
    windows = partial(jd.Dataset.windows, seq_len=SEQ_LEN)
    pack = partial(jd.Dataset.pack, seq_len=SEQ_LEN, overflow="split")
    for title, make, fields in (
        ("windows", windows, (*FIVE_FIELDS, "source")),
        ("packed", pack, (*FIVE_FIELDS, "source")),
        ("inputs and targets", windows, TWO_FIELDS),
    ):
        ratio = mixture_ratio(corpus, title, make, fields, options, sharding)
        results.append((f"30 sources over one: {title}", ratio, ">=", 0.8))

    packed = pack(jd.load(corpus.prefix))
    every = {"jaxdata": partial(sides.endless, packed, sharding)}
    for name, settings in sides.GRAIN_SETTINGS.items():
        every[f"Grain, {name}"] = partial(sides.grain_batches, corpus, sharding, **settings)
    fills = {}
    for name, side in every.items():
        with closing(side(0)) as batches:
            fills[name] = [checked_fill(corpus, batches)]
    fills = show("Fill of 16 batches, percent", fills)
    speeds = show("Packed, million tokens a second", rates(every, [corpus], options))
    fill, speed = fills.pop("jaxdata"), speeds.pop("jaxdata")
    small, large = (planning_seconds(options.folder, n, 3) for n in (10**6, 10**7))
    return [
        *results,
        ("packed, over Grain's best", speed / max(speeds.values()), ">=", 10),
        ("fill, percent", fill, ">=", 99.5),
        ("fill less Grain's best, points", fill - max(fills.values()), ">=", 0),
        ("planning, over np.argsort", large["jaxdata"] / large["np.argsort"], "<=", 10),
        (
            "planning 10 times the documents, over the time",
            large["jaxdata"] / small["jaxdata"],
            "<=",
            12,
        ),
    ]
