"""Makes one field's `jax.Array` from this process's rows, safely from any thread.

Never through `jax.device_put` with a sharding: with several processes that runs a collective, and
hangs in a thread.
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxdata._base.arrays import Array, Ints
from jaxdata._order.ramp import Shape

# `make_array_from_callback` checks its arguments for longer than the transfer takes on CPU, all
# under the GIL, and then ends in this private function. Skipping the checks for arrays like one
# that has passed them makes the loader a fifth faster. That is done only where the tests have run.
_NEWEST_TESTED_JAX = (0, 12, 1)
if jax.__version_info__ <= _NEWEST_TESTED_JAX:
    from jax._src.interpreters.pxla import batched_device_put


def slots_in(lead: Shape, index: tuple[slice, ...]) -> Ints:
    """The places, in row order, of the rows in a part of a batch. They keep the part's shape."""
    slots = np.zeros((), np.int64)
    for size, part in zip(lead, (*index, *[slice(None)] * len(lead)), strict=False):
        slots = slots[..., None] * size + np.arange(*part.indices(size))
    return slots


class ShardedTransfer:
    """For columns of one dtype that hold the rows `slots` of a global array."""

    def __init__(self, lead: Shape, shape: Shape, sharding: Sharding, slots: Ints) -> None:
        self._lead, self._shape, self._sharding, self._slots = lead, lead + shape, sharding, slots
        self._found: dict[Any, Any] = {}
        indices = sharding.addressable_devices_indices_map(self._shape)
        self._devices, self._parts = list(indices), list(map(self._part, indices.values()))
        self._checked_type: Any = None

    def __call__(self, column: Array) -> jax.Array:
        if self._checked_type is not None:
            parts = [column[part] for part in self._parts]
            return batched_device_put(self._checked_type, self._sharding, parts, self._devices)
        array = jax.make_array_from_callback(
            self._shape, self._sharding, lambda index: column[self._part(index)], dtype=column.dtype
        )
        if jax.__version_info__ <= _NEWEST_TESTED_JAX:
            self._checked_type = array.aval
        return array

    def _part(self, index: Any) -> tuple[Any, ...]:
        """Where a device's part lies in a column. Along one axis its rows are consecutive."""
        index = index or ()
        rank = len(self._lead)
        if (key := tuple(part.start for part in index[:rank])) not in self._found:
            rows = self._slots.searchsorted(slots_in(self._lead, index))
            self._found[key] = rows if rank > 1 else slice(int(rows[0]), int(rows[-1]) + 1)
        return self._found[key], *index[rank:]
