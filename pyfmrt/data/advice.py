"""Warnings about columns, from a sample of their rows."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyfmrt.data.columns import listed
from pyfmrt.errors import short_repr
from pyfmrt.schema import FieldKind

_FEWEST_ROWS = 50
MAX_TRIED = 200  # rows, and columns


def warn_about(where: str, categorical: Sequence[str], inferred: Mapping[str, FieldKind]) -> None:
    """Before training a model whose fields were declared: those that make poor categories."""
    for name in categorical:
        if name not in inferred:
            advice = "is unique per row, so it costs memory and teaches nothing: leave it out of the model's fields"
        elif inferred[name] in ("numeric", "binned"):
            advice = "looks continuous, and as a category each of its values is learned apart: make it numeric"
        else:
            continue
        warnings.warn(f"{where}: column {short_repr(name)} {advice}", stacklevel=1)


def _tokens(values: Sequence[Any]) -> list[str]:
    return [str(value) for value in values if isinstance(value, str | int | float) and value == value and value != ""]


def warn_if_unseen(where: str, sample: Mapping[str, Sequence[Any]], knows: Callable[[str, str], bool]) -> None:
    """Before scoring. A spreadsheet respells dates and long ids, and a respelled token counts for nothing."""
    strange = [
        name
        for name in list(sample)[:MAX_TRIED]
        if len(tokens := _tokens(sample[name])) >= _FEWEST_ROWS
        and not any(knows(name, token) for token in dict.fromkeys(tokens))
    ]
    if strange:
        advice = "unless they are new, check that they are spelled as in training"
        warnings.warn(f"{where}: the model knows none of the first values of {listed(strange)}: {advice}", stacklevel=1)
