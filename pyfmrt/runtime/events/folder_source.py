"""A learner's end of the events folder."""

import heapq
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime import system
from pyfmrt.runtime.events.blocks import delivery_of
from pyfmrt.runtime.events.consumers import Consumer
from pyfmrt.runtime.events.folder_sink import event_files, held_since
from pyfmrt.runtime.events.queued_sink import write_queued
from pyfmrt.runtime.events.transport import Delivery
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.runtime.wire import frames
from pyfmrt.runtime.wire.records import MAX_SECONDS
from pyfmrt.util import files

_UNCLAIMED_SECONDS = 60  # an empty file may be one that its worker is about to lock
_READ_BYTES = 1 << 17
_DROPPED = "dropped"  # the stream of the news that this learner was


class FolderSource:
    def __init__(self, folder: str, consumer: str, clock: Callable[[], float], faults: FaultLog) -> None:
        self.address, self._faults = folder, faults
        self._consumer = Consumer(folder, consumer, clock, faults)
        with files.reporting(folder, ModelFileError):
            self._consumer.register()
            self._sizes_at_open = self._listing()
        self._spent: set[str] = set()  # closed by their workers and read to the end
        self._told_of_drop = False
        self.gone: list[str] = []
        self.blocked: str | None = None

    def close(self) -> None:
        self._consumer.close()

    def connect(self) -> None:
        pass

    def _listing(self) -> dict[str, int]:
        shared, own = event_files(self.address), event_files(self._consumer.folder)  # files move only that way
        if not own:
            self._consumer.note_seen()
        return dict(sorted((shared | own).items()))

    def deliveries(self, cursors: Mapping[str, int]) -> Iterator[Delivery]:
        write_queued(self.address)
        self.blocked = None
        try:
            self._consumer.register()
            self._consumer.sweep()
            names = self._listing()
        except OSError as error:
            self._block(f"{self.address}: {error.strerror}")
            return
        self.gone = [name for name in cursors if name not in names]
        if self._consumer.was_dropped and not self._told_of_drop:
            self._faults.report("event_errors", f"{self.address}: this learner was away too long, and missed events")
            yield Delivery(-math.inf, _DROPPED, 0, lost=(-math.inf, math.inf))
            self._told_of_drop = True
        unread = [self._read(name, cursors.get(name, 0)) for name in names if name not in self._spent]
        yield from heapq.merge(*unread, key=lambda delivery: delivery.time)

    def _block(self, cause: object) -> None:
        self.blocked = str(cause)
        self._faults.report("event_errors", f"no window closes for now: {cause}")

    def _open(self, name: str) -> BinaryIO:
        try:
            return open(os.path.join(self.address, name), "rb")
        except FileNotFoundError:
            return open(os.path.join(self._consumer.folder, name), "rb")

    def _read(self, name: str, start: int) -> Iterator[Delivery]:
        try:
            with self._open(name) as file:
                closed = system.is_unlocked(file.fileno())
                status = os.fstat(file.fileno())  # afterwards, when the size is final
            if (since := held_since(name)) is None:
                closed &= status.st_size > 0 or time.time() - status.st_mtime > _UNCLAIMED_SECONDS
                yield from self._blocks(name, start, status.st_size, closed)
            elif not closed or not status.st_nlink:
                self._block(f"{self.address}: a worker cannot write its outcomes")
                return
            elif not start and abs(since) <= MAX_SECONDS:
                yield Delivery(-math.inf, name, 1, lost=(since, math.inf))
        except FileNotFoundError:  # what took its place may not be in this listing
            self.blocked = f"{name} has gone"
        except (OSError, ModelFileError) as error:
            self._block(error)
        else:
            if closed:
                self._spent.add(name)

    def _blocks(self, name: str, start: int, size: int, closed: bool) -> Iterator[Delivery]:
        last, damaged = math.inf, False
        while start < size:
            found, first = [], start
            with self._open(name) as file:  # not kept open: a backlog can have more files than a process may open
                while start < min(size, first + _READ_BYTES):
                    block = frames.read_frame(file, start, size)
                    if block and (delivery := delivery_of(name, block, block.end > self._sizes_at_open.get(name, 0))):
                        if damaged and delivery.size:  # the damage may have held outcomes
                            delivery, damaged = delivery._replace(lost=_around(delivery, last)), False
                        found.append(delivery)
                        start, last = delivery.end, delivery.time if delivery.size else last
                        continue
                    if not block and not closed:  # it is being written
                        size = start
                        break
                    end = block.end if block else frames.next_frame(file, start, size)
                    self._faults.report("event_errors", f"{file.name}: {end - start:,} bytes are torn or damaged")
                    start, damaged = end, True
            yield from found

    @property
    def awaits_acknowledgement(self) -> bool:
        return bool(self._spent) or self._told_of_drop

    def acknowledge(self) -> None:
        self._consumer.note_seen()
        if self._told_of_drop:
            self._consumer.forget_drop()
            self._told_of_drop = False
        try:
            if self._spent:
                self._consumer.release(self._spent)
        except OSError as error:
            self._faults.report("event_errors", error)
        else:
            self._spent = set()


def _around(delivery: Delivery, last: float) -> tuple[float, float]:
    first, end = delivery.lost or (delivery.time, delivery.time)
    return min(first, last, delivery.time), max(end, delivery.time)
