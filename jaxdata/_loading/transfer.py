"""Makes one field's `jax.Array` from this process's rows, safely from any thread.

Never through `jax.device_put` with a sharding: with several processes that runs a collective, and
hangs in a thread.
"""

from typing import Any

import jax
from jax.sharding import Sharding

from jaxdata._base.arrays import Array, Ints

# `make_array_from_callback` checks its arguments for longer than the transfer takes on CPU, all
# under the GIL, and then ends in this private function. Skipping the checks for arrays like one
# that has passed them makes the loader a fifth faster. That is done only where the tests have run.
_NEWEST_TESTED_JAX = (0, 12, 1)
if jax.__version_info__ <= _NEWEST_TESTED_JAX:
    from jax._src.interpreters.pxla import batched_device_put


class ShardedTransfer:
    """For columns of one dtype that hold the rows `slots` of a global array of this shape."""

    def __init__(self, shape: tuple[int, ...], sharding: Sharding, slots: Ints) -> None:
        self._shape, self._sharding = shape, sharding
        self._devices, self._parts = [], []
        # Where each device's rows lie among this process's, by their first row in the batch.
        self._local = {None: slice(None)}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            rows = (index or [slice(None)])[0]
            self._local[rows.start] = slice(
                *slots.searchsorted(rows.indices(shape[0])[:2]).tolist()
            )
            self._devices.append(device)
            self._parts.append(self._part(index))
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

    def _part(self, index: Any) -> tuple[slice, ...]:
        return self._local[index[0].start], *index[1:]
