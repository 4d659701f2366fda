"""The journal: records in numbered blocks, in numbered files. Only what a commit block follows is replayed."""

import itertools
import math
import os
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime import system
from pyfmrt.runtime.wire import frames, validation
from pyfmrt.runtime.wire._packing import Pending
from pyfmrt.runtime.wire.record_types import RecordType
from pyfmrt.runtime.wire.records import Record, unpack_all
from pyfmrt.util import files

BLOCK_BYTES = 1 << 16
_LAST_KIND = max(RecordType)


class Place(NamedTuple):
    """Where the next block goes."""

    number: int  # of the file
    offset: int
    serial: int


def journal_path(folder: str, number: int) -> str:
    return os.path.join(folder, f"journal-{number:012}.log")


def _intact_blocks(folder: str, start: Place) -> Iterator[tuple[frames.Frame, Place]]:
    """Each block and the place after it, up to the first gap."""
    serial = start.serial
    for number in itertools.count(start.number):
        path = journal_path(folder, number)
        if not os.path.exists(path):
            return
        for block in frames.read_frames(path):
            if block.serial != serial:
                return
            serial += 1
            yield block, Place(number, block.end, serial)


def survey(folder: str, start: Place) -> tuple[Place, Place]:
    """Where the last commit ends, and where the last whole block does."""
    committed = intact = start
    for block, intact in _intact_blocks(folder, start):
        if block.commits:
            committed = intact
    return committed, intact


def has_commit_after(path: str, start: int) -> bool:
    """Whether a whole commit lies there or further on, beyond any damage."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while start < size:
            block = frames.read_frame(file, start, size)
            if block and block.commits:
                return True
            start = block.end if block else frames.next_frame(file, start, size)
    return False


def records(folder: str, start: Place, end: Place) -> Iterator[Record]:
    for block, _ in itertools.islice(_intact_blocks(folder, start), end.serial - start.serial):
        names, closed = (), 0
        for record in unpack_all(block.payload):
            if type(record) is tuple and type(record[0]) is int and record[0] > _LAST_KIND:
                raise frames.NewerFormatError(f"{files.printable(folder)}: its journal is from a later pyfmrt: upgrade")
            if record[0] == RecordType.LEARN:
                names = record[3]
            elif record[0] == RecordType.LEARN_VALUES:
                record = (RecordType.LEARN.value, *record[1:3], dict(zip(names, record[3], strict=True)))
            validation.check_record(record)
            if record[0] == RecordType.CLOSE_WINDOW:  # version 1 has one for each window
                closed += 1
                continue
            if closed:
                yield RecordType.CLOSE, math.inf, math.inf, closed, True
            yield record
            closed = 0
        if closed:
            yield RecordType.CLOSE, math.inf, math.inf, closed, True


class Journal:
    """The writer. Blocks that the disk refuses wait in memory, and go out in order once it has room."""

    def __init__(self, folder: str, place: Place) -> None:
        self.pending = Pending(BLOCK_BYTES)
        self.number, self.size, self.serial = place
        self.backlog_bytes = 0
        self.in_doubt = False  # after a failed sync the system may have dropped data, and will not say so again
        self._folder = folder
        self._backlog: deque[bytes] = deque()
        self._file: system.Handle | None = None
        self._uncommitted = self._unsynced = self._closed = False

    def _cut_block(self, commits: bool) -> None:
        block = frames.framed(self.pending.take(), self.serial, commits)
        self._backlog.append(block)
        self.serial += 1
        self.backlog_bytes += len(block)
        self._uncommitted, self._unsynced = not commits, True

    def _opened(self) -> system.Handle:
        if self._closed:  # by a signal handler, in the middle of a change
            raise OSError("the Runtime is closed")
        if self._file is None:
            file = system.Handle(journal_path(self._folder, self.number), os.O_WRONLY | os.O_CREAT)
            self.in_doubt, was_in_doubt = True, self.in_doubt
            files.sync_folder(self._folder)
            self._file, self.in_doubt = file, was_in_doubt
        return self._file

    def write(self) -> None:
        """Hands the records to the system, without waiting for the disk."""
        if self.pending.size:
            self._cut_block(commits=False)
        with files.reporting(journal_path(self._folder, self.number), ModelFileError):
            while self._backlog:
                block = self._backlog[0]
                self._opened().write_at(block, self.size)  # a second try covers what a failed one left
                self.size += len(block)
                self.backlog_bytes -= len(self._backlog.popleft())

    def commit(self) -> None:
        """On return the records are on disk, and will be replayed."""
        if self.pending.size or self._uncommitted:
            self._cut_block(commits=True)
        self.write()
        if self._unsynced:
            with files.reporting(journal_path(self._folder, self.number), ModelFileError):
                try:
                    os.fsync(self._opened().descriptor)
                    os.stat(journal_path(self._folder, self.number))  # writing to a deleted file succeeds too
                except OSError:
                    self.in_doubt = True
                    raise
            self._unsynced = False

    def begin_next_file(self) -> Place:
        """Right after a commit."""
        with files.reporting(journal_path(self._folder, self.number), ModelFileError):
            self._opened().close()  # even an empty one must exist: replay stops at a missing number
        self._file = None
        self.number, self.size = self.number + 1, 0
        return Place(self.number, 0, self.serial)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._closed = None, True
