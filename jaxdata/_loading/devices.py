"""Resolves a `sharding`, and works out which rows this process's devices hold."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxdata._base.arrays import Array
from jaxdata._base.reader import Schema
from jaxdata._loading.layout import Path, leaves, shown
from jaxdata._loading.placement import VALID, Shapes, Share, UnevenBatchError
from jaxdata._loading.transfer import ShardedTransfer, slots_in
from jaxdata._order.ramp import Shape


class DevicePlacement:
    def __init__(self, sharding: Any) -> None:
        # These settings don't reach other threads, so they are read now.
        self._x64 = bool(jax.enable_x64.value)
        self._default_device = jax.default_device.value
        self._given = _resolve(sharding)
        self._shardings: dict[Path, Sharding | None] = {}

    @property
    def text(self) -> str:
        given = self._given
        if isinstance(given, NamedSharding):
            given = f"{given.spec} over {dict(given.mesh.shape)}"
        return "" if given is None else f", sharding={given!s:.200}"

    def for_layout(self, layout: Schema) -> "DevicePlacement":
        placement = copy.copy(self)
        placement._shardings = by_field = _by_field(self._given, layout, ())
        by_field.setdefault((VALID,), next(iter(by_field.values())))
        return placement

    def dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        with jax.enable_x64(self._x64):
            return np.dtype(jax.dtypes.canonicalize_dtype(dtype))

    def layout(self, path: Path, lead: Shape, shape: Shape) -> tuple[Shape, Any]:
        return lead + shape, self._sharding(path, lead, shape)

    def share(self, lead: Shape, shapes: Shapes) -> Share:
        # Rows with no numbers are shared out as a column of numbers would be.
        shapes = shapes or {(VALID,): ()}
        shardings = {name: self._sharding(name, lead, shape) for name, shape in shapes.items()}
        held = [
            slots_in(lead, index).ravel()
            for name, shape in shapes.items()
            for index in _local_indices(name, lead, shape, shardings[name])
        ]
        slots = np.unique(np.concatenate([np.arange(0), *held]))
        puts: dict[Path, Callable[[Array], jax.Array]] = {
            name: ShardedTransfer(lead, shapes[name], each, slots)
            if each
            else partial(self._put_uncommitted, lead + shapes[name])
            for name, each in shardings.items()
        }

        def put(columns: Mapping[Path, Array]) -> dict[Path, jax.Array]:
            wide = any(column.dtype.itemsize >= 8 for column in columns.values())
            with (
                jax.enable_x64(self._x64) if wide else nullcontext(),
                jax.transfer_guard_host_to_device("allow"),  # These transfers are meant.
            ):
                return {name: puts[name](column) for name, column in columns.items()}

        return Share(slots, put)

    def _sharding(self, path: Path, lead: Shape, shape: Shape) -> Sharding | None:
        sharding, rank = self._shardings[path], len(lead + shape)
        if sharding is None and jax.process_count() > 1:
            spec = PartitionSpec(*[None] * (len(lead) - 1), "data")
            return NamedSharding(Mesh(np.array(jax.devices()), ("data",)), spec)
        if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
            return sharding.update(spec=PartitionSpec(*sharding.spec[:rank]))
        return sharding

    def _put_uncommitted(self, shape: Shape, column: Array) -> jax.Array:
        with jax.default_device(self._default_device):
            array: jax.Array = jax.device_put(column.reshape(shape))
        return array


def _by_field(sharding: Any, layout: Schema, path: Path) -> dict[Path, Sharding | None]:
    """A dict of shardings is nested as the rows are, and one sharding covers all below it."""
    if not isinstance(sharding, Mapping):
        return dict.fromkeys([each for each, _ in leaves(layout, path)] or [path], sharding)
    needed = {each[0] for each, _ in leaves(layout)}
    if not sharding or (layout and not needed <= set(sharding) <= {*layout, VALID}):
        raise ValueError(
            f"sharding has the keys {list(sharding)}, but the rows have the fields {list(layout)}"
            f"{f' under {shown(path)}' * bool(path)}. Give a sharding for each field that holds"
            " numbers, or keep fewer fields with select."
        )
    found: dict[Path, Sharding | None] = {}
    for name, each in sharding.items():
        inner = layout.get(name)
        if isinstance(each, Mapping) and layout and not isinstance(inner, Mapping):
            raise ValueError(f"sharding has a dict for {name!r}, which isn't a nested field.")
        found |= _by_field(each, inner if isinstance(inner, Mapping) else {}, (*path, name))
    return found


def _resolve(sharding: Any) -> Any:
    """In one process, None gives uncommitted arrays, which `jit` moves to the parameters."""
    if isinstance(sharding, Mapping):
        return {name: _resolve(each) for name, each in sharding.items()}
    if sharding is None:
        return None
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
    path: Path, lead: Shape, shape: Shape, sharding: Sharding | None
) -> list[tuple[slice, ...]]:
    """The part of a field that each of this process's devices holds."""
    if sharding is None:
        return [()]
    shape = lead + shape
    if isinstance(sharding, NamedSharding):
        for axis, names in enumerate(sharding.spec):
            names = () if names is None else names if isinstance(names, tuple) else (names,)
            ways = math.prod(sharding.mesh.shape[each] for each in names)
            if shape[axis] % ways and axis < len(lead):
                mesh = dict(sharding.mesh.shape)
                raise UnevenBatchError(axis, ways, f"{sharding.spec} over the devices {mesh}")
            if shape[axis] % ways:
                raise ValueError(
                    f"{sharding.spec} cuts axis {axis} of {shown(path)} between {ways} devices,"
                    f" but its length is {shape[axis]:,}. Make that a multiple of {ways}."
                )
    return [index or () for index in sharding.addressable_devices_indices_map(shape).values()]
