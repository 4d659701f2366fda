"""Arrays as JSON's lists of numbers, which read back to the same bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyfmrt.errors import InputError, short_repr


def shortest(numbers: NDArray[Any]) -> Any:
    """As lists, with no more digits than it takes to read them back."""
    if numbers.dtype.kind != "f":
        return numbers.tolist()
    short = numbers.astype(str).astype(np.float64)
    # Reading rounds twice, first to a float64, which for a rare number gives its neighbour.
    return np.where(short.astype(numbers.dtype) == numbers, short, numbers).tolist()


def assign(target: NDArray[Any], values: Any) -> bool:
    """False unless the values have the target's shape and fit its type."""
    try:
        numbers = np.array(values)
    except ValueError:  # ragged
        return False
    whole = target.dtype.kind != "f"
    if numbers.shape != target.shape or numbers.dtype.kind not in ("iu" if whole else "iuf"):
        return False
    with np.errstate(over="ignore"):
        target[...] = numbers
    return bool((target == numbers).all() if whole else np.isfinite(target).all())


def assign_named(name: str, target: NDArray[Any], values: Any) -> None:
    if not assign(target, values):
        shape = " by ".join(map(str, target.shape)) or "one"
        raise InputError(f"{name} must be {shape} {target.dtype}, not {short_repr(values)}")
