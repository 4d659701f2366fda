"""The kind of a column of numbers, which scikit-learn and River take for magnitudes even if they are ids or times."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyfmrt.data.blocks import Floats
from pyfmrt.data.inference import AMOUNT_NAME, ID_NAME, kind_of
from pyfmrt.schema import FieldKind

_SIGNIFICANT = 3.0  # standard errors
_LONG_TAIL = 10  # the largest value over the median


def _has_trend(numbers: Floats, labels: Floats) -> bool:
    """Each distinct value counts once, or a few ids with strong effects would look like a trend."""
    distinct, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    means = np.bincount(places, labels) / counts
    if not np.ptp(means):
        return False
    return bool(abs(np.corrcoef(distinct, means)[0, 1]) * np.sqrt(len(distinct) - 1) > _SIGNIFICANT)


def kind_of_numbers(
    name: str, values: Sequence[Any], labels: Sequence[Any], binary: bool, may_be_ids: bool
) -> FieldKind:
    """Whole numbers that `may_be_ids` are ids, unless their name, their long tail or the labels say otherwise."""
    if kind_of(name, values) == "time":
        return "time"
    numbers = np.array(values, float)
    given = np.isfinite(numbers)
    numbers = numbers[given]
    if not len(numbers) or (numbers % 1).any():
        return "numeric"
    if ID_NAME.search(name):
        return "categorical"
    if not may_be_ids or len(np.unique(numbers)) <= 2:
        return "numeric"
    has_tail = numbers.max() > _LONG_TAIL * max(np.median(np.unique(numbers)), 1)
    if has_tail and binary:
        return "binned"
    is_amount = has_tail or AMOUNT_NAME.search(name) or _has_trend(numbers, np.array(labels, float)[given])
    return "numeric" if is_amount else "categorical"
