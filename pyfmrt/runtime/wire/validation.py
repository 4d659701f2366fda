"""What stored records and checkpoints must look like. A checksum says that bytes are whole, not that they are right."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pyfmrt import limits
from pyfmrt.errors import short_repr
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import RecordType

Shape = Callable[[Any], bool]
MAX_COUNT = 2**62


def _of_type(*types: type) -> Shape:
    return lambda value: type(value) in types


def _whole(low: int, high: int) -> Shape:
    return lambda value: type(value) is int and low <= value <= high


def _number(low: float, high: float) -> Shape:
    return lambda value: type(value) in (int, float) and low <= value <= high


def _items(*shapes: Shape) -> Shape:
    return lambda value: (
        type(value) is tuple
        and len(value) == len(shapes)
        and all(fits(item) for fits, item in zip(shapes, value, strict=True))
    )


def _list_of(fits: Shape) -> Shape:
    return lambda value: type(value) is tuple and all(map(fits, value))


def _anything(_: Any) -> bool:
    """For what the model or the switch checks, as it does a caller's."""
    return True


def _readable_by(unpack: Callable[[bytes], Any]) -> Shape:
    def fits(value: Any) -> bool:
        try:
            unpack(value)
        except records.MALFORMED:
            return False
        return type(value) is bytes

    return fits


def _id(value: Any) -> bool:
    return type(value) is bytes and 0 < len(value) <= records.MAX_ID_BYTES


def _counts(value: Any) -> bool:
    return type(value) is dict and all(map(_text, value)) and all(map(_count, value.values()))


def _outcomes(value: Any) -> bool:
    if type(value) is not bytes or len(value) % 12:
        return False
    numbers = np.frombuffer(value, np.float32)
    return bool(np.isfinite(numbers).all() and (numbers[2::3] >= 0).all())


def _ids_and_times(value: Any) -> bool:
    closing_time = _number(-records.MAX_SECONDS, 2 * records.MAX_SECONDS)
    return type(value) is tuple and all(map(_id, value[::2])) and all(map(closing_time, value[1::2]))


def _is_record(value: Any, shapes: dict[RecordType, Shape]) -> bool:
    if type(value) is not tuple or not value or type(value[0]) is not int or value[0] not in shapes:
        return False
    return shapes[RecordType(value[0])](value[1:])


_text, _flag, _count = _of_type(str), _of_type(bool), _whole(0, MAX_COUNT)
_time = _number(-records.MAX_SECONDS, records.MAX_SECONDS)
_label, _weight = _number(-limits.MAX_MAGNITUDE, limits.MAX_MAGNITUDE), _number(0, limits.MAX_MAGNITUDE)
_packed_row, _packed_position = _readable_by(records.unpack), _readable_by(records.unpack_position)
_options = _items(_number(0, records.MAX_SECONDS), _whole(1, records.MAX_WAITING), _flag)
_field, _example = _items(_text, _anything), _items(_label, _weight, _packed_row)

_EVENTS = {RecordType.IMPRESSION: _items(_id, _time, _packed_row), RecordType.CLICK: _items(_id, _time)}
_events = _list_of(lambda value: _is_record(value, _EVENTS))
_RECORDS = {
    **_EVENTS,
    RecordType.LEARN: _items(_label, _weight, _anything),
    RecordType.ADD_TO_BATCH: _example,
    RecordType.STEP: _items(_whole(1, MAX_COUNT)),
    RecordType.REFUSED_CALLS: _items(_whole(1, 2**48)),
    RecordType.EXPIRE: _items(_time),
    RecordType.EVENTS: _items(_text, _count, _count, _events),
    RecordType.EVENTS_GONE: _items(_text),
    RecordType.POSITION: _items(_packed_position),
    RecordType.OPTIONS: _options,
    RecordType.ADD_FIELD: _field,
    RecordType.REMOVE_FIELD: _items(_text),
    RecordType.FORGET: _items(_text, _anything),
    RecordType.REPLACE_MODEL: _items(_text),
    RecordType.RESUME: _items(_flag),
    RecordType.BEGIN_SWITCH: _items(_list_of(_text), _list_of(_field), _text, _anything),
    **dict.fromkeys(
        (
            RecordType.CLOSE_WINDOW,
            RecordType.PAUSE,
            RecordType.CUT_OVER,
            RecordType.FINISH_SWITCH,
            RecordType.ABANDON_SWITCH,
        ),
        _items(),
    ),
    **dict.fromkeys((RecordType.SKIP_CALL, RecordType.RESTART), _items()),
}
_SUMMARY: dict[str, Shape] = {
    "options": _options,
    "position": lambda value: value is None or _packed_position(value),
    "past_position": _count,
    "departed_fields": _list_of(_of_type(str, int)),
    "paused": _flag,
    "cursors": _counts,
    "counts": _counts,
    "join_counts": _counts,
    "negatives": _count,
    "skipped_negatives": _count,
    "outcomes": _outcomes,
    "private": lambda value: value is None or _counts(value),
}
_PIECES = {
    "waiting": _list_of(_items(_time, _count, _id, _packed_row)),
    "batch": _list_of(_example),
    "clicked": _list_of(_id),
    "unmatched": _ids_and_times,
    "closed": _ids_and_times,
}

is_event_block = _items(_count, _events)


def check_record(record: Any) -> None:
    """This and the next raise one of `records.MALFORMED`."""
    if not _is_record(record, _RECORDS):
        raise ValueError(f"{short_repr(record)} is not a record")


def check_checkpoint(summary: Any, pieces: list[Any]) -> None:
    named = [(name, fits, summary[name]) for name, fits in _SUMMARY.items()]
    for name, fits, value in named + [(name, _PIECES[name], items) for name, items in pieces]:
        if not fits(value):
            raise ValueError(f"{name} cannot be {short_repr(value)}")
