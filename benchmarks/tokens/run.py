"""Runs every measure and prints each figure beside its target. Needs Linux."""

import argparse
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks.corpus import FIVE_FIELDS, TWO_FIELDS, Corpus


def show(title: str, figures: dict) -> dict:
    print(f"\n{title}: median (least to most)")
    for name, values in figures.items():
        print(f"  {name:36} {median(values):7.1f}  ({min(values):.1f} to {max(values):.1f})")
    sys.stdout.flush()
    return {name: median(values) for name, values in figures.items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "data")
    parser.add_argument("--tokens", type=int, default=500_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each side in each round")
    options = parser.parse_args()

    # Imported here, because Grain's worker processes import this module too.
    import jax
    from absl import flags

    from benchmarks import measures

    flags.FLAGS.mark_as_parsed()  # Grain's workers read its flags.
    jax.config.update("jax_num_cpu_devices", 8)
    sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
    corpus = Corpus.build(options.folder, options.tokens)
    print(
        f"{options.tokens:,} tokens, {jax.device_count()} {jax.default_backend()} devices,"
        f" {os.cpu_count()} cores, Python {platform.python_version()},",
        ", ".join(f"{name} {version(name)}" for name in ("jax", "numpy", "grain")),
    )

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

    results = [
        ("two fields, over the memmap loop", over(two, "memmap"), ">=", 3),
        ("two fields, over Grain's best", over(two, "Grain"), ">=", 8),
        ("five fields, over Grain's best", over(five, "Grain"), ">=", 7),
        ("out of the page cache, over the memmap loop", over(cold, "memmap"), ">=", 10),
        ("out of the page cache, bytes read over needed", read["jaxdata"], "<=", 3),
        ("slowest start over quickest", max(starts.values()) / min(starts.values()), "<=", 5),
        ("private MB, at most", max(gains), "<=", 100),
        ("private MB, second half less first", late - early, "<=", 10),
    ]
    print()
    missed = 0
    for name, value, sign, target in results:
        met = value >= target if sign == ">=" else value <= target
        missed += not met
        print(f"{name:46} {value:6.1f}  target {sign} {target:<4} {'met' if met else 'MISSED'}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
