"""What callers hand over, checked and put in the plain form that the journal and the events hold.

Rows are kept as values, not as keys, so that a waiting impression outlives a change of fields or of model.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Number
from typing import Any

import msgpack
import numpy as np

from pyfmrt import limits
from pyfmrt.engine import requests
from pyfmrt.errors import InputError, short_repr
from pyfmrt.rows._batch import Batch
from pyfmrt.rows.kinds import Kind, name_of, stored_bins
from pyfmrt.rows.values import as_text
from pyfmrt.runtime.wire._packing import pack_plain
from pyfmrt.schema import Binned, Field, FieldKind
from pyfmrt.scorer import Scorer, engine_of
from pyfmrt.util import checks

MAX_ID_BYTES = 256
MAX_IMPRESSION_BYTES = 1 << 20
MAX_SECONDS = 1e15
MAX_EVENT_SECONDS = 1e11  # the year 5138, or 1973 in milliseconds
MAX_WAITING = 10**9
_HARMLESS_BYTES = 1024  # arrays nested in so few, each claiming the greatest length, take 3 MB
_MAX_INTEGER = 1023  # bits; the codec refuses more

Record = Sequence[Any]
MALFORMED = (msgpack.UnpackException, ValueError, TypeError, LookupError, OverflowError)


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value)
    return packed


def _ends(packed: bytes) -> Iterator[int]:
    """Where each object ends. Skipping builds nothing, so a false length cannot claim memory."""
    unpacker = msgpack.Unpacker(max_buffer_size=max(len(packed), 1))
    unpacker.feed(packed)
    while unpacker.tell() < len(packed):
        unpacker.skip()
        yield unpacker.tell()


def unpack(packed: bytes, use_list: bool = False) -> Any:
    if len(packed) > _HARMLESS_BYTES:
        next(_ends(packed))
    return msgpack.unpackb(packed, use_list=use_list, strict_map_key=False)


def unpack_all(packed: bytes) -> Iterator[Any]:
    for start, end in itertools.pairwise([0, *_ends(packed)]):
        yield unpack(packed[start:end])


def checked_id(impression_id: object) -> bytes:
    """7, "7" and b"7" are one id, since a click's id tends to come back as text."""
    if isinstance(impression_id, str):
        encoded = str.encode(impression_id, errors="surrogatepass")
    elif isinstance(impression_id, bytes):
        encoded = bytes(impression_id)
    elif isinstance(impression_id, Integral) and not isinstance(impression_id, bool):
        encoded = b"%d" % int(impression_id) if int(impression_id).bit_length() <= _MAX_INTEGER else b""
    else:
        raise InputError(f"an impression's id is text, bytes or a whole number, not {short_repr(impression_id)}")
    if not 0 < len(encoded) <= MAX_ID_BYTES:
        raise InputError(f"an impression's id takes from 1 to {MAX_ID_BYTES} bytes, unlike {short_repr(impression_id)}")
    return encoded


def checked_time(time: object) -> float:
    if type(time) is float and abs(time) <= MAX_SECONDS:
        return time
    return checks.number("a time, in seconds,", time, -MAX_SECONDS, MAX_SECONDS)


def checked_event_time(time: object) -> float:
    if abs(seconds := checked_time(time)) >= MAX_EVENT_SECONDS:
        raise InputError(f"a time is in seconds, and {seconds:.0f} looks like milliseconds or less")
    return seconds


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= MAX_ID_BYTES:
        raise InputError(f"{what} must be text of 1 to {MAX_ID_BYTES} bytes, not {short_repr(name)}")
    return str.encode(name).decode()


def checked_clock(clock: Callable[[], float]) -> Callable[[], float]:
    if not callable(clock):
        raise InputError(f"clock must be a function that gives the time in seconds, not {short_repr(clock)}")
    return clock


def packed_position(position: object) -> bytes:
    try:
        packed: bytes = msgpack.packb(position, default=operator.index)
        unpack_position(packed)
    except MALFORMED:
        raise InputError(
            f"a position is a number, text or bytes, or a list or dict of them, not {short_repr(position)}"
        ) from None
    return packed


def unpack_position(packed: bytes | None) -> Any:
    return None if packed is None else unpack(packed, use_list=True)


def plain_field(field: Field) -> tuple[str | None, Any]:
    """The name and the kind. Bins are their edges, after the kind's name if that is not the usual one."""
    name, kind = field
    return name, kind if isinstance(kind, str) else (name_of(kind),) * (name_of(kind) != "bins") + kind.edges


def field_kind(plain: Any) -> FieldKind:
    if isinstance(plain, str):
        return Kind(plain)
    return stored_bins(plain[0], plain[1:]) if plain and isinstance(plain[0], str) else Binned(plain)


def check_row(model: Scorer, row: Any) -> None:
    """Refuses now what `learn` would refuse later."""
    engine = engine_of(model)
    schema, batch = engine.schema, Batch()
    schema.codec.encode([row], batch)
    if batch.unknown and schema.grows:
        schema.grown(batch.unknown)[0].codec.encode([row], Batch())
    elif batch.unknown:
        if batch.size == 0 or not engine.warned.issuperset(batch.unknown):
            requests.check_rows(engine, [row])
        engine.apply_unknown_policy(batch.unknown, 0, True)


def portable_row(model: Scorer, row: Any) -> Any:
    """The row in msgpack's types, with the same meaning to a model."""
    check_row(model, row)
    if isinstance(row, Mapping):
        return {str.encode(name, errors="replace").decode(): portable_value(value) for name, value in row.items()}
    items = (_listed(item) for item in _listed(row))
    return [[*map(_token, address), _multiplier(value)] for *address, value in items]


def packed_row(model: Scorer, row: Any) -> bytes:
    packed = pack_plain(row)
    if packed is None:
        return pack(portable_row(model, row))
    check_row(model, row)
    return packed


def packed_impression(model: Scorer, row: Any) -> bytes:
    packed = packed_row(model, row)
    if len(packed) > MAX_IMPRESSION_BYTES:
        raise InputError(f"an impression's row may take {MAX_IMPRESSION_BYTES:,} bytes, not {len(packed):,}")
    return packed


def portable_value(value: Any, depth: int = 0) -> Any:
    value = _listed(value)
    if depth < limits.MAX_NESTING and isinstance(value, list | tuple | set | frozenset):
        return [portable_value(item, depth + 1) for item in value]
    if depth < limits.MAX_NESTING and isinstance(value, Mapping):
        return {_token(key): portable_value(_plain_number(item), depth + 1) for key, item in value.items()}
    return _token(value)


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "mM":
        return list(value)
    return value.tolist() if isinstance(value, np.ndarray | np.void) else value


def _plain_number(value: Any) -> Any:
    """A Decimal or a Fraction in a mapping may be a token's weight, which cannot travel as text."""
    if not isinstance(value, Number) or isinstance(value, int | float | np.generic):
        return value
    number = _multiplier(value)
    return int(value) if number is not None and number.is_integer() else number  # type: ignore[call-overload]


def _multiplier(value: Any) -> float | None:
    try:
        return float(value) if isinstance(value, Number | np.bool_) else None  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None


def _token(value: Any) -> Any:
    """None for what means missing, and for what no field could take: a checked row has that only under ignored keys."""
    if isinstance(value, str):
        return str.encode(value, errors="replace").decode()
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer) and not isinstance(value, np.timedelta64):
        number = operator.index(value)
        if -(2**63) <= number < 2**64:
            return int(number)
        return int.__repr__(number) if number.bit_length() <= _MAX_INTEGER else None
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return as_text(value) or None
