"""How events reach the learner. A transport has a sink for each worker, and a source for the learner."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from pyfmrt.runtime.events.event import Event


class Delivery(NamedTuple):
    """Some of one worker's events."""

    time: float  # of the earliest
    stream: str
    end: int  # the stream's cursor after them
    dropped: int  # by the worker, since its last delivery
    events: list[Event]


class Sink(Protocol):
    def send(self, event: Event) -> None:
        """Never waits for a disk or a network."""

    def close(self) -> None:
        """Delivers what was sent."""

    def stats(self) -> dict[str, int]: ...


class Source(Protocol):
    """The learner keeps a cursor for each stream in its state, so that it takes each event once."""

    address: str
    gone: list[str]  # streams that have a cursor, but are no longer there

    def deliveries(self, cursors: Mapping[str, int]) -> Iterator[Delivery]:
        """What lies beyond the cursors now, in order of time across the workers."""

    @property
    def awaits_acknowledgement(self) -> bool: ...

    def acknowledge(self) -> None:
        """All that was delivered is flushed, and may be deleted."""

    def close(self) -> None: ...
