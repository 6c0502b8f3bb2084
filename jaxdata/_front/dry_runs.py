"""`plan`, `show`, `find` and `bench`: what a config file's loader would do."""

import os
import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from jaxdata._front.config import from_config
from jaxdata._front.display.batch import BatchText
from jaxdata._front.terminal import table_of
from jaxdata._loading.placement import Host
from jaxdata._loading.timing import timed

Result = tuple[Any, str]
"""What `--json` prints, and what is printed without it."""


def plan(config: str, steps: int | None, hosts: int) -> Result:
    loader = from_config(config, sharding=Host(0, hosts))
    with warnings.catch_warnings(action="ignore"):  # The plan has them too.
        found = loader.plan(steps)
    return {k: v for k, v in asdict(found).items() if not k.startswith("_")}, repr(found)


def show(config: str, step: int, rows: Sequence[int] | None, tokenizer: str | None) -> Result:
    text = BatchText(from_config(config, sharding=Host()).trace(step), tokenizer, rows)
    found = list(text._passages())
    listed = [
        {
            "row": row,
            "passages": [
                {
                    "field": each.field or None,
                    "spans": [span._asdict() for span in each.spans],
                    "runs": [{"text": run, "masked": masked} for run, masked in each.runs],
                }
                for each in some
            ],
        }
        for row, some in found
    ]
    return listed, text._lines(found)


def find(config: str, path: str, document: int, stop: int | None) -> Result:
    beside = os.path.join(os.path.dirname(os.path.expanduser(config)), path)
    path = beside if os.path.isfile(beside) else path
    places = from_config(config, sharding=Host()).find(path, document, stop=stop)
    text = "\n".join(f"step {step}, row {row}" for step, row in places)
    return [{"step": step, "row": row} for step, row in places], text or "No step holds it."


def bench(config: str, seconds: float, step: int | None) -> Result:
    began = time.perf_counter()
    loader = from_config(config, sharding=Host())
    opening = time.perf_counter() - began
    found = {"seconds_to_open": round(opening, 3), **timed(loader, seconds, step)}
    return found, table_of(found)
