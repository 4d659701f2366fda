"""The learners that read one events folder. Each has a folder in it, for the files that only it still needs.

The first learner to flush a file links it into the others' folders and removes it. So the file system frees it after
the last one, and a learner that stalls does not fill the folder that the workers measure.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterable

from pyfmrt.runtime import system
from pyfmrt.runtime.events.folder_sink import event_files
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.util import files

GONE_SECONDS = 86_400
_SEEN_SECONDS = 60
_MIN_FREE_BYTES = 256 << 20  # below which a learner that is behind is dropped at once
_NAME = re.compile(r"[0-9a-f]{32}")


class Consumer:
    def __init__(self, events: str, name: str, clock: Callable[[], float], faults: FaultLog) -> None:
        self._events, self._clock, self._faults = events, clock, faults
        self._all = os.path.join(events, ".consumers")
        self.folder = os.path.join(self._all, name)
        self._lock: system.Handle | None = None
        self._seen = self._swept = float("inf")

    def register(self) -> None:
        if self._lock is None or not os.path.isdir(self.folder):
            for folder in (self._events, self._all, self.folder):
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder, 0o700)
                    system.share_like(self._events, folder)
            self.close()
            self._lock, self._seen = system.locked_folder(self.folder, "another Runtime is reading it"), float("inf")
            self.note_seen()

    def close(self) -> None:
        if self._lock is not None:
            self._lock.unlock()

    def note_seen(self) -> None:
        """As the time of the file `seen`, which needs no room on the disk."""
        if abs((now := self._clock()) - self._seen) >= _SEEN_SECONDS:
            path = os.path.join(self.folder, "seen")
            with contextlib.suppress(OSError), system.Handle(path, os.O_WRONLY | os.O_CREAT):
                os.utime(path, (now, now))
                self._seen = now

    @property
    def was_dropped(self) -> bool:
        return os.path.isdir(self.folder + ".dropped")

    def forget_drop(self) -> None:
        shutil.rmtree(self.folder + ".dropped", ignore_errors=True)

    def _others(self) -> list[str]:
        folders = (os.path.join(self._all, name) for name in os.listdir(self._all) if _NAME.fullmatch(name))
        return [folder for folder in folders if folder != self.folder]

    def sweep(self, always: bool = False) -> None:
        """Drops the learners that are gone."""
        if always or abs(self._clock() - self._swept) >= _SEEN_SECONDS:
            self._swept = self._clock()
            for folder in self._others():
                with contextlib.suppress(FileNotFoundError):
                    self._drop_if_gone(folder)

    def _drop_if_gone(self, folder: str) -> None:
        if self._clock() - os.path.getmtime(os.path.join(folder, "seen")) >= GONE_SECONDS:
            cause = "it has taken none for a day"
            with system.Handle(folder, os.O_RDONLY) as handle:
                if not event_files(folder) and not handle.try_lock():  # it runs, and has missed nothing
                    return
        elif (free := shutil.disk_usage(folder).free) < _MIN_FREE_BYTES and sum(event_files(folder).values()) > free:
            cause = "they are filling the disk"
        else:
            return
        shutil.rmtree(folder + ".dropped", ignore_errors=True)
        os.rename(folder, folder + ".dropped")
        for name in event_files(folder + ".dropped"):
            system.remove(os.path.join(folder + ".dropped", name))
        self._faults.report("event_errors", f"{folder}: events are no longer kept for this learner: {cause}")

    def release(self, names: Iterable[str]) -> None:
        """Lets go of files that this learner has flushed."""
        self.sweep(always=True)
        others, passed_on = self._others(), [name for name in names if os.path.exists(os.path.join(self._events, name))]
        for folder in others if passed_on else ():
            for name in passed_on:
                with contextlib.suppress(FileExistsError, FileNotFoundError):
                    os.link(os.path.join(self._events, name), os.path.join(folder, name))
            with contextlib.suppress(FileNotFoundError):
                files.sync_folder(folder)
        for folder in (self._events, self.folder):  # in this order, so that no other learner can link one back
            for name in names:
                system.remove(os.path.join(folder, name))
            files.sync_folder(folder)  # a file that came back without its cursor would be learned twice
