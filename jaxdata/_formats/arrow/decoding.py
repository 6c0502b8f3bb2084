"""Arrow arrays to columns: numbers as numpy, and the rest as Python's own types."""

import json
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._base.arrays import Array, edges_of
from jaxdata._base.columns import Chunk, Column, Columns, values_of
from jaxdata._base.reader import Field, Kind

# Marks, in a field's metadata, what `save` stores in another form: values of mixed types as JSON,
# null where a row lacks the field; and a number type that Arrow lacks, as its bits.
ENCODING, JSON = b"jaxdata", b"json"
_ABSENT = object()


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or is_fixed_list(kind)


def is_fixed_list(kind: pa.DataType) -> bool:
    return pa.types.is_fixed_size_list(kind)


def number_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    return np.dtype(str(kind)) if pa.types.is_integer(kind) else None


def plain(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def encoding(field: pa.Field) -> bytes | None:
    return (field.metadata or {}).get(ENCODING)


def kind_of(field: pa.Field) -> Kind:
    kind = field.type
    if isinstance(kind, pa.FixedShapeTensorType):
        dtype = number_dtype(kind.value_type)
        return None if dtype is None else Field(dtype, _tensor_shape(kind))
    if pa.types.is_dictionary(kind):
        return kind_of(field.with_type(kind.value_type))
    if _wraps_lists(kind):
        return kind_of(field.with_type(kind.storage_type))
    if pa.types.is_struct(kind):
        return {child.name: kind_of(child) for child in kind}
    if is_list(kind):
        item = kind_of(kind.value_field)
        if not isinstance(item, Field):
            return None
        fixed = is_fixed_list(kind) and item.shape is not None
        return Field(item.dtype, (kind.list_size, *(item.shape or ())) if fixed else None)
    dtype = leaf_dtype(field)
    return None if dtype is None else Field(dtype, ())


def leaf_dtype(field: pa.Field) -> np.dtype[Any] | None:
    if (name := encoding(field)) and name != JSON:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name.decode()))
    return number_dtype(field.type)


def chunk_of(columns: Columns, count: int) -> Chunk:
    """Columns from `column_of`, as the rows that were stored."""
    lists = (each for each in columns.values() if isinstance(each, list))
    if not any(value is _ABSENT for each in lists for value in each):
        return columns
    rows = values_of(columns, count)
    return [{name: value for name, value in row.items() if value is not _ABSENT} for row in rows]


def column_of(array: pa.Array, field: pa.Field) -> Column:
    """A row's value never depends on which other rows the array has."""
    kind = array.type
    if encoding(field) == JSON:
        return [_ABSENT if text is None else json.loads(text) for text in array.to_pylist()]
    if pa.types.is_dictionary(kind):
        return column_of(array.dictionary_decode(), field.with_type(kind.value_type))
    if isinstance(kind, pa.FixedShapeTensorType):
        flat = column_of(array.storage, field.with_type(kind.storage_type))
        order = kind.permutation or range(len(kind.shape))
        if isinstance(flat, np.ndarray):
            return flat.reshape(-1, *kind.shape).transpose(0, *(1 + axis for axis in order))
        return [
            row.reshape(kind.shape).transpose(order) if isinstance(row, np.ndarray) else row
            for row in flat
        ]
    if _wraps_lists(kind):
        return column_of(array.storage, field.with_type(kind.storage_type))
    if pa.types.is_struct(kind) or is_list(kind) or number_dtype(kind) is not None:
        column = _filled(array.drop_null() if array.null_count else array, field)
        if not array.null_count:
            return column
        values = iter(values_of(column, len(array) - array.null_count))
        return [next(values) if valid else None for valid in array.is_valid().to_pylist()]
    try:
        return array.to_pylist()
    except (ValueError, OverflowError):
        return [_python_value(array.slice(k, 1)) for k in range(len(array))]


def _filled(array: pa.Array, field: pa.Field) -> Column:
    kind = array.type
    if pa.types.is_struct(kind):
        children = zip(kind, array.flatten(), strict=True)
        return {child.name: column_of(values, child) for child, values in children}
    if not is_list(kind):
        return array.to_numpy(zero_copy_only=False).view(leaf_dtype(field)).copy()
    flat = array.flatten()
    items = column_of(flat, kind.value_field)
    fixed = is_fixed_list(kind)
    sizes = np.full(len(array), kind.list_size) if fixed else np.diff(array.offsets.to_numpy())
    if isinstance(items, np.ndarray):
        return cut_into(items, sizes)
    values = values_of(items, len(flat))
    item = kind_of(kind.value_field)
    rows = [values[a:b] for a, b in pairwise(edges_of(sizes).tolist())]
    return [_array_if_regular(row, item) for row in rows] if isinstance(item, Field) else rows


def cut_into(items: Array, sizes: Array) -> Array | list[Array]:
    """Rows of these many items: one array if they all have as many."""
    if len(sizes) and (sizes == sizes[0]).all():
        return items.reshape(len(sizes), sizes[0], *(items.shape[1:] if sizes[0] else ()))
    empty = items.reshape(-1)[:0]
    return [items[a:b] if a < b else empty for a, b in pairwise(edges_of(sizes).tolist())]


def _array_if_regular(items: list[Any], kind: Field) -> Any:
    shapes = {getattr(item, "shape", None) for item in items}
    return items if None in shapes or len(shapes) > 1 else np.array(items, kind.dtype)


def _python_value(one: pa.Array) -> Any:
    try:
        return one.to_pylist()[0]
    except (ValueError, OverflowError):
        # Python's own times have no nanoseconds, and end with the year 9999.
        if not pa.types.is_temporal(one.type):
            raise
        return one.to_numpy(zero_copy_only=False)[0]


def _wraps_lists(kind: pa.DataType) -> bool:
    """Such as Hugging Face's Array2D, which is plain lists unless its library was imported."""
    return isinstance(kind, pa.BaseExtensionType) and is_list(kind.storage_type)


def _tensor_shape(kind: pa.FixedShapeTensorType) -> tuple[int, ...]:
    return tuple(kind.shape[axis] for axis in kind.permutation or range(len(kind.shape)))
