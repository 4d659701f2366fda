"""Lines of JSON to dicts, within the limits."""

import contextlib
import functools
import importlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pyfmrt import limits
from pyfmrt.data._records import are_sound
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


def _record(line: str) -> dict[str, Any] | InputError:
    """The error is returned, because the caller may go on to the next line."""
    if line == NOT_TEXT.decode():
        return InputError(NOT_TEXT_REASON)
    if line.lstrip().startswith("["):
        return InputError("this is a JSON array, where each line must be one object: `jq -c '.[]'` writes that")
    try:
        record = json_value(line)
    except InputError as error:
        return error
    except json.JSONDecodeError as error:
        return InputError(f"a line must be one whole JSON object ({error.msg}, at column {error.colno})")
    return (
        record if isinstance(record, dict) else InputError(f"a line must be one JSON object, not {short_repr(record)}")
    )


@functools.cache
def _fast_parser() -> Any:
    """From the extra `json`, or None."""
    try:
        return importlib.import_module("orjson").loads
    except ImportError:
        return None


def json_records(text: bytes, first: int) -> tuple[list[Any], Sequence[int]]:
    """The records in whole lines, and the numbers of their lines. Anything unusual is left to the careful way."""
    lines, loads = text.split(b"\n")[:-1], _fast_parser()
    if len(text) <= limits.MAX_TOKENS and loads is not None:
        with contextlib.suppress(ValueError):
            records = list(map(loads, lines))
            if are_sound(records, text):
                return records, range(first, first + len(lines))
    filled = {at: line.decode() for at, line in enumerate(lines, first) if line.lstrip()[:1] not in (b"", b"#")}
    return list(map(_record, filled.values())), list(filled)
