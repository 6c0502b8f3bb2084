"""`from_config`: a loader from the `data` section of a trainer's config."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from jaxdata._base.arguments import flag, integer, nearest
from jaxdata._datasets.blends import megatron
from jaxdata._datasets.dataset import Dataset
from jaxdata._datasets.mixing import mix
from jaxdata._datasets.trainers import maxtext
from jaxdata._front.config_steps import (
    FIELD_STEPS,
    SHARED,
    arguments_in,
    check_keys,
    dataset_of,
    is_given,
    load_options,
    parameters,
    paths_in,
    with_fields,
)
from jaxdata._front.settings import read_document
from jaxdata._loading.loader import Loader
from jaxdata._order.blocks import Blocks

_LOADER = parameters(Loader, "data")
_STORAGE = "storage_options", "cache"
_MIX = ["weights", "after_rows", "length"]
_KEYS = ["train", *SHARED, *_MIX, "megatron", *FIELD_STEPS, "maxtext", *_LOADER, "skip"]
_KEYS.remove("sharding")
_NUMBER = re.compile(r"[0-9]+(_[0-9]+)*")


def from_config(
    path_or_dict: str | os.PathLike[str] | Mapping[str, Any], **loader_args: Any
) -> Loader:
    """Builds a loader from the section `data` of a TOML, YAML or JSON file, or of a dict.

    `data.train` is the source, relative to the file, or a table of sources to mix. The other keys
    are named as the arguments of `load`, `mix` and `Loader`, and as the methods of a dataset.
    docs/config.md lists them. Other sections are ignored.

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
    except (ValueError, TypeError, IndexError) as error:
        error.args = (f"{origin}: {error}",)
        raise


def _loader(config: Any, folder: str, overrides: Mapping[str, Any]) -> Loader:
    if not isinstance(config, Mapping) or not isinstance(config.get("data"), Mapping):
        raise ValueError("there is no section `data`. Add one, with `train` and `batch_size`.")
    data = config["data"]
    if "sharding" in data:
        raise ValueError("a sharding can't be written in a file. Pass from_config(sharding=...).")
    check_keys("data", data, _KEYS)
    data = {**data, **overrides}
    for name in "train", "batch_size":
        if data.get(name) is None:
            raise ValueError(f"data.{name} is missing. Add it.")
    if isinstance(data.get("shuffle"), Mapping):
        data["shuffle"] = Blocks(**arguments_in("shuffle", data["shuffle"], parameters(Blocks), 2))
    dataset = with_fields(_dataset(data, folder), data)
    if flag("maxtext", data.get("maxtext", False)):
        dataset = dataset.map(maxtext, batched=True)
    arguments = {name: data[name] for name in _LOADER if name in data}
    arguments["batch_size"] = _by_number(data["batch_size"])
    if arguments.get("epochs") == math.inf:  # TOML has no null.
        arguments["epochs"] = None
    loader, skipped = Loader(dataset, **arguments), data.get("skip", [])
    for each in skipped if isinstance(skipped, list | tuple) else [skipped]:
        loader = loader.skip(_steps(each))
    return loader


def _dataset(data: dict[str, Any], folder: str) -> Dataset:
    """Takes out of `data` the loader's arguments that belong to a mixture instead."""
    train, shared = data["train"], {key: data[key] for key in SHARED if key in data}
    if isinstance(train, Mapping) != ("weights" in data):
        raise ValueError(
            "data.weights and a table of sources in data.train go together, as in train = { web ="
            " 'web/*', code = 'code/*' } and weights = { web = 7, code = 3 }."
        )
    if is_given(data.get("megatron")):
        others = [key for key in SHARED if key not in _STORAGE]
        _refuse(data, [*others, "after_rows", "length"], "doesn't apply to data.megatron")
        return _megatron(data, folder)
    if not isinstance(train, Mapping):
        _refuse(data, _MIX, "is for a mixture, but data.train is one source")
        return dataset_of(train, shared, folder, "data.train")
    return mix(
        {
            name: dataset_of(own, shared, folder, f"data.train.{name}")
            for name, own in train.items()
        },
        data["weights"],
        seed=data.pop("seed", 0),
        after_rows=_by_number(data.get("after_rows")),
        shuffle=data.pop("shuffle", True),
        length=data.get("length"),
    )


def _megatron(data: dict[str, Any], folder: str) -> Dataset:
    train, weights = data["train"], data.get("weights")
    arguments = arguments_in("megatron", data["megatron"], parameters(megatron, "blend", *_STORAGE))
    arguments |= load_options(data, folder)
    if ("seed" in arguments) == ("seed" in data):
        raise ValueError("data.megatron needs the seed of the Megatron run, in one place.")
    arguments.setdefault("seed", data.pop("seed", None))
    if not isinstance(train, Mapping):
        return megatron(paths_in(train, folder, "data.train"), **arguments)
    if not isinstance(weights, Mapping) or weights.keys() != train.keys():
        raise ValueError(f"data.weights needs a weight for each of {list(train)}, and no other.")
    prefixes = paths_in(list(train.values()), folder, "each source of data.train")
    return megatron(list(zip(prefixes, map(weights.__getitem__, train), strict=True)), **arguments)


def _refuse(data: Mapping[str, Any], keys: list[str], reason: str) -> None:
    for key in keys:
        if is_given(data.get(key)):
            raise ValueError(f"data.{key} {reason}. Leave it out.")


def _by_number(value: Any) -> Any:
    """The keys of TOML and JSON are strings."""
    if not isinstance(value, Mapping):
        return value
    numbered = {int(k) if _NUMBER.fullmatch(str(k)) else k: each for k, each in value.items()}
    if len(numbered) < len(value):
        raise ValueError(f"one number comes twice among the keys {list(value)}. Keep one.")
    return numbered


def _steps(entry: Any) -> Any:
    if not isinstance(entry, Mapping):
        return [entry]
    if entry.keys() != {"start", "stop"}:
        raise ValueError(f"data.skip has steps, or tables of start and stop, not {entry!r:.60}.")
    start = integer("skip's start", entry["start"])
    return range(start, integer("skip's stop", entry["stop"], least=start + 1))
