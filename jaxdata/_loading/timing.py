"""Measures the rate at which a loader fills this process's devices."""

import itertools
import random
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from jaxdata._loading.loader import Loader
from jaxdata._loading.planning import epoch_rows


def timed(loader: Loader, seconds: float, step: int | None) -> dict[str, Any]:
    import jax

    order = loader._order
    if step is None:
        # Or each run would find the last one's tokens in the page cache.
        first_epoch = order.ramp.whole_steps(epoch_rows(order, loader._data._recipe))
        step = random.SystemRandom().randrange(max(min(first_epoch, order.num_steps) // 2, 1))
    lead = order.shape(step := loader._batch_step(step))
    devices = jax.local_devices()
    mesh = jax.sharding.Mesh(devices, ("data",))
    try:
        spec = jax.P(*[None] * (len(lead) - 1), "data")
        batches = loader.to_device(jax.NamedSharding(mesh, spec))
        batches._batches.check_from(step)
    except ValueError:  # They can't share some batch.
        batches, devices = loader.to_device(devices[0]), devices[:1]
    read, times, tokens, size = _bytes_from_disk(), [time.perf_counter()], 0, 0
    with batches.iter(step=step) as iterator:
        for batch in iterator:
            arrays = list(_arrays(batch))
            jax.block_until_ready([array for _, array in arrays])
            times.append(time.perf_counter())
            tokens += sum(array.size for name, array in arrays if name == "inputs")
            size += sum(array.nbytes for _, array in arrays)
            if times[-1] - times[0] > seconds:
                break
        rows = iterator.progress().items_processed - order.rows_served(step)
    if len(times) == 1:
        raise IndexError(f"Every step from {step:,} on is skipped. Give an earlier --step.")
    taken, after = times[-1] - times[0], _bytes_from_disk()
    return {
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "first_step": step,
        "steps": len(times) - 1,
        "seconds": round(taken, 3),
        "seconds_to_first": round(times[1] - times[0], 3),
        "longest_wait": round(max(b - a for a, b in itertools.pairwise(times)), 3),
        "steps_a_second": round((len(times) - 1) / taken, 1),
        "rows_a_second": round(rows / taken),
        **({"tokens_a_second": round(tokens / taken)} if tokens else {}),
        "bytes_a_second": round(size / taken),
        **({} if read is None or after is None else {"bytes_from_disk": after - read}),
    }


def _arrays(batch: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in batch.items():
        if isinstance(value, Mapping):
            yield from _arrays(value)
        elif not isinstance(value, list):
            yield name, value


def _bytes_from_disk() -> int | None:
    if sys.platform == "linux":
        with suppress(OSError), open("/proc/self/io") as lines:
            return next((int(n.split()[1]) for n in lines if n.startswith("read_bytes")), None)
    return None
