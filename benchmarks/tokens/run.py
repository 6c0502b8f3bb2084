"""The measures of token shards, and their targets."""

from benchmarks.report import show
from benchmarks.tokens import measures
from benchmarks.tokens.corpus import FIVE_FIELDS, TWO_FIELDS, Corpus


def run(options, sharding) -> list:
    corpus = Corpus.build(options.folder, options.tokens)
    gains = measures.private_memory(corpus, sharding, steps=10_000)
    halves = {"steps to 5,000": gains[:50], "steps to 10,000": gains[50:]}
    early, late = show("Private MB beyond the prefetched batches", halves).values()
    measures.check_sides(corpus, sharding)
    two, five = (
        show(
            f"{len(fields)} fields, million tokens a second",
            measures.cached_rates(corpus, fields, sharding, options.rounds, options.seconds),
        )
        for fields in (TWO_FIELDS, FIVE_FIELDS)
    )
    # The loop reads so much around each row that a few batches bring this corpus into the cache,
    # which no large one ever does. So the target is for an empty cache at each of its batches.
    rates, ratios = measures.uncached_rates(corpus, sharding, options.rounds, 40, loop_steps=1)
    cold = show("Out of the page cache, million tokens a second", rates)
    read = show("Out of the page cache, bytes read for each byte needed", ratios)
    rates, _ = measures.uncached_rates(corpus, sharding, options.rounds, 10, loop_steps=10)
    show("The first 10 batches as the cache fills, million tokens a second", rates)
    small = Corpus.build(options.folder, options.tokens // 100)
    starts = show(
        "Milliseconds to the first batch", measures.start_times(corpus, small, sharding, 21)
    )
    rates = measures.other_input_rates(corpus, sharding, options.rounds, options.seconds)
    show("jaxdata on other inputs, 2 fields, million tokens a second", rates)

    def over(rates: dict, peer: str) -> float:
        return rates["jaxdata"] / max(rates[name] for name in rates if name.startswith(peer))

    return [
        ("two fields, over the memmap loop", over(two, "memmap"), ">=", 3),
        ("two fields, over Grain's best", over(two, "Grain"), ">=", 8),
        ("five fields, over Grain's best", over(five, "Grain"), ">=", 7),
        ("out of the page cache, over the memmap loop", over(cold, "memmap"), ">=", 10),
        ("out of the page cache, bytes read over needed", read["jaxdata"], "<=", 3),
        ("slowest start over quickest", max(starts.values()) / min(starts.values()), "<=", 5),
        ("private MB, at most", max(gains), "<=", 100),
        ("private MB, second half less first", late - early, "<=", 10),
    ]
