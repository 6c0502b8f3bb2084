"""Digests of a dataset: what a saved state, and the other processes, are compared with."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from jaxdata._datasets.recipe import Recipe
from jaxdata._loading.strategies import BatchStrategy
from jaxdata._order.mixture import Mixture

_PARTS = {
    "steps": "the chain of steps that built the dataset",
    "files": "the data files (their number, order, or counts of rows, tokens or bytes)",
    "sample": "the rows or tokens sampled from the data",
    "select": "the fields kept by select or drop",
    "tokenize": "the tokenizer, or the field or eos given with it",
    "drop": "the fields left out by drop",
    "indices": "the rows picked by ds[indices] or by filter",
    "buffer": "the seed or the buffer of the stream's shuffle",
    "strategy": "whether batch_size is a batch strategy, or that strategy's batch_size",
    "chat": "the tokenizer or the chat template",
    "mix": "the seed or the shuffle of the mixture",
    "stages": "the names, weights, stages or length of a mixture that later steps rearrange",
    "shuffle": "the seed of the dataset's shuffle",
}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:16]


def describe_part(name: str) -> str:
    return _PARTS.get(name, f"the arguments of {name}")


class Fingerprint:
    """A mixture whose rows the loader serves in turn is kept apart, since its future may change."""

    def __init__(self, recipe: Recipe, strategy: BatchStrategy | None) -> None:
        mix = None if strategy else recipe.open_mixture()
        self.data, self.mixture = _digests(recipe, mix), mix.mixture if mix else None
        if strategy is not None:
            self.data["strategy"] = digest([strategy.batch_size])
        self._sources = [digest(_digests(each, None)) for each in mix.inputs] if mix else []
        self._stages = _stages(self.mixture) if self.mixture else []

    def mixed(self, row: int) -> dict[str, Any] | None:
        """The mixture's sources, and as much of the rest as has decided the rows before `row`."""
        if (mixture := self.mixture) is None:
            return None
        length = mixture.length if mixture.length is not None and row > mixture.length else None
        return {
            "sources": list(map(list, zip(mixture.names, self._sources, strict=True))),
            "stages": [[first, each] for first, each in self._stages if first < (length or row)],
            "length": length,
        }

    def differences(self, data: Mapping[str, str], mixed: Any, row: int) -> list[str]:
        """From what a state at this row has."""
        parts = [name for name in {**self.data, **data} if data.get(name) != self.data.get(name)]
        if "files" in parts and "sample" in parts:
            parts.remove("sample")
        found = list(map(describe_part, parts))
        if (now := self.mixed(row)) is None or mixed is None:
            return found or ["whether its rows are a mixture's"] * (now != mixed)
        was, names = ([name for name, _ in each["sources"]] for each in (mixed, now))
        if was != names[: len(was)]:
            return [
                *found,
                f"the mixture's sources (they were {was!s:.300}; keep them in that order, with any"
                " new ones after them)",
            ]
        pairs = zip(mixed["sources"], now["sources"], strict=False)
        found += [f"the files or the steps of the source {a[0]!r}" for a, b in pairs if a != b]
        if mixed["length"] != now["length"]:
            found.append("the mixture's length, which the rows so far have reached")
        elif mixed["stages"] != now["stages"]:
            found.append(
                f"the mixture's weights before row {row:,} (keep those, and give new ones as"
                f" after_rows={{{row}: weights}})"
            )
        return found


def _digests(recipe: Recipe, mix: Recipe | None) -> dict[str, str]:
    """One for each kind of part, so that their number doesn't grow with the dataset."""
    parts: defaultdict[str, list[Any]] = defaultdict(list)
    for step in recipe.steps(above=mix):
        parts["steps"].append([step.name, 0 if step is mix else len(step.inputs)])
        if step.files:
            parts["files"].append(step.files.counts())
            parts["sample"].append(step.files.sample())
        if step.arguments:
            parts[step.name].append(step.arguments)
        if step.mixture and step is not mix:
            parts["stages"].append([step.mixture.names, _stages(step.mixture), step.mixture.length])
    return {name: digest(values) for name, values in parts.items()}


def _stages(mixture: Mixture) -> list[tuple[int, str]]:
    return [
        (first, digest([[k, share.numerator, share.denominator] for k, share in shares.items()]))
        for first, shares in mixture.stages.items()
    ]
