"""One line of JSON to a dict, within the limits."""

import itertools
import json
import re
from collections import Counter
from typing import Any

from pyfmrt import limits
from pyfmrt.data.streams import NOT_TEXT, NOT_TEXT_REASON
from pyfmrt.errors import InputError, short_repr

_STRING = re.compile(r'"[^"]*"')
_BRACKET = re.compile(r"[\[\]{}]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise InputError(f"the key {short_repr(Counter(name for name, _ in pairs).most_common(1)[0][0])} appears twice")
    return members


_decode = json.JSONDecoder(object_pairs_hook=_object).decode


def _check_size(line: str) -> None:
    """Before the parser, which recurses on the C stack, and whose objects take many times the size of their text."""
    if len(line) <= limits.MAX_TOKENS and line.count("[") + line.count("{") <= limits.MAX_NESTING:
        return
    outline = _STRING.sub("", line.replace("\\\\", "").replace('\\"', ""))
    if outline.count(",") >= limits.MAX_TOKENS:
        raise InputError(f"the row has more than {limits.MAX_TOKENS:,} tokens")
    depths = itertools.accumulate(1 if found[0] in "[{" else -1 for found in _BRACKET.finditer(outline))
    if any(depth > limits.MAX_NESTING for depth in depths):
        raise InputError(f"the JSON is nested more than {limits.MAX_NESTING} deep")


def json_value(text: str) -> Any:
    """Raises JSONDecodeError for bad syntax, and InputError for a repeated key or past a limit."""
    _check_size(text)
    try:
        return _decode(text)
    except (InputError, json.JSONDecodeError):
        raise
    except ValueError:
        raise InputError("a number has too many digits") from None


def json_record(line: str) -> dict[str, Any]:
    if line == NOT_TEXT.decode():
        raise InputError(NOT_TEXT_REASON)
    if line.lstrip().startswith("["):
        raise InputError("this is a JSON array, where each line must be one object: `jq -c '.[]'` writes that")
    try:
        record = json_value(line)
    except json.JSONDecodeError as error:
        raise InputError(f"a line must be one whole JSON object ({error.msg}, at column {error.colno})") from None
    if not isinstance(record, dict):
        raise InputError(f"a line must be one JSON object, not {short_repr(record)}")
    return record
