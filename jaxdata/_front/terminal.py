"""What the command line prints. Nothing from the data reaches the terminal as a control."""

import json
import math
import sys
import time
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jaxdata._front.job import Tally

_MOST_ITEMS, _MOST_CHARACTERS = 24, 600


def visible(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str, file: Any = None) -> None:
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(visible(text).encode(encoding, "backslashreplace").decode(encoding), file=file)


def as_json(value: Any) -> str:
    return json.dumps(_plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
        return value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no such numbers.
    return value if isinstance(value, str | int | float | None) else str(value)


def table_of(found: dict[str, Any]) -> str:
    lines = []
    for name, value in found.items():
        if isinstance(value, dict):
            value = ", ".join(f"{key} {each:,}" for key, each in value.items())
        elif isinstance(value, list):
            value = ", ".join(map(str, value))
        elif isinstance(value, int) and name != "eos":
            value = f"{value:,}"
        lines.append(visible(f"{name.replace('_', ' '):17} {value}"))
    return "\n".join(lines)


def say_lines(text: str) -> None:
    for line in text.split("\n"):
        say(line)


def say_rows(rows: list[dict[str, Any]]) -> None:
    for number, row in enumerate(rows):
        say(f"row {number}")
        for name, value in row.items():
            more = ""
            if isinstance(value, np.ndarray | list) and len(value) > _MOST_ITEMS:
                value, more = value[:_MOST_ITEMS], f" ... ({len(value):,} in all)"
            text = value if isinstance(value, str) else str(_plain(value))
            if len(text) > _MOST_CHARACTERS:
                text, more = text[:_MOST_CHARACTERS], f" ... ({len(text):,} characters)"
            say(f"  {name}: {text}{more}")


class Meter:
    """One line that is rewritten on a terminal, and a new one now and then in a log."""

    def __init__(self, files: int) -> None:
        self.file, self._files, self._live = 0, files, sys.stderr.isatty()
        self._began = self._shown = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def __call__(self, tally: "Tally", last: bool = False) -> None:
        if not last and time.monotonic() - self._shown < (0.2 if self._live else 10):
            return
        self._shown, seconds = time.monotonic(), max(self.seconds, 1e-3)
        line = (
            f"file {self.file:,}/{self._files:,}, {tally.documents:,} documents, {tally.tokens:,}"
            f" tokens, {tally.tokens / seconds:,.0f} tokens/s,"
            f" {tally.text_bytes / seconds / 1e6:.1f} MB/s"
        )
        start, end = ("\r\x1b[K", "\n" * last) if self._live else ("", "\n")
        print(start + line, end=end, file=sys.stderr, flush=True)
