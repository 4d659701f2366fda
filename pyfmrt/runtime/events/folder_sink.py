"""A worker's end of the events folder. It appends to files of its own, which it keeps locked."""

import contextlib
import os
import re
import struct
import time

from pyfmrt.runtime import system
from pyfmrt.runtime.events.blocks import block_of
from pyfmrt.runtime.events.queued_sink import OUTCOME_RESERVE, Parcel, QueuedSink
from pyfmrt.runtime.fault_log import FaultLog

_BLOCK_BYTES = 1 << 18
_FILE_BYTES = 4 << 20
_FILE_SECONDS = 10.0  # the learner deletes only closed files, so this bounds how long their rows lie there
_RECOUNT_SECONDS = 0.25
_RECOUNT_BYTES = 1 << 20  # each worker can overfill the folder by about this much
_NAME = re.compile(r"(events|held)-[0-9a-f]{32}\.log")


def new_name() -> str:
    return f"events-{time.time_ns():016x}{os.urandom(8).hex()}.log"


def held_since(name: str) -> float | None:
    """The time in the name of an empty file by which a worker says that it cannot write its outcomes."""
    return float(struct.unpack(">d", bytes.fromhex(name[5:21]))[0]) if name.startswith("held-") else None


def event_files(folder: str) -> dict[str, int]:
    """Each file's size, by name."""
    return {name: status.st_size for name, status in system.regular_files(folder, _NAME)}


class FolderSink(QueuedSink):
    """The folder may grow to `max_bytes`."""

    def __init__(self, folder: str, max_bytes: int, faults: FaultLog) -> None:
        self._max_bytes = max_bytes
        super().__init__(system.real_path(folder), faults, min(_BLOCK_BYTES, max_bytes // OUTCOME_RESERVE))

    def _after_fork(self) -> None:
        super()._after_fork()
        self._file: system.Handle | None = None
        self._marker: tuple[str, system.Handle] | None = None
        self._size = self._serial = 0
        self._used = self._uncounted = 0  # bytes in the folder at the last count, and written by this process since
        self._opened_at = self._recount_at = 0.0

    def _deliver(self, parcel: Parcel) -> None:
        block = block_of(parcel, self._serial)
        reserve = 0 if parcel.is_urgent else self._max_bytes // OUTCOME_RESERVE
        try:
            if self._uncounted > _RECOUNT_BYTES or time.monotonic() > self._recount_at:
                os.makedirs(self.address, 0o700, exist_ok=True)
                self._used, self._uncounted = sum(event_files(self.address).values()), 0
                self._recount_at = time.monotonic() + _RECOUNT_SECONDS
            if self._used + self._uncounted + len(block) + reserve > self._max_bytes:
                raise OSError("it is full: is the learner polling and flushing?")
            self._opened().write_at(block, self._size)
        except OSError as error:
            self._give_up_file()
            raise OSError(f"{self.address}: {error.strerror or error}") from None
        self._size, self._uncounted, self._serial = (
            self._size + len(block),
            self._uncounted + len(block),
            self._serial + 1,
        )

    def _opened(self) -> system.Handle:
        if self._file is None or self._size >= _FILE_BYTES or os.fstat(self._file.descriptor).st_nlink == 0:
            self._close_file()
            self._path = os.path.join(self.address, new_name())
            self._file, self._size, self._opened_at = self._locked(self._path), 0, time.monotonic()
        return self._file

    def _locked(self, path: str) -> system.Handle:
        """The lock is held until the file is closed, which tells the learner that more may come."""
        file = system.Handle(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        system.share_like(self.address, path)
        file.lock()
        return file

    def _give_up_file(self) -> None:
        """So that the learner can delete it to make room. A torn block would look like lost events."""
        with contextlib.suppress(OSError):
            if self._file is not None and self._size:
                os.ftruncate(self._file.descriptor, self._size)
            elif self._file is not None:
                os.unlink(self._path)
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.unlock()

    def _note_held(self, since: float | None) -> None:
        """By an empty file, for which even a full disk has room. Its lock tells whether the worker is still alive."""
        with contextlib.suppress(OSError):
            if since is None and self._marker is not None:
                system.remove(self._marker[0])
                self._marker = None
            elif since is not None and self._marker is None:
                path = os.path.join(self.address, f"held-{struct.pack('>d', since).hex()}{os.urandom(8).hex()}.log")
                file = self._locked(path + ".new")
                os.rename(path + ".new", path)
                self._marker = path, file

    def _rest(self, closing: bool) -> bool:
        if closing or time.monotonic() - self._opened_at > _FILE_SECONDS:
            self._close_file()
        return self._file is None
