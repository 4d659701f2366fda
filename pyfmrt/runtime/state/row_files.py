"""The files of the state folder that hold waiting rows. A replay writes them again, so only a checkpoint syncs them."""

import contextlib
import os
import re
from collections.abc import Iterable

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime import system
from pyfmrt.runtime.fault_log import FaultLog
from pyfmrt.util import files

_NAME = re.compile(r"(waiting|closed)-[0-9]{12}\.rows")


def name_of(kind: str, number: int) -> str:
    return f"{kind}-{number:012}.rows"


class RowFiles:
    def __init__(self, folder: str, faults: FaultLog) -> None:
        self.folder, self.faults = folder, faults
        self._synced: set[str] = set()

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def write(self, name: str, data: bytes) -> bool:
        """False if the disk refuses. The rows then stay in memory, which the journal's own limit bounds."""
        try:
            with system.Handle(self.path(name), os.O_WRONLY | os.O_CREAT) as file:
                file.write_at(data, 0)
        except OSError as error:
            self.faults.report("write_errors", f"{self.folder}: {error.strerror}")
            return False
        self._synced.discard(name)
        return True

    def read(self, name: str, size: int, start: int = 0) -> bytes:
        """Fewer bytes if the file is gone or cut short. The caller checks them."""
        with contextlib.suppress(FileNotFoundError), open(self.path(name), "rb") as file:
            file.seek(start)
            return file.read(size)
        return b""

    def sync(self, names: Iterable[str]) -> None:
        for name in set(names) - self._synced:
            path = self.path(name)
            with files.reporting(path, ModelFileError), contextlib.suppress(FileNotFoundError):
                with system.Handle(path, os.O_RDONLY) as file:
                    os.fsync(file.descriptor)
                self._synced.add(name)

    def names(self) -> set[str]:
        return set(filter(_NAME.fullmatch, os.listdir(self.folder)))

    def remove_from(self, kind: str, number: int) -> None:
        first = name_of(kind, number)
        self.remove(name for name in self.names() if name.startswith(kind) and name >= first)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            system.remove(self.path(name))
            self._synced.discard(name)
