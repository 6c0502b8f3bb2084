"""One column of one segment, in an uncompressed Arrow file: where its batches lie in that file."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._base.arrays import Ints, edges_of
from jaxdata._formats.arrow.decoding import is_fixed_list, is_list, leaf_dtype
from jaxdata._formats.arrow.ipc import lies_in, open_ipc
from jaxdata._formats.arrow.segments import reading
from jaxdata._storage import readahead
from jaxdata._storage.files import File


@dataclass(frozen=True)
class Flat:
    """A column whose rows are each one run of bytes: an item, or a list of any number of them."""

    dtype: np.dtype[Any]
    item_shape: tuple[int, ...]
    offset_type: str | None

    @property
    def item_bytes(self) -> int:
        return math.prod(self.item_shape) * self.dtype.itemsize

    @classmethod
    def of(cls, field: pa.Field) -> "Flat | None":
        offset_type, shape = None, []
        if is_list(field.type) and not is_fixed_list(field.type):
            offset_type = "<i4" if pa.types.is_list(field.type) else "<i8"
            field = field.type.value_field
        while is_fixed_list(field.type):
            shape.append(field.type.list_size)
            field = field.type.value_field
        dtype = leaf_dtype(field)
        # Arrow packs booleans into bits.
        if dtype is None or dtype.kind == "b" or 0 in shape:
            return None
        return cls(dtype, tuple(shape), offset_type)


class StoredColumn:
    """`places` has, for each batch, the byte offsets of its list offsets and of its items, and
    the number of items. It is None unless the column is `Flat` and has no nulls.
    """

    def __init__(self, file: File, field: pa.Field) -> None:
        self.file, self._name = file, field.name
        self._held: tuple[pa.Buffer, list[pa.Array]] | None = None
        self._checked: set[int] = set()
        buffer = file.map()
        arrays = self._open(buffer)
        self.edges = edges_of([len(array) for array in arrays])
        self.places: Ints | None = None
        if flat := Flat.of(field):
            places = [_place(array, flat, buffer) for array in arrays]
            self.places = None if None in places else np.array(places, np.int64)

    def batch(self, number: int) -> pa.Array:
        """Checked in full when first used, because Arrow trusts the offsets that it is given."""
        arrays = (self._held or self.refresh())[1]
        if number not in self._checked:
            parts = [(part.address, part.size) for part in arrays[number].buffers() if part]
            if parts:
                readahead.fetch(*np.array(parts, np.int64).T)
            with reading(self.file.origin, f"the column {self._name!r}"):
                arrays[number].validate(full=True)
            self._checked.add(number)
        return arrays[number]

    def refresh(self) -> tuple[pa.Buffer, list[pa.Array]]:
        """Holds the file's map, which is a new one if a cache had to make the file again."""
        buffer, held = self.file.map(), self._held
        if held is None or held[0] is not buffer:
            held = self._held = buffer, self._open(buffer)
        return held

    def release(self) -> None:
        self._held = None

    def _open(self, buffer: pa.Buffer) -> list[pa.Array]:
        with reading(self.file.origin, f"the column {self._name!r}"):
            arrays = [batch.column(self._name) for batch in open_ipc(buffer)[1] if batch.num_rows]
            for array in arrays:
                array.validate()
        return arrays


def _place(array: pa.Array, flat: Flat, whole: pa.Buffer) -> tuple[int, int, int] | None:
    levels = [array]
    while is_list(levels[-1].type):
        levels.append(levels[-1].values)
    offsets = array.buffers()[1] if flat.offset_type else None
    items = levels[-1].buffers()[1]
    if any(level.null_count or level.offset for level in levels):
        return None
    if not (lies_in(offsets, whole) and lies_in(items, whole)):
        return None
    offsets_at, items_at = (
        part.address - whole.address if part else 0 for part in (offsets, items)
    )
    return offsets_at, items_at, len(levels[-1]) // math.prod(flat.item_shape)
