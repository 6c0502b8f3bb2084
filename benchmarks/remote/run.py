"""The measures of remote data, and their targets."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

import jaxdata as jd
from benchmarks.remote.server import KEY, SECRET, delayed_s3
from benchmarks.report import show
from benchmarks.tokens.corpus import BATCH_SIZE, SEQ_LEN, TWO_FIELDS, Corpus

BUCKET, BLOCKS = "bench", jd.Blocks(256, 256)
MANIFEST = f"s3://{BUCKET}/tokens/manifest.json"


def peer(options, *arguments):
    command = [options.peers, Path(__file__).with_name("peers.py"), *map(str, arguments)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def store_at(endpoint: str):
    from obstore.store import S3Store

    return S3Store(BUCKET, endpoint=endpoint, client_options={"allow_http": True})


def upload(options, corpus: Corpus, endpoint: str) -> None:
    import boto3

    folder, mds = Path(corpus.in_shards(30)[0].prefix).parent, Path(f"{corpus.prefix}_mds")
    if not (mds / "index.json").exists():
        peer(options, "write", f"{corpus.prefix}.bin", mds)
    index = ["index", folder, "--out", folder / "manifest.json", "--no-checksums"]
    subprocess.run([sys.executable, "-m", "jaxdata", *index], check=True, capture_output=True)
    boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket=BUCKET)
    for name, source in ("tokens", folder), ("mds", mds):
        for path in source.iterdir():
            store_at(endpoint).put(f"{name}/{path.name}", path)


def download(folder: str, threads: int) -> None:
    """Every object to a file, as a user would before training from a disk."""
    store = store_at(os.environ["AWS_ENDPOINT_URL"])

    def fetch(key: str) -> None:
        with open(os.path.join(folder, os.path.basename(key)), "wb") as file:
            file.writelines(store.get(key).stream(min_chunk_size=2**20))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fetch, [each["path"] for each in store.list("tokens").collect()]))


def loader_of(cache: jd.Cache, sharding, shuffle=BLOCKS, source=MANIFEST) -> jd.Loader:
    rows = jd.load(source, cache=cache).windows(SEQ_LEN).select(*TWO_FIELDS)
    return jd.Loader(rows, BATCH_SIZE, shuffle=shuffle, last="pad", sharding=sharding)


def epoch(cache: jd.Cache, sharding, corpus: Corpus) -> tuple[float, float]:
    """The seconds from `jd.load` to the first batch, and the tokens a second over it all."""
    import jax

    began, times = time.perf_counter(), []
    for batch in loader_of(cache, sharding):
        jax.block_until_ready(batch)
        times.append(time.perf_counter() - began)
    expected = loader_of(cache, sharding, source=corpus.prefix)[-1]
    np.testing.assert_array_equal(batch["targets"], expected["targets"])
    return times[0], len(corpus.tokens()) / times[-1]


def times(options, corpus: Corpus, sharding) -> tuple[dict, dict]:
    firsts, rates = defaultdict(list), defaultdict(list)
    sides = {
        "jaxdata": lambda folder: epoch(jd.Cache(folder), sharding, corpus),
        "jaxdata, keeping nothing": lambda folder: epoch(jd.Cache(folder, 1), sharding, corpus),
        **{f"download, {n} threads": lambda f, n=n: download(f, n) for n in (8, 32)},
        **{
            f"MosaicML, {n} workers": lambda f, n=n: peer(
                options, "mosaic", f"s3://{BUCKET}/mds", f, n
            )
            for n in (0, 2)
        },
    }
    for _ in range(min(options.rounds, 3)):
        for name, side in sides.items():
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                began = time.perf_counter()
                first, rate = side(folder) or (None, options.tokens / (time.perf_counter() - began))
            rates[name].append(rate / 1e6)
            firsts[name] += [first] * bool(first)
    firsts = show("Seconds to the first batch", {n: each for n, each in firsts.items() if each})
    return firsts, show("Million tokens a second", rates)


def bytes_ratio(folder: Path, counts, mixed: bool, shuffle, steps=None) -> tuple[float, float]:
    """Over 4 hosts, with all five fields: bytes fetched for each byte used, and rows a request."""
    counts[:], rows_served = [0, 0], 0
    for index in range(4):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            documents, host = jd.load(MANIFEST, cache=jd.Cache(own)), jd.Host(index, 4)
            rows = documents.windows(SEQ_LEN)
            if mixed:
                parts = [part.windows(SEQ_LEN) for part in documents.split([5, 3, 2])]
                sources, weights = (
                    dict(zip("abc", each, strict=True)) for each in (parts, [5, 3, 2])
                )
                rows = jd.mix(sources, weights, seed=0, shuffle=shuffle, length=len(rows))
            rows = rows if steps is None else rows.shuffle(0)[: 32 * steps]
            loader = jd.Loader(
                rows, 32, shuffle=False if mixed or steps else shuffle, last="drop", sharding=host
            )
            rows_served += sum(len(batch["inputs"]) for batch in loader)
    return counts[1] / (2 * SEQ_LEN * rows_served), rows_served / counts[0]


def randomness(count: int, shuffle) -> dict:
    rows = jd.Dataset.from_arrays({"id": np.arange(count)})
    loader = jd.Loader(rows, BATCH_SIZE, shuffle=shuffle, sharding=jd.Host())
    order = np.concatenate([batch["id"] for batch in loader])
    steps, regions = order.argsort() // BATCH_SIZE, order // BLOCKS.size
    return {
        "correlation with the files": [np.corrcoef(order, np.arange(count))[0, 1]],
        "runs of 256 rows in a batch": [len(set(regions[:BATCH_SIZE]))],
        "runs of 256 rows in 100 batches": [len(set(regions[: 100 * BATCH_SIZE]))],
        "median steps between neighbours": [np.median(np.abs(np.diff(steps)))],
    }


def run(options, sharding) -> list:
    corpus = Corpus.build(options.folder, options.tokens)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as scratch,
        delayed_s3(Path(scratch)) as (direct, delayed, counts),
    ):
        upload(options, corpus, direct)
        os.environ |= dict.fromkeys(["AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"], delayed)
        firsts, rates = times(options, corpus, sharding)
        cache = jd.Cache(Path(scratch, "cache"))
        epoch(cache, sharding, corpus)
        second = loader_of(cache, sharding).epoch(1)
        counts[:] = 0, 0
        for _ in second:
            pass
        again = counts[1]
        ratios = {
            "Blocks": bytes_ratio(options.folder, counts, False, jd.Blocks(256, 32)),
            "Blocks, a mixture": bytes_ratio(options.folder, counts, True, jd.Blocks(256, 32)),
            "a full shuffle, 200 steps": bytes_ratio(options.folder, counts, False, True, 200),
        }
        show("Bytes fetched for each byte used", {name: each[:1] for name, each in ratios.items()})
        show("Rows for each request", {name: each[1:] for name, each in ratios.items()})
        with loader_of(jd.Cache(None, 1), sharding, shuffle=True).iter() as batches:
            began = time.perf_counter()
            rate = (
                len(list(islice(batches, 30)))
                * BATCH_SIZE
                * SEQ_LEN
                / (time.perf_counter() - began)
            )
        show("A full shuffle, million tokens a second", {"jaxdata": [rate / 1e6]})
        size = os.path.getsize(corpus.in_shards(30)[0].prefix + ".bin")
        found = peer(options, "libraries", BUCKET, "tokens/0.bin", size)
        show("The libraries alone", {name: [each] for name, each in found.items()})
    for shuffle in True, BLOCKS:
        show(f"The order of 10 million rows, shuffle={shuffle}", randomness(10**7, shuffle))

    def best(figures: dict, prefix: str, pick=max) -> float:
        return pick(each for name, each in figures.items() if name.startswith(prefix))

    return [
        ("Blocks, over a parallel download", rates["jaxdata"] / best(rates, "download"), ">=", 0.7),
        ("bytes fetched over used", ratios["Blocks"][0], "<=", 1.2),
        ("the same in a mixture", ratios["Blocks, a mixture"][0], "<=", 1.2),
        (
            "time to the first batch, over MosaicML's",
            firsts["jaxdata"] / best(firsts, "Mosaic", min),
            "<=",
            1,
        ),
        ("Blocks, over MosaicML's rate", rates["jaxdata"] / best(rates, "Mosaic"), ">=", 2),
        ("bytes fetched in a second epoch", again, "<=", 0),
    ]
