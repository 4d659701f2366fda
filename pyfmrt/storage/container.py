"""The frame of a model file: one msgpack map of a header and of aligned arrays. docs/format.md describes it.

The bytes between the arrays follow from the header, so the reader makes them as the writer does and
compares. It never has to trust a length that it finds there.
"""

import contextlib
import copy
import io
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import msgpack
import numpy as np

from pyfmrt import limits
from pyfmrt.errors import InputError, ModelFileError
from pyfmrt.storage.migration import VERSION, check_version, stored_width, upgrade
from pyfmrt.table.layout import Bytes

_ALIGNMENT = 64
_MAGIC = b"\x86" + msgpack.packb("format") + msgpack.packb("pyfmrt") + msgpack.packb("version")
_MAX_VERSION_BYTES = 32
_CHECKSUM_BYTES = 5
_CHUNK_BYTES = 1 << 30
_CHUNK_ROWS = 1 << 22
_READ_BYTES = 1 << 20


class Extent(NamedTuple):
    """One array's size, in rows."""

    rows: int
    row_bytes: int
    chunk_rows: int


class ArrayChunk(NamedTuple):
    frame: bytes  # what stands between the previous chunk and this one
    array: str
    start: int
    size: int


def chunk_rows(row_bytes: int) -> int:
    """How many rows of a file's array share one msgpack bin: a power of two."""
    return min(_CHUNK_ROWS, 1 << ((_CHUNK_BYTES // row_bytes).bit_length() - 1))


def is_container(start: bytes) -> bool:
    return start[1:].startswith(_MAGIC[1:])  # a later version may have more entries


def _checksum(value: int) -> bytes:
    return b"\xce" + value.to_bytes(4, "big")


def _lay_out(at: int, extents: Mapping[str, Extent]) -> tuple[list[ArrayChunk], bytes]:
    """The chunks that follow a header which ends at `at`, and the frame before the last checksum."""
    packer = msgpack.Packer()
    chunks = []
    frame = packer.pack("data") + packer.pack_map_header(len(extents))
    for name, (rows, row_bytes, step) in extents.items():
        frame += packer.pack(name) + packer.pack_array_header(-(-rows // step))
        for first in range(0, rows, step):
            size = min(step, rows - first) * row_bytes
            padding = -(at + len(frame) + 8) % _ALIGNMENT
            frame += b"\x92\xc4" + bytes([padding]) + bytes(padding) + b"\xc6" + size.to_bytes(4, "big")
            chunks.append(ArrayChunk(frame, name, at + len(frame), size))
            at, frame = at + len(frame) + size, b""
    return chunks, frame + packer.pack("crc32")


def write(file: BinaryIO, header: dict[str, Any], arrays: Mapping[str, tuple[Extent, Iterable[Bytes]]]) -> None:
    """Each array's bytes come in pieces of any size."""
    extents = {name: extent for name, (extent, _) in arrays.items()}
    header = {**header, "arrays": {name: extent._asdict() for name, extent in extents.items()}}
    start = _MAGIC + b"".join(map(msgpack.packb, (VERSION, "header", header, "header_crc32")))
    if len(start) > limits.MAX_HEADER_BYTES:
        raise InputError(f"the schema and metadata take {len(start):,} bytes; the limit is {limits.MAX_HEADER_BYTES:,}")
    start += _checksum(zlib.crc32(start))
    chunks, last_frame = _lay_out(len(start), extents)
    sources = {name: iter(pieces) for name, (_, pieces) in arrays.items()}

    def contents() -> Iterator[bytes | memoryview]:
        yield start
        rest = memoryview(b"")
        for chunk in chunks:
            yield chunk.frame
            missing = chunk.size
            while missing:
                rest = rest or next(sources[chunk.array]).reshape(-1).data
                part, rest = rest[:missing], rest[missing:]
                missing -= len(part)
                yield part
        yield last_frame

    checksum = 0
    for part in contents():
        checksum = zlib.crc32(part, checksum)
        file.write(part)
    file.write(_checksum(checksum))


class Reader:
    """Reads and checks the header. Errors do not name the file: the caller knows it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.size = file.seek(0, io.SEEK_END)
        self._header_end, self.header = self._read_header()
        upgrade(self.header, self.version)
        self.chunks: list[ArrayChunk] = []
        self._extents: Mapping[str, Extent] = {}
        self._widths: Mapping[
            str, int
        ] = {}  # of the rows that are asked for, which an older file has only the start of

    def _read_at(self, start: int, size: int) -> bytes:
        self.file.seek(start)
        return self.file.read(size)

    def _read_header(self) -> tuple[int, dict[str, Any]]:
        opening = self._read_at(0, len(_MAGIC) + _MAX_VERSION_BYTES)
        if not is_container(opening):
            raise ModelFileError("this is not a pyfmrt model; `pyfmrt convert` reads the models of other tools")
        most = min(self.size, limits.MAX_HEADER_BYTES)
        self.file.seek(len(_MAGIC))
        unpacker = msgpack.Unpacker(self.file, read_size=min(most, 1 << 12), max_buffer_size=most)
        try:
            # Skipping builds no objects, so a damaged length cannot claim memory before the checksum is read.
            unpacker.skip()
            self.version = check_version(msgpack.unpackb(opening[len(_MAGIC) : len(_MAGIC) + unpacker.tell()]))
            unpacker.skip()
            first = len(_MAGIC) + unpacker.tell()
            unpacker.skip()
            last = len(_MAGIC) + unpacker.tell()
            unpacker.skip()
            end = len(_MAGIC) + unpacker.tell()
            start = self._read_at(0, min(end, most))
            if self._read_at(end, _CHECKSUM_BYTES) != _checksum(zlib.crc32(start)):
                raise ModelFileError("the header is damaged: its checksum is wrong")
            return end + _CHECKSUM_BYTES, msgpack.unpackb(start[first:last])
        except (msgpack.UnpackException, ValueError, TypeError, OverflowError):
            raise ModelFileError("the header is damaged or cut short") from None

    def _as_stored(self, name: str, extent: Extent) -> Extent:
        width = stored_width(self.version, name, self.header["arrays"][name]["row_bytes"], extent.row_bytes)
        return extent if width == extent.row_bytes else Extent(extent.rows, width, chunk_rows(width))

    def expect(self, extents: Mapping[str, Extent]) -> None:
        """Checks that the file holds exactly these arrays, without reading them."""
        self._widths = {name: extent.row_bytes for name, extent in extents.items()}
        with contextlib.suppress(LookupError, TypeError):
            extents = {name: self._as_stored(name, extent) for name, extent in extents.items()}
        if self.header.get("arrays") != {name: extent._asdict() for name, extent in extents.items()}:
            raise ModelFileError("its arrays do not fit its settings")
        if (least := sum(extent.rows * extent.row_bytes for extent in extents.values())) > self.size:
            raise ModelFileError(f"it is cut short: {self.size:,} bytes, where its header describes over {least:,}")
        self._extents = extents
        self.chunks, last_frame = _lay_out(self._header_end, extents)
        end = self.chunks[-1].start + self.chunks[-1].size
        expected = end + len(last_frame) + _CHECKSUM_BYTES
        if self.size != expected:
            fault = "cut short" if self.size < expected else "too long"
            raise ModelFileError(f"it is {fault}: {self.size:,} bytes, where its header describes {expected:,}")
        frames = [(chunk.start - len(chunk.frame), chunk.frame) for chunk in self.chunks] + [(end, last_frame)]
        if any(self._read_at(start, len(frame)) != frame for start, frame in frames):
            raise ModelFileError("it is damaged between its arrays")

    def verify(self) -> None:
        checksum, end = 0, self.size - _CHECKSUM_BYTES
        for start in range(0, end, _READ_BYTES):
            checksum = zlib.crc32(self._read_at(start, min(_READ_BYTES, end - start)), checksum)
        if self._read_at(end, _CHECKSUM_BYTES) != _checksum(checksum):
            raise ModelFileError("it is damaged: its checksum is wrong")

    def section(self, prefix: str) -> "Reader":
        """A reader of the arrays whose names start so, by the rest of their names."""
        part = copy.copy(self)
        part._extents = {
            name.removeprefix(prefix): extent for name, extent in self._extents.items() if name.startswith(prefix)
        }
        part._widths = {name: self._widths[prefix + name] for name in part._extents}
        part.chunks = [
            chunk._replace(array=chunk.array.removeprefix(prefix))
            for chunk in self.chunks
            if chunk.array.startswith(prefix)
        ]
        return part

    def chunks_of(self, array: str) -> list[ArrayChunk]:
        return [chunk for chunk in self.chunks if chunk.array == array]

    def read_into(self, start: int, target: Bytes) -> Bytes:
        self.file.seek(start)
        if self.file.readinto(target.data) != len(target):  # type: ignore[attr-defined]
            raise ModelFileError("it was cut short while being read")
        return target

    def rows(self, array: str, first: int, count: int) -> Bytes:
        """Rows of bytes, which may span chunks."""
        rows, row_bytes, step = self._extents[array]
        end = min(first + count, rows)
        out = np.empty((end - first, row_bytes), np.uint8)
        for number, chunk in enumerate(self.chunks_of(array)):
            low, high = max(first, number * step), min(end, (number + 1) * step)
            if low < high:
                self.read_into(
                    chunk.start + (low - number * step) * row_bytes, out[low - first : high - first].reshape(-1)
                )
        missing = self._widths[array] - row_bytes
        return np.pad(out, ((0, 0), (0, missing))) if missing else out
