"""What the runtime needs of the operating system: folders, files and their locks."""

import contextlib
import errno
import fcntl
import os
import re
import stat

from pyfmrt.errors import ModelFileError
from pyfmrt.util import files
from pyfmrt.util._sync import close_in_children, fork_count


class Handle:
    """A file descriptor that a forked child does not keep: it would hold a lock beyond its parent's death.

    A file that it makes is for its owner alone, since most hold raw rows.
    """

    _descriptor = -1

    def __init__(self, path: str, flags: int) -> None:
        self._forks, self._descriptor = fork_count(), os.open(path, flags, 0o600)
        close_in_children(self._descriptor, True)

    @property
    def descriptor(self) -> int:
        return self._descriptor if self._descriptor >= 0 and self._forks == fork_count() else -1

    def try_lock(self) -> bool:
        """The system lets go when the process ends, however it ends."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def lock(self, shared: bool = False) -> None:
        fcntl.flock(self.descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)

    def unlock(self) -> None:
        """Closing alone would leave the lock with a child that was forked a moment ago."""
        with contextlib.suppress(OSError, ValueError):
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        self.close()

    def write_at(self, data: bytes | bytearray, offset: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self.descriptor, memoryview(data)[done:], offset + done)

    def close(self) -> None:
        descriptor, self._descriptor = self.descriptor, -1
        if descriptor >= 0:
            close_in_children(descriptor, False)
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.unlock()

    __del__ = close


def absolute(path: files.PathArgument) -> str:
    """Servers change their working directory."""
    return os.path.abspath(files.path_text(path))


def real_path(path: files.PathArgument) -> str:
    return os.path.realpath(files.path_text(path))


def is_unlocked(descriptor: int) -> bool:
    """Any number of readers may ask at once."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return True


def share_like(folder: str, path: str) -> None:
    """Opens what was made in a folder to the folder's group, if the folder was set up for that group to write in."""
    status = os.stat(folder)
    if status.st_mode & stat.S_IWGRP and (status.st_mode & stat.S_ISGID or not status.st_mode & stat.S_IRWXO):
        with contextlib.suppress(PermissionError):  # this user is not in the group
            os.chown(path, -1, status.st_gid)
            os.chmod(path, 0o2770 if os.path.isdir(path) else 0o660)


def regular_files(folder: str, pattern: re.Pattern[str]) -> list[tuple[str, os.stat_result]]:
    """In order of name. Whatever else has such a name is passed over: opening a pipe would wait for ever."""
    found = []
    for name in sorted(filter(pattern.fullmatch, os.listdir(folder))):
        try:
            status = os.stat(os.path.join(folder, name))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):  # removed meanwhile, or a broken link
                raise
        else:
            if stat.S_ISREG(status.st_mode):
                found.append((name, status))
    return found


def made_folder(path: files.PathArgument, private: bool = False) -> str:
    folder = absolute(path)
    with files.reporting(folder, ModelFileError):
        if not os.path.isdir(folder):
            os.makedirs(folder, 0o700 if private else 0o777, exist_ok=True)
            files.sync_folder(os.path.dirname(folder))
    return folder


def locked_folder(folder: str, rival: str) -> Handle:
    with files.reporting(folder, ModelFileError):
        handle = Handle(folder, os.O_RDONLY)
        if not handle.try_lock():
            handle.close()
            raise ModelFileError(f"{files.printable(folder)}: {rival}")
    return handle


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def remove_unfinished(folder: str) -> None:
    """What `files.replacing` left when its process was killed. The caller holds the folder's lock."""
    for name in os.listdir(folder):
        if name.startswith(".pyfmrt-") and name.endswith(".tmp"):
            remove(os.path.join(folder, name))
