"""`from_config`: a loader from the `data` section of a trainer's config."""

import glob
import inspect
import math
import os
from collections.abc import Collection, Mapping
from typing import Any

from jaxdata._base.arguments import integer, nearest
from jaxdata._base.errors import DataError
from jaxdata._datasets.dataset import Dataset
from jaxdata._datasets.load import load
from jaxdata._formats.tokenizers.choosing import is_file_name
from jaxdata._front.settings import read_document
from jaxdata._loading.loader import Loader
from jaxdata._storage.cache import Cache


def _parameters(function: Any, *but: str) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in but]


_LOAD = _parameters(load, "source")
_STEPS = ["split", "rename", "tokenize", "windows", "select", "drop"]
_LOADER = _parameters(Loader, "data")


def from_config(
    path_or_dict: str | os.PathLike[str] | Mapping[str, Any], **loader_args: Any
) -> Loader:
    """Builds a loader from the section `data` of a TOML, YAML or JSON file, or of a dict.

    `data.train` is the source, relative to the file. The other keys are named as the arguments of
    `load` and `Loader`, and as the methods `split`, `rename`, `tokenize`, `windows`, `select` and
    `drop`, which apply in that order. Other sections are ignored.

    Args:
        path_or_dict: The file, or what it would hold.
        **loader_args: Arguments of `Loader`, such as `sharding`. They override the file's.
    """
    if not isinstance(path_or_dict, str | os.PathLike | Mapping):
        raise TypeError(f"from_config takes a path or a dict, not {path_or_dict!r:.60}.")
    for name in loader_args.keys() - _LOADER:
        raise TypeError(f"Loader has no argument {name!r}.{nearest(name, _LOADER)}")
    config, origin, folder = path_or_dict, "The config", ""
    if not isinstance(config, Mapping):
        origin = os.path.expanduser(os.fsdecode(config))
        config, folder = read_document(origin), os.path.dirname(origin)
    try:
        return _loader(config, folder, loader_args)
    except (DataError, ValueError, TypeError) as error:
        error.args = (f"{origin}: {error}",)
        raise


def _loader(config: Any, folder: str, overrides: Mapping[str, Any]) -> Loader:
    if not isinstance(config, Mapping) or not isinstance(config.get("data"), Mapping):
        raise ValueError("there is no section `data`. Add one, with `train` and `batch_size`.")
    data = config["data"]
    if "sharding" in data:
        raise ValueError("a sharding can't be written in a file. Pass from_config(sharding=...).")
    _check_keys("data", data, ["train", *_LOAD, *_STEPS, *(n for n in _LOADER if n != "sharding")])
    for name in "train", "batch_size":
        if {**data, **overrides}.get(name) is None:
            raise ValueError(f"data.{name} is missing. Add it.")
    options = {name: data[name] for name in _LOAD if name in data}
    if "cache" in options and not isinstance(options["cache"], Cache):
        settings = _arguments("cache", options["cache"], _parameters(Cache))
        if isinstance(settings.get("dir"), str | os.PathLike):
            settings["dir"] = os.path.join(folder, os.path.expanduser(settings["dir"]))
        options["cache"] = Cache(**settings)
    dataset = load(_source(data["train"], folder), **options)
    for step in _STEPS:
        if data.get(step) is not None:
            dataset = _apply(dataset, step, data[step], folder)
    arguments = {name: data[name] for name in _LOADER if name in data}
    if isinstance(ramp := arguments.get("batch_size"), Mapping):
        # The keys of TOML and JSON are strings.
        arguments["batch_size"] = {int(k) if str(k).isdecimal() else k: n for k, n in ramp.items()}
    if arguments.get("epochs") == math.inf:  # TOML has no null.
        arguments["epochs"] = None
    return Loader(dataset, **{**arguments, **overrides})


def _check_keys(section: str, given: Mapping[Any, Any], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            raise ValueError(
                f"{section} has the unknown key {key!r}.{nearest(key, known)} Its keys can be"
                f" {', '.join(known)}."
            )


def _arguments(key: str, value: Any, names: list[str]) -> dict[str, Any]:
    """A key holds its arguments by name, or just the first."""
    if not isinstance(value, Mapping):
        return {names[0]: value}
    _check_keys(f"data.{key}", value, names)
    return dict(value)


def _source(train: Any, folder: str) -> list[str]:
    entries = [train] if isinstance(train, str | os.PathLike) else train
    if not isinstance(entries, list | tuple) or not all(
        isinstance(entry, str | os.PathLike) and entry for entry in entries
    ):
        raise TypeError(f"data.train must be a path or a list of paths, not {train!r:.60}.")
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
    if step in ("select", "drop"):
        return getattr(dataset, step)(*(value if isinstance(value, list | tuple) else [value]))
    if step == "rename":
        return dataset.rename(value)
    method = getattr(dataset, step)
    names = _parameters(method)
    arguments = _arguments(step, value, [*names, "part"] if step == "split" else names)
    if names[0] not in arguments:
        raise ValueError(f"data.{step}.{names[0]} is missing. Add it.")
    if isinstance(name := arguments.get("tokenizer"), str) and name != "bytes":
        path = os.path.join(folder, os.path.expanduser(name))
        arguments["tokenizer"] = path if os.path.exists(path) or is_file_name(name) else name
    if arguments.get("eos") is False:  # TOML has no null.
        arguments["eos"] = None
    part = arguments.pop("part", 0)
    result = method(**arguments)
    return (
        result[integer("split's part", part, most=len(result) - 1)] if step == "split" else result
    )
