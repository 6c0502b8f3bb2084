"""A row as a document, checked: its tokens, its mask, and the fields carried beside them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdata._base.arguments import nearest
from jaxdata._base.arrays import Array, keeps_integers
from jaxdata._base.errors import DataError
from jaxdata._base.tokens import check_fit
from jaxdata._base.values import Float32List, Row, dtype_for, numbers
from jaxdata._datasets.functions import Where

TOKENS, MASK = "tokens", "loss_mask"

Document = dict[str, Array]
"""Arrays that have a value for each token."""


def document_of(row: Row, carry: Sequence[str], where: Where) -> Document:
    if TOKENS not in row:
        raise DataError(
            f"A document has `tokens`, but {where()} has {list(row)}.{nearest(TOKENS, row)} Make"
            " that field with tokenize, chat, rename or map."
        )
    tokens = numbers(row[TOKENS])
    if tokens is None or tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise DataError(
            f"The tokens of {where()} are {row[TOKENS]!r:.60}. Make them a flat list of integers."
        )
    check_fit(tokens, np.int32, lambda _: where())
    mask = numbers(row[MASK]) if MASK in row else np.ones(len(tokens), bool)
    if mask is None or mask.shape != tokens.shape or (mask != mask.astype(bool)).any():
        raise DataError(
            f"The loss_mask of {where()} is {row[MASK]!r:.60}. Make it true or false for each of"
            f" its {len(tokens):,} tokens."
        )
    more = {name: carried(row, name, len(tokens), where) for name in carry}
    return {TOKENS: tokens.astype(np.int32), MASK: mask.astype(bool), **more}


def carried(row: Row, name: str, length: int, where: Where) -> Array:
    if name not in row:
        raise DataError(
            f"There is no field {name!r} to carry in {where()}, which has {list(row)}."
            f"{nearest(name, row)} Fill it in with map."
        )
    values = numbers(row[name])
    if values is None or values.shape not in ((), (length,)):
        found = f"is {row[name]!r:.60}" if values is None else f"has shape {values.shape}"
        raise DataError(
            f"The field {name!r} of {where()} {found}, so it can't be carried. Make it one number,"
            f" or one for each of its {length:,} tokens."
        )
    if type(row[name]) is Float32List:
        values = values.astype(np.float32)
    return np.broadcast_to(values, length)


def first_target(mask: Array) -> int:
    """Where the first target to learn is: at the end if none is, and at 0 if nothing is masked."""
    if mask.all():
        return 0
    return 1 + int(mask[1:].argmax()) if mask[1:].any() else len(mask)


def joined_values(
    parts: Sequence[Array], name: str, dtype: np.dtype[Any] | None, wheres: Sequence[Where]
) -> Array:
    """Without a `dtype`, one that holds them all."""
    if dtype is None:
        dtype = dtype_for(parts) if parts else np.dtype(bool)
    for part, where in zip(parts, wheres, strict=True):
        if part.dtype != dtype and not keeps_integers(part, dtype):
            raise DataError(
                f"The field {name!r} of {where()} has an integer that {dtype}, the type of its"
                " other rows, can't hold. Convert it to one type with map."
            )
    return np.concatenate([np.empty(0, dtype), *parts], dtype=dtype, casting="unsafe")
