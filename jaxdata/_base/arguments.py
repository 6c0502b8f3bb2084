"""Checks of the arguments that users pass."""

import operator
from typing import Any

import numpy as np

INT64_MAX = 2**63 - 1


def integer(name: str, value: Any, least: int = 0, most: int = INT64_MAX) -> int:
    """`value` as a Python int, so that no later arithmetic on it can wrap."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if number < least:
        raise ValueError(f"{name} must be at least {least:,}, not {number:,}.")
    if number > most:
        raise ValueError(f"{name} must be at most {most:,}, not {number:,}.")
    return number


def seed_value(seed: Any) -> int:
    return integer("seed", seed, most=2**64 - 1)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def choice(name: str, value: Any, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value
