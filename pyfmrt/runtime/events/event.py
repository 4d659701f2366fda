"""What a worker tells the learner."""

from typing import NamedTuple

from pyfmrt.runtime.wire.record_types import RecordType


class Event(NamedTuple):
    """An impression or a click, from the call that makes it to the join."""

    type: int
    id: bytes
    time: float
    row: bytes = b""  # packed; an impression's alone

    @property
    def is_click(self) -> bool:
        return self.type == RecordType.CLICK

    def record(self) -> tuple[object, ...]:
        """As event files and the journal hold it. `Event(*record)` reads it back."""
        return self[:3] if self.is_click else self[:]
