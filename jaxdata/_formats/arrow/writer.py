"""Writes any rows as one Arrow file, from which they come back equal."""

import json
import math
import os
import pickle
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata._base.arrays import Array, edges_of, first_misfit
from jaxdata._base.errors import DataError
from jaxdata._base.reader import Field, Kind, Schema
from jaxdata._base.values import Float32List, Row, common_dtype, numbers
from jaxdata._formats.arrow.decoding import ENCODING, JSON
from jaxdata._storage.staging import StagedFile


@dataclass(frozen=True)
class _Numbers:
    dtype: np.dtype[Any]
    least: int = 0
    most: int = 0


@dataclass(frozen=True)
class _Lists:
    item: Any
    size: int | None


# A form is what some values have in common: None if they are all None, `_Numbers`, `_Lists`, a
# dict of forms, an Arrow type, or JSON if they have nothing in common.
Form = Any
# Arrow itself goes only 64 levels deep.
_DEEPEST = 24


def write_rows(path: str, chunks: Iterable[list[Row]], known: Schema | None) -> None:
    """The last row can change a column's type, so the rows wait in a scratch file until then."""
    with StagedFile(path) as staged, tempfile.TemporaryFile(dir=os.path.dirname(path)) as scratch:
        forms: dict[str, Form] = {}
        sizes: list[int] = []
        for rows in chunks:
            for number, row in enumerate(rows, sum(sizes)):
                _include(forms, row, number)
            try:
                pickle.dump(rows, scratch, pickle.HIGHEST_PROTOCOL)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise _unsaveable(f"A row from {sum(sizes):,} on", error) from None
            sizes.append(len(rows))
        if sizes and not forms:
            raise DataError("The rows have no fields, so there is nothing to save.")
        forms = forms or _known_form(known or {})
        schema = pa.schema(_field(name, form) for name, form in forms.items())
        scratch.seek(0)
        with pa.ipc.new_file(staged.stream, schema) as writer:
            for first in edges_of(sizes)[:-1].tolist():
                rows = pickle.load(scratch)
                arrays = [_column(rows, name, form, first) for name, form in forms.items()]
                writer.write_batch(pa.record_batch(arrays, schema=schema))
        staged.finish()
        staged.publish()


def _unsaveable(what: str, error: Exception) -> DataError:
    return DataError(
        f"{what} can't be saved: {error}. Use map to make it numbers, text or bytes, of one kind in"
        " every row, or drop it."
    )


def _include(forms: dict[str, Form], row: Row, number: int) -> None:
    for name in forms.keys() - row.keys():
        forms[name] = JSON
    for name, value in row.items():
        if not isinstance(name, str):
            raise DataError(f"Row {number:,} has a field named {name!r}. Give it a string's name.")
        if name not in forms:
            forms[name] = JSON if number else _form(value)
        elif forms[name] is not JSON:
            forms[name] = _common(forms[name], _form(value))


def _form(value: Any, depth: int = 0) -> Form:
    if value is None or depth > _DEEPEST:
        return value if value is None else JSON
    if isinstance(value, str | bytes):
        return pa.large_string() if isinstance(value, str) else pa.large_binary()
    if isinstance(value, dict):
        forms = {name: _form(each, depth + 1) for name, each in value.items()}
        regular = all(isinstance(name, str) and form is not JSON for name, form in forms.items())
        return forms if regular else JSON
    flat = isinstance(value, list | tuple) and set(map(type, value)) in ({int}, {float})
    array = numbers(value) if flat or not isinstance(value, list | tuple) else None
    form: Form
    if array is not None and array.dtype.kind != "c":
        form = _Numbers(array.dtype.newbyteorder("="))
        if array.dtype.kind in "iu" and array.size:
            form = _Numbers(form.dtype, int(array.min()), int(array.max()))
        form = reduce(_Lists, reversed(array.shape), form)
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        item = reduce(_common, (_form(each, depth + 1) for each in value), None)
        form = JSON if item is JSON else _Lists(item, len(value))
    else:
        return _other_form(value)
    return _as_floats(form) if type(value) is Float32List else form


def _as_floats(form: Form) -> Form:
    if isinstance(form, _Lists):
        item = _as_floats(form.item)
        return JSON if item is JSON else _Lists(item, form.size)
    return _common(form, _Numbers(np.dtype(np.float64)))


def _other_form(value: Any) -> Form:
    try:
        kind = pa.array([_python(value)]).type
    except (pa.ArrowException, OverflowError, TypeError):
        return JSON
    # pandas' times have nanoseconds, which Arrow doesn't look for.
    if hasattr(value, "nanosecond") and pa.types.is_timestamp(kind):
        return pa.timestamp("ns", kind.tz)
    if hasattr(value, "nanoseconds") and pa.types.is_duration(kind):
        return pa.duration("ns")
    uuid = getattr(kind, "extension_name", None) == "arrow.uuid"
    return kind if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) or uuid else JSON


def _python(value: Any) -> Any:
    """Arrow can't take numpy's dates one by one."""
    is_date = isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] in "YMWD"
    return value.item() if is_date else value


def _known_form(kind: Kind) -> Form:
    """For a dataset with no rows."""
    if not isinstance(kind, Field):
        return kind and {name: _known_form(each) for name, each in kind.items()}
    sizes = (None,) if kind.shape is None else kind.shape[::-1]
    return reduce(_Lists, sizes, _Numbers(kind.dtype))  # type: ignore[arg-type]


def _common(a: Form, b: Form) -> Form:
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, _Numbers) and isinstance(b, _Numbers):
        least, most = min(a.least, b.least), max(a.most, b.most)
        dtype = a.dtype if a.dtype == b.dtype else common_dtype([a.dtype, b.dtype])
        if dtype == np.int64 and most >= 2**63:
            return _Numbers(np.dtype(np.uint64), least, most) if least >= 0 else JSON
        rounds = dtype.kind not in "iu" and max(most, -least) > 2**53
        mixed = (a.dtype.kind == "b") != (b.dtype.kind == "b")
        return JSON if rounds or mixed else _Numbers(dtype, least, most)
    if isinstance(a, _Lists) and isinstance(b, _Lists):
        item = _common(a.item, b.item)
        return JSON if item is JSON else _Lists(item, a.size if a.size == b.size else None)
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        forms = {name: _common(a[name], b[name]) for name in a}
        return JSON if any(form is JSON for form in forms.values()) else forms
    if isinstance(a, pa.Decimal128Type) and isinstance(b, pa.Decimal128Type):
        return pa.decimal128(38, max(a.scale, b.scale))
    return a if isinstance(a, pa.DataType) and isinstance(b, pa.DataType) and a == b else JSON


def _field(name: str, form: Form) -> pa.Field:
    if form is JSON:
        return pa.field(name, pa.large_string(), metadata={ENCODING: JSON})
    if isinstance(form, _Numbers):
        bits = _stored_as(form.dtype)
        marks = None if bits == form.dtype else {ENCODING: form.dtype.name}
        return pa.field(name, pa.from_numpy_dtype(bits), metadata=marks)
    if isinstance(form, _Lists):
        item = _field("item", form.item)
        return pa.field(name, pa.list_(item, form.size) if form.size else pa.large_list(item))
    if isinstance(form, dict):
        return pa.field(name, pa.struct([_field(*each) for each in form.items()]))
    return pa.field(name, pa.null() if form is None else form)


def _stored_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}") if dtype.type.__module__ == "ml_dtypes" else dtype


def _column(rows: list[Row], name: str, form: Form, first: int) -> pa.Array:
    try:
        if form is JSON:
            texts = [json.dumps(_plain(row[name])) if name in row else None for row in rows]
            return pa.array(texts, pa.large_string())
        return _array([row[name] for row in rows], form)
    except (pa.ArrowException, TypeError, ValueError) as error:
        if len(rows) > 1:
            for number, row in enumerate(rows, first):
                _column([row], name, form, number)
        raise _unsaveable(f"The field {name!r} of row {first:,}", error) from None


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        if not all(isinstance(name, str) for name in value):
            raise TypeError("it has a key that isn't a string")
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [_plain(each) for each in value]
    return value if (array := numbers(value)) is None else array.tolist()


def _array(values: list[Any] | Array, form: Form) -> pa.Array:
    kind = _field("", form).type
    if not isinstance(form, _Numbers | _Lists | dict):
        return pa.array([_python(value) for value in values], kind)
    nulls = None
    if isinstance(values, list) and any(value is None for value in values):
        nulls = pa.array([value is None for value in values])
    if isinstance(form, dict):
        children = [
            _array([value and value[name] for value in values], each) for name, each in form.items()
        ]
        if not children:
            return pa.array(values, kind)
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=nulls)
    if isinstance(form, _Numbers):
        filled = values if nulls is None else [0 if value is None else value for value in values]
        with np.errstate(over="ignore"):
            array = np.asarray(filled, form.dtype)
        if np.isinf(array).any() and first_misfit(np.asarray(filled), form.dtype) is not None:
            raise ValueError(f"it doesn't fit {form.dtype}")
        mask = None if nulls is None else nulls.to_numpy(zero_copy_only=False)
        return pa.array(array.view(_stored_as(form.dtype)), mask=mask)
    items, sizes = _items(values, form)
    if form.size:
        return pa.FixedSizeListArray.from_arrays(_array(items, form.item), type=kind, mask=nulls)
    return pa.LargeListArray.from_arrays(
        edges_of(sizes), _array(items, form.item), kind, mask=nulls
    )


def _items(values: list[Any] | Array, form: _Lists) -> tuple[list[Any] | Array, list[int]]:
    """The items of these lists end to end, and how many each has."""
    if isinstance(values, np.ndarray):
        flat = values.reshape(math.prod(values.shape[:2]), *values.shape[2:])
        return flat, [values.shape[1]] * len(values)
    lists = [
        [None] * (form.size or 0)
        if v is None
        else v
        if isinstance(v, list | tuple)
        else np.asarray(v)
        for v in values
    ]
    sizes = [len(each) for each in lists]
    kinds = {(each.dtype, each.shape[1:]) if isinstance(each, np.ndarray) else 0 for each in lists}
    if len(kinds) == 1 and 0 not in kinds:
        return np.concatenate(lists), sizes  # type: ignore[arg-type]
    return [item for each in lists for item in each], sizes
