"""What Python's rarer types mean in a row. Libraries' types are known by name, so that none has to be imported."""

import datetime
import re
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

_WRITTEN_AS_STR = ("Decimal", "Interval", "Period", "UUID", "IPv4Address", "IPv6Address")
_MAX_COUNT = 100
_AMBIGUOUS_DATE = re.compile(
    r"(\d\d?([-/])\d\d?\2(\d\d|\d{4})|\d\d?[- ][A-Z][a-z]{2}[- ]\d\d|\d\d\.\d\d\.\d\d(?= \d))([ ,T]+\d\d?:\d\d.*)?"
)
AMBIGUOUS_DATE = "such dates put the day, the month and the year in different orders, so write them like 2024-03-01"


def is_ambiguous_date(text: str) -> bool:
    return bool(_AMBIGUOUS_DATE.fullmatch(text[:100].strip()))


def as_text(value: Any) -> str | None:
    """A value as it stands in a CSV file: "" if it is missing, and None if its type has no such text."""
    name = type(value).__name__
    if name in ("NAType", "NaTType") or (name == "Decimal" and value.is_nan()):
        return ""
    if isinstance(value, np.datetime64 | np.timedelta64):
        if np.isnat(value):
            return ""
        value = value.astype(f"{value.dtype.kind}8[us]").item()
    if name in _WRITTEN_AS_STR:
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):  # as pandas writes it
        clock = datetime.datetime.min + datetime.timedelta(0, value.seconds, value.microseconds)
        return f"{value.days} days {'+' * (value.days < 0)}{clock.time()}"
    return None


def is_nested(value: Any) -> bool:
    """Whether it is an object, or a list of objects."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return len(value) > 0 and isinstance(value[0], Mapping)
    return isinstance(value, Mapping)


def could_be_weights(value: Any) -> bool:
    """Whether an object may be tokens with weights. A large whole number in it is an id, and no weight."""
    return (
        isinstance(value, Mapping)
        and bool(value)
        and not any(
            isinstance(item, bool)
            or not isinstance(item, Number | None)
            or (isinstance(item, int | np.integer) and (abs(item) > _MAX_COUNT or key == "id"))
            for key, item in value.items()
        )
    )
