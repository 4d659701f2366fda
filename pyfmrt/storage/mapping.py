"""One copy of a model file for all of a user's processes on this host, which they map in place of the file itself.

A process dies if a file that it has mapped is cut short, as `cp` does to its target, or vanishes from a network
mount. Nothing but this module writes to the copies, and it never does so in place.
"""

import contextlib
import fcntl
import io
import mmap
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import BinaryIO

from pyfmrt.errors import ModelFileError
from pyfmrt.util import files
from pyfmrt.util._sync import close_in_children

_COPY_BYTES = 8 << 20


class Mappable(io.BufferedReader):
    """A file that may be mapped. Any other is read into memory."""

    def __init__(self, raw: io.RawIOBase) -> None:
        super().__init__(raw, 8192)  # from Python 3.14 the default is 128 KiB, read for each array's header

    def map(self) -> mmap.mmap:
        area = _Mapping(self.fileno(), 0, access=mmap.ACCESS_READ)
        area.file = self  # a shared copy stays for as long as this object does
        return area


class _Mapping(mmap.mmap):
    file: Mappable


def _own_folder() -> str:
    folder = os.path.join(tempfile.gettempdir(), f"pyfmrt-{os.geteuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"{files.printable(folder)}: others can write to this folder")
    return folder


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        close_in_children(descriptor, True)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        close_in_children(descriptor, False)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _remove_unless_used(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)


def _release(descriptor: int, path: str) -> None:
    os.close(descriptor)
    _remove_unless_used(path)


def _copy(source: BinaryIO, path: str) -> None:
    folder = os.path.dirname(path)
    for name in os.listdir(folder):  # what killed processes left
        _remove_unless_used(os.path.join(folder, name))
    source.seek(0)
    with files.replacing(path) as copy:
        shutil.copyfileobj(source, copy, _COPY_BYTES)


def _held(path: str) -> tuple[Mappable, Callable[[], None]] | None:
    """None if there is no such copy. Its last user may remove it at any moment until it is locked."""
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
        copy = undo.enter_context(Mappable(io.FileIO(path)))
        in_use = os.open(path, os.O_RDONLY)
        release = weakref.finalize(copy, _release, in_use, path)
        undo.callback(release)
        fcntl.flock(in_use, fcntl.LOCK_SH)
        os.stat(path)
        undo.pop_all()
        return copy, release
    return None


def _shared_copy(source: BinaryIO) -> tuple[Mappable, Callable[[], None]]:
    folder, status = _own_folder(), os.fstat(source.fileno())
    source.seek(max(status.st_size - 4, 0))
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, source.read(4).hex()
    path = os.path.join(folder, "-".join(map(str, identity)) + ".fmrt")
    with _locked(folder):  # processes that start together must end up with the same file
        while (held := _held(path)) is None:
            _copy(source, path)
    return held


@contextlib.contextmanager
def shared(source: BinaryIO, report: Callable[[str], None]) -> Iterator[BinaryIO]:
    """The copy, which is removed once no process maps it. If there can be none, `source`, and a report of why."""
    try:
        copy, release = _shared_copy(source)
    except (OSError, ModelFileError) as error:
        report(f"the model is held in this process's own memory, for want of a copy to share: {error}")
        copy = None
    if copy is None:
        yield source
        return
    with copy:
        try:
            yield copy
        except BaseException:
            release()
            raise
