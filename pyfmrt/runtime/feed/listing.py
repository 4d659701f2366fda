"""The files of a feed. Their names are its only index, so they may be copied in any order."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from pyfmrt.runtime import system
from pyfmrt.storage import container, modelfile

_NAME = re.compile(r"snapshot-[0-9]{12}\.fmrt|delta-[0-9]{12}\.delta")
MAX_VERSION = 10**12 - 1


class FeedFile(NamedTuple):
    version: int
    is_snapshot: bool
    path: str
    size: int
    modified: float


def path_of(folder: str, version: int, is_snapshot: bool) -> str:
    return os.path.join(folder, f"snapshot-{version:012}.fmrt" if is_snapshot else f"delta-{version:012}.delta")


def entry_at(folder: str, version: int, is_snapshot: bool) -> FeedFile:
    path = path_of(folder, version, is_snapshot)
    status = os.stat(path)
    return FeedFile(version, is_snapshot, path, status.st_size, status.st_mtime)


def entries(folder: str) -> list[FeedFile]:
    """Oldest first. A folder that is not there yet has none."""
    try:
        found = system.regular_files(folder, _NAME)
    except FileNotFoundError:
        return []
    return sorted(
        FeedFile(version, name.startswith("snapshot"), os.path.join(folder, name), status.st_size, status.st_mtime)
        for name, status in found
        if (version := int(name.partition("-")[2][:12]))
    )


def checksum_of(file: BinaryIO) -> int:
    """A file's last four bytes. A delta names its predecessor's, so it cannot be applied to another model."""
    file.seek(max(file.seek(0, os.SEEK_END) - 4, 0))
    return int.from_bytes(file.read(4), "big")


@contextlib.contextmanager
def header_of(entry: FeedFile) -> Iterator[Any]:
    """As plain data, which is not checked: whatever the block trips over raises ModelFileError."""
    with modelfile.opened(entry.path) as file, modelfile.as_file_error("a version"):
        yield container.Reader(file).header
