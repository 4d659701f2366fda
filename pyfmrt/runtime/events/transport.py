"""How events reach the learners. A transport has a sink for each worker, and a source for each learner."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from pyfmrt.runtime.wire.records import Record

Span = tuple[float, float]  # of time. An infinite end stands for the present


class Delivery(NamedTuple):
    """Some of one worker's events."""

    time: float  # of the earliest
    stream: str
    end: int  # the stream's cursor after them
    events: bytes = b""  # packed records, end to end, which `survey` has passed
    size: int = 0  # their number
    dropped: int = 0  # by the worker, since its last delivery
    lost: Span | None = None  # in which outcomes may have been lost
    clocked: bool = False  # whether the worker's clock dated them, and not its caller
    fresh: bool = False  # whether they were sent after the source was opened


class Sink(Protocol):
    def send(self, event: Record, clocked: bool) -> None:
        """Never waits for a disk or a network."""

    def drain(self) -> bool:
        """Delivers what was sent. False if some of it was dropped, or is still held."""

    def close(self) -> None:
        """Drains, and lets go of its files."""

    def stats(self) -> dict[str, int]: ...


class Source(Protocol):
    """The learner keeps a cursor for each stream in its state, so that it takes each event once."""

    address: str
    gone: list[str]  # streams that have a cursor, but are no longer there
    blocked: str | None  # why the last deliveries may have lacked outcomes that are still to come

    def connect(self) -> None:
        """Before a poll takes the learner's lock, so that nobody else waits while a server does not answer."""

    def deliveries(self, cursors: Mapping[str, int]) -> Iterator[Delivery]:
        """What lies beyond the cursors now, in order of time across the workers."""

    @property
    def awaits_acknowledgement(self) -> bool: ...

    def acknowledge(self) -> None:
        """This learner has flushed all that was delivered. What every learner has flushed may be deleted."""

    def close(self) -> None: ...
