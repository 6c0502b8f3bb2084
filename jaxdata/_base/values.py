"""What a row can hold: which values are numbers, and how to copy, weigh and recognise one."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxdata._base.arrays import Array

Row = dict[Any, Any]

NEVER_NUMBERS = frozenset({str, bytes, dict, type(None)})
_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
_NUMBER = int, float, complex
_QUICK = np.ndarray, np.generic, *_NUMBER
# Part of the state format.
_SKETCHED = 64


class Float32List(list[Any]):
    """Numbers as a file wrote them, which a batch holds as float32.

    The mark is on the value, so it lasts through whatever passes the value on.
    """


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    distinct = set(dtypes)
    try:
        dtype = np.result_type(*distinct)
    except TypeError:  # bfloat16 beside another type.
        return np.dtype(np.float64)
    # numpy's answer for uint64 beside a signed type is float64, which would round.
    whole = all(each.kind in "biu" for each in distinct)
    return np.dtype(np.int64) if whole and dtype.kind == "f" else dtype


def dtype_for(arrays: Iterable[Array]) -> np.dtype[Any]:
    """One dtype for all these values, which must not all be empty."""
    filled = [array for array in arrays if array.size]
    dtype = common_dtype(array.dtype for array in filled)
    unsigned = dtype == np.int64 and any(array.dtype == np.uint64 for array in filled)
    return np.dtype(np.uint64) if unsigned and all(a.min() >= 0 for a in filled) else dtype


def numbers(value: Any) -> Array | None:
    """A number, an array, a tensor or a regular nest of lists of numbers, as an array."""
    if type(value) in NEVER_NUMBERS:
        return None
    if isinstance(value, list | tuple):
        return _listed(value)
    if isinstance(value, _QUICK) or _is_array(value):
        array = np.asarray(value)
        return array if is_numeric(array.dtype) else None
    return None


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def _listed(values: list[Any] | tuple[Any, ...]) -> Array | None:
    if values and type(values[0]) in NEVER_NUMBERS:
        return None
    try:
        array = np.array(values)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype == np.float64 and array.size and array.max() >= 2**63:
        exact = np.array(values, object)
        if all(isinstance(each, int | np.integer) for each in exact.flat):
            return exact.astype(np.uint64) if array.min() >= 0 else None
    return array if is_numeric(array.dtype) else None


def holds_numbers(value: Any) -> bool:
    """Whether a value is meant as numbers, even ragged, missing or oversized ones."""
    if not isinstance(value, list | tuple):
        return isinstance(value, int) or numbers(value) is not None
    found = False
    for item in value:
        if item is not None and not (isinstance(item, list | tuple) and not item):
            if not holds_numbers(item):
                return False
            found = True
    return found


def copied(value: Any) -> Any:
    """A value that shares nothing changeable with this one."""
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, Mapping):
        return {name: copied(each) for name, each in value.items()}
    if type(value) in (list, Float32List):
        flat = _IMMUTABLE.issuperset(map(type, value))
        return type(value)(value if flat else map(copied, value))
    if isinstance(value, np.ndarray) and value.dtype != object:
        return np.array(value)
    if isinstance(value, np.generic):
        return value
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):  # A handle, or a tensor in a graph.
        return value


def size_of(value: Any) -> int:
    """Roughly the bytes in a value."""
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | tuple) and value:
        return 8 * len(value) if isinstance(value[0], _NUMBER) else sum(map(size_of, value))
    return getattr(value, "nbytes", 8)


def sketch(value: Any) -> Any:
    """A short JSON form of a value that is the same in every process. See docs/order.md."""
    if isinstance(value, dict):
        return {str(name): sketch(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [sketch(each) for each in value[:_SKETCHED]]
    if isinstance(value, str | bytes):
        return value if isinstance(value, str) else value.hex()
    if isinstance(value, int | float):
        return value
    if (array := numbers(value)) is not None and array.dtype.kind != "c":
        spread = array.flat[:: max(1, array.size // _SKETCHED)]
        return [float(each) for each in spread[:_SKETCHED]]
    return None
