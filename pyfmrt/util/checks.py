"""Checks on options, from callers and from files alike."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from pyfmrt.errors import InputError, short_repr


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {short_repr(value)}")
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not (value >= low and value <= high):  # type: ignore[operator]
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {short_repr(value)}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {short_repr(value)}")
    return bool(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {short_repr(value)}")
    return str(value)


def keep(instance: object, **checked: object) -> None:
    """Puts checked values in place of those that a frozen dataclass was given."""
    for name, value in checked.items():
        object.__setattr__(instance, name, value)
