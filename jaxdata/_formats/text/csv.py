"""CSV and TSV files with a header. A column is numbers only if every cell of it is one."""

import csv
import re
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from jaxdata._base.errors import DataError
from jaxdata._base.progress import Bar
from jaxdata._base.reader import Item, Names, only
from jaxdata._base.tracing import Origin
from jaxdata._base.values import Row
from jaxdata._formats.records import check_columns, check_selected
from jaxdata._formats.text.lines import lines
from jaxdata._formats.text.records import (
    LARGEST_RECORD,
    BadRecord,
    Part,
    TextRecords,
    decoded,
)
from jaxdata._storage.cache import Cache
from jaxdata._storage.text import Text

Convert = Callable[[str], Any]


def _truth(cell: str) -> bool:
    return cell.strip().lower() == "true"


# Leading zeros and plus signs mark codes and telephone numbers, and a float would round a long id.
_WHOLE = "(?:0|[1-9][0-9]*)"
_FRACTION = rf"(?:{_WHOLE}\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:{_FRACTION}|{_WHOLE})[eE][-+]?[0-9]{{1,3}}|{_FRACTION}|0|[1-9][0-9]{{0,14}}"
_CELLS: dict[Convert, str] = {
    int: "0|-?[1-9][0-9]{0,38}",
    float: f"-?(?:{_FLOAT}|inf|Inf|Infinity)|nan|NaN",
    _truth: "true|True|TRUE|false|False|FALSE",
}
# Each matches a whole column at once, its cells joined by NULs, which `_Sheet` refuses.
_COLUMNS = {kind: re.compile(f"(?: *+(?:{cell})? *+\0)*+") for kind, cell in _CELLS.items()}


@dataclass(frozen=True)
class _Sheet:
    """One file, and how its cells are parted."""

    text: Text
    delimiter: str
    quoted: bool = True
    padded: bool = False
    # Excel's way to name the delimiter is a first line such as `sep=;`.
    hinted: bool = False

    def reader(self, source: Any) -> Any:
        if csv.field_size_limit() < LARGEST_RECORD:
            csv.field_size_limit(LARGEST_RECORD)
        return csv.reader(
            source,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=True,
        )

    def records(self) -> Iterator[tuple[int, int, list[str]]]:
        """Where each record begins and ends, and its cells. The first is the header."""
        start = end = self.text.start

        def each_line() -> Iterator[str]:
            nonlocal end
            for block in lines(self.text):
                if (nul := block.data.find(0)) >= 0:
                    raise self.text.error(block.offset + nul, "a NUL byte, so this isn't text.")
                for a, b in pairwise([*block.starts.tolist(), len(block.data)]):
                    try:
                        line = decoded(block.data[a:b])
                    except BadRecord as bad:
                        raise self.text.error(end + bad.args[0], bad.args[1]) from None
                    end = block.offset + b
                    yield line

        source, width, waiting = each_line(), None, []
        try:
            if self.hinted:
                next(source)
                start = end
            for cells in self.reader(source):
                if len(cells) > 1 or (cells and (width == 1 or cells[0].strip())):
                    if len(cells) != (width := width or len(cells)):
                        raise self.text.error(
                            start,
                            f"this row has {len(cells)} cells, but the header has {width}. Put"
                            f" quotes around a cell that holds {self.delimiter!r}, and remove any"
                            " lines above the header or below the rows.",
                        )
                    # Spreadsheets end a file with the rows that were once used, as bare delimiters.
                    waiting.append((start, end, cells))
                    if any(cells) or end - start > width + 1 or width == 1:
                        yield from waiting
                        waiting = []
                start = end
        except csv.Error as error:
            raise self.text.error(
                start,
                f"this row can't be cut into cells ({str(error).partition(' - ')[0]}). Put quotes"
                " around a cell that holds a quote or a line break, and double each quote inside.",
            ) from None

    @cached_property
    def header(self) -> list[str]:
        for _, _, cells in self.records():
            return [cell.strip() for cell in cells]
        raise DataError(f"{self.text.path} is empty. Its first line must name the columns.")


def _sheet(text: Text, delimiter: str) -> _Sheet:
    """Goes by the header: spreadsheets in many countries save a .csv with semicolons."""
    first = next(text.chunks(), b"")[text.start :].lstrip(b" \r\n").partition(text.newline)[0]
    if hint := re.fullmatch(rb"sep=([\t;,|])\r?", first):
        return _Sheet(text, hint[1].decode(), hinted=True)
    bare = re.sub('"[^"]*"', "", first.decode(errors="replace"))
    found = next((each for each in delimiter + "\t;,|" if each in bare), delimiter)
    sheet = _Sheet(text, found, padded=bare.count(found + " ") == bare.count(found) > 0)
    if delimiter == found == "\t" and any(b'"' in chunk for chunk in text.chunks()):
        return _quoted_or_not(sheet)
    return sheet


def _quoted_or_not(quoted: _Sheet) -> _Sheet:
    """Some programs quote the cells of a TSV file, and to others a quote is just text."""
    literal, text = replace(quoted, quoted=False), quoted.text
    try:
        sum(1 for _ in literal.records())
    except DataError:
        return quoted
    try:
        joined = [
            at for at, _, cells in quoted.records() if text.newline.decode() in "".join(cells)
        ]
    except DataError as error:
        cut = "end of data" in str(error) and not deque(text.chunks(), 1)[0].endswith(text.newline)
        return quoted if cut else literal
    if joined:
        raise text.error(
            joined[0],
            "a quote here may join several lines into one row, or may be plain text. If the file's"
            " cells are quoted, pass format='csv'. If not, pass format='text' and split each line"
            " with map.",
        )
    return quoted


class Sheets:
    """Some files, and the type of each column, from one pass over them all."""

    def __init__(self, delimiter: str, texts: Sequence[Text]) -> None:
        self._delimiter, self._texts = delimiter, texts
        self._found: list[tuple[_Sheet, dict[str, tuple[int, Convert]]]] | None = None

    def __call__(self, epoch: int, fields: Names) -> Iterator[Item]:
        for sheet, columns in self._found or self.survey():
            check_selected(sheet.text.path, fields, list(columns))
            for number, (start, _, cells) in enumerate(islice(sheet.records(), 1, None)):
                origin = Origin.in_file(sheet.text.path, number, partial(sheet.text.where, start))
                yield only(fields, _row(columns, cells)), origin

    def survey(
        self, offsets: "list[array[int]] | None" = None
    ) -> list[tuple[_Sheet, dict[str, tuple[int, Convert]]]]:
        """Each file, with the place and type of its columns. Notes where rows lie, if asked."""
        sheets = [_sheet(text, self._delimiter) for text in self._texts]
        # The first column may go without a name: it is how pandas saves an index.
        named = [[(k, n) for k, n in enumerate(sheet.header) if n or not k] for sheet in sheets]
        check_columns([text.path for text in self._texts], [[n for _, n in each] for each in named])
        kinds = {name: list(_COLUMNS) for _, name in named[0]}
        filled = set()
        with Bar("Indexing", None, "bytes") as bar:
            for sheet in sheets:
                starts, end = array("q"), 0
                for records in _groups(islice(sheet.records(), 1, None)):
                    if offsets is not None:
                        starts.extend(start for start, _, _ in records)
                        end = records[-1][1]
                    bar.add(records[-1][1] - records[0][0])
                    columns = zip(*(cells for _, _, cells in records), strict=True)
                    for k, (name, cells) in enumerate(zip(sheet.header, columns, strict=True)):
                        if k and not name and any(cells):
                            raise sheet.text.error(
                                sheet.text.start,
                                f"the header has no name for column {k + 1}. Name it, and remove"
                                " any lines above the header.",
                            )
                        if (name or not k) and kinds[name] and any(cells):
                            filled.add(name)
                            joined = "\0".join(cells) + "\0"
                            kinds[name] = [t for t in kinds[name] if _COLUMNS[t].fullmatch(joined)]
                if offsets is not None:
                    starts.append(end)
                    offsets.append(starts)
        types = {name: each[0] if each and name in filled else str for name, each in kinds.items()}
        self._found = [
            (sheet, {name: (k, types[name]) for k, name in each})
            for sheet, each in zip(sheets, named, strict=True)
        ]
        return self._found


def _groups(records: Iterator[tuple[int, int, list[str]]]) -> Iterator[list[Any]]:
    group = []
    for record in records:
        group.append(record)
        if record[1] - group[0][0] > 2**16:
            yield group
            group = []
    if group:
        yield group


def _row(columns: dict[str, tuple[int, Convert]], cells: list[str]) -> Row:
    return {
        name: convert(cells[k]) if convert is str or cells[k].strip() else None
        for name, (k, convert) in columns.items()
    }


def _parse(sheet: _Sheet, columns: dict[str, tuple[int, Convert]], record: bytes) -> Row:
    newline = sheet.text.newline.decode()
    source = (line + newline for line in decoded(record).split(newline))
    return _row(columns, next(sheet.reader(source)))


def open_sheets(delimiter: str, texts: Sequence[Text], cache: Cache) -> TextRecords:
    offsets: list[array[int]] = []
    with Bar("Unpacking", sum(text.file.size for text in texts), "B") as bar:
        mappable = []
        for text in texts:
            mappable.append(text.mappable(cache))
            bar.add(text.file.size)
    found = Sheets(delimiter, mappable).survey(offsets)
    parts = (
        Part(sheet.text, [np.frombuffer(offsets.pop(0), np.int64)], partial(_parse, sheet, columns))
        for sheet, columns in found
    )
    return TextRecords(parts, dict.fromkeys(found[0][1]))
