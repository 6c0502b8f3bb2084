"""Text files as UTF-8 bytes, whatever their compression and encoding, and places within them."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from jaxdata._base.errors import DataError
from jaxdata._base.progress import reached
from jaxdata._storage.cache import Cache, Unpacked
from jaxdata._storage.files import File

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
# The last is the skippable frame that pzstd begins with.
_MAGICS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_CHUNK = 2**20


@dataclass(frozen=True)
class Text:
    """The text of `file`. Errors call it `path`, and end with `expected`.

    Offsets count the UTF-8 bytes, a byte-order mark included.
    """

    file: File
    path: str
    expected: str = ""

    def chunks(self) -> Iterator[bytes]:
        if self._encoding is None:
            return self._unzipped()
        return self._recoded(self._encoding)

    def mappable(self, cache: Cache) -> "Text":
        """The same text, in a file that holds just the bytes of `chunks`."""
        if self._compression is None and self._encoding is None:
            return self
        return replace(self, file=Unpacked(self.file, cache, "utf-8", self._copy))

    @cached_property
    def start(self) -> int:
        """The offset of the first character."""
        return len(codecs.BOM_UTF8) * next(self.chunks(), b"").startswith(codecs.BOM_UTF8)

    @cached_property
    def newline(self) -> bytes:
        """A carriage return ends lines only in a file that has no line feeds."""
        first = next(self.chunks(), b"")
        return b"\r" if b"\n" not in first and b"\r" in first[:-1] else b"\n"

    def where(self, offset: int) -> str:
        return f"line {self._place(offset)[0]} of {self.path}"

    def error(self, offset: int, problem: str) -> DataError:
        line, column = self._place(offset)
        return DataError(f"{self.path}, line {line}, column {column}: {problem}{self.expected}")

    def _place(self, offset: int) -> tuple[int, int]:
        line, column = 1, 1 - bool(self.start and offset >= self.start)
        for chunk in self.chunks():
            before, offset = chunk[:offset], offset - len(chunk)
            if count := before.count(self.newline):
                line, column = line + count, 1
            column += len(before.rpartition(self.newline)[2].translate(None, _CONTINUATIONS))
            if offset <= 0:
                break
        return line, column

    def _copy(self, sink: Any) -> None:
        for chunk in self.chunks():
            sink.write(chunk)

    @cached_property
    def _compression(self) -> str | None:
        if isinstance(self.file, Unpacked):
            return None
        if not self.file.size and self.path.lower().endswith(COMPRESSED):
            raise DataError(f"{self.path} is empty, which no compressed file is. Fetch it again.")
        head = self.file.read(0, 4)
        return next((name for magic, name in _MAGICS.items() if head.startswith(magic)), None)

    @cached_property
    def _encoding(self) -> str | None:
        name = json.detect_encoding(next(self._unzipped(), b"")[:4])
        return None if name.startswith("utf-8") else name

    def _unzipped(self) -> Iterator[bytes]:
        with self.file.open() as plain:
            try:
                stream = stored = plain
                if self._compression:
                    stored = self.file.native()
                    stream = pa.CompressedInputStream(stored, self._compression)
                with stream:
                    while chunk := stream.read(_CHUNK):
                        self.file.check_unchanged()
                        yield chunk
                        reached(stored.tell() * (self.file.origin is self.file), self.file.size)
            except (OSError, pa.ArrowException) as error:
                self.file.check_unchanged()
                if not self._compression or isinstance(error, DataError):
                    raise
                raise DataError(
                    f"{self.path} can't be unpacked as {self._compression}: {error}. It is damaged"
                    f" or was cut short: fetch it again.{self.expected}"
                ) from None

    def _recoded(self, encoding: str) -> Iterator[bytes]:
        try:
            for text in codecs.iterdecode(self._unzipped(), encoding):
                yield text.encode()
        except UnicodeError as error:
            raise DataError(
                f"{self.path} begins as {encoding.upper()} text, but {error}. Save it again as"
                f" UTF-8.{self.expected}"
            ) from None


_CONTINUATIONS = bytes(range(0x80, 0xC0))
