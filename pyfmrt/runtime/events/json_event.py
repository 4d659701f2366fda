"""Events in JSON, as any language sends them over HTTP or through a stream."""

from typing import Any

from pyfmrt.errors import InputError, short_repr
from pyfmrt.runtime.events import event
from pyfmrt.runtime.feed.listing import MAX_VERSION
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.records import Record
from pyfmrt.scorer import Scorer
from pyfmrt.util import checks

_REQUIRED = {"impression": ("id", "row"), "click": ("id",), "outcome": ("id", "name"), "label": ("row", "label")}
_OPTIONAL = {
    "impression": ("weight", "score", "version"),
    "click": (),
    "outcome": ("value",),
    "label": ("id", "weight"),
}
_KEYS = {kind: frozenset({"type", "time", *_REQUIRED[kind], *_OPTIONAL[kind]}) for kind in _REQUIRED}


def _checked_type(message: Any) -> str:
    if not isinstance(message, dict):
        raise InputError(f"an event is a JSON object, not {short_repr(message)}")
    kind = checks.choice("an event's type", message.get("type"), _KEYS)
    if not message.keys() <= _KEYS[kind]:
        unknown = next(key for key in message if key not in _KEYS[kind])
        raise InputError(f"an event of type {kind!r} has no {short_repr(unknown)}: it takes {sorted(_KEYS[kind])}")
    for key in _REQUIRED[kind]:
        if message.get(key) is None:
            raise InputError(f"an event of type {kind!r} needs {key!r}")
    if not isinstance(message.get("row", {}), dict | list):
        raise InputError(f"an event's row is a JSON object, not {short_repr(message['row'])}")
    return kind


def _or(value: Any, default: Any) -> Any:
    """Null counts as left out, since many languages write it for an empty member."""
    return default if value is None else value


def record_of(message: Any, model: Scorer, now: float, version: int | None = None) -> tuple[Record, bool]:
    """The record of a decoded event, and whether `now` dated it: the two arguments of `Sink.send`.

    `version` is for an impression that names none. Raises InputError for an event that the model could not learn.
    """
    kind, get = _checked_type(message), message.get
    time = records.checked_event_time(_or(get("time"), now))
    if kind == "impression":
        if get("version") is not None:
            version = checks.whole_number("version", message["version"], 0, MAX_VERSION)
        record = event.impression(model, get("id"), get("row"), time, _or(get("weight"), 1), get("score"), version)
    elif kind == "label":
        record = event.labelled_row(model, get("row"), get("label"), _or(get("weight"), 1), time)
        if get("id") is not None:
            record = (*record, records.checked_id(message["id"]))
    else:
        record = event.outcome(get("id"), get("name", "click"), _or(get("value"), 1.0), time)
    return record, get("time") is None
