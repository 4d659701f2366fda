"""A learner's end of the stream. Its position is a cursor in its own state, so it takes each entry once.

The server counts the entries that were ever added. Where that count and the learner's differ, some are missing.
"""

import itertools
import logging
import math
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from pyfmrt.errors import InputError, ModelFileError
from pyfmrt.runtime.events import queued_sink
from pyfmrt.runtime.events.redis import entries
from pyfmrt.runtime.events.redis.client import Client
from pyfmrt.runtime.events.redis.members import EntryId, Members, Position, entry_id, id_text, position_of
from pyfmrt.runtime.events.redis.server import Server, Stream, kept_all, server_of, stream_after
from pyfmrt.runtime.events.redis.url import Url
from pyfmrt.runtime.events.transport import Delivery
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.state.state import State

_PAGE_BYTES = 2 << 20
_FIRST_PAGE, _MAX_PAGE = 32, 1000  # entries
_SETTLE_SECONDS = 3.0  # after an outage, in which writers deliver the outcomes that they have held
_TRIM_SECONDS = 10.0  # with the next, when it asks for a flush so that entries can be deleted
_TRIM_BYTES = 4 << 20
_SEEN_SECONDS = 60
_MISSING = "entries are missing: the stream was trimmed or deleted, or this learner was away for a day"
_RESTARTED = (
    "the server has restarted or failed over, and may have lost entries: "
    "does it have `appendonly yes` and `appendfsync always`, and allow CONFIG GET?"
)


class RedisSource:
    """A cursor's name holds the position, and its value counts up, so that the highest is the one that holds."""

    def __init__(self, url: Url, consumer: str, state: State, clock: Callable[[], float], faults: FaultLog) -> None:
        self.address, self._url, self._state, self._clock, self._faults = str(url), url, state, clock, faults
        self._client = Client(url)
        self._members = Members(self._client, url, consumer)
        self._prefix = f"redis {url.db} {quote(url.stream)} "
        self._serial, self._position = max(self._own(state.cursors).values(), default=(0, None))
        self._flushed = self._position
        self._acknowledged: Position | None = None
        self._fresh_after: EntryId | None = None
        self._failure: OSError | None = None
        self._was_down = False
        self._outage_end = self._seen = -math.inf
        self._trim_at, self._untrimmed_bytes = math.inf, 0
        self.gone: list[str] = []
        self.blocked: str | None = None
        try:
            self._open()
        except PermissionError as error:
            self.close()
            raise InputError(str(error)) from None
        except OSError as error:
            self._fail(error)

    def _open(self) -> None:
        stream = self._register(server_of(self._client, self._url))
        self._fresh_after = stream.last
        if not stream.added:  # which is all that a mistyped name shows
            logging.getLogger("pyfmrt").warning("%s: there is no such stream yet", self.address)

    def close(self) -> None:
        self._client.close()

    def _own(self, cursors: Mapping[str, int]) -> dict[str, tuple[int, Position | None]]:
        names = [name for name in cursors if name.startswith(self._prefix)]
        return {name: (cursors[name], position_of(name.removeprefix(self._prefix).encode())) for name in names}

    def _register(self, server: Server) -> Stream:
        """From then on no learner deletes what this one has yet to flush.

        The stream is looked at after the heartbeats, so that it has all that the workers had sent by then.
        """
        self._members.read()
        stream, _ = stream_after(self._client, self._url)
        if self._flushed is None:
            first = Position((0, 0), stream.added - stream.length, server.run)
            self._position = self._flushed = self._members.own_position or first
        if self._members.own_position is None:
            self._members.note_position(self._flushed, self._clock())
        return stream

    def _fail(self, error: OSError) -> None:
        self._failure, self._was_down, self._fresh_after = error, True, None
        self._block(error)

    def _block(self, cause: object) -> None:
        self.blocked = str(cause)
        self._faults.report("event_errors", f"no window closes for now: {cause}")

    def connect(self) -> None:
        try:
            self._client.run(("PING",))
        except OSError as error:
            self._failure = error
        else:
            self._failure = None

    def deliveries(self, cursors: Mapping[str, int]) -> Iterator[Delivery]:
        self.blocked = None
        self._serial, self._position = max(self._own(cursors).values(), default=(0, self._position))
        try:
            if self._failure is not None:
                raise OSError(str(self._failure))
            queued_sink.write_queued(self.address)
            yield from self._deliveries()
        except OSError as error:
            self._fail(error)
        except ModelFileError as error:
            self._block(error)
        self.gone = [name for name, (serial, _) in self._own(cursors).items() if serial < self._serial]

    def _deliveries(self) -> Iterator[Delivery]:
        server = server_of(self._client, self._url)
        end = self._register(server)
        has_restarted = self._at.run != server.run
        if self._was_down or has_restarted:
            self._outage_end, self._was_down = server.now, False
        if self._members.workers_are_behind(server.now, self._outage_end):
            self._block(f"{self.address}: a worker is silent, or cannot write its outcomes")
        elif 0 <= server.now - self._outage_end < _SETTLE_SECONDS:
            self.blocked = "the server has only just come back"

        # The cause of a gap that may lie anywhere before the end.
        doubt = _RESTARTED if has_restarted and not kept_all(self._client, server) else None
        if doubt and server.kept_none:
            yield self._loss(doubt, server, end.first)
            yield from self._move(self._at._replace(entries=end.added - end.length, run=server.run))
            doubt = None
        if end.deleted > self._at.id and end.next_after(self._at.id) != self._at.entries:
            doubt = _MISSING
        if end.added and end.last < self._at.id:  # it has gone back in time, and would give ids that were read already
            yield self._loss(doubt or _MISSING, server, None)
            self._client.run(("XSETID", self._url.stream, id_text(self._at.id)))
        for delivery in self._pages(server, end):
            if doubt:  # before each delivery, for which the learner may close windows to make room
                yield self._loss(doubt, server, self._at.id)
            yield delivery
        if doubt or self._at.entries != end.added:
            yield self._loss(doubt or _MISSING, server, self._at.id if end.length else None)
        if (final := Position(max(self._at.id, end.last), end.added, server.run)) != self._at:
            yield from self._move(final)
        if server_of(self._client, self._url).run != server.run:
            raise OSError(f"{self.address}: the server has restarted")
        self._fresh_after = end.last

    @property
    def _at(self) -> Position:
        assert self._position is not None
        return self._position

    def _pages(self, server: Server, end: Stream) -> Iterator[Delivery]:
        count, offset = _FIRST_PAGE, self._clock() - server.now
        while self._at.id < end.last:
            read = "XRANGE", self._url.stream, "(" + id_text(self._at.id), id_text(end.last), "COUNT", count
            stream, (page,) = stream_after(self._client, self._url, read)
            if not page:
                return
            before = stream.next_after(self._at.id)
            if before not in (None, self._at.entries) and stream.first == entry_id(page[0][0]):
                yield self._loss(_MISSING, server, stream.first)
                yield from self._move(self._at._replace(entries=before or 0))
            size = sum(map(len, itertools.chain.from_iterable(map(operator.itemgetter(1), page))))
            self._untrimmed_bytes += size
            count = max(min(_PAGE_BYTES * len(page) // (size + 1), 4 * count, _MAX_PAGE), 1)
            yield from self._page(page, server, offset)

    def _page(self, page: list[Any], server: Server, offset: float) -> Iterator[Delivery]:
        """Events in JSON that follow each other go in one delivery. `offset` turns the server's time into ours."""
        events: list[bytes] = []
        (_, taken, run), clocked = self._at, False

        def up_to(count: int) -> Position:
            return Position(entry_id(page[count - 1][0]), taken + count, run)

        for at, event in enumerate(entries.ordinary_events(page, self._state, server.now, offset)):
            block, fault, is_loss = None, None, False
            if event is None:
                added = min(entry_id(page[at][0])[0] / 1000, server.now) + offset
                event, block, fault, is_loss = entries.contents_of(page[at][1], self._state, added, self.address)
            if events and (block or is_loss or (event and event[1] != clocked)):
                yield from self._move(up_to(at), entries.delivery_of(events, clocked))
                events = []
            if is_loss:
                yield self._loss(str(fault), server, entry_id(page[at][0]))
            elif fault:
                self._faults.report("event_errors", f"{self.address}: {fault}")
            if block:
                yield from self._move(up_to(at + 1), block)
            elif event:
                events.append(event[0])
                clocked = event[1]
        if (end := up_to(len(page))).id != self._at.id:
            yield from self._move(end, entries.delivery_of(events, clocked))

    def _move(self, position: Position, delivery: Delivery | None = None) -> Iterator[Delivery]:
        """The position counts only once the learner has taken the delivery, since it may flush just before."""
        fresh = self._fresh_after is not None and self._at.id >= self._fresh_after
        name, serial = f"{self._prefix}{position}", self._serial + 1
        yield (delivery or Delivery(-math.inf, "", 0))._replace(stream=name, end=serial, fresh=fresh)
        self._position, self._serial = position, serial
        self._trim_at = min(self._trim_at, time.monotonic() + _TRIM_SECONDS)

    def _loss(self, cause: str, server: Server, until: EntryId | None) -> Delivery:
        """Of outcomes from here to that entry, or to the present. Its span is in the events' own time."""
        self._faults.report("event_errors", f"{self.address}: {cause}")
        join, last_read = self._state.join, min(self._at.id[0] / 1000, server.now)
        seconds = max(min(until[0] / 1000 if until else math.inf, server.now) - last_read, 0) if last_read else 0
        newest = max(join.newest, join.newest_outcome)
        last = max(min(newest + seconds, self._clock()), join.newest)
        return Delivery(-math.inf, f"{self._prefix}{self._at}", self._serial, lost=(-math.inf, last))

    @property
    def awaits_acknowledgement(self) -> bool:
        return self._untrimmed_bytes >= _TRIM_BYTES or time.monotonic() >= self._trim_at

    def acknowledge(self) -> None:
        self._flushed, now = self._position, self._clock()
        self._trim_at, self._untrimmed_bytes = time.monotonic() + _SEEN_SECONDS, 0
        is_due = self._flushed != self._acknowledged or abs(now - self._seen) >= _SEEN_SECONDS
        if self._flushed is None or self._failure is not None or not is_due:
            return
        try:
            self._members.note_position(self._flushed, now)
            dropped = self._members.trim(now)
        except OSError as error:
            self._fail(error)
            return
        self._acknowledged, self._seen = self._flushed, now
        if dropped:
            self._faults.report(
                "event_errors", f"{self.address}: a learner has taken no events for a day, and is dropped"
            )
