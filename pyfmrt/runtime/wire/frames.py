"""Checksummed blocks: the frame of journals, event files and the runtime's part of a checkpoint."""

import os
import re
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from pyfmrt.errors import ModelFileError
from pyfmrt.util import files

VERSION = 2
MAGIC = b"FMRB"
_CHECKSUM = struct.Struct("<I")
_HEAD = struct.Struct("<4sHHQQ")  # magic, version, whether it is a commit, serial number, length
_SEARCH_BYTES = 1 << 20
_FRAME_BYTES = _CHECKSUM.size + _HEAD.size


class Frame(NamedTuple):
    payload: bytes
    serial: int
    commits: bool
    end: int  # the offset in its file


class NewerFormatError(ModelFileError):
    """The file is whole, so it must not be treated as damaged and dropped."""


def framed(payload: bytes, serial: int, commits: bool = False) -> bytes:
    head = _HEAD.pack(MAGIC, VERSION, commits, serial, len(payload))
    return b"".join((_CHECKSUM.pack(zlib.crc32(payload, zlib.crc32(head))), head, payload))


def read_frame(file: BinaryIO, start: int, size: int) -> Frame | None:
    """None unless a whole block starts here and ends within `size`."""
    file.seek(start)
    frame = file.read(_FRAME_BYTES)
    if len(frame) < _FRAME_BYTES:
        return None
    head = frame[_CHECKSUM.size :]
    magic, version, commits, serial, length = _HEAD.unpack(head)
    if magic != MAGIC or start + _FRAME_BYTES + length > size:
        return None
    payload = file.read(length)
    if _CHECKSUM.unpack_from(frame)[0] != zlib.crc32(payload, zlib.crc32(head)):
        return None
    if not 1 <= version <= VERSION:
        raise NewerFormatError(
            f"{files.printable(file.name)}: its format version is {version}, and this pyfmrt reads {VERSION}: upgrade"
        )
    return Frame(payload, serial, bool(commits), start + _FRAME_BYTES + length)


def next_frame(file: BinaryIO, start: int, size: int) -> int:
    """Where the first whole block after `start` begins, or `size`."""
    for window in range(start + 1 + _CHECKSUM.size, size, _SEARCH_BYTES):
        file.seek(window)
        for found in re.finditer(MAGIC, file.read(_SEARCH_BYTES + len(MAGIC) - 1)):
            if read_frame(file, at := window + found.start() - _CHECKSUM.size, size):
                return at
    return size


def read_frames(path: str) -> Iterator[Frame]:
    """Up to the first that is damaged or cut short."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ModelFileError(f"{files.printable(path)}: this is not a regular file")
    with open(path, "rb") as file:
        start, size = 0, os.fstat(file.fileno()).st_size
        while block := read_frame(file, start, size):
            yield block
            start = block.end
