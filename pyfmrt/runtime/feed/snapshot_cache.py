"""One copy of a snapshot for all of a user's replicas on this host, which they map in place of the feed's file.

A process dies if a file that it has mapped is cut short, as `cp` does to its target, or vanishes from a network
mount. Nothing but this module writes to the copies, and it never does so in place.
"""

import contextlib
import os
import shutil
import stat
import tempfile
import weakref
from typing import BinaryIO

from pyfmrt.errors import ModelFileError
from pyfmrt.runtime import system
from pyfmrt.runtime.feed import listing
from pyfmrt.util import files

_COPY_BYTES = 8 << 20


def _own_folder() -> str:
    folder = os.path.join(tempfile.gettempdir(), f"pyfmrt-{os.geteuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise ModelFileError(f"{files.printable(folder)}: others can write to this folder")
    return folder


def _remove_unless_used(path: str) -> None:
    with contextlib.suppress(OSError), system.Handle(path, os.O_RDONLY) as handle:
        if handle.try_lock():
            os.unlink(path)


def _let_go(handle: system.Handle, path: str) -> None:
    handle.close()
    _remove_unless_used(path)


class CachedSnapshot:
    """The file at `path` stays for as long as any process holds one of these. Removing it harms no mapping."""

    def __init__(self, source: BinaryIO, version: int) -> None:
        with files.reporting("the folder for temporary files", ModelFileError):
            folder = _own_folder()
            size = os.fstat(source.fileno()).st_size
            self.path = os.path.join(folder, f"{version}-{size}-{listing.checksum_of(source):08x}.fmrt")
            with system.Handle(folder, os.O_RDONLY) as turn:
                turn.lock()  # replicas that refresh together must end up with the same file
                if not os.path.exists(self.path):
                    self._make(source, folder)
                handle = system.Handle(self.path, os.O_RDONLY)
                handle.lock(shared=True)
        self.release = weakref.finalize(self, _let_go, handle, self.path)

    def _make(self, source: BinaryIO, folder: str) -> None:
        for name in os.listdir(folder):  # what killed processes left
            _remove_unless_used(os.path.join(folder, name))
        source.seek(0)
        with files.replacing(self.path) as copy:
            shutil.copyfileobj(source, copy, _COPY_BYTES)
