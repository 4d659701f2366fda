"""Warnings, before training, about columns that would make poor categories."""

import re
import warnings
from typing import Any

from pyfmrt.errors import shown

SAMPLE_ROWS = 2000
_FEWEST_ROWS = 50
_FEWEST_NUMBERS = 20
_FRACTION = re.compile(r"[-+]?\d*\.\d*[1-9]\d*([eE][-+]?\d+)?")
_SMALL_WHOLE = re.compile(r"[-+]?\d{1,6}(\.0+)?")


def _advice(name: str, values: list[str]) -> str | None:
    distinct = set(values)
    fractions = sum(bool(_FRACTION.fullmatch(value)) for value in distinct)
    wholes = sum(bool(_SMALL_WHOLE.fullmatch(value)) for value in distinct)
    if len(distinct) >= _FEWEST_NUMBERS and 2 * fractions > len(distinct) and fractions + wholes > 0.9 * len(distinct):
        return (
            f"column {shown(name)} looks continuous, and as a category each of its values is learned apart: "
            "name it in numeric or binned (--numeric, --binned)"
        )
    if len(distinct) == len(values) >= _FEWEST_ROWS:
        return (
            f"column {shown(name)} is unique per row in the first {len(values):,}, so it costs memory and teaches "
            "nothing: name it in ignore (--ignore)"
        )
    return None


def warn_about(where: str, categorical: list[str], rows: list[dict[str, Any]]) -> None:
    for name in categorical:
        values = [str(value) for row in rows if isinstance(value := row.get(name), str | int | float) and value != ""]
        if advice := _advice(name, values):
            warnings.warn(f"{where}: {advice}", stacklevel=1)
