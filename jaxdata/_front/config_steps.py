"""One source of a config file, through its steps."""

import glob
import inspect
import os
from collections.abc import Collection, Mapping
from typing import Any

from jaxdata._base.arguments import integer, nearest
from jaxdata._datasets.chat import is_template_text
from jaxdata._datasets.combine import zip
from jaxdata._datasets.dataset import Dataset
from jaxdata._datasets.load import load
from jaxdata._formats.tokenizers.choosing import is_file_name
from jaxdata._storage.cache import Cache


def parameters(function: Any, *but: str) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in but]


_LOAD = parameters(load, "source")
# A source goes through these in turn, and through at most one step of each group.
_GROUPS = [["split"], ["rename"], ["tokenize", "chat"], ["windows", "pack", "pad"]]
SHARED = [*_LOAD, *(step for group in _GROUPS for step in group), "zip"]
FIELD_STEPS = ["select", "drop"]


def check_keys(section: str, given: Mapping[Any, Any], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            raise ValueError(
                f"{section} has the unknown key {key!r}.{nearest(key, known)} Its keys can be"
                f" {', '.join(known)}."
            )


def arguments_in(key: str, value: Any, names: list[str], needed: int = 1) -> dict[str, Any]:
    """A key holds its arguments by name, or just the first. The first `needed` must be there."""
    value = value if isinstance(value, Mapping) else {names[0]: value}
    check_keys(f"data.{key}", value, names)
    for name in names[:needed]:
        if name not in value:
            raise ValueError(f"data.{key}.{name} is missing. Add it.")
    return dict(value)


def is_given(value: Any) -> bool:
    """TOML has no null."""
    return value is not None and value is not False


def dataset_of(own: Any, shared: Mapping[str, Any], folder: str, section: str) -> Dataset:
    """`own` is a source, or a table of `source` and of keys that override the `shared` ones."""
    own = own if isinstance(own, Mapping) else {"source": own}
    check_keys(section, own, ["source", *SHARED, *FIELD_STEPS])
    replaced = [step for group in _GROUPS if own.keys() & set(group) for step in group]
    settings = {key: shared[key] for key in shared if key not in replaced} | dict(own)
    if all(isinstance(each.get("rename"), Mapping) for each in (shared, own)):
        settings["rename"] = {**shared["rename"], **own["rename"]}
    if is_given(sides := settings.pop("zip", None)):
        if not isinstance(sides, Mapping) or not all(
            isinstance(s, Mapping) for s in sides.values()
        ):
            raise TypeError(f"zip has a table of steps for each name, not {sides!r:.60}.")
        parts = {n: dataset_of(s, settings, folder, f"{section}.zip.{n}") for n, s in sides.items()}
        return with_fields(zip(parts), own)
    dataset = load(
        paths_in(settings.get("source"), folder, section), **load_options(settings, folder)
    )
    for group in _GROUPS:
        if len(steps := [step for step in group if is_given(settings.get(step))]) > 1:
            raise ValueError(f"{section} has both {steps[0]} and {steps[1]}. Keep one.")
        for step in steps:
            dataset = _apply(dataset, step, settings[step], folder)
    return with_fields(dataset, own)


def load_options(settings: Mapping[str, Any], folder: str) -> dict[str, Any]:
    options = {name: settings[name] for name in _LOAD if is_given(settings.get(name))}
    if "cache" in options and not isinstance(options["cache"], Cache):
        given = arguments_in("cache", options["cache"], parameters(Cache), needed=0)
        if isinstance(given.get("dir"), str | os.PathLike):
            given["dir"] = os.path.join(folder, os.path.expanduser(given["dir"]))
        options["cache"] = Cache(**given)
    return options


def with_fields(dataset: Dataset, settings: Mapping[str, Any]) -> Dataset:
    for step in FIELD_STEPS:
        if is_given(value := settings.get(step)):
            dataset = getattr(dataset, step)(
                *(value if isinstance(value, list | tuple) else [value])
            )
    return dataset


def paths_in(train: Any, folder: str, section: str) -> list[str]:
    entries = [train] if isinstance(train, str | os.PathLike) else train
    if not isinstance(entries, list | tuple) or not all(
        isinstance(entry, str | os.PathLike) and entry for entry in entries
    ):
        raise TypeError(f"{section} must be a path or a list of paths, and no path may be empty.")
    paths = []
    for entry in map(os.path.expanduser, entries):
        path = entry if "://" in entry else os.path.join(folder, entry)
        # Only the entry can be a pattern: brackets in the name of the config's folder are letters.
        if (
            glob.escape(entry) != entry
            and "://" not in entry
            and not glob.glob(glob.escape(path) + "*")
        ):
            path = os.path.join(glob.escape(folder), entry)
        paths.append(path)
    return paths


def _apply(dataset: Dataset, step: str, value: Any, folder: str) -> Dataset:
    if step == "rename":
        return dataset.rename(value)
    method = getattr(dataset, step)
    arguments = arguments_in(step, value, parameters(method) + ["part"] * (step == "split"))
    for key in "tokenizer", "template":
        name = arguments.get(key)
        if isinstance(name, str) and name != "bytes" and not is_template_text(name):
            path = os.path.join(folder, os.path.expanduser(name))
            arguments[key] = path if os.path.exists(path) or is_file_name(name) else name
    if arguments.get("eos") is False:
        arguments["eos"] = None
    part = arguments.pop("part", 0)
    result = method(**arguments)
    return (
        result[integer("split's part", part, most=len(result) - 1)] if step == "split" else result
    )
