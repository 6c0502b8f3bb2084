"""The saved state: what it holds, and whether it belongs to a loader. See docs/order.md."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import numpy as np

from jaxdata._base.arguments import flag, integer, seed_value
from jaxdata._base.errors import StateError
from jaxdata._loading.fingerprint import Fingerprint
from jaxdata._order.blocks import Blocks
from jaxdata._order.passes import MOST_EPOCHS, Pass, Place
from jaxdata._order.ramp import Ramp

State = dict[str, Any]

_VERSION = 1
_OVERRIDE = "To resume at that step all the same, pass check=False."


def saved_shuffle(order: Pass) -> bool | list[int]:
    return list(astuple(order.shuffle)) if isinstance(order.shuffle, Blocks) else order.shuffle


def make_state(order: Pass, data: Fingerprint, place: Place) -> State:
    state = {
        "version": _VERSION,
        "first_epoch": order.first_epoch,
        "step": place.step,
        "row": place.row,
        "batch_sizes": [list(stage) for stage in place.past],
        "shuffle": saved_shuffle(order),
        "seed": order.seed,
        "last": order.last,
        "data": dict(data.data),
    }
    optional = {"mix": data.mixed(place.row), "cuts": place.cuts}
    return state | {name: value for name, value in optional.items() if value is not None}


def read_state(state: Any, order: Pass, data: Fingerprint, check: bool) -> State:
    """A state that is whole, and that was saved with this recipe."""
    saved = _parsed(state)
    if flag("check", check):
        _check_recipe(saved, order, data)
    return saved


def check_place(saved: State, order: Pass, check: bool, place: Place) -> None:
    """Refuses a state unless this pass, on its way to the state's step, came to the same place."""
    step, row = saved["step"], saved["row"]
    if check:
        available = order.size * order.epochs if order.size and order.epochs else None
        if available is None and place.step < step:
            available = place.row
        if available is not None and row > available:
            raise StateError(
                f"The state is at step {step:,}, after {row:,} rows, but this loader's pass has"
                f" only {available:,}. Give it at least the epochs that the saved run had."
            )
        if place.cuts is None:
            _check_past(saved, order, place)
        elif (place.step, place.row, place.cuts) != (step, row, saved["cuts"]):
            raise StateError(
                f"The batch strategy cut other batches than those before the state: it served"
                f" {place.row:,} rows in {place.step:,} steps, where the saved run served {row:,}"
                f" in {step:,}. Use the same strategy, and the same epochs if that run had reached"
                f" their end. {_OVERRIDE}"
            )
    if step > place.step:
        raise StateError(
            f"The state is at step {step:,}, but this loader's pass has {place.step:,} steps."
            " Give it more epochs."
        )


def _parsed(state: Any) -> State:
    """A state with plain Python values, whatever number types a checkpoint gave it."""
    mend = "Pass the dict from get_state() whole and unchanged."
    if not isinstance(state, Mapping):
        raise StateError(f"A state is a dict, but this is {state!r:.60}. {mend}")
    try:
        version = integer("version", state["version"], least=1)
        if version <= _VERSION:
            saved: State = {
                "first_epoch": integer("first_epoch", state["first_epoch"], most=MOST_EPOCHS),
                "step": integer("step", state["step"]),
                "row": integer("row", state["row"]),
                "batch_sizes": [
                    (integer("a stage's step", step), integer("a stage's size", size, least=1))
                    for step, size in state["batch_sizes"]
                ],
                "shuffle": _parsed_shuffle(np.asarray(state["shuffle"]).tolist()),
                "seed": seed_value(state["seed"]),
                "last": str(state["last"]),
                "cuts": str(state["cuts"]) if "cuts" in state else None,
                "data": {str(name): str(value) for name, value in dict(state["data"]).items()},
                "mix": _parsed_mix(state["mix"]) if "mix" in state else None,
            }
    except KeyError as error:
        raise StateError(f"The state has no {error}, so it is not a whole one. {mend}") from None
    except (TypeError, ValueError) as error:
        raise StateError(f"The state is damaged: {str(error).rstrip('.')}. {mend}") from None
    if version > _VERSION:
        raise StateError(
            f"The state has format version {version}, but this jaxdata reads up to {_VERSION}."
            " Upgrade jaxdata."
        )
    return saved


def _parsed_shuffle(shuffle: Any) -> bool | Blocks:
    return Blocks(*shuffle) if isinstance(shuffle, list) else flag("shuffle", shuffle)


def _parsed_mix(mix: Any) -> State:
    return {
        "sources": [[str(name), str(each)] for name, each in mix["sources"]],
        "stages": [[integer("a stage's row", row), str(each)] for row, each in mix["stages"]],
        "length": None if mix["length"] is None else integer("length", mix["length"]),
    }


def _check_recipe(saved: State, order: Pass, data: Fingerprint) -> None:
    differences = [
        f"{name} (it was {saved[name]!r}, and is now {getattr(order, name)!r})"
        for name in ("shuffle", "seed", "last")
        if saved[name] != getattr(order, name)
    ]
    differences += data.differences(saved["data"], saved["mix"], saved["row"])
    if differences:
        raise StateError(
            f"The state was saved by a loader that differs in {'; and in '.join(differences)}."
            f" Build the loader as it was. {_OVERRIDE}"
        )


def _check_past(saved: State, order: Pass, place: Place) -> None:
    step, past = saved["step"], saved["batch_sizes"]
    firsts = [first for first, _ in past]
    sound = firsts[:1] == [0] and firsts[-1] < step and past == Ramp(past).stages
    if not (sound and Ramp(past).rows_before(step) == saved["row"]) and (step or saved["row"]):
        raise StateError(
            f"The state is damaged: its batch sizes {past} don't lead to row {saved['row']:,} at"
            f" step {step:,}. To start at a step of your own choice, use loader.iter(step=...)."
        )
    if step == place.step and past == place.past:
        return
    later = [stage for stage in order.ramp.written.items() if stage[0] > step]
    ramp = Ramp([*past, (step, order.ramp.shape_at(step)), *later])
    raise StateError(
        f"The {step:,} steps before this state had batch_size {Ramp(past)}, counting any short last"
        f" batch, but this loader has batch_size {order.ramp}, so rows would be repeated or lost."
        f" Keep the past with a ramp: batch_size={ramp.written}."
    )
