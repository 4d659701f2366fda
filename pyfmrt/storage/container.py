"""The frame of a model file: a msgpack map of a header and arrays. docs/reference/file-formats.md describes it."""

import contextlib
import copy
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import msgpack
import numpy as np

from pyfmrt import limits
from pyfmrt.errors import InputError, ModelFileError
from pyfmrt.storage._reader import VERSION, FileFrame
from pyfmrt.storage.migration import stored_width, upgrade
from pyfmrt.table.layout import Bytes

_ALIGNMENT = 64
_MAGIC = b"\x86" + msgpack.packb("format") + msgpack.packb("pyfmrt") + msgpack.packb("version")
_CHUNK_BYTES = 1 << 30
_CHUNK_ROWS = 1 << 22


class Extent(NamedTuple):
    """One array's size, in rows."""

    rows: int
    row_bytes: int
    chunk_rows: int


def chunk_rows(row_bytes: int) -> int:
    """How many rows of a file's array share one msgpack bin: a power of two."""
    return min(_CHUNK_ROWS, 1 << ((_CHUNK_BYTES // row_bytes).bit_length() - 1))


def _checksum(value: int) -> bytes:
    return b"\xce" + value.to_bytes(4, "big")


def write(file: BinaryIO, header: dict[str, Any], arrays: Mapping[str, tuple[Extent, Iterable[Bytes]]]) -> None:
    """Each array's bytes come in pieces of any size."""
    header = {**header, "arrays": {name: extent._asdict() for name, (extent, _) in arrays.items()}}
    start = _MAGIC + b"".join(map(msgpack.packb, (VERSION, "header", header, "header_crc32")))
    if len(start) > limits.MAX_HEADER_BYTES:
        raise InputError(f"the schema and metadata take {len(start):,} bytes; the limit is {limits.MAX_HEADER_BYTES:,}")
    start += _checksum(zlib.crc32(start))
    checksum = size = 0

    def contents() -> Iterator[bytes | memoryview]:
        packer = msgpack.Packer()
        yield start + packer.pack("data") + packer.pack_map_header(len(arrays))
        for name, ((rows, row_bytes, step), pieces) in arrays.items():
            yield packer.pack(name) + packer.pack_array_header(-(-rows // step))
            source, rest = iter(pieces), memoryview(b"")
            for first in range(0, rows, step):
                missing, padding = min(step, rows - first) * row_bytes, -(size + 8) % _ALIGNMENT
                yield b"\x92\xc4" + bytes([padding]) + bytes(padding) + b"\xc6" + missing.to_bytes(4, "big")
                while missing:
                    rest = rest or next(source).reshape(-1).data
                    part, rest = rest[:missing], rest[missing:]
                    missing -= len(part)
                    yield part
        yield packer.pack("crc32")

    for part in contents():
        checksum, size = zlib.crc32(part, checksum), size + len(part)
        file.write(part)
    file.write(_checksum(checksum))


class Reader:
    """Reads and checks the header. Errors do not name the file: the caller knows it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.frame = file, FileFrame(file)
        self.size, self.version = self.frame.size, self.frame.version
        try:
            self.header = msgpack.unpackb(self.frame.packed_header())
        except (msgpack.UnpackException, ValueError, TypeError, OverflowError):
            raise ModelFileError("the header is damaged or cut short") from None
        upgrade(self.header, self.version)
        self.arrays: dict[str, dict[str, int]] = {}  # where each lies
        self._widths: dict[str, int] = {}  # of today's rows, which an older file has only the start of

    def expect(self, extents: Mapping[str, Extent]) -> None:
        """Checks that the file holds exactly these arrays, without reading them."""
        for name, (rows, width, step) in extents.items():
            self._widths[name] = width
            with contextlib.suppress(LookupError, TypeError):
                width = stored_width(self.version, name, self.header["arrays"][name]["row_bytes"], width)
            self.arrays[name] = self.frame.find(name, rows, width, step == rows and width == self._widths[name])
        self.frame.check_layout(len(extents))

    def verify(self) -> None:
        self.frame.verify()

    def section(self, prefix: str) -> "Reader":
        """A reader of the arrays whose names start so, by the rest of their names."""
        part = copy.copy(self)
        part.arrays = {name.removeprefix(prefix): at for name, at in self.arrays.items() if name.startswith(prefix)}
        part._widths = {name: self._widths[prefix + name] for name in part.arrays}
        return part

    def read_into(self, array: str, target: Bytes, first: int = 0) -> Bytes:
        self.frame.read_rows(self.arrays[array], first, target.reshape(-1))
        return target

    def rows(self, array: str, first: int, count: int) -> Bytes:
        rows, width = self.arrays[array]["rows"], self.arrays[array]["row_bytes"]
        out = self.read_into(array, np.empty((min(count, rows - first), width), np.uint8), first)
        missing = self._widths[array] - width
        return np.pad(out, ((0, 0), (0, missing))) if missing else out
