"""The one collective: do all processes have the same loader?"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdata._base.errors import DataError
from jaxdata._loading.fingerprint import Fingerprint, describe_part, digest
from jaxdata._loading.state import saved_shuffle
from jaxdata._order.passes import MOST_ROWS, Pass


def check_hosts(order: Pass, fingerprint: Fingerprint) -> None:
    from jax.experimental.multihost_utils import process_allgather

    data = fingerprint.data
    # Every process must send the same number of words, whichever steps its dataset has.
    parts: Mapping[str, Any] = {
        describe_part("files"): data.get("files"),
        describe_part("sample"): data.get("sample"),
        "the steps that built the dataset, their arguments or the batch strategy": {
            name: value for name, value in data.items() if name not in ("files", "sample")
        },
        "the mixture's sources, weights or length": fingerprint.mixed(MOST_ROWS),
        "batch_size": order.ramp.written,
        "the steps skipped": order.skips.edges,
        "shuffle": saved_shuffle(order),
        "seed": order.seed,
        "epochs": [order.first_epoch, order.epochs],
        "last": order.last,
    }
    mine = np.frombuffer(bytes.fromhex("".join(map(digest, parts.values()))), "<u4")
    everyone = np.asarray(process_allgather(mine)).reshape(-1, len(parts), 2)
    differs = (everyone != everyone[0]).any(axis=2)
    found = [
        f"{name}, on process {', '.join(map(str, np.flatnonzero(column)[:8]))}"
        for name, column in zip(parts, differs.T, strict=True)
        if column.any()
    ]
    if found:
        raise DataError(
            f"The processes would load different batches. These differ from process 0's:"
            f" {'; '.join(found)}. Give every process the same files and the same arguments."
        )
