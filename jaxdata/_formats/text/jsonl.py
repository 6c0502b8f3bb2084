"""JSON objects, one a line."""

import codecs
import json
from collections.abc import Iterator

import msgspec
import numpy as np

from jaxdata._base.values import Row
from jaxdata._formats.text.lines import SPACE, filled_lines
from jaxdata._formats.text.records import BadRecord, Block, Parse, decoded
from jaxdata._storage.text import Text

EXPECTED = (
    ' A JSONL file has one JSON object on each line, such as {"text": "..."}. For an array of'
    " objects, or indented ones, pass format='json'."
)
DEEPEST = 256
TOO_DEEP = f"this record is nested more than {DEEPEST} levels deep, which is the limit."

_decode = msgspec.json.Decoder().decode
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHERS = bytes(set(range(256)) - set(b'[{]}"'))


def json_lines(text: Text) -> tuple[Iterator[Block], Parse]:
    return filled_lines(text), parse_object


def parse_object(record: bytes) -> Row:
    if len(record) > 2 * DEEPEST and _too_deep(record):
        raise BadRecord(0, TOO_DEEP)
    try:
        value = _decode(record)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        value = _parse_as_python_does(record)
    if not isinstance(value, dict):
        raise BadRecord(len(record) - len(record.lstrip(SPACE)), not_an_object(value))
    return value


def not_an_object(value: object) -> str:
    return f"a row must be an object in braces, but this is {json.dumps(value):.40}."


def not_json(message: str) -> str:
    return f"this isn't valid JSON ({message.removesuffix(' at')}). Mend or remove the record."


def _parse_as_python_does(record: bytes) -> object:
    """Slower, but it reads NaN and half surrogates, which Python writes, and it places a fault."""
    # Files that were joined with `cat` have a byte-order mark at each seam.
    mark = len(codecs.BOM_UTF8) * record.startswith(codecs.BOM_UTF8)
    text = decoded(b" " * mark + record[mark:].rstrip(SPACE))
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadRecord(len(text[: error.pos].encode()), not_json(error.msg)) from None
    except RecursionError:
        raise BadRecord(0, TOO_DEEP) from None
    except ValueError:
        raise BadRecord(0, "a number here has thousands of digits. Put it in quotes.") from None


def _too_deep(record: bytes) -> bool:
    if record.count(b"[") + record.count(b"{") <= DEEPEST:
        return False
    marks = record.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _OTHERS)
    steps, depth, quotes = np.frombuffer(marks, np.int8), 0, 0
    for start in range(0, len(steps), 2**20):
        some = steps[start : start + 2**20]
        quoted = some == ord('"')
        before = quotes + quoted.cumsum()
        depths = depth + np.where(quoted | (before % 2 == 1), 0, some).cumsum()
        if depths.max() > DEEPEST:
            return True
        depth, quotes = depths[-1], before[-1]
    return False
