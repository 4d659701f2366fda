"""What stored records and checkpoints must look like. A checksum says that bytes are whole, not that they are right."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from pyfmrt import limits
from pyfmrt.errors import short_repr
from pyfmrt.runtime.wire import records
from pyfmrt.runtime.wire.record_types import EVENT_TYPES, RecordType
from pyfmrt.storage.header import plain_metadata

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


def _map_of(key: Shape, item: Shape) -> Shape:
    return lambda value: type(value) is dict and all(map(key, value)) and all(map(item, value.values()))


def _optional(fits: Shape) -> Shape:
    return lambda value: value is None or fits(value)


def _matching(pattern: str) -> Shape:
    return lambda value: type(value) is str and re.fullmatch(pattern, value) is not None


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
_counts, _time = _map_of(_text, _count), _number(-records.MAX_SECONDS, records.MAX_SECONDS)
_label, _weight = _number(-limits.MAX_MAGNITUDE, limits.MAX_MAGNITUDE), _number(0, limits.MAX_MAGNITUDE)
_packed_row, _packed_position = _readable_by(records.unpack), _readable_by(records.unpack_position)
_options = _items(_number(0, records.MAX_SECONDS), _whole(1, records.MAX_WAITING), _flag)
_field, _example = _items(_text, _anything), _items(_label, _weight, _packed_row)

_any_time, _bytes = _number(-math.inf, math.inf), _of_type(bytes)
_key, _span = _whole(16, 2**64 - 1), _items(_any_time, _any_time)
_amount, _bucket = _number(0, MAX_COUNT), _number(-8 * records.MAX_SECONDS, 8 * records.MAX_SECONDS)
_origin = _items(_text, _list_of(_text), _list_of(_number(-math.inf, math.inf)))
_identity = _matching("[0-9a-f]{32}")
_sizes = _map_of(_whole(-(10**7), 10**8), _count)

_FIRST_EVENTS = {RecordType.IMPRESSION: _items(_id, _time, _packed_row), RecordType.CLICK: _items(_id, _time)}
_first_events = _list_of(lambda value: _is_record(value, _FIRST_EVENTS))
_RECORDS = {
    **dict.fromkeys(EVENT_TYPES, _anything),  # the join checks them, as it does those of a delivery
    RecordType.LEARN: _items(_label, _weight, _anything),
    RecordType.ADD_TO_BATCH: _example,
    RecordType.STEP: _items(_whole(1, MAX_COUNT)),
    RecordType.REFUSED_CALLS: _items(_whole(1, 2**48)),
    RecordType.EXPIRE: _items(_any_time),
    RecordType.EVENTS: _items(_text, _count, _count, _first_events),
    RecordType.DELIVERY: _items(_text, _count, _count, _whole(0, 2**32), _bytes, _any_time, _any_time, _time),
    RecordType.CLOSE: _items(_any_time, _any_time, _count, _flag),
    RecordType.LOSS: _span,
    RecordType.PRESENT: _items(_number(-math.inf, records.MAX_SECONDS)),
    RecordType.EVENTS_GONE: _items(_text),
    RecordType.POSITION: _items(_packed_position),
    RecordType.METADATA: _items(_readable_by(lambda packed: plain_metadata(records.unpack_position(packed)))),
    RecordType.OPTIONS: _options,
    RecordType.CONFIGURE: _items(_of_type(dict), _identity),
    RecordType.RECONFIGURE: _items(_of_type(dict)),
    RecordType.LOG_SIZES: _items(_sizes),
    RecordType.ORIGIN: _origin,
    RecordType.ADD_FIELD: _field,
    RecordType.REMOVE_FIELD: _items(_text),
    RecordType.FORGET: _items(_text, _anything),
    RecordType.ERASE: _items(_text, _anything, _any_time),
    RecordType.REPLACE_MODEL: _items(_text),
    RecordType.RESUME: _items(_flag),
    RecordType.BEGIN_SWITCH: _items(_list_of(_text), _list_of(_field), _text, _anything),
    **dict.fromkeys((RecordType.CLOSE_WINDOW, RecordType.CORRECT, RecordType.PAUSE), _items()),
    **dict.fromkeys((RecordType.CUT_OVER, RecordType.FINISH_SWITCH, RecordType.ABANDON_SWITCH), _items()),
    **dict.fromkeys((RecordType.SKIP_CALL, RecordType.RESTART), _items()),
}
_JOIN: dict[str, Shape] = {
    "counts": _counts,
    "times": _list_of(_number(-math.inf, 2 * records.MAX_SECONDS)),
    "next_chunk": _whole(0, 10**12 - 1),
    "silence": _items(_list_of(_items(_bucket, _count, _count)), _list_of(_bucket), *[_list_of(_amount)] * 2),
}
_SUMMARY: dict[str, Shape] = {
    "identity": _optional(_identity),
    "origins": _list_of(_origin),
    "has_all_origins": _flag,
    "position": _optional(_packed_position),
    "past_position": _count,
    "removed_fields": _list_of(_items(_of_type(str, int), _count)),
    "paused": _flag,
    "cursors": _counts,
    "lost": _list_of(_span),
    "last_direct": _any_time,
    "log_sizes": _sizes,
    "late_labels": lambda value: type(value) is bytes and len(value) % 24 == 0,
    "counts": _counts,
    "join": lambda value: all(fits(value[name]) for name, fits in _JOIN.items()),
    "negatives": _count,
    "skipped_negatives": _count,
    "learned": _items(_count, _outcomes),
    "served": _items(_count, _outcomes),
    "private": _optional(_counts),
}
_PIECES = {
    "chunk": _items(_count, _bytes, _bytes, _optional(_bytes), _whole(0, 2**32), _whole(0, 2**64 - 1)),
    "values": _list_of(_items(_key, _label)),
    "early": _list_of(_items(_key, lambda flag: type(flag) is int and flag in (4, 8), _time, _label, _time)),
    "late": _list_of(_items(_key, _time, _label, _flag)),
    "negatives": _items(_count, _list_of(_items(_count, _whole(1, 2**32), _time)), _bytes, _bytes),
    "erased": _list_of(_items(_whole(0, 2**64 - 1), _text, _count, _any_time)),
    "labels": _list_of(_key),
    "batch": _list_of(_example),
}
_FIRST_SUMMARY = {"options": _options, "outcomes": _outcomes}
_FIRST_PIECES = {
    "waiting": _list_of(_items(_time, _count, _id, _packed_row)),
    "batch": _list_of(_example),
    "clicked": _list_of(_id),
    "unmatched": _ids_and_times,
    "closed": _ids_and_times,
}

are_erasures = _list_of(_items(_text, _anything, _any_time, _count))
is_event_block = _items(_count, _bytes, _optional(_items(_time, _time)), _flag)
is_first_event_block = _items(_count, _first_events)


def check_record(record: Any) -> None:
    """This and the next two raise one of `records.MALFORMED`."""
    if not _is_record(record, _RECORDS):
        raise ValueError(f"{short_repr(record)} is not a record")


def check_checkpoint(summary: Any, pieces: list[Any]) -> None:
    _check_parts(summary, pieces, _SUMMARY, _PIECES)


def check_first_checkpoint(summary: Any, pieces: list[Any]) -> None:
    """What only version 1 has."""
    _check_parts(summary, pieces, _FIRST_SUMMARY, _FIRST_PIECES)


def _check_parts(summary: Any, pieces: list[Any], keys: dict[str, Shape], kinds: dict[str, Shape]) -> None:
    named = [(name, fits, summary[name]) for name, fits in keys.items()]
    for name, fits, value in named + [(name, kinds[name], items) for name, items in pieces]:
        if not fits(value):
            raise ValueError(f"{name} cannot be {short_repr(value)}")
