"""The half of a sink that every transport shares. Requests only queue events, and a thread delivers them.

The thread takes no lock that a request holds, so a signal handler may close the sink in the middle of a request.
"""

import math
import threading
import weakref
from collections import deque
from typing import NamedTuple

from pyfmrt.runtime import background
from pyfmrt.runtime.events.event import is_outcome
from pyfmrt.runtime.events.transport import Span
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.wire.records import Record, pack
from pyfmrt.util._sync import ForkAware

MAX_QUEUED_BYTES = 16 << 20
OUTCOME_RESERVE = 8  # one part in this many is kept for outcomes: a lost one is a wrong label, a lost impression none
_EVENT_OVERHEAD = 100  # bytes of Python objects around a queued event
_WRITE_SECONDS = 0.02
_CLOSE_SECONDS = 10  # for which closing waits for a write that hangs

_Queued = tuple[bytes, bool, float | None]  # the packed event, whether the clock dated it, and an outcome's time
_busy: "set[QueuedSink]" = set()  # a sink outlives its replica until its events are out
_sinks: "weakref.WeakValueDictionary[int, QueuedSink]" = weakref.WeakValueDictionary()


class Parcel(NamedTuple):
    events: list[bytes]
    clocked: bool
    dropped: int
    lost: Span | None
    is_urgent: bool  # it has only outcomes, or news of lost ones, and may use the reserve


def write_queued(address: str) -> None:
    """Of this process's sinks. A learner beside them would otherwise close windows whose clicks are still queued."""
    for reference in _sinks.valuerefs():
        if (sink := reference()) is not None and sink.address == address:
            sink.drain()


class QueuedSink(ForkAware):
    """Impressions that cannot be delivered are dropped. Outcomes are held, for as long as the queue has room."""

    def __init__(self, address: str, faults: FaultLog, parcel_bytes: int) -> None:
        self.address, self._faults, self._parcel_bytes = address, faults, parcel_bytes
        self._after_fork()
        _sinks[id(self)] = self
        background.flush_at_exit(self, QueuedSink.close)

    def _deliver(self, parcel: Parcel) -> None:
        """Raises OSError if it cannot."""
        raise NotImplementedError

    def _note_held(self, since: float | None) -> None:
        """Tells the learner, if it can, that outcomes from this time on are undelivered; with None, that none is."""

    def _rest(self, closing: bool) -> bool:
        """After each round. False while it has something to come back for."""
        return True

    def _after_fork(self) -> None:
        """What the parent had queued is the parent's to send."""
        self._queue: deque[_Queued] = deque()
        self._held: deque[list[_Queued]] = deque()  # parcels of outcomes
        self._lost: Span | None = None
        self._queue_lock, self._write_lock = threading.RLock(), threading.RLock()
        self._queued_bytes = self._refused = 0  # only requests change these,
        self._freed_bytes = self._sent = self._undelivered = self._dropped_told = 0  # and only the writer these
        self._lost_told: Span | None = None
        self._held_since = math.inf
        self._writing = self._draining = False

    def send(self, event: Record, clocked: bool) -> None:
        self._check_fork()
        packed, time = pack(event), event[2] if is_outcome(event) else None
        size = len(packed) + _EVENT_OVERHEAD
        reserve = MAX_QUEUED_BYTES // OUTCOME_RESERVE if time is None else 0
        with self._queue_lock:
            if self._queued_bytes - self._freed_bytes + size + reserve <= MAX_QUEUED_BYTES:
                self._queued_bytes += size
                self._queue.append((packed, clocked, time))
            else:
                self._refused += 1
                if time is not None:
                    first, last = self._untold_loss() or (time, time)
                    self._lost = min(first, time), max(last, time)
            if not self._writing:
                self._start_writing()

    def _untold_loss(self) -> Span | None:
        return None if (lost := self._lost) is self._lost_told else lost

    def _start_writing(self) -> None:
        self._writing = True
        _busy.add(self)
        try:
            background.Repeater("pyfmrt-events", QueuedSink._write_round, self, _WRITE_SECONDS)
        except RuntimeError as error:
            self._writing = False
            self._faults.report("write_errors", f"events stay queued: {error}")

    def _write_round(self) -> bool:
        """False once the thread has nothing left to do. The next event starts another."""
        try:
            with self._write_lock:
                self._write_queued()
                if not self._rest(closing=False) or self._held or self._untold_loss():
                    return True
        except Exception as error:  # out of memory, say
            self._faults.report("write_errors", error)
            return True
        _busy.discard(self)
        self._writing = False
        if not self._queue:
            return False
        self._writing = True
        _busy.add(self)
        return True

    def drain(self) -> bool:
        self._check_fork()
        dropped = self._dropped
        with self._write_lock:
            self._write_queued()
            return not self._held and self._dropped == dropped

    def close(self) -> None:
        self._check_fork()
        if self._write_lock.acquire(timeout=_CLOSE_SECONDS):
            try:
                if self._write_queued():
                    self._rest(closing=True)
            finally:
                self._write_lock.release()

    def _write_queued(self) -> bool:
        """False if a signal handler has interrupted this very call."""
        if self._draining:
            return False
        try:
            self._draining = True
            while self._held and self._try(self._held[0], is_urgent=True):
                self._held.popleft()
            left = len(self._queue)
            while left:
                taken = self._take(left)
                left -= len(taken)
                for clocked in (True, False):
                    if events := [event for event in taken if event[1] == clocked]:
                        self._write(events)
            if self._dropped > self._dropped_told:
                self._try([], is_urgent=True)
            lost = self._untold_loss()
            self._held_since = self._held_since if self._held else math.inf
            since = min(self._held_since, lost[0] if lost else math.inf)
            self._note_held(None if since == math.inf else since)
        finally:
            self._draining = False
        return True

    def _take(self, most: int) -> list[_Queued]:
        taken: list[_Queued] = []
        size = 0
        while len(taken) < most and size <= self._parcel_bytes:
            taken.append(self._queue.popleft())
            size += len(taken[-1][0])
        return taken

    def _write(self, events: list[_Queued]) -> None:
        if self._try(events, is_urgent=False):
            return
        outcomes = [event for event in events if event[2] is not None]
        self._undelivered += len(events) - len(outcomes)
        self._free([event for event in events if event[2] is None])
        if outcomes and not self._try(outcomes, is_urgent=True):
            self._held.append(outcomes)
            self._held_since = min(self._held_since, *(time for _, _, time in outcomes if time is not None))

    def _try(self, events: list[_Queued], is_urgent: bool) -> bool:
        dropped, lost, clocked = self._dropped, self._untold_loss(), bool(events) and events[0][1]
        try:
            self._deliver(
                Parcel([event[0] for event in events], clocked, dropped - self._dropped_told, lost, is_urgent)
            )
        except OSError as error:
            self._faults.report("write_errors", f"impressions are being dropped, and outcomes held: {error}")
            return False
        self._sent, self._dropped_told, self._lost_told = self._sent + len(events), dropped, lost or self._lost_told
        self._free(events)
        return True

    def _free(self, events: list[_Queued]) -> None:
        self._freed_bytes += sum(len(event[0]) + _EVENT_OVERHEAD for event in events)

    @property
    def _dropped(self) -> int:
        return self._refused + self._undelivered

    def stats(self) -> dict[str, int]:
        self._check_fork()
        queued = len(self._queue) + sum(map(len, list(self._held)))
        return {"events": self._sent, "queued_events": queued, "dropped_events": self._dropped}
