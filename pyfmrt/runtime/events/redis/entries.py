"""What the entries of a stream hold: a worker's block, an event in JSON, or junk."""

import io
import math
from typing import Any, NamedTuple

from pyfmrt import limits
from pyfmrt.data.jsonline import json_value
from pyfmrt.errors import InputError
from pyfmrt.rows._batch import Batch
from pyfmrt.runtime.events import blocks
from pyfmrt.runtime.events._json_packing import packed_events
from pyfmrt.runtime.events.json_event import record_of
from pyfmrt.runtime.events.redis.members import LOST
from pyfmrt.runtime.events.transport import Delivery
from pyfmrt.runtime.state._join import survey
from pyfmrt.runtime.state._rows import Rows
from pyfmrt.runtime.state.learning import IGNORED, NOT_PLAIN
from pyfmrt.runtime.state.state import State
from pyfmrt.runtime.wire import frames, records
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import Record
from pyfmrt.scorer import engine_of

BLOCK, EVENT = b"block", b"event"  # the fields
_IMPRESSION = RecordType.IMPRESSION.value


class Contents(NamedTuple):
    event: tuple[bytes, bool] | None = None  # packed, and whether its entry's time dated it
    block: Delivery | None = None
    fault: str | None = None
    is_loss: bool = False  # whether it stands for an outcome that cannot be learned


def contents_of(fields: list[bytes], state: State, time: float, address: str) -> Contents:
    """`time` is when the entry was added. Raises NewerFormatError."""
    names = fields[::2]
    if EVENT in names:
        return _json_contents(fields[2 * names.index(EVENT) + 1], state, time)
    if BLOCK in names:
        file = io.BytesIO(data := fields[2 * names.index(BLOCK) + 1])
        file.name = address
        if (frame := frames.read_frame(file, 0, len(data))) and (block := blocks.delivery_of("", frame, False)):
            return Contents(block=block)
        return Contents(fault="a worker's block is damaged", is_loss=frames.MAGIC in data[:8])
    if names == [LOST]:
        return Contents(fault="a worker has gone, and may have had outcomes", is_loss=True)
    return Contents(fault="an entry is skipped: it has no field 'event'")


def ordinary_events(page: list[Any], state: State, latest: float, offset: float) -> list[tuple[bytes, bool] | None]:
    """A quicker way to the `event` of most entries' contents. The others have None."""
    engine, batch = engine_of(state.model), Batch()
    schema, events = engine.schema, packed_events(page, EVENT, latest, offset, engine.settings.binary)

    def number_of(encoded: bytes) -> int:
        if (name := encoded.decode()) in schema.numbers:
            return schema.numbers[name]
        is_ignored = engine.settings.on_unknown_field == "ignore" or name in engine.warned
        return IGNORED if is_ignored and name not in schema.codec.records else NOT_PLAIN

    shown = {at: event[0] for at, event in enumerate(events) if event and event[0][1] == _IMPRESSION}
    places, rows, at = list(shown), Rows.of(list(shown.values())), -1
    while (at := rows.encode(at + 1, schema.codec, number_of, None, {}, batch)) < len(rows):
        events[places[at]] = None
    return events


def _packed(record: Record, clocked: bool) -> tuple[bytes, bool]:
    return records.pack(record), clocked


def _json_contents(text: bytes, state: State, time: float) -> Contents:
    message = None
    try:
        if len(text) > limits.MAX_LINE_BYTES:
            raise InputError(f"an event may take {limits.MAX_LINE_BYTES:,} bytes")
        message = json_value(text.decode())
        return Contents(_packed(*record_of(message, state.model, time)))
    except (InputError, Warning, ValueError) as error:
        cause = str(error) if message is not None else f"it is not an event in JSON: {error}"
    if not _is_needed_outcome(message, state):
        return Contents(fault=f"an entry is skipped: {cause}")
    # To skip it would be to learn that its impression had no outcome.
    assert isinstance(message, dict)
    keys = ("type", "id") if message["type"] == "click" else ("type", "id", "name", "value")
    try:
        record = record_of({key: message.get(key) for key in keys}, state.model, time)
    except InputError:
        return Contents(fault=f"an outcome is lost: {cause}", is_loss=True)
    return Contents(_packed(*record), fault=f"an outcome is taken as of its entry's time: {cause}")


def _is_needed_outcome(message: object, state: State) -> bool:
    if not isinstance(message, dict) or message.get("type") not in ("click", "outcome"):
        return False
    try:
        records.checked_id(message.get("id"))
    except InputError:
        return False
    name = "click" if message["type"] == "click" else message.get("name")
    return name is not None and name in (state.options.label, state.options.given)


def delivery_of(events: list[bytes], clocked: bool) -> Delivery:
    """Without its cursor."""
    packed = b"".join(events)
    size, earliest = survey(packed) or (0, 0)
    assert size == len(events)
    return Delivery(earliest if size else -math.inf, "", 0, packed, size, clocked=clocked)
