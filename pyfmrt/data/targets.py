"""Labels and weights that come as arrays or columns."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from pyfmrt import limits
from pyfmrt.data.blocks import Floats, Labels
from pyfmrt.engine._engine import checked_label, checked_weight
from pyfmrt.errors import InputError, short_repr


def _numbers(values: Any, what: str, check: Callable[[Any], float], fit: Callable[[Floats], Any]) -> Floats:
    """`fit` tests the whole array at once. `check` gives the verdict and the message on one value."""
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise InputError(f"{what} must be an array or a column's name, not {short_repr(values)}")
    try:
        array = np.asarray(values if hasattr(values, "__len__") else list(values))
    except (TypeError, ValueError):
        raise InputError(f"{what} must be one number for each row, not {short_repr(values)}") from None
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(f"{what} must be one number for each row, not an array of shape {array.shape}")
    numeric = array.dtype.kind in "biuf"
    numbers = array.astype(np.float64) if numeric else np.zeros(len(array))
    originals = values if isinstance(values, list | tuple) and not numeric else array
    for row in np.flatnonzero(~fit(numbers)) if numeric else range(len(array)):
        try:
            value = originals[row]
            numbers[row] = check(value.item() if isinstance(value, np.generic) else value)
        except InputError as error:
            raise InputError(f"row {row}: {error}") from None
    return numbers


def labels_fit(labels: Floats, need: Labels) -> Any:
    if need == Labels.BINARY:
        return (labels >= 0) & (labels <= 1) | (labels == -1)
    return np.abs(labels) <= limits.MAX_MAGNITUDE


def checked_labels(values: Any, need: Labels) -> Floats:
    binary = need == Labels.BINARY
    return _numbers(values, "labels", lambda value: checked_label(value, binary), lambda all: labels_fit(all, need))


def checked_weights(values: Any) -> Floats:
    return _numbers(values, "weights", checked_weight, lambda all: (all >= 0) & (all <= limits.MAX_MAGNITUDE))
