"""JSON files: an object with `examples`, an array of objects, or objects one after another."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from jaxdata._base.errors import DataError
from jaxdata._base.values import Float32List, Row, holds_numbers
from jaxdata._formats.text.jsonl import TOO_DEEP, not_an_object, not_json, parse_object
from jaxdata._formats.text.lines import SPACE, filled_lines
from jaxdata._formats.text.records import LARGEST_RECORD, TOO_LARGE, BadRecord, Block, Parse
from jaxdata._storage.text import Text

EXPECTED = (
    ' A JSON training file holds {"examples": [{"input": [...], "target": [...]}, ...]}, or a bare'
    ' array of objects such as [{"input": [...], "target": [...]}, ...], or one object a line.'
)

_FILLED = re.compile(r"[^ \t\r\n]")
_OPENS_ALONE = re.compile(rb"[\r\n]\{[\r\n]")
_WRAPPERS = {"data", "dataset", "example", "examples", "instances", "records", "rows", "samples"}
_raw_decode = json.JSONDecoder().raw_decode
# A token that the end of the window cuts fails within this many characters of that end.
_LONGEST_TOKEN = 16
_BLOCK = 2**20


def json_file(text: Text) -> tuple[Iterator[Block], Parse]:
    if _is_lines(text):
        return filled_lines(text), _example
    return _Document(text).blocks(), _element


def _example(record: bytes) -> Row:
    row = parse_object(record)
    if "input" in row and "target" in row:
        for name in "input", "target":
            if isinstance(row[name], list) and holds_numbers(row[name]):
                row[name] = Float32List(row[name])
    return row


def _element(record: bytes) -> Row:
    return _example(record.rstrip(SPACE + b","))


def _is_lines(text: Text) -> bool:
    """Whether the first line is a whole object, and more follow that are not indented ones."""
    first = next(text.chunks(), b"")[text.start :].lstrip(SPACE)
    line, _, rest = first.partition(text.newline)
    with suppress(BadRecord):
        wraps_rows = list(parse_object(line)) == ["examples"]
        return bool(rest.strip(SPACE)) and not wraps_rows and not _OPENS_ALONE.search(first)
    return False


def _holds_rows(lone: Row) -> str | None:
    """Why a file's one object looks like a dataset in another shape, and not like a row."""
    for name, value in lone.items():
        listed = isinstance(value, list) and value and isinstance(value[0], dict | list)
        if listed and name.lower() in _WRAPPERS:
            return f'this object seems to keep its rows under "{name}". Rename that to "examples".'
    if lone and all(isinstance(each, dict) and "0" in each for each in lone.values()):
        return "this object seems to hold pandas' columns. Save them with orient='records'."
    return None


class _Document:
    """Walks a file through a window, which holds it as Latin-1 so that a character is a byte."""

    def __init__(self, text: Text) -> None:
        self._text, self._chunks = text, text.chunks()
        self._window, self._offset, self._at = "", 0, text.start
        self._starts: list[int] = []
        self._end = 0

    def blocks(self) -> Iterator[Block]:
        if not self._peek():
            raise self._error("the file is empty.")
        if self._peek() == "[":
            yield from self._array()
        elif self._peek() == "{" and self._seek_examples():
            yield from self._array()
            while self._take(",}") == ",":
                if self._key() == "examples":
                    raise self._error('"examples" comes twice. Join the two arrays.')
                self._value()
        else:
            start, first = self._at, self._value()
            if isinstance(first, dict) and not self._peek() and (problem := _holds_rows(first)):
                raise self._error(f"{problem} If it is one row, put it in [ ].", start)
            self._at = start
            while self._peek():
                yield from self._row()
            yield self._block()
        if self._peek():
            raise self._error(not_json("Extra data"))

    def _seek_examples(self) -> bool:
        """Moves to the array of examples, or stays if this object has none and so is a row."""
        start = self._at
        self._take("{")
        more = self._peek() != "}"
        while more:
            if self._key() == "examples":
                if self._peek() != "[":
                    raise self._error('"examples" must be an array of objects.')
                return True
            self._value()
            more = self._take(",}") == ","
            if self._at - start > LARGEST_RECORD:
                raise self._error(TOO_LARGE, start)
        self._at = start
        return False

    def _array(self) -> Iterator[Block]:
        self._take("[")
        if self._peek() == "]":
            self._take("]")
            return
        while True:
            yield from self._row()
            if self._take(",]") == "]":
                yield self._block()
                return

    def _row(self) -> Iterator[Block]:
        if self._at > _BLOCK and self._starts:
            yield self._block()
        self._peek()
        start = self._at
        if not isinstance(value := self._value(), dict):
            raise self._error(not_an_object(value), start)
        self._starts.append(start)
        self._end = self._at

    def _block(self) -> Block:
        """The rows since the last block. The window lets go of them."""
        data = self._window[: self._end].encode("latin-1")
        block = Block(self._offset, data, np.array(self._starts, np.int64))
        self._window, self._offset = self._window[self._end :], self._offset + self._end
        self._at, self._starts, self._end = self._at - self._end, [], 0
        return block

    def _key(self) -> str:
        if self._peek() != '"':
            raise self._error(not_json("Expecting property name enclosed in double quotes"))
        key = self._value()
        self._take(":")
        return key

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _raw_decode(self._window, self._at)
                if end - self._at > LARGEST_RECORD:
                    raise self._error(TOO_LARGE)
                if end < len(self._window) - _LONGEST_TOKEN or not self._widen():
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._window) - _LONGEST_TOKEN or "Unterminated" in error.msg
                if cut and len(self._window) - self._at > LARGEST_RECORD:
                    raise self._error(TOO_LARGE) from None
                if not (cut and self._widen()):
                    raise self._error(not_json(error.msg), error.pos) from None
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except DataError:
                raise
            except ValueError as error:
                raise self._error(not_json(str(error).partition(":")[0])) from None

    def _take(self, allowed: str) -> str:
        found = self._peek()
        if not found or found not in allowed:
            expecting = f"Expecting {' or '.join(map(repr, allowed))}"
            raise self._error(not_json(expecting + ", but the file ends" * (not found)))
        self._at += 1
        return found

    def _peek(self) -> str:
        """Moves to the next character that isn't white space. Gives "" at the end."""
        while not (found := _FILLED.search(self._window, self._at)):
            self._at = max(self._at, len(self._window))
            if not self._widen():
                return ""
        self._at = found.start()
        return found.group()

    def _widen(self) -> bool:
        """Doubles the window, so that a long value is tried only a few times."""
        pieces, size = [self._window], 0
        for chunk in self._chunks:
            pieces.append(chunk.decode("latin-1"))
            if (size := size + len(chunk)) >= min(len(self._window) - _BLOCK, LARGEST_RECORD // 2):
                break
        self._window = "".join(pieces)
        return size > 0

    def _error(self, problem: str, at: int | None = None) -> DataError:
        return self._text.error(self._offset + (self._at if at is None else at), problem)
