"""Warnings about columns, from a sample of their rows."""

import re
import warnings
from collections.abc import Callable
from typing import Any

from pyfmrt.data.columns import listed
from pyfmrt.errors import short_repr

SAMPLE_ROWS = 2000
_FEWEST_ROWS = 50
_FEWEST_NUMBERS = 20
_MAX_TRIED = 200  # rows, and columns
_FRACTION = re.compile(r"[-+]?\d*\.\d*[1-9]\d*([eE][-+]?\d+)?")
_LARGE = re.compile(r"[-+]?[1-9]\d{3,}([.,]\d*)?")
_SMALL_WHOLE = re.compile(r"[-+]?\d{1,6}(\.0+)?")


def _advice(name: str, values: list[str]) -> str | None:
    distinct = set(values)
    fractions = sum(bool(_FRACTION.fullmatch(value)) for value in distinct)
    wholes = sum(bool(_SMALL_WHOLE.fullmatch(value)) for value in distinct)
    if len(distinct) >= _FEWEST_NUMBERS and 2 * fractions > len(distinct) and fractions + wholes > 0.9 * len(distinct):
        return (
            f"column {short_repr(name)} looks continuous, and as a category each of its values is learned apart: "
            "name it in numeric or binned (--numeric, --binned)"
        )
    if len(distinct) == len(values) >= _FEWEST_ROWS:
        return (
            f"column {short_repr(name)} is unique per row in the first {len(values):,}, so it costs memory and teaches "
            "nothing: name it in ignore (--ignore)"
        )
    return None


def _tokens(name: str, rows: list[dict[str, Any]]) -> list[str]:
    values = (row.get(name) for row in rows)
    return [str(value) for value in values if isinstance(value, str | int | float) and value == value and value != ""]


def warn_about(where: str, categorical: list[str], rows: list[dict[str, Any]]) -> None:
    """Before training: those that would make poor categories."""
    for name in categorical:
        if advice := _advice(name, _tokens(name, rows)):
            warnings.warn(f"{where}: {advice}", stacklevel=1)


def warn_if_large(where: str, numeric: list[str], rows: list[dict[str, Any]]) -> None:
    """Before training: a value multiplies its weights, so large ones swamp the rest of a row."""
    for name in numeric:
        values = _tokens(name, rows)
        if len(values) >= _FEWEST_ROWS and 2 * sum(bool(_LARGE.fullmatch(value)) for value in values) > len(values):
            advice = "scale it to about 1, or name it in binned (--binned)"
            warnings.warn(f"{where}: numeric column {short_repr(name)} is mostly above 1,000: {advice}", stacklevel=1)


def warn_if_unseen(
    where: str, categorical: list[str], rows: list[dict[str, Any]], knows: Callable[[str, str], bool]
) -> None:
    """Before scoring. A spreadsheet respells dates, booleans and long ids, and a respelled token counts for nothing."""
    strange = [
        name
        for name in categorical[:_MAX_TRIED]
        if len(tokens := _tokens(name, rows[:_MAX_TRIED])) >= _FEWEST_ROWS
        and not any(knows(name, token) for token in dict.fromkeys(tokens))
    ]
    if strange:
        advice = "unless they are new, check that they are spelled as in training"
        warnings.warn(f"{where}: the model knows none of the first values of {listed(strange)}: {advice}", stacklevel=1)
