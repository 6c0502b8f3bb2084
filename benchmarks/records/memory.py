"""Prints the most private memory that a shuffled epoch of one file takes in this process."""

import sys

import jaxdata as jd


def private_bytes() -> int:
    with open("/proc/self/status") as lines:
        return next(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))


def main(path: str, how: str, cache: str) -> None:
    before = peak = private_bytes()
    if how == "stream":
        data = jd.stream(path).shuffle(0, buffer=1000)
    else:
        data = jd.load(path, cache=jd.Cache(cache))
    for _ in jd.Loader(data, 256, shuffle=how == "load", sharding=jd.Host()):
        peak = max(peak, private_bytes())
    print(peak - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
