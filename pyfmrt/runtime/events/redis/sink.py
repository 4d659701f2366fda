"""A worker's end of the stream. Each entry is a block of events, as in an event file."""

import contextlib
import os
import time

from pyfmrt.runtime.events import blocks
from pyfmrt.runtime.events.queued_sink import OUTCOME_RESERVE, Parcel, QueuedSink
from pyfmrt.runtime.events.redis import members
from pyfmrt.runtime.events.redis.client import Client
from pyfmrt.runtime.events.redis.entries import BLOCK
from pyfmrt.runtime.events.redis.url import Url
from pyfmrt.runtime.fault_log import FaultLog

_BLOCK_BYTES = 1 << 16
_RECOUNT_SECONDS = 0.25
_RECOUNT_BYTES = 1 << 20
_SAMPLES = 1000  # of the stream's nodes, from which the server estimates its size
_IDLE_SECONDS = 60.0  # without an event, after which a worker signs off


class RedisSink(QueuedSink):
    """The stream may grow to about `max_bytes`. It is never trimmed here, which would drop unread outcomes."""

    def __init__(self, url: Url, max_bytes: int, faults: FaultLog) -> None:
        self._url, self._max_bytes = url, max_bytes
        super().__init__(str(url), faults, min(_BLOCK_BYTES, max_bytes // OUTCOME_RESERVE))

    def _after_fork(self) -> None:
        super()._after_fork()
        self._name = f"pyfmrt-{os.urandom(8).hex()}"
        self._client = Client(self._url, self._name)
        self._used = self._uncounted = self._serial = 0
        self._recount_at = self._beat_at = self._idle_at = 0.0
        self._is_member = self._holds = False

    def _deliver(self, parcel: Parcel) -> None:
        block, now = blocks.block_of(parcel, self._serial), time.monotonic()
        reserve = 0 if parcel.is_urgent else self._max_bytes // OUTCOME_RESERVE
        self._idle_at = now + _IDLE_SECONDS
        if self._uncounted > _RECOUNT_BYTES or now > self._recount_at:
            (size,) = self._client.run(("MEMORY", "USAGE", self._url.stream, "SAMPLES", _SAMPLES))
            self._used, self._uncounted, self._recount_at = size or 0, 0, now + _RECOUNT_SECONDS
        if self._used + self._uncounted + len(block) + reserve > self._max_bytes:
            raise OSError(f"{self._url}: it is full: is every learner polling and flushing?")
        self._beat_if_due()  # first, so that no learner has an impression from a worker that it does not know
        self._client.run(("XADD", self._url.stream, "*", BLOCK, block))
        self._uncounted, self._serial = self._uncounted + len(block), self._serial + 1

    def _beat_if_due(self) -> None:
        if time.monotonic() >= self._beat_at:
            self._client.run(members.heartbeat(self._url, self._name, self._holds))
            self._is_member, self._beat_at = True, time.monotonic() + members.HEARTBEAT_SECONDS

    def _note_held(self, since: float | None) -> None:
        if self._holds != (since is not None):
            self._holds, self._beat_at = since is not None, 0.0
        if self._is_member or self._holds:
            with contextlib.suppress(OSError):  # to the learners, silence says the same
                self._beat_if_due()

    def _rest(self, closing: bool) -> bool:
        if closing:
            self._idle_at = 0.0
        if self._holds or time.monotonic() < self._idle_at:
            return False
        try:
            if self._is_member:
                self._client.run(members.sign_off(self._url, self._name))
        except OSError:
            return False
        self._is_member, self._beat_at = False, 0.0
        self._client.close()
        return True
