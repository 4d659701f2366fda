"""A worker's read-only copy of the learner's model."""

import logging
import os
import threading
import time as system_time
from collections.abc import Callable
from typing import Any

from pyfmrt.errors import Error, InputError, ModelFileError
from pyfmrt.runtime import background, served, system
from pyfmrt.runtime.events import event, open_sink
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.feed import listing
from pyfmrt.runtime.feed.follower import Follower, Version
from pyfmrt.runtime.scoring_calls import ScoringCalls
from pyfmrt.runtime.wire import records
from pyfmrt.scorer import engine_of
from pyfmrt.util import checks, files, forks


class Replica(ScoringCalls):
    """Scores with the newest version in the folder `feed`, which `Runtime.publish` writes.

    A thread follows the feed every `refresh_every` seconds. With None, only `refresh` does. `events` is the learner's
    folder or Redis URL, and impressions are dropped once it holds `max_event_bytes`. `clock` dates the events that have
    no time. While the feed is empty, `version` is None and scoring raises.
    """

    def __init__(
        self,
        feed: files.PathArgument,
        *,
        events: files.PathArgument | None = None,
        refresh_every: float | None = 1.0,
        max_event_bytes: int = 2 << 30,
        clock: Callable[[], float] = system_time.time,
    ) -> None:
        self._feed = system.absolute(feed)
        self._clock = records.checked_clock(clock)
        self._interval = None if refresh_every is None else checks.number("refresh_every", refresh_every, 1e-3, 1e6)
        max_bytes = checks.whole_number("max_event_bytes", max_event_bytes, 1, 2**62)
        self._faults = FaultLog("feed_errors", "write_errors")
        self._sink = None if events is None else open_sink(events, max_bytes, self._faults)
        self._follower = Follower(self._faults)
        self._current: Version | None = None
        self._held = self._closed = False
        self._lock = threading.RLock()
        self._withhold(f"{files.printable(self._feed)}: no version has been read from this feed yet")
        if not os.path.isdir(self._feed):
            logging.getLogger("pyfmrt").warning("%s: there is no such feed yet", files.printable(self._feed))
        self._moved = False  # since the last call to `refresh`
        self.refresh()
        self._start_refreshing()
        forks.register(self)  # so that a child follows the feed before its first call

    def _start_refreshing(self) -> None:
        self._refresher: background.Repeater | None = None
        if self._interval is not None and not self._closed:
            self._refresher = background.Repeater("pyfmrt-refresh", Replica._refresh_unless_held, self, self._interval)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._start_refreshing()

    @property
    def version(self) -> int | None:
        """The version being served."""
        self._check_fork()
        current = self._current
        return None if current is None else current.number

    def refresh(self, version: int | None = None) -> bool:
        """Goes to the newest version that can be read, and says whether it has moved since the last call.

        With `version` it goes to that one, or raises, and stays there until the next call. That version may still have
        tokens that were erased later.
        """
        if version is not None:
            version = checks.whole_number("version", version, 1, listing.MAX_VERSION)
        self._check_fork()
        with background.uninterrupted(), self._lock:
            entries = self._entries()
            if version is None:
                self._move_to(self._follower.newest(entries, self._current))
            else:
                self._move_to(self._follower.exactly(version, entries, self._current))
            self._held = version is not None
            moved, self._moved = self._moved, False
            return moved

    def _entries(self) -> list[listing.FeedFile]:
        try:
            with files.reporting(self._feed, ModelFileError):
                return listing.entries(self._feed)
        except ModelFileError as error:
            self._faults.report("feed_errors", error)
            return []

    def _move_to(self, version: Version | None) -> None:
        if version is None or version is self._current:
            return
        model = version.model()
        if self._current is not None:
            engine_of(model).take_counts_from(engine_of(self.model))
        self._serve(model)
        self._current, self._moved = version, True

    def _refresh_unless_held(self) -> bool:
        if (lock := self._lock).acquire(blocking=False):  # its holder may be waiting for this thread to end
            try:
                if not self._held and not self._closed:
                    self._move_to(self._follower.newest(self._entries(), self._current))
            except Exception as error:  # out of memory, say: the next round may fare better
                self._faults.report("feed_errors", error)
            finally:
                lock.release()
        return True

    def impression(
        self,
        impression_id: str | bytes | int,
        row: Any,
        time: float | None = None,
        *,
        weight: float = 1.0,
        score: float | None = None,
    ) -> None:
        """See `Runtime.impression`. It only queues the event, along with the version being served."""
        record = event.impression(self.model, impression_id, row, self._time(time), weight, score, self.version)
        self._send(record, time is None)

    def outcome(
        self, impression_id: str | bytes | int, name: str, value: float = 1.0, time: float | None = None
    ) -> None:
        """See `Runtime.outcome`. The impression may have gone through any worker."""
        self._send(event.outcome(impression_id, name, value, self._time(time)), time is None)

    def click(self, impression_id: str | bytes | int, time: float | None = None) -> None:
        """See `Runtime.click`."""
        self.outcome(impression_id, "click", 1.0, time)

    def _time(self, time: float | None) -> float:
        return records.checked_event_time(self._clock() if time is None else time)

    def _send(self, record: records.Record, clocked: bool) -> None:
        if self._sink is None:
            raise InputError("this Replica has no way to the learner: give both the same folder or URL as `events`")
        if self._closed:
            raise Error("this Replica is closed")
        self._sink.send(record, clocked)

    def stats(self) -> dict[str, Any]:
        """Returns the model's and the switch's counters, and these.

        - "version" is being served, "age_seconds" is its age, and "held" says whether `refresh` has pinned it.
        - "lag_versions" and "lag_seconds" say how far the feed is ahead. "overlay_features" counts the ids held outside
            the shared snapshot.
        - "events", "queued_events" and "dropped_events" are this process's.
        - "feed_errors" and "write_errors" count faults, and "last_error" has the latest.
        """
        self._check_fork()
        current, entries, now = self._current, self._entries(), system_time.time()
        ahead = [entry for entry in entries if current is None or entry.version > current.number]
        return {
            **({} if current is None else served.stats(self.model)),
            "version": None if current is None else current.number,
            "held": self._held,
            "lag_versions": ahead[-1].version - (0 if current is None else current.number) if ahead else 0,
            "lag_seconds": max(now - ahead[0].modified, 0.0) if ahead else 0.0,
            "age_seconds": None if current is None else max(now - current.entry.modified, 0.0),
            "overlay_features": 0 if current is None else current.patched_ids,
            **({} if self._sink is None else self._sink.stats()),
            **self._faults.stats(),
        }

    def close(self) -> None:
        """Writes the queued events and stops refreshing in the background. Scoring goes on working."""
        self._check_fork()
        self._closed = True
        if self._refresher is not None:
            self._refresher.stop()
        if self._sink is not None:
            self._sink.close()

    def __enter__(self) -> "Replica":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Replica of {self._feed!r} at version {self.version}>"
