"""A worker's events as one block, which is what an event file and a stream both hold."""

import math

from pyfmrt.runtime.events.queued_sink import Parcel
from pyfmrt.runtime.events.transport import Delivery
from pyfmrt.runtime.state._join import survey
from pyfmrt.runtime.wire import frames, validation
from pyfmrt.runtime.wire.records import MALFORMED, pack, unpack


def block_of(parcel: Parcel, serial: int) -> bytes:
    return frames.framed(pack([parcel.dropped, b"".join(parcel.events), parcel.lost, parcel.clocked]), serial)


def delivery_of(stream: str, block: frames.Frame, fresh: bool) -> Delivery | None:
    """None if it holds anything but events."""
    try:
        contents = unpack(block.payload)
    except MALFORMED:
        return None
    if validation.is_first_event_block(contents):
        contents = contents[0], b"".join(map(pack, contents[1])), None, False
    if not validation.is_event_block(contents) or (surveyed := survey(contents[1])) is None:
        return None
    (dropped, events, lost, clocked), (size, earliest) = contents, surveyed
    return Delivery(earliest if size else -math.inf, stream, block.end, events, size, dropped, lost, clocked, fresh)
