"""A worker's end of the events folder. Requests only queue events; a thread of the sink's own meets the disk."""

import os
import re
import threading
import time
import weakref
from collections import deque

from pyfmrt.runtime import system
from pyfmrt.runtime.events.event import Event
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.wire import frames
from pyfmrt.runtime.wire.records import pack
from pyfmrt.util._sync import ForkAware

MAX_QUEUED_BYTES = 16 << 20
_EVENT_OVERHEAD = 200  # bytes of Python objects around a queued event
_BLOCK_BYTES = 1 << 18
_FILE_BYTES = 4 << 20
_FILE_SECONDS = 10.0  # the learner deletes only closed files, so this bounds how long their rows lie there
_WRITE_SECONDS = 0.02
_RECOUNT_SECONDS = 0.25
_RECOUNT_BYTES = 1 << 20  # each worker can overfill the folder by about this much
_CLICK_RESERVE = 8  # one part in this many is kept for clicks: a lost one is a wrong label, a lost impression none
_NAME = re.compile(r"events-[0-9a-f]{32}\.log")

_sinks: "weakref.WeakValueDictionary[int, FolderSink]" = weakref.WeakValueDictionary()


def new_name() -> str:
    return f"events-{time.time_ns():016x}{os.urandom(8).hex()}.log"


def event_files(folder: str) -> dict[str, int]:
    """Each file's size, by name."""
    return {name: status.st_size for name, status in system.regular_files(folder, _NAME)}


def write_queued(folder: str) -> None:
    """Of this process's sinks. A learner beside them would otherwise close windows whose clicks are still queued."""
    for reference in _sinks.valuerefs():
        if (sink := reference()) is not None and sink.folder == folder:
            sink.drain()


class FolderSink(ForkAware):
    """Events that fit neither the queue nor `max_bytes` of folder are dropped, and the learner is told how many."""

    def __init__(self, folder: str, max_bytes: int, faults: FaultLog) -> None:
        self.folder, self._max_bytes, self._faults = folder, max_bytes, faults
        self._after_fork()
        _sinks[id(self)] = self

    def _after_fork(self) -> None:
        """What the parent had queued is the parent's to send."""
        self._queue: deque[tuple[Event, int]] = deque()
        self._queued_bytes = self._sent = self._dropped = self._dropped_told = 0
        self._queue_lock, self._disk_lock = threading.Lock(), threading.Lock()
        self._writing = False
        self._file: system.Handle | None = None
        self._size = self._serial = 0
        self._used = self._uncounted = 0  # bytes in the folder at the last count, and written by this process since
        self._opened_at = self._recount_at = 0.0

    def send(self, event: Event) -> None:
        self._check_fork()
        size = len(event.id) + len(event.row) + _EVENT_OVERHEAD
        reserve = 0 if event.is_click else MAX_QUEUED_BYTES // _CLICK_RESERVE
        with self._queue_lock:
            if self._queued_bytes + size + reserve > MAX_QUEUED_BYTES:
                self._dropped += 1
            else:
                self._queue.append((event, size))
                self._queued_bytes += size
            was_writing, self._writing = self._writing, True
        if not was_writing:
            try:
                # Not a daemon: a process that ends in good order waits for its last events.
                threading.Thread(target=self._write_while_busy, name="pyfmrt-events", daemon=False).start()
            except RuntimeError as error:
                self._writing = False
                self._faults.report("write_errors", f"events stay queued: {error}")

    def _write_while_busy(self) -> None:
        while True:
            try:
                self.drain(close=not threading.main_thread().is_alive())
            except Exception as error:  # out of memory, say: the next event starts a new thread
                self._writing = False
                self._faults.report("write_errors", error)
                return
            time.sleep(_WRITE_SECONDS)
            with self._queue_lock:
                if not self._queue and self._file is None:
                    self._writing = False
                    return

    def drain(self, close: bool = False) -> None:
        """Writes what is queued now."""
        self._check_fork()
        with self._disk_lock:
            left = len(self._queue)
            while left:
                events = self._take(left)
                left -= len(events)
                self._write(events)
            if self._dropped > self._dropped_told:
                self._write([])
            if close or time.monotonic() - self._opened_at > _FILE_SECONDS:
                self._close_file()

    def close(self) -> None:
        self.drain(close=True)

    def _take(self, most: int) -> list[Event]:
        events: list[Event] = []
        taken = 0
        while len(events) < most and taken <= min(_BLOCK_BYTES, self._max_bytes // _CLICK_RESERVE):
            event, size = self._queue.popleft()
            events.append(event)
            taken += size
        with self._queue_lock:
            self._queued_bytes -= taken
        return events

    def _write(self, events: list[Event]) -> None:
        cause = "it is full: is the learner polling and flushing?"
        try:
            if self._append(events, reserve=self._max_bytes // _CLICK_RESERVE):
                return
            clicks = [event for event in events if event.is_click]
            lost = len(events) - (len(clicks) if clicks and self._append(clicks, reserve=0) else 0)
        except OSError as error:
            cause, lost = error.strerror or str(error), len(events)
            self._close_file()
        if lost:
            self._faults.report("write_errors", f"{self.folder}: events are being dropped: {cause}")
            with self._queue_lock:
                self._dropped += lost

    def _append(self, events: list[Event], reserve: int) -> bool:
        """False if that would leave the folder less room than `reserve`."""
        dropped = self._dropped
        block = frames.framed(pack([dropped - self._dropped_told, [event.record() for event in events]]), self._serial)
        if self._uncounted > _RECOUNT_BYTES or time.monotonic() > self._recount_at:
            os.makedirs(self.folder, exist_ok=True)
            self._used, self._uncounted = sum(event_files(self.folder).values()), 0
            self._recount_at = time.monotonic() + _RECOUNT_SECONDS
        if self._used + self._uncounted + len(block) + reserve > self._max_bytes:
            self._close_file()  # or the learner could not make room
            return False
        self._opened().write_at(block, self._size)
        self._size, self._uncounted = self._size + len(block), self._uncounted + len(block)
        self._serial, self._sent, self._dropped_told = self._serial + 1, self._sent + len(events), dropped
        return True

    def _opened(self) -> system.Handle:
        if self._file is None or self._size >= _FILE_BYTES or os.fstat(self._file.descriptor).st_nlink == 0:
            self._close_file()
            file = system.Handle(os.path.join(self.folder, new_name()), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            file.lock()  # held until the file is closed, which tells the learner that more may come
            self._file, self._size, self._opened_at = file, 0, time.monotonic()
        return self._file

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.unlock()

    def stats(self) -> dict[str, int]:
        self._check_fork()
        return {"events": self._sent, "queued_events": len(self._queue), "dropped_events": self._dropped}
