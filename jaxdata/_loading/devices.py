"""Resolves a `sharding`, and works out which rows this process's devices hold."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxdata._base.arrays import Array
from jaxdata._loading.placement import VALID, Batch, Shapes, Share, UnevenBatchError
from jaxdata._loading.transfer import ShardedTransfer


class DevicePlacement:
    def __init__(self, sharding: Any, fields: Sequence[str]) -> None:
        # These settings don't reach other threads, so they are read now.
        self._x64 = bool(jax.enable_x64.value)
        self._default_device = jax.default_device.value
        given = sharding if isinstance(sharding, Mapping) else dict.fromkeys(fields, sharding)
        if set(given) - {VALID} != set(fields):
            raise ValueError(
                f"sharding has the keys {list(given)}, but the rows have the fields {list(fields)}."
                " Give a sharding for each field, or keep fewer fields with select."
            )
        self._shardings = {name: _resolve(each) for name, each in given.items()}
        self._shardings.setdefault(VALID, next(iter(self._shardings.values())))

    def dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        with jax.enable_x64(self._x64):
            return np.dtype(jax.dtypes.canonicalize_dtype(dtype))

    def layout(self, name: str, shape: tuple[int, ...]) -> tuple[tuple[int, ...], Any]:
        return shape, self._sharding(name, len(shape))

    def share(self, size: int, shapes: Shapes) -> Share:
        whole = {name: (size, *shape) for name, shape in shapes.items()}
        shardings = {name: self._sharding(name, len(shape)) for name, shape in whole.items()}
        indices = {name: _local_indices(name, whole[name], shardings[name]) for name in whole}
        runs = {index[0].indices(size) for each in indices.values() for index in each}
        slots = np.unique(np.concatenate([np.arange(0), *(np.arange(*run) for run in runs)]))
        puts = {
            name: ShardedTransfer(whole[name], each, slots) if each else self._put_uncommitted
            for name, each in shardings.items()
        }

        def put(columns: Mapping[str, Array]) -> Batch:
            wide = any(column.dtype.itemsize >= 8 for column in columns.values())
            with (
                jax.enable_x64(self._x64) if wide else nullcontext(),
                jax.transfer_guard_host_to_device("allow"),  # These transfers are meant.
            ):
                return {name: puts[name](column) for name, column in columns.items()}

        return Share(slots, put)

    def _sharding(self, name: str, rank: int) -> Sharding | None:
        sharding = self._shardings[name]
        if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
            return sharding.update(spec=PartitionSpec(*sharding.spec[:rank]))
        return sharding

    def _put_uncommitted(self, column: Array) -> jax.Array:
        with jax.default_device(self._default_device):
            array: jax.Array = jax.device_put(column)
        return array


def _resolve(sharding: Any) -> Sharding | None:
    """None stands for an uncommitted array, which `jit` moves to wherever the parameters are."""
    if sharding is None:
        if jax.process_count() == 1:
            return None
        return NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    if isinstance(sharding, PartitionSpec):
        mesh = jax.sharding.get_mesh()
        if mesh.empty:
            raise ValueError(
                f"sharding={sharding} needs a mesh, and none is current. Make the loader under"
                " `with jax.set_mesh(mesh):`, or pass jax.NamedSharding(mesh, spec)."
            )
        sharding = NamedSharding(mesh, sharding)
    if isinstance(sharding, jax.Device):
        # The class has given way to the function in newer versions of JAX.
        make = getattr(jax.sharding, "make_single_device_sharding", None)
        return (make or jax.sharding.SingleDeviceSharding)(sharding)
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh):
        raise ValueError(f"{sharding} has a mesh without devices. Use one from jax.make_mesh.")
    if isinstance(sharding, NamedSharding) and PartitionSpec.UNCONSTRAINED in tuple(sharding.spec):
        raise ValueError(f"{sharding.spec} leaves an axis open. Give it a mesh axis, or None.")
    if isinstance(sharding, Sharding):
        return sharding
    raise TypeError(
        "sharding must be a jax Sharding, a PartitionSpec, a Device, None, a dict of these by"
        f" field, or jd.Host() for all the fields at once, but got {sharding!r:.80}."
    )


def _local_indices(
    name: str, shape: tuple[int, ...], sharding: Sharding | None
) -> list[tuple[slice, ...]]:
    """The part of a field that each of this process's devices holds."""
    if sharding is None:
        return [(slice(None),)]
    if isinstance(sharding, NamedSharding):
        for axis, names in enumerate(sharding.spec):
            names = () if names is None else names if isinstance(names, tuple) else (names,)
            ways = math.prod(sharding.mesh.shape[each] for each in names)
            if shape[axis] % ways and axis == 0:
                mesh = dict(sharding.mesh.shape)
                raise UnevenBatchError(ways, f"{sharding.spec} over the devices {mesh}")
            if shape[axis] % ways:
                raise ValueError(
                    f"{sharding.spec} cuts axis {axis} of {name!r} between {ways} devices, but its"
                    f" length is {shape[axis]:,}. Make that length a multiple of {ways}."
                )
    return [
        index or (slice(None),)
        for index in sharding.addressable_devices_indices_map(shape).values()
    ]
