"""Opening paths, with errors that name them, and replacing a file in one step."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from pyfmrt.errors import Error, InputError, ModelFileError, short_repr

PathArgument = str | os.PathLike[str]


def path_text(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path) or not os.fsdecode(path):
        raise InputError(f"{short_repr(path)} is not a path")
    return os.fsdecode(path)


def printable(path: str) -> str:
    """A path for a message, which must stay one line of text."""
    return path if path.isprintable() else ascii(path)


@contextlib.contextmanager
def reporting(path: str, error_type: type[Error]) -> Iterator[None]:
    """Turns what the system says about a file into one of our errors."""
    try:
        yield
    except OSError as error:
        raise error_type(f"{printable(path)}: {error.strerror or error}") from error


def check_replaceable(path: PathArgument) -> None:
    name = path_text(path)
    folder = os.path.dirname(os.path.realpath(name))
    if os.path.exists(name) and not os.path.isfile(name):
        raise ModelFileError(f"{printable(name)}: this is not a regular file, so it is not replaced")
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise ModelFileError(f"{printable(name)}: its folder does not exist, or cannot be written to")


@contextlib.contextmanager
def replacing(path: PathArgument) -> Iterator[BinaryIO]:
    """A file that takes the path's place once it is whole and on disk. The path never holds a part of it."""
    name = path_text(path)
    target = os.path.realpath(name)
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".pyfmrt-{os.urandom(8).hex()}.tmp")
    with reporting(name, ModelFileError):
        check_replaceable(name)
        mode = os.stat(target).st_mode if os.path.exists(target) else None
        try:
            with open(temporary, "xb") as file:
                if mode is not None:
                    os.chmod(temporary, stat.S_IMODE(mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)
        sync_folder(folder)


def sync_folder(folder: str) -> None:
    """Makes its names survive a crash. Some file systems cannot, and a folder that may not be listed cannot."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES):
            raise
