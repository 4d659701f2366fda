"""The learner's end of the events folder. Each worker appends to files of its own, which it keeps locked."""

import heapq
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime import system
from pyfmrt.runtime.fault_log import Problems
from pyfmrt.runtime.wire import frames, validation
from pyfmrt.runtime.wire.records import MALFORMED, Record, unpack

_NAME = re.compile(r"events-[0-9a-f]{32}\.log")
_UNCLAIMED_SECONDS = 60  # an empty file may be one that its worker is about to lock


def new_name() -> str:
    return f"events-{time.time_ns():016x}{os.urandom(8).hex()}.log"


def event_files(folder: str) -> dict[str, int]:
    """Each file's size, by name."""
    return {name: status.st_size for name, status in system.regular_files(folder, _NAME)}


class Delivery(NamedTuple):
    """One block of one worker's events."""

    time: float  # of the earliest
    name: str
    end: int
    dropped: int
    events: tuple[Record, ...]


def _delivery(name: str, block: frames.Block) -> Delivery | None:
    try:
        contents = unpack(block.payload)
    except MALFORMED:
        return None
    if not validation.is_event_block(contents):
        return None
    dropped, events = contents
    return Delivery(min((event[2] for event in events), default=-float("inf")), name, block.end, dropped, events)


class Inbox:
    def __init__(self, folder: str, problems: Problems) -> None:
        self.folder, self._problems = folder, problems
        self._lock = system.locked_folder(folder, "another Runtime is taking the events from this folder")
        self.spent: set[str] = set()  # closed by their workers and read to the end
        self.gone: list[str] = []  # have a cursor, but are no longer there

    def close(self) -> None:
        self._lock.unlock()

    def deliveries(self, cursors: Mapping[str, int]) -> Iterator[Delivery]:
        """What lies beyond the cursors now, in order of time across the workers."""
        try:
            os.makedirs(self.folder, exist_ok=True)
            names = event_files(self.folder)
        except OSError as error:
            self._problems.report("event_errors", f"{self.folder}: {error.strerror}")
            return iter(())
        self.gone = [name for name in cursors if name not in names]
        unread = [self._read(name, cursors.get(name, 0)) for name in names if name not in self.spent]
        return heapq.merge(*unread, key=lambda delivery: delivery.time)

    def _read(self, name: str, start: int) -> Iterator[Delivery]:
        path = os.path.join(self.folder, name)
        try:
            closed = self._is_closed(path)  # before its size is taken, which is then final
            size = os.path.getsize(path)
            while start < size:
                with open(path, "rb") as file:  # not kept open: a backlog can have more files than a process may open
                    block = frames.read_block(file, start, size)
                delivery = _delivery(name, block) if block else None
                if delivery is None:
                    break
                yield delivery
                start = delivery.end
        except (OSError, ModelFileError) as error:
            self._problems.report("event_errors", error)
            return
        if closed:
            if start < size:
                self._problems.report("event_errors", f"{path}: its last {size - start:,} bytes are torn or damaged")
            self.spent.add(name)

    @staticmethod
    def _is_closed(path: str) -> bool:
        status = os.stat(path)
        if status.st_size == 0 and time.time() - status.st_mtime < _UNCLAIMED_SECONDS:
            return False
        with system.Handle(path, os.O_RDONLY) as file:
            return file.try_lock()

    def remove_spent(self) -> None:
        """Only after a commit: until then a crash would have them read again."""
        for name in sorted(self.spent):
            try:
                system.remove(os.path.join(self.folder, name))
            except OSError as error:
                self._problems.report("event_errors", error)
        if self.spent:
            system.sync_folder(self.folder)  # a file that came back without its cursor would be learned twice
            self.spent.clear()
