"""The learner's end of the events folder. Each worker appends to files of its own, which it keeps locked."""

import heapq
import os
import time
from collections.abc import Iterator, Mapping

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime import system
from pyfmrt.runtime.events.event import Event
from pyfmrt.runtime.events.folder_sink import event_files, write_queued
from pyfmrt.runtime.events.transport import Delivery
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.wire import frames, validation
from pyfmrt.runtime.wire.records import MALFORMED, unpack

_UNCLAIMED_SECONDS = 60  # an empty file may be one that its worker is about to lock


def _delivery(name: str, block: frames.Frame) -> Delivery | None:
    try:
        contents = unpack(block.payload)
    except MALFORMED:
        return None
    if not validation.is_event_block(contents):
        return None
    dropped, events = contents[0], [Event(*record) for record in contents[1]]
    return Delivery(min((event.time for event in events), default=-float("inf")), name, block.end, dropped, events)


class FolderSource:
    def __init__(self, folder: str, faults: FaultLog) -> None:
        self.address, self._faults = folder, faults
        self._lock = system.locked_folder(folder, "another Runtime is taking the events from this folder")
        self._spent: set[str] = set()  # closed by their workers and read to the end
        self.gone: list[str] = []  # have a cursor, but are no longer there

    def close(self) -> None:
        self._lock.unlock()

    def deliveries(self, cursors: Mapping[str, int]) -> Iterator[Delivery]:
        write_queued(self.address)
        try:
            os.makedirs(self.address, exist_ok=True)
            names = event_files(self.address)
        except OSError as error:
            self._faults.report("event_errors", f"{self.address}: {error.strerror}")
            return iter(())
        self.gone = [name for name in cursors if name not in names]
        unread = [self._read(name, cursors.get(name, 0)) for name in names if name not in self._spent]
        return heapq.merge(*unread, key=lambda delivery: delivery.time)

    def _read(self, name: str, start: int) -> Iterator[Delivery]:
        path = os.path.join(self.address, name)
        try:
            closed = self._is_closed(path)  # before its size is taken, which is then final
            size = os.path.getsize(path)
            while start < size:
                with open(path, "rb") as file:  # not kept open: a backlog can have more files than a process may open
                    block = frames.read_frame(file, start, size)
                delivery = _delivery(name, block) if block else None
                if delivery is None:
                    break
                yield delivery
                start = delivery.end
        except (OSError, ModelFileError) as error:
            self._faults.report("event_errors", error)
            return
        if closed:
            if start < size:
                self._faults.report("event_errors", f"{path}: its last {size - start:,} bytes are torn or damaged")
            self._spent.add(name)

    @staticmethod
    def _is_closed(path: str) -> bool:
        status = os.stat(path)
        if status.st_size == 0 and time.time() - status.st_mtime < _UNCLAIMED_SECONDS:
            return False
        with system.Handle(path, os.O_RDONLY) as file:
            return file.try_lock()

    @property
    def awaits_acknowledgement(self) -> bool:
        return bool(self._spent)

    def acknowledge(self) -> None:
        for name in sorted(self._spent):
            try:
                system.remove(os.path.join(self.address, name))
            except OSError as error:
                self._faults.report("event_errors", error)
        if self._spent:
            system.sync_folder(self.address)  # a file that came back without its cursor would be learned twice
            self._spent.clear()
